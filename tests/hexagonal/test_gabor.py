import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from hexsym.hexagonal import (
    BlockEnergy,
    GaborBank,
    aggregate_lattice,
    band_filters,
    hexagonal_lattice,
    pseudo_hexagonal_lattice,
    sample_band,
    sampling_halo,
    square_lattice,
)
from hexsym.hexagonal.addresses import multiply
from hexsym.images.box import Box
from hexsym.runtime.errors import BadInputError

BANK = GaborBank((0.4, 0.25, 0.1), 6)
both_lattices = pytest.mark.parametrize("build_lattice", [hexagonal_lattice, square_lattice])


def generate_noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def generate_grating(height, width, frequency, angle):
    y, x = np.mgrid[:height, :width] + 0.5
    return np.cos(2 * np.pi * frequency * (x * np.cos(angle) - y * np.sin(angle)))


def test_bandwidths_and_gains_match_worked_example():
    bank = GaborBank()
    assert [sigma[0] for sigma in bank.sigmas] == pytest.approx([2.248688, 3.768305])
    assert bank.gain(0, 0, np.array([1 / 6, 1 / 3, 0]), 0) == pytest.approx([0.5, 0.5, 1 / 512])
    assert bank.gain(0, 0, 0.25, 0.25 * np.tan(np.pi / 16)) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "lattice", [hexagonal_lattice(50, 50), square_lattice(50, 50), aggregate_lattice(30, 30, 4)]
)
def test_responses_are_convolutions_with_the_kernels(lattice):
    bank, samples = GaborBank((0.2,), 8), generate_noise(len(lattice)) - 0.5
    centre = lattice.nearest(np.array(lattice.width / 2), np.array(lattice.height / 2))
    x, y = (lattice.positions[centre] - lattice.positions).T
    kernels = bank.kernel(0, bank.angles[:, None], x, y)
    expected = kernels @ (samples - samples.mean()) / np.abs(kernels).sum(axis=1)
    assert np.allclose(bank.responses(samples, lattice)[0, :, centre], expected, atol=1e-4)


@pytest.mark.parametrize(
    "build_lattice", [hexagonal_lattice, square_lattice, pseudo_hexagonal_lattice]
)
def test_band_filters_match_full_fft(build_lattice):
    lattice = build_lattice(44, 51)
    samples = generate_noise(2, 2, len(lattice))
    expected = np.moveaxis(np.abs(BANK.responses(samples, lattice)), -1, 2)
    exact = band_filters(BANK, lattice, margin=0, cutoff=1e-7)
    assert np.allclose(exact.cell_energy(samples), expected, atol=1e-6)
    assert np.allclose(exact.power(samples), (expected**2).mean(axis=2), rtol=1e-4, atol=1e-9)
    approximate = band_filters(BANK, lattice, margin=0).cell_energy(samples)
    assert np.abs(approximate - expected).max() < 0.04 * expected.max()


