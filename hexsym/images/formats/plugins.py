"""Decoders of Pillow images, and of BMP, GIF, AVIF, HEIC and animations through Pillow plugins."""

import contextlib
import functools
import importlib
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageMode

from hexsym.images.formats.decoder import (
    Decoder,
    FileDecoder,
    Metadata,
    Samples,
    Strips,
    convert_decoder_error,
)
from hexsym.images.formats.parsing import parse_exif_orientation, read_pillow_rows
from hexsym.images.photometric import ColourSpace, Photometry

_COLOUR_SPACES: dict[str, ColourSpace] = {"CMYK": "cmyk", "LAB": "lab"}


class PillowDecoder(Decoder):
    """A decoder of an image that Pillow loads whole."""

    seekable = True

    def set_image(self, image: Image.Image) -> None:
        """Copy the shape, photometry and metadata of ``image``, without loading its pixels."""
        self._image, self._stored_dtype = image, np.dtype(ImageMode.getmode(image.mode).typestr)
        dtype = np.dtype(np.uint8) if image.mode == "1" else self._stored_dtype.newbyteorder("=")
        self.set_shape(image.height, image.width, len(image.getbands()), dtype)
        self.photometry = _get_photometry(image)
        self.metadata = Metadata(image.info.get("exif") or b"")
        self.orientation = parse_exif_orientation(self.metadata.exif)
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            self.set_resolution(*map(float, image.info.get("dpi", ())))

    def iter_strips(self, top: int) -> Strips:
        self._image.load()
        for y, row_count in self.iter_strip_spans(top):
            yield y, self._to_samples(self._image, y, row_count)

    def _to_samples(self, image: Image.Image, y: int, row_count: int) -> Samples:
        data = read_pillow_rows(image, y, row_count, "L" if image.mode == "1" else "")
        values = data.view(self._stored_dtype).astype(self.dtype) if self.dtype != "u1" else data
        return values.reshape(row_count, self.width, self.sample_count)


def open_pillow(name: str, image: Image.Image) -> Decoder:
    """Return a decoder of the current frame of ``image``, which stays open and unmodified."""
    decoder = PillowDecoder(name)
    try:
        image.load()  # Loading can change the size and mode.
        decoder.set_image(image.convert("RGB") if image.mode in ("YCbCr", "HSV", "RGBX") else image)
    except Exception as error:
        raise convert_decoder_error(error, name) from None
    return decoder


