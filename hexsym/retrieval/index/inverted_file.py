"""An inverted file (IVF), so that a search of a large index reads only the nearest lists.

Each part of a signature has about √images lists around k-means centroids. The lists of the
"overall" part subdivide the ECM groups or, with labels, the categories. An entry holds all that a
ranker's first pass reads, so the only approximation is the choice of lists.

Lists are append-only. Deleted ids are kept in a tombstone list until the next build.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import find_nearest_centres, normalise_rows
from hexsym.retrieval.descriptors.records import (
    Signatures,
    get_category_or_group,
    get_part_names,
    make_signature_dtype,
    quantise_vectors,
    read_signatures,
)
from hexsym.retrieval.index import layout
from hexsym.runtime.job import Job
from hexsym_index import Store, Transaction

type Entries = NDArray[Any]
"""Records with an ``id`` and a signature's embeddings, group and category."""

_SAMPLE_SIZE = 24_000
"""Maximum images for fitting the centroids, and for one commit of a build."""
_MAX_LIST_COUNT = _SAMPLE_SIZE // 8
_SIGNATURE_CHUNK_SIZE = 1000
_RECORD_BYTES = 8172
"""With its checksum and LMDB's page header, a record fills two pages."""
_RECORDS_PER_CHUNK = 48
_ID = np.dtype(">u4")
_TAIL_SUFFIX = b"\xff" * 4
"""Key suffix of a list's last, partial record. A full record has its first id instead."""
_TOMBSTONE_KEY = b"\xff"


