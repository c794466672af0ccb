"""Pixel classifiers fitted to rows in memory: updates from a replay sample, and quick previews."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.features.pixel_features import PixelFeatures
from hexsym.learning.calibration import fit_calibration
from hexsym.learning.distances import compute_squared_distances
from hexsym.learning.folds import Indices, sample_balanced
from hexsym.learning.hdf5 import Tree
from hexsym.learning.softmax_mlp import SoftmaxMLP, apply_softmax
from hexsym.runtime.serialization import from_record, stored_keys, to_record
from hexsym.segmentation.dataset import get_pixel_features
from hexsym.segmentation.fitting import (
    SAMPLE_ROW_COUNT,
    Hyperparameters,
    compute_class_priors,
    encode_targets,
    fit_network,
)
from hexsym.segmentation.pixel_classifier import (
    PixelModel,
    PixelScorer,
    build_scorer,
    extend_prototypes,
    fit_discriminant_axes,
)

_UPDATE_STEP_COUNT, _PREVIEW_STEP_COUNT, _PREVIEW_ROW_COUNT = 600, 120, 1500
_CORRECTION_WEIGHT = 0.5
"""Weight of a class's new pixels, relative to all of its earlier ones."""
_BALANCING_ITERATION_COUNT = 4
_PREVIEW_FALSE_POSITIVE_RATE, _PREVIEW_DISTANCE_SCALE = 0.01, 2
"""A preview is calibrated on its training pixels, whose distances are lower than others'."""


@stored_keys(rows="rows", classes="classes", priors="priors", settings="settings")
@dataclass(frozen=True)
class ReplaySample:
    """What an update needs from earlier training.

    Attributes:
        rows, classes: Unprojected features of a class-balanced sample of pixels.
        priors: Each class's total weight in training.
    """

    rows: NDArray[np.float16]
    classes: Indices
    priors: Rows
    settings: Hyperparameters

    @classmethod
    def from_rows(
        cls, rows: Rows, classes: Indices, priors: Rows, settings: Hyperparameters
    ) -> Self:
        """Sample ``rows``, and round them to half precision."""
        selected, limit = sample_balanced(classes, SAMPLE_ROW_COUNT), np.finfo(np.float16).max
        rounded = rows[selected].clip(-limit, limit).astype(np.float16)
        return cls(rounded, classes[selected], priors, settings)

    def to_tree(self) -> Tree:
        return to_record(self)

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return from_record(cls, tree | {"settings": from_record(Hyperparameters, tree["settings"])})


def update_pixel_model(
    model: PixelModel, replay: ReplaySample, old_indices: Indices, rows: Rows, classes: Indices
) -> tuple[PixelModel, ReplaySample]:
    """Fine-tune ``model`` on new ``rows``, whose ``classes`` may include new ones.

    ``old_indices`` is the new index of each of the model's classes. The replayed pixels are trained
    towards the model's own probabilities (distillation), and each class keeps its total weight
    however many pixels it gains. A new class gets the mean weight.
    """
    features, scorer = get_pixel_features(model.descriptor), model.scorer
    assert isinstance(scorer, PixelScorer) and features.projection is not None
    class_count = max(int(old_indices.max()), int(classes.max())) + 1

    def expand_classes(values: NDArray[Any], fill_value: float = 0) -> Rows:
        expanded = np.full((*values.shape[:-1], class_count), fill_value, np.float32)
        expanded[..., old_indices] = values
        return expanded

    old_rows, old_classes = replay.rows.astype(np.float32), old_indices[replay.classes]
    all_rows, all_classes = np.vstack([old_rows, rows]), np.concatenate([old_classes, classes])
    priors = expand_classes(replay.priors)
    priors[np.setdiff1d(classes, old_classes)] = replay.priors[replay.priors > 0].mean()
    old_scores, _ = scorer.score_rows(old_rows @ features.projection.T)
    probabilities = expand_classes(apply_softmax(old_scores))
    targets = _make_update_targets(probabilities, old_classes, classes, priors)
    network = scorer.restore_network(features.projection)
    initial = SoftmaxMLP(
        [*network.weights[:-1], expand_classes(network.weights[-1])],
        [*network.biases[:-1], expand_classes(network.biases[-1])],
    )
    # Augmentation would move the replayed rows away from their targets, and decay would forget.
    settings = replace(
        replay.settings,
        symmetry_count=1,
        exposure_std=0,
        noise_std=0,
        weight_decay=0,
        uses_mixup=False,
    )
    network = _fit_to_rows(features, all_rows, targets, settings, _UPDATE_STEP_COUNT, initial)
    old_weights = priors[old_classes] / np.bincount(old_classes)[old_classes]
    _restore_balance(network, old_rows, old_weights, probabilities)

    axes = features.projection[: scorer.axis_count]
    projection, updated = build_scorer(network, axes, all_rows, all_classes, settings.level_count)
    prototypes, prototype_classes = extend_prototypes(scorer, old_indices, rows @ axes.T, classes)
    updated = replace(
        updated,
        centre=scorer.centre,
        prototypes=prototypes,
        classes=prototype_classes,
        confidence_thresholds=expand_classes(scorer.confidence_thresholds, np.inf),
        steps=scorer.steps,
    )
    scales = model.calibration.distance_scales
    scales = expand_classes(scales.T, float(scales.max())).T
    for class_index in np.unique(classes):  # A few new pixels cover their class less densely.
        points = rows[classes == class_index] @ axes.T - scorer.centre
        if len(nearby := prototypes[prototype_classes == class_index]) > 1:
            # A pixel helped to fit its nearest prototype, so the second nearest is measured.
            distances = np.partition(compute_squared_distances(points, nearby), 1)[:, 1]
            scale = np.exp(np.log(distances + scorer.distance_floor).mean())
            scales[class_index] = np.maximum(scales[class_index], scale)
    descriptor = replace(model.descriptor, added=(replace(features, projection=projection),))
    return (
        PixelModel(descriptor, updated, replace(model.calibration, distance_scales=scales)),
        ReplaySample.from_rows(all_rows, all_classes, priors / priors.sum(), replay.settings),
    )


