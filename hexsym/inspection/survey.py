"""A first pass over the normal images, which decides the type of model and its resolution."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.features.tiling import apply_to_each
from hexsym.images.raster import open_raster
from hexsym.images.resizing import average_blocks, resize_grid
from hexsym.images.source import Source
from hexsym.inspection.part_view import MAX_FEW_SHOT_COUNT, ViewReader, read_frame
from hexsym.inspection.registration import Registration
from hexsym.inspection.tiling import TileReader
from hexsym.learning.distances import subsample_indices
from hexsym.runtime.job import Job

MIN_SURFACE_COUNT = 3
"""A surface model needs this many images, to hold one out."""

_MAX_SURVEY_COUNT, _MAX_TEMPLATE_COUNT = 200, 16
_BLANK_EDGE_FRACTION = 0.02
"""An image is blank if its mean edge strength is below this fraction of the median image's."""
_SIZE_TOLERANCE, _MIN_SIZE_AGREEMENT = 0.03, 0.9
"""Frames of a part come from one camera, so this fraction of them must be this close in size."""
_DETAIL_CROP_SIZE = 256


class ImageSummary(NamedTuple):
    """What the survey measures of one image.

    Attributes:
        contrast: Mean edge strength, before the exposure is standardised.
        fine_fraction: Fraction of its variance that halving the resolution would remove.
    """

    shape: tuple[int, int]
    edges: NDArray[np.float16]
    contrast: float
    fine_fraction: float


def survey_images(
    reader: TileReader, images: Sequence[Source], job: Job
) -> dict[int, ImageSummary]:
    """Return a summary, by index, of each readable image among an evenly spaced sample."""
    indices = subsample_indices(len(images), _MAX_SURVEY_COUNT).tolist()
    summarise_batch = partial(apply_to_each, partial(_summarise_image, reader))
    cases = ((index, images[index]) for index in indices)
    results = job.map(summarise_batch, cases, task="Reading", total=len(indices))
    return {index: summary for (index, _), summary in results}


def _summarise_image(reader: TileReader, case: tuple[int, Source]) -> ImageSummary:
    with open_raster(case[1]) as raster:
        reader.get_grid_shape(raster)
        shape = raster.height, raster.width
        frame = read_frame(raster, reader.pixels)
        top, left = (max(length - _DETAIL_CROP_SIZE, 0) // 2 for length in shape)
        [block] = raster.blocks([(top, shape[0] - top)], [(left, shape[1] - left)])
    crop = block.pixels.mean(axis=2, dtype=np.float32)
    fine_fraction = 1 - (average_blocks(crop, 2).var() + 1e-12) / (crop.var() + 1e-12)
    contrast = float(frame.edges.mean()) / frame.gain
    return ImageSummary(shape, frame.edges.astype(np.float16), contrast, float(fine_fraction))


def find_blank_images(summaries: Mapping[int, ImageSummary]) -> list[int]:
    """Return the indices of the blank images. Held-out scores would miss several equal ones."""
    median = np.median([summary.contrast for summary in summaries.values()] or 0)
    return [n for n, image in summaries.items() if image.contrast < _BLANK_EDGE_FRACTION * median]


def choose_view_reader(reader: TileReader, summaries: Sequence[ImageSummary]) -> ViewReader | None:
    """Return a view reader if the images show a rigid part or are few, else None."""
    typical = sorted(summaries, key=lambda summary: math.prod(summary.shape))[len(summaries) // 2]
    similar = [s for s in summaries if np.allclose(s.shape, typical.shape, _SIZE_TOLERANCE)]
    if len(similar) < _MIN_SIZE_AGREEMENT * len(summaries):
        return None
    registration = None
    if len(similar) > 1:
        sample = map(similar.__getitem__, subsample_indices(len(similar), _MAX_TEMPLATE_COUNT))
        edge_maps = [resize_grid(s.edges.astype(np.float32), typical.edges.shape) for s in sample]
        registration = Registration.fit(edge_maps)
    if registration or (reader.backbone and len(summaries) <= MAX_FEW_SHOT_COUNT):
        return ViewReader.fit(reader.pixels, reader.backbone, registration, typical.shape)
    return None
