"""Models and indexes written by a release open in every later version, with the same results.

``release-0.2.0.tar.xz`` was written by commit 2bfc984 and has a file of every type.
``format-3.tar.xz`` has the types that format 3 added. Neither is ever regenerated. Each also holds
the generated images that query its files, and ``expected.json``, which records the command that
wrote each file and the output of each command that read it. The backbones have random weights. The
inverted files were built with the size threshold lowered from 4,000 images to 20.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym.cli.main import execute_command


def read_expected_results(archive_path):
    with tarfile.open(archive_path) as archive:
        return json.load(archive.extractfile("expected.json"))


EXPECTED = {
    path.name: read_expected_results(path)
    for path in sorted(Path(__file__).parent.glob("*.tar.xz"))
}
FILES = [(archive, name) for archive, results in EXPECTED.items() for name in results]
MODELS = [(archive, name) for archive, name in FILES if name.endswith(".h5")]
INDEXES = [(archive, name) for archive, name in FILES if name.endswith(".index")]


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("releases")
    for archive in EXPECTED:
        shutil.unpack_archive(Path(__file__).with_name(archive), directory / archive)
    return directory


@pytest.fixture(autouse=True)
def working_copy(extracted_directory, archive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(extracted_directory / archive, tmp_path / "release"))


def assert_contains(actual, expected):
    """Compare JSON values. ``actual`` may have additional keys, and floats may differ by 1%."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0.01, abs=0.002)
    else:
        assert actual == expected


def assert_recorded_results(archive, name, capsys):
    for command, expected_rows in EXPECTED[archive][name]["commands"].items():
        capsys.readouterr()
        assert not execute_command([*command.split(), "--json"])
        output = capsys.readouterr().out.replace(f"{Path.cwd()}/", "")
        if command.startswith("info"):  # Rewriting a file changes its size and its format version.
            ignored_keys = {"bytes", "format", "format_version"}
            expected_rows = [{k: v for k, v in expected_rows[0].items() if k not in ignored_keys}]
        assert_contains([json.loads(line) for line in output.splitlines()], expected_rows)
        if command.startswith("map"):
            expected_map = Image.open(Path("maps", name).with_suffix(".png"))
            assert np.array_equal(Image.open("map.png"), expected_map)


@pytest.mark.parametrize(("archive", "name"), MODELS)
def test_model_gives_recorded_results_before_and_after_saving(archive, name, capsys):
    assert_recorded_results(archive, name, capsys)
    hexsym.Model.load(name).save(name)
    assert_recorded_results(archive, name, capsys)


@pytest.mark.parametrize(("archive", "name"), INDEXES)
def test_index_gives_recorded_results_and_accepts_new_images(archive, name, capsys):
    hexsym.check_index(name)
    assert_recorded_results(archive, name, capsys)
    shutil.copy("similar.jpg", "photos/city/new.jpg")
    report = hexsym.update_index("photos", name, root="photos")
    assert (report.unchanged, report.described) == (25, 1)
    hexsym.check_index(name)
    assert hexsym.query("similar.jpg", name, root="photos").results[0].path.endswith("new.jpg")
