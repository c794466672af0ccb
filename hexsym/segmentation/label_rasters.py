"""Label rasters: integer masks, colour masks, and colours painted over a copy of the image."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.geo.georeferencing import get_affine_transform
from hexsym.images.raster import Block, Raster, open_raster
from hexsym.images.source import Source, get_source_name
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.legend import read_legend

Codes = NDArray[np.int32]

UNLABELLED = -1
_COLOUR_FLAG = 1 << 24
"""Added to a 24-bit colour to distinguish it from a grey value."""
_WHITE = 255
_STRIP_PIXELS = 1 << 17
_MAX_VALUE_COUNT = 4096
_MIN_CLASS_PIXELS, _MAX_RARE_VALUES = 64, 32
"""Values with fewer pixels than the first are treated as anti-aliased brush edges if more frequent
values exist, and they are colours or outnumber the second.
"""
_MIN_FLAT_FRACTION = 0.1
"""In an anti-aliased mask, a class has this fraction of its pixels in uniform 2 x 2 blocks."""
_COPY_TOLERANCE = 8
"""Decoders of one JPEG file differ by up to this many levels."""


class RasterAnnotations:
    """Reads a raster of integers or colours.

    No-data, transparent and negative pixels are unlabelled, as is the unpainted part of a copy of
    the image. :func:`assign_background` decides whether 0, black and white are.

    Attributes:
        counts: The number of pixels of each code that may be a class.
        declares_zero: Whether the file has another value for unlabelled pixels, so 0 is a class.
        palette: The colour of each code, if the codes are palette indices.
        is_painted_image: Whether it is a copy of the image with painted areas.
    """

    def __init__(self, source: Source, scene: Raster, job: Job) -> None:
        self.name, self._source = get_source_name(source), source
        self._scene_source, self.is_painted_image = scene.source, False
        with open_raster(source, as_stored=True) as raster:
            _validate_alignment(raster, scene)
            legend = read_legend(source) if isinstance(source, str | os.PathLike) else None
            self._names = legend.names if legend else {}
            self._strip_height = max(_STRIP_PIXELS // raster.width, 2)
            self._is_colour = raster.channels > 1 or self._has_shuffled_palette(raster)
        with open_raster(source) as raster:
            self.palette = None if self._is_colour or legend else raster.palette
        self.is_painted_image = self._is_colour and self._has_image_content()
        counts, flat_counts = self._count_codes()
        # Labels saved with the scene's settings declare its no-data value, but never use it.
        uses_nodata = UNLABELLED in counts or counts[0] < max(counts.values())
        self.declares_zero = bool(legend) or (raster.nodata is not None and uses_nodata)
        self.counts = {code: count for code, count in counts.items() if code >= 0}
        if not legend:
            self._drop_antialiasing(flat_counts, job)
        if not self.counts and (self.is_painted_image or max(counts) >= 0):
            raise BadFileError(self.name, "is an image, not a mask; paint it with an opaque brush")
        self.labels = {code: self._format_label(code) for code in sorted(self.counts)}

    def iterate_strips(self, strip_height: int) -> Iterator[Codes]:
        """Yield the codes (strip_height, width). Those that are not in ``labels`` are no class."""
        with contextlib.ExitStack() as stack:
            raster = stack.enter_context(open_raster(self._source, as_stored=not self._is_colour))
            if raster.channels > 1 and (raster.channels != 3 or raster.dtype != np.uint8):
                raise BadFileError(self.name, "a label raster has one band, or 8-bit colours")
            scene_blocks: Iterator[Block | None] = itertools.repeat(None)
            if self.is_painted_image:
                scene = stack.enter_context(open_raster(self._scene_source))
                if scene.dtype == np.uint8 and scene.channels == 3:
                    scene_blocks = scene.bands(strip_height)
            for block, scene_block in zip(raster.bands(strip_height), scene_blocks, strict=False):
                codes = self._decode_block(block)
                if self.is_painted_image:
                    codes[~_find_paint(block.pixels, codes, scene_block)] = UNLABELLED
                yield codes

    def _has_shuffled_palette(self, stored: Raster) -> bool:
        """Return whether the background's palette index is not 0, as in an editor's palette."""
        if stored.nodata is not None or stored.dtype != np.uint8:
            return False
        has_background = False
        with open_raster(self._source) as rendered:
            strips = (raster.bands(self._strip_height) for raster in (stored, rendered))
            for indices, colours in zip(*strips, strict=True):
                is_background = ~colours.pixels.any(axis=2)
                if rendered.channels == 3:
                    is_background |= (colours.pixels == _WHITE).all(axis=2)
                if colours.valid is not None:
                    is_background |= ~colours.valid
                if (is_background & (indices.pixels[..., 0] == 0)).any():
                    return False
                has_background |= bool(is_background.any())
        return has_background

    def _has_image_content(self) -> bool:
        """Return whether, as in a photograph, many pixels differ slightly from their neighbour."""
        with open_raster(self._source) as raster:
            if raster.channels != 3 or raster.dtype != np.uint8:
                return False
            noisy_count = 0
            for block in raster.bands(self._strip_height):
                steps = np.abs(np.diff(block.pixels[..., 1].astype(np.int16), axis=1))
                noisy_count += int(np.count_nonzero((steps > 0) & (steps <= _COPY_TOLERANCE)))
        return noisy_count > 0.05 * raster.height * raster.width

    def _count_codes(self) -> tuple[Counter[int], Counter[int]]:
        """Count each code's pixels, and those that start a uniform 2 x 2 block."""
        counts, flat_counts = Counter[int](), Counter[int]()
        for strip in self.iterate_strips(self._strip_height):
            counts.update(_count_values(strip.ravel()))
            flat_counts.update(_count_values(strip[:-1, :-1][_find_flat_blocks(strip)]))
            if len(counts) > _MAX_VALUE_COUNT:
                raise BadFileError(self.name, f"not a label raster: over {_MAX_VALUE_COUNT} values")
        return counts, flat_counts

    def _drop_antialiasing(self, flat_counts: Counter[int], job: Job) -> None:
        counts = {code: count for code, count in self.counts.items() if code}
        frequent = {code for code, count in counts.items() if count >= _MIN_CLASS_PIXELS}
        flat = {code for code in frequent if flat_counts[code] >= _MIN_FLAT_FRACTION * counts[code]}
        classes = flat if len(counts) - len(flat) > _MAX_RARE_VALUES else frequent
        dropped = counts.keys() - classes
        is_antialiased = classes and len(dropped) > (0 if self._is_colour else _MAX_RARE_VALUES)
        if is_antialiased and not self.is_painted_image:
            job.note(f"Skipped {len(dropped):,} rare values of {self.name} as anti-aliased edges.")
        if not flat and len(frequent) > _MAX_RARE_VALUES:
            self.counts = {}
        elif is_antialiased or self.is_painted_image:
            self.counts = {code: self.counts[code] for code in self.counts.keys() - dropped}

    def _format_label(self, code: int) -> str:
        is_colour = self._is_colour and code >= _COLOUR_FLAG
        return f"#{code - _COLOUR_FLAG:06x}" if is_colour else self._names.get(code, str(code))

    def _decode_block(self, block: Block) -> Codes:
        pixels = block.pixels if block.valid is None else block.pixels * block.valid[..., None]
        with np.errstate(invalid="ignore"):
            codes = pixels[..., 0].astype(np.int32)
        if pixels.shape[2] == 3:
            packed = codes << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]
            codes = np.where(packed == codes * 0x010101, codes, packed + _COLOUR_FLAG)
        elif not np.can_cast(pixels.dtype, np.int32) and (codes != pixels[..., 0]).any():
            raise BadFileError(self.name, "not a label raster: its values are not whole numbers")
        if block.valid is not None:
            codes[~block.valid] = UNLABELLED
        return codes


