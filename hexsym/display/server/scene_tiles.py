"""Display tiles of a scene at any zoom level, from a pyramid in a scratch file."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.array_cache import ArrayCache
from hexsym.images.raster import Raster
from hexsym.segmentation.editable_labels import TILE_SIZE, TileIndex, list_tile_spans

_NO_DATA_LEVEL = 128


class SceneTiles:
    """Renders one or three ``bands`` (0-based) of ``raster``. Level n has stride ``2 ** n``.

    The scene is decoded once, a row of tiles at a time. Tiles are cached before the contrast
    stretch, as the bands followed by a plane that is 1 at valid pixels.
    """

    def __init__(self, raster: Raster, bands: list[int]) -> None:
        self.raster, self.bands = raster, bands
        self.top_level = ((max(raster.height, raster.width) - 1) // TILE_SIZE).bit_length()
        self._cache = ArrayCache[tuple[int, int, int]](raster.name)
        self.close = self._cache.close
        self._ranges: dict[float, NDArray[Any]] = {}

    def render(self, level: int, index: TileIndex, saturation: float) -> NDArray[np.uint8]:
        """Return a tile (rows, columns, bands) in which each band has the fraction ``saturation``
        of the scene black, and as much white. With 0, the scene's value range is used.
        """
        if saturation not in self._ranges:
            self._ranges[saturation] = self._compute_range(saturation)
        tile, (black, white) = self._get_tile(level, *index), self._ranges[saturation]
        levels = (tile[..., :-1] - black) * (255 / np.maximum(white - black, 1e-30))
        levels = np.where(tile[..., -1:], levels.clip(0, 255) + 0.5, _NO_DATA_LEVEL)
        return np.asarray(levels, np.uint8)

    def _compute_range(self, saturation: float) -> NDArray[Any]:
        if saturation:
            overview = self._get_tile(self.top_level, 0, 0)
            if len(values := overview[overview[..., -1] > 0, :-1]):
                return np.quantile(values, [saturation, 1 - saturation], axis=0)
        return np.array(self.raster.range_of(self.bands))

    def _get_tile(self, level: int, row: int, column: int) -> NDArray[Any]:
        if (level, row, column) not in self._cache:
            if level:
                self._cache[level, row, column] = self._merge_children(level, row, column)
            else:
                self._read_tile_row(row)
        return self._cache[level, row, column]

    def _read_tile_row(self, row: int) -> None:
        rows, columns = list_tile_spans(self.raster.height), list_tile_spans(self.raster.width)
        # Narrow blocks bound the memory for a scene with hundreds of bands.
        width = max(TILE_SIZE >> (self.raster.channels // 8).bit_length(), 1)
        spans = [(x, min(x + width, self.raster.width)) for x in range(0, columns[-1][1], width)]
        blocks = self.raster.blocks([rows[row]], spans)
        for column, group in itertools.groupby(blocks, lambda block: block.box.x // TILE_SIZE):
            parts = []
            for block in group:
                valid = (
                    np.ones(block.pixels.shape[:2], bool) if block.valid is None else block.valid
                )
                parts.append(np.dstack([block.pixels[..., self.bands], valid]))
            self._cache[0, row, column] = np.hstack(parts)

    def _merge_children(self, level: int, row: int, column: int) -> NDArray[Any]:
        """Return the four tiles of the level below at half their resolution."""
        child_size = TILE_SIZE << level - 1
        rows = range(2 * row, min(2 * row + 2, -(-self.raster.height // child_size)))
        columns = range(2 * column, min(2 * column + 2, -(-self.raster.width // child_size)))
        halves = ([_halve_tile(self._get_tile(level - 1, y, x)) for x in columns] for y in rows)
        return np.vstack([np.hstack(parts) for parts in halves])


def _halve_tile(tile: NDArray[Any]) -> NDArray[Any]:
    """Average the valid pixels of each 2 x 2 block."""
    padded = np.pad(tile, [(0, len(tile) % 2), (0, tile.shape[1] % 2), (0, 0)])
    weighted = np.multiply(padded, padded[..., -1:], dtype=np.float32)
    sums = weighted[::2] + weighted[1::2]
    sums = sums[:, ::2] + sums[:, 1::2]
    means = sums / np.maximum(sums[..., -1:], 1)
    return np.asarray(means if tile.dtype.kind == "f" else means.round(), tile.dtype)
