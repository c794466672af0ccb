"""Feature blocks: the fixed-length vectors that are computed from a description.

Three blocks are VLAD encodings of the Gabor cells, each with different invariances. The others
are global histograms, spatial layouts and extractor rows.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import compute_squared_norms, normalise_rows
from hexsym.learning.kmeans import fit_kmeans
from hexsym.learning.metric import Floats
from hexsym.retrieval.descriptors.extractor_rows import ROW_DTYPE
from hexsym.retrieval.descriptors.records import (
    DESCRIPTION_TYPE,
    FREQUENCIES,
    ORIENTATIONS,
    PATTERN_BINS,
    ImageDescriptors,
    batch_by_shape,
    get_records,
    read_description,
    unpack_nibbles,
)
from hexsym.runtime.serialization import stored_keys

_COLOUR_GAINS = np.array([5, 7, 7, 4, 4, 4], np.float32) / 255
_ENERGY_GAIN = 1.85 / 15
_POSITION_GAIN = 4
"""The gains weight colour, texture and position. Stored codebooks depend on all three."""
_ANGLES = np.arange(ORIENTATIONS)
_PHASES = np.tile(np.exp(2j * np.pi * _ANGLES / ORIENTATIONS), len(FREQUENCIES))
_MIRROR_PAIR_MASK = np.minimum(_ANGLES, ORIENTATIONS - _ANGLES)[:, None] == np.arange(
    ORIENTATIONS // 2 + 1
)
_MIRROR_POOLING = np.kron(
    np.eye(len(FREQUENCIES)), _MIRROR_PAIR_MASK / np.sqrt(_MIRROR_PAIR_MASK.sum(axis=0))
)
"""Sums each orientation with its reflection, at every scale."""
_WORD_COUNT, _WORD_DIMENSION = 48, 20
_VARIANCE_FACTOR = 2.5
"""Variance of the soft assignment, as a multiple of the within-word variance."""
_LAYOUT_SIZE = 4
_BATCH_SIZE = 8
"""Images encoded at once, so that the working arrays fit the CPU cache."""


class Block(NamedTuple):
    """A block's fraction of the total variance, and whether rotating the image changes it."""

    weight: float
    oriented: bool


BLOCKS = {
    "colours": Block(0.3, oriented=False),
    "colour layout": Block(0.05, oriented=True),
    "covariance": Block(0.2, oriented=False),
    "upright": Block(0.6, oriented=True),
    "turned": Block(1.0, oriented=False),
    "grey": Block(0.3, oriented=True),
    "layout": Block(0.35, oriented=True),
    "patterns": Block(0.08, oriented=True),
    "turned patterns": Block(0.08, oriented=False),
}
"""The blocks of a new model, in column order: colour-only blocks first, shape-only blocks last."""


@dataclass(frozen=True)
class Cells:
    """Decoded cells, in row-major order, of images that have the same grid.

    Attributes:
        grid: Rows and columns.
        colour: (images, cells, 6): CIELAB mean and standard deviation.
        levels: (images, cells, scales × orientations): log Gabor energy, from 0 to 15.
    """

    grid: tuple[int, int]
    colour: Floats
    levels: NDArray[np.uint8]

    @classmethod
    def from_records(cls, records: NDArray[Any]) -> Cells:
        """Decode the ``cells`` field of descriptions, of shape (images, rows, columns)."""
        flat = records.reshape(len(records), -1)
        colour = np.concatenate([flat["mean"], flat["spread"]], axis=-1) * _COLOUR_GAINS
        return cls(records.shape[1:], colour, unpack_nibbles(flat["energy"]))

    @functools.cached_property
    def linear_energy(self) -> Floats:
        """Gabor energies on a linear scale, with the shape of ``levels``."""
        return np.asarray(np.exp(self.levels * np.float32(2 * _ENERGY_GAIN)))

    def compute_upright_features(self) -> Floats:
        """Return colour, texture and position features that are invariant to horizontal flips."""
        rows, columns = self.grid
        y, x = (np.indices(self.grid).reshape(2, -1) + 0.5) / [[rows], [columns]] - 0.5
        positions = (np.stack([y, np.abs(x)], axis=1) * _POSITION_GAIN).astype(np.float32)
        positions = np.broadcast_to(positions, (*self.colour.shape[:2], 2))
        return np.concatenate([self.colour, _pool_reflections(self.levels), positions], axis=-1)

    def compute_aligned_features(self) -> Floats:
        """Return colour and texture features, each cell rotated to its dominant orientation."""
        phases = _PHASES.astype(np.complex64).view(np.float32).reshape(-1, 2)
        angles = np.angle((self.linear_energy @ phases).view(np.complex64))
        shifts = np.rint(angles * (ORIENTATIONS / 2 / np.pi)).astype(np.intp) % ORIENTATIONS
        # A scale's eight orientations are the bytes of one word, so this is a circular bit shift.
        words, bits = self.levels.view("<u8"), 8 * shifts.astype(np.uint64)
        rotated = words >> bits | words << (64 - bits)
        return np.concatenate([self.colour, _pool_reflections(rotated.view(np.uint8))], axis=-1)

    def compute_grey_features(self) -> Floats:
        """Return texture and lightness contrast features."""
        energy = self.levels * np.float32(_ENERGY_GAIN)
        return np.concatenate([self.colour[..., 3:4], energy], axis=-1)

    def pool_spatially(self, values: Floats) -> Floats:
        """Average ``values`` (images, cells, n) in overlapping windows: (images, 4, 4, n)."""
        pooled = _make_pooling_weights(*self.grid, _LAYOUT_SIZE) @ values
        return np.asarray(pooled.reshape(len(values), _LAYOUT_SIZE, _LAYOUT_SIZE, -1))


