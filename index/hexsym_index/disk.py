"""Durability and permission handling for atomic file replacement."""

import contextlib
import errno
import fcntl
import os
import stat

_ACL_ATTRIBUTE = "system.posix_acl_access"


def sync_to_disk(target: int | str) -> None:
    """Flush a file or directory, given by descriptor or path, to stable storage."""
    descriptor = os.open(target, os.O_RDONLY) if isinstance(target, str) else os.dup(target)
    try:
        # On macOS, fsync does not flush the drive's cache. F_FULLFSYNC does, where supported.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)
                return
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Unsupported for some directories.
            raise
    finally:
        os.close(descriptor)


def has_acl(path: str) -> bool:
    """Return whether ``path`` has a POSIX access control list."""
    with contextlib.suppress(OSError):
        return hasattr(os, "listxattr") and _ACL_ATTRIBUTE in os.listxattr(path)
    return False


def restrict_mode(path: str, mask: int) -> None:
    """Clear the permission bits of ``path`` that are not in ``mask``, if it has any."""
    mode, excess_bits = stat.S_IMODE(os.stat(path).st_mode), 0o777 & ~mask
    if mode & excess_bits:
        os.chmod(path, mode & ~excess_bits)


def copy_permissions(source: str, target: str) -> None:
    """Copy the owner, group, mode and ACL of ``source``, if it exists, to ``target``.

    Attributes that this user or file system cannot set are skipped. If the group cannot be set, the
    group permissions are limited to those of other users.
    """
    try:
        status = os.stat(source)
    except FileNotFoundError:
        return
    for uid in status.st_uid, -1:
        with contextlib.suppress(OSError):
            os.chown(target, uid, status.st_gid)
            break
    if hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.removexattr(target, _ACL_ATTRIBUTE)  # It may have inherited the directory's ACL.
        with contextlib.suppress(OSError):
            os.setxattr(target, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
    mode = status.st_mode & 0o777
    if os.stat(target).st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        os.chmod(target, mode)
