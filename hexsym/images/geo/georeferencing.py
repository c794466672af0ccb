"""Affine transforms and coordinate reference systems (CRS) in GeoTIFF tags and world files.

Tags are copied from a scene to its map without interpreting the CRS. :mod:`.gdal` converts every
other kind of georeferencing to tags.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.files import AUX_XML_SUFFIX, open_regular_file
from hexsym.images.formats.decoder import FLIPPED, MIRRORED, TRANSPOSED
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.memory import MIB

Geotags = Mapping[int, Any]
"""GeoTIFF tags by tag code."""
Matrix = NDArray[np.float64]
"""An affine transform of (x, y, 1), shape (3, 3)."""

TRANSFORM_TAGS = PIXEL_SCALE, TIE_POINTS, TRANSFORMATION = 33550, 33922, 34264
KEY_DIRECTORY, KEY_DOUBLES, KEY_TEXT = 34735, 34736, 34737
RPC_COEFFICIENTS = 50844
CRS_WKT = -1
"""Not a TIFF tag: the CRS as well-known text (WKT), if GeoKeys cannot state it."""

MODEL_TYPE, GEOGRAPHIC_CRS, ANGULAR_UNIT, PROJECTED_CRS = 1024, 2048, 2054, 3072
LINEAR_UNIT = 3076
GEOGRAPHIC, USER_DEFINED, METRE = 2, 32767, 9001
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2
_CRS_TAGS = KEY_DIRECTORY, KEY_DOUBLES, KEY_TEXT, CRS_WKT
_RPC_OFFSETS, _RPC_SCALES = [3, 2], [8, 7]
"""The indices of the (sample, line) normalisation among the rational polynomial coefficients."""
_AUX_XML_GEOREFERENCING = re.compile(rb'<(GeoTransform|SRS|GCPList|GeodataXform)\b|domain="RPC"')


def get_affine_transform(geotags: Geotags) -> Matrix | None:
    """Return the transform from pixel (x, y, 1) to CRS coordinates, or None if the tags have none.

    Pixel (0, 0) is the top left corner of the image.

    >>> get_affine_transform({PIXEL_SCALE: (10, 10, 0), TIE_POINTS: (0, 0, 0, 500, 900, 0)})[:2]
    array([[ 10.,   0., 500.],
           [  0., -10., 900.]])
    """
    matrix = _get_stored_transform(geotags)
    return None if matrix is None else matrix @ _get_origin_shift(geotags)


def parse_geokeys(geotags: Geotags) -> dict[int, Any]:
    """Return the GeoKeys by key id. Each value is a number, a tuple of numbers or a string."""
    directory, keys = _get_tag_array(geotags, KEY_DIRECTORY).astype(int), dict[int, Any]()
    for key, tag, count, value in directory[4 : len(directory) // 4 * 4].reshape(-1, 4).tolist():
        if tag == 0:
            keys[key] = value
        elif tag == KEY_TEXT:
            keys[key] = get_key_text(geotags)[value : value + count].decode(errors="replace")[:-1]
        elif numbers := _get_tag_array(geotags, tag)[value : value + count].tolist():
            keys[key] = tuple(numbers) if count > 1 else numbers[0]
    return keys


def get_key_text(geotags: Geotags) -> bytes:
    """Return the GeoAsciiParams tag as bytes, since GeoKeys index it by byte offset."""
    text = geotags.get(KEY_TEXT, b"")
    return text.encode("latin-1") if isinstance(text, str) else bytes(text)


def get_epsg_code(geotags: Geotags) -> int | None:
    """Return the EPSG code of the CRS, or None if it has none or other GeoKeys may override it.

    A user-defined projection still names its base geographic CRS, whose code is not returned.
    """
    keys = parse_geokeys(geotags)
    is_geographic = keys.get(MODEL_TYPE, GEOGRAPHIC) == GEOGRAPHIC
    code = keys.get(PROJECTED_CRS) or (keys.get(GEOGRAPHIC_CRS) if is_geographic else None)
    has_projection_keys = any(
        key > PROJECTED_CRS + 1 and key < 4096 and (key, value) != (LINEAR_UNIT, METRE)
        for key, value in keys.items()
    )
    is_standard = isinstance(code, int) and 0 < code < USER_DEFINED
    return code if is_standard and (is_geographic or not has_projection_keys) else None


def has_crs(geotags: Geotags) -> bool:
    """Return whether ``geotags`` state a CRS."""
    keys = parse_geokeys(geotags).keys()
    return CRS_WKT in geotags or bool(keys & {MODEL_TYPE, GEOGRAPHIC_CRS, PROJECTED_CRS})


def is_warped(geotags: Geotags) -> bool:
    """Return whether only ground control points (GCPs) or rational polynomials locate the image."""
    has_model = RPC_COEFFICIENTS in geotags or len(_get_tie_points(geotags)) >= 3
    return has_model and _get_stored_transform(geotags) is None


def iter_geotiff_tags(geotags: Geotags) -> Iterator[tuple[int, str, int, Any, bool]]:
    """Yield ``geotags`` as tifffile's ``extratags``."""
    for tag, values in geotags.items():
        if tag == KEY_TEXT:
            yield tag, "s", 0, get_key_text(geotags), True
        elif tag != CRS_WKT:
            yield tag, "H" if tag == KEY_DIRECTORY else "d", len(values), values, True


