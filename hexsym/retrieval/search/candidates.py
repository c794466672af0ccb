"""Candidate selection for ranking, from the inverted file and the multi-index hash."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hexsym.retrieval.descriptors.records import Signatures
from hexsym.retrieval.index.filters import get_unique_ids, is_member
from hexsym.retrieval.index.inverted_file import Entries, InvertedFile
from hexsym.retrieval.index.view import View
from hexsym.retrieval.search.rankers import SHORTLIST_SIZE, Ranker, Ranking, select_top_indices

if TYPE_CHECKING:
    from hexsym_index import Matches


_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_SQRT = 2000, 20
_ENTRIES_PER_CANDIDATE = 6
"""With 3, a box query in a million images retained only 93% of its exact top 20."""
_HAMMING_RADIUS, _MAX_BUCKET_CODES = 12, 64
"""The Hamming radius of a near-duplicate's code, and the codes read per hash bucket."""
_REGION_RADIUS = 22
"""The Hamming radius of a similar region's code. Unrelated codes differ in 32 ± 4 bits."""


def compute_candidate_count(image_count: int) -> int:
    """Return the number of candidates to select, which grows as the square root of ``image_count``.

    >>> compute_candidate_count(1_000), compute_candidate_count(100_000)
    (2000, 6324)
    """
    return max(_MIN_CANDIDATE_COUNT, int(_CANDIDATES_PER_SQRT * math.sqrt(image_count)))


def select_candidates(
    view: View,
    query: Signatures,
    ranking: Ranking,
    ranker: Ranker,
    count: int,
    depth: int,
    allowed_ids: NDArray[np.intp] | None = None,
) -> NDArray[np.intp]:
    """Return the sorted ids of images that may rank in the top ``depth``. Needs an inverted file.

    The paper's method takes the ``count`` images whose region codes best match those
    of ``query``. The default method takes the best entries of the inverted lists whose centroids
    rank highest. It adds near matches from the hash, because a label can assign a near-duplicate
    to a distant list. Only ``allowed_ids``, if given, are returned or count towards a limit.
    """
    if ranking.method == "paper":
        codes = query["region_codes"][query["regions"]["area"] > 0]
        return get_unique_ids(
            _select_by_votes(_match_regions(view, codes, count), count, allowed_ids)
        )

    inverted_file = InvertedFile(view.txn, view.state)
    deleted_ids = np.sort(inverted_file.read_deleted_ids())
    shortlist_size = max(SHORTLIST_SIZE, depth) + depth
    shortlists = []
    for part, weight in ranking.parts.items():
        ids, scores = [], []
        remaining_entries = _ENTRIES_PER_CANDIDATE * count * weight**0.5
        for list_index in _order_lists(inverted_file.read_centroids(part), ranker):
            for chunk in inverted_file.read_list(part, list_index):
                if allowed_ids is not None:
                    chunk = chunk[is_member(allowed_ids, chunk["id"])]
                is_live = ~is_member(deleted_ids, chunk["id"])
                ids.append(chunk["id"][is_live])
                scores.append(ranker.score_candidates(chunk)[is_live])
                remaining_entries -= len(ids[-1])
            if remaining_entries <= 0:
                break
        best_indices = select_top_indices(np.concatenate(scores), shortlist_size)
        shortlists.append(np.concatenate(ids)[best_indices])
    codes = np.hstack([query[f"{part}_codes"] for part in ranking.parts]).ravel()
    near_matches = view.region_codes.probe(codes, radius=_HAMMING_RADIUS, limit=_MAX_BUCKET_CODES)
    shortlists.append(_select_by_votes(near_matches, SHORTLIST_SIZE, allowed_ids))
    return get_unique_ids(np.concatenate(shortlists))


def _match_regions(view: View, codes: NDArray[np.uint64], count: int) -> Matches:
    """Return the codes near region ``codes``, from hash buckets of about ``count`` codes each."""
    index = view.region_codes
    if view.state.ranking_version == 1:  # An exact search, which degenerates into a linear scan.
        return index.nearest(codes, count)
    bits = min(max(1, (len(index) // count).bit_length()), 64 // index.tables)
    return index.probe(codes, bits=bits, radius=_REGION_RADIUS, limit=count)


def _order_lists(centroids: Entries, ranker: Ranker) -> list[int]:
    """Interleave the lists' rankings by centroid, with stored and with full category confidence."""
    confident_centroids = centroids.copy()
    confident_centroids["category_probability"] = 255
    orders = [
        select_top_indices(ranker.score_candidates(entries), len(entries))
        for entries in (centroids, confident_centroids)
    ]
    return list(dict.fromkeys(np.stack(orders, axis=1).ravel().tolist()))


def _select_by_votes(
    matches: Matches, count: int, allowed_ids: NDArray[np.intp] | None
) -> NDArray[np.intp]:
    """Return the ``count`` ids with most votes. Votes decrease with Hamming distance."""
    image_ids = get_unique_ids(matches.owners)
    weights = matches.distances.max(initial=0) + 2 - matches.distances
    votes = np.bincount(np.searchsorted(image_ids, matches.owners), weights)
    if allowed_ids is not None:
        is_allowed = is_member(allowed_ids, image_ids)
        image_ids, votes = image_ids[is_allowed], votes[is_allowed]
    return image_ids[select_top_indices(votes, count)]
