"""Which variables a matrix method treats as matrices, and with which layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from keras import ops

from keras_adaptive._types import Shape, Tensor
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.roles import ParameterInfo, Role, is_vector

AMBIGUOUS_AXES = "ambiguous axes"
_MIN_MATRIX_DIMENSION = 4


def transpose_matrices(matrices: Tensor) -> Tensor:
    """Swap the last two axes."""
    rank = len(matrices.shape)
    return ops.transpose(matrices, (*range(rank - 2), rank - 1, rank - 2))


@dataclass(frozen=True)
class MatrixView:
    """Reshapes a kernel to (inputs, outputs) matrices and back. Extra leading axes are kept.

    Attributes:
        shape: The shape of the kernel.
        axes: One letter per axis: "i" for inputs, which form the rows, "o" for outputs, which form
            the columns, and "b" for a batch of independent matrices, such as a stack of experts.
        block_shape: The sizes of the diagonal blocks of the row and the column preconditioner, for
            a method that splits them. Defaults to None.

    Example:
        >>> from keras_adaptive.engine import MatrixView
        >>> view = MatrixView((4, 64, 16), "oio")
        >>> view.batch_shape, view.rows, view.columns
        ((), 64, 64)
    """

    shape: Shape
    axes: str
    block_shape: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if len(self.axes) != len(self.shape) or not is_axes_string(self.axes):
            raise ValueError(
                '`axes` must have one of the letters "b", "i" and "o" for each axis, including '
                f'"i" and "o". Received: axes={self.axes!r}, shape={self.shape}'
            )

    @property
    def rows(self) -> int:
        return self._count_elements("i")

    @property
    def columns(self) -> int:
        return self._count_elements("o")

    @property
    def batch_shape(self) -> Shape:
        """`(matrix_count,)` if the kernel has batch axes, else `()`."""
        return (self._count_elements("b"),) if "b" in self.axes else ()

    def split_blocks(self, max_rows: int, max_columns: int | None = None) -> Self:
        """Return this view with equal blocks within the limits. `max_columns` defaults to rows'."""
        block_shape = (
            _choose_block_size(self.rows, max_rows),
            _choose_block_size(self.columns, max_columns or max_rows),
        )
        return replace(self, block_shape=block_shape)

    def to_matrix(self, kernel: Tensor) -> Tensor:
        """Return a tensor of shape (..., *batch_shape, rows, columns)."""
        stack_shape = tuple(kernel.shape)[: -len(self.shape)]
        ordered = _permute_last_axes(kernel, self.get_axis_order())
        return ops.reshape(ordered, (*stack_shape, *self.batch_shape, self.rows, self.columns))

    def to_kernel(self, matrix: Tensor) -> Tensor:
        """Invert `to_matrix`."""
        stack_shape = tuple(matrix.shape)[: -2 - len(self.batch_shape)]
        order = self.get_axis_order()
        ordered = ops.reshape(matrix, (*stack_shape, *(self.shape[axis] for axis in order)))
        return _permute_last_axes(ordered, [order.index(axis) for axis in range(len(order))])

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dict. Its keys are part of the state format."""
        blocks = {"block_shape": list(self.block_shape)} if self.block_shape else {}
        return {"shape": list(self.shape), "axes": self.axes, **blocks}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(tuple(data["shape"]), data["axes"], tuple(data.get("block_shape", ())) or None)

    def _count_elements(self, letter: str) -> int:
        return math.prod(n for n, each in zip(self.shape, self.axes, strict=True) if each == letter)

    def get_axis_order(self) -> list[int]:
        """Return the permutation that puts the batch, input and output axes in that order."""
        return sorted(range(len(self.axes)), key=lambda axis: "bio".index(self.axes[axis]))


def _choose_block_size(length: int, limit: int) -> int:
    """Prefer a divisor of `length` that is near `limit`, since padding copies the matrix."""
    divisors = (size for size in range(min(length, limit), 2 * limit // 3, -1) if not length % size)
    return next(divisors, math.ceil(length / math.ceil(length / limit)))


def is_axes_string(axes: str) -> bool:
    """Return whether `axes` is valid as `MatrixView.axes` for a kernel of rank `len(axes)`."""
    return set(axes) - {"b"} == {"i", "o"}


def _permute_last_axes(tensor: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return tensor
    offset = len(tensor.shape) - len(order)
    return ops.transpose(tensor, (*range(offset), *(offset + axis for axis in order)))


@dataclass(frozen=True)
class Route:
    """The rule for the variable at `path`: the matrix rule, or Adam if `view` is None."""

    path: str
    view: MatrixView | None
    reason: str


def validate_route(name: str, value: Any) -> str:
    """Return `value` if it is valid as a value of `routes`."""
    if isinstance(value, str) and (value in ("matrix", "adam") or is_axes_string(value)):
        return value
    raise ValueError(
        f'`{name}` must be "matrix", "adam", or one letter per axis of the kernel: "b" for batch, '
        f'"i" for input and "o" for output, such as "bio". Received: {name}={value!r}'
    )


def route_parameters(
    parameters: Sequence[ParameterInfo], overrides: Mapping[str, str], takes_all: bool = False
) -> list[Route]:
    """Route each variable by its role and axes. `overrides` is the `routes` argument.

    With `takes_all`, embeddings, output layers and very thin matrices are matrices too.
    """
    return [Route(each.path, *_select_view(each, overrides, takes_all)) for each in parameters]


def _select_view(
    parameter: ParameterInfo, overrides: Mapping[str, str], takes_all: bool
) -> tuple[MatrixView | None, str]:
    """Return the view, or None for Adam, and the reason."""
    pattern = patterns.find_first_match(overrides, parameter.path)
    role, shape, axes = parameter.role, parameter.shape, parameter.axes
    if pattern is not None and overrides[pattern] == "adam":
        return None, f"routed by {pattern!r}"
    if role.is_elementwise:
        return None, role.value
    if len(shape) < 2:
        return None, "not a matrix"
    if pattern is not None:
        return _create_routed_view(parameter, pattern, overrides[pattern]), f"routed by {pattern!r}"
    if role in (Role.EMBEDDING, Role.OUTPUT_KERNEL) and not takes_all:
        return None, role.value
    if axes is None and not is_vector(shape):
        return None, AMBIGUOUS_AXES
    if axes is None or not is_axes_string(axes):
        return None, "not a matrix"
    view = MatrixView(shape, axes)
    if min(view.rows, view.columns) < (1 if takes_all else _MIN_MATRIX_DIMENSION):
        return None, "very thin matrix"
    if role in (Role.EMBEDDING, Role.OUTPUT_KERNEL):
        return view, role.value
    return view, "matrix" if axes == "io" else f"kernel with axes {axes!r}"


def _create_routed_view(parameter: ParameterInfo, pattern: str, route: str) -> MatrixView:
    axes, rank = parameter.axes or "", len(parameter.shape)
    if route == "matrix":
        return MatrixView(parameter.shape, axes if is_axes_string(axes) else "o".rjust(rank, "i"))
    if len(route) != rank:
        raise ValueError(
            f"`routes[{pattern!r}]` must have one letter for each axis of {parameter.path!r}, "
            f"whose shape is {parameter.shape}. Received: routes[{pattern!r}]={route!r}"
        )
    return MatrixView(parameter.shape, route)
