"""Separable smoothing filters: binomial, Gaussian and box."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.resizing import Floats, resize_grid

_MAX_SIGMA = 1.5
"""A wider Gaussian is applied to an image downscaled so that sigma is this many pixels."""


def smooth_binomial(grid: NDArray[Any]) -> Floats:
    """Filter the first two axes of a float ``grid`` by [1, 2, 1] / 4, replicating the borders.

    >>> smooth_binomial(np.array([[0, 0, 4, 0]], np.float32))
    array([[0., 1., 2., 1.]], dtype=float32)
    """
    grid = np.concatenate([grid[:1], grid, grid[-1:]])
    grid = grid[1:] + grid[:-1]
    grid = grid[1:] + grid[:-1]
    grid = np.concatenate([grid[:, :1], grid, grid[:, -1:]], axis=1)
    grid = grid[:, 1:] + grid[:, :-1]
    grid = grid[:, 1:] + grid[:, :-1]
    grid *= 1 / 16
    return np.asarray(grid)


def blur_gaussian(image: Floats, sigma: float) -> Floats:
    """Blur the first two axes of ``image`` by a Gaussian, renormalised at the borders.

    For ``sigma`` above 1.5 pixels the result is approximate: it is computed at lower resolution.
    """
    shape, step = image.shape[:2], max(sigma / _MAX_SIGMA, 1)
    image = resize_grid(image, tuple(math.ceil(length / step) for length in shape))
    for _ in range(2):
        distances = np.arange(1 - len(image), len(image), dtype=np.float32) * step / sigma
        # The floor avoids subnormal weights, which make matrix products slow.
        weights = _make_toeplitz(np.exp(np.maximum(-0.5 * np.square(distances), -30)))
        image = np.tensordot(weights / weights.sum(axis=1)[:, None], image, 1).swapaxes(0, 1)
    return resize_grid(image, shape)


def compute_gaussian_sums(planes: Floats, sigma: float) -> Floats:
    """Convolve small ``planes`` (..., height, width) with a Gaussian of peak 1, padding with 0.

    Divide by the sums of a mask for normalised convolution. The kernel ends at 5 ``sigma``.
    """
    height, width = planes.shape[-2:]
    weights = _get_gaussian_matrix(1 << max(height, width, 128).bit_length(), sigma)
    return np.asarray(weights[:height, :height] @ planes @ weights[:width, :width])


@functools.cache
def _get_gaussian_matrix(length: int, sigma: float) -> Floats:
    offsets = np.arange(1 - length, length)
    kernel = np.where(abs(offsets) < 5 * sigma, np.exp(-0.5 * (offsets / sigma) ** 2), 0)
    return _make_toeplitz(kernel.astype(np.float32))


def _make_toeplitz(kernel: Floats) -> Floats:
    """Return the (n, n) convolution matrix of a centred ``kernel`` of length 2n - 1."""
    length, stride = (len(kernel) + 1) // 2, kernel.itemsize
    view = np.ndarray(
        (length, length), np.float32, kernel, (length - 1) * stride, (-stride, stride)
    )
    return view.copy()


def compute_window_sums(
    values: NDArray[Any], shape: tuple[int, int], dtype: np.dtype[Any] | None = None
) -> NDArray[Any]:
    """Sum each window of ``shape`` that fits in the first two axes of ``values`` (a box filter).

    Columns are summed in the dtype of ``values``, and those sums in ``dtype`` if it is given. A
    window's summation order does not depend on its position, so tiling changes no result.

    >>> compute_window_sums(np.arange(8).reshape(2, 4), (2, 3))
    array([[18, 24]])
    """
    columns = np.asarray(_compute_moving_sums(values, shape[0]), dtype)
    return _compute_moving_sums(columns.swapaxes(0, 1), shape[1]).swapaxes(0, 1)


def _compute_moving_sums(values: NDArray[Any], length: int) -> NDArray[Any]:
    """Sum ``length`` consecutive rows by binary doubling, which vectorises better than cumsum."""
    sums, covered = values, 1
    for digit in f"{length:b}"[1:]:
        sums, covered = sums[:-covered] + sums[covered:], 2 * covered
        if digit == "1":
            sums = sums[:-1]
            sums += values[covered:]
            covered += 1
    return sums
