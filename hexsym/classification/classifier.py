"""The calibrated classifier of feature rows, and its rejection of noise and blank images."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.features.extractor import Extractor, Rows
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.statistics import RESOLUTION
from hexsym.learning.calibration import Calibration, Predictions
from hexsym.learning.distances import compute_squared_distances, compute_squared_norms
from hexsym.learning.folds import Indices
from hexsym.learning.hdf5 import Tree
from hexsym.learning.metric import Metric
from hexsym.runtime.serialization import from_record, stored_keys, to_record

_RAW_NOISE = ((0, 0), (128, 0), (255, 0), (0, 1), (3, 2), (30, 10), (128, 12), (128, 70), (0, 100))
_CLIPPED_NOISE = ((128, 1000), (-1000, 700))
_COMPRESSED_NOISE = ((3, 1.5), (8, 2.5), (8, 4), (16, 6), (40, 9), (100, 16), (128, 36))
"""Means and standard deviations of Gaussian noise, in grey levels."""
_JPEG_QUALITIES = (20, 35, 50, 65, 80, 92)
_MAX_NOISE_SIZE = 256
_RADIUS_FRACTION = 0.65
"""Fraction of the squared distance to the nearest example. At 0.5, 20% of JPEG noise was missed;
at 0.8, 1% of in-distribution images were rejected.
"""
CHUNK_SIZE = 256
"""Number of rows that are scored at once."""
_MIN_NOISE_NOVELTY = 3.0
"""Minimum novelty of a blank or noise image."""


@stored_keys(first_column="first", scale="scale", points="points", squared_radii="reaches")
@dataclass(frozen=True, eq=False)
class NoiseSamples:
    """Feature rows of synthetic noise, each the centre of a ball that contains no example.

    If noise is itself a training class, the radii are therefore close to 0.

    Attributes:
        first_column, scale: The first of the compared columns, and the unit of each.
        points: The samples in those units, shape (samples, columns).
    """

    first_column: int
    scale: Rows
    points: Rows
    squared_radii: Rows

    def contains_rows(self, rows: Rows) -> NDArray[np.bool_]:
        """Return a mask of the rows that lie inside a ball."""
        return np.asarray((self._compute_distances(rows) < self.squared_radii).any(axis=1))

    def fit_radii(self, chunks: Iterable[Rows]) -> NoiseSamples:
        """Return a copy whose balls exclude every row of ``chunks``."""
        nearest = np.min([self._compute_distances(rows).min(axis=0) for rows in chunks], axis=0)
        # Subtracting 1 covers rounding errors, so a duplicate of an example is never inside.
        return replace(self, squared_radii=_RADIUS_FRACTION * nearest - 1)

    def _compute_distances(self, rows: Rows) -> Rows:
        columns = rows[:, self.first_column : self.first_column + len(self.scale)]
        return compute_squared_distances(columns / self.scale, self.points, self._norms)

    @functools.cached_property
    def _norms(self) -> Rows:
        return compute_squared_norms(self.points)


@functools.lru_cache(1)
def sample_noise(
    extractor: Extractor, first_column: int, window: tuple[int, int], channels: int = 1
) -> NoiseSamples:
    """Return noise samples of radius 0 for an extractor that starts at ``first_column``."""
    shape = (*(min(side, _MAX_NOISE_SIZE) for side in window), channels)
    images, pixel_format = _generate_noise_images(shape), PixelFormat(channels)
    rows = np.vstack([extractor.rows(image[None], None, pixel_format) for image in images])
    scale = rows.std(axis=0) + np.float32(RESOLUTION)
    return NoiseSamples(first_column, scale, rows / scale, np.zeros(len(rows), np.float32))


def _generate_noise_images(shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """Yield raw and JPEG-compressed sensor noise. Alternate images are greyscale."""
    rng = np.random.default_rng(0)
    raw = itertools.product(_RAW_NOISE + _CLIPPED_NOISE, [0])
    compressed = itertools.product(_COMPRESSED_NOISE, _JPEG_QUALITIES)
    for index, ((mean, deviation), quality) in enumerate([*raw, *compressed]):
        values = rng.normal(mean, deviation, shape[:2] if index % 2 else shape)
        image = values.round().clip(0, 255).astype(np.uint8).squeeze()
        if quality:
            Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
            image = np.asarray(Image.open(buffer))
        yield np.atleast_3d(image)


class ClassScorer(Protocol):
    """An uncalibrated model that computes class scores and distances."""

    @property
    def distance_weights(self) -> NDArray[np.float64]:
        """Weight of each distance type in the novelty score."""

    @property
    def default_distance_scale(self) -> float:
        """Squared distance that serves as the novelty threshold without held-out examples."""

    def score_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return scores (n, classes), and positive distances (n, types) to the best class."""

    def to_tree(self) -> Tree:
        """Return the tree that a model file stores."""


