"""Allow-list parsers of plain JPEG, PNG and WebP files.

Each parser yields the file's metadata, and an ``UNKNOWN`` item for anything other than metadata and
the pixels of one 8-bit image. It raises ValueError or ``struct.error`` for a corrupt file.
"""

import hashlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from hexsym.retrieval.duplicates.exif import Tag

UNKNOWN, EXIF, PROFILE, WEBP_FRAME = "unknown", "EXIF", "colour profile", "VP8"
"""Names of the items that are not plain tags. Their values are a description, or bytes."""

type _Item = tuple[str, Any]

_TRAILER = UNKNOWN, "data after the image, such as a video or a depth map"
_READ_BYTES, _MAX_METADATA_BYTES = 1 << 18, 1 << 23

_SOF_MARKERS, _TABLE_MARKERS, _SOS, _EOI = (0xC0, 0xC1, 0xC2), (0xC4, 0xDB, 0xDD), 0xDA, 0xD9
_APP0, _APP1, _APP2, _APP13, _APP14, _COM = 0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xFE
_MARKER_PATTERN = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
"""Matches the marker that ends entropy-coded data."""
_XMP_PREFIX, _PNG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0", b"XML:com.adobe.xmp\0\0\0\0\0"
_ENCODER_COMMENT_PATTERN = re.compile(
    rb"(CREATOR: gd-jpeg v[\d.]+ \(using IJG JPEG v\d+\), (default )?quality[ =\d]*"
    rb"|Lavc[\d.]+|Created with GIMP)[\s\0]*"
)

_PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_PNG_ENCODER_KEYS = b"Software\0", b"date:create\0", b"date:modify\0", b"date:timestamp\0"
_PNG_SRGB_CHUNKS = {
    (b"gAMA", struct.pack(">I", 45455)),
    (b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)),
}
_ADAM7_PASSES = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)
"""The first column, first row, column step and row step of each interlacing pass."""


def _iterate_jpeg_items(file: BinaryIO) -> Iterator[_Item]:
    file.seek(2)
    profile_parts, frame_count = [], 0
    while (marker := _read_jpeg_marker(file)) != _EOI:
        data = _read_exactly(file, int.from_bytes(_read_exactly(file, 2)) - 2)
        if marker == _SOS:
            _skip_entropy_coded_data(file)
        elif marker in _SOF_MARKERS:
            frame_count += 1
            precision, channel_count = struct.unpack_from("B4xB", data)
            if precision != 8 or channel_count not in (1, 3) or frame_count > 1:
                yield UNKNOWN, "more than 8 bits, CMYK colours or further frames"
        elif marker == _APP0 and data.startswith(b"JFIF\0") and len(data) == 14:
            unit, x, y = struct.unpack_from(">BHH", data, 7)
            yield from _iterate_resolution_tags(x, y, {1: 1, 2: 2.54}.get(unit))
        elif marker == _APP1 and data.startswith(b"Exif\0\0"):
            yield EXIF, data
        elif marker == _APP1 and data.startswith(_XMP_PREFIX):
            yield _make_tag("XMP", data.removeprefix(_XMP_PREFIX))
        elif marker == _APP2 and data.startswith(b"ICC_PROFILE\0"):
            profile_parts.append(data[14:])
        elif marker == _APP13 and data.startswith(b"Photoshop 3.0\0"):
            yield _make_tag("IPTC", data)
        elif marker == _COM:
            is_from_encoder = _ENCODER_COMMENT_PATTERN.fullmatch(data)
            yield _make_tag("Software" if is_from_encoder else "comment", data)
        elif marker not in _TABLE_MARKERS and (marker, data[:5], len(data)) != (
            _APP14,
            b"Adobe",
            12,
        ):
            name = f"APP{marker - _APP0}" if _APP0 <= marker < _APP0 + 16 else f"0x{marker:X}"
            yield UNKNOWN, f"an unknown JPEG segment ({name})"
    if profile_parts:
        yield PROFILE, b"".join(profile_parts)
    if file.read(1):
        yield _TRAILER


def _read_jpeg_marker(file: BinaryIO) -> int:
    if (byte := file.read(1)) != b"\xff":
        raise ValueError(f"expected a JPEG marker, got {byte!r}")
    while byte == b"\xff":
        byte = _read_exactly(file, 1)
    return byte[0]


def _skip_entropy_coded_data(file: BinaryIO) -> None:
    while len(data := file.read(_READ_BYTES)) > 1:
        match = _MARKER_PATTERN.search(data)
        file.seek(match.start() - len(data) if match else -1, io.SEEK_CUR)
        if match:
            return


