"""The current estimate of a search, its local scale, and its convergence status."""

from typing import NoReturn

import numpy as np

from keras_adaptive._gain_sequences import parse_bounds
from keras_adaptive.solvers.problem import Goal, Problem
from keras_adaptive.solvers.search.bounds import ClippingBounds, ReflectingBounds
from keras_adaptive.solvers.statistics.observation_log import ObservationLog, Observations

# Radius of the search, in units of max(|x0|, 1). Expansion by 4 reaches it in 14 points a side.
SEARCH_RADIUS = 1e8
# An estimate beyond this many search radii has diverged. The slack admits the last expansion.
DIVERGENCE_FACTOR = 10
# The relative resolution is machine epsilon to this power: a quarter of the digits are reserved
# for rounding error in the user's function.
RESOLUTION_EXPONENT = 0.75
# Near x = 0 the resolution is relative to this fraction of the initial width, so it stays positive.
MIN_RELATIVE_MAGNITUDE = 1e-4
# A design whose observations overflow is repeated with its radius divided by this.
OVERFLOW_CONTRACTION = 8
# A point that would cross zero in a one-sided variable is placed at this fraction of the estimate.
ONE_SIDED_FRACTION = 1 / 8

CONVERGED_MESSAGE = "Converged."
DIVERGED_MESSAGE = "The iterates diverged."
NOT_CONVERGED_MESSAGE = "The iterates have not converged."


def describe_unconfirmed_solution(goal: Goal) -> str:
    """Return the message for an estimate that the observations do not confirm."""
    reason = "the function is flat or still improves in some direction"
    if goal == Goal.ROOT:
        reason = "the sign change near x is not significant in every direction"
    return f"No {goal} was confirmed: {reason}. If one exists, increase `steps`."


class StopSearch(Exception):
    """Terminates a search before its budget is exhausted."""


