"""The storage layout of a code index, and the incremental merging of its segments.

A *posting* is a code and a *tag*, ``owner << 32 | payload``. Each hash table holds every posting,
with the code rotated left until that table's substring leads. A hash table is a few *segments*,
each sorted by rotated code and divided into immutable *blocks*.

==============================  =========================================================
key (big-endian)                value (little-endian)
==============================  =========================================================
``h``                           the :class:`Header`: five uint64
``m`` table (uint8) part        the table's manifest: a :data:`BLOCK` for each block
``c`` block (uint64)            the block's rotated codes: uint64, ascending
``t`` block (uint64)            the block's tags: uint64
``d`` part                      deletions: a :data:`DELETION` each, by owner
``n`` owner >> 10 (uint32)      postings per owner: an :data:`OWNER_COUNT` each, by owner
==============================  =========================================================

A long array is split into parts (uint32, from 0) of a block's size, so that freed pages can be
reused by either.
"""

import dataclasses
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym_index.records import Transaction

Words = NDArray[np.uint64]
Indices = NDArray[np.intp]
Segment = NDArray[np.void]
"""The manifest rows of one segment, sorted by code."""

BLOCK_POSTINGS = 2045
"""With its checksum and LMDB's page header, a block fills 16 KiB."""

BLOCK = np.dtype(
    [("first", "<u8"), ("last", "<u8"), ("number", "<u8"), ("count", "<u4"), ("segment", "<u4")]
)
DELETION = np.dtype([("owner", "<u4"), ("before", "<u8")])
"""A tombstone: the owner's postings are deleted in the blocks numbered below ``before``."""
OWNER_COUNT = np.dtype([("owner", "<u4"), ("count", "<u8")])

MERGE_RATIO = 8
"""Minimum size ratio between consecutive segments."""
MERGE_STEP_BLOCKS = 8
"""Blocks merged per step. They overlap at most about ``MERGE_RATIO`` times as many."""

_HEADER = struct.Struct("<5Q")
_WRONG_SIZE_MESSAGE = "a block of codes is missing or has the wrong size"
_PART_BYTES = 8 * BLOCK_POSTINGS


@dataclasses.dataclass
class Header:
    """The counters of a code index."""

    table_count: int
    posting_count: int = 0
    next_block: int = 0
    deleted_count: int = 0
    """Postings deleted since the last purge began."""
    purge_before: int = 0
    """Blocks numbered below this must be rewritten without their deleted postings."""


def rotate_codes(codes: Words, bits: int) -> Words:
    """Rotate codes left, or right if ``bits`` is negative."""
    bits %= 64
    return codes << np.uint64(bits) | codes >> np.uint64(64 - bits) if bits else codes


def compute_addresses(blocks: Segment, indices: Indices) -> Words:
    """Return ``block number << 16 | index in the block`` for ``indices`` into the given blocks."""
    counts = blocks["count"].astype(np.intp)
    ends = counts.cumsum()
    block_indices = ends.searchsorted(indices, side="right")
    origins = (blocks["number"].astype(np.intp) << 16) - (ends - counts)
    return np.asarray(origins[block_indices] + indices, np.uint64)


