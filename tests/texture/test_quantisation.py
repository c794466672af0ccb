import numpy as np
import pytest

from hexsym.runtime import BadInputError
from hexsym.texture import quantise


@pytest.mark.parametrize("levels", [2, 5, 32, 100, 256])
def test_8_bit_range_matches_formula_for_any_integer_dtype(levels):
    ramp = np.arange(256).reshape(16, 16)
    for dtype in ("u1", ">u2", "i2", "i8"):
        actual = quantise(ramp.astype(dtype), levels=levels, value_range=(0, 255)).values
        assert actual.dtype == np.uint8
        assert np.array_equal(actual, ramp * levels // 256)


def test_16_bit_range_has_equal_bins():
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    assert np.array_equal(quantise(ramp, value_range=(0, 65535)).values, ramp >> 8)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_are_clipped_to_the_range(dtype):
    maximum = np.finfo(dtype).max
    image = np.array([[-maximum, -1, -0.01, 0, 0.5, 1, maximum]], dtype)
    assert quantise(image, levels=4, value_range=(-1, 1)).values.tolist() == [[0, 0, 1, 2, 3, 3, 3]]


def test_large_offset_preserves_precision():
    image = np.array([[0, 1, 2, 3]], np.uint32) + 4_000_000_000
    actual = quantise(image, levels=4, value_range=(4_000_000_000, 4_000_000_003))
    assert actual.values.tolist() == [[0, 1, 2, 3]]


def test_nan_and_masked_pixels_are_invalid():
    image = np.ma.array([[np.nan, np.inf, 1, 1, 1]], mask=[[0, 0, 1, 0, 0]])
    actual = quantise(image, levels=2, value_range=(0, 1), mask=[[1, 1, 1, 0, 1]])
    assert actual.valid.tolist() == [[False, False, False, False, True]]
    assert actual.values.tolist() == [[0, 0, 0, 0, 1]]


def test_masked_values_skip_range_validation():
    assert quantise([[-9999, 1]], levels=2, mask=[[0, 1]]).values.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.ones((2, 2)), {}, "float pixels need value_range"),
        (np.full((2, 2), 256, np.uint16), {}, "256 are not levels 0 to 255"),
        (np.full((2, 2), 32, np.uint8), {"levels": 32}, "pass value_range"),
        ([[-1, 0]], {}, "from -1 to 0"),
        (np.zeros((9, 9, 3), np.uint8), {}, "looks like colour"),
        ([1, 2], {}, "grey images"),
        (np.zeros((0, 4), np.uint8), {}, "grey images"),
        ([[1j]], {}, "complex"),
        ([[0]], {"levels": 257}, "2 to 256 levels"),
        ([[0]], {"value_range": (1, 1)}, "low < high"),
        ([[0]], {"value_range": (0, np.nan)}, "low < high"),
        ([[0, 0]], {"mask": [True]}, "mask of shape"),
    ],
)
def test_quantise_rejects_invalid_arguments(image, options, message):
    with pytest.raises(BadInputError, match=message):
        quantise(image, **options)
