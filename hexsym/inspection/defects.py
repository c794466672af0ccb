"""Measurement of defects, and their classification into the types that training was given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor
from hexsym.images.box import Box
from hexsym.images.filters import smooth_binomial
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats
from hexsym.learning.distances import compute_squared_distances
from hexsym.learning.kernel_ridge import predict_exact
from hexsym.runtime.serialization import stored_keys

_MAX_REFINED_PIXELS = 1 << 18
_MAX_BLUR_AREA_RATIO = 4
_MIN_CONTRAST_RATIO = 1.75
"""A defect is segmented by colour if its contrast exceeds its surroundings' by this factor."""
_PATCH_SIZES = 32, 128


def measure_defect(
    raster: Raster, box: Box, cells: NDArray[np.bool_], cell_size: int
) -> tuple[float, float]:
    """Return the area and length in pixels of the defect whose ``cells`` cover ``box``.

    Cells overstate a small or thin defect. If its colour stands out from its surroundings, only
    the pixels with over half of its contrast count. The length is along the principal axis.
    """
    window, mask, pixel_size = raster.clip(box.grown(cell_size)), cells, cell_size
    if window.width * window.height <= _MAX_REFINED_PIXELS:
        mask, pixel_size = np.zeros((window.height, window.width), bool), 1
        inner = box._replace(x=box.x - window.x, y=box.y - window.y)
        upsampled = cells.repeat(cell_size, axis=0).repeat(cell_size, axis=1)
        mask[inner.slices] = upsampled[: box.height, : box.width]
        if not mask.all():
            mask = _segment_by_contrast(raster.read(window).pixels, mask)
    points = np.argwhere(mask).astype(np.float32)
    points -= points.mean(axis=0)
    principal_axis = np.linalg.eigh(points.T @ points).eigenvectors[:, -1]
    length = (float(np.ptp(points @ principal_axis)) + 1) * pixel_size
    return float(min(len(points) * pixel_size**2, box.width * box.height)), length


def _segment_by_contrast(pixels: NDArray[np.generic], mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    smoothed = smooth_binomial(pixels.astype(np.float32))
    surroundings = smoothed[~mask]
    background = np.median(surroundings[:: len(surroundings) // 1000 + 1], axis=0)
    contrast = np.sqrt(np.square(smoothed - background) @ np.ones(len(background), np.float32))
    peak, floor = contrast[mask].max(), np.quantile(contrast[~mask], 0.99)
    if peak <= _MIN_CONTRAST_RATIO * floor:
        return mask
    outer, core = (mask & (contrast > level) for level in (floor, max(peak / 2, floor)))
    # Blur widens a defect only a little. A much larger outline is a faint defect around a spot.
    return np.asarray(outer if outer.sum() > _MAX_BLUR_AREA_RATIO * core.sum() else core)


def describe_defect(
    descriptor: Descriptor, raster: Raster, scores: Floats, cell_size: int
) -> Floats:
    """Return the features of two patches around the highest of ``scores`` (rows, columns)."""
    centre = (np.array(np.unravel_index(scores.argmax(), scores.shape))[::-1] + 0.5) * cell_size
    descriptor, rows = descriptor.for_raster(raster), []
    for size in _PATCH_SIZES:
        width, height = min(size, raster.width), min(size, raster.height)
        left = min(max(round(centre[0] - width / 2), 0), raster.width - width)
        top = min(max(round(centre[1] - height / 2), 0), raster.height - height)
        rows.append(descriptor.rows(raster.read(Box(left, top, width, height)).pixels[None])[0])
    return np.concatenate(rows)


@stored_keys(labels="labels", rows="rows")
@dataclass(frozen=True, eq=False)
class DefectClassifier:
    """Kernel ridge regression on example defects, with a label and a row of features each."""

    labels: Sequence[str]
    rows: Floats

    def add_examples(self, labels: Sequence[str], rows: Floats) -> Self:
        """Return the classifier with these further examples."""
        return type(self)([*self.labels, *labels], np.concatenate([self.rows, rows]))

    def predict_type(self, row: Floats) -> str:
        """Return the type of the defect with the features ``row``."""
        names, classes = np.unique(self.labels, return_inverse=True)
        mean, deviation = self.rows.mean(axis=0), self.rows.std(axis=0)
        scale = np.where(deviation > 1e-6, deviation, np.inf) * math.sqrt(2 * len(mean))
        points = ((np.vstack([self.rows, row]) - mean) / scale).astype(np.float32)
        distances = compute_squared_distances(points, points[:-1])
        return str(names[predict_exact(distances[:-1], classes, distances[-1:]).argmax()])
