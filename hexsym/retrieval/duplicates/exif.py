"""EXIF tags in a form that can be compared between files, with every byte accounted for."""

import hashlib
import io
import struct
from collections.abc import Hashable, Iterator
from typing import BinaryIO

from PIL import ExifTags

type Tag = tuple[str, Hashable]
"""The display name and the value of one item of metadata."""

_VALUE_FORMATS = dict(
    enumerate(["B", "s", "H", "I", "II", "b", "s", "h", "i", "ii", "f", "d", "I"], 1)
)
"""The ``struct`` format of each TIFF field type."""
_ASCII_TYPE = 2
_MAX_VALUE_BYTES = 1 << 18

_TAG_NAMES = {
    "IFD0": ExifTags.TAGS,
    "IFD1": ExifTags.TAGS,
    "ExifOffset": ExifTags.TAGS,
    "GPSInfo": ExifTags.GPSTAGS,
    "ExifInteroperabilityOffset": {1: "InteropIndex", 2: "InteropVersion"},
}
"""By image file directory (IFD). A sub-IFD is named after the tag that points to it."""

_LAYOUT_TAGS = {
    *("ImageWidth", "ImageLength", "ExifImageWidth", "ExifImageHeight", "Orientation"),
    *("BitsPerSample", "SamplesPerPixel", "Compression", "PhotometricInterpretation"),
    *("PlanarConfiguration", "YCbCrSubSampling", "YCbCrPositioning", "ComponentsConfiguration"),
    *("ExifVersion", "FlashPixVersion", "InteropVersion", "JpegIFOffset", "JpegIFByteCount"),
}
"""Tags that describe only how the pixels or the tags are stored."""


def parse_exif(block: bytes) -> set[Tag]:
    """Return the tags of an EXIF ``block``.

    If it is corrupt or has data that no tag refers to, the whole block is one more tag.
    """
    block = block.removeprefix(b"Exif\0\0")
    reader = TagReader(io.BytesIO(block))
    tags, remainder = reader.read_tags(), bytearray(block)
    for start, stop in reader.spans:
        remainder[start:stop] = bytes(stop - start)
    if block and (reader.is_corrupt or any(remainder)):
        tags.add(("unparsed EXIF data", hashlib.sha256(block).digest()))
    return tags


class TagReader:
    """Reads the tags of a TIFF structure: an EXIF block or a TIFF file.

    Attributes:
        spans: The (start, stop) offsets of the bytes that have been read.
        is_corrupt: Whether reading stopped early.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.spans: list[tuple[int, int]] = []
        self.is_corrupt = False
        self._file, self._byte_order = file, ">"
        self._unread_directories = set(_TAG_NAMES)

    def read_tags(self) -> set[Tag]:
        """Return the tags, without those of the layout, up to any corrupt one."""
        tags: set[Tag] = set()
        try:
            self._byte_order = {b"II*\0": "<", b"MM\0*": ">"}[self._read_bytes(0, 4)]
            for tag in self._iterate_directory("IFD0", *self._unpack("I", 4)):
                tags.add(tag)
        except LookupError, ValueError, TypeError:
            self.is_corrupt = True
        return {tag for tag in tags if tag[0] not in _LAYOUT_TAGS}

    def _iterate_directory(self, directory: str, offset: int) -> Iterator[Tag]:
        self._unread_directories.remove(directory)  # A cycle raises KeyError.
        end, values = offset + 2 + 12 * self._unpack("H", offset)[0], {}
        for entry_offset in range(offset + 2, end, 12):
            code, field_type, count, value_offset = self._unpack("HHII", entry_offset)
            name = _TAG_NAMES[directory].get(code, f"{directory} tag {code}")
            size = struct.calcsize(f"={_VALUE_FORMATS[field_type]}") * count
            data = self._read_bytes(value_offset if size > 4 else entry_offset + 8, size)
            values[name] = value = self._decode_value(field_type, data)
            if name in _TAG_NAMES:
                yield from self._iterate_directory(name, value_offset)
            else:
                yield name, value
        if "JpegIFOffset" in values:
            thumbnail = self._read_bytes(*values["JpegIFOffset"], *values["JpegIFByteCount"])
            yield "EXIF thumbnail", hashlib.sha256(thumbnail).digest()
        if (next_offset := self._unpack("I", end)[0]) and directory == "IFD0":
            yield from self._iterate_directory("IFD1", next_offset)

    def _decode_value(self, field_type: int, data: bytes) -> bytes | tuple[int, ...]:
        """Return a value that is independent of the byte order and the integer width."""
        value_format = _VALUE_FORMATS[field_type]
        if value_format in "Bs":
            return data.rstrip(b"\0") if field_type == _ASCII_TYPE else data
        items = struct.iter_unpack(self._byte_order + value_format, data)
        return tuple(item[0] / item[1] if item[1:] and item[1] else item[0] for item in items)

    def _unpack(self, value_format: str, offset: int) -> tuple[int, ...]:
        layout = struct.Struct(self._byte_order + value_format)
        return layout.unpack(self._read_bytes(offset, layout.size))

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        if len(data := self._file.read(min(size, _MAX_VALUE_BYTES))) != size:
            raise ValueError(f"expected {size} bytes at offset {offset}, got {len(data)}")
        self.spans.append((offset, offset + size))
        return data
