"""Georeferencing that needs GDAL: sidecars, CRS definitions, GCPs and RPCs. Uses the ``gis`` extra.

GDAL sees GeoTIFF tags, and produces them, through a one-pixel TIFF in memory. Importing this
module does not load GDAL.
"""

import contextlib
import importlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.geo import georeferencing as geo
from hexsym.runtime.errors import BadFileError, HexsymError

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Points = NDArray[np.float64]
"""Shape (..., 2): x and y, or longitude and latitude."""


def import_gis_library(name: str, task: str) -> Any:
    """Import module ``name`` for ``task``, or raise an error that names the ``gis`` extra."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise HexsymError(f"{task} needs an extra: pip install 'hexsym[gis]'") from None


@contextlib.contextmanager
def use_rasterio(task: str, name: str, **options: Any) -> Iterator[Any]:
    """Yield rasterio, with GDAL ``options``. Its errors become a BadFileError for ``name``."""
    rasterio = import_gis_library("rasterio", task)
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

    try:
        with rasterio.Env(**options), warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            yield rasterio
    except (CPLE_BaseError, CRSError, RasterioError) as error:
        raise BadFileError(name, f"{task} failed ({error.__cause__ or error})") from None


def read_geotags(path: str, origin: str, known_tags: geo.Geotags) -> dict[int, Any]:
    """Return the georeferencing that GDAL finds for the image at ``path``, which ``origin`` holds.

    The transform of ``known_tags`` is used if GDAL finds none.
    """
    with (
        use_rasterio(f"reading the georeferencing in {origin}", path) as rasterio,
        rasterio.open(os.path.abspath(path)) as dataset,
    ):
        tags = convert_to_geotags(dataset)
    matrix = geo.get_affine_transform(known_tags)
    is_located = geo.get_affine_transform(tags) is not None or geo.is_warped(tags)
    if not tags and matrix is None:
        raise BadFileError(path, f"cannot read the georeferencing in {origin}")
    return tags if is_located or matrix is None else geo.replace_transform(tags, matrix)


def convert_to_geotags(dataset: Any) -> dict[int, Any]:
    """Return the georeferencing of an open rasterio ``dataset``."""
    (gcps, gcp_crs), has_transform = dataset.gcps, not dataset.transform.is_identity
    if gcps and not has_transform:
        return _encode_geotags(gcp_crs, gcps=gcps, rpcs=dataset.rpcs)
    transform = dataset.transform if has_transform else None
    return _encode_geotags(dataset.crs, transform=transform, rpcs=dataset.rpcs)


def replace_crs(geotags: geo.Geotags, wkt: str, name: str) -> dict[int, Any]:
    """Return ``geotags`` with the CRS ``wkt``, which the file ``name`` contains."""
    with use_rasterio(f"reading {os.path.basename(name)}", name) as rasterio:
        tags = _encode_geotags(rasterio.CRS.from_wkt(wkt.strip()))
    matrix = geo.get_affine_transform(geotags)
    return {**geotags, **tags} if matrix is None else geo.replace_transform(tags, matrix)


def get_crs_name(geotags: geo.Geotags) -> str:
    """Return the CRS as "EPSG:code", which needs no GDAL, or as WKT; "" if there is none."""
    if code := geo.get_epsg_code(geotags):
        return f"EPSG:{code}"
    if not geo.has_crs(geotags):
        return "EPSG:4326" if geo.RPC_COEFFICIENTS in geotags else ""
    with _open_geotags(geotags, "writing this coordinate system to a file other than TIFF") as file:
        crs = _get_crs(file, geotags)
        return str(crs.to_wkt()) if crs else ""


def describe_warping(geotags: geo.Geotags) -> list[Element]:
    """Return the GCPs and RPCs of ``geotags`` as elements of an ``.aux.xml`` file."""
    from xml.etree import ElementTree

    with _open_geotags(geotags, "writing GCPs or RPCs to a file other than TIFF") as dataset:
        import rasterio.shutil

        with rasterio.MemoryFile(ext="vrt") as file:
            rasterio.shutil.copy(dataset, file.name, driver="VRT")
            root = ElementTree.fromstring(file.read())
    return [*root.findall("GCPList"), *root.findall("Metadata[@domain='RPC']")]


def transform_to_pixels(points: Points, crs: str, geotags: geo.Geotags, name: str) -> Points:
    """Transform ``points`` of the file ``name`` from ``crs``, or the scene's if "", to pixels."""
    with _open_geotags(geotags, "reprojecting the labels", name) as dataset:
        x, y = points.reshape(-1, 2).T
        if crs and (scene_crs := _get_crs(dataset, geotags)):
            x, y = _reproject_points(x, y, crs, scene_crs)
        with _open_transformer(dataset) as transformer:
            rows, columns = transformer.rowcol(x, y, zs=_get_height(dataset), op=np.positive)
    return np.stack([columns, rows], axis=-1).reshape(points.shape)


