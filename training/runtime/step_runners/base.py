"""The backend-independent part of a step runner: scheduling a pass over a split."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from training.config.workload import ExecutionOptions
from training.data import ArraySplit, Split
from training.data.split import Batch, create_permutation
from training.runtime.step_runners.batches import BatchSpec, DeviceExamples, prefetch
from training.runtime.step_runners.metrics import Logs, MetricAccumulator

type ProgressCallback = Callable[[int, Logs], None]

# The interval is in steps and not in seconds, because every worker has to take part in a read.
MIN_STEPS_BETWEEN_METRIC_READS = 256


class StepRange(NamedTuple):
    """The `step_count` batches of `examples` from `first_index`, each with `batch_size` rows."""

    examples: DeviceExamples
    first_index: int
    step_count: int
    batch_size: int


class StepRunner(ABC):
    """Runs a compiled model over splits.

    A split that fits is copied to the device once. The host then supplies one permutation an
    epoch, and gathering, augmentation and the steps run in a compiled loop. Any other split is
    streamed through the same step function, one prefetched batch at a time.
    """

    replica_count: int

    def __init__(
        self, model: keras.Model, options: ExecutionOptions, augment_seed: int | None
    ) -> None:
        self.model, self.options = model, options
        self._augments, self._augment_seed = augment_seed is not None, augment_seed or 0
        self._resident_splits: dict[Split, tuple[Any, Any]] = {}

    @abstractmethod
    def sync(self) -> None:
        """Assign the results of the steps so far to the model's variables, without waiting."""

    @abstractmethod
    def _copy_to_device(self, array: np.ndarray) -> Any:
        """Return `array` as a tensor on the model's device. Any thread may call it."""

    @abstractmethod
    def _run_steps(
        self, spec: BatchSpec, examples: DeviceExamples, first_index: int, step_count: int
    ) -> None:
        """Enqueue the model's step for `step_count` consecutive batches of `examples`."""

    @abstractmethod
    def _compute_outputs(self, x: np.ndarray) -> Any:
        """Return the model's outputs for a host batch, in inference mode."""

    def are_weights_finite(self) -> bool:
        """Return whether all of the model's weights are finite. Only the result is transferred."""
        values = [ops.convert_to_tensor(weight.value) for weight in self.model.weights]
        return bool(self._compute_all_finite(values))

    @staticmethod
    def _compute_all_finite(values: Sequence[Any]) -> Any:
        return ops.all(ops.stack([ops.all(ops.isfinite(value)) for value in values]))

    def train(
        self,
        split: Split,
        batch_size: int,
        seed: int,
        epoch: int,
        microbatch_count: int = 1,
        on_progress: ProgressCallback = lambda step_count, logs: None,
        breakpoints: tuple[int, ...] = (),
    ) -> Logs:
        """Train for one epoch, or less if the loss becomes non-finite, and return the metrics.

        Args:
            split: The training examples.
            batch_size: The number of examples in one forward and backward pass.
            seed: Together with `epoch`, determines the order of the examples.
            epoch: The number of finished epochs.
            microbatch_count: If above 1, the optimizer averages the gradients of the whole epoch.
            on_progress: Receives the number of enqueued steps, from 0, and the latest metrics.
            breakpoints: Step counts at which `on_progress` must be called.
        """
        shuffle_seed = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0] >> 1)
        first_step = epoch * math.ceil(len(split) / batch_size)
        loss_divisor = len(split) / microbatch_count if microbatch_count > 1 else None
        spec = self._create_spec(True, batch_size, loss_divisor)
        ranges = self._iterate_ranges(split, batch_size, shuffle_seed, first_step, breakpoints)
        return self._run_pass(spec, ranges, on_progress)

    def train_on_batch(self, x: np.ndarray, y: np.ndarray) -> None:
        """Run one training step on a host batch. `sync` assigns the result to the model."""
        examples = DeviceExamples(x, y, np.arange(len(y)), len(y), 0, self._augment_seed)
        self._run_steps(self._create_spec(True, len(y)), examples, 0, 1)

    def test(self, split: Split, max_batch_size: int) -> Logs:
        """Return the loss and the metrics over `split`, in batches of at most `max_batch_size`."""
        batch_size = _get_even_batch_size(split, max_batch_size)
        spec = self._create_spec(False, batch_size)
        return self._run_pass(spec, self._iterate_ranges(split, batch_size), lambda *_: None)

    def predict(self, split: Split, max_batch_size: int) -> Batch:
        """Return the model's float32 outputs for `split`, and its targets."""
        self.sync()
        batch_size = _get_even_batch_size(split, max_batch_size)
        outputs, targets = [], []
        for x, y in split.batches(batch_size):
            padded = _pad_batch(x, batch_size)
            outputs.append(np.asarray(self._compute_outputs(padded), np.float32)[: len(y)])
            targets.append(y)
        return np.concatenate(outputs), np.concatenate(targets)

    def _uses_loop(self, spec: BatchSpec) -> bool:
        """Evaluation has too few steps to amortize compiling a loop."""
        return spec.training and self.options.max_steps_per_loop > 1

    def _create_spec(
        self, training: bool, batch_size: int, loss_divisor: float | None = None
    ) -> BatchSpec:
        padded_size = math.ceil(batch_size / self.replica_count) * self.replica_count
        return BatchSpec(
            training, batch_size, padded_size, loss_divisor, training and self._augments
        )

    def _run_pass(
        self, spec: BatchSpec, ranges: Iterator[StepRange], on_progress: ProgressCallback
    ) -> Logs:
        metrics = MetricAccumulator(spec.loss_divisor)
        logs: Logs = {}
        done_count = unread_count = batch_size = 0
        on_progress(0, logs)
        for steps in ranges:
            is_due = unread_count >= MIN_STEPS_BETWEEN_METRIC_READS
            # Keras weights a step by its padded size, so a short batch is read separately.
            if unread_count and (is_due or steps.batch_size != batch_size):
                metrics.add(self._take_metric_results(), unread_count, batch_size)
                if not self.options.on_accelerator:
                    metrics.flush()
                logs, unread_count = metrics.means, 0
                if not math.isfinite(logs.get("loss", 0)):
                    return logs
            self._run_steps(spec, steps.examples, steps.first_index, steps.step_count)
            batch_size = steps.batch_size
            done_count += steps.step_count
            unread_count += steps.step_count
            on_progress(done_count, logs)
        metrics.add(self._take_metric_results(), unread_count, batch_size)
        metrics.flush()
        return metrics.means

    def _take_metric_results(self) -> dict[str, Any]:
        """Return the metrics of the steps since the last call, as device tensors."""
        self.sync()
        results = self.model.get_metrics_result()
        self.model.reset_metrics()
        return results

    def _iterate_ranges(
        self,
        split: Split,
        batch_size: int,
        shuffle_seed: int | None = None,
        first_step: int = 0,
        breakpoints: tuple[int, ...] = (),
    ) -> Iterator[StepRange]:
        if not self._is_resident(split):
            yield from prefetch(self._stream_batches(split, batch_size, shuffle_seed, first_step))
            return
        order = self._copy_to_device(create_permutation(len(split), shuffle_seed))
        x, y = self._resident_splits[split]
        examples = DeviceExamples(x, y, order, len(split), first_step, self._augment_seed)
        full_count, remainder = divmod(len(split), batch_size)
        max_length = self.options.max_steps_per_loop if shuffle_seed is not None else 1
        for first_index, step_count in partition_steps(
            full_count, breakpoints, max_length, self.options.on_accelerator
        ):
            yield StepRange(examples, first_index, step_count, batch_size)
        if remainder:
            yield StepRange(examples, full_count, 1, remainder)

    def _is_resident(self, split: Split) -> bool:
        """Copy `split` to the device at its first use, if it is in memory and fits."""
        if isinstance(split, ArraySplit) and split not in self._resident_splits:
            arrays = split.x, split.y
            if sum(array.nbytes for array in arrays) <= self.options.max_resident_bytes:
                self._resident_splits[split] = tuple(map(self._copy_to_device, arrays))
        return split in self._resident_splits

    def _stream_batches(
        self, split: Split, batch_size: int, shuffle_seed: int | None, first_step: int
    ) -> Iterator[StepRange]:
        order = self._copy_to_device(np.arange(batch_size))
        for step, (x, y) in enumerate(split.batches(batch_size, shuffle_seed), first_step):
            example_count = len(y)
            x, y = (self._copy_to_device(_pad_batch(array, batch_size)) for array in (x, y))
            examples = DeviceExamples(x, y, order, example_count, step, self._augment_seed)
            yield StepRange(examples, 0, 1, example_count)


