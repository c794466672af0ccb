"""Per-pixel features of format 2 segmentation models: bands, local means and texture energies.

Texture is measured in small cells, whose values add up to those of any window of whole cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Rows
from hexsym.features.grids import GridBlock
from hexsym.features.pixel_features import DenseFeatures, project_bands
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.box import Box
from hexsym.images.filters import compute_window_sums
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.serialization import from_record, stored_keys

Planes = NDArray[np.float32]
"""Shape (planes, height, width)."""

TEXTURE_CELL_SIZE = 4
"""Cell size in pixels."""
_FILTER_RADIUS = 8
"""Distance in pixels by which the filters extend beyond a cell."""
_LEVELS = ((1, 1), (1, 2), (2, 2), (4, 2))
"""For each scale, the pooling size and the neighbour distance in pooled pixels."""
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
_MIN_CONTRAST = 0.01
"""Contrast floor, for channels with unit standard deviation over the scene."""
_DIAGONAL_GAIN = 0.9
"""Compensates a root energy for the greater distance of diagonal neighbours."""
_CONTRAST_WINDOW_CELLS = 3
"""Size in cells of the smallest window, in which contrast is normalised."""


@stored_keys(
    centre="centre",
    components="components",
    texture_channels="shades",
    blur_sizes="blurs",
    window_sizes="windows",
    directed="directed",
    projection="projection",
)
@dataclass(frozen=True, eq=False)
class Format2PixelFeatures(DenseFeatures):
    """Features of each pixel's neighbourhood.

    The columns are the box means of ``components`` for each of ``blur_sizes``, then the texture
    measures for each of ``window_sizes``. Values outside the value range are not clipped.

    Attributes:
        centre: Typical value of each band, where black is 0 and white is 1.
        components, texture_channels: Linear combinations (k, bands) of the centred bands.
        blur_sizes: Odd sizes in pixels; 1 is the pixel itself.
        window_sizes: Sizes in pixels, each an odd number of cells, at least three.
        directed: Whether the features depend on texture orientation.
        projection: Matrix (outputs, columns) that is applied to each row.
    """

    name, version = "pixel features", 1

    centre: Rows
    components: Rows
    texture_channels: Rows
    blur_sizes: tuple[int, ...]
    window_sizes: tuple[int, ...]
    directed: bool
    projection: Rows

    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def from_settings(cls, settings: Tree) -> Self:
        sizes: Tree = {name: tuple(settings[name]) for name in ("blurs", "windows")}
        return from_record(cls, settings | sizes)

    @property
    def halo(self) -> int:
        margin = _FILTER_RADIUS + 2 * TEXTURE_CELL_SIZE
        texture = max(self.window_sizes) // 2 + margin if self.window_sizes else 0
        return max(max(self.blur_sizes) // 2, texture)

    @property
    def plane_count(self) -> int:
        return 2 * len(self.components) + 3 * len(self.projection)

    def iterate_strips(self, block: GridBlock, pixels: PixelFormat) -> Iterator[Planes]:
        span, start = block.span, 0
        local_means, textures, inner = self._compute_planes(block, pixels)
        planes = np.zeros((len(self.projection), span.height, span.width), np.float32)
        for part in local_means:
            planes += _mix_planes(self.projection[:, start : start + len(part)], part)
            start += len(part)
        if textures:
            projected = _mix_planes(self.projection[:, start:], np.concatenate(textures))
            planes += _upsample_cells(projected, inner)
        yield planes

    def _compute_planes(
        self, block: GridBlock, pixels: PixelFormat
    ) -> tuple[Iterator[Planes], list[Planes], Box]:
        """Return the span's local means, the cells' textures, and the span's box in those cells."""
        span, halo = block.span, max(self.blur_sizes) // 2
        planes, valid = self._read_channels(block, pixels, self.components, span.grown(halo))
        local_means = (_compute_window_means(planes, valid, size, halo) for size in self.blur_sizes)
        if not self.window_sizes:
            return local_means, [], span
        # Cells are counted from the image's corner, so that they are the same in every block.
        (top, left), cell = block.origin, TEXTURE_CELL_SIZE
        x, y = (left + span.x) % cell + cell, (top + span.y) % cell + cell
        width, height = (-(-end // cell) * cell + cell for end in (x + span.width, y + span.height))
        margin = max(self.window_sizes) // cell // 2
        area = Box(span.x - x, span.y - y, width, height).grown(margin * cell + _FILTER_RADIUS)
        energies, weights = _compute_cell_energies(
            *self._read_channels(block, pixels, self.texture_channels, area)
        )
        # Large windows average contrast-normalised measures. If they summed energies, a strong
        # texture would dominate the adjacent part of a faint one.
        window, radius = _CONTRAST_WINDOW_CELLS, _CONTRAST_WINDOW_CELLS // 2
        local = _normalise_contrast(_compute_window_means(energies, weights, window, radius))
        if weights is not None:
            weights = _compute_window_means(weights, None, window, radius)
            local *= weights
        textures = [
            _compute_window_means(local, weights, size // cell - window + 1, margin - radius)
            for size in self.window_sizes
        ]
        for part in () if self.directed else textures:
            _sort_directions(part)
        return local_means, textures, span._replace(x=x, y=y)

    def _read_channels(
        self, block: GridBlock, pixels: PixelFormat, matrix: Rows, area: Box
    ) -> tuple[Planes, Planes | None]:
        """Return ``matrix`` times the bands in ``area``, and a 0/1 valid mask, mirror-padded."""
        box = area.clip(*block.pixels.shape[1::-1])
        planes = project_bands(block.pixels[box.slices], pixels, self.centre, matrix)
        pads = (box.y - area.y, area.bottom - box.bottom), (box.x - area.x, area.right - box.right)
        if box != area:
            planes = np.pad(planes, ((0, 0), *pads), "symmetric")
        if block.valid is None:
            return planes, None
        valid = np.pad(block.valid[box.slices], pads, "symmetric")
        planes[:, ~valid] = 0
        return planes, valid[None].astype(np.float32)


def _mix_planes(matrix: Rows, planes: Planes) -> Planes:
    return np.reshape(np.dot(matrix, planes.reshape(len(planes), -1)), (-1, *planes.shape[1:]))


def _compute_window_means(planes: Planes, weights: Planes | None, size: int, margin: int) -> Planes:
    """Return box means of ``planes``, which are premultiplied by ``weights``, less ``margin``."""
    crop = margin - size // 2

    def sum_windows(values: Planes) -> Planes:
        inner = values[:, crop : values.shape[1] - crop, crop : values.shape[2] - crop]
        return np.moveaxis(compute_window_sums(np.moveaxis(inner, 0, 2), (size, size)), 2, 0)

    area = np.float32(size**2) if weights is None else np.maximum(sum_windows(weights), 1e-6)
    return np.asarray(sum_windows(planes) / area)


def _upsample_cells(cells: Planes, box: Box) -> Planes:
    """Interpolate bilinearly between cell centres, for a ``box`` of pixels inside those centres."""
    for axis, start, length in (2, box.x, box.width), (1, box.y, box.height):
        positions = np.arange(start, start + length) + 0.5 - TEXTURE_CELL_SIZE / 2
        preceding, fraction = np.divmod(positions / TEXTURE_CELL_SIZE, 1)
        first = preceding.astype(np.intp)
        differences = np.diff(cells, axis=axis).take(first, axis)
        differences *= fraction.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        cells = cells.take(first, axis)
        cells += differences
    return cells


def _compute_cell_energies(channels: Planes, valid: Planes | None) -> tuple[Planes, Planes | None]:
    """Compute texture energies per cell of ``channels`` (k, height, width), less the filter margin.

    At distances of 1, 2, 4 and 8 pixels, the first channel gives the magnitudes of its first and
    second differences in four directions, and its fractions of peaks, pits, ridges and valleys.
    Other channels give only a Laplacian magnitude. ``valid`` (1, height, width) is 0 or 1.

    Returns:
        Non-negative energies (measures, rows, columns), and the valid fraction of each cell, by
        which they are weighted.
    """
    energies = []
    for size, distance in _LEVELS:
        planes = _average_pool(channels, size)
        weights = None if valid is None else _average_pool(valid, size)
        if weights is not None:
            planes = np.asarray(planes / np.maximum(weights, 1e-6), np.float32)
        margin = _FILTER_RADIUS // size
        centre_weights = None if weights is None else _crop_shifted(weights, margin, 0, 0)
        for measure in _iterate_responses(planes, weights, margin, distance):
            weighted = measure if centre_weights is None else measure * centre_weights
            energies.append(_average_pool(weighted, TEXTURE_CELL_SIZE // size))
    if valid is not None:
        valid = _average_pool(_crop_shifted(valid, _FILTER_RADIUS, 0, 0), TEXTURE_CELL_SIZE)
    return np.concatenate(energies), valid


def _normalise_contrast(energies: Planes) -> Planes:
    """Return the square roots of ``energies`` divided by the contrast, then the log contrast.

    Regions of one class differ mostly in contrast, which this confines to one feature.
    """
    normalised = np.empty((len(energies) + 1, *energies.shape[1:]), np.float32)
    levels = np.sqrt(energies, out=normalised[:-1]).reshape(len(_LEVELS), -1, *energies.shape[1:])
    contrast = levels[:, :8].mean(axis=(0, 1)) + _MIN_CONTRAST
    levels[:, :-5] /= contrast
    levels[:, -7:-5] /= contrast  # These two are squared responses; the last five are fractions.
    normalised[-1] = np.log(contrast)
    return normalised


def _sort_directions(values: NDArray[np.float32]) -> None:
    """Sort the four directions of normalised ``values`` in place, for rotation invariance."""
    for level in np.split(values[:-1], len(_LEVELS)):
        for directions in level[0:8:2], level[1:8:2]:
            directions[1::2] *= _DIAGONAL_GAIN
            for first, second in (0, 1), (2, 3), (0, 2), (1, 3), (1, 2):  # A sorting network.
                pair = directions[first], directions[second]
                directions[first], directions[second] = np.minimum(*pair), np.maximum(*pair)


def _iterate_responses(
    planes: Planes, weights: Planes | None, margin: int, distance: int
) -> Iterator[Planes]:
    centre = _crop_shifted(planes, margin, 0, 0)
    laplacian, brighter_count = np.zeros_like(centre), np.zeros(centre[:1].shape, np.uint8)
    symmetric_count = np.zeros_like(brighter_count)
    for dy, dx in _DIRECTIONS:
        differences = []
        for offset in distance, -distance:
            difference = _crop_shifted(planes, margin, dy * offset, dx * offset) - centre
            if weights is not None:  # A boundary with no-data is not an edge.
                difference *= _crop_shifted(weights, margin, dy * offset, dx * offset) > 0
            differences.append(difference)
        curvature = differences[0] + differences[1]
        laplacian += curvature
        ahead, behind = (difference[:1] > 0 for difference in differences)
        brighter_count += ahead
        brighter_count += behind
        symmetric_count += ahead == behind
        yield np.abs(differences[0][:1] - differences[1][:1])
        yield np.abs(curvature[:1])
    yield np.abs(laplacian)
    yield np.square(np.maximum(laplacian[:1], 0))
    yield np.square(np.minimum(laplacian[:1], 0))
    extrema = brighter_count <= 1, brighter_count <= 3, brighter_count >= 5, brighter_count >= 7
    for pattern in *extrema, symmetric_count == 0:
        yield pattern.astype(np.float32)


def _crop_shifted(planes: Planes, margin: int, dy: int, dx: int) -> Planes:
    _, height, width = planes.shape
    return planes[:, margin + dy : height - margin + dy, margin + dx : width - margin + dx]


def _average_pool(planes: Planes, size: int) -> Planes:
    """Average non-overlapping squares whose ``size`` is a power of two.

    Sums are pairwise. Another order, such as that of ``average_blocks``, breaks ties between equal
    neighbours differently, which would change the features of stored models.
    """
    if size == 1:
        return planes
    for _ in range(size.bit_length() - 1):
        planes = planes[:, ::2] + planes[:, 1::2]
    for _ in range(size.bit_length() - 1):
        planes = planes[:, :, ::2] + planes[:, :, 1::2]
    return planes / np.float32(size**2)
