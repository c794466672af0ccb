"""Creating and updating an index, backfilling extractor rows, and removing images."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hexsym.images.discovery import find_images
from hexsym.images.source import Source, get_source_size, is_source, make_reusable
from hexsym.retrieval.index import content, layout
from hexsym.retrieval.index.content import DecodeFailure, PendingFile
from hexsym.retrieval.index.ingest import Ingestion, detect_renamed_root
from hexsym.retrieval.index.paths import PathMap, iterate_ancestors
from hexsym.retrieval.index.scan import extend_scope
from hexsym.retrieval.index.writer import DescriptorAddition, FileChange, Writer, open_writer
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute

if TYPE_CHECKING:
    from hexsym.features.extractor import Extractor


@dataclass(frozen=True)
class IndexReport:
    """File counts of one update.

    Attributes:
        added: New in the index. A copy of an indexed image is added without being described.
        updated: Their content changed.
        moved: Found under a new path, while the old path no longer exists.
        removed: Deleted or excluded, and removed from the index.
        unchanged: Not modified.
        skipped: Unreadable in this update or an earlier one.
        described: The added and updated files that had to be decoded.
        backfilled: Previously indexed images that gained an extractor's row or capture metadata.
    """

    added: int = 0
    updated: int = 0
    moved: int = 0
    removed: int = 0
    unchanged: int = 0
    skipped: int = 0
    described: int = 0
    backfilled: int = 0


def update_index(
    images: FilePath | Iterable[FilePath] | Mapping[str, Source],
    index: FilePath,
    *,
    labelled: bool = False,
    exclude: Iterable[str] = (),
    include: Iterable[str] = (),
    backbone: FilePath | None = None,
    extractors: Iterable[Extractor] = (),
    root: FilePath | None = None,
    dry_run: bool = False,
    job: Job | None = None,
) -> IndexReport:
    """Create an index, or update it incrementally.

    Only new content is described. Deleted files are removed only under the directories in
    ``images``, and not if one is unreadable, unmounted or suddenly empty. Renames are detected.

    Args:
        images: Files and directories; or arrays, keyed by the path to list each under.
        index: The index directory.
        labelled: Use directory names as categories, in this and later updates.
        exclude: Glob patterns of files and directories to skip, in this and later updates.
        include: Earlier ``exclude`` patterns to cancel.
        backbone: Add a pretrained network to ``extractors``: a backbone's name, whose weights are
            downloaded once, or a safetensors file.
        extractors: Additional descriptor types, stored in the index with their weights. Images
            already indexed are backfilled from their files; a later update resumes that.
        root: The images' directory, if they have moved. It is stored.
        dry_run: Only count. Nothing is decoded, so a new bad file counts as added.
        job: Resources and callbacks. Without one, a bad file raises; completed work is kept.
    """
    job = job or Job()
    arrays: dict[str, Any] = {}
    paths: list[str] = []
    if isinstance(images, Mapping):
        import numpy as np

        for name, image in images.items():
            source = make_reusable(image) if is_source(image) else np.asarray(image)
            arrays[make_absolute(name)] = source
    else:
        paths = list(map(make_absolute, iterate_paths(images)))
    is_new = _is_empty_or_missing(make_absolute(index))
    base_directory = _find_common_directory(arrays or filter(os.path.exists, paths))
    if is_new and paths and not base_directory:
        next(find_images(paths))  # Raises the first path's error.
    by_type = {extractor.name: extractor for extractor in extractors}
    if backbone is not None:
        from hexsym.features.learned import LearnedFeatures

        learned = LearnedFeatures.load(backbone, "retrieval")
        by_type[learned.architecture.descriptor_type] = learned
        del learned
    content.require_extractor_memory(by_type.values(), job)
    with contextlib.ExitStack() as stack:
        if dry_run and is_new:
            import tempfile

            index = stack.enter_context(tempfile.TemporaryDirectory())
        create = is_new or not dry_run
        writer = stack.enter_context(
            open_writer(index, job, root=root, create=create, dry_run=dry_run)
        )
        writer.path_map = PathMap(writer.path_map.base_directory or base_directory)
        with writer.store.read() as txn:
            renamed = detect_renamed_root(txn, writer.path_map, base_directory) if paths else None
        if renamed:
            writer.set_path_map(renamed)
        _update_exclusions(writer, paths, exclude, include, job)
        while by_type:  # Popping releases their weights.
            _add_extractor(writer, *by_type.popitem(), backbone)
        if writer.state.extractor_names:
            writer.commit()
        counts = Ingestion(writer, arrays, job).run(paths, labelled)
        if renamed:
            counts["moved"] += counts.pop("unchanged", 0)
        backfilled_counts = [_backfill_captures(writer, arrays, job)]
        for name in writer.state.extractor_names:
            backfilled_counts.append(_backfill_rows(writer, name, arrays, job))
        counts["backfilled"] = max(backfilled_counts)
        return IndexReport(**counts)


def _add_extractor(
    writer: Writer, name: str, extractor: Extractor, backbone: FilePath | None
) -> None:
    """Queue ``extractor`` and, if it is a ``backbone`` that has one, its text encoder."""
    from hexsym.backbone.registry import TEXT_BACKBONE, load_text_encoder
    from hexsym.retrieval.descriptors import extractor_rows, text_encoder

    settings, data = extractor_rows.pack_extractor(extractor)
    packed = {name: data}
    if backbone is not None and name == TEXT_BACKBONE:
        keys = f"{name}/text", f"{name}/text kernels"
        [dimension] = extractor_rows.get_group_widths({name: extractor})[name]
        settings |= {layout.TEXT_ENCODER_KEYS: keys, "dimension": dimension}
        if name not in writer.state.descriptor_settings:
            parts = text_encoder.pack_text_encoder(load_text_encoder(backbone))
            packed.update(zip(keys, parts, strict=True))
    writer.add_extractor(name, settings, packed)


def _is_empty_or_missing(directory: str) -> bool:
    try:
        return not os.listdir(directory)
    except OSError as error:  # Opening the index reports any other error.
        return isinstance(error, FileNotFoundError)


def _find_common_directory(paths: Iterable[str]) -> str:
    """Return the deepest directory that is or contains each path, or "" if there are no paths."""
    directories = {path if os.path.isdir(path) else os.path.dirname(path) for path in paths}
    return os.path.commonpath(list(directories)) if directories else ""


def _update_exclusions(
    writer: Writer, paths: list[str], exclude: Iterable[str], include: Iterable[str], job: Job
) -> None:
    state = writer.state
    for pattern in iterate_paths(exclude):
        extend_scope(state, writer.path_map, pattern, paths)
        if pattern not in state.exclude:
            state.exclude.append(pattern)
    for pattern in iterate_paths(include):
        if pattern in state.exclude:
            state.exclude.remove(pattern)
            state.scopes.pop(pattern, None)
        else:  # Not an error, so that the command is idempotent.
            job.note(f"{pattern!r} is not among the excluded patterns: {state.exclude}")


def _find_missing_ids(writer: Writer, descriptor_type: str) -> list[int]:
    """Commit, and return the ids of the images that have no record of ``descriptor_type``."""
    writer.commit()
    with writer.open_view() as view:
        table = view.txn.table(layout.get_descriptor_table(descriptor_type))
        ids = view.ids() if view.lacking(descriptor_type) else []
        return [id for id in ids if layout.encode_id(id) not in table]


def _backfill_captures(writer: Writer, arrays: Mapping[str, Any], job: Job) -> int:
    """Read the missing capture metadata from the images' headers; return the number read."""
    backfilled_count = 0
    for id in job.track(_find_missing_ids(writer, layout.CAPTURES), "Reading dates"):
        if file := _find_source_file(writer, id, arrays):
            from hexsym.images.capture import read_capture
            from hexsym.images.formats.opening import open_decoder

            source = file.path if file.array is None else file.array
            try:
                with contextlib.closing(open_decoder(source, file.path)) as decoder:
                    record = layout.encode_capture(*read_capture(decoder))
            except BadFileError:
                continue  # A later run retries.
            writer.add_changes(DescriptorAddition(file.digest, {layout.CAPTURES: record}))
            backfilled_count += 1
    return backfilled_count