def replace_transform(geotags: Geotags, matrix: Matrix) -> dict[int, Any]:
    """Return tags with the CRS of ``geotags`` and the affine transform ``matrix``."""
    tags = {tag: geotags[tag] for tag in _CRS_TAGS if tag in geotags}
    (a, b, x), (c, d, y), _ = (matrix @ np.linalg.inv(_get_origin_shift(geotags))).tolist()
    if b == c == 0 and a > 0 > d:
        return tags | {PIXEL_SCALE: (a, -d, 0), TIE_POINTS: (0, 0, 0, x, y, 0)}
    return tags | {TRANSFORMATION: (a, b, 0, x, c, d, 0, y, 0, 0, 0, 0, 0, 0, 0, 1)}


def resample_geotags(geotags: Geotags, to_image: Matrix) -> dict[int, Any]:
    """Return the tags of a grid whose pixels the matrix ``to_image`` maps to image pixels."""
    tags = {tag: geotags[tag] for tag in _CRS_TAGS if tag in geotags}
    if (matrix := get_affine_transform(geotags)) is not None:
        tags = replace_transform(geotags, matrix @ to_image)
    elif len(points := _get_tie_points(geotags)):
        shift = _get_origin_shift(geotags)
        to_grid = shift @ np.linalg.inv(shift @ to_image)
        points[:, :2] = points[:, :2] @ to_grid[:2, :2].T + to_grid[:2, 2]
        tags[TIE_POINTS] = tuple(points.ravel())
    if len(coefficients := _get_tag_array(geotags, RPC_COEFFICIENTS)) == 92:
        tags[RPC_COEFFICIENTS] = _resample_rpc(coefficients, to_image)
    return tags


def _resample_rpc(coefficients: NDArray[np.float64], to_image: Matrix) -> tuple[float, ...]:
    """Transform the polynomials' pixel coordinates, whose origin is the first pixel's centre."""
    to_grid = np.linalg.inv(to_image)
    linear, shift = to_grid[:2, :2], to_grid[:2, 2]
    coefficients[_RPC_OFFSETS] = linear @ (coefficients[_RPC_OFFSETS] + 0.5) + shift - 0.5
    coefficients[_RPC_SCALES] = linear @ coefficients[_RPC_SCALES]
    if linear[0, 0] == 0:  # A transposition exchanges the line and sample polynomials.
        coefficients[12:] = np.roll(coefficients[12:], 40)
    return tuple(coefficients.tolist())


def _get_tag_array(geotags: Geotags, tag: int) -> NDArray[np.float64]:
    return np.array(geotags.get(tag, ()), np.float64).ravel()


