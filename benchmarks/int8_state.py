"""Adam with `state_dtype="int8"` against float32: memory, update time and validation loss."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_adaptive as ka
from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import (
    add_output_argument,
    get_command,
    resolve_output_directory,
    save_table,
)
from benchmarks.common.tables import format_max_target
from benchmarks.common.timing import measure_interleaved
from benchmarks.optimizer_step import shapes
from benchmarks.optimizer_step.costs import Table, measure_temporary_bytes
from benchmarks.optimizer_step.updaters import Updater, get_hardware
from benchmarks.time_to_loss.data import DataSource

STATE_DTYPES = "float32", "int8"
MAX_STATE_PERCENT = 28
MAX_TIME_RATIOS = {"cpu": 1.5, "gpu": 1}
# The largest difference of the mean losses, in standard deviations of float32's over the seeds.
MAX_LOSS_DIFFERENCE = 1
PRETRAINED_MODEL = "hf://timm/resnet18.a1_in1k"
VALIDATION_IMAGE_COUNT = 1000


def create_mlp() -> keras.Model:
    """Return the trainer's default MLP."""
    hidden = [layers.Dense(width, "relu") for width in (512, 256)]
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), *hidden, layers.Dense(10)])


def create_cnn() -> keras.Model:
    """Return the trainer's default CNN."""
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filter_count in (32, 64):
        model.add(layers.Conv2D(filter_count, 3, activation="relu"))
        model.add(layers.MaxPool2D())
    for layer in (layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10)):
        model.add(layer)
    return model


def create_pretrained_model() -> keras.Model:
    """Return ResNet-18 with a new head. Only it and the last convolutions are trainable."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(PRETRAINED_MODEL)
    for layer in backbone.layers:
        layer.trainable = layer.name.startswith("stack3") and isinstance(layer, layers.Conv2D)
    images = keras.Input((28, 28, 1))
    features = backbone(layers.Concatenate()([4 * images - 2] * 3))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAvgPool2D()(features)))


# The label, the constructor, the learning rate, the number of images, the batch size, the epochs.
MODELS: dict[str, tuple[str, Callable[[], keras.Model], float, int, int, int]] = {
    "mlp": ("MLP", create_mlp, 2e-3, 50_000, 128, 2),
    "cnn": ("CNN", create_cnn, 4e-3, 10_000, 32, 1),
    "pretrained": ("Pretrained ResNet-18", create_pretrained_model, 5e-4, 1024, 32, 1),
}


def create_updater(state_dtype: str, method: str = "Adam") -> Updater:
    return Updater("ka", method, options={"state_dtype": state_dtype})


def create_large_parameters(is_smoke_test: bool) -> tuple[str, shapes.Parameters]:
    """Return a label, and the parameters for the temporary memory and the update time."""
    count, side = (2, 256) if is_smoke_test else (6, 2048)
    return f"{count} of {side} × {side}", shapes.create_layers(*[(side, side)] * count, vectors=())


def measure_state_memory(is_smoke_test: bool) -> Table:
    """Sum the sizes of all of the optimizer's variables."""
    cases = {"MLP": shapes.create_layers((784, 512), (512, 256), (256, 10))}
    if not is_smoke_test:
        cases["300 small tensors"] = shapes.create_small_parameters(300)
        cases["ResNet-50"] = shapes.create_resnet50_parameters()
        cases["GPT-2 small"] = shapes.create_gpt2_parameters()
    rows = []
    for label, parameters in cases.items():
        sizes = []
        for state_dtype in STATE_DTYPES:
            optimizer, _, _ = create_updater(state_dtype).build_optimizer(parameters)
            sizes.append(sum(variable.numpy().nbytes for variable in optimizer.variables))
        percent = 100 * sizes[1] / sizes[0]
        target = format_max_target(percent, MAX_STATE_PERCENT, "%")
        rows.append([label, *(f"{size / 2**20:.2f}" for size in sizes), f"{percent:.1f}%", target])
    return ["Adam's state", "float32, MiB", "int8, MiB", "Relative size", "Target"], rows


def measure_temporary_memory(is_smoke_test: bool) -> Table:
    """Compare an update's temporary memory with the largest tensor in float32."""
    label, parameters = create_large_parameters(is_smoke_test)
    methods = ("Adam",) if is_smoke_test else ("Adam", "Momentum", "Lion", "Adadelta", "Prodigy")
    sizes = measure_temporary_bytes([create_updater("int8", each) for each in methods], parameters)
    rows = []
    for method, size in zip(methods, sizes, strict=True):
        multiple = round(size / (4 * shapes.count_elements(parameters[:1])), 2)
        cells = f"{size / 2**20:.1f}", f"{multiple:.2f}x", format_max_target(multiple, 1)
        rows.append([method, label, *cells])
    columns = "Temporary memory, MiB", "Of the largest tensor", "Target"
    return ["Update with int8", "Tensors", *columns], rows


