"""Extractor of pretrained backbone features."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.backbone.base import Backbone, Task, global_average_pool
from hexsym.backbone.registry import get_architecture, load_weights
from hexsym.backbone.weights import Floats, Weights
from hexsym.features.extractor import Extractor, Grids, Rows, Statistic, ValidMask
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.resizing import resize_bicubic
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.memory import cache_plans
from hexsym.runtime.paths import FilePath
from hexsym.runtime.serialization import from_record, stored_keys

_BATCH_PIXELS = 400 * 400
"""Number of input pixels per forward pass."""


@stored_keys(
    weights="weights", side="side", zoom="zoom", layers="taps", whole="whole", centred="centred"
)
@dataclass(frozen=True)
class LearnedFeatures(Extractor):
    """One feature family per backbone layer: the embedding, or a grid's channel means and stds.

    Attributes:
        side: A tile is resampled to about ``side`` squared pixels, keeping its aspect ratio.
        zoom: Maximum enlargement of a tile, and the scale factor of :meth:`compute_grids`.
        layers: Names of the architecture's layers.
        whole: Whether an image is passed to the network whole, instead of window by window.
        centred: Whether the embedding gives more weight to the centre of a tile.
    """

    name, version = "backbone", 1

    weights: Weights
    side: int = 224
    zoom: float = 3.0
    layers: tuple[str, ...] = field(kw_only=True)
    whole: bool = False
    centred: bool = False

    @classmethod
    def load(cls, backbone: FilePath, task: Task = "features", **settings: Any) -> Self:
        """Load a backbone by name or from a safetensors file, with its preset for ``task``."""
        weights = load_weights(backbone)
        return cls(weights, **get_architecture(weights).presets[task]._asdict() | settings)

    @functools.cached_property
    def architecture(self) -> type[Backbone]:
        """The backbone's class, which declares its layers and strides."""
        return get_architecture(self.weights)

    def select_layers(self, task: Task) -> Self:
        """Return an extractor with the same weights and the layers that suit ``task``."""
        return replace(self, layers=self.architecture.presets[task].layers)

    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        size = self.compute_input_size(*tiles.shape[1:3])
        batch_size = max(_BATCH_PIXELS // max(math.prod(size), tiles[0].size // 8), 1)
        batches = []
        for start in range(0, len(tiles), batch_size):
            batch = slice(start, start + batch_size)
            mask = None if valid is None else valid[batch]
            batches.append(self._pool_layers(tiles[batch], mask, pixels, size))
        return [
            Statistic(layer, np.concatenate([b[layer] for b in batches])) for layer in self.layers
        ]

    def compute_image_rows(self, images: Sequence[NDArray[np.uint8]]) -> list[Rows]:
        # Images of different sizes share a forward pass if their input sizes are equal.
        sizes = [self.compute_input_size(*image.shape[:2]) for image in images]
        if self.architecture.stretches_images:
            sizes = [(self.side, self.side)] * len(images)
        rows: dict[int, Rows] = {}
        for size in dict.fromkeys(sizes):
            indices = [index for index, other in enumerate(sizes) if other == size]
            batch_size = max(self.architecture.image_batch_pixels // math.prod(size), 1)
            for batch in itertools.batched(indices, batch_size, strict=False):
                tiles = np.stack([_resize_rgb(images[index], size) for index in batch])
                columns = self._pool_layers(tiles, None, PixelFormat(channels=3), None)
                rows.update(zip(batch, np.hstack([columns[x] for x in self.layers]), strict=True))
        return [rows[index] for index in range(len(images))]

    def _pool_layers(
        self,
        tiles: NDArray[Any],
        valid: ValidMask,
        pixels: PixelFormat,
        size: tuple[int, int] | None,
    ) -> dict[str, Floats]:
        outputs = self.feature_maps(tiles, valid, pixels, self.layers, size)
        return {layer: x if x.ndim == 2 else _pool_moments(x) for layer, x in outputs.items()}

    def rows(self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat) -> Rows:
        # The inherited method would split the network's batches.
        return np.hstack([family.lower for family in self.statistics(tiles, valid, pixels)])

    def feature_maps(
        self,
        tiles: NDArray[Any],
        valid: ValidMask,
        pixels: PixelFormat,
        layers: Collection[str],
        size: tuple[int, int] | None = None,
    ) -> dict[str, Floats]:
        """Return :meth:`Backbone.forward`'s ``layers`` for ``tiles`` (n, height, width, channels).

        Tiles are first resampled to ``size`` (height, width), if given. Memory grows with the
        input, so pass a large image as the blocks of :func:`hexsym.features.grids.map_blocks`.
        """
        if size and valid is None and tiles.dtype == np.uint8 and tiles.shape[3] == 3:
            tiles = _resize_rgb(tiles, size)
        images = _convert_to_rgb(pixels.planes(tiles, valid), size)
        return _get_network(self.weights).forward(images, layers, centred=self.centred)

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) to which a tile is resampled for the network."""
        scale = min(self.side / math.sqrt(height * width), self.zoom)
        step = self.architecture.size_multiple  # Also limits the number of distinct shapes.
        rows, columns = (max(round(length * scale / step), 2) * step for length in (height, width))
        return min(rows, 4 * self.side), min(columns, 4 * self.side)

    def compute_grids(self, image: Floats) -> Grids:
        network = _get_network(self.weights)
        height, width = (network.compute_grid_input_size(n * self.zoom) for n in image.shape[:2])
        planes = np.ascontiguousarray(image.transpose(2, 0, 1))[None]
        layers = [layer for layer in self.layers if layer in network.strides]
        outputs = network.forward(_convert_to_rgb(planes, (height, width)), layers)
        return {layer: network.align_grid(grid) for layer, [grid] in outputs.items()}

    def memory(self, pixels: int, channels: int) -> int:
        network = self.architecture.estimate_memory(self.weights.quantised.size, self.side)
        return network + 12 * pixels * channels

    @classmethod
    def from_settings(cls, settings: Tree) -> Self:
        weights = from_record(Weights, settings["weights"])
        get_architecture(weights)  # Rejects the weights of a later release when they are loaded.
        rebuilt: Tree = {"weights": weights, "taps": tuple(settings["taps"])}
        return super().from_settings(settings | rebuilt)


@cache_plans(1)
def _get_network(weights: Weights) -> Backbone:
    return get_architecture(weights)(weights.unpack_layers())


def _resize_rgb(images: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resample 8-bit ``images`` (..., height, width, 3), rounding as for the training images."""
    return np.moveaxis(resize_bicubic(np.moveaxis(images, -1, -3), size), -3, -1)


def _convert_to_rgb(planes: Floats, size: tuple[int, int] | None) -> Floats:
    """Convert ``planes`` (n, bands, height, width) to RGB images (n, *size, 3).

    More than three bands are averaged in thirds. Of two bands, the first is both red and green.
    """
    if planes.shape[1] > 3:
        planes = np.stack([third.mean(axis=1) for third in np.array_split(planes, 3, axis=1)], 1)
    if size and size != planes.shape[2:]:
        planes = resize_bicubic(planes, size)
        planes.clip(0, 1, out=planes)
    if planes.shape[1] < 3:
        planes = planes[:, [0, 0, -1]]
    return np.moveaxis(planes, 1, 3)


def _pool_moments(grids: Floats) -> Floats:
    """Return each channel's mean and standard deviation, each as a signed square root."""
    mean = global_average_pool(grids)
    grids -= mean[:, None, None]
    moments = np.hstack([mean, np.sqrt(global_average_pool(np.square(grids, out=grids)))])
    return np.asarray(np.copysign(np.sqrt(np.abs(moments)), moments))