@both_lattices
@pytest.mark.parametrize(
    ("grid", "error"), [((1, 1), 0.01), ((3, 4), 0.05), ((10, 10), 0.11), ((60, 80), 1e-4)]
)
def test_pooling_averages_the_energy_over_each_rectangle(build_lattice, grid, error):
    lattice = build_lattice(60, 80)
    samples, filters = generate_noise(len(lattice)), band_filters(BANK, lattice)
    dense = filters.energy_at(samples, np.arange(60) + 0.5, np.arange(80) + 0.5)
    dense = dense.reshape(grid[0], 60 // grid[0], grid[1], -1, *BANK.shape)
    moments = filters.moments(samples, grid)
    for power, pooled in enumerate((moments.mean, moments.mean_square), 1):
        errors = (pooled / (dense**power).mean(axis=(1, 3))) ** (1 / power) - 1
        assert np.sqrt(np.mean(errors**2)) < error
    assert (filters.energy(samples, grid) == moments.mean).all()


@both_lattices
@pytest.mark.parametrize("orientation", range(6))
def test_matched_filter_energy_is_half_of_amplitude(build_lattice, orientation):
    lattice = build_lattice(64, 64, sharp=True)
    samples = lattice.sample(generate_grating(64, 64, 0.25, BANK.angles[orientation]))
    energy = band_filters(BANK, lattice).energy(samples, (3, 3))[1, 1]
    assert energy.max() == energy[1, orientation] == pytest.approx(0.5, abs=0.02)


@both_lattices
def test_margin_suppresses_wraparound_discontinuity(build_lattice):
    lattice = build_lattice(64, 64)
    ramp = lattice.sample(np.add.outer(np.arange(64), np.arange(64)))
    wrapped, mirrored = (
        band_filters(BANK, lattice, margin=margin).energy(ramp)[0, 0, :2] for margin in (0, 4)
    )
    assert mirrored.max() < wrapped.max() / 10


@given(st.integers(1, 40), st.integers(1, 40), st.floats(-50, 50), st.floats(0.5, 20))
def test_energy_is_offset_invariant_and_linear_in_gain(height, width, offset, gain):
    lattice = hexagonal_lattice(height, width)
    samples, filters = generate_noise(len(lattice)), band_filters(BANK, lattice)
    changed = filters.energy(gain * samples + offset)
    assert np.allclose(changed, gain * filters.energy(samples), atol=1e-4)
    assert not filters.energy(np.full(len(lattice), offset)).any()


def test_energy_is_independent_of_batch():
    lattice = hexagonal_lattice(32, 32)
    samples, filters = generate_noise(70, len(lattice)), band_filters(BANK, lattice)
    individual = [filters.energy(image, (2, 2)) for image in samples]
    assert np.allclose(filters.energy(samples, (2, 2)), individual, rtol=1e-4)


def test_60_degree_rotation_shifts_orientations():
    lattice, samples = aggregate_lattice(30, 30, 4), generate_noise(7**4)
    rotated = np.empty_like(samples)
    rotated[multiply(np.arange(7**4), 2)] = samples
    before, after = (
        np.abs(BANK.responses(image, lattice)).mean(-1) for image in (samples, rotated)
    )
    assert np.allclose(after, np.roll(before, 2, axis=1), rtol=1e-4)


@given(st.integers(1, 90), st.integers(1, 40), st.floats(1, 5), st.booleans())
def test_sample_band_matches_whole_image(height, rows, step, sharp):
    image, lattice = generate_noise(height, 20), hexagonal_lattice(height, 20, step, sharp=sharp)
    halo, parts = sampling_halo(lattice), []
    for start in range(0, height, rows):
        top, core = max(0, start - halo), slice(start, min(start + rows, height))
        parts.append(sample_band(image[top : core.stop + halo], lattice, top=top, core=core))
    assert np.allclose(np.concatenate(parts), lattice.sample(image), atol=1e-5)


def map_crop_and_whole_image(energy, image, core):
    x, y = max(0, core.x - energy.halo), max(0, core.y - energy.halo)
    pixels = image[y : core.bottom + energy.halo, x : core.right + energy.halo]
    crop_map = energy.map(pixels, box=Box(x, y, *pixels.shape[::-1]), core=core)
    rows, columns = (
        slice(-(-part.start // energy.cell), -(-part.stop // energy.cell)) for part in core.slices
    )
    whole = energy.map(image)
    return crop_map, whole[rows, columns], whole.max()


@settings(max_examples=10)
@given(*[st.integers(0, 140)] * 2, *[st.integers(1, 60)] * 2, st.sampled_from([1, 5]))
def test_crop_map_is_within_one_percent_of_whole_image(x, y, width, height, cell):
    energy = BlockEnergy(GaborBank((0.3, 0.15), 4), cell=cell)
    crop_map, whole, largest = map_crop_and_whole_image(
        energy, generate_noise(200, 200), Box(x, y, width, height)
    )
    assert crop_map.shape == whole.shape
    assert np.allclose(crop_map, whole, atol=0.01 * largest)


@pytest.mark.parametrize("scale", [0, 1])
def test_block_energy_matches_direct_convolution(scale):
    bank, image = GaborBank((0.22, 0.1), 6), generate_noise(9, 1100) - 0.5
    energy = BlockEnergy(bank)
    actual, halo = energy.map(image), energy.halo
    windows = sliding_window_view(np.pad(image, halo, "symmetric"), (2 * halo + 1,) * 2)[::4, ::31]
    y, x = np.mgrid[-halo : halo + 1, -halo : halo + 1]
    for orientation, angle in enumerate(bank.angles):
        kernel = bank.kernel(scale, angle, x, y)
        expected = np.abs(np.tensordot(windows, kernel / np.abs(kernel).sum()))
        assert actual[::4, ::31, scale, orientation] == pytest.approx(
            expected, abs=0.02 * expected.max()
        )


def test_block_energy_is_zero_for_constant_image_or_above_nyquist():
    assert not BlockEnergy(BANK).map(np.full((5, 7), 200, np.uint8)).any()
    assert not BlockEnergy(GaborBank((0.9,), 16, 0.2), cell=3).map(generate_noise(5, 7)).any()


def test_aligned_blocks_are_exact_and_continuous():
    energy, image = (
        BlockEnergy(GaborBank((0.25,), 4), cell=2),
        generate_grating(300, 300, 0.25, np.pi / 4),
    )
    crop_map, whole, _ = map_crop_and_whole_image(energy, image, Box(*[energy.side] * 4))
    assert (crop_map == whole).all()
    level = energy.map(image)[10:-10, 10:-10, 0, 1]
    assert np.allclose(level, 0.5, rtol=0.03)
    assert max(np.abs(np.diff(level, axis=axis)).max() for axis in (0, 1)) < 0.004


@pytest.mark.parametrize(
    "call",
    [
        lambda: GaborBank(()),
        lambda: GaborBank((0.1, -1)),
        lambda: GaborBank(orientations=1),
        lambda: BlockEnergy(BANK, cell=0),
        lambda: band_filters(BANK, hexagonal_lattice(8, 8), cutoff=0),
        lambda: band_filters(BANK, hexagonal_lattice(8, 8)).energy(np.zeros((8, 8))),
        lambda: band_filters(BANK, square_lattice(8, 8)).energy(np.zeros(64), (0, 1)),
        lambda: band_filters(BANK, pseudo_hexagonal_lattice(6, 8)),
        lambda: band_filters(BANK, aggregate_lattice(6, 8)),
    ],
)
def test_filters_reject_invalid_arguments(call):
    with pytest.raises(BadInputError):
        call()
