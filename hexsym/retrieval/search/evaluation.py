"""Retrieval metrics, and evaluation of an index with directory names as ground truth."""

import dataclasses
import heapq
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hexsym.retrieval.index import layout
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.search.query import describe_query_files
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Query, Searcher
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

RECALL_LEVELS = tuple(step / 20 for step in range(21))
"""The recall values at which a precision-recall curve is sampled."""
_WORST_QUERY_COUNT, _RESULTS_PER_QUERY = 12, 9
"""The lowest-scoring queries that an evaluation reports, and the top results of each."""


@dataclass(frozen=True)
class Measures:
    """Retrieval metrics of one ranking, or their means over several.

    Attributes:
        queries: The number of rankings.
        relevant: The number of relevant images, R, among the N ranked.
        precision: The fraction of the top k results that are relevant.
        recall: The fraction of the relevant images that are in the top k.
        r_precision: The precision of the top R results.
        average_precision: The mean precision at the ranks of the relevant images.
        first_rank: The 1-based rank of the first relevant image.
        normalised_rank: The normalised average rank, ``(Σ ranks - R(R + 1)/2) / (N·R)``. It is 0
            for a perfect ranking, and ``(1 - R/N)/2`` on average for a random one.
        curve: The interpolated precision at each of ``RECALL_LEVELS``.
    """

    queries: int
    relevant: float
    precision: float
    recall: float
    r_precision: float
    average_precision: float
    first_rank: float
    normalised_rank: float
    curve: tuple[float, ...]


def measure_ranking(relevant: ArrayLike, *, k: int = 20) -> Measures:
    """Compute the metrics of one ranking of a whole collection, excluding the query itself.

    Args:
        relevant: Whether each image is relevant, in rank order. At least one must be.
        k: The cut-off for precision and recall; all results if there are fewer.

    >>> measures = measure_ranking([1, 0, 1, 0, 0, 1, 0, 0, 0, 0], k=4)
    >>> measures.precision, measures.first_rank, round(measures.normalised_rank * 15, 6)
    (0.5, 1, 2.0)
    """
    is_relevant = np.asarray(relevant, bool)
    if is_relevant.ndim != 1 or not is_relevant.any():
        shape, count = is_relevant.shape, is_relevant.sum()
        raise BadInputError(f"relevant must be 1-D with a true value; got {count} in shape {shape}")
    if k < 1:
        raise BadInputError(f"k must be at least 1, got {k}")
    ranks = np.flatnonzero(is_relevant) + 1
    relevant_count = len(ranks)
    hits = np.arange(1, relevant_count + 1)
    precisions = hits / ranks
    interpolated = np.maximum.accumulate(precisions[::-1])[::-1]
    return Measures(
        queries=1,
        relevant=relevant_count,
        precision=float(is_relevant[:k].mean()),
        recall=float(is_relevant[:k].sum() / relevant_count),
        r_precision=float(is_relevant[:relevant_count].mean()),
        average_precision=float(precisions.mean()),
        first_rank=int(ranks[0]),
        normalised_rank=float((ranks - hits).mean() / len(is_relevant)),
        curve=tuple(interpolated[np.searchsorted(hits / relevant_count, RECALL_LEVELS)].tolist()),
    )


def average_measures(measures: Sequence[Measures]) -> Measures:
    """Average ``measures`` over queries. The mean of ``average_precision`` is mAP.

    >>> average_measures([measure_ranking([1, 0]), measure_ranking([0, 1])]).average_precision
    0.75
    """
    if not measures:
        raise BadInputError("measures is empty; expected at least one ranking")
    weights = [item.queries for item in measures]
    columns = {name: [getattr(item, name) for item in measures] for name in vars(measures[0])}
    means = {name: np.average(column, 0, weights).tolist() for name, column in columns.items()}
    means.update(queries=sum(weights), curve=tuple(means["curve"]))
    return Measures(**means)


@dataclass(frozen=True)
class QueryOutcome:
    """One query's metrics and its top results as (path, is_relevant)."""

    path: str
    category: str
    measures: Measures
    results: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class SearchEvaluation:
    """Mean metrics over all queries and by category, and the queries with the lowest scores."""

    k: int
    overall: Measures
    categories: dict[str, Measures]
    worst: tuple[QueryOutcome, ...]

    @property
    def header(self) -> tuple[str, ...]:
        """The names of the columns of :meth:`rows`."""
        at_k = f"precision@{self.k}", f"recall@{self.k}"
        return "category", "queries", *at_k, "R-precision", "mAP", "first rank", "NAR"

    def rows(self) -> list[tuple[str | float, ...]]:
        """Return a table with a row for each category, and last a row for all queries."""
        get_columns = operator.attrgetter(
            "precision",
            "recall",
            "r_precision",
            "average_precision",
            "first_rank",
            "normalised_rank",
        )
        rows = [*self.categories.items(), ("(all)", self.overall)]
        return [(name, measures.queries, *get_columns(measures)) for name, measures in rows]

    def to_dict(self) -> dict[str, Any]:
        """Return the measures as JSON fields."""
        categories = {name: dataclasses.asdict(item) for name, item in self.categories.items()}
        return {"k": self.k, **dataclasses.asdict(self.overall), "categories": categories}


