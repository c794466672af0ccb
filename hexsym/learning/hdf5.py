"""Serialisation of nested dicts as checksummed, versioned, self-contained HDF5 files.

A *tree* is a dict whose values are arrays, nested dicts or JSON values. Arrays become datasets,
dicts that contain arrays become groups, and a group's other values become one JSON dataset,
``settings.json``. The root's attributes hold the format name and version.

Importing h5py would take a third of a query's time, so an index appends a table of contents to
each tree and reads it without h5py: see :func:`pack_with_toc`.
"""

import functools
import io
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.errors import BadFileError, DamagedError
from hexsym.runtime.mapped_arrays import MAX_RESIDENT_BYTES, concatenate_bytes, iterate_bytes
from hexsym.runtime.memory import MIB
from hexsym.runtime.outputs import write_output
from hexsym.runtime.paths import FilePath

Tree = dict[str, Any]
Upgrades = Mapping[int, Callable[[Tree], Tree]]
"""For each earlier version, the function that converts a tree to the next version."""

MAX_FILE_BYTES = 256 * MIB
"""Most arrays of a file are read into memory, so its size is limited."""

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SETTINGS_DATASET = "settings.json"


def pack_tree(format_name: str, version: int, tree: Tree) -> bytes:
    """Serialise ``tree`` to the bytes of an HDF5 file. Equal trees give equal bytes.

    >>> tree = unpack_tree(pack_tree("toy", 1, {"centres": np.eye(2), "labels": ["a"]}), "toy", 1)
    >>> tree["labels"], tree["centres"].shape
    (['a'], (2, 2))
    """
    buffer = io.BytesIO()
    _write_tree(buffer, format_name, version, tree)
    return buffer.getvalue()


def _write_tree(buffer: IO[bytes], format_name: str, version: int, tree: Tree) -> None:
    import h5py

    # From format v110, HDF5 checksums its own metadata. fletcher32 covers the data.
    with h5py.File(buffer, "w", libver=("v110", "v110"), rdcc_nbytes=0) as file:
        file.attrs["format"] = np.bytes_(f"hexsym {format_name}")
        file.attrs["version"] = version
        for group_path, settings, arrays in _iterate_groups(tree):
            group = file.create_group("/".join(group_path)) if group_path else file
            if settings:
                arrays[_SETTINGS_DATASET] = np.frombuffer(_encode_json(settings), np.uint8)
            for name, array in sorted(arrays.items()):
                _write_dataset(group, name, array)


def _write_dataset(group: Any, name: str, array: NDArray[Any]) -> None:
    if not _is_streamed(array):
        checksum = {"chunks": array.shape, "fletcher32": True} if array.size else {}
        group.create_dataset(name, data=array, **checksum)
        return
    dataset = group.create_dataset(name, array.shape, np.int8, chunks=(MIB,), fletcher32=True)
    for index, chunk in enumerate(iterate_bytes(array, MIB)):
        dataset[index * MIB : (index + 1) * MIB] = np.frombuffer(chunk, np.int8)


def _is_streamed(array: Any) -> bool:
    """Return whether an array or a dataset is a large network's kernels, which are not resident."""
    return bool(array.ndim == 1 and array.dtype == np.int8 and array.size > MAX_RESIDENT_BYTES)


def unpack_tree(
    data: bytes,
    format_name: str,
    version: int,
    source: FilePath = "<bytes>",
    *,
    upgrades: Upgrades | None = None,
) -> Tree:
    """Deserialise HDF5 bytes and upgrade the tree to ``version``. Errors name ``source``.

    >>> data = pack_tree("toy", 1, {"a": 1})
    >>> unpack_tree(data, "toy", 2, upgrades={1: lambda tree: tree | {"b": 2}})
    {'a': 1, 'b': 2}
    """
    return _read_tree(io.BytesIO(data), format_name, version, source, upgrades)


