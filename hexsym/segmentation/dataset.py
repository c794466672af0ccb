"""Training data of the pixel classifier: band projections, and features of annotated pixels."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import PER_PIXEL, Descriptor
from hexsym.features.extractor import Rows
from hexsym.features.grids import CellGrid, GridBlock, map_blocks
from hexsym.features.pixel_features import (
    MAX_LEVEL_COUNT,
    DenseFeatures,
    PixelFeatures,
    select_bands,
)
from hexsym.images.formats.buffers import open_scratch_file
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB, release_caches
from hexsym.segmentation.annotations import AnnotatedImage
from hexsym.segmentation.sampling import AnnotatedPixels, sample_annotated_pixels

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures

_RAW_BYTES, _WORKING_BYTES = 6 * MIB, 11 * MIB
_MIN_BLOCK_SIZE, _BASE_BLOCK_SIZE, _MAX_BACKBONE_BLOCK_SIZE = 24, 224, 288
"""A block is at most the base size plus the halo's: only a wide halo makes larger ones faster."""
_MAX_HALO_FRACTION = 0.3
"""Of the side of the largest block that can be read, which is small if there are many bands."""
_MAX_COMPONENT_COUNT, _INTENSITY_CHANNEL_COUNT = 32, 3
_MAX_STATISTICS_VALUES = 1 << 19
_MAX_PIXEL_COUNT = 100_000
_ROWS_PER_READ = 1024
_MAX_BLOCK_ROW_COUNT = 4096
"""Annotated pixels per block above which blocks are made smaller, to bound their rows' memory."""


def make_no_data_error(labels_name: str, channel_count: int) -> BadFileError:
    """Return the error for annotations that cover only no-data pixels."""
    advice = "; if only some bands are empty, exclude them with --bands" * (channel_count > 1)
    return BadFileError(labels_name, f"the scene has no data in the annotated regions{advice}")


