"""An epoch of a tiny model, whose time is all overhead, against the best plain loop.

python -m benchmarks.overhead.epoch [--data DIRECTORY] [--quick]

On JAX the peer is a hand-written `jax.lax.scan` over resident data. On TensorFlow it is `fit`
with its best `steps_per_execution` and `jit_compile`. The trainer's epoch includes its logs and its
checkpoint. Compiling is excluded: each time is the median of the epochs after the first.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import time
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import add_output_argument, resolve_output_directory, save_table
from benchmarks.common.tables import format_max_target
from training import Settings
from training.data import ArraySplit, Dataset
from training.runtime import backend

WIDTH, BATCH_SIZE, LEARNING_RATE = 4, 16, 1e-3
STEPS_PER_EXECUTION = (25, 250, 1250)
QUICK_EXAMPLE_COUNT = 160


def get_median_epoch_seconds(end_times: list[float]) -> float:
    return statistics.median(np.diff(end_times))


def measure_trainer(settings: Settings, dataset: Dataset) -> float:
    from training.workflows.run import run

    with tempfile.TemporaryDirectory() as directory:
        history = run(replace(settings, out=directory), dataset, test=False).history
    return get_median_epoch_seconds([row["train_seconds"] for row in history])


def measure_scan(dataset: Dataset, epoch_count: int) -> float:
    """The same model, Adam, cosine decay, loss and accuracy, in plain JAX and optax."""
    import jax
    import jax.numpy as jnp
    import optax

    x, y = jnp.asarray(dataset.train.x), jnp.asarray(dataset.train.y)
    (mean,), (std,) = dataset.schema.scaling.mean, dataset.schema.scaling.std
    generator, step_count = np.random.default_rng(0), len(y) // BATCH_SIZE
    shapes = (math.prod(x.shape[1:]), WIDTH), (WIDTH,), (WIDTH, 10), (10,)
    weights = [jnp.asarray(generator.normal(0, 0.05, shape)) for shape in shapes]
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, epoch_count * step_count))

    def compute_loss(weights: Any, images: Any, labels: Any) -> Any:
        inputs = (images.reshape(BATCH_SIZE, -1) - mean) / std
        logits = jax.nn.relu(inputs @ weights[0] + weights[1]) @ weights[2] + weights[3]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss, (logits.argmax(-1) == labels).mean()

    @jax.jit
    def run_epoch(state: Any, x: Any, y: Any, order: Any) -> Any:
        def run_step(state: Any, rows: Any) -> Any:
            weights, moments = state
            metrics, gradients = jax.value_and_grad(compute_loss, has_aux=True)(
                weights, x[rows], y[rows]
            )
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(weights, updates), moments), metrics

        state, metrics = jax.lax.scan(run_step, state, order.reshape(step_count, BATCH_SIZE))
        return state, jax.tree.map(jnp.mean, metrics)

    state, end_times = (weights, optimizer.init(weights)), []
    for _ in range(epoch_count):
        order = generator.permutation(len(y))[: step_count * BATCH_SIZE]
        state, _ = jax.block_until_ready(run_epoch(state, x, y, order))
        end_times.append(time.perf_counter())
    return get_median_epoch_seconds(end_times)


def measure_fit(
    settings: Settings, dataset: Dataset, steps_per_execution: int, jit_compile: bool
) -> float:
    """`fit` reads cached batches and does not shuffle, which is its fastest input pipeline."""
    import keras
    import tensorflow as tf

    from training.workflows.run import create_compiled_model

    model, end_times = create_compiled_model(settings, dataset), []
    model.compile(
        keras.optimizers.Adam(LEARNING_RATE),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=steps_per_execution,
        jit_compile=jit_compile,
    )
    batches = tf.data.Dataset.from_tensor_slices((dataset.train.x, dataset.train.y))
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: end_times.append(time.perf_counter())
    )
    batches = batches.batch(BATCH_SIZE, drop_remainder=True).cache()
    model.fit(batches, epochs=3, shuffle=False, verbose=0, callbacks=[timer])
    return get_median_epoch_seconds(end_times)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=FASHION_MNIST, help="the directory of IDX files")
    parser.add_argument("--quick", action="store_true", help="a smoke test on a few examples")
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    backend.start()
    import keras

    from training.workflows.run import load_dataset

    settings = Settings(
        optimizer="adam", dataset=arguments.data, widths=(WIDTH,), batch_size=BATCH_SIZE, epochs=10,
        validation_split=0, quiet=True,
    )  # fmt: skip
    dataset = load_dataset(settings)
    if arguments.quick:
        dataset = replace(dataset, train=ArraySplit(*dataset.train.sample(QUICK_EXAMPLE_COUNT)))
    seconds = measure_trainer(settings, dataset)
    if keras.backend.backend() == "jax":
        peer, peer_seconds = "`jax.lax.scan`", measure_scan(dataset, settings.epochs)
        target = format_max_target(seconds / peer_seconds, 2)
    else:
        cases = list(itertools.product(STEPS_PER_EXECUTION, (True, False)))
        peer_seconds, (step_count, jit_compile) = min(
            (measure_fit(settings, dataset, *case), case)
            for case in (cases[:1] if arguments.quick else cases)
        )
        peer = f"`fit`, `steps_per_execution={step_count}`, `{jit_compile=}`"
        target = format_max_target(seconds / peer_seconds, 0.5)
    header = (
        "Backend",
        "Trainer, ms",
        "Peer",
        "Peer, ms",
        "Trainer's time over the peer's",
        "Target",
    )
    times = f"{1000 * seconds:.0f}", peer, f"{1000 * peer_seconds:.0f}"
    row = keras.backend.backend(), *times, f"{seconds / peer_seconds:.2f}x", target
    directory = resolve_output_directory(arguments.out, arguments.quick)
    command = "python -m benchmarks.overhead.epoch"
    print(
        save_table(
            "epoch_overhead",
            header,
            [row],
            directory=directory,
            command=command,
            key_column_count=1,
        )
    )


if __name__ == "__main__":
    main()
