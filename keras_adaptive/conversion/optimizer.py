"""`from_keras`: the equivalent of a Keras optimizer, with its settings and state."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import keras
from keras.optimizers.schedules import LearningRateSchedule

from keras_adaptive import _keras_compat as compat
from keras_adaptive._types import Tensor
from keras_adaptive.conversion.state import METHODS_BY_KERAS_CLASS, convert_arrays
from keras_adaptive.engine import Optimizer, rates
from keras_adaptive.engine.model_binding import MultiOptimizer
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.wrappers.base import OptimizerWrapper
from keras_adaptive.wrappers.loss_scale import LossScaleOptimizer

# Keras treats 0 like None for these.
_OPTIONAL_NUMBERS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "ema_overwrite_frequency",
    "gradient_accumulation_steps",
)


def from_keras(optimizer: keras.Optimizer) -> Any:
    """Return the equivalent of a Keras optimizer, with its settings, schedule, step and state.

    The result makes the updates that `optimizer` would have made. Where the defaults here differ
    from Keras's formulas, it has the arguments that select Keras's, such as `decay_biases=True`
    and `epsilon_hat=True`. If `optimizer` is built, the result is built for the same variables.
    `optimizer` is not modified. Under a distribution strategy, call this in its scope.

    Args:
        optimizer: An instance of a class in `keras.optimizers`. An optimizer from this package is
            returned unchanged.

    Raises:
        ValueError: If `optimizer` is anything else, such as an instance of a subclass.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> w = keras.Variable(1.0)
        >>> original = keras.optimizers.SGD(0.25, momentum=0.5)
        >>> original.apply([keras.ops.array(1.0)], [w])
        >>> optimizer = ka.from_keras(original)
        >>> optimizer.apply([0.0])
        >>> float(w.numpy()), int(optimizer.iterations.numpy())
        (0.625, 2)
    """
    if isinstance(optimizer, Optimizer):
        return optimizer
    if type(optimizer) in (keras.optimizers.LossScaleOptimizer, LossScaleOptimizer):
        return _convert_loss_scaling(optimizer)
    if type(optimizer) in (keras.optimizers.MultiOptimizer, MultiOptimizer):
        return _convert_multi_optimizer(optimizer)
    if isinstance(optimizer, OptimizerWrapper):
        return optimizer
    if _get_public_class(optimizer) not in METHODS_BY_KERAS_CLASS:
        raise ValueError(
            "`optimizer` must be an instance of a class in `keras.optimizers`. A subclass may "
            f"compute another update, and cannot be converted. Received: optimizer={optimizer!r}"
        )
    result = METHODS_BY_KERAS_CLASS[_get_public_class(optimizer)](**_get_arguments(optimizer))
    _copy_decay_exclusions(optimizer, result)
    if optimizer.built:
        variables = compat.get_optimized_variables(optimizer)
        arrays = [variable.numpy() for variable in optimizer.variables]
        store: dict[str, Any] = {}
        convert_arrays(result, describe_variables(variables), arrays).write(store)
        result.load_own_variables(store)
        result.build(variables)
    else:
        result.iterations.assign(keras.ops.convert_to_numpy(optimizer.iterations))
    return result


def _get_public_class(optimizer: keras.Optimizer) -> Any:
    """On torch, Keras instantiates a private subclass with the name of the public class."""
    cls = type(optimizer)
    is_built_in = cls.__module__.startswith("keras.")
    return getattr(keras.optimizers, cls.__name__, cls) if is_built_in else cls


@keras.saving.register_keras_serializable(package="keras_adaptive")
class BatchSchedule(LearningRateSchedule):
    """A schedule that counts batches, as in Keras, evaluated at the last batch of each update."""

    def __init__(self, schedule: LearningRateSchedule, accumulation_steps: int) -> None:
        self.schedule, self.accumulation_steps = schedule, accumulation_steps

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule((step + 1) * self.accumulation_steps - 1)

    def get_config(self) -> dict[str, Any]:
        schedule = rates.serialize_schedule("schedule", self.schedule)
        return {"schedule": schedule, "accumulation_steps": self.accumulation_steps}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        schedule = keras.saving.deserialize_keras_object(config["schedule"])
        return cls(schedule, config["accumulation_steps"])


def _get_arguments(optimizer: keras.Optimizer) -> dict[str, Any]:
    # `get_config` would fail for a schedule that cannot be serialized.
    parameters = inspect.signature(_get_public_class(optimizer).__init__).parameters
    names = parameters.keys() - {"self", "learning_rate", "kwargs"}
    arguments = {name: getattr(optimizer, name) for name in names} | {"decay_biases": True}
    arguments |= {name: arguments[name] or None for name in _OPTIONAL_NUMBERS}
    learning_rate = compat.get_learning_rate_source(optimizer)
    if not callable(learning_rate):
        # The shortest decimal that rounds to the stored value, such as 0.001.
        learning_rate = float(str(learning_rate.numpy()))
    if steps := optimizer.gradient_accumulation_steps:
        # Keras advances the schedule and the average on every batch.
        arguments["ema_momentum"] **= steps
        if isinstance(learning_rate, LearningRateSchedule):
            learning_rate = BatchSchedule(learning_rate, steps)
    match optimizer:
        case keras.optimizers.Adam():
            arguments["epsilon_hat"] = True
        case keras.optimizers.Muon():
            arguments |= {"epsilon_hat": True, "ns_dtype": "float32", "route_by_rank": True}
            arguments["rms_rate"] = optimizer.rms_rate or "unscaled"
    return arguments | {"learning_rate": learning_rate}


def _copy_decay_exclusions(optimizer: keras.Optimizer, result: Optimizer) -> None:
    if optimizer.built:
        variables = compat.get_optimized_variables(optimizer)
        excluded = [each for each in variables if not compat.uses_weight_decay(optimizer, each)]
        result.exclude_from_weight_decay(var_list=excluded)
        return
    variable_keys, pattern = compat.get_decay_exclusions(optimizer)
    if variable_keys:
        raise ValueError(
            "`optimizer` excludes variables from weight decay with `var_list`, and keeps no "
            "reference to them until it is built. Call `optimizer.build(variables)` first."
        )
    result.exclude_from_weight_decay(var_names=pattern)


def _convert_loss_scaling(optimizer: Any) -> LossScaleOptimizer:
    if (inner := from_keras(optimizer.inner_optimizer)) is optimizer.inner_optimizer:
        return optimizer
    result = LossScaleOptimizer(
        inner, optimizer.initial_scale, optimizer.dynamic_growth_steps, optimizer.name
    )
    if optimizer.built:
        result.build(compat.get_optimized_variables(optimizer))
        result.dynamic_scale.assign(optimizer.dynamic_scale.numpy())
        result.step_counter.assign(optimizer.step_counter.numpy())
    return result


def _convert_multi_optimizer(optimizer: Any) -> MultiOptimizer:
    convert_member = cache(from_keras)  # Several patterns may share one optimizer.
    original_map = compat.get_optimizer_map(optimizer)
    optimizer_map: Callable[[Any], Any]
    if isinstance(original_map, keras.optimizers.OptimizerMap):
        optimizer_map = keras.optimizers.OptimizerMap(
            convert_member(original_map.default_optimizer),
            {pattern: convert_member(member) for pattern, member in original_map.items()},
        )
    else:

        def optimizer_map(variable: Any) -> Any:
            return convert_member(original_map(variable))

    result = MultiOptimizer(optimizer_map, optimizer.loss_scale_factor, optimizer.name)
    if optimizer.built:
        result.build(compat.get_optimized_variables(optimizer))
    result.iterations.assign(optimizer.iterations.numpy())
    return result
