"""Grey-level co-occurrence matrices: dense, streamed by row bands, and sparse.

Counting is dominated by counter increments, so several pairs share one increment where possible.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.images.value_range import ValueRange
from hexsym.runtime.errors import BadInputError
from hexsym.texture.quantisation import Quantised, quantise, validate_levels, validate_value_range

Offset = tuple[int, int]
"""The displacement (dy, dx) from a pixel to its neighbour, with y pointing down."""

CHUNK_PIXELS = 1 << 16
"""Pixels processed at once, so that their codes and counts stay in the CPU cache."""
Counts = NDArray[np.int64]

_FOUR_BIT_LEVELS = 16
"""Up to this many levels, a pair fits in a byte, and four pixels in one 16-bit code."""
_LARGE_IMAGE_PIXELS = 1 << 17
"""Image size from which clearing and summing a table of all 16-bit codes is amortised."""
_INVALID_PAIR_CODE = 0xFF00
"""Encodes low = 255 and high = 0, which no valid pair has."""


def four_angles(*distances: int) -> tuple[Offset, ...]:
    """Return the offsets at 0°, 45°, 90° and 135° anticlockwise, for each chessboard distance.

    >>> four_angles(2)
    ((0, 2), (-2, 2), (-2, 0), (-2, -2))
    """
    return tuple(offset for d in distances for offset in ((0, d), (-d, d), (-d, 0), (-d, -d)))


FOUR_ANGLES = four_angles(1)
"""The offsets to the adjacent pixels at 0°, 45°, 90° and 135°."""


def validate_offsets(offsets: Sequence[Offset], *, window: int | None = None) -> tuple[Offset, ...]:
    """Return ``offsets`` as integer tuples. Raise if malformed, or if one exceeds ``window``."""
    try:
        normalised = tuple((operator.index(dy), operator.index(dx)) for dy, dx in offsets)
        max_offset = max(abs(step) for offset in normalised for step in offset)
    except TypeError, ValueError:
        raise BadInputError(
            f"expected integer offsets, such as [(0, 1), (-1, 1)], got {offsets!r}"
        ) from None
    if window and max_offset >= window:
        raise BadInputError(f"offset {max_offset} does not fit in a window of {window} pixels")
    return normalised


def get_pair_views(images: NDArray[Any], offset: Offset) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return views of the pixels that have a neighbour at ``offset``, and of those neighbours."""

    def get_axis_slice(length: int, step: int) -> slice:
        return slice(max(-step, 0), max(length - max(step, 0), 0))

    (height, width), (dy, dx) = images.shape[-2:], offset
    return (
        images[..., get_axis_slice(height, dy), get_axis_slice(width, dx)],
        images[..., get_axis_slice(height, -dy), get_axis_slice(width, -dx)],
    )


def compute_pair_mask(images: Quantised, offset: Offset) -> NDArray[np.bool_] | None:
    """Return the mask of pairs with two valid pixels, or None if all are valid."""
    return None if images.valid is None else np.logical_and(*get_pair_views(images.valid, offset))


