"""Localization of prints that were photographed at an angle."""

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym.images.samples import photo
from hexsym.retrieval.localization import geometry, locator

SIZE = 384, 256


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tilts")
    hexsym.update_index({f"/{seed}": photo("city", seed) for seed in range(4)}, directory)
    return directory


def photograph_print(pixels, degrees):
    """Return a view of ``pixels`` tilted about the x axis, and the homography to the source."""
    angle, focal_length, (x, y) = np.radians(degrees), 460, np.divide(SIZE, 2)
    to_camera = [[1, 0, 0], [0, np.cos(angle), 0], [0, np.sin(angle), 1.2 * focal_length]]
    intrinsics = geometry.make_scaling(focal_length, focal_length, x, y)
    to_source = np.linalg.inv(intrinsics @ to_camera @ geometry.make_scaling(1, 1, -x, -y))
    coefficients = (to_source / to_source[2, 2]).ravel()[:8].tolist()
    image = Image.fromarray(pixels).transform(
        SIZE, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BICUBIC, fillcolor="tan"
    )
    return np.asarray(image), to_source


@pytest.mark.parametrize("degrees", [-30, 35, 50])
def test_tilted_print_is_located_with_its_corners(index, degrees):
    query, to_source = photograph_print(photo("city", 2), degrees)
    [location] = hexsym.locate(query, index).results
    assert (location.path, location.mirrored) == ("/2", False)
    assert location.box == pytest.approx((0, 0, *SIZE), abs=2)
    expected = geometry.transform_corners(to_source, SIZE)
    assert np.array(location.corners) == pytest.approx(expected, rel=0.03, abs=3)


def test_tilted_print_of_an_unindexed_image_has_no_source(index):
    assert hexsym.locate(photograph_print(photo("city", 9), 30)[0], index).results == ()


def test_frontal_query_simulates_no_tilt(index, monkeypatch):
    monkeypatch.delattr(locator._SourceSearch, "search_tilted")
    assert hexsym.locate(photo("city", 1)[60:240, 40:300], index).results[0].path == "/1"


def test_linearisation_matches_finite_differences():
    homography = photograph_print(photo("city", 0), 40)[1]
    points = np.array([[192, 128, 1], [192.01, 128, 1], [192, 128.01, 1]]).T
    projected = homography @ points
    actual = geometry.linearise_homography(homography, SIZE) @ points
    assert actual == pytest.approx(projected / projected[2], abs=1e-6)
