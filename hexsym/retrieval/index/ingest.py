"""Applying a scan's results to an index: describing new content and detecting renames."""

import contextlib
import copy
import dataclasses
import importlib.util
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hexsym import __version__
from hexsym.retrieval.index import content, layout
from hexsym.retrieval.index.content import DecodeFailure, ImageContent, PendingFile
from hexsym.retrieval.index.layout import FileRecord
from hexsym.retrieval.index.paths import PathMap, is_below, iterate_ancestors
from hexsym.retrieval.index.scan import Scan
from hexsym.retrieval.index.writer import FileChange, Writer
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import BadFileError, OverBudgetError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB
from hexsym_index import Transaction

_LARGE_FILE_BYTES = 16 * MIB
"""Pending changes are committed before a file of this size is read."""
_ROOT_PROBE_COUNT = 64
"""Files looked up to test whether a directory is the renamed root."""


class Ingestion:
    """One update of an index, ordered so that no content that is still needed is deleted.

    The order is: new paths; in one commit, files overwritten with indexed content; files with new
    content; deleted files.
    """

    def __init__(self, writer: Writer, arrays: Mapping[str, Any], job: Job) -> None:
        self._writer, self._arrays, self._job = writer, arrays, job
        self._counts = Counter[str]()
        self._new_path_counts = Counter[int]()
        """For each image with a missing file, the number of new paths with its content."""
        self._in_progress: dict[str, PendingFile] = {}
        has_heic = importlib.util.find_spec("pillow_heif") is not None
        self._decoder = f"hexsym {__version__}{' with HEIC' * has_heic}, {job.memory // MIB} MiB"

    def run(self, paths: list[str], labelled: bool) -> Counter[str]:
        """Ingest the arrays and the absolute ``paths``, and return file counts by outcome."""
        writer = self._writer
        with writer.store.read() as txn:
            scan = Scan(txn, writer.state, writer.path_map, self._decoder, self._job)
            scan.scan_arrays(self._arrays, labelled)
            scan.scan_paths(paths, labelled, writer.index)
        writer.restrict_permissions(scan.permission_mask)
        self._counts.update(unchanged=scan.unchanged_count, skipped=scan.known_bad_count)
        for absent in (scan.missing, *scan.unavailable.values()):
            self._new_path_counts.update({id: 0 for id in absent.values() if id is not None})
        for file, error in scan.inaccessible:
            self._record_failure(file, error, is_permanent=False)
        if scan.new or scan.changed:
            renames = RenameDetector(writer, scan)
            self._describe_files(self._link_known_content(scan, renames))
            scan.missing |= {file.path: file.image_id for file in renames.apply_directory_renames()}
            ambiguous = [path for path in renames.get_ambiguous_paths() if path not in scan.missing]
            if ambiguous:
                self._job.note(
                    f"Kept {len(ambiguous):,} indexed files that are missing but have new copies, "
                    f"such as {writer.path_map.to_absolute(ambiguous[0])}; "
                    "if they were deleted, use `hexsym remove`."
                )
        self._remove_missing_files(scan)
        return self._counts

    def _link_known_content(self, scan: Scan, renames: RenameDetector) -> Iterator[PendingFile]:
        """Record the files whose content is already indexed, and yield the others."""
        replaced, relinks = DiskList[PendingFile](), []
        files = itertools.chain(scan.new, scan.changed)
        file_count = len(scan.new) + len(scan.changed)
        for file in self._job.track(files, "Indexing", file_count):
            if file.stat_signature[0] > _LARGE_FILE_BYTES:
                self._writer.commit()
            content.wait_for_timestamp_change(file.stat_signature)
            try:
                digest = content.compute_digest(self._arrays.get(file.path, file.path))
            except BadFileError as error:
                self._record_failure(file, error, is_permanent=False)
                continue
            file = file._replace(digest=digest)
            image_id, previous = layout.find_image_id(self._writer.committed, digest), None
            if image_id is not None and file.image_id is None:
                previous = renames.find_previous_record(image_id, file)
            if previous:
                self._counts["moved"] += 1
                file = file._replace(label=file.label or previous.label)
                self._writer.add_changes(self._make_change(file), FileChange(previous.path))
            elif image_id is None and file.image_id is None:
                yield file
            elif image_id is None:
                replaced.append(file)
            elif file.image_id not in (None, image_id):
                relinks.append(self._make_change(file))
            else:
                self._counts["added" if file.image_id is None else "unchanged"] += 1
                if file.image_id is None and image_id in self._new_path_counts:
                    self._new_path_counts[image_id] += 1
                self._writer.add_changes(self._make_change(file))
        self._counts["updated"] += len(relinks)
        self._writer.add_changes(*relinks)
        yield from self._job.track(replaced, "Updating", len(replaced))

    def _describe_files(self, files: Iterator[PendingFile]) -> None:
        writer, first = self._writer, next(files, None)
        if first is None:
            return
        # This also imports the descriptor modules once, before any worker is forked.
        content.require_descriptor_settings(writer.state, writer.index)
        files = self._submit_files(itertools.chain([first], files))
        results: Iterable[tuple[PendingFile, ImageContent | DecodeFailure | None]]
        if writer.dry_run:
            results = ((file, None) for file in files)
        else:
            with writer.open_view() as view:
                extractors = view.extractors()
            job = dataclasses.replace(self._job, on_problem=self._handle_worker_error)
            results = content.describe_in_workers(content.describe_images, files, extractors, job)
        for file, result in results:
            del self._in_progress[file.path]
            if isinstance(result, DecodeFailure):
                self._record_failure(file, result.error, result.is_permanent)
                continue
            self._counts.update(["described", "added" if file.image_id is None else "updated"])
            self._job.unread_pages += result.unread_pages if result else 0
            self._writer.add_changes(self._make_change(file, result))

    def _submit_files(self, files: Iterator[PendingFile]) -> Iterator[PendingFile]:
        for file in files:
            self._in_progress[file.path] = file
            yield file._replace(array=self._arrays.get(file.path))
            self._writer.commit_if_overdue()

    def _handle_worker_error(self, error: BadFileError) -> None:
        is_permanent = isinstance(error, OverBudgetError)
        self._record_failure(self._in_progress.pop(error.path), error, is_permanent)

    def _record_failure(self, file: PendingFile, error: BadFileError, is_permanent: bool) -> None:
        """Record a bad file. A transient error keeps any indexed image, and is retried later."""
        self._counts["skipped"] += 1
        if file.cause != error.cause:
            try:
                self._job.problem(error)
            except BadFileError:
                self._writer.commit()
                raise
        if is_permanent or file.image_id is None:
            decoder = self._decoder if is_permanent else None
            change = copy.replace(self._make_change(file), digest=None, cause=error.cause)
            self._writer.add_changes(copy.replace(change, decoder=decoder))

    def _make_change(self, file: PendingFile, image: ImageContent | None = None) -> FileChange:
        path = self._writer.path_map.to_stored(file.path)
        return FileChange(path, file.stat_signature, file.label, file.digest, image)

    def _remove_missing_files(self, scan: Scan) -> None:
        for path, image_id in scan.missing.items():
            if not self._match_moved_file(image_id):
                self._counts["removed"] += image_id is not None
                self._writer.state.needs_compaction = True
            self._writer.add_changes(FileChange(path))
        for directory, files in scan.unavailable.items():
            moved = [path for path, image_id in files.items() if self._match_moved_file(image_id)]
            retained_count = sum(image_id is not None for image_id in files.values()) - len(moved)
            self._writer.add_changes(*map(FileChange, moved if retained_count else files))
            if retained_count:
                self._writer.commit()
                is_unmounted = scan.find_unmounted_ancestor(directory)
                cause = (
                    f"is {'no longer mounted' if is_unmounted else 'now empty of images'}, so its "
                    f"{retained_count:,} indexed files are kept; if deleted, use `hexsym remove`"
                )
                self._job.problem(BadFileError(directory, cause))

    def _match_moved_file(self, image_id: int | None) -> bool:
        """Count a missing file as moved if an unmatched new path has its content."""
        if image_id is None or not self._new_path_counts[image_id]:
            return False
        self._new_path_counts[image_id] -= 1
        self._counts.update(added=-1, moved=1)
        return True


