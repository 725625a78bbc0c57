"""Prodigy (Mishchenko and Defazio, 2024)."""

from typing import Any

from keras import ops

from keras_adaptive import checks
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


@register
class Prodigy(Optimizer):
    """Prodigy: Adam whose step size d is a growing lower bound on the distance to a solution.

        m ← β₁ m + (1−β₁) d g
        v ← β₂ v + (1−β₂) d² g²
        Δw = −η d (m / (√v + d ε) + λ w)
        r ← β₃ r + η d² ⟨g, w₀ − w⟩
        s ← β₃ s + η d² g
        d ← max(d, r / ‖s‖₁)

    The inner product and the norm span all variables.

    Args:
        learning_rate: The factor η: 1, or a schedule that decays from 1. Defaults to 1.
        beta_1: Decay rate β₁ of the first-moment estimate, in [0, 1). Defaults to 0.9.
        beta_2: Decay rate β₂ of the second-moment estimate, in [0, 1). Defaults to 0.999.
        beta_3: Decay rate β₃ of r and s, in [0, 1). Defaults to √β₂.
        epsilon: The constant ε added to the root, for numerical stability. Defaults to 1e-8.
        d0: The initial value of d. Defaults to 1e-6.
        d_coef: A factor on the estimate r / ‖s‖₁. Defaults to 1.
        use_bias_correction: Whether to multiply η by √(1−β₂ᵗ) / (1−β₁ᵗ), which acts as a warm-up.
            Defaults to False.
        safeguard_warmup: Whether to omit η from s, so that a warm-up cannot inflate d. Defaults
            to False.
        **options: The shared options of `Optimizer`, except `lazy`. `weight_decay` is λ.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Prodigy(d0=0.1)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.684 2.316]

    References:
        Mishchenko and Defazio, 2024. Prodigy: An Expeditiously Adaptive Parameter-Free Learner.
        https://arxiv.org/abs/2306.06101
    """

    is_elementwise = True
    decays_in_rule = True
    unsupported_options = {"lazy": "d is a sum over every row"}  # noqa: RUF012
    ungrouped_arguments = dict.fromkeys(("beta_3", "d0", "d_coef"), "all groups share one d")

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta_3: float | None = None,
        epsilon: float = 1e-8,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = checks.fraction("beta_1", beta_1)
        self.beta_2 = checks.fraction("beta_2", beta_2)
        self.beta_3 = self.beta_2**0.5 if beta_3 is None else checks.fraction("beta_3", beta_3)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.d0 = checks.positive("d0", d0)
        self.d_coef = checks.positive("d_coef", d_coef)
        self.use_bias_correction = checks.flag("use_bias_correction", use_bias_correction)
        self.safeguard_warmup = checks.flag("safeguard_warmup", safeguard_warmup)

    def slots(self, view: MatrixView | None) -> list[str | Slot]:
        # "travelled" is w − w₀, accumulated from the steps: the first steps are too small for an
        # accurate subtraction. Slot names are keys in saved files.
        return ["m", "v", "s", Slot("travelled", wide=True)]

    def shared_slots(self) -> dict[str, float]:
        return {"d": self.d0, "r": 0.0}

    def _compute_step_size(self, now: Scalars) -> Tensor:
        """Return η d, with the bias correction if it is enabled."""
        rate = now.rate * now.shared.d
        if self.use_bias_correction:
            return rate * now.correction(self.beta_1) / now.correction(self.beta_2) ** 0.5
        return rate

    def _compute_next_s(self, g: Tensor, state: State, now: Scalars) -> Tensor:
        # r and s are both divided by d0, which prevents underflow.
        rate = now.shared.d if self.safeguard_warmup else self._compute_step_size(now)
        return self.beta_3 * state.s + (now.shared.d / self.d0 * rate) * g

    def summands(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> dict[str, Tensor]:
        progress = -(now.shared.d / self.d0 * self._compute_step_size(now)) * g * state.travelled
        return {"progress": progress, "s_norm": ops.abs(self._compute_next_s(g, state, now))}

    def update_shared(self, sums: State, now: Scalars) -> dict[str, Tensor]:
        r = self.beta_3 * now.shared.r + sums.progress
        estimate = self.d_coef * ops.divide_no_nan(r, sums.s_norm)
        return {"d": ops.maximum(now.shared.d, estimate), "r": r}

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        scaled = now.shared.d * g
        m = self.beta_1 * state.m + (1 - self.beta_1) * scaled
        v = self.beta_2 * state.v + (1 - self.beta_2) * scaled * scaled
        direction = m / (ops.sqrt(v) + now.next_shared.d * self.epsilon)
        if now.decay is not None:
            direction = direction + now.decay * w
        step = now.constrained(w, -self._compute_step_size(now) * direction)
        s = self._compute_next_s(g, state, now)
        return step, {"m": m, "v": v, "s": s, "travelled": state.travelled + step}
