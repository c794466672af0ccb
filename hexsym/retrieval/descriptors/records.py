"""Binary layouts of the per-image records used by similarity search.

A *description* depends on no fitted model. It holds the colour and Gabor energy of about 250
cells, global histograms, a covariance and the features of the largest colour regions.

A *signature* is a description encoded by the ranking model: embeddings, their hash codes, an ECM
group and a category. Neither record needs the model to be decoded.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

DECODE_SIZE = 384
"""Longer side, in pixels, at which indexed images and queries are decoded."""
FREQUENCIES = (0.36, 0.22, 0.13, 0.075, 0.04)
"""Cycles per resized pixel. Three octaves discriminate better than the paper's two."""
ORIENTATIONS = 8
CELL_SIZE = 9
"""In pixels of the resized image, which has about 20,000."""
GRID_SHAPES = ((16, 16), (13, 19), (19, 13))
"""Rows and columns of cells. An image is resized to the grid of nearest aspect ratio. There are few
because each keeps its filters in memory."""
PATTERN_BINS = 64
"""One bin for each subset of six neighbours. A square lattice uses the first sixteen."""
MAX_REGION_COUNT = 8
NO_CATEGORY = -1

DESCRIPTION_TYPE = "descriptions"
"""The descriptor type under which an index stores descriptions."""
DESCRIPTION_SETTINGS = {
    "version": 1,
    "lattice": "hexagonal",
    "side": DECODE_SIZE,
    "cell": CELL_SIZE,
    "frequencies": list(FREQUENCIES),
    "orientations": ORIENTATIONS,
    "regions": MAX_REGION_COUNT,
}

_CELL = np.dtype([("mean", "u1", 3), ("spread", "u1", 3), ("energy", "u1", 20)])
"""CIELAB mean and standard deviation, and 5 x 8 Gabor energies as nibbles, all companded."""
_REGION = np.dtype(
    [("area", "u1"), ("colour", "u1", 3), ("shape", "u1", 20), ("texture", "u1", 40)]
)
"""Area and HLS cone as bytes; square roots of shape and texture as nibbles. Padding has area 0."""

type ImageDescriptors = bytes | Mapping[str, bytes]
"""A description, or a mapping from descriptor type to record that also holds extractor rows."""
type PartLayout = Sequence[tuple[str, int, int]]
"""(name, dimension, 64-bit code count) of each embedding. Components have decreasing variance."""
type Signatures = NDArray[Any]
"""An array of :func:`make_signature_dtype` records."""


def pack_nibbles(fractions: NDArray[Any]) -> NDArray[np.uint8]:
    """Quantise (..., 2n) values in [0, 1] to 4 bits and pack them into (..., n) bytes.

    The first half of the values goes into the high bits, and the second half into the low bits.

    >>> pack_nibbles(np.array([1.0, 0.0, 0.2, 7.0]))
    array([243,  15], dtype=uint8)
    """
    levels = np.rint(fractions * 15).clip(0, 15).astype(np.uint8)
    byte_count = levels.shape[-1] // 2
    return np.asarray(levels[..., :byte_count] << 4 | levels[..., byte_count:])


def unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Unpack (..., n) bytes into (..., 2n) integers from 0 to 15."""
    packed = np.ascontiguousarray(packed)
    return np.concatenate([packed >> 4, packed & 15], axis=-1)


@dataclass(frozen=True)
class Regions:
    """Region features of one image (regions, ...) or several (images, regions, ...), largest first.

    Attributes:
        area: Fractions of the image. They sum to 1, and are 0 for padding.
        colour: Mean HLS cone coordinates, 3 values.
        shape: Gabor energy by scale and orientation, 40 values.
        texture: Means and variances of the energy, dominant orientation first, 80 values.
    """

    area: NDArray[np.float32]
    colour: NDArray[np.float32]
    shape: NDArray[np.float32]
    texture: NDArray[np.float32]

    @classmethod
    def from_records(cls, records: NDArray[Any]) -> Regions:
        """Decode the ``regions`` field of descriptions or signatures."""
        area = records["area"].astype(np.float32)
        return cls(
            area / area.sum(axis=-1, keepdims=True),
            records["colour"] / np.float32(127) - 1,
            np.square(unpack_nibbles(records["shape"]) / np.float32(15)),
            np.square(unpack_nibbles(records["texture"]) / np.float32(15)),
        )


@functools.cache
def make_description_dtype(rows: int, columns: int) -> np.dtype[Any]:
    """Return the dtype of a description. Histograms store ``255 * sqrt(frequency)``.

    >>> max(make_description_dtype(*shape).itemsize for shape in GRID_SHAPES)
    7967
    """
    return np.dtype(
        [
            ("grid", "u1", 2),
            ("neighbours", "u1"),
            ("colours", "u1", 256),
            ("patterns", "u1", (3, 2, 64)),
            ("covariance", "<f2", 78),
            ("regions", _REGION, MAX_REGION_COUNT),
            ("cells", _CELL, (rows, columns)),
        ]
    )


def get_records(descriptors: ImageDescriptors) -> Mapping[str, bytes]:
    """Return an image's records by descriptor type."""
    return {DESCRIPTION_TYPE: descriptors} if isinstance(descriptors, bytes) else descriptors


