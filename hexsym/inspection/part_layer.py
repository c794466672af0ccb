"""One feature layer of a part's registered training frames, and two distances from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.resizing import Floats
from hexsym.inspection.part_view import MAX_FEW_SHOT_COUNT
from hexsym.learning.distances import compute_squared_norms, subsample_indices
from hexsym.learning.mlp import FOLD_COUNT
from hexsym.runtime.serialization import stored_keys

type Codes = NDArray[np.int8]

_COMPONENT_COUNT = 128
"""Retained per cell. Fewer frames than prototypes leave memory for more components."""
_MAX_SAMPLE_VALUES = 2_500_000
"""Bound on the sample to which the projection is fitted."""
_UNIT = 8
"""RMS of a normal cell's deviation from the template, in int8 steps."""
_MIN_VARIANCE_FRACTION = 0.02
"""Fraction of the variance between positions that is assumed even between identical frames."""
_PROTOTYPE_COUNT = 32
"""Per position. Storing 110 frames' cells instead gained under 0.003 of image AUROC."""
_RIDGE = 0.3
"""Regularisation of the reconstruction, relative to a frame's mean squared norm."""
_AFFINE_WEIGHT = 100
"""A large constant in the kernel, which makes the reconstruction's coefficients sum to 1."""
_CHUNK_VALUES = 1 << 17


