"""A model's pixel format: the bands that it expects, and how their values are normalised."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.value_range import STANDARD_WHITE_LEVELS, ValueRange, normalise
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.serialization import stored_keys

if TYPE_CHECKING:
    from hexsym.images.raster import Raster


LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_MAX_ILLUMINATION_RATIO, _MAX_SEASONAL_RATIO = 2, 8
"""Plausible brightness change from training, for up to three bands and for multispectral scenes."""
_RANGE_TOLERANCE = 0.2
"""Fraction of its span by which an image may exceed the value range without being shifted."""
_MAX_OFFSET_SPANS = 2
"""A tile's mean is clipped to this many spans from the middle of the value range."""


@stored_keys(
    channels="channels",
    bands="bands",
    value_range="value_range",
    dtype="dtype",
    gains="gains",
    brightness_range="levels",
    has_offset="relative",
    legacy_reading="plain_reading",
)
@dataclass(frozen=True)
class PixelFormat:
    """The pixel format of a model's training images.

    Attributes:
        channels: Number of bands. Greyscale and 8-bit RGB images are converted to each other.
        bands: 1-based numbers of the bands that are used; None for all.
        value_range: Black and white levels.
        dtype: Name of the dtype to which ``value_range`` applies.
        gains: A factor for each used band, which equalises bands in different units.
        brightness_range: Lowest and highest typical value of high-bit-depth training images.
        has_offset: Whether zero is arbitrary, as for temperatures.
        legacy_reading: Whether images are read as for format 1 models: only the first of channels
            stored as pages, and with all transparent pixels as no-data.
    """

    channels: int = 1
    bands: tuple[int, ...] | None = None
    value_range: ValueRange = (0.0, 255.0)
    dtype: str = "uint8"
    gains: tuple[float, ...] | None = None
    brightness_range: tuple[float, float] | None = None
    has_offset: bool = False
    legacy_reading: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if self.bands is None:
            return
        bands, count = list(self.bands), self.channels
        if not (0 < len(set(bands)) == len(bands) and all(1 <= band <= count for band in bands)):
            raise BadInputError(f"expected distinct bands from 1 to {count}, got {bands}")

    @property
    def band_count(self) -> int:
        """The number of bands that are used."""
        return len(self.bands) if self.bands else self.channels

    def accepts_channels(self, channels: int) -> bool:
        """Return whether :meth:`planes` can convert pixels with this many ``channels``."""
        return channels == self.channels or ({self.channels, channels} == {1, 3} and not self.bands)

    def matches_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Return whether ``value_range`` applies to ``dtype``. All float types are equivalent."""
        expected = np.dtype(self.dtype)
        is_same_depth = expected.kind == "f" or dtype.itemsize == expected.itemsize
        return dtype.kind == expected.kind and is_same_depth

    def prepare_raster(self, raster: Raster) -> None:
        """Configure ``raster`` to give the training bands; raise ``BadFileError`` if it cannot."""
        if not self.legacy_reading:
            raster.fill_drawing()
        elif raster.channels != self.channels:
            raster.use_plain_layout(self.channels)
        # Three high-bit-depth bands are measurements, which cannot be converted to or from grey.
        is_uint8 = (self.dtype if self.channels == 3 else raster.dtype) == "uint8"
        is_convertible = is_uint8 and self.accepts_channels(raster.channels)
        if raster.channels != self.channels and not is_convertible:
            actual, expected = (
                f"{n} band{'s' * (n != 1)}" for n in (raster.channels, self.channels)
            )
            raise BadFileError(raster.name, f"has {actual}, but the model is for {expected}")
        raster.use_bands(self.bands)

    def adapt_to_raster(self, raster: Raster) -> Self:
        """Return the format for ``raster``; raise ``BadFileError`` if its bands differ.

        An image like the training images keeps their range, so a tile has the same features alone
        and in a mosaic. The range is refitted for a different bit depth, unit or offset.
        """
        self.prepare_raster(raster)
        is_same_dtype, fitted = self.matches_dtype(raster.dtype), None
        if raster.dtype != np.uint8 and (is_same_dtype or self.brightness_range):
            fitted = self._fit_value_range(raster)
        if is_same_dtype and fitted in (None, self.value_range):
            return self
        black, white = fitted or raster.value_range
        if self.value_range[0] == 0 and not fitted:
            black = min(black, 0.0)
        return replace(self, value_range=(black, white), dtype=raster.dtype.name)

    def _fit_value_range(self, raster: Raster) -> ValueRange | None:
        """Return the range that matches a high-bit-depth image to the training images, or None."""
        band_indices = [band - 1 for band in self.bands] if self.bands else slice(None)
        extremes = raster.survey.extremes[band_indices]
        median = raster.survey.get_quantile(band_indices)
        (black, white), low, high = self.value_range, float(extremes.min()), float(extremes.max())
        tolerance = _RANGE_TOLERANCE * (high - low)
        if black == 0 and low >= -tolerance and not self.has_offset:
            # A mostly black image has a median of 0, so its maximum is used instead.
            median = median if median > 0 else high / 2
            return 0.0, self._fit_white_level(high, median) if median > 0 else white
        if not (white - black) / 64 < high - low <= (white - black) * (1 + _RANGE_TOLERANCE):
            return None
        if low >= black - tolerance and high <= white + tolerance:
            return self.value_range
        shift = low - black if low < black else high - white
        return black + shift, white + shift

    def _fit_white_level(self, maximum: float, median: float) -> float:
        """Return the white level of the bit depth at which ``median`` matches training."""
        white = self.value_range[1]
        darkest, brightest = self.brightness_range or (0, white)

        def compute_mismatch(candidate: float) -> float:
            scaled = median * white / candidate
            return max(darkest / scaled, scaled / brightest, 1)

        exceeds_white = median > white and bool(self.brightness_range)
        tolerance = _MAX_ILLUMINATION_RATIO if self.channels <= 3 else _MAX_SEASONAL_RATIO
        if compute_mismatch(white) <= tolerance and not exceeds_white:
            return white
        training_white = next((level for level in STANDARD_WHITE_LEVELS if level >= white), white)
        # 14 bits go last, since 16 bits are more likely if both match.
        levels = sorted(STANDARD_WHITE_LEVELS, key=lambda level: level == STANDARD_WHITE_LEVELS[-2])
        candidates = (white * level / training_white for level in levels if level >= maximum)
        best = min([white, *candidates], key=compute_mismatch)
        if compute_mismatch(best) > _MAX_SEASONAL_RATIO and darkest > 0:  # A different unit.
            return white * median / math.sqrt(darkest * brightest)
        return best

    def planes(
        self, tiles: NDArray[Any], valid: NDArray[np.bool_] | None = None, *, headroom: float = 1
    ) -> NDArray[np.float32]:
        """Normalise ``tiles`` (n, height, width, channels) to (n, band_count, height, width).

        Black becomes 0 and ``headroom`` times white becomes 1. Where ``valid`` (n, height, width)
        is False, pixels are filled from the tile rotated by 180°, which has the same texture, or
        else with the mean. With headroom and ``has_offset``, an offset is converted to a gain.
        """
        planes = tiles.transpose(0, 3, 1, 2)
        if self.bands:
            planes = planes[:, np.subtract(self.bands, 1)]
        black, white = self.value_range
        planes = np.ascontiguousarray(planes)
        if self.has_offset and headroom > 1:
            scaled = _convert_offset_to_gain(planes, valid, self.value_range, headroom)
        else:
            scaled = normalise(planes, (black, black + (white - black) * headroom))
        if scaled.shape[1] > self.band_count:
            scaled = np.einsum("nchw,c->nhw", scaled, LUMA)[:, None]
        elif scaled.shape[1] < self.band_count:
            scaled = scaled.repeat(self.band_count, axis=1)
        if self.gains:
            scaled *= np.array(self.gains, np.float32)[:, None, None]
        if valid is None:
            return scaled
        mask = valid[:, None]
        scaled = np.where(mask, scaled, scaled[..., ::-1, ::-1])
        mask = mask | mask[..., ::-1, ::-1]
        counts = np.maximum(mask.sum(axis=(2, 3), keepdims=True, dtype=np.float32), 1)
        return np.where(mask, scaled, (scaled * mask).sum(axis=(2, 3), keepdims=True) / counts)


def _convert_offset_to_gain(
    planes: NDArray[Any], valid: NDArray[np.bool_] | None, value_range: ValueRange, headroom: float
) -> NDArray[np.float32]:
    """Shift each tile so that its mean is one span above zero; scale it by its original mean."""
    black, white = value_range
    spans = np.subtract(planes, black, dtype=np.result_type(planes, np.float32)) / (white - black)
    mask = np.broadcast_to(True if valid is None else valid[:, None], spans.shape)
    counts = np.maximum(mask.sum(axis=(1, 2, 3), keepdims=True), 1).astype(np.float32)
    mean = spans.sum(axis=(1, 2, 3), keepdims=True, where=mask) / counts
    gain = np.exp((mean - 0.5).clip(-_MAX_OFFSET_SPANS, _MAX_OFFSET_SPANS)) / 2
    return normalise((spans - mean + 1) * gain, (0, headroom))
