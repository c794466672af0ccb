"""Clustering by ECM or IFKCN, with the cluster count and parameters estimated from the data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.belief.masses import Floats, Sets
from hexsym.learning.distances import (
    compute_squared_distances,
    compute_squared_norms,
    find_nearest_centres,
    iterate_row_chunks,
    subsample_indices,
)
from hexsym.learning.ecm import ECM
from hexsym.learning.estimator import as_table, check_positive_integers, get_default_fuzzifier
from hexsym.learning.ifkcn import IFKCN
from hexsym.learning.intervals import Intervals
from hexsym.learning.kmeans import fit_kmeans, fit_ward_kmeans
from hexsym.runtime.errors import BadInputError

ALGORITHMS = ("ecm", "ifkcn")
MAX_CLUSTER_COUNT = 200
_MAX_AUTO_CLUSTER_COUNT = 20
_SAMPLE_SIZE = 1000
"""Number of rows used to select the cluster count. The silhouette is quadratic in it."""
_RESTART_COUNT = 5
_MAX_FUZZIFIER = 1.3
"""At the customary 2, the prototypes of neighbouring clusters merge in high dimensions."""
_OUTLIER_DISTANCE_FACTOR = 2.75
"""Outlier threshold, as a multiple of the median distance to the nearest prototype."""
_MIN_RELATIVE_RADIUS = 0.2
"""Floor on that median, relative to the data's RMS radius. Near-duplicates would make it zero."""
_AMBIGUITY_MARGIN = 4
"""IFKCN's candidate clusters are within a factor 1 + this / dimensions of the least φ."""


@dataclass(frozen=True, repr=False)
class Grouping:
    """A clustering of rows. Clusters are numbered from 0 in order of decreasing size.

    Attributes:
        labels: The best cluster of each row, including outliers; shape (rows,).
        candidates: Mask of each row's possible clusters, (rows, clusters); none for an outlier.
        memberships: Pignistic probabilities or fuzzy memberships, (rows, clusters).
        points, prototypes: The rows and cluster prototypes, in the space used for clustering.
        costs: The algorithm's cost at each iteration.
        silhouettes: The mean silhouette of each cluster count tried: at most 1, and near 0 for
            an arbitrary partition.
    """

    labels: NDArray[np.intp]
    candidates: Sets
    memberships: Floats
    points: NDArray[Any]
    prototypes: Floats
    costs: Floats
    silhouettes: dict[int, float]

    @property
    def between(self) -> NDArray[np.bool_]:
        """Mask of the rows that have several candidate clusters."""
        return np.asarray(self.candidates.sum(axis=1) > 1)

    @property
    def outliers(self) -> NDArray[np.bool_]:
        """Mask of the rows that have no candidate cluster."""
        return np.asarray(~self.candidates.any(axis=1))

    def members(self, cluster: int) -> NDArray[np.intp]:
        """Return the indices of the rows in only this cluster, nearest to its prototype first."""
        indices = np.flatnonzero(self.candidates[:, cluster] & ~self.between)
        distances = compute_squared_norms(self.points[indices] - self.prototypes[cluster])
        return indices[np.argsort(distances, kind="stable")]

    def __repr__(self) -> str:
        return f"<Grouping of {len(self.labels)} rows in {len(self.prototypes)} clusters>"


