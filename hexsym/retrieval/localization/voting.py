"""Hough-style voting: from a query's keypoints to candidate images with approximate transforms.

A hit is a stored code within the Hamming radius of a query code. It pairs two keypoint poses and
so implies a similarity transform. Hits on one image with consistent transforms pool their votes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.keypoints import (
    DESCRIPTOR_LENGTH,
    Keypoints,
    detect_keypoints,
    mirror_descriptors,
    pack_sign_codes,
    project_descriptors,
)
from hexsym.hexagonal.scale_space import Floats, Positions, compute_spacing
from hexsym.retrieval.descriptors.keypoints import LATTICE_CELL_COUNT, unpack_payloads
from hexsym.retrieval.index.filters import is_member
from hexsym.retrieval.localization import geometry
from hexsym.retrieval.localization.geometry import Matrix, Size

if TYPE_CHECKING:
    from hexsym_index import CodeIndex


KEY_BITS = 24
"""Leading bits of a code that select its hash bucket."""

_FLIPPABLE_BITS = 6
"""Number of least reliable key bits that multi-probe lookup may flip."""

_DESCRIPTOR_NOISE = 0.1
"""Scale of the variation of a descriptor value between copies of a patch."""

_HAMMING_RADIUS = 9
"""Maximum Hamming distance between a hit and the probed code."""

_MAX_BUCKET_POSTINGS = 32
"""Postings read per bucket. More common patches are uninformative and must not cost more."""

_WIDE_KEY_BITS, _MAX_WIDE_POSTINGS = 21, 192
"""Wider buckets for a single query, which may be a small crop with few true hits. The store reads
2,045 codes at a time, so they cost little more.
"""

_CHANCE_DISTANCE = 0.11
"""Weighted fraction of differing bits at which a hit's weight reaches 0."""

_MAX_HIT_COUNT = 3000
_MAX_HITS_PER_IMAGE = 32
_MAX_RESOLVED_HITS = 1500
"""Best hits of a single query whose image ids are read. A million images give 100,000 by chance."""


@dataclass(frozen=True)
class Scales:
    """Pyramid levels, in fifths of an octave above the finest stored, and keypoints per level."""

    levels: Sequence[float]
    keypoint_count: int


COARSE_SCALES = Scales(range(5, 18), 70)
"""For a query that shows between 1/25 of its source and all of it."""

FINE_SCALES = Scales(range(5), 160)
"""For a query that contains more than its source, such as a border and a caption."""

TILTED_SCALES = Scales(range(2, 13), 70)
"""For a simulated tilt of a photographed print, which shows about all of its source."""


@dataclass(frozen=True)
class Proposal:
    """A candidate source image with an approximate transform.

    Attributes:
        votes: Sum of the weights, each at most 1, of the consistent hits.
        is_well_supported: Whether there are enough hits for an accuracy of about one cell.
        matrix: Transform from query pixels to spacings of the image's finest lattice.
    """

    image_id: int
    votes: float
    is_well_supported: bool
    matrix: Matrix

    def to_pixels(self, size: Size) -> Matrix:
        """Return the transform from query pixels to the pixels of the image resized to ``size``."""
        spacing = compute_spacing(size, LATTICE_CELL_COUNT)
        return np.asarray(geometry.make_scaling(spacing, spacing) @ self.matrix)


@dataclass(frozen=True)
class Probes:
    """A query's patches and the codes to look up for them.

    Attributes:
        values: (n, 64) projections. Signs are code bits, and magnitudes their reliability.
        positions, poses: (n,) complex, in query pixels; conjugated where ``mirrored``.
        rows, codes: (m,) the patch index of each code, and the code.
    """

    values: Floats
    positions: Positions
    poses: Positions
    mirrored: NDArray[np.bool_]
    rows: NDArray[np.intp]
    codes: NDArray[np.uint64]


@dataclass(frozen=True)
class _Hits:
    """Matched keypoint pairs. For a mirrored match, the query's points and poses are conjugated."""

    groups: NDArray[np.int64]
    """2 × the image's id, plus 1 if mirrored."""
    weights: Floats
    points: Positions
    targets: Positions
    poses: Positions
    target_poses: Positions

    def __getitem__(self, indices: NDArray[np.intp]) -> _Hits:
        return _Hits(*(getattr(self, field.name)[indices] for field in fields(self)))


