"""The check of a successful search against all of its observations.

The search derives its interval from a linear or quadratic model. This module tests that model
along each axis, and widens the interval or revokes the success. It never changes the search.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_adaptive.solvers.problem import Goal
from keras_adaptive.solvers.search import weakest_direction
from keras_adaptive.solvers.search.state import SearchState, describe_unconfirmed_solution
from keras_adaptive.solvers.statistics import profile_likelihood, response_surface
from keras_adaptive.solvers.statistics.binning import Bins, create_bins
from keras_adaptive.solvers.statistics.direction_search import normalize_rows
from keras_adaptive.solvers.statistics.kink_model import KinkModel
from keras_adaptive.solvers.statistics.observation_log import Observations
from keras_adaptive.solvers.statistics.response_surface import (
    MULTIVARIATE_DEGREES_OF_FREEDOM,
    ResponseSurface,
)
from keras_adaptive.solvers.statistics.sample import MIN_SCALE
from keras_adaptive.solvers.statistics.student_t import compute_critical_value

# Limits of the evaluations that a minimum's profiles and their regression use, to bound the cost.
MAX_PROFILED_POINTS = 100_000
MAX_FITTED_POINTS = 20_000
# A kink is plausible if it explains all but this fraction of what the surface adds to a quadratic.
# A rounded kink, such as that of a quantile loss, fits neither model, and biases the surface more.
KINK_TOLERANCE = 0.4
# Each evaluated point beyond this many design radii must be above the minimum by this z-score. The
# search tests only a few directions, and misses an oblique valley that levels off.
MIN_ENCLOSURE_DISTANCE = 0.85
ENCLOSURE_Z = 1.5


class Assessment(NamedTuple):
    """The reported status.

    Attributes:
        success: Whether the solution is confirmed.
        message: The reason for `success`.
        margins: The distances from the estimate to the interval's lower (row 0) and upper end.
    """

    success: bool
    message: str
    margins: np.ndarray


def assess_result(state: SearchState) -> Assessment:
    """Return the status of `state`, after testing a provisional success."""
    margins: np.ndarray | None
    margins = np.stack([state.half_width] * 2) if state.margins is None else state.margins
    if state.success and state.is_provisional:
        assess = _assess_root if state.problem.goal == Goal.ROOT else _assess_minimum
        margins = assess(state, state.get_design_observations())
    if margins is None:
        message = describe_unconfirmed_solution(state.problem.goal)
        return Assessment(False, message, np.full((2, state.dimension), np.inf))
    return Assessment(state.success, state.message, margins)


def _assess_root(state: SearchState, rows: Observations) -> np.ndarray | None:
    """Return the margins, or None if the sign does not change in some direction."""
    local = rows.select_within(profile_likelihood.ROOT_RADIUS)
    if len(local.counts) <= 2 * (state.dimension + 1):
        return None
    scales = np.sqrt(local.counts)[:, None]
    features = np.c_[local.points, np.ones(len(scales))]
    coefficients = np.linalg.lstsq(features * scales, local.means * scales)[0]
    jacobian, frame = coefficients[:-1].T, state.evaluated_frame
    min_variances = state.log.compute_binary_variances()

    if state.dimension == 1:  # Distant points are used too: they bound a weak signal.
        direction = np.sign(state.gain_matrix * frame)
        margins, expected, changes_sign = _profile_root(state, rows, direction, min_variances)
        if not (changes_sign.all() and np.isfinite(margins).all()):
            return None
        axes = frame * direction
        if len(state.chain_offsets) == 1:
            return _add_excess(state.resolution, axes, margins, np.zeros(1))
        return _add_excess(state.half_width, axes, margins, expected)

    if not weakest_direction.is_enclosed(state):
        return None
    # A kink or a flat direction may belong to one component, to one variable, or to the direction
    # in which the design is longest. Each basis has rows along which some combination of the
    # components has its gradient.
    variable_directions = normalize_rows(frame)
    bases = [normalize_rows(jacobian), variable_directions, np.linalg.svd(variable_directions)[2]]
    residuals = (local.means - features @ coefficients)[local.counts == 1]
    results: list[np.ndarray] = []
    for directions in bases:
        combined = local
        if results:
            mixing = np.linalg.lstsq(jacobian.T, directions.T)[0]
            sums_of_squares = np.outer(local.counts - 1, np.var(residuals @ mixing, axis=0))
            combined = local._replace(means=local.means @ mixing, sums_of_squares=sums_of_squares)
            min_variances = np.zeros(state.dimension)
        margins, expected, _ = _profile_root(state, combined, directions, min_variances)
        # The test of the weakest direction has shown that the root is within the data.
        margins = np.minimum(margins, profile_likelihood.ROOT_RADIUS)
        axes = frame @ np.linalg.pinv(directions)
        results.append(_add_excess(state.half_width, axes, margins, expected))
    return np.max(results, axis=0)


def _profile_root(
    state: SearchState, rows: Observations, directions: np.ndarray, min_variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Profile each component along its row of `directions`.

    Returns:
        The margins, the half-widths for a linear function, and whether each sign changes.
    """
    profiles = [
        profile_likelihood.profile_root(
            _create_bins(rows, coordinates, component),
            max(min_variances[component], MIN_SCALE**2),
            state.problem.confidence,
        )
        for component, coordinates in enumerate(directions @ rows.points.T)
    ]
    lows, highs, linear_half_widths, changes_sign = np.transpose(profiles)
    # If a profile excludes the estimate, the search and the shapes disagree, and either may be
    # right. The estimate then keeps the margin of a linear function on its other side.
    margins = np.array([-lows, highs])
    return (
        np.where(margins > 0, margins, linear_half_widths),
        linear_half_widths,
        changes_sign.astype(bool),
    )


