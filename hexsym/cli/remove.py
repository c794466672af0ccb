"""``hexsym remove``: removes images from an index."""

import argparse

from hexsym.cli import options
from hexsym.cli.console import Console, format_count
from hexsym.retrieval.index.update import remove_images

EXAMPLE = "hexsym remove ~/Pictures/drafts --index pictures.index"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_index(parser)
    options.add_dry_run(parser)
    options.add_json(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    paths, job = console.expand_paths(args.paths), console.job
    removed = remove_images(paths, args.index, root=args.root, dry_run=args.dry_run, job=job)
    verb = "would be removed" if args.dry_run else "removed"
    text = f"{args.index}: {format_count(removed, 'image')} {verb}; no file is deleted"
    console.print_summary({"removed": removed}, text)
