"""Keypoint codes, by which crops and edited copies of an image are located.

Each keypoint gives one posting: the 64-bit code of its patch and a 32-bit payload. From the most
significant bit, the payload holds x and y (11 bits each, in half spacings of the finest lattice),
the orientation (8 bits, in 256ths of a revolution) and the pyramid level (2 bits).
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.hexagonal.keypoints import (
    detect_level_keypoints,
    pack_sign_codes,
    project_descriptors,
    sample_levels,
)
from hexsym.hexagonal.scale_space import Level, Positions, compute_spacing
from hexsym.images.picture import Picture, shrink
from hexsym.retrieval.descriptors import thumbnail
from hexsym.retrieval.descriptors.records import DECODE_SIZE, batch_by_shape

KEYPOINT_IMAGE_SIZE = DECODE_SIZE
LATTICE_CELL_COUNT = 24_000
"""Cells in the finest lattice, for any image size. Each further level has a quarter as many."""
_KEYPOINTS_PER_LEVEL = (280, 85, 35)
"""Levels are an octave apart; a query samples the intermediate scales."""
_MIN_PIXELS_PER_KEYPOINT = 160
"""Limits the keypoints of a small image, whose finest level is mostly noise."""
_DETECTION_BATCH_SIZE, _SAMPLING_BATCH_SIZE = 16, 4
"""Images per keypoint detection call, and images of equal size per lattice sampling call."""

KEYPOINT_SETTINGS = {
    "version": 1,
    "picture_side": KEYPOINT_IMAGE_SIZE,
    "cells": LATTICE_CELL_COUNT,
    "fixations": list(_KEYPOINTS_PER_LEVEL),
    "pixels_a_fixation": _MIN_PIXELS_PER_KEYPOINT,
    "sketch_pixels": thumbnail.MAX_THUMBNAIL_PIXELS,
}


@dataclass(frozen=True)
class KeypointCodes:
    """One image's encoded thumbnail, and the codes and payloads of its keypoints."""

    thumbnail: bytes
    codes: NDArray[np.uint64]
    payloads: NDArray[np.uint32]


def compute_keypoint_codes(images: Sequence[Picture]) -> list[KeypointCodes]:
    """Detect and encode each image's keypoints. A blank image has a thumbnail but no codes.

    >>> [blank] = compute_keypoint_codes([Picture(np.zeros((60, 80, 3), np.uint8), 80, 60)])
    >>> len(blank.codes)
    0
    """
    batches = itertools.batched(images, _DETECTION_BATCH_SIZE, strict=False)
    return [keypoints for batch in batches for keypoints in _encode_batch(batch)]


def convert_to_grey(image: Picture) -> Image.Image:
    """Return the luma of ``image``, in mode L, at the size used for keypoint detection."""
    return Image.fromarray(shrink(image, KEYPOINT_IMAGE_SIZE).pixels).convert("L")


def pack_payloads(positions: Positions, poses: Positions) -> NDArray[np.uint32]:
    """Pack complex keypoint ``positions`` and ``poses``, in spacings of the finest lattice."""
    x, y = (2 * np.array([positions.real, positions.imag])).round().clip(0, 2047).astype(np.uint32)
    orientations = (np.angle(poses) * (128 / np.pi)).round().astype(np.int32).view(np.uint32) & 255
    levels = np.log2(np.abs(poses)).round().astype(np.uint32)
    return np.asarray(x << 21 | y << 10 | orientations << 2 | levels)


def unpack_payloads(payloads: NDArray[np.uint32]) -> tuple[Positions, Positions]:
    """Invert :func:`pack_payloads`.

    >>> positions, poses = unpack_payloads(pack_payloads(np.array([3.5 + 70j]), np.array([4j])))
    >>> positions.tolist(), poses.round().tolist()
    ([(3.5+70j)], [4j])
    """
    positions = ((payloads >> 21) + 1j * (payloads >> 10 & 2047)) / 2
    poses = 2.0 ** (payloads & 3) * np.exp(1j * np.pi / 128 * (payloads >> 2 & 255))
    return positions, poses


def _encode_batch(batch: Sequence[Picture]) -> list[KeypointCodes]:
    greys = [np.asarray(convert_to_grey(image)) for image in batch]
    levels: list[tuple[Level, int]] = []
    level_image_indices: list[int] = []
    thumbnails: dict[int, bytes] = {}
    for indices, same_size in batch_by_shape(greys, np.shape, _SAMPLING_BATCH_SIZE):
        images = np.array(same_size, np.float32)
        spacing = compute_spacing(images.shape[1:], LATTICE_CELL_COUNT)
        max_count = max(_KEYPOINTS_PER_LEVEL[-1], images[0].size // _MIN_PIXELS_PER_KEYPOINT)
        counts = [min(count, max_count) for count in _KEYPOINTS_PER_LEVEL]
        spacings = [spacing * 2**level for level in range(len(counts))]
        stack_levels = sample_levels(images, spacings, counts)
        levels += stack_levels
        level_image_indices += indices * len(stack_levels)
        thumbnails.update(zip(indices, thumbnail.encode_thumbnails(images), strict=True))
    keypoints = detect_level_keypoints(levels)
    image_indices = np.array(level_image_indices, np.intp)[keypoints.layers]
    scales = np.array([1 / compute_spacing(grey.shape, LATTICE_CELL_COUNT) for grey in greys])
    scales = scales[image_indices]
    payloads = pack_payloads(keypoints.positions * scales, keypoints.poses * scales)
    codes = pack_sign_codes(project_descriptors(keypoints.descriptors))
    masks = enumerate(image_indices == np.arange(len(batch))[:, None])
    return [KeypointCodes(thumbnails[index], codes[mask], payloads[mask]) for index, mask in masks]
