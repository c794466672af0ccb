import h5py
import numpy as np
import pytest
import tifffile

from hexsym.cli.main import execute_command
from hexsym.features import feature_maps
from hexsym.features.feature_maps import write_feature_map
from hexsym.hexagonal.gabor import GaborBank
from hexsym.hexagonal.gabor_blocks import BlockEnergy
from hexsym.runtime import Job
from hexsym.runtime.memory import buffers
from hexsym.texture import HARALICK, haralick_map


def read_layers(path):
    with h5py.File(path) as file:
        return {name: dataset[:] for name, dataset in file.items()}


@pytest.mark.parametrize(("window", "stride"), [(5, 1), (6, 1), (7, 2), (9, 4), (8, 8)])
@pytest.mark.parametrize("block_shape", [(7, 13), (64, 1024)])
def test_blockwise_map_matches_in_memory_map(tmp_path, monkeypatch, window, stride, block_shape):
    image = np.random.default_rng(0).random((23, 31), np.float32)
    image[5:17, 7:18] = np.nan
    tifffile.imwrite(tmp_path / "in.tif", image, rowsperstrip=3, compression="zlib")
    options = {"stride": stride, "levels": 4, "value_range": (0, 1)}
    reference = haralick_map(image, window, **options)
    monkeypatch.setattr(feature_maps, "BLOCK_SHAPE", block_shape)
    monkeypatch.setattr(buffers, "chunk_values", 20 * block_shape[0])
    write_feature_map(tmp_path / "in.tif", tmp_path / "out.tif", window, **options)
    assert np.array_equal(tifffile.imread(tmp_path / "out.tif"), reference, equal_nan=True)


def test_layers_are_named_by_band_and_georeferencing_is_scaled(tmp_path):
    cube = np.random.default_rng(0).integers(4096, size=(20, 30, 5), dtype=np.uint16)
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0))]
    scene, out = str(tmp_path / "scene.tif"), str(tmp_path / "out.h5")
    tifffile.imwrite(scene, cube, photometric="minisblack", planarconfig="contig", extratags=tags)
    options = ["--window", "6", "--stride", "2", "--bands", "4,1", "--levels", "8"]
    assert execute_command(["features", scene, *options, "--out", out]) == 0
    layers = read_layers(out)
    assert set(layers) == {f"band{band}_{name}" for band in (1, 4) for name in HARALICK}
    expected = haralick_map(cube[..., 3], 6, stride=2, levels=8, value_range=(0, 4095))
    assert np.array_equal(layers["band4_contrast"], expected[..., 1])
    with h5py.File(out) as file:
        assert file.attrs["geotransform"].tolist() == [500, 20, 0, 900, 0, -20]
        assert file.attrs["value_range"].tolist() == [0, 4095]


@pytest.mark.parametrize(("window", "stride"), [(15, 5), (12, 8)])
def test_gabor_map_matches_window_means_of_full_energy(tmp_path, window, stride):
    y, x = np.mgrid[:230, :250]
    image = 0.5 + 0.4 * np.where(x < 120, np.cos(np.pi * x / 2), np.cos(np.pi * y / 4))
    options = {"method": "gabor", "stride": stride, "value_range": (0, 1)}
    write_feature_map(image, tmp_path / "out.h5", window, **options)
    layers = read_layers(tmp_path / "out.h5")
    assert max(layers, key=lambda name: layers[name][10, 5]) == "scale0_0deg"
    assert max(layers, key=lambda name: layers[name][10, -6]) == "scale2_90deg"
    reference = BlockEnergy(GaborBank()).map(image)[..., 2, 4]
    margin = (window - stride) // 2
    for (row, column), actual in np.ndenumerate(layers["scale2_90deg"]):
        top, left = row * stride - margin, column * stride - margin
        expected = reference[max(top, 0) : top + window, max(left, 0) : left + window].mean()
        assert actual == pytest.approx(expected, abs=0.02 * reference.max().item())


def test_gabor_map_does_not_depend_on_strip_height(tmp_path, monkeypatch):
    image = np.random.default_rng(0).integers(256, size=(300, 40, 3), dtype=np.uint8)
    write_feature_map(image, tmp_path / "whole.h5", 8, method="gabor", stride=4)
    monkeypatch.setattr(buffers, "chunk_values", 1000)
    monkeypatch.setattr(buffers, "resident_bytes", 1000)
    write_feature_map(image, tmp_path / "bands.h5", 8, method="gabor", stride=4)
    np.testing.assert_equal(read_layers(tmp_path / "bands.h5"), read_layers(tmp_path / "whole.h5"))


@pytest.mark.filterwarnings("error")
def test_gabor_map_preserves_no_data_without_edge_response(tmp_path):
    image = np.full((30, 40), 0.7)
    image[10:20, 10:20] = np.nan
    job = Job(on_note=lambda _: None)
    write_feature_map(image, tmp_path / "out.tif", 5, method="gabor", job=job)
    actual = tifffile.imread(tmp_path / "out.tif")
    assert np.array_equal(np.isnan(actual).all(axis=2), np.isnan(image))
    assert np.nanmax(actual) < 1e-4
