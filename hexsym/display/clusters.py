"""Clustering plots: PCA projection, convergence, silhouette scores and example images."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.classification.clustering import Clustering
from hexsym.display.drawing import MUTED_COLOUR, TEXT_COLOUR, Cell, sheet, stack_images
from hexsym.display.plots import Axes, Series, line_plot, scatter_plot
from hexsym.images.palette import Colour, get_class_colour
from hexsym.images.picture import read_picture
from hexsym.learning.cluster_selection import Grouping
from hexsym.learning.distances import subsample_indices

_MAX_PLOTTED_POINTS = 4000
_IMAGES_PER_CLUSTER, _THUMBNAIL_SIZE = 10, 104
_MAX_DRAWN_CLUSTERS = 24
"""Number of clusters for which example images are drawn."""


def draw_grouping(grouping: Grouping) -> Image.Image:
    """Plot the samples' PCA projection beside the convergence and silhouette curves."""
    diagnostics = stack_images([line_plot(*plot) for plot in iterate_diagnostic_plots(grouping)])
    return stack_images([scatter_plot(*build_pca_plot(grouping)), diagnostics], horizontal=True)


def iterate_diagnostic_plots(grouping: Grouping) -> Iterator[tuple[list[Series], Axes]]:
    """Yield the cost per iteration and, if several cluster counts were tried, their silhouettes."""
    size = (400, 250)
    costs = Series("", np.arange(len(grouping.costs)), grouping.costs)
    yield [costs], Axes(title="Convergence", x_label="iteration", y_label="cost", size=size)
    if len(silhouettes := grouping.silhouettes) > 1:
        cluster_count = len(grouping.prototypes)
        series = [
            Series("", list(silhouettes), list(silhouettes.values())),
            Series("", [cluster_count], [silhouettes[cluster_count]], TEXT_COLOUR, "diamond"),
        ]
        yield series, Axes(title="Silhouette", x_label="clusters", y_label="score", size=size)


def draw_clustering(clustering: Clustering) -> Image.Image:
    """Draw :func:`draw_grouping` above example images of each cluster and of the outliers."""
    panels = [draw_grouping(clustering.grouping)]
    for name, rows, cluster_colour in _iterate_groups(clustering.grouping, _MAX_DRAWN_CLUSTERS):
        cells, title = [], f"{name} ({len(rows):,})"
        for row in rows[:_IMAGES_PER_CLUSTER]:
            pixels = read_picture(clustering.images[row], side=_THUMBNAIL_SIZE).pixels
            cells.append(Cell(pixels, [os.path.basename(clustering.name(row))], cluster_colour))
        panels.append(sheet(cells, columns=_IMAGES_PER_CLUSTER, side=_THUMBNAIL_SIZE, title=title))
    return stack_images(panels)


def _iterate_groups(
    grouping: Grouping, max_cluster_count: int | None = None
) -> Iterator[tuple[str, NDArray[np.intp], Colour]]:
    """Yield (name, row indices, colour) of each cluster, the ambiguous samples and the outliers."""
    for cluster in range(len(grouping.prototypes))[:max_cluster_count]:
        yield f"Cluster {cluster}", grouping.members(cluster), get_class_colour(cluster)
    if grouping.between.any():
        yield "Between clusters", np.flatnonzero(grouping.between), MUTED_COLOUR
    if grouping.outliers.any():
        yield "Outliers", np.flatnonzero(grouping.outliers), TEXT_COLOUR


def build_pca_plot(grouping: Grouping) -> tuple[list[Series], Axes]:
    """Project the samples and prototypes onto the samples' first two principal components."""
    plotted_rows = subsample_indices(len(grouping.points), _MAX_PLOTTED_POINTS)
    centre = grouping.points.mean(axis=0)
    components = np.linalg.svd(grouping.points[plotted_rows] - centre, full_matrices=False)[2][:2]
    projection = np.pad(components, [(0, 2 - len(components)), (0, 0)])
    markers: dict[Colour, Any] = {MUTED_COLOUR: "ring", TEXT_COLOUR: "cross"}
    series = []
    for name, rows, cluster_colour in _iterate_groups(grouping):
        x, y = projection @ (grouping.points[rows[np.isin(rows, plotted_rows)]] - centre).T
        series.append(Series(name, x, y, cluster_colour, markers.get(cluster_colour, "dot")))
    x, y = projection @ (grouping.prototypes - centre).T
    series.append(Series("Prototypes", x, y, TEXT_COLOUR, "diamond"))
    axes = Axes(title="Clusters", x_label="component 1", y_label="component 2", size=(620, 500))
    return series, axes
