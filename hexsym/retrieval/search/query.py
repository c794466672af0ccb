"""One-call similarity search for an image or for many files."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hexsym.images.box import Box
from hexsym.images.discovery import count_images_for_progress, find_images
from hexsym.images.source import Source
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.filters import Filter
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import (
    Answer,
    Query,
    Searcher,
    describe_files,
    describe_query,
    wrap_single_example,
)
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath


def query(
    image: Source | None = None,
    index: FilePath | None = None,
    *,
    text: str | None = None,
    k: int = 10,
    box: Box | None = None,
    like: Iterable[Source] = (),
    unlike: Iterable[Source] = (),
    ranking: Ranking | None = None,
    exhaustive: bool = False,
    filter: Filter | None = None,
    root: FilePath | None = None,
) -> Answer:
    """Return the ``k`` indexed files most similar to ``image`` (a file, its bytes or an array).

    Args:
        index: The index directory. It is required.
        text: Words that describe the results, instead of ``image`` or together with it.
        box: Search by this region of the image, and report the matching region of each result.
        like, unlike: Relevant and irrelevant example images.
        ranking: The method, and the weight of colour against shape.
        exhaustive: Rank every image instead of only the candidates.
        filter: Rank only the images with this directory, capture date or camera.
        root: The images' directory, if they have moved.

    >>> import tempfile
    >>> from hexsym import update_index
    >>> from hexsym.images.samples import photo
    >>> with tempfile.TemporaryDirectory() as index:
    ...     report = update_index({"/city": photo("city", 1), "/beach": photo("beach", 1)}, index)
    ...     answer = query(photo("beach", 2), index)
    >>> [match.path for match in answer.results]
    ['/beach', '/city']
    """
    if index is None:
        raise BadInputError("index is required; a text query is query(index=..., text=...)")
    with open_view(index, root) as view:
        return Searcher(view).search(
            image,
            text=text,
            k=k,
            box=box,
            like=like,
            unlike=unlike,
            ranking=ranking,
            exhaustive=exhaustive,
            filter=filter,
        )


def query_files(
    paths: FilePath | Iterable[FilePath],
    index: FilePath,
    *,
    texts: Sequence[str] = (),
    k: int = 10,
    box: Box | None = None,
    like: Iterable[Source] = (),
    unlike: Iterable[Source] = (),
    ranking: Ranking | None = None,
    exhaustive: bool = False,
    filter: Filter | None = None,
    root: FilePath | None = None,
    job: Job | None = None,
) -> Iterator[tuple[str, Answer]]:
    """Yield (path, :func:`query` result) for each image in the files and directories ``paths``.

    With ``texts``, there is one result for each image and text; without any ``paths``, one for each
    text, whose path is empty.
    """
    job, all_texts = job or Job(), [texts] if isinstance(texts, str) else list(texts)
    options: dict[str, Any] = {"k": k, "ranking": ranking, "exhaustive": exhaustive}
    with layout.open_store(index) as store:

        def is_indexed(path: str) -> bool:
            try:
                with store.read() as txn:
                    return box is None and View(txn, index, root).find(path) is not None
            except BadFileError:
                return False  # Describing the file will report the error.

        with store.read() as txn, job.budget():
            searcher = Searcher(View(txn, index, root))
            searcher.select_images(filter)  # An invalid filter fails before any input is read.
            for name, examples in ("like", like), ("unlike", unlike):
                described = map(describe_query, wrap_single_example(examples))
                options[name] = list(map(searcher.with_rows, described))
            queries: Iterable[tuple[str, Query | str | None]]
            if all_texts and not paths:
                queries, options["box"] = [("", None)], box
            else:
                queries = describe_query_files(searcher.view, paths, job, box, is_indexed)
        for path, query in queries:
            for text in all_texts or (None,):
                # A snapshot held between queries would stop a writer from reusing pages.
                with store.read() as txn:
                    searcher.move_to(View(txn, index, root))
                    result = searcher.search(query, text=text, path=path, filter=filter, **options)
                yield path, result


def describe_query_files(
    view: View,
    paths: FilePath | Iterable[FilePath],
    job: Job,
    box: Box | None = None,
    is_indexed: Callable[[str], bool] = lambda path: False,
) -> Iterator[tuple[str, Query | str]]:
    """Return an iterator of each image's path and query, which is the path if ``is_indexed``.

    The images are described in the job's workers. ``view`` is read only during this call.
    """
    packed = {name: view.packed_extractor(name) for name in view.state.extractor_names}

    def iterate_queries() -> Iterator[tuple[str, Query | str]]:
        describe = functools.partial(describe_files, packed, box)
        files = ((path, is_indexed(path)) for path in find_images(paths, job=job))
        total = count_images_for_progress(paths, job)
        for (path, _), query in job.map(describe, files, batch=8, task="Searching", total=total):
            job.unread_pages += query.unread_pages if query else 0
            yield path, query or path

    return iterate_queries()
