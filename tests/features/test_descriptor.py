from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.transform import rotate

from hexsym.classification.dataset import extract_augmented_rows, rotate_tiles
from hexsym.features.binary_patterns import compute_pattern_histograms
from hexsym.features.descriptor import Descriptor, choose_descriptor
from hexsym.features.extractor import EXTRACTORS, Extractor, Statistic
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.statistics import (
    RESOLUTION,
    compute_band_statistics,
    compute_gradient_quantiles,
)
from hexsym.features.tiling import describe_images
from hexsym.hexagonal import GaborBank, band_filters, hexagonal_lattice
from hexsym.images.box import Box
from hexsym.images.samples import texture
from hexsym.learning import hdf5
from hexsym.runtime.errors import BadInputError
from hexsym.texture.intervals import interval_vector
from hexsym.texture.measures import compute_coarse_measures, haralick

GREY, COLOUR = Descriptor((32, 32)), Descriptor((32, 32), PixelFormat(3))
TILES = np.stack([texture(name, 1, 32) for name in ("brick", "gravel", "wood")])
NEIGHBOUR_OFFSETS = [(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)]


def describe_image(descriptor, image):
    return describe_images(descriptor, [image])[0].row


def compute_arc_length(bits):
    changes = sum(bits[k] != bits[k - 1] for k in range(8))
    return sum(bits) if changes <= 2 else 9


@pytest.mark.parametrize("radius", [1, 2])
def test_pattern_histograms_match_per_pixel_reference(radius):
    plane = np.random.default_rng(0).integers(-4, 5, (9, 12)) / 2
    positions = [(y, x) for y in range(radius, 9 - radius) for x in range(radius, 12 - radius)]
    differences = np.array(
        [
            [plane[y + radius * a, x + radius * b] - plane[y, x] for a, b in NEIGHBOUR_OFFSETS]
            for y, x in positions
        ]
    )
    mean_magnitude = np.abs(differences[:, :4]).mean()
    counts = np.zeros((8, 10))
    for position, ring in zip(positions, differences, strict=True):
        large_count = (np.abs(ring) > mean_magnitude).sum()
        counts[
            3 * (plane[position] > 0) + int(large_count >= 2) + int(large_count >= 5),
            compute_arc_length(ring > 0),
        ] += 1
        counts[6, compute_arc_length(ring > mean_magnitude / 2)] += 1
        counts[7, compute_arc_length(ring < -mean_magnitude / 2)] += 1
    actual = compute_pattern_histograms(
        [(np.float32([plane.T]), 1), (np.float32([plane]), radius)], directed=True
    )
    actual = actual[0, 143:] ** 2
    np.testing.assert_allclose(actual[:80], counts.ravel() / len(positions), atol=1e-6)
    assert actual[80:].sum() == pytest.approx(1)


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 9, 14), (300, 4, 3)])
def test_pair_measures_match_haralick(shape):
    grey = np.random.default_rng(0).uniform(0, 7.9, shape).astype(np.float32)
    names = ["contrast", "homogeneity", "asm", "entropy"]
    expected = haralick(grey.astype(np.uint8), levels=8, value_range=(0, 7), measures=names)
    np.testing.assert_allclose(compute_coarse_measures(grey).swapaxes(0, 1), expected, atol=1e-5)


def test_band_texture_matches_definition():
    bands = np.random.default_rng(0).random((2, 4, 9, 12), np.float32)
    actual = compute_band_statistics(bands, np.ones((2, 1), np.float32), 2)[:, -32:-16]
    corner = bands[..., 1:, 1:]
    differences = np.dstack([corner - bands[..., :-1, 1:], corner - bands[..., 1:, :-1]])
    grey = differences.mean(axis=1, keepdims=True)
    chroma = differences - grey
    channels = [chroma, grey, np.roll(chroma, -1, axis=1)]
    size, *sizes = (np.sqrt((values**2).mean(axis=(2, 3)) + 1e-5) for values in channels)
    expected = [np.log(size), np.log(np.abs(chroma).mean(axis=(2, 3)) + 2e-3)]
    expected += [(chroma * channels[k + 1]).mean(axis=(2, 3)) / size / sizes[k] for k in (0, 1)]
    np.testing.assert_allclose(actual, np.hstack(expected), atol=1e-5)


