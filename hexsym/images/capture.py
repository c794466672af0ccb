"""The capture time and camera in an image's EXIF tags."""

import contextlib
import os
import struct
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from hexsym.images.formats.decoder import Decoder

_MAKE, _MODEL, _MODIFICATION_TIME, _EXIF_IFD = 271, 272, 306, 34665
_ORIGINAL_TIME, _DIGITISED_TIME = 36867, 36868
_TEXT_TAGS = {_MAKE, _MODEL, _MODIFICATION_TIME, _ORIGINAL_TIME, _DIGITISED_TIME}
_MAX_TEXT_BYTES, _MAX_ENTRY_COUNT = 128, 1024
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"

type _Reader = Callable[[int, int], bytes]
"""Returns the bytes at (offset, count) of a TIFF structure."""


class Capture(NamedTuple):
    """The camera's local ``date``, as ``YYYY-MM-DDTHH:MM:SS``, and its make and model."""

    date: str | None = None
    camera: str | None = None


def read_capture(decoder: Decoder) -> Capture:
    """Return the capture metadata of an open image. Missing or corrupt tags give None."""
    texts: dict[int, str] = {}
    exif = decoder.metadata.exif.removeprefix(b"Exif\0\0")
    with contextlib.suppress(struct.error, OverflowError, OSError):
        if exif:
            _read_texts(lambda offset, count: exif[offset : offset + count], texts)
        elif decoder.path:  # The EXIF block of a TIFF is the whole file.
            with open(decoder.path, "rb", buffering=0) as file:
                _read_texts(lambda offset, count: os.pread(file.fileno(), count, offset), texts)
    make, model = texts.get(_MAKE, ""), texts.get(_MODEL, "")
    # Many models repeat the make: "NIKON CORPORATION" and "NIKON D750".
    has_make = model.casefold().split()[:1] == make.casefold().split()[:1]
    camera = model if has_make else f"{make} {model}".strip()
    # A scanner records only the modification time. Without a device, that is the time of an edit.
    tags = [_ORIGINAL_TIME, _DIGITISED_TIME] + [_MODIFICATION_TIME] * bool(camera)
    dates = filter(None, (_parse_date(texts.get(tag, "")) for tag in tags))
    return Capture(next(dates, None), camera or None)


def _parse_date(text: str) -> str | None:
    """Convert an EXIF time to ISO 8601. A camera whose clock is unset writes zeros or spaces.

    >>> _parse_date("2024:05:01 10:00:07"), _parse_date("0000:00:00 00:00:00")
    ('2024-05-01T10:00:07', None)
    """
    try:
        date = datetime.fromisoformat(text[:10].replace(":", "-").replace("/", "-") + text[10:19])
    except ValueError:
        return None
    return date.isoformat()[:19]


def _read_texts(read: _Reader, texts: dict[int, str]) -> None:
    """Add the ``_TEXT_TAGS`` of the first IFD and of its EXIF IFD to ``texts``.

    Pillow's parser is not used, because it warns about harmless corruption.
    """
    if (signature := read(0, 4)) not in _TIFF_SIGNATURES:
        return
    order = "<" if signature.startswith(b"II") else ">"
    count_type, offset_type = ("Q", "Q") if b"+" in signature else ("H", "I")  # BigTIFF
    count, pointer = struct.Struct(order + count_type), struct.Struct(order + offset_type)
    entry = struct.Struct(f"{order}HH{offset_type}{pointer.size}s")
    offsets = list(pointer.unpack(read(pointer.size, pointer.size)))
    for offset in offsets:
        entry_count = min(*count.unpack(read(offset, count.size)), _MAX_ENTRY_COUNT)
        entries = read(offset + count.size, entry_count * entry.size)
        for tag, _, length, field in entry.iter_unpack(entries):
            if tag == _EXIF_IFD and len(offsets) == 1:
                offsets += pointer.unpack(field)
            elif tag in _TEXT_TAGS:
                is_inline, length = length <= len(field), min(length, _MAX_TEXT_BYTES)
                data = field[:length] if is_inline else read(pointer.unpack(field)[0], length)
                texts[tag] = " ".join(data.partition(b"\0")[0].decode(errors="replace").split())
