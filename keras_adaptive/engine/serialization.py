"""Saving and restoring of `OptimizerState`. State that is loaded before `build` is deferred."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from keras_adaptive._types import Variable
from keras_adaptive.engine import layout_record, quantization
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.packed_state import PackedValues, get_signature, unpack_values
from keras_adaptive.engine.quantization import QuantizedTensor
from keras_adaptive.engine.role_options import infer_role_options
from keras_adaptive.engine.state import OptimizerState, get_shared_key
from keras_adaptive.engine.state_dict import (
    IncompatibleStateError,
    StateDict,
    VariableState,
    warn_state_dropped,
)
from keras_adaptive.engine.state_matching import (
    Matches,
    is_positional,
    match_states,
    resolve_role_options,
)
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters.roles import ParameterInfo


class StateSerializer:
    """Converts between `OptimizerState` and `StateDict`, and holds state with no variable yet."""

    def __init__(self, rule: UpdateRule, state: OptimizerState) -> None:
        self._rule, self._state = rule, state
        self._method_name = type(rule).__name__
        # The variables that a subclass created with `add_variable`.
        self._custom_variables: list[Variable] = []
        self._pending_states: list[VariableState] = []
        self._pending_custom_values: list[np.ndarray] = []
        self._pending_named_values: dict[str, np.ndarray] = {}
        self._pending_packed_values: PackedValues | None = None
        # False once paths have matched, so that a new variable cannot get state by position.
        self._allow_positional = True
        # For rolling back if the pending state turns out to be incompatible.
        self._scalars_before_load: dict[str, float] = {}
        self._record: bytes | None = None
        self._record_variable: Variable | None = None

    def add_parameters(self, parameters: Sequence[ParameterInfo], config: OptimizerConfig) -> None:
        """Create the missing slots of `parameters`, and restore any pending state into them."""
        state, rule = self._state, self._rule
        new = [each for each in parameters if not state.has_variable(each.variable)]
        is_first_build = not state.buckets
        packed = self._pending_packed_values if new else None
        matches = None
        try:
            if packed is not None:
                self._pending_packed_values = None
                self._pending_states = self._unpack(packed, new, config)
            matches = match_states(new, self._pending_states, self._allow_positional)
            role_options = resolve_role_options(parameters, matches, rule, config)
        except IncompatibleStateError as error:
            # In a later build, the pending state is that of frozen variables, which may be others.
            if is_first_build or matches:
                self._drop_pending_state(error)
            matches, role_options = {}, infer_role_options(parameters, rule)
        iterations = self._get_iterations() if matches or not is_first_build else 0
        start_steps = _get_start_steps(parameters, matches, iterations)
        buckets = state.add_parameters(parameters, start_steps, role_options, rule, config)
        self._update_record(parameters, config)
        if matches:
            _assign_slots(buckets, matches, iterations)
            self._defer_unmatched(self._pending_states, matches)
            if packed is not None:
                packed.on_restored(state.get_variables())

    def _update_record(self, parameters: Sequence[ParameterInfo], config: OptimizerConfig) -> None:
        """Keep a layout record if the trainable `parameters` do not determine the buckets."""
        state, record = self._state, None
        trainable = state.get_parameters(each.variable for each in parameters)
        if not state.has_default_layout(trainable, self._rule, config):
            record = layout_record.encode_layout(state, trainable, self._get_value_variables())
        if record != self._record:
            self._record = record
            self._record_variable = state.replace_bytes_variable(
                self._record_variable, layout_record.VARIABLE_NAME, record
            )

    def _get_value_variables(self) -> list[Variable]:
        """Return the optimizer's variables without the layout record."""
        return [each for each in self._state.get_variables() if each is not self._record_variable]

    def add_custom_variable(self, variable: Variable) -> None:
        self._custom_variables.append(variable)
        if self._pending_custom_values:
            variable.assign(self._pending_custom_values.pop(0))
        elif variable.name in self._pending_named_values:
            variable.assign(self._pending_named_values.pop(variable.name))

    def load_packed(self, values: PackedValues, config: OptimizerConfig) -> None:
        """Restore the values of `optimizer.variables`, or raise `IncompatibleStateError`."""
        state = self._state
        values.check_scalars()
        state.create_shared_variables(self._rule)
        variables = self._get_value_variables()
        has_same_layout = values.record in (None, self._record) and _has_same_layout(
            values, variables
        )
        if not state.buckets:
            self._scalars_before_load = self._read_scalars()
            has_slots = len(values.assign_available(variables)) < len(values.arrays)
            self._pending_states = []
            self._pending_packed_values = _dequantize_values(values) if has_slots else None
        elif has_same_layout and not self._may_need_format_1(values):
            values.assign_available(variables)
        else:
            self._restore_other_layout(_dequantize_values(values), config)
        values.on_restored(state.get_variables())

    def _may_need_format_1(self, values: PackedValues) -> bool:
        """Return True if `values` can have the same shapes with the role options of format 1."""
        state = self._state
        is_uniform = all(bucket.start_step is None for bucket in state.buckets)
        return values.is_format_1 and is_uniform and not state.is_captured

    def _restore_other_layout(self, values: PackedValues, config: OptimizerConfig) -> None:
        state = self._state
        parameters = state.get_parameters(state.trainable_variables)
        leading, trailing = self._split_around_slots()
        scalars = self._read_scalars()
        try:
            # A rule may choose its layout from its shared scalars.
            values.assign_available(leading)
            states = self._unpack(values, parameters, config)
        except IncompatibleStateError:
            self._assign_scalars(scalars)
            # A part of a state tree, or the values of an optimizer that was not built.
            variables = state.get_variables() if values.is_named else leading
            shapes = (
                dict(get_signature(variables))
                if values.is_named
                else dict.fromkeys(range(len(leading)), ())
            )
            if values.record or any(
                shapes.get(key) != array.shape for key, array in values.arrays.items()
            ):
                raise
            _assign_available(values, variables, state.buckets)
            return
        iterations = values.arrays[state.iterations.name if values.is_named else 0]
        self._restore_slots(states, int(iterations), config)
        values.assign_available(leading)
        self._custom_variables = [
            each for each in self._custom_variables if not any(each is other for other in trailing)
        ]
        for variable in trailing:
            self.add_custom_variable(variable)

    def _unpack(
        self, values: PackedValues, parameters: Sequence[ParameterInfo], config: OptimizerConfig
    ) -> list[VariableState]:
        """Return the slots in `values`, and defer the values of a subclass's later variables."""
        leading, _ = self._split_around_slots()
        result = unpack_values(values, leading, parameters, self._state, self._rule, config)
        build = type(self._rule).build  # type: ignore[attr-defined]
        has_custom_build = not build.__module__.startswith("keras_adaptive.")
        if result is None or (result.trailing_arrays and not has_custom_build):
            raise IncompatibleStateError(
                f"its {len(values.arrays)} arrays do not match the slots of the model's "
                f"{len(parameters)} variables"
            )
        if values.is_named:
            self._pending_named_values = result.trailing_arrays
        else:
            self._pending_custom_values = list(result.trailing_arrays.values())
        return result.states

    def _split_around_slots(self) -> tuple[list[Variable], list[Variable]]:
        """Return the variables before the first slot, and a subclass's variables after it."""
        slot_ids = {id(each) for bucket in self._state.buckets for each in bucket.slot_variables}
        slot_ids |= {id(bucket.start_step) for bucket in self._state.buckets}
        variables = self._get_value_variables()
        leading = list(takewhile(lambda variable: id(variable) not in slot_ids, variables))
        leading_ids = set(map(id, leading))
        return leading, [each for each in self._custom_variables if id(each) not in leading_ids]

    def save(self, store: Any) -> None:
        state = self._state
        states = _read_slots(state)
        # Positional matching relies on the trainable variables being first, in order.
        trainable = [states.pop(each) for each in state.get_parameters(state.trainable_variables)]
        custom_values = [variable.numpy() for variable in self._custom_variables]
        StateDict(
            method_name=self._method_name,
            scalars=self._read_scalars(),
            initial_learning_rate=state.learning_rate.initial_value,
            variables=[*trainable, *states.values(), *self._pending_states],
            custom_variables=custom_values + self._pending_custom_values,
        ).write(store)

    def load(self, store: Any, config: OptimizerConfig) -> None:
        if not list(store.keys()):
            return
        try:
            saved = StateDict.read(store)
            # `RMSProp` and `RMSprop` are one method.
            if saved.method_name.lower() != self._method_name.lower():
                raise IncompatibleStateError(f"it was saved by {saved.method_name}")
            if self._state.buckets:
                self._restore_slots(saved.variables, int(saved.scalars["iterations"]), config)
            else:
                self._pending_states, self._pending_packed_values = saved.variables, None
                self._scalars_before_load = self._read_scalars()
        except IncompatibleStateError as error:
            warn_state_dropped(self._method_name, error)
            return
        for variable, value in zip(self._custom_variables, saved.custom_variables, strict=False):
            variable.assign(value)
        self._pending_custom_values = saved.custom_variables[len(self._custom_variables) :]
        if self._has_different_learning_rate(saved):
            saved.scalars.pop("learning_rate", None)
        elif saved.initial_learning_rate is not None:
            self._state.learning_rate.initial_value = saved.initial_learning_rate
        self._assign_scalars(self._inherit_shared_scalars(saved.scalars))

    def _inherit_shared_scalars(self, scalars: Mapping[str, float]) -> dict[str, float]:
        """Give a group that was added after saving the values of the ungrouped variables."""
        self._state.create_shared_variables(self._rule)
        inherited = {
            f"shared.{get_shared_key(name, group)}": scalars[f"shared.{name}"]
            for group, variables in self._state.shared_by_group.items()
            for name in variables
            if f"shared.{name}" in scalars
        }
        return {**inherited, **scalars}

    def _restore_slots(
        self, states: list[VariableState], iterations: int, config: OptimizerConfig
    ) -> None:
        """Restore into a built optimizer, and bucket again if the saved options require it."""
        state = self._state
        parameters = state.get_parameters(state.trainable_variables)
        matches = match_states(parameters, states)
        resolved = resolve_role_options(parameters, matches, self._rule, config)
        role_options = [
            options if parameter in matches else state.role_options[parameter]
            for parameter, options in zip(parameters, resolved, strict=True)
        ]
        current_options = [state.role_options[parameter] for parameter in parameters]
        start_steps = _get_start_steps(parameters, matches, iterations)
        by_parameter = dict(zip(parameters, start_steps, strict=True))
        has_start_steps = all(_can_store_start_steps(each, by_parameter) for each in state.buckets)
        # A train function that is already traced would keep using the old variables.
        if state.is_captured and not has_start_steps:
            current = sorted({bucket.get_start_step() for bucket in state.buckets})
            raise IncompatibleStateError(
                f"its start steps {sorted(set(start_steps))} differ from this optimizer's "
                f"{current}. Load the state into a new optimizer"
            )
        if state.is_captured:
            for each, saved, used in zip(parameters, role_options, current_options, strict=True):
                if saved.view != used.view:
                    raise IncompatibleStateError(
                        f"it has the matrix view {saved.view} for {each.path!r}, but this "
                        f"optimizer has {used.view}. Load the state into a new optimizer"
                    )
        elif not has_start_steps or role_options != current_options:
            state.remove_parameters()
            state.add_parameters(parameters, start_steps, role_options, self._rule, config)
            self._update_record(parameters, config)
        _assign_slots(state.buckets, matches, iterations)
        self._defer_unmatched(states, matches)

    def _defer_unmatched(self, states: list[VariableState], matches: Matches) -> None:
        """Keep the state of variables that are currently frozen, until a `build` adds them."""
        matched = set(matches.values())
        unmatched = [state for state in states if state not in matched]
        self._pending_states = [replace(state, is_inactive=True) for state in unmatched]
        self._allow_positional = is_positional(matches)

    def _has_different_learning_rate(self, saved: StateDict) -> bool:
        """Return True if the constructor's `learning_rate` differs from the saved one.

        The saved one is then not restored, as is appropriate for fine-tuning.
        """
        initial = self._state.learning_rate.initial_value
        values = {saved.initial_learning_rate, saved.scalars.get("learning_rate")}
        return initial is not None and not any(
            value is not None and math.isclose(initial, value, rel_tol=1e-6) for value in values
        )

    def _drop_pending_state(self, reason: object) -> None:
        self._pending_states, self._pending_custom_values = [], []
        self._assign_scalars(self._scalars_before_load)
        warn_state_dropped(self._method_name, reason)

    def _get_iterations(self) -> int:
        return int(self._state.iterations.numpy())

    def _get_scalar_variables(self) -> dict[str, Variable]:
        """Return the scalar state by its keys in saved files."""
        state, learning_rate = self._state, self._state.learning_rate
        state.create_shared_variables(self._rule)
        learning_rate_key = "rate_factor" if learning_rate.is_scheduled else "learning_rate"
        return {
            "iterations": state.iterations,
            learning_rate_key: learning_rate.variable,
            "skipped_updates": state.skipped_updates,
            "skip_streak": state.consecutive_skips,
            "accumulated_batches": state.accumulated_batches,
            "holds_average": state.holds_average,
        } | {f"shared.{name}": variable for name, variable in state.shared.items()}

    def _read_scalars(self) -> dict[str, float]:
        return {key: each.numpy().item() for key, each in self._get_scalar_variables().items()}

    def _assign_scalars(self, values: Mapping[str, float]) -> None:
        for key, variable in self._get_scalar_variables().items():
            if key in values:
                variable.assign(values[key])


