"""Classifier fitting: cross-validated model selection, calibration and label error removal."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.classifier import (
    CHUNK_SIZE,
    Classifier,
    ClassScorer,
    NoiseGate,
    score_in_chunks,
)
from hexsym.features.extractor import Rows
from hexsym.learning.calibration import Calibration, fit_calibration, make_default_calibration
from hexsym.learning.distances import subsample_indices
from hexsym.learning.folds import (
    NO_FOLD,
    Indices,
    assign_folds,
    list_folds,
    sample_balanced,
    split_by_class,
)
from hexsym.runtime.memory import MIB, release_caches, require_memory

FOLD_COUNT = 5
MAX_SAMPLE_VALUES = 5 << 18
_NEGLIGIBLE_ERROR_RATE = 0.01
"""Held-out error rate up to which no further fitter is tried."""
_GATE_MARGIN = 1.25
_REUSABLE_BYTES = 8 * MIB
"""Base memory of a process that serves decoding and extraction, and is free during fitting."""

LabelErrors = dict[int, int | None]
"""Maps the index of each suspected label error to its predicted class; None for an outlier."""


class RowTable(Protocol):
    """Feature rows with random access, in memory or on disk."""

    def __getitem__(self, indices: Indices, /) -> Rows: ...

    def read_augmented(self, indices: Indices, /) -> tuple[Rows, Indices]:
        """Return the augmented rows of some examples, and each one's position in ``indices``."""


@dataclass(frozen=True)
class ArrayTable:
    """Rows in memory, without augmentation."""

    rows: Rows

    def __getitem__(self, indices: Indices) -> Rows:
        return self.rows[indices]

    def read_augmented(self, indices: Indices) -> tuple[Rows, Indices]:
        return self.rows[:0], indices[:0]


@dataclass(frozen=True)
class TrainingBatch:
    """Training rows: the original examples, followed by their augmented copies.

    ``augmented_from`` is the index of the original of each augmented row.
    """

    rows: Rows
    classes: Indices
    augmented_from: Indices


@dataclass(frozen=True)
class WindowSample:
    """Single windows of examples that are means of several. Used only for calibration."""

    rows: Rows
    example_indices: Indices
    typical_extent: float


ScorerFitter = Callable[[TrainingBatch, Iterable[TrainingBatch]], ClassScorer]
"""Fits a scorer to a sample that contains every class, and to batches of remaining examples."""


