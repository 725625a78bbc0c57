"""Whether a variable has been trained, from its values."""

import numpy as np

# The test reads at most this many rows and columns.
_MAX_SAMPLE_LENGTH = 256


def is_trained_matrix(matrix: np.ndarray) -> bool:
    """Return True if the rows of `matrix` are more correlated than independent draws would be.

    For independent entries of any distribution, ‖WᵀW‖² / ‖W‖⁴ is near (m + n + 1) / (m n), with a
    relative standard deviation below 3 / (m + n). Orthogonal matrices are below that value.
    Training raises it, by concentrating the spectrum.
    """
    rows, columns = (min(length, _MAX_SAMPLE_LENGTH) for length in matrix.shape)
    sample = matrix[:rows, :columns].astype("float64")
    if min(rows, columns) < 2 or not np.isfinite(sample).all() or not np.ptp(sample):
        return False
    sample = sample - sample.mean()
    gram = sample.T @ sample
    ratio = np.square(gram).sum() / np.trace(gram) ** 2 * rows * columns / (rows + columns + 1)
    return bool(ratio > 1.1 + 12 / (rows + columns))


def is_constant_initialized(values: np.ndarray) -> bool:
    """Return True for zeros, ones, or a mix of two constants, such as the bias of an LSTM."""
    return len(np.unique(values.ravel()[:_MAX_SAMPLE_LENGTH].astype("float64"))) <= 2
