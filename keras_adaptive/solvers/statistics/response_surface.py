"""Inference from a polynomial fitted to all observations near the estimate.

The gain comes from a quadratic model of one design. The response surface has a higher degree, so
it measures that model's bias. Coordinates are those of the design: the estimate is the origin and
the design has radius 1.
"""

import math

import numpy as np

from keras_adaptive.solvers.statistics.direction_search import minimize_over_directions
from keras_adaptive.solvers.statistics.polynomial_regression import (
    QUADRATIC,
    compute_features,
    create_monomials,
    fit_posterior,
    index_derivatives,
)
from keras_adaptive.solvers.statistics.sample import MIN_SCALE

# With more variables the fit would dominate the run time.
MAX_SURFACE_DIMENSION = 20
# Observations needed per base coefficient, plus a reserve for the noise model.
MIN_POINTS_PER_COEFFICIENT = 3
MIN_EXTRA_POINTS = 10
# Step for derivatives at a point: small beside the design, and far above rounding error.
DIFFERENCE_STEP = 1e-3
# Posterior standard deviations by which a point must improve on the origin to replace it.
IMPROVEMENT_Z = 3
# Largest posterior probability of a minimum outside the design at which a minimum is confirmed.
MAX_CONFIRMED_OUTSIDE_PROBABILITY = 0.03
# Posterior standard deviations at which a coefficient above the second degree is significant.
HIGHER_TERM_Z = 3
# In several variables a design has too few directions to determine every higher term, so the
# posterior depends on its prior, and the errors have heavier tails than it.
MULTIVARIATE_DEGREES_OF_FREEDOM = 10
# Points at which a line is compared with a parabola.
LINE_POINT_COUNT = 5
# Minima are sought within this radius: past the design, to detect those that lie outside it, but
# not so far that the polynomial's extrapolation dominates.
SEARCH_RADIUS = 1.5
# Longest Newton step, so that a descent stays in the basin of the nearest minimum.
TRUST_RADIUS = 0.4
# Smallest curvature in a Newton step, relative to the design-wide one: bounds it at a flat minimum.
MIN_RELATIVE_CURVATURE = 0.05
# The descent stops at this number of steps, or when a step is the minimum's posterior standard
# deviation over this divisor, which is negligible in the interval.
MAX_NEWTON_ITERATIONS = 24
TOLERANCE_DIVISOR = 50
# Step-size factors after an accepted and a rejected step. All draws share one Hessian, so each
# adapts its own step size.
STEP_GROWTH = 1.3
STEP_REDUCTION = 0.3


def can_fit_surface(dimension: int, point_count: int) -> bool:
    """Return True if a `ResponseSurface` is affordable and has enough observations."""
    coefficient_count = math.comb(dimension + QUADRATIC, QUADRATIC)
    min_count = MIN_POINTS_PER_COEFFICIENT * coefficient_count + MIN_EXTRA_POINTS
    return dimension <= MAX_SURFACE_DIMENSION and point_count >= min_count


