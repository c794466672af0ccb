"""``hexsym merge``: adds the images of other indexes to an index."""

import argparse

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.cli.index import print_report
from hexsym.retrieval.index.merge import merge_indexes

EXAMPLE = "hexsym merge 2024.index 2025.index --index all.index"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="an index to copy from")
    options.add_index(parser, root=False)
    options.add_json(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    print_report(merge_indexes(args.sources, args.index, job=console.job), console)
