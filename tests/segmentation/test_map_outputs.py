"""Class values and colours, directories of maps, object tables, and accuracy reports."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion
from skimage.measure import label, regionprops
from sklearn.metrics import adjusted_rand_score, jaccard_score

from hexsym import evaluate, map_classes, map_clusters, train
from hexsym.cli.main import execute_command
from hexsym.display.overlays import list_legend_entries
from hexsym.display.reports.segmentation import report_map_accuracy
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.legend import Legend, make_legend
from hexsym.segmentation.objects import iterate_objects

QUIET_JOB = Job(on_note=lambda _: None)
CODES = np.array([1, 10, 255], np.uint8)
COLOURS = np.array([[30, 90, 40], [20, 40, 160], [190, 160, 120]])
Y, X = np.mgrid[:80, :96]
DISCS = (X % 32 - 16) ** 2 + (Y % 40 - 20) ** 2 < 81
CLASSES = np.where(DISCS, 1 + Y // 40, 0)
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def make_image(seed):
    noise = np.random.default_rng(seed).normal(0, 3, (*CLASSES.shape, 3))
    return (COLOURS[CLASSES] + noise).astype(np.uint8)


def write_scene(path, pixels):
    height, width, count = pixels.shape
    profile = "GTiff", width, height, count, "EPSG:32633", TRANSFORM, pixels.dtype
    with rasterio.open(path, "w", *profile) as file:
        file.write(pixels.transpose(2, 0, 1))


@pytest.fixture(scope="module")
def model():
    return train(make_image(0), labels=CODES[CLASSES], job=QUIET_JOB)


@pytest.fixture
def run_command(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("model.h5")
    Path("images/east").mkdir(parents=True)
    Image.fromarray(make_image(1)).save("images/a.png")
    write_scene("images/east/=b.tif", make_image(2))

    def run_command(arguments, expected_status=0):
        assert execute_command([*arguments.split(), "--json"]) == expected_status
        output, errors = capsys.readouterr()
        return errors if expected_status == 2 else [*map(json.loads, output.splitlines())]

    return run_command


@pytest.mark.parametrize(
    ("labels", "values", "dtype", "nodata"),
    [
        (["1", "10", "2"], (1, 10, 2), np.uint8, 255),
        (["0", "255"], (0, 255), np.uint8, 254),
        (["311", "512"], (311, 512), np.uint16, 65535),
        (["-1", "0", "01", "water"], (1, 0, 2, 3), np.uint8, 255),
    ],
)
def test_numeric_class_names_are_the_values(labels, values, dtype, nodata):
    legend = make_legend(labels, [])
    layer = legend.make_layer()
    assert (legend.values, layer.dtype, layer.nodata) == (values, dtype, nodata)
    assert [layer.categories[value] for value in values] == labels


def test_update_keeps_the_values_and_colours_of_earlier_classes():
    previous = Legend(("road", "water"), (0, 1), ("#111111", "#0000ff"))
    legend = make_legend(["forest", "road", "water"], [], previous.to_tree())
    assert legend.values == (2, 0, 1) and legend.colours[1:] == previous.colours


def test_directory_gives_a_map_with_codes_and_colours_for_each_image(run_command):
    Path("images/broken.png").write_bytes(b"not an image")
    command = "map images --model model.h5 --out images/maps --overlay views --colour 10=navy"
    for _ in range(2):  # The second run must not map the first one's outputs.
        rows = run_command(command, expected_status=1)
        assert [row["out"] for row in rows] == ["images/maps/a.tif", "images/maps/east/=b.tif"]
    assert rows[0]["values"] == {"1": 1, "10": 10, "255": 255} and rows[0]["hectares"] is None
    assert sum(rows[1]["hectares"].values()) == pytest.approx(CLASSES.size / 100, rel=0.002)
    with rasterio.open(rows[1]["out"]) as file:
        assert (file.read(1) == CODES[CLASSES]).mean() > 0.99
        assert (file.nodata, file.colormap(1)[10]) == (254, (0, 0, 128, 255))
    assert Path("views/east/=b.jpg").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("images --out images", "contains the images"),
        ("images --out map.tif", "expected a directory"),
        ("images/a.png --out a.tif --colour lake=blue", "the classes are 1, 10, 255"),
        ("images/a.png --out a.tif --colour 1=bleu", "expected a colour"),
        ("images/a.png --out a.h5 --objects a.csv", "need a .tif or .png"),
        ("images/a.png --out a.tif --objects notes.csv", "pass --force"),
    ],
)
def test_invalid_option_writes_nothing(run_command, arguments, cause):
    Path("notes.csv").write_text("my,data\n")
    before = sorted(Path().rglob("*"))
    assert cause in run_command(f"map {arguments} --model model.h5", expected_status=2)
    assert sorted(Path().rglob("*")) == before


def test_images_with_one_stem_are_rejected(run_command):
    Image.fromarray(make_image(1)).save("images/a.bmp")
    assert "same stem" in run_command("map images --model model.h5 --out maps", expected_status=2)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 2)),
    st.integers(1, 5),
)
def test_objects_match_scikit_image_for_any_strip_height(values, strip_height):
    strips = np.split(values, range(strip_height, len(values), strip_height))
    expected = []
    for region in regionprops(label(values, background=-1, connectivity=2)):
        (top, left, bottom, right), (y, x) = region.bbox, region.coords.T
        expected.append((values[y[0], x[0]], len(y), x.sum(), y.sum(), left, top, right, bottom))
    assert sorted(np.concatenate([*iterate_objects(strips)]).tolist()) == sorted(expected)


def test_object_table_agrees_with_the_class_totals(run_command):
    for _ in range(2):  # The table replaces itself.
        _, summary = run_command("map images --model model.h5 --out maps --objects objects.csv")
    with open("objects.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["path"] == summary["path"]]
    for name, count in summary["counts"].items():
        members = [row for row in rows if row["class"] == name]
        assert len(members) == summary["objects"][name]
        assert sum(int(row["pixels"]) for row in members) == count
        hectares = sum(float(row["area_m2"]) for row in members) / 1e4
        assert hectares == pytest.approx(summary["hectares"][name])
    disc = next(row for row in rows if row["class"] == "10")
    keys = "centroid_x", "centroid_y", "equivalent_diameter", "x", "y", "width", "touches_border"
    assert [float(disc[key]) for key in keys] == pytest.approx(
        [16.5, 20.5, 17.8, 8, 12, 17, 0], abs=0.3
    )
    position = float(disc["map_x"]), float(disc["map_y"])
    assert position == pytest.approx(TRANSFORM @ (16.5, 20.5), abs=3)


def test_vector_option_writes_each_images_polygons(run_command):
    _, summary = run_command("map images --model model.h5 --out maps --vector maps --objects a.csv")
    features = json.loads(Path("maps/east/=b.geojson").read_text())["features"]
    names = [feature["properties"]["class"] for feature in features]
    assert {name: names.count(name) for name in names} == summary["objects"]


def test_clusters_segment_a_scene_with_ambiguous_borders(run_command):
    pixels = make_image(1).astype(np.float32)
    pixels[:4, :40] = np.nan
    write_scene("scene.tif", pixels)
    [summary] = run_command("map scene.tif --clusters 3 --out clusters.tif")
    values = np.asarray(Image.open("clusters.tif"))
    ambiguity = np.asarray(Image.open(summary["beside"]["ambiguity"]))
    assert summary["values"] == {"1": 1, "2": 2, "3": 3} and summary["empty"] == 160
    assert (values[:4, :40] == 255).all() and (values[4:][~DISCS[4:]] == 1).mean() > 0.95
    assert adjusted_rand_score(CLASSES[4:].ravel(), values[4:].ravel()) > 0.85
    is_border = binary_erosion(DISCS) != DISCS
    assert (
        ambiguity[is_border].mean()
        > 5 * ambiguity[4:][~binary_dilation(DISCS, iterations=2)[4:]].mean()
    )


def test_uniform_image_has_no_clusters():
    with pytest.raises(BadFileError, match="too small or uniform for 3 clusters"):
        map_clusters(np.zeros((20, 20), np.uint8), 3)


def test_overlay_legend_has_the_fractions_of_the_table(model):
    image = make_image(3)
    image[:6, :30] = 255, 0, 255
    result = map_classes(image, model)
    expected = [f"{name} ({count / CLASSES.size:.1%})" for name, count in result.counts.items()]
    assert result.unknown and [text for text, _ in list_legend_entries(result)][:3] == expected


def test_evaluate_pools_a_directory_and_reports_iou(run_command):
    Path("masks").mkdir()
    reference = CODES[np.roll(CLASSES, 3, axis=1)]
    Image.fromarray(CODES[CLASSES]).save("masks/a.png")
    Image.fromarray(reference).save("masks/=b.png")
    [result] = run_command("evaluate images --labels masks --model model.h5 --html report.html")
    maps = [Image.open(row["out"]) for row in run_command("map images --model model.h5 --out maps")]
    expected = jaccard_score(np.ravel([CODES[CLASSES], reference]), np.ravel(maps), average=None)
    assert [row["iou"] for row in result["classes"].values()] == pytest.approx(expected)
    assert result["mean_iou"] == pytest.approx(expected.mean()) and not result["training_images"]
    assert [*result["image_accuracies"]] == ["images/east/=b.tif", "images/a.png"]
    assert "The least accurate image: images/east/=b.tif" in Path("report.html").read_text()


def test_mistakes_mark_the_wrong_pixels(model):
    reference = CODES[CLASSES]
    reference[70:73, 66:70] = 10
    result = evaluate(make_image(1), labels=reference, model=model, job=QUIET_JOB)
    mistake = next(item for item in result.mistakes if (item.truth, item.label) == ("10", "1"))
    assert_array_equal(mistake.mask, (reference != CODES[CLASSES])[mistake.box.slices])
    assert mistake.mask.sum() == 12


def test_report_names_training_labels_and_never_rounds_errors_away(model, tmp_path):
    image, warnings = make_image(0), []
    predicted = CODES[map_classes(image, model).layers["labels"]]
    predicted[0, 0] = 10
    result = evaluate(image, labels=predicted, model=model, job=Job(on_note=warnings.append))
    report_map_accuracy(result, image, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "training labels" in warnings[-1] and page.count("training labels") == 1
    assert "&gt;99.9%" in page and "100.0%" not in page and "<dd>1.000" not in page
