"""The tables of an index, with their keys and values (see docs/index-format.md).

Integers in keys are big-endian, so that they sort; records are JSON arrays. This module must not
import NumPy, which an update that finds no changes never loads.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import hexsym_index
from hexsym.runtime.errors import BadFileError, DamagedError
from hexsym.runtime.paths import FilePath, make_absolute
from hexsym.runtime.serialization import STORED_KEYS, from_record, stored_keys, to_record
from hexsym_index import Store, Transaction

FORMAT_VERSION = 3

META = "meta"
"""``state`` -> :class:`IndexState`; ``generation`` -> the serialised ranking model."""
FILES = "files"
""":func:`encode_path` -> :class:`FileRecord`."""
IMAGES = "images"
"""Image id -> :class:`ImageRecord`. Files with the same content share an image."""
DIGESTS = "digests"
"""SHA-256 of the content -> image id."""
IMAGE_FILES = "holders"
"""Image id, file number -> [path, label]: the files that contain an image."""
DESCRIPTIONS = "descriptions"
"""The descriptor type that ``query`` ranks by."""
PATCHES = "patches"
"""The descriptor type that ``locate`` uses. Its record is the thumbnail."""
BUILT_IN_TABLES = {DESCRIPTIONS: "descriptions", PATCHES: "sketches"}
"""Descriptor type -> table, for the types that every image has. Other types are extractor rows."""
CAPTURES = "captures"
"""Image id -> :func:`encode_capture`. An image from format 2 lacks it until it is backfilled."""
CAPTURE_SEPARATOR = b"\t"
EXTRACTORS = "extractors"
"""Descriptor type -> the serialised extractor, with its weights."""
PATCH_CODES = "patches"
"""The keypoint codes that ``locate`` searches."""
DISTINCT = "distinct"
"""Digest, decision, part number -> nothing: the images that the user marked as not duplicates."""
COMPARISONS = "comparisons"
"""The cache of ``duplicates``. Image id -> search version; two ids, in both orders -> result."""
TEXT_ENCODER_KEYS = "text_encoder"
"""The descriptor setting that lists the names of its text encoder's two parts in EXTRACTORS."""
EXTRACTOR_CHUNK_BYTES = 2**19 - 20
"""With its checksum and LMDB's page header, a chunk fills whole pages."""
_MAX_PATH_KEY_BYTES = 400
"""LMDB limits keys to 511 bytes."""


class FileRecord(NamedTuple):
    """A file as it was last scanned: it has an ``image_id``, or the ``cause`` of its failure."""

    path: str
    number: int
    stat_signature: list[int]
    """Size, mtime, ctime and inode, then the same for each sidecar. An array has only a size."""
    label: str | None
    image_id: int | None
    cause: str | None = None
    decoder: str | None = None
    """The version and limits that failed to decode the file. With any other, or None, retry."""


class ImageRecord(NamedTuple):
    """One distinct image content."""

    digest: str
    width: int
    height: int
    size: int
    label: str | None


def _upgrade_format_1(state: dict[str, Any]) -> None:
    """Format 1 had only the built-in descriptor types, and a fixed signature layout."""
    state["kinds"] = state.pop("settings")
    state["parts"] = [["overall", 192, 6], ["colour", 32, 2], ["shape", 64, 2]]


_UPGRADES: dict[int, Callable[[dict[str, Any]], None]] = {
    1: _upgrade_format_1,
    2: lambda state: None,
}
"""Format version -> the function that converts its state to the next version. Format 3 adds only
tables, whose records for existing images are backfilled."""


