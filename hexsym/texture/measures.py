"""Haralick texture measures of images, batches of tiles and co-occurrence matrices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.images.value_range import ValueRange
from hexsym.learning.distances import iterate_row_chunks
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import cache_plans
from hexsym.texture.cooccurrence import (
    CHUNK_PIXELS,
    FOUR_ANGLES,
    Offset,
    SparseGLCM,
    count_codes,
    count_triangle_entries,
    encode_unordered_pairs,
    get_diagonal_codes,
    iterate_image_chunks,
    iterate_sparse_glcms,
    sparsify_matrices,
    validate_matrices,
    validate_offsets,
)
from hexsym.texture.quantisation import Quantised, quantise

Floats = NDArray[np.float64]
PairVariable = Literal["level", "sum", "difference"]
"""A function of a pair of levels (i, j): i alone, i + j, or |i - j|."""

HARALICK = (
    *("asm", "contrast", "correlation", "variance", "homogeneity", "sum_average", "sum_variance"),
    *("sum_entropy", "entropy", "difference_variance", "difference_entropy", "imc1", "imc2"),
)
"""The 13 measures of Haralick, Shanmugam and Dinstein (1973), in their order."""
MEASURES = (*HARALICK, "dissimilarity", "energy", "mean", "std")
"""``HARALICK``, plus the further measures of scikit-image's ``graycoprops``."""
_MAX_DENSE_LEVELS = 56
"""Up to this many levels, a dense matrix product is faster than the sparse format."""
Float32Array = NDArray[np.float32]

COARSE_LEVEL_COUNT = 8
_PADDED_LEVEL_COUNT = COARSE_LEVEL_COUNT + 1
"""An extra level marks the padding, whose pairs are counted and then discarded."""


def validate_measures(measures: Sequence[str]) -> tuple[str, ...]:
    """Return ``measures`` as a tuple. Raise if it is empty or contains an unknown name."""
    names = (measures,) if isinstance(measures, str) else tuple(measures)
    if not names or not set(names) <= set(MEASURES):
        raise BadInputError(f"expected measures among {', '.join(MEASURES)}, got {list(names)}")
    return names


