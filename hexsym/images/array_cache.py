"""A cache of arrays in a scratch file, so that memory does not grow with its size."""

import contextlib
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.formats.buffers import open_scratch_file

_MAX_HEADER_BYTES = 256


class ArrayCache[Key: Hashable]:
    """Maps keys to arrays. ``name`` is the image or directory that an error message names.

    >>> with contextlib.closing(ArrayCache("scene")) as cache:
    ...     cache["a"] = np.arange(3)
    ...     cache["a"], "b" in cache
    (array([0, 1, 2]), False)
    """

    def __init__(self, name: str) -> None:
        self._resources = contextlib.ExitStack()
        self._file = self._resources.enter_context(open_scratch_file(name, 1))
        self._slots: dict[Key, tuple[int, int]] = {}  # The offset and capacity, in bytes.
        self._end_offset = 0

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: Key) -> bool:
        return key in self._slots

    def __getitem__(self, key: Key) -> NDArray[Any]:
        self._file.seek(self._slots[key][0])
        return np.asarray(np.load(self._file))

    def __setitem__(self, key: Key, array: NDArray[Any]) -> None:
        offset, capacity = self._slots.get(key, (0, 0))
        if (size := array.nbytes + _MAX_HEADER_BYTES) > capacity:
            # Doubling bounds the space that is abandoned when an array keeps growing.
            offset, capacity = self._end_offset, max(size, 2 * capacity)
            self._end_offset += capacity
        self._file.seek(offset)
        np.save(self._file, array)
        self._slots[key] = offset, capacity

    def clear(self) -> None:
        """Remove all arrays."""
        self._slots.clear()
        self._end_offset = self._file.truncate(0)

    def close(self) -> None:
        """Delete the scratch file."""
        self._resources.close()
