"""An undecodable file raises a one-line error with its name and the cause, and prints nothing."""

import io
import os
import struct
import sys
import warnings
import zlib

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile

from hexsym.images import Box, open_raster, read_picture, samples
from hexsym.learning import hdf5
from hexsym.runtime import BadFileError, BadInputError, OverBudgetError, memory

pytestmark = pytest.mark.filterwarnings("error")

PHOTO = Image.fromarray(samples.photo("city")).resize((96, 64))


def encode_image(file_format, image=PHOTO, **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def encode_array(write, array, **options):
    write(file := io.BytesIO(), array, **options)
    return file.getvalue()


FILES = {
    **{
        file_format: encode_image(file_format)
        for file_format in ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "TIFF")
    },
    "progressive": encode_image("JPEG", progressive=True),
    "lzw": encode_array(tifffile.imwrite, np.asarray(PHOTO), compression="lzw", tile=(32, 32)),
    "deflate": encode_array(
        tifffile.imwrite, np.asarray(PHOTO, "f4"), compression="zlib", photometric=2
    ),
    "jp2": encode_image("JPEG2000"),
    "npy": encode_array(np.save, np.asarray(PHOTO)),
}


def get_error_cause(source):
    with pytest.raises(BadFileError) as raised:
        read_picture(source, side=32)
    assert "\n" not in raised.value.cause
    return raised.value.cause


def make_png_of_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILES["PNG"][24:29]
    return FILES["PNG"][:12] + header + zlib.crc32(header).to_bytes(4) + FILES["PNG"][33:]


