"""End-to-end tests of anomaly detection: training, inference, updates and evaluation."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym import BadFileError, BadInputError, Job
from hexsym.cli.main import execute_command
from hexsym.images.samples import CLOTH_FLAWS, cloth, texture
from hexsym.inspection import evaluate_inspection, inspect, train
from hexsym.inspection.discriminator import CellTable
from hexsym.inspection.model import Inspector
from hexsym.inspection.settings import LineSettings
from hexsym.runtime.serialization import from_record

QUIET_JOB = Job(on_note=lambda _: None)


def create_normal_images(seeds):
    return [cloth(seed)[0] for seed in seeds]


def compute_scores(images, model, **options):
    return np.array([result.score for result in inspect(images, model, **options)])


def create_ribbed_defect(seed):
    """Return an image and mask with a faint defect that is unlike the synthetic anomalies."""
    mask = cloth(seed, "stain")[1]
    pixels = cloth(seed)[0].astype(float)
    pixels[mask] += 24 * (np.indices(mask.shape)[1][mask, None] % 2 - 0.5)
    return pixels.clip(0, 255).astype(np.uint8), mask


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(scope="module")
def model():
    return train({"good": iter(create_normal_images(range(20)))}, false_alarms=0.05)


@pytest.fixture(scope="module")
def directory(model, tmp_path_factory):
    """A data set in MVTec AD's layout, with the same stems in every category."""
    directory = tmp_path_factory.mktemp("cloth")
    model.save(directory / "model.h5")
    for seed, category in enumerate(["good", *CLOTH_FLAWS], 50):
        pixels, mask = cloth(seed, None if category == "good" else category)
        save_image(directory / "test" / category / "000.png", pixels)
        if mask.any():
            save_image(directory / "ground_truth" / category / "000_mask.png", mask)
    return directory


@pytest.fixture
def run_command(directory, capsys):
    def run_command(command, *arguments, model=directory / "model.h5"):
        status = execute_command(
            [command, *map(str, arguments), "--model", str(model), "--jobs", "1"]
        )
        return status, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize("defect", CLOTH_FLAWS)
def test_defect_is_detected_and_localised(model, defect):
    pixels, mask = cloth(60, defect)
    [result] = inspect(pixels, model)
    assert result.flawed and result.score == result.flaws[0].score == result.heat.max() > 1
    assert mask[result.flaws[0].box.slices].sum() > 0.8 * mask.sum()
    assert result.mask()[mask].mean() > 0.8 and result.mask().mean() < 0.2


def test_normal_images_pass_at_a_slightly_lower_exposure(model):
    images = [*create_normal_images(range(30, 40)), (cloth(41)[0] * 0.8).astype(np.uint8)]
    assert (compute_scores(images, model) > 1).sum() <= 1


def test_blank_blurred_or_different_image_is_anomalous(model):
    blanks = [np.full((128, 192, 3), value, np.uint8) for value in (0, 128, 255)]
    blanks.append(np.asarray(Image.fromarray(cloth(30)[0]).reduce(4).resize((192, 128))))
    assert (
        compute_scores([*blanks, texture("wood", 1, 128), texture("grass", 1, 128)], model) > 1
    ).all()


def test_defect_on_tile_boundary_is_reported_once(model):
    strip = texture("weave", 1, (64, 2400)).copy()
    strip[26:38, 1194:1206] = 10
    [defect] = next(inspect(strip, LineSettings().store(model))).flaws  # Without the size check.
    assert defect.box.x < 1200 < defect.box.right < defect.box.x + 64


def test_iterator_is_consumed_lazily(model):
    camera = iter(create_normal_images(range(3)))
    next(inspect(camera, model))
    assert len(list(camera)) == 2


def test_false_positive_rate_overrides_threshold_and_warns_if_unsupported(model):
    warnings, image = [], [cloth(30, "stain")[0]]
    job = Job(on_note=warnings.append)
    actual = [
        compute_scores(image, model, false_alarms=rate, job=job) for rate in (0.001, None, 0.5)
    ]
    assert actual[0] < actual[1] < actual[2]
    assert len(warnings) == 1 and "takes 999" in warnings[0] and "on 20" in warnings[0]
    with pytest.raises(BadInputError, match="between 0 and 1"):
        inspect(image, model, false_alarms=0)


