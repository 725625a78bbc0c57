"""Inference about the point θ at which an event has a given small probability p.

The probability is far from linear over any range in which a slope can be measured, and the counts
are far from normal. So the likelihood is binomial, and the odds have a generalized Pareto tail:

    odds(x) = odds(p) (1 + ξ s (x − θ))^(−1/ξ)

The slope s, the shape ξ and a constant background rate are profiled out. The probability
decreases with x, and the coordinate's origin is near θ.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_adaptive.solvers.statistics.binning import Bins
from keras_adaptive.solvers.statistics.profile_likelihood import (
    create_candidates,
    find_accepted_range,
)
from keras_adaptive.solvers.statistics.student_t import compute_critical_value

# Each row is a shape ξ, a background rate as a fraction of p, and a penalty on the deviance, which
# applies to the estimate and not to the interval. ξ is −1 for a uniform tail, about 0 for a normal
# or logistic one, and 1 for Cauchy's.
SHAPES = np.array(
    [
        [1e-3, 0, 0],
        [-0.25, 0, 0.25],
        [-0.5, 0, 1],
        [-1, 0, 2],
        [0.25, 0, 0.25],
        [0.5, 0, 1],
        [0.75, 0, 1.5],
        [1, 0, 2],
        [1e-3, 0.5, 2],
    ]
)
# Lower bound of 1 + ξ s (x − θ), which is 0 at the end of the distribution's support.
MIN_BASE = 1e-6
# Lower bound of the log-odds, which keeps every rate positive in float32.
MIN_LOG_ODDS = -60
CANDIDATE_COUNT = 51
# Largest |θ|, in units of the scale of the data.
CANDIDATE_RADIUS = 100
# Bisection finds ln s within ±LOG_SLOPE_RADIUS, to a precision of 0.4%.
LOG_SLOPE_RADIUS = 8
BISECTION_COUNT = 11
# The estimate is the center of the interval with this z-score. Unlike the maximum of the
# likelihood, it is stable if that is flat.
ESTIMATE_Z = 0.5
# Range of the degrees of freedom of the critical value. It has an upper end because each point
# depends on the earlier events, which gives the likelihood ratio a heavier tail than χ².
DEGREES_OF_FREEDOM_LIMITS = (4, 10)
# Most events are far from θ, and say little about it.
EVENTS_PER_DEGREE_OF_FREEDOM = 4
# A rate is significantly below a limit if the mean likelihood of these fractions of the limit is
# the second number times that of the limit. By Ville's inequality, the error rate over all nested
# samples is at most the inverse of that number.
ALTERNATIVE_FRACTIONS = np.array([[0.01], [0.15], [0.5]])
CRITICAL_LIKELIHOOD_RATIO = 100


class TailFit(NamedTuple):
    """The estimate of θ, its confidence interval, the slope s of the log-odds at θ, and ξ."""

    estimate: float
    low: float
    high: float
    slope: float
    shape: float

    def compute_distances(self, decreases: np.ndarray) -> np.ndarray:
        """Return the distances from θ over which the log-odds fall by at least `decreases`."""
        return decreases * special.exprel(max(self.shape, 0) * decreases) / self.slope


def fit_tail(bins: Bins, probability: float, resolution: float, confidence: float) -> TailFit:
    """Fit `bins`, whose means are event rates. Candidates are spaced by about `resolution` / 4."""
    candidates = create_candidates(CANDIDATE_RADIUS, resolution, CANDIDATE_COUNT)
    offsets = bins.coordinates - candidates[:, None]
    log_slopes = _fit_log_slopes(bins, offsets, probability)
    rates = _compute_rates(np.exp(log_slopes) * offsets, probability)[0]
    rates = np.minimum(rates, 1 - np.finfo(float).epsneg)
    log_likelihoods = (
        bins.means * np.log(rates) + (1 - bins.means) * np.log1p(-rates)
    ) @ bins.counts
    deviances = 2 * (log_likelihoods.max() - log_likelihoods)
    # The variance is estimated from the events, so their number limits the degrees of freedom.
    event_count = bins.counts @ (bins.means * (1 - bins.means))
    critical_z = compute_critical_value(
        confidence, np.clip(event_count / EVENTS_PER_DEGREE_OF_FREEDOM, *DEGREES_OF_FREEDOM_LIMITS)
    )
    low, high = find_accepted_range(candidates, np.sqrt(deviances.min(axis=0)) - critical_z)
    deviances += SHAPES[:, -1:]
    profile = deviances.min(axis=0) - deviances.min()
    inner = np.clip(
        find_accepted_range(candidates, np.sqrt(profile) - ESTIMATE_Z), *candidates[[0, -1]]
    )
    estimate = float(inner.mean())
    nearest = np.abs(candidates - estimate).argmin()
    best = deviances[:, nearest].argmin()
    return TailFit(estimate, low, high, math.exp(log_slopes[best, nearest, 0]), SHAPES[best, 0])


def _compute_rates(distances: np.ndarray, probability: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each shape's rate at `distances`, s (x − θ), and −∂ logit(rate) / ∂ ln s.

    The latter omits a constant factor.
    """
    shapes, fractions, _ = SHAPES.astype(distances.dtype).T[:, :, None, None]
    background = fractions * float(probability)
    log_odds = special.logit((float(probability) - background) / (1 - background))
    bases = np.maximum(1 + shapes * distances, MIN_BASE)
    tails = 1 / (1 + np.exp(np.minimum(np.log(bases) / shapes - log_odds, -MIN_LOG_ODDS)))
    rates = background + (1 - background) * tails
    return rates, tails / rates * distances / bases


