"""Decoding of video files, network streams and V4L2 cameras, with PyAV."""

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.images.files import open_regular_file
from hexsym.images.frames import Frame
from hexsym.runtime.errors import BadFileError, HexsymError

try:
    import av
except ImportError:
    raise HexsymError("reading video needs an extra: pip install 'hexsym[video]'") from None

_TIMEOUT_SECONDS = 5.0
"""A live source that sends nothing for this long is reconnected."""
_RECONNECT_SECONDS = 1.0
_MAX_PIXEL_COUNT = 40_000_000
"""A frame is decoded whole, so a larger one is an error."""
_DURATION_TOLERANCE_SECONDS = 0.5
_STREAM_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000"}
"""TCP loses no packets. By default, five seconds are buffered before the first frame."""


def read_video(path: str) -> Iterator[Frame]:
    """Yield every frame of a video file. A corrupt frame, or a missing end, is an error frame."""
    numbers = itertools.count()
    try:
        with _open_video_file(path) as container:
            for decoded, timestamp in _decode_frames(container, path):
                yield Frame(_convert_frame(decoded), path, next(numbers), timestamp)
    except (av.FFmpegError, BadFileError) as error:
        yield Frame(_convert_error(error, path), path, next(numbers) or None)


def sample_video(path: str, max_count: int) -> Iterator[NDArray[Any]]:
    """Yield at most ``max_count`` evenly spaced frames of a video file, skipping corrupt ones."""
    try:
        with _open_video_file(path) as container:
            count = sum(packet.size > 0 for packet in container.demux(_get_stream(container, path)))
        selected = set(np.linspace(0, count - 1, min(count, max_count)).round().tolist())
        with _open_video_file(path) as container:
            for number, (decoded, _) in enumerate(_decode_frames(container, path)):
                if number in selected and not isinstance(decoded, BadFileError):
                    yield _convert_frame(decoded)
    except av.FFmpegError as error:
        raise _convert_error(error, path) from None


def read_video_frame(path: str, timestamp: float) -> NDArray[Any]:
    """Return the first frame of a video file at or after ``timestamp`` seconds."""
    try:
        with _open_video_file(path) as container:
            stream = _get_stream(container, path)
            offset = round(timestamp / (stream.time_base or 1))
            container.seek((stream.start_time or 0) + offset, stream=stream)
            for decoded, seconds in _decode_frames(container, path):
                if isinstance(decoded, av.VideoFrame) and (seconds or 0) >= timestamp:
                    return np.asarray(_convert_frame(decoded))
    except av.FFmpegError as error:
        raise _convert_error(error, path) from None
    raise BadFileError(path, f"has no frame at {timestamp} s")


def read_live_stream(url: str) -> Generator[Frame]:
    """Yield the newest frame of a camera whenever one is requested, without end.

    A thread decodes continuously and drops the frames that were not requested in time. Each lost
    connection or failed attempt gives an error frame, and the thread reconnects.
    """
    name = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)  # A query may contain a password too.
    pending, changed, stopped = deque[Frame](), threading.Condition(), threading.Event()

    def receive_frames() -> None:
        for frame in _iterate_live_frames(url, name, stopped):
            with changed:
                # The newest frame and the newest error are kept, in their order of arrival.
                kept = [old for old in pending if (old.number is None) != (frame.number is None)]
                pending.clear()
                pending.extend([*kept, frame])
                changed.notify()

    threading.Thread(target=receive_frames, daemon=True).start()
    delivered_count = dropped_count = 0
    try:
        while True:
            with changed:
                changed.wait_for(lambda: pending)
                frame = pending.popleft()
            if frame.number is not None:
                dropped_count, delivered_count = frame.number - delivered_count, delivered_count + 1
            yield frame._replace(image=_convert_frame(frame.image), dropped=dropped_count)
    finally:
        stopped.set()


