"""Bayesian polynomial regression with heteroscedastic noise.

The polynomial has two degrees more than the quadratic base model. The base coefficients have a
flat prior, and the others a zero-mean normal prior.
"""

import functools
import itertools

import numpy as np

QUADRATIC, CUBIC, QUINTIC = 2, 3, 5
# Two more degrees include the leading odd and even terms of the base model's truncation error.
EXTRA_DEGREES = 2
# The number of higher terms grows as n⁴. Up to the first dimension all are used; up to the
# second, those in at most two variables; above it, only pure powers.
MAX_ALL_INTERACTIONS_DIMENSION = 4
MAX_PAIR_INTERACTIONS_DIMENSION = 8
# Posterior draws: enough to resolve tail probabilities of a few percent.
DRAW_COUNT = 128
# The draws are fixed, so that the fit is a deterministic function of the observations.
DRAW_SEED = 0
# Prior standard deviation of a higher coefficient, relative to the base model's leading ones.
# The design is sized so that the base model dominates within it.
HIGHER_TERM_PRIOR_STD = 0.5
# Prior standard deviation of a fifth power, relative to the largest cubic coefficient: only an
# asymmetric function is assumed to have one.
QUINTIC_PRIOR_STD = 2
# Lower bounds that keep the prior's precision finite: of the leading coefficients, relative to
# the observations, and of the cubic coefficient, relative to the leading ones.
MIN_LEADING_COEFFICIENT = 1e-9
MIN_CUBIC_COEFFICIENT = 1e-6
# Relative ridge term and noise floor that keep the Cholesky factorization defined in float64.
JITTER = 1e-13
# The weights and the fit depend on each other, so they are estimated alternately this many times.
REWEIGHTING_ITERATIONS = 3
# The noise may grow with the fitted value above this quantile, a robust stand-in for the minimum.
BASELINE_QUANTILE = 0.1
# The model of the noise scale starts nearly constant, and takes a fixed number of updates: the
# weights need only be approximate.
INITIAL_COVARIATE_WEIGHT = 0.1
SCALE_ITERATIONS = 15
# Added to the relative residuals, because a multiplicative update cannot recover from zero.
RESIDUAL_OFFSET = 1e-3
# Smallest relative noise scale, so that a few observations cannot take all the weight.
MIN_RELATIVE_SCALE = 0.02


@functools.cache
def create_monomials(dimension: int, has_mixed_quintics: bool) -> np.ndarray:
    """Return one row per monomial with its sorted factors: variables from 1, and 0 for padding.

    Each variable's fifth power is included, which reduces the bias at an asymmetric minimum.
    `has_mixed_quintics` adds the other terms of that degree, which a curved valley has.
    """
    max_variables = dimension
    if dimension > MAX_ALL_INTERACTIONS_DIMENSION:
        max_variables = 2 if dimension <= MAX_PAIR_INTERACTIONS_DIMENSION else 1
    degree = QUADRATIC + EXTRA_DEGREES
    monomials = [
        factors
        for factors in itertools.combinations_with_replacement(range(dimension + 1), degree)
        if factors.count(0) >= EXTRA_DEGREES or len(set(factors) - {0}) <= max_variables
    ]
    max_variables = max_variables if has_mixed_quintics else 1
    quintics = [
        factors
        for factors in itertools.combinations_with_replacement(range(1, dimension + 1), QUINTIC)
        if len(set(factors)) <= max_variables
    ]
    return np.array([(0, *factors) for factors in monomials] + quintics)


@functools.cache
def index_derivatives(dimension: int, has_mixed_quintics: bool) -> np.ndarray:
    """Return the nonzero derivatives of `create_monomials`, each a multiple of another monomial.

    The rows are: the variable (from 0), the monomial, its derivative, and the factor.
    """
    monomials = create_monomials(dimension, has_mixed_quintics).tolist()
    indices = {tuple(factors): index for index, factors in enumerate(monomials)}
    entries = []
    for index, factors in enumerate(monomials):
        for variable in set(factors) - {0}:
            position = factors.index(variable)
            derivative = (0, *factors[:position], *factors[position + 1 :])
            entries.append((variable - 1, index, indices[derivative], factors.count(variable)))
    return np.transpose(entries)


