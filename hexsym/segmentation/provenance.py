"""A record of a model's training pixels, by which a test on those pixels is recognised."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hexsym.images.raster import open_raster
from hexsym.images.source import Source, iter_content_bytes
from hexsym.learning.distances import subsample_indices
from hexsym.learning.folds import Indices
from hexsym.learning.hdf5 import Tree
from hexsym.segmentation.annotations import Annotations, iterate_class_strips, list_source_names
from hexsym.segmentation.legend import LEGEND_SECTION, make_legend

_SECTION = "training_pixels"
_MAX_STRIP_SAMPLES, _MAX_IMAGE_SAMPLES = 16, 64


def make_annotation_sections(
    labels: Sequence[str],
    images: Sequence[tuple[Source, Annotations]],
    previous: Mapping[str, Tree] | None = None,
) -> dict[str, Tree]:
    """Return the sections of a model with classes ``labels`` that was trained on ``images``.

    They are its legend, and a sample of its training pixels as rows of (image digest, y, x).
    ``previous`` is the sections of the model that it updates.
    """
    previous = previous or {}
    label_paths = [name for _, annotations in images for name in list_source_names(annotations)]
    legend = make_legend(labels, label_paths, previous.get(LEGEND_SECTION))
    parts = [previous[_SECTION]["pixels"]] if _SECTION in previous else []
    for source, annotations in images:
        positions = _sample_positions(source, annotations)
        parts.append(np.insert(positions, 0, _compute_image_digest(source), axis=1))
    pixels = np.vstack(parts)
    record = {"pixels": pixels, "summary": {"images": len(np.unique(pixels[:, 0]))}}
    return {LEGEND_SECTION: legend.to_tree(), _SECTION: record}


def get_training_positions(sections: Mapping[str, Any], source: Source) -> Indices:
    """Return the recorded (y, x) rows of ``source``; none if the model was not trained on it."""
    if _SECTION not in sections:
        return np.empty((0, 2), np.intp)
    pixels: Indices = sections[_SECTION]["pixels"]
    return pixels[pixels[:, 0] == _compute_image_digest(source), 1:]


def _sample_positions(source: Source, annotations: Annotations) -> Indices:
    with open_raster(source) as raster:
        width = raster.width
    parts = []
    for top, strip in iterate_class_strips(annotations, width):
        indices = np.flatnonzero(strip >= 0)
        parts.append(top * width + indices[subsample_indices(len(indices), _MAX_STRIP_SAMPLES)])
    indices = np.concatenate(parts, dtype=np.int64)
    indices = indices[subsample_indices(len(indices), _MAX_IMAGE_SAMPLES)]
    return np.column_stack(np.divmod(indices, width))


def _compute_image_digest(source: Source) -> int:
    """Return the first 63 bits of the SHA-256 of the image's content."""
    digest = hashlib.sha256()
    for chunk in iter_content_bytes(source):
        digest.update(chunk)
    return int.from_bytes(digest.digest()[:8]) >> 1
