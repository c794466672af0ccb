"""Ground-truth masks: finding an image's mask, and reading it on the grid of cells."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hexsym.images.box import Box
from hexsym.images.discovery import find_images
from hexsym.images.raster import Raster, open_raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_MASK_NOISE_FRACTION = 1 / 8
"""Values up to this fraction of a mask's maximum, such as JPEG ringing, are background."""
_MAX_LABEL_VALUE = 64
"""A mask whose maximum is at most this is a label image, in which every non-zero value counts."""
_MAX_MASK_COVERAGE = 0.9
"""A defect mask that covers more of its image is probably inverted."""


class MaskDirectory:
    """Finds masks named ``STEM`` or ``STEM_mask``, at any depth below a directory.

    In MVTec LOCO's layout, a directory ``[CATEGORY/]STEM`` has a mask for each defect.
    """

    def __init__(self, directory: FilePath, job: Job) -> None:
        if not os.path.isdir(directory):
            raise BadFileError(directory, "expected a directory of masks")
        self._root = Path(directory)
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        self._categories: set[str] = set()
        for path in find_images(directory, job=job):
            stem, parent = Path(path).stem, Path(path).parent
            if not parent.samefile(directory):
                self._categories.add(parent.name)
            for name in {stem, stem.removesuffix("_mask")}:
                self._paths_by_stem[name].append(path)

    def find_mask(self, image_path: str) -> str | None:
        """Return the mask of ``image_path``, ignoring equal stems in other defect categories."""
        path = Path(image_path).absolute()
        category, matches = path.parent.name, self._paths_by_stem.get(path.stem, [])
        if category in self._categories:
            matches = [mask for mask in matches if Path(mask).parent.name == category]
        elif path.stem in self._categories or (self._root / category).is_dir():
            parent = self._root / category if (self._root / category).is_dir() else self._root
            return str(parent / path.stem) if (parent / path.stem).is_dir() else None
        else:
            others = {name for name in self._categories if (path.parent.parent / name).is_dir()}
            matches = [mask for mask in matches if Path(mask).parent.name not in others]
        if matches[1:]:
            raise BadFileError(image_path, f"several masks have its stem: {', '.join(matches[:3])}")
        return matches[0] if matches else None


def read_mask(
    mask: Source, image: Raster, cell_size: int, max_coverage: float = _MAX_MASK_COVERAGE
) -> Floats:
    """Return the fraction (rows, columns) of each cell that is neither black nor transparent.

    If ``mask`` is a directory, the result is the maximum over its files.
    """
    if isinstance(mask, str | os.PathLike) and os.path.isdir(mask):
        if not (paths := list(find_images(mask))):
            raise BadFileError(mask, "the directory contains no mask")
        # A logical anomaly, such as a missing part, may be marked over the whole image.
        return functools.reduce(np.maximum, (read_mask(p, image, cell_size, 1) for p in paths))
    with open_raster(mask) as raster:
        if (raster.height, raster.width) != (image.height, image.width):
            raise BadFileError(
                raster.name,
                f"the mask is {raster.width} x {raster.height}, but its image "
                f"{image.name} is {image.width} x {image.height}",
            )
        lefts, rows = range(0, raster.width, cell_size), []
        for foreground in _iterate_foreground(raster, cell_size):
            rows.append(np.add.reduceat(foreground.mean(axis=0, dtype=np.float32), lefts))
        coverage = np.asarray(np.array(rows) / np.diff([*lefts, raster.width]), np.float32)
        if (fraction := coverage.mean()) > max_coverage:
            cause = f"mask covers {fraction:.0%} of the image (maximum {max_coverage:.0%})"
            raise BadFileError(raster.name, f"{cause}; the background must be black")
        return coverage


def read_mask_region(mask: str, box: Box, max_size: int) -> NDArray[np.bool_]:
    """Return ``box`` of a mask file or directory, subsampled to about ``max_size`` a side."""
    if os.path.isdir(mask):
        regions = [read_mask_region(path, box, max_size) for path in find_images(mask)]
        return np.asarray(np.any(regions, axis=0))
    step = max(box.width // max_size, box.height // max_size, 1)
    with open_raster(mask) as raster:
        rows = [strip.any(axis=0) for strip in _iterate_foreground(raster, step, box)]
    return np.logical_or.reduceat(np.array(rows), range(0, len(rows[0]), step), axis=1)


def _iterate_foreground(
    mask: Raster, row_count: int, box: Box | None = None
) -> Iterator[NDArray[np.bool_]]:
    max_value = mask.survey.extremes.max()
    threshold = 0 if 1 < max_value <= _MAX_LABEL_VALUE else max_value * _MASK_NOISE_FRACTION
    for strip in mask.bands(row_count, box=box):
        yield (strip.pixels > threshold).any(axis=2) & (strip.valid is None or strip.valid)
