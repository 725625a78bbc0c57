"""The minimum of a quadratic plus a kink along a hyperplane: q(u) + a |w · u − θ|.

A polynomial rounds a kink off, which displaces its minimum toward the flatter side and along the
hyperplane. Here w and θ are fitted by Gauss-Newton steps, as in segmented regression. Coordinates
are those of the design: the estimate is the origin and the design has radius 1.
"""

import numpy as np
from scipy import special

from keras_adaptive.solvers.statistics.direction_search import normalize_rows
from keras_adaptive.solvers.statistics.polynomial_regression import draw_whitened_normals

# The initial hyperplane is the best one with one of these θ, and with w the suggested direction or
# one of this many random ones.
INITIAL_OFFSETS = np.linspace(-0.45, 0.45, 7)
RANDOM_DIRECTION_COUNT = 11
# Each iteration takes the best of these multiples of the Gauss-Newton step, which may overshoot
# because the model is not smooth.
STEP_SIZES = np.array([0, 0.25, 0.5, 1, 2])
MAX_ITERATIONS = 8
# Level of the test against a quadratic. It is nominal, since w and θ are undefined if a = 0.
SIGNIFICANCE_LEVEL = 0.005


class KinkModel:
    """The weighted least-squares fit.

    Args:
        points: One row per evaluation.
        observations: One entry per evaluation.
        noise_std: The standard deviation of each observation.
        direction: A suggestion for w, of unit length.

    Attributes:
        residuals: `observations` minus the fitted values, over `noise_std`.
        improvement: The decrease of their sum of squares from that of a quadratic.
        is_significant: Whether that decrease is statistically significant.
    """

    def __init__(
        self,
        points: np.ndarray,
        observations: np.ndarray,
        noise_std: np.ndarray,
        direction: np.ndarray,
    ) -> None:
        # With a last coordinate of 1, q is a quadratic form and the hyperplane is (w, −θ).
        points = np.c_[points, np.ones(len(points))]
        self._points, self._observations = points / noise_std[:, None], observations / noise_std
        self._indices = rows, columns = np.triu_indices(points.shape[1])
        self._quadratic_features = self._points[:, rows] * points[:, columns]
        self._basis = np.linalg.qr(self._quadratic_features)[0]
        self._response = self._remove_quadratic(self._observations)

        dimension = len(direction)
        directions = np.random.default_rng(0).standard_normal((RANDOM_DIRECTION_COUNT, dimension))
        directions = normalize_rows(np.vstack([direction, directions]))
        self._select_plane(
            np.array([[*w, offset] for w in directions for offset in INITIAL_OFFSETS])
        )
        for _ in range(MAX_ITERATIONS):
            features = self._remove_quadratic(self._compute_kink_features())
            step = np.linalg.lstsq(features, self.residuals)[0]
            if not self._select_plane(self._plane + np.outer(STEP_SIZES, step)):
                break
        self.improvement = float(np.sum(self._response**2 - self.residuals**2))
        critical = special.chdtri(dimension + 1, SIGNIFICANCE_LEVEL)
        self.is_significant = bool(self.improvement > critical * np.mean(self.residuals**2))

    def draw_minima(self) -> np.ndarray:
        """Return the minima of draws from the estimator's distribution, one per row."""
        features = np.c_[self._quadratic_features, self._compute_kink_features()]
        inverse = np.linalg.pinv(features)
        # The sandwich covariance allows for noise that differs between the two sides.
        factor = np.linalg.qr((inverse * self.residuals).T, mode="r")
        draws = inverse @ self._observations + draw_whitened_normals(len(factor)) @ factor
        coefficients, planes = np.hsplit(draws, [self._quadratic_features.shape[1]])
        forms = np.zeros((len(draws), planes.shape[1], planes.shape[1]))
        forms[:, *self._indices] = coefficients
        forms += forms.mT.copy()
        hessians, gradients, normals = forms[:, :-1, :-1], forms[:, :-1, -1], planes[:, :-1]

        # The minimum solves H u + g + λ a w = 0. The subgradient λ puts it on the hyperplane if
        # that is possible within [−1, 1].
        inverses = np.linalg.pinv(hessians, hermitian=True)
        smooth_minima, shifts = -np.matvec(inverses, gradients), np.matvec(inverses, normals)
        distances = np.vecdot(normals, smooth_minima) + planes[:, -1]
        subgradients = np.clip(distances / np.vecdot(normals, shifts), -1, 1)
        return smooth_minima - subgradients[:, None] * shifts

    def _remove_quadratic(self, columns: np.ndarray) -> np.ndarray:
        return columns - self._basis @ (self._basis.T @ columns)

    def _compute_kink_features(self) -> np.ndarray:
        """Return the features whose coefficients are a (w, −θ), given each point's side."""
        return np.sign(self._points @ self._plane)[:, None] * self._points

    def _select_plane(self, planes: np.ndarray) -> int:
        """Keep the row of `planes` that fits best, scaled by |a|, and return its index."""
        features = self._remove_quadratic(np.abs(self._points @ planes.T))
        projections = self._response @ features
        scales = projections / (np.sum(features**2, axis=0) + np.finfo(float).tiny)
        index = int(np.argmax(scales * np.abs(projections)))  # A convex kink is preferred.
        self._plane = abs(scales[index]) * planes[index]
        self.residuals = self._response - max(scales[index], 0) * features[:, index]
        return index
