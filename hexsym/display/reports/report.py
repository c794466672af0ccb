"""The report builder: one HTML file with embedded images and no scripts."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from string.templatelib import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym import __version__
from hexsym.display.captions import make_unique_captions
from hexsym.display.markup import encode_data_url, read_asset, render_html
from hexsym.display.plots import Axes, Series, draw_plot
from hexsym.display.reports import cards
from hexsym.display.reports.cards import Card, CardGroup, Section
from hexsym.display.reports.run_metadata import render_run_metadata, render_warnings
from hexsym.display.thumbnails import Thumbnail, get_stale_reason, get_stored_thumbnail
from hexsym.retrieval.index.view import View, open_view
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import check_output, write_output
from hexsym.runtime.paths import FilePath

MAX_THUMBNAIL_COUNT = 640
"""Cards with images per report, which is then 5 to 15 MB. Further results are listed as text."""
_LONG_REPORT_CARD_COUNT = 48
"""With more cards, the tables and plots that summarise them come first."""

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_NARROW_PLOT_SIZE = 288, 260
"""Plots are also drawn at this size for phones, where scaling would make their text illegible."""

_MAX_MATRIX_CLASSES = 40
_MAX_LEGIBLE_CLASSES = 12
"""A larger matrix is hard to read in print or on a phone, so its errors are also listed."""
_MAX_HEADER_CHARACTERS = 32
"""If the class names are longer than this in total, the columns are numbered instead."""
_NAME_EMS, _DIGIT_EMS, _PADDING_EMS = 10, 0.66, 0.6
"""Widths in report.css of a row header, a digit and cell padding, used to fit the font size."""

type _Parts = list[tuple[int, Template | Section]]


class Report:
    """Builds an HTML report. The images of cards are read only by :meth:`write`.

    Earlier sections get thumbnails first, so add those that need attention first. The ``index``
    (with its images at ``root``) supplies thumbnails of files that are missing or have changed.

    Attributes:
        summary: Named values to display at the top.
        warnings: Messages to display below the summary, after those of the job.
    """

    def __init__(
        self,
        path: FilePath,
        title: str,
        index: FilePath | None = None,
        root: FilePath | None = None,
    ) -> None:
        check_output(path, "report")
        self._path, self._title, self._index, self._root = path, title, index, root
        self.summary: dict[str, object] = {}
        self.warnings: list[str] = []
        self._definitions: list[Template] = []
        self._parts: list[Template | Section] = []
        self._headings: dict[int, str] = {}

    def define(self, term: str, definition: str) -> None:
        """Add the definition of a term or symbol, displayed above the results."""
        self._definitions.append(t"<div><dt>{term}</dt><dd>{definition}</dd></div>")

    def add_heading(self, text: str, description: str = "") -> None:
        """Add a heading for the following tables and figures."""
        self._headings[len(self._parts)] = text
        title = t'<h2 id="part-{len(self._parts)}">{text}</h2>'
        self._parts.append(_render_heading(title, description))

    def add_command(self, description: str, command: str) -> None:
        """Add a shell command for the reader to copy."""
        self._parts.append(t'<p class="command">{description}<code>{command}</code></p>')

    def add_section(
        self, heading: str, description: str = "", max_thumbnail_count: int = MAX_THUMBNAIL_COUNT
    ) -> Section:
        """Add and return a section for cards. It is omitted from the report if it stays empty."""
        self._parts.append(section := Section(heading, description, max_thumbnail_count))
        return section

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table whose first column contains the row headers."""
        header_cells = [t'<th scope="col">{name}</th>' for name in header]
        table = t"<table><tr>{header_cells}</tr>{map(_render_table_row, rows)}</table>"
        self._parts.append(t'<div class="scroll">{table}</div>')

    def add_confusion_matrix(self, labels: Sequence[str], counts: NDArray[Any]) -> None:
        """Add ``counts`` (true, predicted) of the most confused classes, and list large ones."""
        error_counts = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
        indices = sorted(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASSES].tolist())
        description = "Rows are true classes, and columns are predictions in the same order."
        if len(indices) < len(labels):
            description += f" Shown: the {len(indices)} most confused of {len(labels):,} classes."
        self.add_heading("Confusion matrix", description)
        self._parts.append(_render_confusion_matrix(labels, counts, indices))
        if len(labels) > _MAX_LEGIBLE_CLASSES and error_counts.any():
            cells = [(row, column) for row, column in np.argwhere(counts).tolist() if row != column]
            cells.sort(key=lambda cell: -int(counts[cell]))
            rows = ((labels[cell[0]], labels[cell[1]], int(counts[cell])) for cell in cells)
            self.add_heading("All confusions", "By descending count.")
            self.add_table(("True class", "Predicted class", "Count"), rows)

    def add_plot(
        self, series: Sequence[Series], axes: Axes, description: str = "", draw_lines: bool = True
    ) -> None:
        """Add a line or scatter plot. Its title and legend are HTML, for wrapping and fonts."""
        urls = []
        for size in axes.size, _NARROW_PLOT_SIZE:
            plot, entries = draw_plot(series, replace(axes, title="", size=size), draw_lines)
            urls.append(encode_data_url(plot, "png"))
        self._parts.append(
            t'<figure class="chart">'
            t"<figcaption><strong>{axes.title}</strong><p>{description}</p></figcaption>"
            t'<picture><source media="screen and (max-width: 30rem)" srcset="{urls[1]}">'
            t'<img src="{urls[0]}" alt="{axes.title}"></picture>{_render_legend(entries)}</figure>'
        )

    def add_image(
        self, image: Image.Image, description: str, legend: Iterable[tuple[str, Image.Image]] = ()
    ) -> None:
        """Add a full-width RGB image, such as a map, with an HTML legend of (label, symbol)."""
        url = encode_data_url(image, "jpeg", quality=90, subsampling=0)
        image_element = t'<img src="{url}" alt="{description}">'
        self._parts.append(t"<figure>{image_element}{_render_legend(legend)}</figure>")

    def write(self, job: Job | None = None) -> None:
        """Write the file, including the command line, file errors and warnings of ``job``."""
        with (
            write_output(self._path, "report") as file,
            open_optional_index(self._index, self._root) as view,
        ):
            for fragment in self._render(job or Job(), view):
                file.write(render_html(fragment).encode("utf-8", "backslashreplace") + b"\n")

    def _render(self, job: Job, view: View | None) -> Iterator[Template]:
        thumbnail_budget, illustrated, text_only = MAX_THUMBNAIL_COUNT, {}, {}
        thumbnail_cards: list[Card] = []
        for section in (part for part in self._parts if isinstance(part, Section)):
            illustrated[section], text_only[section] = section.split(thumbnail_budget)
            thumbnail_budget -= sum(len(group.cards) for group in illustrated[section])
            thumbnail_cards += [card for group in illustrated[section] for card in group.cards]
        checked_cards = [(card, _get_card_stale_reason(card, view)) for card in thumbnail_cards]
        if stale_paths := {card.path for card, reason in checked_cards if reason}:
            self.warnings.append(
                f"Displayed files that are missing or have changed: {len(stale_paths):,}. "
                "Their results and greyscale thumbnails are from the index. Index them again."
            )
        card_count = sum(section.card_count for section in illustrated)
        parts = list(enumerate(self._parts))
        if card_count > _LONG_REPORT_CARD_COUNT:
            parts.sort(key=lambda item: isinstance(item[1], Section))
        yield from self._render_header(job, card_count - len(thumbnail_cards), parts)
        rendered_cards = _render_cards(checked_cards, view, job)
        for index, part in parts:
            if isinstance(part, Template):
                yield part
            elif len(part):
                title = t'<h2 id="part-{index}">{part.heading}<small> ({len(part):,})</small></h2>'
                yield _render_heading(title, part.description)
                for heading, block in _iterate_blocks(illustrated[part]):
                    yield t'<section>{heading}<ul class="sheet">'
                    yield from (next(rendered_cards) for _ in block)
                    yield t"</ul></section>"
                yield from _render_text_lists(text_only[part], view, bool(illustrated[part]))
        yield t"<footer>Made by hexsym {__version__}</footer></main></body></html>"

    def _render_header(self, job: Job, text_only_count: int, parts: _Parts) -> Iterator[Template]:
        style_sheet = Template(read_asset("theme.css"), read_asset("reports/report.css"))
        yield t"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<title>{self._title} · hexsym</title><style>{style_sheet}</style></head>
