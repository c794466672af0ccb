"""TIFF and BigTIFF decoder, using tifffile: page selection, strips, tiles and photometry."""

import contextlib
import copy
import functools
import itertools
import json
import logging
import math
import re
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from hexsym.images.band_metadata import parse_band_metadata
from hexsym.images.files import CAMERA_RAW_MESSAGE, RAW_EXTENSIONS, get_extension
from hexsym.images.formats.adapters import MaskedDecoder, StackedDecoder
from hexsym.images.formats.buffers import join_tiles
from hexsym.images.formats.decoder import Decoder, FileDecoder, Samples, Strips
from hexsym.images.formats.parsing import Inflater
from hexsym.images.geo import georeferencing as geo
from hexsym.images.photometric import ColourSpace, Photometry, detect_opaque_value
from hexsym.images.value_range import get_full_scale, infer_value_range
from hexsym.runtime.errors import BadFileError

_RAW_PHOTOMETRICS = tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW
_MAX_INSPECTED_IFDS = 64
"""Only this many image file directories (IFDs) are checked for previews and masks."""
_PHOTOMETRIC, _ORIENTATION, _COLOUR_MAP, _INK_SET = 262, 274, 320, 332
_LUMA, _REFERENCE, _GDAL_METADATA, _NODATA = 529, 532, 42112, 42113
_MIN_CUBE_SIZE = 64
_IMAGEJ_UNIT = re.compile(r"^unit=(.+)$", re.MULTILINE)
_METRES_PER_UNIT = {"nm": 1e-9, "mm": 1e-3} | dict.fromkeys(("micron", "um", r"\u00B5m"), 1e-6)
_ADDITIVE_PHOTOMETRICS = "MINISWHITE", "MINISBLACK", "RGB", "PALETTE", "MASK", "YCBCR"
_COLOUR_SPACES: dict[int, tuple[ColourSpace, int]] = {
    **{PHOTOMETRIC[name]: ("light", 1) for name in _ADDITIVE_PHOTOMETRICS},
    PHOTOMETRIC.SEPARATED: ("cmyk", 4),
    PHOTOMETRIC.CIELAB: ("lab", 3),
}
"""The colour space and minimum sample count of each photometric interpretation."""
_DEFLATE = COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE
_TRUNCATION_DETECTING_CODECS = COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, *_DEFLATE
"""These return too few bytes for truncated input. Other codecs pad their output."""
_ALPHA_SAMPLE_SIZE = 1 << 18
"""The number of nonzero alpha values examined: enough to extend past a feathered border."""
_MAX_GRADIENT_ROUGHNESS = 0.1
"""The maximum roughness of an alpha gradient, relative to the first band."""


def open_tiff(name: str, file: BinaryIO) -> Decoder:
    """Return a decoder of the first image that is not a preview. It can open the other images."""
    with _suppress_tifffile_logging():
        # An OME-TIFF may reference other files. They are not opened.
        tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False, is_scanimage=False)
        if not tiff.pages:
            raise EOFError
        page = tiff.pages.first
        if row_count := _count_row_pages(tiff):
            return _RowPagesDecoder(name, file, tiff, row_count)
        images = _list_multichannel_images(tiff) or _list_page_images(tiff)
        has_only_previews = not images and page.subifds
        is_raw = page.is_dng or page.photometric in _RAW_PHOTOMETRICS or has_only_previews
    if is_raw or get_extension(name) in RAW_EXTENSIONS:
        raise BadFileError(name, CAMERA_RAW_MESSAGE)
    return _open_image(name, file, tiff, images or [([0], None)], 0)


ImageIfds = tuple[list[int], int | None]
"""The IFD indices of an image's channels, none if it is unreadable, and that of its mask."""


def _open_image(
    name: str, file: BinaryIO, tiff: tifffile.TiffFile, images: list[ImageIfds], page: int
) -> Decoder:
    channels, mask = images[page]
    if not channels:
        raise BadFileError(name, f"page {page + 1} is truncated or corrupt")
    with _suppress_tifffile_logging():
        decoders = [_open_ifd(name, file, tiff, ifd_index) for ifd_index in channels]
        image = decoders[0]
        if len(decoders) > 1:
            for decoder in decoders:  # A channel's palette is only a display colour.
                decoder.photometry = decoder.photometry._replace(palette=None)
            image = StackedDecoder(name, decoders)
            sample_count = decoders[0].sample_count
            image.photometry = image.photometry._replace(first_page_samples=sample_count)
        if mask is not None:
            image = MaskedDecoder(image, _open_ifd(name, file, tiff, mask))
    image.unread_pages = len(images) - 1
    image.open_page = functools.partial(_open_image, name, file, tiff, images)
    return image


