"""Training data of the image classifier: tiling, augmentation and feature extraction."""

import functools
import itertools
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.examples import ExampleStore
from hexsym.classification.fitting import WindowSample
from hexsym.classification.options import METHODS, TrainingOptions
from hexsym.features.descriptor import (
    DESCRIPTOR_METHODS,
    SAMPLE_IMAGE_COUNT,
    Descriptor,
    subsample_sources,
)
from hexsym.features.extractor import Rows, ValidMask
from hexsym.features.tiling import (
    BATCH_TILE_COUNT,
    ImageFeatures,
    apply_to_each,
    check_size,
    estimate_tile_count,
    get_tile_boxes,
    iterate_rows,
)
from hexsym.features.whole_image import (
    compute_extents,
    describe_whole_images,
    read_image_size,
    set_whole_image_mode,
)
from hexsym.images.box import Box
from hexsym.images.discovery import find_classes
from hexsym.images.raster import open_raster
from hexsym.images.source import Source, copy_source, get_source_name, is_source, make_reusable
from hexsym.images.tiling import compute_tile_origins
from hexsym.learning.distances import subsample_indices
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_OVEREXPOSURE_GAIN = 1.3
_MIN_CLIPPED_FRACTION = 0.02
_ROTATION_DEGREES = 30
_EXTRA_ROTATION_DEGREES = (240, 90, 300, 150)
"""For added extractors: a backbone is not rotation invariant, unlike the classical statistics."""
type Dataset = FilePath | Mapping[str, Iterable[Source]]
"""A directory of class directories, or a mapping from label to images."""
_MIN_COVERAGE = 0.75
"""Minimum fraction of valid pixels in a training tile."""
_WINDOW_SAMPLE_SIZE = 144
_EXTENT_QUANTILE, _EXTENT_TOLERANCE = 0.05, 1.25
"""The typical extent is this quantile of the image extents, divided by the tolerance."""


def extract_augmented_rows(
    descriptor: Descriptor, tiles: NDArray[Any], valid: ValidMask = None
) -> Rows:
    """Return each tile's row followed by its augmented rows, shape (n, augmentations, columns).

    The features are invariant to gain but not to saturation, and only approximately to rotation on
    a square grid. An augmentation that does not apply repeats the original row.
    """
    extra_angles = _EXTRA_ROTATION_DEGREES if descriptor.added else ()
    angles = (_ROTATION_DEGREES, *extra_angles) if descriptor.rotation_invariant else ()
    rows = descriptor.rows(tiles, valid)[:, None].repeat(2 + len(angles), axis=1)
    black, white = descriptor.pixels.value_range
    if not METHODS[descriptor.method].as_published and tiles.dtype.kind == "u" and black == 0:
        saturates = (tiles > int(white / _OVEREXPOSURE_GAIN)) & (tiles < int(white))
        selected = saturates.reshape(len(tiles), -1).mean(axis=1) > _MIN_CLIPPED_FRACTION
        brighter = np.minimum(tiles[selected] * np.float32(_OVEREXPOSURE_GAIN), np.float32(white))
        rows[selected, 1] = descriptor.rows(brighter, None if valid is None else valid[selected])
    for index, angle in enumerate(angles, 2):
        mask = None if valid is None else rotate_tiles(~valid, angle) == 0
        rows[:, index] = descriptor.rows(rotate_tiles(tiles, angle), mask)
    return rows


def rotate_tiles(tiles: NDArray[Any], degrees: float = _ROTATION_DEGREES) -> NDArray[Any]:
    """Rotate tiles (n, height, width, ...) with bilinear interpolation and reflected borders.

    >>> rotate_tiles(np.full((1, 4, 6), 7.0)).round(6).ravel().tolist() == [7] * 24
    True
    """
    last = np.array(tiles.shape[1:3])[:, None, None] - 1
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = np.array([[cosine, -sine], [sine, cosine]])
    positions = np.tensordot(rotation, np.indices(tiles.shape[1:3]) - last / 2, 1) + last / 2
    positions = last - np.abs(positions % (2 * last) - last)
    top, left = corner = np.minimum(positions.astype(np.intp), last - 1)
    fractions = (positions - corner).astype(np.float32)
    y_weight, x_weight = fractions.reshape(*corner.shape, *[1] * (tiles.ndim - 3))
    upper = tiles[:, top, left] * (1 - x_weight) + tiles[:, top, left + 1] * x_weight
    lower = tiles[:, top + 1, left] * (1 - x_weight) + tiles[:, top + 1, left + 1] * x_weight
    return np.asarray(upper * (1 - y_weight) + lower * y_weight)