def detect_renamed_root(txn: Transaction, path_map: PathMap, directory: str) -> PathMap | None:
    """Return ``path_map`` rooted at ``directory`` if that is the renamed root, otherwise None."""
    if path_map.base_directory and directory and _is_absent(path_map.find_root(txn)):
        moved = path_map.with_root(txn, directory)
        for file in itertools.islice(layout.read_files(txn), _ROOT_PROBE_COUNT):
            with contextlib.suppress(BadFileError):
                stat = content.read_stat_signature(moved.to_absolute(file.path))
                if content.is_same_stat_signature(file.stat_signature, stat):
                    return moved
    return None


class RenameDetector:
    """Detects renamed files whose old paths are outside the input paths.

    An absent file may only be offline, and the new file a copy of it. A file therefore counts as
    moved only if its inode, size and mtime are the same.
    """

    def __init__(self, writer: Writer, scan: Scan) -> None:
        self._writer, self._scan = writer, scan
        self._absent_files: dict[int, dict[int, list[FileRecord]]] = {}
        """Image id -> mtime -> the image's absent files."""
        self._renamed_directories: dict[str, str] = {}

    def find_previous_record(self, image_id: int, new_file: PendingFile) -> FileRecord | None:
        """Return the record that ``new_file``, with indexed content, had under its old path."""
        if image_id not in self._absent_files:
            self._absent_files[image_id] = self._find_absent_files(self._writer.committed, image_id)
        stat = new_file.stat_signature
        same_mtime = self._absent_files[image_id].get(stat[1], []) if len(stat) > 1 else []
        for file in same_mtime:
            path = self._writer.path_map.to_absolute(file.path)
            # Renaming a file changes its ctime; renaming its directory does not.
            if content.is_same_stat_signature(file.stat_signature, stat):
                self._record_directory_rename(path, new_file.path)
            elif file.stat_signature[3:4] != stat[3:4] or self._scan.find_unmounted_ancestor(path):
                continue  # Inodes are unique only within one file system.
            same_mtime.remove(file)
            return file
        return None

    def apply_directory_renames(self) -> list[FileRecord]:
        """Move labels and scopes to renamed directories, and return their missing files."""
        writer, missing_files = self._writer, []
        if self._renamed_directories:
            writer.commit()
        for old, new in self._renamed_directories.items():
            inner_mounts = {mount for mount in self._scan.mounts if is_below(mount, old)}
            with writer.store.read() as txn:
                for file in writer.path_map.read_files_below(txn, old):
                    path = writer.path_map.to_absolute(file.path)
                    is_covered = self._scan.is_covered(new + path.removeprefix(old))
                    is_covered &= inner_mounts.isdisjoint(iterate_ancestors(path))
                    if is_covered and self._is_absent_outside_scan(file):
                        missing_files.append(file)
            self._rename_state_paths(old, new)
        return list({file.path: file for file in missing_files}.values())

    def get_ambiguous_paths(self) -> list[str]:
        """Return the absent stored paths whose content appeared in a different file."""
        groups = (files for by_mtime in self._absent_files.values() for files in by_mtime.values())
        return [file.path for files in groups for file in files]

    def _find_absent_files(self, txn: Transaction, image_id: int) -> dict[int, list[FileRecord]]:
        absent: dict[int, list[FileRecord]] = {}
        for path, _ in layout.read_image_files(txn, image_id):
            if (file := layout.read_file(txn, path)) and self._is_absent_outside_scan(file):
                absent.setdefault(file.stat_signature[1], []).append(file)
        return absent

    def _is_absent_outside_scan(self, file: FileRecord) -> bool:
        """Return whether ``file`` is absent from a path that the scan did not cover."""
        path = self._writer.path_map.to_absolute(file.path)
        return len(file.stat_signature) > 1 and not self._scan.is_covered(path) and _is_absent(path)

    def _record_directory_rename(self, old: str, new: str) -> None:
        file = old
        while os.path.basename(old) == os.path.basename(new) and _is_absent(os.path.dirname(old)):
            old, new = os.path.dirname(old), os.path.dirname(new)
        if old != file:
            self._renamed_directories[old] = new

    def _rename_state_paths(self, old: str, new: str) -> None:
        path_map, state = self._writer.path_map, self._writer.state

        def rename_path(stored: str) -> str:
            path = path_map.to_absolute(stored)
            is_renamed = old in iterate_ancestors(path)
            return path_map.to_stored(new + path.removeprefix(old)) if is_renamed else stored

        state.labelled = {rename_path(path): is_flat for path, is_flat in state.labelled.items()}
        for pattern, scope in state.scopes.items():
            state.scopes[pattern] = {rename_path(path): applies for path, applies in scope.items()}


def _is_absent(path: str) -> bool:
    """Return whether ``path`` certainly does not exist, as opposed to being inaccessible."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
