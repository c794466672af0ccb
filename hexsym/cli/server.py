"""Options and start-up of the commands that run an HTTP server."""

import argparse
import os
import sys
import threading
from typing import TYPE_CHECKING

from hexsym.cli.console import Console

if TYPE_CHECKING:
    from hexsym.display.server.base import LocalServer


def add_server_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--host``, ``--port`` and ``--no-browser``."""
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="address to bind (default: %(default)s, reachable only from this machine)",
    )
    parser.add_argument(
        "--port",
        type=int,
        metavar="N",
        help="the port, or 0 for a free one (default: 8439, or a free one if that is taken)",
    )
    parser.add_argument("--no-browser", action="store_true", help="do not open the page")


def run_server(server: LocalServer, console: Console, permissions: str) -> None:
    """Print the URL, open any page, and serve until interrupted.

    ``permissions`` says what a client can do, for the warning about a public address.
    """
    console.print_line(server.url)
    sys.stdout.flush()
    if not server.is_private:
        console.print_warning(f"No password: anyone who can connect can {permissions}.")
    console.print_message("Press Ctrl-C to stop.")
    if server.page and not console.args.no_browser and _has_desktop():
        import webbrowser

        threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
    server.serve_forever()


def _has_desktop() -> bool:
    """Return whether a graphical session is present; a text browser would block the terminal."""
    has_display = sys.platform == "darwin" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    return bool(has_display) and sys.stdout.isatty()
