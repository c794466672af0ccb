from dataclasses import replace

import numpy as np
import pytest

from hexsym.classification import Model, classify, train
from hexsym.images.samples import texture
from hexsym.runtime.errors import BadInputError

pytestmark = pytest.mark.filterwarnings("ignore:Too few examples")


def make_tiles(name, start, count=10):
    return [texture(name, seed, 32) for seed in range(start, start + count)]


@pytest.fixture(scope="module")
def model():
    return train({name: make_tiles(name, 0) for name in ("brick", "wood")})


@pytest.mark.parametrize("has_replay_buffer", [True, False])
def test_update_adds_examples_and_a_class(model, has_replay_buffer, tmp_path):
    (model if has_replay_buffer else replace(model, kept=None)).save(tmp_path / "m.h5")
    updated = train(
        {"grass": make_tiles("grass", 0), "wood": make_tiles("wood", 20, 2)},
        update=tmp_path / "m.h5",
    )
    assert updated.summary()["classes"] == {"brick": 10, "grass": 10, "wood": 12}
    results = list(
        classify([tile for name in updated.labels for tile in make_tiles(name, 50, 5)], updated)
    )
    assert [result.label for result in results] == np.repeat(updated.labels, 5).tolist()
    assert sum(result.unknown for result in results) <= 2
    assert all(result.unknown for result in classify(make_tiles("weave", 0, 3), updated))


def test_accepted_false_positive_persists_and_is_not_held_out(model, tmp_path):
    false_positive = texture("weave", 0, 32)
    assert next(classify(false_positive, model)).unknown
    updated = train({"wood": [false_positive]}, update=model)
    assert (
        updated.classifier.calibration.held_out_count == model.classifier.calibration.held_out_count
    )
    train({"brick": make_tiles("brick", 20, 2)}, update=updated).save(tmp_path / "m.h5")
    for candidate in updated, Model.load(tmp_path / "m.h5"):
        accepted, outlier = classify([false_positive, texture("grass", 0, 32)], candidate)
        assert (accepted.label, accepted.unknown, outlier.unknown) == ("wood", False, True)


def test_update_of_a_tile_model_tiles_new_images():
    base_model = train({name: [texture(name, 0, 64)] for name in ("brick", "wood")}, tile=32)
    assert train({"wood": [texture("wood", 1, 96)]}, update=base_model).counts == (4, 13)


@pytest.mark.filterwarnings("ignore:.*not inspect")
def test_update_changes_only_permitted_options(model):
    dataset = {"wood": make_tiles("wood", 20, 1)}
    changed = train(dataset, update=model, false_alarms=0.1)
    assert train(dataset, update=changed).false_alarms == 0.1
    with pytest.raises(BadInputError, match="cannot change --rotation-invariant"):
        train(dataset, update=model, rotation_invariant=True)
    with pytest.raises(BadInputError, match="cannot be updated"):
        train(dataset, update=train(dataset, method="paper"))
