"""Terminal input and output: results, messages, progress bars and path lists on standard input."""

import argparse
import codecs
import functools
import json
import os
import select
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job, RunLog
from hexsym.runtime.memory import DEFAULT_BUDGET


def escape_unprintable(text: str) -> str:
    r"""Escape non-printable characters, so that a file name cannot control the terminal.

    >>> print(escape_unprintable("café\x1b[2J\n.png"))
    café\x1b[2J\n.png
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return ``count`` followed by the singular or plural of ``noun``.

    >>> format_count(1, "file"), format_count(1200, "class", "classes")
    ('1 file', '1,200 classes')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_box(box: Iterable[int]) -> str:
    """Format a box as ``X,Y,W,H``, which ``--box`` accepts."""
    return ",".join(map(str, box))


class Console:
    """Results go to standard output; messages and progress to standard error.

    A task gets a progress bar once it has run for ``bar_delay`` seconds. ``--quiet`` suppresses
    progress, messages and summaries, but never results, warnings or errors.
    """

    def __init__(self, command: Sequence[str] = (), *, bar_delay: float = 0.5) -> None:
        self.command = command
        self.bar_delay = bar_delay
        self.error_count = 0
        self.args = argparse.Namespace(quiet=False)
        self._stdin: StdinPathReader | None = None
        self._start_times: dict[str, float] = {}
        self._bars: dict[str, Any] = {}

    @functools.cached_property
    def job(self) -> Job:
        """The command's job, configured by whichever job options ``args`` has."""
        show_progress = sys.stderr.isatty() and not self.args.quiet
        return Job(
            workers=getattr(self.args, "jobs", 1),
            memory=getattr(self.args, "memory", DEFAULT_BUDGET),
            scheduler=getattr(self.args, "scheduler", None),
            on_problem=self.report_error,
            on_note=self.print_message,
            on_progress=self._update_progress if show_progress else None,
            input_ready=lambda: self._stdin is None or self._stdin.is_ready(),
            log=RunLog(self.command, vars(self.args)),
        )

    def expand_paths(self, paths: Sequence[str]) -> Iterable[str]:
        """Return the PATH arguments, lazily replacing ``-`` with the paths on standard input."""
        return self._iterate_with_stdin(paths) if "-" in paths else paths

    def print_json(self, row: Mapping[str, Any]) -> None:
        """Print one JSON object on a line. NumPy values are converted, and NaN becomes null."""
        try:
            text = json.dumps(row, allow_nan=False, default=_convert_for_json)
        except ValueError:
            lenient = json.dumps(row, default=_convert_for_json)
            text = json.dumps(json.loads(lenient, parse_constant=lambda _: None))
        self._write(text, sys.stdout)

    def print_line(self, text: str = "") -> None:
        """Print one line of results."""
        self._write(escape_unprintable(text), sys.stdout)

    def print_paths(self, paths: Iterable[str]) -> None:
        """Print one path per line. A pipe gets the exact bytes of any without a line break."""
        for path in paths:
            if sys.stdout.isatty() or "\n" in path or "\r" in path:
                self.print_line(path)
            else:
                sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        sys.stdout.flush()

    def print_table(self, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
        """Print aligned columns. Numbers are right-aligned, and floats have three decimals."""
        rows = list(rows)
        cells = [list(map(_format_cell, row)) for row in ([header, *rows] if header else rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        numeric = [
            any(isinstance(row[index], int | float) for row in rows) for index in range(len(widths))
        ]
        for row in cells:
            padded = (
                cell.rjust(width) if is_numeric else cell.ljust(width)
                for cell, width, is_numeric in zip(row, widths, numeric, strict=True)
            )
            self.print_line("  ".join(padded).rstrip())

    def print_summary(self, row: Mapping[str, Any], text: str) -> None:
        """Print what a command did: ``row`` with ``--json``, else ``text`` unless ``--quiet``."""
        if self.args.json:
            self.print_json(row)
        elif not self.args.quiet:
            self.print_line(text)

    def stream_results[Result](
        self, results: Iterable[Result], print_result: Callable[[Result], None], header: str = ""
    ) -> Iterator[Result]:
        """Print and yield each of ``results`` as it arrives. Text output starts with ``header``.

        No results is an error, unless the paths came from standard input or ``--watch``.
        """
        count = 0
        for count, result in enumerate(results, 1):
            if count == 1 and header and not self.args.json:
                self.print_line(header)
            print_result(result)
            yield result
        if not count and not self.error_count and self.args.paths and "-" not in self.args.paths:
            raise BadInputError(f"no images in {', '.join(self.args.paths)}")

    def print_message(self, text: str) -> None:
        """Print ``text`` to standard error, unless ``--quiet``."""
        if not self.args.quiet:
            self.print_warning(text)

    def print_warning(self, text: str) -> None:
        """Print ``text`` to standard error, even with ``--quiet``."""
        self._write(escape_unprintable(text), sys.stderr)

    def report_error(self, error: BadFileError) -> None:
        """Report a bad input. The command continues, and exits with status 1."""
        self.error_count += 1
        self.print_warning(f"hexsym: {error}")

    def print_omissions(self) -> None:
        """Report the inputs that the job skipped."""
        for text in self.job.omissions():
            self.print_message(text)

    def close(self) -> None:
        """Close any open progress bars."""
        while self._bars:
            self._bars.popitem()[1].close()

    def _iterate_with_stdin(self, paths: Sequence[str]) -> Iterator[str]:
        for path in paths:
            if path == "-":
                self._stdin = StdinPathReader()
                yield from self._stdin
            else:
                yield path

    def _write(self, text: str, stream: Any) -> None:
        bars = self._bars.values() if self._bars and stream.isatty() else ()
        for bar in bars:
            bar.clear()
        # A caller that writes paths one at a time waits for each result.
        print(text, file=stream, flush=self._stdin is not None)
        for bar in bars:
            bar.refresh()

    def _update_progress(self, task: str, completed: int, total: int | None) -> None:
        if completed == total:
            self._start_times.pop(task, None)
            if task in self._bars:
                self._bars.pop(task).close()
        elif task in self._bars:
            self._bars[task].update(completed - self._bars[task].n)
        elif (now := time.monotonic()) - self._start_times.setdefault(task, now) > self.bar_delay:
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # A monitor thread would make forking unsafe.
            self._bars[task] = tqdm(desc=task, total=total, initial=completed, leave=False, unit="")


def _convert_for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value.__fspath__()


def _format_cell(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else escape_unprintable(str(value))


class StdinPathReader:
    """Reads one path per line as input arrives. Skips blank lines; accepts any line ending.

    It reads the file descriptor directly, because a buffered reader cannot report whether the next
    line would block, and a batch must not wait for input that depends on its results.
    """

    def __init__(self) -> None:
        self._descriptor = sys.stdin.fileno()
        self._lines: deque[str] = deque()
        self._partial_line = b""
        self._at_eof = False

    def __iter__(self) -> Iterator[str]:
        while self._lines or not self._at_eof:
            if self._lines:
                yield self._lines.popleft()
            else:
                self._read_chunk()

    def is_ready(self) -> bool:
        """Return whether the next path, or the end of input, is available without blocking."""
        while not (self._lines or self._at_eof) and select.select([self._descriptor], [], [], 0)[0]:
            self._read_chunk()
        return bool(self._lines) or self._at_eof

    def _read_chunk(self) -> None:
        chunk = os.read(self._descriptor, 1 << 16)
        self._at_eof = not chunk
        if b"\0" in chunk:
            raise BadInputError(
                "standard input contains NUL bytes (from UTF-16 or `find -print0`); "
                "expected one path per line, in UTF-8"
            )
        text = self._partial_line + (chunk or b"\n")
        *lines, self._partial_line = text.replace(b"\r", b"\n").split(b"\n")
        paths = (os.fsdecode(line.removeprefix(codecs.BOM_UTF8)) for line in lines)
        self._lines.extend(path for path in paths if path.strip())
