"""The descriptor: concatenated extractors with their window and pixel format, and its selection."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Extractor, Rows, ValidMask, get_chunk_pixel_count
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.statistics import (
    IntervalVector,
    TextureStatistics,
    count_pyramid_levels,
    estimate_noise_coherence,
)
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source
from hexsym.images.value_range import STANDARD_WHITE_LEVELS, infer_value_range
from hexsym.learning.hdf5 import Tree
from hexsym.learning.intervals import Intervals
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.memory import require_memory
from hexsym.runtime.serialization import from_record, to_record

if TYPE_CHECKING:
    from hexsym.features.grids import GridBlock
    from hexsym.features.scene_format import SceneFormat


TILE_SIZES = range(8, 1025)
PER_PIXEL = "pixels"
"""Method name of a segmentation model, whose only extractor is fitted and stored in ``added``."""
SAMPLE_IMAGE_COUNT = 48
"""Approximate number of images from which a descriptor is chosen."""
_MAX_GREY_CHANNEL_DIFFERENCE = 2
"""Channels of a greyscale image saved as a colour JPEG differ by up to this much."""
_MIN_OFFSET_RATIO = 16
"""Data whose minimum is this many times its span, such as kelvins, has an offset."""
_MIN_NEGATIVE_FRACTION = 0.25
"""Data with this fraction of its span below 0, such as decibels, also has an offset."""
_MIN_MOSAIC_TILE_COUNT = 16
"""In an image of this many tiles, the brightness of a tile can differ widely from the median."""


class DescriptorMethod(NamedTuple):
    """How a ``--method`` extracts features.

    Attributes:
        create_extractor: Called with the window and the ``rotation_invariant`` flag.
        whole_images: Whether the window covers the largest image, up to the maximum tile size.
        uses_colour: Whether colour images keep their three channels.
    """

    create_extractor: Callable[[tuple[int, int], bool], Extractor]
    whole_images: bool
    uses_colour: bool


def _create_texture_statistics(window: tuple[int, int], rotation_invariant: bool) -> Extractor:
    return TextureStatistics(count_pyramid_levels(min(window)), directed=not rotation_invariant)


DESCRIPTOR_METHODS = {
    "default": DescriptorMethod(_create_texture_statistics, whole_images=False, uses_colour=True),
    "paper": DescriptorMethod(lambda *_: IntervalVector(), whole_images=True, uses_colour=False),
}


class _ColumnRange(NamedTuple):
    """Columns of a statistic's lower and upper bounds. They coincide for scalars."""

    family: str
    lower: range
    upper: range


