"""The default scorer: a learned metric, IFKCN prototypes per class, and kernel ridge regression."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.fitting import ScorerFitter, TrainingBatch
from hexsym.classification.rules import RULES, EvidentialRule, fit_rule
from hexsym.features.extractor import Rows
from hexsym.learning.distances import (
    compute_squared_distances,
    compute_squared_norms,
    find_nearest_centres,
    iterate_row_chunks,
    normalise_rows,
    subsample_indices,
)
from hexsym.learning.folds import Indices, allocate_quotas, split_by_class
from hexsym.learning.hdf5 import Tree
from hexsym.learning.ifkcn import IFKCN
from hexsym.learning.kernel_ridge import SCORE_SCALE, KernelRidge, fit_kernel_ridge
from hexsym.learning.kmeans import fit_kmeans
from hexsym.learning.metric import (
    Metric,
    compute_class_means,
    compute_principal_axes,
    concatenate_metrics,
    learn_metric,
)
from hexsym.runtime.serialization import from_record, stored_keys, to_record

_PROTOTYPE_BUDGET_RANGE = 280, 480
_PROTOTYPE_VALUES = 320_000
"""Limits the prototypes of up to 30 classes to about 0.5 MB, without a backbone."""
_PROTOTYPES_PER_CLASS = 8
_MAX_PROTOTYPE_COUNT = 1024
_MAX_IFKCN_VALUES = 200_000
"""Maximum number of prototype values in one IFKCN fit, which needs about 100 bytes for each."""
_ROWS_PER_PARTITION = 24
_EXAMPLES_PER_SUBCLUSTER, _MAX_SUBCLUSTER_COUNT = 8, 12
_AUGMENTED_WEIGHT = 0.15
_FUZZIFIER = 1.05
"""With hundreds of columns, a much larger m0 collapses a class's prototypes onto its mean."""
_CENTRE_WEIGHT, _SCORE_WEIGHT = 0.15, 0.5
"""Weights of the second and third distance in the novelty score, with many classes. With 0 and 0,
80% rather than 90% of the tiles of unseen Brodatz classes are predicted as unknown.
"""
_DISTANCE_FLOOR = 1e-3
"""Added to squared distances per column, so that the distance between duplicates is positive."""
_MIN_ANGLE_WEIGHT = 0.5
"""Minimum weight of the angular distance of the backbone's head in the novelty score."""


@stored_keys(metric="metric", standardised="standard", classes="owners")
@dataclass(frozen=True, eq=False)
class Prototypes:
    """The prototypes of all classes.

    Attributes:
        standardised: Standardised rows, shape (prototypes, columns).
        classes: Class index of each prototype, in ascending order.
    """

    metric: Metric
    standardised: NDArray[np.float16]
    classes: Indices

    @functools.cached_property
    def points(self) -> Rows:
        """The prototypes in the metric's space."""
        return self.metric.decorrelate(self.standardised.astype(np.float32))

    @functools.cached_property
    def norms(self) -> Rows:
        """The squared norm of each point."""
        return compute_squared_norms(self.points)

    @functools.cached_property
    def class_offsets(self) -> Indices:
        """The index of each class's first prototype."""
        return np.flatnonzero(np.diff(self.classes, prepend=-1))

    @functools.cached_property
    def class_centres(self) -> Rows:
        """The mean of each class's points."""
        return compute_class_means(self.points, self.classes)

    @functools.cached_property
    def class_axes(self) -> Rows:
        """Orthonormal basis of the between-class subspace, shape (columns, directions)."""
        centres = self.class_centres
        return compute_principal_axes(centres - centres.mean(axis=0), len(centres) - 1)[1]


