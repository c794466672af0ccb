"""Crash-safe moves of duplicates to a separate directory, and their reversal.

A file is always complete under at least one of its two paths, and a journal in the directory
records both before either changes. An interrupted run can therefore be repeated or undone.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hexsym.images.discovery import MOVES_JOURNAL, find_images
from hexsym.retrieval.duplicates import transfer
from hexsym.retrieval.duplicates.decisions import Decisions
from hexsym.retrieval.duplicates.directories import is_library_name
from hexsym.retrieval.duplicates.files import (
    Copy,
    PathSet,
    get_path_prefixes,
    get_verification_error,
)
from hexsym.retrieval.duplicates.journal import (
    JournalEntry,
    append_to_journal,
    find_original_path,
    get_or_create_identity,
    read_journal,
)
from hexsym.retrieval.duplicates.protection import FileProtection, get_copy_paths
from hexsym.retrieval.duplicates.volumes import Volumes
from hexsym.retrieval.index.permissions import PermissionLimit
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.index.writer import FileChange, open_writer
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute
from hexsym_index.disk import restrict_mode


@dataclass(frozen=True)
class Move:
    """A file move, performed or (in a dry run) planned. ``size`` is in bytes."""

    source: str
    target: str
    size: int


def move_redundant(
    groups: Iterable[Sequence[Copy]],
    folder: FilePath,
    index: FilePath,
    *,
    derived: bool = False,
    paths: FilePath | Iterable[FilePath] = (),
    root: FilePath | None = None,
    dry_run: bool = False,
    job: Job | None = None,
) -> list[Move]:
    """Move the redundant files of ``groups`` into ``folder``, and remove them from the index.

    Each keeps its path relative to the index's root, and is checked again just before the move. If
    it or its kept file has changed, or the target exists, it stays and is reported to ``job``.

    Args:
        derived: Also move the derived files.
        paths: Move only files at or below these paths.
    """
    job, directory = job or Job(), make_absolute(folder)
    selected_paths = PathSet(map(make_absolute, iterate_paths(paths)))
    check_destination(directory, index, root)
    moves = []
    # The writer lock also excludes a concurrent run, which could move this run's kept files.
    with open_writer(index, job, root=root, dry_run=dry_run) as writer:
        with open_view(index, root) as view:
            volumes, original_paths = Volumes(view), _find_original_paths(directory, view, root)
            groups = list(map(Decisions(view).filter_group, groups))
        for moved_path, source in original_paths.items():  # An earlier run may have been killed.
            if os.path.exists(moved_path) and not os.path.lexists(source):
                writer.add_changes(FileChange(writer.path_map.to_stored(source)))
        identity = None if dry_run else writer.store.write(get_or_create_identity)
        protection, permissions = FileProtection(volumes.root), PermissionLimit(directory)
        selection = list(_select_files(groups, selected_paths, derived))
        for copy, kept_copy, copy_paths in job.track(selection, "Moving"):
            name = os.path.relpath(copy.path, volumes.root)
            move = Move(copy.path, os.path.join(directory, name), copy.image.size)
            with _report_failure(move, job):
                _check_pair(copy, kept_copy)
                if reason := protection.find_reason(copy, copy_paths):
                    raise BadFileError(copy.path, f"not moved: {reason}")
                if os.path.lexists(move.target) and original_paths.get(move.target) != copy.path:
                    raise BadFileError(copy.path, f"not moved: {move.target} exists")
                if not dry_run:
                    status, parent = os.stat(copy.path), os.path.dirname(copy.path)
                    entry = JournalEntry(
                        name=name,
                        source=copy.path,
                        base_directory=writer.path_map.base_directory,
                        index_identity=identity,
                        kept_digest=kept_copy.image.digest,
                        directory_inode=os.stat(parent).st_ino,
                        mount_point=volumes.find_mount_point(parent),
                        mode=stat.S_IMODE(status.st_mode),
                        permission_mask=permissions.compute_mask(copy.path, status.st_gid),
                    )
                    _move_to_directory(entry, directory, kept_copy.path)
                moves.append(move)
            if moves and moves[-1] is move:
                writer.state.needs_compaction = True
                writer.add_changes(FileChange(writer.path_map.to_stored(copy.path)))
    return moves


def undo_moves(
    folder: FilePath,
    index: FilePath,
    *,
    root: FilePath | None = None,
    dry_run: bool = False,
    job: Job | None = None,
) -> list[Move]:
    """Restore and reindex the files of ``index`` that :func:`move_redundant` moved to ``folder``.

    A file stays, and is reported to ``job``, if its original path has other content or is offline.
    The files of other collections stay too.
    """
    job, directory = job or Job(), make_absolute(folder)
    journal_path = os.path.join(directory, MOVES_JOURNAL)
    if not os.path.isfile(journal_path):
        raise BadFileError(directory, f"no moves to undo: {MOVES_JOURNAL} is missing")
    moves = []
    with open_writer(index, job, root=root, dry_run=dry_run), open_view(index, root) as view:
        journal, volumes = read_journal(directory), Volumes(view)
        if not os.path.isdir(volumes.root):
            raise BadFileError(volumes.root, "is offline, or has moved and needs --root")
        original_paths = _find_original_paths(directory, view, root)
        if other_paths := list(filter(os.path.lexists, journal.keys() - original_paths.keys())):
            other_root = journal[min(other_paths)].base_directory
            cause = f"has files of another collection, such as {other_root}"
            if not original_paths:
                raise BadFileError(directory, f"{cause}; give its index, or its new --root")
            job.note(f"{directory} still {cause}")
        is_offline = functools.cache(volumes.is_offline)
        for moved_path, original_path in job.track(original_paths.items(), "Moving back"):
            if not os.path.lexists(moved_path):
                continue
            move = Move(moved_path, original_path, os.lstat(moved_path).st_size)
            entry, parent = journal[moved_path], os.path.dirname(original_path)
            mount_point = entry.mount_point if entry.source == original_path else None
            with _report_failure(move, job):
                if is_offline(parent, mount_point, entry.directory_inode):
                    cause = f"not moved: {parent} seems to be offline; if it was deleted, create it"
                    raise BadFileError(moved_path, cause)
                transfer.check_target(moved_path, original_path)
                if not dry_run:
                    transfer.make_directories(parent, entry.permission_mask)
                    transfer.move_file(moved_path, original_path)
                    _restore_mode(original_path, entry)
                moves.append(move)
    if dry_run:
        return moves
    if restored_paths := list(filter(os.path.isfile, original_paths.values())):
        update_index(restored_paths, index, root=root, job=job)
    for moved_path, original_path in original_paths.items():
        transfer.remove_temporary_file(original_path)
        transfer.remove_temporary_file(moved_path)
        transfer.remove_empty_directories(os.path.dirname(moved_path), directory)
    if not any(map(os.path.lexists, read_journal(directory))):
        os.unlink(journal_path)
    return moves


def check_destination(directory: FilePath, index: FilePath, root: FilePath | None = None) -> None:
    """Raise BadFileError if ``directory`` cannot receive moved files. Call it before long work."""
    directory = make_absolute(directory)
    if os.path.lexists(directory) and not os.path.isdir(directory):
        raise BadFileError(directory, "not a directory")
    if directory in PathSet([make_absolute(index)]):
        raise BadFileError(directory, "is inside the index directory; choose another")
    if any(map(is_library_name, get_path_prefixes(directory))):
        raise BadFileError(directory, "is inside an application's library; choose another")
    with open_view(index, root) as view:
        equivalent_paths = {directory, os.path.realpath(directory)}
        if any(any(view.places.read_files_at(view.txn, path)) for path in equivalent_paths):
            raise BadFileError(directory, "contains indexed images; choose a separate directory")
        if Volumes(view).may_be_unmounted(directory):
            raise BadFileError(
                directory, "may be on an unmounted volume; mount it, or create the directory first"
            )
    if os.path.isdir(directory):  # Indexing would skip these images, and the user may delete them.
        journal = read_journal(directory)
        if path := next((path for path in find_images(directory) if path not in journal), None):
            raise BadFileError(directory, f"contains other images, such as {path}; choose another")


def _select_files(
    groups: Sequence[Sequence[Copy]], paths: PathSet, with_derived: bool
) -> Iterator[tuple[Copy, Copy, set[str]]]:
    """Yield each file to move with its kept file and the paths of its group's copies."""
    for group in groups:
        members, copy_paths = {copy.path: copy for copy in group}, get_copy_paths(group)
        # A derived file moves last, since it may be the kept file of a redundant one.
        for copy in sorted(group, key=lambda copy: copy.derived):
            is_selected = copy.redundant or (with_derived and copy.derived)
            if is_selected and copy.kept and (not paths or copy.path in paths):
                yield copy, members[copy.kept], copy_paths


