"""Class maps and similarity maps, through the Python API and the command line."""

import json

import h5py
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym import train
from hexsym.classification.maps import map_classes
from hexsym.cli.main import execute_command
from hexsym.display.drawing import GRID_COLOUR, TEXT_COLOUR
from hexsym.display.overlays import draw_overlay
from hexsym.images.samples import texture
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation import inference, map_writer
from hexsym.segmentation.similarity_map import map_likeness

NAMES = ("grass", "gravel", "weave")
TRUTH = np.array([[2, 0, 1], [1, 2, 0]]).repeat(2, axis=0).repeat(2, axis=1)
MOSAIC = np.vstack(
    [np.hstack([texture(NAMES[n], 100 + n) for n in row[::2]]) for row in TRUTH[::2]]
)


@pytest.fixture(scope="module")
def model():
    return train({name: [texture(name, seed) for seed in range(6)] for name in NAMES}, tile=32)


@pytest.fixture
def directory(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.h5")
    Image.fromarray(MOSAIC).save("scene.png")
    return tmp_path


def test_every_format_stores_sorted_label_indices(directory, model, capsys):
    for name in "map.png", "map.tif", "map.h5":
        assert (
            execute_command(["map", "scene.png", "--model", "model.h5", "--out", name, "--json"])
            == 0
        )
    summary = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (summary["width"], summary["height"], summary["counts"]["weave"]) == (6, 4, 8)
    with Image.open("map.png") as image:
        assert image.mode == "P"
        assert_array_equal(np.asarray(image), TRUTH)
    assert_array_equal(tifffile.imread("map.tif"), TRUTH)
    with h5py.File("map.h5") as file:
        assert tuple(file.attrs["classes"]) == NAMES
        for name, layer in map_classes(MOSAIC, model).layers.items():
            assert_allclose(file[name], layer, atol=1e-5)


@pytest.mark.parametrize(("stride", "workers", "batch"), [(32, 1, 256), (13, 1, 5), (50, 2, 3)])
def test_each_cell_matches_the_prediction_for_its_tile(model, monkeypatch, stride, workers, batch):
    monkeypatch.setattr(inference, "BATCH_TILE_COUNT", batch)
    image = MOSAIC[:75, :150]
    result = map_classes(
        image, model, stride=stride, job=Job(workers=workers, solo_seconds=0)
    ).layers
    tops, lefts = ([*range(0, length - 32, stride), length - 32] for length in image.shape[:2])
    expected = model.predict(np.array([image[y : y + 32, x : x + 32] for y in tops for x in lefts]))
    assert result["labels"].shape == (len(tops), len(lefts))
    assert_array_equal(result["labels"].ravel(), expected.classes)
    assert_allclose(result["novelty"].ravel(), expected.novelty, rtol=1e-3)


def test_writing_a_large_map_returns_a_subsampled_preview(tmp_path, model, monkeypatch):
    monkeypatch.setattr(map_writer, "MAX_PREVIEW_SIZE", 4)
    monkeypatch.setattr(inference, "BATCH_TILE_COUNT", 12)
    result = map_classes(MOSAIC, model, stride=16, out=tmp_path / "map.tif")
    written = tifffile.imread(tmp_path / "map.tif")
    assert_array_equal(result.layers["labels"], written[::3, ::3])
    assert list(result.counts.values()) == np.bincount(written.ravel()).tolist()


def test_georeferencing_is_preserved(tmp_path, model):
    tags = [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 1000, 5000, 0))]
    tifffile.imwrite(tmp_path / "scene.tif", MOSAIC, extratags=tags)
    map_classes(tmp_path / "scene.tif", model, stride=8, out=tmp_path / "map.tif")
    with tifffile.TiffFile(tmp_path / "map.tif") as file:
        assert file.pages[0].tags[33550].value == (16, 16, 0)
        assert file.pages[0].tags[33922].value == (0, 0, 0, 1024, 4976, 0)


def test_no_data_and_unknown_cells_appear_in_map_and_overlay(model):
    image = np.ma.masked_array(MOSAIC.copy(), False)
    image[:32, :70] = np.ma.masked
    image[64:, 128:] = texture("leopard", 0)
    result = map_classes(image, model)
    assert result.layers["labels"][0].tolist() == [255, 255, 0, 0, 1, 1]
    assert np.isnan(result.layers["belief"][0, :2]).all() and result.empty == 2
    assert result.layers["unknown"][2:, 4:].all() and not result.layers["unknown"][0, :2].any()
    overlay = np.asarray(draw_overlay(image, result))
    assert (overlay[30:110, 30:200] == GRID_COLOUR).all()
    assert (overlay[250:400, 460:640] == TEXT_COLOUR).all(axis=2).mean() == pytest.approx(
        0.25, abs=0.02
    )


def test_an_image_smaller_than_a_tile_is_one_tile(model):
    assert map_classes(MOSAIC[:24, :28], model).layers["labels"].tolist() == [[2]]
    with pytest.raises(BadFileError, match="too few"):
        map_classes(MOSAIC[:1], model)


@pytest.mark.parametrize("box", [(0, 0, 64, 64), (64, 64, 40, 36)])
def test_similarity_map_finds_the_same_texture(box):
    similarity = map_likeness(MOSAIC, box).layers["likeness"]
    assert_array_equal(similarity > 0.5, TRUTH == 2)


def test_constant_image_has_similarity_one():
    assert (
        map_likeness(np.zeros((40, 40), np.uint8), (0, 0, 16, 16)).layers["likeness"] == 1
    ).all()


def test_similarity_is_written_as_float_tiff_or_scaled_png(directory):
    for name in "like.png", "like.tif":
        arguments = ["--like", "0,0,64,64", "--out", name, "--overlay", "view.jpg"]
        assert execute_command(["map", "scene.png", *arguments]) == 0
    with Image.open("like.png") as png, Image.open("view.jpg") as overlay:
        assert_allclose(np.asarray(png) / 254, tifffile.imread("like.tif"), atol=0.002)
        assert overlay.width > 640


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("scene.png --model model.h5 --out scene.png", "also an input"),
        ("scene.png --model model.h5 --out model.h5", "also an input"),
        ("scene.png --model model.h5 --out a.png --overlay scene.png", "also an input"),
        ("scene.png --model model.h5 --out a.png --overlay ./a.png", "also the map"),
        ("scene.png --model model.h5 --out a.png --overlay a.gif", "must end in"),
        ("scene.png --model model.h5 --out a.jpg", "must end in"),
        ("scene.png --model model.h5 --out a.png --tile 2", "8 to 1024"),
        ("scene.png --out a.png", "either"),
        ("scene.png --like 900,0,32,32 --out a.png", "holds no pixel"),
        ("scene.png --like 0,0,32,32 --tile 64 --out a.png", "smaller than a tile"),
        ("cut.png --model model.h5 --out a.h5", "cut.png"),
    ],
)
def test_failed_map_command_changes_no_file(directory, capsys, arguments, cause):
    (directory / "cut.png").write_bytes((directory / "scene.png").read_bytes()[:-9000])
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert execute_command(["map", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_tiles_over_the_memory_budget_are_rejected(model):
    job, scene = Job(memory=96 << 20, on_note=lambda _: None), np.zeros((900, 900, 3), np.uint8)
    with pytest.raises(BadFileError, match="smaller --tile"):
        map_classes(scene, model, tile=800, job=job)
    with pytest.raises(BadFileError, match="smaller --tile"):
        train({"plain": [scene]}, tile=800, job=job)
