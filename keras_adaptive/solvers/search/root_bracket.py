"""Bracketing and bisection of one component's root along the variable of the same index."""

import math
from typing import NamedTuple

import numpy as np

from keras_adaptive.solvers.search.bracket_expansion import create_expansions
from keras_adaptive.solvers.search.rare_event import get_event_levels
from keras_adaptive.solvers.search.sampler import Requests, Sampler
from keras_adaptive.solvers.search.state import SearchState
from keras_adaptive.solvers.statistics.noise_model import CRITICAL_Z, combine_scores
from keras_adaptive.solvers.statistics.sample import Sample

# The variance at the start becomes the prior of later tests if it exceeds this fraction of the
# squared mean. Far from the root it may be much larger than near it, and is not used.
PRIOR_VARIANCE_THRESHOLD = 1 / 4
# Critical z-score for a change in any component, raised for the multiple comparisons.
ANY_COMPONENT_Z = CRITICAL_Z + 0.7
# Expansion stops after this many points that change only other components; the Jacobian then
# determines which variable controls which component.
MAX_CROSS_EFFECTS = 3
# Inconclusive points that remain in the combined test after a replication, which limits the number
# of comparisons.
RETAINED_INCONCLUSIVE_POINTS = 2
# This many inconclusive points in a row indicate a plateau at zero.
MIN_PLATEAU_POINTS = 3
# If the start is inconclusive too, their summed z-scores must oppose the known sign by this much.
PLATEAU_SCORE = 2
# Bisections between a finite and an overflowed point: they resolve 1/4096 of the distance.
MAX_OVERFLOW_BISECTIONS = 12
# Bisection ends after this many consecutive points that agree with linear interpolation, to within
# this fraction of the change over the shorter subinterval. One can agree by symmetry.
LINEAR_POINT_COUNT = 2
LINEARITY_TOLERANCE = 0.25
# If the residuals at a collapsed bracket have grown by this factor, the sign change is a pole.
POLE_GROWTH = 100
# After the same endpoint has moved this many times in a row, the root is probably near the other
# one, and the bracket is split at this fraction from it. One move later, that one is retested.
SKEWED_SPLIT_STREAK = 3
SKEWED_SPLIT_FRACTION = 1 / 8
# Endpoints of equal sign whose ratio exceeds this are split at their geometric mean.
GEOMETRIC_SPLIT_RATIO = 8
# Contraction divides an endpoint's distance from the estimate by this, undoing one expansion.
CONTRACTION_FACTOR = 4
# It continues while the residual keeps more than this fraction, which indicates saturation: a
# linear residual would keep 1 / CONTRACTION_FACTOR.
SATURATION_THRESHOLD = 0.5


class Bracket(NamedTuple):
    """Samples with a significantly negative and a significantly positive mean."""

    negative: Sample
    positive: Sample


class ExpansionResult(NamedTuple):
    """The outcome of an expansion.

    Attributes:
        bracket: The narrowest bracket, or None.
        width: A distance over which the observations changed significantly.
        surrounds_start: Whether `bracket` contains a start whose own sign is inconclusive.
    """

    bracket: Bracket | None
    width: float
    surrounds_start: bool = False