@dataclass(frozen=True, eq=False)
class PrototypeScorer:
    """Computes class scores, and three or four distances from the best class.

    The distances are the squared distance to the nearest prototype of that class; the squared
    distance to its centre in the between-class subspace; and a decreasing function of its
    regression output. The first detects unseen textures, and the others samples between classes.
    A backbone adds the angle between its head features and those of the class, which separates
    photographs of objects better than the Euclidean distance does.

    Attributes:
        rule: If set, computes the class scores instead of ``ridge``.
        block_weights: Each column block's fraction of the mean squared distance.
        head_directions: With a backbone, each class's mean head features, of unit length.
    """

    prototypes: Prototypes
    ridge: KernelRidge
    rule: EvidentialRule | None = None
    block_weights: Sequence[float] = (1.0,)
    head_directions: Rows | None = None

    @property
    def distance_weights(self) -> NDArray[np.float64]:
        # The second and third distances compare classes, so few classes make them unreliable.
        other_class_count = len(self.prototypes.class_centres) - 1
        reliability = other_class_count / (other_class_count + 3)
        centre_weight, score_weight = _CENTRE_WEIGHT * reliability, _SCORE_WEIGHT * reliability
        weights = np.array([1 - centre_weight - score_weight, centre_weight, score_weight])
        if self.head_directions is None:
            return weights
        angle_weight = max(self.block_weights[-1], _MIN_ANGLE_WEIGHT)
        return np.append(weights * (1 - angle_weight), angle_weight)

    @property
    def default_distance_scale(self) -> float:
        points = self.prototypes.points
        distances = compute_squared_distances(points, points)
        np.fill_diagonal(distances, np.inf)
        median_distance = np.sort(distances.min(axis=1))[len(points) // 2]
        return max(float(median_distance) if len(points) > 1 else 0.0, float(points.shape[1]))

    def score_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        prototypes = self.prototypes
        points = prototypes.metric.transform(rows)
        prototype_distances = compute_squared_distances(points, prototypes.points, prototypes.norms)
        outputs = self.ridge.predict(prototype_distances)
        scores = self.rule.compute_scores(points) if self.rule else outputs * SCORE_SCALE
        best = scores.argmax(axis=1)
        best_entries, floor = (np.arange(len(best)), best), _DISTANCE_FLOOR * points.shape[1]
        offsets = (points - prototypes.class_centres.take(best, axis=0)).dot(prototypes.class_axes)
        nearest = np.minimum.reduceat(prototype_distances, prototypes.class_offsets, axis=1)
        distances = [
            nearest[best_entries] + floor,
            np.vecdot(offsets, offsets) + floor,
            np.exp(-2 * outputs[best_entries]),
        ]
        if self.head_directions is not None:
            heads = normalise_rows(rows[:, -self.head_directions.shape[1] :])
            cosine = (heads * self.head_directions[best]).sum(axis=1).clip(0, 1)
            distances.append((1.01 - cosine) / (cosine + 0.05))
        return scores, np.array(distances).T

    def to_tree(self) -> Tree:
        return {
            "prototypes": to_record(self.prototypes),
            "ridge": to_record(self.ridge),
            "rule": self.rule and self.rule.to_tree(),
            "shares": self.block_weights,
            "directions": self.head_directions,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        stored = tree["prototypes"]
        metric = from_record(Metric, stored["metric"])
        prototypes = from_record(Prototypes, stored | {"metric": metric})
        rule = tree["rule"] and EvidentialRule.from_tree(tree["rule"])
        learned = tree.get("shares", (1.0,)), tree.get("directions")
        return cls(prototypes, from_record(KernelRidge, tree["ridge"]), rule, *learned)


def make_scorer_fitters(
    rule: str,
    resolution: float,
    spaces: Sequence[slice],
    blocks: Sequence[slice] = (slice(None),),
    block_weights: Sequence[float] = (1.0,),
) -> list[ScorerFitter]:
    """Return two scorer fitters: one treats each class as a whole, and one as subclusters.

    ``spaces`` are the column slices that the soft-label rule treats as separate sources.
    ``blocks`` are the column slices that get a metric each, weighted by ``block_weights``.
    """

    def fit_scorer(
        max_subclusters: int, batch: TrainingBatch, remaining: Iterable[TrainingBatch]
    ) -> PrototypeScorer:
        rows, classes = batch.rows, batch.classes
        metrics = [_fit_block_metric(batch, block, resolution, max_subclusters) for block in blocks]
        metric, head_directions = metrics[0], None
        if len(blocks) > 1:
            metric = _combine_metrics(metrics, rows, blocks, block_weights)
            head_means = compute_class_means(normalise_rows(rows[:, blocks[-1]]), classes)
            head_directions = normalise_rows(head_means)
        prototypes = _fit_prototypes(metric, rows, classes)
        # Only the regression also uses the examples outside the in-memory sample.
        chunks = (
            (metric.transform(part.rows[chunk]), part.classes[chunk])
            for part in itertools.chain([batch], remaining)
            for chunk in iterate_row_chunks(*part.rows.shape)
        )
        ridge = fit_kernel_ridge(prototypes.points, chunks, np.bincount(classes))
        fitted_rule = None
        if rule != RULES[0] and classes.any():
            fitted_rule = fit_rule(rule, prototypes.points, metric.transform(rows), classes, spaces)
        return PrototypeScorer(prototypes, ridge, fitted_rule, block_weights, head_directions)

    return [functools.partial(fit_scorer, count) for count in (1, _MAX_SUBCLUSTER_COUNT)]


def _fit_prototypes(metric: Metric, rows: Rows, classes: Indices) -> Prototypes:
    """Divide the prototype budget among the classes, and fit the prototypes of each."""
    sizes = np.bincount(classes)
    budget = np.clip(_PROTOTYPE_VALUES // rows.shape[1], *_PROTOTYPE_BUDGET_RANGE)
    budget = min(max(budget, _PROTOTYPES_PER_CLASS * len(sizes)), _MAX_PROTOTYPE_COUNT)
    pairs = zip(split_by_class(classes), allocate_quotas(sizes, budget).tolist(), strict=True)
    parts = [_fit_class_prototypes(metric, rows, indices, quota) for indices, quota in pairs]
    prototype_classes = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return Prototypes(metric, np.concatenate(parts), prototype_classes)


def _combine_metrics(
    metrics: list[Metric], rows: Rows, blocks: Sequence[slice], block_weights: Sequence[float]
) -> Metric:
    """Join the blocks' metrics so that each has its weight's fraction of the total variance."""
    points = (
        metric.transform(rows[:, block]) for metric, block in zip(metrics, blocks, strict=True)
    )
    variances = np.array([compute_squared_norms(part).mean() for part in points]).clip(1)
    factors = np.array(block_weights) * variances.sum() / variances
    return concatenate_metrics(metrics, factors.tolist())


def _fit_block_metric(
    batch: TrainingBatch, block: slice, resolution: float, max_subclusters: int
) -> Metric:
    """Learn the metric of one column block from k-means subclusters of each class.

    A class such as "defect" or "farmland" is multimodal. Treated as one cluster, it would suppress
    the directions between its modes, which also separate it from the other classes.
    """
    example_count = len(batch.rows) - len(batch.augmented_from)
    examples = batch.rows[:example_count, block]
    scale = examples.std(axis=0) + resolution
    subclusters = np.empty(example_count, np.intp)
    for class_index, indices in enumerate(split_by_class(batch.classes[:example_count])):
        subcluster_count = min(len(indices) // _EXAMPLES_PER_SUBCLUSTER, max_subclusters)
        subclusters[indices] = class_index * max_subclusters
        if subcluster_count > 1:
            standardised = examples[indices] / np.where(scale > 0, scale, 1)
            subclusters[indices] += fit_kmeans(standardised, subcluster_count, max_iter=5).labels
    subclusters = np.unique(subclusters, return_inverse=True)[1]
    return learn_metric(
        batch.rows[:, block],
        np.concatenate([subclusters, subclusters[batch.augmented_from]]),
        resolution=resolution,
        weights=np.repeat([1, _AUGMENTED_WEIGHT], [example_count, len(batch.augmented_from)]),
    )


def _fit_class_prototypes(
    metric: Metric, rows: Rows, indices: Indices, count: int
) -> NDArray[np.float16]:
    """Return at most ``count`` standardised IFKCN prototypes of ``rows[indices]``.

    A class of at most ``count`` rows is returned as it is. Each prototype is a weighted mean of
    rows, so interval bounds stay ordered. Large classes are partitioned first, to bound memory.
    """
    if count >= len(indices):
        return metric.standardise(rows[indices]).astype(np.float16)
    if (partition_count := min(count * rows.shape[1] // _MAX_IFKCN_VALUES + 1, count)) > 1:
        labels = _partition_rows(metric, rows, indices, partition_count)
        if labels.any():
            quotas = allocate_quotas(np.bincount(labels), count).tolist()
            members = [indices[part] for part in split_by_class(labels)]
            fit_partition = functools.partial(_fit_class_prototypes, metric, rows)
            return np.concatenate(list(map(fit_partition, members, quotas, strict=True)))
    points = metric.transform(rows[indices])
    seeds = fit_kmeans(points, count, max_iter=0).centres
    network = IFKCN(n_clusters=len(seeds), init=seeds, m0=_FUZZIFIER, max_iter=8, tol=1e-3)
    network.fit_chunks([points])
    sums, totals = np.zeros(seeds.shape), np.zeros((len(seeds), 1))
    for chunk in iterate_row_chunks(*points.shape):
        memberships = network.memberships(points[chunk]).T ** _FUZZIFIER
        sums += memberships @ metric.standardise(rows[indices[chunk]])
        totals += memberships.sum(axis=1, keepdims=True)
    is_used = totals[:, 0] > 0
    return (sums[is_used] / totals[is_used]).astype(np.float16)


def _partition_rows(metric: Metric, rows: Rows, indices: Indices, max_count: int) -> Indices:
    """Return consecutive k-means labels of ``rows[indices]``, transforming them in chunks."""
    sample = indices[subsample_indices(len(indices), _ROWS_PER_PARTITION * max_count)]
    centres = fit_kmeans(metric.transform(rows[sample]), max_count, max_iter=3).centres
    chunks = (rows[indices[chunk]] for chunk in iterate_row_chunks(len(indices), rows.shape[1]))
    labels = [find_nearest_centres(metric.transform(chunk), centres) for chunk in chunks]
    return np.unique(np.concatenate(labels), return_inverse=True)[1]
