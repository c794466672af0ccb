"""The user's decisions that images are not duplicates, which the index stores.

A decision divides some images into parts. Two images are distinct if they are in different parts of
one decision; an image that is in two parts has identical files that are distinct. Images are named
by digest, so a decision survives renames and merges.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hexsym.retrieval.duplicates.files import Copy, restrict_group
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.index.writer import LOCK_TIMEOUT_SECONDS
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute
from hexsym_index import Transaction


class Decisions:
    """The decisions in one snapshot of an index."""

    def __init__(self, view: View) -> None:
        self._parts: dict[str, list[tuple[bytes, bytes]]] = {}
        for key in view.txn.table(layout.DISTINCT).keys():  # noqa: SIM118
            self._parts.setdefault(key[:32].hex(), []).append((key[32:40], key[40:]))

    def try_add(self, digest: str, group_parts: defaultdict[bytes, set[bytes]]) -> bool:
        """Add an image to a group unless it is distinct from a member; return whether it was.

        ``group_parts`` has the members' parts by decision, and is updated.
        """
        parts = self._parts.get(digest, [])
        if any(group_parts[decision] - {part} for decision, part in parts):
            return False
        for decision, part in parts:
            group_parts[decision].add(part)
        return True

    def filter_group(self, group: Sequence[Copy]) -> list[Copy]:
        """Return ``group`` without the files that are distinct from an earlier member."""
        group_parts = defaultdict[bytes, set[bytes]](set)
        return restrict_group(group, lambda copy: self.try_add(copy.image.digest, group_parts))


def mark_not_duplicates(
    paths: FilePath | Iterable[FilePath], index: FilePath, *, root: FilePath | None = None
) -> int:
    """Record that no two files at or below ``paths`` are duplicates, and return their number.

    :func:`hexsym.find_duplicates` then never puts two of them in one group.
    """
    digests = _read_digests(paths, index, root)
    if len(digests) < 2:
        raise BadInputError(f"expected at least two indexed files in paths, got {len(digests)}")
    write_decision([[digest] for digest in digests], index)
    return len(digests)


def clear_not_duplicates(
    paths: FilePath | Iterable[FilePath], index: FilePath, *, root: FilePath | None = None
) -> int:
    """Delete the decisions about the files at or below ``paths``; return how many had any."""
    digests = _read_digests(paths, index, root)
    with open_view(index) as view:
        table = view.txn.table(layout.DISTINCT)
        keys = [list(table.keys(bytes.fromhex(digest))) for digest in digests]
    _write_keys(list(itertools.chain(*keys)), index, should_delete=True)
    return sum(map(bool, keys))


def write_decision(
    parts: Sequence[Sequence[str]], index: FilePath, *, should_delete: bool = False
) -> None:
    """Store, or delete, the decision whose ``parts`` are these lists of digests."""
    decision = hashlib.sha256(layout.encode_json(parts)).digest()[:8]
    keys = [
        bytes.fromhex(digest) + decision + layout.encode_id(number)
        for number, part in enumerate(parts)
        for digest in part
    ]
    _write_keys(keys, index, should_delete=should_delete)


def _write_keys(keys: list[bytes], index: FilePath, *, should_delete: bool) -> None:
    def update_table(txn: Transaction) -> None:
        table = txn.table(layout.DISTINCT)
        for key in keys:
            table.delete(key) if should_delete else table.put(key, b"")

    with layout.open_store(index, writable=True, wait=LOCK_TIMEOUT_SECONDS) as store:
        store.write(update_table)


def _read_digests(
    paths: FilePath | Iterable[FilePath], index: FilePath, root: FilePath | None
) -> list[str]:
    """Return the sorted digests of the indexed files at or below ``paths``, one for each file."""
    image_ids: dict[str, int] = {}
    with open_view(index, root) as view:
        for path in iterate_paths(paths):
            files = view.places.read_files_at(view.txn, make_absolute(path))
            matches = {file.path: file.image_id for file in files if file.image_id is not None}
            if not matches:
                raise BadFileError(path, "not in the index")
            image_ids |= matches
        return sorted(layout.read_image(view.txn, id).digest for id in image_ids.values())
