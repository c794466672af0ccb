"""Downscaled 8-bit sRGB renderings of images of any size and bit depth."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.box import Box
from hexsym.images.capture import Capture, read_capture
from hexsym.images.formats.decoder import Decoder
from hexsym.images.formats.opening import open_decoder
from hexsym.images.photometric import replace_background, select_background
from hexsym.images.raster import Block, Raster
from hexsym.images.source import Source, get_source_name
from hexsym.images.value_range import scale_to_uint8
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import buffers

_FILTER = Image.Resampling.HAMMING
_DRAFT_MARGIN = 1.25
"""Minimum ratio of a reduced-resolution decode to the output size. A smaller one causes blur."""
_PEAK_PIXEL_BYTES = 14
"""Peak memory per output pixel."""


@dataclass(frozen=True)
class Picture:
    """An sRGB rendering of an image, or of a box in it, at a reduced size.

    Attributes:
        pixels: (rows, columns, 3), with square pixels.
        width, height: The size of the rendered region, in full-resolution upright pixels.
        unread_pages: The number of pages after the first in the file.
        pixel_aspect: The width-to-height ratio of the source's pixels.
        capture: The date and camera in the file's EXIF tags.
    """

    pixels: NDArray[np.uint8]
    width: int
    height: int
    unread_pages: int = 0
    pixel_aspect: float = 1.0
    capture: Capture = Capture()  # noqa: RUF009

    @property
    def aspect(self) -> float:
        """The displayed width-to-height ratio."""
        return self.width * self.pixel_aspect / self.height


def compute_fitted_size(
    width: int, height: int, max_side: int | None, pixel_aspect: float = 1
) -> tuple[int, int]:
    """Return (width, height) scaled down, if necessary, so that neither exceeds ``max_side``.

    Non-square pixels are made square by upsampling the axis with the lower resolution.

    >>> compute_fitted_size(4000, 3000, 200), compute_fitted_size(40, 30, 200)
    ((200, 150), (40, 30))
    """
    display_width, display_height = width * max(pixel_aspect, 1), height / min(pixel_aspect, 1)
    scale = min(1, max_side / max(display_width, display_height)) if max_side else 1
    return max(1, round(display_width * scale)), max(1, round(display_height * scale))


def shrink(picture: Picture, side: int) -> Picture:
    """Downscale ``picture`` so that its longer side is at most ``side`` pixels.

    >>> shrink(read_picture(np.zeros((300, 400))), 100).pixels.shape
    (75, 100, 3)
    """
    if max(picture.pixels.shape[:2]) <= side:
        return picture
    size = compute_fitted_size(picture.width, picture.height, side, picture.pixel_aspect)
    pixels = np.asarray(Image.fromarray(picture.pixels).resize(size, _FILTER))
    return replace(picture, pixels=pixels)


def read_picture(
    source: Source,
    *,
    side: int | None = None,
    box: Box | None = None,
    name: str | None = None,
    page: int = 0,
) -> Picture:
    """Read an image as 8-bit sRGB, downscaling it while it is decoded.

    High-bit-depth data is scaled by the file's value range. Of more than three bands the first
    three are used, and of two the first. Transparent pixels are composited on white, or on black or
    grey if the foreground would be invisible on white.

    Args:
        side: The maximum length of the longer side, in pixels. None keeps the full resolution.
        box: The region to read; by default, the whole image.
        name: The name of ``source`` in error messages.
        page: The 0-based page or frame.

    Raises:
        BadFileError: If ``source`` cannot be decoded, or ``box`` is outside the image.

    >>> picture = read_picture(np.zeros((300, 400)), side=50, box=Box(0, 0, 200, 100))
    >>> picture.pixels.shape, picture.width, picture.height
    ((25, 50, 3), 200, 100)
    """
    with contextlib.closing(open_decoder(source, name or get_source_name(source), page)) as decoder:
        return _render_picture(decoder, side, box)


def _render_picture(decoder: Decoder, max_side: int | None, box: Box | None) -> Picture:
    if max_side is not None and max_side < 1:
        raise BadInputError(f"side must be at least 1, got {max_side}")
    # The print resolution of a georeferenced image does not describe its pixel shape.
    box, aspect = decoder.clip(box), 1 if decoder.geotags else decoder.pixel_aspect
    size = compute_fitted_size(box.width, box.height, max_side, aspect)
    reduction = max(box.width, box.height) / max(size) / max(aspect, 1 / aspect)
    factor = decoder.reduce_resolution(max(1, int(reduction / _DRAFT_MARGIN)))
    decoder.require_memory(_PEAK_PIXEL_BYTES * size[0] * size[1], "request a smaller size")
    pixels, opacity = _read_resized(Raster(decoder), [edge / factor for edge in box], size)
    if opacity is not None:
        pixels = replace_background(pixels, opacity, select_background(pixels, opacity))
    if pixels.shape[2] == 1:
        pixels = np.concatenate([pixels] * 3, axis=2)
    return Picture(
        pixels, box.width, box.height, decoder.unread_pages, aspect, read_capture(decoder)
    )


def _read_resized(
    raster: Raster, area: list[float], size: tuple[int, int]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8] | None]:
    """Read ``area`` (x, y, width, height; may be fractional) and resize it to ``size``.

    Return the pixels, composited on white, and their opacity, or None if they are all opaque.
    """
    x, y, width, height = area
    left, top = int(x), int(y)
    box = Box(left, top, math.ceil(x + width) - left, math.ceil(y + height) - top)
    channels = slice(3 if raster.channels >= 3 else 1)
    value_range, is_uint8 = raster.range_of(channels), raster.dtype == np.uint8

    def convert_block(block: Block) -> NDArray[np.uint8]:
        pixels = scale_to_uint8(block.pixels[..., channels], value_range)
        if block.opacity is None or block.valid is None or is_uint8:
            return pixels
        return np.where(block.valid[..., None], pixels, np.uint8(255))

    if box[2:] == size and box.width * box.height * raster.channels <= buffers.chunk_values:
        block = raster.read(box)
        return np.array(convert_block(block)), block.opacity
    # Each band is box-averaged, which leaves a factor of about 2 for the Hamming filter.
    max_rows = max(1, buffers.chunk_values // (box.width * raster.channels))
    x_factor = max(1, box.width // (2 * size[0]))
    y_factor = max(1, min(box.height // (2 * size[1]), max_rows))
    x, y = x - left, y - top
    # The horizontal pass runs per band, so the intermediate image has the output's width.
    intermediate_size = size[0], math.ceil(box.height / y_factor)
    intermediate = Image.new("RGB" if raster.channels >= 3 else "L", intermediate_size)
    opacity = None

    def resize_horizontally(values: NDArray[np.uint8]) -> Image.Image:
        image = Image.fromarray(values).reduce((x_factor, y_factor))
        extent = x / x_factor, 0, (x + width) / x_factor, image.height
        return image.resize((size[0], image.height), _FILTER, extent)

    for band in raster.bands(max_rows - max_rows % y_factor, box=box):
        pixels, origin = convert_block(band), (0, (band.box.y - top) // y_factor)
        pixels = pixels if raster.channels >= 3 else pixels[..., 0]
        intermediate.paste(resize_horizontally(pixels), origin)
        if band.opacity is not None:
            opacity = opacity or Image.new("L", intermediate_size, 255)
            opacity.paste(resize_horizontally(band.opacity), origin)
    del raster  # Its buffer may contain the whole decoded image.
    extent = 0, y / y_factor, size[0], (y + height) / y_factor
    intermediate = intermediate.resize(size, _FILTER, extent)
    pixels = np.atleast_3d(np.array(intermediate))
    return pixels, None if opacity is None else np.asarray(opacity.resize(size, _FILTER, extent))
