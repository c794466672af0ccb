"""Per-pixel features for semantic segmentation: bands, derivatives and texture on a pyramid.

Each feature is computed at the stride of its scale, and interpolated bilinearly. A linear
projection commutes with interpolation, so a classifier's first layer is applied to each grid before
upsampling. This accounts for most of a map's speed.
"""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Extractor, Rows, Statistic, ValidMask
from hexsym.features.grids import GridBlock
from hexsym.features.local_filters import (
    DERIVATIVE_RADIUS,
    TEXTURE_POOLING,
    compute_derivatives,
    compute_texture,
    list_derivative_types,
    list_texture_types,
)
from hexsym.features.pixel_format import LUMA, PixelFormat
from hexsym.features.pyramid import FeatureGrid, Planes, fill_no_data
from hexsym.images.box import Box
from hexsym.images.tiling import pad_to_multiple
from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.serialization import from_record, stored_keys, to_record

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures

MAX_LEVEL_COUNT = 6
FINE_LEVEL_COUNT = 3
"""Fine levels have the values of all components; coarse ones at most of the intensity channels."""
_TEXTURE_SOURCE_COUNTS = {2: 1, 4: 3, 5: 4}
"""For each level with texture, the number of levels (from level 0) whose texture it pools."""
_TEXTURE_FLOOR = 0.003
"""Added to an amplitude before the logarithm. Intensity channels have unit standard deviation."""
_MIN_COVERAGE = 0.05
_BACKBONE_HALO = 32
_MERGED_STRIDE = 4
"""Grids of at least this stride are projected and then upsampled. Finer ones have fewer planes
than the projection, so they are upsampled first.
"""
_STRIP_VALUES = 3 << 17
_MAX_RANGE_MULTIPLE = 1e3
"""Floats are clipped at this multiple of their range, so an undeclared 3e38 cannot overflow."""


class DenseFeatures(Extractor):
    """An extractor with a row for each pixel. A tile's row is the mean over its pixels."""

    @property
    @abc.abstractmethod
    def halo(self) -> int:
        """Radius in pixels of the neighbourhood on which a pixel's features depend."""

    @property
    @abc.abstractmethod
    def plane_count(self) -> int:
        """Working memory in floats per pixel of a block's span."""

    @abc.abstractmethod
    def iterate_strips(self, block: GridBlock, pixels: PixelFormat) -> Iterator[Planes]:
        """Yield the features of the block's span, in strips from top to bottom."""

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        means = []
        for index, tile in enumerate(tiles):
            mask = valid[index] if valid is not None and valid[index].any() else None
            tops, lefts = map(np.arange, tile.shape[:2])
            block = GridBlock(tile, mask, tops, lefts, (1, 1), Box(0, 0, len(lefts), len(tops)))
            means.append(self.grid(block, pixels).mean(axis=0))
        return [Statistic("pixel", np.array(means))]

    def grid(self, block: GridBlock, pixels: PixelFormat) -> Rows:
        """Compute rows for a block whose cells are adjacent pixels."""
        planes = np.concatenate(list(self.iterate_strips(block, pixels)), axis=1)
        return planes[:, block.occupied].T


