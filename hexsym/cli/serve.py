"""``hexsym serve``: searches an index, or inspects frames, over HTTP and on a web page."""

import argparse

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.cli.serve_inspection import add_inspection_options, serve_inspection
from hexsym.cli.server import add_server_options, run_server
from hexsym.runtime.errors import BadInputError

EXAMPLE = """
hexsym serve --index photos.index
hexsym serve --index photos.index --port 0 --no-browser
hexsym serve /dev/video0 --model parts.h5
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_search_options(parser)
    add_inspection_options(parser)
    add_server_options(parser)
    options.add_memory(parser)


def _add_search_options(parser: argparse.ArgumentParser) -> None:
    options.add_index(parser, required=False)
    options.add_keep(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    if args.model is not None:
        options.reject_options(_add_search_options, args, "cannot be combined with --model")
        serve_inspection(args, console)
        return
    if args.index is None:
        raise BadInputError("expected either an index (--index DIR) or a model (--model FILE)")
    options.reject_options(add_inspection_options, args, "needs --model")
    from hexsym.display.server.http_server import PageServer

    address = {"host": args.host, "port": args.port}
    with PageServer(
        args.index, root=args.root, keep=args.keep, job=console.job, **address
    ) as server:
        run_server(server, console, "see the images")