def reconcile_palettes(masks: Sequence[RasterAnnotations]) -> None:
    """Name palette indices by colour, if an index has two colours or other masks are RGB."""
    entries = [
        (mask, code, f"#{mask.palette[code, :3].tobytes().hex()}")
        for mask in masks
        if mask.palette is not None
        for code in mask.labels
        if 0 < code < len(mask.palette)
    ]
    pairs = {(code, colour) for _, code, colour in entries}
    has_conflict = len({code for code, _ in pairs}) < len(pairs)
    if has_conflict or _has_colours(masks):
        for mask, code, colour in entries:
            mask.labels[code] = colour


def _has_colours(masks: Sequence[RasterAnnotations]) -> bool:
    return any(code >= _COLOUR_FLAG for mask in masks for code in mask.labels)


def find_background_codes(masks: Sequence[RasterAnnotations]) -> list[int]:
    """Return 0 (or black) and, if any of ``masks`` has colours, white."""
    return [0, _WHITE] if _has_colours(masks) else [0]


def assign_background(masks: Sequence[RasterAnnotations], is_class: bool) -> None:
    """Remove the background from the ``labels`` of ``masks``, or make it the class "0"."""
    background_codes = find_background_codes(masks)
    for mask in masks:
        for code in mask.labels.keys() & background_codes:
            is_retained = is_class or mask.is_painted_image or (mask.declares_zero and code == 0)
            if not is_retained:
                del mask.labels[code]
            elif code == _WHITE:
                mask.labels[code] = "#ffffff" if mask.is_painted_image or 0 in mask.counts else "0"


