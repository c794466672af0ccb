"""Each decoder returns the values that an independent encoder stored."""

import io
import struct
import zlib

import h5py
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import rasterio
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from hexsym.images import open_raster, samples
from hexsym.runtime import memory

pytestmark = [pytest.mark.usefixtures("buffer_sizes"), pytest.mark.filterwarnings("error")]

PHOTO = Image.fromarray(samples.photo("beach")).resize((75, 53))


def encode_image(image, file_format, **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def encode_tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def decode_with_pillow(data, mode):
    return np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("row_filter", ["NONE", "SUB", "UP", "AVG", "PAETH"])
def test_png_round_trip_is_lossless(read_image, make_noise, dtype, channels, row_filter):
    array = make_noise((31, 29, channels), dtype)
    data = imagecodecs.png_encode(array, filter=imagecodecs.PNG.FILTER[row_filter])
    assert_array_equal(read_image(data, as_stored=True).pixels, array)


def encode_interlaced_png(array, depth):
    def make_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + zlib.crc32(chunk_type + data).to_bytes(4)
        )

    def pack_row(row):
        digits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
        return b"\0" + np.packbits(digits).tobytes()

    passes = [
        array[::8, ::8], array[::8, 4::8], array[4::8, ::4], array[::4, 2::4],
        array[2::4, ::2], array[::2, 1::2], array[1::2],
    ]  # fmt: skip
    rows = b"".join(pack_row(row) for part in passes if part.size for row in part)
    height, width, channels = array.shape
    header = struct.pack(">IIBB2xB", width, height, depth, [0, 4, 2, 6][channels - 1], 1)
    chunks = (
        make_chunk(b"IHDR", header),
        make_chunk(b"IDAT", zlib.compress(rows)),
        make_chunk(b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (4, 1), (8, 2), (8, 3), (16, 1), (16, 3)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (37, 29)])
def test_interlaced_png(read_image, make_noise, depth, channels, shape):
    array = make_noise((*shape, channels), "u2") >> 16 - depth
    assert_array_equal(
        read_image(encode_interlaced_png(array, depth), as_stored=True).pixels, array
    )


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_palette_png_gives_colours_or_indices(read_image, bits):
    image = PHOTO.resize((301, 53)).quantize(1 << bits)
    data = encode_image(image, "PNG", bits=bits)
    assert_array_equal(read_image(data).pixels, image.convert("RGB"))
    assert_array_equal(read_image(data, as_stored=True).pixels[..., 0], image)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_blocks": 2}]
)
def test_jpeg_matches_pillow(read_image, mode, options):
    data = encode_image(PHOTO.convert(mode), "JPEG", **options)
    assert_array_equal(
        read_image(data).pixels, decode_with_pillow(data, "L" if mode == "L" else "RGB")
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_through_a_scratch_file(read_image, monkeypatch, progressive):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as on macOS
    data = encode_image(PHOTO, "JPEG", progressive=progressive)
    with memory.limit_memory(28_000):
        assert_array_equal(read_image(data).pixels, decode_with_pillow(data, "RGB"))


def test_uniform_grey_jpeg_is_not_reported_truncated(read_image):
    data = encode_image(Image.new("RGB", (64, 48), (128, 128, 128)), "JPEG", optimize=True)
    assert (read_image(data).pixels == 128).all()


@pytest.mark.parametrize(
    ("dtype", "bands", "options"),
    [
        ("u1", 1, {}),
        ("i1", 1, {"compression": "packbits"}),
        ("u1", 3, {"compression": "lzw", "predictor": True}),
        ("u2", 4, {"compression": "lzw", "predictor": True, "byteorder": ">"}),
        ("i2", 5, {"compression": "zlib", "predictor": True, "bigtiff": True, "byteorder": ">"}),
        ("u4", 2, {"compression": "zstd", "bigtiff": True}),
        ("f2", 1, {"byteorder": ">"}),
        ("f4", 6, {"compression": "lzw", "predictor": True}),
        ("f8", 3, {"compression": "zlib", "predictor": True, "byteorder": ">"}),
    ],
)
@pytest.mark.parametrize("layout", [{"rowsperstrip": 3}, {"rowsperstrip": 99}, {"tile": (16, 32)}])
@pytest.mark.parametrize("planar", [False, True])
def test_tiff_round_trip_is_lossless(read_image, make_noise, dtype, bands, options, layout, planar):
    array = make_noise((35, 70, bands), dtype)
    planes = {"planarconfig": "separate" if planar else "contig"} if bands > 1 else {}
    stored = np.moveaxis(array, 2, 0) if planar else array
    data = encode_tiff(stored.squeeze(), photometric="minisblack", **planes, **options, **layout)
    assert_array_equal(read_image(data).pixels, array)


@pytest.mark.parametrize("size", [0, 10**6])
def test_uncompressed_tiff_ignores_strip_byte_count(read_image, make_noise, size):
    file = io.BytesIO(encode_tiff(array := make_noise((20, 33, 3)), photometric="rgb"))
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags[279].overwrite(size)
    assert_array_equal(read_image(file.getvalue()).pixels, array)


def test_twelve_bit_tiff(read_image, make_noise):
    array = make_noise((20, 33), "u2") >> 5
    data = encode_tiff(array, bitspersample=12)
    assert_array_equal(read_image(data).pixels[..., 0], array)
    with open_raster(data) as raster:
        assert raster.value_range == (0, 4095)


@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (16, 32)}])
def test_jpeg_in_tiff(read_image, layout):
    data = encode_tiff(np.asarray(PHOTO), compression="jpeg", **layout)
    assert (
        np.abs(read_image(data).pixels - tifffile.imread(io.BytesIO(data)).astype(int)).max() <= 2
    )


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_ycbcr_tiff(read_image, compression):
    data = encode_image(PHOTO.convert("YCbCr"), "TIFF", compression=compression)
    assert np.abs(read_image(data).pixels - np.asarray(PHOTO, int)).max() <= 3


