"""Comparing the file system with an index by file metadata, subject to its stored exclusions.

An exclusion pattern applies everywhere until a merge combines directories that were indexed with
and without it. It then has a *scope*: a map from paths to booleans, in which the nearest ancestor
of a file decides whether the pattern applies.
"""

import dataclasses
import functools
import glob
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hexsym.images.discovery import Exclusions, find_images
from hexsym.images.files import IMAGE_EXTENSIONS, get_extension
from hexsym.images.source import get_source_size
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import PendingFile, read_stat_signature
from hexsym.retrieval.index.layout import IndexState
from hexsym.retrieval.index.paths import PathMap, is_below, iterate_ancestors, make_mount_predicate
from hexsym.retrieval.index.permissions import PUBLIC_MASK, PermissionLimit
from hexsym.retrieval.index.view import View
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import make_absolute
from hexsym_index import Transaction

_MIN_SUSPICIOUS_LOSS = 10
"""An empty subdirectory that had this many images may be an unmounted network share."""
_DEFAULT_SCOPE_KEY = os.sep
"""The scope entry for all unlisted paths. Unlike a stored path it is absolute, so never moves."""

type _Scope = dict[str, bool]


class Scan:
    """Finds the new, changed and missing files under the input paths of an update.

    Attributes:
        new: Files with no image in the index.
        changed: Files whose stat signature or label differs from the stored one.
        inaccessible: Unreadable links and directories under which no image is indexed.
        missing: Stored path -> image id or None, for files that are certainly deleted.
        unavailable: Empty or unmounted directory -> the same, for files that may only be offline.
        mounts: ``IndexState.mounts`` with absolute paths.
        permission_mask: The mode bits that leave the index no more readable than any file.
        unchanged_count, known_bad_count: Unmodified files with and without an image.
    """

    def __init__(self, txn: Transaction, state: IndexState, paths: PathMap, decoder: str, job: Job):
        self._txn, self._state, self._path_map, self._decoder = txn, state, paths, decoder
        self._job = job
        self._seen = bytearray(state.next_file_number)
        self._unreadable: set[str] = set()
        self._input_paths: set[str] = set()
        self._parents: set[str] = set()
        self.mounts = {paths.to_absolute(mount): end for mount, end in state.mounts.items()}
        self.new, self.changed = DiskList[PendingFile](), DiskList[PendingFile]()
        self.inaccessible: list[tuple[PendingFile, BadFileError]] = []
        self.missing: dict[str, int | None] = {}
        self.unavailable: dict[str, dict[str, int | None]] = {}
        self.unchanged_count = self.known_bad_count = 0
        self.permission_mask = PUBLIC_MASK

    def scan_arrays(self, arrays: Mapping[str, Any], labelled: bool) -> None:
        """Scan ``arrays``, keyed by absolute path. They are always compared by content."""
        for path, array in arrays.items():
            self._compare_with_record(path, [get_source_size(array)], labelled)

    def scan_paths(self, paths: list[str], labelled: bool, index: str) -> None:
        """Scan the absolute ``paths`` of files and directories."""
        exclusions = StoredExclusions(self._state, self._path_map, make_absolute(index))
        is_directory = {path: os.path.isdir(path) for path in paths}
        if excluded_paths := _find_excluded_inputs(is_directory, exclusions):
            self._job.note(f"Skipped {len(excluded_paths):,} excluded input paths.")
        self._input_paths = is_directory.keys() - excluded_paths
        included = [path for path in is_directory if path not in excluded_paths]
        files = dict.fromkeys(path for path in included if not is_directory[path])
        directories = [path for path in included if is_directory[path]]
        for directory in directories if labelled else ():
            self._register_labelled_directory(directory, exclusions)
        directories = _remove_nested_directories(directories)
        job = dataclasses.replace(self._job, on_problem=self._handle_unreadable_path)
        scanned_files = set()
        permissions, group_id = PermissionLimit(index), os.stat(index).st_gid
        images = find_images([*files, *directories], exclude=exclusions, job=job)
        for path in job.track(images, "Scanning"):
            if path in scanned_files:
                continue
            if path in files:
                scanned_files.add(path)
            self._parents.add(path.rpartition(os.sep)[0] or os.sep)
            self._scan_file(path, labelled and path in files)
            self.permission_mask = min(
                self.permission_mask, permissions.compute_mask(path, group_id)
            )
        self._update_mounts()
        is_complete = self._seen.count(True) == len(self._txn.table(layout.FILES))
        for directory in () if is_complete else directories:
            self._find_missing(directory, exclusions)
        for path in excluded_paths:
            for file in self._path_map.read_files_at(self._txn, path):
                if not self._seen[file.number]:
                    self.missing[file.path] = file.image_id
                    self._state.needs_erasure = True

    def is_covered(self, path: str) -> bool:
        """Return whether the scan would have visited a file at the absolute ``path``."""
        ancestors = set(iterate_ancestors(path))
        return bool(ancestors & self._input_paths) and ancestors.isdisjoint(self._unreadable)

    def find_unmounted_ancestor(self, path: str) -> str | None:
        """Return the directory at or above ``path`` that is no longer a mount point, if any."""
        return next(filter(self.mounts.get, iterate_ancestors(path)), None)

    def _update_mounts(self) -> None:
        """Update ``mounts``. Call this after the traversal, which may trigger an automounter."""
        is_mounted, path_map = make_mount_predicate(), self._path_map
        for directory, end in list(self.mounts.items()):
            self.mounts[directory] = None
            if is_mounted(directory):
                continue
            # Files indexed since the unmount are not evidence about the unmounted disk.
            end = self._state.next_file_number if end is None else end
            files = path_map.read_files_below(self._txn, directory)
            paths = (path_map.to_absolute(file.path) for file in files if file.number < end)
            existence_counts = Counter(map(os.path.lexists, paths))
            if existence_counts[True] > existence_counts[False] or not existence_counts:
                del self.mounts[directory]  # Its files were moved to the parent file system.
            else:
                self.mounts[directory] = end
        ancestors = {path for parent in self._parents for path in iterate_ancestors(parent)}
        self.mounts |= dict.fromkeys(filter(is_mounted, sorted(ancestors - {os.sep})))
        self._state.mounts = {path_map.to_stored(mount): end for mount, end in self.mounts.items()}

    def _register_labelled_directory(self, directory: str, exclude: Exclusions) -> None:
        """Record ``directory`` as labelled: True if it is flat and so a single category."""
        images = find_images(directory, exclude=exclude, job=Job(on_problem=lambda _: None))
        parents, stored = map(os.path.dirname, images), self._path_map.to_stored(directory)
        if first := next(parents, None):
            self._state.labelled[stored] = first == directory and all(map(first.__eq__, parents))
        else:  # It is empty or unmounted, so its structure is unknown.
            self._state.labelled.setdefault(stored, False)

    def _find_label(self, path: str, default: str | None) -> str | None:
        """Return the category that the nearest labelled ancestor gives ``path``."""
        child = path
        while self._state.labelled and (directory := os.path.dirname(child)) != child:
            is_flat = self._state.labelled.get(self._path_map.to_stored(directory))
            if is_flat:
                return os.path.basename(directory)
            if is_flat is not None:
                return None if child == path else os.path.basename(child)
            child = directory
        return default

    def _scan_file(self, path: str, label_by_parent: bool) -> None:
        try:
            stat = read_stat_signature(path)
        except BadFileError as error:
            self._handle_unreadable_path(error)
        else:
            self._compare_with_record(path, stat, label_by_parent)

    def _compare_with_record(self, path: str, stat: list[int], label_by_parent: bool) -> None:
        previous = layout.read_file(self._txn, self._path_map.to_stored(path))
        if label_by_parent:
            label: str | None = os.path.basename(os.path.dirname(path))
        else:
            label = self._find_label(path, previous.label if previous else None)
        if previous is None:
            self.new.append(PendingFile(path, stat, label))
            return
        self._seen[previous.number] = True
        is_unmodified = previous.stat_signature == stat and len(stat) > 1
        if previous.image_id is not None and is_unmodified and previous.label == label:
            self.unchanged_count += 1
        elif previous.image_id is not None:
            self.changed.append(PendingFile(path, stat, label, previous.image_id))
        elif is_unmodified and previous.decoder == self._decoder:
            self.known_bad_count += 1
        else:
            # A new owner or mode triggers a retry, but the same failure is not reported again.
            has_same_data = previous.stat_signature[:2] == stat[:2] and len(stat) > 1
            cause = previous.cause if has_same_data else None
            self.new.append(PendingFile(path, stat, label, cause=cause))

    def _handle_unreadable_path(self, error: BadFileError) -> None:
        """Report ``error`` on every run if it hides indexed images; otherwise record a bad file."""
        path = error.path
        if path in self._unreadable:
            return
        self._unreadable.add(path)
        stored = self._path_map.read_files_at(self._txn, path)
        if path in self._input_paths or any(file.image_id is not None for file in stored):
            self._job.problem(error)
        else:
            previous = layout.read_file(self._txn, self._path_map.to_stored(path))
            file = PendingFile(path, [0], None, cause=previous.cause if previous else None)
            self.inaccessible.append((file, error))

    def _find_missing(self, directory: str, exclusions: Exclusions) -> None:
        @functools.cache
        def find_empty_ancestor(parent: str) -> str | None:
            """Return the outermost existing, imageless ancestor within ``directory``."""
            outer = None if parent == directory else find_empty_ancestor(os.path.dirname(parent))
            return outer or (parent if os.path.isdir(parent) and _has_no_images(parent) else None)

        @functools.cache
        def find_offline_directory(parent: str) -> str | None:
            """Return the ancestor whose being offline could explain a missing file."""
            if unmounted := self.find_unmounted_ancestor(parent):
                return unmounted
            for mount in filter(self.mounts.__contains__, iterate_ancestors(parent)):
                if directory in iterate_ancestors(mount) and find_empty_ancestor(mount):
                    return mount
            return find_empty_ancestor(parent)

        absent: dict[str | None, dict[str, int | None]] = {}
        for file in self._path_map.read_files_below(self._txn, directory):
            if self._seen[file.number]:
                continue
            path = self._path_map.to_absolute(file.path)
            if not self._unreadable.isdisjoint(iterate_ancestors(path)):
                continue
            if not os.path.lexists(path):
                offline = find_offline_directory(os.path.dirname(path))
                absent.setdefault(offline, {})[file.path] = file.image_id
            elif exclusions.excludes_path(path, directory):
                self.missing[file.path] = file.image_id
                self._state.needs_erasure = True
            elif file.image_id is None or not _needs_content_detection(path):
                self.missing[file.path] = file.image_id
            else:
                self._scan_file(path, label_by_parent=False)
        for offline, files in absent.items():
            image_count = sum(image_id is not None for image_id in files.values())
            is_protected = offline in self._input_paths or offline in self.mounts
            if offline and image_count >= (1 if is_protected else _MIN_SUSPICIOUS_LOSS):
                self.unavailable.setdefault(offline, {}).update(files)
            else:
                self.missing |= files


