"""Splitting of images into overlapping tiles of bounded size, and their feature grids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Grids
from hexsym.features.filter_energies import CELL_SIZE, FilterEnergies, estimate_brightness
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.tiling import check_size
from hexsym.features.whole_image import get_learned_features
from hexsym.images.box import Box
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats, average_blocks
from hexsym.images.tiling import compute_tile_origins, pad_to_multiple
from hexsym.images.value_range import normalise
from hexsym.runtime.memory import MIB, release_caches, require_memory

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures


_MAX_FULL_SIZE_PIXELS, _MIN_REDUCED_SIZE, _MAX_FINE_FRACTION = 400_000, 200, 0.4
"""Larger images are halved, unless that leaves too little of a narrow strip, or removes this much
of their variance, as it does of a fine weave. Reducing further would erase 10-pixel defects.
"""
_BACKBONE_PIXELS = 70_000
"""Approximate size of the median image at the backbone's input."""
_MIN_ZOOM = 0.4

_MID_GREY = 0.5
_MAX_TILE_VALUES = 820_000
_MAX_TILE_BYTES = 8 * MIB
_STRIP_VALUES = 1 << 17
_MAX_TILE_CELLS = 272
_OVERLAP_CELLS = 12
"""Overlap of adjacent tiles. Each supplies the scores for its half."""
_CELL_BYTES = 48
"""Memory per cell for an image's anomaly map and its segmentation."""


