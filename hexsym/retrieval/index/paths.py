"""Conversion between absolute paths and the relative paths that let a collection be moved."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from hexsym.retrieval.index.layout import FILES, FileRecord, read_file, read_files
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.paths import FilePath, make_absolute
from hexsym_index import Transaction
from hexsym_index.directory import read_mount_points

_PARENT_PREFIX = os.pardir + os.sep


@dataclass(frozen=True)
class PathMap:
    """Converts between absolute paths and stored paths.

    Stored paths are relative to ``base_directory``, the common directory of the first update. A
    path outside it starts with ``..``, so adding a directory rewrites no record. The *root*, which
    users see and move, is the highest directory that any stored path reaches.

    >>> PathMap("/data/a").to_stored("/data/b/1.jpg"), PathMap("/mnt/a").to_absolute("../b/1.jpg")
    ('../b/1.jpg', '/mnt/b/1.jpg')
    """

    base_directory: str

    def to_stored(self, path: str) -> str:
        """Return the stored form of an absolute, normalised ``path``."""
        if is_below(path, self.base_directory):
            return path[len(self.base_directory) :].lstrip(os.sep)
        return os.path.relpath(path, self.base_directory)

    def to_absolute(self, stored: str) -> str:
        return os.path.normpath(os.path.join(self.base_directory, stored))

    def find_root(self, txn: Transaction) -> str:
        prefix = ""
        while any(txn.table(FILES).keys((prefix + _PARENT_PREFIX).encode())):
            prefix += _PARENT_PREFIX
        return self.to_absolute(prefix)

    def with_root(self, txn: Transaction, root: FilePath | None) -> Self:
        """Return the map for a collection whose root is now ``root``; None changes nothing."""
        if root is None or not self.base_directory:
            return self
        if not os.path.isdir(root):
            raise BadFileError(root, "root is not a directory")
        if make_absolute(root) == self.base_directory:
            return self  # A script repeats its root even after paths outside it were added.
        relative_base = os.path.relpath(self.base_directory, self.find_root(txn))
        return type(self)(make_absolute(os.path.join(root, relative_base)))

    def require_existing_file(self, txn: Transaction) -> None:
        """Raise BadFileError if no indexed file exists at its mapped path, as with a wrong root."""
        path = None
        for file in read_files(txn):
            if len(file.stat_signature) > 1:  # Arrays were never on disk.
                path = self.to_absolute(file.path)
                if os.path.lexists(path):
                    return
        if path:
            cause = f"root contains none of the indexed files, such as {path}"
            raise BadFileError(self.find_root(txn), cause)

    def read_files_at(self, txn: Transaction, path: str) -> Iterator[FileRecord]:
        """Yield the file record at the absolute ``path``, and those below it."""
        if file := read_file(txn, self.to_stored(path)):
            yield file
        yield from self.read_files_below(txn, path)

    def read_files_below(self, txn: Transaction, directory: str) -> Iterator[FileRecord]:
        """Yield the file records below the absolute ``directory``, at any depth."""
        if directory == self.base_directory:
            return (file for file in read_files(txn) if not file.path.startswith(_PARENT_PREFIX))
        if is_below(self.base_directory, directory):
            files = read_files(txn)
            return (file for file in files if is_below(self.to_absolute(file.path), directory))
        return read_files(txn, self.to_stored(directory) + os.sep)


def make_mount_predicate() -> Callable[[str], bool]:
    """Return a function that tests whether a directory is a mount point or a link to one."""
    points = read_mount_points().keys() - {os.sep}

    @functools.cache
    def resolve_links(directory: str) -> str:
        parent, name = os.path.split(directory)
        if name and not os.path.islink(directory):
            return os.path.join(resolve_links(parent), name)
        return os.path.realpath(directory)

    # Only the mount table shows a bind mount within one file system.
    is_mount = points.__contains__ if points else os.path.ismount
    return lambda directory: is_mount(resolve_links(directory))


def is_below(path: str, directory: str) -> bool:
    return path.startswith(directory.rstrip(os.sep) + os.sep) and path != directory


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the absolute ``path``, then each directory above it."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)
