"""Image quality measures: sharpening, clipping and text stroke width."""

import math

import numpy as np
from PIL import Image

from hexsym.hexagonal.scale_space import Floats
from hexsym.images.filters import smooth_binomial

_CENTRE_CROP_SIZE = 512
"""Side length of the central region that is tested for sharpening."""
_MIN_GAIN, _MAX_GAIN_EXPONENT, _MIN_CORRELATION = 1.1, 3.5, 0.9

_PAPER_LEVEL_RANGE, _MIN_PAPER_FRACTION = 25, 0.7
"""The range of grey levels of paper, and the fraction of a printed page that is paper."""


def is_sharpened(sharp: Image.Image, soft: Image.Image) -> bool:
    """Return whether greyscale ``sharp`` is a sharpened version of ``soft``, of the same size.

    Sharpening preserves the finest band, where its gain levels off. Blurring removes that band, or
    attenuates it by at least four times as many decibels as the octave below.
    """
    if min(sharp.size) < 32:
        return False
    fine, coarse = _compute_frequency_bands(sharp)
    other_fine, other_coarse = _compute_frequency_bands(soft)
    norm = np.linalg.norm
    gain = norm(coarse) / (norm(other_coarse) + 1e-6)
    return bool(
        gain > _MIN_GAIN
        and np.vdot(fine, other_fine) > _MIN_CORRELATION * norm(fine) * norm(other_fine)
        and norm(fine) < gain**_MAX_GAIN_EXPONENT * norm(other_fine)
    )


def _compute_frequency_bands(grey: Image.Image) -> tuple[Floats, Floats]:
    """Return the two finest octave bands of the image centre, divided by its global contrast."""
    x, y = (max(0, length - _CENTRE_CROP_SIZE) // 2 for length in grey.size)
    levels = np.asarray(grey.crop((x, y, grey.width - x, grey.height - y)), np.float32)
    blurred = smooth_binomial(levels)
    fine, downsampled = levels - blurred, smooth_binomial(blurred)[::2, ::2]
    coarse = smooth_binomial(downsampled)
    contrast = smooth_binomial(smooth_binomial(coarse[::2, ::2])).std() + np.float32(1)
    return (fine - smooth_binomial(fine))[2:-2, 2:-2] / contrast, (downsampled - coarse) / contrast


def measure_clipped_fraction(image: Image.Image) -> float:
    """Return the fraction of values at the ends of their channel's range."""
    histograms = np.reshape(image.histogram(), (3, 256)) / (image.width * image.height)
    total = 0.0
    for histogram in histograms:
        low, high = np.searchsorted(histogram.cumsum(), [0.001, 0.999])
        positions = (np.arange(256) - low) / max(int(high - low), 1)
        total += histogram @ np.clip(1 - np.minimum(positions, 1 - positions) / 0.03, 0, 1)
    return total / 3


def measure_stroke_width(grey: Image.Image) -> float:
    """Return the typical text stroke width of a printed page in pixels; else infinity."""
    distribution = np.cumsum(grey.histogram()) / (grey.width * grey.height)
    ink_level, paper_level = np.searchsorted(distribution, [0.0005, 0.8]).tolist()
    min_paper_level = paper_level - _PAPER_LEVEL_RANGE
    is_dark = paper_level < 4 * _PAPER_LEVEL_RANGE
    if is_dark or distribution[min_paper_level] > 1 - _MIN_PAPER_FRACTION:
        return math.inf
    threshold = min((ink_level + paper_level) // 2, min_paper_level)
    ink = np.pad(np.asarray(grey) < threshold, [(0, 0), (1, 1)])
    edges = np.flatnonzero(ink[:, 1:] != ink[:, :-1])
    runs = np.sort(edges[1::2] - edges[::2])  # The longest 10% are horizontal strokes and lines.
    return float(runs[: len(runs) * 9 // 10 + 1].mean()) if len(runs) else math.inf
