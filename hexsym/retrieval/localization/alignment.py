"""Geometric verification: coarse-to-fine alignment of a query with a stored thumbnail."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from hexsym.hexagonal.scale_space import Floats
from hexsym.retrieval.descriptors.thumbnail import Thumbnail
from hexsym.retrieval.localization import geometry
from hexsym.retrieval.localization.agreement import (
    Agreement,
    NormalisedPair,
    compute_correlation,
    measure_agreement,
    measure_periodicity,
    normalise_contrast,
)
from hexsym.retrieval.localization.geometry import Matrix, Size

_STAGES = ((700, 5), (2800, 3), (11_000, 4))
"""(sample count, maximum iterations) of each stage, from coarse to fine."""

_PROJECTIVE_STAGES = ((700, 12), (2800, 8), (11_000, 4))
"""A homography starts further from its solution, so it needs more iterations."""

_RECHECK_SAMPLE_COUNT = 30_000

_MIN_STAGE_CORRELATION = 0.3
"""A stage with a lower correlation has failed."""

_MIN_OVERLAP_SIZE = 8
"""Minimum width and height of the overlap, in samples."""

_MIN_MATCHING_FRACTION, _CONFIDENT_MATCHING_FRACTION = 0.65, 0.92
_MIN_CORRELATION = 0.4
_MIN_SIGNIFICANCE = 13
_MAX_REWRITTEN_FRACTION = 0.08
_MAX_ANISOTROPY, _MAX_PROJECTIVE_ANISOTROPY = 1.5, 2.2
"""The second is the foreshortening at a tilt of 63 degrees."""
_MIN_DEPTH_RATIO = 0.2

_PERIODIC_AUTOCORRELATION = 0.94
"""An image whose autocorrelation reaches this is treated as exactly periodic."""


@dataclass(frozen=True)
class Alignment:
    """A verified alignment.

    Attributes:
        matrix: Transform from query pixels to thumbnail pixels.
        query_coverage: The fraction of the query that is inside the source.
    """

    matrix: Matrix
    agreement: Agreement
    query_coverage: float

    @property
    def score(self) -> float:
        """Match quality, below 1: a score of 1 is reserved for identical files."""
        total = self.agreement.matching_fraction + self.agreement.correlation + self.query_coverage
        return min(0.999, total / 3)


@dataclass(frozen=True)
class Refinement:
    """A refined transform from query to thumbnail pixels, and the images aligned by it."""

    matrix: Matrix
    pair: NormalisedPair
    is_finest: bool
    """Whether the sampling grid had the full resolution of the coarser image."""


class QueryPyramid:
    """A greyscale query with lazily computed downsampled levels, three per octave."""

    def __init__(self, grey: Image.Image) -> None:
        self.size: Size = grey.size
        self._levels = {0: grey.convert("F")}

    @property
    def pixels(self) -> Floats:
        """Grey levels from 0 to 255, shape (height, width)."""
        return np.asarray(self._levels[0])

    def get_level(self, factor: float) -> Image.Image:
        """Return the level (Pillow mode F) whose downsampling is nearest to ``factor``."""
        level = max(0, round(3 * np.log2(factor)))
        if level not in self._levels:
            width, height = (max(1, round(length / 2 ** (level / 3))) for length in self.size)
            full_image = self._levels[0]
            self._levels[level] = full_image.resize((width, height), Image.Resampling.BILINEAR)
        return self._levels[level]

    def get_rejection_reason(self) -> str | None:
        """Return why the query would fail verification even against itself, or None."""
        grey = np.asarray(self.get_level((self.size[0] * self.size[1] / _STAGES[-1][0]) ** 0.5))
        pair = normalise_contrast(np.stack([grey, grey]), np.ones_like(grey), noise_level=2)
        if measure_agreement(pair).significance < _MIN_SIGNIFICANCE:
            return "it has too little detail to locate"
        if measure_periodicity(pair.images[1]) >= _PERIODIC_AUTOCORRELATION:
            return "it repeats itself too exactly to locate"
        return None


def align_query(
    query: QueryPyramid,
    thumbnail: Thumbnail,
    matrix: Matrix,
    is_well_supported: bool = False,
    *,
    projective: bool = False,
) -> Alignment | None:
    """Refine ``matrix`` (query to thumbnail pixels) and verify it; None if the images do not match.

    If ``is_well_supported`` by many patches, the coarsest stage is skipped and the next may fail,
    because text and fine weaves are only aliasing at those resolutions. The transform is affine
    or, if ``projective``, a homography.
    """
    if not is_plausible(matrix, query.size, thumbnail.image.size, projective):
        return None
    pairs: list[NormalisedPair] = []
    stages = _PROJECTIVE_STAGES if projective else _STAGES
    for sample_count, max_iterations in stages[1:] if is_well_supported else stages:
        stage = refine_transform(query, thumbnail, matrix, sample_count, max_iterations, projective)
        if stage is None:
            return None
        if compute_correlation(stage.pair.images) >= _MIN_STAGE_CORRELATION:
            matrix = stage.matrix
        elif pairs or stage.is_finest or not is_well_supported:
            return None
        if not is_plausible(matrix, query.size, thumbnail.image.size, projective):
            return None
        pairs.append(stage.pair)
        if stage.is_finest:
            break
    coverages = geometry.compute_coverage(matrix, query.size, thumbnail.image.size)
    agreement = _verify_agreement(pairs, has_same_extent=min(coverages) >= 0.99)
    if agreement is None:
        return None
    # A few changed text lines are barely visible at that resolution, so weak signs are rechecked.
    rewritten_fraction = agreement.rewritten_fraction
    if rewritten_fraction > _MAX_REWRITTEN_FRACTION / 5 and (
        stage := refine_transform(query, thumbnail, matrix, _RECHECK_SAMPLE_COUNT, max_iterations=1)
    ):
        rewritten_fraction = measure_agreement(stage.pair).rewritten_fraction
    if rewritten_fraction > _MAX_REWRITTEN_FRACTION:
        return None
    agreement = replace(agreement, rewritten_fraction=rewritten_fraction)
    return Alignment(matrix, agreement, coverages[0])


def align_whole_images(query: QueryPyramid, thumbnail: Thumbnail) -> Alignment | None:
    """Verify ``query`` as a resized copy. Patch votes are ambiguous for periodic images."""
    matrix = geometry.make_resize_transform(query.size, thumbnail.image.size)
    has_same_aspect = geometry.compute_anisotropy(matrix) < 1.03
    return align_query(query, thumbnail, matrix) if has_same_aspect else None


def is_plausible(
    matrix: Matrix, query_size: Size, source_size: Size, projective: bool = False
) -> bool:
    """Return whether ``matrix`` has low anisotropy and overlaps about half of either image.

    The source must also cover 15% of the query, or a logo would match every page that contains it.
    """
    if geometry.compute_depth_ratio(matrix, query_size) < _MIN_DEPTH_RATIO:
        return False
    anisotropy = geometry.compute_anisotropy(geometry.linearise_homography(matrix, query_size))
    if anisotropy > (_MAX_PROJECTIVE_ANISOTROPY if projective else _MAX_ANISOTROPY):
        return False
    query_coverage, source_coverage = geometry.compute_coverage(matrix, query_size, source_size)
    return query_coverage >= 0.15 and max(query_coverage, source_coverage) >= 0.45


def _verify_agreement(pairs: list[NormalisedPair], *, has_same_extent: bool) -> Agreement | None:
    """Verify the finest stage, or the previous one if compression makes the finest inconclusive."""
    images = pairs[-1].images
    fine, raw_correlation = measure_agreement(pairs[-1]), compute_correlation(images)
    if raw_correlation >= 0.8 and measure_periodicity(images[1]) >= _PERIODIC_AUTOCORRELATION:
        # A crop of a periodic image fits at any period and scale, so only a full copy is accepted.
        if not has_same_extent or raw_correlation < 0.98:
            return None
        return replace(fine, matching_fraction=raw_correlation, rewritten_fraction=0)
    is_rewritten = fine.rewritten_fraction > 1.5 * _MAX_REWRITTEN_FRACTION
    if is_rewritten or fine.correlation < _MIN_CORRELATION:
        return None
    if _is_match(fine, _CONFIDENT_MATCHING_FRACTION):
        return fine
    if fine.conflict_fraction <= _MAX_REWRITTEN_FRACTION and len(pairs) > 1:
        coarse = measure_agreement(pairs[-2])
        if _is_match(coarse, _CONFIDENT_MATCHING_FRACTION):
            return replace(fine, matching_fraction=coarse.matching_fraction)
    return fine if _is_match(fine, _MIN_MATCHING_FRACTION) else None


def _is_match(agreement: Agreement, min_matching_fraction: float) -> bool:
    is_significant = agreement.significance >= _MIN_SIGNIFICANCE
    return is_significant and agreement.matching_fraction >= min_matching_fraction


def refine_transform(
    query: QueryPyramid,
    thumbnail: Thumbnail,
    matrix: Matrix,
    sample_count: int,
    max_iterations: int = 4,
    projective: bool = False,
) -> Refinement | None:
    """Refine ``matrix`` on about ``sample_count`` samples of the overlap; None if it is tiny."""
    overlap = geometry.compute_overlap(matrix, query.size, thumbnail.image.size)
    query_pixel_size = geometry.compute_scale(geometry.linearise_homography(matrix, query.size))
    min_spacing = max(1, query_pixel_size)
    spacing = max(min_spacing, (geometry.compute_area(overlap) / sample_count) ** 0.5)
    (left, top), (right, bottom) = overlap.min(axis=0).tolist(), overlap.max(axis=0).tolist()
    size = round((right - left) / spacing), round((bottom - top) / spacing)
    if min(size) < _MIN_OVERLAP_SIZE:
        return None
    source = thumbnail.image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
    step_x, step_y = (right - left) / size[0], (bottom - top) / size[1]
    to_thumbnail = geometry.make_scaling(step_x, step_y, left, top)
    level = query.get_level(0.8 * spacing / query_pixel_size)
    to_level = geometry.make_resize_transform(query.size, level.size)
    warp = to_level @ np.linalg.inv(matrix) @ to_thumbnail
    images = np.stack([np.asarray(source)] * 2)
    for _ in range(max_iterations):
        images[1] = warp_image(level, warp, size, fill=-1)
        mask = (images[1] >= 0).astype(np.float32)
        pair = normalise_contrast(images, mask, noise_level=0.5 + 0.12 * thumbnail.step / spacing)
        update, distance = _compute_update(pair, projective)
        warp = warp @ update
        if distance < 0.15:
            break
    return Refinement(to_thumbnail @ np.linalg.inv(warp) @ to_level, pair, spacing == min_spacing)


def warp_image(image: Image.Image, matrix: Matrix, size: Size, fill: float) -> Image.Image:
    """Resample ``image`` to ``size``. ``matrix`` maps the output's pixels to those of ``image``."""
    method = Image.Transform.PERSPECTIVE if matrix[2, :2].any() else Image.Transform.AFFINE
    coefficients = (matrix / matrix[2, 2]).ravel()[:8].tolist()
    return image.transform(size, method, coefficients, Image.Resampling.BILINEAR, fillcolor=fill)


