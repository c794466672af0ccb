"""HTML reports on anomaly detection results and on the evaluation of an inspection model."""

import contextlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hexsym.display.anomaly_maps import colourise_anomaly_map
from hexsym.display.plots import Axes, Series
from hexsym.display.reports.cards import Card, boxes_to_polygons
from hexsym.display.reports.report import MAX_THUMBNAIL_COUNT, Report
from hexsym.images.box import Box
from hexsym.images.frames import format_frame_name
from hexsym.images.picture import compute_fitted_size, read_picture
from hexsym.images.source import Source
from hexsym.inspection.anomaly_map import compute_bounding_box, find_components
from hexsym.inspection.inference import Inspection
from hexsym.inspection.masks import read_mask_region
from hexsym.inspection.operating_points import TABLE_HEADER
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.inspection.evaluation import ImageDetails, InspectionEvaluation


_OVERLAY_SIZE, _PREVIEW_SIZE, _MIN_CLOSE_UP_SIZE = 160, 240, 64
_BORDERLINE_COUNT, _MAX_LISTED_POINTS, _MAX_DEFECTS_PER_CARD = 8, 20, 3
_HEADINGS = {"error": "Unusable", "fault": "Camera faults", "flawed": "Flawed", "good": "Good"}


def report_inspections(
    results: Iterable[Inspection], path: FilePath, *, job: Job | None = None
) -> None:
    """Write the report of :func:`hexsym.inspect`, by descending anomaly score."""
    report_frames(((result.path, result) for result in results), path, job)


def report_frames(
    results: Iterable[tuple[Source, Inspection]], path: FilePath, job: Job | None
) -> None:
    """Like :func:`report_inspections`, given each result's image, such as a frame of a video."""
    report, counts = _create_report(path, "Inspection"), Counter[str]()
    sections = {
        status: report.add_section(heading, "" if status == "error" else "By descending score.")
        for status, heading in _HEADINGS.items()
    }
    top_scores: dict[str, list[float]] = {status: [] for status in _HEADINGS}
    for image, result in results:
        counts[result.status] += 1
        heapq.heappush(heap := top_scores[result.status], result.score)
        # A long video would fill the disk with the pixels of cards that are listed as text.
        has_thumbnail = len(heap) <= MAX_THUMBNAIL_COUNT or heapq.heappop(heap) < result.score
        card = _make_card(result)
        if has_thumbnail and not result.error:
            card = _add_image(card, image, result)
        sections[result.status].add(card, rank=-result.score)
    report.summary["Images"] = counts.total()
    for status in "flawed", "good", *["fault"] * bool(counts["fault"]):
        report.summary[_HEADINGS[status]] = counts[status]
    report.write(job)


def report_inspection_evaluation(
    evaluation: InspectionEvaluation, path: FilePath, *, job: Job | None = None
) -> None:
    """Write an inspection model's metrics, operating points and errors, and show each defect."""
    report, current = _create_report(path, "Inspection evaluation"), evaluation.current
    report.summary["Missed"] = f"{current.miss_count:,} of {current.anomalous_count:,}"
    report.summary["False alarms"] = f"{current.false_alarm_count:,} of {current.normal_count:,}"
    if evaluation.rate:
        report.summary["Target rate"] = f"{evaluation.rate:g}"
    if evaluation.recommended:
        report.summary["Recommended threshold"] = evaluation.recommended.threshold
    report.summary |= evaluation.get_metrics()
    report.define("AUROC", "How often an anomalous sample outscores a normal one; chance is 0.5.")
    report.define("AUPRO", "The mean detected fraction of each defect, up to 30% false positives.")

    description = (
        "An image is rejected if its score exceeds the threshold. CI: confidence interval."
    )
    report.add_heading("Operating points", description)
    header = [name[:1].upper() + name[1:] for name in TABLE_HEADER]
    report.add_table(header, evaluation.format_operating_points(_MAX_LISTED_POINTS))
    if (curve := evaluation.roc) is not None:
        series = [Series("ROC", *curve.T)]
        for label, point in ("current", current), ("recommended", evaluation.recommended):
            if point:
                x = point.false_alarm_count / point.normal_count
                y = 1 - point.miss_count / point.anomalous_count
                series.append(Series(f"{label} threshold", [x], [y], marker="diamond"))
        axes = Axes(title="ROC curve", x_range=(0, 1), y_range=(0, 1))
        axes = replace(axes, x_label="false positive rate", y_label="true positive rate")
        report.add_plot(series, axes)
    report.add_heading("By directory")
    rows = [(directory, *counts) for directory, counts in evaluation.category_counts.items()]
    report.add_table(("Directory", "Images", "Rejected"), rows)
    _add_evaluated_images(report, evaluation)
    report.write(job)


