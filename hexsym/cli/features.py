"""``hexsym features``: extracts texture descriptors, or sliding-window maps of them."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

from hexsym.cli import options
from hexsym.cli.console import Console, format_count
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.outputs import check_not_input

EXAMPLE = """
hexsym features tiles/ --method haralick --out tiles.csv
hexsym features scene.tif --window 7 --measures contrast,entropy --out texture.tif
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    parser.add_argument(
        "--method",
        choices=("default", "paper", "haralick", "gabor"),
        help="default: the features that train uses; with --window, haralick (default) or gabor",
    )
    parser.add_argument("--model", metavar="FILE", help="use this model's feature extractor")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="a table (.csv, .jsonl, .h5) or a map (.tif, .h5); default: CSV on standard output",
    )
    options.add_backbone(parser)
    options.add_json(parser)
    maps = parser.add_argument_group("maps")
    options.add_count(maps, "--window", "map the N x N window around each pixel of one image")
    options.add_count(maps, "--stride", "map every Nth pixel (default: 1)")
    measurement = parser.add_argument_group("GLCM parameters")
    options.add_count(
        measurement, "--levels", "grey levels (default: 32 for haralick, 256 for paper)"
    )
    measurement.add_argument(
        "--range",
        type=_parse_value_range,
        metavar="LOW,HIGH",
        help="value range to quantise; write --range=-1,1 if LOW is negative",
    )
    options.add_count(measurement, "--distance", "pixel pair distance (default: 1)")
    measurement.add_argument(
        "--measures",
        type=lambda text: [name.strip().lower() for name in text.split(",")],
        metavar="LIST",
        help="Haralick measures, such as contrast,entropy (default: all 13)",
    )
    options.add_bands(measurement)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    settings = {name: getattr(args, name) for name in ("levels", "distance", "measures", "bands")}
    settings |= {"value_range": args.range, "job": console.job}
    (_write_map if args.window else _write_table)(args, console, settings)


def _write_map(args: argparse.Namespace, console: Console, settings: dict[str, Any]) -> None:
    from hexsym.features.feature_maps import write_feature_map

    if len(args.paths) != 1 or not args.out or args.model or args.backbone:
        raise BadInputError("--window requires one image and --out, and no --model or --backbone")
    settings |= {"method": args.method or "haralick", "stride": args.stride or 1}
    layers, rows, columns = write_feature_map(args.paths[0], args.out, args.window, **settings)
    console.print_summary(
        {"map": args.out, "layers": layers, "rows": rows, "columns": columns},
        f"Mapped {format_count(layers, 'layer')} of {columns} x {rows}: {args.out}",
    )


def _write_table(args: argparse.Namespace, console: Console, settings: dict[str, Any]) -> None:
    from hexsym.features import tables
    from hexsym.images.discovery import find_images

    if args.stride or args.method == "gabor":
        raise BadInputError("--stride and --method gabor require --window N")
    if args.model and args.method:
        raise BadInputError("--model cannot be combined with --method")
    method, settings["backbone"] = args.method or "default", args.backbone
    if args.model:
        from hexsym.classification.model import Model

        method = Model.load(args.model).descriptor
    paths: Iterable[str] = find_images(console.expand_paths(args.paths), job=settings["job"])
    if args.out:
        check_not_input(args.out, [args.model, *args.paths])
        tables.get_table_writer(args.out)
        paths = _reject_output_among_inputs(args.out, paths)
    paths = paths if "-" in args.paths else list(paths)
    table = tables.extract_features(paths, method=method, **settings)
    if not args.out:
        format_lines = tables.format_json_lines if args.json else tables.format_csv_lines
        for line in format_lines(table):
            console.print_line(line)
        return
    count, columns = tables.write_features(table, args.out), len(table.columns)
    console.print_summary(
        {"table": args.out, "images": count, "columns": columns},
        f"Wrote {format_count(columns, 'column')} for {format_count(count, 'image')}: {args.out}",
    )


def _reject_output_among_inputs(output: str, paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        check_not_input(output, [path])
        yield path


def _parse_value_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected LOW,HIGH, got {text!r}") from None
    return low, high
