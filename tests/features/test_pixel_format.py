"""Normalised pixel values do not depend on an image's bit depth or offset."""

import io
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

from hexsym.features.descriptor import choose_descriptor
from hexsym.features.pixel_format import PixelFormat
from hexsym.features.tiling import describe_images
from hexsym.images import open_raster, samples
from hexsym.runtime import BadFileError

GREY_IMAGES = [
    samples.texture(name, 0)[:32, :32, 1] for name in ("brick", "wood", "grass", "water")
]
DEPTH_CONVERSIONS = {
    "10 bits": lambda grey: grey * np.uint16(4),
    "12 bits": lambda grey: grey * np.uint16(16),
    "16 bits": lambda grey: grey * np.uint16(257),
    "0 to 1": lambda grey: grey / np.float32(255),
    "0 to 255": lambda grey: grey.astype("f4"),
}


def compute_rows(descriptor, images):
    return np.array([features.row for features in describe_images(descriptor, images)])


def read_planes(pixels, image):
    with open_raster(image) as raster:
        return pixels.adapt_to_raster(raster).planes(raster.read().pixels[None])


@pytest.mark.parametrize("trained", DEPTH_CONVERSIONS)
@pytest.mark.parametrize("given", DEPTH_CONVERSIONS)
def test_normalisation_does_not_depend_on_bit_depth(trained, given):
    pixels = choose_descriptor(map(DEPTH_CONVERSIONS[trained], GREY_IMAGES)).pixels
    for grey in GREY_IMAGES:
        assert_allclose(
            read_planes(pixels, DEPTH_CONVERSIONS[given](grey))[0, 0], grey / 255, atol=0.01
        )


@pytest.mark.parametrize("trained", [290, 17, -20])
@pytest.mark.parametrize("change", [-273, -5, 2, 50])
def test_offset_changes_only_brightness(trained, change):
    frames = [(grey / 25 + trained).astype("f8") for grey in GREY_IMAGES]
    descriptor = choose_descriptor(frames)
    differences = np.abs(
        compute_rows(descriptor, frames) - compute_rows(descriptor, [f + change for f in frames])
    )
    assert differences.max() < 0.05


def test_dark_tile_is_normalised_as_in_its_scene():
    scene = np.tile(GREY_IMAGES[0], (5, 5)) * np.uint16(257)
    scene[:32] //= 20
    pixels = choose_descriptor([scene], tile=32).pixels
    assert_allclose(read_planes(pixels, scene[:32, :32]), read_planes(pixels, scene)[..., :32, :32])


@pytest.mark.parametrize(
    ("value_range", "image"),
    [
        ((0, 65535), GREY_IMAGES[0] * np.uint16(2)),
        ((0, 1023), GREY_IMAGES[0] * np.uint16(7)),
        ((30000, 30255), GREY_IMAGES[0] + np.uint16(30000)),
    ],
)
def test_format_without_brightness_range_keeps_range_for_similar_images(value_range, image):
    pixels = PixelFormat(value_range=value_range, dtype="uint16")
    with open_raster(image) as raster:
        assert pixels.adapt_to_raster(raster) is pixels


@pytest.mark.parametrize("ink", [0, 255])
def test_alpha_is_content_in_drawings_and_no_data_in_photographs(ink):
    strokes = (GREY_IMAGES[0] > GREY_IMAGES[0].mean()) * np.uint8(255)
    drawing = np.dstack([np.full_like(strokes, ink)] * 3 + [strokes])
    pixels = choose_descriptor([drawing]).pixels
    assert_allclose(read_planes(pixels, drawing)[0, 0], (strokes == ink) * 1, atol=1e-6)
    with open_raster(np.dstack([GREY_IMAGES[2]] * 3 + [strokes])) as raster:
        pixels.adapt_to_raster(raster)
        assert (raster.read().valid == (strokes > 0)).all()


def test_legacy_reading_uses_first_page_only():
    tifffile.imwrite(file := io.BytesIO(), np.stack(GREY_IMAGES[:2]), imagej=True)
    assert_allclose(read_planes(PixelFormat(), file)[0, 0], GREY_IMAGES[0] / 255, atol=1e-6)
    with pytest.raises(BadFileError, match="has 2 bands"):
        read_planes(replace(PixelFormat(), legacy_reading=False), file)
