"""RMSProp (Tieleman and Hinton, 2012; centered as in Graves, 2013)."""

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
class RMSProp(Optimizer):
    """RMSProp: each step is divided by the root of a moving average of squared gradients.

        s ← ρ s + (1−ρ) g²
        Δw = −η g / √(s + ε)

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        rho: The decay rate ρ of the moving average, in [0, 1). Defaults to 0.9.
        momentum: The fraction of the previous step that is added, in [0, 1). Defaults to 0.
        epsilon: The constant ε inside the root, for numerical stability. Defaults to 1e-8.
        centered: Whether to use the variance s − ḡ² in place of s, where ḡ is the moving average
            of g. Defaults to False.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.RMSProp(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.684 2.316]

    References:
        Tieleman and Hinton, 2012. Neural Networks for Machine Learning, lecture 6.5.
        Graves, 2013. Generating Sequences With Recurrent Neural Networks.
        https://arxiv.org/abs/1308.0850
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-8,
        centered: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.rho = checks.fraction("rho", rho)
        self.momentum = checks.fraction("momentum", momentum)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.centered = checks.flag("centered", centered)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["s"] + ["mean"] * self.centered + ["velocity"] * (self.momentum > 0)

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g)
        rho = self.rho
        if self.centered:
            # `s` stores the variance s − ḡ², since the subtraction would cancel catastrophically.
            deviation = g - state.mean
            s = rho * (state.s + (1 - rho) * deviation * deviation)
            new_state = {"s": s, "mean": state.mean + (1 - rho) * deviation}
        else:
            s = now.stored(rho * state.s + (1 - rho) * g * g)
            new_state = {"s": s}
        step = -now.rate * g / ops.sqrt(s + self.epsilon)
        if self.momentum:
            step = new_state["velocity"] = self.momentum * state.velocity + step
        return step, new_state


@keras.saving.register_keras_serializable(package="keras_adaptive")
class RMSprop(RMSProp):
    """`RMSProp` under Keras's spelling.

    Example:
        >>> import keras_adaptive as ka
        >>> ka.RMSprop(0.01, 0.8).rho
        0.8
    """