def _fit_log_slopes(bins: Bins, offsets: np.ndarray, probability: float) -> np.ndarray:
    """Return the maximum-likelihood ln s for each shape and each row of `offsets`."""
    # Only the score's sign is used, so float32 suffices, and it is several times faster.
    offsets, means, counts = (each.astype("float32") for each in (offsets, bins.means, bins.counts))
    log_slopes = np.zeros((len(SHAPES), len(offsets), 1), "float32")
    for index in range(BISECTION_COUNT):
        rates, derivatives = _compute_rates(np.exp(log_slopes) * offsets, probability)
        scores = ((rates - means) * derivatives) @ counts
        log_slopes += np.sign(scores)[..., None] * LOG_SLOPE_RADIUS / 2 ** (index + 1)
    return log_slopes.astype(float)


def compute_evidence(events: np.ndarray, counts: np.ndarray, limit: float) -> float:
    """Return the evidence that the rate in some leading rows is below `limit`.

    It is the log-likelihood ratio over its critical value, so it is significant above 1.
    """
    log_sums = np.logaddexp.reduce(np.cumsum(_compute_log_ratios(events, counts, limit), axis=1))
    return float(log_sums.max() / math.log(len(ALTERNATIVE_FRACTIONS) * CRITICAL_LIKELIHOOD_RATIO))


def find_rare_runs(events: np.ndarray, counts: np.ndarray, limit: float) -> np.ndarray:
    """Return, for each row, whether a run with a rate significantly below `limit` starts at it."""
    log_ratios = _compute_log_ratios(events, counts, limit)
    totals = np.cumsum(log_ratios, axis=1)
    best_runs = np.maximum.accumulate(totals[:, ::-1], axis=1)[:, ::-1] - totals + log_ratios
    return best_runs.max(axis=0) > math.log(CRITICAL_LIKELIHOOD_RATIO)


def _compute_log_ratios(events: np.ndarray, counts: np.ndarray, limit: float) -> np.ndarray:
    """Return each row's log-likelihood ratio, with one row per `ALTERNATIVE_FRACTIONS`."""
    non_event_ratios = np.log1p(-ALTERNATIVE_FRACTIONS * limit) - math.log1p(-limit)
    return events * np.log(ALTERNATIVE_FRACTIONS) + (counts - events) * non_event_ratios