def test_gradient_quantiles_match_full_sort():
    planes = np.random.default_rng(0).random((2, 11, 21), np.float32)
    diagonal, antidiagonal = (
        planes[:, 1:, 1:] - planes[:, :-1, :-1],
        planes[:, :-1, 1:] - planes[:, 1:, :-1],
    )
    lengths = np.sort(np.hypot(diagonal, antidiagonal).reshape(2, 200))
    expected = np.log(lengths[:, [20, 50, 100, 150, 180, 194, 199]] + 0.05)
    np.testing.assert_allclose(compute_gradient_quantiles([planes]), expected, atol=1e-5)


@given(
    arrays(np.uint8, st.tuples(st.just(2), st.integers(2, 20), st.integers(2, 20), st.just(3))),
    st.booleans(),
)
def test_intervals_are_finite_and_ordered(tiles, invariant):
    descriptor = replace(COLOUR, rotation_invariant=invariant)
    rows = descriptor.rows(tiles)
    intervals = descriptor.intervals(rows)
    assert intervals.shape == (2, len(descriptor.names))
    assert np.isin(rows, intervals.table).all()


@pytest.mark.parametrize("gain", [0.25, 0.5, 2])
def test_gain_changes_only_brightness_column(gain):
    change = np.abs(COLOUR.rows(TILES * np.float32(gain)) - COLOUR.rows(TILES))
    brightness = COLOUR.noise_gate[0] + 1
    assert change[:, brightness].max() < 5 * RESOLUTION
    assert np.delete(change, brightness, axis=1).mean() < RESOLUTION / 20


@pytest.mark.parametrize("descriptor", [GREY, COLOUR])
@pytest.mark.parametrize("shape", [(32, 32), (8, 20), (20, 9, 3), (32, 32, 1), (40, 32), (9, 9, 4)])
def test_array_fast_path_matches_raster_path(descriptor, shape):
    image = np.random.default_rng(0).integers(1, 256, shape, np.uint8)[::-1]
    full_box = Box(0, 0, *shape[1::-1])
    [actual], [expected] = (describe_images(descriptor, [image], box) for box in (None, full_box))
    if isinstance(expected, Exception):
        assert str(actual) == str(expected)
    else:
        assert (
            np.array_equal(actual.row, expected.row) and actual.size == expected.size == shape[:2]
        )


def test_rows_do_not_depend_on_batching():
    unbatched = np.vstack([COLOUR.rows(tile[None]) for tile in TILES])
    np.testing.assert_allclose(COLOUR.rows(TILES), unbatched, atol=1e-4)


def test_rotation_invariant_descriptor_ignores_90_degree_rotation():
    def measure_change(descriptor):
        rows = descriptor.rows(np.stack([TILES[2], np.rot90(TILES[2])]))
        return np.linalg.norm(rows[0] - rows[1])

    assert measure_change(replace(GREY, rotation_invariant=True)) < measure_change(GREY) / 5


def test_rotation_matches_scikit_image():
    tile = TILES[1, :20, :, 0].astype(np.float32)
    np.testing.assert_allclose(
        rotate_tiles(tile[None])[0], rotate(tile, -30, mode="reflect"), atol=0.01
    )


