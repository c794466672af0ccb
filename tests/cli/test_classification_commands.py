import json
import subprocess
import sys

import pytest
from PIL import Image

from hexsym.cli.main import execute_command
from hexsym.images.samples import cloth, texture


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifying")
    for name in ("brick", "wood"):
        (directory / "known" / name).mkdir(parents=True)
        for seed in range(6):
            Image.fromarray(texture(name, seed, 32)).save(
                directory / "known" / name / f"{seed}.png"
            )
        Image.fromarray(texture(name, 9, (32, 64))).save(directory / f"{name}.png")
    assert (
        execute_command(["train", str(directory / "known"), "--model", str(directory / "model.h5")])
        == 0
    )
    return directory


@pytest.fixture
def hexsym(work, monkeypatch, capsys):
    monkeypatch.chdir(work)
    return lambda line: (execute_command(line.split()), *capsys.readouterr())


def test_json_follows_the_contract(hexsym):
    status, out, _ = hexsym("classify wood.png --model model.h5 --json --tiles")
    row = json.loads(out)
    assert (status, row["path"], row["label"], row["candidates"]) == (
        0,
        "wood.png",
        "wood",
        ["wood"],
    )
    assert 0 <= row["belief"] <= row["plausibility"] <= 1
    assert row["unknown"] is (row["novelty"] > 1) is (row["tiles"]["unknown"] > 0)
    assert json.loads(hexsym("classify wood.png --model model.h5 --json")[1])["belief"] > 0.5
    assert row["tiles"]["counts"] == {"brick": 0, "wood": 2}
    assert row["tiles"]["most_novel"]["box"][1:] == [0, 32, 32]


def test_train_update_modifies_model_file(hexsym, work):
    (work / "copy.h5").write_bytes((work / "model.h5").read_bytes())
    assert "2 classes from 24 examples" in hexsym("train known --model copy.h5 --update")[1]
    assert hexsym("train known --model absent.h5 --update")[0] == 2


def test_evaluate_accepts_saved_model(hexsym):
    status, out, _ = hexsym("evaluate known --model model.h5 --json")
    assert (status, json.loads(out)["confusion"]) == (0, [[6, 0], [0, 6]])


def test_classify_reports_bad_images_and_continues(hexsym, work):
    (work / "empty.png").touch()
    Image.new("L", (40, 1)).save(work / "row.png")
    status, out, err = hexsym("classify empty.png brick.png row.png gone.png --model model.h5")
    assert status == 1
    assert [line.split()[0] for line in out.splitlines()] == ["label", "brick"]
    assert sorted(line.split(": ")[1] for line in err.splitlines()) == [
        "empty.png",
        "gone.png",
        "row.png",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train known --model known/wood/0.png", "is also an input"),
        ("train known --model brick.png", "is not a model that hexsym wrote"),
        ("train wood.png --model x.h5", "--labels"),
        ("train known --model x.h5 --bands 5", "from 1 to 3"),
        ("classify wood.png --model wood.png", "not a hexsym model"),
        ("classify wood.png --model model.h5 --nearest 1", "paper"),
        ("evaluate", "expected one directory"),
        ("evaluate known --folds 1", "at least 2"),
    ],
)
def test_usage_error_prints_one_line(hexsym, line, cause):
    status, out, err = hexsym(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_evaluate_prints_metrics_and_confusion_matrix(hexsym):
    assert json.loads(hexsym("evaluate known --json")[1])["confusion"] == [[6, 0], [0, 6]]
    lines = [line.split() for line in hexsym("evaluate known --folds 2")[1].splitlines()]
    assert ["wood", "6", "1.000", "1.000", "1.000"] in lines
    assert ["2", "wood", "0", "6"] in lines


def test_classify_streams_standard_input(work):
    command = [sys.executable, "-m", "hexsym", "classify", "-", "--model", "model.h5", "--json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=work, text=True, **pipes) as process:
        for name in ("wood", "brick"):
            print(f"{name}.png", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["label"] == name
    assert process.returncode == 0


def test_quiet_prints_results_but_no_summaries(hexsym):
    for line in (
        "train known --model quiet.h5",
        "map wood.png --model quiet.h5 --out quiet.png",
        "features known --out quiet.csv",
        "check --model quiet.h5",
    ):
        assert hexsym(f"{line} --quiet") == (0, "", "")
    assert "wood.png" in hexsym("classify wood.png --model quiet.h5 --quiet")[1]


def test_cluster_prints_table_and_summary(hexsym):
    status, out, _ = hexsym("cluster known --clusters 2")
    header, *rows, summary = out.splitlines()
    assert (status, header.split(), len(rows)) == (0, ["cluster", "membership", "path"], 12)
    assert summary.startswith("12 images in 2 clusters")


def test_flat_directory_trains_anomaly_detector_that_evaluate_accepts(hexsym, tmp_path):
    for seed in range(12):
        Image.fromarray(cloth(seed)[0]).save(tmp_path / f"{seed}.png")
    assert "anomaly detector on 12 normal" in hexsym(f"train {tmp_path} --model flat.h5")[1]
    for name, defect in ("good", None), ("hole", "hole"):
        (tmp_path / "test" / name).mkdir(parents=True)
        Image.fromarray(cloth(50, defect)[0]).save(tmp_path / "test" / name / "0.png")
    status, out, _ = hexsym(f"evaluate {tmp_path / 'test'} --model flat.h5")
    assert status == 0
    assert "Image AUROC: 1.000" in out and "False negatives: 0 of 1" in out
