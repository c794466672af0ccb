"""Image files on disk: format signatures, extensions and GDAL sidecar files.

This module imports neither NumPy nor Pillow, so that an index update without changes starts fast.
"""

import io
import os
import re
import stat
from typing import BinaryIO

from hexsym.runtime.errors import BadFileError

SIGNATURE_BYTES = 32
"""The number of leading bytes that :func:`detect_format` needs."""

_SMALL_FILE_BYTES = 1 << 16
"""Files up to this size are read in one call, which is faster than seeking in them."""

_SIGNATURES = re.compile(
    rb"""(?P<JPEG>\xff\xd8\xff)
      | (?P<PNG>\x89PNG\r\n\x1a\n)
      | (?P<RAW>II\*\0.{4}CR|II[RU][OS\0]|MMOR|FUJIFILMCCD|.{4}ftypcrx)
      | (?P<TIFF>II[*+]\0|MM\0[*+])
      | (?P<GIF>GIF8[79]a)
      | (?P<WEBP>RIFF.{4}WEBP)
      | (?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)
      | (?P<PPM>P[1-6fF]\s+[\d#])
      | (?P<AVIF>.{4}ftyp(?:.{4})*avi[fs])
      | (?P<HEIC>.{4}ftyp(?:he[iv][cxms]|m[is]f1))
      | (?P<JPEG2000>\0\0\0\x0cjP\x20\x20\r\n|\xff\x4f\xff\x51)
      | (?P<JPEGXL>\0\0\0\x0cJXL\x20\r\n|\xff\x0a)
      | (?P<NPY>\x93NUMPY)
      | (?P<HDF5>\x89HDF\r\n\x1a\n)""",
    re.VERBOSE | re.DOTALL,
)

IMAGE_EXTENSIONS = frozenset({
    ".avif", ".bmp", ".btf", ".gif", ".heic", ".heif", ".hif", ".j2c", ".j2k", ".jfif", ".jp2",
    ".jpe", ".jpeg", ".jpf", ".jpg", ".jxl", ".mpo", ".npy", ".pbm", ".pfm", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip

RAW_EXTENSIONS = frozenset({
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".k25", ".kdc",
    ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2",
    ".srf", ".srw", ".x3f",
})  # fmt: skip
"""Camera RAW extensions. Most of these files are TIFFs whose first page is only a thumbnail."""
CAMERA_RAW_MESSAGE = "camera RAW is not supported; export it as JPEG or TIFF"


def detect_format(header: bytes) -> str | None:
    """Return the name of the format whose signature starts ``header``, or None.

    >>> detect_format(b"GIF89a"), detect_format(b"plain text")
    ('GIF', None)
    """
    match = _SIGNATURES.match(header)
    return match.lastgroup if match else None


def get_extension(path: str) -> str:
    """Return the lower-case extension of ``path``, including the dot, or an empty string."""
    return os.path.splitext(path)[1].lower()


def open_regular_file(path: str) -> BinaryIO:
    """Open ``path`` for reading. Raise BadFileError for a pipe or device, which could block."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(mode := status.st_mode):
            cause = "is a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise BadFileError(path, cause)
        if status.st_size > _SMALL_FILE_BYTES:
            return open(path, "rb")
        with open(path, "rb", buffering=0) as file:
            return io.BytesIO(file.read())
    except (OSError, ValueError) as error:
        raise make_read_error(path, error) from None


def make_read_error(path: str, error: OSError | ValueError) -> BadFileError:
    """Convert an operating system ``error`` for ``path`` to a one-line BadFileError."""
    reason = getattr(error, "strerror", None) or str(error)
    return BadFileError(path, reason[0].lower() + reason[1:])


AUX_XML_SUFFIX, MASK_SUFFIX = ".aux.xml", ".msk"


def find_sidecar(path: str, suffix: str) -> str | None:
    """Return ``path + suffix``, with the suffix in lower or upper case, if that file exists."""
    for sidecar in (path + suffix, path + suffix.upper()):
        if os.access(sidecar, os.F_OK):  # Several times faster than a failing stat().
            return sidecar
    return None


def read_sidecar_nodata(path: str, name: str) -> dict[int, float]:
    """Return the no-data values in the ``.aux.xml`` sidecar of ``path``, by 1-based band."""
    if not (sidecar := find_sidecar(path, AUX_XML_SUFFIX)):
        return {}
    from xml.etree import ElementTree

    try:
        return {
            int(band.get("band", 1)): float(text)
            for band in ElementTree.parse(sidecar).iterfind("PAMRasterBand")
            if (text := band.findtext("NoDataValue"))
        }
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise BadFileError(name, f"corrupt sidecar {sidecar} ({error})") from None
