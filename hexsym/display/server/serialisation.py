"""The JSON representation of indexed images."""

import os

from hexsym.display import captions
from hexsym.display.server.base import JsonObject
from hexsym.display.server.request import KEY_LENGTH
from hexsym.retrieval.index.view import IndexedImage


def serialise_image(image: IndexedImage, path: str | None = None) -> JsonObject:
    """Return the JSON object for ``image`` at ``path``, which defaults to its first file."""
    path, key = path or image.paths[0], image.digest[:KEY_LENGTH]
    return {
        "id": image.id,
        "key": key,
        "path": path,
        "copy": image.paths.index(path) if path in image.paths else 0,
        "date": image.date,
        "camera": image.camera,
        "width": image.width,
        "height": image.height,
        "bytes": image.size,
        "present": os.path.isfile(path) and os.path.getsize(path) == image.size,
        "picture": f"/api/images/{key}/picture?v={key}",
    }


def add_captions(images: list[JsonObject]) -> list[JsonObject]:
    """Add a unique ``caption`` to each serialised image."""
    names = captions.make_unique_captions([image["path"] for image in images])
    return [image | {"caption": name} for image, name in zip(images, names, strict=True)]
