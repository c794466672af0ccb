"""``hexsym map``: writes a semantic segmentation or a similarity map of each raster."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.images.source import BandFiles, get_source_name
from hexsym.learning.accuracy import format_percentage
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.memory import release_caches
from hexsym.runtime.outputs import check_not_input
from hexsym.segmentation.map_writer import (
    CLASS_SIDECARS,
    CLUSTER_SIDECARS,
    TextureMap,
    get_sidecar_paths,
    list_image_stems,
)

EXAMPLE = """
hexsym map scene.tif --model cover.h5 --out cover.tif --overlay cover.jpg
hexsym map micrographs/ --model phases.h5 --out maps/ --objects particles.csv
hexsym map scene.tif --clusters 5 --out clusters.tif
hexsym map scene.tif --like 400,120,96,96 --stride 16 --out alike.tif
"""


class _Task(NamedTuple):
    """An image and the paths of its outputs."""

    image: str | BandFiles
    out: str
    overlay: str | None
    vector: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image",
        nargs="+",
        metavar="IMAGE",
        help="a raster of any size, one file per band, or a directory of images",
    )
    options.add_model(parser, required=False)
    options.add_count(parser, "--clusters", "segment into N clusters, without a model")
    options.add_box(
        parser, "map the similarity of each tile to this area, without a model", "--like"
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="the map: .png, .tif or .h5; for a directory of images, a directory",
    )
    parser.add_argument(
        "--overlay", metavar="PATH", help="draw the map over the image, with a legend"
    )
    parser.add_argument(
        "--vector", metavar="PATH", help="write the regions as polygons: .gpkg or .geojson"
    )
    parser.add_argument(
        "--objects", metavar="FILE", help="write a CSV table of each class's connected objects"
    )
    parser.add_argument(
        "--colour",
        action="append",
        type=_parse_class_colour,
        metavar="CLASS=COLOUR",
        help="a class's colour, such as water=navy or 2=#f08e20; repeatable",
    )
    options.add_count(parser, "--tile", "tile size in pixels (default: as trained)")
    options.add_count(
        parser, "--stride", "cell size (default: 1 for a pixel classifier, else --tile)"
    )
    options.add_as_is(parser)
    options.add_bands(parser)
    options.add_json(parser)
    options.add_job(parser)


def _parse_class_colour(text: str) -> tuple[str, str]:
    label, separator, colour = text.rpartition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected CLASS=COLOUR, got {text!r}")
    return label, colour


def build_scene_source(paths: Sequence[str]) -> str | BandFiles:
    """Return the image source for one multi-band file, or for one file per band."""
    return BandFiles(paths) if paths[1:] else paths[0]


def run(args: argparse.Namespace, console: Console) -> None:
    is_directory = any(map(os.path.isdir, args.image))
    _validate_options(args, is_directory)
    compute_map, job = _make_map_function(args, console), console.job
    if is_directory:
        tasks = _list_directory_tasks(args, console)
    else:
        tasks = [_Task(build_scene_source(args.image), args.out, args.overlay, args.vector)]
    for task in tasks:
        _validate_outputs(task, args)
    with contextlib.ExitStack() as stack:
        if args.objects:
            from hexsym.segmentation.objects import write_object_table

            add_objects = stack.enter_context(write_object_table(args.objects))
        for task in job.track(tasks, "Images" if is_directory else ""):
            try:
                result = compute_map(task.image, out=task.out)
            except BadFileError as error:
                if not is_directory:
                    raise
                job.problem(error)
                continue
            summary = _summarise_map(task, result, args)
            with job.budget():
                _write_derived_files(task, result, args)
                if args.objects:
                    summary["objects"] = add_objects(summary["path"], task.out, result)
            if args.json:
                console.print_json(summary)
            elif not args.quiet:
                _print_summary(summary, result, console)
            del result  # Its preview would add to the next image's peak memory.
            release_caches()


def _validate_options(args: argparse.Namespace, is_directory: bool) -> None:
    if [args.model, args.clusters, args.like].count(None) != 2:
        raise BadInputError("expected either --model, --clusters or --like")
    if args.clusters and args.stride:
        raise BadInputError("--clusters maps every pixel, so it cannot be combined with --stride")
    if args.bands and not args.clusters:
        raise BadInputError("--bands needs --clusters; a model uses the bands it was trained on")
    if is_directory and (args.image[1:] or args.model is None):
        raise BadInputError("a directory must be the only IMAGE, and needs --model")
    for name in "objects", "vector", "colour":
        if getattr(args, name) and args.like:
            raise BadInputError(f"--{name} needs classes, so it cannot be combined with --like")
    is_hdf5 = not is_directory and not get_sidecar_paths(args.out)
    if is_hdf5 and (args.objects or args.vector):
        raise BadInputError(f"--objects and --vector need a .tif or .png map, not {args.out}")


def _make_map_function(args: argparse.Namespace, console: Console) -> Callable[..., TextureMap]:
    settings = {"tile": args.tile, "job": console.job}
    if args.like:
        from hexsym.segmentation.similarity_map import map_likeness

        return functools.partial(map_likeness, like=args.like, stride=args.stride, **settings)
    settings["colours"] = dict(args.colour or ())
    if args.clusters:
        from hexsym.classification.cluster_maps import map_clusters

        return functools.partial(map_clusters, clusters=args.clusters, bands=args.bands, **settings)
    from hexsym.classification.maps import map_classes
    from hexsym.classification.model import Model

    model = Model.load(args.model)
    model = model.drop_scene_format() if args.as_is else model
    return functools.partial(map_classes, model=model, stride=args.stride, **settings)


def _list_directory_tasks(args: argparse.Namespace, console: Console) -> list[_Task]:
    """Return a task for each image of the directory, and create the output directories."""
    directories = {".tif": args.out, ".jpg": args.overlay, ".geojson": args.vector}
    given = [directory for directory in directories.values() if directory]
    for directory in given:
        if os.path.isfile(directory) or _has_file_extension(directory):
            raise BadFileError(directory, "expected a directory, since IMAGE is a directory")
    tasks = []
    for path, stem in list_image_stems(args.image[0], given, console.job).items():
        for directory in given:
            os.makedirs(os.path.dirname(os.path.join(directory, stem)), exist_ok=True)
        paths = (root and os.path.join(root, stem + suffix) for suffix, root in directories.items())
        tasks.append(_Task(path, *paths))
    sidecars = {path for task in tasks for path in get_sidecar_paths(task.out).values()}
    if task := next((task for task in tasks if task.out in sidecars), None):
        raise BadFileError(
            task.out, "would be both a map and another map's layer; rename its image"
        )
    return tasks


def _has_file_extension(path: str) -> bool:
    extensions = ".tif", ".tiff", ".png", ".jpg", ".h5", ".gpkg", ".geojson"
    return path.lower().endswith(extensions) and not os.path.isdir(path)


def _get_sidecars(task: _Task, args: argparse.Namespace) -> dict[str, str]:
    names = CLUSTER_SIDECARS if args.clusters else CLASS_SIDECARS
    return {} if args.like else get_sidecar_paths(task.out, names)


def _validate_outputs(task: _Task, args: argparse.Namespace) -> None:
    paths = [task.out, *_get_sidecars(task, args).values()]
    for flag, path in ("overlay", task.overlay), ("vector", task.vector), ("objects", args.objects):
        if path and os.path.realpath(path) in map(os.path.realpath, paths):
            raise BadFileError(path, f"is also the map; choose another --{flag}")
        paths += [path] if path else []
    for path in paths:
        check_not_input(path, [*args.image, args.model])
    if task.overlay:
        from hexsym.display.drawing import validate_picture_path

        validate_picture_path(task.overlay)
    if task.vector:
        from hexsym.segmentation.polygons import validate_vector_path

        validate_vector_path(task.vector)


def _write_derived_files(task: _Task, result: TextureMap, args: argparse.Namespace) -> None:
    if task.overlay:
        from hexsym.display.drawing import save_picture
        from hexsym.display.overlays import draw_overlay

        save_picture(draw_overlay(task.image, result, outline=args.like), task.overlay)
    if task.vector and result.legend:
        from hexsym.segmentation.polygons import write_polygons

        geotags = result.grid.compute_map_geotags()
        write_polygons(task.out, task.vector, result.legend.names, geotags)


def _summarise_map(task: _Task, result: TextureMap, args: argparse.Namespace) -> dict[str, Any]:
    """Return the object that ``--json`` prints."""
    height, width = result.grid.shape
    summary: dict[str, Any] = {"path": get_source_name(task.image), "out": task.out}
    summary |= {"width": width, "height": height, "empty": result.empty}
    if legend := result.legend:
        names = "counts", "fractions", "hectares", "unknown", "unknown_counts"
        summary |= {name: getattr(result, name) for name in names}
        summary["values"] = dict(zip(legend.labels, legend.values, strict=True))
        summary["beside"] = _get_sidecars(task, args)
    return summary


def _print_summary(summary: dict[str, Any], result: TextureMap, console: Console) -> None:
    text = f"Mapped {summary['width']:,} x {summary['height']:,} {result.unit}s"
    if result.legend:
        columns = {
            "value": summary["values"],
            "label": {label: label for label in result.labels},
            f"{result.unit}s": result.counts,
            "fraction": result.fractions,
            "hectares": result.hectares,
            "unknown": result.unknown_counts,
            "objects": summary.get("objects"),
        }
        columns = {name: column for name, column in columns.items() if column}
        labels = sorted(result.labels, key=summary["values"].get)
        rows = ([column[label] for column in columns.values()] for label in labels)
        console.print_table(rows, list(columns))
        fraction = result.unknown / max(sum(result.counts.values()), 1)
        text += f", {result.unknown:,} ({format_percentage(fraction)}) unknown"
    text += f", {result.empty:,} without data" if result.empty else ""
    console.print_line(f"{text}: {summary['out']}")
    if sidecars := summary.get("beside"):
        console.print_line(f"Other layers: {', '.join(sidecars.values())}")
