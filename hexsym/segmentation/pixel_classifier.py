"""The pixel classifier: an MLP for the class scores, and prototypes for the novelty score.

Both begin with a linear map of the features, which the extractor applies before it upsamples. The
scorer's rows are therefore discriminant axes, followed by the inputs of the first hidden layer.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.learning.calibration import Calibration
from hexsym.learning.distances import compute_squared_norms, iterate_row_chunks, sum_by_label
from hexsym.learning.folds import Indices, allocate_quotas, sample_balanced
from hexsym.learning.hdf5 import Tree
from hexsym.learning.kmeans import fit_kmeans
from hexsym.learning.softmax_mlp import SoftmaxMLP
from hexsym.runtime.serialization import from_record, stored_keys, to_record

if TYPE_CHECKING:
    from hexsym.segmentation.format2_scorer import Format2PixelScorer

_MAX_AXIS_COUNT = 12
_SHRINKAGE_RANGE = 0.003, 0.3
"""The columns per row, clipped to this, are added to the within-class correlations' diagonal."""
_WITHIN_CLASS_WEIGHT, _MIN_AXIS_GAIN = 0.05, 0.5
"""High-variance axes follow the discriminant axes at half length, for novelty detection."""
_PROTOTYPE_COUNTS = (32, 8, 512)
"""The minimum, the number per class, and the maximum."""
_ABSENT_CLASS_SCORE = -1e3
_DEFAULT_DISTANCE_SCALE = 16.0
_SPECTRAL_FLOOR, _TEXTURE_FLOOR = 0.5, 0.02
"""Distance floors. Without the first, a uniform class such as water would reject variation that is
normal for the other classes. The second only keeps distances positive.
"""


@stored_keys(
    input_biases="input_biases",
    hidden_weights="hidden_weights",
    hidden_biases="hidden_biases",
    output_weights="output_weights",
    output_biases="output_biases",
    centre="centre",
    prototypes="prototypes",
    classes="classes",
    distance_floor="distance_floor",
    confidence_thresholds="confidence_thresholds",
    steps="steps",
)
@dataclass(frozen=True, eq=False)
class PixelScorer:
    """Scores projected pixel features.

    Attributes:
        input_biases, ..., output_biases: The MLP without its first weights; see
            :class:`.SoftmaxMLP`.
        centre: Shape (axes,). On the axes, the mean squared distance from a class's mean is 1.
        prototypes: Relative to ``centre``, shape (prototypes, axes).
        classes: Class index of each prototype, ascending. A class without any is never predicted.
        distance_floor: Added to the squared distances of the novelty score.
        confidence_thresholds: Per class, the score above which a pixel is not regularised.
        steps: Neighbour offsets of the regularisation filter.
    """

    input_biases: Rows
    hidden_weights: Rows
    hidden_biases: Rows
    output_weights: Rows
    output_biases: Rows
    centre: Rows
    prototypes: Rows
    classes: Indices
    distance_floor: float
    confidence_thresholds: Rows
    steps: tuple[int, ...]

    @property
    def axis_count(self) -> int:
        return len(self.centre)

    @property
    def distance_weights(self) -> NDArray[np.float64]:
        return np.ones(1)

    @property
    def default_distance_scale(self) -> float:
        return _DEFAULT_DISTANCE_SCALE

    def score_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return logits (n, classes), and floored squared distances (n, 1) to the best class."""
        scores = np.empty((len(self.output_biases), len(rows)), np.float32)
        distances = np.empty(len(rows), np.float32)
        for chunk in iterate_row_chunks(len(rows), max(len(self.prototypes), rows.shape[1])):
            points, inputs = np.split(rows[chunk].T, [self.axis_count])
            scores[:, chunk] = self._compute_logits(inputs)
            distances[chunk] = self._compute_distances(points, scores[:, chunk])
        return scores.T, distances[:, None]

    def restore_network(self, projection: Rows) -> SoftmaxMLP:
        """Return the whole MLP, given the extractor's ``projection``."""
        weights = [projection[self.axis_count :].T, self.hidden_weights, self.output_weights]
        return SoftmaxMLP(weights, [self.input_biases, self.hidden_biases, self.output_biases])

    def _compute_logits(self, inputs: Rows) -> Rows:
        # relu(x + b) = max(x, -b) + b, and the next layer's biases absorb b. This saves a pass.
        hidden = self.hidden_weights.T @ np.maximum(inputs, -self.input_biases[:, None])
        biases = self.input_biases @ self.hidden_weights + self.hidden_biases
        logits = self.output_weights.T @ np.maximum(hidden, -biases[:, None], out=hidden)
        logits += (biases @ self.output_weights + self.output_biases)[:, None]
        logits[self._absent_classes] = _ABSENT_CLASS_SCORE
        return np.asarray(logits)

    def _compute_distances(self, points: Rows, scores: Rows) -> Rows:
        centred = np.ones((self.axis_count + 1, points.shape[1]), np.float32)
        offsets = np.subtract(points, self.centre[:, None], out=centred[:-1])
        partial, nearest = self._distance_factors @ centred, np.empty_like(scores)
        for out, (start, stop) in zip(nearest, itertools.pairwise(self._class_bounds), strict=True):
            partial[start:stop].min(axis=0, initial=np.inf, out=out)
        best = np.where(scores == scores.max(axis=0), nearest, np.inf).min(axis=0)
        distances = np.abs(best + np.einsum("ij,ij->j", offsets, offsets))
        return np.asarray(distances + self.distance_floor)

    @functools.cached_property
    def _distance_factors(self) -> Rows:
        return np.column_stack([-2 * self.prototypes, compute_squared_norms(self.prototypes)])

    @functools.cached_property
    def _absent_classes(self) -> Indices:
        return np.flatnonzero(np.diff(self._class_bounds) == 0)

    @functools.cached_property
    def _class_bounds(self) -> list[int]:
        return [*map(int, np.searchsorted(self.classes, np.arange(len(self.output_biases) + 1)))]

    def to_tree(self) -> Tree:
        return to_record(self)

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return from_record(cls, tree | {"steps": tuple(tree["steps"])})


