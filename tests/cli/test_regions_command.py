import json

import numpy as np
import pytest
from PIL import Image

from hexsym.cli.main import execute_command


@pytest.fixture(autouse=True)
def write_flag_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.full((60, 90, 3), (0, 0, 255), np.uint8)
    pixels[:, 60:] = 255, 0, 0
    Image.fromarray(pixels).save("flag.png")


def test_regions_writes_plot_without_overwriting(tmp_path, capsys):
    assert execute_command(["regions", "flag.png", "--regions", "2"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split() == ["region", "area", "box", "colour", "orientation"]
    assert len(rows) == 2
    with Image.open("flag-regions.png") as plot:
        assert {(0, 0, 255), (255, 0, 0)} <= {colour for _, colour in plot.getcolors(1 << 24)}

    (tmp_path / "flag-regions.png").write_text("user data")
    assert execute_command(["regions", "flag.png"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "flag-regions.png").read_text() == "user data"


def test_json_without_out_writes_no_plot(tmp_path, capsys):
    assert (
        execute_command(["regions", "flag.png", "--json", "--method", "paper", "--regions", "2"])
        == 0
    )
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["area"] for row in rows] == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    assert [path.name for path in tmp_path.iterdir()] == ["flag.png"]


@pytest.mark.parametrize(
    ("size", "method"), [((1, 1), "default"), ((3000, 1), "paper"), ((2, 900), "default")]
)
def test_extreme_aspect_ratios_are_plotted(size, method):
    Image.effect_noise(size, 60).save("sliver.png")
    assert execute_command(["regions", "sliver.png", "--out", "out.png", "--method", method]) == 0
    with Image.open("out.png") as plot:
        assert plot.width > 1000


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["missing.png"], "missing.png"),
        (["flag.png", "--out", "flag.png"], "flag.png"),
        (["flag.png", "--out", "stages.doc"], "stages.doc"),
    ],
)
def test_usage_error_prints_one_line_and_preserves_input(arguments, named, tmp_path, capsys):
    before = (tmp_path / "flag.png").read_bytes()
    assert execute_command(["regions", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
