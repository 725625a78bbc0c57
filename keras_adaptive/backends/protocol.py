"""The interface between the engine and a backend module."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from keras_adaptive._types import Shape, Tensor, Variable


class Update(Protocol):
    """An update for a backend to compile."""

    jit_compile: bool
    # The number of updates that may run uncompiled before compiling pays, and their counter.
    compile_delay: int
    iterations: Variable
    # The variables that the update may read or write.
    state_variables: list[Variable]
    weight_variables: list[Variable]

    def run(self, compute: Callable[..., Any], gradients: list[Tensor], *scalars: Tensor) -> None:
        """Pack the inputs, call `compute`, and write the packed weights back."""

    @property
    def compute(self) -> Callable[..., Any]:
        """The part of `run` that must be compiled with XLA."""


class ReplicaFunction(Protocol):
    """Applies gradients on one replica. `device` is None without a distribution strategy."""

    def __call__(self, device: str | None, gradients: list[Tensor], *scalars: Tensor) -> None: ...


class RowIndexer(Protocol):
    """Reads and writes the rows of a table that a sparse gradient refers to."""

    def gather(self, table: Tensor) -> Tensor: ...

    def scatter(self, table: Tensor, rows: Tensor) -> Tensor: ...

    def zero_duplicates(self, rows: Tensor) -> Tensor:
        """Return `rows` with zeros for all but the first occurrence of each row index."""


class RowGradient(Protocol):
    """A sparse gradient that can be passed to a compiled function."""

    @property
    def has_rows(self) -> Tensor: ...

    def sum_duplicates(self) -> tuple[RowIndexer, Tensor]:
        """Return the row indices, and the total gradient of the row at each."""


class Backend(Protocol):
    """The functions of a backend module."""

    # Variables and tensors.

    def read(self, variable: Variable) -> Tensor:
        """Return the current value, which later writes do not change."""

    def write(self, variable: Variable, value: Tensor) -> None: ...

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Cast `tensor`, with no op if it already has `dtype`."""

    def convert_scalar(self, value: Any, dtype: str) -> Tensor: ...

    def concatenate_flat(self, tensors: Sequence[Tensor]) -> Tensor:
        """Concatenate into a vector. The shapes may differ only in the first axis."""

    def split(self, concatenated: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        """Invert `concatenate_flat`."""

    # Gradients.

    def convert_gradient(self, gradient: Any, dtype: str) -> Tensor:
        """Return a dense or sparse tensor. `dtype` applies only if `gradient` is neither."""

    def is_sparse(self, gradient: Tensor) -> bool: ...

    def densify(self, gradient: Tensor, shape: Shape, dtype: str) -> Tensor: ...

    def create_row_gradient(self, gradient: Tensor, shape: Shape, dtype: str) -> RowGradient | None:
        """Convert a sparse gradient, or return None if the backend cannot update single rows."""

    def compute_gradients[T](
        self, function: Callable[[list[Tensor]], tuple[Tensor, T]], inputs: list[Tensor]
    ) -> tuple[list[Tensor | None], T]:
        """Differentiate the first result of `function`, and also return its second result."""

    # Control flow and compilation.

    def compile_update(self, update: Update) -> ReplicaFunction: ...

    def trace_function[F: Callable[..., Any]](self, function: F) -> F:
        """Return `function` as a graph that is traced once per signature. torch runs it eagerly."""

    def compile_function[F: Callable[..., Any]](self, function: F) -> F:
        """Return `function`, traced for few signatures and compiled with XLA for each shape."""

    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        """Multiply batches of matrices, with no copy for a transpose."""

    def clip(self, tensor: Tensor, limit: float) -> Tensor:
        """Clip to ±`limit` in one pass over `tensor`."""

    def prevent_fusion(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, which XLA then stores instead of computing it in each consumer."""

    def run_if(
        self,
        condition: Tensor,
        function: Callable[[], list[Tensor]],
        default: list[Tensor],
        variables: Sequence[Variable],
    ) -> list[Tensor]:
        """Return `function()`, which may write `variables`, if `condition`; else `default`."""

    def raise_if(self, condition: Tensor, error_type: type[Exception], message: str) -> None:
        """Raise if `condition`. A traced program raises the backend's runtime error instead."""

    def outside_trace(self) -> AbstractContextManager[Any]:
        """Return a scope in which ops run eagerly even during tracing."""

    def no_autograph[F: Callable[..., Any]](self, function: F) -> F:
        """Exclude `function` from TensorFlow's AutoGraph conversion, which is slow."""

    def call_with_control_flow(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call a user function that may use Python's `if` on a tensor, where that is supported."""

    # Devices and replicas.

    def accelerator(self) -> bool:
        """Return True if the device in use is not a CPU.

        During an update, that is the device of the updated variables. Otherwise it is the
        default device, which `keras.device` can set.
        """

    def get_device_type(self, variable: Variable) -> str | None:
        """Return the lowercase device type, or None if `variable` follows the default device."""

    def full_precision(self) -> AbstractContextManager[Any]:
        """Return a scope in which float32 matrix products do not use TensorFloat-32."""

    def get_replica_count(self) -> int: ...

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]: ...

    def is_true_on_all_replicas(self, condition: Tensor) -> Tensor: ...

    def run_on_replicas(
        self, function: ReplicaFunction, gradients: list[Tensor], anchor: Variable, *scalars: Tensor
    ) -> None:
        """Sum `gradients` over replicas, and call `function` on each device that has `anchor`."""