@stored_keys(
    centre="centre",
    components="components",
    intensities="intensities",
    level_count="level_count",
    has_coarse_structure="has_coarse_structure",
    backbone="backbone",
    projection="projection",
)
@dataclass(frozen=True, eq=False)
class PixelFeatures(DenseFeatures):
    """Features of each pixel's neighbourhood.

    The columns are the fine levels, the coarse texture, the coarse structure and the backbone's, so
    that those of a simpler extractor are a prefix.

    Attributes:
        centre: Typical value of each band, where black is 0 and white is 1.
        components, intensities: Linear combinations (k, bands) of the centred bands. Derivatives
            and texture are computed from the intensity channels.
        level_count: Number of pyramid levels, of strides 1, 2, 4, ...; 0 for the components alone.
        has_coarse_structure: Whether levels after the third have intensities and derivatives, in
            addition to texture.
        projection: Optional matrix (outputs, columns) that is applied to each row.
    """

    name, version = "pixel pyramid", 1

    centre: Rows
    components: Rows
    intensities: Rows
    level_count: int
    has_coarse_structure: bool = True
    backbone: LearnedFeatures | None = None
    projection: Rows | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__

    def to_tree(self) -> Tree:
        settings = to_record(self) | {"backbone": self.backbone and self.backbone.to_tree()}
        return {"name": self.name, "version": self.version, "settings": settings}

    @classmethod
    def from_settings(cls, settings: Tree) -> Self:
        backbone = settings["backbone"] and Extractor.from_tree(settings["backbone"])
        return from_record(cls, settings | {"backbone": backbone})

    @property
    def halo(self) -> int:
        return max(5 * self._max_stride, _BACKBONE_HALO if self.backbone else 0)

    @property
    def plane_count(self) -> int:
        return 2 * len(self.components) + (10 + 4 * len(self.intensities)) * bool(self.level_count)

    @property
    def _max_stride(self) -> int:
        return (1 << self.level_count) // 2

    @functools.cached_property
    def column_types(self) -> list[str]:
        """Each unprojected column's type, which determines how it is augmented."""
        channel_count = len(self.intensities)
        components = ["component"] * len(self.components)
        derivatives = list_derivative_types(channel_count)
        types = (components + derivatives) * min(self.level_count, FINE_LEVEL_COUNT) or components
        for level in range(self.level_count):
            types += list_texture_types(channel_count) * _TEXTURE_SOURCE_COUNTS.get(level, 0)
        if self.has_coarse_structure:
            coarse_count = self.level_count - FINE_LEVEL_COUNT
            types += (["intensity"] * channel_count + derivatives) * coarse_count
        if self.backbone:
            grids = self.backbone.compute_grids(np.zeros((32, 32, 3), np.float32))
            types += ["learned"] * sum(grid.shape[2] for grid in grids.values())
        return types

    def memory(self, pixels: int, channels: int) -> int:
        return self.backbone.memory(pixels, channels) if self.backbone else 0

    def sample_pixels(
        self, block: GridBlock, pixels: PixelFormat, y: NDArray[np.intp], x: NDArray[np.intp]
    ) -> Rows:
        """Return the unprojected rows of the image pixels ``y``, ``x`` in the block's span."""
        grids = self._iterate_grids(block, pixels)
        return np.concatenate([grid.sample_pixels(y, x) for grid in grids]).T

    def iterate_strips(self, block: GridBlock, pixels: PixelFormat) -> Iterator[Planes]:
        projection = self.projection
        if projection is None:
            projection = np.eye(len(self.column_types), dtype=np.float32)
        span, start, merged = _move_to_image(block.span, block), 0, None
        fine_grids, fine_matrices = [], []
        for grid in self._iterate_grids(block, pixels):
            matrix = projection[:, start : (start := start + len(grid.planes))]
            if grid.stride < _MERGED_STRIDE:
                fine_grids.append(grid)
                fine_matrices.append(matrix)
                continue
            projected = grid.mix_planes(matrix).resample(span, _MERGED_STRIDE)
            if merged:
                merged.planes[...] += projected.planes
            merged = merged or projected
        fine_matrix = np.hstack(fine_matrices)
        height = max(_STRIP_VALUES // (len(projection) * span.width), _MERGED_STRIDE)
        for top in range(span.y, span.bottom, height):
            strip = span._replace(y=top, height=min(height, span.bottom - top))
            fine = np.concatenate([grid.upsample(strip) for grid in fine_grids])
            planes = np.tensordot(fine_matrix, fine, 1)
            if merged:
                planes += merged.upsample(strip)
            yield planes

    def _iterate_grids(self, block: GridBlock, pixels: PixelFormat) -> Iterator[FeatureGrid]:
        """Yield the grids that enclose the block's span, in column order."""
        span = _move_to_image(block.span, block)

        def grow_span(margin: int) -> Box:
            return _move_to_image(block.span.grown(margin).clip(*block.pixels.shape[1::-1]), block)

        # The network runs first, because its activations set the peak memory.
        learned = self._compute_backbone_grids(block, pixels, grow_span(_BACKBONE_HALO))
        spectral_area = grow_span(3 * min(self._max_stride, 1 << FINE_LEVEL_COUNT - 1))
        spectral, _ = self._read_grid(block, pixels, self.components, spectral_area)
        yield spectral.crop(span)
        if not self.level_count:
            return
        area, texture_area = grow_span(self.halo), grow_span(3 * self._max_stride + 4)
        level, coverage = self._read_grid(block, pixels, self.intensities, area)
        textures: list[FeatureGrid] = []
        coarse: list[FeatureGrid] = []
        for index in range(self.level_count):
            stride = 1 << index
            if index:
                level = level.resample(area, stride)
                coverage = coverage and coverage.resample(area, stride)
            window = level.crop(span, DERIVATIVE_RADIUS)
            if index < FINE_LEVEL_COUNT:
                if index:
                    spectral = spectral.resample(spectral_area, stride)
                    yield spectral.crop(span)
                yield window.with_planes(compute_derivatives(window.planes)).crop(span)
            elif self.has_coarse_structure:
                derivatives = window.with_planes(compute_derivatives(window.planes))
                coarse += window.crop(span), derivatives.crop(span)
            if TEXTURE_POOLING * stride <= self._max_stride:
                textures.append(compute_texture(level.crop(texture_area), texture_area))
            textures = [
                grid.resample(texture_area, stride) if grid.stride < stride else grid
                for grid in textures
            ]
            for grid in textures[: _TEXTURE_SOURCE_COUNTS.get(index, 0)]:
                amplitudes = grid.crop(span).planes
                if coverage:  # Filled areas are smooth, and must not dilute the texture.
                    amplitudes = amplitudes / np.maximum(coverage.crop(span).planes, _MIN_COVERAGE)
                yield grid.crop(span).with_planes(np.log(amplitudes + _TEXTURE_FLOOR))
        yield from coarse + learned

    def _read_grid(
        self, block: GridBlock, pixels: PixelFormat, matrix: Rows, area: Box
    ) -> tuple[FeatureGrid, FeatureGrid | None]:
        """Return ``matrix`` times the bands in ``area`` with no-data filled, and the 0/1 mask."""
        slices = _move_to_block(area, block).slices
        planes = project_bands(block.pixels[slices], pixels, self.centre, matrix)
        grid = FeatureGrid(planes, (area.y, area.x))
        if block.valid is None or block.valid[slices].all():
            return grid, None
        planes[:, ~block.valid[slices]] = 0
        coverage = grid.with_planes(block.valid[slices][None].astype(np.float32))
        fill_no_data(grid, coverage, area, max(self.level_count - 2, 0))
        return grid, coverage

    def _compute_backbone_grids(
        self, block: GridBlock, pixels: PixelFormat, area: Box
    ) -> list[FeatureGrid]:
        if not self.backbone:
            return []
        slices, grids = _move_to_block(area, block).slices, []
        valid = None if block.valid is None else block.valid[slices][None]
        [planes] = pixels.planes(block.pixels[slices][None], valid)
        image = np.moveaxis(pad_to_multiple(planes, _BACKBONE_HALO, axis=1), 0, 2)
        for cells in self.backbone.compute_grids(image).values():
            y_stride, x_stride = image.shape[0] / cells.shape[0], image.shape[1] / cells.shape[1]
            origin = area.y + (y_stride - 1) / 2, area.x + (x_stride - 1) / 2
            grid = FeatureGrid(np.moveaxis(cells, 2, 0).copy(), origin, (y_stride, x_stride))
            if grid.stride <= _MERGED_STRIDE:  # Projection would otherwise interpolate twice.
                grid = grid.resample(area, _MERGED_STRIDE)
            grids.append(grid)
        return grids


def select_bands(values: NDArray[Any], pixels: PixelFormat) -> NDArray[np.float32]:
    """Return the used bands of ``values`` (..., channels) as float32, without normalising."""
    if pixels.bands:
        values = values[..., np.subtract(pixels.bands, 1)]
    if values.shape[-1] > pixels.band_count:
        values = values @ LUMA[:, None]
    return np.broadcast_to(values.astype(np.float32), (*values.shape[:-1], pixels.band_count))


def project_bands(values: NDArray[Any], pixels: PixelFormat, centre: Rows, matrix: Rows) -> Planes:
    """Return ``matrix`` (k, bands) times the normalised ``values`` (height, width, channels) less
    ``centre``. Values outside the value range are not clipped.
    """
    black, white = pixels.value_range
    offsets = (black + centre * np.float64(white - black)).astype(np.float32)[:, None, None]
    matrix, limit = matrix / np.float32(white - black), _MAX_RANGE_MULTIPLE * (white - black)
    planes = np.empty((len(matrix), *values.shape[:2]), np.float32)
    for rows in iterate_row_chunks(len(values), values[0].size):
        bands = np.moveaxis(select_bands(values[rows], pixels), 2, 0)
        centred = np.subtract(bands, offsets, order="C")
        if values.dtype.kind == "f":
            centred.clip(-limit, limit, out=centred)
        planes[:, rows] = np.tensordot(matrix, centred, 1)
    return planes


def _move_to_image(box: Box, block: GridBlock) -> Box:
    return box._replace(x=box.x + block.origin[1], y=box.y + block.origin[0])


def _move_to_block(box: Box, block: GridBlock) -> Box:
    return box._replace(x=box.x - block.origin[1], y=box.y - block.origin[0])
