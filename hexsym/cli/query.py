"""``hexsym query``: retrieves the indexed images that best match each query image or text."""

import argparse
from collections import deque

from hexsym.cli import options
from hexsym.cli.console import Console, format_box
from hexsym.cli.results import ResultPrinter
from hexsym.retrieval.search.query import query_files
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Answer
from hexsym.runtime.errors import BadInputError

EXAMPLE = """
hexsym query beach.jpg --index photos.index
hexsym query street.jpg --box 120,80,200,150 --index photos.index -k 20 --json
hexsym query beach.jpg --like dunes.jpg --unlike pool.jpg --index photos.index
hexsym query --text "a dog on a beach" --since 2021 --index photos.index --paths-only
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser, required=False)
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        metavar="WORDS",
        help="search by a description, in an index with --backbone clip (repeatable)",
    )
    options.add_index(parser)
    options.add_count(parser, "-k", "results per query (default: 10)", default=10)
    options.add_box(parser, "search by this part of each query; list the matching regions")
    for flag, polarity in (("--like", "positive"), ("--unlike", "negative")):
        parser.add_argument(
            flag,
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE",
            help=f"{polarity} examples for relevance feedback",
        )
    parser.add_argument(
        "--colour",
        "--color",
        type=options.parse_fraction,
        default=0.5,
        metavar="WEIGHT",
        help="from 0 (only shape and texture) to 1 (only colour; default: 0.5)",
    )
    parser.add_argument(
        "--method",
        choices=("default", "paper"),
        default="default",
        help="paper: the query's category first, then region matching",
    )
    parser.add_argument(
        "--exhaustive", action="store_true", help="rank every image, not only the hash candidates"
    )
    options.add_filters(parser)
    options.add_result_formats(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    if not (args.paths or args.text):
        raise BadInputError("expected a PATH or --text, got neither")
    job, printer = console.job, ResultPrinter(console)
    results = query_files(
        console.expand_paths(args.paths),
        args.index,
        texts=args.text,
        k=args.k,
        box=args.box,
        like=args.like,
        unlike=args.unlike,
        ranking=Ranking(method=args.method, colour=args.colour),
        exhaustive=args.exhaustive,
        filter=options.make_filter(args),
        root=args.root,
        job=job,
    )
    printed = console.stream_results(results, lambda result: _print_result(*result, printer))
    if args.html:
        from hexsym.display import report_matches

        report_matches(printed, args.html, box=args.box, index=args.index, root=args.root, job=job)
    else:
        deque(printed, maxlen=0)


def _print_result(query: str, result: Answer, printer: ResultPrinter) -> None:
    name = " + ".join(filter(None, (query, result.text and f'"{result.text}"')))
    title = f"{name} ({result.category}):" if result.category else f"{name}:"
    rows = [
        {
            "score": match.score,
            "category": match.category,
            "region": match.box and format_box(match.box),
            "date": match.date and match.date[:10],
            "camera": match.camera,
            "image": match.path,
        }
        for match in result.results
    ]
    printer.print_result(query, result, title if rows else f"{name}: no results in the index", rows)