def _backfill_rows(writer: Writer, name: str, arrays: Mapping[str, Any], job: Job) -> int:
    """Compute the missing rows of the extractor ``name`` for readable images; return their count.

    ``arrays`` replace the files at their paths. The table itself records the progress, so an
    interrupted backfill resumes. Searches use the old model until the next refit.
    """
    missing_ids = _find_missing_ids(writer, name)
    ids, backfilled_count = job.track(missing_ids, "Backfilling"), 0
    files = filter(None, (_find_source_file(writer, id, arrays) for id in ids))
    if writer.dry_run:
        return sum(1 for _ in files)
    if first := next(files, None):
        from hexsym.retrieval.descriptors.extractor_rows import compute_extractor_rows as describe

        with writer.open_view() as view:
            extractors = {name: view.extractors()[name]}
        # An image that is now unreadable keeps its other descriptors, so it is not a bad file.
        silent_job = dataclasses.replace(job, on_problem=lambda _: None)
        all_files = itertools.chain([first], files)
        for file, rows in content.describe_in_workers(describe, all_files, extractors, silent_job):
            if not isinstance(rows, DecodeFailure):
                writer.add_changes(DescriptorAddition(file.digest, rows))
                writer.commit_if_overdue()
                backfilled_count += 1
    if remaining_count := len(missing_ids) - backfilled_count:
        job.note(
            f"Images without {name} rows, since their files are offline, changed or unreadable: "
            f"{remaining_count:,}. They are still searched, and a later run will retry."
        )
    return backfilled_count


