"""One timed call of `fit`, and the curve of validation losses that it yields."""

import gc
import logging
import math
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Any

import keras
import tensorflow as tf

from benchmarks.plain_fit.data import Splits
from benchmarks.plain_fit.tasks import TASKS, Task


@dataclass(frozen=True)
class Point:
    """The validation loss after `steps` updates, which took `seconds`."""

    seconds: float
    steps: float
    loss: float


@dataclass(frozen=True)
class Curve:
    """`startup_seconds` is the time from `compile` to the end of the first step."""

    startup_seconds: float
    points: list[Point]

    @property
    def best(self) -> Point:
        """The first point with the lowest loss. A loss that is not finite counts as the highest."""
        return min(
            self.points, key=lambda each: each.loss if math.isfinite(each.loss) else math.inf
        )

    @property
    def step_seconds(self) -> float:
        """The median time of a step, over the intervals between validations."""
        pairs = pairwise(self.points)
        return median((b.seconds - a.seconds) / (b.steps - a.steps) for a, b in pairs)

    def find_crossing(self, loss: float) -> Point | None:
        """Return where the curve first reaches `loss`, interpolated between two validations."""
        if self.points[0].loss <= loss:
            return self.points[0]
        for before, after in pairwise(self.points):
            if after.loss <= loss:
                fraction = (loss - after.loss) / (before.loss - after.loss)
                fraction = fraction if math.isfinite(fraction) else 0.0
                seconds = after.seconds + fraction * (before.seconds - after.seconds)
                return Point(seconds, after.steps + fraction * (before.steps - after.steps), loss)
        return None


@dataclass(frozen=True)
class Limits:
    """A run validates every `interval` steps, and stops at the first limit that it has reached."""

    interval: int
    steps: float = math.inf
    seconds: float = math.inf
    # Counted from the first validation.
    training_seconds: float = math.inf
    loss: float = -math.inf


class Recorder(keras.callbacks.Callback):
    """Times everything but the validation pass. Swapping in averaged weights is timed."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.limits, self.start = limits, time.perf_counter()
        self.points: list[Point] = []
        self.startup_seconds = math.nan

    def on_test_begin(self, logs: Any = None) -> None:
        self.model.optimizer.iterations.numpy()  # JAX dispatches steps asynchronously.
        self.seconds = time.perf_counter() - self.start

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 0:
            self._time_first_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        limits = self.limits
        point = Point(self.seconds, (epoch + 1) * limits.interval, float(logs["val_loss"]))
        self.points.append(point)
        max_seconds = min(limits.seconds, self.points[0].seconds + limits.training_seconds)
        is_exhausted = point.steps >= limits.steps or point.seconds >= max_seconds
        self.model.stop_training = is_exhausted or not point.loss > limits.loss
        self.start = time.perf_counter() - self.seconds

    def _time_first_step(self) -> None:
        """Wrap one call only: a batch callback would make `fit` wait for every step on JAX."""
        model, train_function = self.model, self.model.train_function

        def run_first_step(*arguments: Any) -> Any:
            model.train_function = train_function
            result = train_function(*arguments)
            keras.ops.convert_to_numpy(keras.tree.flatten(result)[0])
            self.startup_seconds = time.perf_counter() - self.start
            return result

        model.train_function = run_first_step


def fit_model(
    task: Task, splits: Splits, optimizer: keras.Optimizer, limits: Limits, seed: int
) -> Curve:
    """Train a new model. A seed gives every optimizer the same weights and batches."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = task.create_model()
    x, y = map(tf.constant, splits.train)
    indices = tf.data.Dataset.range(len(x)).shuffle(len(x), seed=seed).repeat()
    batches = indices.batch(task.batch_size, drop_remainder=True).map(
        lambda index: (tf.gather(x, index), tf.gather(y, index))
    )
    gc.collect()
    recorder = Recorder(limits)
    model.compile(optimizer=optimizer, loss=task.create_loss())
    model.fit(
        batches.prefetch(2),
        epochs=10**6,
        steps_per_epoch=limits.interval,
        validation_data=splits.validation,
        validation_batch_size=min(len(splits.validation[0]), 1000),
        callbacks=[recorder],
        shuffle=False,
        verbose=0,
    )
    return Curve(recorder.startup_seconds, recorder.points)


def shrink_validation(splits: Splits) -> Splits:
    """Return `splits` with a few validation examples, for a run whose losses are not used."""
    return replace(splits, validation=(splits.validation[0][:8], splits.validation[1][:8]))


def warm_up() -> None:
    """Train once untimed, so that no timed run pays for the framework's lazy imports."""
    # TensorFlow would report each new model as a retrace.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    task = TASKS["code-lstm"]
    fit_model(task, shrink_validation(task.load_data()), keras.optimizers.Adam(), Limits(1, 1), 0)
