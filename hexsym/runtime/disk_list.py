"""An append-only list stored in temporary files, so that memory does not grow with its length."""

import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from typing import IO, Any, Self, overload

from hexsym.runtime.memory import MIB

_OFFSET_BYTES = 8


class DiskList[Item](Sequence[Item]):
    """A sequence of pickled items that moves from memory to disk once it exceeds 1 MiB.

    Its files are deleted at the end of a ``with`` block, or when the list is garbage-collected.
    An empty list imports neither ``tempfile`` nor ``pickle``, which would slow a no-op command.

    >>> with DiskList[str]() as names:
    ...     names.append("a.png")
    ...     list(names)
    ['a.png']
    """

    def __init__(self) -> None:
        self._length = 0
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Any:
        selected = range(self._length)[index]
        return [*map(self._load, selected)] if isinstance(selected, range) else self._load(selected)

    def append(self, item: Item) -> None:
        """Append a copy of ``item``."""
        import pickle

        items, offsets = self._files
        offset = items.seek(0, os.SEEK_END)
        pickle.dump(item, items, pickle.HIGHEST_PROTOCOL)
        offsets.seek(self._length * _OFFSET_BYTES)
        offsets.write(offset.to_bytes(_OFFSET_BYTES))
        self._length += 1

    def _load(self, index: int) -> Any:
        import pickle

        items, offsets = self._files
        offsets.seek(index * _OFFSET_BYTES)
        items.seek(int.from_bytes(offsets.read(_OFFSET_BYTES)))
        return pickle.load(items)

    @functools.cached_property
    def _files(self) -> list[IO[bytes]]:
        """The file of pickled items, and the file of their offsets."""
        from tempfile import SpooledTemporaryFile

        return [self._resources.enter_context(SpooledTemporaryFile(MIB)) for _ in range(2)]
