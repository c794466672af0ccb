"""``hexsym check``: verifies the integrity of an index or a model."""

import argparse

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.cli.info import require_index_or_model
from hexsym.runtime.errors import DamagedError

EXAMPLE = """
hexsym check --index pictures.index
hexsym check --model surfaces.h5
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_index(parser, required=False, root=False)
    options.add_model(parser, required=False)
    options.add_json(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    require_index_or_model(args)
    path, corruption = args.index or args.model, None
    try:
        if args.model:
            from hexsym.classification.model import Model

            Model.load(path)
        else:
            from hexsym.retrieval.index.integrity import check_index

            check_index(path, job=console.job)
    except DamagedError as error:
        corruption = error.cause
        console.report_error(error)
    if args.json or corruption is None:
        row = {"path": path, "sound": corruption is None, "damage": corruption}
        console.print_summary(row, f"{path}: no corruption found")
