import contextlib
import importlib
import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest

import hexsym
from hexsym.cli.console import Console, StdinPathReader
from hexsym.cli.main import COMMANDS, execute_command
from hexsym.images.samples import texture
from hexsym.runtime.errors import BadFileError


def test_version(capsys):
    assert execute_command(["--version"]) == 0
    assert capsys.readouterr().out == f"hexsym {hexsym.__version__}\n"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["frobnicate"], "invalid choice"),
        (["index", "."], "--index"),
        (["index", ".", "--index", "i", "--jobs", "0"], "positive integer"),
        (["index", ".", "--index", "i", "--memory", "lots"], "such as 256MiB"),
        (["index", ".", "--index", "i", "--memory", "1M"], "at least 96MiB"),
        (["query", ".", "--index", "i", "--box", "1,2,0,4"], "X,Y,W,H"),
        (["info"], "either an index"),
        (["info", "--index", "i"], "no index here"),
        (["check", "--model", "m.h5"], "m.h5: cannot read"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(argv, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute_command(argv) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), os.listdir()) == ("", 1, [])
    assert cause in err


def test_table_escapes_control_characters(capsys):
    Console().print_table([("a\x1b]0;x\x07\n\u202e\udce9", 0.5), ("b", 12)], ["name", "n"])
    assert capsys.readouterr().out.splitlines() == [
        r"name                             n",
        r"a\x1b]0;x\x07\n\u202e\udce9  0.500",
        r"b                               12",
    ]


def test_json_is_strict(capsys):
    Console().print_json({"x": np.array([1.0, np.nan]), "n": np.int64(3)})
    assert json.loads(capsys.readouterr().out) == {"x": [1.0, None], "n": 3}


def test_stdin_reader_streams_with_any_line_ending(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        reader = StdinPathReader()
        paths = iter(reader)
        os.write(write_descriptor, "\ufeffé.png\r\n\nb".encode())
        assert (next(paths), reader.is_ready()) == ("é.png", False)
        os.write(write_descriptor, b"\xe9 c.png")
        os.close(write_descriptor)
        assert (reader.is_ready(), list(paths)) == (True, ["b\udce9 c.png"])


@pytest.mark.parametrize(
    ("listed", "status", "printed"),
    [
        ("é\r.\r".encode(), 0, b"0 added"),
        (b"a\0b\0", 2, b"one path per line"),
        ("a\n".encode("utf-16"), 2, b"one path per line"),
    ],
)
def test_stdin_list_is_decoded_in_ascii_locale_or_rejected(tmp_path, listed, status, printed):
    (tmp_path / "é").mkdir()
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    argv = [sys.executable, "-m", "hexsym", "index", "-", "--index", "i"]
    process = subprocess.run(argv, input=listed, cwd=tmp_path, env=ascii_only, capture_output=True)
    assert process.returncode == status
    assert printed in process.stdout + process.stderr


def test_closed_standard_streams_are_accepted(tmp_path):
    argv = [sys.executable, "-m", "hexsym", "index", "-", "--index", tmp_path]
    assert subprocess.call(argv, preexec_fn=lambda: os.closerange(0, 3)) == 0


def test_broken_pipe_exits_141_without_message(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    argv = [sys.executable, "-m", "hexsym", "index", tmp_path, "--index", tmp_path / "i"]
    process = subprocess.run(argv, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_bar_appears_only_on_terminal(on_terminal):
    read_descriptor, write_descriptor = pty.openpty() if on_terminal else os.pipe()
    if on_terminal:
        termios.tcsetwinsize(write_descriptor, (24, 80))
    with open(write_descriptor, "w") as stderr, contextlib.redirect_stderr(stderr):
        list(Console(bar_delay=-1).job.track(range(5), "Counting"))
    output = os.read(read_descriptor, 4096).decode()
    os.close(read_descriptor)
    assert all(part in output for part in ("Counting", "0/5", "<", "/s")) == on_terminal


def test_unencodable_file_name_is_escaped(tmp_path):
    argv = [sys.executable, "-m", "hexsym", "index", tmp_path, "--index", tmp_path / "forêt"]
    printed = subprocess.check_output(argv, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"for\xeat: 0 added" in printed


def test_classify_directory_reports_progress_total(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", texture("wood", number))
    model, totals = (
        hexsym.train({"wood": list(tmp_path.iterdir())}, job=hexsym.Job(on_note=str)),
        set(),
    )
    job = hexsym.Job(on_progress=lambda task, process, total: totals.add(total))
    assert (len(list(hexsym.classify(tmp_path, model, job=job))), totals) == (3, {3})


@pytest.mark.parametrize("name", COMMANDS)
def test_quiet_suppresses_progress_and_messages_but_not_errors(name, monkeypatch, capsys):
    module = importlib.import_module(f"hexsym.cli.{name}")
    example = module.EXAMPLE.strip().splitlines()[0].split()[1:]

    def run(args, console):
        console.bar_delay = -1
        list(console.job.track(range(5), "Counting"))
        console.job.note("a message")
        console.report_error(BadFileError("bad.png", "unreadable"))

    monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    example = example[: example.index("--html")] if "--html" in example else example
    assert execute_command(example) == 1
    output = capsys.readouterr().err
    assert "Counting" in output and "a message" in output
    assert execute_command([*example, "--quiet"]) == 1
    assert capsys.readouterr() == ("", "hexsym: bad.png: unreadable\n")
