"""Atomic output files, which by default overwrite only a hexsym output of the same type."""

import contextlib
import contextvars
import fcntl
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from hexsym.runtime.errors import BadFileError
from hexsym.runtime.paths import FilePath

OBJECT_TABLE_HEADER = (
    "path,class,value,pixels,equivalent_diameter,centroid_x,centroid_y,x,y,width,height,"
    "touches_border,area_m2,equivalent_diameter_m,map_x,map_y"
)

_PARTIAL_FILE_PATTERN = re.compile(r"\.hexsym-[0-9a-f]{12}\.part")
_MARKER_SEARCH_BYTES = 1 << 20
"""Bytes searched at each end of a file for its format marker. Some formats store it last."""
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"RIFF", b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_SQLITE_SIGNATURE = b"SQLite format 3"
_VECTOR_SIGNATURES = (_SQLITE_SIGNATURE, b'{"format"')
_MARKER_PATTERN = re.compile(rb'\{"format": "hexsym ([a-z ]+)"')
_MODEL_HEADER_PATTERN = re.compile(rb".{48}OHDR.{62}format\0.{12}hexsym model\x0c", re.S)
"""A model's first root attribute. Reading it with h5py would add 14 MiB to every training run."""
_REPORT_FOOTER_PATTERN = re.compile(rb"<footer>Made by hexsym [^<]+</footer>(</\w+>|\s)*\Z")

_overwrite_allowed = contextvars.ContextVar("overwrite_allowed", default=False)
_partial_file_pids: dict[str, int] = {}
"""The process id of each partial file's writer. A forked worker inherits this mapping."""


@contextlib.contextmanager
def overwriting(allowed: bool = True) -> Iterator[None]:
    """Let calls in this context overwrite any file except their inputs, as ``--force`` does.

    Otherwise an output replaces only an empty file, or a hexsym output of the same type. The
    setting applies to the calling thread only.
    """
    with _overwrite_allowed.set(allowed):
        yield


def is_overwriting() -> bool:
    return _overwrite_allowed.get()


def _check_writable(path: FilePath) -> None:
    """Raise BadFileError if no regular file can be written at ``path``."""
    target = os.path.realpath(path)
    directory = os.path.dirname(target)
    if os.path.exists(target) and not os.path.isfile(target):
        raise BadFileError(path, "cannot write: it is not a regular file")
    if not os.path.isdir(directory):
        raise BadFileError(path, "cannot write: its directory does not exist")
    if not os.access(directory, os.W_OK):
        raise BadFileError(path, "cannot write: its directory is read-only")


def check_not_input(output: FilePath, inputs: Iterable[object]) -> None:
    """Raise BadFileError if ``output`` is not writable, or is one of ``inputs`` under any name."""
    _check_writable(output)
    if not os.path.exists(output):
        return
    for source in inputs:
        is_file = isinstance(source, str | os.PathLike) and os.path.exists(source)
        if is_file and os.path.samefile(output, source):  # type: ignore[arg-type]
            raise BadFileError(output, "is also an input; choose another name for the output")


def check_output(path: FilePath, output_type: str) -> None:
    """Raise BadFileError if :func:`write_output` would. Call it before long work, to fail early."""
    _check_writable(path)
    if _overwrite_allowed.get() or not os.path.exists(path) or not os.path.getsize(path):
        return
    try:
        existing_type = detect_output_type(path)
    except OSError:
        existing_type = None
    if existing_type != output_type:
        description = f"is not a {output_type} that hexsym wrote"
        if existing_type:
            description = f"is a hexsym {existing_type}, not a {output_type}"
        raise BadFileError(path, f"exists and {description}; choose another name, or pass --force")


@contextlib.contextmanager
def write_output(path: FilePath, output_type: str) -> Iterator[BinaryIO]:
    """Yield a seekable file that atomically replaces ``path`` if the block raises no exception.

    ``output_type`` must be what :func:`detect_output_type` returns for the finished file. The
    owner and permissions of a replaced file are preserved.
    """
    from hexsym_index.disk import copy_permissions, sync_to_disk

    check_output(path, output_type)
    target = os.path.realpath(path)
    directory = os.path.dirname(target)
    try:
        _remove_stale_partial_files(directory)
        with _create_partial_file(directory, 0o600 if os.path.exists(target) else 0o666) as file:
            copy_permissions(target, file.name)
            yield file
            file.flush()
            sync_to_disk(file.fileno())
            check_output(path, output_type)  # A file may have been created in the meantime.
            os.replace(file.name, target)
        sync_to_disk(directory)
    except OSError as error:
        raise BadFileError(path, f"cannot write: {error.strerror or error}") from error


