"""Training of the pixel classifier, with model selection and calibration on held-out blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Rows
from hexsym.features.pixel_features import FINE_LEVEL_COUNT, PixelFeatures
from hexsym.learning.calibration import Calibration, fit_calibration, make_default_calibration
from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.folds import NO_FOLD, Indices, sample_balanced
from hexsym.learning.softmax_mlp import SoftmaxMLP, apply_softmax
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym.segmentation.dataset import PixelDataset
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
    fit_discriminant_axes,
)
from hexsym.segmentation.sampling import MIN_IMAGE_BLOCK_COUNT, AnnotatedPixels, assign_block_folds

_FOLD_COUNT = 3
_MAX_HELD_OUT_PIXELS, _MAX_HELD_OUT_SCORES = 24_000, 1 << 18
_STEP_COUNTS, _TRIAL_STEP_COUNTS = (500, 4000), (100, 400)
_PIXELS_PER_STEP = 20
_TEXTURE_LEVEL_COUNT = 5
_EXPOSURE_STD = 0.2
_STEPS, _HYPERSPECTRAL_STEPS, _TEXTURE_STEPS = (1, 2, 2), (1, 2, 4), (4, 12, 20)
"""Regularisation steps. Many bands resolve borders sharply, which allows wider steps."""
_COVERAGE_CELL_SIZE, _MIN_WIDE_COVERAGE = 24, 0.6
"""Regions are wide if they cover this much of their cells, as squares of about 36 pixels do."""
_BORDER_ERROR_RATE = 0.01
"""Error rate that each coarse level adds along the borders of wide regions, which annotations
seldom include. On a mosaic of Brodatz textures it was 0.015.
"""
_NEGLIGIBLE_ERROR_RATE = 0.02
"""Held-out error rate up to which no wider features are tried."""
_MIN_GAIN = 0.003
_MIN_TEXTURE_PIXELS = 2000
"""With one class and up to three bands, texture is used from this many annotated pixels."""
_LOCALISED_DISTANCE_SCALE = 4.5
"""Factor on the distance scale of a localised class, whose true variance is unknown."""
_MIN_LOCALISED_GAIN = 0.25
"""Folds of a localised class share their context, which leaks the class. With more than three
bands, wider features must therefore reduce the error rate of such classes by this much.
"""
_PRIOR_EXPONENTS = 0.5, 0.0, 1.0
"""Candidate shifts of the training priors towards the annotated areas, by preference."""


class TrainingResult(NamedTuple):
    """A model, its settings, and the area-weighted held-out confusion (true, predicted)."""

    model: PixelModel
    settings: Hyperparameters
    confusion: NDArray[np.float64]


@dataclass(frozen=True)
class _Trial:
    """Cross-validation results of one set of hyperparameters.

    Attributes:
        networks: By the fold that each did not see.
        scores: Logits of each held-out pixel.
        errors: Each block's contribution to the prior-weighted error rate.
    """

    settings: Hyperparameters
    networks: dict[int, SoftmaxMLP]
    scores: Rows
    errors: NDArray[np.float64]

    def is_better_than(
        self, other: _Trial, min_gain: float, z_score: float, decisive_fraction: float = 0.4
    ) -> bool:
        """Return whether the error rate is lower by ``min_gain``, and by either ``z_score``
        standard errors over the blocks or ``decisive_fraction`` of the other's.
        """
        gains = other.errors - self.errors
        significant = z_score * float(gains.std()) * len(gains) ** 0.5
        decisive = decisive_fraction * float(other.errors.sum())
        return bool(gains.sum() > max(min_gain, min(decisive, significant)))


class _Validator:
    """Cross-validates on spatial folds. ``held_out`` is the bounded subset that is scored."""

    def __init__(self, dataset: PixelDataset) -> None:
        self._dataset, self._folds = dataset, assign_block_folds(dataset.annotated, _FOLD_COUNT)
        max_count = min(_MAX_HELD_OUT_PIXELS, _MAX_HELD_OUT_SCORES // len(dataset.annotated.labels))
        is_scored = self._folds != NO_FOLD
        is_scored &= np.cumsum(is_scored) <= max_count
        self.held_out, self._held_out_folds = dataset[is_scored], self._folds[is_scored]
        coverage = dataset.annotated.estimate_min_coverage(_COVERAGE_CELL_SIZE)
        self.has_wide_regions = coverage > _MIN_WIDE_COVERAGE

    def select_steps(self, settings: Hyperparameters) -> tuple[int, ...]:
        """Return the regularisation steps. Wide ones would erase a class of thin structures."""
        if settings.level_count and self.has_wide_regions:
            return _TEXTURE_STEPS
        band_count = self._dataset.descriptor.pixels.band_count
        return (
            _HYPERSPECTRAL_STEPS if band_count > len(self._dataset.features.components) else _STEPS
        )

    def run_trial(self, settings: Hyperparameters) -> _Trial:
        """Fit a network without each fold, and score that fold."""
        annotated, networks = self.held_out.annotated, {}
        scores = np.empty((len(annotated), len(annotated.labels)), np.float32)
        for fold in np.unique(self._held_out_folds).tolist():
            training = self._dataset[self._folds != fold]
            network = networks[fold] = _fit_to_dataset(training, settings, _TRIAL_STEP_COUNTS)
            for indices, rows in self._iterate_fold_rows(fold, len(network.weights[0])):
                scores[indices] = network.compute_activations(rows)[-1]
        pooled = self._pool_neighbours(apply_softmax(scores), settings)
        weights = compute_class_priors(annotated.estimate_areas()) / annotated.count_classes().clip(
            1
        )
        errors = (pooled.argmax(axis=1) != annotated.classes) * weights[annotated.classes]
        blocks = np.unique(annotated.blocks, return_inverse=True)[1]
        return _Trial(settings, networks, scores, np.bincount(blocks, errors).astype(float))

    def compute_distances(self, trial: _Trial) -> Rows:
        """Return the held-out pixels' pooled distances (n, 1) to their predicted classes."""
        distances = np.empty((len(self.held_out), 1), np.float32)
        for fold, network in trial.networks.items():
            training = self._dataset[self._folds != fold]
            projection, scorer = _build_dataset_scorer(training, network, trial.settings)
            for indices, rows in self._iterate_fold_rows(fold, projection.shape[1]):
                distances[indices] = scorer.score_rows(rows @ projection.T)[1]
        return np.exp(self._pool_neighbours(np.log(distances), trial.settings))

    def _iterate_fold_rows(self, fold: int, column_count: int) -> Iterator[tuple[Indices, Rows]]:
        is_member = self._held_out_folds == fold
        indices, members = np.flatnonzero(is_member), self.held_out[is_member]
        for chunk in iterate_row_chunks(len(indices), column_count):
            yield indices[chunk], members.read_rows(chunk, column_count)

    def _pool_neighbours(self, values: Rows, settings: Hyperparameters) -> Rows:
        """Average over nearby pixels of one class, which approximates a map's regularisation."""
        cells = self.held_out.annotated.assign_cells(sum(self.select_steps(settings)) + 2)
        sums = np.array([np.bincount(cells, column) for column in values.T])
        return np.asarray((sums / np.bincount(cells)).T[cells], np.float32)


