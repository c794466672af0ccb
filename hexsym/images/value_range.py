"""Estimation of an image's black and white levels, and intensity scaling."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ValueRange = tuple[float, float]
"""The (black, white) levels."""

STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MIN_SPAN_FRACTION = 1 / 16
"""Data that spans a smaller fraction of a standard range would have too little contrast in it."""
_TAIL_DIVISOR = 200
"""One value in this many, at either end of the distribution, may be an outlier."""
_FLOAT_OUTLIER_SPANS, _HOT_PIXEL_SPANS = 64, 2
"""A rare float, or a hot pixel, is an outlier if it is this many spans beyond the inliers."""
HOT_PIXEL_SIZE = 4
"""Hot or stuck pixels, rows and columns are narrower than this many pixels."""
_SAMPLE_SIZE = 1 << 14


class ValueStatistics(NamedTuple):
    """Statistics of an image's valid values.

    Attributes:
        extremes: (channels, 2), the minimum and maximum, excluding outliers.
        sample: (channels, n), values sampled on a regular grid, sorted in ascending order.
    """

    extremes: NDArray[np.float64]
    sample: NDArray[Any]

    def get_quantile(self, channels: slice | list[int], quantile: float = 0.5) -> float:
        """Return the mean over ``channels`` of their ``quantile``, or 0 for an empty sample."""
        if not (sample_size := self.sample.shape[1]):
            return 0.0
        return float(self.sample[channels, int(quantile * sample_size)].mean(dtype=float))


def get_full_scale(dtype: np.dtype[Any]) -> int:
    """Return the value of white, or of full opacity, in ``dtype``: its maximum, or 1 for floats."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def infer_value_range(minimum: float, maximum: float) -> ValueRange:
    """Infer the (black, white) levels of data with the given ``minimum`` and ``maximum``.

    The result is the smallest of [0, 1] and the 8, 10, 12, 14 and 16-bit ranges that contains the
    data. Data that fits none, such as elevations or temperatures, uses its extremes.

    >>> infer_value_range(3, 3900), infer_value_range(0.1, 0.9), infer_value_range(-40, 55)
    ((0.0, 4095.0), (0.0, 1.0), (-40.0, 55.0))
    """
    white = next((white for white in STANDARD_WHITE_LEVELS if maximum <= white), None)
    span = maximum - minimum
    if white and minimum >= 0 and (span == 0 or span >= white * _MIN_SPAN_FRACTION):
        return 0.0, float(white)
    if span == 0:
        return float(min(minimum, 0)), float(max(maximum, 0))
    return float(minimum), float(maximum)