class PairStatistics(ABC):
    """Lazily computed measures of a batch of symmetric distributions p(i, j).

    Subclasses implement the sums over pairs. Entropies are in bits.

    Attributes:
        pair_counts: The number of unordered pairs in each distribution; NaN for none.
    """

    def __init__(self, levels: int, pair_counts: NDArray[Any]) -> None:
        self.pair_counts = np.where(pair_counts > 0, pair_counts, np.nan).astype(np.float64)
        self._level_values = np.arange(levels, dtype=np.float64)

    @abstractmethod
    def sum_weights(self, variable: PairVariable, weights: Floats) -> NDArray[Any]:
        """Return Σ n(v) weights[v], where n is the histogram of ``variable``."""

    @abstractmethod
    def sum_n_log_n(self, variable: PairVariable) -> NDArray[Any]:
        """Return Σ n(v) log2 n(v), where n is the histogram of ``variable``."""

    @abstractmethod
    def compute_entry_sums(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return Σ n² (1 + [i = j]) and Σ n (log2 n + [i = j]) over the unordered pairs i, j."""

    def compute_measures(self, measures: Sequence[str]) -> Floats:
        """Return ``measures``, stacked along a new last axis."""
        return np.stack([getattr(self, name) for name in measures], axis=-1)

    def _compute_mean(self, variable: PairVariable, weights: Floats) -> Floats:
        return np.asarray(self.sum_weights(variable, weights) / self._count_samples(variable))

    def _compute_marginal_entropy(self, variable: PairVariable) -> Floats:
        return _compute_entropy(self.sum_n_log_n(variable), self._count_samples(variable))

    def _count_samples(self, variable: PairVariable) -> Floats:
        return self.pair_counts * 2 if variable == "level" else self.pair_counts

    def _divide_or_zero(self, numerator: Floats, denominator: Floats) -> Floats:
        """Return the quotient, or 0 where the variance is 0."""
        return np.asarray(numerator / np.where(self.variance == 0, np.inf, denominator))

    @cached_property
    def _entry_sums(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.compute_entry_sums()

    @cached_property
    def _level_entropy(self) -> Floats:
        return self._compute_marginal_entropy("level")

    @cached_property
    def _mutual_information(self) -> Floats:
        return np.maximum(2 * self._level_entropy - self.entropy, 0)

    @cached_property
    def mean(self) -> Floats:
        return self._compute_mean("level", self._level_values)

    @cached_property
    def variance(self) -> Floats:
        return np.maximum(self._compute_mean("level", self._level_values**2) - self.mean**2, 0)

    @cached_property
    def contrast(self) -> Floats:
        return self._compute_mean("difference", self._level_values**2)

    @cached_property
    def dissimilarity(self) -> Floats:
        return self._compute_mean("difference", self._level_values)

    @cached_property
    def entropy(self) -> Floats:
        return _compute_entropy(2 * self._entry_sums[1], 2 * self.pair_counts)

    @property
    def asm(self) -> Floats:
        return np.asarray(self._entry_sums[0] / (2 * self.pair_counts**2))

    @property
    def energy(self) -> Floats:
        return np.sqrt(self.asm)

    @property
    def std(self) -> Floats:
        return np.sqrt(self.variance)

    @property
    def correlation(self) -> Floats:
        return 1 - self._divide_or_zero(self.contrast, 2 * self.variance)

    @property
    def homogeneity(self) -> Floats:
        return self._compute_mean("difference", 1 / (1 + self._level_values**2))

    @property
    def sum_average(self) -> Floats:
        return 2 * self.mean

    @property
    def sum_variance(self) -> Floats:
        return np.maximum(4 * self.variance - self.contrast, 0)

    @property
    def sum_entropy(self) -> Floats:
        return self._compute_marginal_entropy("sum")

    @property
    def difference_variance(self) -> Floats:
        return np.maximum(self.contrast - self.dissimilarity**2, 0)

    @property
    def difference_entropy(self) -> Floats:
        return self._compute_marginal_entropy("difference")

    @property
    def imc1(self) -> Floats:
        return 0 - self._divide_or_zero(self._mutual_information, self._level_entropy)

    @property
    def imc2(self) -> Floats:
        return np.asarray(np.sqrt(0 - np.expm1(-2 * self._mutual_information)))


def evaluate_pair_variable(
    variable: PairVariable, low: NDArray[Any], high: NDArray[Any]
) -> list[NDArray[Any]]:
    """Return the values of ``variable``: two arrays for "level", otherwise one."""
    if variable == "level":
        return [low, high]
    return [low.astype(np.uint16) + high if variable == "sum" else high - low]


def compute_n_log_n(counts: NDArray[Any]) -> Floats:
    """Return n log2 n, which is 0 at 0."""
    return np.asarray(counts * np.log2(np.where(counts > 0, counts, 1), dtype=np.float64))


def _compute_entropy(n_log_n_sum: NDArray[Any], sample_count: Floats) -> Floats:
    entropy = np.log2(sample_count) - n_log_n_sum / sample_count
    # A constant image leaves rounding noise, which the square root in imc2 would amplify.
    return np.asarray(np.where(entropy < 1e-11, 0, entropy))


def haralick(
    images: ArrayLike,
    *,
    levels: int = 256,
    value_range: ValueRange | None = None,
    offsets: Sequence[Offset] = FOUR_ANGLES,
    mask: ArrayLike | None = None,
    measures: Sequence[str] = HARALICK,
) -> Floats:
    """Compute the measures (..., offsets, measures) of each image's symmetric :func:`glcm`.

    The matrices are not stored. Levels start at 0 and entropies are in bits. A constant image has
    correlation 1; an image without a valid pair has NaN for every measure.

    >>> haralick([[0, 1], [0, 1]], levels=2, measures=["contrast", "entropy"])
    array([[1., 1.],
           [1., 1.],
           [0., 1.],
           [1., 1.]])
    """
    names, offsets = validate_measures(measures), validate_offsets(offsets)
    quantised = quantise(images, levels=levels, value_range=value_range, mask=mask)
    table = measure_stack(quantised.stacked(), offsets, names)
    return table.reshape(*quantised.values.shape[:-2], *table.shape[1:])


def average_over_offsets(table: Floats) -> Floats:
    """Average (..., offsets, measures) over the offsets, ignoring NaN."""
    is_defined = ~np.isnan(table)
    offset_counts = is_defined.sum(axis=-2)
    sums = table.sum(axis=-2, where=is_defined)
    return np.asarray(sums / np.where(offset_counts > 0, offset_counts, np.nan))


def measure_stack(stack: Quantised, offsets: tuple[Offset, ...], names: Sequence[str]) -> Floats:
    """Return the measures (n, offsets, measures) of a stack of images."""
    levels = stack.levels
    table = np.empty((len(stack.values), len(offsets), len(names)))
    if levels <= _MAX_DENSE_LEVELS and stack.values[:1].size <= CHUNK_PIXELS:
        for chunk in iterate_row_chunks(len(table), len(offsets) * count_triangle_entries(levels)):
            table[chunk] = _DenseStatistics(stack[chunk], offsets).compute_measures(names)
    else:
        for chunk, offset_glcms in iterate_sparse_glcms(stack, offsets):
            for index, glcms in enumerate(offset_glcms):
                table[chunk, index] = _SparseStatistics(glcms).compute_measures(names)
    return table


def haralick_from_glcm(counts: ArrayLike, *, measures: Sequence[str] = HARALICK) -> Floats:
    """Return the measures (..., measures) of counts or probabilities (..., levels, levels).

    A matrix that is not symmetric is read as C + Cᵀ.

    >>> haralick_from_glcm([[1, 1], [1, 1]], measures=["asm", "entropy"])
    array([0.25, 2.  ])
    """
    names, matrices = validate_measures(measures), validate_matrices(counts)
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    table = np.empty((len(stack), len(names)))
    for chunk in iterate_row_chunks(len(stack), stack[:1].size):
        table[chunk] = _SparseStatistics(sparsify_matrices(stack[chunk])).compute_measures(names)
    return table.reshape(*matrices.shape[:-2], len(names))


class _SparseStatistics(PairStatistics):
    """Pair statistics computed from the non-zero entries of GLCMs."""

    def __init__(self, glcms: SparseGLCM) -> None:
        self._glcms, self._counts = glcms, glcms.counts.astype(np.float64)
        self._histograms: dict[PairVariable, NDArray[Any]] = {}
        super().__init__(glcms.shape[1], self._get_histogram("difference").sum(axis=1))

    def sum_weights(self, variable: PairVariable, weights: Floats) -> NDArray[Any]:
        return np.asarray(np.vecdot(self._get_histogram(variable), weights))

    def sum_n_log_n(self, variable: PairVariable) -> NDArray[Any]:
        return np.asarray(compute_n_log_n(self._get_histogram(variable)).sum(axis=1))

    def compute_entry_sums(self) -> tuple[NDArray[Any], NDArray[Any]]:
        glcms, counts = self._glcms, self._counts
        squares = glcms.sum_by_matrix(counts * counts * (1 + (glcms.low == glcms.high)))
        diagonal_counts = self._get_histogram("difference")[:, 0]
        return squares, glcms.sum_by_matrix(counts * np.log2(counts)) + diagonal_counts

    def _get_histogram(self, variable: PairVariable) -> NDArray[Any]:
        if variable not in self._histograms:
            glcms = self._glcms
            shape = glcms.shape[0], glcms.shape[1] * (2 if variable == "sum" else 1)
            bin_offsets = glcms.matrix_indices * shape[1]
            first, *others = (
                np.bincount(bin_offsets + values, self._counts, shape[0] * shape[1])
                for values in evaluate_pair_variable(variable, glcms.low, glcms.high)
            )
            self._histograms[variable] = sum(others, first).reshape(shape)
        return self._histograms[variable]


class _DenseStatistics(PairStatistics):
    """Pair statistics computed from the lower triangles of the GLCMs of small images."""

    def __init__(self, images: Quantised, offsets: tuple[Offset, ...]) -> None:
        self._levels, size = images.levels, count_triangle_entries(images.levels)
        # float32 holds these counts exactly, and halves the cost of the matrix products.
        self._counts = np.empty((len(images.values), len(offsets), size), np.float32)
        for chunk in iterate_image_chunks(images, size + 1):
            for index, offset in enumerate(offsets):
                codes = encode_unordered_pairs(images[chunk], offset)
                self._counts[chunk, index] = count_codes(codes, size + 1)[:, :size]
        self._histograms: dict[PairVariable, NDArray[Any]] = {}
        self._n_log_n = _build_n_log_n_table(2 * images.values[0].size)
        super().__init__(images.levels, self._get_histogram("difference").sum(axis=-1))

    def sum_weights(self, variable: PairVariable, weights: Floats) -> NDArray[Any]:
        return np.asarray(np.vecdot(self._get_histogram(variable), weights))

    def sum_n_log_n(self, variable: PairVariable) -> NDArray[Any]:
        return self._sum_from_table(self._get_histogram(variable))

    def compute_entry_sums(self) -> tuple[NDArray[Any], NDArray[Any]]:
        counts = self._counts.astype(np.float64)
        diagonal_counts = counts[..., get_diagonal_codes(self._levels)]
        squares = np.vecdot(counts, counts) + np.vecdot(diagonal_counts, diagonal_counts)
        return squares, self._sum_from_table(self._counts) + diagonal_counts.sum(axis=-1)

    def _sum_from_table(self, counts: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._n_log_n.take(counts.astype(np.intp)).sum(axis=-1))

    def _get_histogram(self, variable: PairVariable) -> NDArray[Any]:
        if variable not in self._histograms:
            rows = self._counts.reshape(-1, self._counts.shape[2])
            histogram = (rows @ _build_marginal_matrix(variable, self._levels)).astype(np.float64)
            self._histograms[variable] = histogram.reshape(*self._counts.shape[:2], -1)
        return self._histograms[variable]


@lru_cache(maxsize=12)
def _build_marginal_matrix(variable: PairVariable, levels: int) -> NDArray[np.float32]:
    """Return the matrix that maps a lower triangle's counts to the histogram of ``variable``."""
    high, low = np.tril_indices(levels)
    bin_values = np.arange(levels * (2 if variable == "sum" else 1))
    indicators = [row[:, None] == bin_values for row in evaluate_pair_variable(variable, low, high)]
    return np.asarray(np.sum(indicators, axis=0, dtype=np.float32))


@lru_cache(maxsize=4)
def _build_n_log_n_table(max_count: int) -> Floats:
    return compute_n_log_n(np.arange(max_count + 1))


def compute_coarse_measures(tiles: Float32Array) -> Float32Array:
    """Return contrast, homogeneity, ASM and entropy at 8 levels, as (4 angles, n, 4).

    ``tiles`` (n, height, width) holds levels, which are truncated to integers. The values equal
    those of :func:`haralick`, whose fixed overhead would dominate for one small tile.

    >>> compute_coarse_measures(np.float32([[[0, 1], [0, 1]]]))[0].tolist()
    [[1.0, 0.5, 0.5, 1.0]]
    """
    count, height, width = tiles.shape
    padded = np.empty((count, height + 2, width + 1), np.uint8)
    padded.fill(COARSE_LEVEL_COUNT)
    padded[:, :height, :width] = tiles
    pixels, length = padded.reshape(count, -1), height * (width + 1)
    scaled_levels = pixels[:, :length] * _PADDED_LEVEL_COUNT
    codes = np.empty((4, count, length), np.uint8)
    np.add(scaled_levels, pixels[:, 1 : 1 + length], codes[0])
    lower_neighbours = np.ndarray((3, count, length), np.uint8, pixels, width, (1, *pixels.strides))
    np.add(scaled_levels, lower_neighbours, codes[1:])
    bin_offsets, normalisers = _plan_coarse_histograms(count, height, width)
    counts = np.bincount((codes + bin_offsets).ravel(), None, 4 * count * _PADDED_LEVEL_COUNT**2)

    symmetriser, weights = _build_coarse_matrices()
    glcms = counts.astype(np.float32).reshape(4 * count, -1).dot(symmetriser)
    glcms *= normalisers
    measures = glcms.dot(weights)
    np.vecdot(glcms, glcms, measures[:, 2])
    np.vecdot(glcms, -np.log2(glcms + 1e-30), measures[:, 3])
    return np.asarray(measures.reshape(4, count, 4))


@cache_plans(4)
def _plan_coarse_histograms(count: int, height: int, width: int) -> tuple[Any, Float32Array]:
    """Return the bin offset and the normalising factor of each angle's and tile's histogram."""
    bin_count = 4 * count * _PADDED_LEVEL_COUNT**2
    bin_offsets = np.arange(
        0, bin_count, _PADDED_LEVEL_COUNT**2, dtype=np.min_scalar_type(bin_count)
    )
    pair_counts = np.array([height, height - 1, height - 1, height - 1], np.float32)
    pair_counts *= width - 1, width - 1, width, width - 1
    return bin_offsets.reshape(4, count, 1), (0.5 / pair_counts).repeat(count)[:, None]


@cache
def _build_coarse_matrices() -> tuple[Float32Array, Float32Array]:
    """Return the matrices from counts to a symmetric GLCM, and from that to two linear measures."""
    i, j = np.indices((COARSE_LEVEL_COUNT, COARSE_LEVEL_COUNT)).reshape(2, -1)
    size, squares = _PADDED_LEVEL_COUNT, (i - j) ** 2
    identity = np.eye(size**2, dtype=np.float32)
    weights = np.stack([squares, 1 / (1 + squares), 0 * i, 0 * i], axis=1, dtype=np.float32)
    return identity[:, i * size + j] + identity[:, j * size + i], weights
