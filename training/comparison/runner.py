"""Execution of the runs of a comparison, under equal conditions for every optimizer."""

import gc
import shlex
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from training.comparison.config import ComparisonConfig
from training.comparison.directory import BatchSize, ComparisonDirectory, ComparisonRecord
from training.comparison.metric import RankingMetric
from training.comparison.optimizer_spec import OptimizerSpec
from training.comparison.report import format_console_report, write_report
from training.comparison.results import Comparison, OptimizerResult, RunResult
from training.comparison.tuning import (
    RankingKey,
    select_best_learning_rate,
    select_next_learning_rate,
)
from training.config.resolution import ResolvedConfig
from training.config.settings import Settings, create_invalid_value_error
from training.data import ArraySplit, Dataset
from training.errors import Diverged, UserError
from training.loop.console import Console
from training.modeling import optimizers
from training.modeling.embedded_schema import compute_weights_digest
from training.runtime import devices
from training.storage.run_directory import create_run_directory, lock_directory
from training.workflows.run import (
    create_single_device_setup,
    load_config,
    load_dataset,
    resolve_paths,
    run,
)

WARMUP_EXAMPLE_COUNT = 16


def run_comparison(config: ComparisonConfig) -> Comparison:
    """Validate `config` against the data, execute the missing runs and write the report."""
    settings = config.settings
    for spec in config.optimizer_specs:
        optimizers.get_optimizer_class(spec.name)
    if devices.select_placement(settings.device).hardware.workers > 1:
        raise UserError("compare runs on one machine, and TF_CONFIG lists several.")
    data_format_version = None
    if settings.out:
        directory = ComparisonDirectory(settings.out)
        # Fail before the data is read, which may be slow. The check is repeated under the lock.
        directory.validate_settings(config)
        if directory.record.exists():
            data_format_version = directory.load_record().data_format_version
    dataset = load_dataset(settings, format_version=data_format_version)
    metric = RankingMetric.from_settings(settings, dataset)
    if not metric.definition.is_error and (config.target or 0) > 1:
        expected = f"at most 1 for {metric.display_name}, such as 0.9 or 90%"
        raise create_invalid_value_error("target", config.target, expected)
    record = _create_record(config, dataset)

    directory = ComparisonDirectory(
        settings.out or create_run_directory(f"{Path(dataset.name).stem}-compare")
    )
    with lock_directory(directory.path):
        directory.validate_settings(config)
        record = directory.save_record(record)
        runner = ComparisonRunner(config, dataset, directory, record.batch_size)
        try:
            comparison = Comparison.from_results(config, dataset, directory, runner.run_all())
            write_report(comparison)
        except KeyboardInterrupt as interrupt:
            command = f"keras-adaptive compare --resume --out {shlex.quote(str(directory.path))}"
            interrupt.__notes__ = [f"Continue with: {command}"]  # Replaces the single run's note.
            raise
    for line in format_console_report(comparison):
        runner.print_line(line)
    return comparison


def _create_record(config: ComparisonConfig, dataset: Dataset) -> ComparisonRecord:
    """Return the record of `config`. Builds each optimizer, so an invalid option fails here."""
    for spec in config.optimizer_specs:
        setup = create_single_device_setup(spec.create_settings(config.settings), dataset)
    fingerprints = {"data": dataset.fingerprint}
    if config.settings.has_user_model or config.settings.has_pretrained_model:
        fingerprints["model"] = compute_weights_digest(setup.network.model)
    batch_size = config.settings.batch_size
    if isinstance(batch_size, int):
        batch_size = setup.config.batch_size  # At most the size of the training split.
    return ComparisonRecord(
        config=replace(config, settings=resolve_paths(config.settings)),
        fingerprints=fingerprints,
        batch_size=batch_size,
        data_format_version=dataset.schema.format_version,
    )


