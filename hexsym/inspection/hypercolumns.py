"""Hypercolumns: the features of all layers, interpolated to each cell and concatenated."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Grids
from hexsym.images.resizing import Floats, compute_linear_weights, resize_grid

QUANTISATION_STEP = 1 / 8
"""Sampled hypercolumns are int8, in units of this many standard deviations."""

CENTRED_LAYERS = ("cells8", "cells16")
"""Layers that are centred on each image's mean. The others detect a globally wrong image."""

_CONTEXT_LAYER = "cells32"
_OUTLIER_RMS = 3
"""A cell with a larger RMS residual belongs to another surface or a strong defect."""
_MEDIAN_SAMPLE_SIZE, _STD_SAMPLE_SIZE = 256, 1000
_PRIOR_CELL_COUNT, _MIN_VARIANCE = 50, 0.09
"""Regularise the standard deviations of a small or uniform image."""
_LINE_LENGTH, _LINE_GAIN = 8, 2
"""The finest cells are also averaged in vertical and horizontal lines of this length. That reduces
noise by about this gain, but preserves a faint line such as a missing thread.
"""
_BORDER_DECAY_LENGTHS = np.array([2, 6], np.float32)


class Hypercolumns:
    """The discriminator's input: centred whitened grids, one layer's mean, and border proximity.

    Each cell is thus compared with its own image, conditional on the product and the position.
    """

    def __init__(self, whitened: Grids) -> None:
        self.shape = rows, columns = next(iter(whitened.values())).shape[:2]
        means = {name: _compute_robust_mean(grid) for name, grid in whitened.items()}
        self.residuals = {name: grid - means[name] for name, grid in whitened.items()}
        fine, *coarse = (
            _clip_norms(grid / _estimate_std(grid) if name in CENTRED_LAYERS else grid)
            for name, grid in self.residuals.items()
        )
        line_shapes = (-(-rows // _LINE_LENGTH), columns), (rows, -(-columns // _LINE_LENGTH))
        coarse += [_LINE_GAIN * resize_grid(fine, shape) for shape in line_shapes]
        vertical, horizontal = map(_compute_border_features, self.shape)
        border_features = np.broadcast_arrays(vertical[:, None], horizontal)
        context = _clip_norms(means[_CONTEXT_LAYER][None, None])
        self._grids = [np.dstack([fine, *border_features]), *coarse, context]

    def sample_rows(self, indices: NDArray[np.intp]) -> NDArray[np.int8]:
        """Return the quantised hypercolumns (n, columns) of the cells at flat ``indices``."""
        y, x = np.divmod(indices, self.shape[1])
        parts = []
        for grid in self._grids:
            rows, row_weights = _find_interpolation_weights(grid.shape[0], self.shape[0], y)
            columns, column_weights = _find_interpolation_weights(grid.shape[1], self.shape[1], x)
            weights = row_weights[:, :, None] * column_weights[:, None]
            corners = grid[rows[:, :, None], columns[:, None]]
            parts.append(np.einsum("nij,nijc->nc", weights, corners))
        steps = np.clip(np.hstack(parts) / QUANTISATION_STEP, -127, 127)
        return np.asarray(np.rint(steps), np.int8)

    def project(self, weights: Floats) -> Floats:
        """Multiply each cell's hypercolumn by ``weights``, giving (rows, columns, outputs).

        Interpolation is linear, so each grid is multiplied at its own resolution.
        """
        ends = np.cumsum([grid.shape[2] for grid in self._grids])
        fine, *coarse = (
            (grid.reshape(-1, len(part)) @ part).reshape(*grid.shape[:2], -1)
            for grid, part in zip(self._grids, np.split(weights, ends[:-1]), strict=True)
        )
        _add_upsampled(coarse, fine)
        return np.asarray(fine)


def _add_upsampled(grids: Sequence[Floats], total: Floats) -> None:
    """Upsample ``grids`` and add them to ``total``, with one product along its longer axis."""
    rows, columns, depth = total.shape
    if columns > rows:
        return _add_upsampled([grid.swapaxes(0, 1) for grid in grids], total.swapaxes(0, 1))
    for grid in grids:
        if len(grid) == rows:
            total += resize_grid(grid, (rows, columns))
    if not (grids := [grid for grid in grids if len(grid) != rows]):
        return None
    stacked = np.concatenate([resize_grid(grid, (len(grid), columns)) for grid in grids])
    row_weights = np.hstack([compute_linear_weights(len(grid), rows) for grid in grids])
    total += (row_weights @ stacked.reshape(len(stacked), -1)).reshape(rows, columns, depth)
    return None


def _find_interpolation_weights(
    old_length: int, new_length: int, positions: NDArray[np.intp]
) -> tuple[NDArray[np.intp], Floats]:
    """Return indices and weights (n, 2) on a coarser axis that interpolate at ``positions``."""
    coordinates = np.clip((positions + 0.5) * old_length / new_length - 0.5, 0, old_length - 1)
    first = coordinates.astype(np.intp)
    indices = np.stack([first, np.minimum(first + 1, old_length - 1)], axis=1)
    weights = [1 - coordinates + first, coordinates - first]
    return indices, np.stack(weights, axis=1, dtype=np.float32)


def _compute_robust_mean(grid: Floats) -> Floats:
    """Return the mean cell, weighted towards the median so that margins and defects are ignored.

    A margin may fill most of a tile, but it lies farther from the origin of the whitened space.
    """
    cells = grid.reshape(-1, grid.shape[2])
    sample = cells[:: len(cells) // _MEDIAN_SAMPLE_SIZE | 1]
    outlyingness = _compute_outlyingness(sample)
    cutoff = 3 * np.sort(outlyingness)[len(sample) // 20] + 1
    median = np.median(sample[outlyingness <= cutoff], axis=0)
    weights = 1 / (1 + np.square(_compute_outlyingness(cells - median)))
    return np.asarray(weights / weights.sum() @ cells)


def _estimate_std(residuals: Floats) -> Floats:
    """Return each feature's standard deviation in one image, so each texture has its own scale."""
    cells = residuals.reshape(-1, residuals.shape[2])
    cells = cells[:: len(cells) // _STD_SAMPLE_SIZE | 1]
    cells = cells[_compute_outlyingness(cells) <= 0.5]
    squares = np.square(cells).sum(axis=0) + _PRIOR_CELL_COUNT
    return np.asarray(np.sqrt(squares / (len(cells) + _PRIOR_CELL_COUNT) + _MIN_VARIANCE))


def _clip_norms(grid: Floats) -> Floats:
    return np.asarray(grid / np.sqrt(np.maximum(_compute_outlyingness(grid), 1))[..., None])


def _compute_outlyingness(cells: Floats) -> Floats:
    """Return the mean square of ``cells`` (..., features), scaled so that outliers exceed 1."""
    squares = np.einsum("...c,...c->...", cells, cells)
    return np.asarray(squares / (cells.shape[-1] * _OUTLIER_RMS**2))


def compute_border_weights(shape: tuple[int, ...], factor: float) -> Floats:
    """Return weights (rows, columns) that decay from ``factor`` at the border to 1 inside."""
    vertical, horizontal = (
        1 + (factor - 1) * np.exp(-_compute_border_distances(n).clip(max=30) / 1.5) for n in shape
    )
    return np.outer(vertical, horizontal)


def _compute_border_distances(length: int) -> Floats:
    """Return each cell's distance from the nearer end of an axis."""
    positions = np.arange(length, dtype=np.float32)
    return np.minimum(positions, positions[::-1])


def _compute_border_features(length: int) -> Floats:
    distances = _compute_border_distances(length)[:, None]
    return np.asarray(4 * np.exp(np.maximum(-distances / _BORDER_DECAY_LENGTHS, -9)))
