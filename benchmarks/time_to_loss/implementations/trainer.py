"""Ours: `keras-adaptive train --validation-split 0`."""

import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.time_to_loss.config import TrainingConfig
from benchmarks.time_to_loss.runs import Run
from training import Settings
from training.config.presets import BUILT_IN_SCHEDULE
from training.data import Dataset
from training.runtime import devices
from training.workflows.run import run


def initialize_device() -> bool:
    """Start the backend's runtime, and return whether it uses a GPU."""
    return devices.select_placement("auto").hardware.kind == "gpu"


def train(config: TrainingConfig, dataset: Dataset, seed: int, record_curve: bool) -> Run:
    """Return the run. Its time is the trainer's `train_seconds`, with logs and checkpoints."""
    settings = _create_settings(config, seed)
    summary = _run_trainer(settings, dataset)
    seconds = [row["train_seconds"] for row in summary["history"][:-1]]
    accuracies = [None] * len(seconds)
    if record_curve and seconds:
        # The timed run must not validate, so the seed is repeated for the earlier accuracies.
        history = _run_trainer(settings, replace(dataset, validation=dataset.test))["history"]
        accuracies = [row["val_accuracy"] for row in history[:-1]]
    return Run(
        [*seconds, summary["train_seconds"]],
        [*accuracies, summary["test_accuracy"]],
        summary["device"],
        uses_xla=summary["plan"]["whole_step_xla"],
    )


def _create_settings(config: TrainingConfig, seed: int) -> Settings:
    overrides, options = {}, {}
    if not config.use_defaults:
        overrides = {name: getattr(config, name) for name in ("learning_rate", "batch_size")}
        if config.schedule != BUILT_IN_SCHEDULE:
            overrides["schedule"] = config.schedule
        options = {"momentum": config.momentum}
    if not config.bfloat16:
        overrides["precision"] = "float32"
    return Settings(
        model=config.model,
        filters=config.filters,
        augment=config.uses_augmentation,
        optimizer_options=options,
        validation_split=0,
        epochs=config.epochs,
        seed=seed,
        quiet=True,
        **overrides,
    )


def _run_trainer(settings: Settings, dataset: Dataset) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as output_directory:
        return run(replace(settings, out=output_directory), dataset).summary
