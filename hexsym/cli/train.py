"""``hexsym train``: trains a classification, segmentation or anomaly detection model."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from hexsym.classification.options import (
    DEFAULT_FALSE_POSITIVE_RATE,
    METHODS,
    ZERO_MEANINGS,
    TrainingOptions,
)
from hexsym.classification.rules import RULES
from hexsym.cli import frames, options
from hexsym.cli.console import Console, format_box, format_count
from hexsym.cli.map import build_scene_source
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.outputs import check_not_input, check_output

if TYPE_CHECKING:
    from hexsym.classification.model import Model
    from hexsym.images.box import Box


EXAMPLE = """
hexsym train examples/ --model surfaces.h5
hexsym train more-examples/ --model surfaces.h5 --update
hexsym train good/ --model parts.h5
hexsym train good/ --model parts.h5 --flawed rejects/ --masks outlines/
hexsym train good.mp4 --model parts.h5 --roi region.png --pixel-size 0.05
hexsym train scene.tif --labels areas.geojson --model cover.h5
hexsym train micrographs/ --labels masks/ --model phases.h5
"""

_MAX_LISTED_LABEL_ERRORS = 50
"""Suspected label errors in the text output; ``--json`` lists all."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="*",
        metavar="DIR",
        help="class directories, normal images, or a video of those; with --labels, the images",
    )
    options.add_model(parser)
    parser.add_argument(
        "--update", action="store_true", help="add these examples to an existing model"
    )
    group = parser.add_argument_group("anomaly detection (DIR contains only normal images)")
    group.add_argument("--flawed", metavar="DIR", help="also train on these anomalous images")
    group.add_argument(
        "--masks", metavar="DIR", help="their defect masks (white on black), by stem"
    )
    options.add_count(group, "--downsample", "inspect at 1/N resolution (default: from the data)")
    group.add_argument("--roi", metavar="MASK", help="ignore defects where this image is black")
    frames.add_unit_options(group)
    add_training_options(parser)
    parser.set_defaults(rule=None, false_alarms=None)  # An update keeps the model's.
    options.add_json(parser)
    options.add_job(parser)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that :func:`get_training_options` reads."""
    options.add_backbone(parser)
    group = parser.add_argument_group("training")
    group.add_argument(
        "--labels",
        action="append",
        metavar="PATH",
        help="a mask, GeoJSON, .shp, .gpkg, or a directory of them by stem; repeatable",
    )
    group.add_argument(
        "--label-field", metavar="NAME", help="the vector attribute with the class name"
    )
    group.add_argument(
        "--zero", choices=ZERO_MEANINGS, help="the meaning of 0 in a mask (default: estimated)"
    )
    group.add_argument(
        "--method", choices=METHODS, default="default", help="paper: the published method"
    )
    group.add_argument(
        "--rule", choices=RULES, default=RULES[0], help=f"classifier type (default: {RULES[0]})"
    )
    options.add_count(group, "--tile", "train on each N x N tile of the images")
    options.add_bands(group)
    group.add_argument(
        "--rotation-invariant", action="store_true", help="ignore texture orientation"
    )
    group.add_argument(
        "--false-alarms",
        type=options.parse_fraction,
        default=DEFAULT_FALSE_POSITIVE_RATE,
        metavar="RATE",
        help="target false positive rate for unknown or anomalous images "
        f"(default: {DEFAULT_FALSE_POSITIVE_RATE})",
    )


def get_training_options(args: argparse.Namespace) -> TrainingOptions:
    names = TrainingOptions.__dataclass_fields__.keys() - {"extractor"}
    return TrainingOptions(**{name: v for name in names if (v := vars(args)[name]) is not None})


def format_location(path: str, box: Box | None) -> str:
    """Format an image path, with the box of a tile if there is one."""
    return f"{path} at {format_box(box)}" if box else path


def _check_replacement(path: str, model: Model, console: Console) -> None:
    """Raise if ``model`` cannot inspect but the one at ``path`` can; warn if it is smaller."""
    try:
        old = type(model).load(path).summary().get("inspection") if os.path.exists(path) else None
    except BadFileError:
        return
    new = model.summary().get("inspection")
    if old and not new:
        cause = "can inspect, and its replacement could not; add --update, or --force to replace it"
        raise BadFileError(path, cause)
    if old and new and new["good_frames"] < old["good_frames"]:
        count = old["good_frames"]
        console.print_warning(f"Replacing a model of {count:,} normal images; --update would add.")


def run(args: argparse.Namespace, console: Console) -> None:
    from hexsym.api import find_training_images, train
    from hexsym.classification.model import Model

    training, job = get_training_options(args), console.job
    if args.source[1:] and not args.labels:
        raise BadInputError("expected one directory, or a scene's band files with --labels")
    source: Any = build_scene_source(args.source) if args.source else None
    inputs = [*args.source, *(args.labels or [])]
    base_model = Model.load(args.model) if args.update else None
    if args.source and not args.labels and os.path.isdir(source):
        source = find_training_images(source, job, base_model)
        inputs = [path for paths in source.values() for path in paths]
    check_not_input(args.model, inputs)
    check_output(args.model, "model")
    model = train(
        source,
        labels=args.labels,
        label_field=args.label_field,
        **vars(training) | {"rule": args.rule, "false_alarms": args.false_alarms},
        update=base_model,
        flawed=args.flawed,
        masks=args.masks,
        downsample=args.downsample,
        roi=args.roi,
        pixel_size=args.pixel_size,
        min_area=args.min_area,
        job=job,
    )
    if not args.update and not args.force:
        _check_replacement(args.model, model, console)
    model.save(args.model)
    if args.json:
        suspects = [vars(suspect) for suspect in model.suspects]
        console.print_json({"model": args.model, **model.summary(), "suspects": suspects})
        return
    for suspect in model.suspects[:_MAX_LISTED_LABEL_ERRORS]:
        console.print_message(
            f"Skipped {format_location(suspect.path, suspect.box)}, which may be mislabelled: "
            f"it resembles {suspect.looks_like or 'no class'}, not {suspect.label}."
        )
    if unlisted := len(model.suspects[_MAX_LISTED_LABEL_ERRORS:]):
        console.print_message(f"Skipped {unlisted:,} more such examples; --json lists all.")
    if args.quiet:
        return
    empty = [label for label, count in zip(model.labels, model.counts, strict=True) if not count]
    missing_suffix = f" (no data for {', '.join(empty)})" if empty else ""
    console.print_line(
        f"Learned {format_count(sum(map(bool, model.counts)), 'class', 'classes')} "
        f"from {format_count(sum(model.counts), 'example')}{missing_suffix}: {args.model}"
    )
    if figures := model.summary().get("segmentation", {}).get("validation"):
        console.print_line(
            f"On held-out {figures['unit']}: accuracy {figures['accuracy']:.1%}, "
            f"mean IoU {figures['mean_iou']:.2f}."
        )
    if summary := model.summary().get("inspection"):
        console.print_line(
            f"Trained an anomaly detector on {summary['good_frames']:,} normal "
            f"and {summary['flawed_frames']:,} anomalous images."
        )
