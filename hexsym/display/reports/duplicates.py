"""HTML reports on duplicates and on the images that two indexes share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hexsym.display import duplicate_captions as captions
from hexsym.display.captions import make_unique_captions
from hexsym.display.reports.cards import Card, boxes_to_polygons
from hexsym.display.reports.report import Report, open_optional_index
from hexsym.retrieval.duplicates.files import Copy, PathSet, restrict_group
from hexsym.retrieval.duplicates.moves import Move
from hexsym.retrieval.duplicates.volumes import Volumes
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute


def report_duplicates(
    groups: Iterable[Sequence[Copy]],
    path: FilePath,
    *,
    index: FilePath | None = None,
    shared: bool = False,
    root: FilePath | None = None,
    keep: FilePath | Iterable[FilePath] = (),
    paths: FilePath | Iterable[FilePath] = (),
    destination: FilePath | None = None,
    moves: Iterable[Move] | None = None,
    job: Job | None = None,
) -> None:
    """Write the report of :func:`hexsym.find_duplicates`: each group, with its original first.

    Args:
        index: With it, the report shows commands and omits files that have been deleted.
        shared: Whether ``groups`` is the result of :func:`hexsym.retrieval.find_shared`.
        root, keep, paths: The arguments that gave ``groups``, which the commands repeat.
        destination: The directory for moved files.
        moves: The result of :func:`hexsym.retrieval.move_redundant`, if it has run.
    """
    report = Report(path, "Shared images" if shared else "Duplicates", index=index, root=root)
    groups, paths = list(groups), list(iterate_paths(paths))
    report.warnings += captions.get_unchecked_warnings(groups)
    if shared:
        _add_shared_groups(report, groups)
        report.write(job)
        return
    targets = {move.source: move.target for move in moves or ()}
    with open_optional_index(index, root) as view:
        if view is not None:
            is_deleted = Volumes(view).is_deleted
            groups = [
                restrict_group(
                    group, lambda copy: copy.path in targets or not is_deleted(copy.path)
                )
                for group in groups
            ]
    groups = captions.sort_groups(filter(None, groups))
    members = [copy for group in groups for copy in group]
    if moves is not None:
        _add_totals(report, "Moved", [copy for copy in members if copy.path in targets])
    selection = PathSet(map(make_absolute, paths))
    pending = [
        copy
        for copy in members
        if copy.path not in targets and (not paths or copy.path in selection)
    ]
    redundant_count = _add_totals(report, "Redundant", [copy for copy in pending if copy.redundant])
    derived_count = _add_totals(report, "Derived", [copy for copy in pending if copy.derived])
    report.summary["Groups"] = len(groups)
    if index is not None:
        directory = make_absolute(destination or captions.suggest_destination(index))
        if targets:
            command = captions.format_command(index, "--undo", directory)
            report.add_command(f"To restore all files that were moved to {directory}:", command)
        command = captions.format_command(
            index, "--move", directory, root=root, keep=iterate_paths(keep), paths=paths
        )
        if redundant_count:
            report.add_command("To move the redundant files:", command)
        if derived_count:
            report.add_command(
                "To move the derived files too, once you have reviewed them:",
                f"{command} --derived",
            )
    _add_duplicate_groups(report, groups, targets)
    report.write(job)


def _add_totals(report: Report, status: str, copies: Sequence[Copy]) -> int:
    report.summary[f"{status} files"] = len(copies)
    if copies:
        report.summary[f"{status} bytes"] = sum(copy.image.size for copy in copies)
    return len(copies)


def _add_duplicate_groups(
    report: Report, groups: Sequence[Sequence[Copy]], targets: dict[str, str]
) -> None:
    """Add each group to the section of its most urgent file. ``targets`` are the moved paths."""
    report.define("Redundant", "Proven to hold nothing that the named file lacks.")
    report.define("Derived", "Judged to be a smaller or recompressed copy of the named file.")
    if any(copy.difference for group in groups for copy in group):
        report.define("Yellow outline", "Where a file differs most from the original.")
    sections = {
        "Moved": report.add_section("Groups with moved files"),
        "Redundant": report.add_section("Groups with redundant files", "By descending size."),
        "Derived": report.add_section("Groups with derived files", "Review them before moving."),
        "": report.add_section("Related images", "Nothing to do: every file is kept."),
    }
    headings = make_unique_captions([group[0].path for group in groups])
    for group, heading in zip(groups, headings, strict=True):
        cards = [
            replace(
                card,
                path=targets[card.path],
                title="Moved",
                details=[f"from {card.path}", *card.details],
            )
            if card.path in targets
            else card
            for card in _iterate_cards(group)
        ]
        titles = {"", *(card.title for card in cards)}
        sections[next(filter(titles.__contains__, sections))].add_group(heading, cards)


def _add_shared_groups(report: Report, groups: Sequence[Sequence[Copy]]) -> None:
    report.define("Yellow outline", "Where a file differs most from the other index's.")
    same = report.add_section("Same image", "The other index's file comes first.")
    related = report.add_section("Related images", "Edits, other shots, or pages of one layout.")
    for number, group in enumerate(groups, 1):
        section = related if group[1].kind in ("edited", "burst", "similar", "unchecked") else same
        first, *others = _iterate_cards(group)
        cards = [
            replace(first, title="Other index"),
            *(replace(card, title="This index") for card in others),
        ]
        section.add_group(f"Group {number:,}", cards)
    kind_counts = Counter(copy.kind.capitalize() for group in groups for copy in group[1:])
    report.summary |= {"Shared files": kind_counts.total(), **dict(kind_counts.most_common())}


def _iterate_cards(group: Sequence[Copy]) -> Iterator[Card]:
    first = group[0]
    for copy, details in zip(group, captions.format_details(group), strict=True):
        boxes = captions.compute_close_up_boxes(copy, first) or ()
        close_ups = zip((copy, first), ("here", "in the original"), boxes, strict=False)
        yield Card(
            path=copy.path,
            digest=copy.image.digest,
            title=captions.format_status(copy),
            details=details,
            badge=str(copy.kind),
            style=captions.get_style(copy),
            outlines=boxes_to_polygons(copy.difference),
            close_ups=[
                Card(path=member.path, digest=member.image.digest, crop=box, title=title)
                for member, title, box in close_ups
            ],
        )
