"""Resizers, filters and tile grids, compared with direct implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym.images import filters, resizing, tiling

few_examples = settings(max_examples=20)
shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))


def make_image(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def resize_with_pillow(image, shape, method):
    return np.asarray(Image.fromarray(image).resize(shape[::-1], method))


def resize_rows_directly(image, length, kernel):
    scale = len(image) / length
    width = max(scale, 1)
    margin = int(kernel.radius * width) + 2
    padded = np.pad(image, [(margin, margin), (0, 0)], "symmetric")
    rows = []
    for index in range(length):
        distances = abs(np.arange(len(padded)) - margin + 0.5 - (index + 0.5) * scale) / width
        weights = kernel.weight(distances) * (distances < kernel.radius)
        rows.append(weights @ padded / weights.sum())
    return np.array(rows)


def sum_gaussian_directly(image, sigma):
    y, x = np.indices(image.shape)
    sums = np.empty(image.shape)
    for row, column in np.ndindex(image.shape):
        weights = np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * sigma**2))
        sums[row, column] = (weights * image).sum()
    return sums


@few_examples
@given(shapes, shapes, st.sampled_from([resizing.TRIANGLE, resizing.HAMMING, resizing.LANCZOS]))
def test_resize_planes_matches_direct_interpolation(input_shape, output_shape, kernel):
    planes = make_image((2, *input_shape))
    rows = resize_rows_directly(planes[1], output_shape[0], kernel)
    expected = resize_rows_directly(rows.T, output_shape[1], kernel).T
    assert_allclose(resizing.resize_planes(planes, output_shape, kernel)[1], expected, atol=1e-5)


@few_examples
@given(shapes, shapes)
def test_resize_grid_matches_pillow_bilinear(input_shape, output_shape):
    grid = make_image((*input_shape, 2))
    expected = resize_with_pillow(grid[..., 1], output_shape, Image.Resampling.BILINEAR)
    assert_allclose(resizing.resize_grid(grid, output_shape)[..., 1], expected, atol=1e-5)


@few_examples
@given(shapes, shapes)
def test_resize_bicubic_matches_pillow(input_shape, output_shape):
    # Each of the two uint8 passes may round a tie differently.
    floats = make_image(input_shape)
    for image, tolerance in (floats, 1e-5), ((255 * floats).astype(np.uint8), 2):
        rows = resize_with_pillow(image, (len(image), output_shape[1]), Image.Resampling.BICUBIC)
        expected = resize_with_pillow(rows, output_shape, Image.Resampling.BICUBIC)
        actual = resizing.resize_bicubic(image, output_shape)
        assert actual.dtype == image.dtype
        assert_allclose(actual.astype(float), expected, atol=tolerance)


@few_examples
@given(shapes)
def test_halve_resolution_matches_resize_planes(shape):
    image = make_image((2 * shape[0], 2 * shape[1]))
    expected = resizing.resize_planes(image, shape)
    assert_allclose(resizing.halve_resolution(image), expected, atol=1e-6)


@few_examples
@given(shapes, st.integers(1, 8))
def test_average_blocks_matches_mean_of_padded_blocks(shape, size):
    image = make_image((*shape, 3))
    padded = np.pad(image, [(0, -shape[0] % size), (0, -shape[1] % size), (0, 0)], "symmetric")
    expected = padded.reshape(len(padded) // size, size, -1, size, 3).mean(axis=(1, 3))
    assert_allclose(resizing.average_blocks(image, size), expected, atol=1e-6)
    planes = resizing.average_blocks(image.transpose(2, 0, 1), size, axis=1)
    assert_allclose(planes.transpose(1, 2, 0), expected, atol=1e-6)
    assert_array_equal(image, make_image(image.shape))


@few_examples
@given(shapes)
def test_smooth_binomial_matches_direct_convolution(shape):
    image = make_image(shape)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    expected = (windows * np.outer([1, 2, 1], [1, 2, 1])).sum(axis=(2, 3)) / 16
    assert_allclose(filters.smooth_binomial(image), expected, atol=1e-6)


@pytest.mark.parametrize(("sigma", "tolerance"), [(0.3, 1e-5), (1.5, 1e-5), (4, 0.03)])
def test_blur_gaussian_matches_normalised_convolution(sigma, tolerance):
    image = make_image((24, 40))
    expected = sum_gaussian_directly(image, sigma) / sum_gaussian_directly(1 + 0 * image, sigma)
    assert_allclose(filters.blur_gaussian(image, sigma), expected, atol=tolerance)


@pytest.mark.parametrize("shape", [(1, 1), (17, 30), (3, 260)])
def test_gaussian_sums_match_direct_convolution(shape):
    planes = make_image((2, *shape))
    expected = sum_gaussian_directly(planes[1], 2.5)
    assert_allclose(filters.compute_gaussian_sums(planes, 2.5)[1], expected, rtol=1e-5)


@few_examples
@given(shapes)
def test_window_sums_match_direct_sums(shape):
    values = np.random.default_rng(0).integers(100, size=(41, 45))
    expected = np.lib.stride_tricks.sliding_window_view(values, shape).sum(axis=(2, 3))
    assert_array_equal(filters.compute_window_sums(values, shape), expected)


@few_examples
@given(shapes, shapes)
def test_iter_boxes_covers_each_pixel_once(shape, tile_shape):
    counts = np.zeros(shape, int)
    for box in tiling.iter_boxes(shape, tile_shape):
        assert counts[box.slices].shape == (box.height, box.width)
        assert (box.y % tile_shape[0], box.x % tile_shape[1]) == (0, 0)
        counts[box.slices] += 1
    assert (counts == 1).all()
