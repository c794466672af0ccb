"""Similarity of two aligned greyscale images, robust to three failures of plain correlation.

Local contrast normalisation stops a high-contrast logo from outweighing a page of text. Spectral
whitening stops periodic content, such as text lines or weaves, from matching at any period.
Agreement is measured locally, with a high penalty where both images have differing detail, so
that a shared letterhead does not dominate the mean.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.scale_space import Floats
from hexsym.images.filters import compute_gaussian_sums

_WINDOW_SIGMA = 2.5
"""Standard deviation, in samples, of the Gaussian window of all local statistics."""

_RAMP_START, _RAMP_END = 0.25, 0.5
"""The local correlations between which agreement rises from 0 to 1."""

_CONFLICT_WEIGHT, _OCCLUSION_WEIGHT = 3.0, 0.5
"""Weights of a disagreeing sample: at similar contrast, and where the contrast differs enough to
suggest occlusion, for example by a caption.
"""

_OCCLUSION_CONTRAST_RATIO = 1.6
"""The contrast ratio above which a sample counts as occluded."""

_HIGH_CONTRAST_RATIO = 8
"""High-contrast detail exceeds the noise level by this factor."""


@dataclass(frozen=True)
class NormalisedPair:
    """Two aligned images after local mean and contrast normalisation.

    Attributes:
        images: (2, rows, columns), near 0 where the contrast is below ``noise_level``.
        contrast: (2, rows, columns) local RMS contrast before normalisation, in grey levels.
        mask: (rows, columns) 1 where both images are defined, else 0.
        noise_level: The contrast that compression alone can add or remove.
    """

    images: Floats
    contrast: Floats
    mask: Floats
    noise_level: float


@dataclass(frozen=True)
class Agreement:
    """Similarity statistics of two aligned images.

    Attributes:
        matching_fraction: Weighted fraction of the textured samples that agree, from 0 to 1.
        correlation: Correlation of the whitened images.
        significance: ``correlation`` times the square root of the textured sample count.
        conflict_fraction: Fraction of the samples with high, similar contrast in both images whose
            local correlation is far below the 70th percentile.
        rewritten_fraction: The part of that fraction where the layout matches, such as different
            words on the same line.
        added_fraction: Fraction of the detail that has high contrast only in the second image, such
            as a caption, minus the same for the first.
    """

    matching_fraction: float
    correlation: float
    significance: float
    conflict_fraction: float
    rewritten_fraction: float
    added_fraction: float


def normalise_contrast(images: Floats, mask: Floats, noise_level: float) -> NormalisedPair:
    """Normalise local mean and contrast of ``images`` (2, rows, columns) where ``mask`` is 1."""
    weight = mask / np.maximum(_apply_window(mask), 1)
    images = images * mask
    detail = np.asarray(images - _apply_window(images) * weight, np.float32)
    contrast = np.sqrt(_apply_window(detail * detail) * weight)
    normalised = np.asarray(detail / (contrast + noise_level), np.float32)
    return NormalisedPair(normalised, contrast, mask, noise_level)


def compute_correlation(images: Floats) -> float:
    """Return the cosine similarity of two images (2, rows, columns); 0 if either is all zero.

    >>> round(compute_correlation(np.float32([[[1, 0]], [[1, 1]]])), 3)
    0.707
    """
    first, second = images.reshape(2, -1)
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) + 1e-6))


def measure_agreement(pair: NormalisedPair) -> Agreement:
    """Compute the similarity statistics of ``pair``."""
    whitened = _whiten_spectrum(pair.images) * pair.mask
    local_correlation = _compute_local_correlation(whitened)
    agreement = ((local_correlation - _RAMP_START) / (_RAMP_END - _RAMP_START)).clip(0, 1)

    power = pair.contrast**2
    texture_weight = power / (power + np.float32((2.5 * pair.noise_level) ** 2))
    either_textured, both_textured = texture_weight.max(axis=0), texture_weight.min(axis=0)
    log_gain = np.log((pair.contrast[1] + 1) / (pair.contrast[0] + 1))
    inlier_weights = both_textured * agreement
    log_gain -= np.vdot(inlier_weights, log_gain) / (inlier_weights.sum() + 1e-6)
    is_occluded = np.abs(log_gain) > np.log(_OCCLUSION_CONTRAST_RATIO)

    support = np.vdot(either_textured, agreement)
    penalty_weights = np.where(is_occluded, _OCCLUSION_WEIGHT, _CONFLICT_WEIGHT)
    penalty = np.vdot(either_textured * (1 - agreement), penalty_weights)
    correlation = compute_correlation(whitened)
    significance = correlation * float(both_textured.sum()) ** 0.5
    matching_fraction = float(support / (support + penalty + 1e-6))
    has_high_contrast = pair.contrast.max(axis=0) > _HIGH_CONTRAST_RATIO * pair.noise_level
    added_count = np.sign(log_gain[is_occluded & has_high_contrast]).sum()
    added_fraction = float(added_count / (either_textured.sum() + 1e-6))
    conflicts = _measure_conflicts(pair, local_correlation, is_occluded)
    return Agreement(matching_fraction, correlation, significance, *conflicts, added_fraction)


def measure_periodicity(image: Floats) -> float:
    """Return the peak autocorrelation of a zero-mean image for shifts up to half its size.

    >>> round(measure_periodicity(np.float32(np.indices((40, 40)).sum(axis=0) // 5 % 2 - 0.5)), 2)
    1.0
    """
    fft_shape = [_round_up_fft_length(length * 3 // 2) for length in image.shape]
    spectrum = np.fft.rfft2(image, fft_shape)
    autocorrelation = np.fft.irfft2(spectrum * spectrum.conj(), fft_shape)
    height, width = image.shape
    shift_y, shift_x = np.arange(height // 2)[:, None], np.arange(1 - width // 2, width // 2)
    means = autocorrelation[shift_y, shift_x] / ((height - shift_y) * (width - abs(shift_x)))
    is_off_centre = shift_y**2 + shift_x**2 > 4**2
    return float(means[is_off_centre].max(initial=0) * image.size / (autocorrelation[0, 0] + 1e-6))


def _measure_conflicts(
    pair: NormalisedPair, local_correlation: Floats, is_occluded: NDArray[np.bool_]
) -> tuple[float, float]:
    is_high_contrast = pair.contrast.min(axis=0) > _HIGH_CONTRAST_RATIO * pair.noise_level
    correlations = local_correlation[is_high_contrast]
    if len(correlations) < 100:
        return 0.0, 0.0
    # The 70th percentile estimates the correlation that compression and blur allow.
    attainable_correlation = np.sort(correlations)[len(correlations) * 7 // 10]
    is_conflict = ~is_occluded[is_high_contrast] & (correlations < attainable_correlation - 0.35)
    has_same_layout = _compute_local_correlation(pair.images)[is_high_contrast] > 0.7
    return float(is_conflict.mean()), float((is_conflict & has_same_layout).mean())


def _compute_local_correlation(images: Floats) -> Floats:
    products = np.stack([images[0] * images[1], images[0] ** 2, images[1] ** 2])
    covariance, first_variance, second_variance = _apply_window(products)
    return np.asarray(covariance / np.sqrt(first_variance * second_variance + 1e-20))


def _round_up_fft_length(length: int) -> int:
    """Round up to a multiple of 16: FFT lengths with large prime factors are much slower."""
    return -(-length // 16) * 16


def _whiten_spectrum(images: Floats) -> Floats:
    """Limit each frequency to the median power, and suppress the noisy highest ones."""
    shape = images.shape[1:]
    fft_shape = [_round_up_fft_length(length) for length in shape]
    spectra = np.fft.rfft2(images, fft_shape)
    power = (spectra.real**2 + spectra.imag**2).sum(axis=0)
    frequency_y, frequency_x = np.fft.fftfreq(fft_shape[0]), np.fft.rfftfreq(fft_shape[1])
    squared_frequency = frequency_y[:, None] ** 2 + frequency_x**2
    band_power = power[(squared_frequency > 0.06**2) & (squared_frequency < 0.25**2)]
    median = np.partition(band_power, len(band_power) // 2)[len(band_power) // 2]
    spectra *= np.exp(-((squared_frequency / 0.33**2) ** 2)) / np.sqrt(power + median + 1e-6)
    return np.asarray(np.fft.irfft2(spectra, fft_shape)[:, : shape[0], : shape[1]], np.float32)


def _apply_window(images: Floats) -> Floats:
    return compute_gaussian_sums(images, _WINDOW_SIGMA)
