"""The inspection server: a result for each posted image, and the operator's live page."""

import contextlib
import io
import itertools
import os
import shlex
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

import numpy as np
from PIL import Image

from hexsym.display.anomaly_maps import draw_anomaly_overlay
from hexsym.display.server.base import (
    MAX_UPLOAD_BYTES,
    HttpError,
    JsonObject,
    LocalServer,
    Response,
    make_json_response,
)
from hexsym.images.frames import Frame, format_frame_name
from hexsym.images.raster import open_raster
from hexsym.images.source import get_source_size
from hexsym.inspection.inference import Inspection, Pipeline
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import write_output
from hexsym.runtime.paths import FilePath

_RETAINED_FRAME_COUNT = 24
"""Of the rejected frames, and of the passed ones. Together they use at most 1/4 of the budget."""
_RETAINED_RESULT_COUNT, _RECENT_RATE_COUNT = 1000, 100
_IMAGE_SIZES = {"full": (480, 1280), "thumbnail": (240, 240)}
_LABELS = "good", "flawed"


@dataclass
class _RetainedFrame:
    """A frame with its result, its Unix time, and the operator's label."""

    frame: Frame
    result: Inspection
    time: float
    label: str | None = None

    def to_dict(self) -> JsonObject:
        result = self.result
        name = format_frame_name(os.path.basename(result.path) or result.path, result.frame)
        row = {"id": result.id, "status": result.status, "score": result.score, "name": name}
        return row | {"details": result.format_details(), "time": self.time, "label": self.label}


