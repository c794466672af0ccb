"""Estimation of whether the value 0 of a set of masks is a class or means "unlabelled".

Beside a scribble or a sample polygon, the pixels with 0 resemble the annotated ones. Beside an
object of a complete mask, they resemble the other pixels with 0.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hexsym.images.raster import open_raster
from hexsym.images.source import Source
from hexsym.learning.distances import subsample_indices
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.label_rasters import RasterAnnotations, find_background_codes

_MIN_AREA_FRACTION = 0.1
"""Below this fraction, 0 among several classes is a void label, and annotations are sparse."""
_CLASS_SEPARATION, _AMBIGUOUS_SEPARATION, _AMBIGUOUS_DENSE_SEPARATION = 0.6, 0.4, 0.12
"""Scribbles and sample polygons measured up to 0.27, or 0.08 if they covered a tenth of several
images. Complete masks measured from 0.16, for loosely drawn ones, to 0.99.
"""
_MAX_IMAGE_COUNT, _MAX_BAND_COUNT = 6, 8
_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 300, 30
"""The number of pixels of each group that are compared in one image."""
_NEIGHBOUR_COUNT = 9
_WINDOW_SIZE = 5
_BORDER_DISTANCE = _WINDOW_SIZE // 2 + 2
_STRIP_HEIGHT = 32


def infer_zero_is_class(images: Sequence[tuple[Source, RasterAnnotations]], job: Job) -> bool:
    """Return whether the background of the masks is a class; raise BadFileError if ambiguous."""
    images = [pair for pair in images if not (pair[1].declares_zero or pair[1].is_painted_image)]
    counts = sum((Counter(mask.counts) for _, mask in images), Counter[int]())
    zero_count = sum(counts.pop(code, 0) for code in find_background_codes([m for _, m in images]))
    zero_fraction = zero_count / max(zero_count + counts.total(), 1)
    if not counts or not zero_count:
        return False
    name, is_binary = images[0][1].name, len(counts) == 1
    is_void = zero_fraction < _MIN_AREA_FRACTION and not is_binary
    separation = 0 if is_void else measure_zero_separation(images)
    if separation >= _CLASS_SEPARATION:
        job.note(
            f"The value 0 of {name} is a class, since those pixels differ from the annotated ones. "
            "If they are not annotated, pass --zero unlabelled."
        )
        return True
    is_dense = zero_fraction < 1 - _MIN_AREA_FRACTION and (is_binary or len(images) > 1)
    if separation >= (_AMBIGUOUS_DENSE_SEPARATION if is_dense else _AMBIGUOUS_SEPARATION):
        raise BadFileError(
            name,
            f"the value 0 ({zero_fraction:.0%} of the pixels) may be a background class; "
            "pass --zero class or --zero unlabelled",
        )
    if is_binary or is_void:
        job.note(f"The value 0 of {name} is unlabelled. If it is a class, pass --zero class.")
    return False


def measure_zero_separation(images: Sequence[tuple[Source, RasterAnnotations]]) -> float:
    """Return Youden's index of telling annotated pixels from those with 0 just beside them.

    It is near 0 if they look alike and near 1 if they do not. The classifier is a nearest-neighbour
    vote among random annotated and zero pixels of each image; the median over images is returned.
    """
    scores = []
    for index in subsample_indices(len(images), _MAX_IMAGE_COUNT).tolist():
        source, mask = images[index]
        labelled, zero, border = _sample_positions(mask)
        count = min(len(labelled), len(zero))
        if min(count, len(border)) < _MIN_SAMPLE_SIZE:
            continue
        features = _describe_windows(source, np.vstack([labelled[:count], zero[:count], border]))
        features /= features.std(axis=0) + 1e-12
        references = features[: 2 * count] - features.mean(axis=0)
        distances = (references**2).sum(axis=1) - 2 * (features - features.mean(0)) @ references.T
        np.fill_diagonal(distances, np.inf)
        neighbours = np.argpartition(distances, _NEIGHBOUR_COUNT)[:, :_NEIGHBOUR_COUNT]
        looks_labelled = (neighbours < count).mean(axis=1) > 0.5
        scores.append(looks_labelled[:count].mean() - looks_labelled[2 * count :].mean())
    return float(np.median(scores or [0]))


def _sample_positions(mask: RasterAnnotations) -> list[NDArray[np.intp]]:
    """Return random (x, y) of annotated pixels, zero pixels, and zero pixels beside annotations."""
    generator, shift = np.random.default_rng(0), _BORDER_DISTANCE
    samples = [np.empty((0, 3))] * 3
    for strip_index, codes in enumerate(mask.iterate_strips(_STRIP_HEIGHT)):
        is_zero = np.isin(codes, find_background_codes([mask]))
        is_labelled = (codes >= 0) & ~is_zero
        is_near = np.zeros((2, *codes.shape), bool)
        for near, distance in (is_near[0], shift - 1), (is_near[1], shift):
            near[:, distance:] |= is_labelled[:, :-distance]
            near[:, :-distance] |= is_labelled[:, distance:]
            near[distance:] |= is_labelled[:-distance]
            near[:-distance] |= is_labelled[distance:]
        for group, selected in enumerate(
            [is_labelled, is_zero, is_zero & is_near[1] & ~is_near[0]]
        ):
            indices = np.flatnonzero(selected)
            keys = generator.random(len(indices))
            is_candidate = keys < (samples[group][_SAMPLE_SIZE - 1 :, 0].min(initial=1))
            y, x = np.divmod(indices[is_candidate], codes.shape[1])
            rows = np.column_stack([keys[is_candidate], x, y + strip_index * _STRIP_HEIGHT])
            rows = np.vstack([samples[group], rows])
            samples[group] = rows[np.argsort(rows[:, 0])[:_SAMPLE_SIZE]]
    return [sample[:, 1:].astype(np.intp) for sample in samples]


def _describe_windows(source: Source, positions: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return each band's centre and mean, and two mean gradients, around ``positions`` (n, 2)."""
    with open_raster(source) as raster:
        size = min(_WINDOW_SIZE, raster.height, raster.width)
        x, y = (positions - size // 2).clip(0, (raster.width - size, raster.height - size)).T
        bands = subsample_indices(raster.channels, _MAX_BAND_COUNT)
        windows = np.empty((len(x), size, size, len(bands)))
        for indices, pixels, _ in raster.tiles_at(x, y, size):
            windows[indices] = pixels[..., bands]
    gradients = [np.abs(np.diff(windows, axis=axis)).sum(axis=(1, 2, 3)) for axis in (1, 2)]
    centres, means = windows[:, size // 2, size // 2], windows.mean(axis=(1, 2))
    return np.column_stack([centres, means, *np.sqrt(gradients)])
