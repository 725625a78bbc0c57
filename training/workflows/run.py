"""One training run: settings → data → model → epochs → run directory."""

import hashlib
import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from training import data
from training.config.in_memory import InMemoryData
from training.config.presets import FINITE_DIFFERENCE_METHODS, get_method_name
from training.config.resolution import ResolvedConfig
from training.config.settings import Settings
from training.data import Dataset, Schema
from training.data.schema import FORMAT_VERSION as DATA_FORMAT_VERSION
from training.data.sources import find_path
from training.data.split import select_examples
from training.errors import UserError
from training.loop import results
from training.loop.callbacks import create_callbacks
from training.loop.clock import Clock
from training.loop.console import Console
from training.loop.executor import SequentialExecutor
from training.loop.results import Result
from training.loop.trainer import Outcome, Trainer
from training.modeling import hub, optimizers, user_model
from training.modeling.embedded_schema import read_embedded_schema
from training.modeling.metrics import METRICS
from training.modeling.setup import TrainingSetup, create_setup
from training.runtime import devices
from training.runtime.devices import Placement
from training.runtime.step_runners import create_step_runner
from training.storage.checkpoint import Checkpoint, CheckpointWriter, TrainingState
from training.storage.files import write_json, write_text
from training.storage.run_directory import (
    FORMAT_VERSION,
    RunDirectory,
    create_run_directory,
    lock_directory,
)
from training.workflows import legacy_split

DEFAULT_PRETRAINED_IMAGE_SIZE = (224, 224)


def load_dataset(
    settings: Settings, run_schema: Schema | None = None, *, format_version: int | None = None
) -> Dataset:
    """Load the data set that `settings` names.

    Args:
        settings: The settings of a new or a resumed run.
        run_schema: The schema of the finished run with these settings, to reproduce its data.
        format_version: The data format of a resumed comparison. Defaults to that of the run, else
            of the initial model, else the latest.
    """
    stored_schema = run_schema or _find_resumed_schema(settings)
    if run_schema and run_schema.format_version >= 2:
        # The run stores the rules of its initial model, whose file may no longer exist.
        prior_rules = run_schema.split_rules[:-1]
        model_schema = replace(run_schema, split_rules=prior_rules) if prior_rules else None
    else:
        model_schema = _find_model_schema(settings)
    versioned_schema = stored_schema or model_schema
    format_version = format_version or (
        versioned_schema.format_version if versioned_schema else DATA_FORMAT_VERSION
    )
    split_settings = settings
    is_legacy_model = model_schema is not None and format_version < 2
    if is_legacy_model and (origin := legacy_split.find_origin(settings.model)):
        split_settings = origin.load_settings()
    dataset = data.load(
        settings.dataset,
        label=settings.label,
        task=settings.task,
        validation_split=split_settings.validation_split,
        seed=split_settings.data_seed,
        image_size=_get_decoded_image_size(settings, run_schema),
        exclude_columns=settings.exclude_columns,
        keep_columns=settings.keep_columns,
        group_column=settings.group_column,
        time_column=settings.time_column,
        encoding=settings.encoding,
        delimiter=settings.delimiter,
        model_schema=model_schema,
        format_version=format_version,
    )
    if is_legacy_model:
        return legacy_split.drop_trained_examples(dataset, settings.model, reload_dataset)
    return dataset


def reload_dataset(directory: RunDirectory) -> Dataset:
    """Return the data of a run with its original splits, or raise `UserError` if it has changed."""
    try:
        dataset = load_dataset(directory.load_settings(), directory.load_schema())
    except UserError as error:
        raise UserError(f"{error} The run was trained on it.") from error
    if dataset.fingerprint != directory.load_record()["data"]:
        raise UserError(
            f"{dataset.name} has changed since the run was trained, so its test split "
            "could contain training examples."
        )
    return dataset


