"""Watching a directory for image files as they are completed."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator

from hexsym.images.discovery import find_images
from hexsym.images.raster import open_raster
from hexsym.runtime.errors import BadFileError, OverBudgetError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_POLL_SECONDS = 0.2


def watch_directory(directory: FilePath, *, timeout: float = 10.0) -> Iterator[str]:
    """Yield each image below ``directory``, existing or new, once it is complete. Never ends.

    A file is complete when it has not changed between two polls and decodes to its end. One that
    does not decode is yielded after ``timeout`` seconds without a change, so that it is reported.
    A file that is overwritten is yielded again. Polling also works on network shares.
    """
    if not os.path.isdir(directory):
        raise BadFileError(directory, "expected a directory to watch")
    return _iterate_completed_files(directory, timeout)


def _iterate_completed_files(directory: FilePath, timeout: float) -> Iterator[str]:
    yielded: set[tuple[int, str, int]] = set()
    first_seen_times: dict[tuple[int, str, int], float] = {}
    while True:
        versions, now = _list_file_versions(directory), time.monotonic()
        if os.path.isdir(directory):  # A share that is mounted again has the same files.
            yielded &= versions
        unchanged = sorted(versions.intersection(first_seen_times) - yielded)
        first_seen_times = {key: first_seen_times.get(key, now) for key in versions - yielded}
        for version in unchanged:
            if now - first_seen_times[version] > timeout or _is_decodable(version[1]):
                yielded.add(version)
                yield version[1]
        time.sleep(max(now + _POLL_SECONDS - time.monotonic(), 0))


def _list_file_versions(directory: FilePath) -> set[tuple[int, str, int]]:
    """Return the modification time, path and size of each image. Hidden files are temporary."""
    versions = set()
    for path in find_images(directory, exclude=[".*"], job=Job(on_problem=lambda _: None)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions.add((status.st_mtime_ns, path, status.st_size))
    return versions


def _is_decodable(path: str) -> bool:
    try:
        with open_raster(path) as raster:
            deque(raster.bands(), maxlen=0)
    except BadFileError as error:
        return isinstance(error, OverBudgetError)
    return True