def _assess_minimum(state: SearchState, rows: Observations) -> np.ndarray | None:
    """Return the margins, or None if the minimum is not bounded along some direction."""
    if not np.isfinite(state.half_width).all():
        return np.stack([state.half_width] * 2)
    rows = rows.select_within(profile_likelihood.MINIMUM_RADIUS)
    count, dimension = rows.points.shape
    if count <= 2 * (2 * dimension + 1):
        return None
    rows = rows.select_rows(np.random.default_rng(0).permutation(count)[:MAX_PROFILED_POINTS])
    points, means = rows.points[:MAX_FITTED_POINTS], rows.means[:MAX_FITTED_POINTS, 0]
    bases, results = [np.eye(dimension)], []
    predict_mean: Callable[[np.ndarray], np.ndarray]
    if dimension > 1 and response_surface.can_fit_surface(dimension, count):
        surface = ResponseSurface(points, means, has_mixed_quintics=True)
        predict_mean = surface.predict_mean
        # A kink or a flat direction need not be parallel to an axis.
        direction = surface.find_least_quadratic_direction()
        bases.append(np.linalg.svd(direction[None])[2])
        kink = KinkModel(points, means, surface.noise_std, direction)
        if kink.is_significant or not surface.is_quadratic():
            minimum, draws = surface.find_minima()
            is_outer = np.linalg.norm(points, axis=1) > MIN_ENCLOSURE_DISTANCE
            if not surface.is_below(minimum, points[is_outer], ENCLOSURE_Z):
                return None
            results.append(_compute_surface_margins(state, minimum, draws))
            surface_residuals = (means - predict_mean(points)) / surface.noise_std
            results.append(_compute_kink_margins(state, kink, surface_residuals))
    else:
        predict_mean = _fit_parabolas(points, means)

    frame, residuals = state.evaluated_frame, rows.means[:, 0] - predict_mean(rows.points)
    relative_widths = np.atleast_2d(state.half_width).mean(axis=0) / np.linalg.norm(frame, axis=1)
    for directions in bases:
        ranges = []
        for direction in directions:
            coordinates = rows.points @ direction
            # The observations less the fitted effect of the other directions.
            partial_residuals = residuals + predict_mean(np.outer(coordinates, direction))
            bins = _create_bins(rows._replace(means=partial_residuals[:, None]), coordinates, 0)
            ranges.append(
                profile_likelihood.profile_minimum(bins, state.problem.confidence, dimension > 1)
            )
        margins = np.maximum(np.transpose(ranges) * [[-1], [1]], 0)
        if not np.isfinite(margins).all():
            return None
        expected = np.sqrt(directions**2 @ relative_widths**2)
        results.append(_add_excess(state.half_width, frame @ directions.T, margins, expected))
    return np.max(results, axis=0)


def _compute_surface_margins(
    state: SearchState, minimum: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Return the margins that contain the posterior interval of the quintic surface's minimum.

    In a curved valley, the mixed fifth-degree terms that the search's surface omits are aliased
    with its gradient, and bias the estimate by more than its standard error.
    """
    critical = compute_critical_value(state.problem.confidence, MULTIVARIATE_DEGREES_OF_FREEDOM)
    half_width = critical * np.std(draws @ state.evaluated_frame.T, axis=0)
    return half_width + np.outer([-1, 1], state.evaluated_frame @ minimum)


def _compute_kink_margins(
    state: SearchState, kink: KinkModel, surface_residuals: np.ndarray
) -> np.ndarray:
    """Return the margins that contain the minimum of `kink`, or 0 if the surface fits better."""
    critical = compute_critical_value(state.problem.confidence, MULTIVARIATE_DEGREES_OF_FREEDOM)
    excess = np.sum(kink.residuals**2 - surface_residuals**2)
    tolerance = KINK_TOLERANCE * (kink.improvement + excess)
    if not excess < max(critical**2 * np.mean(surface_residuals**2), tolerance):
        return np.zeros((2, state.dimension))
    # The median is robust to the draws in which the Hessian is nearly singular.
    minima = kink.draw_minima() @ state.evaluated_frame.T
    center = np.median(minima, axis=0)
    half_width = critical * np.median(np.abs(minima - center), axis=0) / special.ndtri(0.75)
    margins = half_width + np.outer([-1, 1], center)
    return np.fmin(margins, np.linalg.norm(state.evaluated_frame, axis=1))


def _fit_parabolas(points: np.ndarray, means: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the best quadratic without cross terms, which are small in design coordinates."""

    def compute_features(points: np.ndarray) -> np.ndarray:
        return np.c_[points, points**2, np.ones(len(points))]

    coefficients = np.linalg.lstsq(compute_features(points), means)[0]
    return lambda points: compute_features(points) @ coefficients


def _create_bins(rows: Observations, coordinates: np.ndarray, component: int) -> Bins:
    means, sums_of_squares = rows.means[:, component], rows.sums_of_squares[:, component]
    resolution = profile_likelihood.BIN_RESOLUTION
    return create_bins(coordinates, means, rows.counts, sums_of_squares, resolution)


def _add_excess(
    half_width: np.ndarray, axes: np.ndarray, axis_margins: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Return `half_width` plus, in quadrature, what `axis_margins` have beyond `expected`.

    The last two are measured along the columns of `axes`.
    """
    excess = np.maximum(axis_margins**2 - expected**2, 0)
    aligned, opposed = np.maximum(axes, 0) ** 2, np.minimum(axes, 0) ** 2
    by_side = excess @ aligned.T + excess[::-1] @ opposed.T
    return np.sqrt([half_width**2 + each for each in by_side])
