"""Colour segmentation of a lattice, and the area, colour, shape and texture of its regions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.lattice import ROUNDING_TOLERANCE, Lattice
from hexsym.learning.distances import compute_squared_norms, sum_by_label
from hexsym.learning.kmeans import fit_kmeans, fit_kmeans_batch
from hexsym.runtime.errors import BadInputError

OUTSIDE = -1
"""The label of a cell outside the image."""
_MAX_MERGE_REGIONS = 500
"""The maximum number of regions that enter pairwise merging."""
ENERGY_NOISE_FLOOR = 1e-5
"""The Gabor energy of rounding error, for an image with values from 0 to 1."""
_SHAPE_THRESHOLD = 0.1
"""Cells below this fraction of a scale's maximum energy do not contribute to the shape feature."""


def segment(
    colours: NDArray[Any],
    lattice: Lattice,
    *,
    clusters: int = 6,
    min_area: float = 0.01,
    max_regions: int | None = None,
    seeds: NDArray[np.intp] | None = None,
) -> NDArray[np.intp]:
    """Segment by k-means on the colours, connected components, and region merging.

    Args:
        colours: (..., channels, cells), in a space where Euclidean distance is meaningful.
            Small images are segmented many times faster as a stack.
        clusters: The maximum number of k-means clusters.
        min_area: Regions below this fraction of the image join the neighbour nearest in colour.
        max_regions: If given, adjacent regions are merged down to this number, starting with
            small, similar regions that have a weak boundary.
        seeds: Cells whose colours initialise k-means, if enough are distinct. Shared by a stack.

    Returns:
        (..., cells): region labels in descending order of area, or ``OUTSIDE``.

    >>> from hexsym.hexagonal.lattice import square_lattice
    >>> segment(np.array([[9.0, 0, 0, 0, 9, 9]]), square_lattice(1, 6))
    array([2, 0, 0, 0, 1, 1])
    """
    if colours.ndim < 2 or colours.shape[-1] != len(lattice) or not colours.size:
        raise BadInputError(f"expected (channels, {len(lattice)}) colours, got {colours.shape}")
    if max_regions is not None:
        if max_regions < 1:
            raise BadInputError(f"expected at least 1 region, got {max_regions}")
        min_area = max(min_area, 1 / _MAX_MERGE_REGIONS)
    inside, stack = lattice.inside, colours.reshape(-1, *colours.shape[-2:]).mT
    images = np.asarray(stack.compress(inside, axis=1), np.float32)
    initialisation: int | NDArray[Any] = clusters
    if seeds is not None and len(seeds):
        seed_colours = np.concatenate(stack[:, seeds], dtype=np.float32)
        seed_centres = fit_kmeans(seed_colours, clusters).centres
        initialisation = seed_centres if len(seed_centres) == clusters else clusters
    _, cluster_labels = fit_kmeans_batch(images, initialisation, max_iter=10, tol=0.02)
    # k-means is scale-invariant, so it would cluster the rounding noise of a constant image.
    ranges = np.abs(images - images[:, :1]).max(axis=(1, 2))
    cluster_labels[ranges <= ROUNDING_TOLERANCE * np.abs(images[:, 0]).max(axis=1)] = 0

    # All images form one graph, with no edges between images.
    cell_count, points = images.shape[1], np.concatenate(images)
    image_offsets = np.arange(0, len(points), cell_count)[:, None]
    edges = (lattice.links[:, None] + image_offsets).reshape(2, -1)
    same_cluster = np.equal(*cluster_labels.take(edges))
    inner_edges, boundary_edges = (
        edges.compress(mask, 1) for mask in (same_cluster, ~same_cluster)
    )
    regions = label_graph_components(len(points), *inner_edges)
    regions = _merge_small_regions(points, regions, boundary_edges, min_area * cell_count)

    regions = regions.reshape(-1, cell_count) - regions[::cell_count, None]
    if max_regions is not None and (needs_merging := regions.max(axis=1) >= max_regions).any():
        regions[needs_merging] = _merge_similar_regions(
            images[needs_merging], regions[needs_merging], lattice.links, max_regions
        )

    labels = np.full((len(images), len(lattice)), OUTSIDE)
    for image_labels, image_regions in zip(labels, regions, strict=True):
        area_ranks = (-np.bincount(image_regions)).argsort(kind="stable").argsort()
        image_labels[inside] = area_ranks[image_regions]
    return labels.reshape(*colours.shape[:-2], -1)