def _open_ifd(name: str, file: BinaryIO, tiff: tifffile.TiffFile, ifd_index: int) -> Decoder:
    if ifd_index and len(tiff.pages) == 1:  # ImageJ describes only the first page of a large stack.
        return TiffDecoder(name, file, tiff.pages.first, ifd_index * tiff.pages.first.nbytes)
    return TiffDecoder(name, file, tiff.pages.get(ifd_index).aspage())


def _count_row_pages(tiff: tifffile.TiffFile) -> int:
    """Return the height of an array (height, width, bands) that tifffile stored as a page per row.

    Return 0 for any other file. Unless the axes are named, the shape must be unlike a stack's.
    """
    page = tiff.pages.first
    with contextlib.suppress(ValueError, KeyError, TypeError):
        description = json.loads(page.shaped_description or "")
        height, width, band_count = description["shape"]
        is_narrow = 2 * band_count < min(height, width)
        is_square = height == width != band_count and height >= _MIN_CUBE_SIZE
        axes = description.get("axes", "YXC" if is_narrow or is_square else "")
        if page.shape == (width, band_count) and axes.startswith("YX"):
            return int(height)
    return 0


class _RowPagesDecoder(FileDecoder):
    """Decodes an image whose rows are pages of shape (width, bands)."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO, tiff: tifffile.TiffFile, height: int) -> None:
        super().__init__(name, file)
        self._tiff, first_row = tiff, _open_ifd(name, file, tiff, 0)
        self.copy_properties(first_row)
        self.set_shape(height, first_row.height, first_row.width, first_row.dtype)

    def iter_strips(self, top: int) -> Strips:
        for y, row_count in self.iter_strip_spans(top):
            with _suppress_tifffile_logging():
                rows = [
                    _open_ifd(self.name, self.file, self._tiff, y + k) for k in range(row_count)
                ]
            parts = [strip for row in rows for _, strip in row.iter_strips(0)]
            yield y, np.concatenate(parts).reshape(row_count, self.width, self.sample_count)


def _list_page_images(tiff: tifffile.TiffFile) -> list[ImageIfds]:
    images: list[ImageIfds] = []
    visited_offsets = set()
    with contextlib.suppress(Exception):  # The pages before a corrupt one are usable.
        for ifd_index, page in zip(range(_MAX_INSPECTED_IFDS), tiff.pages, strict=False):
            if page.offset in visited_offsets or not page.size:
                break
            visited_offsets.add(page.offset)
            if (page := page.aspage()).is_reduced:
                continue
            if page.is_mask and images:
                images[-1] = images[-1][0], ifd_index
            else:
                images.append(([ifd_index], None))
        if len(visited_offsets) == _MAX_INSPECTED_IFDS:
            images += [([index], None) for index in range(_MAX_INSPECTED_IFDS, len(tiff.pages))]
    return [*images, ([], None)] if images and _has_unreadable_page(tiff) else images


def _has_unreadable_page(tiff: tifffile.TiffFile) -> bool:
    """Return whether the last readable IFD points to another, as in a truncated file."""
    try:
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        return any(tiff.filehandle.read(tiff.tiff.offsetsize))
    except Exception:
        return True


def _list_multichannel_images(tiff: tifffile.TiffFile) -> list[ImageIfds]:
    """Return the images of a file that declares channels as pages, as ImageJ and OME-TIFF do."""
    images: list[ImageIfds] = []
    if not (tiff.is_imagej or tiff.is_ome or '"axes"' in tiff.pages.first.description):
        return images
    try:
        for series in tiff.series:
            axes = series.axes.removesuffix(series.keyframe.axes)
            pages: list[Any] = list(series)
            shape = series.shape[: len(axes)]
            indices = (
                range(math.prod(shape)) if series.is_truncated else [page.index for page in pages]
            )
            grid = np.reshape(indices, shape)
            grid = np.moveaxis(grid, axes.index("C"), -1) if "C" in axes else grid[..., None]
            images += [(row, None) for row in grid.reshape(-1, grid.shape[-1]).tolist()]
    except Exception:  # The description does not match the file's pages.
        return []
    return images if images and (len(images[0][0]) > 1 or len(tiff.pages) == 1) else []


@contextlib.contextmanager
def _suppress_tifffile_logging() -> Iterator[None]:
    """Suppress tifffile's log records in this thread. The decoder ignores or reports the errors."""

    def is_other_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    logger, thread_id = tifffile.logger(), threading.get_ident()
    logger.addFilter(is_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_other_thread)


