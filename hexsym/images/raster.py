"""Streaming access to an image of any size as upright blocks, bands and tiles."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.band_metadata import Band
from hexsym.images.box import Box
from hexsym.images.formats.buffers import StripBuffer
from hexsym.images.formats.decoder import Decoder, Metadata, Samples, convert_decoder_error
from hexsym.images.formats.opening import open_decoder
from hexsym.images.photometric import Photometry, detect_drawing_background
from hexsym.images.source import Source, get_source_name
from hexsym.images.tiling import compute_tile_origins, extract_tiles
from hexsym.images.value_range import (
    HOT_PIXEL_SIZE,
    ValueRange,
    ValueStatistics,
    compute_value_statistics,
    infer_value_range,
)
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import buffers


@dataclass(frozen=True)
class Block:
    """A rectangular region of an image. Its arrays may be read-only.

    Attributes:
        pixels: (height, width, channels), finite, in the raster's dtype.
        valid: (height, width), False at no-data pixels; None if all pixels are valid.
        box: The position of ``pixels`` in the image.
        core: ``box`` without the halo.
        opacity: (height, width), from 0 to 255; None if the region is opaque.
    """

    pixels: NDArray[Any]
    valid: NDArray[np.bool_] | None
    box: Box
    core: Box
    opacity: NDArray[np.uint8] | None = None

    @property
    def inner(self) -> tuple[slice, slice]:
        """The slices that crop the halo from ``pixels``, or from an array of the same size."""
        return self.core._replace(x=self.core.x - self.box.x, y=self.core.y - self.box.y).slices


@dataclass(frozen=True)
class Tiles:
    """A batch of consecutive tiles from one row of a tile grid.

    Attributes:
        pixels: (n, height, width, channels), finite, in the raster's dtype.
        valid: (n, height, width), False at no-data pixels; None if all pixels are valid.
        row, column: The grid index of the first tile.
        x, y: The tiles' left edges, shape (n,), and their top edge, in image pixels.
    """

    pixels: NDArray[Any]
    valid: NDArray[np.bool_] | None
    row: int
    column: int
    x: NDArray[np.intp]
    y: int


class Raster:
    """An open image, with orientation and colour conversion applied. See :func:`open_raster`.

    Reading from top to bottom decodes the file once. Reading earlier rows may restart decoding.

    Attributes:
        source: The argument of :func:`open_raster`.
        name: The name in error messages.
        height, width: The size in pixels.
        channels: 1 for grey, 3 for sRGB, or the band count. Alpha is never a channel: translucent
            pixels are composited on white, and fully transparent pixels are invalid.
        dtype: The pixel type, which keeps the file's bit depth.
        unread_pages: The number of other pages, frames or arrays in the file.
        nodata: The file's no-data value. Pixels with this value are invalid.
        palette: The colour of each stored index, (entries, 3 or 4), if the file has a palette.
        pixel_size: The width of a pixel in metres, if ImageJ calibrated it.
        orientation: The EXIF orientation of the stored pixels, from 1 (upright) to 8.
        metadata: The file's EXIF block, ICC profile and JPEG quantisation table.
    """

    def __init__(self, decoder: Decoder, source: Source = b"") -> None:
        self._decoder, self._buffer, self.source = decoder, StripBuffer(decoder), source
        self.name, self.height, self.width = decoder.name, decoder.height, decoder.width
        self.unread_pages, self.pixel_size = decoder.unread_pages, decoder.pixel_size
        self._conversion: tuple[list[int], NDArray[np.float64], NDArray[np.float64]] | None = None
        self.orientation, photometry = decoder.orientation, decoder.photometry
        nodata, self.palette = photometry.nodata, photometry.palette
        self.nodata = nodata[0] if isinstance(nodata, tuple) else nodata
        self.metadata: Metadata = decoder.metadata._replace(profile=photometry.profile or b"")
        try:
            decoder.require_memory(decoder.working_bytes)
            self._set_photometry(photometry)
        except Exception as error:
            decoder.close()
            raise convert_decoder_error(error, self.name) from None

    def _set_photometry(self, photometry: Photometry) -> None:
        self._decoder.photometry = photometry
        samples = np.zeros((1, 1, self._decoder.sample_count), self._decoder.dtype)
        pixel, _ = photometry.render(samples)
        self.channels: int = pixel.shape[2]
        self.dtype: np.dtype[Any] = pixel.dtype

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file and release any scratch space."""
        self._buffer.release()
        self._decoder.close()

    @functools.cached_property
    def geotags(self) -> dict[int, Any]:
        """The upright image's GeoTIFF tags by tag code. Values are tuples of numbers, or bytes."""
        from hexsym.images.geo.georeferencing import resolve_geotags

        stored_tags, path = self._decoder.geotags, self._decoder.path
        return resolve_geotags(stored_tags, path, self.orientation, (self.height, self.width))

    @property
    def band_metadata(self) -> list[Band]:
        """The declared name, scale and offset of each channel."""
        return [self._decoder.bands.get(index, Band()) for index in self._get_band_order()]

    @property
    def is_converted(self) -> bool:
        """Whether :meth:`convert_bands` was called."""
        return self._conversion is not None

    def _get_band_order(self) -> Sequence[int]:
        return self._conversion[0] if self._conversion else range(self.channels)

    def convert_bands(
        self,
        order: list[int],
        gains: NDArray[np.float64],
        offsets: NDArray[np.float64],
        dtype: np.dtype[Any],
    ) -> None:
        """Produce ``stored[..., order] * gains + offsets``, rounded and clipped to ``dtype``."""
        self._conversion, self.dtype = (order, gains, offsets), dtype
        vars(self).pop("survey", None)

    def use_nodata(self, value: float) -> None:
        """Treat the stored ``value`` as no-data, instead of the declared one."""
        self._decoder.photometry, self.nodata = (
            self._decoder.photometry._replace(nodata=value),
            value,
        )
        vars(self).pop("survey", None)

    def use_bands(self, bands: Sequence[int] | None) -> None:
        """Restrict no-data detection to ``bands`` (1-based), ignoring no-data in the others."""
        photometry = self._decoder.photometry
        if bands and photometry.palette is None and not photometry.is_identity(self._decoder.dtype):
            order = enumerate(self._get_band_order(), 1)
            unused = tuple(index for band, index in order if band not in bands)
            self._decoder.photometry = photometry._replace(unused=unused)

    def fill_drawing(self) -> None:
        """If the image is a flat-colour drawing, treat transparent pixels as valid background.

        The outline of a drawing is its only texture, and would be lost as the edge of no-data.
        """
        photometry = self._decoder.photometry
        is_graphic = self.dtype == np.uint8 and not photometry.opaque and not self._decoder.geotags
        if photometry.has_opacity and is_graphic and photometry.background is None:
            bands = ((band.pixels, band.opacity) for band in self.bands())
            background = detect_drawing_background(bands)
            self._decoder.photometry = photometry._replace(background=background)

    def use_plain_layout(self, channels: int) -> None:
        """Produce ``channels`` channels, if reading only the first page or alpha as a band does so.

        Models of format 1 were trained on images read in that way.
        """
        photometry = self._decoder.photometry
        if photometry.first_page_samples == channels:
            self._set_photometry(photometry._replace(max_samples=channels))
        elif photometry.alpha is not None and self.dtype != "u1" and self.channels + 1 == channels:
            self._set_photometry(photometry._replace(alpha=None))

    @functools.cached_property
    def survey(self) -> ValueStatistics:
        """The extremes and a sorted sample of the valid values. Computing them reads the image."""
        # A small image stays in the strip buffer for the next read.
        is_small = self.height * self._decoder.row_bytes <= buffers.resident_bytes // 2
        row_group_size = self.width * self.channels * HOT_PIXEL_SIZE
        row_count = max(1, buffers.chunk_values // row_group_size) * HOT_PIXEL_SIZE
        bands = [self.read()] if is_small else self.bands(row_count)
        value_count = self.height * self.width * self.channels
        return compute_value_statistics(((band.pixels, band.valid) for band in bands), value_count)

    @property
    def value_range(self) -> ValueRange:
        """The (black, white) levels: (0, 255) for uint8, otherwise inferred from the data."""
        return self.range_of(slice(None))

    def range_of(self, channels: slice | list[int]) -> ValueRange:
        """Return the (black, white) levels inferred from ``channels`` only."""
        if white := 255 if self.dtype == np.uint8 else self._decoder.photometry.white:
            return 0.0, float(white)
        extremes = self.survey.extremes[channels]
        return infer_value_range(extremes.min(), extremes.max())

    def read(self, box: Box | None = None) -> Block:
        """Read the intersection of ``box`` with the image; by default, the whole image."""
        box = self.clip(box)
        # Successive boxes often share rows, so the rows are retained if they fit the buffer.
        rows_fit_buffer = box.height * self._decoder.row_bytes <= buffers.resident_bytes
        samples = self._buffer.read_box(box, box.y if rows_fit_buffer else box.bottom)
        return self._render_block(samples, box, box)

    def clip(self, box: Box | None) -> Box:
        """Return the intersection of ``box`` with the image, or the whole image for None."""
        return self._decoder.clip(box)

    def bands(
        self, rows: int | None = None, halo: int = 0, *, box: Box | None = None
    ) -> Iterator[Block]:
        """Yield full-width bands of the image, or of ``box``, from top to bottom.

        Each band has ``rows`` core rows and up to ``halo`` more above and below, clipped to the
        image or ``box``. By default a band has about a million values.
        """
        box = self.clip(box)
        if rows is None:
            rows = max(1, buffers.chunk_values // (self.width * self.channels))
        if rows < 1 or halo < 0:
            raise BadInputError(f"expected rows >= 1 and halo >= 0, got {rows} and {halo}")
        for y in range(box.y, box.bottom, rows):
            core = box._replace(y=y, height=min(rows, box.bottom - y))
            top, bottom = max(y - halo, box.y), min(core.bottom + halo, box.bottom)
            padded_box = box._replace(y=top, height=bottom - top)
            keep_from = core.bottom - halo
            yield self._render_block(self._buffer.read_box(padded_box, keep_from), padded_box, core)

    def blocks(
        self, rows: Sequence[tuple[int, int]], columns: Sequence[tuple[int, int]]
    ) -> Iterator[Block]:
        """Yield a block for each (top, bottom) in ``rows`` and (left, right) in ``columns``.

        Blocks are in row-major order. Spans must be ascending and in bounds, and may overlap.
        """
        height = max(bottom - top for top, bottom in rows)
        starts = [min(top, self.height - height) for top, _ in rows]
        regions = self._buffer.iter_grid(starts, height, columns)
        for start, (top, bottom) in zip(starts, rows, strict=True):
            for left, right in columns:
                box = Box(left, top, right - left, bottom - top)
                yield self._render_block(next(regions)[top - start : bottom - start], box, box)

    def tiles(
        self,
        size: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        *,
        box: Box | None = None,
        batch: int | None = None,
    ) -> Iterator[Tiles]:
        """Yield tiles that cover the image or ``box``, row by row, at most ``batch`` at a time.

        ``size`` and ``stride`` are an integer or (height, width); ``stride`` defaults to ``size``.
        The last tile of an axis is shifted back to end at the edge. ``size`` is clipped to the box.
        """
        box = self.clip(box)
        height, width = _parse_size_pair(size)
        y_stride, x_stride = _parse_size_pair(size if stride is None else stride)
        height, width = min(height, box.height), min(width, box.width)
        values_per_tile = height * max(width, x_stride) * self.channels
        batch = batch or max(1, buffers.chunk_values // values_per_tile)
        lefts = box.x + compute_tile_origins(box.width, width, x_stride)
        tops = (box.y + compute_tile_origins(box.height, height, y_stride)).tolist()
        batches = [(start, lefts[start : start + batch]) for start in range(0, len(lefts), batch)]
        regions = self._buffer.iter_grid(tops, height, [(x[0], x[-1] + width) for _, x in batches])
        positions = itertools.product(enumerate(tops), batches)
        for ((row, y), (column, x)), samples in zip(positions, regions, strict=True):
            yield Tiles(*self._render_tiles(samples, x - x[0], width), row, column, x, y)

    def tiles_at(
        self, x: NDArray[np.intp], y: NDArray[np.intp], side: int
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[Any], NDArray[np.bool_] | None]]:
        """Yield batches of the ``side`` x ``side`` tiles at origins (``x``, ``y``), top to bottom.

        A batch is the tiles' indices in ``x`` and ``y``, then ``pixels`` and ``valid`` as in
        :class:`Tiles`. The tiles must be inside the image.
        """
        batch_width = max(side, buffers.chunk_values // 4 // (side * self.channels))
        batches: dict[tuple[int, int], list[int]] = {}
        for index, key in enumerate(zip(y.tolist(), (x - x % batch_width).tolist(), strict=True)):
            batches.setdefault(key, []).append(index)
        tops, lefts = (sorted(set(edges)) for edges in zip(*batches, strict=True))
        spans = [(left, min(left + batch_width + side, self.width)) for left in lefts]
        regions = self._buffer.iter_grid(tops, side, spans)
        for (top, left), samples in zip(itertools.product(tops, lefts), regions, strict=True):
            if (top, left) in batches:
                indices = np.array(batches[top, left])
                yield indices, *self._render_tiles(samples, x[indices] - left, side)

    def _render_tiles(
        self, samples: Samples, lefts: NDArray[np.intp], width: int
    ) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        pixels, opacity = self._render_samples(samples)
        valid = (
            None if opacity is None or opacity.all() else extract_tiles(opacity > 0, lefts, width)
        )
        return extract_tiles(pixels, lefts, width), valid

    def _render_block(self, samples: Samples, box: Box, core: Box) -> Block:
        pixels, opacity = self._render_samples(samples)
        valid = None if opacity is None or opacity.all() else opacity > 0
        is_translucent = opacity is not None and self._decoder.photometry.has_opacity
        return Block(pixels, valid, box, core, opacity if is_translucent else None)

    def _render_samples(self, samples: Samples) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        """Convert ``samples`` to pixels and opacity, in chunks, since conversion makes copies."""
        photometry = self._decoder.photometry
        is_identity = photometry.is_identity(samples.dtype) and not self._conversion
        if samples.size <= buffers.chunk_values or is_identity:
            return self._render_chunk(samples)
        pixels, opacity = np.empty((*samples.shape[:2], self.channels), self.dtype), None
        chunk_rows = max(1, buffers.chunk_values // 2 // samples[0].size)
        for y in range(0, len(samples), chunk_rows):
            rows = slice(y, y + chunk_rows)
            pixels[rows], chunk_opacity = self._render_chunk(samples[rows])
            if chunk_opacity is not None:
                opacity = np.full(samples.shape[:2], 255, np.uint8) if opacity is None else opacity
                opacity[rows] = chunk_opacity
        return pixels, opacity

    def _render_chunk(self, samples: Samples) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        pixels, opacity = self._decoder.photometry.render(samples)
        if not self._conversion:
            return pixels, opacity
        order, gains, offsets = self._conversion
        values = pixels.take(order, axis=2).astype(np.result_type(pixels, self.dtype, np.float32))
        values *= gains
        values += offsets
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            np.rint(values, out=values).clip(limits.min, limits.max, out=values)
        return values.astype(self.dtype, copy=False), opacity


def _parse_size_pair(lengths: int | tuple[int, int]) -> tuple[int, int]:
    height, width = np.broadcast_to(lengths, 2).tolist()
    if min(height, width) < 1:
        raise BadInputError(f"tile size and stride must be at least 1, got {lengths}")
    return height, width


def open_raster(
    source: Source, *, name: str | None = None, as_stored: bool = False, page: int = 0
) -> Raster:
    """Open an image of any size by reading its header. Use the result as a context manager.

    Args:
        name: The name of ``source`` in error messages.
        as_stored: Return the stored values, such as palette indices, with only the orientation
            applied. Use it for label images.
        page: The page or frame, from 0 to ``unread_pages``.

    Raises:
        BadFileError: If ``source`` is unreadable, unsupported or over a size limit.

    >>> with open_raster(np.zeros((100, 60), np.uint16)) as raster:
    ...     [band.pixels.shape for band in raster.bands(40, halo=2)]
    [(42, 60, 1), (44, 60, 1), (22, 60, 1)]
    """
    decoder = open_decoder(source, name or get_source_name(source), page)
    if as_stored:
        decoder.photometry = Photometry(nodata=decoder.photometry.nodata)
    return Raster(decoder, source)
