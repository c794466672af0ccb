"""Blockwise Gabor energy and lattice resampling, for images of any size.

Cells and blocks are aligned to the image origin, and each is computed from its pixels and a halo.
A crop therefore gives the same result as the whole image, provided that it includes the halo or
ends at the image's edge.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hexsym.hexagonal.gabor import GaborBank, compute_bandwidths, plan_pooling, taper_gains
from hexsym.hexagonal.lattice import RowLattice, square_lattice
from hexsym.images.box import Box
from hexsym.images.resizing import reflect_indices
from hexsym.runtime.errors import BadInputError

_MIN_BLOCK_SIZE = 128
"""In pixels. In smaller blocks, the halo would dominate the cost."""
_STRIP_WIDTH = 1024
"""The total width in pixels of the blocks that are filtered together."""
Floats = NDArray[np.float32]

_HALO_SIGMAS = 3.5
"""The halo in standard deviations of the envelope, 0.05% of whose weight lies beyond it."""
_GAIN_CUTOFF = 5e-3
"""Exceeds the DC gain of a one-octave filter, so that smooth shading produces no response."""
_TAPER_WIDTH = 0.1
"""Gains taper to zero over this many cycles per pixel below the Nyquist frequency."""
_CONJUGATION_SIGNS = np.array([1, -1], np.float32).reshape(2, 1, 1, 1)
"""Conjugates (real, imaginary) planes; or multiplies by -i, if the planes have been swapped."""


def sampling_halo(lattice: RowLattice) -> int:
    """Return the pixels that :func:`sample_band` needs above and below the rows it samples."""
    return math.ceil(lattice.kernel.radius * max(1, lattice.step))


def sample_band(pixels: NDArray[Any], lattice: RowLattice, *, top: int, core: slice) -> Floats:
    """Sample the rows of a whole image's ``lattice`` that lie in one horizontal band.

    Args:
        pixels: (..., rows, width): the band with its halo, starting at image row ``top``.
        core: The image rows of the band without its halo.

    Returns:
        (..., cells). Concatenated in order, the bands' results equal ``lattice.sample(image)``.
    """
    # The first and last rows of cells can lie just beyond the image.
    pixel_rows = lattice.row_ys.clip(0, lattice.height - 1)
    first, stop = pixel_rows.searchsorted([core.start, core.stop]).tolist()
    # The band's lattice must start on an even row, to keep the row parity.
    start = first - first % 2
    band = dataclasses.replace(
        lattice,
        height=pixels.shape[-2],
        rows=max(2, stop - start),
        top=lattice.top + start * lattice.spacing * lattice.pitch - top,
    )
    cells = slice((first - start) * lattice.columns, (stop - start) * lattice.columns)
    return band.sample(pixels)[..., cells]


class BlockEnergy:
    """Maps of local Gabor energy, averaged over ``cell`` × ``cell`` pixels and computed in blocks.

    Attributes:
        halo: The pixels of context needed on every side of the area to be mapped.
        side: The block size in pixels. Areas made of whole blocks are the most efficient.

    >>> energy = BlockEnergy(GaborBank(), cell=8)
    >>> energy.map(np.zeros((100, 60))).shape
    (13, 8, 5, 8)
    """

    def __init__(self, bank: GaborBank, *, cell: int = 1) -> None:
        if cell < 1:
            raise BadInputError(f"expected a cell of at least 1 pixel, got {cell}")
        self.bank, self.cell = bank, cell
        self.halo = _compute_halo(bank)
        self.side = cell * math.ceil(max(_MIN_BLOCK_SIZE, 2 * self.halo) / cell)
        # Fine scales need only a small halo, so each octave has a separate transform.
        highest = max(bank.frequencies)
        groups = itertools.groupby(bank.frequencies, lambda u: int(math.log2(highest / u) + 0.01))
        octaves = (dataclasses.replace(bank, frequencies=tuple(group)) for _, group in groups)
        self._octaves = [_OctaveFilters(octave, self.side, self.side // cell) for octave in octaves]

    def map(
        self, pixels: NDArray[Any], *, box: Box | None = None, core: Box | None = None
    ) -> Floats:
        """Return the energy of the cells whose origin is in ``core``.

        Args:
            pixels: (rows, columns) of one channel, reflected where the halo is missing.
            box: The position of ``pixels`` in the image; by default, the whole image.
            core: The area to map, by default ``box``. If it consists of whole blocks, clipped only
                by the image's edges, the result equals the whole image's up to rounding. Otherwise
                it is within 1% of the maximum energy.

        Returns:
            (rows, columns, scales, orientations), in which each filter's plane is contiguous.
        """
        box = box or Box(0, 0, pixels.shape[1], pixels.shape[0])
        core = core or box
        block_cells = self.side // self.cell
        top, left, bottom, right = (
            -(-edge // self.cell) for edge in (core.y, core.x, core.bottom, core.right)
        )
        result = np.empty((*self.bank.shape, bottom - top, right - left), np.float32)
        planes = result.reshape(math.prod(self.bank.shape), *result.shape[2:])
        width = max(_STRIP_WIDTH // self.side, 1) * block_cells
        for y in range(top - top % block_cells, bottom, block_cells):
            for x in range(left - left % block_cells, right, width):
                block_count = -(-min(width, right - x) // block_cells)
                pixel_y, pixel_x = y * self.cell - box.y, x * self.cell - box.x
                energies = self._filter_strip(pixels, pixel_y, pixel_x, block_count)
                source = np.s_[max(0, top - y) : bottom - y, max(0, left - x) : right - x]
                rows = slice(max(0, y - top), y + block_cells - top)
                columns = slice(max(0, x - left), x + width - left)
                for plane, energy in zip(planes, energies, strict=True):
                    plane[rows, columns] = energy.reshape(block_cells, -1)[source]
        return result.transpose(2, 3, 0, 1)

    def _filter_strip(
        self, pixels: NDArray[Any], y: int, x: int, block_count: int
    ) -> Iterator[Floats]:
        """Yield each filter's energy in a row of blocks that starts at the pixel (x, y)."""
        halo, block_size = self.halo, self.side
        rows = reflect_indices(np.arange(y - halo, y + block_size + halo), len(pixels))
        columns = np.arange(x - halo, x + block_count * block_size + halo)
        columns = reflect_indices(columns, pixels.shape[1])
        strip = pixels[rows, columns.min() : columns.max() + 1].take(columns - columns.min(), 1)
        windows = sliding_window_view(np.asarray(strip, np.float32), (block_size + 2 * halo,) * 2)
        for filters in self._octaves:
            crop = slice(halo - filters.halo, halo + block_size + filters.halo)
            yield from filters.iterate_energies(windows[0, ::block_size, crop, crop])