class TiffDecoder(FileDecoder):
    """Decodes one IFD by segments (strips or tiles), or by rows if raw or large and Deflate."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO, page: TiffPage, data_shift: int = 0) -> None:
        """``data_shift`` is added to the data offsets, for a stack that has only one IFD."""
        super().__init__(name, file)
        self._page, self._data_shift = page, data_shift
        self.set_shape(page.imagelength, page.imagewidth, page.samplesperpixel, self._parse_dtype())
        self.photometry = self._parse_photometry()
        self.orientation = int(np.ravel(page.tags.valueof(_ORIENTATION, 1))[0])
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            self.set_resolution(*page.resolution)
            unit = _IMAGEJ_UNIT.search(page.imagej_description or "")
            if unit and unit[1] in _METRES_PER_UNIT:
                self.pixel_size = _METRES_PER_UNIT[unit[1]] / page.resolution[0]
        if isinstance(xml := page.tags.valueof(_GDAL_METADATA), str):
            self.bands = parse_band_metadata(xml)
        self.geotags = self._parse_geotags()

        self._plane_count = 1 if page.planarconfig == PLANARCONFIG.CONTIG else self.sample_count
        height = page.tilelength or page.rowsperstrip or self.height
        width, depth = page.tilewidth or self.width, self.sample_count // self._plane_count
        self._segment_shape = height, width, depth
        self._grid_rows, self._grid_columns = -(-self.height // height), -(-self.width // width)
        self._stride = (width * depth * page.bitspersample + 7) // 8
        is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and self.sample_count > 1
        self._is_ycbcr = is_ycbcr and page.compression not in TIFF.IMAGE_COMPRESSIONS
        self._is_uncompressed = page.compression == COMPRESSION.NONE
        is_large_stream = page.compression in _DEFLATE and height > self.strip_rows
        self._reads_rows = (self._is_uncompressed or is_large_stream) and not self._is_ycbcr
        self._validate_segments(is_ycbcr)
        if page.compression == COMPRESSION.JPEG and not is_ycbcr and depth < 4:
            # tifffile disables libjpeg's colour conversion only for these photometric values.
            page = self._page = copy.copy(page)
            page.extrasamples = ()
            page.photometric = PHOTOMETRIC.RGB if depth == 3 else PHOTOMETRIC.MINISBLACK
        self._decode = page.decode
        segment_bytes = height * width * self.sample_count * self.dtype.itemsize
        if not self._reads_rows:
            max_encoded_bytes = min(max(page.databytecounts), self.file_size)
            self.working_bytes = 2 * segment_bytes + self._plane_count * max_encoded_bytes
        if page.is_tiled:
            self.working_bytes += 2 * segment_bytes
        if self.photometry.alpha is not None and (self.dtype != np.uint8 or self.geotags):
            self._validate_alpha(self.photometry.alpha)

    def iter_strips(self, top: int) -> Strips:
        if self._page.is_tiled:
            return join_tiles(self, top, self._segment_shape[0], self._iter_tile_row)
        return self._iter_stored_strips(top)

    def _iter_stored_strips(self, top: int) -> Strips:
        height, pending = self._segment_shape[0], []
        y = first_row = top
        for start in range(top - top % height, self.height, height):
            row_count = min(height, self.height - start)
            parts = self._iter_segment_rows(start // height, y - start, row_count, self.strip_rows)
            for part in parts:
                pending.append(part)
                y += len(part)
                if y - first_row >= self.strip_rows or y == self.height:
                    yield first_row, np.concatenate(pending)
                    first_row, pending = y, []

    def _iter_tile_row(self, y: int) -> Iterator[tuple[int, Samples]]:
        height, width, _ = self._segment_shape
        for column in range(self._grid_columns):
            index = y // height * self._grid_columns + column
            parts = self._iter_segment_rows(index, 0, min(height, self.height - y), height)
            yield column * width, next(parts)

    def _iter_segment_rows(self, index: int, start: int, stop: int, step: int) -> Iterator[Samples]:
        """Yield rows ``start`` to ``stop`` of segment ``index`` in all planes, by ``step``."""
        segment_count = self._grid_columns * self._grid_rows
        planes = [
            self._iter_plane_rows(index + k * segment_count, start, stop, step)
            for k in range(self._plane_count)
        ]
        for parts in zip(*planes, strict=True):
            yield parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    def _iter_plane_rows(self, index: int, start: int, stop: int, step: int) -> Iterator[Samples]:
        offset = self._page.dataoffsets[index] + self._data_shift
        # Byte counts are often missing or wrong, especially for uncompressed segments.
        size = self.file_size - offset
        if not (self._is_uncompressed and self._reads_rows):
            size = min(self._page.databytecounts[index], size)
        spans = [(y, min(step, stop - y)) for y in range(start, stop, step)]
        if not offset:  # A sparse file omits segments without data.
            if any(self._page.databytecounts[index : index + 1]):
                raise ValueError(f"strip or tile {index} has data but no offset")
            with np.errstate(all="ignore"):
                fill_value = np.array(self.photometry.nodata or 0).astype(self.dtype)
            yield from (
                np.full((count, *self._segment_shape[1:]), fill_value) for _, count in spans
            )
        elif not self._reads_rows:
            segment = self._decode_segment(index, self.read_at(offset, size), stop)
            yield from (segment[y : y + row_count] for y, row_count in spans)
        elif self._is_uncompressed:
            for y, row_count in spans:
                data = self.read_at(offset + y * self._stride, row_count * self._stride)
                yield self._unpack_rows(self._apply_fill_order(data))
        else:
            inflater = Inflater(map(self._apply_fill_order, self.iter_bytes(offset, size)))
            for y in range(0, start, step):
                inflater.read(min(step, start - y) * self._stride)
            for _, row_count in spans:
                yield self._unpack_rows(inflater.read(row_count * self._stride))

    def _decode_segment(self, index: int, data: bytes, row_count: int) -> Samples:
        page = self._page
        try:
            if self._is_ycbcr:
                return self._convert_ycbcr(TIFF.DECOMPRESSORS[page.compression](data), row_count)
            if page.compression == COMPRESSION.LERC:
                return self._decode_lerc(data)
            segment: Any = self._decode(
                data, index, jpegtables=page.jpegtables, _fullsize=page.is_tiled
            )
        except Exception:
            self.require_file_size(page.dataoffsets[index] + page.databytecounts[index])
            raise
        return np.asarray(segment[0][0], self.dtype)

    def _apply_fill_order(self, data: bytes) -> bytes:
        return bytes(imagecodecs.bitorder_decode(data)) if self._page.fillorder == 2 else data

    def _unpack_rows(self, data: bytes) -> Samples:
        page, (_, width, sample_count) = self._page, self._segment_shape
        predictor = 1 if self._is_uncompressed else page.predictor
        if page.bitspersample != 8 * self.dtype.itemsize:
            bits, dtype = page.bitspersample, page.dtype or self.dtype
            values = imagecodecs.packints_decode(data, dtype, bits, runlen=width * sample_count)
        else:
            # Floating-point predictors define their own byte order.
            byte_order = page.parent.byteorder if predictor < 3 else "="
            values = np.frombuffer(data, self.dtype.newbyteorder(byte_order))
        values = values.reshape(-1, width, sample_count).astype(self.dtype, copy=predictor > 1)
        return np.asarray(TIFF.UNPREDICTORS[predictor](values, axis=-2, out=values))

    def _decode_lerc(self, data: bytes) -> Samples:
        """Decode LERC with its masks, which store NaN and binary alpha and which tifffile drops."""
        decoded: Any = imagecodecs.lerc_decode(data, masks=True)
        values, masks = decoded
        if masks is not None and masks.ndim == 3:  # One mask per band, with the band axis first.
            values, masks = np.moveaxis(values, 0, 2), np.moveaxis(masks, 0, 2)
        values = np.atleast_3d(values)
        valid = np.ones(values.shape[:2], bool) if masks is None else masks
        if values.shape[2] == self._segment_shape[2] - 1:
            values = np.dstack([values, valid * np.uint8(255)])
        elif self.dtype.kind == "f":
            values = np.where(np.atleast_3d(valid), values, np.nan)
        return np.asarray(values, self.dtype).reshape(-1, *self._segment_shape[1:])

    def _convert_ycbcr(self, data: bytes, row_count: int) -> Samples:
        """Convert chroma-subsampled YCbCr blocks to RGB, which tifffile does not do."""
        page, width = self._page, self._segment_shape[1]
        x_factor, y_factor = page.subsampling or (2, 2)
        shape = (-(-row_count // y_factor), -(-width // x_factor), x_factor * y_factor + 2)
        blocks = np.frombuffer(data, np.uint8, int(np.prod(shape))).reshape(shape)
        blocks = TIFF.UNPREDICTORS[page.predictor](blocks.copy(), axis=-2)
        luma = blocks[..., :-2].reshape(*shape[:2], y_factor, x_factor).swapaxes(1, 2)
        chroma = blocks[..., -2:].repeat(y_factor, axis=0).repeat(x_factor, axis=1)
        codes = np.dstack([luma.reshape(chroma.shape[:2]), chroma])[:row_count, :width]
        reference = _read_rationals(page, _REFERENCE, [0, 255, 128, 255, 128, 255])
        black, white = reference.reshape(3, 2).T
        red, green, blue = _read_rationals(page, _LUMA, [0.299, 0.587, 0.114])
        gains = np.float32([255, 127, 127] / (white - black))
        y, cb, cr = np.moveaxis((codes - black) * gains, 2, 0)
        r, b = y + cr * (2 - 2 * red), y + cb * (2 - 2 * blue)
        return np.dstack([r, (y - red * r - blue * b) / green, b]).round().clip(0, 255).astype("u1")

    def _validate_segments(self, is_ycbcr: bool) -> None:
        page, segment_count = self._page, self._plane_count * self._grid_rows * self._grid_columns
        if page.compression not in TIFF.DECOMPRESSORS:
            compression = getattr(page.compression, "name", page.compression)
            raise self.make_error(
                f"TIFF compression {compression} is not supported; save it with Deflate or LZW"
            )
        if is_ycbcr and (page.bitspersample, self._segment_shape[2]) != (8, 3):
            raise self.make_error("YCbCr TIFF must have three interleaved 8-bit samples")
        if len(page.dataoffsets) < segment_count:
            raise ValueError(f"expected {segment_count:,} segments, got {len(page.dataoffsets):,}")
        detects_truncation = page.compression in _TRUNCATION_DETECTING_CODECS
        sizes = itertools.repeat(0) if detects_truncation else page.databytecounts
        self.require_file_size(max(map(sum, zip(page.dataoffsets, sizes, strict=False))))

    def _parse_dtype(self) -> np.dtype[Any]:
        dtype, bits = self._page.dtype, self._page.bitspersample
        if not isinstance(bits, int) or not isinstance(self._page.sampleformat, int):
            raise self.make_error("TIFF bands of mixed bit depths or types are not supported")
        if (
            dtype is None
            or dtype.kind == "c"
            or (dtype.kind in "if" and bits != 8 * dtype.itemsize)
        ):
            raise self.make_error(f"unsupported TIFF sample type: {bits}-bit {dtype}")
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype

    def _parse_photometry(self) -> Photometry:
        page, bits = self._page, self._page.bitspersample
        is_declared = _PHOTOMETRIC in page.tags or page.photometric
        photometric = page.photometric if is_declared else PHOTOMETRIC.MINISBLACK
        space, min_samples = _COLOUR_SPACES.get(photometric, (None, 0))
        if space is None or min_samples > self.sample_count or page.tags.valueof(_INK_SET, 1) > 1:
            raise self.make_error(f"unsupported TIFF colour space {photometric}; save it as RGB")
        if space != "light" and (bits % 8 or self.dtype.kind != "u"):
            raise self.make_error(f"{bits}-bit {space} TIFF is not supported; save it as RGB")
        extras = page.extrasamples[: self.sample_count - 1]
        alpha = next((k for k, sample_type in enumerate(extras) if sample_type in (1, 2)), -1)
        nodata = None
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            nodata = float(page.tags.valueof(_NODATA).replace(",", "."))
        return Photometry(
            space=space,
            white=(1 << bits) - 1 if bits != 8 * self.dtype.itemsize else None,
            inverted=photometric == PHOTOMETRIC.MINISWHITE,
            palette=_read_palette(page) if photometric == PHOTOMETRIC.PALETTE else None,
            profile=page.iccprofile if isinstance(page.iccprofile, bytes) else None,
            alpha=self.sample_count - len(extras) + alpha if alpha >= 0 else None,
            premultiplied=alpha >= 0 and extras[alpha] == EXTRASAMPLE.ASSOCALPHA,
            nodata=nodata,
        )

    def _parse_geotags(self) -> dict[int, Any]:
        tags, geotags = self._page.tags, dict[int, Any]()
        for code in (*geo.TRANSFORM_TAGS, geo.KEY_DIRECTORY, geo.KEY_DOUBLES, geo.RPC_COEFFICIENTS):
            if code in tags:
                geotags[code] = tuple(np.ravel(tags[code].value).tolist())
        if text := tags.get(geo.KEY_TEXT):  # GeoKeys index it by byte, so it must not be decoded.
            geotags[geo.KEY_TEXT] = self.read_at(text.valueoffset, text.count).rstrip(b"\0")
        return geotags

    def _validate_alpha(self, alpha: int) -> None:
        """Detect the opaque value, or that a fourth band is data that is declared as alpha."""
        self.require_memory(self.working_bytes)
        nonzero_alpha, detail = np.empty(0, self.dtype), np.zeros((2, self.sample_count))
        for _, strip in self.iter_strips(0):
            detail += _measure_detail(strip)
            nonzero_alpha = np.append(nonzero_alpha, strip[..., alpha][strip[..., alpha] > 0])
            if len(nonzero_alpha) >= _ALPHA_SAMPLE_SIZE:
                break
        photometry, opaque = self.photometry, detect_opaque_value(nonzero_alpha)
        # An alpha gradient peaks at a standard opaque value and has no scene texture.
        has_opaque_peak = nonzero_alpha.max(initial=0) in (1, 255, get_full_scale(self.dtype))
        roughness = detail[0] / np.maximum(detail[1], 1)
        is_smooth = roughness[alpha] < _MAX_GRADIENT_ROUGHNESS * roughness[0]
        is_gradient = has_opaque_peak and is_smooth and self.dtype != np.uint8
        is_colour_image = photometry.premultiplied or photometry.profile or is_gradient
        if opaque is None and alpha == 3 and not is_colour_image:
            self.photometry = photometry._replace(alpha=None)
        elif len(nonzero_alpha):
            opaque = opaque or infer_value_range(0, float(nonzero_alpha.max()))[1]
            is_full_scale = opaque == get_full_scale(self.dtype)
            self.photometry = photometry._replace(opaque=None if is_full_scale else opaque)


def _measure_detail(strip: Samples) -> NDArray[np.float64]:
    """Return each band's summed absolute second differences and magnitudes, over a few rows."""
    rows = np.nan_to_num(strip[:: len(strip) // 4 + 1].astype(float)).clip(-1e9, 1e9)
    return np.array([np.abs(np.diff(rows, n, axis=1)).sum(axis=(0, 1)) for n in (2, 0)])


def _read_rationals(page: TiffPage, code: int, default: list[float]) -> NDArray[np.float32]:
    pairs = np.array(page.tags.valueof(code, ()), np.float32).reshape(-1, 2)
    is_usable = len(pairs) == len(default) and pairs[:, 1].all()
    return pairs[:, 0] / pairs[:, 1] if is_usable else np.array(default, np.float32)


def _read_palette(page: TiffPage) -> Samples:
    colours = np.reshape(page.tags[_COLOUR_MAP].value, (3, -1)).T
    # Some writers store 8-bit colours in these 16-bit fields.
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
