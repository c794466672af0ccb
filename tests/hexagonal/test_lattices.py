import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.filters import gaussian
from skimage.transform import warp

from hexsym.hexagonal import (
    aggregate_lattice,
    hexagonal_lattice,
    pseudo_hexagonal_lattice,
    pyramid,
    square_lattice,
)
from hexsym.hexagonal.addresses import add
from hexsym.runtime.errors import BadInputError

REGULAR = {
    "hexagonal": hexagonal_lattice(21, 26, 1.5),
    "square": square_lattice(21, 26, 1.5),
    "aggregate": aggregate_lattice(21, 26, 3),
    "turned": pyramid(np.zeros(7**4), aggregate_lattice(21, 26, 4))[1][1],
}
ALL = {**REGULAR, "pseudo": pseudo_hexagonal_lattice(21, 26)}
every_lattice = pytest.mark.parametrize("lattice", ALL.values(), ids=ALL)


def generate_noise(*shape):
    return np.random.default_rng(0).random(shape)


def convert_to_complex(points):
    return points[..., 0] - 1j * points[..., 1]


@given(st.integers(2, 90), st.integers(2, 90), st.floats(0.7, 9), st.booleans())
def test_every_sampler_preserves_constants(height, width, step, sharp):
    for lattice in (
        hexagonal_lattice(height, width, step, sharp=sharp),
        square_lattice(height, width, step, sharp=sharp),
        pseudo_hexagonal_lattice(height, width),
        aggregate_lattice(height, width, 2),
    ):
        samples = lattice.sample(np.full((2, height, width), 7, np.uint8))
        assert samples.dtype == np.float32
        assert samples.shape == (2, len(lattice))
        assert np.allclose(samples, 7)


@pytest.mark.parametrize("step", [1, 2, 3.3])
def test_hexagonal_and_square_cell_counts_are_similar(step):
    ratio = len(hexagonal_lattice(128, 192, step)) / len(square_lattice(128, 192, step))
    assert ratio == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("lattice", [hexagonal_lattice(70, 150), aggregate_lattice(9, 11, 3)])
def test_fine_lattices_sample_bilinearly(lattice):
    image = generate_noise(lattice.height, lattice.width)
    points = lattice.positions.T[::-1, None] - 0.5
    expected = warp(image, points, order=1, mode="symmetric")[0]
    assert np.allclose(lattice.sample(image), expected, atol=1e-5)


def test_coarse_aggregate_blurs_by_half_its_spacing():
    lattice, image = aggregate_lattice(40, 50, 3), generate_noise(40, 50)
    blurred = gaussian(image, lattice.spacing / 2, mode="reflect")
    expected = warp(blurred, lattice.positions.T[::-1, None] - 0.5, order=1, mode="symmetric")[0]
    assert np.allclose(lattice.sample(image), expected, atol=1e-4)


def test_sharp_sampling_preserves_high_frequency():
    lattice = hexagonal_lattice(40, 40, sharp=True)
    wave = np.tile(np.cos(2 * np.pi * 0.3 * (np.arange(40) + 0.5)), (40, 1))
    x = lattice.positions[:, 0]
    errors = lattice.sample(wave) - np.cos(2 * np.pi * 0.3 * x)
    assert np.abs(errors[(x > 4) & (x < 36)]).max() < 0.03