class ComparisonRunner:
    """Trains every optimizer on one loaded data set. A completed run is read, not repeated."""

    def __init__(
        self,
        config: ComparisonConfig,
        dataset: Dataset,
        directory: ComparisonDirectory,
        batch_size: BatchSize,
    ) -> None:
        self.print_line = Console(config.settings.epochs, config.settings.quiet).print_line
        self._config = config
        self._dataset = dataset
        self._directory = directory
        self._metric = RankingMetric.from_settings(config.settings, dataset)
        self._shared_settings = replace(
            config.settings,
            batch_size=batch_size,
            split_seed=config.settings.data_seed,
            out=str(directory.path),
            resume=True,
            quiet=True,
        )
        self._completed_count = 0
        self._is_warmed_up = False

    def run_all(self) -> list[OptimizerResult]:
        """Tune each optimizer, train it with each seed, and return the unranked results."""
        for note in self._dataset.notes:
            self.print_line(note)
        specs = self._config.optimizer_specs
        tuned = {spec.label: self._tune_learning_rate(spec) for spec in specs}
        runs: dict[str, list[RunResult]] = {spec.label: [] for spec in specs}
        # The optimizers are interleaved, so that background load affects their times equally.
        for seed in self._config.seeds:
            for spec in specs:
                settings = replace(tuned[spec.label][0], seed=seed)
                runs[spec.label].append(self._execute_run(spec, f"seed-{seed}", settings))
        return [
            OptimizerResult(label, *self._inspect_optimizer(spec, settings), runs[label], trials)
            for spec, (label, (settings, trials)) in zip(specs, tuned.items(), strict=True)
        ]

    def _tune_learning_rate(self, spec: OptimizerSpec) -> tuple[Settings, list[RunResult]]:
        """Return the settings of `spec` at its best learning rate, and the tuning trials."""
        settings = spec.create_settings(self._shared_settings)
        if not self._config.trial_count:
            return settings, []
        initial_learning_rate, _ = self._inspect_optimizer(spec, settings)
        trials = []
        ranking_keys: dict[float, RankingKey] = {}
        for number in range(1, self._config.trial_count + 1):
            learning_rate = select_next_learning_rate(initial_learning_rate, ranking_keys)
            trial_settings = replace(settings, learning_rate=learning_rate)
            trial = self._execute_run(spec, f"trial-{number}", trial_settings, is_trial=True)
            trials.append(trial)
            ranking_keys[trial.learning_rate] = trial.ranking_key
        return replace(settings, learning_rate=select_best_learning_rate(ranking_keys)), trials

    def _load_first_config(self, spec: OptimizerSpec, settings: Settings) -> ResolvedConfig | None:
        """Return the configuration of the first run of `spec`, at the learning rate of `settings`.

        All runs of an optimizer use it, even if the defaults change before the comparison resumes.
        """
        run_name = "trial-1" if self._config.trial_count else f"seed-{self._config.seeds[0]}"
        run_directory = self._directory.get_run_directory(spec, run_name)
        if not run_directory.record.exists():
            return None
        config = load_config(settings, run_directory)
        if settings.learning_rate is None:
            return config
        if config.freeze_epochs == settings.epochs:
            config = replace(config, head_learning_rate=settings.learning_rate)
        return replace(config, learning_rate=settings.learning_rate)

    def _inspect_optimizer(self, spec: OptimizerSpec, settings: Settings) -> tuple[float, int]:
        """Return the peak learning rate and the state size in bytes that `settings` resolve to."""
        config = self._load_first_config(spec, settings)
        setup = create_single_device_setup(
            replace(settings, schedule="constant"),
            self._dataset,
            config and replace(config, schedule="constant"),
        )
        optimizer = setup.model.optimizer
        learning_rate = float(f"{float(optimizer.learning_rate):.6g}")  # Undo float32 rounding.
        state_bytes = sum(np.asarray(variable.numpy()).nbytes for variable in optimizer.variables)
        return learning_rate, state_bytes

    def _execute_run(
        self, spec: OptimizerSpec, run_name: str, settings: Settings, is_trial: bool = False
    ) -> RunResult:
        """Train unless the run is already complete. A trial never scores the test set."""
        run_directory = self._directory.get_run_directory(spec, run_name)
        was_complete = run_directory.summary.exists()
        if not was_complete:
            self._warm_up_process(settings)
            gc.collect()  # Freeing the previous run's graphs must not count toward this run's time.
            with suppress(Diverged):
                run_settings = replace(settings, out=str(run_directory.path))
                config = self._load_first_config(spec, settings)
                run(run_settings, self._dataset, test=not is_trial, config=config)
        result = RunResult(run_directory.load_summary(), self._metric)
        self._completed_count += 1
        description = f"{spec.label}, {run_name.replace('-', ' ')}"
        if is_trial:
            description += f" at learning rate {settings.learning_rate:g}"
        suffix = " (already complete)" if was_complete else ""
        self.print_line(
            f"[{self._completed_count}/{self._config.run_count}] {description}: {result}{suffix}"
        )
        return result

    def _warm_up_process(self, settings: Settings) -> None:
        """Train once on a few examples, so that no timed run pays for loading libraries."""
        if self._is_warmed_up:
            return
        self._is_warmed_up = True
        sample = ArraySplit(*self._dataset.train.sample(WARMUP_EXAMPLE_COUNT))
        with tempfile.TemporaryDirectory() as directory, suppress(Diverged):
            warmup_settings = replace(settings, epochs=1, early_stopping=None, out=directory)
            if settings.has_pretrained_model:
                warmup_settings = replace(warmup_settings, freeze_epochs=0)
            run(warmup_settings, replace(self._dataset, train=sample, validation=None), test=False)
