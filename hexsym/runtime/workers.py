"""Execution of batches in local worker processes or on a Dask cluster."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any

from hexsym.runtime.errors import BadFileError, HexsymError, OverBudgetError
from hexsym.runtime.memory import PROCESS_BASE, BufferSizes, buffers, limit_memory
from hexsym.runtime.outputs import is_overwriting, overwriting
from hexsym.runtime.threads import limit_threads, reserve_cores

type BatchFunction = Callable[[list[Any]], Sequence[Any]]
type _BatchFuture = Future[Sequence[Any]]

_PARENT_POLL_SECONDS = 0.1

_worker_function: list[BatchFunction] = []
"""In a worker, the function that it runs. It is sent once, since it may contain a whole model."""


class WorkerPool:
    """A pool that returns results in input order and recovers from the crash of a worker."""

    def __init__(
        self, function: BatchFunction, process_count: int, memory: int, scheduler: str | None
    ) -> None:
        self._function, self._process_count, self._scheduler = function, process_count, scheduler
        self._available_bytes = memory - PROCESS_BASE
        self._crash_errors: tuple[type[Exception], ...] = (BrokenExecutor,)
        self._resources = contextlib.ExitStack()
        self._submit: Callable[[list[Any]], _BatchFuture] | None = None
        self._pending: deque[tuple[list[Any], _BatchFuture]] = deque()

    def map_batches(
        self, batches: Iterator[list[Any]], input_ready: Callable[[], bool]
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each item with its result, with at most three pending batches per worker."""
        for batch in batches:
            self._pending.append((batch, self._submit_batch(batch)))
            while len(self._pending) > (3 * self._process_count if input_ready() else 0):
                yield from self._collect_oldest()
        while self._pending:
            yield from self._collect_oldest()

    def close(self) -> None:
        """Cancel the batches that have not started, and stop the workers."""
        for _, future in self._pending:
            future.cancel()
        self._resources.close()
        self._submit = None

    def _submit_batch(self, batch: list[Any]) -> _BatchFuture:
        if self._submit is None:
            self._submit = self._connect_to_dask() if self._scheduler else self._start_workers()
        try:
            return self._submit(batch)
        except BrokenExecutor as error:
            future: _BatchFuture = Future()
            future.set_exception(error)
            return future

    def _start_workers(self) -> Callable[[list[Any]], _BatchFuture]:
        # A daemon process cannot have children, and some systems have no semaphores.
        if multiprocessing.current_process().daemon:
            return self._run_in_process
        try:
            pool = _create_executor(self._function, self._process_count)
        except OSError, NotImplementedError, pickle.PicklingError:
            return self._run_in_process
        self._resources.enter_context(reserve_cores(pool))
        self._resources.callback(pool.shutdown)
        worker_bytes = self._available_bytes // self._process_count - PROCESS_BASE
        return lambda batch: pool.submit(_run_batch, None, worker_bytes, batch, is_overwriting())

    def _run_in_process(self, batch: list[Any]) -> _BatchFuture:
        future: _BatchFuture = Future()
        results = _run_batch(self._function, self._available_bytes, batch, is_overwriting())
        future.set_result(results)
        return future

    def _connect_to_dask(self) -> Callable[[list[Any]], _BatchFuture]:
        try:
            from distributed import Client, KilledWorker
        except ImportError:
            raise HexsymError("a scheduler needs Dask: pip install 'hexsym[dask]'") from None
        try:
            client = Client(self._scheduler, timeout=10, set_as_default=False)
            self._resources.enter_context(client).wait_for_workers(1, timeout=30)
        except (OSError, ValueError) as error:
            raise HexsymError(f"{self._scheduler}: no Dask workers available: {error}") from None
        self._crash_errors = (KilledWorker,)
        self._process_count = sum(client.nthreads().values())
        executor: Executor = client.get_executor(pure=False)
        arguments = self._function, self._available_bytes
        return lambda batch: executor.submit(_run_batch, *arguments, batch, is_overwriting())

    def _collect_oldest(self) -> Iterator[tuple[Any, Any]]:
        batch, future = self._pending.popleft()
        try:
            results = future.result()
        except self._crash_errors:
            self._stop_local_workers()
            results = [self._run_isolated(item) for item in batch]
        for item, result in zip(batch, results, strict=True):
            if isinstance(result, OverBudgetError) and not self._scheduler:
                # Too large for one worker's part of the budget: retry with the whole budget.
                self._stop_local_workers()
                (result,) = self._run_in_process([item]).result()
            yield item, result

    def _stop_local_workers(self) -> None:
        """Wait for the submitted batches, then stop the workers. The next batch restarts them."""
        if not self._scheduler:
            self._resources.close()
            self._submit = None

    def _run_isolated(self, item: Any) -> Any:
        """Run ``item`` alone, so that a crash can be attributed to it."""
        try:
            return self._submit_batch([item]).result()[0]
        except self._crash_errors:
            self._stop_local_workers()
            path = item if isinstance(item, str | os.PathLike) else getattr(item, "path", None)
            if path is None:
                raise HexsymError("a worker crashed twice; it may be out of memory") from None
            return BadFileError(path, "the worker that read it died")


def _create_executor(function: BatchFunction, process_count: int) -> Executor:
    """Return a process pool whose workers run ``function``. The first submission starts them.

    Forked workers share the libraries' pages with this process and start in milliseconds, but they
    inherit every lock that another thread holds. A multi-threaded process therefore starts new
    interpreters, with loky: unlike ``multiprocessing``, it does not run the main script again.

    Raises:
        pickle.PicklingError: If new interpreters are needed and ``function`` cannot be pickled.
    """
    worker_arguments = (function, os.getpid(), buffers)
    if _is_fork_safe():
        context = multiprocessing.get_context("fork")
        return ProcessPoolExecutor(process_count, context, _start_worker, worker_arguments)

    import cloudpickle
    import loky

    try:
        cloudpickle.dumps(function)
    except TypeError as error:
        raise pickle.PicklingError(error) from error
    executor: Executor = loky.ProcessPoolExecutor(
        process_count,
        initializer=_start_worker,
        initargs=worker_arguments,
        env={"OPENBLAS_NUM_THREADS": "1", "NUMEXPR_NUM_THREADS": "1"},
    )
    return executor


def _is_fork_safe() -> bool:
    """Return whether this is a Linux process with one thread, counting native threads too."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def _start_worker(function: BatchFunction, parent_pid: int, buffer_sizes: BufferSizes) -> None:
    _worker_function.append(function)
    for name, value in dataclasses.asdict(buffer_sizes).items():
        setattr(buffers, name, value)
    # A forked worker inherits the parent's signal handlers and wakeup descriptor.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent does. Otherwise the workers of a killed parent would block forever."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _run_batch(
    function: BatchFunction | None, available_bytes: int, batch: list[Any], force: bool
) -> Sequence[Any]:
    with limit_memory(available_bytes), limit_threads(1), overwriting(force):
        return (function or _worker_function[0])(batch)
