"""The sampling lattice interface, and row lattices: hexagonal, square and pseudo-hexagonal.

Positions are ``(x, y)`` in pixels from the image's top left corner, so the first pixel's centre is
(0.5, 0.5) and y points down. Frequencies are in cycles per pixel along the same axes. Angles are
anticlockwise as displayed.
"""

import abc
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.addresses import round_to_axial
from hexsym.images.resizing import LANCZOS, TRIANGLE, Kernel, Resampler
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.expressions import evaluate_expression
from hexsym.runtime.memory import cache_plans

ROUNDING_TOLERANCE = 1e-5
"""The relative difference below which samples are treated as equal."""
_SMALL_IMAGE_PIXELS = 64 * 64


@dataclass(frozen=True)
class Lattice(abc.ABC):
    """Cells over an image of ``height`` x ``width`` pixels, their centres ``spacing`` apart."""

    height: int
    width: int
    spacing: float

    degree: ClassVar[int] = 6
    """The number of neighbours of a cell."""
    band_limit: ClassVar[float] = 0.55
    """The frequency, in cycles per spacing, below which there is no aliasing in any direction."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of cells."""

    @property
    @abc.abstractmethod
    def positions(self) -> NDArray[np.float64]:
        """(cells, 2): each centre's x and y."""

    @property
    @abc.abstractmethod
    def neighbours(self) -> NDArray[np.intp]:
        """(degree, cells): anticlockwise from the right; the cell itself where one is missing."""

    @property
    @abc.abstractmethod
    def frequencies(self) -> NDArray[np.float64]:
        """(cells, 2): the lowest frequency that falls in each bin of the spectrum."""

    @abc.abstractmethod
    def sample(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """Resample images (..., height, width) to (..., cells)."""

    @abc.abstractmethod
    def spectrum(self, samples: NDArray[Any]) -> NDArray[Any]:
        """Return Σ f·exp(-2πi frequency·(position - first position)) for each bin, by an FFT."""

    @abc.abstractmethod
    def inverse(self, spectrum: NDArray[Any]) -> NDArray[Any]:
        """Return the complex samples that have this spectrum."""

    @abc.abstractmethod
    def nearest(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.intp]:
        """Return the cell nearest each point of the image."""

    @property
    def inside(self) -> NDArray[np.bool_]:
        """(cells,): whether each cell lies within the image."""
        return np.ones(len(self), bool)

    @functools.cached_property
    def links(self) -> NDArray[np.intp]:
        """(2, pairs): each pair of adjacent cells, as indices among the ``inside`` cells."""
        inside, cells = self.inside, np.arange(len(self))
        neighbours = self.neighbours[: self.degree // 2]
        is_link = inside & inside[neighbours] & (neighbours != cells)
        return (np.cumsum(inside) - 1)[np.stack([np.nonzero(is_link)[1], neighbours[is_link]])]

    @property
    def directions(self) -> NDArray[np.complex128]:
        """(degree,): the complex offset to each neighbour, in spacings, with y pointing up."""
        return np.asarray(np.exp(2j * np.pi * np.arange(self.degree) / self.degree))

    @functools.cached_property
    def axial(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The axial coordinates (q, r) of regular hexagons, counted from the first cell."""
        self.require_hexagons()
        x, y = (self.positions - self.positions[0]).T / self.spacing
        return round_to_axial(x - 1j * y)

    def require_hexagons(self) -> None:
        """Raise BadInputError unless the cells are regular hexagons."""
        if self.degree != 6 or not np.allclose(np.abs(self.directions), 1):
            raise BadInputError(f"expected regular hexagons, got a {type(self).__name__}")

    def restore(self, samples: NDArray[Any], zoom: float = 1) -> NDArray[np.float32]:
        """Resample (..., cells) to square pixels (..., zoom·height, zoom·width).

        Each pixel is interpolated linearly from its nearest cell and two of that cell's neighbours.
        """
        x, y = self._get_pixel_centres(zoom)
        cell = self.nearest(x, y)
        offset = (x - self.positions[cell, 0] - 1j * (y - self.positions[cell, 1])) / self.spacing
        angles = np.angle(self.directions / self.directions[0]) % (2 * np.pi)
        angles[0] = 0
        sector = angles.searchsorted(np.angle(offset / self.directions[0]) % (2 * np.pi), "right")
        sector_edges = sector - 1, sector % self.degree
        cell_values = np.asarray(samples[..., cell], np.float32)
        image = cell_values.copy()
        for edge, other_edge in (sector_edges, sector_edges[::-1]):
            weight = (offset / self.directions[other_edge]).imag
            weight /= (self.directions[edge] / self.directions[other_edge]).imag
            image += weight * (samples[..., self.neighbours[edge, cell]] - cell_values)
        return image

    def render(self, samples: NDArray[Any], zoom: float = 1) -> NDArray[Any]:
        """Resample (..., cells) to (..., zoom·height, zoom·width) by nearest cell, as for labels.

        >>> square_lattice(2, 4, step=2).render(np.array([7, 9])).tolist()
        [[7, 7, 9, 9], [7, 7, 9, 9]]
        """
        return samples[..., self.nearest(*self._get_pixel_centres(zoom))]

    def _get_pixel_centres(self, zoom: float) -> tuple[NDArray[Any], NDArray[Any]]:
        y, x = np.ogrid[: round(self.height * zoom) or 1, : round(self.width * zoom) or 1]
        return (x + 0.5) / zoom, (y + 0.5) / zoom

    def _validate_shape(self, images: NDArray[Any]) -> None:
        if images.shape[-2:] != (self.height, self.width):
            raise BadInputError(
                f"expected images shaped (..., {self.height}, {self.width}), got {images.shape}"
            )


@dataclass(frozen=True)
class RowLattice(Lattice):
    """Rows of cells that fill a rectangle, indexed in row-major order.

    Attributes:
        rows, columns: The shape of the grid of cells.
        left, top: The centre of the first cell.
        sharp: Sample with a Lanczos kernel, which preserves fine texture but can overshoot.
            Otherwise the kernel is triangular: bilinear at step 1, and averaging above it.
    """

    rows: int
    columns: int
    left: float
    top: float
    sharp: bool = False

    pitch: ClassVar[float]
    """Spacings from one row to the next."""
    stagger: ClassVar[float]
    """Spacings by which odd rows lie to the right of even ones."""

    def __len__(self) -> int:
        return self.rows * self.columns

    @property
    def step(self) -> float:
        """The side length, in pixels, of a square with the area of one cell."""
        return self.spacing * math.sqrt(self.pitch)

    @property
    def kernel(self) -> Kernel:
        return LANCZOS if self.sharp else TRIANGLE

    @property
    def row_ys(self) -> NDArray[np.float64]:
        """(rows,): the y coordinate of each row."""
        return self.top + self.spacing * self.pitch * np.arange(self.rows, dtype=float)

    @property
    def column_xs(self) -> NDArray[np.float64]:
        """(2, columns): the x coordinates of the cells in even and in odd rows."""
        return self.left + self.spacing * np.add.outer([0, self.stagger], range(self.columns))

    @functools.cached_property
    def positions(self) -> NDArray[np.float64]:
        x = self.column_xs[np.arange(self.rows) % 2].ravel()
        return np.stack([x, self.row_ys.repeat(self.columns)], axis=1)

    @functools.cached_property
    def neighbours(self) -> NDArray[np.intp]:
        cell = np.arange(len(self))
        row, column = np.divmod(cell, self.columns)
        offsets = self.directions[:, None]
        target_row = row - np.rint(offsets.imag / self.pitch).astype(np.intp)
        dx = np.rint(offsets.real + self.stagger * (row % 2 - target_row % 2))
        target_column = column + dx.astype(np.intp)
        in_bounds = (target_row >= 0) & (target_row < self.rows)
        in_bounds &= (target_column >= 0) & (target_column < self.columns)
        return np.where(in_bounds, target_row * self.columns + target_column, cell)

    @functools.cached_property
    def frequencies(self) -> NDArray[np.float64]:
        y_bins, x_bins = np.indices((self.rows, self.columns)).reshape(2, -1)
        alias_shifts = np.array([0, 1])[:, None]
        x = x_bins / self.columns - alias_shifts
        y = ((y_bins / self.rows + self.stagger * alias_shifts + 0.5) % 1 - 0.5) / self.pitch
        lowest = np.hypot(x, y).argmin(axis=0)
        return np.stack([lowest.choose(x) / self.spacing, lowest.choose(y) / self.spacing], axis=1)

    def sample(self, images: NDArray[Any]) -> NDArray[np.float32]:
        self._validate_shape(images)
        pixels = np.ascontiguousarray(images, np.float32).reshape(-1, self.height, self.width)
        vertical, horizontal_passes = self.resamplers
        rows, parity_count = vertical.apply_vertical(pixels), len(horizontal_passes)
        # One product per image makes rounding independent of the batch, but is slow if small.
        if self.height * self.width <= _SMALL_IMAGE_PIXELS:
            rows = rows.reshape(1, -1, self.width)
        cells = np.empty((*rows.shape[:2], self.columns), np.float32)
        for parity, horizontal in enumerate(horizontal_passes):
            parity_rows = np.s_[:, parity::parity_count]
            horizontal.apply_horizontal(rows[parity_rows], out=cells[parity_rows])
        cells = cells.reshape(len(pixels), vertical.output_length * self.columns)[:, : len(self)]
        return cells.reshape(*images.shape[:-2], len(self))

    def flattened(self, samples: NDArray[Any], border: float) -> tuple[NDArray[Any], list[int]]:
        """Pad and flatten (..., cells) so that each neighbour is at a constant index offset.

        Returns:
            The concatenated rows, padded with ``border``, and the offset for each direction.
        """
        parity_count = 2 if self.stagger else 1
        period = parity_count * (self.columns + 2) - (parity_count - 1)
        shape = *samples.shape[:-1], self.rows // parity_count + 3, period
        padded = np.full(shape, border, samples.dtype)
        rows = samples.reshape(*samples.shape[:-1], self.rows, self.columns)
        for parity in range(parity_count):
            parity_rows, start = rows[..., parity::parity_count, :], parity * (self.columns + 2)
            padded[..., 1 : 1 + parity_rows.shape[-2], start : start + self.columns] = parity_rows
        return padded.reshape(*samples.shape[:-1], -1), self._flat_offsets

    def spectrum(self, samples: NDArray[Any]) -> NDArray[Any]:
        by_row = np.fft.fft(samples.reshape(-1, self.rows, self.columns))
        by_row[:, 1::2] *= self._twiddle_factors
        return np.fft.fft(by_row, axis=1).reshape(samples.shape)

    def inverse(self, spectrum: NDArray[Any]) -> NDArray[Any]:
        by_row = np.fft.ifft(spectrum.reshape(-1, self.rows, self.columns), axis=1)
        by_row[:, 1::2] /= self._twiddle_factors
        return np.fft.ifft(by_row).reshape(spectrum.shape)

    def nearest(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.intp]:
        lattice_x, lattice_y = (x - self.left) / self.spacing, (y - self.top) / self.spacing
        # The nearest cell is the nearer of the nearest in the even rows and in the odd ones.
        operands: dict[str, Any] = {"width": self.columns}
        for prefix, parity in ("even", 0), ("odd", min(1, self.rows - 1)):
            last_pair = (self.rows - 1 - parity) // 2
            row_pairs = np.rint((lattice_y / self.pitch - parity) / 2).clip(0, last_pair)
            row, row_x = 2 * row_pairs + parity, lattice_x - self.stagger * parity
            column = np.rint(row_x).clip(0, self.columns - 1)
            operands |= {f"{prefix}_row": row, f"{prefix}_dy": lattice_y - row * self.pitch}
            operands |= {f"{prefix}_column": column, f"{prefix}_dx": row_x - column}
        # Ties resolve to the upper row.
        operands["tie"] = np.where(operands["even_row"] < operands["odd_row"], 1e-300, 0)
        return evaluate_expression(
            "where((even_dx**2 + even_dy**2) - (odd_dx**2 + odd_dy**2) < tie,"
            " even_row * width + even_column, odd_row * width + odd_column)",
            np.intp,
            **operands,
        )

    @functools.cached_property
    def _flat_offsets(self) -> list[int]:
        row_offsets = -self.directions.imag / self.pitch * (self.columns + 2 - self.stagger)
        return [round(step) for step in self.directions.real + row_offsets]

    @property
    def _twiddle_factors(self) -> NDArray[Any]:
        """The phase shift of odd rows caused by their horizontal offset."""
        phases = -2j * np.pi * self.stagger * np.arange(self.columns) / self.columns
        return np.asarray(np.exp(phases))

    @functools.cached_property
    def resamplers(self) -> tuple[Resampler, list[Resampler]]:
        """The vertical pass (padded to whole row pairs), and each row parity's horizontal pass."""
        parity_count = 2 if self.stagger else 1
        ys = np.pad(self.row_ys, (0, self.rows % parity_count), "edge")
        # Widening the kernel to the cell size prevents aliasing.
        kernel = self.kernel, max(1, self.step)
        horizontal = [Resampler(xs, self.width, *kernel) for xs in self.column_xs[:parity_count]]
        return Resampler(ys, self.height, *kernel), horizontal


class HexagonalLattice(RowLattice):
    """Regular hexagons in an even number of offset rows. See :func:`hexagonal_lattice`."""

    pitch = math.sqrt(3) / 2
    stagger = 0.5


class SquareLattice(RowLattice):
    """Squares with four neighbours each. See :func:`square_lattice`."""

    degree = 4
    band_limit = 0.5
    pitch = 1.0
    stagger = 0.0


class PseudoHexagonalLattice(RowLattice):
    """Bricks of 2 x 2 pixels. See :func:`pseudo_hexagonal_lattice`."""

    band_limit = 0.5
    pitch = 1.0
    stagger = 0.5

    @property
    def directions(self) -> NDArray[np.complex128]:
        return np.array([1, 0.5 + 1j, -0.5 + 1j, -1, -0.5 - 1j, 0.5 - 1j])


def hexagonal_lattice(
    height: int, width: int, step: float = 1, *, sharp: bool = False
) -> RowLattice:
    """Return regular hexagons of ``step``² pixels each, centred on an image. Results are cached.

    >>> lattice = hexagonal_lattice(96, 128, step=2)
    >>> lattice.rows, lattice.columns, lattice.sample(np.zeros((5, 96, 128))).shape
    (52, 60, (5, 3120))
    """
    return _build_row_lattice(HexagonalLattice, height, width, step, sharp)


def square_lattice(height: int, width: int, step: float = 1, *, sharp: bool = False) -> RowLattice:
    """Return squares as large as the cells of :func:`hexagonal_lattice`, and about as many.

    >>> len(square_lattice(96, 128, step=2))
    3072
    """
    return _build_row_lattice(SquareLattice, height, width, step, sharp)


def pseudo_hexagonal_lattice(height: int, width: int) -> RowLattice:
    """Return every other pixel of every other row, with odd rows moved right by one pixel.

    Each sample is the [1, 2, 1] ⊗ [1, 2, 1] / 16 average around its pixel. The six neighbours lie
    2 and √5 pixels away, so the lattice is not regular.

    >>> pseudo_hexagonal_lattice(4, 4).sample(np.arange(16).reshape(4, 4)).tolist()
    [1.25, 3.0, 9.0, 10.75]
    """
    if min(height, width) < 2:
        raise BadInputError(f"expected an image of at least 2 x 2 pixels, got {height} x {width}")
    return PseudoHexagonalLattice(height, width, 2, height // 2, width // 2, 0.5, 0.5)


LATTICES = {"hexagonal": hexagonal_lattice, "square": square_lattice}
"""Row lattice constructors, by their name in stored settings."""


@cache_plans(16)
def _build_row_lattice(
    lattice_type: type[RowLattice], height: int, width: int, step: float, sharp: bool
) -> RowLattice:
    if min(height, width) < 1 or not 0 < step < math.inf:
        raise BadInputError(f"expected a positive size and step, got {height} x {width} and {step}")
    spacing = step / math.sqrt(lattice_type.pitch)
    # The FFT needs a periodic lattice, so staggered rows must come in pairs.
    row_multiple = 2 if lattice_type.stagger else 1
    rows = row_multiple * max(1, round(height / (spacing * lattice_type.pitch * row_multiple)))
    columns = max(1, round(width / spacing))
    left = (width - spacing * (columns - 1 + lattice_type.stagger)) / 2
    top = (height - spacing * lattice_type.pitch * (rows - 1)) / 2
    return lattice_type(height, width, spacing, rows, columns, left, top, sharp)
