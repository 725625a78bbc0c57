"""The learning rate of an optimizer."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adaptive._keras_compat import VariableTracker
from keras_adaptive._types import Rate, Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine import precision, rates


class LearningRate:
    """A constant or scheduled learning rate that callbacks can set without recompilation.

    Attributes:
        variable: Stores the constant learning rate, or the factor on the schedule.
        source: The schedule, or `variable` if the learning rate is constant.
        initial_value: The constant passed to the constructor, in float64. None for a schedule.
        reference_value: The constant at which parameter groups have their own learning rates.
    """

    def __init__(self, value: Rate, tracker: VariableTracker) -> None:
        self._tracker = tracker
        self.dtype = precision.get_compute_dtype(keras.config.floatx())
        self.variable = self._create_variable()
        value = rates.validate_schedule("learning_rate", value)
        self.source: Any = value if callable(value) else self.variable
        self.initial_value = None if callable(value) else value
        self.reference_value = self.initial_value
        self.assign(value)

    @property
    def is_scheduled(self) -> bool:
        return callable(self.source)

    def get_value(self) -> Tensor:
        """Return the learning rate of the next update."""
        if not self.is_scheduled:
            return self.variable
        return self.evaluate_schedule(self.source) * backend.read(self.variable)

    def scale_group_value(self, group_value: Tensor, value: Tensor, dtype: str) -> Tensor:
        """Scale a group's own learning rate by the factor by which assignments changed `value`."""
        if ops.is_tensor(group_value):
            group_value = ops.cast(group_value, dtype)
        if self.is_scheduled:
            return ops.cast(backend.read(self.variable), dtype) * group_value
        if not self.reference_value:  # No factor relates another value to 0.
            return ops.ones((), dtype) * group_value
        return self.cast_value(value, dtype) / self.reference_value * group_value

    def assign(self, value: Rate) -> None:
        """Set a schedule or a number. If there is a schedule, a number sets the factor on it."""
        if ops.is_tensor(value) and not self.is_scheduled:
            # The tensor may be symbolic, so it cannot be validated.
            self.variable.assign(backend.convert_scalar(value, self.dtype))
            return
        value = rates.validate_schedule("learning_rate", value)
        if callable(value):
            if not self.is_scheduled:
                # A traced step or the schedule may still read the old variable as a learning rate.
                self._tracker.untrack_variable(self.variable)
                self.variable = self._create_variable()
            self.source = value
            self.variable.assign(1.0)
        elif not self.is_scheduled:
            self.variable.assign(value)
        elif scheduled := float(ops.convert_to_numpy(self.evaluate_schedule(self.source))):
            self.variable.assign(value / scheduled)

    def evaluate_schedule(self, schedule: Rate) -> Tensor:
        """Return the value of `schedule` at the current step."""
        step = backend.read(self._tracker.iterations)
        value = backend.call_with_control_flow(rates.evaluate_schedule, schedule, step)
        return ops.convert_to_tensor(value, self.dtype)

    def cast_value(self, value: Tensor, dtype: str) -> Tensor:
        """Cast a value of the learning rate to the compute `dtype` of a variable."""
        result = ops.cast(value, dtype)
        if dtype != "float64" or self.initial_value is None:
            return result
        # `variable` may be float32, but float64 weights should get `initial_value` exactly.
        exact = ops.convert_to_tensor(self.initial_value, dtype)
        return ops.where(ops.cast(value, "float32") == ops.cast(exact, "float32"), exact, result)

    def serialize(self) -> Any:
        if self.is_scheduled:
            return rates.serialize_schedule("learning_rate", self.source)
        current, initial = self.variable.numpy(), self.initial_value
        is_unchanged = initial is not None and np.array(initial, current.dtype) == current
        return initial if is_unchanged else float(current)

    def _create_variable(self) -> Variable:
        return self._tracker.create_variable("learning_rate", self.dtype)
