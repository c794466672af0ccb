"""Frames: the images of files, arrays, videos and cameras as one stream, with their failures."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from hexsym.images.discovery import find_images
from hexsym.images.files import get_extension
from hexsym.images.source import Source, copy_source, get_source_name, is_source, make_reusable
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job

_VIDEO_EXTENSIONS = frozenset({
    ".264", ".265", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v",
    ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts",
    ".webm", ".wmv", ".y4m",
})  # fmt: skip
_LIVE_PATTERN = re.compile(r"(?i:rtsps?|https?|tcp|udp)://|/dev/(video\d+$|v4l/)")


class Frame(NamedTuple):
    """One input image, or the error that occurred in its place.

    Attributes:
        path: The file, device or URL (without credentials), or a name such as ``"<array>"``.
        number: The 0-based position in a video or live stream; None for a still image.
        timestamp: Seconds from the start of a video, or the Unix time of a live frame's arrival.
        dropped: For a live stream, the number of frames so far that were skipped as stale.
    """

    image: Any
    path: str
    number: int | None = None
    timestamp: float | None = None
    dropped: int | None = None

    @property
    def error(self) -> BadFileError | None:
        return self.image if isinstance(self.image, BadFileError) else None

    def get_result_fields(self) -> dict[str, Any]:
        """Return the fields that identify this frame in its result."""
        _, path, number, timestamp, dropped = self
        return {"path": path, "frame": number, "timestamp": timestamp, "dropped": dropped}


def get_stream_fields(result: Any) -> dict[str, Any]:
    """Return a result's ``frame``, ``timestamp`` and ``dropped``, omitting those that are None."""
    names = "frame", "timestamp", "dropped"
    return {name: value for name in names if (value := getattr(result, name)) is not None}


def format_frame_name(path: str, number: int | None) -> str:
    """Return ``path``, followed by ``#number`` for a frame of a video or a page."""
    return path if number is None else f"{path}#{number}"


def is_live_source(source: object) -> bool:
    """Return whether ``source`` is the URL of a stream or the path of a V4L2 device."""
    return isinstance(source, str | os.PathLike) and bool(_LIVE_PATTERN.match(os.fspath(source)))


def is_video_file(source: object) -> bool:
    """Return whether ``source`` is a path with the extension of a video, and not a directory."""
    if not isinstance(source, str | os.PathLike):
        return False
    return get_extension(os.fspath(source)) in _VIDEO_EXTENSIONS and not os.path.isdir(source)


def split_images(images: Source | Iterable[Source]) -> Iterable[Any]:
    """Return the items of a collection or a 4-D stack, or a list of one image or path."""
    is_single = not isinstance(images, list | tuple) and (
        is_source(images) or getattr(images, "ndim", 4) != 4 or not isinstance(images, Iterable)
    )
    return [images] if is_single else images  # type: ignore[return-value]


def adapt_job_to_source(images: Source | Iterable[Source], job: Job) -> Job:
    """Return ``job``, without workers if ``images`` is live: queued frames would become stale."""
    items = split_images(images)
    if not isinstance(items, list | tuple) or not any(map(is_live_source, items)):
        return job
    if items[1:]:
        raise BadInputError("a live source never ends, so it must be the only input")
    return replace(job, workers=1, scheduler=None, on_progress=None)


def iterate_frames(images: Source | Iterable[Source], job: Job) -> Iterator[Frame]:
    """Lazily yield a frame for each image, each frame of a video, and each failure, in order."""
    errors: list[BadFileError] = []
    search_job = Job(on_problem=errors.append, passed_over=job.passed_over)
    for image in (items := split_images(images)):
        if not isinstance(image, str | os.PathLike):
            read_source = copy_source if isinstance(items, Iterator) else make_reusable
            yield Frame(source := read_source(image), get_source_name(source))
        elif is_live_source(image) or is_video_file(image):
            from hexsym.images import video

            read_frames = video.read_live_stream if is_live_source(image) else video.read_video
            yield from read_frames(os.fspath(image))
        else:
            for path in find_images(image, job=search_job):
                yield from _pop_error_frames(errors)
                yield Frame(path, path)
            yield from _pop_error_frames(errors)


def _pop_error_frames(errors: list[BadFileError]) -> list[Frame]:
    frames = [Frame(error, error.path) for error in errors]
    errors.clear()
    return frames
