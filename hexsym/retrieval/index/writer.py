"""The single writer of an index: batched commits that keep the tables consistent, and upkeep."""

import contextlib
import copy
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import hexsym_index
from hexsym.retrieval.index import layout, training
from hexsym.retrieval.index.content import ImageContent
from hexsym.retrieval.index.layout import IndexState, encode_id, encode_json
from hexsym.retrieval.index.paths import PathMap, iterate_ancestors
from hexsym.retrieval.index.permissions import PermissionLimit
from hexsym.retrieval.index.view import View
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB, ignore_underflow, release_caches
from hexsym.runtime.paths import FilePath
from hexsym_index import FullError, Store, Transaction

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hexsym.retrieval.descriptors.ranking_model import RankingModel
    from hexsym.retrieval.index.inverted_file import InvertedFile

MAX_IMAGES_PER_COMMIT = 192
"""Bounds the dirty pages on the heap. A third of this with an extractor or an inverted file."""
_MAX_CHANGES_PER_COMMIT = 4096
_EXTRACTOR_CHUNKS_PER_COMMIT = 16
_COMMIT_INTERVAL_SECONDS = 2.0
LOCK_TIMEOUT_SECONDS = 2.0
"""Long enough for the workers of a killed writer to exit."""
_INITIAL_SAMPLE_SIZE = 16
"""Training images of a new index's interim model, which is replaced at the end of the run."""
_INITIAL_BLOCK_WEIGHTS = {"upright": 0, "turned": 0, "grey": 0}
"""No VLAD blocks: codebooks from so few images are poor, and would slow the whole run."""
_INTERIM_REFIT_GROWTH = 32
"""Growth factor at which the model is refitted before the end of a run."""


@dataclass(frozen=True)
class FileChange:
    """The new state of one file.

    It contains the image with ``digest`` (``content`` is required if that is not indexed), or
    failed with ``cause``, or, if ``stat_signature`` is None, was deleted.
    """

    path: str
    stat_signature: list[int] | None = None
    label: str | None = None
    digest: str | None = None
    content: ImageContent | None = None
    cause: str | None = None
    decoder: str | None = None


@dataclass(frozen=True)
class DescriptorAddition:
    """Records, by descriptor type, to add to an indexed image if it lacks them."""

    digest: str
    content: dict[str, bytes]


