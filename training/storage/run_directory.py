"""The files of a run, and the creation and locking of output directories."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from training.config.in_memory import IN_MEMORY_NAME
from training.config.settings import Settings
from training.errors import UserError
from training.storage.files import (
    atomic_write,
    read_versioned_json,
    report_invalid_content,
    report_unwritable_directory,
)
from training.storage.job_directory import JobDirectory

if TYPE_CHECKING:
    import keras

    from training.data import Schema, Split

FORMAT_VERSION = 1
DEFAULT_PARENT_DIRECTORY = Path("saved_models")


class RunDirectory(JobDirectory):
    """The files of one run. `run.json` is written first and `summary.json` last."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path, "run.json")
        self.schema = self.path / "schema.json"
        self.checkpoint = self.path / "checkpoint.npz"
        self.metrics = self.path / "metrics.csv"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / "model.keras"
        self.summary = self.path / "summary.json"
        self.test_split = self.path / "test_split.npz"

    def load_record(self) -> dict[str, Any]:
        """Return `run.json`: the settings, the resolved configuration and input fingerprints."""
        if not self.record.exists():
            raise UserError(f"{self.path} is not a run directory: it has no {self.record.name}.")
        required_keys = ("settings", "plan", "data", "model_file")
        return read_versioned_json(self.record, FORMAT_VERSION, required_keys)

    def load_settings(self) -> Settings:
        """Return the settings with which the run started."""
        with report_invalid_content(self.record):
            return Settings.from_json(self.load_record()["settings"])

    def load_summary(self) -> dict[str, Any]:
        """Return `summary.json`, which exists once the run has finished or diverged."""
        self._require_file(self.summary)
        return read_versioned_json(self.summary, FORMAT_VERSION, ("status", "history"))

    def load_schema(self) -> "Schema":
        """Return the schema by which the run's data is encoded and scaled."""
        from training.data import Schema

        self._require_file(self.schema)
        return Schema.from_json(self.schema.read_text(encoding="utf-8"))

    def load_model(self) -> "keras.Model":
        """Return the saved model, uncompiled. It maps raw inputs to probabilities or targets."""
        from training.modeling import user_model

        self._require_file(self.model)
        return user_model.load_model(self.model)

    def save_model(self, model: "keras.Model") -> None:
        """Write `model` atomically."""
        with atomic_write(self.model) as temporary_path:
            model.save(temporary_path)

    def save_test_split(self, split: "Split") -> None:
        """Write the encoded test examples of in-memory data, which has no file to reload."""
        import numpy as np

        x, y = next(split.batches(len(split)))
        with atomic_write(self.test_split) as temporary_path:
            np.savez(temporary_path, x=x, y=y)

    def load_test_split(self) -> "Split":
        """Return the examples that `save_test_split` wrote."""
        from training.data import ArraySplit
        from training.data.arrays.npz import read_npz

        self._require_file(self.test_split)
        return ArraySplit(*read_npz(self.test_split).get_labeled_split("train"))

    def validate_settings(self, settings: Settings) -> None:
        """Raise `UserError` if `settings` would overwrite a file or resume a different run."""
        if settings.resume and self.record.exists():
            self._require_same_settings(self.load_settings(), settings)
        else:
            logs = (self.metrics, self.tensorboard)
            outputs = (self.record, self.schema, self.checkpoint, *logs, self.model, self.summary)
            is_in_memory = settings.dataset == IN_MEMORY_NAME
            self._require_absent((*outputs, *[self.test_split] * is_in_memory), "a run")

    def _require_file(self, path: Path) -> None:
        self.load_record()
        if not path.exists():
            hint = f" Finish the run: keras-adaptive train --resume --out {self.path}"
            raise UserError(f"{path} is missing.{'' if self.summary.exists() else hint}")


def create_run_directory(name: str) -> Path:
    """Create and return a new directory in `saved_models/`, named after `name` and the time."""
    stem = re.sub(r"[^\w.]+", "-", name).strip("-.") + time.strftime("-%Y%m%d-%H%M%S")
    with report_unwritable_directory(DEFAULT_PARENT_DIRECTORY):
        DEFAULT_PARENT_DIRECTORY.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = DEFAULT_PARENT_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
            with suppress(FileExistsError):
                path.mkdir()
                break
    return path


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path` and lock it. The lock is also released if the process dies."""
    lock = filelock.FileLock(path / ".lock", blocking=False)
    with report_unwritable_directory(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is using {path}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
