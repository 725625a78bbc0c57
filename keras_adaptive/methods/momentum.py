"""Momentum (Polyak, 1964), with Nesterov's form as in Sutskever and others (2013)."""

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


def compute_momentum_update(
    g: Tensor, state: State, now: Scalars, momentum: float, nesterov: bool
) -> Result:
    """Return the step and the new velocity."""
    velocity = now.stored(momentum * state.velocity - now.rate * g)
    step = momentum * velocity - now.rate * g if nesterov else velocity
    return step, {"velocity": velocity}


@register
class Momentum(Optimizer):
    """Gradient descent with heavy-ball or Nesterov momentum.

        Δw = −η g + μ Δw_prev

    The velocity is the previous step, including the learning rate at that step.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.01.
        momentum: The decay rate μ of the velocity, in [0, 1). Defaults to 0.9.
        nesterov: Whether to apply μ Δw − η g, with the new Δw. Defaults to False.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Momentum(learning_rate=0.1, nesterov=True)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.905 2.38 ]

    References:
        Polyak, 1964. Some Methods of Speeding Up the Convergence of Iteration Methods.
        Sutskever et al., 2013. On the Importance of Initialization and Momentum in Deep Learning.
        https://proceedings.mlr.press/v28/sutskever13.html
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum = checks.fraction("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["velocity"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        return compute_momentum_update(g, state, now, self.momentum, self.nesterov)