def _get_start_steps(
    parameters: Sequence[ParameterInfo], matches: Matches, default: int
) -> list[int]:
    return [matches[each].start_step if each in matches else default for each in parameters]


def _can_store_start_steps(bucket: Bucket, start_steps: Mapping[ParameterInfo, int]) -> bool:
    steps = {start_steps[member] for member in bucket.members if member in start_steps}
    return steps <= {0} or (len(steps) == 1 and bucket.start_step is not None)


def _has_same_layout(values: PackedValues, variables: Sequence[Variable]) -> bool:
    return len(values.arrays) == len(variables) and bool(values.match(get_signature(variables)))


def _dequantize_values(values: PackedValues) -> PackedValues:
    """Return `values` with one array in place of the codes and the scales of each int8 slot."""
    arrays = dict(values.arrays)
    for key, codes in values.arrays.items():
        scale_key = key + (quantization.SCALE_NAME_SUFFIX if values.is_named else 1)
        if scale_key in arrays and quantization.is_quantized_pair(codes, arrays[scale_key]):
            arrays[key] = quantization.dequantize(QuantizedTensor(codes, arrays.pop(scale_key)))
    return replace(values, arrays=arrays if values.is_named else dict(enumerate(arrays.values())))


def _assign_available(
    values: PackedValues, variables: Sequence[Variable], buckets: Sequence[Bucket]
) -> None:
    """Assign those of `variables` that have an array in the dequantized `values`."""
    arrays = dict(values.arrays)
    for bucket in buckets:
        for name in bucket.scales:
            if (array := arrays.pop(bucket.slots[name].name, None)) is not None:
                _assign_slot_array(bucket, name, array)
    replace(values, arrays=arrays).assign_available(variables)


