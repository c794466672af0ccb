"""Greyscale JPEG thumbnails, against which keypoint matches are verified."""

import functools
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from hexsym.images.resizing import resize_hamming

MAX_THUMBNAIL_PIXELS = 40_000
MAX_THUMBNAIL_BYTES = 4076
"""With its checksum, a thumbnail fits one LMDB page."""
_RELATIVE_STEPS = 0.3 + np.indices((8, 8)).sum(axis=0).ravel() / 8
"""Quantiser steps by frequency. Low frequencies are finest: a smooth crop has no others."""
_NONZERO_COEFFICIENT_COUNT = 4650
"""At about 6 bits each, this many fit ``MAX_THUMBNAIL_BYTES``."""


@dataclass(frozen=True)
class Thumbnail:
    """A decoded thumbnail.

    Attributes:
        image: Grey levels from 0 to 255, in Pillow's mode F.
        step: Quantiser step at the lowest AC frequency. Weaker detail may be lost.
    """

    image: Image.Image
    step: float


def encode_thumbnails(greys: NDArray[Any]) -> list[bytes]:
    """Encode ``greys`` (images, height, width), from 0 to 255, at about the best quality that fits.

    >>> decode_thumbnail(*encode_thumbnails(np.zeros((1, 400, 400), np.float32))).image.size
    (200, 200)
    """
    scale = (MAX_THUMBNAIL_PIXELS / greys[0].size) ** 0.5
    if scale < 1:
        shape = (max(1, round(size * scale)) for size in greys.shape[1:])
        greys = resize_hamming(np.asarray(greys, np.float32), *shape)
    return [_encode_jpeg(grey) for grey in greys.astype(np.uint8, copy=False)]


def _encode_jpeg(grey: NDArray[np.uint8]) -> bytes:
    step, image = max(4.0, _estimate_quantiser_step(grey)), Image.fromarray(grey)
    while True:
        file = io.BytesIO()
        table = (step * _RELATIVE_STEPS).round().clip(1, 255).astype(int).tolist()
        image.save(file, "JPEG", qtables=[table], optimize=True)
        if file.tell() <= MAX_THUMBNAIL_BYTES:
            return file.getvalue()
        if step > 255:
            image = image.reduce(2)
        step *= 1.04 * (file.tell() / MAX_THUMBNAIL_BYTES) ** 1.4


def _estimate_quantiser_step(grey: NDArray[np.uint8]) -> float:
    """Estimate, from every third block, the step that leaves ``_NONZERO_COEFFICIENT_COUNT``."""
    rows, columns = (size // 8 for size in grey.shape)
    block_rows = np.ascontiguousarray(grey[: 8 * rows, : 8 * columns]).view(np.uint64)
    blocks = block_rows.reshape(rows, 8, columns).swapaxes(1, 2).reshape(-1, 8)[::3].copy()
    magnitudes = np.abs(blocks.view(np.uint8).astype(np.float32) @ _make_dct_matrix()).ravel()
    zero_count = len(magnitudes) - math.ceil(_NONZERO_COEFFICIENT_COUNT * blocks.nbytes / grey.size)
    if zero_count <= 0:
        return 0
    magnitudes.partition(zero_count)
    return 2 * float(magnitudes[zero_count])


@functools.cache
def _make_dct_matrix() -> NDArray[np.float32]:
    """Return the (64, 63) matrix from a block to its AC coefficients over their relative steps."""
    basis = np.cos(np.pi / 8 * np.outer(np.arange(8) + 0.5, np.arange(8))) / 2
    basis[:, 0] /= 2**0.5
    return np.asarray((np.kron(basis, basis) / _RELATIVE_STEPS)[:, 1:], np.float32)


def decode_thumbnail(record: bytes) -> Thumbnail:
    """Decode a result of :func:`encode_thumbnails`."""
    jpeg = JpegImagePlugin.JpegImageFile(io.BytesIO(record))
    return Thumbnail(jpeg.convert("F"), jpeg.quantization[0][1])