@pytest.mark.parametrize(
    ("compression", "dtype"), [("lerc", "f4"), ("webp", "u1"), ("jpeg2000", "u2"), ("jpegxl", "u2")]
)
def test_tiff_with_image_codecs_and_lerc(read_image, make_noise, compression, dtype):
    array = make_noise((35, 40, 3), dtype)
    lossless = (
        {}
        if compression == "lerc"
        else {"reversible" if "2000" in compression else "lossless": True}
    )
    options = {"compression": compression, "compressionargs": lossless, "tile": (32, 32)}
    assert_array_equal(read_image(encode_tiff(array, photometric="rgb", **options)).pixels, array)


@pytest.mark.parametrize(
    ("options", "nodata_slice"),
    [
        ({"compress": "lerc", "dtype": "float32"}, np.s_[:, :9]),
        ({"compress": "lerc_zstd", "dtype": "float32"}, np.s_[1, :9]),
        ({"compress": "jpeg", "dtype": "uint8", "interleave": "band"}, None),
        ({"compress": "jpeg", "dtype": "uint8", "photometric": "minisblack"}, None),
    ],
)
def test_tiff_written_by_gdal(read_image, tmp_path, options, nodata_slice):
    bands, path = np.moveaxis(np.asarray(PHOTO, options["dtype"]), 2, 0).copy(), tmp_path / "a.tif"
    if nodata_slice:
        bands[nodata_slice] = np.nan
    transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
    with rasterio.open(
        path, "w", width=75, height=53, count=3, transform=transform, **options
    ) as out:
        out.write(bands)
    block = read_image(path)
    assert np.abs(block.pixels[9:] - np.asarray(PHOTO, int)[9:]).mean() < (
        0.01 if nodata_slice else 6
    )
    assert not block.valid[:9].any() if nodata_slice else block.valid is None


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("channels", [1, 3])
def test_frames_of_jpeg_xl(read_image, make_noise, count, channels):
    frames = make_noise((count, 9, 11, channels))
    data = bytes(imagecodecs.jpegxl_encode(frames, lossless=True))
    with open_raster(data) as raster:
        assert raster.unread_pages == count - 1
    assert_array_equal(read_image(data, page=count - 1).pixels, frames[-1])


