"""Training a :class:`.Model` on annotated images, per pixel or on tiles."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hexsym.classification.classifier import Classifier
from hexsym.classification.dataset import LabelledTiles, extract_tile_examples
from hexsym.classification.examples import ExampleStore
from hexsym.classification.maps import get_pixel_model
from hexsym.classification.model import Model
from hexsym.classification.options import DEFAULT_FALSE_POSITIVE_RATE, TrainingOptions
from hexsym.classification.rules import RULES
from hexsym.features.descriptor import Descriptor, subsample_sources
from hexsym.features.extractor import Rows
from hexsym.features.tiling import check_size
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source, get_source_name
from hexsym.learning.folds import Indices, sample_balanced
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym.segmentation.annotations import AnnotatedImage, AnnotationSource, open_annotated_images
from hexsym.segmentation.dataset import (
    PixelDataset,
    add_pixel_features,
    get_pixel_features,
    make_no_data_error,
    open_pixel_dataset,
)
from hexsym.segmentation.fitting import SAMPLE_ROW_COUNT, compute_class_priors
from hexsym.segmentation.incremental import ReplaySample, fit_preview, update_pixel_model
from hexsym.segmentation.pixel_classifier import PixelModel
from hexsym.segmentation.provenance import make_annotation_sections
from hexsym.segmentation.sampling import AnnotatedPixels, sample_annotated_pixels
from hexsym.segmentation.training import (
    fit_pixel_model,
    read_balanced_sample,
    summarise_confusion,
    warn_about_sparse_classes,
)
from hexsym.segmentation.vector_shapes import normalise_label

SEGMENTATION_SECTION = "segmentation"
_DEFAULT_TILE_SIZE = 32
_MAX_PIXEL_COUNT, _MAX_TILE_COUNT = 100_000, 4000


def open_scenes(
    source: Any,
    labels: AnnotationSource,
    label_field: str | None,
    options: TrainingOptions,
    job: Job,
) -> list[AnnotatedImage]:
    """Pair a scene, a list of scenes or a directory with the annotations in ``labels``."""
    with job.budget():
        zero_is_class = options.zero == "class" if options.zero else None
        return open_annotated_images(source, labels, label_field, job, zero_is_class)


def choose_scene_descriptor(sources: Sequence[Source], options: TrainingOptions) -> Descriptor:
    """Return the tile descriptor that ``options`` select for the scenes ``sources``."""
    options = replace(options, tile=options.tile or _DEFAULT_TILE_SIZE)
    return options.descriptor_for(subsample_sources(sources), is_scene=True)


def configure_features(sources: Sequence[Source], options: TrainingOptions, job: Job) -> Descriptor:
    """Return the descriptor of all unprojected pixel features for the scenes ``sources``."""
    backbone = None
    if options.backbone is not None:
        from hexsym.features.learned import LearnedFeatures

        backbone = LearnedFeatures.load(options.backbone, "segmentation", zoom=1.0)
    with job.budget():
        tiles = choose_scene_descriptor(sources, replace(options, backbone=None))
        descriptor = add_pixel_features(tiles, subsample_sources(sources), options.tile, backbone)
    if descriptor is None:
        raise make_no_data_error(get_source_name(sources[0]), tiles.pixels.channels)
    return descriptor


def train_pixel_classifier(
    images: Sequence[AnnotatedImage], options: TrainingOptions, job: Job
) -> Model:
    """Fit a pixel classifier to the annotated pixels of ``images``."""
    descriptor = configure_features([image.source for image in images], options, job)
    with open_pixel_dataset(images, descriptor, job) as dataset, job.budget():
        model = _fit_to_dataset(dataset, options.false_alarms, job)
    del dataset
    model = record_annotations(model, images)
    release_caches()  # Saving the model imports h5py, which must not add to the peak.
    return model


def _fit_to_dataset(dataset: PixelDataset, false_positive_rate: float, job: Job) -> Model:
    annotated = dataset.annotated
    warn_about_sparse_classes(annotated, job)
    pixel_model, settings, confusion = fit_pixel_model(dataset, false_positive_rate, job)
    column_count = len(get_pixel_features(pixel_model.descriptor).column_types)
    rows, classes = read_balanced_sample(dataset, column_count)
    priors = compute_class_priors(annotated.estimate_areas())
    section = {
        "summary": {
            "levels": settings.level_count,
            "validation": summarise_confusion(confusion, annotated),
        },
        "replay": ReplaySample.from_rows(rows, classes, priors, settings).to_tree(),
    }
    counts = annotated.count_classes().tolist()
    model = _wrap_pixel_model(pixel_model, annotated.labels, counts, false_positive_rate)
    return replace(model, sections={SEGMENTATION_SECTION: section})


def update_pixel_classifier(
    model: Model,
    source: Any,
    labels: AnnotationSource,
    label_field: str | None,
    options: TrainingOptions,
    job: Job,
) -> Model:
    """Return ``model`` fine-tuned on the pixels of ``source`` that ``labels`` annotate."""
    _validate_update_options(model, options)
    pixel_model, section = get_pixel_model(model), model.sections.get(SEGMENTATION_SECTION)
    if not pixel_model or not section:
        raise BadInputError(
            "--update with --labels needs a pixel classifier trained by hexsym 0.3 or later; "
            "train again with all the labels, repeating --labels for each file"
        )
    if not options.zero and "0" not in model.labels:
        options = replace(options, zero="unlabelled")
    images = open_scenes(source, labels, label_field, options, job)
    features = replace(get_pixel_features(model.descriptor), projection=None)
    descriptor = replace(model.descriptor, added=(features,))
    with open_pixel_dataset(images, descriptor, job, SAMPLE_ROW_COUNT) as dataset:
        annotated, rows = dataset.annotated, dataset.read_rows(slice(None))
    spellings = {normalise_label(label): label for label in model.labels}
    names = np.array([spellings.get(normalise_label(label), label) for label in annotated.labels])
    counts = Counter(names[annotated.classes].tolist())
    if new_labels := sorted(counts.keys() - model.labels):
        job.note(f"Added classes to the model: {', '.join(new_labels)}.")
    counts.update(dict(zip(model.labels, model.counts, strict=True)))
    all_labels = sorted(counts)
    with job.budget():
        pixel_model, replay = update_pixel_model(
            pixel_model,
            ReplaySample.from_tree(section["replay"]),
            np.searchsorted(all_labels, model.labels),
            rows,
            np.searchsorted(all_labels, names[annotated.classes]),
        )
    updated = _wrap_pixel_model(
        pixel_model, all_labels, [counts[label] for label in all_labels], model.false_alarms
    )
    section = {"summary": section["summary"] | {"validation": None}, "replay": replay.to_tree()}
    return record_annotations(
        replace(updated, sections={**model.sections, SEGMENTATION_SECTION: section}), images
    )


def _validate_update_options(model: Model, options: TrainingOptions) -> None:
    """Raise BadInputError if ``options`` would change the model's features or calibration."""
    descriptor, defaults = model.descriptor, TrainingOptions()
    has_backbone = getattr(descriptor.extractors[0], "backbone", None) is not None
    fixed = {
        "method": defaults.method,
        "rule": model.rule,
        "tile": descriptor.window[0],
        "bands": descriptor.pixels.bands,
        "rotation_invariant": descriptor.rotation_invariant,
        "false_alarms": model.false_alarms,
        "backbone": options.backbone if has_backbone else None,
        "extractor": None,
    }
    for name, value in fixed.items():
        if getattr(options, name) not in (value, getattr(defaults, name)):
            raise BadInputError(f"--update cannot change a pixel classifier's {name} from {value}")


