"""Schedule-Free AdamW (Defazio et al., 2024)."""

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
class ScheduleFreeAdamW(Optimizer):
    """Schedule-Free AdamW, which replaces learning rate decay with averaging.

    z ← z − η (g / (√v̂ + ε) + λ y); x ← (1−c) x + c z; y = (1−β₁) z + β₁ x.

    Gradients are evaluated at y, which the model holds during training. The result is the average
    x, in which each update is weighted by the square of the maximum learning rate so far. In
    `fit`, validation, checkpoints, early stopping, batch normalization and the returned model use
    x. In a custom loop, call `use_averaged_weights()`.

    Args:
        learning_rate: The learning rate η, which needs no decay. Defaults to 0.0025.
        beta_1: The interpolation coefficient β₁ of y, in (0, 1). Defaults to 0.9.
        beta_2: Decay rate of the second-moment estimate v, in [0, 1). Defaults to 0.999.
        epsilon: The constant ε that is added to the denominator. Defaults to 1e-8.
        warmup_steps: Number of updates over which the learning rate rises linearly. Defaults to 0.
        *args: Keras's shared options by position, from `weight_decay` to `name`.
        **options: The options of `Optimizer`, except `use_ema` and `lazy`. `weight_decay` is λ.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> weight = keras.Variable(1.0)
        >>> optimizer = ka.ScheduleFreeAdamW(0.1)
        >>> for _ in range(2):
        ...     optimizer.apply([1.0], [weight])
        >>> optimizer.use_averaged_weights()
        >>> round(float(weight.numpy()), 4)
        0.85

    References:
        Defazio et al., "The Road Less Scheduled", 2024. https://arxiv.org/abs/2405.15682
    """

    is_elementwise = True
    decays_in_rule = True
    unsupported_options = {  # noqa: RUF012
        "use_ema": "it averages the weights itself",
        "lazy": "the average of every row changes in every update",
    }

    def __init__(
        self,
        learning_rate: Rate = 0.0025,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        warmup_steps: int = 0,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options(args, options))
        self.beta_1 = checks.number("beta_1", beta_1, "in the range (0, 1)", lambda x: 0 < x < 1)
        self.beta_2 = checks.fraction("beta_2", beta_2)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, minimum=0)

    def slots(self, view: MatrixView | None) -> list[str | Slot]:
        # "lead" is z − y, which starts at zero and stays valid if the user assigns the weights.
        return ["v", Slot("lead", wide=True)]

    def shared_slots(self) -> dict[str, float]:
        return {"largest_rate": 0.0, "total_weight": 0.0}

    def _apply_warmup(self, now: Scalars) -> Tensor:
        return now.rate * ops.minimum(now.t / max(self.warmup_steps, 1), 1.0)

    def update_shared(self, sums: State, now: Scalars) -> dict[str, Tensor]:
        max_rate = ops.maximum(now.shared.largest_rate, self._apply_warmup(now))
        return {"largest_rate": max_rate, "total_weight": now.shared.total_weight + max_rate**2}

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        g = saturate_gradient(g)
        v = self.beta_2 * state.v + (1 - self.beta_2) * g * g
        direction = g / (ops.sqrt(v * now.correction(self.beta_2)) + self.epsilon)
        if now.decay is not None:
            direction = direction + now.decay * w
        z_step = -self._apply_warmup(now) * direction
        if now.constraint:
            # x and y are averages of z, so they satisfy a convex constraint if z does.
            z_step = now.constrained(w + state.lead, z_step)
        c = now.next_shared.largest_rate**2 / ops.maximum(now.next_shared.total_weight, 1e-37)
        # Without this bound, XLA rewrites c / retained with a product that underflows to zero.
        c = ops.minimum(c, 1.0)
        # The step of y is computed from the new lead, because the old one would require a copy.
        retained = ops.maximum(1 - c, 1e-20)
        lead = retained * state.lead + (retained * self.beta_1) * z_step
        return c / retained * lead + (1 - self.beta_1) * z_step, {"v": v, "lead": lead}

    @property
    def has_average(self) -> bool:
        return True

    def averaged(self, w: Tensor, state: State) -> Tensor:
        return w + (1 - 1 / self.beta_1) * state.lead