<body><main><h1>{self._title}</h1><dl class="facts">"""
        for name, value in self.summary.items():
            yield t"<div><dt>{name}</dt><dd>{_format_value(value)}</dd></div>"
        if error_count := job.log.error_count:
            yield t'<div class="bad"><dt>Unusable files</dt><dd>{error_count:,}</dd></div>'
        yield t"</dl>{render_warnings(job)}"
        yield from (t'<p class="notice warn">{warning}</p>' for warning in self.warnings)
        if text_only_count:
            yield t'<p class="notice">To save space, {text_only_count:,} images are text only.</p>'
        yield self._render_contents(parts)
        yield render_run_metadata(job)
        if self._definitions:
            yield t'<dl class="terms">{self._definitions}</dl>'

    def _render_contents(self, parts: _Parts) -> Template:
        """Render a link to each heading, if there are several."""
        headings = self._headings | {
            index: f"{part.heading} ({len(part):,})"
            for index, part in parts
            if isinstance(part, Section) and len(part)
        }
        links = [t'<a href="#part-{n}">{headings[n]}</a>' for n, _ in parts if n in headings]
        return t'<nav aria-label="Contents">{links}</nav>' if links[1:] else t""


def open_optional_index(
    index: FilePath | None, root: FilePath | None
) -> contextlib.AbstractContextManager[View | None]:
    """Open a snapshot of ``index``; the context yields None if ``index`` is None."""
    return contextlib.nullcontext() if index is None else open_view(index, root)


def _get_card_stale_reason(card: Card, view: View | None) -> str:
    return card.digest and get_stale_reason(card.path, card.digest, view)


def _render_cards(
    checked_cards: list[tuple[Card, str]], view: View | None, job: Job
) -> Iterator[Template]:
    """Render every (card, stale reason), even if ``job.map`` skips it because its worker died."""
    unchanged_cards = [card for card, stale_reason in checked_cards if not stale_reason]
    results = job.map(cards.read_thumbnails, unchanged_cards, batch=8, task="Drawing")
    result = next(results, None)
    captions = make_unique_captions([card.path for card, _ in checked_cards])
    for (card, stale_reason), caption in zip(checked_cards, captions, strict=True):
        thumbnails: list[Thumbnail | str] = ["the file could not be read"]
        if stale_reason:
            card = cards.mark_stale(card, stale_reason)
            thumbnails = [get_stored_thumbnail(view, card.digest) or stale_reason]
        elif result and result[0] is card:
            thumbnails, result = result[1], next(results, None)
        yield cards.render_card(card, thumbnails, caption)


def _iterate_blocks(groups: Iterable[CardGroup]) -> Iterator[tuple[Template, Iterable[Card]]]:
    """Yield (heading, cards) of each group, merging consecutive groups that have no heading."""
    for has_heading, consecutive in itertools.groupby(groups, lambda group: bool(group.heading)):
        if has_heading:
            for group in consecutive:
                yield _render_heading(t"<h3>{group.heading}</h3>", group.description), group.cards
        else:
            yield t"", (card for group in consecutive for card in group.cards)


def _render_text_lists(
    groups: Iterator[CardGroup], view: View | None, follows_thumbnails: bool
) -> Iterator[Template]:
    for index, (heading, block) in enumerate(_iterate_blocks(groups)):
        if follows_thumbnails and not index:
            yield t'<p class="rest">Remaining results, without thumbnails:</p>'
        yield t'{heading}<ul class="rows">'
        for card in block:
            reason = _get_card_stale_reason(card, view)
            yield cards.render_text_row(cards.mark_stale(card, reason) if reason else card)
        yield t"</ul>"


def _render_heading(title: Template, description: str) -> Template:
    return t"<header>{title}<p>{description}</p></header>"


def _render_legend(entries: Iterable[tuple[str, Image.Image]]) -> Template:
    items = [
        t'<li><img src="{encode_data_url(symbol, "png")}" alt="">{label}</li>'
        for label, symbol in entries
    ]
    return t"<ul>{items}</ul>"


def _render_table_row(row: Sequence[object]) -> Template:
    name, *values = map(_format_value, row)
    cells = [t"<td>{value}</td>" for value in values]
    return t'<tr><th scope="row">{name}</th>{cells}</tr>'


def _format_value(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _render_confusion_matrix(
    labels: Sequence[str], counts: NDArray[Any], indices: list[int]
) -> Template:
    """Render the rows and columns of ``counts`` that ``indices`` selects."""

    def render_cell(row: int, column: int) -> Template:
        if not (count := int(counts[row, column])):
            return t"<td></td>"
        css_class = "good" if row == column else "bad"
        style = f"--fraction:{count / counts[row].sum():.2f}"
        title = f"{labels[row]} labelled {labels[column]}"
        return t'<td class="{css_class}" style="{style}" title="{title}">{count:,}</td>'

    def render_total(part: NDArray[Any]) -> Template:
        return t"<td data-total>{int(part.sum()):,}</td>"

    is_numbered = sum(len(labels[index]) for index in indices) > _MAX_HEADER_CHARACTERS
    header_cells, rows, width_ems = [], [], float(_NAME_EMS)
    for index in indices:
        column_label = str(index + 1) if is_numbered else labels[index]
        header_cells.append(t'<th scope="col" title="{labels[index]}">{column_label}</th>')
        character_count = max(2, len(column_label), len(f"{int(counts[:, index].sum()):,}"))
        width_ems += _DIGIT_EMS * character_count + _PADDING_EMS
        number = t"<b>{index + 1} </b>" if is_numbered else t""
        cells = [*(render_cell(index, column) for column in indices), render_total(counts[index])]
        rows.append(t'<tr><th scope="row"><span>{number}{labels[index]}</span></th>{cells}</tr>')
    header_cells.append(t'<th scope="col">Total</th>')
    totals = [*(render_total(counts[:, index]) for index in indices), render_total(counts)]
    rows.append(t'<tr><th scope="row"><span>Total</span></th>{totals}</tr>')
    width_ems += _DIGIT_EMS * max(len("Total"), len(f"{int(counts.sum()):,}")) + _PADDING_EMS
    return (
        t'<div class="scroll"><table class="matrix" style="--ems:{width_ems:.0f}">'
        t"<tr><td></td>{header_cells}</tr>{rows}</table></div>"
    )
