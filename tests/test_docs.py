"""The manual's examples run, and it documents every command and option."""

import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hexsym.cli.main import COMMANDS, build_command_parser
from hexsym.images.samples import write_samples

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
OPTION = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


def get_page_name(page):
    return str(page.relative_to(PROJECT))


def find_examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual") / "samples"
    write_samples(directory)
    return directory


@pytest.mark.parametrize("page", [*filter(find_examples, PAGES)], ids=get_page_name)
def test_page_examples_run_in_order(page, samples, tmp_path, monkeypatch):
    shutil.copytree(samples, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    namespace = {}
    for language, code in find_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            result = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, f"{code}\n{result.stderr}"


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_options_are_documented(name):
    assert f"hexsym {name}" in MANUAL
    options = set(OPTION.findall(build_command_parser(name).format_usage()))
    assert options - {"-h", *OPTION.findall(MANUAL)} == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_parse(name):
    parser = build_command_parser(name)
    lines = re.findall(rf"hexsym {name}\b([^|>#\n]*)", parser.epilog)
    assert lines
    for line in lines:
        parser.parse_intermixed_args(shlex.split(line))


def iterate_links(page):
    """Yield the file and the anchor of each link within the project."""
    text = re.sub(r"`+[^`]*`+", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / target).resolve() if target else page, anchor


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_link_targets_exist(page):
    for target, anchor in iterate_links(page):
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)


def test_every_page_is_linked():
    linked = {target for page in PAGES for target, _ in iterate_links(page)}
    assert {page.resolve() for page in PAGES[1:]} - linked == set()


def test_documented_paths_and_names_exist():
    for path in re.findall(r"`((?:hexsym|index|tools|tests)/[\w/.-]+)`", MANUAL):
        assert (PROJECT / path).exists()
    packages = "|".join(path.parent.name for path in PROJECT.glob("hexsym/*/__init__.py"))
    for name in re.findall(rf"`((?:hexsym|hexsym_index|{packages})(?:\.\w+)+)[`(]", MANUAL):
        pkgutil.resolve_name(name if name.startswith("hexsym") else f"hexsym.{name}")
