"""Options and argument types that several commands share."""

import argparse
from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import DEFAULT_BUDGET, MIB, parse_size
from hexsym.runtime.outputs import check_output

if TYPE_CHECKING:
    from hexsym.images.box import Box
    from hexsym.retrieval.index.filters import Filter

type _Container = argparse.ArgumentParser | argparse._ArgumentGroup


def add_paths(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """Add ``PATH...``, to be read through :meth:`Console.expand_paths`."""
    parser.add_argument(
        "paths",
        nargs="+" if required else "*",
        metavar="PATH",
        help="an image, a directory (searched recursively), or - for a list on standard input",
    )


def add_json(parser: _Container) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", type=parse_report_path, metavar="FILE", help="also write a self-contained report"
    )


def add_count(parser: _Container, flag: str, help: str, default: int | None = None) -> None:
    """Add an option whose value is a positive integer."""
    parser.add_argument(flag, type=parse_positive_int, default=default, metavar="N", help=help)


def add_box(parser: argparse.ArgumentParser, help: str, flag: str = "--box") -> None:
    parser.add_argument(flag, type=parse_box, metavar="X,Y,W,H", help=help)


def add_bands(parser: _Container) -> None:
    parser.add_argument(
        "--bands",
        type=lambda text: tuple(parse_positive_int(part.strip()) for part in text.split(",")),
        metavar="LIST",
        help="bands to use, such as 4,3,2 (default: all)",
    )


def add_keep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="DIR",
        help="reference directory, whose files are preferred and never moved (repeatable)",
    )


def add_filters(parser: argparse.ArgumentParser) -> None:
    """Add the options that :func:`make_filter` reads."""
    group = parser.add_argument_group("filters")
    group.add_argument(
        "--directory", action="append", metavar="DIR", help="only files below DIR (repeatable)"
    )
    for flag, bound in ("--since", "first"), ("--until", "last"):
        group.add_argument(flag, metavar="DATE", help=f"{bound} capture date, as YYYY[-MM[-DD]]")
    group.add_argument("--camera", metavar="WORDS", help="words in the camera's make and model")


def make_filter(args: argparse.Namespace) -> Filter:
    from hexsym.retrieval.index.filters import Filter

    return Filter(directory=args.directory, since=args.since, until=args.until, camera=args.camera)


def add_result_formats(parser: argparse.ArgumentParser) -> None:
    """Add ``--json`` and its alternative, ``--paths-only``."""
    group = parser.add_mutually_exclusive_group()
    add_json(group)
    group.add_argument(
        "--paths-only", action="store_true", help="print only the results' paths, one per line"
    )


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="report changes without making them")


def add_model(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--model", required=required, metavar="FILE", help="model file (HDF5)")


def add_as_is(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--as-is",
        action="store_true",
        help="do not compare a scene's bands, unit and pixel size with the training scenes'",
    )


def add_index(parser: argparse.ArgumentParser, *, required: bool = True, root: bool = True) -> None:
    """Add ``--index``, and ``--root`` for a command that names the indexed files."""
    parser.add_argument("--index", required=required, metavar="DIR", help="index directory")
    if root:
        parser.add_argument(
            "--root", metavar="DIR", help="new root directory of images that have moved"
        )


def add_backbone(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone",
        metavar="NAME|FILE",
        help="add a pretrained network's semantic features: mobilenet, dinov2 or clip "
        "(downloaded once), or a safetensors file; needs hexsym[backbone]",
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    """Add ``--jobs`` and ``--memory``, which :attr:`Console.job` reads."""
    add_count(parser, "--jobs", "worker processes (default: one per core)")
    add_memory(parser)


def add_memory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=parse_memory_size,
        default=DEFAULT_BUDGET,
        metavar="SIZE",
        help=f"memory budget of the whole job (default: {DEFAULT_BUDGET // MIB}MiB)",
    )


def reject_options(
    add_options: Callable[[argparse.ArgumentParser], None],
    args: argparse.Namespace,
    reason: str,
    allowed: Container[str] = (),
) -> None:
    """Raise if an option that ``add_options`` defines was given, since it would have no effect."""
    add_options(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([])).items():
        # Popped so that a report does not list it among the run's options.
        if name not in allowed and vars(args).pop(name) != default:
            flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
            raise BadInputError(f"{'PATH' if name == 'paths' else flag} {reason}")


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_fraction(text: str) -> float:
    """Parse a number from 0 to 1."""
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return value


def parse_memory_size(text: str) -> int:
    """Parse a size such as ``256MiB`` into bytes."""
    try:
        return parse_size(text)
    except BadInputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_report_path(text: str) -> str:
    """Validate a report's output path, so that a bad one fails before the computation."""
    check_output(text, "report")
    return text


def parse_box(text: str) -> Box:
    """Parse a box given as ``X,Y,W,H``."""
    from hexsym.images.box import Box

    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 4 or not all(map(str.isdecimal, parts)) or 0 in map(int, parts[2:]):
        raise argparse.ArgumentTypeError(
            f"expected X,Y,W,H in integer pixels, such as 10,20,300,200, got {text!r}"
        )
    return Box(*map(int, parts))
