"""Classifiers that return evidence: evidential k-NN, its fusion with ECM, and Gaussian ML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.belief.combination import combine_supports, confusion_rates, fuse
from hexsym.belief.masses import Evidence, Floats, Masses
from hexsym.learning.distances import (
    compute_squared_distances,
    compute_squared_norms,
    iterate_row_chunks,
)
from hexsym.learning.ecm import ECM
from hexsym.learning.estimator import Classifier, as_table, check_positive_integers, encode_labels
from hexsym.learning.intervals import Data
from hexsym.learning.metric import compute_class_means
from hexsym.runtime.errors import BadInputError

_MAX_SUPPORT = 0.95
"""The paper's α₀: even a neighbour at zero distance leaves some mass on Ω."""
_MAX_PAIR_CLUSTERS = 12
"""With more clusters than this, pairs as focal sets are costly and do not change the assignment."""


class EvidentialClassifier(Classifier):
    """Base class of the classifiers that return a belief and a plausibility for each class.

    Subclasses receive float64 rows minus the training mean, and class indices from 0.
    """

    def fit(self, X: Data, y: ArrayLike) -> Self:
        """Fit the classifier to ``X`` (n, columns) and the labels ``y`` (n,)."""
        table = as_table(X)
        self.classes_, labels = encode_labels(y, len(table))
        self.origin_ = table.mean(axis=0, dtype=np.float64)
        self._fit_centred(table - self.origin_, labels)
        self.n_features_in_ = table.shape[1]
        return self

    def predict_evidence(self, X: Data) -> Evidence:
        """Return each row's belief, probability and plausibility of each of ``classes_``."""
        points = self._centre_rows(X)
        chunks = iterate_row_chunks(len(points), self._count_values_per_row())
        parts = [self._compute_evidence(points[chunk]) for chunk in chunks]
        empty = np.empty((0, len(self.classes_)))
        return Evidence.joined([Evidence(empty, empty, empty, np.empty(0)), *parts])

    def predict_proba(self, X: Data) -> Floats:
        """Return the pignistic probabilities, shape (rows, classes)."""
        return self.predict_evidence(X).pignistic

    def predict(self, X: Data) -> NDArray[Any]:
        """Return each row's class of greatest pignistic probability."""
        best = self.predict_evidence(X).most_probable()
        return self.classes_[best]

    def _centre_rows(self, X: Data) -> Floats:
        table = as_table(X)
        self._check_fitted(table.shape[1])
        return np.asarray(table - self.origin_)

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        raise NotImplementedError

    def _compute_evidence(self, points: Floats) -> Evidence:
        raise NotImplementedError

    def _count_values_per_row(self) -> int:
        """Return the number of temporary values per row in :meth:`_compute_evidence`."""
        return len(self.classes_)


def combine_singleton_sources(log_ratios: Floats) -> Masses:
    """Apply Dempster's rule to sources whose focal sets are singletons and Ω.

    ``log_ratios`` (objects, classes) is Σ ln(pl({q}) / m(Ω)) over the sources: ln(Q_q / Q_0).

    >>> combine_singleton_sources(-np.log([[0.4, 0.5]])).values * 7
    array([[3., 2., 2.]])
    """
    max_ratio = log_ratios.max(axis=1, keepdims=True)
    # expm1 gives Q_q - Q_0 accurately, so that very weak evidence still orders the classes.
    singletons = -np.expm1(-log_ratios) * np.exp(log_ratios - max_ratio)
    normaliser = singletons.sum(axis=1)[:, None] + np.exp(-max_ratio)
    return Masses.from_singletons(singletons / normaliser)


def compute_group_variances(
    points: Floats, groups: NDArray[np.intp], centres: Floats, *, ddof: int = 0
) -> Floats:
    """Return each group's sum of squared distances to its centre, divided by its size - ``ddof``.

    A group with zero variance gets the pooled variance, or 1 if that is also zero.
    """
    sums = np.bincount(groups, compute_squared_norms(points - centres[groups]), len(centres))
    sizes = np.maximum(np.bincount(groups, minlength=len(centres)) - ddof, 0)
    is_nonzero = sums > 1e-14 * compute_squared_norms(points).mean()
    pooled = sums.sum() / sizes.sum() if is_nonzero.any() else 1.0
    return np.where(is_nonzero, sums / np.maximum(sizes, 1), pooled)