def _make_update_targets(
    probabilities: Rows, old_classes: Indices, classes: Indices, priors: Rows
) -> Rows:
    """Return the weighted targets of the replayed pixels, followed by those of the new ones."""
    old_weights, new_weights = (1 / np.bincount(part)[part] for part in (old_classes, classes))
    weights = np.concatenate([old_weights, _CORRECTION_WEIGHT * new_weights])
    all_classes = np.concatenate([old_classes, classes])
    weights *= len(weights) * priors[all_classes] / np.bincount(all_classes, weights)[all_classes]
    targets = np.vstack([probabilities, np.eye(len(priors))[classes]])
    return np.asarray(targets * weights[:, None], np.float32)


def _restore_balance(
    network: SoftmaxMLP, rows: Rows, weights: NDArray[Any], expected: Rows
) -> None:
    """Shift the output biases in place, so that the weighted class totals are as ``expected``."""
    totals, logits = weights @ expected, network.compute_activations(rows)[-1]
    for _ in range(_BALANCING_ITERATION_COUNT):
        ratios = totals / (weights @ apply_softmax(logits))
        shift = np.log(np.where(totals > 1e-6, ratios, 1))
        logits += shift
        network.biases[-1][...] += shift


def fit_preview(
    descriptor: Descriptor, class_count: int, rows: Rows, classes: Indices
) -> PixelModel:
    """Fit a model to unprojected ``rows`` in a fraction of a second, without validation.

    It uses the whole pyramid for up to three bands or with a backbone, and otherwise the bands.
    """
    features = get_pixel_features(descriptor)
    uses_context = len(features.components) <= 3 or features.backbone is not None
    settings = Hyperparameters(features.level_count if uses_context else 0)
    features, priors = (
        settings.select_features(features),
        compute_class_priors(np.bincount(classes, minlength=class_count)),
    )
    selected = sample_balanced(classes, _PREVIEW_ROW_COUNT)
    rows, classes = rows[selected, : len(features.column_types)], classes[selected]
    targets = encode_targets(classes, np.bincount(classes, minlength=class_count), priors)
    network = _fit_to_rows(features, rows, targets, settings, _PREVIEW_STEP_COUNT)
    axes = fit_discriminant_axes(rows, classes)
    projection, scorer = build_scorer(network, axes, rows, classes, settings.level_count)
    scores, distances = scorer.score_rows(rows @ projection.T)
    calibration, _ = fit_calibration(
        scores,
        distances * _PREVIEW_DISTANCE_SCALE,
        classes,
        np.ones(1),
        _PREVIEW_FALSE_POSITIVE_RATE,
    )
    descriptor = replace(descriptor, added=(replace(features, projection=projection),))
    return PixelModel(
        descriptor, replace(scorer, steps=(1, 2)), replace(calibration, inverse_temperature=1.0)
    )


def _fit_to_rows(
    features: PixelFeatures,
    rows: Rows,
    targets: Rows,
    settings: Hyperparameters,
    step_count: int,
    initial: SoftmaxMLP | None = None,
) -> SoftmaxMLP:
    order = np.random.default_rng(0).permutation(len(rows))

    def read_batch(selection: slice) -> tuple[Rows, Rows]:
        return rows[order[selection]], targets[order[selection]]

    return fit_network(read_batch, len(rows), features, settings, step_count, initial)
