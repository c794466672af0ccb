"""Ranking the images of an index by similarity to a query."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.source import Source, is_source
from hexsym.retrieval.descriptors.extractor_rows import compute_extractor_rows, unpack_extractor
from hexsym.retrieval.descriptors.records import (
    DECODE_SIZE,
    DESCRIPTION_SETTINGS,
    NO_CATEGORY,
    Signatures,
    get_category_or_group,
    make_signature_dtype,
    read_signatures,
)
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import compute_digest
from hexsym.retrieval.index.filters import Filter, Selection
from hexsym.retrieval.index.view import IndexedImage, View
from hexsym.retrieval.search.candidates import compute_candidate_count, select_candidates
from hexsym.retrieval.search.rankers import Ranker, Ranking, score_chunks, select_top_indices
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.memory import ignore_underflow, reserve_memory

if TYPE_CHECKING:
    from hexsym.features.extractor import Extractor
    from hexsym.images.picture import Picture
    from hexsym.retrieval.descriptors.ranking_model import RankingModel

_MAX_PROBE_EXAMPLES = 4
"""Candidates are retrieved for at most this many examples: the query, then the liked images."""
_WINDOW_RERANK_COUNTS = {1: 60, 2: 120}
"""Top results that a box search re-ranks by their best window, for each ranking version."""
_CACHE_SIZE = 8192
"""Cached signatures, and as many image records: about 14 MiB in total."""


@dataclass(frozen=True)
class Query:
    """A described image, or box in one, that can be searched for repeatedly.

    It keeps the decoded ``picture``, from which any index's extractors can compute ``rows``.
    """

    description: bytes
    digest: str
    box: Box | None = None
    unread_pages: int = 0
    picture: Picture | None = field(default=None, compare=False, repr=False)
    rows: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)


type Example = Source | int | Query
"""An image source, an indexed image's id, or a described query."""


@dataclass(frozen=True)
class Match:
    """One search result. An image stored in several files gives one result for each.

    Attributes:
        id: The image's id in the index.
        score: From 0 to 1, the query's own score. Comparable only within one query.
        category: The given or predicted label; in an unlabelled index, the group.
        box: For a box query, the matching region, in full-resolution pixels.
        date, camera: The image's EXIF capture time and camera, if it has them.
    """

    id: int
    path: str
    score: float
    category: str
    box: Box | None = None
    date: str | None = None
    camera: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON fields."""
        fields = {"path": self.path, "score": round(self.score, 4), "category": self.category}
        capture = {"date": self.date, "camera": self.camera}
        return {**fields, **capture} | ({"box": self.box} if self.box else {})


@dataclass(frozen=True)
class Answer:
    """A query's results, best first, and its most probable category.

    Attributes:
        text: The words of a text query, which has no category.
        warning: Reports a truncated text, or images that could not be searched.
    """

    results: tuple[Match, ...]
    category: str | None = None
    probability: float | None = None
    text: str | None = None
    warning: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the answer as JSON fields."""
        return {
            "category": self.category,
            "probability": self.probability and round(self.probability, 2),
            "results": [match.to_dict() for match in self.results],
        } | {name: value for name in ("text", "warning") if (value := getattr(self, name))}


class _Result(NamedTuple):
    image: IndexedImage
    score: float
    box: Box | None = None


@ignore_underflow()
def describe_query(source: Source, box: Box | None = None, *, name: str | None = None) -> Query:
    """Describe an image, or a ``box`` in it. ``name`` identifies bytes or an array in errors."""
    # An indexed query is not decoded, so these imports would only slow its start.
    from hexsym.images.picture import read_picture
    from hexsym.retrieval.descriptors.extraction import compute_descriptions

    if box is not None:
        from hexsym.retrieval.search.box_search import describe_box

        description, image, box = describe_box(source, Box(*box), name)
        return Query(description, compute_digest(source), box, picture=image)
    image = read_picture(source, side=DECODE_SIZE, name=name)
    (description,) = compute_descriptions([image])
    return Query(description, compute_digest(source), None, image.unread_pages, image)


def describe_files(
    packed: Mapping[str, NDArray[np.uint8]], box: Box | None, files: Sequence[tuple[str, bool]]
) -> list[Query | BadFileError | None]:
    """Describe a batch of (path, is_indexed) ``files``. An indexed file gives None.

    The ``packed`` extractors are deserialised only if some file is not indexed.
    """
    is_needed = not all(is_indexed for _, is_indexed in files)
    extractors = {name: unpack_extractor(data) for name, data in packed.items() if is_needed}
    reserved_bytes = sum(extractor.memory(DECODE_SIZE**2, 3) for extractor in extractors.values())
    results: list[Query | BadFileError | None] = []
    for path, is_indexed in files:
        try:
            with reserve_memory(reserved_bytes):
                query = None if is_indexed else describe_query(path, box)
            results.append(query and _add_missing_rows(query, extractors))
        except BadFileError as error:
            results.append(error)
        except BadInputError as error:
            # ``box`` is outside this image, but may be valid for the others.
            results.append(BadFileError(path, str(error)))
    return results