class SearchState:
    """The mutable state that the phases of a search share, in the coordinates of `bounds`.

    Attributes:
        is_format_1: Whether a root in several variables is sought at the points that a study in
            format 1 holds: with no tail model, and no sampling of the weakest direction.
        x: The estimate, averaged over the chains.
        chain_offsets: Each chain's iterate minus `x`.
        frame: Its columns map the unit design to displacements from `x`.
        evaluated_frame: The frame of the latest design, whereas `frame` is that of the next.
        gain_matrix: Inverse of the estimated Jacobian (root) or Hessian (minimum).
        is_bracketed: For each variable, whether a bracket was found along it.
        is_one_sided: For each variable, whether every sample has had the sign of `x0`. The
            function may then be undefined for the other sign.
        half_width: Half the width of each variable's confidence interval.
        margins: The distances from the estimate to the lower (row 0) and the upper end of an
            asymmetric interval, which replace `half_width`, or None.
        is_provisional: Whether a success rests on a linear or quadratic model of noisy
            observations, and must be tested by `assess_result`.
        log: Every observation, except the steps of a compiled search for a minimum.
        mean_observation: Mean of the latest observations at `x`, or None.
    """

    def __init__(
        self, problem: Problem, chain_count: int, epsilon: float, is_format_1: bool
    ) -> None:
        self.is_format_1 = is_format_1
        self.problem, self.epsilon = problem, epsilon
        self.dimension = problem.dimension
        self.rng = np.random.default_rng(problem.seed)
        self.bounds = _create_bounds(problem)
        self.search_radius = SEARCH_RADIUS * np.maximum(np.abs(self.bounds.start), 1)

        self.x = self.bounds.start.copy()
        self.chain_offsets = np.zeros((chain_count, self.dimension))
        self.frame = self.evaluated_frame = np.diag(self.bounds.initial_width)
        self.gain_matrix = np.eye(self.dimension)
        self.is_bracketed = np.zeros(self.dimension, bool)
        self.is_one_sided = self.bounds.start != 0
        self.half_width = np.full(self.dimension, np.inf)
        self.margins: np.ndarray | None = None
        self.is_provisional = True
        self.log = ObservationLog(self.dimension, problem.component_count)
        self.mean_observation: np.ndarray | None = None
        self.success = False
        self.message = f"The budget of `steps` was exhausted before the {problem.goal} was located."

    @property
    def design_widths(self) -> np.ndarray:
        """Extent of the design along each variable."""
        return np.linalg.norm(self.frame, axis=1)

    @property
    def resolution(self) -> np.ndarray:
        """Smallest change of each variable that is distinguishable from rounding error."""
        magnitude = np.maximum(np.abs(self.x), MIN_RELATIVE_MAGNITUDE * self.bounds.initial_width)
        return self.epsilon**RESOLUTION_EXPONENT * magnitude

    def clip_to_limits(self, points: np.ndarray) -> np.ndarray:
        """Return `points` projected onto the range of the iterates."""
        return np.clip(points, *self.bounds.iterate_limits)

    def get_test_point(self, offset: np.ndarray) -> np.ndarray:
        """Return `x` + `offset`, within the limits and with the sign of a one-sided variable."""
        point = self.clip_to_limits(self.x + offset)
        keeps_sign = self.is_one_sided & self.is_bracketed & (self.x * self.bounds.start > 0)
        return np.where(keeps_sign & (point * self.x <= 0), ONE_SIDED_FRACTION * self.x, point)

    def get_design_observations(self) -> Observations:
        """Return the log, with the points relative to `x` in units of `evaluated_frame`."""
        rows = self.log.get_observations()
        return rows._replace(points=(rows.points - self.x) @ np.linalg.inv(self.evaluated_frame).T)

    def set_estimate(self, x: np.ndarray) -> None:
        """Set `x`, and stop the search if it has diverged."""
        self.x = self.clip_to_limits(x)
        if not np.all(np.abs(self.x) < DIVERGENCE_FACTOR * self.search_radius):
            self.stop_with_failure(DIVERGED_MESSAGE)

    def set_chain_positions(self, positions: np.ndarray) -> None:
        """Set `x` and `chain_offsets` from one row of `positions` per chain."""
        self.x = positions.mean(axis=0)
        self.chain_offsets = positions - self.x

    def set_frame(self, frame: np.ndarray) -> None:
        """Set `frame`, with its widths clipped to the resolution and the bounds."""
        widths = np.linalg.norm(frame, axis=1)
        max_widths = np.minimum(self.bounds.max_width, self.search_radius)
        clipped = np.clip(widths, self.resolution / 2, max_widths)
        self.frame = frame * (clipped / widths)[:, None]

    def set_convergence_status(self, failure: str | None) -> None:
        """Record success if `failure` is None; otherwise record it and discard the interval."""
        self.success, self.message = failure is None, failure or CONVERGED_MESSAGE
        if failure:
            self.half_width, self.margins = np.full(self.dimension, np.inf), None

    def stop_with_failure(self, message: str) -> NoReturn:
        """Terminate the search without a solution."""
        self.set_convergence_status(message)
        raise StopSearch

    def stop_with_success(self, message: str = CONVERGED_MESSAGE) -> NoReturn:
        """Terminate the search with the current estimate and interval."""
        self.success, self.message = True, message
        raise StopSearch

    def stop_at_rounding_error(self, error: np.ndarray) -> NoReturn:
        """Terminate a search that has reached floating-point precision, with `x` ± `error`."""
        self.half_width = np.maximum(np.abs(error), self.resolution)
        self.is_provisional = False
        self.stop_with_success("Converged to within rounding error.")


def _create_bounds(problem: Problem) -> ClippingBounds:
    low, high = parse_bounds(problem.bounds, problem.shape)
    is_bounded = np.any(np.isfinite(low) | np.isfinite(high))
    # An explicit perturbation is in the user's units, which a reflecting map would distort.
    if is_bounded and problem.goal != Goal.ROOT and problem.gains.perturbation is None:
        return ReflectingBounds(low, high, problem.flatten(problem.x0))
    return ClippingBounds(low, high, problem.flatten(problem.x0))
