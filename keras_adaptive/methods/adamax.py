"""Adamax (Kingma and Ba, 2015)."""

from typing import Any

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
from keras_adaptive.methods.keras_arguments import merge_options


@register
class Adamax(Optimizer):
    """Adamax: Adam with a decaying maximum of the gradient's magnitude in place of √v̂.

        m ← β₁ m + (1−β₁) g
        u ← max(β₂ u, |g|)
        Δw = −η m̂ / (u + ε), where m̂ = m / (1−β₁ᵗ)

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        beta_1: Decay rate β₁ of the first-moment estimate, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the maximum, in [0, 1). Defaults to 0.999.
        epsilon: The constant ε added to the denominator, for numerical stability. Defaults to 1e-7.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Adamax(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.9 2.1]

    References:
        Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization, section 7.1.
        https://arxiv.org/abs/1412.6980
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
        return ["m", "u"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        m = now.stored(self.beta_1 * state.m + (1 - self.beta_1) * g)
        u = now.stored(ops.maximum(self.beta_2 * state.u, ops.abs(g)))
        return -(now.rate * now.correction(self.beta_1)) * m / (u + self.epsilon), {"m": m, "u": u}