@dataclass(frozen=True)
class Descriptor:
    """Computes fixed-length feature vectors (rows) from tiles of any size.

    A row has two columns for each interval and one for each scalar.

    Attributes:
        window: The (height, width) for which the features are configured. Larger images are
            covered with windows of this size, and maps use it as their tile size.
        method: "default", "paper" for the interval vector of a 256-level GLCM, or
            :data:`PER_PIXEL`.
        added: Additional extractors, whose columns follow those of the method's extractor.
        scene: The encoding of the training scenes, to which other scenes are converted.

    >>> Descriptor((32, 32)).describe(np.zeros((5, 32, 32), np.uint8)).shape[0]
    5
    """

    window: tuple[int, int]
    pixels: PixelFormat = field(default_factory=PixelFormat)
    method: str = "default"
    rotation_invariant: bool = False
    added: tuple[Extractor, ...] = ()
    scene: SceneFormat | None = None

    @functools.cached_property
    def extractors(self) -> tuple[Extractor, ...]:
        """All extractors, in column order."""
        if self.method == PER_PIXEL:
            return self.added
        method = DESCRIPTOR_METHODS[self.method]
        return method.create_extractor(self.window, self.rotation_invariant), *self.added

    def for_raster(self, raster: Raster) -> Self:
        """Adapt ``raster`` and the pixel format to each other, or raise ``BadFileError``."""
        self.pixels.prepare_raster(raster)
        self.require_memory(raster, self.window)
        if self.scene:
            self.scene.convert_raster(raster, self.pixels.bands)
        if (self.scene or self.method == PER_PIXEL) and self.pixels.matches_dtype(raster.dtype):
            return self  # Bands are calibrated: a scene of water is dark, not underexposed.
        pixels = self.pixels.adapt_to_raster(raster)
        return self if pixels is self.pixels else replace(self, pixels=pixels)

    def require_memory(self, raster: Raster, tile: tuple[int, int], at_once: int = 1) -> None:
        """Raise if ``at_once`` tiles exceed the memory budget. A tile cannot be streamed."""
        area = min(tile[0], raster.height) * min(tile[1], raster.width)
        max_bytes = max(extractor.memory(area, raster.channels) for extractor in self.extractors)
        if max_bytes:
            require_memory(at_once * max_bytes, raster.name, "use a smaller --tile")

    def rows(self, tiles: NDArray[Any], valid: ValidMask = None) -> Rows:
        """Compute rows (n, columns) for finite ``tiles`` (n, height, width[, channels]).

        ``valid`` (n, height, width) is False at no-data pixels.
        """
        if tiles.ndim == 3:
            tiles = tiles[..., None]
        if tiles.ndim != 4 or not self.pixels.accepts_channels(tiles.shape[3]):
            expected = f"(n, height, width, {self.pixels.channels})"
            raise BadInputError(f"expected tiles shaped {expected}, got {tiles.shape}")
        if not len(tiles):
            return np.empty((0, self.columns), np.float32)
        parts = [extractor.rows(tiles, valid, self.pixels) for extractor in self.extractors]
        return np.hstack(parts) if parts[1:] else parts[0]

    def grid(self, block: GridBlock) -> Rows:
        """Compute rows (cells, columns) for the occupied cells of ``block``, at least one."""
        parts = [extractor.grid(block, self.pixels) for extractor in self.extractors]
        return np.hstack(parts) if parts[1:] else parts[0]

    def describe(self, tiles: NDArray[Any], valid: ValidMask = None) -> Intervals:
        """Return :meth:`rows` as intervals."""
        return self.intervals(self.rows(tiles, valid))

    def intervals(self, rows: NDArray[Any]) -> Intervals:
        """Return rows, or means of rows, as intervals."""
        lower = rows[:, [column for span in _get_layout(self) for column in span.lower]]
        upper = rows[:, [column for span in _get_layout(self) for column in span.upper]]
        return Intervals(lower, np.maximum(lower, upper))

    @functools.cached_property
    def columns(self) -> int:
        """The length of a row."""
        return _get_layout(self)[-1].upper.stop

    @property
    def names(self) -> list[str]:
        """A name for each interval, such as ``gabor_7``."""
        families = [span.family for span in _get_layout(self) for _ in span.lower]
        return [
            f"{family}_{index}"
            for family, members in itertools.groupby(families)
            for index, _ in enumerate(members)
        ]

    @property
    def spaces(self) -> list[slice]:
        """The columns of each family of statistics."""
        families = itertools.groupby(_get_layout(self), lambda span: span.family)
        groups = (list(spans) for _, spans in families)
        return [slice(spans[0].lower.start, spans[-1].upper.stop) for spans in groups]

    @property
    def noise_gate(self) -> tuple[int, float] | None:
        """The coherence column, and its upper bound for blank or white-noise tiles."""
        for span in _get_layout(self):
            if span.family == "tones":
                return span.lower.start, estimate_noise_coherence(math.prod(self.window))
        return None

    def to_tree(self) -> Tree:
        """Return all settings that determine the rows."""
        return {
            "window": self.window,
            "pixels": to_record(self.pixels),
            "method": self.method,
            "rotation_invariant": self.rotation_invariant,
            "extractors": {str(n): item.to_tree() for n, item in enumerate(self.extractors)},
        } | ({"scene": to_record(self.scene)} if self.scene else {})

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        """Rebuild a descriptor from :meth:`to_tree`."""
        stored: Tree = {k: tuple(v) if type(v) is list else v for k, v in tree["pixels"].items()}
        height, width = map(int, tree["window"])
        trees = tree["extractors"]
        extractors = tuple(Extractor.from_tree(trees[str(n)]) for n in range(len(trees)))
        pixels, method = from_record(PixelFormat, stored), tree["method"]
        added = extractors if method == PER_PIXEL else extractors[1:]
        scene = None
        if "scene" in tree:
            from hexsym.features.scene_format import SceneFormat

            scene = SceneFormat.from_tree(tree["scene"])
        descriptor = cls((height, width), pixels, method, tree["rotation_invariant"], added, scene)
        if descriptor.extractors[0] != extractors[0]:
            raise ValueError(f"extractor {extractors[0].name!r} does not match method {method!r}")
        return descriptor


@functools.lru_cache(maxsize=64)
def _get_layout(descriptor: Descriptor) -> list[_ColumnRange]:
    spans, start = [], 0
    blank = np.zeros((1, 2, 2, descriptor.pixels.channels), np.uint8)
    for extractor in descriptor.extractors:
        for family, lower, upper in extractor.statistics(blank, None, descriptor.pixels):
            width = lower.shape[1]
            stop = start + width * (1 if upper is None else 2)
            spans.append(
                _ColumnRange(family, range(start, start + width), range(stop - width, stop))
            )
            start = stop
    return spans


class _ImageMetadata(NamedTuple):
    size: tuple[int, int]
    channels: int
    dtype: str
    extremes: NDArray[Any] | None
    brightness_range: tuple[float, float]
    is_grey: bool


