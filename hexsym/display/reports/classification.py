"""HTML reports on classification, clustering and classifier evaluation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from hexsym.display.reports.cards import Card, boxes_to_polygons
from hexsym.display.reports.report import MAX_THUMBNAIL_COUNT, Report
from hexsym.images.box import Box
from hexsym.images.frames import format_frame_name
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.classification.clustering import Clustering
    from hexsym.classification.inference import Classification
    from hexsym.learning.accuracy import Evaluation


_BELIEF_DEFINITION = "The lower bound on the probability of the label."


def report_labels(
    results: Iterable[Classification],
    path: FilePath,
    *,
    box: Box | None = None,
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.classify`: unknown, ambiguous and then labelled images.

    ``box`` is the region that was classified.
    """
    report = Report(path, "Classification")
    report.define("Belief", f"{_BELIEF_DEFINITION} The pale bar extends to the upper bound.")
    report.define("Novelty", "The distance of an image from its class. Above 1, it is unknown.")
    unknown = report.add_section("Unknown", "Outside every class, by descending novelty.")
    ambiguous = report.add_section("Ambiguous", "The evidence supports several classes.")
    labelled = report.add_section("Labelled", "By ascending belief.")
    class_counts: Counter[str] = Counter()
    is_tiled = False
    for result in results:
        if result.unknown:
            unknown.add(_make_label_card(result, box, "bad"), rank=-result.novelty)
        elif result.candidates[1:]:
            ambiguous.add(_make_label_card(result, box, "warn"), rank=result.belief)
        else:
            labelled.add(_make_label_card(result, box, ""), rank=result.belief)
        class_counts[result.label] += not result.unknown
        is_tiled |= bool(result.tiles)
    image_count = len(unknown) + len(ambiguous) + len(labelled)
    report.summary |= {"Images": image_count, "Unknown": len(unknown), "Ambiguous": len(ambiguous)}
    if is_tiled:
        report.define("Tiles", "An image has its tiles' classes, lowest belief and top novelty.")
        report.define("Yellow outline", "The most novel tile. Even a normal image has one.")
    elif box:
        report.define("Yellow outline", "The region that was classified.")
    if +class_counts:
        report.add_heading("Classes", "Unknown images are not counted.")
        report.add_table(("Class", "Images"), sorted((+class_counts).items()))
    report.write(job)


def _make_label_card(result: Classification, box: Box | None, style: str) -> Card:
    details = [f"belief {result.belief:.2f} to {result.plausibility:.2f}"]
    details.append(f"novelty {result.novelty:.2f}")
    if tiles := result.tiles:
        details.append(f"{tiles.unknown:,} of {sum(tiles.counts.values()):,} tiles unknown")
        if len(tile_counts := (+Counter(tiles.counts)).most_common()) > 1:
            counts = ", ".join(f"{count:,} {label}" for label, count in tile_counts)
            details.append(f"tiles: {counts}")
    candidates = _format_alternatives(result.candidates)
    return Card(
        path=format_frame_name(result.path, result.frame),
        source=result.path,
        timestamp=result.timestamp,
        title=f"nearest: {result.label}" if result.unknown else candidates,
        details=details,
        style=style,
        outlines=boxes_to_polygons(tiles.box if tiles else box),
        belief_interval=(result.belief, result.plausibility),
    )


def _format_alternatives(names: Sequence[object]) -> str:
    return " or ".join(map(str, names[:4])) + f" or {len(names) - 4} more" * (len(names) > 4)