class RootBracketer:
    """Finds and narrows a sign change of component `axis` along variable `axis`."""

    def __init__(self, state: SearchState, sampler: Sampler, axis: int) -> None:
        self._state, self._sampler, self._axis = state, sampler, axis
        self._noise_model = sampler.noise_model

    def find_root(self) -> Requests[tuple[float, float]]:
        """Move the estimate to the root. Return a width, and the secant's slope or 0."""
        axis = self._axis
        expansion = yield from self._expand_bracket()
        for endpoint, sign in zip(expansion.bracket or (), (-1, 1), strict=False):
            # Tied observations may have been significant before the response proved to be binary.
            is_tied = not endpoint.compute_sum_of_squares(axis)
            if is_tied and (yield from self._test_sign(endpoint)) != sign:
                expansion = yield from self._expand_bracket()
                break
        self._state.is_bracketed[axis] = expansion.bracket is not None
        if expansion.bracket is None:
            return expansion.width, 0.0
        narrow_bracket = (
            self._contract_bracket if expansion.surrounds_start else self._bisect_bracket
        )
        negative, positive = yield from narrow_bracket(expansion.bracket)
        length = positive.x[axis] - negative.x[axis]
        return abs(length) / 2, (positive.compute_mean(axis) - negative.compute_mean(axis)) / length

    def _draw_sample(self, coordinate: float) -> Requests[Sample]:
        return self._sampler.draw_axial_sample(self._state.x, self._axis, coordinate)

    def _test_sign(self, sample: Sample, max_size: int | None = None) -> Requests[int]:
        """Extend `sample` until its mean is significant. Return its sign, or 0 at `max_size`."""
        max_size = max_size or self._sampler.max_sample_size
        while sample.is_finite:
            score = self._noise_model.compute_mean_score(sample, self._axis, max_size)
            if abs(score) > CRITICAL_Z:
                return 1 if score > 0 else -1
            if not (yield from self._sampler.extend_sample(sample, max_size)):
                break
        return 0

    def _sample_start(self) -> Requests[tuple[Sample, int]]:
        """Return a sample at the estimate and its sign, and set the prior variance from it."""
        start = yield from self._sampler.draw_sample(self._state.x)
        self._noise_model.prior_variance = 0.0
        sign = yield from self._test_sign(start)
        if start.is_finite:
            variance = start.compute_sum_of_squares(self._axis) / len(start)
            if variance > PRIOR_VARIANCE_THRESHOLD * start.compute_mean(self._axis) ** 2:
                self._noise_model.prior_variance = variance
        return start, sign

    def _expand_bracket(self) -> Requests[ExpansionResult]:
        """Sample at increasing distances on both sides until both signs have been observed."""
        state, axis = self._state, self._axis
        start, start_sign = yield from self._sample_start()
        by_sign: dict[int, list[Sample]] = {-1: [], 0: [], 1: []}
        by_sign[start_sign].append(start)
        expansions = create_expansions(state, axis)
        inconclusive: dict[int, list[tuple[Sample, float]]] = {1: [], -1: []}
        is_deferred, width, cross_effects = {1: False, -1: False}, 0.0, 0
        while expansions and not (by_sign[1] and by_sign[-1]) and cross_effects < MAX_CROSS_EFFECTS:
            side = min(expansions, key=lambda key: (is_deferred[key], expansions[key].point_count))
            expansion, pending = expansions[side], inconclusive[side]
            coordinate = expansion.get_next_point(was_inconclusive=bool(pending))
            trial = None if coordinate is None else (yield from self._draw_sample(coordinate))
            if trial is None or not trial.is_finite:
                del expansions[side]
            if trial is not None and not trial.is_finite:
                trial = yield from self._backtrack_from_overflow(start, trial, start_sign)
            if trial is not None:
                max_size = self._sampler.get_expansion_sample_size(expansion.point_count)
                sign = yield from self._test_sign(trial, max_size)
                scores = [
                    self._noise_model.compute_difference_score(trial, start, component)
                    for component in range(state.dimension)
                ]
                sign, endpoint = yield from self._confirm_sign(trial, sign, pending, max_size)
                if sign:
                    by_sign[sign].append(endpoint)
                    pending.clear()
                    is_deferred[side] = not start_sign or scores[axis] * start_sign > CRITICAL_Z
                if max(map(abs, scores)) > ANY_COMPONENT_Z:
                    width = width or abs(start_sign * (trial.x[axis] - start.x[axis]))
                    cross_effects += abs(scores[axis]) < CRITICAL_Z
            if state.dimension > 1 and len(pending) >= MIN_PLATEAU_POINTS:
                known_sign = bool(by_sign[1]) - bool(by_sign[-1])
                total_score = sum(score for _, score in pending)
                if known_sign * total_score < (0 if start_sign else -PLATEAU_SCORE):
                    # The mean stays near zero, so leave this component to the Newton phase.
                    plateau = pending[0][0]
                    distance = abs(plateau.x[axis] - by_sign[known_sign][0].x[axis])
                    if start_sign:
                        state.x = plateau.x.copy()
                    return ExpansionResult(None, distance if start_sign else distance / 2)

        width = width or state.bounds.initial_width[axis]
        brackets = [
            Bracket(negative, positive) for negative in by_sign[-1] for positive in by_sign[1]
        ]
        if not brackets:
            return ExpansionResult(None, width)
        bracket = min(brackets, key=lambda each: abs(each.negative.x[axis] - each.positive.x[axis]))
        first, second = (endpoint.x[axis] - start.x[axis] for endpoint in bracket)
        return ExpansionResult(bracket, width, bool(not start_sign and first * second < 0))

    def _confirm_sign(
        self, trial: Sample, sign: int, inconclusive: list[tuple[Sample, float]], max_size: int
    ) -> Requests[tuple[int, Sample]]:
        """Return a sign and the sample that has it, given the earlier points on the same side.

        If `sign` is 0, `trial` is appended to `inconclusive`, which is tested jointly. A sign that
        follows several inconclusive tests may be a false positive, so it is replicated.
        """
        endpoint = trial
        if not sign:
            score = self._noise_model.compute_mean_score(trial, self._axis, max_size)
            inconclusive.append((trial, score))
            sign, index = combine_scores([score for _, score in inconclusive])
            endpoint = inconclusive[index][0]
        if sign and len(inconclusive) > 1:
            replicate = yield from self._sampler.draw_sample(trial.x)
            if sign != (yield from self._test_sign(replicate, 2 * self._sampler.max_sample_size)):
                sign = 0
            del inconclusive[:-RETAINED_INCONCLUSIVE_POINTS]
        return sign, endpoint

    def _backtrack_from_overflow(
        self, finite: Sample, overflowed: Sample, sign: int
    ) -> Requests[Sample | None]:
        """Return a finite sample between the two whose mean does not have `sign`, or None."""
        axis = self._axis
        for _ in range(MAX_OVERFLOW_BISECTIONS):
            midpoint = yield from self._draw_sample((finite.x[axis] + overflowed.x[axis]) / 2)
            if not midpoint.is_finite:
                overflowed = midpoint
            elif midpoint.compute_mean(axis) * sign > 0:
                finite = midpoint
            else:
                return midpoint
        return None

    def _bisect_bracket(self, bracket: Bracket) -> Requests[Bracket]:
        """Narrow `bracket` until the residual is linear in it or a sign is inconclusive."""
        state, axis = self._state, self._axis
        initial_residual = max(
            -bracket.negative.compute_mean(axis), bracket.positive.compute_mean(axis)
        )
        linear_count = 0
        streak = 0  # Consecutive moves of the negative (> 0) or the positive (< 0) endpoint.
        while True:
            negative_x, positive_x = (endpoint.x[axis] for endpoint in bracket)
            negative_mean, positive_mean = (endpoint.compute_mean(axis) for endpoint in bracket)
            length, change = positive_x - negative_x, positive_mean - negative_mean
            if linear_count == LINEAR_POINT_COUNT:
                state.x[axis] = negative_x - negative_mean * length / change
                return bracket
            state.x[axis] = (negative_x + positive_x) / 2
            if state.dimension == 1 and self._noise_model.is_noisy and get_event_levels(state):
                return bracket  # A sample of this size cannot show the sign for a rare event.
            if abs(length) / 2 <= state.resolution[axis]:
                if state.dimension > 1:
                    return bracket
                if min(-negative_mean, positive_mean) > POLE_GROWTH * initial_residual:
                    state.stop_with_failure("The function changes sign at a pole, not at a root.")
                state.stop_at_rounding_error(np.array([length]))

            fraction = _choose_split_fraction(negative_x, positive_x, streak)
            trial = yield from self._draw_sample(negative_x + fraction * length)
            sign = yield from self._test_sign(trial)
            if not sign:
                state.x = trial.x.copy()
                return (yield from self._contract_bracket(bracket))
            interpolation_error = abs(trial.compute_mean(axis) - negative_mean - fraction * change)
            tolerance = LINEARITY_TOLERANCE * min(fraction, 1 - fraction) * change
            linear_count = linear_count + 1 if interpolation_error < tolerance else 0
            retained = bracket.positive if sign < 0 else bracket.negative
            bracket = Bracket(trial, retained) if sign < 0 else Bracket(retained, trial)
            streak = streak - sign if streak * sign <= 0 else -sign
            if abs(streak) == SKEWED_SPLIT_STREAK + 1:
                replicate = yield from self._sampler.draw_sample(retained.x)
                if (yield from self._test_sign(replicate)) != -sign:
                    state.x = retained.x.copy()
                    return bracket

    def _contract_bracket(self, bracket: Bracket) -> Requests[Bracket]:
        """Move each endpoint toward the estimate while the residual is saturated."""
        axis, center = self._axis, self._state.x[self._axis]
        min_distance = CONTRACTION_FACTOR * self._state.resolution[axis]
        endpoints = []
        for endpoint, sign in zip(bracket, (-1, 1), strict=True):
            is_saturated = True
            while is_saturated and abs(endpoint.x[axis] - center) > min_distance:
                weighted_sum = (CONTRACTION_FACTOR - 1) * center + endpoint.x[axis]
                trial = yield from self._draw_sample(weighted_sum / CONTRACTION_FACTOR)
                if (yield from self._test_sign(trial)) != sign:
                    break
                ratio = trial.compute_mean(axis) / endpoint.compute_mean(axis)
                endpoint, is_saturated = trial, ratio > SATURATION_THRESHOLD
            endpoints.append(endpoint)
        return Bracket(*endpoints)


def _choose_split_fraction(start: float, end: float, streak: int) -> float:
    """Return the next trial point as a fraction of the way from `start` to `end`."""
    if start * end > 0 and not 1 / GEOMETRIC_SPLIT_RATIO < start / end < GEOMETRIC_SPLIT_RATIO:
        return (math.copysign(math.sqrt(start * end), start) - start) / (end - start)
    if abs(streak) < SKEWED_SPLIT_STREAK:
        return 1 / 2
    return 1 - SKEWED_SPLIT_FRACTION if streak > 0 else SKEWED_SPLIT_FRACTION