def _find_excluded_inputs(is_directory: dict[str, bool], exclusions: Exclusions) -> set[str]:
    """Return the excluded paths among several inputs, as a shell glob or ``find`` would list."""
    if len(is_directory) < 2:
        return set()
    common = os.path.commonpath(list(is_directory))
    matching = {
        path
        for path in is_directory
        if path != common
        and exclusions.excludes_path(path, os.path.dirname(path) if is_directory[path] else common)
    }
    paths = is_directory if matching else ()
    return {path for path in paths if not matching.isdisjoint(iterate_ancestors(path))}


def _remove_nested_directories(directories: list[str]) -> list[str]:
    """Remove the directories that are inside others, so that no file is scanned twice."""
    outermost: list[str] = []
    for directory in sorted(set(directories), key=lambda directory: directory.split(os.sep)):
        if not outermost or not is_below(directory, outermost[-1]):
            outermost.append(directory)
    return outermost


def _needs_content_detection(path: str) -> bool:
    """Return whether discovery identifies ``path`` only by its header, which may be unreadable."""
    return get_extension(path) not in IMAGE_EXTENSIONS and os.path.isfile(path)


def _has_no_images(directory: str) -> bool:
    """Return whether ``directory`` has no image at any depth, like an unmounted mount point."""
    return next(find_images(directory, job=Job(on_problem=lambda _: None)), None) is None


