"""Multi-band scenes as tifffile and GDAL save them."""

import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from numpy.testing import assert_array_equal

from hexsym.images import Box, open_raster
from hexsym.images.geo import georeferencing as geo
from hexsym.runtime.errors import BadFileError, HexsymError

CUBE = np.random.default_rng(0).integers(1, 4000, (64, 64, 70), np.uint16)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (CUBE[:40, :, :6], {}),
        (CUBE[:40, :, :6], {"compression": "zlib"}),
        (CUBE[:40, :, :6], {"truncate": True}),
        (CUBE[:9, :8, :7], {"metadata": {"axes": "YXC"}}),
        (CUBE, {}),
    ],
)
def test_bands_last_array_is_read_whole(tmp_path, samples, options):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    with open_raster(tmp_path / "a.tif") as raster:
        assert_array_equal(raster.read(Box(2, 5, 3, 3)).pixels, samples[5:8, 2:5])
        assert_array_equal(raster.read().pixels, samples)
        assert raster.unread_pages == 0


def test_stack_of_images_remains_pages(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", CUBE[:5])
    with open_raster(tmp_path / "a.tif") as raster:
        assert (raster.height, raster.width, raster.unread_pages) == (64, 70, 4)


@pytest.mark.parametrize(("name", "driver"), [("a.vrt", "VRT"), ("a.bsq", "ENVI")])
def test_gdal_formats_give_pixels_no_data_and_georeferencing(tmp_path, monkeypatch, name, driver):
    samples, transform = CUBE[..., :5].copy(), rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)
    samples[:3] = 0
    settings = "GTiff", 64, 64, 5, "EPSG:32633", transform, "uint16", 0
    with rasterio.open(tmp_path / "a.tif", "w", *settings) as file:
        file.write(np.moveaxis(samples, 2, 0))
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / name, driver=driver)
    with open_raster(tmp_path / name) as raster:
        block = raster.read()
        assert geo.get_epsg_code(raster.geotags) == 32633
        assert_array_equal(geo.get_affine_transform(raster.geotags).ravel(), transform[:])
    assert_array_equal(block.pixels, samples)
    assert_array_equal(block.valid, samples[..., 0] > 0)
    if driver == "VRT":
        (tmp_path / "a.tif").unlink()
        with pytest.raises(BadFileError, match=r"a\.tif"):
            open_raster(tmp_path / name).read()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(HexsymError, match=r"hexsym\[gis\]"):
        open_raster(tmp_path / name)
