"""The thread limit of the current call, so that threads and workers do not compete for cores."""

import contextlib
import contextvars
from collections.abc import Iterator

_thread_limit = contextvars.ContextVar[int | None]("thread_limit", default=None)
_active_pools: list[object] = []


def get_thread_limit() -> int | None:
    """Return the number of threads that the current call may use; None outside any job."""
    return 1 if _active_pools else _thread_limit.get()


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit calls in this context to ``thread_count`` threads."""
    with _thread_limit.set(thread_count):
        yield


@contextlib.contextmanager
def reserve_cores(pool: object) -> Iterator[None]:
    """Limit every call in this process to one thread while the workers of ``pool`` run."""
    _active_pools.append(pool)
    try:
        yield
    finally:
        _active_pools.remove(pool)
