"""Embed descriptions by weighting their feature blocks and projecting them with PCA."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.hdf5 import Tree
from hexsym.learning.metric import Floats, compute_principal_axes
from hexsym.retrieval.descriptors import blocks
from hexsym.retrieval.descriptors.blocks import BLOCKS, FEATURE_SPACES, Cells, Codebook
from hexsym.retrieval.descriptors.extractor_rows import ROW_DTYPE, GroupWidths
from hexsym.retrieval.descriptors.neighbour_graph import estimate_group_weights, fit_diffusion_map
from hexsym.retrieval.descriptors.records import DESCRIPTION_TYPE, ImageDescriptors, get_records
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import release_caches
from hexsym.runtime.serialization import from_record, stored_keys

_CODEBOOK_CELL_COUNT, _CODEBOOK_IMAGE_COUNT = 8000, 300
"""A codebook is fitted to at most this many cells, from at most this many images."""
_FULL_WEIGHT_UPRIGHTNESS = 0.02
_MIN_ORIENTED_WEIGHT = 0.2
"""Weight factor of the oriented blocks in a collection with no consistent orientation."""
_EPSILON = 1e-3
"""Added to a block's variance, so that the noise in a nearly constant block is not amplified."""
_SHRINKAGE = 0.1
"""Fraction of the mean variance added to that of each extractor column, for the same reason."""
_COLOUR_BLOCKS = "colours", "colour layout"
_COLOUR_WEIGHT_WITH_EXTRACTOR = 4
"""Backbone features encode shape and texture well and colour poorly, so colour gains weight."""
_MIN_ROW_COVERAGE = 0.8
"""Fraction of the images that need an extractor's row for it to become a block. The others get the
mean row, which lowers their similarity to every query. A conservative value, not a tuned one."""


class Part(NamedTuple):
    """One embedding of a signature. ``last_block`` None includes any extractor rows."""

    dimension: int
    code_count: int
    first_block: str = "colours"
    last_block: str | None = None


PARTS = {
    "overall": Part(192, 6),
    "colour": Part(32, 2, *_COLOUR_BLOCKS),
    "shape": Part(64, 2, "grey"),
}
"""The embeddings of a new model. A stored model lists its own blocks and parts."""


@stored_keys(start="start", levels="levels", scales="steps")
@dataclass(frozen=True)
class Projection:
    """Principal axes of the columns from ``start``, quantised to int8 as ``levels * scales``."""

    start: int
    levels: NDArray[np.int8]
    scales: Floats

    def project_rows(self, rows: Floats) -> Floats:
        """Project centred ``rows`` onto the axes."""
        columns = rows[:, self.start : self.start + len(self.levels)]
        # Chunks avoid a float32 copy of all the axes.
        chunks = iterate_row_chunks(*self.levels.shape)
        total = sum(columns[:, chunk] @ self.levels[chunk].astype(np.float32) for chunk in chunks)
        return total * self.scales


@stored_keys(
    block_names="blocks",
    row_widths="extractors",
    parts="parts",
    codebooks="codebooks",
    centre="centre",
    gains="gains",
    projections="projections",
    training_vectors=None,
)
@dataclass(frozen=True)
class Embedding:
    """Codebooks, block weights and projections fitted to a collection.

    Attributes:
        block_names: In column order.
        row_widths: Width of each block that is an extractor's row.
        parts: Projection names, in signature order.
        training_vectors: Cached embeddings of the training images, by hash. Not stored.
    """

    block_names: list[str]
    row_widths: dict[str, int]
    parts: list[str]
    codebooks: dict[str, Codebook]
    centre: Floats
    gains: Floats
    projections: dict[str, Projection]
    training_vectors: dict[bytes, Floats] = field(default_factory=dict)

    def transform(self, descriptions: Sequence[ImageDescriptors]) -> dict[str, Floats]:
        """Return the embeddings (descriptions, dimension) of each part."""
        projections = [self.projections[part] for part in self.parts]
        ends = np.cumsum([len(projection.scales) for projection in projections])
        vectors = np.empty((len(descriptions), ends[-1]), np.float32)
        uncached = []
        for index, description in enumerate(descriptions):
            key = _hash_descriptors(description) if self.training_vectors else b""
            if key in self.training_vectors:
                vectors[index] = self.training_vectors[key]
            else:
                uncached.append(index)
        for chunk in iterate_row_chunks(len(uncached), len(self.centre)):
            batch = [descriptions[index] for index in uncached[chunk]]
            rows = _compute_features(batch, self.block_names, self.codebooks, self.row_widths)
            # Round to float16 as the fit does, so that cached and computed vectors are equal.
            rows[:] = _scale_rows(rows, self.centre, self.gains)
            vectors[uncached[chunk]] = _project_rows(projections, rows)
        return dict(zip(self.parts, np.hsplit(vectors, ends[:-1]), strict=True))

    @classmethod
    def from_tree(cls, tree: Tree) -> Embedding:
        """Construct an embedding from the result of ``to_record``."""
        for key, item_class in ("codebooks", Codebook), ("projections", Projection):
            tree = tree | {
                key: {name: from_record(item_class, tree[key][name]) for name in tree[key]}
            }
        return from_record(cls, tree)


