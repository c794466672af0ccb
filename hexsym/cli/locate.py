"""``hexsym locate``: finds the source image of a crop or edited copy, and its position."""

import argparse
from collections import deque

from hexsym.cli import options
from hexsym.cli.console import Console, format_box
from hexsym.cli.results import ResultPrinter
from hexsym.retrieval.localization.locator import Located, locate_files

EXAMPLE = """
hexsym locate crop.jpg --index photos.index
hexsym locate screenshot.png --box 330,90,840,560 --index photos.index --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_index(parser)
    options.add_count(parser, "-k", "maximum number of sources (default: 10)", default=10)
    options.add_box(parser, "locate only this part of each query")
    options.add_filters(parser)
    options.add_result_formats(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    paths, job = console.expand_paths(args.paths), console.job
    filter, printer = options.make_filter(args), ResultPrinter(console)
    results = locate_files(
        paths, args.index, box=args.box, k=args.k, filter=filter, root=args.root, job=job
    )
    printed = console.stream_results(results, lambda result: _print_result(*result, printer))
    if args.html:
        from hexsym.display import report_locations

        report_locations(printed, args.html, box=args.box, index=args.index, job=job)
    else:
        deque(printed, maxlen=0)


def _print_result(query: str, result: Located, printer: ResultPrinter) -> None:
    rows = [
        {
            "score": match.score,
            "box": format_box(match.box),
            "scale": match.scale,
            "rotation": round(match.turn),
            "mirrored": "yes" if match.mirrored else "no",
            "date": match.image.date and match.image.date[:10],
            "camera": match.image.camera,
            "source": path,
        }
        for match in result.results
        for path in match.image.paths
    ]
    title = f"{query}:" if rows else f"{query}: {result.obstacle or 'no source in the index'}"
    printer.print_result(query, result, title, rows)
