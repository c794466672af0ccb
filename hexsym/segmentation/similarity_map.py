"""Maps of each tile's similarity to a reference region of the same image, without a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hexsym.features.descriptor import TILE_SIZES, Descriptor, choose_descriptor
from hexsym.features.extractor import Rows
from hexsym.features.grids import MIN_COVERAGE
from hexsym.features.statistics import RESOLUTION
from hexsym.features.tiling import check_size
from hexsym.images.box import Box
from hexsym.images.palette import make_colormap
from hexsym.images.raster import Raster, Tiles, open_raster
from hexsym.images.source import Source
from hexsym.images.writer import Layer, validate_map_path
from hexsym.learning.distances import compute_directions, compute_squared_norms
from hexsym.learning.metric import Metric, learn_metric
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.inference import TileMapper, map_tiles, validate_size
from hexsym.segmentation.map_writer import Layers, TextureMap, validate_outputs

_DEFAULT_TILE_SIZE = 32
_SAMPLE_SIZE = 256
"""Approximate number of tiles sampled from the region, and of tile pairs from the image."""
_HALF_SIMILARITY_RATIO = 2.25
"""Similarity is 0.5 at this multiple of the mean squared distance within the region."""
_MIN_VARIANCE = 0.02
_PNG_MAX_VALUE = 254
"""PNG value of similarity 1. The value 255 is no-data."""


def map_likeness(
    image: Source,
    like: Box | tuple[int, int, int, int],
    *,
    out: FilePath | None = None,
    tile: int | None = None,
    stride: int | None = None,
    job: Job | None = None,
) -> TextureMap:
    """Map each tile's similarity to the region ``like``, given as (x, y, width, height).

    The layer "likeness" ranges from 0 to 1; above 0.5, a tile is consistent with the region. The
    metric is learned from the image: variation between adjacent tiles gets a low weight.

    Args:
        out: Output file, written in bounded memory. TIFF and HDF5 hold the values, with NaN for
            no-data; PNG holds 254 times the values, with 255 for no-data.
        tile: Tile size; by default 32 pixels, or the region's shorter side if that is less.
        stride: Distance between tiles in pixels; by default the tile size.

    >>> from hexsym.images.samples import texture
    >>> image = np.hstack([texture("weave", 0, 128), texture("gravel", 0, 128)])
    >>> (map_likeness(image, (0, 0, 64, 64)).layers["likeness"][3] > 0.5).astype(int)
    array([1, 1, 1, 1, 0, 0, 0, 0])
    """
    layers = [Layer("likeness", np.float32, np.nan)]
    if out is not None:
        validate_outputs([out], image)
        if validate_map_path(out) == "PNG":
            colours = np.vstack([make_colormap(_PNG_MAX_VALUE + 1), np.zeros(3, np.uint8)])
            layers.insert(0, Layer("shade", np.uint8, _PNG_MAX_VALUE + 1, colours))
    job = job or Job()
    with job.budget():
        with open_raster(image) as raster:
            box = check_size(raster, Box(*like))
        tile_size = tile or min(_DEFAULT_TILE_SIZE, box.width, box.height)
        if tile_size > min(box.width, box.height):
            raise BadFileError(
                raster.name, f"the region {box.width} x {box.height} is smaller than a tile"
            )
        descriptor = choose_descriptor([image], tile=validate_size("tile", tile_size, TILE_SIZES))
        with open_raster(image) as raster:
            similarity = _fit_similarity_model(raster, descriptor, box)
            mapper = TileMapper(descriptor, descriptor.window, similarity.predict, layers)
            return map_tiles(raster, mapper, stride, out, job)


@dataclass(frozen=True)
class _SimilarityModel:
    metric: Metric
    centre: Rows
    variance: float

    def predict(self, rows: Rows) -> Layers:
        directions = compute_directions(self.metric.transform(rows))
        distances = compute_squared_norms(directions - self.centre)
        similarity = 1 / (1 + (distances / (_HALF_SIMILARITY_RATIO * self.variance)) ** 3)
        return {"likeness": similarity, "shade": np.rint(similarity * _PNG_MAX_VALUE)}


def _fit_similarity_model(raster: Raster, descriptor: Descriptor, box: Box) -> _SimilarityModel:
    size = descriptor.window[0]
    tiles = raster.tiles(size, _compute_sample_stride(box, size), box=box)
    if not len(region := _extract_tile_ends(tiles, descriptor)[0]):
        raise BadFileError(raster.name, f"the region {','.join(map(str, box))} has no data")
    pairs = raster.tiles((size, 2 * size), _compute_sample_stride(raster.clip(None), size // 2))
    left, right = _extract_tile_ends(pairs, descriptor)
    if not len(left):
        left, right = region, region[::-1]
    metric = _fit_neighbour_metric(left, right)
    region, left, right = map(compute_directions, map(metric.transform, (region, left, right)))
    # The variance of a small region is unreliable, so the image's median neighbour variance is a
    # prior worth one tile. Overlapping tiles count only by the area that they cover.
    prior = np.sort(compute_squared_norms(left - right))[len(left) // 2] / 2
    region_variance = region.var(axis=0, ddof=len(region) > 1).sum()
    tile_count = min(len(region), box.width * box.height / size**2)
    variance = ((tile_count - 1) * region_variance + prior) / tile_count * (1 + 1 / tile_count)
    return _SimilarityModel(metric, region.mean(axis=0), max(float(variance), _MIN_VARIANCE))


def _fit_neighbour_metric(left: Rows, right: Rows) -> Metric:
    """Learn the metric from adjacent tile pairs, less the most distant quarter (region borders)."""
    rows = np.vstack([left, right])
    distances = compute_squared_norms((left - right) / np.sqrt(rows.var(axis=0) + RESOLUTION**2))
    retained = np.argsort(distances, kind="stable")[: len(distances) - len(distances) // 4]
    pairs = np.tile(np.arange(len(retained)), 2)
    pair_rows = np.vstack([left[retained], right[retained]])
    metric = learn_metric(pair_rows, pairs, resolution=RESOLUTION)
    return replace(metric, centre=rows.mean(axis=0))


def _compute_sample_stride(box: Box, min_stride: int) -> int:
    area_stride = math.ceil(math.sqrt(box.width * box.height / _SAMPLE_SIZE))
    return max(min_stride, area_stride, math.ceil(max(box.width, box.height) / _SAMPLE_SIZE))


def _extract_tile_ends(stream: Iterable[Tiles], descriptor: Descriptor) -> tuple[Rows, Rows]:
    """Return the feature rows of the left and right squares of each valid tile."""
    tile_size, no_rows = descriptor.window[0], np.empty((0, descriptor.columns), np.float32)
    ends: tuple[list[Rows], list[Rows]] = [no_rows], [no_rows]
    for tiles in stream:
        is_usable = slice(None) if tiles.valid is None else tiles.valid.mean((1, 2)) >= MIN_COVERAGE
        for rows, columns in zip(ends, (slice(tile_size), slice(-tile_size, None)), strict=True):
            valid = None if tiles.valid is None else tiles.valid[is_usable, :, columns]
            rows.append(descriptor.rows(tiles.pixels[is_usable, :, columns], valid))
    return np.vstack(ends[0]), np.vstack(ends[1])
