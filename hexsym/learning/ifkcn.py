"""The interval fuzzy Kohonen clustering network (IFKCN) and its majority-vote classifier.

Reference: de Almeida, de Souza and Candeias, ESANN 2012.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.belief.masses import Floats
from hexsym.learning.distances import compute_squared_norms, iterate_row_chunks
from hexsym.learning.estimator import (
    Classifier,
    Estimator,
    check_positive_integers,
    encode_labels,
    get_default_fuzzifier,
)
from hexsym.learning.intervals import Data, Intervals, as_intervals
from hexsym.learning.kmeans import fit_ward_kmeans
from hexsym.runtime.errors import BadInputError

_CRISP_TOLERANCE = 1e-6
"""When m - 1 is below this, only the nearest prototypes have non-zero membership."""
_ROUNDING_TOLERANCE = 1e-14
"""Squared distances below this fraction of the squared norms are treated as zero."""
_MIN_LOG_MEMBERSHIP = -300.0
"""Smaller log-memberships give a membership of 0, which avoids slow subnormal arithmetic."""
_MIN_RELATIVE_DISPERSION = 1e-6
"""Floor relative to the mean dispersion. It bounds the weight of a column constant in a cluster."""
_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER = 500, 20
"""The k-means initialisation uses whichever gives the larger sample."""


@dataclass(frozen=True)
class _CentredRows:
    """Centred rows [lower | upper] and their squared norms."""

    bounds: Floats
    norms: Floats


@dataclass(eq=False, repr=False, kw_only=True)
class IFKCN(Estimator):
    """Fuzzy clustering of interval data, with interval-valued prototypes.

    The distance from a row [a, b] to a prototype [α, β] is φ = Σ (a - α)² + (b - β)². Iteration t
    uses the fuzzifier m = m0 - t (m0 - 1) / max_iter. Memberships u are proportional to
    φ^(-1/(m-1)), and each prototype becomes the mean of the rows weighted by the rates u^m.

    Rows are :class:`Intervals`, an array (rows, columns, 2), or points (rows, columns).

    Attributes:
        n_clusters: The number of prototypes.
        m0: The initial fuzzifier; by default min(2, 1 + 4 / columns).
        max_iter: The number of iterations over which the fuzzifier decreases to 1.
        tol: Stop when the prototypes' total squared shift is this fraction of the data's variance.
        init: The initial prototypes, or "random" for distinct rows, as in the paper. By default,
            k-means on a sample.
        adaptive: Learn column weights, per ``"cluster"`` or ``"shared"`` by all clusters.
        printed_exponent: Use the paper's misprinted exponent 2/(m-1), which is less fuzzy.
        prototypes_: Shape (clusters, columns).
        weights_: The adaptive weights (clusters, columns), or None. Their product over the
            non-constant columns is 1; constant columns have weight 0.
        labels_: The nearest prototype of each training row.
        costs_: Σ u^m φ at each iteration. It can increase, because m decreases.
        n_iter_: The number of iterations run.

    >>> intervals = Intervals([[0], [1], [8], [9]], [[2], [3], [9], [12]])
    >>> network = IFKCN(n_clusters=2, init=intervals[:2]).fit(intervals)
    >>> network.labels_, network.prototypes_.upper.round(1).tolist()
    (array([0, 0, 1, 1]), [[2.5], [10.5]])
    """

    _estimator_type = "clusterer"
    _stored_attributes = ("prototypes_", "weights_", "labels_", "costs_", "n_iter_")

    n_clusters: int = 8
    m0: float | None = None
    max_iter: int = 100
    tol: float = 1e-8
    init: Data | Literal["random"] | None = None
    adaptive: Literal["cluster", "shared"] | None = None
    printed_exponent: bool = False
    random_state: int | None = 0

    def fit(self, X: Data, y: object = None) -> Self:
        """Fit the prototypes to rows in memory."""
        data = as_intervals(X)
        initial, origin, is_varying = self._initialise([data])
        prepared = list(self._centre_chunks([data], origin))
        self._optimise(initial, origin, is_varying, lambda: prepared)
        self.labels_ = self.predict(data)
        return self

    def fit_chunks(self, chunks: Iterable[Data]) -> Self:
        """Fit out of core, with the same prototypes as :meth:`fit`. Does not set ``labels_``.

        Each iteration reads ``chunks`` again, so pass a list of memory maps, or an object whose
        ``__iter__`` reloads the rows.
        """
        if isinstance(chunks, Iterator):
            raise BadInputError("chunks is read once per iteration, so it cannot be an iterator")
        initial, origin, is_varying = self._initialise(chunks)
        self._optimise(initial, origin, is_varying, lambda: self._centre_chunks(chunks, origin))
        vars(self).pop("labels_", None)
        return self

    def fit_predict(self, X: Data, y: object = None) -> NDArray[np.intp]:
        """Fit, and return ``labels_``."""
        return self.fit(X).labels_

    def fit_transform(self, X: Data, y: object = None) -> Floats:
        """Fit, and return the rows' squared distances to the prototypes."""
        return self.fit(X).transform(X)

    def transform(self, X: Data) -> Floats:
        """Return the squared distances φ to the prototypes, shape (rows, clusters)."""
        return np.concatenate([np.empty((0, self.n_clusters)), *self._iterate_distances(X)])

    def predict(self, X: Data) -> NDArray[np.intp]:
        """Return each row's nearest prototype; ties go to the first."""
        labels = [distances.argmin(axis=1) for distances in self._iterate_distances(X)]
        return np.concatenate([np.empty(0, np.intp), *labels])

    def memberships(self, X: Data, m: float | None = None) -> Floats:
        """Return normalised memberships (rows, clusters) at fuzzifier ``m`` (default ``m0``)."""
        if m is not None and not m >= 1:
            raise BadInputError(f"expected m >= 1, got {m}")
        distances = self.transform(X).T
        m = m or self.m0 or get_default_fuzzifier(self.n_features_in_)
        return self._compute_memberships(distances, m, as_rates=False).T

    def best_matching_units(self, X: Data) -> NDArray[np.intp]:
        """Return the prototype indices sorted by distance to each row, shape (rows, clusters)."""
        return self.transform(X).argsort(axis=1, kind="stable")

    def _check_params(self) -> None:
        check_positive_integers(n_clusters=self.n_clusters, max_iter=self.max_iter)
        if not (self.m0 is None or 1 <= self.m0 < np.inf) or not self.tol >= 0:
            raise BadInputError(f"expected m0 >= 1 and tol >= 0, got {self.m0} and {self.tol}")
        if self.adaptive not in (None, "cluster", "shared"):
            expected = "None, 'cluster' or 'shared'"
            raise BadInputError(f"adaptive must be {expected}, got {self.adaptive!r}")

    def _initialise(self, chunks: Iterable[Data]) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Return the initial prototypes, the mean row, and a mask of the non-constant columns."""
        self._check_params()
        is_random = isinstance(self.init, str) and self.init == "random"
        sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_CLUSTER * self.n_clusters)
        sample_size = self.n_clusters if is_random else sample_size
        sampler = _ReservoirSampler(sample_size, self.random_state)
        first_row, row_count = None, 0
        row_sum: Any = 0.0
        is_varying: Any = False
        for table in _iterate_tables(chunks, self.n_clusters):
            first_row = table[0] if first_row is None else first_row
            if table.shape[1] != len(first_row):
                widths = f"{len(first_row) // 2} and {table.shape[1] // 2}"
                raise BadInputError(f"chunks must have equal column counts, got {widths}")
            row_count, row_sum = row_count + len(table), row_sum + table.sum(axis=0)
            is_varying |= (table != first_row).any(axis=0)
            if is_random or self.init is None:
                sampler.add(table)
        if first_row is None:
            raise BadInputError("X must have at least 1 row, got 0")
        if is_random:
            initial = sampler.get_rows(self.n_clusters)
        elif self.init is None:
            sample, seed = sampler.get_rows(self.n_clusters), int(self.random_state or 0)
            initial = fit_ward_kmeans(sample, self.n_clusters, random_state=seed).centres
        else:
            initial = as_intervals(self.init).table
        if initial.shape != (self.n_clusters, len(first_row)):
            expected, actual = (self.n_clusters, len(first_row) // 2), initial[:, ::2].shape
            raise BadInputError(f"init must have shape {expected}, got {actual}")
        return initial, row_sum / row_count, is_varying.reshape(2, -1).any(axis=0)

    def _optimise(
        self,
        initial: Floats,
        origin: Floats,
        is_varying: NDArray[np.bool_],
        read_chunks: Callable[[], Iterable[_CentredRows]],
    ) -> None:
        prototypes = initial - origin
        weights = np.tile(is_varying * 1.0, (len(initial), 1)) if self.adaptive else None
        costs = np.zeros(self.max_iter)
        m0 = self.m0 or get_default_fuzzifier(len(is_varying))
        for step in range(1, self.max_iter + 1):
            m = m0 - step * (m0 - 1) / self.max_iter
            rate_sums = np.zeros((len(initial), 1))
            sums = np.zeros(initial.shape)
            squares = np.zeros(initial.shape if self.adaptive else 0)
            row_count, scatter = 0, 0.0
            for rows in read_chunks():
                distances = _compute_distances(rows, prototypes, weights)
                rates = self._compute_memberships(distances, m, as_rates=True)
                costs[step - 1] += np.vdot(rates, distances)
                rate_sums += rates.sum(axis=1, keepdims=True)
                sums += rates @ rows.bounds
                if weights is not None:
                    squares += rates @ np.square(rows.bounds)
                row_count, scatter = row_count + len(rows.norms), scatter + rows.norms.sum()
            shift = prototypes.copy()
            np.divide(sums, rate_sums, out=prototypes, where=rate_sums > 0)
            if weights is not None:
                self._update_weights(weights, squares - sums * prototypes, squares, is_varying)
            shift -= prototypes
            if np.vdot(shift, shift) <= self.tol * scatter / row_count:
                break
        lower, upper = (prototypes + origin).reshape(len(initial), 2, -1).swapaxes(0, 1)
        self.prototypes_ = Intervals(lower, np.maximum(lower, upper))
        self.weights_, self.n_features_in_ = weights, len(is_varying)
        self.costs_, self.n_iter_ = costs[:step], step

    def _update_weights(
        self, weights: Floats, dispersions: Floats, squares: Floats, is_varying: NDArray[np.bool_]
    ) -> None:
        """Set each weight to the geometric mean of the dispersions over its column's dispersion."""
        dispersions = np.where(dispersions > _ROUNDING_TOLERANCE * squares, dispersions, 0)
        dispersions = dispersions.reshape(len(weights), 2, -1).sum(axis=1)[:, is_varying]
        if self.adaptive == "shared":
            dispersions[:] = dispersions.sum(axis=0)
        if (is_dispersed := dispersions.any(axis=1)).any():
            selected = dispersions[is_dispersed]
            floors = _MIN_RELATIVE_DISPERSION * selected.mean(axis=1, keepdims=True)
            logs = np.log(np.maximum(selected, floors))
            log_weights = logs.mean(axis=1, keepdims=True) - logs
            weights[np.ix_(is_dispersed, is_varying)] = np.exp(log_weights)

    def _compute_memberships(self, distances: Floats, m: float, *, as_rates: bool) -> Floats:
        """Return memberships u, or learning rates u^m, from ``distances`` (clusters, rows)."""
        min_distances, power = distances.min(axis=0), float(m if as_rates else 1)
        if m - 1 < _CRISP_TOLERANCE:
            is_nearest = distances == min_distances
            return np.asarray(is_nearest * is_nearest.sum(axis=0) ** -power)
        if not min_distances.all():
            # Prototypes at zero distance divide the row's membership equally.
            distances = np.where(min_distances > 0, distances, np.where(distances > 0, np.inf, 1))
            min_distances = distances.min(axis=0)
        ratios = distances / min_distances
        if self.printed_exponent:
            ratios *= ratios
        logs = np.log(ratios)
        logs *= 1 / (1 - m)
        is_nonzero = logs > _MIN_LOG_MEMBERSHIP
        memberships = np.exp(np.maximum(logs, _MIN_LOG_MEMBERSHIP, out=logs), out=logs)
        memberships *= is_nonzero
        memberships *= memberships.sum(axis=0) ** -power
        if as_rates:  # exp(logs)^m = exp(logs) / ratios, which saves a second exp.
            memberships /= ratios
        return np.asarray(memberships)

    def _centre_chunks(self, chunks: Iterable[Data], origin: Floats) -> Iterator[_CentredRows]:
        # Centring minimises the rounding error of the matrix product.
        for bounds in _iterate_tables(chunks, self.n_clusters):
            bounds -= origin
            yield _CentredRows(bounds, compute_squared_norms(bounds))

    def _iterate_distances(self, X: Data) -> Iterator[Floats]:
        data = as_intervals(X)
        self._check_fitted(data.shape[1])
        prototypes = self.prototypes_.table
        origin = prototypes.mean(axis=0)
        centres = prototypes - origin
        for rows in self._centre_chunks([data], origin):
            yield _compute_distances(rows, centres, self.weights_).T


