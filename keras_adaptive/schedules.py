"""Learning-rate schedules that Keras lacks. `step` is the number of completed updates."""

from typing import Any, Self

import keras
from keras import ops

from keras_adaptive import checks
from keras_adaptive.engine import Rate, Tensor, rates

__all__ = ["WarmUp", "WarmupHoldDecay"]


def __getattr__(name: str) -> Any:
    """Provide Keras's schedules too, so that `optimizers.schedules` needs no other import."""
    if name.startswith("_") or not hasattr(keras.optimizers.schedules, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(keras.optimizers.schedules, name)


def _compute_warmup_factor(step: Tensor, warmup_steps: int) -> Tensor:
    """Return a factor that rises linearly to 1. It is positive at step 0, so no update is zero."""
    return ops.minimum((ops.cast(step, "float32") + 1) / (warmup_steps + 1), 1.0)


@keras.saving.register_keras_serializable(package="keras_adaptive")
class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up to the initial value of `schedule`, which then starts at its own step 0.

        η(step) = schedule(max(step − warmup_steps, 0)) · min((step + 1) / (warmup_steps + 1), 1)

    Args:
        schedule: A schedule, a function of the step, or a constant learning rate.
        warmup_steps: The number of updates before `schedule` starts.

    Example:
        >>> import keras_adaptive as ka
        >>> schedule = ka.schedules.WarmUp(1.0, warmup_steps=3)
        >>> [float(schedule(step)) for step in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]

    References:
        Goyal et al., 2017. Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour.
        https://arxiv.org/abs/1706.02677
    """

    def __init__(self, schedule: Rate, warmup_steps: int) -> None:
        self.schedule = rates.validate_schedule("schedule", schedule)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, minimum=0)

    def __call__(self, step: Tensor) -> Tensor:
        schedule_step = ops.maximum(ops.convert_to_tensor(step) - self.warmup_steps, 0)
        rate = ops.convert_to_tensor(
            rates.evaluate_schedule(self.schedule, schedule_step), "float32"
        )
        return rate * _compute_warmup_factor(step, self.warmup_steps)

    def get_config(self) -> dict[str, Any]:
        schedule = rates.serialize_schedule("schedule", self.schedule)
        return {"schedule": schedule, "warmup_steps": self.warmup_steps}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(
            keras.saving.deserialize_keras_object(config["schedule"]), config["warmup_steps"]
        )


@keras.saving.register_keras_serializable(package="keras_adaptive")
class WarmupHoldDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up to `peak`, a constant phase, and a linear decay to `final`.

    After the warm-up, which is that of `WarmUp`:

        η(step) = final + (peak − final) · clip((total_steps − step) / decay_steps, 0, 1)

    Args:
        peak: The learning rate of the constant phase.
        total_steps: The number of updates in the run.
        warmup_steps: The number of updates before the peak. Defaults to 0.
        decay_steps: The number of updates in the decay. Defaults to all those after the warm-up.
        final: The learning rate from `total_steps` on. Defaults to 0.

    Example:
        >>> import keras_adaptive as ka
        >>> schedule = ka.schedules.WarmupHoldDecay(1.0, 5, warmup_steps=1, decay_steps=2)
        >>> [float(schedule(step)) for step in range(6)]
        [0.5, 1.0, 1.0, 1.0, 0.5, 0.0]

    References:
        Hägele et al., 2024. Scaling Laws and Compute-Optimal Training Beyond Fixed Training
        Durations. https://arxiv.org/abs/2405.18392
    """

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup_steps: int = 0,
        decay_steps: int | None = None,
        final: float = 0.0,
    ) -> None:
        self.peak = checks.non_negative("peak", peak)
        self.total_steps = checks.integer("total_steps", total_steps)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, minimum=0)
        max_decay_steps = self.total_steps - self.warmup_steps
        decay_steps = max(max_decay_steps, 0) if decay_steps is None else decay_steps
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=0)
        self.final = checks.non_negative("final", final)
        if self.decay_steps > max_decay_steps:
            raise ValueError(
                "`warmup_steps` and `decay_steps` do not fit into `total_steps`. Received: "
                f"{warmup_steps=}, {decay_steps=}, {total_steps=}"
            )

    def __call__(self, step: Tensor) -> Tensor:
        remaining_steps = self.total_steps - ops.cast(step, "float32")
        fraction = ops.clip(remaining_steps / max(self.decay_steps, 1), 0.0, 1.0)
        return (self.final + (self.peak - self.final) * fraction) * _compute_warmup_factor(
            step, self.warmup_steps
        )

    def get_config(self) -> dict[str, Any]:
        names = ("peak", "total_steps", "warmup_steps", "decay_steps", "final")
        return {name: getattr(self, name) for name in names}
