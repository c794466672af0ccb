"""Scene annotations from label rasters or vector shapes, and sampling of annotated pixels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hexsym.images.files import get_extension
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source, get_source_name
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.background_class import infer_zero_is_class
from hexsym.segmentation.label_pairing import pair_labels
from hexsym.segmentation.label_rasters import (
    UNLABELLED,
    RasterAnnotations,
    assign_background,
    reconcile_palettes,
)
from hexsym.segmentation.vector_files import VECTOR_EXTENSIONS, read_vector_file
from hexsym.segmentation.vector_shapes import (
    Shape,
    ShapeLayer,
    project_to_scene,
    read_shapes,
)

type AnnotationSource = Source | Mapping[str, Any]
"""A label raster, a vector file, a directory of either, or parsed GeoJSON."""
Codes = NDArray[np.int32]

MAX_CLASS_COUNT = 255
_CONFLICTING = -2
_STRIP_PIXELS = 1 << 17


class Annotations(Protocol):
    """The class code of each pixel of a scene."""

    name: str
    labels: dict[int, str]
    """The name of each class, by its code."""

    def iterate_strips(self, strip_height: int) -> Iterator[Codes]:
        """Yield the codes (strip_height, width) from the top; one not in ``labels`` is no class."""


class AnnotatedImage(NamedTuple):
    """An image and its annotations."""

    source: Source
    annotations: Annotations


def open_annotated_images(
    source: Source | Sequence[Source],
    labels: AnnotationSource | Sequence[AnnotationSource],
    label_field: str | None,
    job: Job,
    zero_is_class: bool | None = None,
) -> list[AnnotatedImage]:
    """Open the annotations of a scene, a list of scenes, or a directory of images.

    Images without a labelled pixel are omitted. Classes correspond between images by name.

    Args:
        labels: One or more label sources, which are merged; see :func:`.pair_labels`.
        label_field: The attribute of vector labels that holds the class.
        zero_is_class: Whether 0 in a label raster is a class. By default it is estimated.

    Raises:
        BadFileError: If labels do not match their image, or have no class or too many.
    """
    opened: list[tuple[Source, list[Annotations]]] = []
    for image, label_sources in pair_labels(source, labels, job):
        with open_raster(image) as raster:
            parts = [_open_label_source(item, raster, label_field, job) for item in label_sources]
        opened.append((image, parts))
    first_name = opened[0][1][0].name
    masks = [
        (image, part)
        for image, parts in opened
        for part in parts
        if isinstance(part, RasterAnnotations)
    ]
    shapes = [part for _, parts in opened for part in parts if isinstance(part, _VectorAnnotations)]
    if label_field is not None and not shapes:
        raise BadFileError(first_name, "a label raster has no properties; omit --label-field")
    class_names = {name for _, parts in opened for part in parts for name in part.labels.values()}
    _validate_class_count(class_names - {"0"}, first_name)
    reconcile_palettes([mask for _, mask in masks])
    if zero_is_class is None:
        zero_is_class = infer_zero_is_class(masks, job)
    assign_background([mask for _, mask in masks], zero_is_class)
    if shapes and not masks and all(part.outside_error for part in shapes):
        raise BadFileError(shapes[0].name, shapes[0].outside_error)
    images = []
    for image, parts in opened:
        if parts := [part for part in parts if part.labels]:
            images.append(
                AnnotatedImage(image, _MergedAnnotations(parts) if parts[1:] else parts[0])
            )
    if not images:
        raise BadFileError(first_name, "has no labelled pixel: 0 and no-data are not classes")
    _validate_class_count({n for _, item in images for n in item.labels.values()}, first_name)
    return images


def _validate_class_count(class_names: set[str], name: str) -> None:
    if len(class_names) > MAX_CLASS_COUNT:
        raise BadFileError(
            name,
            f"has {len(class_names):,} classes ({', '.join(sorted(class_names)[:3])}, ...), but "
            f"the maximum is {MAX_CLASS_COUNT}; they may be the identifiers of objects",
        )


def _open_label_source(
    labels: AnnotationSource, scene: Raster, label_field: str | None, job: Job
) -> Annotations:
    name = "<GeoJSON>" if isinstance(labels, Mapping) else get_source_name(labels)
    extension = get_extension(name)
    if isinstance(labels, Mapping) or extension in VECTOR_EXTENSIONS:
        document = labels if isinstance(labels, Mapping) else read_vector_file(name)
        return _VectorAnnotations(name, read_shapes(document, name, label_field, job), scene, job)
    if extension in (".dbf", ".shx", ".prj"):
        raise BadFileError(name, "expected the .shp file of the shapefile")
    if extension in (".jpg", ".jpeg"):
        raise BadFileError(name, "JPEG changes the values of labels; save them as PNG or TIFF")
    return RasterAnnotations(labels, scene, job)


class _VectorAnnotations:
    """Rasterises shapes. Lines and points take precedence over polygons.

    Pixels where shapes of equal precedence and different classes overlap are unlabelled.

    Attributes:
        outside_error: If no shape lies in the scene, a message that gives the positions of both.
    """

    def __init__(self, name: str, layer: ShapeLayer, scene: Raster, job: Job) -> None:
        classes, height, width = {shape.label for shape in layer.shapes}, scene.height, scene.width
        _validate_class_count(classes, name)
        shapes, self.outside_error = project_to_scene(layer, scene, name)
        if shapes and (outside_count := len(layer.shapes) - len(shapes)):
            job.note(f"Skipped the shapes of {name} that lie outside the scene: {outside_count:,}.")
        self.name, self._height, self._width = name, height, width
        self.labels = dict(enumerate(sorted(classes))) if shapes else {}
        codes = {label: code for code, label in self.labels.items()}
        self._polygons, points = list[tuple[Shape, int]](), [np.empty((0, 3), np.intp)]
        for shape in shapes:
            if (traced := shape.rasterise_edges(height, width)) is None:
                self._polygons.append((shape, codes[shape.label]))
            else:
                points.append(np.insert(traced[:, ::-1], 2, codes[shape.label], axis=1))
        self._points = np.unique(np.vstack(points), axis=0)
        duplicates = np.flatnonzero(~np.diff(self._points[:, :2], axis=0).any(axis=1))
        self._points[[duplicates, duplicates + 1], 2] = _CONFLICTING

    def iterate_strips(self, strip_height: int) -> Iterator[Codes]:
        y_coordinates = [polygon.edges[:, 0, 1] for polygon, _ in self._polygons]
        tops, bottoms = np.reshape([(y.min(), y.max()) for y in y_coordinates], (-1, 2)).T
        for top in range(0, self._height, strip_height):
            bottom = min(top + strip_height, self._height)
            strip = np.full((bottom - top, self._width), UNLABELLED, np.int32)
            for index in np.flatnonzero((tops < bottom) & (bottoms > top)):
                polygon, code = self._polygons[index]
                columns, inside = polygon.rasterise_interior(top, bottom, self._width)
                _paint_class(strip[:, columns], inside, code)
            y, x, codes = self._points[slice(*np.searchsorted(self._points[:, 0], [top, bottom]))].T
            strip[y - top, x] = codes
            yield strip


class _MergedAnnotations:
    """Unites the annotations of one image by class name. Conflicting pixels are unlabelled."""

    def __init__(self, parts: Sequence[Annotations]) -> None:
        self.name, self.parts = " and ".join(part.name for part in parts), parts
        self.labels = dict(enumerate(sorted({n for part in parts for n in part.labels.values()})))

    def iterate_strips(self, strip_height: int) -> Iterator[Codes]:
        codes = {label: code for code, label in self.labels.items()}
        iterators = (part.iterate_strips(strip_height) for part in self.parts)
        for strips in zip(*iterators, strict=True):
            merged = np.full(strips[0].shape, UNLABELLED, np.int32)
            for part, strip in zip(self.parts, strips, strict=True):
                for part_code, label in part.labels.items():
                    _paint_class(merged, strip == part_code, codes[label])
            yield merged


def list_source_names(annotations: Annotations) -> list[str]:
    """Return the name of each label source that ``annotations`` unites."""
    parts = annotations.parts if isinstance(annotations, _MergedAnnotations) else [annotations]
    return [part.name for part in parts]


def _paint_class(strip: Codes, mask: NDArray[np.bool_], code: int) -> None:
    strip[mask & (strip == UNLABELLED)] = code
    strip[mask & (strip != code)] = _CONFLICTING


def iterate_class_strips(annotations: Annotations, width: int) -> Iterator[tuple[int, Indices]]:
    """Yield each strip's top row and its indices into the sorted labels; -1 where unlabelled."""
    codes = np.array(sorted(annotations.labels), np.intp)
    sorted_labels = sorted(annotations.labels.values())
    classes = np.array([sorted_labels.index(annotations.labels[code]) for code in codes.tolist()])
    strip_height = max(_STRIP_PIXELS // width, 1)
    for strip_index, strip in enumerate(annotations.iterate_strips(strip_height)):
        class_indices, is_labelled = np.full(strip.shape, -1), strip >= 0
        code_indices = np.searchsorted(codes, strip[is_labelled]).clip(max=len(codes) - 1)
        is_class = codes[code_indices] == strip[is_labelled]
        class_indices[is_labelled] = np.where(is_class, classes[code_indices], -1)
        yield strip_index * strip_height, class_indices
