"""The search for the root of a binary response whose target is near one of its two values.

An event is an observation of the rarer value. Each stage runs the Robbins-Monro recursion,
replicates one point on each side of the estimate, and fits the tail model to all observations,
which gives the next estimate and gain. The search keeps no other state between stages.

A vector of binary components, such as several quantiles, is treated as one such problem per
variable, for as long as no component is seen to depend on another variable.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_adaptive.solvers.search.recursion import Segment
from keras_adaptive.solvers.search.sampler import Requests, Sampler
from keras_adaptive.solvers.search.state import SearchState, describe_unconfirmed_solution
from keras_adaptive.solvers.statistics import tail_model
from keras_adaptive.solvers.statistics.binning import create_bins
from keras_adaptive.solvers.statistics.sample import MIN_SCALE
from keras_adaptive.solvers.statistics.student_t import compute_critical_value
from keras_adaptive.solvers.statistics.tail_model import TailFit

# Above this event probability at the root, the response is nearly linear across a design.
MAX_PROBABILITY = 0.3
# Critical z-score of a dependence on another variable. It is high, because each pair is tested in
# each stage.
COUPLING_Z = 4
# A design for that test has this many points per component, or this fraction of the budget.
COUPLING_DESIGN_SIZE = 64
MAX_COUPLING_DESIGN_FRACTION = 0.2
# A stage adds this fraction of the evaluations so far, and at least the second number.
STAGE_GROWTH = 0.4
MIN_STAGE_SIZE = 12
# A stage takes the whole remainder if that is below this multiple of its size.
LAST_STAGE_FACTOR = 1.3
# Fractions of a stage for the side with more events, and for the side with fewer. The latter gets
# more until the root is confirmed.
FREQUENT_SIDE_FRACTION = 0.15
RARE_SIDE_FRACTION = 0.1
UNCONFIRMED_FRACTION_LIMITS = (0.3, 0.7)
# A few events can revoke a confirmation with less evidence than this. The side with fewer events
# then keeps its distant point, with this fraction.
SAFE_EVIDENCE = 2
UNSAFE_FRACTION = 0.2
# Confirmation takes about this many evaluations over the event probability.
CONFIRMATION_COST = 9
# Distance of the two points from the estimate, as a change of the log-odds.
FREQUENT_SIDE_LOG_ODDS = 1.5
RARE_SIDE_LOG_ODDS = 1.5
UNCONFIRMED_LOG_ODDS = 4
# No point is farther from the estimate than this many times the scale of the data.
MAX_DISTANCE = 3
# The fit uses the nearest points on the frequent side whose events reach this z-score, so that
# the model need only hold locally. On the rare side it reaches this many times as far.
WINDOW_Z = 10
RARE_SIDE_WINDOW = 10
# The first of the two fits of a stage has bins and candidates of this resolution, relative to the
# scale of the data. The second derives them from the slope and the interval of the first.
COARSE_RESOLUTION = 0.1
MIN_RESOLUTION = 1e-4
# A budget of n evaluations cannot tell an event probability from 0 if it is below about this
# number over n. A root with a lower probability is extrapolated, if the probability is shown to
# fall below that limit and below the second number. Its interval is unbounded on the rare side.
RESOLVABLE_EVENT_COUNT = 10
MAX_UNRESOLVED_PROBABILITY = 0.01
# A tail with this shape ξ or more may be a plateau, such as the gap between two modes, which the
# model cannot describe. The interval then extends to where the rate is seen to be lower.
PLATEAU_SHAPE = 0.75
# The gain's offset is at least this over the probability, so that one event changes the log-odds
# by at most its inverse.
MIN_OFFSET_EVENTS = 3

EXTRAPOLATED_MESSAGE = (
    "Converged by extrapolation: too few events were observed to bound the root on the rare side. "
    "That takes at least {:,.0f} `steps`."
)


class EventLevels(NamedTuple):
    """The two residuals of a binary component."""

    frequent: float
    rare: float

    @property
    def probability(self) -> float:
        """Probability of `rare` at the root."""
        return self.frequent / (self.frequent - self.rare)

    def compute_rates(self, means: np.ndarray) -> np.ndarray:
        """Return the event rates that give the mean residuals `means`."""
        return np.clip((means - self.frequent) / (self.rare - self.frequent), 0, 1)


def get_event_levels(state: SearchState) -> list[EventLevels] | None:
    """Return the levels of each component if `RareEventSearch` applies, or else None."""
    is_scalar, levels = state.dimension == 1, []
    if not state.problem.gains.adaptive or (state.is_format_1 and not is_scalar):
        return None
    for component in range(state.dimension):
        if (values := state.log.get_binary_levels(component)) is None:
            return None
        levels.append(EventLevels(*sorted(values, key=abs)))
    is_rare = min(each.probability for each in levels) < MAX_PROBABILITY
    return levels if is_rare and (is_scalar or not _is_coupled(state, levels)) else None


def _is_coupled(state: SearchState, levels: list[EventLevels]) -> bool:
    """Return True if a component depends on which side of its estimate another variable is on.

    This is the Cochran-Mantel-Haenszel test, stratified by the component's own variable.
    """
    rows = state.log.get_observations()
    rows = rows.select_rows(rows.counts == 1)
    sides = np.sign(rows.points - state.x)
    for axis, each in enumerate(levels):
        strata = np.unique(rows.points[:, axis], return_inverse=True)[1]
        sizes = np.bincount(strata)
        columns = np.c_[sides, each.compute_rates(rows.means[:, axis])]
        deviations = (
            columns - np.transpose([np.bincount(strata, c) / sizes for c in columns.T])[strata]
        )
        contrasts, residuals = deviations[:, :-1], deviations[:, -1]
        variances = (np.bincount(strata, residuals**2) / np.maximum(sizes - 1, 1))[strata]
        scores = np.abs(residuals @ contrasts) / np.sqrt(variances @ contrasts**2 + MIN_SCALE)
        if np.delete(scores, axis).max() > COUPLING_Z + math.log10(state.dimension / 2):
            return True
    return False


class RareEventSearch:
    """Continues a search from its observations, which must satisfy `get_event_levels`."""

    def __init__(self, state: SearchState, sampler: Sampler, levels: list[EventLevels]) -> None:
        self._state, self._sampler = state, sampler
        self._tails = [_Tail(state, axis, each, sampler.budget) for axis, each in enumerate(levels)]
        self._min_probability = min(each.probability for each in levels)

    def run_stages(self, template: Segment) -> Requests[None]:
        """Run stages until the budget is exhausted or `get_event_levels` no longer holds."""
        state, sampler = self._state, self._sampler
        self._update_result()  # The start is arbitrary, and a fit moves it a limited distance.
        if state.dimension > 1:
            yield from self._sample_coupling()
        while get_event_levels(state):
            self._update_result()
            used_count = sampler.budget - sampler.remaining
            size = max(int(STAGE_GROWTH * used_count), MIN_STAGE_SIZE)
            size = sampler.remaining if sampler.remaining < LAST_STAGE_FACTOR * size else size
            columns = [tail.create_design(size, sampler.remaining) for tail in self._tails]
            offsets = np.zeros((max(map(len, columns)), state.dimension))
            for axis, column in enumerate(columns):
                offsets[: len(column), axis] = column
            if len(offsets):  # Independent orders let `_is_coupled` separate the variables.
                offsets = state.rng.permuted(offsets, axis=0)
                yield from sampler.evaluate_points(state.clip_to_limits(state.x + offsets))
            yield from sampler.run_segment(
                template._replace(
                    start=state.x + state.chain_offsets,
                    steps=max(size - len(offsets), 1),
                    preconditioner=np.diag([1 / tail.slope for tail in self._tails]),
                    offset=max(used_count / 2, MIN_OFFSET_EVENTS / self._min_probability),
                    max_step=np.array([tail.scale for tail in self._tails]),
                )
            )
        state.is_provisional = True
        state.set_convergence_status(describe_unconfirmed_solution(state.problem.goal))

    def _sample_coupling(self) -> Requests[None]:
        """Hold each variable near its median response, and move the others far to either side."""
        state, sampler = self._state, self._sampler
        self._update_result()
        allowance = int(MAX_COUPLING_DESIGN_FRACTION * sampler.budget / state.dimension)
        shape = (max(min(COUPLING_DESIGN_SIZE, allowance), 1), state.dimension)
        visited = state.log.get_observations().points  # The function may be undefined elsewhere.
        for axis, tail in enumerate(self._tails):
            offsets = MAX_DISTANCE * state.design_widths * state.rng.choice([-1, 1], shape)
            offsets[:, axis] = tail.compute_offsets([special.logit(tail.probability)])
            points = np.clip(state.x + offsets, visited.min(axis=0), visited.max(axis=0))
            yield from sampler.evaluate_points(points)

    def _update_result(self) -> None:
        """Set the estimate, the interval and the status."""
        state, tails = self._state, self._tails
        low, high = np.transpose([tail.update_estimate() for tail in tails])
        state.set_frame(np.diag([tail.scale for tail in tails]))
        state.mean_observation, state.is_provisional = None, False
        if not (all(tail.reaches_limit for tail in tails) and np.isfinite(high - low).all()):
            state.set_convergence_status(describe_unconfirmed_solution(state.problem.goal))
            return
        state.set_convergence_status(None)
        critical_z = compute_critical_value(state.problem.confidence, math.inf)
        chain_spread = critical_z * state.chain_offsets.std(axis=0)
        margins = np.maximum([state.x - low, high - state.x], 0)
        state.margins = np.hypot(margins, chain_spread) + state.resolution
        for axis, tail in enumerate(tails):
            if tail.evidence <= 1:  # The tail may be heavier beyond the observed events.
                state.margins[int(tail.direction > 0), axis] = np.inf
                step_count = RESOLVABLE_EVENT_COUNT / self._min_probability
                state.message = EXTRAPOLATED_MESSAGE.format(step_count)


class _Tail:
    """The tail model of component `axis` along variable `axis`.

    Attributes:
        probability: The event probability at the root.
        direction: 1 if events become rarer as the variable increases, else −1.
        scale: The distance on the frequent side that the fit uses.
        evidence: `compute_evidence` that the event rate falls below that at the root.
        reaches_limit: Whether the rate is shown to fall that far, or as far as the budget resolves.
    """

    scale: float
    evidence: float
    reaches_limit: bool
    _fit: TailFit

    def __init__(self, state: SearchState, axis: int, levels: EventLevels, budget: int) -> None:
        self._state, self._axis, self._levels = state, axis, levels
        self.probability = levels.probability
        resolvable = min(RESOLVABLE_EVENT_COUNT / budget, MAX_UNRESOLVED_PROBABILITY)
        self._rate_limit = max(self.probability, resolvable)
        x, rates, counts = self._get_rates()
        ranks = np.unique(x, return_inverse=True)[1]
        self.direction = -1 if np.cov(ranks, rates, aweights=counts)[0, 1] > 0 else 1

    @property
    def slope(self) -> float:
        """Derivative of the mean residual at the root."""
        derivative = self.probability * (1 - self.probability) * self._fit.slope / self.scale
        return self.direction * (self._levels.frequent - self._levels.rare) * derivative

    def create_design(self, stage_size: int, remaining: int) -> np.ndarray:
        """Return the offsets from the estimate that a stage replicates on both sides."""
        is_safe = self.evidence > SAFE_EVIDENCE
        log_odds = RARE_SIDE_LOG_ODDS if is_safe else UNCONFIRMED_LOG_ODDS
        fraction = RARE_SIDE_FRACTION if is_safe else UNSAFE_FRACTION
        if self.evidence <= 1:
            required = CONFIRMATION_COST / self.probability / max(remaining, 1)
            fraction = np.clip(required, *UNCONFIRMED_FRACTION_LIMITS)
        counts = [int(FREQUENT_SIDE_FRACTION * stage_size), int(fraction * stage_size)]
        return np.repeat(self.compute_offsets([-FREQUENT_SIDE_LOG_ODDS, log_odds]), counts)

    def compute_offsets(self, decreases: list[float]) -> np.ndarray:
        """Return the offsets from the estimate at which the log-odds are lower by `decreases`."""
        distances = self._fit.compute_distances(np.array(decreases))
        return self.direction * self.scale * np.clip(distances, -1, MAX_DISTANCE)

    def update_estimate(self) -> tuple[float, float]:
        """Fit all observations, set the variable's estimate, and return its interval."""
        state, axis, (x, rates, counts) = self._state, self._axis, self._get_rates()
        order = np.argsort(-self.direction * x, kind="stable")  # From the rare side.
        x, rates, counts = x[order], rates[order], counts[order]
        # Replicates are merged, so that a test or a window includes all of them or none.
        starts = np.flatnonzero(np.r_[True, x[1:] != x[:-1]])
        events, counts = np.add.reduceat([rates * counts, counts], starts, axis=1)
        x = x[starts]
        self.evidence = tail_model.compute_evidence(events, counts, self.probability)
        limit_evidence = tail_model.compute_evidence(events, counts, self._rate_limit)
        self.reaches_limit = max(self.evidence, limit_evidence) > 1

        decay_length = half_width = math.inf
        for _ in range(2):
            offsets = self.direction * (x - state.x[axis])
            self.scale = scale = self._find_scale(offsets, events, counts)
            is_local = (offsets >= -scale) & (offsets < RARE_SIDE_WINDOW * scale)
            coordinates, rates = offsets[is_local] / scale, (events / counts)[is_local]
            bin_resolution, resolution = np.clip(
                np.array([decay_length, half_width]) / scale, MIN_RESOLUTION, COARSE_RESOLUTION
            )
            bins = create_bins(coordinates, rates, counts[is_local], 0 * rates, bin_resolution)
            self._fit = fit = tail_model.fit_tail(
                bins, self.probability, resolution, state.problem.confidence
            )
            low, high = sorted(
                state.x[axis] + self.direction * scale * np.array([fit.low, fit.high])
            )
            estimate = state.x.copy()
            estimate[axis] += self.direction * scale * np.clip(fit.estimate, -1, MAX_DISTANCE)
            state.set_estimate(estimate)
            decay_length, half_width = scale / fit.slope, (high - low) / 2
        is_rare = tail_model.find_rare_runs(events, counts, self.probability)
        if fit.shape >= PLATEAU_SHAPE and is_rare.any():
            bound = x[is_rare][-1]
            low, high = (low, max(high, bound)) if self.direction > 0 else (min(low, bound), high)
        return low, high

    def _get_rates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the variable, the event rate and the number of evaluations of each row."""
        rows, axis = self._state.log.get_observations(), self._axis
        return rows.points[:, axis], self._levels.compute_rates(rows.means[:, axis]), rows.counts

    def _find_scale(self, offsets: np.ndarray, events: np.ndarray, counts: np.ndarray) -> float:
        """Return the distance on the frequent side within which events are clearly in excess."""
        is_frequent = offsets < 0
        if not is_frequent.any():
            return float(max(offsets.max(), self._state.resolution[self._axis]))
        # Points beyond the first at which the response saturates say nothing about the tail.
        last_mixed = offsets[events < counts - 1 / 2].min(initial=0)
        is_frequent &= offsets >= offsets[offsets < last_mixed].max(initial=-np.inf)
        events, counts = np.cumsum([events[is_frequent], counts[is_frequent]], axis=1)
        expected = self.probability * counts
        deviances = 2 * special.kl_div(events, expected) * (events > expected)
        is_sufficient = deviances >= min(WINDOW_Z**2, deviances.max())
        return float(-offsets[is_frequent][is_sufficient.argmax()])
