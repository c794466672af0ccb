import os
import tempfile

from hexsym.cli import demo
from hexsym.cli.main import build_command_parser, execute_command
from hexsym.images.samples import SURFACES


def test_demo_runs_commands_with_correct_results(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("user data")
    working_directory = os.getcwd()
    assert execute_command(["demo", str(tmp_path)]) == 0
    assert os.getcwd() == working_directory
    transcript, _, templates = capsys.readouterr().out.partition("With your images")
    steps = [(part.split()[0], part.split("\n\n")[0]) for part in transcript.split("$ hexsym ")[1:]]
    results = dict(steps)
    assert list(results) == ["train", "inspect", "classify", "map", "index", "query", "locate"]
    predictions = [row.split()[0] for row in results["inspect"].splitlines()[2:]]
    assert predictions == ["good"] * 2 + ["flawed"] * 6
    for name in SURFACES:
        (row,) = (row for row in results["classify"].splitlines() if f"/{name}.png" in row)
        assert ("unknown" in row) if name == "leopard" else (name in row.split())
    assert results["query"].count("/mountains/") == 5
    assert "beach-3.jpg" in results["locate"]
    for line, (command, _) in zip(templates.splitlines()[1:], steps, strict=True):
        assert line.split()[:2] == ["hexsym", command]
        build_command_parser(command).parse_args(line.split()[2:])
    expected_files = {
        "notes.txt",
        "samples",
        "surfaces.h5",
        "labels.png",
        "overlay.png",
        "photos.index",
    }
    sidecars = {path.name for path in tmp_path.glob("labels.*.*")}
    assert set(os.listdir(tmp_path)) - sidecars == expected_files | {"cloth.h5", "marked"}


def test_demo_does_not_overwrite_files(tmp_path, capsys):
    (existing_file := tmp_path / "labels.png").write_text("user data")
    assert execute_command(["demo", str(tmp_path)]) == 2
    assert "already contains labels.png" in capsys.readouterr().err
    assert execute_command(["demo", str(existing_file)]) == 2
    assert os.listdir(tmp_path) == ["labels.png"]
    assert existing_file.read_text() == "user data"


def test_demo_removes_temporary_directory_after_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "execute_command", lambda argv: 2)
    assert execute_command(["demo"]) == 2
    assert "train failed" in capsys.readouterr().err
    assert os.listdir(tmp_path) == []
