"""``hexsym duplicates``: lists duplicates in an index and moves them. It never deletes files."""

import argparse
import warnings
from collections import Counter
from typing import TYPE_CHECKING

from hexsym.cli import options
from hexsym.cli.console import Console, format_count
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.paths import make_absolute

if TYPE_CHECKING:
    from hexsym.retrieval.duplicates.files import Copy
    from hexsym.retrieval.duplicates.moves import Move

EXAMPLE = """
hexsym duplicates --index photos.index
hexsym duplicates --index photos.index --keep photos/originals --move spare --dry-run
hexsym duplicates --index photos.index --undo spare
hexsym duplicates --index photos.index --not-duplicates photos/a.jpg photos/b.jpg
hexsym duplicates --index test.index --against train.index
"""

_EXIT_OVERLAP = 3
"""The exit status when ``--against`` finds images in both indexes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="list or move only duplicates under these paths"
    )
    options.add_index(parser)
    options.add_keep(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--move", metavar="DIR", help="move the proven duplicates to DIR")
    action.add_argument("--undo", metavar="DIR", help="restore the files that were moved to DIR")
    action.add_argument(
        "--against",
        metavar="INDEX",
        help=f"list the images that are also in INDEX; if any, exit with {_EXIT_OVERLAP}",
    )
    action.add_argument(
        "--not-duplicates",
        action="store_true",
        help="record that the files in PATH are not duplicates of each other",
    )
    action.add_argument(
        "--clear-not-duplicates", action="store_true", help="delete such records for PATH"
    )
    parser.add_argument(
        "--derived",
        action="store_true",
        help="with --move, also move the files judged to be resized or recompressed copies",
    )
    options.add_dry_run(parser)
    options.add_json(parser)
    options.add_html(parser)
    options.add_job(parser)


def run(args: argparse.Namespace, console: Console) -> None:
    if args.dry_run and args.move is None and args.undo is None:
        raise BadInputError("--dry-run requires --move or --undo")
    if args.derived and args.move is None:
        raise BadInputError("--derived requires --move")
    is_decision = args.not_duplicates or args.clear_not_duplicates
    if is_decision and (args.keep or args.html or not args.paths):
        raise BadInputError(
            "--not-duplicates and --clear-not-duplicates need PATH, and take no --keep or --html"
        )
    if args.undo is not None and (args.paths or args.keep or args.html):
        raise BadInputError("--undo cannot be combined with PATH, --keep or --html")
    if args.against is not None and args.keep:
        raise BadInputError("--keep cannot be combined with --against")
    arguments, args.paths = args.paths, list(console.expand_paths(args.paths))
    if arguments and not args.paths:
        raise BadInputError("the list of paths is empty; omit PATH to search the whole index")
    # Pillow warns about each corrupt EXIF tag, without naming the file.
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL")
    if is_decision:
        _run_decision(args, console)
    elif args.undo is not None:
        _run_undo(args, console)
    elif args.against is not None:
        _run_comparison(args, console)
    else:
        _run_search(args, console)


def _run_search(args: argparse.Namespace, console: Console) -> None:
    from hexsym.retrieval.duplicates.detection import find_duplicates

    if args.move is not None:
        from hexsym.display.duplicate_captions import format_command
        from hexsym.retrieval.duplicates.moves import check_destination, move_redundant

        check_destination(args.move, args.index, args.root)
    scope = {"paths": args.paths, "root": args.root, "job": console.job}
    groups = find_duplicates(args.index, keep=args.keep, read_only=args.dry_run, **scope)
    if args.move is None:
        _write_report(groups, args, console)
        _print_groups(groups, args, console)
        if not args.json:
            console.print_line(_format_summary(groups))
        return
    moves = move_redundant(
        groups, args.move, args.index, derived=args.derived, dry_run=args.dry_run, **scope
    )
    _print_moves(moves, args, console)
    if moves and not args.dry_run:
        command = format_command(args.index, "--undo", make_absolute(args.move))
        console.print_message(f"To restore them: {command}")
    derived_count = sum(copy.derived for group in groups for copy in group)
    if derived_count and not args.derived:
        count = format_count(derived_count, "derived file")
        console.print_message(f"Left {count} for review; --derived moves such files too.")
    _write_report(groups, args, console, None if args.dry_run else moves)


def _run_decision(args: argparse.Namespace, console: Console) -> None:
    from hexsym.retrieval.duplicates.decisions import clear_not_duplicates, mark_not_duplicates

    if args.not_duplicates:
        file_count = mark_not_duplicates(args.paths, args.index, root=args.root)
        text = f"Recorded that {file_count:,} files are not duplicates."
    else:
        file_count = clear_not_duplicates(args.paths, args.index, root=args.root)
        text = f"Deleted the records of {format_count(file_count, 'file')}."
    console.print_summary({"files": file_count}, text)


def _run_undo(args: argparse.Namespace, console: Console) -> None:
    from hexsym.retrieval.duplicates.moves import undo_moves

    moves = undo_moves(args.undo, args.index, root=args.root, dry_run=args.dry_run, job=console.job)
    _print_moves(moves, args, console)


def _run_comparison(args: argparse.Namespace, console: Console) -> None:
    from hexsym.retrieval.duplicates.detection import find_shared

    job = console.job
    groups = find_shared(args.index, args.against, paths=args.paths, root=args.root, job=job)
    _write_report(groups, args, console)
    _print_groups(groups, args, console)
    type_counts = Counter(copy.kind for group in groups for copy in group[1:])
    counts = ", ".join(f"{count:,} {match_type}" for match_type, count in type_counts.most_common())
    (console.print_message if args.json else console.print_line)(
        f"{format_count(type_counts.total(), 'file')} of {args.index} shared with {args.against}"
        + (f": {counts}." if groups else ".")
    )
    if groups:
        raise SystemExit(_EXIT_OVERLAP)


def _write_report(
    groups: list[list[Copy]],
    args: argparse.Namespace,
    console: Console,
    moves: list[Move] | None = None,
) -> None:
    if args.html:
        from hexsym.display import report_duplicates

        report_duplicates(
            groups,
            args.html,
            index=args.index,
            shared=args.against is not None,
            root=args.root,
            keep=args.keep,
            paths=args.paths,
            destination=args.move,
            moves=moves,
            job=console.job,
        )
    if unchecked_count := sum(copy.kind == "unchecked" for group in groups for copy in group):
        console.print_message(
            f"Could not check {format_count(unchecked_count, 'file')} against the disk. "
            "If files have changed, update the index; if they have moved, pass --root."
        )


def _print_groups(groups: list[list[Copy]], args: argparse.Namespace, console: Console) -> None:
    for group in groups:
        if args.json:
            console.print_json({"members": [copy.to_dict() for copy in group]})
        else:
            console.print_table(_format_row(copy, group[0], args.against is None) for copy in group)
            console.print_line()


def _format_row(copy: Copy, best: Copy, with_action: bool) -> tuple[str, ...]:
    image, status = (
        copy.image,
        "redundant" if copy.redundant else "derived" if copy.derived else "keep",
    )
    retained_suffix = "" if copy.kept in (None, best.path) else f"; kept: {copy.kept}"
    return (
        *[f"{status:9}"] * with_action,
        f"{copy.kind:12}",
        f"{image.width:5} x {image.height:<5}",
        f"{image.size:11,} bytes",
        f"{copy.path}  ({copy.reason}{retained_suffix})",
    )


def _format_summary(groups: list[list[Copy]]) -> str:
    if not groups:
        return "No copies found."
    others = [copy for group in groups for copy in group[1:]]
    totals = {
        "redundant": [copy.image.size for copy in others if copy.redundant],
        "derived": [copy.image.size for copy in others if copy.derived],
    }
    parts = [
        format_count(len(sizes), f"{status} file")
        + f" of {format_count(sum(sizes), 'byte')}" * bool(sizes)
        for status, sizes in totals.items()
    ]
    variant_count = sum(copy.kept is None for copy in others)
    parts += [f"{format_count(variant_count, 'other file')} to keep"] * bool(variant_count)
    return f"{format_count(len(groups), 'group')}: {', '.join(parts)}."


def _print_moves(moves: list[Move], args: argparse.Namespace, console: Console) -> None:
    for move in moves:
        if args.json:
            console.print_json({"from": move.source, "to": move.target, "bytes": move.size})
        else:
            console.print_line(f"{move.source} -> {move.target}")
    if not args.json:
        size = format_count(sum(move.size for move in moves), "byte")
        verb = "Would move" if args.dry_run else "Moved"
        console.print_line(f"{verb} {format_count(len(moves), 'file')} of {size}.")