def fit_preview_model(
    descriptor: Descriptor, labels: Sequence[str], rows: Rows, classes: Indices
) -> Model:
    """Fit a pixel classifier quickly, to unprojected ``rows`` of :func:`configure_features`."""
    counts = np.bincount(classes, minlength=len(labels)).tolist()
    return _wrap_pixel_model(fit_preview(descriptor, len(labels), rows, classes), labels, counts)


def _wrap_pixel_model(
    model: PixelModel,
    labels: Sequence[str],
    counts: Sequence[int],
    false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
) -> Model:
    classifier = Classifier(model.scorer, model.calibration)
    return Model(
        model.descriptor, classifier, tuple(labels), tuple(counts), RULES[0], false_positive_rate
    )


def record_annotations(model: Model, images: Sequence[AnnotatedImage]) -> Model:
    """Return ``model`` with its legend and record of training pixels extended by ``images``."""
    sections = make_annotation_sections(model.labels, images, model.sections)
    return replace(model, sections={**model.sections, **sections})


def extract_scene_examples(
    images: Sequence[AnnotatedImage], options: TrainingOptions, store: ExampleStore, job: Job
) -> Descriptor:
    """Add tiles that cover the annotated pixels to ``store``, and return their descriptor.

    The tiles of a validation block form one group. They overlap by about half, and extend beyond a
    region that is narrower than a tile.
    """
    with job.budget():
        descriptor = choose_scene_descriptor([image.source for image in images], options)
        annotated = sample_annotated_pixels(images, _MAX_PIXEL_COUNT)
        tiles = _iterate_tiles(images, _select_tile_centres(annotated, descriptor), descriptor, job)
        extract_tile_examples(tiles, store, job)
    if not len(store):
        raise make_no_data_error(images[0].annotations.name, descriptor.pixels.channels)
    job.note(
        "This model labels tiles, not pixels. Only the default method and rule train a pixel "
        "classifier."
    )
    if empty_classes := sorted(set(annotated.labels) - set(store.labels)):
        job.note(f"Skipped the classes whose tiles contain no data: {', '.join(empty_classes)}.")
    return descriptor