class _Case(NamedTuple):
    path: str
    category: str
    image_id: int | None
    query: int | Query


def evaluate_index(
    index: FilePath,
    queries: FilePath | Iterable[FilePath] | None = None,
    *,
    k: int = 20,
    sample: int = 1000,
    depth: int = 200,
    ranking: Ranking | None = None,
    root: FilePath | None = None,
    job: Job | None = None,
) -> SearchEvaluation:
    """Rank the whole index for each query, and compute retrieval metrics.

    An image's category is its label, or else its directory's name. The other images of the query's
    category are relevant. Files with the same content count as one image.

    Args:
        queries: Files and directories. By default, the indexed images.
        k: The cut-off for precision and recall.
        sample: The maximum number of indexed images to use as queries, selected by content hash.
        depth: The number of results requested from each search; the rest are sorted by first-pass
            score. Values up to 200 give the same top results.

    >>> import tempfile
    >>> from hexsym import update_index
    >>> from hexsym.images.samples import photo
    >>> photos = {f"{theme}/{n}": photo(theme, n) for theme in ("city", "desert") for n in (1, 2)}
    >>> with tempfile.TemporaryDirectory() as index:
    ...     report = update_index(photos, index)
    ...     {name: item.queries for name, item in evaluate_index(index).categories.items()}
    {'city': 2, 'desert': 2}
    """
    if min(k, sample) < 1:
        raise BadInputError(f"k and sample must be at least 1, got {k} and {sample}")
    job, ranking = job or Job(), ranking or Ranking()
    by_category: dict[str, list[Measures]] = defaultdict(list)
    worst: list[QueryOutcome] = []
    labelled_count = 0
    with open_view(index, root) as view:
        searcher, truth, all_ids = Searcher(view), _GroundTruth(view), np.array(view.ids(), np.intp)
        cases = (
            truth.sample_cases(sample, job) if queries is None else truth.load_cases(queries, job)
        )
        for case in cases:
            # A query's stored label would leak the ground truth into its ranking.
            is_labelled = case.image_id is not None and view.image(case.image_id).label is not None
            labelled_count += is_labelled
            options = dataclasses.replace(ranking, categories=False) if is_labelled else ranking
            result = searcher.search(case.query, k=max(k + 1, depth), ranking=options)
            ids = np.array(list(dict.fromkeys(match.id for match in result.results)), np.intp)
            if len(remaining_ids := np.setdiff1d(all_ids, ids, assume_unique=True)):
                ids = np.append(ids, searcher.order(case.query, remaining_ids, options))
            ids = ids[ids != case.image_id]
            relevant = np.isin(ids, truth.members[case.category])
            measures = measure_ranking(relevant, k=k)
            by_category[case.category].append(measures)
            paths = (view.image(id).paths[0] for id in ids[:_RESULTS_PER_QUERY].tolist())
            results = tuple(zip(paths, relevant[:_RESULTS_PER_QUERY].tolist(), strict=True))
            worst.append(QueryOutcome(case.path, case.category, measures, results))
            worst.sort(key=lambda outcome: outcome.measures.average_precision)
            del worst[_WORST_QUERY_COUNT:]

    if truth.unmatched_count:
        job.note(f"Skipped queries with no relevant indexed image: {truth.unmatched_count:,}.")
    if not by_category:
        raise BadInputError("nothing to measure: no query has an indexed image of its category")
    if labelled_count:
        job.note(
            f"Ranked {labelled_count:,} labelled queries without categories, to avoid leakage."
        )
    categories = {name: average_measures(by_category[name]) for name in sorted(by_category)}
    return SearchEvaluation(k, average_measures([*categories.values()]), categories, tuple(worst))


class _GroundTruth:
    """The categories of an index's images, and the queries that have a relevant image."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._entries: list[tuple[str, int, str]] = []
        self.unmatched_count = 0
        members = defaultdict(list)
        for image in map(view.image, view.ids()):
            names = [image.label] if image.label else sorted({*map(_get_parent_name, image.paths)})
            for name in names:
                members[name].append(image.id)
            self._entries.append((image.digest[:16], image.id, names[0]))
        if len(members) < 2:
            cause = f"evaluation needs images in at least two directories, found {len(members)}"
            raise BadFileError(view.index, cause)
        self.members = {name: np.array(ids) for name, ids in members.items()}

    def sample_cases(self, count: int, job: Job) -> Iterator[_Case]:
        usable = [entry for entry in self._entries if len(self.members[entry[2]]) > 1]
        self.unmatched_count = len(self._entries) - len(usable)
        for _, id, category in job.track(heapq.nsmallest(count, usable), "Searching"):
            yield _Case(self._view.image(id).paths[0], category, id, id)

    def load_cases(self, paths: FilePath | Iterable[FilePath], job: Job) -> Iterator[_Case]:
        for path, query in describe_query_files(self._view, paths, job):
            assert isinstance(query, Query)
            id = layout.find_image_id(self._view.txn, query.digest)
            label = None if id is None else self._view.image(id).label
            category = label or _get_parent_name(os.path.abspath(path))
            if category in self.members and (self.members[category] != id).any():
                yield _Case(path, category, id, query if id is None else id)
            else:
                self.unmatched_count += 1


def _get_parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path))
