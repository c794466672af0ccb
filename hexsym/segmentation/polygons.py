"""Conversion of a class map to polygons, as GeoJSON or a GeoPackage, in bounded memory.

The map is run-length encoded strip by strip. A 4-connected region is traced along its pixel
edges once a strip no longer continues it.
"""

import itertools
import json
import os
import shutil
import struct
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.regions import label_graph_components
from hexsym.images.files import get_extension
from hexsym.images.geo import gdal
from hexsym.images.geo import georeferencing as geo
from hexsym.images.geo.areas import GroundAreas, measure_ground_areas
from hexsym.images.raster import Raster, open_raster
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import check_output, make_format_marker, write_output
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.vector_files import GEOJSON_EXTENSIONS
from hexsym.segmentation.vector_shapes import expand_ranges

_OUTPUT_TYPE = "vector layer"
_STRIP_PIXELS = 1 << 16
_MAX_OPEN_RUNS = 40_000
"""If unfinished regions have more runs, the largest are cut at the current row."""
_BATCH_RUNS = 10_000


class _Polygon(NamedTuple):
    value: int
    pixel_count: int
    area: float | None
    rings: list[NDArray[np.float64]]


def validate_vector_path(path: FilePath) -> None:
    """Raise an error unless polygons can be written to ``path``."""
    extension = get_extension(os.fspath(path))
    if extension not in (".gpkg", *GEOJSON_EXTENSIONS):
        raise BadFileError(path, "the file name must end in .gpkg or .geojson")
    if extension == ".gpkg":
        gdal.import_gis_library("pyogrio", "writing a GeoPackage")
    check_output(path, _OUTPUT_TYPE)


def write_polygons(
    map_path: FilePath, vector_path: FilePath, names: Mapping[int, str], geotags: geo.Geotags
) -> int:
    """Write the regions of the class map at ``map_path`` as polygons, and return their number.

    Args:
        names: The class name of each pixel value. Other values get no polygon.
        geotags: The map's georeferencing. Without any, coordinates are its pixels.
    """
    validate_vector_path(vector_path)
    write = (
        _write_geopackage if get_extension(os.fspath(vector_path)) == ".gpkg" else _write_geojson
    )
    with open_raster(map_path, as_stored=True) as raster:
        areas = measure_ground_areas(geotags, (raster.height, raster.width))
        batches = (_trace_regions(runs, areas, geotags) for runs in _iter_regions(raster, [*names]))
        with write_output(vector_path, _OUTPUT_TYPE) as file:
            return write(file, batches, names, gdal.get_crs_name(geotags))