def _add_evaluated_images(report: Report, evaluation: InspectionEvaluation) -> None:
    frames = evaluation.frames
    indices = sorted(range(len(frames)), key=lambda index: frames[index].score)
    errors = [index for index in indices if frames[index].is_mistaken]
    correct = [index for index in indices if not frames[index].is_mistaken]
    borderline = heapq.nsmallest(_BORDERLINE_COUNT, correct, lambda n: abs(frames[n].score - 1))
    misses = [index for index in errors if frames[index].has_flaw]
    false_alarms = [index for index in reversed(errors) if not frames[index].has_flaw]
    detected = [index for index in correct if frames[index].has_flaw]
    card_count = 0
    for heading, description, members in (
        ("Missed", "Anomalous images that passed. Yellow marks their highest scores.", misses),
        ("False alarms", "Normal images that were rejected, by descending score.", false_alarms),
        ("Borderline", "Correct predictions with scores nearest to 1.", borderline),
        ("Detected", "Anomalous images that were rejected, by ascending score.", detected),
    ):
        section = report.add_section(heading, description)
        for index in members:
            frame, details, card_count = frames[index], evaluation.details[index], card_count + 1
            card = _make_card(details.result)
            if frame.is_mistaken:
                card = replace(
                    card, badge="missed" if frame.has_flaw else "false alarm", style="bad"
                )
            if card_count <= MAX_THUMBNAIL_COUNT:
                card = _add_image(card, frame.path, details.result, frame.is_mistaken)
                if members is not borderline:
                    card = replace(card, is_large=True, close_ups=[*_make_close_ups(details)])
            section.add(card)


def _make_close_ups(details: ImageDetails) -> Iterator[Card]:
    """Yield unmarked crops of the largest masked defects, each with its mask, or of the results."""
    result, mask, coverage = details
    boxes = [defect.box for defect in result.flaws]
    if has_mask := coverage is not None and bool(coverage.any()):
        components = find_components(np.greater(coverage, 0))
        boxes = [compute_bounding_box(runs, result.grid.stride[0]) for runs in components]
        boxes.sort(key=lambda box: -box.width * box.height)
    for box in boxes[: 0 if result.page else _MAX_DEFECTS_PER_CARD]:
        size = max(3 * max(box.width, box.height) // 2, _MIN_CLOSE_UP_SIZE)
        left = max(min(box.x + (box.width - size) // 2, result.width - size), 0)
        top = max(min(box.y + (box.height - size) // 2, result.height - size), 0)
        crop = Box(left, top, size, size).clip(result.width, result.height)
        yield Card(path=result.path, crop=crop, title="close-up")
        if mask and has_mask:
            with contextlib.suppress(BadFileError):
                pixels = read_mask_region(mask, crop, _PREVIEW_SIZE) * np.uint8(255)
                yield Card(path=mask, source=pixels, title="supplied mask")


def _create_report(path: FilePath, title: str) -> Report:
    report = Report(path, title)
    report.define("Score", "The maximum of the anomaly map. Above 1, the image is flawed.")
    report.define("Anomaly map", "Red above both 1 and half the score; yellow just below that.")
    report.define("Outline", "The bounding box of a defect.")
    return report


def _make_card(result: Inspection) -> Card:
    return Card(
        path=format_frame_name(result.path, result.frame),
        source=result.path,
        timestamp=result.timestamp,
        title="" if result.error else f"score {result.score:z.2f}",
        details=result.format_details()[:_MAX_DEFECTS_PER_CARD],
        badge=result.status if result.flawed else "",
        style={"good": "", "flawed": "bad"}.get(result.status, "warn"),
    )


def _add_image(
    card: Card, image: Source, result: Inspection, normalise_to_peak: bool = False
) -> Card:
    """Add the anomaly map and outlines, and a preview unless the file's first page shows it."""
    outlines = boxes_to_polygons(*(defect.box for defect in result.flaws))
    if result.page or not isinstance(image, str):
        preview = read_picture(image, side=_PREVIEW_SIZE, page=result.page).pixels
        scale = preview.shape[1] / result.width
        outlines = [[(x * scale, y * scale) for x, y in outline] for outline in outlines]
        card = replace(card, source=preview)
    size = compute_fitted_size(result.width, result.height, _OVERLAY_SIZE)
    overlay = colourise_anomaly_map(result, size, normalise_to_peak=normalise_to_peak)
    return replace(card, outlines=outlines, overlay=None if result.camera_fault else overlay)
