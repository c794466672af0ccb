"""``hexsym cluster``: groups images by texture, without labels."""

import argparse

from hexsym.classification.clustering import Clustering, cluster
from hexsym.cli import options
from hexsym.cli.console import Console, format_count
from hexsym.images.discovery import find_images
from hexsym.runtime.outputs import check_not_input

EXAMPLE = """
hexsym cluster frames/ --picture clusters.png
hexsym cluster frames/ --clusters 4 --algorithm ifkcn --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_count(parser, "--clusters", "number of clusters (default: the best from 2 to 20)")
    parser.add_argument(
        "--algorithm",
        choices=("ecm", "ifkcn"),
        default="ecm",
        help="evidential c-means, or the fuzzy Kohonen network (default: %(default)s)",
    )
    parser.add_argument("--picture", metavar="FILE", help="plot the clusters and the convergence")
    options.add_backbone(parser)
    options.add_json(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    job = console.job
    paths = list(find_images(console.expand_paths(args.paths), job=job))
    if args.picture:
        from hexsym.display.clusters import draw_clustering
        from hexsym.display.drawing import save_picture, validate_picture_path

        check_not_input(args.picture, paths)
        validate_picture_path(args.picture)
    clustering = cluster(
        paths, args.clusters, algorithm=args.algorithm, backbone=args.backbone, job=job
    )
    if args.picture:
        with job.budget():
            save_picture(draw_clustering(clustering), args.picture)
    if args.json:
        for row in clustering.to_dicts():
            console.print_json(row)
    else:
        _print_clustering(clustering, console)
    if args.html:
        from hexsym.display import report_clusters

        report_clusters(clustering, args.html, job=job)


def _print_clustering(clustering: Clustering, console: Console) -> None:
    rows = list(clustering.to_dicts())
    rows.sort(key=lambda row: (row["outlier"], len(row["candidates"]), row["cluster"]))
    table = [
        ("outlier", "", row["path"])
        if row["outlier"]
        else (" or ".join(map(str, row["candidates"])), row["membership"], row["path"])
        for row in rows
    ]
    console.print_table(table, ("cluster", "membership", "path"))
    grouping = clustering.grouping
    console.print_line(
        f"{format_count(len(rows), 'image')} in "
        f"{format_count(len(grouping.prototypes), 'cluster')}; "
        f"{grouping.between.sum():,} between clusters, "
        f"{format_count(int(grouping.outliers.sum()), 'outlier')}."
    )
