"""Selection of the best copy and the redundant and derived files in a group of similar images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hexsym.retrieval.descriptors.thumbnail import decode_thumbnail
from hexsym.retrieval.duplicates.candidates import Link
from hexsym.retrieval.duplicates.comparison import ComparedFile, Relation, compare_files
from hexsym.retrieval.duplicates.files import (
    Copy,
    DuplicateKind,
    PathSet,
    find_indexed_files,
    get_verification_error,
    is_derived_name,
)
from hexsym.retrieval.index.view import IndexedImage
from hexsym.retrieval.localization import geometry
from hexsym.retrieval.localization.geometry import Matrix, Size
from hexsym.retrieval.localization.locator import make_location
from hexsym.runtime.errors import BadFileError

_MIN_OVERLAP = 0.3
"""Two images are compared only if the overlap covers this fraction of either."""

_MIN_CONTAINMENT = 0.975
"""An image with lower coverage of another, or a lower relative scale, cannot contain it."""

_THUMBNAIL_SIZE, _PROJECTION_LENGTH, _MAX_NEIGHBOUR_COUNT = 128, 1024, 2
"""Thumbnails are compared after a random-sign projection, which roughly preserves distances."""


@dataclass(frozen=True)
class GroupEntry:
    """One image of a group, with everything needed to compare it without the index.

    Attributes:
        stat_signatures: The stat signature of each path at indexing time.
        placement: Transform from its pixels to the group's common coordinates.
        links, relations: Known links and relations of other images to it, by id.
    """

    image: IndexedImage
    thumbnail: bytes
    stat_signatures: dict[str, list[int]]
    placement: Link
    links: dict[int, Link]
    relations: dict[int, Relation]

    @property
    def size(self) -> Size:
        """(width, height) in pixels."""
        return self.image.width, self.image.height


class CandidateGroup:
    """Similar images and the current state of their files.

    Attributes:
        new_relations: Relations that were not cached, by (reference id, id).
    """

    def __init__(self, entries: Sequence[GroupEntry], keep: PathSet) -> None:
        self.new_relations: dict[tuple[int, int], Relation] = {}
        self._entries = {entry.image.id: entry for entry in entries}
        self._files = {
            id: find_indexed_files(entry.stat_signatures, entry.image.digest, keep)
            for id, entry in self._entries.items()
        }
        self._loaded_files: dict[str, ComparedFile] = {}

    def classify_files(self, best_id: int | None = None) -> list[Copy]:
        """Return the result for each file, the best copy first. ``best_id`` overrides it."""
        ids = self._sort_by_prior()
        if best_id is None:
            best_id = ids[0]
            # Precedence is not transitive, so a second pass tests the winner against earlier ids.
            for id in ids * 2:
                if id != best_id and self._takes_precedence(id, best_id):
                    best_id = id
        ids.remove(best_id)
        container_ids = {id: best_id for id in ids if self._contains(best_id, id)}
        # Images that the best copy does not contain, such as burst frames, may contain others.
        remaining_ids = [id for id in ids if id not in container_ids]
        containers = {
            id: self._filter_containers(id, candidate_ids)
            for id, candidate_ids in self._iterate_container_candidates(remaining_ids)
        }
        for id in remaining_ids:
            # The kept file must not be redundant itself, so containers of containers are tried too.
            reachable_ids = containers[id] + [
                other_id for container_id in containers[id] for other_id in containers[container_id]
            ]
            for other_id in reachable_ids:
                if not containers[other_id] and self._contains(other_id, id):
                    container_ids[id] = other_id
                    break
        members = list(self._describe_best(best_id, ids))
        for id in ids:
            members += self._describe_member(id, best_id, container_ids.get(id))
        return members

    def _sort_by_prior(self) -> list[int]:
        """Sort ids by a heuristic, which saves comparisons and breaks ties."""
        areas = {
            id: entry.size[0] * entry.size[1] * geometry.compute_scale(entry.placement.matrix) ** 2
            for id, entry in self._entries.items()
        }
        min_full_area = 0.9 * max(areas.values())

        def get_sort_key(id: int) -> tuple[bool, bool, bool, int, list[int], int, str]:
            image, file = self._entries[id].image, self._files[id][0]
            status = bool(file.error), areas[id] < min_full_area, not file.is_reference
            return (
                *status,
                -image.width * image.height,
                file.transience,
                file.modification_time,
                file.path,
            )

        return sorted(areas, key=get_sort_key)

    def _takes_precedence(self, id: int, other_id: int) -> bool:
        file, other_file = self._files[id][0], self._files[other_id][0]
        relation, reverse = self._get_relation(other_id, id), self._get_relation(id, other_id)
        if file.is_reference != other_file.is_reference:
            non_reference = reverse if file.is_reference else relation
            is_strong = non_reference.precedence and non_reference.precedence.is_strong
            if non_reference.is_contained and not is_strong:
                return file.is_reference
        precedence = relation.precedence or reverse.precedence
        is_checked = DuplicateKind.UNCHECKED not in (relation.kind, reverse.kind)
        if is_checked and not (precedence and precedence.is_strong):
            is_other_derived = is_derived_name(other_file.path, file.path)
            if is_derived_name(file.path, other_file.path) != is_other_derived:
                return is_other_derived
        return relation.precedence is not None

    def _iterate_container_candidates(self, ids: list[int]) -> Iterator[tuple[int, list[int]]]:
        """Yield each id with its possible containers, which have the nearest thumbnails.

        Thumbnails are compared directly, since links among forms of one layout are arbitrary.
        """
        if not ids:
            return
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _THUMBNAIL_SIZE**2)
        projections = np.empty((len(ids), _PROJECTION_LENGTH), np.float32)
        for projection, id in zip(projections, ids, strict=True):
            thumbnail = decode_thumbnail(self._entries[id].thumbnail).image
            grey = np.asarray(thumbnail.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)).convert("L"))
            projection[:] = (grey.ravel() * signs).reshape(-1, _PROJECTION_LENGTH).sum(axis=0)
        projections -= projections.mean(axis=0)
        squared_norms = np.einsum("ij,ij->i", projections, projections)
        widths = np.array([self._entries[id].size[0] for id in ids])
        for row, (id, width) in enumerate(zip(ids, widths, strict=True)):
            order = np.argsort(squared_norms - 2 * (projections @ projections[row]))
            order = order[order != row]
            # Thumbnails of equally sized files are closer regardless of content, hence two pools.
            pools = order[widths[order] > width], order[widths[order] == width]
            nearest = (ids[index] for pool in pools for index in pool[:_MAX_NEIGHBOUR_COUNT])
            yield id, [other_id for other_id in nearest if self._may_contain(other_id, id)]

    def _filter_containers(self, id: int, candidate_ids: list[int]) -> list[int]:
        """Return the ``candidate_ids`` that contain image ``id``, the closest in scale first."""
        scales = {
            other_id: round(geometry.compute_scale(self._get_transform(other_id, id)), 1)
            for other_id in candidate_ids
            if self._contains(other_id, id)
        }
        return sorted(scales, key=scales.__getitem__)

    def _may_contain(self, id: int, other_id: int) -> bool:
        scale = geometry.compute_scale(self._get_transform(id, other_id))
        return min(self._compute_coverage(id, other_id)[0], scale) > _MIN_CONTAINMENT

    def _compute_coverage(self, id: int, other_id: int) -> tuple[float, float]:
        """Return the overlap as a fraction of image ``other_id`` and of image ``id``."""
        sizes = self._entries[other_id].size, self._entries[id].size
        return geometry.compute_coverage(self._get_transform(id, other_id), *sizes)

    def _contains(self, id: int, other_id: int) -> bool:
        is_contained = self._get_relation(id, other_id).is_contained
        return is_contained and not self._takes_precedence(other_id, id)

    def _get_transform(self, id: int, other_id: int) -> Matrix:
        """Return the transform from the pixels of image ``other_id`` to those of image ``id``."""
        entry = self._entries[id]
        if other_id in entry.links:
            return entry.links[other_id].matrix
        return np.asarray(
            np.linalg.inv(entry.placement.matrix) @ self._entries[other_id].placement.matrix
        )

    def _get_relation(self, id: int, other_id: int) -> Relation:
        """Return the relation of ``other_id`` to ``id``, from the cache or the files."""
        entry, other_entry = self._entries[id], self._entries[other_id]
        files = self._files[id][0], self._files[other_id][0]
        if files[0].error or files[1].error:
            return Relation(DuplicateKind.UNCHECKED, "the file that it resembles cannot be checked")
        if cached := entry.relations.get(other_id) or self.new_relations.get((id, other_id)):
            return cached
        matrix = self._get_transform(id, other_id)
        if max(self._compute_coverage(id, other_id)) < _MIN_OVERLAP:
            return Relation(DuplicateKind.SIMILAR, "it resembles another file of the group")
        try:
            first, second = self._load_pair(files[0].path, files[1].path)
            reverse, relation = compare_files(first, second, matrix)
        except BadFileError as error:
            return Relation(DuplicateKind.UNCHECKED, f"not compared: {error}")
        for compared_entry, file in zip((entry, other_entry), files, strict=True):
            signature = compared_entry.stat_signatures[file.path]
            if get_verification_error(file.path, compared_entry.image.digest, signature):
                reason = f"{file.path} changed while it was compared"
                return Relation(DuplicateKind.UNCHECKED, reason)
        self.new_relations[other_id, id], self.new_relations[id, other_id] = reverse, relation
        return relation

    def _load_pair(self, first: str, second: str) -> tuple[ComparedFile, ComparedFile]:
        """Load two files, evicting all others first so that at most two are in memory."""
        loaded = self._loaded_files
        for path in loaded.keys() - {first, second}:
            del loaded[path]
        for path in first, second:
            loaded[path] = loaded.get(path) or ComparedFile(path)
        return loaded[first], loaded[second]

    def _describe_best(self, best_id: int, other_ids: list[int]) -> Iterator[Copy]:
        image, file = self._entries[best_id].image, self._files[best_id][0]
        reason = file.error or "; ".join(self._iterate_best_reasons(best_id, other_ids))
        location = make_location(image, np.eye(3), self._entries[best_id].size, 1.0)
        first = Copy(file.path, DuplicateKind.BEST, image, location, reason=reason)
        return self._expand_to_paths(best_id, first)

    def _iterate_best_reasons(self, best_id: int, other_ids: list[int]) -> Iterator[str]:
        """Yield why image ``best_id`` is preferred, and why its first file is."""
        file, *identical_files = self._files[best_id]
        if file.is_reference:
            yield "it is in a directory to keep"
            return
        other_files = [self._files[id][0] for id in other_ids if not self._files[id][0].error]
        precedences = (self._get_relation(other_id, best_id).precedence for other_id in other_ids)
        if precedence := next(filter(None, precedences), None):
            yield precedence.reason
        elif any(is_derived_name(other.path, file.path) for other in other_files):
            yield "another file is named as a copy"
        elif other_files:
            yield "no other file is measurably better"
        if valid_files := [other for other in identical_files if not other.error]:
            # The oldest file is the one whose rejection needs a reason.
            oldest = min(valid_files, key=lambda other: other.modification_time)
            is_older = oldest.modification_time < file.modification_time
            yield file.explain_preference(oldest if is_older else valid_files[0])
        elif not other_files:
            yield "no other file can be checked"

    def _describe_member(self, id: int, best_id: int, container_id: int | None) -> Iterator[Copy]:
        entry, file = self._entries[id], self._files[id][0]
        relation = self._get_relation(best_id if container_id is None else container_id, id)
        link = entry.links.get(best_id) or entry.placement
        matrix = self._get_transform(best_id, id)
        location = make_location(self._entries[best_id].image, matrix, entry.size, link.score)
        is_undecided = relation.is_contained and container_id is None
        reason = file.error or ("it may be the original" if is_undecided else relation.reason)
        first = Copy(file.path, relation.kind, entry.image, location, relation.edited)
        first = replace(first, reason=reason, difference=relation.difference)
        if container_id is not None:
            is_proven, kept_path = relation.is_proven, self._files[container_id][0].path
            first = replace(first, redundant=is_proven, derived=not is_proven, kept=kept_path)
        return self._expand_to_paths(id, first)

    def _expand_to_paths(self, id: int, first: Copy) -> Iterator[Copy]:
        """Yield a result for every path of image ``id``, given that of its ``first`` path."""
        identical = replace(first, kind=DuplicateKind.IDENTICAL, reason="the same bytes")
        identical = replace(identical, redundant=True, derived=False, kept=first.path)
        for number, file in enumerate(self._files[id]):
            copy = replace(identical if number and not first.redundant else first, path=file.path)
            if number and file.error:
                copy = replace(copy.retain(file.error), kind=DuplicateKind.UNCHECKED)
            elif copy.kept and file.is_reference:
                copy = copy.retain(f"{copy.reason}, but it is in a directory to keep")
            elif copy.kept and file.is_linked:
                copy = copy.retain(f"{copy.reason}, but it is a link or has links")
            yield copy
            reason = f"another name of {os.path.basename(file.path)}"
            for path in file.paths[1:]:
                yield Copy(path, DuplicateKind.LINK, copy.image, copy.location, reason=reason)
