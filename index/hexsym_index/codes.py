"""An index of 64-bit binary codes, searched by Hamming distance."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym_index import segments
from hexsym_index.records import Transaction
from hexsym_index.search import WINDOW_BLOCKS, Matches, Search, split_tags
from hexsym_index.segments import DELETION, Indices, Storage, Words, rotate_codes

_DEFAULT_TABLE_COUNT = 4
_MAX_DELETED_FRACTION = 1 / 8


@dataclass(frozen=True)
class Postings:
    """Codes, each with its owner and payload."""

    codes: Words
    owners: NDArray[np.uint32]
    payloads: NDArray[np.uint32]


@dataclass(frozen=True)
class UnresolvedMatches:
    """Unordered codes near the queries in ``rows``, without owners. Some may be deleted."""

    rows: Indices
    codes: Words
    _addresses: Words
    _storage: Storage

    def identify(self, indices: Indices) -> tuple[Indices, Postings]:
        """Return those ``indices`` into ``codes`` that are not deleted, and their postings."""
        tags, is_live = self._storage.read_tags(self._addresses[indices])
        return indices[is_live], Postings(self.codes[indices[is_live]], *split_tags(tags[is_live]))


class CodeIndex:
    """A multi-index hash of uint64 codes, each with a uint32 owner and payload, in table ``name``.

    ``tables`` is the number of hash tables, 1 to 8 (default 4), and is fixed by the first insert.
    Each takes 16 bytes per code. More tables let exact searches reach a larger radius before they
    fall back to a linear scan.

    >>> import tempfile
    >>> from hexsym_index import Store
    >>> with tempfile.TemporaryDirectory() as path, Store(path, create=True) as store:
    ...     store.write(lambda txn: CodeIndex(txn, "codes").insert([0b0111, 0b1000], [10, 20]))
    ...     with store.read() as txn:
    ...         matches = CodeIndex(txn, "codes").nearest([0b0011], 2)
    >>> matches.owners.tolist(), matches.distances.tolist()
    ([10, 20], [1, 3])
    """

    def __init__(self, txn: Transaction, name: str, *, tables: int | None = None) -> None:
        self._txn, self._name, self._table_count = txn, name, _DEFAULT_TABLE_COUNT
        if tables is not None:
            self._table_count = _validate_integer("tables", tables, 1, 8)
            if tables != self.tables:
                raise ValueError(f"{name!r} was made with {self.tables} tables, not {tables}")

    def __len__(self) -> int:
        return self._open_storage().header.posting_count

    @property
    def tables(self) -> int:
        """The number of hash tables."""
        return self._open_storage().header.table_count

    def insert(
        self, codes: ArrayLike, owners: ArrayLike, payloads: ArrayLike | None = None
    ) -> None:
        """Add codes, each with an owner and a payload (default 0). Large batches are faster."""
        codes = _validate_unsigned("codes", codes, 64)
        owners = _validate_unsigned("owners", owners, 32)
        payloads = np.zeros_like(codes) if payloads is None else payloads
        payloads = _validate_unsigned("payloads", payloads, 32)
        if not len(codes) == len(owners) == len(payloads):
            sizes = f"{len(codes)} codes, {len(owners)} owners and {len(payloads)} payloads"
            raise ValueError(f"expected an owner and a payload for each code, not {sizes}")
        if not len(codes):
            return
        storage, tags = self._open_storage(), owners << np.uint64(32) | payloads
        for table in range(storage.header.table_count):
            segment = storage.write_blocks(rotate_codes(codes, storage.get_rotation(table)), tags)
            storage.save_segments(table, [*storage.load_segments(table), segment])
        for page, added in _count_owners(owners):
            storage.save_counts(page, Counter(storage.load_counts(page)) + added)
        storage.header.posting_count += len(codes)
        self._schedule_maintenance(storage)

    def delete(self, owners: ArrayLike) -> None:
        """Delete all the codes of ``owners``. New codes may be inserted for them afterwards."""
        storage, deleted_counts = self._open_storage(), dict[int, int]()
        for page, page_owners in _count_owners(_validate_unsigned("owners", owners, 32)):
            counts = storage.load_counts(page)
            deleted_counts |= {owner: counts.pop(owner) for owner in page_owners if owner in counts}
            storage.save_counts(page, counts)
        if not deleted_counts:
            return
        header = storage.header
        deletions = dict(storage.deletions.tolist())
        deletions |= dict.fromkeys(deleted_counts, header.next_block)
        storage.save_deletions(np.array(sorted(deletions.items()), DELETION))
        header.posting_count -= sum(deleted_counts.values())
        header.deleted_count += sum(deleted_counts.values())
        if header.deleted_count > _MAX_DELETED_FRACTION * header.posting_count:
            header.deleted_count, header.purge_before = 0, header.next_block
        self._schedule_maintenance(storage)

    def sweep(self) -> None:
        """Purge the deleted codes from the index after this commit, however few they are."""
        storage = self._open_storage()
        if len(storage.deletions):
            storage.header.deleted_count, storage.header.purge_before = 0, storage.header.next_block
            self._schedule_maintenance(storage)

    def drop(self) -> None:
        """Remove the whole index."""
        self._txn.table(self._name).drop()

    def postings(self) -> Iterator[Postings]:
        """Yield all postings, in batches of about 2 MiB and in unspecified order."""
        storage = self._open_storage()
        for segment in storage.load_segments(0):
            for start in range(0, len(segment), WINDOW_BLOCKS):
                codes, tags = storage.read_blocks(segment[start : start + WINDOW_BLOCKS])
                yield Postings(codes, *split_tags(tags))

    def nearest(self, queries: ArrayLike, k: int) -> Matches:
        """Find each query's ``k`` nearest codes, exactly. Ties go to the lower owner."""
        return self._make_search(queries, 64, _validate_integer("k", k, 1)).find_exact()

    def within(self, queries: ArrayLike, radius: int) -> Matches:
        """Find every code that differs from a query in at most ``radius`` bits."""
        return self._make_search(queries, radius).find_exact()

    def probe(
        self, queries: ArrayLike, *, bits: int = 16, radius: int = 64, limit: int = 256
    ) -> Matches:
        """Find codes within ``radius`` that share a bucket with a query, in bounded time.

        A bucket is the codes that agree in the leading ``bits`` bits of one table's substring.
        Where a segment holds more than ``limit`` of them, only the ``limit`` that sort nearest to
        the query are read.
        """
        bits = _validate_integer("bits", bits, 1, 64 // self.tables)
        limit = _validate_integer("limit", limit, 1)
        return self._make_search(queries, radius).find_approximate(bits, limit)

    def glance(
        self, queries: ArrayLike, *, bits: int, radius: int, limit: int
    ) -> UnresolvedMatches:
        """Probe the first table only, reading one block per segment and no owners.

        In a large index, owners take nearly as long to read as codes, so this lets a caller filter
        the codes first. Above 200,000 hits, the queries with the most hits get no results.
        """
        bits, limit = _validate_integer("bits", bits, 1, 64), _validate_integer("limit", limit, 1)
        search = self._make_search(queries, radius)
        return UnresolvedMatches(*search.probe_first_table(bits, limit), search.storage)

    def _make_search(self, queries: ArrayLike, radius: int, k: int | None = None) -> Search:
        queries = _validate_unsigned("queries", queries, 64)
        return Search(self._open_storage(), queries, _validate_integer("radius", radius, 0), k)

    def _open_storage(self) -> Storage:
        return Storage(self._txn, self._name, self._table_count)

    def _schedule_maintenance(self, storage: Storage) -> None:
        storage.save_header()
        name, count = self._name, self._table_count
        self._txn.steps[name] = lambda txn: segments.run_maintenance_step(Storage(txn, name, count))


def _count_owners(owners: Words) -> Iterator[tuple[int, Counter[int]]]:
    """Yield each page of owners (``owner >> 10``) with the number of occurrences of each owner."""
    owners = np.sort(owners)
    for page in np.split(owners, np.flatnonzero(np.diff(owners >> np.uint64(10))) + 1):
        if len(page):
            base = int(page[0])
            counts = np.bincount((page - page[0]).astype(np.intp)).tolist()
            yield base >> 10, Counter({base + offset: n for offset, n in enumerate(counts) if n})


def _validate_unsigned(name: str, values: ArrayLike, bits: int) -> Words:
    expected = f"{name} must be a flat sequence of integers from 0 to 2**{bits} - 1"
    if isinstance(values, list | tuple | range):  # NumPy would convert large integers to floats.
        try:
            values = np.fromiter(map(operator.index, values), np.uint64)
        except TypeError, OverflowError:
            raise ValueError(expected) from None
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{expected}, not {array.dtype} of shape {array.shape}")
    if array.size and not 0 <= int(array.min()) <= int(array.max()) < 2**bits:
        raise ValueError(f"{expected}, not {array.min()} to {array.max()}")
    return array.astype(np.uint64, copy=False)


def _validate_integer(name: str, value: int, minimum: int, maximum: int | None = None) -> int:
    value = operator.index(value)
    if value < minimum or (maximum is not None and value > maximum):
        expected = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {expected}, not {value}")
    return value