@stored_keys(
    format="format",
    descriptor_settings="kinds",
    parts="parts",
    base_directory="anchor",
    exclude="exclude",
    scopes="scopes",
    mounts="mounts",
    labelled="labelled",
    next_image_id="next_image",
    next_file_number="next_file",
    model_number="generation",
    fitted_image_count="fitted",
    ranking_version="ranking",
    categories="categories",
    change_count="changes",
    inverted_file_number="lists",
    stale="stale",
    needs_erasure="erasing",
    needs_compaction="compacting",
    unknown_fields=None,
)
@dataclass
class IndexState:
    """Index-wide metadata. A new field needs only a default that is right for existing indexes.

    "The state" in docs/index-format.md defines the fields, under their stored keys. An earlier
    ``format`` is upgraded in memory when read, and on disk by a writer's first commit.
    ``unknown_fields``, from a later version, are written back unchanged.
    """

    format: int = FORMAT_VERSION
    descriptor_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    parts: list[Any] = field(default_factory=list)
    base_directory: str = ""
    exclude: list[str] = field(default_factory=list)
    scopes: dict[str, dict[str, bool]] = field(default_factory=dict)
    mounts: dict[str, int | None] = field(default_factory=dict)
    labelled: dict[str, bool] = field(default_factory=dict)
    next_image_id: int = 0
    next_file_number: int = 0
    model_number: int = 0
    fitted_image_count: int = 0
    ranking_version: int = 1
    categories: list[str] = field(default_factory=list)
    change_count: int = 0
    inverted_file_number: int = 0
    stale: bool = False
    needs_erasure: bool = False
    needs_compaction: bool = False
    unknown_fields: dict[str, Any] = field(default_factory=dict)

    @property
    def extractor_names(self) -> list[str]:
        """The descriptor types of extractors. An image may lack them until it is backfilled."""
        return sorted(self.descriptor_settings.keys() - BUILT_IN_TABLES.keys())

    @property
    def text_descriptor_type(self) -> str:
        """The descriptor type that has a text encoder, or ""."""
        items = self.descriptor_settings.items()
        return next((name for name, settings in items if TEXT_ENCODER_KEYS in settings), "")

    @classmethod
    def read(cls, txn: Transaction, index: FilePath) -> Self:
        """Return the stored state, or that of an empty index if there is none."""
        stored = txn.table(META).get(b"state")
        if stored is None:
            if txn.table_names():
                raise BadFileError(index, "not an index of images: the store has other tables")
            return cls()
        values = json.loads(stored)
        version = values["format"]
        if version != FORMAT_VERSION and version not in _UPGRADES:
            cause = f"index format {version}, but this hexsym reads {FORMAT_VERSION}"
            raise BadFileError(index, cause + "; upgrade hexsym" * (version > FORMAT_VERSION))
        for old_version in range(version, FORMAT_VERSION):
            _UPGRADES[old_version](values)
        known = {key: values.pop(key) for key in STORED_KEYS[cls].values() if key in values}
        return replace(from_record(cls, known), unknown_fields=values)

    def write(self, txn: Transaction) -> None:
        txn.table(META).put(b"state", encode_json(self.unknown_fields | to_record(self)))

    def require_settings(self, name: str, settings: dict[str, Any], index: FilePath) -> None:
        """Record ``settings`` for a new descriptor type, or raise if the stored ones differ."""
        settings = json.loads(encode_json(settings))
        stored = self.descriptor_settings.setdefault(name, settings)
        if stored != settings:
            keys = sorted(key for key in stored | settings if stored.get(key) != settings.get(key))
            cause = f"its {name!r} descriptors have different settings ({', '.join(keys)})"
            raise BadFileError(index, f"{cause}; use the hexsym that built it, or rebuild it")


def get_descriptor_table(descriptor_type: str) -> str:
    """Name the table of image id -> record of ``descriptor_type``."""
    if descriptor_type == CAPTURES:
        return CAPTURES
    return BUILT_IN_TABLES.get(descriptor_type, f"rows-{descriptor_type}")


def get_signature_table(model_number: int) -> str:
    """Name the table of image id -> signature. Two names alternate, so a refit can be atomic."""
    return f"signatures-{model_number % 2}"


def get_inverted_file_table(build_number: int) -> str:
    return f"lists-{build_number % 2}"


def get_hash_table(model_number: int) -> str:
    return f"regions-{model_number % 2}"


def open_signature_codes(txn: Transaction, model_number: int) -> hexsym_index.CodeIndex:
    """Open the multi-index hash of image and region codes that ``query`` probes."""
    return hexsym_index.CodeIndex(txn, get_hash_table(model_number))


def open_keypoint_codes(txn: Transaction) -> hexsym_index.CodeIndex:
    """Open the keypoint codes. One hash table suffices, as a match needs only a few codes."""
    return hexsym_index.CodeIndex(txn, PATCH_CODES, tables=1)


def encode_id(number: int) -> bytes:
    return int(number).to_bytes(4, "big")


