"""The loop over epochs: training, validation, logs, checkpoints and the stopping conditions."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

import keras_adaptive as ka
from training.config.settings import Settings
from training.data import ArraySplit, Dataset
from training.loop.callbacks import Callbacks, RunCallbacks
from training.loop.clock import Clock
from training.loop.console import Console
from training.loop.scores import compute_host_metrics, score_split
from training.modeling.setup import TrainingSetup
from training.runtime.step_runners.base import StepRunner
from training.runtime.step_runners.metrics import Logs
from training.storage.checkpoint import Checkpoint, CheckpointWriter, History, TrainingState

OUTPUT_CHECK_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class Outcome:
    """The state to save, the finished epochs, and whether the next epoch diverged."""

    state: TrainingState
    history: History
    diverged: bool = False


def get_best_epoch(settings: Settings, setup: TrainingSetup, history: History) -> int | None:
    """Return the epoch, from 1, with the best validation score, or None if the last one is kept."""
    if not (history and (settings.early_stopping or setup.config.keeps_best_epoch)):
        return None
    metric = setup.scoring.stopping_metric
    best = max(history, key=lambda row: (metric.sign * row[f"val_{metric.name}"], -row["val_loss"]))
    return int(best["epoch"])


@dataclass(frozen=True)
class _Stage:
    """What a range of epochs trains: the whole model, or a head on the backbone's features."""

    dataset: Dataset
    setup: TrainingSetup
    step_runner: StepRunner
    callbacks: Callbacks
    is_head: bool = False

    @cached_property
    def step_count(self) -> int:
        """The number of forward and backward passes in one epoch."""
        return math.ceil(len(self.dataset.train) / self.setup.config.microbatch_size)

    @cached_property
    def observed_steps(self) -> tuple[int, int]:
        """The step counts of the batch hooks, which surround one update in mid-epoch."""
        stride = self.setup.config.steps_per_update
        first_step = self.step_count // 2 // stride * stride
        return first_step, min(first_step + stride, self.step_count)


