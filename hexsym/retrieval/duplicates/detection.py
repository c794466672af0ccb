"""Duplicate groups within an index, and images shared between two indexes.

The index supplies candidates: each image is linked to a few similar ones, and links form groups.
Only a comparison of the files themselves can mark a file as redundant or derived.
"""

import contextlib
import functools
import itertools
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from hexsym.images.formats.buffers import open_scratch_file
from hexsym.retrieval.duplicates.cache import ComparisonCache
from hexsym.retrieval.duplicates.candidates import Link, find_common_sizes, find_links
from hexsym.retrieval.duplicates.comparison import Relation
from hexsym.retrieval.duplicates.decisions import Decisions
from hexsym.retrieval.duplicates.files import (
    Copy,
    DuplicateKind,
    PathSet,
    read_stat_signatures,
    resolve_indexed_paths,
)
from hexsym.retrieval.duplicates.protection import FileProtection
from hexsym.retrieval.duplicates.selection import CandidateGroup, GroupEntry
from hexsym.retrieval.duplicates.volumes import Volumes
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.postings import ImageCodes, group_codes_by_image
from hexsym.retrieval.index.view import IndexedImage, View, open_view
from hexsym.retrieval.localization.geometry import Matrix, Size, compute_coverage
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

_BATCH_SIZE = 200

_MIN_GROUP_OVERLAP, _MIN_CONTAINMENT = 0.5, 0.95
"""An image joins a group if it overlaps the first member, or is contained in any, by this much."""

_IDENTITY_LINK = Link(np.eye(3), 1.0)


def find_duplicates(
    index: FilePath,
    *,
    paths: FilePath | Iterable[FilePath] = (),
    keep: FilePath | Iterable[FilePath] = (),
    read_only: bool = False,
    root: FilePath | None = None,
    job: Job | None = None,
) -> list[list[Copy]]:
    """Return the groups of duplicates and near-duplicates in ``index``, each with its best first.

    All ``redundant`` members can be deleted together without loss. ``derived`` members are judged
    to be lesser copies, and need review. No file is in two groups, and none is modified. Results
    are cached in the index if it is writable.

    Args:
        paths: Return only the groups with a file at or below one of these paths.
        keep: Reference directories, whose files are preferred and never redundant or derived.
        read_only: Read the cache, but do not add to it.
        root: The directory of the indexed images, if they have moved.

    >>> import tempfile
    >>> from PIL import Image
    >>> from hexsym.images.samples import photo
    >>> from hexsym.retrieval import update_index
    >>> with tempfile.TemporaryDirectory() as images, tempfile.TemporaryDirectory() as index:
    ...     Image.fromarray(photo("city", 1)).save(f"{images}/city.png")
    ...     Image.fromarray(photo("city", 1)).reduce(2).save(f"{images}/half.jpg")
    ...     report = update_index(images, index)
    ...     [group] = find_duplicates(index)
    >>> [(os.path.basename(copy.path), str(copy.kind), copy.derived) for copy in group]
    [('city.png', 'best', False), ('half.jpg', 'resized', True)]
    """
    job = job or Job()
    with contextlib.ExitStack() as stack:
        with open_view(index, root) as view:
            selected_paths = resolve_indexed_paths(view, paths)
            reference_paths = resolve_indexed_paths(view, keep)
            cache = ComparisonCache(view, read_only=read_only)
            new_ids = [id for id in view.ids() if id not in cache.searched_ids]
            common_sizes = None if cache.searched_ids else find_common_sizes(view)
            images = _read_patch_codes(view, new_ids, stack)
        stack.callback(cache.save)
        search = functools.partial(_search_batch, index=index, other=None, sizes=common_sizes)
        results = job.map(search, images, batch=_BATCH_SIZE, task="Searching", total=len(new_ids))
        for (id, *_), links in results:
            cache.add_links(id, links)
        with open_view(index, root) as view:
            decisions, volumes = Decisions(view), Volumes(view)
            candidate_groups = [
                entries
                for entries in _build_groups(view, cache, decisions, volumes)
                if any(_has_file_in(entry.image, selected_paths) for entry in entries)
            ]
        groups = []
        compare_batch = functools.partial(_compare_groups, keep=reference_paths)
        compared = job.map(compare_batch, candidate_groups, batch=8, weigh=len, task="Comparing")
        for _, (members, new_relations) in compared:
            cache.add_relations(new_relations)
            if group := decisions.filter_group(members):
                groups.append(group)
    groups.sort(key=lambda group: group[0].path)  # Neighbouring groups share directory listings.
    return list(map(FileProtection(volumes.root).protect_files, groups))


