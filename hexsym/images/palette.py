"""The categorical palette and the sequential colormap of maps and plots."""

import colorsys
import math

import numpy as np
from numpy.typing import NDArray

Colour = tuple[int, int, int]

_BASE_COLOURS: list[Colour] = [
    (38, 112, 200),
    (240, 142, 32),
    (36, 160, 104),
    (214, 58, 72),
    (138, 92, 206),
    (232, 204, 48),
    (52, 194, 216),
    (236, 124, 190),
    (140, 92, 56),
    (156, 204, 70),
]
_COLORMAP_KNOTS = [(18, 16, 52), (84, 34, 132), (190, 58, 104), (246, 140, 48), (254, 244, 170)]
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


def get_class_colour(index: int) -> Colour:
    """Return the RGB colour of class or series ``index``. Adjacent indices differ widely in hue.

    >>> len({get_class_colour(index) for index in range(255)})
    255
    """
    if index < len(_BASE_COLOURS):
        return _BASE_COLOURS[index]
    hue, lightness = index * _GOLDEN_RATIO_CONJUGATE % 1, (0.3, 0.72, 0.5)[index % 3]
    rgb = colorsys.hls_to_rgb(hue, lightness, 0.62)
    red, green, blue = (round(255 * component) for component in rgb)
    return red, green, blue


def make_palette(count: int) -> NDArray[np.uint8]:
    """Return the colours of the first ``count`` classes, shape (count, 3)."""
    return np.array([get_class_colour(index) for index in range(count)], np.uint8).reshape(count, 3)


def make_colormap(count: int = 256) -> NDArray[np.uint8]:
    """Return a sequential colormap from dark (low) to light (high), shape (count, 3)."""
    knots = np.arange(len(_COLORMAP_KNOTS))
    positions = np.linspace(0, knots[-1], count)
    channels = [np.interp(positions, knots, levels) for levels in np.transpose(_COLORMAP_KNOTS)]
    return np.stack(channels, axis=1).round().astype(np.uint8)
