"""Post-processing of anomaly maps: diffusion for display, and segmentation into defects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.regions import label_graph_components
from hexsym.images.box import Box
from hexsym.images.filters import smooth_binomial
from hexsym.images.resizing import Floats, average_blocks

_HYSTERESIS_THRESHOLD = 0.7
"""A defect includes the cells above this score that are connected to a cell above 1."""
MIN_PEAK_FRACTION = 0.5
"""Its cells must also exceed this fraction of its peak, since a strong defect has a halo."""
_SOFTMAX_SHARPNESS = 10
"""Inverse temperature of the soft maximum, per unit of raw score."""
_MAX_LOG_ODDS = 12
"""Bounds the distance over which a strong defect diffuses."""
_FULL_NOVELTY_SCORE = 2 / 3
"""The novelty map gets its full weight only in images whose score reaches this."""
_NEIGHBOURHOOD_WEIGHT = 0.3
"""Weight of a cell's neighbourhood in the soft maximum."""


@dataclass(frozen=True)
class Flaw:
    """A defect.

    Attributes:
        box: Its bounding box in image pixels.
        score: Its maximum anomaly score, which exceeds 1.
        area, length: In mm² and mm if the pixel size is known, otherwise in pixels.
        type: The most similar type among the anomalous training images, if they had types.
    """

    box: Box
    score: float
    area: float = 0
    length: float = 0
    type: str | None = None


def diffuse_scores(scores: Floats, novelty: Floats, threshold: float) -> Floats:
    """Raise cells near high ``scores`` or with high ``novelty``, to show a defect's extent.

    A defect's boundary scores lower than its core, and a wide defect may score only at its
    boundary, so each cell takes a soft maximum over its neighbourhood. No cell is raised above 1
    or above the maximum. ``scores`` are raw scores divided by ``threshold``.
    """
    from PIL import Image

    sharpness = _SOFTMAX_SHARPNESS * threshold
    novelty_weight = min(max(float(scores.max()) / _FULL_NOVELTY_SCORE, 0), 1)
    log_odds = sharpness * scores + _SOFTMAX_SHARPNESS * novelty_weight * novelty
    odds = np.exp(np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    coarse = smooth_binomial(smooth_binomial(smooth_binomial(average_blocks(odds, 2))))
    extent = 0, 0, scores.shape[1] / 2, len(scores) / 2
    resized = Image.fromarray(coarse).resize(scores.shape[::-1], Image.Resampling.BILINEAR, extent)
    total = (1 - _NEIGHBOURHOOD_WEIGHT) * odds + _NEIGHBOURHOOD_WEIGHT * np.asarray(resized)
    soft_maximum = np.log(total) / sharpness
    return np.asarray(np.maximum(scores, soft_maximum.clip(max=min(scores.max(), 1))))


def segment_defects(
    anomaly_map: Floats, cell_size: int, width: int, height: int
) -> tuple[tuple[Flaw, ...], NDArray[np.int32]]:
    """Return the defects, highest score first, by hysteresis thresholding, and the cells' labels.

    A cell's label is its defect's 1-based position in the result, or 0.

    >>> [defect], labels = segment_defects(np.array([[0.8, 0, 0.8, 1.5]], np.float32), 8, 30, 8)
    >>> defect.box, labels.tolist()
    (Box(x=16, y=0, width=14, height=8), [[0, 0, 1, 1]])
    """
    defects: list[Flaw] = []
    mask, labels = np.zeros(anomaly_map.shape, bool), np.zeros(anomaly_map.shape, np.int32)
    if anomaly_map.max() <= 1:
        return (), labels
    for runs in find_components(anomaly_map > _HYSTERESIS_THRESHOLD):
        min_score = MIN_PEAK_FRACTION * _find_max_score(anomaly_map, runs)
        for row, start, stop in runs:
            mask[row, start:stop] = anomaly_map[row, start:stop] > min_score
    scored = [(_find_max_score(anomaly_map, runs), runs) for runs in find_components(mask)]
    for score, runs in sorted(scored, key=lambda pair: -pair[0]):
        if score > 1:
            defects.append(Flaw(compute_bounding_box(runs, cell_size).clip(width, height), score))
            for row, start, stop in runs:
                labels[row, start:stop] = len(defects)
    return tuple(defects), labels


def compute_bounding_box(runs: list[tuple[int, int, int]], cell_size: int) -> Box:
    """Return the bounding box, in pixels, of a component's ``runs`` of cells."""
    (top, left, _), (bottom, _, right) = np.min(runs, 0).tolist(), np.max(runs, 0).tolist()
    return Box(*(cell_size * value for value in (left, top, right - left, bottom + 1 - top)))


def _find_max_score(anomaly_map: Floats, runs: list[tuple[int, int, int]]) -> float:
    return max(float(anomaly_map[row, start:stop].max()) for row, start, stop in runs)


def find_components(mask: NDArray[np.bool_]) -> list[list[tuple[int, int, int]]]:
    """Return each 8-connected component of ``mask`` as its runs (row, start, stop)."""
    rows, edges = np.diff(mask, axis=1, prepend=False, append=False).nonzero()
    runs = list(zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True))
    first, adjacent_pairs = 0, []
    for run, (row, start, stop) in enumerate(runs):
        while (runs[first][0], runs[first][2]) < (row - 1, start):
            first += 1
        above = first
        while runs[above][:2] <= (row - 1, stop):
            adjacent_pairs.append((above, run))
            above += 1
    labels = label_graph_components(len(runs), *np.array(adjacent_pairs, np.intp).reshape(-1, 2).T)
    regions: dict[int, list[tuple[int, int, int]]] = {}
    for label, extent in zip(labels.tolist(), runs, strict=True):
        regions.setdefault(label, []).append(extent)
    return list(regions.values())
