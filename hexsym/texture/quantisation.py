"""Quantisation of pixel values to grey levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.images.value_range import ValueRange
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.expressions import evaluate_expression

LEVEL_COUNT_RANGE = range(2, 257)
"""The supported numbers of grey levels."""

_NUMEXPR_DTYPES = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "i4", "f4", "f8")))
_SCALE_CORRECTION = 1 + 2**-50
"""Keeps a value on a level's lower boundary in that level when the scale factor rounds down."""


@dataclass(frozen=True)
class Quantised:
    """Quantised greyscale images.

    Attributes:
        values: (..., height, width) levels from 0 to ``levels - 1``; 0 for no-data pixels.
        valid: False for no-data pixels; None if every pixel is valid.
    """

    values: NDArray[np.uint8]
    valid: NDArray[np.bool_] | None
    levels: int

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return a copy of ``parts``, concatenated along the first axis."""
        values = np.concatenate([part.values for part in parts])
        if all(part.valid is None for part in parts):
            return cls(values, None, parts[0].levels)
        return cls(values, np.concatenate([part.mask for part in parts]), parts[0].levels)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """``valid``, as an array even if every pixel is valid."""
        return np.broadcast_to(True, self.values.shape) if self.valid is None else self.valid

    def __getitem__(self, key: Any) -> Self:
        valid = None if self.valid is None else self.valid[key]
        return type(self)(self.values[key], valid, self.levels)

    def stacked(self) -> Self:
        """Return the images with their batch axes flattened: (n, height, width)."""
        shape = (int(np.prod(self.values.shape[:-2])), *self.values.shape[-2:])
        valid = None if self.valid is None else self.valid.reshape(shape)
        return type(self)(self.values.reshape(shape), valid, self.levels)


def quantise(
    images: ArrayLike,
    *,
    levels: int = 256,
    value_range: ValueRange | None = None,
    mask: ArrayLike | None = None,
) -> Quantised:
    """Quantise ``value_range`` into ``levels`` equal bins, clipping values outside it.

    An integer v becomes floor((v - low) levels / (high - low + 1)); a float omits the + 1.
    Without ``value_range``, the pixels must already be integers from 0 to ``levels - 1``.

    Args:
        images: A greyscale image (height, width), or a stack (..., height, width).
        mask: True for valid pixels. NaN, infinite and masked-array pixels are always invalid.

    >>> quantise([[0, 1023], [1024, 4095]], levels=4, value_range=(0, 4095)).values
    array([[0, 0],
           [1, 3]], dtype=uint8)
    """
    validate_levels(levels)
    validate_value_range(value_range)
    pixels = np.asarray(images)
    _validate_images(pixels)
    valid = _compute_valid_mask(images, pixels, mask)
    if value_range is None:
        return Quantised(_cast_to_levels(pixels, valid, levels), valid, int(levels))
    if valid is not None:
        pixels = np.where(valid, pixels, pixels.dtype.type(0))
    values = _scale_to_levels(pixels, int(levels), float(value_range[0]), float(value_range[1]))
    return Quantised(values if valid is None else values * valid, valid, int(levels))


def validate_levels(levels: int) -> None:
    """Raise BadInputError unless ``levels`` is in ``LEVEL_COUNT_RANGE``."""
    if not isinstance(levels, int | np.integer) or levels not in LEVEL_COUNT_RANGE:
        raise BadInputError(
            f"expected {LEVEL_COUNT_RANGE[0]} to {LEVEL_COUNT_RANGE[-1]} levels, got {levels!r}"
        )


def validate_value_range(value_range: ValueRange | None) -> None:
    """Raise BadInputError unless ``value_range`` is None or a finite (low, high), low < high."""
    if value_range is not None and not (
        np.shape(value_range) == (2,) and -np.inf < value_range[0] < value_range[1] < np.inf
    ):
        raise BadInputError(f"expected a value range (low, high), low < high, got {value_range}")


def _validate_images(pixels: NDArray[Any]) -> None:
    if pixels.ndim < 2 or pixels.dtype.kind not in "biuf" or 0 in pixels.shape[-2:]:
        raise BadInputError(
            f"expected grey images (..., height, width), got {pixels.dtype} of shape {pixels.shape}"
        )
    if pixels.ndim > 2 and pixels.shape[-1] in (1, 3, 4) and pixels.shape[-2] > 4:
        raise BadInputError(
            f"shape {pixels.shape} looks like colour; pass grey, or put the channels first"
        )


def _compute_valid_mask(
    images: ArrayLike, pixels: NDArray[Any], mask: ArrayLike | None
) -> NDArray[np.bool_] | None:
    conditions = [np.isfinite(pixels)] if pixels.dtype.kind == "f" else []
    if isinstance(images, np.ndarray) and hasattr(images, "mask"):
        conditions.append(~images.mask)
    if mask is not None:
        conditions.append(np.asarray(mask, bool))
        if conditions[-1].shape not in (pixels.shape, pixels.shape[-2:]):
            raise BadInputError(f"expected a mask of shape {pixels.shape}, got {np.shape(mask)}")
    valid = None
    for condition in conditions:
        if not condition.all():
            valid = np.broadcast_to(condition, pixels.shape) if valid is None else valid & condition
    return valid


def _cast_to_levels(
    pixels: NDArray[Any], valid: NDArray[np.bool_] | None, levels: int
) -> NDArray[np.uint8]:
    if pixels.dtype.kind == "f":
        raise BadInputError("float pixels need value_range=(low, high) for quantisation")
    if valid is not None:
        pixels = pixels * valid
    if pixels.size and not (pixels.dtype == np.uint8 and levels == 256):
        minimum = pixels.min() if pixels.dtype.kind == "i" else 0
        if minimum < 0 or pixels.max() >= levels:
            raise BadInputError(
                f"values from {pixels.min()} to {pixels.max()} are not levels 0 to {levels - 1}; "
                "pass value_range=(low, high), such as (0, 255), to quantise them"
            )
    return pixels.astype(np.uint8, copy=False)


def _scale_to_levels(
    pixels: NDArray[Any], levels: int, low: float, high: float
) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8 and (low, high) == (0, 255):
        if 256 % levels == 0:
            return np.asarray(pixels // np.uint8(256 // levels))
        return np.asarray((pixels * np.uint16(levels)) >> 8, np.uint8)
    range_width = high - low + (pixels.dtype.kind != "f")
    # Clipping bounds the product, and converts the dtypes that numexpr would misread.
    if pixels.dtype not in _NUMEXPR_DTYPES or not (
        pixels.size and low <= float(pixels.min()) and float(pixels.max()) <= low + range_width
    ):
        pixels = np.clip(pixels, low, low + range_width, dtype=np.float64)
    # float64 represents every 32-bit integer exactly.
    scale = np.float64(levels / range_width * _SCALE_CORRECTION)
    scaled = evaluate_expression(
        "(v - low) * scale", np.uint16, v=pixels, low=np.float64(low), scale=scale
    )
    return np.asarray(np.minimum(scaled, levels - 1, out=scaled), np.uint8)
