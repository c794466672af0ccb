"""The extractor interface, through which all other packages compute features from pixels."""

import abc
import dataclasses
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.pixel_format import PixelFormat
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.serialization import STORED_KEYS, from_record, to_record

if TYPE_CHECKING:
    from hexsym.features.grids import GridBlock


Rows = NDArray[np.float32]
Grids = dict[str, NDArray[np.float32]]
"""Named dense feature grids (rows, columns, features), whose cells each tile the same image."""
ValidMask = NDArray[np.bool_] | None
"""Mask that is False at no-data pixels; None if all pixels are valid."""

_DEFAULT_CELL_SIZE = 32

EXTRACTORS = {
    "texture statistics": "hexsym.features.statistics:TextureStatistics",
    "pixel features": "hexsym.features.format2_pixel_features:Format2PixelFeatures",
    "pixel pyramid": "hexsym.features.pixel_features:PixelFeatures",
    "interval vector": "hexsym.features.statistics:IntervalVector",
    "filter energies": "hexsym.features.filter_energies:FilterEnergies",
    "noise statistics": "hexsym.features.statistics:NoiseStatistics",
    "backbone": "hexsym.features.learned:LearnedFeatures",
}
"""Import path of each extractor class that a stored file may name. Classes are imported lazily."""


def get_chunk_pixel_count(channels: int) -> int:
    """Return the number of pixels per chunk: just enough to amortise the interpreter's overhead."""
    return (1 << 18) // max(channels, 4)


class Statistic(NamedTuple):
    """Feature columns (n, k) of one family: interval bounds, or scalars if ``upper`` is None."""

    family: str
    lower: Rows
    upper: Rows | None = None


@dataclasses.dataclass(frozen=True)
class Extractor(abc.ABC):
    """Converts tiles of any size to fixed-length feature vectors. Fields are its settings.

    Attributes:
        name: Its key in :data:`EXTRACTORS`.
        version: Incremented whenever an output value changes, so that older files are rejected.
    """

    name: ClassVar[str]
    version: ClassVar[int]

    @abc.abstractmethod
    def statistics(
        self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat
    ) -> list[Statistic]:
        """Compute the feature families of a few ``tiles`` (n, height, width, channels)."""

    def memory(self, pixels: int, channels: int) -> int:
        """Return the bytes for one window of ``pixels`` pixels, above the process baseline."""
        return 0

    def rows(self, tiles: NDArray[Any], valid: ValidMask, pixels: PixelFormat) -> Rows:
        """Compute feature vectors (n, columns) for one or more tiles (n, height, width, channels).

        An interval takes two columns and a scalar takes one.
        """
        tiles_per_chunk = get_chunk_pixel_count(tiles.shape[3]) / (tiles.shape[1] * tiles.shape[2])
        # Mostly rounded up: two large tiles take a tenth less time in one batch than in two.
        batch_size = max(int(tiles_per_chunk + 0.7), 1)
        chunks = []
        for start in range(0, len(tiles), batch_size):
            batch = slice(start, start + batch_size)
            mask = None if valid is None else valid[batch]
            statistics = self.statistics(tiles[batch], mask, pixels)
            bounds = [bound for _, *pair in statistics for bound in pair if bound is not None]
            chunks.append(np.concatenate(bounds, axis=1, dtype=np.float32))
        return np.concatenate(chunks) if chunks[1:] else chunks[0]

    def compute_image_rows(self, images: Sequence[NDArray[np.uint8]]) -> list[Rows]:
        """Compute a feature vector for each whole 8-bit RGB image. Their sizes may differ."""
        return [self.rows(image[None], None, PixelFormat(channels=3))[0] for image in images]

    def grid(self, block: GridBlock, pixels: PixelFormat) -> Rows:
        """Compute feature vectors (cells, columns) for the occupied cells of ``block``, row-major.

        At least one cell is occupied. Override this to share work between overlapping windows.
        """
        return self.rows(*block.extract_tiles(), pixels)

    def compute_grids(self, image: NDArray[np.float32]) -> Grids:
        """Compute dense grids, finest first, for ``image`` (height, width, bands) scaled to 0..1.

        By default there is one grid, of :meth:`rows` for cells of 32 x 32 pixels.
        """
        size, bands = _DEFAULT_CELL_SIZE, image.shape[2]
        image = np.pad(image, [(0, -n % size) for n in image.shape[:2]] + [(0, 0)], "symmetric")
        cells = image.reshape(len(image) // size, size, -1, size, bands).swapaxes(1, 2)
        pixels = PixelFormat(bands, value_range=(0.0, 1.0), dtype="float32")
        rows = self.rows(cells.reshape(-1, size, size, bands), None, pixels)
        return {self.name: rows.reshape(*cells.shape[:2], -1)}

    def to_tree(self) -> Tree:
        """Return the name, the version and the settings, which may hold arrays."""
        settings = to_record(self) if type(self) in STORED_KEYS else dataclasses.asdict(self)
        return {"name": self.name, "version": self.version, "settings": settings}

    @classmethod
    def from_settings(cls, settings: Tree) -> Self:
        """Rebuild an extractor of this class from its stored settings."""
        return from_record(cls, settings) if cls in STORED_KEYS else cls(**settings)

    @staticmethod
    def from_tree(tree: Tree) -> Extractor:
        """Invert :meth:`to_tree`; raise ``BadInputError`` for an unknown name or version."""
        name, version = tree["name"], tree["version"]
        if name in EXTRACTORS:
            extractor_class: type[Extractor] = pkgutil.resolve_name(EXTRACTORS[name])
            if extractor_class.version == version:
                return extractor_class.from_settings(tree["settings"])
        raise BadInputError(f"its extractor ({name}, version {version}) is unknown; upgrade hexsym")
