"""Anomaly detection on new frames: exactly one result for each, whether or not it is usable."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.model import Model, resolve_model
from hexsym.features.descriptor import Descriptor
from hexsym.features.tiling import apply_to_each, check_size
from hexsym.images.frames import Frame, adapt_job_to_source, get_stream_fields, iterate_frames
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source
from hexsym.images.writer import Grid
from hexsym.inspection.anomaly_map import Flaw, diffuse_scores, segment_defects
from hexsym.inspection.camera_faults import CameraFault, measure_frame
from hexsym.inspection.defects import describe_defect, measure_defect
from hexsym.inspection.model import Inspector
from hexsym.inspection.settings import LineSettings, open_frame
from hexsym.runtime.errors import BadFileError, BadInputError, OverBudgetError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import release_caches
from hexsym.runtime.paths import FilePath

UNUSABLE_SCORE = 1000.0
"""The score of a frame with an error. It is finite, so that ``score > 1`` also holds in JSON."""


@dataclass(frozen=True, eq=False)
class Inspection:
    """The anomaly detection result for one frame, or for the worst page of a multi-page file.

    Attributes:
        path: The image's path or URL, or ``"<array>"``.
        score: Above 1 exactly if the frame is rejected. Without a fault, the maximum of ``heat``.
        flaws: The defects, highest score first. Empty if there is an error or a camera fault.
        heat: Anomaly map (rows, columns), in units of the threshold.
        flawed_cells: Mask of the cells that belong to defects.
        grid: Position of the cells in the image. The last ones may extend past its border.
        error: Why the frame could not be read, or None. Its size is then 0 x 0.
        camera_fault: How the frame differs from the training frames as a whole, or None.
        unit: "mm" or "px", of the defects' lengths and (squared) areas.
        id: The 0-based position among the results of a run.
        frame: The 0-based frame of a video or live stream, or page of a multi-page file.
        timestamp: Seconds from the start of a video, or the Unix time of a live frame's arrival.
        dropped: For a live stream, the number of frames so far that were skipped as stale.
        pages: For a multi-page file, :meth:`to_dict` of every page, without its path and id.
    """

    path: str
    score: float
    flaws: tuple[Flaw, ...]
    width: int
    height: int
    heat: Floats = field(repr=False)
    flawed_cells: NDArray[np.bool_] = field(repr=False)
    grid: Grid = field(repr=False)
    error: str | None = None
    camera_fault: CameraFault | None = None
    unit: str = "px"
    id: int = 0
    frame: int | None = None
    timestamp: float | None = None
    dropped: int | None = None
    pages: tuple[dict[str, Any], ...] = field(default=(), repr=False)

    @classmethod
    def from_error(cls, error: BadFileError) -> Self:
        """Return the result for a frame that cannot be inspected."""
        heat, grid = np.zeros((0, 0), np.float32), Grid((0, 0))
        return cls(error.path, UNUSABLE_SCORE, (), 0, 0, heat, heat > 0, grid, error.cause)

    @property
    def flawed(self) -> bool:
        """Whether the frame is rejected: for a defect, a camera fault or an error."""
        return self.score > 1

    @property
    def status(self) -> str:
        """The outcome: "good", "flawed" (by a defect), "fault" (of the camera) or "error"."""
        if self.error or self.camera_fault:
            return "error" if self.error else "fault"
        return "flawed" if self.flawed else "good"

    @property
    def page(self) -> int:
        """The page of the file that the result describes."""
        return (self.frame or 0) if self.pages else 0

    def mask(self, rows: slice = slice(None)) -> NDArray[np.bool_]:
        """Return the defects' pixel mask (height, width), or the given ``rows`` of it."""
        cell_height, cell_width = self.grid.stride
        cells = self.flawed_cells[np.arange(self.height)[rows] // cell_height]
        return np.asarray(cells.repeat(cell_width, axis=1)[:, : self.width])

    def format_details(self) -> list[str]:
        """Return a line of text for the error, for the camera fault, or for each defect."""
        if fault := self.camera_fault:
            return [f"{fault.cause}: {fault.message}"]
        lines, digits = [self.error] if self.error else [], 2 * (self.unit == "mm")
        for defect in self.flaws:
            area = f"{defect.area:.{digits}f} {'mm²' if digits else 'px'}"
            lines.append(
                f"{defect.type or 'defect'} at {','.join(map(str, defect.box))} "
                f"({area}, {defect.length:.{digits}f} {self.unit} long)"
            )
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``inspect --json`` prints."""
        row = {"id": self.id, "path": self.path} | get_stream_fields(self)
        row |= {"flawed": self.flawed, "status": self.status, "score": self.score}
        row["flaws"] = [
            {"box": list(defect.box), "score": defect.score}
            | {"area": defect.area, "length": defect.length, "unit": self.unit}
            | ({"type": defect.type} if defect.type else {})
            for defect in self.flaws
        ]
        if fault := self.camera_fault:
            row["camera_fault"] = {"cause": fault.cause, "message": fault.message}
        optional = {"error": self.error, "pages": list(self.pages)}
        return row | {name: value for name, value in optional.items() if value}


@dataclass(frozen=True)
class Pipeline:
    """The stages from a frame to its result: checks, anomaly map, ROI, threshold, measurement."""

    inspector: Inspector
    descriptor: Descriptor
    settings: LineSettings
    threshold: float

    @classmethod
    def load(
        cls,
        model: Model | FilePath,
        job: Job,
        false_alarms: float | None = None,
        pixel_size: float | None = None,
        min_area: float | None = None,
    ) -> Self:
        """Load the pipeline of ``model``. The options are those of :func:`inspect`."""
        is_path, model = not isinstance(model, Model), resolve_model(model)
        inspector = Inspector.from_model(model)
        settings = LineSettings.from_model(model).override_units(pixel_size, min_area)
        if false_alarms is None:
            threshold = settings.threshold or inspector.compute_threshold(model.false_alarms)
        else:
            threshold = inspector.compute_threshold(false_alarms)
            inspector.check_calibration(false_alarms, job)
        pipeline = cls(inspector, model.descriptor, settings, threshold)
        del model
        if is_path:
            release_caches()  # Most of the file is for classifying and for updates.
        return pipeline

    def inspect_frames(
        self, frames: Iterable[Frame], job: Job
    ) -> Iterator[tuple[Frame, Inspection]]:
        """Yield each frame with its result, in order. Errors also go to ``job.on_problem``."""
        results = job.map(
            partial(apply_to_each, self.inspect_frame),
            frames,
            task="Inspecting",
            on_error=lambda _, error: Inspection.from_error(error),
        )
        for index, (frame, result) in enumerate(results):
            if result.error and job.on_problem:
                job.problem(BadFileError(frame.path, result.error))
            fields = {"path": frame.path} if result.pages else frame.get_result_fields()
            yield frame, replace(result, id=index, **fields)

    def inspect_frame(self, frame: Frame) -> Inspection:
        """Return the result for the worst page; raise ``BadFileError`` if the first is unusable."""
        if frame.error:
            raise frame.error
        worst, last_page = self._inspect_page(frame, 0)
        if not last_page:
            return worst
        worst = result = replace(worst, frame=0)
        rows = [result.to_dict()]
        for page in range(1, last_page + 1):
            try:
                result = replace(self._inspect_page(frame, page)[0], frame=page)
            except OverBudgetError:
                raise  # The job retries with its whole budget.
            except BadFileError as error:
                result = replace(Inspection.from_error(error), frame=page)
            rows.append(result.to_dict())
            worst = max(worst, result, key=lambda candidate: candidate.score)
        pages = ({k: v for k, v in row.items() if k not in ("id", "path")} for row in rows)
        return replace(worst, pages=tuple(pages))

    def _inspect_page(self, frame: Frame, page: int) -> tuple[Inspection, int]:
        """Return the result for one page, and the index of the file's last page."""
        try:
            with open_frame(frame.image, self.descriptor.pixels, frame.path, page) as rasters:
                return self._inspect_raster(*rasters), rasters[0].unread_pages
        except BadInputError as error:  # Such as the None that a camera returns after a timeout.
            raise BadFileError(frame.path, str(error)) from None

    def _inspect_raster(self, original: Raster, raster: Raster) -> Inspection:
        check_size(raster)
        settings, cell_size = self.settings, self.inspector.reader.cell_size
        if self.inspector.reader.masks_no_data and raster.dtype == original.dtype:
            raster = original
        fault = self._find_camera_fault(raster)
        raw_scores, novelty = self.inspector.compute_anomaly_map(raster)
        if not np.isfinite(raw_scores).all():
            raise BadFileError(raster.name, "its anomaly scores are not finite")
        scores = raw_scores / self.threshold
        defects, mask = ((), scores > np.inf) if fault else self._find_defects(raster, scores)
        score = max(float(scores.max()), fault.severity if fault else -np.inf)
        heat = diffuse_scores(scores, novelty, self.threshold)
        grid = Grid(scores.shape, (cell_size, cell_size), geotags=original.geotags)
        size, unit = (raster.width, raster.height), "mm" if settings.pixel_size else "px"
        return Inspection(raster.name, score, defects, *size, heat, mask, grid, None, fault, unit)

    def _find_camera_fault(self, raster: Raster) -> CameraFault | None:
        limits, roi = self.settings.frame_limits, self.inspector.roi
        if roi and (raster.width, raster.height) != (roi.width, roi.height):
            size = f"{raster.width} x {raster.height} pixels"
            return CameraFault("size", f"the frame is {size}; expected {roi.width} x {roi.height}")
        if limits is None:
            return None
        return limits.find_fault(measure_frame(raster, self.descriptor.pixels, limits.box))

    def _find_defects(
        self, raster: Raster, scores: Floats
    ) -> tuple[tuple[Flaw, ...], NDArray[np.bool_]]:
        """Return the defects and their cell mask. Ignored ones are lowered to 1 in ``scores``."""
        settings, cell_size = self.settings, self.inspector.reader.cell_size
        candidates, labels = segment_defects(scores, cell_size, raster.width, raster.height)
        classifier, scale, defects = settings.defect_classifier, settings.pixel_size or 1, []
        # From top to bottom, so that a streamed image is not decoded again for each defect.
        for label, defect in sorted(enumerate(candidates, 1), key=lambda item: item[1].box.y):
            box = defect.box
            window = np.s_[
                box.y // cell_size : -(-box.bottom // cell_size),
                box.x // cell_size : -(-box.right // cell_size),
            ]
            cells = labels[window] == label
            area, length = measure_defect(raster, box, cells, cell_size)
            if area < settings.min_pixel_count:
                labels[window][cells] = 0
                continue
            defect = replace(
                defect, area=round(area * scale**2, 6), length=round(length * scale, 3)
            )
            if classifier and len(set(classifier.labels)) > 1:
                defect_scores = np.where(labels == label, scores, -np.inf)
                row = describe_defect(self.descriptor, raster, defect_scores, cell_size)
                defect = replace(defect, type=classifier.predict_type(row))
            defects.append(defect)
        if len(defects) < len(candidates):
            np.minimum(scores, 1, out=scores, where=labels == 0)
        return tuple(sorted(defects, key=lambda defect: -defect.score)), labels > 0


def inspect(
    images: Source | Iterable[Source],
    model: Model | FilePath,
    *,
    false_alarms: float | None = None,
    pixel_size: float | None = None,
    min_area: float | None = None,
    job: Job | None = None,
) -> Iterator[Inspection]:
    """Yield one result for each frame of ``images``, lazily, in order and in bounded memory.

    An unusable frame raises nothing: its result has ``error``, and is ``flawed``. With one worker,
    each result is yielded before the next frame is requested.

    Args:
        images: An image, a directory, a video, a stream's URL, a V4L2 device, or an iterable of
            those. A 2-D or 3-D array is one image, and a 4-D array is a stack.
        model: A model that was trained on a single class, of normal images.
        false_alarms: Target false positive rate per frame. By default, the model's threshold.
        pixel_size: The side of a pixel in millimetres; by default the model's.
        min_area: Ignore smaller defects: in mm² if the pixel size is known, otherwise in pixels.
    """
    job = adapt_job_to_source(images, job or Job())
    pipeline = Pipeline.load(model, job, false_alarms, pixel_size, min_area)
    return (result for _, result in pipeline.inspect_frames(iterate_frames(images, job), job))
