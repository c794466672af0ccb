"""Fast Gabor energy on row lattices, by inverse-transforming only each filter's passband.

Shifting a passband to the origin preserves the modulus of the response, so one small inverse
transform serves every orientation of a scale, and the modulus is smooth enough to sample on a
coarse grid. At these sizes, matrix products are faster than FFTs. Their cost is cubic in the side
length, so use :mod:`hexsym.hexagonal.gabor_blocks` above a few hundred cells per side.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.gabor import GaborBank, compute_bandwidths, plan_pooling, taper_gains
from hexsym.hexagonal.lattice import RowLattice
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import cache_plans

Floats = NDArray[np.float32]

_BATCH_CELLS = 1 << 15
"""Cells filtered at once, so that intermediate arrays stay in cache."""


@dataclass(frozen=True)
class Moments:
    """Local energy's mean and mean square, each (..., rows, columns, scales, orientations)."""

    mean: Floats
    mean_square: Floats


@dataclass(frozen=True)
class _Passband:
    """One scale's spectral windows, one for each orientation."""

    bin_slice: slice  # Into the bins and gains of all scales; (y, x, orientations) flattened.
    shape: tuple[int, int]  # Of one window.
    bandwidth: float


@dataclass(frozen=True)
class _AxisSynthesis:
    """The inverse transform of one axis of a passband at some positions, and their pooling."""

    basis: NDArray[np.complex64]  # (bins, positions)
    part_count: int
    pooling_weights: Floats | None = None


type _Syntheses = list[tuple[_AxisSynthesis, _AxisSynthesis]]
"""The (vertical, horizontal) synthesis of each scale."""


