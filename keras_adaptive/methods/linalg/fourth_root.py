"""Inverse fourth roots by a coupled Newton iteration, which needs only matrix products."""

from functools import cache

import numpy as np
from keras import ops

from keras_adaptive.backends import backend
from keras_adaptive.engine import Tensor

# Rounding can raise an eigenvalue above 1, which is its bound, to this value.
_MAX_EIGENVALUE = 1.02


@cache
def fit_coefficients(min_eigenvalue: float, tolerance: float) -> tuple[tuple[float, float], ...]:
    """Return (a, b) for each iteration x ← x (a + b x)⁴, which takes [min_eigenvalue, 1] to 1.

    Each maps both ends of the current interval to the same value, and has a maximum of 1.
    `tolerance` bounds the relative error of the fourth root.
    """
    low, coefficients = min_eigenvalue, []
    while 1 - low**0.25 > tolerance:
        ratio = (low / _MAX_EIGENVALUE) ** 0.25
        slope = (1 - ratio) / (_MAX_EIGENVALUE - ratio * low)
        # The maximum is at x = 1 / (5 · slope).
        a = 1.25 * (5 * slope) ** 0.25
        coefficients.append((a, -a * slope))
        low *= (a - a * slope * low) ** 4
    return tuple(coefficients)


def compute_inverse_fourth_root(
    matrices: Tensor, min_eigenvalue: float, tolerance: float
) -> Tensor:
    """Return each of a batch of symmetric positive definite matrices to the power −1/4.

    Args:
        matrices: A tensor of shape (batch, size, size), whose squares are finite.
        min_eigenvalue: Relative to the Frobenius norm. Smaller ones are treated as larger.
        tolerance: The relative error of the result's eigenvalues.
    """
    dtype = ops.dtype(matrices)
    identity = np.eye(matrices.shape[-1], dtype=dtype)
    coefficients = np.array(fit_coefficients(min_eigenvalue, tolerance), dtype)
    return _iterate_to_root(matrices, *map(ops.convert_to_tensor, (identity, coefficients)))


@backend.trace_function
def _iterate_to_root(matrices: Tensor, identity: Tensor, coefficients: Tensor) -> Tensor:
    norm = ops.sqrt(ops.sum(matrices * matrices, axis=(1, 2), keepdims=True))

    def iterate(index: Tensor, values: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """`residual` is the input times `root`⁴, and converges to the identity."""
        root, residual = values
        a, b = ops.unstack(coefficients[index], 2)
        factor = a * identity + b * residual
        square = backend.matmul(factor, factor)
        # This order keeps `residual` symmetric.
        residual = backend.matmul(backend.matmul(square, residual), square)
        return backend.matmul(root, factor), residual

    initial = norm**-0.25 * identity, matrices / norm
    return ops.fori_loop(0, ops.shape(coefficients)[0], iterate, initial)[0]
