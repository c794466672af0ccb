"""Fitting of a surface model to samples: whitening, memory banks, discriminator, weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Grids
from hexsym.features.filter_energies import SCALES
from hexsym.images.filters import smooth_binomial
from hexsym.images.resizing import Floats
from hexsym.inspection.dataset import MASKED, NORMAL, SYNTHETIC, UNMASKED, ImageId, Sample
from hexsym.inspection.discriminator import (
    HARD_NEGATIVE,
    NORMAL_CELL,
    REAL_ANOMALY,
    REFERENCE_CELL,
    SYNTHETIC_ANOMALY,
    UPDATE_HARD_NEGATIVE,
    CellTable,
)
from hexsym.inspection.hypercolumns import Hypercolumns, compute_border_weights
from hexsym.inspection.memory_bank import MemoryBank
from hexsym.inspection.surface_model import SurfaceModel, get_memory_bank_inputs
from hexsym.inspection.tiling import TileReader
from hexsym.learning.mlp import FOLD_COUNT, NO_FOLD, MLPEnsemble
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches

Random = np.random.Generator
SampleList = DiskList[Sample]

_MAX_LAYER_CELLS, _MAX_LAYER_VALUES = 6000, 2_500_000
"""Bounds on the sample from which a layer's whitening and prototypes are fitted."""
_OUTLIER_DISTANCE_RATIO, _MIN_INLIER_FRACTION = 3, 0.75
"""Whitening omits cells beyond this multiple of the median distance, but keeps this fraction."""
_FINE_PROTOTYPE_COUNTS = {"cells8": 16, "cells16": 32}
_COARSE_PROTOTYPE_COUNT = 80
"""Prototypes per fold. Fine layers have fewer, since they have more cells to compare."""
_ROUND_COUNT = 3
"""Each training round after the first adds hard negatives."""
_NORMAL_CELL_COUNT, _HARD_NEGATIVE_COUNT = 10_000, 2000
_CELLS_PER_SYNTHETIC_ANOMALY, _CELLS_PER_REAL_ANOMALY = 3, 15
"""Multiplied by the fourth root of the anomaly's area, so large ones count only slightly more."""
_MASKED_SAMPLE_BUDGET = 60
"""With more masked samples than this, each contributes fewer cells, which bounds the table."""
_BORDER_SAMPLING_WEIGHT = 5
"""Borders vary most and have few cells, so they are oversampled."""
_SALIENCE_RANGE = 0.25, 10
"""Bounds on a cell's sampling weight. Uniform sampling would miss a thin selvedge."""
_PSEUDO_LABEL_COUNT = 10
"""In an anomalous image without a mask, this many top-scoring cells are labelled anomalous."""
_ENERGY_WEIGHT, _BACKBONE_WEIGHTS = 0.1, (0.05, 0.2, 0.3)
"""Weights of the distances in filter energy layers, and in backbone layers by depth. The log odds
were more informative on every data set tried; distances detect unforeseen types of defect."""
_SCALE_QUANTILE = 0.7
"""Quantile of the normal images' maxima that sets each source's scale."""
_MIN_SOURCE_SCALE = 0.2
"""Applies when the normal images are nearly identical."""


def fit_surface_model(
    reader: TileReader, samples: SampleList, job: Job
) -> tuple[SurfaceModel, CellTable]:
    """Return an uncalibrated model and a subsample of its discriminator's training cells."""
    rng, counts = np.random.default_rng(0), Counter(sample.sample_type for sample in samples)
    empty, banks = np.empty(0, np.float32), _fit_whitenings(samples, counts[NORMAL], rng)
    model = SurfaceModel(reader, banks, MLPEnsemble.initialise(1, rng), *[empty] * 4)
    model = _fit_memory_banks(model, samples, counts[NORMAL], rng)
    release_caches()
    sample_count = max(2 * counts[NORMAL] + counts[SYNTHETIC], counts[MASKED])
    table = CellTable.concatenate(_sample_training_cells(model, samples, sample_count, rng))
    model = replace(model, discriminator=MLPEnsemble.initialise(table.rows.shape[1], rng))
    for round_index in job.track(range(_ROUND_COUNT), "Training"):
        if round_index:
            table.extend(_select_hard_cells(model, samples, HARD_NEGATIVE))
        discriminator = table.train_discriminator(model.discriminator, rng)
        model = replace(model, discriminator=discriminator)
    table = table.subsample()
    model = replace(model, reference_tails=table.compute_tail_means(discriminator))
    release_caches()
    return _fit_source_scales(model, samples), table


