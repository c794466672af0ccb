"""Interval-valued (symbolic) GLCM descriptors of de Almeida, de Souza and Candeias (2012)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.images.value_range import ValueRange
from hexsym.learning.intervals import Intervals
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.expressions import evaluate_expression
from hexsym.texture.cooccurrence import (
    FOUR_ANGLES,
    Offset,
    SparseGLCM,
    iterate_sparse_glcms,
    sparsify_matrices,
    validate_matrices,
    validate_offsets,
)
from hexsym.texture.quantisation import Quantised, quantise


def interval_matrix(counts: ArrayLike) -> Intervals:
    """Return [minimum positive, maximum] of each entry's probability over the offsets.

    ``counts`` is a :func:`glcm`, shape (..., offsets, levels, levels); the result has shape
    (..., levels, levels). An entry that is zero at every offset gets [0, 0].

    >>> interval_matrix([[[1, 0], [0, 3]], [[2, 1], [1, 0]]])[0]
    Intervals(lower=[0.25, 0.25], upper=[0.5 , 0.25])
    """
    matrices = _validate_offset_matrices(counts)
    totals = matrices.sum(axis=(-2, -1), keepdims=True, dtype=np.float64)
    totals[totals == 0] = 1
    probabilities = evaluate_expression(
        "where(n > 0, n / totals, unused)", n=matrices, totals=totals, unused=np.nan
    )
    lower = np.fmin.reduce(probabilities, axis=-3, initial=np.inf)
    return _build_intervals(lower, np.fmax.reduce(probabilities, axis=-3, initial=0))


def interval_vector(
    images: ArrayLike,
    *,
    levels: int = 256,
    value_range: ValueRange | None = None,
    offsets: Sequence[Offset] = FOUR_ANGLES,
    mask: ArrayLike | None = None,
) -> Intervals:
    """Return the paper's interval descriptor of each image, with shape (..., levels).

    Interval i spans row i of the :func:`interval_matrix`, from its minimum positive lower bound to
    its maximum upper bound, and is [0, 0] for an unused level. The arguments are those of
    :func:`glcm`; the matrices are not stored.

    >>> interval_vector([[1, 1], [1, 1]], levels=3)
    Intervals(lower=[0., 1., 0.], upper=[0., 1., 0.])
    """
    quantised = quantise(images, levels=levels, value_range=value_range, mask=mask)
    *batch_shape, height, width = quantised.values.shape
    if min(height, width) < 2:
        raise BadInputError(f"expected at least 2 x 2 pixels, got {width} x {height}")
    vectors = compute_interval_vectors(quantised.stacked(), validate_offsets(offsets))
    return Intervals(
        vectors.lower.reshape(*batch_shape, levels), vectors.upper.reshape(*batch_shape, levels)
    )


def compute_interval_vectors(stack: Quantised, offsets: tuple[Offset, ...]) -> Intervals:
    """Return the interval vectors (n, levels) of a stack of images."""
    lower, upper = np.empty((2, len(stack.values), stack.levels))
    for chunk, offset_glcms in iterate_sparse_glcms(stack, offsets):
        lower[chunk], upper[chunk] = _compute_row_bounds(offset_glcms)
    return _build_intervals(lower, upper)


def interval_vector_from_glcm(counts: ArrayLike) -> Intervals:
    """Return the :func:`interval_vector` (..., levels) of counts (..., offsets, levels, levels).

    A matrix that is not symmetric is read as C + Cᵀ.

    >>> interval_vector_from_glcm([[[2, 1], [1, 0]]])
    Intervals(lower=[0.25, 0.25], upper=[0.5 , 0.25])
    """
    matrices = _validate_offset_matrices(counts)
    offset_batches = matrices.reshape(-1, *matrices.shape[-3:]).swapaxes(0, 1)
    bounds = _compute_row_bounds([sparsify_matrices(batch) for batch in offset_batches])
    return _build_intervals(*bounds.reshape(2, *matrices.shape[:-3], matrices.shape[-1]))


def _validate_offset_matrices(counts: ArrayLike) -> NDArray[np.int64 | np.float64]:
    matrices = validate_matrices(counts)
    if matrices.ndim < 3 or not matrices.shape[-3]:
        raise BadInputError(f"expected (..., offsets, levels, levels), got shape {matrices.shape}")
    return matrices


def _compute_row_bounds(offset_glcms: list[SparseGLCM]) -> NDArray[np.float64]:
    """Return each row's minimum and maximum positive probability, as (2, n, levels)."""
    matrix_count, levels = offset_glcms[0].shape
    lower, upper = bounds = np.zeros((2, matrix_count * levels))
    lower[:] = np.inf
    for glcms in offset_glcms:
        counts = glcms.counts.astype(np.float64)
        pair_counts = glcms.sum_by_matrix(counts)[glcms.matrix_indices]
        probabilities = counts * (1 + (glcms.low == glcms.high)) / (2 * pair_counts)
        row_offsets = glcms.matrix_indices * levels
        for rows in (row_offsets + glcms.low, row_offsets + glcms.high):
            np.minimum.at(lower, rows, probabilities)
            np.maximum.at(upper, rows, probabilities)
    return bounds.reshape(2, matrix_count, levels)


def _build_intervals(lower: NDArray[np.float64], upper: NDArray[np.float64]) -> Intervals:
    """Build intervals, replacing the [inf, 0] of an empty reduction with [0, 0]."""
    return Intervals(np.minimum(lower, upper, out=lower), upper)