@dataclass(eq=False, repr=False, kw_only=True)
class EvidentialKNN(EvidentialClassifier):
    """Evidential k-NN (Denoeux 1995): a neighbour's support for its class decays with distance.

    A neighbour of class q at distance d puts 0.95 exp(-d² / s_q) on q and the rest on Ω, where
    s_q is the mean squared distance between members of q. Dempster's rule combines the neighbours,
    so a row far from every training row has all its mass on Ω.

    >>> knn = EvidentialKNN().fit([[0], [1], [8], [9]], ["low", "low", "high", "high"])
    >>> knn.predict([[1.5]]), knn.predict_evidence([[90]]).belief
    (array(['low'], dtype='<U4'), array([[0., 0.]]))
    """

    _stored_attributes = ("classes_", "origin_", "points_", "labels_", "spreads_")

    n_neighbors: int = 5

    def predict_masses(self, X: Data) -> Masses:
        """Return each row's masses on the single classes and on Ω."""
        return self._combine_neighbours(*self.supports(self._centre_rows(X)))

    def leave_one_out(self) -> Evidence:
        """Return the leave-one-out evidence for each training row."""
        self._check_fitted()
        return self._combine_neighbours(*self.supports(self.points_, leave_out=True)).evidence()

    def supports(
        self, points: Floats, *, leave_out: bool = False
    ) -> tuple[NDArray[np.intp], Floats]:
        """Return the neighbours of centred ``points`` and their supports, each of shape (rows, k).

        With ``leave_out``, ``points`` must be ``points_``, and no row is its own neighbour.
        """
        neighbour_count = min(self.n_neighbors, len(self.points_) - leave_out)
        neighbours = np.empty((len(points), neighbour_count), np.intp)
        distances = np.empty(neighbours.shape)
        for chunk in iterate_row_chunks(len(points), len(self.points_) // 8):
            pairwise = compute_squared_distances(points[chunk], self.points_)
            rows = np.arange(len(pairwise))
            if leave_out:
                pairwise[rows, rows + chunk.start] = np.inf
            for rank in range(neighbour_count):  # Faster than argpartition, and stable.
                neighbours[chunk, rank] = nearest = pairwise.argmin(axis=1)
                distances[chunk, rank] = pairwise[rows, nearest]
                pairwise[rows, nearest] = np.inf
        bandwidths = self.spreads_[self.labels_[neighbours]]
        return neighbours, _MAX_SUPPORT * np.exp(-distances / bandwidths)

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        check_positive_integers(n_neighbors=self.n_neighbors)
        self.points_, self.labels_ = points, labels
        means = compute_class_means(points, labels)
        self.spreads_ = 2 * compute_group_variances(points, labels, means, ddof=1)

    def _compute_evidence(self, points: Floats) -> Evidence:
        return self._combine_neighbours(*self.supports(points)).evidence()

    def _combine_neighbours(self, neighbours: NDArray[np.intp], supports: Floats) -> Masses:
        log_ratios = np.zeros((len(neighbours), len(self.classes_)))
        indices = np.arange(len(log_ratios))[:, None], self.labels_[neighbours]
        np.subtract.at(log_ratios, indices, np.log1p(-supports))
        return combine_singleton_sources(log_ratios)


@dataclass(eq=False, repr=False, kw_only=True)
class SoftLabelKNN(EvidentialClassifier):
    """One evidential k-NN classifier per feature space, trained on set-valued labels.

    In each space a training label becomes a set: its class, and each class whose leave-one-out
    probability is at least ``threshold`` times the greatest. A neighbour supports that set, which
    limits the effect of label noise. Dempster's rule combines all neighbours of all spaces.

    Attributes:
        spaces: The column indices of each feature space; by default one space of all columns.
        soft_labels_: Shape (spaces, examples, classes).

    >>> rows, labels = [[0], [1], [2], [1.5], [8], [9], [10]], [0, 0, 0, 1, 1, 1, 1]
    >>> SoftLabelKNN(n_neighbors=3).fit(rows, labels).soft_labels_[0, 3].tolist()
    [True, True]
    """

    _stored_attributes = ("classes_", "origin_", "rules_", "soft_labels_")

    spaces: Sequence[Sequence[int]] | None = None
    n_neighbors: int = 5
    threshold: float = 0.8

    def predict_masses(self, X: Data) -> Masses:
        """Return each row's masses on the soft labels and their intersections."""
        return self._compute_masses(self._centre_rows(X))

    def to_tree(self) -> dict[str, Any]:
        """Return the parameters and fitted attributes as a tree for :mod:`hexsym.learning.hdf5`."""
        tree = super().to_tree()
        knn_trees = {str(index): knn.to_tree() for index, knn in enumerate(self.rules_)}
        spaces = [columns.tolist() for columns in self._get_space_columns(self.n_features_in_)]
        return tree | {"rules_": knn_trees, "spaces": spaces}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Rebuild a fitted classifier from :meth:`to_tree`."""
        classifier, trees = super().from_tree(tree), tree["rules_"]
        classifier.rules_ = [EvidentialKNN.from_tree(trees[str(n)]) for n in range(len(trees))]
        return classifier

    def _get_space_columns(self, column_count: int) -> list[NDArray[np.intp]]:
        requested = [range(column_count)] if self.spaces is None else self.spaces
        spaces = [np.array(columns, np.intp, ndmin=1) for columns in requested]
        if not spaces or not all(len(s) and 0 <= s.min() <= s.max() < column_count for s in spaces):
            raise BadInputError(f"spaces must list columns below {column_count}, got {requested}")
        return spaces

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        if not 0 < self.threshold <= 1:
            raise BadInputError(f"threshold must be in (0, 1], got {self.threshold}")
        self.rules_: list[EvidentialKNN] = [
            EvidentialKNN(n_neighbors=self.n_neighbors).fit(points[:, columns], labels)
            for columns in self._get_space_columns(points.shape[1])
        ]
        probabilities = np.stack([knn.leave_one_out().pignistic for knn in self.rules_])
        min_probabilities = self.threshold * probabilities.max(axis=2, keepdims=True)
        self.soft_labels_ = probabilities >= min_probabilities
        self.soft_labels_[:, np.arange(len(labels)), labels] = True

    def _compute_evidence(self, points: Floats) -> Evidence:
        return self._compute_masses(points).evidence()

    def _count_values_per_row(self) -> int:
        return 4 * len(self.classes_)

    def _compute_masses(self, points: Floats) -> Masses:
        _, example_count, class_count = self.soft_labels_.shape
        set_indices, supports = [], []
        for space, columns in enumerate(self._get_space_columns(points.shape[1])):
            knn = self.rules_[space]
            neighbours, space_supports = knn.supports(points[:, columns] - knn.origin_)
            set_indices.append(neighbours + space * example_count)
            supports.append(space_supports)
        sets = self.soft_labels_.reshape(-1, class_count)
        return combine_supports(sets, np.hstack(set_indices), np.hstack(supports))


@dataclass(eq=False, repr=False, kw_only=True)
class ClusterFusion(EvidentialClassifier):
    """Fusion of evidential k-NN with an ECM clustering, by Appriou's model and Dempster's rule.

    Appriou's model uses the leave-one-out confusion matrix. A cluster supports the predicted
    classes of its members, discounted by exp(-d² / s²) at distance d from its prototype.
    :func:`hexsym.belief.fuse` does the same for any other classifier.

    Attributes:
        n_clusters: By default the number of classes.
        beta: ECM's fuzzifier. The paper's 2 merges the prototypes in high dimensions.
        scale_free: Use the cluster's mean squared distance as s²; if False, the paper's 1.

    >>> fusion = ClusterFusion().fit([[0], [1], [8], [9]], ["low", "low", "high", "high"])
    >>> fusion.predict([[1.5], [7]]).tolist()
    ['low', 'high']
    """

    _stored_attributes = (
        "classes_",
        "origin_",
        "rule_",
        "rates_",
        "clustering_",
        "overlaps_",
        "spreads_",
    )

    n_neighbors: int = 5
    n_clusters: int | None = None
    beta: float = 1.2
    scale_free: bool = True
    random_state: int = 0

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Rebuild a fitted classifier from ``to_tree``."""
        fusion = super().from_tree(tree)
        fusion.rule_ = EvidentialKNN.from_tree(tree["rule_"])
        fusion.clustering_ = ECM.from_tree(tree["clustering_"])
        return fusion

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        class_count = len(self.classes_)
        self.rule_: EvidentialKNN = EvidentialKNN(n_neighbors=self.n_neighbors).fit(points, labels)
        predicted = self.rule_.leave_one_out().most_probable()
        self.rates_ = confusion_rates(labels, predicted, class_count)

        cluster_count = class_count if self.n_clusters is None else self.n_clusters
        self.clustering_: ECM = ECM(
            n_clusters=cluster_count,
            beta=self.beta,
            max_set_size=2 if cluster_count <= _MAX_PAIR_CLUSTERS else 1,
            n_init=1,
            tol=1e-4,
            random_state=self.random_state,
        ).fit(points)
        cluster_labels, prototypes = self.clustering_.labels_, self.clustering_.prototypes_
        counts = np.zeros((len(prototypes), class_count))
        np.add.at(counts, (cluster_labels, predicted), 1)
        self.overlaps_ = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        variances = compute_group_variances(points, cluster_labels, prototypes)
        self.spreads_ = variances if self.scale_free else np.ones_like(variances)

    def _compute_evidence(self, points: Floats) -> Evidence:
        clusters = self.clustering_.predict(points)
        distances = compute_squared_norms(points - self.clustering_.prototypes_[clusters])
        reliability = np.exp(-distances / self.spreads_[clusters])
        return fuse(self.rates_, self.rule_.predict(points), self.overlaps_[clusters], reliability)


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianClassifier(EvidentialClassifier):
    """Gaussian maximum likelihood (shrinkage QDA, equal priors): the remote-sensing baseline.

    It cannot express ignorance: belief, probability and plausibility are equal.

    Attributes:
        shrinkage: The weight, above 0, of the pooled column variances in a class's covariance.
            By default columns / (columns + examples), which tends to 0 with more examples.

    >>> rows, labels = [[-1], [1], [-9], [9]], ["narrow", "narrow", "wide", "wide"]
    >>> GaussianClassifier().fit(rows, labels).predict([[0], [20]]).tolist()
    ['narrow', 'wide']
    """

    _stored_attributes = (
        "classes_",
        "origin_",
        "scale_",
        "means_",
        "floors_",
        "axes_",
        "log_volumes_",
    )

    shrinkage: float | None = None

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        if self.shrinkage is not None and not 0 < self.shrinkage <= 1:
            raise BadInputError(f"shrinkage must be in (0, 1], got {self.shrinkage}")
        sizes, column_count = np.bincount(labels), points.shape[1]
        means = compute_class_means(points, labels)
        residuals = points - means[labels]
        variances = np.square(residuals).mean(axis=0) + 1e-6 * points.var(axis=0)
        self.scale_ = np.where(np.ptp(points, axis=0) > 0, np.sqrt(variances), 1)
        self.means_ = means / self.scale_
        default = column_count / (column_count + sizes)
        self.floors_ = np.full(len(sizes), self.shrinkage) if self.shrinkage else default

        # Each covariance is stored as an isotropic floor plus a low-rank term.
        rank = min(sizes.max(), column_count)
        self.axes_ = np.zeros((len(sizes), rank, column_count), np.float32)
        self.log_volumes_ = column_count * np.log(self.floors_)
        for label, floor in enumerate(self.floors_):
            class_rows = residuals[labels == label] / self.scale_
            _, singular_values, axes = np.linalg.svd(class_rows, full_matrices=False)
            ratios = 1 + (1 - floor) * singular_values**2 / len(class_rows) / floor
            self.axes_[label, : len(axes)] = axes * np.sqrt(1 - 1 / ratios)[:, None]
            self.log_volumes_[label] += np.log(ratios).sum()

    def _compute_evidence(self, points: Floats) -> Evidence:
        rows, axes = points / self.scale_, self.axes_
        projections = (rows @ axes.reshape(-1, axes.shape[2]).T).reshape(len(rows), *axes.shape[:2])
        projections -= np.vecdot(axes, self.means_[:, None])
        distances = compute_squared_distances(rows, self.means_)
        distances -= np.vecdot(projections, projections)
        scores = -(distances / self.floors_ + self.log_volumes_) / 2
        probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return Evidence(probabilities, probabilities, probabilities, np.zeros(len(rows)))

    def _count_values_per_row(self) -> int:
        return int(self.axes_[..., 0].size) // 4
