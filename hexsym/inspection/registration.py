"""Rigid registration of frames to a template of the part that the training frames show.

Points are complex numbers ``x + iy``, relative to the centre of an image and in units of its longer
side, so a pose does not depend on the resolution at which it is estimated or applied.
"""

import cmath
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.filters import blur_gaussian, smooth_binomial
from hexsym.images.resizing import Floats, resize_grid, resize_planes
from hexsym.runtime.serialization import stored_keys

_EDGE_MAP_SIZE, _SEARCH_SIZE = 112, 48
"""Longer side in pixels at which a pose is refined, and at which all poses are searched."""
_SEARCH_SHAPE = 64, 64
_ANGLE_COUNT, _CANDIDATE_COUNT = 60, 3
_MAX_ITERATION_COUNT = 8
_MIN_CORRELATION = 0.45
"""Frames show a part if, once registered, their edge maps correlate at least this well."""
_MAX_SIDELOBE_RATIO = 0.8
"""If a shifted copy of a frame correlates with it nearly as well as other frames do, its pose is
not unique: it shows a periodic texture, or the straight edge of a web.
"""
_MIN_EDGE_MAP_SIZE = 16
"""A narrower strip would correlate with others by chance."""
_MAX_MISMATCH_RATIO = 0.65
"""All angles are searched if that reduces the training frames' mismatch to this fraction."""
_VIEW_MARGIN = 0.04


class Pose(NamedTuple):
    """The similarity transform ``factor * point + offset``."""

    factor: complex = 1
    offset: complex = 0

    def compose(self, inner: Pose) -> Pose:
        """Return the transform that applies ``inner`` first."""
        return Pose(self.factor * inner.factor, self.factor * inner.offset + self.offset)

    def invert(self) -> Pose:
        """Return the inverse transform."""
        return Pose(1 / self.factor, -self.offset / self.factor)


def warp_plane(
    plane: Floats,
    pose: Pose,
    shape: tuple[int, ...],
    fill: float = 0,
    resampling: Image.Resampling = Image.Resampling.BILINEAR,
) -> Floats:
    """Return an image of ``shape`` whose value at each point is ``plane``'s at its ``pose``."""
    size = max(plane.shape)
    factor = pose.factor * size / max(shape)
    corner = pose.offset * size + (complex(*plane.shape[::-1]) - factor * complex(*shape[::-1])) / 2
    matrix = factor.real, -factor.imag, corner.real, factor.imag, factor.real, corner.imag
    image = Image.fromarray(plane).transform(
        (shape[1], shape[0]), Image.Transform.AFFINE, matrix, resampling, fillcolor=fill
    )
    return np.asarray(image)


def scale_shape(shape: Sequence[float], longer_side: float) -> tuple[int, int]:
    """Return (rows, columns) in the proportions of ``shape``, with the given ``longer_side``."""
    rows, columns = (max(round(n * longer_side / max(shape[:2])), 2) for n in shape[:2])
    return rows, columns


def compute_edge_map(planes: Floats) -> Floats:
    """Return a small map of the gradient magnitude of ``planes`` (bands, height, width).

    Unlike intensity, it is the same for parts of different colours.
    """
    small = resize_planes(planes, scale_shape(planes.shape[1:], _EDGE_MAP_SIZE))
    squares = np.square(np.gradient(small, axis=(1, 2))).mean(axis=1).sum(axis=0)
    return smooth_binomial(np.sqrt(squares))


def _normalise_edges(edges: Floats) -> Floats:
    """Compress and high-pass filter an edge map, and scale it to unit norm."""
    compressed = np.sqrt(edges + edges.mean())
    detail = compressed - blur_gaussian(compressed, max(edges.shape) / 16)
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-6), np.float32)


