"""Tests of the allow-list of file structures, and of the comparison of metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from hexsym.images.samples import photo
from hexsym.retrieval.duplicates.exif import parse_exif
from hexsym.retrieval.duplicates.headers import Headers, read_headers

IMAGE = Image.fromarray(photo("city", 1)).reduce(8)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_image(file_format, image=IMAGE, **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def insert_jpeg_segment(marker, payload, offset=2):
    data = encode_image("JPEG")
    return (
        data[:offset]
        + struct.pack(">BBH", 0xFF, marker, len(payload) + 2)
        + payload
        + data[offset:]
    )


def insert_png_chunk(name, payload):
    data, checksum = encode_image("PNG"), zlib.crc32(name + payload).to_bytes(4)
    return data[:-12] + len(payload).to_bytes(4) + name + payload + checksum + data[-12:]


def append_webp_chunk(name, payload):
    body = encode_image("WEBP")[8:] + struct.pack("<4sI", name, len(payload)) + payload
    return b"RIFF" + struct.pack("<I", len(body)) + body


def make_exif(endian=">"):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x011A] = endian, "Maker", 300.0
    exif.get_ifd(0x8769)[0x8827] = 400
    exif.get_ifd(0x8825)[2] = 48.0, 51.0, 30.5
    return exif.tobytes()


def make_translucent_image():
    pixels = np.array(IMAGE.convert("RGBA"))
    pixels[-1, -1, 3] = 254
    return Image.fromarray(pixels)


@pytest.fixture
def parse_file(tmp_path):
    def parse_bytes(data):
        (tmp_path / "image").write_bytes(data)
        return read_headers(str(tmp_path / "image"))

    return parse_bytes


UNIQUE_CONTENT = [
    ("APP12", insert_jpeg_segment(0xEC, b"Ducky\0\2")),
    ("APP0", insert_jpeg_segment(0xE0, b"JFXX\0\x13\1\1abc")),
    ("APP11", insert_jpeg_segment(0xEB, b"JP after the scan", offset=-2)),
    ("comment", insert_jpeg_segment(0xFE, b"Our street", offset=-2)),
    ("unparsed EXIF", encode_image("JPEG", exif=Image.Exif().tobytes() + b"a preview")),
    ("XMP", encode_image("JPEG", xmp=b"<rating/>")),
    ("Resolution", encode_image("JPEG", dpi=(600, 600))),
    ("CMYK", encode_image("JPEG", IMAGE.convert("CMYK"))),
    ("after the image", encode_image("JPEG") * 2),
    ("after the image", encode_image("PNG") + b"PK"),
    ("after the image", encode_image("WEBP") + b"PK"),
    ("after the image", insert_png_chunk(b"IDAT", b"more data")),
    ("mkBT", insert_png_chunk(b"mkBT", b"layers")),
    ("PNG text", insert_png_chunk(b"tEXt", b"Title\0Our street")),
    ("acTL", encode_image("PNG", save_all=True, append_images=[IMAGE.rotate(9)])),
    ("8 bits", encode_image("PNG", IMAGE.convert("L").convert("I;16"))),
    ("transparency", encode_image("PNG", make_translucent_image())),
    ("transparency", encode_image("PNG", IMAGE.convert("P"), transparency=0)),
    ("transparency", encode_image("WEBP", make_translucent_image(), lossless=True)),
    ("ANIM", encode_image("WEBP", save_all=True, append_images=[IMAGE.rotate(9)])),
    ("C2PA", append_webp_chunk(b"C2PA", b"signed")),
    *(("format", encode_image(name)) for name in ("TIFF", "PPM", "GIF", "BMP", "JPEG2000", "AVIF")),
]


@pytest.mark.parametrize(
    ("expected", "data"), UNIQUE_CONTENT, ids=[row[0] for row in UNIQUE_CONTENT]
)
def test_anything_but_plain_pixels_is_unique_content(parse_file, expected, data):
    assert expected in parse_file(data).describe_unique_content(Headers())


@pytest.mark.parametrize(
    ("file_format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True, "comment": "Lavc60.3.100", "dpi": (72, 72)}),
        ("JPEG", "L", {"restart_marker_blocks": 1}),
        ("PNG", "RGBA", {"icc_profile": SRGB_PROFILE}),
        ("PNG", "1", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {"icc_profile": SRGB_PROFILE}),
    ],
)
def test_plain_file_has_no_unique_content(parse_file, file_format, mode, options, monkeypatch):
    monkeypatch.setattr("hexsym.retrieval.duplicates.containers._READ_BYTES", 3)
    headers = parse_file(encode_image(file_format, IMAGE.convert(mode), **options))
    assert headers.describe_unique_content(Headers()) == ""


def test_metadata_is_independent_of_formats_and_byte_orders(parse_file):
    expected = parse_file(encode_image("JPEG", exif=make_exif(">"))).tags
    assert dict(expected)["GPSLatitude"] == (48, 51, 30.5)
    for file_format in "PNG", "WEBP", "AVIF", "TIFF":
        assert parse_file(encode_image(file_format, exif=make_exif("<"))).tags >= expected


@given(st.integers(6, len(make_exif()) - 1), st.integers(1, 255))
def test_exif_with_a_changed_byte_has_a_tag_that_the_original_lacks(offset, flipped_bits):
    block = bytearray(make_exif())
    block[offset] ^= flipped_bits
    tags, original_tags = parse_exif(bytes(block)), parse_exif(make_exif())
    assert tags - original_tags or tags == original_tags


@pytest.mark.parametrize("quality", [20, 50, 75, 90, 100])
def test_webp_quality_from_the_quantiser_reproduces_the_file_size(parse_file, quality):
    image = Image.fromarray(photo("city", 1))
    data = encode_image("WEBP", image, quality=quality)
    estimate = parse_file(data).save_options["quality"]
    assert len(encode_image("WEBP", image, quality=estimate)) == pytest.approx(len(data), rel=0.2)