@pytest.mark.parametrize("is_raw_codestream", [False, True])
@pytest.mark.parametrize("tile_size", [None, (32, 24)])
def test_jpeg_2000_whole_or_by_tiles(read_image, is_raw_codestream, tile_size):
    data = encode_image(PHOTO, "JPEG2000", no_jp2=is_raw_codestream, tile_size=tile_size)
    if not is_raw_codestream:
        assert_array_equal(read_image(data[:-2]).pixels, PHOTO)  # Only the end marker is missing.
    assert_array_equal(read_image(data).pixels, PHOTO)


@pytest.mark.parametrize("codec", ["jpeg2k", "jpegxl"])
@pytest.mark.parametrize(("shape", "dtype"), [((24, 32, 1), "u2"), ((21, 30, 3), "u1")])
def test_jpeg_2000_and_xl_round_trip_is_lossless(read_image, make_noise, codec, shape, dtype):
    array, options = make_noise(shape, dtype), {"lossless": True} if codec == "jpegxl" else {}
    data = bytes(getattr(imagecodecs, f"{codec}_encode")(array.squeeze(), **options))
    assert_array_equal(read_image(data).pixels, array)


@pytest.mark.parametrize("compression", ["raw", "group3", "group4", "packbits"])
def test_bilevel_tiff(read_image, compression):
    image = PHOTO.convert("1")
    data = encode_image(image, "TIFF", compression=compression)
    assert_array_equal(read_image(data).pixels[..., 0], image.convert("L"))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
def test_missing_tiles_of_sparse_tiff_are_nodata(read_image, compression):
    tiles = iter([np.ones((16, 16), "i2"), None])
    nodata = [(42113, "s", 0, "-9999")]
    options = {"shape": (16, 32), "dtype": "i2", "tile": (16, 16), "compression": compression}
    block = read_image(encode_tiff(tiles, extratags=nodata, **options))
    assert block.valid[:, :16].all()
    assert not block.valid[:, 16:].any()


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("BMP", mode) for mode in ("1", "L", "P", "RGB")]
    + [("PPM", mode) for mode in ("1", "L", "RGB")]
    + [("GIF", "L"), ("GIF", "P"), ("WEBP", "RGB"), ("AVIF", "RGB")],
)
def test_other_formats_equal_pillow(read_image, file_format, mode):
    data = encode_image(PHOTO.convert(mode), file_format)
    assert_array_equal(
        read_image(data).pixels, decode_with_pillow(data, "L" if mode in "1L" else "RGB")
    )


def test_heic(read_image):
    pillow_heif.from_pillow(PHOTO).save(file := io.BytesIO(), quality=-1, chroma=444)
    assert np.abs(read_image(file.getvalue()).pixels - np.asarray(PHOTO, int)).mean() < 2


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P1 # comment\n3 1\n1 01", [0, 255, 0]),
        (b"P2\n3 1\n# comment\n15\n0 5\n# another\n15\n", [0, 85, 255]),
        (b"P5 2 1 255\n\n ", [10, 32]),
        (b"P6 1 1 4095\n\x0f\xff\x00\x01\x01\x00", [4095, 1, 256]),
        (b"Pf\n1 2\n-1.0\n" + struct.pack("<2f", 0.25, 0.5), [0.5, 0.25]),
    ],
)
def test_netpbm_matches_known_values(read_image, data, expected):
    assert read_image(data).pixels.ravel().tolist() == expected


@pytest.mark.parametrize("bands", [None, "last", "first"])
@pytest.mark.parametrize("container", ["C", "F", None, True, (7, 9, 2)])
def test_arrays_in_npy_and_hdf5(read_image, make_noise, tmp_path, bands, container):
    array = make_noise((33, 40, 5 if bands else 1), ">i2")
    stored = {None: array[..., 0], "last": array, "first": np.moveaxis(array, 2, 0)}[bands]
    if container in ("C", "F"):
        np.save(path := tmp_path / "a.npy", np.array(stored, order=container))
    else:
        if isinstance(container, tuple):
            container = container[::-1] if bands == "first" else container[: stored.ndim]
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            file.create_dataset("group/scene", data=stored, chunks=container)
            file["wavelengths"] = np.arange(9000)
    assert_array_equal(read_image(path).pixels, array)
    assert_array_equal(read_image(stored).pixels, array)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied(read_image, file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(PHOTO, file_format, exif=exif)
    assert_array_equal(
        read_image(data).pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )
