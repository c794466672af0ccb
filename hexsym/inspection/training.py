"""Training, updating and threshold calibration of an anomaly detection model."""

import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.model import Model
from hexsym.classification.options import DEFAULT_FALSE_POSITIVE_RATE
from hexsym.features.tiling import apply_to_each, iterate_sources
from hexsym.images.box import Box
from hexsym.images.raster import open_raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source, get_source_name, is_source, make_reusable
from hexsym.inspection.dataset import (
    UNMASKED,
    ImageId,
    Sample,
    TrainingImage,
    append_samples,
)
from hexsym.inspection.discriminator import CellTable
from hexsym.inspection.masks import MaskDirectory
from hexsym.inspection.model import INSPECTION_SECTION, Inspector
from hexsym.inspection.part_model import PartModel
from hexsym.inspection.part_training import (
    MAX_FRAME_COUNT,
    View,
    add_defect_filters,
    add_normal_views,
    extract_views,
    fit_part_model,
    read_mirrored_view,
)
from hexsym.inspection.part_view import ViewReader
from hexsym.inspection.roi import RegionOfInterest
from hexsym.inspection.settings import LineOptions, fit_line_settings, replace_roi
from hexsym.inspection.surface_model import SurfaceModel
from hexsym.inspection.surface_training import fit_surface_model, update_surface_model
from hexsym.inspection.survey import (
    MIN_SURFACE_COUNT,
    ImageSummary,
    choose_view_reader,
    find_blank_images,
    survey_images,
)
from hexsym.inspection.tiling import TileReader
from hexsym.learning.distances import subsample_indices
from hexsym.learning.mlp import FOLD_COUNT, NO_FOLD
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym.runtime.paths import FilePath
from hexsym.runtime.serialization import from_record, to_record

Images = Source | Iterable[Source]

_MAX_IMAGE_COUNT = 200
"""Bound on the images of each class that a surface model learns from in one run."""
_SYNTHETIC_SAMPLE_COUNT, _MAX_AUGMENTATION_COUNT = 360, 5
_ANOMALOUS_SAMPLE_COUNT = 40
_MAX_FOLD_RUN_LENGTH = 4
"""Up to this many consecutive images share a fold, since they often show the same part."""
_MAX_LISTED_IMAGES = 10
_OUTLIER_SCORE_RATIO, _IMAGES_PER_OUTLIER = 3, 10
"""A normal image is left out if its held-out score exceeds the upper quartile by this factor, but
at most one in ten is."""
_MAX_VIEW_PIXEL_SIZE = 5
"""If a view's pixels are larger, a 10-pixel defect would vanish, so a surface model is added."""
_SCORE_DTYPE = np.dtype(
    [("index", np.intp), ("score", np.float32), ("box", np.intp, 4), ("checksum", np.uint32)]
)


class _Fit(NamedTuple):
    """A calibrated inspector, its surface model's cells, and the records of its normal images."""

    inspector: Inspector
    table: CellTable | None
    scores: NDArray[np.void]
    anomalous_count: int


def train_detector(
    dataset: Any,
    fit_classifier: Callable[[Any], Model],
    base_model: Model | None,
    anomalous: Images | None,
    masks: FilePath | Iterable[Source | None] | None,
    job: Job,
    line_options: LineOptions | None = None,
    reduction: int | None = None,
) -> Model:
    """Return ``fit_classifier(dataset)``, with an inspector if there is a normal class.

    The normal images are spooled first, because an iterator can be read only once.
    """
    label = _get_normal_label(dataset, base_model)
    if reduction is not None and (base_model or label is None):
        raise BadInputError("--downsample applies to a new model of one class, the normal images")
    if reduction is not None and not (isinstance(reduction, int) and reduction >= 1):
        raise BadInputError(f"expected downsample to be an integer of at least 1, got {reduction}")
    if anomalous is not None and label is None:
        raise BadInputError("--flawed needs a model of one class, the normal images")
    with DiskList[Source]() as normal_images, DiskList[TrainingImage]() as examples:
        if isinstance(dataset, Mapping) and label in dataset and not is_source(dataset[label]):
            for image in dataset[label]:
                normal_images.append(make_reusable(image))
            dataset = {**dataset, label: normal_images}
        if anomalous is not None:
            for example in _iterate_anomalous_examples(anomalous, masks, job):
                examples.append(example)
            if not examples:
                raise BadInputError("--flawed contains no images")
        model = base_model if base_model and dataset is None else fit_classifier(dataset)
        options = line_options or LineOptions()
        if base_model and options.roi is not None:
            model = replace_roi(model, options.roi)
        if normal_images or examples:
            release_caches()
            fit_new = partial(_fit_model, reduction=reduction, roi_mask=options.roi)
            model = (_update_model if base_model else fit_new)(model, normal_images, examples, job)
        return fit_line_settings(
            model, bool(base_model), normal_images, examples, anomalous, options, job
        )


