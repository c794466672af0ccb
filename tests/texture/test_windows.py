import warnings

import numpy as np
import pytest

from hexsym.runtime import BadInputError
from hexsym.texture import FOUR_ANGLES, MEASURES, haralick, haralick_map, windows


def compute_reference_pixel(image, mask, row, column, window, stride, **options):
    y, x = row * stride, column * stride
    top, left = y - (window - stride) // 2, x - (window - stride) // 2
    area = np.s_[max(top, 0) : top + window, max(left, 0) : left + window]
    if not mask[y : y + stride, x : x + stride].any():
        return np.full(len(MEASURES), np.nan)
    with warnings.catch_warnings(action="ignore"):
        return np.nanmean(haralick(image[area], mask=mask[area], measures=MEASURES, **options), 0)


@pytest.mark.parametrize(
    ("window", "stride", "levels", "offsets"),
    [
        (2, 1, 2, FOUR_ANGLES),
        (5, 1, 8, FOUR_ANGLES),
        (6, 1, 256, [(0, 5), (-2, 3)]),
        (7, 2, 8, FOUR_ANGLES),
        (7, 4, 8, FOUR_ANGLES),
        (5, 5, 100, FOUR_ANGLES),
        (21, 3, 3, [(1, 0)]),
    ],
)
@pytest.mark.parametrize("masked_fraction", [0, 0.5])
@pytest.mark.filterwarnings("error")
def test_haralick_map_matches_reference(window, stride, levels, offsets, masked_fraction):
    rng = np.random.default_rng(window)
    image, mask = rng.integers(levels, size=(9, 14)), rng.random((9, 14)) >= masked_fraction
    image[:5, :6] = 1
    options = {"levels": levels, "offsets": offsets}
    actual = haralick_map(image, window, stride=stride, mask=mask, measures=MEASURES, **options)
    assert actual.shape == (-(-9 // stride), -(-14 // stride), len(MEASURES))
    for cell in np.ndindex(actual.shape[:2]):
        expected = compute_reference_pixel(image, mask, *cell, window, stride, **options)
        np.testing.assert_allclose(actual[cell], expected, rtol=1e-6, atol=1e-6)


def test_maximum_window_does_not_overflow_counters():
    image = np.ones((258, 258), np.uint8)
    image[0] = 0
    options = {"levels": 2, "offsets": [(1, 0)]}
    grid, names = windows.WindowGrid(256), MEASURES
    pixel_box = grid.get_pixel_box(windows.Box(127, 127, 1, 2))
    actual = windows.measure_windows(
        windows.quantise(image, levels=2), pixel_box, grid, ((1, 0),), names
    )
    for row in (0, 1):
        expected = haralick(image[row : row + 256, :256], measures=names, **options)[0]
        np.testing.assert_allclose(actual[:, row, 0], expected, atol=1e-6)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("levels", [4, 256])  # 256 splits a block's counters into chunks.
def test_map_is_bitwise_independent_of_block_boundaries(stride, levels):
    image = np.random.default_rng(0).random(np.add(windows.BLOCK_SHAPE, 20))
    image[60:67, -25:-15] = np.nan
    options = {"levels": levels, "value_range": (0, 1), "stride": stride}
    options |= {"offsets": [(-1, 1), (0, 1)], "measures": ["asm", "entropy", "correlation"]}
    if levels == 4:
        options["measures"] = MEASURES
    full_map = haralick_map(image, 5, **options)
    top, left = 48 // stride, 900 // stride
    cropped_map = haralick_map(image[top * stride :, left * stride :], 5, **options)
    assert np.array_equal(cropped_map[2:, 2:], full_map[top + 2 :, left + 2 :], equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1}, "window of 2 to 256"),
        ({"window": 3, "stride": 4}, "stride from 1"),
        ({"window": 3, "offsets": [(0, 3)]}, "offset 3 does not fit"),
    ],
)
def test_haralick_map_rejects_invalid_windows(options, message):
    with pytest.raises(BadInputError, match=message):
        haralick_map([[0, 1]], **options)
