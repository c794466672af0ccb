"""The decoder interface, and the size limits of all formats."""

import abc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.images.band_metadata import Band
from hexsym.images.box import Box
from hexsym.images.files import make_read_error
from hexsym.images.photometric import Photometry
from hexsym.runtime.errors import BadFileError, BadInputError, HexsymError
from hexsym.runtime.memory import buffers, require_memory

_MAX_LENGTH = 1_000_000
_MAX_PIXEL_COUNT = 20_000_000_000
_MAX_BANDS = 1024

TRANSPOSED, MIRRORED, FLIPPED = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
"""The EXIF orientations that need a transpose, a horizontal flip and a vertical flip, in order."""

Samples = NDArray[Any]
"""Stored values, shape (rows, columns, samples)."""
Strips = Iterator[tuple[int, Samples]]
"""Consecutive full-width strips, each with the index of its first row."""

_STREAMING_HINT = "save it as PNG, baseline JPEG or tiled TIFF, which are streamed"

_PIXEL_ASPECT_RANGE = 1.05, 4.5
"""Smaller aspect ratios count as square. Larger ones exceed draft fax, so are metadata errors."""


class Metadata(NamedTuple):
    """The encoding metadata of an image file.

    Attributes:
        exif: The EXIF block. It is empty for TIFF, whose EXIF block is the whole file.
        profile: The ICC profile.
        quantisation: The first JPEG quantisation table, in zigzag order.
    """

    exif: bytes = b""
    profile: bytes = b""
    quantisation: tuple[int, ...] = ()