class BandFilters:
    """A Gabor bank prepared for one lattice. Create one with :func:`band_filters`."""

    def __init__(self, bank: GaborBank, lattice: RowLattice, margin: int, cutoff: float) -> None:
        if lattice.stagger and lattice.rows % 2:
            raise BadInputError(f"expected an even number of offset rows, got {lattice.rows}")
        self.bank, self.lattice = bank, lattice
        rows, columns = lattice.rows + 2 * margin, lattice.columns + 2 * margin
        self._periods = rows * lattice.spacing * lattice.pitch, columns * lattice.spacing
        # A real image has the same energy in opposite directions, so half the spectrum suffices.
        angles = np.where(bank.angles > np.pi / 2, bank.angles - np.pi, bank.angles)
        bandwidths = compute_bandwidths(bank)
        radii = bandwidths * math.sqrt(-2 * math.log(cutoff))
        windows, gains = [], []
        for scale, (u, radius) in enumerate(zip(bank.frequencies, radii, strict=True)):
            y_bins = self._select_bins(-u * np.sin(angles), radius, self._periods[0])[:, None]
            x_bins = self._select_bins(u * np.cos(angles), radius, self._periods[1])[None]
            y, x = y_bins / self._periods[0], x_bins / self._periods[1]
            gain = taper_gains(bank.gain_on(lattice, scale, angles, x, y), cutoff)
            gain /= rows * columns
            ys = _find_support_bins(gain.any(axis=1))[:, None]
            xs = _find_support_bins(gain.any(axis=0))[None]
            windows.append((y_bins[0] + ys, x_bins[:, 0] + xs))
            gains.append(gain[ys, xs, range(len(angles))])
        # Negative x bins are not transformed; they follow from conjugate symmetry.
        max_y_bin = max(int(np.abs(y_bins).max()) for y_bins, _ in windows)
        self._negative_bin_count = max(0, *(-int(x_bins.min()) for _, x_bins in windows))
        max_x_bin = max(int(np.abs(x_bins).max()) for _, x_bins in windows)
        all_y_bins, all_x_bins = np.arange(-max_y_bin, max_y_bin + 1), np.arange(max_x_bin + 1)
        self._bands: list[_Passband] = []
        bins, offset, row_stride = [], 0, self._negative_bin_count + len(all_x_bins)
        for scale, ((y_bins, x_bins), gain) in enumerate(zip(windows, gains, strict=True)):
            bins.append((y_bins + max_y_bin) * row_stride + x_bins + self._negative_bin_count)
            bin_slice = slice(offset, offset := offset + gain.size)
            self._bands.append(_Passband(bin_slice, gain.shape[:2], bandwidths[scale]))
        self._bins = np.concatenate(bins, axis=None)
        self._gains = np.concatenate(gains, axis=None).astype(np.complex64)[:, None]
        # Even rows are transformed together, then the horizontally shifted odd rows.
        shifts = sorted({0, lattice.stagger})
        build_dft = functools.partial(_build_padded_dft, all_x_bins, lattice.columns, margin)
        dfts = [build_dft(shift, lattice.stagger) for shift in shifts]
        self._horizontal_dft = np.stack(dfts).view(np.float32)
        order = np.arange(lattice.rows).reshape(-1, len(shifts)).T.ravel()
        vertical_dft = _build_padded_dft(all_y_bins, lattice.rows, margin, 0, 0)
        self._vertical_dft = vertical_dft[order].T.copy()
        self._grid_cache: dict[tuple[int, int], _Syntheses] = {}

    def energy(self, samples: NDArray[Any], grid: tuple[int, int] = (1, 1)) -> Floats:
        """Return the mean local energy in each rectangle of a (rows, columns) grid over the image.

        ``samples`` (..., cells) gives (..., rows, columns, scales, orientations). The means are
        estimated by subsampling, with a typical error under 1% for a large image and up to 10% for
        a small rectangle.
        """
        syntheses, spectra = self._get_grid_syntheses(grid), self._iterate_spectra(samples)
        return np.asarray(self._compute_moments(spectra, samples.shape[:-1], syntheses, 1)[0])

    def moments(self, samples: NDArray[Any], grid: tuple[int, int] = (1, 1)) -> Moments:
        """Return the means of :meth:`energy`, and the mean squared energy."""
        syntheses, spectra = self._get_grid_syntheses(grid), self._iterate_spectra(samples)
        return Moments(*self._compute_moments(spectra, samples.shape[:-1], syntheses, 2))

    def image_moments(self, images: Floats) -> Moments:
        """Return the :meth:`moments` of images (n, height, width) whose mean is approximately 0.

        Horizontal resampling and the transform are fused into one matrix product.
        """
        vertical = self.lattice.resamplers[0]
        batch_size = max(1, _BATCH_CELLS // len(self.lattice))
        batches = (
            vertical.apply_vertical(images[start : start + batch_size])
            for start in range(0, len(images), batch_size)
        )
        spectra = (self._compute_spectra(rows, self._horizontal_pixel_dft) for rows in batches)
        syntheses = self._get_grid_syntheses((1, 1))
        return Moments(*self._compute_moments(spectra, images.shape[:1], syntheses, 2))

    def energy_at(self, samples: NDArray[Any], ys: NDArray[Any], xs: NDArray[Any]) -> Floats:
        """Return the local energy at points, as (..., len(ys), len(xs), scales, orientations)."""
        syntheses = [
            (self._build_synthesis(band, 0, ys), self._build_synthesis(band, 1, xs))
            for band in self._bands
        ]
        spectra = self._iterate_spectra(samples)
        return np.asarray(self._compute_moments(spectra, samples.shape[:-1], syntheses, 1)[0])

    def cell_energy(self, samples: NDArray[Any]) -> Floats:
        """Return the local energy of every cell, as (..., cells, scales, orientations)."""
        lattice, batch_shape, bank_shape = self.lattice, samples.shape[:-1], self.bank.shape
        energy = np.empty((*batch_shape, lattice.rows, lattice.columns, *bank_shape), np.float32)
        parity_count = len(self._horizontal_dft)
        for parity in range(parity_count):
            positions = lattice.row_ys[parity::parity_count], lattice.column_xs[parity]
            energy[..., parity::parity_count, :, :, :] = self.energy_at(samples, *positions)
        return energy.reshape(*batch_shape, len(lattice), *self.bank.shape)

    def power(self, samples: NDArray[Any]) -> Floats:
        """Return the mean squared energy (..., scales, orientations) of the image and its margin.

        By Parseval's theorem this takes no inverse transform, only one matrix product.
        """
        powers = [
            np.square(np.abs(spectra)).T @ self._squared_gains
            for spectra in self._iterate_spectra(samples)
        ]
        return np.concatenate(powers).reshape(*samples.shape[:-1], *self.bank.shape)

    def _select_bins(self, centres: NDArray[Any], radius: float, period: float) -> NDArray[np.intp]:
        """Return (bins, orientations): consecutive bins about each centre, in the band limit."""
        limit = int(period * self.lattice.band_limit / self.lattice.spacing)
        count = min(max(2, math.ceil(2 * radius * period)), 2 * limit + 1)
        first = np.rint(centres * period - (count - 1) / 2).clip(-limit, limit + 1 - count)
        return np.asarray(np.arange(count)[:, None] + first, np.intp)

    def _get_grid_syntheses(self, grid: tuple[int, int]) -> _Syntheses:
        if grid not in self._grid_cache:
            if min(grid) < 1:
                raise BadInputError(f"expected a grid of at least one row and column, got {grid}")
            height, width = self.lattice.height, self.lattice.width
            self._grid_cache[grid] = [
                (
                    self._build_synthesis(band, 0, *plan_pooling(band.bandwidth, height, grid[0])),
                    self._build_synthesis(band, 1, *plan_pooling(band.bandwidth, width, grid[1])),
                )
                for band in self._bands
            ]
        return self._grid_cache[grid]

    def _build_synthesis(
        self, band: _Passband, axis: int, positions: NDArray[Any], weights: Floats | None = None
    ) -> _AxisSynthesis:
        cycles = (positions - (self.lattice.top, self.lattice.left)[axis]) / self._periods[axis]
        basis = np.exp(2j * np.pi * np.outer(range(band.shape[axis]), cycles)).astype("c8")
        return _AxisSynthesis(basis, len(positions if weights is None else weights), weights)

    @functools.cached_property
    def _squared_gains(self) -> Floats:
        row_stride = self._negative_bin_count + self._horizontal_dft.shape[2] // 2
        bin_count = len(self._vertical_dft) * row_stride
        table = np.zeros((bin_count, *self.bank.shape), np.float32)
        for scale, band in enumerate(self._bands):
            bins, gains = self._bins[band.bin_slice], self._gains[band.bin_slice, 0]
            table[bins, scale, np.arange(len(bins)) % self.bank.orientations] = gains.real**2
        return table.reshape(bin_count, -1)

    @functools.cached_property
    def _horizontal_pixel_dft(self) -> Floats:
        """``_horizontal_dft`` composed with horizontal resampling, for rows of pixels."""
        identity = np.eye(self.lattice.width, dtype=np.float32)
        resampled = [matrix.apply_horizontal(identity) for matrix in self.lattice.resamplers[1]]
        return np.asarray(resampled @ self._horizontal_dft)

    def _iterate_spectra(self, samples: NDArray[Any]) -> Iterator[NDArray[np.complex64]]:
        """Yield the spectra (bins, images) of successive batches of images."""
        cell_count = len(self.lattice)
        if samples.shape[-1] != cell_count or not samples.size:
            raise BadInputError(f"expected samples shaped (..., {cell_count}), got {samples.shape}")
        images = np.asarray(samples, np.float32).reshape(-1, cell_count)
        batch_size = max(1, _BATCH_CELLS // cell_count)
        for start in range(0, len(images), batch_size):
            chunk = images[start : start + batch_size]
            # Removing the offset preserves precision, and makes a constant image exactly zero.
            rows = (chunk - chunk[:, :1]).reshape(len(chunk), self.lattice.rows, -1)
            yield self._compute_spectra(rows, self._horizontal_dft)

    def _compute_spectra(
        self, rows: NDArray[Any], horizontal_dft: NDArray[Any]
    ) -> NDArray[np.complex64]:
        """Transform ``rows`` (images, rows, length) to spectra (bins, images)."""
        image_count, left = len(rows), self._negative_bin_count
        parity_count, length, _ = horizontal_dft.shape
        lines = rows.reshape(image_count, -1, parity_count, length).transpose(2, 1, 0, 3)
        by_row = (lines.reshape(parity_count, -1, length) @ horizontal_dft).view(np.complex64)
        half = self._vertical_dft.dot(by_row.reshape(rows.shape[1], -1))
        half = half.reshape(len(half), image_count, -1)
        spectra = np.empty((len(half), left + half.shape[2], image_count), np.complex64)
        spectra[:, left:] = half.swapaxes(1, 2)
        np.conjugate(spectra[::-1, 2 * left : left : -1], spectra[:, :left])
        return spectra.reshape(-1, image_count)

    def _compute_moments(
        self,
        batches: Iterable[NDArray[np.complex64]],
        shape: tuple[int, ...],
        syntheses: _Syntheses,
        moment_count: int,
    ) -> Floats:
        """Return (moments, *shape, rows, columns, scales, orientations) from batches of spectra."""
        grid = tuple(synthesis.part_count for synthesis in syntheses[0])
        scales, orientations = self.bank.shape
        results, means_per_image = [], moment_count * orientations * math.prod(grid)
        for spectra in batches:
            windows = spectra.take(self._bins, axis=0)
            windows *= self._gains
            means = np.empty((scales, means_per_image * spectra.shape[1]), np.float32)
            for band, synthesis, out in zip(self._bands, syntheses, means, strict=True):
                vertical, horizontal = synthesis
                # Each product contracts the first axis and appends one, so no loop is needed.
                rows = windows[band.bin_slice].reshape(band.shape[0], -1).T.dot(vertical.basis)
                responses = rows.reshape(band.shape[1], -1).T.dot(horizontal.basis)
                energy = np.empty((moment_count, *responses.shape), np.float32)
                moduli = np.abs(responses, energy[0])
                if moment_count > 1:
                    np.square(moduli, energy[1])
                _pool_energy(energy, vertical, horizontal, out)
            moments = means.reshape(scales, moment_count, orientations, -1, *grid)
            results.append(moments.transpose(1, 3, 4, 5, 0, 2))
        return np.concatenate(results, 1).reshape(moment_count, *shape, *grid, scales, orientations)


def band_filters(
    bank: GaborBank, lattice: RowLattice, *, margin: int = 4, cutoff: float = 0.02
) -> BandFilters:
    """Prepare ``bank`` for a hexagonal or square lattice. Recent results are cached.

    Args:
        margin: Cells of reflected padding at each edge, cross-faded with the opposite edge's so
            that the periodic extension has no discontinuity. With 0, the lattice wraps around.
        cutoff: Gains below this are zeroed, and those below twice this are tapered.

    >>> from hexsym.hexagonal.lattice import hexagonal_lattice
    >>> lattice = hexagonal_lattice(32, 32)
    >>> stripes = np.tile(np.cos(np.arange(32) * np.pi / 2), (32, 1))
    >>> energy = band_filters(GaborBank(), lattice).energy(lattice.sample(stripes))
    >>> energy.shape, int(energy.argmax())
    ((1, 1, 5, 8), 0)
    """
    if not isinstance(lattice, RowLattice):
        raise BadInputError("expected a RowLattice; use GaborBank.responses on an aggregate")
    if margin < 0 or not 0 < cutoff < 1:
        raise BadInputError(f"expected margin >= 0 and 0 < cutoff < 1, got {margin} and {cutoff}")
    return _get_cached_filters(bank, lattice, margin, cutoff)


_get_cached_filters = cache_plans(12)(BandFilters)


def _find_support_bins(support: NDArray[Any]) -> NDArray[np.intp]:
    """Return (bins, orientations): the shortest equal-length ranges that contain ``support``."""
    starts, stops = support.argmax(axis=0), len(support) - support[::-1].argmax(axis=0)
    count = int((stops - starts).max(where=support.any(axis=0), initial=1))
    return np.asarray(np.arange(count)[:, None] + np.minimum(starts, len(support) - count))


def _pool_energy(
    energy: NDArray[Any], vertical: _AxisSynthesis, horizontal: _AxisSynthesis, out: NDArray[Any]
) -> None:
    """Average ``energy`` (..., images * y samples, x samples) into ``out``, image by image."""
    if vertical.part_count == horizontal.part_count == 1:  # One product averages both axes.
        weights = _get_uniform_weights(energy.size // len(out))
        samples = energy.reshape(len(energy), -1, len(weights))
        np.matmul(samples, weights, out.reshape(len(energy), -1))
        return
    if horizontal.pooling_weights is not None:
        energy = energy @ horizontal.pooling_weights.T
    energy = energy.reshape(-1, vertical.basis.shape[1], horizontal.part_count)
    if vertical.pooling_weights is not None:
        energy = vertical.pooling_weights @ energy
    out[:] = energy.ravel()


@functools.lru_cache(32)
def _get_uniform_weights(count: int) -> Floats:
    return np.full(count, 1 / count, np.float32)


def _build_padded_dft(
    bins: NDArray[Any], length: int, margin: int, shift: float, stagger: float
) -> NDArray[np.complex64]:
    """Return the (cells, bins) matrix that pads an axis by ``margin`` and applies the DFT.

    The cells lie at ``shift``, ``shift + 1``, ... The padding reflects the lattice about 0 and
    about ``length - 1 + stagger``.
    """
    period = length + 2 * margin
    positions = np.arange(period) + shift
    basis = np.exp(-2j * np.pi * np.outer(positions, bins) / period)
    matrix = basis[:length].copy()
    end = length - 1 + stagger
    padding = positions[length:]
    crossfade = np.sin(np.pi / 2 * (padding - end) / (period - end))[:, None] ** 2
    for source, weight in (padding, 1 - crossfade), (padding - period, crossfade):
        mirrored = end - np.abs(source % (2 * end or 1) - end)
        cells = np.rint(mirrored - shift).astype(np.intp).clip(0, length - 1)
        np.add.at(matrix, cells, weight * basis[length:])
    return np.asarray(matrix.astype(np.complex64))
