"""A file's metadata and compression settings, and whether all of its content is understood."""

import io
import statistics
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from PIL import JpegImagePlugin

from hexsym.images import files
from hexsym.images.raster import open_raster
from hexsym.retrieval.duplicates import containers
from hexsym.retrieval.duplicates.exif import Tag, TagReader, parse_exif

_DEFAULT_TAGS: set[Tag] = {
    *((name, (dpi,)) for name in ("XResolution", "YResolution") for dpi in (0, 1, 72, 96)),
    *(("ResolutionUnit", (1,)), ("ResolutionUnit", (2,))),
    *(("ColorSpace", (1,)), ("InteropIndex", b"R98")),
}
"""Values that mean the same as an absent tag."""

_ENCODER_TAG_NAMES = {"Software", "modification time", "sRGB profile", "encoder settings"}
"""Tags that record how a file was saved, and nothing about its image."""

_LOSSLESS_FORMATS = {"PNG", "WEBP", "TIFF", "BMP", "PPM", "NPY", "HDF5"}
"""Formats that are lossless unless their header has a quantiser."""


@dataclass
class Headers:
    """The metadata and compression settings of one file.

    Attributes:
        tags: All metadata.
        unknown_content: Description of content other than ``tags`` and one opaque 8-bit image.
        save_options: For a lossy file of known quality, the Pillow options that reproduce it.
        is_lossy: Whether the compression may be lossy.
        orientation: The EXIF orientation of the stored pixels, from 1 (upright) to 8.
    """

    tags: set[Tag] = field(default_factory=set)
    unknown_content: str = ""
    save_options: dict[str, Any] = field(default_factory=dict)
    is_lossy: bool = False
    orientation: int = 1

    @property
    def is_jpeg(self) -> bool:
        """Whether the file is a JPEG with known quantisation tables."""
        return "qtables" in self.save_options

    @property
    def mean_quantisation_step(self) -> float:
        """The mean of a JPEG's luminance quantisation table; 0 for other formats."""
        return statistics.fmean(self.save_options["qtables"][0]) if self.is_jpeg else 0.0

    @property
    def is_lossy_non_jpeg(self) -> bool:
        """Whether the codec is lossy and smooths away the artefacts of a JPEG source."""
        return self.is_lossy and not self.is_jpeg

    @property
    def is_from_camera(self) -> bool:
        """Whether the file records its capture time or camera."""
        return any(map(self.get_values, ("DateTimeOriginal", "Make", "Model")))

    @property
    def is_saved_later(self) -> bool:
        """Whether the recorded modification time differs from the capture time."""
        return bool(self.get_values("modification time") - self.get_values("DateTimeOriginal"))

    def get_values(self, name: str) -> set[object]:
        """Return the values of the tags called ``name``."""
        return {value for tag_name, value in self.tags if tag_name == name}

    def is_different_shot(self, other: Headers) -> bool:
        """Return whether both files record a capture time, and the times differ."""
        names = "DateTimeOriginal", "SubsecTimeOriginal"
        pairs = ((self.get_values(name), other.get_values(name)) for name in names)
        return any(times and other_times and times != other_times for times, other_times in pairs)

    def describe_unique_content(self, other: Headers) -> str:
        """Describe the content that ``other`` may lack, except encoder tags; empty if none."""
        names = sorted({name for name, _ in self.tags - other.tags} - _ENCODER_TAG_NAMES)
        metadata = f"metadata of its own ({', '.join(names[:3])})" if names else ""
        return self.unknown_content or metadata


