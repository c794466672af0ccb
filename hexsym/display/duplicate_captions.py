"""Order, captions, close-ups and commands that the duplicates view and report share."""

import os
import shlex
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hexsym.display.captions import format_pose, make_unique_captions
from hexsym.images.box import Box
from hexsym.retrieval.duplicates.files import COPY_KINDS, Copy, DuplicateKind
from hexsym.runtime.paths import FilePath, make_absolute

_CLOSE_UP_SCALE = 2.5
"""Side length of a close-up, as a multiple of the longer side of the difference box."""
_MIN_CLOSE_UP_SIZE = 48


def sort_groups[Group: Sequence[Copy]](groups: Iterable[Group]) -> list[Group]:
    """Sort groups with redundant files first, then with derived ones, by descending bytes."""

    def get_sort_key(group: Sequence[Copy]) -> tuple[int, int]:
        redundant_bytes = sum(copy.image.size for copy in group if copy.redundant)
        return -redundant_bytes, -sum(copy.image.size for copy in group if copy.derived)

    return sorted(groups, key=get_sort_key)


def format_status(copy: Copy) -> str:
    """Name what can be done with a file."""
    if copy.kept:
        return "Redundant" if copy.redundant else "Derived"
    return "Original" if copy.kind == DuplicateKind.BEST else "Keep"


def get_style(copy: Copy) -> str:
    """Return the CSS class of a file's badge. Only files that can be moved are highlighted."""
    return {"Original": "good", "Redundant": "bad", "Derived": "warn"}.get(format_status(copy), "")


def format_details(group: Sequence[Copy]) -> list[list[str]]:
    """Return each member's lines: its kept file, reason, size and, for a variant, its pose."""
    paths = [copy.path for copy in group]
    captions = dict(zip(paths, make_unique_captions(paths), strict=True))
    details = []
    for copy in group:
        lines = [f"copy of {captions.get(copy.kept, copy.kept)}"] if copy.kept else []
        image = copy.image
        lines += [copy.reason, f"{image.width} × {image.height}", f"{image.size:,} bytes"]
        if copy.kind not in (DuplicateKind.BEST, DuplicateKind.LINK, *COPY_KINDS):
            lines.append(format_pose(copy.location))
        details.append(list(filter(None, lines)))
    return details


def format_command(
    index: FilePath,
    *options: str,
    root: FilePath | None = None,
    keep: Iterable[FilePath] = (),
    paths: Iterable[FilePath] = (),
) -> str:
    """Return a ``hexsym duplicates`` shell command that runs in any working directory.

    >>> format_command("/a b.index", "--move", "/c", keep=["/d"])
    "hexsym duplicates --index '/a b.index' --keep /d --move /c"
    """
    words = ["hexsym", "duplicates", *map(make_absolute, paths), "--index", make_absolute(index)]
    if root is not None:
        words += "--root", make_absolute(root)
    for directory in keep:
        words += "--keep", make_absolute(directory)
    return shlex.join([*words, *options])


def suggest_destination(index: FilePath) -> str:
    """Return a directory for moved files, beside ``index``."""
    return f"{os.path.splitext(make_absolute(index))[0]}-duplicates"


def get_unchecked_warnings(groups: Iterable[Sequence[Copy]]) -> list[str]:
    """Return a warning if any file could not be compared, since the totals exclude such files."""
    unchecked_count = sum(copy.kind == "unchecked" for group in groups for copy in group)
    warning = (
        f"Unchecked files, which the totals exclude: {unchecked_count:,}. "
        "If they have changed, index again; if they have moved, give --root."
    )
    return [warning] if unchecked_count else []


def compute_close_up_boxes(copy: Copy, best: Copy) -> tuple[Box, Box] | None:
    """Return boxes around ``copy.difference`` in the pixels of ``copy`` and of ``best``."""
    if not (box := copy.difference) or best.kind != DuplicateKind.BEST:
        return None
    half_size = max(_CLOSE_UP_SCALE * max(box.width, box.height), _MIN_CLOSE_UP_SIZE) / 2
    centre = np.array([box.x + box.width / 2, box.y + box.height / 2])
    if not (box := _compute_bounding_box(np.array([centre - half_size, centre + half_size]), copy)):
        return None
    corners = np.array([(x, y) for x in (box.x, box.right) for y in (box.y, box.bottom)])
    top_left, top_right, _, bottom_left = np.array(copy.location.corners)
    basis = np.array([top_right - top_left, bottom_left - top_left])
    mapped_corners = top_left + corners / (copy.image.width, copy.image.height) @ basis
    best_box = _compute_bounding_box(mapped_corners, best)
    return best_box and (box, best_box)


def _compute_bounding_box(points: NDArray[np.float64], copy: Copy) -> Box | None:
    """Return the bounding box of (x, y) ``points``, clipped to ``copy``; None if it is empty."""
    clipped = points.round().clip(0, (copy.image.width, copy.image.height)).astype(int)
    (x, y), (right, bottom) = clipped.min(axis=0).tolist(), clipped.max(axis=0).tolist()
    return Box(x, y, right - x, bottom - y) if x < right and y < bottom else None
