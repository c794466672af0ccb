"""Training of image classifiers, from scratch or incrementally."""

import os
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hexsym.classification.classifier import Classifier, NoiseSamples, sample_noise
from hexsym.classification.dataset import extract_examples, sample_windows
from hexsym.classification.examples import ExampleStore, Origin, ReplayBuffer
from hexsym.classification.feature_weights import select_block_weights
from hexsym.classification.fitting import (
    MAX_SAMPLE_VALUES,
    LabelErrors,
    RowTable,
    WindowSample,
    fit_classifier,
)
from hexsym.classification.model import Model, Suspect
from hexsym.classification.options import METHODS, TrainingOptions
from hexsym.classification.paper import PaperScorer
from hexsym.classification.prototypes import PrototypeScorer, make_scorer_fitters
from hexsym.features.descriptor import Descriptor
from hexsym.features.statistics import RESOLUTION, TextureStatistics
from hexsym.features.whole_image import get_learned_features, reset_zoom, set_whole_image_mode
from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.folds import Indices
from hexsym.learning.threshold import count_required_scores
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB, release_caches

if TYPE_CHECKING:
    from hexsym.segmentation.annotations import AnnotationSource


_BACKBONE_BYTES = 28 * MIB
"""Memory of the backbone's weights and of the libraries that download them."""
_OBJECT_HEAD_WEIGHT = 0.6
"""Above this head weight, the images are taken to show objects rather than textures, so a larger
image is resized rather than tiled.
"""
_MAX_INFERRED_TILE_SIZE = 128
"""A format 1 model with a window up to this size is assumed to have been trained on tiles."""


def train_classifier(
    dataset: Any,
    labels: AnnotationSource | None,
    label_field: str | None,
    options: TrainingOptions,
    job: Job,
) -> Model:
    """Train on a dataset of images or, with ``labels``, on an annotated scene."""
    if labels is None:
        with ExampleStore() as store:
            descriptor = extract_training_examples(dataset, None, label_field, options, store, job)
            return fit_model(descriptor, store, options, job)
    from hexsym.classification import scenes

    images = scenes.open_scenes(dataset, labels, label_field, options, job)
    if options.per_pixel:
        return scenes.train_pixel_classifier(images, options, job)
    with ExampleStore() as store:
        descriptor = scenes.extract_scene_examples(images, options, store, job)
        return scenes.record_annotations(fit_model(descriptor, store, options, job), images)


def fit_model(
    descriptor: Descriptor,
    examples: ExampleStore,
    options: TrainingOptions,
    job: Job,
    false_positives: Indices | None = None,
) -> Model:
    """Fit a model to extracted examples.

    An update passes the indices of its ``false_positives``, which disables label error removal.
    """
    labels, classes = examples.labels, examples.classes
    windows = sample_windows(descriptor, examples, job)
    with job.budget():
        classifier, label_errors = fit_rows(
            descriptor, options, examples, classes, examples.groups, false_positives, windows
        )
    suspects = []
    for index, predicted in sorted(label_errors.items()):
        predicted_label = None if predicted is None else labels[predicted]
        suspects.append(
            Suspect(*examples.get_origin(index), labels[classes[index]], predicted_label)
        )
    rate, held_out_count = options.false_alarms, classifier.calibration.held_out_count
    if held_out_count < (required_count := count_required_scores(rate)):
        job.note(
            f"Too few examples for a false positive rate of {rate:.3g}: that takes "
            f"{required_count:,}, and {held_out_count:,} could be held out. The threshold is a "
            "conservative extrapolation; add images, or use --tile."
        )
    members: tuple[tuple[Origin, ...], ...] = ()
    replay_buffer = None
    if isinstance(classifier.scorer, PaperScorer):
        members = _list_cluster_members(classifier.scorer, examples)
    else:
        false_positives = classes[:0] if false_positives is None else false_positives
        replay_buffer = ReplayBuffer.from_examples(examples, label_errors, false_positives, windows)
        classifier = replay_buffer.accept_false_positives(classifier)
    counts = tuple(np.bincount(classes).tolist())
    model = Model(descriptor, classifier, tuple(labels), counts, options.rule, rate, members)
    model = replace(model, suspects=tuple(suspects), kept=replay_buffer)
    backbone = get_learned_features(descriptor)
    head_weight = model.shares.get(backbone.architecture.embedding_layer, 0) if backbone else 0
    if head_weight > _OBJECT_HEAD_WEIGHT and not examples.tiled:
        return replace(model, descriptor=set_whole_image_mode(descriptor, True))
    return model