def read_headers(path: str) -> Headers:
    """Read the headers of ``path``, and check its whole structure against the allow-list."""
    with open_raster(path, as_stored=True) as raster, files.open_regular_file(path) as file:
        file_format = files.detect_format(file.read(files.SIGNATURE_BYTES))
        is_lossy = file_format not in _LOSSLESS_FORMATS
        headers = Headers(is_lossy=is_lossy, orientation=raster.orientation)
        if file_format in containers.PARSERS:
            try:
                _parse_container(file, file_format, headers)
            except ValueError, LookupError, OSError, SyntaxError, struct.error, zlib.error:
                headers.unknown_content = "a corrupt or unknown structure"
            may_have_alpha = raster.channels in (2, 4) and not headers.unknown_content
            if may_have_alpha and any(band.pixels[..., -1].min() < 255 for band in raster.bands()):
                headers.unknown_content = "transparency"
        else:
            headers.unknown_content = f"a format ({file_format}) that can hold other content"
            is_tiff = file_format == "TIFF"
            headers.tags = (
                TagReader(file).read_tags() if is_tiff else parse_exif(raster.metadata.exif)
            )
    if headers.get_values("DateTimeOriginal"):  # Otherwise DateTime is the only date, as in a scan.
        renamed = {"DateTime": "modification time"}
        headers.tags = {(renamed.get(name, name), value) for name, value in headers.tags}
    headers.tags -= _DEFAULT_TAGS
    return headers


def _parse_container(file: BinaryIO, file_format: str, headers: Headers) -> None:
    if file_format == "JPEG":
        file.seek(0)
        image = JpegImagePlugin.JpegImageFile(file)  # Image.open would apply a pixel count limit.
        options = {
            "qtables": image.quantization,
            "subsampling": JpegImagePlugin.get_sampling(image),
        }
        headers.save_options = {"format": "JPEG", **options}
    for name, value in containers.PARSERS[file_format](file):
        match name:
            case containers.UNKNOWN:
                headers.unknown_content = headers.unknown_content or value
            case containers.EXIF:
                headers.tags |= parse_exif(value)
            case containers.PROFILE:
                headers.tags.add(("sRGB profile" if _is_srgb(value) else name, value))
            case containers.WEBP_FRAME:
                headers.is_lossy = True
                headers.save_options = {"format": "WEBP", "quality": _read_webp_quality(value)}
            case _:
                headers.tags.add((name, value))


def _is_srgb(profile: bytes) -> bool:
    from PIL import ImageCms

    try:
        name = ImageCms.getProfileDescription(io.BytesIO(profile))
    except ImageCms.PyCMSError:
        return False
    return name.removeprefix("GIMP built-in ").startswith("sRGB")


def _read_webp_quality(frame: bytes) -> float:
    """Return the libwebp quality, from 0 to 100, that gives a VP8 frame's mean quantiser index.

    RFC 6386 defines the frame header (section 19.2) and its boolean decoder (section 7).
    """
    value, value_range, unread_bit_count = int.from_bytes(frame[10:]), 255, 8 * len(frame) - 88

    def read_bits(count: int) -> int:
        nonlocal value, value_range, unread_bit_count
        bits = 0
        for _ in range(count):
            split = (value_range + 1) // 2
            bit = value >= split << unread_bit_count
            value -= bit * split << unread_bit_count
            value_range, bits = value_range - split if bit else split, 2 * bits + bit
            if value_range < 128:
                value_range, unread_bit_count = 2 * value_range, unread_bit_count - 1
        return bits

    def read_signed_fields(count: int, bit_count: int) -> list[int]:
        return [read_bits(1) and read_bits(bit_count) * (-1) ** read_bits(1) for _ in range(count)]

    segment_indices, is_absolute = [0], 0
    if read_bits(3) & 1:  # Colour space, clamping, segmentation
        has_map, has_features = read_bits(1), read_bits(1)
        if has_features:
            is_absolute, segment_indices = read_bits(1), read_signed_fields(4, 7)
            read_signed_fields(4, 6)
        for _ in range(3 * has_map):
            read_bits(8 * read_bits(1))
    if read_bits(11) & 1 and read_bits(1):  # The loop filter and its adjustments
        read_signed_fields(8, 6)
    base_index = read_bits(9) & 127  # After the partition count
    index = statistics.fmean(segment_indices) + (0 if is_absolute else base_index)
    compression = min(max(1 - index / 127, 0), 1) ** 3
    return 150 * compression if compression < 0.5 else 50 * (compression + 1)
