"""The files of a duplicate group: their reported results and their current state on disk."""

import enum
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hexsym.images.box import Box
from hexsym.retrieval.duplicates.directories import count_transient_directories, describe_transience
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import (
    compute_digest,
    is_same_stat_signature,
    read_stat_signature,
)
from hexsym.retrieval.index.paths import iterate_ancestors
from hexsym.retrieval.index.view import IndexedImage, View
from hexsym.retrieval.localization.locator import Location
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute


class DuplicateKind(enum.StrEnum):
    """A file's relation to its group."""

    BEST = "best"
    IDENTICAL = "identical"
    """The same bytes as a kept file."""
    RECOMPRESSED = "recompressed"
    """The whole image at the same size, encoded again."""
    RESIZED = "resized"
    """The whole image, downscaled."""
    CROPPED = "cropped"
    LINK = "link"
    """Another path of a file in the group."""
    ENLARGED = "enlarged"
    """More pixels, but no more detail."""
    FRAMED = "framed"
    """The image inside a border or a screenshot."""
    EDITED = "edited"
    """Rotated, mirrored, recoloured, blurred or annotated."""
    BURST = "burst"
    """Another shot of the same view."""
    SIMILAR = "similar"
    """Similar, but with unique content, such as other figures or extra pages."""
    UNCHECKED = "unchecked"
    """Similar according to the index, but the files cannot be compared now."""


COPY_KINDS = DuplicateKind.IDENTICAL, DuplicateKind.RECOMPRESSED, DuplicateKind.RESIZED
"""The kinds of file that can be redundant or derived."""


@dataclass(frozen=True)
class Copy:
    """One file of a duplicate group.

    Attributes:
        location: The position of its image in the group's best copy.
        edited: Whether it or the best copy has a high-contrast annotation that the other lacks.
        redundant: Whether ``kept`` is proven to hold all of its information.
        reason: Why it is the best copy, is redundant or derived, or must be kept.
        kept: For a redundant or derived file, the member to keep; not always the best copy.
        difference: The box, in its pixels, of any localised difference from the best copy.
        derived: Whether it is judged, without proof, to be a lesser copy of ``kept``.
    """

    path: str
    kind: DuplicateKind
    image: IndexedImage
    location: Location
    edited: bool = False
    redundant: bool = False
    reason: str = ""
    kept: str | None = None
    difference: Box | None = None
    derived: bool = False

    def retain(self, reason: str) -> Self:
        """Return this file as neither redundant nor derived, for ``reason``."""
        return replace(self, redundant=False, derived=False, kept=None, reason=reason)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that ``duplicates --json`` prints for this file."""
        return {
            "path": self.path,
            "kind": str(self.kind),
            "redundant": self.redundant,
            "derived": self.derived,
            "kept": self.kept,
            "reason": self.reason,
            "edited": self.edited,
            "difference": self.difference and list(self.difference),
            "width": self.image.width,
            "height": self.image.height,
            "bytes": self.image.size,
            **self.location.placement(),
        }


def restrict_group(group: Sequence[Copy], is_included: Callable[[Copy], bool]) -> list[Copy]:
    """Return the included members of ``group``; none unless two separate files remain.

    A member whose kept file is excluded is retained.
    """
    members = list(filter(is_included, group))
    if sum(copy.kind != DuplicateKind.LINK for copy in members) < 2:
        return []
    kept_paths = {None, *(copy.path for copy in members)}
    reason = "the file that it was compared with has left the group"
    return [copy if copy.kept in kept_paths else copy.retain(reason) for copy in members]


_DERIVED_NAME_PATTERN = re.compile(
    r"(?<![a-z])(copy|copie|copia|kopie|duplicate|edit(ed)?|export(ed)?|resized|small|thumb(nail)?"
    r"|screen ?shot|backup)(?![a-z])|\(\d+\)$|-wa\d+$"
)


class PathSet:
    """Absolute paths. A path is ``in`` the set if it is at or below one, also through symlinks."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = {normalise(path) for path in paths for normalise in (str, os.path.realpath)}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __contains__(self, path: str) -> bool:
        return bool(self) and not self._paths.isdisjoint(get_path_prefixes(path))


def resolve_indexed_paths(view: View, paths: FilePath | Iterable[FilePath]) -> PathSet:
    """Reject a path that covers no indexed file, since a mistyped ``keep`` protects nothing."""
    absolute_paths = list(map(make_absolute, iterate_paths(paths)))
    unmatched = {
        os.path.realpath(path): path
        for path in absolute_paths
        if not any(view.places.read_files_at(view.txn, path))
    }
    for file in layout.read_files(view.txn):  # It may have been indexed through a symlink.
        if not unmatched:
            break
        for name in get_path_prefixes(view.places.to_absolute(file.path)):
            unmatched.pop(name, None)
    for path in unmatched.values():
        raise BadFileError(path, "not in the index")
    return PathSet(absolute_paths)


