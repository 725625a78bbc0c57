"""The layout of the state: each variable's options and bucket, and each bucket's slots."""

from collections.abc import Hashable

from keras_adaptive._keras_compat import get_layout
from keras_adaptive._types import Shape
from keras_adaptive.engine import precision
from keras_adaptive.engine.buckets import Bucket, ParameterOptions
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.role_options import RoleOptions
from keras_adaptive.engine.update_rule import Slot, UpdateRule, allows_packing, requires_stacking
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.parameters.routing import MatrixView

# The slots that the engine adds. The strings are keys in saved files.
ACCUMULATED_GRADIENT = "accumulated"
# The rounding error of a low-precision weight, with which small steps accumulate exactly.
ROUNDING_RESIDUAL = "residual"
RUNNING_AVERAGE = "average"
# The training weights, while the model's variables hold the averaged weights.
TRAINING_WEIGHTS_BACKUP = "parked"


def resolve_parameter_options(
    parameter: ParameterInfo,
    key: Hashable,
    role_options: RoleOptions,
    start_step: int,
    config: OptimizerConfig,
) -> ParameterOptions:
    """Resolve the role-based and pattern-based options for the variable with this `key`."""
    group = config.find_group(parameter.path)
    config = config.get_group_config(group)
    has_decay = (
        (config.decay_biases or role_options.is_decayed)
        and patterns.find_first_match(config.exclude_from_decay, parameter.path) is None
        and key not in config.decay_excluded_keys
        and not parameter.is_overwritten
    )
    pattern = patterns.find_first_match(config.rate_multipliers, parameter.path)
    multiplier = 1.0 if pattern is None else config.rate_multipliers[pattern]
    return ParameterOptions(
        parameter.dtype, has_decay, multiplier, role_options.view, start_step, group
    )


def can_pack(
    parameter: ParameterInfo,
    rule: UpdateRule,
    config: OptimizerConfig,
    assume_elementwise: bool = False,
) -> bool:
    """Return False if anything needs the variable or its state in its original shape."""
    rule, config = config.select_group(config.find_group(parameter.path), rule)
    is_allowed = rule.packs_variables if assume_elementwise else allows_packing(rule)
    return (is_allowed or requires_stacking(rule)) and not (
        config.update_step_override
        or config.lazy
        or rule.keeps_running_average
        or parameter.constraint
        or parameter.is_overwritten
        or get_layout(parameter.variable) is not None
    )


def get_slots(bucket: Bucket, rule: UpdateRule, config: OptimizerConfig) -> list[Slot]:
    """Return the slots that `rule` declares for `bucket`, followed by the engine's."""
    rule, config = config.select_group(bucket.options.group, rule)
    uses_rule = not bucket.is_overwritten
    declared = rule.declare_slots(bucket.members[0].shape, bucket.options.view) if uses_rule else ()
    slots = [Slot(slot) if isinstance(slot, str) else slot for slot in declared]
    engine_slots = {
        ACCUMULATED_GRADIENT: config.accumulation_steps > 1,
        ROUNDING_RESIDUAL: uses_rule and bucket.options.dtype in precision.LOW_PRECISION_DTYPES,
        RUNNING_AVERAGE: uses_rule and rule.keeps_running_average,
        TRAINING_WEIGHTS_BACKUP: uses_rule and rule.has_average and not rule.average_offset_slot,
    }
    if reserved := [slot.name for slot in slots if slot.name in engine_slots]:
        raise ValueError(f"`slots` returned names that the engine reserves. Received: {reserved}")
    return slots + [Slot(name, wide=True) for name, is_used in engine_slots.items() if is_used]


def get_slot_shapes(
    parameter: ParameterInfo, view: MatrixView | None, rule: UpdateRule, config: OptimizerConfig
) -> dict[str, Shape]:
    """Return the shape of each slot that `parameter` would have with the matrix layout `view`."""
    group = config.find_group(parameter.path)
    bucket = Bucket([parameter], ParameterOptions(parameter.dtype, False, 1.0, view, 0, group))
    slots = get_slots(bucket, rule, config)
    return {slot.name: tuple(bucket.get_packed_shape(slot.shape)) for slot in slots}


def get_variable_name(bucket: Bucket, slot_name: str) -> str:
    """Return the name of the variable of a slot, which is its key in a state tree."""
    prefix = bucket.members[0].path.replace("/", "_")
    return f"{prefix}{'' if bucket.is_single else '_and_others'}_{slot_name}"
