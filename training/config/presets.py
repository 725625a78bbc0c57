"""The trainer's default hyperparameters for each optimizer."""

from dataclasses import dataclass, field
from typing import Any

from training.config.settings import Settings

# The schedule of a method that warms up and decays by itself. It is given the run's length.
BUILT_IN_SCHEDULE = "built-in"


@dataclass(frozen=True)
class OptimizerPreset:
    """Default settings for one method.

    Attributes:
        learning_rate: The peak learning rate at `batch_size`, or None for the class's default.
        batch_size: The largest default batch size. The model and the data may reduce it.
        schedule: The learning-rate schedule.
        warmup_fraction: The fraction of all updates in the warm-up.
        decay_fraction: The fraction of all updates in the decay of the `hold` schedule. The other
            schedules decay from the end of the warm-up.
        is_scale_invariant: Whether the step size is independent of the gradient's magnitude.
        uses_random_direction: Whether the gradient is estimated along one random direction.
        estimates_learning_rate: Whether the learning rate is a factor on the method's own estimate.
        options: Constructor arguments of the optimizer.
    """

    learning_rate: float | None = None
    batch_size: int = 128
    schedule: str = "cosine"
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.5
    is_scale_invariant: bool = True
    uses_random_direction: bool = False
    estimates_learning_rate: bool = False
    options: dict[str, Any] = field(default_factory=dict)


DEFAULT_SAM_BASE = "momentum"
# These methods subtract two losses, which needs every bit of float32.
FINITE_DIFFERENCE_METHODS = ("kieferwolfowitz", "spsa")

# A matrix method's update is expensive, and it makes good use of a large batch.
_MATRIX_BATCH_SIZE = 1000

PRESETS = {
    "auto": OptimizerPreset(
        batch_size=_MATRIX_BATCH_SIZE, schedule=BUILT_IN_SCHEDULE, estimates_learning_rate=True
    ),
    "sgd": OptimizerPreset(0.2, is_scale_invariant=False),
    "momentum": OptimizerPreset(0.04, is_scale_invariant=False),
    "adagrad": OptimizerPreset(0.02),
    "rmsprop": OptimizerPreset(1.5e-3),
    "adadelta": OptimizerPreset(),
    "adam": OptimizerPreset(2e-3),
    "adamw": OptimizerPreset(2e-3),
    "nadam": OptimizerPreset(2e-3),
    "adamax": OptimizerPreset(5e-3),
    "lion": OptimizerPreset(3e-4),
    # The steps of the next two methods are relative to the root mean square of the weights.
    "lamb": OptimizerPreset(0.015),
    "adafactor": OptimizerPreset(0.015),
    # With an accumulator that starts at zero, FTRL keeps the initial weights.
    "ftrl": OptimizerPreset(0.01, schedule="constant", options={"initial_accumulator_value": 0.0}),
    "muon": OptimizerPreset(batch_size=_MATRIX_BATCH_SIZE, schedule="hold", decay_fraction=0.95),
    # The class's defaults are those of its reference implementation, for long runs.
    "klshampoo": OptimizerPreset(
        5e-3,
        _MATRIX_BATCH_SIZE,
        "hold",
        options={"beta_2": 0.9, "precondition_frequency": 5, "block_size": 256},
    ),
    "soap": OptimizerPreset(3e-3, batch_size=512, schedule="hold"),
    "schedulefreeadamw": OptimizerPreset(schedule="constant"),
    "prodigy": OptimizerPreset(estimates_learning_rate=True),
    # The next three methods decay their own gains.
    "robbinsmonro": OptimizerPreset(
        0.5, schedule="constant", is_scale_invariant=False, options={"power": 0.51}
    ),
    "kieferwolfowitz": OptimizerPreset(
        6.0, schedule="constant", is_scale_invariant=False, options={"offset": 10}
    ),
    # The random direction adds more variance than a small batch, so many small batches are faster.
    "spsa": OptimizerPreset(
        4.5,
        8,
        "constant",
        is_scale_invariant=False,
        uses_random_direction=True,
        options={"perturbation": 0.01},
    ),
}
# The Keras built-in optimizers whose default learning rate is far from the best one.
KERAS_PRESETS = {
    "keras:sgd": PRESETS["sgd"],
    "keras:adagrad": OptimizerPreset(0.05),
    "keras:rmsprop": PRESETS["rmsprop"],
    "keras:adadelta": OptimizerPreset(1.0),
    "keras:adam": PRESETS["adam"],
    "keras:adamw": PRESETS["adamw"],
}


def get_method_name(settings: Settings) -> str:
    """Return `settings.optimizer`, or for SAM the name of its base optimizer."""
    if settings.optimizer != "sam":
        return settings.optimizer
    return str(settings.optimizer_options.get("base", DEFAULT_SAM_BASE)).lower()


def get_preset(settings: Settings) -> OptimizerPreset:
    """Return the preset of `settings.optimizer`. SAM uses that of its base optimizer."""
    import keras_adaptive as ka  # Imports Keras, which the command line does not need to start.

    name = get_method_name(settings)
    method = ka.registered_methods().get(name)
    # A user's class can take over a built-in name, and keeps its own defaults.
    if method and not method.__module__.startswith(f"{ka.__name__}."):
        return OptimizerPreset()
    return (PRESETS | KERAS_PRESETS).get(name, OptimizerPreset())
