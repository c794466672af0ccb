import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.color import rgb2lab

from hexsym.hexagonal.colour import lab
from hexsym.hexagonal.lattice import LATTICES
from hexsym.images.picture import read_picture
from hexsym.images.samples import photo
from hexsym.retrieval.descriptors import extraction
from hexsym.retrieval.descriptors.blocks import Cells, compute_edge_layouts, estimate_uprightness
from hexsym.retrieval.descriptors.extraction import compute_descriptions
from hexsym.retrieval.descriptors.records import (
    FREQUENCIES,
    Regions,
    pack_nibbles,
    read_description,
    unpack_nibbles,
)


def compute_record(pixels, **options):
    return read_description(compute_descriptions([read_picture(pixels)], **options)[0])


def make_stripes(degrees, frequency=FREQUENCIES[2]):
    y, x = np.indices((144, 144))
    phase = x * np.cos(np.radians(degrees)) - y * np.sin(np.radians(degrees))
    return (128 + 20 * np.cos(2 * np.pi * frequency * phase)).astype(np.uint8)


@given(arrays(float, (3, 8), elements=st.floats(0, 1)))
def test_nibble_round_trip_error_is_half_a_step(values):
    assert np.abs(unpack_nibbles(pack_nibbles(values)) / 15 - values).max() <= 1 / 30 + 1e-6


def test_lab_approximates_skimage():
    pixels = np.random.default_rng(0).integers(60, 256, (500, 3), np.uint8)
    assert np.abs(lab(pixels.T).T - rgb2lab(pixels) / 100).max() < 0.06
    assert lab(np.zeros((3, 1), np.uint8)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("hue", range(16))
def test_colour_histogram_uses_expected_bin(hue):
    rgb = np.array(colorsys.hsv_to_rgb((hue + 0.5) / 16, 0.6, 0.4))[:, None]
    assert extraction.compute_colour_histograms(rgb[:, None])[0, (hue * 4 + 2) * 4 + 1] == 1


def test_noisy_grey_has_no_hue():
    noisy = (100 + np.random.default_rng(0).integers(2, size=(3, 99))) / 255
    assert extraction.compute_colour_histograms(noisy[:, None])[0, 1] == 1


@pytest.mark.parametrize("name", LATTICES)
def test_pattern_histograms_match_loop_oracle(name):
    lattice = LATTICES[name](9, 11)
    values = np.random.default_rng(0).random(len(lattice)) / 10
    expected = np.zeros((2, 64))
    for cell, neighbours in enumerate(lattice.neighbours.T):
        for row, sign in enumerate((1, -1)):
            bits = [sign * (values[other] - values[cell]) > 0.02 for other in neighbours]
            expected[row, sum(bit << bit_index for bit_index, bit in enumerate(bits))] += 1 / len(
                lattice
            )
    histograms_by_sign = extraction.compute_pattern_histograms(np.stack([values, -values]), lattice)
    assert histograms_by_sign == pytest.approx(np.stack([expected, expected[::-1]]))


@pytest.mark.parametrize("name", LATTICES)
@pytest.mark.parametrize("orientation", [0, 1, 4, 6])
def test_stripes_maximise_matching_gabor_filter(name, orientation):
    cells = Cells.from_records(
        compute_record(make_stripes(22.5 * orientation), lattice=name)["cells"][None]
    )
    assert divmod(cells.levels[0].mean(axis=0).argmax(), 8) == (2, orientation)


def test_only_aligned_features_are_rotation_invariant():
    one, other = (
        Cells.from_records(compute_record(make_stripes(degrees))["cells"][None])
        for degrees in (22.5, 90)
    )
    aligned_distance, upright_distance = (
        np.linalg.norm(space(one).mean(axis=1) - space(other).mean(axis=1))
        for space in (Cells.compute_aligned_features, Cells.compute_upright_features)
    )
    assert aligned_distance < upright_distance / 4


def test_rotated_collection_has_low_uprightness():
    def compute_uprightness(images):
        return estimate_uprightness(
            compute_edge_layouts(
                Cells.from_records(np.stack([compute_record(image)["cells"] for image in images]))
            )
        )

    images = [photo("beach", seed)[:, :256] for seed in range(4)]
    assert compute_uprightness(images) > 0.1
    assert (
        compute_uprightness(
            [np.rot90(image, rotation_count) for image in images for rotation_count in range(4)]
        )
        < 0.005
    )


def test_regions_have_expected_area_and_colour():
    pixels = np.zeros((144, 144, 3), np.uint8)
    pixels[:, :100, 0] = pixels[:, 100:, 2] = 255
    regions = Regions.from_records(compute_record(pixels)["regions"])
    assert regions.area[:2] == pytest.approx([0.69, 0.31], abs=0.08)
    assert regions.colour[:2] == pytest.approx(np.array([[1, 0, 0.5], [-0.5, -0.87, 0.5]]), abs=0.1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2), (500, 700)])
def test_description_of_any_shape_fits_two_pages(shape):
    record = compute_record(
        np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    )
    assert record.nbytes <= 8100
    assert np.isfinite(record["covariance"]).all()
    assert int(record["regions"]["area"].sum()) == pytest.approx(255, abs=4)


def test_description_is_independent_of_batch():
    images = [read_picture(photo("city", seed)[: 100 + 50 * seed, :200]) for seed in range(3)]
    assert (
        compute_descriptions(images * 6)
        == [compute_descriptions([image])[0] for image in images] * 6
    )
