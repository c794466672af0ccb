"""Multi-index hashing (Norouzi, Punjani and Fleet, 2012).

With m hash tables, step t probes table t mod m, at the buckets whose key differs from the query's
in exactly t // m bits. A code missed by steps 0 to t differs in more than t bits. A key is the
leading bits of a table's substring; its length depends on the number of codes.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hexsym_index.segments import (
    BLOCK_POSTINGS,
    Indices,
    Segment,
    Storage,
    Words,
    compute_addresses,
    rotate_codes,
)

Distances = NDArray[np.uint8]

BUCKET_COST = 100.0
"""The time to locate a bucket in a segment, in units of the time to scan one code."""
CANDIDATE_COST = 4.0
"""The time per code in a bucket of average size. Queries tend to hit the larger buckets."""
BLOCK_COST = 8_000.0
"""The time to read a block, which the queries of a step share."""
STEP_COST = 200_000.0
"""The fixed time of a step."""

WINDOW_BLOCKS = 64
_CHUNK_SIZE = 2**16
"""Number of comparisons at a time, chosen so that the temporaries fit the CPU cache."""
_MAX_STRIP_WIDTH = 128
_PROBE_BATCH_SIZE = 2**18
MAX_PENDING_HITS = 2**14
"""Number of hits that a search accumulates before it prunes them to the nearest."""
MAX_FIRST_TABLE_HITS = 200_000
"""Limit for :meth:`Search.probe_first_table`, which then drops the queries with the most hits."""


@dataclass(frozen=True)
class Matches:
    """Search results, as flat arrays sorted by row, distance, owner and payload.

    ``rows`` is the index of each match's query, and ``distances`` its Hamming distance.
    """

    rows: Indices
    distances: Distances
    codes: Words
    owners: NDArray[np.uint32]
    payloads: NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.rows)


class Hits(NamedTuple):
    """Postings near the queries in ``rows``. Codes are rotated as in their hash table."""

    rows: Indices
    codes: Words
    tags: Words
    """Addresses, until :meth:`Storage.read_tags` has resolved them."""

    def select(self, mask: NDArray[np.bool_]) -> Hits:
        return Hits(self.rows[mask], self.codes[mask], self.tags[mask])


class Probes(NamedTuple):
    """Sorted buckets to probe: for each query in ``rows``, the leading ``bits`` bits of a key."""

    keys: Words
    rows: Indices
    bits: int


class Search:
    """The state of a search for the ``k`` nearest postings within ``radius`` of each query."""

    def __init__(self, storage: Storage, queries: Words, radius: int, k: int | None) -> None:
        self.storage, self._queries, self._k = storage, queries, k
        self._table_count = storage.header.table_count
        self._load_segments = functools.cache(storage.load_segments)
        self._radii = np.full(len(queries), min(radius, 64), np.uint8)
        self._hits = [Hits(np.empty(0, np.intp), queries[:0], queries[:0])]
        self._pending_count = 0

    def find_exact(self) -> Matches:
        """Probe until no nearer code can remain, or until a linear scan is cheaper."""
        posting_count = self.storage.header.posting_count
        bits = min(64 // self._table_count, max(1, posting_count.bit_length() - 6))
        step = 0
        while posting_count and len(rows := np.flatnonzero(self._radii >= step)):
            flips = step // self._table_count
            if flips > bits or self._is_scan_cheaper(step, len(rows), bits):
                for hits in self._scan(rows):
                    self._add_hits(hits, step, bits)
                break
            masks = _make_flip_masks(bits, flips)
            batch = max(1, _PROBE_BATCH_SIZE // len(masks))
            for start in range(0, len(rows), batch):
                self._probe_table(step, rows[start : start + batch], masks, bits)
            self._prune()
            step += 1
        return self._collect_matches()

    def _scan(self, rows: Indices) -> Iterator[Hits]:
        """Yield all the postings within the radius of each query in ``rows``, by a linear scan."""
        step = _CHUNK_SIZE // BLOCK_POSTINGS
        for segment in self._load_segments(0):
            for start in range(0, len(segment), step):
                blocks = segment[start : start + step]
                codes = self.storage.read_codes(blocks)
                pairs = _compare_all(codes, rows, self._queries, self._radii)
                yield from _batch_hits(blocks, codes, pairs)

    def _is_scan_cheaper(self, step: int, query_count: int, bits: int) -> bool:
        posting_count, segments = self.storage.header.posting_count, self._load_segments(0)
        block_count = sum(map(len, segments))
        bucket_cost: float = BUCKET_COST * len(segments) + CANDIDATE_COST * posting_count / 2**bits

        def estimate_step_cost(step: int) -> float:
            bucket_count = query_count * math.comb(bits, step // self._table_count)
            read_cost = BLOCK_COST * min(bucket_count * len(segments), block_count)
            return STEP_COST + bucket_count * bucket_cost + read_cost

        # A radius search runs all its steps. A k-nearest search is assumed to need one more round.
        steps = [step] * self._table_count if self._k else range(step, int(self._radii.max()) + 1)
        scan_cost = query_count * posting_count + BLOCK_COST * block_count
        return sum(map(estimate_step_cost, steps)) > scan_cost

    def find_approximate(self, bits: int, limit: int) -> Matches:
        """Probe only each query's own buckets, reading at most ``limit`` codes of each."""
        rows, masks = np.arange(len(self._queries)), _make_flip_masks(bits, 0)
        for table in range(self._table_count):
            self._probe_table(table, rows, masks, bits, limit)
        return self._collect_matches()

    def probe_first_table(self, bits: int, limit: int) -> Hits:
        """Probe the first table only, reading one block per segment and no tags."""
        queries, batches = self._queries, self._hits
        probes = _make_probes(queries, np.arange(len(queries)), _make_flip_masks(bits, 0), bits)
        counts, is_retained = np.zeros(len(queries), np.intp), np.ones(len(queries), bool)
        for segment in self._load_segments(0):
            for hits in self._probe_buckets(segment, probes, queries, limit, one_block=True):
                batches.append(hits.select(is_retained[hits.rows]))
                counts += np.bincount(hits.rows, minlength=len(queries))
                if counts[is_retained].sum() > MAX_FIRST_TABLE_HITS:
                    order = np.argsort(counts)
                    is_retained[order] &= counts[order].cumsum() <= MAX_FIRST_TABLE_HITS * 3 // 4
                    for index, batch in enumerate(batches):
                        batches[index] = batch.select(is_retained[batch.rows])
        return Hits(*map(np.concatenate, zip(*batches, strict=True)))

    def _probe_table(
        self, step: int, rows: Indices, masks: Words, bits: int, limit: int | None = None
    ) -> None:
        table = step % self._table_count
        rotation = self.storage.get_rotation(table)
        queries = rotate_codes(self._queries, rotation)
        probes = _make_probes(queries, rows, masks, bits)
        for segment in self._load_segments(table):
            for hits in self._probe_buckets(segment, probes, queries, limit):
                self._add_hits(hits._replace(codes=rotate_codes(hits.codes, -rotation)), step, bits)

    def _probe_buckets(
        self,
        segment: Segment,
        probes: Probes,
        queries: Words,
        limit: int | None,
        one_block: bool = False,
    ) -> Iterator[Hits]:
        """Yield the postings in each bucket that are within its query's current radius.

        With ``limit``, only the ``limit`` postings of a bucket that sort nearest to its key are
        read. With ``one_block`` as well, only those in the block that covers the key.
        """
        keys, suffix_mask = probes.keys, np.uint64(2 ** (64 - probes.bits) - 1)
        lows, highs = keys & ~suffix_mask, keys | suffix_mask
        block_radius = 0 if one_block else limit and limit // BLOCK_POSTINGS + 1
        probe_indices, begins, ends = _find_block_ranges(segment, lows, highs, keys, block_radius)
        # Discard the blocks that no range covers, and process the rest in windows.
        edge_count = len(segment) + 1
        depth = np.bincount(begins, minlength=edge_count) - np.bincount(ends, minlength=edge_count)
        is_needed = depth.cumsum()[:-1] > 0
        ranks = np.concatenate([[0], is_needed.cumsum()])
        segment, begins, ends = segment[is_needed], ranks[begins], ranks[ends]
        boundaries = begins.searchsorted(np.arange(0, len(segment) + WINDOW_BLOCKS, WINDOW_BLOCKS))
        for window in map(slice, boundaries[:-1], boundaries[1:], strict=True):
            if window.start == window.stop:
                continue
            first, selected = begins[window.start], probe_indices[window]
            blocks = segment[first : ends[window].max()]
            offsets = np.concatenate([[0], blocks["count"].cumsum(dtype=np.intp)])
            padded = self.storage.read_codes(blocks, _MAX_STRIP_WIDTH)
            codes = padded[:-_MAX_STRIP_WIDTH]
            starts = np.maximum(codes.searchsorted(lows[selected]), offsets[begins[window] - first])
            stops = codes.searchsorted(highs[selected], "right")
            stops = np.minimum(stops, offsets[ends[window] - first])
            if limit is not None and len(overfull := np.flatnonzero(stops - starts > limit)):
                centred = codes.searchsorted(keys[selected[overfull]]) - limit // 2
                starts[overfull] = np.clip(centred, starts[overfull], stops[overfull] - limit)
                stops[overfull] = starts[overfull] + limit
            rows = probes.rows[selected]
            pairs = _compare_ranges(padded, starts, stops, rows, queries, self._radii)
            yield from _batch_hits(blocks, codes, pairs)

    def _add_hits(self, hits: Hits, step: int, bits: int) -> None:
        """Record the live hits that no earlier step can have found."""
        if step:
            differences = hits.codes ^ self._queries[hits.rows]
            is_new = np.ones(len(differences), bool)
            for table in range(self._table_count):
                key = rotate_codes(differences, self.storage.get_rotation(table)) >> (64 - bits)
                is_new &= np.bitwise_count(key).astype(np.intp) * self._table_count + table >= step
            hits = hits.select(is_new)
        tags, is_live = self.storage.read_tags(hits.tags)
        self._hits.append(hits._replace(tags=tags).select(is_live))
        self._pending_count += len(hits.rows)
        if self._pending_count > max(MAX_PENDING_HITS, len(self._hits[0].rows)):
            self._prune()

    def _prune(self) -> None:
        """Retain each query's ``k`` nearest hits, and reduce its radius to the farthest of them."""
        if self._k is None or not self._pending_count:
            return
        rows, codes, tags = map(np.concatenate, zip(*self._hits, strict=True))
        distances = np.bitwise_count(codes ^ self._queries[rows])
        counts = np.bincount(rows * 65 + distances, minlength=65 * len(self._queries))
        is_below_k = counts.reshape(-1, 65).cumsum(axis=1) < self._k
        np.minimum(self._radii, is_below_k.sum(axis=1).astype(np.uint8), out=self._radii)
        inside = np.flatnonzero(distances <= self._radii[rows])
        order = inside[_argsort_hits(rows[inside], distances[inside], tags[inside], codes[inside])]
        ranks = np.arange(len(order)) - rows[order].searchsorted(rows[order])
        selected = order[ranks < self._k]
        self._hits, self._pending_count = [Hits(rows[selected], codes[selected], tags[selected])], 0

    def _collect_matches(self) -> Matches:
        self._prune()
        rows, codes, tags = map(np.concatenate, zip(*self._hits, strict=True))
        distances = np.bitwise_count(codes ^ self._queries[rows])
        order = _argsort_hits(rows, distances, tags, codes)
        return Matches(rows[order], distances[order], codes[order], *split_tags(tags[order]))


