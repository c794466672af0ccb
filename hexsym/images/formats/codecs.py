"""Decoders of the formats that imagecodecs decompresses: JPEG 2000, JPEG XL and WebP."""

import bisect
import contextlib
import functools
import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import imagecodecs
import numpy as np

from hexsym.images.formats.buffers import join_tiles
from hexsym.images.formats.decoder import Decoder, FileDecoder, Metadata, Samples, Strips
from hexsym.images.formats.parsing import iter_iso_boxes, parse_exif_orientation
from hexsym.images.photometric import Photometry
from hexsym.runtime.memory import buffers

_GEOTIFF_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_TILE_PART, _PACKED_HEADERS, _LENGTH_MARKERS = 0xFF90, 0xFF60, (0xFF55, 0xFF57)
_CMYK, _GREY_OR_SRGB = b"\1\0\0\0\0\0\x0c", (b"\1\0\0\0\0\0\x10", b"\1\0\0\0\0\0\x11")
_END_MARKER = b"\xff\xd9"
_JPEG2000_SAMPLE_BYTES = 7
"""Measured peak memory per sample of OpenJPEG and the output copy."""


class Jpeg2000Decoder(FileDecoder):
    """Decodes a large tiled file one tile at a time, and any other file whole."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        self._missing_end = b""
        """The bytes of the end marker that the file lacks."""
        start, header_boxes = self._read_boxes() if self.read_at(0, 1) == b"\0" else (0, {})
        *self._grid, sample_count, depth = struct.unpack(">8IHB", self.read_at(start + 8, 35))
        right, bottom, left, top, tile_width, tile_height, *tile_origin = self._grid
        is_signed, bits = depth >> 7, (depth & 127) + 1
        if palette := header_boxes.get(b"pclr"):
            sample_count, bits = palette[2], (palette[3] & 127) + 1
        dtype = np.dtype(f"{'ui'[is_signed]}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
        self.set_shape(bottom - top, right - left, sample_count, dtype)
        channel_types = struct.iter_unpack(">HH2x", header_boxes.get(b"cdef", b"")[2:])
        alpha, alpha_type = next((pair for pair in channel_types if pair[1] in (1, 2)), (None, 0))
        self.photometry = Photometry(
            space="cmyk" if header_boxes.get(b"colr") == _CMYK else "light",
            # Satellite files declare 15 bits but use 13, so high bit depths are inferred.
            white=(1 << bits) - 1 if bits < 8 else None,
            alpha=alpha,
            premultiplied=alpha_type == 2,
        )
        self._tile_parts: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._pixels: Samples | None = None
        # A single tile is decoded without the header's palette and colour boxes.
        colour_box = header_boxes.get(b"colr", _CMYK)
        has_direct_colour = not palette and colour_box in (_CMYK, *_GREY_OR_SRGB)
        is_large = self.height * self.row_bytes * _JPEG2000_SAMPLE_BYTES > buffers.resident_bytes
        if has_direct_colour and is_large and not any([left, top, *tile_origin]):
            self._find_tiles(start)
        area, encoded_bytes = right * bottom, self.file_size
        if self._tile_parts:
            area = min(tile_width, right) * min(tile_height, bottom)
            tile_sizes = (sum(size for _, size in parts) for parts in self._tile_parts.values())
            encoded_bytes = max(tile_sizes) or self.file_size
        self.working_bytes = _JPEG2000_SAMPLE_BYTES * area * sample_count + 2 * encoded_bytes

    def iter_strips(self, top: int) -> Strips:
        if self._tile_parts:
            return join_tiles(self, top, self._grid[5], self._iter_tile_row)
        if self._pixels is None:
            self._pixels = _decode_codestream(self.read_at(0, self.file_size) + self._missing_end)
        pixels = self._pixels.reshape(self.height, self.width, self.sample_count)
        return ((y, pixels[y : y + row_count]) for y, row_count in self.iter_strip_spans(top))

    def _read_boxes(self) -> tuple[int, dict[bytes, bytes]]:
        """Return the codestream offset and the payloads of the header boxes, by box type."""
        header_boxes, start = {}, 0
        for box_type, offset, size in iter_iso_boxes(self, 0, self.file_size):
            if box_type == b"jp2h":
                boxes = iter_iso_boxes(self, offset, offset + size)
                header_boxes = {child_type: self.read_at(*span) for child_type, *span in boxes}
            elif box_type == b"jp2c":
                self.require_file_size(offset + size - len(_END_MARKER))
                missing_count = max(0, offset + size - self.file_size)
                self._missing_end = _END_MARKER[len(_END_MARKER) - missing_count :]
                start = start or offset
            elif box_type == b"uuid":
                with contextlib.suppress(Exception):  # Corrupt geotags must not stop decoding.
                    if (data := self.read_at(offset, size)).startswith(_GEOTIFF_UUID):
                        from hexsym.images.formats.tiff import open_tiff

                        self.geotags = open_tiff("", io.BytesIO(data[16:])).geotags
        if not start:
            raise EOFError
        return start, header_boxes

    def _find_tiles(self, start: int) -> None:
        self._header, offset = self.read_at(start, 2), start + 2
        while (marker := struct.unpack(">HH", self.read_at(offset, 4)))[0] != _TILE_PART:
            if marker[0] == _PACKED_HEADERS:
                return
            if marker[0] not in _LENGTH_MARKERS:
                self._header += self.read_at(offset, 2 + marker[1])
            offset += 2 + marker[1]
        while offset + 10 <= self.file_size:
            code, tile, size = struct.unpack(">H2xHI", self.read_at(offset, 10))
            if code != _TILE_PART:
                break
            size = size or self.file_size + len(self._missing_end) - len(_END_MARKER) - offset
            self._tile_parts[tile].append((offset + 6, size - 6))
            offset += size
        self.require_file_size(offset)

    def _iter_tile_row(self, y: int) -> Iterator[tuple[int, Samples]]:
        """Decode each tile at row ``y`` as a single-tile codestream with the tile's offset."""
        width, height = self._grid[4:6]
        lefts = range(0, self.width, width)
        for tile, x in enumerate(lefts, y // height * len(lefts)):
            if tile not in self._tile_parts:
                raise EOFError
            right, bottom = min(x + width, self.width), min(y + height, self.height)
            grid = struct.pack(">8I", right, bottom, x, y, width, height, x, y)
            parts = [b"\xff\x90\0\x0a\0\0" + self.read_at(*span) for span in self._tile_parts[tile]]
            data = b"".join([self._header[:8], grid, self._header[40:], *parts, _END_MARKER])
            yield x, _decode_codestream(data)


def _decode_codestream(data: bytes) -> Samples:
    return np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False, numthreads=1))


