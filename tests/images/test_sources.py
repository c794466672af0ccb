"""An image is the same whether it comes as a path, an open file, a Pillow image or band files."""

import gzip
import io
import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from hexsym.images import BandFiles, open_raster, read_picture, samples
from hexsym.images.source import iter_content_bytes, make_reusable
from hexsym.runtime import BadFileError, BadInputError

pytestmark = pytest.mark.filterwarnings("error")

PHOTO = Image.fromarray(samples.photo("beach")).resize((45, 33))


@pytest.mark.parametrize(
    ("mode", "file_format", "options"),
    [
        *((mode, "PNG", {}) for mode in ("1", "L", "LA", "RGBA", "I;16")),
        ("P", "PNG", {"transparency": bytes(range(0, 250, 2))}),
        ("P", "GIF", {"transparency": 9}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\6\0\0\0\0\0\0\0"}),
        *((mode, "TIFF", {}) for mode in ("F", "I", "LAB")),
    ],
)
def test_pillow_image_matches_its_file(read_image, buffer_sizes, mode, file_format, options):
    image = PHOTO.convert("L") if mode == "I;16" else PHOTO
    image.convert(mode).save(file := io.BytesIO(), file_format, **options)
    expected, actual = read_image(file.getvalue()), read_image(Image.open(file))
    assert_array_equal(actual.pixels, expected.pixels)
    assert_array_equal(actual.valid, expected.valid)


def test_file_objects_are_rereadable_and_stay_open(tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    data = path.read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, data)
    os.close(write_descriptor)
    with (
        open(path, "rb") as disk_file,
        open(read_descriptor, "rb") as pipe,
        gzip.open(tmp_path / "a.gz") as gz,
    ):
        (file_at_eof := io.BytesIO()).write(data)
        for file in (disk_file, pipe, gz, file_at_eof):
            assert_array_equal(read_picture(file).pixels, PHOTO)
            assert b"".join(iter_content_bytes(file)) == data
            assert not file.closed
        assert make_reusable(disk_file) == str(path)
    for unusable in (disk_file, io.StringIO("text")):
        with pytest.raises(BadInputError, match="not open for reading bytes"):
            read_picture(unusable)


def test_band_files_are_stacked_with_per_band_nodata(
    read_image, buffer_sizes, make_noise, tmp_path
):
    bands = make_noise((3, 40, 50)).astype("i2") + 1
    bands[0, 0], bands[2, 1] = -9999, -1
    paths = [tmp_path / f"{k}.tif" for k in range(3)]
    tifffile.imwrite(paths[0], bands[0], tile=(16, 16), extratags=[(42113, "s", 0, "-9999")])
    tifffile.imwrite(paths[1], bands[1].astype("f4"), compression="lzw")
    tifffile.imwrite(paths[2], bands[2], extratags=[(42113, "s", 0, "-1")])
    tifffile.imwrite(f"{paths[1]}.msk", np.indices((40, 50))[0] != 2)
    block = read_image(BandFiles(paths))
    assert block.valid.all(axis=1).tolist() == [False] * 3 + [True] * 37
    assert_array_equal(block.pixels[3:], np.dstack(bands)[3:])
    with open_raster(BandFiles(paths)) as raster:
        raster.use_bands([2, 3])
        assert raster.read().valid[0].all()


@pytest.mark.parametrize(
    ("width", "x_offset", "cause"), [(9, 0, "one grid"), (8, 10, "georeferencing")]
)
def test_band_files_of_different_grids_are_rejected(tmp_path, width, x_offset, cause):
    for name, columns, x in (("a.tif", 8, 0), ("b.tif", width, x_offset)):
        tags = [(33922, "d", 6, (0, 0, 0, 5e5 + x, 4e6, 0))]
        tifffile.imwrite(tmp_path / name, np.ones((8, columns), "u2"), extratags=tags)
    with pytest.raises(BadFileError, match=rf"b\.tif.*{cause}"):
        open_raster(BandFiles([tmp_path / "a.tif", tmp_path / "b.tif"]))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_gdal_sidecars_define_nodata(read_image, buffer_sizes, tmp_path, name):
    grey = np.array(PHOTO.convert("L")).clip(8)
    grey[0] = 7
    Image.fromarray(grey).save(path := tmp_path / name)
    band = '<PAMRasterBand band="1"><NoDataValue>7.000E+00</NoDataValue></PAMRasterBand>'
    (tmp_path / f"{name}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    tifffile.imwrite(f"{path}.msk", (np.indices(grey.shape)[0] != 1) * np.uint8(255))
    block = read_image(path)
    assert block.valid.any(axis=1).tolist() == [False] * 2 + [True] * 31
    assert_array_equal(block.pixels[2:, :, 0], grey[2:])


def test_common_files_need_neither_tifffile_nor_imagecodecs(tmp_path):
    (exif := Image.Exif())[274] = 6
    for name in ("a.jpg", "a.png"):
        PHOTO.save(tmp_path / name, exif=exif)
    program = (
        "import sys, hexsym.images as images; list(map(images.read_picture, sys.argv[1:])); "
        "assert not {'tifffile', 'imagecodecs'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *tmp_path.iterdir()], check=True)


def test_metadata_comes_from_the_header():
    PHOTO.save(file := io.BytesIO(), "JPEG", quality=100, exif=b"Exif\0\0MM", icc_profile=b"icc")
    with open_raster(file) as raster:
        assert raster.metadata == (b"MM", b"icc", (1,) * 64)