def _add_missing_rows(query: Query, extractors: Mapping[str, Extractor]) -> Query:
    missing = {name: extractor for name, extractor in extractors.items() if name not in query.rows}
    if query.picture is None or not missing:
        return query
    return replace(
        query, rows={**query.rows, **compute_extractor_rows([query.picture], missing)[0]}
    )


def wrap_single_example(examples: Iterable[Any]) -> Iterable[Any]:
    """Wrap a single image in a list, as iterating over it would give characters or rows."""
    return [examples] if is_source(examples) else examples


class Searcher:
    """Searches a snapshot of an index. A query file that is already indexed is not decoded.

    Args:
        candidates: Candidates per query in an index of over 4,000 images; by default 2,000, or more
            in a large index. Six times as many inverted file entries are read. Fewer are faster,
            with lower recall.
        cached: The number of signatures to cache between searches.
    """

    def __init__(self, view: View, *, candidates: int | None = None, cached: int = _CACHE_SIZE):
        self._candidate_count, self._cache_size = candidates, cached
        self._commit: object = None
        self._extractors: tuple[object, dict[str, Extractor]] = None, {}
        self.move_to(view)

    @property
    def view(self) -> View:
        """The snapshot that is searched."""
        return self._view

    def move_to(self, view: View) -> None:
        """Switch to a later snapshot of the same index, keeping the cache if it is still valid."""
        view.state.require_settings(layout.DESCRIPTIONS, DESCRIPTION_SETTINGS, view.index)
        # Compaction resets transaction ids, so the id alone does not identify a commit.
        commit = view.txn.id, view.state, view.places.base_directory
        if commit != self._commit:
            self._model: RankingModel | None = None
            self._signatures: dict[int, bytes] = {}
            self._images: dict[int, IndexedImage] = {}
            self._selection = Filter(), Selection()
        self._view, self._commit = view, commit
        self._dtype = make_signature_dtype(view.state.parts)

    @ignore_underflow()
    def search(
        self,
        query: Example | None = None,
        *,
        text: str | None = None,
        k: int = 10,
        box: Box | None = None,
        like: Iterable[Example] = (),
        unlike: Iterable[Example] = (),
        ranking: Ranking | None = None,
        exhaustive: bool = False,
        path: str | None = None,
        filter: Filter | None = None,
    ) -> Answer:
        """Return the ``k`` files that are most similar to ``query``, to ``text``, or to both.

        Args:
            text: Words that describe the images. The index needs a backbone with a text encoder.
            box: Search by this region of the query, and report the matching region of each result.
            like, unlike: Relevance feedback. Images in ``unlike`` are omitted from the results.
            exhaustive: Rank every image instead of only the candidates.
            path: The query's file, listed before its copies, if ``query`` is not a path.
            filter: Rank only the images that pass it.
        """
        if k < 1:
            raise BadInputError(f"k must be at least 1, got {k}")
        if isinstance(query, str | os.PathLike):
            path = os.fspath(query)
        if box is not None:
            query = self._describe_box_query(query, box)
        if text is not None:
            if ranking not in (None, Ranking()):
                raise BadInputError("text cannot be combined with a colour weight or a method")
            liked_examples = [*([] if query is None else [query]), *wrap_single_example(like)]
            return self._search_by_text(text, liked_examples, unlike, k, exhaustive, filter)
        if query is None:
            raise BadInputError("expected a query image or a text, got neither")
        if not len(self.view):
            return Answer(())
        ranking, selection = ranking or Ranking(), self.select_images(filter)
        query_id, signature = self._resolve_example(query)
        (liked_ids, liked), (unliked_ids, unliked) = map(self._resolve_examples, (like, unlike))
        example_ids = dict.fromkeys([query_id, *liked_ids])
        pinned_ids = [id for id in example_ids if id is not None and id in selection]

        depth = len(self.view) if exhaustive else k + len(pinned_ids) + len(unliked_ids)
        box_query = query if isinstance(query, Query) and query.box else None
        if box_query and self.view.state.ranking_version > 1:
            # Whole images cluster by all of their content, of which a box matches only a part.
            ranking = replace(ranking, diffusion=False)
        ranker = ranking.ranker(signature, liked, unliked)
        positives = np.concatenate([signature[None], liked])[:_MAX_PROBE_EXAMPLES]
        ids = self._select_candidates(positives, ranking, ranker, depth, selection.ids)
        ids = ids[~np.isin(ids, np.array(pinned_ids + unliked_ids, np.intp), assume_unique=True)]
        scores = score_chunks(ranker, self._iterate_signatures(ids))
        rerank_count = _WINDOW_RERANK_COUNTS[self.view.state.ranking_version]
        top = select_top_indices(scores, max(k, rerank_count) if box_query else k)
        results = [_Result(self._get_image(id), 1.0) for id in pinned_ids if id not in unliked_ids]
        ranked = [_Result(self._get_image(int(ids[index])), float(scores[index])) for index in top]
        if box_query:
            results = self._rerank_by_window(results, box_query, query_id, 0)
            ranked = self._rerank_by_window(ranked, box_query, query_id, ranking.window_weight)
        # Ids depend on the order of indexing, so they must not break ties.
        results += sorted(ranked, key=lambda result: (-result.score, result.image.digest))

        matches = tuple(self._make_matches(results[:k], selection, query_id, path))[:k]
        label_field = "group" if signature["category"] == NO_CATEGORY else "category"
        probability = int(signature[f"{label_field}_probability"]) / 255
        category = self._get_category_names(signature[None])[0]
        return Answer(matches, category, probability, warning=selection.warning)

    def _search_by_text(
        self,
        text: str,
        like: Iterable[Example],
        unlike: Iterable[Example],
        k: int,
        exhaustive: bool,
        filter: Filter | None,
    ) -> Answer:
        from hexsym.retrieval.search.text_search import rank_by_text

        selection = self.select_images(filter)
        liked, unliked = (
            [
                item if isinstance(item, int) else self.with_rows(item).rows
                for item in map(self._find_or_describe, wrap_single_example(examples))
            ]
            for examples in (like, unlike)
        )
        ids, scores, text_warning = rank_by_text(
            self.view,
            text,
            liked=liked,
            unliked=unliked,
            depth=k,
            allowed_ids=selection.ids,
            exhaustive=exhaustive,
        )
        results = list(
            map(_Result, map(self._get_image, ids.tolist()), scores.tolist(), strict=True)
        )
        warning = " ".join(message for message in (text_warning, selection.warning) if message)
        matches = tuple(self._make_matches(results, selection))[:k]
        return Answer(matches, text=text, warning=warning or None)

    def select_images(self, filter: Filter | None) -> Selection:
        """Apply ``filter``. The result is cached until the filter or the index changes."""
        if (filter := filter or Filter()) != self._selection[0]:
            self._selection = filter, filter.select_images(self.view)
        return self._selection[1]

    @ignore_underflow()
    def order(self, query: Example, ids: NDArray[np.intp], ranking: Ranking) -> NDArray[np.intp]:
        """Sort one or more ``ids`` by first-pass score, most similar first."""
        ranker = ranking.ranker(self._resolve_example(query)[1])
        scores = list(map(ranker.score_candidates, self._iterate_signatures(ids)))
        return ids[select_top_indices(np.concatenate(scores), len(ids))]

    @ignore_underflow()
    def with_rows(self, query: Query) -> Query:
        """Return ``query`` with this index's extractor rows, and without its ``picture``."""
        is_indexed = not query.box and layout.find_image_id(self.view.txn, query.digest) is not None
        if query.picture is None or is_indexed:
            return replace(query, picture=None)
        settings = self.view.state.descriptor_settings
        if self._extractors[0] != settings:  # Extractors stay cached across commits.
            self._extractors = settings, self.view.extractors()
        return replace(_add_missing_rows(query, self._extractors[1]), picture=None)

    def groups(self) -> dict[str, list[int]]:
        """Return the ids in each category or, without labels, each group; most probable first."""
        field = "category_probability" if self.view.state.categories else "group_probability"
        ids, numbers, probabilities = self.view.ids(), [], []
        for signatures in self._iterate_signatures(np.array(ids)):
            numbers += get_category_or_group(signatures).tolist()
            probabilities += signatures[field].tolist()
        members: dict[str, list[int]] = {}
        for index in np.lexsort((np.negative(probabilities), numbers)).tolist():
            members.setdefault(self._get_category_name(numbers[index]), []).append(ids[index])
        return members

    def _get_category_name(self, number: int) -> str:
        names = self.view.state.categories
        return names[number] if names else f"group {number + 1}"

    def _get_category_names(self, signatures: Signatures) -> list[str]:
        return list(map(self._get_category_name, get_category_or_group(signatures).tolist()))

    def _describe_box_query(self, query: Example | None, box: Box) -> Query:
        if query is None:
            raise BadInputError("box needs a query image")
        if isinstance(query, Query):
            raise BadInputError("box cannot be combined with a Query; pass it to describe_query")
        if isinstance(query, int | np.integer):
            query = self._get_image(int(query)).paths[0]
        return describe_query(query, box)

    def _find_or_describe(self, example: Example) -> int | Query:
        """Return the id of ``example`` if it is a whole indexed image, or else its description."""
        if isinstance(example, int | np.integer):
            return int(example)
        if not isinstance(example, Query):
            is_file = is_source(example) and not isinstance(example, np.ndarray)
            image_id = self.view.find(example) if is_file else None
            return self._find_or_describe(describe_query(example) if image_id is None else image_id)
        image_id = None if example.box else layout.find_image_id(self.view.txn, example.digest)
        return example if image_id is None else image_id

    def _resolve_example(self, example: Example) -> tuple[int | None, Signatures]:
        """Return the id of ``example``, or None if it is not indexed, and its signature."""
        if isinstance(item := self._find_or_describe(example), int):
            return item, read_signatures(self.view.signatures([item]), self._dtype)[0]
        records = {layout.DESCRIPTIONS: item.description, **self.with_rows(item).rows}
        signature = self._get_model().compute_signatures([records])[0]
        return layout.find_image_id(self.view.txn, item.digest), signature

    def _resolve_examples(self, examples: Iterable[Example]) -> tuple[list[int], Signatures]:
        pairs = [self._resolve_example(example) for example in wrap_single_example(examples)]
        ids = [id for id, _ in pairs if id is not None]
        return ids, np.array([signature for _, signature in pairs], self._dtype)

    def _select_candidates(
        self,
        positives: Signatures,
        ranking: Ranking,
        ranker: Ranker,
        depth: int,
        allowed_ids: NDArray[np.intp] | None,
    ) -> NDArray[np.intp]:
        count = max(self._candidate_count or compute_candidate_count(len(self.view)), 3 * depth)
        # With candidates for half of the images, a full scan is as fast.
        is_large = 2 * count < len(self.view if allowed_ids is None else allowed_ids)
        if self.view.state.inverted_file_number and is_large:
            ids = select_candidates(
                self.view, positives, ranking, ranker, count, depth, allowed_ids
            )
            if len(ids) >= depth:
                return ids
        return np.array(self.view.ids(), np.intp) if allowed_ids is None else allowed_ids

    def _rerank_by_window(
        self, results: list[_Result], query: Query, query_id: int | None, weight: float
    ) -> list[_Result]:
        """Give each result its best window, and raise its score by that window's similarity."""
        from hexsym.retrieval.search.box_search import WindowMatcher, compute_distance_factors

        matcher = WindowMatcher(query.description, self._get_model().embedding.codebooks["turned"])
        windows = [
            matcher.find_best_window(self.view.description(image.id), image.width, image.height)
            for image, _, _ in results
        ]
        similarities = np.array([similarity for similarity, _ in windows])
        factors = compute_distance_factors(similarities, self.view.state.ranking_version) ** weight
        return [
            _Result(image, 1 - (1 - score) * factor, query.box if image.id == query_id else box)
            for (image, score, _), (_, box), factor in zip(
                results, windows, factors.tolist(), strict=True
            )
        ]

    def _make_matches(
        self,
        results: Sequence[_Result],
        selection: Selection,
        query_id: int | None = None,
        query_path: str | None = None,
    ) -> Iterator[Match]:
        chunks = self._iterate_signatures(np.array([result.image.id for result in results]))
        names = [name for chunk in chunks for name in self._get_category_names(chunk)]
        for (image, score, box), name in zip(results, names, strict=True):
            paths = list(selection.restrict_paths(image).paths)
            if image.id == query_id and query_path and len(paths) > 1:
                absolute, resolved = os.path.abspath(query_path), os.path.realpath(query_path)
                paths.sort(key=lambda path: (path != absolute, os.path.realpath(path) != resolved))
            for path in paths:
                yield Match(image.id, path, score, name, box, image.date, image.camera)

    def _get_model(self) -> RankingModel:
        self._model = self._model or self.view.generation
        return self._model

    def _get_image(self, id: int) -> IndexedImage:
        if id not in self._images:
            if len(self._images) >= self._cache_size:
                self._images.clear()
            self._images[id] = self.view.image(id)
        return self._images[id]

    def _iterate_signatures(self, ids: NDArray[np.intp]) -> Iterator[Signatures]:
        """Yield the signatures of ``ids`` in chunks, through the cache."""
        chunk_size = max(1, self._cache_size // 8)
        for start in range(0, len(ids), chunk_size):
            if len(self._signatures) > self._cache_size - chunk_size:
                self._signatures.clear()
            chunk = ids[start : start + chunk_size].tolist()
            missing = [id for id in chunk if id not in self._signatures]
            try:
                self._signatures.update(zip(missing, self.view.signatures(missing), strict=True))
            except KeyError:
                raise self.view.txn.damaged("an image has no signature") from None
            yield read_signatures(map(self._signatures.__getitem__, chunk), self._dtype)
