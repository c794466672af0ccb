"""Matching of images with their label files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hexsym.images.discovery import find_images
from hexsym.images.files import IMAGE_EXTENSIONS, get_extension
from hexsym.images.source import Source, get_source_name, get_source_paths
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.segmentation.vector_files import VECTOR_EXTENSIONS

_LABEL_SUFFIX = re.compile(r"[-_. ](masks?|labels?|gt|seg|annotations?)$", re.IGNORECASE)
_HIDDEN_PATTERNS = (".*", "__MACOSX")


def pair_labels(source: Any, labels: Any, job: Job) -> list[tuple[Source, list[Any]]]:
    """Return each image of ``source`` that has labels, with its label sources.

    ``source`` is an image, a directory or a list of images, and ``labels`` is a label source or a
    list of them. A directory of labels is matched by stem, with an optional suffix such as
    ``_mask``. A list of images is matched by position with an equally long list of other sources.
    Any other label source applies to every image.
    """
    items = list(labels) if isinstance(labels, list | tuple) else [labels]
    directories = [os.fspath(item) for item in items if _is_directory(item)]
    shared = [item for item in items if not _is_directory(item)]
    if isinstance(source, list | tuple) and len(source) == len(shared) == len(items) > 0:
        return [(image, [item]) for image, item in zip(source, items, strict=True)]
    images: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if _is_directory(source):
        images = list(find_images(source, exclude=_HIDDEN_PATTERNS, job=job))
        label_paths = [*directories, *(path for item in shared for path in get_source_paths(item))]
        images = [path for path in images if not _is_label_file(path, source, label_paths)]
    if not images or not items:
        raise BadInputError(f"expected images and labels, got {len(images)} and {len(items)}")
    if images[1:] and not all(map(_is_vector_source, shared)):
        raise BadInputError("several images need a directory of masks, or georeferenced shapes")
    pairs = [(image, list(shared)) for image in images]
    for directory in directories:
        _add_directory(pairs, directory, job)
    if not (labelled := [pair for pair in pairs if pair[1]]):
        example = Path(get_source_name(images[0])).stem
        raise BadFileError(directories[0], f"no file has the stem of an image, such as {example}")
    if skipped_count := len(pairs) - len(labelled):
        job.note(f"Skipped the images that have no labels: {skipped_count:,}.")
    return labelled


def _is_directory(source: Any) -> bool:
    paths = get_source_paths(source)
    return any(os.path.isdir(path) and not _is_vector_source(path) for path in paths)


def _is_vector_source(source: Any) -> bool:
    return hasattr(source, "keys") or get_extension(get_source_name(source)) in VECTOR_EXTENSIONS


def _is_label_file(path: str, image_directory: Any, label_paths: list[str]) -> bool:
    """Return whether ``path``, found in ``image_directory``, is one of the labels."""
    image_root, file = Path(image_directory).resolve(), Path(path).absolute()
    parents = [file.resolve(), file.parent.resolve(), *file.parent.resolve().parents]
    return any(
        root in parents and (not image_root.is_relative_to(root) or _LABEL_SUFFIX.search(file.stem))
        for root in (Path(label_path).resolve() for label_path in label_paths)
    )


def _iter_label_files(directory: str) -> Iterator[Path]:
    for parent, subdirectories, names in Path(directory).walk():
        subdirectories[:] = sorted(name for name in subdirectories if name[0] not in "._")
        for name in sorted(names):
            if name[0] != "." and get_extension(name) in (*IMAGE_EXTENSIONS, *VECTOR_EXTENSIONS):
                yield parent / name


def _add_directory(pairs: list[tuple[Any, list[Any]]], directory: str, job: Job) -> None:
    """Append to each image's list the file in ``directory`` that has its stem."""
    image_paths = [Path(get_source_name(image)) for image, _ in pairs]
    resolved_images = {path.resolve() for path in image_paths}
    files = [path for path in _iter_label_files(directory) if path.resolve() not in resolved_images]
    files_by_stem, owners = defaultdict[str, set[Path]](set), dict[Path, Path]()
    for file in files:
        for stem in file.stem, _LABEL_SUFFIX.sub("", file.stem):
            files_by_stem[stem.casefold()].add(file)
    for image_path, (_, label_sources) in zip(image_paths, pairs, strict=True):
        matches = (
            files_by_stem[image_path.stem.casefold()] | files_by_stem[image_path.name.casefold()]
        )
        if len(matches) > 1:
            matches = {
                file for file in matches if file.parent.name == image_path.parent.name
            } or matches
        if len(matches) > 1:
            names = ", ".join(sorted(map(str, matches)))
            raise BadFileError(image_path, f"several label files have its stem: {names}")
        for file in matches:
            if (owner := owners.setdefault(file, image_path)) != image_path:
                raise BadFileError(file, f"several images have its stem: {owner}, {image_path}")
            label_sources.append(os.fspath(file))
    if owners and pairs[1:] and (unused := [file for file in files if file not in owners]):
        job.note(f"Skipped {len(unused):,} label files that match no image, such as {unused[0]}.")