def _read_slot_array(bucket: Bucket, name: str) -> np.ndarray:
    """Return the value of a slot. That of an int8 slot is exact in bfloat16."""
    array = bucket.slots[name].numpy()
    if name not in bucket.scales:
        return array
    quantized = QuantizedTensor(array, bucket.scales[name].numpy())
    return quantization.dequantize(quantized).astype("bfloat16")


def _assign_slot_array(bucket: Bucket, name: str, array: np.ndarray) -> None:
    variable = bucket.slots[name]
    if name in bucket.scales:
        array, scales = quantization.quantize(array, tuple(bucket.scales[name].shape))
        bucket.scales[name].assign(scales)
    variable.assign(array.astype(variable.dtype, copy=False))


def _read_slots(state: OptimizerState) -> Matches:
    states: Matches = {}
    active = set(state.get_unfrozen_parameters())
    for bucket in state.buckets:
        start_step = bucket.get_start_step()
        for member in bucket.members:
            is_inactive = member not in active
            states[member] = VariableState(
                member.path,
                member.shape,
                start_step,
                is_inactive,
                role_options=state.role_options[member],
            )
        for name in bucket.slots:
            arrays = bucket.unpack_array(_read_slot_array(bucket, name))
            for member, array in zip(bucket.members, arrays, strict=True):
                states[member].slots[name] = np.array(array)
    return states


def _assign_slots(buckets: Sequence[Bucket], matches: Matches, iterations: int) -> None:
    """Assign the saved slots. An unmatched variable gets zeros, and `iterations` as start step."""
    for bucket in buckets:
        states = [matches.get(member) for member in bucket.members]
        for name, variable in bucket.slots.items():
            packed = np.zeros(variable.shape, bucket.compute_dtype)
            for view, state in zip(bucket.unpack_array(packed), states, strict=True):
                if state is not None:
                    view[...] = state.slots[name]
            _assign_slot_array(bucket, name, packed)
        if bucket.start_step is not None:
            bucket.start_step.assign(iterations if states[0] is None else states[0].start_step)