def test_only_tiles_that_would_clip_are_augmented():
    rows = extract_augmented_rows(COLOUR, np.stack([TILES[0] // 2, TILES[0] // 2 + 127]))
    assert (rows[:, 0] != rows[:, 1]).any(axis=1).tolist() == [False, True]


def test_large_image_row_is_mean_of_window_rows():
    np.testing.assert_allclose(
        describe_image(COLOUR, np.hstack(TILES)), COLOUR.rows(TILES).mean(axis=0), atol=1e-4
    )


def test_no_data_windows_are_skipped():
    image = np.hstack(TILES[..., 0]).astype(np.float32)
    image[:, 32:] = np.nan
    descriptor = Descriptor((32, 32), PixelFormat(dtype="float32"))
    np.testing.assert_allclose(
        describe_image(descriptor, image), describe_image(descriptor, image[:, :32])
    )
    assert "no data" in describe_images(descriptor, [image[:, 32:]])[0].cause


@pytest.mark.parametrize("scale", [np.uint16(257), np.uint16(16), np.float32(1 / 255)])
def test_rows_do_not_depend_on_bit_depth(scale):
    change = describe_image(COLOUR, TILES[0] * scale) - describe_image(COLOUR, TILES[0])
    assert np.abs(change).mean() < RESOLUTION / 20


def test_paper_method_gives_interval_vector_of_whole_image():
    image = np.random.default_rng(0).integers(0, 256, (300, 280), np.uint8)
    descriptor = choose_descriptor([image], method="paper")
    np.testing.assert_allclose(
        describe_image(descriptor, image), interval_vector(image).table, rtol=1e-6
    )


def test_choose_descriptor_detects_grey_and_uses_smaller_size():
    images = [np.zeros((size, size + 10, 3), np.uint8) for size in (2, 40, 90, 100)]
    assert choose_descriptor(images) == Descriptor((40, 50))
    assert choose_descriptor([*images, TILES[0]]).pixels.channels == 3


def test_value_range_and_gains_use_selected_bands_of_all_images():
    images = [np.full((16, 16, 4), [top, 30, 60000, 500], np.uint16) for top in (100, 3000)]
    pixels = choose_descriptor(images, bands=(1, 2)).pixels
    assert pixels == PixelFormat(4, (1, 2), (0, 4095), "uint16", (1, 100), (65, 1515))


@pytest.mark.parametrize("bands", [(), (0,), (4,), (1, 1)])
def test_invalid_bands_are_rejected(bands):
    with pytest.raises(BadInputError, match="bands"):
        PixelFormat(3, bands)


@dataclass(frozen=True)
class MaxIntensity(Extractor):
    name, version = "brightest", 1
    gains: np.ndarray = field(compare=False)

    def statistics(self, tiles, valid, pixels):
        return [Statistic("peak", pixels.planes(tiles, valid).max(axis=(2, 3)) * self.gains)]


def test_registered_custom_extractor_round_trips(monkeypatch):
    descriptor = replace(COLOUR, added=(MaxIntensity(np.float32([1, 2, 3])),))
    stored = hdf5.pack_tree("toy", 1, descriptor.to_tree())
    with pytest.raises(BadInputError, match="brightest"):
        Descriptor.from_tree(hdf5.unpack_tree(stored, "toy", 1))
    monkeypatch.setitem(EXTRACTORS, "brightest", f"{__name__}:MaxIntensity")
    restored = Descriptor.from_tree(hdf5.unpack_tree(stored, "toy", 1))
    expected = np.hstack([COLOUR.rows(TILES), TILES.max(axis=(1, 2)) / 255 * [1, 2, 3]])
    np.testing.assert_allclose(restored.rows(TILES), expected, rtol=1e-6)
    assert restored.names[-1] == "peak_2" and restored.columns == expected.shape[1]


def test_gabor_image_moments_match_lattice_moments():
    images = np.random.default_rng(0).standard_normal((40, 27, 38), np.float32)
    lattice = hexagonal_lattice(27, 38, sharp=True)
    filters = band_filters(GaborBank(), lattice)
    actual, expected = filters.image_moments(images), filters.moments(lattice.sample(images))
    np.testing.assert_allclose(actual.mean_square, expected.mean_square, rtol=1e-3)


@pytest.mark.parametrize(("shape", "sides"), [((48, 32), [32, 24]), ((32, 48), [24, 32])])
def test_window_is_transposed_if_fewer_cover_the_image(shape, sides):
    window_sizes, image = [], texture("wood", 1, 48)[: shape[0], : shape[1]]
    record_sizes = lambda windows, _: window_sizes.extend(windows.boxes[:, 2:].tolist())  # noqa: E731
    describe_images(Descriptor((32, 24)), [image], on_windows=record_sizes, allow_transpose=True)
    assert window_sizes == [sides] * 2


def test_default_dense_grid_has_one_row_per_cell():
    image = np.random.default_rng(0).random((64, 70, 3), np.float32)
    [grid] = MaxIntensity(np.float32([1, 1, 1])).compute_grids(image).values()
    assert grid.shape == (2, 3, 3)
    assert np.array_equal(grid[1, 0], image[32:, :32].max(axis=(0, 1)))
