"""Adadelta (Zeiler, 2012)."""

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
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.methods.keras_arguments import merge_options


@register
class Adadelta(Optimizer):
    """Adadelta: RMSProp whose step size is the root mean square of the previous steps.

        s ← ρ s + (1−ρ) g²
        Δw = −g √(d + ε) / √(s + ε)
        d ← ρ d + (1−ρ) Δw²

    Args:
        learning_rate: A factor on the applied step, as a number or a schedule. It does not enter
            d. Defaults to 1.
        rho: The decay rate ρ of both moving averages, in [0, 1). Defaults to 0.95.
        epsilon: The constant ε, which also sets the size of the first step. Defaults to 1e-6.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Adadelta()
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.996 2.004]

    References:
        Zeiler, 2012. ADADELTA: An Adaptive Learning Rate Method. https://arxiv.org/abs/1212.5701
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.rho = checks.fraction("rho", rho)
        self.epsilon = checks.positive("epsilon", epsilon)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["s", "d"]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g)
        s = self.rho * state.s + (1 - self.rho) * g * g
        # One root needs one temporary tensor. The power of two keeps the ratio from underflowing.
        scaled_ratio = (state.d + self.epsilon) * 2.0**40 / (s + self.epsilon)
        step = -g * ops.sqrt(scaled_ratio) * 2.0**-20
        d = self.rho * state.d + (1 - self.rho) * step * step
        return now.rate * step, {"s": s, "d": d}
