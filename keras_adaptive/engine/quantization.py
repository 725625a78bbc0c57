"""The 8-bit format of optimizer state: one int8 code per element, and one int16 scale per block.

A scale is the upper half of a float32. Its magnitude is the block's largest, rounded up to two
mantissa bits, and it is negative if the block has a negative element. A code counts floating-point
values down from that magnitude: code 1 is the magnitude itself, and code 0 is zero.

    Block           Codes               4 mantissa bits    2 mantissa bits    Smaller values
    signed          a sign and 7 bits   4 octaves          15.5 more          become zero
    non-negative    8 bits              8 octaves          31.5 more          are rounded up

This has three consequences.

- The relative error is bounded, a first moment is never magnified and a second moment never
  becomes zero, so an outlier cannot cause a large step in its block. No rule declares its signs.
- The representable values are bfloat16 values whatever the scale is. Quantizing them again changes
  nothing, so an idle accumulator does not drift, and a saved state can omit the blocks.
- Conversion takes only integer operations, so it is the same on all backends and at any scale.

Blocks run along the trailing axes. The shape of the scales determines them: all its axes but the
last are leading axes of the tensor, and the last is the number of blocks in the remaining axes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import distribution, ops

from keras_adaptive._types import Shape, Tensor
from keras_adaptive.backends import backend

CODE_DTYPE, SCALE_DTYPE = "int8", "int16"
# Follows the name of the variable of the codes. It is part of a key in a state tree.
SCALE_NAME_SUFFIX = "_block_scales"
# In elements. A smaller tensor is not worth the compilation of its conversions.
MIN_QUANTIZED_SIZE = 4096
# XLA on a CPU would store the operand of a longer reduction in a temporary tensor.
MAX_BLOCK_SIZE = 32
# With fewer elements per scale, the state would exceed 28% of its size in float32.
MIN_BLOCK_SIZE = 20

# The bits of a bfloat16, which has 7 mantissa bits, that are rounded off at 4 and at 2.
_FINE_SHIFT, _COARSE_SHIFT = 3, 5
_SPACING_RATIO = 1 << (_COARSE_SHIFT - _FINE_SHIFT)
# More than the range of the codes, and small enough for int16 after scaling by _SPACING_RATIO.
_MAX_DISTANCE = 48 << 7
_SIGN_BIT = -(1 << 15)
_NAN_BITS = 0x7FC0


class QuantizedTensor(NamedTuple):
    """`codes` has the shape of the values, and `scales` one element per block."""

    codes: Tensor
    scales: Tensor


class _NumpyOps:
    """The functions of `keras.ops` that this module uses, for arrays in host memory."""

    cast = staticmethod(np.astype)
    view = staticmethod(np.ndarray.view)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def get_scale_shape(shape: Shape, has_independent_rows: bool) -> Shape | None:
    """Return the shape of the scales of a tensor of `shape`, or None if it is not quantized.

    With `has_independent_rows`, no block spans two indices of the first axis.
    """
    first_axis = int(has_independent_rows)
    if math.prod(shape) < MIN_QUANTIZED_SIZE or len(shape) <= first_axis:
        return None
    # Padding is slow, and merging axes can require communication between shards.
    for axis in reversed(range(first_axis, len(shape))):
        length = math.prod(shape[axis:])
        for block_size in range(MAX_BLOCK_SIZE, MIN_BLOCK_SIZE - 1, -1):
            if length % block_size == 0:
                return (*shape[:axis], length // block_size)
    return (*shape[:first_axis], math.ceil(length / MAX_BLOCK_SIZE))


def get_scale_layout(layout: Any, scale_shape: Shape) -> Any:
    """Return the sharding of the scales, given that of the codes. Uneven axes are replicated."""
    if not isinstance(layout, distribution.TensorLayout):
        return None
    mesh = layout.device_mesh
    shard_counts = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    axes = [
        axis if length % shard_counts.get(axis, 1) == 0 else None
        for axis, length in zip(layout.axes, scale_shape, strict=False)
    ]
    return distribution.TensorLayout(axes, mesh)


def is_quantized_pair(codes: np.ndarray, scales: np.ndarray) -> bool:
    """Return whether two saved arrays are the codes and the scales of one slot."""
    shapes = get_scale_shape(codes.shape, False), get_scale_shape(codes.shape, True)
    return (codes.dtype, scales.dtype) == (CODE_DTYPE, SCALE_DTYPE) and scales.shape in shapes


def quantize(
    values: Tensor, scale_shape: Shape, draw_noise: Callable[[int], Tensor] | None = None
) -> QuantizedTensor:
    """Round `values`, which are a tensor or a NumPy array, to bfloat16 and then to codes.

    Args:
        values: The values of a slot, or of some of its rows.
        scale_shape: The result of `get_scale_shape` for the whole slot.
        draw_noise: Returns uniform int32 values of the given bit count, in the shape of `values`.
            The expected result is then `values`. Defaults to None, which rounds to the nearest.
    """
    xp = _get_operations(values)
    values = xp.cast(values, "float32")
    bits = xp.right_shift(
        xp.view(values, "int32") + (draw_noise(16) if draw_noise else 1 << 15), 16
    )
    # The carry could turn a NaN into a number.
    bits = xp.cast(xp.where(xp.isnan(values), _NAN_BITS, bits), "int16")
    bits = _split_blocks(_materialize(bits), scale_shape)
    magnitudes = bits & ~_SIGN_BIT
    largest = (xp.max(magnitudes, axis=-1) + (1 << _COARSE_SHIFT) - 1) & -(1 << _COARSE_SHIFT)
    # The negation of the bits of -0.0 wraps around, so that it does not count as negative.
    scales = _materialize(xp.where(xp.max(-bits, axis=-1) > 0, largest | _SIGN_BIT, largest))

    largest, max_level, fine_range = _decode_scales(scales)
    # On an accelerator, XLA may compute `values` again for the maximum, with another error.
    distances = xp.minimum(xp.maximum(largest - magnitudes, 0), _MAX_DISTANCE)
    positions = xp.minimum(
        distances * _SPACING_RATIO, distances + fine_range * (_SPACING_RATIO - 1)
    )
    offsets: Tensor = 1 << (_COARSE_SHIFT - 1)
    if draw_noise:
        offsets = _split_blocks(xp.cast(draw_noise(_COARSE_SHIFT), "int16"), scale_shape)
    levels = xp.right_shift(positions + offsets, _COARSE_SHIFT) + 1
    is_zero = (magnitudes == 0) | ((levels > max_level) & (scales[..., None] < 0))
    codes = xp.minimum(levels, max_level) | (xp.right_shift(bits, 15) & ~max_level)
    codes = xp.cast(xp.where(is_zero, 0, codes), CODE_DTYPE)
    return QuantizedTensor(_materialize(_merge_blocks(codes, values, scale_shape)), scales)


def dequantize(quantized: QuantizedTensor) -> Tensor:
    """Return the values of `quantized` in float32."""
    xp, scale_shape = _get_operations(quantized.codes), tuple(quantized.scales.shape)
    codes = xp.cast(_split_blocks(quantized.codes, scale_shape), "int32")
    scales = xp.cast(quantized.scales, "int32")
    largest, max_level, fine_range = _decode_scales(scales)
    # In float32 bits, and from one level above `largest`, which saves operations per element.
    spacing, unit = 1 << _FINE_SHIFT, 1 << 16
    levels = codes & max_level
    positions = levels * (spacing * unit)
    coarse_offset = (fine_range + spacing) * ((_SPACING_RATIO - 1) * unit)
    distances = xp.maximum(positions, positions * _SPACING_RATIO - coarse_offset)
    signs = codes & (scales[..., None] & _SIGN_BIT * unit)
    bits = xp.where(levels == 0, 0, ((largest + spacing) * unit - distances) | signs)
    return _merge_blocks(xp.view(bits, "float32"), quantized.codes, scale_shape)


def _decode_scales(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each block's largest magnitude, highest level, and range with 4 mantissa bits."""
    scales = scales[..., None]
    level_count = _get_operations(scales).right_shift(scales, 15) * 128 + 256
    return scales & ~_SIGN_BIT, level_count - 1, level_count * (1 << (_FINE_SHIFT - 1))


