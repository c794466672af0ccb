"""Synthetic anomalies, drawn on normal images to train the discriminator."""

import cmath
import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hexsym.features.filter_energies import CELL_SIZE
from hexsym.images.filters import blur_gaussian
from hexsym.images.resizing import Floats, resize_grid, sample_bilinear

Random = np.random.Generator
Points = NDArray[np.complex128]
_Effect = Callable[[Floats, Floats, Random], Floats]
"""Maps an image patch and the whole image to a new array with the altered patch."""

UNLABELLED = -1
"""Label of cells that are used as neither normal nor anomalous."""

_MAX_ANOMALY_COUNT = 9
_REFERENCE_SIZE = 400
"""Sizes in this module are in pixels up to this shorter side, and scale with larger images."""
_MIN_RELATIVE_CHANGE = 0.03
"""Minimum mean change, relative to the patch's mean, for an anomaly to be labelled."""
_MASKING_CONTRAST, _MIN_STRENGTH = 0.08, 0.3
"""Surface contrast that hides faint anomalies, and their minimum strength on smoother surfaces."""
_BORDER_PROBABILITY = 0.2
_MAX_CROP_SIZE = 640


def augment_image(
    image: Floats, labels: NDArray[np.int8], rng: Random
) -> tuple[Floats, NDArray[np.int8]]:
    """Apply random flips to ``image`` and its cell ``labels``, and a random exposure gain."""
    flips = tuple(slice(None, None, step) for step in rng.choice([1, -1], 2))
    exposed = image[flips] * _sample_log_uniform(rng, 0.7, 1.4)
    return exposed.clip(0, 1, out=exposed), labels[flips]