def encode_path(path: str) -> bytes:
    """Encode a stored ``path`` as a key. The tail of a long path is replaced by a hash."""
    key = os.fsencode(path)
    suffix = hashlib.sha256(key).digest() if len(key) > _MAX_PATH_KEY_BYTES else b""
    return key[:_MAX_PATH_KEY_BYTES] + suffix


def encode_capture(date: str | None, camera: str | None) -> bytes:
    """Encode capture metadata. It is not JSON, because a filter parses every record."""
    return (date or "").encode() + CAPTURE_SEPARATOR + (camera or "").encode()


def read_capture(txn: Transaction, image_id: int) -> tuple[str | None, str | None]:
    """Return an image's capture date and camera, each None if unknown."""
    date, _, camera = (txn.table(CAPTURES).get(encode_id(image_id)) or b"").partition(
        CAPTURE_SEPARATOR
    )
    return date.decode() or None, camera.decode() or None


def read_file(txn: Transaction, path: str) -> FileRecord | None:
    stored = txn.table(FILES).get(encode_path(path))
    return None if stored is None else FileRecord(*json.loads(stored.decode()))


def read_files(txn: Transaction, prefix: str = "") -> Iterator[FileRecord]:
    """Yield the files whose stored path starts with ``prefix``."""
    for _, stored in txn.table(FILES).items(os.fsencode(prefix)[:_MAX_PATH_KEY_BYTES]):
        if (file := FileRecord(*json.loads(stored))).path.startswith(prefix):
            yield file


def read_image(txn: Transaction, image_id: int) -> ImageRecord:
    return ImageRecord(*json.loads(read_value(txn, IMAGES, image_id)))


def read_image_files(txn: Transaction, image_id: int) -> list[tuple[str, str | None]]:
    """Return the sorted (stored path, label) of each file that contains an image."""
    stored = txn.table(IMAGE_FILES).items(encode_id(image_id))
    return sorted(tuple(json.loads(entry)) for _, entry in stored)


def get_extractor_chunk_key(name: str, number: int) -> bytes:
    """Return the key of an extractor's chunk. Compaction holds three copies of each record."""
    return name.encode() + (b"\0" + encode_id(number) if number else b"")


def iterate_extractor(txn: Transaction, name: str) -> Iterator[bytes]:
    """Yield the chunks that are stored under ``name`` in the extractors table."""
    first_chunk = txn.table(EXTRACTORS).get(name.encode())
    if first_chunk is None:
        raise txn.damaged(f"the extractor {name!r} is missing")
    yield first_chunk
    yield from (chunk for _, chunk in txn.table(EXTRACTORS).items(name.encode() + b"\0"))


def make_range_reader(txn: Transaction, name: str) -> Callable[[int, int], bytes]:
    """Return a function that reads the bytes from start to stop of :func:`iterate_extractor`."""

    @functools.lru_cache(2)  # Consecutive ranges share a chunk.
    def read_chunk(number: int) -> memoryview:
        if (chunk := txn.table(EXTRACTORS).get(get_extractor_chunk_key(name, number))) is None:
            raise txn.damaged(f"the extractor {name!r} is incomplete")
        return memoryview(chunk)

    def read_range(start: int, stop: int) -> bytes:
        size = EXTRACTOR_CHUNK_BYTES
        offsets = range(start - start % size, stop, size)
        return b"".join(read_chunk(n // size)[max(start - n, 0) : stop - n] for n in offsets)

    return read_range


def read_value(txn: Transaction, table: str, image_id: int) -> bytes:
    stored = txn.table(table).get(encode_id(image_id))
    if stored is None:
        raise KeyError(image_id)
    return stored


def find_image_id(txn: Transaction, digest: str) -> int | None:
    stored = txn.table(DIGESTS).get(bytes.fromhex(digest))
    return None if stored is None else int.from_bytes(stored, "big")


def encode_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@contextlib.contextmanager
def open_store(index: FilePath, **options: Any) -> Iterator[Store]:
    """Open an index's store, translating its exceptions into hexsym's within the block."""
    try:
        with Store(make_absolute(index), **options) as store:
            yield store
    except hexsym_index.DamagedError as error:
        raise DamagedError(error.path, error.cause) from error
    except hexsym_index.StoreError as error:
        raise BadFileError(error.path, error.cause) from error