def fit_pixel_model(dataset: PixelDataset, false_positive_rate: float, job: Job) -> TrainingResult:
    """Select the hyperparameters, fit to all pixels, and calibrate on the out-of-fold scores."""
    validator, annotated = _Validator(dataset), dataset.annotated
    held_out, class_count = validator.held_out.annotated, len(annotated.labels)
    trial = _select_trial(validator, dataset, job) if len(held_out) else None
    settings = trial.settings if trial else _list_scales(dataset.features)[0]
    release_caches()
    network = _fit_to_dataset(dataset, settings, _STEP_COUNTS)
    projection, scorer = _build_dataset_scorer(dataset, network, settings)
    confusion = np.zeros((class_count, class_count))
    calibration = make_default_calibration(class_count, 1, scorer.default_distance_scale)
    if trial:
        shift, confusion = _select_prior_shift(trial.scores, held_out, annotated)
        scores = (trial.scores + shift)[:SAMPLE_ROW_COUNT]
        scores -= scores[:, annotated.count_classes() > 0].mean(axis=1, keepdims=True)
        truth = held_out.classes[: len(scores)]
        thresholds = [_compute_threshold(scores[:, k], truth == k) for k in range(class_count)]
        scorer = replace(
            scorer,
            output_biases=scorer.output_biases + shift,
            confidence_thresholds=np.array(thresholds, np.float32),
        )
        distances = validator.compute_distances(trial)[: len(scores)]
        calibration = _fit_calibration(scores, distances, held_out, false_positive_rate)
    features = replace(settings.select_features(dataset.features), projection=projection)
    steps = validator.select_steps(settings)
    descriptor = replace(dataset.descriptor, added=(features,))
    release_caches()
    model = PixelModel(descriptor, replace(scorer, steps=steps), calibration)
    return TrainingResult(model, settings, confusion)