def _iterate_live_frames(url: str, name: str, stopped: threading.Event) -> Iterator[Frame]:
    is_device, numbers = url.startswith("/dev/"), itertools.count()
    input_format, options = ("v4l2", None) if is_device else (None, _STREAM_OPTIONS)
    while not stopped.is_set():
        try:
            with av.open(url, "r", input_format, options, timeout=_TIMEOUT_SECONDS) as container:
                for decoded, _ in _decode_frames(container, name):
                    if stopped.is_set():
                        return
                    yield Frame(decoded, name, next(numbers), time.time())
            cause = "the stream ended"
        except Exception as error:  # The consumer would wait forever if this thread ended.
            cause = _convert_error(error, name).cause
        yield Frame(BadFileError(name, f"{cause}; reconnecting"), name, None, time.time())
        stopped.wait(_RECONNECT_SECONDS)


def _open_video_file(path: str) -> av.container.InputContainer:
    open_regular_file(path).close()
    # A playlist with the extension of a video must not open network connections.
    return av.open(os.path.abspath(path), "r", options={"protocol_whitelist": "file"})


def _get_stream(container: av.container.InputContainer, name: str) -> av.VideoStream:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise BadFileError(name, "contains no video in a supported codec")
    return container.streams.video[0]


def _decode_frames(
    container: av.container.InputContainer, name: str
) -> Iterator[tuple[av.VideoFrame | BadFileError, float | None]]:
    """Yield each frame, or its error, and its time in seconds from the start."""
    stream, end_seconds, frame_count = _get_stream(container, name), 0.0, 0
    stream.cctx.thread_count = 1  # Each further thread adds latency and memory.
    stream.cctx.options = {"max_pixels": str(_MAX_PIXEL_COUNT)}
    start, time_base = stream.start_time or 0, float(stream.time_base or 0)
    for packet in container.demux(stream):
        if packet.pts is not None:
            packet_end = (packet.pts - start + 2 * (packet.duration or 0)) * time_base
            end_seconds = max(end_seconds, packet_end)
        if packet.is_corrupt:  # A decoder may fill in the missing part without an error.
            frame_count += 1
            yield BadFileError(name, "corrupt frame"), None
            continue
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            yield _convert_error(error, name), None
            continue
        for frame in frames:
            frame_count += 1
            seconds = None if frame.pts is None else round((frame.pts - start) * time_base, 6)
            yield BadFileError(name, "corrupt frame") if frame.is_corrupt else frame, seconds
    duration = (stream.duration or 0) * time_base
    if not duration and len(container.streams) == 1:
        duration = (container.duration or 0) / av.time_base - start * time_base
    if container.format.name == "avi":  # FFmpeg scales the duration to a truncated file's size.
        duration = max(duration, stream.frames * time_base)
    if not frame_count:
        raise BadFileError(name, "contains no frame that can be decoded")
    if 0 < end_seconds < duration - _DURATION_TOLERANCE_SECONDS:
        raise BadFileError(name, f"the video is truncated: it should last {duration:.1f} s")


def _convert_frame(frame: av.VideoFrame | BadFileError) -> Any:
    """Return upright grey or RGB pixels. Grey keeps more than 8 bits. An error is passed on."""
    if isinstance(frame, BadFileError):
        return frame
    pixel_format = "rgb24"
    if frame.format.name.startswith("gray"):
        pixel_format = "gray16le" if frame.format.components[0].bits > 8 else "gray"
    pixels = frame.to_ndarray(format=pixel_format, threads=1)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def _convert_error(error: Exception, name: str) -> BadFileError:
    if isinstance(error, BadFileError):
        return error
    # The text of an FFmpeg error includes the URL, with any password; strerror does not.
    reason = getattr(error, "strerror", None) or type(error).__name__
    if isinstance(error, av.ExitError):
        reason = f"no data for {_TIMEOUT_SECONDS:g} s"
    return BadFileError(name, f"cannot read video: {reason[0].lower()}{reason[1:]}")
