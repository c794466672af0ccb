"""Scoring signatures against a query, with re-ranking and relevance feedback."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import normalise_rows
from hexsym.retrieval.descriptors.records import (
    NO_CATEGORY,
    Regions,
    Signatures,
    get_category_or_group,
    read_signatures,
)
from hexsym.retrieval.search import region_matching
from hexsym.retrieval.search.region_matching import Floats
from hexsym.runtime.errors import BadInputError

SHORTLIST_SIZE = 300
"""The number of top first-pass results that are re-ranked."""
_MIN_RERANK_COUNT = 20
"""With fewer images, the neighbour graph is too small to be informative."""
_WHITENING_EXPONENT = 0.12
"""Component j is scaled by (j + 4) to this power, which partially whitens the embedding."""
_DIFFUSION_BOOST, _FEEDBACK_DIFFUSION_BOOST, _DISTINCTIVENESS_BOOST = 10, 0.5, 100
_LABEL_BOOSTS = {"group": 0.5, "category": 10}
"""Weights of the boost terms. A distance is divided by one plus their weighted sum."""
_WINDOW_WEIGHT, _FEEDBACK_RIDGE = 0.5, 0.5
_IDENTICAL_COSINE = 1 - 1e-5
_NEIGHBOUR_COUNT, _RAMP_WIDTH = 10, 0.1
"""Membership of a node's neighbourhood rises from 0 to 1 over this range of similarity."""
_NON_MUTUAL_WEIGHT = 0.1
"""The weight of an edge between nodes that are not mutual neighbours."""
_DAMPING, _DIFFUSION_STEPS, _NORMALISATION_COUNT = 0.95, 15, 20
_NEAR_RANK, _FAR_RANK = 5, 100


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Ranking options.

    Attributes:
        method: "default", or "paper": the query's category first, then region matching.
        colour: From 0 (shape and texture only) to 1 (colour only).
        diffusion: Whether the default method re-ranks its top results by graph diffusion.
        categories: Whether categories and ECM groups affect the scores.
    """

    method: Literal["default", "paper"] = "default"
    colour: float = 0.5
    diffusion: bool = True
    categories: bool = True

    def __post_init__(self) -> None:
        if self.method not in ("default", "paper"):
            raise BadInputError(f"method must be 'default' or 'paper', got {self.method!r}")
        if not 0 <= self.colour <= 1:
            raise BadInputError(f"colour weight must be from 0 to 1, got {self.colour}")

    @property
    def parts(self) -> dict[str, float]:
        """The weight of each of a signature's embeddings in the default method's similarity."""
        colour_bias = 2 * self.colour - 1
        weights = {"overall": 1 - abs(colour_bias), "colour": colour_bias, "shape": -colour_bias}
        return {part: weight for part, weight in weights.items() if weight > 0}

    @property
    def window_weight(self) -> float:
        """The weight, in a box search, of the best window's colour and texture similarity."""
        return _WINDOW_WEIGHT * self.parts.get("overall", 0) if self.method == "default" else 0

    def ranker(
        self, query: Signatures, liked: Signatures | None = None, unliked: Signatures | None = None
    ) -> Ranker:
        """Return a ranker for the ``query`` signature and any relevance feedback."""
        ranker_class = _RegionRanker if self.method == "paper" else _EmbeddingRanker
        feedback = [np.empty(0, query.dtype) if rows is None else rows for rows in (liked, unliked)]
        return ranker_class(self, query, *feedback)


class Ranker(Protocol):
    """Computes scores from 0 to 1 in two passes. The second pass never lowers a score."""

    def score_candidates(self, signatures: Signatures) -> Floats:
        """Score each image independently."""

    def rerank_shortlist(self, shortlist: Signatures) -> Floats:
        """Score the top results of the first pass jointly."""


def score_chunks(ranker: Ranker, chunks: Iterable[Signatures]) -> Floats:
    """Score all signatures in ``chunks`` with both passes, keeping only the shortlist in memory."""
    scores, top_indices = np.empty(0), np.empty(0, np.intp)
    shortlist: list[Signatures] = []
    for chunk in chunks:
        contenders = np.append(top_indices, len(scores) + np.arange(len(chunk)))
        scores = np.append(scores, ranker.score_candidates(chunk))
        selected = select_top_indices(scores[contenders], SHORTLIST_SIZE)
        # Joining bytes is faster than np.concatenate, which copies records field by field.
        joined = read_signatures((rows.tobytes() for rows in (*shortlist, chunk)), chunk.dtype)
        top_indices, shortlist = contenders[selected], [joined.take(selected)]
    if len(top_indices):
        scores[top_indices] = ranker.rerank_shortlist(*shortlist)
    return scores


