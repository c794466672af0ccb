"""Memory bank of one feature layer: a whitening transform and IFKCN prototypes of normal cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.resizing import Floats
from hexsym.learning.distances import compute_squared_norms, find_nearest_centres, subsample_indices
from hexsym.runtime.serialization import stored_keys

_MAX_COMPONENT_COUNT = 96
_SHRINKAGE = 0.1
"""Fraction of the mean variance that is added to each component's variance."""
_MIN_FEATURE_STD = 0.02
"""Prevents rounding noise from being anomalous when all training images are identical."""
_MIN_CELLS_PER_PROTOTYPE = 8
"""Bounds the number of prototypes for a small sample."""
_MIN_RADIUS = 0.05
_MIN_RELATIVE_RADIUS = 0.15
"""Minimum radius as a fraction of a prototype's norm. The cells of a blank margin are identical,
so those that partly overlap the product would otherwise get very large distances.
"""
_MAX_OUTLIERS_PER_CALL, _MAX_OUTLIER_PROTOTYPES = 8, 512


@stored_keys(centre="centre", axes="axes", prototypes="prototypes", radii="radii", folds="folds")
@dataclass(frozen=True)
class MemoryBank:
    """Whitens one layer's cells and measures their distance to the nearest normal prototype.

    Attributes:
        centre, axes: The whitening transform, ``(cell - centre) @ axes``.
        prototypes: (n, components), whitened.
        radii: Mean distance (n,) of held-out normal cells from each prototype.
        folds: Fold (n,) of the images to which each prototype was fitted.
    """

    centre: Floats
    axes: Floats
    prototypes: Floats
    radii: Floats
    folds: NDArray[np.int8]

    @classmethod
    def fit_whitening(cls, cell_sets: Sequence[NDArray[np.floating]]) -> Self:
        """Create an empty bank that whitens the covariance within each set (n, features)."""
        from hexsym.learning.metric import compute_principal_axes

        sizes = [len(cells) for cells in cell_sets]
        means = np.array([cells.mean(axis=0, dtype=np.float32) for cells in cell_sets])
        # The identity retains directions without variance in normal images: a defect may have some.
        standardised = np.vstack([*cell_sets, np.eye(means.shape[1], dtype=np.float32) * 0.03])
        residuals = standardised[: sum(sizes)]
        for cells, mean in zip(np.split(residuals, np.cumsum(sizes)[:-1]), means, strict=True):
            cells -= mean
        stds = np.sqrt(compute_squared_norms(residuals.T) / len(residuals))
        stds += 0.3 * stds.mean() + _MIN_FEATURE_STD
        residuals /= stds * len(residuals) ** 0.5
        variances, axes = compute_principal_axes(standardised, _MAX_COMPONENT_COUNT)
        axes /= np.sqrt(variances + _SHRINKAGE * max(variances.mean(), 0.3)) * stds[:, None]
        empty = np.empty((0, axes.shape[1]), np.float32)
        centre = np.average(means, 0, sizes).astype(np.float32)
        return cls(centre, axes, empty, empty[:, 0], np.empty(0, np.int8))

    def whiten(self, grid: Floats) -> Floats:
        """Transform ``grid`` (..., features) to (..., components)."""
        cells = grid.reshape(-1, len(self.centre)) @ self.axes
        cells -= self.centre @ self.axes
        return np.asarray(cells.reshape(*grid.shape[:-1], -1))

    def fit_prototypes(self, cells: Floats, max_count: int, fold: int) -> Self:
        """Return the bank with up to ``max_count`` more IFKCN prototypes of ``cells``."""
        from hexsym.learning.ifkcn import IFKCN

        count = min(max_count, len(cells) // _MIN_CELLS_PER_PROTOTYPE + 1)
        initial = cells[subsample_indices(len(cells), count)]
        ifkcn = IFKCN(n_clusters=len(initial), m0=1.05, max_iter=5, init=initial)
        return self._append_prototypes(ifkcn.fit_chunks([cells]).prototypes_.lower, 1, fold)

    def add_outliers(self, grid: Floats, max_distance: float, fold: int) -> Self:
        """Greedily add a few cells of ``grid`` beyond ``max_distance`` as prototypes.

        The farthest is added first. Only the most recent prototypes of ``fold`` are retained.
        """
        bank, cells = self, grid.reshape(-1, grid.shape[2])
        distances = self.compute_distances(cells)
        for _ in range(_MAX_OUTLIERS_PER_CALL):
            if distances.max() <= max_distance:
                break
            farthest = cells[None, distances.argmax()]
            bank = bank._append_prototypes(farthest, float(self.radii.max()), fold)
            distances = bank.compute_distances(cells)
        expired = np.flatnonzero(bank.folds == fold)[:-_MAX_OUTLIER_PROTOTYPES]
        return bank._select_prototypes(np.delete(np.arange(len(bank.folds)), expired))

    def _append_prototypes(self, prototypes: NDArray[Any], radius: float, fold: int) -> Self:
        return replace(
            self,
            prototypes=np.vstack([self.prototypes, prototypes], dtype=np.float32),
            radii=np.append(self.radii, np.full(len(prototypes), radius, np.float32)),
            folds=np.append(self.folds, np.full(len(prototypes), fold, np.int8)),
        )

    def exclude_fold(self, fold: int) -> Self:
        """Return the bank without the prototypes of ``fold``."""
        return self._select_prototypes(self.folds != fold)

    def estimate_radii(self, samples: Mapping[int, Floats]) -> Self:
        """Return the bank with radii from each fold's distances to the other folds' prototypes."""
        index_parts, distance_parts = [], []
        for fold, cells in samples.items():
            nearest, distances = self.exclude_fold(fold)._find_nearest(cells)
            index_parts.append(np.flatnonzero(self.folds != fold)[nearest])
            distance_parts.append(distances)
        indices, distances = np.concatenate(index_parts), np.concatenate(distance_parts)
        # One distant pseudo-observation, since the radius from a few cells may be too small.
        totals = np.bincount(indices, distances, len(self.folds)) + np.quantile(distances, 0.95)
        radii = totals / (np.bincount(indices, minlength=len(self.folds)) + 1)
        norms = np.sqrt(np.square(self.prototypes).mean(axis=1))
        radii = np.maximum(radii, _MIN_RELATIVE_RADIUS * norms)
        return replace(self, radii=(radii + _MIN_RADIUS).astype(np.float32))

    def compute_distances(self, whitened: Floats) -> Floats:
        """Return each cell's distance to the nearest prototype, divided by that one's radius."""
        nearest, distances = self._find_nearest(whitened.reshape(-1, whitened.shape[-1]))
        return np.asarray(distances / self.radii[nearest]).reshape(whitened.shape[:-1])

    def _find_nearest(self, cells: Floats) -> tuple[NDArray[np.intp], Floats]:
        """Return the index of each cell's nearest prototype, and the RMS distance to it."""
        nearest = find_nearest_centres(cells, self.prototypes)
        squares = compute_squared_norms(cells - self.prototypes[nearest])
        return nearest, np.sqrt(squares / cells.shape[1])

    def _select_prototypes(self, selection: NDArray[Any]) -> Self:
        arrays = self.prototypes[selection], self.radii[selection], self.folds[selection]
        return type(self)(self.centre, self.axes, *arrays)
