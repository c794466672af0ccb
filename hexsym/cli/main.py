"""The entry point: parses the command line, runs the command and returns its exit status."""

import argparse
import gc
import importlib
import io
import itertools
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from hexsym import __version__
from hexsym.cli.console import Console, escape_unprintable
from hexsym.runtime.errors import HexsymError
from hexsym.runtime.memory import MIB
from hexsym.runtime.outputs import discard_partial_files, overwriting

COMMANDS = {
    "demo": "run the main commands on generated sample images",
    "annotate": "paint labels on a local web page, with a live preview of the map",
    "train": "train a classification, segmentation or anomaly detection model",
    "classify": "predict the class of each image, with its uncertainty",
    "inspect": "detect and localise anomalies: pass or fail each image",
    "map": "segment a raster of any size, or map similarity to an area",
    "evaluate": "measure the accuracy of a model or of an index's rankings",
    "cluster": "cluster images by texture, without labels",
    "features": "extract texture descriptors or sliding-window feature maps",
    "index": "create or update the index of an image collection",
    "query": "retrieve similar images from an index",
    "locate": "find the source image and position of a crop or edited copy",
    "duplicates": "list the duplicates in an index, and move redundant files",
    "serve": "search an index, or inspect frames, over HTTP and on a web page",
    "regions": "plot the hexagonal sampling and segmentation of an image",
    "info": "describe an index or a model",
    "check": "verify the integrity of an index or a model",
    "remove": "remove images from an index",
    "merge": "merge other indexes into an index",
}
"""Each is a module with ``EXAMPLE``, ``add_arguments(parser)`` and ``run(args, console)``."""

_COMMANDS_WITHOUT_OUTPUT_FILES = {
    "annotate",
    "demo",
    "index",
    "serve",
    "info",
    "check",
    "remove",
    "merge",
}
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_unprintable(message)} (see {self.prog} --help)\n")


def build_command_parser(name: str) -> argparse.ArgumentParser:
    """Return one command's parser. Only that command's module is imported."""
    module = importlib.import_module(f"hexsym.cli.{name}")
    examples = "\n".join(f"  {line.strip()}" for line in module.EXAMPLE.strip().splitlines())
    parser = _Parser(
        prog=f"hexsym {name}",
        description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.",
        epilog=f"example:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    parser.add_argument("--quiet", action="store_true", help="print only results and errors")
    if name not in _COMMANDS_WITHOUT_OUTPUT_FILES:
        parser.add_argument(
            "--force",
            action="store_true",
            help="overwrite files that are not hexsym outputs of the same type",
        )
    parser.set_defaults(run=module.run)
    return parser


def _build_top_level_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="hexsym",
        description="Anomaly detection, semantic segmentation, texture classification and\n"
        "image retrieval on small machines.",
        epilog=f"commands:\n{listing}\n\nexample:\n  hexsym demo\n  hexsym train --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hexsym {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    return parser


def execute_command(argv: Sequence[str]) -> int:
    """Run one command line in this process, and return its exit status."""
    console = Console(["hexsym", *argv])
    try:
        if not argv or argv[0] not in COMMANDS:
            _build_top_level_parser().parse_args(argv[:1] or ["--help"])
        # Some outputs are checked while the arguments are still being parsed.
        with overwriting("--force" in itertools.takewhile("--".__ne__, argv)):
            console.args = build_command_parser(argv[0]).parse_intermixed_args(argv[1:])
            console.args.run(console.args, console)
        console.print_omissions()
        sys.stdout.flush()
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (HexsymError, OSError) as error:
        console.print_warning(f"hexsym: {error}")
        return 2
    except MemoryError:
        console.print_warning("hexsym: out of memory; set --memory to at most the available memory")
        return 2
    finally:
        console.close()
    return 1 if console.error_count else 0


def _terminate_on_signal(signal_number: int, _: object) -> None:
    """Remove partial output files, then terminate with the signal's default action."""
    discard_partial_files()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 in a container ignores the default action.


def main() -> NoReturn:
    """Run the ``hexsym`` command."""
    # Parallelism is by process, so library threads would only add memory and start-up time.
    for variable in ("OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Imports allocate many objects but no garbage; collections would be 10% of start-up time.
    gc.set_threshold(10_000)
    threading.stack_size(2 * MIB)  # RLIMIT_DATA counts each thread's whole stack.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # A daemon may start with closed streams.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names outside the encoding.
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # Preserve the SIG_IGN of nohup.
            signal.signal(signal_number, _terminate_on_signal)
    status = execute_command(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
