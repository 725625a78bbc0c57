"""The search for a minimum. For a maximum, its observations are already negated."""

import math

import numpy as np

from keras_adaptive.solvers.search.base import Search
from keras_adaptive.solvers.search.covariance import MIN_VARIANCE
from keras_adaptive.solvers.search.hessian import (
    BIAS_RATIO_EXPONENT,
    MAX_ONE_SIDED_FRACTION,
    TARGET_DEGREES_OF_FREEDOM,
    HessianEstimator,
)
from keras_adaptive.solvers.search.minimum_bracket import (
    MIN_RESOLVED_WIDTH,
    MinimumBracketer,
    run_line_search,
)
from keras_adaptive.solvers.search.recursion import Segment, SegmentSums
from keras_adaptive.solvers.search.sampler import Requests
from keras_adaptive.solvers.search.state import (
    NOT_CONVERGED_MESSAGE,
    SearchState,
    describe_unconfirmed_solution,
)
from keras_adaptive.solvers.statistics.composite_design import RADIUS_RATIO
from keras_adaptive.solvers.statistics.quadratic_model import LACK_OF_FIT_Z
from keras_adaptive.solvers.statistics.response_surface import (
    MULTIVARIATE_DEGREES_OF_FREEDOM,
    ResponseSurface,
)
from keras_adaptive.solvers.statistics.student_t import compute_critical_value

# Bracketing is skipped below this budget per variable, which it would use up.
MIN_BRACKET_BUDGET_PER_VARIABLE = 40
# Fraction of the budget that bracketing leaves to the later phases. It is larger above this
# dimension, where the Hessian's design is expensive.
RESERVE_FRACTION = 0.4
HIGH_DIMENSION_RESERVE_FRACTION = 0.6
MAX_LOW_DIMENSION = 5
# An unbracketed best point beyond this fraction of the search radius is among the last expansion
# points, so the function is taken to be unbounded.
UNBOUNDED_RADIUS_FRACTION = 1 / 8
# A step of this many design radii without significant curvature shows that the design is too small.
LONG_STEP_RADII = 30
# Largest growth of the design in one update of the Newton phase.
MAX_NEWTON_SCALE = 2
# After a lack of fit the design shrinks to the accepted step's length, but not below this factor.
MIN_STEP_SCALE = 1 / 4
# Without an accepted step it shrinks to half the radius at which the lack of fit would be
# insignificant, within this range.
LACK_OF_FIT_SCALE_LIMITS = (1 / 8, 1 / 2)
# Below this ratio of outer to central noise, the noise is treated as constant.
HOMOSCEDASTIC_NOISE_RATIO = 2
# A predicted decrease above this many standard deviations is left to the Newton phase.
LARGE_DECREASE_Z = 10
# Without a bracket, a Newton step above this many design radii indicates an unbounded direction.
MAX_UNBRACKETED_STEP = 0.3
# Below this budget a design rarely has significant curvature, so a scalar bracket is accepted.
SMALL_BUDGET = 300
# Bracketing is repeated only while more than the budget over this divisor remains.
RESTART_BUDGET_DIVISOR = 3
# The standard error of the bias correction is taken to be the correction over this divisor.
BIAS_ERROR_DIVISOR = 3
# Radius of the history for the response surface: the design, and slack for the estimate's motion.
SURFACE_RADIUS = 1.3
# Largest posterior probability of a minimum outside the design at which the surface's minimum is
# used.
MAX_OUTSIDE_PROBABILITY = 0.1
# Standard deviations by which the design's boundary must exceed the minimum. A polynomial has a
# spurious shallow minimum on a plateau, so the test is stricter if a bracket was not found.
ENCLOSURE_Z = 2.5
UNBRACKETED_ENCLOSURE_Z = 7
# Effectively a normal quantile: the posterior draws already include the curvature's error.
POSTERIOR_DEGREES_OF_FREEDOM = 1000


