"""Byte-level parsing shared by decoders: zlib streams, ISO boxes, packed bits and EXIF."""

import contextlib
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.formats.decoder import FileDecoder


class Inflater:
    """An incremental reader of a zlib stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._stream = zlib.decompressobj()

    def read(self, count: int) -> bytes:
        """Return exactly ``count`` bytes, or raise EOFError."""
        parts = []
        while count:
            data = self._stream.unconsumed_tail or next(self._chunks, b"")
            parts.append(self._stream.decompress(data, count))
            count -= len(parts[-1])
            if count and (self._stream.eof or not data):
                raise EOFError
        return b"".join(parts)

    def verify_checksum(self) -> bool:
        """Read to the end of the stream and return whether its checksum is valid."""
        with contextlib.suppress(EOFError, zlib.error):
            while True:
                self.read(1 << 16)
        return self._stream.eof


def iter_iso_boxes(file: FileDecoder, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, payload offset and payload size of each ISO box from ``start`` to ``end``."""
    while start + 8 <= end:
        (size, box_type), header_size = struct.unpack(">I4s", file.read_at(start, 8)), 8
        if size == 1:
            size, header_size = int.from_bytes(file.read_at(start + 8, 8)), 16
        size = size if size >= header_size else end - start
        yield box_type, start + header_size, size - header_size
        start += size


def read_pillow_rows(
    image: Image.Image, y: int, row_count: int, raw_mode: str = ""
) -> NDArray[np.uint8]:
    """Return rows of a loaded Pillow ``image`` as bytes, shape (row_count, bytes per row)."""
    if row_count < image.height:
        # Image.crop() would apply the application's MAX_IMAGE_PIXELS.
        full_image, image = image, Image.new(image.mode, (image.width, row_count), None)
        image.paste(full_image, (0, -y))
    data = image.tobytes("raw", raw_mode or image.mode)
    return np.frombuffer(data, np.uint8).reshape(row_count, -1)


_ORIENTATION_TAG, _MP_ENTRY_TAG = 274, 45058
_AUXILIARY_MP_TYPES = 1, 5
"""The MPO image types of previews and gain maps."""


def parse_exif_orientation(exif: bytes) -> int:
    """Return the orientation in an EXIF block, or 1 if it is missing or corrupt."""
    return _find_ifd_entry(exif.removeprefix(b"Exif\0\0"), _ORIENTATION_TAG)[2] or 1


def parse_mpo_offsets(index: bytes) -> list[int]:
    """Return the offsets from an MPO ``index`` of later images, except previews and gain maps."""
    byte_order, size, offset = _find_ifd_entry(index, _MP_ENTRY_TAG)
    table = index[offset : offset + size][16:]
    entries = struct.iter_unpack(byte_order + "I4xI4x", table[: len(table) // 16 * 16])
    return [start for flags, start in entries if flags >> 16 & 0xFF not in _AUXILIARY_MP_TYPES]


def _find_ifd_entry(block: bytes, target_tag: int) -> tuple[str, int, int]:
    """Return the byte order, and the count and value of ``target_tag`` in the first IFD.

    Pillow's parser is not used: it warns about harmless corruption, and a library must not change
    the application's warning filters.
    """
    byte_order = "<" if block.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(byte_order + "I", block, 4)
        for index in range(struct.unpack_from(byte_order + "H", block, start)[0]):
            offset = start + 2 + 12 * index
            tag, field_type, count, field = struct.unpack_from(byte_order + "HHI4s", block, offset)
            if tag == target_tag:
                (value,) = struct.unpack_from(byte_order + "HI"[field_type != 3], field)
                return byte_order, count, value
    except struct.error:
        pass
    return byte_order, 0, 0
