"""The inverted lists of text search: about √images k-means clusters of the image embeddings.

A text's embedding lies far from every image's (the modality gap), so distances to centroids are
uninformative. Lists are instead ordered by the inner product with their mean, which is their
entries' expected score. They share the inverted file's table, tombstones and rebuilds.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import find_nearest_centres
from hexsym.retrieval.descriptors.extractor_rows import ROW_DTYPE
from hexsym.retrieval.descriptors.records import quantise_vectors
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.inverted_file import Entries, InvertedFile, group_indices
from hexsym.runtime.job import Job
from hexsym_index import Store, Transaction

type Floats = NDArray[np.float32]

_KEY_PREFIX = b"\xfe"
_SAMPLE_SIZE = 12_000
"""Maximum images for fitting the centroids, and for one commit of a build."""
_MAX_LIST_COUNT = _SAMPLE_SIZE // 8


def read_embeddings(
    txn: Transaction, descriptor_type: str, ids: Iterable[int]
) -> tuple[NDArray[np.intp], Floats]:
    """Return those of ``ids`` that have a row of ``descriptor_type``, and the rows."""
    table, row_ids, data = (
        txn.table(layout.get_descriptor_table(descriptor_type)),
        [],
        bytearray(),
    )
    for id in ids:
        if row := table.get(layout.encode_id(id)):
            row_ids.append(id)
            data += row
    rows = np.frombuffer(data, ROW_DTYPE).reshape(len(row_ids), -1 if row_ids else 0)
    return np.array(row_ids, np.intp), rows.astype(np.float32)


def sample_embeddings(txn: Transaction, descriptor_type: str, count: int) -> Floats:
    """Return the rows of up to ``count`` images in digest order, which is pseudo-random."""
    keys = itertools.islice(txn.table(layout.DIGESTS).items(), count)
    return read_embeddings(txn, descriptor_type, (int.from_bytes(key) for _, key in keys))[1]


class TextLists(InvertedFile):
    """Lists whose entries hold an ``id`` and an int8 ``vector`` with its ``scale``.

    Attributes:
        centroids: (lists, dimension); empty if the inverted file predates the text encoder.
    """

    def __init__(self, txn: Transaction, state: layout.IndexState) -> None:
        super().__init__(txn, state)
        self._txn, self._type = txn, state.text_descriptor_type
        dimension = state.descriptor_settings[self._type]["dimension"]
        fields = [("id", ">u4"), ("scale", "<f4"), ("vector", "i1", dimension)]
        self.entry_dtype = np.dtype(fields)
        stored = self._table.get(_KEY_PREFIX) or b""
        self.centroids = np.frombuffer(stored, "<f4").reshape(-1, dimension)

    def fit_centroids(self) -> None:
        from hexsym.learning.kmeans import fit_kmeans

        sample = sample_embeddings(self._txn, self._type, _SAMPLE_SIZE)
        list_count = min(round(len(self._txn.table(layout.IMAGES)) ** 0.5), _MAX_LIST_COUNT)
        if len(sample):
            centroids = fit_kmeans(sample, sample[:list_count], max_iter=6).centres
            self._table.put(_KEY_PREFIX, centroids.astype("<f4").tobytes())

    def insert_images(self, ids: Iterable[int]) -> None:
        """Append each image that has an embedding to the list with the nearest centroid."""
        row_ids, rows = read_embeddings(self._txn, self._type, ids)
        if not len(self.centroids) or not len(rows):
            return
        entries = np.empty(len(rows), self.entry_dtype)
        entries["id"] = row_ids
        for start in range(0, len(rows), 1000):
            chunk = slice(start, start + 1000)
            entries["vector"][chunk] = quantise_vectors(rows[chunk])
            entries["scale"][chunk] = np.abs(rows[chunk]).max(axis=1) / 127
        list_numbers = find_nearest_centres(rows, self.centroids)
        del rows
        for list_number, members in group_indices(list_numbers):
            self._append_entries(self._make_key("", list_number), entries.take(members))

    @staticmethod
    def score_entries(entries: Entries, direction: Floats) -> Floats:
        """Return the inner products of ``direction`` with the embeddings of ``entries``."""
        return np.asarray(entries["vector"].astype(np.float32) @ direction * entries["scale"])

    def _make_key(self, part: str, list_number: int | None = None) -> bytes:
        return _KEY_PREFIX + layout.encode_id(list_number or 0)


def build_text_lists(store: Store, state: layout.IndexState, job: Job) -> None:
    """Add the text lists to the new inverted file that ``state`` selects."""

    def insert_images(txn: Transaction, start: int) -> None:
        TextLists(txn, state).insert_images(range(state.next_image_id)[start:][:_SAMPLE_SIZE])

    store.write(lambda txn: TextLists(txn, state).fit_centroids())
    for start in job.track(range(0, state.next_image_id, _SAMPLE_SIZE), "Sorting"):
        store.write(functools.partial(insert_images, start=start))
