"""Inverse roots by coupled Newton iterations, which need only matrix products."""

import math
from functools import cache

from keras import ops

from keras_adaptive.backends import backend
from keras_adaptive.engine import Tensor
from keras_adaptive.parameters.routing import transpose_matrices

# Rounding can raise an eigenvalue above its bound by this factor.
_ROUNDING_MARGIN = 1.02
# XLA multiplies a batch faster than TensorFlow's kernel does, which must repay compiling it.
_MIN_COMPILED_BATCH_SIZE = 8


@cache
def fit_coefficients(min_eigenvalue: float, tolerance: float) -> tuple[tuple[float, float], ...]:
    """Return (a, b) for each iteration x ← a x + b x³, which takes [√min_eigenvalue, 1] to 1.

    Each is the classical cubic, stretched so that it maps both ends of the current interval to the
    same value (Chen and Chow, "A Stable Scaling of Newton-Schulz", 2014).
    """
    low, coefficients = math.sqrt(min_eigenvalue), []
    while 1 - low > tolerance:
        high = 1 + (_ROUNDING_MARGIN - 1) * (1 - low)
        scale = math.sqrt(3 / (high**2 + low * high + low**2))
        coefficients.append((1.5 * scale, -0.5 * scale**3))
        low = 1.5 * scale * low - 0.5 * (scale * low) ** 3
    return tuple(coefficients)


def compute_inverse_root(matrices: Tensor, identity: Tensor, coefficients: Tensor) -> Tensor:
    """Return the inverse square root of each of a batch of symmetric positive definite matrices.

    Args:
        matrices: A tensor of shape (batch, size, size).
        identity: The identity matrix, of shape (size, size).
        coefficients: The result of `fit_coefficients`, of shape (iterations, 2). Eigenvalues
            below its `min_eigenvalue` times the Frobenius norm are treated as larger than they are.
    """
    is_compiled = matrices.shape[0] >= _MIN_COMPILED_BATCH_SIZE
    return (_iterate_compiled if is_compiled else _iterate_traced)(matrices, identity, coefficients)


def _iterate_to_root(matrices: Tensor, identity: Tensor, coefficients: Tensor) -> Tensor:
    scale = ops.max(matrices, axis=(1, 2), keepdims=True)
    norm = scale * ops.sqrt(ops.sum(ops.square(matrices / scale), axis=(1, 2), keepdims=True))

    def iterate(index: Tensor, roots: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        root, inverse_root = roots
        a, b = ops.unstack(coefficients[index], 2)
        factor = a * identity + b * (inverse_root @ root)
        return root @ factor, factor @ inverse_root

    initial = matrices / norm, ops.zeros_like(matrices) + identity
    _, result = ops.fori_loop(0, ops.shape(coefficients)[0], iterate, initial)
    return (result + transpose_matrices(result)) * (0.5 * ops.rsqrt(norm))


_iterate_traced = backend.trace_function(_iterate_to_root)
_iterate_compiled = backend.compile_function(_iterate_to_root)
