"""Assembly of map blocks into output files, class counts and a preview."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.discovery import find_images
from hexsym.images.geo.areas import GroundAreas, measure_ground_areas
from hexsym.images.source import Source, get_source_paths
from hexsym.images.writer import Grid, Layer, validate_map_path, write_map
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import check_not_input
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.legend import Legend

Layers = dict[str, NDArray[Any]]

MAX_PREVIEW_SIZE = 768
"""Maximum height and width of the preview of a map that is written to a file."""
CLASS_SIDECARS, CLUSTER_SIDECARS = ("unknown", "belief"), ("unknown", "ambiguity")
_NO_DATA = 255
_UNKNOWN_PALETTE = np.full((256, 3), 255, np.uint8)
_UNKNOWN_PALETTE[1] = 255, 0, 255
_SIDECAR_LAYERS: dict[str, tuple[Layer, int]] = {
    "unknown": (Layer("unknown", np.uint8, _NO_DATA, _UNKNOWN_PALETTE, ("familiar", "unknown")), 1),
    "belief": (Layer("belief, per cent", np.uint8, _NO_DATA), 100),
    "ambiguity": (Layer("ambiguity, per cent", np.uint8, _NO_DATA), 100),
}
"""Layers that are written to sidecar files of a PNG or TIFF class map, with their scale factors."""


@dataclass(frozen=True, kw_only=True)
class ClassLayer(Layer):
    """A layer of class indices, which are written to a file as the values of ``legend``."""

    legend: Legend


def make_class_layer(legend: Legend) -> ClassLayer:
    """Return the layer "labels". Its no-data index is the maximum of its type."""
    dtype = np.min_scalar_type(len(legend.labels))
    return ClassLayer("labels", dtype, np.iinfo(dtype).max, legend=legend)


@dataclass(frozen=True, repr=False)
class TextureMap:
    """A map, or a subsampled preview of a map that was written to a file.

    Attributes:
        grid: The map's shape, and the position of its cells in the image.
        layers: Arrays (rows, columns) by name, subsampled by ``step`` on both axes.
        step: 1, unless a large map was written to a file.
        labels: Class names. The layer "labels" holds indices into them.
        counts: Number of cells by predicted label.
        unknown: Number of out-of-distribution cells.
        empty: Number of no-data cells.
        unknown_counts: Number of out-of-distribution cells by predicted label.
        unit: Name of a cell: "pixel", "cell" for several pixels, or "tile".
        legend: Each class's colour, and its value in a map file. None for a similarity map.
        hectares: Ground area by predicted label; None without georeferencing.
        cell_areas: The ground area of each cell, likewise.
    """

    grid: Grid
    layers: Layers
    step: int
    labels: tuple[str, ...]
    counts: dict[str, int]
    unknown: int
    empty: int
    unknown_counts: dict[str, int]
    unit: str
    legend: Legend | None = None
    hectares: dict[str, float] | None = None
    cell_areas: GroundAreas | None = None

    @property
    def fractions(self) -> dict[str, float]:
        """Each label's fraction of the cells that have data, including its unknown cells."""
        total = max(sum(self.counts.values()), 1)
        return {label: count / total for label, count in self.counts.items()}

    def __repr__(self) -> str:
        return f"<TextureMap of {self.grid.shape} {self.unit}s: {', '.join(self.layers)}>"


def get_sidecar_paths(out: FilePath, names: Iterable[str] = CLASS_SIDECARS) -> dict[str, str]:
    """Return the sidecar file paths of the class map ``out``, by layer name. HDF5 has none.

    >>> get_sidecar_paths("cover.tif")
    {'unknown': 'cover.unknown.tif', 'belief': 'cover.belief.tif'}
    """
    stem, extension = os.path.splitext(out)
    is_hdf5 = extension.lower() in (".h5", ".hdf5")
    return {} if is_hdf5 else {name: f"{stem}.{name}{extension}" for name in names}


def validate_outputs(paths: Iterable[FilePath], image: Source, model: object = None) -> None:
    """Raise an error for an output path that is an input or has an unsupported format."""
    for path in paths:
        check_not_input(path, [*get_source_paths(image), model])
        validate_map_path(path)


def list_image_stems(
    directory: FilePath, output_directories: Iterable[FilePath], job: Job
) -> dict[str, str]:
    """Return the relative path without its extension, by path, of each image in ``directory``.

    The stems are unique, so they can name files in ``output_directories``, which are not searched.
    """
    root, excluded_prefixes = os.path.realpath(directory), []
    for output_directory in output_directories:
        if (real_path := os.path.realpath(output_directory)) == root:
            raise BadFileError(output_directory, "contains the images; choose another directory")
        if real_path.startswith(root + os.sep):
            excluded_prefixes.append(real_path + os.sep)
    images_by_stem: dict[str, str] = {}
    for path in find_images(directory, exclude=(".*", "__MACOSX"), job=job):
        if not os.path.realpath(path).startswith(tuple(excluded_prefixes)):
            stem = os.path.splitext(os.path.relpath(path, directory))[0]
            if images_by_stem.setdefault(stem, path) != path:
                raise BadFileError(path, f"has the same stem as {images_by_stem[stem]}; rename one")
    if not images_by_stem:
        raise BadFileError(directory, "contains no image")
    return {path: stem for stem, path in images_by_stem.items()}