_JPEGXL_ASPECT_RATIOS = (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)
_JPEGXL_PIXEL_BYTES = 16
"""Decoding memory per pixel. 8-bit colour was measured at 6 bytes."""
_MAX_FRAME_COUNT = 1 << 12
_SENTINEL = b"not yet decoded"


class JpegXlDecoder(FileDecoder):
    """Decodes a whole upright frame on opening, since imagecodecs has no header-only call."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO, page: int = 0) -> None:
        super().__init__(name, file)
        self.set_shape(*self._read_size(), 1, np.dtype(np.uint8))
        self.require_memory(2 * self.file_size + _JPEGXL_PIXEL_BYTES * self.height * self.width)
        self._pixels = pixels = np.atleast_3d(self._decode_frame(page))
        self.set_shape(pixels.shape[0], pixels.shape[1], pixels.shape[2], pixels.dtype)
        if self.sample_count in (2, 4):
            self.photometry = Photometry(alpha=self.sample_count - 1)
        if not page and not self._is_frame_missing(1):
            frames = range(2, _MAX_FRAME_COUNT)
            self.unread_pages = 1 + bisect.bisect(frames, False, key=self._is_frame_missing)
            self.open_page = functools.partial(JpegXlDecoder, name, file)

    def iter_strips(self, top: int) -> Strips:
        return ((y, self._pixels[y : y + row_count]) for y, row_count in self.iter_strip_spans(top))

    def _decode_frame(self, frame: int, out: Samples | None = None) -> Samples:
        data = self.read_at(0, self.file_size)
        return imagecodecs.jpegxl_decode(data, frame, numthreads=1, out=out)

    def _is_frame_missing(self, frame: int) -> bool:
        """Test for ``frame`` with a sentinel: past the last frame, imagecodecs writes no output."""
        out = np.empty_like(self._pixels)
        prefix = out.reshape(-1).view(np.uint8)[: len(_SENTINEL)]
        prefix[:] = sentinel = np.frombuffer(_SENTINEL, np.uint8)[: len(prefix)]
        with contextlib.suppress(IndexError, RuntimeError):
            self._decode_frame(frame, out[..., 0] if self.sample_count == 1 else out)
        return np.array_equal(prefix, sentinel)

    def _read_size(self) -> tuple[int, int]:
        """Parse (height, width) from the codestream header, for the memory check."""
        start = 0
        if self.read_at(0, 1) == b"\0":
            boxes = iter_iso_boxes(self, 0, self.file_size)
            codestream_boxes = (box for box in boxes if box[0] in (b"jxlc", b"jxlp"))
            box_type, start, _ = next(codestream_boxes, (b"", self.file_size, 0))
            start += 4 * (box_type == b"jxlp")
        bits = int.from_bytes(self.read_at(start + 2, 9), "little")

        def read_bits(count: int) -> int:
            nonlocal bits
            bits, value = divmod(bits, 1 << count)
            return int(value)

        def read_dimension() -> int:
            if is_small:
                return 8 * (read_bits(5) + 1)
            return read_bits((9, 13, 18, 30)[read_bits(2)]) + 1

        is_small = read_bits(1)
        height, ratio = read_dimension(), read_bits(3)
        numerator, denominator = _JPEGXL_ASPECT_RATIOS[ratio - 1]
        return height, height * numerator // denominator if ratio else read_dimension()


_ANIMATION_FLAG = 2
_WEBP_PIXEL_BYTES = 8
"""Measured decoding memory per pixel of a lossless file."""


def open_webp(name: str, file: BinaryIO) -> Decoder:
    """Return a decoder of a still image or, using Pillow to composite frames, of an animation."""
    header = file.read(21)
    if header[12:16] == b"VP8X" and header[20] & _ANIMATION_FLAG:
        from hexsym.images.formats.plugins import AnimatedWebPDecoder

        return AnimatedWebPDecoder(name, file)
    return WebPDecoder(name, file)


class WebPDecoder(FileDecoder):
    """Decodes a still image whole, in half of the memory that Pillow needs."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        chunks: dict[bytes, tuple[int, int]] = {}
        offset = 12
        while offset + 8 <= self.file_size:
            chunk_type, size = struct.unpack("<4sI", self.read_at(offset, 8))
            if offset + 8 + size <= self.file_size:
                chunks.setdefault(chunk_type, (offset + 8, size))
            offset += 8 + size + size % 2
        if b"VP8L" in chunks:
            start, size = chunks[b"VP8L"]
            bits = int.from_bytes(self.read_at(start + 1, 4), "little")
            width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
            has_alpha = bits >> 28 & 1
        elif b"VP8 " in chunks:
            start, size = chunks[b"VP8 "]
            width, height = (n & 0x3FFF for n in struct.unpack("<HH", self.read_at(start + 6, 4)))
            has_alpha = b"ALPH" in chunks
        else:
            raise EOFError
        self._end = start + size
        self.set_shape(height, width, 3 + has_alpha, np.dtype(np.uint8))
        profile = self.read_at(*chunks.get(b"ICCP", (0, 0)))
        exif = self.read_at(*chunks.get(b"EXIF", (0, 0)))
        self.photometry = Photometry(profile=profile or None, alpha=3 if has_alpha else None)
        self.orientation, self.metadata = parse_exif_orientation(exif), Metadata(exif)
        self.working_bytes = 2 * self.file_size + _WEBP_PIXEL_BYTES * width * height
        self._pixels: Samples | None = None

    def iter_strips(self, top: int) -> Strips:
        if self._pixels is None:
            # Omit trailing metadata, since libwebp rejects a file that is truncated in it.
            body = self.read_at(8, self._end - 8) + bytes(self._end % 2)
            data = b"RIFF" + struct.pack("<I", len(body)) + body
            self._pixels = imagecodecs.webp_decode(data, hasalpha=self.sample_count == 4)
        for y, row_count in self.iter_strip_spans(top):
            yield y, self._pixels[y : y + row_count]