def measure_update_time(is_smoke_test: bool) -> Table:
    label, parameters = create_large_parameters(is_smoke_test)
    calls = {dtype: create_updater(dtype).create_call(parameters) for dtype in STATE_DTYPES}
    seconds = measure_interleaved(calls, round_count=2 if is_smoke_test else 9)
    ratio = seconds["int8"] / seconds["float32"]
    target = format_max_target(ratio, MAX_TIME_RATIOS[get_hardware().kind])
    times = [f"{1000 * each:.2f}" for each in seconds.values()]
    header = ["Adam's update", "Tensors", "float32, ms", "int8, ms", "Ratio", "Target"]
    return header, [[keras.backend.backend(), label, *times, f"{ratio:.2f}x", target]]


def measure_validation_loss(name: str, arguments: argparse.Namespace) -> Table:
    """Train on Fashion-MNIST with a cosine decay. A seed fixes the initialization and the order."""
    label, create_model, learning_rate, image_count, batch_size, epochs = MODELS[name]
    dataset = DataSource(arguments.data, for_tuning=True, is_smoke_test=arguments.quick).load()
    x, y = dataset.train.x[:image_count] / np.float32(255), dataset.train.y[:image_count]
    validation = dataset.test.x / np.float32(255), dataset.test.y
    validation = [array[:VALIDATION_IMAGE_COUNT] for array in validation]
    step_count = epochs * (len(x) // batch_size)
    initial_weights = []
    for seed in range(arguments.seeds):
        keras.utils.set_random_seed(seed)
        initial_weights.append((model := create_model()).get_weights())
    losses: dict[str, list[float]] = {dtype: [] for dtype in STATE_DTYPES}
    for state_dtype in STATE_DTYPES:
        schedule = keras.optimizers.schedules.CosineDecay(learning_rate, step_count)
        optimizer = ka.Adam(schedule, state_dtype=state_dtype)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        optimizer.build(model)
        initial_state = [variable.numpy() for variable in optimizer.variables]
        for seed, weights in enumerate(initial_weights):
            # Resetting the variables saves a compilation for each seed.
            model.set_weights(weights)
            optimizer.set_weights(initial_state)
            generator = np.random.default_rng(seed)
            order = np.concatenate([generator.permutation(len(x)) for _ in range(epochs)])
            order = order[: step_count * batch_size]
            model.fit(x[order], y[order], batch_size, shuffle=False, verbose=0)
            losses[state_dtype].append(model.evaluate(*validation, batch_size=250, verbose=0))
    means = [statistics.fmean(each) for each in losses.values()]
    deviations = [statistics.stdev(each) for each in losses.values()]
    difference = (means[1] - means[0]) / deviations[0]
    cells = [f"{mean:.4f} ± {each:.4f}" for mean, each in zip(means, deviations, strict=True)]
    cells += [f"{difference:+.2f}σ", format_max_target(difference, MAX_LOSS_DIFFERENCE, "σ")]
    header = ["Validation loss", "Updates", "Seeds", "float32", "int8", "Difference", "Target"]
    return header, [[label, f"{step_count:,}", str(arguments.seeds), *cells]]


MEASUREMENTS = {
    "memory": measure_state_memory,
    "temporary": measure_temporary_memory,
    "time": measure_update_time,
}


def publish_table(name: str, table: Table, directory: Path) -> None:
    command = get_command(include_arguments=False).removeprefix("KERAS_BACKEND=jax ")
    text = save_table(
        f"int8_{name}", *table, directory=directory, command=command, key_column_count=1
    )
    print(text, flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*MEASUREMENTS, *MODELS], help="default: all")
    parser.add_argument("--seeds", type=int, default=3, help="at least 2 (default: 3)")
    parser.add_argument("--data", default=FASHION_MNIST, help="the directory of IDX files")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as a smoke test")
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    if arguments.seeds < 2:
        parser.error(f"--seeds must be at least 2. Received: --seeds {arguments.seeds}")
    directory = resolve_output_directory(arguments.out, arguments.quick)
    for part in arguments.parts or [*MEASUREMENTS, *MODELS]:
        if part in MODELS:
            publish_table("loss", measure_validation_loss(part, arguments), directory)
        else:
            publish_table(part, MEASUREMENTS[part](arguments.quick), directory)


if __name__ == "__main__":
    main()
