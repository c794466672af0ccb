"""HTML report on the accuracy of segmentation maps."""

import math
import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hexsym.display.overlays import blend_map, list_legend_entries
from hexsym.display.reports.cards import Card
from hexsym.display.reports.report import Report
from hexsym.images.picture import read_picture
from hexsym.images.source import Source, get_source_paths
from hexsym.learning.accuracy import Mistake, format_percentage
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.evaluation import (
    NO_DATA_LABEL,
    TRAINING_LABELS_WARNING,
    MapAccuracy,
    MapMistake,
    clip_score,
)

_MAX_MISTAKE_COUNT, _MAX_LISTED_IMAGES = 48, 100
_CROP_SIZE = 240
_OUTLINE_COLOUR, _FILL_COLOUR = (255, 217, 59, 255), (255, 40, 40, 70)


def report_map_accuracy(
    result: MapAccuracy, scene: Source, path: FilePath, *, job: Job | None = None
) -> None:
    """Write the report of :func:`hexsym.evaluate` for a scene, a directory or a list of paths."""
    report, job = Report(path, "Segmentation accuracy"), job or Job()
    is_directory = any(map(os.path.isdir, get_source_paths(scene)))
    is_collection = is_directory or isinstance(scene, list | tuple)
    _add_summary(report, result)
    if result.training_images and TRAINING_LABELS_WARNING not in job.log.warnings:
        report.warnings.append(TRAINING_LABELS_WARNING)
    header, rows = result.format_class_table()
    area_note = "Areas are those of the whole map, not corrected for its errors."
    report.add_heading("Classes", area_note if result.preview else "Each pixel was held out once.")
    report.add_table([name[0].upper() + name[1:] for name in header], rows)
    report.add_confusion_matrix(result.labels, result.confusion)
    with job.budget():
        if result.preview:
            name = next(iter(result.image_accuracies))
            report.add_heading("Map", f"The least accurate image: {name}" if is_collection else "")
            legend = [
                (label, key if isinstance(key, Image.Image) else Image.new("RGB", (1, 1), key))
                for label, key in list_legend_entries(result.preview)
            ]
            image = blend_map(name if is_collection else scene, result.preview)
            report.add_image(image, "The map over the image", legend)
        errors = report.add_section("Errors", "The mislabelled pixels are tinted and outlined.")
        for mistake in result.mistakes[:_MAX_MISTAKE_COUNT]:
            errors.add(_make_card(mistake, mistake.path if is_collection else scene))
    if len(result.image_accuracies) > 1:
        listed = list(result.image_accuracies.items())[:_MAX_LISTED_IMAGES]
        report.add_heading("Images", f"The {len(listed)} least accurate, in ascending order.")
        accuracy_rows = ((name, format_percentage(accuracy)) for name, accuracy in listed)
        report.add_table(("Image", "Accuracy"), accuracy_rows)
    report.write(job)


def _add_summary(report: Report, result: MapAccuracy) -> None:
    lowest_recall, worst_class = min(
        (row["producers_accuracy"], name) for name, row in result.classes.items() if row["examples"]
    )
    report.summary |= {
        "Pixels tested": int(result.confusion.sum()),
        "Overall accuracy": format_percentage(result.accuracy),
        "Mean IoU": clip_score(result.mean_iou),
        "Kappa": None if math.isnan(result.kappa) else clip_score(result.kappa),
        "Lowest recall": f"{format_percentage(lowest_recall)} ({worst_class})",
        "Flagged unknown": format_percentage(result.flagged),
    }
    report.define("Producer's accuracy", "Recall: the fraction of a class's pixels that was found.")
    report.define("User's accuracy", "Precision: the correct fraction of a class's predictions.")
    report.define("IoU", "The intersection of a class and its prediction, over their union.")
    report.define("Kappa", "Cohen's kappa: 0 is chance agreement, and 1 is perfect.")
    report.define("Unknown", "Outside every class. Such a pixel is tested with its best label.")
    if NO_DATA_LABEL in result.labels:
        report.define(NO_DATA_LABEL, "A class that has only no-data pixels counts as missed.")


def _make_card(mistake: Mistake, source: Source) -> Card:
    crop = Image.fromarray(read_picture(source, box=mistake.box).pixels)
    zoom = max(_CROP_SIZE // max(crop.size), 1)
    crop = ImageOps.autocontrast(crop, 0.5, preserve_tone=True)
    details, overlay = [f"box {','.join(map(str, mistake.box))}"], None
    if isinstance(mistake, MapMistake):
        details.insert(0, f"{np.count_nonzero(mistake.mask):,} pixels here")
        overlay = _draw_mask(mistake.mask.repeat(zoom, axis=0).repeat(zoom, axis=1))
    return Card(
        path=mistake.path,
        source=np.asarray(ImageOps.scale(crop, zoom, Image.Resampling.NEAREST)),
        title=f"{mistake.truth}, labelled {mistake.label}",
        details=details,
        overlay=overlay,
    )


def _draw_mask(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return an RGBA image that tints ``mask`` and outlines it."""
    padded = np.pad(mask, 1)
    dilated = padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    overlay = np.zeros((*mask.shape, 4), np.uint8)
    overlay[dilated], overlay[mask] = _OUTLINE_COLOUR, _FILL_COLOUR
    return overlay