def _find_resumed_schema(settings: Settings) -> Schema | None:
    """Return the schema of the run that `settings` resumes, if it has started."""
    if not (settings.resume and settings.out):
        return None
    directory = RunDirectory(settings.out)
    has_started = directory.record.exists() and directory.schema.exists()
    return directory.load_schema() if has_started else None


def _find_model_schema(settings: Settings) -> Schema | None:
    """Return the schema of a `--model` that the trainer saved."""
    # Only runs of release 0.1.0 have the value "layers", and they ignored their model's schema.
    if not settings.has_user_model or settings.input_scaling == "layers":
        return None
    if schema := read_embedded_schema(Path(settings.model).expanduser()):
        return schema
    origin = legacy_split.find_origin(settings.model)
    return origin.load_schema() if origin else None


def _get_decoded_image_size(
    settings: Settings, run_schema: Schema | None
) -> int | tuple[int, int] | None:
    if settings.image_size and not settings.has_pretrained_model:
        return settings.image_size
    model_size = _get_model_image_size(settings, run_schema)
    # It is None for arrays, which a pretrained model resizes to `image_size` itself.
    return model_size and (settings.image_size or model_size)


def _get_model_image_size(settings: Settings, run_schema: Schema | None) -> tuple[int, int] | None:
    """Image files are decoded at the input size of a given model; arrays are not resized."""
    if not (settings.has_user_model or settings.has_pretrained_model):
        return None
    if isinstance(settings.dataset, InMemoryData) or not settings.dataset:
        return None
    source = find_path(settings.dataset)
    if source and not (source.is_dir() and any(path.is_dir() for path in source.iterdir())):
        return None
    if not source and settings.dataset.lower() == "digits":
        return None
    if run_schema:
        return (
            (run_schema.input_shape[0], run_schema.input_shape[1]) if run_schema.is_image else None
        )
    if settings.has_pretrained_model:
        return hub.load_preset(settings.model).image_size or DEFAULT_PRETRAINED_IMAGE_SIZE
    match user_model.get_input_shape(user_model.load_model(settings.model)):
        case (int(height), int(width), _):
            return height, width
    return None


def create_single_device_setup(
    settings: Settings, dataset: Dataset, config: ResolvedConfig | None = None
) -> TrainingSetup:
    """Return the compiled model and the configuration that `run` starts from, on one device."""
    placement = devices.select_placement(settings.device).to_single_device()
    with placement.device_scope():
        return create_setup(settings, dataset, placement, config)


def create_compiled_model(settings: Settings, dataset: Dataset) -> keras.Model:
    """Return the model that `run` starts from, compiled with its optimizer, loss and metrics."""
    return create_single_device_setup(settings, dataset).model


def run(
    settings: Settings,
    dataset: Dataset | None = None,
    *,
    test: bool = True,
    config: ResolvedConfig | None = None,
) -> Result:
    """Train, evaluate and save a model. Raises `Diverged` if the loss becomes non-finite.

    With `settings.resume`, a run in `settings.out` is continued, or returned if it has ended; if
    there is none, one is started. `test=False` skips the test set, for tuning. A new run uses
    `config`, if it is set, instead of resolving the unset settings.
    """
    optimizers.get_optimizer_class(settings.optimizer)
    placement = devices.select_placement(settings.device)
    console = Console(settings.epochs, settings.quiet or not placement.is_chief)
    settings = resolve_paths(settings)
    if placement.is_chief and settings.out and RunDirectory(settings.out).path.is_dir():
        with _open_run_directory(settings, placement):
            pass  # Reject an unusable directory before reading the data, which may be slow.
    dataset = dataset or load_dataset(settings)
    with (
        placement.device_scope(settings.optimizer not in FINITE_DIFFERENCE_METHODS),
        _open_run_directory(settings, placement, dataset.name) as directory,
    ):
        _check_inputs_unchanged(settings, dataset, directory)
        if settings.resume and directory.summary.exists():
            result = Result(directory.load_model(), directory.load_summary(), directory.path)
        else:
            result = _train_and_save(settings, dataset, placement, directory, console, test, config)
    results.raise_if_diverged(result)
    console.print_summary(result.summary, directory)
    if line := _format_non_overlapping_score(result.summary):
        console.print_line(line)
    return result