def _read_tree(
    buffer: IO[bytes], format_name: str, version: int, source: FilePath, upgrades: Upgrades | None
) -> Tree:
    import h5py

    if buffer.read(len(_SIGNATURE)) != _SIGNATURE:
        raise BadFileError(source, f"not a hexsym {format_name}: the HDF5 signature is missing")
    try:
        size = buffer.seek(0, os.SEEK_END)
        with h5py.File(buffer, "r", rdcc_nbytes=0) as file:
            if file.attrs.get("format") != f"hexsym {format_name}".encode():
                raise BadFileError(source, f"an HDF5 file, but not a hexsym {format_name}")
            stored_version = int(file.attrs["version"])
            upgrade = _make_upgrader(format_name, stored_version, version, upgrades, source)
            _check_self_contained(file, size, source)
            return upgrade(_read_group(file))
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise DamagedError(source, f"the {format_name} is damaged ({error})") from error


def save(path: FilePath, format_name: str, version: int, tree: Tree) -> None:
    """Write ``tree`` to ``path`` atomically, as an output of type ``format_name``."""
    with write_output(path, format_name) as file:
        _write_tree(file, format_name, version, tree)
        if (size := file.seek(0, os.SEEK_END)) > MAX_FILE_BYTES:
            raise BadFileError(path, f"the {format_name} is too large: {_describe_excess(size)}")


def load(
    path: FilePath, format_name: str, version: int, *, upgrades: Upgrades | None = None
) -> Tree:
    """Read a file that :func:`save` wrote, as :func:`unpack_tree` does."""
    try:
        if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
            raise BadFileError(path, f"not a hexsym {format_name}: {_describe_excess(size)}")
        with open(path, "rb") as file:
            return _read_tree(file, format_name, version, path, upgrades)
    except OSError as error:
        raise BadFileError(path, f"cannot read the {format_name}: {error.strerror}") from error


def _describe_excess(size: int) -> str:
    return f"{size:,} bytes exceeds the limit of {MAX_FILE_BYTES // MIB} MiB"


def pack_with_toc(format_name: str, version: int, tree: Tree, *, raw: bool = False) -> bytes:
    """Return the bytes of :func:`pack_tree` followed by a table of contents, which HDF5 ignores.

    The table is JSON: the format name and version, the tree without its arrays, and each array's
    path, dtype, shape and offset. Its length follows as four big-endian bytes.

    With ``raw``, the arrays are concatenated with no HDF5 container, which avoids the 14 MiB of
    resident memory that importing h5py costs.

    >>> tree = {"inner": {"centres": np.arange(3), "size": 3}}
    >>> unpack_from_toc(pack_with_toc("toy", 1, tree), "toy", 1)
    {'inner': {'size': 3, 'centres': array([0, 1, 2])}}
    """
    if raw:
        return pack_raw(format_name, version, tree).tobytes()
    import h5py

    data = pack_tree(format_name, version, tree)
    with h5py.File(io.BytesIO(data), "r") as file:
        datasets = [file["/".join(array_path)] for array_path in _collect_arrays(tree)]
        offsets = [d.id.get_chunk_info(0).byte_offset if d.size else 0 for d in datasets]
    return data + _encode_toc(format_name, version, tree, offsets)


def pack_raw(format_name: str, version: int, tree: Tree) -> NDArray[np.uint8]:
    """Return the bytes of :func:`pack_with_toc` with ``raw``, memory-mapped if they are many."""
    arrays = _collect_arrays(tree).values()
    offsets = list(itertools.accumulate((array.nbytes for array in arrays), initial=0))
    toc = _encode_toc(format_name, version, tree, offsets)
    return concatenate_bytes(itertools.chain(*map(iterate_bytes, arrays), [toc]))


def _collect_arrays(tree: Tree) -> dict[tuple[str, ...], NDArray[Any]]:
    groups = _iterate_groups(tree)
    return {(*path, name): array for path, _, arrays in groups for name, array in arrays.items()}


