"""Lion (Chen et al., 2023)."""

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
class Lion(Optimizer):
    """Lion: every step has the magnitude η, and the sign of the momentum.

        Δw = −η sign(β₁ m + (1−β₁) g)
        m ← β₂ m + (1−β₂) g

    Its best learning rate is 3 to 10 times smaller than AdamW's, and its best weight decay is as
    many times larger.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        beta_1: The weight β₁ of the momentum in the step, in (0, 1]. Defaults to 0.9.
        beta_2: Decay rate β₂ of the momentum, in [0, 1). Defaults to 0.99.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Lion(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.9 2.1]

    References:
        Chen et al., 2023. Symbolic Discovery of Optimization Algorithms.
        https://arxiv.org/abs/2302.06675
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.beta_1 = checks.number("beta_1", beta_1, "in the range (0, 1]", lambda x: 0 < x <= 1)
        self.beta_2 = checks.fraction("beta_2", beta_2)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["m"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        m = now.stored(self.beta_2 * state.m + (1 - self.beta_2) * g)
        if self.beta_1 <= self.beta_2:
            # The same direction from the new m, since XLA would copy the old one.
            weight, average = self.beta_1 / self.beta_2, m
        else:
            weight, average = self.beta_1, state.m
        return -now.rate * ops.sign(weight * average + (1 - weight) * g), {"m": m}
