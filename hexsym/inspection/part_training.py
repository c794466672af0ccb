"""Fitting and updating of a part model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.features.tiling import apply_to_each
from hexsym.images.filters import smooth_binomial
from hexsym.images.raster import open_raster
from hexsym.images.resizing import Floats, resize_grid
from hexsym.images.source import Source
from hexsym.inspection.dataset import TrainingImage
from hexsym.inspection.evidence import SourceScale, combine_sources
from hexsym.inspection.masks import read_mask
from hexsym.inspection.part_layer import PartLayer, compute_rms, iterate_folds, quantise
from hexsym.inspection.part_model import PartModel, apply_filters, compute_outer_edges
from hexsym.inspection.part_view import ENERGY_LAYERS, MAX_FEW_SHOT_COUNT, Frame, ViewReader
from hexsym.inspection.registration import warp_plane
from hexsym.learning.distances import normalise_rows, subsample_indices
from hexsym.learning.threshold import compute_log_threshold
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches

MAX_FRAME_COUNT = 128
"""A model holds the grids of at most this many frames, about 100 kB each."""
_LEARNING_CURVE_EXPONENT = 1 / 3
"""Normal scores fall at least as fast as this power of the number of frames. Held-out scores lack
one frame, and are corrected for it: by 9% for four frames."""
_MAX_FILTER_COUNT = 200
_EDGE_MARGIN, _MIN_EDGE_FRACTION = 2, 0.1
"""An edge outside the view is foreign if it exceeds this multiple of the normal ones, plus
this fraction of the part's strongest edges. Dust stays below that."""
_FILTER_FALSE_POSITIVE_RATE = 0.005
"""Of each layer's defect filters together. It adds to the calibrated rate, so it is small."""


class View(NamedTuple):
    """A training frame's feature grids, and a bound on the normal edges outside its view."""

    grids: dict[str, NDArray[np.float16]]
    edge_limit: float


def extract_views(
    reader: ViewReader,
    images: Sequence[Source],
    indices: Sequence[int],
    views: DiskList[View],
    job: Job,
) -> list[int]:
    """Append the views of the ``images`` at ``indices`` to ``views``; return the readable ones."""
    extract_batch, readable = partial(apply_to_each, partial(_read_view, reader)), []
    cases = ((index, images[index]) for index in indices)
    for case, view in job.map(extract_batch, cases, task="Extracting features", total=len(indices)):
        views.append(view)
        readable.append(case[0])
    return readable


def _read_view(reader: ViewReader, item: tuple[int, Source]) -> View:
    with open_raster(item[1]) as raster:
        return _extract_view(reader, reader.read_frame(raster))


def read_mirrored_view(reader: ViewReader, image: Source) -> View:
    """Return the view of ``image`` flipped vertically, to stand in for a second training frame."""
    with open_raster(image) as raster:
        planes, edges, gain = reader.read_frame(raster)
    return _extract_view(reader, Frame(planes[:, ::-1].copy(), edges[::-1].copy(), gain))


def _extract_view(reader: ViewReader, frame: Frame) -> View:
    pose = reader.locate_view(frame)
    grids = {name: grid.astype("f2") for name, grid in reader.extract_grids(frame, pose).items()}
    # The border stands in for the background where the view covers the whole frame.
    border = np.concatenate([*frame.edges[[0, -1]], *frame.edges.T[[0, -1]]])
    excess = np.quantile(border, 0.75) - np.quantile(frame.edges, 0.25)
    background = max(float(compute_outer_edges(reader, frame, pose).max()), float(excess))
    floor = _MIN_EDGE_FRACTION * np.quantile(frame.edges, 0.99) + 1e-3
    return View(grids, float(_EDGE_MARGIN * background + floor))


