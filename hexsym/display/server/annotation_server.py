"""The annotation page's HTTP server and endpoints."""

import contextlib
import io
import json
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.api import train
from hexsym.display.server.annotation_preview import DRAFT_STRIDE, Preview
from hexsym.display.server.base import (
    HttpError,
    JsonObject,
    LocalServer,
    Response,
    make_json_response,
)
from hexsym.display.server.scene_tiles import SceneTiles
from hexsym.images.palette import make_colormap
from hexsym.images.raster import Raster, open_raster
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import check_not_input, check_output
from hexsym.runtime.paths import FilePath
from hexsym.segmentation.editable_labels import TILE_SIZE, UNLABELLED, Stroke, TileIndex
from hexsym.segmentation.label_directory import LabelDirectory

_MAX_BRUSH_DIAMETER = 1000
_MAX_POINT_COUNT = 20_000
_MAX_COORDINATE = 1e7
_MAX_STROKE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Request:
    parameters: Mapping[str, str]
    upload_path: str | None

    def get_integer(self, name: str, allowed: Sequence[int]) -> int:
        return _parse_integer(name, self.parameters.get(name, ""), allowed)


def _parse_integer(name: str, text: str, allowed: Sequence[int]) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) in allowed):
        raise BadInputError(f"{name} must be in {allowed}, got {text[:20]!r}")
    return int(text)