def _iterate_png_items(file: BinaryIO) -> Iterator[_Item]:
    file.seek(8)
    length, name, *header = struct.unpack(">I4sIIBB2xB4x", file.read(25))
    if (length, name) != (13, b"IHDR"):
        raise ValueError(f"expected an IHDR chunk, got {name!r}")
    if header[2] > 8:
        yield UNKNOWN, "more than 8 bits per sample"
    inflater, remaining_bytes = zlib.decompressobj(), _compute_png_data_size(*header)
    while (chunk := struct.unpack(">I4s", file.read(8)))[1] != b"IEND":
        length, name = chunk
        if name == b"IDAT":
            for offset in range(0, length, _READ_BYTES):
                data = _read_exactly(file, min(_READ_BYTES, length - offset))
                while pixels := inflater.decompress(data, _READ_BYTES):
                    data, remaining_bytes = inflater.unconsumed_tail, remaining_bytes - len(pixels)
                    if remaining_bytes < 0:
                        raise ValueError("IDAT has more data than IHDR declares")
        elif length > _MAX_METADATA_BYTES:
            yield UNKNOWN, f"a PNG chunk of {length:,} bytes"
            file.seek(length, io.SEEK_CUR)
        else:
            yield from _iterate_png_chunk_items(name, _read_exactly(file, length))
        file.seek(4, io.SEEK_CUR)
    if inflater.unused_data or chunk[0] or len(file.read(5)) > 4:
        yield _TRAILER


def _compute_png_data_size(
    width: int, height: int, bit_depth: int, colour_type: int, is_interlaced: int
) -> int:
    """Return the size in bytes of the decompressed IDAT data, with a filter byte per row."""
    size = 0
    for x, y, x_step, y_step in _ADAM7_PASSES if is_interlaced else [(0, 0, 1, 1)]:
        row_bits = len(range(x, width, x_step)) * bit_depth * _PNG_CHANNEL_COUNTS[colour_type]
        size += len(range(y, height, y_step)) * ((row_bits + 7) // 8 + bool(row_bits))
    return size


def _iterate_png_chunk_items(name: bytes, data: bytes) -> Iterator[_Item]:
    match name:
        case b"PLTE":
            pass
        case b"eXIf":
            yield EXIF, data
        case b"iCCP":
            inflater = zlib.decompressobj()
            yield PROFILE, inflater.decompress(data.partition(b"\0\0")[2], _MAX_METADATA_BYTES)
            if inflater.unused_data or not inflater.eof:
                raise ValueError("iCCP is not one complete zlib stream")
        case b"pHYs":
            x, y, is_metric = struct.unpack(">IIB", data)
            yield from _iterate_resolution_tags(x, y, 0.0254 if is_metric else None)
        case b"iTXt" if data.startswith(_PNG_XMP_PREFIX):
            yield _make_tag("XMP", data.removeprefix(_PNG_XMP_PREFIX))
        case b"tEXt" | b"zTXt" | b"iTXt":
            yield _make_tag("Software" if data.startswith(_PNG_ENCODER_KEYS) else "PNG text", data)
        case b"tIME" | b"sRGB" | b"bKGD":
            yield _make_tag("encoder settings", name + data)
        case b"gAMA" | b"cHRM" | b"cICP" | b"sBIT":
            is_srgb = (name, data) in _PNG_SRGB_CHUNKS
            yield _make_tag("encoder settings" if is_srgb else "colour space", name + data)
        case b"tRNS":
            yield UNKNOWN, "transparency"
        case _:
            yield UNKNOWN, f"an unknown PNG chunk ({name.decode('ascii', 'replace')})"


def _iterate_webp_items(file: BinaryIO) -> Iterator[_Item]:
    file.seek(4)
    end, frame_count = 8 + int.from_bytes(file.read(8)[:4], "little"), 0
    while file.tell() < end:
        name, length = struct.unpack("<4sI", file.read(8))
        next_offset = file.tell() + length + length % 2
        if name in (b"VP8 ", b"VP8L") and (frame_count := frame_count + 1) == 1:
            if name == b"VP8 ":
                yield WEBP_FRAME, file.read(min(length, 64))
        elif name in (b"EXIF", b"ICCP") and length <= _MAX_METADATA_BYTES:
            yield EXIF if name == b"EXIF" else PROFILE, _read_exactly(file, length)
        elif name == b"XMP " and length <= _MAX_METADATA_BYTES:
            yield _make_tag("XMP", _read_exactly(file, length))
        elif (name, length) != (b"VP8X", 10):
            yield UNKNOWN, f"an unknown WebP chunk ({name.decode('ascii', 'replace')})"
        file.seek(next_offset)
    if file.read(1):
        yield _TRAILER


PARSERS: dict[str, Callable[[BinaryIO], Iterator[_Item]]] = {
    "JPEG": _iterate_jpeg_items,
    "PNG": _iterate_png_items,
    "WEBP": _iterate_webp_items,
}
"""By format name. A file of any other format is redundant only to an identical file."""


def _iterate_resolution_tags(x: int, y: int, inch_length: float | None) -> Iterator[Tag]:
    """Yield EXIF tags for densities per unit. Without ``inch_length``, they are only a ratio."""
    if inch_length:
        yield "XResolution", (round(x * inch_length),)
        yield "YResolution", (round(y * inch_length),)
    elif x != y:
        yield "pixel aspect ratio", (x, y)


def _make_tag(name: str, data: bytes) -> Tag:
    return name, hashlib.sha256(data).digest()


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(max(size, 0))) != size:
        raise ValueError(f"expected {size} bytes, got {len(data)}")
    return data
