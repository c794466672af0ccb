"""Colour space conversions for comparing cells and regions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def hls_cone(rgb: NDArray[Any]) -> NDArray[np.float32]:
    """Convert RGB (3, ...) from 0 to 1 to (chroma·cos hue, chroma·sin hue, lightness).

    Hue is undefined for greys, so it is weighted by the chroma, max - min.

    >>> hls_cone(np.array([[1.0, 0.5], [0, 0.5], [0, 0.5]])).T
    array([[1. , 0. , 0.5],
           [0. , 0. , 0.5]], dtype=float32)
    """
    red, green, blue = rgb = np.asarray(rgb, np.float32)
    maximum, minimum = rgb.max(axis=0), rgb.min(axis=0)
    chroma = maximum - minimum
    scale = np.maximum(chroma, np.finfo(np.float32).tiny)
    hue_sextants = np.where(
        maximum == red,
        (green - blue) / scale,
        np.where(maximum == green, 2 + (blue - red) / scale, 4 + (red - green) / scale),
    )
    hue = hue_sextants * np.float32(np.pi / 3)
    return np.stack([chroma * np.cos(hue), chroma * np.sin(hue), (maximum + minimum) / 2])


_SRGB_VALUES = np.arange(256, dtype=np.float32) / 255
_SRGB_TO_LINEAR = np.where(
    _SRGB_VALUES > 0.04045, ((_SRGB_VALUES + 0.055) / 1.055) ** 2.4, _SRGB_VALUES / 12.92
)
_PRIMARIES = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]], np.float32
)
_RGB_TO_XYZ = _PRIMARIES / _PRIMARIES.sum(axis=1, keepdims=True)
_ROOTS_TO_LAB = np.array([[0, 1.16, 0], [5, -5, 0], [0, 2, -2]], np.float32)


def lab(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Convert 8-bit sRGB (3, ...) to CIELAB (3, ...) divided by 100, so that lightness is 0 to 1.

    An offset under the cube root approximates the standard's linear segment near black.

    >>> lab(np.array([[255], [0], [0]], np.uint8)).round(1).ravel()
    array([0.5, 0.8, 0.6], dtype=float32)
    """
    xyz = _RGB_TO_XYZ @ _SRGB_TO_LINEAR.take(pixels.reshape(3, -1))
    xyz += 0.004
    colours = _ROOTS_TO_LAB @ _compute_cube_roots(xyz)
    colours[0] -= 1.16 * 0.004 ** (1 / 3)
    return np.asarray(colours.reshape(pixels.shape))


def _compute_cube_roots(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return cube roots of positive ``values`` to 1e-6, faster than ``cbrt`` without AVX-512.

    A float's bit pattern approximates its logarithm, so a third of it initialises Newton's method.
    """
    bits = values.view(np.int32) // 3
    bits += int((127 * 2 / 3 - 0.033) * 2**23)
    roots, quotients = bits.view(np.float32), np.empty_like(values)
    for _ in range(2):
        np.divide(values, np.square(roots, out=quotients), out=quotients)
        roots += roots
        roots += quotients
        roots *= 1 / 3
    return roots
