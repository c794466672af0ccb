"""Histograms of local binary patterns (Ojala, Pietikäinen and Mäenpää, 2002).

A pixel's eight neighbours give an 8-bit code, anticlockwise from the right. A code is uniform if
its set bits form one arc.

All pyramid levels of all tiles are processed together as flattened rows. Border pixels, whose
neighbours wrap around to another row, are coded too but counted in bins that are discarded.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.memory import cache_plans

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Levels = Sequence[tuple[Floats, int]]

_BIT_WEIGHTS = np.array([8, 4, 2, 1, 16, 32, 64, 128], np.uint8)
"""Bit of each neighbour, in storage order: the upper three, right, left, the lower three."""
_PACK_BITS_SUBSCRIPTS = "k,knx->nx"
_DIAGONALS = (0, 1, 4), (2, 1, 3), (5, 6, 4), (7, 6, 3)
"""Index of each diagonal neighbour, and of the vertical and horizontal ones beside it."""
_CONTEXT_COUNT = 6
"""Centre below or above the tile's mean, times few, some or many large neighbour differences."""
_ARC_COUNT, _PATTERN_COUNT = 10, 63
"""Number of distinct arc lengths, and of distinct pairs of arc length and direction."""
_BINARY_BIN_COUNT = _CONTEXT_COUNT * _PATTERN_COUNT
_BIN_COUNT = _BINARY_BIN_COUNT + _ARC_COUNT * _ARC_COUNT
"""Two joint histograms: context by pattern, and upper by lower arc of the ternary pattern."""
_CHUNK_PIXELS = 1 << 14
"""Pixels counted at a time, so that their bins stay in the CPU cache."""
_INT16_SCALE, _INT16_LIMIT = np.float32(1024), np.float32(16_000)
"""Pixels are converted to int16, twice as fast: units per standard deviation, and bound."""


def compute_pattern_histograms(levels: Levels, *, directed: bool) -> Floats:
    """Return square roots of pattern frequencies: 143 per level, or 80 unless ``directed``.

    A level is a pair of standardised planes (n, height, width) and a neighbour radius. Its
    histograms are: the arc length of brighter neighbours in each of six contexts; the arc lengths
    of neighbours that are brighter and darker by a margin (a local ternary pattern); and, if
    ``directed``, arc length with direction.
    """
    tile_count = len(levels[0][0])
    layout = _get_layout(tuple([(*planes.shape[1:], radius) for planes, radius in levels]))
    codes, contexts = _compute_codes(levels, layout, directed)
    arcs, patterns, pattern_to_arc, marginals = _build_lookup_tables()
    bin_indices = np.empty((2, *contexts.shape), np.uint16)
    brighter, darker = _apply_lookup_table(arcs, codes[1:])
    bin_indices[0] = _apply_lookup_table(patterns, codes[0])
    bin_indices[1] = brighter * _ARC_COUNT + darker
    bin_indices[0] += contexts.astype(np.uint16) * _PATTERN_COUNT
    counts = np.empty((tile_count, len(levels), _BIN_COUNT), np.float32)
    chunk_size = layout.first_bins.shape[1]
    for start in range(0, tile_count, chunk_size):
        chunk = bin_indices[:, start : start + chunk_size]
        chunk_length = chunk.shape[1]
        chunk = chunk + layout.first_bins[:, :chunk_length]
        bin_count = chunk_length * (len(levels) + 1) * _BIN_COUNT
        histogram = np.bincount(chunk.ravel(), minlength=bin_count)
        counts[start : start + chunk_size] = histogram.reshape(chunk_length, -1, _BIN_COUNT)[:, :-1]
    signs = counts[..., :_BINARY_BIN_COUNT].reshape(-1, _CONTEXT_COUNT, _PATTERN_COUNT)
    parts = [
        signs.reshape(-1, _PATTERN_COUNT).dot(pattern_to_arc).reshape(len(signs), -1),
        counts.reshape(-1, _BIN_COUNT)[:, _BINARY_BIN_COUNT:].dot(marginals),
    ]
    if directed:
        parts.append(np.add.reduce(signs, axis=1))
    frequencies: Floats = np.concatenate(parts, axis=1).reshape(tile_count, len(levels), -1)
    frequencies /= layout.areas
    np.sqrt(frequencies, out=frequencies)
    return frequencies.reshape(tile_count, -1)


