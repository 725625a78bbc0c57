"""Dtypes, and rounding from the compute dtype to low-precision storage.

Rounding operates on the bits, because XLA removes a cast to low precision and back as redundant.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import keras
from keras import ops

from keras_adaptive._types import Shape, Tensor
from keras_adaptive.backends import backend
from keras_adaptive.engine import quantization
from keras_adaptive.engine.quantization import QuantizedTensor

MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
LOW_PRECISION_DTYPES = ("float16", "bfloat16")
# int64 on TensorFlow, which keeps int32 variables in host memory. int32 on the other backends.
COUNTER_DTYPE = keras.backend.standardize_dtype("int")

_FLOAT16_MIN_NORMAL = 2.0**-14
_FLOAT16_SUBNORMAL_SPACING = 2.0**-24
# Odd multipliers with well-mixed bits. int32 products wrap around on every backend.
_HASH_MULTIPLIERS = (-1640531535, -2048144789, -1028477379)


def get_compute_dtype(dtype: str) -> str:
    """Return the dtype of the arithmetic for a variable of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def saturate_gradient(gradient: Tensor, limit: float = 2.0**63) -> Tensor:
    """Clip float32 elements to ±`limit`. An infinite second moment would never decay."""
    return gradient if ops.dtype(gradient) == "float64" else backend.clip(gradient, limit)


def round_to_nearest(x: Tensor, dtype: str) -> Tensor:
    """Round float32 `x` to the nearest value of the low-precision `dtype`. Returns float32."""
    unit = 1 << (MANTISSA_BITS["float32"] - MANTISSA_BITS[dtype])
    rounded = _add_and_truncate(x, unit // 2, unit)
    if dtype == "float16":
        subnormal = ops.round(x * (1 / _FLOAT16_SUBNORMAL_SPACING)) * _FLOAT16_SUBNORMAL_SPACING
        rounded = ops.where(ops.abs(x) < _FLOAT16_MIN_NORMAL, subnormal, rounded)
    return rounded


def round_stochastically(x: Tensor, seed: Tensor) -> Tensor:
    """Round float32 `x` up or down to bfloat16, so that the expected result is `x`.

    The noise is a hash of `seed`, the index and the value, so replicas and resumed runs agree
    without any random state.
    """
    indices = [ops.arange(length, dtype="int32") for length in ops.shape(x)]
    key = _add_index_multiples(_hash(_hash(ops.cast(seed, "int32"))), indices)
    noise = _get_high_bits(ops.bitwise_xor(key, ops.view(x, "int32")) * _HASH_MULTIPLIERS[1])
    return ops.cast(_add_and_truncate(x, noise, 1 << 16), "bfloat16")


class StochasticRounder[T](ABC):
    """Rounds each result of one call of a rule exactly once, to a storage format `T`."""

    def __init__(self, seed: Tensor) -> None:
        self._seed = seed
        self._round_trips: list[tuple[Tensor, T]] = []

    def is_rounded(self, x: Tensor) -> bool:
        """Return whether `x` is a result of `round_trip`."""
        return any(restored is x for restored, _ in self._round_trips)

    def round(self, x: Tensor) -> T:
        """Return `x` in the storage format. A result of `round_trip` is not rounded again."""
        for restored, rounded in self._round_trips:
            if restored is x:
                return rounded
        return self._encode(ops.cast(x, "float32"))

    def round_trip(self, x: Tensor) -> Tensor:
        """Return `x` rounded to the storage format, in its original dtype."""
        rounded = self.round(x)
        restored = ops.cast(self._decode(rounded), x.dtype)
        self._round_trips.append((restored, rounded))
        return restored

    @abstractmethod
    def _encode(self, x: Tensor) -> T: ...

    @abstractmethod
    def _decode(self, rounded: T) -> Tensor: ...


class Bfloat16Rounder(StochasticRounder[Tensor]):
    def _encode(self, x: Tensor) -> Tensor:
        return round_stochastically(x, self._seed)

    def _decode(self, rounded: Tensor) -> Tensor:
        return rounded


class Int8Rounder(StochasticRounder[QuantizedTensor]):
    """Quantizes slots of `shape`, or their rows at `row_indices`.

    The noise depends only on `seed`, the number of earlier draws and the index in the slot. So
    replicas, shards, backends, resumed runs and duplicate rows agree without any random state.
    """

    def __init__(
        self, seed: Tensor, shape: Shape, scale_shape: Shape, row_indices: Tensor | None
    ) -> None:
        super().__init__(seed)
        self._shape, self._scale_shape, self._row_indices = shape, scale_shape, row_indices
        self._draw_count = 0

    def round_trip(self, x: Tensor) -> Tensor:
        # A slot with a shape of its own is not quantized.
        first_axis = int(self._row_indices is not None)
        is_quantized = tuple(x.shape)[first_axis:] == self._shape[first_axis:]
        return super().round_trip(x) if is_quantized else x

    def _encode(self, x: Tensor) -> QuantizedTensor:
        return quantization.quantize(x, self._scale_shape, self._draw_noise)

    def _decode(self, rounded: QuantizedTensor) -> Tensor:
        return quantization.dequantize(rounded)

    def _draw_noise(self, bit_count: int) -> Tensor:
        """Return the high bits of a random offset plus a multiple of the index."""
        self._draw_count += 1
        key = _hash(_hash(_hash(ops.cast(self._seed, "int32")) + self._draw_count))
        indices = [ops.arange(length, dtype="int32") for length in self._shape]
        if self._row_indices is not None:
            indices[0] = self._row_indices
        noise = _add_index_multiples(key, indices, self._draw_count)
        return ops.right_shift(noise, 32 - bit_count) & ((1 << bit_count) - 1)


def _add_index_multiples(key: Tensor, indices: Sequence[Tensor], rotation: int = 0) -> Tensor:
    """Broadcast `key` to one axis for each vector of `indices`, with another value everywhere."""
    for axis, vector in enumerate(reversed(indices)):
        multiplier = _HASH_MULTIPLIERS[(axis + rotation) % len(_HASH_MULTIPLIERS)]
        key = key + ops.reshape(vector * multiplier, (-1,) + (1,) * axis)
    return key


def _add_and_truncate(x: Tensor, addend: Tensor, unit: int) -> Tensor:
    bits = ops.bitwise_and(ops.view(x, "int32") + addend, -unit)
    # The carry could turn a NaN into a number.
    return ops.where(ops.isnan(x), x, ops.view(bits, "float32"))


def _hash(x: Tensor) -> Tensor:
    x = (x + 1) * _HASH_MULTIPLIERS[0]
    return ops.bitwise_xor(x, _get_high_bits(x))


def _get_high_bits(x: Tensor) -> Tensor:
    return ops.bitwise_and(ops.right_shift(x, 16), 0xFFFF)
