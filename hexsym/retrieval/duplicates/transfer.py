"""Moving one file so that it is always complete on disk, and never replaces another."""

import contextlib
import errno
import hashlib
import io
import os
import shutil
from typing import cast

from hexsym.images.files import open_regular_file
from hexsym.retrieval.index.content import read_stat_signature
from hexsym.retrieval.index.paths import iterate_ancestors
from hexsym.retrieval.index.permissions import PermissionLimit
from hexsym.runtime.errors import BadFileError
from hexsym_index.disk import copy_permissions, sync_to_disk

_TEMPORARY_NAME = ".hexsym-moving.part"


def check_target(source: str, target: str) -> None:
    """Reject an existing ``target``, unless an interrupted move of ``source`` left it."""
    if os.path.lexists(target) and (
        os.path.islink(target)
        or (os.path.samefile(source, target) and _have_same_parent(source, target))
        or _hash_file(source) != _hash_file(target)
    ):
        raise BadFileError(source, f"not moved: {target} exists")


def _hash_file(path: str) -> bytes:
    """Hash the file only. An image digest also covers sidecars, which are not moved."""
    with open_regular_file(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").digest()


def _have_same_parent(path: str, other: str) -> bool:
    return os.path.samefile(os.path.dirname(path), os.path.dirname(other))


def move_file(source: str, target: str) -> None:
    """Create ``target`` durably, in an existing directory, and only then unlink ``source``."""
    signature = read_stat_signature(source)[:2]
    check_target(source, target)
    if not os.access(os.path.dirname(source), os.W_OK):
        raise BadFileError(source, "not moved: its directory is read-only")
    if not os.path.lexists(target):
        try:
            os.link(source, target)  # Unlike a rename, it never replaces a file.
        except OSError:
            _copy_file(source, target)
    sync_to_disk(os.path.dirname(target))
    if read_stat_signature(source)[:2] != signature:
        raise BadFileError(source, "not moved: it changed during the move")
    os.unlink(source)


def _copy_file(source: str, target: str) -> None:
    """Copy a file with its timestamps and permissions, where a hard link is impossible."""
    temporary_path = remove_temporary_file(target)
    try:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as target_file, open(source, "rb") as source_file:
            copy_permissions(source, temporary_path)
            group_id = os.stat(temporary_path).st_gid
            source_mask = PermissionLimit(target).compute_mask(source, group_id)
            if PermissionLimit(source).compute_mask(temporary_path, group_id) > source_mask:
                raise BadFileError(source, f"not moved: {target} would be readable by more users")
            shutil.copyfileobj(source_file, target_file)
            target_file.flush()
            with contextlib.suppress(OSError):  # FAT has no permissions.
                shutil.copystat(source, temporary_path)
            copy_permissions(source, temporary_path)  # copystat ignores a different group.
            sync_to_disk(target_file.fileno())
        if _hash_file(temporary_path) != _hash_file(source):
            raise BadFileError(source, "not moved: the checksum of its copy differs")
        try:
            os.link(temporary_path, target)
        except OSError:
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "the target exists") from None
            os.rename(temporary_path, target)
    finally:
        remove_temporary_file(target)


def remove_temporary_file(target: str) -> str:
    """Remove the temporary file that a copy to ``target`` uses, and return its path."""
    temporary_path = os.path.join(os.path.dirname(target), _TEMPORARY_NAME)
    with contextlib.suppress(OSError):
        os.unlink(temporary_path)
    return temporary_path


def make_directories(directory: str, mode: int) -> None:
    """Create ``directory`` and its missing ancestors durably."""
    missing_paths = [path for path in iterate_ancestors(directory) if not os.path.isdir(path)]
    for missing in reversed(missing_paths):
        os.mkdir(missing, mode)
        sync_to_disk(os.path.dirname(missing))


def remove_empty_directories(deepest: str, top: str) -> None:
    """Remove ``deepest`` and its ancestors below ``top``, while they are empty."""
    with contextlib.suppress(OSError):
        for directory in iterate_ancestors(deepest):
            if directory == top:
                return
            os.rmdir(directory)
