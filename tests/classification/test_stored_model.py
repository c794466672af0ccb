"""Models of every release must load and reproduce their original predictions.

A failure after a feature change means that old models are misread: revert the change, or raise the
extractor's version and keep supporting the old one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hexsym.classification import Model, classify, train
from hexsym.runtime.job import Job

MODEL = Path(__file__).with_name("model-1.h5")
"""Trained on ``make_waves`` with seeds 0 to 7 of the classes 0 ("fine") and 1 ("coarse").
``model-2.h5`` is the same model, saved in format 2."""


def make_waves(class_index, seed):
    y, x, band = np.indices((32, 32, 3))
    grain = np.sin((x * 7 + y * 131 + seed * 977) ** 2 % 1009)
    stripes = np.sin(x / (1 + class_index) + y * (0.3 + seed / 50) + band * class_index + seed)
    return (110 + 20 * band + 40 * stripes + 15 * grain).astype(np.uint8)


@pytest.mark.parametrize("name", ["model-1.h5", "model-2.h5"])
def test_each_format_gives_the_same_predictions(name):
    results = list(
        classify([make_waves(0, 3.5), make_waves(1, 8), make_waves(0.8, 2)], MODEL.with_name(name))
    )
    assert [result.label for result in results] == ["fine", "coarse", "coarse"]
    assert [result.novelty for result in results] == pytest.approx([0.873, 0.809, 3.365], rel=0.01)


@pytest.mark.parametrize("name", ["paper", "fusion", "turned-bands"])
def test_format_1_models_load_and_round_trip(name, tmp_path):
    shutil.unpack_archive(MODEL.with_name("models-1.zip"), tmp_path)
    expected = json.loads((tmp_path / "answers.json").read_text())[name]
    del expected["summary"]["format_version"]
    images = [make_waves(0, 3.5), make_waves(1, 8), make_waves(0.8, 2)]
    if name == "turned-bands":
        images = [np.dstack([image, image[::-1, :, :1]]).astype(np.uint16) * 40 for image in images]
    else:
        images = [image[..., 0] for image in images]
    Model.load(tmp_path / f"{name}.h5").save(tmp_path / "again.h5")
    for path in tmp_path / f"{name}.h5", tmp_path / "again.h5":
        assert expected["summary"].items() <= Model.load(path).summary().items()
        results = classify(images, path, nearest=name == "paper")
        for result, stored in zip(results, expected["results"], strict=True):
            actual = json.loads(json.dumps(result.to_dict()))
            for key, value in stored.items():
                expected_value = (
                    pytest.approx(value, rel=0.02, abs=0.002) if type(value) is float else value
                )
                assert actual[key] == expected_value


def test_format_2_model_with_backbone_noise_and_false_positive():
    """The file has the random test backbone, two-window examples and ``make_waves(4, 0)``."""
    model = Model.load(MODEL.with_name("model-2-learned.h5"))
    noise = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    results = list(classify([make_waves(0, 3.5), make_waves(1, 8), make_waves(4, 0), noise], model))
    assert [result.label for result in results[:2]] == ["fine", "coarse"]
    assert [result.novelty for result in results] == pytest.approx(
        [0.8, 0.88, 0.01, 3.17], abs=0.02
    )
    windows = model.predict(np.array([make_waves(0, 3.5), make_waves(1, 8)]))
    assert windows.novelty == pytest.approx([0.783, 0.847], abs=0.008)
    assert train({"fine": [make_waves(0, 9)]}, update=model, job=Job(on_note=id)).counts == (8, 10)
