"""The search page's JSON endpoints (see docs/page.md). Requests never name a file to read."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from http import HTTPStatus

from hexsym.display.markup import make_data_url
from hexsym.display.server.base import (
    MAX_UPLOAD_BYTES,
    HttpError,
    JsonObject,
    Response,
    make_json_response,
)
from hexsym.display.server.duplicates import DuplicateEndpoints
from hexsym.display.server.request import (
    IMAGE_REFERENCE_PATTERN,
    KEY_LENGTH,
    MAX_RESULT_COUNT,
    Request,
)
from hexsym.display.server.serialisation import add_captions, serialise_image
from hexsym.display.thumbnails import create_thumbnail, get_stale_reason
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import compute_digest
from hexsym.retrieval.index.view import IndexedImage, View
from hexsym.retrieval.localization.locator import Locator
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Query, Searcher, describe_query
from hexsym.runtime.errors import BadFileError, BadInputError, OverBudgetError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB, limit_memory
from hexsym.runtime.paths import FilePath
from hexsym_index import StoreError

_BASELINE_MEMORY, _MIN_MEMORY_BUDGET = 136 * MIB, 160 * MIB
"""A server loads both similarity search and localization, so it needs more than one command."""
_MAX_FEEDBACK_COUNT = 500
_MAX_THUMBNAIL_SIZE, _PREVIEW_SIZE = 1200, 1000
_COVER_COUNT = 4
_QUERY_PARAMETERS = "image k box directory since until camera"
_POLLED_PATHS = "/api/index", "/api/duplicates"


class Endpoints:
    """Handles each request on a fresh snapshot of one index. Call it only from ``worker``."""

    def __init__(
        self,
        index: FilePath,
        root: FilePath | None,
        keep: Sequence[FilePath],
        job: Job,
        worker: Executor,
    ) -> None:
        self._index, self._root = index, root
        if job.memory < _MIN_MEMORY_BUDGET:
            minimum, actual = _MIN_MEMORY_BUDGET // MIB, job.memory // MIB
            raise BadInputError(f"serving needs memory of {minimum}MiB or more, not {actual}MiB")
        self._memory = job.memory
        self._group_cache: tuple[str, dict[str, list[int]]] = "", {}
        self._query_cache: tuple[object, Query] | None = None
        with contextlib.ExitStack() as stack:
            self._store = stack.enter_context(layout.open_store(index))
            self._store_identity = self._store.identity
            with self._store.read() as txn:
                self._searcher = Searcher(View(txn, index, root))
                self.duplicates = DuplicateEndpoints(
                    View(txn, index, root), root, keep, job.memory, worker
                )
            self.close = stack.pop_all().close

    def handle_request(
        self, path: str, parameters: Mapping[str, str], upload_path: str | None
    ) -> Response:
        """Route a GET request, or a POST request if ``upload_path`` is given. Raises HttpError."""
        if match := re.fullmatch(f"/api/images/({IMAGE_REFERENCE_PATTERN})(/picture)?", path):
            path, parameters = f"/api/images/ID{match[2] or ''}", {**parameters, "image": match[1]}
        if path not in _ROUTES:
            raise HttpError(HTTPStatus.NOT_FOUND, f"no endpoint at {path}")
        handler, methods, parameter_names = _ROUTES[path]
        if ("GET" if upload_path is None else "POST") not in methods:
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes {methods}")
        if unknown_names := sorted(set(parameters) - set(parameter_names.split())):
            message = f"{path} takes no parameter {unknown_names[0]!r}"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        try:
            with self._store.read() as txn, limit_memory(self._memory - _BASELINE_MEMORY):
                view = View(txn, self._index, self._root)
                if (identity := self._store.identity) != self._store_identity:  # after a rebuild
                    self._store_identity, self._searcher = identity, Searcher(view)
                self._searcher.move_to(view)
                result = handler(self, Request(view, parameters, upload_path))
                return result if isinstance(result, Response) else make_json_response(result)
        except OverBudgetError:  # Its suggested budget is for a command, too small for a server.
            message = "the image is too large for the memory budget; raise --memory or shrink it"
            raise HttpError(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
        except (BadFileError, StoreError) as error:
            if isinstance(error, StoreError) or error.path == os.fspath(self._index):
                raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
            message = f"the image cannot be used: {error.cause}"
            raise HttpError(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
        finally:
            if path not in _POLLED_PATHS:
                self.duplicates.pause_scan()

    def get_summary(self, request: Request) -> JsonObject:
        return {
            "name": os.path.basename(self._store.path),
            "images": len(request.view),
            "upload_limit": MAX_UPLOAD_BYTES,
            "mark_limit": _MAX_FEEDBACK_COUNT,
            "version": self._compute_version(request.view),
        }

    def list_groups(self, request: Request) -> JsonObject:
        view, groups = request.view, []
        for name, ids in self._get_groups(view).items():
            covers = [serialise_image(view.image(id)) for id in ids[:_COVER_COUNT]]
            groups.append({"name": name, "images": len(ids), "covers": covers})
        return {"groups": groups, "labelled": bool(view.state.categories)}

    def list_images(self, request: Request) -> JsonObject:
        group = self._find_group_by_members(request) or request.parameters.get("group")
        ids = request.view.ids() if group is None else self._get_groups(request.view).get(group)
        if ids is None:
            raise HttpError(HTTPStatus.NOT_FOUND, f"the index has no group called {group!r}")
        images = [serialise_image(request.view.image(id)) for id in ids[request.get_page(48)]]
        return {"total": len(ids), "images": add_captions(images)}

    def get_image(self, request: Request) -> JsonObject:
        image = request.get_image()
        return serialise_image(image, request.get_path(image))

    def get_thumbnail(self, request: Request) -> Response:
        image, box = request.get_image(), request.get_box()
        max_size = request.get_integer("side", 320, 1, _MAX_THUMBNAIL_SIZE)
        is_cacheable = request.parameters.get("v") == image.digest[:KEY_LENGTH]
        try:
            thumbnail = create_thumbnail(_find_unchanged_file(image), max_size, box)
        except HttpError, BadFileError:
            if box:
                raise
            # Fall back to the greyscale thumbnail in the index until the file is available again.
            thumbnail = create_thumbnail(request.view.patches(image.id), max_size)
            is_cacheable = False
        return Response(thumbnail.jpeg, "image/jpeg", is_cacheable)

    def preview_upload(self, request: Request) -> JsonObject:
        thumbnail = create_thumbnail(_get_query_path(request.get_query()), _PREVIEW_SIZE)
        data_url = make_data_url(thumbnail.jpeg)
        return {"width": thumbnail.width, "height": thumbnail.height, "picture": data_url}

    def search(self, request: Request) -> JsonObject:
        colour, text = (
            request.parameters.get("colour", Ranking.colour),
            request.parameters.get("text"),
        )
        try:
            colour_weight = float(colour)
        except ValueError:
            raise BadInputError(f"colour takes a number from 0 to 1, not {colour!r}") from None
        if text is not None and not request.view.state.text_descriptor_type:
            from hexsym.backbone.registry import TEXT_BACKBONE

            command = f"hexsym index --backbone {TEXT_BACKBONE}"
            raise BadInputError(f"searching by text needs `{command}`")
        is_indexed = bool(request.parameters.get("image"))
        has_image = text is None or is_indexed or request.upload_path
        positives = request.get_images("like", _MAX_FEEDBACK_COUNT)
        negatives = request.get_images("unlike", _MAX_FEEDBACK_COUNT)
        search_result = self._searcher.search(
            ranking=Ranking(colour=colour_weight),
            k=request.get_integer("k", 10, 1, MAX_RESULT_COUNT),
            like=[image.id for image in positives.values() if image],
            unlike=[image.id for image in negatives.values() if image],
            query=self._describe_query(request) if has_image else None,
            path=request.get_path(request.get_image()) if is_indexed else None,
            text=text,
            filter=request.get_filter(),
        )
        results = [
            serialise_image(request.view.image(match.id), match.path) | match.to_dict()
            for match in search_result.results
        ]
        missing = [key for key, image in (positives | negatives).items() if not image]
        return search_result.to_dict() | {"results": add_captions(results), "missing": missing}

    def locate(self, request: Request) -> JsonObject:
        k = request.get_integer("k", 10, 1, MAX_RESULT_COUNT)
        path = _get_query_path(request.get_query())
        box, view = request.get_box(), request.view
        located = Locator(view).locate(path, box=box, k=k, filter=request.get_filter())
        results = [
            serialise_image(view.image(match.image.id), match.path) | match.to_dict()
            for match in located.results
        ]
        return located.to_dict() | {"results": results}

    def list_duplicates(self, request: Request) -> JsonObject:
        return self.duplicates.list_groups(request, self._compute_version(request.view))

    def record_distinct(self, request: Request) -> JsonObject:
        return self.duplicates.record_decision(request, self._compute_version(request.view))

    def _compute_version(self, view: View) -> str:
        """Return a hash that changes whenever the index does."""
        # The transaction id alone is not unique: compaction or a rebuild resets it.
        state = self._store_identity, view.txn.id, view.state
        return hashlib.sha256(ascii(state).encode()).hexdigest()[:16]

    def _find_group_by_members(self, request: Request) -> str | None:
        """Return the group with most of the ``with`` images. Group numbers change on refit."""
        if not (members := request.get_images("with", _COVER_COUNT)):
            return None
        if not (ids := {image.id for image in members.values() if image}):
            raise HttpError(HTTPStatus.NOT_FOUND, "the images of that group are no longer indexed")
        groups = self._get_groups(request.view)
        return max(groups, key=lambda name: len(ids.intersection(groups[name])))

    def _get_groups(self, view: View) -> dict[str, list[int]]:
        if self._group_cache[0] != (version := self._compute_version(view)):
            # Undecodable bytes in a directory name are escaped, so that a browser can return them.
            groups = self._searcher.groups()
            names = [name.encode(errors="backslashreplace").decode() for name in groups]
            self._group_cache = version, dict(zip(names, groups.values(), strict=True))
        return self._group_cache[1]

    def _describe_query(self, request: Request) -> Query | int:
        """Return the query's id or its descriptors, which are cached for the colour slider."""
        query, box = request.get_query(), request.get_box()
        if isinstance(query, IndexedImage) and box is None:
            return query.id
        digest = compute_digest(query) if isinstance(query, str) else query.digest
        # Backbone descriptors depend on the index's model, hence the version.
        key = digest, box, self._compute_version(request.view)
        if self._query_cache is None or self._query_cache[0] != key:
            descriptors = describe_query(_get_query_path(query), box)
            self._query_cache = key, self._searcher.with_rows(descriptors)
        return self._query_cache[1]


