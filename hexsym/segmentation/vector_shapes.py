"""Vector annotations: shapes from GeoJSON features, their reprojection and rasterisation."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.images.geo import gdal
from hexsym.images.geo import georeferencing as geo
from hexsym.images.raster import Raster
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job

_CLASS_PROPERTIES = ("class", "label", "class_name", "classname")
_ID_PROPERTIES = ("id", "fid", "objectid")
_WGS84 = "EPSG:4326"


@dataclass(frozen=True)
class Shape:
    """A polygon with optional holes, a line or a point.

    Attributes:
        edges: Shape (n, 2, 2): the two (x, y) ends of each edge. A point's ends are equal.
        closed: Whether it is a polygon.
    """

    label: str
    edges: NDArray[np.float64]
    closed: bool = True

    def rasterise_interior(
        self, top: int, bottom: int, width: int
    ) -> tuple[slice, NDArray[np.bool_]]:
        """Return a column slice, and the mask of its pixel centres inside, for rows top:bottom.

        >>> corners = np.array([[1, 0], [3, 0], [3, 2], [1, 2]])
        >>> square = Shape("a", np.stack([corners, np.roll(corners, 1, 0)], axis=1))
        >>> square.rasterise_interior(1, 3, 9)
        (slice(1, 3, None), array([[ True,  True],
               [False, False]]))
        """
        first, last = np.sort(np.clip(np.ceil(self.edges[..., 1] - 0.5), top, bottom)).T
        crossing, rows = expand_ranges(first.astype(np.intp), last.astype(np.intp))
        (x0, y0), (x1, y1) = self.edges[crossing].transpose(1, 2, 0)
        x = x0 + (rows + 0.5 - y0) / (y1 - y0) * (x1 - x0)
        columns = np.clip(np.ceil(x - 0.5), 0, width).astype(np.intp)
        right = int(columns.max(initial=0))
        left = int(columns.min(initial=right))
        flips = np.zeros((bottom - top, right - left + 1), bool)
        np.logical_xor.at(flips, (rows - top, columns - left), True)
        return slice(left, right), np.logical_xor.accumulate(flips[:, :-1], axis=1)

    def rasterise_edges(self, height: int, width: int) -> Indices | None:
        """Return the (x, y) of the pixels on the edges, or None for a polygon to be filled.

        A polygon too thin or small to contain a pixel centre is treated as a line or a point.

        >>> line = Shape("a", np.array([[[-9.5, 1.5], [2.5, 1.5]]]), closed=False)
        >>> line.rasterise_edges(5, 5)[:, 0]
        array([0, 1, 2])
        """
        starts, steps = self.edges[:, 0], self.edges[:, 1] - self.edges[:, 0]
        if self.closed:
            (x, y), (dx, dy) = (starts - starts[0]).T, steps.T
            if np.ptp(starts, axis=0).max() < 3:
                top = int(starts[:, 1].min())
                if self.rasterise_interior(top, top + 4, width)[1].any():
                    return None
                starts, steps = starts.mean(axis=0, keepdims=True), 0 * steps[:1]
            elif abs(x @ dy - y @ dx) > np.hypot(dx, dy).sum() / 2:
                return None  # Its mean width exceeds half a pixel.
        # Step a pixel at a time along each edge's longer axis, within the image bounds.
        axis = np.abs(steps).argmax(axis=1, keepdims=True)
        start, step = (np.take_along_axis(part, axis, 1)[:, 0] for part in (starts, steps))
        ends = np.sort([start, start + step], axis=0).clip(-1, max(height, width))
        edge, positions = expand_ranges(*np.floor(ends).astype(np.intp) + np.array([[0], [1]]))
        fractions = (positions + 0.5 - start[edge]) / np.where(step[edge], step[edge], np.inf)
        points = np.floor(starts[edge] + fractions.clip(0, 1)[:, None] * steps[edge])
        return np.asarray(points[((points >= 0) & (points < (width, height))).all(axis=1)], np.intp)


class ShapeLayer(NamedTuple):
    """The shapes of one file, and its coordinate system: a code, WKT, or "" if it states none."""

    shapes: list[Shape]
    crs: str


def expand_ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return the range index and the value of every element of the ranges ``starts:stops``.

    >>> expand_ranges(np.array([5, 0]), np.array([7, 1]))
    (array([0, 0, 1]), array([5, 6, 0]))
    """
    lengths = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    offsets = starts - np.cumsum(lengths) + lengths
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]