def choose_descriptor(
    sources: Iterable[Source],
    *,
    method: str = "default",
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    rotation_invariant: bool = False,
    is_scene: bool = False,
) -> Descriptor:
    """Choose the window and pixel format for ``sources``.

    The window is ``tile``, or else the lower quartile of the image sizes, divided evenly to at
    most 256 pixels (fewer for many bands). The paper's method uses whole images, up to 1,024
    pixels. The band count and dtype are the most common ones. Unreadable images are skipped, to be
    reported during extraction; if none is readable, the first error is raised. With ``is_scene``,
    the images are converted to the encoding of the first, which the descriptor records.

    >>> choose_descriptor([np.zeros((40, 600), np.uint8)]).window
    (40, 200)
    """
    metadata, errors, scene = [], [], None
    for source in sources:
        try:
            with open_raster(source) as raster:
                raster.use_bands(bands)
                if is_scene and max(bands or [1]) <= raster.channels:
                    from hexsym.features.scene_format import SceneFormat

                    scene = (scene or SceneFormat.from_raster(raster)).add_raster(raster, bands)
                metadata.append(_read_metadata(raster, bands, tile))
        except BadFileError as error:
            errors.append(error)
    if not metadata:
        raise errors[0] if errors else BadInputError("expected at least one image, got none")
    _, whole_images, uses_colour = DESCRIPTOR_METHODS[method]
    pixels = _choose_pixel_format(metadata, None if bands is None else tuple(bands), uses_colour)
    window = (tile, tile) if tile else _choose_window(metadata, whole_images, pixels.channels)
    return Descriptor(window, pixels, method, rotation_invariant, scene=scene)


def subsample_sources(
    sources: Sequence[Source], count: int = SAMPLE_IMAGE_COUNT
) -> Sequence[Source]:
    """Return about ``count`` evenly spaced ``sources``."""
    return sources[:: max(len(sources) // count, 1)]


def _read_metadata(raster: Raster, bands: Sequence[int] | None, tile: int | None) -> _ImageMetadata:
    is_uint8 = raster.dtype == np.uint8
    is_grey = raster.channels == 1
    if is_uint8 and raster.channels == 3:
        strips = (strip.pixels for strip in raster.bands())
        chromas = (np.abs(rgb[..., ::2] - rgb[..., 1:2].astype(np.int16)) for rgb in strips)
        is_grey = all(chroma.max() <= _MAX_GREY_CHANNEL_DIFFERENCE for chroma in chromas)
    size, extremes, low, high = (raster.height, raster.width), None, 0.0, 0.0
    if not is_uint8:
        band_indices = [k for k in range(raster.channels) if not bands or k + 1 in bands] or [0]
        tail = 0.005 if tile and math.prod(size) >= _MIN_MOSAIC_TILE_COUNT * tile**2 else 0.5
        extremes = raster.survey.extremes
        low, high = (raster.survey.get_quantile(band_indices, q) for q in (tail, 1 - tail))
    return _ImageMetadata(size, raster.channels, raster.dtype.name, extremes, (low, high), is_grey)


def _choose_window(metadata: list[_ImageMetadata], whole: bool, channels: int) -> tuple[int, int]:
    min_size = TILE_SIZES[0]
    sizes = [image.size for image in metadata if min(image.size) >= min_size]
    sorted_sizes = np.sort(sizes or [(min_size, min_size)], axis=0)
    size = sorted_sizes[-1 if whole else len(sorted_sizes) // 4]
    max_size = TILE_SIZES[-1] if whole else math.isqrt(get_chunk_pixel_count(channels))
    height, width = (-(-size // -(-size // max_size))).tolist()
    return height, width


def _choose_pixel_format(
    metadata: list[_ImageMetadata], bands: tuple[int, ...] | None, uses_colour: bool
) -> PixelFormat:
    counts = Counter((image.channels, image.dtype) for image in metadata)
    [((channels, dtype), _)] = counts.most_common(1)
    if dtype == "uint8":
        if channels in (1, 3) and bands is None:
            has_colour = any(image.channels == 3 and not image.is_grey for image in metadata)
            channels = 3 if has_colour and uses_colour else 1
        return PixelFormat(channels, bands, legacy_reading=False)
    pixels = PixelFormat(channels, bands, dtype=dtype, legacy_reading=False)
    matching = [image for image in metadata if (image.channels, image.dtype) == (channels, dtype)]
    extremes = np.array([image.extremes for image in matching])
    extremes = extremes[:, [band - 1 for band in bands or range(1, channels + 1)]]
    black, white = infer_value_range(float(extremes.min()), float(extremes.max()))
    # One float band outside the standard ranges has a physical unit, such as degrees.
    is_standard = white in STANDARD_WHITE_LEVELS
    is_narrow = black >= 0 and 1 < white < STANDARD_WHITE_LEVELS[-1] and not is_standard
    has_unit = is_narrow and dtype.startswith("float") and pixels.band_count == 1
    if 0 < black < _MIN_OFFSET_RATIO * (white - black) and not has_unit:
        black = 0.0  # Dim light: a later image may be darker than any of these.
    spans = extremes.max(axis=(0, 2)) - black
    gains = np.divide(spans.max(), spans, out=np.ones(len(spans)), where=spans > 0)
    darkest = min(image.brightness_range[0] for image in matching)
    brightest = max(image.brightness_range[1] for image in matching)
    return replace(
        pixels,
        value_range=(black, white),
        gains=tuple(gains.tolist()),
        # Mostly blank images, such as star fields, have their median at black.
        brightness_range=(darkest, brightest if brightest > black else white),
        has_offset=has_unit or black > 0 or -black > _MIN_NEGATIVE_FRACTION * (white - black),
    )