def detect_query_keypoints(grey: Floats, scales: Scales = COARSE_SCALES) -> Keypoints:
    """Detect keypoints at five levels per octave, so that one is within 7% of a stored level."""
    finest_spacing = compute_spacing(grey.shape, LATTICE_CELL_COUNT)
    spacings = [finest_spacing * 2 ** (level / 5) for level in scales.levels]
    return detect_keypoints(grey, spacings, [scales.keypoint_count] * len(spacings))


def make_probes(
    keypoints: Keypoints, probe_count: int, *, include_mirrored: bool = True, bits: int = KEY_BITS
) -> Probes:
    """Return the ``probe_count`` most probable codes of ``keypoints`` and their reflections."""
    values, positions, poses = keypoints.descriptors, keypoints.positions, keypoints.poses
    if include_mirrored:
        values = np.concatenate([values, mirror_descriptors(values)])
        positions, poses = (np.concatenate([part, part.conj()]) for part in (positions, poses))
    values, mirrored = project_descriptors(values), np.arange(len(values)) >= len(keypoints)
    rows, codes = generate_probe_codes(values, probe_count, bits)
    return Probes(values, positions, poses, mirrored, rows, codes)


def make_stored_probes(
    codes: NDArray[np.uint64], payloads: NDArray[np.uint32], size: Size
) -> Probes:
    """Convert an indexed image's coarse postings to probes, in pixels at ``size``."""
    positions, poses = unpack_payloads(payloads)
    is_coarse = np.abs(poses) > 1.5
    signs = _unpack_bits(codes[is_coarse]) * np.float32(2) - 1
    # A code has the signs of a descriptor and of its Hadamard transform, which is self-inverse.
    # Together they approximate the descriptor well enough to mirror it.
    inverted = project_descriptors(signs[:, DESCRIPTOR_LENGTH:])[:, DESCRIPTOR_LENGTH:]
    descriptors = 0.6 * signs[:, :DESCRIPTOR_LENGTH] + 0.4 * inverted.clip(-1.4, 1.4)
    values = np.concatenate([signs, project_descriptors(mirror_descriptors(descriptors))])
    spacing = compute_spacing(size, LATTICE_CELL_COUNT)
    positions, poses = positions[is_coarse] * spacing, poses[is_coarse] * spacing
    positions, poses = (np.concatenate([part, part.conj()]) for part in (positions, poses))
    rows = np.arange(len(values))
    return Probes(values, positions, poses, rows >= len(signs), rows, pack_sign_codes(values))


def propose_sources(
    keypoints: Keypoints,
    index: CodeIndex,
    probe_count: int,
    allowed_ids: NDArray[np.intp] | None = None,
) -> Iterator[Proposal]:
    """Probe ``probe_count`` buckets, and yield proposals by descending votes.

    With ``allowed_ids`` (sorted), hits on other images are discarded before any limit applies.
    """
    if not len(keypoints):
        return
    query = make_probes(keypoints, probe_count, bits=_WIDE_KEY_BITS)
    neighbours = index.glance(
        query.codes, bits=_WIDE_KEY_BITS, radius=_HAMMING_RADIUS, limit=_MAX_WIDE_POSTINGS
    )
    rows = query.rows[neighbours.rows]
    weights = _compute_hit_weights(query.values, rows, neighbours.codes)
    best_hits = np.flatnonzero(weights)
    if allowed_ids is not None and len(best_hits):
        best_hits, matches = neighbours.identify(best_hits)
        best_hits = best_hits[is_member(allowed_ids, matches.owners)]
    if len(best_hits) > _MAX_RESOLVED_HITS:
        order = np.argpartition(-weights[best_hits], _MAX_RESOLVED_HITS)
        best_hits = best_hits[order[:_MAX_RESOLVED_HITS]]
    best_hits, matches = neighbours.identify(best_hits)
    if len(best_hits):
        groups = 2 * matches.owners.astype(np.int64) + query.mirrored[rows[best_hits]]
        # The cube root lets a few consistent, moderate hits outvote one perfect chance hit.
        votes = np.cbrt(weights[best_hits])
        hits = _select_hits(query, rows[best_hits], votes, groups, matches.payloads)
        yield from _count_votes(hits, min_votes=0)


