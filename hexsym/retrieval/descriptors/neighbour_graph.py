"""Unsupervised feature weighting and smoothing from a collection's k-nearest-neighbour graph."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import iterate_row_chunks, normalise_rows
from hexsym.learning.metric import Floats

_CLASS_NEIGHBOUR_COUNT, _INSTANCE_NEIGHBOUR_COUNT = 20, 3
"""Neighbourhood sizes that represent an image's class, and other views of the same scene."""
_CLUSTER_SCORE_RANGE = 0.2, 0.3
"""Clusterability rises from 0 to 1 over this range of class transitivity minus half the instance
transitivity. Each pair below gives a parameter's values at clusterability 0 and 1."""
_WEIGHT_EXPONENT = 4, 7
"""The power to which transitivity is raised to give a weight."""
_EDGE_COUNT, _EDGE_EXPONENT, _DAMPING = (10, 15), (6, 3), (0.3, 0.9)
"""Edges per node, the power of the cosine that weights an edge, and the diffusion's damping factor.
The first values keep views of a scene together; the second values cluster classes."""
_NON_MUTUAL_WEIGHT = 0.1
"""The weight of an edge between nodes that are not mutual neighbours."""
_BUILT_IN_PRIOR, _INTERMEDIATE_LAYER_PRIOR = 1.5, 0.5
"""Prior weights of the built-in features and of an intermediate layer, relative to a last layer."""
_REDUNDANT_WEIGHT = 0.05
"""The factor for redundant built-in features, which otherwise cost aerial images 0.15 in precision.
Redundancy is the product of three terms, each rising from 0 to 1 over one of the next ranges."""
_OVERLAP_RANGE = 0.15, 0.3
"""The fraction of their neighbours that an extractor finds too. Below it, the extractor is poor."""
_TIGHTNESS_RANGE = 0.85, 1
"""Their transitivity over a last layer's. Below it, transitivity alone gives a suitable weight."""
_SCENE_SCORE_RANGE = 0.18, 0.24
"""The cluster score. Below it, the images are a few views of each scene, which they identify."""
_RELIABLE_IMAGE_COUNT = 100
"""With fewer images the weights are shrunk towards 1."""
_DIFFUSION_STEPS, _RIDGE = 20, 0.03


