"""Unsupervised segmentation of a raster by evidential c-means (ECM)."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.options import TrainingOptions
from hexsym.classification.scenes import configure_features
from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.features.grids import GridBlock, map_blocks
from hexsym.features.local_filters import list_texture_types
from hexsym.features.pixel_features import PixelFeatures
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source
from hexsym.images.writer import Grid, Layer
from hexsym.learning.cluster_selection import fit_ecm
from hexsym.learning.distances import iterate_row_chunks, subsample_indices
from hexsym.learning.ecm import ECM
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.dataset import extract_rows, get_pixel_features, make_pixel_grid
from hexsym.segmentation.legend import Legend
from hexsym.segmentation.map_writer import (
    CLUSTER_SIDECARS,
    TextureMap,
    assemble_map,
    get_sidecar_paths,
    make_class_layer,
    validate_outputs,
)

CLUSTER_COUNTS = range(2, 21)
"""ECM has a mass for each pair of clusters, so a map's time is quadratic in their number."""
_DEFAULT_WINDOW = 32
_SAMPLE_SIZE = 6000
_MAX_AXIS_COUNT = 8
_MIN_DEVIATION = 1e-3
"""A feature with a lower standard deviation is constant, apart from rounding errors."""
_TEXTURE_WEIGHT = 0.5
"""The standard deviation of the texture features relative to that of the bands. Texture is pooled
over a window, so at equal weight it blurs small objects.
"""


def map_clusters(
    image: Source,
    clusters: int,
    *,
    out: FilePath | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    colours: Mapping[str, str] | None = None,
    job: Job | None = None,
) -> TextureMap:
    """Assign each pixel of an image to one of ``clusters`` clusters, by its bands and texture.

    The clusters are named and valued 1, 2, ... in descending order of area in a sample. The layers
    are "labels" (the index), "ambiguity" (the mass on pairs of clusters) and "unknown" (outliers).

    Args:
        out: Output file, as for :func:`map_classes`.
        tile: The approximate size of the widest texture window; by default 32 pixels.
        bands: The bands to use, counted from 1; by default all.
        colours: CSS colours by cluster name.

    >>> from hexsym.images.samples import texture
    >>> image = np.hstack([texture("water", 0), texture("water", 1), texture("wood", 0)])
    >>> map_clusters(image, 2).layers["labels"][32, [32, 96, 160]]
    array([0, 0, 1], dtype=uint8)
    """
    if clusters not in CLUSTER_COUNTS:
        raise BadInputError(f"expected 2 to {CLUSTER_COUNTS[-1]} clusters, got {clusters}")
    if out is not None:
        validate_outputs([out, *get_sidecar_paths(out, CLUSTER_SIDECARS).values()], image)
    job, values = job or Job(), tuple(range(1, clusters + 1))
    legend = replace(Legend.from_labels([*map(str, values)]), values=values)
    labels = make_class_layer(legend.replace_colours(colours or {}))
    layers = [labels, Layer("ambiguity", np.float32, np.nan), Layer("unknown", np.bool_)]
    options = TrainingOptions(tile=tile or _DEFAULT_WINDOW, bands=bands)
    descriptor = configure_features([image], options, job)
    with job.budget(), open_raster(image) as raster:
        descriptor = descriptor.for_raster(raster)
        rows, features = _sample_rows(descriptor, raster, job), get_pixel_features(descriptor)
        if len(rows) < clusters or rows.std(axis=0).max() < _MIN_DEVIATION:
            raise BadFileError(raster.name, f"is too small or uniform for {clusters} clusters")
        projection = _fit_projection(features, rows)
        model = fit_ecm(rows @ projection.T, int(clusters))
        sizes = np.bincount(model.labels_, minlength=len(model.prototypes_))
        model.prototypes_ = model.prototypes_[np.argsort(-sizes, kind="stable")]
        descriptor = replace(descriptor, added=(replace(features, projection=projection),))
        predict = functools.partial(_predict_block, descriptor, model, layers)
        blocks = map_blocks(raster, make_pixel_grid(raster, features), [predict], job)
        grid = Grid((raster.height, raster.width), geotags=raster.geotags)
        return assemble_map(blocks, layers, grid, out, {"tile": [1, 1]}, "pixel", job)


def _sample_rows(descriptor: Descriptor, raster: Raster, job: Job) -> Rows:
    """Return the feature rows of a random sample of the valid pixels."""
    rng, parts = np.random.default_rng(0), []
    for band in raster.bands():
        size = band.box.height * raster.width
        indices = np.arange(size) if band.valid is None else np.flatnonzero(band.valid)
        # Ten times the sample, which is then large enough if nine tenths are no-data.
        count = math.ceil(10 * _SAMPLE_SIZE * len(indices) / (raster.height * raster.width))
        sample = rng.choice(indices, min(count, len(indices)), replace=False)
        parts.append(band.box.y * raster.width + np.sort(sample))
    indices = np.concatenate(parts)
    y, x = np.divmod(indices[subsample_indices(len(indices), _SAMPLE_SIZE)], raster.width)
    return extract_rows(descriptor, raster, y, x, job)


def _fit_projection(features: PixelFeatures, rows: Rows) -> Rows:
    """Return the principal axes (axes, columns) of the smoothed bands and the log texture."""
    types, band_count = np.array(features.column_types), len(features.components)
    # The bands of pyramid level 1, if there is one, have less noise than those of level 0.
    band_columns = np.flatnonzero(types == "component")[: 2 * band_count][-band_count:]
    texture_columns = np.flatnonzero(np.isin(types, list_texture_types(1)))
    deviations, weights = rows.std(axis=0), np.zeros(len(types))
    weights[band_columns] = 1 / (
        math.sqrt(band_count) * deviations[band_columns].clip(_MIN_DEVIATION)
    )
    texture_deviation = max(float(np.linalg.norm(deviations[texture_columns])), _MIN_DEVIATION)
    weights[texture_columns] = _TEXTURE_WEIGHT / texture_deviation
    columns = np.flatnonzero(weights)
    weighted = (rows - rows.mean(axis=0))[:, columns] * weights[columns]
    axes = np.linalg.eigh(weighted.T @ weighted)[1].T[::-1][:_MAX_AXIS_COUNT]
    projection = np.zeros((len(axes), len(types)), np.float32)
    projection[:, columns] = axes * weights[columns]
    return projection


def _predict_block(
    descriptor: Descriptor, model: ECM, layers: Sequence[Layer], block: GridBlock
) -> list[NDArray[Any]]:
    """Return the mask of a block's valid pixels, followed by the values of ``layers``."""
    occupied = block.occupied
    arrays = [np.full(occupied.size, layer.nodata or 0, layer.dtype) for layer in layers]
    if occupied.any():
        (labels, ambiguity, is_outlier), rows = arrays, descriptor.grid(block)
        indices = np.flatnonzero(occupied)
        for chunk in iterate_row_chunks(len(rows), model.n_clusters**2):
            masses = model.predict_masses(rows[chunk])
            # The nearest prototype has the singleton of greatest mass.
            labels[indices[chunk]] = masses.values[:, 1 : 1 + len(model.prototypes_)].argmax(axis=1)
            ambiguity[indices[chunk]] = masses.values @ (masses.focal_sets.sum(axis=1) > 1)
            is_outlier[indices[chunk]] = masses.values.argmax(axis=1) == 0
    return [occupied, *(array.reshape(occupied.shape) for array in arrays)]
