"""Sliding-window maps of Haralick measures.

Each window's sums use integers or a fixed summation order, so results are bitwise independent of
how the image is split into blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from hexsym.images.box import Box
from hexsym.images.filters import compute_window_sums
from hexsym.images.tiling import iter_boxes
from hexsym.images.value_range import ValueRange
from hexsym.runtime.errors import BadInputError
from hexsym.texture.cooccurrence import (
    FOUR_ANGLES,
    Offset,
    compute_pair_mask,
    count_triangle_entries,
    encode_unordered_pairs,
    get_diagonal_codes,
    sort_pair_levels,
    validate_offsets,
)
from hexsym.texture.measures import (
    HARALICK,
    Floats,
    PairStatistics,
    PairVariable,
    average_over_offsets,
    compute_n_log_n,
    evaluate_pair_variable,
    measure_stack,
    validate_measures,
)
from hexsym.texture.quantisation import Quantised, quantise

WINDOW_SIZE_RANGE = range(2, 257)
"""The supported window sizes, in pixels."""
BLOCK_SHAPE = (64, 1024)
"""The pixels (rows, columns) that are processed at once."""
_MIN_DIRECT_STRIDE = 4
"""From this stride on, measuring each window separately is faster than updating running sums."""
_MAX_COUNTER_BYTES = 6 << 20
"""The memory limit for the running GLCMs of one row of windows."""


@dataclass(frozen=True)
class WindowGrid:
    """Square windows, each centred on one ``stride`` × ``stride`` cell of an image.

    Cells tile the image from its origin. A window that cannot be centred exactly extends one pixel
    further down and to the right.

    >>> WindowGrid(window=7).get_pixel_box(Box(0, 0, 10, 10))
    Box(x=-3, y=-3, width=16, height=16)
    """

    window: int
    stride: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.window, int | np.integer) or self.window not in WINDOW_SIZE_RANGE:
            raise BadInputError(
                f"expected a window of {WINDOW_SIZE_RANGE[0]} to {WINDOW_SIZE_RANGE[-1]} pixels, "
                f"got {self.window!r}"
            )
        if not isinstance(self.stride, int | np.integer) or not 1 <= self.stride <= self.window:
            raise BadInputError(
                f"expected a stride from 1 to the window's {self.window}, got {self.stride!r}"
            )

    @property
    def margin(self) -> int:
        """The pixels by which a window starts before its cell."""
        return (self.window - self.stride) // 2

    def get_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of the cells that cover an image."""
        return -(-height // self.stride), -(-width // self.stride)

    def get_pixel_box(self, cells: Box) -> Box:
        """Return the pixel box that the windows of ``cells`` cover. It may exceed the image."""
        x, y = (start * self.stride - self.margin for start in cells[:2])
        return Box(x, y, *((count - 1) * self.stride + self.window for count in cells[2:]))

    def iterate_blocks(
        self, height: int, width: int, block_shape: tuple[int, int]
    ) -> Iterator[Box]:
        """Yield row-major boxes of cells, each at most ``block_shape`` pixels or 1 cell."""
        block_rows, block_columns = (max(length // self.stride, 1) for length in block_shape)
        return iter_boxes(self.get_shape(height, width), (block_rows, block_columns))

    def find_valid_cells(self, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which cells have a valid pixel, given the mask of their :meth:`get_pixel_box`."""
        rows, columns = ((length - self.window) // self.stride + 1 for length in valid.shape)
        inner = valid[self.margin :, self.margin :][: rows * self.stride, : columns * self.stride]
        return np.asarray(inner.reshape(rows, self.stride, columns, -1).max(axis=1).max(axis=2))


def crop_with_padding(values: NDArray[Any], box: Box) -> NDArray[Any]:
    """Crop ``box`` from an array (height, width), padding with zeros outside the array."""
    clipped_box = box.clip(*values.shape[::-1])
    crop = np.zeros((box.height, box.width), values.dtype)
    target = clipped_box._replace(x=clipped_box.x - box.x, y=clipped_box.y - box.y)
    crop[target.slices] = values[clipped_box.slices]
    return crop


def haralick_map(
    image: ArrayLike,
    window: int,
    *,
    stride: int = 1,
    levels: int = 256,
    value_range: ValueRange | None = None,
    offsets: Sequence[Offset] = FOUR_ANGLES,
    mask: ArrayLike | None = None,
    measures: Sequence[str] = HARALICK,
) -> NDArray[np.float32]:
    """Return :func:`haralick` of the window around each pixel, averaged over the offsets.

    The result has shape (rows, columns, measures), with one row and column per ``stride`` pixels.
    Windows are clipped to the image. No-data pixels and windows without a valid pair give NaN.

    >>> haralick_map([[0, 0, 0, 1]], 3, levels=2, measures=["contrast"])[..., 0]
    array([[0. , 0. , 0.5, 1. ]], dtype=float32)
    """
    grid, names = WindowGrid(window, stride), validate_measures(measures)
    offsets = validate_offsets(offsets, window=window)
    quantised = quantise(image, levels=levels, value_range=value_range, mask=mask)
    if quantised.values.ndim != 2:
        raise BadInputError(f"expected one image (height, width), got {quantised.values.shape}")
    height, width = quantised.values.shape
    result = np.empty((*grid.get_shape(height, width), len(names)), np.float32)
    for cells in grid.iterate_blocks(height, width, BLOCK_SHAPE):
        layers = measure_windows(quantised, grid.get_pixel_box(cells), grid, offsets, names)
        result[cells.slices] = np.moveaxis(layers, 0, 2)
    return result


def measure_windows(
    image: Quantised,
    pixel_box: Box,
    grid: WindowGrid,
    offsets: tuple[Offset, ...],
    names: Sequence[str],
) -> NDArray[np.float32]:
    """Return (measures, rows, columns) for the windows in a :meth:`WindowGrid.get_pixel_box`."""
    values, valid = (crop_with_padding(array, pixel_box) for array in (image.values, image.mask))
    valid_cells, strided = grid.find_valid_cells(valid), np.s_[:: grid.stride, :: grid.stride]
    result = np.full((len(names), *valid_cells.shape), np.nan, np.float32)
    if grid.stride >= _MIN_DIRECT_STRIDE:
        shape = grid.window, grid.window
        tiles = [sliding_window_view(array, shape)[strided] for array in (values, valid)]
        for row in np.flatnonzero(valid_cells.any(axis=1)):
            stack = Quantised(tiles[0][row], tiles[1][row], image.levels)
            result[:, row] = average_over_offsets(measure_stack(stack, offsets, names)).T
    elif valid_cells.any():
        result[:], offset_counts = 0, np.zeros(valid_cells.shape, np.float32)
        crop = Quantised(values, valid, image.levels)
        for offset in offsets:
            statistics = WindowStatistics(crop, grid.window, offset)
            has_pairs = statistics.pair_counts[strided] > 0
            offset_counts += has_pairs
            for layer, name in zip(result, names, strict=True):
                layer += np.where(has_pairs, getattr(statistics, name)[strided], 0).astype("f4")
        result /= np.where(offset_counts > 0, offset_counts, np.nan)
    result[:, ~valid_cells] = np.nan
    return result


class WindowStatistics(PairStatistics):
    """The measures, at one offset, of each square window that fits in an image."""

    def __init__(self, image: Quantised, window: int, offset: Offset) -> None:
        self._image, self._offset = image, offset
        self._shape = window - abs(offset[0]), window - abs(offset[1])
        self._area = self._shape[0] * self._shape[1]
        self._counter_dtype = np.min_scalar_type(2 * self._area)
        self._low, self._high = sort_pair_levels(image, offset)
        valid = compute_pair_mask(image, offset)
        self._valid = np.ones(self._low.shape, bool) if valid is None else valid
        pair_counts = compute_window_sums(self._valid.astype(self._counter_dtype), self._shape)
        super().__init__(image.levels, pair_counts)

    def sum_weights(self, variable: PairVariable, weights: Floats) -> NDArray[Any]:
        first, *others = (weights.take(values) for values in self._evaluate_variable(variable))
        return compute_window_sums(sum(others, first) * self._valid, self._shape)

    def sum_n_log_n(self, variable: PairVariable) -> NDArray[Any]:
        # These histograms are short, so each bin is counted in all windows at once.
        invalid_bin = np.uint16(2 * self._image.levels)
        planes = [
            np.where(self._valid, plane, invalid_bin) for plane in self._evaluate_variable(variable)
        ]
        histogram = sum(np.bincount(plane.ravel(), None, invalid_bin + 1) for plane in planes)
        table = compute_n_log_n(np.arange(2 * self._area + 1))
        column_dtype = np.min_scalar_type(2 * self._shape[0])
        sums = np.zeros(self.pair_counts.shape)
        for value in np.flatnonzero(np.asarray(histogram)[:invalid_bin]).tolist():
            first, *others = ((plane == value).view(np.uint8) for plane in planes)
            indicators = np.asarray(sum(others, first), column_dtype)
            sums += table.take(compute_window_sums(indicators, self._shape, self._counter_dtype))
        return sums

    def compute_entry_sums(self) -> tuple[NDArray[Any], NDArray[Any]]:
        levels, area = self._image.levels, self._area
        # One complex number holds both sums. Its parts are integers, so additions are exact.
        fixed_point_scale = 2.0 ** (52 - (area * (area.bit_length() + 1)).bit_length())
        counts, is_diagonal = np.arange(area + 1), np.array([[0], [1]])
        entropy_terms = (compute_n_log_n(counts) + counts * is_diagonal) * fixed_point_scale
        terms = counts**2 * (1 + is_diagonal) + 1j * np.rint(entropy_terms)
        # A counter's initial value selects its terms: off-diagonal, diagonal or invalid.
        dtype = np.min_scalar_type(3 * area + 2)
        initial_counts = np.zeros(count_triangle_entries(levels) + 1, dtype)
        initial_counts[get_diagonal_codes(levels)] = area + 1
        initial_counts[-1] = 2 * (area + 1)
        increments = np.diff(np.append(terms, np.zeros(area + 1)))

        codes = encode_unordered_pairs(self._image, self._offset)
        chunk_width = _MAX_COUNTER_BYTES // initial_counts.nbytes
        chunks = []
        for left in range(0, self.pair_counts.shape[1], chunk_width):
            chunk = codes[:, left : left + chunk_width + self._shape[1] - 1]
            chunks.append(_compute_running_sums(chunk, self._shape, initial_counts, increments))
        sums = np.hstack(chunks)
        return sums.real, sums.imag / fixed_point_scale

    def _evaluate_variable(self, variable: PairVariable) -> list[NDArray[Any]]:
        return evaluate_pair_variable(variable, self._low, self._high)


def _compute_running_sums(
    codes: NDArray[np.uint16],
    shape: tuple[int, int],
    initial_counts: NDArray[Any],
    increments: NDArray[Any],
) -> NDArray[Any]:
    """Slide a row of windows down ``codes``, keeping a histogram and a running sum per window.

    Incrementing a counter from n adds ``increments[n]`` to its window's sum; decrementing it back
    to n subtracts the same amount.
    """
    (height, width), column_count = shape, codes.shape[1]
    # A pair lies in `width` neighbouring windows, whose counters are read and written as one
    # item. Pairs that are `width` apart share no window, so they are updated in one phase.
    group_count = -(-column_count // width)
    padded_width, lane_count = group_count * width, (group_count + 1) * width
    counters = np.repeat(initial_counts, lane_count)
    item_dtype = np.dtype((np.void, width * initial_counts.itemsize))
    items = np.ndarray(len(counters) - width + 1, item_dtype, counters, strides=counters.itemsize)
    padded = np.pad(codes, [(0, 0), (0, padded_width - column_count)])
    item_indices = padded.reshape(-1, group_count, width).swapaxes(1, 2).astype(np.intp, order="C")
    item_indices *= lane_count
    item_indices += np.arange(padded_width).reshape(group_count, width).T

    updated_counts = np.zeros((width, lane_count), initial_counts.dtype)
    phase_views = [updated_counts[phase, phase : phase + padded_width] for phase in range(width)]
    ones = np.ones(padded_width, initial_counts.dtype)
    insertion_deltas, removal_deltas = np.append(0, increments), np.append(increments, 0)
    running_sums = np.zeros(lane_count, increments.dtype)
    sums = np.empty((len(codes) - height + 1, column_count - width + 1), increments.dtype)
    for row in range(len(codes)):
        if row >= height:
            for indices, updated in zip(item_indices[row - height], phase_views, strict=True):
                np.subtract(items[indices].view(ones.dtype), ones, updated)
                items[indices] = updated.view(item_dtype)
            running_sums -= removal_deltas.take(updated_counts).sum(axis=0)
        for indices, updated in zip(item_indices[row], phase_views, strict=True):
            items[indices] = np.add(items[indices].view(ones.dtype), ones, updated).view(item_dtype)
        running_sums += insertion_deltas.take(updated_counts).sum(axis=0)
        if row >= height - 1:
            sums[row - height + 1] = running_sums[width - 1 : column_count]
    return sums
