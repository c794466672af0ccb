"""Derivative, Gabor and GLCM filters for one level of an image pyramid.

Each function takes intensity channels (channels, height, width), of which the first is the
principal one. Only that channel has directional outputs. Borders are mirrored.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hexsym.features.pyramid import FeatureGrid, Planes
from hexsym.hexagonal.gabor import GaborBank
from hexsym.images.box import Box
from hexsym.learning.distances import iterate_row_chunks

DERIVATIVE_RADIUS = 2
TEXTURE_POOLING = 4
"""Texture measures are pooled to this multiple of their level's stride."""

_GABOR_BANK, _GABOR_RADIUS = GaborBank((0.3,), orientations=4, octaves=1.5), 3
_GLCM_OFFSETS = ((0, 1), (1, 1), (1, 0), (1, -1))
_ANGLES = ("0°", "45°", "90°", "135°")


def list_derivative_types(channel_count: int) -> list[str]:
    """Return the type of each plane of :func:`compute_derivatives`."""
    return ["dx", "dy", "dxx - dyy", "dxy", *["isotropic"] * (1 + 2 * channel_count)]


def compute_derivatives(channels: Planes) -> Planes:
    """Return Gaussian derivatives: the first channel's gradient, its Hessian's traceless part and
    that part's norm; then each channel's gradient magnitude, and each channel's Laplacian.

    The Laplacian plus or minus the norm is twice an eigenvalue of the Hessian.
    """
    result = np.empty((5 + 2 * len(channels), *channels.shape[1:]), np.float32)
    magnitudes, laplacians = np.split(result[5:], 2)
    for index, channel in enumerate(channels):
        smooth = _smooth_interior(np.pad(channel, DERIVATIVE_RADIUS, "symmetric"))
        left, right = smooth[1:-1, :-2], smooth[1:-1, 2:]
        above, below = smooth[:-2, 1:-1], smooth[2:, 1:-1]
        dx, dy, horizontal, vertical = right - left, below - above, left + right, above + below
        np.sqrt(dx * dx + dy * dy, out=magnitudes[index])
        np.subtract(horizontal + vertical, 4 * smooth[1:-1, 1:-1], out=laplacians[index])
        if not index:
            differences = smooth[2:] - smooth[:-2]
            result[0], result[1], result[2] = dx, dy, horizontal - vertical
            np.multiply(differences[:, 2:] - differences[:, :-2], 0.5, out=result[3])
            np.sqrt(np.square(result[2]) + np.square(result[3]), out=result[4])
    return result


def list_texture_types(channel_count: int) -> list[str]:
    """Return the type of each plane of :func:`compute_texture`."""
    return [*_ANGLES, *_ANGLES, *["log"] * (2 + channel_count)]


def compute_texture(level: FeatureGrid, box: Box) -> FeatureGrid:
    """Return texture amplitudes over ``box``, at :data:`TEXTURE_POOLING` times the level's stride.

    The planes are the Gabor energy and the GLCM dissimilarity at four angles, the root of the GLCM
    contrast, the RMS of bright and of dark details, and each further channel's mean detail. A GLCM
    statistic that is a sum over pixel pairs is the pooled value of its summand.
    """
    stride = TEXTURE_POOLING * level.stride

    def pool_plane(plane: NDArray[np.float32]) -> Planes:
        return level.with_planes(plane[None]).resample(box, stride).planes

    energies = _compute_gabor_energies(level).resample(box, stride)
    parts, intensity = [energies.planes], level.planes[0]
    padded, contrast = np.pad(intensity, 1, "symmetric"), np.zeros_like(intensity)
    for dy, dx in _GLCM_OFFSETS:
        difference = sliding_window_view(padded, intensity.shape)[1 + dy, 1 + dx] - intensity
        parts.append(pool_plane(np.abs(difference, out=difference)))
        contrast += np.square(difference, out=difference)
    parts.append(np.sqrt(pool_plane(contrast)))
    detail = intensity - _smooth_interior(padded)
    parts += [np.sqrt(pool_plane(clip(detail, 0) ** 2)) for clip in (np.maximum, np.minimum)]
    for channel in level.planes[1:]:
        detail = channel - _smooth_interior(np.pad(channel, 1, "symmetric"))
        parts.append(pool_plane(np.abs(detail, out=detail)))
    return energies.with_planes(np.concatenate(parts))


def _compute_gabor_energies(level: FeatureGrid) -> FeatureGrid:
    """Return the first channel's Gabor energies at every second node; they vary slowly."""
    stride, size = 2 * level.stride, 2 * _GABOR_RADIUS + 1
    y, x = (int(position) // level.stride % 2 for position in level.origin)
    padded = np.pad(level.planes[0], (_GABOR_RADIUS + 1, _GABOR_RADIUS), "symmetric")
    windows = sliding_window_view(padded, (size, size))[1 - y :: 2, 1 - x :: 2]
    energies = np.empty((len(_ANGLES), *windows.shape[:2]), np.float32)
    for rows in iterate_row_chunks(len(windows), windows[0].size):
        patches = windows[rows].transpose(2, 3, 0, 1).reshape(size * size, -1)
        even, odd = np.square(_get_gabor_kernels() @ patches).reshape(2, *energies[:, rows].shape)
        np.sqrt(even + odd, out=energies[:, rows])
    origin = level.origin[0] // stride * stride, level.origin[1] // stride * stride
    return FeatureGrid(energies, origin, (stride, stride))


@functools.cache
def _get_gabor_kernels() -> NDArray[np.float32]:
    """Return the even and then the odd kernels as rows, with zero mean and unit peak gain."""
    y, x = np.indices((2 * _GABOR_RADIUS + 1,) * 2).reshape(2, -1) - _GABOR_RADIUS
    kernels = _GABOR_BANK.kernel(0, _GABOR_BANK.angles[:, None], x, y)
    kernels /= np.abs(kernels).sum(axis=1, keepdims=True)
    kernels -= np.abs(kernels) * kernels.sum(axis=1, keepdims=True)
    return np.vstack([kernels.real, kernels.imag], dtype=np.float32)


def _smooth_interior(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """Filter both axes by [1, 2, 1] / 4, which removes a border of one pixel."""
    for _ in range(2):
        plane = plane[1:] + plane[:-1]
        plane = plane[:, 1:] + plane[:, :-1]
    plane *= 1 / 16
    return plane
