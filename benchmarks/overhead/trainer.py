"""An epoch of the trainer against a plain Keras script, and the cost of logs and checkpoints.

python -m benchmarks.overhead.trainer [--models mlp cnn] [--epochs 3] [--repeats 3]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import keras

from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import add_output_argument, save_table
from training import Settings
from training.data import Dataset
from training.loop.trainer import Trainer
from training.workflows.run import create_compiled_model, load_dataset, run


def measure_plain_script(settings: Settings, dataset: Dataset) -> float:
    """Return the seconds of `fit` on scaled arrays, with the same layers and Keras's Adam."""
    layers = create_compiled_model(replace(settings, precision="float32"), dataset).layers[2:]
    start_time = time.perf_counter()
    x, y = dataset.train.x.astype("float32") / 255, dataset.train.y
    copies = [type(layer).from_config(layer.get_config()) for layer in layers]
    model = keras.Sequential([keras.Input(x.shape[1:]), *copies])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, metrics=["accuracy"])
    model.fit(x, y, batch_size=settings.batch_size, epochs=settings.epochs, verbose=0)
    return time.perf_counter() - start_time


@contextmanager
def record_durations(method_name: str) -> Iterator[list[float]]:
    """Yield a list that receives the duration of each call of a `Trainer` method."""
    method, durations = getattr(Trainer, method_name), []

    def call_and_record(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = method(*arguments)
        durations.append(time.perf_counter() - start_time)
        return result

    with mock.patch.object(Trainer, method_name, call_and_record):
        yield durations


def measure_trainer(settings: Settings, dataset: Dataset) -> tuple[float, float, float]:
    """Return `train_seconds`, and the fractions for which callbacks and checkpoints block."""
    with (
        tempfile.TemporaryDirectory() as directory,
        record_durations("_call_callbacks") as callbacks,
        record_durations("_submit_checkpoint") as checkpoints,
    ):
        result = run(replace(settings, out=directory), dataset, test=False)
    seconds = result.summary["train_seconds"]
    return seconds, sum(callbacks) / seconds, sum(checkpoints) / seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=FASHION_MNIST, help="the directory of IDX files")
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn"])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    epoch_count = arguments.epochs
    base = Settings(
        optimizer="adam",
        dataset=arguments.data,
        epochs=epoch_count,
        batch_size=128,
        validation_split=0,
        quiet=True,
    )
    dataset, rows = load_dataset(base), []
    for model in arguments.models:
        settings = replace(base, model=model)
        samples = [
            (measure_plain_script(settings, dataset), *measure_trainer(settings, dataset))
            for _ in range(arguments.repeats)
        ]
        plain, seconds, *fractions = map(statistics.median, zip(*samples, strict=True))
        times = f"{seconds / epoch_count:.2f}", f"{plain / epoch_count:.2f}"
        percentages = (f"{fraction:.1%}" for fraction in fractions)
        rows.append([f"`{model}`", *times, f"{plain / seconds:.2f}x", *percentages])
    header = "Model", "Epoch, s", "Plain Keras, s", "Speedup", "Callbacks", "Checkpoints"
    print(save_table("trainer_overhead", header, rows, directory=arguments.out))


if __name__ == "__main__":
    main()
