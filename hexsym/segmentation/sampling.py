"""A bounded sample of the annotated pixels of any number of images, and its spatial folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.raster import open_raster
from hexsym.learning.folds import NO_FOLD, Indices, split_by_class
from hexsym.runtime.errors import BadFileError
from hexsym.segmentation.annotations import AnnotatedImage, iterate_class_strips
from hexsym.segmentation.vector_shapes import expand_ranges

MIN_IMAGE_BLOCK_COUNT = 4
"""From this many annotated images, each one is a block."""
_BLOCKS_PER_SIDE = 4
_SLICE_COUNT = 6
"""Number of blocks into which a class is cut if it is annotated in one location only."""


@dataclass(frozen=True)
class AnnotatedPixels:
    """A sample of annotated pixels, in random order.

    Attributes:
        labels: The sorted names of all classes.
        class_sizes: Total number of annotated pixels of each class.
        is_localised: Whether each class is annotated within the extent of a single block.
        area_weights: Number of annotated pixels that a sampled pixel of each class represents.
        images, y, x, classes: Image index, position and class index, shape (pixels,).
        blocks: The unit of validation of each pixel: its image, or a square of it. A localised
            class has blocks of its own, which are adjacent slices.
    """

    labels: tuple[str, ...]
    class_sizes: Indices
    is_localised: NDArray[np.bool_]
    area_weights: NDArray[np.float64]
    images: Indices
    y: Indices
    x: Indices
    classes: Indices
    blocks: Indices

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, indices: NDArray[Any] | slice) -> Self:
        names = "images", "y", "x", "classes", "blocks"
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def count_classes(self) -> Indices:
        """Return the number of sampled pixels of each class."""
        return np.bincount(self.classes, minlength=len(self.labels))

    def estimate_areas(self) -> NDArray[np.float64]:
        """Return the number of annotated pixels of each class that this sample represents."""
        return self.count_classes() * self.area_weights

    def assign_cells(self, cell_size: int) -> Indices:
        """Return a compact index for each pixel's class, image, and cell in a square grid."""
        keys = self.classes, self.images, self.y // cell_size, self.x // cell_size
        cells = np.ravel_multi_index(keys, [int(key.max()) + 1 for key in keys])
        return np.asarray(np.unique(cells, return_inverse=True)[1])

    def estimate_min_coverage(self, cell_size: int) -> float:
        """Return the lowest class mean of the fraction of a pixel's cell that has its class.

        It is near 1 if every class is annotated in regions much wider than ``cell_size``.
        """
        cells = self.assign_cells(cell_size)
        areas = 1 + (np.bincount(cells)[cells] - 1) * self.area_weights[self.classes]
        counts = np.bincount(self.classes)
        means = np.bincount(self.classes, areas)[counts > 0] / counts[counts > 0]
        return float(means.min()) / cell_size**2


def sample_annotated_pixels(images: Sequence[AnnotatedImage], max_count: int) -> AnnotatedPixels:
    """Return all annotated pixels or, above ``max_count``, a stratified random sample.

    A class's sample grows with the square root of its area. Takes two passes over the annotations,
    and memory for one strip and the sample.
    """
    labels = sorted({label for image in images for label in image.annotations.labels.values()})
    sizes = np.zeros(len(labels), np.intp)
    for _, _, strip in _iterate_strips(images, labels):
        sizes += np.bincount(strip[strip >= 0], minlength=len(sizes))
    if not sizes.any():
        raise BadFileError(images[0].annotations.name, "no annotated pixel has exactly one class")
    # Pixels are ranked by class, and in reading order within a class.
    rng, offsets, strata = np.random.default_rng(0), np.cumsum(sizes) - sizes, []
    for first, size, quota in zip(offsets, sizes, _allocate_sample(sizes, max_count), strict=True):
        bounds = first + np.arange(quota + 1) * size // max(quota, 1)
        strata.append(rng.integers(bounds[:-1], bounds[1:]))
    ranks, parts = np.concatenate(strata), []
    for image_index, top, strip in _iterate_strips(images, labels):
        positions = np.flatnonzero(strip >= 0)
        classes = strip.ravel()[positions]
        counts = np.bincount(classes, minlength=len(sizes))
        classes_drawn, drawn = expand_ranges(*np.searchsorted(ranks, [offsets, offsets + counts]))
        indices = ranks[drawn] + (np.cumsum(counts) - counts - offsets)[classes_drawn]
        y, x = np.divmod(positions[np.argsort(classes, kind="stable")[indices]], strip.shape[1])
        columns = np.full(len(y), image_index), top + y, x, classes_drawn
        parts.append(np.column_stack(columns).astype(np.int32))
        offsets += counts
    sample = rng.permutation(np.concatenate(parts)).T
    blocks, is_localised = _assign_blocks(sample, len(labels))
    image_indices, y, x, classes = sample
    weights = sizes / np.bincount(classes, minlength=len(sizes)).clip(1)
    return AnnotatedPixels(
        tuple(labels), sizes, is_localised, weights, image_indices, y, x, classes, blocks
    )


