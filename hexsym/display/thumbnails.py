"""JPEG thumbnails for the browser, and checks that an indexed file is unchanged."""

import io
from dataclasses import dataclass

from PIL import Image

from hexsym.images.box import Box
from hexsym.images.picture import read_picture
from hexsym.images.source import Source
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import compute_digest, read_stat_signature
from hexsym.retrieval.index.view import View
from hexsym.runtime.errors import BadFileError


@dataclass(frozen=True)
class Thumbnail:
    """A JPEG without metadata, and the full-resolution, upright size of its source."""

    jpeg: bytes
    width: int
    height: int


def create_thumbnail(source: Source, max_size: int, box: Box | None = None) -> Thumbnail:
    """Encode ``source``, or ``box`` within it, with no side above ``max_size`` pixels."""
    preview = read_picture(source, side=max_size, box=box)
    buffer = io.BytesIO()
    Image.fromarray(preview.pixels).save(buffer, "JPEG", quality=82)
    return Thumbnail(buffer.getvalue(), preview.width, preview.height)


def get_indexed_digest(view: View | None, path: str) -> str:
    """Return the content digest that the index stores for ``path``; empty if it is not indexed."""
    return _read_indexed_state(view, path)[0]


def get_stale_reason(path: str, digest: str, view: View | None = None) -> str:
    """Return why the file at ``path`` no longer has content ``digest``; empty if it still does.

    The file is not read if its stat signature matches the one in ``view``.
    """
    try:
        is_untouched = _read_indexed_state(view, path) == (digest, read_stat_signature(path))
        is_unchanged = is_untouched or compute_digest(path) == digest
    except BadFileError:
        return "file missing"
    return "" if is_unchanged else "changed since indexing"


def get_stored_thumbnail(view: View | None, digest: str) -> Thumbnail | None:
    """Return the index's greyscale thumbnail of the image with ``digest``; None if not indexed."""
    if view is None or (image_id := layout.find_image_id(view.txn, digest)) is None:
        return None
    image = layout.read_image(view.txn, image_id)
    return Thumbnail(view.patches(image_id), image.width, image.height)


def _read_indexed_state(view: View | None, path: str) -> tuple[str, list[int]]:
    file = None if view is None else layout.read_file(view.txn, view.places.to_stored(path))
    if view is None or file is None or file.image_id is None:
        return "", []
    return layout.read_image(view.txn, file.image_id).digest, file.stat_signature
