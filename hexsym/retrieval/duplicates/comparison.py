"""Pairwise comparison of two similar image files: their relation, and which takes precedence."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.box import Box
from hexsym.images.picture import read_picture
from hexsym.retrieval.descriptors.thumbnail import Thumbnail
from hexsym.retrieval.duplicates import quality
from hexsym.retrieval.duplicates.containers import PROFILE
from hexsym.retrieval.duplicates.files import DuplicateKind as Kind
from hexsym.retrieval.duplicates.headers import read_headers
from hexsym.retrieval.duplicates.residuals import (
    Area,
    Residual,
    estimate_previous_quality,
    have_same_pixels,
    measure_residual,
)
from hexsym.retrieval.localization import geometry
from hexsym.retrieval.localization.agreement import measure_agreement
from hexsym.retrieval.localization.alignment import QueryPyramid, refine_transform
from hexsym.retrieval.localization.geometry import Matrix

_PREVIEW_SIZE = 1280
"""Longer side, in pixels, of the previews used for alignment and sharpness estimation."""
_COARSE_SAMPLE_COUNT, _FINE_SAMPLE_COUNT = 20_000, 120_000

_EDGE_TOLERANCE = 0.01
"""Fraction of a side within which two image edges coincide."""
_MAX_CORNER_SHIFT = 0.1
"""A refinement that moves a corner by more than this fraction of the image has diverged."""
_FULL_COVERAGE = 0.95
"""Coverage that counts as the entire image."""
_SAME_SCALE_RATIO = 0.98
_MIN_ANNOTATION_FRACTION = 0.002
"""Fraction of added detail that indicates a caption or a watermark."""
_SHARPER_RATIO = 1.07
"""A sharpness ratio that neither an annotation nor compression produces."""
_MAX_GREY_CHROMA, _MIN_TONE_CHANGE, _BORDER_TOLERANCE = 1.5, 3, 6
"""In 8-bit levels: the chroma of a grey image, a tone edit, and the noise of a uniform border."""
_ENLARGEMENT_RATIO, _DIRECTION_ERROR_RATIO = 1.2, 0.8
"""A file this much larger without more detail is an enlargement, unless predicting the smaller from
it has a lower relative error, by the second ratio, than the reverse.
"""
_MAX_CROP_RESOLUTION_RATIO = 2.0
"""A crop with this multiple of the full image's resolution may take precedence over it."""
_MAX_SOURCE_RESIDUAL = 0.8
"""A file with a residual below this fraction of a JPEG's typical noise derives from that JPEG."""
_MAX_REPRODUCTION_ERROR = 0.6
"""Fraction of the residual that may remain after repeating a copy's compression."""
_COARSER_STEP_RATIO = 1.25
"""Ratio of mean quantisation steps above which one JPEG is coarser than another."""
_ROUNDING_RMS = 0.1
"""In 8-bit levels: a smaller residual is an exact reproduction."""
_MIN_STROKE_WIDTH = 0.6
"""Text stroke width, in pixels, below which a changed digit could go undetected."""

_CAPTURE_REASON, _SOURCE_REASON = "it has the capture data", "the others were made from it"


class Precedence(NamedTuple):
    """A reason to prefer one file as the original. File names override a weak reason."""

    reason: str
    is_strong: bool = True


class Relation(NamedTuple):
    """The relation of a file to a reference file that is kept.

    Attributes:
        is_contained: Whether it is judged to have no information that the reference file lacks.
        is_proven: Whether that is certain: the pixels are equal, and all else is accounted for.
        precedence: Why it should be preferred to the reference file, if it should.
    """

    kind: Kind
    reason: str
    is_contained: bool = False
    is_proven: bool = False
    precedence: Precedence | None = None
    edited: bool = False
    difference: Box | None = None


class ComparedFile:
    """The headers and preview of a file under comparison."""

    def __init__(self, path: str) -> None:
        self.path, self.headers = path, read_headers(path)
        preview = read_picture(path, side=_PREVIEW_SIZE)
        self.size = preview.width, preview.height
        self.preview = Image.fromarray(preview.pixels)
        self.grey = self.preview.convert("L")
        self.to_preview = geometry.make_resize_transform(self.size, self.preview.size)
        downsampled = np.asarray(self.preview.reduce(4), np.int16)
        self.is_grey = bool(np.abs(np.diff(downsampled, axis=2)).max() <= _MAX_GREY_CHROMA)

    @functools.cached_property
    def previous_quality(self) -> int | None:
        """The lower quality of an earlier JPEG compression, if one is detectable."""
        return estimate_previous_quality(self.path, self.headers) if self.headers.is_jpeg else None