def propose_sources_batch(
    queries: Sequence[Probes], index: CodeIndex, excluded_ids: list[int] | None, min_votes: float
) -> Iterator[Iterator[Proposal]]:
    """Yield an iterator of proposals for each of ``queries``, using one index lookup for all.

    ``excluded_ids`` has one image id per query, whose hits are ignored.
    """
    codes = np.concatenate([query.codes for query in queries])
    matches = index.probe(codes, bits=KEY_BITS, radius=_HAMMING_RADIUS, limit=_MAX_BUCKET_POSTINGS)
    starts = np.cumsum([0, *(len(query.codes) for query in queries)])
    boundaries = matches.rows.searchsorted(starts)
    for query_index, query in enumerate(queries):
        hit_indices = np.arange(boundaries[query_index], boundaries[query_index + 1])
        if excluded_ids is not None:
            hit_indices = hit_indices[matches.owners[hit_indices] != excluded_ids[query_index]]
        rows = query.rows[matches.rows[hit_indices] - starts[query_index]]
        weights = _compute_hit_weights(query.values, rows, matches.codes[hit_indices])
        groups = 2 * matches.owners[hit_indices].astype(np.int64) + query.mirrored[rows]
        _, group_indices = np.unique(groups, return_inverse=True)
        weights[np.bincount(group_indices, weights)[group_indices] < min_votes] = 0
        if weights.any():
            hits = _select_hits(query, rows, weights, groups, matches.payloads[hit_indices])
            yield _count_votes(hits, min_votes)
        else:
            yield iter(())


def _count_votes(hits: _Hits, min_votes: float) -> Iterator[Proposal]:
    """Test each hit as a seed against its group, and propose the best seed of each group."""
    starts = np.searchsorted(hits.groups, hits.groups)
    sizes = np.searchsorted(hits.groups, hits.groups, side="right") - starts
    ends = np.cumsum(sizes)
    seeds = np.repeat(np.arange(len(sizes)), sizes)
    partners = np.arange(ends[-1]) - np.repeat(ends - sizes - starts, sizes)
    is_consistent = _test_consistency(hits, seeds, partners)
    votes = np.bincount(seeds, is_consistent * hits.weights[partners])
    order = np.lexsort((-votes, hits.groups))
    best_seeds = order[starts == np.arange(len(starts))]
    for seed in best_seeds[np.argsort(-votes[best_seeds], kind="stable")]:
        if votes[seed] < min_votes:
            return
        pairs = slice(ends[seed] - sizes[seed], ends[seed])
        image_id, mirrored = divmod(int(hits.groups[seed]), 2)
        inliers = partners[pairs][is_consistent[pairs]]
        matrix = geometry.make_similarity(*_fit_transform(hits[inliers]), mirrored=bool(mirrored))
        yield Proposal(image_id, float(votes[seed]), len(inliers) >= 5, matrix)


def generate_probe_codes(
    values: Floats, probe_count: int, bits: int = KEY_BITS
) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """Return (rows of ``values``, codes) of the ``probe_count`` most probable ``bits``-bit keys.

    This is multi-probe LSH, in which a bit flips with odds exp(-|value| / _DESCRIPTOR_NOISE).
    """
    log_odds = np.abs(values[:, :bits]) / np.float32(_DESCRIPTOR_NOISE)
    unreliable_bits = np.argsort(log_odds, axis=1)[:, :_FLIPPABLE_BITS]
    flips = np.arange(2**_FLIPPABLE_BITS)[:, None] >> np.arange(_FLIPPABLE_BITS) & 1
    costs = np.take_along_axis(log_odds, unreliable_bits, axis=1) @ flips.T.astype(np.float32)
    costs += np.log1p(np.exp(-np.minimum(log_odds, 20))).sum(axis=1, keepdims=True)
    probe_count = min(probe_count, costs.size)
    cheapest = np.argpartition(costs, probe_count - 1, axis=None)[:probe_count]
    rows, flip_indices = np.divmod(cheapest, len(flips))
    masks = flips[flip_indices].astype(np.uint64) << (63 - unreliable_bits[rows]).astype(np.uint64)
    return rows, pack_sign_codes(values)[rows] ^ masks.sum(axis=1)


