"""A multi-class multilayer perceptron (MLP) with ReLU units, trained on a stream of batches."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hexsym.learning.adamw import AdamW, Floats

_GRADIENT_FLOOR = 1e-9
"""Smaller output errors are set to 0, because their squares would be slow subnormal numbers."""


@dataclass(frozen=True)
class SoftmaxMLP:
    """Layers with ``weights`` (inputs, outputs) and ``biases``. The last one gives logits."""

    weights: Sequence[Floats]
    biases: Sequence[Floats]

    @classmethod
    def initialise(cls, sizes: Sequence[int], rng: np.random.Generator) -> Self:
        """Create random layers for ``sizes``: the inputs, each hidden layer, and the classes."""
        shapes = list(itertools.pairwise(sizes))
        weights = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
        return cls(weights, [np.zeros(size, np.float32) for size in sizes[1:]])

    def compute_activations(self, rows: Floats) -> list[Floats]:
        """Return ``rows`` (n, inputs), each hidden layer's activations, and the logits."""
        activations = [rows]
        for index, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            outputs = activations[-1] @ weights
            outputs += biases
            is_hidden = index < len(self.weights)
            activations.append(np.maximum(outputs, 0, out=outputs) if is_hidden else outputs)
        return activations

    def transform_inputs(self, offset: Floats, scale: Floats) -> Self:
        """Return the MLP whose output for x is this one's for ``(x - offset) / scale``."""
        first = self.weights[0] / scale[:, None]
        biases = [self.biases[0] - offset @ first, *self.biases[1:]]
        return type(self)([first, *self.weights[1:]], biases)

    def compute_gradients(self, rows: Floats, targets: Floats) -> list[Floats]:
        """Return the gradients of the mean cross-entropy for the weights, and then the biases.

        Each row of ``targets`` (n, classes) is a class distribution times the sample's weight.
        """
        *inputs, logits = self.compute_activations(rows)
        errors = apply_softmax(logits) * targets.sum(axis=1, keepdims=True) - targets
        errors *= (np.abs(errors) > _GRADIENT_FLOOR) / np.float32(len(rows))
        weight_gradients, bias_gradients = [], []
        for index in reversed(range(len(inputs))):
            weight_gradients.append(inputs[index].T @ errors)
            bias_gradients.append(errors.sum(axis=0))
            if index:
                errors = errors @ self.weights[index].T * (inputs[index] > 0)
        return [*weight_gradients[::-1], *bias_gradients[::-1]]

    def train_batches(
        self,
        batches: Iterable[tuple[Floats, Floats]],
        step_count: int,
        learning_rate: float,
        weight_decay: float,
    ) -> Self:
        """Return a copy after ``step_count`` AdamW steps on ``batches`` of (rows, targets).

        The learning rate falls linearly to 0 over the second half of the steps.
        """
        arrays = [array.copy() for array in (*self.weights, *self.biases)]
        network = type(self)(arrays[: len(self.weights)], arrays[len(self.weights) :])
        optimiser = AdamW(arrays, weight_decay)
        for step, batch in enumerate(itertools.islice(batches, step_count)):
            rate = learning_rate * min(1, 2 * (1 - step / step_count))
            optimiser.step(network.compute_gradients(*batch), rate)
        return network


def apply_softmax(logits: Floats, axis: int = 1) -> Floats:
    """Return probabilities along ``axis``, in single precision and without subnormal numbers."""
    powers = np.maximum(logits - logits.max(axis=axis, keepdims=True), -30)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis=axis, keepdims=True)
    return np.asarray(powers)
