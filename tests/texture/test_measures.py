import mahotas.features
import numpy as np
import pytest
from skimage.feature import graycomatrix, graycoprops

from hexsym.runtime import BadInputError
from hexsym.texture import MEASURES, glcm, haralick, haralick_from_glcm, probabilities

# Each shape and number of levels takes a different code path: dense, sorted, or full matrices.
CODE_PATHS = [((3, 20, 24), 8), ((3, 20, 24), 256), ((2, 70, 70), 64), ((1, 300, 250), 16)]


def generate_random_walk(shape, levels):
    walk = np.random.default_rng(0).normal(size=shape).cumsum(axis=-1)
    return ((walk - walk.min()) / np.ptp(walk) * (levels - 1)).round().astype(np.uint8)


@pytest.mark.parametrize(("shape", "levels"), CODE_PATHS)
def test_haralick_matches_mahotas(shape, levels):
    images = generate_random_walk(shape, levels)
    for actual, image in zip(haralick(images, levels=levels), images, strict=True):
        expected = mahotas.features.haralick(image, use_x_minus_y_variance=True)
        np.testing.assert_allclose(actual, expected[[0, 3, 2, 1]], rtol=1e-9)


@pytest.mark.parametrize(
    "image", [generate_random_walk((20, 24), 32), np.full((5, 5), 7, np.uint8)]
)
def test_haralick_matches_scikit_image(image):
    matrices = graycomatrix(image, [1], -np.arange(4) * np.pi / 4, 32, symmetric=True, normed=True)
    names = "contrast dissimilarity homogeneity ASM energy correlation mean variance std entropy"
    for name in names.split():
        actual = haralick(image, levels=32, measures=[name.lower()])[:, 0]
        actual *= np.log(2) if name == "entropy" else 1
        np.testing.assert_allclose(actual, graycoprops(matrices, name)[0], atol=1e-10)


@pytest.mark.parametrize(("shape", "levels"), CODE_PATHS)
def test_masked_haralick_matches_haralick_from_glcm(shape, levels):
    options = {"levels": levels, "offsets": [(0, 2), (3, -1), (999, 0)]}
    images, mask = generate_random_walk(shape, levels), np.random.default_rng(1).random(shape) > 0.3
    actual = haralick(images, mask=mask, measures=MEASURES, **options)
    counts = glcm(images, mask=mask, symmetric=False, **options)
    for matrices in (counts, counts + counts.swapaxes(2, 3), probabilities(counts)):
        np.testing.assert_allclose(haralick_from_glcm(matrices, measures=MEASURES), actual, 1e-9)
    assert np.isfinite(actual[:, :2]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shape", "levels"), CODE_PATHS)
def test_masked_image_is_nan_and_constant_image_is_exact(shape, levels):
    constant = np.full(shape, 7, np.uint8)
    assert np.isnan(haralick(constant, levels=levels, mask=constant == 0, measures=MEASURES)).all()
    assert (haralick(constant, levels=levels) == [1, 0, 1, 0, 1, 14, 0, 0, 0, 0, 0, 0, 0]).all()


@pytest.mark.parametrize("levels", [4, 32, 256])
def test_measures_are_independent_of_batch(levels):
    tiles = generate_random_walk((700, 6, 6), levels)
    batched = haralick(tiles, levels=levels)
    for index in (0, 333, 699):
        assert np.array_equal(haralick(tiles[index], levels=levels), batched[index])
    assert haralick(tiles[:0], levels=levels).shape == (0, 4, 13)


def test_measures_reject_invalid_arguments():
    with pytest.raises(BadInputError, match=r"among asm, .* got \['pairs'\]"):
        haralick([[0]], measures=["pairs"])
    with pytest.raises(BadInputError, match="levels, levels"):
        haralick_from_glcm(np.ones((8, 8, 1, 4)))
    with pytest.raises(BadInputError, match="negative"):
        haralick_from_glcm([[1, -1], [0, 1]])
