"""Measurement of the connected objects of a class map, strip by strip."""

import contextlib
import csv
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.tables import escape_formula
from hexsym.hexagonal.regions import label_graph_components
from hexsym.images.geo.georeferencing import get_affine_transform
from hexsym.images.raster import open_raster
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import OBJECT_TABLE_HEADER, write_output
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.map_writer import TextureMap

_STRIP_PIXELS = 1 << 15
_REDUCTIONS = {
    "value": np.maximum,
    "area": np.add,
    "x_sum": np.add,
    "y_sum": np.add,
    "left": np.minimum,
    "top": np.minimum,
    "right": np.maximum,
    "bottom": np.maximum,
}
"""How each field of an object combines the same field of its parts."""
_OBJECT_DTYPE = np.dtype([(name, np.int64) for name in _REDUCTIONS])

type Objects = NDArray[np.void]
"""Records with the fields of ``_REDUCTIONS``. ``right`` and ``bottom`` are exclusive."""


def iterate_objects(strips: Iterable[NDArray[Any]]) -> Iterator[Objects]:
    """Yield the 8-connected components of equal value in ``strips`` (rows, width), once complete.

    Between strips, only the last row and the components that reach it are retained.

    >>> strips = np.array([[[1, 0, 1]], [[1, 1, 1]]])
    >>> np.concatenate([*iterate_objects(strips)])[["value", "area"]].tolist()
    [(0, 1), (1, 5)]
    """
    open_objects = last_runs = np.empty(0, _OBJECT_DTYPE)
    last_indices, top = np.empty(0, np.intp), 0
    for strip in strips:
        runs = _encode_runs(strip, top)
        top += len(strip)
        # The graph's nodes are the open objects, followed by this strip's runs.
        nodes = np.append(last_indices, len(open_objects) + np.arange(len(runs)))
        upper, lower = _find_adjacent_runs(np.append(last_runs, runs), strip.shape[1])
        parts = np.append(open_objects, runs)
        components = label_graph_components(len(parts), nodes[upper], nodes[lower])
        objects = _merge_parts(parts, components)
        is_open, is_last = objects["bottom"] == top, runs["bottom"] == top
        yield objects[~is_open]
        last_indices = (np.cumsum(is_open) - 1)[components[len(open_objects) :][is_last]]
        open_objects, last_runs = objects[is_open], runs[is_last]
    yield open_objects


def _encode_runs(strip: NDArray[Any], top: int) -> Objects:
    """Return each horizontal run of equal values as an object, in row-major order."""
    is_start = np.ones(strip.shape, bool)
    is_start[:, 1:] = strip[:, 1:] != strip[:, :-1]
    starts = np.flatnonzero(is_start)
    lengths, (rows, lefts) = np.diff(starts, append=strip.size), np.divmod(starts, strip.shape[1])
    x_sums, y = lengths * (2 * lefts + lengths - 1) // 2, top + rows
    fields = strip[rows, lefts], lengths, x_sums, lengths * y, lefts, y, lefts + lengths, y + 1
    return np.stack(fields, axis=1, dtype=np.int64).view(_OBJECT_DTYPE).ravel()


def _find_adjacent_runs(runs: Objects, width: int) -> tuple[Indices, Indices]:
    """Return the indices (upper, lower) of 8-adjacent runs of equal value in complete rows."""
    lengths = runs["area"]
    indices = np.repeat(np.arange(len(runs)), lengths).reshape(-1, width)
    rows, lefts = runs["top"] - runs["top"][0], runs["left"]
    # Of two adjacent runs, one starts directly or diagonally next to a pixel of the other.
    sources, targets = [], []
    for row_offset in -1, 1:
        inside = np.flatnonzero((rows + row_offset >= 0) & (rows + row_offset < len(indices)))
        for columns in lefts[inside], np.maximum(lefts[inside] - 1, 0):
            neighbours = indices[rows[inside] + row_offset, columns]
            is_edge = runs["value"][inside] == runs["value"][neighbours]
            sources.append(inside[is_edge])
            targets.append(neighbours[is_edge])
    return np.concatenate(sources), np.concatenate(targets)