def fit_embedding(
    descriptions: Sequence[ImageDescriptors],
    weights: Mapping[str, float],
    group_widths: GroupWidths,
) -> tuple[Embedding, Floats]:
    """Fit an embedding, and return it with the "overall" vectors of ``descriptions``.

    ``weights`` overrides the weights of the built-in blocks that it names. ``group_widths`` splits
    each extractor's row into column groups that are weighted separately.
    """
    if unknown := weights.keys() - BLOCKS.keys():
        raise BadInputError(f"weights has the key {min(unknown)!r}; expected one of {list(BLOCKS)}")
    row_widths = _select_row_widths(descriptions)
    # Box search needs the "turned" codebook even if its block is disabled.
    built_in = [name for name in BLOCKS if weights.get(name) != 0 or name != "turned"]
    spaces = [name for name in FEATURE_SPACES if weights.get(name) != 0 or name == "turned"]
    codebooks, uprightness = _fit_codebooks(descriptions, spaces)
    release_caches()
    names = [*built_in, *row_widths]
    example = blocks.compute_blocks([descriptions[0]], names, codebooks, row_widths)
    spans = dict(zip(names, _make_slices(0, [block.size for block in example]), strict=True))
    features = _compute_features(descriptions, names, codebooks, row_widths)
    moments = [_compute_moments(features[:, chunk]) for chunk in _split_range(0, features.shape[1])]
    centre, variances = np.hstack(moments)

    gains, block_weights, clusterability = np.empty_like(centre), [], None
    oriented_weight = min(1, max(_MIN_ORIENTED_WEIGHT, uprightness / _FULL_WEIGHT_UPRIGHTNESS))
    for name in built_in:
        weight = weights.get(name, BLOCKS[name].weight)
        weight *= oriented_weight if BLOCKS[name].oriented else 1
        weight *= _COLOUR_WEIGHT_WITH_EXTRACTOR if row_widths and name in _COLOUR_BLOCKS else 1
        gains[spans[name]] = _compute_gains(variances[spans[name]], weight)
        block_weights.append(weight)
    if row_widths:
        groups, group_counts = [slice(0, spans[built_in[-1]].stop)], []
        for name, width in row_widths.items():
            widths = group_widths.get(name, [width])
            groups += _make_slices(spans[name].start, widths)
            group_counts.append(len(widths))
        for group in groups[1:]:
            gains[group] = _compute_gains(variances[group], sum(block_weights), standardise=True)
        scaled_groups = (
            (_scale_rows(features[:, chunk], centre[chunk], gains[chunk]) for chunk in chunks)
            for chunks in [_split_range(group.start, group.stop) for group in groups]
        )
        group_weights, clusterability = estimate_group_weights(scaled_groups, group_counts)
        for group, factor in zip(groups, np.sqrt(group_weights, dtype=np.float32), strict=True):
            gains[group] *= factor
    for chunk in iterate_row_chunks(*features.shape):
        features[chunk] = _scale_rows(features[chunk], centre, gains)

    projections = {}
    for name, part in PARTS.items():
        release_caches()
        span = slice(spans[part.first_block].start, spans[part.last_block or names[-1]].stop)
        smoothing = clusterability if name == "overall" else None
        projections[name] = _fit_projection(features, span, part.dimension, smoothing)
    chunks = iterate_row_chunks(*features.shape)
    vectors = np.vstack([_project_rows(projections.values(), features[chunk]) for chunk in chunks])
    cache = dict(zip(map(_hash_descriptors, descriptions), vectors, strict=True))
    result = Embedding(names, row_widths, list(PARTS), codebooks, centre, gains, projections, cache)
    return result, vectors[:, : PARTS["overall"].dimension]


