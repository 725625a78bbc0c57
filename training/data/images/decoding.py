"""Decoding of image files to uint8 arrays of one shape, orientation and color mode."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from training.data.images.pixel_range import PixelRange, rescale_pixels
from training.data.limits import MAX_FILE_PIXELS
from training.errors import UserError

# Raster formats only: Pillow runs external programs to decode some others.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgbn]m)$", re.IGNORECASE
)
_MODE_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# A JPEG is decoded at a reduced scale, down to this multiple of the model's input size.
MIN_DRAFT_SCALE = 2

# `open_image` enforces MAX_FILE_PIXELS, which is above the threshold of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def has_image_suffix(name: str) -> bool:
    """Return True if `name` ends in the suffix of one of `IMAGE_FORMATS`."""
    return bool(_IMAGE_SUFFIX.search(name))


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return True if `image`, which is not loaded yet, has 16-bit or 32-bit integer pixels."""
    return image.mode.startswith("I") or _get_color_byte_order(image) is not None


def read_high_bit_depth_pixels(image: Image.Image) -> np.ndarray:
    """Return the upright pixels of a high-bit-depth image, without any alpha channel."""
    if not (byte_order := _get_color_byte_order(image)):
        return np.asarray(ImageOps.exif_transpose(image))
    # Pillow keeps the high byte of 16-bit color. In the opposite byte order, that is the low byte.
    with open_image(getattr(image, "filename", "")) as swapped:
        swapped_mode = f"{swapped.mode};16{'L' if byte_order == 'B' else 'B'}"
        swapped.tile = [
            tile._replace(
                args=swapped_mode if isinstance(tile.args, str) else (swapped_mode, *tile.args[1:])
            )
            for tile in swapped.tile
        ]
        high, low = (np.asarray(ImageOps.exif_transpose(each)) for each in (image, swapped))
    return (high.astype(np.uint16) << 8 | low)[..., :3]


def _get_color_byte_order(image: Image.Image) -> str | None:
    """Return "B" or "L" for a big-endian or little-endian 16-bit color file, otherwise None."""
    arguments = tiles[0].args if (tiles := getattr(image, "tile", None)) else None
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not (match := re.fullmatch(r"RGBA?;16([BLN])", str(raw_mode))):
        return None
    return sys.byteorder[0].upper() if match[1] == "N" else match[1]


@contextmanager
def open_image(path: str) -> Iterator[Any]:
    """Open an image lazily. Errors in opening or decoding it become a `UserError` with `path`."""
    limit_message = f"the limit is {MAX_FILE_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise ValueError(f"it is {image.width} x {image.height}, and {limit_message}")
            if image.mode == "F":
                raise ValueError("it has floating-point pixels. Save such data as an .npz file")
            yield image
    except Image.UnidentifiedImageError as error:
        raise UserError(f"Cannot read {path}: it is corrupt or not an image.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"Cannot read {path}: it is too large, and {limit_message}.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def read_image(path: str, shape: tuple[int, ...], pixel_range: PixelRange | None) -> np.ndarray:
    """Return the file `path` as `convert_image` converts it."""
    with open_image(path) as image:
        return convert_image(image, shape, pixel_range)


def convert_image(
    image: Image.Image, shape: tuple[int, ...], pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Return `image` as a uint8 array of `shape`, which is (height, width, channels).

    The EXIF orientation is applied, and the aspect ratio is not preserved. If `shape` has no alpha
    channel, transparent pixels are composited onto white. The `pixel_range` of a 16-bit or 32-bit
    image is mapped to [0, 255]; it defaults to [0, 65535].
    """
    height, width, channel_count = shape
    # A large JPEG decodes several times faster at a reduced scale.
    image.draft(None, (MIN_DRAFT_SCALE * max(height, width),) * 2)
    if pixel_range and is_high_bit_depth(image):
        image = Image.fromarray(rescale_pixels(read_high_bit_depth_pixels(image), pixel_range))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's conversion would clip these values at 255.
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and channel_count in (1, 3):
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = image.convert(_MODE_BY_CHANNEL_COUNT[channel_count])
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)