def split_tags(tags: Words) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Split tags into owners and payloads."""
    return (tags >> np.uint64(32)).astype(np.uint32), tags.astype(np.uint32)


def _argsort_hits(rows: Indices, distances: Distances, tags: Words, codes: Words) -> Indices:
    """Argsort by the four keys. One packed key orders nearly all hits, much faster than lexsort."""
    groups = (65 * rows + distances).astype(np.uint64)
    bits = int(groups.max(initial=1)).bit_length()
    keys = groups << np.uint64(64 - bits) | tags >> np.uint64(bits)
    order = np.argsort(keys)
    is_tied = np.zeros(len(order), bool)
    is_tied[1:] = np.diff(keys[order]) == 0
    is_tied[:-1] |= is_tied[1:]
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort((codes[tied], tags[tied], groups[tied]))]
    return order


def _make_flip_masks(bits: int, flips: int) -> Words:
    """Return every word with ``flips`` of its leading ``bits`` bits set, and no others."""
    masks = np.zeros(1, np.uint64)
    single_bits = np.uint64(1) << np.arange(64 - bits, 64, dtype=np.uint64)
    for _ in range(flips):
        masks = np.concatenate([masks[masks < bit] | bit for bit in single_bits])
    return masks


def _make_probes(queries: Words, rows: Indices, masks: Words, bits: int) -> Probes:
    keys = (queries[rows, None] ^ masks).ravel()
    order = np.argsort(keys)
    return Probes(keys[order], rows[order // len(masks)], bits)


def _find_block_ranges(
    segment: Segment, lows: Words, highs: Words, keys: Words, block_radius: int | None
) -> tuple[Indices, Indices, Indices]:
    """Return the block ranges to read, in order: each one's probe index, first block and end."""
    lasts = np.ascontiguousarray(segment["last"])
    begins = lasts.searchsorted(lows)
    ends = np.ascontiguousarray(segment["first"]).searchsorted(highs, "right")
    if block_radius is not None:
        key_blocks = lasts.searchsorted(keys)
        begins = np.maximum(begins, key_blocks - block_radius)
        ends = np.minimum(ends, key_blocks + block_radius + 1)
    probe_indices = np.flatnonzero(begins < ends)
    begins, ends = begins[probe_indices], ends[probe_indices]
    if block_radius is not None or (ends - begins).max(initial=0) <= WINDOW_BLOCKS:
        return probe_indices, begins, ends
    ranges, begins = _split_ranges(begins, ends, WINDOW_BLOCKS)
    order = np.argsort(begins)
    ranges, begins = ranges[order], begins[order]
    return probe_indices[ranges], begins, np.minimum(ends[ranges], begins + WINDOW_BLOCKS)


