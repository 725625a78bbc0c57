"""The part of the `Backend` protocol that JAX and torch implement identically.

Neither has replicas: JAX runs one program over sharded arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends.protocol import ReplicaFunction

__all__ = [
    "call_with_control_flow",
    "cast",
    "clip",
    "concatenate_flat",
    "convert_scalar",
    "create_row_gradient",
    "get_replica_count",
    "is_true_on_all_replicas",
    "matmul",
    "no_autograph",
    "run_on_replicas",
    "sum_over_replicas",
    "write",
]


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    has_dtype = keras.backend.standardize_dtype(tensor.dtype) == dtype
    return tensor if has_dtype else ops.cast(tensor, dtype)


def convert_scalar(value: Any, dtype: str) -> Tensor:
    # The addition makes a copy, so that JAX can donate the original, and removes the weak type,
    # which would cause retracing.
    return ops.convert_to_tensor(value, dtype) + np.dtype(dtype).type(0)


def concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    return ops.concatenate([tensor.reshape(-1) for tensor in tensors])


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def clip(tensor: Tensor, limit: float) -> Tensor:
    return ops.clip(tensor, -limit, limit)


def create_row_gradient(gradient: Tensor, shape: Shape, dtype: str) -> None:
    return None


def no_autograph[F: Callable[..., Any]](function: F) -> F:
    return function


def call_with_control_flow(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def get_replica_count() -> int:
    return 1


def sum_over_replicas(tensors: list[Tensor]) -> list[Tensor]:
    return tensors


def is_true_on_all_replicas(condition: Tensor) -> Tensor:
    return condition


def run_on_replicas(
    function: ReplicaFunction, gradients: list[Tensor], anchor: Variable, *scalars: Tensor
) -> None:
    function(None, gradients, *scalars)
