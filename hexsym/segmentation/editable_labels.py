"""A label raster that is edited by brush strokes, and saved as a TIFF file after each one."""

import itertools
import json
import os
import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.geo.georeferencing import iter_geotiff_tags
from hexsym.images.raster import open_raster
from hexsym.images.tiling import iter_boxes
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import detect_output_type, write_output
from hexsym.segmentation.legend import Legend, read_legend

TILE_SIZE = 512
UNLABELLED = 0

_OUTPUT_TYPE = "labels"
_EMPTY_TILE = zlib.compress(bytes(TILE_SIZE**2), 9)
_NO_DATA_TAG = "GDAL_NODATA", "s", 0, str(UNLABELLED), True
_MAX_UNDO_COUNT = 100

type Tile = NDArray[np.uint8]
type TileIndex = tuple[int, int]
"""The row and column of a tile."""
type _CompressedTiles = dict[TileIndex, bytes]


@dataclass(frozen=True)
class Stroke:
    """A polyline through ``points`` (n, 2) as x, y, drawn with a round brush of ``diameter``."""

    points: NDArray[np.float64]
    diameter: float
    value: int

    def rasterise(self, box: Box) -> NDArray[np.bool_]:
        """Return the mask of the pixels in ``box`` whose centres the brush covers.

        Points are moved to the nearest pixel centre, so that a brush of diameter 1 leaves no gap.
        """
        mask, radius = np.zeros((box.height, box.width), bool), self.diameter / 2
        points = np.floor(self.points) - box[:2]
        starts, ends = points, np.vstack([points[1:], points[-1:]])
        lows = np.ceil(np.minimum(starts, ends) - radius).clip(0).astype(int)
        highs = np.minimum(np.maximum(starts, ends) + radius + 1, box[2:]).astype(int)
        for index in np.flatnonzero((lows < highs).all(axis=1)):
            (left, top), (right, bottom) = lows[index], highs[index]
            x = np.arange(left, right) - starts[index, 0]
            y = np.arange(top, bottom)[:, None] - starts[index, 1]
            dx, dy = ends[index] - starts[index]
            fractions = ((x * dx + y * dy) / max(dx * dx + dy * dy, 1)).clip(0, 1)
            distances = np.hypot(x - fractions * dx, y - fractions * dy)
            mask[top:bottom, left:right] |= distances <= radius
        return mask


def read_label_legend(path: str) -> Legend:
    """Return the legend of a label raster. Raise BadFileError if another program wrote it."""
    legend = read_legend(path) if detect_output_type(path) == _OUTPUT_TYPE else None
    if legend is None:
        raise BadFileError(
            path,
            "is not a mask that hexsym annotate wrote, so it is not changed; choose another "
            "--labels directory (train accepts --labels more than once)",
        )
    return legend