def discard_partial_files() -> None:
    """Delete the partial files that this process is writing. Called before it terminates."""
    for path, writer_pid in list(_partial_file_pids.items()):
        if writer_pid == os.getpid():
            with contextlib.suppress(OSError):
                os.unlink(path)


@contextlib.contextmanager
def _create_partial_file(directory: str, mode: int) -> Iterator[BinaryIO]:
    """Yield a new hidden file, locked so that other processes can see that it is in use."""
    while True:
        path = os.path.join(directory, f".hexsym-{os.urandom(6).hex()}.part")
        _partial_file_pids[path] = os.getpid()
        try:
            with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                with contextlib.suppress(OSError):  # Without flock, stale files are not removed.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(path):  # Another process may remove it before it is locked.
                    yield file
                    return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
            del _partial_file_pids[path]


@functools.lru_cache(64)
def _remove_stale_partial_files(directory: str) -> None:
    """Delete the partial files of killed processes. Cached, so each directory is scanned once."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if _PARTIAL_FILE_PATTERN.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError), open(entry.path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(entry.path)


def make_format_marker(output_type: str) -> str:
    """Return the metadata string that identifies an image file as a hexsym output.

    A longer JSON object with the same prefix is also recognised.

    >>> make_format_marker("picture")
    '{"format": "hexsym picture"}'
    """
    return json.dumps({"format": f"hexsym {output_type}"})


def detect_output_type(path: FilePath) -> str | None:
    """Return a file's output type, such as "model" or "map", or None if hexsym did not write it.

    An HDF5 file is identified by its attribute ``format``, an image by its format marker, a report
    by its footer, and a text table by its column names.
    """
    with open(path, "rb") as file:
        head = file.read(_MARKER_SEARCH_BYTES)
        file.seek(max(file.seek(0, 2) - _MARKER_SEARCH_BYTES, 0))
        tail = file.read()
        if head.startswith(b"\x89HDF"):
            return "model" if _MODEL_HEADER_PATTERN.match(head) else _read_hdf5_output_type(file)
    if head.startswith(_SQLITE_SIGNATURE) and _count_geopackage_layers(path) != 1:
        return None  # A GIS has added layers.
    if head.startswith((*_IMAGE_SIGNATURES, *_VECTOR_SIGNATURES)):
        match = _MARKER_PATTERN.search(head) or _MARKER_PATTERN.search(tail)
        return match[1].decode() if match else None
    if head.startswith(b"<!doctype html>") and _REPORT_FOOTER_PATTERN.search(tail):
        return "report"
    if head.startswith(f"{OBJECT_TABLE_HEADER}\n".encode()):
        return "object table"
    return "table" if _is_feature_table_header(head.partition(b"\n")[0]) else None


def _count_geopackage_layers(path: FilePath) -> int:
    import sqlite3
    from pathlib import Path

    try:
        uri = f"{Path(path).absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            return int(database.execute("SELECT count(*) FROM gpkg_contents").fetchone()[0])
    except sqlite3.Error:
        return 0


def _read_hdf5_output_type(file: BinaryIO) -> str | None:
    import h5py

    try:
        with h5py.File(file, "r") as root:
            name = root.attrs["format"]
    except OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError:
        return None
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    producer, _, output_type = text.partition(" ")
    return {"features": "table"}.get(output_type, output_type) if producer == "hexsym" else None


def _is_feature_table_header(line: bytes) -> bool:
    """Return whether ``line`` names ``path`` and then only pairs of feature columns.

    A pair is an interval's bounds, or a measure and its range. A table with any other column has
    been edited by the user, and must not be overwritten.
    """
    try:
        first, *names = json.loads(line) if line.startswith(b"{") else line.decode().split(",")
    except ValueError, RecursionError:
        return False
    name_set, paired_names = set(names), set()
    for suffix, partner_suffix in ("_upper", "_lower"), ("_range", ""):
        for name in names:
            partner = name.removesuffix(suffix) + partner_suffix
            if name.endswith(suffix) and partner in name_set:
                paired_names |= {name, partner}
    return first == "path" and bool(names) and paired_names == name_set
