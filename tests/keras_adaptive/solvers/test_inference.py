"""The intervals and tests of the solvers, against closed forms and known solutions."""

import numpy as np
import pytest
from scipy import stats

from keras_adaptive.solvers.statistics import profile_likelihood, tail_model
from keras_adaptive.solvers.statistics.binning import Bins, create_bins
from keras_adaptive.solvers.statistics.kink_model import KinkModel

COORDINATES = np.array([-1.2, -1, -0.7, -0.4, -0.1, 0, 0.1, 0.4, 0.7, 1, 1.2])
COUNT = 400


def create_exact_bins(mean_function, variance=1.0):
    """Return bins that have exactly the expected mean and variance, and no skewness."""
    counts = np.full(len(COORDINATES), float(COUNT))
    means = mean_function(COORDINATES)
    return Bins(COORDINATES, means, counts, (counts - 1) * variance, 0 * counts)


def test_bins_preserve_count_mean_and_variance():
    coordinates, values = np.random.default_rng(0).normal(size=(2, 500))
    bins = create_bins(coordinates, values, np.ones(500), np.zeros(500), resolution=0.1)
    assert bins.counts.sum() == 500 and np.all(np.diff(bins.coordinates) > 0)
    assert bins.counts @ bins.means == pytest.approx(values.sum())
    assert bins.sums_of_squares.sum() + bins.counts @ bins.means**2 == pytest.approx(
        values @ values
    )


def test_root_interval_of_line_is_that_of_regression_with_two_slopes(monkeypatch):
    monkeypatch.setattr(profile_likelihood, "SHAPE_ERROR", 0)  # The regression has none.
    profile = profile_likelihood.profile_root(create_exact_bins(lambda u: 5 * u), 0, 0.95)
    features = np.c_[np.ones(len(COORDINATES)), COORDINATES, np.abs(COORDINATES)]
    expected = 1.96 * np.sqrt(np.linalg.inv(COUNT * features.T @ features)[0, 0]) / 5
    assert (profile.low, profile.high) == pytest.approx((-expected, expected), rel=0.1)


@pytest.mark.parametrize(
    "shape", [lambda u: u**3, lambda u: np.maximum(u, 8 * u), lambda u: np.tanh(9 * u)]
)
def test_root_interval_contains_irregular_root(shape):
    bins = create_exact_bins(lambda u: 3 * shape(u - 0.2))
    profile = profile_likelihood.profile_root(bins, 0, 0.95)
    assert -0.5 < profile.low < 0.2 < profile.high < 0.8


@pytest.mark.parametrize("shape", [lambda u: np.maximum(u, -4 * u), lambda u: u**4])
def test_range_contains_irregular_minimum(shape):
    bins = create_exact_bins(lambda u: 3 * shape(u + 0.2))
    low, high = profile_likelihood.profile_minimum(bins, 0.95, is_adjusted=False)
    assert -0.4 < low < -0.2 < high < 0


@pytest.mark.parametrize(("shift", "expected"), [(0, [0.1, 0.1]), (1.5, [0.6, 0.6])])
def test_kink_model_finds_minimum_on_and_off_kink(shift, expected):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (2000, 2))
    means = np.sum((points - shift) ** 2, axis=1) + 1.8 * np.abs(points.sum(axis=1) - 0.2)
    model = KinkModel(points, rng.normal(means, 0.01), np.ones(2000), np.array([1.0, 0]))
    assert model.is_significant
    np.testing.assert_allclose(model.draw_minima() - expected, 0, atol=0.01)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.expon(), stats.pareto(1.5)])
def test_tail_fit_finds_quantile(distribution):
    quantile = distribution.isf(0.01)
    scale = quantile - distribution.isf(0.04)
    bins = create_exact_bins(lambda u: distribution.sf(quantile + scale * (u - 0.3)))
    fit = tail_model.fit_tail(bins, 0.01, resolution=0.1, confidence=0.95)
    assert fit.low < 0.3 < fit.high
    # The error is below one standard error, which is a quarter of the interval.
    assert fit.estimate == pytest.approx(0.3, abs=(fit.high - fit.low) / 4)


@pytest.mark.parametrize(
    ("rate", "min_fraction", "max_fraction"), [(0.02, 0, 0.01), (0.002, 0.95, 1)]
)
def test_rate_test_has_its_level_and_power(rate, min_fraction, max_fraction):
    samples = np.random.default_rng(0).binomial(20, rate, size=(2000, 50))
    outcomes = [
        tail_model.compute_evidence(events, np.full(50, 20), 0.02) > 1 for events in samples
    ]
    assert min_fraction <= np.mean(outcomes) <= max_fraction
