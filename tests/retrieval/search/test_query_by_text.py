"""Text queries through Python and the command line, with a CLIP that has random weights."""

import json

import pytest
from PIL import Image

import hexsym
from hexsym.cli.main import execute_command
from hexsym.images.samples import photo
from hexsym.retrieval import Ranking
from hexsym.runtime.errors import BadInputError


@pytest.fixture(scope="module")
def root(clip_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    for theme in "beach", "city":
        (root / theme).mkdir()
        for n in range(3):
            Image.fromarray(photo(theme, n)[::4, ::4]).save(root / f"{theme}/{n}.png")
    hexsym.update_index([root / "beach", root / "city"], root / "index", backbone=clip_file)
    return root


def test_text_combines_with_an_image_feedback_and_a_filter(root):
    options = {"unlike": [root / "city/1.png"], "filter": hexsym.Filter(directory="city")}
    answer = hexsym.query(root / "city/0.png", root / "index", text="a dog", **options)
    assert [match.path for match in answer.results] == [str(root / "city/2.png")]
    with pytest.raises(BadInputError, match="colour weight"):
        hexsym.query(index=root / "index", text="a dog", ranking=Ranking(colour=1))


def test_command_prints_one_row_per_text(root, capsys):
    command = ["query", "--index", str(root / "index"), "-k", "2", "--json"]
    assert execute_command([*command, "--text", "a dog", "--text", "a cat"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert rows == [
        {"query": None, **hexsym.query(index=root / "index", text=text, k=2).to_dict()}
        for text in ("a dog", "a cat")
    ]
    assert execute_command(command) != 0
    assert "a PATH or --text" in capsys.readouterr().err