def _materialize(x: Tensor) -> Tensor:
    """On a CPU, XLA writes one tensor per loop, and would compute `x` again in each."""
    return x if isinstance(x, np.ndarray) or backend.accelerator() else backend.prevent_fusion(x)


def _get_operations(x: Tensor) -> Any:
    return _NumpyOps() if isinstance(x, np.ndarray) else ops


def _get_block_dimensions(x: Tensor, scale_shape: Shape) -> tuple[Shape, int, int]:
    """Return the leading shape, the length that is divided into blocks, and the block size."""
    shape, axis = tuple(x.shape), len(scale_shape) - 1
    length = math.prod(shape[axis:])
    # The number of rows of a sparse gradient is not static.
    leading_shape = tuple(-1 if size is None else size for size in shape[:axis])
    return leading_shape, length, math.ceil(length / scale_shape[-1])


def _split_blocks(x: Tensor, scale_shape: Shape) -> Tensor:
    xp, block_count = _get_operations(x), scale_shape[-1]
    leading_shape, length, block_size = _get_block_dimensions(x, scale_shape)
    if padding := block_count * block_size - length:
        x = xp.reshape(x, (*leading_shape, length))
        x = xp.pad(x, [(0, 0)] * len(leading_shape) + [(0, padding)])
    return xp.reshape(x, (*leading_shape, block_count, block_size))


def _merge_blocks(blocks: Tensor, original: Tensor, scale_shape: Shape) -> Tensor:
    xp = _get_operations(blocks)
    leading_shape, length, block_size = _get_block_dimensions(original, scale_shape)
    merged = xp.reshape(blocks, (*leading_shape, scale_shape[-1] * block_size))[..., :length]
    return xp.reshape(merged, (*leading_shape, *original.shape[len(leading_shape) :]))
