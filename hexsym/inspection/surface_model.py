"""The model of a surface, which has no pose: memory banks and a discriminator for any cell."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hexsym.features.extractor import Grids
from hexsym.images.filters import smooth_binomial
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats, resize_grid
from hexsym.inspection.hypercolumns import CENTRED_LAYERS, Hypercolumns, compute_border_weights
from hexsym.inspection.memory_bank import MemoryBank
from hexsym.inspection.tiling import TileReader
from hexsym.learning.hdf5 import Tree
from hexsym.learning.mlp import NO_FOLD, MLPEnsemble
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.serialization import from_record, to_record

_LOG_ODDS_MARGIN = 0.3
"""Log odds contribute from about this far below a normal image's maximum."""
_MEDIAN_CORRECTION = 0.7
"""Fraction of an image's median log odds that is subtracted. Rough or rare products score higher
everywhere and would otherwise determine the threshold.
"""
_NEIGHBOURHOOD_SIZE = 6
"""Half of a cell's novelty is averaged over blocks of this size, to detect wide, faint defects."""
_COMPRESSION_GAIN, _COMPRESSION_LIMIT = 4, 3
"""Distances from 1/4 to 3 times a normal image's maximum are compressed logarithmically. Normal
images have rare distant cells too, which would otherwise determine the threshold.
"""
_GLOBAL_ANOMALY_DISTANCE = 1.5
"""A larger median distance marks the whole image as anomalous: blank, blurred or another part.
The discriminator cannot detect that, since it compares each cell with its own image.
"""
_BORDER_WEIGHT = 0.6
"""Weight of the outermost cells. Most high-scoring normal images peak there, where slivers of
background appear and a cell has only half of its neighbourhood.
"""


@dataclass(frozen=True)
class SurfaceModel:
    """Scores cells by adding weights of evidence from several sources, as Dempster's rule does.

    The sources are the distance to each layer's memory bank and, last, the discriminator.

    Attributes:
        source_medians: Each source's median on normal images.
        source_scales: How far each source's maximum on a normal image exceeds its median.
        weights: Weight of each scaled distance, in log odds.
        reference_tails: Tail means of the first discriminator, which updates preserve.
    """

    reader: TileReader
    memory_banks: dict[str, MemoryBank]
    discriminator: MLPEnsemble
    source_medians: Floats
    source_scales: Floats
    weights: Floats
    reference_tails: Floats

    def whiten_grids(self, grids: Grids) -> Grids:
        """Whiten each of a tile's ``grids`` with its layer's transform."""
        return {name: bank.whiten(grids[name]) for name, bank in self.memory_banks.items()}

    def compute_source_scores(self, whitened: Grids) -> Floats:
        """Return per-source scores (rows, columns, sources) for one tile's ``whitened`` grids."""
        hypercolumns = Hypercolumns(whitened)
        maps = [
            resize_grid(self.memory_banks[name].compute_distances(grid), hypercolumns.shape)
            for name, grid in get_memory_bank_inputs(whitened, hypercolumns).items()
        ]
        log_odds = self.discriminator.predict_grid(hypercolumns.project, hypercolumns.shape)
        # Full smoothing would attenuate a defect that fills only one cell.
        return np.dstack([*maps, (log_odds + smooth_binomial(log_odds)) / 2])

    def combine_sources(self, sources: Floats) -> Floats:
        """Return the raw anomaly map (rows, columns), which is about 0 in normal cells."""
        distances = self._scale_distances(sources)
        median_distance = np.median(distances[::3, ::3], axis=(0, 1)).max()
        global_score = max(median_distance - _GLOBAL_ANOMALY_DISTANCE, 0)
        compressed = np.arcsinh(_COMPRESSION_GAIN * distances) / math.asinh(_COMPRESSION_GAIN)
        novelty = (compressed + (distances - _COMPRESSION_LIMIT).clip(0)) @ self.weights
        log_odds = sources[..., -1] - self.source_medians[-1]
        log_odds -= _MEDIAN_CORRECTION * max(np.median(log_odds[::3, ::3]), 0)
        # Softplus: an unknown type of defect also has low log odds, so those are not evidence.
        softplus = np.logaddexp(log_odds - (self.source_scales[-1] - _LOG_ODDS_MARGIN), 0)
        scores = (novelty + _average_neighbourhood(novelty)) / 2 + softplus
        border_weights = compute_border_weights(novelty.shape, _BORDER_WEIGHT)
        return np.asarray(scores * border_weights + global_score)

    def _scale_distances(self, sources: Floats) -> Floats:
        return np.asarray((sources[..., :-1] - self.source_medians[:-1]) / self.source_scales[:-1])

    def compute_anomaly_map(self, raster: Raster) -> tuple[Floats, Floats]:
        """Return an image's raw anomaly map, and its smoothed memory bank distances, at most 1.

        Both are (rows, columns), and 0 where the image has no data.
        """
        anomaly_map, novelty = np.zeros((2, *self.reader.get_grid_shape(raster)), np.float32)
        has_data = False
        for tile in self.reader.read_tiles(raster):
            sources = self.compute_source_scores(
                self.whiten_grids(self.reader.extract_grids(tile.image))
            )
            tile.paste_values(self.combine_sources(sources) * tile.valid, anomaly_map)
            distances = self._scale_distances(sources) @ (self.weights / self.weights.sum())
            tile.paste_values(_average_neighbourhood(distances.clip(max=1)) * tile.valid, novelty)
            has_data |= bool(tile.valid.any())
            del tile
        if not has_data:
            raise BadFileError(raster.name, "holds no data: every pixel is transparent or no-data")
        return anomaly_map, novelty

    def exclude_fold(self, fold: int) -> Self:
        """Return the model without the prototypes and MLPs that were fitted to ``fold``."""
        if fold == NO_FOLD:
            return self
        banks = {name: bank.exclude_fold(fold) for name, bank in self.memory_banks.items()}
        discriminator = self.discriminator.exclude_fold(fold)
        return replace(self, memory_banks=banks, discriminator=discriminator)

    def to_tree(self) -> Tree:
        """Return all state except the reader."""
        return {
            "order": list(self.memory_banks),
            "layers": {name: to_record(bank) for name, bank in self.memory_banks.items()},
            "discriminant": to_record(self.discriminator),
            "usual": self.source_medians,
            "units": self.source_scales,
            "weights": self.weights,
            "tails": self.reference_tails,
        }

    @classmethod
    def from_tree(cls, tree: Tree, reader: TileReader) -> Self:
        """Invert :meth:`to_tree`."""
        return cls(
            reader,
            {name: from_record(MemoryBank, tree["layers"][name]) for name in tree["order"]},
            from_record(MLPEnsemble, tree["discriminant"]),
            *(tree[name] for name in ("usual", "units", "weights", "tails")),
        )


def _average_neighbourhood(cells: Floats) -> Floats:
    coarse_shape = tuple(-(-length // _NEIGHBOURHOOD_SIZE) for length in cells.shape)
    return resize_grid(smooth_binomial(resize_grid(cells, coarse_shape)), cells.shape)


def get_memory_bank_inputs(whitened: Grids, hypercolumns: Hypercolumns) -> Grids:
    """Return the grids that are compared with prototypes: whitened, and the fine ones centred."""
    return whitened | {name: hypercolumns.residuals[name] for name in CENTRED_LAYERS}