class _ChangeApplier:
    """Applies one commit's changes to a transaction and its state."""

    def __init__(self, txn: Transaction, state: IndexState, get_model: Callable[[], RankingModel]):
        self._txn, self._state, self._get_model = txn, state, get_model
        self._added: dict[int, ImageContent] = {}
        self._modified_ids: set[int] = set()

    def apply_changes(self, changes: Sequence[FileChange | DescriptorAddition]) -> None:
        for change in changes:
            if isinstance(change, FileChange):
                self._apply_file_change(change)
            elif (image_id := layout.find_image_id(self._txn, change.digest)) is not None:
                self._state.stale |= self._add_missing_records(image_id, change.content)
        # Images without a file are deleted last, because files may swap contents within a commit.
        deleted_ids = [id for id in sorted(self._modified_ids) if not self._relabel_or_delete(id)]
        self._state.change_count += len(self._added) + len(deleted_ids)
        if deleted_ids:
            layout.open_signature_codes(self._txn, self._state.model_number).delete(deleted_ids)
            layout.open_keypoint_codes(self._txn).delete(deleted_ids)
            if self._state.inverted_file_number:
                self._open_inverted_file().delete(deleted_ids)
        if self._added:
            self._insert_keypoint_codes()
            self._insert_signatures()
        self._state.write(self._txn)

    def _apply_file_change(self, change: FileChange) -> None:
        files, image_files = self._txn.table(layout.FILES), self._txn.table(layout.IMAGE_FILES)
        path, stat, label = change.path, change.stat_signature, change.label
        previous = layout.read_file(self._txn, path)
        if previous and previous.image_id is not None:
            image_files.delete(encode_id(previous.image_id) + encode_id(previous.number))
            self._modified_ids.add(previous.image_id)
        if stat is None:
            files.delete(layout.encode_path(path))
            return
        number = previous.number if previous else self._state.next_file_number
        self._state.next_file_number += previous is None
        id = None
        if change.digest is not None:
            id = self._get_or_add_image(change.digest, stat[0], change.content)
            image_files.put(encode_id(id) + encode_id(number), encode_json([path, label]))
            self._modified_ids.add(id)
        record = layout.FileRecord(path, number, stat, label, id, change.cause, change.decoder)
        files.put(layout.encode_path(path), encode_json(record))

    def _get_or_add_image(self, digest: str, size: int, content: ImageContent | None) -> int:
        """Return the id of the image with ``digest``, storing ``content`` if it is new."""
        image_id = layout.find_image_id(self._txn, digest)
        if image_id is not None:
            return image_id
        assert content is not None
        image_id = self._state.next_image_id
        self._state.next_image_id += 1
        self._added[image_id] = content
        key = encode_id(image_id)
        record = layout.ImageRecord(digest, content.width, content.height, size, None)
        self._txn.table(layout.DIGESTS).put(bytes.fromhex(digest), key)
        self._txn.table(layout.IMAGES).put(key, encode_json(record))
        self._add_missing_records(image_id, content.records)
        return image_id

    def _add_missing_records(self, image_id: int, records: dict[str, bytes]) -> bool:
        """Store the ``records`` that the image lacks, and return whether any affects ranking."""
        is_modified = False
        for descriptor_type, record in records.items():
            table = self._txn.table(layout.get_descriptor_table(descriptor_type))
            if encode_id(image_id) not in table:
                table.put(encode_id(image_id), record)
                is_modified |= descriptor_type != layout.CAPTURES
        return is_modified

    def _relabel_or_delete(self, image_id: int) -> bool:
        """Update an image's label from its files, or delete it and return False if it has none."""
        key, record = encode_id(image_id), layout.read_image(self._txn, image_id)
        image_files = layout.read_image_files(self._txn, image_id)
        if not image_files:
            tables = map(layout.get_descriptor_table, self._state.descriptor_settings)
            signature_table = layout.get_signature_table(self._state.model_number)
            for table in layout.IMAGES, layout.CAPTURES, signature_table, *tables:
                self._txn.table(table).delete(key)
            self._txn.table(layout.DIGESTS).delete(bytes.fromhex(record.digest))
            pairs = self._txn.table(layout.COMPARISONS)
            for pair in list(pairs.keys(key)):
                pairs.delete(pair)
                pairs.delete(pair[4:] + pair[:4])
            decisions = self._txn.table(layout.DISTINCT)
            for decision in list(decisions.keys(bytes.fromhex(record.digest))):
                decisions.delete(decision)
            self._added.pop(image_id, None)
            return False
        label = next((label for _, label in image_files if label is not None), None)
        if label != record.label:
            self._txn.table(layout.IMAGES).put(key, encode_json(record._replace(label=label)))
            self._state.stale |= image_id not in self._added or label not in self._state.categories
        return True

    def _open_inverted_file(self) -> InvertedFile:
        from hexsym.retrieval.index.inverted_file import InvertedFile

        return InvertedFile(self._txn, self._state)

    def _insert_keypoint_codes(self) -> None:
        import numpy as np

        images = [content.keypoints for content in self._added.values()]
        layout.open_keypoint_codes(self._txn).insert(
            np.concatenate([image.codes for image in images]),
            np.array(list(self._added), np.uint32).repeat([len(image.codes) for image in images]),
            np.concatenate([image.payloads for image in images]),
        )

    def _insert_signatures(self) -> None:
        from hexsym.retrieval.descriptors.ranking_model import fit_ranking_model

        txn, state, ids = self._txn, self._state, list(self._added)
        names = layout.DESCRIPTIONS, *state.extractor_names
        descriptions = [
            {name: content.records[name] for name in names if name in content.records}
            for content in self._added.values()
        ]
        if b"generation" in txn.table(layout.META):
            model = self._get_model()
        else:
            sample = descriptions[:_INITIAL_SAMPLE_SIZE]
            model = fit_ranking_model(sample, weights=_INITIAL_BLOCK_WEIGHTS)
            training.store_model(txn, state, model, len(sample), [], interim=True)
            state.model_number += 1
        # The model ignores a label that it was not fitted to; such a label has made a refit due.
        labels = [layout.read_image(txn, id).label for id in ids]
        signatures = model.compute_signatures(descriptions, labels)
        # Codes are read only with an inverted file, and a stale model is refitted before that.
        with_codes = bool(state.inverted_file_number) or not state.stale
        training.write_signatures(txn, ids, signatures, state, with_codes=with_codes)
        if state.inverted_file_number:
            inverted_file = self._open_inverted_file()
            inverted_file.insert(inverted_file.make_entries(ids, signatures))
            if state.text_descriptor_type:
                from hexsym.retrieval.index.text_lists import TextLists

                TextLists(txn, state).insert_images(ids)