def _get_normal_label(labelled: object, base_model: Model | None) -> Any:
    """Return the label of the normal class, or None if no inspector is to be trained."""
    if base_model is not None:
        section = base_model.sections.get(INSPECTION_SECTION)
        return section["summary"]["class"] if section else None
    return next(iter(labelled)) if isinstance(labelled, Mapping) and len(labelled) == 1 else None


def _iterate_anomalous_examples(
    images: Images, masks: FilePath | Iterable[Source | None] | None, job: Job
) -> Iterator[TrainingImage]:
    sources = iterate_sources(images, job)
    if isinstance(images, str | os.PathLike):  # A test set has its normal images in "good".
        sources = (path for path in sources if Path(get_source_name(path)).parent.name != "good")
    if isinstance(masks, str | os.PathLike):
        directory = MaskDirectory(masks, job)
        for image in sources:
            name = get_source_name(image)
            if (path := directory.find_mask(name)) is None:
                raise BadFileError(name, f"no mask in {masks} has this image's stem")
            if not os.path.samefile(path, name):  # The masks may be among the images.
                yield TrainingImage(image, NO_FOLD, 0, True, path)
        return
    remaining: Iterator[Any] = itertools.repeat(None) if masks is None else iter(masks)
    for count, image in enumerate(sources):
        if (mask := next(remaining, ...)) is ...:
            raise BadInputError(f"expected a mask or None for each image in flawed, got {count}")
        yield TrainingImage(image, NO_FOLD, 0, True, None if mask is None else make_reusable(mask))


def _fit_model(
    model: Model,
    images: DiskList[Source],
    anomalous: DiskList[TrainingImage],
    job: Job,
    reduction: int | None = None,
    roi_mask: Source | None = None,
) -> Model:
    """Add an inspector that is fitted to, and calibrated on, the normal ``images``."""
    reader = TileReader.from_descriptor(model.descriptor)
    summaries = survey_images(reader, images, _silence_errors(job))
    excluded = dict.fromkeys(find_blank_images(summaries), "is blank")
    fit_remaining = partial(
        _fit_inspector, reader, images, summaries, anomalous, reduction, roi_mask, job
    )
    if not (fitted := fit_remaining(excluded)):
        requirement = f"takes {MIN_SURFACE_COUNT} usable normal images, or 1 with --backbone"
        if anomalous:
            raise BadInputError(f"training on anomalous images {requirement}")
        job.note(f"This model can classify, but not inspect: that {requirement}.")
        return model
    if outliers := _find_outliers(fitted.scores):
        del fitted
        excluded |= outliers
        fitted = cast("_Fit", fit_remaining(excluded))
    for index, reason in excluded.items():
        name = _format_image_names([ImageId(index, get_source_name(images[index]))])
        job.note(f"The inspector did not learn {name}, which {reason}.")
    inspector, table, scores, anomalous_count = fitted
    inspector.check_calibration(model.false_alarms, job)
    counts = {"good_frames": len(scores), "flawed_frames": anomalous_count}
    summary = {"class": model.labels[0], **counts}
    return _store_inspector(model, inspector, table, scores["checksum"], summary)


