"""Test whether a source file explains all pixels of a copy, at the copy's full resolution.

The copy is predicted from the source, tile by tile. Compressing the prediction with the copy's
settings estimates the local compression noise. A residual above that noise is a difference in
content, such as another digit, an annotation or the sensor noise of another exposure.
"""

import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.hexagonal.scale_space import Floats
from hexsym.images.box import Box
from hexsym.images.filters import smooth_binomial
from hexsym.images.formats.decoder import FLIPPED, MIRRORED, TRANSPOSED
from hexsym.images.raster import Raster, open_raster
from hexsym.images.value_range import scale_to_uint8
from hexsym.retrieval.duplicates.headers import Headers

type Area = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

_TILE_SIZE, _MCU_SIZE, _BLOCK_SIZE = 512, 16, 8
"""In pixels. Tiles are aligned to, and overlap by, JPEG minimum coded units (MCUs)."""

_PEAK_NOISE_FACTOR, _RMS_NOISE_FACTOR = 1.5, 1.5
"""Multiples of the simulated noise that a residual may reach, per block and overall. They allow
for the source's compression noise if both files derive from a third.
"""

_SAME_SIZE_NOISE_FACTOR = 1.25
"""The RMS factor for files of equal size, which may be two exposures from a tripod."""

_PEAK_NOISE_FLOOR, _RMS_NOISE_FLOOR, _RESAMPLED_NOISE_FLOOR = 2.5, 0.35, 1.2
"""Error from rounding and decoder differences, in levels of Y, Cb or Cr."""

_MAX_COLOUR_OFFSET, _MAX_COLOUR_GAIN, _COLOUR_GAIN_FLOOR = 0.8, 0.02, 0.05
"""Limits on a global colour transform, which codecs produce only by rounding: its offset in levels,
and the rest of it as a fraction of the image's contrast or saturation plus a floor in levels.
"""

_PEAK_CHROMA_TOLERANCE, _MEAN_CHROMA_TOLERANCE = 1.5, 0.75
"""Multiples of a block's finest chroma detail by which its pixels and its mean may differ, since
codecs subsample chroma with different filters.
"""

_BLOCK_MEAN_TOLERANCE, _MAX_OUTLIER_FRACTION = 0.15, 0.01
"""JPEG preserves each block's mean to half a quantisation step. Another exposure is detected by
the fraction of block means that deviate further than that and the rounding tolerance.
"""

_OBVIOUS_EXCESS, _MAX_LOW_CONTRAST_TILE_COUNT = 12, 3
"""Any excess rejects the copy. Reading continues only to find a difference worth displaying."""

_ALIASING_TOLERANCE = 0.06
"""Fraction of the finest detail by which two resamplers may differ. At twice this value, a comma
can pass for a full stop in 12-pixel text at half size.
"""

_CANDIDATE_QUALITIES, _MIN_QUANTISATION_RATIO, _MAX_GHOST_RATIO = range(50, 91, 5), 1.2, 0.6
"""JPEG ghost detection tries the qualities that are this much coarser than the file's. The correct
one has at most this ratio of on-grid to off-grid recompression error.
"""

_ALTERNATIVE_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BOX
_MAX_CORRECTION_WEIGHTS = np.array([0.6, 0.6, 1.5, 1.2])
"""Limits on a tile's x and y shift, in pixels, and on its blend from Lanczos to other filters."""

_ORIENTATION_STEPS = (
    (TRANSPOSED, Image.Transpose.TRANSPOSE),
    (MIRRORED, Image.Transpose.FLIP_LEFT_RIGHT),
    (FLIPPED, Image.Transpose.FLIP_TOP_BOTTOM),
)
"""The steps from stored to upright pixels, each with the EXIF orientations that need it."""


