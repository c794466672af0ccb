"""Feature planes on regular grids in image coordinates, and resampling between such grids."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.resizing import TRIANGLE, Kernel, Resampler
from hexsym.runtime.memory import cache_plans

type Planes = NDArray[np.float32]
"""Shape (planes, height, width)."""

_ANTIALIASING = Kernel(lambda x: np.exp(-2 * x * x) * (x < 1.5), 2)
"""A Gaussian whose sigma is half the output stride, truncated at three sigma."""


@dataclass(frozen=True)
class FeatureGrid:
    """``planes`` whose node (i, j) lies on the pixel ``origin + (i, j) * strides``, as (y, x).

    Resampled grids have their nodes on multiples of the stride in the whole image, so that values
    do not depend on how the image is divided into blocks.
    """

    planes: Planes
    origin: tuple[float, float]
    strides: tuple[float, float] = (1, 1)

    @property
    def stride(self) -> int:
        """The vertical stride, rounded."""
        return round(self.strides[0])

    def with_planes(self, planes: Planes) -> Self:
        """Return other ``planes`` on the same nodes."""
        return type(self)(planes, self.origin, self.strides)

    def mix_planes(self, matrix: NDArray[np.float32]) -> Self:
        """Return the linear combinations ``matrix`` (outputs, planes) of the planes."""
        mixed = matrix @ self.planes.reshape(len(self.planes), -1)
        return self.with_planes(mixed.reshape(-1, *self.planes.shape[1:]))

    def crop(self, box: Box, margin: int = 0) -> Self:
        """Return a view of the nodes that enclose ``box``, and up to ``margin`` further nodes."""
        slices, origin = [], []
        for first, stride, pixels in zip(self.origin, self.strides, box.slices, strict=True):
            start = max(math.floor((pixels.start - first) / stride) - margin, 0)
            slices.append(slice(start, math.ceil((pixels.stop - 1 - first) / stride) + 1 + margin))
            origin.append(first + start * stride)
        return type(self)(self.planes[:, *slices], (origin[0], origin[1]), self.strides)

    def resample(self, box: Box, stride: int) -> FeatureGrid:
        """Return the nodes of ``stride`` that enclose ``box``, antialiased or bilinear.

        >>> ramp = FeatureGrid(np.array([[[0, 4]]], np.float32), (0, 0), (4, 4))
        >>> ramp.resample(Box(1, 0, 3, 1), 1).planes
        array([[[1., 2., 3.]]], dtype=float32)
        """
        origin, resamplers = (box.y // stride * stride, box.x // stride * stride), []
        for axis, stop in enumerate((box.bottom, box.right)):
            start = (origin[axis] - self.origin[axis]) / self.strides[axis]
            count = -((origin[axis] + 1 - stop) // stride) + 1
            ratio, length = stride / self.strides[axis], self.planes.shape[axis + 1]
            resamplers.append(_get_resampler(start, ratio, count, length))
        vertical, horizontal = resamplers

        def resample_rows(planes: Planes) -> Planes:
            rows = horizontal.apply_horizontal(planes.reshape(-1, planes.shape[2]))
            return rows.reshape(*planes.shape[:2], -1)

        # The horizontal pass is the slower one, so it runs on the smaller array.
        if stride > self.stride:
            planes = resample_rows(vertical.apply_vertical(self.planes))
        else:
            planes = vertical.apply_vertical(resample_rows(self.planes))
        return FeatureGrid(planes, origin, (stride, stride))

    def upsample(self, box: Box) -> Planes:
        """Return the planes at each pixel of ``box``."""
        grid = self.crop(box)
        return grid.planes if self.stride == 1 else grid.resample(box, 1).planes

    def sample_pixels(self, y: NDArray[np.intp], x: NDArray[np.intp]) -> NDArray[np.float32]:
        """Interpolate bilinearly at the pixels ``y``, ``x``, giving (planes, pixels)."""
        corners = []
        for axis, pixels in enumerate((y, x)):
            last = self.planes.shape[axis + 1] - 1
            position = ((pixels - self.origin[axis]) / self.strides[axis]).clip(0, last)
            index, fraction = position.astype(np.intp), (position % 1).astype(np.float32)
            corners.append([(index, 1 - fraction), (np.minimum(index + 1, last), fraction)])
        values = np.zeros((len(self.planes), len(y)), np.float32)
        for rows, row_weights in corners[0]:
            for columns, column_weights in corners[1]:
                values += self.planes[:, rows, columns] * (row_weights * column_weights)
        return values


@cache_plans(256)
def _get_resampler(start: float, ratio: float, count: int, length: int) -> Resampler:
    positions = start + ratio * np.arange(count) + 0.5
    return Resampler(positions, length, _ANTIALIASING if ratio > 1.5 else TRIANGLE, max(ratio, 1))


def fill_no_data(grid: FeatureGrid, weights: FeatureGrid, box: Box, level_count: int) -> None:
    """Fill ``grid`` in place from coarser levels where its one plane of ``weights`` is 0.

    This is push-pull interpolation. ``grid`` covers ``box``, and is 0 at no-data on entry. Nodes
    that ``level_count`` halvings do not reach stay 0.
    """
    is_empty = weights.planes[0] == 0
    if not level_count or not is_empty.any():
        return
    coarse_weights = weights.resample(box, 2 * grid.stride)
    coarse = grid.with_planes(grid.planes * weights.planes).resample(box, 2 * grid.stride)
    coarse.planes[...] /= np.maximum(coarse_weights.planes, 1e-12)
    fill_no_data(coarse, coarse_weights, box, level_count - 1)
    np.copyto(grid.planes, coarse.resample(box, grid.stride).planes, where=is_empty)
