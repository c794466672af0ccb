"""Reasons outside a file's own bytes to leave it in its directory."""

import contextlib
import errno
import filecmp
import functools
import os
import sys
from collections.abc import Sequence

from hexsym.retrieval.duplicates.directories import LibraryFinder, describe_transience
from hexsym.retrieval.duplicates.files import COPY_KINDS, Copy, DuplicateKind
from hexsym.retrieval.duplicates.sidecars import (
    DirectoryListing,
    get_first_stem,
    get_search_directory,
    list_detached_files,
)

if sys.platform == "darwin":
    from xattr import getxattr, listxattr
else:
    from os import getxattr, listxattr

_ACCESS_ATTRIBUTES = {
    *("security.selinux", "com.apple.macl", "com.apple.provenance"),
    *("com.apple.quarantine", "com.apple.lastuseddate#PS"),
}
"""Extended attributes in which the operating system tracks access to every file."""
_MAX_CACHED_LISTINGS = 32


class FileProtection:
    """Checks the surroundings of files in the collection at ``root``. It caches their listings."""

    def __init__(self, root: str) -> None:
        self._root, self._libraries = root, LibraryFinder(root)
        self._get_detached_files = functools.cache(list_detached_files)
        self._get_listing = functools.lru_cache(_MAX_CACHED_LISTINGS)(DirectoryListing)

    def protect_files(self, group: Sequence[Copy]) -> list[Copy]:
        """Return ``group``, with each protected file neither redundant nor derived."""
        members, copy_paths = [], get_copy_paths(group)
        for copy in group:
            reason = self.find_reason(copy, copy_paths)
            members.append(copy.retain(f"{copy.reason}, but {reason}") if reason else copy)
        return members

    def find_reason(self, copy: Copy, copy_paths: set[str]) -> str:
        """Return why ``copy`` must stay although its kept file has its content; empty if none.

        ``copy_paths`` is from :func:`get_copy_paths`.
        """
        if copy.kept is None:
            return ""
        path, kept_path = copy.path, copy.kept
        try:
            if library := self._libraries.find_library(os.path.dirname(path)):
                return f"it is in an application's library ({os.path.basename(library)})"
            if directory := describe_transience(kept_path, path):
                return f"the other file is in {directory}"
            if attributes := _read_attributes(path) - _read_attributes(kept_path):
                return f"it has an extended attribute of its own ({min(attributes)[0]})"
            if sidecar := self._find_unique_sidecar(path, kept_path, copy_paths):
                return f"{os.path.basename(sidecar)} may belong to it"
        except OSError as error:
            return f"{error.filename} cannot be read"
        return ""

    def _find_unique_sidecar(self, path: str, kept_path: str, copy_paths: set[str]) -> str:
        """Return a sidecar of ``path`` of which ``kept_path`` has no separate, identical copy."""
        if not (sidecars := self._find_sidecars(path, kept_path) - copy_paths):
            return ""
        kept_sidecars = self._find_sidecars(kept_path, path) - sidecars
        for sidecar in filter(os.path.lexists, sorted(sidecars)):
            if not any(_is_separate_copy(sidecar, other) for other in kept_sidecars):
                return sidecar
        return ""

    def _find_sidecars(self, path: str, other_path: str) -> set[str]:
        """Return the sidecars beside ``path``, and those elsewhere that suit it better."""
        directory, stem = os.path.dirname(path), get_first_stem(path)
        detached_files = self._get_detached_files(get_search_directory(path, self._root))
        return self._get_listing(directory).find_sidecars(path) | {
            file
            for file in detached_files.get(stem, ())
            if stem != get_first_stem(other_path)
            or len(os.path.commonpath([file, path])) > len(os.path.commonpath([file, other_path]))
        }


def get_copy_paths(group: Sequence[Copy]) -> set[str]:
    """Return the paths in ``group`` that are one image, and so not each other's sidecars."""
    kinds = DuplicateKind.BEST, DuplicateKind.LINK, *COPY_KINDS
    return {path for copy in group if copy.kind in kinds for path in (copy.path, copy.kept) if path}


def _is_separate_copy(path: str, other_path: str) -> bool:
    """A missing file, such as an image that has just been moved, is no copy."""
    with contextlib.suppress(FileNotFoundError):
        return not os.path.islink(other_path) and filecmp.cmp(path, other_path, shallow=False)
    return False


def _read_attributes(path: str) -> set[tuple[str, bytes]]:
    try:
        return {(name, getxattr(path, name)) for name in set(listxattr(path)) - _ACCESS_ATTRIBUTES}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return set()
