"""Additional descriptor types: one feature row per image from an extractor stored in the index."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.mapped_arrays import iterate_bytes

if TYPE_CHECKING:
    from hexsym.features.extractor import Extractor
    from hexsym.images.picture import Picture


ROW_DTYPE = np.dtype("<f2")
"""float16, the precision in which an embedding is fitted."""
GroupWidths = Mapping[str, Sequence[int]]
"""For each extractor, the widths of the column groups in its row."""


def compute_extractor_rows(
    images: Sequence[Picture], extractors: Mapping[str, Extractor]
) -> list[dict[str, bytes]]:
    """Return each image's serialised rows by extractor name. An image is one 8-bit sRGB tile."""
    records: list[dict[str, bytes]] = [{} for _ in images]
    max_value = np.finfo(ROW_DTYPE).max
    for name, extractor in extractors.items():
        rows = extractor.compute_image_rows([image.pixels for image in images])
        for record, row in zip(records, rows, strict=True):
            record[name] = (
                np.nan_to_num(row).clip(-max_value, max_value).astype(ROW_DTYPE).tobytes()
            )
    return records


def get_group_widths(extractors: Mapping[str, Extractor]) -> GroupWidths:
    """Return the widths of the column groups in each extractor's row."""
    group_widths: dict[str, list[int]] = {}
    for name, extractor in extractors.items():
        from hexsym.features.pixel_format import PixelFormat

        groups = extractor.statistics(np.zeros((1, 8, 8, 3), np.uint8), None, PixelFormat(3))
        group_widths[name] = [
            group.lower.shape[1] * (1 + (group.upper is not None)) for group in groups
        ]
    return group_widths


def pack_extractor(extractor: Extractor) -> tuple[dict[str, Any], NDArray[np.uint8]]:
    """Serialise ``extractor``. Return its settings, with version and SHA-256, and the bytes."""
    from hexsym.learning import hdf5

    tree = extractor.to_tree()
    data = hdf5.pack_raw("extractor", 1, tree)
    unpack_extractor(data)  # Raise now if it cannot be loaded, which would make the index unusable.
    items = tree["settings"].items()
    settings = {name: value for name, value in items if not hdf5.contains_arrays(value)}
    digest = hashlib.sha256()
    for chunk in iterate_bytes(data):
        digest.update(chunk)
    return settings | {"version": tree["version"], "sha256": digest.hexdigest()}, data


def unpack_extractor(data: NDArray[np.uint8]) -> Extractor:
    """Deserialise the bytes from :func:`pack_extractor`."""
    from hexsym.features.extractor import Extractor
    from hexsym.learning import hdf5

    return Extractor.from_tree(hdf5.unpack_from_toc(data, "extractor", 1))
