"""What a model stores for a production line: frame limits, units, threshold, defect types."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from hexsym.classification.model import Model
from hexsym.features.descriptor import Descriptor
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.tiling import apply_to_each
from hexsym.images.raster import Raster, open_raster
from hexsym.images.resizing import Floats
from hexsym.images.source import Source, get_source_paths
from hexsym.images.value_range import STANDARD_WHITE_LEVELS, scale_to_uint8
from hexsym.inspection.camera_faults import FrameLimits, Statistics, measure_frame
from hexsym.inspection.defects import DefectClassifier, describe_defect
from hexsym.inspection.masks import read_mask
from hexsym.inspection.model import INSPECTION_SECTION, Inspector
from hexsym.inspection.roi import RegionOfInterest
from hexsym.learning.distances import subsample_indices
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import buffers, require_memory
from hexsym.runtime.serialization import from_record, stored_keys, to_record

_SECTION = "line"
_MAX_FRAME_COUNT = 200


@stored_keys(
    frame_limits="frame_limits",
    defect_classifier="defect_types",
    pixel_size="pixel_size",
    min_pixel_count="min_pixel_count",
    threshold="threshold",
)
@dataclass(frozen=True, eq=False)
class LineSettings:
    """The model's section "line". A model of format 2 has the defaults.

    Attributes:
        pixel_size: The side of a pixel in millimetres.
        min_pixel_count: Defects of fewer pixels are ignored.
        threshold: A raw score that was chosen from a test, and replaces the calibrated threshold.
    """

    frame_limits: FrameLimits | None = None
    defect_classifier: DefectClassifier | None = None
    pixel_size: float | None = None
    min_pixel_count: float = 0
    threshold: float | None = None

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the settings of ``model``; raise ``BadInputError`` if they are corrupt."""
        record = {k: v for k, v in model.sections.get(_SECTION, {}).items() if k != "summary"}
        classes: dict[str, type[Any]]
        classes = {"frame_limits": FrameLimits, "defect_types": DefectClassifier}
        try:
            parts = {
                k: from_record(part, record[k]) for k, part in classes.items() if record.get(k)
            }
            return from_record(cls, record | parts)
        except (KeyError, TypeError) as error:
            raise BadInputError(f"the model's line settings are corrupt ({error!r})") from error

    def store(self, model: Model) -> Model:
        """Return a copy of ``model`` with these settings."""
        classifier = self.defect_classifier
        summary = {
            "camera_checks": self.frame_limits is not None,
            "pixel_size": self.pixel_size,
            "min_area": self.min_pixel_count * (self.pixel_size or 1) ** 2,
            "chosen_threshold": self.threshold is not None,
            "defect_types": sorted(set(classifier.labels)) if classifier else [],
        }
        section = to_record(self) | {"summary": summary}
        return replace(model, sections={**model.sections, _SECTION: section})

    def override_units(self, pixel_size: float | None, min_area: float | None) -> Self:
        """Replace those that are not None. ``min_area`` is in mm² if a pixel size is known."""
        if pixel_size is not None and not 0 < pixel_size < math.inf:
            raise BadInputError(f"expected a positive pixel size in mm, got {pixel_size}")
        if min_area is not None and not 0 <= min_area < math.inf:
            raise BadInputError(f"expected a minimum area of 0 or more, got {min_area}")
        pixel_size = float(pixel_size) if pixel_size else self.pixel_size
        count = self.min_pixel_count if min_area is None else min_area / (pixel_size or 1) ** 2
        return replace(self, pixel_size=pixel_size, min_pixel_count=float(count))


@contextlib.contextmanager
def open_frame(
    source: Source, pixels: PixelFormat, name: str | None = None, page: int = 0
) -> Iterator[tuple[Raster, Raster]]:
    """Yield the raster of ``source``, and one of the same pixels that is cheap to read repeatedly.

    The second is decoded into memory if it is small, and then has no no-data mask. It has 8 bits
    if the model has, so that the same image gets the same result in any dtype.
    """
    with open_raster(source, name=name, page=page) as raster:
        pixels.prepare_raster(raster)
        shape = raster.height, raster.width, raster.channels
        if pixels.dtype == "uint8" and raster.dtype != np.uint8:
            require_memory(2 * math.prod(shape), raster.name, "convert it to 8 bits")
            array, value_range = np.empty(shape, np.uint8), _infer_full_range(raster)
            for band in raster.bands():
                array[band.box.slices] = scale_to_uint8(band.pixels, value_range)
        elif math.prod(shape) * raster.dtype.itemsize <= buffers.resident_bytes // 3:
            array = raster.read().pixels
        else:
            yield raster, raster
            return
        with open_raster(array, name=raster.name) as decoded:
            yield raster, decoded


def _infer_full_range(raster: Raster) -> tuple[float, float]:
    """Return the range of the frame's bit depth. Stretching it would hide a dark frame."""
    low, high = raster.survey.extremes.min(), raster.survey.extremes.max()
    if raster.dtype == np.uint16 and high > 0:
        for gain in 257, 256:  # 8 bits that were widened to 16.
            if not any((band.pixels % gain).any() for band in raster.bands()):
                return 0, 255 * gain
    # Resampling can leave floats slightly outside their range.
    white = next((level for level in STANDARD_WHITE_LEVELS if high <= 1.1 * level), None)
    return (0, white) if white and low >= -0.1 * white else raster.value_range