@given(st.integers(2, 12), st.integers(2, 12))
def test_pseudo_hexagons_are_binomial_averages(height, width):
    image = generate_noise(height, width)
    padded, weights = np.pad(image, 1, "edge"), np.outer([1, 2, 1], [1, 2, 1]) / 16
    expected = [
        (padded[2 * i :, 2 * j + i % 2 :][:3, :3] * weights).sum()
        for i, j in np.ndindex(height // 2, width // 2)
    ]
    assert np.allclose(pseudo_hexagonal_lattice(height, width).sample(image), expected)


@every_lattice
def test_neighbours_match_brute_force(lattice):
    positions = convert_to_complex(lattice.positions)
    for direction, neighbours in zip(lattice.directions, lattice.neighbours, strict=True):
        hits = np.abs(positions[:, None] + direction * lattice.spacing - positions) < 1e-6
        assert (neighbours == np.where(hits.any(1), hits.argmax(1), range(len(positions)))).all()


@every_lattice
def test_nearest_matches_brute_force(lattice):
    points = generate_noise(200, 2) * (lattice.width, lattice.height)
    distances = np.abs(convert_to_complex(points)[:, None] - convert_to_complex(lattice.positions))
    assert (lattice.nearest(*points.T) == distances.argmin(axis=1)).all()


@every_lattice
def test_restore_is_exact_for_ramp(lattice):
    y, x = np.mgrid[:21, :26] + 0.5
    restored = lattice.restore(lattice.positions @ [0.3, -0.7])
    assert np.allclose(restored[4:-4, 4:-4], (0.3 * x - 0.7 * y)[4:-4, 4:-4], atol=1e-4)


@every_lattice
def test_spectrum_matches_dft_and_inverts(lattice):
    samples = generate_noise(2, len(lattice))
    spectrum = lattice.spectrum(samples)
    cycles = (lattice.positions - lattice.positions[0]) @ lattice.frequencies.T
    assert np.allclose(spectrum, samples @ np.exp(-2j * np.pi * cycles))
    assert np.allclose(lattice.inverse(spectrum), samples)
    assert np.allclose((np.abs(spectrum) ** 2).mean(axis=1), (samples**2).sum(axis=1))


@pytest.mark.parametrize("lattice", REGULAR.values(), ids=REGULAR)
def test_each_bin_has_its_lowest_alias(lattice):
    corner = 2 / 3 if lattice.degree == 6 else 0.5**0.5
    assert np.hypot(*lattice.frequencies.T).max() * lattice.spacing <= corner + 1e-9


def test_hexagonal_fft_matches_worked_example():
    lattices = [aggregate_lattice(9, 9, layers) for layers in range(1, 6)]
    assert [lattice.multiplier for lattice in lattices] == [3, 31, 325, 1354, 1354]
    assert lattices[0].cycle.tolist() == [0, 1, 3, 2, 6, 4, 5]
    assert np.allclose(lattices[0].spectrum(np.arange(7.0))[:2], [21, -5.192021 + 6.571929j])
    assert all((np.bincount(lattice.cycle) == 1).all() for lattice in lattices)


def test_multiplying_spectra_convolves_with_wrap_around():
    lattice, cells = aggregate_lattice(9, 9, 2), np.arange(49)
    f, g = generate_noise(2, 49)
    expected = np.bincount(add(cells[:, None], cells, 2).ravel(), np.outer(f, g).ravel())
    assert np.allclose(lattice.inverse(lattice.spectrum(f) * lattice.spectrum(g)), expected)


@pytest.mark.parametrize(("layers", "radius"), [(3, 7.5), (4, 20.7), (5, 55.4), (6, 147.3)])
def test_aggregate_radius_matches_image_diagonal(layers, radius):
    assert 250 / aggregate_lattice(300, 400, layers).spacing == pytest.approx(radius, abs=0.1)


def test_pyramid_preserves_mean_and_centroids():
    lattice, samples = aggregate_lattice(30, 30, 3), generate_noise(343)
    levels = pyramid(samples, lattice)
    assert [len(level) for level, _ in levels] == [343, 49, 7, 1]
    assert np.degrees(levels[1][1].angle) == pytest.approx(40.8934, abs=1e-4)
    for level, coarse in levels:
        assert level.mean() == pytest.approx(samples.mean())
        assert np.allclose(coarse.positions, lattice.positions.reshape(len(level), -1, 2).mean(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda: hexagonal_lattice(0, 5),
        lambda: square_lattice(5, 5, float("nan")),
        lambda: pseudo_hexagonal_lattice(1, 5),
        lambda: aggregate_lattice(5, 5, 12),
        lambda: hexagonal_lattice(5, 5).sample(np.zeros((5, 5, 3))),
    ],
)
def test_lattices_reject_invalid_arguments(call):
    with pytest.raises(BadInputError, match="expected"):
        call()


@given(st.integers(2, 20), st.integers(2, 20))
def test_flattened_neighbours_have_constant_offsets(height, width):
    for build_lattice in hexagonal_lattice, square_lattice, pseudo_hexagonal_lattice:
        lattice = build_lattice(height, width)
        cells = np.arange(len(lattice))
        padded, offsets = lattice.flattened(cells, -1)
        actual = padded[np.add.outer(offsets, np.flatnonzero(padded >= 0))]
        assert np.where(actual < 0, cells, actual).tolist() == lattice.neighbours.tolist()
