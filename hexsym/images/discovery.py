"""Discovery of image files in directory trees, without decoding them."""

import fnmatch
import functools
import os
import re
import stat
from collections.abc import Iterable, Iterator

from hexsym.images import files
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath, iterate_paths

DEFAULT_EXCLUDE = (
    "@eaDir", ".@__thumb", ".thumbnails", ".ipynb_checkpoints",
    "#recycle", "@Recycle", "$RECYCLE.BIN", ".Trash*",
    "#snapshot", "@Recently-Snapshot", ".snapshot", ".snapshots", "~snapshot", ".zfs", "@GMT-*",
    ".stversions", ".SynologyWorkingDirectory", ".dropbox.cache", "Backups.backupdb",
)  # fmt: skip
"""Directories in which file servers and desktops store thumbnails, trash and snapshots."""

MOVES_JOURNAL = "hexsym-moves.jsonl"
"""The journal of ``duplicates --move``. A directory that contains one is excluded, like trash."""

_AUXILIARY_EXTENSIONS = {
    ".crdownload",
    ".lmdb",
    ".lmdb-lock",
    ".msk",
    ".ovr",
    ".part",
    ".thm",
    ".tmp",
}
"""Partial downloads, overviews, thumbnails and LMDB files. Closing an LMDB lock file after
sniffing it would release this process's POSIX locks on it.
"""
_UNSNIFFED_EXTENSIONS = files.RAW_EXTENSIONS | _AUXILIARY_EXTENSIONS
_SNIFF_BYTES = 2048