def _merge_parts(parts: Objects, components: Indices) -> Objects:
    order = np.argsort(components, kind="stable")
    starts = np.flatnonzero(np.diff(components[order], prepend=-1))
    objects = np.empty(len(starts), _OBJECT_DTYPE)
    for name, reduction in _REDUCTIONS.items():
        objects[name] = reduction.reduceat(parts[name][order], starts)
    return objects


def _compute_columns(objects: Objects, texture_map: TextureMap) -> list[list[Any]]:
    """Return the table's columns from ``pixels`` on. Positions are in pixels of the image."""
    grid = texture_map.grid
    (y_stride, x_stride), (y_corner, x_corner) = grid.stride, grid.corner
    cell_counts, left, top = objects["area"], objects["left"], objects["top"]
    x, y = objects["x_sum"] / cell_counts + 0.5, objects["y_sum"] / cell_counts + 0.5
    pixel_counts = cell_counts * y_stride * x_stride
    touches_border = (left == 0) | (objects["right"] == grid.shape[1])
    touches_border |= (top == 0) | (objects["bottom"] == grid.shape[0])
    columns = [
        pixel_counts,
        np.sqrt(4 / np.pi * pixel_counts).round(2),
        (x_corner + x * x_stride).round(2),
        (y_corner + y * y_stride).round(2),
        np.rint(x_corner + left * x_stride).astype(int),
        np.rint(y_corner + top * y_stride).astype(int),
        (objects["right"] - left) * x_stride,
        (objects["bottom"] - top) * y_stride,
        touches_border.astype(int),
    ]
    geotags, missing = grid.compute_map_geotags(), [np.full(len(objects), None)] * 2
    if texture_map.cell_areas is None:
        columns += missing
    else:
        areas = cell_counts * texture_map.cell_areas.interpolate(x - 0.5, y - 0.5)
        columns += [areas.round(6), np.sqrt(4 / np.pi * areas).round(4)]
    matrix = get_affine_transform(geotags)
    columns += missing if matrix is None else [*(matrix[:2] @ [x, y, np.ones_like(x)]).round(8)]
    return [column.tolist() for column in columns]


@contextlib.contextmanager
def write_object_table(
    path: FilePath,
) -> Iterator[Callable[[str, FilePath, TextureMap], dict[str, int]]]:
    """Yield a function that appends the objects of a class map to the CSV file ``path``.

    The function takes the image's name, the path of its PNG or TIFF map and the map's summary, and
    returns the number of objects by class.
    """
    if os.path.splitext(path)[1].lower() != ".csv":
        raise BadFileError(path, "an object table's name must end in .csv")

    def add_objects(name: str, map_path: FilePath, texture_map: TextureMap) -> dict[str, int]:
        assert texture_map.legend
        labels, counts = texture_map.legend.names, Counter[int]()
        prefixes = {
            value: (escape_formula(name), escape_formula(label), value)
            for value, label in labels.items()
        }
        with open_raster(map_path, as_stored=True) as raster:
            bands = raster.bands(max(_STRIP_PIXELS // raster.width, 1))
            for batch in iterate_objects(band.pixels[..., 0] for band in bands):
                objects = batch[np.isin(batch["value"], list(labels))]
                counts.update(values := objects["value"].tolist())
                rows = zip(values, *_compute_columns(objects, texture_map), strict=True)
                writer.writerows((*prefixes[value], *cells) for value, *cells in rows)
        return {label: counts[value] for value, label in labels.items()}

    with write_output(path, "object table") as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        text.write(f"{OBJECT_TABLE_HEADER}\n")
        writer = csv.writer(text, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        try:
            yield add_objects
        finally:
            text.detach()