def add_anomalies(image: Floats, rng: Random) -> tuple[Floats, NDArray[np.int8]]:
    """Draw random anomalies on a crop of ``image`` (height, width, bands).

    Returns the crop and its cell labels (rows, columns): 0 for normal, anomalies numbered from 1.
    """
    scale = max(min(image.shape[:2]) / _REFERENCE_SIZE, 1)
    image = image[tuple(_sample_crop(length, rng) for length in image.shape[:2])]
    height, width = image.shape[:2]
    output, labels = image.copy(), np.zeros((height, width), np.int8)
    anomaly_count = min(max(height * width // 64**2, 1), _MAX_ANOMALY_COUNT)
    for label in range(1, anomaly_count + 1):
        is_wide = label == 1 and anomaly_count > 1 and rng.random() < 0.45
        shape, blur_sigma, effects = _draw_shape(width, height, scale, is_wide, rng)
        if not (bounds := shape.getbbox()):
            continue
        margin = int(3 * blur_sigma + 2)
        left, top = (max(edge - margin, 0) for edge in bounds[:2])
        region = np.s_[top : bounds[3] + margin, left : bounds[2] + margin]
        opacity = blur_gaussian(np.asarray(shape)[region].astype(np.float32), blur_sigma)
        opacity /= opacity.max()
        patch = output[region]
        effect = list(effects)[rng.choice(len(effects), p=list(effects.values()))]
        change = effect(patch, image, rng)
        change.clip(0, 1, out=change)
        change -= patch
        labels[region][(opacity > 0.1) & (labels[region] == 0)] = UNLABELLED
        mean_change = np.abs(change).mean(where=opacity[..., None] > 0.5)
        if mean_change > _MIN_RELATIVE_CHANGE * patch.mean():
            labels[region][opacity > 0.5] = label
        change *= opacity[..., None]
        patch += change
        del change
    rows = labels.reshape(-1, CELL_SIZE, width)
    max_labels = rows.max(axis=1).reshape(len(rows), -1, CELL_SIZE).max(axis=2)
    min_labels = rows.min(axis=1).reshape(len(rows), -1, CELL_SIZE).min(axis=2)
    return output, np.where(max_labels > 0, max_labels, min_labels)


def _sample_crop(image_length: int, rng: Random) -> slice:
    """Draw a crop of whole cells along one axis, off the cell grid and often at a border."""
    is_trimmed = image_length > 8 * CELL_SIZE and rng.random() < 0.5
    length = min(image_length - CELL_SIZE * is_trimmed, _MAX_CROP_SIZE)
    max_start = image_length - length
    start = int(np.clip(rng.uniform(-0.3, 1.3) * max_start, 0, max_start))
    return slice(start, start + length)


def _draw_shape(
    width: int, height: int, scale: float, is_wide: bool, rng: Random
) -> tuple[Image.Image, float, dict[_Effect, float]]:
    """Draw a random anomaly mask; also return its blur sigma and each effect's probability."""
    shape = Image.new("L", (width, height))
    canvas, sample_size = ImageDraw.Draw(shape), functools.partial(_sample_log_uniform, rng)
    centre = complex(_sample_coordinate(width, rng), _sample_coordinate(height, rng))
    # Defects often follow the direction in which a surface was made or moved.
    is_aligned = rng.random() < 0.35
    rotation = np.exp(1j * np.pi * (rng.integers(2) / 2 if is_aligned else rng.random()))

    def transform_points(points: Points) -> list[tuple[float, float]]:
        return [(point.real, point.imag) for point in (centre + rotation * points).tolist()]

    shape_probabilities = _WIDE_SHAPE_PROBABILITIES if is_wide else _SHAPE_PROBABILITIES
    shape_type = rng.choice(list(shape_probabilities), p=list(shape_probabilities.values()))
    if shape_type in ("thread", "band"):
        # These follow the web or the tool, and often cross the whole image.
        is_thread = shape_type == "thread"
        rotation = 1j ** rng.integers(2) * np.exp(1j * rng.normal(0, 0.02 if is_thread else 0.08))
        transverse_length = width if abs(rotation.imag) > 0.5 else height
        thickness = sample_size(2, 8) if is_thread else transverse_length * sample_size(0.08, 0.4)
        half_length = sample_size(50, 600) if is_thread else width + height
        ends = np.array([-half_length, half_length], complex)
        canvas.line(transform_points(ends), 1, round(thickness))
        blur_sigma = sample_size(0.3, min(thickness / 4, 4))
        return shape, blur_sigma, _SPOT_EFFECTS if is_thread else _BAND_EFFECTS
    if shape_type in ("crack", "chip"):
        centre, rotation = _sample_border_point(width, height, rng)
    if shape_type == "crack":
        thickness = sample_size(1, 4) * scale
        angles = _sample_path_angles(rng) + rng.normal(0, 0.5) * (rng.random() < 0.5)
        steps = np.exp(1j * angles) * sample_size(25, 150) * scale / len(angles)
        canvas.line(transform_points(np.append(0, steps.cumsum())), 1, round(thickness))
        return shape, thickness * rng.uniform(0.15, 0.4), {_add_shadow: 1}
    if shape_type in ("pit", "chip"):
        is_pit, angles = shape_type == "pit", np.linspace(0, 2 * np.pi, 9, endpoint=False)
        radius = scale * (sample_size(2.5, 8) if is_pit else sample_size(5, 24))
        outline = radius * rng.uniform(0.65, 1.2, len(angles)) * np.exp(1j * angles)
        canvas.polygon(transform_points(outline + rng.uniform(0, CELL_SIZE)), 1)
        return shape, rng.uniform(0.5, 1.2), {_add_shadow if is_pit else _add_fracture: 1}
    if shape_type == "line":
        thickness = sample_size(1, 5) * scale
        angles = _sample_path_angles(rng) * (not is_aligned or rng.random() < 0.4)
        path = np.exp(1j * angles).cumsum() * sample_size(25, 200) * scale / len(angles)
        canvas.line(transform_points(path - path.mean()), 1, round(thickness))
        return shape, thickness * rng.uniform(0.15, 0.5), _SPOT_EFFECTS
    mean_size = math.sqrt(width * height)
    wide_radii = 0.2 * mean_size / scale, 0.4 * mean_size / scale
    radii = {"spot": (2, 10), "patch": (10, 50), "wide": wide_radii}
    radius = min(sample_size(*radii[shape_type]) * scale, 0.4 * mean_size)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    lobes = sum(rng.normal(0, 0.2 / k) * np.cos(k * angles + rng.uniform(0, 7)) for k in (2, 3, 5))
    stretch = sample_size(1, 2)
    outline = radius * (1 + lobes) * (np.cos(angles) * stretch + 1j * np.sin(angles) / stretch)
    canvas.polygon(transform_points(outline), 1)
    effects = {"spot": _SPOT_EFFECTS, "patch": _PATCH_EFFECTS, "wide": _AREA_EFFECTS}[shape_type]
    return shape, sample_size(0.5, min(radius / 4, 6 * scale)), effects


def _sample_coordinate(length: int, rng: Random) -> float:
    """Draw a coordinate, often near a border, where parts chip and normal cells are oversampled."""
    if rng.random() < _BORDER_PROBABILITY:
        return abs(length * int(rng.integers(2)) - rng.uniform(0, min(2 * CELL_SIZE, length)))
    return rng.uniform(0, length)


def _sample_border_point(width: int, height: int, rng: Random) -> tuple[complex, complex]:
    """Draw a point on the image border, often a corner, and return it with the inward direction."""
    edge_index, fraction = int(rng.integers(4)), min(max(rng.uniform(-0.1, 1.1), 0), 1)
    x, y = [(0, fraction), (fraction, 0), (1, fraction), (fraction, 1)][edge_index]
    return complex(x * width, y * height), 1j**edge_index


def _sample_path_angles(rng: Random) -> NDArray[np.float64]:
    """Draw the segment angles of a line, with random jitter and drift."""
    angles = rng.normal(0, rng.uniform(0, 0.35), 12) + rng.normal(0, 0.06, 12).cumsum()
    return np.asarray(angles * (1 if rng.random() < 0.5 else 0.25))


def _sample_log_uniform(rng: Random, low: float, high: float) -> float:
    """Draw from the log-uniform distribution between ``low`` and ``high``."""
    return float(low * (high / low) ** rng.random())


def _sample_tint(band_count: int, rng: Random) -> Floats:
    """Draw a gain for each band; with probability 0.5 all gains are 1."""
    sigma = 0.2 * (band_count > 1 and rng.random() < 0.5)
    return np.exp(rng.normal(0, sigma, band_count)).astype(np.float32)


def _sample_strength(patch: Floats, rng: Random) -> float:
    """Draw an exponent for an anomaly's gain. It can be lower on a smoother ``patch``."""
    roughness = float(patch.std() / (patch.mean() + 1e-3)) / _MASKING_CONTRAST
    return _sample_log_uniform(rng, min(max(roughness, _MIN_STRENGTH), 1), 1)


def _darken_patch(patch: Floats, image: Floats, rng: Random) -> Floats:
    gain = rng.uniform(0.4, 0.8) ** _sample_strength(patch, rng) * _sample_tint(patch.shape[2], rng)
    return np.asarray(blur_gaussian(patch, rng.uniform(0.1, 1.5)) * gain)


def _add_shadow(patch: Floats, image: Floats, rng: Random) -> Floats:
    """Simulate the shadow of a cavity, which is darker than most stains."""
    return blur_gaussian(patch, rng.uniform(0.5, 2)) * rng.uniform(0.3, 0.65)


def _add_fracture(patch: Floats, image: Floats, rng: Random) -> Floats:
    """Replace the surface by the grain of a fracture."""
    noise = rng.standard_normal((*patch.shape[:2], 1), np.float32)
    grain = blur_gaussian(noise, rng.uniform(0.6, 2))
    grain *= rng.uniform(0.1, 0.4) / (grain.std() + 1e-3)
    return np.asarray(blur_gaussian(patch, 3) * rng.uniform(0.35, 0.9) * np.exp(grain.clip(-1, 1)))


def _brighten_patch(patch: Floats, image: Floats, rng: Random) -> Floats:
    gain = rng.uniform(1.2, 1.8) ** _sample_strength(patch, rng) * _sample_tint(patch.shape[2], rng)
    return np.asarray(patch * gain)


def _remove_texture(patch: Floats, image: Floats, rng: Random) -> Floats:
    gain = _sample_log_uniform(rng, 0.65, 1.5) * _sample_tint(patch.shape[2], rng)
    return blur_gaussian(patch, _sample_log_uniform(rng, 2, 6)) * gain


def _change_contrast(patch: Floats, image: Floats, rng: Random) -> Floats:
    background = blur_gaussian(patch, _sample_log_uniform(rng, 2, 8))
    contrast = rng.uniform(0, 0.4) if rng.random() < 0.55 else rng.uniform(1.6, 2.6)
    return (background + (patch - background) * contrast) * rng.uniform(0.85, 1.15)


def _paste_texture(patch: Floats, image: Floats, rng: Random) -> Floats:
    """Paste a rescaled, possibly rotated texture from elsewhere, matching the illumination."""
    rotation = np.exp(1j * rng.uniform(0.35, 2.8)) if rng.random() < 0.3 else 1 + 0j
    factor = rotation * _sample_log_uniform(rng, 0.5, 1.2)
    height, width = image.shape[:2]
    centre = complex(width * rng.uniform(0.3, 0.7), height * rng.uniform(0.3, 0.7))
    corner = centre - factor * complex(patch.shape[1], patch.shape[0]) / 2
    matrix = factor.real, -factor.imag, corner.real, factor.imag, factor.real, corner.imag
    bands = [
        Image.fromarray(band).transform(
            patch.shape[1::-1],
            Image.Transform.AFFINE,
            matrix,
            Image.Resampling.BILINEAR,
            fillcolor=float(band.mean()),
        )
        for band in np.moveaxis(image, 2, 0)
    ]
    texture = np.dstack([np.asarray(band) for band in bands])
    illumination = blur_gaussian(patch, 12) / (blur_gaussian(texture, 12) + 0.004)
    return np.asarray(texture * illumination * rng.uniform(0.85, 1.2))


def _warp_patch(patch: Floats, image: Floats, rng: Random) -> Floats:
    """Displace the centre of ``patch``, simulating a snag or a dent."""
    bump = np.outer(*(np.hanning(n + 2)[1:-1].astype(np.float32) for n in patch.shape[:2]))
    shift = cmath.rect(_sample_log_uniform(rng, 3, 9), rng.uniform(0, 2 * np.pi))
    y, x = np.indices(bump.shape, np.float32) + 0.5
    x, y = x + shift.real * bump, y + shift.imag * bump
    return np.dstack([sample_bilinear(band, x, y) for band in np.moveaxis(patch, 2, 0)])


def _add_streaks(patch: Floats, image: Floats, rng: Random) -> Floats:
    """Smear the texture along one axis, simulating a missing thread or a worn tool."""
    coarse = list(patch.shape[:2])
    axis = rng.integers(2)
    coarse[axis] = math.ceil(coarse[axis] / _sample_log_uniform(rng, 4, 24))
    background = blur_gaussian(patch, 6)
    streaks = resize_grid(resize_grid(patch - background, tuple(coarse)), patch.shape[:2])
    streaked = background + streaks * _sample_log_uniform(rng, 0.8, 2.5)
    return np.asarray(streaked * rng.uniform(0.88, 1.12))


_SHAPE_PROBABILITIES = {
    "spot": 0.15,
    "line": 0.15,
    "thread": 0.14,
    "patch": 0.16,
    "crack": 0.22,
    "pit": 0.11,
    "chip": 0.07,
}
_WIDE_SHAPE_PROBABILITIES = {"wide": 0.5, "band": 0.5}
_BAND_EFFECTS: dict[_Effect, float] = {
    _add_streaks: 0.4,
    _change_contrast: 0.4,
    _paste_texture: 0.2,
}
_SPOT_EFFECTS: dict[_Effect, float] = {
    _darken_patch: 0.35,
    _brighten_patch: 0.3,
    _remove_texture: 0.25,
    _paste_texture: 0.1,
}
_AREA_EFFECTS: dict[_Effect, float] = {
    _darken_patch: 0.2,
    _brighten_patch: 0.1,
    _change_contrast: 0.3,
    _add_streaks: 0.15,
    _paste_texture: 0.25,
}
_PATCH_EFFECTS = {effect: 0.8 * probability for effect, probability in _AREA_EFFECTS.items()}
_PATCH_EFFECTS[_warp_patch] = 0.2
