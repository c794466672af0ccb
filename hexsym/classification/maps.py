"""Class maps of rasters of any size, computed and written block by block."""

import functools
from collections.abc import Mapping
from typing import cast

import numpy as np

from hexsym.classification.model import Model, resolve_model
from hexsym.features.descriptor import PER_PIXEL, TILE_SIZES
from hexsym.features.extractor import Rows
from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.images.writer import Layer
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.inference import TileMapper, map_pixels, map_tiles, validate_size
from hexsym.segmentation.legend import LEGEND_SECTION, Legend
from hexsym.segmentation.map_writer import (
    Layers,
    TextureMap,
    get_sidecar_paths,
    make_class_layer,
    validate_outputs,
)
from hexsym.segmentation.pixel_classifier import PixelModel, PixelScorer


def map_classes(
    image: Source,
    model: Model | FilePath,
    *,
    out: FilePath | None = None,
    tile: int | None = None,
    stride: int | None = None,
    colours: Mapping[str, str] | None = None,
    job: Job | None = None,
) -> TextureMap:
    """Label every pixel of an image with a scene model, or every tile with any other model.

    The layers are "labels" (the index in ``model.labels``), "belief", "plausibility", "novelty"
    and "unknown". A cell that is mostly no-data gets the maximum of the label type, and NaN. The
    last tile of a row or column is shifted to end at the image border.

    Args:
        out: Output file, written in bounded memory: HDF5 with all layers, or PNG or TIFF with the
            labels and sidecar files for "unknown" and "belief". A file's labels are the values of
            the result's ``legend``. Without ``out``, the whole map is returned.
        tile: Tile size; by default that of the model. For a scene model, the same as ``stride``.
        stride: Distance between cells in pixels; by default 1, or the tile size.
        colours: CSS colours by class name, which replace the model's.

    >>> from hexsym import train
    >>> from hexsym.images.samples import texture
    >>> model = train({name: [texture(name, n) for n in range(20)] for name in ("brick", "wood")})
    >>> map_classes(np.hstack([texture("wood", 50), texture("brick", 51)]), model).layers["labels"]
    array([[1, 0]], dtype=uint8)
    """
    if out is not None:
        validate_outputs([out, *get_sidecar_paths(out).values()], image, model)
    model, job = resolve_model(model), job or Job()
    tile = validate_size("tile", tile, TILE_SIZES)
    labels = make_class_layer(get_legend(model).replace_colours(colours or {}))
    scores = (Layer(name, np.float32, np.nan) for name in ("belief", "plausibility", "novelty"))
    layers = [labels, *scores, Layer("unknown", np.bool_)]
    if pixel_model := get_pixel_model(model):
        with job.budget(), open_raster(image) as raster:
            return map_pixels(
                raster, pixel_model, layers, tile if stride is None else stride, out, job
            )
    window = (tile, tile) if tile else model.descriptor.window
    if window != model.descriptor.window:
        height, width = model.descriptor.window
        job.note(
            f"The model was trained on {width} x {height} pixels, so tiles of {tile} may be "
            "misclassified. Use --stride for a finer map, or train with that tile size."
        )
    with job.budget(), open_raster(image) as raster:
        predict = functools.partial(_predict_layers, model)
        mapper = TileMapper(model.descriptor.for_raster(raster), window, predict, layers)
        return map_tiles(raster, mapper, stride, out, job)


def get_pixel_model(model: Model) -> PixelModel | None:
    """Return the pixel classifier of ``model``; None if it classifies tiles."""
    if model.descriptor.method != PER_PIXEL:
        return None
    scorer = cast("PixelScorer", model.classifier.scorer)
    return PixelModel(model.descriptor, scorer, model.classifier.calibration)


def get_legend(model: Model) -> Legend:
    """Return the value and colour of each class in the maps of ``model``."""
    section = model.sections.get(LEGEND_SECTION)
    return Legend.from_dict(section["summary"]) if section else Legend.from_labels(model.labels)


def _predict_layers(model: Model, rows: Rows) -> Layers:
    predictions = model.classifier.for_windows.predict(rows)
    names = ("belief", "plausibility", "novelty", "unknown")
    return {"labels": predictions.classes} | {name: getattr(predictions, name) for name in names}