def _compute_features(
    descriptions: Sequence[ImageDescriptors],
    names: Sequence[str],
    codebooks: Mapping[str, Codebook],
    row_widths: Mapping[str, int],
) -> NDArray[np.float16]:
    """Return the concatenated blocks. float16 halves the largest array of an indexing run."""
    features = np.empty((0, 0), np.float16)
    for indices, batch in blocks.batch_by_grid(descriptions):
        rows = np.hstack(blocks.compute_blocks(batch, names, codebooks, row_widths), dtype="f4")
        if not features.size:
            features = np.empty((len(descriptions), rows.shape[1]), np.float16)
        features[indices] = rows
    return features


def _make_slices(start: int, widths: Sequence[int]) -> list[slice]:
    edges = itertools.accumulate(widths, initial=start)
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _split_range(start: int, stop: int) -> list[slice]:
    """Split a range into slices of 256, which bounds the size of float32 temporaries."""
    return [slice(first, min(first + 256, stop)) for first in range(start, stop, 256)]


def _compute_moments(columns: NDArray[np.float16]) -> Floats:
    """Return the mean and variance (2, columns), ignoring NaN."""
    values = columns.astype(np.float32)
    is_missing = np.isnan(values)
    counts = len(values) - is_missing.sum(axis=0, dtype=np.float32)
    values[is_missing] = 0
    mean = values.sum(axis=0) / counts
    values -= mean
    values[is_missing] = 0
    return np.stack([mean, np.einsum("ij,ij->j", values, values) / counts])


def _compute_gains(variances: Floats, total: float, *, standardise: bool = False) -> Floats:
    """Return gains that scale ``variances`` to sum to ``total``, equalised if ``standardise``."""
    gains = np.ones_like(variances)
    if standardise:
        gains /= np.sqrt(variances + _SHRINKAGE * variances.mean() + _EPSILON**2)
    return np.asarray(gains * np.sqrt(total / (variances @ np.square(gains) + _EPSILON)))


def _scale_rows(rows: NDArray[np.float16], centre: Floats, gains: Floats) -> Floats:
    """Centre and scale ``rows``, imputing the mean for NaN."""
    scaled = (rows - centre) * gains
    scaled[np.isnan(scaled)] = 0
    return np.asarray(scaled)


