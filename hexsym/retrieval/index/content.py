"""Reading image files for an index: content hashes, change detection and parallel description."""

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hexsym.images.files import AUX_XML_SUFFIX, MASK_SUFFIX, find_sidecar, make_read_error
from hexsym.images.source import Source, iter_content_bytes
from hexsym.retrieval.index.layout import (
    CAPTURES,
    DESCRIPTIONS,
    PATCHES,
    IndexState,
    encode_capture,
)
from hexsym.runtime.errors import BadFileError, OverBudgetError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB, PROCESS_BASE, PROCESS_PEAK, require_memory, reserve_memory
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.features.extractor import Extractor
    from hexsym.images.picture import Picture
    from hexsym.retrieval.descriptors.keypoints import KeypointCodes

_BATCH_SIZE = 16
"""Small images per batch; each MiB of a file counts as one more. With an extractor a batch has half
as many files of any size, since a network is much faster on several images at once."""
_CLOCK_RESOLUTION, _FAT_RESOLUTION = 0.011, 2.0
"""File timestamp resolution, in seconds, of the kernel's clock and of FAT."""


@dataclasses.dataclass(frozen=True)
class ImageContent:
    """An image's size, ``records`` by descriptor type and keypoints: all but path and signature."""

    width: int
    height: int
    records: dict[str, bytes]
    keypoints: KeypointCodes
    unread_pages: int = 0


class PendingFile(NamedTuple):
    """A file that must be read, with the ``image_id`` or ``cause`` stored for its path.

    ``array`` is set, just before the file is described, if an array is indexed under ``path``.
    """

    path: str
    stat_signature: list[int]
    label: str | None
    image_id: int | None = None
    cause: str | None = None
    digest: str = ""
    array: Any = None


class DecodeFailure(NamedTuple):
    """Why a file gave no image. ``is_permanent`` means that a retry would fail too."""

    error: BadFileError
    is_permanent: bool


def compute_digest(source: Source) -> str:
    """Return the hexadecimal SHA-256 of a file's bytes, or of an array's shape and values."""
    digest = hashlib.sha256()
    for chunk in iter_content_bytes(source):
        digest.update(chunk)
    return digest.hexdigest()


def read_stat_signature(path: str) -> list[int]:
    """Return size, mtime, ctime and inode of ``path`` and of its no-data and mask sidecars.

    ctime detects tools that preserve mtime. The inode detects replacement by a directory rename.
    """
    signature: list[int] = []
    try:
        for file in path, find_sidecar(path, AUX_XML_SUFFIX), find_sidecar(path, MASK_SUFFIX):
            if file is not None:
                stat = os.stat(file)
                signature += stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
    except OSError as error:
        raise make_read_error(path, error) from None
    return signature


def is_same_stat_signature(stored: list[int], current: list[int]) -> bool:
    """Compare stat signatures. Format 1 stores no inode, and an array has no times."""
    return len(stored) > 1 and stored == current[: len(stored)]


def wait_for_timestamp_change(stat_signature: list[int]) -> None:
    """If the file was just modified, sleep until another write would get a different timestamp."""
    if len(stat_signature) > 2:
        resolution = _CLOCK_RESOLUTION if stat_signature[2] % 10**7 else _FAT_RESOLUTION
        if 0 <= (age := time.time() - stat_signature[2] / 1e9) < resolution:
            time.sleep(resolution - age)


def require_descriptor_settings(state: IndexState, index: FilePath) -> None:
    """Raise BadFileError if the index's built-in descriptors were computed with other settings."""
    from hexsym.retrieval.descriptors import keypoints, records

    state.require_settings(DESCRIPTIONS, records.DESCRIPTION_SETTINGS, index)
    state.require_settings(PATCHES, keypoints.KEYPOINT_SETTINGS, index)


