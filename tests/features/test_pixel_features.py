"""Pixel features compared with direct filters, and their invariants."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops

from hexsym.features.format2_pixel_features import _average_pool
from hexsym.features.grids import GridBlock
from hexsym.features.local_filters import compute_derivatives, compute_texture
from hexsym.features.pixel_features import PixelFeatures
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.pyramid import FeatureGrid
from hexsym.images.box import Box
from hexsym.segmentation.augmentation import Augmenter

SIZE = 257  # The pyramid's nodes are symmetric about the centre.
IMAGE = np.random.default_rng(0).random((SIZE, SIZE, 2), np.float32) * 255
AXES = np.array([[4, 4], [2, -2]], np.float32)
FEATURES = PixelFeatures(np.zeros(2, np.float32), np.eye(2, dtype=np.float32), AXES, 5)
PIXEL_FORMAT = PixelFormat(2, dtype="float32")


def create_block(image=IMAGE, valid=None):
    box = Box(110, 108, 37, 41)
    return GridBlock(image, valid, np.arange(108, 149), np.arange(110, 147), (1, 1), box)


def sample_centre(**options):
    return FEATURES.sample_pixels(create_block(**options), PIXEL_FORMAT, *np.array([[128], [128]]))


def test_derivatives_match_scipy():
    plane = IMAGE[:20, :30, 0]
    smooth = ndimage.correlate(plane, np.outer([1, 2, 1], [1, 2, 1]) / 16)
    dx, dy, dxx, dyy = (
        ndimage.correlate1d(smooth, kernel, axis)
        for kernel in ([-1, 0, 1], [1, -2, 1])
        for axis in (1, 0)
    )
    dxy = ndimage.correlate1d(dx, [-0.5, 0, 0.5], 0)
    expected = [dx, dy, dxx - dyy, dxy, np.hypot(dxx - dyy, dxy), np.hypot(dx, dy), dxx + dyy]
    assert_allclose(compute_derivatives(plane[None]), expected, atol=1e-3)


def test_texture_matches_glcm_statistics():
    image = np.tile(np.random.default_rng(0).integers(8, size=(2, 2), dtype=np.uint8), (40, 40))
    grid = FeatureGrid(image[None].astype(np.float32), (0, 0))
    measures = compute_texture(grid, Box(0, 0, 80, 80)).planes[:, 10, 10]
    glcm = graycomatrix(image, [1], np.arange(4) * np.pi / 4, 8, symmetric=True, normed=True)
    assert_allclose(measures[4:8], graycoprops(glcm, "dissimilarity")[0], rtol=0.02)
    assert_allclose(measures[8] ** 2, graycoprops(glcm, "contrast").sum(), rtol=0.02)


@pytest.mark.parametrize("index", range(4))
def test_gabor_energy_of_a_matching_grating_is_half_its_amplitude(index):
    (y, x), angle = np.indices((40, 40)), index * np.pi / 4
    grating = np.cos(0.6 * np.pi * (x * np.cos(angle) - y * np.sin(angle)), dtype=np.float32)
    energies = compute_texture(FeatureGrid(grating[None], (0, 0)), Box(0, 0, 40, 40)).planes[
        :4, 5, 5
    ]
    assert energies.argmax() == index and energies[index] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("level_count", [0, 1, 3, 6])
def test_projection_before_upsampling_matches_projected_samples(level_count):
    features = replace(FEATURES, level_count=level_count)
    axes = np.random.default_rng(1).normal(size=(3, len(features.column_types))).astype(np.float32)
    y, x = np.mgrid[108:149, 110:147].reshape(2, -1)
    expected = features.sample_pixels(create_block(), PIXEL_FORMAT, y, x) @ axes.T
    actual = replace(features, projection=axes).grid(create_block(), PIXEL_FORMAT)
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("level_count", [0, 3, 5])
def test_simpler_features_are_a_prefix(level_count):
    features = replace(FEATURES, level_count=level_count, has_coarse_structure=False)
    row = features.sample_pixels(create_block(), PIXEL_FORMAT, *np.array([[128], [128]]))
    assert_allclose(row, sample_centre()[:, : len(features.column_types)], atol=1e-3)


def test_no_data_values_are_ignored_and_do_not_dilute_texture():
    valid = np.ones((SIZE, SIZE), bool)
    valid[:, 130:] = False
    row = sample_centre(valid=valid)
    assert_allclose(sample_centre(image=IMAGE * valid[..., None], valid=valid), row)
    assert_allclose(row[0, 45:57], sample_centre()[0, 45:57], atol=0.3)  # Diluted, it is 0.6 lower.


def test_augmentation_matches_the_features_of_transformed_images():
    augmenter, row, image = Augmenter(FEATURES), sample_centre(), IMAGE
    for index in range(8):
        actual, expected = augmenter.apply_symmetry(row, index), sample_centre(image=image)
        assert_allclose(actual, expected, atol=0.2)  # A GLCM pair is located at its first pixel.
        assert_allclose(actual[:, :11], expected[:, :11], atol=1e-4)
        image = image.swapaxes(0, 1) if index % 2 else image[:, ::-1]
    exposed = augmenter.change_exposure(row, np.array([[np.log(1.2), 0.8]], np.float32))
    assert_allclose(exposed, sample_centre(image=1.2 * IMAGE + 25.5), atol=0.02)


def test_format_2_pooling_sums_pairwise():
    """The order of summation decides ties, on which stored models depend."""
    planes = np.random.default_rng(0).random((1, 4, 400), np.float32)
    rows = (planes[:, 0] + planes[:, 1]) + (planes[:, 2] + planes[:, 3])
    expected = (rows[:, 0::4] + rows[:, 1::4]) + (rows[:, 2::4] + rows[:, 3::4])
    assert np.array_equal(_average_pool(planes, 4)[:, 0], expected / 16)