def compute_max_block_size(raster: Raster) -> int:
    """Return the side length of the largest block, with its halo, that may be read at once."""
    return math.isqrt(_RAW_BYTES // (raster.channels * raster.dtype.itemsize))


def make_pixel_grid(
    raster: Raster, features: DenseFeatures, stride: int = 1, margin: int = 0, plane_count: int = 0
) -> CellGrid:
    """Return a grid of cells of ``stride`` pixels. The last cell may extend beyond the image.

    Processing a block needs ``features``, and ``plane_count`` further floats per pixel, within
    ``margin`` of its cells. Of a cell larger than a block, only the centre is used.
    """
    working_size = math.isqrt(_WORKING_BYTES // (4 * (features.plane_count + plane_count)))
    available_size = min(compute_max_block_size(raster) - 2 * features.halo, working_size)
    max_size = (
        _MAX_BACKBONE_BLOCK_SIZE
        if features.memory(1, 1)
        else _BASE_BLOCK_SIZE + features.halo + 2 * margin
    )
    block_size = max(min(available_size, max_size) - 2 * margin, _MIN_BLOCK_SIZE)
    window = min(stride, block_size)

    def compute_origins(length: int) -> Indices:
        origins = np.arange(0, length, stride)
        return np.asarray(origins + ((length - origins).clip(window, stride) - window) // 2)

    tops, lefts = compute_origins(raster.height), compute_origins(raster.width)
    block = (block_size // window,) * 2
    return equalise_blocks(CellGrid(tops, lefts, (window, window), block, features.halo + margin))


def equalise_blocks(grid: CellGrid) -> CellGrid:
    """Return ``grid`` with as many blocks, but of about equal size, which needs less memory."""
    lengths = np.array([len(grid.tops), len(grid.lefts)])
    rows, columns = np.ceil(lengths / np.ceil(lengths / grid.block)).astype(int).tolist()
    return replace(grid, block=(rows, columns))


def find_block_pixels(block: GridBlock, y: Indices, x: Indices) -> Indices:
    """Return the indices of the image pixels ``y``, ``x`` that are in ``block`` and have data."""
    span, y, x = block.span, y - block.origin[0], x - block.origin[1]
    indices = np.flatnonzero((y >= span.y) & (y < span.bottom) & (x >= span.x) & (x < span.right))
    return indices if block.valid is None else indices[block.valid[y[indices], x[indices]]]


def get_pixel_features(descriptor: Descriptor) -> PixelFeatures:
    """Return the only extractor of a pixel classifier's ``descriptor``."""
    [features] = descriptor.added
    assert isinstance(features, PixelFeatures)
    return features


@dataclass(frozen=True)
class PixelDataset:
    """Valid annotated pixels in random order, whose feature rows are in a scratch file.

    Attributes:
        descriptor: Its extractor gives the unprojected rows.
        positions: Ascending row number of each pixel in ``file``.
    """

    descriptor: Descriptor
    annotated: AnnotatedPixels
    file: BinaryIO
    positions: Indices

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, selection: NDArray[np.bool_] | slice) -> Self:
        annotated, positions = self.annotated[selection], self.positions[selection]
        return replace(self, annotated=annotated, positions=positions)

    @property
    def features(self) -> PixelFeatures:
        return get_pixel_features(self.descriptor)

    def read_rows(self, selection: slice, column_count: int | None = None) -> Rows:
        """Return the first ``column_count`` columns of a non-empty slice of the rows."""
        positions, row_length = self.positions[selection], len(self.features.column_types)
        rows = np.empty((len(positions), column_count or row_length), np.float32)
        start = 0
        while start < len(positions):
            first = int(positions[start])
            offsets = positions[start : np.searchsorted(positions, first + _ROWS_PER_READ)] - first
            size = 4 * row_length * (int(offsets[-1]) + 1)
            data = os.pread(self.file.fileno(), size, 4 * row_length * first)
            stored = np.frombuffer(data, np.float32).reshape(-1, row_length)
            rows[start : (start := start + len(offsets))] = stored[offsets, :column_count]
        return rows


@contextlib.contextmanager
def open_pixel_dataset(
    images: Sequence[AnnotatedImage],
    descriptor: Descriptor,
    job: Job,
    max_count: int = _MAX_PIXEL_COUNT,
) -> Iterator[PixelDataset]:
    """Yield the features of at most ``max_count`` annotated pixels of ``images``."""
    with job.budget():
        annotated = sample_annotated_pixels(images, max_count)
    row_bytes = 4 * len(get_pixel_features(descriptor).column_types)
    has_data, name = np.zeros(len(annotated), bool), images[0].annotations.name
    release_caches()
    with open_scratch_file(name, row_bytes * len(annotated)) as file:
        for image_index in job.track(np.unique(annotated.images).tolist(), "Describing"):
            members = np.flatnonzero(annotated.images == image_index)
            with job.budget(), open_raster(images[image_index].source) as raster:
                y, x = annotated.y[members], annotated.x[members]
                for indices, rows in _iterate_pixel_rows(descriptor, raster, y, x, job):
                    has_data[members[indices]] = True
                    for position, row in zip(members[indices].tolist(), rows, strict=True):
                        os.pwrite(file.fileno(), row.tobytes(), position * row_bytes)
        if not has_data.any():
            raise make_no_data_error(name, descriptor.pixels.channels)
        release_caches()
        yield PixelDataset(descriptor, annotated[has_data], file, np.flatnonzero(has_data))


def extract_rows(descriptor: Descriptor, raster: Raster, y: Indices, x: Indices, job: Job) -> Rows:
    """Return the unprojected rows of at least one pixel ``y``, ``x``; NaN at no-data."""
    rows = np.full((len(y), len(get_pixel_features(descriptor).column_types)), np.nan, np.float32)
    for indices, block_rows in _iterate_pixel_rows(descriptor, raster, y, x, job):
        rows[indices] = block_rows
    return rows


def _iterate_pixel_rows(
    descriptor: Descriptor, raster: Raster, y: Indices, x: Indices, job: Job
) -> Iterator[Sequence[NDArray[Any]]]:
    """Yield (indices into ``y`` and ``x``, unprojected rows) for the pixels that have data.

    Only the pixels' bounding box and its halo are read.
    """
    descriptor = descriptor.for_raster(raster)
    grid = make_pixel_grid(raster, get_pixel_features(descriptor))
    tops, lefts = (np.arange(values.min(), values.max() + 1) for values in (y, x))
    grid = equalise_blocks(replace(grid, tops=tops, lefts=lefts))
    while min(grid.block) > _MIN_BLOCK_SIZE and _count_densest(grid, y, x) > _MAX_BLOCK_ROW_COUNT:
        grid = replace(grid, block=(grid.block[0] * 3 // 4, grid.block[1] * 3 // 4))
    extract = functools.partial(_extract_block, descriptor, y, x)
    return (layers for _, layers in map_blocks(raster, grid, [extract], job, ""))


def _count_densest(grid: CellGrid, y: Indices, x: Indices) -> int:
    """Return the largest number of the pixels ``y``, ``x`` that lie in one block."""
    rows, columns = (y - grid.tops[0]) // grid.block[0], (x - grid.lefts[0]) // grid.block[1]
    return int(np.unique(rows * len(grid.lefts) + columns, return_counts=True)[1].max())


def _extract_block(
    descriptor: Descriptor, y: Indices, x: Indices, block: GridBlock
) -> list[NDArray[Any]]:
    features = get_pixel_features(descriptor)
    if not len(indices := find_block_pixels(block, y, x)):
        return [indices, np.empty((0, len(features.column_types)), np.float32)]
    return [indices, features.sample_pixels(block, descriptor.pixels, y[indices], x[indices])]


def add_pixel_features(
    descriptor: Descriptor,
    sources: Sequence[Source],
    max_window: int | None,
    backbone: LearnedFeatures | None,
) -> Descriptor | None:
    """Return ``descriptor`` with pixel features fitted to ``sources``; None if they have no data.

    The pyramid has all the levels that the memory for a block and ``max_window`` allow.
    """
    empty = np.empty((0, 0), np.float32)
    unfitted = PixelFeatures(empty, empty, empty, 0)
    descriptor, pairs, block_sizes = (
        replace(descriptor, method=PER_PIXEL, added=(unfitted,)),
        [],
        [],
    )
    for source in sources:
        with open_raster(source) as raster:
            max_values = _MAX_STATISTICS_VALUES // len(sources)
            pairs.append(_sample_adjacent_pairs(raster, descriptor, max_values))
            block_sizes.append(compute_max_block_size(raster))
    if not sum(map(len, pairs)):
        return None
    level_count = min(MAX_LEVEL_COUNT, int(math.log2(max_window or 1 << MAX_LEVEL_COUNT)))
    features = PixelFeatures(*_fit_band_projections(np.concatenate(pairs)), level_count)
    while features.level_count and features.halo > _MAX_HALO_FRACTION * min(block_sizes):
        features = replace(features, level_count=features.level_count - 1)
    return replace(descriptor, added=(replace(features, backbone=backbone),))


def _sample_adjacent_pairs(raster: Raster, descriptor: Descriptor, max_values: int) -> Rows:
    """Return pairs (n, 2, bands) of horizontally adjacent pixels; black is 0 and white is 1."""
    pixels = descriptor.for_raster(raster).pixels
    step = math.isqrt(raster.height * raster.width * max(pixels.band_count, 16) // max_values) + 1
    samples: list[Rows] = []
    for band in raster.bands():
        valid = np.ones(band.pixels.shape[:2], bool) if band.valid is None else band.valid
        y, x = valid[-band.box.y % step :: step, ::step].nonzero()
        y, x = y * step + -band.box.y % step, x * step
        if not len(y) and not any(map(len, samples)):  # The grid may miss sparse data.
            y, x = (indices[:100] for indices in valid.nonzero())
        next_x = np.minimum(x + 1, raster.width - 1)
        columns = np.column_stack([x, np.where(valid[y, next_x], next_x, x)])
        samples.append(select_bands(band.pixels[y[:, None], columns], pixels))
    black, white = pixels.value_range
    return np.asarray((np.concatenate(samples) - np.float64(black)) / (white - black))


def _fit_band_projections(pairs: NDArray[Any]) -> tuple[Rows, Rows, Rows]:
    """Return the ``centre``, ``components`` and ``intensities`` of :class:`.PixelFeatures`.

    The intensity channels are the first principal components. Up to 32 bands are used directly.
    More are reduced to their minimum noise fractions, where a band's noise is its residual given
    the other bands.
    """
    trim_count = len(pairs) // 200
    pairs = pairs.clip(*np.sort(pairs[:, 0], axis=0)[[trim_count, -1 - trim_count]])
    values = pairs[:, 0]
    centre, scale = values.mean(axis=0), values.std(axis=0)
    scale[scale < 1e-9] = 1
    standardised = (values - centre) / scale
    correlation = standardised.T @ standardised / len(standardised)
    components: NDArray[Any] = np.eye(len(scale))
    if len(scale) > _MAX_COMPONENT_COUNT:
        differences = (pairs[:, 1] - pairs[:, 0]) / scale
        noise_covariance = differences.T @ differences / len(differences) + 1e-7 * components
        gains = np.sqrt(np.linalg.inv(noise_covariance).diagonal())
        scaled = correlation * gains * gains[:, None]
        components = _compute_whitening_axes(scaled, _MAX_COMPONENT_COUNT) * gains
    intensities = _compute_whitening_axes(correlation, _INTENSITY_CHANNEL_COUNT)
    parts = centre, components / scale, intensities / scale
    centre, components, channels = (part.astype(np.float32) for part in parts)
    return centre, components, channels


def _compute_whitening_axes(covariance: NDArray[np.float64], max_count: int) -> NDArray[np.float64]:
    """Return the leading principal axes as rows, scaled to unit variance."""
    variances, axes = np.linalg.eigh(covariance)
    floor = 1e-6 * variances[-1] + 1e-9
    return np.asarray((axes / np.sqrt(np.maximum(variances, floor))).T[::-1][:max_count])
