"""FTRL-Proximal (McMahan et al., 2013)."""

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
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.methods.keras_arguments import merge_options


@register
class Ftrl(Optimizer):
    """FTRL-Proximal: online learning whose L1 penalty sets weights to exactly zero.

        n ← n + g²; σ = (nᵖ − n_prevᵖ) / η, where p = −`learning_rate_power`
        z ← z + g + 2 λₛ w − σ w
        w ← (clip(z, −λ₁, λ₁) − z) / ((nᵖ + β) / η + 2 λ₂)

    The weights are computed from z, which starts at zero, so the first update discards most of
    their initial values. The method is meant for wide linear models with sparse features. As in
    Keras, `weight_decay` shrinks the w that enters z.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.001.
        learning_rate_power: The exponent −p, 0 or less. 0 gives a constant step size. Defaults to
            -0.5.
        initial_accumulator_value: The initial value of n. Defaults to 0.1.
        l1_regularization_strength: The L1 coefficient λ₁. Defaults to 0.
        l2_regularization_strength: The L2 coefficient λ₂, a constant stabilizer. Defaults to 0.
        l2_shrinkage_regularization_strength: The L2 coefficient λₛ, which applies in every
            update. Defaults to 0.
        beta: The constant β, which limits the first steps. Defaults to 0.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable([1.0, 2.0])
        >>> optimizer = ka.Ftrl(0.1, l1_regularization_strength=3.0)
        >>> optimizer.apply([keras.ops.array([0.5, -2.0])], [w])
        >>> print(w.numpy().round(3))
        [0.    1.638]

    References:
        McMahan et al., 2013. Ad Click Prediction: a View from the Trenches.
        https://doi.org/10.1145/2487575.2488200
    """

    is_elementwise = True
    decays_in_rule = True

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.learning_rate_power = checks.non_positive("learning_rate_power", learning_rate_power)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.l1_regularization_strength = checks.non_negative(
            "l1_regularization_strength", l1_regularization_strength
        )
        self.l2_regularization_strength = checks.non_negative(
            "l2_regularization_strength", l2_regularization_strength
        )
        self.l2_shrinkage_regularization_strength = checks.non_negative(
            "l2_shrinkage_regularization_strength", l2_shrinkage_regularization_strength
        )
        self.beta = checks.non_negative("beta", beta)

    def slots(self, view: MatrixView | None) -> list[str | Slot]:
        # "n" excludes its initial value. "z" determines the weights, so it has their precision.
        return ["n", Slot("z", wide=True)]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g, 2.0**60)  # The squares are summed over steps.
        n = now.stored(state.n + g * g)
        decayed = w if now.decay is None else w * (1 - now.rate * now.decay)
        # At η = 0, as at the start of a warm-up, the formula is undefined and no weight moves.
        is_active = now.rate > 0
        inverse_rate = ops.where(is_active, 1 / now.rate, ops.zeros_like(now.rate))
        power = self._compute_power(n)
        sigma = (power - self._compute_power(state.n)) * inverse_rate
        z = state.z + g + (2 * self.l2_shrinkage_regularization_strength - sigma) * decayed
        l1 = self.l1_regularization_strength
        divisor = (power + self.beta) * inverse_rate + 2 * self.l2_regularization_strength
        is_defined = ops.logical_and(is_active, divisor > 0)
        step = ops.where(is_defined, (ops.clip(z, -l1, l1) - z) / divisor - w, ops.zeros_like(w))
        return step, {"n": n, "z": z}

    def _compute_power(self, n: Tensor) -> Tensor:
        n = n + self.initial_accumulator_value
        return ops.sqrt(n) if self.learning_rate_power == -0.5 else n**-self.learning_rate_power
