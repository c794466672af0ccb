"""Ground areas of pixels, on the WGS 84 ellipsoid.

Longitude and latitude, Web Mercator and UTM have closed forms. GDAL gives the scale of any other
projection, in a child process, so that the caller's peak memory does not include the library.
"""

import functools
import importlib.util
import math
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.images.geo import gdal
from hexsym.images.geo import georeferencing as geo
from hexsym.runtime.errors import BadFileError, HexsymError

Values = NDArray[np.float64]

_SEMI_MAJOR_AXIS, _SQUARED_ECCENTRICITY, _MEAN_RADIUS = 6_378_137.0, 0.006_694_38, 6_371_000.0
_DEGREE_UNITS = 9102, 9122
_GRAD_CODES = 4807, 4810, 4811, 4816, 4821, 4902
_WEB_MERCATOR = 3857
_UTM_CODES = range(32601, 32661), range(32701, 32761), range(26901, 26924), range(25828, 25839)
"""The zones on WGS 84 (north and south), NAD83 and ETRS89."""
_UTM_SCALE, _UTM_FALSE_EASTING = 0.9996, 500_000
_NODE_COUNT = 129
_MIN_REGION_SIZE = 2**18
"""In CRS units. Scenes within one such square share a child process."""


@dataclass(frozen=True)
class GroundAreas:
    """The areas in square metres of the pixels of a grid of ``shape``, at evenly spaced nodes."""

    nodes: Values
    shape: tuple[float, float]

    def interpolate(self, x: ArrayLike, y: ArrayLike) -> Values:
        """Return the areas of the pixels in columns ``x`` and rows ``y``, which are broadcast."""
        last = len(self.nodes) - 1
        v, u = (
            (np.add(at, 0.5) * (last / size)) for at, size in zip((y, x), self.shape, strict=True)
        )
        row, column = (np.clip(position, 0, last - 1).astype(np.intp) for position in (v, u))
        top, bottom = (
            self.nodes[index, column] + (u - column) * np.diff(self.nodes)[index, column]
            for index in (row, row + 1)
        )
        return np.asarray(top + (v - row) * (bottom - top))


def measure_ground_areas(
    geotags: geo.Geotags, shape: tuple[int, int], on_note: Callable[[str], Any] | None = None
) -> GroundAreas | None:
    """Return the pixel areas of a grid of ``shape`` (rows, columns), or None if they are unknown.

    If the grid is georeferenced but cannot be measured, ``on_note`` receives the reason.
    """
    matrix = geo.get_affine_transform(geotags)
    pixels = _make_lattice(shape)
    try:
        if geo.is_warped(geotags):
            return GroundAreas(_measure_with_gdal(geotags, pixels), shape)
        if matrix is None or not geo.has_crs(geotags):
            return None
        x, y = np.moveaxis(pixels @ matrix[:2, :2].T + matrix[:2, 2], -1, 0)
        return GroundAreas(abs(np.linalg.det(matrix)) * _compute_unit_areas(geotags, x, y), shape)
    except HexsymError as error:
        if on_note:
            on_note(f"Areas are given in pixels only: {error}")
        return None


def _make_lattice(shape: tuple[float, float]) -> Values:
    """Return the (x, y) of the nodes, shape (nodes, nodes, 2)."""
    return np.dstack(np.meshgrid(*(np.linspace(0, size, _NODE_COUNT) for size in shape[::-1])))