def update_surface_model(
    model: SurfaceModel, table: CellTable, samples: SampleList, threshold: float, job: Job
) -> tuple[SurfaceModel, CellTable]:
    """Fine-tune on ``samples``: two rounds, or three if a normal one still exceeds ``threshold``.

    Training shifts the log odds of all normal cells. To keep the threshold valid, the output
    offset is adjusted until the reference cells' upper tail is where the first training left it.
    """
    rng = np.random.default_rng(len(table.rows))
    table = CellTable.concatenate([table])
    table.extend(_sample_training_cells(model, samples, max(len(samples), 200), rng))
    for round_index in job.track(range(3), "Training"):
        model = _add_outlier_prototypes(model, samples)
        table.extend([table.select_hard_negatives(model.discriminator)])
        table.extend(_select_hard_cells(model, samples, UPDATE_HARD_NEGATIVE))
        discriminator = table.train_discriminator(model.discriminator, rng)
        shift = float((table.compute_tail_means(discriminator) - model.reference_tails).max())
        discriminator = replace(discriminator, offset=discriminator.offset - shift)
        model = replace(model, discriminator=discriminator)
        scores = (_compute_max_score(model, sample) for sample in _select_normal(samples))
        if round_index and all(score < threshold for score in scores):
            break
    return model, table


def _select_normal(samples: SampleList) -> Iterator[Sample]:
    return (sample for sample in samples if sample.sample_type == NORMAL)


def _compute_max_score(model: SurfaceModel, sample: Sample) -> float:
    """Return the maximum anomaly score over the normal cells of ``sample``."""
    sources = model.compute_source_scores(_whiten_sample(model, sample))
    return float(model.combine_sources(sources)[sample.labels == 0].max())


def _whiten_sample(model: SurfaceModel, sample: Sample) -> Grids:
    grids = {name: grid.astype(np.float32) for name, grid in sample.grids.items()}
    return model.whiten_grids(grids)


def _sample_indices(probabilities: Floats, count: int, rng: Random) -> NDArray[np.intp]:
    """Draw up to ``count`` distinct flat cell indices, oversampling the borders."""
    border_weights = compute_border_weights(probabilities.shape, _BORDER_SAMPLING_WEIGHT)
    weights = (probabilities * border_weights).ravel().astype(np.float64)
    if not (count := min(count, int(np.count_nonzero(weights)))):
        return np.empty(0, np.intp)
    return rng.choice(weights.size, count, replace=False, p=weights / weights.sum())


def _compute_salience(grid: Floats) -> Floats:
    """Return sampling weights (rows, columns) that increase with a cell's local contrast."""
    contrast = np.square(grid - smooth_binomial(smooth_binomial(grid))).mean(axis=2)
    return np.asarray(np.clip(contrast / (2 * contrast.mean() + 1e-6), *_SALIENCE_RANGE))


