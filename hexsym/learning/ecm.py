"""Evidential c-means (ECM; Masson and Denoeux 2008) and its credal partition."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.belief.masses import Floats, Masses, Sets, subsets
from hexsym.learning import hdf5
from hexsym.learning.distances import (
    compute_squared_distances,
    compute_squared_norms,
    iterate_row_chunks,
    subsample_indices,
)
from hexsym.learning.estimator import (
    Estimator,
    as_table,
    check_positive_integers,
    get_default_fuzzifier,
)
from hexsym.learning.intervals import Data
from hexsym.learning.kmeans import fit_kmeans, fit_ward_kmeans
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.paths import FilePath

_FORMAT_NAME, _FORMAT_VERSION = "clustering", 1
_MAX_POWER_SET_CLUSTERS = 8
_MAX_PAIR_CLUSTERS = 64
_MAX_SAMPLE_VALUES = 1 << 20
"""Maximum number of values in the sample used for k-means initialisation."""
_ROUNDING_TOLERANCE = 1e-13
"""A squared distance below this fraction of the point's squared norm is treated as zero."""
_ZERO_DISTANCE = 1e-250
"""Replaces a zero distance, so that sets at zero distance divide the mass by cardinality."""


@dataclass(frozen=True)
class CredalPartition:
    """Mass functions over sets of clusters. Each object is assigned to its set of greatest mass.

    >>> sets = [[0, 0], [1, 0], [0, 1], [1, 1]]
    >>> partition = CredalPartition(Masses(sets, [[0, 0.8, 0.1, 0.1], [0.1, 0.2, 0.2, 0.5]]))
    >>> partition.lower.astype(int).tolist(), partition.upper.astype(int).tolist()
    ([[1, 0], [0, 0]], [[1, 0], [1, 1]])
    """

    masses: Masses

    @cached_property
    def upper(self) -> Sets:
        """The upper approximations (possible members of each cluster), (objects, clusters)."""
        return np.asarray(self.masses.focal_sets[self.masses.values.argmax(axis=1)])

    @property
    def lower(self) -> Sets:
        """The lower approximations (certain members of each cluster), (objects, clusters)."""
        return np.asarray(self.upper & (self.upper.sum(axis=1, keepdims=True) == 1))

    @property
    def between(self) -> NDArray[np.bool_]:
        """Mask of the objects assigned to a set of several clusters, shape (objects,)."""
        return np.asarray(self.upper.sum(axis=1) > 1)

    @property
    def outliers(self) -> NDArray[np.bool_]:
        """Mask of the objects assigned to ∅, shape (objects,)."""
        return np.asarray(~self.upper.any(axis=1))