@dataclass
class _AlignedFile:
    """``file`` aligned with ``other``. ``matrix`` transforms its pixels to those of ``other``."""

    file: ComparedFile
    other: ComparedFile
    matrix: Matrix
    added_fraction: float
    is_different_shot: bool

    def __post_init__(self) -> None:
        self.pose = geometry.decompose_pose(self.matrix)
        self.corners = geometry.transform_corners(self.matrix, self.file.size)
        self.coverage, self.other_coverage = geometry.compute_coverage(
            self.matrix, self.file.size, self.other.size
        )
        self.is_annotated = self.added_fraction > _MIN_ANNOTATION_FRACTION
        self.is_upright = not self.pose.mirrored and abs(self.pose.rotation) < 0.5

    @property
    def residual(self) -> Residual:
        """The residual for the most probable way in which ``file`` was derived from ``other``."""
        return self._prediction[1]

    @property
    def is_crop(self) -> bool:
        """Whether ``residual`` is for only a part of ``other``, however little was trimmed."""
        return self._prediction[0] != (0, 0, *self.other.size)

    @functools.cached_property
    def _prediction(self) -> tuple[Area | None, Residual]:
        if not self.is_upright or self.is_different_shot:
            return None, Residual(False)
        file, residuals = self.file, {}
        measure = functools.partial(
            measure_residual, self.other.path, copy_path=file.path, headers=file.headers
        )
        for area in self._iterate_source_areas():
            residuals[area] = measure(area)
            if residuals[area].is_noise:
                return area, residuals[area]
        # At the same scale, artefacts of an earlier compression could indicate the original.
        if residuals and self.pose.scale < _SAME_SCALE_RATIO and file.previous_quality:
            for area in residuals:
                residual = measure(area, previous_quality=file.previous_quality)
                if residual.is_noise:
                    return area, residual
        return next(iter(residuals.items()), (None, Residual(False)))

    def _iterate_source_areas(self) -> Iterator[Area]:
        size = np.array(self.other.size)
        low, high = self.corners.min(axis=0), self.corners.max(axis=0)
        if max(*(-low / size), *(high / size - 1)) > _EDGE_TOLERANCE:
            return
        if max(*(low / size), *(1 - high / size)) <= _EDGE_TOLERANCE:
            yield 0, 0, *self.other.size
        if self.file.size == self.other.size or self.pose.scale > 1 / _SAME_SCALE_RATIO:
            return
        matrix, _ = _refine_alignment(self.file, self.other, self.matrix, _FINE_SAMPLE_COUNT)
        corners = geometry.transform_corners(matrix, self.file.size)
        low = (corners[0] + corners[[3, 1], [0, 1]]) / 2
        high = (corners[2] + corners[[1, 3], [0, 1]]) / 2
        tolerance = max(1 / self.pose.scale, size.max() / 2000)
        if min(*low, *(size - high)) < -tolerance:
            return
        if np.abs(high - low - self.file.size).max() < tolerance:
            x, y = ((low + high - self.file.size) / 2).round().clip(0).astype(int).tolist()
            right, bottom = x + self.file.size[0], y + self.file.size[1]
            if right <= size[0] and bottom <= size[1]:
                yield x, y, right, bottom
                if size.max() <= _PREVIEW_SIZE:  # The alignment was already at full resolution.
                    return
        left, top, right, bottom = np.clip([low, high], 0, size).ravel().tolist()
        yield left, top, right, bottom

    @property
    def relative_residual(self) -> float:
        """The residual relative to the typical compression noise of ``file``; infinite if unknown.

        It is about 1 if ``file`` was made from ``other``, and much less in the opposite case.
        """
        residual, headers, other_headers = self.residual, self.file.headers, self.other.headers
        if not residual.is_noise:
            return math.inf
        if residual.rms == 0 and headers.is_lossy and not other_headers.is_lossy:
            return 0
        # A JPEG that is saved again on the same block grid also changes less than is typical.
        is_exact_copy = other_headers.is_jpeg and residual.recompressed_rms < _ROUNDING_RMS
        # A coarser JPEG of the same size cannot preserve the artefacts of this one.
        min_step = other_headers.mean_quantisation_step / _COARSER_STEP_RATIO
        is_finer = self.file.size == self.other.size and headers.mean_quantisation_step < min_step
        if is_exact_copy or is_finer or not residual.typical_noise_rms:
            return math.inf
        return residual.rms / residual.typical_noise_rms

    @property
    def is_source(self) -> bool:
        """Whether ``other`` contains the compression artefacts of ``file``."""
        return self.relative_residual < _MAX_SOURCE_RESIDUAL

    @property
    def is_reproduced(self) -> bool:
        """Whether compressing ``other`` with the settings of ``file`` reproduces ``file``."""
        max_rms = _MAX_REPRODUCTION_ERROR * self.residual.rms
        return self.residual.is_noise and self.residual.recompressed_rms <= max_rms

    @functools.cached_property
    def is_bordered_in_other(self) -> bool:
        """Whether ``other`` has a uniform border that starts at an edge of ``file``."""
        if self.coverage < _FULL_COVERAGE or self.other_coverage > 1 - _EDGE_TOLERANCE:
            return False
        grey = np.asarray(self.other.grey, np.int16)
        corners = geometry.transform_corners(self.other.to_preview @ self.matrix, self.file.size)
        for start, end in zip(corners, np.roll(corners, -1, axis=0), strict=True):
            line = np.linspace(start, end, 104)[2:-2]
            normal = (start + end) / 2 - corners.mean(axis=0)
            normal *= max(2.5, max(grey.shape) / 300) / np.linalg.norm(normal)
            outer_levels = _sample_levels(grey, line + normal)
            inner_levels = _sample_levels(grey, line - normal)
            if len(outer_levels) > 50:
                level = np.median(outer_levels)
                is_uniform = np.mean(np.abs(outer_levels - level) <= _BORDER_TOLERANCE) > 0.9
                differs = np.abs(inner_levels - level) > 2 * _BORDER_TOLERANCE
                if is_uniform and np.mean(differs) > 0.6:
                    return True
        return False

    @functools.cached_property
    def overlap_image(self) -> Image.Image:
        """The overlap region of ``file``, at the higher resolution of the two previews."""
        inverse = np.linalg.inv(self.matrix).astype(float)
        overlap = geometry.compute_overlap(inverse, self.other.size, self.file.size)
        box = np.array([overlap.min(axis=0), overlap.max(axis=0)])
        scale = geometry.compute_scale(self.file.to_preview)
        finest_scale = max(scale, geometry.compute_scale(self.other.to_preview @ self.matrix))
        width, height = np.maximum((box[1] - box[0]) * finest_scale, 1).round().astype(int).tolist()
        left, top, right, bottom = (box / self.file.size * self.file.preview.size).ravel().tolist()
        extent = left, top, right, bottom
        if finest_scale < 1.02 * scale:  # Resampling would blur it.
            return self.file.preview.crop(extent)
        return self.file.preview.resize((width, height), Image.Resampling.LANCZOS, extent)

    @functools.cached_property
    def sharpness(self) -> float:
        """Mean absolute Laplacian of the overlap, relative to its global contrast."""
        grey = np.asarray(self.overlap_image.convert("L"), np.int16)
        # 2×2 sums suppress sensor noise, which is as strong in a blurred shot as in a sharp one.
        sums = grey[1:] + grey[:-1]
        sums = sums[:, 1:] + sums[:, :-1]
        laplacian = 4 * sums[2:-2, 2:-2] - sums[4:, 2:-2] - sums[:-4, 2:-2]
        laplacian -= sums[2:-2, 4:] + sums[2:-2, :-4]
        contrast = grey[::2, ::2].std() + 1
        return float(np.abs(laplacian).sum() / max(laplacian.size, 1) / contrast) + 1e-6

    @property
    def colour_quantiles(self) -> NDArray[np.float64]:
        """Four evenly spaced quantiles of each colour channel of the overlap."""
        colours = np.asarray(self.overlap_image.resize((32, 32), Image.Resampling.BOX))
        return np.asarray(np.sort(colours.reshape(-1, 3), axis=0)[128::256], float)