def _find_original_paths(directory: str, view: View, root: FilePath | None) -> dict[str, str]:
    """Return the original path of each file that was moved from the collection of ``view``."""
    return {
        moved_path: original_path
        for moved_path, entry in read_journal(directory).items()
        if (original_path := find_original_path(entry, view, has_new_root=root is not None))
    }


@contextlib.contextmanager
def _report_failure(move: Move, job: Job) -> Iterator[None]:
    try:
        yield
    except BadFileError as error:
        job.problem(error)
    except OSError as error:
        cause = f"not moved to {move.target}: {error.strerror or error}"
        job.problem(BadFileError(move.source, cause))


def _check_pair(copy: Copy, kept_copy: Copy) -> None:
    if error := get_verification_error(kept_copy.path, kept_copy.image.digest):
        raise BadFileError(copy.path, f"not moved, because of {kept_copy.path}: {error}")
    if error := get_verification_error(copy.path, copy.image.digest):
        raise BadFileError(copy.path, f"not moved: {error}")
    if os.path.islink(copy.path) or os.path.samefile(copy.path, kept_copy.path):
        raise BadFileError(copy.path, "not moved: it is now a link, or the kept file links to it")


def _move_to_directory(entry: JournalEntry, directory: str, kept_path: str) -> None:
    source, target = entry.source, os.path.join(directory, entry.name)
    transfer.make_directories(directory, entry.permission_mask)
    append_to_journal(directory, entry)
    transfer.make_directories(os.path.dirname(target), entry.permission_mask)
    try:
        restrict_mode(source, entry.permission_mask)  # Its directories no longer protect it.
        transfer.move_file(source, target)
        try:
            os.close(os.open(kept_path, os.O_RDONLY))
        except OSError:  # One share may be mounted at two paths.
            transfer.move_file(target, source)
            raise BadFileError(source, f"not moved: {kept_path} is the same file") from None
    finally:
        if not os.path.lexists(target):  # Otherwise they may share an inode.
            _restore_mode(source, entry)


def _restore_mode(path: str, entry: JournalEntry) -> None:
    if entry.mode is not None:
        with contextlib.suppress(OSError):  # FAT has no permissions.
            os.chmod(path, entry.mode)
