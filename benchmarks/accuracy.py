"""Test accuracy on Fashion-MNIST after 5 epochs, against tuned Adam and published baselines."""

import argparse
import tempfile
from collections.abc import Callable
from statistics import mean
from typing import Any

import training
from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import add_output_argument, get_command, save_table

type Rows = list[list[str]]

EPOCHS = 5
CLASSIC_METHODS = "sgd", "momentum", "adagrad", "rmsprop", "adadelta", "adam"
ADAM_LEARNING_RATES = 1e-3, 2e-3, 4e-3
# From Schneider, Balles and Hennig (2019): the learning rate, the options, and the mean accuracy
# of ten seeds.
DEEPOBS_BASELINES = {
    "sgd": (0.158, {}, 89.56),
    "momentum": (0.00251, {"momentum": 0.99}, 89.88),
    "adam": (0.000251, {}, 89.67),
}


def train_model(**settings: Any) -> Any:
    """Return the result of a run in a temporary directory."""
    with tempfile.TemporaryDirectory() as out:
        return training.train(dataset=FASHION_MNIST, epochs=EPOCHS, out=out, quiet=True, **settings)


def measure_row(label: str, target: str, seed_count: int = 1, **settings: Any) -> list[str]:
    """Return the row for `settings`, with the mean and the range over the seeds."""
    results = [train_model(seed=seed, **settings) for seed in range(seed_count)]
    percentages = [100 * result.summary["test_accuracy"] for result in results]
    extent = f" ({min(percentages):.2f} to {max(percentages):.2f})" * (seed_count > 1)
    return [label, f"{mean(percentages):.2f}{extent}", target]


def measure_classic_methods() -> Rows:
    """Return the rows of the classic methods at the trainer's defaults."""
    rows = [measure_row(f"`mlp`, {name}", "85", optimizer=name) for name in CLASSIC_METHODS]
    label = "`cnn`, adam, dropout 0.2, l2 1e-5"
    return [*rows, measure_row(label, "89.5", optimizer="adam", model="cnn", dropout=0.2, l2=1e-5)]


def measure_deepobs_baselines(model: str = "2c2d", label: str = "`2c2d`") -> Rows:
    """Return the rows of `model` at DeepOBS's hyperparameters."""
    return [
        measure_row(
            f"{label}, {method} at {learning_rate}",
            f"{accuracy} ± 1",
            model=model,
            batch_size=128,
            schedule="constant",
            optimizer=method,
            learning_rate=learning_rate,
            optimizer_options=options,
        )
        for method, (learning_rate, options, accuracy) in DEEPOBS_BASELINES.items()
    ]


def measure_deepobs_initialization() -> Rows:
    """Return the rows of `2c2d` with DeepOBS's pixel range and initializers."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    initializers = {
        "kernel_initializer": keras.initializers.TruncatedNormal(stddev=0.05),
        "bias_initializer": keras.initializers.Constant(0.05),
    }
    stack = [keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)]
    for filters in (32, 64):
        convolution = layers.Conv2D(filters, 5, padding="same", activation="relu", **initializers)
        stack += [convolution, layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dense(1024, "relu", **initializers)]
    stack.append(layers.Dense(10, **initializers))
    with tempfile.TemporaryDirectory() as directory:
        keras.Sequential(stack).save(path := f"{directory}/2c2d.keras")
        return measure_deepobs_baselines(path, "`2c2d` initialized as in DeepOBS")


def compare_with_tuned_adam(model: str, seed_count: int) -> Rows:
    """Return the rows of Adam at its best learning rate, and of the methods that need no tuning."""
    validation_accuracies = {
        value: train_model(model=model, learning_rate=value).history[-1]["val_accuracy"]
        for value in ADAM_LEARNING_RATES
    }
    best = max(ADAM_LEARNING_RATES, key=validation_accuracies.__getitem__)
    common = {"model": model, "seed_count": seed_count}
    rows = [measure_row(f"`{model}`, adam tuned to {best}", "", learning_rate=best, **common)]
    for name in ("schedulefreeadamw", "prodigy"):
        rows.append(measure_row(f"`{model}`, {name}", "tuned adam − 0.5", optimizer=name, **common))
    label, options = f"`{model}`, tuned adam with bfloat16 state", {"state_dtype": "bfloat16"}
    rows.append(
        measure_row(label, "tuned adam", learning_rate=best, optimizer_options=options, **common)
    )
    return rows


PARTS: dict[str, Callable[[], Rows]] = {
    "classic": measure_classic_methods,
    "published": measure_deepobs_baselines,
    "published-start": measure_deepobs_initialization,
    "mlp": lambda: compare_with_tuned_adam("mlp", seed_count=3),
    "cnn": lambda: compare_with_tuned_adam("cnn", seed_count=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    add_output_argument(parser)
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        table = save_table(
            "accuracy",
            ["Run", "Test accuracy, %", "Target"],
            PARTS[part](),
            directory=arguments.out,
            command=get_command(include_arguments=False),
            key_column_count=1,
        )
        print(table, flush=True)


if __name__ == "__main__":
    main()
