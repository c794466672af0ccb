"""Find the indexed images of which a query is a copy or a crop, and its position in each."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hexsym.hexagonal.scale_space import Floats
from hexsym.images.box import Box
from hexsym.images.discovery import count_images_for_progress, find_images
from hexsym.images.picture import read_picture
from hexsym.images.source import Source
from hexsym.retrieval.descriptors.keypoints import KEYPOINT_IMAGE_SIZE, convert_to_grey
from hexsym.retrieval.descriptors.thumbnail import Thumbnail, decode_thumbnail
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import compute_digest
from hexsym.retrieval.index.filters import Filter, Selection
from hexsym.retrieval.index.view import IndexedImage, View, open_view
from hexsym.retrieval.localization import geometry, voting
from hexsym.retrieval.localization.alignment import (
    Alignment,
    QueryPyramid,
    align_query,
    align_whole_images,
)
from hexsym.retrieval.localization.geometry import Matrix, Pose, Size
from hexsym.retrieval.localization.margins import find_inset
from hexsym.retrieval.localization.tilts import simulate_tilts
from hexsym.retrieval.localization.voting import Proposal
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import ignore_underflow
from hexsym.runtime.paths import FilePath

_MIN_QUERY_SIZE = 16
"""Minimum width and height of a query, in pixels."""

_PROBE_COUNT = 2000

_PASSES = ((voting.COARSE_SCALES, 8), (voting.FINE_SCALES, 3))
"""(scales, maximum consecutive failures) of each pass. The first with a match is the last."""

_MAX_FAILURES_AFTER_MATCH = _MAX_TILTED_FAILURES = 3

_MIN_VERIFIED_COUNT = 10
"""Sources to verify even if ``k`` is smaller, since the most voted may not score highest."""


@dataclass(frozen=True)
class Location:
    """The position of a query in an indexed image, in that image's upright, full-size pixels.

    Attributes:
        image: The source image.
        score: From 0 to 1: the mean of the matching fraction of detail, the correlation, and the
            fraction of the query inside the source. It is a little lower if the query is enlarged,
            rotated or mirrored. Only an identical file scores 1.
        box: Bounding box of the region of the source that the query shows.
        corners: (x, y) of the query's corners, clockwise from the top left; possibly outside the
            source. If a uniform margin had to be removed, they are the corners of the content.
        scale: Query pixels per source pixel.
        turn: Anticlockwise rotation of the query in degrees, from -180 to 180.
        mirrored: Whether the source was flipped horizontally before the rotation.
    """

    image: IndexedImage
    score: float
    box: Box
    corners: tuple[tuple[float, float], ...]
    scale: float
    turn: float
    mirrored: bool

    @property
    def path(self) -> str:
        """The path of the source's first file."""
        return self.image.paths[0]

    def placement(self) -> dict[str, Any]:
        """Return the score and geometry as JSON values, rounded to their precision."""
        return {
            "score": round(self.score, 4),
            "box": list(self.box),
            "scale": float(f"{self.scale:.3g}"),
            "turn": round(self.turn, 1) + 0.0,  # Never -0.0.
            "mirrored": self.mirrored,
            "corners": [[round(x), round(y)] for x, y in self.corners],
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that ``locate --json`` prints for this location."""
        capture, copies = (
            {"date": self.image.date, "camera": self.image.camera},
            self.image.paths[1:],
        )
        return {"path": self.path, **self.placement(), "copies": list(copies), **capture}


@dataclass(frozen=True)
class Located:
    """The result of one localization query.

    Attributes:
        results: The sources by descending score; empty if none was found.
        obstacle: Why the query cannot be located even if its source is indexed; None if it can.
        warning: Reports images that a filter could not test.
    """

    results: tuple[Location, ...]
    obstacle: str | None = None
    warning: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that ``locate --json`` prints for this query."""
        results = [location.to_dict() for location in self.results]
        warning = {"warning": self.warning} if self.warning else {}
        return {"results": results, "obstacle": self.obstacle, **warning}


@dataclass(frozen=True)
class _Query:
    pyramid: QueryPyramid
    size: Size
    """In full-size pixels."""
    digest: str | None
    unread_pages: int


class Locator:
    """Locates queries in one snapshot of an index, without opening any indexed file."""

    def __init__(self, view: View) -> None:
        self.view = view

    def locate(
        self, query: Source, *, box: Box | None = None, k: int = 10, filter: Filter | None = None
    ) -> Located:
        """Return up to ``k`` sources of ``query``, or of ``box`` within it."""
        _validate_k(k)
        selection = (filter or Filter()).select_images(self.view)
        return _locate_query(self.view, _read_query(query, box), k, selection)


def locate(
    query: Source,
    index: FilePath,
    *,
    box: Box | None = None,
    k: int = 10,
    filter: Filter | None = None,
    root: FilePath | None = None,
) -> Located:
    """Find up to ``k`` indexed sources of ``query``, which is a path, encoded bytes or an array.

    The query may be resized, rotated, mirrored, captioned, cropped or photographed at an angle.
    ``box`` restricts the search to that region of it, and ``filter`` to some of the indexed images.
    ``root`` is the directory of the indexed images, if they have moved.

    >>> import tempfile
    >>> from hexsym.images.samples import photo
    >>> from hexsym.retrieval import update_index
    >>> city = photo("city", 1)
    >>> with tempfile.TemporaryDirectory() as index:
    ...     report = update_index({"/city": city, "/beach": photo("beach", 1)}, index)
    ...     [match] = locate(city[100:220, 200:40:-1], index).results
    >>> match.path, match.box, match.mirrored
    ('/city', Box(x=41, y=100, width=160, height=120), True)
    """
    with open_view(index, root) as view:
        return Locator(view).locate(query, box=box, k=k, filter=filter)


def locate_files(
    paths: FilePath | Iterable[FilePath],
    index: FilePath,
    *,
    box: Box | None = None,
    k: int = 10,
    filter: Filter | None = None,
    root: FilePath | None = None,
    job: Job | None = None,
) -> Iterator[tuple[str, Located]]:
    """Yield (path, result of :func:`locate`) for each image at or below ``paths``."""
    _validate_k(k)
    job = job or Job()
    # An invalid index fails before any input is read. Each batch then opens its own snapshot,
    # because a long-lived one would stop a writer from reusing freed pages.
    with open_view(index, root) as view:
        selection = (filter or Filter()).select_images(view)
    locate_batch = functools.partial(_locate_batch, index, root, box, k, selection)
    queries, total = find_images(paths, job=job), count_images_for_progress(paths, job)
    results = job.map(locate_batch, queries, batch=8, task="Locating", total=total)
    for path, (located, unread_pages) in results:
        job.unread_pages += unread_pages
        yield path, located


def _validate_k(k: int) -> None:
    if k < 1:
        raise BadInputError(f"k must be at least 1, got {k}")


def _read_query(source: Source, box: Box | None) -> _Query:
    preview = read_picture(source, side=KEYPOINT_IMAGE_SIZE, box=box)
    digest = None if box else compute_digest(source)
    size = preview.width, preview.height
    return _Query(QueryPyramid(convert_to_grey(preview)), size, digest, preview.unread_pages)


def _locate_batch(
    index: FilePath,
    root: FilePath | None,
    box: Box | None,
    k: int,
    selection: Selection,
    paths: list[str],
) -> list[tuple[Located, int] | BadFileError]:
    results: list[tuple[Located, int] | BadFileError] = []
    with open_view(index, root) as view:
        for path in paths:
            try:
                query = _read_query(path, box)
            except BadFileError as error:
                results.append(error)
            else:
                results.append((_locate_query(view, query, k, selection), query.unread_pages))
    return results


@ignore_underflow()
def _locate_query(view: View, query: _Query, k: int, selection: Selection) -> Located:
    search = _SourceSearch(view, query, max(k, _MIN_VERIFIED_COUNT), selection)
    locations = search.search_frontal() or search.search_without_margin()
    is_usable = min(query.pyramid.size) >= _MIN_QUERY_SIZE
    if locations := locations or (search.search_tilted() if is_usable else []):
        locations.sort(key=lambda location: -location.score)
        results = (replace(m, image=selection.restrict_paths(m.image)) for m in locations[:k])
        return Located(tuple(results), None, selection.warning)
    if is_usable:
        return Located((), query.pyramid.get_rejection_reason(), selection.warning)
    (width, height), defect = query.size, "small" if min(query.size) < _MIN_QUERY_SIZE else "narrow"
    return Located((), f"at {width} x {height} pixels it is too {defect} to locate")


class _SourceSearch:
    """The searches for one query, in order of cost. Each returns up to ``max_count`` locations."""

    def __init__(self, view: View, query: _Query, max_count: int, selection: Selection) -> None:
        self._view, self._query = view, query
        self._max_count, self._selection = max_count, selection
        self._locations: dict[int, Location] = {}
        self._coarse_proposals: Iterable[Proposal] = ()

    def search_frontal(self) -> list[Location]:
        """Search for an identical file, and for the sources that an affine transform fits."""
        view, query = self._view, self._query
        image_id = layout.find_image_id(view.txn, query.digest) if query.digest else None
        if image_id is not None and image_id in self._selection:
            self._locations[image_id] = make_location(
                view.image(image_id), np.eye(3), query.size, 1.0
            )
        for scales, max_failures in _PASSES if min(query.pyramid.size) >= _MIN_QUERY_SIZE else ():
            proposals = self._propose_sources(query.pyramid.pixels, scales)
            if scales is voting.COARSE_SCALES:
                proposals, self._coarse_proposals = itertools.tee(proposals)
            if self._verify_proposals(proposals, max_failures):
                break
        return list(self._locations.values())

    def search_without_margin(self) -> list[Location]:
        """Search without any uniform margin, which would conflict with the source's content."""
        inset = find_inset(self._query.pyramid.get_level(1))
        if inset is None:
            return []
        scale = max(self._query.size) / max(self._query.pyramid.size)
        size = round(inset.image.width * scale), round(inset.image.height * scale)
        query = _Query(QueryPyramid(inset.image), size, None, 0)
        search = _SourceSearch(self._view, query, self._max_count, self._selection)
        return [
            replace(location, turn=math.remainder(location.turn + inset.rotation, 360))
            for location in search.search_frontal()
        ]

    def search_tilted(self) -> list[Location]:
        """Fit homographies to the frontal search's proposals, then to those of simulated tilts."""
        if not self._verify_proposals(
            self._coarse_proposals, _MAX_TILTED_FAILURES, projective=True
        ):
            for image, to_image in simulate_tilts(self._query.pyramid):
                proposals = (
                    replace(proposal, matrix=proposal.matrix @ to_image)
                    for proposal in self._propose_sources(np.asarray(image), voting.TILTED_SCALES)
                )
                if self._verify_proposals(proposals, _MAX_TILTED_FAILURES, projective=True):
                    break
        return list(self._locations.values())

    def _propose_sources(self, grey: Floats, scales: voting.Scales) -> Iterator[Proposal]:
        keypoints, codes = voting.detect_query_keypoints(grey, scales), self._view.patch_codes
        return voting.propose_sources(keypoints, codes, _PROBE_COUNT, self._selection.ids)

    def _verify_proposals(
        self, proposals: Iterable[Proposal], max_failures: int, *, projective: bool = False
    ) -> bool:
        """Record verified proposals until too many fail in a row; return whether any is known."""
        failure_count, pyramid = 0, self._query.pyramid
        for rank, proposal in enumerate(proposals):
            limit = _MAX_FAILURES_AFTER_MATCH if self._locations else max_failures
            if failure_count >= limit or len(self._locations) >= self._max_count:
                break
            if proposal.image_id in self._locations:
                continue
            thumbnail = read_proposal_thumbnail(self._view, proposal)
            matrix, is_supported = (
                proposal.to_pixels(thumbnail.image.size),
                proposal.is_well_supported,
            )
            alignment = align_query(pyramid, thumbnail, matrix, is_supported, projective=projective)
            if alignment is None and rank == 0 and not projective:
                alignment = align_whole_images(pyramid, thumbnail)
            # A well-supported failure, such as another page with the same letterhead, counts twice.
            failure_count = 0 if alignment else failure_count + 1 + is_supported
            if alignment:
                self._record_location(proposal.image_id, alignment, thumbnail.image.size)
        return bool(self._locations)

    def _record_location(self, image_id: int, alignment: Alignment, thumbnail_size: Size) -> None:
        image, query = self._view.image(image_id), self._query
        from_query = geometry.make_resize_transform(query.size, query.pyramid.size)
        from_thumbnail = geometry.make_resize_transform(thumbnail_size, (image.width, image.height))
        to_source = from_thumbnail @ alignment.matrix @ from_query
        pose = geometry.decompose_pose(geometry.linearise_homography(to_source, query.size))
        score = alignment.score - _compute_pose_penalty(pose)
        self._locations[image_id] = make_location(image, to_source, query.size, score)


def read_proposal_thumbnail(view: View, proposal: Proposal) -> Thumbnail:
    """Return the stored thumbnail of the proposed image; raise if the index lacks that image."""
    try:
        return decode_thumbnail(view.patches(proposal.image_id))
    except KeyError:
        raise view.txn.damaged("a patch code belongs to no image") from None


def _compute_pose_penalty(pose: Pose) -> float:
    """Penalise a source that has lower resolution than the query, or a different orientation."""
    enlargement_octaves = min(max(0, math.log2(pose.scale)), 5)
    return 0.03 * enlargement_octaves + 0.02 * (pose.mirrored + (abs(pose.rotation) > 45))


def make_location(
    image: IndexedImage, to_source: Matrix, query_size: Size, score: float
) -> Location:
    """Convert ``to_source``, a transform from query pixels to those of ``image``, to a Location."""
    size = np.array([image.width, image.height])
    overlap = geometry.compute_overlap(to_source, query_size, (image.width, image.height))
    low, high = (overlap.min(axis=0), overlap.max(axis=0)) if len(overlap) else np.zeros((2, 2))
    # Snap to the image's edges within the alignment accuracy, a fraction of a thumbnail pixel.
    tolerance = size.max() / 500
    x, y = np.where(low < tolerance, 0, low.round()).astype(int).tolist()
    right, bottom = np.where(high > size - tolerance, size, high.round()).astype(int).tolist()
    corners = tuple((x, y) for x, y in geometry.transform_corners(to_source, query_size).tolist())
    pose = geometry.decompose_pose(geometry.linearise_homography(to_source, query_size))
    box = Box(x, y, right - x, bottom - y)
    return Location(image, score, box, corners, pose.scale, pose.rotation, pose.mirrored)
