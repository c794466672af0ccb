"""Feature rows of training examples: the disk-backed store, and the model's replay buffer."""

import tempfile
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.classifier import AcceptedExamples, Classifier
from hexsym.classification.fitting import WindowSample
from hexsym.classification.prototypes import Prototypes, PrototypeScorer
from hexsym.features.extractor import Rows
from hexsym.images.box import Box
from hexsym.images.source import Source
from hexsym.learning.distances import (
    compute_squared_distances,
    iterate_row_chunks,
    subsample_indices,
)
from hexsym.learning.folds import Indices, sample_balanced, split_by_class
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import HexsymError
from hexsym.runtime.serialization import stored_keys

_METADATA_DTYPE = np.dtype(
    {"names": ["row", "augmented", "label", "group", "path", "box"], "formats": [*"iBiii", "4i"]}
)
_REPLAY_ROW_COUNT, _REPLAY_ROWS_PER_CLASS = 800, 8
"""The replay buffer's capacity is the larger of the two."""
_REPLAY_WINDOW_COUNT = 256
_MAX_LEVEL = 255


class Origin(NamedTuple):
    """The source of an example: an image's name and, for a tile, its position."""

    path: str
    box: Box | None = None


class ExampleStore:
    """Feature rows with their labels, groups and origins, spooled to a temporary file.

    Examples of one group, such as the tiles of one image, are held out together. Each call of
    :meth:`add` with the group None starts a new group.

    Attributes:
        tiled: Whether any example is a tile of a larger image.
        sampled_images: Example index and source of a few whole images, for sampling windows.
        windows: Sampled windows of replayed examples, whose images are unavailable.
    """

    def __init__(self) -> None:
        self._rows, self._column_count = DiskList[bytes](), 0
        self._labels: dict[str, int] = {}
        self._paths: list[str] = []
        self._groups: dict[Hashable, int] = {}
        self._metadata = bytearray()
        self.tiled = False
        self.sampled_images: list[tuple[int, Source]] = []
        self.windows: WindowSample | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rows.__exit__()

    def __len__(self) -> int:
        return len(self._metadata) // _METADATA_DTYPE.itemsize

    def add(
        self, rows: Rows, label: str, group: Hashable, path: str, boxes: Indices | None = None
    ) -> None:
        """Add one image's rows (n, augmentations, columns), with ``boxes`` (n, 4) for tiles."""
        is_stored = (rows != rows[:, :1]).any(axis=2)
        is_stored[:, 0] = True
        first_row = len(self._rows)
        try:
            for row in rows[is_stored]:
                self._rows.append(row.tobytes())
        except OSError as error:
            raise HexsymError(
                f"cannot store the examples in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a directory with more free space"
            ) from error
        metadata = np.zeros(len(rows), _METADATA_DTYPE)
        metadata["row"] = first_row + np.cumsum(is_stored)[:: rows.shape[1]] - 1
        metadata["augmented"] = is_stored.sum(axis=1) - 1
        metadata["label"] = self._labels.setdefault(label, len(self._labels))
        metadata["group"] = (
            len(self) if group is None else self._groups.setdefault(group, len(self))
        )
        metadata["path"] = len(self._paths)
        metadata["box"] = 0 if boxes is None else boxes
        self._metadata += metadata.tobytes()
        self._paths.append(path)
        self.tiled |= boxes is not None
        self._column_count = rows.shape[2]

    def __getitem__(self, indices: Sequence[int] | Indices) -> Rows:
        """Return the original rows of the examples at ``indices``."""
        return self._read_rows(self._records["row"][indices])

    def read_augmented(self, indices: Indices) -> tuple[Rows, Indices]:
        """Return the augmented rows of some examples, and each one's position in ``indices``."""
        first_rows, counts = self._records["row"][indices], self._records["augmented"][indices]
        positions, ranks = np.nonzero(counts[:, None] > np.arange(counts.max(initial=0)))
        return self._read_rows(first_rows[positions] + 1 + ranks), positions

    def read_with_augmented(self, indices: Indices) -> Rows:
        """Return the rows of some examples, each followed by its augmented rows."""
        counts = self.row_counts[indices]
        offsets = self._records["row"][indices] - np.cumsum(counts) + counts
        return self._read_rows(np.repeat(offsets, counts) + np.arange(counts.sum()))

    @property
    def row_counts(self) -> NDArray[np.intp]:
        """The number of rows of each example, including augmented ones."""
        return self._records["augmented"].astype(np.intp) + 1

    @property
    def labels(self) -> list[str]:
        """The sorted class names."""
        return sorted(self._labels)

    @property
    def classes(self) -> NDArray[np.intp]:
        """Each example's index in :attr:`labels`."""
        ranks = np.argsort([self._labels[label] for label in self.labels])
        return np.asarray(ranks.take(self._records["label"]))

    @property
    def groups(self) -> NDArray[np.intp]:
        """Each example's group id, ascending in order of insertion."""
        return self._records["group"].astype(np.intp)

    def get_origin(self, index: int) -> Origin:
        """Return the source of the example at ``index``."""
        metadata = self._records[index]
        box = metadata["box"].tolist()
        return Origin(self._paths[metadata["path"]], Box(*box) if any(box) else None)

    @property
    def _records(self) -> NDArray[Any]:
        return np.frombuffer(self._metadata, _METADATA_DTYPE)

    def _read_rows(self, row_indices: NDArray[Any]) -> NDArray[np.float32]:
        rows = np.empty((len(row_indices), self._column_count), np.float32)
        for row, row_index in zip(rows, row_indices.tolist(), strict=True):
            row[:] = np.frombuffer(self._rows[row_index], np.float32)
        return rows


