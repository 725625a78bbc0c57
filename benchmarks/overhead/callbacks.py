"""The overhead of `EpochMetrics` in `fit`: the time in its hooks over the run's other time.

python -m benchmarks.overhead.callbacks [--model cnn] [--epochs 2]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras

import keras_adaptive as ka
from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import add_output_argument, save_table
from training import Settings
from training.workflows.run import create_compiled_model, load_dataset


class TimedCallbackList(keras.callbacks.CallbackList):
    """Times whole dispatches, since a batch hook also makes Keras convert each batch's logs."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.seconds = 0.0
        for hook in ("epoch_begin", "epoch_end", "train_batch_begin", "train_batch_end"):
            setattr(self, f"on_{hook}", self._wrap_with_timer(getattr(self, f"on_{hook}")))

    def _wrap_with_timer(self, hook: Callable[..., None]) -> Callable[..., None]:
        def call_hook(index: int, logs: Any = None) -> None:
            if logs:  # JAX dispatches asynchronously, and the step's time is not overhead.
                keras.ops.convert_to_numpy(logs["loss"])
            start = time.perf_counter()
            hook(index, logs)
            self.seconds += time.perf_counter() - start

        return call_hook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default=FASHION_MNIST)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--epochs", type=int, default=2)
    add_output_argument(parser)
    arguments = parser.parse_args()
    settings = Settings(dataset=arguments.dataset, model=arguments.model, optimizer="adam")
    dataset = load_dataset(settings)
    model = create_compiled_model(settings, dataset)
    x, y = dataset.train.sample(len(dataset.train))
    with tempfile.TemporaryDirectory() as log_directory:
        logger = ka.callbacks.EpochMetrics(
            f"{log_directory}/metrics.csv", log_directory, (x[:128], y[:128])
        )
        callbacks = TimedCallbackList(
            [logger], model=model, add_history=True, steps=-(-len(x) // 128)
        )
        start = time.perf_counter()
        model.fit(x, y, batch_size=128, epochs=arguments.epochs, callbacks=callbacks)
        other_seconds = time.perf_counter() - start - callbacks.seconds
    fraction = callbacks.seconds / other_seconds
    header = "Model", "`EpochMetrics`, s", "The rest of `fit`, s", "Overhead"
    times = f"{callbacks.seconds:.2f}", f"{other_seconds:.1f}"
    row = f"`{arguments.model}`", *times, f"{fraction:.1%}"
    print(save_table("callback_overhead", header, [row], directory=arguments.out))


if __name__ == "__main__":
    main()
