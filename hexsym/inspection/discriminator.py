"""The discriminator's training set: sampled hypercolumns, which a model stores for updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.resizing import Floats
from hexsym.inspection.hypercolumns import QUANTISATION_STEP
from hexsym.learning.distances import subsample_indices
from hexsym.learning.mlp import BATCH_SIZE, FOLD_COUNT, MLPEnsemble
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.memory import release_caches
from hexsym.runtime.serialization import stored_keys

REFERENCE_CELL, NORMAL_CELL, HARD_NEGATIVE, UPDATE_HARD_NEGATIVE = range(4)
SYNTHETIC_ANOMALY, REAL_ANOMALY = 4, 5
"""Cell types. The first four are normal: cells of the original training images, against which
updates are recalibrated; cells of all other samples; and hard negatives from training and updates.
"""

_TYPE_WEIGHTS = np.array([0.12, 0.88, 0.5, 0.2, 0.5, 0.5])
"""Sampling weight of each cell type, independent of its number of cells."""
_MAX_STORED_CELLS = 2500, 3000, 2000, 1000, 2500, 1500
"""Maximum number of cells of each type in a model file."""
_TAIL_FRACTIONS = 0.005, 0.03, 0.15
_INPUT_NOISE_STD = 0.7
"""Without input noise, the MLPs learn artefacts of the synthetic anomalies and miss real ones."""
_MAX_STEP_COUNT = 500
_MAX_EPOCH_COUNT = 8
"""Limits the number of steps for a small table."""


@stored_keys(rows="rows", cell_types="kinds", folds="folds")
@dataclass(frozen=True)
class CellTable:
    """Quantised hypercolumns (n, columns), with each one's cell type and its image's fold."""

    rows: NDArray[np.int8]
    cell_types: NDArray[np.int8]
    folds: NDArray[np.int8]

    @classmethod
    def from_rows(cls, rows: NDArray[np.int8], cell_type: int, fold: int) -> Self:
        """Create a table of cells of one type from one image."""
        return cls(rows, np.full(len(rows), cell_type, np.int8), np.full(len(rows), fold, np.int8))

    def extend(self, tables: Iterable[Self]) -> None:
        """Append ``tables`` in place, since a copy would double the peak memory of training.

        They are spooled to disk first: growing between temporary arrays would fragment the heap.
        """
        offset = row_count = len(self.rows)
        release_caches()
        with DiskList[Self]() as pending:
            for table in tables:
                pending.append(table)
                row_count += len(table.rows)
            release_caches()
            for table in pending:
                span = slice(offset, offset := offset + len(table.rows))
                for array, values in zip(vars(self).values(), vars(table).values(), strict=True):
                    array.resize((row_count, *values.shape[1:]), refcheck=False)
                    array[span] = values

    @classmethod
    def concatenate(cls, tables: Iterable[Self]) -> Self:
        """Return a new table with the cells of ``tables``."""
        table = cls(*(np.empty(0, np.int8) for _ in range(3)))
        table.extend(tables)
        return table

    def subsample(self) -> Self:
        """Return a bounded, evenly spaced sample of each cell type."""
        groups = []
        for cell_type, max_count in enumerate(_MAX_STORED_CELLS):
            indices = np.flatnonzero(self.cell_types == cell_type)
            groups.append(indices[subsample_indices(len(indices), max_count)])
        selected = np.concatenate(groups)
        return type(self)(self.rows[selected], self.cell_types[selected], self.folds[selected])

    def predict_held_out(self, discriminator: MLPEnsemble) -> Floats:
        """Return out-of-fold log odds (n,) for the original normal cells, and -inf for the rest."""
        log_odds = np.full(len(self.rows), -np.inf, np.float32)
        for fold in range(FOLD_COUNT):
            selected = (self.cell_types <= HARD_NEGATIVE) & (self.folds == fold)
            members = discriminator.exclude_fold(fold)
            log_odds[selected] = members.predict_rows(self.rows[selected], QUANTISATION_STEP)
        return log_odds

    def compute_tail_means(self, discriminator: MLPEnsemble) -> Floats:
        """Return the mean of each top fraction of the reference cells' out-of-fold log odds."""
        log_odds = self.predict_held_out(discriminator)[self.cell_types == REFERENCE_CELL]
        log_odds.sort()
        counts = (math.ceil(fraction * len(log_odds)) for fraction in _TAIL_FRACTIONS)
        return np.array([log_odds[-count:].mean() for count in counts])

    def select_hard_negatives(self, discriminator: MLPEnsemble) -> Self:
        """Return the tenth of the normal cells with the highest out-of-fold log odds."""
        count = int((self.cell_types <= NORMAL_CELL).sum()) // 10
        indices = np.argsort(-self.predict_held_out(discriminator))[:count]
        cell_types = np.full(count, HARD_NEGATIVE, np.int8)
        return type(self)(self.rows[indices], cell_types, self.folds[indices])

    def train_discriminator(self, ensemble: MLPEnsemble, rng: np.random.Generator) -> MLPEnsemble:
        """Return ``ensemble`` after further training on these cells."""
        weights = _TYPE_WEIGHTS[self.cell_types] / np.bincount(self.cell_types)[self.cell_types]
        step_count = min(_MAX_EPOCH_COUNT * len(weights) // BATCH_SIZE + 2, _MAX_STEP_COUNT)
        batches = rng.choice(len(weights), (step_count, BATCH_SIZE), p=weights / weights.sum())
        data = self.rows, self.cell_types >= SYNTHETIC_ANOMALY, self.folds
        return ensemble.train_batches(
            *data, batches, rng, input_scale=QUANTISATION_STEP, noise_std=_INPUT_NOISE_STD
        )
