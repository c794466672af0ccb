"""Classical extractors: GLCM, Gabor, intensity and colour statistics, and the interval vector."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.binary_patterns import compute_pattern_histograms
from hexsym.features.extractor import Extractor, Statistic, ValidMask, get_chunk_pixel_count
from hexsym.features.pixel_format import PixelFormat
from hexsym.hexagonal.gabor import GaborBank
from hexsym.hexagonal.gabor_bands import BandFilters, band_filters
from hexsym.hexagonal.lattice import hexagonal_lattice
from hexsym.images.value_range import scale_to_uint8
from hexsym.runtime.memory import cache_plans
from hexsym.runtime.serialization import stored_keys
from hexsym.texture.measures import COARSE_LEVEL_COUNT, compute_coarse_measures

Floats = NDArray[np.float32]

RESOLUTION = 0.01
"""Smallest meaningful difference in a statistic, however small its variance in training."""
HEADROOM = 16
"""Values up to this multiple of the white level are kept, so brighter images do not clip."""

_ILLUMINATION_STD = 0.3
"""Change in log brightness that counts as one unit of normal variation."""
_PIXEL_BYTES, _BAND_BYTES = 180, 45
"""Working memory per pixel, and the increment per band."""
_CENTRE_CROP_SIZE = 64
_ORIENTATION_COUNT = 6
_MIN_DECIMATED_SIZE = 32
"""Smaller pyramid levels are not decimated for binary patterns, which gives more samples."""
_QUANTILE_SAMPLE_SIZE = 2048
_QUARTER = np.float32(0.25)
_INTENSITY_QUANTILES = (0.002, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.998)
_GRADIENT_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.995)
_BAND_QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)


@stored_keys(levels="levels", directed="directed")
@dataclass(frozen=True)
class TextureStatistics(Extractor):
    """GLCM, Gabor, local binary pattern, intensity and colour statistics.

    Tiles are standardised to mean 0 and variance 1, so only one column depends on exposure, and
    are measured at each level of a dyadic pyramid.

    Attributes:
        levels: Number of pyramid levels.
        directed: Whether to include orientation-dependent features.
    """

    name, version = "texture statistics", 1

    levels: int
    directed: bool

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        bands = pixels.planes(tiles, valid, headroom=HEADROOM)
        if min(bands.shape[2:]) < (min_size := 2 ** (self.levels + 1)):
            padding = [max(min_size - size, 0) for size in bands.shape[2:]]
            bands = np.pad(bands, [(0, 0), (0, 0), *((0, n) for n in padding)], "symmetric")
        return compute_texture_statistics(bands, self.levels, directed=self.directed)

    def memory(self, pixels: int, channels: int) -> int:
        bytes_per_pixel = _PIXEL_BYTES + _BAND_BYTES * channels
        return pixels * bytes_per_pixel if pixels > get_chunk_pixel_count(channels) else 0


@dataclass(frozen=True)
class NoiseStatistics(Extractor):
    """Greyscale texture statistics of a tile's centre, to detect noise for other extractors."""

    name, version = "noise statistics", 1

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        # Aligned with JPEG's 8 x 8 blocks.
        top, left = (max(size - _CENTRE_CROP_SIZE, 0) // 16 * 8 for size in tiles.shape[1:3])
        centre = np.s_[:, top : top + _CENTRE_CROP_SIZE, left : left + _CENTRE_CROP_SIZE]
        mask = None if valid is None else valid[centre]
        statistics = TextureStatistics(2, True).statistics(tiles[centre], mask, pixels)
        return [statistic for statistic in statistics if statistic.family != "bands"]


@dataclass(frozen=True)
class IntervalVector(Extractor):
    """The texture paper's 256 intervals, from the intensity GLCMs at four angles."""

    name, version = "interval vector", 1

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        from hexsym.texture.intervals import interval_vector

        grey = scale_to_uint8(pixels.planes(tiles).mean(axis=1), (0, 1))
        vector = interval_vector(grey, mask=valid)
        return [Statistic("level", vector.lower, vector.upper)]


def count_pyramid_levels(size: int) -> int:
    """Return the pyramid depth for tiles whose shorter side is ``size``: 2 to 5, down to 16 pixels.

    >>> count_pyramid_levels(8), count_pyramid_levels(32), count_pyramid_levels(200)
    (2, 2, 4)
    """
    return min(max(size.bit_length() - 4, 2), 5)


def estimate_noise_coherence(pixel_count: int) -> float:
    """Return an upper bound on the coherence of white noise with ``pixel_count`` pixels."""
    return 0.02 + 4 / math.sqrt(pixel_count)


def compute_texture_statistics(bands: Floats, levels: int, *, directed: bool) -> list[Statistic]:
    """Compute the feature families of ``bands`` (n, bands, height, width); white is 1 / HEADROOM.

    Height and width are at least ``2 ** (levels + 1)``.
    """
    tile_count, band_count, height, width = bands.shape
    grey = (bands.mean(axis=1) if band_count > 1 else bands).reshape(tile_count, -1)
    # Subtracting one pixel first makes a uniform tile exactly 0.
    flat = grey - grey[:, :1]
    shift = np.add.reduce(flat, axis=1, keepdims=True) / (height * width)
    flat -= shift
    mean = grey[:, :1] + shift + 1e-5 / HEADROOM
    std = _compute_rms(flat) + 1e-5 * mean
    flat /= std

    standardised = flat.reshape(tile_count, height, width)
    pyramid = _build_pyramid(standardised, levels)
    contrast = std / mean
    intensity_features = [
        _compute_coherence(flat, width),
        np.log(mean) * (RESOLUTION / _ILLUMINATION_STD),
        np.log(contrast),
        *compute_intensity_quantiles(standardised, contrast),
        compute_gradient_quantiles(pyramid),
    ]
    statistics = [
        _compute_glcm_intervals(pyramid[1:3]),
        *_compute_gabor_statistics(standardised, levels, directed),
        Statistic("patterns", _compute_pattern_features(pyramid, directed)),
        Statistic("tones", np.concatenate(intensity_features, axis=1)),
    ]
    if band_count > 1:
        statistics.append(Statistic("bands", compute_band_statistics(bands, mean, levels)))
    return statistics


def _compute_coherence(flat: Floats, width: int) -> Floats:
    """Return the largest absolute lag-1 autocorrelation in four directions; 0 for a blank tile."""
    sums = [np.vecdot(flat[:, lag:], flat[:, :-lag]) for lag in (1, width - 1, width, width + 1)]
    return np.asarray(np.maximum.reduce(np.abs(sums))[:, None] / flat.shape[1])


def _compute_glcm_intervals(pyramid: list[Floats]) -> Statistic:
    """Return the [min, max] over four angles of log GLCM measures, at each level of ``pyramid``."""
    tables = []
    for planes in pyramid:
        flat = planes.reshape(len(planes), -1)
        # The grey levels span two standard deviations either way.
        grey = flat * (COARSE_LEVEL_COUNT / 4 / (_compute_rms(flat) + 1e-3))
        grey += COARSE_LEVEL_COUNT / 2
        grey.clip(0, COARSE_LEVEL_COUNT - 1, grey)
        tables.append(compute_coarse_measures(grey.reshape(planes.shape)))
    measures = np.log(np.concatenate(tables, axis=2) + 0.01)
    return Statistic("glcm", np.minimum.reduce(measures), np.maximum.reduce(measures))


def _compute_gabor_statistics(standardised: Floats, levels: int, directed: bool) -> list[Statistic]:
    """Return the [min, max] and mean over orientations of log energy and log RMS-to-mean ratio."""
    moments = _get_gabor_filters(*standardised.shape[1:], levels).image_moments(standardised)
    log_moments = np.concatenate([moments.mean, np.sqrt(moments.mean_square)], axis=3)[:, 0, 0]
    # Orientations go first: NumPy is slow to reduce a short last axis.
    log_moments = np.log(np.add(log_moments.transpose(2, 0, 1), 2e-3, order="C"))
    scale_count = moments.mean.shape[3]
    energy = log_moments[..., :scale_count]
    log_moments[..., scale_count:] -= energy
    scalars = np.add.reduce(log_moments) / _ORIENTATION_COUNT
    if directed:
        scalars = np.concatenate([scalars, energy.transpose(1, 2, 0).reshape(len(scalars), -1)], 1)
    return [
        Statistic("gabor", np.minimum.reduce(log_moments), np.maximum.reduce(log_moments)),
        Statistic("gabor", scalars),
    ]


@cache_plans(2)
def _get_gabor_filters(height: int, width: int, levels: int) -> BandFilters:
    # Half an octave apart. In large tiles the finest scale would double the time for no gain.
    scales = range(levels > 2, 2 * levels + 2)
    bank = GaborBank(tuple(0.38 * 2 ** (-scale / 2) for scale in scales), _ORIENTATION_COUNT)
    return band_filters(bank, hexagonal_lattice(height, width, sharp=True), cutoff=0.1)


def _compute_pattern_features(pyramid: list[Floats], directed: bool) -> Floats:
    levels = [(pyramid[0], 1)]
    for finer, planes in itertools.pairwise(pyramid):
        if min(planes.shape[1:]) < _MIN_DECIMATED_SIZE:
            levels.append((_average_2x2_blocks(finer, 1), 2))
        else:
            levels.append((planes, 1))
    return compute_pattern_histograms(levels, directed=directed)


def _compute_rms(flat: Floats) -> Floats:
    return np.asarray(np.sqrt(np.vecdot(flat, flat)[:, None] / flat.shape[1]))


def _build_pyramid(planes: Floats, levels: int) -> list[Floats]:
    pyramid = [planes]
    while len(pyramid) < levels:
        pyramid.append(_average_2x2_blocks(pyramid[-1], 2))
    return pyramid


def _average_2x2_blocks(planes: Floats, stride: int) -> Floats:
    """Average the complete 2 x 2 blocks at ``stride`` along the last two axes."""
    rows = planes[..., :-1:stride, :] + planes[..., 1::stride, :]
    return (rows[..., :-1:stride] + rows[..., 1::stride]) * _QUARTER


def compute_intensity_quantiles(standardised: Floats, contrast: Floats) -> tuple[Floats, Floats]:
    """Return 11 intensity quantiles, in standard deviations and as log ratios to the mean.

    ``standardised`` is (n, height, width); ``contrast`` (n, 1) is the original coefficient of
    variation.
    """
    quantiles = _compute_quantiles(_subsample_pixels(standardised), _INTENSITY_QUANTILES)
    return np.arcsinh(quantiles), np.log(np.maximum(quantiles * contrast + 1, 0) + 0.05)


def compute_gradient_quantiles(pyramid: Sequence[Floats]) -> Floats:
    """Return 7 log quantiles of the Roberts gradient magnitude per level (n, height, width)."""
    quantiles = []
    for planes in pyramid:
        tile_count, height, width = planes.shape
        # On flattened rows each difference is one subtraction; the sample skips row boundaries.
        flat = planes.ravel()
        squares = np.empty(len(flat), np.float32)
        diagonal = np.subtract(flat[width + 1 :], flat[: -width - 1], out=squares[: -width - 1])
        antidiagonal = flat[1:-width] - flat[width:-1]
        diagonal *= diagonal
        antidiagonal *= antidiagonal
        diagonal += antidiagonal
        sample = squares.reshape(tile_count, -1).take(_get_interior_indices(height, width), axis=1)
        # Non-negative floats have the order of their bit patterns, and integers sort faster.
        quantiles.append(_compute_quantiles(sample.view(np.int32), _GRADIENT_QUANTILES))
    return np.asarray(np.log(np.sqrt(np.concatenate(quantiles, axis=1).view(np.float32)) + 0.05))


def compute_band_statistics(bands: Floats, mean: Floats, levels: int) -> Floats:
    """Compute colour features of ``bands`` (n, bands, height, width) with joint ``mean`` (n, 1).

    Per band: quantiles of its chroma and of its normalised difference from the next band (such as
    NDVI), and its texture at each level. For all bands: a joint histogram of intensity and the
    first two cosine components of the spectrum.
    """
    tile_count, band_count = bands.shape[:2]
    pyramid = _build_pyramid(bands / mean[:, :, None, None], levels)
    pixels = _subsample_pixels(pyramid[1])
    grey = np.add.reduce(pixels, axis=1, keepdims=True) / band_count
    # The constant suppresses the chroma noise of dark pixels.
    chroma = (pixels - grey) / (grey + 0.1)
    next_bands = np.concatenate([pixels[:, 1:], pixels[:, :1]], axis=1)
    differences = (pixels - next_bands) / (pixels + next_bands + 0.2)
    histogram = _compute_colour_histogram(chroma, grey[:, 0])
    parts = [
        np.arcsinh(6 * _compute_quantiles(chroma, _BAND_QUANTILES)),
        np.arcsinh(8 * _compute_quantiles(differences, _BAND_QUANTILES)),
        histogram,
        _compute_band_texture(pyramid),
    ]
    return np.concatenate([part.reshape(tile_count, -1) for part in parts], axis=1)


def _compute_colour_histogram(chroma: Floats, grey: Floats) -> Floats:
    band_count = chroma.shape[1]
    # For red, green and blue these two cosines are red-blue and green-magenta.
    angles = np.pi * np.outer([1, 2], np.arange(band_count) + 0.5) / band_count
    cosines = (np.cos(angles) * 2 / band_count).astype(np.float32)
    contrasts = np.arcsinh(8 * cosines @ chroma)
    first = _assign_soft_bins(contrasts[:, 0] * 1.1, 7)
    second = _assign_soft_bins(contrasts[:, 1] * 1.1, 5)
    pairs = _assign_soft_bins(2 * grey - 2, 3)[:, :, None] * second[:, None]
    counts = pairs.reshape(len(grey), -1, grey.shape[1]) @ first.swapaxes(1, 2)
    return np.asarray(np.sqrt(counts / np.float32(grey.shape[1])))


def _assign_soft_bins(values: Floats, bin_count: int) -> Floats:
    """Interpolate ``values`` linearly between unit-spaced bins centred on 0.

    With hard bins, a slight tint of a uniform surface would change the whole histogram.
    """
    radius = bin_count // 2
    centres = np.arange(-radius, radius + 1, dtype=np.float32)[:, None]
    return np.asarray(np.maximum(1 - np.abs(values.clip(-radius, radius)[:, None] - centres), 0))


def _compute_band_texture(pyramid: list[Floats]) -> Floats:
    """Return chroma gradient magnitudes and their correlations, (n, levels, 4, bands).

    The correlations are with the intensity and with the next band. ``pyramid`` is overwritten.
    """
    tile_count, band_count = pyramid[0].shape[:2]
    means: Floats = np.zeros((5, tile_count, len(pyramid), band_count), np.float32)
    for level, bands in enumerate(pyramid):
        height, width = bands.shape[2:]
        chroma = bands.reshape(tile_count, band_count, -1)
        grey = np.full((1, band_count), 1 / band_count, np.float32) @ chroma
        chroma -= grey
        squares, magnitudes, grey_products, next_products, grey_squares = means[:, :, level]
        for lag in (width, 1):
            differences = _compute_lag_differences(chroma, lag, width)
            grey_differences = _compute_lag_differences(grey, lag, width)
            squares += np.vecdot(differences, differences)
            grey_products += np.vecdot(differences, grey_differences)
            next_products[:, :-1] += np.vecdot(differences[:, :-1], differences[:, 1:])
            next_products[:, -1] += np.vecdot(differences[:, -1], differences[:, 0])
            grey_squares += np.vecdot(grey_differences, grey_differences)
            magnitudes += np.einsum("nbx->nb", np.abs(differences, out=differences))
        means[:, :, level] /= 2 * (height - 1) * (width - 1)
    squares, magnitudes, grey_products, next_products, grey_squares = means
    rms, grey_rms = np.sqrt(squares + 1e-5), np.sqrt(grey_squares + 1e-5)
    measures = [
        np.log(rms),
        np.log(magnitudes + 2e-3),
        grey_products / (rms * grey_rms),
        next_products / (rms * np.roll(rms, -1, axis=2)),
    ]
    return np.stack(measures, axis=2)


def _compute_lag_differences(flat: Floats, lag: int, width: int) -> Floats:
    """Return each pixel minus the one ``lag`` earlier, excluding the first row and column."""
    differences: Floats = flat[..., width:] - flat[..., width - lag : -lag]
    differences[..., ::width] = 0
    return differences


def _subsample_pixels(planes: Floats) -> Floats:
    """Return a copy of a regular sample of each plane's pixels."""
    stride = _compute_sample_stride(*planes.shape[-2:])
    return planes.reshape(*planes.shape[:-2], -1)[..., ::stride].copy()


@functools.lru_cache(64)
def _compute_sample_stride(height: int, width: int) -> int:
    """Return a stride coprime with ``width``, so that the sample covers all columns."""
    min_stride = max(height * width // _QUANTILE_SAMPLE_SIZE, 1)
    return next(n for n in itertools.count(min_stride) if math.gcd(n, width) == 1)


@cache_plans(16)
def _get_interior_indices(height: int, width: int) -> NDArray[np.intp]:
    """Return flat indices of a regular sample that excludes the last row and column."""
    stride = _compute_sample_stride(height - 1, width - 1)
    indices = np.arange(0, (height - 1) * (width - 1), stride)
    return np.asarray(indices + indices // (width - 1))


def _compute_quantiles(values: NDArray[Any], fractions: tuple[float, ...]) -> NDArray[Any]:
    """Return quantiles along the last axis, which is sorted in place."""
    values.sort()
    return values.take(_get_quantile_indices(fractions, values.shape[-1]), axis=-1)


@functools.lru_cache(64)
def _get_quantile_indices(fractions: tuple[float, ...], length: int) -> NDArray[np.intp]:
    return np.array([int(fraction * length) for fraction in fractions])
