"""Unsupervised clustering of images by texture and colour."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hexsym.features.descriptor import Descriptor, choose_descriptor, subsample_sources
from hexsym.features.extractor import Rows
from hexsym.features.statistics import RESOLUTION
from hexsym.features.tiling import (
    ImageFeatures,
    Windows,
    describe_images,
    iterate_rows,
    iterate_sources,
)
from hexsym.features.whole_image import add_backbone, describe_whole_images
from hexsym.images.source import Source, get_source_name, get_source_paths
from hexsym.learning.cluster_selection import Grouping, check_clustering_options, cluster_table
from hexsym.learning.distances import compute_directions, subsample_indices
from hexsym.learning.metric import compute_principal_axes, learn_metric
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_SAMPLE_SIZE = 400
"""Number of images from which the metric is learned."""
_WINDOWS_PER_IMAGE = 4
"""Number of windows of each image that are used for the metric."""
_MIN_WINDOW_SIZE = 16
_COMPONENT_COUNT = 16
_CANDIDATE_WEIGHTS = ((0.3, 0.4, 0.3), (0, 0.15, 0.85))
"""Weights of the classical statistics, and of a backbone's middle layers and head."""
_SILHOUETTE_MARGIN = 0.1
"""Margin by which the classical statistics alone must win: fewer columns inflate the silhouette."""
_MIN_SILHOUETTE = 0.25
"""Partitioning a single cluster gives a mean silhouette below this."""


@dataclass(frozen=True, repr=False)
class Clustering:
    """The result of :func:`cluster`.

    Attributes:
        images: The readable images, in input order.
        places: The index of each among all input images.
        grouping: Their clusters, with one row per image.
    """

    images: Sequence[Source]
    places: Sequence[int]
    grouping: Grouping

    def __repr__(self) -> str:
        return f"<Clustering of {len(self.images)} images in {len(self.grouping.prototypes)}>"

    def name(self, row: int) -> str:
        """Return an image's path, or its input index if it has none."""
        image = self.images[row]
        return get_source_name(image) if get_source_paths(image) else f"[{self.places[row]}]"

    def to_dicts(self) -> Iterator[dict[str, Any]]:
        """Yield the object that ``cluster --json`` prints for each image."""
        grouping = self.grouping
        for row, label in enumerate(grouping.labels):
            memberships = grouping.memberships[row]
            order = np.argsort(-memberships, kind="stable")
            candidates = order[grouping.candidates[row, order]].tolist()
            yield {
                "path": self.name(row),
                "cluster": int(label),
                "candidates": candidates,
                "outlier": not candidates,
                "membership": float(memberships[label]),
            }


def cluster(
    images: Source | Iterable[Source],
    clusters: int | None = None,
    *,
    algorithm: str = "ecm",
    backbone: FilePath | None = None,
    job: Job | None = None,
) -> Clustering:
    """Cluster a directory, or any files, directories and arrays, by texture and colour.

    The metric is learned from the images: variation within one image gets a low weight. Each image
    is reduced to 16 values. ``clusters`` and ``algorithm`` are as in
    :func:`hexsym.learning.cluster_table`. A ``backbone``, as for :func:`hexsym.train`, adds 32
    values, with the weight that maximises the silhouette.

    >>> from hexsym.images.samples import texture
    >>> images = [texture(name, seed) for name in ("brick", "wood") for seed in range(5)]
    >>> labels = cluster(images).grouping.labels
    >>> (labels == labels[0]).astype(int)
    array([1, 1, 1, 1, 1, 0, 0, 0, 0, 0])
    """
    check_clustering_options(clusters, algorithm)
    job = job or Job()
    sources = list(iterate_sources(images, job))
    if len(sources) < (min_count := max(clusters or 0, 2)):
        raise BadInputError(f"too few images to cluster: got {len(sources)}, need {min_count}")
    with job.budget():
        descriptor = choose_descriptor(subsample_sources(sources))
        if backbone is not None:
            descriptor = add_backbone(descriptor, backbone, subsample_sources(sources))
    extract_features = functools.partial(_extract_features, descriptor, job)

    unread = dict(enumerate(sources))
    sample_indices = subsample_indices(len(sources), _SAMPLE_SIZE).tolist()
    sample = dict(extract_features({index: unread.pop(index) for index in sample_indices}))
    if not sample:
        raise BadInputError("none of the images can be used")
    projections = _fit_projections(descriptor, list(sample.values()))
    points = {
        index: [projection.project(image.row) for projection in projections]
        for index, image in itertools.chain(sample.items(), extract_features(unread))
    }
    indices = sorted(points)
    # Within a class, the direction from the mean varies less than the distance does.
    blocks = zip(*map(points.pop, indices), strict=True)
    tables = [compute_directions(np.stack(block)) for block in blocks]

    def cluster_weighted(weights: Sequence[float]) -> Grouping:
        parts = [tables[index] * weight**0.5 for index, weight in enumerate(weights) if weight]
        return cluster_table(np.hstack(parts), clusters, algorithm=algorithm, standardise=False)

    grouping = cluster_weighted([1])
    if backbone is not None:
        mixed = max(map(cluster_weighted, _CANDIDATE_WEIGHTS), key=_get_best_silhouette)
        if _get_best_silhouette(grouping) <= _get_best_silhouette(mixed) + _SILHOUETTE_MARGIN:
            grouping = mixed
    if len(grouping.prototypes) > 1 and _get_best_silhouette(grouping) < _MIN_SILHOUETTE:
        job.note("The clusters are poorly separated: these images may all belong to one class.")
    return Clustering([sources[index] for index in indices], indices, grouping)