def fit_part_model(
    reader: ViewReader, views: Sequence[View], job: Job
) -> tuple[PartModel, list[Floats]]:
    """Return a part model, and each view's anomaly map from a model that was fitted without it."""
    layers, is_registered = {}, reader.registration is not None
    has_residual_source = is_registered and len(views) > MAX_FEW_SHOT_COUNT
    sources: list[Floats] = []
    for name in job.track(list(views[0].grids), "Training"):
        # On a part, a bank of filter energies only adds noise to a backbone's banks.
        has_memory_bank = name not in ENERGY_LAYERS[0 if is_registered and reader.backbone else 1 :]
        if not has_memory_bank and not has_residual_source:
            continue
        with DiskList[NDArray[Any]]() as grids:
            for view in views:
                grids.append(view.grids[name])
            layers[name] = PartLayer.fit(
                grids,
                is_registered=is_registered,
                has_memory_bank=has_memory_bank,
                has_residual_source=has_residual_source,
            )
        sources.extend(layers[name].compute_held_out_sources())
        release_caches()
    held_out_maps = {}
    for is_held_out in iterate_folds(len(views)):
        scales = [SourceScale.fit(source[~is_held_out], is_registered) for source in sources]
        for index in np.flatnonzero(is_held_out).tolist():
            held_out_maps[index] = combine_sources([source[index] for source in sources], scales)
    scales = [SourceScale.fit(source, is_registered) for source in sources]
    model = PartModel(reader, layers, scales, max(view.edge_limit for view in views), {})
    factor = (1 - 1 / len(views)) ** _LEARNING_CURVE_EXPONENT if len(views) > 2 else 1
    return model, [factor * held_out_maps[index] for index in range(len(views))]


def add_normal_views(model: PartModel, views: Sequence[View]) -> PartModel:
    """Return ``model`` with ``views`` among its frames. They displace others if it is full.

    The scales are retained, so scores change only where the new frames explain them.
    """
    layers = {}
    for name, layer in model.layers.items():
        retained = subsample_indices(len(layer.frames), MAX_FRAME_COUNT - len(views))
        new_frames = [quantise(layer.project(view.grids[name])) for view in views]
        layers[name] = layer.replace_frames(np.concatenate([layer.frames[retained], new_frames]))
    edge_limit = max(model.edge_limit, *(view.edge_limit for view in views))
    return replace(model, layers=layers, edge_limit=edge_limit)


def add_defect_filters(
    model: PartModel, examples: Sequence[TrainingImage], threshold: float, job: Job
) -> tuple[PartModel, int]:
    """Add a matched filter for each usable example; also return their number.

    All filters are then scaled so that held-out normal frames' responses stay below ``threshold``.
    """
    selected = [examples[n] for n in subsample_indices(len(examples), _MAX_FILTER_COUNT).tolist()]
    compute_batch = partial(apply_to_each, partial(_compute_defect_directions, model))
    directions = [result for _, result in job.map(compute_batch, selected, task="Training")]
    defect_filters = {}
    for name, layer in model.layers.items() if directions or model.defect_filters else ():
        rows = [*model.defect_filters.get(name, ()), *(result[name] for result in directions)]
        filters = normalise_rows(np.array(rows[-_MAX_FILTER_COUNT:]))
        residuals = layer.iterate_held_out_residuals()
        maxima = np.array([apply_filters(grid, filters).max(axis=(0, 1)) for grid in residuals])
        typical = maxima.mean(axis=0) + 1
        responses = np.sort((maxima / typical).max(axis=1)).clip(0.5)
        gain = threshold / compute_log_threshold(responses, _FILTER_FALSE_POSITIVE_RATE)
        defect_filters[name] = filters * (gain / typical)[:, None]
    return replace(model, defect_filters=defect_filters), len(directions)


def _compute_defect_directions(model: PartModel, example: TrainingImage) -> dict[str, Floats]:
    """Return each layer's mean residual over the defect: its mask, or else the highest scores."""
    reader = model.reader
    with open_raster(example.source) as raster:
        frame = reader.read_frame(raster)
        mask = None if example.mask is None else read_mask(example.mask, raster, reader.reduction)
    pose = reader.locate_view(frame)
    grids = reader.extract_grids(frame, pose)
    if mask is None or not (region := warp_plane(mask, pose, reader.shape)).any():
        scores = smooth_binomial(model.score_view(grids))
        region = (scores >= 0.9 * scores.max()).astype(np.float32)
    directions = {}
    for name, layer in model.layers.items():
        residual = layer.compute_residual(layer.project(grids[name]))
        weights = resize_grid(region, residual.shape[:2]) * compute_rms(residual)
        directions[name] = np.tensordot(weights, residual)
    return directions
