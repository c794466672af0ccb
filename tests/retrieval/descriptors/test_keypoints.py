"""Keypoint codes and thumbnails."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hexsym.hexagonal.keypoints import pack_sign_codes
from hexsym.images.picture import read_picture
from hexsym.images.resizing import resize_hamming
from hexsym.images.samples import PHOTO_THEMES, photo
from hexsym.retrieval.descriptors import keypoints, thumbnail
from hexsym.retrieval.localization import voting


def compute_codes(image):
    return keypoints.compute_keypoint_codes(
        [read_picture(image, side=keypoints.KEYPOINT_IMAGE_SIZE)]
    )[0]


@given(st.floats(0, 1000), st.floats(0, 1000), st.floats(-3.2, 3.2), st.integers(0, 2))
def test_payload_round_trip(x, y, orientation, level):
    pose = 2**level * np.exp([1j * orientation])
    positions, poses = keypoints.unpack_payloads(
        keypoints.pack_payloads(np.array([x + 1j * y]), pose)
    )
    assert abs(positions[0] - (x + 1j * y)) <= 0.36
    assert abs(poses / pose - 1) <= np.pi / 256 + 1e-9


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 9), (30, 30), (200, 200), (700, 500)])
def test_thumbnail_and_codes_respect_size_limits(shape):
    stored = compute_codes(np.random.default_rng(0).integers(2, size=shape, dtype=np.uint8) * 255)
    assert len(stored.thumbnail) <= thumbnail.MAX_THUMBNAIL_BYTES
    assert len(stored.codes) == len(stored.payloads) <= 400
    assert (stored.codes.dtype, stored.payloads.dtype) == (np.uint64, np.uint32)
    assert thumbnail.decode_thumbnail(stored.thumbnail).image.height <= shape[0]


def test_thumbnail_approximates_image():
    y, x = np.indices((150, 200))
    waves = np.uint8(128 + 60 * np.sin(x / 7) + 50 * np.cos(x * y / 900))
    decoded = thumbnail.decode_thumbnail(*thumbnail.encode_thumbnails(waves[None]))
    assert np.abs(np.asarray(decoded.image) - waves).mean() < 2


def test_codes_match_frozen_values():
    """A failure means that stored codes no longer match: raise KEYPOINT_SETTINGS' version."""
    y, x = np.indices((120, 160))
    image = np.uint8(128 + 60 * np.sin(x**1.5 / 40 + y / 9) + 60 * np.cos(x * y / 300 - y / 4))
    stored = compute_codes(image)
    expected_codes = {
        0x2860330C: 0xB8B8AFC7DD555969,
        0x26A1E6BD: 0x5889A34F724A1820,
        0x0D00AF62: 0x9B8A60187F8ED7D5,
    }
    for payload, code in expected_codes.items():
        [actual] = stored.codes[stored.payloads == payload].tolist()
        assert (actual ^ code).bit_count() <= 1
    assert keypoints.KEYPOINT_SETTINGS["version"] == 1


def test_probes_have_highest_probability():
    values = np.random.default_rng(1).normal(size=(6, 64)).astype(np.float32)
    probabilities = {}
    for row, code in enumerate(pack_sign_codes(values).tolist()):
        flips = 1 / (1 + np.exp(np.abs(values[row, : voting.KEY_BITS]) / 0.1))
        for count in range(4):
            for bits in itertools.combinations(range(voting.KEY_BITS), count):
                probability = np.prod(1 - flips) * np.prod((flips / (1 - flips))[list(bits)])
                probabilities[row, code ^ sum(1 << 63 - bit for bit in bits)] = probability
    rows, codes = voting.generate_probe_codes(values, 25)
    expected = sorted(probabilities, key=probabilities.get)[-25:]
    assert set(zip(rows.tolist(), codes.tolist(), strict=True)) == set(expected)


def test_thumbnail_resize_matches_pillow():
    pixels = np.random.default_rng(0).integers(256, size=(90, 131), dtype=np.uint8)
    actual = resize_hamming(pixels[None].astype(np.float32), 57, 83)[0]
    expected = np.asarray(Image.fromarray(pixels).resize((83, 57), Image.Resampling.HAMMING))
    assert np.abs(actual.astype(int) - expected)[1:-1, 1:-1].max() <= 1


def test_keypoint_codes_are_independent_of_batch():
    rng = np.random.default_rng(0)
    shapes = [(90, 120), (3, 3), (120, 70), (40, 40)] * 2
    images = [read_picture(rng.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]
    for image, batched in zip(images, keypoints.compute_keypoint_codes(images), strict=True):
        [single] = keypoints.compute_keypoint_codes([image])
        assert batched.thumbnail == single.thumbnail
        assert batched.payloads.tolist() == single.payloads.tolist()
        assert np.bitwise_count(batched.codes ^ single.codes).sum() <= 2


@pytest.mark.parametrize("theme", PHOTO_THEMES)
def test_thumbnail_fills_byte_budget_or_uses_finest_step(theme):
    stored = compute_codes(photo(theme, 0))
    assert (
        len(stored.thumbnail) > 0.8 * thumbnail.MAX_THUMBNAIL_BYTES
        or thumbnail.decode_thumbnail(stored.thumbnail).step <= 2
    )
