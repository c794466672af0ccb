"""Streaming, atomic output of raster maps as PNG, TIFF or HDF5."""

import contextlib
import json
import math
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hexsym.images.files import AUX_XML_SUFFIX, find_sidecar, get_extension
from hexsym.images.geo import gdal
from hexsym.images.geo import georeferencing as geo
from hexsym.images.tiling import iter_boxes
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.memory import MIB
from hexsym.runtime.outputs import check_output, overwriting, write_output
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".h5": "HDF5", ".hdf5": "HDF5"}
_PNG_LAYERS = ["uint8"], ["uint16"]
_VERSION = 1
_TIFF_TILE_SIZE = 256
_DEFLATE_LEVEL = 3
"""The default level, 6, is several times slower on the long runs of a label map."""
_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
_MAX_CLASSIC_TIFF_BYTES = 4_000_000_000
_STALE_SUFFIXES = AUX_XML_SUFFIX, ".ovr", ".ovr.aux.xml", ".aux", ".msk", ".msk.ovr", ".vat.dbf"
"""Statistics, overviews, masks and attribute tables that a GIS derives from a raster."""

LayerArrays = Sequence[NDArray[Any]]
"""A rectangular region of a map: one array (rows, columns) per layer."""


@dataclass(frozen=True)
class Layer:
    """The description of one band of a map.

    Attributes:
        nodata: The no-data value.
        palette: The RGB colour of each value of a uint8 layer, shape (256, 3).
        categories: The name of each value, starting at 0.
    """

    name: str
    dtype: DTypeLike
    nodata: float | None = None
    palette: NDArray[np.uint8] | None = None
    categories: Sequence[str] = ()


@dataclass(frozen=True)
class Grid:
    """The position of a map's pixel grid in its source image.

    Attributes:
        shape: The map's (rows, columns).
        stride: The (vertical, horizontal) size of a map pixel, in image pixels.
        corner: The (y, x) of the map's top left corner in the image. For windows that start at the
            image origin it is ``(window - stride) / 2``, which centres each pixel on its window.
        geotags: The source image's GeoTIFF tags.
    """

    shape: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    corner: tuple[float, float] = (0, 0)
    geotags: geo.Geotags = field(default_factory=dict)

    def compute_map_geotags(self) -> dict[int, Any]:
        """Return the GeoTIFF tags of the map."""
        (y_stride, x_stride), (y, x) = self.stride, self.corner
        to_image = np.array([[x_stride, 0, x], [0, y_stride, y], [0, 0, 1]])
        return geo.resample_geotags(self.geotags, to_image)

    def find_nearest_cells(self, axis: int, coordinates: NDArray[Any]) -> NDArray[np.intp]:
        """Return the map rows (``axis`` 0) or columns (1) nearest to image ``coordinates``."""
        cells = (coordinates - self.corner[axis]) // self.stride[axis]
        return np.asarray(np.clip(cells, 0, self.shape[axis] - 1), np.intp)


def validate_map_path(path: FilePath, kind: str = "map") -> str:
    """Check that a map can be written to ``path``, and return "PNG", "TIFF" or "HDF5"."""
    extension = get_extension(os.fspath(path))
    if extension not in _FORMATS:
        raise BadFileError(path, f"the file name must end in one of {', '.join(_FORMATS)}")
    check_output(path, kind)
    return _FORMATS[extension]


@contextlib.contextmanager
def write_map(
    path: FilePath,
    layers: Sequence[Layer],
    grid: Grid,
    metadata: Mapping[str, Any] | None = None,
    *,
    kind: str = "map",
) -> Iterator[Callable[[LayerArrays], None]]:
    """Yield a function that appends regions to a map file, in row-major order.

    Each band of rows is passed either whole or as regions of equal height from left to right. The
    file appears at ``path`` only when it is complete.

    Args:
        layers: For PNG, one uint8 or uint16 layer; for TIFF, any number of one dtype; for HDF5, any
            layers, stored as datasets.
        metadata: Numbers, strings or lists of them, stored as HDF5 attributes or as JSON in the PNG
            or TIFF description.
        kind: The output type. Only an existing file of this type is replaced.
    """
    file_format = validate_map_path(path, kind)
    dtypes = [_get_little_endian_dtype(layer) for layer in layers]
    if file_format == "PNG" and (names := [dtype.name for dtype in dtypes]) not in _PNG_LAYERS:
        raise BadFileError(
            path, f"PNG needs one uint8 or uint16 layer; use .tif or .h5 for {names}"
        )
    attributes = {"format": f"hexsym {kind}", "version": _VERSION, **(metadata or {})}
    attributes |= {"stride": list(grid.stride), "corner": list(grid.corner)}
    georeferencing = []
    if file_format != "HDF5":
        georeferencing = _describe_georeferencing(grid.compute_map_geotags(), file_format)
    with write_output(path, kind) as file:
        writer, y, x = _WRITERS[file_format](file, layers, grid, attributes), 0, 0

        def write_region(arrays: LayerArrays) -> None:
            nonlocal y, x
            writer.write([np.asarray(*pair) for pair in zip(arrays, dtypes, strict=True)], y, x)
            height, width = arrays[0].shape
            y, x = (y + height, 0) if x + width == grid.shape[1] else (y, x + width)

        with contextlib.closing(writer):
            yield write_region
            if (y, x) != (grid.shape[0], 0):
                raise ValueError(f"incomplete {grid.shape} map: written up to row {y}, column {x}")
            writer.finish()
    if file_format != "HDF5":
        _replace_sidecars(path, layers[0], georeferencing)


