"""One feature vector per image: the mean over covering windows, with small images batched."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import TILE_SIZES, Descriptor
from hexsym.features.extractor import Rows, ValidMask, get_chunk_pixel_count
from hexsym.images.box import Box
from hexsym.images.discovery import find_images
from hexsym.images.frames import split_images
from hexsym.images.raster import Raster, Tiles, open_raster
from hexsym.images.source import Source, copy_source, get_source_size, make_reusable
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job

DescribeTiles = Callable[[Descriptor, NDArray[Any], ValidMask], Rows]

BATCH_TILE_COUNT = 256
"""Size of a batch of sources, in the units of :func:`estimate_tile_count`."""
_CHANNEL_SHAPES = {("uint8", 1): (), ("uint8", 3): (3,)}
"""``shape[2:]`` of the arrays that need no conversion, by the model's dtype and channel count."""


@dataclass(frozen=True)
class ImageFeatures:
    """The feature vector of one image.

    Attributes:
        unread_pages: Number of pages in the file after the one that was read.
        size: The (height, width) of the region that was covered with windows.
    """

    row: Rows
    unread_pages: int
    size: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Windows:
    """Windows of one image, with the descriptor adapted to that image.

    Attributes:
        image_index: Index of the image in its batch.
        pixels: (n, height, width, channels).
        valid: (n, height, width), or None if all pixels are valid.
        boxes: (n, 4) as x, y, width, height.
    """

    image_index: int
    descriptor: Descriptor
    pixels: NDArray[Any]
    valid: ValidMask
    boxes: NDArray[np.intp]


def iterate_sources(images: Source | Iterable[Source], job: Job) -> Iterator[Source]:
    """Yield each image of an image, a directory, a 4-D stack, or an iterable of those."""
    for image in (items := split_images(images)):
        if isinstance(image, str | os.PathLike):
            yield from find_images(image, job=job)
        else:
            yield copy_source(image) if isinstance(items, Iterator) else make_reusable(image)


def apply_to_each[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result | BadFileError]:
    """Return each item's result, or the ``BadFileError`` that it raised, as ``Job.map`` expects."""
    results: list[Result | BadFileError] = []
    for item in items:
        try:
            results.append(function(item))
        except BadFileError as error:
            results.append(error)
    return results


def estimate_tile_count(source: Any) -> float:
    """Estimate the cost of ``source``, or of a tuple's first item, in 32 x 32 tiles."""
    source = source[0] if isinstance(source, tuple) else source
    size = source.size if isinstance(source, np.ndarray) else get_source_size(source)
    return max(size / 1024, 1)


def iterate_rows[Item](
    describe: Callable[[list[Item]], Sequence[ImageFeatures | BadFileError]],
    items: Iterable[Item],
    job: Job,
    total: int | None = None,
) -> Iterator[tuple[Item, Rows]]:
    """Yield each item (an image, or a tuple that starts with one) and its row, lazily, in order.

    Unreadable images are reported through ``job``.
    """
    options: dict[str, Any] = {"batch": BATCH_TILE_COUNT, "weigh": estimate_tile_count}
    for item, features in job.map(describe, items, task="Describing", total=total, **options):
        job.unread_pages += features.unread_pages
        yield item, features.row


def describe_images(
    descriptor: Descriptor,
    sources: Sequence[Source],
    box: Box | None = None,
    *,
    describe: DescribeTiles = Descriptor.rows,
    on_windows: Callable[[Windows, Rows], None] | None = None,
    allow_transpose: bool = False,
) -> list[ImageFeatures | BadFileError]:
    """Compute the mean feature vector over the windows that cover each image, or ``box`` of it.

    A bad image gives its error instead, as ``Job.map`` expects. ``on_windows`` is called with the
    windows and their individual rows. With ``allow_transpose`` the window's height and width are
    swapped if fewer windows then cover the image, as for a portrait photograph among landscapes.

    >>> [features] = describe_images(Descriptor((32, 32)), [np.eye(50, dtype=np.uint8)])
    >>> features.row.ndim
    1
    """
    reader = _WindowReader(descriptor, box, allow_transpose)
    sums: dict[int, tuple[NDArray[Any], float]] = {}
    for windows, rows in _describe_windows(reader.read_windows(sources), describe):
        if on_windows:
            on_windows(windows, rows)
        total, weight = _sum_rows(rows, windows)
        if previous := sums.get(windows.image_index):
            total, weight = np.add(previous[0], total, dtype=float), previous[1] + weight
        sums[windows.image_index] = total, weight
    return [
        reader.errors.get(index)
        or ImageFeatures(_divide_by_weight(*sums[index]), *reader.metadata[index])
        for index in range(len(sources))
    ]


def _sum_rows(rows: Rows, windows: Windows) -> tuple[NDArray[Any], float]:
    if windows.valid is None:
        return rows[0] if len(rows) == 1 else rows.sum(axis=0, dtype=float), len(rows)
    # Windows at the boundary of the data are mostly fill values, so they are downweighted.
    weights = windows.valid.mean(axis=(1, 2)) ** 4
    return (rows.T @ weights).T, weights.sum()


def _divide_by_weight(total: NDArray[Any], weight: float) -> Rows:
    return (total if weight == 1 else total / weight).astype(np.float32)


