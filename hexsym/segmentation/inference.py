"""Block-wise inference of pixel and tile maps, with edge-aware spatial regularisation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.features.grids import MIN_COVERAGE, CellGrid, GridBlock, map_blocks
from hexsym.features.pixel_features import DenseFeatures
from hexsym.features.tiling import BATCH_TILE_COUNT, check_size
from hexsym.images.box import Box
from hexsym.images.raster import Raster
from hexsym.images.tiling import compute_tile_origins
from hexsym.images.writer import Grid, Layer
from hexsym.learning.softmax_mlp import apply_softmax
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.dataset import make_pixel_grid
from hexsym.segmentation.map_writer import Layers, TextureMap, assemble_map
from hexsym.segmentation.pixel_classifier import PixelModel

_STRIDE_RANGE = range(1, 100_001)
Planes = NDArray[np.float32]
_MAX_GUIDE_AXES, _GUIDE_SCALE = 8, 0.13
"""A neighbour's weight is 1/e at about eight within-class standard deviations on one axis. The
guide has one discriminant axis per class, and at least four.
"""
_UNSMOOTHED_NOVELTY = 3
"""Above this novelty a pixel is not speckle, and stays unknown regardless of its neighbours."""


@dataclass(frozen=True)
class TileMapper:
    """Specification of a map with one cell per tile.

    Attributes:
        descriptor: Adapted to the raster.
        tile: (height, width).
        predict: Maps the tiles' feature rows to values (tiles,) by layer name. Must be picklable.
        layers: The output layers, with their no-data values.
    """

    descriptor: Descriptor
    tile: tuple[int, int]
    predict: Callable[[Rows], Layers]
    layers: Sequence[Layer]


def map_tiles(
    raster: Raster, mapper: TileMapper, stride: int | None, out: FilePath | None, job: Job
) -> TextureMap:
    """Compute a map with one cell per tile."""
    check_size(raster)
    stride = validate_size("stride", stride, _STRIDE_RANGE)
    mapper.descriptor.require_memory(raster, mapper.tile, job.processes)
    height, width = min(mapper.tile[0], raster.height), min(mapper.tile[1], raster.width)
    y_stride, x_stride = (stride, stride) if stride else (height, width)
    tops = compute_tile_origins(raster.height, height, y_stride)
    lefts = compute_tile_origins(raster.width, width, x_stride)
    corner = (height - y_stride) / 2, (width - x_stride) / 2
    grid = Grid((len(tops), len(lefts)), (y_stride, x_stride), corner, raster.geotags)
    values_per_tile = height * max(width, x_stride) * raster.channels
    batch_size = max(BATCH_TILE_COUNT * 1024 // values_per_tile, 1)
    block_shape = max(batch_size // len(lefts), 1) if y_stride <= height else 1, batch_size
    cells = CellGrid(tops, lefts, (height, width), block_shape)
    blocks = map_blocks(raster, cells, [functools.partial(_predict_tile_block, mapper)], job)
    return assemble_map(blocks, mapper.layers, grid, out, {"tile": [height, width]}, "tile", job)


def map_pixels(
    raster: Raster,
    model: PixelModel,
    layers: Sequence[Layer],
    stride: int | None,
    out: FilePath | None,
    job: Job,
) -> TextureMap:
    """Compute a map with one cell per pixel, or per ``stride`` x ``stride`` pixels."""
    stride = validate_size("stride", stride, _STRIDE_RANGE) or 1
    mapper = PixelMapper(model, raster, stride)
    cells = mapper.grid
    grid = Grid((len(cells.tops), len(cells.lefts)), (stride, stride), geotags=raster.geotags)
    blocks = map_blocks(raster, cells, [functools.partial(mapper.predict_layers, layers)], job)
    unit = "pixel" if stride == 1 else "cell"
    return assemble_map(blocks, layers, grid, out, {"tile": list(cells.window)}, unit, job)


def validate_size(name: str, size: int | None, allowed: range) -> int | None:
    """Return the option ``name`` as an int or None. Raise BadInputError outside ``allowed``."""
    if size is not None and size not in allowed:
        raise BadInputError(
            f"expected a {name} of {allowed[0]} to {allowed[-1]} pixels, got {size}"
        )
    return size and int(size)


def _predict_tile_block(mapper: TileMapper, block: GridBlock) -> list[NDArray[Any]]:
    """Return the mask of a block's valid tiles, followed by each layer's values."""
    occupied = block.occupied
    layers = [np.full(occupied.shape, layer.nodata or 0, layer.dtype) for layer in mapper.layers]
    if occupied.any():
        predictions = mapper.predict(mapper.descriptor.grid(block))
        for layer, values in zip(mapper.layers, layers, strict=True):
            values[occupied] = predictions[layer.name]
    return [occupied, *layers]


def regularise_planes(
    values: Planes, guide: Planes, valid: NDArray[np.bool_] | None, steps: tuple[int, ...]
) -> None:
    """Smooth ``values`` (n, height, width) in place with an edge-avoiding à-trous filter.

    A neighbour has the weight ``exp(-d²)``, where d is its distance in ``guide`` (m, height, width)
    (Dammertz and others, 2010). This removes speckle but preserves lines one pixel wide. Invalid
    pixels have no weight. Each step averages the neighbours at that offset, so the filter's radius
    is ``sum(steps)``.
    """
    for step in steps:
        for first, second in (
            (np.s_[..., :-step], np.s_[..., step:]),
            (np.s_[..., :-step, :], np.s_[..., step:, :]),
        ):
            differences = guide[first] - guide[second]
            weights = np.exp(-np.minimum(np.einsum("ijk,ijk->jk", differences, differences), 30))
            if valid is not None:
                weights *= valid[first] & valid[second]
            totals = np.ones(values.shape[1:], np.float32)
            totals[first] += weights
            totals[second] += weights
            for plane in values:
                from_next, from_previous = plane[second] * weights, plane[first] * weights
                plane[first] += from_next
                plane[second] += from_previous
                plane /= totals


class PixelMapper:
    """Applies a pixel classifier to cells of ``stride`` pixels, block by block. It is picklable.

    Attributes:
        grid: The cells and blocks, with a halo that makes results independent of the block size.
    """

    def __init__(self, model: PixelModel, raster: Raster, stride: int = 1) -> None:
        scorer, (features,) = model.scorer, model.descriptor.added
        assert isinstance(features, DenseFeatures)
        self._features, self._scorer, self._calibration = features, scorer, model.calibration
        self._pixel_format = model.descriptor.for_raster(raster).pixels
        class_count = len(scorer.confidence_thresholds)
        self._guide_count = min(max(class_count, 4), _MAX_GUIDE_AXES, scorer.axis_count)
        plane_count = 2 * class_count + self._guide_count
        self.grid = make_pixel_grid(raster, features, stride, sum(scorer.steps), plane_count)

    def predict_box(self, raster: Raster, box: Box) -> tuple[Planes, NDArray[np.bool_]]:
        """Return :meth:`predict_block` for each pixel of ``box``. Memory grows with the box."""
        block = raster.read(box.grown(self.grid.halo))
        origin = block.box.y, block.box.x
        tops, lefts = (
            np.arange(box.y, box.bottom) - origin[0],
            np.arange(box.x, box.right) - origin[1],
        )
        return self.predict_block(
            GridBlock(block.pixels, block.valid, tops, lefts, (1, 1), box, origin)
        )

    def predict_layers(self, layers: Sequence[Layer], block: GridBlock) -> list[NDArray[Any]]:
        """Return the mask of a block's valid cells, followed by the values of ``layers``."""
        values, occupied = self.predict_block(block)
        novelty = np.exp(values[-1])
        ignorance = self._calibration.compute_ignorance(novelty).astype(np.float32)
        belief = values[:-1].max(axis=0) * (1 - ignorance)
        outputs = {
            "labels": values[:-1].argmax(axis=0),
            "belief": belief,
            "plausibility": np.minimum(belief + ignorance, 1),
            "novelty": novelty,
            "unknown": novelty > 1,
        }
        arrays = [outputs[layer.name].astype(layer.dtype, copy=False) for layer in layers]
        for layer, array in zip(layers, arrays, strict=True):
            array[~occupied] = layer.nodata or 0
        return [occupied, *arrays]

    def predict_block(self, block: GridBlock) -> tuple[Planes, NDArray[np.bool_]]:
        """Return the class probabilities and log novelty (classes + 1, rows, columns), and the mask
        of valid cells.
        """
        size = block.pixels.shape[1::-1]
        span = block.span.clip(*size)
        area = span.grown(sum(self._scorer.steps)).clip(*size)
        tops, lefts = np.arange(area.y, area.bottom), np.arange(area.x, area.right)
        dense = replace(block, tops=tops, lefts=lefts, window=(1, 1))
        values = self._predict_pixels(dense)
        inner = span._replace(x=span.x - area.x, y=span.y - area.y).slices
        values, valid = values[:, *inner], dense.occupied[inner]
        if block.window == (1, 1):
            return values, valid
        sums = np.concatenate([values * valid, [valid, np.ones_like(valid)]], dtype=np.float32)
        for axis, starts in (1, block.tops - span.y), (2, block.lefts - span.x):
            sums = np.add.reduceat(sums, starts, axis)
        return sums[:-2] / np.maximum(sums[-2], 1), sums[-2] >= MIN_COVERAGE * sums[-1]

    def _predict_pixels(self, block: GridBlock) -> Planes:
        scorer, valid, top = self._scorer, block.occupied, 0
        values = np.zeros((len(scorer.confidence_thresholds) + 1, *valid.shape), np.float32)
        if not valid.any():
            return values
        guide = np.empty((self._guide_count, *valid.shape), np.float32)
        is_confident = np.empty(valid.shape, bool)
        for strip in self._features.iterate_strips(block, self._pixel_format):
            rows, shape = slice(top, top := top + strip.shape[1]), strip.shape[1:]
            guide[:, rows] = strip[: len(guide)] * np.float32(_GUIDE_SCALE * scorer.axis_count**0.5)
            scores, distances = scorer.score_rows(strip.reshape(len(strip), -1).T)
            logits = scores.T.reshape(-1, *shape)
            is_confident[rows] = (logits > scorer.confidence_thresholds[:, None, None]).any(axis=0)
            values[:-1, rows] = apply_softmax(
                logits * self._calibration.inverse_temperature, axis=0
            )
            novelty = self._calibration.compute_novelty(distances, scores.argmax(axis=1))
            values[-1, rows] = np.log(novelty).reshape(shape)
        unsmoothed = values.copy()
        regularise_planes(values, guide, None if block.valid is None else valid, scorer.steps)
        # A confident pixel keeps its probabilities, but its novelty is still smoothed.
        np.copyto(values[:-1], unsmoothed[:-1], where=is_confident)
        np.copyto(values[-1], unsmoothed[-1], where=unsmoothed[-1] > np.log(_UNSMOOTHED_NOVELTY))
        return values
