"""Map accuracy, against reference annotations or by cross-validation over regions."""

import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.learning.accuracy import Evaluation, Mistake
from hexsym.learning.folds import Indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym.segmentation.annotations import (
    Annotations,
    iterate_class_strips,
)
from hexsym.segmentation.dataset import make_no_data_error
from hexsym.segmentation.map_writer import TextureMap, get_sidecar_paths
from hexsym.segmentation.provenance import get_training_positions
from hexsym.segmentation.vector_shapes import normalise_label

NO_DATA_LABEL = "(no data)"
"""The predicted label of a class whose annotated pixels are all no-data."""
TRAINING_LABELS_WARNING = (
    "These labels include the model's training labels, so the accuracy is overestimated. Test on "
    "other labels, or omit --model to cross-validate."
)
_BOX_SIZE = 64
"""Side length of the boxes that show a saved model's mistakes."""


@dataclass(frozen=True)
class MapMistake(Mistake):
    """A box that contains mislabelled pixels of one class. ``belief`` is NaN for a saved model.

    Attributes:
        mask: True at the pixels of the box that are ``truth`` but were predicted as ``label``.
    """

    mask: NDArray[np.bool_] = field(repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class MapAccuracy(Evaluation):
    """An :class:`Evaluation` of the pixels of a regularised map.

    The last label may be :data:`NO_DATA_LABEL`. The candidate statistics are available only from
    cross-validation, and the attributes from ``preview`` on only for a saved model.

    Attributes:
        without_data: Number of annotated pixels that were skipped as no-data.
        preview: A preview of the map of the least accurate image.
        image_accuracies: The accuracy of each image, by name, in ascending order.
        mapped_counts, mapped_hectares: The extent of each class in all maps. Hectares need every
            image to be georeferenced.
        training_images: The images whose tested pixels include some of the model's training pixels.
    """

    without_data: int = 0
    preview: TextureMap | None = field(default=None, repr=False)
    image_accuracies: dict[str, float] = field(default_factory=dict, repr=False)
    mapped_counts: dict[str, int] = field(default_factory=dict, repr=False)
    mapped_hectares: dict[str, float] = field(default_factory=dict, repr=False)
    training_images: tuple[str, ...] = ()

    @property
    def mean_iou(self) -> float:
        """The mean intersection over union of the classes that have tested pixels."""
        return float(np.mean([row["iou"] for row in self.classes.values() if row["examples"]]))

    @property
    def kappa(self) -> float:
        """Cohen's kappa, or NaN if chance agreement is 1."""
        fractions = self.confusion / self.confusion.sum()
        chance = float(fractions.sum(axis=0) @ fractions.sum(axis=1))
        return (self.accuracy - chance) / (1 - chance) if chance < 1 else math.nan

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        return {name: row for name, row in super().per_class.items() if name != NO_DATA_LABEL}

    @property
    def classes(self) -> dict[str, dict[str, Any]]:
        """:attr:`per_class` with producer's and user's accuracy, IoU and, for a saved model, each
        class's mapped cell count, fraction and area in hectares.
        """
        classes = self.per_class
        for name, row in classes.items():
            row |= {"producers_accuracy": row["recall"], "users_accuracy": row["precision"]}
            row["iou"] = row["f1"] and row["f1"] / (2 - row["f1"])
            if self.mapped_counts:
                row["mapped"] = self.mapped_counts.get(name, 0)
                row["share"] = row["mapped"] / max(sum(self.mapped_counts.values()), 1)
                row["hectares"] = self.mapped_hectares.get(name)
        return classes

    def to_dict(self) -> dict[str, Any]:
        names = (
            "classes",
            "kappa",
            "mean_iou",
            "without_data",
            "image_accuracies",
            "training_images",
        )
        return super().to_dict() | {name: getattr(self, name) for name in names}

    def format_class_table(self) -> tuple[list[str], list[list[Any]]]:
        """Return the header and rows of the per-class table, for display."""
        columns = {
            "examples": "tested pixels",
            "producers_accuracy": "producer's accuracy",
            "users_accuracy": "user's accuracy",
            "iou": "IoU",
        }
        if self.preview:
            columns |= {"mapped": f"mapped {self.preview.unit}s", "share": "fraction"}
            columns |= {"hectares": "hectares"} if self.mapped_hectares else {}
        rows = [
            [name, *("-" if row[key] is None else clip_score(row[key]) for key in columns)]
            for name, row in self.classes.items()
        ]
        return ["class", *columns.values()], rows


def clip_score(score: float) -> float:
    """Limit a score below 1 to 0.999, so that three decimals never display it as perfect."""
    return 0.999 if 0.999 < score < 1 else score


def evaluate_map(
    images: Sequence[tuple[Source, Annotations]],
    model_labels: Sequence[str],
    rule: str,
    sections: Mapping[str, Any],
    write_map: Callable[[Source, str], TextureMap],
    job: Job,
) -> MapAccuracy:
    """Compare the map that ``write_map`` writes to a path with each image's annotated pixels.

    ``model_labels``, ``rule`` and ``sections`` are those of the model.
    """
    names, class_indices = _match_classes(images, model_labels, job)
    totals = _Totals(names)
    image_accuracies: dict[str, float] = {}
    mapped_counts, mapped_hectares = Counter[str](), dict.fromkeys(model_labels, 0.0)
    training_images, preview, min_accuracy = [], None, math.inf
    with job.budget(), tempfile.TemporaryDirectory() as directory:
        for source, annotations in job.track(images, "Images" if images[1:] else ""):
            with open_raster(source) as raster:
                name, width, channel_count = raster.name, raster.width, raster.channels
            texture_map = write_map(source, path := os.path.join(directory, "map.tif"))
            classes = np.array(
                [class_indices[name] for name in sorted(annotations.labels.values())]
            )
            strips = iterate_class_strips(annotations, width)
            training_positions = get_training_positions(sections, source)
            pair_strips = totals.compare_strips(strips, classes, texture_map, path)
            accuracy, is_training_image = totals.add_image(name, pair_strips, training_positions)
            if accuracy is not None:
                if accuracy < min_accuracy:
                    preview, min_accuracy = texture_map, accuracy
                image_accuracies[name] = accuracy
            training_images += [name] * is_training_image
            mapped_counts.update(texture_map.counts)
            hectares = texture_map.hectares or {}
            mapped_hectares = {
                label: total + hectares[label]
                for label, total in mapped_hectares.items()
                if hectares
            }
            del texture_map, pair_strips  # A preview would add to the next image's peak memory.
            release_caches()
    counts = totals.counts
    if not (tested_count := counts[:, :-1].sum()):
        raise make_no_data_error(annotations.name, channel_count)
    if training_images:
        job.note(TRAINING_LABELS_WARNING)
    all_labels, confusion, skipped = add_no_data_label(names, counts[:, :-1], counts[:, -1])
    return MapAccuracy(
        rule,
        all_labels,
        confusion,
        float(totals.unknown_count / tested_count),
        math.nan,
        math.nan,
        totals.list_mistakes(),
        untested=tuple(name for name, row in zip(names, counts, strict=True) if not row.any()),
        without_data=skipped,
        preview=preview,
        image_accuracies=dict(sorted(image_accuracies.items(), key=lambda item: item[1])),
        mapped_counts=dict(mapped_counts),
        mapped_hectares=mapped_hectares,
        training_images=tuple(training_images),
    )


def _match_classes(
    images: Sequence[tuple[Source, Annotations]], model_labels: Sequence[str], job: Job
) -> tuple[list[str], dict[str, int]]:
    """Return the model's classes followed by the others, and each reference label's index."""
    spellings = {normalise_label(label): label for label in model_labels}
    reference = {label for _, annotations in images for label in annotations.labels.values()}
    matches = {label: spellings.get(normalise_label(label), label) for label in reference}
    unseen = sorted(set(matches.values()) - set(model_labels))
    if len(unseen) == len(reference):
        raise BadFileError(
            images[0][1].name,
            f"its classes ({', '.join(unseen[:8])}) are not the model's "
            f"({', '.join(model_labels[:8])}); use the same class names in both",
        )
    if unseen:
        job.note(f"Counted as errors, since the model has no such class: {', '.join(unseen)}.")
    names = [*model_labels, *unseen]
    return names, {label: names.index(name) for label, name in matches.items()}


class _Totals:
    """Accumulates the confusion matrix of saved maps, and the worst box of each confusion.

    A pixel's *pair* is its flat index in ``counts``, or -1 if it is not annotated.

    Attributes:
        counts: Shape (classes, classes + 1); the last column counts no-data pixels.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self.counts = np.zeros((len(labels), len(labels) + 1), np.intp)
        self.unknown_count = 0
        self._is_error = np.pad(~np.eye(len(labels), dtype=bool), [(0, 0), (0, 1)]).ravel()
        self._mistakes: dict[int, MapMistake] = {}
        self._mistake_sizes = np.zeros(self.counts.size, np.intp)

    def compare_strips(
        self,
        strips: Iterable[tuple[int, Indices]],
        classes: Indices,
        texture_map: TextureMap,
        map_path: str,
    ) -> Iterator[NDArray[np.int32]]:
        """Yield the pairs of each strip of indices into ``classes``, and count unknown pixels."""
        assert texture_map.legend
        grid, class_count = texture_map.grid, len(self._labels)
        order = np.argsort(texture_map.legend.values)
        sorted_values = np.take(texture_map.legend.values, order)
        with (
            open_raster(map_path, as_stored=True) as labels,
            open_raster(get_sidecar_paths(map_path)["unknown"], as_stored=True) as flags,
        ):
            for top, strip in strips:
                pairs, (y, x) = np.full(strip.shape, -1, np.int32), (strip >= 0).nonzero()
                if len(y):
                    rows = grid.find_nearest_cells(0, top + y + 0.5)
                    positions = rows - rows[0], grid.find_nearest_cells(1, x + 0.5), 0
                    box = Box(0, rows[0], labels.width, rows[-1] + 1 - rows[0])
                    values = labels.read(box).pixels[positions]
                    flag_block = flags.read(box)
                    predicted = order.take(np.searchsorted(sorted_values, values), mode="clip")
                    if flag_block.valid is not None:
                        predicted[~flag_block.valid[positions[:2]]] = class_count
                    pairs[y, x] = classes[strip[y, x]] * (class_count + 1) + predicted
                    self.unknown_count += int(np.count_nonzero(flag_block.pixels[positions] == 1))
                yield pairs

    def add_image(
        self, name: str, strips: Iterable[NDArray[np.int32]], training_positions: Indices
    ) -> tuple[float | None, bool]:
        """Add an image's pairs. Return its accuracy, and whether a training pixel was tested."""
        counts, has_training_pixel = np.zeros(self.counts.size, np.intp), False
        bands = itertools.batched(itertools.chain.from_iterable(strips), _BOX_SIZE, strict=False)
        for top, rows in zip(itertools.count(0, _BOX_SIZE), bands, strict=False):
            band, (y, x) = np.array(rows), (training_positions - [top, 0]).T
            is_inside = (y >= 0) & (y < len(band))
            has_training_pixel |= bool((band[y[is_inside], x[is_inside]] >= 0).any())
            for left in np.unique(np.flatnonzero(band.max(axis=0) >= 0) // _BOX_SIZE) * _BOX_SIZE:
                tile = band[:, left : left + _BOX_SIZE]
                tile_counts = np.bincount(tile[tile >= 0], minlength=len(counts))
                counts += tile_counts
                box = Box(int(left), top, tile.shape[1], len(tile))
                is_worse = self._is_error & (tile_counts > self._mistake_sizes)
                for pair in np.flatnonzero(is_worse).tolist():
                    truth, label = (self._labels[n] for n in divmod(pair, self.counts.shape[1]))
                    self._mistakes[pair] = MapMistake(
                        name, box, truth, label, math.nan, tile == pair
                    )
                    self._mistake_sizes[pair] = tile_counts[pair]
        matrix = counts.reshape(self.counts.shape)
        self.counts += matrix
        tested_count = matrix[:, :-1].sum()
        return float(matrix.trace() / tested_count) if tested_count else None, has_training_pixel

    def list_mistakes(self) -> tuple[MapMistake, ...]:
        """Return the worst box of each confusion, the most frequent confusion first."""
        pairs = sorted(self._mistakes, key=lambda pair: -self.counts.flat[pair])
        return tuple(self._mistakes[pair] for pair in pairs)


def add_no_data_label(
    labels: Sequence[str], confusion: Indices, no_data_counts: Indices
) -> tuple[tuple[str, ...], Indices, int]:
    """Count wholly no-data classes as errors. Also return the number of other no-data pixels."""
    missed = np.where(confusion.any(axis=1), 0, no_data_counts)
    if missed.any():
        labels, confusion = [*labels, NO_DATA_LABEL], np.pad(confusion, (0, 1))
        confusion[:-1, -1] = missed
    return tuple(labels), confusion, int((no_data_counts - missed).sum())
