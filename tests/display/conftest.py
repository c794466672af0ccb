import contextlib
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

from hexsym.display.server.http_server import PageServer
from hexsym.images.samples import photo
from hexsym.retrieval.index.update import update_index

SPECIAL_CHARACTERS_NAME = "<img src=x onerror=alert(1)> & \"q\" 'é' #%"


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    """Three labelled themes, one with special characters; an identical copy; and a crop."""
    directory = tmp_path_factory.mktemp("album")
    for name, theme in (("beach", "beach"), ("city", "city"), (SPECIAL_CHARACTERS_NAME, "desert")):
        (directory / "photos" / name).mkdir(parents=True)
        for seed in range(4):
            Image.fromarray(photo(theme, seed)).save(
                directory / "photos" / name / f"{name}{seed}.jpg"
            )
    source = directory / "photos/city/city1.jpg"
    (directory / "photos/city/twin.jpg").write_bytes(source.read_bytes())
    Image.open(source).crop((40, 100, 220, 230)).save(directory / "crop.png")
    update_index(directory / "photos", directory / "index", labelled=True)
    return SimpleNamespace(
        photos=directory / "photos",
        index=directory / "index",
        source=source,
        crop=directory / "crop.png",
        box=(40, 100, 180, 130),
        special_name=SPECIAL_CHARACTERS_NAME,
    )


@pytest.fixture
def serve():
    """Start page servers on free loopback ports, and stop them afterwards."""
    with contextlib.ExitStack() as stack:

        def start(index, **options):
            server = stack.enter_context(PageServer(index, port=0, **options))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start
