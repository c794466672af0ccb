"""Compute descriptions from pixels: Gabor cells, regions, histograms and a covariance."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.hexagonal.colour import hls_cone, lab
from hexsym.hexagonal.gabor import GaborBank
from hexsym.hexagonal.gabor_bands import band_filters
from hexsym.hexagonal.lattice import LATTICES, Lattice, RowLattice
from hexsym.hexagonal.regions import region_features, segment
from hexsym.hexagonal.scale_space import Floats
from hexsym.images.picture import Picture
from hexsym.images.resizing import compute_area_weights
from hexsym.retrieval.descriptors.records import (
    CELL_SIZE,
    FREQUENCIES,
    GRID_SHAPES,
    ORIENTATIONS,
    PATTERN_BINS,
    batch_by_shape,
    make_description_dtype,
    pack_nibbles,
)

_BATCH_SIZE, _FILTER_BATCH_SIZE = 16, 4
"""Images described, and filtered, at once. Fewer add call overhead; more overflow the CPU cache."""
_ENERGY_SCALE, _STD_SCALE, _CHROMA_SCALE = (0.002, 0.08), (0.005, 0.5), (0.04, 1.1)
"""Cell values are stored on log scales: (the end of the linear range, the maximum)."""
_GABOR_CUTOFF = 0.08
"""Smaller filter gains are dropped. The error is below that of 4-bit quantisation."""
_MIN_REGION_AREA = 0.03
_PATTERN_THRESHOLD = 0.02
"""Lightness difference, on a scale of 0 to 1, below which two samples are equal."""
_MIN_CHROMA = 3 / 255
"""Below this chroma, hue is rounding noise."""
_HUE_BINS, _SATURATION_BINS, _VALUE_BINS = 16, 4, 4
_HUE_EDGES = 2 * np.pi / _HUE_BINS * np.arange(1, _HUE_BINS // 2)
_HUE_EDGE_NORMALS = np.array([-np.sin(_HUE_EDGES), 3**0.5 * np.cos(_HUE_EDGES)], np.float32).T
"""Normals of the hue bin edges in the plane (2 red - green - blue, green - blue)."""
_UPPER_TRIANGLE = ~np.tri(12, k=-1, dtype=bool)


def compute_descriptions(
    images: Sequence[Picture],
    *,
    lattice: str = "hexagonal",
    frequencies: Sequence[float] = FREQUENCIES,
) -> list[bytes]:
    """Compute each image's description, as the bytes of one record.

    ``lattice`` is "hexagonal", or "square" with the same sample count. ``frequencies`` are the
    five scales of the Gabor bank. An index always uses the defaults.

    >>> (description,) = compute_descriptions([Picture(np.zeros((20, 30, 3), np.uint8), 30, 20)])
    >>> tuple(description[:2])  # The grid shape.
    (13, 19)
    """
    bank = GaborBank(tuple(frequencies), ORIENTATIONS)
    descriptions: dict[int, bytes] = {}
    for indices, batch in batch_by_shape(images, _select_grid_shape, _BATCH_SIZE):
        records = _compute_records(batch, lattice, bank)
        descriptions.update(zip(indices, (record.tobytes() for record in records), strict=True))
    return [descriptions[index] for index in range(len(images))]


def _select_grid_shape(image: Picture) -> tuple[int, int]:
    return min(GRID_SHAPES, key=lambda grid: abs(math.log(image.aspect * grid[0] / grid[1])))


def _compute_records(images: list[Picture], lattice_name: str, bank: GaborBank) -> NDArray[Any]:
    """Return the description records of ``images`` that have the same grid shape."""
    grid = _select_grid_shape(images[0])
    records = np.zeros(len(images), make_description_dtype(*grid))
    make_lattice, size = LATTICES[lattice_name], (grid[0] * CELL_SIZE, grid[1] * CELL_SIZE)
    lattices = [make_lattice(*size, 1, sharp=True)]
    lattices += [make_lattice(*size, spacing) for spacing in (2, 4, CELL_SIZE)]
    results = []
    for start in range(0, len(images), _FILTER_BATCH_SIZE):
        chunk = slice(start, start + _FILTER_BATCH_SIZE)
        results.append(_compute_statistics(images[chunk], records[chunk], bank, lattices))
    colour_moments, energy, energy_square, rgb = map(np.concatenate, zip(*results, strict=True))
    del results
    records["grid"], records["neighbours"] = grid, lattices[0].degree
    _fill_cells(records["cells"], colour_moments, energy)
    _fill_regions(records["regions"], rgb, energy, energy_square, lattices[-1])
    return records


def _compute_statistics(
    images: list[Picture], records: NDArray[Any], bank: GaborBank, lattices: list[RowLattice]
) -> tuple[Floats, Floats, Floats, Floats]:
    """Fill the histograms and covariance of ``records``, and return the per-cell statistics.

    They are CIELAB's mean and mean square (images, 2, 3, rows, columns), the Gabor energy's mean
    and mean square, and RGB (images, 3, samples) on the last of ``lattices``.
    """
    (fine, medium, coarse, region_lattice), grid = lattices, records["cells"].shape[1:]
    size = fine.width, fine.height
    planes = np.empty((3, len(images), fine.height, fine.width), np.uint8)
    for image, pixels in zip(images, planes.transpose(1, 2, 3, 0), strict=True):
        original = Image.fromarray(image.pixels)
        pixels[:] = np.asarray(original.resize(size, Image.Resampling.HAMMING, reducing_gap=1))
    rgb = np.asarray(planes / np.float32(255), np.float32)
    records["colours"] = _quantise_to_uint8(np.sqrt(compute_colour_histograms(medium.sample(rgb))))
    rgb = region_lattice.sample(rgb).swapaxes(0, 1)

    colours = lab(planes)
    coarse_lightness = coarse.sample(colours[0])
    medium_colours, colours = medium.sample(colours), fine.sample(colours)
    records["covariance"] = _compute_log_covariances(medium_colours, medium)
    levels = (colours[0], fine), (medium_colours[0], medium), (coarse_lightness, coarse)
    patterns = list(itertools.starmap(compute_pattern_histograms, levels))
    records["patterns"] = _quantise_to_uint8(np.sqrt(patterns)).swapaxes(0, 1)
    row_weights = compute_area_weights(fine.rows, grid[0])
    samples = colours.reshape(3, -1, fine.rows, fine.columns)
    moments = np.array([row_weights @ samples, row_weights @ np.square(samples)])
    moments = moments @ compute_area_weights(fine.columns, grid[1]).T
    energy = band_filters(bank, fine, cutoff=_GABOR_CUTOFF).moments(colours[0], grid)
    return np.moveaxis(moments, 2, 0), energy.mean, energy.mean_square, rgb


def _fill_cells(cells: NDArray[Any], colour_moments: Floats, energy: Floats) -> None:
    mean, mean_square = colour_moments.transpose(1, 2, 0, 3, 4)
    std = _compress_range(np.sqrt(np.maximum(mean_square - np.square(mean), 0)), *_STD_SCALE)
    linear_range, maximum = _CHROMA_SCALE
    chroma = np.arcsinh(mean[1:] / linear_range) / math.asinh(maximum / linear_range)
    # Grey maps to exactly 127, so that rounding noise cannot choose between two levels.
    mean[1:] = (chroma + 1) * (127 / 255)
    cells["mean"] = np.moveaxis(_quantise_to_uint8(mean), 0, -1)
    cells["spread"] = np.moveaxis(_quantise_to_uint8(std), 0, -1)
    energy = energy.reshape(*cells.shape, -1)
    cells["energy"] = pack_nibbles(_compress_range(energy, *_ENERGY_SCALE))


def _fill_regions(
    regions: NDArray[Any], rgb: Floats, energy: Floats, energy_square: Floats, lattice: RowLattice
) -> None:
    colours = hls_cone(rgb.swapaxes(0, 1)).swapaxes(0, 1)
    labels = segment(colours, lattice, min_area=_MIN_REGION_AREA, max_regions=regions.shape[1])
    x, y = lattice.positions.T
    rows = (y * energy.shape[1] / lattice.height).astype(int)
    columns = (x * energy.shape[2] / lattice.width).astype(int)
    moments = energy[:, rows, columns], energy_square[:, rows, columns]
    features = region_features(labels, colours, *moments)
    filled = regions[:, : features.area.shape[1]]
    filled["area"] = _quantise_to_uint8(features.area)
    filled["colour"] = _quantise_to_uint8((features.colour + 1) * (127 / 255))
    filled["colour"] *= features.area[..., None] > 0
    filled["shape"] = pack_nibbles(np.sqrt(features.shape.reshape(*filled.shape, -1)))
    filled["texture"] = pack_nibbles(np.sqrt(features.texture.reshape(*filled.shape, -1)))


def _compress_range(values: Floats, linear_range: float, maximum: float) -> Floats:
    """Map [0, ``maximum``] to [0, 1] on a log scale that is linear below ``linear_range``."""
    logarithms = values / linear_range
    logarithms += 1
    np.log(logarithms, out=logarithms)  # Unlike log1p, log is vectorised on most processors.
    logarithms /= math.log1p(maximum / linear_range)
    return logarithms


def _quantise_to_uint8(fractions: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(fractions * 255).clip(0, 255), np.uint8)


def compute_colour_histograms(colours: NDArray[Any]) -> NDArray[np.float32]:
    """Return normalised HSV histograms (images, 256) of RGB ``colours`` (3, images, samples).

    >>> int(compute_colour_histograms(np.array([[[1.0]], [[0.0]], [[0.0]]])).argmax())
    15
    """
    red, green, blue = rgb = colours.reshape(3, -1)
    value = rgb.max(axis=0)
    chroma = value - rgb.min(axis=0)
    is_chromatic = chroma > _MIN_CHROMA
    saturation = chroma * is_chromatic / np.maximum(value, _MIN_CHROMA)
    # Counting the bin edges that a colour is beyond is faster than an arctangent.
    plane = np.array([2 * red - green - blue, green - blue])
    edge_count = (_HUE_EDGE_NORMALS @ plane >= 0).view(np.uint8).sum(axis=0, dtype=np.uint8)
    bins = (edge_count ^ (plane[1] < 0) * np.uint8(_HUE_BINS - 1)) * is_chromatic
    for channel, bin_count in (saturation, _SATURATION_BINS), (value, _VALUE_BINS):
        bins = bins * bin_count + np.minimum(channel * bin_count, bin_count - 1).astype(np.uint8)
    counts = [np.bincount(row, minlength=256) for row in bins.reshape(colours.shape[1:])]
    return np.asarray(np.divide(counts, colours.shape[2]), np.float32)


def compute_pattern_histograms(lightness: NDArray[Any], lattice: RowLattice) -> NDArray[np.float32]:
    """Return histograms (images, 2, 64) of local ternary patterns (Tan and Triggs).

    ``lightness`` is (images, samples). Bit d of a pattern is set if neighbour d is lighter (first
    histogram) or darker (second).

    >>> lattice = LATTICES["hexagonal"](8, 8, 1)
    >>> compute_pattern_histograms(np.zeros((1, len(lattice))), lattice)[0, :, 0].tolist()
    [1.0, 1.0]
    """
    padded, offsets = lattice.flattened(lightness, np.nan)
    values, half_degree = padded.ravel(), lattice.degree // 2
    lighter, darker = np.zeros((2, len(values)), np.uint8)
    # Each difference serves both of its samples. The NaN border is neither lighter nor darker.
    for direction, offset in enumerate(offsets):
        if offset > 0:
            difference = values[offset:] - values[:-offset]
            is_lighter = (difference > _PATTERN_THRESHOLD).view(np.uint8)
            is_darker = (difference < -_PATTERN_THRESHOLD).view(np.uint8)
            forward_bit = 1 << direction
            backward_bit = 1 << (direction + half_degree) % lattice.degree
            lighter[:-offset] += is_lighter * forward_bit
            darker[:-offset] += is_darker * forward_bit
            lighter[offset:] += is_darker * backward_bit
            darker[offset:] += is_lighter * backward_bit
    # bincount dominates the time, so one joint histogram counts both patterns.
    codes = (lighter * np.uint16(PATTERN_BINS) + darker).reshape(padded.shape)
    counts = np.array([np.bincount(row, minlength=PATTERN_BINS**2) for row in codes], np.float32)
    counts[:, 0] -= padded.shape[1] - len(lattice)
    joint_counts = counts.reshape(-1, PATTERN_BINS, PATTERN_BINS)
    weights = np.ones(PATTERN_BINS, np.float32) / len(lattice)
    return np.stack([joint_counts @ weights, weights @ joint_counts], axis=1, dtype=np.float32)


def _compute_log_covariances(colours: NDArray[Any], lattice: Lattice) -> NDArray[np.float64]:
    """Return log-Euclidean covariance descriptors (images, 78) of ``colours`` (3, images, samples).

    The 12 features are the colour channels, their gradients and their Laplacians.
    """
    directions, sample_count = lattice.directions, len(lattice)
    stencils = np.array([directions.real, directions.imag, np.ones(len(directions))], np.float32)
    stencils *= 4 / len(directions)
    features, covariances = np.empty((12, sample_count), np.float32), []
    for image in colours.swapaxes(0, 1):
        features[:3], derivatives = image, features[3:]
        differences = features[:3].take(lattice.neighbours, axis=1)
        differences -= image[:, None]
        np.matmul(stencils, differences, out=derivatives.reshape(3, 3, -1))
        np.sqrt(np.abs(derivatives, out=derivatives), out=derivatives)
        features -= features @ np.full((sample_count, 1), 1 / sample_count, np.float32)
        covariances.append(features @ features.T / sample_count)
    variances, axes = np.linalg.eigh(np.array(covariances, float))
    logarithms = (axes * np.log(variances.clip(0) + 1e-4)[:, None]) @ axes.mT
    return np.asarray(logarithms[:, _UPPER_TRIANGLE])