@dataclass(eq=False, repr=False, kw_only=True)
class ECM(Estimator):
    """Evidential c-means: clustering that can assign a row to several clusters, or to none.

    Each row gets a mass function over sets of clusters. A set's centre is the mean of its clusters'
    prototypes, and ∅ is at distance δ from every row. Alternating optimisation of the masses and
    prototypes minimises Σ |A|^α m(A)^β D(A) + δ² Σ m(∅)^β, with D the squared distance to a centre.

    Rows are read in chunks, so they may be a memory map. An interval is treated as its two
    bounds, as in ``Intervals.table``.

    Attributes:
        n_clusters: The number of clusters, capped by the number of distinct rows.
        alpha: The penalty on the cardinality of a set.
        beta: The fuzzifier, above 1; by default min(2, 1 + 4 / columns). The paper uses 2.
        delta: By default three times the rows' root-mean-square distance to their mean.
        max_set_size: Maximum cardinality of the sets other than Ω. By default unlimited for up
            to 8 clusters, 2 for up to 64, and otherwise 1.
        include_frame: Whether to include Ω, the set of all clusters, despite ``max_set_size``.
        init: The initial prototypes. By default, the best of ``n_init`` k-means initialisations.
        tol: Stop when an iteration decreases the cost by less than this fraction.
        prototypes_: Shape (clusters, columns).
        costs_: The cost before each iteration, and the final cost.
        validity_: From 0 (a hard partition) to 1; see :func:`choose_clusters`.
        labels_: The cluster of greatest pignistic probability for each training row.

    >>> rows = [[0.0], [1.0], [2.0], [6.0], [10.0], [11.0], [12.0]]
    >>> partition = ECM(n_clusters=2).fit(rows).predict_partition([[6.0], [90.0]])
    >>> partition.between.tolist(), partition.outliers.tolist()
    ([True, False], [False, True])
    """

    _estimator_type = "clusterer"
    _stored_attributes = ("prototypes_", "delta_", "costs_", "n_iter_", "validity_")

    n_clusters: int = 5
    alpha: float = 1.0
    beta: float | None = None
    delta: float | None = None
    max_set_size: int | None = None
    include_frame: bool = True
    init: Data | None = None
    n_init: int = 3
    max_iter: int = 200
    tol: float = 1e-6
    random_state: int = 0

    def fit(self, X: Data, y: object = None) -> Self:
        """Fit the prototypes to ``X`` (n, columns)."""
        self._check_params()
        table = as_table(X)
        radius, origin = _compute_rms_radius(table), table.mean(axis=0, dtype=np.float64)
        self.delta_ = float(self.delta or 3 * radius or 1)
        initialisations = self._iterate_initial_prototypes(table)
        runs = (self._optimise(table, origin, initial - origin) for initial in initialisations)
        prototypes, costs = min(runs, key=lambda run: run[1][-1])
        self.prototypes_, self.costs_ = prototypes + origin, np.array(costs)
        self.n_iter_, self.n_features_in_ = len(costs) - 1, table.shape[1]

        self.labels_ = self.predict(table)
        # With a fuzzifier near 1 every partition is nearly hard, so the index uses 2 by default.
        parts = self._iterate_masses(table, beta=self.beta or 2.0)
        nonspecificity = sum(part.nonspecificity().sum() for part in parts)
        self.validity_ = float(nonspecificity / len(table) / math.log2(max(len(prototypes), 2)))
        return self

    def fit_predict(self, X: Data, y: object = None) -> NDArray[np.intp]:
        """Fit, and return ``labels_``."""
        return self.fit(X).labels_

    def predict_masses(self, X: Data) -> Masses:
        """Return each row's masses, on ∅ first and then on the sets in order of cardinality."""
        parts = list(self._iterate_masses(as_table(X)))
        return Masses(parts[0].focal_sets, np.concatenate([part.values for part in parts]))

    def predict_partition(self, X: Data) -> CredalPartition:
        """Return the credal partition of the rows: members, ambiguous rows and outliers."""
        return CredalPartition(self.predict_masses(X))

    def predict_proba(self, X: Data) -> Floats:
        """Return the pignistic probabilities, shape (rows, clusters)."""
        return np.concatenate(list(self._iterate_probabilities(X)))

    def predict(self, X: Data) -> NDArray[np.intp]:
        """Return each row's cluster of greatest pignistic probability."""
        return np.concatenate([part.argmax(axis=1) for part in self._iterate_probabilities(X)])

    def save(self, path: FilePath) -> None:
        """Write the fitted clustering to an HDF5 file."""
        hdf5.save(path, _FORMAT_NAME, _FORMAT_VERSION, self.to_tree())

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a file that :meth:`save` wrote."""
        return cls.from_tree(hdf5.load(path, _FORMAT_NAME, _FORMAT_VERSION))

    def _check_params(self) -> None:
        counts = {"n_clusters": self.n_clusters, "n_init": self.n_init, "max_iter": self.max_iter}
        if self.max_set_size is not None:
            counts["max_set_size"] = self.max_set_size
        check_positive_integers(**counts)
        if self.beta is not None and not 1 < self.beta < np.inf:
            raise BadInputError(f"beta must be finite and above 1, got {self.beta}")
        if not 0 <= self.alpha < np.inf:
            raise BadInputError(f"alpha must be finite and non-negative, got {self.alpha}")
        if self.delta is not None and not 0 < self.delta < 1e150:
            raise BadInputError(f"delta must be finite and positive, got {self.delta}")

    def _iterate_initial_prototypes(self, table: NDArray[Any]) -> Iterator[NDArray[Any]]:
        if self.init is not None:
            initial, expected = as_table(self.init), (self.n_clusters, table.shape[1])
            if initial.shape != expected:
                raise BadInputError(f"init must have shape {expected}, got {initial.shape}")
            yield initial
            return
        sample_size = max(_MAX_SAMPLE_VALUES // table.shape[1], 20 * self.n_clusters)
        sample = table[subsample_indices(len(table), sample_size)]
        inertias: list[float] = []
        for run in range(self.n_init):
            # The slower Ward initialisation comes second, so that n_init=1 stays fast.
            fit = fit_ward_kmeans if run == 1 else fit_kmeans
            result = fit(sample, self.n_clusters, random_state=self.random_state + run)
            if not any(math.isclose(result.inertia, other, rel_tol=1e-6) for other in inertias):
                inertias.append(result.inertia)
                yield result.centres

    def _make_objective(self, cluster_count: int, column_count: int) -> Objective:
        if self.max_set_size or cluster_count <= _MAX_POWER_SET_CLUSTERS:
            max_set_size = self.max_set_size or cluster_count
        else:
            max_set_size = 2 if cluster_count <= _MAX_PAIR_CLUSTERS else 1
        sets = subsets(cluster_count, largest=max_set_size)
        if not self.include_frame and cluster_count > max_set_size:
            sets = sets[:-1]
        beta = self.beta or get_default_fuzzifier(column_count)
        return Objective(sets, self.alpha, beta, self.delta_)

    def _optimise(
        self, table: NDArray[Any], origin: Floats, prototypes: Floats
    ) -> tuple[Floats, list[float]]:
        objective, costs = self._make_objective(*prototypes.shape), []
        # A small table is centred once; a large one again in every iteration.
        set_count, is_small = len(objective.focal_sets), table.size <= _MAX_SAMPLE_VALUES
        cached = list(_iterate_centred(table, origin, set_count)) if is_small else None
        while True:
            chunks = cached or _iterate_centred(table, origin, set_count)
            updated, cost = objective.update_prototypes(chunks, prototypes)
            costs.append(cost)
            has_converged = len(costs) > 1 and costs[-2] - cost <= self.tol * cost
            if has_converged or len(costs) > self.max_iter:
                return prototypes, costs
            prototypes = updated

    def _iterate_probabilities(self, X: Data) -> Iterator[Floats]:
        # BetP does not depend on δ. An infinite δ keeps an outlier's masses from underflowing.
        return (part.pignistic() for part in self._iterate_masses(as_table(X), delta=np.inf))

    def _iterate_masses(self, table: NDArray[Any], **overrides: Any) -> Iterator[Masses]:
        self._check_fitted(table.shape[1])
        objective = replace(self._make_objective(*self.prototypes_.shape), **overrides)
        sets, origin = objective.focal_sets, self.prototypes_.mean(axis=0)
        if not len(table):
            yield Masses(sets, np.empty((0, len(sets))))
        for rows in _iterate_centred(table, origin, len(sets)):
            yield Masses(sets, objective.compute_masses(rows, self.prototypes_ - origin)[0].T)


@dataclass(frozen=True)
class Objective:
    """The ECM cost Σ |A|^α m^β D + δ² Σ m(∅)^β, where D is the squared distance to a set's centre.

    ``focal_sets`` has shape (sets, clusters), with ∅ first. Points and prototypes must be float64
    and centred near the points' mean.
    """

    focal_sets: Sets
    alpha: float
    beta: float
    delta: float

    @cached_property
    def _sizes(self) -> Floats:
        return np.asarray(self.focal_sets[1:].sum(axis=1, keepdims=True), np.float64)

    @cached_property
    def _averaging_matrix(self) -> Floats:
        """The matrix that maps prototypes to the centres of the non-empty sets."""
        return self.focal_sets[1:] / self._sizes

    def compute_masses(self, points: Floats, prototypes: Floats) -> tuple[Floats, float]:
        """Return the optimal masses (sets, points) for fixed ``prototypes``, and their cost."""
        norms = compute_squared_norms(points)
        weights = np.empty((len(self.focal_sets), len(points)))
        # A set's centre is a mean of prototypes v, so only the distances to those are needed:
        # |x - mean v|² = mean |x - v|² - (mean |v|² - |mean v|²).
        prototype_distances = compute_squared_distances(prototypes, points)
        distances = np.matmul(self._averaging_matrix, prototype_distances, out=weights[1:])
        centres = self._averaging_matrix @ prototypes
        mean_norms = self._averaging_matrix @ compute_squared_norms(prototypes)
        distances -= (mean_norms - compute_squared_norms(centres))[:, None]
        noise = _ROUNDING_TOLERANCE * mean_norms[:, None] + _ZERO_DISTANCE
        min_distances = distances.min(axis=1, keepdims=True)
        if (min_distances <= noise + _ROUNDING_TOLERANCE * norms.max()).any():
            distances[distances <= noise + _ROUNDING_TOLERANCE * norms] = _ZERO_DISTANCE
        distances *= self._sizes**self.alpha
        weights[0] = self.delta**2

        min_weights = weights.min(axis=0)
        np.divide(min_weights, weights, out=weights)
        if self.beta != 2:
            weights **= 1 / (self.beta - 1)
        totals = weights.sum(axis=0)
        weights *= 1 / totals
        return weights, float(min_weights @ totals ** (1 - self.beta))

    def update_prototypes(
        self, chunks: Iterable[Floats], prototypes: Floats
    ) -> tuple[Floats, float]:
        """Run one iteration. Return the updated prototypes and the cost of the given ones."""
        set_weights = self._averaging_matrix * self._sizes**self.alpha
        support, sums, cost = np.zeros(len(set_weights)), np.zeros_like(prototypes), 0.0
        for points in chunks:
            masses, chunk_cost = self.compute_masses(points, prototypes)
            powered = masses[1:]
            powered **= self.beta
            support += powered.sum(axis=1)
            sums += (set_weights.T @ powered) @ points
            cost += chunk_cost
        system = (set_weights.T * support) @ self._averaging_matrix
        # The minimum-norm step leaves a prototype with no mass unchanged.
        step: NDArray[Any] = np.linalg.pinv(system, 1e-12, hermitian=True)
        return prototypes + step @ (sums - system @ prototypes), cost


def choose_clusters(X: Data, counts: Iterable[int], **options: Any) -> tuple[ECM, dict[int, float]]:
    """Fit ECM for each of ``counts``. Return the fit of lowest validity index, and every index.

    The index is the mean of Σ m(A) log |A| / log c, with ∅ counted as all c clusters. ``options``
    are passed to :class:`ECM`. With that class's defaults, large sets take more mass as c grows and
    the index favours too few clusters, so the defaults here are ``alpha=3``, ``max_set_size=2``
    and a ``delta`` of 2.5 times the rows' root-mean-square distance to their mean.

    >>> rows = np.random.default_rng(0).normal(np.repeat(np.eye(3) * 12, 30, axis=0))
    >>> choose_clusters(rows, range(2, 6))[0].n_clusters
    3
    """
    counts, table = list(counts), as_table(X)
    if min(counts, default=0) < 2:
        raise BadInputError(f"counts must all be at least 2, got {counts}")
    delta = 2.5 * _compute_rms_radius(table) or None
    options = {"alpha": 3, "max_set_size": 2, "delta": delta} | options
    fits = [ECM(n_clusters=count, **options).fit(table) for count in counts]
    return min(fits, key=lambda fit: fit.validity_), {fit.n_clusters: fit.validity_ for fit in fits}


def _compute_rms_radius(table: NDArray[Any]) -> float:
    """Return the rows' root-mean-square distance to their mean."""
    if not len(table):
        raise BadInputError("X must have at least 1 row, got 0")
    chunks = _iterate_centred(table, table.mean(axis=0, dtype=np.float64), 1)
    return math.sqrt(sum(np.square(rows).sum() for rows in chunks) / len(table))


def _iterate_centred(table: NDArray[Any], origin: Floats, set_count: int) -> Iterator[Floats]:
    chunks = iterate_row_chunks(len(table), max(set_count, table.shape[1]))
    return (table[chunk] - origin for chunk in chunks)
