"""Cache of search and comparison results in the index, so that later runs process only new images.

A key is one image id, which marks it as searched, or two ids, whose value is the pair's link and
relation. Images are immutable, so a record is valid until one of its images is deleted.
"""

import contextlib
import json
import time
from collections import defaultdict
from typing import Any

import numpy as np

from hexsym.images.box import Box
from hexsym.retrieval.duplicates.candidates import Link
from hexsym.retrieval.duplicates.comparison import Precedence, Relation
from hexsym.retrieval.duplicates.files import DuplicateKind
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.view import View
from hexsym.runtime.errors import BadFileError
from hexsym_index import Transaction

_CACHE_VERSION = 3
"""Increment it when a change to the search or the comparison invalidates stored results."""

_SAVE_INTERVAL_SECONDS = 5.0


class ComparisonCache:
    """Cached links and relations. They are not saved while the index is locked, read-only or old.

    Attributes:
        links: ``links[a][b]`` transforms the pixels of image b to those of image a.
        relations: ``relations[a][b]`` is the relation of image b to image a.
    """

    def __init__(self, view: View, *, read_only: bool) -> None:
        self.searched_ids: set[int] = set()
        self.links: defaultdict[int, dict[int, Link]] = defaultdict(dict)
        self.relations: defaultdict[int, dict[int, Relation]] = defaultdict(dict)
        self._index, self._unsaved_keys = view.index, set[tuple[int, ...]]()
        # A format 1 writer would not delete these records together with their images.
        self._can_save = view.state.format > 1 and not read_only
        self._last_save_time = time.monotonic()
        for key, stored in view.txn.table(layout.COMPARISONS).items():
            version, *record = json.loads(stored)
            if version == _CACHE_VERSION:
                self._load_record(np.frombuffer(key, ">u4").tolist(), record)

    def add_links(self, id: int, links: dict[int, Link]) -> None:
        """Record the links that the search for image ``id`` found."""
        self.searched_ids.add(id)
        self._unsaved_keys.add((id,))
        for other_id in links.keys() - self.links[id].keys():
            self.links[id][other_id] = links[other_id]
            self.links[other_id][id] = links[other_id].invert()
            self._unsaved_keys |= {(id, other_id), (other_id, id)}
        self._save_if_due()

    def add_relations(self, relations: dict[tuple[int, int], Relation]) -> None:
        """Record ``relations`` by (reference id, id). Both orders of a pair must be present."""
        for (id, other_id), relation in relations.items():
            self.relations[id][other_id] = relation
        self._unsaved_keys.update(relations)
        self._save_if_due()

    def save(self) -> None:
        """Write unsaved records in one short transaction, if the index is writable now."""
        if self._unsaved_keys and self._can_save:
            with (
                contextlib.suppress(BadFileError),
                layout.open_store(self._index, writable=True) as store,
            ):
                store.write(self._write_records)
                self._unsaved_keys.clear()
        self._last_save_time = time.monotonic()

    def _save_if_due(self) -> None:
        if time.monotonic() > self._last_save_time + _SAVE_INTERVAL_SECONDS:
            self.save()

    def _write_records(self, txn: Transaction) -> None:
        images, table = txn.table(layout.IMAGES), txn.table(layout.COMPARISONS)
        for ids in sorted(self._unsaved_keys):
            keys = list(map(layout.encode_id, ids))
            if all(key in images for key in keys):  # A concurrent writer may have deleted one.
                record = [_CACHE_VERSION, *self._serialise_record(*ids)]
                table.put(b"".join(keys), layout.encode_json(record))

    def _serialise_record(self, id: int, other_id: int | None = None) -> list[Any]:
        if other_id is None:
            return []
        link = self.links[id].get(other_id)
        return [link and [link.matrix.tolist(), link.score], self.relations[id].get(other_id)]

    def _load_record(self, ids: list[int], record: list[Any]) -> None:
        if not record:
            self.searched_ids.update(ids)
            return
        (id, other_id), (link, relation) = ids, record
        if link:
            self.links[id][other_id] = Link(np.array(link[0]), link[1])
        if relation:
            kind, reason, is_contained, is_proven, precedence, edited, box = relation
            precedence, box = precedence and Precedence(*precedence), box and Box(*box)
            fields = is_contained, is_proven, precedence, edited, box
            self.relations[id][other_id] = Relation(DuplicateKind(kind), reason, *fields)