def _fit_inspector(
    reader: TileReader,
    images: Sequence[Source],
    summaries: Mapping[int, ImageSummary],
    anomalous: DiskList[TrainingImage],
    reduction: int | None,
    roi_mask: Source | None,
    job: Job,
    excluded: Collection[int],
) -> _Fit | None:
    """Fit and calibrate the models that suit the images; return None if there are too few."""
    if not (indices := [index for index in summaries if index not in excluded]):
        return None
    usable = [summaries[index] for index in indices]
    fine_fraction = float(np.median([summary.fine_fraction for summary in usable]))
    reader = reader.fit_scale([summary.shape for summary in usable], fine_fraction, reduction)
    view_reader, has_surface = choose_view_reader(reader, usable), len(usable) >= MIN_SURFACE_COUNT
    results, table, anomalous_count = [], None, 0
    roi = None
    if roi_mask is not None:
        height, width = Counter(summary.shape for summary in usable).most_common(1)[0][0]
        roi = RegionOfInterest.read(roi_mask, reader.cell_size, (width, height))
    inspector = Inspector(reader, None, None, roi=roi)
    if view_reader:
        reader = replace(reader, backbone=None)
        part, view_scores = _fit_part(view_reader, images, indices, job)
        inspector = Inspector(reader, part, None, roi=roi)
        scores = score_images(inspector, images, job, excluded, view_scores=view_scores)
        inspector = replace(inspector, calibration_scores=np.sort(scores["score"]))
        if anomalous:
            inspector, anomalous_count = _add_part_defects(inspector, anomalous, job)
        results.append(scores)
        pixel_size = view_reader.compute_pixel_size(usable[0].shape)
        is_too_coarse = pixel_size > (reduction or _MAX_VIEW_PIXEL_SIZE)
        has_surface &= is_too_coarse or not view_reader.registration
    if has_surface:
        surface, table, folds, anomalous_count = _fit_surface(
            reader, images, indices, anomalous, job
        )
        surface_only = Inspector(reader, None, surface, roi=roi)
        scores = score_images(surface_only, images, job, excluded, folds=folds)
        inspector = replace(inspector, surface=surface)
        if inspector.part:
            alone = Inspector(reader, None, surface, np.sort(scores["score"]))
            rate = DEFAULT_FALSE_POSITIVE_RATE
            weight = inspector.compute_threshold(rate) / alone.compute_threshold(rate)
            scores["score"] *= weight
            inspector = replace(inspector, surface_weight=weight)
        results.append(scores)
    if not results:
        return None
    scores = np.where(results[0]["score"] > results[-1]["score"], results[0], results[-1])
    inspector = replace(inspector, calibration_scores=np.sort(scores["score"]))
    return _Fit(inspector, table, scores, anomalous_count)


def _fit_part(
    reader: ViewReader, images: Sequence[Source], indices: Sequence[int], job: Job
) -> tuple[PartModel, dict[int, Floats]]:
    """Return a part model, and the held-out view scores of the images that it was fitted to."""
    selected = [indices[n] for n in subsample_indices(len(indices), MAX_FRAME_COUNT).tolist()]
    with DiskList[View]() as views:
        selected = extract_views(reader, images, selected, views, _silence_errors(job))
        if len(views) == 1:
            views.append(read_mirrored_view(reader, images[selected[0]]))
        release_caches()
        part, held_out_maps = fit_part_model(reader, views, job)
    return part, dict(zip(selected, held_out_maps, strict=False))


def _add_part_defects(
    inspector: Inspector, anomalous: Sequence[TrainingImage], job: Job
) -> tuple[Inspector, int]:
    """Add the ``anomalous`` images to the part model; also return the number of usable ones."""
    threshold = inspector.compute_threshold(DEFAULT_FALSE_POSITIVE_RATE)
    part, count = add_defect_filters(cast("PartModel", inspector.part), anomalous, threshold, job)
    if anomalous and not count:
        raise BadInputError(f"none of the {len(anomalous):,} anomalous images can be used")
    return replace(inspector, part=part), count