@stored_keys(
    axes="axes",
    template="template",
    frames="frames",
    prototypes="prototypes",
    inverse="inverse",
    is_registered="registered",
    has_residual_source="residual_source",
)
@dataclass(frozen=True)
class PartLayer:
    """Compares a registered grid with the training frames' grids, locally and as a whole.

    Attributes:
        axes: Projection (features, components), which partly whitens the variation between frames.
        template: Mean projected grid (rows, columns, components).
        frames: Each training frame's deviation from ``template``, (n, rows, columns, components).
        prototypes: The memory bank: IFKCN prototypes of ``frames`` at each position, in the same
            layout. Empty if the layer has no memory bank.
        inverse: Inverse (n, n) of the regularised Gram matrix of ``frames``.
        is_registered: Whether a position shows the same point of the part in all frames.
        has_residual_source: Whether the size of :meth:`compute_residual` is a source.
    """

    axes: Floats
    template: Floats
    frames: Codes
    prototypes: Codes
    inverse: NDArray[np.float64]
    is_registered: bool
    has_residual_source: bool

    @classmethod
    def fit(
        cls,
        grids: Sequence[NDArray[Any]],
        *,
        is_registered: bool,
        has_memory_bank: bool,
        has_residual_source: bool,
    ) -> Self:
        """Fit a layer to ``grids`` (rows, columns, features), holding only one at a time."""
        mean = np.zeros(grids[0].shape, np.float32)
        for grid in grids:
            mean += grid / np.float32(len(grids))
        axes = _fit_projection(grids, mean)
        frames = np.empty((len(grids), *mean.shape[:2], axes.shape[1]), np.int8)
        prototypes, flags = frames[: int(has_memory_bank)], (is_registered, has_residual_source)
        layer = cls(axes, mean @ axes, frames, prototypes, np.empty((0, 0)), *flags)
        for index, grid in enumerate(grids):
            frames[index] = quantise(layer.project(grid))
        return layer.replace_frames(frames)

    def replace_frames(self, frames: Codes) -> Self:
        """Return the layer refitted to other ``frames``, with the same projection."""
        gram = np.zeros((len(frames), len(frames)))
        for _, chunk in _iterate_chunks(frames):
            gram += chunk @ chunk.T
        regularisation = _RIDGE * _get_frame_norm(frames) * np.eye(len(frames))
        inverse = np.linalg.inv(gram + _AFFINE_WEIGHT * _get_frame_norm(frames) + regularisation)
        prototypes = _fit_prototypes(frames) if len(self.prototypes) else frames[:0]
        return replace(self, frames=frames, prototypes=prototypes, inverse=inverse)

    def project(self, grid: NDArray[Any]) -> Floats:
        """Return the deviation (rows, columns, components) of ``grid`` from the template."""
        cells = grid.reshape(-1, len(self.axes)) @ self.axes
        return np.asarray(cells.reshape(self.template.shape) - self.template)

    def compute_residual(self, deviation: Floats) -> Floats:
        """Return ``deviation`` minus its ridge regression on the whole training frames.

        One set of coefficients serves all positions, so features that are each normal, but never
        occur together, leave a residual: these are logical anomalies.
        """
        products = np.full(len(self.frames), _AFFINE_WEIGHT * _get_frame_norm(self.frames))
        for span, chunk in _iterate_chunks(self.frames):
            products += chunk @ deviation.ravel()[span]
        return np.asarray(deviation - self._combine_frames(self.inverse @ products))

    def iterate_held_out_residuals(self) -> Iterator[Floats]:
        """Yield each training frame's residual from the others, by the leave-one-out identity."""
        coefficients = self.inverse / np.diag(self.inverse)[:, None]
        for rows in np.array_split(coefficients, len(coefficients) // 16 + 1):
            yield from self._combine_frames(rows)

    def _combine_frames(self, coefficients: NDArray[np.float64]) -> Floats:
        weights = coefficients.astype(np.float32)
        total = np.empty((*weights.shape[:-1], self.template.size), np.float32)
        for span, chunk in _iterate_chunks(self.frames):
            total[..., span] = weights @ chunk
        return total.reshape(*weights.shape[:-1], *self.template.shape)

    def compute_sources(self, deviation: Floats, residual: Floats) -> Floats:
        """Return the distances (sources, rows, columns): the residual's, then the memory bank's."""
        maps = [compute_rms(residual)] if self.has_residual_source else []
        if len(self.prototypes):
            maps.append(self._search_bank(deviation[None], self.prototypes)[0])
        return np.array(maps)

    def compute_held_out_sources(self) -> Floats:
        """Return :meth:`compute_sources` (sources, n, ...) for each training frame, held out."""
        maps = []
        if self.has_residual_source:
            maps.append(np.array([*map(compute_rms, self.iterate_held_out_residuals())]))
        if len(self.prototypes):
            maps.append(np.empty(self.frames.shape[:3], np.float32))
            for is_held_out in iterate_folds(len(self.frames)):
                bank = _fit_prototypes(self.frames[~is_held_out])
                queries = self.frames[is_held_out]
                maps[-1][is_held_out] = self._search_bank(queries, bank)
        return np.array(maps)

    def _search_bank(self, deviations: NDArray[Any], prototypes: Codes) -> Floats:
        """Return each cell's distance (n, rows, columns) to the nearest prototype near it.

        The fewer prototypes a position has, the wider the search, so that the number of candidates
        stays about constant. Without registration it covers the whole grid.
        """
        count, rows, columns, depth = prototypes.shape
        radius = (
            round(math.sqrt(_PROTOTYPE_COUNT / count)) if self.is_registered else rows + columns
        )
        squares, step = np.empty(deviations.shape[:3], np.float32), min(2 * radius, 8)
        for y in range(0, rows, step):
            # One strip is decoded at a time, columns first so that windows are contiguous.
            strip = slice(max(y - radius, 0), y + step + radius)
            template = self.template[strip].swapaxes(0, 1)[:, :, None]
            cells = np.add(prototypes[:, strip].transpose(2, 1, 0, 3), template, order="C")
            half_norms = compute_squared_norms(cells) / 2
            for x in range(0, columns, step):
                block = np.s_[y : y + step, x : x + step]
                window = slice(max(x - radius, 0), x + step + radius)
                queries = deviations[:, *block] + self.template[block]
                products = queries.reshape(-1, depth) @ cells[window].reshape(-1, depth).T
                products -= half_norms[window].ravel()
                nearest = products.max(axis=1).reshape(queries.shape[:3])
                squares[:, *block] = compute_squared_norms(queries) - 2 * nearest
        return np.asarray(np.sqrt(squares.clip(0) / depth) / _UNIT)


def quantise(deviation: Floats) -> Codes:
    """Round a projected ``deviation`` to int8, as :attr:`PartLayer.frames` holds it."""
    return np.asarray(np.rint(deviation.clip(-127, 127)), np.int8)


def compute_rms(residual: Floats) -> Floats:
    """Return each cell's RMS (rows, columns), relative to a typical deviation from the template."""
    return np.asarray(np.sqrt(compute_squared_norms(residual) / residual.shape[-1]) / _UNIT)


def iterate_folds(frame_count: int) -> Iterator[NDArray[np.bool_]]:
    """Yield masks of held-out frames: single frames if there are few, else interleaved folds."""
    fold_count = frame_count if frame_count <= _PROTOTYPE_COUNT + 1 else FOLD_COUNT
    return (np.arange(frame_count) % fold_count == fold for fold in range(fold_count))


def _get_frame_norm(frames: Codes) -> float:
    """Return the squared norm of a typical frame, which the projection fixes."""
    return float(frames[0].size * _UNIT**2)


def _iterate_chunks(frames: Codes) -> Iterator[tuple[slice, Floats]]:
    """Yield spans of the flattened ``frames``' columns, and their values as float32."""
    rows, step = frames.reshape(len(frames), -1), _CHUNK_VALUES // len(frames)
    for start in range(0, rows.shape[1], step):
        yield slice(start, start + step), rows[:, start : start + step].astype(np.float32)


def _fit_projection(grids: Sequence[NDArray[Any]], mean: Floats) -> Floats:
    """Return the principal axes of the deviations from ``mean``, scaled by variance ** -1/4.

    Full whitening amplifies noise, and none lets a few normal modes of variation dominate. A few
    frames are not whitened, since they would then score lower than new ones, even when held out.
    """
    depth = mean.shape[2]
    spatial = np.atleast_2d(np.cov(mean.reshape(-1, depth).T, bias=True))
    covariance = _MIN_VARIANCE_FRACTION * spatial + 1e-4 * np.eye(depth)
    indices = subsample_indices(len(grids), _MAX_SAMPLE_VALUES * 4 // mean.size + 1).tolist()
    for index in indices:
        cells = (grids[index] - mean).reshape(-1, depth)
        covariance += cells.T @ cells / (len(cells) * len(indices))
    stds = np.sqrt(np.diag(covariance))
    stds += 0.3 * stds.mean()
    variances, axes = np.linalg.eigh(covariance / np.outer(stds, stds))
    count = _COMPONENT_COUNT * max(_PROTOTYPE_COUNT // len(grids), 1)
    variances, axes = variances[-count:], axes[:, -count:]
    exponent = -0.25 if len(grids) > MAX_FEW_SHOT_COUNT else 0
    scales = (variances + 0.1 * variances.mean()) ** exponent
    scales *= _UNIT / np.sqrt((variances * scales**2).mean())
    return np.asarray(axes * scales / stds[:, None], np.float32)


def _fit_prototypes(frames: Codes) -> Codes:
    """Return the IFKCN prototypes (count, rows, columns, components) of each position's cells."""
    from hexsym.learning.ifkcn import IFKCN

    if len(frames) <= _PROTOTYPE_COUNT:
        return frames
    prototypes = np.empty((_PROTOTYPE_COUNT, *frames.shape[1:]), np.int8)
    for y in range(frames.shape[1]):
        row = frames[:, y].swapaxes(0, 1).astype(np.float32)
        for x, (cells, seeds) in enumerate(zip(row, _select_farthest(row), strict=True)):
            ifkcn = IFKCN(n_clusters=_PROTOTYPE_COUNT, m0=1.05, max_iter=2, init=cells[seeds])
            prototypes[:, y, x] = np.rint(ifkcn.fit_chunks([cells]).prototypes_.lower)
    return prototypes


def _select_farthest(tables: Floats) -> NDArray[np.intp]:
    """Return farthest-point seeds (tables, count), so that a rare appearance gets a prototype."""
    norms, table_indices = compute_squared_norms(tables), np.arange(len(tables))
    squares = norms[:, :, None] + norms[:, None] - 2 * tables @ tables.swapaxes(1, 2)
    seeds, nearest = [norms.argmin(axis=1)], np.full(norms.shape, np.inf)
    while len(seeds) < _PROTOTYPE_COUNT:
        nearest = np.minimum(nearest, squares[table_indices, seeds[-1]])
        seeds.append(nearest.argmax(axis=1))
    return np.stack(seeds, axis=1)
