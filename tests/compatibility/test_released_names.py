"""Every name that 0.2.0 exported, or that its guides showed, keeps its import path."""

import importlib
from pathlib import Path

import pytest

RELEASED_NAMES = Path(__file__).with_name("released-names.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RELEASED_NAMES, ids=lambda line: line.split(":")[0])
def test_released_names_are_importable(line):
    module_name, names = line.split(": ")
    module = importlib.__import__(module_name, fromlist=names.split())
    assert [name for name in names.split() if not hasattr(module, name)] == []
