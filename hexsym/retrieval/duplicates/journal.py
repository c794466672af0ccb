"""The journal of a directory of moved files, which several collections may share."""

import contextlib
import json
import os
import secrets
from dataclasses import dataclass

from hexsym.images.discovery import MOVES_JOURNAL
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.paths import PathMap
from hexsym.retrieval.index.permissions import PUBLIC_MASK
from hexsym.retrieval.index.view import View
from hexsym.runtime.serialization import from_record, stored_keys, to_record
from hexsym_index import Transaction
from hexsym_index.disk import restrict_mode, sync_to_disk

_IDENTITY_KEY = b"identity"


@stored_keys(
    name="name",
    source="from",
    base_directory="anchor",
    index_identity="index",
    kept_digest="kept",
    directory_inode="inode",
    mount_point="mount",
    mode="mode",
    permission_mask="mask",
)
@dataclass(frozen=True)
class JournalEntry:
    """One move. An entry from hexsym 0.2.0 has only the first three fields.

    Attributes:
        name: The file's path relative to the journal's directory.
        source: Its original path, when the index had ``base_directory``.
        kept_digest: The digest of the file that was kept instead.
        directory_inode, mount_point: Identify the original directory and its volume.
        mode: The file's original permissions, which the move limited to ``permission_mask``.
    """

    name: str
    source: str
    base_directory: str
    index_identity: str | None = None
    kept_digest: str | None = None
    directory_inode: int | None = None
    mount_point: str | None = None
    mode: int | None = None
    permission_mask: int = PUBLIC_MASK


def read_journal(directory: str) -> dict[str, JournalEntry]:
    """Return the latest entry for each moved file, by the file's absolute path in ``directory``."""
    entries = {}
    with (
        contextlib.suppress(FileNotFoundError),
        open(os.path.join(directory, MOVES_JOURNAL), "rb") as file,
    ):
        for line in file:
            with contextlib.suppress(ValueError):  # A truncated line was never followed by a move.
                entry = from_record(JournalEntry, json.loads(line))
                entries[os.path.join(directory, entry.name)] = entry
    return entries


def append_to_journal(directory: str, entry: JournalEntry) -> None:
    """Record ``entry`` durably."""
    with open(path := os.path.join(directory, MOVES_JOURNAL), "a+b") as file:
        with contextlib.suppress(OSError):  # FAT has no permissions.
            restrict_mode(path, entry.permission_mask)
        file.seek(max(0, file.tell() - 1))
        separator = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(separator + json.dumps(to_record(entry)).encode() + b"\n")
        file.flush()
        sync_to_disk(file.fileno())
    sync_to_disk(directory)


def get_or_create_identity(txn: Transaction) -> str:
    """Return the random identity by which journals name an index, wherever its images are."""
    if _IDENTITY_KEY not in (table := txn.table(layout.META)):
        table.put(_IDENTITY_KEY, secrets.token_hex(16).encode())
    return _read_identity(txn)


def find_original_path(entry: JournalEntry, view: View, *, has_new_root: bool) -> str | None:
    """Return the current path to restore ``entry`` to; None if it is from another collection."""
    identity, digest = _read_identity(view.txn), entry.kept_digest
    # A rebuilt index has lost its identity, but it still has the kept file.
    has_kept_file = digest is not None and layout.find_image_id(view.txn, digest) is not None
    if entry.base_directory == view.places.base_directory:
        return entry.source if entry.index_identity in (identity, None) or has_kept_file else None
    is_rebuilt = has_kept_file and not identity and not os.path.lexists(entry.base_directory)
    is_rerooted = entry.index_identity is None and entry.base_directory == view.state.base_directory
    if entry.index_identity == identity or is_rerooted or (has_new_root and is_rebuilt):
        return view.places.to_absolute(PathMap(entry.base_directory).to_stored(entry.source))
    return None


def _read_identity(txn: Transaction) -> str:
    return (txn.table(layout.META).get(_IDENTITY_KEY) or b"").decode()
