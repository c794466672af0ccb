"""Förstner corners in a hexagonal scale space, and their circular-harmonic patch descriptors.

A descriptor covers 91 cells and is invariant to rotation and contrast. The harmonic of order n and
frequency m is ``window(|z|) |z|^(n-m) conj(z)^m``. Rotating a patch by θ multiplies its coefficient
by exp(-imθ), and mirroring conjugates it, so neither needs resampling. Harmonics of one frequency
are whitened for a blurred image with the 1/f² power spectrum of photographs. The basis is
deterministic and not learned.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.scale_space import DIRECTIONS, Floats, Level, Positions, sample_level
from hexsym.learning.distances import compute_squared_norms

_MIN_SPACING = 0.7
"""In pixels. A finer lattice would sample only interpolation artefacts."""
_MIN_CORNER_STRENGTH = 0.02
"""In squared 8-bit grey levels. Quantisation noise produces weaker corners."""
_EDGE_MARGIN = 3.5
"""The minimum distance of a keypoint from the edge, in spacings; the patch window ends near it."""
_BUCKET_SIZE = 14
"""The side length, in spacings, of the squares within which corners are ranked."""
_INDEX_BITS = 20
"""The low bits of a sort key, which hold the corner's index."""
_QUADRATIC_FIT = (
    np.column_stack([np.column_stack([DIRECTIONS, 2 * DIRECTIONS**2]).view(float), np.ones(6)]) / 3
)
"""Maps differences to the six neighbours to the complex gradient, anisotropy and curvature."""
PATCH_RADIUS = 5
"""Rings of cells around a patch's centre."""
DESCRIPTOR_LENGTH = 32

_MAX_HARMONIC_ORDER = 7
"""Higher harmonics alias on the lattice and lose rotation equivariance."""


@dataclass(frozen=True)
class Keypoints:
    """Keypoints and their descriptors.

    Attributes:
        positions: (n,) x + iy in pixels, with y pointing down.
        poses: (n,) complex: the modulus is the cell spacing and the argument the orientation.
        descriptors: (n, 32).
        layers: (n,) ascending layer indices. A layer is one image at one level.
    """

    positions: Positions
    poses: Positions
    descriptors: Floats
    layers: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(frozen=True)
class _Corners:
    """The corners of all layers. Bucket indices are unique across layers."""

    positions: Positions
    strengths: Floats
    layers: NDArray[np.intp]
    buckets: NDArray[np.intp]

    def __getitem__(self, indices: NDArray[np.intp]) -> _Corners:
        return _Corners(*(column[indices] for column in vars(self).values()))


def detect_keypoints(image: Floats, spacings: Sequence[float], counts: Sequence[int]) -> Keypoints:
    """Detect up to ``counts[k]`` corners on the lattice with a spacing of ``spacings[k]`` pixels.

    ``image`` is greyscale (height, width), from 0 to 255.

    >>> square = np.zeros((60, 60), np.float32)
    >>> square[20:40, 20:40] = 255
    >>> sorted((detect_keypoints(square, [2.0], [10]).positions / 10).round().tolist(), key=str)
    [(2+2j), (2+4j), (4+2j), (4+4j)]
    """
    return detect_level_keypoints(sample_levels(image, spacings, counts))


def sample_levels(
    image: Floats, spacings: Sequence[float], counts: Sequence[int]
) -> list[tuple[Level, int]]:
    """Return (level, count) for each of ``spacings`` that suits the size of an image or stack."""
    return [
        (sample_level(image, spacing), count)
        for spacing, count in zip(spacings, counts, strict=True)
        if _MIN_SPACING <= spacing < min(image.shape[-2:]) / (2 * _EDGE_MARGIN)
    ]


