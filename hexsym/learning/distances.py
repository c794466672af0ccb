"""Squared Euclidean distances and nearest centres, computed in chunks and in the input's dtype."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK_SIZE = 1 << 17
"""Number of values in a working array, chosen to fit the CPU cache."""


def iterate_row_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yield slices of ``range(row_count)`` that fit the cache at ``width`` values per row."""
    step = max(_CHUNK_SIZE // max(width, 1), 32)
    return (slice(start, start + step) for start in range(0, row_count, step))


def subsample_indices(row_count: int, max_count: int) -> NDArray[np.intp]:
    """Return at most ``max_count`` sorted, evenly distributed indices below ``row_count``.

    They follow the golden-ratio (Kronecker) sequence, which does not alias with periodic rows.
    """
    if row_count <= max_count:
        return np.arange(row_count)
    fractions = np.arange(max_count) * (math.sqrt(5) - 1) / 2 % 1
    indices = np.sort((fractions * row_count).astype(np.intp))
    return indices[np.diff(indices, prepend=-1) > 0]


def compute_squared_norms(points: NDArray[Any]) -> NDArray[Any]:
    """Return the squared norm (..., n) of each row of ``points`` (..., n, columns)."""
    return np.asarray(np.einsum("...j,...j->...", points, points))


def normalise_rows(vectors: NDArray[Any]) -> NDArray[np.float32]:
    """Return ``vectors`` (..., n) scaled to unit L2 norm, as float32. Zero vectors stay zero."""
    rows = vectors.astype(np.float32)
    rows /= np.sqrt(compute_squared_norms(rows) + 1e-20)[..., None]
    return rows


def compute_directions(points: NDArray[Any]) -> NDArray[Any]:
    """Return ``points`` (n, columns) scaled to unit L2 norm, in their dtype. Zeros stay zero."""
    return np.asarray(points / np.sqrt(np.maximum(compute_squared_norms(points), 1e-12))[:, None])


def compute_squared_distances(
    points: NDArray[Any], others: NDArray[Any], norms: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return the squared Euclidean distances between two float tables, shape (points, others).

    This is one matrix product, so the rounding error grows with the distance from the origin:
    centre rows whose mean is large relative to their standard deviation. ``norms`` are the squared
    norms of ``others``, if precomputed.

    >>> compute_squared_distances(np.array([[0.0, 0.0]]), np.array([[3.0, 4.0], [1.0, 0.0]]))
    array([[25.,  1.]])
    """
    distances = points.dot(others.T)
    distances *= -2
    distances += np.vecdot(points, points)[:, None]
    distances += compute_squared_norms(others) if norms is None else norms
    return np.asarray(np.maximum(distances, 0, out=distances))


def find_nearest_centres(points: NDArray[Any], centres: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index of each point's nearest centre; ties go to the lowest index.

    Batched inputs (..., n, columns) and (..., centres, columns) give (..., n).

    >>> find_nearest_centres(np.array([[1.0], [8.0]]), np.array([[10.0], [0.0]]))
    array([1, 0])
    """
    labels = np.empty(points.shape[:-1], np.intp)
    half_norms = compute_squared_norms(centres)[..., None, :] / 2
    for chunk in iterate_row_chunks(points.shape[-2], half_norms.size):
        scores = points[..., chunk, :] @ centres.mT
        scores -= half_norms
        scores.argmax(axis=-1, out=labels[..., chunk])
    return labels


def sum_by_label(points: NDArray[Any], labels: NDArray[np.intp], label_count: int) -> NDArray[Any]:
    """Sum the float ``points`` (..., n, columns) by label, to (..., label_count, columns)."""
    sums = np.zeros((*labels.shape[:-1], label_count, points.shape[-1]))
    for chunk in iterate_row_chunks(labels.shape[-1], math.prod(sums.shape[:-1])):
        chunk_labels = labels[..., chunk]
        one_hot = np.zeros((chunk_labels.size, label_count), points.dtype)
        one_hot[np.arange(chunk_labels.size), chunk_labels.ravel()] = 1
        sums += one_hot.reshape(*chunk_labels.shape, label_count).mT @ points[..., chunk, :]
    return sums.astype(points.dtype)