def _get_little_endian_dtype(layer: Layer) -> np.dtype[Any]:
    return np.dtype(layer.dtype).newbyteorder("<")


def _write_raw_region(
    file: IO[bytes], offset: int, width: int, region: NDArray[Any], y: int, x: int
) -> None:
    """Write ``region`` (rows, columns, ...) at (x, y) of an uncompressed raster at ``offset``."""
    region = np.ascontiguousarray(region)
    pixel_bytes = region[0, 0].nbytes
    for index, chunk in enumerate([region] if region.shape[1] == width else region):
        file.seek(offset + ((y + index) * width + x) * pixel_bytes)
        file.write(chunk.data)


class _SpooledWriter:
    """Buffers regions in a scratch file, since a compressed format fixes the order of writing."""

    def __init__(
        self, file: BinaryIO, layers: Sequence[Layer], grid: Grid, attributes: Mapping[str, Any]
    ) -> None:
        self._file, self._layers, self._grid, self._attributes = file, layers, grid, attributes
        self._dtype = _get_little_endian_dtype(layers[0])
        self._scratch = tempfile.SpooledTemporaryFile(MIB, dir=os.path.dirname(file.name))  # noqa: SIM115

    def write(self, arrays: LayerArrays, y: int, x: int) -> None:
        pixels = np.stack(arrays, axis=-1, dtype=self._dtype)
        _write_raw_region(self._scratch, 0, self._grid.shape[1], pixels, y, x)

    def close(self) -> None:
        self._scratch.close()

    def _iter_regions(self, row_count: int, column_count: int) -> Iterator[NDArray[Any]]:
        """Yield the map as regions (row_count, column_count, layers), in row-major order."""
        height, width = self._grid.shape
        for box in iter_boxes((height, width), (row_count, column_count)):
            region = np.empty((box.height, box.width, len(self._layers)), self._dtype)
            for y, row in enumerate(region, box.y):
                self._scratch.seek((y * width + box.x) * row[0].nbytes)
                self._scratch.readinto(row.data)
            yield region


