"""Search by a box: describing the box, and finding the most similar window in each result."""

import functools
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.picture import Picture, read_picture
from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.learning.metric import Floats
from hexsym.retrieval.descriptors.blocks import Cells, Codebook
from hexsym.retrieval.descriptors.extraction import compute_descriptions
from hexsym.retrieval.descriptors.records import DECODE_SIZE, read_description

_CONTEXT_FACTOR = 4
"""Maximum size of the context around a box, as a multiple of its width and height."""
_WINDOW_FRACTIONS = (0.25, 0.35, 0.5, 0.7, 1)
_DISTINCTIVE_RATIO = 0.4
"""A window counts as a match below this fraction of the shortlist's median window distance."""


def describe_box(source: Source, box: Box, name: str | None = None) -> tuple[bytes, Picture, Box]:
    """Return the description and pixels of ``box``, and the box clipped to the image.

    An enlarged box would be blurred and match blurred images. Its cells are therefore sampled from
    a description of its context, whose scale is closer to that of the indexed images.
    """
    with open_raster(source, name=name) as raster:
        box = box.clip(raster.width, raster.height)
        x, width = _expand_interval(box.x, box.width, raster.width)
        y, height = _expand_interval(box.y, box.height, raster.height)
    boxes = box, Box(x, y, width, height)
    images = [read_picture(source, side=DECODE_SIZE, box=crop, name=name) for crop in boxes]
    box_description, context_description = compute_descriptions(images)
    record = read_description(box_description).copy()
    cells = read_description(context_description)["cells"]
    centres = [(np.arange(count) + 0.5) / count for count in record["cells"].shape]
    rows = (box.y - y + centres[0] * box.height) / height * cells.shape[0]
    columns = (box.x - x + centres[1] * box.width) / width * cells.shape[1]
    record["cells"] = cells[np.ix_(rows.astype(int), columns.astype(int))]
    return record.tobytes(), images[0], box


class WindowMatcher:
    """Finds the window of an image whose visual word histogram is most similar to a query's."""

    def __init__(self, description: bytes, codebook: Codebook) -> None:
        self._codebook = codebook
        self._query_histogram = np.sqrt(self._compute_memberships(description).mean(axis=(0, 1)))

    def find_best_window(self, description: bytes, width: int, height: int) -> tuple[float, Box]:
        """Return the best Bhattacharyya coefficient, and its box in an image of this size."""
        memberships = self._compute_memberships(description)
        rows, columns = memberships.shape[:2]
        edges, pooling = _make_windows(rows, columns)
        histograms = pooling @ memberships.reshape(rows * columns, -1)
        similarities = np.sqrt(histograms) @ self._query_histogram
        # Among near ties, the largest window contains the whole match.
        best = np.flatnonzero(similarities >= similarities.max() - 0.01)[-1]
        top, bottom, left, right = edges[best].tolist()
        x, y = left * width // columns, top * height // rows
        box = Box(x, y, -(-right * width // columns) - x, -(-bottom * height // rows) - y)
        return float(similarities.max()), box

    def _compute_memberships(self, description: bytes) -> Floats:
        cells = Cells.from_records(read_description(description)["cells"][None])
        memberships = self._codebook.compute_memberships(cells.compute_aligned_features()[0])
        return memberships.T.reshape(*cells.grid, -1)


def compute_distance_factors(
    similarities: NDArray[np.float64], ranking_version: int
) -> NDArray[np.float64]:
    """Return the factors, up to 1, by which window ``similarities`` reduce the results' distances.

    Only distinctive windows count. Visual words identify a texture, but for an object they would
    add noise to a backbone's ranking.

    >>> compute_distance_factors(np.array([0.9, 0.5, 0.5, 0.4]), 2).round(2).tolist()
    [0.25, 1.0, 1.0, 1.0]
    """
    distances = (1 - similarities).clip(0)
    if ranking_version == 1 or not len(distances):
        return distances
    threshold = _DISTINCTIVE_RATIO * np.sort(distances)[len(distances) // 2] + 1e-6
    return np.asarray(np.minimum(distances / threshold, 1) ** 2)


def _expand_interval(start: int, length: int, limit: int) -> tuple[int, int]:
    new_length = min(limit, _CONTEXT_FACTOR * length)
    return min(max(0, start - (new_length - length) // 2), limit - new_length), new_length


@functools.cache
def _make_windows(rows: int, columns: int) -> tuple[NDArray[np.intp], Floats]:
    """Return windows (top, bottom, left, right), smallest first, and their averaging matrix."""
    edges = np.reshape(list(itertools.product(_make_spans(rows), _make_spans(columns))), (-1, 4))
    heights, widths = (edges[:, 1::2] - edges[:, ::2]).T
    aspects = heights / rows / (widths / columns)
    is_compact = (aspects > 0.45) & (aspects < 2.2)
    edges, areas = edges[is_compact], (heights * widths)[is_compact]
    order = np.argsort(areas, kind="stable")
    top, bottom, left, right = edges[order].T[..., None]
    y, x = np.indices((rows, columns)).reshape(2, -1)
    inside = (top <= y) & (y < bottom) & (left <= x) & (x < right)
    return edges[order], (inside / areas[order, None]).astype(np.float32)


def _make_spans(cell_count: int) -> list[tuple[int, int]]:
    spans = set()
    for size in (round(fraction * cell_count) for fraction in _WINDOW_FRACTIONS):
        starts = np.linspace(0, cell_count - size, 1 + math.ceil(2.5 * (cell_count - size) / size))
        spans |= {(round(start), round(start) + size) for start in starts}
    return sorted(spans)
