"""Who can read a file, for data that is derived from it or moved out of its directory."""

import contextlib
import functools
import os
import stat

from hexsym.retrieval.index.paths import iterate_ancestors
from hexsym_index.disk import has_acl

PUBLIC_MASK, _GROUP_MASK, PRIVATE_MASK = 0o777, 0o770, 0o700
"""Mode bits that may be set. A narrower mask is a smaller number."""


class PermissionLimit:
    """Computes the widest mode that leaves data in ``destination`` as private as its source.

    Directories at or above ``destination`` protect both, and so set no limit.
    """

    def __init__(self, destination: str) -> None:
        self._shared_directories = set(iterate_ancestors(os.path.realpath(destination)))
        self._get_directory_mask = functools.cache(self._compute_directory_mask)

    def compute_mask(self, path: str, group_id: int) -> int:
        """Return the mode bits that data from ``path`` may have, if its group is ``group_id``."""
        with contextlib.suppress(OSError):  # No data comes from an unreadable file.
            status = os.lstat(path)
            mask = self._get_directory_mask(os.path.dirname(path), group_id)
            if stat.S_ISLNK(status.st_mode):
                return min(mask, self.compute_mask(os.path.realpath(path, strict=True), group_id))
            return min(mask, _compute_inode_mask(path, status, group_id))
        return PUBLIC_MASK

    def _compute_directory_mask(self, directory: str, group_id: int) -> int:
        ancestors = set(iterate_ancestors(os.path.realpath(directory))) - self._shared_directories
        masks = (_compute_inode_mask(path, os.stat(path), group_id) for path in ancestors)
        return min(masks, default=PUBLIC_MASK)


def _compute_inode_mask(path: str, status: os.stat_result, group_id: int) -> int:
    read_bits = stat.S_IROTH | stat.S_IXOTH * stat.S_ISDIR(status.st_mode)
    if status.st_mode >> 3 & read_bits != read_bits:
        return PRIVATE_MASK
    if status.st_mode & read_bits == read_bits:
        return PUBLIC_MASK
    # With an ACL, the group bits are only an upper bound.
    return _GROUP_MASK if status.st_gid == group_id and not has_acl(path) else PRIVATE_MASK
