"""Links between similar images, found from the index alone without comparing all pairs.

An image's stored codes match copies at the same scale. Stored levels are an octave apart, so a few
coarse levels of its thumbnail cover the intermediate scales, for crops and added borders.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hexsym.retrieval.descriptors.thumbnail import Thumbnail, decode_thumbnail
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.postings import ImageCodes
from hexsym.retrieval.index.view import View
from hexsym.retrieval.localization import geometry, voting
from hexsym.retrieval.localization.agreement import compute_correlation
from hexsym.retrieval.localization.alignment import (
    QueryPyramid,
    align_query,
    is_plausible,
    refine_transform,
)
from hexsym.retrieval.localization.geometry import Matrix, Size
from hexsym.retrieval.localization.locator import read_proposal_thumbnail
from hexsym.retrieval.localization.voting import Proposal, Scales

_INTERMEDIATE_SEARCH = Scales((7, 8.5), 70), 300
"""(scales, probe count) with which a crop finds its source."""

_REDUCED_SEARCH = Scales((7.5,), 70), 200
"""Half the cost, for images of a common size, which are rarely crops."""

_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION = 100, 0.1

_EXTENDED_SEARCH = Scales((2, 3.5, 7, 8.5), 140), 1000
"""Lets a source also find its small crops, when those are not searched for themselves."""

_MIN_VOTES = 0.95
"""Most images have no copy, so chance-level proposals are not verified."""

_MIN_COPY_VOTES = 3
"""With fewer votes, an image of the same size and view is verified only as a retake."""

_MAX_LINK_COUNT, _MAX_FAILURE_COUNT = 8, 2

_MIN_MATCHING_FRACTION, _MAX_REWRITTEN_FRACTION = 0.8, 0.05
"""Stricter than in localization, so that a shared letterhead or watermark creates no link."""

_RETAKE_SAMPLE_COUNT, _MIN_RETAKE_CORRELATION = 2000, 0.55
_MAX_RETAKE_ROTATION, _MIN_RETAKE_OVERLAP = 15, 0.6
_PAPER_LEVEL_RANGE = 25
"""Range of grey levels that contains most pixels of a printed page."""

_PROBES_PER_BATCH = 40_000


@dataclass(frozen=True)
class Link:
    """The alignment of another image with this one.

    Attributes:
        matrix: Transform from the other image's full-size pixels to this one's.
        score: The localization score.
    """

    matrix: Matrix
    score: float

    def invert(self) -> Link:
        """Return the link in the opposite direction."""
        return Link(np.linalg.inv(self.matrix).astype(float), self.score)


def find_common_sizes(view: View) -> set[Size]:
    """Return the image sizes that are frequent in the index, such as a camera's or a scanner's."""
    images = (layout.read_image(view.txn, id) for id in view.ids())
    counts = Counter((image.width, image.height) for image in images)
    min_count = max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * len(view))
    return {size for size, count in counts.items() if count >= min_count}


def find_links(
    view: View, images: Sequence[ImageCodes], other_view: View, common_sizes: set[Size] | None
) -> list[dict[int, Link]]:
    """Return the links of each of ``images`` by id in ``other_view``, which may be ``view``.

    ``common_sizes`` is from :func:`find_common_sizes` if all images will be searched, else None.
    """
    default_search = _EXTENDED_SEARCH if common_sizes is None else _INTERMEDIATE_SEARCH
    links: dict[int, dict[int, Link]] = {}
    batch_size = _PROBES_PER_BATCH // default_search[1]
    for start in range(0, len(images), batch_size):
        batch, stored_probes, thumbnail_probes = [], [], []
        for id, codes, payloads in images[start : start + batch_size]:
            image = decode_thumbnail(view.patches(id)).image
            batch.append(id)
            stored_probes.append(voting.make_stored_probes(codes, payloads, image.size))
            record = layout.read_image(view.txn, id)
            has_common_size = (record.width, record.height) in (common_sizes or ())
            scales, probe_count = _REDUCED_SEARCH if has_common_size else default_search
            keypoints = voting.detect_query_keypoints(np.asarray(image), scales)
            probes = voting.make_probes(keypoints, probe_count, include_mirrored=False)
            thumbnail_probes.append(probes)
        excluded_ids = batch if other_view is view else None
        searches = [
            voting.propose_sources_batch(queries, other_view.patch_codes, excluded_ids, _MIN_VOTES)
            for queries in (stored_probes, thumbnail_probes)
        ]
        for id, *rankings in zip(batch, *searches, strict=True):
            links[id] = {}
            for proposals in rankings:
                new_proposals = (
                    proposal
                    for proposal in proposals
                    if proposal.image_id not in links[id]
                    and not (excluded_ids and id in links.get(proposal.image_id, ()))
                )
                links[id].update(_verify_links(view, id, other_view, new_proposals))
    return list(links.values())


def _verify_links(
    view: View, id: int, other_view: View, proposals: Iterable[Proposal]
) -> Iterator[tuple[int, Link]]:
    pyramid = None
    failure_count = 0
    for _, proposal in zip(range(_MAX_LINK_COUNT), proposals, strict=False):
        pyramid = pyramid or QueryPyramid(decode_thumbnail(view.patches(id)).image)
        thumbnail = read_proposal_thumbnail(other_view, proposal)
        initial_matrix = proposal.to_pixels(thumbnail.image.size)
        image, other = view.image(id), other_view.image(proposal.image_id)
        size, other_size = (image.width, image.height), (other.width, other.height)
        is_same_view = size == other_size and _is_small_motion(initial_matrix, pyramid.size)
        link = None
        if proposal.votes >= _MIN_COPY_VOTES or not is_same_view:
            link = _verify_copy(pyramid, thumbnail, initial_matrix, proposal.is_well_supported)
        if link is None and is_same_view:
            link = _verify_retake(pyramid, thumbnail, initial_matrix)
        if link:
            to_other = geometry.make_resize_transform(thumbnail.image.size, other_size)
            from_image = geometry.make_resize_transform(size, pyramid.size)
            yield other.id, Link(to_other @ link.matrix @ from_image, link.score).invert()
        elif (failure_count := failure_count + 1) == _MAX_FAILURE_COUNT:
            return


def _verify_copy(
    pyramid: QueryPyramid, thumbnail: Thumbnail, matrix: Matrix, is_well_supported: bool
) -> Link | None:
    alignment = align_query(pyramid, thumbnail, matrix, is_well_supported)
    if alignment is None or alignment.agreement.rewritten_fraction > _MAX_REWRITTEN_FRACTION:
        return None
    is_match = alignment.agreement.matching_fraction >= _MIN_MATCHING_FRACTION
    return Link(alignment.matrix, alignment.score) if is_match else None


def _is_small_motion(matrix: Matrix, size: Size) -> bool:
    """Return whether ``matrix`` is within the motion of a hand-held camera between two shots."""
    pose = geometry.decompose_pose(matrix)
    is_level = not pose.mirrored and abs(pose.rotation) < _MAX_RETAKE_ROTATION
    return is_level and min(geometry.compute_coverage(matrix, size, size)) > _MIN_RETAKE_OVERLAP


def _verify_retake(pyramid: QueryPyramid, thumbnail: Thumbnail, matrix: Matrix) -> Link | None:
    """Verify another photograph of the same view, whose fine detail may differ."""
    grey = pyramid.pixels
    if np.mean(grey > np.percentile(grey, 80) - _PAPER_LEVEL_RANGE) > 0.5:
        return None  # Different pages with one layout would pass the correlation test.
    refined = refine_transform(pyramid, thumbnail, matrix, _RETAKE_SAMPLE_COUNT)
    if refined is None or not is_plausible(refined.matrix, pyramid.size, pyramid.size):
        return None
    similarity = compute_correlation(refined.pair.images)
    return Link(refined.matrix, similarity / 2) if similarity >= _MIN_RETAKE_CORRELATION else None