class Writer:
    """Holds an index's write lock.

    Attributes:
        state: The index's state. The next commit stores any changes to it.
        path_map: Converts stored paths.
        dry_run: Whether commits are discarded.
    """

    def __init__(
        self, store: Store, index: FilePath, root: FilePath | None, dry_run: bool, job: Job
    ) -> None:
        self.store, self.dry_run, self._job = store, dry_run, job
        with store.read() as txn:
            view = View(txn, index, root)
            self.index, self.state, self.path_map = view.index, view.state, view.places
            self._committed_state = copy.deepcopy(self.state)
            if self.path_map.base_directory != self.state.base_directory:
                self.path_map.require_existing_file(txn)
                self.set_path_map(self.path_map)
        self.state.format = layout.FORMAT_VERSION
        self._pending: list[FileChange | DescriptorAddition] = []
        self._pending_extractors: dict[str, NDArray[Any]] = {}
        self._pending_image_count = 0
        self._last_commit_time = self._first_change_time = time.monotonic()
        self._model: tuple[int, RankingModel] | None = None
        self._read_stack = contextlib.ExitStack()
        self._committed: Transaction | None = None

    @property
    def committed(self) -> Transaction:
        """A read transaction on the last commit, valid until the next commit."""
        self._committed = self._committed or self._read_stack.enter_context(self.store.read())
        return self._committed

    def close_read_transaction(self) -> None:
        self._committed = None
        self._read_stack.close()

    @contextlib.contextmanager
    def open_view(self) -> Iterator[View]:
        """Open a snapshot of the last commit. It must be closed before the next commit."""
        with self.store.read() as txn:
            yield View(txn, self.index)

    def set_path_map(self, path_map: PathMap) -> None:
        """Adopt a new root, and discard the mount points recorded above the old one."""
        ancestor_paths = set(iterate_ancestors(path_map.base_directory))
        for mount in list(self.state.mounts):
            if path_map.to_absolute(mount) in ancestor_paths:
                del self.state.mounts[mount]
        self.path_map = path_map

    def restrict_permissions(self, mask: int) -> None:
        """Limit the index's permission bits to ``mask``, before private data is written to it."""
        try:
            if not self.dry_run:
                self.store.restrict_permissions(mask)
        except hexsym_index.StoreError as error:
            path = self.store.path  # A disk without permissions may be in a private directory.
            if PermissionLimit(os.sep).compute_mask(path, os.stat(path).st_gid) > mask:
                cause = f"cannot be made as private as its images ({error.cause})"
                raise BadFileError(self.index, cause) from None

    def add_extractor(
        self, name: str, settings: dict[str, Any], packed: Mapping[str, NDArray[Any]]
    ) -> None:
        """Queue an extractor's ``packed`` parts for the next commit, unless the index has it."""
        if name not in self.state.descriptor_settings:
            self._pending_extractors |= packed
        self.state.require_settings(name, settings, self.index)

    def add_changes(self, *changes: FileChange | DescriptorAddition) -> None:
        """Queue ``changes`` for the same commit, and commit if a size or time limit is reached."""
        if not self._pending:
            self._first_change_time = time.monotonic()
        self._pending += changes
        self._pending_image_count += sum(change.content is not None for change in changes)
        divisor = 3 if self.state.extractor_names or self.state.inverted_file_number else 1
        is_full = self._pending_image_count >= MAX_IMAGES_PER_COMMIT // divisor
        is_full |= len(self._pending) >= _MAX_CHANGES_PER_COMMIT
        if is_full or time.monotonic() > self._first_change_time + _COMMIT_INTERVAL_SECONDS:
            self._checkpoint()

    def commit_if_overdue(self) -> None:
        """Commit if the commit interval has passed, since the next change may be slow to arrive."""
        if self._pending and time.monotonic() > self._last_commit_time + _COMMIT_INTERVAL_SECONDS:
            self._checkpoint()

    def commit(self) -> None:
        self.close_read_transaction()
        self.state.base_directory = self.path_map.base_directory
        if not self.dry_run and (self._pending or self.state != self._committed_state):
            for name, packed in self._pending_extractors.items():
                _write_extractor(self.store, name, packed)
            self._set_committed_state(self.store.write(self._apply_pending))
        self._pending, self._pending_image_count, self._last_commit_time = [], 0, time.monotonic()
        self._pending_extractors.clear()

    def finish(self) -> None:
        """Commit, refit the model if it is due, and reclaim free space."""
        self.commit()
        if self.state.needs_erasure:
            self._purge_removed_records()
        if training.is_refit_due(self.state):
            self._refit(self._job, interim=False)
        elif self._is_inverted_file_due():
            self._set_committed_state(
                training.rebuild_inverted_file(self.store, self.index, self._job)
            )
        if self.state.needs_erasure or self.state.needs_compaction:
            self._erase_free_pages()
        elif self.store.wasted() > max(self.store.size() / 10, MIB):
            try:
                self.store.compact()
            except FullError:
                self._job.note(f"{self.index}: no disk space to compact it; a later run will retry")

    def _is_inverted_file_due(self) -> bool:
        if self.state.inverted_file_number:
            return self.state.needs_erasure  # Lists keep the entries of deleted images.
        with self.store.read() as txn:
            return len(txn.table(layout.IMAGES)) > training.MAX_EXHAUSTIVE_IMAGES

    def _purge_removed_records(self) -> None:
        """Delete the codes of removed images, and their names in the state and the model."""
        state, path_map = self.state, self.path_map

        def purge_codes(txn: Transaction) -> None:
            training.drop_model_tables(txn, state.model_number + 1)  # Left by a killed refit.
            training.drop_inactive_inverted_file(txn, state)
            for table in layout.PATCH_CODES, layout.get_hash_table(state.model_number):
                if len(txn.table(table)):
                    hexsym_index.CodeIndex(txn, table).sweep()

        self.store.write(purge_codes)
        with self.store.read() as txn:
            images = txn.table(layout.IMAGES).items() if state.categories else ()
            labels = {layout.ImageRecord(*json.loads(record)).label for _, record in images}
            state.stale |= not labels.issuperset(state.categories)
            for mount in list(state.mounts):
                if not next(path_map.read_files_below(txn, path_map.to_absolute(mount)), None):
                    del state.mounts[mount]
            if not (len(txn.table(layout.FILES)) or state.labelled or state.scopes):
                self.path_map = PathMap("")
        self.commit()

    def _erase_free_pages(self) -> None:
        """Rewrite the data file, because freed pages still contain the removed data."""
        try:
            self.store.compact()
        except FullError:
            cause = "no disk space for the copy that erases removed data; a later run will retry"
            self._job.problem(BadFileError(self.index, cause))
        else:
            self.state.needs_erasure = self.state.needs_compaction = False
            self.commit()

    def _checkpoint(self) -> None:
        self.commit()
        max_changes = _INTERIM_REFIT_GROWTH * max(self.state.fitted_image_count, 64)
        if not self.dry_run and self.state.change_count > max_changes:
            self._refit(Job(), interim=True)  # The job's workers are busy describing images.

    def _apply_pending(self, txn: Transaction) -> IndexState:
        state = copy.deepcopy(self.state)  # The store retries this call if its map must grow.
        _ChangeApplier(txn, state, lambda: self._load_model(txn)).apply_changes(self._pending)
        return state

    def _load_model(self, txn: Transaction) -> RankingModel:
        if self._model is None or self._model[0] != self.state.model_number:
            self._model = self.state.model_number, View(txn, self.index).generation
        return self._model[1]

    def _refit(self, job: Job, *, interim: bool) -> None:
        self._model = None
        self._set_committed_state(training.refit_model(self.store, self.index, job, interim))
        release_caches()

    def _set_committed_state(self, state: IndexState) -> None:
        self.state, self._committed_state = state, copy.deepcopy(state)


