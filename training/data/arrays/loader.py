"""Datasets from arrays: the built-in digits, .npz files and IDX directories."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from training.data.arrays.archive import ArrayArchive
from training.data.arrays.columns import find_ignored_columns
from training.data.arrays.conversion import (
    convert_inputs,
    convert_labels,
    decode_class_indices,
    encode_labels,
    format_labels,
    has_numeric_names,
)
from training.data.assignment import assign_splits
from training.data.dataset import Dataset, create_dataset
from training.data.labels import collect_class_names, infer_task, match_class_names
from training.data.options import LoadOptions
from training.data.partition import get_split_indices
from training.data.precision import is_imprecise_in_float32
from training.data.split import ArraySplit, Batch
from training.data.split_rule import ExampleKeys
from training.errors import UserError

MAX_EXACT_FLOAT32_INTEGER = 2**24


def load_digits(options: LoadOptions) -> Dataset:
    """Load scikit-learn's 1,797 handwritten digits: 8 x 8 pixels with values from 0 to 16."""
    from sklearn import datasets

    digits = datasets.load_digits()
    class_names = [str(digit) for digit in digits.target_names]
    return _load_arrays("digits", {"train": (digits.images, digits.target)}, class_names, options)


def load_archive(archive: ArrayArchive, options: LoadOptions) -> Dataset:
    """Load the labeled splits of `archive`. Unlabeled held-out inputs are only for `predict`."""
    arrays = {
        split_name: archive.get_labeled_split(split_name)
        for split_name in sorted(archive.inputs)
        if split_name == "train" or split_name in archive.labels
    }
    return _load_arrays(archive.path.name, arrays, archive.class_names, options)


def _load_arrays(
    name: str, arrays: dict[str, Batch], class_names: Sequence[str] | None, options: LoadOptions
) -> Dataset:
    """Create a dataset from the `(x, y)` of each split. `class_names` names labels 0, 1, ..."""
    if "train" not in arrays:
        raise UserError(f"{name} has no training examples.")
    inputs = {
        split: convert_inputs(x, f"{name}, {split} inputs") for split, (x, _) in arrays.items()
    }
    labels = {
        split: convert_labels(y, len(inputs[split]), f"{name}, {split} labels")
        for split, (_, y) in arrays.items()
    }
    shape = inputs["train"].shape[1:]
    is_image = len(shape) == 3
    for split, x in inputs.items():
        if x.shape[1:] != shape:
            raise UserError(
                f"{name}: {split} inputs have shape {x.shape[1:]}, but train inputs have {shape}."
            )
    if options.image_size not in (None, shape[:2]):
        raise UserError(
            f"--image-size applies only to image files and TFDS, and {name} contains arrays of "
            f"shape {shape}. Received: image_size={options.image_size}"
        )

    if options.format_version >= 2:
        _check_precision(name, arrays["train"][0])

    notes: list[str] = []
    task = options.task
    if task is None and (class_names or labels["train"].dtype.kind == "U"):
        task = "classification"
    task = task or infer_task(labels["train"], "the label array", notes, is_image)
    if task == "regression":
        class_names = None
    elif class_names is None and (model_names := _get_indexed_class_names(labels, options)):
        class_names = model_names
        labels = {split: decode_class_indices(y, class_names, name) for split, y in labels.items()}
    elif class_names is None:
        label_strings = np.concatenate([format_labels(y) for y in labels.values()])
        class_names = collect_class_names(Counter(label_strings.tolist()), notes)
    else:
        labels = {split: decode_class_indices(y, class_names, name) for split, y in labels.items()}
    if class_names:
        class_names = match_class_names(class_names, options.model_schema, notes)
    y = np.concatenate(
        [encode_labels(y, class_names, f"{name}, {split} labels") for split, y in labels.items()]
    )

    split_indices = get_split_indices({split: len(x) for split, x in inputs.items()})
    x = np.concatenate(list(inputs.values()))
    if ignored_columns := find_ignored_columns(name, inputs["train"], options, notes):
        x[:, ignored_columns] = 0  # Rows that differ only in these columns are copies.
    assignment = assign_splits(
        name, y, class_names, split_indices, lambda: ExampleKeys.from_array(x), options, notes
    )
    splits = {split: ArraySplit(x[rows], y[rows]) for split, rows in assignment.indices.items()}
    byte_pixels = bool(is_image and x.dtype == np.uint8 and x.max() > 127)
    return create_dataset(
        name,
        splits,
        shape,
        class_names,
        notes,
        assignment=assignment,
        options=options,
        id_columns=tuple(map(str, ignored_columns)),
        byte_pixels=byte_pixels,
    )


def _check_precision(name: str, x: np.ndarray) -> None:
    """Raise `UserError` if float32 would merge the large integers in a column of `x`."""
    if x.ndim > 2 or np.can_cast(x.dtype, np.float32):
        return
    for index, column in enumerate(x.reshape(len(x), -1).T):
        if np.abs(column).max() > MAX_EXACT_FLOAT32_INTEGER and is_imprecise_in_float32(column):
            raise UserError(
                f"{name}: float32 would merge the values of input column {index}, such as "
                f"{column[0]}. Subtract a constant from that column, or pass a table."
            )


def _get_indexed_class_names(labels: dict[str, np.ndarray], options: LoadOptions) -> Sequence[str]:
    """Return the trained model's classes if `labels` are indices into them, else no names."""
    class_names = options.model_schema.class_names if options.model_schema else ()
    are_numbers = all(y.dtype.kind != "U" for y in labels.values())
    return class_names if are_numbers and not has_numeric_names(class_names) else ()
