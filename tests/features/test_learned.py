import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image

from hexsym.backbone.registry import load_weights
from hexsym.cli.main import execute_command
from hexsym.features.extractor import Extractor
from hexsym.features.learned import LearnedFeatures
from hexsym.features.pixel_format import PixelFormat
from hexsym.learning import hdf5

COLOUR = PixelFormat(3)


@pytest.fixture(scope="module")
def learned(backbone_file):
    return LearnedFeatures.load(backbone_file, side=64, layers=("expanded5", "block11", "head"))


@pytest.fixture(scope="module")
def tiles():
    return np.random.default_rng(0).integers(256, size=(20, 24, 40, 3), dtype=np.uint8)


def test_row_is_pooled_moments_of_feature_maps(learned, tiles):
    rows = learned.rows(tiles, None, COLOUR)
    grids = learned.feature_maps(tiles[-1:], None, COLOUR, learned.layers, (48, 80))
    head = grids.pop("head")[0]
    moments = np.hstack(
        [f(values[0], (0, 1)) for values in grids.values() for f in (np.mean, np.std)]
    )
    roots, embedding = np.split(rows[-1], [len(moments)])
    assert roots * np.abs(roots) == pytest.approx(moments, abs=1e-4)
    assert embedding == pytest.approx(head, abs=1e-4)


@pytest.mark.parametrize(
    ("tile", "expected"), [((1, 1), (32, 32)), ((16, 16), (48, 48)), ((2, 90_000), (32, 256))]
)
def test_input_size_is_bounded(learned, tile, expected):
    assert learned.compute_input_size(*tile) == expected
    assert np.isfinite(learned.rows(np.zeros((1, *tile, 1), np.uint8), None, PixelFormat())).all()


def test_grey_16_bit_and_multiband_tiles_are_converted_to_rgb(learned, tiles):
    def approximate_row(pixels, pixel_format):
        return pytest.approx(learned.rows(pixels[:1], None, pixel_format), abs=1e-5)

    tiles = tiles.reshape(-1, 3)[: 64 * 64].reshape(1, 64, 64, 3)  # Avoids uint8 resampling.
    colour, grey = learned.rows(tiles[:1], None, COLOUR), tiles[..., :1]
    assert colour == approximate_row(
        tiles * np.uint16(257), PixelFormat(3, None, (0, 65535), "uint16")
    )
    assert colour == approximate_row(tiles.repeat(2, axis=3), PixelFormat(6))
    assert colour != approximate_row(grey, PixelFormat())
    assert learned.rows(grey[:1].repeat(3, axis=3), None, COLOUR) == approximate_row(
        grey, PixelFormat()
    )


@pytest.mark.parametrize("size", [(16, 32), (48, 80), (24, 7)])
@pytest.mark.parametrize("mode", ["RGB", "F"])
def test_resampling_matches_pillow(learned, tiles, size, mode):
    image = Image.fromarray(tiles[0]).convert(mode)
    resized = image.resize(size[::-1], Image.Resampling.BICUBIC)
    actual, expected = (
        learned.feature_maps(np.atleast_3d(values)[None], None, COLOUR, ["stem"], size)["stem"]
        for values in (image, resized)
    )
    assert np.abs(actual - expected).mean() < 1e-3 * np.abs(expected).mean()


def test_no_data_pixels_are_ignored(learned, tiles):
    valid, other = np.ones((1, 24, 40), bool), tiles[:1].copy()
    valid[:, :9], other[:, :9] = False, 0
    assert np.array_equal(*(learned.rows(values, valid, COLOUR) for values in (tiles[:1], other)))


def test_extractor_round_trips_through_hdf5_and_pickle(learned, tiles):
    learned = replace(learned, whole=True, centred=True)
    stored = Extractor.from_tree(
        hdf5.unpack_tree(hdf5.pack_tree("toy", 1, learned.to_tree()), "toy", 1)
    )
    assert {stored, pickle.loads(pickle.dumps(learned))} == {learned}
    assert np.array_equal(stored.weights.floats, learned.weights.floats)
    assert stored != replace(learned, side=96)


def test_table_has_backbone_columns_and_weights_digest(backbone_file, tiles, tmp_path):
    Image.fromarray(tiles[0]).save(image := tmp_path / "tile.png")
    options = ["--backbone", str(backbone_file), "--out", str(tmp_path / "table.h5")]
    assert execute_command(["features", str(image), *options]) == 0
    with h5py.File(tmp_path / "table.h5") as table:
        assert b"head_47_lower" in table["columns"][:]
        assert np.isfinite(table["features"]).all()
        settings = table.attrs["settings"]
    assert load_weights(backbone_file).sha256 in settings and len(settings) < 5000
