"""Training of the pixel classifier on several images, and updates."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from hexsym import Model, map_classes, train
from hexsym.cli.main import execute_command
from hexsym.learning.softmax_mlp import SoftmaxMLP, apply_softmax
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job

QUIET_JOB = Job(on_note=lambda _: None)
Y, X = np.mgrid[:64, :96]
STRIPES = X // 16 % 2


def generate_micrograph(seed):
    """Return dark particles and a crack of the same intensity, at a random exposure, and a mask."""
    rng, mask = np.random.default_rng(seed), np.ones((40, 40), np.uint8)
    centres = rng.random(mask.shape) < 0.005
    mask[:, rng.integers(5, 35)] = 7
    mask[ndimage.distance_transform_edt(~centres) < 3] = 20
    image = rng.uniform(90, 190) - 40 * (mask > 1) + rng.normal(0, 3, mask.shape)
    return image.astype(np.uint8), mask


def generate_scene(seed):
    """Return four bands in which the two classes of STRIPES overlap."""
    noise = np.random.default_rng(seed).normal(0, 50, (*X.shape, 4))
    return (900 + 60 * STRIPES[..., None] + noise).astype(np.uint16)


@pytest.fixture(scope="module")
def stripe_model():
    return train(generate_scene(0), labels=STRIPES + 1, job=QUIET_JOB)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    network = SoftmaxMLP.initialise([4, 5, 3, 2], rng)
    arrays = [
        array + rng.normal(0, 0.1, array.shape) for array in (*network.weights, *network.biases)
    ]
    rows, targets = rng.normal(size=(9, 4)), rng.random((9, 2))
    directions = [rng.normal(size=array.shape) for array in arrays]

    def compute_loss(step):
        moved = [array + step * change for array, change in zip(arrays, directions, strict=True)]
        logits = SoftmaxMLP(moved[:3], moved[3:]).compute_activations(rows)[-1]
        return -(targets * np.log(apply_softmax(logits))).sum() / len(rows)

    gradients = SoftmaxMLP(arrays[:3], arrays[3:]).compute_gradients(rows, targets)
    slope = sum(map(np.vdot, gradients, directions, strict=True))
    assert_allclose(slope, (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, rtol=1e-5)


def test_directory_of_masks_trains_fine_structure_at_any_exposure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(5):
        for directory, array in zip(("images", "masks"), generate_micrograph(seed), strict=True):
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(array).save(f"{directory}/{seed}.png")
    assert not execute_command(
        ["train", "images", "--labels", "masks", "--model", "m.h5", "--tile", "8"]
    )
    assert "On held-out images: accuracy 9" in capsys.readouterr().out
    image, expected = generate_micrograph(10)
    Image.fromarray(image).save("new.png")
    assert not execute_command(["map", "new.png", "--model", "m.h5", "--out", "map.tif", "--json"])
    assert json.loads(capsys.readouterr().out)["values"] == {"1": 1, "7": 7, "20": 20}
    actual = np.asarray(Image.open("map.tif"))
    for code in 1, 7, 20:
        assert np.mean(actual[expected == code] == code) > 0.85


def test_large_one_class_update_keeps_the_class_balance(stripe_model):
    updated = train(generate_scene(1), labels=2 * STRIPES, update=stripe_model, job=QUIET_JOB)
    before, after = (
        map_classes(generate_scene(2), model).counts["2"] for model in (stripe_model, updated)
    )
    assert after == pytest.approx(before, rel=0.04)
    assert updated.counts == (stripe_model.counts[0], 2 * stripe_model.counts[1])


def test_update_corrects_errors_and_adds_a_class(stripe_model, tmp_path):
    scene, labels = generate_scene(1), np.zeros(X.shape, np.uint8)
    scene[:16, :, 0] += 400
    scene[16:32, :, 1] -= 400
    labels[4:8, :30], labels[20:24, :30] = 1, 10
    assert map_classes(scene, stripe_model).layers["labels"][:16].mean() > 0.5
    stripe_model.save(tmp_path / "m.h5")
    train(scene, labels=labels, update=tmp_path / "m.h5", job=QUIET_JOB).save(tmp_path / "m.h5")
    result = map_classes(scene, Model.load(tmp_path / "m.h5"))
    actual = np.array(result.labels, int)[result.layers["labels"]]
    assert np.mean(actual[:16] == 1) > 0.95 and np.mean(actual[16:32] == 10) > 0.95
    assert np.mean(actual[36:] == STRIPES[36:] + 1) > 0.9
    assert result.layers["unknown"][:32].mean() < 0.15


def test_update_rejects_other_options(stripe_model):
    with pytest.raises(BadInputError, match="cannot change a pixel classifier's bands"):
        train(generate_scene(1), labels=STRIPES + 1, update=stripe_model, bands=[1], job=QUIET_JOB)


def test_saved_model_gives_the_same_map(stripe_model, tmp_path):
    stripe_model.save(tmp_path / "m.h5")
    expected, actual = (
        map_classes(generate_scene(2), model) for model in (stripe_model, tmp_path / "m.h5")
    )
    assert_array_equal(actual.layers["belief"], expected.layers["belief"])


def test_backbone_adds_columns_to_a_full_resolution_classifier(backbone_file, tmp_path):
    image, mask = generate_micrograph(0)
    labels = np.where(mask == 1, 1, 2) * (X[:40, :40] % 3 == 0)
    options = {"backbone": backbone_file, "tile": 8, "rotation_invariant": True, "job": QUIET_JOB}
    train(image, labels=labels, **options).save(tmp_path / "m.h5")
    model = Model.load(tmp_path / "m.h5")
    assert model.descriptor.added[0].column_types[-1] == "learned"
    assert model.summary()["backbone"] == {"layers": ["block2", "block5", "block11"]}
    assert np.mean(map_classes(image, model).layers["labels"] == (mask > 1)) > 0.9