def read_shapes(document: Any, name: str, label_field: str | None, job: Job) -> ShapeLayer:
    """Return the shapes of a GeoJSON ``document``, which ``name`` identifies in messages.

    ``label_field`` is the property that holds the class.
    """
    try:
        features = document.get("features", [document])
        parts = [list(_iterate_geometry_parts(feature["geometry"])) for feature in features]
        with_geometry = {
            number: features[number - 1] for number, part in enumerate(parts, 1) if part
        }
        if not with_geometry:
            raise BadFileError(name, "contains no polygons, lines or points")
        labels = _unify_label_spellings(_read_feature_labels(with_geometry, label_field, name), job)
        for feature_number in with_geometry.keys() - labels.keys():
            if not labels or any(closed for _, closed in parts[feature_number - 1]):
                raise BadFileError(name, f"feature {feature_number} has no class")
        crs = (document.get("crs") or {}).get("properties", {}).get("name", "").strip()
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadFileError(name, f"not GeoJSON features: {cause}") from None
    if skipped_count := len(features) - len(labels):
        job.note(f"Skipped the features of {name} that lack a shape or a class: {skipped_count:,}.")
    shapes = [Shape(labels[number], *part) for number in labels for part in parts[number - 1]]
    return ShapeLayer(shapes, crs)


def normalise_label(label: str) -> str:
    """Return ``label`` with its case, whitespace and Unicode form normalised.

    >>> normalise_label("Open\u00a0 Water") == normalise_label("open water")
    True
    """
    return " ".join(unicodedata.normalize("NFC", label.casefold()).split())


def _iterate_geometry_parts(geometry: Any) -> Iterator[tuple[NDArray[np.float64], bool]]:
    """Yield the edges of each polygon, line or point, and whether it is a polygon."""
    if not geometry:
        return
    if geometry["type"] == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _iterate_geometry_parts(part)
        return
    geometry_type, coordinates = geometry["type"].removeprefix("Multi"), geometry["coordinates"]
    for part in filter(len, [coordinates] if geometry_type == geometry["type"] else coordinates):
        if geometry_type == "Polygon":
            rings = map(_parse_vertices, part)
            yield np.vstack([np.stack([ring, np.roll(ring, 1, 0)], 1) for ring in rings]), True
        elif geometry_type in ("LineString", "Point"):
            path = _parse_vertices([part, part] if geometry_type == "Point" else [part[0], *part])
            yield np.stack([path[:-1], path[1:]], 1), False
        else:
            raise ValueError(f"{geometry_type!r} is not a geometry type")


def _parse_vertices(points: Any) -> NDArray[np.float64]:
    vertices = np.array([point[:2] for point in points], np.float64)
    if vertices.shape[1:] != (2,) or not (abs(vertices) < 1e15).all():
        raise ValueError("coordinates must be pairs of numbers")
    return vertices


def _read_feature_labels(
    features: Mapping[int, Any], label_field: str | None, name: str
) -> dict[int, str]:
    records = {number: feature.get("properties") or {} for number, feature in features.items()}
    keys = {key.strip().lower(): key for record in records.values() for key in record}
    available = ", ".join(keys.values()) or "none"
    if label_field is None:
        standard_keys = [key for key in _CLASS_PROPERTIES if key in keys]
        candidates = standard_keys[:1] or [key for key in keys if key not in _ID_PROPERTIES]
        if len(candidates) != 1:
            raise BadFileError(name, f"use --label-field to name the class property: {available}")
        (label_field,) = candidates
    elif label_field.lower() not in keys:
        raise BadFileError(name, f"no feature has the property {label_field!r}, only: {available}")
    labels = {}
    for feature_number, record in records.items():
        value = {key.strip().lower(): record[key] for key in record}.get(label_field.lower())
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        is_missing = isinstance(value, float) and math.isnan(value)
        if isinstance(value, str | int | float) and str(value).strip() and not is_missing:
            labels[feature_number] = unicodedata.normalize("NFC", " ".join(str(value).split()))
    return labels


