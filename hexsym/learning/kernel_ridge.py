"""Kernel ridge regression on a set of landmarks (the subset-of-regressors approximation)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import compute_squared_distances, iterate_row_chunks
from hexsym.learning.folds import Indices
from hexsym.runtime.serialization import stored_keys

Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]

SCORE_SCALE = 6
"""Scales regression outputs to conservative log probabilities, even without calibration."""
_DECAY = 2.5
"""The kernel is ``exp(-_DECAY)`` at the mean squared distance between landmarks."""
_POWER = 0.75
"""Exponent of the squared distance: between a Gaussian (1) and an exponential (0.5) kernel."""
_RIDGE = 0.05


@stored_keys(bandwidth="reach", weights="weights")
@dataclass(frozen=True, eq=False)
class KernelRidge:
    """A regression onto centred one-hot classes, with ``weights`` (landmarks, classes).

    The kernel is ``exp(-(squared distance / bandwidth) ** 0.75)``.
    """

    bandwidth: float
    weights: Singles

    def predict(self, distances: Singles) -> Singles:
        """Return the outputs (n, classes) for squared ``distances`` (n, landmarks)."""
        return np.asarray(_compute_kernel(distances, self.bandwidth).dot(self.weights))


def fit_kernel_ridge(
    landmarks: Singles, batches: Iterable[tuple[Singles, Indices]], class_sizes: Indices
) -> KernelRidge:
    """Fit to ``batches`` of points and class indices, weighted inversely to ``class_sizes``."""
    class_count = len(class_sizes)
    distances = compute_squared_distances(landmarks, landmarks)
    bandwidth = max(float(distances.mean()), 1.0) / _DECAY ** (1 / _POWER)
    penalty = np.multiply(_compute_kernel(distances, bandwidth), _RIDGE, dtype=np.float64)
    penalty.flat[:: len(landmarks) + 1] += 1e-5
    del distances
    terms = (
        (
            _compute_kernel(compute_squared_distances(points, landmarks), bandwidth),
            (classes[:, None] == np.arange(class_count)) - 1 / class_count,
            class_sizes.mean() / class_sizes[classes],
        )
        for points, classes in batches
    )
    return KernelRidge(bandwidth, solve_kernel_ridge(penalty, terms, class_count))


def solve_kernel_ridge(
    penalty: Doubles, batches: Iterable[tuple[Singles, Doubles, Doubles]], output_count: int
) -> Singles:
    """Return the weights (landmarks, outputs) of a weighted ridge regression, for any kernel.

    Args:
        penalty: The positive definite regulariser (landmarks, landmarks). It is overwritten.
        batches: Kernel values (n, landmarks), targets (n, outputs) and sample weights (n,).
    """
    matrix, solution = penalty, np.zeros((len(penalty), output_count))
    blocks = list(iterate_row_chunks(*matrix.shape))
    for kernel, targets, sample_weights in batches:
        roots = np.sqrt(sample_weights)[:, None]
        design, weighted_targets = kernel * roots, targets * roots
        for block in blocks:
            matrix[block] += design[:, block].T @ design
            solution[block] += design[:, block].T @ weighted_targets
    # Block Gaussian elimination in place: LAPACK would copy both arrays.
    for index, block in enumerate(blocks):
        tail = slice(block.stop, None)
        matrix[block, tail] = np.linalg.solve(matrix[block, block], matrix[block, tail])
        solution[block] = np.linalg.solve(matrix[block, block], solution[block])
        for other in blocks[index + 1 :]:
            solution[other] -= matrix[other, block] @ solution[block]
            matrix[other, tail] -= matrix[other, block] @ matrix[block, tail]
    for block in reversed(blocks):
        solution[block] -= matrix[block, block.stop :] @ solution[block.stop :]
    return solution.astype(np.float32)


def predict_exact(train_distances: Singles, classes: Indices, test_distances: Singles) -> Singles:
    """Return the outputs (n, classes) with every training example as a landmark (the dual form).

    Both squared distance matrices have a column per training example, and are divided by the mean
    of ``train_distances``.
    """
    bandwidth = _DECAY ** (-1 / _POWER)
    targets = np.eye(classes.max() + 1, dtype=np.float32)[classes]
    gram = _compute_kernel(train_distances, bandwidth) + _RIDGE * np.eye(len(classes), dtype="f4")
    weights = np.linalg.solve(gram, targets - targets.mean(axis=0))
    return np.asarray(_compute_kernel(test_distances, bandwidth) @ weights)


def apply_floored_exp(exponents: Singles) -> Singles:
    """Apply ``exp`` in place, with a floor that avoids slow subnormal numbers."""
    return np.exp(np.maximum(exponents, -60, out=exponents), out=exponents)


def _compute_kernel(distances: Singles, bandwidth: float) -> Singles:
    exponents: Singles = np.sqrt(distances * float(1 / bandwidth))
    exponents *= -np.sqrt(exponents)  # Two square roots give the power 0.75.
    return apply_floored_exp(exponents)
