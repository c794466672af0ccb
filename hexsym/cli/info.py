"""``hexsym info``: describes an index or a model."""

import argparse
from dataclasses import asdict
from typing import Any

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.runtime.errors import BadInputError

EXAMPLE = """
hexsym info --index pictures.index
hexsym info --model surfaces.h5 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_index(parser, required=False)
    options.add_model(parser, required=False)
    parser.add_argument(
        "--skipped", action="store_true", help="list an index's unreadable files and their errors"
    )
    options.add_json(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    require_index_or_model(args)
    if args.model:
        from hexsym.classification.model import Model

        _print_summary(Model.load(args.model).summary(), args, console)
        return
    from hexsym.retrieval.index.integrity import skipped_files, summarise_index

    if not args.skipped:
        _print_summary(asdict(summarise_index(args.index, root=args.root)), args, console)
        return
    for path, cause in skipped_files(args.index, root=args.root).items():
        if args.json:
            console.print_json({"path": path, "cause": cause})
        else:
            console.print_line(f"{path}: {cause}")


def require_index_or_model(args: argparse.Namespace) -> None:
    if bool(args.index) == bool(args.model):
        raise BadInputError("expected either an index (--index DIR) or a model (--model FILE)")


def _print_summary(summary: dict[str, Any], args: argparse.Namespace, console: Console) -> None:
    if args.json:
        console.print_json(summary)
    else:
        rows = [(name.replace("_", " "), _format_value(value)) for name, value in summary.items()]
        console.print_table(rows)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return _format_value([f"{name}: {_format_value(item)}" for name, item in value.items()])
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return "-" if value is None else str(value)