class MinimumSearch(Search):
    """SPSA or Kiefer-Wolfowitz with the inverse of an estimated Hessian as its gain."""

    design_fraction = 0.3  # More than for a root, because the design also measures the bias.

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._hessian = HessianEstimator(state, self.sampler)
        self._enclosure_z = ENCLOSURE_Z

    def get_perturbation_basis(self) -> np.ndarray:
        if (perturbation := self.state.problem.gains.perturbation) is not None:
            return perturbation * np.eye(self.state.dimension)
        return self.state.frame.T / (RADIUS_RATIO * math.sqrt(self._hessian.perturbed_count))

    def get_min_offset(self) -> float:
        return max(self._hessian.perturbed_count, self._hessian.noise_step)

    def get_min_design_size(self, is_last_stage: bool = False) -> int:
        return self._hessian.get_min_design_size(is_last_stage)

    def bracket_solution(self) -> Requests[None]:
        state, sampler = self.state, self.sampler
        widths = state.bounds.initial_width.copy()
        best = yield from sampler.draw_sample(state.x)
        is_affordable = sampler.budget >= MIN_BRACKET_BUDGET_PER_VARIABLE * state.dimension
        reserve = sampler.remaining * RESERVE_FRACTION
        if state.dimension > MAX_LOW_DIMENSION:
            reserve = sampler.remaining * HIGH_DIMENSION_RESERVE_FRACTION
        for axis in range(state.dimension):
            if not is_affordable or sampler.remaining < reserve:
                break
            bracketer = MinimumBracketer(state, sampler, axis, best)
            state.is_bracketed[axis] = yield from bracketer.expand_bracket()
            if state.is_bracketed[axis]:
                yield from bracketer.narrow_bracket()
            best = bracketer.best
            magnitude = abs(best.x[axis])
            if state.is_bracketed[axis]:
                max_width = (
                    MAX_ONE_SIDED_FRACTION * magnitude if state.is_one_sided[axis] else np.inf
                )
                widths[axis] = min(bracketer.half_width, max_width)
            elif magnitude > UNBOUNDED_RADIUS_FRACTION * state.search_radius[axis]:
                state.stop_with_failure(
                    f"No {state.problem.goal} was found: the iterates diverged."
                )
            else:
                self._enclosure_z = UNBRACKETED_ENCLOSURE_Z
        self._hessian.reset_from_brackets(widths)

    def run_newton_phase(self) -> Requests[None]:
        state, hessian, noise_model = self.state, self._hessian, self.sampler.noise_model
        while True:
            if not (yield from hessian.update_model(self.get_min_design_size())):
                continue
            model = hessian.model
            step = state.frame @ model.newton_step
            has_moved = model.is_descent_significant and (yield from self._take_newton_step(step))
            if has_moved and np.any(np.abs(step) > state.resolution):
                continue
            can_shrink = not np.all(state.design_widths <= MIN_RESOLVED_WIDTH * state.resolution)
            may_be_noisy = not (noise_model.is_deterministic or state.is_bracketed.all())
            if model.lack_of_fit and can_shrink:
                scale = (LACK_OF_FIT_Z / model.lack_of_fit) ** BIAS_RATIO_EXPONENT / 2
                hessian.rescale_frame(np.clip(scale, *LACK_OF_FIT_SCALE_LIMITS))
            elif noise_model.is_noisy or may_be_noisy:
                # SPSA divides the design's radius among all variables; compensate in part.
                scale = min(math.sqrt(hessian.perturbed_count), MAX_NEWTON_SCALE)
                hessian.rescale_frame(scale if self._is_homoscedastic() else 1)
                return
            elif failure := self._test_convergence(is_deterministic=True):
                state.stop_with_failure(failure)
            else:
                error = state.design_widths
                if model.is_significant and not model.lack_of_fit:
                    # The distance at which the quadratic increase equals the rounding error.
                    error = np.sqrt(2 * hessian.noise_std * np.diag(state.gain_matrix))
                state.stop_at_rounding_error(np.maximum(np.abs(step), error))

    def refit_model(self, segment: Segment, sums: SegmentSums, design_size: int) -> Requests[bool]:
        state, sampler, hessian = self.state, self.sampler, self._hessian
        if design_size and not (yield from hessian.update_model(design_size)):
            return False
        model, was_significant = hessian.model, self.was_significant
        weight = self.covariance.add_segment(segment, sums)
        # The bias of a central difference is proportional to its squared width, so the Newton step
        # at the outer radius gives the bias at the inner radius (Richardson extrapolation).
        extrapolation = weight / (RADIUS_RATIO**2 - weight)
        bias = extrapolation / weight * np.linalg.norm(model.outer_step)
        bias_ratio = bias / self._compute_standard_error()
        surface, center = None, state.x
        if model.has_cross_terms:
            surface = sampler.fit_response_surface(SURFACE_RADIUS)
        if surface and sampler.has_step_history:
            self._set_result_from_surface(surface)
        else:
            if model.is_significant and design_size:
                self._correct_bias(extrapolation)
            self._set_result_from_quadratic(segment.steps, surface, center)

        scale = hessian.compute_stage_scale(bias_ratio)
        is_flat = model.degrees_of_freedom < 1 and not was_significant and self._is_homoscedastic()
        can_restart = sampler.remaining > sampler.budget / RESTART_BUDGET_DIVISOR
        if state.is_bracketed.all() and is_flat and can_restart:
            yield from self.bracket_solution()  # A bracket without curvature is a false positive.
            return False
        hessian.rescale_frame(scale)
        return not self._predicts_large_decrease()

    def _is_homoscedastic(self) -> bool:
        return self._hessian.noise_ratio < HOMOSCEDASTIC_NOISE_RATIO

    def _predicts_large_decrease(self) -> bool:
        model = self._hessian.model
        is_large = model.predicted_decrease > LARGE_DECREASE_Z * self._hessian.noise_std
        return model.is_descent_significant and is_large and not model.lack_of_fit

    def _take_newton_step(self, step: np.ndarray) -> Requests[bool]:
        """Run a line search along `step` and rescale the frame. Return True if it moved."""
        model = self._hessian.model
        step_size = yield from run_line_search(self.state, self.sampler, step)
        radii = step_size * float(np.linalg.norm(model.newton_step))
        if radii:
            scale = MAX_NEWTON_SCALE if radii > LONG_STEP_RADII and not model.is_significant else 1
            self._hessian.rescale_frame(
                np.clip(radii, MIN_STEP_SCALE, scale) if model.lack_of_fit else scale
            )
        return bool(radii)

    def _compute_standard_error(self) -> float:
        """Return the root-mean-square error of the estimate, in design radii."""
        frame, covariance = self.state.frame, self.covariance.matrix
        assert covariance is not None
        whitened = np.linalg.solve(frame, np.linalg.solve(frame, covariance).T)
        return math.sqrt(np.trace(whitened) + MIN_VARIANCE)

    def _correct_bias(self, extrapolation: float) -> None:
        state, covariance = self.state, self.covariance.matrix
        assert covariance is not None
        bias = extrapolation * state.frame @ self._hessian.model.outer_step
        state.set_estimate(state.x - bias)
        correction_covariance = np.outer(bias, bias) / BIAS_ERROR_DIVISOR**2
        self.covariance.matrix = (1 + extrapolation) ** 2 * covariance + correction_covariance

    def _set_result_from_quadratic(
        self, steps: int, surface: ResponseSurface | None, center: np.ndarray
    ) -> None:
        """Set the interval and the status from the latest design, which is around `center`."""
        state, model = self.state, self._hessian.model
        state.half_width = self.covariance.compute_half_width(min(model.degrees_of_freedom, steps))
        state.set_convergence_status(self._test_convergence(is_deterministic=False))
        if state.success and surface:
            self._test_against_surface(surface, np.linalg.solve(state.frame, state.x - center))
        elif state.success and model.lack_of_fit:
            state.half_width = np.maximum(state.half_width, state.design_widths)
        if state.success and not model.has_cross_terms:
            state.half_width = np.full(state.dimension, np.inf)
            state.message = "Converged, with too few evaluations for a confidence interval."

    def _test_against_surface(self, surface: ResponseSurface, estimate: np.ndarray) -> None:
        """Revoke the success or widen the interval if `surface` contradicts the quadratic model.

        `estimate` is in the coordinates of `surface`.
        """
        state = self.state
        minimum, draws = surface.find_minima()
        if not surface.confirms_minimum(minimum, draws, self._enclosure_z):
            state.set_convergence_status(describe_unconfirmed_solution(state.problem.goal))
            return
        critical_z = compute_critical_value(state.problem.confidence, POSTERIOR_DEGREES_OF_FREEDOM)
        margin = critical_z * np.std(draws @ state.frame.T, axis=0)
        distance = np.abs(state.frame @ (minimum - estimate))
        if np.any(distance > margin) or not surface.is_quadratic():
            state.half_width = np.maximum(distance + margin, state.half_width)

    def _set_result_from_surface(self, surface: ResponseSurface) -> None:
        """Set the estimate, the interval and the status from the posterior of `surface`."""
        state = self.state
        minimum, draws = surface.find_minima()
        outside_probability = np.mean(np.linalg.norm(draws, axis=1) > 1)
        if outside_probability < MAX_OUTSIDE_PROBABILITY:
            errors = (draws - minimum) @ state.frame.T
            state.set_estimate(state.x + state.frame @ minimum)
            self.covariance.matrix = errors.T @ errors / len(errors)
            state.half_width = self.covariance.compute_half_width(
                POSTERIOR_DEGREES_OF_FREEDOM
                if state.dimension == 1
                else MULTIVARIATE_DEGREES_OF_FREEDOM
            )
        elif surface.is_improvement(half_step := np.mean(draws, axis=0) / 2):
            state.set_estimate(state.x + state.frame @ half_step)
        is_confirmed = surface.confirms_minimum(minimum, draws, self._enclosure_z)
        self.was_significant = self._hessian.model.is_significant or is_confirmed
        failure = describe_unconfirmed_solution(state.problem.goal)
        state.set_convergence_status(None if is_confirmed else failure)

    def _test_convergence(self, is_deterministic: bool) -> str | None:
        """Return why the quadratic model shows no minimum, or None. Updates `was_significant`."""
        state, model = self.state, self._hessian.model
        goal, is_bracketed = state.problem.goal, bool(state.is_bracketed.all())
        if is_deterministic and is_bracketed and not model.is_saddle:
            return None
        has_long_step = np.abs(model.outer_step).max() > MAX_UNBRACKETED_STEP
        if model.is_saddle or (has_long_step and not is_bracketed):
            return f"No {goal} was found: the function still improves in some direction."
        has_curvature = model.is_significant or self.was_significant
        self.was_significant = model.is_significant
        has_curvature |= (
            state.dimension == 1 and self.sampler.budget < SMALL_BUDGET and is_bracketed
        )
        is_imprecise = model.degrees_of_freedom < TARGET_DEGREES_OF_FREEDOM
        if not has_curvature or (is_imprecise and not is_bracketed):
            return f"The {goal} is not determined: the function is flat in some direction."
        if not is_deterministic and self._predicts_large_decrease():
            return NOT_CONVERGED_MESSAGE
        return None
