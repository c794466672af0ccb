import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

from hexsym.images.discovery import Exclusions, find_classes, find_images
from hexsym.learning import hdf5
from hexsym.runtime import BadFileError, Job


@pytest.fixture(autouse=True)
def use_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*paths, content=b""):
    for path in paths:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)


def test_images_are_sorted_and_other_files_are_counted():
    create_files("a/z.JPG", "a/b/c.png", "a/a.tif", "a/notes.txt", "a/._z.JPG", "a/.DS_Store")
    create_files("a/scan", "a/scan.001", "a/photo.NEF", "a/b.jpg.part", content=b"II*\0")
    os.mkfifo("a/pipe.png")
    hdf5.save("a/model.h5", "model", 1, {name: np.eye(99) for name in "abcdefghijklmnop"})
    with h5py.File("a/scene.h5", "w") as file:
        file["scene"] = np.eye(3)
    paths = list(find_images("a", job=(job := Job())))
    assert paths == ["a/a.tif", "a/b/c.png", "a/scan", "a/scan.001", "a/scene.h5", "a/z.JPG"]
    assert job.passed_over == dict.fromkeys([".txt", ".jpg", "", ".nef", ".part", ".png", ".h5"], 1)


def test_listed_files_are_yielded_lazily_without_filtering():
    def paths():
        yield "a/@eaDir/notes.txt"
        raise AssertionError("read ahead")

    create_files("a/@eaDir/notes.txt")
    assert next(find_images(paths())) == "a/@eaDir/notes.txt"


@pytest.mark.parametrize("pattern", ["old", "old/", "./b/old", "b/o*", "*.gif", "{here}/a/b/old"])
def test_exclusions(pattern):
    create_files("a/b/old/x.gif", "a/b/new.png", "a/@eaDir/x.png", "a/.Trash-1000/x.png")
    patterns = [pattern.format(here=os.getcwd())]
    assert list(find_images("a", exclude=patterns)) == ["a/b/new.png"]
    assert Exclusions(patterns).excludes_path("a/b/old/x.gif", "a")
    assert not Exclusions(patterns).excludes_path("a/b/new.png", "a")


def test_errors_are_reported_and_search_continues(monkeypatch):
    def scandir(path, real=os.scandir):
        if path == "a/locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    create_files("a/locked/x.png", "a/z.png", "elsewhere/y.png")
    for name, target in {
        "loop": ".",
        "self": "self",
        "gone": "/gone",
        "link": "../elsewhere",
    }.items():
        os.symlink(target, f"a/{name}")
    os.mkfifo("pipe")
    monkeypatch.setattr(os, "scandir", scandir)
    job = Job(on_problem=(errors := []).append)
    assert list(find_images(["missing", "pipe", "a"], job=job)) == ["a/link/y.png", "a/z.png"]
    paths = [error.path for error in errors]
    assert paths == ["missing", "pipe", "a/gone", "a/locked", "a/loop", "a/self"]
    assert errors[3].cause == "permission denied"


def test_find_classes_warns_about_skipped_entries():
    create_files("d/b/1.png", "d/a/deep/1.png", "d/empty/a.txt", "d/.git/1.png", "d/loose.png")
    job = Job(on_note=(warnings := []).append)
    assert find_classes("d", job=job) == {"a": ["d/a/deep/1.png"], "b": ["d/b/1.png"]}
    assert [warning.rpartition(": ")[2] for warning in warnings] == ["empty", "1"]
    with pytest.raises(BadFileError, match="no class directories"):
        find_classes("d/b")


def test_discovery_imports_neither_numpy_nor_pillow():
    code = "import sys, hexsym.images.discovery; print({'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
