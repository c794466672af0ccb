"""Photometric interpretation of samples: palettes, colour spaces, transparency and no-data."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.value_range import get_full_scale

ColourSpace = Literal["light", "cmyk", "lab"]
""""light" is any additive data: grey, RGB or measurement bands. "lab" is CIE L*a*b*."""

_FLOAT_FILL_THRESHOLD = 3e38
"""Many programs fill missing float data with the limits of float32 without declaring it."""


class Photometry(NamedTuple):
    """The conversion from stored samples to displayed pixels.

    Attributes:
        space: The colour space of the samples other than alpha.
        white: The white level, if the file declares one that differs from the dtype's maximum.
        inverted: Whether 0 is white.
        palette: (entries, 3) RGB or (entries, 4) RGBA, indexed by the first sample.
        profile: The ICC profile.
        alpha: The index of the alpha sample.
        opaque: The alpha value of opaque pixels, if not the dtype's maximum. Alpha is then binary.
        premultiplied: Whether the colours are premultiplied by alpha.
        transparent: The stored colour that is transparent (a colour key).
        background: The grey level to composite on, if transparent pixels are valid data.
        nodata: The no-data value, or one per channel.
        unused: The channels in which no-data does not invalidate a pixel.
        first_page_samples: The sample count of the first page, if channels are stored as pages.
        max_samples: The number of leading samples to return, if not all.
    """

    space: ColourSpace = "light"
    white: int | None = None
    inverted: bool = False
    palette: NDArray[np.uint8] | None = None
    profile: bytes | None = None
    alpha: int | None = None
    opaque: float | None = None
    premultiplied: bool = False
    transparent: tuple[int, ...] | None = None
    background: int | None = None
    nodata: float | tuple[float, ...] | None = None
    unused: tuple[int, ...] = ()
    first_page_samples: int | None = None
    max_samples: int | None = None

    @property
    def has_opacity(self) -> bool:
        """Whether the samples have alpha, palette alpha or a colour key."""
        has_palette_alpha = self.palette is not None and self.palette.shape[1] == 4
        return has_palette_alpha or self.alpha is not None or self.transparent is not None

    def replace_nodata(self, nodata_values: Sequence[Any]) -> Self:
        """Return a copy with ``nodata_values``: a number, None or NaN for each channel."""
        values = np.array(nodata_values, float)
        first, *others = np.unique(values).tolist()
        if others:
            return self._replace(nodata=tuple(values.tolist()))
        return self._replace(nodata=None if math.isnan(first) else first)

    def is_identity(self, dtype: np.dtype[Any]) -> bool:
        """Return whether samples of ``dtype`` need no conversion."""
        return dtype.kind != "f" and self.palette is None and self == _IDENTITY

    def render(self, samples: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        """Convert ``samples`` to pixels (height, width, channels) and opacity (height, width).

        Opacity is from 0 (no data) to 255, or None if all pixels are opaque.
        """
        if self.is_identity(samples.dtype):
            return samples, None
        if self.alpha is None:
            pixels, opacity = samples, None
        else:
            pixels, opacity = np.delete(samples, self.alpha, axis=2), samples[..., self.alpha]
        pixels, valid = pixels[..., : self.max_samples], None
        if (nodata_mask := self._find_nodata(pixels)) is not None:
            used_mask = np.delete(nodata_mask, self.unused, axis=2) if self.unused else nodata_mask
            valid = np.asarray(~used_mask.any(axis=2))
            pixels = np.where(nodata_mask | ~valid[..., None], pixels.dtype.type(0), pixels)
        if self.transparent is not None:
            opacity = (samples != self.transparent).any(axis=2)
        if self.palette is not None:
            pixels, opacity = self._apply_palette(self.palette, pixels[..., 0], opacity)
        else:
            pixels = self._convert_colours(self._scale_and_invert(pixels))
        if opacity is not None and not self._is_opaque(opacity):
            pixels, opacity = self._composite_on_white(pixels, opacity)
            if self.background is None:
                return pixels, opacity if valid is None else opacity * valid
            pixels = replace_background(pixels, opacity, self.background)
        return pixels, None if valid is None or valid.all() else valid * np.uint8(255)

    def _is_opaque(self, opacity: NDArray[Any]) -> bool:
        return bool(opacity.min() >= (self.opaque or get_full_scale(opacity.dtype)))

    def _find_nodata(self, pixels: NDArray[Any]) -> NDArray[np.bool_] | None:
        is_float = pixels.dtype.kind == "f"
        nodata_mask = ~(np.abs(pixels) < np.float32(_FLOAT_FILL_THRESHOLD)) if is_float else None
        if self.nodata is not None:
            with np.errstate(over="ignore"):
                nodata_values = np.array(self.nodata, None if nodata_mask is None else pixels.dtype)
            matches = pixels == nodata_values
            # A saturated colour matches in some bands; no-data must match in all.
            if self.nodata == 0 or (pixels.dtype == np.uint8 and not np.isnan(nodata_values).any()):
                matches = np.broadcast_to(matches.all(axis=2, keepdims=True), matches.shape)
            nodata_mask = matches if nodata_mask is None else nodata_mask | matches
        return None if nodata_mask is None or not nodata_mask.any() else nodata_mask

    def _apply_palette(
        self, palette: NDArray[np.uint8], indices: NDArray[Any], opacity: NDArray[Any] | None
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        if palette.shape[1] == 4:
            opacity = palette[:, 3].take(indices, mode="clip")
        colours = palette[None, :, :3]
        if (colours == colours[..., :1]).all():
            colours = colours[..., :1]
        return self._convert_colours(colours)[0].take(indices, axis=0, mode="clip"), opacity

    def _scale_and_invert(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if self.white is not None and pixels.dtype == np.uint8:
            levels = np.linspace(0, 255, self.white + 1).round().astype(np.uint8)
            pixels = levels.take(pixels, mode="clip")
        if not self.inverted:
            return pixels
        if pixels.dtype.kind == "i":
            return ~pixels
        white = 255 if pixels.dtype == np.uint8 else self.white or get_full_scale(pixels.dtype)
        return np.asarray(white - pixels)

    def _convert_colours(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if self.profile is None and self.space == "light":
            return pixels
        from hexsym.images.icc import convert_lab_to_srgb, convert_to_srgb

        if self.space == "lab":
            return convert_lab_to_srgb(pixels)
        return convert_to_srgb(pixels, self.profile, is_cmyk=self.space == "cmyk")

    def _composite_on_white(
        self, pixels: NDArray[Any], opacity: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[np.uint8]]:
        white, is_visible = get_full_scale(pixels.dtype), opacity > 0
        if self.opaque or pixels.shape[2] not in (1, 3):
            # Measurement data is masked, not blended.
            filled = np.where(is_visible[..., None], pixels, pixels.dtype.type(white))
            return filled, is_visible * np.uint8(255)
        alpha = np.divide(opacity, get_full_scale(opacity.dtype), dtype=np.float32)[..., None]
        alpha = np.nan_to_num(alpha.clip(0, 1))
        blended = (pixels if self.premultiplied else pixels * alpha) + white * (1 - alpha)
        if pixels.dtype.kind != "f":
            blended = np.minimum(blended.round(), white)
        levels = (alpha[..., 0] * 255 + 0.5).astype(np.uint8)
        return np.asarray(blended.astype(pixels.dtype)), np.maximum(levels, is_visible)


_IDENTITY = Photometry()


def detect_opaque_value(plane: NDArray[Any]) -> float | None:
    """Return the maximum of ``plane`` if most nonzero values equal it, as in alpha; else None."""
    maximum = plane.max(initial=0)
    is_alpha = maximum > 0 and 2 * np.count_nonzero(plane == maximum) > np.count_nonzero(plane)
    return float(maximum) if is_alpha else None


Uint8Array = NDArray[np.uint8]

_MIN_CONTRAST = 0.15
"""A pixel is invisible if its contrast with the background is below this fraction of the range."""
_MAX_INVISIBLE_FRACTION = 0.25
"""The fraction of a drawing, and of its outline, that may be invisible."""
_MIN_FLAT_FRACTION = 0.9
"""In a drawing, at least this fraction of opaque pixels equal their neighbour; in a photo, few."""
_MIN_PAIR_COUNT = 1 << 16
"""The number of opaque pixel pairs that suffices to distinguish a drawing from a photo."""


def select_background(pixels: Uint8Array, opacity: Uint8Array) -> int:
    """Return 255 if the foreground is visible on white, else 0 if it is on black, else 128.

    ``pixels`` (height, width, channels) are composited on white. ``opacity`` is from 0 to 255.
    """
    alpha = opacity.astype(np.int16)

    def compute_invisible_fraction(contrast: NDArray[np.int16], *, outline: bool = False) -> float:
        """Return the fraction of the foreground, or of its outline, with too little contrast."""
        gradients = ((abs(np.diff(contrast, axis=k)), abs(np.diff(alpha, axis=k))) for k in (0, 1))
        pairs = list(gradients) if outline else [(contrast, alpha)]
        invisible = sum(
            int(total.sum(where=visible <= _MIN_CONTRAST * total)) for visible, total in pairs
        )
        return invisible / max(1, sum(int(total.sum()) for _, total in pairs))

    planes = np.moveaxis(pixels, 2, 0).astype(np.int16, order="C")
    white_contrast, black_contrast = 255 - planes.min(axis=0), planes.max(axis=0) - (255 - alpha)
    for outline in (False, True):
        if compute_invisible_fraction(white_contrast, outline=outline) <= _MAX_INVISIBLE_FRACTION:
            return 255
    return 128 if compute_invisible_fraction(black_contrast) > _MAX_INVISIBLE_FRACTION / 4 else 0


def replace_background(pixels: Uint8Array, opacity: Uint8Array, background: int) -> Uint8Array:
    """Convert ``pixels`` composited on white to the grey level ``background``."""
    darkening = ((255 - opacity) * np.float32(1 - background / 255) + 0.5).astype(np.uint8)
    return np.asarray(pixels - np.minimum(pixels, darkening[..., None]))


def detect_drawing_background(bands: Iterable[tuple[Uint8Array, Uint8Array | None]]) -> int | None:
    """Return the background level of a flat-colour drawing, or None for any other image."""
    pair_count = equal_count = 0
    background, is_visible = 255, False
    for pixels, opacity in bands:
        is_visible = is_visible or opacity is None or bool(opacity.any())
        is_equal = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
        if opacity is not None:
            is_equal = is_equal[np.minimum(opacity[:, 1:], opacity[:, :-1]) == 255]
            background = select_background(pixels, opacity) if background == 255 else background
        pair_count += is_equal.size
        equal_count += int(np.count_nonzero(is_equal))
        if pair_count >= _MIN_PAIR_COUNT:
            break
    return background if is_visible and equal_count >= _MIN_FLAT_FRACTION * pair_count else None
