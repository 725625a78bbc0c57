"""Selection of the reader for a dataset name or path.

Readers that depend on pandas, Pillow or TensorFlow are imported on first use.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from training.config.fields import normalize_column_names
from training.config.in_memory import IN_MEMORY_NAME, InMemoryData
from training.data.arrays.idx import find_idx_files, is_idx_file, read_idx_directory
from training.data.arrays.loader import load_archive, load_digits
from training.data.arrays.npz import read_npz
from training.data.dataset import Dataset
from training.data.directories import list_entries, select_split_paths
from training.data.in_memory import create_archive, find_frames
from training.data.options import LoadOptions
from training.data.partition import parse_split_name
from training.data.schema import FORMAT_VERSION, Schema
from training.data.tabular.formats import (
    SPLIT_FILE_SUFFIXES,
    TABLE_SUFFIXES,
    get_table_suffix,
    strip_compression_suffix,
)
from training.errors import UserError

ARRAY_SUFFIXES = (".npz", ".npy")
_TFDS_NAME = re.compile(r"[A-Za-z][\w-]*(/[\w.=,-]+)?(:[\d.*]+)?")


def load(
    source: Any = None,
    *,
    label: str | None = None,
    task: str | None = None,
    validation_split: float = 0.1,
    seed: int = 0,
    image_size: int | tuple[int, int] | None = None,
    exclude_columns: Sequence[str] | None = None,
    keep_columns: Sequence[str] | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    model_schema: Schema | None = None,
    format_version: int = FORMAT_VERSION,
) -> Dataset:
    """Read a dataset and partition it into training, validation and test splits.

    Predefined splits are kept. Without a test split, a predefined validation split is used for
    testing; without either, 20% of the examples are held out. Splits are stratified by class,
    and identical examples fall in the same split.

    Args:
        source: A CSV, workbook, Parquet or .npz file; a directory of images, of IDX files, or with
            train.csv and test.csv; a TFDS name; a DataFrame; a tuple `(x, y)`; or a dict of
            DataFrames or tuples by split name. Defaults to scikit-learn's digits.
        label: Name of the target column. Required for a table, and invalid for other data.
        task: "classification" or "regression". Defaults to inferring it from the labels.
        validation_split: Fraction of the training examples held out for validation, in [0, 1).
            0 disables validation. Defaults to 0.1.
        seed: Seed of the splits that `source` does not define. Defaults to 0.
        image_size: Side length or (height, width) to which image files and TFDS images are
            resized. Defaults to their median size, reduced to at most 128 pixels a side.
        exclude_columns: Table columns, or column indices of an array, that are not inputs.
        keep_columns: Columns that are inputs even if they would be dropped.
        group_column: Table column whose rows with equal values stay in one split.
        time_column: Table column by which the latest rows are held out.
        encoding: Encoding of a CSV file. Defaults to Unicode, or else Windows-1252.
        delimiter: Cell separator of a CSV file. Defaults to detecting it.
        model_schema: Schema of a model that is to be trained further. The data is then encoded as
            it specifies, and no example that the model was trained on is held out.
        format_version: Version of the rules for splitting and encoding. Pass the
            `schema.format_version` of a saved run to reproduce its data. Defaults to the latest.

    Returns:
        The `Dataset`.

    Raises:
        UserError: If the data cannot be read. The message names the file, row and column.

    Example:
        >>> import pathlib, tempfile
        >>> from training.data import load
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "animals.csv")
        ...     _ = path.write_text("height,kind\\n" + "25,cat\\n160,horse\\n" * 25)
        ...     dataset = load(path, label="kind")
        >>> dataset.schema.class_names, len(dataset.test)
        (('cat', 'horse'), 10)
    """
    options = LoadOptions(
        label=None if label is None else str(label),
        task=task or (model_schema.task if model_schema else None),
        validation_split=validation_split,
        seed=seed,
        image_size=(image_size, image_size) if isinstance(image_size, int) else image_size,
        exclude_columns=normalize_column_names(exclude_columns),
        keep_columns=normalize_column_names(keep_columns),
        group_column=group_column,
        time_column=time_column,
        encoding=encoding,
        delimiter=delimiter,
        model_schema=model_schema,
        format_version=format_version,
    )
    if isinstance(source, InMemoryData):
        return _load_in_memory(source.content, options)
    if not isinstance(source, str | os.PathLike | None):
        return _load_in_memory(source, options)
    name = os.fspath("digits" if source is None else source)
    with translate_os_errors():
        return _load_source(name, None if source is None else find_path(name), options)


def _load_in_memory(data: Any, options: LoadOptions) -> Dataset:
    frames, label = find_frames(data, options.label)
    if not frames:
        archive = create_archive(data)
        options.reject_table_options(str(archive.path), is_array=True)
        return load_archive(archive, options)
    from training.data.tabular.loader import load_tables
    from training.data.tabular.reader import FRAME_NAME

    if "train" not in frames:
        raise UserError(f"The data has no train split. Received: splits={list(frames)}")
    return load_tables(FRAME_NAME, frames, replace(options, label=label))


def _load_source(name: str, path: Path | None, options: LoadOptions) -> Dataset:
    if path and (table_files := find_table_files(path)):
        from training.data.tabular.loader import load_tables

        if "train" not in table_files:
            raise UserError(f"{path} has no train.csv.")
        if path.is_file() and strip_compression_suffix(path).stem.lower() == "train":
            table_files = _find_split_files(path.parent, path) | table_files  # As test.csv.
        return load_tables(path.name, table_files, options)
    if path and path.is_file():
        check_array_file(path)  # An unsupported file type is the cause of any error below.
    options.reject_table_options(name, is_array=bool(path and path.is_file()))
    if path is None and name.lower() == "digits":
        return load_digits(options)
    if path and path.is_file():
        return load_archive(read_npz(path), options)
    if path and find_idx_files(path):
        return load_archive(read_idx_directory(path), options)
    if options.task == "regression":
        raise UserError(f"{name} has class labels. Regression requires a table or arrays.")
    if path:
        from training.data.images.loader import load_image_directory

        return load_image_directory(path, options)
    from training.data.tfds.loader import load_tfds

    return load_tfds(name, options)


def find_path(name: str) -> Path | None:
    """Return the file or directory `name`, or None if `name` has the form of a dataset name.

    Raises:
        UserError: If `name` has the form of a path that does not exist.
    """
    if name == IN_MEMORY_NAME:
        raise UserError("The run's data was passed from Python. Pass it again as `dataset`.")
    path = Path(name).expanduser()
    if name and path.exists():
        return path.resolve() if path.name in ("", "..") else path
    has_existing_parent = len(path.parts) > 1 and path.parent.is_dir()
    if _TFDS_NAME.fullmatch(name) and not has_existing_parent and not path.suffix[1:].isalpha():
        return None
    raise UserError(f"There is no file or directory {name!r}.")


def find_table_files(path: Path) -> dict[str, Path]:
    """Return the table file of each split, or an empty dict if `path` is not tabular data."""
    if path.is_file():
        return {"train": path} if get_table_suffix(path) in TABLE_SUFFIXES else {}
    return _find_split_files(path)


def _find_split_files(directory: Path, train_file: Path | None = None) -> dict[str, Path]:
    """Return the table of each split in `directory`, preferring the format of `train_file`."""
    entries = list_entries(directory)
    if any(entry.is_dir() and parse_split_name(entry.name) for entry in entries):
        return {}
    tables = [
        entry
        for entry in entries
        if get_table_suffix(entry) in SPLIT_FILE_SUFFIXES and parse_split_name(entry.stem)
    ]
    # The same data is often stored in several formats. Of those, CSV is read by default.
    preferred = {".csv", ".tsv"}
    if train_file and train_file.suffix.lower() not in (".txt", ".tab", *preferred):
        preferred = {train_file.suffix.lower()}
    preferred_tables = select_split_paths(t for t in tables if t.suffix.lower() in preferred)
    others = (table for table in tables if parse_split_name(table.stem) not in preferred_tables)
    return select_split_paths([*preferred_tables.values(), *others])


def check_array_file(path: Path) -> None:
    """Raise `UserError` unless `path`, which no other reader accepts, has a NumPy suffix."""
    if is_idx_file(path):
        raise UserError(
            f"{path} is a single IDX file. Pass the directory that contains it and its labels."
        )
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise UserError(
            f"Cannot read {path}: expected a .csv, .xlsx, .parquet or .npz file, or a directory. "
            "Extract an archive first."
        )


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an `OSError` that has a filename to a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
