"""The torch backend: an update runs eagerly."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from keras import ops

from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends.common import *  # noqa: F403
from keras_adaptive.backends.device_scope import get_scoped_device_type
from keras_adaptive.backends.protocol import ReplicaFunction, Update


def read(variable: Variable) -> Tensor:
    # Writes are in place, so they would otherwise change a value that was read earlier.
    return variable.value.detach().clone()


def split(concatenated: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    vectors = concatenated.reshape(-1).split([math.prod(shape) for shape in shapes])
    return [vector.reshape(shape) for vector, shape in zip(vectors, shapes, strict=True)]


def convert_gradient(gradient: Any, dtype: str) -> Tensor:
    return gradient if torch.is_tensor(gradient) else ops.convert_to_tensor(gradient, dtype)


def is_sparse(gradient: Tensor) -> bool:
    return gradient.is_sparse


def densify(gradient: Tensor, shape: Shape, dtype: str) -> Tensor:
    return gradient.to(getattr(torch, dtype)).to_dense()


def compute_gradients[T](
    function: Callable[[list[Tensor]], tuple[Tensor, T]], inputs: list[Tensor]
) -> tuple[list[Tensor | None], T]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output, auxiliary = function(inputs)
    return list(torch.autograd.grad(output, inputs, allow_unused=True)), auxiliary


def compile_update(update: Update) -> ReplicaFunction:
    def run_update(device: str | None, gradients: list[Tensor], *scalars: Tensor) -> None:
        with torch.no_grad():
            update.run(update.compute, gradients, *scalars)

    return run_update


def trace_function[F: Callable[..., Any]](function: F) -> F:
    return function


compile_function = trace_function


def prevent_fusion(tensor: Tensor) -> Tensor:
    return tensor


def run_if(
    condition: Tensor,
    function: Callable[[], list[Tensor]],
    default: list[Tensor],
    variables: Sequence[Variable],
) -> list[Tensor]:
    return function() if condition else default


def raise_if(condition: Tensor, error_type: type[Exception], message: str) -> None:
    if condition:
        raise error_type(message)


def outside_trace() -> AbstractContextManager[Any]:
    return nullcontext()


def accelerator() -> bool:
    return (get_scoped_device_type() or ops.zeros(()).device.type) != "cpu"


def get_device_type(variable: Variable) -> str | None:
    return variable.value.device.type


def full_precision() -> AbstractContextManager[Any]:
    # torch disables TensorFloat-32 for matrix products by default.
    return nullcontext()
