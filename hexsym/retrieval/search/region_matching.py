"""Integrated Region Matching (IRM), the retrieval paper's distance between images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.retrieval.descriptors.records import Regions

type Floats = NDArray[np.floating[Any]]


def compute_region_distances(query: Regions, candidates: Regions, colour_weight: float) -> Floats:
    """Return distances (images, query regions, candidate regions), from 0 to about 1.

    A distance is ``colour_weight`` times half the colour distance, plus ``1 - colour_weight`` times
    the mean of the RMS shape difference, the RMS texture difference and the area difference.
    """
    shape = _compute_distances(query.shape, candidates.shape) / 40**0.5
    texture = _compute_distances(query.texture, candidates.texture) / 80**0.5
    area = np.abs(query.area[:, None] - candidates.area[:, None, :])
    colour = colour_weight * _compute_distances(query.colour, candidates.colour) / 2
    return np.asarray(colour + (1 - colour_weight) * (shape + texture + area) / 3)


def match_regions(query_areas: Floats, candidate_areas: Floats, distances: Floats) -> Floats:
    """Return the IRM significance (images, m, n) of each pair of regions.

    Pairs are visited by increasing ``distances`` (images, m, n). Each takes the smaller of its two
    regions' remaining ``query_areas`` (m,) and ``candidate_areas`` (images, n).

    >>> distances = np.array([[[1.0, 2.0], [2.0, 5.0]]])
    >>> flow = match_regions(np.array([0.5, 0.5]), np.array([[0.25, 0.75]]), distances)
    >>> (flow * distances).sum().item()
    3.25
    """
    image_count, _, column_count = distances.shape
    images = np.arange(image_count)
    supply, demand = np.tile(query_areas, (image_count, 1)), candidate_areas.copy()
    flow = np.zeros_like(distances)
    for pairs in np.argsort(distances.reshape(image_count, -1), axis=1, kind="stable").T:
        row, column = np.divmod(pairs, column_count)
        amount = flow[images, row, column] = np.minimum(supply[images, row], demand[images, column])
        supply[images, row] -= amount
        demand[images, column] -= amount
    return flow


def compute_image_distances(query: Regions, candidates: Regions, colour_weight: float) -> Floats:
    """Return the IRM distance from ``query`` to each candidate image."""
    distances = compute_region_distances(query, candidates, colour_weight)
    flow = match_regions(query.area, candidates.area, distances)
    return np.asarray((flow * distances).sum(axis=(1, 2)))


def compute_image_vectors(regions: Regions, colour_weight: float) -> Floats:
    """Return each image's area-weighted mean colour and texture as one vector."""
    texture = regions.texture / 80**0.5 * (1 - colour_weight)
    features = np.concatenate([regions.colour * colour_weight / 2, texture], axis=-1)
    return np.asarray((regions.area[..., None] * features).sum(axis=-2))


def _compute_distances(query: Floats, candidates: Floats) -> Floats:
    # In float32, the square root would amplify rounding into a nonzero self-distance.
    query, candidates = query.astype(float), candidates.astype(float)
    products = candidates.reshape(-1, query.shape[1]) @ query.T
    squares = np.square(candidates).sum(axis=2)[..., None] + np.square(query).sum(axis=1)
    squares -= 2 * products.reshape(squares.shape)
    return np.asarray(np.sqrt(squares.clip(0)).swapaxes(1, 2))
