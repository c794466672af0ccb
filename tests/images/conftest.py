import numpy as np
import pytest

from hexsym.images import open_raster
from hexsym.runtime.memory import buffers

SMALL_BUFFER_SIZES = {
    "strip_bytes": 700,
    "resident_bytes": 2000,
    "chunk_values": 900,
    "jpeg_feed_bytes": 97,
}


@pytest.fixture(params=["default buffers", "small buffers"])
def buffer_sizes(request, monkeypatch):
    """Run a test with default buffers, and with buffers so small that every file is streamed."""
    if request.param == "small buffers":
        for name, size in SMALL_BUFFER_SIZES.items():
            monkeypatch.setattr(buffers, name, size)


@pytest.fixture
def read_image():
    """Return a function that reads a whole image, and checks partial reads against it."""

    def read_image(source, **options):
        with open_raster(source, **options) as raster:
            full_block = raster.read()
            assert full_block.pixels.shape == (raster.height, raster.width, raster.channels)
            assert full_block.pixels.dtype == raster.dtype
            lower_block = raster.read((raster.width // 3, raster.height * 2 // 3, 9, 9))
        with open_raster(source, **options) as raster:
            for block in (lower_block, raster.read(lower_block.box), *raster.bands(7, halo=2)):
                np.testing.assert_array_equal(block.pixels, full_block.pixels[block.box.slices])
        return full_block

    return read_image


@pytest.fixture
def make_noise():
    """Return a function that makes an array of random values, which fill an integer dtype."""
    rng = np.random.default_rng(0)

    def make_noise(shape, dtype="u1"):
        if np.dtype(dtype).kind == "f":
            return rng.normal(0, 100, shape).astype(dtype)
        return (
            np.frombuffer(rng.bytes(int(np.prod(shape)) * 8), dtype, np.prod(shape))
            .reshape(shape)
            .copy()
        )

    return make_noise