def _iterate_strips(
    images: Sequence[AnnotatedImage], labels: list[str]
) -> Iterator[tuple[int, int, NDArray[np.int16]]]:
    """Yield each strip's image index, top row and indices into ``labels``; -1 if unlabelled."""
    for image_index, (source, annotations) in enumerate(images):
        with open_raster(source) as raster:
            width = raster.width
        indices = np.array([*map(labels.index, sorted(annotations.labels.values())), -1], np.int16)
        for top, strip in iterate_class_strips(annotations, width):
            yield image_index, top, indices[strip]


def _allocate_sample(sizes: Indices, total: int) -> Indices:
    """Return ``minimum(sizes, c * sqrt(sizes))`` for the largest c with a sum within ``total``."""
    roots = np.sqrt(np.sort(sizes[sizes > 0]))
    smaller_sizes = np.cumsum(roots**2) - roots**2
    factor = ((total - smaller_sizes) / np.cumsum(roots[::-1])[::-1]).max()
    return np.minimum(sizes, np.ceil(factor * np.sqrt(sizes)).astype(np.intp))


def _assign_blocks(sample: Indices, class_count: int) -> tuple[Indices, NDArray[np.bool_]]:
    """Return ``blocks`` and ``is_localised`` for ``sample`` (image, y, x, class; pixels)."""
    images, positions, classes = sample[0], sample[1:3], sample[3]
    block_size = int(np.ptp(positions, axis=1).max()) // _BLOCKS_PER_SIDE + 1
    rows, columns = (positions - positions.min(axis=1, keepdims=True)) // block_size
    squares = (images * _BLOCKS_PER_SIDE + rows) * _BLOCKS_PER_SIDE + columns
    use_images = len(np.unique(images)) >= MIN_IMAGE_BLOCK_COUNT
    blocks = squares - squares % _BLOCKS_PER_SIDE**2 if use_images else squares.copy()
    is_localised = np.zeros(class_count, bool)
    for class_index, members in enumerate(split_by_class(classes)):
        if not len(members) or np.ptp(images[members]):
            continue
        extents = np.ptp(positions[:, members], axis=1)
        if use_images or extents.max() < block_size:
            is_localised[class_index] = True
            order = members[np.argsort(positions[extents.argmax(), members], kind="stable")]
            slices = np.arange(len(order)) * _SLICE_COUNT // len(order)
            blocks[order] = -1 - class_index * _SLICE_COUNT - slices
    return np.searchsorted(np.unique(blocks), blocks).astype(np.int32), is_localised


def assign_block_folds(annotated: AnnotatedPixels, fold_count: int) -> Indices:
    """Return each pixel's fold, so that blocks stay whole and each class is spread over the folds.

    A class that still lies in one fold gets :data:`NO_FOLD`: no other fold could predict it.
    """
    counts = np.zeros((annotated.blocks.max() + 1, len(annotated.labels)))
    np.add.at(counts, (annotated.blocks, annotated.classes), 1)
    fractions = counts / np.maximum(counts.sum(axis=0), 1)
    loads, block_folds = np.zeros((fold_count, counts.shape[1])), np.zeros(len(counts), np.intp)
    for block in np.argsort(-fractions.max(axis=1), kind="stable"):
        block_folds[block] = np.argmin(loads @ (fractions[block] + 1e-3))
        loads[block_folds[block]] += fractions[block]
    is_spread = np.count_nonzero(loads, axis=0) > 1
    return np.where(is_spread[annotated.classes], block_folds[annotated.blocks], NO_FOLD)
