"""The TensorFlow backend: an update is one XLA function per replica that captures the variables."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import keras
import tensorflow as tf

from keras_adaptive._keras_compat import (
    add_optimization_barrier,
    call_concrete_function,
    hide_variables_from_tf_function,
    is_tracing_for_xla,
    strategy_uses_merge_call,
)
from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends.device_scope import get_scoped_device_type
from keras_adaptive.backends.protocol import ReplicaFunction, RowGradient, Update
from keras_adaptive.backends.tensorflow_rows import PaddedSlices

no_autograph = tf.autograph.experimental.do_not_convert

# The replica's device during an update that runs in replica context, without `merge_call`.
_REPLICA_DEVICE: ContextVar[str | None] = ContextVar("replica_device", default=None)


@contextmanager
def outside_trace() -> Iterator[None]:
    with tf.init_scope(), hide_variables_from_tf_function():
        yield


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(_get_tf_variable(variable))


def write(variable: Variable, value: Tensor) -> None:
    target = _get_tf_variable(variable)
    if device := _REPLICA_DEVICE.get():
        # Assigning to the mirrored variable would aggregate `value` across replicas again.
        copies = tf.distribute.get_strategy().experimental_local_results(target)
        target = next((copy for copy in copies if copy.device == device), target)
    target.assign(value, read_value=False)


def _get_tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def convert_scalar(value: Any, dtype: str) -> Tensor:
    return cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    concatenated = tf.concat(list(tensors), 0) if tensors[0].shape.rank else tf.stack(tensors)
    return tf.reshape(concatenated, [-1])


def split(concatenated: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    if not shapes[0]:
        return tf.unstack(concatenated, len(shapes))
    row_counts = [shape[0] for shape in shapes]
    rows = tf.reshape(concatenated, [sum(row_counts), *shapes[0][1:]])
    return tf.split(rows, row_counts) if len(shapes) > 1 else [rows]


def convert_gradient(gradient: Any, dtype: str) -> Tensor:
    if isinstance(gradient, tf.Tensor):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        # Its constructor also accepts lists and arrays.
        values, indices = map(tf.convert_to_tensor, (gradient.values, gradient.indices))
        shape = None if gradient.dense_shape is None else tf.convert_to_tensor(gradient.dense_shape)
        return tf.IndexedSlices(values, indices, shape)
    if isinstance(gradient, tf.SparseTensor):
        return tf.scatter_nd(gradient.indices, gradient.values, gradient.dense_shape)
    return keras.ops.convert_to_tensor(gradient, dtype)


def is_sparse(gradient: Tensor) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def densify(gradient: Tensor, shape: Shape, dtype: str) -> Tensor:
    rows = tf.math.unsorted_segment_sum(tf.cast(gradient.values, dtype), gradient.indices, shape[0])
    return tf.ensure_shape(rows, shape)


def create_row_gradient(gradient: Tensor, shape: Shape, dtype: str) -> RowGradient:
    return PaddedSlices.from_indexed_slices(gradient, shape, dtype)


def compute_gradients[T](
    function: Callable[[list[Tensor]], tuple[Tensor, T]], inputs: list[Tensor]
) -> tuple[list[Tensor | None], T]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        output, auxiliary = function(inputs)
    return tape.gradient(output, inputs), auxiliary


def compile_update(update: Update) -> ReplicaFunction:
    return _CompiledUpdate(update)


class _CompiledUpdate:
    """Packs and unpacks small tensors with TensorFlow kernels, around one XLA call.

    Unpacking inside XLA would compile a kernel for every variable.
    """

    def __init__(self, update: Update) -> None:
        self._update = update
        self._functions: dict[tuple[str | None, bool], Callable[..., Any]] = {}
        self._concrete_functions: dict[Hashable, Any] = {}

    def __call__(self, device: str | None, gradients: list[Tensor], *scalars: Tensor) -> None:
        if not self._update.jit_compile:
            self._update.run(self._update.compute, gradients, *scalars)
            return
        # An enclosing XLA function compiles the update anyway. Nesting `jit_compile=True` in it
        # aborts the process if a `tf.switch_case` in a loop depends on the nested function.
        jit_compile = tf.executing_eagerly() or not is_tracing_for_xla()
        if jit_compile and self._update.compile_delay and not tf.executing_eagerly():
            self._update.run(self._compute_with_delay, gradients, *scalars)
            return
        key = (device, jit_compile)
        if key not in self._functions:
            # A new partial gives each device a separate trace cache.
            compute = partial(self._update.compute)
            self._functions[key] = tf.function(
                compute, jit_compile=jit_compile or None, autograph=False
            )
        run = partial(self._update.run, self._functions[key])
        if tf.executing_eagerly():
            self._call_as_graph(run, device, gradients, scalars)
        else:
            run(gradients, *scalars)

    def _compute_with_delay(self, *arguments: Any) -> list[Tensor]:
        """Run one graph with TensorFlow's kernels at first. XLA compiles it when it first runs."""
        graph = tf.function(self._update.compute, autograph=False).get_concrete_function(*arguments)
        compiled = tf.function(lambda *each: graph(*each), jit_compile=True, autograph=False)
        is_due = tf.cast(read(self._update.iterations) >= self._update.compile_delay, tf.int32)
        branches = [lambda: [*graph(*arguments), 0], lambda: [*compiled(*arguments), 0]]
        return tf.switch_case(is_due, branches)[:-1]

    def _call_as_graph(
        self, run: Callable[..., None], device: str | None, gradients: list[Tensor], scalars: Any
    ) -> None:
        """Bypass `tf.function` dispatch, which is slower than the update for many arguments."""
        flat_arguments = []
        signature: list[tuple[Any, ...]] = []
        for value in (*gradients, *scalars):
            if isinstance(value, tf.IndexedSlices):
                flat_arguments += [value.values, value.indices]
                signature.append((value.dtype, value.values.shape[1:], value.indices.dtype))
            elif value is None:
                signature.append(())
            else:
                flat_arguments.append(value)
                signature.append((value.dtype, value.shape))
        key = (device, *signature)
        if key not in self._concrete_functions:
            specs = [_create_spec(*entry) if entry else None for entry in signature]
            self._concrete_functions[key] = tf.function(run, autograph=False).get_concrete_function(
                specs[: len(gradients)], *specs[len(gradients) :]
            )
        call_concrete_function(self._concrete_functions[key], flat_arguments)