def report_clusters(clustering: Clustering, path: FilePath, *, job: Job | None = None) -> None:
    """Write the report of :func:`hexsym.cluster`: plots, outliers, then each cluster."""
    from hexsym.display.clusters import build_pca_plot, iterate_diagnostic_plots

    report, grouping = Report(path, "Clusters"), clustering.grouping
    cluster_count = len(grouping.prototypes)
    outliers, ambiguous = np.flatnonzero(grouping.outliers), np.flatnonzero(grouping.between)
    report.summary |= {"Images": len(clustering.images), "Clusters": cluster_count}
    report.summary |= {"Between clusters": len(ambiguous), "Outliers": len(outliers)}
    report.define("Membership", "The degree to which an image belongs to a cluster, from 0 to 1.")
    if len(grouping.silhouettes) > 1:
        report.define("Silhouette", "Cluster separation: 0 for an arbitrary partition, 1 at best.")
    description = "The images, projected onto their first two principal components."
    report.add_plot(*build_pca_plot(grouping), description, draw_lines=False)

    def add_section(heading: str, description: str, rows: Iterable[int], max_count: int) -> None:
        section = report.add_section(heading, description, max_count)
        for row in rows:
            section.add(_make_member_card(clustering, row))

    # Outliers and ambiguous images come first, but must leave thumbnails for the clusters.
    max_count = MAX_THUMBNAIL_COUNT // 4
    add_section("Outliers", "Far from every cluster.", outliers, max_count)
    add_section("Between clusters", "Each fits several clusters.", ambiguous, max_count)
    budget = MAX_THUMBNAIL_COUNT - min(max_count, len(outliers)) - min(max_count, len(ambiguous))
    for cluster in range(cluster_count):
        members, max_count = grouping.members(cluster), max(1, budget // cluster_count)
        add_section(f"Cluster {cluster}", "The most typical first.", members, max_count)
    report.add_heading("Diagnostics")
    for plot in iterate_diagnostic_plots(grouping):
        report.add_plot(*plot)
    report.write(job)


def _make_member_card(clustering: Clustering, row: int) -> Card:
    grouping, path = clustering.grouping, clustering.name(row)
    memberships = grouping.memberships[row]
    candidates = np.flatnonzero(grouping.candidates[row])
    candidates = candidates[np.argsort(-memberships[candidates], kind="stable")]
    if len(candidates):
        title = f"cluster {_format_alternatives(list(candidates))}" if len(candidates) > 1 else ""
        detail = "membership " + ", ".join(f"{value:.2f}" for value in memberships[candidates[:4]])
    else:
        title, detail = "in no cluster", f"nearest: cluster {grouping.labels[row]}"
    return Card(path=path, source=clustering.images[row], title=title, details=[detail])


def report_evaluation(
    evaluation: Evaluation,
    path: FilePath,
    *,
    rivals: Sequence[Evaluation] = (),
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.evaluate`. ``rivals`` are baselines to tabulate with it."""
    report = Report(path, "Classifier evaluation")
    report.summary |= {
        "Examples tested": int(evaluation.confusion.sum()),
        "Accuracy": f"{evaluation.accuracy:.1%}",
        "Truth among candidates": f"{evaluation.among_candidates:.1%}",
        "Flagged unknown": f"{evaluation.flagged:.1%}",
    }
    report.define("Candidates", "The classes that the evidence cannot distinguish for an example.")
    report.define("Precision", "The fraction of the predictions of a class that are correct.")
    report.define("Recall", "The fraction of a class's examples that are predicted correctly.")
    report.define("F1", "The harmonic mean of precision and recall.")
    if evaluation.mistakes:
        report.define("Belief", _BELIEF_DEFINITION)
    if rivals:
        report.add_heading("Decision rules", "The rest of this report is about the first.")
        get_row = attrgetter("rule", "accuracy", "among_candidates", "candidates", "flagged")
        header = "Rule", "Accuracy", "Truth among candidates", "Candidates", "Flagged unknown"
        report.add_table(header, map(get_row, (evaluation, *rivals)))
    report.add_confusion_matrix(evaluation.labels, evaluation.confusion)
    report.add_heading("Classes")
    rows = [(label, *metrics.values()) for label, metrics in evaluation.per_class.items()]
    report.add_table(("Class", "Examples", "Precision", "Recall", "F1"), rows)
    errors = report.add_section("Errors", "The most confident first. Check these for label errors.")
    for error in evaluation.mistakes:
        title, details = f"{error.truth}, labelled {error.label}", [f"belief {error.belief:.2f}"]
        if error.box:
            details.append(f"tile {','.join(map(str, error.box))}")
        errors.add(Card(path=error.path, crop=error.box, title=title, details=details))
    report.write(job)
