import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label

from hexsym.hexagonal import (
    GaborBank,
    aggregate_lattice,
    analyse,
    band_filters,
    components,
    hexagonal_lattice,
    hls_cone,
    region_features,
    segment,
    square_lattice,
)
from hexsym.runtime.errors import BadInputError

ROWS = hexagonal_lattice(24, 30)
lattices = st.sampled_from([ROWS, square_lattice(24, 30), aggregate_lattice(24, 30, 4)])
generators = st.integers(0, 10**6).map(np.random.default_rng)


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


@given(generators, st.integers(1, 4))
def test_components_agree_with_scikit_image(generator, value_count):
    values = generator.integers(1, value_count + 1, (15, 20))
    actual = components(values.ravel(), square_lattice(15, 20))
    assert is_same_partition(actual, label(values, connectivity=1).ravel())


@given(generators, lattices)
def test_components_match_flood_fill(generator, lattice):
    values, inside = generator.integers(0, 2, len(lattice)), lattice.inside
    joined = (values[lattice.neighbours] == values) & inside[lattice.neighbours] & inside
    flood, before = np.arange(len(lattice)), None
    while not np.array_equal(flood, before):
        before = flood
        flood = np.minimum(flood, np.where(joined, flood[lattice.neighbours], flood).min(axis=0))
    assert is_same_partition(components(values, lattice)[inside], flood[inside])


@given(generators, lattices, st.floats(0, 0.2), st.none() | st.integers(1, 12))
def test_regions_are_connected_large_enough_and_partition_the_image(
    generator, lattice, min_area, max_regions
):
    colours = lattice.sample(generator.random((3, 8, 10)).repeat(3, 1).repeat(3, 2))
    labels = segment(colours, lattice, min_area=min_area, max_regions=max_regions)
    assert ((labels >= 0) == lattice.inside).all()
    sizes = np.bincount(labels[lattice.inside])
    assert (np.diff(sizes) <= 0).all()
    assert sizes.min() >= max(1, min_area * sizes.sum())
    assert components(labels, lattice).max() + 1 == len(sizes) <= (max_regions or len(sizes))


@given(lattices, st.floats(0, 255))
def test_constant_image_is_one_region(lattice, level):
    assert segment(lattice.sample(np.full((3, 24, 30), round(level, 3))), lattice).max() == 0


def test_small_region_joins_neighbour_nearest_in_colour():
    line = square_lattice(1, 21)
    for value, region in ((2, 0), (7, 20)):
        labels = segment(np.array([[0] * 10 + [value] + [9] * 10]), line, min_area=0.1)
        assert labels.max() == 1
        assert labels[10] == labels[region]


def test_merging_removes_weak_boundaries_first():
    colours = np.concatenate([np.linspace(0, 1, 60), np.full(30, 0.6)])[None]
    labels = segment(colours, square_lattice(1, 90), max_regions=2)
    assert labels.tolist() == [0] * 60 + [1] * 30


def test_seeds_initialise_clusters_if_distinct():
    colours, line = np.repeat([0, 5, 10], 4)[None], square_lattice(1, 12)
    for seeds, middle in (([0, 4], 8), ([4, 8], 0)):
        labels = segment(colours, line, clusters=2, seeds=np.array(seeds))
        assert labels[4] == labels[middle]
    assert segment(colours, line, clusters=3, seeds=np.array([0, 1])).max() == 2


@given(st.tuples(*[st.integers(0, 255)] * 3))
def test_hls_cone_matches_colorsys(levels):
    rgb = np.array(levels) / 255
    hue, lightness, _ = colorsys.rgb_to_hls(*rgb)
    point = np.ptp(rgb) * np.exp(2j * np.pi * hue)
    assert np.allclose(
        hls_cone(rgb[:, None]).ravel(), [point.real, point.imag, lightness], atol=1e-5
    )