def _get_best_silhouette(grouping: Grouping) -> float:
    return max(grouping.silhouettes.values())


class _ImageFeatures(NamedTuple):
    """An image's feature row, and the classical features of a few of its windows."""

    row: Rows
    windows: Rows


class _Projection:
    """Projects scaled columns onto their leading principal components."""

    def __init__(self, columns: slice, scale: Callable[[Rows], Rows], sample: Rows) -> None:
        self._columns, self._scale = columns, scale
        points = scale(sample[:, columns])
        self._centre = points.mean(axis=0)
        self._axes = compute_principal_axes(points - self._centre, _COMPONENT_COUNT)[1]
        if not self._axes.size:  # All images are identical.
            self._axes = np.zeros((len(self._centre), 1), np.float32)

    def project(self, row: Rows) -> Rows:
        return np.asarray((self._scale(row[None, self._columns])[0] - self._centre) @ self._axes)


def _fit_projections(descriptor: Descriptor, sample: list[_ImageFeatures]) -> list[_Projection]:
    """Fit projections of the classical statistics, and of a backbone's middle layers and head."""
    rows, windows = np.stack([image.row for image in sample]), [image.windows for image in sample]
    image_indices = np.repeat(np.arange(len(windows)), list(map(len, windows)))
    metric = learn_metric(np.concatenate(windows), image_indices, resolution=RESOLUTION)
    classical = slice(len(metric.centre))
    projections = [_Projection(classical, metric.transform, rows)]
    if descriptor.added:
        middle_count = descriptor.spaces[-1].start - _count_classical_columns(descriptor)
        middle = slice(classical.stop, classical.stop + middle_count)
        scale = rows[:, middle].std(axis=0) + np.float32(RESOLUTION)
        projections.append(_Projection(middle, lambda part: part / scale, rows))
        projections.append(_Projection(slice(middle.stop, None), np.asarray, rows))
    return projections


def _count_classical_columns(descriptor: Descriptor) -> int:
    return replace(descriptor, added=()).columns


def _extract_features(
    descriptor: Descriptor, job: Job, sources: dict[int, Source]
) -> Iterator[tuple[int, _ImageFeatures]]:
    """Yield each image's index and features. Classical windows have half the default size."""
    height, width = (max(-(-side // 2), min(side, _MIN_WINDOW_SIZE)) for side in descriptor.window)
    halved = replace(descriptor, window=(height, width), added=())
    row_length = halved.columns + descriptor.columns - _count_classical_columns(descriptor)
    items = [(source, index) for index, source in sources.items()]
    extract_batch = functools.partial(_extract_batch, halved, descriptor)
    for (_, index), values in iterate_rows(extract_batch, items, job):
        window_rows = values[row_length:].reshape(-1, halved.columns)
        yield index, _ImageFeatures(values[:row_length], window_rows)


def _extract_batch(
    halved: Descriptor, descriptor: Descriptor, batch: list[tuple[Source, int]]
) -> list[ImageFeatures | BadFileError]:
    """Return each image's classical row, backbone row and window rows, concatenated."""
    sources = [source for source, _ in batch]
    window_rows: defaultdict[int, list[Rows]] = defaultdict(list)

    def record_windows(windows: Windows, rows: Rows) -> None:
        recorded = window_rows[windows.image_index]
        recorded.extend(rows[: _WINDOWS_PER_IMAGE - len(recorded)].copy())

    added_count = descriptor.columns - _count_classical_columns(descriptor)
    results = learned = describe_images(halved, sources, on_windows=record_windows)
    if added_count:
        learned = describe_whole_images(descriptor, sources, classical=False)
    for index, (classical, backbone) in enumerate(zip(results, learned, strict=True)):
        if isinstance(classical, BadFileError) or isinstance(backbone, BadFileError):
            results[index] = classical if isinstance(classical, BadFileError) else backbone
        else:
            added = backbone.row[len(backbone.row) - added_count :]
            row = np.concatenate([classical.row, added, *window_rows[index]])
            results[index] = replace(classical, row=row)
    return results