def _compute_unit_areas(geotags: geo.Geotags, x: Values, y: Values) -> Values:
    """Return the ground area of a unit square of the CRS at (``x``, ``y``)."""
    keys, code = geo.parse_geokeys(geotags), geo.get_epsg_code(geotags) or 0
    unit = keys.get(geo.ANGULAR_UNIT, code not in _GRAD_CODES and _DEGREE_UNITS[0])
    is_geographic = keys.get(geo.MODEL_TYPE) == geo.GEOGRAPHIC or code == keys.get(
        geo.GEOGRAPHIC_CRS
    )
    if is_geographic:
        radians = math.pi / (180 if unit in _DEGREE_UNITS else 200)
        return _compute_area_element((y * radians).clip(-math.pi / 2, math.pi / 2)) * radians**2
    if code == _WEB_MERCATOR:
        latitude = np.arctan(np.sinh(y / _SEMI_MAJOR_AXIS))
        return np.asarray(_compute_area_element(latitude) * np.cos(latitude) / _SEMI_MAJOR_AXIS**2)
    if any(code in zones for zones in _UTM_CODES):
        angle = (x - _UTM_FALSE_EASTING) / (_UTM_SCALE * _MEAN_RADIUS)
        return np.asarray((_UTM_SCALE * np.cosh(angle)) ** -2.0)
    size = 2.0 ** math.ceil(math.log2(max(2 * np.ptp(x), 2 * np.ptp(y), _MIN_REGION_SIZE)))
    left, bottom = (float(axis.min()) // (size / 2) * (size / 2) for axis in (x, y))
    region = geo.replace_transform(geotags, np.array([[1, 0, left], [0, 1, bottom], [0, 0, 1]]))
    nodes = _measure_in_child_process(pickle.dumps((region, size)))
    return GroundAreas(nodes, (size, size)).interpolate(x - left, y - bottom)


def _compute_area_element(latitude: Values) -> Values:
    """Return the square metres per square radian of longitude and latitude."""
    curvature = (1 - _SQUARED_ECCENTRICITY) / (
        1 - _SQUARED_ECCENTRICITY * np.sin(latitude) ** 2
    ) ** 2
    return np.asarray(_SEMI_MAJOR_AXIS**2 * curvature * np.cos(latitude))


def _measure_with_gdal(geotags: geo.Geotags, pixels: Values) -> Values:
    """Return the area of the parallelogram on the ellipsoid that each of ``pixels`` spans."""
    step = float(pixels.max()) / 1e4
    corners = pixels + np.array([[0, 0], [step, 0], [0, step]])[:, None, None]
    degrees = gdal.transform_from_pixels(corners, geotags, "EPSG:4326")
    with np.errstate(invalid="ignore"):
        longitude, latitude = np.moveaxis(np.radians(degrees), -1, 0)
        sine, cosine = np.sin(latitude), np.cos(latitude)
        radius = _SEMI_MAJOR_AXIS / np.sqrt(1 - _SQUARED_ECCENTRICITY * sine**2)
        axes = (
            cosine * np.cos(longitude),
            cosine * np.sin(longitude),
            (1 - _SQUARED_ECCENTRICITY) * sine,
        )
        origin, right, below = np.stack(axes, axis=-1) * radius[..., None]
        areas = np.linalg.norm(np.cross(right - origin, below - origin), axis=-1) / step**2
    if not (is_on_globe := np.isfinite(areas)).any():
        raise BadFileError("the scene", "its coordinates are outside its coordinate system")
    return np.where(is_on_globe, areas, np.median(areas[is_on_globe]))


@functools.lru_cache(16)
def _measure_in_child_process(request: bytes) -> Values:
    """Return the node areas of the square in ``request``: its pickled tags and side length."""
    if "rasterio" in sys.modules or not importlib.util.find_spec("rasterio"):
        gdal.import_gis_library("rasterio", "measuring ground areas in this coordinate system")
        return _measure_region(request)
    code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m._answer_request()"
    child = subprocess.run([sys.executable, "-c", code], input=request, capture_output=True)
    if child.returncode:
        raise HexsymError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return np.frombuffer(child.stdout).reshape(_NODE_COUNT, _NODE_COUNT)


def _measure_region(request: bytes) -> Values:
    geotags, size = pickle.loads(request)
    return _measure_with_gdal(geotags, _make_lattice((size, size)))


def _answer_request() -> None:
    try:
        sys.stdout.buffer.write(_measure_region(sys.stdin.buffer.read()).tobytes())
    except HexsymError as error:
        sys.exit(str(error))
