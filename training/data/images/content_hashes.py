"""Hashes of the upright pixels of image files, by which identical images stay in one split.

A hash does not depend on metadata or on the model's input size, so all models get the same split.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from training.data.hashing import hash_arrays
from training.data.images.decoding import (
    MIN_DRAFT_SCALE,
    convert_image,
    is_high_bit_depth,
    open_image,
    read_high_bit_depth_pixels,
    read_image,
)
from training.data.images.file_split import run_in_threads
from training.data.images.pixel_range import PixelRange

# A larger image is hashed after averaging blocks of pixels, which is faster.
MIN_HASHED_SIDE = 128
# A JPEG with this shorter side is hashed at the smallest scale of its decoder, which is faster yet.
MIN_DRAFT_HASHED_SIDE = 512
MAX_DRAFT_REDUCTION = 8
_JPEG_FORMATS = ("JPEG", "MPO")


class _FileHash(NamedTuple):
    """The hash of a file, its sorted side lengths, and whether it was decoded at reduced scale."""

    value: int
    sides: tuple[int, ...]
    is_draft: bool


def hash_images(paths: np.ndarray) -> np.ndarray:
    """Return the hash of each file. Files with equal pixels have equal hashes in any format."""
    file_hashes = {}

    def store_hash(index: int) -> None:
        with open_image(paths[index]) as image:
            file_hashes[paths[index]] = _hash_file(image)

    run_in_threads(store_hash, len(paths))
    return _link_jpeg_copies(paths, file_hashes)


def read_and_hash_images(
    paths: np.ndarray, shape: tuple[int, ...], pixel_range: PixelRange | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the results of `read_image` and `hash_images`, decoding a file once if possible."""
    x, file_hashes = np.empty((len(paths), *shape), np.uint8), {}
    draft_side = MIN_DRAFT_SCALE * max(shape[:2])

    def store_image(index: int) -> None:
        path = paths[index]
        with open_image(path) as image:
            is_reusable = not is_high_bit_depth(image)
            file_hash = file_hashes[path] = _hash_file(image)
            reduction = file_hash.sides[0] // draft_side
            if file_hash.is_draft:
                is_reusable = reduction >= MAX_DRAFT_REDUCTION
            elif image.format != "PNG":
                is_reusable &= reduction < 2
            x[index] = (
                convert_image(image, shape, pixel_range)
                if is_reusable
                else read_image(path, shape, pixel_range)
            )

    run_in_threads(store_image, len(paths))
    return x, _link_jpeg_copies(paths, file_hashes)


def _link_jpeg_copies(paths: np.ndarray, file_hashes: dict[str, _FileHash]) -> np.ndarray:
    """Return the hashes, where a lossless copy of a large JPEG has that of the JPEG."""
    other_sides = {each.sides for each in file_hashes.values() if not each.is_draft}
    candidates = [
        path for path, each in file_hashes.items() if each.is_draft and each.sides in other_sides
    ]
    draft_by_full_hash = {}

    def store_full_hash(index: int) -> None:
        with open_image(candidates[index]) as image:
            draft_by_full_hash[_hash_pixels(image)] = file_hashes[candidates[index]].value

    if candidates:
        run_in_threads(store_full_hash, len(candidates))
    values = (file_hashes[path].value for path in paths)
    return np.array([draft_by_full_hash.get(value, value) for value in values], np.uint64)


def _hash_file(image: Image.Image) -> _FileHash:
    sides = tuple(sorted(image.size))
    is_draft = image.format in _JPEG_FORMATS and sides[0] >= MIN_DRAFT_HASHED_SIDE
    if is_draft:
        image.draft(None, (1, 1))
    return _FileHash(_hash_pixels(image), sides, is_draft)


def _hash_pixels(image: Image.Image) -> int:
    if is_high_bit_depth(image):
        return int(hash_arrays([read_high_bit_depth_pixels(image).astype(np.int32)])[0])
    ImageOps.exif_transpose(image, in_place=True)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    pixels = np.asarray(image.reduce(max(1, min(image.size) // MIN_HASHED_SIDE)))
    if mode == "RGBA" and (pixels[..., 3] == 255).all():
        pixels = pixels[..., :3]
    if all((pixels[..., 0] == channel).all() for channel in np.moveaxis(pixels, -1, 0)[1:]):
        pixels = pixels[..., 0]
    return int(hash_arrays([pixels])[0])
