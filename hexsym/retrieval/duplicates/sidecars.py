"""Sidecars: the files near an image whose names tie them to it, whatever their type."""

import bisect
import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator

from hexsym.images.files import IMAGE_EXTENSIONS, get_extension

_COUNTER_PATTERN = re.compile(r"\(\d+\)$")
"""Google Takeout names the sidecar of ``a(1).jpg`` ``a.jpg(1).json``."""
_DIRECTORY_SIDECAR_PATTERN = re.compile(r"picasa\.ini|.*(annotations|\.coco).*\.(json|xml|csv)")
"""Files that hold the edits or labels of every image in their directory."""
_MAX_SEARCH_DEPTH = 3


class DirectoryListing:
    """The entries of a directory, and the files of its hidden subdirectories, by normalised name.

    File servers and viewers store sidecars in subdirectories such as ``@eaDir`` and ``.comments``.
    """

    def __init__(self, directory: str) -> None:
        self._directory, relative_paths = directory, os.listdir(directory)
        for name in list(relative_paths):
            if name.startswith((".", "@")):
                with contextlib.suppress(OSError), os.scandir(f"{directory}/{name}") as entries:
                    relative_paths += [f"{name}/{item.name}" for item in entries if item.is_file()]
        self._entries = sorted((_normalise_name(path), path) for path in relative_paths)
        self._shared_paths = {
            path for name, path in self._entries if _DIRECTORY_SIDECAR_PATTERN.fullmatch(name)
        }
        split_names = (os.path.splitext(name) for name, _ in self._entries)
        self._image_stems = {stem for stem, suffix in split_names if suffix in IMAGE_EXTENSIONS}

    def find_sidecars(self, image_path: str) -> set[str]:
        """Return the paths whose names extend or truncate the stem of ``image_path``."""
        stem = os.path.splitext(_normalise_name(image_path))[0]
        matches = {path for name, path in self._iterate_prefixed(stem) if _is_suffixed(name, stem)}
        matches |= self._shared_paths
        if stem.startswith("img_e"):  # iOS names the edit of IMG_1 IMG_E1, beside IMG_1.AAE.
            matches.update(path for _, path in self._iterate_prefixed(f"img_{stem[5:]}.aae"))
        counter = "".join(_COUNTER_PATTERN.findall(stem))
        for length, separator in itertools.product(range(1, len(stem)), {".", counter or "."}):
            for name, path in self._iterate_prefixed(stem[:length] + separator):
                other_stem, extension = os.path.splitext(name)
                if extension in IMAGE_EXTENSIONS:  # Such as a.jpg, for a_mask.png
                    is_match = other_stem == stem[:length] and not stem[length].isalnum()
                else:
                    is_match = bool(counter and counter in name) or not self._has_matching_image(
                        name
                    )
                if is_match:
                    matches.add(path)
        return {os.path.join(self._directory, path) for path in matches} - {image_path}

    def _iterate_prefixed(self, prefix: str) -> Iterator[tuple[str, str]]:
        index = bisect.bisect_left(self._entries, (prefix,))
        while index < len(self._entries) and self._entries[index][0].startswith(prefix):
            yield self._entries[index]
            index += 1

    def _has_matching_image(self, name: str) -> bool:
        """Return whether ``name`` is an image's stem followed by extensions, so not truncated."""
        return any(name[: dot.start()] in self._image_stems for dot in re.finditer(r"\.", name))


def get_first_stem(path: str) -> str:
    """Return the normalised name of ``path`` without any of its extensions."""
    return _normalise_name(path).partition(".")[0]


def get_search_directory(image_path: str, root: str) -> str:
    """Return the directory below which sidecars of ``image_path`` are sought.

    It is the parent of the image's directory, within ``root``, or of a data set's ``images``.
    """
    directory = os.path.dirname(image_path)
    for ancestor in directory, os.path.dirname(directory):
        if os.path.basename(ancestor).casefold() in ("images", "jpegimages"):
            return os.path.dirname(ancestor)
    return directory if directory == root else os.path.dirname(directory)


def list_detached_files(directory: str) -> dict[str, list[str]]:
    """Return by stem the files below ``directory`` that are no image and have none beside them.

    Such a file, as in ``labels/`` or ``RAW/``, may belong to an image in another directory.
    """
    paths_by_stem: dict[str, list[str]] = {}
    for parent, subdirectories, names in os.walk(directory):
        if parent.count(os.sep) - directory.count(os.sep) >= _MAX_SEARCH_DEPTH:
            subdirectories.clear()
        other_names = [name for name in names if get_extension(name) not in IMAGE_EXTENSIONS]
        if other_names:
            image_stems = set(map(get_first_stem, set(names) - set(other_names)))
            for name in other_names:
                if (stem := get_first_stem(name)) not in image_stems:
                    paths_by_stem.setdefault(stem, []).append(os.path.join(parent, name))
    return paths_by_stem


def _normalise_name(path: str) -> str:
    """Ignore case, Unicode form and the prefix of a hidden or AppleDouble file."""
    name = os.path.basename(path).removeprefix("._").removeprefix(".")
    return unicodedata.normalize("NFC", name).casefold()


def _is_suffixed(name: str, stem: str) -> bool:
    """Return whether ``name``, which starts with ``stem``, is that stem with a suffix.

    A longer number is another stem. So is a longer word, as the name of an image or a directory.

    >>> _is_suffixed("a1mask.png", "a1"), _is_suffixed("a10.xmp", "a1"), _is_suffixed("album", "a")
    (True, False, False)
    """
    junction, extension = name[len(stem) - 1 : len(stem) + 1], os.path.splitext(name)[1]
    is_longer_word = junction.isalpha() and extension in ("", *IMAGE_EXTENSIONS)
    return name == stem or not (junction.isdigit() or is_longer_word)
