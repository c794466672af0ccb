"""Tile grids over images and arrays. ``Raster`` reads the pixels of such grids from a file."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box


def compute_tile_origins(length: int, size: int, stride: int) -> NDArray[np.intp]:
    """Return the tile origins along an axis. The last tile is shifted back to end at ``length``.

    >>> compute_tile_origins(10, 4, 4)
    array([0, 4, 6])
    """
    last_origin = max(length - size, 0)
    return np.minimum(np.arange(0, last_origin + stride, stride), last_origin)


def extract_tiles(strip: NDArray[Any], lefts: NDArray[np.intp], width: int) -> NDArray[Any]:
    """Return the tiles (n, height, width, ...) of ``strip`` that start at columns ``lefts``."""
    windows = np.lib.stride_tricks.sliding_window_view(strip, width, axis=1)
    return np.ascontiguousarray(np.moveaxis(windows, (1, -1), (0, 2))[lefts])


def iter_boxes(shape: tuple[int, int], tile_shape: tuple[int, int]) -> Iterator[Box]:
    """Partition ``shape`` (height, width) into boxes of at most ``tile_shape``, row by row.

    >>> [tuple(box) for box in iter_boxes((2, 5), (4, 3))]
    [(0, 0, 3, 2), (3, 0, 2, 2)]
    """
    (height, width), (tile_height, tile_width) = shape, tile_shape
    for y, x in itertools.product(range(0, height, tile_height), range(0, width, tile_width)):
        yield Box(x, y, min(tile_width, width - x), min(tile_height, height - y))


def pad_to_multiple(values: NDArray[Any], multiple: int, *, axis: int = 0) -> NDArray[Any]:
    """Extend axes ``axis`` and ``axis + 1`` by reflection, to multiples of ``multiple``."""
    bottom, right = -values.shape[axis] % multiple, -values.shape[axis + 1] % multiple
    if not (bottom or right):
        return values
    padding = [(0, 0)] * values.ndim
    padding[axis : axis + 2] = (0, bottom), (0, right)
    return np.pad(values, padding, "symmetric")
