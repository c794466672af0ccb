"""Exceptions raised by a store. Each has a one-line message."""

import contextlib
import errno
import os
from collections.abc import Iterator

import lmdb


class StoreError(Exception):
    """The store in the directory ``path`` cannot be used; ``cause`` gives the reason."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        self.path = os.fspath(path)
        self.cause = cause
        super().__init__(self.path, cause)

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class NotAStoreError(StoreError):
    """The directory is missing, or contains other files."""


class CorruptStoreError(StoreError):
    """The store is corrupt. Also exported as ``DamagedError``."""


DamagedError = CorruptStoreError


class BusyError(StoreError):
    """Another reader or writer holds a conflicting lock."""


class FullError(StoreError):
    """There is no space to write. Earlier commits are intact."""


class PlatformError(StoreError):
    """This machine or file system cannot hold a store safely."""


def make_corruption_error(directory: str, detail: object) -> CorruptStoreError:
    return CorruptStoreError(directory, f"the index is damaged ({detail})")


@contextlib.contextmanager
def translate_errors(directory: str, *error_types: type[lmdb.Error | OSError]) -> Iterator[None]:
    """Convert LMDB's exceptions, and those of ``error_types``, to a :class:`StoreError`."""
    caught: tuple[type[lmdb.Error | OSError], ...] = (lmdb.Error, *error_types)
    try:
        yield
    except caught as error:
        raise _convert_error(directory, error) from error


def _convert_error(directory: str, error: lmdb.Error | OSError) -> StoreError:
    code = error.errno if isinstance(error, OSError) else error.code
    if isinstance(error, lmdb.ReadersFullError):
        return BusyError(directory, "too many readers have the index open")
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return FullError(directory, f"no space to write the index ({os.strerror(code)})")
    if code == errno.EIO and isinstance(error, lmdb.Error):  # LMDB reports a short write as EIO.
        return FullError(directory, "no space to write the index (the disk is full, or failing)")
    if code == errno.ENOMEM:
        return PlatformError(directory, "not enough memory or address space to map the index")
    if code is not None and code < 0:  # LMDB's own error codes, which indicate invalid data.
        return make_corruption_error(directory, error)
    return StoreError(directory, os.strerror(code) if code else str(error))
