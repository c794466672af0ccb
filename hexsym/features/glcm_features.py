"""Haralick measures or GLCM interval vectors of whole images of any size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.features.pixel_format import LUMA
from hexsym.features.tiling import ImageFeatures, check_size
from hexsym.images.raster import Raster, open_raster
from hexsym.images.source import Source
from hexsym.images.value_range import ValueRange
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.memory import require_memory
from hexsym.texture.cooccurrence import CHUNK_PIXELS, GLCMAccumulator, four_angles
from hexsym.texture.intervals import compute_interval_vectors, interval_vector_from_glcm
from hexsym.texture.measures import average_over_offsets, haralick_from_glcm, measure_stack
from hexsym.texture.quantisation import Quantised, quantise

_GREY_OR_RGB_CHANNELS = (1, 3)
"""Channel counts of the images that are reduced to luma by default."""


@dataclass(frozen=True)
class BandSelection:
    """The 2-D planes of an image that are measured.

    Attributes:
        bands: 1-based band numbers, one per plane; None for the luma of a grey or RGB image.
        channels: The required band count, if ``bands`` lists all bands.
    """

    bands: tuple[int, ...] | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        bands = self.bands
        if bands is not None and (not bands or min(bands) < 1 or len(set(bands)) < len(bands)):
            raise BadInputError(f"expected distinct 1-based band numbers, got {list(bands)}")

    @classmethod
    def from_channels(cls, channels: int, bands: Sequence[int] | None = None) -> Self:
        """Select ``bands`` if given; otherwise luma for 1 or 3 ``channels``, or else every band."""
        if bands is not None:
            return cls(tuple(bands))
        is_luma = channels in _GREY_OR_RGB_CHANNELS
        return cls() if is_luma else cls(tuple(range(1, channels + 1)), channels)

    def __len__(self) -> int:
        return len(self.bands) if self.bands else 1

    def split_bands(self) -> list[BandSelection]:
        """Return a separate selection for each plane."""
        return [BandSelection((band,)) for band in self.bands] if self.bands else [self]

    def prefix_names(self, features: Sequence[str]) -> list[str]:
        """Return the names of ``features`` for every plane, prefixed with its band."""
        prefixes = [f"band{band}_" for band in self.bands] if self.bands else [""]
        return [prefix + name for prefix in prefixes for name in features]

    def prepare_raster(self, raster: Raster) -> None:
        """Raise if ``raster`` lacks these bands, and restrict its no-data mask to them."""
        description = f"has {raster.channels} band{'s' * (raster.channels > 1)}"
        if self.bands and not self.channels:
            if raster.channels < max(self.bands):
                raise BadFileError(raster.name, f"{description}, so no band {max(self.bands)}")
        elif raster.channels not in ([self.channels] if self.channels else _GREY_OR_RGB_CHANNELS):
            expected = self.channels or "grey or colour"
            raise BadFileError(raster.name, f"{description}, but the other images have {expected}")
        raster.use_bands(self.bands)

    def estimate_value_range(self, raster: Raster) -> ValueRange:
        """Estimate the black and white levels of the selected bands of ``raster``."""
        return raster.range_of([band - 1 for band in self.bands] if self.bands else slice(None))

    def extract_planes(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Convert ``pixels`` (height, width, channels) to (planes, height, width), same dtype."""
        channels = np.moveaxis(pixels, 2, 0)
        if self.bands:
            return np.asarray(channels[np.subtract(self.bands, 1)])
        if len(channels) == 1:
            return channels
        # Only differences are weighted, so that greyscale saved as RGB keeps its exact values.
        red, green, blue = channels.astype(np.result_type(pixels.dtype, np.float32), order="C")
        grey = green + LUMA[0] * (red - green) + LUMA[2] * (blue - green)
        return np.asarray(grey if pixels.dtype.kind == "f" else grey.round(), pixels.dtype)[None]


def get_bound_names(intervals: Sequence[str]) -> list[str]:
    """Return the column names of :attr:`Intervals.table`."""
    return [f"{name}_{bound}" for bound in ("lower", "upper") for name in intervals]


