"""A statistical test that distinguishes a counter, such as a row number, from a measurement."""

import numpy as np

# A shuffled counter may have a few repeats. An ordered one may also count pairs or triples of rows.
MIN_DISTINCT_FRACTION = 0.9
MIN_ORDERED_DISTINCT_FRACTION = 0.3
# Order is itself evidence, so a shuffled column needs a lower significance level.
ORDERED_SIGNIFICANCE = 1e-3
SHUFFLED_SIGNIFICANCE = 1e-12
MIN_ORDERED_FRACTION = 0.9
# A column of this many evenly spaced values in order is a counter, although the tests lack power.
MIN_SEQUENCE_LENGTH = 8
# Gaps are clipped at this multiple of their median, so that a jump between blocks has no effect.
MAX_RELATIVE_GAP = 10
# Fractions count steps if most gaps are within this many steps of a multiple, as after rounding.
MAX_STEP_ERROR = 0.2
MIN_WHOLE_STEP_FRACTION = 0.9
MAX_EXACT_INTEGER = 2**53
# Copies of whole rows are ignored if each row has at most this many on average.
MAX_ROW_COPIES = 10
SCREENING_SAMPLE_SIZE = 4096


def is_ordered(values: np.ndarray) -> bool:
    """Return True if `values` mostly ascend or mostly descend."""
    ascending, descending = values[1:] >= values[:-1], values[1:] <= values[:-1]
    return int(max(ascending.sum(), descending.sum())) >= MIN_ORDERED_FRACTION * len(ascending)


def _count_steps(values: np.ndarray) -> np.ndarray | None:
    """Return the finite `values` as int64 multiples of a common step, or None if they have none."""
    if values.dtype.kind != "f":
        return values.astype(np.int64)
    values = values[np.isfinite(values)].astype(np.float64)
    if (np.abs(values) >= MAX_EXACT_INTEGER).any():
        return None
    if (np.floor(values) == values).all():
        return values.astype(np.int64)
    distinct = np.unique(values, return_counts=True)[0]  # Counts select the faster algorithm.
    gaps = np.diff(distinct)
    # Ranks scaled to [0, 1] are a quantile-transformed feature, unless they follow the row order.
    if not len(gaps) or (distinct[0] >= 0 and distinct[-1] <= 1 and not is_ordered(values)):
        return None
    if gaps.min() * MAX_EXACT_INTEGER <= gaps.sum():
        return None
    steps = gaps / gaps.min()
    if (np.abs(steps - steps.round()) <= MAX_STEP_ERROR).mean() < MIN_WHOLE_STEP_FRACTION:
        return None
    return np.r_[0, steps.round().cumsum()].astype(np.int64)[np.searchsorted(distinct, values)]


def may_be_counter(values: np.ndarray) -> bool:
    """Return False if a cheap test of the leading `values` rules out a counter."""
    sample = values[:SCREENING_SAMPLE_SIZE]
    return (
        len(np.unique(sample)) * MAX_ROW_COPIES >= len(sample) and _count_steps(values) is not None
    )


def is_counter(values: np.ndarray) -> bool:
    """Return True if `values` have a step, and are spread more evenly than measurements.

    The null hypothesis is a uniform distribution, since any other gives more repeats and more
    variable gaps.
    """
    if len(values) < 2 or (steps := _count_steps(values)) is None:
        return False
    values = steps
    has_order, sorted_values = is_ordered(values), np.sort(values)
    gaps = np.diff(sorted_values)
    min_fraction = MIN_ORDERED_DISTINCT_FRACTION if has_order else MIN_DISTINCT_FRACTION
    if np.count_nonzero(gaps) < max(1, min_fraction * len(values) - 1):
        return False
    if has_order and len(values) >= MIN_SEQUENCE_LENGTH and np.ptp(gaps) == 0:
        return True
    gaps = gaps / np.gcd.reduce(gaps)
    gaps = gaps.clip(max=MAX_RELATIVE_GAP * np.median(gaps[gaps > 0]))
    p_value = min(_compute_repeat_p_value(gaps), _compute_spacing_p_value(gaps))
    return p_value < (ORDERED_SIGNIFICANCE if has_order else SHUFFLED_SIGNIFICANCE)


def _compute_repeat_p_value(gaps: np.ndarray) -> float:
    """n draws from m equally likely values have n - m (1 - exp(-n / m)) repeats on average."""
    from scipy.special import pdtr  # The Poisson distribution function.

    value_count, level_count = len(gaps) + 1, gaps.sum() + 1
    expected_repeats = value_count + level_count * np.expm1(-value_count / level_count)
    return float(pdtr((gaps == 0).sum(), expected_repeats))


def _compute_spacing_p_value(gaps: np.ndarray) -> float:
    """Bartlett's test that gaps vary less than exponential ones. Jitter undoes the rounding."""
    from scipy.special import chdtr  # The chi-squared distribution function.

    jitter = np.random.default_rng(0).random(len(gaps) + 1)
    spacings = np.diff(np.sort(np.r_[0, gaps.cumsum()] + jitter))
    count = len(spacings)
    statistic = 2 * count * (np.log(spacings.mean()) - np.log(spacings).mean())
    return float(chdtr(count - 1, statistic / (1 + (count + 1) / (6 * count)))) if count > 1 else 1
