"""The part of ``hexsym evaluate`` that tests an anomaly detector and chooses its threshold."""

import argparse
from typing import TYPE_CHECKING

from hexsym.cli.console import Console, format_count

if TYPE_CHECKING:
    from hexsym.inspection.evaluation import InspectionEvaluation

_MAX_LISTED_IMAGES, _MAX_LISTED_POINTS = 10, 12


def add_threshold_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing the threshold of an anomaly detection --model")
    group.add_argument(
        "--recall", type=float, metavar="RATE", help="reject this fraction of the anomalous images"
    )
    group.add_argument(
        "--cost-ratio",
        type=float,
        metavar="N",
        help="minimise the cost, if a miss costs as much as N false alarms",
    )
    group.add_argument(
        "--save-threshold", action="store_true", help="store the recommended threshold in the model"
    )


def output_inspection_evaluation(
    evaluation: InspectionEvaluation, args: argparse.Namespace, console: Console
) -> None:
    """Print the metrics; if requested, write the report and save the threshold."""
    if args.html:
        from hexsym.display.reports.inspection import report_inspection_evaluation

        report_inspection_evaluation(evaluation, args.html, job=console.job)
    if args.json:
        console.print_json(evaluation.to_dict())
    else:
        _print_metrics(evaluation, console)
    if args.save_threshold:
        evaluation.apply_threshold(args.model).save(args.model)
        console.print_message(f"Saved the recommended threshold in {args.model}, as a score of 1.")


def _print_metrics(evaluation: InspectionEvaluation, console: Console) -> None:
    from hexsym.inspection.operating_points import TABLE_HEADER

    rows = [(category, *counts) for category, counts in evaluation.category_counts.items()]
    console.print_table(rows, ("directory", "images", "flagged"))
    console.print_line()
    for name, value in evaluation.get_metrics().items():
        console.print_line(f"{name}: {value:.3f}")
    if count := len(evaluation.camera_faults):
        console.print_line(f"Camera faults, which are rejected at any threshold: {count:,}")
    rate, current = evaluation.rate, evaluation.current
    origin = f"threshold for a false positive rate of {rate:g}" if rate else "saved threshold"
    console.print_line(f"At the {origin}:")
    for title, images, total in (
        ("negatives", evaluation.misses, format_count(current.anomalous_count, "anomalous image")),
        ("positives", evaluation.false_alarms, format_count(current.normal_count, "normal image")),
    ):
        console.print_line(f"False {title}: {len(images):,} of {total}")
        for image in images[:_MAX_LISTED_IMAGES]:
            console.print_line(f"  {image.score:5.2f}  {image.path}")
        if unlisted_count := len(images[_MAX_LISTED_IMAGES:]):
            console.print_line(f"  and {unlisted_count:,} more; --json and --html list all")
    console.print_line()
    console.print_table(evaluation.format_operating_points(_MAX_LISTED_POINTS), TABLE_HEADER)
