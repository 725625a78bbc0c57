"""Analysis of the loss curve of a learning-rate range test."""

import math
from collections.abc import Sequence

import numpy as np

from keras_adaptive.diagnostics.errors import RateTestError

# Number of initial steps from which the baseline loss and its noise are estimated.
BASELINE_STEPS = 10
# Divergence needs this many consecutive high losses, so that one outlier batch is ignored.
_DIVERGENCE_STEPS = 3
# Multiples of the noise's standard deviation that count as divergence and as a decrease.
_DIVERGENCE_STDDEVS = 4
_DECREASE_STDDEVS = 1.5
# Lower bound of the noise, relative to the baseline. Full-batch losses have only rounding error.
_MIN_RELATIVE_NOISE = 1e-5
# Standard deviation of the smoothing kernel, in decades of the learning rate.
_KERNEL_STDDEV = 0.3
# Lower bound of the minimum, relative to the baseline. A loss that can reach zero continues to
# decrease beyond the largest stable learning rate.
_MIN_LOSS_RATIO = 0.05
# If the loss never decreases, the suggestion is the learning rate at which it exceeds the
# baseline by _MIN_RELATIVE_INCREASE, divided by _SAFETY_FACTOR.
_MIN_RELATIVE_INCREASE = 0.1
_SAFETY_FACTOR = 10
# A curve whose noise is below this fraction of its range is that of full-batch training.
_MAX_FULL_BATCH_NOISE = 1e-3
# At a constant learning rate, a late increase by this fraction of the decrease is instability.
_MAX_STABLE_INCREASE = 0.01


def has_diverged(losses: Sequence[float]) -> bool:
    """Return True if the last loss is not finite, or the last few exceed the threshold."""
    if not math.isfinite(losses[-1]):
        return True
    return min(losses[-_DIVERGENCE_STEPS:]) > _compute_divergence_threshold(np.asarray(losses))


def is_noise_free(losses: np.ndarray) -> bool:
    """Return True if the curve has too little noise to reveal instability at a minimum."""
    initial = losses[:BASELINE_STEPS]
    noise = np.median(np.abs(np.diff(initial, 2)))
    return bool(noise < _MAX_FULL_BATCH_NOISE * (initial[0] - np.nanmin(losses)))


def is_stable(losses: np.ndarray) -> bool:
    """Return False if the losses at a constant learning rate end higher or are increasing."""
    if not np.isfinite(losses).all():
        return False
    _, middle, last = (part.mean() for part in np.array_split(losses, 3))
    tolerance = _MAX_STABLE_INCREASE * (losses[0] - losses.min())
    return bool(last <= min(losses[0], middle + tolerance))


def analyze_curve(
    rates: np.ndarray, losses: np.ndarray, multiplier: float
) -> tuple[np.ndarray, float]:
    """Smooth the loss curve, and suggest a learning rate.

    The suggestion is `multiplier` times the center of the interval of low loss. The position of
    the minimum is not used, because noise determines it where the curve is flat.

    Returns:
        The smoothed losses, and the suggestion rounded to two significant digits.

    Raises:
        RateTestError: If the curve gives no suggestion.
    """
    if not math.isfinite(losses[0]):
        raise RateTestError(
            f"The loss is {losses[0]} before the first update. Check the data and the loss."
        )
    if len(losses) <= BASELINE_STEPS:
        raise _create_divergence_error(rates[0])
    smoothed = _smooth_losses(rates, losses)
    min_index = int(smoothed.argmin())
    baseline, noise = _estimate_baseline(losses[: max(BASELINE_STEPS, len(losses) // 4)])
    increase_threshold = baseline + max(noise, _MIN_RELATIVE_INCREASE * abs(baseline))
    increase_indices = min_index + np.flatnonzero(smoothed[min_index:] > increase_threshold)
    if baseline - smoothed[min_index] > _DECREASE_STDDEVS * noise:
        suggestion = multiplier * _find_interval_center(rates, smoothed, baseline)
    elif increase_indices.size:  # The loss of a trained model may only increase.
        if increase_indices[0] <= BASELINE_STEPS:
            raise _create_divergence_error(rates[0])
        suggestion = rates[increase_indices[0]] / _SAFETY_FACTOR
    else:
        raise RateTestError(
            f"No learning rate up to {rates[-1]:g} changes the loss by more than its noise. "
            "Increase `$max_rate` or `$batch_size`, and check that the loss has a gradient."
        )
    return smoothed, float(f"{suggestion:.2g}")


def _find_interval_center(rates: np.ndarray, smoothed: np.ndarray, baseline: float) -> float:
    """Return the geometric center of the interval in which the loss is below its midpoint.

    The midpoint is the geometric mean of the baseline and the minimum, or their arithmetic mean
    if the minimum is negative.
    """
    min_index = smoothed.argmin()
    min_loss = smoothed[min_index]
    if min_loss < 0:
        midpoint = (baseline + min_loss) / 2
    else:
        midpoint = baseline * math.sqrt(max(min_loss / baseline, _MIN_LOSS_RATIO))
    high_indices = np.flatnonzero(smoothed > midpoint)
    lower_bound = rates[high_indices[high_indices < min_index].max(initial=0)]
    later_indices = high_indices[high_indices > min_index]
    if later_indices.size:
        return math.sqrt(lower_bound * rates[later_indices[0]])
    if 0 <= min_loss <= _MIN_LOSS_RATIO * baseline:
        # The model fits the data, so the gradient vanishes and no learning rate diverges.
        return lower_bound
    if min_index == len(rates) - 1:
        raise RateTestError(
            f"The loss is still decreasing at learning rate {rates[-1]:g}. Increase `$max_rate`."
        )
    return math.sqrt(lower_bound * rates[-1])


def _estimate_baseline(losses: np.ndarray) -> tuple[float, float]:
    """Return the median of `losses`, and their standard deviation from successive differences."""
    baseline = float(np.median(losses))
    noise = math.sqrt(np.mean(np.diff(losses) ** 2) / 2)
    return baseline, max(noise, _MIN_RELATIVE_NOISE * abs(baseline))


def _compute_divergence_threshold(losses: np.ndarray) -> float:
    if len(losses) <= BASELINE_STEPS:
        return math.inf
    baseline, noise = _estimate_baseline(losses[:BASELINE_STEPS])
    return baseline + max(abs(baseline), _DIVERGENCE_STDDEVS * noise)


def _smooth_losses(rates: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Apply a centered Gaussian kernel, which unlike an exponential moving average has no lag."""
    threshold = _compute_divergence_threshold(losses)
    clipped_losses = np.minimum(np.where(np.isfinite(losses), losses, np.inf), threshold)
    log_rates = np.log10(rates)
    kernels = (np.exp(-0.5 * ((log_rates - center) / _KERNEL_STDDEV) ** 2) for center in log_rates)
    return np.array([np.average(clipped_losses, weights=kernel) for kernel in kernels])


def _create_divergence_error(min_rate: float) -> RateTestError:
    return RateTestError(
        f"The loss diverges in the first steps, from learning rate {min_rate:g}. "
        "Decrease `$min_rate`."
    )
