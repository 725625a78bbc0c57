"""The search for a root. Its observations are residuals: the target is already subtracted."""

import math

import numpy as np

from keras_adaptive.solvers.search.base import FIRST_STAGE_DIVISOR, Search
from keras_adaptive.solvers.search.jacobian import JacobianEstimator
from keras_adaptive.solvers.search.rare_event import RareEventSearch, get_event_levels
from keras_adaptive.solvers.search.recursion import Segment, SegmentSums
from keras_adaptive.solvers.search.root_bracket import RootBracketer
from keras_adaptive.solvers.search.sampler import Requests
from keras_adaptive.solvers.search.sign_change import FINAL_RESERVE_DIVISOR, SignChangeTest
from keras_adaptive.solvers.search.state import (
    NOT_CONVERGED_MESSAGE,
    SearchState,
    describe_unconfirmed_solution,
)
from keras_adaptive.solvers.search.weakest_direction import sample_weakest_direction

# The smallest design has this many points per variable (two orthogonal bases), plus a reserve for
# the center and the residual variance. The former doubles from this budget per variable.
DESIGN_POINTS_PER_VARIABLE = 4
DESIGN_EXTRA_POINTS = 4
LARGE_BUDGET_PER_VARIABLE = 200
# A design of the Newton phase is at most this multiple of the smallest one; more precision is
# wasted on a point that is about to move.
MAX_NEWTON_DESIGN_MULTIPLE = 16
# A design is too wide to give the local slope if an axis should shrink below this factor. It is
# then repeated, if this many designs fit in the remaining budget.
TOO_WIDE_FACTOR = 0.3
MIN_REMAINING_DESIGNS = 6
# A rejected Newton step shorter than this many widths is attributed to a design that is too wide.
LOCAL_STEP_WIDTHS = 8
# Number of times that bracketing is repeated after a failed line search.
MAX_RESTARTS = 2
# Step sizes of the line search. They fall ever faster, to cover three decades in five samples.
BACKTRACKING_STEP_SIZES = (1, 1 / 3, 1 / 10, 1 / 50, 1 / 500)
# Armijo constant: the fraction of the predicted decrease that a step must achieve.
SUFFICIENT_DECREASE = 1 / 4
# Degrees of freedom per squared z-score of the slope. Satterthwaite's value is 1/2; this is larger
# because the estimate also pools earlier designs.
DEGREES_OF_FREEDOM_FACTOR = 1.5
# Standard errors beyond which a segment's mean residual is nonzero. It is high because every
# component is tested in every stage.
STATIONARITY_Z = 4.5
# Bracketing is repeated only while more than the budget over this divisor remains.
RESTART_BUDGET_DIVISOR = 4

NO_ROOT_MESSAGE = "No root was found: the observations do not change sign."


