"""Exceptions raised for invalid input. Each has a one-line message."""

import os


class HexsymError(Exception):
    """Base class of the exceptions that hexsym raises."""


class BadInputError(HexsymError, ValueError):
    """An argument has an invalid value."""


class BadFileError(HexsymError):
    """The file at ``path`` cannot be used; ``cause`` gives the reason."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        self.path = os.fspath(path)
        self.cause = cause
        super().__init__(self.path, cause)

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class OverBudgetError(BadFileError):
    """A file needs more memory than the budget has available."""


class DamagedError(BadFileError):
    """A model or an index is corrupt."""
