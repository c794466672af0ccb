"""Resource limits, callbacks and batch execution for long-running calls."""

import contextlib
import itertools
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.memory import DEFAULT_BUDGET, MIB, PROCESS_BASE, PROCESS_PEAK, limit_memory
from hexsym.runtime.threads import limit_threads

MAX_LOG_ENTRIES = 10_000
"""Limit on logged errors, and on warnings, so that a long-lived process does not grow."""


@dataclass
class RunLog:
    """The command line, option values, errors and warnings of a run, for its report.

    ``command`` is empty for a call from Python. ``errors`` (path, cause) and the distinct
    ``warnings`` stop at ``MAX_LOG_ENTRIES``; ``error_count`` does not.
    """

    command: Sequence[str] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    errors: list[tuple[str, str]] = field(default_factory=list)
    error_count: int = 0
    warnings: list[str] = field(default_factory=list)

    def add_error(self, error: BadFileError) -> None:
        self.error_count += 1
        if len(self.errors) < MAX_LOG_ENTRIES:
            self.errors.append((error.path, error.cause))

    def add_warning(self, text: str) -> None:
        if len(self.warnings) < MAX_LOG_ENTRIES and text not in self.warnings:
            self.warnings.append(text)


@dataclass(kw_only=True)
class Job:
    """Resource limits and callbacks for a long-running call.

    Attributes:
        workers: Maximum number of worker processes; None for one per core. The memory budget
            caps it. While no worker is running, large expressions may use as many threads.
        memory: Memory budget in bytes, for all processes together.
        scheduler: Address of a Dask scheduler, whose workers then run the batches.
        solo_seconds: Time for which this process works alone before it starts workers, so that
            short jobs avoid their start-up cost.
        on_problem: Called with each file's error, after which the job continues. If None, the
            first error is raised.
        on_note: Called with each warning message. If None, ``warnings.warn`` is used.
        on_progress: Called with (task, done, total or None); finally with done equal to total.
        input_ready: Returns whether the next input is available without blocking. While it is
            not, the results of all earlier inputs are yielded first.
        passed_over: Number of skipped non-image files, by extension.
        unread_pages: Number of pages after the first in multi-page files.
        log: The command line, errors and warnings so far, for a report.
    """

    workers: int | None = 1
    memory: int = DEFAULT_BUDGET
    scheduler: str | None = None
    solo_seconds: float = 0.2
    on_problem: Callable[[BadFileError], None] | None = None
    on_note: Callable[[str], None] | None = None
    on_progress: Callable[[str, int, int | None], None] | None = None
    input_ready: Callable[[], bool] = lambda: True
    passed_over: Counter[str] = field(default_factory=Counter)
    unread_pages: int = 0
    log: RunLog = field(default_factory=RunLog, repr=False)

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise BadInputError(f"workers must be at least 1, got {self.workers}")
        if self.memory < PROCESS_PEAK:
            raise BadInputError(
                f"the memory budget must be at least {PROCESS_PEAK // MIB}MiB, "
                f"got {self.memory:,} bytes"
            )

    @property
    def processes(self) -> int:
        """The number of workers that the cores and the budget allow, excluding the parent."""
        requested_count = self.workers or os.process_cpu_count() or 1
        return max(1, min(requested_count, self.memory // PROCESS_PEAK - 1))

    @contextlib.contextmanager
    def budget(self) -> Iterator[None]:
        """Let calls in this context use the whole memory budget and one thread per worker."""
        with limit_memory(self.memory - PROCESS_BASE), limit_threads(self.processes):
            yield

    def problem(self, error: BadFileError) -> None:
        """Pass a file's error to ``on_problem``, or raise it if there is no callback."""
        if self.on_problem is None:
            raise error
        self.log.add_error(error)
        self.on_problem(error)

    def note(self, text: str) -> None:
        """Pass a warning to ``on_note``, or to ``warnings.warn`` if there is no callback."""
        self.log.add_warning(text)
        if self.on_note is None:
            warnings.warn(text, stacklevel=2)
        else:
            self.on_note(text)

    def omissions(self) -> Iterator[str]:
        """Yield one sentence about the skipped files and one about the unread pages, if any."""
        if count := self.passed_over.total():
            counts = [f"{n} {name or 'without extension'}" for name, n in self.passed_over.items()]
            yield f"Skipped {count:,} other file{'s' * (count > 1)}: {', '.join(counts)}."
        if count := self.unread_pages:
            yield f"Read first pages only: {count:,} further page{'s' * (count > 1)} left unread."

    def track[Item](
        self, items: Iterable[Item], task: str, total: int | None = None
    ) -> Iterator[Item]:
        """Yield ``items``, reporting progress under the name ``task``."""
        if self.on_progress is None or not task:
            yield from items
            return
        if total is None and isinstance(items, Sized):
            total = len(items)
        done_count = 0
        try:
            for item in items:
                self.on_progress(task, done_count, total)
                yield item
                done_count += 1
        finally:
            self.on_progress(task, done_count, done_count)

    def map[Item, Result](
        self,
        function: Callable[[list[Item]], Sequence[Result | BadFileError]],
        items: Iterable[Item],
        *,
        batch: int = 1,
        weigh: Callable[[Item], float] = lambda _: 1,
        task: str = "",
        total: int | None = None,
        isolate: bool = False,
        on_error: Callable[[Item, BadFileError], Result] | None = None,
    ) -> Iterator[tuple[Item, Result]]:
        """Apply ``function`` to batches of ``items``, and yield ``(item, result)`` in input order.

        ``function`` takes a list of items whose ``weigh`` values sum to at least ``batch``, and
        returns one result per item. A :class:`BadFileError` result is reported and its item
        omitted, unless ``on_error`` converts it to a result. Workers start after ``solo_seconds``,
        or at once with ``isolate``, so that no item can crash this process.
        """
        if total is None and isinstance(items, Sized):
            total = len(items)
        batches = self._make_batches(items, batch, weigh)
        pairs = self._run_batches(function, batches, 0 if isolate else self.solo_seconds)
        with contextlib.closing(pairs):
            for item, result in self.track(pairs, task, total):
                if not isinstance(result, BadFileError):
                    yield item, result
                elif on_error:
                    yield item, on_error(item, result)
                else:
                    self.problem(result)

    def _make_batches[Item](
        self, items: Iterable[Item], batch_weight: int, weigh: Callable[[Item], float]
    ) -> Iterator[list[Item]]:
        batch: list[Item] = []
        weight = 0.0
        for item in items:
            batch.append(item)
            weight += weigh(item)
            if weight >= batch_weight or not self.input_ready():
                yield batch
                batch, weight = [], 0.0
        if batch:
            yield batch

    def _run_batches[Item](
        self,
        function: Callable[[list[Item]], Sequence[Any]],
        batches: Iterator[list[Item]],
        solo_seconds: float,
    ) -> Generator[tuple[Item, Any]]:
        elapsed = 0.0
        while self.scheduler is None and (self.processes == 1 or elapsed < solo_seconds):
            if (batch := next(batches, None)) is None:
                return
            start = time.perf_counter()
            with self.budget():
                results = function(batch)
            elapsed += time.perf_counter() - start
            yield from zip(batch, results, strict=True)
        if (batch := next(batches, None)) is None:
            return  # Importing multiprocessing takes as long as a small query.
        from hexsym.runtime.workers import WorkerPool

        pool = WorkerPool(function, self.processes, self.memory, self.scheduler)
        with contextlib.closing(pool):
            yield from pool.map_batches(itertools.chain([batch], batches), self.input_ready)
