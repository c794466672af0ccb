"""Bands, tiles and pictures match the whole image, for any buffer size."""

import io

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym.images import Box, normalise, open_raster, read_picture, samples, shrink
from hexsym.images.tiling import compute_tile_origins
from hexsym.images.value_range import infer_value_range
from hexsym.runtime import BadInputError

few_examples = settings(
    max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
lengths = st.integers(1, 45)
PHOTO = Image.fromarray(samples.photo("desert"))


@st.composite
def draw_image(draw):
    """Generate a source, with its expected pixels and validity mask."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    pixels = rng.integers(1, 255, (draw(lengths), draw(lengths), 3), np.uint8)
    valid, file = np.ones(pixels.shape[:2], bool), io.BytesIO()
    source_type = draw(st.sampled_from(["array", "PNG", "BMP", "rotated tiles", "nodata"]))
    if source_type == "array":
        return pixels, pixels, valid
    if source_type == "rotated tiles":
        rotated = [(274, "H", 1, 6)]
        tifffile.imwrite(file, np.rot90(pixels), photometric=2, tile=(16, 16), extratags=rotated)
    elif source_type == "nodata":
        valid = rng.random(valid.shape) > 0.02
        np.save(file, np.where(valid[..., None], pixels, np.nan))
    else:
        Image.fromarray(pixels).save(file, source_type)
    return file.getvalue(), pixels * valid[..., None], valid


def assert_valid(actual, expected):
    assert_array_equal(np.ones_like(expected) if actual is None else actual, expected)


@few_examples
@given(draw_image(), st.none() | lengths, st.integers(0, 50))
def test_bands_cover_the_image_once_with_their_halos(buffer_sizes, image, rows, halo):
    source, pixels, valid = image
    with open_raster(source) as raster:
        bands = list(raster.bands(rows, halo))
    assert_array_equal(np.concatenate([band.pixels[band.inner] for band in bands]), pixels)
    for band in bands:
        with_halo = slice(max(0, band.core.y - halo), band.core.bottom + halo)
        assert_array_equal(band.pixels, pixels[with_halo])
        assert_valid(band.valid, valid[with_halo])


@few_examples
@given(draw_image(), st.tuples(lengths, lengths), st.tuples(lengths, lengths), st.none() | lengths)
def test_tiles_match_array_slices(buffer_sizes, image, size, stride, batch):
    source, pixels, valid = image
    tops, lefts = map(compute_tile_origins, valid.shape, size, stride, strict=True)
    indices = []
    with open_raster(source) as raster:
        for tiles in raster.tiles(size, stride, batch=batch):
            slices = [Box(x, tiles.y, size[1], size[0]).slices for x in tiles.x]
            assert_array_equal(tiles.pixels, [pixels[region] for region in slices])
            assert_valid(tiles.valid, np.array([valid[region] for region in slices]))
            indices += [(tiles.row, tiles.column + k, tiles.y, x) for k, x in enumerate(tiles.x)]
    assert indices == [(i, j, y, x) for i, y in enumerate(tops) for j, x in enumerate(lefts)]


@few_examples
@given(draw_image(), st.lists(st.tuples(lengths, lengths, lengths, lengths), max_size=5))
def test_boxes_can_be_read_in_any_order(buffer_sizes, image, boxes):
    source, pixels, _ = image
    with open_raster(source) as raster:
        for x, y, width, height in boxes:
            box = Box(x % raster.width, y % raster.height, width, height)
            assert_array_equal(raster.read(box).pixels, pixels[box.slices])


@given(lengths, lengths, lengths)
def test_tile_origins_cover_both_edges(length, size, stride):
    origins = compute_tile_origins(length, size, stride)
    assert (origins[0], origins[-1]) == (0, max(0, length - size))
    assert ((np.diff(origins) > 0) & (np.diff(origins) <= stride)).all()


def test_tiles_of_a_box():
    array = np.arange(100, dtype=np.uint8).reshape(10, 10)
    with open_raster(array) as raster:
        (tiles,) = raster.tiles(2, box=Box(5, 8, 3, 9))
    assert tiles.pixels[..., 0].tolist() == [[[85, 86], [95, 96]], [[86, 87], [96, 97]]]


@pytest.mark.parametrize(
    "call", [lambda r: r.bands(0), lambda r: r.bands(1, -1), lambda r: r.tiles(0)]
)
def test_invalid_sizes_are_rejected(call):
    with pytest.raises(BadInputError), open_raster(np.eye(3)) as raster:
        next(call(raster))


@pytest.mark.parametrize(
    ("extremes", "expected"),
    [((0, 65535), (0, 65535)), ((30000, 30400), (30000, 30400)), ((0, 0), (0, 1)),
     ((700, 700), (0, 1023)), ((-5, -5), (-5, 0)), ((0, 1e6), (0, 1e6))],
)  # fmt: skip
def test_infer_value_range(extremes, expected):
    assert infer_value_range(*extremes) == expected


def test_normalise_keeps_a_small_signal_on_a_large_offset():
    values = 2**40 + np.arange(3)
    assert normalise(values, (2**40, 2**40 + 2)).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("source_type", ["JPEG", "PNG"])
@pytest.mark.parametrize("box", [None, Box(101, 53, 150, 99), Box(300, 200, 500, 500)])
def test_read_picture_matches_resized_crop(buffer_sizes, source_type, box):
    PHOTO.save(file := io.BytesIO(), source_type, quality=95)
    picture = read_picture(file.getvalue(), side=40, box=box)
    region = Image.fromarray(np.asarray(PHOTO)[box.slices]) if box else PHOTO
    assert (picture.width, picture.height) == region.size
    assert picture.pixels.shape[1] == 40
    expected = region.resize(picture.pixels.shape[1::-1], Image.Resampling.HAMMING)
    assert np.abs(picture.pixels - np.asarray(expected, int)).mean() < 2


def test_a_small_box_is_read_at_full_resolution(buffer_sizes):
    PHOTO.save(file := io.BytesIO(), "JPEG")
    box = Box(100, 150, 30, 20)
    picture = read_picture(file.getvalue(), side=40, box=box)
    assert_array_equal(picture.pixels, np.asarray(Image.open(file))[box.slices])


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 1), (3, 900)])
@pytest.mark.parametrize("source_type", ["JPEG", "PNG"])
def test_read_picture_with_extreme_aspect_ratio(shape, source_type):
    Image.new("L", shape[::-1], 77).save(file := io.BytesIO(), source_type)
    picture = shrink(read_picture(file.getvalue(), side=50), 10)
    assert picture.pixels.shape == (*(10 if length == 900 else 1 for length in shape), 3)
    assert_allclose(picture.pixels, 77, atol=1)


def test_value_range_uses_only_rendered_bands():
    bands = np.array([[[0, 1023, 512, 60000, 0]]], np.uint16)
    assert read_picture(bands).pixels.tolist() == [[[0, 255, 128]]]


@settings(few_examples, max_examples=20)
@given(draw_image(), lengths, st.integers(0, 99))
def test_tiles_at_matches_array_slices(buffer_sizes, image, side, seed):
    source, pixels, valid = image
    side = min(side, *valid.shape)
    y, x = np.random.default_rng(seed).integers(np.subtract(valid.shape, side - 1), size=(9, 2)).T
    yielded_indices = []
    with open_raster(source) as raster:
        for indices, tiles, masks in raster.tiles_at(x, y, side):
            slices = [Box(x[index], y[index], side, side).slices for index in indices]
            assert_array_equal(tiles, [pixels[region] for region in slices])
            assert_valid(masks, np.array([valid[region] for region in slices]))
            yielded_indices += indices.tolist()
    assert sorted(yielded_indices) == list(range(9))


def test_blocks_match_array_slices(buffer_sizes, make_noise):
    image, file = make_noise((40, 50, 3)), io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    rows, columns = [(0, 9), (0, 25), (20, 40), (33, 40)], [(2, 30), (20, 50)]
    with open_raster(file.getvalue()) as raster:
        blocks = list(raster.blocks(rows, columns))
    assert [b.box.slices for b in blocks] == [(slice(*y), slice(*x)) for y in rows for x in columns]
    assert all(np.array_equal(block.pixels, image[block.box.slices]) for block in blocks)
