"""Options and input of the commands that read a stream of frames: files, video or a camera."""

import argparse
import contextlib
import itertools
import signal
import sys
from collections.abc import Iterable, Iterator

from hexsym.cli import options
from hexsym.cli.console import Console
from hexsym.runtime.errors import BadInputError


def add_frame_sources(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    """Add ``PATH...`` and ``--watch``, which :func:`get_frame_source` reads."""
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="an image, a directory (searched recursively), a video, a stream's URL, a camera "
        "such as /dev/video0, or - for a list on standard input",
    )
    parser.add_argument("--watch", metavar="DIR", help="take images from DIR as they are completed")


def add_frame_limit(parser: argparse.ArgumentParser) -> None:
    """Add ``--max-frames``, which :func:`limit_results` reads."""
    options.add_count(parser, "--max-frames", "stop after N results")


def add_unit_options(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    """Add ``--pixel-size`` and ``--min-area``."""
    parser.add_argument(
        "--pixel-size", type=float, metavar="MM", help="a pixel's side, to measure defects in mm"
    )
    parser.add_argument(
        "--min-area",
        type=float,
        metavar="AREA",
        help="ignore smaller defects: in square mm if the pixel size is known, else in pixels",
    )


def get_frame_source(args: argparse.Namespace, console: Console) -> Iterable[str]:
    """Return the paths to read, and configure the console's job for a source that never ends."""
    from hexsym.images.frames import adapt_job_to_source

    if bool(args.paths) == (args.watch is not None):
        raise BadInputError("expected either PATH or --watch DIR")
    if args.watch is None:
        console.job = adapt_job_to_source(args.paths, console.job)
        return console.expand_paths(args.paths)
    from hexsym.images.watch import watch_directory

    job = console.job
    job.workers, job.input_ready, job.on_progress = 1, lambda: False, None
    return watch_directory(args.watch)


def limit_results[Result](results: Iterable[Result], args: argparse.Namespace) -> Iterator[Result]:
    """Yield up to ``--max-frames`` results, and flush the output before waiting for the next.

    Ctrl-C ends an endless source normally, so that its report and summary are written.
    """
    from hexsym.images.frames import is_live_source

    is_endless = args.watch is not None or any(map(is_live_source, args.paths))
    with contextlib.suppress(KeyboardInterrupt) if is_endless else contextlib.nullcontext():
        for result in itertools.islice(results, args.max_frames):
            with _defer_interrupt() if is_endless else contextlib.nullcontext():
                yield result
                sys.stdout.flush()


@contextlib.contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Deliver Ctrl-C at the end of the context, so that it cannot abort the output of a result."""
    signals: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if signals:
        signal.raise_signal(signal.SIGINT)