def compare_files(
    first: ComparedFile, second: ComparedFile, matrix: Matrix
) -> tuple[Relation, Relation]:
    """Return each file's relation to the other. ``matrix`` transforms ``second`` onto ``first``."""
    matrix, added_fraction = _refine_alignment(second, first, matrix, _COARSE_SAMPLE_COUNT)
    is_different_shot = first.headers.is_different_shot(second.headers)
    inverse = np.linalg.inv(matrix).astype(float)
    forward = _AlignedFile(first, second, inverse, -added_fraction, is_different_shot)
    backward = _AlignedFile(second, first, matrix, added_fraction, is_different_shot)
    wins, losses = _iterate_precedences(forward, backward), _iterate_precedences(backward, forward)
    decisive = (pair for pair in zip(wins, losses, strict=True) if pair.count(None) == 1)
    precedences = next(decisive, (None, None))
    return (
        _classify_relation(forward, backward)._replace(precedence=precedences[0]),
        _classify_relation(backward, forward)._replace(precedence=precedences[1]),
    )


def _iterate_precedences(
    aligned: _AlignedFile, reverse: _AlignedFile
) -> Iterator[Precedence | None]:
    """Yield, for each criterion by descending priority, why ``aligned`` wins it, or None."""
    file, other = aligned.file, reverse.file
    headers, other_headers = file.headers, other.headers
    is_finer = headers.mean_quantisation_step < other_headers.mean_quantisation_step

    def prefer_if(condition: bool, reason: str, is_strong: bool = True) -> Precedence | None:
        return Precedence(reason, is_strong) if condition else None

    favour_if = functools.partial(prefer_if, is_strong=False)
    if _is_burst(aligned, reverse):
        yield prefer_if(aligned.sharpness > reverse.sharpness, "the sharpest shot")
    yield prefer_if(aligned.is_bordered_in_other, "it has no border")
    yield prefer_if(aligned.is_source, _SOURCE_REASON)
    is_mutual = aligned.residual.is_noise and reverse.residual.is_noise
    if is_mutual:
        yield prefer_if(headers.is_from_camera, _CAPTURE_REASON)
        if file.size == other.size:
            has_all_metadata = not other_headers.describe_unique_content(headers)
            yield prefer_if(has_all_metadata, "it has the most metadata")
        is_closer = aligned.relative_residual < reverse.relative_residual
        yield prefer_if(aligned.is_source and is_closer, _SOURCE_REASON)
        if file.size != other.size:
            is_larger = file.size > other.size
            down, up = aligned.residual, reverse.residual
            down, up = (up, down) if is_larger else (down, up)
            down_error, up_error = down.recompressed_rms * up.rms, up.recompressed_rms * down.rms
            was_downscaled = down_error < _DIRECTION_ERROR_RATIO * up_error
            was_upscaled = up_error < _DIRECTION_ERROR_RATIO * down_error
            is_scale_different = abs(np.log(aligned.pose.scale)) > np.log(_ENLARGEMENT_RATIO)
            prefer_larger = was_downscaled or not (was_upscaled or is_scale_different)
            yield prefer_if(is_larger == prefer_larger, "no other file has more detail")
        is_origin = reverse.residual.recompressed_rms < aligned.residual.recompressed_rms / 2
        yield prefer_if(is_origin, _SOURCE_REASON, aligned.residual.rms > 0.5)
        yield favour_if(other_headers.is_lossy_non_jpeg, "it is compressed least")
        yield favour_if(is_finer, "it is compressed least")
        return
    is_other_synthetic = not (other_headers.is_from_camera or other_headers.is_lossy)
    may_be_screenshot = is_other_synthetic and aligned.other_coverage < _FULL_COVERAGE
    yield prefer_if(headers.is_from_camera and may_be_screenshot, _CAPTURE_REASON)
    is_container = reverse.residual.is_noise and _is_clearly_derived(reverse, aligned)
    yield prefer_if(is_container, "it has the most content and detail")
    yield prefer_if(not file.is_grey, "it has colour")
    yield prefer_if(headers.is_from_camera, _CAPTURE_REASON)
    is_wider = aligned.coverage < _FULL_COVERAGE <= reverse.coverage
    yield favour_if(
        is_wider and reverse.pose.scale < _MAX_CROP_RESOLUTION_RATIO, "it has the widest view"
    )
    is_same_shot = headers.is_from_camera and other_headers.is_from_camera
    yield favour_if(is_same_shot and other_headers.is_saved_later, "it is as the camera saved it")
    is_oriented = headers.orientation != 1 and not aligned.is_upright
    yield favour_if(is_oriented, "it has the orientation tag")
    sharpness_ratio = aligned.sharpness / reverse.sharpness
    if file.size == other.size and aligned.is_upright:
        yield favour_if(quality.is_sharpened(other.grey, file.grey), "it is not sharpened")
        if 1 / _SHARPER_RATIO**2 < sharpness_ratio < _SHARPER_RATIO**2:
            limit = 1.5 * quality.measure_clipped_fraction(file.preview) + 0.005
            is_other_clipped = quality.measure_clipped_fraction(other.preview) > limit
            yield favour_if(is_other_clipped, "its tones are clipped least")
    yield prefer_if(sharpness_ratio > _SHARPER_RATIO**4, "it has most detail")
    yield favour_if(sharpness_ratio > _SHARPER_RATIO, "it has most detail")
    yield favour_if(reverse.is_annotated, "it has no annotation")
    is_other_converted = other_headers.is_lossy_non_jpeg and not other_headers.is_from_camera
    yield favour_if(is_other_converted and file.size == other.size, "it is in the older format")