@stored_keys(
    levels="levels",
    offset="low",
    step="step",
    row_counts="sizes",
    classes="classes",
    groups="groups",
    false_positives="alarms",
    tiled="tiled",
    windows="windows",
    window_examples="owners",
)
@dataclass(frozen=True, eq=False)
class ReplayBuffer:
    """Feature rows quantised to 8 bits: each example's row, followed by its augmented rows.

    Attributes:
        levels, offset, step: A row is ``offset + step * levels``.
        row_counts, classes, groups: Of each example.
        false_positives: Indices of the examples that an update added after they were rejected.
        tiled: Whether the examples are tiles, so that new images must be tiled too.
        windows, window_examples: Rows of single windows, and the example index of each.
    """

    levels: NDArray[np.uint8]
    offset: Rows
    step: Rows
    row_counts: Indices
    classes: Indices
    groups: Indices
    false_positives: Indices
    tiled: bool
    windows: NDArray[np.float16] | None = None
    window_examples: Indices | None = None

    @classmethod
    def from_examples(
        cls,
        examples: ExampleStore,
        excluded: Collection[int],
        false_positives: Indices,
        windows: WindowSample | None,
    ) -> Self:
        """Select a balanced sample. The latest false positives get up to half the capacity."""
        classes, row_counts = examples.classes, examples.row_counts
        max_row_count = max(_REPLAY_ROW_COUNT, _REPLAY_ROWS_PER_CLASS * len(examples.labels))
        capacity = int(max_row_count / row_counts.mean())
        false_positives = false_positives[-(capacity // 2) :]
        # In reverse order, so that a slight overflow evicts the oldest examples.
        others = np.delete(np.arange(len(classes)), [*excluded, *false_positives])[::-1]
        sample = others[sample_balanced(classes[others], capacity - len(false_positives))]
        indices = np.sort(np.append(sample, false_positives))
        rows = window_examples = None
        if windows:
            eligible = np.flatnonzero(~np.isin(windows.example_indices, list(excluded)))
            selected = eligible[subsample_indices(len(eligible), _REPLAY_WINDOW_COUNT)]
            indices = np.union1d(indices, windows.example_indices[selected])
            rows = windows.rows[selected].astype(np.float16)
            window_examples = indices.searchsorted(windows.example_indices[selected])
        quantised = _quantise_rows(examples.read_with_augmented(indices))
        metadata = row_counts[indices], classes[indices], examples.groups[indices]
        accepted = indices.searchsorted(false_positives)
        return cls(*quantised, *metadata, accepted, examples.tiled, rows, window_examples)

    @classmethod
    def from_prototypes(cls, prototypes: Prototypes, scales: NDArray[Any], tiled: bool) -> Self:
        """Synthesise examples for a format 1 model, which has no replay buffer.

        Prototypes are means, so they are closer together than examples. Each gets Gaussian noise
        until its squared nearest-neighbour distance matches ``scales`` (classes,).
        """
        standardised, metric = prototypes.standardised.astype(np.float32), prototypes.metric
        rng = np.random.default_rng(0)
        for indices, scale in zip(split_by_class(prototypes.classes), scales, strict=True):
            points = prototypes.points[indices]
            distances = compute_squared_distances(points, points)
            np.fill_diagonal(distances, scale)
            variance = np.maximum(scale - distances.min(axis=1, keepdims=True), 0) / points.shape[1]
            standardised[indices] += np.sqrt(variance) * rng.normal(size=points.shape)
        quantised = _quantise_rows(standardised * metric.scale + metric.centre)
        groups = np.arange(len(standardised))
        return cls(*quantised, np.ones_like(groups), prototypes.classes, groups, groups[:0], tiled)

    def accept_false_positives(self, classifier: Classifier) -> Classifier:
        """Return a copy of ``classifier`` that accepts the stored false positives."""
        if not len(self.false_positives) or not isinstance(classifier.scorer, PrototypeScorer):
            return classifier
        levels = self.levels[(np.cumsum(self.row_counts) - self.row_counts)[self.false_positives]]
        metric = classifier.scorer.prototypes.metric
        points = metric.transform(self.offset + self.step * levels)
        scales = classifier.calibration.distance_scales[self.classes[self.false_positives], 0]
        return replace(classifier, accepted=AcceptedExamples(metric, points, scales))

    def restore_examples(
        self, labels: Sequence[str], typical_extent: float, examples: ExampleStore
    ) -> None:
        """Add these examples to the empty store ``examples``. ``labels`` are the class names."""
        if self.windows is not None and self.window_examples is not None:
            rows = self.windows.astype(np.float32)
            examples.windows = WindowSample(rows, self.window_examples, typical_extent)
        examples.tiled |= self.tiled
        parts = np.split(self.levels, np.cumsum(self.row_counts)[:-1])
        for levels, class_index, group in zip(parts, self.classes, self.groups, strict=True):
            rows = self.offset + self.step * levels
            examples.add(
                rows[None], labels[class_index], ("replayed", group), "<an earlier example>"
            )


def _quantise_rows(rows: Rows) -> tuple[NDArray[np.uint8], Rows, Rows]:
    offset, step = rows.min(axis=0), np.ptp(rows, axis=0) / _MAX_LEVEL
    levels = np.empty(rows.shape, np.uint8)
    for chunk in iterate_row_chunks(*rows.shape):
        levels[chunk] = np.rint((rows[chunk] - offset) / np.where(step > 0, step, 1))
    return levels, offset, step
