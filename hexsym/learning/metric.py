"""Mahalanobis metric learning by within-class covariance normalisation (WCCN)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import iterate_row_chunks, sum_by_label
from hexsym.runtime.serialization import stored_keys

Floats = NDArray[np.float32]

_SHRINKAGE = 0.85
"""The weight of the identity in the within-class correlation matrix."""
_RANK = 48
"""Number of principal directions of within-class variation. The others share one variance."""
_MAX_FULL_EIGH_SIZE = 640
"""Matrices up to this order are always decomposed in full."""
_RELEVANCE_FLOOR = 0.3
"""Fraction of the mean Fisher ratio that is added to each column's ratio."""
_BETWEEN_CLASS_FRACTION = 0.05
"""Fraction of a column's between-class variance that is added to its within-class variance, so
that a column which is constant within each class cannot dominate the distance.
"""


@stored_keys(centre="centre", scale="scale", axes="axes", damping="damping")
@dataclass(frozen=True)
class Metric:
    """Whitening by a shrunk within-class covariance: IFKCN's adaptive distance with a full matrix.

    Rows are standardised, ``z = (x - centre) / scale``, and then attenuated along the principal
    directions of within-class variation: ``z - (z @ axes * damping) @ axes.T``.

    Attributes:
        centre, scale: Shape (columns,).
        axes: Orthonormal directions, shape (columns, rank).
        damping: From 0 (unchanged) to 1 (removed), shape (rank,).
    """

    centre: Floats
    scale: Floats
    axes: Floats
    damping: Floats

    def standardise(self, rows: NDArray[Any]) -> Floats:
        """Return ``rows`` in units of each column's within-class standard deviation."""
        return np.asarray((rows - self.centre) / self.scale, np.float32)

    def decorrelate(self, standardised: Floats) -> Floats:
        """Map standardised rows to the space in which this metric is Euclidean."""
        attenuation = (standardised.dot(self.axes) * self.damping).dot(self.axes.T)
        return np.asarray(standardised - attenuation, np.float32)

    def transform(self, rows: NDArray[Any]) -> Floats:
        """Map ``rows`` to the space in which this metric is Euclidean."""
        points = np.empty(rows.shape, np.float32)
        for chunk in iterate_row_chunks(*rows.shape):
            points[chunk] = self.decorrelate(self.standardise(rows[chunk]))
        return points


def learn_metric(
    rows: NDArray[Any],
    classes: NDArray[np.intp],
    *,
    resolution: float = 0.0,
    weights: NDArray[Any] | None = None,
) -> Metric:
    """Learn a metric from ``rows`` (n, columns) and consecutive class indices ``classes`` (n,).

    ``resolution`` is a floor on each column's standard deviation, in the units of ``rows``.
    ``weights`` (n,) are sample weights.

    >>> rows = np.array([[0.0, 0.0], [0.1, 10.0], [1.0, 1.0], [1.1, 11.0]])
    >>> points = learn_metric(rows, np.array([0, 0, 1, 1])).transform(rows)
    >>> np.square(points[1:] - points[0]).sum(axis=1).argmin().item()
    0
    """
    row_weights = (np.ones(len(rows)) if weights is None else weights).astype(rows.dtype)
    row_weights /= row_weights.sum()
    centre = row_weights @ rows
    residuals = rows - centre
    means = np.zeros((classes.max() + 1, rows.shape[1]), rows.dtype)
    for chunk in iterate_row_chunks(*rows.shape):
        weighted = residuals[chunk] * row_weights[chunk, None]
        means += sum_by_label(weighted, classes[chunk], len(means))
    means /= np.bincount(classes, row_weights)[:, None]
    for chunk in iterate_row_chunks(*rows.shape):
        residuals[chunk] -= means[classes[chunk]]
    residuals *= np.sqrt(row_weights)[:, None]
    between_variance = means.var(axis=0)
    within_variance = np.einsum("ij,ij->j", residuals, residuals)
    variance = within_variance + _BETWEEN_CLASS_FRACTION * between_variance + resolution**2
    variance = np.where(np.ptp(rows, axis=0) + resolution > 0, variance, 1)
    # Weight the columns by their Fisher ratio, with a floor: a column that does not separate the
    # known classes may still detect an unknown one.
    relevance = between_variance / variance
    relevance += _RELEVANCE_FLOOR * relevance.mean() + 1e-9
    scale = np.sqrt(variance * relevance.mean() / relevance)
    residuals /= scale

    variances, axes = compute_principal_axes(residuals, _RANK)
    residual_variance = np.vdot(residuals, residuals) - variances.sum()
    floor = _SHRINKAGE + (1 - _SHRINKAGE) * (residual_variance / max(len(axes) - len(variances), 1))
    damping = 1 - np.sqrt(floor / np.maximum(_SHRINKAGE + (1 - _SHRINKAGE) * variances, floor))
    return Metric(centre, scale, axes, damping.astype(np.float32))


def concatenate_metrics(parts: Sequence[Metric], factors: Sequence[float]) -> Metric:
    """Return the metric of concatenated rows: Σ factor × squared distance. A factor may be 0."""
    shape = np.sum([part.axes.shape for part in parts], axis=0)
    axes = np.zeros(shape.tolist(), np.float32)
    top = left = 0
    scales = []
    for part, factor in zip(parts, factors, strict=True):
        height, width = part.axes.shape
        axes[top : top + height, left : left + width] = part.axes
        top, left = top + height, left + width
        scales.append(part.scale * (factor**-0.5 if factor else np.inf))
    centre = np.concatenate([part.centre for part in parts])
    return Metric(centre, np.concatenate(scales), axes, np.concatenate([p.damping for p in parts]))


def compute_principal_axes(
    rows: NDArray[Any], max_count: int
) -> tuple[NDArray[np.float64], Floats]:
    """Return the largest eigenvalues of ``rows.T @ rows``, and their eigenvectors as columns.

    Eigenvalues at the level of rounding error are omitted, so there may be under ``max_count``.
    """
    is_wide = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if is_wide else rows.T @ rows).astype(np.float64, copy=False)
    values, vectors = _compute_leading_eigenpairs(gram, max_count)
    del gram
    selected = np.flatnonzero(values > 1e-5 * values[-1] + 1e-9)[::-1][:max_count]
    values, vectors = values[selected], vectors[:, selected]
    if is_wide:
        vectors = rows.T @ vectors / np.sqrt(values)
    return values, np.ascontiguousarray(vectors, np.float32)


def _compute_leading_eigenpairs(
    gram: NDArray[Any], max_count: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return ascending eigenvalues and their eigenvectors, including the ``max_count`` largest.

    A full decomposition allocates four more arrays of the size of ``gram``, so a large matrix is
    reduced by subspace iteration, oversampled enough to converge in a few steps.
    """
    subspace_size = 4 * max_count + 64
    if len(gram) <= max(2 * subspace_size, _MAX_FULL_EIGH_SIZE):
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        return eigenvalues, eigenvectors
    basis = np.cos(np.outer(np.arange(1, len(gram) + 1) ** 1.5, np.arange(1, subspace_size + 1)))
    for _ in range(3):
        basis = np.linalg.qr(gram @ (gram @ basis))[0]
    values, vectors = np.linalg.eigh(basis.T @ gram @ basis)
    return values, basis @ vectors


def compute_class_means(rows: NDArray[Any], classes: NDArray[np.intp]) -> NDArray[Any]:
    """Return the mean row of each class, shape (classes, columns). No class may be empty."""
    counts = np.bincount(classes)
    return np.asarray(sum_by_label(rows, classes, len(counts)) / counts[:, None], rows.dtype)