def fit_rows(
    descriptor: Descriptor,
    options: TrainingOptions,
    table: RowTable,
    classes: Indices,
    groups: Indices,
    false_positives: Indices | None = None,
    windows: WindowSample | None = None,
) -> tuple[Classifier, LabelErrors]:
    """Fit the classifier that ``options`` select to feature rows; see :func:`.fit_classifier`."""
    release_caches()
    method, backbone = METHODS[options.method], get_learned_features(descriptor)
    fitters = method.make_fitters(descriptor, options.rule)
    weights: tuple[float, ...] = (1.0,)
    # The candidate weights are defined for two middle layers and a head.
    if backbone and len(backbone.layers) == 3:
        layer_blocks = descriptor.spaces[-3:]
        blocks = [slice(0, layer_blocks[0].start), *layer_blocks]
        weights = select_block_weights(
            table, classes, groups, blocks, RESOLUTION, prefer_learned=backbone.whole
        )
        fitters = make_scorer_fitters(options.rule, RESOLUTION, descriptor.spaces, blocks, weights)
    uses_classical = weights[0] > 0  # Otherwise inference may skip the classical statistics.
    sample_factor = 2 if backbone and not descriptor.rotation_invariant else 1
    classifier, label_errors = fit_classifier(
        fitters,
        table,
        classes,
        groups,
        false_positive_rate=options.false_alarms,
        remove_label_errors=false_positives is None and not method.as_published,
        never_held_out=false_positives,
        noise_gate=descriptor.noise_gate if uses_classical else None,
        max_sample_values=MAX_SAMPLE_VALUES * sample_factor,
        reserved_bytes=_BACKBONE_BYTES if backbone else 0,
        windows=windows,
    )
    retained = np.delete(np.arange(len(classes)), list(label_errors))
    chunks = iterate_row_chunks(len(retained), descriptor.columns)
    noise = _sample_descriptor_noise(descriptor, classical=uses_classical)
    noise = noise.fit_radii(table[retained[chunk]] for chunk in chunks)
    if windows and classifier.window_classifier:
        radii = np.minimum(noise.squared_radii, noise.fit_radii([windows.rows]).squared_radii)
        for_windows = replace(
            classifier.window_classifier, noise=replace(noise, squared_radii=radii)
        )
        classifier = replace(classifier, window_classifier=for_windows)
    release_caches()
    return replace(classifier, noise=noise), label_errors


def _sample_descriptor_noise(descriptor: Descriptor, *, classical: bool) -> NoiseSamples:
    """Sample noise with the texture statistics if ``classical``, else with the added extractor."""
    primary, *added = descriptor.extractors
    if classical and isinstance(primary, TextureStatistics):
        return sample_noise(primary, 0, descriptor.window)
    first_column, backbone = replace(descriptor, added=()).columns, get_learned_features(descriptor)
    if not backbone:
        return sample_noise(added[0], first_column, descriptor.window)
    channels = 3 if descriptor.pixels.band_count > 1 else 1
    window = (backbone.side, backbone.side) if backbone.whole else descriptor.window
    return sample_noise(reset_zoom(backbone), first_column, window, channels)


def _list_cluster_members(
    scorer: PaperScorer, examples: ExampleStore
) -> tuple[tuple[Origin, ...], ...]:
    members: list[list[Origin]] = [[] for _ in scorer.cluster_classes]
    for chunk in iterate_row_chunks(len(examples), scorer.classifier.n_features_in_):
        indices = range(len(examples))[chunk]
        nearest = scorer.rank_clusters(examples[indices])[:, 0]
        for index, cluster in zip(indices, nearest, strict=True):
            members[cluster].append(examples.get_origin(index))
    return tuple(map(tuple, members))