class PluginDecoder(PillowDecoder, FileDecoder):
    """A decoder of a file that the Pillow plugin named ``plugin`` decodes whole."""

    plugin: str
    peak_pixel_bytes: int
    """Measured peak decoding memory per pixel."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        self.require_memory(self.file_size if self.plugin in ("WebP", "Avif") else 0)
        module = importlib.import_module(f"PIL.{self.plugin}ImagePlugin")
        if not getattr(module, "SUPPORTED", True):
            raise self.make_error(f"Pillow was built without {self.plugin.upper()} support")
        self._image_class = getattr(module, f"{self.plugin}ImageFile")
        self.set_image(image := self._image_class(file))
        self.unread_pages, self.open_page = self._count_frames() - 1, self.open_frame
        self.working_bytes = 2 * self.file_size + self.peak_pixel_bytes * image.width * image.height

    def open_frame(self, page: int) -> Decoder:
        """Return a decoder of frame ``page``, composited over the preceding frames."""
        self.require_memory(self.working_bytes + 12 * self.width * self.height)
        self._image.seek(page)
        decoder = open_pillow(self.name, self._image.copy())
        decoder.close, decoder.unread_pages = self.close, self.unread_pages  # type: ignore[method-assign]
        return decoder

    def iter_strips(self, top: int) -> Strips:
        # Pillow pads truncated data if the application has set LOAD_TRUNCATED_IMAGES.
        self._image.load_read = self._read_or_raise  # type: ignore[attr-defined]
        return super().iter_strips(top)

    def _read_or_raise(self, count: int) -> bytes:
        if not (data := self._image.fp.read(count)):  # type: ignore[attr-defined]
            raise EOFError
        return bytes(data)

    def _count_frames(self) -> int:
        return getattr(self._image, "n_frames", 1)


class ApngDecoder(PluginDecoder):
    plugin, peak_pixel_bytes = "Png", 4


class GifDecoder(PluginDecoder):
    plugin, peak_pixel_bytes = "Gif", 3

    def _count_frames(self) -> int:
        try:
            return super()._count_frames()
        except IndexError, OSError, struct.error, ValueError:
            # A later frame is corrupt, and the failed seek has moved Pillow off the first frame.
            self.file.seek(0)
            self.set_image(self._image_class(self.file))
            return 2


class AnimatedWebPDecoder(PluginDecoder):
    plugin, peak_pixel_bytes = "WebP", 16


class AvifDecoder(PluginDecoder):
    plugin, peak_pixel_bytes = "Avif", 12


class BmpDecoder(PluginDecoder):
    plugin, peak_pixel_bytes = "Bmp", 3

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        self._tile = self._image.tile[0]  # type: ignore[attr-defined]
        self._is_uncompressed = self._tile.codec_name == "raw"
        if self._is_uncompressed:
            self.working_bytes = 0

    def iter_strips(self, top: int) -> Strips:
        if not self._is_uncompressed:
            yield from super().iter_strips(top)
            return
        tile: Any = self._tile
        raw_mode, stride, direction = tile.args
        for y, row_count in self.iter_strip_spans(top):
            data = self.read_raw_rows(tile.offset, stride, y, row_count, bottom_up=direction < 0)
            size = self.width, row_count
            strip = Image.frombytes(self._image.mode, size, data.tobytes(), "raw", raw_mode, stride)
            yield y, self._to_samples(strip, 0, row_count)


class HeicDecoder(FileDecoder):
    """Decodes HEIC with libheif, which applies the orientation, without a Pillow copy."""

    seekable = True

    def __init__(self, name: str, file: BinaryIO, page: int = 0) -> None:
        super().__init__(name, file)
        try:
            import pillow_heif
        except ImportError:
            raise self.make_error("HEIC needs an extra: pip install 'hexsym[heic]'") from None
        self.require_memory(self.file_size)
        images: Any = pillow_heif.open_heif(file)
        self._heif = heif = images[(images.primary_index + page) % len(images)]
        self.metadata = Metadata(heif.info.get("exif") or b"")
        width, height = heif.size
        self.set_shape(height, width, Image.getmodebands(heif.mode), np.dtype(np.uint8))
        self.photometry = Photometry(
            profile=heif.info.get("icc_profile"),
            alpha=self.sample_count - 1 if heif.has_alpha else None,
            premultiplied=heif.premultiplied_alpha,
        )
        self.unread_pages = len(images) - 1
        self.open_page = functools.partial(HeicDecoder, name, file)
        peak_pixel_bytes = 5 if heif.info["bit_depth"] <= 8 else 8
        self.working_bytes = 2 * self.file_size + peak_pixel_bytes * width * height

    def iter_strips(self, top: int) -> Strips:
        data = np.frombuffer(self._heif.data, np.uint8).reshape(self.height, self._heif.stride)
        for y, row_count in self.iter_strip_spans(top):
            # Copy, since libheif frees its memory when the file is closed.
            strip = data[y : y + row_count, : self.row_bytes]
            yield y, strip.reshape(row_count, self.width, -1).copy()


def _get_photometry(image: Image.Image) -> Photometry:
    bands = image.getbands()
    transparency: Any = image.info.get("transparency")
    has_colour_key = isinstance(transparency, int | tuple)
    photometry = Photometry(
        space=_COLOUR_SPACES.get(image.mode, "light"),
        profile=image.info.get("icc_profile") or None,
        alpha=len(bands) - 1 if bands[-1] in "Aa" else None,
        premultiplied=bands[-1] == "a",
        transparent=tuple(np.ravel(transparency).tolist()) if has_colour_key else None,
    )
    if bands[0] != "P" or image.palette is None:
        return photometry
    # Image.getpalette() would decode the image.
    palette_image = Image.frombytes("P", (256, 1), bytes(range(256)))
    palette_image.putpalette(image.palette.palette, image.palette.rawmode or image.palette.mode)
    palette_image.info = {"transparency": transparency} if isinstance(transparency, bytes) else {}
    colours = palette_image.convert("RGBA" if palette_image.has_transparency_data else "RGB")
    return photometry._replace(palette=np.asarray(colours)[0])