def _pool_reflections(levels: NDArray[np.uint8]) -> Floats:
    pooling = (_MIRROR_POOLING * _ENERGY_GAIN).astype(np.float32)
    return np.asarray(levels.astype(np.float32) @ pooling)


FEATURE_SPACES: dict[str, Callable[[Cells], Floats]] = {
    "upright": Cells.compute_upright_features,
    "turned": Cells.compute_aligned_features,
    "grey": Cells.compute_grey_features,
}


@functools.cache
def _make_pooling_weights(rows: int, columns: int, size: int) -> Floats:
    row_weights, column_weights = (
        np.maximum(0, 1 - np.abs((np.arange(n) + 0.5) * size / n - 0.5 - np.arange(size)[:, None]))
        for n in (rows, columns)
    )
    weights = np.kron(row_weights, column_weights)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@stored_keys(centre="centre", axes="axes", words="words", variance="variance")
@dataclass(frozen=True)
class Codebook:
    """Visual words in a PCA-reduced, half-whitened space of cell features.

    Attributes:
        centre, axes: The projection into that space, ``(points - centre) @ axes``.
        words: (words, dimension).
        variance: Of the Gaussian soft assignment.
    """

    centre: Floats
    axes: Floats
    words: Floats
    variance: float

    def encode_vlad(self, points: Floats) -> Floats:
        """Return the soft VLAD (..., words × dimension) of ``points`` (..., cells, features).

        Power normalisation keeps a large uniform area, such as sky, from dominating.
        """
        projected = self._project_points(points)
        affinities = self._compute_affinities(projected)
        projected /= affinities.sum(axis=-2, keepdims=True)
        sums = affinities @ projected.mT
        counts = sums[..., -1:]
        residuals = (sums[..., :-1] - counts * self.words) / np.sqrt(counts + 1)
        residuals = residuals.reshape(*points.shape[:-2], -1)
        return np.asarray(residuals / np.sqrt(np.abs(residuals) + 0.01))

    def compute_memberships(self, points: Floats) -> Floats:
        """Return the soft assignment (words, points) of ``points``."""
        affinities = self._compute_affinities(self._project_points(points))
        return np.asarray(affinities / affinities.sum(axis=0))

    @functools.cached_property
    def _logit_weights(self) -> Floats:
        terms = np.hstack([self.words, compute_squared_norms(self.words)[:, None] / -2])
        return np.asarray(terms / self.variance, np.float32)

    def _project_points(self, points: Floats) -> Floats:
        """Return homogeneous coordinates (..., dimension + 1, cells): the last row is ones."""
        shape = *points.shape[:-2], self.axes.shape[1] + 1, points.shape[-2]
        projected = np.ones(shape, np.float32)
        np.matmul(self.axes.T, points.mT, out=projected[..., :-1, :])
        projected[..., :-1, :] -= (self.centre @ self.axes)[:, None]
        return projected

    def _compute_affinities(self, projected: Floats) -> Floats:
        logits = self._logit_weights @ projected
        logits -= logits.max(axis=-2, keepdims=True)
        # The floor prevents subnormal numbers, which are slow.
        return np.asarray(np.exp(np.maximum(logits, -30, out=logits), out=logits))


