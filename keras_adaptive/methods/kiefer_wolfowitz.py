"""The Kiefer-Wolfowitz method (1952), in several dimensions (Blum, 1954)."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import keras
from keras import ops

from keras_adaptive import _gain_sequences, checks
from keras_adaptive._types import Variable
from keras_adaptive.backends import backend
from keras_adaptive.backends.vectorize import vectorized_map
from keras_adaptive.closure.loss import Closure
from keras_adaptive.engine import Rate, Tensor, register
from keras_adaptive.engine.precision import COUNTER_DTYPE
from keras_adaptive.methods.decaying_gain import Bounds, Default
from keras_adaptive.methods.finite_difference import FiniteDifferenceMethod

# For this few weights, tracing a vectorized loop costs more than it saves.
_MAX_UNVECTORIZED_WEIGHTS = 4


@register
class KieferWolfowitz(FiniteDifferenceMethod):
    """Kiefer-Wolfowitz stochastic approximation, with central differences for every weight.

    ĝᵢ = (f(w + cₜeᵢ) − f(w − cₜeᵢ)) / 2cₜ and Δw = −aₜ ĝ, where aₜ = η / (t + offset)^power and
    cₜ = perturbation / t^perturbation_power. It needs no gradient, but evaluates the loss twice
    per weight in each step. Use `with_closure` for `fit`, or `step` in a custom loop.

    Args:
        learning_rate: The scale η of the gain. Defaults to 1.
        perturbation: The initial perturbation size c₁. Defaults to 0.1.
        power: The decay exponent of the gain: at most 1, and above both `perturbation_power` + 0.5
            and 1 − `perturbation_power`. Defaults to 1.
        perturbation_power: The decay exponent of cₜ, above 0. Defaults to 1/6.
        offset: A constant added to t, which reduces the first gains. Defaults to 0.
        maximize: Whether to maximize the loss. Defaults to False.
        averaging: Whether the result is the mean of all iterates (Polyak-Ruppert averaging).
            Defaults to False.
        bounds: `(low, high)` for every weight, where None means unbounded. Defaults to None.
        chunk_size: Number of points that are evaluated in one vectorized call, which takes the
            memory of as many forward passes. None uses a Python loop, for a closure that cannot
            be traced. Defaults to 64.
        max_weights: Maximum number of trainable weights. Defaults to 10,000.
        **options: The options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> weight = keras.Variable(1.0)
        >>> loss = ka.KieferWolfowitz(0.25).step(lambda: weight * weight, [weight])
        >>> round(float(weight.numpy()), 4)
        0.5

    References:
        Kiefer and Wolfowitz, "Stochastic Estimation of the Maximum of a Regression Function",
        Annals of Mathematical Statistics 23(3), 1952.

        Blum, "Multidimensional Stochastic Approximation Methods", Annals of Mathematical
        Statistics 25(4), 1954.
    """

    ungrouped_arguments = dict.fromkeys(
        ("chunk_size", "max_weights"), "it counts the weights of all groups"
    )

    def __init__(
        self,
        learning_rate: Rate = Default(1.0),  # noqa: B008
        perturbation: float = Default(0.1),
        power: float = Default(1.0),
        perturbation_power: float = _gain_sequences.KIEFER_WOLFOWITZ_PERTURBATION_POWER,
        offset: float = Default(0.0),
        maximize: bool = False,
        averaging: bool = False,
        bounds: Bounds = None,
        chunk_size: int | None = 64,
        max_weights: int = 10_000,
        **options: Any,
    ) -> None:
        options |= {"learning_rate": learning_rate, "power": power, "offset": offset}
        options |= {"averaging": averaging, "bounds": bounds}
        super().__init__(perturbation, perturbation_power, maximize, **options)
        self.chunk_size = checks.optional(checks.integer, "chunk_size", chunk_size)
        self.max_weights = checks.integer("max_weights", max_weights)
        _gain_sequences.check_kiefer_wolfowitz(self.power, self.perturbation_power)

    def build(self, variables: Iterable[Variable] | keras.Model) -> None:
        variables = self._resolve_variables(variables)
        weight_count = sum(math.prod(variable.shape) for variable in variables)
        if weight_count > self.max_weights:
            raise ValueError(
                f"KieferWolfowitz would evaluate the loss {2 * weight_count:,} times a step for "
                f"{weight_count:,} weights (max_weights={self.max_weights}). Use SPSA, which needs "
                "two evaluations."
            )
        super().build(variables)

    def _compute_differences(self, closure: Closure, sizes: list[Tensor]) -> list[Tensor]:
        weights = closure.weights
        *starts, n = accumulate((math.prod(w.shape) for w in weights), initial=0)

        def compute_loss(point_index: Tensor) -> Tensor:
            """Point i is w + cₜeᵢ for i < n, and point n + i is w − cₜeᵢ."""
            perturbed = []
            for w, start, size in zip(weights, starts, sizes, strict=True):
                offset = ops.where(point_index < n, size, -size)
                indices = ops.arange(start, start + math.prod(w.shape), dtype=COUNTER_DTYPE)
                one_hot = ops.reshape(ops.cast(indices == point_index % n, w.dtype), w.shape)
                perturbed.append(w + one_hot * ops.cast(offset, w.dtype))
            return closure.compute_loss(perturbed, in_nested_trace=True)

        if self.chunk_size is None or n <= _MAX_UNVECTORIZED_WEIGHTS:
            points = (ops.convert_to_tensor(index, COUNTER_DTYPE) for index in range(2 * n))
            losses = ops.stack([compute_loss(point) for point in points])
        else:
            chunk_size = min(self.chunk_size, 2 * n)
            padded_count = math.ceil(2 * n / chunk_size) * chunk_size
            chunks = ops.reshape(ops.arange(padded_count, dtype=COUNTER_DTYPE), (-1, chunk_size))
            compute_chunk = backend.no_autograph(lambda chunk: vectorized_map(compute_loss, chunk))
            losses = ops.reshape(ops.map(compute_chunk, chunks), (-1,))
        gradients = []
        for w, start, size in zip(weights, starts, sizes, strict=True):
            stop = start + math.prod(w.shape)
            gradient = _gain_sequences.compute_central_difference(
                losses[start:stop], losses[n + start : n + stop], ops.cast(size, losses.dtype)
            )
            gradients.append(ops.cast(ops.reshape(gradient, w.shape), w.dtype))
        return gradients