class RootSearch(Search):
    """Robbins-Monro with the inverse of an estimated Jacobian as its gain."""

    design_fraction = 0.25  # The steps determine the error; the slope only needs to be approximate.

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._jacobian = JacobianEstimator(state, self.sampler)
        self._sign_change = SignChangeTest(state, self.sampler)

    def get_perturbation_basis(self) -> np.ndarray:
        return np.eye(self.state.dimension)

    def get_min_offset(self) -> float:
        return self._jacobian.model.max_noise_step

    def get_min_design_size(self, is_last_stage: bool = False) -> int:
        size = DESIGN_POINTS_PER_VARIABLE * self.state.dimension
        if self.sampler.budget >= LARGE_BUDGET_PER_VARIABLE * self.state.dimension:
            size *= 2
        return size + DESIGN_EXTRA_POINTS

    def bracket_solution(self) -> Requests[None]:
        state, sampler = self.state, self.sampler
        yield from self._search_for_rare_event()  # If earlier observations show one.
        widths, slopes = state.bounds.initial_width.copy(), np.zeros(state.dimension)
        reserve = sampler.remaining // 2 if state.dimension > 1 else 0
        for axis in range(state.dimension):
            if sampler.remaining < reserve:
                break
            widths[axis], slopes[axis] = yield from RootBracketer(state, sampler, axis).find_root()
        self._jacobian.reset_from_brackets(widths, slopes)
        self._sign_change = SignChangeTest(state, sampler)
        if self._is_unbracketed_scalar():
            state.set_convergence_status(NO_ROOT_MESSAGE)
        else:
            yield from self._search_for_rare_event()

    def run_newton_phase(self) -> Requests[None]:
        state, sampler, jacobian = self.state, self.sampler, self._jacobian
        noise_model, restart_count = sampler.noise_model, 0
        while True:
            design_size = self._get_newton_design_size()
            if not (yield from jacobian.update_model(design_size)):
                continue
            assert state.mean_observation is not None
            step = -state.gain_matrix @ state.mean_observation
            is_negligible = np.all(np.abs(step) <= state.resolution)
            if noise_model.is_deterministic and jacobian.model.is_significant and is_negligible:
                state.stop_at_rounding_error(step)
            can_shrink = np.any(state.design_widths > state.resolution)
            min_factor = jacobian.compute_scale_factors(design_size).min()
            is_too_wide = can_shrink and min_factor < TOO_WIDE_FACTOR
            if not jacobian.has_large_residual:
                if not is_too_wide or sampler.remaining < MIN_REMAINING_DESIGNS * design_size:
                    return
            elif not (yield from self._run_line_search(step)):
                if is_too_wide and np.all(np.abs(step) < LOCAL_STEP_WIDTHS * state.design_widths):
                    continue
                is_conclusive = noise_model.is_deterministic and self._is_unbracketed_scalar()
                if restart_count == MAX_RESTARTS or is_conclusive:
                    state.stop_with_failure(NO_ROOT_MESSAGE)
                restart_count += 1
                yield from self._repeat_bracketing()

    def refit_model(self, segment: Segment, sums: SegmentSums, design_size: int) -> Requests[bool]:
        state, sampler, jacobian = self.state, self.sampler, self._jacobian
        # `assess_result` tests the final result in several variables, on all observations.
        is_assessed = state.dimension > 1 and sampler.remaining <= 2 * design_size
        initial_remaining = sampler.remaining
        if is_assessed and not state.is_format_1:
            reserve = max(design_size // FINAL_RESERVE_DIVISOR, self.get_min_design_size())
            yield from sample_weakest_direction(state, sampler, sampler.remaining - reserve)
        changes_sign = False
        if sampler.remaining == initial_remaining:
            changes_sign = yield from self._sign_change.confirm_root(jacobian.model, design_size)
        design_size = min(design_size, sampler.remaining)
        can_refit = design_size >= self.get_min_design_size()
        if can_refit and not (yield from jacobian.update_model(design_size)):
            return False
        self._update_interval(segment, sums)
        is_biased = self._has_nonzero_residual(segment, sums)
        self.was_significant = jacobian.model.is_significant
        if jacobian.has_large_residual or is_biased:
            failure = NOT_CONVERGED_MESSAGE if state.is_bracketed.all() else NO_ROOT_MESSAGE
            state.set_convergence_status(failure)
        elif not (changes_sign or is_assessed):
            state.set_convergence_status(describe_unconfirmed_solution(state.problem.goal))
        else:
            state.set_convergence_status(None)
        can_restart = sampler.remaining > sampler.budget // RESTART_BUDGET_DIVISOR
        if is_biased and not jacobian.model.is_significant and can_restart:
            yield from self._repeat_bracketing()
            return False
        return not jacobian.has_large_residual

    def _search_for_rare_event(self) -> Requests[None]:
        """Run `RareEventSearch` for as long as the observations are those of a rare event."""
        if levels := get_event_levels(self.state):
            search = RareEventSearch(self.state, self.sampler, levels)
            yield from search.run_stages(self._create_segment(steps=0, offset=0))

    def _is_unbracketed_scalar(self) -> bool:
        return self.state.dimension == 1 and not self.state.is_bracketed[0]

    def _get_newton_design_size(self) -> int:
        min_size = self.get_min_design_size()
        if self.sampler.noise_model.is_deterministic:
            return min_size
        size = self.sampler.budget // FIRST_STAGE_DIVISOR
        return max(min(size, MAX_NEWTON_DESIGN_MULTIPLE * min_size), min_size)

    def _repeat_bracketing(self) -> Requests[None]:
        self.sampler.max_sample_size *= 2
        yield from self.bracket_solution()

    def _run_line_search(self, step: np.ndarray) -> Requests[bool]:
        """Backtrack until the next Newton step is shorter. Return True if the estimate moved."""
        state, widths = self.state, self.state.design_widths
        initial_norm = np.linalg.norm(step / widths)
        for step_size in BACKTRACKING_STEP_SIZES:
            point = state.clip_to_limits(state.x + step_size * step)
            trial = yield from self.sampler.draw_sample(point)
            if trial.is_finite:
                norm = np.linalg.norm(state.gain_matrix @ trial.observations.mean(axis=0) / widths)
                if norm < (1 - SUFFICIENT_DECREASE * step_size) * initial_norm:
                    state.set_estimate(trial.x)
                    return True
        return False

    def _update_interval(self, segment: Segment, sums: SegmentSums) -> None:
        model = self._jacobian.model
        signal, error = model.singular_values[-1], model.standard_error
        self.covariance.add_segment(segment, sums)
        degrees_of_freedom = min(DEGREES_OF_FREEDOM_FACTOR * (signal / error) ** 2, segment.steps)
        self.state.half_width = self.covariance.compute_half_width(degrees_of_freedom)
        if self.state.dimension > 1:
            # Where the slope is overestimated, errors decay more slowly than assumed. Widen the
            # interval by half the slope's relative error.
            self.state.half_width *= 1 + error / (2 * max(signal, error))

    def _has_nonzero_residual(self, segment: Segment, sums: SegmentSums) -> bool:
        """Test the segment's mean residual, extrapolated to its last iterate, against zero."""
        state, model, steps = self.state, self._jacobian.model, segment.steps
        lag = (sums.displacement_sum / steps - sums.displacement).mean(axis=0)
        mean = sums.estimate_sum.mean(axis=0) / steps
        residual = mean - model.jacobian @ np.linalg.solve(state.frame, lag)
        standard_error = np.sqrt(np.diag(sums.outer_product_sum) / len(state.chain_offsets)) / steps
        standard_error = np.maximum(standard_error, model.noise_std / math.sqrt(steps))
        return bool(np.any(np.abs(residual) > STATIONARITY_Z * standard_error))