def _create_spec(
    dtype: tf.DType, shape: tf.TensorShape, index_dtype: tf.DType | None = None
) -> Any:
    if index_dtype is None:
        return tf.TensorSpec(shape, dtype)
    return tf.IndexedSlicesSpec([None, *shape], dtype, index_dtype)


def trace_function[F: Callable[..., Any]](function: F) -> F:
    return tf.function(function, autograph=False, reduce_retracing=True)


def compile_function[F: Callable[..., Any]](function: F) -> F:
    compiled = tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)

    @wraps(function)
    def call_function(*arguments: Any) -> Any:
        is_nested = not tf.executing_eagerly() and is_tracing_for_xla()  # See `_CompiledUpdate`.
        return (function if is_nested else compiled)(*arguments)

    return call_function  # type: ignore[return-value]


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return tf.matmul(a, b, adjoint_a=transpose_a, adjoint_b=transpose_b)


def clip(tensor: Tensor, limit: float) -> Tensor:
    return tf.raw_ops.ClipByValue(t=tensor, clip_value_min=-limit, clip_value_max=limit)


def prevent_fusion(tensor: Tensor) -> Tensor:
    is_compiled = not tf.executing_eagerly() and is_tracing_for_xla()
    return add_optimization_barrier(tensor) if is_compiled else tensor


def run_if(
    condition: Tensor,
    function: Callable[[], list[Tensor]],
    default: list[Tensor],
    variables: Sequence[Variable],
) -> list[Tensor]:
    # Each branch must have an output. With `tf.cond`, XLA would execute both branches.
    branches = [lambda: [*default, 0], lambda: [*function(), 0]]
    return tf.switch_case(tf.cast(condition, tf.int32), branches)[:-1]


def raise_if(condition: Tensor, error_type: type[Exception], message: str) -> None:
    # XLA drops assertions, so this has no effect when the whole train step is compiled.
    if not tf.executing_eagerly():
        tf.debugging.Assert(tf.logical_not(condition), [message])
    elif condition:
        raise error_type(message)


def call_with_control_flow(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    try:
        return function(*arguments)
    except tf.errors.OperatorNotAllowedInGraphError:
        return tf.autograph.to_graph(function)(*arguments)


def accelerator() -> bool:
    device_type = get_scoped_device_type() or _parse_device_type(tf.identity(0.0).device)
    return device_type != "cpu" if device_type else bool(tf.config.get_visible_devices("GPU"))


def get_device_type(variable: Variable) -> str | None:
    return _parse_device_type(_get_tf_variable(variable).device)


def _parse_device_type(device: str) -> str | None:
    return (tf.DeviceSpec.from_string(device).device_type or "").lower() or None


@contextmanager
def full_precision() -> Iterator[None]:
    """Disable TensorFloat-32 for the ops and graphs that are executed inside, then restore it.

    The switch is process-wide and is read at execution, so it has no effect during tracing.
    """
    config = tf.config.experimental
    if not (tf.executing_eagerly() and config.tensor_float_32_execution_enabled()):
        yield
        return
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(True)


def get_replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def sum_over_replicas(tensors: list[Tensor]) -> list[Tensor]:
    if get_replica_count() == 1:
        return tensors
    return tf.distribute.get_replica_context().all_reduce("sum", tensors)


def is_true_on_all_replicas(condition: Tensor) -> Tensor:
    [false_count] = sum_over_replicas([tf.cast(tf.logical_not(condition), tf.float32)])
    return false_count == 0


def run_on_replicas(
    function: ReplicaFunction, gradients: list[Tensor], anchor: Variable, *scalars: Tensor
) -> None:
    if not tf.distribute.has_strategy():
        function(None, gradients, *scalars)
        return
    context, anchor = tf.distribute.get_replica_context(), _get_tf_variable(anchor)
    if context is None:
        raise RuntimeError("Under a strategy, apply gradients inside `strategy.run`.")
    strategy = context.strategy
    if not strategy.extended.variable_created_in_scope(anchor):
        raise RuntimeError("Create the optimizer inside `strategy.scope()`, like the model.")

    def update_in_replica_context(copy: tf.Variable, sums: list[Tensor]) -> None:
        token = _REPLICA_DEVICE.set(copy.device)
        try:
            function(copy.device, sums, *scalars)
        finally:
            _REPLICA_DEVICE.reset(token)

    def update_in_cross_replica_context(_: Any, gradients: list[Any], scalars: Any) -> None:
        sums = strategy.extended.batch_reduce_to("sum", [(each, anchor) for each in gradients])
        scalars = tf.nest.map_structure(
            lambda value: strategy.experimental_local_results(value)[0], scalars
        )
        strategy.extended.update(
            anchor, lambda copy, sums: function(copy.device, sums, *scalars), (sums,), group=False
        )

    if strategy_uses_merge_call():
        context.merge_call(update_in_cross_replica_context, (gradients, scalars))
    else:
        # On GPUs under XLA, each replica is compiled separately and `merge_call` is an error.
        sums = context.all_reduce("sum", gradients)
        strategy.extended.update(anchor, update_in_replica_context, (sums,), group=False)