def fit_codebook(points: Floats) -> Codebook:
    """Fit visual words to ``points`` (cells, features) by k-means.

    >>> points = np.repeat(np.eye(3, dtype=np.float32), 5, axis=0)
    >>> len(fit_codebook(points).words)
    3
    """
    centre = points.mean(axis=0)
    centred = points - centre
    variances, axes = np.linalg.eigh(centred.T @ centred / len(points))
    axes = (axes / (variances.clip(0) + 1e-3) ** 0.25)[:, : -_WORD_DIMENSION - 1 : -1]
    axes = axes.astype(np.float32)
    partition = fit_kmeans(centred @ axes, _WORD_COUNT, max_iter=8)
    variance = _VARIANCE_FACTOR * partition.inertia / (len(points) * axes.shape[1]) + 1e-3
    return Codebook(centre, axes, partition.centres, variance)


def batch_by_grid(
    images: Iterable[ImageDescriptors],
) -> Iterator[tuple[list[int], list[ImageDescriptors]]]:
    """Yield (indices, descriptions) batches with the same grid shape."""
    return batch_by_shape(images, lambda image: read_description(image)["cells"].shape, _BATCH_SIZE)


def read_batch(batch: Sequence[ImageDescriptors]) -> NDArray[Any]:
    """Concatenate a batch from :func:`batch_by_grid` into one structured array."""
    joined = b"".join(get_records(descriptors)[DESCRIPTION_TYPE] for descriptors in batch)
    return np.frombuffer(joined, read_description(batch[0]).dtype)


def compute_blocks(
    batch: Sequence[ImageDescriptors],
    names: Sequence[str],
    codebooks: Mapping[str, Codebook],
    row_widths: Mapping[str, int],
) -> list[Floats]:
    """Return the blocks in ``names``, each (images, n), for a batch from :func:`batch_by_grid`.

    A block without a codebook is one column of zeros. ``row_widths`` has each extractor's row
    length; a missing row is NaN.
    """
    records = read_batch(batch)
    cells = Cells.from_records(records["cells"])
    patterns = records["patterns"] / np.float32(255)
    pooling = _make_rotation_pooling(int(records["neighbours"][0]))
    blocks = {
        "colours": records["colours"] / np.float32(255),
        "colour layout": cells.pool_spatially(cells.colour[..., :3]),
        "covariance": records["covariance"],
        "layout": compute_edge_layouts(cells),
        "patterns": patterns,
        "turned patterns": np.sqrt(np.square(patterns).reshape(len(batch), -1, 64) @ pooling),
    }
    for name in codebooks.keys() & names:
        blocks[name] = codebooks[name].encode_vlad(FEATURE_SPACES[name](cells))
    for name, width in row_widths.items():
        missing_row = np.full(width, np.nan, ROW_DTYPE).tobytes()
        rows = b"".join(get_records(descriptors).get(name, missing_row) for descriptors in batch)
        blocks[name] = np.frombuffer(rows, ROW_DTYPE)
    zeros = np.zeros(len(batch), np.float32)
    return [blocks.get(name, zeros).reshape(len(batch), -1) for name in names]


@functools.cache
def _make_rotation_pooling(degree: int) -> Floats:
    """Return the (64, 14) matrix that sums the binary patterns that are rotations of one another.

    >>> _make_rotation_pooling(6).sum(axis=0).astype(int).tolist()
    [1, 6, 6, 6, 6, 3, 6, 6, 6, 2, 6, 3, 6, 1]
    """
    pattern_count = 1 << degree
    canonical = [
        min((bits << shift | bits >> (degree - shift)) % pattern_count for shift in range(degree))
        for bits in range(pattern_count)
    ]
    orbits = sorted(set(canonical))
    matrix = np.zeros((PATTERN_BINS, 14), np.float32)
    matrix[range(pattern_count), [orbits.index(bits) for bits in canonical]] = 1
    return matrix


def compute_edge_layouts(cells: Cells) -> Floats:
    """Return L2-normalised layouts of Gabor energy: (images, 4, 4, scales, orientations)."""
    roots = np.sqrt(cells.pool_spatially(cells.linear_energy))
    roots /= np.sqrt(roots.mean(axis=-1, keepdims=True) + 1)
    layouts = normalise_rows(roots.reshape(len(roots), -1))
    return layouts.reshape(*roots.shape[:-1], -1, ORIENTATIONS)


def estimate_uprightness(layouts: Floats) -> float:
    """Estimate how consistently the images are oriented, from their edge ``layouts``.

    The result is the fraction of the change under a 90° rotation that all images have in common:
    near 0 for aerial images, and above 0.03 for ordinary photographs.
    """
    rotated = np.rot90(np.roll(layouts, layouts.shape[-1] // 2, axis=-1), axes=(1, 2))
    differences = layouts - rotated
    mean_energy = np.square(differences.mean(axis=0)).sum() * len(layouts)
    return float(mean_energy / (np.square(differences).sum() + 1e-12))
