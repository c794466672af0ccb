"""The pixel scorer of format 2 models: kernel ridge regression on discriminant axes."""

import functools
import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Rows
from hexsym.learning.distances import compute_squared_norms, iterate_row_chunks
from hexsym.learning.folds import Indices
from hexsym.learning.hdf5 import Tree
from hexsym.learning.kernel_ridge import apply_floored_exp
from hexsym.runtime.serialization import from_record, stored_keys, to_record

_ABSENT_CLASS_SCORE = -1e3


@stored_keys(
    centre="centre",
    prototypes="prototypes",
    classes="owners",
    bandwidth="reach",
    weights="weights",
    confidence_thresholds="sure",
    steps="steps",
    distance_floor="floor",
)
@dataclass(frozen=True, eq=False)
class Format2PixelScorer:
    """Scores projected pixel features, whose mean squared distance from the class mean is 1.

    Attributes:
        centre: Shape (axes,).
        prototypes: Relative to ``centre``, shape (prototypes, axes).
        classes: Class index of each prototype, ascending. A class without any is never predicted.
        bandwidth: Squared distance at which the kernel is 1/e.
        weights: Regression weights, shape (classes, prototypes).
        confidence_thresholds: Per class, the score above which a pixel is not regularised.
        steps: Neighbour offsets of the regularisation filter.
        distance_floor: Added to the squared distances of the novelty score.
    """

    centre: Rows
    prototypes: Rows
    classes: Indices
    bandwidth: float
    weights: Rows
    confidence_thresholds: Rows
    steps: tuple[int, ...] = ()
    distance_floor: float = 0.0

    @property
    def axis_count(self) -> int:
        return len(self.centre)

    @property
    def distance_weights(self) -> NDArray[np.float64]:
        return np.ones(1)

    @property
    def default_distance_scale(self) -> float:
        return max(self.bandwidth / 4, 4.0)

    def score_rows(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return scores (n, classes), and floored squared distances (n, 1) to the best class."""
        scores = np.empty((len(self.weights), len(rows)), np.float32)
        nearest = np.empty(len(rows), np.float32)
        bounds = np.searchsorted(self.classes, np.arange(len(scores) + 1)).tolist()
        for chunk in iterate_row_chunks(len(rows), len(self.prototypes)):
            exponents = self._compute_exponents(rows[chunk])
            closest = np.empty((len(scores), exponents.shape[1]), np.float32)
            for out, (start, stop) in zip(closest, itertools.pairwise(bounds), strict=True):
                exponents[start:stop].max(axis=0, initial=-np.inf, out=out)
            chunk_scores = self.weights @ apply_floored_exp(exponents)
            chunk_scores[np.diff(bounds) == 0] = _ABSENT_CLASS_SCORE
            scores[:, chunk] = chunk_scores
            is_best = chunk_scores == chunk_scores.max(axis=0)
            nearest[chunk] = np.where(is_best, closest, -np.inf).max(axis=0)
        distances = np.abs(nearest) * np.float32(self.bandwidth) + np.float32(self.distance_floor)
        return scores.T, distances[:, None]

    def _compute_exponents(self, rows: Rows) -> Rows:
        """Return ``-squared distance / bandwidth``, shape (prototypes, n)."""
        terms = np.ones((len(self.centre) + 2, len(rows)), np.float32)
        points = np.subtract(rows.T, self.centre[:, None], out=terms[:-2])
        np.einsum("ij,ij->j", points, points, out=terms[-2])
        return np.asarray(self._factors @ terms)

    @functools.cached_property
    def _factors(self) -> Rows:
        norms = compute_squared_norms(self.prototypes)
        factors = np.column_stack([2 * self.prototypes, -np.ones(len(norms)), -norms])
        return np.asarray(factors / self.bandwidth, np.float32)

    def to_tree(self) -> Tree:
        return to_record(self)

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return from_record(cls, tree | {"steps": tuple(tree["steps"])})