def _select_trial(validator: _Validator, dataset: PixelDataset, job: Job) -> _Trial:
    """Change one setting at a time, from the simplest, if it is better on the held-out blocks.

    The effective sample size for spatial context is the number of blocks, not of pixels.
    """
    annotated, has_few_bands = dataset.annotated, len(dataset.features.components) <= 3
    is_present = annotated.count_classes() > 0
    simplest, *wider = _list_scales(dataset.features)
    fine = wider[0] if wider else simplest
    if is_present.sum() == 1:  # There is no error to validate: the model only detects novelty.
        has_texture = has_few_bands and len(dataset) >= _MIN_TEXTURE_PIXELS
        return validator.run_trial(fine if has_texture else simplest)
    best = validator.run_trial(simplest)

    def select_better(settings: Hyperparameters) -> _Trial:
        if best.errors.sum() <= _NEGLIGIBLE_ERROR_RATE or not settings.level_count:
            return best
        trial = validator.run_trial(settings)
        if best.settings.level_count or has_few_bands:
            added_levels = settings.level_count - max(fine.level_count, best.settings.level_count)
            border_errors = _BORDER_ERROR_RATE * added_levels * validator.has_wide_regions
            is_better = trial.is_better_than(best, max(border_errors, _MIN_GAIN), 1)
        else:  # Context identifies the interiors of a few polygons better than it maps a scene.
            leak = _MIN_LOCALISED_GAIN * annotated.is_localised[is_present].mean()
            is_better = trial.is_better_than(best, max(_NEGLIGIBLE_ERROR_RATE, leak), 2, 0.7)
        return trial if is_better else best

    for settings in job.track(wider, "Choosing features"):
        best = select_better(settings)
    if not dataset.descriptor.rotation_invariant:
        best = select_better(
            replace(best.settings if best.settings.level_count else fine, symmetry_count=1)
        )
    # Up to three bands are seldom calibrated, so other images will have other exposures.
    if has_few_bands and best.settings.level_count:
        trial = validator.run_trial(replace(best.settings, exposure_std=_EXPOSURE_STD))
        best = best if best.is_better_than(trial, _MIN_GAIN, 1) else trial
    return best


def _list_scales(features: PixelFeatures) -> list[Hyperparameters]:
    """Return the bands alone, the fine levels, those with coarse texture, and all ``features``.

    A backbone was requested by the user, so it leaves only the last.
    """
    widest = features.level_count
    scales = [
        Hyperparameters(0),
        Hyperparameters(FINE_LEVEL_COUNT),
        Hyperparameters(_TEXTURE_LEVEL_COUNT, False),
    ]
    simpler = [settings for settings in scales if settings.level_count < widest]
    return [*([] if features.backbone else simpler), Hyperparameters(widest)]


