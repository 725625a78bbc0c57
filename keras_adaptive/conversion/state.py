"""The state of a Keras optimizer, converted to the slots of the same method here.

Keras saves the values of `optimizer.variables` in order: the step count, the learning rate unless
it is a schedule, the averaged weights, the accumulated gradients, and then the method's slots.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_adaptive._keras_compat import get_saved_name
from keras_adaptive._types import Shape
from keras_adaptive.engine import MatrixView, Optimizer, layout, precision
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.optimizer import KERAS_STATE_CONVERTERS
from keras_adaptive.engine.role_options import RoleOptions
from keras_adaptive.engine.state_dict import IncompatibleStateError, StateDict, VariableState
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.methods.adadelta import Adadelta
from keras_adaptive.methods.adafactor import Adafactor
from keras_adaptive.methods.adagrad import AdaGrad, Adagrad
from keras_adaptive.methods.adam import Adam
from keras_adaptive.methods.adamax import Adamax
from keras_adaptive.methods.adamw import AdamW
from keras_adaptive.methods.ftrl import Ftrl
from keras_adaptive.methods.lamb import Lamb
from keras_adaptive.methods.lion import Lion
from keras_adaptive.methods.momentum import Momentum
from keras_adaptive.methods.muon import Muon, is_matrix_by_rank
from keras_adaptive.methods.nadam import Nadam
from keras_adaptive.methods.rmsprop import RMSProp, RMSprop
from keras_adaptive.methods.schedule_free import ScheduleFreeAdamW
from keras_adaptive.methods.sgd import SGD
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.roles import ParameterInfo

METHODS_BY_KERAS_CLASS: dict[type, type[Optimizer]] = {
    getattr(keras.optimizers, method.__name__): method
    for method in (
        *(SGD, Adagrad, RMSprop, Adadelta, Adam, AdamW, Adamax, Nadam),
        *(Lion, Lamb, Adafactor, Ftrl, Muon, ScheduleFreeAdamW),
    )
}
# The name of Keras's class, in lowercase.
_KERAS_NAMES: dict[type, str] = {
    method: method.__name__.lower()
    for method in (*METHODS_BY_KERAS_CLASS.values(), AdaGrad, RMSProp)
} | {Momentum: "sgd"}


class KerasSlot(NamedTuple):
    """One of the variables of a Keras optimizer. `parameter` is None for a shared one."""

    parameter: ParameterInfo | None
    name: str
    shape: Shape


def convert_store(optimizer: Optimizer, store: Any) -> StateDict:
    """Return the state for `optimizer` from the store of a Keras optimizer with its settings."""
    # Several methods have slots of the same shapes, so only an automatic name tells them apart.
    saved_name = re.sub(r"_\d+$|_", "", get_saved_name(store) or "").lower()
    own_name = next(filter(None, map(_KERAS_NAMES.get, type(optimizer).__mro__)))
    if saved_name in _KERAS_NAMES.values() and saved_name != own_name:
        raise IncompatibleStateError(f"it was saved by Keras's {saved_name}")
    if not optimizer.built and optimizer._get_model() is None:
        raise IncompatibleStateError("a Keras optimizer's state needs `compile` or `build` first")
    parameters = describe_variables(*optimizer._resolve_routing_argument(None))
    arrays = [np.asarray(store[str(index)]) for index in range(len(store.keys()))]
    return convert_arrays(optimizer, parameters, arrays)


def convert_arrays(
    optimizer: Optimizer, parameters: Sequence[ParameterInfo], arrays: Sequence[np.ndarray]
) -> StateDict:
    """Return the state for `optimizer` from the values of a Keras optimizer's `variables`."""
    config = optimizer._create_config()
    if len(arrays) <= 2 and not arrays[0].any():  # It was not built.
        parameters = []
    keras_slots = _list_keras_slots(optimizer, parameters) if parameters else []
    scalar_count = len(arrays) - len(keras_slots)
    expected_shapes = [()] * scalar_count + [slot.shape for slot in keras_slots]
    if scalar_count not in (1, 2) or [array.shape for array in arrays] != expected_shapes:
        raise IncompatibleStateError(
            f"its {len(arrays)} arrays are not those of a Keras optimizer with these options and "
            f"the model's {len(parameters)} variables"
        )
    slots: dict[ParameterInfo, dict[str, np.ndarray]] = {each: {} for each in parameters}
    for slot, array in zip(keras_slots, arrays[scalar_count:], strict=True):
        if slot.parameter is not None:
            dtype = precision.get_compute_dtype(slot.parameter.dtype)
            slots[slot.parameter][slot.name] = array.astype(dtype)

    iterations, batch_count = divmod(int(arrays[0]), config.accumulation_steps)
    scalars: dict[str, float] = {"iterations": iterations, "accumulated_batches": batch_count}
    learning_rate = optimizer._optimizer_state.learning_rate
    if scalar_count == 2:
        scalars["learning_rate"] = float(arrays[1])
    if isinstance(optimizer, ScheduleFreeAdamW):
        scalars |= _create_averaging_scalars(optimizer, iterations)
    # The saved learning rate is restored only if the constructor received no other. That includes
    # the learning rates of groups, which restoring would rescale.
    is_default = optimizer._constructor_call.omits("learning_rate") and all(
        group.config.group_learning_rate is None for group in config.groups
    )
    return StateDict(
        method_name=type(optimizer).__name__,
        scalars=scalars,
        initial_learning_rate=learning_rate.initial_value if is_default else None,
        variables=[_create_variable_state(optimizer, config, *each) for each in slots.items()],
        custom_variables=[],
    )


