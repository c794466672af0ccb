"""Tests of the scale space, corner detection and patch descriptors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hexsym.hexagonal.keypoints import (
    PATCH_RADIUS,
    compute_corner_strength,
    describe_windows,
    detect_keypoints,
    mirror_descriptors,
    pack_sign_codes,
    project_descriptors,
)
from hexsym.hexagonal.scale_space import BLUR_SIGMA, DIRECTIONS, sample_level

CENTRE = np.array([48 + 48j])


def generate_pink_noise(seed, side=96):
    """Return an image with a 1/f² power spectrum."""
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
    noise = np.fft.fft2(np.random.default_rng(seed).normal(size=(side, side)))
    image = np.fft.ifft2(noise / np.maximum(frequencies, 1 / side)).real
    return np.float32(128 + 30 * (image - image.mean()) / image.std())


def describe_positions(level, positions):
    return describe_windows([level.extract_windows(positions, PATCH_RADIUS)])


def generate_ramp(slope, shape=(96, 96)):
    y, x = np.indices(shape) + 0.5
    return np.float32(slope.real * x + slope.imag * y)


@given(st.integers(1, 90), st.integers(1, 90), st.floats(0.7, 9))
def test_sample_level_matches_gaussian_reference(height, width, spacing):
    image = generate_pink_noise(0)[:height, :width]
    level = sample_level(image, spacing)
    cells = np.arange(0, len(level.values), 37)
    y, x = np.indices(image.shape) + 0.5
    for cell, position in zip(cells, level.get_positions(cells), strict=True):
        squares = (x - np.clip(position.real, 0, width)) ** 2
        squares += (y - np.clip(position.imag, 0, height)) ** 2
        expected = np.average(image, weights=np.exp(-squares / (2 * (BLUR_SIGMA * spacing) ** 2)))
        assert level.values[cell] == pytest.approx(expected, abs=0.01)


def test_level_offsets_match_directions():
    level = sample_level(generate_pink_noise(0), 3.0)
    for cell in 5 * level.stride + 2, 6 * level.stride + 2:
        offsets = level.get_positions(cell + np.array(level.offsets)) - level.get_positions(
            np.array([cell])
        )
        np.testing.assert_allclose(offsets, 3 * DIRECTIONS, atol=1e-9)


@given(st.floats(30, 60), st.floats(30, 60))
def test_windows_interpolate_a_ramp_exactly(x, y):
    window = sample_level(generate_ramp(2 - 1j), 2.0).extract_windows(np.array([x + 1j * y]), 2)
    r, q = np.indices((5, 5)) - 2
    positions = x + 1j * y + 2 * (q + r * DIRECTIONS[1])
    expected = 2 * positions.real - positions.imag
    np.testing.assert_allclose(window.reshape(6, 6)[:5, :5], expected, atol=0.01)


def test_corner_strength_matches_structure_tensor():
    level = sample_level(generate_pink_noise(1), 3.0)
    cell, offsets = 15 * level.stride + 10, np.array(level.offsets)
    plane = np.stack([np.ones(6), DIRECTIONS.real, DIRECTIONS.imag], axis=1)
    neighbourhood = [cell, cell, *(cell + offsets)]
    slopes = np.array(
        [np.linalg.lstsq(plane, level.values[index + offsets])[0][1:] for index in neighbourhood]
    )
    tensor = slopes.T @ slopes / 8
    expected = np.linalg.det(tensor) / np.trace(tensor)
    assert compute_corner_strength(level)[cell] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "image", [generate_ramp(0j), generate_ramp(1 + 0j), np.float32(generate_ramp(1j) > 40) * 255]
)
def test_constants_ramps_and_straight_edges_have_no_keypoints(image):
    assert len(detect_keypoints(image, [1.5, 3], [50, 50])) == 0


def test_keypoints_are_translation_equivariant():
    image = generate_pink_noise(2)
    before = detect_keypoints(image, [2.5], [500]).positions
    after = detect_keypoints(image[3:, 4:], [2.5], [500]).positions + (4 + 3j)
    assert np.median(np.abs(after[:, None] - before).min(axis=1)) < 2.5 / 4


def test_batched_levels_match_individual_levels():
    image, spacings, counts = (
        generate_pink_noise(6, 160),
        [0.5, 1.3, 2.0, 4.5, 90],
        [9, 60, 500, 7, 9],
    )
    batched = detect_keypoints(image, spacings, counts)
    individual = [detect_keypoints(image, [s], [n]) for s, n in zip(spacings, counts, strict=True)]
    assert [min(len(keypoints), 99) for keypoints in individual] == [0, 60, 99, 7, 0]
    for field in "positions", "poses", "descriptors":
        expected = np.concatenate([getattr(keypoints, field) for keypoints in individual])
        np.testing.assert_allclose(getattr(batched, field), expected, atol=1e-3)


def test_low_contrast_half_retains_keypoints():
    image = generate_pink_noise(3, 192) - 128
    image[:, 96:] /= 4
    keypoints = detect_keypoints(image, [2.0], [100])
    assert len(keypoints) == 100
    assert (keypoints.positions.real > 100).sum() >= 15


@pytest.mark.parametrize("degrees", [10, 30, 60, 90, 205])
def test_descriptors_are_rotation_invariant(degrees):
    original, rotated = [], []
    for seed in range(20):
        image = generate_pink_noise(seed) + generate_ramp(2 + 0j)
        rotated_image = np.asarray(Image.fromarray(image).rotate(degrees, Image.Resampling.BICUBIC))
        before, after = (
            describe_positions(sample_level(variant, 3.0), CENTRE)
            for variant in (image, rotated_image)
        )
        assert abs(np.angle(after.orientations / before.orientations * 1j ** (degrees / 90))) < 0.1
        original.append(before.values[0])
        rotated.append(after.values[0])
    assert np.sqrt(np.mean(np.subtract(original, rotated) ** 2, axis=0)).max() < 0.55


def test_descriptors_are_exposure_invariant_and_mirror_equivariant():
    image = generate_pink_noise(4)
    original, mirrored, exposed = (
        describe_positions(sample_level(variant, 3.0), CENTRE).values
        for variant in (image, image[:, ::-1].copy(), image * 0.3 + 90)
    )
    np.testing.assert_allclose(exposed, original, atol=0.01)
    assert np.corrcoef(mirrored, mirror_descriptors(original))[0, 1] > 0.97
    assert np.corrcoef(mirrored, original)[0, 1] < 0.7


def test_descriptors_are_whitened_for_pink_noise():
    steps = np.arange(24, 490, 12)
    positions = (steps + 1j * steps[:, None]).ravel()
    values = describe_positions(sample_level(generate_pink_noise(5, 512), 2.0), positions).values
    assert 0.8 < values.std(axis=0).min() < values.std(axis=0).max() < 1.25
    assert np.abs(np.corrcoef(values.T) - np.eye(32)).max() < 0.2


def test_codes_are_signs_of_orthogonal_projections():
    values = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32)
    projections = project_descriptors(values)
    np.testing.assert_array_equal(projections[:, :32], values)
    np.testing.assert_allclose(projections @ projections.T, 2 * values @ values.T, atol=1e-4)
    expected = [int("".join("01"[int(value > 0)] for value in row), 2) for row in projections]
    assert pack_sign_codes(projections).tolist() == expected
