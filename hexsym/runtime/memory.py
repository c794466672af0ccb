"""The memory budget of a job, and the part of it that is available to the current call."""

import contextlib
import contextvars
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hexsym.runtime.errors import BadInputError, OverBudgetError

MIB = 1 << 20
DEFAULT_BUDGET = 384 * MIB
PROCESS_PEAK = 96 * MIB
"""Peak memory of one process on input that can be streamed, in bytes."""
PROCESS_BASE = 64 * MIB
"""Memory of a process before it decodes a file (libraries and working arrays), in bytes."""

_memory_limit = contextvars.ContextVar("memory_limit", default=DEFAULT_BUDGET - PROCESS_BASE)
_reserved_bytes = contextvars.ContextVar("reserved_bytes", default=0)
_plan_caches: list[functools._lru_cache_wrapper[Any]] = []

# By default glibc trims the heap after each chunk of NumPy temporaries and page-faults it in again
# for the next, which takes a third of a map's time. Freeing one large untouched block raises its
# trim and mmap thresholds. Other allocators are unaffected.
bytes(8 * MIB)


@dataclass(slots=True)
class BufferSizes:
    """Limits on the image data that this process buffers. Set them on :data:`buffers`.

    Attributes:
        strip_bytes: Approximate size of the strips that a decoder yields.
        resident_bytes: Memory that a decoder may use without a budget check or temporary file.
        jpeg_feed_bytes: Input passed to libjpeg per call. The default decodes to at most a few
            megabytes of pixels, even for a blank image.
        chunk_values: Default number of values in a band or a batch of tiles.
    """

    strip_bytes: int = MIB
    resident_bytes: int = 12 * MIB
    jpeg_feed_bytes: int = 1 << 14
    chunk_values: int = 1 << 20


buffers = BufferSizes()


def parse_size(text: str) -> int:
    """Parse a size in bytes. Every unit is a power of 1024.

    >>> parse_size("1.5GiB"), parse_size("200M")
    (1610612736, 209715200)
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise BadInputError(f"expected a size such as 256MiB or 2GiB, got {text!r}")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def get_available_bytes() -> int:
    """Return the bytes that the current call may allocate, for example to decode a whole file."""
    return _memory_limit.get() - _reserved_bytes.get()


@contextlib.contextmanager
def limit_memory(nbytes: int) -> Iterator[None]:
    """Limit calls in this context to ``nbytes``, and ignore floating-point underflow in them."""
    with _memory_limit.set(nbytes), ignore_underflow():
        yield


@contextlib.contextmanager
def reserve_memory(nbytes: int) -> Iterator[None]:
    """Subtract ``nbytes`` from the memory available in this context, as for a loaded network."""
    with _reserved_bytes.set(_reserved_bytes.get() + nbytes):
        yield


def require_memory(nbytes: int, path: str | os.PathLike[str], advice: str = "") -> None:
    """Raise OverBudgetError for ``path``, with ``advice``, unless ``nbytes`` are available."""
    if nbytes > get_available_bytes():
        required_mib = -(-(nbytes + _reserved_bytes.get() + PROCESS_BASE) // MIB)
        suggestions = " or ".join(filter(None, [f"pass --memory {required_mib}MiB", advice]))
        raise OverBudgetError(path, f"too large for the memory budget; {suggestions}")


def cache_plans[Plan](
    max_size: int,
) -> Callable[[Callable[..., Plan]], functools._lru_cache_wrapper[Plan]]:
    """Like ``functools.lru_cache``, for precomputed plans that :func:`release_caches` may clear."""

    def decorate(function: Callable[..., Plan]) -> functools._lru_cache_wrapper[Plan]:
        _plan_caches.append(cached := functools.lru_cache(max_size)(function))
        return cached

    return decorate


def release_caches() -> None:
    """Clear the cached plans and return free heap memory to the system, between stages of a job."""
    import ctypes

    for cache in _plan_caches:
        cache.cache_clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has or needs it.
        trim(0)


@contextlib.contextmanager
def ignore_underflow() -> Iterator[None]:
    """Let values underflow to zero regardless of ``np.seterr``. Also usable as a decorator.

    ``Job.budget`` includes this. Do not yield inside it, or the caller would be affected too.
    """
    numpy = sys.modules.get("numpy")  # If it is not imported, its settings are the defaults.
    with numpy.errstate(under="ignore") if numpy else contextlib.nullcontext():
        yield