def components(values: NDArray[Any], lattice: Lattice) -> NDArray[np.intp]:
    """Label the connected components of equal ``values`` (cells,), in order of their first cells.

    >>> from hexsym.hexagonal.lattice import square_lattice
    >>> components(np.array([5, 5, 7, 5]), square_lattice(1, 4))
    array([0, 0, 1, 2])
    """
    inside_values = values[lattice.inside]
    edges = lattice.links[:, np.equal(*inside_values[lattice.links])]
    labels = np.full(len(lattice), OUTSIDE)
    labels[lattice.inside] = label_graph_components(len(inside_values), *edges)
    return labels


def label_graph_components(
    node_count: int, sources: NDArray[np.intp], targets: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Label the connected components (node_count,) of the graph with edges (sources, targets).

    Hooking and pointer jumping (Shiloach and Vishkin) need few iterations even for long paths.

    >>> label_graph_components(5, np.array([4, 3]), np.array([0, 1]))
    array([0, 1, 2, 1, 0])
    """
    nodes = np.arange(node_count)
    roots = nodes.copy()
    while len(sources):
        np.minimum.at(roots, np.maximum(sources, targets), np.minimum(sources, targets))
        while ((parents := roots[roots]) != roots).any():
            roots = parents[parents]
        sources, targets = roots[sources], roots[targets]
        is_unmerged = sources != targets
        sources, targets = sources[is_unmerged], targets[is_unmerged]
    return np.asarray(np.cumsum(roots == nodes)[roots] - 1)


def _merge_small_regions(
    points: NDArray[Any], regions: NDArray[np.intp], edges: NDArray[np.intp], min_size: float
) -> NDArray[np.intp]:
    """Merge each region under ``min_size`` cells into the neighbour nearest in colour."""
    sources, targets = regions[edges.ravel()], regions[edges[::-1].ravel()]
    while True:
        sizes = np.bincount(regions)
        is_candidate = (sizes[sources] < min_size) & (sources != targets)
        if not is_candidate.any():
            return regions
        sources, targets = sources[is_candidate], targets[is_candidate]
        means = _compute_mean_colours(points, regions, sizes)
        differences = means.take(sources, axis=0) - means.take(targets, axis=0)
        squared_distances = compute_squared_norms(differences)
        min_distances = np.full(len(sizes), np.inf)
        np.minimum.at(min_distances, sources, squared_distances)
        is_nearest = squared_distances == min_distances[sources]
        # Ties resolve to the lowest label: merging with all would bridge two large regions.
        nearest_regions = np.full(len(sizes), len(sizes))
        np.minimum.at(nearest_regions, sources[is_nearest], targets[is_nearest])
        small_regions = np.flatnonzero(nearest_regions < len(sizes))
        merged = label_graph_components(len(sizes), small_regions, nearest_regions[small_regions])
        regions, sources, targets = merged[regions], merged[sources], merged[targets]


def _merge_similar_regions(
    images: NDArray[Any], regions: NDArray[np.intp], links: NDArray[np.intp], max_regions: int
) -> NDArray[np.intp]:
    """In each image, merge the lowest-cost adjacent regions until ``max_regions`` remain.

    The cost is the root of the added squared error (Ward's criterion), times the mean contrast
    along the removed boundary.
    """
    counts, image_indices = regions.max(axis=1) + 1, np.arange(len(images))
    max_count = int(counts.max())
    labels, points = (regions + max_count * image_indices[:, None]).ravel(), np.concatenate(images)
    sizes: NDArray[np.intp] = np.maximum(np.bincount(labels, minlength=len(images) * max_count), 1)
    means = _compute_mean_colours(points, labels, sizes).reshape(len(images), max_count, -1)
    sizes = sizes.reshape(-1, max_count)
    image, link = np.nonzero(regions.take(links[0], axis=1) != regions.take(links[1], axis=1))
    sources, targets = links.take(link, axis=1) + image * regions.shape[1]
    pairs = labels[sources] * max_count + regions.take(targets)
    differences = points.take(sources, axis=0) - points.take(targets, axis=0)
    contrasts = np.sqrt(compute_squared_norms(differences))
    sums = [np.bincount(pairs, weights, sizes.size * max_count) for weights in (None, contrasts)]
    borders: NDArray[Any] = np.stack(sums).reshape(2, -1, max_count, max_count)
    borders += borders.mT.copy()

    def compute_costs(image: NDArray[np.intp], region: NDArray[np.intp]) -> NDArray[np.float64]:
        length, contrast = borders[:, image, region]
        squared_distances = compute_squared_norms(means[image, region][..., None, :] - means[image])
        error = squared_distances / (1 / sizes[image, region][..., None] + 1 / sizes[image])
        costs = np.sqrt(error) * contrast / np.maximum(length, 1)
        return np.asarray(np.where(length > 0, costs, np.inf))

    costs, merges = compute_costs(image_indices[:, None], np.arange(max_count)), []
    for merge_count in range(max_count - max_regions):
        image = image_indices[counts - merge_count > max_regions]
        best_pairs = costs.reshape(len(costs), -1).argmin(axis=1)
        survivor, absorbed = np.divmod(best_pairs[image], max_count)
        merges.append((image * max_count + survivor, image * max_count + absorbed))
        sizes[image, survivor] += sizes[image, absorbed]
        fraction = sizes[image, absorbed, None] / sizes[image, survivor, None]
        means[image, survivor] += (means[image, absorbed] - means[image, survivor]) * fraction
        merged_borders = borders[:, image, survivor] + borders[:, image, absorbed]
        borders[:, image, survivor] = borders.mT[:, image, survivor] = merged_borders
        borders[:, image, survivor, survivor] = borders.mT[:, image, absorbed] = 0
        costs[image, survivor] = costs[image, :, survivor] = compute_costs(image, survivor)
        costs[image, absorbed] = costs[image, :, absorbed] = np.inf
    merged = label_graph_components(sizes.size, *np.concatenate(merges, axis=1))
    merged = merged[labels].reshape(regions.shape)
    return np.asarray(merged - merged[:, :1])


def _compute_mean_colours(
    points: NDArray[Any], regions: NDArray[Any], sizes: NDArray[Any]
) -> NDArray[Any]:
    sums = [np.bincount(regions, channel, len(sizes)) for channel in points.T]
    return np.asarray(np.stack(sums, axis=1) / sizes[:, None])


@dataclass(frozen=True)
class RegionFeatures:
    """The features of an image's regions. The first axis of each array is the region.

    A stack of images adds leading axes; images with fewer regions are padded with zeros.

    Attributes:
        area: Fractions of the image, which sum to 1.
        colour: (regions, channels): the mean.
        shape: (regions, scales, orientations): each scale's distribution of thresholded energy
            over orientations. The scales are reversed, so the paper's bank has coarse ones first.
        texture: (regions, 2, scales, orientations): the energy's means and variances, each divided
            by their maximum, and circularly shifted to put the dominant orientation first.
        dominant: The orientation with the highest energy over all scales.
    """

    area: NDArray[np.float32]
    colour: NDArray[np.float32]
    shape: NDArray[np.float32]
    texture: NDArray[np.float32]
    dominant: NDArray[np.intp]

    @property
    def image_texture(self) -> NDArray[np.float32]:
        """The area-weighted mean texture vector (80 values for 5 × 8 filters)."""
        textures = self.texture.reshape(*self.area.shape, -1)
        return np.asarray((self.area[..., None, :] @ textures)[..., 0, :])


def region_features(
    labels: NDArray[np.intp],
    colours: NDArray[Any],
    energy: NDArray[Any],
    mean_square: NDArray[Any] | None = None,
) -> RegionFeatures:
    """Pool cell features over a label map. For a stack, every argument has leading batch axes.

    Args:
        labels: (cells,): consecutive region labels from 0. A cell with a negative label in any
            image is excluded from the whole stack.
        colours: (channels, cells).
        energy: (cells, scales, orientations): local energy, of an image with values from 0 to 1.
        mean_square: Shaped like ``energy``. If that is a mean over each cell, pass the mean
            squared energy to include the variance within cells.

    >>> energy = np.array([[[0.1, 0.4]], [[0.1, 0.2]]])
    >>> features = region_features(np.array([0, 0]), np.array([[0.2, 0.4]]), energy)
    >>> features.dominant, features.shape
    (array([1]), array([[[0.25, 0.75]]], dtype=float32))
    """
    colours = np.atleast_2d(colours)
    if not labels.shape == energy.shape[:-2] == (*colours.shape[:-2], colours.shape[-1]):
        raise BadInputError(
            "expected labels (cells,), colours (channels, cells) and energy (cells, scales, "
            f"orientations), got {labels.shape}, {colours.shape} and {energy.shape}"
        )
    is_inside = (labels >= 0).reshape(-1, labels.shape[-1]).all(axis=0)
    cells = slice(None) if is_inside.all() else is_inside
    labels, energy = labels[..., cells], np.asarray(energy[..., cells, :, :], np.float32)
    region_count = int(labels.max()) + 1
    sizes = sum_by_label(np.ones((*labels.shape, 1), np.float32), labels, region_count)

    def average_by_region(values: NDArray[Any]) -> NDArray[np.float32]:
        rows = np.asarray(values, np.float32).reshape(*labels.shape, -1)
        sums = sum_by_label(rows, labels, region_count)
        return _divide_or_zero(sums, sizes).reshape(*sizes.shape[:-1], *values.shape[labels.ndim :])

    peaks = energy.max(axis=-3, keepdims=True).max(axis=-1, keepdims=True)
    thresholds = np.maximum(_SHAPE_THRESHOLD * peaks, ENERGY_NOISE_FLOOR)
    thresholds = thresholds.repeat(energy.shape[-1], axis=-1)
    thresholded_means = average_by_region(energy * (energy >= thresholds))[..., ::-1, :]
    means = average_by_region(energy)
    squares = np.square(energy) if mean_square is None else mean_square[..., cells, :, :]
    squares = average_by_region(squares)
    variances = squares - np.square(means)
    variances *= variances > ENERGY_NOISE_FLOOR * squares + ENERGY_NOISE_FLOOR**2
    texture = np.stack([means * (means > ENERGY_NOISE_FLOOR), variances], axis=-3)

    dominant = texture[..., 0, :, :].sum(axis=-2).argmax(axis=-1)
    shifted_orientations = (dominant[..., None] + np.arange(energy.shape[-1])) % energy.shape[-1]
    texture = np.take_along_axis(texture, shifted_orientations[..., None, None, :], axis=-1)
    return RegionFeatures(
        area=_divide_or_zero(sizes, labels.shape[-1])[..., 0],
        colour=average_by_region(colours.mT[..., cells, :]),
        shape=_divide_or_zero(thresholded_means, thresholded_means.sum(axis=-1, keepdims=True)),
        texture=_divide_or_zero(texture, texture.max(axis=(-2, -1), keepdims=True)),
        dominant=dominant,
    )


def _divide_or_zero(numerator: NDArray[np.float32], denominator: Any) -> NDArray[np.float32]:
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.inf).astype(np.float32))