def _list_keras_slots(optimizer: Any, parameters: Sequence[ParameterInfo]) -> list[KerasSlot]:
    """Return the variables that follow the learning rate in Keras, named as the slots here."""
    optimized = [each for each in parameters if not each.is_overwritten]

    def interleave(*names: str) -> list[KerasSlot]:
        return [KerasSlot(each, name, each.shape) for each in optimized for name in names]

    slots = interleave(layout.RUNNING_AVERAGE) * optimizer.use_ema
    if (optimizer.gradient_accumulation_steps or 1) > 1:
        slots += [KerasSlot(each, layout.ACCUMULATED_GRADIENT, each.shape) for each in parameters]
    match optimizer:
        case Adam():
            return slots + interleave("m", "v") + interleave("v_max") * optimizer.amsgrad
        case Nadam():
            return [*slots, *interleave("m", "v"), KerasSlot(None, "momentum_product", ())]
        case RMSProp():
            slots += interleave("s") + interleave("velocity") * (optimizer.momentum > 0)
            return slots + interleave("mean") * optimizer.centered
        case ScheduleFreeAdamW():
            return slots + interleave("lead", "v")
        case Ftrl():
            return slots + interleave("n", "z")
        case Adafactor():
            return slots + [slot for each in parameters for slot in _list_factored_slots(each)]
        case Muon():
            return slots + [
                slot
                for slot in interleave("m", "v")
                if slot.name == "m" or not _is_matrix_in_keras(optimizer, slot.parameter)
            ]
    return slots + interleave(*optimizer.slots(None))


def _list_factored_slots(parameter: ParameterInfo) -> list[KerasSlot]:
    """Keras also keeps placeholders for a vector's factors, and the product of a matrix's."""
    shape = parameter.shape
    if len(shape) < 2:
        slots = [KerasSlot(None, "r", ()), KerasSlot(None, "c", ())]
    else:
        factors = {"r": shape[:-1], "c": (*shape[:-2], shape[-1])}
        slots = [KerasSlot(parameter, *each) for each in factors.items()]
        slots *= not parameter.is_overwritten
    owner = parameter if len(shape) < 2 else None
    return slots + [KerasSlot(owner, "v", shape)] * (not parameter.is_overwritten)


def _is_matrix_in_keras(optimizer: Muon, parameter: Any) -> bool:
    excluded = [pattern for pattern, route in optimizer.routes.items() if route == "adam"]
    return (
        is_matrix_by_rank(parameter, optimizer.exclude_embeddings)
        and patterns.find_first_match(excluded, parameter.path) is None
    )


def _create_variable_state(
    optimizer: Optimizer,
    config: OptimizerConfig,
    parameter: ParameterInfo,
    slots: dict[str, np.ndarray],
) -> VariableState:
    # Muon keeps Keras's routing, since a matrix has no second moment with which to start Adam.
    is_matrix = isinstance(optimizer, Muon) and "m" in slots and "v" not in slots
    view = MatrixView(parameter.shape, "io") if is_matrix else None
    if not parameter.is_overwritten:
        rule, _ = config.select_group(config.find_group(parameter.path), optimizer)
        slots = slots | _convert_slots(rule, parameter, slots)
    shapes = layout.get_slot_shapes(parameter, view, optimizer, config)
    for name in shapes.keys() & {layout.ROUNDING_RESIDUAL, layout.TRAINING_WEIGHTS_BACKUP}:
        slots[name] = np.zeros(parameter.shape, "float32")
    role_options = RoleOptions(view, is_decayed=not parameter.role.is_elementwise)
    return VariableState(parameter.path, parameter.shape, 0, False, slots, role_options)


def _convert_slots(
    rule: UpdateRule, parameter: ParameterInfo, slots: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the slots whose meaning differs from that of Keras's."""
    match rule:
        case AdaGrad() | Ftrl():
            name = "n" if "n" in slots else "s"
            return {name: np.maximum(slots[name] - rule.initial_accumulator_value, 0)}
        case RMSProp():
            variance = np.maximum(slots["s"] - slots.get("mean", 0) ** 2, 0)
            return {"s": variance} | {name: -slots[name] for name in slots.keys() & {"velocity"}}
        case ScheduleFreeAdamW():  # Keras stores z.
            return {"lead": slots["lead"] - parameter.variable.numpy().astype(slots["lead"].dtype)}
        case Adafactor() if "r" in slots:
            return {"r": slots["r"][..., :, None], "c": slots["c"][..., None, :]}
        case Muon() if "v" not in slots:  # Keras stores a sum, not an average.
            return {"m": (1 - rule.momentum) * slots["m"]}
    return {}


def _create_averaging_scalars(optimizer: ScheduleFreeAdamW, iterations: int) -> dict[str, float]:
    """Return shared slots with which the average continues with Keras's equal weights."""
    own_rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
    warmup_factor = min((iterations + 1) / max(optimizer.warmup_steps, 1), 1)
    group_rates = enumerate(optimizer.get_group_learning_rates().values())
    rates = {"": own_rate} | {f"group_{index}_": rate for index, rate in group_rates}
    return {
        f"shared.{prefix}{name}": value
        for prefix, rate in rates.items()
        for name, value in {
            "largest_rate": rate * warmup_factor,
            "total_weight": iterations * (rate * warmup_factor) ** 2,
        }.items()
    }


KERAS_STATE_CONVERTERS.update(dict.fromkeys(_KERAS_NAMES, convert_store))