def find_shared(
    index: FilePath,
    other: FilePath,
    *,
    paths: FilePath | Iterable[FilePath] = (),
    root: FilePath | None = None,
    job: Job | None = None,
) -> list[list[Copy]]:
    """Return the images of ``index`` of which ``other`` has a copy or a near-duplicate.

    Each group is the closest file of ``other``, then the files of one image of ``index``. No file
    is redundant or derived. ``paths`` and ``root`` apply to ``index``.
    """
    job = job or Job()
    with contextlib.ExitStack() as stack:
        with open_view(index, root) as view, open_view(other):
            if os.path.samefile(index, other):
                raise BadFileError(other, "is the index itself; omit it to list its own copies")
            selected_paths = resolve_indexed_paths(view, paths)
            ids = [id for id in view.ids() if _has_file_in(view.image(id), selected_paths)]
            images = _read_patch_codes(view, ids, stack)
        search = functools.partial(_search_batch, index=index, other=other, sizes=None)
        results = job.map(search, images, batch=_BATCH_SIZE, task="Searching", total=len(ids))
        links_by_id = {image.id: links for image, links in results}
    with open_view(index, root) as view, open_view(other) as other_view:
        candidate_groups = list(_iterate_closest_pairs(view, other_view, links_by_id))
    groups = job.map(_compare_shared_pairs, candidate_groups, batch=4, task="Comparing")
    return sorted((group for _, group in groups), key=lambda group: group[1].path)


def _has_file_in(image: IndexedImage, paths: PathSet) -> bool:
    return not paths or any(path in paths for path in image.paths)


def _is_indexed(view: View, id: int) -> bool:
    """Return whether ``id`` is in ``view``. A concurrent writer may delete it between snapshots."""
    return layout.encode_id(id) in view.txn.table(layout.IMAGES)


def _read_patch_codes(
    view: View, ids: list[int], stack: contextlib.ExitStack
) -> Iterator[ImageCodes]:
    """Read the images' codes, sorted in a scratch file outside the possibly read-only index."""
    return group_codes_by_image(
        view, ids, lambda size: stack.enter_context(open_scratch_file(view.index, size))
    )


def _search_batch(
    images: list[ImageCodes], index: FilePath, other: FilePath | None, sizes: set[Size] | None
) -> list[dict[int, Link]]:
    """Return each image's links in ``other``, or else in ``index``. ``sizes`` are common sizes."""
    with contextlib.ExitStack() as stack:
        view = stack.enter_context(open_view(index))
        other_view = view if other is None else stack.enter_context(open_view(other))
        live_images = {image.id: image for image in images if _is_indexed(view, image.id)}
        links = find_links(view, list(live_images.values()), other_view, sizes)
    links_by_id = dict(zip(live_images, links, strict=True))
    return [links_by_id.get(image.id, {}) for image in images]