def fit_classifier(
    fitters: Sequence[ScorerFitter],
    table: RowTable,
    classes: Indices,
    groups: NDArray[Any],
    *,
    false_positive_rate: float,
    remove_label_errors: bool = True,
    never_held_out: Indices | None = None,
    noise_gate: tuple[int, float] | None = None,
    max_sample_values: int = MAX_SAMPLE_VALUES,
    reserved_bytes: int = 0,
    windows: WindowSample | None = None,
) -> tuple[Classifier, LabelErrors]:
    """Fit a scorer, and calibrate it by grouped cross-validation.

    Args:
        fitters: Candidate configurations, the default first. Held-out accuracy selects one.
        remove_label_errors: Exclude the examples that appear to be mislabelled.
        never_held_out: Indices of examples that were selected for being atypical, and would bias
            the threshold.
        noise_gate: The column that measures spatial structure, and its maximum for noise.
        max_sample_values: Number of values held in memory. Remaining examples are streamed.
        reserved_bytes: Part of the memory budget that the caller is using.
        windows: Single windows to calibrate on as well, each held out with its example.
    """
    class_count, column_count = int(classes.max()) + 1, table[np.arange(1)].shape[1]
    sample = sample_balanced(classes, max(max_sample_values // column_count, 4 * class_count))
    required_bytes = reserved_bytes + _estimate_memory(table, sample, class_count, column_count)
    require_memory(required_bytes, f"a fit to {class_count:,} classes of {column_count:,} features")
    folds = assign_folds(classes[sample], groups[sample], FOLD_COUNT)
    if never_held_out is not None:
        folds[np.isin(sample, never_held_out)] = NO_FOLD
    held_out = sample[folds != NO_FOLD]
    fit_scorer, calibration, window_calibration = fitters[0], None, None
    label_errors: LabelErrors = {}
    remaining = sample[:0]
    if len(held_out):
        cross_validate = functools.partial(_cross_validate, table, classes, sample, folds, windows)
        truth = classes[held_out]
        trial = _select_trial(fitters, functools.partial(cross_validate, {}), truth)
        fit_scorer, weights = trial.fitter, trial.scorer.distance_weights
        for is_last in (False, True):
            calibration, is_outlier = fit_calibration(
                trial.scores, trial.distances, truth, weights, false_positive_rate
            )
            if remove_label_errors:
                errors = _find_label_errors(calibration, trial.scores, truth, is_outlier)
                label_errors = {int(held_out[index]): errors[index] for index in errors}
            if is_last or not label_errors:
                break
            del trial  # Free it, then score every example again without the label errors.
            trial = cross_validate(label_errors, fit_scorer)
        if trial.windows and len(trial.windows[0]) > 1:
            window_calibration, _ = fit_calibration(*trial.windows, weights, false_positive_rate)
        remaining = np.delete(np.arange(len(classes)), sample)
        if remove_label_errors and calibration:
            classifier = Classifier(trial.scorer, calibration)
            label_errors |= _find_remaining_label_errors(classifier, table, classes, remaining)
            del classifier
        remaining = remaining[_get_clean_mask(remaining, label_errors)]
        del trial
        release_caches()
    retained = sample[_get_clean_mask(sample, label_errors)]
    batch = _read_batch(table, classes, retained)
    chunks = (
        remaining[start : start + CHUNK_SIZE] for start in range(0, len(remaining), CHUNK_SIZE)
    )
    scorer = fit_scorer(batch, (_read_batch(table, classes, chunk) for chunk in chunks))
    gate = noise_gate and _fit_noise_gate(
        batch.rows[: len(retained)], classes[retained], *noise_gate
    )
    calibration = calibration or make_default_calibration(
        class_count, len(scorer.distance_weights), scorer.default_distance_scale
    )
    classifier = Classifier(scorer, calibration, gate)
    if windows and window_calibration:
        # The window sample is too small for a gate per class, so one blank window disables it.
        if noise_gate and (windows.rows[:, noise_gate[0]] < _GATE_MARGIN * noise_gate[1]).any():
            gate = None
        classifier = replace(
            classifier,
            window_classifier=Classifier(scorer, window_calibration, gate),
            typical_extent=windows.typical_extent,
        )
    return classifier, label_errors


def _estimate_memory(table: RowTable, sample: Indices, class_count: int, column_count: int) -> int:
    """Estimate the bytes that fitting needs beyond a process's base memory."""
    probe = sample[subsample_indices(len(sample), 64)]
    row_count = len(sample) * (1 + len(table.read_augmented(probe)[1]) / len(probe))
    prototype_count = max(min(row_count, 8 * class_count, 1024), class_count, min(row_count, 480))
    batch_bytes, score_bytes = 4 * row_count * column_count, 4 * len(sample) * class_count
    regression_bytes = prototype_count * (12 * (prototype_count + class_count) + 6 * column_count)
    # The held-out scores exist three times: per fold, concatenated and sorted.
    temporary_bytes = max(batch_bytes, regression_bytes, 3 * score_bytes)
    return int(batch_bytes + temporary_bytes + 3 * score_bytes) - _REUSABLE_BYTES


def _get_clean_mask(indices: Indices, label_errors: LabelErrors) -> NDArray[np.bool_]:
    return np.array([index not in label_errors for index in indices.tolist()], bool)


def _read_batch(table: RowTable, classes: Indices, indices: Indices) -> TrainingBatch:
    augmented, augmented_from = table.read_augmented(indices)
    row_classes = classes[np.concatenate([indices, indices[augmented_from]])]
    return TrainingBatch(np.concatenate([table[indices], augmented]), row_classes, augmented_from)


def _find_remaining_label_errors(
    classifier: Classifier, table: RowTable, classes: Indices, remaining: Indices
) -> LabelErrors:
    """Return the suspected label errors among the examples outside the in-memory sample."""
    label_errors: LabelErrors = {}
    for start in range(0, len(remaining), CHUNK_SIZE):
        indices = remaining[start : start + CHUNK_SIZE]
        scores = classifier.scorer.score_rows(table[indices])[0]
        probability = classifier.calibration.compute_label_error_probability(
            scores, classes[indices]
        )
        is_error = probability > 0.5
        predicted = scores[is_error].argmax(axis=1).tolist()
        label_errors.update(zip(indices[is_error].tolist(), predicted, strict=True))
    return label_errors


@dataclass(frozen=True)
class _Trial:
    """Out-of-fold scores and distances of one fitter, and the scorer of its last fold.

    Attributes:
        windows: Scores, distances and classes of the held-out single windows.
    """

    fitter: ScorerFitter
    scores: Rows
    distances: Rows
    scorer: ClassScorer
    windows: tuple[Rows, Rows, Indices] | None


def _select_trial(
    fitters: Sequence[ScorerFitter],
    cross_validate: Callable[[ScorerFitter], _Trial],
    truth: Indices,
) -> _Trial:
    """Select the first fitter, unless a later one is better by one standard error."""
    best = cross_validate(fitters[0])
    for fitter in fitters[1:]:
        is_error = best.scores.argmax(axis=1) != truth
        if is_error.mean() > _NEGLIGIBLE_ERROR_RATE:
            trial = cross_validate(fitter)
            gains = is_error.astype(np.intp) - (trial.scores.argmax(axis=1) != truth)
            best = trial if gains.sum() > np.sqrt(np.count_nonzero(gains)) else best
    return best


def _cross_validate(
    table: RowTable,
    classes: Indices,
    sample: Indices,
    folds: Indices,
    windows: WindowSample | None,
    label_errors: LabelErrors,
    fitter: ScorerFitter,
) -> _Trial:
    """Score each example with a scorer fitted without its fold and without ``label_errors``."""
    sample_classes, is_clean = classes[sample], _get_clean_mask(sample, label_errors)
    parts, window_parts = [], []
    # Examples outside the sample train no scorer here, so any fold may test their windows.
    example_folds = np.full(len(classes), folds.max())
    example_folds[sample] = folds
    example_folds[list(label_errors)] = NO_FOLD
    for fold in list_folds(folds):
        is_test, scorer = folds == fold, None  # Free the previous scorer before the next fit.
        release_caches()
        # A class with only suspected label errors in the training folds is trained on those.
        clean_counts = np.bincount(sample_classes, is_clean & ~is_test)
        is_train = (is_clean | (clean_counts[sample_classes] == 0)) & ~is_test
        scorer = fitter(_read_batch(table, classes, sample[is_train]), ())
        parts.append((sample[is_test], *score_in_chunks(scorer, table[sample[is_test]])))
        if windows:
            in_fold = example_folds[windows.example_indices] == fold
            truth = classes[windows.example_indices[in_fold]]
            window_parts.append((*score_in_chunks(scorer, windows.rows[in_fold]), truth))
    indices, scores, distances = map(np.concatenate, zip(*parts, strict=True))
    assert scorer is not None
    window_scores: Any = tuple(map(np.concatenate, zip(*window_parts, strict=True))) or None
    order = indices.argsort()
    return _Trial(fitter, scores[order], distances[order], scorer, window_scores)


def _find_label_errors(
    calibration: Calibration, scores: Rows, classes: Indices, is_outlier: NDArray[np.bool_]
) -> LabelErrors:
    """Return the suspected label errors, limited to fewer than half of each class."""
    probability = calibration.compute_label_error_probability(scores, classes) + is_outlier
    return {
        index: None if is_outlier[index] else int(scores[index].argmax())
        for members in split_by_class(classes)
        for index in members[np.argsort(-probability[members])[: (len(members) - 1) // 2]].tolist()
        if probability[index] > 0.5
    }


def _fit_noise_gate(rows: Rows, classes: Indices, column: int, noise_level: float) -> NoiseGate:
    """Enable the gate for the classes in which under 1% of the examples resemble noise."""
    is_noise = rows[:, column] < _GATE_MARGIN * noise_level
    noise_fraction = np.bincount(classes, is_noise) / np.bincount(classes)
    return NoiseGate(column, np.where(noise_fraction < 0.01, noise_level, 0.0))
