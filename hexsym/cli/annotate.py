"""``hexsym annotate``: paints labels on a local web page, with a live preview of the map."""

import argparse

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.cli.server import add_server_options, run_server
from hexsym.display.server.annotation_server import AnnotationServer

EXAMPLE = """
hexsym annotate scene.tif --labels labels/ --model cover.h5
hexsym annotate micrographs/ --labels labels/ --model phases.h5 --no-browser
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="PATH", help="an image, or a directory of images")
    parser.add_argument(
        "--labels", required=True, metavar="DIR", help="directory for the label rasters"
    )
    options.add_model(parser)
    options.add_bands(parser)
    add_server_options(parser)
    options.add_memory(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    settings = {"bands": args.bands, "host": args.host, "port": args.port, "job": console.job}
    with AnnotationServer(args.images, args.labels, args.model, **settings) as server:
        try:
            run_server(server, console, "see the images and change the labels")
        except KeyboardInterrupt:
            server.worker.shutdown(cancel_futures=True)
            if server.has_unsaved_model:
                console.print_message(f"Training {args.model}. Press Ctrl-C again to skip it.")
                for message in server.save_model():
                    console.print_message(message)
            raise