def _write_extractor(store: Store, name: str, packed: NDArray[Any]) -> None:
    """Store ``packed`` over several commits. It is unused until the state lists its settings."""
    from hexsym.runtime.mapped_arrays import iterate_bytes

    def delete_chunks(txn: Transaction) -> None:
        if not txn.table_names():  # Tables without a state would not be an index.
            IndexState().write(txn)
        for key in list(txn.table(layout.EXTRACTORS).keys(name.encode() + b"\0")):
            txn.table(layout.EXTRACTORS).delete(key)

    def put_chunks(txn: Transaction, chunks: Sequence[tuple[int, bytes]]) -> None:
        for number, chunk in chunks:
            txn.table(layout.EXTRACTORS).put(layout.get_extractor_chunk_key(name, number), chunk)

    store.write(delete_chunks)  # An interrupted run may have left some.
    chunks = enumerate(iterate_bytes(packed, layout.EXTRACTOR_CHUNK_BYTES))
    for batch in itertools.batched(chunks, _EXTRACTOR_CHUNKS_PER_COMMIT, strict=False):
        store.write(functools.partial(put_chunks, chunks=batch))


@contextlib.contextmanager
def open_writer(
    index: FilePath,
    job: Job,
    *,
    root: FilePath | None = None,
    create: bool = False,
    dry_run: bool = False,
) -> Iterator[Writer]:
    """Open an index for writing, and call ``finish`` if the block exits without an exception."""
    options = {"writable": not dry_run, "create": create, "wait": LOCK_TIMEOUT_SECONDS}
    with ignore_underflow(), layout.open_store(index, **options) as store:
        writer = Writer(store, index, root, dry_run, job)
        try:
            yield writer
        finally:
            writer.close_read_transaction()
        if not dry_run:
            writer.finish()