class AnnotationServer(LocalServer):
    """Serves the annotation page for an image or a directory of images.

    Args:
        labels: The directory of label rasters. It is created if necessary.
        model: Where :meth:`save_model` writes.
        bands: The bands that the model uses, counted from 1; by default all.
    """

    page = "annotation.html"

    def __init__(
        self,
        images: FilePath,
        labels: FilePath,
        model: FilePath,
        *,
        bands: Sequence[int] | None = None,
        host: str = "127.0.0.1",
        port: int | None = None,
        job: Job | None = None,
    ) -> None:
        check_not_input(model, [images])
        check_output(model, "model")
        self._source, self._model_path, self._bands, self._job = images, model, bands, job or Job()
        self._scene: tuple[int, SceneTiles] | None = None
        # Microseconds, so that revisions still increase after a restart.
        self._revision = time.time_ns() // 1000
        self._saved_revision: int | None = None
        self._initial_revision = self._revision
        with contextlib.ExitStack() as stack, self._job.budget():
            self._directory = LabelDirectory(images, labels, self._job)
            stack.callback(self._directory.close)
            self._preview = Preview(self._directory, bands, self._job)
            stack.callback(self._preview.close)
            stack.callback(self._close_scene)
            super().__init__(host, port)
            self._resources = stack.pop_all()

    def server_close(self) -> None:
        super().server_close()
        self._resources.close()

    @property
    def has_unsaved_model(self) -> bool:
        """Whether the labels have changed since the server started or last saved the model."""
        is_labelled = any(labels.tiles for labels in self._directory.labels.values())
        return is_labelled and self._revision != (self._saved_revision or self._initial_revision)

    def save_model(self) -> list[str]:
        """Train on the label rasters as ``hexsym train`` does, and return its messages."""
        if not any(labels.tiles for labels in self._directory.labels.values()):
            raise BadInputError("no pixel is labelled; paint a stroke of each class first")
        messages: list[str] = []
        job = replace(self._job, on_note=messages.append)
        model = train(self._source, labels=self._directory.path, bands=self._bands, job=job)
        model.save(self._model_path)
        self._saved_revision = self._revision
        return messages

    def respond(
        self, path: str, parameters: Mapping[str, str], upload_path: str | None
    ) -> Response:
        method = "GET" if upload_path is None else "POST"
        if (handler := _ROUTES.get(f"{method} {path}")) is None:
            raise HttpError(HTTPStatus.NOT_FOUND, f"no endpoint for {method} {path}")
        try:
            with self._job.budget():
                result = handler(self, _Request(parameters, upload_path))
        except BadFileError as error:
            raise HttpError(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None
        return result if isinstance(result, Response) else make_json_response(result)

    def _get_project(self, _: _Request) -> JsonObject:
        out = "maps" if Path(self._source).is_dir() else "map.tif"
        command = ["hexsym", "map", self._source, "--model", self._model_path, "--out", out]
        return {
            "images": self._directory.stems,
            "model": str(self._model_path),
            "command": shlex.join(map(str, command)),
            "tile_size": TILE_SIZE,
            "draft_stride": DRAFT_STRIDE,
        }

    def _get_image(self, request: _Request) -> JsonObject:
        scene = self._open_scene(request)
        names = "width", "height", "channels"
        details = {"dtype": scene.raster.dtype.name, "top_level": scene.top_level}
        return {name: getattr(scene.raster, name) for name in names} | details

    def _get_state(self, request: _Request) -> JsonObject:
        rasters = self._directory.labels
        labels = rasters.get(self._get_image_index(request))
        return self._directory.legend.to_dict() | {
            "revision": self._revision,
            "is_model_saved": self._saved_revision == self._revision,
            "labelled_images": [index for index in rasters if rasters[index].tiles],
            "can_undo": bool(labels and labels.undo_stack),
            "can_redo": bool(labels and labels.redo_stack),
        }

    def _render_image_tile(self, request: _Request) -> Response:
        scene = self._open_scene(request)
        level, index = _get_tile_position(request, scene)
        saturation = request.get_integer("saturation", range(500)) / 1000
        pixels = scene.render(level, index, saturation)
        return _encode_png(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))

    def _render_label_tile(self, request: _Request) -> Response:
        level, index = _get_tile_position(request, self._open_scene(request))
        labels = self._directory.get_labels(self._get_image_index(request))
        return self._encode_classes(labels.read_overview(level, index))

    def _render_prediction_tile(self, request: _Request) -> Response:
        return self._encode_classes(self._predict_tile(request)[0])

    def _render_uncertainty_tile(self, request: _Request) -> Response:
        image = Image.fromarray(self._predict_tile(request)[1] >> 3)
        image.putpalette(make_colormap(32).tobytes())
        return _encode_png(image)

    def _suggest_position(self, request: _Request) -> JsonObject:
        return {"position": self._preview.suggest_position(self._get_image_index(request))}

    def _paint_stroke(self, request: _Request) -> JsonObject:
        legend = self._directory.legend
        value = request.get_integer("value", [UNLABELLED, *legend.values])
        diameter = request.get_integer("diameter", range(1, _MAX_BRUSH_DIAMETER + 1))
        stroke = Stroke(_read_points(str(request.upload_path)), diameter, value)
        self._directory.get_labels(self._get_image_index(request)).paint(stroke, legend)
        return self._record_change(request)

    def _undo_stroke(self, request: _Request) -> JsonObject:
        labels = self._directory.get_labels(self._get_image_index(request))
        labels.undo(self._directory.legend, redo=bool(request.get_integer("redo", range(2))))
        return self._record_change(request)

    def _set_class(self, request: _Request) -> JsonObject:
        parameters, values = request.parameters, self._directory.legend.values
        value = request.get_integer("value", values) if "value" in parameters else None
        self._directory.set_class(value, parameters.get("name", ""), parameters.get("colour"))
        return self._record_change(request)

    def _remove_class(self, request: _Request) -> JsonObject:
        self._directory.remove_class(request.get_integer("value", self._directory.legend.values))
        return self._record_change(request)

    def _train_model(self, request: _Request) -> JsonObject:
        return {"messages": self.save_model()} | self._get_state(request)

    def _record_change(self, request: _Request) -> JsonObject:
        self._revision += 1
        self._preview.invalidate()
        return self._get_state(request)

    def _get_image_index(self, request: _Request) -> int:
        return request.get_integer("image", range(len(self._directory.images)))

    def _open_scene(self, request: _Request) -> SceneTiles:
        """Return the tiles of the requested image and any ``bands``. Only one scene is open."""
        image_index = self._get_image_index(request)
        if not self._scene or self._scene[0] != image_index:
            self._close_scene()
            raster = open_raster(self._directory.images[image_index])
            self._scene = image_index, SceneTiles(raster, _get_default_bands(raster))
        scene = self._scene[1]
        if text := request.parameters.get("bands"):
            allowed = range(1, scene.raster.channels + 1)
            bands = [_parse_integer("bands", part, allowed) - 1 for part in text.split(",", 2)]
            if len(bands) == 2:
                raise BadInputError(f"bands takes 1 or 3 numbers, got {text!r}")
            if bands != scene.bands:
                scene.close()
                self._scene = image_index, SceneTiles(scene.raster, bands)
        return self._scene[1]

    def _close_scene(self) -> None:
        if self._scene:
            self._scene[1].raster.close()
            self._scene[1].close()
        self._scene = None

    def _predict_tile(self, request: _Request) -> NDArray[np.uint8]:
        scene = self._open_scene(request)
        request.get_integer("level", [0])
        _, index = _get_tile_position(request, scene)
        image_index, stride = (
            self._get_image_index(request),
            request.get_integer("stride", [1, DRAFT_STRIDE]),
        )
        return self._preview.predict_tile(image_index, scene.raster, index, stride)

    def _encode_classes(self, values: NDArray[np.uint8]) -> Response:
        legend, palette = self._directory.legend, np.zeros((256, 3), np.uint8)
        palette[list(legend.values)] = legend.rgb
        image = Image.fromarray(values)
        image.putpalette(palette.tobytes())
        return _encode_png(image, transparency=UNLABELLED)