def _find_paint(pixels: NDArray[Any], codes: Codes, scene: Block | None) -> NDArray[np.bool_]:
    """Return the uniform areas of a painted copy that differ from ``scene``, or else have a hue."""
    is_flat, is_paint = _find_flat_blocks(codes), np.zeros(codes.shape, bool)
    for rows, columns in itertools.product((slice(-1), slice(1, None)), repeat=2):
        is_paint[rows, columns] |= is_flat
    if scene is None:
        return np.asarray(is_paint & (np.ptp(pixels, axis=2) > _COPY_TOLERANCE))
    differences = np.abs(pixels.astype(np.int16) - scene.pixels).max(axis=2)
    return np.asarray(is_paint & (differences > _COPY_TOLERANCE))


def _find_flat_blocks(codes: Codes) -> NDArray[np.bool_]:
    """Return the mask (height - 1, width - 1) of the 2 x 2 blocks that have one code."""
    equals_right = codes[:, :-1] == codes[:, 1:]
    return np.asarray(equals_right[:-1] & equals_right[1:] & (codes[:-1, 1:] == codes[1:, 1:]))


def _count_values(values: Codes) -> dict[int, int]:
    """Count ``values`` by runs, which is faster than sorting them."""
    starts = np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))
    codes, code_indices = np.unique(values[starts], return_inverse=True)
    sizes = np.bincount(code_indices, np.diff(starts, append=len(values))).astype(int)
    return dict(zip(codes[: _MAX_VALUE_COUNT + 1].tolist(), sizes.tolist(), strict=False))


def _validate_alignment(labels: Raster, scene: Raster) -> None:
    size, scene_size = f"{labels.width} x {labels.height}", f"{scene.width} x {scene.height}"
    if size != scene_size:
        raise BadFileError(labels.name, f"is {size} pixels, but the scene is {scene_size}")
    actual, expected = get_affine_transform(labels.geotags), get_affine_transform(scene.geotags)
    if actual is not None and expected is not None:
        corners = np.array([[0, scene.width], [0, scene.height], [1, 1]])
        offset = np.abs((actual - expected) @ corners).max()
        if offset > np.abs(expected[:2, :2]).max():
            raise BadFileError(labels.name, f"is offset from the scene by {offset:.6g} map units")
