"""The evidential neural network (Denoeux 2000)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.belief.masses import Evidence, Floats, Masses
from hexsym.learning.distances import compute_squared_distances
from hexsym.learning.estimator import check_positive_integers
from hexsym.learning.evidential import EvidentialClassifier, combine_singleton_sources
from hexsym.learning.intervals import Data
from hexsym.learning.kmeans import fit_kmeans

Weights = dict[str, NDArray[Any]]
"""``prototypes`` (units, columns), ``trust`` ξ and ``decay`` η (units,), and ``votes`` β (units,
classes). These keys are stored in model files.
"""

_MAX_SUPPORT = 0.99
"""Below 1, so that no two units can be in total conflict."""
_BATCH_SIZE = 64
_LEARNING_RATES = {"prototypes": 0.01, "trust": 0.05, "decay": 0.05, "votes": 0.02}
"""Adam's initial step size for each weight. For ``decay`` it is relative to the initial value."""


@dataclass(eq=False, repr=False, kw_only=True)
class EvidentialNetwork(EvidentialClassifier):
    """Denoeux's evidential neural network: radial basis units combined by Dempster's rule.

    Unit i divides the mass s = 0.99 sigmoid(ξ) exp(-η² |x - p|² / 2) among the classes in
    proportion to β², and puts the rest on Ω. Columns are standardised, k-means initialises the
    prototypes, and Adam minimises the squared error of the pignistic probabilities.

    Attributes:
        n_prototypes: By default ten per class, decreasing to three when there are many classes.
        max_iter: The number of gradient steps, each on a batch of 64 rows.
        costs_: The mean error of each batch.

    >>> network = EvidentialNetwork().fit([[0], [1], [8], [9]], ["low", "low", "high", "high"])
    >>> network.predict([[1.5], [7]]).tolist()
    ['low', 'high']
    """

    _stored_attributes = ("classes_", "origin_", "scale_", "weights_", "costs_", "n_iter_")

    n_prototypes: int | None = None
    max_iter: int = 400
    random_state: int = 0

    def predict_masses(self, X: Data) -> Masses:
        """Return each row's masses on the single classes and on Ω."""
        return Masses.from_singletons(self.predict_evidence(X).belief)

    def _fit_centred(self, points: Floats, labels: NDArray[np.intp]) -> None:
        class_count = len(self.classes_)
        default_count = min(10 * class_count, max(3 * class_count, 150))
        unit_count = default_count if self.n_prototypes is None else self.n_prototypes
        check_positive_integers(n_prototypes=unit_count, max_iter=self.max_iter)
        self.scale_ = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1)
        rows = (points / self.scale_).astype(np.float32)
        clustering = fit_kmeans(rows, unit_count, random_state=self.random_state)
        counts = np.zeros((len(clustering.centres), class_count), np.float32)
        np.add.at(counts, (clustering.labels, labels), 1)
        # The initial bandwidth is about the clusters' RMS radius, in any number of dimensions.
        decay = 1 / math.sqrt(max(clustering.inertia / len(rows), 0.05 * rows.shape[1]))
        self.weights_: Weights = {
            "prototypes": clustering.centres,
            "trust": np.zeros(len(counts), np.float32),
            "decay": np.full(len(counts), decay, np.float32),
            "votes": np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)) + 0.1,
        }
        self.costs_, self.n_iter_ = self._run_adam(rows, labels), self.max_iter

    def _run_adam(self, rows: NDArray[np.float32], labels: NDArray[np.intp]) -> Floats:
        weights, costs = self.weights_, np.empty(self.max_iter)
        rates = _LEARNING_RATES | {"decay": _LEARNING_RATES["decay"] * float(weights["decay"][0])}
        moments = {name: np.zeros((2, *array.shape), np.float32) for name, array in weights.items()}
        rng = np.random.default_rng(self.random_state)
        for step in range(1, self.max_iter + 1):
            batch = rng.choice(len(rows), min(_BATCH_SIZE, len(rows)), replace=False)
            loss, gradients = compute_loss_and_gradients(weights, rows[batch], labels[batch])
            costs[step - 1] = loss
            bias_correction = math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
            step_scale = bias_correction * (1 - (step - 1) / self.max_iter)
            for name, gradient in gradients.items():
                mean, square = moments[name]
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient**2 - square)
                weights[name] -= rates[name] * step_scale * mean / (np.sqrt(square) + 1e-8)
        return costs

    def _compute_evidence(self, points: Floats) -> Evidence:
        _, supports, memberships = _compute_activations(self.weights_, points / self.scale_)
        log_ratios = np.log1p((supports / (1 - supports))[:, :, None] * memberships).sum(axis=1)
        return combine_singleton_sources(log_ratios).evidence()

    def _count_values_per_row(self) -> int:
        return self.weights_["votes"].size


def _compute_activations(weights: Weights, rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Return squared distances and supports s (rows, units), and memberships u (units, classes)."""
    prototypes = weights["prototypes"].astype(rows.dtype, copy=False)
    distances = compute_squared_distances(rows, prototypes)
    # A support below e^-60 has no effect, and would cause slow subnormal arithmetic.
    kernel = np.exp(np.maximum(-(weights["decay"] ** 2) / 2 * distances, -60))
    supports = _MAX_SUPPORT / (1 + np.exp(-weights["trust"])) * kernel
    squares = weights["votes"] ** 2
    return distances, supports, squares / squares.sum(axis=1, keepdims=True)


def compute_loss_and_gradients(
    weights: Weights, rows: NDArray[Any], labels: NDArray[np.intp]
) -> tuple[float, Weights]:
    """Return the mean of |P - onehot|² / 2 over the rows, and its gradient for each weight."""
    distances, supports, memberships = _compute_activations(weights, rows)
    odds = supports / (1 - supports)
    ratios = odds[:, :, None] * memberships
    ratios += 1  # (1 - s + s u) / (1 - s), whose product over the units is Q_q / Q_0
    log_ratios = np.log(ratios).sum(axis=1)
    max_ratio = log_ratios.max(axis=1, keepdims=True)
    ignorance, plausible = np.exp(-max_ratio), np.exp(log_ratios - max_ratio)
    class_count = memberships.shape[1]
    total = plausible.sum(axis=1, keepdims=True) - (class_count - 1) * ignorance
    probabilities = (plausible - ignorance * (1 - 1 / class_count)) / total
    errors = probabilities.copy()
    errors[np.arange(len(rows)), labels] -= 1

    centred_errors = errors - np.vecdot(errors, probabilities)[:, None]
    grad_log_ratio = centred_errors * plausible / total / len(rows)
    grad_ratio = np.divide(grad_log_ratio[:, None], ratios, out=ratios)
    grad_membership = np.einsum("nuc,nu->uc", grad_ratio, odds)
    grad_log_support = np.einsum("nuc,uc->nu", grad_ratio, memberships) * odds / (1 - supports)
    coefficients = grad_log_support * weights["decay"] ** 2
    prototypes, votes = weights["prototypes"], weights["votes"]
    grad_square = grad_membership - np.vecdot(grad_membership, memberships)[:, None]
    grad_square /= np.vecdot(votes, votes)[:, None]
    return float(np.square(errors).sum()) / 2 / len(rows), {
        "prototypes": coefficients.T @ rows - coefficients.sum(axis=0)[:, None] * prototypes,
        "trust": grad_log_support.sum(axis=0) / (1 + np.exp(weights["trust"])),
        "decay": -(grad_log_support * distances).sum(axis=0) * weights["decay"],
        "votes": 2 * votes * grad_square,
    }