def test_update_removes_false_positives(model):
    false_positives = [cloth(seed, "thread")[0] for seed in range(70, 73)]
    assert (compute_scores(false_positives, model) > 1).all()
    updated = train({"good": false_positives}, update=model, job=QUIET_JOB)
    assert (
        compute_scores([*false_positives, *create_normal_images(range(30, 34))], updated) < 1
    ).all()
    assert compute_scores(cloth(60, "hole")[0], updated) > 1
    assert updated.summary()["inspection"]["good_frames"] == 23
    assert updated.summary()["inspection"]["held_out"] == 20


def test_updates_with_known_images_preserve_defect_scores(model):
    faint = [(0.75 * cloth(n)[0] + 0.25 * cloth(n, "stain")[0]).astype("u1") for n in range(60, 66)]
    updated = model
    for seed in range(4):
        updated = train({"good": create_normal_images([seed])}, update=updated, job=QUIET_JOB)
    assert np.median(compute_scores(faint, updated) / compute_scores(faint, model)) > 0.85
    cells = from_record(CellTable, updated.sections["inspection"]["cells"])
    shifts = (
        cells.compute_tail_means(Inspector.from_model(updated).surface.discriminator)
        - Inspector.from_model(model).surface.reference_tails
    )
    assert shifts.max() == pytest.approx(0, abs=1e-3)


def test_update_counts_each_distinct_image_once():
    images = [
        np.pad(image[:32, :64], [(72, 0), (0, 0), (0, 0)])
        for image in create_normal_images(range(30))
    ]
    model = train({"good": images[:8]}, job=QUIET_JOB)
    summary = train({"good": images[5:] + images[-2:]}, update=model, job=QUIET_JOB).summary()
    assert summary["inspection"]["good_frames"] == 30


def test_anomalous_examples_add_defect_type_without_forgetting(model):
    images, masks = zip(*map(create_ribbed_defect, range(70, 74)), strict=True)
    updated = train(None, update=model, flawed=images, masks=masks)
    test_images = [create_ribbed_defect(seed)[0] for seed in range(80, 84)]
    before, after = compute_scores(test_images, model), compute_scores(test_images, updated)
    assert (after > 2 * before).all() and before.max() < 1 < np.median(after)
    assert (compute_scores([cloth(60, defect)[0] for defect in CLOTH_FLAWS], updated) > 1).all()
    assert (compute_scores(create_normal_images(range(30, 40)), updated) > 1).sum() <= 1


def test_training_with_backbone_and_unmasked_anomalies(backbone_file, tmp_path):
    anomalous_images = [cloth(seed, "hole")[0] for seed in (70, 71)]
    model = train(
        {"ok": create_normal_images(range(6))},
        backbone=backbone_file,
        flawed=anomalous_images,
        job=QUIET_JOB,
    )
    model.save(tmp_path / "model.h5")
    images = [cloth(60, "hole")[0], cloth(60)[0]]
    actual = compute_scores(images, tmp_path / "model.h5")
    assert actual[0] > 1 > actual[1] and (actual == compute_scores(images, model)).all()
    assert model.summary()["inspection"]["flawed_frames"] == 2


def test_unsuitable_training_data_is_reported():
    warnings = []
    small_model = train({"good": create_normal_images(range(2))}, job=Job(on_note=warnings.append))
    assert (
        "not inspect" in warnings[-1]
        and next(hexsym.classify(create_normal_images([3]), small_model)).label == "good"
    )
    with pytest.raises(BadInputError, match="cannot inspect"):
        inspect([], small_model)
    with pytest.raises(BadInputError, match="one class"):
        train(
            {"a": create_normal_images([1]), "b": create_normal_images([2])},
            flawed=create_normal_images([3]),
        )
    with pytest.raises(BadInputError, match="--flawed"):
        train({"good": create_normal_images([1])}, masks=[])


def test_missing_or_wrong_size_mask_is_rejected(model, tmp_path):
    save_image(tmp_path / "flawed/a.png", cloth(1, "hole")[0])
    save_image(tmp_path / "masks/b.png", np.ones((9, 9), bool))
    with pytest.raises(BadInputError, match="no images"):
        train(None, update=model, flawed=tmp_path / "masks", masks=tmp_path / "masks")
    options = {"update": model, "flawed": tmp_path / "flawed", "masks": tmp_path / "masks"}
    with pytest.raises(BadFileError, match="no mask"):
        train(None, **options)
    (tmp_path / "masks/b.png").rename(tmp_path / "masks/a.png")
    with pytest.raises(BadFileError, match="the mask is 9 x 9"):
        train(None, **options)


