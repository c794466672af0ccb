"""Dense extractor of edge and line filter energies at four scales."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Extractor, Grids, Statistic, ValidMask
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.filters import smooth_binomial
from hexsym.images.resizing import Floats, average_blocks, halve_resolution, resize_grid
from hexsym.images.tiling import pad_to_multiple

CELL_SIZE = 8
"""Size of the finest cells in pixels."""
SCALES = ("cells8", "cells16", "cells32", "cells64")

_LOG_OFFSET_FRACTION = 0.15
"""Fraction of the brightness added before the logarithm, to suppress noise in shadows."""
_ENERGY_FLOOR = 1e-5
"""Added to each energy: about the energy of 8-bit quantisation noise."""
_CHROMA_GAIN = 8
"""Chroma varies about this many times less than intensity."""
_BRIGHTNESS_SAMPLE_SIZE = 4096
_STRIP_PIXELS = 1 << 15
"""Pixels filtered at a time: few enough to stay in the CPU cache."""


@dataclass(frozen=True)
class FilterEnergies(Extractor):
    """Log energies of edges, dark lines and bright lines in four directions, and local intensity.

    First and second differences are applied to the logarithm of each level of a Gaussian pyramid,
    so the features are invariant to illumination gain and slow shading. A cell pools the levels
    whose pixels are at most half its size, over a window of twice its size.
    """

    name, version = "filter energies", 1

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        maps = [self.compute_grids(np.moveaxis(tile, 0, 2)) for tile in pixels.planes(tiles, valid)]
        return [
            Statistic(scale, np.array([grids[scale].mean(axis=(0, 1)) for grids in maps]))
            for scale in SCALES
        ]

    def compute_grids(self, image: Floats) -> Grids:
        """Return a grid (rows, columns, features) for each of :data:`SCALES`.

        The grids tile ``image`` after it is padded to a multiple of :data:`CELL_SIZE`.

        >>> maps = FilterEnergies().compute_grids(np.ones((64, 125, 1), np.float32))
        >>> [grid.shape for grid in maps.values()]
        [(8, 16, 39), (4, 8, 51), (2, 4, 63), (1, 2, 63)]
        """
        image = pad_to_multiple(image, CELL_SIZE)
        bands = image.shape[2]
        level = image[..., 0] if bands == 1 else image @ np.full(bands, 1 / bands, np.float32)
        log_offset = _LOG_OFFSET_FRACTION * estimate_brightness(level)
        intensities = np.log(average_blocks(level, CELL_SIZE) / log_offset + 1)[..., None]
        if bands > 1:
            chroma = np.log(average_blocks(image, CELL_SIZE) / log_offset + 1) - intensities
            intensities = np.dstack([intensities, _CHROMA_GAIN * chroma])
        fine = [_compute_cell_energies(level, log_offset, CELL_SIZE)]
        for size in (CELL_SIZE // 2, CELL_SIZE // 4):
            level = halve_resolution(level)
            fine.append(_compute_cell_energies(level, log_offset, size))
        energies, maps = np.dstack(fine), {}
        for scale_index, scale in enumerate(SCALES):
            if scale_index:
                rows, columns = ((size + 1) // 2 for size in intensities.shape[:2])
                energies = resize_grid(energies, (rows, columns))
                intensities = resize_grid(intensities, (rows, columns))
            if scale_index in (1, 2):
                level = resize_grid(level, (2 * rows, 2 * columns))
                energies = np.dstack([energies, _compute_cell_energies(level, log_offset, 2)])
            local_mean = smooth_binomial(intensities)
            surround_mean = smooth_binomial(smooth_binomial(smooth_binomial(local_mean)))
            pooled = np.log(smooth_binomial(energies) + _ENERGY_FLOOR)
            contrasts = intensities - local_mean, local_mean - surround_mean
            maps[scale] = np.dstack([pooled, local_mean, *contrasts])
        return maps


def estimate_brightness(values: Floats) -> float:
    """Return the interquartile mean of the non-dark ``values``, which is robust to margins."""
    step = math.isqrt(values.size // _BRIGHTNESS_SAMPLE_SIZE) | 1
    sample = np.sort(values[::step, ::step], axis=None)
    foreground = sample[sample >= sample[-1 - len(sample) // 10] / 8]
    quarter = len(foreground) // 4
    return max(float(foreground[quarter : len(foreground) - quarter].mean()), 1e-3)


def _compute_cell_energies(level: Floats, log_offset: float, cell_size: int) -> Floats:
    """Return mean squared responses (rows, columns, 12) per cell: 3 filters, 4 directions."""
    height, width = level.shape
    # In flat rows each neighbour is one contiguous shift; the two spare columns are dropped.
    row_stride, strip_height = width + 2, max(_STRIP_PIXELS // (width * cell_size), 1) * cell_size
    logs = np.pad(level, [(2, 2), (1, 1)], "reflect").ravel()
    logs += log_offset
    np.log(logs, out=logs)
    sums = np.empty((12, height // cell_size, row_stride), np.float32)
    for top in range(0, height, strip_height):
        start = (top + 2) * row_stride + 1
        stop = start + min(strip_height, height - top) * row_stride
        doubled, zero = 2 * logs[start:stop], np.zeros(stop - start, np.float32)
        outputs = iter(sums[:, top // cell_size : (top + strip_height) // cell_size])
        for shift in (1, row_stride, row_stride + 1, row_stride - 1):
            before, after = logs[start - shift : stop - shift], logs[start + shift : stop + shift]
            curvature = before + after
            curvature -= doubled
            responses = after - before, np.maximum(curvature, zero), np.minimum(curvature, zero)
            for response in responses:
                rows = response.reshape(-1, cell_size, row_stride)
                np.einsum("rsx,rsx->rx", rows, rows, out=next(outputs))
    cells = sum(sums[..., start:width:cell_size] for start in range(cell_size))
    return np.asarray(cells * np.float32(1 / cell_size**2)).transpose(1, 2, 0)