class StoredExclusions(Exclusions):
    """An index's exclusion patterns, each within its scope, and the index directory itself."""

    def __init__(self, state: IndexState, path_map: PathMap, index: str) -> None:
        global_patterns = [pattern for pattern in state.exclude if pattern not in state.scopes]
        super().__init__([*global_patterns, glob.escape(index)])
        self._scoped = [
            (Exclusions([pattern]), _load_scope(state, path_map, pattern))
            for pattern in state.scopes
        ]

    def matches_entry(self, name: str, path: str) -> bool:
        for pattern, scope in self._scoped:
            if pattern.matches_entry(name, path) and _is_in_scope(scope, path):
                return True
        return super().matches_entry(name, path)


def extend_scope(state: IndexState, path_map: PathMap, pattern: str, paths: list[str]) -> None:
    """Make a scoped ``pattern`` also apply to the absolute ``paths``."""
    if scope := _load_scope(state, path_map, pattern):
        input_paths = set(paths)
        outside = [path for path in scope if input_paths.isdisjoint(iterate_ancestors(path))]
        scope = {path: scope[path] for path in outside}
        added = {path: True for path in paths if not _is_in_scope(scope, path)}
        _store_scope(state, path_map, pattern, scope | added)


def merge_scopes(state: IndexState, path_map: PathMap, source: View, *, is_disjoint: bool) -> None:
    """Apply the patterns of ``source`` below its root; if ``is_disjoint``, only those."""
    root = source.places.find_root(source.txn)
    for pattern in dict.fromkeys(state.exclude + source.state.exclude):
        scope = {_DEFAULT_SCOPE_KEY: False}
        if pattern in state.exclude:
            scope = _load_scope(state, path_map, pattern)
        if pattern in source.state.exclude:
            source_scope = _load_scope(source.state, source.places, pattern)
            scope[root] = _is_in_scope(source_scope, root)
            scope |= {path: source_scope[path] for path in source_scope if is_below(path, root)}
        elif is_disjoint:
            scope[root] = False
        _store_scope(state, path_map, pattern, scope)
    state.exclude = list(dict.fromkeys(state.exclude + source.state.exclude))


