"""The report's description of its run: command line, options, date, warnings and file errors."""

import os
import shlex
from collections.abc import Iterator
from datetime import datetime
from string.templatelib import Template

from hexsym.runtime.job import Job

_MAX_EXPANDED_ERRORS = 10
"""A longer list of file errors is collapsed, so that the results remain visible."""
_MAX_COMMAND_LENGTH = 600
"""A longer command line, which a shell glob can produce, is collapsed."""
_OMITTED_OPTIONS = {"run", "paths", "model", "index", "html", "json", "quiet", "force"}
_OMITTED_OPTIONS |= {"jobs", "memory"}
"""Options that are displayed separately or do not affect the results."""


def render_warnings(job: Job) -> Iterator[Template]:
    """Render the warnings and file errors of ``job``."""
    for text in (*job.log.warnings, *job.omissions()):
        yield t'<p class="notice warn">{text}</p>'
    if error_count := job.log.error_count:
        items = [
            t'<li><span class="path">{path}</span><span>{cause}</span></li>'
            for path, cause in job.log.errors
        ]
        if error_count > len(items):
            items.append(t"<li>and {error_count - len(items):,} more</li>")
        attributes = t'class="notice bad"' + (
            t"" if error_count > _MAX_EXPANDED_ERRORS else t" open"
        )
        summary = t"<summary>Unusable files, which all figures exclude: {error_count:,}</summary>"
        yield t'<details {attributes}>{summary}<ul class="rows">{items}</ul></details>'


def render_run_metadata(job: Job) -> Template:
    """Render the command line, its options with defaults, its model or index, and the date."""
    options = job.log.options
    metadata: dict[str, Template | str] = {}
    if command := shlex.join(job.log.command):
        code = t"<code>{command}</code>"
        if len(command) > _MAX_COMMAND_LENGTH:
            code = t"<details><summary><code>{command[:100]}…</code></summary>{code}</details>"
        metadata |= {"Command": code, "Directory": os.getcwd()}
    if isinstance(model := options.get("model"), str) and os.path.isfile(model):
        modified_time = datetime.fromtimestamp(os.path.getmtime(model))
        metadata["Model"] = f"{os.path.abspath(model)}, saved {_format_date(modified_time)}"
    if isinstance(index := options.get("index"), str):
        metadata["Index"] = os.path.abspath(index)
    if formatted_options := [
        _format_option(name, value)
        for name, value in options.items()
        if name not in _OMITTED_OPTIONS and value is not False and value not in (None, [], ())
    ]:
        metadata["Options"] = " · ".join(formatted_options)
    metadata["Date"] = _format_date(datetime.now())
    items = [t"<dt>{name}</dt><dd>{value}</dd>" for name, value in metadata.items()]
    return t'<dl class="run">{items}</dl>'


def _format_option(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    name = name.replace("_", "-")
    return name if value is True else f"{name} {value}"


def _format_date(timestamp: datetime) -> str:
    return timestamp.astimezone().strftime("%Y-%m-%d %H:%M %z")