def _compute_halo(bank: GaborBank) -> int:
    """Return the radius in pixels of the largest filter in ``bank``."""
    return math.ceil(_HALO_SIGMAS * float(np.max(bank.sigmas)))


@dataclass(frozen=True)
class _BlockFilter:
    """One filter's spectral window, and the matrices of its inverse transform.

    Shifting the window to the origin preserves the modulus of the response. Frequencies k and -k
    then fold into the Hartley basis cas = cos + sin, since exp(it) = (1 + i) / 2 · (cas(t) -
    i·cas(-t)). The matrices are therefore real, which halves the arithmetic.
    """

    window: tuple[slice, slice]
    gains: Floats
    vertical_basis: Floats  # (samples, window rows)
    horizontal_basis: Floats  # (window columns, samples)
    pooling_weights: Floats | None  # (cells, samples); None for one sample per cell

    def compute_energy(self, spectra: Floats) -> Floats:
        """Map ``spectra`` (2, blocks, rows, columns) to the energy (cells, blocks, cells)."""
        bins = spectra[..., *self.window] * self.gains
        bins += bins[::-1, :, ::-1] * _CONJUGATION_SIGNS
        bins += bins[::-1, :, :, ::-1] * _CONJUGATION_SIGNS
        # The second product is the larger, so it contracts the window's shorter axis.
        if len(self.gains) < len(self.horizontal_basis):
            factors = self.vertical_basis, bins @ self.horizontal_basis
        else:
            factors = self.vertical_basis @ bins, self.horizontal_basis
        sample_count = len(self.vertical_basis)
        parts = np.empty((2, sample_count, bins.shape[1], sample_count), np.float32)
        np.matmul(*factors, out=parts.swapaxes(1, 2))
        real, imaginary = np.square(parts, out=parts)
        energy: Floats = np.add(real, imaginary, out=real)
        np.sqrt(energy, out=energy)
        if self.pooling_weights is None:
            return energy
        pooled = self.pooling_weights @ energy.swapaxes(0, 1) @ self.pooling_weights.T
        return np.asarray(pooled.swapaxes(0, 1))