def _train_and_save(
    settings: Settings,
    dataset: Dataset,
    placement: Placement,
    directory: RunDirectory,
    console: Console,
    test: bool,
    config: ResolvedConfig | None,
) -> Result:
    clock = Clock()
    is_resumed = settings.resume and directory.record.exists()
    if is_resumed:
        config = load_config(settings, directory)
    setup = create_setup(settings, dataset, placement, config)
    console.print_configuration(settings, dataset, setup, placement.hardware)
    if is_resumed and directory.checkpoint.exists():
        checkpoint = Checkpoint.read(directory.checkpoint)
        checkpoint.state.restore(setup.model)
        clock.add_seconds(checkpoint.history[-1]["train_seconds"])
        console.print_line(f"Resuming after epoch {len(checkpoint.history)}.")
    else:
        checkpoint = Checkpoint(TrainingState.from_model(setup.model))
        if settings.resume:
            console.print_line(f"{directory.path} holds no finished epoch: starting from epoch 1.")
    job = settings.seed, settings.optimizer, setup.config, dataset.fingerprint
    if not placement.is_equal_on_all_workers(repr((job, len(checkpoint.history)))):
        raise UserError(
            "The workers differ in their settings, data, hardware or checkpoint. Run the same "
            "command on each; for --resume, --out must be a directory that all of them can read."
        )
    if placement.is_chief:
        if not is_resumed:
            _write_record(settings, dataset, setup.config, directory)
        write_text(directory.schema, dataset.schema.to_json())
        if isinstance(settings.dataset, InMemoryData):
            directory.save_test_split(dataset.test)

    with placement.distribution_scope():
        augment_seed = settings.seed if settings.augment else None
        step_runner = create_step_runner(setup.model, setup.execution, augment_seed)
    writer = CheckpointWriter(directory.checkpoint if placement.is_chief else None)
    with _add_resume_advice(directory), writer, SequentialExecutor() as executor:
        callbacks = create_callbacks(settings, dataset, setup, directory, executor)
        outcome = Trainer(
            settings, dataset, setup, step_runner, callbacks, executor, writer, console, clock
        ).run(checkpoint)
        measurements = {"train_seconds": clock.seconds}
        if peak_bytes := placement.get_peak_memory_bytes():
            measurements["peak_device_memory_bytes"] = peak_bytes
        model, test_metrics = results.create_final_model(
            settings, dataset, setup, outcome, placement, test
        )
        if test_metrics:
            measurements |= _score_non_overlapping(settings, dataset, setup, outcome, placement)
    summary = results.create_summary(
        settings, dataset, setup, outcome, placement.hardware, test_metrics | measurements
    )
    result = Result(model, summary, directory.path)
    if placement.is_chief:
        with _add_resume_advice(directory):
            results.save_result(result, directory)
    # A barrier: the other workers would treat one that exits early as failed.
    placement.is_equal_on_all_workers("saved")
    return result


def _score_non_overlapping(
    settings: Settings,
    dataset: Dataset,
    setup: TrainingSetup,
    outcome: Outcome,
    placement: Placement,
) -> dict[str, float]:
    """If some test examples occur in training, return their count and the metrics of the others."""
    if (overlap := dataset.test_overlap) is None:
        return {}
    metrics: dict[str, float] = {}
    if not overlap.all():
        subset = replace(dataset, test=select_examples(dataset.test, ~overlap))
        _, metrics = results.create_final_model(settings, subset, setup, outcome, placement, True)
    return {
        "overlapping_test_examples": int(overlap.sum()),
        "non_overlapping_test_examples": int((~overlap).sum()),
        **{f"non_overlapping_{name}": v for name, v in metrics.items() if math.isfinite(v)},
    }