def _iter_regions(raster: Raster, values: list[int]) -> Iterator[Indices]:
    """Yield batches of whole regions, as runs (row, start, stop, value, region id)."""
    open_runs, finished, next_id = np.empty((0, 5), np.intp), list[Indices](), 0
    for block in raster.bands(max(_STRIP_PIXELS // raster.width, 1)):
        strip = block.pixels[..., 0].astype(np.intp)
        strip[~np.isin(strip, values) | (False if block.valid is None else ~block.valid)] = -1
        rows, bounds = np.diff(strip, prepend=-2, append=-2).nonzero()
        first = np.flatnonzero(bounds < raster.width)
        first = first[strip[rows[first], bounds[first]] >= 0]
        columns = rows[first] + block.box.y, bounds[first], bounds[first + 1]
        new_ids = next_id + np.arange(len(first))
        runs = np.column_stack([*columns, strip[rows[first], bounds[first]], new_ids])
        next_id += len(runs)
        runs = np.vstack([open_runs, runs])
        _merge_region_ids(runs, block.box.y - 1, raster.width + 1)
        ids, regions, sizes = np.unique(runs[:, 4], return_inverse=True, return_counts=True)
        is_open = np.zeros(len(ids), bool)
        is_open[regions[runs[:, 0] == block.box.bottom - 1]] = block.box.bottom < raster.height
        by_size = np.argsort(sizes * is_open)
        is_open[by_size[np.cumsum((sizes * is_open)[by_size]) > _MAX_OPEN_RUNS]] = False
        open_runs = runs[is_open[regions]]
        finished.append(runs[~is_open[regions]])
        if sum(map(len, finished)) >= (_BATCH_RUNS if block.box.bottom < raster.height else 1):
            yield np.vstack(finished)
            finished = []


def _merge_region_ids(runs: Indices, top: int, row_stride: int) -> None:
    """Give one id to the regions that touch from row ``top`` down. ``runs`` are in raster order."""
    first = int(np.searchsorted(runs[:, 0], top))
    rows, starts, stops, values, _ = runs[first:].T
    below = (rows + 1) * row_stride
    upper, lower = expand_ranges(
        np.searchsorted(rows * row_stride + stops, below + starts, side="right"),
        np.searchsorted(rows * row_stride + starts, below + stops),
    )
    is_edge = values[upper] == values[lower]
    ids, nodes = np.unique(runs[:, 4], return_inverse=True)
    edges = nodes[first + upper[is_edge]], nodes[first + lower[is_edge]]
    components = label_graph_components(len(ids), *edges)
    runs[:, 4] = ids[np.unique(components, return_index=True)[1]][components[nodes]]


def _trace_regions(
    runs: Indices, areas: GroundAreas | None, geotags: geo.Geotags
) -> list[_Polygon]:
    """Return the polygons of ``runs``, with anticlockwise shells in the map's coordinates."""
    rows, starts, stops, values, ids = runs[np.argsort(runs[:, 4], kind="stable")].T
    _, first_runs, regions = np.unique(ids, return_index=True, return_inverse=True)
    pixel_counts = np.bincount(regions, stops - starts).astype(int).tolist()
    region_areas: list[Any] = [None] * len(first_runs)
    if areas:
        run_areas = (stops - starts) * areas.interpolate((starts + stops - 1) / 2, rows)
        region_areas = np.bincount(regions, run_areas).round(6).tolist()

    # Edge 2i is the left side of run i, directed down; edge 2i + 1 is its right side, directed up.
    # Edge e starts at vertex 2e and ends at vertex 2e + 1.
    x = np.column_stack([starts, starts, stops, stops]).ravel()
    y = np.column_stack([rows, rows + 1, rows + 1, rows]).ravel()
    # On a grid line, horizontal edges join a region's vertices in pairs from left to right. At a
    # diagonal contact a run's start sorts before a stop, so that no ring touches itself.
    is_stop = np.tile([False, False, True, True], len(rows))
    pairs = np.lexsort([is_stop, x, y, regions.repeat(4)]).reshape(-1, 2)
    partners = np.empty(len(x), np.intp)
    partners[pairs] = pairs[:, ::-1]
    successors, order, ring_starts = (partners[1::2] // 2).tolist(), list[int](), list[int]()
    for edge in range(len(successors)):  # A region's first edge is on its shell.
        if successors[edge] >= 0:
            ring_starts.append(len(order))
        while (successor := successors[edge]) >= 0:
            order.append(edge)
            successors[edge], edge = -1, successor
    vertices = (2 * np.array(order)[:, None] + [0, 1]).ravel()
    is_corner = x[vertices] != x[partners[vertices]]
    points, is_mirrored = _locate_pixels(np.column_stack([x, y])[vertices[is_corner]], geotags)
    rings = np.split(points, np.cumsum(is_corner)[2 * np.array(ring_starts[1:], np.intp) - 1])

    region_values = values[first_runs].tolist()
    polygons = [
        _Polygon(*row, []) for row in zip(region_values, pixel_counts, region_areas, strict=True)
    ]
    for ring, start in zip(rings, ring_starts, strict=True):
        closed_ring = np.concatenate([ring, ring[:1]])
        polygons[regions[order[start] // 2]].rings.append(closed_ring[:: 1 if is_mirrored else -1])
    return polygons


def _locate_pixels(pixels: Indices, geotags: geo.Geotags) -> tuple[NDArray[np.float64], bool]:
    """Return the coordinates of ``pixels`` (n, 2), and whether the transform is a reflection."""
    points = np.vstack([pixels, [[0, 0], [1, 0], [0, 1]]]).astype(np.float64)
    if geo.is_warped(geotags):
        points = gdal.transform_from_pixels(points, geotags)
    elif (matrix := geo.get_affine_transform(geotags)) is not None:
        points = points @ matrix[:2, :2].T + matrix[:2, 2]
    else:  # A GIS places an image without georeferencing at negative y.
        points[:, 1] = 0 - points[:, 1]
    return points[:-3], bool(np.linalg.det(points[-2:] - points[-3]) < 0)


def _get_properties(polygon: _Polygon, names: Mapping[int, str]) -> dict[str, Any]:
    value, pixel_count, area, _ = polygon
    return {"class": names[value], "value": value, "pixels": pixel_count, "square_metres": area}


def _write_geojson(
    file: BinaryIO, batches: Iterable[list[_Polygon]], names: Mapping[int, str], crs: str
) -> int:
    header = json.loads(make_format_marker(_OUTPUT_TYPE)) | {"type": "FeatureCollection"}
    if crs not in ("", "EPSG:4326"):
        name = f"urn:ogc:def:crs:EPSG::{crs[5:]}" if crs.startswith("EPSG:") else crs
        header["crs"] = {"type": "name", "properties": {"name": name}}
    file.write(json.dumps(header).encode()[:-1] + b', "features": [')
    count = 0
    for count, polygon in enumerate(itertools.chain.from_iterable(batches), 1):
        geometry = {"type": "Polygon", "coordinates": [ring.tolist() for ring in polygon.rings]}
        properties = _get_properties(polygon, names)
        feature = {"type": "Feature", "properties": properties, "geometry": geometry}
        file.write(b"," * (count > 1) + b"\n" + json.dumps(feature, separators=(",", ":")).encode())
    file.write(b"\n]}\n")
    return count


def _write_geopackage(
    file: BinaryIO, batches: Iterable[list[_Polygon]], names: Mapping[int, str], crs: str
) -> int:
    pyogrio, count = gdal.import_gis_library("pyogrio", "writing a GeoPackage"), 0
    dtypes = {"class": object, "value": np.int64, "pixels": np.int64, "square_metres": np.float64}
    with tempfile.TemporaryDirectory(
        dir=os.path.dirname(file.name), prefix=".hexsym-"
    ) as directory:
        path = os.path.join(directory, "classes.gpkg")
        # An empty first batch creates the layer.
        for index, batch in enumerate(itertools.chain([[]], batches)):
            records = [_get_properties(polygon, names) for polygon in batch]
            try:
                with warnings.catch_warnings(action="ignore"):  # pyogrio warns of a missing CRS.
                    pyogrio.raw.write(
                        path,
                        np.array([_encode_wkb(polygon.rings) for polygon in batch], object),
                        [
                            np.array([record[key] for record in records], dtypes[key])
                            for key in dtypes
                        ],
                        list(dtypes),
                        geometry_type="Polygon",
                        crs=crs or None,
                        append=index > 0,
                        layer_options={"DESCRIPTION": make_format_marker(_OUTPUT_TYPE)},
                    )
            except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
                raise OSError(str(error)) from None
            count += len(batch)
        with open(path, "rb") as package:
            shutil.copyfileobj(package, file)
    return count


def _encode_wkb(rings: list[NDArray[np.float64]]) -> bytes:
    """Return a polygon as little-endian well-known binary."""
    parts = (struct.pack("<I", len(ring)) + ring.astype("<f8").tobytes() for ring in rings)
    return struct.pack("<BII", 1, 3, len(rings)) + b"".join(parts)