class Decoder(abc.ABC):
    """A reader of stored samples, before orientation and colour conversion.

    A subclass parses the header in its constructor and calls :meth:`set_shape`.

    Attributes:
        orientation: The EXIF orientation, from 1 to 8.
        pixel_aspect: The displayed width-to-height ratio of a pixel.
        pixel_size: The calibrated width of a micrograph's pixel, in metres.
        bands: The declared metadata of each band, by index.
        open_page: Returns the decoder of a later page, which shares this decoder's file.
        buffer_divisor: The number of decoders that share the buffer budget.
        working_bytes: The decoding memory that grows with the image size.
        seekable: Whether :meth:`iter_strips` can skip rows above ``top`` without decoding them.
        is_resident: Whether the image is an in-memory array, so that slicing it is free.
    """

    photometry = Photometry()
    orientation = 1
    pixel_aspect = 1.0
    pixel_size: float | None = None
    bands: Mapping[int, Band] = {}
    unread_pages = 0
    open_page: Callable[[int], Decoder] | None = None
    path: str | None = None
    metadata = Metadata()
    buffer_divisor = 1
    geotags: Mapping[int, Any] = {}
    working_bytes = 0
    seekable = False
    is_resident = False

    def __init__(self, name: str) -> None:
        self.name = name

    def set_shape(self, height: int, width: int, sample_count: int, dtype: np.dtype[Any]) -> None:
        """Record the image shape. Raise BadFileError if it is empty or exceeds a limit."""
        if min(height, width, sample_count) < 1:
            raise self.make_error(f"the image is empty: {width} x {height} x {sample_count}")
        if max(height, width) > _MAX_LENGTH or height * width > _MAX_PIXEL_COUNT:
            raise self.make_error(
                f"{width:,} x {height:,} pixels exceeds the limit of {_MAX_LENGTH:,} a side "
                f"and {_MAX_PIXEL_COUNT // 10**9} gigapixels"
            )
        if sample_count > _MAX_BANDS:
            raise self.make_error(f"{sample_count:,} bands exceeds the limit of {_MAX_BANDS:,}")
        self.height, self.width, self.sample_count, self.dtype = height, width, sample_count, dtype
        self.row_bytes: int = width * sample_count * dtype.itemsize
        self.strip_rows = max(1, buffers.strip_bytes // self.row_bytes)

    def set_resolution(self, x_resolution: float, y_resolution: float) -> None:
        """Set ``pixel_aspect`` from the resolutions, in pixels per any common unit of length."""
        min_aspect, max_aspect = _PIXEL_ASPECT_RANGE
        lower, higher = sorted((x_resolution, y_resolution))
        if lower > 0 and min_aspect < higher / lower < max_aspect:
            self.pixel_aspect = y_resolution / x_resolution

    def copy_properties(self, other: Decoder) -> None:
        """Copy the photometry, metadata, geometry and page information of the decoder ``other``."""
        self.photometry, self.metadata, self.path = other.photometry, other.metadata, other.path
        self.orientation, self.pixel_aspect = other.orientation, other.pixel_aspect
        self.geotags, self.bands, self.pixel_size = other.geotags, other.bands, other.pixel_size
        self.unread_pages, self.open_page = other.unread_pages, other.open_page

    def divide_buffers(self, decoder_count: int) -> None:
        """Reduce the buffer sizes, because ``decoder_count`` decoders are read concurrently."""
        self.buffer_divisor *= decoder_count
        self.strip_rows = max(1, self.strip_rows // decoder_count)

    @abc.abstractmethod
    def iter_strips(self, top: int) -> Strips:
        """Yield strips from row ``top``, or an earlier row, to the last row."""

    def reduce_resolution(self, factor: int) -> int:
        """Decode at up to ``factor`` times lower resolution, if faster. Return the factor used."""
        return 1

    def close(self) -> None:  # noqa: B027
        """Release the decoder's resources."""

    def clip(self, box: Box | None) -> Box:
        """Return the intersection of ``box`` with the image, or the whole image for None."""
        if box is None:
            return Box(0, 0, self.width, self.height)
        try:
            return Box(*map(int, box)).clip(self.width, self.height)
        except BadInputError as error:
            raise self.make_error(str(error)) from None

    def iter_strip_spans(self, top: int) -> Iterator[tuple[int, int]]:
        """Yield the first row and the row count of each strip, starting at ``top``."""
        for y in range(top, self.height, self.strip_rows):
            yield y, min(self.strip_rows, self.height - y)

    def require_memory(self, nbytes: int, hint: str = _STREAMING_HINT) -> None:
        """Raise OverBudgetError, with ``hint``, if ``nbytes`` exceeds the available memory."""
        if nbytes > buffers.resident_bytes:
            require_memory(nbytes, self.name, hint)

    def make_error(self, cause: str) -> BadFileError:
        """Return a BadFileError for this image."""
        return BadFileError(self.name, cause)


class FileDecoder(Decoder):
    """A decoder that owns an open binary file."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name)
        self.file = file
        self.file_size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def close(self) -> None:
        self.file.close()

    def require_file_size(self, size: int) -> None:
        """Raise EOFError if the file has fewer than ``size`` bytes."""
        if size > self.file_size:
            raise EOFError

    def read_at(self, offset: int, count: int) -> bytes:
        """Return exactly ``count`` bytes from ``offset``, or raise EOFError."""
        self.require_file_size(offset + count)
        self.file.seek(offset)
        return self.file.read(count)

    def iter_bytes(self, offset: int, count: int, chunk_size: int = 1 << 16) -> Iterator[bytes]:
        """Yield ``count`` bytes from ``offset``, at most ``chunk_size`` at a time."""
        for start in range(offset, offset + count, chunk_size):
            yield self.read_at(start, min(chunk_size, offset + count - start))

    def read_raw_rows(
        self, offset: int, stride: int, y: int, row_count: int, *, bottom_up: bool = False
    ) -> NDArray[np.uint8]:
        """Return bytes (row_count, stride) from row ``y`` of a raw raster at ``offset``."""
        first_row = self.height - y - row_count if bottom_up else y
        data = self.read_at(offset + first_row * stride, row_count * stride)
        return np.frombuffer(data, np.uint8).reshape(row_count, stride)[:: -1 if bottom_up else 1]


def convert_decoder_error(error: Exception, name: str) -> Exception:
    """Convert a decoding ``error`` to a BadFileError for the file ``name``.

    On corrupt files the libraries raise almost every exception type, so few types pass unchanged.
    """
    detail = " ".join(str(error).split())
    if isinstance(error, HexsymError | MemoryError | ImportError):
        return error
    if isinstance(error, OSError) and error.errno:
        return make_read_error(name, error)
    if "truncated" in detail.lower() or (isinstance(error, EOFError) and not detail):
        return BadFileError(name, "truncated: the file ends before the image does")
    return BadFileError(name, f"corrupt or unsupported file ({detail})")