def _encode_toc(format_name: str, version: int, tree: Tree, offsets: list[int]) -> bytes:
    settings_tree: Tree = {}
    for group_path, settings, _ in _iterate_groups(tree):
        _get_subtree(settings_tree, group_path).update(settings)
    entries = [
        [array_path, array.dtype.str, array.shape, offset]
        for (array_path, array), offset in zip(_collect_arrays(tree).items(), offsets, strict=False)
    ]
    text = _encode_json(
        {"format": [format_name, version], "tree": settings_tree, "arrays": entries}
    )
    return text + len(text).to_bytes(4, "big")


def unpack_from_toc(
    data: bytes | NDArray[np.uint8],
    format_name: str,
    version: int,
    *,
    upgrades: Upgrades | None = None,
) -> Tree:
    """Invert :func:`pack_with_toc` without h5py, without copying, and without checksum tests."""
    toc = json.loads(bytes(data[-4 - int.from_bytes(bytes(data[-4:]), "big") : -4]))
    upgrade = _make_upgrader(format_name, toc["format"][1], version, upgrades, "<index>")
    for (*group_path, name), dtype, shape, offset in toc["arrays"]:
        array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        _get_subtree(toc["tree"], tuple(group_path))[name] = np.require(array, requirements="A")
    return upgrade(toc["tree"])


def _make_upgrader(
    format_name: str, stored_version: int, version: int, upgrades: Upgrades | None, source: FilePath
) -> Callable[[Tree], Tree]:
    """Return a function that upgrades a tree to ``version``. Raise BadFileError if none exists."""
    steps, versions = upgrades or {}, range(stored_version, version)
    if stored_version > version or not all(step in steps for step in versions):
        cause = f"{format_name} format {stored_version}, but this hexsym reads {version}"
        raise BadFileError(source, cause + ("; upgrade hexsym" if stored_version > version else ""))
    return lambda tree: functools.reduce(lambda older, step: steps[step](older), versions, tree)


def contains_arrays(value: Any) -> bool:
    """Return whether a tree's value is stored as a dataset or group rather than as JSON."""
    if isinstance(value, dict):
        return any(map(contains_arrays, value.values()))
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biufc"


def _iterate_groups(
    tree: Tree, group_path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Tree, Tree]]:
    """Yield each group's path, JSON settings and arrays, parents first."""
    members = {name: value for name, value in sorted(tree.items()) if contains_arrays(value)}
    arrays = {name: value for name, value in members.items() if not isinstance(value, dict)}
    yield group_path, {name: value for name, value in tree.items() if name not in members}, arrays
    for name in [name for name in members if isinstance(members[name], dict)]:
        yield from _iterate_groups(members[name], (*group_path, name))


def _get_subtree(tree: Tree, group_path: tuple[str, ...]) -> Tree:
    return functools.reduce(lambda subtree, name: subtree.setdefault(name, {}), group_path, tree)


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=lambda array: array.tolist()).encode()


def _check_self_contained(file: Any, remaining_bytes: int, source: FilePath) -> None:
    """Reject a file that links to external data, or declares more data than it contains."""
    import h5py

    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda name, link: links.append((name, link)))
    for name, link in links:
        member = file[name] if isinstance(link, h5py.HardLink) else None
        is_dataset = isinstance(member, h5py.Dataset)
        if member is None or (is_dataset and (member.external or member.is_virtual)):
            raise BadFileError(source, f"its member {name!r} links to external data")
        if is_dataset:
            remaining_bytes -= member.nbytes
            if remaining_bytes < 0 or member.dtype.kind not in "biufc":
                raise ValueError(f"{name!r} declares data that the file does not contain")


def _read_group(group: Any) -> Tree:
    tree: Tree = {
        name: _read_group(member) if hasattr(member, "keys") else _read_dataset(member)
        for name, member in group.items()
    }
    if _SETTINGS_DATASET in tree:
        tree |= json.loads(tree.pop(_SETTINGS_DATASET).tobytes())
    return tree


def _read_dataset(dataset: Any) -> Any:
    if not _is_streamed(dataset):
        return dataset[()]
    chunks = (dataset[start : start + MIB] for start in range(0, len(dataset), MIB))
    return concatenate_bytes(chunks).view(np.int8)
