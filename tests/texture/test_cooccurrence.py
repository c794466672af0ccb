import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import graycomatrix

from hexsym.runtime import BadInputError
from hexsym.texture import FOUR_ANGLES, GLCMAccumulator, four_angles, glcm, probabilities

offset_lists = st.lists(st.tuples(st.integers(-6, 6), st.integers(-6, 6)), min_size=1, max_size=3)


def compute_reference_glcm(image, levels, offsets, mask):
    counts = np.zeros((len(offsets), levels, levels), int)
    y, x = np.nonzero(mask)
    for matrix, (dy, dx) in zip(counts, offsets, strict=True):
        v, u = y + dy, x + dx
        inside = (v >= 0) & (v < image.shape[0]) & (u >= 0) & (u < image.shape[1])
        inside[inside] = mask[v[inside], u[inside]]
        np.add.at(matrix, (image[y[inside], x[inside]], image[v[inside], u[inside]]), 1)
    return counts


def test_glcm_matches_haralick_example():
    image = [[0, 0, 1, 1], [0, 0, 1, 1], [0, 2, 2, 2], [2, 2, 3, 3]]
    horizontal, diagonal, *_ = glcm(image, levels=4).tolist()
    assert horizontal == [[4, 2, 1, 0], [2, 4, 0, 0], [1, 0, 6, 1], [0, 0, 1, 2]]
    assert diagonal == [[4, 1, 0, 0], [1, 2, 2, 0], [0, 2, 4, 1], [0, 0, 1, 0]]


@given(
    st.tuples(st.integers(0, 4), st.integers(1, 9), st.integers(5, 9)),
    st.sampled_from([2, 7, 16, 200, 256]),
    offset_lists,
    st.sampled_from([0, 0.3, 1]),
)
def test_batch_matches_reference(shape, levels, offsets, masked_fraction):
    rng = np.random.default_rng(levels)
    images, masks = (
        rng.integers(levels, size=shape, dtype=np.uint8),
        rng.random(shape) >= masked_fraction,
    )
    before = images.copy()
    actual = glcm(images, levels=levels, offsets=offsets, mask=masks, symmetric=False)
    assert actual.shape == (len(images), len(offsets), levels, levels)
    for counts, image, mask in zip(actual, images, masks, strict=True):
        assert np.array_equal(counts, compute_reference_glcm(image, levels, offsets, mask))
    assert np.array_equal(images, before)


@pytest.mark.parametrize("levels", [5, 16, 17, 256])
@pytest.mark.parametrize("offsets", [FOUR_ANGLES, four_angles(3), [(2, -1), (0, 999)]])
@pytest.mark.parametrize("masked_fraction", [0, 0.1])
def test_large_image_matches_reference(levels, offsets, masked_fraction):
    rng = np.random.default_rng(0)
    image = rng.integers(levels, size=(374, 353), dtype=np.uint8).T
    mask = rng.random(image.shape) >= masked_fraction
    actual = glcm(image, levels=levels, offsets=offsets, mask=mask, symmetric=False)
    assert np.array_equal(actual, compute_reference_glcm(image, levels, offsets, mask))


def test_tiles_match_scikit_image_with_negated_angles():
    tiles = np.random.default_rng(0).integers(16, size=(3, 100, 20, 24), dtype=np.uint8)
    actual = glcm(tiles, levels=16, symmetric=False)
    for index in [(0, 0), (1, 37), (2, 99)]:
        expected = graycomatrix(tiles[index], [1], -np.arange(4) * np.pi / 4, levels=16)
        assert np.array_equal(actual[index], expected[:, :, 0].transpose(2, 0, 1))


@given(st.sets(st.integers(1, 13)), offset_lists, st.booleans())
def test_accumulator_matches_whole_image(split_rows, offsets, symmetric):
    image = np.random.default_rng(0).random((14, 9))
    image[3:6, 2] = np.nan
    options = {"levels": 6, "value_range": (0, 1), "offsets": offsets, "symmetric": symmetric}
    accumulator = GLCMAccumulator(**options)
    for band in np.split(image, sorted(split_rows)):
        accumulator.add(band)
    assert np.array_equal(accumulator.counts, glcm(image, **options))


def test_accumulator_copies_band_buffer():
    accumulator, buffer = GLCMAccumulator(levels=2), np.zeros((1, 3), np.uint8)
    accumulator.add(buffer)
    buffer[:] = 1
    accumulator.add(buffer)
    assert np.array_equal(accumulator.counts, glcm([[0, 0, 0], [1, 1, 1]], levels=2))
    with pytest.raises(BadInputError, match="3 wide, got 2"):
        accumulator.add([[0, 0]])


def test_probabilities_of_zero_matrix_are_nan():
    actual = probabilities(glcm([[0, 1]], levels=2))
    assert actual[0].sum() == 1
    assert np.isnan(actual[1:]).all()


@pytest.mark.parametrize("offsets", [[], (0, 1), [(0.5, 1)], [(0, 1, 2)], [(0, 1), (2,)]])
def test_glcm_rejects_malformed_offsets(offsets):
    with pytest.raises(BadInputError, match="offsets"):
        glcm([[0, 1]], offsets=offsets)
