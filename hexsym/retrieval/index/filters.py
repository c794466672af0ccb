"""Restricting a search to the images with a given directory, capture date or camera."""

import datetime
import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hexsym.retrieval.index import layout
from hexsym.retrieval.index.paths import is_below
from hexsym.retrieval.index.view import IndexedImage, View
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.paths import FilePath, iterate_paths, make_absolute


@dataclass(frozen=True)
class Selection:
    """The result of applying a filter to an index. The default selects every image.

    Attributes:
        ids: The sorted ids of the selected images, or None for all.
        directories: The absolute directories of the selected files; empty for all.
        warning: Reports the images whose capture metadata is not yet in the index.
    """

    ids: NDArray[np.intp] | None = None
    directories: tuple[str, ...] = ()
    warning: str | None = None

    def __contains__(self, image_id: int) -> bool:
        return self.ids is None or bool(is_member(self.ids, np.array(image_id)))

    def restrict_paths(self, image: IndexedImage) -> IndexedImage:
        """Return ``image`` without its files outside ``directories``."""
        paths = [p for p in image.paths if any(is_below(p, d) for d in self.directories)]
        return replace(image, paths=tuple(paths)) if paths else image


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Conditions that every result must meet. An image without a date or camera fails that one.

    Attributes:
        directory: One or more directories, searched recursively. A relative one is resolved
            against the working directory or, failing that, against the index's root.
        since, until: The first and last capture date, inclusive: a ``date``, or a string of the
            form ``YYYY``, ``YYYY-MM`` or ``YYYY-MM-DD``.
        camera: Words that must all occur in the camera's make and model, in any case.

    >>> Filter(since="2024-5", until=datetime.date(2024, 6, 1))
    Filter(directory=(), since='2024-05', until='2024-06-01', camera=None)
    """

    directory: FilePath | Iterable[FilePath] = ()
    since: str | datetime.date | None = None
    until: str | datetime.date | None = None
    camera: str | None = None

    def __post_init__(self) -> None:
        since, until = _normalise_date("since", self.since), _normalise_date("until", self.until)
        if since and until and since[: len(until)] > until:
            raise BadInputError(f"since ({since}) is later than until ({until})")
        directories = tuple(iterate_paths(self.directory or ()))
        vars(self).update(directory=directories, since=since, until=until)

    def select_images(self, view: View) -> Selection:
        """Apply the filter to ``view``, in time linear in the number of images."""
        directories = tuple(_resolve_directory(view, d) for d in iterate_paths(self.directory))
        ids, warning = None, None
        if directories:
            files = (f for d in directories for f in view.places.read_files_below(view.txn, d))
            image_ids = (file.image_id for file in files if file.image_id is not None)
            ids = get_unique_ids(np.fromiter(image_ids, np.intp))
        if self.since or self.until or self.camera:
            matching_ids = np.fromiter(self._match_captures(view), np.intp)
            ids = matching_ids if ids is None else ids[is_member(matching_ids, ids)]
            if missing_count := view.lacking(layout.CAPTURES):
                warning = (
                    f"{missing_count:,} of {len(view):,} images have no capture metadata in the "
                    f"index yet; `hexsym index {view.places.find_root(view.txn)} "
                    f"--index {view.index}` backfills it"
                )
                if missing_count == len(view):
                    raise BadFileError(view.index, warning)
        return Selection(ids, directories, warning)

    def _match_captures(self, view: View) -> Iterable[int]:
        since, until = (str(date or "").encode() for date in (self.since, self.until))
        words = (self.camera or "").casefold().split()

        @functools.cache
        def is_camera_match(camera: bytes) -> bool:
            return all(word in camera.decode().casefold() for word in words)

        for key, record in view.txn.table(layout.CAPTURES).items():
            date, _, camera = record.partition(layout.CAPTURE_SEPARATOR)
            is_in_range = since <= date and date[: len(until)] <= until and (date or not until)
            if is_in_range and is_camera_match(camera):
                yield int.from_bytes(key)


def _normalise_date(name: str, value: str | datetime.date | None) -> str | None:
    """Return a year, month or day as a prefix of an ISO 8601 date."""
    if not value:
        return None
    text = value.isoformat()[:10] if isinstance(value, datetime.date) else str(value).strip()
    try:
        if not re.fullmatch(r"\d{4}([-:/.]\d\d?){0,2}", text):
            raise ValueError(text)
        fields = list(map(int, re.split(r"\D", text)))
        year, month, day = [*fields, 1, 1][:3]
        return datetime.date(year, month, day).isoformat()[: 1 + 3 * len(fields)]
    except ValueError:
        raise BadInputError(f"{name} must be YYYY, YYYY-MM or YYYY-MM-DD, got {text!r}") from None


def _resolve_directory(view: View, directory: str) -> str:
    """Return the spelling of ``directory`` under which the index has files."""
    root = view.places.find_root(view.txn)
    through_links = os.path.relpath(os.path.realpath(directory), os.path.realpath(root))
    for path in directory, os.path.join(root, through_links), os.path.join(root, directory):
        if len(view) and any(view.places.read_files_below(view.txn, make_absolute(path))):
            return make_absolute(path)
    raise BadInputError(f"directory {directory} contains no indexed file; the root is {root}")


def is_member(sorted_ids: NDArray[np.intp], ids: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Test which ``ids`` are in ``sorted_ids``, in logarithmic time each."""
    return np.asarray(sorted_ids.searchsorted(ids) != sorted_ids.searchsorted(ids, "right"))


def get_unique_ids(ids: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return sorted unique ``ids``, without the slow import that ``np.unique`` triggers.

    >>> get_unique_ids(np.array([7, 2, 7]))
    array([2, 7])
    """
    sorted_ids = np.sort(ids).astype(np.intp)
    return sorted_ids[np.diff(sorted_ids, prepend=-1) > 0]