def cluster_table(
    table: Intervals | ArrayLike,
    clusters: int | None = None,
    *,
    algorithm: str = "ecm",
    standardise: bool = True,
) -> Grouping:
    """Cluster rows of numbers or of intervals.

    Args:
        clusters: The cluster count. By default the count from 2 to 20 with the best silhouette;
            ECM's validity index would select the largest count on diffuse data.
        algorithm: "ecm" or "ifkcn". Both are initialised by the best of several k-means runs.
        standardise: Scale every column to unit variance first, as mixed units require.

    >>> rows = [[0, 1], [1, 0], [1, 1], [0, 0], [5, 5], [9, 10], [10, 9], [10, 10], [9, 9]]
    >>> grouping = cluster_table(rows, 2)
    >>> grouping.labels[[0, 3]].tolist() != grouping.labels[[5, 8]].tolist()
    True
    >>> np.flatnonzero(grouping.between)
    array([4])
    """
    check_clustering_options(clusters, algorithm)
    points, bound_count = as_table(table), 2 if isinstance(table, Intervals) else 1
    if len(points) < (min_count := max(clusters or 0, 2)):
        raise BadInputError(f"clustering needs at least {min_count} samples, got {len(points)}")
    if standardise:
        # Both bounds of an interval get the same shift and scale, which preserves their order.
        columns = points.reshape(len(points) * bound_count, -1)
        scale = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1)
        points = ((columns - columns.mean(axis=0)) / scale).reshape(points.shape)
    estimate = _estimate_by_kmeans(points, clusters)
    if algorithm == "ecm":
        result = _cluster_by_ecm(points, estimate)
    else:
        result = _cluster_by_ifkcn(points, estimate, bound_count)
    memberships, candidates, prototypes, costs = result
    sizes = np.bincount(memberships.argmax(axis=1), minlength=len(prototypes))
    order = np.argsort(-sizes, kind="stable")
    memberships, candidates = memberships[:, order], candidates[:, order]
    labels, silhouettes = memberships.argmax(axis=1), estimate.silhouettes
    return Grouping(labels, candidates, memberships, points, prototypes[order], costs, silhouettes)


def check_clustering_options(clusters: int | None, algorithm: str) -> None:
    """Raise BadInputError for an invalid cluster count or an unknown algorithm."""
    if algorithm not in ALGORITHMS:
        raise BadInputError(f"algorithm must be {' or '.join(ALGORITHMS)}, got {algorithm!r}")
    if clusters is not None:
        check_positive_integers(clusters=clusters)
        if clusters > MAX_CLUSTER_COUNT:
            raise BadInputError(f"expected at most {MAX_CLUSTER_COUNT} clusters, got {clusters}")


def compute_silhouette(distances: NDArray[Any], labels: NDArray[np.intp]) -> float:
    """Return the mean silhouette (b - a) / max(a, b), from the pairwise ``distances`` (n, n).

    a is a row's mean distance to the rest of its cluster, and b its mean distance to the nearest
    other cluster. A singleton cluster scores 0.
    """
    members = labels[:, None] == np.flatnonzero(np.bincount(labels))
    sizes, totals = members.sum(axis=0), distances @ members.astype(distances.dtype)
    if len(sizes) < 2:
        return 0.0
    neighbour_counts = members @ sizes - 1
    intra_distances = totals[members] / np.maximum(neighbour_counts, 1)
    inter_distances = np.where(members, np.inf, totals / sizes).min(axis=1)
    scale = np.maximum(intra_distances, inter_distances).clip(1e-30)
    return float(np.mean((neighbour_counts > 0) * (inter_distances - intra_distances) / scale))


@dataclass(frozen=True)
class _KMeansEstimate:
    """Initial prototypes and parameters, estimated by k-means on a sample.

    Attributes:
        outlier_distance: Rows farther than this from every prototype are outliers.
        dimensions: The effective dimensionality (participation ratio) of the residuals.
    """

    prototypes: Floats
    silhouettes: dict[int, float]
    outlier_distance: float
    dimensions: float

    @property
    def fuzzifier(self) -> float:
        return min(_MAX_FUZZIFIER, get_default_fuzzifier(self.dimensions))


