"""Random search over unit vectors."""

from collections.abc import Callable

import numpy as np

from keras_adaptive.solvers.statistics.sample import MIN_SCALE

# The search makes this many trials around the best direction for each of these standard deviations.
TRIAL_COUNT = 48
TRIAL_STDS = (1, 0.3, 0.1, 0.03)


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with each nonzero row scaled to length 1."""
    return matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + MIN_SCALE)


def minimize_over_directions(
    compute_scores: Callable[[np.ndarray], np.ndarray], candidates: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the direction with the lowest score that a search from `candidates` finds, and it.

    `compute_scores` maps at most about `TRIAL_COUNT` unit vectors, one per row, to their scores.
    """
    rng, trials = np.random.default_rng(0), normalize_rows(candidates)
    batches = np.split(trials, range(TRIAL_COUNT, len(trials), TRIAL_COUNT))
    scores = np.concatenate([compute_scores(batch) for batch in batches])
    for std in TRIAL_STDS:
        best = trials[scores.argmin()]
        neighbors = best + std * rng.standard_normal((TRIAL_COUNT, len(best)))
        trials = normalize_rows(np.vstack([best, neighbors]))
        scores = compute_scores(trials)
    return trials[scores.argmin()], float(scores.min())
