"""Feature extraction with a backbone, which takes textures by window but photographs whole."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import TILE_SIZES, Descriptor
from hexsym.features.extractor import Extractor, Rows
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.tiling import (
    DescribeTiles,
    ImageFeatures,
    Windows,
    check_size,
    describe_images,
)
from hexsym.images.box import Box
from hexsym.images.picture import Picture, read_picture
from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures


_Result = ImageFeatures | BadFileError


_MAX_ZOOM = 3.0
_MAX_AREA_RATIO = 1.5
"""Images whose areas differ by less than this factor count as equal in size."""
_MAX_DECODED_SIZE = 384


def get_learned_features(descriptor: Descriptor) -> LearnedFeatures | None:
    """Return the backbone extractor of ``descriptor``, or None."""
    for extractor in descriptor.added:
        if extractor.name == "backbone":
            return cast("LearnedFeatures", extractor)
    return None


def add_backbone(
    descriptor: Descriptor, backbone: FilePath, sample: Sequence[Source] = ()
) -> Descriptor:
    """Add a backbone extractor, in whole-image mode if an image of ``sample`` exceeds the window.

    If the images are equal in size, ``zoom`` is set to their scale, which maps then use too.
    """
    from hexsym.features.learned import LearnedFeatures

    learned = LearnedFeatures.load(backbone, "classification", centred=True, zoom=_MAX_ZOOM)
    sizes = np.reshape([size for size in map(read_image_size, sample) if any(size)], (-1, 2))
    if _is_grey_or_rgb(descriptor.pixels) and (sizes > descriptor.window).any():
        areas, side = sizes.prod(axis=1), learned.architecture.whole_image_side
        scale = side / math.sqrt(areas.mean())
        zoom = min(scale, _MAX_ZOOM) if areas.max() < _MAX_AREA_RATIO * areas.min() else _MAX_ZOOM
        learned = replace(learned, whole=True, side=side, zoom=zoom)
    return replace(descriptor, added=(learned,))


def set_whole_image_mode(descriptor: Descriptor, whole: bool) -> Descriptor:
    """Set the backbone's ``whole`` flag. Only greyscale and RGB images support it."""
    learned, whole = get_learned_features(descriptor), whole and _is_grey_or_rgb(descriptor.pixels)
    if not learned or learned.whole == whole:
        return descriptor
    return replace(descriptor, added=(replace(learned, whole=whole, zoom=_MAX_ZOOM),))


def reset_zoom(learned: LearnedFeatures) -> LearnedFeatures:
    """Return ``learned`` with the default zoom, for whole images of any size."""
    return replace(learned, zoom=_MAX_ZOOM)


def describe_whole_images(
    descriptor: Descriptor,
    sources: Sequence[Source],
    box: Box | None = None,
    *,
    describe: DescribeTiles = Descriptor.rows,
    on_windows: Callable[[Windows, Rows], None] | None = None,
    classical: bool = True,
) -> list[_Result]:
    """Like :func:`.describe_images`, but a ``whole`` backbone gets each image once, downscaled.

    Unless ``classical``, the other columns may then be left 0, which saves a third of the time.
    If ``classical``, the images are textures: one that differs in size from the training images
    shows a different area at the same scale, so it is tiled at that scale instead.
    """
    learned = get_learned_features(descriptor)
    describe_windows = functools.partial(describe_images, box=box, describe=describe)
    if not (learned and learned.whole):
        return describe_windows(descriptor, sources, on_windows=on_windows)
    classical_only = replace(descriptor, added=())
    window_results: Sequence[_Result | None] = [None] * len(sources)
    if classical or on_windows:
        used = descriptor if on_windows else classical_only
        window_results = describe_windows(
            used, sources, on_windows=on_windows, allow_transpose=True
        )
    side = round(learned.side / learned.zoom)  # Of the training images.
    keeps_scale = classical and learned.zoom < _MAX_ZOOM and side in TILE_SIZES
    learned_only = _AddedOnlyDescriptor(**vars(replace(descriptor)))
    tiled = replace(learned_only, window=(side, side))
    display_format = PixelFormat(descriptor.pixels.channels)
    whole = replace(learned_only, pixels=display_format, added=(reset_zoom(learned),))

    def read_image(source: Source, windowed: _Result | None) -> Picture | _Result:
        if isinstance(windowed, BadFileError):
            return windowed
        try:
            size = windowed.size if windowed else _read_checked_size(descriptor, source, box)
            area_ratio = math.prod(size) / side**2
            if keeps_scale and not 1 / _MAX_AREA_RATIO < area_ratio < _MAX_AREA_RATIO:
                return describe_windows(tiled, [source])[0]
            return read_picture(source, side=_MAX_DECODED_SIZE, box=box)
        except BadFileError as error:
            return error

    def merge_rows(windowed: _Result | None, result: _Result) -> _Result:
        if isinstance(result, BadFileError):
            return result
        row = np.zeros((*result.row.shape[:-1], descriptor.columns), np.float32)
        split = classical_only.columns
        row[..., split:] = result.row
        if isinstance(windowed, ImageFeatures):
            # In training the backbone may have more augmentations, so classical rows are repeated.
            row[..., :split] = np.resize(windowed.row[..., :split], row[..., :split].shape)
        return replace(result, row=row)

    images = map(read_image, sources, window_results, strict=True)
    results = _describe_in_pairs(images, functools.partial(describe, whole))
    return list(map(merge_rows, window_results, results, strict=True))


def _describe_in_pairs(
    items: Iterable[Picture | _Result], describe: Callable[[NDArray[np.uint8], None], Rows]
) -> Iterator[_Result]:
    """Describe the decoded images among ``items``, two consecutive ones of one shape at a time."""
    groups = itertools.groupby(items, lambda item: isinstance(item, Picture) and item.pixels.shape)
    for shape, group in groups:
        if not shape:
            yield from cast("Iterator[_Result]", group)
        for pair in itertools.batched(cast("Iterator[Picture]", group), 2, strict=False):
            rows = describe(np.stack([image.pixels for image in pair]), None)
            for row, image in zip(rows, pair, strict=True):
                yield ImageFeatures(row, image.unread_pages, (image.height, image.width))


def compute_extents(descriptor: Descriptor, sizes: Sequence[tuple[int, int]]) -> NDArray[Any]:
    """Return the area of each (height, width) in ``sizes`` in windows, at least 1."""
    ratios = np.reshape(sizes, (-1, 2)) / descriptor.window
    return np.asarray(np.maximum(ratios, 1).prod(axis=1))


def read_image_size(source: Source) -> tuple[int, int]:
    """Return (height, width), or (0, 0) for a bad file, which extraction reports later."""
    with contextlib.suppress(BadFileError), open_raster(source) as raster:
        return raster.height, raster.width
    return 0, 0


class _AddedOnlyDescriptor(Descriptor):
    """A descriptor that omits its method's extractor."""

    @functools.cached_property
    def extractors(self) -> tuple[Extractor, ...]:
        return self.added


def _is_grey_or_rgb(pixels: PixelFormat) -> bool:
    return pixels.channels in (1, 3) and pixels.bands is None


def _read_checked_size(descriptor: Descriptor, source: Source, box: Box | None) -> tuple[int, int]:
    with open_raster(source) as raster:
        descriptor.for_raster(raster)
        region = check_size(raster, box)
    return region.height, region.width
