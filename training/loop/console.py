"""The terminal output of a run."""

import math
import shlex
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

from training.config.hardware import Hardware
from training.config.settings import Settings
from training.data import Dataset
from training.modeling.metrics import METRICS, get_rare_class
from training.modeling.optimizers import get_class_learning_rate
from training.modeling.scoring import Scoring
from training.modeling.setup import TrainingSetup
from training.storage.run_directory import RunDirectory
from training.text import escape_control_characters

BAR_WIDTH = 20
REDRAW_INTERVAL_SECONDS = 0.1


class Console:
    """Shows a progress bar in a terminal, and one line an epoch in a pipe or a log file."""

    def __init__(self, epoch_count: int, quiet: bool) -> None:
        self._epoch_count, self._quiet = epoch_count, quiet
        self._is_interactive = not quiet and sys.stdout.isatty()
        self._next_redraw_time = 0.0
        self._metric_name = "accuracy"

    def print_line(self, line: str) -> None:
        """Print a line in place of the progress bar."""
        if not self._quiet:
            print("\r\x1b[K" * self._is_interactive + escape_control_characters(line), flush=True)

    def print_configuration(
        self, settings: Settings, dataset: Dataset, setup: TrainingSetup, hardware: Hardware
    ) -> None:
        """Print the data, the model, the optimizer and the device of the run."""
        self._metric_name = setup.scoring.headline_metric.name
        config, schema = setup.config, dataset.schema
        splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        task = f"{schema.output_size} classes" if schema.class_names else "regression"
        learning_rate = "default" if config.learning_rate is None else f"{config.learning_rate:g}"
        compilation = ", the whole step under XLA" * config.whole_step_xla
        compilation += ", without XLA" * (not getattr(setup.model.optimizer, "jit_compile", True))
        class_notes = _describe_class_weights(setup.scoring, schema.class_names)
        self.print_line(f"Data:      {dataset.name} ({sizes} examples; {task})")
        for note in (*dataset.notes, *class_notes, *setup.network.notes):
            self.print_line(f"           {note}")
        self.print_line(f"Model:     {settings.model} ({setup.model.count_params():,} parameters)")
        self.print_line(
            f"Optimizer: {settings.optimizer}, learning rate {learning_rate}, "
            f"{config.schedule} schedule, batch size {config.batch_size}"
        )
        if settings.optimizer == "auto" and settings.learning_rate:
            default = get_class_learning_rate(settings)
            self.print_line(
                f"           auto's default learning rate is {default:g}. "
                "For a learning rate that is meant for Adam, add --optimizer adam."
            )
        self.print_line(f"Device:    {hardware}, {config.precision}{compilation}")

    def print_stage(
        self, stage: TrainingSetup, whole: TrainingSetup, first_epoch: int, last_epoch: int
    ) -> None:
        """Print what a range of epochs trains: `whole`, or its head."""
        trainable_count = sum(math.prod(weight.shape) for weight in stage.model.trainable_weights)
        self.print_line(
            f"{'Fine-tuning' if stage is whole else 'Training the head'} in epochs {first_epoch} "
            f"to {last_epoch}, at learning rate {stage.config.learning_rate:g}: "
            f"{trainable_count:,} trainable and "
            f"{whole.model.count_params() - trainable_count:,} frozen parameters"
        )

    def update_progress(self, epoch: int, fraction: float, logs: Mapping[str, float]) -> None:
        """Redraw the progress bar, at most once in `REDRAW_INTERVAL_SECONDS`."""
        if self._is_interactive and time.monotonic() >= self._next_redraw_time:
            self._next_redraw_time = time.monotonic() + REDRAW_INTERVAL_SECONDS
            # A line that wraps could not be overwritten.
            max_width = shutil.get_terminal_size().columns - 1
            line = self._format_progress(epoch, fraction, logs)[:max_width]
            print(f"\r\x1b[K{line}", end="", flush=True)

    def print_epoch(self, row: Mapping[str, float]) -> None:
        """Print the row of a finished epoch."""
        progress = self._format_progress(int(row["epoch"]), 1, row)
        self.print_line(f"{progress}  {row['train_seconds']:.1f} s")

    def print_summary(self, summary: Mapping[str, Any], run_directory: RunDirectory) -> None:
        """Print the throughput, the test score and the paths of the results."""
        if "best_epoch" in summary:
            metric = METRICS[summary.get("best_epoch_metric", "loss")]
            self.print_line(
                f"Kept epoch {summary['best_epoch']}, which had the "
                f"{'lowest' if metric.is_error else 'highest'} validation {metric.display_name}."
            )
        if "examples_per_second" in summary:
            self.print_line(f"Throughput:    {summary['examples_per_second']:,.0f} examples/s")
        if "peak_device_memory_bytes" in summary:
            mebibytes = summary["peak_device_memory_bytes"] / 2**20
            self.print_line(f"Peak memory:   {mebibytes:,.0f} MiB on the GPU")
        self._print_test_score(summary)
        self.print_line(f"Model saved:   {run_directory.model}")
        # The HPARAMS tab shows no metrics for events that lie directly in the --logdir.
        log_directory = shlex.quote(str(run_directory.path))
        self.print_line(f"See the run:   tensorboard --logdir {log_directory}")

    def _print_test_score(self, summary: Mapping[str, Any]) -> None:
        is_regression = "test_mae" in summary
        # Release 0.1.0 stored no metric, and the test targets may leave one undefined.
        name = summary.get("metric")
        if f"test_{name}" not in summary:
            name = "mae" if is_regression else "accuracy"
        if f"test_{name}" not in summary:
            return
        metric = METRICS[str(name)]
        title = "mean absolute error" if name == "mae" else metric.display_name
        score = metric.format_score(summary[f"test_{name}"])
        self.print_line(f"Test {title}: {score} after {summary['train_seconds']:.1f} s of training")
        if (baseline := summary.get(f"baseline_{name}")) is not None:
            self.print_line(f"Baseline:      {metric.format_baseline(baseline)}")

    def _format_progress(self, epoch: int, fraction: float, logs: Mapping[str, float]) -> str:
        bar = ("=" * round(fraction * BAR_WIDTH)).ljust(BAR_WIDTH)
        names = ("loss", self._metric_name, "val_loss", f"val_{self._metric_name}", "sharpness")
        values = "  ".join(f"{name} {logs[name]:#.4g}" for name in names if name in logs)
        width = len(str(self._epoch_count))
        return f"Epoch {epoch:{width}}/{self._epoch_count} [{bar}] {values}"


def _describe_class_weights(scoring: Scoring, class_names: tuple[str, ...]) -> list[str]:
    if scoring.loss_weights:
        return ["The loss weights each class by its inverse frequency."]
    if (rarest := get_rare_class(scoring.decision_weights)) is None:
        return []
    return [
        f"The rarest class, {class_names[rarest]!r}, is "
        f"{scoring.baseline_output[rarest]:.1%} of the training examples.",
        "Predictions weight each probability by 1 / class size. --class-weight overrides this.",
    ]
