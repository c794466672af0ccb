"""Blockwise traversal of a raster's grid of windows, on which every map is built."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.raster import Raster
from hexsym.runtime.job import Job

Indices = NDArray[np.intp]
Layers = Sequence[NDArray[Any]]

MIN_COVERAGE = 0.5
"""Fraction of a window that must be valid for its cell to get a value."""


@dataclass(frozen=True)
class CellGrid:
    """The cells of a map, each computed from one window of an image.

    Attributes:
        tops, lefts: Ascending window origins for each row and column.
        window: (height, width). Windows may extend past the image border.
        block: Maximum (rows, columns) of cells processed at a time.
        halo: Margin in pixels that is read around a block's windows.
    """

    tops: Indices
    lefts: Indices
    window: tuple[int, int]
    block: tuple[int, int]
    halo: int = 0


@dataclass(frozen=True)
class GridBlock:
    """A block of adjacent cells, with the pixels of their windows and halo inside the image.

    Attributes:
        pixels: (height, width, channels).
        valid: (height, width), or None if all pixels are valid.
        tops, lefts: Window origins relative to ``pixels``.
        cells: Position of the block in the map.
        origin: Position (y, x) of ``pixels`` in the image.
    """

    pixels: NDArray[Any]
    valid: NDArray[np.bool_] | None
    tops: Indices
    lefts: Indices
    window: tuple[int, int]
    cells: Box
    origin: tuple[int, int] = (0, 0)

    @property
    def span(self) -> Box:
        """Bounding box of the windows relative to ``pixels``. It may extend past the border."""
        x, y, (height, width) = int(self.lefts[0]), int(self.tops[0]), self.window
        return Box(x, y, int(self.lefts[-1]) - x + width, int(self.tops[-1]) - y + height)

    @functools.cached_property
    def occupied(self) -> NDArray[np.bool_]:
        """Mask (rows, columns) of the windows with enough valid pixels. All must be in bounds."""
        if self.valid is None:
            return np.ones((len(self.tops), len(self.lefts)), bool)
        if self.window == (1, 1):
            return self.valid[self.tops][:, self.lefts]
        windows = sliding_window_view(self.valid, self.window)[np.ix_(self.tops, self.lefts)]
        return np.asarray(windows.mean(axis=(2, 3)) >= MIN_COVERAGE)

    def extract_tiles(self) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return the pixels (n, height, width, channels) and masks of the occupied windows."""
        rows, columns = self.occupied.nonzero()
        corners = self.tops[rows], self.lefts[columns]
        pixels = sliding_window_view(self.pixels, (*self.window, self.pixels.shape[2]))[:, :, 0]
        if self.valid is None:
            return pixels[corners], None
        return pixels[corners], sliding_window_view(self.valid, self.window)[corners]


def map_blocks(
    raster: Raster,
    grid: CellGrid,
    functions: Sequence[Callable[[GridBlock], Layers]],
    job: Job,
    task: str = "Mapping",
) -> Iterator[tuple[Box, Layers]]:
    """Yield each block's position in the map, row-major, and the layers of all ``functions``.

    Each function is picklable and returns arrays (rows, columns). The blocks depend only on
    ``grid``, so neither the file's layout nor the number of workers changes a map.
    """
    rows = _compute_block_spans(grid, 0, raster.height)
    columns = _compute_block_spans(grid, 1, raster.width)

    def iterate_tasks() -> Iterator[tuple[int, GridBlock]]:
        blocks = raster.blocks(list(rows.values()), list(columns.values()))
        for (row, column), block in zip(itertools.product(rows, columns), blocks, strict=True):
            tops = grid.tops[row : row + grid.block[0]] - block.box.y
            lefts = grid.lefts[column : column + grid.block[1]] - block.box.x
            cells = Box(column, row, len(lefts), len(tops))
            origin = block.box.y, block.box.x
            item = GridBlock(block.pixels, block.valid, tops, lefts, grid.window, cells, origin)
            yield from ((index, item) for index in range(len(functions)))

    job.unread_pages += raster.unread_pages
    total = len(rows) * len(columns) * len(functions)
    apply_functions = functools.partial(_apply_functions, functions)
    results = job.map(apply_functions, iterate_tasks(), task=task, total=total)
    layers: list[NDArray[Any]] = []
    for (index, block), new_layers in results:
        layers.extend(new_layers)
        if index == len(functions) - 1:
            yield block.cells, layers
            layers = []


def _compute_block_spans(grid: CellGrid, axis: int, length: int) -> dict[int, tuple[int, int]]:
    """Return the pixel span (start, stop) of each block along ``axis``, keyed by its first cell."""
    origins, count, spans = (grid.tops, grid.lefts)[axis], grid.block[axis], {}
    for first in range(0, len(origins), count):
        stop = int(origins[first : first + count][-1]) + grid.window[axis]
        spans[first] = max(int(origins[first]) - grid.halo, 0), min(stop + grid.halo, length)
    return spans


def _apply_functions(
    functions: Sequence[Callable[[GridBlock], Layers]], tasks: list[tuple[int, GridBlock]]
) -> list[Layers]:
    return [functions[index](block) for index, block in tasks]