def _find_source_file(writer: Writer, id: int, arrays: Mapping[str, Any]) -> PendingFile | None:
    """Return a file or array that still contains the image ``id``, if there is one."""
    digest = layout.read_image(writer.committed, id).digest
    for stored, _ in layout.read_image_files(writer.committed, id):
        path = writer.path_map.to_absolute(stored)
        array = arrays.get(path)
        with contextlib.suppress(BadFileError):
            stat = content.read_stat_signature(path) if array is None else [get_source_size(array)]
            record = layout.read_file(writer.committed, stored)
            is_unchanged = record and content.is_same_stat_signature(record.stat_signature, stat)
            if is_unchanged or content.compute_digest(arrays.get(path, path)) == digest:
                return PendingFile(path, stat, None, digest=digest, array=array)
    return None


def remove_images(
    paths: FilePath | Iterable[FilePath],
    index: FilePath,
    *,
    root: FilePath | None = None,
    dry_run: bool = False,
    job: Job | None = None,
) -> int:
    """Remove files and directories from ``index``, and return the number of image files removed.

    ``paths`` need not exist, and no image file is modified. A path with no indexed file is reported
    to ``job``. The index is then rewritten to erase all records of these and earlier removals.
    """
    job = job or Job()
    input_paths = list(iterate_paths(paths))  # A slow iterator must not hold the write lock.
    removed: dict[str, bool] = {}
    removed_paths: set[str] = set()
    with open_writer(index, job, root=root, dry_run=dry_run) as writer:
        path_map, state = writer.path_map, writer.state
        with writer.store.read() as txn:
            for input_path in input_paths:
                path = make_absolute(input_path)
                files = path_map.read_files_at(txn, path) if path_map.base_directory else ()
                if matches := {file.path: file.image_id is not None for file in files}:
                    removed |= matches
                    removed_paths.add(path)
                else:
                    job.problem(BadFileError(input_path, "not in the index"))

        def is_removed(stored: str) -> bool:
            return not removed_paths.isdisjoint(iterate_ancestors(path_map.to_absolute(stored)))

        for path in list(filter(is_removed, state.labelled)):
            del state.labelled[path]
        for scope in state.scopes.values():
            for path, applies in list(scope.items()):
                if not applies and path != os.sep and is_removed(path):
                    del scope[path]
        state.needs_erasure = True
        for path in job.track(removed, "Removing"):
            writer.add_changes(FileChange(path))
    return sum(removed.values())