class InspectionServer(LocalServer):
    """Inspects posted images and the frames of :meth:`start_source`, and serves the live page.

    The frames that the operator labels are saved in ``feedback_directory``, as ``good/*`` and
    ``flawed/*``. ``model_path`` is used only to show the command that learns from them.
    """

    page = "line.html"

    def __init__(
        self,
        pipeline: Pipeline,
        model_path: FilePath,
        feedback_directory: FilePath,
        job: Job,
        host: str = "127.0.0.1",
        port: int | None = None,
    ) -> None:
        self._pipeline, self._model_path = pipeline, os.fspath(model_path)
        self._job = replace(job, workers=1, on_progress=None)
        self._feedback_directory = Path(feedback_directory)
        self._counts, self._dropped_count = Counter[str](), 0
        self._results = deque[JsonObject](maxlen=_RETAINED_RESULT_COUNT)
        self._rejected, self._passed = (
            deque[_RetainedFrame](maxlen=_RETAINED_FRAME_COUNT) for _ in range(2)
        )
        self._held = deque[_RetainedFrame](maxlen=2)
        super().__init__(host, port)

    def start_source(self, frames: Iterable[Frame]) -> None:
        """Inspect ``frames`` in the background, in turn with the requests."""

        def inspect_frames() -> None:
            try:
                for frame in frames:
                    self.worker.submit(self._inspect_frame, frame).result()
            except Exception as error:  # The page must show that the source has stopped.
                failure = BadFileError("<source>", f"stopped: {error}")
                with contextlib.suppress(RuntimeError):  # Raised if the server has closed.
                    self.worker.submit(self._inspect_frame, Frame(failure, failure.path))

        threading.Thread(target=inspect_frames, daemon=True).start()

    def respond(
        self, path: str, parameters: Mapping[str, str], upload_path: str | None
    ) -> Response:
        with self._job.budget():
            match path, upload_path:
                case "/api/inspect", str(body_path):
                    frame = Frame(
                        Path(body_path).read_bytes(), parameters.get("name") or "<upload>"
                    )
                    return make_json_response(self._inspect_frame(frame))
                case "/api/results", None:
                    first_id = _parse_id(parameters.get("from", "0"))
                    rows = [row for row in self._results if row["id"] >= first_id]
                    return make_json_response({"results": rows})
                case "/api/status", None:
                    return make_json_response(self._get_status())
                case "/api/image", None:
                    return self._draw_frame(self._find_frame(parameters), parameters)
                case "/api/hold", str():
                    self._held.append(retained := self._find_frame(parameters))
                    return make_json_response(retained.to_dict())
                case "/api/feedback", str():
                    return make_json_response(self._save_feedback(parameters))
        method = "GET" if upload_path is None else "POST"
        raise HttpError(HTTPStatus.NOT_FOUND, f"no endpoint for {method} {path}")

    def _inspect_frame(self, frame: Frame) -> JsonObject:
        if isinstance(frame.image, str) and get_source_size(frame.image) <= MAX_UPLOAD_BYTES:
            with contextlib.suppress(OSError):  # The camera may overwrite the file afterwards.
                frame = frame._replace(image=Path(frame.image).read_bytes())
        [(_, result)] = self._pipeline.inspect_frames([frame], self._job)
        result = replace(result, id=self._counts.total())
        self._counts[result.status] += 1
        self._dropped_count = result.dropped or self._dropped_count
        self._results.append(row := result.to_dict())
        queues = self._passed, self._rejected
        queues[result.flawed].appendleft(_RetainedFrame(frame, result, time.time()))
        while len(longer := max(queues, key=len)) > 1:
            sizes = (get_source_size(item.frame.image) for item in itertools.chain(*queues))
            if sum(sizes) <= self._job.memory // 4:
                break
            longer.pop()
        return row

    def _get_status(self) -> JsonObject:
        total, recent = self._counts.total(), list(self._results)[-_RECENT_RATE_COUNT:]
        return {
            "model": os.path.basename(self._model_path),
            "time": time.time(),
            "frames": total,
            "counts": {name: self._counts[name] for name in (*_LABELS, "fault", "error")},
            "dropped": self._dropped_count,
            "reject_rate": 1 - self._counts["good"] / total if total else None,
            "recent_reject_rate": sum(r["flawed"] for r in recent) / len(recent) if total else None,
            "rejected": [item.to_dict() for item in self._rejected],
            "passed": [item.to_dict() for item in self._passed],
        }

    def _find_frame(self, parameters: Mapping[str, str]) -> _RetainedFrame:
        frame_id = _parse_id(parameters.get("id", ""))
        for item in itertools.chain(self._held, self._rejected, self._passed):
            if item.result.id == frame_id:
                return item
        raise HttpError(HTTPStatus.NOT_FOUND, f"frame {frame_id} is no longer retained")

    def _draw_frame(self, item: _RetainedFrame, parameters: Mapping[str, str]) -> Response:
        size_range = _IMAGE_SIZES["thumbnail" if "thumbnail" in parameters else "full"]
        _require_pixels(item.result)
        overlay = draw_anomaly_overlay(
            item.frame.image, item.result, size_range, is_marked="unmarked" not in parameters
        )
        overlay.save(buffer := io.BytesIO(), "JPEG", quality=88)
        return Response(buffer.getvalue(), "image/jpeg")

    def _save_feedback(self, parameters: Mapping[str, str]) -> JsonObject:
        item, label = self._find_frame(parameters), parameters.get("label")
        if label not in _LABELS:
            raise BadInputError(f"expected the label good or flawed, got {label!r}")
        _require_pixels(item.result)
        with open_raster(item.frame.image, page=item.result.page) as raster:
            pixels = raster.read().pixels
        is_png = pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)
        date = time.strftime("%Y%m%d-%H%M%S", time.localtime(item.time))
        name = f"{date}-{item.result.id}.{'png' if is_png else 'npy'}"
        path = self._feedback_directory / label / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                with write_output(path, "frame") as file:
                    if is_png:
                        Image.fromarray(pixels.squeeze()).save(file, "PNG", compress_level=1)
                    else:
                        np.save(file, pixels)
            if item.label and item.label != label:
                (self._feedback_directory / item.label / name).unlink(missing_ok=True)
        except (OSError, BadFileError) as error:
            raise HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, f"not saved: {error}") from None
        item.label = label
        return item.to_dict() | {"path": str(path), "command": self._format_update_command()}

    def _format_update_command(self) -> str:
        words = ["hexsym", "train"]
        for label, flags in zip(_LABELS, ([], ["--flawed"]), strict=True):
            if any((directory := self._feedback_directory / label).glob("[!.]*")):
                words += [*flags, str(directory)]
        return shlex.join([*words, "--model", self._model_path, "--update"])


def _parse_id(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise BadInputError(f"expected a result's id, got {text[:40]!r}")
    return int(text)


def _require_pixels(result: Inspection) -> None:
    if result.error:
        raise BadInputError(f"frame {result.id} has no image: {result.error}")
