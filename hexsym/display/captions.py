"""Captions that the search page and the HTML reports share."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hexsym.retrieval.localization.locator import Location


def make_unique_captions(paths: Sequence[str]) -> list[str]:
    """Return the shortest suffix of each path, of two components or more, that is unique.

    >>> make_unique_captions(["/a/2020/x/1.jpg", "/a/2021/x/1.jpg", "/a/2021/x/2.jpg"])
    ['2020/x/1.jpg', '2021/x/1.jpg', 'x/2.jpg']
    """
    captions: dict[str, str] = {}
    depth = 2
    while remaining := set(paths) - captions.keys():
        suffixes = {path: os.sep.join(path.split(os.sep)[-depth:]) for path in remaining}
        counts = Counter(suffixes.values())
        captions |= {path: suffix for path, suffix in suffixes.items() if counts[suffix] == 1}
        depth += 1
    return [captions[path] for path in paths]


def format_pose(location: Location) -> str:
    """Format the scale, rotation and mirroring of a query relative to its source."""
    rotation = round(location.turn)
    transforms = [f"rotated {rotation}°"] * bool(rotation) + ["mirrored"] * location.mirrored
    return ", ".join([f"scale {location.scale:.2f}", *transforms])
