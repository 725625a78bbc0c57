"""Adam (Kingma and Ba, 2015) and AMSGrad (Reddi, Kale and Kumar, 2018)."""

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


def compute_adam_update(
    g: Tensor,
    state: State,
    now: Scalars,
    beta_1: float,
    beta_2: float,
    epsilon: float,
    amsgrad: bool = False,
    epsilon_hat: bool = False,
) -> Result:
    """Return Adam's step and new state. Other methods build on it."""
    g = saturate_gradient(g)
    m = now.stored(beta_1 * state.m + (1 - beta_1) * g)
    v = now.stored(beta_2 * state.v + (1 - beta_2) * g * g)
    new_state = {"m": m, "v": v}
    if amsgrad:
        v = new_state["v_max"] = ops.maximum(state.v_max, v)
    m_hat, v_hat = m * now.correction(beta_1), v * now.correction(beta_2)
    offset = epsilon * now.correction(beta_2) ** 0.5 if epsilon_hat else epsilon
    return -now.rate * m_hat / (ops.sqrt(v_hat) + offset), new_state


@register
class Adam(Optimizer):
    """Adam: steps from bias-corrected estimates of the gradient's first two moments.

        m ← β₁ m + (1−β₁) g
        v ← β₂ v + (1−β₂) g²
        Δw = −η m̂ / (√v̂ + ε), where m̂ = m / (1−β₁ᵗ) and v̂ = v / (1−β₂ᵗ)

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        beta_1: Decay rate β₁ of the first-moment estimate, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the second-moment estimate, in [0, 1). Defaults to 0.999.
        epsilon: The constant ε added to the root, for numerical stability. Defaults to 1e-8.
        amsgrad: Whether to use the running maximum of v, before bias correction. Defaults to False.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        epsilon_hat: Whether to add ε to √v before the bias correction, as Keras does, so that it
            acts as ε / √(1−β₂ᵗ). Defaults to False.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Adam(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.9 2.1]

    References:
        Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization.
        https://arxiv.org/abs/1412.6980
        Reddi, Kale and Kumar, 2018. On the Convergence of Adam and Beyond.
        https://arxiv.org/abs/1904.09237
    """

    is_elementwise = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *args: Any,
        epsilon_hat: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.beta_1 = checks.fraction("beta_1", beta_1)
        self.beta_2 = checks.fraction("beta_2", beta_2)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.amsgrad = checks.flag("amsgrad", amsgrad)
        self.epsilon_hat = checks.flag("epsilon_hat", epsilon_hat)

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["m", "v"] + ["v_max"] * self.amsgrad

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        return compute_adam_update(
            g, state, now, self.beta_1, self.beta_2, self.epsilon, self.amsgrad, self.epsilon_hat
        )
