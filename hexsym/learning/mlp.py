"""Ensemble of one-hidden-layer multilayer perceptrons (MLPs) for binary classification."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.adamw import AdamW
from hexsym.runtime.serialization import stored_keys

type Floats = NDArray[np.float32]

BATCH_SIZE = 256
FOLD_COUNT = 5
NO_FOLD = -1
"""Fold index of samples that are never held out."""

_TRAINING_MASK = np.array(
    [
        [fold not in pair for pair in itertools.combinations(range(FOLD_COUNT), 2)]
        for fold in [*range(FOLD_COUNT), NO_FOLD]
    ]
)
"""Whether each member trains on each fold, (folds + 1, members). Each member omits a different pair
of folds, so held-out samples are scored by an ensemble, like new ones. A single MLP has a higher
variance, and a threshold calibrated on it would miss most faint anomalies.
"""
_HIDDEN_UNIT_COUNT = 16
_MAX_ACTIVATION_COUNT = 250_000
"""Members are evaluated in groups, so that about this many activations exist at a time."""
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 1.0


@stored_keys(hidden="hidden", biases="biases", output="output", offset="offset")
@dataclass(frozen=True)
class MLPEnsemble:
    """Predicts log odds as the members' mean of ``relu(x @ hidden + biases) @ output + offset``.

    Attributes:
        hidden: (features, members, units).
        biases, output: (members, units).
        offset: (members,).
    """

    hidden: Floats
    biases: Floats
    output: Floats
    offset: Floats

    @classmethod
    def initialise(cls, feature_count: int, rng: np.random.Generator) -> Self:
        """Create an ensemble with small random weights."""
        shape = _TRAINING_MASK.shape[1], _HIDDEN_UNIT_COUNT
        hidden = rng.standard_normal((feature_count, *shape), np.float32) * 0.5 / feature_count**0.5
        output = rng.standard_normal(shape, np.float32) / _HIDDEN_UNIT_COUNT**0.5
        return cls(hidden, np.zeros(shape, np.float32), output, np.zeros(shape[0], np.float32))

    def exclude_fold(self, fold: int) -> Self:
        """Return the members that were not trained on ``fold``, or all for :data:`NO_FOLD`."""
        return self._select_members(np.flatnonzero(~_TRAINING_MASK[fold] | (fold == NO_FOLD)))

    def predict_grid(self, project: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Floats:
        """Return the log odds of a grid of ``shape``, whose inputs need not be materialised.

        ``project`` multiplies each input by a matrix (features, k), giving (*shape, k).
        """
        total, member_count = np.zeros(shape, np.float32), len(self.offset)
        group_count = min(total.size * self.output.size // _MAX_ACTIVATION_COUNT + 1, member_count)
        for indices in np.array_split(np.arange(member_count), group_count):
            group = self._select_members(indices)
            log_odds = group._apply_output_layer(project(group._weights).reshape(total.size, -1))
            total += log_odds.reshape(shape) * (len(indices) / member_count)
        return total

    def predict_rows(self, rows: NDArray[np.number], input_scale: float = 1) -> Floats:
        """Return the log odds (n,) of ``rows`` (n, features) times ``input_scale``."""
        return self._apply_output_layer(rows @ (self._weights * input_scale))

    def _select_members(self, indices: NDArray[np.intp]) -> Self:
        hidden = self.hidden.take(indices, axis=1)
        return type(self)(hidden, self.biases[indices], self.output[indices], self.offset[indices])

    @property
    def _weights(self) -> Floats:
        return self.hidden.reshape(len(self.hidden), -1)

    def _apply_output_layer(self, activations: Floats) -> Floats:
        biases, output = self.biases.ravel(), self.output.ravel() / len(self.output)
        # relu(x + b) = max(x, -b) + b, which saves a pass.
        np.maximum(activations, -biases, out=activations)
        return np.asarray(activations @ output + (biases @ output + self.offset.mean()))

    def compute_gradients(
        self, rows: Floats, targets: NDArray[np.bool_], training_mask: NDArray[np.bool_]
    ) -> list[Floats]:
        """Return each field's gradient of the mean binary cross-entropy, summed over the members.

        ``training_mask`` (n, members) selects the rows that count for each member.
        """
        activations = np.maximum(rows @ self._weights + self.biases.ravel(), 0)
        # A block-diagonal matrix gives all members' outputs in one product.
        membership = np.eye(len(self.output), dtype=rows.dtype).repeat(self.output.shape[1], axis=0)
        outputs = membership * self.output.reshape(-1, 1)
        probabilities = 0.5 + 0.5 * np.tanh((activations @ outputs + self.offset) / 2)
        errors = (probabilities - targets[:, None]) * training_mask / len(rows)
        errors = np.asarray(errors, rows.dtype)
        hidden_gradient: Floats = errors @ outputs.T * (activations > 0)
        return [
            (rows.T @ hidden_gradient).reshape(self.hidden.shape),
            hidden_gradient.sum(axis=0).reshape(self.biases.shape),
            (activations.T @ errors * membership).sum(axis=1).reshape(self.output.shape),
            errors.sum(axis=0),
        ]

    def train_batches(
        self,
        rows: NDArray[np.number],
        targets: NDArray[np.bool_],
        folds: NDArray[np.int8],
        batches: NDArray[np.intp],
        rng: np.random.Generator,
        *,
        input_scale: float = 1,
        noise_std: float = 0,
    ) -> Self:
        """Return a copy after one AdamW step for each row of ``batches`` (steps, BATCH_SIZE).

        ``batches`` index ``rows``, ``targets`` and ``folds``. An input is a row times
        ``input_scale``, plus Gaussian noise.
        """
        arrays = [array.copy() for array in vars(self).values()]
        ensemble = type(self)(*arrays)
        optimiser = AdamW(arrays, _WEIGHT_DECAY)
        noise = rng.standard_normal((4 * BATCH_SIZE, rows.shape[1]), np.float32) * noise_std
        for step, batch in enumerate(batches, 1):
            noisy = rows[batch] * np.float32(input_scale)
            noisy += noise[rng.integers(3 * BATCH_SIZE) :][:BATCH_SIZE]
            learning_rate = _LEARNING_RATE * min(1, 2 * (1 - step / len(batches)))
            mask = _TRAINING_MASK[folds[batch]]
            gradients = ensemble.compute_gradients(noisy, targets[batch], mask)
            optimiser.step(gradients, learning_rate)
        return ensemble
