"""Cross-validated selection of the weights of classical and backbone features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.fitting import FOLD_COUNT, RowTable
from hexsym.features.extractor import Rows
from hexsym.learning.distances import compute_squared_distances, subsample_indices
from hexsym.learning.folds import NO_FOLD, Indices, assign_folds, list_folds, sample_balanced
from hexsym.learning.kernel_ridge import predict_exact
from hexsym.learning.metric import learn_metric

BlockWeights = tuple[float, float, float, float]

_BALANCED, _OBJECTS, _LEARNED, _TEXTURES, _CLASSICAL = _CANDIDATE_WEIGHTS = (
    (0.4, 0.2, 0.2, 0.2),
    (0.0, 0.0, 0.15, 0.85),
    (0.0, 0.25, 0.25, 0.5),
    (0.7, 0.15, 0.15, 0.0),
    (1.0, 0.0, 0.0, 0.0),
)
"""Weights of the classical statistics, the backbone's two middle layers and its head. The first
set was best or nearly so on textures and scenes, and the second on objects.
"""
_MIN_STANDARD_ERRORS = 1.5
"""Gain by which a candidate must beat the current one. With few examples, taking the minimum loss
is mostly chance, and was worse than always using the default.
"""
_MAX_ROW_COUNT, _MAX_CLASS_COUNT = 500, 60
_INVERSE_TEMPERATURES = (5, 7, 10, 14, 20, 28)
_MAX_LOSS = 6
"""Limits the influence of a mislabelled example."""


def select_block_weights(
    table: RowTable,
    classes: Indices,
    groups: NDArray[Any],
    blocks: Sequence[slice],
    resolution: float,
    *,
    prefer_learned: bool = False,
) -> BlockWeights:
    """Return the fraction of the squared distance for each of four column ``blocks``.

    With ``prefer_learned``, the classical statistics count as expensive: if the head alone is
    significantly better than they are, they get a weight only if they significantly improve it.
    """
    sampled_classes = subsample_indices(int(classes.max()) + 1, _MAX_CLASS_COUNT)
    indices = np.flatnonzero(np.isin(classes, sampled_classes))
    truth = np.unique(classes[indices], return_inverse=True)[1]
    sample = sample_balanced(truth, _MAX_ROW_COUNT)
    indices, truth = indices[sample], truth[sample]
    folds = assign_folds(truth, groups[indices], FOLD_COUNT)
    if not truth.any() or not (is_held_out := folds != NO_FOLD).any():
        return _BALANCED
    outputs = _predict_out_of_fold(table[indices], truth, folds, blocks, resolution)
    losses = {
        weights: _compute_log_losses(output[is_held_out], truth[is_held_out])
        for weights, output in zip(_CANDIDATE_WEIGHTS, outputs, strict=True)
    }

    def is_better(candidate: BlockWeights, baseline: BlockWeights) -> bool:
        gains = losses[baseline] - losses[candidate]
        return bool(gains.sum() > _MIN_STANDARD_ERRORS * np.sqrt(gains @ gains + 1))

    best = _OBJECTS if prefer_learned and is_better(_OBJECTS, _CLASSICAL) else _BALANCED
    for candidate in _OBJECTS, _LEARNED, _BALANCED, _TEXTURES, _CLASSICAL:
        best = candidate if is_better(candidate, best) else best
    return best


def _predict_out_of_fold(
    rows: Rows, truth: Indices, folds: Indices, blocks: Sequence[slice], resolution: float
) -> Rows:
    """Return the regression outputs of each candidate, shape (candidates, rows, classes)."""
    outputs = np.zeros((len(_CANDIDATE_WEIGHTS), len(rows), truth.max() + 1), np.float32)
    for fold in list_folds(folds):
        train, test, block_distances = folds != fold, folds == fold, []
        for block in blocks:
            metric = learn_metric(rows[train, block], truth[train], resolution=resolution)
            points = metric.transform(rows[:, block])
            distances = compute_squared_distances(points, points[train])
            block_distances.append(distances / max(distances[train].mean(), 1))
        for output, weights in zip(outputs, np.array(_CANDIDATE_WEIGHTS, np.float32), strict=True):
            mixed = np.tensordot(weights, block_distances, 1)
            output[test] = predict_exact(mixed[train], truth[train], mixed[test])
    return outputs


def _compute_log_losses(outputs: Rows, truth: Indices) -> Rows:
    """Return each row's clipped log loss, at the temperature that minimises their sum."""
    margins = outputs - outputs[np.arange(len(truth)), truth, None]
    losses = (np.logaddexp.reduce(scale * margins, axis=1) for scale in _INVERSE_TEMPERATURES)
    return np.asarray(min((np.minimum(loss, _MAX_LOSS) for loss in losses), key=np.sum))
