"""``hexsym regions``: plots the hexagonal sampling and segmentation of an image."""

import argparse
import os
from pathlib import Path

from hexsym.cli import options
from hexsym.cli.console import Console, format_box
from hexsym.display.drawing import save_picture, validate_picture_path
from hexsym.display.poster import draw_stages
from hexsym.hexagonal.analysis import analyse
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import check_not_input

EXAMPLE = """
hexsym regions photo.jpg --out stages.png
hexsym regions photo.jpg --method paper --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="the image to analyse")
    parser.add_argument(
        "--out", metavar="FILE", help="the plot (default: ./NAME-regions.png; none with --json)"
    )
    parser.add_argument(
        "--method",
        choices=("default", "paper"),
        default="default",
        help="paper: an aggregate of 16,807 cells, and regions of 6 colours left unmerged",
    )
    options.add_count(parser, "--regions", "maximum count (default: 10; all with --method paper)")
    options.add_json(parser)
    options.add_memory(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    image, out = Path(args.image), args.out
    if out is None and not args.json:
        out = f"{image.stem}-regions.png"
        if os.path.lexists(out):
            raise BadFileError(out, "already exists; pass it as --out to overwrite it")
    if out is not None:
        check_not_input(out, [image])
        validate_picture_path(out)

    job = console.job
    with job.budget():
        analysis = analyse(args.image, paper=args.method == "paper", max_regions=args.regions)
    job.unread_pages += analysis.picture.unread_pages
    if out is not None:
        save_picture(draw_stages(analysis, title=image.name), out)
        console.print_message(f"Wrote {out}.")

    rows = analysis.summary()
    if args.json:
        for row in rows:
            console.print_json(row)
        return
    table = []
    for row in rows:
        orientation = "none" if row["orientation"] is None else f"{row['orientation']:g}"
        box = format_box(row["box"])
        table.append((row["region"], row["area"], box, row["colour"], orientation))
    console.print_table(table, ("region", "area", "box", "colour", "orientation"))
