"""Large read-only arrays in temporary files, which add little to a process's resident memory.

Their pages belong to the page cache, so forked workers share them and the system can evict them.
"""

import errno
import mmap
import os
from collections.abc import Buffer, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.errors import HexsymError
from hexsym.runtime.memory import MIB

MAX_RESIDENT_BYTES = 8 * MIB


def concatenate_bytes(chunks: Iterable[Buffer]) -> NDArray[np.uint8]:
    """Concatenate ``chunks`` in memory or, above 8 MiB, in a memory-mapped temporary file.

    >>> concatenate_bytes([b"ab", b"c"]).tobytes()
    b'abc'
    """
    remaining, head = iter(chunks), bytearray()
    while len(head) <= MAX_RESIDENT_BYTES:
        if (chunk := next(remaining, None)) is None:
            return np.frombuffer(head, np.uint8)
        head += memoryview(chunk)
    import tempfile

    try:
        # Unlike /tmp, /var/tmp is rarely in memory.
        use_var_tmp = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK)
        with tempfile.TemporaryFile(dir="/var/tmp" if use_var_tmp else None) as file:
            file.write(head)
            head.clear()
            file.writelines(remaining)
            file.flush()
            return np.asarray(np.memmap(file, mode="r"))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "set TMPDIR to a directory with more free space"
        raise HexsymError(f"cannot write a temporary file ({error.strerror}); {advice}") from None


def _find_memory_map(array: NDArray[Any]) -> mmap.mmap | None:
    """Return the read-only memory map of which ``array`` is a view, if there is one."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) and not array.flags.writeable else None


def release_pages(array: NDArray[Any]) -> None:
    """Remove the memory map behind ``array``, if any, from the resident set. It stays readable."""
    if (memory_map := _find_memory_map(array)) is not None:
        memory_map.madvise(mmap.MADV_DONTNEED)


def iterate_bytes(array: NDArray[Any], chunk_size: int = MIB) -> Iterator[bytes]:
    """Yield the bytes of ``array`` in chunks, without making a mapped array resident."""
    data = array.ravel().view(np.uint8)
    for start in range(0, len(data), chunk_size):
        yield data[start : start + chunk_size].tobytes()
        release_pages(array)