def transform_from_pixels(points: Points, geotags: geo.Geotags, crs: str = "") -> Points:
    """Transform pixel ``points`` to ``crs``, by default the scene's. Off the globe they are inf."""
    with _open_geotags(geotags, "locating the scene's pixels") as dataset:
        columns, rows = points.reshape(-1, 2).T
        with _open_transformer(dataset) as transformer:
            x, y = transformer.xy(rows, columns, zs=_get_height(dataset), offset="ul")
        if crs:
            x, y = _reproject_points(x, y, _get_crs(dataset, geotags), crs)
    return np.stack([x, y], axis=-1).reshape(points.shape)


def _reproject_points(x: Any, y: Any, source_crs: Any, target_crs: Any) -> Any:
    """Return the transformed (x, y), which are infinite outside the domain of a projection."""
    from rasterio._err import CPLE_AppDefinedError
    from rasterio.warp import transform

    try:
        return np.array(transform(source_crs, target_crs, x, y))
    except CPLE_AppDefinedError:  # One point outside the domain fails the whole call.
        if len(x) == 1:
            return np.full((2, 1), np.inf)
        halves = slice(len(x) // 2), slice(len(x) // 2, None)
        return np.hstack(
            [_reproject_points(x[half], y[half], source_crs, target_crs) for half in halves]
        )


def _get_crs(dataset: Any, geotags: geo.Geotags) -> Any:
    from rasterio import CRS

    if geo.CRS_WKT in geotags:
        return CRS.from_wkt(geotags[geo.CRS_WKT])
    if dataset.transform.is_identity and dataset.rpcs and not dataset.gcps[0]:
        return CRS.from_epsg(4326)
    return dataset.crs or dataset.gcps[1]


def _get_height(dataset: Any) -> float:
    """Return the mean terrain height, which stands in for an elevation model."""
    return float(dataset.rpcs.height_off) if dataset.rpcs else 0.0


def _open_transformer(dataset: Any) -> Any:
    from rasterio.transform import get_transformer

    model = dataset.gcps[0] or dataset.rpcs if dataset.transform.is_identity else None
    return get_transformer(model or dataset.transform)()


@contextlib.contextmanager
def _open_geotags(geotags: geo.Geotags, task: str, name: str = "the scene") -> Iterator[Any]:
    """Yield a rasterio dataset that has ``geotags``."""
    import tifffile

    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer, np.zeros((1, 1), np.uint8), extratags=[*geo.iter_geotiff_tags(geotags)]
    )
    with (
        use_rasterio(task, name) as rasterio,
        rasterio.MemoryFile(buffer.getvalue()) as file,
        file.open() as dataset,
    ):
        yield dataset


def _encode_geotags(crs: Any, **location: Any) -> dict[int, Any]:
    """Return the tags that GDAL writes for ``crs`` and a transform, GCPs or RPCs."""
    import rasterio

    from hexsym.images.formats.tiff import open_tiff

    with rasterio.MemoryFile() as file:
        file.open("GTiff", 1, 1, 1, crs or rasterio.CRS(), dtype="uint8", **location).close()
        tags = dict(open_tiff("", io.BytesIO(file.read())).geotags)
    with _open_geotags(tags, "encoding a coordinate system") as dataset:
        if crs and _get_crs(dataset, tags) != crs:
            tags[geo.CRS_WKT] = crs.to_wkt()
    return tags
