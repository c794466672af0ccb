import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

from hexsym import extract_features, write_features
from hexsym.cli.main import execute_command
from hexsym.display import save_picture
from hexsym.images.writer import Grid, Layer, write_map
from hexsym.learning import hdf5
from hexsym.runtime import BadFileError, overwriting
from hexsym.runtime.outputs import check_not_input, check_output, detect_output_type, write_output

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
TABLE = b"path,a_lower,a_upper\n"


def test_failed_write_preserves_old_file_and_removes_partial_file(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(TABLE)
    with pytest.raises(BadFileError, match="out: cannot write: No"), write_output(path, "table"):
        raise OSError(28, "No space left on device")
    assert os.listdir(tmp_path) == ["out"]
    assert path.read_bytes() == TABLE


def test_overwrite_preserves_permissions_and_symlink(tmp_path):
    path, link = tmp_path / "out", tmp_path / "link"
    path.touch(0o640)
    link.symlink_to(path)
    with write_output(link, "table") as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)


def test_output_types_are_detected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("in.png")
    hdf5.save("model.h5", "model", 1, {"a": np.eye(2)})
    for name in "map.png", "map.tif", "map.h5":
        with write_map(name, [Layer("labels", np.uint8)], Grid((64, 64))) as write:
            write([PIXELS[..., 0]])
    for method, name in (
        ("default", "table.csv"),
        ("haralick", "table.jsonl"),
        ("paper", "table.h5"),
    ):
        write_features(extract_features(["in.png"], method=method), name)
    save_picture(Image.fromarray(PIXELS), "picture.png")
    for name in set(os.listdir()) - {"in.png"}:
        assert detect_output_type(name) == name.split(".")[0]
    with pytest.raises(BadFileError, match="is a hexsym model, not a map"):
        check_output("model.h5", "map")


def test_foreign_files_have_no_output_type(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_group("copied").attrs["format"] = "hexsym model"
    padded_image = Image.fromarray(np.pad(PIXELS, ((20,), (20,), (0,)), constant_values=255))
    for name in "a.png", "a.jpg", "a.webp":
        padded_image.save(tmp_path / name, quality=90, compress_level=3)
    texts = [b"path,score\n", b"path,a_lower,a_upper,label\n", b'{"path": "a", "n": 1}', b"{}"]
    for index, text in enumerate([*texts, b"<!doctype html><p>hexsym", b"\x89HDF", b"\xff"]):
        (tmp_path / str(index)).write_bytes(text)
    assert {detect_output_type(path) for path in tmp_path.iterdir()} == {None}


def test_foreign_file_is_overwritten_only_with_force(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("in.png")
    (tmp_path / "t.csv").write_text("user data")
    command = ["features", "in.png", "--method", "haralick", "--out", "t.csv"]
    assert execute_command(command) == 2
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "t.csv").read_text() == "user data"
    assert [execute_command([*command, "--force"]), execute_command(command)] == [0, 0]
    with overwriting():
        hdf5.save("t.csv", "model", 1, {})
    assert execute_command(command) == 2


def test_file_created_during_write_is_not_overwritten(tmp_path):
    with pytest.raises(BadFileError, match="--force"), write_output(tmp_path / "out", "map"):
        (tmp_path / "out").write_text("user data")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, None])
def test_partial_file_is_removed_only_after_its_writer_exits(tmp_path, number):
    program = """if True:
        import select, sys, hexsym.cli.main as cli, hexsym.runtime.outputs as outputs
        def write_and_block(*_):
            with outputs.write_output("first", "map"):
                print(flush=True)
                # Poll: a signal just before a blocking read would not run its Python handler.
                while not select.select([sys.stdin], [], [], 0.05)[0]:
                    pass
        cli.execute_command = write_and_block
        cli.main()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        if number:
            writer.send_signal(number)
            assert writer.wait() == -number
        assert len(os.listdir(tmp_path)) == (number != signal.SIGTERM)
        with write_output(tmp_path / "second", "map"):
            pass
    assert sorted(os.listdir(tmp_path)) == (["second"] if number else ["first", "second"])


def test_symlink_to_input_is_rejected_as_output(tmp_path):
    (tmp_path / "in").touch()
    (tmp_path / "alias").symlink_to("in")
    with pytest.raises(BadFileError, match="also an input"):
        check_not_input(tmp_path / "alias", [tmp_path / "missing", tmp_path / "in"])


@pytest.mark.parametrize(("name", "cause"), [("no/out", "does not exist"), (".", "not a regular")])
def test_unwritable_output_is_rejected(tmp_path, name, cause):
    with pytest.raises(BadFileError, match=cause):
        check_not_input(tmp_path / name, [])
