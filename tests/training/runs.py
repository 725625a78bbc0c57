"""Small data and short runs for the trainer's tests."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np

import training

TIMINGS = ("examples_per_second", "train_seconds")
ROOT = Path(__file__).parents[2]


def write_images(path, count=70, side=8, seed=0):
    """Noisy images in three classes, each with one bright row."""
    generator = np.random.default_rng(seed)
    y = np.arange(count + 30) % 3
    x = generator.integers(0, 120, (len(y), side, side, 1), dtype="uint8")
    x[np.arange(len(y)), 2 * y + 1] += 120
    np.savez(path, x_train=x[:count], y_train=y[:count], x_test=x[count:], y_test=y[count:])
    return path


def create_small_settings(directory, out="run", **settings):
    """The settings of a run that takes a fraction of a second. Adam is quick to trace."""
    data = directory / "images.npz"
    if not data.exists():
        write_images(data)
    shape = {} if str(settings.get("model", "")).endswith(".keras") else {"widths": (8,)}
    base = {"dataset": data, "epochs": 2, "batch_size": 16, "quiet": True, "out": directory / out}
    return base | shape | {"optimizer": "adam"} | settings


def train(directory, out="run", **settings):
    return training.train(**create_small_settings(directory, out, **settings))


def read_saved_weights(run):
    return keras.saving.load_model(Path(run) / "model.keras", compile=False).get_weights()


def assert_same_weights(run, other, tolerance=1e-6):
    for actual, expected in zip(read_saved_weights(run), read_saved_weights(other), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def read_metric_rows(run):
    with (Path(run) / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{name: float(row[name]) for name in row if name not in TIMINGS} for row in rows]


def read_event_rows(run):
    """Every scalar and histogram that TensorBoard's own reader finds, timings apart."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(Path(run) / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).tolist()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
        if tag not in TIMINGS and "hparams" not in tag
    }


def assert_same_run(run, other):
    assert_same_weights(run, other)
    assert read_metric_rows(run) == read_metric_rows(other)
    assert read_event_rows(run) == read_event_rows(other)


def start_train_process(*flags, cwd=None, **environment):
    """`keras-adaptive train` in a process of its own."""
    command = [sys.executable, "-P", "-c", "from training.cli import main; exit(main())", "train"]
    return subprocess.Popen(
        [*command, *map(str, flags)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until(condition, process, timeout=180):
    """Wait until `condition()` holds or the process ends."""
    deadline = time.monotonic() + timeout
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.0005)
