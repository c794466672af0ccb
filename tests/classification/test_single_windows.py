"""Window calibration of models that were trained on the mean features of large images."""

from dataclasses import replace

import numpy as np
import pytest

from hexsym.classification import Model, classify, map_classes, train

pytestmark = pytest.mark.filterwarnings("ignore:Too few examples")
SHIFTS = {"horizontal": (0, 1), "vertical": (1, 0), "diagonal": (1, 1), "wide": (0, 3)}


def make_strips(name, start, count):
    """Return stationary textures of eight windows, whose mean features hardly vary."""
    noise = np.random.default_rng([start, *SHIFTS[name]]).normal(64, 16, (count, 16, 2048))
    return list((noise + np.roll(noise, SHIFTS[name], (1, 2))).clip(0, 255).astype(np.uint8))


def compute_unknown_fraction(model, name):
    return np.mean(
        [map_classes(image, model).layers["unknown"] for image in make_strips(name, 1, 4)]
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "m.h5"
    train({name: make_strips(name, 0, 8) for name in ("horizontal", "vertical")}).save(path)
    return Model.load(path)


def test_maps_and_tiles_flag_only_unseen_textures(model):
    without_windows = replace(model, classifier=replace(model.classifier, window_classifier=None))
    assert compute_unknown_fraction(without_windows, "vertical") > 0.9
    assert compute_unknown_fraction(model, "vertical") < 0.1
    assert compute_unknown_fraction(model, "wide") > 0.9
    images = make_strips("horizontal", 1, 4)
    assert sum(result.tiles.unknown for result in classify(images, model, tiles=True)) <= 3
    assert list(classify(images, model)) == list(classify(images, without_windows))


@pytest.mark.parametrize("width", [256, 512, 1024])
def test_crop_of_a_known_texture_is_in_distribution(model, width):
    images = make_strips("vertical", 2, 10)
    novelties = [result.novelty for result in classify(images, model, box=(0, 0, width, 16))]
    assert 0.6 < np.median(novelties) < 1
    assert np.median(model.predict(np.array(images)[..., :width]).novelty) < 1


def test_updates_preserve_the_window_calibration(model):
    updated = train({"diagonal": make_strips("diagonal", 0, 5)}, update=model)
    updated = train({"vertical": [make_strips("vertical", 3, 1)[0][:, :256]]}, update=updated)
    assert max(compute_unknown_fraction(updated, name) for name in updated.labels) < 0.15
    assert compute_unknown_fraction(updated, "wide") > 0.9