def read_description(descriptors: ImageDescriptors) -> NDArray[Any]:
    """Return a zero-copy structured view of an image's description."""
    description = get_records(descriptors)[DESCRIPTION_TYPE]
    return np.frombuffer(description, make_description_dtype(*description[:2])).reshape(())


def batch_by_shape[Item](
    items: Iterable[Item], get_shape: Callable[[Item], tuple[int, ...]], max_batch_size: int
) -> Iterator[tuple[list[int], list[Item]]]:
    """Yield (indices, items) batches of equal shape, in one pass over ``items``.

    >>> list(batch_by_shape(["ab", "c", "de", "fg"], lambda text: (len(text),), 2))
    [([0, 2], ['ab', 'de']), ([1], ['c']), ([3], ['fg'])]
    """
    pending: dict[tuple[int, ...], tuple[list[int], list[Item]]] = {}
    for index, item in enumerate(items):
        indices, batch = pending.setdefault(key := get_shape(item), ([], []))
        indices.append(index)
        batch.append(item)
        if len(batch) == max_batch_size:
            yield pending.pop(key)
    yield from pending.values()


def make_signature_dtype(parts: PartLayout) -> np.dtype[Any]:
    """Return the dtype of a signature.

    ``group`` is the ECM cluster and ``category`` the index into the sorted labels. Their pignistic
    probabilities are stored times 255.

    >>> dtype = make_signature_dtype([("overall", 192, 6)])
    >>> dtype["overall"].shape, get_part_names(dtype)
    ((192,), ['overall'])
    """
    return np.dtype(
        [
            *((part, "i1", dimension) for part, dimension, _ in parts),
            *((f"{part}_codes", "<u8", (code_count,)) for part, _, code_count in parts),
            ("regions", _REGION, MAX_REGION_COUNT),
            ("region_codes", "<u8", MAX_REGION_COUNT),
            ("group", "u1"),
            ("group_probability", "u1"),
            ("category", "<i4"),
            ("category_probability", "u1"),
        ]
    )


def get_part_names(dtype: np.dtype[Any]) -> list[str]:
    """Return the names of the embeddings in a signature ``dtype``."""
    names = dtype.names or ()
    return [name for name in names if f"{name}_codes" in names]


def quantise_vectors(vectors: NDArray[Any]) -> NDArray[np.int8]:
    """Scale each row of ``vectors`` to a maximum magnitude of 127 and round it to int8."""
    peaks = np.abs(vectors).max(axis=1, keepdims=True)
    return np.asarray(np.rint(vectors * (127 / np.maximum(peaks, 1e-6))), np.int8)


def read_signatures(signatures: Iterable[bytes | memoryview], dtype: np.dtype[Any]) -> Signatures:
    """Concatenate serialised signatures into one array of ``dtype``."""
    return np.frombuffer(b"".join(signatures), dtype)


def collect_hash_codes(signatures: Signatures) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """Return all image and region hash codes, and the index in ``signatures`` of each."""
    parts = get_part_names(signatures.dtype)
    image_codes = np.hstack([signatures[f"{part}_codes"] for part in parts])
    is_valid = np.hstack([np.ones(image_codes.shape, bool), signatures["regions"]["area"] > 0])
    return np.hstack([image_codes, signatures["region_codes"]])[is_valid], is_valid.nonzero()[0]


def get_category_or_group(signatures: Signatures) -> Signatures:
    """Return each image's category, or its ECM group if the collection has no labels."""
    categories = signatures["category"]
    return np.where(categories == NO_CATEGORY, signatures["group"], categories)