@given(generators)
def test_region_features_match_reference(generator):
    labels = np.concatenate([[0, 1, 2], generator.integers(-1, 3, 60)])
    energy, colours = generator.random((63, 5, 8)) ** 3, generator.random((3, 63))
    features = region_features(labels, colours, energy)
    thresholds = 0.1 * energy[labels >= 0].max(axis=(0, 2))[:, None]
    for region in range(3):
        region_energy = energy[labels == region]
        thresholded_sums = np.where(region_energy >= thresholds, region_energy, 0).sum(axis=0)[::-1]
        dominant = region_energy.mean(axis=0).sum(axis=0).argmax()
        texture = [
            np.roll(part / part.max(), -dominant, 1)
            for part in (region_energy.mean(0), region_energy.var(0))
        ]
        assert features.area[region] == pytest.approx(len(region_energy) / (labels >= 0).sum())
        assert np.allclose(features.colour[region], colours[:, labels == region].mean(axis=1))
        assert np.allclose(
            features.shape[region], thresholded_sums / thresholded_sums.sum(axis=1, keepdims=True)
        )
        assert np.allclose(features.texture[region], texture, atol=1e-4)
    mean = np.average(features.texture, axis=0, weights=features.area)
    assert np.allclose(features.image_texture, mean.ravel())


def compute_features(image):
    samples = ROWS.sample(image)
    energy = band_filters(GaborBank(), ROWS).cell_energy(samples)
    return region_features((ROWS.positions[:, 0] > 12).astype(int), samples[None], energy)


@given(generators, st.floats(0, 0.5), st.floats(0.1, 0.5))
def test_brightness_and_contrast_change_neither_shape_nor_texture(generator, offset, gain):
    image = generator.random((24, 30))
    before, after = compute_features(image), compute_features(gain * image + offset)
    assert np.allclose(before.shape, after.shape, atol=1e-3)
    assert np.allclose(before.texture, after.texture, atol=1e-3)


def test_constant_image_has_zero_features():
    features = compute_features(np.full((24, 30), 0.7))
    assert not features.shape.any()
    assert not features.texture.any()


@pytest.mark.parametrize("paper", [False, True])
def test_analyse_finds_box_and_orientation_of_striped_patch(paper):
    image = np.zeros((400, 600, 3), np.uint8)
    image[..., 2] = 200
    stripes = np.cos(np.arange(200) * 2 * np.pi / 36)[:, None] * 25
    image[100:300, 150:400] = (np.array([200, 40, 40]) + stripes[..., None]).astype(np.uint8)
    background, patch = analyse(image, paper=paper, max_regions=2).summary()
    assert background["box"] == [0, 0, 600, 400]
    assert patch["box"] == pytest.approx([150, 100, 250, 200], abs=20)
    assert patch["area"] == pytest.approx(250 * 200 / 600 / 400, abs=0.02)
    assert patch["orientation"] == 90
    assert (len(patch["shape"]), len(patch["texture"])) == (40, 80)


def test_regions_reject_invalid_arguments():
    with pytest.raises(BadInputError, match="colours"):
        segment(np.zeros((len(ROWS), 3)), ROWS)
    with pytest.raises(BadInputError, match="at least 1 region"):
        segment(np.zeros((3, len(ROWS))), ROWS, max_regions=0)
    with pytest.raises(BadInputError, match="energy"):
        region_features(np.zeros(4, int), np.zeros((3, 4)), np.zeros((5, 8, 4)))


@given(generators, lattices, st.sampled_from([None, 1, 4]))
def test_regions_are_independent_of_batch(generator, lattice, max_regions):
    colours = lattice.sample(generator.random((4, 3, 4, 5)).repeat(6, 2).repeat(6, 3))
    colours[1] = 0.5
    energy = generator.random((4, len(lattice), 2, 4))
    labels = segment(colours, lattice, max_regions=max_regions)
    features = region_features(labels, colours, energy)
    for index, image_labels in enumerate(labels):
        assert (
            image_labels.tolist()
            == segment(colours[index], lattice, max_regions=max_regions).tolist()
        )
        for name, expected in vars(
            region_features(image_labels, colours[index], energy[index])
        ).items():
            actual = getattr(features, name)[index]
            assert actual[: len(expected)] == pytest.approx(expected, abs=1e-4)
            assert not actual[len(expected) :].any()


def test_empty_seeds_and_single_channel_are_accepted():
    grey = np.full(len(ROWS), 0.5)
    labels = segment(grey[None], ROWS, seeds=np.arange(0))
    assert region_features(labels, grey, np.ones((len(ROWS), 5, 8))).colour.tolist() == [[0.5]]
