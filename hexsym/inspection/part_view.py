"""Reading of a frame as a *view*: the rectangle around its part, in the template's pose."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from PIL import Image

from hexsym.features.extractor import Grids
from hexsym.features.filter_energies import FilterEnergies
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.filters import blur_gaussian, smooth_binomial
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats, average_blocks, resize_grid, resize_planes
from hexsym.inspection.registration import (
    Pose,
    Registration,
    compute_edge_map,
    scale_shape,
    warp_plane,
)
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.serialization import from_record, to_record

if TYPE_CHECKING:
    from hexsym.features.learned import LearnedFeatures

ENERGY_LAYERS = ("cells16", "cells32")
"""The filter energy layers of a view. Only the first is used beside a backbone."""

MAX_FEW_SHOT_COUNT = 8
"""So few frames cannot reconstruct another, or train a discriminator. A backbone's memory banks
are then the best source, even on a surface."""

_VIEW_SIDE = 448
"""Without a backbone, a view has about this number squared of pixels."""
_SIZE_MULTIPLE = 32
_MAX_ENLARGEMENT = 2
_BACKGROUND_WEIGHT = 0.3
"""On a uniform background, dust is as novel as a defect is on the part."""
_MIN_STRIDE = 12
"""Finer backbone layers cost four times the memory, and did not improve detection."""
_MAX_FRAME_VALUES, _STRIP_VALUES = 2_000_000, 1 << 17
_HIGHLIGHT_FRACTION, _HIGHLIGHT_LEVEL, _MAX_GAIN = 0.05, 0.8, 40
"""A frame is exposed so that the mean of this brightest fraction of it has this level."""


class Frame(NamedTuple):
    """A downsampled frame's ``planes`` (bands, height, width), at a standard exposure."""

    planes: Floats
    edges: Floats
    gain: float