class _WindowReader:
    """Reads the windows of a batch of images; records ``errors`` and ``metadata`` by index."""

    def __init__(self, descriptor: Descriptor, box: Box | None, allow_transpose: bool) -> None:
        self._descriptor, self._box, self._allow_transpose = descriptor, box, allow_transpose
        self.errors: dict[int, BadFileError] = {}
        self.metadata: dict[int, tuple[int, tuple[int, int]]] = {}

    def read_windows(self, sources: Iterable[Source]) -> Iterator[Windows]:
        """Yield evenly spaced windows that cover each image, except those with no valid pixel."""
        for image_index, source in enumerate(sources):
            if (pixels := self._view_as_window(source)) is not None:
                height, width = pixels.shape[1:3]
                self.metadata[image_index] = 0, (height, width)
                boxes = np.array([(0, 0, width, height)])
                yield Windows(image_index, self._descriptor, pixels, None, boxes)
                continue
            try:
                with open_raster(source) as raster:
                    yield from self._read_raster_windows(image_index, raster)
            except BadFileError as error:
                self.errors[image_index] = error

    def _view_as_window(self, source: Source) -> NDArray[np.uint8] | None:
        """Return a small uint8 array as a stack of one window, or None if it needs conversion.

        Opening it as a raster would take longer than extracting its features.
        """
        if type(source) is not np.ndarray or source.dtype != np.uint8 or self._box:
            return None
        pixels, (max_height, max_width) = self._descriptor.pixels, self._descriptor.window
        channel_shape = _CHANNEL_SHAPES.get((pixels.dtype, pixels.channels))
        if source.ndim < 2 or source.shape[2:] != channel_shape:
            return None
        (height, width), min_size = source.shape[:2], TILE_SIZES[0]
        fits = min_size <= height <= max_height and min_size <= width <= max_width
        is_small = source.size <= get_chunk_pixel_count(1)
        return source.reshape(1, height, width, -1) if fits and is_small else None

    def _read_raster_windows(self, image_index: int, raster: Raster) -> Iterator[Windows]:
        descriptor, box = self._descriptor.for_raster(raster), check_size(raster, self._box)
        self.metadata[image_index] = raster.unread_pages, (box.height, box.width)
        height, width = descriptor.window
        needs_fewer = _count_windows(box, width, height) < _count_windows(box, height, width)
        if self._allow_transpose and needs_fewer:
            height, width = width, height
        if box.height <= height and box.width <= width:
            block = raster.read(box)
            valid = None if block.valid is None else block.valid[None]
            parts: Iterable[Windows] = [
                Windows(image_index, descriptor, block.pixels[None], valid, np.array([box]))
            ]
        else:
            stride = _get_even_stride(box.height, height), _get_even_stride(box.width, width)
            parts = (
                Windows(image_index, descriptor, tiles.pixels, tiles.valid, get_tile_boxes(tiles))
                for tiles in raster.tiles((height, width), stride, box=box)
            )
        is_empty = True
        for windows in parts:
            if windows.valid is None or windows.valid.any():
                is_empty = False
                yield _drop_empty_windows(windows)
        if is_empty:
            raise BadFileError(raster.name, "holds no data: every pixel is transparent or no-data")


def _describe_windows(
    stream: Iterable[Windows], describe: DescribeTiles
) -> Iterator[tuple[Windows, Rows]]:
    """Yield each item of ``stream`` with its rows (n, columns), batching small items."""
    pending: list[Windows] = []
    chunk_count = 0.0
    for windows in stream:
        if pending and (chunk_count >= 1 or not _can_batch(pending[0], windows)):
            yield from _describe_batch(pending, describe)
            pending, chunk_count = [], 0.0
        pending.append(windows)
        *shape, channels = windows.pixels.shape
        chunk_count += math.prod(shape) / get_chunk_pixel_count(channels)
    if pending:
        yield from _describe_batch(pending, describe)


def check_size(raster: Raster, box: Box | None = None, min_size: int = TILE_SIZES[0]) -> Box:
    """Return ``box`` clipped to ``raster``; raise ``BadFileError`` if it is below ``min_size``."""
    box = raster.clip(box)
    if min(box.height, box.width) < min_size:
        cause = f"{box.width} x {box.height} pixels are too few for a texture"
        raise BadFileError(raster.name, f"{cause}; it takes at least {min_size} x {min_size}")
    return box


def get_tile_boxes(tiles: Tiles) -> NDArray[np.intp]:
    """Return the boxes (n, 4) of ``tiles`` as x, y, width, height."""
    height, width = tiles.pixels.shape[1:3]
    return np.stack(np.broadcast_arrays(tiles.x, tiles.y, width, height), axis=1)


def _count_windows(box: Box, height: int, width: int) -> int:
    return math.ceil(box.height / height) * math.ceil(box.width / width)


def _get_even_stride(length: int, window: int) -> int:
    steps = -(-length // window) - 1
    return -(-(length - window) // steps) if steps else window


def _drop_empty_windows(windows: Windows) -> Windows:
    if windows.valid is None:
        return windows
    has_data = windows.valid.any(axis=(1, 2))
    pixels, valid = windows.pixels[has_data], windows.valid[has_data]
    return replace(windows, pixels=pixels, valid=valid, boxes=windows.boxes[has_data])


def _can_batch(first: Windows, second: Windows) -> bool:
    return (
        first.pixels.shape[1:] == second.pixels.shape[1:]
        and (first.descriptor is second.descriptor or first.descriptor == second.descriptor)
        and first.valid is second.valid is None
    )


def _describe_batch(
    parts: list[Windows], describe: DescribeTiles
) -> Iterator[tuple[Windows, Rows]]:
    pixels = np.concatenate([part.pixels for part in parts]) if parts[1:] else parts[0].pixels
    rows = describe(parts[0].descriptor, pixels, parts[0].valid)
    start = 0
    for part in parts:
        yield part, rows[start : start + len(part.pixels)]
        start += len(part.pixels)
