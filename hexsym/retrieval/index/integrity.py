"""Summarising an index and checking its integrity."""

from collections.abc import Iterator
from dataclasses import dataclass

from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import require_descriptor_settings
from hexsym.retrieval.index.view import View, open_view
from hexsym.runtime.errors import DamagedError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import ignore_underflow
from hexsym.runtime.paths import FilePath


@dataclass(frozen=True)
class IndexSummary:
    """Statistics of an index.

    Attributes:
        images: The number of searchable files.
        distinct: The number of distinct contents among them.
        skipped: The number of known bad files.
        root: The directory that contains all the files, which ``root=`` replaces.
        bytes: The index's size on disk.
        categories: The labels.
        exclude: The stored exclusion patterns.
        fitted: The number of distinct images when the ranking model was last fitted.
        format: The index format version.
        kinds: For each descriptor type, the number of distinct images that have it.
    """

    images: int
    distinct: int
    skipped: int
    root: str | None
    bytes: int
    categories: list[str]
    exclude: list[str]
    fitted: int
    format: int
    kinds: dict[str, int]


def summarise_index(index: FilePath, *, root: FilePath | None = None) -> IndexSummary:
    """Return the statistics of ``index``."""
    with layout.open_store(index) as store, store.read() as txn:
        view = View(txn, index, root)
        file_count = len(txn.table(layout.IMAGE_FILES))
        return IndexSummary(
            images=file_count,
            distinct=len(view),
            skipped=len(txn.table(layout.FILES)) - file_count,
            root=view.places.find_root(txn) if view.places.base_directory else None,
            bytes=store.size(),
            categories=view.state.categories,
            exclude=view.state.exclude,
            fitted=view.state.fitted_image_count,
            format=view.state.format,
            kinds={name: len(view) - view.lacking(name) for name in view.state.descriptor_settings},
        )


def skipped_files(index: FilePath, *, root: FilePath | None = None) -> dict[str, str]:
    """Return the cause of failure, by absolute path, of each known bad file."""
    with open_view(index, root) as view:
        files = layout.read_files(view.txn)
        return {view.places.to_absolute(file.path): file.cause for file in files if file.cause}


@ignore_underflow()
def check_index(index: FilePath, *, job: Job | None = None) -> None:
    """Verify every checksum and cross-reference; raise DamagedError at the first failure."""
    with layout.open_store(index) as store:
        store.verify()
        with store.read() as txn:
            view = View(txn, index)
            require_descriptor_settings(view.state, index)
            if inconsistency := next(_find_inconsistencies(view, job or Job()), None):
                raise DamagedError(index, f"the index is damaged ({inconsistency}); rebuild it")


def _find_inconsistencies(view: View, job: Job) -> Iterator[str]:
    import numpy as np

    from hexsym.retrieval.index.inverted_file import InvertedFile

    txn = view.txn
    signature_table = layout.get_signature_table(view.state.model_number)
    image_tables = (*layout.BUILT_IN_TABLES.values(), signature_table)
    for table in (*image_tables, layout.DIGESTS):
        if len(txn.table(table)) != len(view):
            yield f"{len(txn.table(table)):,} {table} for {len(view):,} images"
    ids, file_count = view.ids(), 0
    for image_id in job.track(ids, "Checking"):
        image_files = layout.read_image_files(txn, image_id)
        file_count += len(image_files)
        records = [layout.read_file(txn, path) for path, _ in image_files]
        if not records or any(record is None or record.image_id != image_id for record in records):
            yield f"image {image_id} is inconsistent with its files"
        if layout.find_image_id(txn, layout.read_image(txn, image_id).digest) != image_id:
            yield f"the digest of image {image_id} maps to another id"
        if any(layout.encode_id(image_id) not in txn.table(table) for table in image_tables):
            yield f"image {image_id} lacks a record"
    if file_count != sum(file.image_id is not None for file in layout.read_files(txn)):
        yield "a file refers to a missing image"
    for name in *view.extractors(), layout.CAPTURES:
        keys = txn.table(layout.get_descriptor_table(name)).keys()
        if any(key not in txn.table(layout.IMAGES) for key in keys):
            yield f"a {name} row refers to a missing image"
    if ids:
        view.generation.compute_signatures([view.records(ids[0])])
    # With mode="clip", the last element stands for every larger id.
    is_known = np.zeros(max(ids, default=0) + 2, bool)
    is_known[ids] = True
    for codes in (view.region_codes, view.patch_codes):
        if any(not is_known.take(batch.owners, mode="clip").all() for batch in codes.postings()):
            yield "a hash code refers to a missing image"
    if view.state.inverted_file_number:
        inverted_file = InvertedFile(txn, view.state)
        expected = np.sort(np.append(ids, inverted_file.read_deleted_ids()))
        for part in inverted_file.parts:
            numbers = range(len(inverted_file.read_centroids(part)))
            chunks = (
                chunk for number in numbers for chunk in inverted_file.read_list(part, number)
            )
            listed_ids = np.concatenate([chunk["id"].astype(np.intp) for chunk in chunks])
            if not np.array_equal(np.sort(listed_ids), expected):
                yield f"the {part!r} inverted lists are inconsistent with the images"
