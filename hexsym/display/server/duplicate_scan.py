"""Background duplicate detection for the search page, interleaved with other requests."""

import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor
from typing import Any

from hexsym.retrieval.duplicates.files import Copy
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_IMAGES_PER_STEP = 32
"""About a tenth of a second of searching. Groups are compared one per step."""
_PAUSE_SECONDS = 0.3
"""Idle time after a request, during which follow-up requests (thumbnails) are expected."""


class DuplicateScan:
    """One run of duplicate detection in a background thread. It may take minutes.

    The thread runs only while a placeholder task blocks the request ``worker``, and requeues that
    task after each step. Requests are therefore still served, within one memory budget.

    Attributes:
        version: Version of the index when the scan started.
        progress: The current ``task``, with its ``done`` and ``total`` step counts.
        result: The duplicate groups or the exception raised; None while running.
        warnings: The job's warnings and file errors.
    """

    def __init__(
        self,
        index: FilePath,
        root: FilePath | None,
        keep: Sequence[FilePath],
        version: str,
        memory: int,
        worker: Executor,
    ) -> None:
        self.version = version
        self.progress: dict[str, Any] = {"task": "Starting", "done": 0, "total": None}
        self.result: list[list[Copy]] | Exception | None = None
        self.warnings: list[str] = []
        self._worker, self._step_finished, self._is_stopping = worker, threading.Event(), False
        self._resume_time, image_counter = 0.0, itertools.count(1)
        job = Job(
            memory=memory,
            on_problem=lambda error: self.warnings.append(str(error)),
            on_note=self.warnings.append,
            on_progress=self._on_progress,
            input_ready=lambda: (
                self.progress["task"] == "Searching" and next(image_counter) % _IMAGES_PER_STEP > 0
            ),
        )
        self._thread = threading.Thread(
            target=self._run, args=[index, root, keep, job], daemon=True
        )
        self._thread.start()

    def pause(self) -> None:
        """Delay the next step by ``_PAUSE_SECONDS``, so that interactive requests take priority."""
        self._resume_time = time.monotonic() + _PAUSE_SECONDS

    def stop(self) -> None:
        """Cancel the scan and join its thread. The worker must still be running."""
        self._is_stopping = True
        self._thread.join()

    def _run(
        self, index: FilePath, root: FilePath | None, keep: Sequence[FilePath], job: Job
    ) -> None:
        try:
            self._reacquire_worker()
            from hexsym.retrieval import find_duplicates

            with job.budget():
                self.result = find_duplicates(index, keep=keep, read_only=True, root=root, job=job)
        except Exception as error:
            self.result = error
        finally:
            self._step_finished.set()

    def _on_progress(self, task: str, done: int, total: int | None) -> None:
        self.progress = {"task": task, "done": done, "total": total}
        self._reacquire_worker()

    def _reacquire_worker(self) -> None:
        while True:
            self._step_finished.set()
            if self._is_stopping:
                raise CancelledError
            time.sleep(max(0, self._resume_time - time.monotonic()))
            started, self._step_finished = threading.Event(), threading.Event()
            self._worker.submit(_block_worker, started, self._step_finished)
            started.wait()
            if time.monotonic() >= self._resume_time:
                return


def _block_worker(started: threading.Event, finished: threading.Event) -> None:
    started.set()
    finished.wait()