def select_top_indices(scores: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return the indices of the ``count`` highest ``scores``, highest first.

    >>> select_top_indices(np.array([0.2, 0.9, 0.5]), 2)
    array([1, 2])
    """
    return np.argsort(-scores, kind="stable")[:count]


def _make_whitening_scales(dimension: int) -> Floats:
    return np.arange(4, 4 + dimension, dtype=np.float32) ** _WHITENING_EXPONENT


class _EmbeddingRanker:
    """Ranks by cosine distance, reduced by category, group and neighbour graph boosts."""

    def __init__(self, ranking: Ranking, query: Signatures, liked: Signatures, unliked: Signatures):
        self._ranking, self._query = ranking, query
        self._positives = np.vstack([self._compute_vectors(query), self._compute_vectors(liked)])
        self._negatives = self._compute_vectors(unliked)
        self._examples = np.vstack([self._positives, self._negatives])
        self._direction = fit_query_direction(self._positives, self._negatives)

    def score_candidates(self, signatures: Signatures) -> Floats:
        return self._compute_scores(signatures, self._compute_label_boost(signatures, "category"))

    def rerank_shortlist(self, shortlist: Signatures) -> Floats:
        vectors = self._compute_vectors(shortlist)
        boost = self._compute_label_boost(shortlist, "category")
        # The examples are nodes of the graph already.
        is_new = (vectors @ self._examples.T).max(axis=1) < _IDENTICAL_COSINE
        if self._ranking.diffusion and is_new.sum() >= _MIN_RERANK_COUNT:
            candidates = vectors[is_new]
            diffusion = compute_diffusion_scores(self._positives, self._negatives, candidates)
            if len(self._examples) > 1:
                boost[is_new] += _FEEDBACK_DIFFUSION_BOOST * diffusion
            else:
                group_boost = self._compute_label_boost(shortlist, "group")[is_new]
                boost[is_new] += _DIFFUSION_BOOST * diffusion * (1 + group_boost)
                distinctiveness = _compute_distinctiveness(self._direction, candidates)
                boost[is_new] += _DISTINCTIVENESS_BOOST * distinctiveness
        return self._compute_scores(shortlist, boost)

    def _compute_vectors(self, signatures: Signatures) -> Floats:
        parts = []
        for part, weight in self._ranking.parts.items():
            whitened = signatures[part] * _make_whitening_scales(signatures[part].shape[-1])
            parts.append(normalise_rows(whitened) * weight**0.5)
        return np.concatenate(parts, axis=-1)

    def _compute_cosines(self, signatures: Signatures) -> Floats:
        """Return cosines with the query direction and each example, without normalising a copy."""
        targets = np.vstack([self._direction, self._examples]).T
        cosines = np.zeros((len(signatures), targets.shape[1]), np.float32)
        for part, weight in self._ranking.parts.items():
            rows = signatures[part].astype(np.float32)
            scales = _make_whitening_scales(rows.shape[1])
            part_targets, targets = np.split(targets, [rows.shape[1]])
            products = rows @ (part_targets * scales[:, None])
            squares = np.square(rows, out=rows) @ np.square(scales)
            cosines += products * np.sqrt(weight / (squares + 1e-20))[:, None]
        return cosines

    def _compute_label_boost(self, signatures: Signatures, field: str) -> Floats:
        """Return the boost for sharing the query's ``field``, "group" or "category"."""
        # Feedback, or a bias to colour or shape, specifies the target better than a category.
        is_default_query = self._ranking.colour == 0.5 and len(self._examples) == 1
        if not (is_default_query and self._ranking.categories) or self._query[field] == NO_CATEGORY:
            return np.zeros(len(signatures))
        key = f"{field}_probability"
        joint_probability = signatures[key] / 255 * (self._query[key] / 255)
        is_same = signatures[field] == self._query[field]
        return np.asarray(_LABEL_BOOSTS[field] * joint_probability * is_same)

    def _compute_scores(self, signatures: Signatures, boost: Floats) -> Floats:
        cosines = self._compute_cosines(signatures)
        distances = (1 - cosines[:, 0]).clip(0, 2) / 2
        is_identical = cosines[:, 1:] >= _IDENTICAL_COSINE
        # The cube root preserves the order and makes the scores easier to tell apart.
        scores = 1 - np.cbrt(distances / (1 + boost))
        scores[is_identical[:, len(self._positives) :].any(axis=1)] = 0
        scores[is_identical[:, : len(self._positives)].any(axis=1)] = 1
        return np.asarray(scores)


class _RegionRanker:
    """Ranks the query's category first, and by Integrated Region Matching within each half."""

    def __init__(self, ranking: Ranking, query: Signatures, liked: Signatures, unliked: Signatures):
        self._ranking, self._query = ranking, query
        self._feedback_query: Floats | None = None
        if len(liked) or len(unliked):
            vectors = map(self._compute_vectors, (query, liked, unliked))
            self._feedback_query = apply_rocchio_feedback(*vectors)

    def score_candidates(self, signatures: Signatures) -> Floats:
        if self._feedback_query is None:
            query, regions = (
                Regions.from_records(rows["regions"]) for rows in (self._query, signatures)
            )
            distances = region_matching.compute_image_distances(
                query, regions, self._ranking.colour
            )
        else:
            differences = self._compute_vectors(signatures) - self._feedback_query
            distances = np.linalg.norm(differences, axis=1)
        scores = (1 - distances).clip(0, 1)
        if self._ranking.categories:
            is_same = get_category_or_group(signatures) == get_category_or_group(self._query)
            scores = (scores + is_same) / 2
        return np.asarray(scores)

    def rerank_shortlist(self, shortlist: Signatures) -> Floats:
        return self.score_candidates(shortlist)

    def _compute_vectors(self, signatures: Signatures) -> Floats:
        regions = Regions.from_records(signatures["regions"])
        return region_matching.compute_image_vectors(regions, self._ranking.colour)


def compute_diffusion_scores(positives: Floats, negatives: Floats, candidates: Floats) -> Floats:
    """Diffuse from ``positives`` over the mutual k-NN graph, with ``negatives`` as sinks.

    All arguments are unit rows. The scores (candidates,) are scaled so that the top 20 average 1.
    """
    nodes = np.concatenate([positives, negatives, candidates])
    example_count = len(positives) + len(negatives)
    # The allocator reuses one large buffer for the next query, but not four smaller ones.
    buffer = np.empty((4, len(nodes), len(nodes)), nodes.dtype)
    similarities, memberships, transposed, affinity = buffer
    # The copy avoids NumPy's symmetric product routine, which is slower here.
    memberships[:] = np.matmul(nodes, nodes.T.copy(), out=similarities)
    kth = -1 - min(_NEIGHBOUR_COUNT, 1 + len(nodes) // 10)
    memberships.partition(kth, axis=1)
    np.subtract(similarities, memberships[:, kth, None] - _RAMP_WIDTH / 2, out=memberships)
    memberships *= 1 / _RAMP_WIDTH
    transposed[:] = np.clip(memberships, 0, 1, out=memberships).T
    np.multiply(memberships, transposed, out=affinity)
    memberships += transposed
    memberships *= _NON_MUTUAL_WEIGHT
    affinity += memberships
    np.maximum(similarities, 0, out=similarities)
    for _ in range(3):
        affinity *= similarities
    np.fill_diagonal(affinity, 0)

    scales = 1 / np.sqrt(affinity.sum(axis=1) + 1e-6)
    scales[len(positives) : example_count] = 0
    mass = seeds = affinity[: len(positives)].sum(axis=0)
    for _ in range(_DIFFUSION_STEPS):
        mass = _DAMPING * scales * (affinity @ (scales * mass)) + (1 - _DAMPING) * seeds
    mass = mass[example_count:]
    return np.asarray(mass / (np.sort(mass)[-_NORMALISATION_COUNT:].mean() + 1e-12))


def _compute_distinctiveness(query: Floats, candidates: Floats) -> Floats:
    """Return each candidate's similarity in excess of the fifth best, after local whitening.

    Down-weighting the components that the candidates have in common promotes other views of the
    query's scene, which diffusion would rank among the rest of their class. The unit is the
    difference between the 5th and 100th similarities.
    """
    scales = (np.einsum("ij,ij->j", candidates, candidates) / len(candidates) + 1e-4) ** -0.25
    similarities = normalise_rows(candidates * scales) @ normalise_rows(query * scales)
    ranked = np.sort(similarities)[::-1][:_FAR_RANK]
    threshold = ranked[min(_NEAR_RANK, len(ranked)) - 1]
    return np.asarray(np.maximum(similarities - threshold, 0) / max(threshold - ranked[-1], 0.05))


def apply_rocchio_feedback(query: Floats, liked: Floats, unliked: Floats) -> Floats:
    """Return (query + 0.75·mean(liked) - 0.15·mean(unliked)) over the sum of the weights used.

    The division makes the result independent of the origin.

    >>> apply_rocchio_feedback(np.array([0.0]), np.array([[6.0], [8.0]]), np.empty((0, 1)))
    array([3.])
    """
    total, total_weight = query, 1.0
    for weight, rows in (0.75, liked), (-0.15, unliked):
        if len(rows):
            total, total_weight = total + weight * rows.mean(axis=0), total_weight + weight
    return total / total_weight


def fit_query_direction(positives: Floats, negatives: Floats) -> Floats:
    """Return the unit ridge regression weights that map ``positives`` to 1 and ``negatives`` to 0.

    Unlike Rocchio feedback, this discounts what the two sets have in common.

    >>> fit_query_direction(np.array([[0.6, 0.8]]), np.array([[0.0, 1.0]])).round(2)
    array([0.91, 0.41])
    """
    rows = np.concatenate([positives, negatives])
    targets = np.arange(len(rows)) < len(positives)
    direction = np.linalg.solve(rows @ rows.T + _FEEDBACK_RIDGE * np.eye(len(rows)), targets) @ rows
    return np.asarray(direction / (np.linalg.norm(direction) or 1), rows.dtype)
