"""The label rasters of a set of images, which share one legend."""

import fcntl
import os
from collections.abc import Mapping

import numpy as np

from hexsym.images.discovery import find_images
from hexsym.images.palette import get_class_colour
from hexsym.images.raster import open_raster
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.editable_labels import EditableLabels, read_label_legend
from hexsym.segmentation.legend import Legend, format_colour, parse_colour
from hexsym.segmentation.map_writer import list_image_stems
from hexsym.segmentation.vector_shapes import normalise_label

MAX_CLASS_COUNT = 254
_MAX_NAME_LENGTH = 60

type _Classes = Mapping[int, tuple[str, str]]
"""The name and colour of each class, by pixel value."""


class LabelDirectory:
    """Stores the labels of each image as ``STEM.tif``. It is locked until :meth:`close`.

    Attributes:
        images: The image paths. An image is identified by its index here.
        stems: Each image's relative path, without the extension.
        labels: The label rasters that exist or are being edited, by image index.
    """

    def __init__(self, source: FilePath, directory: FilePath, job: Job) -> None:
        if os.path.isdir(source):
            stems = list_image_stems(source, [directory], job)
        else:
            open_raster(source).close()
            stems = {os.fspath(source): os.path.splitext(os.path.basename(source))[0]}
        self.images, self.stems, self.path = [*stems], [*stems.values()], os.fspath(directory)
        self.labels: dict[int, EditableLabels] = {}
        self._classes: _Classes = {}
        os.makedirs(directory, exist_ok=True)
        self._descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._load_labels()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise BadFileError(directory, "is in use by another hexsym annotate") from None
            raise

    def close(self) -> None:
        """Release the directory's lock."""
        os.close(self._descriptor)

    @property
    def legend(self) -> Legend:
        """The classes, in order of value."""
        return _make_legend(self._classes)

    def get_labels(self, image_index: int) -> EditableLabels:
        """Return an image's labels. Their file is created by the first change."""
        if image_index not in self.labels:
            path = os.path.join(self.path, f"{self.stems[image_index]}.tif")
            with open_raster(self.images[image_index]) as raster:
                shape, geotags = (raster.height, raster.width), raster.geotags
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self.labels[image_index] = EditableLabels(path, shape, geotags)
        return self.labels[image_index]

    def set_class(self, value: int | None, name: str, colour: str | None) -> None:
        """Change the class with pixel ``value``, or add a class if it is None."""
        name = " ".join(name.split())
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise BadInputError(
                f"expected a class name of 1 to {_MAX_NAME_LENGTH} characters, got {name[:80]!r}"
            )
        for other_value, (other_name, _) in self._classes.items():
            if other_value != value and normalise_label(other_name) == normalise_label(name):
                raise BadInputError(f"a class named {other_name!r} already exists")
        if value is None:
            free_values = set(range(1, MAX_CLASS_COUNT + 1)) - self._classes.keys()
            if not free_values:
                raise BadInputError(f"at most {MAX_CLASS_COUNT} classes are supported")
            value = min(free_values)
        colour = parse_colour(colour) if colour else format_colour(get_class_colour(value - 1))
        self._save_classes({**self._classes, value: (name, colour)})

    def remove_class(self, value: int) -> None:
        """Remove a class that labels no pixel."""
        for index, labels in self.labels.items():
            if any(np.any(labels.read_tile(tile) == value) for tile in labels.tiles):
                name = self._classes[value][0]
                raise BadInputError(f"erase the strokes of {name!r} in {self.stems[index]} first")
        self._save_classes({key: entry for key, entry in self._classes.items() if key != value})
        for labels in self.labels.values():
            labels.clear_history()

    def _save_classes(self, classes: _Classes) -> None:
        """Rewrite each file's legend. Without any file, an empty raster stores the classes."""
        stored = [labels for labels in self.labels.values() if os.path.exists(labels.path)]
        for labels in stored or [next(iter(self.labels.values()), None) or self.get_labels(0)]:
            labels.save(_make_legend(classes))
        self._classes = classes

    def _load_labels(self) -> None:
        """Read the images' existing masks, and merge their legends."""
        indices = {stem: index for index, stem in enumerate(self.stems)}
        classes: dict[int, tuple[str, str]] = {}
        for path in find_images(self.path, job=Job(on_problem=lambda _: None)):
            stem = os.path.splitext(os.path.relpath(path, self.path))[0]
            if stem not in indices:
                continue
            legend = read_label_legend(path)
            for value, name, colour in zip(
                legend.values, legend.labels, legend.colours, strict=True
            ):
                if (other_name := classes.setdefault(value, (name, colour))[0]) != name:
                    raise BadFileError(
                        path, f"its value {value} is {name!r}, but {other_name!r} in another mask"
                    )
            self.get_labels(indices[stem])
        self._classes = classes


def _make_legend(classes: _Classes) -> Legend:
    values = tuple(sorted(classes))
    names, colours = (tuple(classes[value][field] for value in values) for field in (0, 1))
    return Legend(names, values, colours)