class _PngWriter(_SpooledWriter):
    """Writes unfiltered rows, with no-data as a transparent value."""

    def finish(self) -> None:
        (layer,), (height, width) = self._layers, self._grid.shape
        bit_depth, colour_type = 8 * self._dtype.itemsize, 0 if layer.palette is None else 3
        self._file.write(b"\x89PNG\r\n\x1a\n")
        self._write_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bit_depth, colour_type))
        if layer.palette is not None:
            self._write_chunk(b"PLTE", layer.palette.tobytes())
        if layer.nodata is not None:
            nodata = int(layer.nodata)
            transparency = b"\xff" * nodata + b"\0" if colour_type else nodata.to_bytes(2)
            self._write_chunk(b"tRNS", transparency)
        self._write_chunk(b"tEXt", b"Description\0" + json.dumps(self._attributes).encode())
        compressor = zlib.compressobj(_DEFLATE_LEVEL)
        for region in self._iter_regions(max(MIB // width, 1), width):
            rows = region[..., 0].astype(self._dtype.newbyteorder(">")).view(np.uint8)
            # Each row starts with its filter type, 0 (none).
            if compressed := compressor.compress(np.pad(rows, ((0, 0), (1, 0))).data):
                self._write_chunk(b"IDAT", compressed)
        self._write_chunk(b"IDAT", compressor.flush())
        self._write_chunk(b"IEND", b"")

    def _write_chunk(self, chunk_type: bytes, data: bytes) -> None:
        body = chunk_type + data
        self._file.write(len(data).to_bytes(4) + body + zlib.crc32(body).to_bytes(4))


class _TiffWriter(_SpooledWriter):
    """Writes Deflate-compressed tiles, as BigTIFF if the uncompressed size requires it."""

    def finish(self) -> None:
        import tifffile

        first_layer, layer_count, shape = self._layers[0], len(self._layers), self._grid.shape
        pixel_bytes = layer_count * self._dtype.itemsize
        tile_size = _TIFF_TILE_SIZE if pixel_bytes <= 32 else _TIFF_TILE_SIZE // 4
        palette = first_layer.palette
        colours = None if palette is None else palette.T.astype(np.uint16) * 257
        tifffile.imwrite(
            self._file,
            self._iter_regions(tile_size, tile_size),
            shape=(*shape, layer_count) if layer_count > 1 else shape,
            dtype=self._dtype,
            bigtiff=math.prod(shape) * pixel_bytes > _MAX_CLASSIC_TIFF_BYTES,
            photometric="minisblack" if colours is None else "palette",
            planarconfig="contig" if layer_count > 1 else None,
            colormap=colours,
            tile=(tile_size, tile_size),
            compression="zlib",
            compressionargs={"level": _DEFLATE_LEVEL},
            description=json.dumps(self._attributes),
            software="hexsym",
            metadata=None,
            extratags=list(self._iter_extra_tags()),
            maxworkers=1,
        )

    def _iter_extra_tags(self) -> Iterator[tuple[int, str, int, Any, bool]]:
        from html import escape

        items = "".join(
            # GDAL unescapes this text twice.
            f'<Item name="DESCRIPTION" sample="{index}" role="description">'
            f"{escape(escape(layer.name))}</Item>"
            for index, layer in enumerate(self._layers)
        )
        yield _GDAL_METADATA, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>".encode(), True
        if (nodata := self._layers[0].nodata) is not None:
            yield _GDAL_NODATA, "s", 0, str(nodata), True
        yield from geo.iter_geotiff_tags(self._grid.compute_map_geotags())


def _describe_georeferencing(geotags: geo.Geotags, file_format: str) -> list[Element]:
    """Return the ``.aux.xml`` elements for the georeferencing that the file cannot hold."""
    from xml.etree.ElementTree import Element

    texts = {}
    if file_format == "TIFF":
        texts["SRS"] = geotags.get(geo.CRS_WKT)
    elif geo.is_warped(geotags):
        return gdal.describe_warping(geotags)
    elif (matrix := geo.get_affine_transform(geotags)) is not None:
        texts["GeoTransform"] = ", ".join(map(str, _to_geotransform(matrix)))
        texts["SRS"] = gdal.get_crs_name(geotags)
    elements = [Element(tag) for tag, text in texts.items() if text]
    for element in elements:
        element.text = texts[element.tag]
    return elements


def _replace_sidecars(path: FilePath, layer: Layer, georeferencing: list[Element]) -> None:
    """Write category names and ``georeferencing`` to GDAL's ``.aux.xml`` sidecar.

    GDAL gives sidecars precedence over the map, so those of a previous map are deleted.
    """
    from xml.etree.ElementTree import Element, SubElement, tostring

    for suffix in _STALE_SUFFIXES:
        if stale_path := find_sidecar(os.fspath(path), suffix):
            os.unlink(stale_path)
    root = Element("PAMDataset")
    root.extend(georeferencing)
    if layer.categories:
        names = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for category in layer.categories:
            characters = (char if char.isprintable() else "?" for char in category)
            SubElement(names, "Category").text = "".join(characters)
    if len(root):
        with overwriting(), write_output(os.fspath(path) + AUX_XML_SUFFIX, "sidecar") as file:
            file.write(tostring(root, "utf-8"))


def _to_geotransform(matrix: geo.Matrix) -> NDArray[np.float64]:
    return matrix[:2, [2, 0, 1]].ravel()


class _Hdf5Writer:
    """Creates the layout with h5py, then writes rows directly: h5py can crash on a full disk."""

    def __init__(
        self, file: BinaryIO, layers: Sequence[Layer], grid: Grid, attributes: Mapping[str, Any]
    ) -> None:
        import h5py

        self._file, self._width, geotags = file, grid.shape[1], grid.compute_map_geotags()
        creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._offsets: list[int] = []
        with h5py.File(file, "w", libver=("v110", "v110")) as root:
            for name, value in attributes.items():
                root.attrs[name] = _escape_hdf5_attribute(value)
            if (matrix := geo.get_affine_transform(geotags)) is not None:
                root.attrs["geotransform"] = _to_geotransform(matrix)
            if code := geo.get_epsg_code(geotags):
                root.attrs["epsg"] = code
            elif geo.has_crs(geotags):
                root.attrs["crs"] = gdal.get_crs_name(geotags)
            if geo.is_warped(geotags):
                for name, tag in ("gcps", geo.TIE_POINTS), ("rpc", geo.RPC_COEFFICIENTS):
                    if tag in geotags:
                        root.attrs[name] = geotags[tag]
            for layer in layers:
                dtype = _get_little_endian_dtype(layer)
                dataset = root.create_dataset(
                    layer.name, grid.shape, dtype, dcpl=creation_properties, fill_time="never"
                )
                if layer.nodata is not None:
                    dataset.attrs["nodata"] = layer.nodata
                self._offsets.append(dataset.id.get_offset())

    def write(self, arrays: LayerArrays, y: int, x: int) -> None:
        for offset, region in zip(self._offsets, arrays, strict=True):
            _write_raw_region(self._file, offset, self._width, region, y, x)

    def finish(self) -> None:
        """Do nothing, since regions are not buffered."""

    close = finish


_WRITERS: dict[str, type[_PngWriter | _TiffWriter | _Hdf5Writer]] = {
    "PNG": _PngWriter,
    "TIFF": _TiffWriter,
    "HDF5": _Hdf5Writer,
}


def _escape_hdf5_attribute(value: Any) -> Any:
    """Escape surrogates and NULs, which file names may contain but HDF5 strings cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    if isinstance(value, list | tuple):
        return [_escape_hdf5_attribute(item) for item in value]
    return value