def get_path_prefixes(path: str) -> set[str]:
    """Return an absolute ``path`` and its ancestors, both as given and with symlinks resolved."""
    return {*iterate_ancestors(path), *iterate_ancestors(os.path.realpath(path))}


@dataclass(frozen=True)
class IndexedFile:
    """One inode that holds an indexed image.

    Attributes:
        paths: Its indexed paths, the canonical one first.
        error: Why its content cannot be verified; empty if it is unchanged since indexing.
        is_reference: Whether it is in a ``keep`` directory.
        is_linked: Whether deleting its first path would free no space or would break a link.
        modification_time: In nanoseconds since the epoch.
    """

    paths: tuple[str, ...]
    error: str = ""
    is_reference: bool = False
    is_linked: bool = False
    modification_time: int = 0

    @property
    def path(self) -> str:
        """The canonical path."""
        return self.paths[0]

    @property
    def transience(self) -> list[int]:
        """Sorts a file in a directory that users empty after the others."""
        return list(count_transient_directories(self.path).values())

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """Sorts the preferred one of several identical files first."""
        location = (
            bool(self.error),
            not self.is_reference,
            self.transience,
            os.path.islink(self.path),
        )
        name = is_derived_name(self.path), len(self.path), self.path
        return *location, self.modification_time, *name

    def explain_preference(self, other: IndexedFile) -> str:
        """Return why ``sort_key`` prefers this file to the identical file ``other``."""
        if directory := describe_transience(other.path, self.path):
            return f"an identical file is in {directory}"
        if os.path.islink(other.path) and not os.path.islink(self.path):
            return "an identical file is only linked"
        if self.modification_time != other.modification_time:
            return "it is the oldest identical file"
        if is_derived_name(other.path) and not is_derived_name(self.path):
            return "an identical file is named as a copy"
        return "it comes first by path among identical files of one age"


def read_stat_signatures(view: View, image: IndexedImage) -> dict[str, list[int]]:
    """Return the stat signature, at indexing time, of each path of ``image``."""
    files = {path: layout.read_file(view.txn, view.places.to_stored(path)) for path in image.paths}
    return {path: file.stat_signature for path, file in files.items() if file}


def find_indexed_files(
    signatures: dict[str, list[int]], digest: str, keep: PathSet
) -> list[IndexedFile]:
    """Group the paths in ``signatures`` by inode, and return the preferred file first."""
    paths_by_inode: dict[tuple[int, int], list[str]] = {}
    indexed_files, statuses = [], {}
    for path in signatures:
        try:
            statuses[path] = status = os.stat(path)
        except OSError:
            indexed_files.append(
                IndexedFile((path,), "it is offline, or has moved since it was indexed")
            )
            continue
        paths_by_inode.setdefault((status.st_dev, status.st_ino), []).append(path)
    for paths in paths_by_inode.values():
        paths.sort(key=lambda path: (os.path.realpath(path) != path, len(path), path))
        paths.sort(key=os.path.islink)
        error = get_verification_error(paths[0], digest, signatures[paths[0]])
        is_reference = any(path in keep for path in paths)
        status = statuses[paths[0]]
        is_linked = status.st_nlink > 1 or any(map(os.path.islink, paths))
        indexed_files.append(
            IndexedFile(tuple(paths), error, is_reference, is_linked, status.st_mtime_ns)
        )
    return sorted(indexed_files, key=lambda indexed_file: indexed_file.sort_key)


def get_verification_error(path: str, digest: str, signature: list[int] | None = None) -> str:
    """Return why ``path`` may not have content ``digest``; empty if it does.

    The file is hashed unless it matches the stat ``signature``.
    """
    try:
        is_untouched = signature and is_same_stat_signature(signature, read_stat_signature(path))
        if is_untouched or compute_digest(path) == digest:
            return ""
    except BadFileError as error:
        return f"it cannot be read: {error.cause}"
    return "it has changed since it was indexed"


def is_derived_name(path: str, other: str = "") -> bool:
    """Return whether ``path`` is named like a copy or an export, or is named after ``other``.

    >>> is_derived_name("a - Copy.jpg"), is_derived_name("a_2.jpg", "a.png")
    (True, True)
    """
    stem, other_stem = (
        os.path.splitext(os.path.basename(name))[0].lower() for name in (path, other)
    )
    return bool(
        _DERIVED_NAME_PATTERN.search(stem)
        or (other_stem and re.match(rf"{re.escape(other_stem)}[\W_]", stem))
    )
