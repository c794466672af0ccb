"""The search page's HTTP server."""

from collections.abc import Iterable, Mapping

from hexsym.display.server.base import LocalServer, Response
from hexsym.display.server.endpoints import Endpoints
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths


class PageServer(LocalServer):
    """Serves the search page and its JSON endpoints for one index.

    A free port is chosen if ``port`` is 0, or if it is None and 8439 is in use. One worker thread
    processes all requests in turn, so their number does not affect the memory budget of ``job``.
    ``keep`` applies to the duplicates view, as in :func:`hexsym.find_duplicates`.

    >>> import json, tempfile, threading, urllib.request
    >>> from hexsym.images.samples import photo
    >>> from hexsym.retrieval import update_index
    >>> with tempfile.TemporaryDirectory() as index:
    ...     report = update_index({"city": photo("city", 1)}, index)
    ...     with PageServer(index, port=0) as server:
    ...         threading.Thread(target=server.handle_request).start()  # or serve_forever
    ...         opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    ...         json.load(opener.open(server.url + "api/index"))["images"]
    1
    """

    page = "page.html"

    def __init__(
        self,
        index: FilePath,
        *,
        root: FilePath | None = None,
        keep: FilePath | Iterable[FilePath] = (),
        host: str = "127.0.0.1",
        port: int | None = None,
        job: Job | None = None,
    ) -> None:
        super().__init__(host, port)
        try:
            self.endpoints = Endpoints(
                index, root, list(iterate_paths(keep)), job or Job(), self.worker
            )
        except BaseException:
            super().server_close()
            raise

    def respond(
        self, path: str, parameters: Mapping[str, str], upload_path: str | None
    ) -> Response:
        return self.endpoints.handle_request(path, parameters, upload_path)

    def server_close(self) -> None:
        self.endpoints.duplicates.stop_scan()
        super().server_close()
        self.endpoints.close()
