"""Evaluation of anomaly detection: AUROC, AUPRO, the errors, and the choice of a threshold."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.model import Model, resolve_model
from hexsym.features.tiling import apply_to_each
from hexsym.images.discovery import find_classes
from hexsym.images.frames import Frame
from hexsym.images.raster import open_raster
from hexsym.images.resizing import Floats
from hexsym.inspection.anomaly_map import find_components
from hexsym.inspection.inference import Inspection, Pipeline
from hexsym.inspection.masks import MaskDirectory, read_mask
from hexsym.inspection.model import INSPECTION_SECTION
from hexsym.inspection.operating_points import (
    OperatingPoint,
    count_errors,
    find_operating_points,
    select_operating_point,
    validate_requirement,
)
from hexsym.inspection.settings import LineSettings
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_MASK_DIRECTORY_NAMES = ("masks", "ground_truth")
_SCORE_BIN_COUNT = 1 << 13
_AUPRO_MAX_RATE = 0.3
"""The per-region overlap is integrated up to this pixel false positive rate, as for MVTec AD."""

_get_score = attrgetter("score")


class EvaluatedImage(NamedTuple):
    """An image's path, subdirectory name (``kind``), ground truth and anomaly score."""

    path: str
    kind: str
    has_flaw: bool
    score: float

    @property
    def is_mistaken(self) -> bool:
        """Whether the prediction is a false negative or a false positive."""
        return self.has_flaw != (self.score > 1)


class ImageDetails(NamedTuple):
    """An image's result and, if its mask is usable, the mask's path and coverage of the cells."""

    result: Inspection
    mask: str | None = None
    coverage: Floats | None = None