def compute_value_statistics(
    bands: Iterable[tuple[NDArray[Any], NDArray[np.bool_] | None]], value_count: int
) -> ValueStatistics:
    """Compute the statistics of an image with ``value_count`` values, in one pass.

    ``bands`` yields pixels (height, width, channels) and their validity mask. Outliers are excluded
    from the extremes, since one hot pixel or radar echo would otherwise make the image black.

    >>> image = np.arange(1600).reshape(40, 40, 1) % 101
    >>> image[5, 5] = 65535
    >>> compute_value_statistics([(image, None)], image.size).extremes.tolist()
    [[0.0, 100.0]]
    """
    step, y = max(1, math.isqrt(value_count // _SAMPLE_SIZE)) | 1, 0
    minima, maxima, robust_minima, robust_maxima, sample = [], [], [], [], []
    for pixels, valid in bands:
        grid, y = np.s_[-y % step :: step, ::step], y + len(pixels)
        sampled = pixels[grid].copy()  # A view would keep the whole band in memory.
        sample.append(
            sampled.reshape(-1, sampled.shape[2]) if valid is None else sampled[valid[grid]]
        )
        if (values := pixels if valid is None else pixels[valid][None]).size:
            # Reducing rows first is many times faster than reducing both axes at once.
            minima.append(values.min(axis=0).min(axis=0))
            maxima.append(values.max(axis=0).max(axis=0))
        # A feature wider than a hot pixel covers the diagonal of some square of this size.
        rows, columns = (length - length % HOT_PIXEL_SIZE for length in pixels.shape[:2])
        diagonal = [
            np.s_[k:rows:HOT_PIXEL_SIZE, k:columns:HOT_PIXEL_SIZE] for k in range(HOT_PIXEL_SIZE)
        ]
        squares = np.stack([pixels[index] for index in diagonal])
        if valid is not None:
            squares = squares[:, None, np.all([valid[index] for index in diagonal], axis=0)]
        if squares.size:
            robust_minima.append(squares.max(axis=0).min(axis=0).min(axis=0))
            robust_maxima.append(squares.min(axis=0).max(axis=0).max(axis=0))
    sorted_sample = np.concatenate(sample).T
    # For 8 and 16-bit values, the stable sort is a radix sort.
    sorted_sample = np.sort(sorted_sample, stable=sorted_sample.itemsize <= 2)
    if not minima:
        return ValueStatistics(np.zeros((len(sorted_sample), 2)), sorted_sample)
    extremes = _merge_ranges(minima, maxima)
    if not (sample_size := sorted_sample.shape[1]):
        return ValueStatistics(extremes, sorted_sample)
    tail_size = sample_size // _TAIL_DIVISOR
    low, high = sorted_sample[:, tail_size], sorted_sample[:, -1 - tail_size]
    is_unit_range = ((extremes >= 0) & (extremes <= 1)).all(axis=1, keepdims=True)
    robust_range = _merge_ranges([low, *robust_minima], [high, *robust_maxima])
    outlier_rules = [(robust_range, _HOT_PIXEL_SPANS)]
    if sorted_sample.dtype.kind == "f":
        outlier_rules.append((_merge_ranges([low], [high]), _FLOAT_OUTLIER_SPANS))
    for inlier_range, max_spans in outlier_rules:
        span = np.ptp(inlier_range, axis=1, keepdims=True)
        is_outlier = (np.abs(extremes - inlier_range) > max_spans * span) & (span > 0)
        extremes = np.where(is_outlier & ~is_unit_range, inlier_range, extremes)
    return ValueStatistics(extremes, sorted_sample)


def _merge_ranges(minima: list[NDArray[Any]], maxima: list[NDArray[Any]]) -> NDArray[np.float64]:
    return np.stack([np.min(minima, axis=0), np.max(maxima, axis=0)], axis=1).astype(np.float64)


def normalise(pixels: NDArray[Any], value_range: ValueRange) -> NDArray[np.float32]:
    """Scale ``pixels`` linearly from ``value_range`` to float32 in [0, 1], with clipping.

    >>> normalise(np.array([0, 50, 200]), (0, 100))
    array([0. , 0.5, 1. ], dtype=float32)
    """
    black, white = map(float, value_range)
    if pixels.dtype == np.uint8 and black == 0 and 255 <= white < 1e38:
        floats = pixels.astype(np.float32)
        floats /= white
        return floats
    # Subtract in the input's precision: float32 would lose a small signal on a large offset.
    min_dtype = np.float32 if max(-black, white) < 1e38 else np.float64
    scaled = np.subtract(pixels, black, dtype=np.result_type(pixels.dtype, min_dtype))
    with np.errstate(over="ignore", under="ignore"):
        scaled /= white - black
    return np.asarray(np.clip(scaled, 0, 1, out=scaled), np.float32)


def scale_to_uint8(pixels: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    """Scale ``pixels`` linearly from ``value_range`` to [0, 255], with rounding and clipping.

    >>> scale_to_uint8(np.array([0, 2048, 4095]), (0, 4095))
    array([  0, 128, 255], dtype=uint8)
    """
    if pixels.dtype == np.uint8 and value_range == (0, 255):
        return pixels
    return (normalise(pixels, value_range) * 255 + 0.5).astype(np.uint8)
