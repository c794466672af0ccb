"""The inspector: a part model, a surface model or both, and the calibration of their scores."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from hexsym.classification.model import Model
from hexsym.features.extractor import Extractor
from hexsym.features.filter_energies import FilterEnergies
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats
from hexsym.inspection.part_model import PartModel
from hexsym.inspection.roi import RegionOfInterest
from hexsym.inspection.surface_model import SurfaceModel
from hexsym.inspection.tiling import TileReader
from hexsym.learning.hdf5 import Tree
from hexsym.learning.threshold import (
    compute_log_threshold,
    compute_pareto_threshold,
    count_required_scores,
)
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.serialization import from_record, to_record

INSPECTION_SECTION = "inspection"
"""Key of the inspector in ``Model.sections``."""

_MIN_THRESHOLD, _MIN_PART_SCORE = 0.05, 0.25
"""Apply when the normal images are nearly identical."""
_MIN_CALIBRATION_COUNT, _MIN_TESTED_RATE = 20, 0.03
"""With these values, two images of an update may exceed the threshold by chance."""


@dataclass(frozen=True)
class Inspector:
    """Computes anomaly maps and their threshold.

    Attributes:
        reader: Defines the grid of the anomaly maps, and reads the surface model's tiles.
        calibration_scores: Sorted raw anomaly scores of held-out normal images.
        surface_weight: Factor that brings the surface model's scores to the part model's scale.
        roi: The region outside which scores are suppressed, also in calibration.
    """

    reader: TileReader
    part: PartModel | None
    surface: SurfaceModel | None
    calibration_scores: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    surface_weight: float = 1.0
    roi: RegionOfInterest | None = None

    def compute_anomaly_map(
        self, raster: Raster, view_scores: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return an image's raw anomaly map, and its smoothed memory bank distances, at most 1.

        Both are (rows, columns) in the image's coordinates. Calibration passes a training frame's
        held-out ``view_scores``, which replace those of the part model.
        """
        if self.surface:
            scores, novelty = self.surface.compute_anomaly_map(raster)
            scores *= self.surface_weight
        else:
            scores, novelty = np.zeros((2, *self.reader.get_grid_shape(raster)), np.float32)
        if self.part:
            part_scores = self.part.compute_anomaly_map(raster, self.reader.cell_size, view_scores)
            np.maximum(scores, part_scores, out=scores)
        if self.roi:
            return self.roi.mask_scores(scores), self.roi.mask_scores(novelty)
        return scores, novelty

    def compute_threshold(self, false_positive_rate: float) -> float:
        """Return the raw score that a fraction ``false_positive_rate`` of normal images exceed."""
        if not 0 < (rate := false_positive_rate) < 1:
            raise BadInputError(f"expected false_alarms between 0 and 1, got {rate}")
        if self.part:
            return compute_log_threshold(self.calibration_scores.clip(_MIN_PART_SCORE), rate)
        return max(compute_pareto_threshold(self.calibration_scores, rate), _MIN_THRESHOLD)

    def extend_calibration(self, scores: Floats, false_positive_rate: float) -> Self:
        """Add the ``scores`` of new normal images, unless they look like selected false positives.

        They do if the number above the threshold exceeds its expectation by two standard
        deviations. A few images cannot be tested, and adding only those that pass would lower the
        threshold, so they are not added either.
        """
        rate = max(false_positive_rate, _MIN_TESTED_RATE)
        expected_count = rate * len(scores)
        excess = (scores > self.compute_threshold(rate)).sum() - expected_count
        if len(scores) < _MIN_CALIBRATION_COUNT or excess > 2 * math.sqrt(expected_count):
            return self
        return replace(self, calibration_scores=np.sort(np.append(self.calibration_scores, scores)))

    def check_calibration(self, false_positive_rate: float, job: Job) -> None:
        """Warn if there are too few calibration scores for ``false_positive_rate``."""
        count, required = len(self.calibration_scores), count_required_scores(false_positive_rate)
        if count < required:
            job.note(
                f"Too few normal images for inspect's false positive rate of "
                f"{false_positive_rate:.3g}: that takes {required:,}, and the model was "
                f"calibrated on {count:,}. Its threshold is extrapolated."
            )

    def to_tree(self) -> Tree:
        """Return all state except the pixel format and the backbone, which the model stores."""
        tree: Tree = {
            "extractor": self.reader.energies.to_tree(),
            "reduction": self.reader.reduction,
            "zoom": self.reader.zoom,
            "masks_no_data": self.reader.masks_no_data,
            "held_out": self.calibration_scores,
            "roi": self.roi and to_record(self.roi),
        }
        if self.part:
            tree |= {"part": self.part.to_tree(), "surface_weight": self.surface_weight}
        return tree | (self.surface.to_tree() if self.surface else {})

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the inspector of ``model``; raise ``BadInputError`` if it has none."""
        if INSPECTION_SECTION not in model.sections:
            raise BadInputError("this model cannot inspect; train one on normal images only")
        tree, part, surface = model.sections[INSPECTION_SECTION], None, None
        try:
            reader = replace(
                TileReader.from_descriptor(model.descriptor),
                reduction=tree["reduction"],
                zoom=tree["zoom"],
                masks_no_data=tree.get("masks_no_data", True),
                energies=cast("FilterEnergies", Extractor.from_tree(tree["extractor"])),
            )
            if "part" in tree:
                part = PartModel.from_tree(tree["part"], reader.pixels, reader.backbone)
                reader = replace(reader, backbone=None)
            if "layers" in tree or not part:
                surface = SurfaceModel.from_tree(tree, reader)
            roi = from_record(RegionOfInterest, tree["roi"]) if tree.get("roi") else None
            weight = tree.get("surface_weight", 1.0)
            return cls(reader, part, surface, tree["held_out"], weight, roi)
        except (KeyError, TypeError) as error:
            raise BadInputError(f"the model's inspector is corrupt ({error!r})") from error
