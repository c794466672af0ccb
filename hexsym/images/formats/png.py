"""Streaming PNG decoder: zlib inflates each strip, and Pillow reverses the row filters."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.formats.decoder import Decoder, FileDecoder, Metadata, Samples, Strips
from hexsym.images.formats.parsing import Inflater, parse_exif_orientation, read_pillow_rows
from hexsym.images.photometric import Photometry
from hexsym.runtime.memory import MIB, buffers

_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLE_COUNTS = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_BIT_DEPTHS: dict[int, tuple[int, ...]] = dict.fromkeys(_SAMPLE_COUNTS, (8, 16))
_BIT_DEPTHS |= {_GREY: (1, 2, 4, 8, 16), _PALETTE: (1, 2, 4, 8)}
_METADATA_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf", b"acTL", b"pHYs")
_MAX_METADATA_BYTES = 8 * MIB

_MODES = {
    1: [("L", "L")],
    2: [("I;16", "I;16")],
    3: [("RGB", "RGB")],
    4: [("RGBA", "RGBA")],
    6: [("RGB", "RGB;16B"), ("RGB", "RGB;16L")],
    8: [("RGBA", "RGBA;16B"), ("RGBA", "RGBA;16L")],
}
"""By bytes per pixel: the Pillow modes that preserve all bytes, or the even and the odd bytes."""
_ADAM7_PASSES = (
    (0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2),
    (0, 1, 1, 2),
)  # fmt: skip
"""The (left, top, x step, y step) of each interlacing pass."""


class PngDecoder(FileDecoder):
    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        chunks, self._data_start = {}, 0
        for chunk_type, offset, size in self._iter_chunks(8):
            if chunk_type in _METADATA_CHUNKS and size <= _MAX_METADATA_BYTES:
                # A corrupt ancillary (lower-case) chunk is ignored.
                with contextlib.suppress(*[ValueError, EOFError] * chunk_type[:1].islower()):
                    chunks[chunk_type] = b"".join(self._iter_chunk_data(chunk_type, offset, size))
            elif chunk_type == b"IDAT" and not self._data_start:
                self._data_start = offset - 8
        if b"IHDR" not in chunks or not self._data_start:
            raise EOFError
        width, height, bit_depth, colour_type = struct.unpack(">IIBB3x", chunks[b"IHDR"])
        self._bit_depth, self._interlaced = bit_depth, chunks[b"IHDR"][-1]
        if bit_depth not in _BIT_DEPTHS.get(colour_type, ()):
            raise ValueError(f"invalid colour type {colour_type} with bit depth {bit_depth}")
        dtype = np.dtype("u2" if bit_depth > 8 else "u1")
        self.set_shape(height, width, _SAMPLE_COUNTS[colour_type], dtype)
        self._modes = _MODES[self.sample_count * self.dtype.itemsize]
        self.photometry = _parse_photometry(colour_type, bit_depth, chunks)
        if exif := chunks.get(b"eXIf"):
            self.orientation, self.metadata = parse_exif_orientation(exif), Metadata(exif)
        if len(density := chunks.get(b"pHYs", b"")) == 9:
            self.set_resolution(*struct.unpack(">IIx", density))
        if b"acTL" in chunks:
            self.unread_pages = max(0, int.from_bytes(chunks[b"acTL"][:4]) - 1)
            self._animation: Decoder | None = None
            self.open_page = self._open_frame
        if self._interlaced:
            pixel_bytes = 4 * len(self._modes) if self.sample_count > 1 else self.dtype.itemsize
            self.working_bytes = self.file_size + max(self.file_size, width * height * pixel_bytes)

    def iter_strips(self, top: int) -> Strips:
        return self._iter_interlaced_strips() if self._interlaced else self._iter_plain_strips()

    def _open_frame(self, page: int) -> Decoder:
        from hexsym.images.formats.plugins import ApngDecoder

        self._animation = self._animation or ApngDecoder(self.name, self.file)
        return cast(ApngDecoder, self._animation).open_frame(page)

    def _iter_plain_strips(self) -> Strips:
        inflater = Inflater(self._iter_image_data())
        stride = self._compute_stride(self.width)
        width = stride if self._bit_depth < 8 else self.width
        previous_row = bytes(stride)
        for y, row_count in self.iter_strip_spans(0):
            # Filters refer to the previous row, so it is prepended with filter type 0.
            filtered = inflater.read(row_count * (1 + stride))
            stream = _wrap_as_zlib(b"".join([b"\0", previous_row, filtered]))
            del filtered
            images = [
                Image.frombytes(mode, (width, row_count + 1), stream, "zip", raw_mode)
                for mode, raw_mode in self._modes
            ]
            data = _interleave_rows(images, 0, row_count + 1)[1:]
            previous_row = data[-1].tobytes()
            if self._bit_depth < 8:
                data = _unpack_bits(data, self._bit_depth, self.width)
            yield y, self._to_samples(data)

    def _iter_interlaced_strips(self) -> Strips:
        # Pillow decodes a truncated stream as black, so the stream's length is verified first.
        inflater = Inflater(self._iter_image_data())
        for left, top, x_step, y_step in _ADAM7_PASSES:
            if column_count := len(range(left, self.width, x_step)):
                pass_stride = 1 + self._compute_stride(column_count)
                size = len(range(top, self.height, y_step)) * pass_stride
                for start in range(0, size, buffers.strip_bytes):
                    inflater.read(min(buffers.strip_bytes, size - start))
        stream = b"".join(self._iter_image_data())
        modes = [("P", f"P;{self._bit_depth}")] if self._bit_depth < 8 else self._modes
        images = [
            Image.frombytes(mode, (self.width, self.height), stream, "zip", raw_mode, 1)
            for mode, raw_mode in modes
        ]
        del stream
        for y, row_count in self.iter_strip_spans(0):
            yield y, self._to_samples(_interleave_rows(images, y, row_count))

    def _compute_stride(self, width: int) -> int:
        return int(width * self.sample_count * self._bit_depth + 7) // 8

    def _to_samples(self, data: NDArray[np.uint8]) -> Samples:
        values = data.view(">u2").astype(np.uint16) if self._bit_depth > 8 else data
        return values.reshape(len(data), self.width, self.sample_count)

    def _iter_chunks(self, offset: int) -> Iterator[tuple[bytes, int, int]]:
        """Yield the type, data offset and data size of each chunk from ``offset``."""
        chunk_type = b""
        while chunk_type != b"IEND" and offset + 8 <= self.file_size:
            size, chunk_type = struct.unpack(">I4s", self.read_at(offset, 8))
            if not chunk_type.isalpha():
                return
            yield chunk_type, offset + 8, min(size, self.file_size - offset - 8)
            offset += size + 12

    def _iter_image_data(self, *, verify: bool = True) -> Iterator[bytes]:
        for chunk_type, offset, size in self._iter_chunks(self._data_start):
            if chunk_type == b"IDAT":
                verified = self._iter_chunk_data(chunk_type, offset, size)
                yield from verified if verify else self.iter_bytes(offset, size)

    def _iter_chunk_data(self, chunk_type: bytes, offset: int, size: int) -> Iterator[bytes]:
        """Yield a chunk's data. The CRC is checked before the last yield: reads may end there."""
        crc, remaining = zlib.crc32(chunk_type), size
        for data in self.iter_bytes(offset, size):
            crc, remaining = zlib.crc32(data, crc), remaining - len(data)
            has_crc = not remaining and offset + size + 4 <= self.file_size
            is_mismatch = has_crc and crc != int.from_bytes(self.read_at(offset + size, 4))
            if is_mismatch and not (chunk_type == b"IDAT" and self._has_valid_zlib_checksum):
                raise ValueError(f"checksum mismatch in chunk {chunk_type.decode()}")
            yield data

    @functools.cached_property
    def _has_valid_zlib_checksum(self) -> bool:
        """Whether the image data passes its zlib checksum, which makes a wrong CRC harmless."""
        return Inflater(self._iter_image_data(verify=False)).verify_checksum()


