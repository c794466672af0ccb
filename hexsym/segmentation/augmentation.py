"""Data augmentation in feature space: flips, quarter turns and exposure changes of an image.

Each has a closed form on a row of :class:`.PixelFeatures`, so no feature is computed twice.
Backbone columns are left unchanged.
"""

import numpy as np

from hexsym.features.extractor import Rows
from hexsym.features.pixel_features import PixelFeatures

SYMMETRY_COUNT = 8
_MIRROR = {"dx": (0, -1), "dxy": (0, -1), "45°": (2, 1), "135°": (-2, 1)}
_TRANSPOSE = {"dx": (1, 1), "dy": (-1, 1), "dxx - dyy": (0, -1), "0°": (2, 1), "90°": (-2, 1)}
"""For each column type that changes, the offset of the column that replaces it, and its sign."""
_LOGARITHMIC_TYPES = ("log", "0°", "45°", "90°", "135°")


class Augmenter:
    """Transforms unprojected rows of ``features``."""

    def __init__(self, features: PixelFeatures) -> None:
        types = np.array(features.column_types)
        identity = np.arange(len(types))
        self._symmetries = [(identity, np.ones(len(types), np.float32))]
        for index in range(SYMMETRY_COUNT - 1):
            generator = (_MIRROR, _TRANSPOSE)[index % 2]
            offsets, flips = np.transpose([generator.get(name, (0, 1)) for name in types])
            columns, signs = (part[identity + offsets] for part in self._symmetries[-1])
            self._symmetries.append((columns, signs * flips.astype(np.float32)))
        is_logarithmic, brightening = np.isin(types, _LOGARITHMIC_TYPES), np.zeros(len(types))
        self._is_linear = (~is_logarithmic & (types != "learned")).astype(np.float32)
        direction = np.linalg.pinv(features.intensities)[:, 0]
        for name, matrix in ("component", features.components), ("intensity", features.intensities):
            brightening[types == name] = np.resize(matrix @ direction, np.sum(types == name))
        self._shifts = np.array([is_logarithmic, brightening], np.float32)

    def apply_symmetry(self, rows: Rows, index: int) -> Rows:
        """Return the rows of a flipped or turned image. Index 0 is the identity, 1 a mirror."""
        columns, signs = self._symmetries[index]
        return rows.take(columns, axis=1) * signs if index else rows

    def change_exposure(self, rows: Rows, changes: Rows) -> Rows:
        """Return the rows of images with ``changes`` (n, 2) of log contrast and of brightness.

        Brightness is in units of the first intensity channel.
        """
        gains = np.expm1(changes[:, :1]) * self._is_linear
        gains *= rows
        return np.asarray(gains + rows + changes @ self._shifts)
