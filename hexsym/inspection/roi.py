"""The region of interest, outside which anomalies are ignored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.raster import open_raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source
from hexsym.inspection.masks import read_mask
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.serialization import stored_keys


@stored_keys(cells="cells", width="width", height="height", cell_size="cell_size")
@dataclass(frozen=True, eq=False)
class RegionOfInterest:
    """The ``cells`` (rows, columns) that are inspected, in a frame of ``width`` x ``height``."""

    cells: NDArray[np.bool_]
    width: int
    height: int
    cell_size: int

    @classmethod
    def read(cls, mask: Source, cell_size: int, frame_size: tuple[int, int] | None) -> Self:
        """Read a mask that is black outside the region. A partly covered cell is inside.

        ``frame_size`` is the (width, height) that the mask must have, if that is known.
        """
        with open_raster(mask) as raster:
            if frame_size and frame_size != (raster.width, raster.height):
                expected = "the frames are {} x {}".format(*frame_size)
                raise BadInputError(f"the ROI is {raster.width} x {raster.height}, but {expected}")
            cells = read_mask(mask, raster, cell_size, max_coverage=1) > 0
            if not cells.any():
                raise BadFileError(raster.name, "the ROI is empty; paint the region in white")
            return cls(cells, raster.width, raster.height, cell_size)

    @property
    def box(self) -> Box:
        """The bounding box in pixels."""
        indices = np.argwhere(self.cells)[:, ::-1]
        corner = indices.min(axis=0)
        size = indices.max(axis=0) + 1 - corner
        return Box(*(np.append(corner, size) * self.cell_size).tolist()).clip(
            self.width, self.height
        )

    def mask_scores(self, scores: Floats) -> Floats:
        """Return ``scores`` (rows, columns), at most 0 outside the region if the shapes match."""
        is_inside = self.cells if scores.shape == self.cells.shape else True
        return np.where(is_inside, scores, min(float(scores.min()), 0))