@stored_keys(column="column", thresholds="floors")
@dataclass(frozen=True)
class NoiseGate:
    """Rejects blank images and white noise, regardless of the variance of a class.

    Attributes:
        column: Index of the feature that measures spatial structure.
        thresholds: Its minimum for each class; 0 for a class that is itself blank or noise.
    """

    column: int
    thresholds: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class AcceptedExamples:
    """False positives from an update, whose neighbourhoods now count as in-distribution.

    Attributes:
        points: In the metric's space, shape (examples, columns).
        distance_scales: Typical squared distance to a prototype, in each example's class.
    """

    metric: Metric
    points: Rows
    distance_scales: NDArray[np.floating[Any]]

    def compute_novelty(self, rows: Rows) -> NDArray[np.float64]:
        """Return each row's scaled distance to the nearest of these examples."""
        distances = compute_squared_distances(self.metric.transform(rows), self.points)
        return np.asarray(np.sqrt((distances / self.distance_scales).min(axis=1) + 1e-6), float)


@dataclass(frozen=True)
class Classifier:
    """A scorer with its calibration, noise rejection and accepted false positives.

    Attributes:
        window_classifier: If the examples were means of several windows, the same scorer
            calibrated on single windows.
        typical_extent: Minimum area, in windows, at which ``calibration`` applies unchanged.
    """

    scorer: ClassScorer
    calibration: Calibration
    gate: NoiseGate | None = None
    noise: NoiseSamples | None = None
    accepted: AcceptedExamples | None = None
    window_classifier: Classifier | None = None
    typical_extent: float = 1.0

    @property
    def for_windows(self) -> Classifier:
        """The classifier for single windows, such as the tiles of a map."""
        classifier = self.window_classifier
        return replace(classifier, accepted=self.accepted) if classifier else self

    @np.errstate(under="ignore")
    def predict(self, rows: Rows, extents: NDArray[np.float64] | None = None) -> Predictions:
        """Classify ``rows`` (n, columns), optionally of images of ``extents`` (n,) windows."""
        scores, distances = score_in_chunks(self.scorer, rows)
        classes = scores.argmax(axis=1)
        novelty = self._compute_novelty(rows, distances, classes)
        probabilities = self.calibration.compute_probabilities(scores)
        if self.window_classifier and extents is not None and self.typical_extent > 1:
            # The variance of a mean, and so the squared threshold, is linear in 1 / extent.
            weight = np.maximum(self.typical_extent / extents - 1, 0) / (self.typical_extent - 1)
            window_novelty = self.for_windows._compute_novelty(rows, distances, classes)
            novelty = novelty / np.sqrt(1 - weight + weight * (novelty / window_novelty) ** 2)
            window_probabilities = self.window_classifier.calibration.compute_probabilities(scores)
            probabilities += weight[:, None] * (window_probabilities - probabilities)
        ignorance = self.calibration.compute_ignorance(novelty)
        return Predictions(classes, probabilities, novelty, ignorance)

    def to_tree(self) -> Tree:
        """Return the stored tree, which excludes ``scorer`` and ``accepted``."""
        return {
            "calibration": to_record(self.calibration),
            "gate": self.gate and to_record(self.gate),
            "noise": self.noise and to_record(self.noise),
            "windows": self.window_classifier and self.window_classifier.to_tree(),
            "usual_extent": self.typical_extent,
        }

    @classmethod
    def from_tree(cls, scorer: ClassScorer, tree: Tree) -> Self:
        """Invert :meth:`to_tree`."""
        windows = tree.get("windows")
        return cls(
            scorer,
            from_record(Calibration, tree["calibration"]),
            tree["gate"] and from_record(NoiseGate, tree["gate"]),
            from_record(NoiseSamples, tree["noise"]) if tree.get("noise") else None,
            window_classifier=cls.from_tree(scorer, windows) if windows else None,
            typical_extent=float(tree.get("usual_extent", 1)),
        )

    def _compute_novelty(self, rows: Rows, distances: Rows, classes: Indices) -> NDArray[Any]:
        novelty = self.calibration.compute_novelty(distances, classes)
        if self.gate:
            is_noise = rows[:, self.gate.column] < self.gate.thresholds.take(classes)
            np.maximum(novelty, _MIN_NOISE_NOVELTY, out=novelty, where=is_noise)
        if self.noise:
            is_noise = self.noise.contains_rows(rows)
            np.maximum(novelty, _MIN_NOISE_NOVELTY, out=novelty, where=is_noise)
        if self.accepted:
            novelty = np.minimum(novelty, self.accepted.compute_novelty(rows))
        return novelty


def score_in_chunks(scorer: ClassScorer, rows: Rows) -> tuple[Rows, Rows]:
    """Return ``scorer.score_rows(rows)``, computed in chunks to bound memory."""
    if len(rows) <= CHUNK_SIZE:
        return scorer.score_rows(rows)
    starts = range(0, len(rows), CHUNK_SIZE)
    parts = [scorer.score_rows(rows[start : start + CHUNK_SIZE]) for start in starts]
    scores, distances = map(np.concatenate, zip(*parts, strict=True))
    return scores, distances
