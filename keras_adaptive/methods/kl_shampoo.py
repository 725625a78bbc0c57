"""KL-Shampoo (Lin et al., 2025), with inverse roots by matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras import ops

from keras_adaptive import checks
from keras_adaptive.engine import (
    MatrixOptimizer,
    MatrixView,
    Rate,
    Result,
    Scalars,
    Slot,
    State,
    Tensor,
    register,
)
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.methods.linalg import kronecker
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.parameters.routing import Route

# The smallest eigenvalue that each dtype resolves, as a fraction of the trace, and a root's error.
_RESOLUTION = {"float32": 1e-6, "float64": 1e-13}


@register
class KLShampoo(MatrixOptimizer):
    """KL-Shampoo: Shampoo whose two factors are estimated jointly, by KL minimization.

        m ← β₁ m + (1−β₁) G
        ΔW = −η L^(−1/2) m R^(−1/2)
        L ← β₂ L + (1−β₂) G R⁻¹ Gᵀ / columns
        R ← β₂ R + (1−β₂) Gᵀ L⁻¹ G / rows

    The inverse roots come from Newton-Schulz iteration, so the whole method is matrix products.
    The first update sets L and R to `init_factor` times the identity and leaves a matrix
    unchanged. Variables are routed as for `Muon`. Those that are not matrices use Adam without
    bias correction. The defaults are those of `pytorch_optimizer.KLShampoo`, but for its weight
    decay of 0.01.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.0001.
        beta_1: Decay rate β₁ of the momentum, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the second-moment estimates, in [0, 1). Defaults to 0.98.
        shampoo_beta: Decay rate of L and R, in [0, 1). Defaults to `beta_2`.
        epsilon: Adam's constant for numerical stability. Defaults to 1e-9.
        precondition_frequency: The number of updates between computations of the roots.
            Defaults to 1.
        init_factor: The initial eigenvalue of L and R. Defaults to 0.001.
        max_preconditioner_value: The bound on the eigenvalues of each root, whose inverse square
            is added to the diagonals of L and R. Defaults to 4000.
        block_size: The longest side of a block of L or R. A longer side is split into diagonal
            blocks. Defaults to 10,000.
        **options: `routes` of `MatrixOptimizer`, and the shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> import keras_adaptive as ka
        >>> w = keras.Variable(np.zeros((4, 4), "float32"))
        >>> optimizer = ka.KLShampoo(learning_rate=0.01, beta_1=0.0, init_factor=1.0)
        >>> for _ in range(2):
        ...     optimizer.apply([np.diag([1.0, -2.0, 3.0, -4.0])], [w])
        >>> print(np.diag(w.numpy()).round(3))
        [-0.01  0.02 -0.03  0.04]

    References:
        Lin et al., 2025. Understanding and Improving Shampoo and SOAP via Kullback-Leibler
        Minimization. https://arxiv.org/abs/2509.03378
    """

    decays_in_rule = True
    is_elementwise = True
    ungrouped_arguments = {"block_size": "it is part of the routing"}  # noqa: RUF012

    def __init__(
        self,
        learning_rate: Rate = 1e-4,
        beta_1: float = 0.9,
        beta_2: float = 0.98,
        shampoo_beta: float | None = None,
        epsilon: float = 1e-9,
        precondition_frequency: int = 1,
        init_factor: float = 1e-3,
        max_preconditioner_value: float = 4000.0,
        block_size: int = 10_000,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = checks.fraction("beta_1", beta_1)
        self.beta_2 = checks.fraction("beta_2", beta_2)
        self.shampoo_beta = checks.optional(checks.fraction, "shampoo_beta", shampoo_beta)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.precondition_frequency = checks.integer(
            "precondition_frequency", precondition_frequency
        )
        self.init_factor = checks.positive("init_factor", init_factor)
        self.max_preconditioner_value = checks.positive(
            "max_preconditioner_value", max_preconditioner_value
        )
        self.block_size = checks.integer("block_size", block_size)

    def _route_parameters(self, parameters: Sequence[ParameterInfo], model: Any) -> list[Route]:
        return [
            replace(route, view=route.view and route.view.split_blocks(self.block_size))
            for route in super()._route_parameters(parameters, model)
        ]

    def slots(self, view: MatrixView | None) -> list[str | Slot]:
        if view is None:
            return ["m", "v"]
        return ["m"] + [
            factor.declare_slot(name, view)
            for factor in kronecker.create_factors(view)
            for name in (factor.statistic_name, factor.root_name)
        ]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        decay = 0.0 if now.decay is None else now.decay * w
        if (view := now.view) is None:
            g = saturate_gradient(g)
            m = now.stored(self.beta_1 * state.m + (1 - self.beta_1) * g)
            v = now.stored(self.beta_2 * state.v + (1 - self.beta_2) * g * g)
            return -now.rate * (m / (ops.sqrt(v) + self.epsilon) + decay), {"m": m, "v": v}
        is_started = ops.cast(now.t > 1, now.t.dtype)
        g = saturate_gradient(g, 2.0**50)  # It is multiplied by a root, squared and summed.
        m = self.beta_1 * state.m + (1 - self.beta_1) * is_started * g
        factors = kronecker.create_factors(view)
        # They are zero in the first update.
        roots = [getattr(state, factor.root_name) for factor in factors]
        direction = kronecker.precondition(factors, roots, kronecker.flatten_matrices(view, m))
        grams = kronecker.compute_kl_grams(factors, roots, kronecker.flatten_matrices(view, g))
        beta, new_state = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta, {"m": m}
        for factor, gram, count in zip(factors, grams, (view.columns, view.rows), strict=True):
            old = getattr(state, factor.statistic_name)
            initial = (1 - is_started) * self.init_factor * factor.create_identity(ops.dtype(old))
            gram = kronecker.reshape(gram, tuple(old.shape))
            new_state[factor.statistic_name] = beta * old + (1 - beta) / count * gram + initial
        direction = kronecker.unflatten_matrices(view, direction, tuple(g.shape))
        return -now.rate * (direction + is_started * decay), new_state

    @property
    def refresh_period(self) -> int:
        return self.precondition_frequency

    def refresh(self, state: State, view: MatrixView, is_first: Tensor) -> dict[str, Tensor]:
        new_state = {}
        for factor in kronecker.create_factors(view):
            statistic = getattr(state, factor.statistic_name)
            dtype = ops.dtype(statistic)
            resolution = _RESOLUTION[dtype]
            # Rounding errors below this floor could make the statistic indefinite.
            floor = resolution * factor.compute_trace(statistic) / factor.shape[0]
            shift = ops.maximum(floor, self.max_preconditioner_value**-2)
            statistic = statistic + shift * factor.create_identity(dtype)
            new_state[factor.root_name] = factor.compute_root(statistic, resolution / 2, resolution)
        return new_state
