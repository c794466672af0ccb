"""Removal of a uniform margin, such as a border or the corners that a rotation leaves."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from hexsym.retrieval.localization.geometry import make_similarity

_MARGIN_TOLERANCE = 6
"""Grey levels by which compression can change a uniform margin."""

_MIN_FOREGROUND_FRACTION = 0.6
"""Fraction of the content that must differ from the margin, which excludes text on paper."""

_MAX_CONTENT_FRACTION = 0.9
"""If the content covers more of the image, removing the margin does not help."""

_EDGE_WIDTH = 2
"""Pixels at the content's edge that may be blended with the margin."""


@dataclass(frozen=True)
class Inset:
    """Deskewed content, and its original anticlockwise rotation in degrees."""

    image: Image.Image
    rotation: float


def find_inset(grey: Image.Image) -> Inset | None:
    """Extract the minimum-area rotated rectangle outside which ``grey`` is uniform, if any.

    >>> framed = Image.new("L", (90, 60), 200).rotate(30, expand=True)
    >>> find_inset(framed).rotation, find_inset(Image.new("L", (90, 60), 200))
    (30.0, None)
    """
    pixels = np.asarray(grey, np.float32)
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    if np.ptp(corners) > _MARGIN_TOLERANCE:
        return None
    # A majority filter removes the ringing that compression leaves beside an edge.
    mask = Image.fromarray(np.abs(pixels - corners.mean()) > _MARGIN_TOLERANCE).convert("L")
    foreground = np.asarray(mask.filter(ImageFilter.BoxBlur(2))) > 127
    rows = np.flatnonzero(foreground.any(axis=1))
    if not len(rows):
        return None
    first_columns = foreground[rows].argmax(axis=1)
    last_columns = grey.width - 1 - foreground[rows, ::-1].argmax(axis=1)
    contour = (np.stack([first_columns, last_columns]) + 0.5 + 1j * (rows + 0.5)).ravel()

    angles = np.arange(-45, 45, 0.5)
    rotations = np.exp(1j * np.radians(angles))
    rotated = rotations[:, None] * contour
    widths, heights = np.ptp(rotated.real, axis=1), np.ptp(rotated.imag, axis=1)
    best = (widths * heights).argmin()
    area = widths[best] * heights[best]
    size = round(widths[best]) - 2 * _EDGE_WIDTH, round(heights[best]) - 2 * _EDGE_WIDTH
    is_filled = foreground.sum() >= _MIN_FOREGROUND_FRACTION * area
    if min(size) < 1 or area > _MAX_CONTENT_FRACTION * foreground.size or not is_filled:
        return None
    origin = complex(rotated[best].real.min() + _EDGE_WIDTH, rotated[best].imag.min() + _EDGE_WIDTH)
    matrix = make_similarity(1 / rotations[best], origin / rotations[best])
    coefficients = matrix[:2].ravel().tolist()
    image = grey.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC)
    return Inset(image, float(angles[best]))
