"""HTML reports on image retrieval, localization and retrieval evaluation.

Given the ``index`` (and ``root``), a report uses its thumbnail of a missing or changed file.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hexsym.display import captions
from hexsym.display.plots import build_precision_recall_plot
from hexsym.display.reports.cards import Card, boxes_to_polygons
from hexsym.display.reports.report import Report, open_optional_index
from hexsym.display.thumbnails import get_indexed_digest
from hexsym.images.box import Box
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.retrieval.localization.locator import Located
    from hexsym.retrieval.search.evaluation import SearchEvaluation
    from hexsym.retrieval.search.searcher import Answer


def report_matches(
    answers: Iterable[tuple[str, Answer]],
    path: FilePath,
    *,
    box: Box | None = None,
    index: FilePath | None = None,
    root: FilePath | None = None,
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.query_files`: each query followed by its ranked results.

    ``box`` is the region of the queries that was searched for.
    """
    report = Report(path, "Similar images", index=index, root=root)
    report.define("Score", "From 0 to 1. Scores are comparable only within one query.")
    report.define("Category", "Below each score: the image's label, or its cluster.")
    if box:
        report.define("Yellow outline", "The query region, and each result's most similar region.")
    queries = report.add_section("Queries")
    with open_optional_index(index, root) as view:
        for query, search_result in answers:
            cards = [
                Card(
                    path=match.path,
                    digest=get_indexed_digest(view, match.path),
                    title=f"{rank}. score {match.score:.3f}",
                    details=list(
                        filter(None, (match.category, match.date and match.date[:10], match.camera))
                    ),
                    outlines=boxes_to_polygons(match.box),
                )
                for rank, match in enumerate(search_result.results, 1)
            ]
            details = [search_result.category] if search_result.category else []
            description = "" if cards else "The index has no image to list."
            query_cards = [_make_query_card(query, box, details)] if query else []
            title = " + ".join(filter(None, (os.path.basename(query), search_result.text)))
            queries.add_group(title, query_cards + cards, description)
    report.summary["Queries"] = len(queries)
    report.write(job)


def report_locations(
    answers: Iterable[tuple[str, Located]],
    path: FilePath,
    *,
    box: Box | None = None,
    index: FilePath | None = None,
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.locate_files`: unmatched queries, then matched ones.

    ``box`` is the region of the queries that was located.
    """
    report = Report(path, "Sources", index=index)
    report.define("Score", "Match quality, from 0 to 1. Only an identical file scores 1.")
    query_note = "; on a query, the region that was located" if box else ""
    report.define("Yellow outline", f"The position of the query in its source{query_note}.")
    report.define("Scale", "Query pixels per source pixel.")
    unmatched = report.add_section("Without a source")
    matched = report.add_section("With a source", "By ascending score.")
    for query, located in answers:
        cards = [
            Card(
                path=source_path,
                digest=location.image.digest,
                title=f"score {location.score:.2f}",
                details=[f"box {','.join(map(str, location.box))}", captions.format_pose(location)],
                outlines=[location.corners],
            )
            for location in located.results
            for source_path in location.image.paths
        ]
        if cards:
            group = [_make_query_card(query, box), *cards]
            matched.add_group(os.path.basename(query), group, rank=located.results[0].score)
        else:
            reason = located.obstacle or "no source in the index"
            unmatched.add(_make_query_card(query, box, [reason]))
    report.summary["Queries"] = len(unmatched) + len(matched)
    report.summary |= {"With a source": len(matched), "Without": len(unmatched)}
    report.write(job)


def report_search_evaluation(
    evaluation: SearchEvaluation,
    path: FilePath,
    *,
    index: FilePath | None = None,
    root: FilePath | None = None,
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.evaluate_index`: metrics, curves and worst queries."""
    report = Report(path, "Retrieval evaluation", index=index, root=root)
    overall, k = evaluation.overall, evaluation.k
    report.summary |= {
        "Queries": overall.queries,
        f"Precision at {k}": overall.precision,
        "Mean average precision": overall.average_precision,
        "Normalised average rank": overall.normalised_rank,
    }
    report.define("Relevant", "In the query's category: with the same label or directory name.")
    report.define("Precision", f"The fraction of the first {k} results that are relevant.")
    report.define("Recall", "The fraction of the relevant images that are among those results.")
    report.define("R-precision", "The precision of as many results as there are relevant images.")
    report.define("mAP", "Mean average precision, over the ranks of the relevant images.")
    report.define("First rank", "The rank of the first relevant result.")
    report.define("NAR", "Normalised average rank of relevant images: 0 is perfect, 0.5 chance.")
    report.add_plot(*build_precision_recall_plot(evaluation.categories, overall))
    report.add_heading("Categories")
    report.add_table(evaluation.header, evaluation.rows())
    worst_queries = report.add_section("Worst queries", "Check these for mislabelled images.")
    with open_optional_index(index, root) as view:
        for query_result in evaluation.worst:
            cards = [
                Card(
                    path=result_path,
                    digest=get_indexed_digest(view, result_path),
                    badge="relevant" if is_relevant else "irrelevant",
                    style="good" if is_relevant else "bad",
                )
                for result_path, is_relevant in query_result.results
            ]
            digest = get_indexed_digest(view, query_result.path)
            cards.insert(0, replace(_make_query_card(query_result.path), digest=digest))
            description = f"Average precision {query_result.measures.average_precision:.3f}"
            worst_queries.add_group(query_result.category, cards, description)
    report.write(job)


def _make_query_card(path: str, box: Box | None = None, details: Sequence[str] = ()) -> Card:
    outlines = boxes_to_polygons(box)
    return Card(path=path, badge="query", style="lead", details=details, outlines=outlines)
