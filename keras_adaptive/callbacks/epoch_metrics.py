"""One row of metrics an epoch, written to a CSV file and to TensorBoard."""

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adaptive.callbacks.epoch_logger import EpochLogger, Logs
from keras_adaptive.callbacks.log_files import CsvLog, EventLog
from keras_adaptive.callbacks.meters import SpeedMeter, UpdateMeter, should_trace
from keras_adaptive.diagnostics.batches import Batches
from keras_adaptive.diagnostics.objective import Objective
from keras_adaptive.diagnostics.tensors import to_numpy
from keras_adaptive.engine.unwrap import get_active_optimizers


class EpochMetrics(EpochLogger):
    """Logs one row an epoch to a CSV file and to TensorBoard, without changing training.

    The row holds every number in the epoch's logs. To those, and so to the `History`, it adds
    `learning_rate`, `l2_penalty`, `gradient_norm`, `update_ratio` (‖Δw‖ / ‖w‖),
    `examples_per_second` and, where the optimizer counts them, `skipped_updates`. With several
    optimizers, the first and the last are logged for each, as `NAME/learning_rate`. Each parameter
    group adds `learning_rate/GROUP`. A name that is already in the logs keeps its value.
    TensorBoard also gets a histogram of each weight, and the hyperparameters. A fit that starts at
    `initial_epoch=k` truncates the files to k epochs.

    Args:
        csv_path: Path of the CSV file. Defaults to None, which writes no table.
        log_dir: Directory for TensorBoard's events. Defaults to None, which writes no events.
        sample: One batch, `(x, y)` or `(x, y, sample_weight)`, on which `gradient_norm` is
            computed. Defaults to None, which omits that column.
        hyperparameters: Names and values for TensorBoard. Defaults to the optimizer's config.
        overwrite: Whether a fit from epoch 0 may replace an existing log. Defaults to False,
            which raises `FileExistsError`.
        executor: An executor that computes the histograms and writes the files while the next
            epoch trains. Defaults to None, which writes them before `on_epoch_end` returns.

    Example:
        >>> import keras, numpy as np, keras_adaptive as ka
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(ka.SGD(0.5), "mse")
        >>> x, y, callback = np.eye(2), np.ones(2), ka.callbacks.EpochMetrics()
        >>> model.fit(x, y, callbacks=[callback], verbose=0).history["learning_rate"]
        [0.5]
    """

    def __init__(
        self,
        csv_path: str | os.PathLike[str] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        sample: Any = None,
        hyperparameters: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self._csv_log = None if csv_path is None else CsvLog(csv_path)
        self._event_log = None if log_dir is None else EventLog(log_dir, "metrics")
        super().__init__([self._csv_log, self._event_log], overwrite)
        unpack = keras.utils.unpack_x_y_sample_weight
        self._sample = None if sample is None else Batches(*unpack(sample))
        self._hyperparameters, self._executor = hyperparameters, executor
        self._objective: Objective | None = None
        self._pending_write: Future[None] | None = None
        self._update_meter = UpdateMeter()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._wait_for_write()
        super().on_train_begin(logs)
        self._objective = None  # The loss or the trainable weights may have changed.
        self._update_meter = UpdateMeter()
        self._speed_meter = SpeedMeter()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._step_count = (self.params or {}).get("steps")
        # The first update is a fallback for the middle one, which is more typical of the epoch.
        self._steps_to_measure = [0, (self._step_count or 0) // 2]
        self._update_meter.reset()
        self._speed_meter = SpeedMeter()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._steps_to_measure and batch >= self._steps_to_measure[0]:
            self._steps_to_measure = [step for step in self._steps_to_measure if step > batch]
            self._update_meter.start(self.model)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._update_meter.is_measuring():  # On JAX, reading `self.model` copies state back.
            self._update_meter.sample(self.model)
        self._speed_meter.record_steps(batch + 1)
        if batch + 1 == self._step_count:  # Another callback may evaluate and reset the metrics.
            self._speed_meter.get_speed(self.model)

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._epoch_offset is not None:
            self._speed_meter.get_speed(self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        epoch_number = self._finish_epoch(epoch)
        logs = {} if logs is None else logs
        for name, value in self._compute_metrics().items():
            if value is not None:
                logs.setdefault(name, value)
        if self._is_writer:
            self._submit_write(epoch_number, _flatten_scalars(logs))
        for optimizer in get_active_optimizers(self.model).values():
            if hasattr(optimizer, "check_skips"):
                optimizer.check_skips()  # A train step that is compiled with XLA cannot raise.

    def on_train_end(self, logs: Logs = None) -> None:
        self._wait_for_write()

    def _submit_write(self, epoch_number: int, row: dict[str, float]) -> None:
        self._wait_for_write()
        weights = self._copy_weights() if self._event_log else {}
        hyperparameters = self._get_hyperparameters() if self._event_log else {}

        def write() -> None:
            if self._csv_log:
                self._csv_log.write(epoch_number, row)
            if self._event_log:
                arrays = {tag: to_numpy(value) for tag, value in weights.items()}
                self._event_log.write(epoch_number, row, arrays, hyperparameters)

        if self._executor:
            self._pending_write = self._executor.submit(write)
        else:
            write()

    def _wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def _compute_metrics(self) -> dict[str, float | None]:
        learning_rates, skip_counts, l2_penalty = {}, {}, 0.0
        for prefix, optimizer in self._get_optimizers_by_prefix().items():
            learning_rates[f"{prefix}learning_rate"] = float(to_numpy(optimizer.learning_rate))
            if hasattr(optimizer, "skipped_updates"):
                for name, value in optimizer.get_group_learning_rates().items():
                    learning_rates[f"{prefix}learning_rate/{name}"] = value
                skip_counts[f"{prefix}skipped_updates"] = int(to_numpy(optimizer.skipped_updates))
                l2_penalty += optimizer.l2_penalty()
        return {
            **learning_rates,
            "l2_penalty": l2_penalty,
            "gradient_norm": self._compute_gradient_norm(),
            "update_ratio": self._update_meter.get_ratio(),
            "examples_per_second": self._speed_meter.get_speed(self.model),
            **skip_counts,
        }

    def _get_optimizers_by_prefix(self) -> dict[str, keras.Optimizer]:
        """Return the optimizers by the prefix of their columns, which is empty for a single one."""
        optimizers = get_active_optimizers(self.model)
        return {
            f"{name}/" if len(optimizers) > 1 else "": each for name, each in optimizers.items()
        }

    def _compute_gradient_norm(self) -> float | None:
        if self._sample is None or not self.model.trainable_variables:
            return None
        if self._objective is None:
            self._objective = Objective(self.model, self._sample, should_trace(self.model))
        return self._objective.compute_gradient_norm(self._objective.get_values())

    def _copy_weights(self) -> dict[str, Any]:
        """Return copies of the weights on the device, by TensorBoard tag."""
        weights: dict[str, Any] = {}
        for index, weight in enumerate(self.model.weights):
            tag = f"weights/{weight.path}"  # Paths need not be unique.
            weights[f"{tag}_{index}" if tag in weights else tag] = ops.copy(weight.value)
        return weights

    def _get_hyperparameters(self) -> dict[str, Any]:
        values = self._hyperparameters
        if values is None:
            values = {}
            for prefix, optimizer in self._get_optimizers_by_prefix().items():
                config: dict[str, Any] = {"optimizer": type(optimizer).__name__}
                # `get_config` fails if the learning rate is a lambda.
                with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                    config |= optimizer.get_config()
                for pattern, settings in config.pop("parameter_groups", {}).items():
                    group = settings.pop("name", pattern)
                    config |= {f"{key}/{group}": value for key, value in settings.items()}
                values |= {prefix + key: value for key, value in config.items()}
        scalar_types = bool | int | float | str | np.number | np.bool_
        return {
            str(name): value if isinstance(value, scalar_types) else str(value)
            for name, value in values.items()
            if value is not None
        }


def _flatten_scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers in `logs`. A per-class metric becomes `name_0`, `name_1` and so on."""
    row = {}
    for name, value in logs.items():
        array = to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
        if name != "epoch" and array.dtype.kind in "biuf":
            for index, number in np.ndenumerate(array):
                row["_".join(map(str, (name, *index)))] = number.item()
    return row