class PixelModel(NamedTuple):
    """A trained pixel classifier. ``descriptor`` computes the projected pixel features."""

    descriptor: Descriptor
    scorer: PixelScorer | Format2PixelScorer
    calibration: Calibration


def build_scorer(
    network: SoftmaxMLP, axes: Rows, rows: Rows, classes: Indices, level_count: int
) -> tuple[Rows, PixelScorer]:
    """Fit k-means prototypes of ``rows`` on ``axes``; return the projection and the scorer.

    The scores have a mean of 0 over the classes. The scorer does not regularise.
    """
    points, present = rows @ axes.T, np.unique(classes)
    centre = points.mean(axis=0)
    (first, hidden, output), (input_biases, hidden_biases, biases) = network.weights, network.biases
    scorer = PixelScorer(
        input_biases,
        hidden,
        hidden_biases,
        output - output[:, present].mean(axis=1, keepdims=True),
        biases - biases[present].mean(),
        centre,
        *_fit_prototypes(points - centre, classes),
        _TEXTURE_FLOOR if level_count else _SPECTRAL_FLOOR,
        np.full(len(biases), np.inf, np.float32),
        (),
    )
    return np.vstack([axes, first.T]), scorer


def extend_prototypes(
    scorer: PixelScorer, old_indices: Indices, points: Rows, classes: Indices
) -> tuple[Rows, Indices]:
    """Return the prototypes and classes of ``scorer`` with those of further ``points`` on its axes.

    ``old_indices`` maps the scorer's class indices to those of ``classes``.
    """
    added, added_classes = _fit_prototypes(points - scorer.centre, classes)
    all_classes = np.concatenate([old_indices[scorer.classes], added_classes])
    selected = sample_balanced(all_classes, _PROTOTYPE_COUNTS[-1])
    selected = selected[np.argsort(all_classes[selected], kind="stable")]
    return np.vstack([scorer.prototypes, added])[selected], all_classes[selected]


def _fit_prototypes(points: Rows, classes: Indices) -> tuple[Rows, Indices]:
    present, sizes = np.unique(classes, return_counts=True)
    min_count, count_per_class, max_count = _PROTOTYPE_COUNTS
    budget = min(max(count_per_class * len(present), min_count), max_count)
    quotas = allocate_quotas(-(-sizes // 3), budget)
    parts = [
        fit_kmeans(points[classes == class_index], quota, max_iter=4).centres
        for class_index, quota in zip(present, quotas.tolist(), strict=True)
    ]
    return np.vstack(parts), np.repeat(present, list(map(len, parts)))


def fit_discriminant_axes(rows: Rows, classes: Indices, max_count: int = _MAX_AXIS_COUNT) -> Rows:
    """Return a projection (axes, columns) from linear discriminant analysis with shrinkage.

    The axes are in descending order of class separation. All classes have equal weight.
    """
    classes = np.unique(classes, return_inverse=True)[1]
    sizes = np.bincount(classes)
    means = sum_by_label(rows, classes, len(sizes)) / sizes[:, None].astype(np.float32)
    residuals = rows - means[classes]
    residuals /= np.sqrt(sizes * len(sizes), dtype=np.float32)[classes, None]
    within = (residuals.T @ residuals).astype(np.float64)
    # The last term prevents a column without within-class variance from dominating.
    scale = np.sqrt(within.diagonal() + 1e-8 + 0.02 * means.var(axis=0))
    within /= scale * scale[:, None]
    shrinkage = np.clip(rows.shape[1] / len(rows), *_SHRINKAGE_RANGE)
    whiten = np.linalg.inv(np.linalg.cholesky(within + shrinkage * np.eye(len(scale))))
    between = (means - means.mean(axis=0)) / scale @ whiten.T / np.sqrt(len(sizes))
    within = whiten @ within @ whiten.T
    axes = np.linalg.eigh(between.T @ between + _WITHIN_CLASS_WEIGHT * within)[1][:, ::-1]
    if len(sizes) > 1:  # With one class, every axis serves novelty detection.
        axes = axes[:, :max_count]
    axes = axes * (2 * np.linalg.norm(between @ axes, axis=0)).clip(_MIN_AXIS_GAIN, 1)
    variance = np.trace(axes.T @ within @ axes) + 1e-4 * np.square(between @ axes).sum() + 1e-6
    return np.asarray(axes.T @ whiten / scale / np.sqrt(variance), np.float32)