def _fit_to_dataset(
    dataset: PixelDataset, settings: Hyperparameters, step_counts: tuple[int, int]
) -> SoftmaxMLP:
    annotated, features = dataset.annotated, settings.select_features(dataset.features)
    counts = annotated.count_classes()
    priors = compute_class_priors(annotated.estimate_areas())

    def read_batch(selection: slice) -> tuple[Rows, Rows]:
        targets = encode_targets(annotated.classes[selection], counts, priors)
        return dataset.read_rows(selection, len(features.column_types)), targets

    step_count = int(np.clip(len(dataset) // _PIXELS_PER_STEP, *step_counts))
    return fit_network(read_batch, len(dataset), features, settings, step_count)


def read_balanced_sample(dataset: PixelDataset, column_count: int) -> tuple[Rows, Indices]:
    """Return the rows and classes of a sample that fits in memory and has every class."""
    is_selected = np.zeros(len(dataset), bool)
    is_selected[sample_balanced(dataset.annotated.classes, SAMPLE_ROW_COUNT)] = True
    sample = dataset[is_selected]
    return sample.read_rows(slice(None), column_count), sample.annotated.classes


def _build_dataset_scorer(
    dataset: PixelDataset, network: SoftmaxMLP, settings: Hyperparameters
) -> tuple[Rows, PixelScorer]:
    rows, classes = read_balanced_sample(dataset, len(network.weights[0]))
    return build_scorer(
        network, fit_discriminant_axes(rows, classes), rows, classes, settings.level_count
    )


def _select_prior_shift(
    scores: Rows, held_out: AnnotatedPixels, annotated: AnnotatedPixels
) -> tuple[Rows, NDArray[Any]]:
    """Return the logit offsets with the best mean IoU, and the confusion that they give."""
    sizes, results = annotated.estimate_areas().clip(1), []
    weights = annotated.area_weights[held_out.classes]
    log_ratios = np.log(sizes / compute_class_priors(sizes)).astype(np.float32)
    for exponent in _PRIOR_EXPONENTS:
        shift, confusion = exponent * (log_ratios - log_ratios.mean()), np.zeros((len(sizes),) * 2)
        np.add.at(confusion, (held_out.classes, (scores + shift).argmax(axis=1)), weights)
        results.append((shift, confusion))
    return max(results, key=lambda result: round(compute_mean_iou(result[1]), 3))


def compute_mean_iou(confusion: NDArray[Any]) -> float:
    """Return the mean intersection over union of the classes whose rows are not empty."""
    correct, actual = confusion.diagonal(), confusion.sum(axis=1)
    unions = actual + confusion.sum(axis=0) - correct
    return float(np.mean(correct[actual > 0] / unions[actual > 0]))


def summarise_confusion(
    confusion: NDArray[Any], annotated: AnnotatedPixels
) -> dict[str, Any] | None:
    """Return the held-out figures of a model's summary; None if fewer than two classes have any."""
    if np.count_nonzero(confusion.any(axis=1)) < 2:
        return None
    return {
        "accuracy": float(confusion.trace() / confusion.sum()),
        "mean_iou": compute_mean_iou(confusion),
        "unit": "images" if len(np.unique(annotated.images)) >= MIN_IMAGE_BLOCK_COUNT else "blocks",
    }


def _fit_calibration(
    scores: Rows, distances: Rows, held_out: AnnotatedPixels, false_positive_rate: float
) -> Calibration:
    truth = held_out.classes[: len(scores)]
    calibration, _ = fit_calibration(scores, distances, truth, np.ones(1), false_positive_rate)
    factors = np.where(held_out.is_localised, _LOCALISED_DISTANCE_SCALE, 1)[:, None]
    return replace(calibration, distance_scales=calibration.distance_scales * factors)


def _compute_threshold(scores: Rows, is_member: NDArray[np.bool_]) -> float:
    """Return the midpoint of a class's median score and the other pixels' 99.9th percentile.

    Returns infinity if the median is the lower of the two.
    """
    if is_member.all() or not is_member.any():
        return np.inf
    median, other_maximum = np.median(scores[is_member]), np.quantile(scores[~is_member], 0.999)
    return float(median + other_maximum) / 2 if median > other_maximum else np.inf


def warn_about_sparse_classes(annotated: AnnotatedPixels, job: Job) -> list[str]:
    """Warn about classes without valid pixels, and warn about and return the localised ones."""
    labels, has_data = np.array(annotated.labels), annotated.count_classes() > 0
    if not has_data.all():
        job.note(
            "These classes are annotated only on no-data, and will never be predicted: "
            f"{', '.join(labels[~has_data])}. If only some bands are empty there, exclude those "
            "with --bands."
        )
    localised: list[str] = labels[annotated.is_localised & has_data].tolist()
    if localised:
        job.note(
            "These classes are annotated in one location, so their accuracy is overestimated and "
            f"their threshold is unreliable: {', '.join(localised)}. Annotate them elsewhere too."
        )
    return localised
