"""Simulated camera tilts (as in ASIFT), which undo the foreshortening that changes patch codes."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from hexsym.retrieval.localization import geometry
from hexsym.retrieval.localization.alignment import QueryPyramid, warp_image
from hexsym.retrieval.localization.geometry import Matrix

_STRETCH = 1.45
"""The foreshortening at a tilt of 46 degrees. Codes tolerate a residual of about 1.25."""
_DIRECTIONS = 90, 0, 45, 135
"""Degrees from the x axis, most common first."""


def simulate_tilts(query: QueryPyramid) -> Iterator[tuple[Image.Image, Matrix]]:
    """Yield ``query`` stretched in each direction at constant area, with the transform to it."""
    image, fill = query.get_level(1), float(query.pixels.mean())
    for degrees in _DIRECTIONS:
        rotation = geometry.make_similarity(np.exp(1j * np.radians(degrees)), 0)
        matrix = rotation @ geometry.make_scaling(_STRETCH**0.5, _STRETCH**-0.5) @ rotation.T
        corners = geometry.transform_corners(matrix, query.size)
        matrix[:2, 2] = -corners.min(axis=0)
        width, height = np.ptp(corners, axis=0).round().astype(int).tolist()
        yield warp_image(image, np.linalg.inv(matrix), (width, height), fill), matrix