@stored_keys(template="template", is_rotating="rotating")
@dataclass(frozen=True)
class Registration:
    """Estimates a part's pose: by cross-correlation at each angle, then Lucas-Kanade refinement.

    Attributes:
        template: Mean edge map of the registered training frames.
        is_rotating: Whether the part may lie at any angle, instead of near the template's.
    """

    template: Floats
    is_rotating: bool

    @classmethod
    def fit(cls, edge_maps: Sequence[Floats]) -> Self | None:
        """Return the registration of ``edge_maps``, or None unless they show one rigid part."""
        if min(edge_maps[0].shape) < _MIN_EDGE_MAP_SIZE:
            return None
        (upright, mismatch), (rotating, rotated_mismatch) = (
            cls._fit_template(edge_maps, is_rotating) for is_rotating in (False, True)
        )
        best = upright
        if rotated_mismatch < _MAX_MISMATCH_RATIO * mismatch - 0.02:
            best, mismatch = rotating, rotated_mismatch
        correlation, sidelobe = 1 - mismatch, np.median([*map(_compute_sidelobe, edge_maps)])
        is_part = correlation > max(_MIN_CORRELATION, float(sidelobe) / _MAX_SIDELOBE_RATIO)
        return best if is_part else None

    @classmethod
    def _fit_template(cls, edge_maps: Sequence[Floats], is_rotating: bool) -> tuple[Self, float]:
        """Return a registration, and the median of 1 - correlation between its frames."""
        registration = cls(edge_maps[len(edge_maps) // 2], is_rotating)
        for _ in range(2):
            poses = [registration.estimate_pose(edges) for edges in edge_maps]
            # The template lies where the part does on average, so that none of it is cut off.
            centre = Pose(1, complex(np.mean([pose.invert().offset for pose in poses])))
            aligned = [
                warp_plane(edges, pose.compose(centre), edges.shape, float(np.median(edges)))
                for edges, pose in zip(edge_maps, poses, strict=True)
            ]
            registration = replace(registration, template=np.mean(aligned, axis=0))
        rows = np.array([_normalise_edges(edges).ravel() for edges in aligned])
        others = rows.sum(axis=0) - rows
        correlations = (rows * others).sum(axis=1) / (np.linalg.norm(others, axis=1) + 1e-6)
        return registration, 1 - float(np.median(correlations))

    @functools.cached_property
    def _search_spectra(self) -> tuple[list[complex], NDArray[np.complexfloating]]:
        """The rotations to search, and the conjugate spectrum of the template at each."""
        count = _ANGLE_COUNT if self.is_rotating else 1
        rotations = [cmath.rect(1, 2 * math.pi * n / count) for n in range(count)]
        small = _reduce_for_search(_normalise_edges(self.template))
        rotated = [warp_plane(small, Pose(1 / rotation), small.shape) for rotation in rotations]
        return rotations, np.fft.rfft2(rotated, _SEARCH_SHAPE).conj()

    @functools.cached_property
    def _linearisation(self) -> tuple[Floats, Floats]:
        """The normalised template, and the matrix from a residual to a step (angle, x, y)."""
        detail = _normalise_edges(self.template)
        size = max(detail.shape)
        y, x = np.indices(detail.shape) - (np.reshape(detail.shape, (2, 1, 1)) - 1) / 2
        dy, dx = np.gradient(detail)
        jacobian = np.reshape([(x * dy - y * dx) * 4, dx * size, dy * size], (3, -1))
        hessian = jacobian @ jacobian.T
        # Damping keeps a round or straight part from drifting along its symmetry.
        hessian += np.eye(3) * (0.01 * np.trace(hessian) + 1e-9)
        steps = np.linalg.solve(hessian, jacobian) * [[4], [1], [1]]
        return detail.ravel(), steps.astype(np.float32)

    def estimate_pose(self, edges: Floats) -> Pose:
        """Return the transform from template points to the points of a frame with ``edges``."""
        detail, (rotations, spectra) = _normalise_edges(edges), self._search_spectra
        small = _reduce_for_search(warp_plane(detail, Pose(), self.template.shape))
        correlations = np.fft.irfft2(spectra * np.fft.rfft2(small, _SEARCH_SHAPE))
        peaks = correlations.max(axis=(1, 2))
        is_peak = (peaks >= np.roll(peaks, 1)) & (peaks >= np.roll(peaks, -1))
        candidates, size = [], _SEARCH_SHAPE[0]
        for index in sorted(np.flatnonzero(is_peak), key=lambda n: -peaks[n])[:_CANDIDATE_COUNT]:
            position = np.array(divmod(correlations[index].argmax(), size))
            y, x = ((position + size // 2) % size - size // 2) / _SEARCH_SIZE
            candidates.append(self._refine_pose(detail, Pose(rotations[index], complex(x, y))))
        return max(candidates, key=lambda candidate: candidate[0])[1]

    def _refine_pose(self, detail: Floats, pose: Pose) -> tuple[float, Pose]:
        """Return the correlation and pose after inverse compositional Gauss-Newton steps."""
        template, steps = self._linearisation
        for _ in range(_MAX_ITERATION_COUNT):
            warped = warp_plane(detail, pose, self.template.shape).ravel()
            correlation = float(warped @ template)
            angle, x, y = (steps @ (warped / max(correlation, 0.3) - template)).tolist()
            pose = pose.compose(Pose(cmath.rect(1, angle), complex(x, y)).invert())
            if math.hypot(angle / 2, x, y) < 0.1 / _EDGE_MAP_SIZE:
                break
        return correlation, pose

    def find_foreground(self) -> NDArray[np.bool_]:
        """Return the mask of the template's points that lie between the part's edges."""
        background, peak = np.quantile(self.template, [0.1, 0.99])
        # A textured background cannot be told from the part, so it counts as foreground.
        mask = self.template >= background + 0.15 * (peak - 5 * background)
        for axis in 0, 1:
            after_first = np.logical_or.accumulate(mask, axis)
            mask = after_first & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
        return mask

    def find_view(self) -> tuple[Pose, float]:
        """Return a tight rectangle around the part, as its pose and its height over its width."""
        y, x = np.nonzero(self.find_foreground())
        rows, columns = self.template.shape
        size = max(rows, columns)
        points = (x + 0.5 - columns / 2 + 1j * (y + 0.5 - rows / 2)) / size
        angles = np.arange(90 if self.is_rotating else 1) * math.pi / 180
        rotated = np.outer(np.exp(-1j * angles), points)
        best = int((np.ptp(rotated.real, axis=1) * np.ptp(rotated.imag, axis=1)).argmin())
        bounds = []
        for values, length in (rotated[best].real, columns), (rotated[best].imag, rows):
            limit = 1 if self.is_rotating else length / size / 2
            ends = values.min() - _VIEW_MARGIN, values.max() + _VIEW_MARGIN
            bounds.append(np.clip(ends, -limit, limit))
        (width, height), rotation = np.ptp(bounds, axis=1).tolist(), cmath.rect(1, angles[best])
        centre = complex(*np.mean(bounds, axis=1))
        return Pose(rotation * max(width, height), rotation * centre), height / width


def _compute_sidelobe(edges: Floats) -> float:
    """Return the highest autocorrelation, per overlapping area, at shifts of 25 to 35%."""
    shape = 2 * edges.shape[0], 2 * edges.shape[1]
    values = np.fft.irfft2(np.abs(np.fft.rfft2(_normalise_edges(edges), shape)) ** 2)
    y, x = np.meshgrid(*(2 * np.abs(np.fft.fftfreq(length)) for length in shape), indexing="ij")
    is_selected = abs(np.hypot(y, x) - 0.3) <= 0.05
    return float((values[is_selected] / ((1 - y) * (1 - x))[is_selected]).max())


def _reduce_for_search(detail: Floats) -> Floats:
    return resize_grid(detail, scale_shape(detail.shape, _SEARCH_SIZE))
