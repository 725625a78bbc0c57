"""Buckets: sets of variables that are updated as one tensor.

XLA compiles a kernel for each tensor that it writes, so hundreds of small variables take seconds
to compile and are slow to launch. Small variables are therefore concatenated, and matrices of one
shape are stacked. Any other variable is the only member of its bucket.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np
from keras import ops

from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine import precision
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.parameters.routing import MatrixView

# Sizes are in elements. The limits on a bucket bound the temporary memory of its update.
MAX_SMALL_VARIABLE_SIZE = 1 << 14
MAX_FLAT_BUCKET_SIZE = 1 << 18
MAX_MATRIX_BUCKET_SIZE = 1 << 21
# Stacking copies the members, so larger matrices beyond this total are not stacked.
MAX_TOTAL_STACKED_SIZE = 4 * MAX_MATRIX_BUCKET_SIZE
# Concatenating fewer variables than this costs more than it saves.
MIN_BUCKET_MEMBERS = 4

# The members of a bucket, with None for each that is not updated.
type Selection = Sequence[ParameterInfo | None]


@dataclass(frozen=True)
class ParameterOptions:
    """The per-variable settings of an update. All members of a bucket have the same."""

    dtype: str
    has_decay: bool
    learning_rate_multiplier: float
    view: MatrixView | None
    # The number of updates that had been made when the variable was added.
    start_step: int
    # The index of the parameter group, or None.
    group: int | None = None


@dataclass(eq=False)
class Bucket:
    """Variables with equal options, and their slots. Members of equal shape are adjacent."""

    members: list[ParameterInfo]
    options: ParameterOptions
    is_stacked: bool = False
    slots: dict[str, Variable] = field(default_factory=dict)
    # The block scales of each slot that is quantized, whose entry in `slots` has the int8 codes.
    scales: dict[str, Variable] = field(default_factory=dict)
    # `options.start_step` as a variable, which loading can change. None if it is 0.
    start_step: Variable | None = None

    @property
    def is_single(self) -> bool:
        return len(self.members) == 1

    @property
    def is_overwritten(self) -> bool:
        return self.members[0].is_overwritten

    @property
    def compute_dtype(self) -> str:
        return precision.get_compute_dtype(self.options.dtype)

    @property
    def slot_variables(self) -> list[Variable]:
        return [*self.slots.values(), *self.scales.values()]

    @cached_property
    def member_sizes(self) -> list[int]:
        return [math.prod(member.shape) for member in self.members]

    @property
    def member_indices(self) -> np.ndarray:
        """The member index at each position of the first packed axis. `[0]` for one member."""
        indices = np.arange(len(self.members), dtype="int32")
        is_flat = not (self.is_stacked or self.is_single)
        return np.repeat(indices, self.member_sizes) if is_flat else indices

    def get_packed_shape(self, member_shape: Shape | None = None) -> Shape:
        """Return the shape of the packed weights, or of a slot with `member_shape` per member."""
        shape = self.members[0].shape if member_shape is None else member_shape
        if self.is_single:
            return shape
        return (len(self.members), *shape) if self.is_stacked else (sum(self.member_sizes),)

    def get_start_step(self) -> int:
        """Return the current value of `start_step` on the host."""
        return 0 if self.start_step is None else int(self.start_step.numpy())

    def count_updates(self, iterations: Tensor) -> Tensor:
        """Return how many of the optimizer's `iterations` followed the addition of the members."""
        return iterations if self.start_step is None else iterations - backend.read(self.start_step)

    def select_members(self, parameters: Collection[ParameterInfo]) -> Selection:
        return [member if member in parameters else None for member in self.members]

    def create_mask(self, selection: Selection) -> Tensor | None:
        """Return a first-axis mask of the selected members, or None if all are selected."""
        if all(selection):
            return None
        is_selected = np.array([member is not None for member in selection])
        return ops.convert_to_tensor(is_selected[self.member_indices])

    def pack(self, tensors: Sequence[Tensor | None], dtype: str) -> Tensor:
        """Combine one tensor per member into a single tensor. None means zeros."""
        if self.is_single:
            return ops.zeros(self.get_packed_shape(), dtype) if tensors[0] is None else tensors[0]
        tensors = [
            ops.zeros(member.shape, dtype) if tensor is None else backend.cast(tensor, dtype)
            for tensor, member in zip(tensors, self.members, strict=True)
        ]
        vectors = [_flatten(tensors[span]) for span in self._equal_shape_spans]
        return ops.reshape(backend.concatenate_flat(vectors), self.get_packed_shape())

    def unpack(self, packed: Tensor) -> list[Tensor]:
        """Invert `pack`."""
        if self.is_single:
            return [packed]
        spans = self._equal_shape_spans
        vectors = backend.split(packed, [(sum(self.member_sizes[span]),) for span in spans])
        return [
            tensor
            for vector, span in zip(vectors, spans, strict=True)
            for tensor in _unflatten(vector, [member.shape for member in self.members[span]])
        ]

    def unpack_array(self, array: np.ndarray) -> list[np.ndarray]:
        """Return a writable view of a slot's value for each member."""
        if self.is_single:
            return [array]
        if self.is_stacked:
            return [array[index, ...] for index in range(len(array))]
        vectors = np.split(array, np.cumsum(self.member_sizes)[:-1])
        return [
            vector.reshape(member.shape)
            for vector, member in zip(vectors, self.members, strict=True)
        ]

    def read_packed_weights(self, selection: Selection) -> Tensor | None:
        """Pack the selected weights. Returns None for a single member, which updates in place."""
        if self.is_single:
            return None
        values = [member and backend.read(member.variable) for member in selection]
        return self.pack(values, self.options.dtype)

    def write_packed_weights(self, selection: Selection, packed: Tensor | None) -> None:
        if not self.is_single:
            for member, value in zip(selection, self.unpack(packed), strict=True):
                if member:
                    backend.write(member.variable, value)

    @cached_property
    def _equal_shape_spans(self) -> list[slice]:
        """Ranges of members with one shape, each flattened by a single op. A vector needs none."""
        shapes = [member.shape for member in self.members]
        starts = [
            i
            for i, shape in enumerate(shapes)
            if i == 0 or len(shape) == 1 or shape != shapes[i - 1]
        ]
        return list(map(slice, starts, [*starts[1:], len(shapes)]))


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate one span. Each op that is avoided saves tracing time for every variable."""
    return tensors[0] if len(tensors[0].shape) == 1 else backend.concatenate_flat(tensors)


def _unflatten(vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    return [vector] if len(shapes[0]) == 1 else backend.split(vector, shapes)


def create_buckets(
    options_by_parameter: Mapping[ParameterInfo, ParameterOptions],
    can_pack: Callable[[ParameterInfo], bool],
    always_stack: Callable[[ParameterOptions], bool],
) -> list[Bucket]:
    """Partition the parameters. Where `always_stack` holds, no bucket is a concatenation."""
    buckets = []
    candidates: dict[tuple[ParameterOptions, Shape | None], list[ParameterInfo]] = {}
    stackable = _select_stackable(
        [parameter for parameter, options in options_by_parameter.items() if options.view]
    )
    for parameter, options in options_by_parameter.items():
        size = math.prod(parameter.shape)
        is_small = size <= MAX_SMALL_VARIABLE_SIZE or parameter in stackable
        if size and is_small and can_pack(parameter):
            shape = parameter.shape if always_stack(options) or options.view else None
            candidates.setdefault((options, shape), []).append(parameter)
        else:
            buckets.append(Bucket([parameter], options))
    for (options, shape), parameters in candidates.items():
        parameters.sort(key=lambda parameter: parameter.shape)
        if options.view:
            max_size = MAX_MATRIX_BUCKET_SIZE
        else:
            max_size = MAX_FLAT_BUCKET_SIZE if len(parameters) >= MIN_BUCKET_MEMBERS else 0
        chunks = _split_by_size(parameters, max_size)
        buckets += [Bucket(chunk, options, is_stacked=shape is not None) for chunk in chunks]
    return buckets


def _select_stackable(matrices: list[ParameterInfo]) -> set[ParameterInfo]:
    """Return the smallest matrices with a repeated shape, up to `MAX_TOTAL_STACKED_SIZE`."""
    shape_counts = Counter(matrix.shape for matrix in matrices)
    repeated = [matrix for matrix in matrices if shape_counts[matrix.shape] > 1]
    repeated.sort(key=lambda matrix: math.prod(matrix.shape))
    totals = accumulate(math.prod(matrix.shape) for matrix in repeated)
    pairs = zip(repeated, totals, strict=True)
    return {matrix for matrix, total in pairs if total <= MAX_TOTAL_STACKED_SIZE}


def _split_by_size(parameters: list[ParameterInfo], max_size: int) -> Iterator[list[ParameterInfo]]:
    chunk: list[ParameterInfo] = []
    chunk_size = 0
    for parameter in parameters:
        size = math.prod(parameter.shape)
        if chunk and chunk_size + size > max_size:
            yield chunk
            chunk, chunk_size = [], 0
        chunk.append(parameter)
        chunk_size += size
    yield chunk