@dataclass(frozen=True, eq=False)
class InspectionEvaluation:
    """Anomaly detection metrics on a labelled test set.

    Attributes:
        rate: The false positive rate for which the threshold was set; None for a saved threshold.
        raw_threshold: The threshold, in the inspector's units.
        pixel_auroc: Over the normal images and the anomalous ones with masks; None without masks.
        aupro: The area under the per-region overlap curve, in which every defect counts equally.
        details: For each of ``frames``, spooled to disk.
        camera_faults: The cause by path. These images are rejected at any threshold.
        recommended: The operating point for the required recall or cost ratio, if that can be met.
    """

    frames: tuple[EvaluatedImage, ...]
    rate: float | None
    raw_threshold: float
    pixel_auroc: float | None
    aupro: float | None
    details: DiskList[ImageDetails] = field(repr=False)
    camera_faults: dict[str, str]
    recommended: OperatingPoint | None = None

    @property
    def misses(self) -> list[EvaluatedImage]:
        """The false negatives, lowest score first."""
        false_negatives = (f for f in self.frames if f.is_mistaken and f.has_flaw)
        return sorted(false_negatives, key=_get_score)

    @property
    def false_alarms(self) -> list[EvaluatedImage]:
        """The false positives, highest score first."""
        false_positives = (f for f in self.frames if f.is_mistaken and not f.has_flaw)
        return sorted(false_positives, key=_get_score, reverse=True)

    @cached_property
    def _sorted_scores(self) -> list[NDArray[np.float64]]:
        """The scores of the normal and of the anomalous images; infinite for a camera fault."""
        scores = [math.inf if f.path in self.camera_faults else f.score for f in self.frames]
        is_anomalous = np.array([frame.has_flaw for frame in self.frames])
        return [np.sort(np.array(scores)[members]) for members in (~is_anomalous, is_anomalous)]

    @cached_property
    def operating_points(self) -> list[OperatingPoint]:
        """The thresholds that no other one improves on, in ascending order."""
        return find_operating_points(*self._sorted_scores)

    @property
    def current(self) -> OperatingPoint:
        """The operating point of the threshold with which the model was tested."""
        return count_errors(1.0, *self._sorted_scores)

    def format_operating_points(self, max_count: int) -> Iterator[list[object]]:
        """Yield table rows for the current, the recommended and ``max_count`` other points."""
        points = self.operating_points
        indices = np.linspace(0, len(points) - 1, min(max_count, len(points))).round().astype(int)
        labels = dict.fromkeys((points[index] for index in indices), "") | {self.current: "current"}
        if self.recommended:
            labels[self.recommended] = "recommended"
        for point in sorted(labels, key=attrgetter("threshold")):
            yield [*point.format_cells(), labels[point]]

    def apply_threshold(
        self, model: Model | FilePath, point: OperatingPoint | None = None
    ) -> Model:
        """Return the tested ``model`` with the threshold of ``point``, or the recommended one."""
        if (point := point or self.recommended) is None:
            raise BadInputError("there is no recommended threshold to save")
        settings = LineSettings.from_model(model := resolve_model(model))
        return replace(settings, threshold=point.threshold * self.raw_threshold).store(model)

    @cached_property
    def roc(self) -> NDArray[np.float64] | None:
        """The ROC curve, as rows of (false positive rate, true positive rate)."""
        _, ranks = np.unique([frame.score for frame in self.frames], return_inverse=True)
        is_anomalous = np.array([frame.has_flaw for frame in self.frames])
        counts = [np.bincount(ranks, members) for members in (~is_anomalous, is_anomalous)]
        return compute_roc_curve(np.array(counts))

    @property
    def image_auroc(self) -> float | None:
        """The area under the ROC curve; None unless both classes are present."""
        return compute_auroc(self.roc)

    def get_metrics(self) -> dict[str, float]:
        """Return the threshold-free metrics that the test set supports, by display name."""
        names = "Image AUROC", "Pixel AUROC", "AUPRO"
        metrics = zip(names, (self.image_auroc, self.pixel_auroc, self.aupro), strict=True)
        return {name: value for name, value in metrics if value is not None}

    @property
    def category_counts(self) -> dict[str, tuple[int, int]]:
        """The number of images, and of rejected ones, by subdirectory."""
        rejected = Counter(frame.kind for frame in self.frames if frame.score > 1)
        counts = Counter(frame.kind for frame in self.frames)
        return {name: (count, rejected[name]) for name, count in counts.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``evaluate --json`` prints."""
        counts = self.category_counts.items()
        return {
            "good_frames": self.current.normal_count,
            "flawed_frames": self.current.anomalous_count,
            "image_auroc": self.image_auroc,
            "pixel_auroc": self.pixel_auroc,
            "aupro": self.aupro,
            "rate": self.rate,
            "kinds": {name: {"frames": n, "failed": failed} for name, (n, failed) in counts},
            "misses": [{"path": f.path, "score": f.score} for f in self.misses],
            "false_alarms": [{"path": f.path, "score": f.score} for f in self.false_alarms],
            "camera_faults": self.camera_faults,
            "roc": None if self.roc is None else self.roc.tolist(),
            "current": self.current.to_dict(),
            "recommended": self.recommended and self.recommended.to_dict(),
            "operating_points": [point.to_dict() for point in self.operating_points],
        }


def evaluate_inspection(
    folder: FilePath,
    model: Model | FilePath,
    *,
    masks: FilePath | None = None,
    false_alarms: float | None = None,
    recall: float | None = None,
    cost_ratio: float | None = None,
    job: Job | None = None,
) -> InspectionEvaluation:
    """Inspect the images in ``folder/<category>/`` and compare the predictions with the labels.

    The category "good", or the model's class, is normal; all others are anomalous. For a
    directory in MVTec AD's layout, ``test/`` is used.

    Args:
        masks: Directory of masks named by the anomalous images' stems. By default ``masks/`` or
            ``ground_truth/``, inside ``folder`` or beside a directory named ``test``.
        false_alarms: False positive rate that sets the threshold; by default the model's.
        recall: Recommend the highest threshold that rejects this fraction of the anomalous images.
        cost_ratio: Recommend the cheapest threshold, if a miss costs this many false alarms.
    """
    validate_requirement(recall, cost_ratio)
    model, job = resolve_model(model), job or Job()
    pipeline = Pipeline.load(model, job, false_alarms)
    normal_categories = {"good", model.sections[INSPECTION_SECTION]["summary"]["class"]}
    cases = _find_test_cases(folder, masks, normal_categories, job)
    images, all_details, faults = [], DiskList[ImageDetails](), {}
    histograms = np.zeros((3, _SCORE_BIN_COUNT))
    evaluate_batch = partial(apply_to_each, partial(_evaluate_image, pipeline))
    results = job.map(evaluate_batch, cases, task="Inspecting")
    for (path, category, _), (details, mask_error) in results:
        is_anomalous, result = category not in normal_categories, details.result
        images.append(EvaluatedImage(path, category, is_anomalous, result.score))
        all_details.append(details)
        if mask_error:
            _report_mask_error(mask_error, job)
        if result.camera_fault:
            faults[path] = result.camera_fault.cause
        if details.coverage is not None or not is_anomalous:
            histograms += compute_score_histograms(result.heat, details.coverage)
    if not images:
        raise BadInputError(f"none of the images in {os.fspath(folder)} can be used")
    evaluation = InspectionEvaluation(
        tuple(images),
        false_alarms or (None if pipeline.settings.threshold else model.false_alarms),
        pipeline.threshold,
        compute_auroc(compute_roc_curve(histograms[:2])),
        compute_aupro(compute_roc_curve(histograms[::2])),
        all_details,
        faults,
    )
    if recall is None and cost_ratio is None:
        return evaluation
    try:
        point = select_operating_point(evaluation.operating_points, recall, cost_ratio)
    except BadInputError as error:
        job.note(f"No threshold is recommended: {error}.")
        return evaluation
    return replace(evaluation, recommended=point)


def _report_mask_error(error: BadFileError, job: Job) -> None:
    job.problem(BadFileError(error.path, f"{error.cause}; only the pixel metrics omit its image"))


def _find_test_cases(
    directory: FilePath, masks: FilePath | None, normal_categories: set[str], job: Job
) -> list[tuple[str, str, str | None]]:
    """Return the path, category and mask of each test image."""
    if os.path.isdir(os.path.join(directory, "test", "good")):
        directory = os.path.join(directory, "test")
    roots = [directory]
    if os.path.basename(os.path.abspath(directory)) == "test":
        roots.append(os.path.join(directory, os.pardir))
    candidates = (os.path.join(root, name) for root in roots for name in _MASK_DIRECTORY_NAMES)
    masks = masks or next(filter(os.path.isdir, candidates), None)
    mask_directory = MaskDirectory(masks, job) if masks else None
    cases = []
    for category, paths in find_classes(directory, job=job).items():
        is_masks = masks and os.path.samefile(masks, os.path.join(directory, category))
        if category not in _MASK_DIRECTORY_NAMES and not is_masks:
            finder = None if category in normal_categories else mask_directory
            cases += [(path, category, _find_mask(finder, path, job)) for path in paths]
    anomaly_masks = [mask for _, category, mask in cases if category not in normal_categories]
    if len(anomaly_masks) == len(cases):
        names = " or ".join(sorted(normal_categories))
        job.note(f"No subdirectory is named {names}, so all images count as anomalous.")
    if mask_directory and (count := anomaly_masks.count(None)):
        job.note(f"The pixel metrics exclude anomalous images that have no mask: {count:,}.")
    return cases


def _find_mask(directory: MaskDirectory | None, path: str, job: Job) -> str | None:
    try:
        return directory.find_mask(path) if directory else None
    except BadFileError as error:
        _report_mask_error(error, job)
        return None


def compute_roc_curve(counts: NDArray[Any]) -> NDArray[np.float64] | None:
    """Return the ROC curve from normal and anomalous ``counts`` (2, n) by rising score."""
    totals = np.cumsum(np.pad(counts[:, ::-1], [(0, 0), (1, 0)]), axis=1).T
    return totals / totals[-1] if totals[-1].all() else None


def compute_auroc(curve: NDArray[np.float64] | None) -> float | None:
    """Return the area under an ROC curve, in which a tie counts half."""
    return None if curve is None else float(np.trapezoid(curve[:, 1], curve[:, 0]))


def compute_aupro(curve: NDArray[np.float64] | None) -> float | None:
    """Return the mean overlap on a ``curve`` of (false positive rate, overlap), up to 30%."""
    if curve is None:
        return None
    end = _AUPRO_MAX_RATE, np.interp(_AUPRO_MAX_RATE, curve[:, 0], curve[:, 1])
    rates, overlaps = np.vstack([curve[curve[:, 0] < _AUPRO_MAX_RATE], end]).T
    return float(np.trapezoid(overlaps, rates)) / _AUPRO_MAX_RATE


def compute_score_histograms(scores: Floats, coverage: Floats | None) -> NDArray[np.float64]:
    """Return histograms (3, bins) of ``scores``: by normal area, anomalous area and region.

    In the last, each connected region of ``coverage`` (rows, columns) has a total weight of 1.
    """
    coverage = np.zeros_like(scores) if coverage is None else coverage
    region_weights = np.zeros_like(coverage)
    for runs in find_components(coverage > 0):
        area = sum(float(coverage[row, start:stop].sum()) for row, start, stop in runs)
        for row, start, stop in runs:
            region_weights[row, start:stop] = coverage[row, start:stop] / area
    bins = ((0.5 + np.arctan(scores.ravel()) / np.pi) * (_SCORE_BIN_COUNT - 1)).astype(np.intp)
    weights = 1 - coverage, coverage, region_weights
    return np.array([np.bincount(bins, w.ravel(), _SCORE_BIN_COUNT) for w in weights], float)


def _evaluate_image(
    pipeline: Pipeline, case: tuple[str, str, str | None]
) -> tuple[ImageDetails, BadFileError | None]:
    """Return the image's details, and its mask's error: the image counts without a mask too."""
    path, _, mask = case
    result = pipeline.inspect_frame(Frame(path, path))
    if result.error:
        raise BadFileError(path, result.error)
    if mask is None:
        return ImageDetails(result), None
    try:
        with open_raster(path, page=result.page) as raster:
            coverage = read_mask(mask, raster, result.grid.stride[0])
    except BadFileError as error:
        return ImageDetails(result), error
    return ImageDetails(result, mask, coverage), None