def _is_burst(aligned: _AlignedFile, reverse: _AlignedFile) -> bool:
    """Return whether the capture times differ or, between images of one size, the camera moved."""
    if aligned.is_different_shot:
        return True
    size, pose = aligned.file.size, aligned.pose
    corner_shift = np.abs(aligned.corners - geometry.transform_corners(np.eye(3), size)).max()
    is_level = not pose.mirrored and abs(pose.rotation) < 20
    has_same_geometry = size == reverse.file.size and abs(np.log(pose.scale)) < 0.1
    if not (is_level and has_same_geometry and corner_shift > max(0.5, max(size) / 2000)):
        return False
    # Different figures on one form can bias the alignment, so confirm that the pixels moved.
    pixels, other_pixels = np.asarray(aligned.file.grey, np.int16), np.asarray(reverse.file.grey)
    return bool(np.abs(pixels - other_pixels).sum() > 0.4 * np.abs(np.diff(pixels)).sum())


def _classify_relation(aligned: _AlignedFile, reverse: _AlignedFile) -> Relation:
    is_larger = (
        aligned.pose.scale > 1 / _SAME_SCALE_RATIO or aligned.file.size[0] > reverse.file.size[0]
    )
    if aligned.residual.is_noise and not is_larger and not aligned.is_bordered_in_other:
        return _classify_copy(aligned, reverse)
    kind, reason = _classify_difference(aligned, reverse)
    is_overlaid = kind in (Kind.SIMILAR, Kind.EDITED)
    is_annotated = is_overlaid and (aligned.is_annotated or reverse.is_annotated)
    is_verifiable = aligned.file.headers.save_options or not aligned.file.headers.is_lossy
    has_box = is_annotated or (kind == Kind.SIMILAR and is_verifiable)
    difference_box = aligned.residual.difference_box if has_box else None
    return Relation(kind, reason, edited=is_annotated, difference=difference_box)