class Exclusions:
    """Glob patterns that exclude files and directories, in addition to :data:`DEFAULT_EXCLUDE`.

    A pattern matches the base name or, if it contains a separator, a suffix of the path.

    >>> Exclusions(["2019/raw"]).excludes_path("/photos/2019/raw/a.jpg", "/photos")
    True
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        pattern_list = [patterns] if isinstance(patterns, str) else patterns
        globs = [*DEFAULT_EXCLUDE, *map(os.path.normpath, pattern_list)]
        name_globs = [glob for glob in globs if os.sep not in glob]
        path_globs = [os.path.join("*", glob) for glob in globs if os.sep in glob]
        self._name_regex = _compile_globs(*name_globs)
        self._path_regex = _compile_globs(*path_globs) if path_globs else None

    def matches_entry(self, name: str, path: str) -> bool:
        """Return whether the entry itself matches a pattern, regardless of its parents."""
        if self._name_regex.match(name):
            return True
        return bool(self._path_regex and self._path_regex.match(os.path.abspath(path)))

    def excludes_path(self, path: str, directory: str) -> bool:
        """Return whether ``path``, or any of its parents below ``directory``, is excluded."""
        for name in os.path.relpath(path, directory).split(os.sep):
            directory = os.path.join(directory, name)
            if self.matches_entry(name, directory):
                return True
        return False


@functools.lru_cache(8)
def _compile_globs(*globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))


def find_images(
    paths: FilePath | Iterable[FilePath],
    *,
    exclude: Iterable[str] | Exclusions = (),
    job: Job | None = None,
) -> Iterator[str]:
    """Lazily yield the image files in ``paths``, searching directories recursively by name.

    Args:
        paths: Files and directories. A listed file is yielded whatever its extension; a file in a
            directory needs an image extension or signature.
        exclude: Glob patterns to skip, in addition to :data:`DEFAULT_EXCLUDE`.
        job: Counts skipped files in ``passed_over``, and receives the errors for missing paths,
            unreadable directories and symbolic link cycles.

    >>> list(find_images([]))
    []
    """
    job = job or Job()
    exclusions = exclude if isinstance(exclude, Exclusions) else Exclusions(exclude)
    for path in iterate_paths(paths):
        try:
            mode = os.stat(path).st_mode
        except (OSError, ValueError) as error:
            job.problem(files.make_read_error(path, error))
            continue
        if stat.S_ISDIR(mode):
            yield from _walk_directory(path, exclusions, job)
        elif stat.S_ISREG(mode):
            yield path
        else:
            job.problem(BadFileError(path, "not a regular file"))


def count_images_for_progress(paths: FilePath | Iterable[FilePath], job: Job) -> int | None:
    """Count the images in ``paths``; return None if progress is off or ``paths`` is an iterator."""
    if job.on_progress is None or isinstance(paths, Iterator):
        return None
    return sum(1 for _ in find_images(paths, job=Job(on_problem=lambda _: None)))


def find_classes(folder: FilePath, *, job: Job | None = None) -> dict[str, list[str]]:
    """Return the image paths of each class in ``folder/<class>/**``, sorted by name.

    Hidden subdirectories are ignored. Subdirectories without images, and images directly in
    ``folder``, are skipped with a warning to ``job``.

    Raises:
        BadFileError: If ``folder`` is unreadable or contains no class.
    """
    job = job or Job()
    folder = os.fspath(folder)
    exclusions = Exclusions([".*", "__MACOSX"])
    try:
        entries = _list_directory(folder)
    except (OSError, ValueError) as error:
        raise files.make_read_error(folder, error) from None
    classes: dict[str, list[str]] = {}
    empty_directories, unlabelled_count = [], 0
    for entry in entries:
        if not os.path.isdir(entry.path):
            unlabelled_count += _is_image(entry, job)
        elif not exclusions.matches_entry(entry.name, entry.path):
            if image_paths := list(find_images(entry.path, job=job)):
                classes[entry.name] = image_paths
            else:
                empty_directories.append(entry.name)
    if not classes:
        layout = os.path.join(folder, "<class>", "<image>")
        raise BadFileError(folder, f"no class directories with images; expected {layout}")
    if empty_directories:
        job.note(f"{folder}: skipped directories without images: {', '.join(empty_directories)}")
    if unlabelled_count:
        job.note(f"{folder}: skipped images outside the class directories: {unlabelled_count:,}")
    return classes


def _walk_directory(root: str, exclusions: Exclusions, job: Job) -> Iterator[str]:
    # An explicit stack, since the tree can be deeper than the recursion limit.
    stack: dict[tuple[int, int], Iterator[os.DirEntry[str]]] = {}

    def push_directory(directory: str) -> None:
        try:
            status = os.stat(directory)
            if (status.st_dev, status.st_ino) in stack:
                job.problem(BadFileError(directory, "symbolic link cycle"))
            else:
                stack[status.st_dev, status.st_ino] = iter(_list_directory(directory))
        except OSError as error:
            job.problem(files.make_read_error(directory, error))

    push_directory(root)
    while stack:
        for entry in next(reversed(stack.values())):
            if exclusions.matches_entry(entry.name, entry.path):
                continue
            try:
                # A dangling link may be an unmounted directory, so it is reported.
                is_directory_link = entry.is_symlink() and stat.S_ISDIR(entry.stat().st_mode)
            except OSError as error:
                job.problem(files.make_read_error(entry.path, error))
                continue
            if is_directory_link or entry.is_dir():
                if os.path.exists(os.path.join(entry.path, MOVES_JOURNAL)):
                    continue
                push_directory(entry.path)
                break
            if _is_image(entry, job):
                yield entry.path
        else:
            stack.popitem()


def _list_directory(directory: str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str], job: Job) -> bool:
    """Return whether ``entry`` is an image file. Other files are counted in ``job.passed_over``."""
    extension = files.get_extension(entry.name)
    # macOS stores a file's metadata in an AppleDouble file with this prefix.
    if not entry.name.startswith("._") and entry.is_file():
        if extension in files.IMAGE_EXTENSIONS:
            return True
        if extension not in _UNSNIFFED_EXTENSIONS and _has_image_signature(entry.path):
            return True
    job.passed_over[extension] += 1
    return False


def _has_image_signature(path: str) -> bool:
    try:
        with files.open_regular_file(path) as file:
            header = file.read(_SNIFF_BYTES)
    except BadFileError, OSError:
        return False
    file_format = files.detect_format(header[: files.SIGNATURE_BYTES])
    if file_format == "HDF5":
        # HDF5 is a general container, and hexsym's models are often stored with the images.
        return files.get_extension(path) in (".h5", ".hdf5") and b"hexsym" not in header
    return file_format not in (None, "RAW")