def _get_tie_points(geotags: Geotags) -> NDArray[np.float64]:
    numbers = _get_tag_array(geotags, TIE_POINTS)
    return numbers[: len(numbers) // 6 * 6].reshape(-1, 6)


def _get_stored_transform(geotags: Geotags) -> Matrix | None:
    scale, points = _get_tag_array(geotags, PIXEL_SCALE), _get_tie_points(geotags)
    if len(scale) >= 2 and scale[:2].all() and len(points):
        # Like GDAL, treat a negative y scale as a writer's error, and keep north up.
        x_scale, y_scale, (column, row, _, x, y, _) = scale[0], abs(scale[1]), points[0]
        return np.array(
            [[x_scale, 0, x - column * x_scale], [0, -y_scale, y + row * y_scale], [0, 0, 1]]
        )
    if len(matrix := _get_tag_array(geotags, TRANSFORMATION)) == 16:
        return np.array([matrix[[0, 1, 3]], matrix[[4, 5, 7]], [0, 0, 1]])
    return None


def _get_origin_shift(geotags: Geotags) -> Matrix:
    """Return the shift to the file's raster space, which PixelIsPoint starts at a pixel centre."""
    shift = -0.5 if parse_geokeys(geotags).get(_RASTER_TYPE) == _PIXEL_IS_POINT else 0
    return np.array([[1, 0, shift], [0, 1, shift], [0, 0, 1.0]])


def resolve_geotags(
    stored_tags: Geotags, path: str | None, orientation: int, shape: tuple[int, int]
) -> dict[int, Any]:
    """Return the GeoTIFF tags of the upright image of ``shape`` (height, width).

    An ``.aux.xml`` sidecar of ``path`` overrides ``stored_tags``; other sidecars supply only what
    is missing. All of them refer to the pixels before EXIF ``orientation``.
    """
    tags = dict(stored_tags) if path is None else _merge_sidecars(dict(stored_tags), path)
    if not tags or not 1 < orientation <= 8:
        return tags
    to_stored = np.eye(3)
    if orientation in MIRRORED:
        to_stored[0] = -1, 0, shape[1]
    if orientation in FLIPPED:
        to_stored[1] = 0, -1, shape[0]
    return resample_geotags(tags, to_stored[[1, 0, 2]] if orientation in TRANSPOSED else to_stored)


def _merge_sidecars(tags: dict[int, Any], path: str) -> dict[int, Any]:
    from hexsym.images.geo import gdal

    stem, extension = os.path.splitext(path)
    world_suffixes = extension[:2] + extension[-1:] + "w", extension + "w", ".wld"
    is_located = get_affine_transform(tags) is not None or is_warped(tags)
    if not is_located and (world_path := _find_sibling(stem, *world_suffixes)):
        tags, is_located = replace_transform(tags, _read_world_file(world_path)), True
    aux_path = _find_sibling(path, AUX_XML_SUFFIX)
    if aux_path and _AUX_XML_GEOREFERENCING.search(_read_head(aux_path)):
        tags = gdal.read_geotags(path, aux_path.name, tags)
    elif not is_located and (sidecar := _find_sibling(stem, ".rpb", "_rpc.txt", ".tab")):
        tags = gdal.read_geotags(path, sidecar.name, tags)
    elif not is_located and extension.lower() == ".jp2" and b"gml.data" in _read_head(Path(path)):
        tags = gdal.read_geotags(path, "GMLJP2", tags)
    if tags and not has_crs(tags) and (prj_path := _find_sibling(stem, ".prj")):
        wkt = _read_head(prj_path).decode("utf-8-sig", "replace")
        tags = gdal.replace_crs(tags, wkt, os.fspath(prj_path))
    return tags


def _read_world_file(path: Path) -> Matrix:
    try:
        text = _read_head(path).decode("utf-8-sig").replace(",", ".")
        if len(numbers := text.split()) != 6:
            raise ValueError(f"expected 6 numbers, got {len(numbers)}")
        a, c, b, d, x, y = map(float, numbers)
        # A world file gives the coordinates of the first pixel's centre.
        matrix = np.array([[a, b, x - (a + b) / 2], [c, d, y - (c + d) / 2], [0, 0, 1]])
        if not np.isfinite(matrix).all() or a * d == b * c:
            raise ValueError("the transform is singular or not finite")
    except ValueError as error:
        raise BadFileError(path, f"cannot read the georeferencing ({error})") from None
    return matrix


def _read_head(path: Path) -> bytes:
    with open_regular_file(os.fspath(path)) as file:
        return file.read(MIB)


def _find_sibling(stem: str, *suffixes: str) -> Path | None:
    names = (stem + variant for suffix in suffixes for variant in (suffix.lower(), suffix.upper()))
    return next(map(Path, filter(os.path.isfile, names)), None)
