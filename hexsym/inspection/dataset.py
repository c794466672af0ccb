"""Training samples (augmented tiles as feature grids)."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Grids
from hexsym.features.tiling import apply_to_each
from hexsym.images.filters import smooth_binomial
from hexsym.images.raster import open_raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source, get_source_name
from hexsym.inspection.masks import read_mask
from hexsym.inspection.synthetic import UNLABELLED, Random, add_anomalies, augment_image
from hexsym.inspection.tiling import TileReader
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.job import Job

NORMAL, SYNTHETIC, MASKED, UNMASKED = "normal", "synthetic", "masked", "unmasked"

_MAX_TILES_PER_IMAGE = 8
"""Approximate number of tiles of a large normal image that are used for training."""
_SYNTHETIC_MARGIN, _MASK_MARGIN = 2, 5
"""Width in cells of the unlabelled margin around an anomaly."""


class TrainingImage(NamedTuple):
    """A training image, with the expected number of augmented copies to generate."""

    source: Source
    fold: int
    augmentation_count: float
    is_anomalous: bool = False
    mask: Source | None = None


class ImageId(NamedTuple):
    """An image's position among the training images, and its name for messages."""

    position: int = 0
    name: str = ""


class Sample(NamedTuple):
    """The features and labels of one tile, original or augmented.

    Attributes:
        grids: Feature grids as float16.
        labels: Per cell, 0 for normal, an anomaly's number, or :data:`UNLABELLED`.
        is_whole: Whether the tile covers its whole image.
    """

    sample_type: str
    grids: Grids
    labels: NDArray[np.int8]
    fold: int
    image_id: ImageId = ImageId()
    is_whole: bool = True


def append_samples(
    reader: TileReader, examples: Iterator[TrainingImage], samples: DiskList[Sample], job: Job
) -> None:
    """Extract the samples of each of ``examples`` and append them to ``samples``."""
    extract_batch = partial(apply_to_each, partial(_extract_samples, reader))
    results = job.map(extract_batch, examples, task="Extracting features")
    for position, (example, new_samples) in enumerate(results):
        image_id = ImageId(position, get_source_name(example.source))
        for sample in new_samples:
            samples.append(sample._replace(image_id=image_id))


def _extract_samples(reader: TileReader, example: TrainingImage) -> list[Sample]:
    return list(_iterate_samples(reader, example))


def _iterate_samples(reader: TileReader, example: TrainingImage) -> Iterator[Sample]:
    def create_sample(sample_type: str, image: Floats, labels: NDArray[np.int8]) -> Sample:
        grids: dict[str, Any] = reader.extract_grids(image)
        grids = {name: grid.astype(np.float16) for name, grid in grids.items()}
        return Sample(sample_type, grids, labels, example.fold, is_whole=labels.shape == shape)

    with open_raster(example.source) as raster:
        shape = reader.get_grid_shape(raster)
        image_labels = np.full(shape, UNLABELLED if example.is_anomalous else 0, np.int8)
        if example.mask is not None:
            coverage = read_mask(example.mask, raster, reader.cell_size)
            if coverage.any():
                image_labels[~_dilate_mask(coverage > 0, _MASK_MARGIN)] = 0
                image_labels[coverage >= coverage.max() / 2] = 1
        is_normal = not example.is_anomalous
        sample_type = MASKED if (image_labels > 0).any() else NORMAL if is_normal else UNMASKED
        for tile_index, (image, valid, cells) in enumerate(reader.read_tiles(raster)):
            labels = np.where(valid, image_labels[cells.slices], np.int8(UNLABELLED))
            # Seeded by the pixels, so that neither names nor workers change a model.
            rng = np.random.default_rng(zlib.crc32(image[::4, ::4].tobytes()))
            area_fraction = labels.size / image_labels.size
            if is_normal and tile_index and rng.random() > _MAX_TILES_PER_IMAGE * area_fraction:
                continue
            if not valid.any() or (sample_type == MASKED and labels.max() < 1):
                continue
            yield create_sample(sample_type, image, labels)
            weight = max(area_fraction, 1 / _MAX_TILES_PER_IMAGE) if is_normal else 1
            for _ in range(int(example.augmentation_count * weight + rng.random())):
                if is_normal:
                    yield create_sample(SYNTHETIC, *_synthesise_anomalies(image, rng))
                else:
                    yield create_sample(sample_type, *augment_image(image, labels, rng))


def _synthesise_anomalies(image: Floats, rng: Random) -> tuple[Floats, NDArray[np.int8]]:
    anomalous_image, labels = add_anomalies(image, rng)
    labels[_dilate_mask(labels != 0, _SYNTHETIC_MARGIN) & (labels == 0)] = UNLABELLED
    return augment_image(anomalous_image, labels, rng)


def _dilate_mask(mask: NDArray[np.bool_], margin: int) -> NDArray[np.bool_]:
    blurred = mask.astype(np.float32)
    for _ in range(margin):
        blurred = smooth_binomial(blurred)
    return blurred > 0
