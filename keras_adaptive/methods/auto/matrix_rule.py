"""The variant of KL-Shampoo that `Auto` applies to a matrix.

Each sample of a statistic has a mean eigenvalue of 1, and the direction is normalized, so the
scale of the gradient has no effect. The left factor has the exponent −3/4 in place of −1/2: it
follows the covariance of the layer's inputs, for which a Newton step has the exponent −1.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_adaptive.backends import backend
from keras_adaptive.engine import MatrixView, Scalars, Slot, State, Tensor
from keras_adaptive.methods.auto.cost_model import get_statistics_period
from keras_adaptive.methods.linalg import kronecker
from keras_adaptive.methods.linalg.fourth_root import compute_inverse_fourth_root
from keras_adaptive.methods.linalg.kronecker import Factor

STATISTICS_DECAY = 0.96
# Added to the eigenvalues, relative to their mean.
DAMPING = 1e-2
# The weight of the identity in a statistic, before samples replace it.
PRIOR_WEIGHT = 0.04
# Statistics are updated at every step until then, while the gradients change quickly.
EARLY_STEP_COUNT = 12
# A matrix takes smaller steps if it has non-zero gradients in fewer of its updates or rows.
_MIN_ACTIVE_STEP_FRACTION, _MIN_ACTIVE_ROW_FRACTION = 0.5, 0.25
# With `DAMPING`, five iterations resolve the fourth roots of a block to this relative error.
_MIN_EIGENVALUE, _ROOT_TOLERANCE = 1e-4, 0.04
# The roots are scaled down, so that the squares of large gradients stay finite after them.
_ROOT_SCALE = 2.0**-8
_MIN_SQUARED_NORM = 1e-36


def declare_slots(view: MatrixView) -> list[Slot]:
    """Return the slots of both factors. A diagonal's root is cheap, so it is not stored."""
    return [
        factor.declare_slot(name, view)
        for factor in kronecker.create_factors(view)
        for name in [factor.statistic_name] + [factor.root_name] * (not factor.is_diagonal)
    ]


def update_statistics(view: MatrixView, g: Tensor, state: State, now: Scalars) -> dict[str, Tensor]:
    """Return the statistics after the gradient `g`, in the updates in which they are due."""
    factors, period = kronecker.create_factors(view), get_statistics_period(view)
    old = [getattr(state, factor.statistic_name) for factor in factors]
    decay = STATISTICS_DECAY**period

    def compute_statistics() -> list[Tensor]:
        (left, right), matrices = factors, kronecker.flatten_matrices(view, g)
        # Whitening costs a product, and saves steps only for `left`, if no factor is diagonal.
        is_whitened = not (left.is_diagonal or right.is_diagonal)
        whitened = right.multiply(state.right_root, matrices) if is_whitened else matrices
        grams = left.compute_gram(whitened), right.compute_gram(matrices)
        results = []
        for factor, gram, statistic in zip(factors, grams, old, strict=True):
            trace = factor.compute_trace(gram) + _MIN_SQUARED_NORM
            sample = gram / trace * ((1 - decay) * factor.size)
            results.append(decay * statistic + kronecker.reshape(sample, tuple(statistic.shape)))
        return results

    if period == 1:
        new = compute_statistics()
    else:
        is_due = now.cached(
            ("is_due", period), lambda: (now.t < EARLY_STEP_COUNT) | (now.t % period == 0)
        )
        new = backend.run_if(is_due, compute_statistics, old, [])
    return {factor.statistic_name: value for factor, value in zip(factors, new, strict=True)}


def compute_step(
    view: MatrixView, momentum: Tensor, state: State, now: Scalars, rms: Tensor
) -> Tensor:
    """Return the preconditioned `momentum`, with the root mean square `rms` in each matrix."""
    factors = kronecker.create_factors(view)
    roots = [_get_root(factor, state, _get_shift(now)) for factor in factors]
    direction = kronecker.precondition(factors, roots, kronecker.flatten_matrices(view, momentum))
    squared_norm = ops.sum(direction * direction, axis=(1, 2), keepdims=True) + _MIN_SQUARED_NORM
    norm = kronecker.reshape(rms, (-1, 1, 1)) * math.sqrt(view.rows * view.columns)
    step = direction * (norm * _estimate_activity(factors, state, now) * ops.rsqrt(squared_norm))
    return kronecker.unflatten_matrices(view, step, tuple(momentum.shape))


