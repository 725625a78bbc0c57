"""Nadam (Dozat, 2016), with Keras's momentum schedule."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_adaptive import checks
from keras_adaptive.engine import (
    MatrixView,
    Optimizer,
    Rate,
    Result,
    Scalars,
    State,
    Tensor,
    register,
)
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.methods.keras_arguments import merge_options

_DECAY = 0.96
# Each term of the series is under half of the previous one, so these suffice for float64.
_ORDERS = np.arange(1, 49)
_COEFFICIENTS = (_DECAY / 2) ** _ORDERS / (_ORDERS * (1 - _DECAY**_ORDERS))


@register
class Nadam(Optimizer):
    """Nadam: Adam with Nesterov momentum.

        m and v̂ as in Adam; μₜ = β₁ (1 − 0.96ᵗ / 2); Pₜ = μ₁ ⋯ μₜ
        Δw = −η (μₜ₊₁ m / (1−Pₜ₊₁) + (1−μₜ) g / (1−Pₜ)) / (√v̂ + ε)

    The schedule μ is Keras's, which is `torch.optim.NAdam(momentum_decay=1)`.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        beta_1: Decay rate β₁ of the first-moment estimate, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the second-moment estimate, in [0, 1). Defaults to 0.999.
        epsilon: The constant ε added to the denominator, for numerical stability. Defaults to 1e-7.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Nadam(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.894 2.106]

    References:
        Dozat, 2016. Incorporating Nesterov Momentum into Adam. ICLR workshop.
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.beta_1 = checks.fraction("beta_1", beta_1)
        self.beta_2 = checks.fraction("beta_2", beta_2)
        self.epsilon = checks.positive("epsilon", epsilon)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["m", "v"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g)
        m = now.stored(self.beta_1 * state.m + (1 - self.beta_1) * g)
        v = now.stored(self.beta_2 * state.v + (1 - self.beta_2) * g * g)
        m_factor, g_factor = now.cached(
            ("nadam", self.beta_1), lambda: _compute_factors(self.beta_1, now.t)
        )
        direction = (now.rate * m_factor) * m + (now.rate * g_factor) * g
        step = -direction / (ops.sqrt(v * now.correction(self.beta_2)) + self.epsilon)
        return step, {"m": m, "v": v}


def _compute_factors(beta_1: float, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return μₜ₊₁ / (1−Pₜ₊₁) and (1−μₜ) / (1−Pₜ).

    Pₜ is computed from `t`, so it needs no state for variables with another β₁ or start step. With
    q = 0.96, the series of the logarithm gives Σᵢ log(1 − qⁱ/2) = Σₖ (qᵏᵗ − 1) (q/2)ᵏ / (k (1−qᵏ)).
    """
    dtype = ops.dtype(t)
    exponents = ops.convert_to_tensor(_ORDERS * math.log(_DECAY), dtype)
    log_product = ops.sum(ops.expm1(t * exponents) * ops.convert_to_tensor(_COEFFICIENTS, dtype))
    product = beta_1**t * ops.exp(log_product)
    mu, next_mu = (beta_1 * (1 - _DECAY**step / 2) for step in (t, t + 1))
    return next_mu / (1 - product * next_mu), (1 - mu) / (1 - product)
