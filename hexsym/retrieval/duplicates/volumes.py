"""Tests for offline volumes, whose mount points look like empty or missing directories."""

import contextlib
import functools
import os
import re

from hexsym.retrieval.index.paths import iterate_ancestors, make_mount_predicate
from hexsym.retrieval.index.view import View

_STATIC_MOUNT_TABLE = "/etc/fstab"
_MEDIA_DIRECTORY_PATTERN = re.compile(r"/(Volumes|(run/)?media(/[^/]+)?)")
"""Directories in which desktops create the mount points of removable disks."""


class Volumes:
    """The current state of the volumes that hold the files of ``view``.

    Attributes:
        root: The collection's root directory.
        is_mounted: Whether a directory is a mount point now.
    """

    def __init__(self, view: View) -> None:
        self._view, self.root = view, view.places.find_root(view.txn)
        self.is_mounted = make_mount_predicate()
        mount_points = {*map(view.places.to_absolute, view.state.mounts), *_read_static_mounts()}
        self._unmounted = {path for path in mount_points - {os.sep} if not self.is_mounted(path)}
        self._check_indexed_files = functools.cache(self._find_any_indexed_file)

    def is_deleted(self, path: str) -> bool:
        """Return whether the indexed file at ``path`` is missing although its volume is online."""
        if os.path.lexists(path) or not self._unmounted.isdisjoint(iterate_ancestors(path)):
            return False
        return bool(self._check_indexed_files(self.root))

    def find_mount_point(self, path: str) -> str | None:
        """Return the mount point of the volume of ``path``; None for the root volume."""
        return next(filter(self.is_mounted, list(iterate_ancestors(path))[:-1]), None)

    def is_offline(self, directory: str, mount_point: str | None, inode: int | None) -> bool:
        """Return whether ``directory``, once ``inode`` on ``mount_point``, may be offline."""
        with contextlib.suppress(OSError):  # The roots of all volumes may have one inode number.
            if os.stat(directory).st_ino == inode and not self.is_mounted(directory):
                return False
        missing, existing = _split_missing_ancestors(directory)
        has_indexed_file = self._check_indexed_files(existing)
        if self.root in missing or has_indexed_file is False or any(map(os.path.islink, missing)):
            return True
        unmounted = self._unmounted.copy()
        if mount_point and not self.is_mounted(mount_point):
            unmounted.add(mount_point)
        is_empty = bool(missing) and not os.listdir(existing)
        return not unmounted.isdisjoint(missing) or (
            not has_indexed_file and (existing in unmounted or is_empty)
        )

    def may_be_unmounted(self, new_directory: str) -> bool:
        """Return whether creating ``new_directory`` might write below an unused mount point."""
        missing, existing = _split_missing_ancestors(new_directory)
        if any(map(os.path.islink, missing)):
            return True
        if self._check_indexed_files(existing) or self.is_mounted(existing):
            return not self._unmounted.isdisjoint(missing)
        return (
            not self._unmounted.isdisjoint([*missing, existing, os.path.realpath(existing)])
            or bool(missing and _MEDIA_DIRECTORY_PATTERN.fullmatch(existing))
            or (len(missing) > 1 and not os.listdir(existing))
        )

    def _find_any_indexed_file(self, directory: str) -> bool | None:
        """Return whether any indexed file below ``directory`` exists; None if none is indexed."""
        path_map, exists = self._view.places, None
        for file in path_map.read_files_below(self._view.txn, directory):
            if exists := os.path.lexists(path_map.to_absolute(file.path)):
                break
        return exists


def _split_missing_ancestors(directory: str) -> tuple[list[str], str]:
    """Return the missing directories at or above ``directory``, and the deepest existing one."""
    ancestors = list(iterate_ancestors(directory))
    missing = [path for path in ancestors if not os.path.isdir(path)]
    return missing, ancestors[len(missing)]


def _read_static_mounts() -> list[str]:
    with contextlib.suppress(OSError), open(_STATIC_MOUNT_TABLE, "rb") as file:
        rows = [os.fsdecode(line).partition("#")[0].split() for line in file]
        return [os.path.normpath(row[1].replace(r"\040", " ")) for row in rows if len(row) > 2]
    return []
