"""Parsing and validation of the JSON endpoints' request parameters."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from hexsym.display.server.base import HttpError
from hexsym.images.box import Box
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.filters import Filter
from hexsym.retrieval.index.view import IndexedImage, View
from hexsym.runtime.errors import BadInputError

MAX_RESULT_COUNT = 480

KEY_LENGTH = 16
"""Hex digits of the content digest that form an image's key, which is the same in every index."""

_INTEGER_PATTERN = "[0-9]{1,10}"
IMAGE_REFERENCE_PATTERN = f"[0-9a-f]{{{KEY_LENGTH}}}|{_INTEGER_PATTERN}"
"""Matches an image key or an image id."""


@dataclass(frozen=True)
class Request:
    """A snapshot of the index, the query parameters and the path of the uploaded POST body."""

    view: View
    parameters: Mapping[str, str]
    upload_path: str | None

    def get_integer(self, name: str, default: int, minimum: int, maximum: int) -> int:
        items = self._split_parameter(name, 1, _INTEGER_PATTERN, "an integer")
        value = int(items[0]) if items else default
        if not minimum <= value <= maximum:
            raise BadInputError(f"{name} must be from {minimum} to {maximum:,}, not {value:,}")
        return value

    def get_page(self, default_limit: int) -> slice:
        """Return the slice that the ``offset`` and ``limit`` parameters select."""
        offset = self.get_integer("offset", 0, 0, 2**32)
        return slice(offset, offset + self.get_integer("limit", default_limit, 1, MAX_RESULT_COUNT))

    def get_box(self) -> Box | None:
        numbers = self._split_parameter("box", 4, _INTEGER_PATTERN, "integers")
        if 0 < len(numbers) < 4:
            raise BadInputError(f"box takes X,Y,W,H, not {self.parameters['box']!r}")
        return Box(*map(int, numbers)) if numbers else None

    def get_filter(self) -> Filter:
        """Return the filter parameters. A relative ``directory`` is below the index's root."""
        values = {name: self.parameters.get(name) for name in ("since", "until", "camera")}
        directory = self.parameters.get("directory")
        if directory and "\0" in directory:
            raise BadInputError(f"directory must not contain NUL, got {directory!r}")
        root = self.view.places.find_root(self.view.txn)
        return Filter(directory=[os.path.join(root, directory)] if directory else (), **values)

    def get_path(self, image: IndexedImage) -> str:
        """Return the file of ``image`` that the ``copy`` parameter selects, or else its first."""
        index = self.get_integer("copy", 0, 0, 2**32)
        return image.paths[index if index < len(image.paths) else 0]

    def get_images(self, name: str, max_count: int) -> dict[str, IndexedImage | None]:
        """Return the images that parameter ``name`` lists; None for a key that is not indexed."""
        references = self._split_parameter(name, max_count, IMAGE_REFERENCE_PATTERN, "keys or ids")
        return {reference: self._find_image(reference) for reference in references}

    def get_query(self) -> str | IndexedImage:
        """Return the path of the upload, or else the image in the ``image`` parameter."""
        if (self.upload_path is None) != bool(self.parameters.get("image")):
            raise BadInputError("either POST an image's bytes, or give image=ID")
        return self.upload_path or self.get_image()

    def get_image(self) -> IndexedImage:
        [(reference, image)] = self.get_images("image", 1).items()
        if image is None:
            raise _make_not_indexed_error(reference)
        return image

    def _split_parameter(self, name: str, max_count: int, pattern: str, expected: str) -> list[str]:
        text = self.parameters.get(name, "")
        items = text.split(",") if text else []
        if not all(re.fullmatch(pattern, item) for item in items):
            raise BadInputError(f"{name} takes {expected}, not {text!r}")
        if len(items) > max_count:
            raise BadInputError(f"{name} takes at most {max_count:,} values, not {len(items):,}")
        return items

    def _find_image(self, reference: str) -> IndexedImage | None:
        if len(reference) == KEY_LENGTH:
            entry = next(self.view.txn.table(layout.DIGESTS).items(bytes.fromhex(reference)), None)
            return entry and self.view.image(int.from_bytes(entry[1], "big"))
        try:
            return self.view.image(int(reference))
        except KeyError, OverflowError:
            raise _make_not_indexed_error(reference) from None


def _make_not_indexed_error(reference: str) -> HttpError:
    return HttpError(HTTPStatus.NOT_FOUND, f"image {reference} is not in the index")
