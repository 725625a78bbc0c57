"""A sample of the batches of a running `fit`, which takes no batch away from training."""

import math
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from statistics import median_high
from typing import Any

import keras
import numpy as np

from keras_adaptive import _keras_compat as compat

MAX_EXAMPLE_COUNT = 2048
MAX_BATCH_COUNT = 64
# The sample is evaluated after every epoch, so a short epoch gets a smaller one.
MIN_EXAMPLE_COUNT, MAX_EPOCH_FRACTION = 512, 0.2
_IS_JAX = keras.config.backend() == "jax"
_IS_TENSORFLOW = keras.config.backend() == "tensorflow"


class TrainingSample:
    """Iterates over at most `MAX_BATCH_COUNT` full batches, and about `MAX_EXAMPLE_COUNT` examples.

    Arrays and a finite `PyDataset` are read again. Other data may not support a second iterator,
    so its batches are recorded as training reads them.

    Args:
        epoch_iterator: Keras's iterator over the training data.
    """

    def __init__(self, epoch_iterator: Any) -> None:
        self._data_adapter = adapter = epoch_iterator.data_adapter
        self._recorded_batches: deque[Any] = deque()
        # None if it is unknown. The sample then consists of the most recent batches.
        self._step_count: int | None = epoch_iterator.num_batches
        self._epoch_iterator, self._part_counter = weakref.proxy(epoch_iterator), count()
        dataset = compat.get_local_tf_dataset(epoch_iterator)
        if dataset is not None and _is_recordable(dataset):
            compat.set_tf_dataset(epoch_iterator, self._create_recording_dataset(dataset))
        elif compat.is_python_stream_adapter(adapter):
            compat.wrap_batch_stream(adapter, self._iterate_and_record)
        elif not compat.is_array_adapter(adapter):
            compat.wrap_train_steps(epoch_iterator, self._record_steps)

    def __iter__(self) -> Iterator[Any]:
        batches = list(self._read_batches())
        # The variance of a partial batch is biased, and its shape would cause retracing.
        full_size = median_high(list(map(_get_batch_size, batches)) or [0])
        batches = [batch for batch in batches if _get_batch_size(batch) >= full_size]
        min_size = math.ceil(MIN_EXAMPLE_COUNT / max(1, full_size))
        size = max(min_size, int(MAX_EPOCH_FRACTION * (self._step_count or sys.maxsize)))
        return (each for i, each in enumerate(batches) if is_sampled(i, size, len(batches)))

    def _read_batches(self) -> Iterable[Any]:
        adapter = self._data_adapter
        if (dataset := compat.get_py_dataset(adapter)) is not None and adapter.num_batches:
            sample_size, total = count_batches(dataset[0]), adapter.num_batches
            indices = (index for index in range(total) if is_sampled(index, sample_size, total))
            return (copy_batch(dataset[index]) for index in indices)
        if not compat.is_array_adapter(adapter):
            return self._recorded_batches.copy()  # A prefetching thread may be appending.
        # The adapter shuffles with NumPy's global generator, whose state training also uses.
        random_state = np.random.get_state()
        try:
            np.random.seed(0)
            batches = adapter.get_numpy_iterator()
            first = next(batches)
        finally:
            np.random.set_state(random_state)
        sample_size, total = count_batches(first), adapter.num_batches
        indexed = enumerate(chain([first], batches))
        return (batch for index, batch in indexed if is_sampled(index, sample_size, total))

    def _record_batch(self, batch: Any) -> None:
        if self._recorded_batches.maxlen is None:
            capacity = min(count_batches(batch), self._step_count or MAX_BATCH_COUNT)
            self._recorded_batches = deque(maxlen=capacity)
        self._recorded_batches.append(copy_batch(batch))

    def _iterate_and_record(self, batches: Iterable[Any]) -> Iterator[Any]:
        for index, batch in enumerate(batches):
            if is_sampled(index, count_batches(batch), self._step_count or 1):
                self._record_batch(batch)
            yield batch

    def _is_step_sampled(self, step: int) -> bool:
        sample_size = self._recorded_batches.maxlen
        return sample_size is None or is_sampled(step, sample_size, self._step_count or 1)

    def _record_steps(self, executions: Iterator[Any]) -> Iterator[Any]:
        """Record the batches of any data source where the train function receives them."""
        for first_step, last_step, batches in executions:
            steps = range(first_step, last_step + 1)
            if any(map(self._is_step_sampled, steps)):
                record = self._record_tf_steps if _IS_TENSORFLOW else self._record_lazily
                batches = record(steps, batches)
            yield first_step, last_step, batches

    def _record_lazily(self, steps: range, elements: Iterator[Any]) -> Iterator[Any]:
        remaining_steps = iter(steps)

        def record(element: Any) -> Any:
            size = self._epoch_iterator.steps_per_execution if _IS_JAX else 1
            batches = compat.split_jax_super_batch(element, size)
            for batch, step in zip(batches, remaining_steps, strict=False):
                if self._is_step_sampled(step):
                    self._record_batch(batch)
            return element

        return map(record, elements)

    def _record_tf_steps(self, steps: range, iterator: Any) -> Any:
        """Read the batches of `steps` in Python. The train function also accepts them in a list."""
        import tensorflow as tf

        def restore_none(leaf: Any) -> Any:
            return None if isinstance(leaf, tf.experimental.Optional) else leaf

        batches = list(islice(iterator, len(steps)))
        for step, batch in zip(steps, batches, strict=False):
            if self._is_step_sampled(step):
                # Each replica normalizes its own part of a batch, so one part is a sample of that.
                parts = compat.get_replica_batches(self._epoch_iterator, batch)
                part = parts[next(self._part_counter) % len(parts)]
                self._record_batch(tf.nest.map_structure(restore_none, part))
        return iter(batches) if batches else iterator  # It reports the end of the data.

    def _create_recording_dataset(self, dataset: Any) -> Any:
        """Return a `tf.data.Dataset` with the same elements, which records the sampled ones."""
        import tensorflow as tf

        # TensorFlow never releases a Python function that a graph calls.
        get_recorder = weakref.WeakMethod(self._record_batch)
        element_spec, step_count = dataset.element_spec, self._step_count or 1

        def record_tensors(*tensors: Any) -> None:
            values = (each.numpy() if isinstance(each, tf.Tensor) else each for each in tensors)
            specs = tf.nest.flatten(element_spec)
            leaves = [None if _is_none_spec(spec) else next(values) for spec in specs]
            if record_batch := get_recorder():
                record_batch(tf.nest.pack_sequence_as(element_spec, leaves))

        @tf.autograph.experimental.do_not_convert
        def record_if_sampled(index: Any, batch: Any) -> Any:
            tensors = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
            batch_size = tf.maximum(tf.shape(tensors[0], tf.int64)[0], 1)
            sample_size = tf.clip_by_value(MAX_EXAMPLE_COUNT // batch_size, 1, MAX_BATCH_COUNT)

            def call_recorder() -> bool:
                tf.py_function(record_tensors, tensors, [])
                return True

            tf.cond(is_sampled(index, sample_size, step_count), call_recorder, lambda: False)
            return batch

        # TensorFlow's implicit prefetch would follow the recording, and make the sample depend on
        # thread timing. An explicit one precedes it instead.
        if dataset.options().experimental_optimization.inject_prefetch is not False:
            dataset = dataset.prefetch(tf.data.AUTOTUNE)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return dataset.enumerate().map(record_if_sampled).with_options(options)


def is_sampled(index: Any, sample_size: Any, batch_count: int) -> Any:
    """Select `sample_size` evenly spaced indices of every `batch_count`, as data may be sorted."""
    return index * sample_size % batch_count < sample_size


def _is_none_spec(spec: Any) -> bool:
    import tensorflow as tf

    return isinstance(spec, tf.NoneTensorSpec)


def _is_recordable(dataset: Any) -> bool:
    """Return True if the elements of `dataset` are batches of tensors that the backend accepts."""
    import tensorflow as tf

    composite_types = (tf.SparseTensorSpec, tf.RaggedTensorSpec) if _IS_TENSORFLOW else ()
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if not _is_none_spec(spec)]
    is_supported = all(isinstance(spec, (tf.TensorSpec, *composite_types)) for spec in specs)
    return is_supported and bool(specs[0].shape.rank)


def copy_batch(batch: Any) -> Any:
    """Copy the mutable arrays, since their producer may overwrite them with the next batch."""

    def copy_array(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array.copy()
        if hasattr(array, "to_concrete_value"):  # An eager gradient on JAX passes tracers.
            return array.to_concrete_value()
        if hasattr(array, "toarray"):  # SciPy
            return array.toarray()
        return array.detach().clone() if hasattr(array, "detach") else array

    return keras.tree.map_structure(copy_array, batch)


def _get_batch_size(batch: Any) -> int:
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(batch)]
    return next((shape[0] for shape in shapes if len(shape)), 1)


def count_batches(batch: Any) -> int:
    """Return the number of batches like `batch` in a sample."""
    return max(1, min(MAX_BATCH_COUNT, MAX_EXAMPLE_COUNT // max(1, _get_batch_size(batch))))
