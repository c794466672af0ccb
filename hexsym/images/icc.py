"""Conversion of CMYK, L*a*b* and ICC-profiled pixels to sRGB."""

import functools
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from hexsym.images.value_range import get_full_scale, scale_to_uint8

_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_SRGB_TOLERANCE = 2
"""The number of 8-bit levels by which the common sRGB profiles differ from each other."""


def convert_lab_to_srgb(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert TIFF-encoded CIE L*a*b* (height, width, 3 or more) to sRGB (height, width, 3)."""
    # a* and b* are signed, so the high bytes are taken instead of rescaling.
    high_bytes = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
    return _apply_transform(_get_lab_transform(), high_bytes[..., :3])


def convert_to_srgb(pixels: NDArray[Any], profile: bytes | None, *, is_cmyk: bool) -> NDArray[Any]:
    """Convert ``pixels`` (height, width, channels) to uint8 sRGB or grey, if they need it."""
    channels = pixels.shape[2]
    if is_cmyk:
        cmyk = scale_to_uint8(pixels[..., :4], (0, get_full_scale(pixels.dtype)))
        if profile and (transform := _get_profile_transform(profile, "CMYK")):
            return _apply_transform(transform, cmyk)
        return np.asarray(_to_pillow_image("CMYK", cmyk).convert("RGB"))
    # High-bit-depth grey and multi-band data are measurements, so they are not converted.
    is_colour = channels == 3 or (channels == 1 and pixels.dtype == np.uint8)
    if profile and is_colour and (transform := _get_profile_transform(profile, _MODES[channels])):
        levels = scale_to_uint8(pixels, (0, get_full_scale(pixels.dtype)))
        return _apply_transform(transform, levels)[..., :channels]
    return pixels


@functools.cache
def _get_lab_transform() -> ImageCms.ImageCmsTransform:
    lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(lab, srgb, "LAB", "RGB")


@functools.lru_cache(maxsize=4)
def _get_profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if ``profile`` is invalid or equivalent to sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    channels = Image.getmodebands(mode)
    probe = (np.indices([6] * channels, np.uint8) * 51).reshape(channels, -1, 1).T
    max_difference = np.abs(_apply_transform(transform, probe).astype(int) - probe).max()
    return transform if max_difference > _SRGB_TOLERANCE else None


def _apply_transform(
    transform: ImageCms.ImageCmsTransform, pixels: NDArray[Any]
) -> NDArray[np.uint8]:
    return np.asarray(transform.apply(_to_pillow_image(transform.input_mode, pixels)))


def _to_pillow_image(mode: str, pixels: NDArray[Any]) -> Image.Image:
    return Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
