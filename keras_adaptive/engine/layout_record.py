"""A description of the buckets, stored in `optimizer.variables` for the formats that save those.

A new optimizer derives the buckets from its model's trainable variables. That is not possible after
layers were frozen or unfrozen during training, so the optimizer then keeps this record. It is a
prefix followed by compressed JSON, in a uint8 variable.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_adaptive._types import Variable
from keras_adaptive.engine.buckets import Bucket, ParameterOptions
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.state_dict import (
    IncompatibleStateError,
    VariableState,
    decode_role_options,
    encode_role_options,
)
from keras_adaptive.parameters.roles import ParameterInfo, Role

VARIABLE_NAME = "layout_record"
_PREFIX = b"keras-adaptive layout 1\n"


def is_record(array: np.ndarray) -> bool:
    is_bytes = array.dtype == "uint8" and array.ndim == 1
    return is_bytes and array[: len(_PREFIX)].tobytes() == _PREFIX


def encode_layout(
    state: OptimizerState, trainable: Sequence[ParameterInfo], variables: Sequence[Variable]
) -> bytes:
    """Describe the buckets of `state`. `variables` are the optimizer's, without the record."""
    # An int8 slot is loaded as one array, so its scales have no index.
    scale_ids = {id(each) for bucket in state.buckets for each in bucket.scales.values()}
    indexed = enumerate(each for each in variables if id(each) not in scale_ids)
    keys = {id(each): {"name": each.name, "index": index} for index, each in indexed}
    positions = {parameter: index for index, parameter in enumerate(trainable)}
    buckets = [
        {
            "members": [
                {
                    "path": member.path,
                    "shape": member.shape,
                    "position": positions.get(member),
                    "role_options": encode_role_options(state.role_options[member]),
                }
                for member in bucket.members
            ],
            "is_stacked": bucket.is_stacked,
            "slots": {name: keys[id(variable)] for name, variable in bucket.slots.items()},
            "joined_at": keys.get(id(bucket.start_step)),
        }
        for bucket in state.buckets
    ]
    return _PREFIX + zlib.compress(json.dumps(buckets).encode())


def decode_states(
    record: bytes, arrays: Mapping[Any, np.ndarray], is_named: bool
) -> tuple[list[VariableState], set[Any]]:
    """Return the state of each variable, trainable ones first, and the keys of the arrays used."""
    used_keys = set()

    def get_array(keys: Mapping[str, Any]) -> np.ndarray:
        if (key := keys["name" if is_named else "index"]) not in arrays:
            raise IncompatibleStateError(f"it has no value for {keys['name']!r}")
        used_keys.add(key)
        return arrays[key]

    trainable, frozen = {}, []
    for entry in json.loads(zlib.decompress(record.removeprefix(_PREFIX))):
        start_step = int(get_array(entry["joined_at"])) if entry["joined_at"] else 0
        states = []
        for member in entry["members"]:
            state = VariableState(member["path"], tuple(member["shape"]), start_step)
            state.role_options = decode_role_options(member["role_options"])
            state.is_inactive = member["position"] is None
            if state.is_inactive:
                frozen.append(state)
            else:
                trainable[member["position"]] = state
            states.append(state)
        bucket = _create_placeholder_bucket(states, entry["is_stacked"])
        for name, keys in entry["slots"].items():
            for state, array in zip(states, bucket.unpack_array(get_array(keys)), strict=True):
                state.slots[name] = array
    return [*map(trainable.__getitem__, sorted(trainable)), *frozen], used_keys


def _create_placeholder_bucket(states: Sequence[VariableState], is_stacked: bool) -> Bucket:
    """Return a bucket with the shapes of `states` and no variables, which can unpack arrays."""
    members = [ParameterInfo(None, s.path, s.shape, "float32", True, Role.OTHER) for s in states]
    return Bucket(members, ParameterOptions("float32", False, 1.0, None, 0), is_stacked)