def _split_ranges(starts: Indices, stops: Indices, width: int) -> tuple[Indices, Indices]:
    """Split ranges into pieces of at most ``width``. Return each piece's range index and start."""
    counts = np.maximum(stops - starts + width - 1, 0) // width
    ranges = np.repeat(np.arange(len(counts)), counts)
    origins = starts - width * (counts.cumsum() - counts)
    return ranges, origins[ranges] + np.arange(0, width * len(ranges), width)


def _compare_ranges(
    padded: Words, starts: Indices, stops: Indices, rows: Indices, queries: Words, radii: Distances
) -> Iterator[tuple[Indices, Indices]]:
    """Yield (query rows, code indices) for the codes in each range within the query's radius."""
    # Copying fixed-width strips, with some excess, is far faster than gathering single codes.
    sizes = np.maximum(stops - starts, 0)
    shift = int(np.clip(np.log2(4 * np.sqrt(sizes.mean()) + 1), 2, np.log2(_MAX_STRIP_WIDTH)))
    width = 1 << shift
    strips = sliding_window_view(padded, width)
    totals, step = sizes.cumsum(), 16 * _CHUNK_SIZE
    boundaries = totals.searchsorted(np.arange(0, totals[-1] + step, step), "right")
    for part in map(slice, boundaries[:-1], boundaries[1:], strict=True):
        ranges, origins = _split_ranges(starts[part], stops[part], width)
        query_rows, ends = rows[part][ranges], stops[part][ranges]
        for start in range(0, len(origins), _CHUNK_SIZE // width):
            chunk = slice(start, start + _CHUNK_SIZE // width)
            differences = strips[origins[chunk]]
            differences ^= queries[query_rows[chunk], None]
            hits = np.flatnonzero(np.bitwise_count(differences) <= radii[query_rows[chunk], None])
            pieces = start + (hits >> shift)
            indices = origins[pieces] + (hits & width - 1)
            inside = indices < ends[pieces]
            yield query_rows[pieces[inside]], indices[inside]


def _compare_all(
    codes: Words, rows: Indices, queries: Words, radii: Distances
) -> Iterator[tuple[Indices, Indices]]:
    step = max(1, _CHUNK_SIZE // len(codes))
    for start in range(0, len(rows), step):
        query_rows = rows[start : start + step]
        distances = np.bitwise_count(codes ^ queries[query_rows, None])
        hits = np.flatnonzero(distances <= radii[query_rows, None])
        yield query_rows[hits // len(codes)], hits % len(codes)


def _batch_hits(
    blocks: Segment, codes: Words, pairs: Iterator[tuple[Indices, Indices]]
) -> Iterator[Hits]:
    """Group (query rows, code indices) into batches large enough to amortise reading the tags."""
    while True:
        batch, size = [], 0
        while size < _CHUNK_SIZE and (pair := next(pairs, None)):
            batch.append(pair)
            size += len(pair[0])
        if not size:
            return
        rows, indices = map(np.concatenate, zip(*batch, strict=True))
        yield Hits(rows, codes[indices], compute_addresses(blocks, indices))