def _compute_update(normalised: NormalisedPair, projective: bool) -> tuple[Matrix, float]:
    """Take one robust Gauss-Newton (Lucas-Kanade) step that aligns the second image to the first.

    Returns the coordinate update and its approximate displacement in samples.
    """
    # Without smoothing, finite differences underestimate gradients and the step overshoots.
    images = normalised.images[:, :-2] + normalised.images[:, 2:] + 2 * normalised.images[:, 1:-1]
    images = (images[..., :-2] + images[..., 2:] + 2 * images[..., 1:-1]) / 16
    mask = normalised.mask[1:-1, 1:-1]
    height, width = mask.shape
    error = (images[0] - images[1])[1:-1, 1:-1]
    interior_mask = mask[2:, 1:-1] * mask[:-2, 1:-1] * mask[1:-1, 2:] * mask[1:-1, :-2]
    weight = interior_mask / np.sqrt(1 + 4 * error * error)
    mean = (images[0] + images[1]) / 4
    dx = (mean[1:-1, 2:] - mean[1:-1, :-2]) * weight
    dy = (mean[2:, 1:-1] - mean[:-2, 1:-1]) * weight
    radius = (width * height) ** 0.5 / 2
    x = (np.arange(1.5, width - 1, dtype=np.float32) - width / 2) / radius
    y = (np.arange(1.5, height - 1, dtype=np.float32)[:, None] - height / 2) / radius
    xx, xy, yx, yy = dx * x, dx * y, dy * x, dy * y
    rows = [dx, dy, xx + yy, yx - xy, xx - yy, xy + yx]
    rows += [-(xx + yy) * x, -(xx + yy) * y] if projective else []
    jacobian = np.stack(rows).reshape(len(rows), -1)
    hessian = (jacobian @ jacobian.T).astype(float)
    # Stretch and shear are rare without perspective, so they are then damped more than the rest.
    damping = [1] * 8 if projective else [1, 1, 1, 1, 30, 30]
    hessian += np.diag(damping) * (hessian.trace() / 6000 + 1e-6)
    # The factor compensates for noise, which inflates the Hessian and shortens every step.
    parameters = 1.2 * np.linalg.solve(hessian, jacobian @ (error * weight).ravel())
    scale, rotation, stretch, shear = parameters[2:6] / radius
    linear = np.array([[scale + stretch, shear - rotation], [shear + rotation, scale - stretch]])
    update = np.eye(3)
    update[:2, :2] += linear
    update[:2, 2] = parameters[:2]
    update[2, :2] = parameters[6:] / radius**2 if projective else 0
    from_centre = geometry.make_scaling(1, 1, width / 2, height / 2)
    to_centre = geometry.make_scaling(1, 1, -width / 2, -height / 2)
    return from_centre @ update @ to_centre, float(np.linalg.norm(parameters))