@dataclass
class Trainer:
    """Trains a compiled model from a checkpoint to the end of the run.

    The host waits for the device only for the scalars at the end of an epoch. Arrays for logs and
    checkpoints are copied on the device; `executor` transfers them while the next epoch runs.
    """

    settings: Settings
    dataset: Dataset
    setup: TrainingSetup
    step_runner: StepRunner
    callbacks: RunCallbacks
    executor: Executor
    checkpoint_writer: CheckpointWriter
    console: Console
    clock: Clock

    def run(self, checkpoint: Checkpoint) -> Outcome:
        """Run the epochs after `checkpoint`, whose state the model must hold."""
        history, previous = checkpoint.history, checkpoint
        latest = self.executor.submit(lambda: checkpoint)
        for stage, last_epoch in self._iterate_stages(checkpoint):
            self._stage, model = stage, stage.setup.model
            self._call_callbacks("set_model", model)
            self._call_callbacks("on_train_begin")
            while len(history) < last_epoch and not self._should_stop_early(history):
                row = self._run_epoch(len(history))
                if row is None:
                    return self._restore_last_finite_state(latest.result(), previous)
                # Waiting for the previous transfer bounds the number of copies on the device.
                history, previous = [*history, row], latest.result()
                latest = self._submit_checkpoint(history, previous.best_state)
            model.optimizer.finalize_variable_values(model.trainable_weights)
            self._call_callbacks("on_train_end")
        state = latest.result().best_state or TrainingState.from_model(self.setup.model)
        return Outcome(state, history)

    def _iterate_stages(self, checkpoint: Checkpoint) -> Iterator[tuple[_Stage, int]]:
        """Yield each unfinished stage, with the number of its last epoch."""
        head, freeze_epochs = self.setup.head_stage, self.setup.config.freeze_epochs
        if head and len(checkpoint.history) < freeze_epochs:
            if checkpoint.head_state:
                checkpoint.head_state.restore(head.setup.model)
            self.console.print_stage(head.setup, self.setup, 1, freeze_epochs)
            features = self._extract_features(head.feature_runner)
            callbacks = self.callbacks.create_for_head(features, head.setup)
            yield _Stage(features, head.setup, head.step_runner, callbacks, True), freeze_epochs
            # `Auto` reads the weights when it loads a state without updates. It then sees the
            # trained head, as it does in a run that resumes here.
            TrainingState.from_model(self.setup.model).restore(self.setup.model)
        epoch_count = self.settings.epochs
        if freeze_epochs < epoch_count:
            if self.settings.has_pretrained_model:
                self.console.print_stage(self.setup, self.setup, freeze_epochs + 1, epoch_count)
            callbacks = self.callbacks.whole_model
            yield _Stage(self.dataset, self.setup, self.step_runner, callbacks), epoch_count

    def _extract_features(self, feature_runner: StepRunner) -> Dataset:
        """Run the frozen backbone once over the training and validation splits."""
        batch_size = self.setup.workload.max_microbatch_size
        train, validation = self.dataset.train, self.dataset.validation
        train = ArraySplit(*feature_runner.predict(train, batch_size))
        if validation is not None:
            with self.clock.pause():
                validation = ArraySplit(*feature_runner.predict(validation, batch_size))
        return replace(self.dataset, train=train, validation=validation)

    def _call_callbacks(self, hook: str, *arguments: Any) -> None:
        for callback in self._stage.callbacks:
            getattr(callback, hook)(*arguments)

    def _should_stop_early(self, history: History) -> bool:
        max_epochs_without_improvement = self.settings.early_stopping
        best_epoch = get_best_epoch(self.settings, self.setup, history)
        if not (max_epochs_without_improvement and best_epoch):
            return False
        # Frozen epochs do not count, so that a converged head does not prevent fine-tuning.
        freeze_epochs = self.setup.config.freeze_epochs % self.settings.epochs
        return len(history) - max(best_epoch, freeze_epochs) >= max_epochs_without_improvement

    def _run_epoch(self, epoch: int) -> Logs | None:
        """Return the epoch's row of the history, or None if the epoch diverged."""
        stage, config = self._stage, self._stage.setup.config
        self._call_callbacks("on_epoch_begin", epoch)
        start_time = time.perf_counter()
        # A check inside the compiled step would make the device wait for the host.
        with ka.defer_skip_checks():
            logs = stage.step_runner.train(
                stage.dataset.train,
                config.microbatch_size,
                self.settings.seed,
                epoch,
                config.microbatch_count,
                partial(self._on_progress, epoch),
                stage.observed_steps,
            )
        examples_per_second = len(stage.dataset.train) / (time.perf_counter() - start_time)
        if not math.isfinite(logs["loss"]) or self._has_skipped_too_many_updates():
            return None
        logs |= self._validate()
        if not (all(map(math.isfinite, logs.values())) and stage.step_runner.are_weights_finite()):
            return None
        logs["examples_per_second"] = examples_per_second
        self._call_callbacks("on_epoch_end", epoch, logs)
        row = {"epoch": epoch + 1, **logs, "train_seconds": self.clock.seconds}
        self.console.print_epoch(row)
        return row

    def _has_skipped_too_many_updates(self) -> bool:
        try:
            getattr(self._stage.setup.model.optimizer, "check_skips", lambda: None)()
        except ka.NonFiniteGradientError:
            return True
        return False

    def _on_progress(self, epoch: int, step_count: int, logs: Logs) -> None:
        stage = self._stage
        if step_count in stage.observed_steps:
            stage.step_runner.sync()
            if step_count == stage.observed_steps[0]:
                self._call_callbacks("on_train_batch_begin", step_count)
            else:
                self._call_callbacks("on_train_batch_end", step_count - 1)
        self.console.update_progress(epoch + 1, step_count / stage.step_count, logs)

    def _validate(self) -> Logs:
        """Return the validation scores, or else the training scores that the steps lack."""
        dataset, setup, step_runner = (
            self._stage.dataset,
            self._stage.setup,
            self._stage.step_runner,
        )
        if dataset.validation is None and not setup.scoring.host_metrics:
            return {}
        with self.clock.pause():
            self._call_callbacks("on_test_begin")
            if dataset.validation is None:
                logs = compute_host_metrics(setup, step_runner, dataset.train)
            else:
                scores = score_split(setup, step_runner, dataset.validation)
                logs = {f"val_{name}": value for name, value in scores.items()}
            self._call_callbacks("on_test_end")
        return logs

    def _submit_checkpoint(
        self, history: History, best_state: TrainingState | None
    ) -> Future[Checkpoint]:
        stage = self._stage
        transfer_state = TrainingState.capture(self.setup.model)
        transfer_head_state = TrainingState.capture(stage.setup.model) if stage.is_head else None
        is_best = get_best_epoch(self.settings, self.setup, history) == len(history)

        def create_checkpoint() -> Checkpoint:
            state = transfer_state()
            head_state = transfer_head_state() if transfer_head_state else None
            checkpoint = Checkpoint(state, history, state if is_best else best_state, head_state)
            self.checkpoint_writer.submit(checkpoint)
            return checkpoint

        return self.executor.submit(create_checkpoint)

    def _restore_last_finite_state(self, latest: Checkpoint, previous: Checkpoint) -> Outcome:
        """Return the latest state, or the previous one if the latest gives non-finite outputs."""
        latest.state.restore_weights(self.setup.model)
        outputs = self.setup.model(self.dataset.train.sample(OUTPUT_CHECK_SAMPLE_SIZE)[0])
        usable = latest if np.isfinite(keras.ops.convert_to_numpy(outputs)).all() else previous
        return Outcome(usable.best_state or usable.state, latest.history, diverged=True)