@dataclass(frozen=True)
class CooccurrenceFeatures:
    """Computes features from each image's GLCMs at four angles.

    Attributes:
        measures: Haralick measures, each giving its mean and range over the angles; None for the
            paper's intervals.
        ranges: Black and white levels by dtype name, or under "any". For other dtypes they are
            estimated per image.
    """

    planes: BandSelection
    measures: tuple[str, ...] | None
    levels: int
    distance: int
    ranges: Mapping[str, ValueRange]

    @property
    def columns(self) -> list[str]:
        """The column names."""
        if self.measures is None:
            names = get_bound_names([f"level{n}" for n in range(self.levels)])
        else:
            names = [*self.measures, *(f"{name}_range" for name in self.measures)]
        return self.planes.prefix_names(names)

    def describe_images(self, sources: Sequence[Source]) -> list[ImageFeatures | BadFileError]:
        """Return each image's row or error. Small images of equal size are batched."""
        results: dict[int, ImageFeatures | BadFileError] = {}
        small_images: dict[tuple[int, ...], list[tuple[int, Quantised, int]]] = defaultdict(list)
        for index, source in enumerate(sources):
            try:
                with open_raster(source) as raster:
                    value_range = self._get_value_range(raster)
                    if raster.height * raster.width * raster.channels > CHUNK_PIXELS:
                        row = self._compute_streamed_row(raster, value_range)
                        results[index] = ImageFeatures(row, raster.unread_pages)
                    else:
                        planes = self._read_quantised(raster, value_range)
                        group = small_images[planes.values.shape]
                        group.append((index, planes, raster.unread_pages))
            except BadFileError as error:
                results[index] = error
        for group in small_images.values():
            rows = self._compute_rows(Quantised.joined([planes for _, planes, _ in group]))
            for (index, _, pages), row in zip(group, rows.reshape(len(group), -1), strict=True):
                results[index] = ImageFeatures(row, pages)
        return [results[index] for index in range(len(sources))]

    def _get_value_range(self, raster: Raster) -> ValueRange:
        self.planes.prepare_raster(raster)
        check_size(raster, min_size=self.distance + 1)
        fixed_range = self.ranges.get("any") or self.ranges.get(raster.dtype.name)
        return fixed_range or self.planes.estimate_value_range(raster)

    def _read_quantised(self, raster: Raster, value_range: ValueRange) -> Quantised:
        block = raster.read()
        planes = (
            quantise(plane, levels=self.levels, value_range=value_range, mask=block.valid)
            for plane in self.planes.extract_planes(block.pixels)
        )
        return Quantised.joined([plane[None] for plane in planes])

    def _compute_rows(self, stack: Quantised) -> NDArray[Any]:
        offsets = four_angles(self.distance)
        if self.measures is None:
            return compute_interval_vectors(stack, offsets).table
        return _aggregate_angles(measure_stack(stack, offsets, self.measures))

    def _compute_streamed_row(self, raster: Raster, value_range: ValueRange) -> NDArray[Any]:
        offsets = four_angles(self.distance)
        count_bytes = len(self.planes) * len(offsets) * self.levels**2 * 8
        require_memory(count_bytes, raster.name, "choose fewer --bands")
        accumulators = [
            GLCMAccumulator(levels=self.levels, value_range=value_range, offsets=offsets)
            for _ in range(len(self.planes))
        ]
        for strip in raster.bands():
            planes = self.planes.extract_planes(strip.pixels)
            for accumulator, plane in zip(accumulators, planes, strict=True):
                accumulator.add(plane, strip.valid)
        glcms = (accumulator.counts for accumulator in accumulators)
        if self.measures is None:
            return np.concatenate([interval_vector_from_glcm(glcm).table for glcm in glcms])
        tables = (haralick_from_glcm(glcm, measures=self.measures) for glcm in glcms)
        return np.concatenate([_aggregate_angles(table) for table in tables])


def _aggregate_angles(table: NDArray[np.float64]) -> NDArray[np.float64]:
    ranges = np.fmax.reduce(table, axis=-2) - np.fmin.reduce(table, axis=-2)
    return np.concatenate([average_over_offsets(table), ranges], axis=-1)