def _select_tile_centres(annotated: AnnotatedPixels, descriptor: Descriptor) -> AnnotatedPixels:
    """Return the centroid of each half-tile cell with over half its class's maximum count."""
    cells = annotated.assign_cells(descriptor.window[0] // 2)
    _, first_indices, pixel_counts = np.unique(cells, return_index=True, return_counts=True)
    y, x = (
        np.rint(np.bincount(cells, part) / pixel_counts + 0.5).astype(np.intp)
        for part in (annotated.y, annotated.x)
    )
    centres = replace(annotated[first_indices], y=y, x=x)
    max_counts = np.zeros(len(annotated.labels))
    np.maximum.at(max_counts, centres.classes, pixel_counts)
    centres = centres[2 * pixel_counts > max_counts[centres.classes]]
    return centres[sample_balanced(centres.classes, _MAX_TILE_COUNT)]


def _iterate_tiles(
    images: Sequence[AnnotatedImage], centres: AnnotatedPixels, descriptor: Descriptor, job: Job
) -> Iterator[LabelledTiles]:
    for image_index in np.unique(centres.images).tolist():
        with open_raster(images[image_index].source) as raster:
            check_size(raster)
            job.unread_pages += raster.unread_pages
            yield from _read_tiles(
                raster, centres[centres.images == image_index], descriptor.for_raster(raster)
            )


def _read_tiles(
    raster: Raster, centres: AnnotatedPixels, descriptor: Descriptor
) -> Iterator[LabelledTiles]:
    size = min(descriptor.window[0], raster.height, raster.width)
    y = (centres.y - size // 2).clip(0, raster.height - size)
    x = (centres.x - size // 2).clip(0, raster.width - size)
    groups = centres.blocks * len(centres.labels) + centres.classes
    for indices, pixels, valid in raster.tiles_at(x, y, size):
        for group in np.unique(groups[indices]).tolist():
            inside = groups[indices] == group
            mask, label = (
                None if valid is None else valid[inside],
                centres.labels[group % len(centres.labels)],
            )
            boxes = np.stack(
                np.broadcast_arrays(x[indices[inside]], y[indices[inside]], size, size), axis=1
            )
            yield LabelledTiles(pixels[inside], mask, label, group, raster.name, boxes, descriptor)
