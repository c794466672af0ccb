"""One level of a Gaussian scale space, sampled on a hexagonal lattice.

Rows alternate between ``stride`` and ``stride - 1`` cells and are concatenated, so cell (q, r) has
index ``q + r * stride`` and each of the six neighbours is at a constant offset. Neighbourhood
operations are then sums of shifted slices of one flat array. Positions are complex numbers x + iy
in pixels, with y pointing down and the origin at the image's top left corner.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hexsym.images.resizing import BandedMatrix, compute_chunk_spans
from hexsym.runtime.memory import cache_plans

BLUR_SIGMA = 0.9
"""The Gaussian's standard deviation, in cell spacings."""
ROW_HEIGHT = 3**0.5 / 2
"""The distance between rows, in cell spacings."""
DIRECTIONS = np.exp(1j * np.pi / 3 * np.arange(6))
"""From a cell to its neighbours, in the order of ``Level.offsets``."""
_PADDING_CELLS = 4
"""Cells beyond each edge of the image, which replicate the edge."""

Floats = NDArray[np.float32]
Positions = NDArray[np.complex128]

_TRUNCATION_SIGMAS = 4
"""The radius of the Gaussian kernel, in standard deviations."""


@dataclass(frozen=True)
class Level:
    """A blurred image on a hexagonal lattice, or a concatenated stack of equally sized images.

    Attributes:
        values: One value per cell.
        stride: The index offset from a cell to its lower right neighbour.
        spacing: Pixels between neighbouring cells.
        origin: The position of cell 0.
        corner: The position of the image's bottom right corner.
        cell_count: The number of cells in one image.
    """

    values: Floats
    stride: int
    spacing: float
    origin: complex
    corner: complex
    cell_count: int

    @property
    def offsets(self) -> tuple[int, ...]:
        """The index offsets of the six neighbours, clockwise from the right."""
        return 1, self.stride, self.stride - 1, -1, -self.stride, 1 - self.stride

    def get_positions(self, cells: NDArray[np.intp]) -> Positions:
        """Return the positions of ``cells`` within their images."""
        cells = cells % self.cell_count
        rows = 2 * cells // (2 * self.stride - 1)
        columns = cells - rows * (self.stride - 0.5)
        return np.asarray(self.origin + self.spacing * (columns + 1j * ROW_HEIGHT * rows))

    def extract_windows(
        self, positions: Positions, radius: int, image_indices: NDArray[np.intp] | int = 0
    ) -> Floats:
        """Interpolate a rhombus of cells around each of ``positions``, as (n, window size²).

        The window size is ``2 * radius + 2``. Rows are indexed by r and columns by q, both from
        ``-radius``; the last row and column are invalid. A window is a translation of the lattice,
        so all its cells have the same four interpolation weights.
        """
        window_size, item_size = 2 * radius + 2, self.values.itemsize
        relative = (positions - self.origin) / self.spacing
        r = relative.imag / ROW_HEIGHT
        axial = np.array([relative.real - r / 2, r]) - radius
        integer_parts = np.floor(axial)
        q_fractions, r_fractions = (axial - integer_parts).astype(np.float32)[..., None]
        # Viewing each window row as one item makes the copy five times faster.
        start_count = len(self.values) - (window_size - 1) * (self.stride + 1)
        shape, strides = (start_count, window_size), (item_size, item_size * self.stride)
        dtype = f"V{window_size * item_size}"
        rows: NDArray[np.void] = np.ndarray(shape, dtype, self.values.data, strides=strides)
        starts = (integer_parts[0] + integer_parts[1] * self.stride).astype(np.intp)
        starts += image_indices * self.cell_count
        cells = rows[np.minimum(np.maximum(starts, 0), start_count - 1)].view(np.float32)
        interpolated = _interpolate_linearly(cells, 1, q_fractions, np.empty_like(cells))
        return _interpolate_linearly(interpolated, window_size, r_fractions, cells)


def _interpolate_linearly(cells: Floats, offset: int, fractions: Floats, out: Floats) -> Floats:
    """Interpolate each value of (n, k) towards the one at ``offset``, by its row's fraction."""
    flat, differences = cells.reshape(-1), out.reshape(-1)
    np.subtract(flat[offset:], flat[:-offset], out=differences[:-offset])
    differences[-offset:] = 0
    out *= fractions
    out += cells
    return out


def compute_spacing(shape: tuple[int, ...], cell_count: float) -> float:
    """Return the spacing at which about ``cell_count`` cells cover an image of ``shape``.

    >>> round(compute_spacing((100, 200), 5000), 2)
    2.15
    """
    return float((shape[0] * shape[1] / cell_count / ROW_HEIGHT) ** 0.5)


def sample_level(image: Floats, spacing: float) -> Level:
    """Blur a grey image (..., height, width) and sample it on a lattice centred on it.

    >>> level = sample_level(np.full((30, 40), 7, np.float32), 2.0)
    >>> bool(np.allclose(level.values, 7))
    True
    """
    height, width = image.shape[-2:]
    origin, vertical, long_rows, short_rows = _plan_level(height, width, spacing)
    lines, stride = vertical.apply_vertical(image), long_rows.output_length
    values = np.empty((*image.shape[:-2], vertical.output_length // 2, 2 * stride - 1), np.float32)
    long_rows.apply_horizontal(lines[..., ::2, :], out=values[..., :stride])
    short_rows.apply_horizontal(lines[..., 1::2, :], out=values[..., stride:])
    cell_count = values.shape[-2] * values.shape[-1]
    return Level(values.ravel(), stride, spacing, origin, complex(width, height), cell_count)


@cache_plans(32)
def _plan_level(
    height: int, width: int, spacing: float
) -> tuple[complex, BandedMatrix, BandedMatrix, BandedMatrix]:
    """Return the origin, and the separable Gaussian's vertical, even-row and odd-row passes."""
    column_count = int(width / spacing) + 2 * _PADDING_CELLS
    row_count = 2 * (int(height / spacing / ROW_HEIGHT / 2) + _PADDING_CELLS + 1)
    x = width / 2 + spacing * (np.arange(2 * column_count + 1) - column_count) / 2
    y = height / 2 + spacing * ROW_HEIGHT * (np.arange(row_count) - (row_count - 1) / 2)
    sigma = BLUR_SIGMA * spacing
    vertical, long_rows, short_rows = (
        _build_gaussian_matrix(centres.clip(0, length).astype(np.float32), length, sigma)
        for centres, length in ((y, height), (x[::2], width), (x[1::2], width))
    )
    return complex(x[0], y[0]), vertical, long_rows, short_rows


def _build_gaussian_matrix(centres: Floats, length: int, sigma: float) -> BandedMatrix:
    first_inputs = np.maximum(centres - _TRUNCATION_SIGMAS * sigma, 0).astype(np.intp)
    last_inputs = np.minimum(centres + _TRUNCATION_SIGMAS * sigma, length - 1).astype(np.intp)
    starts, width = compute_chunk_spans(first_inputs, last_inputs, length)
    weights = np.arange(0.5, width, dtype=np.float32) - (centres - starts.astype("f4"))[:, None]
    weights *= weights
    weights *= -0.5 / sigma**2
    # Clipping avoids subnormal numbers, which would slow the products tenfold.
    np.exp(np.maximum(weights, -30, out=weights), out=weights)
    weights /= weights @ np.ones((width, 1), np.float32)
    return BandedMatrix(starts, weights)
