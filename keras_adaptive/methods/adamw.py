"""AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any

from keras_adaptive.engine import (
    Rate,
    register,
)
from keras_adaptive.methods.adam import Adam


@register
class AdamW(Adam):
    """Adam with decoupled weight decay.

        Δw = −η (m̂ / (√v̂ + ε) + λ w)

    Biases and normalization parameters are not decayed unless `decay_biases` is True.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        weight_decay: The coefficient λ, as a number or a schedule, or None. Defaults to 0.01.
        beta_1: Decay rate β₁ of the first-moment estimate, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the second-moment estimate, in [0, 1). Defaults to 0.999.
        epsilon: The constant ε added to the root, for numerical stability. Defaults to 1e-8.
        amsgrad: Whether to use the running maximum of v, before bias correction. Defaults to False.
        *args: Keras's shared options by position, from `clipnorm` to `name`.
        **options: `epsilon_hat` of `Adam`, and the shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.AdamW(learning_rate=0.1, weight_decay=0.5)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.85 2.  ]

    References:
        Loshchilov and Hutter, 2019. Decoupled Weight Decay Regularization.
        https://arxiv.org/abs/1711.05101
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        weight_decay: Rate | None = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, *args, **options
        )