def _sample_cells(
    grid: Floats, probabilities: Floats, sample_count: int, rng: Random
) -> NDArray[np.float16]:
    """Draw ``1 / sample_count`` of a layer's cell budget from ``grid``."""
    count = min(_MAX_LAYER_CELLS, _MAX_LAYER_VALUES // grid.shape[2]) // sample_count + 1
    indices = _sample_indices(probabilities, count, rng)
    return grid.reshape(-1, grid.shape[2])[indices].astype(np.float16)


def _fit_whitenings(samples: SampleList, normal_count: int, rng: Random) -> dict[str, MemoryBank]:
    cells_by_layer: dict[str, list[NDArray[np.float16]]] = defaultdict(list)
    for sample in _select_normal(samples):
        for name, grid in sample.grids.items():
            uniform = np.ones(grid.shape[:2], np.float32)
            cells_by_layer[name].append(_sample_cells(grid, uniform, normal_count, rng))
    return {name: _fit_robust_whitening(cells_by_layer.pop(name)) for name in list(cells_by_layer)}


def _fit_robust_whitening(cell_sets: list[NDArray[np.float16]]) -> MemoryBank:
    """Fit whitening without outlying cells, such as margins, whose variance hides anomalies."""
    distances = [
        np.linalg.norm(cells - np.median(cells.astype("f4"), axis=0), axis=1) for cells in cell_sets
    ]
    median, min_cutoff = np.quantile(np.concatenate(distances), [0.5, _MIN_INLIER_FRACTION])
    cutoff = max(_OUTLIER_DISTANCE_RATIO * median, min_cutoff)
    inliers = (cells[row <= cutoff] for cells, row in zip(cell_sets, distances, strict=True))
    return MemoryBank.fit_whitening([cells for cells in inliers if len(cells)])


def _fit_memory_banks(
    model: SurfaceModel, samples: SampleList, normal_count: int, rng: Random
) -> SurfaceModel:
    cell_sets: dict[tuple[str, int], list[NDArray[np.float16]]] = defaultdict(list)
    for sample in _select_normal(samples):
        whitened = _whiten_sample(model, sample)
        for name, grid in get_memory_bank_inputs(whitened, Hypercolumns(whitened)).items():
            selected = _sample_cells(grid, _compute_salience(grid), normal_count, rng)
            cell_sets[name, sample.fold].append(selected)
    banks = dict(model.memory_banks)
    for name, bank in banks.items():
        folds = (fold for fold in range(FOLD_COUNT) if (name, fold) in cell_sets)
        cells = {fold: np.vstack(cell_sets.pop((name, fold)), dtype="f4") for fold in folds}
        count = _FINE_PROTOTYPE_COUNTS.get(name, _COARSE_PROTOTYPE_COUNT)
        for fold, fold_cells in cells.items():
            bank = bank.fit_prototypes(fold_cells, count, fold)
        banks[name] = bank.estimate_radii(cells)
    return replace(model, memory_banks=banks)


def _add_outlier_prototypes(model: SurfaceModel, samples: SampleList) -> SurfaceModel:
    """Add as prototypes the normal cells that are farther than a typical normal image's maximum."""
    banks = dict(model.memory_banks)
    for sample in _select_normal(samples):
        whitened = _whiten_sample(model, sample)
        grids = get_memory_bank_inputs(whitened, Hypercolumns(whitened))
        max_distances = (model.source_medians + model.source_scales).tolist()
        for (name, grid), max_distance in zip(grids.items(), max_distances, strict=False):
            banks[name] = banks[name].add_outliers(grid, max_distance, NO_FOLD)
    return replace(model, memory_banks=banks)


def _sample_training_cells(
    model: SurfaceModel, samples: SampleList, sample_count: int, rng: Random
) -> Iterator[CellTable]:
    """Yield cells of each labelled anomaly, and ``1 / sample_count`` of the normal cell budget."""
    masked_count = sum(sample.sample_type == MASKED for sample in samples)
    masked_divisor = max(masked_count, _MASKED_SAMPLE_BUDGET)
    real_factor = _CELLS_PER_REAL_ANOMALY * _MASKED_SAMPLE_BUDGET / masked_divisor
    for sample in samples:
        cells = Hypercolumns(_whiten_sample(model, sample))
        # Adjacent cells are correlated, so a small sample contributes only some of its cells.
        count = min(_NORMAL_CELL_COUNT // sample_count, sample.labels.size // 12) + 1
        is_reference = sample.sample_type == NORMAL and sample.fold != NO_FOLD
        # Normal cells of an anomalous image prevent its part's appearance from being learned.
        count *= 2 if sample.sample_type == MASKED or is_reference else 1
        probabilities = _compute_salience(cells.residuals["cells8"]) * (sample.labels == 0)
        rows = cells.sample_rows(_sample_indices(probabilities, count, rng))
        yield CellTable.from_rows(
            rows, REFERENCE_CELL if is_reference else NORMAL_CELL, sample.fold
        )
        is_real = sample.sample_type != SYNTHETIC
        factor = real_factor if is_real else _CELLS_PER_SYNTHETIC_ANOMALY
        regions = [np.flatnonzero(sample.labels == n) for n in np.unique(sample.labels) if n > 0]
        if regions:
            indices = [
                rng.choice(region, int(factor * len(region) ** 0.25) + 1) for region in regions
            ]
            cell_type = REAL_ANOMALY if is_real else SYNTHETIC_ANOMALY
            yield CellTable.from_rows(cells.sample_rows(np.concat(indices)), cell_type, sample.fold)


def _select_hard_cells(
    model: SurfaceModel, samples: SampleList, cell_type: int
) -> Iterator[CellTable]:
    """Yield hard negatives, and pseudo-labelled cells from anomalous images without masks."""
    discriminator, count = model.discriminator, _HARD_NEGATIVE_COUNT // len(samples) + 2
    best_by_image: dict[ImageId, tuple[float, list[CellTable]]] = {}
    for sample in samples:
        if sample.sample_type == MASKED:
            continue
        cells = Hypercolumns(_whiten_sample(model, sample))
        if sample.sample_type == UNMASKED:
            log_odds = discriminator.predict_grid(cells.project, cells.shape)
            log_odds = smooth_binomial(log_odds).ravel()
            indices = np.argsort(-log_odds)[:_PSEUDO_LABEL_COUNT]
            indices = indices[log_odds[indices] > log_odds.max() - 2]
            table = CellTable.from_rows(cells.sample_rows(indices), REAL_ANOMALY, sample.fold)
            if sample.is_whole:
                yield table
            elif log_odds.max() > best_by_image.get(sample.image_id, (-np.inf,))[0]:
                # The image's other tiles may be normal, so only its highest-scoring one is used.
                best_by_image[sample.image_id] = float(log_odds.max()), [table]
            continue
        normal_indices = np.flatnonzero(sample.labels == 0)
        log_odds = discriminator.exclude_fold(sample.fold).predict_grid(cells.project, cells.shape)
        order = np.argsort(-log_odds.ravel()[normal_indices])
        indices = normal_indices[order[: min(count, 20, len(normal_indices) // 20 + 1)]]
        negative_type = cell_type if sample.sample_type == NORMAL else HARD_NEGATIVE
        yield CellTable.from_rows(cells.sample_rows(indices), negative_type, sample.fold)
    for _, tables in best_by_image.values():
        yield from tables


def _fit_source_scales(model: SurfaceModel, samples: SampleList) -> SurfaceModel:
    """Set each source's median and scale from its out-of-fold scores on normal samples."""
    medians, maxima = [], []
    for sample in _select_normal(samples):
        whitened = _whiten_sample(model, sample)
        sources = model.exclude_fold(sample.fold).compute_source_scores(whitened)
        sources = sources[sample.labels == 0]
        medians.append(np.median(sources[:: len(sources) // 500 + 1], axis=0))
        maxima.append(sources.max(axis=0))
    median = np.median(medians, axis=0)
    scales = np.maximum(np.quantile(maxima, _SCALE_QUANTILE, axis=0) - median, _MIN_SOURCE_SCALE)
    weights = np.full(len(model.memory_banks), _ENERGY_WEIGHT, np.float32)
    depths = range(len(weights) - len(SCALES))
    weights[len(SCALES) :] = np.take(_BACKBONE_WEIGHTS, depths, mode="clip")
    scales = scales.astype(np.float32)
    return replace(model, source_medians=median, source_scales=scales, weights=weights)