def _build_groups(
    view: View, cache: ComparisonCache, decisions: Decisions, volumes: Volumes
) -> Iterator[list[GroupEntry]]:
    """Group linked images by breadth-first search from each unassigned image, largest first."""
    keys = view.txn.table(layout.IMAGE_FILES).keys()
    file_counts = Counter(int.from_bytes(key[:4]) for key in keys)
    ids = [id for id in file_counts if file_counts[id] > 1 or cache.links.get(id)]
    unassigned = {}
    for image in map(view.image, ids):
        if paths := tuple(itertools.filterfalse(volumes.is_deleted, image.paths)):
            unassigned[image.id] = replace(image, paths=paths)
    seeds = sorted(unassigned.values(), key=lambda seed: (-seed.width * seed.height, seed.digest))
    for first in seeds:
        if unassigned.pop(first.id, None) is None:
            continue
        entries, queue = [], deque([(first, _IDENTITY_LINK)])
        group_parts = defaultdict[bytes, set[bytes]](set)
        decisions.try_add(first.digest, group_parts)
        while queue:
            image, placement = queue.popleft()
            links = cache.links[image.id]
            entries.append(_make_entry(view, image, placement, links, cache.relations[image.id]))
            for id in sorted(links.keys() & unassigned.keys()):
                matrix = placement.matrix @ links[id].matrix
                overlap = max(_compute_image_coverage(matrix, unassigned[id], first))
                containment = _compute_image_coverage(links[id].matrix, unassigned[id], image)[0]
                is_related = overlap >= _MIN_GROUP_OVERLAP or containment >= _MIN_CONTAINMENT
                if is_related and decisions.try_add(unassigned[id].digest, group_parts):
                    queue.append((unassigned.pop(id), Link(matrix, links[id].score)))
        yield entries


def _make_entry(
    view: View,
    image: IndexedImage,
    placement: Link,
    links: dict[int, Link],
    relations: dict[int, Relation],
) -> GroupEntry:
    signatures = read_stat_signatures(view, image)
    return GroupEntry(image, view.patches(image.id), signatures, placement, links, relations)


def _compute_image_coverage(
    matrix: Matrix, image: IndexedImage, target: IndexedImage
) -> tuple[float, float]:
    return compute_coverage(matrix, (image.width, image.height), (target.width, target.height))


def _compare_groups(
    candidate_groups: list[list[GroupEntry]], keep: PathSet
) -> list[tuple[list[Copy], dict[tuple[int, int], Relation]]]:
    groups = (CandidateGroup(entries, keep) for entries in candidate_groups)
    return [(group.classify_files(), group.new_relations) for group in groups]


def _iterate_closest_pairs(
    view: View, other_view: View, links_by_id: dict[int, dict[int, Link]]
) -> Iterator[list[GroupEntry]]:
    """Yield [closest image of the other index, image of this index] for each linked image."""
    for id, links in links_by_id.items():
        if not _is_indexed(view, id):
            continue
        image = view.image(id)
        identical_id = layout.find_image_id(other_view.txn, image.digest)
        links = {identical_id: _IDENTITY_LINK} if identical_id is not None else links
        if live_ids := [other_id for other_id in links if _is_indexed(other_view, other_id)]:
            closest = other_view.image(max(live_ids, key=lambda other_id: links[other_id].score))
            yield [
                _make_entry(other_view, closest, _IDENTITY_LINK, {}, {}),
                _make_entry(view, image, links[closest.id].invert(), {}, {}),
            ]


def _compare_shared_pairs(candidate_groups: list[list[GroupEntry]]) -> list[list[Copy]]:
    groups = []
    for other_entry, entry in candidate_groups:
        # The ids of the two indexes may collide.
        other_entry = replace(other_entry, image=replace(other_entry.image, id=-1))
        if other_entry.image.digest == entry.image.digest:
            identical = Relation(DuplicateKind.IDENTICAL, "the same bytes")
            other_entry.relations[entry.image.id] = entry.relations[-1] = identical
        best, *others = CandidateGroup([other_entry, entry], PathSet()).classify_files(best_id=-1)
        copies = [copy for copy in others if copy.image.id >= 0]
        copies = [replace(copies[0].retain(copies[0].reason), path=copy.path) for copy in copies]
        groups.append([replace(best, reason="it is in the other index"), *copies])
    return groups
