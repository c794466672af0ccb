"""Decoders of numeric arrays: in memory, and in NPY, HDF5 and Netpbm files."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hexsym.images.formats.buffers import join_tiles
from hexsym.images.formats.decoder import Decoder, FileDecoder, Samples, Strips
from hexsym.images.photometric import Photometry, detect_opaque_value
from hexsym.runtime.memory import buffers

_MAX_LEADING_BANDS, _MIN_SIDE_LENGTH = 16, 32
_TRANSPOSED_ORIENTATION = 5


class _ArrayDecoder(Decoder):
    """A decoder of an array (height, width), with an optional leading or trailing band axis."""

    seekable = True

    def set_layout(self, shape: Sequence[int], dtype: np.dtype[Any], bands_first: bool) -> None:
        """Validate and record the ``shape`` and ``dtype`` of the array."""
        if len(shape) not in (2, 3) or dtype.kind not in "biuf":
            raise self.make_error(
                "expected real numbers of shape (height, width) or (height, width, bands), "
                f"got {dtype} of shape {shape}"
            )
        self.bands_first = bands_first
        height, width, sample_count = (*shape[1:], shape[0]) if bands_first else (*shape, 1)[:3]
        if dtype.kind == "b":
            dtype, self.photometry = np.dtype(np.uint8), Photometry(white=1)
        self.set_shape(height, width, sample_count, dtype.newbyteorder("="))

    def to_samples(self, block: NDArray[Any]) -> Samples:
        """Convert a ``block`` of the array to native byte order, with the band axis last."""
        block = np.moveaxis(block, 0, 2) if self.bands_first else np.atleast_3d(block)
        return block.astype(self.dtype, copy=False)


def _has_bands_first(shape: tuple[int, ...]) -> bool:
    """Return whether ``shape`` is clearly (bands, height, width), as in geospatial libraries."""
    return len(shape) == 3 and shape[0] <= _MAX_LEADING_BANDS and min(shape[1:]) >= _MIN_SIDE_LENGTH


class InMemoryDecoder(_ArrayDecoder):
    is_resident = True

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        super().__init__(name)
        self.set_layout(array.shape, array.dtype, _has_bands_first(array.shape))
        if hasattr(array, "mask") and np.any(array.mask):
            array = array.astype(np.result_type(array.dtype, np.float32)).filled(np.nan)  # type: ignore[attr-defined]
            self.set_layout(array.shape, array.dtype, self.bands_first)
        self._samples = self.to_samples(np.asarray(array))
        is_rgba_shaped = self.sample_count == 4 and self.dtype == "u1"
        if is_rgba_shaped and detect_opaque_value(self._samples[..., 3]) == 255:
            self.photometry = Photometry(alpha=3)

    def iter_strips(self, top: int) -> Strips:
        yield 0, self._samples


class NpyDecoder(_ArrayDecoder, FileDecoder):
    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        if npy.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = npy.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = npy.read_array_header_2_0(file)
        self._stored_dtype, self._offset = dtype, file.tell()
        bands_first = _has_bands_first(shape)
        self.set_layout(shape, dtype, bands_first)
        if is_fortran:
            self.orientation = _TRANSPOSED_ORIENTATION
            self.set_layout(shape[::-1], dtype, len(shape) == 3 and not bands_first)
        self.require_file_size(self._offset + self.height * self.row_bytes)

    def iter_strips(self, top: int) -> Strips:
        plane_count = self.sample_count if self.bands_first else 1
        stride, plane_depth = self.row_bytes // plane_count, self.sample_count // plane_count
        offsets = [self._offset + plane * self.height * stride for plane in range(plane_count)]
        shape = (plane_count, -1, self.width) if self.bands_first else (-1, self.width, plane_depth)
        for y, row_count in self.iter_strip_spans(top):
            planes = [self.read_raw_rows(offset, stride, y, row_count) for offset in offsets]
            block = np.stack(planes).view(self._stored_dtype)
            yield y, self.to_samples(block.reshape(shape))


class Hdf5Decoder(_ArrayDecoder, FileDecoder):
    """Decodes the 2-D and 3-D datasets of an HDF5 file as pages, largest first."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        import h5py

        super().__init__(name, file)
        self._root = h5py.File(file, "r", rdcc_nbytes=buffers.strip_bytes)
        try:
            self._datasets = self._find_datasets()
            self._select_dataset(0)
        except BaseException:
            self._root.close()
            raise
        self.unread_pages = len(self._datasets) - 1
        self.open_page = lambda page: copy.copy(self)._select_dataset(page)

    def _select_dataset(self, page: int) -> Self:
        self._dataset = dataset = self._datasets[page]
        if dataset.external or dataset.is_virtual:
            raise self.make_error("datasets stored in other files are not supported")
        self.photometry = Photometry()
        self.set_layout(dataset.shape, dataset.dtype, _has_bands_first(dataset.shape))
        if "_FillValue" in dataset.attrs:
            self.photometry = Photometry(nodata=float(np.ravel(dataset.attrs["_FillValue"])[0]))
        self._chunk_shape = (dataset.chunks or ())[self.bands_first :][:2]
        if self._chunk_shape:
            pixel_bytes = self.sample_count * self.dtype.itemsize
            self.working_bytes = 3 * self._chunk_shape[0] * self._chunk_shape[1] * pixel_bytes
        return self

    def iter_strips(self, top: int) -> Strips:
        if self._chunk_shape:
            return join_tiles(self, top, self._chunk_shape[0], self._iter_chunk_row)
        spans = self.iter_strip_spans(top)
        return ((y, self._read_region(slice(y, y + count), slice(None))) for y, count in spans)

    def close(self) -> None:
        self._root.close()
        super().close()

    def _iter_chunk_row(self, y: int) -> Iterator[tuple[int, Samples]]:
        height, width = self._chunk_shape
        width *= max(1, 3 * buffers.strip_bytes // self.working_bytes)
        for x in range(0, self.width, width):
            yield x, self._read_region(slice(y, y + height), slice(x, x + width))

    def _read_region(self, rows: slice, columns: slice) -> Samples:
        dataset = self._dataset
        if self.bands_first:
            return self.to_samples(dataset[:, rows, columns])
        if dataset.ndim == 2 or not dataset.chunks:
            return self.to_samples(dataset[rows, columns])
        # HDF5 interleaves the bands of different chunks one value at a time, which is slow.
        depth = dataset.chunks[2]
        parts = [dataset[rows, columns, k : k + depth] for k in range(0, self.sample_count, depth)]
        return self.to_samples(np.concatenate(parts, axis=2))

    def _find_datasets(self) -> list[Any]:
        def collect_dataset(_: str, item: Any) -> None:
            if getattr(item, "ndim", 0) in (2, 3) and item.dtype.kind in "biuf":
                datasets.append(item)

        file_type = self._root.attrs.get("format")
        if isinstance(file_type, bytes) and file_type.startswith(b"hexsym "):
            raise self.make_error(f"not an image, but a {file_type.decode()}")
        datasets: list[Any] = []
        self._root.visititems(collect_dataset)  # This does not follow external links.
        if not datasets:
            raise self.make_error("the HDF5 file has no numeric 2-D or 3-D dataset")
        return sorted(datasets, key=lambda item: -item.size)


_PNM_COMMENT = rb"#[^\r\n]*+"
_PNM_FIELD = rb"(?:\s|" + _PNM_COMMENT + rb")++([-+.\deE]++)"
_MAX_HEADER_BYTES = 1 << 16


class NetpbmDecoder(FileDecoder):
    """Decodes PBM, PGM, PPM and PFM files, with binary or ASCII samples."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        super().__init__(name, file)
        prefix = file.read(_MAX_HEADER_BYTES)
        magic = chr(prefix[1])
        self._is_bitmap, self._is_text = magic in "14", magic in "123"
        self._is_float = magic in "fF"
        header = re.match(b"P." + _PNM_FIELD * (2 if self._is_bitmap else 3) + rb"\s", prefix)
        if not header:
            raise ValueError("invalid Netpbm header")
        self._offset = header.end()
        if self._is_float:
            self._stored_dtype: np.dtype[Any] = np.dtype("<f4" if float(header[3]) < 0 else ">f4")
        else:
            white = 1 if self._is_bitmap else int(header[3])
            if not 0 < white <= 65535:
                raise ValueError(f"maxval must be from 1 to 65535, got {white}")
            self._stored_dtype = np.dtype(">u2" if white > 255 else "u1")
            white_level = None if white in (255, 65535) else white
            self.photometry = Photometry(white=white_level, inverted=self._is_bitmap)
        sample_count = 3 if magic in "36F" else 1
        width, height = int(header[1]), int(header[2])
        self.set_shape(height, width, sample_count, self._stored_dtype.newbyteorder("="))
        self._stride = (self.width + 7) // 8 if self._is_bitmap else self.row_bytes
        self.seekable = not self._is_text
        if self._is_text:
            self.working_bytes = 4 * self.file_size
        else:
            self.require_file_size(self._offset + self.height * self._stride)

    def iter_strips(self, top: int) -> Strips:
        if self._is_text:
            yield 0, self._parse_text()
            return
        for y, row_count in self.iter_strip_spans(top):
            data = self.read_raw_rows(
                self._offset, self._stride, y, row_count, bottom_up=self._is_float
            )
            values = np.unpackbits(data, axis=1, count=self.width) if self._is_bitmap else data
            samples = values.view(self._stored_dtype).astype(self.dtype, copy=False)
            yield y, samples.reshape(row_count, self.width, self.sample_count)

    def _parse_text(self) -> Samples:
        text = re.sub(_PNM_COMMENT, b"", self.read_at(self._offset, self.file_size - self._offset))
        if self._is_bitmap:
            values = np.frombuffer(text.translate(None, b" \t\r\n"), np.uint8) - ord("0")
        else:
            values = np.fromstring(text, self.dtype, sep=" ")
        if len(values) < (count := self.height * self.width * self.sample_count):
            raise EOFError
        return values[:count].reshape(self.height, self.width, self.sample_count)