def _parse_photometry(colour_type: int, bit_depth: int, chunks: dict[bytes, bytes]) -> Photometry:
    profile, transparency = None, chunks.get(b"tRNS")
    if compressed_profile := chunks.get(b"iCCP", b"").partition(b"\0")[2][1:]:
        with contextlib.suppress(zlib.error):
            profile = zlib.decompressobj().decompress(compressed_profile, _MAX_METADATA_BYTES)
    if colour_type == _PALETTE:
        if not chunks.get(b"PLTE"):
            raise ValueError("missing PLTE chunk")
        palette = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)
        if transparency:
            alpha = transparency.ljust(len(palette), b"\xff")
            palette = np.column_stack([palette, np.frombuffer(alpha, np.uint8, len(palette))])
        return Photometry(palette=palette, profile=profile)
    if colour_type in (_GREY_ALPHA, _RGBA):
        return Photometry(profile=profile, alpha=_SAMPLE_COUNTS[colour_type] - 1)
    colour_key = None
    if transparency and len(transparency) == 2 * _SAMPLE_COUNTS[colour_type]:
        colour_key = struct.unpack(f">{_SAMPLE_COUNTS[colour_type]}H", transparency)
    white = (1 << bit_depth) - 1 if bit_depth < 8 else None
    return Photometry(white=white, profile=profile, transparent=colour_key)


def _wrap_as_zlib(data: bytes) -> bytes:
    """Wrap ``data`` in uncompressed zlib blocks, since Pillow unfilters only zlib input."""
    parts: list[bytes | memoryview] = [b"\x78\x01"]
    for start in range(0, len(data), 0xFFFF):
        block = memoryview(data)[start : start + 0xFFFF]
        parts += struct.pack("<xHH", len(block), len(block) ^ 0xFFFF), block
    return b"".join(parts)


def _interleave_rows(images: list[Image.Image], y: int, row_count: int) -> NDArray[np.uint8]:
    parts = [read_pillow_rows(image, y, row_count) for image in images]
    return parts[0] if len(parts) == 1 else np.stack(parts, axis=2).reshape(row_count, -1)


def _unpack_bits(rows: NDArray[np.uint8], bit_depth: int, count: int) -> NDArray[np.uint8]:
    """Unpack the first ``count`` samples of 1, 2 or 4 bits from each of ``rows``."""
    bits = np.unpackbits(rows, axis=1, count=count * bit_depth).reshape(len(rows), count, bit_depth)
    samples = bits[..., 0].copy()
    for index in range(1, bit_depth):
        samples <<= 1
        samples |= bits[..., index]
    return samples