def update_model(model: Model, dataset: Any, requested: TrainingOptions, job: Job) -> Model:
    """Refit ``model`` to its replay buffer and the images of ``dataset``, if any."""
    options, replay_buffer = _merge_update_options(model, requested), _get_replay_buffer(model)
    with ExampleStore() as examples:
        replay_buffer.restore_examples(model.labels, model.classifier.typical_extent, examples)
        replayed_count = len(examples)
        if dataset is not None:
            extract_examples(dataset, options, examples, job, model.descriptor)
        new_indices = np.arange(replayed_count, len(examples))
        labels = np.array(examples.labels)[examples.classes]
        unknown = [
            model.classifier.predict(examples[new_indices[chunk]]).unknown
            for chunk in iterate_row_chunks(len(new_indices), model.descriptor.columns)
        ]
        is_false_positive = np.concatenate([np.zeros(0, bool), *unknown])
        is_false_positive &= np.isin(labels[new_indices], model.labels)
        false_positives = np.append(replay_buffer.false_positives, new_indices[is_false_positive])
        fitted = fit_model(model.descriptor, examples, options, job, false_positives)
    counts = Counter(labels[new_indices].tolist())
    counts.update(dict(zip(model.labels, model.counts, strict=True)))
    totals = tuple(counts[label] for label in fitted.labels)
    return replace(fitted, counts=totals, sections=model.sections)


def _merge_update_options(model: Model, requested: TrainingOptions) -> TrainingOptions:
    """Return the model's options, with any ``requested`` rule or false positive rate."""
    descriptor, backbone = model.descriptor, get_learned_features(model.descriptor)
    path = requested.backbone
    is_same_backbone = backbone and path and backbone.load(path).weights == backbone.weights
    fixed = {
        "method": descriptor.method,
        "tile": descriptor.window[0],
        "bands": descriptor.pixels.bands,
        "rotation_invariant": descriptor.rotation_invariant,
        "backbone": path if is_same_backbone else None,
        "extractor": next(iter(descriptor.added), None),
    }
    defaults = vars(TrainingOptions())
    overrides = {name: value for name, value in vars(requested).items() if value != defaults[name]}
    for name in fixed.keys() & overrides.keys():
        if overrides[name] != fixed[name]:
            option = name if name == "extractor" else f"--{name.replace('_', '-')}"
            raise BadInputError(f"an update cannot change {option}; retrain on all the images")
    return replace(TrainingOptions(rule=model.rule, false_alarms=model.false_alarms), **overrides)


def _get_replay_buffer(model: Model) -> ReplayBuffer:
    scorer = model.classifier.scorer
    if not isinstance(scorer, PrototypeScorer):
        raise BadInputError(
            f"a model of the method {model.descriptor.method!r} cannot be updated; "
            "retrain with the new regions or images added"
        )
    return model.kept or ReplayBuffer.from_prototypes(
        scorer.prototypes,
        model.classifier.calibration.distance_scales[:, 0],
        tiled=max(model.descriptor.window) <= _MAX_INFERRED_TILE_SIZE,
    )


def extract_training_examples(
    dataset: Any,
    labels: AnnotationSource | None,
    label_field: str | None,
    options: TrainingOptions,
    examples: ExampleStore,
    job: Job,
) -> Descriptor:
    """Add the features of a dataset or annotated scene to ``examples``; return the descriptor."""
    if labels is not None:
        from hexsym.classification.scenes import extract_scene_examples, open_scenes

        images = open_scenes(dataset, labels, label_field, options, job)
        return extract_scene_examples(images, options, examples, job)
    if label_field is not None:
        raise BadInputError(f"--label-field {label_field} needs vector annotations in --labels")
    if isinstance(dataset, str | os.PathLike) and os.path.isfile(dataset):
        raise BadFileError(dataset, "expected a directory of images, or a scene with --labels")
    return extract_examples(dataset, options, examples, job)