class _ReservoirSampler:
    """Reservoir sampling of distinct rows by random keys. The result is independent of chunking."""

    def __init__(self, capacity: int, seed: int | None) -> None:
        self._capacity, self._rng = capacity, random.Random(None if seed is None else int(seed))
        self._keys: dict[bytes, int] = {}

    def add(self, table: Floats) -> None:
        keys = np.frombuffer(self._rng.randbytes(8 * len(table)), "<u8")
        candidates: dict[bytes, int] = {}
        for row in keys.argsort():
            candidates.setdefault((table[row] + 0.0).tobytes(), int(keys[row]))
            if len(candidates) == self._capacity:
                break
        retained: dict[bytes, int] = {}
        for content, key in sorted([*self._keys.items(), *candidates.items()], key=lambda e: e[1]):
            if len(retained) < self._capacity:
                retained.setdefault(content, key)
        self._keys = retained

    def get_rows(self, cluster_count: int) -> Floats:
        if (row_count := len(self._keys)) < cluster_count:
            expected = f"{cluster_count} clusters need as many distinct rows"
            raise BadInputError(f"{expected}, got {row_count} sample(s)")
        return np.frombuffer(b"".join(self._keys)).reshape(row_count, -1)


def _iterate_tables(chunks: Iterable[Data], cluster_count: int) -> Iterator[Floats]:
    """Yield cache-sized float64 copies of the rows, as [lower | upper]."""
    for data in map(as_intervals, chunks):
        for chunk in iterate_row_chunks(len(data), max(2 * data.shape[1], cluster_count)):
            yield np.concatenate([data.lower[chunk], data.upper[chunk]], axis=1, dtype=np.float64)


