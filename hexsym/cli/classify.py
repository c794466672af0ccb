"""``hexsym classify``: predicts the class of each image, with its uncertainty."""

import argparse
from collections import deque

from hexsym.classification.inference import Classification, classify
from hexsym.classification.model import Model
from hexsym.cli import frames, options
from hexsym.cli.console import Console, escape_unprintable, format_box, format_count
from hexsym.cli.train import format_location
from hexsym.images.frames import format_frame_name

EXAMPLE = """
hexsym classify frames/ --model surfaces.h5
find frames -name '*.png' | hexsym classify - --model good.h5 --tiles --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    frames.add_frame_sources(parser)
    options.add_model(parser)
    options.add_as_is(parser)
    parser.add_argument(
        "--tiles", action="store_true", help="also classify each tile, and report the most novel"
    )
    options.add_box(parser, "classify only this part of each image")
    options.add_count(
        parser,
        "--nearest",
        "list the training images in the N nearest clusters (--method paper models)",
        default=0,
    )
    frames.add_frame_limit(parser)
    options.add_json(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    paths = frames.get_frame_source(args, console)
    model, job = Model.load(args.model), console.job
    model = model.drop_scene_format() if args.as_is else model
    results = classify(paths, model, box=args.box, tiles=args.tiles, nearest=args.nearest, job=job)
    results = frames.limit_results(results, args)
    # Rows are streamed, so the column width comes from the model's labels.
    label_width = max(len(escape_unprintable(label)) for label in ("label", *model.labels))
    header = f"{'label':{label_width}}  belief  plausibility  novelty  path"
    printed = console.stream_results(
        results, lambda result: _print_result(result, label_width, console), header
    )
    if args.html:
        from hexsym.display import report_labels

        report_labels(printed, args.html, box=args.box, job=job)
    else:
        deque(printed, maxlen=0)


def _print_result(result: Classification, label_width: int, console: Console) -> None:
    if console.args.json:
        console.print_json(result.to_dict())
        return
    alternatives = f"  (or {', '.join(result.candidates[1:])})" if result.candidates[1:] else ""
    console.print_line(
        f"{escape_unprintable(result.label):{label_width}}  {result.belief:6.3f}  "
        f"{result.plausibility:12.3f}  {result.novelty:7.2f}  "
        f"{format_frame_name(result.path, result.frame)}"
        f"{'  (unknown)' if result.unknown else alternatives}"
    )
    if tiles := result.tiles:
        counts = ", ".join(f"{count:,} {label}" for label, count in tiles.counts.items() if count)
        total = format_count(sum(tiles.counts.values()), "tile")
        console.print_line(
            f"  {total}: {counts}; {tiles.unknown:,} unknown; "
            f"the most novel is {format_box(tiles.box)} ({tiles.most_novel.novelty:.2f})"
        )
    for cluster in result.nearest:
        console.print_line(f"  cluster of {cluster.label}:")
        for member in cluster.members:
            console.print_line(f"    {format_location(*member)}")