def read_frame(raster: Raster, pixels: PixelFormat, reduction: int = 1) -> Frame:
    """Read ``raster``, downsampled by ``reduction``, or by more if memory requires it."""
    pixels = pixels.adapt_to_raster(raster)
    reduction = max(reduction, _compute_min_reduction(raster.height * raster.width, pixels))
    strip_height = (_STRIP_VALUES // (reduction * raster.width * raster.channels) + 1) * reduction
    shape = -(-raster.height // reduction), -(-raster.width // reduction)
    planes, has_data = np.empty((pixels.band_count, *shape), np.float32), False
    for strip in raster.bands(strip_height):
        rows = average_blocks(pixels.planes(strip.pixels[None])[0], reduction, axis=1)
        planes[:, strip.box.y // reduction :][:, : rows.shape[1]] = rows
        has_data = has_data or strip.valid is None or bool(strip.valid.any())
    if not has_data:
        raise BadFileError(raster.name, "holds no data: every pixel is transparent or no-data")
    sample = np.sort(planes[:, ::5, ::5].max(axis=0), axis=None)
    highlight = float(sample[-math.ceil(_HIGHLIGHT_FRACTION * len(sample)) :].mean())
    gain = min(_HIGHLIGHT_LEVEL / (highlight + 1e-6), _MAX_GAIN)
    planes *= gain
    return Frame(planes, compute_edge_map(planes), gain)


def _warp_reflected(plane: Floats, pose: Pose, shape: tuple[int, int]) -> Floats:
    """Warp ``plane``, reflected at its borders: a constant fill would be an anomalous texture."""
    size, half_view = max(plane.shape), complex(*shape[::-1]) / max(shape) / 2
    corners = np.array([half_view, -half_view, half_view.conjugate(), -half_view.conjugate()])
    points = (pose.factor * corners + pose.offset) * size
    extents = np.abs([points.imag, points.real]).max(axis=1)
    margins = np.ceil(extents - np.divide(plane.shape, 2)).clip(0).astype(int) + 2
    padded = np.pad(plane, margins[:, None], "symmetric")
    padded_pose = Pose(size / max(padded.shape)).compose(pose)
    return warp_plane(padded, padded_pose, shape, resampling=Image.Resampling.BICUBIC)


def _compute_min_reduction(pixel_count: int, pixels: PixelFormat) -> int:
    return math.ceil(math.sqrt(pixel_count * pixels.band_count / _MAX_FRAME_VALUES))


@dataclass(frozen=True)
class ViewReader:
    """Locates the part in a frame, resamples its view and extracts the view's features.

    Attributes:
        registration: None if the frames have no common pose. The view is then the whole frame.
        view: Transform from view points to template points.
        shape: The view's (height, width) in pixels.
        reduction: Integer factor by which a frame is downsampled as it is read.
    """

    pixels: PixelFormat
    backbone: LearnedFeatures | None
    registration: Registration | None
    view: Pose
    shape: tuple[int, int]
    reduction: int

    @classmethod
    def fit(
        cls,
        pixels: PixelFormat,
        backbone: LearnedFeatures | None,
        registration: Registration | None,
        frame_shape: Sequence[int],
    ) -> Self:
        """Create a reader that spends a fixed number of pixels on the part, however small it is."""
        height, width = frame_shape
        view, aspect_ratio = registration.find_view() if registration else (Pose(), height / width)
        side = _VIEW_SIDE
        if backbone:
            strides, preset = backbone.architecture.strides, backbone.architecture.presets
            layers = [n for n in preset["inspection"].layers if strides.get(n, 0) >= _MIN_STRIDE]
            backbone = replace(backbone, layers=tuple(layers), zoom=1.0)
            side = preset["inspection"].side
        extent = abs(view.factor) * max(frame_shape)
        length = min(side * max(aspect_ratio, 1 / aspect_ratio) ** 0.5, _MAX_ENLARGEMENT * extent)
        rows, columns = (
            max(math.ceil(n / _SIZE_MULTIPLE - 0.5), 2) * _SIZE_MULTIPLE
            for n in scale_shape((aspect_ratio, 1), length)
        )
        reduction = max(int(extent / length), _compute_min_reduction(height * width, pixels))
        return cls(pixels, backbone, registration, view, (rows, columns), reduction)

    def compute_pixel_size(self, frame_shape: Sequence[int]) -> float:
        """Return the size in frame pixels of the finest detail that a view retains."""
        return max(abs(self.view.factor) * max(frame_shape) / max(self.shape), self.reduction)

    def read_frame(self, raster: Raster) -> Frame:
        """Read ``raster`` at a resolution that suits the view."""
        return read_frame(raster, self.pixels, self.reduction)

    def locate_view(self, frame: Frame) -> Pose:
        """Return the transform from view points to the points of ``frame``."""
        pose = self.registration.estimate_pose(frame.edges) if self.registration else Pose()
        return pose.compose(self.view)

    def extract_grids(self, frame: Frame, pose: Pose) -> Grids:
        """Return the feature grids of the view at ``pose``."""
        planes, length = frame.planes, max(self.shape) / abs(pose.factor)
        if not self.registration:
            planes = resize_planes(planes, self.shape)
        else:
            if length < 0.8 * max(planes.shape[1:]):  # The warp does not filter.
                planes = resize_planes(planes, scale_shape(planes.shape[1:], length))
            planes = np.array([_warp_reflected(plane, pose, self.shape) for plane in planes])
        image = np.moveaxis(planes.clip(0, 1), 0, 2)
        energies = FilterEnergies().compute_grids(image)
        grids = {name: energies[name] for name in ENERGY_LAYERS[: 1 if self.backbone else None]}
        return grids | (self.backbone.compute_grids(image) if self.backbone else {})

    @functools.cached_property
    def _weights(self) -> Floats:
        """A quarter-size map of the view, which is 1 on the part and lower on the background."""
        shape = self.shape[0] // 4, self.shape[1] // 4
        if not self.registration:
            return np.ones(shape, np.float32)
        foreground = blur_gaussian(self.registration.find_foreground().astype(np.float32), 1.5)
        return warp_plane((2 * foreground).clip(_BACKGROUND_WEIGHT, 1), self.view, shape, 1)

    def project_to_frame(self, scores: Floats, pose: Pose, shape: tuple[int, ...]) -> Floats:
        """Resample a view's ``scores`` to a frame of ``shape``.

        The background is discounted, and so are cells that adjoin the frame's reflection.
        """
        is_inside = warp_plane(np.ones(shape, np.float32), pose, self._weights.shape)
        scores = scores * smooth_binomial(resize_grid(is_inside, scores.shape))
        weighted = resize_grid(scores, self._weights.shape) * self._weights
        return warp_plane(weighted, pose.invert(), shape)

    def to_tree(self) -> Tree:
        """Return all state except the pixel format and the weights, which the model stores."""
        return {
            "registration": self.registration and to_record(self.registration),
            "view": [part for value in self.view for part in (value.real, value.imag)],
            "shape": list(self.shape),
            "reduction": self.reduction,
            "layers": list(self.backbone.layers) if self.backbone else [],
        }

    @classmethod
    def from_tree(cls, tree: Tree, pixels: PixelFormat, backbone: LearnedFeatures | None) -> Self:
        """Invert :meth:`to_tree`."""
        return cls(
            pixels,
            backbone and replace(backbone, layers=tuple(tree["layers"]), zoom=1.0),
            tree["registration"] and from_record(Registration, tree["registration"]),
            Pose(complex(*tree["view"][:2]), complex(*tree["view"][2:])),
            tuple(tree["shape"]),
            tree["reduction"],
        )
