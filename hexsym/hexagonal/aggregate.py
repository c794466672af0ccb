"""The aggregate lattice of 7^layers hexagons in address order, with its pyramid and FFT."""

import cmath
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.addresses import BASE, DIGITS, OMEGA, decode, round_to_axial
from hexsym.hexagonal.lattice import Lattice
from hexsym.images.resizing import GAUSSIAN, Resampler, sample_bilinear
from hexsym.runtime.errors import BadInputError

MAX_LAYERS = 7


@dataclass(frozen=True)
class AggregateLattice(Lattice):
    """Hexagons centred on the image, indexed by address. See :func:`aggregate_lattice`.

    Attributes:
        layers: The number of digits in an address.
        angle: The direction of address 1, in radians. It increases with each pyramid level.
    """

    layers: int
    angle: float = 0.0

    def __len__(self) -> int:
        return int(7**self.layers)

    @property
    def directions(self) -> NDArray[np.complex128]:
        return super().directions * cmath.exp(1j * self.angle)

    @functools.cached_property
    def positions(self) -> NDArray[np.float64]:
        q, r = self.axial
        offsets = (q + r * OMEGA) * self._unit_vector
        return np.stack([self.width / 2 + offsets.real, self.height / 2 - offsets.imag], axis=1)

    @functools.cached_property
    def axial(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return decode(np.arange(len(self)))

    @functools.cached_property
    def inside(self) -> NDArray[np.bool_]:
        x, y = self.positions.T
        return np.asarray((x >= 0) & (x <= self.width) & (y >= 0) & (y <= self.height))

    @functools.cached_property
    def neighbours(self) -> NDArray[np.intp]:
        q, r = self.axial
        target_q, target_r = q + DIGITS[1:, :1], r + DIGITS[1:, 1:]
        cells = self._wrap_to_address(target_q, target_r)
        exists = (q[cells] == target_q) & (r[cells] == target_r)
        return np.where(exists, cells, np.arange(len(self)))

    @property
    def multiplier(self) -> int:
        """The sixth root of 1, modulo the number of cells, that represents ω in :attr:`cycle`."""
        return pow(3, len(self) // 7, len(self))

    @functools.cached_property
    def cycle(self) -> NDArray[np.int64]:
        """(cells,): each cell's index n = q + multiplier·r in the cyclic group of addresses.

        Adding addresses with wrap-around adds these indices, so the hexagonal Fourier transform is
        a one-dimensional FFT of the cells in this order.
        """
        q, r = self.axial
        return (q + self.multiplier * r) % len(self)

    @functools.cached_property
    def frequencies(self) -> NDArray[np.float64]:
        bins = np.arange(len(self))
        q_shifts, r_shifts = np.indices((2, 2)).reshape(2, 4, 1)
        q_frequencies = bins / len(self) - q_shifts
        r_frequencies = bins * self.multiplier % len(self) / len(self) - r_shifts
        aliases = q_frequencies + 1j * (2 * r_frequencies - q_frequencies) / math.sqrt(3)
        lowest = aliases[np.abs(aliases).argmin(axis=0), bins] / self._unit_vector.conjugate()
        return np.stack([lowest.real, -lowest.imag], axis=1)

    def sample(self, images: NDArray[Any]) -> NDArray[np.float32]:
        self._validate_shape(images)
        pixels = np.ascontiguousarray(images, np.float32).reshape(-1, self.height, self.width)
        if self.spacing > 1:
            vertical, horizontal = (
                Resampler(np.arange(length) + 0.5, length, GAUSSIAN, self.spacing / 2)
                for length in (self.height, self.width)
            )
            pixels = horizontal.apply_horizontal(vertical.apply_vertical(pixels))
        return sample_bilinear(pixels, *self.positions.T).reshape(*images.shape[:-2], len(self))

    def spectrum(self, samples: NDArray[Any]) -> NDArray[Any]:
        return np.fft.fft(samples[..., self._cells_in_cycle])

    def inverse(self, spectrum: NDArray[Any]) -> NDArray[Any]:
        return np.fft.ifft(spectrum)[..., self.cycle]

    def nearest(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.intp]:
        offsets = x - self.width / 2 - 1j * (y - self.height / 2)
        return self._wrap_to_address(*round_to_axial(offsets / self._unit_vector))

    @property
    def _unit_vector(self) -> complex:
        """The step from address 0 to address 1, in pixels with y pointing up."""
        return cmath.rect(self.spacing, self.angle)

    @functools.cached_property
    def _cells_in_cycle(self) -> NDArray[np.intp]:
        return np.argsort(self.cycle)

    def _wrap_to_address(self, q: NDArray[Any], r: NDArray[Any]) -> NDArray[np.intp]:
        return np.asarray(self._cells_in_cycle[(q + self.multiplier * r) % len(self)])


def aggregate_lattice(height: int, width: int, layers: int = 5) -> AggregateLattice:
    """Return the smallest aggregate whose inscribed circle contains the whole image.

    The boundary is a fractal, so more than half of the cells lie outside the image and sample its
    reflection; ``inside`` marks the others. Sampling is bilinear, after a Gaussian blur of half a
    spacing if the spacing exceeds one pixel.

    >>> lattice = aggregate_lattice(256, 384)
    >>> len(lattice), int(lattice.inside.sum())
    (16807, 6567)
    """
    if min(height, width) < 1 or not 1 <= layers <= MAX_LAYERS:
        raise BadInputError(
            f"expected a positive size and 1 to {MAX_LAYERS} layers, "
            f"got {height} x {width} and {layers}"
        )
    spacing = math.hypot(height, width) / 2 / _compute_inscribed_radius(layers)
    return AggregateLattice(height, width, spacing, layers)


def pyramid(
    samples: NDArray[Any], lattice: AggregateLattice
) -> list[tuple[NDArray[Any], AggregateLattice]]:
    """Build a pyramid by repeatedly averaging groups of 7 samples (..., cells), down to one cell.

    Returns the samples and lattice of each level, starting with the input. Each lattice is √7
    times as coarse as the previous one, and rotated by 40.8934°.

    >>> [level.tolist() for level, _ in pyramid(np.arange(7.0), aggregate_lattice(9, 9, 1))]
    [[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [3.0]]
    """
    levels = [(samples, lattice)]
    while lattice.layers:
        samples = samples.reshape(*samples.shape[:-1], -1, 7).mean(axis=-1)
        lattice = dataclasses.replace(
            lattice,
            spacing=lattice.spacing * abs(BASE),
            layers=lattice.layers - 1,
            angle=lattice.angle + cmath.phase(BASE),
        )
        levels.append((samples, lattice))
    return levels


@functools.cache
def _compute_inscribed_radius(layers: int) -> float:
    """Return the radius, in spacings, of the largest centred disc that the aggregate covers."""
    lattice = AggregateLattice(1, 1, 1.0, layers)
    direction, cell = np.nonzero(lattice.neighbours == np.arange(len(lattice)))
    q, r = lattice.axial
    outside = q[cell] + r[cell] * OMEGA + lattice.directions[direction]
    return float(np.abs(outside).min()) - 1
