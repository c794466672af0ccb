"""Merging indexes without decoding any image."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator

from hexsym.retrieval.descriptors.keypoints import KeypointCodes
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import ImageContent, require_descriptor_settings
from hexsym.retrieval.index.paths import PathMap
from hexsym.retrieval.index.permissions import PermissionLimit
from hexsym.retrieval.index.postings import group_codes_by_image
from hexsym.retrieval.index.scan import exempt_indexed_files, merge_scopes
from hexsym.retrieval.index.update import IndexReport
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.index.writer import DescriptorAddition, FileChange, Writer, open_writer
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute
from hexsym_index.directory import find_data_file


def merge_indexes(
    sources: FilePath | Iterable[FilePath], index: FilePath, *, job: Job | None = None
) -> IndexReport:
    """Add the images of the ``sources`` to ``index``, creating it if necessary.

    The sources are not modified. If two indexes have different content at one path, the later mtime
    wins. A source's exclusions apply below its root, and never remove another source's images.
    Labelled directories and extractors are copied; the next update backfills missing rows.
    """
    job = job or Job()
    counts = Counter[str]()
    paths = list(iterate_paths(sources))
    for view in _iterate_views(paths):
        if os.path.exists(index) and os.path.samefile(view.index, index):
            raise BadFileError(view.index, "an index cannot be merged into itself")
        require_descriptor_settings(view.state, view.index)
    with open_writer(index, job, create=True) as writer:
        require_descriptor_settings(writer.state, writer.index)
        permissions, group_id = PermissionLimit(writer.index), os.stat(writer.index).st_gid
        for view in _iterate_views(paths):
            data_path = find_data_file(make_absolute(view.index))
            assert data_path is not None
            writer.restrict_permissions(permissions.compute_mask(data_path, group_id))
            for name in view.state.extractor_names:
                settings = view.state.descriptor_settings[name]
                keys = name, *settings.get(layout.TEXT_ENCODER_KEYS, ())
                writer.add_extractor(name, settings, {k: view.packed_extractor(k) for k in keys})
        for view in _iterate_views(paths):
            if len(view):
                _merge_source(view, writer, counts, job)
        with writer.store.read() as txn:
            exempt_indexed_files(writer.state, writer.path_map, txn)
        writer.commit()
        with writer.open_view() as merged:
            for name in merged.state.extractor_names:
                if count := merged.lacking(name):
                    job.note(f"Images without {name} rows until the next update: {count:,}.")
    return IndexReport(**counts)


def _iterate_views(sources: list[str]) -> Iterator[View]:
    """Open one source at a time, because each reserves address space."""
    for source in sources:
        with open_view(source) as view:
            yield view


def _merge_source(view: View, writer: Writer, counts: Counter[str], job: Job) -> None:
    if not writer.path_map.base_directory:
        writer.path_map = PathMap(view.places.base_directory)

    def convert_path(path: str) -> str:
        return writer.path_map.to_stored(view.places.to_absolute(path))

    root, state = view.places.find_root(view.txn), writer.state
    with writer.store.read() as txn:
        is_disjoint = not any(writer.path_map.read_files_below(txn, root))
    merge_scopes(state, writer.path_map, view, is_disjoint=is_disjoint)
    state.mounts = dict.fromkeys(map(convert_path, view.state.mounts)) | state.mounts
    state.labelled |= {convert_path(path): is_flat for path, is_flat in view.state.labelled.items()}
    # The temporary file is on the index's disk, because /tmp may be in memory.
    with tempfile.TemporaryFile(dir=writer.index) as scratch:
        images = group_codes_by_image(view, view.ids(), lambda _: scratch)
        for image_id, codes, payloads in job.track(images, "Merging", len(view)):
            keypoints = KeypointCodes(view.patches(image_id), codes, payloads)
            record = layout.read_image(view.txn, image_id)
            digest = record.digest
            records = view.records(image_id) | {layout.PATCHES: keypoints.thumbnail}
            if capture := view.txn.table(layout.CAPTURES).get(layout.encode_id(image_id)):
                records[layout.CAPTURES] = capture
            content: ImageContent | None
            content = ImageContent(record.width, record.height, records, keypoints)
            for source_path, label in layout.read_image_files(view.txn, image_id):
                file, path = layout.read_file(view.txn, source_path), convert_path(source_path)
                assert file is not None
                stat, existing = file.stat_signature, layout.read_file(writer.committed, path)
                outcome = "added"
                if existing and existing.image_id is not None:
                    is_same = existing.image_id == layout.find_image_id(writer.committed, digest)
                    is_newer = existing.stat_signature[1:2] > stat[1:2]
                    outcome = "unchanged" if is_same or is_newer else "updated"
                counts[outcome] += 1
                if outcome != "unchanged":
                    writer.add_changes(FileChange(path, stat, label, digest, content))
                    content = None  # Further copies must not count towards the commit size.
            if layout.find_image_id(writer.committed, digest) is not None:
                writer.add_changes(DescriptorAddition(digest, records))
    writer.commit()
    if decisions := list(view.txn.table(layout.DISTINCT).items()):
        writer.store.write(lambda txn: txn.table(layout.DISTINCT).put_many(decisions))