def compute_features(monomials: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the design matrix: one row per point, one column per monomial."""
    padded = np.concatenate([np.ones((len(points), 1)), points], axis=1)
    features = padded[:, monomials[:, 0]]
    for factor in monomials.T[1:]:
        features *= padded[:, factor]
    return features


def fit_posterior(
    monomials: np.ndarray, points: np.ndarray, response: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, and the standard deviation of each observation.

    The former have the posterior mean in row 0, followed by `DRAW_COUNT` draws.
    `response` must be centered and scaled to [−1, 1].
    """
    features, squared_radii = compute_features(monomials, points), np.sum(points**2, axis=1)
    degrees = np.count_nonzero(monomials, axis=1)
    is_base = degrees <= QUADRATIC
    # A shrunk coefficient uses less than one degree of freedom; each is counted as a half.
    residual_degrees_of_freedom = max(len(response) - len(degrees) / 2, len(response) / 2)
    noise_std = _estimate_noise_scale(np.abs(response), squared_radii)

    coefficients = np.zeros(len(degrees))
    coefficients[is_base] = np.linalg.lstsq(
        features[:, is_base] / noise_std[:, None], response / noise_std
    )[0]
    is_leading = (degrees == QUADRATIC) & (monomials[:, -QUADRATIC] == monomials[:, -1])
    leading = max(float(np.sqrt(np.mean(coefficients[is_leading] ** 2))), MIN_LEADING_COEFFICIENT)

    for _ in range(REWEIGHTING_ITERATIONS):
        fitted = features @ coefficients
        residuals = response - fitted
        excess = np.maximum(fitted - np.quantile(fitted, BASELINE_QUANTILE), 0)
        noise_std = _estimate_noise_scale(np.abs(residuals), squared_radii, excess)
        dispersion = np.sum((residuals / noise_std) ** 2) / residual_degrees_of_freedom
        noise_std *= max(np.sqrt(dispersion), JITTER)
        whitened = features / noise_std[:, None]
        gram = whitened.T @ whitened
        cubic = np.abs(coefficients[degrees == CUBIC]).max() + MIN_CUBIC_COEFFICIENT * leading
        prior_std = np.where(
            degrees == QUINTIC, QUINTIC_PRIOR_STD * cubic, HIGHER_TERM_PRIOR_STD * leading
        )
        precision = gram + np.diag(~is_base / prior_std**2 + JITTER * np.trace(gram))
        inverse_factor = np.linalg.inv(np.linalg.cholesky(precision))
        coefficients = inverse_factor.T @ (inverse_factor @ (whitened.T @ (response / noise_std)))
    draws = coefficients + draw_whitened_normals(len(coefficients)) @ inverse_factor
    return np.vstack([coefficients, draws]), noise_std


def _estimate_noise_scale(absolute_residuals: np.ndarray, *covariates: np.ndarray) -> np.ndarray:
    """Return each observation's relative noise scale, a non-negative affine fit to `covariates`."""
    relative = absolute_residuals / (absolute_residuals.mean() or 1) + RESIDUAL_OFFSET
    normalized = [covariate / covariate.mean() for covariate in covariates if covariate.any()]
    basis = np.array([np.ones(len(relative)), *normalized])
    weights = np.r_[1, np.full(len(normalized), INITIAL_COVARIATE_WEIGHT)]
    for _ in range(SCALE_ITERATIONS):  # Multiplicative updates keep the weights positive.
        scale = weights @ basis
        weights *= (basis @ (relative / scale**2)) / (basis @ (1 / scale))
    return np.maximum(weights @ basis, MIN_RELATIVE_SCALE)


@functools.cache
def draw_whitened_normals(size: int) -> np.ndarray:
    """Return normal vectors with equalized singular values, which reduces Monte Carlo error."""
    draws = np.random.default_rng(DRAW_SEED).standard_normal((DRAW_COUNT, size))
    left_vectors, _, right_vectors = np.linalg.svd(draws, full_matrices=False)
    return left_vectors @ right_vectors * np.sqrt(max(DRAW_COUNT, size))
