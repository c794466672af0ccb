"""The output of ``query`` and ``locate``: tables, JSON objects or bare paths."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hexsym.cli.console import Console

if TYPE_CHECKING:
    from hexsym.retrieval.localization.locator import Located
    from hexsym.retrieval.search.searcher import Answer

type Row = dict[str, Any]
"""A result's values by column name, ending with its path."""


class ResultPrinter:
    """Prints each query's results in the format that the options select."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._warnings: set[str] = set()

    def print_result(
        self, query: str, result: Answer | Located, title: str, rows: Sequence[Row]
    ) -> None:
        """Print ``result``, whose table has ``title`` and ``rows``. Empty columns are omitted."""
        console = self._console
        if result.warning and result.warning not in self._warnings:
            self._warnings.add(result.warning)
            console.print_warning(result.warning)
        if console.args.json:
            console.print_json({"query": query or None, **result.to_dict()})
        elif console.args.paths_only:
            console.print_paths([*row.values()][-1] for row in rows)
        else:
            console.print_line(title)
            if rows:
                header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
                cells = (
                    ["-" if row[name] is None else row[name] for name in header] for row in rows
                )
                console.print_table(cells, header)
