"""An external sort that regroups keypoint postings, which are stored by code, by image."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.retrieval.index.inverted_file import group_indices
from hexsym.retrieval.index.view import View
from hexsym.runtime.memory import MIB

_POSTING = np.dtype([("index", "u4"), ("payload", "u4"), ("code", "u8")])
_BUCKET_SIZE = 512
"""Images whose postings are in memory at once."""


class ImageCodes(NamedTuple):
    """The postings of one image."""

    id: int
    codes: NDArray[np.uint64]
    payloads: NDArray[np.uint32]


def group_codes_by_image(
    view: View, ids: Sequence[int], open_scratch: Callable[[int], IO[bytes]]
) -> Iterator[ImageCodes]:
    """Sort the postings of ``ids`` eagerly, and return an iterator that does not need ``view``.

    ``open_scratch`` is called with a size in bytes if the postings are too large for memory.
    """
    id_to_index = np.full(view.state.next_image_id, -1, np.int32)
    id_to_index[list(ids)] = np.arange(len(ids))
    counts = np.zeros(-(-len(ids) // _BUCKET_SIZE) + 1, np.int64)
    for batch in view.patch_codes.postings() if ids else ():
        counts += np.bincount(id_to_index[batch.owners] // _BUCKET_SIZE + 1, minlength=len(counts))
    counts[0] = 0  # The postings of other images.
    offsets = (np.cumsum(counts) * _POSTING.itemsize).tolist()
    write_offsets = offsets[:-1]
    scratch = open_scratch(offsets[-1]) if offsets[-1] > MIB else io.BytesIO()
    for batch in view.patch_codes.postings() if ids else ():
        indices = id_to_index[batch.owners]
        for bucket, rows in group_indices(indices // _BUCKET_SIZE):
            if bucket >= 0:
                postings = np.empty(len(rows), _POSTING)
                postings["index"], postings["payload"] = indices[rows], batch.payloads[rows]
                postings["code"] = batch.codes[rows]
                scratch.seek(write_offsets[bucket])
                write_offsets[bucket] += scratch.write(postings.tobytes())
    return _read_buckets(ids, offsets, scratch)


def _read_buckets(ids: Sequence[int], offsets: list[int], file: IO[bytes]) -> Iterator[ImageCodes]:
    for bucket, start in enumerate(range(0, len(ids), _BUCKET_SIZE)):
        file.seek(offsets[bucket])
        postings = np.frombuffer(file.read(offsets[bucket + 1] - offsets[bucket]), _POSTING)
        rows_by_index = dict(group_indices(postings["index"]))
        for index, id in enumerate(ids[start : start + _BUCKET_SIZE], start):
            rows = rows_by_index.get(index, np.empty(0, np.intp))
            yield ImageCodes(id, postings["code"][rows], postings["payload"][rows])
