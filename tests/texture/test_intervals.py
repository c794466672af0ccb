import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hexsym.runtime import BadInputError
from hexsym.texture import glcm, interval_matrix, interval_vector, interval_vector_from_glcm

images = arrays(
    np.uint8,
    array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=9),
    elements=st.integers(0, 5),
)


def compute_positive_range(values):
    positive = values[values > 0]
    return [positive.min(), positive.max()] if positive.size else [0, 0]


def test_interval_vector_matches_worked_example():
    actual = interval_vector([[0, 0, 1, 1], [0, 0, 1, 1], [0, 2, 2, 2], [2, 2, 3, 3]], levels=5)
    np.testing.assert_allclose(actual.lower, [1 / 24, 1 / 18, 1 / 24, 1 / 24, 0])
    np.testing.assert_allclose(actual.upper, [1 / 4, 1 / 6, 1 / 4, 1 / 9, 0])


@given(images, st.sampled_from([6, 12]))
def test_interval_matrix_and_vector_match_reference(image, levels):
    counts = glcm(image, levels=levels)
    probabilities = counts / counts.sum(axis=(1, 2), keepdims=True)
    matrix = np.array(
        [[compute_positive_range(cell) for cell in row] for row in probabilities.transpose(1, 2, 0)]
    )
    vector = [compute_positive_range(row) for row in matrix]
    np.testing.assert_allclose(interval_matrix(counts), matrix)
    np.testing.assert_allclose(interval_vector(image, levels=levels), vector)
    np.testing.assert_allclose(interval_vector_from_glcm(counts), vector)


@given(images)
def test_intervals_are_ordered_and_invariant_to_flips(image):
    actual = interval_vector(image)
    assert ((actual.lower >= 0) & (actual.lower <= actual.upper) & (actual.upper <= 1)).all()
    assert np.array_equal(actual.lower == 0, actual.upper == 0)
    for transformed in (image[::-1], image.T, np.rot90(image)):
        assert np.array_equal(interval_vector(transformed), actual)


def test_masked_batch_matches_interval_vector_from_glcm():
    rng = np.random.default_rng(0)
    tiles, mask = rng.integers(40, size=(2, 70, 12, 12)), rng.random((2, 70, 12, 12)) > 0.2
    mask[0, 3] = False
    actual = interval_vector(tiles, levels=40, mask=mask)
    assert actual.shape == (2, 70, 40)
    assert not actual.upper[0, 3].any()
    np.testing.assert_allclose(actual, interval_vector_from_glcm(glcm(tiles, levels=40, mask=mask)))


def test_interval_vector_rejects_single_row():
    with pytest.raises(BadInputError, match="at least 2 x 2"):
        interval_vector([[0, 1, 2]])
