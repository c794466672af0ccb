"""Cross-validation of a whole segmentation pipeline, over spatial blocks or whole images."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.grids import GridBlock, map_blocks
from hexsym.images.box import Box
from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.learning.calibration import Predictions
from hexsym.learning.folds import NO_FOLD, Indices, list_folds
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.segmentation.dataset import PixelDataset, find_block_pixels
from hexsym.segmentation.evaluation import MapAccuracy, MapMistake, add_no_data_label
from hexsym.segmentation.inference import PixelMapper
from hexsym.segmentation.pixel_classifier import PixelModel
from hexsym.segmentation.sampling import AnnotatedPixels, assign_block_folds
from hexsym.segmentation.training import fit_pixel_model, warn_about_sparse_classes

_MISTAKE_BOX_SIZE, _MAX_MISTAKE_COUNT = 32, 200


def cross_validate_scene(
    sources: Sequence[Source],
    dataset: PixelDataset,
    rule: str,
    false_positive_rate: float,
    fold_count: int,
    job: Job,
) -> MapAccuracy:
    """Map each block with a classifier that was selected, fitted and calibrated without it.

    If the annotated pixels were sampled, the counts are scaled to the annotated areas.
    """
    annotated, labels = dataset.annotated, dataset.annotated.labels
    fold_indices = assign_block_folds(annotated, int(fold_count))
    if not (folds := list_folds(fold_indices)):
        raise BadInputError("no pixel can be held out: annotate more pixels")
    localised_labels = warn_about_sparse_classes(annotated, job)
    held_out, held_out_folds = (
        annotated[fold_indices != NO_FOLD],
        fold_indices[fold_indices != NO_FOLD],
    )
    values = np.zeros((len(held_out), len(labels) + 1), np.float32)
    images: dict[int, tuple[str, int, int]] = {}
    for fold in job.track(folds, "Training"):
        model = fit_pixel_model(dataset[fold_indices != fold], false_positive_rate, job).model
        for image in np.unique(held_out.images[held_out_folds == fold]).tolist():
            members = np.flatnonzero((held_out_folds == fold) & (held_out.images == image))
            values[members], images[image] = _predict_pixels(
                model, sources[image], held_out[members], job
            )
    probabilities, novelty = values[:, :-1].astype(float), np.exp(values[:, -1], dtype=float)
    ignorance = model.calibration.compute_ignorance(novelty)
    predictions = Predictions(probabilities.argmax(axis=1), probabilities, novelty, ignorance)
    counts = np.zeros((len(labels), len(labels)))
    weights = annotated.area_weights[held_out.classes]
    np.add.at(counts, (held_out.classes, predictions.classes), weights)
    confusion = np.rint(counts).astype(np.intp)
    no_data_counts = np.where(annotated.count_classes(), 0, annotated.class_sizes)
    all_labels, confusion, _ = add_no_data_label(labels, confusion, no_data_counts)
    candidates = predictions.candidates
    rates = (
        predictions.unknown,
        candidates[np.arange(len(values)), held_out.classes],
        candidates.sum(axis=1),
    )
    flagged, among_candidates, candidate_count = (
        float(np.average(rate, weights=weights)) for rate in rates
    )
    return MapAccuracy(
        rule,
        all_labels,
        confusion,
        flagged,
        among_candidates,
        candidate_count,
        _list_mistakes(held_out, predictions, images),
        tuple(localised_labels),
        tuple(label for label, row in zip(labels, confusion, strict=False) if not row.any()),
    )


def _predict_pixels(
    model: PixelModel, source: Source, pixels: AnnotatedPixels, job: Job
) -> tuple[NDArray[np.float32], tuple[str, int, int]]:
    """Return the map's values (pixels, classes + 1), and the image's name, width and height."""
    values = np.zeros((len(pixels), len(pixels.labels) + 1), np.float32)
    with job.budget(), open_raster(source) as raster:
        mapper = PixelMapper(model, raster)
        predict = functools.partial(_predict_block, mapper, pixels.y, pixels.x)
        for _, (indices, block_values) in map_blocks(raster, mapper.grid, [predict], job, ""):
            values[indices] = block_values.reshape(len(indices), values.shape[1])
    return values, (raster.name, raster.width, raster.height)


def _predict_block(
    mapper: PixelMapper, y: Indices, x: Indices, block: GridBlock
) -> list[NDArray[Any]]:
    if not len(indices := find_block_pixels(block, y, x)):
        return [indices, np.empty(0)]
    values, _ = mapper.predict_block(block)
    return [indices, values[:, y[indices] - block.cells.y, x[indices] - block.cells.x].T]


def _list_mistakes(
    held_out: AnnotatedPixels, predictions: Predictions, images: dict[int, tuple[str, int, int]]
) -> tuple[MapMistake, ...]:
    """Return a box around the highest-belief pixel of each block, true label and wrong label."""
    errors, belief = np.flatnonzero(predictions.classes != held_out.classes), predictions.belief
    errors = errors[np.argsort(-belief[errors], kind="stable")]
    pairs = held_out.classes * len(held_out.labels) + predictions.classes
    keys = np.column_stack([held_out.blocks, pairs])[errors]
    mistakes = []
    for index in errors[
        np.sort(np.unique(keys, axis=0, return_index=True)[1])[:_MAX_MISTAKE_COUNT]
    ].tolist():
        path, width, height = images[held_out.images[index]]
        pixel = Box(int(held_out.x[index]), int(held_out.y[index]), 0, 0)
        box = pixel.grown(_MISTAKE_BOX_SIZE // 2).clip(width, height)
        truth, label = (
            held_out.labels[part[index]] for part in (held_out.classes, predictions.classes)
        )
        is_same = (held_out.images == held_out.images[index]) & (pairs == pairs[index])
        y, x = held_out.y[is_same] - box.y, held_out.x[is_same] - box.x
        inside = (y >= 0) & (y < box.height) & (x >= 0) & (x < box.width)
        mask = np.zeros((box.height, box.width), bool)
        mask[y[inside], x[inside]] = True
        mistakes.append(MapMistake(path, box, truth, label, float(belief[index]), mask))
    return tuple(mistakes)