def exempt_indexed_files(state: IndexState, path_map: PathMap, txn: Transaction) -> None:
    """Narrow each scope so that no indexed file is excluded, for sources that overlap."""
    for pattern in state.exclude:
        scope = _load_scope(state, path_map, pattern)
        paths = (path_map.to_absolute(file.path) for file in layout.read_files(txn))
        exempt_paths = _find_excluded_paths(pattern, scope, paths, path_map.find_root(txn))
        _store_scope(state, path_map, pattern, scope | dict.fromkeys(sorted(exempt_paths), False))


def _find_excluded_paths(pattern: str, scope: _Scope, paths: Iterable[str], root: str) -> set[str]:
    """Return the ``paths``, and their ancestors below ``root``, that ``pattern`` excludes."""
    exclusions, matches = Exclusions([pattern]), set()

    @functools.lru_cache(256)
    def visit_path(path: str) -> None:
        if is_below(path, root):
            if exclusions.matches_entry(os.path.basename(path), path) and _is_in_scope(scope, path):
                matches.add(path)
            visit_path(os.path.dirname(path))

    for path in paths:
        visit_path(path)
    return matches


def _is_in_scope(scope: _Scope, path: str) -> bool:
    return next((scope[parent] for parent in iterate_ancestors(path) if parent in scope), True)


def _load_scope(state: IndexState, path_map: PathMap, pattern: str) -> _Scope:
    entries = state.scopes.get(pattern, {}).items()
    return {path_map.to_absolute(path): applies for path, applies in entries}


def _store_scope(state: IndexState, path_map: PathMap, pattern: str, scope: _Scope) -> None:
    state.scopes.pop(pattern, None)
    if not all(scope.values()):
        state.scopes[pattern] = {
            path if path == _DEFAULT_SCOPE_KEY else path_map.to_stored(path): applies
            for path, applies in scope.items()
        }
