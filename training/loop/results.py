"""The end of a run: the float32 model, its single evaluation on the test set, and the summary."""

import importlib.metadata
import math
import platform
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from training.config.hardware import Hardware
from training.config.settings import Settings
from training.data import Dataset
from training.errors import Diverged
from training.loop.scores import score_split
from training.loop.trainer import Outcome, get_best_epoch
from training.modeling import architectures
from training.modeling.embedded_schema import append_schema
from training.modeling.setup import TrainingSetup, compile_model, create_setup
from training.runtime.devices import Placement
from training.runtime.step_runners import create_step_runner
from training.storage.checkpoint import History
from training.storage.files import write_json
from training.storage.run_directory import FORMAT_VERSION, RunDirectory


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        model: The content of `model.keras`: raw inputs to probabilities or targets, in float32.
        summary: The content of `summary.json`.
        folder: The run directory.
    """

    model: keras.Model
    summary: dict[str, Any]
    folder: Path

    @property
    def history(self) -> History:
        """The rows of `metrics.csv`, each with the cumulative `train_seconds`."""
        return self.summary["history"]


def create_final_model(
    settings: Settings,
    dataset: Dataset,
    setup: TrainingSetup,
    outcome: Outcome,
    placement: Placement,
    test: bool,
) -> tuple[keras.Model, dict[str, float]]:
    """Rebuild the model in float32 on one device. Return it and, if `test`, its test scores.

    Each `baseline_` score is that of always predicting the majority class or the mean.
    """
    final = create_setup(settings, dataset, placement.to_single_device(), setup.config)
    architectures.set_precision(final.network.model, "float32")
    outcome.state.restore(final.model)
    metrics, baseline = {}, {}
    if test and not outcome.diverged:
        step_runner = create_step_runner(final.model, final.execution)
        metrics = score_split(final, step_runner, dataset.test)
        baseline = final.scoring.score_baseline(dataset.test)
    model = append_schema(architectures.append_softmax(final.network), dataset.schema)
    compile_model(model, final.model.optimizer, dataset.schema, from_logits=False)
    scores = {f"test_{name}": value for name, value in metrics.items()}
    return model, scores | {f"baseline_{name}": value for name, value in baseline.items()}


def create_summary(
    settings: Settings,
    dataset: Dataset,
    setup: TrainingSetup,
    outcome: Outcome,
    hardware: Hardware,
    measurements: dict[str, float],
) -> dict[str, Any]:
    """Return the content of `summary.json`."""
    history, scoring = outcome.history, setup.scoring
    diverged = outcome.diverged or not all(map(math.isfinite, measurements.values()))
    epoch_statistics: dict[str, Any] = {}
    if history:
        # The first epoch includes compiling.
        rows = history[setup.config.freeze_epochs :] or history
        speeds = [row["examples_per_second"] for row in rows[1:] or rows]
        epoch_statistics["examples_per_second"] = statistics.median(speeds)
        if best_epoch := get_best_epoch(settings, setup, history):
            epoch_statistics["best_epoch"] = best_epoch
            epoch_statistics["best_epoch_metric"] = scoring.stopping_metric.name
    return {
        "format_version": FORMAT_VERSION,
        "status": "diverged" if diverged else "finished",
        **{name: value for name, value in measurements.items() if math.isfinite(value)},
        **epoch_statistics,
        "metric": scoring.headline_metric.name,
        "dataset": dataset.name,
        "task": dataset.schema.task,
        "parameters": setup.model.count_params(),
        "optimizer_state_bytes": sum(
            math.prod(variable.shape) * np.dtype(variable.dtype).itemsize
            for variable in setup.model.optimizer.variables
        ),
        "device": str(hardware),
        "precision": setup.config.precision,
        "settings": settings.to_json(),
        "plan": setup.config.to_json(),
        "versions": _get_versions(hardware.backend),
        "history": history,
    }


def save_result(result: Result, run_directory: RunDirectory) -> None:
    """Write the model, and then the summary, which marks the run as ended."""
    run_directory.save_model(result.model)
    write_json(run_directory.summary, result.summary)
    run_directory.checkpoint.unlink(missing_ok=True)


def raise_if_diverged(result: Result) -> None:
    """Raise `Diverged`, with advice, if the run ended with a non-finite loss."""
    if result.summary["status"] != "diverged":
        return
    config, history = result.summary["plan"], result.history
    comparison = f" than {config['learning_rate']:g}" if config["learning_rate"] else ""
    precision_advice = ", or --precision float32" * (config["precision"] != "float32")
    epoch = min(len(history) + 1, result.summary["settings"]["epochs"])
    raise Diverged(
        f"The loss became NaN or infinite in epoch {epoch}. The last finite weights are in "
        f"{RunDirectory(result.folder).model}. Try a --learning-rate ten times lower{comparison} "
        "(`keras-adaptive find-rate` suggests one), --optimizer-option global_clipnorm=1"
        f"{precision_advice}.",
        history,
    )


def _get_versions(backend: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("keras-adaptive", "keras", backend, "numpy"):
        # A checkout runs without being installed.
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