class InvertedFile:
    """The inverted file that ``state`` selects."""

    def __init__(self, txn: Transaction, state: layout.IndexState) -> None:
        self._table = txn.table(layout.get_inverted_file_table(state.inverted_file_number))
        dtype = make_signature_dtype(state.parts)
        self.parts = get_part_names(dtype)
        self._fields = [*self.parts, "group", "category", "category_probability"]
        self.entry_dtype = np.dtype([("id", _ID), *((name, dtype[name]) for name in self._fields)])

    def make_entries(self, ids: Sequence[int], signatures: Signatures) -> Entries:
        """Return the list entries for ``signatures``."""
        entries = np.empty(len(ids), self.entry_dtype)
        entries["id"] = ids
        for name in self._fields:
            entries[name] = signatures[name]
        return entries

    def read_centroids(self, part: str) -> Entries:
        """Return the centroids of ``part``, as entries with only that embedding and a category."""
        return np.frombuffer(self._table.join([self._make_key(part)]), self.entry_dtype)

    def read_list(self, part: str, list_number: int) -> Iterator[Entries]:
        """Yield a list's entries in chunks, including deleted ones."""
        records = (record for _, record in self._table.items(self._make_key(part, list_number)))
        while chunk := b"".join(itertools.islice(records, _RECORDS_PER_CHUNK)):
            yield np.frombuffer(chunk, self.entry_dtype)

    def read_deleted_ids(self) -> NDArray[np.intp]:
        """Return the ids in the tombstone list."""
        records = (record for _, record in self._table.items(_TOMBSTONE_KEY))
        return np.frombuffer(b"".join(records), _ID).astype(np.intp)

    def delete(self, ids: Iterable[int]) -> None:
        self._append_entries(_TOMBSTONE_KEY, np.fromiter(ids, _ID))

    def fit(self, sample: Entries, list_count: int) -> None:
        """Fit and store about ``list_count`` centroids per part. ``sample`` must be shuffled."""
        from hexsym.learning.kmeans import fit_kmeans

        for part in self.parts:
            centroids = b""
            for category, members in _split_by_category(part, sample):
                rows = normalise_rows(sample[part][members])
                # Random initialisation puts more centroids in dense regions, balancing the lists.
                initial = rows[: -(-list_count * len(rows) // len(sample))]
                fitted = fit_kmeans(rows, initial, max_iter=6).centres
                centroids += self._make_centroids(part, fitted, category).tobytes()
            self._table.put(self._make_key(part), centroids)

    def insert(self, entries: Entries, parts: Iterable[str] = ()) -> None:
        """Append each entry to its nearest list in each of ``parts``, by default all."""
        for part in parts or self.parts:
            centroids, list_numbers = self.read_centroids(part), np.empty(len(entries), np.intp)
            for category, members in _split_by_category(part, entries):
                vectors = entries[part][members]
                if category not in centroids["category"]:  # It was absent from the sample.
                    new_centroid = self._make_centroids(part, vectors[:1], category)
                    centroids = np.concatenate([centroids, new_centroid], dtype=self.entry_dtype)
                    self._table.put(self._make_key(part), centroids.tobytes())
                eligible = np.flatnonzero(centroids["category"] == category)
                nearest = find_nearest_centres(vectors, normalise_rows(centroids[part][eligible]))
                list_numbers[members] = eligible[nearest]
            for list_number, members in group_indices(list_numbers):
                self._append_entries(self._make_key(part, list_number), entries.take(members))

    def _make_centroids(self, part: str, vectors: NDArray[Any], category: int) -> Entries:
        centroids = np.zeros(len(vectors), self.entry_dtype)
        centroids[part] = quantise_vectors(vectors.astype(np.float32))
        centroids["category"] = category
        return centroids

    def _make_key(self, part: str, list_number: int | None = None) -> bytes:
        key = self.parts.index(part).to_bytes()
        return key if list_number is None else key + layout.encode_id(list_number)

    def _append_entries(self, key: bytes, entries: NDArray[Any]) -> None:
        data = (self._table.get(key + _TAIL_SUFFIX) or b"") + entries.tobytes()
        record_bytes = _RECORD_BYTES - _RECORD_BYTES % entries.itemsize
        full_bytes = len(data) - len(data) % record_bytes
        for start in range(0, full_bytes, record_bytes):
            record = data[start : start + record_bytes]
            self._table.put(key + record[: _ID.itemsize], record)
        self._table.put(key + _TAIL_SUFFIX, data[full_bytes:])


def build_inverted_file(store: Store, state: layout.IndexState, job: Job) -> None:
    """Build the inverted file that ``state`` selects, from its model's signatures."""
    signature_table = layout.get_signature_table(state.model_number)
    list_table = layout.get_inverted_file_table(state.inverted_file_number)
    dtype = make_signature_dtype(state.parts)

    def read_entries(txn: Transaction, ids: Iterable[int]) -> Entries:
        chunks, inverted_file = [], InvertedFile(txn, state)
        for chunk in itertools.batched(ids, _SIGNATURE_CHUNK_SIZE, strict=False):
            stored = txn.table(signature_table).get_many(map(layout.encode_id, chunk))
            live_ids = list(itertools.compress(chunk, stored))
            signatures = read_signatures(filter(None, stored), dtype)
            chunks.append(inverted_file.make_entries(live_ids, signatures).data)
        return np.frombuffer(b"".join(chunks), inverted_file.entry_dtype)

    def fit_centroids(txn: Transaction) -> None:
        # Digest order is pseudo-random, and the same in every fresh build.
        keys = itertools.islice(txn.table(layout.DIGESTS).items(), _SAMPLE_SIZE)
        sample = read_entries(txn, [int.from_bytes(key, "big") for _, key in keys])
        list_count = min(round(len(txn.table(signature_table)) ** 0.5), _MAX_LIST_COUNT)
        InvertedFile(txn, state).fit(sample, list_count)

    def insert_entries(txn: Transaction, entries: Entries, part: str) -> None:
        InvertedFile(txn, state).insert(entries, [part])

    store.write(lambda txn: txn.table(list_table).drop())
    store.write(fit_centroids)
    for start in job.track(range(0, state.next_image_id, _SAMPLE_SIZE), "Sorting"):
        with store.read() as txn:
            entries = read_entries(txn, range(state.next_image_id)[start : start + _SAMPLE_SIZE])
        for part in get_part_names(dtype):
            store.write(functools.partial(insert_entries, entries=entries, part=part))


def _split_by_category(part: str, entries: Entries) -> Iterator[tuple[int, NDArray[np.intp]]]:
    return group_indices(get_category_or_group(entries) * (part == "overall"))


def group_indices(labels: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield each distinct label, in ascending order, with its indices."""
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)[: len(order)]:
        yield int(labels[indices[0]]), indices
