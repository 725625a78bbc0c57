"""Datasets from a directory with one subdirectory of images for each class."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from training.data.assignment import assign_splits
from training.data.dataset import Dataset, compute_digest, create_dataset
from training.data.images.content_hashes import hash_images, read_and_hash_images
from training.data.images.decoding import open_image, read_high_bit_depth_pixels
from training.data.images.discovery import find_splits, label_images
from training.data.images.file_split import FileSplit
from training.data.images.pixel_range import RANGE_SAMPLE_COUNT, PixelRange, estimate_pixel_range
from training.data.images.shape import sample_image_sizes, scan_headers, select_default_size
from training.data.labels import collect_class_names, match_class_names
from training.data.limits import MAX_IMAGE_CHANNELS, check_class_count
from training.data.options import LoadOptions
from training.data.partition import get_split_indices
from training.data.split import ArraySplit, Split, sample_indices
from training.data.split_rule import ExampleKeys
from training.data.stream import (
    MEMORY_LIMIT_VARIABLE,
    STREAMING_NOTE,
    StreamSplit,
    fits_in_memory,
    import_tensorflow,
)
from training.errors import UserError

VERIFICATION_BATCH_SIZE = 64


def load_image_directory(directory: Path, options: LoadOptions) -> Dataset:
    """Decode the images into memory, or stream them if they exceed the memory limit."""
    notes: list[str] = []
    images = find_splits(directory, notes, options.format_version)
    if "train" not in images:
        raise UserError(f"{directory} has no training images.")
    label_counts = Counter({path.name: len(files) for path, files in images["train"].items()})
    class_names = match_class_names(
        collect_class_names(label_counts, notes), options.model_schema, notes
    )
    check_class_count(len(class_names), str(directory))
    labeled = {name: label_images(by_class, class_names) for name, by_class in images.items()}
    paths, y = (np.concatenate(arrays) for arrays in zip(*labeled.values(), strict=True))
    split_indices = get_split_indices({name: len(labels) for name, (_, labels) in labeled.items()})
    assign = partial(assign_splits, str(directory), y, class_names, split_indices)

    def compute_keys() -> ExampleKeys:
        return ExampleKeys(hash_images(paths))

    # Format version 1 splits without reading the images, and fits the encoding after the split.
    legacy_assignment = assign(compute_keys, options, notes) if options.format_version < 2 else None
    fitted_indices = (
        legacy_assignment.indices["train"]
        if legacy_assignment
        else np.flatnonzero(split_indices == 0)
    )
    shape, pixel_range = _fit_encoding(paths, fitted_indices, options, notes)

    splits: dict[str, Split]
    if fits_in_memory(len(paths), shape):
        if legacy_assignment:
            x, _ = FileSplit(paths, y, shape, pixel_range).read_batch(np.arange(len(paths)))
        else:
            x, hashes = read_and_hash_images(paths, shape, pixel_range)
        assignment = legacy_assignment or assign(lambda: ExampleKeys(hashes), options, notes)
        splits = {name: ArraySplit(x[rows], y[rows]) for name, rows in assignment.indices.items()}
        digest = None
    else:
        assignment = legacy_assignment or assign(compute_keys, options, notes)
        file_splits = {
            name: FileSplit(paths[rows], y[rows], shape, pixel_range)
            for name, rows in assignment.indices.items()
        }
        splits = _create_stream_splits(directory, file_splits)
        notes.append(STREAMING_NOTE)
        file_sizes = np.fromiter(map(os.path.getsize, paths), np.int64)
        digest = compute_digest(file_sizes, y, *assignment.indices.values())
    return create_dataset(
        directory.name,
        splits,
        shape,
        class_names,
        notes,
        assignment=assignment,
        options=options,
        content_digest=digest,
        byte_pixels=True,
        pixel_range=pixel_range,
    )


def _fit_encoding(
    paths: np.ndarray, train_indices: np.ndarray, options: LoadOptions, notes: list[str]
) -> tuple[tuple[int, ...], PixelRange | None]:
    """Return the input shape and the pixel range. A trained model keeps its own."""
    channel_count, high_bit_depth_mask = scan_headers(paths)
    size, pixel_range, train_paths = options.image_size, None, paths[train_indices]
    if (schema := options.model_schema) and schema.is_image:
        size, pixel_range = (
            size or (schema.input_shape[0], schema.input_shape[1]),
            schema.pixel_range,
        )
        channel_count = min(schema.input_shape[-1], MAX_IMAGE_CHANNELS)
    size = size or select_default_size(
        sample_image_sizes(train_paths, options.format_version), notes
    )
    if options.format_version >= 2 and not pixel_range:
        high_bit_depth_paths = train_paths[high_bit_depth_mask[train_indices]]
        pixel_range = estimate_pixel_range(_sample_raw_pixels(high_bit_depth_paths), notes)
    return (*size, channel_count), pixel_range


def _sample_raw_pixels(paths: np.ndarray) -> Iterator[np.ndarray]:
    for path in paths[sample_indices(len(paths), RANGE_SAMPLE_COUNT)]:
        with open_image(path) as image:
            pixels = read_high_bit_depth_pixels(image)
        yield pixels


def _create_stream_splits(directory: Path, file_splits: dict[str, FileSplit]) -> dict[str, Split]:
    import_tensorflow(
        f"{directory} exceeds the memory limit, and streaming it",
        f"Install it, decrease --image-size, or increase {MEMORY_LIMIT_VARIABLE}.",
    )
    # Decode the test images now: a corrupt one would otherwise fail after the last epoch.
    for _ in file_splits["test"].batches(VERIFICATION_BATCH_SIZE):
        pass
    return {
        name: StreamSplit(str(directory), len(split), split.create_pipeline)
        for name, split in file_splits.items()
    }