def test_duplicate_stems_get_distinct_output_files(run_command, directory, tmp_path):
    outputs = [
        word
        for output_type in ("heat", "mask", "overlay")
        for word in (f"--{output_type}", tmp_path)
    ]
    for _ in range(2):
        status, out, _ = run_command("inspect", directory / "test", "--json", *outputs)
        assert status == 0 and len(list(tmp_path.iterdir())) == 12
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["flawed"] for row in rows] == [False, True, True, True]
    assert [Path(row["heat"]).name for row in rows[:2]] == ["000.tif", "000-2.tif"]
    for row in rows:
        anomaly_map, mask = (
            np.asarray(Image.open(row[output_type])) for output_type in ("heat", "mask")
        )
        assert anomaly_map.max() == pytest.approx(row["score"])
        assert mask.shape == (128, 192) and mask.any() == row["flawed"]


def test_outputs_do_not_overwrite_user_files(run_command, directory, tmp_path):
    save_image(tmp_path / "000.png", cloth(1)[0])
    before = (tmp_path / "000.png").read_bytes()
    status, out, err = run_command("inspect", directory / "test/hole", "--mask", tmp_path)
    assert status == 1 and "flawed" in out and "--force" in err
    assert run_command("inspect", tmp_path / "000.png", "--mask", tmp_path, "--force")[0] == 1
    assert run_command("inspect", tmp_path, "--heat", tmp_path / "heat")[0] == 2
    assert (tmp_path / "000.png").read_bytes() == before


def test_fail_option_sets_exit_status_and_report_is_written(run_command, directory, tmp_path):
    assert run_command("inspect", directory / "test/good", "--fail")[0] == 0
    assert (
        run_command("inspect", directory / "test/good", tmp_path / "absent.png", "--fail")[0] == 1
    )
    status, _, err = run_command(
        "inspect", directory / "test", "--fail", "--html", tmp_path / "r.html"
    )
    assert status == 3 and "Anomalous: 3 of 4 images" in err
    assert (tmp_path / "r.html").read_text().count("<polygon") >= 6


def test_evaluate_detects_mvtec_layout_and_masks(run_command, directory, tmp_path):
    status, out, _ = run_command("evaluate", directory, "--json")
    metrics = json.loads(out)
    assert metrics == evaluate_inspection(directory / "test", directory / "model.h5").to_dict()
    assert (status, metrics["image_auroc"], metrics["rate"]) == (0, 1, 0.05)
    assert metrics["pixel_auroc"] > 0.97 and metrics["misses"] == metrics["false_alarms"] == []

    save_image(tmp_path / "set/good/a.png", cloth(1, "hole")[0])
    save_image(tmp_path / "set/bad/b.png", cloth(30)[0])
    _, out, _ = run_command("evaluate", tmp_path / "set", "--html", tmp_path / "r.html")
    assert (
        "Image AUROC: 0.000" in out
        and "False negatives: 1 of 1" in out
        and "False positives: 1 of 1" in out
    )
    assert "false alarm" in (tmp_path / "r.html").read_text()


def test_evaluate_with_saved_model_rejects_training_options(run_command, directory):
    status, _, err = run_command("evaluate", directory, "--folds", 3)
    assert status == 2 and "--folds is for training" in err
    assert (
        run_command("evaluate", directory, "--false-alarms", 0.2, "--html", directory / "r.html")[0]
        == 0
    )
    page = (directory / "r.html").read_text()
    assert "false-alarms" in page and "folds" not in page and "prototypes" not in page


def test_format_2_model_gives_unchanged_results():
    """The model was trained on the top left 64 x 64 pixels of ``cloth(0)`` to ``cloth(3)``."""
    stored = Path(__file__).with_name("inspector-2.h5")
    results = list(
        inspect([cloth(60, defect)[0][16:80, 16:80] for defect in (None, "hole")], stored)
    )
    assert [result.score for result in results] == pytest.approx([0.7356, 11.379], rel=0.01)
    assert [result.flawed for result in results] == [False, True]
    updated = train(
        {"good": [*create_normal_images([60]), cloth(0)[0][:64, :64]]}, update=stored, job=QUIET_JOB
    )
    assert updated.summary()["inspection"]["good_frames"] == 5
    assert updated.summary()["inspection"]["held_out"] == 4
