"""Resizing and interpolation of arrays. Pixel ``i`` covers [i, i + 1), with its centre at i + 0.5.

Planes (..., height, width) are resized by banded matrix products, whose cost is linear in the
pixel count. Grids (rows, columns, features) are small and deep, so dense products are faster.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.tiling import pad_to_multiple
from hexsym.runtime.expressions import evaluate_expression
from hexsym.runtime.memory import cache_plans

Floats = NDArray[np.float32]

_CHUNK_SIZE = 16
"""Outputs per matrix product. Larger chunks multiply more zeros; smaller ones need more calls."""


@dataclass(frozen=True)
class Kernel:
    """An interpolation kernel: ``weight`` as a function of distance, which is 0 from ``radius``."""

    weight: Callable[[NDArray[Any]], NDArray[Any]]
    radius: int


TRIANGLE = Kernel(lambda x: 1 - x, 1)
LANCZOS = Kernel(lambda x: np.sinc(x) * np.sinc(x / 3), 3)
HAMMING = Kernel(lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)), 1)
CUBIC = Kernel(
    lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (1 - x) * (x - 2) ** 2 / 2), 2
)
GAUSSIAN = Kernel(lambda x: np.exp(-(x**2) / 2), 4)


def reflect_indices(indices: NDArray[Any], length: int) -> NDArray[np.intp]:
    """Reflect ``indices`` into ``range(length)``, like NumPy's "symmetric" padding.

    >>> reflect_indices(np.arange(-2, 5), 3).tolist()
    [1, 0, 0, 1, 2, 2, 1]
    """
    folded = indices.astype(np.intp) % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)


def compute_chunk_spans(
    first_inputs: NDArray[Any], last_inputs: NDArray[Any], length: int
) -> tuple[NDArray[np.intp], int]:
    """Return the first input index of each output's chunk, and the input width of all chunks.

    Output ``i`` reads inputs ``first_inputs[i]`` to ``last_inputs[i]``, inclusive.
    """
    chunk_starts = np.arange(0, len(first_inputs), _CHUNK_SIZE)
    starts = np.minimum.reduceat(first_inputs, chunk_starts)
    width = int((np.maximum.reduceat(last_inputs, chunk_starts) - starts).max()) + 1
    return np.minimum(starts, length - width).repeat(_CHUNK_SIZE)[: len(first_inputs)], width


class BandedMatrix:
    """A banded matrix, stored as ``weights`` (outputs, width). See :func:`compute_chunk_spans`."""

    def __init__(self, starts: NDArray[np.intp], weights: Floats) -> None:
        self.output_length, width = weights.shape
        chunks = (
            slice(first, first + _CHUNK_SIZE) for first in range(0, self.output_length, _CHUNK_SIZE)
        )
        self._chunks = [
            (chunk, slice(start, start + width), weights[chunk])
            for chunk, start in zip(chunks, starts[::_CHUNK_SIZE].tolist(), strict=True)
        ]

    def apply_vertical(self, pixels: Floats) -> Floats:
        """Transform (..., input_length, width) to (..., output_length, width)."""
        result = np.empty((*pixels.shape[:-2], self.output_length, pixels.shape[-1]), np.float32)
        for chunk, span, weights in self._chunks:
            np.matmul(weights, pixels[..., span, :], out=result[..., chunk, :])
        return result

    def apply_horizontal(self, pixels: Floats, out: Floats | None = None) -> Floats:
        """Transform (..., height, input_length) to (..., height, output_length)."""
        if out is None:
            out = np.empty((*pixels.shape[:-1], self.output_length), np.float32)
        for chunk, span, weights in self._chunks:
            np.matmul(pixels[..., span], weights.T, out=out[..., chunk])
        return out


class Resampler(BandedMatrix):
    """Interpolates an axis of ``length`` pixels at ascending ``positions``.

    ``kernel`` is widened by ``kernel_scale`` and normalised to sum to 1. At the borders the input
    is reflected if ``mirrored``; otherwise the kernel is truncated, as in Pillow.
    """

    def __init__(
        self,
        positions: NDArray[Any],
        length: int,
        kernel: Kernel,
        kernel_scale: float,
        *,
        mirrored: bool = True,
    ) -> None:
        radius = math.ceil(kernel.radius * kernel_scale)
        taps = np.floor(positions - 0.5)[:, None] + np.arange(1 - radius, radius + 1)
        distances = np.abs(taps + 0.5 - positions[:, None]) / kernel_scale
        weights = kernel.weight(distances) * (distances < kernel.radius)
        if not mirrored:
            weights *= (taps >= 0) & (taps < length)
        weights /= weights.sum(axis=1, keepdims=True)
        sources = reflect_indices(taps, length)
        starts, width = compute_chunk_spans(sources.min(axis=1), sources.max(axis=1), length)
        entries = sources + (width * np.arange(len(positions)) - starts)[:, None]
        matrix = np.bincount(entries.ravel(), weights.ravel(), width * len(positions))
        super().__init__(starts, matrix.reshape(-1, width).astype(np.float32))


@cache_plans(32)
def get_resampler(
    input_length: int, output_length: int, kernel: Kernel, *, mirrored: bool = True
) -> Resampler:
    """Return the cached, antialiased resampler from ``input_length`` to ``output_length``."""
    positions = (np.arange(output_length) + 0.5) * input_length / output_length
    return Resampler(
        positions, input_length, kernel, max(input_length / output_length, 1), mirrored=mirrored
    )


def resize_planes(planes: Floats, shape: tuple[int, int], kernel: Kernel = TRIANGLE) -> Floats:
    """Resize ``planes`` (..., height, width) to ``shape``, reflecting at the borders.

    >>> resize_planes(np.float32([[0, 4]]), (1, 4))
    array([[0., 1., 3., 4.]], dtype=float32)
    """
    vertical = get_resampler(planes.shape[-2], shape[0], kernel)
    horizontal = get_resampler(planes.shape[-1], shape[1], kernel)
    # The horizontal pass is the slower one, so it runs on the smaller number of rows.
    if shape[0] > planes.shape[-2]:
        return vertical.apply_vertical(horizontal.apply_horizontal(planes))
    return horizontal.apply_horizontal(vertical.apply_vertical(planes))


def resize_hamming(pixels: Floats, height: int, width: int) -> NDArray[np.uint8]:
    """Downscale ``pixels`` (n, rows, columns) in [0, 255] to uint8 with the Hamming kernel."""
    resized = resize_planes(pixels, (height, width), HAMMING)
    resized += 0.5
    return resized.astype(np.uint8)


def resize_bicubic(planes: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    """Resize ``planes`` (..., height, width) like Pillow's bicubic filter, in half its time.

    The horizontal pass is first, and uint8 input is rounded after each pass.
    """
    for axis, apply in (-1, BandedMatrix.apply_horizontal), (-2, BandedMatrix.apply_vertical):
        if planes.shape[axis] != shape[axis]:
            resampler = get_resampler(planes.shape[axis], shape[axis], CUBIC, mirrored=False)
            values = apply(resampler, np.ascontiguousarray(planes, np.float32))
            if planes.dtype == np.uint8:
                values += 0.5
                values = values.clip(0, 255, values).astype(np.uint8)
            planes = values
    return planes


def halve_resolution(image: Floats) -> Floats:
    """Filter ``image`` (even height, even width) by [1, 3, 3, 1] / 8 and decimate it by 2.

    This equals :func:`resize_planes` to half the size, and is a quarter faster on large images.
    """
    for _ in range(2):
        even, odd = image[::2], image[1::2]
        image = even + odd
        image *= 3
        image[1:] += odd[:-1]
        image[:-1] += even[1:]
        image[0] += even[0]
        image[-1] += odd[-1]
        image = image.T
    image *= 1 / 64
    return image


def resize_grid(grid: NDArray[Any], shape: tuple[int, ...]) -> Floats:
    """Resize the first two axes of ``grid`` to ``shape`` by antialiased linear interpolation.

    >>> resize_grid(np.array([[0, 4]], np.float32), (1, 4))
    array([[0., 1., 3., 4.]], dtype=float32)
    """
    rows, columns = shape
    cells = grid
    if rows != len(grid):
        cells = compute_linear_weights(len(grid), rows) @ cells.reshape(len(grid), -1)
    if columns != grid.shape[1]:
        cells = compute_linear_weights(grid.shape[1], columns) @ cells.reshape(
            rows, grid.shape[1], -1
        )
    return cells.reshape(rows, columns, *grid.shape[2:])


@functools.lru_cache(32)
def compute_linear_weights(input_length: int, output_length: int) -> Floats:
    """Return the (output_length, input_length) triangle filter of :func:`resize_grid`."""
    centres = (np.arange(output_length, dtype=np.float32) + 0.5) * (
        input_length / output_length
    ) - 0.5
    distances = np.abs(centres[:, None] - np.arange(input_length, dtype=np.float32))
    weights = np.maximum(1 - distances / max(input_length / output_length, 1), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@cache_plans(16)
def compute_area_weights(length: int, bin_count: int) -> Floats:
    """Return the (bin_count, length) matrix that averages an axis over equal fractional bins.

    >>> compute_area_weights(3, 2).round(2)
    array([[0.67, 0.33, 0.  ],
           [0.  , 0.33, 0.67]], dtype=float32)
    """
    coverage = (np.arange(length + 1) * bin_count / length - np.arange(bin_count)[:, None]).clip(
        0, 1
    )
    weights = np.diff(coverage).astype(np.float32)
    weights.flags.writeable = False
    return weights


def average_blocks(values: NDArray[Any], block_size: int, *, axis: int = 0) -> Floats:
    """Average square blocks over axes ``axis`` and ``axis + 1``, reflecting to fill partial ones.

    >>> average_blocks(np.array([[0, 2, 7], [2, 4, 7]], np.float32), 2)
    array([[2., 7.]], dtype=float32)
    """
    if block_size == 1:
        return values
    sums = pad_to_multiple(values, block_size, axis=axis)
    for leading in (slice(None),) * axis, (slice(None),) * (axis + 1):
        first, second, *others = (sums[*leading, k::block_size] for k in range(block_size))
        sums = first + second
        for other in others:
            sums += other
    return np.asarray(sums * np.float32(1 / block_size**2))


def sample_bilinear(pixels: NDArray[Any], x: NDArray[Any], y: NDArray[Any]) -> Floats:
    """Interpolate ``pixels`` (..., height, width) at points (x, y), reflecting at the borders.

    >>> sample_bilinear(np.float32([[0, 4]]), np.array([0.5, 0.75]), np.array([0.5, 0.5]))
    array([0., 1.], dtype=float32)
    """
    (top, y_fraction), (left, x_fraction) = np.divmod(y - 0.5, 1), np.divmod(x - 0.5, 1)
    height, width = pixels.shape[-2:]
    a, b, c, d = (
        pixels[..., reflect_indices(row, height), reflect_indices(column, width)]
        for row in (top, top + 1)
        for column in (left, left + 1)
    )
    return evaluate_expression(
        "a + s * (b - a) + t * (c - a + s * (a - b - c + d))",
        a=a,
        b=b,
        c=c,
        d=d,
        s=np.float32(x_fraction),
        t=np.float32(y_fraction),
    )