class ResponseSurface:
    """The posterior of a polynomial model of the mean response.

    Args:
        points: One row per evaluation.
        observations: One entry per evaluation.
        has_mixed_quintics: Whether to fit the fifth-degree terms in several variables.

    Attributes:
        noise_std: The fitted standard deviation of each observation.
    """

    def __init__(
        self, points: np.ndarray, observations: np.ndarray, has_mixed_quintics: bool = False
    ) -> None:
        self._dimension = points.shape[1]
        self._monomials = create_monomials(self._dimension, has_mixed_quintics)
        self._derivative_indices = index_derivatives(self._dimension, has_mixed_quintics)
        self._center = np.median(observations)
        self._scale = np.abs(observations - self._center).max() or 1
        response = (observations - self._center) / self._scale
        # One row for the posterior mean, and then one per draw. One column per monomial.
        self._coefficients, noise_std = fit_posterior(self._monomials, points, response)
        self.noise_std = self._scale * noise_std

    def predict_mean(self, points: np.ndarray) -> np.ndarray:
        """Return the posterior mean at each row of `points`, in the units of the observations."""
        scaled = compute_features(self._monomials, points) @ self._coefficients[0]
        return self._center + self._scale * scaled

    def is_quadratic(self) -> bool:
        """Return True if no coefficient of a higher degree is significant."""
        higher = self._coefficients[:, np.count_nonzero(self._monomials, axis=1) > QUADRATIC]
        return bool(np.all(np.abs(higher[0]) < HIGHER_TERM_Z * higher.std(axis=0)))

    def find_least_quadratic_direction(self) -> np.ndarray:
        """Return the unit vector along which the surface deviates most from a parabola."""
        distances = np.linspace(-1, 1, LINE_POINT_COUNT)
        parabolas = np.vander(distances, QUADRATIC + 1)
        projection = np.eye(LINE_POINT_COUNT) - parabolas @ np.linalg.pinv(parabolas)

        def compute_scores(directions: np.ndarray) -> np.ndarray:
            lines = (directions[:, None] * distances[:, None]).reshape(-1, self._dimension)
            deviations = self.predict_mean(lines).reshape(len(directions), -1) @ projection
            return -np.linalg.norm(deviations, axis=1)

        return minimize_over_directions(compute_scores, np.eye(self._dimension))[0]

    def find_minima(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean's minimum nearest to the origin, and that of each draw."""
        [minimum] = self._minimize(self._coefficients[:1], np.zeros(self._dimension))
        return minimum, self._minimize(self._coefficients[1:], minimum)

    def confirms_minimum(self, minimum: np.ndarray, draws: np.ndarray, critical_z: float) -> bool:
        """Return True if the result of `find_minima` is inside the design, and is enclosed."""
        is_inside = np.mean(np.linalg.norm(draws, axis=1) > 1) < MAX_CONFIRMED_OUTSIDE_PROBABILITY
        return bool(is_inside) and self.is_enclosed(minimum, critical_z)

    def is_enclosed(self, point: np.ndarray, critical_z: float) -> bool:
        """Return True if the boundary is above `point` by `critical_z` standard deviations.

        The test covers both ends of each axis and of the direction of least curvature.
        """
        flattest = np.linalg.eigh(self._compute_hessian(point))[1].T[:1]
        directions = np.concatenate([np.eye(self._dimension), flattest])
        return self.is_below(point, np.concatenate([directions, -directions]), critical_z)

    def is_below(self, point: np.ndarray, others: np.ndarray, critical_z: float) -> bool:
        """Return True if each row of `others` is above `point` by `critical_z` deviations."""
        increases = self._predict(others) - self._predict(point[None])
        return bool(np.all(increases[0] > critical_z * increases.std(axis=0)))

    def is_improvement(self, point: np.ndarray) -> bool:
        """Return True if the response at `point` is significantly below that at the origin."""
        decreases = (self._coefficients[:, :1] - self._predict(point[None])).ravel()
        return bool(decreases[0] > IMPROVEMENT_Z * decreases.std())

    def _predict(self, points: np.ndarray) -> np.ndarray:
        return self._coefficients @ compute_features(self._monomials, points).T

    def _compute_mean_curvature(self) -> float:
        """Return the mean magnitude of the design-wide second differences along the axes."""
        upper, lower = (self._predict(side * np.eye(self._dimension))[0] for side in (1, -1))
        return float(np.abs(upper + lower - 2 * self._coefficients[0, 0]).mean())

    def _differentiate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the coefficients of the gradients, with the axes: row, variable, monomial."""
        variables, sources, targets, exponents = self._derivative_indices
        derivatives = np.zeros((len(coefficients), self._dimension, len(self._monomials)))
        derivatives[:, variables, targets] = exponents * coefficients[:, sources]
        return derivatives

    def _compute_hessian(self, point: np.ndarray) -> np.ndarray:
        [derivatives] = self._differentiate(self._coefficients[:1])
        offsets = DIFFERENCE_STEP * np.eye(self._dimension)
        upper = compute_features(self._monomials, point + offsets)
        lower = compute_features(self._monomials, point - offsets)
        return (upper - lower) @ derivatives.T / (2 * DIFFERENCE_STEP)

    def _minimize(self, coefficients: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Minimize the polynomial in each row of `coefficients` by damped Newton steps."""
        curvatures, axes = np.linalg.eigh(self._compute_hessian(start))
        min_curvature = MIN_RELATIVE_CURVATURE * self._compute_mean_curvature() + MIN_SCALE
        inverse = (axes / np.maximum(np.abs(curvatures), min_curvature)) @ axes.T
        gradient_draws = self._coefficients[:, 1 : self._dimension + 1]
        tolerance = np.std(gradient_draws @ inverse, axis=0) / TOLERANCE_DIVISOR

        points, derivatives = (
            np.tile(start, (len(coefficients), 1)),
            self._differentiate(coefficients),
        )
        features = compute_features(self._monomials, points)
        values, step_sizes = np.vecdot(features, coefficients), np.ones((len(coefficients), 1))
        for _ in range(MAX_NEWTON_ITERATIONS):
            steps = step_sizes * np.matvec(derivatives, features) @ inverse
            if np.all(np.abs(steps) < tolerance):
                break
            trials = _clip_norm(points - _clip_norm(steps, TRUST_RADIUS), SEARCH_RADIUS)
            trial_features = compute_features(self._monomials, trials)
            trial_values = np.vecdot(trial_features, coefficients)
            is_accepted = (trial_values < values)[:, None]
            points, values = np.where(is_accepted, trials, points), np.minimum(trial_values, values)
            features = np.where(is_accepted, trial_features, features)
            step_sizes *= np.where(is_accepted, STEP_GROWTH, STEP_REDUCTION)
        return points


def _clip_norm(points: np.ndarray, max_norm: float) -> np.ndarray:
    return points / np.maximum(np.sqrt(np.vecdot(points, points))[:, None] / max_norm, 1)
