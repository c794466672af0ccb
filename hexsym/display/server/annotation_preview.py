"""The annotation page's live model: fitted after each stroke, and applied tile by tile."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.maps import get_pixel_model
from hexsym.classification.model import Model
from hexsym.classification.options import TrainingOptions
from hexsym.classification.scenes import configure_features, fit_preview_model
from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.images.array_cache import ArrayCache
from hexsym.images.box import Box
from hexsym.images.raster import Raster, open_raster
from hexsym.images.resizing import average_blocks
from hexsym.images.tiling import iter_boxes
from hexsym.learning.folds import Indices, sample_balanced
from hexsym.runtime.job import Job
from hexsym.segmentation.dataset import compute_max_block_size, extract_rows, get_pixel_features
from hexsym.segmentation.editable_labels import TILE_SIZE, UNLABELLED, Tile, TileIndex
from hexsym.segmentation.inference import PixelMapper
from hexsym.segmentation.label_directory import LabelDirectory

DRAFT_STRIDE = 4

_MAX_DRAFT_TILES = 128
"""The draft features of a tile take up to about 13 MiB of scratch space."""
_MAX_TILE_SAMPLES, _MAX_SAMPLES = 500, 8000
"""Limits on the training pixels of one class in one tile, and on all training pixels."""
_SUGGESTION_SIZE = 32
_IGNORANCE_WEIGHT = 0.25
"""Strokes cover little of a class's variation, so most pixels have a high ignorance. At full weight
it hides the ties between classes, which predict errors better (AUROC 0.70 against 0.63).
"""

type _TileKey = tuple[int, int, int]
"""An image index, and a tile's row and column."""


