"""``hexsym inspect``: detects and localises anomalies in images."""

import argparse
import os
from collections import Counter, deque
from pathlib import Path

from hexsym.cli import frames, options
from hexsym.cli.console import Console
from hexsym.images.frames import Frame, format_frame_name, iterate_frames
from hexsym.inspection.inference import Inspection, Pipeline
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import check_not_input

EXAMPLE = """
hexsym inspect frames/ --model parts.h5 --overlay marked/
camera | hexsym inspect - --model parts.h5 --json --false-alarms 0.01
hexsym inspect rtsp://camera/stream --model parts.h5 --json
hexsym inspect --watch incoming/ --model parts.h5 --pixel-size 0.05 --min-area 0.2
"""

_EXIT_ANOMALOUS = 3
"""The exit status with ``--fail``, if any frame has a defect or a camera fault."""
_EXTENSIONS = {"heat": ".tif", "mask": ".png", "overlay": ".jpg"}
_MAX_LISTED_DEFECTS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    frames.add_frame_sources(parser)
    options.add_model(parser)
    parser.add_argument(
        "--false-alarms",
        type=options.parse_fraction,
        metavar="RATE",
        help="target false positive rate on normal images (default: the model's)",
    )
    frames.add_unit_options(parser)
    frames.add_frame_limit(parser)
    parser.add_argument(
        "--fail", action="store_true", help=f"exit with {_EXIT_ANOMALOUS} after a defect or a fault"
    )
    parser.add_argument("--heat", metavar="DIR", help="write anomaly maps, as STEM.tif")
    parser.add_argument("--mask", metavar="DIR", help="write defect masks, as STEM.png")
    parser.add_argument("--overlay", metavar="DIR", help="write annotated images, as STEM.jpg")
    options.add_json(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    paths, job = frames.get_frame_source(args, console), console.job
    pipeline = Pipeline.load(args.model, job, args.false_alarms, args.pixel_size, args.min_area)
    results = frames.limit_results(pipeline.inspect_frames(iterate_frames(paths, job), job), args)
    writer, counts, dropped_count = _OutputWriter(args), Counter[str](), 0

    def print_result(pair: tuple[Frame, Inspection]) -> None:
        nonlocal dropped_count
        frame, result = pair
        with job.budget():
            written_paths = writer.write_files(frame, result, console)
        counts[result.status] += 1
        dropped_count = result.dropped or dropped_count
        if args.json:
            console.print_json(result.to_dict() | written_paths)
        else:
            console.print_line(_format_result(result))

    printed = console.stream_results(results, print_result, header="result    score  path")
    if args.html:
        from hexsym.display.reports.inspection import report_frames

        report_frames(((frame.image, result) for frame, result in printed), args.html, job)
    else:
        deque(printed, maxlen=0)
    if not args.json and counts.total() > 1:
        names = "Camera faults", "Unusable", "Dropped as stale"
        others = zip(names, (counts["fault"], counts["error"], dropped_count), strict=True)
        suffix = "".join(f" {name}: {count:,}." for name, count in others if count)
        console.print_message(
            f"Anomalous: {counts['flawed']:,} of {counts.total():,} images.{suffix}"
        )
    if args.fail and (counts["flawed"] or counts["fault"]):
        console.print_omissions()
        raise SystemExit(_EXIT_ANOMALOUS)


class _OutputWriter:
    """Writes the requested files. Inputs with the same stem get STEM-2, STEM-3, ...

    The frames of a video or camera are named STEM-NUMBER.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._directories = {flag: path for flag in _EXTENSIONS if (path := vars(args)[flag])}
        self._name_counts = Counter[str]()
        self._stream_names: dict[str, str] = {}
        inputs = args.paths or [args.watch]
        for directory in self._directories.values():
            input_directories = (Path(path).resolve() for path in inputs if os.path.isdir(path))
            if any(map(Path(directory).resolve().is_relative_to, input_directories)):
                raise BadFileError(directory, "is inside an input directory; choose another")
            os.makedirs(directory, exist_ok=True)

    def write_files(self, frame: Frame, result: Inspection, console: Console) -> dict[str, str]:
        """Return the written paths by output type. A write error is reported, not raised."""
        if not self._directories or result.error:
            return {}
        from hexsym.display import anomaly_maps, drawing

        if frame.number is None:
            name = self._reserve_name(frame.path)
        else:
            if frame.path not in self._stream_names:
                self._stream_names[frame.path] = self._reserve_name(frame.path)
            name = f"{self._stream_names[frame.path]}-{frame.number:06}"
        written_paths = {}
        for output_type, directory in self._directories.items():
            path = os.path.join(directory, name + _EXTENSIONS[output_type])
            try:
                check_not_input(path, [result.path])
                if output_type == "overlay":
                    overlay = anomaly_maps.draw_flaws(frame.image, result)
                    drawing.save_picture(overlay, path, kind=output_type)
                elif output_type == "heat":
                    anomaly_maps.write_heat(result, path)
                else:
                    anomaly_maps.write_mask(result, path)
                written_paths[output_type] = path
            except BadFileError as error:
                console.report_error(error)
        return written_paths

    def _reserve_name(self, path: str) -> str:
        name = stem = Path(path).stem
        while self._name_counts[name.casefold()]:
            self._name_counts[stem.casefold()] += 1
            name = f"{stem}-{self._name_counts[stem.casefold()]}"
        self._name_counts[name.casefold()] = 1
        return name


def _format_result(result: Inspection) -> str:
    details = result.format_details()
    if unlisted_count := len(details[_MAX_LISTED_DEFECTS:]):
        details[_MAX_LISTED_DEFECTS:] = [f"and {unlisted_count:,} more"]
    score = "-" if result.error else f"{result.score:z.2f}"
    name = format_frame_name(result.path, result.frame)
    return f"{result.status:7} {score:>7}  {name}  {'; '.join(details)}".rstrip()