@pytest.mark.parametrize("file_format", FILES)
@pytest.mark.parametrize("load_truncated", [False, True])
def test_truncated_file_is_rejected(file_format, buffer_sizes, monkeypatch, load_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
    assert get_error_cause(FILES[file_format][: len(FILES[file_format]) * 2 // 3]).startswith(
        "truncated"
    )


JPEGS = {
    "baseline": FILES["JPEG"],
    "progressive": FILES["progressive"],
    "restarts": encode_image("JPEG", restart_marker_blocks=2),
    "cmyk": encode_image("JPEG", PHOTO.convert("CMYK")),
}
TRAILERS = {
    "nothing": b"",
    "end marker": b"\xff\xd9",
    "zeros": bytes(9000),
    "another picture": FILES["JPEG"],
    "trailer": b"\0\0\0\x18ftypmp42\xff\x47\xff\xc4 and a film",
}


@pytest.mark.parametrize("file_format", JPEGS)
@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("has_memfd", [True, False])
def test_jpeg_truncation_check_ignores_trailer(
    buffer_sizes, monkeypatch, file_format, trailer, has_memfd
):
    if not has_memfd:
        monkeypatch.delattr("os.memfd_create", raising=False)  # as on macOS
    data, tail = JPEGS[file_format], TRAILERS[trailer]
    assert_array_equal(read_picture(data[:-2] + tail).pixels, read_picture(data).pixels)
    for fraction in (0.5, 0.7, 0.9):
        assert get_error_cause(data[: int(len(data) * fraction)] + tail).startswith("truncated")


def make_chunk(chunk_type, data, crc=None):
    return (
        len(data).to_bytes(4)
        + chunk_type
        + data
        + (crc or zlib.crc32(chunk_type + data).to_bytes(4))
    )


def make_tiff_with_tag(code, value, **options):
    file = io.BytesIO(encode_array(tifffile.imwrite, np.asarray(PHOTO), **options))
    with tifffile.TiffFile(file) as tiff:
        tiff.pages[0].tags[code].overwrite(value)
    return file.getvalue()


PNG, JPEG = FILES["PNG"], FILES["JPEG"]
FRAMES = encode_image("GIF", save_all=True, append_images=[PHOTO.rotate(90)])
TAGGED = encode_image("WEBP", exif=b"Exif\0\0" + bytes(99))
PAGES = encode_image("TIFF", save_all=True, append_images=[PHOTO])
CORRUPTIONS = {
    "PNG without an end": (PNG, PNG[:-12]),
    "PNG without its last checksum": (PNG, PNG[:-16]),
    "PNG with a wrong one": (PNG, PNG[:-16] + b"oops" + PNG[-12:]),
    "PNG with junk for an end": (PNG, PNG[:-12] + bytes(range(99))),
    "PNG cut in its text": (PNG, PNG[:-12] + make_chunk(b"eXIf", bytes(99))[:50]),
    "PNG with a bad profile": (PNG, PNG[:33] + make_chunk(b"iCCP", b"a\0\0broken") + PNG[33:]),
    "PNG with bad EXIF": (PNG, PNG[:33] + make_chunk(b"eXIf", b"II*\0", b"oops") + PNG[33:]),
    "JPEG with a bad profile": (JPEG, JPEG[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + JPEG[2:]),
    "JPEG with junk in its header": (JPEG, JPEG[:20] + b"junk\xff\xff" + JPEG[20:]),
    "GIF without an end": (FILES["GIF"], FILES["GIF"][:-1]),
    "GIF cut in a later frame": (FRAMES, FRAMES[: len(FILES["GIF"]) + 12]),
    "WebP cut in its EXIF": (TAGGED, TAGGED[:-50]),
    "TIFF cut in a later page": (PAGES, PAGES[: len(FILES["TIFF"]) + 50]),
    "TIFF with too large a size": (PNG, make_tiff_with_tag(279, 10**6, compression="lzw")),
    "TIFF with no resolution": (PNG, make_tiff_with_tag(282, (0, 0))),
    "TIFF with bad no-data": (
        PNG,
        make_tiff_with_tag(42113, "none", extratags=[(42113, "s", 0, "0")]),
    ),
}


def test_strip_with_zero_offset_is_rejected():
    assert "no offset" in get_error_cause(make_tiff_with_tag(273, 0, compression="lzw"))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_outside_pixel_data_is_ignored(caplog, corruption):
    intact, corrupt = CORRUPTIONS[corruption]
    assert_array_equal(read_picture(corrupt).pixels, read_picture(intact).pixels)
    assert not caplog.records


def test_png_with_too_few_rows_or_a_flipped_bit():
    assert get_error_cause(make_png_of_size(96, 65)).startswith("truncated")
    assert "checksum" in get_error_cause(FILES["PNG"][:999] + b"?" + FILES["PNG"][1000:])


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(FILES)), st.integers(0, 700), st.binary(min_size=1, max_size=3))
def test_fuzzed_file_is_decoded_or_rejected_without_output(capfd, file_format, offset, junk):
    data = FILES[file_format][:offset] + junk + FILES[file_format][offset + len(junk) :]
    try:
        with memory.limit_memory(16 << 20):
            assert read_picture(data, side=32).pixels.shape[2] == 3
    except BadFileError as error:
        assert str(error).startswith("<bytes>: ")
    assert capfd.readouterr() == ("", "")


def test_non_image_sources_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    assert get_error_cause(tmp_path / "pipe.png") == "not a regular file"
    assert get_error_cause(tmp_path / "missing.png") == "no such file or directory"
    assert get_error_cause(tmp_path) == "is a directory"
    assert get_error_cause(b"") == "the file is empty"
    assert get_error_cause(b"%!PS-Adobe-3.0 EPSF-3.0").startswith("not an image")
    assert (
        get_error_cause(hdf5.pack_tree("model", 1, {"a": np.eye(9)}))
        == "not an image, but a hexsym model"
    )
    with pytest.raises(BadInputError, match="got list"):
        open_raster([[1, 2]])


@pytest.mark.parametrize(
    "array", [np.zeros(5), np.zeros((2,) * 4), np.eye(2) * 1j, np.array([["a"]])]
)
def test_non_image_arrays_are_rejected(array):
    assert get_error_cause(array).startswith("expected real numbers")
    assert get_error_cause(encode_array(np.save, array)).startswith("expected real numbers")


def test_camera_raw_is_never_read_as_its_thumbnail(tmp_path):
    (tmp_path / "a.NEF").write_bytes(FILES["TIFF"])
    thumbnail = np.asarray(PHOTO)
    with tifffile.TiffWriter(renamed := io.BytesIO()) as tiff:
        tiff.write(thumbnail, subfiletype=1, subifds=1)
        tiff.write(np.zeros((99, 99), "u2"), photometric="cfa")
    dng = encode_array(tifffile.imwrite, thumbnail, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    for source in (tmp_path / "a.NEF", renamed.getvalue(), dng, b"II*\0\x10\0\0\0CR\2\0"):
        assert get_error_cause(source).startswith("camera RAW")


def test_unsupported_format_error_has_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "hexsym[heic]" in get_error_cause(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with tifffile.TiffFile(file := io.BytesIO(FILES["lzw"])) as tiff:
        tiff.pages[0].tags[259].overwrite(32809)
    assert get_error_cause(file).endswith(
        "THUNDERSCAN is not supported; save it with Deflate or LZW"
    )


def test_hdf5_never_reads_other_files(tmp_path):
    (tmp_path / "other").write_bytes(bytes(16))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (4, 4), "u1", external=[(str(tmp_path / "other"), 0, 16)])
    assert "other files" in get_error_cause(tmp_path / "a.h5")


@pytest.mark.parametrize(
    "source",
    [make_png_of_size(1_000_001, 1), make_png_of_size(200_000, 200_000), np.zeros((1, 1, 1025))],
)
def test_size_limits_are_checked_from_header(source):
    with pytest.raises(BadFileError, match="exceeds the limit"):
        open_raster(source)


def test_non_streamed_format_checks_memory_budget():
    def set_jpeg_size(data, side):
        offset = data.index(b"\x08\x00\x40\x00\x60") + 1
        return data[:offset] + struct.pack(">HH", side, side) + data[offset + 4 :]

    with pytest.raises(OverBudgetError, match=r"--memory \d+MiB or save it as PNG"):
        open_raster(set_jpeg_size(FILES["progressive"], 30_000))
    full_colour = encode_image("JPEG", progressive=True, subsampling=0)
    for data, side in ((full_colour, 7100), (FILES["JPEG"], 30_000)):
        with open_raster(set_jpeg_size(data, side)) as raster:
            assert raster.width == side


def test_missing_scratch_space_is_reported(monkeypatch, tmp_path):
    def fail_with_full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", fail_with_full_disk, raising=False)
    np.save(tmp_path / "a.npy", np.zeros((4000, 4000), "u1", order="F"))
    assert "16 MiB of scratch space" in get_error_cause(tmp_path / "a.npy")


def test_box_outside_image_is_rejected():
    with pytest.raises(BadFileError, match="holds no pixel of the 96 x 64 image"):
        read_picture(FILES["PNG"], box=Box(96, 0, 5, 5))


@pytest.mark.parametrize("file_format", FILES)
def test_global_settings_are_neither_changed_nor_used(monkeypatch, buffer_sizes, file_format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with monkeypatch.context() as patch, np.errstate(all="raise"):
        patch.delattr(warnings, "catch_warnings")  # It is not thread-safe.
        assert read_picture(FILES[file_format], side=40).width == 96
    assert not tifffile.logger().filters