@dataclass(frozen=True, kw_only=True)
class LineOptions:
    """The options of :func:`hexsym.train` for a production line."""

    roi: Source | None = None
    pixel_size: float | None = None
    min_area: float | None = None

    def __post_init__(self) -> None:
        LineSettings().override_units(self.pixel_size, self.min_area)  # Fail before training.

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())


def fit_line_settings(
    model: Model,
    is_update: bool,
    images: Sequence[Source],
    examples: Sequence[Any],
    example_root: object,
    options: LineOptions,
    job: Job,
) -> Model:
    """Return ``model`` with settings that are fitted to, or updated by, its training images.

    Args:
        images: The normal images.
        examples: The anomalous images, each with a ``source`` and a ``mask``.
        example_root: Their directory, if any. Its subdirectories are the defect types.
    """
    if INSPECTION_SECTION not in model.sections:
        if options:
            raise BadInputError("--roi, --pixel-size and --min-area need a model that can inspect")
        return model
    inspector, pixels = Inspector.from_model(model), model.descriptor.pixels
    settings = LineSettings.from_model(model).override_units(options.pixel_size, options.min_area)
    quiet_job = replace(job, on_problem=lambda _: None)  # Training has reported the bad files.
    if settings.threshold is not None and (images or examples):
        job.note("The update changed the scores, so the saved threshold was removed; test again.")
        settings = replace(settings, threshold=None)
    if images and (settings.frame_limits or not is_update):
        limits = _fit_limits(settings.frame_limits, inspector.roi, pixels, images, quiet_job)
        settings = replace(settings, frame_limits=limits)
    describe = partial(apply_to_each, partial(_describe_example, model.descriptor, inspector))
    typed = (example for example in examples if _get_defect_type(example.source, example_root))
    if described := list(quiet_job.map(describe, typed, task="Learning defect types")):
        labels = [_get_defect_type(example.source, example_root) for example, _ in described]
        rows, known = np.array([row for _, row in described]), settings.defect_classifier
        classifier = known.add_examples(labels, rows) if known else DefectClassifier(labels, rows)
        settings = replace(settings, defect_classifier=classifier)
    return settings.store(model)


def replace_roi(model: Model, mask: Source) -> Model:
    """Return a trained ``model`` with another region of interest, and its old calibration."""
    cell_size = Inspector.from_model(model).reader.cell_size
    limits = LineSettings.from_model(model).frame_limits
    roi = RegionOfInterest.read(mask, cell_size, limits.median_size if limits else None)
    section = model.sections[INSPECTION_SECTION] | {"roi": to_record(roi)}
    section["summary"] = section["summary"] | {"roi": list(roi.box)}
    return replace(model, sections={**model.sections, INSPECTION_SECTION: section})


def _fit_limits(
    limits: FrameLimits | None,
    roi: RegionOfInterest | None,
    pixels: PixelFormat,
    images: Sequence[Source],
    job: Job,
) -> FrameLimits:
    """Fit limits to the ROI's bounding box in ``images``, or extend the existing limits."""
    box = limits.box if limits else list(roi.box) if roi else None
    measure = partial(apply_to_each, partial(_measure_image, pixels, box))
    sample = (images[n] for n in subsample_indices(len(images), _MAX_FRAME_COUNT).tolist())
    rows = np.array([row for _, row in job.map(measure, sample, task="Measuring")])
    if limits is None:
        return FrameLimits.fit(rows, box)
    limits = limits.extend(rows)
    if causes := [fault.cause for row in rows if (fault := limits.find_fault(row))]:
        names = ", ".join(sorted(set(causes)))
        job.note(f"New normal images that remain camera faults ({names}): {len(causes):,}.")
    return limits


def _measure_image(pixels: PixelFormat, box: Sequence[int] | None, image: Source) -> Statistics:
    with open_frame(image, pixels) as (_, raster):
        return measure_frame(raster, pixels, box)


def _get_defect_type(image: Source, root: object) -> str:
    """Return the name of the image's directory, or "" unless that is below ``root``."""
    if not isinstance(root, str | os.PathLike) or not (paths := get_source_paths(image)):
        return ""
    parent = Path(paths[0]).parent
    return parent.name if os.path.isdir(root) and not parent.samefile(root) else ""


def _describe_example(descriptor: Descriptor, inspector: Inspector, example: Any) -> Floats:
    """Describe the highest-scoring cell inside the example's mask, as inference would."""
    with open_frame(example.source, descriptor.pixels) as (_, raster):
        scores, cell_size = inspector.compute_anomaly_map(raster)[0], inspector.reader.cell_size
        if (
            example.mask is not None
            and (inside := read_mask(example.mask, raster, cell_size)).any()
        ):
            scores = np.where(inside > 0, scores, -np.inf)
        return describe_defect(descriptor, raster, scores, cell_size)