class EditableLabels:
    """The class values of one image, held as compressed tiles, with an undo history.

    Only tiles with a labelled pixel use memory. Saving copies the compressed tiles to a new file,
    so it is atomic and takes milliseconds even for a large scene.

    Attributes:
        tiles: The Deflate stream of each tile that has a labelled pixel.
    """

    def __init__(self, path: str, shape: tuple[int, int], geotags: Mapping[int, Any]) -> None:
        self.path, self.shape, self._geotags = path, shape, geotags
        self.tiles: _CompressedTiles = {}
        self.undo_stack = deque[_CompressedTiles](maxlen=_MAX_UNDO_COUNT)
        self.redo_stack = deque[_CompressedTiles]()
        self._file_signature: tuple[int, ...] | None = None
        self.reload_if_changed()

    def reload_if_changed(self) -> None:
        """Read the file if another program has changed or deleted it."""
        if (signature := self._read_file_signature()) == self._file_signature:
            return
        tiles: _CompressedTiles = {}
        if signature:
            read_label_legend(self.path)
            with open_raster(self.path, as_stored=True) as raster:
                if (shape := (raster.height, raster.width)) != self.shape:
                    raise BadFileError(self.path, f"has shape {shape}, but its image {self.shape}")
                for block in raster.blocks(*map(list_tile_spans, self.shape)):
                    if block.pixels.any():
                        index = block.box.y // TILE_SIZE, block.box.x // TILE_SIZE
                        tiles[index] = _compress_tile(block.pixels[..., 0])
        self.tiles, self._file_signature = tiles, signature
        self.clear_history()

    def clear_history(self) -> None:
        """Discard the strokes that could be undone or redone."""
        self.undo_stack.clear()
        self.redo_stack.clear()

    def read_tile(self, index: TileIndex) -> Tile:
        """Return a tile's values (TILE_SIZE, TILE_SIZE). It is padded beyond the image."""
        data = zlib.decompress(self.tiles.get(index, _EMPTY_TILE))
        return np.frombuffer(data, np.uint8).reshape(TILE_SIZE, TILE_SIZE)

    def read_overview(self, level: int, index: TileIndex) -> Tile:
        """Return a tile at stride ``2 ** level``, max-pooled so that thin strokes stay visible."""
        overview, stride = np.zeros((TILE_SIZE, TILE_SIZE), np.uint8), 1 << level
        for row, column in self.tiles:
            if (row >> level, column >> level) == index:
                tile = self.read_tile((row, column))
                y, x = tile.nonzero()
                top, left = row % stride * TILE_SIZE, column % stride * TILE_SIZE
                np.maximum.at(overview, ((top + y) >> level, (left + x) >> level), tile[y, x])
        return overview

    def paint(self, stroke: Stroke, legend: Legend) -> None:
        """Draw ``stroke`` and save the file."""
        self.reload_if_changed()
        low = stroke.points.min(axis=0) - stroke.diameter
        high = stroke.points.max(axis=0) + stroke.diameter
        changes: _CompressedTiles = {}
        for box in iter_boxes(self.shape, (TILE_SIZE, TILE_SIZE)):
            if low[0] < box.right and low[1] < box.bottom and high[0] > box.x and high[1] > box.y:
                index = box.y // TILE_SIZE, box.x // TILE_SIZE
                tile = self.read_tile(index)[: box.height, : box.width].copy()
                if (mask := stroke.rasterise(box) & (tile != stroke.value)).any():
                    tile[mask] = stroke.value
                    changes[index] = _compress_tile(tile)
        if changes:
            self.undo_stack.append(self._replace_tiles(changes, legend))
            self.redo_stack.clear()

    def undo(self, legend: Legend, *, redo: bool = False) -> None:
        """Revert the last stroke, or with ``redo`` the last undo, and save the file."""
        self.reload_if_changed()
        source, target = (self.undo_stack, self.redo_stack)[:: -1 if redo else 1]
        if source:
            target.append(self._replace_tiles(source[-1], legend))
            source.pop()

    def save(self, legend: Legend) -> None:
        """Save the file with another ``legend``."""
        self.reload_if_changed()
        self._replace_tiles({}, legend)

    def _replace_tiles(self, changes: _CompressedTiles, legend: Legend) -> _CompressedTiles:
        """Apply ``changes`` if they can be saved, and return the tiles that they replace."""
        import tifffile

        tiles = self.tiles | changes
        rows, columns = (range(-(-length // TILE_SIZE)) for length in self.shape)
        palette = np.zeros((3, 256), np.uint16)
        palette[:, list(legend.values)] = legend.rgb.T.astype(np.uint16) * 257
        with write_output(self.path, _OUTPUT_TYPE) as file:
            tifffile.imwrite(
                file,
                (tiles.get(index, _EMPTY_TILE) for index in itertools.product(rows, columns)),
                shape=self.shape,
                dtype=np.uint8,
                photometric="palette",
                colormap=palette,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="zlib",
                description=json.dumps({"format": f"hexsym {_OUTPUT_TYPE}"} | legend.to_dict()),
                software="hexsym",
                metadata=None,
                extratags=[_NO_DATA_TAG, *iter_geotiff_tags(self._geotags)],
            )
        previous = {index: self.tiles.get(index, _EMPTY_TILE) for index in changes}
        self.tiles = {index: data for index, data in tiles.items() if data != _EMPTY_TILE}
        self._file_signature = self._read_file_signature()
        return previous

    def _read_file_signature(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def list_tile_spans(length: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of each tile along an axis of ``length`` pixels."""
    return [(start, min(start + TILE_SIZE, length)) for start in range(0, length, TILE_SIZE)]


def _compress_tile(values: NDArray[Any]) -> bytes:
    padded = np.pad(values, [(0, TILE_SIZE - length) for length in values.shape])
    return zlib.compress(padded.astype(np.uint8).data) if values.any() else _EMPTY_TILE