def _classify_copy(aligned: _AlignedFile, reverse: _AlignedFile) -> Relation:
    """Classify a file whose first page's pixels are explained by the other file."""
    file, other = aligned.file, reverse.file
    if aligned.is_crop:
        return Relation(Kind.CROPPED, "it is a crop")
    scales = np.divide(file.size, other.size)
    if np.ptp(scales) > sum(1 / length for length in other.size):
        return Relation(Kind.EDITED, "it has another aspect ratio")
    kind = Kind.RECOMPRESSED if file.size == other.size else Kind.RESIZED
    if unique_content := file.headers.describe_unique_content(other.headers):
        return Relation(kind, f"it has {unique_content}")
    if kind == Kind.RECOMPRESSED and not aligned.residual.rms and _has_same_samples(file, other):
        if file.headers.tags <= other.headers.tags:
            return Relation(kind, "the same pixels", is_contained=True, is_proven=True)
        return Relation(kind, "the same pixels, saved by another program", is_contained=True)
    if not _is_clearly_derived(aligned, reverse):
        return Relation(Kind.SIMILAR, "it may be the original")
    scale = aligned.pose.scale / geometry.compute_scale(other.to_preview)
    if (
        kind == Kind.RESIZED
        and scale < _MIN_STROKE_WIDTH
        and quality.measure_stroke_width(other.grey) * scale < _MIN_STROKE_WIDTH
    ):
        return Relation(Kind.SIMILAR, "its print is too small to be checked")
    reason = "a smaller copy" if kind == Kind.RESIZED else "the same image, saved again"
    return Relation(kind, reason, is_contained=True)


def _has_same_samples(file: ComparedFile, other: ComparedFile) -> bool:
    """Conversion to sRGB clips a wider gamut, so then the stored samples are compared too."""
    has_profile = bool(file.headers.get_values(PROFILE))
    return have_same_pixels(file.path, other.path) and (
        not has_profile or have_same_pixels(file.path, other.path, as_stored=True)
    )