class Storage:
    """Access to the records of one code index, valid for one operation."""

    def __init__(self, txn: Transaction, name: str, table_count: int) -> None:
        self._txn = txn
        self._records = txn.table(name)
        stored = self._records.get(b"h")
        if len(self._records) and len(stored or b"") != _HEADER.size:
            raise txn.damaged(f"table {name!r} is not a code index")
        self.header = Header(*_HEADER.unpack(stored)) if stored else Header(table_count)
        self.deletions = self._load_array(b"d", DELETION)

    def save_header(self) -> None:
        self._records.put(b"h", _HEADER.pack(*dataclasses.astuple(self.header)))

    def save_deletions(self, deletions: NDArray[np.void]) -> None:
        self.deletions = deletions
        self._save_arrays(b"d", [deletions])

    def get_rotation(self, table: int) -> int:
        """Return the number of bits by which codes are rotated left in hash table ``table``."""
        return 64 * table // self.header.table_count

    def load_segments(self, table: int) -> list[Segment]:
        """Return a hash table's segments, smallest first."""
        blocks = self._load_array(b"m" + table.to_bytes(), BLOCK)
        segments = np.split(blocks, np.flatnonzero(np.diff(blocks["segment"])) + 1)
        return sorted(filter(len, segments), key=_count_postings)

    def save_segments(self, table: int, segments: list[Segment]) -> None:
        # The largest come first, so that a change to a small one rewrites only the last parts.
        segments = sorted(filter(len, segments), key=_count_postings, reverse=True)
        for number, segment in enumerate(segments):
            segment["segment"] = number
        self._save_arrays(b"m" + table.to_bytes(), segments)

    def write_blocks(self, codes: Words, tags: Words) -> Segment:
        """Sort postings and store them as new blocks."""
        order = np.argsort(codes, kind="stable")
        starts = np.arange(0, len(codes), BLOCK_POSTINGS)
        stops = np.minimum(starts + BLOCK_POSTINGS, len(codes))
        blocks = np.zeros(len(starts), BLOCK)
        blocks["first"], blocks["last"] = codes[order[starts]], codes[order[stops - 1]]
        blocks["number"] = self.header.next_block + np.arange(len(starts))
        blocks["count"] = stops - starts
        self.header.next_block += len(starts)
        # All codes are written before all tags, since a search reads far more codes.
        for prefix, words in ((b"c", codes), (b"t", tags)):
            keys = _make_block_keys(prefix, blocks)
            for key, start, stop in zip(keys, starts, stops, strict=True):
                self._records.put(key, words[order[start:stop]].astype("<u8").tobytes())
        return blocks

    def read_blocks(self, blocks: Segment) -> tuple[Words, Words]:
        """Return the codes and tags of the live postings in ``blocks``."""
        codes, tags = self.read_codes(blocks), self._read_words(b"t", blocks)
        if not len(self.deletions):
            return codes, tags
        is_live = self._find_live(tags, np.repeat(blocks["number"], blocks["count"]))
        return codes[is_live], tags[is_live]

    def delete_blocks(self, blocks: Segment) -> None:
        for key in (*_make_block_keys(b"c", blocks), *_make_block_keys(b"t", blocks)):
            self._records.delete(key)

    def read_codes(self, blocks: Segment, padding: int = 0) -> Words:
        """Return the codes in ``blocks``, including deleted ones, followed by ``padding`` zeros."""
        return self._read_words(b"c", blocks, padding)

    def read_tags(self, addresses: Words) -> tuple[Words, NDArray[np.bool_]]:
        """Return the tags at ``addresses`` (see :func:`compute_addresses`), and which are live."""
        numbers, tags = addresses >> np.uint64(16), np.empty(len(addresses), np.uint64)
        order = np.argsort(numbers, kind="stable")
        bounds = [*np.flatnonzero(np.diff(numbers[order].astype(np.intp), prepend=-1)), len(order)]
        offsets = addresses[order].astype(np.uint16).astype(np.intp)
        for start, stop in itertools.pairwise(bounds):
            block = self._records.get(b"t" + int(numbers[order[start]]).to_bytes(8)) or b""
            try:
                tags[order[start:stop]] = np.frombuffer(block, "<u8").take(offsets[start:stop])
            except IndexError, ValueError:
                raise self._txn.damaged(_WRONG_SIZE_MESSAGE) from None
        return tags, self._find_live(tags, numbers)

    def _find_live(self, tags: Words, block_numbers: Words) -> NDArray[np.bool_]:
        """Return a mask of the postings, stored in ``block_numbers``, that are not deleted."""
        if not len(self.deletions):
            return np.ones(len(tags), bool)
        owners, deletions = (tags >> np.uint64(32)).astype(np.uint32), self.deletions
        tombstones = deletions.take(np.searchsorted(deletions["owner"], owners), mode="clip")
        return np.asarray((tombstones["owner"] != owners) | (tombstones["before"] <= block_numbers))

    def load_counts(self, page: int) -> dict[int, int]:
        """Return the posting count of each owner with ``owner >> 10 == page``."""
        record = self._records.get(b"n" + page.to_bytes(4)) or b""
        pairs: NDArray[Any] = np.frombuffer(record, OWNER_COUNT)
        return dict(pairs.tolist())

    def save_counts(self, page: int, counts: dict[int, int]) -> None:
        key = b"n" + page.to_bytes(4)
        if counts:
            self._records.put(key, np.array(sorted(counts.items()), OWNER_COUNT).tobytes())
        else:
            self._records.delete(key)

    def _read_words(self, prefix: bytes, blocks: Segment, padding: int = 0) -> Words:
        joined = self._records.join(_make_block_keys(prefix, blocks), 8 * padding)
        if len(joined) != 8 * (_count_postings(blocks) + padding):
            raise self._txn.damaged(_WRONG_SIZE_MESSAGE)
        return np.frombuffer(joined, "<u8")

    def _load_array(self, prefix: bytes, dtype: np.dtype[np.void]) -> NDArray[np.void]:
        data = bytearray()
        for _, part in self._records.items(prefix):
            data += part
        return np.frombuffer(data, dtype)

    def _save_arrays(self, prefix: bytes, arrays: list[NDArray[np.void]]) -> None:
        number = 0
        for part in _split_into_parts(arrays):
            key = prefix + number.to_bytes(4)
            if self._records.get(key) != part:
                self._records.put(key, part)
            number += 1
        while self._records.delete(prefix + number.to_bytes(4)):
            number += 1


