"""Lloyd's k-means with k-means++ initialisation, computed in chunks and in the input's dtype."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import (
    compute_squared_distances,
    compute_squared_norms,
    find_nearest_centres,
    iterate_row_chunks,
    sum_by_label,
)
from hexsym.runtime.errors import BadInputError


@dataclass(frozen=True)
class KMeansResult:
    """Centres (clusters, columns), labels (points,), and the sum of squared distances."""

    centres: NDArray[Any]
    labels: NDArray[np.intp]
    inertia: float


def fit_kmeans(
    points: NDArray[Any],
    init: int | NDArray[Any],
    *,
    max_iter: int = 50,
    tol: float = 1e-3,
    random_state: int = 0,
) -> KMeansResult:
    """Cluster finite ``points`` (n, columns) by Lloyd's algorithm. float32 points stay float32.

    Args:
        init: The initial centres, or the number to draw by greedy k-means++, which is capped by
            the number of distinct points. The centre of an empty cluster is left unchanged.
        tol: Stop when at most this fraction of the points change cluster in an iteration.

    >>> fit_kmeans(np.array([[0.0], [1.0], [10.0], [11.0]]), np.array([[0.0], [1.0]])).centres
    array([[ 0.5],
           [10.5]])
    """
    if points.ndim != 2 or not len(points):
        raise BadInputError(f"expected a table with at least one row, got shape {points.shape}")
    [centres], [labels] = fit_kmeans_batch(
        points[None], init, max_iter=max_iter, tol=tol, random_state=random_state
    )
    inertia = sum(
        float(compute_squared_norms(points[chunk] - centres[labels[chunk]]).sum())
        for chunk in iterate_row_chunks(*points.shape)
    )
    return KMeansResult(centres, labels, inertia)


def fit_kmeans_batch(
    tables: NDArray[Any],
    init: int | NDArray[Any],
    *,
    max_iter: int,
    tol: float,
    random_state: int = 0,
) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Run :func:`fit_kmeans` on each of ``tables`` (tables, n, columns), vectorised over them.

    Returns:
        Centres (tables, clusters, columns) and labels (tables, n). A table with fewer distinct
        points than the others has unused centres.
    """
    dtype = np.result_type(tables.dtype, np.float32)
    origin = tables.mean(axis=1, dtype=np.float64, keepdims=True).astype(dtype)
    points = tables - origin
    if isinstance(init, np.ndarray):
        centres = (init - origin).astype(dtype)
    else:
        centres = _init_kmeans_plus_plus(points, init, random.Random(random_state))

    cluster_count, total_count = centres.shape[1], math.prod(centres.shape[:2])
    offsets = np.arange(0, total_count, cluster_count)[:, None]
    is_active = np.ones((len(points), 1, 1), bool)
    labels = find_nearest_centres(points, centres)
    sums, clusters = sum_by_label(points, labels, cluster_count), (labels + offsets).ravel()
    for _ in range(max_iter):
        sizes = np.bincount(clusters, minlength=total_count).reshape(-1, cluster_count, 1)
        np.divide(sums, sizes, out=centres, where=is_active & (sizes > 0))
        labels = find_nearest_centres(points, centres)
        previous, clusters = clusters, (labels + offsets).ravel()
        moved = np.flatnonzero(clusters != previous)
        moved_counts = np.bincount(moved // labels.shape[1], minlength=len(points))
        is_active[moved_counts <= tol * labels.shape[1]] = False
        if not is_active.any():
            break
        moved_points = points.reshape(labels.size, -1)[moved]
        sums += sum_by_label(moved_points, clusters[moved], total_count).reshape(sums.shape)
        sums -= sum_by_label(moved_points, previous[moved], total_count).reshape(sums.shape)
    return centres + origin, labels


def fit_ward_kmeans(
    points: NDArray[Any], cluster_count: int, *, random_state: int = 0
) -> KMeansResult:
    """Run k-means, initialised by finding 4 × ``cluster_count`` clusters and Ward-merging them.

    In high dimensions the distances within and between clusters are similar, so k-means++ often
    draws two centres in one cluster and none in another, which Lloyd's iterations cannot correct.

    >>> np.sort(fit_ward_kmeans(np.array([[0.0], [1.0], [10.0], [11.0]]), 2).centres.ravel())
    array([ 0.5, 10.5])
    """
    overclustered = fit_kmeans(points, 4 * cluster_count, max_iter=5, random_state=random_state)
    origin = overclustered.centres.mean(axis=0, dtype=np.float64)
    centres = overclustered.centres - origin
    sizes = np.maximum(np.bincount(overclustered.labels, minlength=len(centres)), 1.0)
    costs = compute_squared_distances(centres, centres) / np.add.outer(1 / sizes, 1 / sizes)
    np.fill_diagonal(costs, np.inf)
    is_active = np.ones(len(centres), bool)
    for _ in range(len(centres) - cluster_count):
        # Sorted, so that rounding in the symmetric costs cannot change the cluster numbering.
        target, source = pair = sorted(divmod(int(costs.argmin()), len(costs)))
        centres[target] = np.average(centres[pair], axis=0, weights=sizes[pair])
        sizes[target], is_active[source] = sizes[pair].sum(), False
        merge_costs = compute_squared_norms(centres - centres[target])
        merge_costs /= 1 / sizes + 1 / sizes[target]
        costs[target] = costs[:, target] = np.where(is_active, merge_costs, np.inf)
        costs[source] = costs[:, source] = costs[target, target] = np.inf
    return fit_kmeans(points, centres[is_active] + origin)


def _init_kmeans_plus_plus(
    points: NDArray[Any], cluster_count: int, rng: random.Random
) -> NDArray[Any]:
    """Pick each centre as the best of a few points sampled in proportion to squared distance."""
    if cluster_count < 1:
        raise BadInputError(f"expected at least 1 cluster, got {cluster_count}")
    norms, tables = compute_squared_norms(points), np.arange(len(points))
    noise = norms * (16 * np.finfo(points.dtype).eps)
    min_distances = np.full(norms.shape, np.inf, points.dtype)
    candidates = np.full((len(points), 1), int(rng.random() * norms.shape[1]))
    centres: list[NDArray[Any]] = []
    is_exhausted = np.zeros(len(points), bool)
    while len(centres) < cluster_count and not is_exhausted.all():
        trials = -2 * points[tables[:, None], candidates] @ points.mT
        trials += norms[:, None]
        trials += norms[tables[:, None], candidates, None]
        np.minimum(trials, min_distances[:, None], out=trials)
        best = trials.sum(axis=2).argmin(axis=1)
        chosen, min_distances = candidates[tables, best], trials[tables, best]
        centres.append(points[tables, chosen])
        if is_exhausted.any():
            centres[-1][is_exhausted] = 2 * np.abs(points).max()
        min_distances *= min_distances > noise
        min_distances[tables, chosen] = 0
        cumulative = np.cumsum(min_distances, axis=1, dtype=np.float64)
        quantiles = [rng.random() for _ in range(2 + int(math.log(cluster_count)))]
        draws = [row[:-1].searchsorted(row[-1:] * quantiles, "right") for row in cumulative]
        candidates = np.array(draws)
        is_exhausted = cumulative[:, -1] == 0
    return np.stack(centres, axis=1)
