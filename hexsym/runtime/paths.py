"""Normalisation of path arguments."""

import os
from collections.abc import Iterable, Iterator

from hexsym.runtime.errors import BadInputError

FilePath = str | os.PathLike[str]


def iterate_paths(paths: FilePath | Iterable[FilePath]) -> Iterator[str]:
    """Yield one path, or each of several, as a string.

    >>> list(iterate_paths("a.png")), list(iterate_paths(["a.png", "b"]))
    (['a.png'], ['a.png', 'b'])
    """
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        yield os.fspath(path)


def make_absolute(path: FilePath) -> str:
    """Return the normalised absolute form of ``path``, which must not be empty.

    >>> make_absolute("//data/./photos/")
    '/data/photos'
    """
    if not os.fspath(path):
        raise BadInputError("a path is empty; use . for the current directory")
    return os.sep + os.path.abspath(path).lstrip(os.sep)
