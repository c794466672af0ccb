"""Training, mapping and evaluation of pixel classifiers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from hexsym import Model, classify, evaluate, map_classes, train
from hexsym.cli.main import execute_command
from hexsym.features.grids import map_blocks
from hexsym.images.raster import open_raster
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.inference import PixelMapper, regularise_planes
from hexsym.segmentation.pixel_classifier import PixelModel

QUIET_JOB = Job(on_note=lambda _: None)
Y, X = np.mgrid[:96, :128]
FIELDS = (Y // 48 + X // 32) % 2
RIVER = np.where(Y == 20 + X // 3, 2, FIELDS)
FIELD_CENTRES = (abs(Y % 48 - 24) < 12) & (abs(X % 32 - 16) < 8)


def make_noise(*shape):
    """Return unit-variance values that do not depend on NumPy's random generators."""
    codes = np.arange(np.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    codes = (codes ^ codes >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return ((codes >> np.uint64(40)).reshape(shape) / 2**24 - 0.5) * 12**0.5


def make_spectral_scene():
    """Return two classes that overlap pixel by pixel, and a river one pixel wide."""
    means = np.array([[600, 700, 900, 800], [660, 760, 960, 860], [500, 500, 500, 300]])
    return (means[RIVER] + 50 * make_noise(96, 128, 4)).astype(np.uint16)


def make_textured_scene():
    """Return two textures with equal mean and variance."""
    fine = make_noise(96, 128)
    coarse = (fine + np.roll(fine, 1, 0) + np.roll(fine, 1, 1) + np.roll(fine, (1, 1), (0, 1))) / 2
    return (128 + 30 * np.where(FIELDS, coarse, fine)).astype(np.uint8)


ANNOTATIONS = np.where(FIELD_CENTRES & (RIVER < 2) | (RIVER == 2) & (X % 64 < 10), RIVER + 1, 0)


@pytest.fixture(scope="module")
def spectral_model():
    return train(make_spectral_scene(), labels=ANNOTATIONS)


@pytest.fixture(scope="module")
def texture_model():
    return train(make_textured_scene(), labels=(FIELDS + 1) * FIELD_CENTRES)


def test_regularisation_removes_speckle_and_preserves_thin_lines(spectral_model):
    result = map_classes(make_spectral_scene(), spectral_model)
    assert spectral_model.counts == tuple(np.bincount(ANNOTATIONS.ravel())[1:])
    assert (result.layers["labels"] == RIVER).mean() > 0.97
    assert_array_equal(result.layers["labels"] == 2, RIVER == 2)
    assert result.unknown < 0.03 * RIVER.size


def test_texture_features_are_selected_only_when_needed(spectral_model, texture_model):
    assert (
        texture_model.descriptor.added[0].level_count
        and not spectral_model.descriptor.added[0].level_count
    )
    assert (
        map_classes(make_textured_scene(), texture_model).layers["labels"] == FIELDS
    ).mean() > 0.88


def test_context_of_single_regions_is_not_overfitted():
    scene = (900 + 50 * make_noise(96, 128, 4) + 20 * FIELDS[..., None]).astype(np.uint16)
    labels = (FIELDS + 1) * ((abs(Y - 24) < 3) & (abs(X % 32 - 16) < 3) & (X < 64))
    model = train(scene, labels=labels, job=QUIET_JOB)
    result = map_classes(scene, model)
    assert not model.descriptor.added[0].level_count and result.unknown < 0.03 * FIELDS.size


def test_uniform_class_accepts_small_shifts_and_rejects_outliers():
    scene = (
        500
        + 400 * FIELDS[..., None]
        + (2 + FIELDS * (20 + X / 2))[..., None] * make_noise(96, 128, 4)
    )
    model = train(scene.astype(np.uint16), labels=(FIELDS + 1) * FIELD_CENTRES)
    scene[:48, :32] += 12
    scene[48:, 32:64, 0] += 300
    unknown = map_classes(scene.astype(np.uint16), model).layers["unknown"]
    assert unknown[:48, :32].mean() < 0.03 and unknown[48:, 32:64].mean() > 0.97


def test_point_annotations_suffice_for_hyperspectral_scenes():
    spectrum = np.sin(np.arange(200) / 9)
    scene = 0.3 + 0.004 * FIELDS[:, :64, None] * spectrum + 0.005 * make_noise(96, 64, 200)
    points = np.where((Y % 16 == 8) & (X % 16 == 8), FIELDS + 1, 0)[:, :64]
    model = train(scene.astype(np.float32), labels=points)
    assert (map_classes(scene, model).layers["labels"] == FIELDS[:, :64]).mean() > 0.98


@pytest.mark.parametrize("stride", [1, 3])
def test_map_is_independent_of_block_size(texture_model, stride):
    scene = np.where((X + 2 * Y) % 70 < 9, np.nan, make_textured_scene() / 255)
    results = []
    for side in 500, 13:
        with open_raster(scene) as raster:
            classifier = texture_model.classifier
            model = PixelModel(texture_model.descriptor, classifier.scorer, classifier.calibration)
            mapper = PixelMapper(model, raster, stride)
            grid = replace(mapper.grid, block=(3 * side, side + 10))
            results.append(output := np.zeros((3, len(grid.tops), len(grid.lefts))))
            for box, (values, occupied) in map_blocks(raster, grid, [mapper.predict_block], Job()):
                output[:, *box.slices] = values * occupied
    assert_allclose(*results, atol=2e-3)


def test_regularise_planes_matches_a_reference_loop():
    values, guide = make_noise(2, 5, 6).astype("f4"), make_noise(3, 5, 6).astype("f4") / 3
    valid, expected = make_noise(5, 6) < 1, values.copy()
    for dy, dx in (0, 1), (1, 0), (0, 2), (2, 0):
        before = expected.copy()
        for y, x in np.argwhere(valid):
            neighbours = [(y + k * dy, x + k * dx) for k in (-1, 0, 1)]
            neighbours = [
                position
                for position in neighbours
                if 0 <= position[0] < 5 and 0 <= position[1] < 6 and valid[position]
            ]
            weights = [
                np.exp(-np.square(guide[:, *position] - guide[:, y, x]).sum())
                for position in neighbours
            ]
            expected[:, y, x] = np.average(
                [before[:, *position] for position in neighbours], 0, weights
            )
    regularise_planes(values, guide, valid, (1, 2))
    assert_allclose(values, expected, atol=1e-5)


def test_scores_match_the_reference_formula(texture_model):
    scorer, projection = (
        texture_model.classifier.scorer,
        texture_model.descriptor.added[0].projection,
    )
    rows = make_noise(50, projection.shape[1]).astype(np.float32)
    scores, distances = scorer.score_rows(rows @ projection.T)
    expected = scorer.restore_network(projection).compute_activations(rows)[-1]
    assert_allclose(scores, expected, rtol=1e-3, atol=1e-2)
    points = rows @ projection[: scorer.axis_count].T - scorer.centre
    squared = np.square(points[:, None] - scorer.prototypes).sum(axis=2)
    in_best_class = scorer.classes == scores.argmax(axis=1)[:, None]
    expected = np.where(in_best_class, squared, np.inf).min(axis=1) + scorer.distance_floor
    assert_allclose(distances[:, 0], expected, rtol=1e-3)


@pytest.mark.parametrize("stride", [5, 300])
def test_stride_gives_each_cell_its_majority_class(spectral_model, stride):
    result = map_classes(make_spectral_scene()[48:, 3:48], spectral_model, stride=stride)
    assert result.grid.shape == (-(-48 // stride), -(-45 // stride))
    assert_array_equal(result.layers["labels"], FIELDS[48::stride, 5:48:stride])


def test_no_data_class_is_reported_and_has_zero_recall():
    scene, warnings = np.where(RIVER[..., None] == 2, np.nan, make_spectral_scene()), []
    model = train(scene, labels=ANNOTATIONS, job=Job(on_note=warnings.append))
    assert (model.labels, model.counts[2]) == (("1", "2", "3"), 0) and "predicted: 3." in warnings[
        0
    ]
    assert map_classes(make_spectral_scene().astype(float), model).counts["3"] == 0
    for saved in model, None:
        result = evaluate(scene, labels=ANNOTATIONS, model=saved, folds=5, job=QUIET_JOB)
        assert result.classes["3"]["producers_accuracy"] == 0
        assert result.confusion.sum() == np.count_nonzero(ANNOTATIONS) and result.accuracy < 1


def test_empty_band_can_be_excluded():
    scene = np.dstack([make_spectral_scene(), np.full(RIVER.shape, np.nan)])
    with pytest.raises(BadFileError, match="--bands"):
        train(scene, labels=ANNOTATIONS)
    assert train(scene, labels=ANNOTATIONS, bands=(1, 4)).labels == ("1", "2", "3")


def test_one_pixel_per_class_suffices():
    points = np.zeros_like(ANNOTATIONS)
    points[20, 0], points[0, 0] = 2, 1
    labels = map_classes(
        make_spectral_scene(), train(make_spectral_scene(), labels=points, job=QUIET_JOB)
    ).layers["labels"]
    assert labels[RIVER == 2].mean() > 0.9 > 0.01 > labels[RIVER < 2].mean()


def test_scene_model_classifies_images_and_other_rules_use_tiles(texture_model):
    scene = make_textured_scene()
    assert [r.label for r in classify([scene[:48, :32], scene[48:, :32]], texture_model)] == [
        "1",
        "2",
    ]
    model = train(scene, labels=(FIELDS + 1) * FIELD_CENTRES, rule="eknn", tile=16, job=QUIET_JOB)
    assert (map_classes(scene, model).layers["labels"] == FIELDS[::16, ::16]).mean() > 0.9


def test_stored_model_gives_the_same_predictions():
    """The file is the ``texture_model`` fixture, saved in format 2."""
    result = map_classes(
        make_textured_scene(), Model.load(Path(__file__).with_name("scene-model-2.h5"))
    )
    assert result.counts == pytest.approx({"1": 6318, "2": 5970}, abs=3)
    assert_allclose(result.layers["novelty"][::40, 50], [0.7429, 0.5773, 0.4778], rtol=1e-3)


def test_commands_train_map_and_evaluate_band_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scene, transform = make_spectral_scene(), rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
    scene[80:90, 100:110] = 3000
    bands = [f"b{k}.tif" for k in range(4)]
    for name, plane in zip(
        [*bands, "marks.tif", "truth.tif"],
        [*scene.transpose(2, 0, 1), ANNOTATIONS * (Y < 80), RIVER + 1],
        strict=True,
    ):
        with rasterio.open(
            name, "w", "GTiff", 128, 96, 1, "EPSG:32633", transform, "uint16"
        ) as file:
            file.write(plane, 1)

    def run_command(command, *options):
        assert not execute_command([command, *bands, "--model", "m.h5", *options])
        return capsys.readouterr().out

    run_command("train", "--labels", "marks.tif")
    assert "%) unknown" in run_command("map", "--out", "map.tif", "--overlay", "map.png")
    layers = {}
    for name in "", ".unknown", ".belief":
        with rasterio.open(f"map{name}.tif") as file:
            assert (file.transform, file.crs) == (transform, "EPSG:32633")
            layers[name] = file.read(1)
    assert layers[".unknown"][80:90, 100:110].all() and layers[".unknown"].mean() < 0.04
    assert layers[".belief"][85, 105] < 5 and np.median(layers[".belief"]) > 50

    assert "kappa" in run_command("evaluate", "--labels", "truth.tif", "--html", "report.html")
    assert "Hectares" in Path("report.html").read_text()
    result = json.loads(run_command("evaluate", "--labels", "truth.tif", "--json"))
    pair = RIVER.ravel() + 1, layers[""].ravel()
    assert_array_equal(result["confusion"], confusion_matrix(*pair))
    assert result["kappa"] == pytest.approx(cohen_kappa_score(*pair))
    assert result["classes"]["3"]["hectares"] == pytest.approx(0.09 * (pair[1] == 3).sum(), 1e-3)


@pytest.mark.parametrize(
    ("scene", "is_member", "labels"),
    [
        (make_spectral_scene(), RIVER < 2, FIELD_CENTRES),
        (make_textured_scene(), FIELDS == 0, (abs(X % 32 - 16) < 11) & (abs(Y % 48 - 24) < 19)),
    ],
)
def test_single_class_model_flags_other_classes_as_unknown(scene, is_member, labels):
    unknown = map_classes(scene, train(scene, labels=is_member & labels, job=QUIET_JOB)).layers[
        "unknown"
    ]
    assert (
        unknown[~is_member & FIELD_CENTRES].mean() > 0.8
        and unknown[is_member & FIELD_CENTRES].mean() < 0.1
    )