def _format_non_overlapping_score(summary: dict[str, Any]) -> str | None:
    if (count := summary.get("non_overlapping_test_examples")) is None:
        return None
    names = (summary.get("metric"), "accuracy", "mae")
    if not (name := next((n for n in names if f"non_overlapping_test_{n}" in summary), None)):
        return "Overlap:       every test example also occurs in training."
    metric = METRICS[name]
    score = f"{metric.display_name} {metric.format_score(summary[f'non_overlapping_test_{name}'])}"
    return f"Overlap:       {score} on the {count:,} test examples that are not in training"


@contextmanager
def _open_run_directory(
    settings: Settings, placement: Placement, dataset_name: str = ""
) -> Iterator[RunDirectory]:
    """Yield the run directory. The chief locks and checks it; other workers only read it."""
    name = f"{Path(dataset_name).stem}-{Path(settings.model).stem}-{settings.optimizer}"
    if not placement.is_chief:
        yield RunDirectory(settings.out or name)
        return
    directory = RunDirectory(settings.out or create_run_directory(name))
    try:
        with lock_directory(directory.path):
            directory.validate_settings(settings)
            yield directory
    finally:
        if not (settings.out or directory.record.exists()):
            shutil.rmtree(directory.path, ignore_errors=True)  # The run did not start.


@contextmanager
def _add_resume_advice(directory: RunDirectory) -> Iterator[None]:
    """Add the command that resumes the run to an interrupt or a write error."""
    command = f"keras-adaptive train --resume --out {shlex.quote(str(directory.path))}"
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Continue with: {command}")
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write in {directory.path}: {error.strerror or error}. "
            f"The last checkpoint is intact. After fixing that, continue with: {command}"
        ) from error


def load_config(settings: Settings, directory: RunDirectory) -> ResolvedConfig:
    """Return a run's configuration, with the optimizer defaults under which the run started."""
    record = directory.load_record()
    plan = record["plan"]
    if "optimizer_defaults_version" not in record and get_method_name(settings) == "muon":
        plan["optimizer_options"].setdefault("block_size", 128)
    return ResolvedConfig.from_json(plan)


def _write_record(
    settings: Settings, dataset: Dataset, config: ResolvedConfig, directory: RunDirectory
) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "settings": settings.to_json(),
        "plan": config.to_json(),
        "optimizer_defaults_version": 2,
        "data": dataset.fingerprint,
        "model_file": _compute_model_fingerprint(settings),
    }
    write_json(directory.record, record)


def _check_inputs_unchanged(settings: Settings, dataset: Dataset, directory: RunDirectory) -> None:
    if not (settings.resume and directory.record.exists()):
        return
    record = directory.load_record()
    stored = record["settings"]
    if record["data"] != dataset.fingerprint:
        source = stored["dataset"] or "the built-in digits"
        directory.reject_differences(
            f"the data in {dataset.name} differs from what --dataset held ({source})"
        )
    if record["model_file"] != _compute_model_fingerprint(settings):
        directory.reject_differences(
            f"{settings.model} differs from what --model held ({stored['model']})"
        )


def _compute_model_fingerprint(settings: Settings) -> str | None:
    if not (settings.has_user_model and Path(settings.model).is_file()):
        return None
    with Path(settings.model).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def resolve_paths(settings: Settings) -> Settings:
    """Make the paths absolute, so that the run can be evaluated and resumed from any directory."""
    is_name = settings.dataset and not isinstance(settings.dataset, InMemoryData)
    if is_name and (path := find_path(str(settings.dataset))):
        settings = replace(settings, dataset=str(path.absolute()))
    if settings.has_user_model:
        settings = replace(settings, model=str(Path(settings.model).expanduser().absolute()))
    return settings