class Tile(NamedTuple):
    """A region of an image: all of it, up to 820,000 greyscale pixels or half as many in colour.

    Attributes:
        image: (height, width, bands) in 0..1, downsampled and padded to whole cells.
        valid: Mask (rows, columns) of the cells that have data.
        cells: Position in the image's cell grid.
    """

    image: Floats
    valid: NDArray[np.bool_]
    cells: Box

    def paste_values(self, values: Floats, image_map: Floats) -> None:
        """Write per-cell ``values`` into ``image_map``. Tiles must be pasted in row-major order."""
        top, left = (_OVERLAP_CELLS // 2 * (start > 0) for start in (self.cells.y, self.cells.x))
        image_map[self.cells.slices][top:, left:] = values[top:, left:]


@dataclass(frozen=True)
class TileReader:
    """Reads tiles and extracts their features, at one scale for images of all sizes.

    Attributes:
        reduction: Integer downsampling factor.
        zoom: Additional scale factor for the backbone's input.
        masks_no_data: Whether transparent and no-data pixels are skipped, as in format 2.
    """

    pixels: PixelFormat
    backbone: LearnedFeatures | None
    reduction: int = 1
    zoom: float = 1.0
    energies: FilterEnergies = field(default_factory=FilterEnergies)
    masks_no_data: bool = False

    @classmethod
    def from_descriptor(cls, descriptor: Descriptor) -> Self:
        """Create a reader with the pixel format and backbone of ``descriptor``."""
        return cls(descriptor.pixels, get_learned_features(descriptor))

    def fit_scale(
        self, sizes: Sequence[tuple[int, int]], fine_fraction: float, reduction: int | None = None
    ) -> Self:
        """Return the reader with ``zoom``, and ``reduction`` unless given, chosen for the images.

        ``fine_fraction`` is the fraction of their variance that halving would remove.
        """
        shorter_side, area = np.median([(min(size), math.prod(size)) for size in sizes], axis=0)
        if reduction is None:
            is_large = area > _MAX_FULL_SIZE_PIXELS and shorter_side >= 2 * _MIN_REDUCED_SIZE
            reduction = 2 if is_large and fine_fraction < _MAX_FINE_FRACTION else 1
        zoom = min(max(reduction * math.sqrt(_BACKBONE_PIXELS / area), _MIN_ZOOM), 1.0)
        return replace(self, reduction=reduction, zoom=zoom)

    @property
    def cell_size(self) -> int:
        """The size of a cell in original image pixels."""
        return CELL_SIZE * self.reduction

    def get_grid_shape(self, raster: Raster) -> tuple[int, int]:
        """Return the (rows, columns) of cells; raise if ``raster`` is too small or too large."""
        check_size(raster)
        rows, columns = -(-raster.height // self.cell_size), -(-raster.width // self.cell_size)
        require_memory(rows * columns * _CELL_BYTES, raster.name)
        return rows, columns

    def read_tiles(self, raster: Raster) -> Iterator[Tile]:
        """Yield overlapping tiles of equal size that cover ``raster``, in row-major order."""
        pixels = self.pixels.adapt_to_raster(raster)
        shape, cell_size = self.get_grid_shape(raster), self.cell_size
        max_cells = min(
            _MAX_TILE_VALUES // (CELL_SIZE**2 * (pixels.band_count + 1) // 2),
            _MAX_TILE_BYTES
            // (cell_size**2 * raster.channels * np.dtype(self.pixels.dtype).itemsize),
            int(3 * _BACKBONE_PIXELS / (CELL_SIZE * self.zoom) ** 2) if self.backbone else 1 << 30,
        )
        width = _compute_tile_length(shape[1], max(math.isqrt(max_cells), max_cells // shape[0]))
        height = _compute_tile_length(shape[0], max_cells // width)
        rows = self._compute_spans(shape[0], height, raster.height)
        columns = self._compute_spans(shape[1], width, raster.width)
        if rows[1:] and columns[1:]:
            release_caches()  # Buffered rows leave no memory to spare for freed heap.
        for block in raster.blocks(rows, columns):
            strip_height = (_STRIP_VALUES // (cell_size * block.pixels[0].size) + 1) * cell_size
            strips = (
                pixels.planes(block.pixels[None, top : top + strip_height])[0].transpose(1, 2, 0)
                for top in range(0, block.box.height, strip_height)
            )
            image = np.concatenate([average_blocks(strip, self.reduction) for strip in strips])
            valid = np.ones((height, width), bool)
            if block.valid is not None and self.masks_no_data:
                no_data = ~pad_to_multiple(block.valid, self.reduction)
                no_data = average_blocks(no_data.astype(np.float32), self.reduction) > 0
                image[no_data] = 0 if no_data.all() else image[~no_data].mean(axis=0)
                valid = average_blocks(no_data.astype(np.float32), CELL_SIZE) < 0.5
            cells = Box(block.box.x // cell_size, block.box.y // cell_size, width, height)
            image = pad_to_multiple(image, CELL_SIZE)
            del block
            yield Tile(image, valid, cells)
            del image

    def _compute_spans(self, cell_count: int, length: int, end: int) -> list[tuple[int, int]]:
        """Return the pixel spans, up to ``end``, of the tiles of ``length`` cells on one axis."""
        starts = compute_tile_origins(cell_count, length, max(length - _OVERLAP_CELLS, 1)).tolist()
        return [(n * self.cell_size, min((n + length) * self.cell_size, end)) for n in starts]

    def extract_grids(self, image: Floats) -> Grids:
        """Return the feature grids of a tile's ``image``, finest first."""
        grids = self.energies.compute_grids(image)
        if self.backbone:
            backbone = replace(self.backbone.select_layers("inspection"), zoom=self.zoom)
            white = estimate_brightness(image) / _MID_GREY
            grids |= backbone.compute_grids(normalise(image, (0.0, white)))
        return grids


def _compute_tile_length(cell_count: int, max_length: int) -> int:
    """Return the length of the fewest equal tiles of about ``max_length`` along an axis."""
    max_length = min(max(max_length, 3 * _OVERLAP_CELLS), _MAX_TILE_CELLS)
    if cell_count <= max_length:
        return cell_count
    tile_count = math.ceil((cell_count - _OVERLAP_CELLS) / (max_length - _OVERLAP_CELLS))
    return math.ceil((cell_count - _OVERLAP_CELLS) / tile_count) + _OVERLAP_CELLS
