"""The saved form of an optimizer's state.

Format 2 is a JSON `header`, and one array `<variable index>.<slot name>` per slot. Each array has
the shape of a single variable, so the format does not depend on bucketing. An int8 slot is saved
as its values, which are exact in bfloat16. The variables that a
subclass created with `add_variable` are `extra.<index>`. Format 1 has no `role_options` in the
header, so `role_options.infer_role_options_v1` reconstructs them. All keys are spelled out in
this module and in `serialization.py`, so that renaming an attribute cannot change the format.
"""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from keras_adaptive._types import Shape
from keras_adaptive.engine.role_options import RoleOptions
from keras_adaptive.parameters.routing import MatrixView

FORMAT_VERSION = 2


class StateWarning(UserWarning):
    """Saved optimizer state is incompatible with the optimizer, and was not restored.

    Example:
        >>> import warnings
        >>> import keras_adaptive as ka
        >>> ka.SGD().save_own_variables(store := {})
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     ka.Adam().load_own_variables(store)
        >>> caught[0].category is ka.StateWarning
        True
    """


class IncompatibleStateError(Exception):
    """Saved state cannot be restored. It is caught and reported by `warn_state_dropped`."""


def warn_state_dropped(method_name: str, reason: object) -> None:
    warnings.warn(
        f"The saved optimizer state was dropped, and {method_name} continues without it: {reason}.",
        StateWarning,
        stacklevel=2,
    )


@dataclass(eq=False)
class VariableState:
    """The slots of one model variable."""

    path: str
    shape: Shape
    start_step: int
    # Whether the variable was frozen, or not among the optimizer's variables, when it was saved.
    is_inactive: bool = False
    slots: dict[str, np.ndarray] = field(default_factory=dict)
    # None for state that was created in format 1.
    role_options: RoleOptions | None = None


@dataclass
class StateDict:
    """The complete state of an optimizer, in host memory."""

    method_name: str
    scalars: dict[str, float]
    initial_learning_rate: float | None
    variables: list[VariableState]
    custom_variables: list[np.ndarray]

    def write(self, store: Any) -> None:
        header = {
            "format": FORMAT_VERSION,
            "method": self.method_name,
            "scalars": self.scalars,
            "given_rate": self.initial_learning_rate,
            "variables": [
                {
                    "path": variable.path,
                    "shape": variable.shape,
                    "joined_at": variable.start_step,
                    "is_idle": variable.is_inactive,
                    "slots": list(variable.slots),
                    "role_options": encode_role_options(variable.role_options),
                }
                for variable in self.variables
            ],
            "extras": len(self.custom_variables),
        }
        store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8).copy()
        for index, variable in enumerate(self.variables):
            for name, array in variable.slots.items():
                store[f"{index}.{name}"] = array
        for index, array in enumerate(self.custom_variables):
            store[f"extra.{index}"] = array

    @classmethod
    def read(cls, store: Any) -> Self:
        if "header" not in store:
            raise IncompatibleStateError("it was not saved by a keras-adaptive optimizer")
        header = read_header(store)
        if header["format"] > FORMAT_VERSION:
            raise ValueError(
                f"The optimizer state has format version {header['format']}, and this release "
                f"reads up to version {FORMAT_VERSION}. Upgrade keras-adaptive."
            )
        variables = [
            VariableState(
                path=entry["path"],
                shape=tuple(entry["shape"]),
                start_step=entry["joined_at"],
                is_inactive=entry["is_idle"],
                slots={name: np.asarray(store[f"{index}.{name}"]) for name in entry["slots"]},
                role_options=decode_role_options(entry.get("role_options")),
            )
            for index, entry in enumerate(header["variables"])
        ]
        return cls(
            method_name=header["method"],
            scalars=header["scalars"],
            initial_learning_rate=header["given_rate"],
            variables=variables,
            custom_variables=[np.asarray(store[f"extra.{i}"]) for i in range(header["extras"])],
        )


def read_header(store: Any) -> dict[str, Any]:
    return json.loads(np.asarray(store["header"]).tobytes())


def encode_role_options(options: RoleOptions | None) -> dict[str, Any] | None:
    if options is None:
        return None
    return {"view": options.view and options.view.to_json(), "is_decayed": options.is_decayed}


def decode_role_options(data: dict[str, Any] | None) -> RoleOptions | None:
    if data is None:
        return None
    return RoleOptions(data["view"] and MatrixView.from_json(data["view"]), data["is_decayed"])
