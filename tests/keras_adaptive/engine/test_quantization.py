"""The 8-bit format, against an enumeration of the values that it can represent."""

import numpy as np
import pytest
from keras import ops

from keras_adaptive.engine import precision, quantization

pytestmark = pytest.mark.every_backend


def round_trip(values, convert=np.asarray, has_independent_rows=False):
    scale_shape = quantization.get_scale_shape(values.shape, has_independent_rows)
    quantized = quantization.quantize(convert(values), scale_shape)
    assert (tuple(quantized.codes.shape), tuple(quantized.scales.shape)) == (
        values.shape,
        scale_shape,
    )
    return ops.convert_to_numpy(quantization.dequantize(quantized))


def draw_values(shape, octave_count, is_signed, seed=0):
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], shape) if is_signed else 1
    return (signs * 2 ** -rng.uniform(0, octave_count, shape)).astype("float32")


@pytest.mark.parametrize(("sign", "fine_octaves", "count"), [(-1, 4, 127), (1, 8, 255)])
def test_codes_are_floats_with_four_and_then_two_mantissa_bits(sign, fine_octaves, count):
    expected = [1.0] + [
        2.0**-octave * (1 + numerator / denominator)
        for octave in range(1, 41)
        for denominator in [16 if octave <= fine_octaves else 4]
        for numerator in reversed(range(denominator))
    ]
    values = np.full((count + 128, 32), sign, "float32")
    values[:count, 1] = expected[:count]
    np.testing.assert_array_equal(round_trip(values), values)


@pytest.mark.parametrize("scale", [2.0**-100, 1.0, 2.0**126])
@pytest.mark.parametrize("is_signed", [False, True])
def test_relative_error_is_bounded_at_any_scale(scale, is_signed):
    for octave_count, tolerance in ((3.5, 0.036), (19, 0.13)):
        values = draw_values((128, 32), octave_count, is_signed) * np.float32(scale)
        np.testing.assert_allclose(round_trip(values), values, rtol=tolerance)


def test_values_below_the_range_vanish_only_in_signed_blocks():
    values = np.zeros((128, 32), "float32")
    values[:3, :4] = [[1, 1e-30, 0, 0], [-1, 1e-30, -1e-30, 0], [1, 1e-30, -0.0, 0]]
    floor = 1.5 * 2.0**-40
    expected = [[1, floor, 0, 0], [-1, 0, 0, 0], [1, floor, 0, 0]]
    np.testing.assert_allclose(round_trip(values)[:3, :4], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "shape", [(4099,), (3, 3, 64, 10), (4099, 1), (67, 67), (2, 2053), (128, 100), (5, 1, 7, 131)]
)
@pytest.mark.parametrize("is_signed", [False, True])
def test_odd_shapes_agree_with_numpy_and_requantize_exactly(shape, is_signed):
    values = draw_values(shape, 60, is_signed)
    rounded = round_trip(values)
    np.testing.assert_array_equal(round_trip(rounded), rounded)
    np.testing.assert_array_equal(rounded.astype("bfloat16").astype("float32"), rounded)
    scale_count = np.prod(quantization.get_scale_shape(shape, False))
    assert values.size + 2 * scale_count <= 0.28 * values.nbytes
    if is_signed and len(shape) == 2:
        np.testing.assert_array_equal(round_trip(values, ops.array), rounded)


@pytest.mark.parametrize("shape", [(4099, 3), (200, 33), (1024, 8)])
def test_independent_rows_do_not_share_a_scale(shape):
    values = np.ones(shape, "float32")
    values[::2] = -(2.0**60)
    np.testing.assert_array_equal(round_trip(values, has_independent_rows=True), values)


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0xFF800000])
def test_nonfinite_value_is_kept_and_confined_to_its_block(bits):
    values = np.ones((128, 32), "float32")
    values.view("uint32")[0, 0] = bits
    rounded = round_trip(values, ops.array)
    np.testing.assert_array_equal(rounded[0, 0], values[0, 0])
    np.testing.assert_array_equal(rounded[1:], values[1:])


@pytest.mark.parametrize("is_signed", [False, True])
def test_stochastic_rounding_is_unbiased(is_signed):
    block = draw_values(32, 16, is_signed)
    values, shape = ops.array(np.tile(block, (8192, 1))), (8192, 32)
    rounders = [precision.Int8Rounder(ops.array(seed), shape, (8192, 1), None) for seed in range(8)]
    means = [ops.convert_to_numpy(each.round_trip(values)).mean(0, "float64") for each in rounders]
    # A bias of the size of 1 − β₂ = 0.001 would double or stall a second moment.
    np.testing.assert_allclose(np.mean(means, 0), block, rtol=3e-4)