def _select_hits(
    query: Probes,
    rows: NDArray[np.intp],
    weights: Floats,
    groups: NDArray[np.int64],
    payloads: NDArray[np.uint32],
) -> _Hits:
    """Return the highest-weighted hits, sorted by group, with at most one per stored keypoint."""
    selected = np.flatnonzero(weights > 0)
    selected = selected[np.argsort(-weights[selected], kind="stable")]
    keypoint_keys = groups[selected].astype(np.uint64) << 32 | payloads[selected]
    selected = selected[_count_previous_occurrences(keypoint_keys) == 0]
    ranks_in_group = _count_previous_occurrences(groups[selected])
    selected = selected[ranks_in_group < _MAX_HITS_PER_IMAGE][:_MAX_HIT_COUNT]
    selected = selected[np.argsort(groups[selected], kind="stable")]

    points, poses = query.positions[rows[selected]], query.poses[rows[selected]]
    targets, target_poses = unpack_payloads(payloads[selected])
    return _Hits(groups[selected], weights[selected], points, targets, poses, target_poses)


def _compute_hit_weights(
    values: Floats, rows: NDArray[np.intp], codes: NDArray[np.uint64]
) -> Floats:
    """Weight hits by reliability-weighted Hamming similarity, discounting frequent patches."""
    # With 4-bit reliabilities, the weighted Hamming distance is a sum of four popcounts.
    levels = np.rint(10 * np.minimum(np.abs(values), 1.5)).astype(np.uint8)
    differing_bits, sums = pack_sign_codes(values)[rows] ^ codes, np.zeros(len(rows), np.float32)
    for bit in 1, 2, 4, 8:
        bit_plane = pack_sign_codes(levels & bit)[rows]
        sums += np.bitwise_count(differing_bits & bit_plane) * np.float32(bit)
    distances = sums / np.maximum(levels.sum(axis=1, dtype=np.float32), 1)[rows]
    similarities = np.maximum(1 - distances / _CHANCE_DISTANCE, 0) ** 2
    competing_similarity = np.bincount(rows, similarities, len(values))[rows] - similarities
    return np.asarray(similarities / np.sqrt(1 + competing_similarity), np.float32)


def _unpack_bits(codes: NDArray[np.uint64]) -> NDArray[np.uint8]:
    return np.unpackbits(codes.astype(">u8").view(np.uint8).reshape(-1, 8), axis=1)


def _count_previous_occurrences(keys: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return, for each of ``keys``, the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _test_consistency(
    hits: _Hits, seeds: NDArray[np.intp], partners: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return whether each partner's position, rotation and scale fit its seed's transform."""
    factors = hits.target_poses / hits.poses
    factor = factors[seeds]
    offset = factor * (hits.points[partners] - hits.points[seeds])
    position_error = np.abs(hits.targets[seeds] + offset - hits.targets[partners])
    is_near = position_error <= 1.5 * np.abs(hits.target_poses)[partners] + 0.22 * np.abs(offset)
    return np.asarray(is_near & (np.abs(factors[partners] - factor) <= 0.4 * np.abs(factor)))


def _fit_transform(hits: _Hits) -> tuple[complex, complex]:
    """Fit a similarity transform to ``hits``, then refit it without the outliers."""
    points = np.stack([hits.points - 2 * hits.poses, hits.points + 2 * hits.poses])
    targets = np.stack([hits.targets - 2 * hits.target_poses, hits.targets + 2 * hits.target_poses])
    factor, shift = geometry.fit_similarity(points, targets)
    errors = np.abs(factor * hits.points + shift - hits.targets)
    is_inlier = errors <= 1.5 * errors.mean() + 0.5
    return geometry.fit_similarity(points[:, is_inlier], targets[:, is_inlier])
