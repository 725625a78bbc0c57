"""Adafactor (Shazeer and Stern, 2018)."""

import math
from typing import Any

from keras import ops

from keras_adaptive import checks
from keras_adaptive._types import Shape
from keras_adaptive.engine import (
    MatrixView,
    Optimizer,
    Rate,
    Result,
    Scalars,
    Slot,
    State,
    Tensor,
    register,
)
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.methods.keras_arguments import merge_options


@register
class Adafactor(Optimizer):
    """Adafactor: a second moment that is stored as one value per row and one per column.

        β = 1 − t^`beta_2_decay`
        r ← β r + (1−β) (row means of g² + ε₁); c ← β c + (1−β) (column means of g² + ε₁)
        u = g / √(r cᵀ / mean(r))
        Δw = −min(η, 1/√t) · max(ε₂, RMS(w)) · u / max(1, RMS(u) / d)

    The rows and columns are the last two axes. A vector or a scalar keeps the full second moment.

    Args:
        learning_rate: The step size η relative to RMS(w), as a number or a schedule. Defaults to
            0.001.
        beta_2_decay: The exponent in β, 0 or less. Defaults to -0.8.
        epsilon_1: The constant ε₁ that is added to the squared gradient. Defaults to 1e-30.
        epsilon_2: The lower bound ε₂ on RMS(w), so that zero weights can move. Defaults to 0.001.
        clip_threshold: The maximum root mean square d of u. Defaults to 1.
        relative_step: Accepted for Keras's signature. As there, η is limited to 1/√t with either
            value. Defaults to True.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Adafactor(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.842 2.158]

    References:
        Shazeer and Stern, 2018. Adafactor: Adaptive Learning Rates with Sublinear Memory Cost.
        https://arxiv.org/abs/1804.04235
    """

    is_stackable = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.beta_2_decay = checks.non_positive("beta_2_decay", beta_2_decay)
        self.epsilon_1 = checks.positive("epsilon_1", epsilon_1)
        self.epsilon_2 = checks.non_negative("epsilon_2", epsilon_2)
        self.clip_threshold = checks.positive("clip_threshold", clip_threshold)
        self.relative_step = checks.flag("relative_step", relative_step)

    def declare_slots(self, shape: Shape, view: MatrixView | None) -> list[Slot]:
        if len(shape) < 2:
            return [Slot("v")]
        *batch, rows, columns = shape
        return [Slot("r", (*batch, rows, 1), wide=True), Slot("c", (*batch, 1, columns), wide=True)]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g, 2.0**52)  # The squares are summed along an axis.
        weight = now.t**self.beta_2_decay

        def average(old: Tensor, squares: Tensor) -> Tensor:
            return (1 - weight) * old + weight * (squares + self.epsilon_1)

        def compute_rms(x: Tensor) -> Tensor:
            return ops.sqrt(now.sum_per_variable(x * x) / max(math.prod(now.shape), 1))

        if len(now.shape) < 2:
            v = now.stored(average(state.v, g * g))
            u, new_state = g * ops.rsqrt(v), {"v": v}
        else:
            r = average(state.r, ops.sum(g * g, -1, keepdims=True) / now.shape[-1])
            c = average(state.c, ops.sum(g * g, -2, keepdims=True) / now.shape[-2])
            # The product r cᵀ would underflow where a row and a column have no gradient.
            row_factor = ops.rsqrt(r) * ops.sqrt(ops.sum(r, -2, keepdims=True) / now.shape[-2])
            u, new_state = g * row_factor * ops.rsqrt(c), {"r": r, "c": c}
        rate = ops.minimum(now.rate, ops.rsqrt(now.t)) * ops.maximum(compute_rms(w), self.epsilon_2)
        return -(rate / ops.maximum(compute_rms(u) / self.clip_threshold, 1.0)) * u, new_state
