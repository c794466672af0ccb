"""``train`` and ``evaluate`` behave as the commands do, from every import path."""

import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym import BadFileError, BadInputError, Model, classification, classify, evaluate, train
from hexsym.cli.main import execute_command
from hexsym.features.extractor import EXTRACTORS, Extractor, Statistic
from hexsym.images.samples import cloth, texture

pytestmark = pytest.mark.filterwarnings("ignore:Too few")


@dataclass(frozen=True)
class FirstPixelParity(Extractor):
    name: ClassVar[str] = "parity"
    version: ClassVar[int] = 1

    def statistics(self, tiles, valid, pixels):
        return [Statistic("parity", np.float32(tiles[:, 0, 0, :1] % 2).repeat(40, axis=1))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    for directory, seeds, defect in [
        ("frames", range(4), None),
        ("frames/.thumbnails", [5], None),
        ("test/good", [6], None),
        ("test/hole", [7], "hole"),
    ]:
        (root / directory).mkdir(parents=True)
        for seed in seeds:
            Image.fromarray(cloth(seed, defect)[0]).resize((96, 96)).save(
                root / directory / f"{seed}.png"
            )
    assert (
        execute_command(
            ["train", str(root / "frames"), "--model", str(root / "m.h5"), "--jobs", "1"]
        )
        == 0
    )
    return root


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_both_import_paths_give_one_function(name):
    assert getattr(classification, name) is getattr(hexsym, name)


def test_flat_directory_trains_the_normal_class(root, monkeypatch):
    monkeypatch.chdir(root / "frames")
    summary = train(".").summary()
    assert (summary["classes"], summary["inspection"]["good_frames"]) == ({"good": 4}, 4)
    assert Model.load(root / "m.h5").summary() == summary


@pytest.mark.filterwarnings("ignore:.*not inspect")
def test_flat_directory_updates_only_a_single_class_model(root):
    images = [texture("wood", seed, 32) for seed in range(2)]
    assert train(root / "test/good", update=train({"ok": images})).labels == ("ok",)
    with pytest.raises(BadFileError, match="<class>"):
        train(root / "test/good", update=train({"a": images, "b": images}))


def test_evaluate_matches_the_command_for_an_anomaly_detection_model(root, capsys):
    arguments = [str(root / "test"), "--model", str(root / "m.h5"), "--false-alarms", "0.25"]
    assert execute_command(["evaluate", *arguments, "--json", "--jobs", "1"]) == 0
    result = evaluate(root / "test", model=root / "m.h5", false_alarms=0.25)
    assert json.loads(json.dumps(result.to_dict())) == json.loads(capsys.readouterr().out)
    with pytest.raises(BadInputError, match="directory, got dict"):
        evaluate({"good": []}, model=root / "m.h5")
    with pytest.raises(BadInputError, match="--masks"):
        evaluate(root / "test", masks=root)


def test_extractor_features_are_trained_saved_and_updated(tmp_path, monkeypatch):
    images = [texture("grass", seed, 16)[..., 0] for seed in range(24)]
    for index, image in enumerate(images):
        image[0, 0] = 100 + index % 2
    dataset = {"even": images[:16:2], "odd": images[1:16:2]}
    train(dataset, extractor=FirstPixelParity()).save(path := tmp_path / "m.h5")
    monkeypatch.setitem(EXTRACTORS, "parity", f"{__name__}:FirstPixelParity")
    for model in path, train(dataset, update=path, extractor=FirstPixelParity()):
        assert [result.label for result in classify(images[16:], model)] == ["even", "odd"] * 4
    with pytest.raises(BadInputError, match="cannot change extractor"):
        train(dataset, update=train(dataset), extractor=FirstPixelParity())


@pytest.mark.parametrize(
    "options",
    [
        {"extractor": FirstPixelParity},
        {"extractor": FirstPixelParity(), "backbone": "mobilenet"},
        {"extractor": FirstPixelParity(), "method": "paper"},
    ],
)
def test_invalid_extractor_options_are_rejected(options):
    with pytest.raises(BadInputError, match=r"[Ee]xtractor"):
        train({"a": []}, **options)
