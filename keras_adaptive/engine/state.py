"""The variables of an optimizer: counters, learning rate, shared scalars and slots."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from keras_adaptive._keras_compat import VariableTracker, get_layout
from keras_adaptive._types import Rate, Variable
from keras_adaptive.engine import layout, precision, quantization
from keras_adaptive.engine.buckets import Bucket, create_buckets
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.groups import ParameterGroup
from keras_adaptive.engine.learning_rate import LearningRate
from keras_adaptive.engine.role_options import RoleOptions
from keras_adaptive.engine.update_rule import (
    UpdateRule,
    requires_stacking,
    shares_state_across_groups,
)
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.roles import ParameterInfo


class OptimizerState:
    """Creates and indexes the state. Keras's attribute tracking does not look inside this class.

    Attributes:
        iterations: The number of updates.
        skipped_updates: The number of batches that were skipped for a non-finite gradient.
        consecutive_skips: How many of those followed the last finite gradient.
        accumulated_batches: The number of batches in the gradient accumulators.
        holds_average: 1 while the model's variables hold the averaged weights, else 0.
        groups: The parameter groups.
        shared: The variables of `UpdateRule.shared_slots`, by their keys in saved files.
        shared_by_group: The same by slot name, for None and each group that has its own copy.
        buckets: The buckets of all variables that were ever added.
        role_options: The matrix view and default decay of each member of a bucket.
        trainable_variables: The variables of the last `build`, in the order that `apply` expects.
        is_captured: Whether an update has been created, so that a trace may refer to the slots.
    """

    def __init__(self, learning_rate: Rate, tracker: VariableTracker) -> None:
        self._tracker = tracker
        self._locations: dict[Hashable, tuple[ParameterInfo, Bucket]] = {}
        # `set_weights` depends on this order, and saved state trees on these names.
        self.iterations = tracker.iterations
        self.learning_rate = LearningRate(learning_rate, tracker)
        self.skipped_updates = self._create_counter("skipped_updates")
        self.consecutive_skips = self._create_counter("skip_streak")
        self.accumulated_batches = self._create_counter("accumulated_batches")
        self.holds_average = self._create_counter("holds_average")
        self.groups: Sequence[ParameterGroup] = ()
        self.shared: dict[str, Variable] = {}
        self.shared_by_group: dict[int | None, dict[str, Variable]] = {}
        self.buckets: list[Bucket] = []
        self.role_options: dict[ParameterInfo, RoleOptions] = {}
        self.trainable_variables: list[Variable] = []
        self.is_captured = False

    def get_key(self, variable: Variable) -> Hashable:
        return self._tracker.get_key(variable)

    def get_variables(self) -> list[Variable]:
        """Return all variables of the optimizer, including those of a subclass."""
        return self._tracker.get_variables()

    def has_variable(self, variable: Variable) -> bool:
        return self.get_key(variable) in self._locations

    def get_bucket(self, variable: Variable) -> Bucket:
        return self._locations[self.get_key(variable)][1]

    def get_parameters(self, variables: Iterable[Variable]) -> list[ParameterInfo]:
        return [self._locations[self.get_key(variable)][0] for variable in variables]

    def get_unfrozen_parameters(self) -> list[ParameterInfo]:
        """Return the trainable parameters, except those that were frozen after being added."""
        parameters = self.get_parameters(self.trainable_variables)
        return [parameter for parameter in parameters if not parameter.is_frozen]

    def create_shared_variables(self, rule: UpdateRule) -> None:
        """Create the missing shared scalars. `rule` is not initialized when this object is."""
        dtype = self.learning_rate.dtype
        rules: dict[int | None, UpdateRule] = {None: rule}
        if not shares_state_across_groups(rule):
            rules.update(enumerate(group.create_rule(rule) for group in self.groups))
        for group, group_rule in rules.items():
            for name, value in group_rule.shared_slots().items():
                key = get_shared_key(name, group)
                if key not in self.shared:
                    self.shared[key] = self._tracker.create_variable(key, dtype, value=value)
                    self.shared_by_group.setdefault(group, {})[name] = self.shared[key]

    def add_parameters(
        self,
        parameters: Sequence[ParameterInfo],
        start_steps: Sequence[int],
        role_options: Sequence[RoleOptions],
        rule: UpdateRule,
        config: OptimizerConfig,
    ) -> list[Bucket]:
        """Create slots for those of a model's `parameters` that have none. Returns new buckets."""
        for parameter in parameters:
            if parameter.dtype not in precision.MANTISSA_BITS:
                raise ValueError(
                    f"{type(rule).__name__} cannot train {parameter.path!r}: the supported dtypes "
                    f"are {', '.join(precision.MANTISSA_BITS)}. Received: dtype={parameter.dtype}"
                )
        paths = [parameter.path for parameter in parameters]
        patterns.warn_unmatched("exclude_from_decay", config.exclude_from_decay, paths)
        patterns.warn_unmatched("rate_multipliers", config.rate_multipliers, paths)
        new = [
            each
            for each in zip(parameters, start_steps, role_options, strict=True)
            if not self.has_variable(each[0].variable)
        ]
        if not new:
            return []
        parameters, start_steps, role_options = zip(*new, strict=True)
        self.role_options.update(zip(parameters, role_options, strict=True))
        can_pack = partial(layout.can_pack, rule=rule, config=config)
        buckets = self.plan_buckets(parameters, start_steps, role_options, rule, config, can_pack)
        for bucket in buckets:
            self._create_slots(bucket, rule, config)
            self.buckets.append(bucket)
            for member in bucket.members:
                self._locations[self.get_key(member.variable)] = (member, bucket)
        return buckets

    def plan_buckets(
        self,
        parameters: Sequence[ParameterInfo],
        start_steps: Sequence[int],
        role_options: Sequence[RoleOptions],
        rule: UpdateRule,
        config: OptimizerConfig,
        can_pack: Callable[[ParameterInfo], bool],
    ) -> list[Bucket]:
        """Return buckets for `parameters`, without creating their slots."""
        options = {
            each: layout.resolve_parameter_options(
                each, self.get_key(each.variable), role, start_step, config
            )
            for each, role, start_step in zip(parameters, role_options, start_steps, strict=True)
        }
        # A per-variable norm is a reduction over the trailing axes of a stack.
        return create_buckets(
            options,
            can_pack,
            lambda each: (
                requires_stacking(rule) or bool(config.get_group_config(each.group).clipnorm)
            ),
        )

    def has_default_layout(
        self, parameters: Sequence[ParameterInfo], rule: UpdateRule, config: OptimizerConfig
    ) -> bool:
        """Return whether a first `build` with `parameters` would create the current buckets."""
        role_options = [self.role_options[parameter] for parameter in parameters]
        can_pack = partial(layout.can_pack, rule=rule, config=config)
        start_steps = [0] * len(parameters)
        planned = self.plan_buckets(parameters, start_steps, role_options, rule, config, can_pack)
        has_same_members = [b.members for b in planned] == [b.members for b in self.buckets]
        return has_same_members and all(bucket.start_step is None for bucket in self.buckets)

    def replace_bytes_variable(
        self, old_variable: Variable | None, name: str, content: bytes | None
    ) -> Variable | None:
        """Remove `old_variable`, and return a new uint8 variable unless `content` is None."""
        if old_variable is not None:
            self._tracker.untrack_variable(old_variable)
        if content is None:
            return None
        array = np.frombuffer(content, np.uint8).copy()
        return self._tracker.create_variable(name, "uint8", array.shape, array)

    def remove_parameters(self) -> None:
        """Remove all buckets and their variables."""
        for bucket in self.buckets:
            for variable in (*bucket.slot_variables, bucket.start_step):
                if variable is not None:
                    self._tracker.untrack_variable(variable)
        self.buckets.clear()
        self._locations.clear()
        self.role_options.clear()

    def _create_counter(self, name: str, value: int = 0) -> Variable:
        return self._tracker.create_variable(name, precision.COUNTER_DTYPE, value=value)

    def _create_slots(self, bucket: Bucket, rule: UpdateRule, config: OptimizerConfig) -> None:
        rule, config = config.select_group(bucket.options.group, rule)
        device_layout = get_layout(bucket.members[0].variable)
        scale_shape = quantization.get_scale_shape(bucket.get_packed_shape(), config.lazy)
        for slot in layout.get_slots(bucket, rule, config):
            name, dtype = layout.get_variable_name(bucket, slot.name), bucket.compute_dtype
            if config.state_dtype == "bfloat16" and not slot.wide:
                dtype = "bfloat16"
            elif config.state_dtype == "int8" and not slot.wide and slot.shape is None:
                dtype = quantization.CODE_DTYPE if scale_shape else dtype
            bucket.slots[slot.name] = self._tracker.create_variable(
                name,
                dtype,
                bucket.get_packed_shape(slot.shape),
                layout=device_layout if slot.shape is None else None,
            )
            if scale_shape and dtype == quantization.CODE_DTYPE:
                bucket.scales[slot.name] = self._tracker.create_variable(
                    name + quantization.SCALE_NAME_SUFFIX,
                    quantization.SCALE_DTYPE,
                    scale_shape,
                    layout=quantization.get_scale_layout(device_layout, scale_shape),
                )
        if start_step := bucket.options.start_step:
            name = layout.get_variable_name(bucket, "joined_at")
            bucket.start_step = self._create_counter(name, start_step)


def get_shared_key(name: str, group: int | None) -> str:
    """Return the key in `OptimizerState.shared` of a group's copy of the shared slot `name`."""
    return name if group is None else f"group_{group}_{name}"
