"""Values that are a number or a schedule, as `learning_rate` and `weight_decay` are."""

import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adaptive import checks
from keras_adaptive._types import Rate, Tensor


def validate_schedule(name: str, value: Any) -> Rate:
    """Validate a non-negative number, a `LearningRateSchedule` or a function of the step."""
    if not callable(value):
        expected = "a number, 0 or more, a schedule, or a function of the step"
        return checks.number(name, value, expected, lambda x: x >= 0)
    if inspect.isclass(value) or not (_accepts_arguments(value, 0) or _accepts_arguments(value)):
        raise ValueError(
            f"`{name}` must be callable with the step alone. Received: {name}={value!r}"
        )
    return value


def serialize_schedule(name: str, value: Rate | None) -> Any:
    if not callable(value):
        return value
    is_named_function = inspect.isfunction(value) and value.__name__ != "<lambda>"
    if not (is_named_function or hasattr(value, "get_config")):
        raise ValueError(
            f"`{name}` is a lambda or another callable that cannot be serialized. Use a registered "
            "schedule: a keras.optimizers.schedules.LearningRateSchedule with `get_config`, "
            "decorated with `keras.saving.register_keras_serializable()`. "
            f"Received: {name}={value!r}"
        )
    return keras.saving.serialize_keras_object(value)


def evaluate_schedule(schedule: Rate, step: Tensor) -> Tensor:
    """Return the value of a number or a schedule after `step` updates."""
    if not callable(schedule):
        return schedule
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return schedule(step)
    # Keras's convention is a function with no arguments. The step is passed as a float because
    # TensorFlow rejects `0.1 / (1 + step)` for an integer tensor.
    return schedule(ops.cast(step, "float32")) if _accepts_arguments(schedule, step) else schedule()


def estimate_peak(schedule: Rate) -> float:
    """Return a number, or the maximum of a schedule over a logarithmic grid of steps."""
    steps = np.unique(np.geomspace(1, 1e6, 100).astype("int32")) - 1 if callable(schedule) else [0]
    values = (evaluate_schedule(schedule, ops.convert_to_tensor(step)) for step in steps)
    return max(float(ops.convert_to_numpy(value)) for value in values)


def _accepts_arguments(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
