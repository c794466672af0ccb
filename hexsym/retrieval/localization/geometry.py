"""Affine and projective transforms as 3×3 matrices on columns (x, y, 1), with y pointing down.

The scale, anisotropy and pose of a homography vary with position, so linearise it first.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.scale_space import Positions

Matrix = NDArray[np.float64]
Size = tuple[int, int]
"""(width, height)."""


@dataclass(frozen=True)
class Pose:
    """The transform from a source to a query: horizontal flip, then rotation, then scaling.

    Attributes:
        scale: Query pixels per source pixel.
        rotation: Degrees anticlockwise, from -180 to 180.
        mirrored: Whether the source is flipped horizontally.
    """

    scale: float
    rotation: float
    mirrored: bool


def make_scaling(scale_x: float, scale_y: float, left: float = 0, top: float = 0) -> Matrix:
    """Return the transform that scales each axis, then translates by (``left``, ``top``)."""
    return np.array([[scale_x, 0, left], [0, scale_y, top], [0, 0, 1.0]])


def make_resize_transform(old_size: Size, new_size: Size) -> Matrix:
    """Return the transform from an image's pixels to those of a resized copy."""
    return make_scaling(new_size[0] / old_size[0], new_size[1] / old_size[1])


def linearise_homography(matrix: Matrix, size: Size) -> Matrix:
    """Return the affine approximation of a homography at the centre of an image of ``size``.

    >>> linearise_homography(np.array([[2, 0, 0], [0, 2, 0], [1, 0, 1.0]]), (2, 0)).tolist()
    [[0.5, 0.0, 0.5], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    if matrix[2].tolist() == [0, 0, 1]:
        return matrix
    centre = np.array([size[0] / 2, size[1] / 2, 1])
    matrix = matrix / (matrix[2] @ centre)
    offset_row = matrix[2] - (0, 0, 1)
    return np.asarray(matrix - np.outer(matrix @ centre, offset_row))


def compute_scale(matrix: Matrix) -> float:
    """Return the geometric mean of the scale factors of ``matrix``."""
    return float(abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]) ** 0.5)


def compute_anisotropy(matrix: Matrix) -> float:
    """Return the ratio of the larger to the smaller singular value of the linear part.

    >>> compute_anisotropy(make_scaling(2, -3))
    1.5
    """
    (a, b), (c, d) = matrix[:2, :2].tolist()
    conformal, anticonformal = abs(complex(a + d, c - b)), abs(complex(a - d, c + b))
    return float((conformal + anticonformal) / max(abs(conformal - anticonformal), 1e-12))


def fit_similarity(points: Positions, targets: Positions) -> tuple[complex, complex]:
    """Return the complex factor a and shift b that minimise the sum of |a·point + b - target|².

    >>> fit_similarity(np.array([0j, 1]), np.array([5, 5 + 2j]))
    (2j, (5+0j))
    """
    centre, target_centre = points.mean(), targets.mean()
    offsets = points - centre
    factor = np.vdot(offsets, targets - target_centre) / np.vdot(offsets, offsets).real
    return complex(factor), complex(target_centre - factor * centre)


def make_similarity(factor: complex, shift: complex, *, mirrored: bool = False) -> Matrix:
    """Return the transform z -> factor·z + shift, with conj(z) for z if ``mirrored``."""
    y_axis = factor * (-1j if mirrored else 1j)
    return np.array(
        [[factor.real, y_axis.real, shift.real], [factor.imag, y_axis.imag, shift.imag], [0, 0, 1]]
    )


def decompose_pose(to_source: Matrix) -> Pose:
    """Return the pose of a query, given the transform from its pixels to its source's.

    >>> decompose_pose(make_similarity(0.5j, 0))
    Pose(scale=2.0, rotation=90.0, mirrored=False)
    """
    (a, b), (c, d) = to_source[:2, :2]
    mirrored = bool(a * d < b * c)
    if mirrored:
        a, b = -a, -b
    return Pose(1 / compute_scale(to_source), float(np.degrees(np.arctan2(c - b, a + d))), mirrored)


def transform_corners(matrix: Matrix, size: Size) -> NDArray[np.float64]:
    """Return the transformed corners (4, 2) of an image, clockwise from the top left."""
    corners = _make_corners(size) @ matrix.T
    return np.asarray(corners[:, :2] / corners[:, 2:])


def compute_depth_ratio(matrix: Matrix, size: Size) -> float:
    """Return the nearest corner's depth over the farthest's: 1 if affine, 0 at the horizon."""
    depths = _make_corners(size) @ matrix[2]
    return float(depths.min() / depths.max()) if depths.min() > 0 else 0


def _make_corners(size: Size) -> NDArray[np.float64]:
    width, height = size
    return np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]], float)


def compute_overlap(matrix: Matrix, size: Size, target_size: Size) -> NDArray[np.float64]:
    """Clip a transformed image of ``size`` to the target image (Sutherland-Hodgman); shape (n, 2).

    >>> compute_overlap(make_scaling(1, 1, 3, -1), (4, 4), (5, 5)).tolist()
    [[3.0, 0.0], [5.0, 0.0], [5.0, 3.0], [3.0, 3.0]]
    """
    polygon = transform_corners(matrix, size).tolist()
    for axis, limit, sign in (0, 0, 1), (1, 0, 1), (0, target_size[0], -1), (1, target_size[1], -1):
        clipped = []
        for start, end in zip(polygon[-1:] + polygon[:-1], polygon, strict=True):
            start_distance, end_distance = sign * (start[axis] - limit), sign * (end[axis] - limit)
            if start_distance * end_distance < 0:
                fraction = start_distance / (start_distance - end_distance)
                clipped.append([a + fraction * (b - a) for a, b in zip(start, end, strict=True)])
            if end_distance >= 0:
                clipped.append(end)
        polygon = clipped
    # Rounding may leave an intersection just outside the target.
    return np.array(polygon, float).reshape(-1, 2).clip(0, target_size)


def compute_area(polygon: NDArray[np.float64]) -> float:
    """Return the area of a polygon (n, 2), by the shoelace formula."""
    next_vertices = np.concatenate([polygon[1:], polygon[:1]])
    return float(abs(polygon[:, 0] @ next_vertices[:, 1] - polygon[:, 1] @ next_vertices[:, 0]) / 2)


def compute_coverage(matrix: Matrix, size: Size, target_size: Size) -> tuple[float, float]:
    """Return the overlap as a fraction of the transformed image and of the target image.

    >>> compute_coverage(make_scaling(1, 1, 8, 0), (4, 5), (10, 10))
    (0.5, 0.1)
    """
    overlap_area = compute_area(compute_overlap(matrix, size, target_size))
    transformed_area = compute_area(transform_corners(matrix, size))
    target_area = target_size[0] * target_size[1]
    return overlap_area / max(transformed_area, 1e-12), overlap_area / target_area
