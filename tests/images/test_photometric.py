"""Colour conversion, transparency and no-data match what an image viewer displays."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym.images import open_raster, read_picture, samples, shrink

pytestmark = [pytest.mark.usefixtures("buffer_sizes"), pytest.mark.filterwarnings("error")]

PHOTO = Image.fromarray(samples.photo("meadow")).resize((60, 40))
GREY = np.asarray(PHOTO.convert("L"))
LINEAR_RGB = imagecodecs.cms_profile(
    "rgb",
    whitepoint=(0.3127, 0.3290, 1),
    primaries=(0.64, 0.33, 1, 0.30, 0.60, 1, 0.15, 0.06, 1),
    gamma=1.0,
)


@pytest.fixture
def save_image(tmp_path):
    def save_image(image, name, **options):
        if isinstance(image, np.ndarray):
            tifffile.imwrite(tmp_path / name, image, **options)
        else:
            image.save(tmp_path / name, **options)
        return tmp_path / name

    return save_image


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_icc_profile_is_applied(read_image, save_image, name):
    path = save_image(Image.new("RGB", (8, 8), (55, 55, 55)), name, icc_profile=LINEAR_RGB)
    # A linear intensity of 55/255 is level 128 in sRGB.
    assert_allclose(read_image(path).pixels, 128, atol=2)


def test_grey_icc_profile_is_applied(read_image, save_image):
    linear = imagecodecs.cms_profile("gray", whitepoint=(0.3457, 0.3585, 1), gamma=1.0)
    block = read_image(save_image(Image.new("L", (8, 8), 55), "a.png", icc_profile=linear))
    assert_allclose(block.pixels, np.full((8, 8, 1), 128), atol=1)


@pytest.mark.parametrize("profile", [imagecodecs.cms_profile("srgb"), b"not a profile"])
def test_srgb_and_invalid_profiles_are_ignored(read_image, save_image, make_noise, profile):
    uint16_pixels = make_noise((9, 9, 3), "u2")
    assert_array_equal(
        read_image(save_image(uint16_pixels, "a.tif", iccprofile=profile)).pixels, uint16_pixels
    )


def test_cmyk_is_converted_to_rgb(read_image, save_image):
    levels = np.array([[[255, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)
    for array in (levels, levels * np.uint16(257)):
        block = read_image(save_image(array, "a.tif", photometric="separated"))
        assert block.pixels.tolist() == [[[0, 255, 255], [0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_icc_profile_is_applied(read_image, save_image, name):
    """In this profile, every colour without black ink has L* = 50.2: level 119."""
    curve, identity = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    corners = 8 * bytes([128, 128, 128, 0, 128, 128])
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + 4 * curve + corners + 3 * curve
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x2100000, b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    path = save_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), name, icc_profile=profile)
    assert_allclose(read_image(path).pixels, 119, atol=1)


def test_lab_is_converted_to_rgb(read_image, save_image):
    lab = PHOTO.convert("LAB")
    assert np.abs(read_image(save_image(lab, "a.tif")).pixels - np.asarray(PHOTO, int)).mean() < 2


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jp2", None])
def test_alpha_is_composited_on_white_and_zero_alpha_is_nodata(read_image, save_image, name):
    rgba = np.array([[[9, 9, 9, 255]] * 2 + [[0, 100, 0, 51], [200, 0, 0, 0]]], np.uint8)
    block = read_image(save_image(Image.fromarray(rgba), name, lossless=True) if name else rgba)
    assert block.pixels.tolist() == [[[9, 9, 9]] * 2 + [[204, 224, 204], [255, 255, 255]]]
    assert block.valid.tolist() == [[True, True, True, False]]


def test_premultiplied_alpha(read_image, save_image):
    rgba = np.array([[[0, 20, 0, 51]]], np.uint8)
    path = save_image(rgba, "a.tif", photometric="rgb", extrasamples=["assocalpha"])
    assert read_image(path).pixels.tolist() == [[[204, 224, 204]]]


@pytest.mark.parametrize(("mode", "name"), [("P", "a.gif"), ("P", "a.png"), ("L", "a.png")])
def test_colour_key_is_transparent(read_image, save_image, mode, name):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert(mode)
    block = read_image(save_image(image, name, transparency=1))
    assert block.pixels.tolist() == [[[0], [255]]]
    assert block.valid.tolist() == [[True, False]]


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_textured_fourth_band_declared_as_alpha_is_data(read_image, save_image, make_noise, dtype):
    bands = make_noise((30, 20, 4), dtype)
    bands[:12] = 0
    path = save_image(
        bands, "a.tif", photometric="rgb", extrasamples=["unassalpha"], compression="lzw"
    )
    assert_array_equal(read_image(path).pixels, bands)
    bands[12:, :, 3] = 65535 if dtype == "u2" else 1
    block = read_image(save_image(bands, "b.tif", photometric="rgb", extrasamples=["unassalpha"]))
    assert_array_equal(block.pixels[12:].astype("f4"), bands[12:, :, :3].astype("f4"))
    assert not block.valid[:12].any()


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (255 - GREY, {"photometric": "miniswhite"}),
        (~(GREY * np.uint16(257)), {"photometric": "miniswhite"}),
        (1 - GREY / np.float32(255), {"photometric": "miniswhite"}),
        (GREY * np.uint16(4), {}),
        (GREY * np.uint16(16), {}),
        (GREY * np.int16(16), {}),
        (GREY * np.uint16(257), {}),
        (GREY / 255, {}),
        (GREY.astype("f4"), {}),
    ],
)
def test_high_bit_depth_matches_8_bit_rendering(save_image, array, options):
    assert_allclose(
        read_picture(save_image(array, "a.tif", **options)).pixels[..., 0], GREY, atol=1
    )


@pytest.mark.parametrize(
    ("dtype", "nodata", "declared"),
    [("f4", np.nan, "nan"), ("f4", np.inf, ""), ("f4", -3.4028235e38, ""), ("f4", -99.9, "-99.9"),
     ("f8", -1.7e308, "-1.7e308"), ("i2", -9999, "-9999"), ("u2", 0, "0")],
)  # fmt: skip
def test_nodata_is_invalid_and_excluded_from_value_range(
    read_image, save_image, dtype, nodata, declared
):
    array = np.array([[3000, nodata, 3010]], dtype)
    path = save_image(array, "a.tif", extratags=[(42113, "s", 0, declared)] if declared else [])
    block = read_image(path)
    assert block.valid.tolist() == [[True, False, True]]
    assert block.pixels.ravel().tolist() == [3000, 0, 3010]
    with open_raster(path) as raster:
        assert raster.value_range == (3000, 3010)


def test_nodata_zero_must_match_in_all_bands(read_image, save_image):
    array = np.array([[[0, 0, 0], [0, 9, 0]]], np.uint8)
    path = save_image(array, "a.tif", photometric="rgb", extratags=[(42113, "s", 0, "0")])
    assert read_image(path).valid.tolist() == [[False, True]]


def test_tiff_mask_and_masked_array_set_validity(read_image, make_noise, tmp_path):
    array, mask = make_noise((40, 50, 3)), make_noise((40, 50)) > 50
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(array, tile=(16, 16))
        tiff.write(mask, subfiletype=4, photometric="mask", compression="zlib")
    for source in (path, np.ma.array(array, mask=np.dstack([~mask] * 3))):
        block = read_image(source)
        assert_array_equal(block.valid, mask)
        assert_array_equal(block.pixels[mask], array[mask])


def test_geotags_round_trip(save_image):
    tags = {33550: (10.0, 10.0, 0.0), 34735: (1, 1, 0, 0), 34737: "Projeção |".encode()}
    extras = [
        (33550, "d", 3, tags[33550]),
        (34735, "H", 4, tags[34735]),
        (34737, "s", 0, tags[34737]),
    ]
    with open_raster(save_image(GREY, "a.tif", extratags=extras)) as raster:
        assert raster.geotags == tags


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp", "a.mpo"])
def test_later_pages_are_counted_and_readable(save_image, name):
    others = [Image.new("RGB", PHOTO.size, colour) for colour in ("red", "blue")]
    options = {"a.webp": {"lossless": True}, "a.mpo": {"quality": 100, "subsampling": 0}}.get(
        name, {}
    )
    picture = read_picture(
        path := save_image(PHOTO, name, save_all=True, append_images=others, **options)
    )
    red, blue = (read_picture(path, page=page) for page in (1, 2))
    assert_allclose([red.pixels[9, 9], blue.pixels[9, 9]], [[255, 0, 0], [0, 0, 255]], atol=2)
    assert picture.unread_pages == 2
    assert np.abs(picture.pixels - np.asarray(PHOTO, int)).mean() < 5


def test_previews_and_overviews_are_not_counted_as_pages():
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        tiff.write(GREY[::4, ::4], subfiletype=1)
        tiff.write(GREY)
        tiff.write(GREY[::2, ::2], subfiletype=1)
    picture = read_picture(file.getvalue())
    assert (picture.width, picture.height, picture.unread_pages) == (60, 40, 0)


@pytest.mark.parametrize("name", ["wrong.JPG", "none", "café 写真\n\udcff.gif"])
def test_format_detection_ignores_file_name(read_image, save_image, name):
    assert_array_equal(read_image(save_image(PHOTO, name, format="PNG")).pixels, PHOTO)


def test_corrupt_exif_is_ignored(read_image, save_image):
    path = save_image(PHOTO, "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff broken")
    assert read_image(path).pixels.shape == (40, 60, 3)


def test_geotiff_fourth_band_is_alpha_only_if_mostly_opaque(read_image, save_image, make_noise):
    bands = make_noise((30, 20, 4))
    options = {"extrasamples": ["unassalpha"], "extratags": [(33550, "d", 3, (1, 1, 0))]}
    assert_array_equal(
        read_image(save_image(bands, "a.tif", photometric="rgb", **options)).pixels, bands
    )
    bands[10:, :, 3] = 255  # Opaque below a feathered border.
    block = read_image(save_image(bands, "b.tif", photometric="rgb", **options))
    assert_array_equal(block.pixels[10:], bands[10:, :, :3])


@pytest.mark.parametrize("outlier", [6553.5, -1e9])
def test_float_outlier_is_excluded_from_value_range(outlier):
    image = GREY / 255
    image[0, 0] = outlier
    assert_allclose(read_picture(image).pixels[1:, :, 0], GREY[1:], atol=1)


def test_nodata_in_unused_bands_is_ignored():
    image = np.array([[[1, np.nan, 3], [np.nan, np.nan, 6]]])
    with open_raster(image) as raster:
        assert not raster.read().valid.any()
        raster.use_bands([1, 3])
        block = raster.read()
    assert block.valid.tolist() == [[True, False]]
    assert block.pixels.tolist() == [[[1, 0, 3], [0, 0, 0]]]


@pytest.mark.parametrize(("dtype", "stuck_value"), [("u2", 65535), ("u2", 16383), ("i2", -32768)])
@pytest.mark.parametrize("index", [np.s_[0, 0], np.s_[0, :3]])
def test_stuck_pixels_are_excluded_from_value_range(dtype, stuck_value, index):
    image = GREY.astype(dtype) * 16
    image[index] = stuck_value
    assert_allclose(read_picture(image).pixels[1:, :, 0], GREY[1:], atol=1)


def test_small_bright_region_is_included_in_value_range():
    dark_image = np.tile(GREY, (4, 4)) // 8
    dark_image[10:18, 10:18] = 255
    assert_allclose(read_picture(dark_image * np.uint16(257)).pixels[..., 0], dark_image, atol=1)


@pytest.mark.parametrize(("dtype", "opaque"), [("f4", 255), ("f4", 1), ("u2", 255), ("i2", 32767)])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_declared_alpha_is_alpha_at_any_depth(
    read_image, save_image, make_noise, dtype, opaque, count
):
    bands = make_noise((20, 30, count + 1), dtype)
    bands[..., -1] = opaque
    bands[:5, :, -1] = 0
    options = {"planarconfig": "contig", "extrasamples": [0] * (count - 1) + [2]}
    block = read_image(save_image(bands, "a.tif", photometric="minisblack", **options))
    assert_array_equal(block.valid, bands[..., -1] > 0)
    assert_array_equal(block.pixels[5:], bands[5:, :, :-1])


@pytest.mark.parametrize(
    ("tiff_options", "axes"),
    [
        ({"imagej": True}, "CYX"),
        ({"imagej": True, "truncate": True}, "ZCYX"),
        ({"ome": True}, "CZYX"),
        ({}, "CYX"),
    ],
)
def test_channels_stored_as_pages_are_bands(read_image, save_image, make_noise, tiff_options, axes):
    stack = make_noise((2, 5, 20, 30), "u2")
    stored = {"CYX": stack[0], "ZCYX": stack, "CZYX": stack.swapaxes(0, 1)}[axes]
    path = save_image(
        stored, "a.tif", metadata={"axes": axes}, photometric="minisblack", **tiff_options
    )
    for page in range(len(axes) - 2):
        assert_array_equal(read_image(path, page=page).pixels, np.moveaxis(stack[page], 0, 2))
    assert read_picture(path).unread_pages == len(axes) - 3


@pytest.mark.parametrize(
    ("levels", "background"), [((0, 0), 255), ((255, 255), 0), ((255, 0), 128), ((180, 90), 255)]
)
@pytest.mark.parametrize("side", [None, 30])
def test_drawing_gets_contrasting_background(save_image, levels, background, side):
    drawing = np.zeros((60, 60, 4), np.uint8)
    drawing[8:16, 10:50], drawing[40:48, 10:50] = ((level, level, level, 255) for level in levels)
    pixels = read_picture(save_image(Image.fromarray(drawing), "a.png"), side=side).pixels
    actual = pixels[np.array([12, 44, 30]) * len(pixels) // 60, len(pixels) // 2, 0]
    assert_allclose(actual, [*levels, background], atol=1)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg", "a.bmp"])
def test_non_square_pixels_are_resampled(save_image, name):
    picture = read_picture(save_image(PHOTO, name, dpi=(200, 100)))
    assert (picture.width, picture.height, picture.pixels.shape) == (60, 40, (80, 60, 3))
    assert shrink(picture, 40).pixels.shape == (40, 30, 3)
    assert read_picture(save_image(PHOTO, name, dpi=(72, 1))).aspect == 1.5


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("f4", 1)])
def test_gradient_in_high_bit_depth_tiff_is_alpha(read_image, save_image, make_noise, dtype, white):
    bands = make_noise((20, 60, 4), dtype)
    bands[0, 0, 3] = white  # One saturated pixel does not make a data band alpha.
    assert read_image(save_image(bands, "a.tif", photometric="rgb")).pixels.shape[2] == 4
    bands[..., 3] = np.linspace(0, white, 60)
    block = read_image(save_image(bands, "b.tif", photometric="rgb"))
    assert_array_equal(block.opacity[0], np.linspace(0, 255, 60).round())
