"""The AdamW optimiser (Loshchilov and Hutter, 2019)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]


class AdamW:
    """Updates ``arrays`` in place, with moment decay rates of 0.9 and 0.99."""

    def __init__(self, arrays: Sequence[Floats], weight_decay: float) -> None:
        self._arrays, self._weight_decay, self._step_count = arrays, weight_decay, 0
        self._moments = [np.zeros((2, *array.shape), np.float32) for array in arrays]

    def step(self, gradients: Sequence[Floats], learning_rate: float) -> None:
        """Apply one update, given a gradient for each array."""
        self._step_count += 1
        correction = 1 - 0.99**self._step_count
        for array, gradient, moments in zip(self._arrays, gradients, self._moments, strict=True):
            mean, square = moments
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            array *= 1 - learning_rate * self._weight_decay
            array -= learning_rate * mean / (np.sqrt(square / correction) + 1e-8)
