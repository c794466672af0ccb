"""The texture paper's scorer: IFKCN clusters of the interval descriptor, labelled by majority."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.fitting import TrainingBatch
from hexsym.features.extractor import Rows
from hexsym.learning.distances import compute_squared_norms
from hexsym.learning.folds import Indices
from hexsym.learning.hdf5 import Tree
from hexsym.learning.ifkcn import IFKCNClassifier
from hexsym.learning.intervals import Intervals

_INTERVAL_COUNT = 256
"""Number of intervals in the descriptor. Any further columns serve only noise rejection."""
_DISTANCE_FLOOR = 1e-12
_NO_CLUSTER_DISTANCE = 1e6
"""Squared distance to a class without a cluster. Real squared distances are at most 512."""


@dataclass(frozen=True, eq=False)
class PaperScorer:
    """Scores each class by the distance to the nearest cluster that has its label."""

    classifier: IFKCNClassifier

    @functools.cached_property
    def cluster_classes(self) -> Indices:
        """The majority class of each cluster, or -1 if it has no votes."""
        votes = self.classifier.votes_
        return np.where(votes.any(axis=1), votes.argmax(axis=1), -1)

    @property
    def distance_weights(self) -> NDArray[np.float64]:
        return np.ones(1)

    @property
    def default_distance_scale(self) -> float:
        return float(compute_squared_norms(self.classifier.network_.prototypes_.table).mean()) / 2

    def rank_clusters(self, rows: Rows) -> Indices:
        """Return each row's clusters that have votes, in ascending order of distance."""
        return self.classifier.best_matching_units(_get_intervals(rows))

    def score_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        distances = self.classifier.network_.transform(_get_intervals(rows)) + _DISTANCE_FLOOR
        nearest = np.full((len(self.classifier.classes_) + 1, len(rows)), _NO_CLUSTER_DISTANCE)
        np.minimum.at(nearest, self.cluster_classes, distances.T)
        by_class = nearest[:-1].T.astype(np.float32)
        return -np.log(by_class), by_class.min(axis=1, keepdims=True)

    def to_tree(self) -> Tree:
        return self.classifier.to_tree()

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls(IFKCNClassifier.from_tree(tree))


def fit_paper_scorer(
    batch: TrainingBatch, remaining_batches: Iterable[TrainingBatch]
) -> PaperScorer:
    """Fit one cluster per class to ``batch``, unsupervised, and label them by all examples."""
    distinct_count = len({hash(row.tobytes()) for row in batch.rows})
    cluster_count = min(int(batch.classes.max()) + 1, distinct_count)
    classifier = IFKCNClassifier(n_clusters=cluster_count, m0=2.0, init="random")
    classifier.fit(_get_intervals(batch.rows), batch.classes)
    for remaining in remaining_batches:
        clusters = classifier.network_.predict(_get_intervals(remaining.rows))
        np.add.at(classifier.votes_, (clusters, remaining.classes), 1)
    return PaperScorer(classifier)


def _get_intervals(rows: Rows) -> Intervals:
    return Intervals(*np.hsplit(rows[:, : 2 * _INTERVAL_COUNT], 2))
