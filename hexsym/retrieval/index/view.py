"""Read-only snapshots of an index, isolated from concurrent writes."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hexsym.images.source import Source
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import compute_digest
from hexsym.retrieval.index.paths import PathMap
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.paths import FilePath
from hexsym_index import Transaction

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from hexsym.features.extractor import Extractor
    from hexsym.retrieval.descriptors.ranking_model import RankingModel
    from hexsym_index import CodeIndex


@dataclass(frozen=True)
class IndexedImage:
    """One distinct image content in an index.

    Attributes:
        id: Its number in this index, never reused.
        digest: The hexadecimal SHA-256 of its bytes.
        width, height: Its size in pixels, after applying the orientation tag.
        size: Its file size in bytes.
        paths: The absolute path of every file that contains it, existing files first.
        label: Its category, if it was indexed as labelled.
        date, camera: Its EXIF capture time (``YYYY-MM-DDTHH:MM:SS``), and camera make and model.
    """

    id: int
    digest: str
    width: int
    height: int
    size: int
    paths: tuple[str, ...]
    label: str | None
    date: str | None = None
    camera: str | None = None


class View:
    """A snapshot of an index at one commit. Methods raise KeyError for an unknown id."""

    def __init__(self, txn: Transaction, index: FilePath, root: FilePath | None = None) -> None:
        self.index = os.fspath(index)
        self.txn = txn
        self.state = layout.IndexState.read(txn, index)
        self.places = PathMap(self.state.base_directory).with_root(txn, root)

    def __len__(self) -> int:
        return len(self.txn.table(layout.IMAGES))

    def ids(self) -> list[int]:
        """Return all image ids, in ascending order."""
        return [int.from_bytes(key, "big") for key in self.txn.table(layout.IMAGES).keys()]  # noqa: SIM118

    def image(self, id: int) -> IndexedImage:
        digest, width, height, size, label = layout.read_image(self.txn, id)
        paths = [self.places.to_absolute(path) for path, _ in layout.read_image_files(self.txn, id)]
        if len(paths) > 1:
            paths.sort(key=os.path.exists, reverse=True)
        capture = layout.read_capture(self.txn, id)
        return IndexedImage(int(id), digest, width, height, size, tuple(paths), label, *capture)

    def find(self, source: Source) -> int | None:
        """Return the id of the image with exactly this content, if there is one."""
        return layout.find_image_id(self.txn, compute_digest(source))

    def description(self, id: int) -> bytes:
        return layout.read_value(self.txn, layout.get_descriptor_table(layout.DESCRIPTIONS), id)

    def patches(self, id: int) -> bytes:
        return layout.read_value(self.txn, layout.get_descriptor_table(layout.PATCHES), id)

    def records(self, id: int) -> dict[str, bytes]:
        """Return the description and extractor rows from which an image's signature is computed."""
        records = {layout.DESCRIPTIONS: self.description(id)}
        for name in self.state.extractor_names:
            row = self.txn.table(layout.get_descriptor_table(name)).get(layout.encode_id(id))
            if row is not None:
                records[name] = row
        return records

    def lacking(self, kind: str) -> int:
        """Count the images that have no record of the descriptor type ``kind``."""
        return len(self) - len(self.txn.table(layout.get_descriptor_table(kind)))

    def packed_extractor(self, kind: str) -> NDArray[np.uint8]:
        """Return the serialised extractor ``kind``. A large one is mapped from a temporary file."""
        from hexsym.runtime.mapped_arrays import concatenate_bytes

        return concatenate_bytes(layout.iterate_extractor(self.txn, kind))

    def extractors(self) -> dict[str, Extractor]:
        """Load the index's extractors, by descriptor type."""
        from hexsym.retrieval.descriptors.extractor_rows import unpack_extractor

        try:
            names = self.state.extractor_names
            return {name: unpack_extractor(self.packed_extractor(name)) for name in names}
        except BadInputError as error:
            raise BadFileError(self.index, str(error)) from None

    def signatures(self, ids: Iterable[int]) -> list[bytes]:
        table = self.txn.table(layout.get_signature_table(self.state.model_number))
        records = table.get_many([layout.encode_id(id) for id in ids])
        signatures = [signature for signature in records if signature is not None]
        if len(signatures) < len(records):
            raise KeyError(f"{len(records) - len(signatures)} of the ids are not in the index")
        return signatures

    @functools.cached_property
    def generation(self) -> RankingModel:
        """The fitted ranking model. Raises BadFileError for an empty index."""
        from hexsym.retrieval.descriptors.ranking_model import RankingModel
        from hexsym.retrieval.descriptors.records import DESCRIPTION_SETTINGS

        self.state.require_settings(layout.DESCRIPTIONS, DESCRIPTION_SETTINGS, self.index)
        stored = self.txn.table(layout.META).get(b"generation")
        if stored is None:
            raise BadFileError(self.index, "the index has no images")
        return RankingModel.from_bytes(stored)

    @functools.cached_property
    def region_codes(self) -> CodeIndex:
        return layout.open_signature_codes(self.txn, self.state.model_number)

    @functools.cached_property
    def patch_codes(self) -> CodeIndex:
        from hexsym.retrieval.descriptors.keypoints import KEYPOINT_SETTINGS

        self.state.require_settings(layout.PATCHES, KEYPOINT_SETTINGS, self.index)
        return layout.open_keypoint_codes(self.txn)


@contextlib.contextmanager
def open_view(index: FilePath, root: FilePath | None = None) -> Iterator[View]:
    """Open a snapshot of ``index``. ``root`` is the images' directory, if they have moved.

    A writer cannot reuse freed pages while a snapshot is open, so close it when idle.
    """
    with layout.open_store(index) as store, store.read() as txn:
        yield View(txn, index, root)