def _estimate_by_kmeans(points: NDArray[Any], clusters: int | None) -> _KMeansEstimate:
    sample = points[subsample_indices(len(points), max(_SAMPLE_SIZE, 10 * (clusters or 0)))]
    centred = sample - sample.mean(axis=0)
    distances = np.sqrt(compute_squared_distances(centred, centred))
    centres_by_count: dict[int, NDArray[Any]] = {}
    silhouettes: dict[int, float] = {}
    max_count = max(min(_MAX_AUTO_CLUSTER_COUNT, len(sample) // 2), 2)
    for count in [clusters] if clusters else range(2, max_count + 1):
        runs = [fit_kmeans(sample, count, random_state=seed) for seed in range(_RESTART_COUNT)]
        best = min([*runs, fit_ward_kmeans(sample, count)], key=lambda run: run.inertia)
        # With an automatic cluster count, a singleton cluster is an outlier instead.
        is_retained = np.bincount(best.labels, minlength=len(best.centres)) > 1
        centres = best.centres[is_retained] if is_retained.any() and not clusters else best.centres
        score = compute_silhouette(distances, best.labels)
        if score > silhouettes.get(len(centres), -np.inf):
            centres_by_count[len(centres)], silhouettes[len(centres)] = centres, score
    silhouettes = dict(sorted(silhouettes.items()))
    best_count = max(silhouettes, key=lambda count: silhouettes[count])
    prototypes = centres_by_count[best_count].astype(np.float64)
    residuals = sample - prototypes[find_nearest_centres(centred, prototypes - sample.mean(axis=0))]
    median = np.sort(compute_squared_norms(residuals))[len(sample) // 2]
    floor = _MIN_RELATIVE_RADIUS**2 * compute_squared_norms(centred).mean()
    outlier_distance = _OUTLIER_DISTANCE_FACTOR * float(max(median, floor)) ** 0.5
    variances = np.linalg.svd(residuals, compute_uv=False) ** 2
    dimensions = variances.sum() ** 2 / np.square(variances).sum() if variances.any() else 1
    return _KMeansEstimate(prototypes, silhouettes, outlier_distance or 1, dimensions)


def fit_ecm(points: NDArray[Any], clusters: int) -> ECM:
    """Fit ECM to ``points`` (n, columns), with the parameters that :func:`cluster_table` uses."""
    return _fit_ecm(points, _estimate_by_kmeans(points, clusters))


def _fit_ecm(points: NDArray[Any], estimate: _KMeansEstimate) -> ECM:
    cluster_count = len(estimate.prototypes)
    return ECM(
        n_clusters=cluster_count,
        # The default α of 1 suits two dimensions. More dimensions add equally to every distance,
        # and no row would be assigned to a pair of clusters.
        alpha=2 / estimate.dimensions,
        beta=estimate.fuzzifier,
        delta=estimate.outlier_distance,
        max_set_size=2 if cluster_count <= 64 else 1,
        include_frame=False,
        init=estimate.prototypes,
        tol=1e-4,
    ).fit(points)


def _cluster_by_ecm(points: NDArray[Any], estimate: _KMeansEstimate) -> tuple[NDArray[Any], ...]:
    model = _fit_ecm(points, estimate)
    chunks = iterate_row_chunks(len(points), model.n_clusters**2)
    candidates = np.concatenate([model.predict_partition(points[chunk]).upper for chunk in chunks])
    return model.predict_proba(points), candidates, model.prototypes_, model.costs_


def _cluster_by_ifkcn(
    points: NDArray[Any], estimate: _KMeansEstimate, bound_count: int
) -> tuple[NDArray[Any], ...]:
    def to_intervals(rows: NDArray[Any]) -> Intervals:
        parts = np.hsplit(rows, bound_count)
        return Intervals(parts[0], np.maximum(parts[0], parts[-1]))

    data, initial = to_intervals(points), to_intervals(estimate.prototypes)
    model = IFKCN(n_clusters=len(initial), m0=estimate.fuzzifier, init=initial, tol=1e-5).fit(data)
    distances, prototypes = model.transform(data), model.prototypes_.table[:, : points.shape[1]]
    max_ratio = 1 + _AMBIGUITY_MARGIN / estimate.dimensions
    candidates = distances <= distances.min(axis=1, keepdims=True) * max_ratio
    # As in ECM, the outlier test uses the centre of the candidate set, not the nearest prototype.
    centres = candidates @ prototypes / candidates.sum(axis=1, keepdims=True)
    candidates[compute_squared_norms(points - centres) > estimate.outlier_distance**2] = False
    return model.memberships(data), candidates, prototypes, model.costs_