def assemble_map(
    blocks: Iterable[tuple[Box, Sequence[NDArray[Any]]]],
    layers: Sequence[Layer],
    grid: Grid,
    out: FilePath | None,
    metadata: Mapping[str, Any],
    unit: str,
    job: Job | None = None,
) -> TextureMap:
    """Build a map from ``blocks``, each a validity mask followed by the values of ``layers``.

    A PNG or TIFF ``out`` gets only the first layer and, for a class map, sidecar files.
    """
    legend = layers[0].legend if isinstance(layers[0], ClassLayer) else None
    labels = legend.labels if legend else ()
    step = 1 if out is None else -(-max(grid.shape) // MAX_PREVIEW_SIZE)
    shape = [-(-length // step) for length in grid.shape]
    preview = {layer.name: np.zeros(shape, layer.dtype) for layer in layers}
    counts, empty_count = np.zeros((2, len(labels)), np.intp), 0
    cell_areas, areas = None, np.zeros(len(labels))
    if labels:
        cell_areas = measure_ground_areas(
            grid.compute_map_geotags(), grid.shape, job.note if job else None
        )
    with contextlib.ExitStack() as stack:
        write = out and stack.enter_context(_open_outputs(out, layers, grid, metadata, legend))
        for box, (occupied, *arrays) in blocks:
            values = dict(zip(preview, arrays, strict=True))
            if write:
                write(values, occupied)
            empty_count += occupied.size - int(np.count_nonzero(occupied))
            if labels:
                row_counts = _count_by_row(values["labels"], len(labels))
                counts[0] += row_counts.sum(axis=0)
                counts[1] += np.bincount(values["labels"][values["unknown"]], minlength=len(labels))
            if cell_areas:  # The scale is nearly constant along a row of a block.
                x, y = box.x + (box.width - 1) / 2, np.arange(box.y, box.bottom)
                areas += cell_areas.interpolate(x, y) @ row_counts
            _add_to_preview(preview, values, box, step, unit == "tile")
    label_counts, unknown_counts = (dict(zip(labels, row, strict=True)) for row in counts.tolist())
    totals = label_counts, int(counts[1].sum()), empty_count, unknown_counts
    hectares = dict(zip(labels, (areas / 1e4).tolist(), strict=True)) if cell_areas else None
    return TextureMap(grid, preview, step, labels, *totals, unit, legend, hectares, cell_areas)


@contextlib.contextmanager
def _open_outputs(
    out: FilePath,
    layers: Sequence[Layer],
    grid: Grid,
    metadata: Mapping[str, Any],
    legend: Legend | None,
) -> Iterator[Callable[[Layers, NDArray[np.bool_]], None]]:
    """Yield a function that appends a block's layers, given its validity mask, to all files."""
    names = [layer.name for layer in layers if legend and layer.name in _SIDECAR_LAYERS]
    written_layers = [*layers] if validate_map_path(out) == "HDF5" else [layers[0]]
    if legend:
        written_layers[0] = layer = legend.make_layer()
        metadata = {**metadata} | legend.to_dict()
        value_table = np.array([*legend.values, layer.nodata], layer.dtype)
    with contextlib.ExitStack() as stack:
        write = stack.enter_context(write_map(out, written_layers, grid, metadata))
        sidecar_writers = {
            name: stack.enter_context(write_map(path, [_SIDECAR_LAYERS[name][0]], grid))
            for name, path in get_sidecar_paths(out, names).items()
        }

        def write_block(values: Layers, occupied: NDArray[np.bool_]) -> None:
            first, *others = (values[layer.name] for layer in written_layers)
            write([value_table.take(first, mode="clip") if legend else first, *others])
            for name, write_sidecar in sidecar_writers.items():
                scaled = np.rint(values[name] * np.float32(_SIDECAR_LAYERS[name][1]))
                write_sidecar([np.where(occupied, scaled, _NO_DATA)])

        yield write_block


def _count_by_row(indices: NDArray[Any], class_count: int) -> NDArray[np.intp]:
    """Return the cell counts (rows, classes) of ``indices``, in which no-data is out of range."""
    bin_count = class_count + 1
    bins = np.minimum(indices, class_count) + bin_count * np.arange(len(indices))[:, None]
    return np.bincount(bins.ravel(), minlength=len(bins) * bin_count).reshape(-1, bin_count)[:, :-1]


def _add_to_preview(preview: Layers, values: Layers, box: Box, step: int, tiled: bool) -> None:
    for name, layer in preview.items():
        subsampled = values[name][-box.y % step :: step, -box.x % step :: step]
        target = layer[Box(-(-box.x // step), -(-box.y // step), *subsampled.shape[::-1]).slices]
        if name == "unknown" and tiled:  # Max-pool, so that a single anomalous tile stays visible.
            y, x = values[name].nonzero()
            layer[(y + box.y) // step, (x + box.x) // step] = True
        else:
            target[:] = subsampled