def scale_matrices(view: MatrixView | None, kernel: Tensor, factors: Tensor) -> Tensor:
    """Multiply `kernel` by one factor for each matrix, or for each element if it has no `view`."""
    if view is None:
        return kernel * factors
    scaled = kronecker.flatten_matrices(view, kernel) * kronecker.reshape(factors, (-1, 1, 1))
    return kronecker.unflatten_matrices(view, scaled, tuple(kernel.shape))


def compute_roots(
    states: Sequence[State], views: Sequence[MatrixView], t: Tensor
) -> list[dict[str, Tensor]]:
    """Return the root slots of each state. Blocks of one size and dtype are iterated together."""
    batches: dict[tuple[int, str], list[tuple[int, Factor, Tensor]]] = {}
    for index, (state, view) in enumerate(zip(states, views, strict=True)):
        for factor in kronecker.create_factors(view):
            if not factor.is_diagonal:
                statistic = getattr(state, factor.statistic_name)
                key = factor.block_size, ops.dtype(statistic)
                batches.setdefault(key, []).append((index, factor, statistic))
    results: list[dict[str, Tensor]] = [{} for _ in states]
    for (size, dtype), members in batches.items():
        factor, statistics = members[0][1], [statistic for _, _, statistic in members]
        blocks = ops.concatenate([kronecker.reshape(each, (-1, size, size)) for each in statistics])
        damped = blocks + _compute_shift(ops.cast(t, dtype)) * factor.create_identity(dtype)
        roots = compute_inverse_fourth_root(damped, _MIN_EIGENVALUE, _ROOT_TOLERANCE)
        shapes = [(math.prod(each.shape[:-2]), size, size) for each in statistics]
        for (index, factor, old), root in zip(members, backend.split(roots, shapes), strict=True):
            power = backend.matmul(_ROOT_SCALE * root, root)
            power = backend.matmul(power, root) if factor.side == "left" else power
            results[index][factor.root_name] = kronecker.reshape(power, tuple(old.shape))
    return results


def _estimate_activity(factors: Sequence[Factor], state: State, now: Scalars) -> Tensor:
    """Return 1, or less for a matrix whose recent gradients were mostly zero.

    Normalizing would otherwise keep an unused matrix moving, and give the few rows that are in use
    in a large embedding the step of the whole table.
    """
    left, right = factors
    # The mean eigenvalue is the total weight of the non-zero samples.
    scale = now.correction(STATISTICS_DECAY) * (1 / (_MIN_ACTIVE_STEP_FRACTION * right.size))
    activity = ops.minimum(right.compute_trace(getattr(state, right.statistic_name)) * scale, 1.0)
    if left.is_diagonal:
        rows = getattr(state, left.statistic_name)
        fraction = left.compute_trace(rows / (rows + DAMPING)) / left.size
        activity = activity * ops.sqrt(ops.minimum(fraction / _MIN_ACTIVE_ROW_FRACTION, 1.0))
    return kronecker.reshape(activity, (-1, 1, 1))


def _get_root(factor: Factor, state: State, shift: Tensor) -> Tensor:
    if factor.is_diagonal:
        return _ROOT_SCALE * ops.rsqrt(getattr(state, factor.statistic_name) + shift)
    return getattr(state, factor.root_name)


def _compute_shift(t: Tensor) -> Tensor:
    """Return what is added to the eigenvalues of a statistic after `t` updates."""
    return DAMPING + PRIOR_WEIGHT * ops.exp(t * math.log(STATISTICS_DECAY))


def _get_shift(now: Scalars) -> Tensor:
    return now.cached("shift", lambda: _compute_shift(now.t))