@dataclass(frozen=True)
class Residual:
    """The difference between a copy and its prediction from a source, in RMS grey levels.

    Attributes:
        is_noise: Whether the copy's compression and resampling explain the difference.
        difference_box: Otherwise, the location of a difference, unless it is global.
        is_recoloured: Whether a global change of tone or colour was measured.
        recompressed_rms: The residual after compressing the prediction; near 0 for a direct copy.
        typical_noise_rms: That compression's error on an offset block grid; 0 except for JPEG.
    """

    is_noise: bool
    difference_box: Box | None = None
    is_recoloured: bool = False
    rms: float = 0
    recompressed_rms: float = 0
    typical_noise_rms: float = 0


def measure_residual(
    source_path: str,
    area: Area,
    copy_path: str,
    headers: Headers,
    *,
    previous_quality: int | None = None,
) -> Residual:
    """Compare the file ``copy_path``, which has ``headers``, with ``area`` of ``source_path``.

    ``previous_quality`` is from :func:`estimate_previous_quality`.
    """
    sums, pixel_count, outlier_count, faint_differences = np.zeros(5), 0, 0, []
    chroma_energies, colour_moments = np.zeros((3, 2)), np.zeros((10, 10))
    previous_options = {"format": "JPEG", "quality": previous_quality} if previous_quality else {}
    compress = functools.partial(_compress_image, orientation=headers.orientation)
    with open_raster(source_path) as source, open_raster(copy_path) as target:
        left, top = round(area[0]), round(area[1])
        is_resampled = area != (left, top, left + target.width, top + target.height)
        is_same_size = (source.width, source.height) == (target.width, target.height)
        noise_factor = _SAME_SIZE_NOISE_FACTOR if is_same_size else _RMS_NOISE_FACTOR
        dc_steps = source.metadata.quantisation[:1] + target.metadata.quantisation[:1]
        has_grid = is_same_size and not is_resampled and headers.is_jpeg
        for box, actual, window, extent in _iterate_tiles(source, area, target):
            if is_resampled:
                predicted, tolerance = _predict_resampled(window, extent, actual)
            else:
                predicted, tolerance = window.crop(extent), np.zeros(actual.size[::-1], np.float32)
                if not headers.save_options:
                    differing = (np.asarray(predicted) != np.asarray(actual)).any(axis=2)
                    if differing.any():
                        blocks = _compute_block_maxima(differing)
                        return Residual(False, _find_difference_box(blocks, box))
                    continue
            expected = _to_ycbcr_planes(predicted)
            residual = _to_ycbcr_planes(actual) - expected
            compressed = compress(compress(predicted, previous_options), headers.save_options)
            noise = _to_ycbcr_planes(compressed) - expected
            if is_resampled and min(actual.size) > _MCU_SIZE:
                # Resampling is inexact at a tile's edge, which the overlapping tile covers.
                residual[:, :1] = residual[:, -1:] = residual[..., :1] = residual[..., -1:] = 0
            chroma_detail = expected[1:] - _blur_planes(expected[1:])
            excess = _compute_excess(residual, noise, tolerance, chroma_detail)
            if (max_excess := float(excess.max())) > 0:
                difference_box = _find_difference_box(excess.max(axis=0), box)
                faint_differences.append((max_excess, difference_box))
                if max_excess > _OBVIOUS_EXCESS:
                    return Residual(False, difference_box)
                if len(faint_differences) > _MAX_LOW_CONTRAST_TILE_COUNT:
                    return Residual(False, None, _has_colour_transform(colour_moments))
            if has_grid:
                tiles = (
                    _to_stored(tile, headers.orientation)
                    for tile in (predicted, compressed, actual)
                )
                outlier_count += _count_mean_outliers(*tiles, dc_step_sum=sum(dc_steps))
            typical_noise: Floats = np.zeros(0, np.float32)
            if headers.is_jpeg:
                typical_noise = _measure_off_grid_noise(
                    _to_stored(predicted, headers.orientation), headers.save_options
                )
            parts = residual[0], residual[0] - noise[0], typical_noise, noise[0], tolerance
            sums += [np.vdot(part, part) for part in parts]
            pixel_count += tolerance.size
            colour_moments += _compute_colour_moments(expected, residual, residual - noise)
            chroma_parts = residual[1:], noise[1:], chroma_detail
            chroma_energies += [np.einsum("cyx,cyx->c", part, part) for part in chroma_parts]
    is_recoloured = _has_colour_transform(colour_moments)
    if faint_differences:
        return Residual(False, max(faint_differences)[1], is_recoloured)
    rms_values = np.sqrt(sums / max(pixel_count, 1)).tolist()
    rms, recompressed_rms, typical_noise_rms, noise_rms, tolerance_rms = rms_values
    noise_floor = _RESAMPLED_NOISE_FLOOR if is_resampled else _RMS_NOISE_FLOOR
    is_noise = rms <= noise_factor * noise_rms + tolerance_rms + noise_floor
    is_noise &= outlier_count * _BLOCK_SIZE**2 <= _MAX_OUTLIER_FRACTION * pixel_count
    chroma_rms, chroma_noise_rms, chroma_detail_rms = np.sqrt(chroma_energies / max(pixel_count, 1))
    is_noise &= all(chroma_rms <= noise_factor * chroma_noise_rms + chroma_detail_rms + noise_floor)
    return Residual(
        is_noise and not is_recoloured,
        None,
        is_recoloured,
        rms,
        recompressed_rms,
        typical_noise_rms,
    )