def _unify_label_spellings(labels: dict[int, str], job: Job) -> dict[int, str]:
    """Replace labels that differ only in case with their most frequent spelling."""
    spellings = defaultdict(list)
    for label, _ in Counter(labels.values()).most_common():
        spellings[normalise_label(label)].append(label)
    for canonical, *others in spellings.values():
        if others:
            job.note(f"Merged {', '.join(map(repr, others))} into the class {canonical!r}.")
    return {number: spellings[normalise_label(label)][0] for number, label in labels.items()}


def project_to_scene(layer: ShapeLayer, scene: Raster, name: str) -> tuple[list[Shape], str]:
    """Return the shapes that intersect ``scene``, in pixels, and an error message if none does.

    Without a coordinate system, GeoJSON specifies WGS 84, but GIS tools also save in the scene's.
    """
    (shapes, crs), geotags, size = layer, scene.geotags, (scene.width, scene.height)
    edges, lengths = np.vstack([shape.edges for shape in shapes]), [len(s.edges) for s in shapes]
    matrix, code = geo.get_affine_transform(geotags), geo.get_epsg_code(geotags)
    is_warped, is_in_degrees = geo.is_warped(geotags), bool((abs(edges) <= (180, 90)).all())
    scene_crs = f"EPSG:{code}" if code else "its own system"
    if matrix is None or not np.linalg.det(matrix):
        if not is_warped and shapes[1:] and np.ptp(edges, axis=(0, 1)).max() < 2:
            raise BadFileError(name, "seems to be in degrees, but the scene has no georeferencing")
        # GIS tools place an image without georeferencing at negative y.
        mean_y = np.mean([shape.edges[..., 1].mean() for shape in shapes])
        matrix, scene_crs = np.diag([1.0, -1.0 if mean_y < 0 else 1.0, 1.0]), "pixels"

    def select_inside(source_crs: str, is_warped: bool = is_warped) -> list[Shape]:
        points, match = edges, re.fullmatch(r"[\w:]*EPSG:[\d.:]*?(\d+)", source_crs)
        is_scene_crs = not source_crs or (match and int(match[1]) == code)
        if is_warped or not (is_scene_crs or scene_crs == "pixels" or not geo.has_crs(geotags)):
            points = gdal.transform_to_pixels(edges, source_crs, geotags, name)
        else:
            points = (points - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T
        return [
            replace(shape, edges=part)
            for shape, part in zip(shapes, np.split(points, np.cumsum(lengths)[:-1]), strict=True)
            if np.isfinite(part).all()
            and (part.max(axis=(0, 1)) >= 0).all()
            and (part.min(axis=(0, 1)) < size).all()
        ]

    inside = select_inside(re.sub(r".*OGC:[\d.:]*CRS84$", _WGS84, crs))
    if not inside and not crs and is_in_degrees:
        inside = select_inside(_WGS84)
    elif not inside and not crs and is_warped:
        inside = select_inside("", is_warped=False)
    corners = edges[0, 0], matrix[:2, 2], matrix[:2] @ (*size, 1)
    first, origin, opposite = (f"({x:.8g}, {y:.8g})" for x, y in corners)
    extent = "" if is_warped else f", which extends from {origin} to {opposite} in {scene_crs}"
    error = (
        f"no shape lies in the scene{extent}; the first shape is at {first}. "
        "Export them in the scene's coordinates"
    )
    return inside, "" if inside else error
