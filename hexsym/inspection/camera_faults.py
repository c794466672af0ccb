"""Camera faults: frames that differ from the training frames as a whole, and the cause."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.pixel_format import PixelFormat
from hexsym.images.box import Box
from hexsym.images.raster import Raster
from hexsym.images.resizing import Floats, average_blocks
from hexsym.runtime.serialization import stored_keys

type Statistics = NDArray[np.float64]

_CHECKS = (
    # The cause, the statistic, and the minimum factor by which it may fall and rise.
    ("size", "width", 1.5, 1.5),
    ("size", "height", 1.5, 1.5),
    ("exposure", "mean brightness", 1.4, 1.4),
    ("exposure", "the clipped area", math.inf, 3),
    ("grey", "colour saturation", 3, math.inf),
    ("noise", "pixel noise", math.inf, 1.5),
    ("focus", "horizontal sharpness", 1.45, math.inf),
    ("focus", "vertical sharpness", 1.45, math.inf),
)
"""In order of precedence, since a dark frame also lacks colour and detail."""
_SIZE, _RANGES, _COLOUR = slice(2), slice(len(_CHECKS)), slice(len(_CHECKS), None)
_MIN_MARGINS = np.log([check[2:] for check in _CHECKS]).T
_RANGE_MARGIN = 0.5
"""Limits extend the range of the training frames by at least this fraction of it."""
_SMALL_SAMPLE_COUNT = 8
"""Margins are multiplied by 1 + this / the frame count, since few frames understate the range."""
_OUTLIER_FRACTION = 0.03
"""At either end, this fraction of the frames count only if they are near the others."""
_MAX_ACCEPTED_EXCESS = 3
"""An update extends the limits to a frame that is at most this factor beyond them."""
_MIN_COLOUR_DISTANCE, _PERMUTED_DISTANCE_RATIO = 0.05, 1 / 3
_STRIP_HEIGHT, _STRIP_COUNT = 32, 8
_QUANTISATION_STEP = 1 / 255


@dataclass(frozen=True)
class CameraFault:
    """Why a frame cannot be compared with the training frames.

    Attributes:
        cause: "size", "exposure", "grey", "channel order", "noise" or "focus".
        message: The measurement that is out of range.
        severity: The factor by which the measurement is beyond its limit; above 1.
    """

    cause: str
    message: str
    severity: float = 2.0


def measure_frame(
    raster: Raster, pixels: PixelFormat, region: Sequence[int] | None = None
) -> Statistics:
    """Return the logarithms of the statistics in ``_CHECKS``, followed by a colour signature.

    They are estimated from up to eight horizontal strips of ``region``. The signature has each
    channel's mean and the mean difference of the other two, relative to the brightness.
    """
    adapted = pixels.adapt_to_raster(raster)
    gain = np.ptp(adapted.value_range) / np.ptp(pixels.value_range)
    # Adapting the range to a frame would hide its exposure, so only another unit justifies it.
    if pixels.has_offset or not pixels.matches_dtype(raster.dtype) or not 0.01 < gain < 100:
        pixels = adapted
    is_inside = region and region[0] < raster.width and region[1] < raster.height
    box = raster.clip(Box(*region) if region and is_inside else None)
    height = min(_STRIP_HEIGHT, box.height)
    tops = np.linspace(box.y, box.bottom - height, 2 * min(box.height // height, _STRIP_COUNT) + 1)
    strips = [raster.read(Box(box.x, int(y), box.width, height)).pixels for y in tops[1::2]]
    planes = pixels.planes(np.stack(strips)).swapaxes(0, 1)
    grey = planes.mean(axis=0)
    brightness = float(grey.mean()) + _QUANTISATION_STEP
    signature = np.zeros((2, 3))
    if len(planes) == 3:
        colours = planes[:, :, ::2, ::4].reshape(3, -1)
        differences = np.abs(colours[[1, 2, 0]] - colours[[2, 0, 1]])
        signature[:] = colours.mean(axis=1), differences.mean(axis=1)
    saturation = (signature[1].mean() + _QUANTISATION_STEP) / brightness
    # Second differences along both axes cancel most texture, and the median ignores edges.
    residuals = np.abs(np.diff(np.diff(grey, 2, axis=1)[:, ::4], 2, axis=2))
    noise = np.median(residuals[..., ::2]) / 6 + _QUANTISATION_STEP
    # Halving the resolution makes sharpness less sensitive to noise and to compression.
    halved = average_blocks(grey, 2, axis=1)
    sharpness = [_compute_rms(np.diff(halved, 2, axis)) / brightness for axis in (2, 1)]
    clipped_area = (grey > 0.98).mean() + 0.05
    values = raster.width, raster.height, brightness, clipped_area, saturation, noise, *sharpness
    return np.append(np.log(np.array(values, float).clip(min=1e-3)), signature / brightness)


def _compute_rms(values: Floats) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def _compute_limits(values: Statistics, trim_count: int) -> Statistics:
    """Return the range of ``values`` without ``trim_count`` at either end, plus margins."""
    low, high = np.sort(values, axis=0)[[trim_count, -1 - trim_count]]
    margins = np.maximum(_MIN_MARGINS, _RANGE_MARGIN * (high - low))
    margins *= 1 + _SMALL_SAMPLE_COUNT / len(values)
    margins[:, _SIZE] *= (low != high)[_SIZE]  # A constant width or height must match exactly.
    return np.array([low - margins[0], high + margins[1]])


@stored_keys(limits="limits", medians="medians", colours="colours", box="box")
@dataclass(frozen=True, eq=False)
class FrameLimits:
    """The accepted range of each statistic of :func:`measure_frame`.

    Attributes:
        limits: (2, statistics), the lower and upper limits.
        medians: (statistics,) of the training frames.
        colours: (frames, 6), their colour signatures.
        box: The measured region of each frame as x, y, width and height; None for all of it.
    """

    limits: Statistics
    medians: Statistics
    colours: Statistics
    box: Sequence[int] | None = None

    @classmethod
    def fit(cls, statistics: Statistics, box: Sequence[int] | None = None) -> Self:
        """Estimate the limits from ``statistics`` (frames, values), which may include outliers."""
        values = statistics[:, _RANGES]
        trim_count = math.ceil(_OUTLIER_FRACTION * len(values)) if len(values) > 4 else 0
        low, high = _compute_limits(values, trim_count)
        is_inlier = ((low <= values) & (values <= high)).all(axis=1)
        inliers = statistics[is_inlier] if is_inlier.any() else statistics
        values, colours = inliers[:, _RANGES], inliers[:, _COLOUR]
        return cls(_compute_limits(values, 0), np.median(values, axis=0), colours, box)

    @property
    def median_size(self) -> tuple[int, int]:
        """The (width, height) of a typical training frame."""
        return round(math.exp(self.medians[0])), round(math.exp(self.medians[1]))

    def extend(self, statistics: Statistics) -> Self:
        """Return limits that also accept these normal frames, except for gross outliers."""
        limits, colours = self.limits.copy(), [self.colours]
        for row in statistics:
            fault = self.find_fault(row)
            if fault and (fault.cause == "size" or fault.severity <= _MAX_ACCEPTED_EXCESS):
                margins = np.where(np.arange(len(_CHECKS)) < 2, 0, _MIN_MARGINS / 2)
                limits[0] = np.minimum(limits[0], row[_RANGES] - margins[0])
                limits[1] = np.maximum(limits[1], row[_RANGES] + margins[1])
                colours.append(row[None, _COLOUR])
        return replace(self, limits=limits, colours=np.concatenate(colours))

    def find_fault(self, statistics: Statistics) -> CameraFault | None:
        """Return the first check that a frame with these ``statistics`` fails, or None."""
        values = statistics[_RANGES]
        excesses = np.maximum(self.limits[0] - values, values - self.limits[1])
        for (cause, name, *_), excess, value, median in zip(
            _CHECKS, excesses, values, self.medians, strict=True
        ):
            if excess <= 1e-9:
                continue
            if cause == "size":
                actual, expected = (
                    "{:.0f} x {:.0f}".format(*np.exp(row[_SIZE])) for row in (values, self.medians)
                )
                return CameraFault(cause, f"the frame is {actual} pixels; expected {expected}")
            message = f"{name} is {math.exp(value - median):.0%} of the training median"
            return CameraFault(cause, message, math.exp(excess))
        return self._check_channel_order(statistics[_COLOUR].reshape(2, 3))

    def _check_channel_order(self, signature: Statistics) -> CameraFault | None:
        """Return a fault if permuting the channels brings the colours much closer to training."""
        distances = {
            order: np.linalg.norm(self.colours - signature[:, order].ravel(), axis=1).min()
            for order in itertools.permutations(range(3))
        }
        order, distance = min(distances, key=distances.__getitem__), distances[0, 1, 2]
        if (
            distance < _MIN_COLOUR_DISTANCE
            or distances[order] > _PERMUTED_DISTANCE_RATIO * distance
        ):
            return None
        names = "".join("RGB"[order.index(channel)] for channel in range(3))
        return CameraFault("channel order", f"the channels appear to be {names}; expected RGB")