def sort_pair_levels(
    images: Quantised, offset: Offset
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the lower and the higher level of each pair, shaped as in :func:`get_pair_views`."""
    # Copying the short rows of tiles once is faster than computing on them twice.
    first, second = map(np.ascontiguousarray, get_pair_views(images.values, offset))
    return np.minimum(first, second), np.maximum(first, second)


def count_triangle_entries(levels: int) -> int:
    """Return the number of unordered pairs of levels."""
    return levels * (levels + 1) // 2


def get_diagonal_codes(levels: int) -> NDArray[np.intp]:
    """Return the :func:`encode_unordered_pairs` codes of the pairs of equal levels."""
    return np.array([count_triangle_entries(level + 1) - 1 for level in range(levels)])


def encode_unordered_pairs(images: Quantised, offset: Offset) -> NDArray[np.uint16]:
    """Encode each pair by its ``np.tril_indices`` position; invalid pairs get the next code."""
    low, high = sort_pair_levels(images, offset)
    codes = high.astype(np.uint16)
    codes *= codes + 1
    codes >>= 1
    codes += low
    if (valid := compute_pair_mask(images, offset)) is not None:
        codes[~valid] = count_triangle_entries(images.levels)
    return codes


def iterate_image_chunks(images: Quantised, bin_count: int) -> Iterator[slice]:
    """Yield slices of a stack, each with about ``CHUNK_PIXELS`` pixels or histogram bins."""
    image_count, height, width = images.values.shape
    chunk_size = max(CHUNK_PIXELS // max(height * width, bin_count), 1)
    return (slice(start, start + chunk_size) for start in range(0, image_count, chunk_size))


def count_codes(codes: NDArray[np.uint16], bin_count: int) -> NDArray[np.intp]:
    """Return a histogram (n, bin_count) of each image's ``codes``, which are overwritten."""
    flat_codes = codes.reshape(len(codes), -1)
    if len(codes) > 1:
        flat_codes += np.arange(0, len(codes) * bin_count, bin_count, dtype=np.uint16)[:, None]
    return np.bincount(flat_codes.ravel(), minlength=len(codes) * bin_count).reshape(-1, bin_count)


def glcm(
    images: ArrayLike,
    *,
    levels: int = 256,
    value_range: ValueRange | None = None,
    offsets: Sequence[Offset] = FOUR_ANGLES,
    mask: ArrayLike | None = None,
    symmetric: bool = True,
) -> Counts:
    """Count grey-level co-occurrences, as an array (..., offsets, levels, levels).

    ``images`` (..., height, width), ``levels``, ``value_range`` and ``mask`` are passed to
    :func:`quantise`. A pair is counted only if both its pixels are valid. If ``symmetric``, the
    result is C + Cᵀ.

    >>> glcm([[0, 0, 1], [0, 1, 1]], levels=2, offsets=[(0, 1)], symmetric=False)
    array([[[1, 2],
            [0, 1]]])
    """
    quantised = quantise(images, levels=levels, value_range=value_range, mask=mask)
    counts = count_pairs(quantised.stacked(), validate_offsets(offsets))
    counts = counts.reshape(*quantised.values.shape[:-2], *counts.shape[1:])
    return counts + counts.swapaxes(-1, -2) if symmetric else counts


def probabilities(counts: ArrayLike) -> NDArray[np.float64]:
    """Normalise each matrix (..., levels, levels) to sum 1. An all-zero matrix becomes NaN.

    >>> probabilities([[1, 2], [0, 1]])
    array([[0.25, 0.5 ],
           [0.  , 0.25]])
    """
    matrices = validate_matrices(counts)
    totals = matrices.sum(axis=(-2, -1), keepdims=True, dtype=np.float64)
    return np.asarray(matrices / np.where(totals > 0, totals, np.nan))


def validate_matrices(counts: ArrayLike) -> NDArray[np.int64 | np.float64]:
    """Return ``counts`` as int64 or float64. Raise unless it is square and non-negative."""
    matrices = np.asarray(counts)
    is_square = matrices.ndim >= 2 and matrices.shape[-1] == matrices.shape[-2] > 0
    if not is_square or matrices.dtype.kind not in "iuf":
        raise BadInputError(f"expected matrices (..., levels, levels), got shape {matrices.shape}")
    if (matrices < 0).any():
        raise BadInputError(f"expected non-negative counts, got {matrices.min()}")
    return matrices.astype(np.float64 if matrices.dtype.kind == "f" else np.int64, copy=False)


class GLCMAccumulator:
    """The :func:`glcm` of an image streamed from the top in non-overlapping bands of rows.

    >>> image = np.arange(12).reshape(4, 3) % 2
    >>> accumulator = GLCMAccumulator(levels=2)
    >>> for band in (image[:1], image[1:]):
    ...     accumulator.add(band)
    >>> np.array_equal(accumulator.counts, glcm(image, levels=2))
    True
    """

    def __init__(
        self,
        *,
        levels: int = 256,
        value_range: ValueRange | None = None,
        offsets: Sequence[Offset] = FOUR_ANGLES,
        symmetric: bool = True,
    ) -> None:
        validate_levels(levels)
        validate_value_range(value_range)
        self._levels, self._value_range, self._symmetric = levels, value_range, symmetric
        self._offsets = validate_offsets(offsets)
        self._counts = np.zeros((len(self._offsets), levels, levels), np.int64)
        self._last_rows: Quantised | None = None

    @property
    def counts(self) -> Counts:
        """The matrices of all rows so far: shape (offsets, levels, levels)."""
        return self._counts + (self._counts.swapaxes(1, 2) if self._symmetric else 0)

    def add(self, band: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Count the next rows (rows, width), and the pairs that join them to earlier ones."""
        rows = quantise(band, levels=self._levels, value_range=self._value_range, mask=mask)
        if rows.values.ndim != 2:
            raise BadInputError(f"expected a band (rows, width), got shape {rows.values.shape}")
        if self._last_rows is not None:
            if (width := self._last_rows.values.shape[1]) != rows.values.shape[1]:
                raise BadInputError(f"expected a band {width} wide, got {rows.values.shape[1]}")
            rows = Quantised.joined([self._last_rows, rows])
            self._counts -= count_pairs(self._last_rows[None], self._offsets)[0]
        self._counts += count_pairs(rows[None], self._offsets)[0]
        max_offset = max(abs(dy) for dy, _ in self._offsets)
        # A copy, since the caller may reuse the band's memory.
        self._last_rows = Quantised.joined([rows[-max(max_offset, 1) :]])


def count_pairs(images: Quantised, offsets: tuple[Offset, ...]) -> Counts:
    """Return the unsymmetrised matrices (n, offsets, levels, levels) of a stack of images."""
    (image_count, height, width), levels = images.values.shape, images.levels
    counts = np.empty((image_count, len(offsets), levels, levels), np.int64)
    if height * width >= _LARGE_IMAGE_PIXELS:
        for index in range(image_count):
            counts[index] = _count_large_image(images[index], offsets)
        return counts
    for chunk in iterate_image_chunks(images, levels**2):
        encoded = _encode_ordered_pairs(images[chunk], offsets, np.uint16)
        for index, (codes, invalid_count) in enumerate(encoded):
            histogram = count_codes(codes, levels**2)
            histogram[:, 0] -= invalid_count
            counts[chunk, index] = histogram.reshape(-1, levels, levels)
    return counts


def _encode_ordered_pairs(
    images: Quantised,
    offsets: tuple[Offset, ...],
    dtype: type[np.unsignedinteger],
    row_count: int | None = None,
) -> Iterator[tuple[NDArray[Any], Any]]:
    """Yield (codes, invalid pairs per image) for each offset. Invalid pairs get code 0.

    Only pairs whose upper pixel is in the first ``row_count`` rows are encoded.
    """
    levels = images.values.astype(dtype, order="C", copy=False)
    scaled_levels = levels * dtype(images.levels)
    for offset in offsets:
        first, second = get_pair_views(scaled_levels, offset)[0], get_pair_views(levels, offset)[1]
        codes = first[..., :row_count, :] + second[..., :row_count, :]
        if (valid := compute_pair_mask(images, offset)) is None:
            yield codes, 0
        else:
            valid = valid[..., :row_count, :]
            yield codes * valid, np.count_nonzero(~valid, axis=(-2, -1))


def _allocate_histogram(image: Quantised) -> NDArray[Any]:
    """Return zeroed counters for 16-bit codes, in the narrowest dtype, so they stay in cache."""
    return np.zeros(1 << 16, np.min_scalar_type(image.values.size))


def _add_codes(histogram: NDArray[Any], codes: NDArray[np.uint16]) -> None:
    np.add.at(histogram, codes.ravel().astype(np.intp), histogram.dtype.type(1))


def _iterate_bands(image: Quantised, overlap: int) -> Iterator[tuple[Quantised, int]]:
    """Yield (band with ``overlap`` extra rows below it, its row count without the overlap)."""
    height, width = image.values.shape
    row_count = max(2 * _LARGE_IMAGE_PIXELS // width, overlap, 1)
    for top in range(0, height, row_count):
        yield image[top : top + row_count + overlap], row_count


def _count_large_image(image: Quantised, offsets: tuple[Offset, ...]) -> Counts:
    distance = offsets[0][1]
    is_packable = image.levels <= _FOUR_BIT_LEVELS and image.valid is None
    if is_packable and 0 < distance < min(image.values.shape) and offsets == four_angles(distance):
        return _count_squares(image, distance)
    batches = itertools.batched(offsets, 4, strict=False)
    return np.concatenate([_count_offsets(image, batch) for batch in batches])


def _count_offsets(image: Quantised, offsets: tuple[Offset, ...]) -> Counts:
    levels, pack_two_codes = image.levels, image.levels <= _FOUR_BIT_LEVELS
    histograms = [_allocate_histogram(image) for _ in offsets]
    excess_zero_counts = np.zeros(len(offsets), np.int64)
    dtype = np.uint8 if pack_two_codes else np.uint16
    for band, row_count in _iterate_bands(image, max(abs(dy) for dy, _ in offsets)):
        encoded = _encode_ordered_pairs(band, offsets, dtype, row_count)
        for index, (codes, invalid_count) in enumerate(encoded):
            # Two 8-bit codes are counted as one 16-bit code; an odd length is zero-padded.
            needs_padding = pack_two_codes and codes.size % 2
            padded = np.append(codes, np.uint8(0)) if needs_padding else codes.ravel()
            _add_codes(histograms[index], padded.view("u2"))
            excess_zero_counts[index] += invalid_count + needs_padding
    counts = np.stack(histograms, dtype=np.int64, casting="unsafe")
    if pack_two_codes:
        joint_counts = counts.reshape(-1, 256, 256)
        counts = joint_counts.sum(axis=1) + joint_counts.sum(axis=2)
    counts[:, 0] -= excess_zero_counts
    return counts[:, : levels**2].reshape(-1, levels, levels)


def _count_squares(image: Quantised, distance: int) -> Counts:
    """Count the corners a b / c d of each square once, and marginalise to the four angles."""
    histogram, levels = _allocate_histogram(image), image.levels
    for band, _ in _iterate_bands(image, distance):
        [(edges, _)] = _encode_ordered_pairs(band, ((distance, 0),), np.uint8)
        edge_image = Quantised(edges, None, levels**2)
        [(squares, _)] = _encode_ordered_pairs(edge_image, ((0, distance),), np.uint16)
        _add_codes(histogram, squares)
    corners = histogram[: levels**4].astype(np.int64).reshape((levels,) * 4)
    counts = np.stack([np.einsum(f"acbd->{pair}", corners) for pair in ("cd", "cb", "ca", "da")])
    # Add the pairs that no square covers: those in the first rows and the last columns.
    counts[0] += _count_offsets(image[:distance], ((0, distance),))[0]
    counts[2] += _count_offsets(image[:, -distance:], ((-distance, 0),))[0]
    return counts


@dataclass(frozen=True)
class SparseGLCM:
    """The non-zero entries of a batch of symmetric GLCMs, in coordinate format.

    At 256 levels, a 32 × 32 tile uses at most about 1,000 of the 65,536 entries.

    Attributes:
        shape: (matrix count, level count).
        matrix_indices: The matrix of each entry.
        low, high: The levels of each entry, ``low <= high``.
        counts: The number of pairs with those levels, in either order.
    """

    shape: tuple[int, int]
    matrix_indices: NDArray[np.intp]
    low: NDArray[Any]
    high: NDArray[Any]
    counts: NDArray[Any]

    def sum_by_matrix(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Sum ``weights`` (one per entry) over each matrix."""
        return np.bincount(self.matrix_indices, weights, self.shape[0])


def sparsify_matrices(matrices: NDArray[Any]) -> SparseGLCM:
    """Convert dense matrices (n, levels, levels) to sparse form, folded along the diagonal."""
    matrix_count, levels = matrices.shape[:2]
    upper_triangles = np.triu(matrices) + np.triu(matrices.swapaxes(1, 2), 1)
    flat_indices = np.flatnonzero(upper_triangles > 0)
    matrix_indices, low, high = np.unravel_index(flat_indices, upper_triangles.shape)
    counts = upper_triangles.ravel()[flat_indices]
    return SparseGLCM((matrix_count, levels), matrix_indices, low, high, counts)


def iterate_sparse_glcms(
    images: Quantised, offsets: tuple[Offset, ...]
) -> Iterator[tuple[slice, list[SparseGLCM]]]:
    """Yield (slice of the stack, its sparse GLCMs at each offset)."""
    use_sorting = images.values[:1].size < images.levels**2
    for chunk in iterate_image_chunks(images, 4 * images.levels):
        if use_sorting:
            yield chunk, [_count_by_sorting(images[chunk], offset) for offset in offsets]
        else:
            by_offset = count_pairs(images[chunk], offsets).swapaxes(0, 1)
            yield chunk, list(map(sparsify_matrices, by_offset))


def _count_by_sorting(images: Quantised, offset: Offset) -> SparseGLCM:
    low, high = sort_pair_levels(images, offset)
    codes = low * np.uint16(256) + high
    if (valid := compute_pair_mask(images, offset)) is not None:
        codes[~valid] = _INVALID_PAIR_CODE
    matrix_count, pair_count = len(codes), max(codes[0].size, 1)
    sorted_codes = np.sort(codes.reshape(matrix_count, -1)).ravel()
    is_run_start = np.ones(len(sorted_codes) + 1, bool)
    np.not_equal(sorted_codes[1:], sorted_codes[:-1], out=is_run_start[1:-1])
    is_run_start[::pair_count] = True
    boundaries = np.flatnonzero(is_run_start)
    starts, counts = boundaries[:-1], np.diff(boundaries)
    unique_codes = sorted_codes[starts]
    if valid is not None:
        is_valid = unique_codes != _INVALID_PAIR_CODE
        starts, counts, unique_codes = starts[is_valid], counts[is_valid], unique_codes[is_valid]
    low, high = unique_codes >> 8, unique_codes & 255
    return SparseGLCM((matrix_count, images.levels), starts // pair_count, low, high, counts)
