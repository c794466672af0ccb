"""Selection of the decoder for an image source."""

import contextlib
import io
import os
from collections.abc import Iterator
from importlib import import_module

import numpy as np

from hexsym.images import files
from hexsym.images.band_metadata import Band, parse_band_metadata
from hexsym.images.formats.decoder import Decoder, convert_decoder_error
from hexsym.images.source import BandFiles, Source, is_pillow_image, make_reusable
from hexsym.runtime.errors import BadFileError, BadInputError

_DECODERS = {
    "JPEG": ("jpeg", "JpegDecoder"),
    "PNG": ("png", "PngDecoder"),
    "TIFF": ("tiff", "open_tiff"),
    "PPM": ("arrays", "NetpbmDecoder"),
    "BMP": ("plugins", "BmpDecoder"),
    "GIF": ("plugins", "GifDecoder"),
    "WEBP": ("codecs", "open_webp"),
    "AVIF": ("plugins", "AvifDecoder"),
    "HEIC": ("plugins", "HeicDecoder"),
    "JPEG2000": ("codecs", "Jpeg2000Decoder"),
    "JPEGXL": ("codecs", "JpegXlDecoder"),
    "NPY": ("arrays", "NpyDecoder"),
    "HDF5": ("arrays", "Hdf5Decoder"),
}
"""The module and constructor of each format. A module is imported only when a file needs it."""
_GDAL_EXTENSIONS = (".vrt", ".img", ".bil", ".bip", ".bsq")


def open_decoder(source: Source, name: str, page: int = 0) -> Decoder:
    """Parse the header of ``source`` and return an upright decoder of ``page``."""
    with _close_on_error(_open_source(source, name)) as decoder:
        if not 0 <= page <= decoder.unread_pages:
            raise decoder.make_error(f"page must be from 0 to {decoder.unread_pages}, got {page}")
        try:
            decoder = decoder.open_page(page) if page and decoder.open_page else decoder
        except Exception as error:
            raise convert_decoder_error(error, name) from None
        if 1 < decoder.orientation <= 8:
            from hexsym.images.formats.adapters import OrientedDecoder

            return OrientedDecoder(decoder)
        return decoder


def _open_source(source: Source, name: str) -> Decoder:
    source = make_reusable(source)
    if isinstance(source, str | os.PathLike):
        return _open_with_sidecars(os.fspath(source), name)
    if isinstance(source, bytes):
        return _open_file(source, name)
    if isinstance(source, np.ndarray):
        from hexsym.images.formats.arrays import InMemoryDecoder

        return InMemoryDecoder(name, source)
    if is_pillow_image(source):
        from hexsym.images.formats.plugins import open_pillow

        return open_pillow(name, source)
    if isinstance(source, BandFiles):
        from hexsym.images.formats.adapters import StackedDecoder

        with contextlib.ExitStack() as stack:
            decoders = [
                stack.enter_context(_close_on_error(_open_with_sidecars(path, path)))
                for path in source.paths
            ]
            for path, decoder in zip(source.paths, decoders, strict=True):
                if decoder.sample_count == 1:
                    stem = os.path.splitext(os.path.basename(path))[0]
                    decoder.bands = {0: decoder.bands.get(0, Band())._replace(name=stem)}
            return StackedDecoder(name, decoders)
    raise BadInputError(
        "expected a path, bytes, an open file, a Pillow image or a NumPy array, "
        f"got {type(source).__name__}"
    )


def _open_with_sidecars(path: str, name: str) -> Decoder:
    if files.get_extension(path) in _GDAL_EXTENSIONS:
        from hexsym.images.formats.gdal import GdalDecoder

        with files.open_regular_file(path) as file:
            if not files.detect_format(file.read(files.SIGNATURE_BYTES)):
                return GdalDecoder(name, path)
    with _close_on_error(_open_file(path, name)) as decoder:
        decoder.path = path
        if aux_path := files.find_sidecar(path, files.AUX_XML_SUFFIX):
            with files.open_regular_file(aux_path) as file:
                decoder.bands = {**decoder.bands, **parse_band_metadata(file.read())}
        if aux_path and (nodata_by_band := files.read_sidecar_nodata(path, name)):
            photometry = decoder.photometry
            bands = [k + 1 for k in range(decoder.sample_count) if k != photometry.alpha]
            values = [nodata_by_band.get(band, photometry.nodata) for band in bands]
            decoder.photometry = photometry.replace_nodata(values)
        if sidecar := files.find_sidecar(path, files.MASK_SUFFIX):
            from hexsym.images.formats.adapters import MaskedDecoder

            with _close_on_error(_open_file(sidecar, name + files.MASK_SUFFIX)) as mask:
                return MaskedDecoder(decoder, mask)
        return decoder


def _open_file(source: str | bytes, name: str) -> Decoder:
    file = io.BytesIO(source) if isinstance(source, bytes) else files.open_regular_file(source)
    try:
        file_format = _require_supported_format(file.read(files.SIGNATURE_BYTES), name)
        file.seek(0)
        module_name, constructor_name = _DECODERS[file_format]
        constructor = getattr(import_module(f"{__package__}.{module_name}"), constructor_name)
        decoder: Decoder = constructor(name, file)
    except Exception as error:
        file.close()
        raise convert_decoder_error(error, name) from None
    return decoder


@contextlib.contextmanager
def _close_on_error(decoder: Decoder) -> Iterator[Decoder]:
    try:
        yield decoder
    except BaseException:
        decoder.close()
        raise


def _require_supported_format(header: bytes, name: str) -> str:
    file_format = files.detect_format(header)
    if file_format in _DECODERS:
        return file_format
    if not header:
        raise BadFileError(name, "the file is empty")
    if file_format == "RAW" or files.get_extension(name) in files.RAW_EXTENSIONS:
        raise BadFileError(name, files.CAMERA_RAW_MESSAGE)
    raise BadFileError(name, f"not an image in a supported format ({', '.join(_DECODERS)})")
