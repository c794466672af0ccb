"""Sliding-window maps of Haralick measures or Gabor energy, for rasters of any size."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.glcm_features import BandSelection
from hexsym.features.grids import CellGrid, GridBlock, map_blocks
from hexsym.features.tables import reject_options, report_value_range, resolve_glcm_options
from hexsym.images.box import Box
from hexsym.images.filters import compute_window_sums
from hexsym.images.raster import open_raster
from hexsym.images.source import Source, get_source_paths
from hexsym.images.value_range import ValueRange, normalise
from hexsym.images.writer import Grid, Layer, validate_map_path, write_map
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import require_memory
from hexsym.runtime.outputs import check_not_input
from hexsym.runtime.paths import FilePath
from hexsym.texture.cooccurrence import four_angles, validate_offsets
from hexsym.texture.measures import HARALICK, validate_measures
from hexsym.texture.quantisation import quantise, validate_value_range
from hexsym.texture.windows import BLOCK_SHAPE, WindowGrid, crop_with_padding, measure_windows

if TYPE_CHECKING:
    from hexsym.hexagonal.gabor_blocks import BlockEnergy


Layers = NDArray[np.float32]


@dataclass(frozen=True)
class _HaralickMapper:
    grid: WindowGrid
    names: tuple[str, ...]
    levels: int
    distance: int
    halo = 0

    def get_block_shape(self, channels: int) -> tuple[int, int]:
        """Return the (height, width) of the blocks to process. Each holds all bands."""
        return BLOCK_SHAPE[0], max(BLOCK_SHAPE[1] // math.ceil(channels / 3), BLOCK_SHAPE[0])

    @property
    def settings(self) -> dict[str, Any]:
        return {"levels": self.levels, "distance": self.distance}

    def compute_layers(self, block: GridBlock, value_range: ValueRange) -> Layers:
        pixels, valid = block.pixels, block.valid
        image = quantise(pixels, levels=self.levels, value_range=value_range, mask=valid)
        return measure_windows(image, block.span, self.grid, four_angles(self.distance), self.names)


@dataclass(frozen=True)
class _GaborMapper:
    grid: WindowGrid

    @property
    def _energy(self) -> BlockEnergy:
        return _get_block_energy(math.gcd(self.grid.window, self.grid.stride))

    @property
    def names(self) -> list[str]:
        scale_count, orientation_count = self._energy.bank.shape
        angles = [index * 180 / orientation_count for index in range(orientation_count)]
        return [f"scale{scale}_{angle:g}deg" for scale in range(scale_count) for angle in angles]

    @property
    def halo(self) -> int:
        return self._energy.halo

    def get_block_shape(self, channels: int) -> tuple[int, int]:
        """Return a block (height, width) whose windows exactly fill whole filter blocks."""
        block_size, window = self._energy.side, self.grid.window
        row_count = math.ceil(1.5 * window / block_size)
        # Blocks in a row are filtered together; larger cells need less memory for each.
        column_count = max(row_count, min(self._energy.cell**2, 8) // channels)
        overlap = window - self.grid.stride
        return row_count * block_size - overlap, column_count * block_size - overlap

    @property
    def settings(self) -> dict[str, Any]:
        return {"frequencies": list(self._energy.bank.frequencies)}

    def compute_layers(self, block: GridBlock, value_range: ValueRange) -> Layers:
        grey, span, cell_size = normalise(block.pixels, value_range), block.span, self._energy.cell
        has_data = np.ones(grey.shape, bool) if block.valid is None else block.valid
        valid = crop_with_padding(has_data, span)
        occupied = self.grid.find_valid_cells(valid)
        layers = np.full((len(self.names), *occupied.shape), np.nan, np.float32)
        if not occupied.any():
            return layers
        # No-data pixels are filled with the mean, which minimises the edge at their boundary.
        grey[~has_data] = grey.mean(where=has_data)
        box, core = Box(-span.x, -span.y, *grey.shape[::-1]), span._replace(x=0, y=0)
        energy = self._energy.map(grey, box=box, core=core)
        valid = valid.reshape(len(energy), cell_size, -1, cell_size)
        weights = valid.sum(axis=(1, 3), dtype=np.float32)
        shape, step = (self.grid.window // cell_size,) * 2, self.grid.stride // cell_size
        area = np.where(occupied, compute_window_sums(weights, shape)[::step, ::step], np.nan)
        planes = np.moveaxis(energy.reshape(*weights.shape, -1), 2, 0)
        for layer, plane in zip(layers, planes, strict=True):
            layer[:] = compute_window_sums(plane * weights, shape)[::step, ::step] / area
        return layers


@functools.lru_cache(maxsize=1)
def _get_block_energy(cell_size: int) -> BlockEnergy:
    from hexsym.hexagonal.gabor import GaborBank
    from hexsym.hexagonal.gabor_blocks import BlockEnergy

    return BlockEnergy(GaborBank(), cell=cell_size)


def write_feature_map(
    image: Source,
    out: FilePath,
    window: int,
    *,
    method: str = "haralick",
    stride: int = 1,
    levels: int | None = None,
    value_range: ValueRange | None = None,
    distance: int | None = None,
    measures: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    job: Job | None = None,
) -> tuple[int, int, int]:
    """Write one float32 layer per feature to a TIFF or HDF5 file; return (layers, rows, columns).

    Method "haralick" computes :func:`hexsym.texture.haralick_map`. Method "gabor" computes the
    mean local energy in each window, at 5 scales (finest first) and 8 orientations, of pixels
    scaled to 0..1. The map has one pixel per ``stride`` image pixels, and NaN where the image has
    no data. The other arguments are those of :func:`extract_features`.
    """
    job, grid = job or Job(), WindowGrid(window, stride)
    mapper = _create_mapper(method, grid, levels, distance, measures)
    validate_value_range(value_range)
    check_not_input(out, get_source_paths(image))
    if validate_map_path(out) == "PNG":
        raise BadFileError(out, "a PNG cannot hold measurements; use .tif or .h5")
    with job.budget(), open_raster(image) as raster:
        planes = BandSelection.from_channels(raster.channels, bands)
        planes.prepare_raster(raster)
        if value_range is None:
            value_range = planes.estimate_value_range(raster)
            if raster.dtype != np.uint8:
                report_value_range(job, raster.dtype.name, value_range)
        layers = [Layer(name, np.float32, np.nan) for name in planes.prefix_names(mapper.names)]
        shift = (window - stride) % 2 / 2
        shape = grid.get_shape(raster.height, raster.width)
        output_grid = Grid(shape, (stride, stride), (shift, shift), raster.geotags)
        attributes = {"method": method, "window": window, "value_range": list(value_range)}

        block_shape = mapper.get_block_shape(raster.channels)
        block_bytes = 8 * len(layers) * math.prod(grid.get_shape(*block_shape))
        require_memory(block_bytes, raster.name, "choose fewer --bands")
        tops, lefts = (np.arange(count) * stride - grid.margin for count in shape)
        block = max(block_shape[0] // stride, 1), max(block_shape[1] // stride, 1)
        cells = CellGrid(tops, lefts, (window, window), block, mapper.halo)
        functions = [
            functools.partial(_compute_plane_layers, mapper, plane, value_range)
            for plane in planes.split_bands()
        ]
        with write_map(out, layers, output_grid, attributes | mapper.settings) as write_block:
            for _, block_layers in map_blocks(raster, cells, functions, job):
                write_block(block_layers)
    return len(layers), *shape


type _Mapper = _HaralickMapper | _GaborMapper


def _create_mapper(
    method: str,
    grid: WindowGrid,
    levels: int | None,
    distance: int | None,
    measures: Sequence[str] | None,
) -> _Mapper:
    if method == "gabor":
        reject_options("Gabor energy", levels=levels, distance=distance, measures=measures)
        return _GaborMapper(grid)
    if method != "haralick":
        raise BadInputError(f"expected the method haralick or gabor for a map, got {method!r}")
    levels, distance = resolve_glcm_options(method, levels, distance)
    validate_offsets(four_angles(distance), window=grid.window)
    return _HaralickMapper(grid, validate_measures(measures or HARALICK), levels, distance)


def _compute_plane_layers(
    mapper: _Mapper, plane: BandSelection, value_range: ValueRange, block: GridBlock
) -> list[Layers]:
    block = replace(block, pixels=plane.extract_planes(block.pixels)[0])
    return list(mapper.compute_layers(block, value_range))
