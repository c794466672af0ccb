"""Anomaly detection on rigid parts: registration, the sources, calibration and updates."""

import cmath
import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from hexsym import Job, inspect, train
from hexsym.images.samples import cloth
from hexsym.inspection import part_layer
from hexsym.inspection.evidence import SourceScale, combine_sources
from hexsym.inspection.model import Inspector
from hexsym.inspection.part_layer import PartLayer
from hexsym.inspection.registration import Registration, compute_edge_map
from hexsym.learning.ifkcn import IFKCN
from hexsym.learning.threshold import compute_log_threshold

QUIET_JOB = Job(on_note=lambda _: None)
HOLES = [(50, 72), (50, 88), (108, 80)]


def render_part(seed, angle=None, holes=HOLES, mark=None, background_radius=0):
    """Return a 160 x 160 frame of a drilled bracket, at a random angle by default."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (160, 160), 40)
    draw = ImageDraw.Draw(image)
    draw.polygon([(36, 60), (70, 60), (124, 70), (124, 90), (70, 100), (36, 100)], 180)
    for hole in holes:
        draw.circle(hole, 5, 60)
    if mark:
        draw.rectangle((74, 74, 86, 86), mark)
    angle = rng.uniform(0, 360) if angle is None else angle
    shift = tuple(rng.integers(-4, 5, 2).tolist())
    image = image.rotate(angle, Image.Resampling.BICUBIC, translate=shift, fillcolor=40)
    image = image.filter(ImageFilter.GaussianBlur(1))  # Otherwise right angles are sharper.
    if background_radius:
        ImageDraw.Draw(image).circle((140, 18), background_radius, 120)
    return (np.asarray(image) + rng.normal(0, 3, (160, 160))).clip(0, 255).astype(np.uint8)


def fit_registration(images):
    planes = (np.moveaxis(np.atleast_3d(image), 2, 0) / np.float32(255) for image in images)
    return Registration.fit([*map(compute_edge_map, planes)])


def fit_layer(grids):
    flags = {"is_registered": True, "has_memory_bank": True, "has_residual_source": True}
    return PartLayer.fit(np.float32(grids), **flags)


def compute_scores(images, model):
    return np.array([result.score for result in inspect(images, model)])


@pytest.fixture(scope="module")
def model():
    return train({"good": [render_part(seed) for seed in range(16)]}, job=QUIET_JOB)


def test_registration_recovers_any_angle():
    registration = fit_registration(render_part(seed) for seed in range(5))
    frames = [render_part(9, angle)[None] / np.float32(255) for angle in (0, 77, 200)]
    first, *others = (registration.estimate_pose(compute_edge_map(frame)) for frame in frames)
    angles = [-np.degrees(cmath.phase(pose.factor / first.factor)) % 360 for pose in others]
    assert angles == pytest.approx([77, 200], abs=1)


def test_registration_type_follows_training_frames():
    assert not fit_registration(render_part(seed, angle=0) for seed in range(4)).is_rotating
    assert fit_registration(cloth(seed)[0] for seed in range(4)) is None
    webs = [np.pad(cloth(seed)[0], [(0, 0), (40, 0), (0, 0)]) for seed in range(4)]
    assert fit_registration(webs) is None


def test_missing_hole_is_localised_in_frame_coordinates(model, tmp_path):
    model.save(tmp_path / "model.h5")
    normal, anomalous = render_part(50, 90), render_part(50, 90, HOLES[:2])
    y, x = np.argwhere(abs(normal.astype(int) - anomalous) > 60).mean(axis=0)
    [result] = inspect(anomalous, tmp_path / "model.h5")
    box = result.flaws[0].box
    assert box.x < x < box.right and box.y < y < box.bottom and box.width <= 64
    assert result.score == compute_scores([anomalous], model)[0]
    assert model.summary()["inspection"]["registered"]


def test_dust_passes_but_foreign_object_fails(model):
    assert (compute_scores([render_part(seed) for seed in range(50, 58)], model) > 1).sum() <= 1
    frames = [render_part(51, 20, background_radius=radius) for radius in (0, 1, 10)]
    clean, dusty, foreign = compute_scores(frames, model)
    assert dusty == pytest.approx(clean, rel=0.1) and foreign > 1 > dusty


def test_update_accepts_new_variant_and_retains_defects(model):
    variants = [render_part(seed, mark=150) for seed in range(60, 63)]
    updated = train({"good": variants}, update=model, job=QUIET_JOB)
    assert compute_scores(variants, model).min() > 1 > compute_scores(variants, updated).max()
    assert compute_scores([render_part(50, holes=HOLES[:2])], updated) > 1


def test_anomalous_examples_raise_scores_of_their_type(model):
    examples = [render_part(seed, mark=172) for seed in (60, 61)]
    updated = train(None, update=model, flawed=examples, job=QUIET_JOB)
    faint = [render_part(seed, mark=172) for seed in range(62, 66)]
    assert compute_scores(faint, updated).mean() > 1.1 * compute_scores(faint, model).mean()
    assert (compute_scores([render_part(seed) for seed in range(50, 58)], updated) > 1).sum() <= 1


def test_blank_and_outlying_training_frames_are_excluded():
    warnings, outlier = [], render_part(20, 0, HOLES[:2])
    blank = np.zeros_like(outlier)
    images = [*(render_part(seed, 0) for seed in range(11)), outlier, blank, blank]
    trained = train({"good": images}, job=Job(on_note=warnings.append))
    assert trained.summary()["inspection"]["good_frames"] == 11
    assert "image 12, which is unlike the rest at x=" in "".join(warnings)
    assert (compute_scores([outlier, blank], trained) > 1).all()


def test_single_frame_suffices_with_backbone(backbone_file):
    trained = train({"good": [cloth(0)[0]]}, backbone=backbone_file, job=QUIET_JOB)
    normal, anomalous = compute_scores([cloth(1)[0], cloth(1, "hole")[0]], trained)
    assert normal < 1 and anomalous > 2 * normal
    assert Inspector.from_model(trained).surface is None


def test_held_out_residuals_match_refitting():
    layer = fit_layer(np.random.default_rng(0).normal(size=(6, 3, 4, 5)))
    for index, actual in enumerate(layer.iterate_held_out_residuals()):
        others = layer.replace_frames(np.delete(layer.frames, index, axis=0))
        expected = others.compute_residual(np.float32(layer.frames[index]))
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_bank_distances_match_brute_force():
    grids = np.random.default_rng(0).normal(size=(21, 5, 7, 3))
    layer = fit_layer(grids[:20])
    deviation = layer.project(np.float32(grids[20]))
    actual = layer.compute_sources(deviation, deviation)[1]
    for y, x in itertools.product(range(5), range(7)):
        top, left = y - y % 2, x - x % 2
        window = np.s_[:, max(top - 1, 0) : top + 3, max(left - 1, 0) : left + 3]
        differences = (layer.prototypes + layer.template)[window] - (deviation + layer.template)[
            y, x
        ]
        expected = np.sqrt(np.square(differences).mean(axis=3).min()) / part_layer._UNIT
        assert actual[y, x] == pytest.approx(expected, abs=1e-3)


def test_unseen_combination_of_normal_regions_leaves_residual():
    rng = np.random.default_rng(0)
    variants = rng.normal(size=(2, 4, 8, 6))
    layer = fit_layer(variants[np.arange(12) % 2] + rng.normal(0, 0.1, (12, 4, 8, 6)))
    mixed = np.concatenate([variants[0, :, :6], variants[1, :, 6:]], axis=1)
    deviations = [layer.project(np.float32(grid)) for grid in (variants[0], mixed)]
    normal, anomalous = (layer.compute_sources(d, layer.compute_residual(d)) for d in deviations)
    assert anomalous[1].max() < 0.2 and anomalous[0, :, 6:].mean() > 10 * normal[0].mean()


def test_bank_prototypes_come_from_ifkcn(monkeypatch):
    fit_chunks, results = IFKCN.fit_chunks, []

    def record_prototypes(self, chunks):
        results.append(fit_chunks(self, chunks).prototypes_.lower)
        return self

    monkeypatch.setattr(IFKCN, "fit_chunks", record_prototypes)
    layer = fit_layer(np.random.default_rng(0).normal(size=(40, 1, 2, 3)))
    np.testing.assert_array_equal(layer.prototypes[:, 0], np.rint(np.stack(results, axis=1)))


def test_dempster_combination_adds_weights_of_evidence():
    scales = [SourceScale(np.zeros((2, 2), "f4"), np.ones((2, 2), "f4"), 0.1)] * 3
    maps = [np.full((2, 2), value, np.float32) for value in (0.6, 2.4, -1)]
    np.testing.assert_allclose(combine_sources(maps, scales), 1, rtol=1e-5)


@pytest.mark.parametrize(("frame_count", "max_rate"), [(4, 0.08), (30, 0.045), (100, 0.04)])
def test_log_threshold_achieves_rate(frame_count, max_rate):
    rng = np.random.default_rng(0)
    samples = np.sort(rng.lognormal(0, 0.3, (400, frame_count)), axis=1)
    thresholds = [compute_log_threshold(scores, 0.03) for scores in samples]
    assert 0.015 < (rng.lognormal(0, 0.3, (200, 400)) > thresholds).mean() < max_rate


def test_mvtec_category_trains_on_good_frames_and_skips_them_as_defects(tmp_path):
    frames = {f"train/good/{seed}.png": render_part(seed) for seed in range(4)}
    frames |= {"test/good/0.png": render_part(8), "test/mark/0.png": render_part(9, mark=90)}
    for name, pixels in frames.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    trained = train(tmp_path, flawed=tmp_path / "test", downsample=2, job=QUIET_JOB)
    summary = trained.summary()["inspection"]
    assert trained.labels == ("good",)
    assert (summary["good_frames"], summary["flawed_frames"], summary["cell"]) == (4, 1, 16)