def _is_clearly_derived(aligned: _AlignedFile, reverse: _AlignedFile) -> bool:
    """Return whether ``aligned``, which the other file explains, is its copy and not its source."""
    if (
        aligned.is_source
        and aligned.relative_residual * _DIRECTION_ERROR_RATIO <= reverse.relative_residual
    ):
        return False
    may_be_smoothed = (
        reverse.file.headers.is_lossy_non_jpeg and aligned.pose.scale > _SAME_SCALE_RATIO
    )
    return aligned.is_reproduced or not may_be_smoothed


def _classify_difference(aligned: _AlignedFile, reverse: _AlignedFile) -> tuple[Kind, str]:
    if _is_burst(aligned, reverse):
        reason = "taken at another moment" if aligned.is_different_shot else "another shot"
        return Kind.BURST, reason
    if reverse.is_bordered_in_other or (reverse.is_source and aligned.coverage < _FULL_COVERAGE):
        return Kind.FRAMED, "it has a border or a screen around it"
    if aligned.pose.mirrored or abs(aligned.pose.rotation) > 2:
        return Kind.EDITED, "it is mirrored" if aligned.pose.mirrored else "it is rotated"
    if aligned.file.is_grey != reverse.file.is_grey:
        return Kind.EDITED, "it is grey" if aligned.file.is_grey else "it has colour of its own"
    if aligned.coverage < 1 - _EDGE_TOLERANCE:
        return Kind.SIMILAR, "it shows something beyond the other's edges"
    tone_change = np.abs(aligned.colour_quantiles - reverse.colour_quantiles).mean()
    sharpness_ratio = aligned.sharpness / reverse.sharpness
    is_recoloured = tone_change > _MIN_TONE_CHANGE or aligned.residual.is_recoloured
    if is_recoloured and sharpness_ratio * _SHARPER_RATIO**4 > 1:
        return Kind.EDITED, "its colours or brightness differ"
    if aligned.pose.scale > 1 / _SAME_SCALE_RATIO or aligned.residual.is_noise:
        if aligned.residual.is_noise or sharpness_ratio < _SHARPER_RATIO:
            return Kind.ENLARGED, "it has more pixels, but no more detail"
        return Kind.SIMILAR, "it has finer detail"
    is_equally_sharp = 1 / _SHARPER_RATIO**2 < sharpness_ratio < _SHARPER_RATIO**2
    if aligned.pose.scale > _SAME_SCALE_RATIO and not is_equally_sharp:
        return Kind.EDITED, "it is softer" if sharpness_ratio < 1 else "it is sharper"
    if aligned.is_annotated:
        return Kind.EDITED, "it has an annotation"
    if (headers := aligned.file.headers).is_lossy and not headers.save_options:
        return Kind.SIMILAR, "its format does not record its quality, so it cannot be verified"
    if box := aligned.residual.difference_box:
        return Kind.SIMILAR, f"its content differs, as at {box.x},{box.y}"
    return Kind.SIMILAR, "it differs by more than compression explains"


def _refine_alignment(
    file: ComparedFile, other: ComparedFile, matrix: Matrix, sample_count: int
) -> tuple[Matrix, float]:
    """Refine ``matrix`` from ``file`` to ``other``; also return the detail that ``file`` adds."""
    preview_matrix = other.to_preview @ matrix @ np.linalg.inv(file.to_preview)
    thumbnail = Thumbnail(other.grey.convert("F"), 10)
    refined = refine_transform(QueryPyramid(file.grey), thumbnail, preview_matrix, sample_count)
    if refined is None:
        return matrix, 0
    corner_shifts = geometry.transform_corners(refined.matrix, file.grey.size)
    corner_shifts -= geometry.transform_corners(preview_matrix, file.grey.size)
    if np.abs(corner_shifts).max() > _MAX_CORNER_SHIFT * max(other.grey.size):
        return matrix, 0
    added_fraction = (
        measure_agreement(refined.pair).added_fraction
        if sample_count == _COARSE_SAMPLE_COUNT
        else 0
    )
    return np.linalg.inv(other.to_preview) @ refined.matrix @ file.to_preview, added_fraction


def _sample_levels(grey: NDArray[np.int16], points: NDArray[np.float64]) -> NDArray[np.int16]:
    """Return the grey levels at those ``points`` (n, 2) that are inside the image."""
    x, y = points[((points >= 0) & (points < grey.shape[::-1])).all(axis=1)].astype(int).T
    return np.asarray(grey[y, x])