def _pad_batch(array: np.ndarray, batch_size: int) -> np.ndarray:
    """Repeat the rows of a short batch, so that every batch has the same compiled shape."""
    return array if len(array) == batch_size else np.resize(array, (batch_size, *array.shape[1:]))


def _get_even_batch_size(split: Split, max_batch_size: int) -> int:
    """Return the smallest batch size that needs no more batches than `max_batch_size`."""
    return math.ceil(len(split) / math.ceil(len(split) / max_batch_size))


@lru_cache
def partition_steps(
    step_count: int, breakpoints: tuple[int, ...], max_length: int, static_trip_count: bool
) -> list[tuple[int, int]]:
    """Return `(first_index, length)` of loop calls that cover the steps and cross no breakpoint.

    With `static_trip_count` each length is a compilation, so there are at most two: 1, and the
    length that minimizes the number of calls.
    """
    bounds = sorted({0, step_count, *(point for point in breakpoints if point < step_count)})
    segments = list(pairwise(bounds))
    if static_trip_count:
        max_length = min(
            range(1, max_length + 1),
            key=lambda length: sum(sum(divmod(end - start, length)) for start, end in segments),
        )
    calls = []
    for start, end in segments:
        tail_start = end - (end - start) % max_length
        calls += [(index, max_length) for index in range(start, tail_start, max_length)]
        tail_length = 1 if static_trip_count else max(1, end - tail_start)
        calls += [(index, tail_length) for index in range(tail_start, end, tail_length)]
    return calls