def require_extractor_memory(extractors: Iterable[Extractor], job: Job) -> int:
    """Return the bytes that ``extractors`` add to a process; raise if over the job's budget."""
    reserved_bytes = 0
    for extractor in extractors:
        from hexsym.retrieval.descriptors.records import DECODE_SIZE

        reserved_bytes += extractor.memory(DECODE_SIZE**2, 3)
        with job.budget():
            require_memory(PROCESS_PEAK - PROCESS_BASE + reserved_bytes, f"the {extractor.name}")
    return reserved_bytes


def describe_images(
    images: Sequence[Picture], extractors: Mapping[str, Extractor]
) -> list[ImageContent]:
    """Compute the built-in descriptors and the rows of ``extractors`` for each image."""
    from hexsym.retrieval.descriptors import extraction, extractor_rows, keypoints

    built_in = extraction.compute_descriptions(images), keypoints.compute_keypoint_codes(images)
    all_rows = extractor_rows.compute_extractor_rows(images, extractors)
    contents = []
    for image, description, codes, rows in zip(images, *built_in, all_rows, strict=True):
        records = {DESCRIPTIONS: description, PATCHES: codes.thumbnail, **rows}
        records[CAPTURES] = encode_capture(*image.capture)
        contents.append(ImageContent(image.width, image.height, records, codes, image.unread_pages))
    return contents


type _Describer[Result] = Callable[[list[Picture], Mapping[str, Extractor]], list[Result]]


def describe_in_workers[Result](
    describe: _Describer[Result],
    files: Iterator[PendingFile],
    extractors: Mapping[str, Extractor],
    job: Job,
) -> Iterator[tuple[PendingFile, Result | DecodeFailure]]:
    """Decode ``files`` in the job's workers, and yield each with its result from ``describe``.

    A file that crashes its worker, or alone exceeds the memory budget, is reported to ``job``.
    """
    reserved_bytes = require_extractor_memory(extractors.values(), job)
    worker_count = max(1, min(job.processes, job.memory // (PROCESS_PEAK + reserved_bytes) - 1))
    return dataclasses.replace(job, workers=worker_count).map(
        functools.partial(_describe_batch, describe, extractors, reserved_bytes),
        files,
        batch=_BATCH_SIZE // 2 if reserved_bytes else _BATCH_SIZE,
        weigh=lambda file: 1 + (0 if reserved_bytes else file.stat_signature[0] / MIB),
        isolate=True,
    )


def _describe_batch[Result](
    describe: _Describer[Result],
    extractors: Mapping[str, Extractor],
    reserved_bytes: int,
    files: list[PendingFile],
) -> list[Result | DecodeFailure | OverBudgetError]:
    with reserve_memory(reserved_bytes):
        decoded = [_decode_file(file) for file in files]
    failure_types = DecodeFailure, OverBudgetError
    images = [item for item in decoded if not isinstance(item, failure_types)]
    results = iter(describe(images, extractors) if images else ())
    return [item if isinstance(item, failure_types) else next(results) for item in decoded]


def _decode_file(file: PendingFile) -> Picture | DecodeFailure | OverBudgetError:
    decoded: Picture | DecodeFailure
    try:
        decoded = _decode_image(file.path if file.array is None else file.array, file.path)
    except OverBudgetError as error:
        return error
    except BadFileError as error:
        is_io_error = isinstance(error.__context__, OSError) and error.__context__.errno
        decoded = DecodeFailure(error, is_permanent=not is_io_error)
    try:
        # The digest was computed earlier and must be of the same bytes. FAT's inodes are unstable.
        if file.array is None and read_stat_signature(file.path)[:3] != file.stat_signature[:3]:
            raise BadFileError(file.path, "the file changed while it was read")
    except BadFileError as error:
        return DecodeFailure(error, is_permanent=False)
    return decoded


def _decode_image(source: Source, name: str) -> Picture:
    from hexsym.images.picture import read_picture
    from hexsym.retrieval.descriptors.records import DECODE_SIZE

    return read_picture(source, side=DECODE_SIZE, name=name)
