"""Decoder of the rasters that only GDAL reads: VRT mosaics, ENVI and ERDAS Imagine files."""

import os

import numpy as np

from hexsym.images.band_metadata import Band
from hexsym.images.formats.decoder import Decoder, Strips
from hexsym.images.geo import gdal
from hexsym.images.photometric import Photometry
from hexsym.runtime.memory import MIB

_CACHE_BYTES = 16 * MIB
"""By default GDAL caches blocks in up to 5% of the machine's memory."""


class GdalDecoder(Decoder):
    seekable = True

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name)
        self._task = f"reading {os.path.basename(path)}"
        with gdal.use_rasterio(self._task, name) as rasterio:
            self._dataset = dataset = rasterio.open(os.path.abspath(path))
            self.geotags = gdal.convert_to_geotags(dataset)
        if not dataset.count or any("complex" in dtype for dtype in dataset.dtypes):
            raise self.make_error(f"expected bands of real numbers, got {dataset.dtypes}")
        self.set_shape(
            dataset.height, dataset.width, dataset.count, np.result_type(*dataset.dtypes)
        )
        roles = [role.name for role in dataset.colorinterp]
        alpha = roles.index("alpha") if "alpha" in roles else None
        colours = dataset.colormap(1) if roles == ["palette"] else {}
        palette = np.array([*colours.values()], np.uint8)[:, :3] if colours else None
        nodata = [value for index, value in enumerate(dataset.nodatavals) if index != alpha]
        self.photometry = Photometry(alpha=alpha, palette=palette).replace_nodata(nodata)
        names = (description or "" for description in dataset.descriptions)
        self.bands = dict(enumerate(map(Band, names, dataset.scales, dataset.offsets, strict=True)))

    def iter_strips(self, top: int) -> Strips:
        for y, row_count in self.iter_strip_spans(top):
            window = (y, y + row_count), (0, self.width)
            with gdal.use_rasterio(self._task, self.name, GDAL_CACHEMAX=_CACHE_BYTES):
                bands = [self._dataset.read(band, window=window) for band in self._dataset.indexes]
            yield y, np.dstack(bands)

    def close(self) -> None:
        self._dataset.close()