_ROUTES: dict[str, tuple[Callable[[Endpoints, Request], JsonObject | Response], str, str]] = {
    "/api/index": (Endpoints.get_summary, "GET", ""),
    "/api/groups": (Endpoints.list_groups, "GET", ""),
    "/api/images": (Endpoints.list_images, "GET", "group with offset limit"),
    "/api/images/ID": (Endpoints.get_image, "GET", "image copy"),
    "/api/images/ID/picture": (Endpoints.get_thumbnail, "GET", "image side box v"),
    "/api/preview": (Endpoints.preview_upload, "POST", ""),
    "/api/search": (
        Endpoints.search,
        "GET or POST",
        f"{_QUERY_PARAMETERS} copy text colour like unlike",
    ),
    "/api/locate": (Endpoints.locate, "GET or POST", _QUERY_PARAMETERS),
    "/api/duplicates": (Endpoints.list_duplicates, "GET", "offset limit again"),
    "/api/duplicates/distinct": (Endpoints.record_distinct, "POST", "images others undo"),
}
"""The handler, HTTP methods and parameter names of each path."""


def _get_query_path(query: str | IndexedImage) -> str:
    return query if isinstance(query, str) else _find_unchanged_file(query)


def _find_unchanged_file(image: IndexedImage) -> str:
    """Return a path that still has the indexed content, so that a replaced file is never served."""
    for path in image.paths:
        if not get_stale_reason(path, image.digest):
            return path
    raise HttpError(HTTPStatus.NOT_FOUND, f"{image.paths[0]} is missing or changed since indexing")
