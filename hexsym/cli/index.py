"""``hexsym index``: creates or updates an index."""

import argparse
from dataclasses import asdict

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.retrieval.index.update import IndexReport, update_index

EXAMPLE = """
hexsym index ~/Pictures --index pictures.index
hexsym index ~/Pictures --index pictures.index --backbone mobilenet
hexsym index /mnt/share --index share.index --exclude drafts --quiet
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_index(parser)
    parser.add_argument(
        "--labelled", action="store_true", help="use directory names as categories (stored)"
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="skip files and directories that match this glob (stored; repeatable)",
    )
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="remove a stored --exclude pattern",
    )
    options.add_backbone(parser)
    options.add_dry_run(parser)
    options.add_json(parser)
    options.add_job(parser)
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="extract features on a Dask cluster that shares the paths (needs hexsym[dask])",
    )


def run(args: argparse.Namespace, console: Console) -> None:
    report = update_index(
        console.expand_paths(args.paths),
        args.index,
        labelled=args.labelled,
        exclude=args.exclude,
        include=args.include,
        backbone=args.backbone,
        root=args.root,
        dry_run=args.dry_run,
        job=console.job,
    )
    print_report(report, console, dry_run=args.dry_run)


def print_report(report: IndexReport, console: Console, *, dry_run: bool = False) -> None:
    counts = asdict(report)
    hidden = {"described"} if report.backfilled else {"described", "backfilled"}
    text = ", ".join(f"{count:,} {name}" for name, count in counts.items() if name not in hidden)
    suffix = " (dry run: nothing was changed)" if dry_run else ""
    console.print_summary(counts, f"{console.args.index}: {text}{suffix}")
