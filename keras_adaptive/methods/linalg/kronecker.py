"""The two factors of KL-Shampoo's preconditioner, each full, block-diagonal or diagonal.

All functions take a batch of matrices, of shape (batch, rows, columns).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_adaptive._types import Shape
from keras_adaptive.backends import backend
from keras_adaptive.engine import MatrixView, Slot, Tensor
from keras_adaptive.methods.linalg.inverse_root import compute_inverse_root, fit_coefficients


@dataclass(frozen=True)
class Factor:
    """One side of the preconditioner. Its tensors have the shape (batch, *`shape`).

    Attributes:
        side: "left" for the rows, or "right" for the columns.
        size: The length of that side.
        block_size: The size of the diagonal blocks. The last one is padded with zeros.
    """

    side: str
    size: int
    block_size: int

    @property
    def is_diagonal(self) -> bool:
        return self.block_size == 1

    @property
    def shape(self) -> Shape:
        """(block count, block size, block size)."""
        return math.ceil(self.size / self.block_size), self.block_size, self.block_size

    @property
    def statistic_name(self) -> str:
        return f"{self.side}_statistic"

    @property
    def root_name(self) -> str:
        return f"{self.side}_root"

    def declare_slot(self, name: str, view: MatrixView) -> Slot:
        return Slot(name, (*view.batch_shape, *self.shape), wide=True)

    def flatten(self, slot: Tensor) -> Tensor:
        """Return the value of a slot with exactly one batch axis."""
        return reshape(slot, (-1, *self.shape))

    def create_identity(self, dtype: str) -> Tensor:
        return ops.convert_to_tensor(np.eye(self.block_size, dtype=dtype))

    def compute_trace(self, factor: Tensor) -> Tensor:
        """Return the sum of the diagonal over all blocks, with the last three axes kept."""
        if not self.is_diagonal:
            factor = factor * self.create_identity(ops.dtype(factor))
        return ops.sum(factor, axis=(-3, -2, -1), keepdims=True)

    def multiply(self, factor: Tensor, matrices: Tensor) -> Tensor:
        """Multiply `matrices` from this side by the symmetric `factor`."""
        is_left, (batch, rows, columns) = self.side == "left", matrices.shape
        if self.is_diagonal:
            return matrices * reshape(factor, (batch, rows, 1) if is_left else (batch, 1, columns))
        factor, blocks = self.flatten(factor), self._split(matrices)
        if is_left:
            product = reshape(backend.matmul(factor, blocks), (batch, -1, columns))
        else:
            product = self._swap_block_axis(backend.matmul(blocks, factor), (batch, rows, -1))
        return product[:, :rows, :columns] if self.size % self.block_size else product

    def compute_gram(self, matrices: Tensor) -> Tensor:
        """Return the diagonal blocks of X Xᵀ for the left side, or of Xᵀ X for the right."""
        is_left = self.side == "left"
        if self.is_diagonal:
            return self.flatten(ops.sum(matrices * matrices, axis=2 if is_left else 1))
        blocks = self._split(matrices)
        return backend.matmul(blocks, blocks, transpose_a=not is_left, transpose_b=is_left)

    def compute_root(self, statistic: Tensor, min_eigenvalue: float, tolerance: float) -> Tensor:
        """Return `statistic` to the power −1/2. See `fit_coefficients` for the other arguments."""
        if self.is_diagonal:
            return ops.rsqrt(statistic)
        dtype = ops.dtype(statistic)
        coefficients = np.array(fit_coefficients(min_eigenvalue, tolerance), dtype)
        blocks = reshape(statistic, (-1, self.block_size, self.block_size))
        root = compute_inverse_root(
            blocks, self.create_identity(dtype), ops.convert_to_tensor(coefficients)
        )
        return ops.reshape(root, tuple(statistic.shape))

    def _split(self, matrices: Tensor) -> Tensor:
        """Return the strips of `matrices` that the blocks act on, along a new second axis."""
        batch, rows, columns = matrices.shape
        is_left, (count, size, _) = self.side == "left", self.shape
        if extra := count * size - self.size:
            matrices = ops.pad(matrices, [(0, 0), (0, extra * is_left), (0, extra * (not is_left))])
        if is_left:
            return reshape(matrices, (batch, count, size, columns))
        if count > 1:
            matrices = reshape(matrices, (batch, rows, count, size))
        return self._swap_block_axis(matrices, (batch, count, rows, size))

    def _swap_block_axis(self, tensor: Tensor, shape: Shape) -> Tensor:
        return reshape(ops.transpose(tensor, (0, 2, 1, 3)) if self.shape[0] > 1 else tensor, shape)


def create_factors(view: MatrixView) -> tuple[Factor, Factor]:
    """Return the left and the right factor of `view`."""
    row_block_size, column_block_size = view.block_shape or (view.rows, view.columns)
    return (
        Factor("left", view.rows, row_block_size),
        Factor("right", view.columns, column_block_size),
    )


def flatten_matrices(view: MatrixView, kernel: Tensor) -> Tensor:
    """Return the matrices of `kernel` with exactly one batch axis."""
    ordered = view.to_matrix(kernel) if _needs_transpose(view) else kernel
    return reshape(ordered, (-1, view.rows, view.columns))


def unflatten_matrices(view: MatrixView, matrices: Tensor, kernel_shape: Shape) -> Tensor:
    """Invert `flatten_matrices`."""
    if _needs_transpose(view):
        matrices = view.to_kernel(
            reshape(matrices, (-1, *view.batch_shape, view.rows, view.columns))
        )
    return reshape(matrices, kernel_shape)


def _needs_transpose(view: MatrixView) -> bool:
    return view.get_axis_order() != list(range(len(view.axes)))


def precondition(factors: Sequence[Factor], roots: Sequence[Tensor], matrices: Tensor) -> Tensor:
    """Return L^(−1/2) X R^(−1/2)."""
    for factor, root in zip(factors, roots, strict=True):
        matrices = factor.multiply(root, matrices)
    return matrices


def compute_kl_grams(
    factors: Sequence[Factor], roots: Sequence[Tensor], gradients: Tensor
) -> list[Tensor]:
    """Return G R⁻¹ Gᵀ and Gᵀ L⁻¹ G."""
    left, right = factors
    return [
        left.compute_gram(right.multiply(roots[1], gradients)),
        right.compute_gram(left.multiply(roots[0], gradients)),
    ]


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """Return `tensor` itself if it has `shape`, since TensorFlow is slow to trace each op."""
    old_shape = tuple(tensor.shape)
    shape = tuple(math.prod(old_shape) // -math.prod(shape) if n < 0 else n for n in shape)
    return tensor if shape == old_shape else ops.reshape(tensor, shape)
