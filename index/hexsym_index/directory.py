"""A store's directory: its files, the writer lock and file system checks.

========================  =====================================================
``CURRENT``               the name of the data file, on one line
``store-N.lmdb``          the data; each compaction increments N
``store-N.lmdb-lock``     LMDB's reader table; contains no data
``store-unfinished``      a file being written, which is then renamed
========================  =====================================================

Each data file has its own lock file, so a compaction does not affect readers of the old file.
"""

import contextlib
import fcntl
import os
import re
import sys
import time
from collections.abc import Iterator

from hexsym_index.disk import copy_permissions, sync_to_disk
from hexsym_index.errors import BusyError, NotAStoreError, PlatformError, make_corruption_error

_CURRENT = "CURRENT"
_FIRST_DATA_FILE = "store-1.lmdb"
_UNFINISHED = "store-unfinished"
_DATA_FILE_PATTERN = re.compile(r"store-(\d+)\.lmdb")
_IGNORED_NAMES = {"lost+found", ".DS_Store"}
MOUNT_TABLE = "/proc/self/mounts"
"""The system's list of mounts, in the format of fstab(5)."""
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.rclone", "fuse.s3fs", "fuse.gvfsd-fuse"),
}

_locked_descriptors: set[int] = set()


def find_data_file(directory: str) -> str | None:
    """Return the current data file's path, or None if ``directory`` is missing or empty."""
    try:
        names = set(os.listdir(directory)) - _IGNORED_NAMES - {_UNFINISHED}
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        raise NotAStoreError(directory, "is a file, but an index is a directory") from None
    if not names:
        return None
    current_name = ""
    if _CURRENT in names:
        with open(os.path.join(directory, _CURRENT), "rb") as file:
            current_name = file.read(64).decode("ascii", "replace").strip()
    elif _FIRST_DATA_FILE in names:  # Creation was interrupted before CURRENT was written.
        current_name = _FIRST_DATA_FILE
    if _DATA_FILE_PATTERN.fullmatch(current_name):
        return os.path.join(directory, current_name)
    if any(map(_DATA_FILE_PATTERN.fullmatch, names)):
        raise make_corruption_error(directory, f"{_CURRENT} names no data file")
    raise NotAStoreError(directory, "contains other files and is not an index")


@contextlib.contextmanager
def create_data_file(directory: str) -> Iterator[str]:
    """Yield a temporary path for a new data file, then atomically make it the current one."""
    previous = _DATA_FILE_PATTERN.fullmatch(os.path.basename(find_data_file(directory) or ""))
    name = f"store-{int(previous[1]) + 1}.lmdb" if previous else _FIRST_DATA_FILE
    with _replace_atomically(directory, name, previous[0] if previous else name) as path:
        yield path
    with _replace_atomically(directory, _CURRENT, _CURRENT) as path, open(path, "wb") as file:
        file.write(f"{name}\n".encode())


def remove_stale_files(directory: str, current: str) -> None:
    """Delete the files left by a finished or interrupted compaction."""
    for name in os.listdir(directory):
        match = _DATA_FILE_PATTERN.fullmatch(name.removesuffix("-lock"))
        if name == _UNFINISHED or (match and match[0] != os.path.basename(current)):
            os.unlink(os.path.join(directory, name))


@contextlib.contextmanager
def _replace_atomically(directory: str, name: str, template: str) -> Iterator[str]:
    """Yield a temporary path, then rename it to ``name`` with the permissions of ``template``."""
    path, template = os.path.join(directory, _UNFINISHED), os.path.join(directory, template)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600 if os.path.exists(template) else 0o666))
    try:
        yield path
        copy_permissions(template, path)
        sync_to_disk(path)
        os.replace(path, os.path.join(directory, name))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    sync_to_disk(directory)


@contextlib.contextmanager
def lock_exclusively(path: str, timeout: float, busy_error: BusyError) -> Iterator[None]:
    """Lock a file or directory, waiting up to ``timeout`` seconds. Process exit releases it."""
    descriptor = os.open(path, os.O_RDONLY)
    owner_pid, deadline = os.getpid(), time.monotonic() + timeout
    _locked_descriptors.add(descriptor)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise busy_error from None
                time.sleep(0.01)
        yield
    finally:
        if os.getpid() == owner_pid:
            _locked_descriptors.remove(descriptor)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


# Otherwise a worker that outlives its killed parent would block the next writer.
os.register_at_fork(after_in_child=_close_inherited_locks)


def require_64_bits(directory: str) -> None:
    """Raise PlatformError on a 32-bit Python, whose LMDB uses a different file format."""
    if sys.maxsize < 2**32:
        raise PlatformError(directory, "an index needs a 64-bit system and a 64-bit Python")


def read_mount_points() -> dict[str, str]:
    """Return the file system type of each mount point. Empty on systems other than Linux."""
    if not os.path.exists(MOUNT_TABLE):
        return {}
    with open(MOUNT_TABLE, "rb") as mounts:
        rows = [os.fsdecode(line).split(" ") for line in mounts]
    return {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), row[1]): row[2] for row in rows}


def detect_network_file_system(directory: str) -> str | None:
    """Return the network file system type of ``directory``, or None if it is local or unknown."""
    mount_points, ancestor = read_mount_points(), os.path.realpath(directory)
    while ancestor not in mount_points and ancestor != os.sep:
        ancestor = os.path.dirname(ancestor)
    return mount_points[ancestor] if mount_points.get(ancestor) in _NETWORK_FILE_SYSTEMS else None