class _OctaveFilters:
    """A bank prepared for blocks of ``block_size`` pixels and ``cell_count`` cells per side.

    Attributes:
        halo: The pixels of context on every side of a block.
    """

    def __init__(self, bank: GaborBank, block_size: int, cell_count: int) -> None:
        self.halo = _compute_halo(bank)
        # The FFT is fast where the length has no prime factor above 7.
        lengths = itertools.count(block_size + 2 * self.halo)
        self._period = next(length for length in lengths if 210**16 % length == 0)
        bandwidths = compute_bandwidths(bank)
        max_frequency = max(bank.frequencies + bandwidths * math.sqrt(-2 * math.log(_GAIN_CUTOFF)))
        self._max_bin = min(math.ceil(max_frequency * self._period), (self._period - 1) // 2)
        frequencies = np.arange(-self._max_bin, self._max_bin + 1) / self._period
        lattice = square_lattice(block_size, block_size)
        headroom = lattice.band_limit - np.hypot(frequencies, frequencies[:, None])
        taper = np.sin(np.pi / 2 * (headroom / _TAPER_WIDTH).clip(0, 1), dtype=np.float32) ** 2
        self._filters = []
        for scale, bandwidth in enumerate(bandwidths):
            positions, weights = plan_pooling(min(bandwidth, 0.5), block_size, cell_count)
            positions = self.halo - 0.5 + positions
            for angle in bank.angles:
                gains = bank.gain_on(lattice, scale, angle, frequencies, frequencies[:, None])
                gains = taper_gains(gains, _GAIN_CUTOFF) * taper
                window = _find_support(gains.any(axis=1)), _find_support(gains.any(axis=0))
                vertical, horizontal = (self._build_basis(positions, bins) for bins in window)
                # Each of the two folds omits a factor (1 + i) / 2.
                gains = gains[window] / 2
                self._filters.append(_BlockFilter(window, gains, vertical, horizontal.T, weights))

    def iterate_energies(self, blocks: Floats) -> Iterator[Floats]:
        """Yield each filter's energy (rows, n, columns) in n ``blocks`` that include halos."""
        spectra = self._compute_spectra(blocks)
        return (block_filter.compute_energy(spectra) for block_filter in self._filters)

    def _compute_spectra(self, blocks: Floats) -> Floats:
        """Return real and imaginary planes (2, n, bins, bins), with frequency 0 in the middle."""
        max_bin, period = self._max_bin, self._period
        # Removing the offset preserves precision, and makes a constant block exactly zero.
        by_row = np.fft.rfft(blocks - blocks[:, :1, :1], period, norm="forward")[..., : max_bin + 1]
        y_bins = np.arange(-max_bin, max_bin + 1)
        half_spectra = np.fft.fft(by_row, period, axis=1, norm="forward")[:, y_bins]
        spectra = np.empty((2, *half_spectra.shape[:2], 2 * max_bin + 1), np.float32)
        spectra[0, ..., max_bin:], spectra[1, ..., max_bin:] = half_spectra.real, half_spectra.imag
        spectra[..., :max_bin] = spectra[..., ::-1, :max_bin:-1] * _CONJUGATION_SIGNS
        return spectra

    def _build_basis(self, positions: NDArray[Any], bins: slice) -> Floats:
        """Return the Hartley basis (positions, bins) of ``bins``, centred on frequency 0."""
        count = bins.stop - bins.start
        phases = 2 * np.pi / self._period * np.outer(positions, np.arange(count) - (count - 1) / 2)
        return np.asarray(np.cos(phases) + np.sin(phases), np.float32)


def _find_support(support: NDArray[Any]) -> slice:
    """Return the slice from the first True in ``support`` to the last, or a full slice if none."""
    return slice(int(support.argmax()), len(support) - int(support[::-1].argmax()))
