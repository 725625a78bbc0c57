"""The model of a finished run, and data encoded by its schema."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from training.config.in_memory import IN_MEMORY_NAME
from training.data import Split, sources
from training.data.examples import Examples, read_examples
from training.data.split import Batch
from training.errors import UserError
from training.runtime import backend
from training.storage.run_directory import RunDirectory

type PathLike = str | os.PathLike[str]

# The input values per batch: 2 MB of float32.
MAX_BATCH_VALUES = 2**19
MAX_BATCH_SIZE = 4096
# A pretrained model enlarges small inputs, so the outputs of its layers are bounded too: 512 MiB.
MAX_BATCH_ACTIVATIONS = 2**27


def get_source_name(source: Any) -> str:
    """Return a name for a path or for in-memory data, for use in a file name."""
    return Path(source).resolve().stem if isinstance(source, str | os.PathLike) else "data"


class TrainedRun:
    """A finished run, opened for inference.

    Attributes:
        directory: The files of the run.
        schema: The encoding of the run's inputs and labels.
        notes: Messages for the user, collected while data is read.
    """

    def __init__(self, path: PathLike) -> None:
        backend.start()
        self.directory = RunDirectory(Path(path))
        self.schema = self.directory.load_schema()
        self.notes: list[str] = []

    def load_examples(
        self,
        source: Any,
        *,
        labeled: bool,
        encoding: str | None = None,
        delimiter: str | None = None,
    ) -> Examples:
        """Return the examples of `source`, encoded for the model.

        Args:
            source: A file, a directory, a DataFrame, arrays, the name of a data set whose test
                split is used, or None for the run's own test split.
            labeled: Whether labels are required.
            encoding: Encoding of a CSV file. Defaults to the run's setting.
            delimiter: Cell separator of a CSV file. Defaults to the run's setting.
        """
        if source is None:
            return Examples(self._load_own_test_split())
        if not isinstance(source, str | os.PathLike):
            return read_examples(source, self.schema, self.notes, labelled=labeled)
        path = sources.find_path(os.fspath(source))
        if not path:
            return Examples(self._load_named_test_split(os.fspath(source), labeled))
        settings = self.directory.load_settings()
        if labeled and settings.dataset and Path(settings.dataset).resolve() == path.resolve():
            self.notes.append(
                f"The run was trained on {path}. Unless it has a test split of its own, these "
                "scores include training examples. Omit it to score the held-out examples."
            )
        return read_examples(
            path,
            self.schema,
            self.notes,
            labelled=labeled,
            encoding=encoding or settings.encoding,
            delimiter=delimiter or settings.delimiter,
        )

    def load_decision_weights(self) -> list[float] | None:
        """Return the factor on each class's probability, or None if the most probable one wins."""
        return self.directory.load_record()["plan"].get("decision_weights")

    def predict_batches(self, split: Split) -> Iterator[Batch]:
        """Yield the model's outputs (probabilities or one value) and the targets of each batch."""
        from keras import ops

        from training.modeling.architectures import estimate_activation_count

        model = self.directory.load_model()
        batch_size = min(
            MAX_BATCH_VALUES // math.prod(self.schema.input_shape),
            MAX_BATCH_ACTIVATIONS // estimate_activation_count(model),
        )
        for inputs, targets in split.batches(min(MAX_BATCH_SIZE, max(1, batch_size))):
            outputs = ops.convert_to_numpy(model(inputs.astype(np.float32), training=False))
            if not np.isfinite(outputs).all():
                raise UserError(
                    f"The model in {self.directory.path} outputs NaN or infinity for this data."
                )
            yield outputs, targets

    def _load_own_test_split(self) -> Split:
        from training.workflows.run import reload_dataset

        if self.directory.load_settings().dataset == IN_MEMORY_NAME:
            return self.directory.load_test_split()
        try:
            dataset = reload_dataset(self.directory)
        except UserError as error:
            raise UserError(
                f"{error} Name the data to score: keras-adaptive evaluate RUN DATA."
            ) from error
        if (overlap := dataset.test_overlap) is not None:
            self.notes.append(
                f"{overlap.sum():,} of {len(overlap):,} test examples also occur in training. "
                "summary.json has the scores of the others."
            )
        return dataset.test

    def _load_named_test_split(self, name: str, labeled: bool) -> Split:
        from training.workflows.run import load_dataset

        settings = replace(self.directory.load_settings(), dataset=name, label=None)
        dataset = load_dataset(settings, self.schema)
        if dataset.schema.input_shape != self.schema.input_shape:
            raise UserError(
                f"{name} has examples of shape {dataset.schema.input_shape}, "
                f"but the model expects {self.schema.input_shape}."
            )
        if labeled and dataset.schema.class_names != self.schema.class_names:
            raise UserError(f"{name} does not have the classes that the model was trained on.")
        return dataset.test
