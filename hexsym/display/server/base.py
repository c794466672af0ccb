"""The HTTP server of every page: host and origin checks, upload limits and request queueing."""

import contextlib
import ipaddress
import json
import re
import socket
import socketserver
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from hexsym.display.markup import read_asset
from hexsym.runtime.errors import BadInputError, HexsymError
from hexsym.runtime.memory import MIB

DEFAULT_PORT = 8439
MAX_UPLOAD_BYTES = 64 * MIB

_MAX_CONNECTION_COUNT = 64
_ASSET_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


type JsonObject = dict[str, Any]


class HttpError(Exception):
    """An error that is sent to the client as an HTTP ``status`` and a message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Response:
    """An HTTP response body, its media type, and whether the client may cache it."""

    body: bytes
    content_type: str
    is_cacheable: bool = False


def make_json_response(value: JsonObject) -> Response:
    """Return ``value`` as an uncacheable JSON response."""
    return Response(json.dumps(value).encode(), "application/json")


class LocalServer(socketserver.ThreadingTCPServer):
    """Serves :attr:`page`, this package's scripts and style sheets, and a subclass's endpoints.

    A free port is chosen if ``port`` is 0, or if it is None and 8439 is in use. One ``worker``
    thread processes all requests in turn, so their number does not affect the memory used.
    """

    page: str | None = None
    """The name of the HTML file in this package that is served at ``/``."""
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    timeout_seconds = 20.0
    """The idle timeout of a connection, and the maximum duration of an upload."""

    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        if not host:  # An unset shell variable would otherwise bind to every interface.
            raise BadInputError("the host to listen on is empty")
        self.worker = ThreadPoolExecutor(1)
        self.uploading = threading.Lock()
        self._host = host
        self._connection_slots = threading.Semaphore(_MAX_CONNECTION_COUNT)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _RequestHandler, bind_and_activate=False)
        for candidate_port in (DEFAULT_PORT, 0) if port is None else (port,):
            self.server_address = host, candidate_port
            try:
                self.server_bind()
                self.server_activate()
                return
            except (OSError, OverflowError, TypeError) as error:
                cause = getattr(error, "strerror", error)
        self.socket.close()
        raise HexsymError(f"cannot listen on {host}:{port or DEFAULT_PORT}: {cause}")

    def respond(
        self, path: str, parameters: Mapping[str, str], upload_path: str | None
    ) -> Response:
        """Handle a GET request, or a POST request whose body is in the file ``upload_path``.

        It runs in ``worker``. HttpError is sent with its status, and BadInputError with 400.
        """
        raise NotImplementedError

    @property
    def is_private(self) -> bool:
        """Whether the server listens on a loopback address."""
        return ipaddress.ip_address(str(self.server_address[0])).is_loopback

    @property
    def url(self) -> str:
        """The URL of the page."""
        address = ipaddress.ip_address(str(self.server_address[0]))
        host = f"[{address}]" if address.version == 6 else address
        return f"http://{'localhost' if address.is_unspecified else host}:{self.server_address[1]}/"

    def answers_to(self, host: str) -> bool:
        """Return whether the Host header ``host`` names this server.

        Other names are rejected to prevent DNS rebinding, by which a web site could read the data.
        """
        name, colon, port = host.lower().rpartition(":")
        name = name if colon and port.isdecimal() else host.lower()
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(name.strip("[]")).is_loopback or not self.is_private
        hostname = socket.gethostname().lower()
        public_names = () if self.is_private else (hostname, f"{hostname}.local")
        return bool(name) and name in ("localhost", self._host.lower(), *public_names)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connection_slots.acquire()
        super().process_request(request, client_address)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._connection_slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Browsers often disconnect early.
            super().handle_error(request, client_address)

    def server_close(self) -> None:
        super().server_close()
        self.worker.shutdown(cancel_futures=True)


class _RequestHandler(BaseHTTPRequestHandler):
    server: LocalServer
    protocol_version = "HTTP/1.1"
    server_version, sys_version = "hexsym", ""
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.connection.settimeout(self.server.timeout_seconds)

    def do_GET(self) -> None:
        headers = self.headers
        self._has_unread_body = "Content-Length" in headers or "Transfer-Encoding" in headers
        try:
            self._send_response(HTTPStatus.OK, self._build_response())
        except HttpError as http_error:
            self.send_error(http_error.status, str(http_error))
        except BadInputError as error:
            self.send_error(HTTPStatus.BAD_REQUEST, str(error))
        except CancelledError:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
        except ConnectionError, TimeoutError:
            raise
        except Exception as error:
            traceback.print_exc()
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, f"hexsym failed: {error!r}")

    do_POST = do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self._send_response(code, make_json_response({"error": message or HTTPStatus(code).phrase}))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _build_response(self) -> Response:
        path, _, query = self.path.partition("?")
        self._check_origin(path)
        if self.command != "POST" and (asset := self._read_asset(path)):
            return asset
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        with self._receive_upload() as upload_path:
            server = self.server
            return server.worker.submit(server.respond, path, parameters, upload_path).result()

    def _read_asset(self, path: str) -> Response | None:
        name = self.server.page if path == "/" else path[1:]
        if name and (name == self.server.page or re.fullmatch(r"[a-z_]{1,40}\.(css|js)", name)):
            with contextlib.suppress(FileNotFoundError):
                text = read_asset(name if name == "theme.css" else f"server/{name}")
                content_type = _ASSET_TYPES[name.rpartition(".")[2]]
                return Response(text.encode(), f"{content_type}; charset=utf-8")
        return None

    def _check_origin(self, path: str) -> None:
        host = self.headers.get("Host", "")
        if not self.server.answers_to(host):
            raise HttpError(HTTPStatus.FORBIDDEN, f"Host {host!r} does not name this server")
        origin = self.headers.get("Origin", f"http://{host}")
        is_same_origin = origin.lower() == f"http://{host}".lower()
        # Image requests have no Origin header. Only the page itself may be linked from other sites.
        fetch_site = self.headers.get("Sec-Fetch-Site", "none")
        if not is_same_origin or (path != "/" and fetch_site not in ("none", "same-origin")):
            raise HttpError(HTTPStatus.FORBIDDEN, "cross-origin requests are not allowed")

    @contextlib.contextmanager
    def _receive_upload(self) -> Iterator[str | None]:
        """Yield the path of a temporary file with any POST body. Uploads are serialised."""
        if self.command != "POST":
            yield None
            return
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            raise HttpError(HTTPStatus.LENGTH_REQUIRED, "an upload needs a Content-Length")
        if float(length) > MAX_UPLOAD_BYTES:
            message = f"the upload of {length} bytes exceeds {MAX_UPLOAD_BYTES >> 20} MiB"
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        # A buffer in memory would remain allocated in the malloc arena of every handler thread.
        with self.server.uploading, tempfile.NamedTemporaryFile(prefix="hexsym-") as file:
            file.writelines(self._read_chunks(int(float(length)), self.server.timeout_seconds))
            file.flush()
            if file.tell() < float(length):
                raise HttpError(HTTPStatus.REQUEST_TIMEOUT, f"got {file.tell()} of {length} bytes")
            self._has_unread_body = False
            yield file.name

    def _read_chunks(self, length: int, timeout: float) -> Iterator[bytes]:
        deadline = time.monotonic() + timeout
        with contextlib.suppress(TimeoutError):
            while length and (remaining_seconds := deadline - time.monotonic()) > 0:
                self.connection.settimeout(remaining_seconds)
                if not (chunk := self.rfile.read1(min(length, 1 << 16))):
                    break
                length -= len(chunk)
                yield chunk
        self.connection.settimeout(self.server.timeout_seconds)

    def _send_response(self, status: int, response: Response) -> None:
        should_close = status != HTTPStatus.OK or self._has_unread_body
        self.send_response(status)
        for name, value in {
            **_SECURITY_HEADERS,
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
            "Cache-Control": "private, max-age=86400" if response.is_cacheable else "no-store",
            **({"Connection": "close"} if should_close else {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)
        if should_close:  # Drain the request, or a TCP reset could discard the response.
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
                for _ in self._read_chunks(sys.maxsize, 2.0):
                    pass
