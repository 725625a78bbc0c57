"""Resolving the settings that the user left unset.

The rules depend on the optimizer, the hardware and the shapes of the model and the data, and never
on the name of a model or a data set.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from training.config.hardware import Hardware
from training.config.presets import (
    BUILT_IN_SCHEDULE,
    FINITE_DIFFERENCE_METHODS,
    OptimizerPreset,
    get_preset,
)
from training.config.settings import Settings
from training.config.workload import Workload

MIN_BATCH_SIZE = 16
MIN_STEPS_PER_EPOCH = 32
# A convolution uses each weight many times, so an update is cheap relative to the forward and
# backward passes, and more updates on smaller batches are faster.
MAX_CONVOLUTIONAL_BATCH_SIZE = 256
# A default batch holds at most this many activation budgets.
MAX_ACTIVATION_BUDGETS_PER_BATCH = 16
SHORT_RUN_UPDATE_COUNT = 100
# Below this many multiplications a step, casting to bfloat16 costs more than it saves.
MIN_MULTIPLICATIONS_FOR_BFLOAT16 = 2 * 10**7
# A pretrained model trains only its head for this fraction of the epochs. The factors scale the
# learning rate of training from scratch.
FREEZE_FRACTION = 0.3
HEAD_FACTOR = 5
FINE_TUNING_FACTOR = 0.1

# The key of each field under "plan" in run.json and summary.json, format version 1.
_FILE_KEYS = {
    "batch_size": "batch_size",
    "microbatch_count": "pieces",
    "update_count": "updates",
    "learning_rate": "learning_rate",
    "schedule": "schedule",
    "warmup_steps": "warmup_steps",
    "decay_steps": "decay_steps",
    "optimizer_options": "optimizer_options",
    "precision": "precision",
    "whole_step_xla": "whole_step_xla",
}
# These keys are stored only where their value is set.
_OPTIONAL_FILE_KEYS = {
    "freeze_epochs": "freeze_epochs",
    "head_learning_rate": "head_learning_rate",
    "keeps_best_epoch": "keeps_best_epoch",
    "decision_weights": "decision_weights",
}


@dataclass(frozen=True)
class ResolvedConfig:
    """The training configuration, with a value for everything that `Settings` leaves unset.

    For a pretrained model, the updates and their schedule are those after the `freeze_epochs`.
    """

    batch_size: int
    microbatch_count: int
    update_count: int
    learning_rate: float | None
    schedule: str
    warmup_steps: int
    decay_steps: int
    optimizer_options: dict[str, Any]
    precision: str
    whole_step_xla: bool
    freeze_epochs: int = 0
    head_learning_rate: float | None = None
    keeps_best_epoch: bool = False
    decision_weights: list[float] | None = None

    @property
    def microbatch_size(self) -> int:
        """The number of examples in one forward and backward pass."""
        return math.ceil(self.batch_size / self.microbatch_count)

    @property
    def steps_per_update(self) -> int:
        """The number of forward and backward passes whose gradients form one update."""
        return self.microbatch_count * (
            self.optimizer_options.get("gradient_accumulation_steps") or 1
        )

    def to_json(self) -> dict[str, Any]:
        """Return the configuration as it is stored in a run directory."""
        optional = {key: getattr(self, name) for name, key in _OPTIONAL_FILE_KEYS.items()}
        required = {key: getattr(self, name) for name, key in _FILE_KEYS.items()}
        return required | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Return the configuration that `to_json` stored."""
        optional = {name: stored[key] for name, key in _OPTIONAL_FILE_KEYS.items() if key in stored}
        return cls(**{name: stored[key] for name, key in _FILE_KEYS.items()}, **optional)