def _split_into_parts(arrays: list[NDArray[np.void]]) -> Iterator[bytes]:
    """Yield fixed-size parts of ``arrays`` without concatenating them: a manifest can be large."""
    part = b""
    for array in arrays:
        data = array.view(np.uint8)
        while len(data):
            free_bytes = _PART_BYTES - len(part)
            part, data = part + data[:free_bytes].tobytes(), data[free_bytes:]
            if len(part) == _PART_BYTES:
                yield part
                part = b""
    if part:
        yield part


def _count_postings(segment: Segment) -> int:
    return int(segment["count"].sum())


def _make_block_keys(prefix: bytes, blocks: Segment) -> list[bytes]:
    return [prefix + number.to_bytes(8) for number in blocks["number"].tolist()]


def run_maintenance_step(storage: Storage) -> bool:
    """Run one bounded step of purging or merging, and return whether there was work to do.

    A step replaces a range of blocks and leaves every segment sorted, so there is no half-merged
    state to recover from, and the next step reuses the freed pages.
    """
    for table in range(storage.header.table_count):
        segments = storage.load_segments(table)
        if _run_purge_step(storage, segments) or _run_merge_step(storage, segments):
            storage.save_segments(table, segments)
            storage.save_header()
            return True
    is_purged = storage.deletions["before"] <= storage.header.purge_before
    if is_purged.any():
        storage.save_deletions(storage.deletions[~is_purged])
    return False


def _run_purge_step(storage: Storage, segments: list[Segment]) -> bool:
    for index, segment in enumerate(segments):
        stale = np.flatnonzero(segment["number"] < storage.header.purge_before)
        if len(stale):
            start = int(stale[0])
            stop = start + MERGE_RATIO * MERGE_STEP_BLOCKS
            segments[index] = _rewrite_blocks(storage, segment, start, stop, segment[:0])
            return True
    return False


def _run_merge_step(storage: Storage, segments: list[Segment]) -> bool:
    for index, (source, target) in enumerate(itertools.pairwise(segments)):
        if len(target) > max(MERGE_RATIO * len(source), MERGE_STEP_BLOCKS):
            continue
        width = min(MERGE_STEP_BLOCKS, len(source))
        # Move the range of `width` source blocks that overlaps the fewest target blocks.
        starts = target["last"].searchsorted(source["first"][: len(source) - width + 1], "right")
        stops = np.maximum(starts, np.searchsorted(target["first"], source["last"][width - 1 :]))
        best = int(np.argmin(stops - starts))
        start, stop = int(starts[best]), int(stops[best])
        if len(target) <= MERGE_STEP_BLOCKS:  # Otherwise small inserts would fragment it.
            start, stop = 0, len(target)
        moved = source[best : best + width]
        segments[index + 1] = _rewrite_blocks(storage, target, start, stop, moved)
        segments[index] = np.concatenate([source[:best], source[best + width :]])
        return True
    return False


def _rewrite_blocks(
    storage: Storage, segment: Segment, start: int, stop: int, added: Segment
) -> Segment:
    old = np.concatenate([segment[start:stop], added])
    new = storage.write_blocks(*storage.read_blocks(old))
    storage.delete_blocks(old)
    return np.concatenate([segment[:start], new, segment[stop:]])
