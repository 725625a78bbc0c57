"""Restoring from the values of `optimizer.variables`, in which slots are packed by bucket.

`set_weights`, legacy `.h5` files and `tf.train.Checkpoint` have these values in order. State trees
and Orbax have them by name. Unless they include a `layout_record`, each possible layout is tried.
"""

import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from keras import ops

from keras_adaptive._types import Shape, Variable
from keras_adaptive.engine import layout, layout_record
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.role_options import infer_role_options, infer_role_options_v1
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.state_dict import IncompatibleStateError, VariableState
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters.roles import ParameterInfo

# The number of variables that every optimizer has from its construction. All are scalars.
_SCALAR_COUNT = 6


@dataclass
class PackedValues:
    """Arrays by variable name, or by index in `optimizer.variables`."""

    arrays: dict[Any, np.ndarray]
    is_named: bool
    # Called with the optimizer's variables once they have their values.
    on_restored: Callable[[Sequence[Variable]], None] = lambda variables: None
    # The value of the layout record, which is not among `arrays`.
    record: bytes | None = None

    @classmethod
    def from_sequence(cls, values: Sequence[Any], **fields: Any) -> Self:
        arrays, record = _split_record(dict(enumerate(values)))
        return cls(dict(enumerate(arrays.values())), is_named=False, record=record, **fields)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        arrays, record = _split_record(values)
        return cls(arrays, is_named=True, record=record)

    @property
    def is_format_1(self) -> bool:
        """True if the counters are int32 beside an int64 step count, as in that release."""
        keys = ("iteration", "skipped_updates") if self.is_named else (0, 2)
        return [getattr(self.arrays.get(key), "dtype", None) for key in keys] == ["int64", "int32"]

    def match(self, signature: Sequence[tuple[str, Shape]]) -> list[Any] | None:
        """Return the key of each (name, shape) of a variable, or None if one has no array."""
        keys = [name if self.is_named else index for index, (name, _) in enumerate(signature)]
        shapes = [getattr(self.arrays.get(key), "shape", None) for key in keys]
        return keys if shapes == [shape for _, shape in signature] else None

    def check_scalars(self) -> None:
        if not self.is_named and self.match([("", ())] * _SCALAR_COUNT) is None:
            raise IncompatibleStateError("it was not saved by a keras-adaptive optimizer")

    def assign_available(self, variables: Sequence[Variable]) -> set[Any]:
        """Assign each of `variables` that has an array of its shape. Returns the keys used."""
        assigned = set()
        for index, variable in enumerate(variables):
            key = variable.name if self.is_named else index
            if key in self.arrays and self.arrays[key].shape == tuple(variable.shape):
                variable.assign(self.arrays[key].astype(variable.numpy().dtype))
                assigned.add(key)
        return assigned


@dataclass
class UnpackedValues:
    """The slots of each parameter, and the arrays of the variables that follow the slots."""

    states: list[VariableState]
    trailing_arrays: dict[Any, np.ndarray]


def get_signature(variables: Sequence[Variable]) -> list[tuple[str, Shape]]:
    return [(variable.name, tuple(variable.shape)) for variable in variables]


def unpack_values(
    values: PackedValues,
    leading_variables: Sequence[Variable],
    parameters: Sequence[ParameterInfo],
    state: OptimizerState,
    rule: UpdateRule,
    config: OptimizerConfig,
) -> UnpackedValues | None:
    """Split the slots, which follow `leading_variables`, by the layout that fits `values` best."""
    if values.record is not None:
        saved, used = layout_record.decode_states(values.record, values.arrays, values.is_named)
        if (leading_keys := values.match(get_signature(leading_variables))) is None:
            return None
        remaining = sorted(values.arrays.keys() - used - set(leading_keys))
        return UnpackedValues(saved, {key: values.arrays[key] for key in remaining})
    results = []
    for role_options, can_pack in _generate_layouts(values, parameters, rule, config):
        start_steps = [0] * len(parameters)
        buckets = state.plan_buckets(parameters, start_steps, role_options, rule, config, can_pack)
        slots = [(each, slot) for each in buckets for slot in layout.get_slots(each, rule, config)]
        signature = get_signature(leading_variables) + [
            (layout.get_variable_name(bucket, slot.name), bucket.get_packed_shape(slot.shape))
            for bucket, slot in slots
        ]
        if (keys := values.match(signature)) is None:
            continue
        states = {
            parameter: VariableState(parameter.path, parameter.shape, 0, role_options=options)
            for parameter, options in zip(parameters, role_options, strict=True)
        }
        for (bucket, slot), key in zip(slots, keys[len(leading_variables) :], strict=True):
            arrays = bucket.unpack_array(values.arrays[key])
            for member, array in zip(bucket.members, arrays, strict=True):
                states[member].slots[slot.name] = array
        trailing = {key: values.arrays[key] for key in sorted(values.arrays.keys() - set(keys))}
        results.append(UnpackedValues(list(states.values()), trailing))
    return min(results, key=lambda result: len(result.trailing_arrays), default=None)


def pop_state_tree_values(values_by_path: MutableMapping[str, Any], name: str) -> dict[str, Any]:
    """Remove and return the values of the optimizer `name` in a state tree, by variable name."""
    owners = {path: ["", *path.split("/")][-2] for path in values_by_path}
    if name not in owners.values():
        # An automatic name has a suffix that counts the instances in the process.
        get_stem = partial(re.sub, r"_\d+$", "")
        similar = {owner for owner in owners.values() if get_stem(owner) == get_stem(name)}
        name = similar.pop() if len(similar) == 1 else name
    paths = [path for path, owner in owners.items() if owner == name]
    return {path.rpartition("/")[2]: values_by_path.pop(path) for path in paths}


def _generate_layouts(
    values: PackedValues,
    parameters: Sequence[ParameterInfo],
    rule: UpdateRule,
    config: OptimizerConfig,
) -> Iterator[tuple[Any, Callable[[ParameterInfo], bool]]]:
    """Yield role options and a packing predicate, the most probable first."""
    can_pack = partial(layout.can_pack, rule=rule, config=config)
    if not values.is_format_1:
        yield infer_role_options(parameters, rule), can_pack
    options_v1 = infer_role_options_v1(parameters, rule)
    # The release of format 1 also packed for a rule that did not declare `is_elementwise`.
    yield options_v1, partial(can_pack, assume_elementwise=True)
    yield options_v1, can_pack


def _split_record(values: Mapping[Any, Any]) -> tuple[dict[Any, np.ndarray], bytes | None]:
    arrays = {key: _copy_to_host(value) for key, value in values.items()}
    key = next((key for key, array in arrays.items() if layout_record.is_record(array)), None)
    return arrays, None if key is None else arrays.pop(key).tobytes()


def _copy_to_host(value: Any) -> np.ndarray:
    # A copy, because on JAX an update donates the buffers of the state.
    return np.array(ops.convert_to_numpy(value) if ops.is_tensor(value) else value)
