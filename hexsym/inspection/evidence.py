"""Conversion of distance maps to weights of evidence, and their combination by Dempster's rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hexsym.belief.combination import dempster
from hexsym.belief.masses import Masses
from hexsym.images.filters import smooth_binomial
from hexsym.images.resizing import Floats, resize_grid
from hexsym.runtime.serialization import stored_keys

_FOCAL_SETS = [[True, False], [True, True]]
"""{anomalous}, and the frame of discernment {anomalous, normal}."""
_MAX_WEIGHT = 50
"""Bounds a source's weight of evidence, so that the combined ignorance cannot underflow."""
_PRIOR_FRAME_COUNT = 8
"""The statistics of each position count less and less below about this number of frames."""
_MIN_DISTANCE = 0.1
"""Distances below this fraction of a typical deviation are noise, even between identical frames."""


@stored_keys(offsets="offsets", gains="gains", variance="variance")
@dataclass(frozen=True)
class SourceScale:
    """Maps a source's distances so that normal frames have a median of 0 and a maximum near 1.

    Attributes:
        offsets, gains: (rows, columns). Each position's mean and spread count only in part: in full
            they would amplify dust on a uniform background, and hide defects on a busy edge.
        variance: Variance of the scaled maxima of held-out normal frames.
    """

    offsets: Floats
    gains: Floats
    variance: float

    @classmethod
    def fit(cls, distances: Floats, is_registered: bool = True) -> Self:
        """Fit the scale to the ``distances`` (n, rows, columns) of held-out normal frames."""
        maps = smooth_binomial(distances.transpose(1, 2, 0))
        means, stds = maps.mean(axis=2), smooth_binomial(maps.std(axis=2))
        influence = is_registered * (len(distances) / (len(distances) + _PRIOR_FRAME_COUNT)) ** 2
        offsets, gains = (
            influence * means / 2,
            1 / (1 + influence * stds / (2 * stds.mean() + 1e-6)),
        )
        scaled = (maps - offsets[..., None]) * gains[..., None]
        median, maxima = np.median(scaled), scaled.max(axis=(0, 1))
        unit = max(float(np.median(maxima) - median), _MIN_DISTANCE)
        return cls(offsets + median / gains, gains / unit, float(np.var(maxima / unit)))

    def apply(self, distances: Floats) -> Floats:
        """Return the scaled, smoothed ``distances`` (rows, columns)."""
        return np.asarray((smooth_binomial(distances) - self.offsets) * self.gains)


def combine_sources(maps: Sequence[Floats], scales: Sequence[SourceScale]) -> Floats:
    """Return the total weight of evidence for an anomaly, on the finest grid of ``maps``.

    Each source is a simple support function, with the mass 1 - exp(-weight) on {anomalous}. It is
    weighted by how little its maximum varies between held-out normal frames; the mean variance is
    added to each source's, since few frames estimate it poorly.
    """
    variances = np.array([scale.variance for scale in scales])
    reliabilities = 1 / np.sqrt(variances + variances.mean() + 1e-6)
    reliabilities /= reliabilities.sum()
    shape, supports = max(distances.shape for distances in maps), []
    for distances, scale, reliability in zip(maps, scales, reliabilities, strict=True):
        weights = reliability * resize_grid(scale.apply(distances), shape).ravel()
        ignorance = np.exp(-weights.clip(0, _MAX_WEIGHT), dtype=np.float64)
        supports.append(Masses(_FOCAL_SETS, np.column_stack([1 - ignorance, ignorance])))
    plausibility_of_normal = dempster(*supports).plausibility()[:, 1]
    return np.asarray(-np.log(plausibility_of_normal), np.float32).reshape(shape)