def estimate_group_weights(
    groups: Iterable[Iterable[Floats]], group_counts: Sequence[int]
) -> tuple[NDArray[np.float64], float]:
    """Weight the built-in features and each layer of each extractor, from their neighbour graphs.

    Features that separate the collection's classes give tight clusters, in which a neighbour's
    neighbour is a neighbour, so a weight is a power of that transitivity. Low-level features also
    cluster tightly by illumination or source scene. Hence no layer outweighs its extractor's last,
    and the built-in features are discounted if they only tighten an extractor's neighbourhoods.

    Args:
        groups: Centred feature columns, the built-in ones first. Each group is an iterable of
            (images, n) chunks, to bound memory.
        group_counts: The number of groups of each extractor.

    Returns:
        The weights, and the collection's clusterability, from 0 to 1.
    """
    graphs = [_find_neighbours(chunks, _CLASS_NEIGHBOUR_COUNT)[0] for chunks in groups]
    graphs = [neighbours[:, : max(len(neighbours) // 5, 1)] for neighbours in graphs]
    transitivities = np.array([compute_transitivity(neighbours) for neighbours in graphs])
    best = transitivities.argmax()
    instance_transitivity = compute_transitivity(graphs[best][:, :_INSTANCE_NEIGHBOUR_COUNT])
    cluster_score = transitivities[best] - instance_transitivity / 2
    clusterability = float(np.interp(cluster_score, _CLUSTER_SCORE_RANGE, [0, 1]))
    exponent = _interpolate_range(_WEIGHT_EXPONENT, clusterability)
    weights = (transitivities / transitivities.max()) ** exponent

    last_layers = np.cumsum(group_counts)
    overlap = max(_compute_overlap(graphs[0], neighbours) for neighbours in graphs[1:])
    tightness = transitivities[0] / transitivities[last_layers].max()
    redundancy = np.interp(overlap, _OVERLAP_RANGE, [0, 1])
    redundancy *= np.interp(tightness, _TIGHTNESS_RANGE, [0, 1])
    redundancy *= np.interp(cluster_score, _SCENE_SCORE_RANGE, [0, 1])
    weights[0] *= _REDUNDANT_WEIGHT**redundancy
    weights **= min(len(graphs[0]) / _RELIABLE_IMAGE_COUNT, 1)

    priors = np.full(len(weights), _INTERMEDIATE_LAYER_PRIOR)
    priors[0], priors[last_layers] = _BUILT_IN_PRIOR, 1
    weights *= priors
    weights[1:] = np.minimum(weights[1:], weights[last_layers].repeat(group_counts))
    return weights / weights.max(), clusterability


def _compute_overlap(first: NDArray[np.intp], second: NDArray[np.intp]) -> float:
    """Return the fraction of the edges that two neighbour graphs (images, k) share."""
    return float((first[:, :, None] == second[:, None]).any(axis=2).mean())


def compute_transitivity(neighbours: NDArray[np.intp]) -> float:
    """Return the fraction of two-step paths that end at their start or at one of its neighbours.

    >>> compute_transitivity(np.array([[1], [0], [0], [2]]))
    0.5
    """
    adjacency = np.eye(len(neighbours), dtype=bool)
    np.put_along_axis(adjacency, neighbours, True, axis=1)
    path_ends = neighbours[neighbours].reshape(len(adjacency), -1)
    return float(np.take_along_axis(adjacency, path_ends, axis=1).mean())


def fit_diffusion_map(vectors: Floats, clusterability: float) -> Floats:
    """Fit a linear map (n, n) that approximates graph diffusion on centred ``vectors`` (images, n).

    It shrinks the directions in which neighbours differ and, unlike diffusion, applies to new
    images at no cost. Output components are sorted by decreasing variance.
    """
    rows, identity = normalise_rows(vectors), np.eye(vectors.shape[1], dtype=np.float32)
    edge_count = min(round(_interpolate_range(_EDGE_COUNT, clusterability)), len(rows) // 20)
    if not edge_count:
        return identity
    neighbours, cosines = _find_neighbours([rows], edge_count)
    is_mutual = (neighbours[neighbours] == np.arange(len(rows))[:, None, None]).any(axis=2)
    affinity = np.zeros((len(rows), len(rows)), np.float32)
    exponent = _interpolate_range(_EDGE_EXPONENT, clusterability)
    edge_weights = cosines.clip(0) ** exponent * (_NON_MUTUAL_WEIGHT + is_mutual / 2)
    starts = np.arange(len(rows))[:, None]
    affinity[starts, neighbours] = edge_weights
    affinity[neighbours, starts] += edge_weights
    scales = 1 / np.sqrt(affinity.sum(axis=1, keepdims=True) + 1e-9)
    diffused, damping = np.zeros_like(rows), _interpolate_range(_DAMPING, clusterability)
    for _ in range(_DIFFUSION_STEPS):
        diffused = damping * scales * (affinity @ (scales * (rows + diffused)))
    del affinity
    gram = rows.T @ rows
    ridge = _RIDGE * (np.trace(gram) + 1) / len(gram)
    mapping = identity + np.linalg.solve(gram + ridge * identity, rows.T @ diffused)
    return np.asarray(mapping @ np.linalg.eigh(mapping.T @ gram @ mapping).eigenvectors[:, ::-1])


def _interpolate_range(bounds: tuple[float, float], fraction: float) -> float:
    return bounds[0] + fraction * (bounds[1] - bounds[0])


def _find_neighbours(column_chunks: Iterable[Floats], k: int) -> tuple[NDArray[np.intp], Floats]:
    """Return each row's ``k`` nearest neighbours and their cosines, both (rows, k)."""
    cosines = np.zeros((0, 0), np.float32)
    for columns in column_chunks:
        cosines = cosines if cosines.size else np.zeros((len(columns), len(columns)), np.float32)
        for chunk in iterate_row_chunks(*cosines.shape):
            cosines[chunk] += columns[chunk] @ columns.T
    norms = np.sqrt(cosines.diagonal() + 1e-12)
    cosines /= norms
    cosines /= norms[:, None]
    np.fill_diagonal(cosines, -2)
    neighbours = np.array([np.argsort(-row)[:k].copy() for row in cosines])
    return neighbours, np.take_along_axis(cosines, neighbours, axis=1)