def _get_default_bands(raster: Raster) -> list[int]:
    return [0, 1, 2] if raster.channels >= 3 else [0]


def _get_tile_position(request: _Request, scene: SceneTiles) -> tuple[int, TileIndex]:
    level = request.get_integer("level", range(scene.top_level + 1))
    row = request.get_integer("row", range(-(-scene.raster.height // (TILE_SIZE << level))))
    column = request.get_integer("column", range(-(-scene.raster.width // (TILE_SIZE << level))))
    return level, (row, column)


def _read_points(path: str) -> NDArray[np.float64]:
    with (
        open(path, "rb") as file,
        contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError),
    ):
        points = np.array(json.loads(file.read(_MAX_STROKE_BYTES)), np.float64)
        is_polyline = points.shape[1:] == (2,) and len(points) <= _MAX_POINT_COUNT
        if is_polyline and (abs(points) < _MAX_COORDINATE).all():
            return points
    raise BadInputError(f"expected a JSON list of 1 to {_MAX_POINT_COUNT:,} points as [x, y]")


def _encode_png(image: Image.Image, **options: Any) -> Response:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1, **options)
    return Response(buffer.getvalue(), "image/png")


_ROUTES: dict[str, Callable[[AnnotationServer, _Request], JsonObject | Response]] = {
    "GET /api/project": AnnotationServer._get_project,
    "GET /api/image": AnnotationServer._get_image,
    "GET /api/state": AnnotationServer._get_state,
    "GET /api/suggestion": AnnotationServer._suggest_position,
    "GET /api/tiles/image": AnnotationServer._render_image_tile,
    "GET /api/tiles/labels": AnnotationServer._render_label_tile,
    "GET /api/tiles/prediction": AnnotationServer._render_prediction_tile,
    "GET /api/tiles/uncertainty": AnnotationServer._render_uncertainty_tile,
    "POST /api/stroke": AnnotationServer._paint_stroke,
    "POST /api/undo": AnnotationServer._undo_stroke,
    "POST /api/class": AnnotationServer._set_class,
    "POST /api/remove-class": AnnotationServer._remove_class,
    "POST /api/model": AnnotationServer._train_model,
}