def _fit_surface(
    reader: TileReader,
    images: Sequence[Source],
    indices: Sequence[int],
    anomalous: DiskList[TrainingImage],
    job: Job,
) -> tuple[SurfaceModel, CellTable, dict[int, int], int]:
    """Return a surface model, its cells, each image's fold and the number of anomalous images."""
    run_length = min(max(len(indices) // (4 * FOLD_COUNT), 1), _MAX_FOLD_RUN_LENGTH)
    copy_count = min(_SYNTHETIC_SAMPLE_COUNT / len(indices), _MAX_AUGMENTATION_COUNT)
    folds = {index: n // run_length % FOLD_COUNT for n, index in enumerate(indices)}
    examples = (TrainingImage(images[index], fold, copy_count) for index, fold in folds.items())
    with DiskList[Sample]() as samples:
        append_samples(reader, examples, samples, _silence_errors(job))
        anomalous_count = _add_anomalous_samples(reader, anomalous, samples, job)
        release_caches()
        surface, table = fit_surface_model(reader, samples, job)
    release_caches()
    return surface, table, folds, anomalous_count


def _find_outliers(scores: NDArray[np.void]) -> dict[int, str]:
    """Return, by index, where each image differs that scores far above the rest when held out."""
    limit = _OUTLIER_SCORE_RATIO * max(float(np.quantile(scores["score"], 0.75)), 1)
    highest = np.sort(scores, order="score")[::-1][: len(scores) // _IMAGES_PER_OUTLIER]
    return {
        int(record["index"]): "is unlike the rest at x={}, y={}, width {}, height {}".format(
            *record["box"]
        )
        for record in highest[highest["score"] > limit]
    }


def _update_model(
    model: Model, images: DiskList[Source], anomalous: DiskList[TrainingImage], job: Job
) -> Model:
    """Recalibrate the inspector on new normal ``images``, then add them and ``anomalous``."""
    inspector, section = Inspector.from_model(model), model.sections[INSPECTION_SECTION]
    scores, table, anomalous_count = score_images(inspector, images, job), None, 0
    # Earlier training images score low, so they and duplicates would lower the threshold.
    new_scores = scores[np.unique(scores["checksum"], return_index=True)[1]]
    new_scores = new_scores[~np.isin(new_scores["checksum"], section["checksums"])]
    inspector = inspector.extend_calibration(new_scores["score"], model.false_alarms)
    threshold = inspector.compute_threshold(model.false_alarms)
    if part := inspector.part:
        hardest = np.sort(new_scores, order="score")["index"][-MAX_FRAME_COUNT // 2 :].tolist()
        with DiskList[View]() as views:
            if extract_views(part.reader, images, hardest, views, _silence_errors(job)):
                inspector = replace(inspector, part=add_normal_views(part, views))
        inspector, anomalous_count = _add_part_defects(inspector, anomalous, job)
    if surface := inspector.surface:
        indices = subsample_indices(len(images), _MAX_IMAGE_COUNT).tolist()
        examples = (TrainingImage(images[index], NO_FOLD, 1) for index in indices)
        with DiskList[Sample]() as samples:
            append_samples(surface.reader, examples, samples, _silence_errors(job))
            anomalous_count = _add_anomalous_samples(surface.reader, anomalous, samples, job)
            if not samples:
                return model
            table = from_record(CellTable, section["cells"])
            release_caches()
            surface_threshold = threshold / inspector.surface_weight
            surface, table = update_surface_model(surface, table, samples, surface_threshold, job)
            inspector, table = replace(inspector, surface=surface), table.subsample()
    release_caches()
    message = "These images resemble known defects and still exceed the threshold"
    _report_high_scores(message, images, score_images(inspector, images, job), threshold, job)
    summary = dict(section["summary"])
    summary["good_frames"] += len(new_scores)
    summary["flawed_frames"] += anomalous_count
    checksums = np.append(section["checksums"], new_scores["checksum"])
    return _store_inspector(model, inspector, table, checksums, summary)


def _add_anomalous_samples(
    reader: TileReader, anomalous: DiskList[TrainingImage], samples: DiskList[Sample], job: Job
) -> int:
    """Append the samples of the ``anomalous`` images; return the number of usable images."""
    if not anomalous:
        return 0
    indices = subsample_indices(len(anomalous), _MAX_IMAGE_COUNT).tolist()
    copy_count = min(_ANOMALOUS_SAMPLE_COUNT // len(indices), _MAX_AUGMENTATION_COUNT)
    examples = (anomalous[index]._replace(augmentation_count=copy_count) for index in indices)
    start = len(samples)
    append_samples(reader, examples, samples, job)
    added = map(samples.__getitem__, range(start, len(samples)))
    types_by_image = {sample.image_id: sample.sample_type for sample in added}
    if not types_by_image:
        raise BadInputError(f"none of the {len(anomalous):,} anomalous images can be used")
    unmasked = [image for image, sample_type in types_by_image.items() if sample_type == UNMASKED]
    if unmasked and anomalous[0].mask is not None:
        names = _format_image_names(unmasked)
        job.note(f"No defect is marked in {names}; used the highest-scoring cells instead.")
    return len(types_by_image)


def _report_high_scores(
    message: str, images: Sequence[Source], scores: NDArray[np.void], threshold: float, job: Job
) -> None:
    if indices := np.sort(scores[scores["score"] > threshold], order="score")["index"].tolist():
        image_ids = [ImageId(index, get_source_name(images[index])) for index in reversed(indices)]
        job.note(f"{message}: {_format_image_names(image_ids)}.")


def _format_image_names(images: Sequence[ImageId]) -> str:
    listed, omitted_count = images[:_MAX_LISTED_IMAGES], len(images) - _MAX_LISTED_IMAGES
    names = ", ".join(f"image {n + 1}" if name.startswith("<") else name for n, name in listed)
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def _store_inspector(
    model: Model,
    inspector: Inspector,
    table: CellTable | None,
    checksums: NDArray[np.uint32],
    summary: dict[str, Any],
) -> Model:
    release_caches()  # Saving the model needs memory.
    held_out_count, cell_size = len(inspector.calibration_scores), inspector.reader.cell_size
    is_registered = bool(inspector.part and inspector.part.reader.registration)
    summary = summary | {"held_out": held_out_count, "cell": cell_size, "registered": is_registered}
    if inspector.roi:
        summary["roi"] = list(inspector.roi.box)
    state = {"checksums": checksums.copy(), "summary": summary}
    if table:
        state["cells"] = to_record(table)
    sections = {**model.sections, INSPECTION_SECTION: inspector.to_tree() | state}
    return replace(model, sections=sections)


def score_images(
    inspector: Inspector,
    images: Sequence[Source],
    job: Job,
    excluded: Collection[int] = (),
    *,
    folds: Mapping[int, int] = {},
    view_scores: Mapping[int, Floats] = {},
) -> NDArray[np.void]:
    """Score ``images``. Training images are held out through their ``folds`` or ``view_scores``.

    Returns:
        A record per readable image that is not ``excluded``: its index, its raw anomaly score, the
        box around its highest scores, and a checksum of its pixels.
    """
    cases = (
        (index, image, folds.get(index, NO_FOLD), view_scores.get(index))
        for index, image in enumerate(images)
        if index not in excluded
    )
    score_batch = partial(apply_to_each, partial(_score_image, inspector))
    results = _silence_errors(job).map(score_batch, cases, task="Calibrating", total=len(images))
    return np.fromiter((record for _, record in results), _SCORE_DTYPE)


def _score_image(
    inspector: Inspector, case: tuple[int, Source, int, Floats | None]
) -> tuple[int, float, Box, int]:
    index, image, fold, view_scores = case
    if inspector.surface:
        inspector = replace(inspector, surface=inspector.surface.exclude_fold(fold))
    with open_raster(image) as raster:
        anomaly_map, checksum = inspector.compute_anomaly_map(raster, view_scores)[0], 0
        for strip in raster.bands():
            checksum = zlib.crc32(strip.pixels.tobytes(), checksum)
    score = float(anomaly_map.max())
    cells = np.argwhere(score - abs(score) / 3 <= anomaly_map.T)
    extent = np.append(cells.min(axis=0), np.ptp(cells, axis=0) + 1) * inspector.reader.cell_size
    return index, score, Box(*extent.tolist()).clip(raster.width, raster.height), checksum


def _silence_errors(job: Job) -> Job:
    """Return a job that skips bad files silently, since the classifier has reported them."""
    return replace(job, on_problem=lambda _: None)
