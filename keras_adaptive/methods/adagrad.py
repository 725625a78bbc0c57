"""AdaGrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

import keras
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


@register
class AdaGrad(Optimizer):
    """AdaGrad: each step is divided by the root of the sum of squared gradients.

        s ← s + g²
        Δw = −η g / √(s + ε)

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.01.
        epsilon: The constant ε inside the root, for numerical stability. Defaults to 1e-8.
        initial_accumulator_value: The initial value of s. Defaults to 0.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.AdaGrad(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.9 2.1]

    References:
        Duchi, Hazan and Singer, 2011. Adaptive Subgradient Methods for Online Learning and
        Stochastic Optimization. https://jmlr.org/papers/v12/duchi11a.html
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        epsilon: float = 1e-8,
        initial_accumulator_value: float = 0.0,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.epsilon = checks.positive("epsilon", epsilon)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["s"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g, 2.0**60)  # The squares are summed over steps.
        s = now.stored(state.s + g * g)
        # The slot excludes the initial value, beside which small squares would round to zero.
        offset = self.initial_accumulator_value + self.epsilon
        return -now.rate * g / ops.sqrt(s + offset), {"s": s}


@keras.saving.register_keras_serializable(package="keras_adaptive")
class Adagrad(AdaGrad):
    """`AdaGrad` under Keras's spelling, and with Keras's order of the arguments.

    Example:
        >>> import keras_adaptive as ka
        >>> ka.Adagrad(0.01, 0.1).initial_accumulator_value
        0.1
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-8,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, epsilon, initial_accumulator_value, *args, **options)