def _select_row_widths(descriptions: Sequence[ImageDescriptors]) -> dict[str, int]:
    """Return the row width of each extractor that has ``_MIN_ROW_COVERAGE``."""
    counts = Counter(
        (descriptor_type, len(record) // ROW_DTYPE.itemsize)
        for records in map(get_records, descriptions)
        for descriptor_type, record in records.items()
        if descriptor_type != DESCRIPTION_TYPE
    )
    min_count = _MIN_ROW_COVERAGE * len(descriptions)
    return dict(sorted(row for row in counts if counts[row] >= min_count))


def _hash_descriptors(descriptors: ImageDescriptors) -> bytes:
    return hashlib.sha256(b"".join(get_records(descriptors).values())).digest()


def _project_rows(projections: Iterable[Projection], rows: NDArray[Any]) -> Floats:
    rows = _cast_to_float32(rows)
    return np.hstack([projection.project_rows(rows) for projection in projections])


def _cast_to_float32(values: NDArray[np.float16]) -> Floats:
    """Cast finite float16 ``values`` by bit operations, four times as fast as ``astype``.

    >>> _cast_to_float32(np.float16([-1.5, 0, 2**-24, 65504])).tolist() == [-1.5, 0, 2**-24, 65504]
    True
    """
    bits = values.view(np.int16).astype(np.int32).view(np.uint32)
    bits <<= 13
    bits &= 0x8FFF_FFFF
    floats = bits.view(np.float32)
    floats *= 2.0**112  # The difference between the exponents' biases.
    return floats


def _fit_codebooks(
    descriptions: Sequence[ImageDescriptors], spaces: Sequence[str]
) -> tuple[dict[str, Codebook], float]:
    """Return a codebook for each of ``spaces``, and the collection's uprightness."""
    # Labels may alternate periodically in ``descriptions``; a golden-ratio stride cannot alias.
    order = np.argsort(np.arange(len(descriptions)) * 0.618034 % 1).tolist()
    sample = (descriptions[index] for index in order[:_CODEBOOK_IMAGE_COUNT])
    batches = [blocks.read_batch(batch)["cells"] for _, batch in blocks.batch_by_grid(sample)]
    step = -(-sum(batch.size for batch in batches) // _CODEBOOK_CELL_COUNT)
    layouts = []
    points: dict[str, list[Floats]] = {name: [] for name in spaces}
    for cells in map(Cells.from_records, batches):
        layouts.append(blocks.compute_edge_layouts(cells))
        image_indices, cell_indices = np.indices(cells.colour.shape[:2])
        # Successive images contribute different grid positions.
        is_sampled = (cell_indices + image_indices + len(layouts)) % step == 0
        for name in spaces:
            points[name].append(FEATURE_SPACES[name](cells)[is_sampled])
    codebooks = {name: blocks.fit_codebook(np.concatenate(points.pop(name))) for name in spaces}
    return codebooks, blocks.estimate_uprightness(np.concatenate(layouts))


def _multiply_inplace(rows: Floats, matrix: Floats) -> Floats:
    """Compute ``rows @ matrix`` in the memory of ``rows``. The product must not be wider."""
    for chunk in _split_range(0, len(rows)):
        rows[chunk, : matrix.shape[1]] = rows[chunk] @ matrix
    return rows[:, : matrix.shape[1]]


def _orthonormalise_columns(columns: Any) -> Floats:
    """Return an orthonormal basis of ``columns``, in half the time and memory of QR."""
    columns = columns.astype(np.float64)
    eigenvalues, transform = np.linalg.eigh(columns.T @ columns)
    transform /= np.sqrt(np.maximum(eigenvalues, 1e-13 * eigenvalues[-1] + 1e-30))
    return np.asarray(columns @ transform, np.float32)


def _fit_projection(
    features: NDArray[Any], span: slice, dimension: int, clusterability: float | None = None
) -> Projection:
    """Fit PCA to ``features[:, span]`` by subspace iteration, padded with zeros to ``dimension``.

    With ``clusterability``, the axes are composed with :func:`fit_diffusion_map`.
    """
    rows = features[:, span]
    chunks = _split_range(0, rows.shape[1])
    subspace = rows[: dimension + 16].astype(np.float32)
    for _ in range(2):
        products = (_cast_to_float32(rows[:, chunk]) @ subspace[:, chunk].T for chunk in chunks)
        basis = _orthonormalise_columns(sum(products))
        for chunk in chunks:
            subspace[:, chunk] = basis.T @ _cast_to_float32(rows[:, chunk])
    variances, coefficients = compute_principal_axes(subspace.T, dimension)
    axes = _multiply_inplace(subspace.T, (coefficients / np.sqrt(variances)).astype(np.float32))
    if clusterability is not None:
        products = (_cast_to_float32(rows[:, chunk]) @ axes[chunk] for chunk in chunks)
        vectors = np.asarray(sum(products))
        del basis
        release_caches()  # With a backbone, this is the peak memory of an indexing run.
        mapping = fit_diffusion_map(vectors, clusterability)
        release_caches()
        axes = _multiply_inplace(axes, mapping)
    if (missing_count := dimension - axes.shape[1]) > axes.shape[1]:
        # A small sample spans few dimensions. Random axes preserve the norm of a query's residual,
        # without which the query would seem nearly identical to one of the images.
        noise = np.random.default_rng(0).standard_normal((len(axes), missing_count), np.float32)
        axes = np.hstack([axes, (noise - axes @ (axes.T @ noise)) / missing_count**0.5])
    peaks = np.maximum(axes.max(axis=0), -axes.min(axis=0))
    axes *= 127 / peaks
    levels, scales = np.zeros((rows.shape[1], dimension), np.int8), np.zeros(dimension, np.float32)
    levels[:, : len(peaks)] = np.rint(axes, out=axes)
    scales[: len(peaks)] = peaks / 127
    return Projection(span.start, levels, scales)
