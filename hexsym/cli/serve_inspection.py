"""The part of ``hexsym serve`` that inspects frames with a model."""

import argparse
import os

from hexsym.cli import frames, options
from hexsym.cli.console import Console
from hexsym.cli.server import run_server


def add_inspection_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inspection (posted images, and any PATH or --watch)")
    group.add_argument("--model", metavar="FILE", help="inspect with this model")
    frames.add_frame_sources(group)
    group.add_argument(
        "--feedback",
        metavar="DIR",
        help="where to save the frames that the operator marks (default: MODEL-feedback)",
    )
    group.add_argument(
        "--false-alarms",
        type=options.parse_fraction,
        metavar="RATE",
        help="target false positive rate on normal images (default: the model's threshold)",
    )
    frames.add_unit_options(group)


def serve_inspection(args: argparse.Namespace, console: Console) -> None:
    from hexsym.display.server.inspection_server import InspectionServer
    from hexsym.images.frames import iterate_frames
    from hexsym.inspection.inference import Pipeline

    has_source = args.paths or args.watch is not None
    paths, job = frames.get_frame_source(args, console) if has_source else [], console.job
    pipeline = Pipeline.load(args.model, job, args.false_alarms, args.pixel_size, args.min_area)
    feedback = args.feedback or f"{os.path.splitext(args.model)[0]}-feedback"
    with InspectionServer(pipeline, args.model, feedback, job, args.host, args.port) as server:
        server.start_source(iterate_frames(paths, job))
        run_server(server, console, "see, submit and mark frames")