class LabelledTiles(NamedTuple):
    """Tiles of one class from one image.

    Attributes:
        pixels: Shape (n, height, width, channels).
        valid: Shape (n, height, width), or None if all pixels are valid.
        group: Tiles of one group, such as an image or annotated region, are held out together.
        path, boxes: The image's name, and the tiles' (x, y, width, height) in it, shape (n, 4).
        descriptor: The descriptor, adapted to that image.
    """

    pixels: NDArray[Any]
    valid: NDArray[np.bool_] | None
    label: str
    group: Hashable
    path: str
    boxes: NDArray[np.intp]
    descriptor: Descriptor


class _LabelledImage(NamedTuple):
    source: Source
    label: str
    name: str
    is_sampled: bool


def resolve_dataset(dataset: Dataset, job: Job) -> Mapping[str, Iterable[Source]]:
    """Return a mapping from label to images."""
    classes = find_classes(dataset, job=job) if isinstance(dataset, str | os.PathLike) else dataset
    if not isinstance(classes, Mapping) or not classes:
        raise BadInputError(f"expected a directory or {{label: images}}, got {dataset!r:.60}")
    return classes


def extract_examples(
    dataset: Dataset,
    options: TrainingOptions,
    examples: ExampleStore,
    job: Job,
    descriptor: Descriptor | None = None,
) -> Descriptor:
    """Add the features of ``dataset`` to ``examples``, and return the descriptor that was used."""
    classes = resolve_dataset(dataset, job)
    pairs = [_sample_class_images(str(label), classes[label], len(classes)) for label in classes]
    samples, streams = zip(*pairs, strict=True)
    images, initial_count, tiled = itertools.chain(*streams), len(examples), examples.tiled
    if descriptor is None:
        with job.budget():
            descriptor = options.descriptor_for(itertools.chain(*samples))
        # With one image per class, its quarters provide the within-class variance.
        half_window = (descriptor.window[0] // 2, descriptor.window[1] // 2)
        can_split = min(half_window) >= 16 and not DESCRIPTOR_METHODS[options.method].whole_images
        tiled = bool(options.tile) or (can_split and max(map(len, samples)) == 1)
        if tiled and not options.tile:
            descriptor = set_whole_image_mode(replace(descriptor, window=half_window), False)
    if tiled:
        extract_tile_examples(_iterate_image_tiles(images, descriptor, job), examples, job)
    else:
        class_sizes = [len(group) for group in classes.values() if isinstance(group, Sequence)]
        total = sum(class_sizes) if len(class_sizes) == len(classes) else None
        extract_batch = functools.partial(_extract_image_batch, descriptor)
        for image, rows in iterate_rows(extract_batch, images, job, total):
            if image.is_sampled:
                examples.sampled_images.append((len(examples), image.source))
            examples.add(rows[None], image.label, None, image.name)
    if len(examples) == initial_count:
        raise BadInputError("none of the images can be used")
    if empty_classes := sorted(set(map(str, classes)) - set(examples.labels)):
        job.note(f"Skipped the classes without a usable image: {', '.join(empty_classes)}.")
    return descriptor


def extract_tile_examples(batches: Iterable[LabelledTiles], store: ExampleStore, job: Job) -> None:
    """Add the features of the tiles that have enough valid pixels to ``store``."""
    results = job.map(
        _extract_tile_batch,
        batches,
        batch=BATCH_TILE_COUNT,
        weigh=estimate_tile_count,
        task="Describing",
    )
    for tiles, rows in results:
        is_usable = np.ones(len(rows), bool)
        if tiles.valid is not None:
            is_usable = tiles.valid.mean(axis=(1, 2)) >= _MIN_COVERAGE
        if is_usable.any():
            store.add(rows[is_usable], tiles.label, tiles.group, tiles.path, tiles.boxes[is_usable])


def _sample_class_images(
    label: str, images: Iterable[Source], class_count: int
) -> tuple[Sequence[Source], Iterator[_LabelledImage]]:
    """Return a small sample of a class's images, and an iterator over all of them."""
    if (is_source(images) and not hasattr(images, "ndim")) or getattr(images, "ndim", 3) < 3:
        raise BadInputError(f"expected a list of images for the class {label!r}, got one image")
    count = max(SAMPLE_IMAGE_COUNT // class_count, 2)
    if isinstance(images, Sequence):
        sample = subsample_sources(images, count)
        sample_indices = range(0, len(images), max(len(images) // count, 1))
    else:
        images = map(copy_source, images)
        sample, sample_indices = list(itertools.islice(images, count)), range(count)
        images = itertools.chain(sample, images)

    def label_image(index: int, source: Source) -> _LabelledImage:
        is_path = isinstance(source, str | os.PathLike)
        name = get_source_name(source) if is_path else f"{label}[{index}]"
        return _LabelledImage(source, label, name, index in sample_indices)

    return sample, itertools.starmap(label_image, enumerate(map(make_reusable, images)))


def _iterate_image_tiles(
    images: Iterable[_LabelledImage], descriptor: Descriptor, job: Job
) -> Iterator[LabelledTiles]:
    height, width = descriptor.window
    for group, image in enumerate(images):
        try:
            with job.budget():
                raster = open_raster(image.source, name=image.name)
            with raster:
                with job.budget():
                    adapted, bounds = descriptor.for_raster(raster), check_size(raster)
                    adapted.require_memory(raster, adapted.window, job.processes)
                job.unread_pages += raster.unread_pages
                # Drop the remainder, so that tiles do not overlap and folds share no pixel.
                tiled_width = bounds.width // width * width or bounds.width
                box = Box(0, 0, tiled_width, bounds.height // height * height or bounds.height)
                for tiles in raster.tiles(descriptor.window, box=box):
                    origin = image.label, group, image.name, get_tile_boxes(tiles)
                    yield LabelledTiles(tiles.pixels, tiles.valid, *origin, adapted)
        except BadFileError as error:
            job.problem(error)


def _extract_image_batch(
    descriptor: Descriptor, images: list[_LabelledImage]
) -> list[ImageFeatures | BadFileError]:
    sources = [image.source for image in images]
    return describe_whole_images(descriptor, sources, describe=extract_augmented_rows)


def _extract_tile_batch(batch: list[LabelledTiles]) -> list[Rows]:
    return [extract_augmented_rows(tiles.descriptor, tiles.pixels, tiles.valid) for tiles in batch]


def sample_windows(descriptor: Descriptor, examples: ExampleStore, job: Job) -> WindowSample | None:
    """Return windows of ``examples.sampled_images``, appended to any replayed windows.

    Single windows vary far more than the image means that are trained on, so they are calibrated
    separately. Returns None if every image is a single window.
    """
    replayed, images = examples.windows, examples.sampled_images
    images = [images[index] for index in subsample_indices(len(images), _WINDOW_SAMPLE_SIZE)]
    with job.budget():
        extents = compute_extents(descriptor, [read_image_size(source) for _, source in images])
    if not images or not (replayed or extents.max() > 1):
        return replayed
    count = -(-_WINDOW_SAMPLE_SIZE // len(images))
    extract = functools.partial(
        apply_to_each, functools.partial(_extract_windows, descriptor, count)
    )
    results = list(job.map(extract, images, batch=1, task="Describing windows", total=len(images)))
    rows = [part for _, part in results]
    indices = [np.full(len(part), index) for (index, _), part in results]
    typical_extent = float(np.quantile(extents, _EXTENT_QUANTILE)) / _EXTENT_TOLERANCE
    if replayed:
        rows, indices = [replayed.rows, *rows], [replayed.example_indices, *indices]
        typical_extent = replayed.typical_extent
    return WindowSample(np.concatenate(rows), np.concatenate(indices), typical_extent)


def _extract_windows(descriptor: Descriptor, count: int, image: tuple[int, Source]) -> Rows:
    """Extract the rows of up to ``count`` random windows of an (example index, source) pair."""
    rows = [np.empty((0, descriptor.columns), np.float32)]
    with open_raster(image[1]) as raster:
        adapted = descriptor.for_raster(raster)
        height, width = np.minimum((raster.height, raster.width), adapted.window).tolist()
        tops = compute_tile_origins(raster.height, height, height)
        corners = list(itertools.product(tops, compute_tile_origins(raster.width, width, width)))
        for index in np.sort(np.random.default_rng(image[0]).permutation(len(corners))[:count]):
            top, left = map(int, corners[index])
            block = raster.read(Box(left, top, width, height))
            if block.valid is None:
                rows.append(adapted.rows(block.pixels[None]))
            elif block.valid.mean() >= _MIN_COVERAGE:
                rows.append(adapted.rows(block.pixels[None], block.valid[None]))
    return np.concatenate(rows)
