"""The test that the residual changes sign around the estimate.

A significant slope is not sufficient: a function that only tends to zero has one too. Such a
function keeps its sign along the direction of the smallest singular value, or opposite to the
design's mean residual, so those directions are tested.
"""

import math

import numpy as np

from keras_adaptive.solvers.search.sampler import Requests, Sampler
from keras_adaptive.solvers.search.state import SearchState
from keras_adaptive.solvers.statistics.linear_model import LinearModel

# In the last stage the test may use all evaluations but the design's size over this divisor.
FINAL_RESERVE_DIVISOR = 4
# In earlier stages it may use half the remainder, and at most this multiple of the design's size.
MAX_DESIGN_MULTIPLE = 6
# A signal of s standard deviations needs about this number over s² evaluations to be significant
# (it is CRITICAL_Z²); with fewer, the test is postponed. s is bounded so that it eventually runs.
REQUIRED_Z_SQUARED = 10
MIN_ASSUMED_SIGNAL = 0.25
# The critical z-score after m evaluations is CRITICAL_Z + SMALL_SAMPLE_PENALTY / m. It is high,
# because the test is repeated in every batch and stage.
CRITICAL_Z = 3.2
SMALL_SAMPLE_PENALTY = 8
# A batch adds half the evaluations so far, and at least the first number. With fewer than the
# second number left, the test fails.
INITIAL_BATCH_SIZE = 8
MIN_BATCH_SIZE = 4
# The variance is at least this fraction of the model's, since a small sample can underestimate it.
MIN_VARIANCE_FRACTION = 1 / 4
# Bound on the residuals, so that an overflow still gives a finite variance.
MAX_RESIDUAL = 1e100
# The squared mean step along the direction must be this multiple of the squared transverse one.
# Otherwise it may be caused by an error in the other variables.
MIN_AXIAL_DOMINANCE = 2
# The transverse correction is averaged with this many zero steps, and limited to this many design
# radii per batch, so that noise does not move the test point far.
TRANSVERSE_PRIOR_COUNT = 8
MAX_TRANSVERSE_STEP = 0.5
# The distance grows by this factor per inconclusive batch, up to this many design radii: a weak
# slope is easier to detect farther away, but the test must stay local.
DISTANCE_GROWTH = 1.5
MAX_DISTANCE = 2.5


class SignChangeTest:
    """Runs the test, and caches the region in which it last passed."""

    def __init__(self, state: SearchState, sampler: Sampler) -> None:
        self._state, self._sampler = state, sampler
        self._confirmed_region: tuple[np.ndarray, np.ndarray] | None = None  # Center and frame.

    def confirm_root(self, model: LinearModel, design_size: int) -> Requests[bool]:
        """Return True if the sign changes. The next design needs `design_size` evaluations."""
        state, remaining = self._state, self._sampler.remaining
        if state.dimension == 1 and state.is_bracketed[0]:
            return True
        if self._confirmed_region is not None:
            center, frame = self._confirmed_region
            if np.linalg.norm(np.linalg.solve(frame, state.x - center)) < 1:
                return True
        if remaining < 2 * design_size:  # No stage follows this one.
            reserve = design_size // FINAL_RESERVE_DIVISOR
        else:
            allowance = min(remaining // 2, MAX_DESIGN_MULTIPLE * design_size)
            signal = max(model.singular_values[-1], MIN_ASSUMED_SIGNAL)
            if allowance < REQUIRED_Z_SQUARED / signal**2:
                return False
            reserve = remaining - allowance
        directions = [model.axes[-1], -model.axes[-1]]
        if state.dimension > 1 and (offset_norm := float(np.linalg.norm(model.mean_offset))):
            directions.append(-model.mean_offset / offset_norm)
        for direction in directions:
            if not (yield from self._test_direction(model, direction, reserve)):
                return False
        self._confirmed_region = state.x.copy(), state.frame
        return True

    def _test_direction(
        self, model: LinearModel, direction: np.ndarray, reserve: int
    ) -> Requests[bool]:
        """Return True if the Newton step from a point along `direction` leads back to the estimate.

        Samples until that is significant or only `reserve` evaluations remain.
        """
        state, sampler = self._state, self._sampler
        model_variance = np.sum((direction @ model.inverse * model.noise_std) ** 2)
        steps = np.empty((0, state.dimension))
        distance, transverse_offset = 1.0, np.zeros(state.dimension)
        while True:
            batch_size = min(max(len(steps) // 2, INITIAL_BATCH_SIZE), sampler.remaining - reserve)
            if batch_size < MIN_BATCH_SIZE:
                return False
            point = state.get_test_point(state.frame @ (distance * direction + transverse_offset))
            residuals = yield from sampler.evaluate_points(np.tile(point, (batch_size, 1)))
            steps = np.r_[steps, np.clip(residuals, -MAX_RESIDUAL, MAX_RESIDUAL) @ model.inverse.T]

            count, axial = len(steps), steps @ direction
            transverse = steps - np.outer(axial, direction)
            variance = max(axial.var(ddof=1), MIN_VARIANCE_FRACTION * model_variance)
            critical = (CRITICAL_Z + SMALL_SAMPLE_PENALTY / count) * math.sqrt(variance / count)
            squared_drift = np.sum(transverse.mean(axis=0) ** 2 - transverse.var(axis=0) / count)
            if axial.mean() > critical and axial.mean() ** 2 > MIN_AXIAL_DOMINANCE * squared_drift:
                return True
            correction = transverse[-batch_size:].sum(axis=0) / (count + TRANSVERSE_PRIOR_COUNT)
            transverse_offset -= np.clip(correction, -MAX_TRANSVERSE_STEP, MAX_TRANSVERSE_STEP)
            distance = min(DISTANCE_GROWTH * distance, MAX_DISTANCE)