def resolve_config(settings: Settings, workload: Workload, hardware: Hardware) -> ResolvedConfig:
    """Return the configuration for `settings`, with defaults for the unset values."""
    preset = get_preset(settings)
    batch_size = _resolve_batch_size(settings, preset, workload)
    options = preset.options | settings.optimizer_options
    accumulation_steps = options.get("gradient_accumulation_steps")
    update_count = settings.epochs * math.ceil(workload.example_count / batch_size)
    if isinstance(accumulation_steps, int) and accumulation_steps > 1:
        update_count = max(1, update_count // accumulation_steps)
    schedule = settings.schedule or preset.schedule
    has_decay = schedule not in ("constant", BUILT_IN_SCHEDULE)
    warmup_steps = int(preset.warmup_fraction * update_count) if has_decay else 0
    remaining_steps = update_count - warmup_steps if has_decay else 0
    hold_decay_steps = min(math.ceil(preset.decay_fraction * update_count), remaining_steps)
    learning_rate = settings.learning_rate
    if learning_rate is None:
        learning_rate = _resolve_learning_rate(preset, workload, batch_size, update_count)
    precision = _resolve_precision(settings, workload, batch_size, hardware)
    is_full_batch = settings.batch_size == "full"
    return ResolvedConfig(
        batch_size=batch_size,
        microbatch_count=math.ceil(batch_size / workload.max_microbatch_size)
        if is_full_batch
        else 1,
        update_count=update_count,
        learning_rate=learning_rate,
        schedule=schedule,
        warmup_steps=warmup_steps,
        decay_steps=hold_decay_steps if schedule == "hold" else remaining_steps,
        optimizer_options=options,
        precision=precision,
        whole_step_xla=should_compile_whole_step(workload, precision, hardware),
    )


def resolve_transfer_config(
    settings: Settings, workload: Workload, hardware: Hardware, class_learning_rate: float
) -> ResolvedConfig:
    """Return the configuration for a pretrained model, whose head is trained first.

    `settings.learning_rate` applies to fine-tuning, or to the head if every epoch is frozen.
    `class_learning_rate` is the optimizer's own default, for a preset that has none.
    """
    freeze_epochs = settings.freeze_epochs
    if freeze_epochs is None:
        freeze_epochs = math.ceil(FREEZE_FRACTION * settings.epochs)
    freeze_epochs = min(freeze_epochs, settings.epochs)
    fine_tuning_epochs = settings.epochs - freeze_epochs
    stage_settings = replace(
        settings, epochs=fine_tuning_epochs or freeze_epochs, learning_rate=None
    )
    config = resolve_config(stage_settings, workload, hardware)
    preset = get_preset(settings)
    head_learning_rate = fine_tuning_rate = config.learning_rate or class_learning_rate
    if not preset.estimates_learning_rate:
        fine_tuning_rate = float(f"{FINE_TUNING_FACTOR * fine_tuning_rate:.3g}")
    if preset.learning_rate and preset.is_scale_invariant:
        head_learning_rate = HEAD_FACTOR * preset.learning_rate
    learning_rate = settings.learning_rate
    if learning_rate is None:
        learning_rate = fine_tuning_rate if fine_tuning_epochs else head_learning_rate
    return replace(
        config,
        learning_rate=learning_rate,
        freeze_epochs=freeze_epochs,
        head_learning_rate=head_learning_rate if fine_tuning_epochs else learning_rate,
    )


def _resolve_batch_size(settings: Settings, preset: OptimizerPreset, workload: Workload) -> int:
    if settings.batch_size == "full":
        return workload.example_count
    if settings.batch_size is not None:
        return min(settings.batch_size, workload.example_count)
    batch_size = preset.batch_size
    # A small data set needs enough steps an epoch, and large examples need the memory.
    while batch_size > MIN_BATCH_SIZE and (
        workload.example_count < MIN_STEPS_PER_EPOCH * batch_size
        or batch_size > MAX_ACTIVATION_BUDGETS_PER_BATCH * workload.max_microbatch_size
        or (workload.is_convolutional and batch_size > MAX_CONVOLUTIONAL_BATCH_SIZE)
    ):
        batch_size //= 2
    return min(batch_size, workload.example_count)


def _resolve_learning_rate(
    preset: OptimizerPreset, workload: Workload, batch_size: int, update_count: int
) -> float | None:
    if preset.learning_rate is None:
        return None
    # Square-root scaling with the batch size, except that a short run needs the full step size.
    min_ratio = SHORT_RUN_UPDATE_COUNT / update_count if preset.is_scale_invariant else 0
    ratio = min(1, max(batch_size / preset.batch_size, min_ratio))
    learning_rate = preset.learning_rate * math.sqrt(ratio)
    if preset.uses_random_direction:
        # The estimate's norm exceeds the gradient's by about this factor.
        learning_rate /= math.sqrt(workload.multiplication_count)
    if not preset.is_scale_invariant:
        # The gradient norm grows as the batch shrinks, and the slope of a squared error, unlike
        # that of cross-entropy, is unbounded.
        loss_factor = 0.1 if workload.is_regression else 1
        learning_rate *= math.sqrt(min(1, batch_size / MIN_BATCH_SIZE)) * loss_factor
    return float(f"{learning_rate:.3g}")


def _resolve_precision(
    settings: Settings, workload: Workload, batch_size: int, hardware: Hardware
) -> str:
    if settings.precision != "auto":
        return settings.precision
    if settings.optimizer in FINITE_DIFFERENCE_METHODS:
        return "float32"
    if hardware.kind == "gpu":
        return "mixed_bfloat16" if hardware.fast_bfloat16 else "mixed_float16"
    is_large = workload.multiplication_count * batch_size >= MIN_MULTIPLICATIONS_FOR_BFLOAT16
    # XLA's CPU code, which is all that JAX has, is slower in bfloat16. Rounding each replica's
    # gradient would make the result depend on the number of replicas.
    is_faster = hardware.fast_bfloat16 and (hardware.backend, hardware.replicas) == (
        "tensorflow",
        1,
    )
    return "mixed_bfloat16" if is_large and is_faster else "float32"


def should_compile_whole_step(workload: Workload, precision: str, hardware: Hardware) -> bool:
    """Return whether XLA compiles the forward and backward passes as well as the update."""
    if hardware.backend == "jax":
        return True
    if hardware.replicas > 1:
        return False
    return hardware.kind == "gpu" or (precision == "float32" and not workload.is_convolutional)
