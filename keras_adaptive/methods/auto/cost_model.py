"""How much preconditioning a training step can afford. Costs are in multiplications."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from keras_adaptive.engine import MatrixView

# A side that is split into n blocks takes n to this power times as many steps to a given loss.
SPLIT_EXPONENT = 0.1
# A diagonal right factor takes this many times the steps. The second ratio applies to sequence
# models, and to batches of over `MAX_SMALL_BATCH_SIZE` examples.
ONE_SIDED_STEP_RATIO, ONE_SIDED_HIGH_STEP_RATIO = 1.04, 1.37
MAX_SMALL_BATCH_SIZE = 512
# Computing roots may cost this fraction of a step, on average.
REFRESH_FRACTION = 0.05
MIN_REFRESH_PERIOD, MAX_REFRESH_PERIOD = 8, 32
# The additional refreshes of the first updates, for each update of a short run.
_EARLY_REFRESH_RATE = 0.06
_MAX_SMALL_BLOCK_SIZE = 64
# Up to this many weights, a conditional costs more than the products that it skips.
_MAX_SMALL_MATRIX_SIZE = 1 << 16
# Five iterations of four products, and the power.
_ROOT_PRODUCT_COUNT = 22


@dataclass(frozen=True)
class Device:
    """The costs of a kind of device, in multiplications of the preconditioner's matrix products.

    Attributes:
        step_cost: Dispatching one step.
        multiplication_cost: One multiplication in the model.
        weight_cost: The element-wise part of the update, for one weight.
        product_cost: The memory traffic of a product or a transpose, for one weight.
        block_sizes: The candidates, in ascending order.
    """

    step_cost: float
    multiplication_cost: float
    weight_cost: float
    product_cost: float
    block_sizes: Sequence[int]


CPU = Device(1.5e8, 1.7, 400, 80, (64, 128, 256, 512))
# From published throughputs. The model can use tensor cores, and the preconditioner does not.
ACCELERATOR = Device(2e10, 0.5, 400, 100, (64, 128, 256, 512, 1024))


@dataclass(frozen=True)
class Budget:
    """The largest blocks of the two factors, and the number of updates between roots."""

    block_size: int
    right_block_size: int
    refresh_period: int


def split_view(
    view: MatrixView, is_embedding: bool, block_size: int, right_block_size: int
) -> MatrixView:
    """Return `view` with its blocks. An embedding's rows are unrelated, so they get a diagonal."""
    if not is_embedding:
        return view.split_blocks(block_size, right_block_size)
    return view.split_blocks(1, right_block_size if view.columns <= right_block_size else 1)


def get_statistics_period(view: MatrixView) -> int:
    """Return the number of updates between updates of the statistics of `view`.

    Blocks mean that preconditioning is expensive relative to the model, the more so the smaller
    they are. The period follows from the shapes, so that every format of the state determines it.
    """
    block_shape = view.block_shape or (view.rows, view.columns)
    if _count_blocks(view) <= 1 or view.rows * view.columns <= _MAX_SMALL_MATRIX_SIZE:
        return 1
    return 3 if max(block_shape) <= _MAX_SMALL_BLOCK_SIZE else 2


def choose_budget(
    matrices: Sequence[tuple[MatrixView, bool]],
    forward_multiplications: float,
    device: Device,
    favors_two_sides: bool,
    block_size: int | Sequence[int] | None = None,
) -> Budget:
    """Return the budget with the lowest estimated time to a loss.

    Args:
        matrices: Each matrix variable's view, and whether it is an embedding.
        forward_multiplications: The cost of the forward pass of one batch.
        device: The costs of the device.
        favors_two_sides: Whether `ONE_SIDED_HIGH_STEP_RATIO` applies.
        block_size: Replaces the device's candidates: a size for both factors, or one for each.
    """
    weight_count = sum(math.prod(view.shape) for view, _ in matrices)
    # The backward pass costs twice the forward pass.
    model_cost = 3 * forward_multiplications * device.multiplication_cost
    step_cost = device.step_cost + model_cost + weight_count * device.weight_cost
    times = {}
    one_sided_ratio = ONE_SIDED_HIGH_STEP_RATIO if favors_two_sides else ONE_SIDED_STEP_RATIO
    candidates = [(size, right) for size in device.block_sizes for right in (size, 1)]
    if block_size:
        left, right = [block_size] * 2 if isinstance(block_size, int) else block_size
        candidates = [(left, right)]
    for sizes in candidates:
        views = [split_view(view, is_embedding, *sizes) for view, is_embedding in matrices]
        update_cost, root_cost = map(
            sum, zip((0, 0), *(_estimate_costs(view, device) for view in views), strict=True)
        )
        period = math.ceil(root_cost / (REFRESH_FRACTION * step_cost))
        period = min(max(period, MIN_REFRESH_PERIOD), MAX_REFRESH_PERIOD)
        step_count = math.exp(SPLIT_EXPONENT * _get_mean_log_block_count(views))
        step_count *= one_sided_ratio if sizes[1] == 1 else 1
        refresh_cost = root_cost * (1 / period + _EARLY_REFRESH_RATE)
        times[Budget(*sizes, period)] = step_count * (step_cost + update_cost + refresh_cost)
    return min(times, key=times.__getitem__)


def _get_mean_log_block_count(views: Sequence[MatrixView]) -> float:
    """Weight each matrix by the root of its size, since a small one can limit progress too."""
    weights = [math.sqrt(math.prod(view.shape)) for view in views]
    counts = map(_count_blocks, views)
    return sum(w * math.log(n) for w, n in zip(weights, counts, strict=True)) / (sum(weights) or 1)


def _count_blocks(view: MatrixView) -> float:
    """Return the number of blocks into which the factors split `view`, not counting a diagonal."""
    lengths = view.rows, view.columns
    pairs = zip(lengths, view.block_shape or lengths, strict=True)
    return math.prod(length / size for length, size in pairs if size > 1)


def _estimate_costs(view: MatrixView, device: Device) -> tuple[float, float]:
    """Return the mean cost of an update, and the cost of computing the roots once."""
    row_block, column_block = view.block_shape or (view.rows, view.columns)
    left_cost = row_block + device.product_cost
    # Splitting the columns takes a transpose.
    right_cost = column_block + device.product_cost * (1 + (1 < column_block < view.columns))
    statistics_cost = left_cost + right_cost * (1 + (min(row_block, column_block) > 1))
    weight_cost = left_cost + right_cost + statistics_cost / get_statistics_period(view)
    squares = view.rows * row_block**2 + view.columns * column_block**2
    return (
        math.prod(view.shape) * weight_cost,
        _ROOT_PRODUCT_COUNT * squares * math.prod(view.batch_shape),
    )