def _compute_distances(rows: _CentredRows, centres: Floats, weights: Floats | None) -> Floats:
    """Return the squared interval distances φ, shape (clusters, rows)."""
    if weights is None:
        weighted_centres, norms = centres, rows.norms
    else:
        bound_weights = np.tile(weights, 2)
        weighted_centres, norms = centres * bound_weights, bound_weights @ np.square(rows.bounds).T
    norm_sums = norms + np.vecdot(weighted_centres, centres)[:, None]
    distances = (-2 * weighted_centres) @ rows.bounds.T
    distances += norm_sums
    distances[distances <= _ROUNDING_TOLERANCE * norm_sums] = 0
    return np.asarray(distances)


@dataclass(eq=False, repr=False, kw_only=True)
class IFKCNClassifier(Classifier):
    """Cluster the rows with IFKCN, then label each prototype by a majority vote of its members.

    A new row gets the label of the nearest prototype that has votes. The other parameters are
    those of :class:`IFKCN`; the paper uses ``m0=2`` and ``init="random"``.

    Attributes:
        n_clusters: By default one per class, as in the paper, which can leave a class without one.
        network_: The fitted :class:`IFKCN`.
        votes_: Shape (clusters, classes).

    >>> rows = np.array([[0.0], [1.0], [8.0], [9.0]])
    >>> IFKCNClassifier().fit(rows, ["low", "low", "high", "high"]).predict([[7.0]]).tolist()
    ['high']
    """

    _stored_attributes = ("classes_", "network_", "votes_", "n_iter_")

    n_clusters: int | None = None
    m0: float | None = None
    max_iter: int = 100
    tol: float = 1e-8
    init: Literal["random"] | None = None
    adaptive: Literal["cluster", "shared"] | None = None
    printed_exponent: bool = False
    random_state: int | None = 0

    def fit(self, X: Data, y: ArrayLike) -> Self:
        """Fit the prototypes to ``X`` (n, columns) and count the votes of the labels ``y`` (n,)."""
        data = as_intervals(X)
        classes, class_indices = encode_labels(y, len(data))
        cluster_count = len(classes) if self.n_clusters is None else self.n_clusters
        self.network_ = IFKCN(**self.get_params()).set_params(n_clusters=cluster_count).fit(data)
        self.votes_ = np.zeros((cluster_count, len(classes)), np.int64)
        np.add.at(self.votes_, (self.network_.labels_, class_indices), 1)
        self.classes_, self.n_features_in_ = classes, data.shape[1]
        self.n_iter_ = self.network_.n_iter_
        return self

    def best_matching_units(self, X: Data) -> NDArray[np.intp]:
        """Return the prototypes that have votes, sorted by distance: (rows, such prototypes)."""
        self._check_fitted()
        labelled = np.flatnonzero(self.votes_.any(axis=1))
        return labelled[self.network_.transform(X)[:, labelled].argsort(axis=1, kind="stable")]

    def predict_proba(self, X: Data) -> NDArray[np.float64]:
        """Return each class's fraction of the votes at the best-matching unit: (rows, classes)."""
        nearest = self.best_matching_units(X)[:, 0]
        votes = self.votes_[nearest]
        return np.asarray(votes / votes.sum(axis=1, keepdims=True))

    def predict(self, X: Data) -> NDArray[Any]:
        """Return the majority label at each row's best-matching unit; ties go to the first."""
        majorities = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[majorities])

    def neighbours(self, X: Data, clusters: int = 1) -> list[NDArray[np.intp]]:
        """Return, for each row, the indices of the training rows in its nearest ``clusters``."""
        if clusters < 1:
            raise BadInputError(f"expected at least 1 cluster, got {clusters}")
        units = self.best_matching_units(X)[:, :clusters]
        ordered = self.network_.labels_.argsort(kind="stable")
        members = np.split(ordered, self.votes_.sum(axis=1).cumsum())
        return [np.concatenate([members[unit] for unit in row]) for row in units]

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        return super().from_tree(tree | {"network_": IFKCN.from_tree(tree["network_"])})
