"""The model of a rigid part: what belongs at each position of its registered view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from hexsym.features.extractor import Grids
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.filters import blur_gaussian, smooth_binomial
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats, resize_grid
from hexsym.inspection.evidence import SourceScale, combine_sources
from hexsym.inspection.part_layer import PartLayer
from hexsym.inspection.part_view import Frame, ViewReader
from hexsym.inspection.registration import Pose, warp_plane
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.serialization import from_record, to_record

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures

_EDGE_BLUR_SIGMA = 2.5
_FOREIGN_OBJECT_SCORE = 5
"""Score of an edge outside the view that is just over its limit. Thresholds lie near 2."""


@dataclass(frozen=True)
class PartModel:
    """Scores a frame's view against the training frames' views, and checks the rest of the frame.

    Attributes:
        scales: One for each source: those of each of ``layers`` in turn.
        edge_limit: A stronger edge outside the view belongs to a foreign object.
        defect_filters: For some layers, matched filters (n, components) for the residuals of known
            defects. A response is an anomaly score.
    """

    reader: ViewReader
    layers: dict[str, PartLayer]
    scales: Sequence[SourceScale]
    edge_limit: float
    defect_filters: dict[str, Floats]

    def score_view(self, grids: Grids) -> Floats:
        """Return the raw anomaly map (rows, columns) of a view with these feature ``grids``."""
        sources: list[Floats] = []
        responses = []
        for name, layer in self.layers.items():
            deviation = layer.project(grids[name])
            residual = layer.compute_residual(deviation)
            sources.extend(layer.compute_sources(deviation, residual))
            if name in self.defect_filters:
                responses.append(apply_filters(residual, self.defect_filters[name]).max(axis=2))
        scores = combine_sources(sources, self.scales)
        return np.asarray(np.max([scores, *(resize_grid(r, scores.shape) for r in responses)], 0))

    def compute_anomaly_map(
        self, raster: Raster, cell_size: int, view_scores: Floats | None = None
    ) -> Floats:
        """Return the raw anomaly map of ``raster``, on its own grid of ``cell_size`` pixels.

        Calibration passes the held-out ``view_scores`` of a training frame.
        """
        frame = self.reader.read_frame(raster)
        pose = self.reader.locate_view(frame)
        if view_scores is None:
            view_scores = self.score_view(self.reader.extract_grids(frame, pose))
        shape = -(-raster.height // cell_size), -(-raster.width // cell_size)
        # The last cells extend past the frame, so the grid has its own centre and size.
        size = max(raster.height, raster.width)
        excess = complex(*shape[::-1]) * cell_size - complex(raster.width, raster.height)
        to_grid = Pose(max(shape) * cell_size / size, excess / 2 / size).invert()
        scores = self.reader.project_to_frame(view_scores, to_grid.compose(pose), shape)
        ratios = resize_grid(compute_outer_edges(self.reader, frame, pose) / self.edge_limit, shape)
        return np.asarray(np.maximum(scores, _FOREIGN_OBJECT_SCORE * ratios * (ratios > 1)))

    def to_tree(self) -> Tree:
        """Return all state except the pixel format and the backbone, which the model stores."""
        return {
            "reader": self.reader.to_tree(),
            "order": list(self.layers),
            "layers": {name: to_record(layer) for name, layer in self.layers.items()},
            "scales": {str(index): to_record(scale) for index, scale in enumerate(self.scales)},
            "edge_limit": self.edge_limit,
            "defect_filters": self.defect_filters,
        }

    @classmethod
    def from_tree(cls, tree: Tree, pixels: PixelFormat, backbone: LearnedFeatures | None) -> Self:
        """Invert :meth:`to_tree`."""
        scales = tree["scales"]
        return cls(
            ViewReader.from_tree(tree["reader"], pixels, backbone),
            {name: from_record(PartLayer, tree["layers"][name]) for name in tree["order"]},
            [from_record(SourceScale, scales[str(index)]) for index in range(len(scales))],
            tree["edge_limit"],
            tree["defect_filters"],
        )


def apply_filters(residual: Floats, filters: Floats) -> Floats:
    """Return the smoothed response (rows, columns, n) of ``residual`` to each of ``filters``."""
    return smooth_binomial(residual @ filters.T)


def compute_outer_edges(reader: ViewReader, frame: Frame, pose: Pose) -> Floats:
    """Return the edges of ``frame`` above its background level, outside the view.

    They are blurred, so that a long outline outweighs a speck of dust.
    """
    outside = warp_plane(np.zeros(reader.shape, np.float32), pose.invert(), frame.edges.shape, 1)
    return blur_gaussian((frame.edges - np.quantile(frame.edges, 0.25)) * outside, _EDGE_BLUR_SIGMA)
