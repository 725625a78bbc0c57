"""Stochastic gradient descent."""

from typing import Any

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
from keras_adaptive.methods.momentum import compute_momentum_update


@register
class SGD(Optimizer):
    """Stochastic gradient descent.

        Δw = −η g

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.01.
        momentum: The decay rate μ of the velocity, in [0, 1). Above 0, the update is that of
            `Momentum`. Defaults to 0, which keeps no state.
        nesterov: Whether to use Nesterov momentum. Defaults to False.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.SGD(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.95 2.2 ]

    References:
        Robbins and Monro, 1951. A Stochastic Approximation Method.
        https://doi.org/10.1214/aoms/1177729586
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.momentum = checks.fraction("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["velocity"] * (self.momentum > 0)

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        if not self.momentum:
            return -now.rate * g, {}
        return compute_momentum_update(g, state, now, self.momentum, self.nesterov)
