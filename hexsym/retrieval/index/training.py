"""Refitting an index's ranking model and inverted file, and switching to them atomically."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hexsym.retrieval.index import layout
from hexsym.retrieval.index.layout import IndexState
from hexsym.retrieval.index.view import View
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym_index import Store, Transaction

if TYPE_CHECKING:
    from hexsym.retrieval.descriptors.ranking_model import RankingModel
    from hexsym.retrieval.descriptors.records import Signatures


RANKING_VERSION = 2
"""Stored with each fit, so that an index keeps its results until it is refitted."""
_MAX_CHANGE_FRACTION = 0.1
"""Fraction of the images that may be added or removed before the model is refitted."""
MAX_EXHAUSTIVE_IMAGES = 4000
"""Up to this many images, search is exhaustive and the index has no inverted file."""
ENCODING_CHUNK_SIZE = 64
"""Images that a worker encodes at once."""
CHUNKS_PER_COMMIT = 16
"""Bounds the dirty pages of a refit."""

type _Chunk = tuple[list[int], list[dict[str, bytes]], list[str | None]]
"""The ids, records and labels of some images."""


def is_refit_due(state: IndexState) -> bool:
    return state.stale or state.change_count > _MAX_CHANGE_FRACTION * state.fitted_image_count


def refit_model(store: Store, index: str, job: Job, interim: bool) -> IndexState:
    """Fit a new ranking model to the stored descriptions, re-encode every image, return the state.

    Signatures and codes go into the inactive tables over many commits. Readers, and a run after a
    crash, use the old model until the last commit activates the new one.
    """
    from hexsym.retrieval.descriptors.extractor_rows import get_group_widths
    from hexsym.retrieval.descriptors.ranking_model import fit_ranking_model
    from hexsym.retrieval.descriptors.records import read_signatures

    release_caches()
    with store.read() as txn:
        view = View(txn, index)
        state, image_count = view.state, len(view)
        sample, labels = _select_training_sample(txn)
        records, widths = _LazyRecords(view, sample), get_group_widths(view.extractors())
        release_caches()
        model = fit_ranking_model(records, labels, group_widths=widths) if image_count else None
    release_caches()
    state.model_number += 1
    store.write(lambda txn: drop_model_tables(txn, state.model_number))
    if model is not None:
        state.parts = list(map(list, model.parts))
        chunks = _read_chunks(store, index, state.next_image_id)
        total = -(-image_count // ENCODING_CHUNK_SIZE)
        results = job.map(partial(_encode_chunks, model), chunks, task="Fitting", total=total)
        encoded = ((chunk[0], signatures) for chunk, signatures in results)
        for batch in itertools.batched(encoded, CHUNKS_PER_COMMIT, strict=False):
            ids = [id for chunk_ids, _ in batch for id in chunk_ids]
            signatures = read_signatures((array.data for _, array in batch), batch[0][1].dtype)
            store.write(partial(write_signatures, ids=ids, signatures=signatures, state=state))
    release_caches()

    def activate_model(txn: Transaction) -> None:
        store_model(txn, state, model, image_count, labels, interim=interim)
        drop_model_tables(txn, state.model_number - 1)

    return _activate_inverted_file(store, state, image_count, job, activate_model)


def rebuild_inverted_file(store: Store, index: str, job: Job) -> IndexState:
    """Replace the inverted file atomically, and return the new state."""
    with store.read() as txn:
        state, image_count = IndexState.read(txn, index), len(txn.table(layout.IMAGES))
    return _activate_inverted_file(store, state, image_count, job, lambda txn: None)


def _activate_inverted_file(
    store: Store, state: IndexState, size: int, job: Job, on_commit: Callable[[Transaction], None]
) -> IndexState:
    """Build the next inverted file, if ``size`` images need one, then commit ``state``."""
    if size > MAX_EXHAUSTIVE_IMAGES:
        from hexsym.retrieval.index.inverted_file import build_inverted_file
        from hexsym.retrieval.index.text_lists import build_text_lists

        state.inverted_file_number += 1
        build_inverted_file(store, state, job)
        if state.text_descriptor_type:
            build_text_lists(store, state, job)
        release_caches()
    else:
        state.inverted_file_number = 0

    def commit_state(txn: Transaction) -> None:
        on_commit(txn)
        state.write(txn)
        drop_inactive_inverted_file(txn, state)

    store.write(commit_state)
    return state


def store_model(
    txn: Transaction,
    state: IndexState,
    model: RankingModel | None,
    image_count: int,
    labels: Sequence[str | None],
    interim: bool,
) -> None:
    """Store ``model``, and record its training set's size and labels in ``state``.

    An ``interim`` model depends on the timing of a run, so it leaves a refit due.
    """
    if model is None:
        txn.table(layout.META).delete(b"generation")
    else:
        txn.table(layout.META).put(b"generation", model.to_bytes(raw=interim))
        state.parts = list(map(list, model.parts))
    state.fitted_image_count, state.change_count, state.stale = image_count, 0, interim
    state.ranking_version = RANKING_VERSION
    state.categories = sorted({label for label in labels if label is not None})


def write_signatures(
    txn: Transaction,
    ids: Sequence[int],
    signatures: Signatures,
    state: IndexState,
    with_codes: bool = True,
) -> None:
    """Store the ``signatures`` of ``ids`` and, if ``with_codes``, their hash codes."""
    import numpy as np

    from hexsym.retrieval.descriptors.records import collect_hash_codes

    txn.table(layout.get_signature_table(state.model_number)).put_many(
        (layout.encode_id(id), item.tobytes()) for id, item in zip(ids, signatures, strict=True)
    )
    if with_codes:
        codes, indices = collect_hash_codes(signatures)
        layout.open_signature_codes(txn, state.model_number).insert(codes, np.array(ids)[indices])


def _encode_chunks(model: RankingModel, chunks: list[_Chunk]) -> list[Signatures]:
    return [model.compute_signatures(records, labels) for _, records, labels in chunks]


def _read_chunks(store: Store, index: str, end_id: int) -> Iterator[_Chunk]:
    """Yield all images in chunks. No transaction stays open between them, as the caller writes."""
    for id_range in itertools.batched(range(end_id), ENCODING_CHUNK_SIZE, strict=False):
        with store.read() as txn:
            ids = [id for id in id_range if layout.encode_id(id) in txn.table(layout.IMAGES)]
            records = list(map(View(txn, index).records, ids))
            labels = [layout.read_image(txn, id).label for id in ids]
        if ids:
            yield ids, records, labels


def _select_training_sample(txn: Transaction) -> tuple[list[int], list[str | None]]:
    """Return the ids and labels of a training sample: labelled images first, balanced by label.

    Images are taken in content hash order, which is pseudo-random and ignores indexing order.
    """
    from hexsym.retrieval.descriptors.ranking_model import TRAINING_SAMPLE_SIZE

    groups: dict[str | None, list[int]] = {}
    for _, key in txn.table(layout.DIGESTS).items():
        image_id = int.from_bytes(key, "big")
        group = groups.setdefault(layout.read_image(txn, image_id).label, [])
        if len(group) < TRAINING_SAMPLE_SIZE:
            group.append(image_id)
    unlabelled = [(image_id, None) for image_id in groups.pop(None, [])]
    rounds = itertools.zip_longest(*([(id, label) for id in ids] for label, ids in groups.items()))
    labelled = [pair for round_pairs in rounds for pair in round_pairs if pair]
    # Up to a quarter of the sample is reserved for unlabelled images.
    max_labelled = TRAINING_SAMPLE_SIZE - min(len(unlabelled), TRAINING_SAMPLE_SIZE // 4)
    sample = [*labelled[: max(max_labelled, len(groups))], *unlabelled]
    del sample[max(TRAINING_SAMPLE_SIZE, len(groups)) :]
    return [image_id for image_id, _ in sample], [label for _, label in sample]


def drop_model_tables(txn: Transaction, model_number: int) -> None:
    txn.table(layout.get_signature_table(model_number)).drop()
    layout.open_signature_codes(txn, model_number).drop()


def drop_inactive_inverted_file(txn: Transaction, state: IndexState) -> None:
    for build_number in (state.inverted_file_number + 1,) if state.inverted_file_number else (0, 1):
        txn.table(layout.get_inverted_file_table(build_number)).drop()


class _LazyRecords(Sequence[dict[str, bytes]]):
    """Images' records, read on access so that the training sample is not copied into memory."""

    def __init__(self, view: View, image_ids: list[int]) -> None:
        self._view, self._image_ids = view, image_ids

    def __len__(self) -> int:
        return len(self._image_ids)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _LazyRecords(self._view, self._image_ids[index])
        return self._view.records(self._image_ids[index])
