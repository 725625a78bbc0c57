"""The JAX backend: an update is a jitted pure function of the variables' values."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import keras
from jax.experimental import sparse
from keras import ops

from keras_adaptive._keras_compat import in_stateless_scope
from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends.common import *  # noqa: F403
from keras_adaptive.backends.device_scope import get_scoped_device_type
from keras_adaptive.backends.protocol import ReplicaFunction, Update

outside_trace = jax.ensure_compile_time_eval
trace_function = compile_function = jax.jit
prevent_fusion = jax.lax.optimization_barrier


def read(variable: Variable) -> Tensor:
    return variable.value


def split(concatenated: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    vectors = jax.lax.split(concatenated.reshape(-1), [math.prod(shape) for shape in shapes])
    return [vector.reshape(shape) for vector, shape in zip(vectors, shapes, strict=True)]


def convert_gradient(gradient: Any, dtype: str) -> Tensor:
    is_tensor = isinstance(gradient, jax.Array) or is_sparse(gradient)
    return gradient if is_tensor else ops.convert_to_tensor(gradient, dtype)


def is_sparse(gradient: Tensor) -> bool:
    return isinstance(gradient, sparse.JAXSparse)


def densify(gradient: Tensor, shape: Shape, dtype: str) -> Tensor:
    return gradient.astype(dtype).todense()


def compute_gradients[T](
    function: Callable[[list[Tensor]], tuple[Tensor, T]], inputs: list[Tensor]
) -> tuple[list[Tensor | None], T]:
    return jax.grad(function, has_aux=True)(inputs)


def compile_update(update: Update) -> ReplicaFunction:
    variables = update.state_variables + update.weight_variables

    def run_stateless(state: list[Tensor], weights: list[Tensor], *arguments: Any) -> list[Tensor]:
        run = partial(update.run, update.compute, *arguments)
        return _call_stateless(run, variables, state + weights)[1]

    without_donation = jax.jit(run_stateless)
    # Weights are never donated, because they may share a buffer with a user's array.
    with_donation = jax.jit(run_stateless, donate_argnums=0)

    def run_update(device: str | None, gradients: list[Tensor], *scalars: Tensor) -> None:
        if not update.jit_compile:
            update.run(update.compute, gradients, *scalars)
            return
        # In a stateless scope, the caller owns the buffers.
        compiled = without_donation if in_stateless_scope() else with_donation
        state = [variable.value for variable in update.state_variables]
        weights = [variable.value for variable in update.weight_variables]
        _assign_all(variables, compiled(state, weights, gradients, *scalars))

    return run_update


def run_if(
    condition: Tensor,
    function: Callable[[], list[Tensor]],
    default: list[Tensor],
    variables: Sequence[Variable],
) -> list[Tensor]:
    values = [variable.value for variable in variables]
    result, values = jax.lax.cond(
        condition, lambda: _call_stateless(function, variables, values), lambda: (default, values)
    )
    _assign_all(variables, values)
    return result


def raise_if(condition: Tensor, error_type: type[Exception], message: str) -> None:
    def raise_error() -> None:
        raise error_type(message)

    if isinstance(condition, jax.core.Tracer):
        jax.lax.cond(condition, lambda: jax.debug.callback(raise_error), lambda: None)
    elif condition:
        raise_error()


def accelerator() -> bool:
    # `jax.default_device` accepts a device or a platform name.
    default = jax.config.jax_default_device or jax.default_backend()
    return (get_scoped_device_type() or getattr(default, "platform", default)) != "cpu"


def get_device_type(variable: Variable) -> str | None:
    value = variable.value
    # An uncommitted array moves to the default device when it is used.
    if isinstance(value, jax.core.Tracer) or not getattr(value, "committed", False):
        return None
    return next(iter(value.devices())).platform


def full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def _call_stateless[T](
    function: Callable[[], T], variables: Sequence[Variable], values: Sequence[Tensor]
) -> tuple[T, list[Tensor]]:
    """Return the result of `function` with `variables` set to `values`, and their new values."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        result = function()
    return result, [scope.get_current_value(variable) for variable in variables]


def _assign_all(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