def detect_level_keypoints(levels_and_counts: Sequence[tuple[Level, int]]) -> Keypoints:
    """Detect up to ``count`` keypoints per image of each (level, count), in one batch."""
    if not levels_and_counts:
        empty = np.empty(0, complex)
        descriptors = np.empty((0, DESCRIPTOR_LENGTH), np.float32)
        return Keypoints(empty, empty, descriptors, np.empty(0, np.intp))
    levels, counts = zip(*levels_and_counts, strict=True)
    image_counts = [len(level.values) // level.cell_count for level in levels]
    layer_offsets, max_counts = np.cumsum([0, *image_counts]), np.repeat(counts, image_counts)
    spacings = np.repeat([level.spacing for level in levels], image_counts)
    corners = _detect_corners(levels, layer_offsets, spacings)
    # Descriptors dominate the cost, so only a third more than needed are computed.
    corners = corners[_select_by_bucket(corners, corners.strengths, max_counts + max_counts // 3)]
    boundaries = corners.layers.searchsorted(layer_offsets)
    slices = itertools.starmap(slice, itertools.pairwise(boundaries))
    patches = describe_windows(
        level.extract_windows(corners.positions[rows], PATCH_RADIUS, corners.layers[rows] - offset)
        for level, rows, offset in zip(levels, slices, layer_offsets[:-1], strict=True)
    )
    scores = corners.strengths * patches.orientation_confidence**2
    selected = _select_by_bucket(corners, scores, max_counts)
    layers, descriptors = corners.layers[selected], patches.values.take(selected, axis=0)
    poses = spacings[layers] * patches.orientations[selected]
    return Keypoints(corners.positions[selected], poses, descriptors, layers)


def compute_corner_strength(level: Level) -> Floats:
    """Return the Förstner response of each cell, which is zero on a ramp or a straight edge.

    It is ``det(S) / trace(S)``, where S is the structure tensor (gradients in grey levels per
    spacing) averaged over the cell, twice, and its neighbours. The first and last two rows are 0.
    """
    values, stride = level.values, level.stride
    horizontal_difference = values[stride + 1 : 1 - stride] - values[stride - 1 : -1 - stride]
    y = values[2 * stride :] - values[: -2 * stride]
    diagonal_difference = values[2 * stride - 1 : -1] - values[1 : 1 - 2 * stride]
    x = y - diagonal_difference
    x += horizontal_difference
    x += horizontal_difference
    y += diagonal_difference
    y *= 3**0.5
    # The gradient is now 6 times too large, and the sums will be 8 × 36 times the means.
    xy = _sum_neighbourhood(np.multiply(x, y, out=horizontal_difference), stride)
    xx = _sum_neighbourhood(np.square(x, out=x), stride)
    yy = _sum_neighbourhood(np.square(y, out=y), stride)
    trace = xx + yy
    trace += 0.036
    trace *= 8 * 36
    xx *= yy
    xx -= np.square(xy, out=xy)
    strength = np.zeros(len(values), np.float32)
    np.divide(xx, trace, out=strength[2 * stride : -2 * stride])
    return strength


def _sum_neighbourhood(values: Floats, stride: int) -> Floats:
    """Return twice each cell plus its six neighbours, as a two-tap sum along each of three axes."""
    for step in (1, stride - 1, stride):
        values = values[step:] + values[:-step]
    return values


def _find_peaks(level: Level, layer_offset: int) -> tuple[NDArray[np.intp], Positions, Floats]:
    """Return the layers and positions of local maxima, and the strengths (7, n) around them."""
    strength, stride = compute_corner_strength(level), level.stride
    pair_maxima = np.maximum(strength[1:], strength[:-1])
    neighbour_maxima = np.maximum(pair_maxima[: 1 - 2 * stride], pair_maxima[2 * stride - 1 :])
    np.maximum(neighbour_maxima, strength[stride - 1 : -1 - stride], out=neighbour_maxima)
    np.maximum(neighbour_maxima, strength[stride + 1 : 1 - stride], out=neighbour_maxima)
    centre = strength[stride:-stride]
    cells = ((centre > neighbour_maxima) & (centre > _MIN_CORNER_STRENGTH)).nonzero()[0] + stride
    neighbourhoods = strength.take(np.add.outer((0, *level.offsets), cells))
    return layer_offset + cells // level.cell_count, level.get_positions(cells), neighbourhoods


def _detect_corners(
    levels: Sequence[Level], layer_offsets: NDArray[np.intp], spacings: NDArray[Any]
) -> _Corners:
    """Return the local maxima of corner strength, with positions refined by a quadratic fit."""
    peaks = zip(*map(_find_peaks, levels, layer_offsets[:-1], strict=True), strict=True)
    layers, positions, neighbourhoods = (np.concatenate(part, axis=-1) for part in peaks)
    image_corners = np.repeat([level.corner for level in levels], np.diff(layer_offsets))
    sizes, spacing = np.array([image_corners.real, image_corners.imag]), spacings[layers]
    coordinates = np.array([positions.real, positions.imag])
    edge_distance = np.minimum(coordinates, sizes.take(layers, axis=1) - coordinates).min(axis=0)
    # The Hessian maps z to curvature·z + anisotropy·conj(z).
    fitted = (neighbourhoods[1:] - neighbourhoods[0]).T @ _QUADRATIC_FIT
    (gradient, anisotropy), curvature = fitted[:, :4].view(complex).T, fitted[:, 4]
    shift = anisotropy * gradient.conj() - curvature * gradient
    determinant = np.maximum(curvature**2 - np.abs(anisotropy) ** 2, 1e-9)
    positions += shift * (spacing / np.maximum(determinant, np.abs(shift) / 0.6))
    bucket_x = (positions.real / (spacing * _BUCKET_SIZE)).astype(np.intp)
    bucket_y = (positions.imag / (spacing * _BUCKET_SIZE)).astype(np.intp)
    columns, rows = (sizes / (spacings * _BUCKET_SIZE)).astype(np.intp) + 1
    bucket_offsets = (columns * rows).cumsum() - columns * rows
    buckets = bucket_offsets[layers] + bucket_x * rows[layers] + bucket_y
    interior = (edge_distance > _EDGE_MARGIN * spacing).nonzero()[0]
    return _Corners(positions, neighbourhoods[0], layers, buckets)[interior]


def _select_by_bucket(
    corners: _Corners, strengths: Floats, counts: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Select each layer's strongest corners, with a penalty for their rank within their bucket.

    The penalty keeps keypoints in low-contrast areas, so that crops of those can be located.
    """
    order, ranks = _rank_within_groups(corners.buckets, strengths)
    layers, penalties = corners.layers[order], (ranks + 1).astype(np.float32)
    scores = strengths[order] / (penalties * penalties * penalties)
    best, ranks = _rank_within_groups(layers, scores)
    return order[best[ranks < counts[layers]]]


def _rank_within_groups(
    groups: NDArray[np.intp], strengths: NDArray[Any]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the order by group and descending strength, and the sorted items' ranks in groups."""
    # Sorting packed integers is several times faster than lexsort, and leaves no ties.
    indices = np.arange(len(groups))
    keys = groups << 27 | (~np.asarray(strengths, np.float32).view(np.int32) >> 4) & (2**27 - 1)
    keys = keys << _INDEX_BITS | indices
    keys.sort()
    groups = keys >> (27 + _INDEX_BITS)
    return keys & (2**_INDEX_BITS - 1), indices - groups.searchsorted(groups)


@dataclass(frozen=True)
class PatchDescriptors:
    """Descriptors of patches, each rotated so that its intensity gradient points right.

    Attributes:
        values: (n, 32) contrast-normalised coefficients, coarsest first.
        orientations: (n,) unit complex numbers in the direction of the gradient.
        orientation_confidence: (n,) from 0 to 1.
    """

    values: Floats
    orientations: Positions
    orientation_confidence: Floats


@dataclass(frozen=True)
class _HarmonicBasis:
    filters: Floats
    """(window cells, 2 × harmonics), interleaved real and imaginary; the gradient is first."""
    frequencies: NDArray[np.intp]
    columns: NDArray[np.intp]
    """The columns of ``filters`` that form a descriptor."""


def describe_windows(windows: Iterable[Floats]) -> PatchDescriptors:
    """Describe patches, given each level's :meth:`Level.extract_windows` of ``PATCH_RADIUS``.

    >>> level = sample_level(np.indices((40, 40), np.float32)[0], 2.0)
    >>> patch = describe_windows([level.extract_windows(np.array([20 + 20j]), PATCH_RADIUS)])
    >>> patch.values.shape, round(float(np.angle(patch.orientations[0], deg=True)))
    ((1, 32), 90)
    """
    basis = _build_harmonic_basis()
    harmonics = np.concatenate([batch @ basis.filters for batch in windows]).view(np.complex64)
    magnitudes = np.abs(harmonics[:, 0])
    rotations = np.ones((_MAX_HARMONIC_ORDER + 1, len(magnitudes)), np.complex64)
    np.divide(harmonics[:, 0].conj(), magnitudes, out=rotations[1], where=magnitudes > 0)
    for frequency in range(2, len(rotations)):
        np.multiply(rotations[frequency - 1], rotations[1], out=rotations[frequency])
    harmonics *= rotations[basis.frequencies].T
    values = harmonics.view(np.float32).take(basis.columns, axis=1)
    contrast = np.sqrt(compute_squared_norms(values) / DESCRIPTOR_LENGTH) + 1e-6
    values /= contrast[:, None]
    confidence = np.minimum(magnitudes / contrast / 2**0.5, 1)
    return PatchDescriptors(values, rotations[1].astype(complex), confidence)


def mirror_descriptors(descriptors: Floats) -> Floats:
    """Return the descriptors (n, 32) of the mirrored patches."""
    return np.where(_build_harmonic_basis().columns % 2, -descriptors, descriptors)


def project_descriptors(descriptors: Floats) -> Floats:
    """Return (n, 64): descriptors (n, 32), then their orthonormal Walsh-Hadamard transforms."""
    return np.concatenate([descriptors, descriptors @ _build_hadamard_matrix()], axis=1)


def pack_sign_codes(projections: Floats | NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Pack the signs of ``projections`` (n, 64) into 64-bit codes, most significant bit first.

    >>> hex(pack_sign_codes(np.float32([[1, -1, 1, 1] + [-1] * 60]))[0])
    '0xb000000000000000'
    """
    packed = np.ascontiguousarray(np.packbits(projections > 0, axis=1))
    return packed.view(">u8").ravel().astype(np.uint64)


@functools.cache
def _build_hadamard_matrix() -> Floats:
    indices = np.arange(DESCRIPTOR_LENGTH)
    signs = np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1)
    return np.asarray(signs / DESCRIPTOR_LENGTH**0.5, np.float32)


@functools.cache
def _build_harmonic_basis() -> _HarmonicBasis:
    r, q = np.indices((2 * PATCH_RADIUS + 2,) * 2).reshape(2, -1) - PATCH_RADIUS
    inside = np.abs([q, r, q + r]).max(axis=0) <= PATCH_RADIUS
    z = (q + r * DIRECTIONS[1])[inside] / (1.06 * PATCH_RADIUS)
    window = (1 - np.abs(z) ** 2) ** 3
    covariance = _compute_image_covariance(np.abs(z[:, None] - z) * 1.06 * PATCH_RADIUS)
    filters: dict[tuple[int, int], NDArray[np.complex128]] = {}
    for frequency in range(_MAX_HARMONIC_ORDER + 1):
        orders = np.arange(frequency or 2, _MAX_HARMONIC_ORDER + 1, 2)
        radial = np.abs(z)[:, None] ** (orders - frequency)
        harmonics = (window * z.conj() ** frequency)[:, None] * radial
        harmonics -= np.outer(window, harmonics.sum(axis=0) / window.sum())
        # Gram-Schmidt under the covariance. Its result, unlike an eigenvector, has a fixed sign.
        cholesky_factor = np.linalg.cholesky((harmonics.conj().T @ covariance @ harmonics).real)
        whitened = np.linalg.solve(cholesky_factor, harmonics.T) * (2**0.5 if frequency else 1)
        filters.update(zip(((int(order), frequency) for order in orders), whitened, strict=True))
    # The radial harmonics (m = 0) are correlated at corners, so all but the first sort later.
    terms = sorted(filters, key=lambda term: (term[0] + 3 * (term[1] == 0 and term[0] > 2), term))
    columns = [
        2 * index + part
        for index, (_, frequency) in enumerate(terms[1:], 1)
        for part in range(2 if frequency else 1)
    ]
    matrix = np.zeros((len(inside), len(terms)), np.complex64)
    matrix[inside] = np.stack([filters[term] for term in terms], axis=1)
    frequencies = np.array([frequency for _, frequency in terms])
    descriptor_columns = np.array(columns[:DESCRIPTOR_LENGTH])
    return _HarmonicBasis(matrix.view(np.float32), frequencies, descriptor_columns)


def _compute_image_covariance(distances: NDArray[np.floating]) -> NDArray[np.floating]:
    """Model a 1/f² spectrum as a sum of equally weighted Gaussians, from the blur scale upwards."""
    squares = distances**2
    scales = [np.exp(-squares / (4 * 2**octave)) for octave in range(12)]
    return np.asarray(sum(scales) - scales[0] / 2 + 1e-4 * np.eye(len(squares)))
