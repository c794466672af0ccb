"""Search by words: ranking images by their embeddings' inner products with a text's."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.retrieval.descriptors.extractor_rows import ROW_DTYPE
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.filters import is_member
from hexsym.retrieval.index.text_lists import Floats, TextLists, read_embeddings, sample_embeddings
from hexsym.retrieval.index.view import View
from hexsym.retrieval.search.candidates import compute_candidate_count
from hexsym.retrieval.search.rankers import select_top_indices
from hexsym.runtime.errors import BadFileError, BadInputError

type Ids = NDArray[np.intp]
type Example = int | Mapping[str, bytes]
"""An indexed image's id, or an image's extractor rows by descriptor type."""

_ENTRIES_PER_CANDIDATE = 10
"""A fifth of a million images. With 6, a simulation retained only 93% of the exhaustive top 20."""
_SHORTLIST_MARGIN = 50
"""Extra list entries that are rescored exactly, to undo the rounding of entries to int8."""
_UNLIKED_WEIGHT = 0.5
MEAN_WEIGHT = 0.25
"""Fraction of the mean image that is subtracted from a text, since typical images match every text
(Zhou et al., 2023). From 0.15 to 0.3 it raised caption recall at 1 by about 0.02."""
_SAMPLE_SIZE, _CHUNK_SIZE = 256, 500


class TextMatches(NamedTuple):
    """Image ``ids``, best first, their ``scores`` from 0 to 1, and a warning for the user."""

    ids: Ids
    scores: Floats
    warning: str | None


def rank_by_text(
    view: View,
    text: str,
    *,
    liked: Sequence[Example] = (),
    unliked: Sequence[Example] = (),
    depth: int,
    allowed_ids: Ids | None = None,
    exhaustive: bool = False,
) -> TextMatches:
    """Return the ``depth`` images that best match ``text``, except indexed examples.

    Args:
        liked, unliked: Example images that the results should, and should not, resemble.
        allowed_ids: The sorted ids to which the results are restricted.
        exhaustive: Score every image instead of only the most promising inverted lists.
    """
    from hexsym.backbone.registry import TEXT_BACKBONE
    from hexsym.retrieval.descriptors.text_encoder import embed_text, unpack_text_encoder

    root = shlex.quote(view.places.find_root(view.txn)) if len(view) else "DIRECTORY"
    command = f"hexsym index {root} --index {shlex.quote(view.index)} --backbone {TEXT_BACKBONE}"
    if not (descriptor_type := view.state.text_descriptor_type):
        raise BadFileError(view.index, f"the index cannot be searched by text; run: {command}")
    key, kernels_key = view.state.descriptor_settings[descriptor_type][layout.TEXT_ENCODER_KEYS]
    read_kernels = layout.make_range_reader(view.txn, kernels_key)
    encoder = unpack_text_encoder(b"".join(layout.iterate_extractor(view.txn, key)), read_kernels)
    direction, warning = embed_text(encoder, text)
    if missing_count := view.lacking(descriptor_type):
        message = f"Images not searched by text: {missing_count:,}. To add them, run: {command}"
        warning = f"{warning} {message}" if warning else message

    direction, offset = _compute_direction(view, direction, liked, unliked)
    example_ids = [id for id in (*liked, *unliked) if not isinstance(id, Mapping)]
    ids, scores = rank_by_direction(
        view, direction, depth + len(example_ids), allowed_ids, exhaustive=exhaustive
    )
    kept = [index for index, id in enumerate(ids.tolist()) if id not in example_ids][:depth]
    return TextMatches(ids[kept], (scores[kept] + offset).clip(0, 1), warning)


def rank_by_direction(
    view: View, direction: Floats, depth: int, allowed_ids: Ids | None = None, *, exhaustive: bool
) -> tuple[Ids, Floats]:
    """Return the ``depth`` ids whose embeddings have the largest products with ``direction``."""
    candidates = allowed_ids
    entry_count = _ENTRIES_PER_CANDIDATE * max(compute_candidate_count(len(view)), 3 * depth)
    # Reading one image's row takes about as long as scoring ten list entries.
    is_narrow = allowed_ids is not None and 10 * len(allowed_ids) < len(view)
    if view.state.inverted_file_number and not exhaustive and not is_narrow:
        lists = TextLists(view.txn, view.state)
        if len(lists.centroids):
            chunks = _scan_lists(lists, direction, entry_count, allowed_ids)
            candidates = _select_best(chunks, depth + _SHORTLIST_MARGIN)[0]
    ids = view.ids() if candidates is None else sorted(candidates.tolist())
    batches = (
        read_embeddings(view.txn, view.state.text_descriptor_type, batch)
        for batch in itertools.batched(ids, _CHUNK_SIZE, strict=False)
    )
    return _select_best(((ids, rows @ direction) for ids, rows in batches if len(ids)), depth)


def _scan_lists(
    lists: TextLists, direction: Floats, entry_count: int, allowed_ids: Ids | None
) -> Iterator[tuple[Ids, Floats]]:
    """Yield ids and scores from the best lists, until ``entry_count`` allowed images are scored."""
    deleted_ids = np.sort(lists.read_deleted_ids())
    for list_number in np.argsort(-(lists.centroids @ direction)).tolist():
        for entries in lists.read_list("", list_number):
            ids = entries["id"].astype(np.intp)
            is_allowed = ~is_member(deleted_ids, ids)
            if allowed_ids is not None:
                is_allowed &= is_member(allowed_ids, ids)
            entry_count -= int(is_allowed.sum())
            yield ids[is_allowed], lists.score_entries(entries, direction)[is_allowed]
        if entry_count <= 0:
            return


def _select_best(chunks: Iterator[tuple[Ids, Floats]], count: int) -> tuple[Ids, Floats]:
    """Return the ``count`` best ids and scores of ``chunks``, holding one chunk at a time."""
    ids, scores = np.empty(0, np.intp), np.empty(0, np.float32)
    for chunk_ids, chunk_scores in chunks:
        ids, scores = np.append(ids, chunk_ids), np.append(scores, chunk_scores)
        best = select_top_indices(scores, count)
        ids, scores = ids[best], scores[best]
    return ids, scores


def _compute_direction(
    view: View, text: Floats, liked: Sequence[Example], unliked: Sequence[Example]
) -> tuple[Floats, float]:
    """Return the query direction, and the offset that keeps the mean score that of ``text``.

    Images resemble each other far more than any text, so each example is centred on the collection
    and scaled until its scores have the same standard deviation as the text's.
    """
    if not len(
        sample := sample_embeddings(view.txn, view.state.text_descriptor_type, _SAMPLE_SIZE)
    ):
        return text, 0
    mean = sample.mean(axis=0)
    shift = -MEAN_WEIGHT * mean
    for weight, examples in (1, liked), (-_UNLIKED_WEIGHT, unliked):
        for example in examples:
            centred = _get_embedding(view, example) - mean
            scale = (sample @ text).std() / ((sample @ centred).std() + 1e-6)
            shift += weight / len(examples) * scale * centred
    return text + shift, -float(mean @ shift)


def _get_embedding(view: View, example: Example) -> Floats:
    rows = example if isinstance(example, Mapping) else view.records(int(example))
    if (row := rows.get(view.state.text_descriptor_type)) is None:
        raise BadInputError("an example image has no embedding yet; update the index to add it")
    return np.frombuffer(row, ROW_DTYPE).astype(np.float32)