def have_same_pixels(path: str, other_path: str, *, as_stored: bool = False) -> bool:
    """Return whether two files of one size decode to the same upright samples of the same type."""
    with (
        open_raster(path, as_stored=as_stored) as raster,
        open_raster(other_path, as_stored=as_stored) as other,
    ):
        row_count = max(1, _TILE_SIZE**2 // raster.width)
        is_comparable = raster.channels == other.channels or {raster.channels, other.channels} == {
            1,
            3,
        }
        return (
            raster.dtype == other.dtype
            and is_comparable
            and all(
                (band.pixels == other_band.pixels).all()
                for band, other_band in zip(
                    raster.bands(row_count), other.bands(row_count), strict=True
                )
            )
        )


def estimate_previous_quality(path: str, headers: Headers) -> int | None:
    """Return the lower quality of an earlier compression of a JPEG, by JPEG ghosts, or None."""
    with open_raster(path) as raster:
        x, y = (
            max(0, length - _TILE_SIZE // 2) // 2 // _MCU_SIZE * _MCU_SIZE
            for length in (raster.width, raster.height)
        )
        centre_crop = _to_rgb_image(raster.read(Box(x, y, _TILE_SIZE // 2, _TILE_SIZE // 2)).pixels)
    luminance, ratios = _to_ycbcr_planes(centre_crop)[0], {}
    for quality in _CANDIDATE_QUALITIES:
        options = {"format": "JPEG", "quality": quality}
        recompressed: Any = _compress_image(centre_crop, options)
        step = np.mean(recompressed.quantization[0])
        if step < _MIN_QUANTISATION_RATIO * headers.mean_quantisation_step:
            break
        off_grid_error = np.linalg.norm(_measure_off_grid_noise(centre_crop, options))
        on_grid_error = np.linalg.norm(_to_ycbcr_planes(recompressed)[0] - luminance)
        ratios[quality] = float(on_grid_error + 1) / float(off_grid_error + 1)
    # Divisors of the true quantisation steps also fit, so take the lowest matching quality.
    max_ratio = min(_MAX_GHOST_RATIO, 1.1 * min(ratios.values(), default=1))
    return next((quality for quality, ratio in ratios.items() if ratio < max_ratio), None)


def _iterate_tiles(
    source: Raster, area: Area, target: Raster
) -> Iterator[tuple[Box, Image.Image, Image.Image, Area]]:
    """Yield (box, tile of ``target``, window of ``source``, the tile's area in the window)."""
    # The readers buffer whole rows, so tiles of a wide file have fewer rows.
    height = _TILE_SIZE // (2 if source.width <= 4 * _TILE_SIZE else 4)
    is_flipped, is_mirrored = target.orientation in FLIPPED, target.orientation in MIRRORED
    rows, source_rows = _split_axis(target.height, area[1::2], source.height, height, is_flipped)
    columns, source_columns = _split_axis(
        target.width, area[::2], source.width, _TILE_SIZE, is_mirrored
    )
    scale_x, scale_y = (area[2] - area[0]) / target.width, (area[3] - area[1]) / target.height
    value_range = source.value_range
    for tile, window in zip(
        target.blocks(rows, columns), source.blocks(source_rows, source_columns), strict=True
    ):
        box, (x, y, width, height) = tile.box, window.box
        extent = (
            max(0, area[0] + box.x * scale_x - x),
            max(0, area[1] + box.y * scale_y - y),
            min(width, area[0] + box.right * scale_x - x),
            min(height, area[1] + box.bottom * scale_y - y),
        )
        actual = _to_rgb_image(scale_to_uint8(tile.pixels, target.value_range))
        yield box, actual, _to_rgb_image(scale_to_uint8(window.pixels, value_range)), extent


def _split_axis(
    length: int,
    source_span: tuple[float, ...],
    source_length: int,
    tile_size: int,
    is_reversed: bool,
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Split one axis of the target into spans; also return the source span that each one needs.

    If the stored axis ``is_reversed``, the MCU grid starts at the far end.
    """
    start, stop = source_span
    scale = (stop - start) / length
    step = _MCU_SIZE * max(1, round(tile_size / max(1, scale / 2) / _MCU_SIZE))
    margin = 3 * max(1, scale) + 1
    target_spans, source_spans = [], []
    for offset in range(0, max(1, length - _MCU_SIZE), step):
        end = min(length, offset + step + _MCU_SIZE)
        first, end = (length - end, length - offset) if is_reversed else (offset, end)
        target_spans.append((first, end))
        low, high = int(start + first * scale - margin), math.ceil(start + end * scale + margin)
        source_spans.append((max(0, low), min(source_length, high)))
    return sorted(target_spans), sorted(source_spans)


def _predict_resampled(
    window: Image.Image, extent: Area, actual: Image.Image
) -> tuple[Image.Image, Floats]:
    """Resize ``window`` with the shift and filter that fit ``actual``; also return a tolerance."""
    lanczos = window.resize(actual.size, Image.Resampling.LANCZOS, extent)
    grey, luminance = window.convert("L"), np.asarray(lanczos.convert("L"), np.float32)
    filter_differences = [
        np.asarray(grey.resize(actual.size, resampling, extent)) - luminance
        for resampling in _ALTERNATIVE_FILTERS
    ]
    padded = np.pad(luminance, 1, "edge")
    gradients = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    basis = np.stack([gradients[0] / 2, gradients[1] / 2, *filter_differences]).reshape(4, -1)
    error = (np.asarray(actual.convert("L")) - luminance).ravel()
    weights = np.linalg.solve(basis @ basis.T + 100 * np.eye(4), basis @ error)
    weights = weights.clip(-_MAX_CORRECTION_WEIGHTS, _MAX_CORRECTION_WEIGHTS)
    correction = weights.astype(np.float32) @ basis
    pixels = np.asarray(lanczos) + (correction.reshape(*luminance.shape, 1) + np.float32(0.5))
    tolerance = np.float32(_ALIASING_TOLERANCE) * (luminance - smooth_binomial(luminance))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), tolerance


def _compress_image(
    image: Image.Image, save_options: dict[str, Any], orientation: int = 1
) -> Image.Image:
    """Encode and decode an upright ``image`` as a file with that EXIF ``orientation`` stores it."""
    if not save_options:
        return image
    buffer = io.BytesIO()
    _to_stored(image, orientation).save(buffer, **save_options)
    image = Image.open(buffer, formats=[save_options["format"]])
    for orientations, step in _ORIENTATION_STEPS:
        image = image.transpose(step) if orientation in orientations else image
    return image


def _to_stored(image: Image.Image, orientation: int) -> Image.Image:
    for orientations, step in reversed(_ORIENTATION_STEPS):
        image = image.transpose(step) if orientation in orientations else image
    return image


def _compute_excess(
    residual: Floats, noise: Floats, tolerance: Floats, chroma_detail: Floats
) -> Floats:
    """Return the levels by which each block of each YCbCr plane exceeds what codecs explain."""
    chroma_peaks = _dilate_blocks(_compute_block_maxima(chroma_detail))
    peak_noise = _PEAK_NOISE_FACTOR * _compute_block_maxima(_blur_planes(noise))
    excess = _compute_block_maxima(_blur_planes(residual))
    excess -= _dilate_blocks(peak_noise + _compute_block_maxima(tolerance))
    excess[1:] -= _PEAK_CHROMA_TOLERANCE * chroma_peaks
    # Block means are accurate even where fine chroma detail is not.
    mean_noise = _PEAK_NOISE_FACTOR * _dilate_blocks(np.abs(_compute_block_means(noise[1:])))
    # A partial block at the edge averages out less noise, so it is padded with zeros.
    padding = [(0, 0), *((0, -length % _BLOCK_SIZE) for length in residual.shape[1:])]
    mean_excess = np.abs(_compute_block_means(np.pad(residual[1:], padding))) - mean_noise
    excess[1:] = np.maximum(excess[1:], mean_excess - _MEAN_CHROMA_TOLERANCE * chroma_peaks)
    return excess - np.float32(_PEAK_NOISE_FLOOR)


def _compute_colour_moments(*images: Floats) -> NDArray[np.float64]:
    """Return the second moments of 1 and of the block means of each plane of ``images``."""
    means = [mean.ravel() for planes in images for mean in _compute_block_means(planes)]
    variables = np.array([np.ones_like(means[0]), *means], float)
    return np.asarray(variables @ variables.T)


def _has_colour_transform(moments: NDArray[np.float64]) -> bool:
    """Return whether the residual depends on the colour, with and without the simulated noise.

    ``moments`` (10, 10) are those of the prediction and of both residuals.

    An edit of saturation, hue, white balance or contrast can be below the noise in every block. An
    affine regression of the residual on Y, Cb and Cr averages that noise out.
    """
    if not (block_count := moments[0, 0]):
        return False
    means = moments[0, 1:] / block_count
    covariance = moments[1:, 1:] / block_count - np.outer(means, means)
    weights = np.linalg.solve(covariance[:3, :3] + np.eye(3), covariance[:3, 3:])
    explained_rms = np.sqrt(np.abs((weights * covariance[:3, 3:]).sum(axis=0))).reshape(2, 3)
    luma_variance, *chroma_variances = covariance.diagonal()[:3].clip(0)
    contrasts = np.sqrt([luma_variance / 4, *[sum(chroma_variances)] * 2])
    chance_rms = np.sqrt(10 * covariance.diagonal()[3:].clip(0) / block_count).reshape(2, 3)
    has_gain = explained_rms > _MAX_COLOUR_GAIN * contrasts + _COLOUR_GAIN_FLOOR + chance_rms
    has_offset = np.abs(means[3:]).reshape(2, 3) > _MAX_COLOUR_OFFSET + chance_rms
    return bool((has_gain | has_offset).any(axis=1).all())


def _measure_off_grid_noise(image: Image.Image, save_options: dict[str, Any]) -> Floats:
    """Return the luminance error of compression on a shifted grid; unshifted, it is near 0."""
    shifted = Image.fromarray(np.pad(np.asarray(image), [(3, 0), (3, 0), (0, 0)], "edge"))
    error = _to_ycbcr_planes(_compress_image(shifted, save_options)) - _to_ycbcr_planes(shifted)
    return error[0, 3:, 3:]


def _count_mean_outliers(
    predicted: Image.Image, compressed: Image.Image, actual: Image.Image, *, dc_step_sum: int
) -> int:
    """Count the blocks whose mean differs by more than DC quantisation explains."""
    rows, columns = (length // _BLOCK_SIZE for length in actual.size[::-1])
    if not rows * columns:
        return 0

    def compute_means(image: Image.Image) -> Floats:
        extent = 0, 0, columns * _BLOCK_SIZE, rows * _BLOCK_SIZE
        return np.asarray(image.convert("F").reduce(_BLOCK_SIZE, extent))

    is_extreme = [255, *[0] * 254, 255] * 3
    clipped = compute_means(predicted.point(is_extreme)) + compute_means(actual.point(is_extreme))
    quantisation_error, actual_means = dc_step_sum / 2 / _BLOCK_SIZE, compute_means(actual)
    max_error = quantisation_error + max(_BLOCK_MEAN_TOLERANCE, quantisation_error / 4)
    is_outlier = np.abs(actual_means - compute_means(predicted)) > max_error
    # All pixels of a flat block round the same way, which the recompressed prediction reproduces.
    is_outlier &= np.abs(actual_means - compute_means(compressed)) > _BLOCK_MEAN_TOLERANCE
    return int(np.count_nonzero(is_outlier & (clipped == 0)))


def _to_rgb_image(pixels: NDArray[np.uint8]) -> Image.Image:
    channels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Image.fromarray(channels).convert("RGB")


def _to_ycbcr_planes(image: Image.Image) -> NDArray[np.float32]:
    return np.array([np.asarray(plane) for plane in image.convert("YCbCr").split()], np.float32)


def _blur_planes(planes: Floats) -> Floats:
    """Blur (..., height, width). Most compression noise is finer than the thinnest text stroke."""
    return smooth_binomial(planes.T).T


def _compute_block_means(planes: Floats) -> Floats:
    return np.array([Image.fromarray(plane).reduce(_BLOCK_SIZE) for plane in planes])


def _compute_block_maxima(planes: NDArray[Any]) -> NDArray[Any]:
    """Return the maximum absolute value in each block."""
    *leading_shape, height, width = planes.shape
    padded_shape = height + -height % _BLOCK_SIZE, width + -width % _BLOCK_SIZE
    padded = np.zeros((*leading_shape, *padded_shape), planes.dtype)
    np.abs(planes, out=padded[..., :height, :width])
    rows = padded.reshape(*leading_shape, -1, _BLOCK_SIZE, padded.shape[-1]).max(axis=-2)
    columns = [rows[..., offset::_BLOCK_SIZE] for offset in range(_BLOCK_SIZE)]
    return np.asarray(np.max(columns, axis=0))


def _dilate_blocks(blocks: Floats) -> Floats:
    """Apply a 3×3 maximum filter, since the two files' block grids may be offset."""
    padded = np.pad(blocks, [(0, 0), (1, 1), (1, 1)])
    padded = np.max([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], axis=0)
    return np.asarray(np.max([padded[..., :-2], padded[..., 1:-1], padded[..., 2:]], axis=0))


def _find_difference_box(excess: NDArray[Any], tile: Box) -> Box:
    """Return the bounding box of the blocks of ``tile`` with half the peak ``excess`` or more."""
    rows, columns = np.nonzero(excess >= excess.max() / 2)
    x, y = tile.x + _BLOCK_SIZE * int(columns.min()), tile.y + _BLOCK_SIZE * int(rows.min())
    width, height = (_BLOCK_SIZE * (int(np.ptp(indices)) + 1) for indices in (columns, rows))
    return Box(x, y, width, height).clip(tile.right, tile.bottom)
