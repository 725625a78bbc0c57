"""LAMB (You et al., 2020)."""

from dataclasses import replace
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
from keras_adaptive.methods.adam import compute_adam_update
from keras_adaptive.methods.keras_arguments import merge_options


@register
class Lamb(Optimizer):
    """LAMB: Adam's direction, scaled for each variable to a fixed fraction of its norm.

        u = m̂ / (√v̂ + ε), as in Adam
        Δw = −η u ‖w‖ / ‖u‖, or −η u if either norm is zero

    `weight_decay` adds −η λ w to the step, as in Keras. The paper adds λ w to u.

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
        >>> optimizer = ka.Lamb(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.842 2.158]

    References:
        You et al., 2020. Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes.
        https://arxiv.org/abs/1904.00962
    """

    is_stackable = True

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
        direction, new_state = compute_adam_update(
            g, state, replace(now, rate=1.0), self.beta_1, self.beta_2, self.epsilon
        )
        w_norm, u_norm = (ops.sqrt(now.sum_per_variable(x * x)) for x in (w, direction))
        ratio = ops.where(ops.minimum(w_norm, u_norm) > 0, w_norm / u_norm, ops.ones_like(w_norm))
        return (now.rate * ratio) * direction, new_state