class Preview:
    """Predicts tiles from the current labels.

    A *draft* classifies every fourth pixel from cached features, in a twentieth of the time of a
    full prediction. The features of training pixels are cached too.
    """

    def __init__(self, directory: LabelDirectory, bands: Sequence[int] | None, job: Job) -> None:
        self._directory, self._options, self._job = directory, TrainingOptions(bands=bands), job
        self._descriptor: Descriptor | None = None
        self._draft_rows = ArrayCache[_TileKey](directory.path)
        self._samples = ArrayCache[_TileKey](directory.path)
        self._sampled_tiles: dict[_TileKey, bytes] = {}
        self._model: Model | None = None
        self._is_fitted = False
        self._suggestions: dict[_TileKey, tuple[float, int, int]] = {}

    def close(self) -> None:
        """Delete the caches."""
        self._draft_rows.close()
        self._samples.close()

    def invalidate(self) -> None:
        """Discard the model, after the labels have changed."""
        self._is_fitted = False
        self._suggestions.clear()

    def predict_tile(self, image_index: int, raster: Raster, index: TileIndex, stride: int) -> Tile:
        """Return the class values and the uncertainty from 0 to 255, shape (2, rows, columns).

        ``stride`` is 1 or ``DRAFT_STRIDE``. Both layers are 0 at no-data pixels, and everywhere
        until two classes have labelled pixels.
        """
        if not self._is_fitted:
            self._model, self._is_fitted = self._fit_model(), True
        key = image_index, *index
        box = raster.clip(Box(index[1] * TILE_SIZE, index[0] * TILE_SIZE, TILE_SIZE, TILE_SIZE))
        layers = np.zeros((2, -(-box.height // stride), -(-box.width // stride)), np.uint8)
        if stride == DRAFT_STRIDE:
            self._predict_draft(key, raster, box, layers.reshape(2, -1))
        else:
            self._predict_pixels(raster, box, layers)
        labels = self._directory.get_labels(image_index).read_tile(index)
        is_unlabelled = labels[: box.height : stride, : box.width : stride] == UNLABELLED
        self._suggestions[key] = _find_max_block(layers[1] * is_unlabelled, box, stride)
        return layers

    def suggest_position(self, image_index: int) -> tuple[int, int] | None:
        """Return the x, y of the most uncertain unlabelled block among the predicted tiles."""
        entries = [entry for key, entry in self._suggestions.items() if key[0] == image_index]
        return max(entries)[1:] if entries and self._model else None

    def _predict_draft(self, key: _TileKey, raster: Raster, box: Box, out: Tile) -> None:
        """Fill ``out`` (2, cells). Without a model, only cache the features for later."""
        if key not in self._draft_rows:
            if len(self._draft_rows) >= _MAX_DRAFT_TILES:
                self._draft_rows.clear()
            cells = np.mgrid[box.y : box.bottom : DRAFT_STRIDE, box.x : box.right : DRAFT_STRIDE]
            y, x = cells.reshape(2, -1) + DRAFT_STRIDE // 2
            y, x = y.clip(max=box.bottom - 1), x.clip(max=box.right - 1)
            self._draft_rows[key] = self._extract_rows(key[0], raster, y, x)
        if model := self._model:
            projection = get_pixel_features(model.descriptor).projection
            assert projection is not None
            rows = self._draft_rows[key][:, : projection.shape[1]] @ projection.T
            if (valid := np.isfinite(rows[:, 0])).any():
                predictions = model.classifier.predict(rows[valid])
                probabilities = predictions.probabilities.T
                out[:, valid] = _encode_layers(model, probabilities, predictions.ignorance)

    def _predict_pixels(self, raster: Raster, box: Box, out: Tile) -> None:
        if not (self._model and (pixel_model := get_pixel_model(self._model))):
            return
        mapper = PixelMapper(pixel_model, raster)
        # A scene with many bands is read in parts, each of which has a halo.
        part_size = math.ceil(TILE_SIZE / math.ceil(2 * TILE_SIZE / compute_max_block_size(raster)))
        for part in iter_boxes((box.height, box.width), (part_size, part_size)):
            area = part._replace(x=box.x + part.x, y=box.y + part.y)
            planes, valid = mapper.predict_box(raster, area)
            ignorance = pixel_model.calibration.compute_ignorance(np.exp(planes[-1]))
            out[:, *part.slices] = _encode_layers(self._model, planes[:-1], ignorance) * valid

    def _extract_rows(self, image_index: int, raster: Raster, y: Indices, x: Indices) -> Rows:
        if self._descriptor is None:
            path = self._directory.images[image_index]
            self._descriptor = configure_features([path], self._options, self._job)
        return extract_rows(self._descriptor, raster, y, x, self._job)

    def _fit_model(self) -> Model | None:
        rasters = self._directory.labels
        keys = [(index, *tile) for index in rasters for tile in sorted(rasters[index].tiles)]
        values = [self._update_samples(key) for key in keys]
        present, classes = np.unique(
            np.concatenate([np.empty(0, np.uint8), *values]), return_inverse=True
        )
        if len(present) < 2:
            return None
        is_selected = np.zeros(len(classes), bool)
        is_selected[sample_balanced(classes, _MAX_SAMPLES)] = True
        masks = np.split(is_selected, np.cumsum([*map(len, values)])[:-1])
        parts = [self._samples[key][mask, 2:] for key, mask in zip(keys, masks, strict=True)]
        assert self._descriptor
        labels = [*map(str, present)]
        return fit_preview_model(self._descriptor, labels, np.vstack(parts), classes[is_selected])

    def _update_samples(self, key: _TileKey) -> NDArray[np.uint8]:
        """Cache a tile's training pixels as rows of (flat index, value, features), and return their
        values. Only pixels that were not in the previous sample are described.
        """
        image_index, row, column = key
        labels = self._directory.labels[image_index]
        table = self._samples[key] if key in self._samples else None
        if table is None or self._sampled_tiles[key] != labels.tiles[row, column]:
            tile = labels.read_tile((row, column)).ravel()
            missing = _sample_tile(tile)
            parts = [] if table is None else [table[np.isin(table[:, 0], missing)]]
            if len(missing := np.setdiff1d(missing, parts[0][:, 0] if parts else [])):
                y, x = np.divmod(missing, TILE_SIZE) + TILE_SIZE * np.array([[row], [column]])
                with open_raster(self._directory.images[image_index]) as raster:
                    rows = self._extract_rows(image_index, raster, y, x)
                added = np.column_stack([missing, missing, rows]).astype(np.float32)
                parts.append(added[np.isfinite(rows[:, 0])])
            table = np.vstack(parts)
            table[:, 1] = tile[table[:, 0].astype(np.intp)]
            self._samples[key], self._sampled_tiles[key] = table, labels.tiles[row, column]
        return table[:, 1].astype(np.uint8)


def _sample_tile(values: Tile) -> Indices:
    """Return a sample of each class's indices in the flat ``values``.

    Pixels are ranked by a hash of their index, so a new stroke displaces few of the earlier ones.
    """
    labelled = np.flatnonzero(values)
    ranked = labelled[np.argsort(labelled * 2_654_435_761 % 2**32)]
    groups = (ranked[values[ranked] == value] for value in np.unique(values[labelled]))
    return np.concatenate([group[:_MAX_TILE_SAMPLES] for group in groups])


def _encode_layers(model: Model, probabilities: NDArray[Any], ignorance: NDArray[Any]) -> Tile:
    """Return the class value and the uncertainty (2, ...) for ``probabilities`` (classes, ...)."""
    best, second = probabilities[0], np.zeros_like(probabilities[0])
    values = np.full(best.shape, int(model.labels[0]), np.uint8)
    for label, plane in zip(model.labels[1:], probabilities[1:], strict=True):
        values[plane > best] = int(label)
        best, second = np.maximum(best, plane), np.maximum(second, np.minimum(best, plane))
    uncertainty = 1 - (best - second) * (1 - _IGNORANCE_WEIGHT * ignorance)
    return np.stack([values, (255 * uncertainty.clip(0, 1)).astype(np.uint8)])


def _find_max_block(uncertainty: Tile, box: Box, stride: int) -> tuple[float, int, int]:
    """Return the highest mean uncertainty of a block, and its centre's x and y in the image."""
    size = _SUGGESTION_SIZE // stride
    padded = np.pad(uncertainty, [(0, -length % size) for length in uncertainty.shape])
    means = average_blocks(padded.astype(np.float32), size)
    row, column = divmod(int(means.argmax()), means.shape[1])
    x = min(column * _SUGGESTION_SIZE + _SUGGESTION_SIZE // 2, box.width - 1)
    y = min(row * _SUGGESTION_SIZE + _SUGGESTION_SIZE // 2, box.height - 1)
    return float(means.max()), box.x + x, box.y + y
