"""The test, on all nearby observations, that a root in several variables is enclosed.

Around a root, every linear combination of the components changes sign. If one of them only tends
to zero, there is no root, although each component may change sign. So the test minimizes its
z-score over the combinations, which keeps its level without a correction for their number.
"""

import math

import numpy as np

from keras_adaptive.solvers.search.sampler import Requests, Sampler
from keras_adaptive.solvers.search.state import SearchState
from keras_adaptive.solvers.statistics.direction_search import minimize_over_directions
from keras_adaptive.solvers.statistics.profile_likelihood import ROOT_RADIUS
from keras_adaptive.solvers.statistics.sample import MIN_SCALE

# Critical z-score, for a one-sided level of 0.8%, which the minimization reduces.
CRITICAL_Z = 2.4
# It is lower if bracketing has already shown that each component changes sign.
BRACKETED_CRITICAL_Z = 2
# Below this z-score, more evaluations are spent on the weakest direction.
SUFFICIENT_Z = 3.3
# They are made in at most this many batches, at this distance in design radii.
BATCH_COUNT = 4
SAMPLING_DISTANCE = 2.5
# Only the latest evaluations are used, to bound the cost.
MAX_POINT_COUNT = 100_000


def find_weakest_direction(state: SearchState) -> tuple[np.ndarray, float]:
    """Return the direction, in design coordinates, with the lowest z-score, and that score.

    The score of a direction tests that the Newton steps from the points on its side lead back.
    """
    rows = state.get_design_observations().select_within(ROOT_RADIUS)
    rows = rows.select_rows(np.flatnonzero(rows.counts == 1)[-MAX_POINT_COUNT:])
    if len(rows.counts) <= 2 * (state.dimension + 1):
        return np.eye(state.dimension)[0], -math.inf
    coefficients = np.linalg.lstsq(np.c_[rows.points, rows.counts], rows.means)[0]
    scales = np.linalg.norm(coefficients[:-1], axis=0) + MIN_SCALE
    jacobian = (coefficients[:-1] / scales).T
    inverse = np.linalg.pinv(jacobian) / scales
    steps, min_variances = rows.means @ inverse.T, state.log.compute_binary_variances()
    errors = steps - np.c_[rows.points, rows.counts] @ coefficients @ inverse.T
    radii = np.linalg.norm(rows.points, axis=1) + MIN_SCALE

    def compute_scores(directions: np.ndarray) -> np.ndarray:
        # A point counts with its distance along the direction, times the cosine of its angle.
        weights = np.maximum(directions @ rows.points.T, 0) ** 2 / radii
        terms = weights * (directions @ steps.T)
        min_variance = np.vecdot(weights, weights) * ((directions @ inverse) ** 2 @ min_variances)
        # Both overestimate the noise: the first by the signal, the second by the lack of fit.
        residuals = weights * (directions @ errors.T)
        variance = np.minimum(len(steps) * terms.var(axis=1), np.vecdot(residuals, residuals))
        variance = np.maximum(variance, min_variance)
        return terms.sum(axis=1) / np.sqrt(variance + MIN_SCALE)

    # Each component, each variable, and the combination in which the curvature shifts the mean.
    candidates = np.vstack([jacobian, state.evaluated_frame, steps.mean(axis=0)])
    return minimize_over_directions(compute_scores, np.vstack([candidates, -candidates]))


def is_enclosed(state: SearchState) -> bool:
    """Return True if the sign change is significant in the weakest direction."""
    critical_z = BRACKETED_CRITICAL_Z if state.is_bracketed.all() else CRITICAL_Z
    return find_weakest_direction(state)[1] > critical_z


def sample_weakest_direction(state: SearchState, sampler: Sampler, count: int) -> Requests[None]:
    """Spend up to `count` evaluations where the evidence for a sign change is insufficient."""
    for _ in range(BATCH_COUNT if count >= BATCH_COUNT else 0):
        direction, score = find_weakest_direction(state)
        if score > SUFFICIENT_Z:
            return
        point = state.get_test_point(SAMPLING_DISTANCE * state.evaluated_frame @ direction)
        yield from sampler.evaluate_points(np.tile(point, (count // BATCH_COUNT, 1)))