class _Layout:
    """Layout of the interior pixels of all pyramid levels in one flat array.

    Attributes:
        spans, starts, lengths: Each level's part of the array.
        interior: 1 for a pixel with eight neighbours, 0 at a border.
        areas: Interior pixels per level, as a column.
        difference_counts: Four times ``areas``, as a row.
        first_bins: Offsets of each pixel's two histograms, (2, tiles per chunk, length).
    """

    def __init__(self, shapes: tuple[tuple[int, int, int], ...]) -> None:
        masks = [
            np.arange((height - 2 * radius) * width - 2 * radius) % width < width - 2 * radius
            for height, width, radius in shapes
        ]
        self.lengths = np.array([len(mask) for mask in masks])
        ends = self.lengths.cumsum().tolist()
        self.spans = [slice(end - len(mask), end) for end, mask in zip(ends, masks, strict=True)]
        interior = np.concatenate(masks)
        level_indices = np.where(interior, np.arange(len(masks)).repeat(self.lengths), len(masks))
        self.interior = interior.astype(np.float32)
        self.starts = np.array([span.start for span in self.spans])
        self.areas = np.array([[mask.sum()] for mask in masks], np.float32)
        self.difference_counts = 4 * self.areas.T
        offsets = np.add.outer([[0], [_BINARY_BIN_COUNT]], level_indices * _BIN_COUNT)
        bins_per_tile = (len(masks) + 1) * _BIN_COUNT
        chunk_size = min(max(_CHUNK_PIXELS // len(level_indices), 1), 2**16 // bins_per_tile)
        tile_offsets = np.arange(chunk_size)[:, None] * bins_per_tile
        self.first_bins = (offsets + tile_offsets).astype(np.uint16)


_get_layout = cache_plans(4)(_Layout)


def _compute_differences(
    levels: Levels, layout: _Layout, directed: bool
) -> tuple[NDArray[np.int16], Bytes]:
    """Return neighbour minus centre (8, n, length), and 1 where the centre is above the mean."""
    tile_count = len(levels[0][0])
    scaled = np.concatenate([planes.reshape(tile_count, -1) for planes, _ in levels], axis=1)
    scaled *= _INT16_SCALE
    integers = scaled.clip(-_INT16_LIMIT, _INT16_LIMIT, scaled).astype(np.int16, order="C")
    differences = np.empty((8, tile_count, len(layout.interior)), np.int16)
    centres, start = [], 0
    for (planes, radius), span in zip(levels, layout.spans, strict=True):
        _, height, width = planes.shape
        shape = 3, 3, tile_count, span.stop - span.start
        strides = 2 * radius * width, 2 * radius, *integers.strides
        neighbourhood: NDArray[np.int16] = np.ndarray(shape, np.int16, integers, start, strides)
        centres.append(centre := neighbourhood[1, 1])
        level_differences, start = differences[..., span], start + 2 * height * width
        np.subtract(neighbourhood[0], centre, level_differences[:3])
        np.subtract(neighbourhood[1, ::-2], centre, level_differences[3:5])
        np.subtract(neighbourhood[2], centre, level_differences[5:])
    if not directed:
        # Diagonal neighbours are interpolated on the circle, for invariance to rotation by 45°.
        diagonal_weight, axial_weight = np.float32(0.5), np.float32(0.5**0.5 - 0.5)
        for diagonal, vertical, horizontal in _DIAGONALS:
            axial_sum = np.add(differences[vertical], differences[horizontal], dtype=np.float32)
            differences[diagonal] = (
                differences[diagonal] * diagonal_weight + axial_sum * axial_weight
            )
    return differences, (np.concatenate(centres, axis=1) > 0).view(np.uint8)


def _compute_mean_magnitude(differences: NDArray[np.int16], layout: _Layout) -> NDArray[np.int16]:
    """Return the mean absolute difference in each pixel's level, shape (n, length)."""
    # The other four differences are the negatives of these, at adjacent pixels.
    sums = np.add.reduce(np.abs(differences[:4]), dtype=np.float32)
    sums *= layout.interior
    means = np.add.reduceat(sums, layout.starts, axis=1) / layout.difference_counts
    return np.asarray(means.astype(np.int16).repeat(layout.lengths, axis=1))


def _compute_codes(levels: Levels, layout: _Layout, directed: bool) -> tuple[Bytes, Bytes]:
    """Return the binary, upper ternary and lower ternary codes (3, n, length), and the contexts."""
    differences, contexts = _compute_differences(levels, layout, directed)
    mean_magnitude = _compute_mean_magnitude(differences, layout)
    margin = mean_magnitude >> 1
    flags, codes = np.empty(differences.shape, bool), np.empty((3, *mean_magnitude.shape), np.uint8)
    bits = flags.view(np.uint8)
    np.greater(differences, 0, flags)
    np.einsum(_PACK_BITS_SUBSCRIPTS, _BIT_WEIGHTS, bits, out=codes[0])
    np.greater(differences, margin, flags)
    np.einsum(_PACK_BITS_SUBSCRIPTS, _BIT_WEIGHTS, bits, out=codes[1])
    np.less(differences, -margin, flags)
    np.einsum(_PACK_BITS_SUBSCRIPTS, _BIT_WEIGHTS, bits, out=codes[2])
    np.greater(np.abs(differences, differences), mean_magnitude, flags)
    large_count = np.add.reduce(bits, dtype=np.uint8)
    contexts *= 3
    contexts += (large_count >= 2).view(np.uint8)
    contexts += (large_count >= 5).view(np.uint8)
    return codes, contexts


def _apply_lookup_table(table: bytes, codes: Bytes) -> Bytes:
    # Twice as fast as NumPy's take, which would first widen each code to 64 bits.
    return np.ndarray(codes.shape, np.uint8, bytearray(codes.data).translate(table))


@functools.cache
def _build_lookup_tables() -> tuple[bytes, bytes, Floats, Floats]:
    """Return each code's arc and pattern index, and matrices that marginalise the histograms.

    Non-uniform codes share one arc index, and have one pattern index per bit count.
    """
    codes = np.arange(256, dtype=np.uint8)
    bits = np.bitwise_count(codes)
    uniform = np.bitwise_count(codes ^ (codes << 1 | codes >> 7)) <= 2
    arcs = np.where(uniform, bits, 9).astype(np.uint8)
    patterns = np.where(uniform, np.cumsum(uniform) - 1, 56 + bits).astype(np.uint8)
    identity = np.eye(_ARC_COUNT, dtype=np.float32)
    pattern_to_arc = identity[arcs[np.unique(patterns, return_index=True)[1]]]
    marginals = np.hstack([identity.repeat(_ARC_COUNT, axis=0), np.tile(identity, (_ARC_COUNT, 1))])
    return arcs.tobytes(), patterns.tobytes(), pattern_to_arc, marginals
