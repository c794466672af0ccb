"""A Gabor filter bank, parameterised by bandwidth, for any lattice."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.lattice import Lattice
from hexsym.images.resizing import compute_area_weights
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.expressions import evaluate_expression

PAPER_FREQUENCIES = tuple(0.25 * 2 ** (-scale / 2) for scale in range(5))
"""Five scales, half an octave apart."""

_HALF_MAXIMUM_SIGMAS = math.sqrt(2 * math.log(2))
"""A Gaussian's half width at half maximum, in standard deviations."""
_OVERSAMPLING = 3.5
"""Energy samples per pixel for pooling, as a multiple of the passband's standard deviation."""


@dataclass(frozen=True)
class GaborBank:
    """Complex Gabor filters of unit peak gain, one for each frequency and orientation.

    With x' along the carrier and y' perpendicular to it, a filter of frequency u is
    ``exp(-(x'²/σx² + y'²/σy²)/2) · exp(2πi·u·x')``. The modulus of its response is the local
    energy, which :func:`band_filters` computes many times faster than :meth:`responses`.

    Attributes:
        frequencies: Cycles per pixel, one for each scale.
        orientations: The number of carrier directions in 180°, anticlockwise from the right.
            Adjacent filters intersect at half maximum.
        octaves: The radial bandwidth at half maximum.

    >>> [round(float(sigma[0]), 6) for sigma in GaborBank().sigmas]
    [2.248688, 3.768305]
    """

    frequencies: tuple[float, ...] = PAPER_FREQUENCIES
    orientations: int = 8
    octaves: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", tuple(map(float, self.frequencies)))
        if not self.frequencies or not all(0 < u < math.inf for u in self.frequencies):
            raise BadInputError(f"expected positive frequencies, got {self.frequencies}")
        if self.orientations < 2 or not self.octaves > 0:
            raise BadInputError(
                "expected at least 2 orientations and a positive bandwidth, "
                f"got {self.orientations} and {self.octaves}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        """(scales, orientations)."""
        return len(self.frequencies), self.orientations

    @property
    def angles(self) -> NDArray[np.float64]:
        """(orientations,): each wave's direction in radians."""
        return np.linspace(0, np.pi, self.orientations, endpoint=False)

    @property
    def sigmas(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The envelope's σx and σy in pixels, for each scale.

        ``σx = κ/(2πu) · (2^B + 1)/(2^B - 1)`` and ``σy = κ/(2πu · tan(θ/2))``, where B is
        ``octaves``, θ the step between orientations and κ = √(2 ln 2).
        """
        unit = _HALF_MAXIMUM_SIGMAS / (2 * np.pi * np.array(self.frequencies))
        ratio = 2**self.octaves
        return unit * (ratio + 1) / (ratio - 1), unit / math.tan(math.pi / self.orientations / 2)

    def kernel(self, scale: int, angle: Any, x: Any, y: Any) -> NDArray[Any]:
        """Return a filter at offsets (x, y) in pixels, scaled to be 1 at its centre."""
        rotated_x = x * np.cos(angle) - y * np.sin(angle)
        rotated_y = x * np.sin(angle) + y * np.cos(angle)
        sigma_x, sigma_y = (sigma[scale] for sigma in self.sigmas)
        envelope = -((rotated_x / sigma_x) ** 2 + (rotated_y / sigma_y) ** 2) / 2
        return np.asarray(np.exp(envelope + 2j * np.pi * self.frequencies[scale] * rotated_x))

    def gain(self, scale: int, angle: Any, x: Any, y: Any) -> NDArray[Any]:
        """Return a filter's gain at the frequency (x, y). The last three arguments broadcast.

        >>> GaborBank().gain(0, 0, np.array([1 / 6, 1 / 4, 1 / 3]), 0).round(6).tolist()
        [0.5, 1.0, 0.5]
        """
        # The Gaussian's decay rates along and perpendicular to the carrier.
        kx, ky = (2 * (np.pi * sigma[scale]) ** 2 for sigma in self.sigmas)
        formula = "exp(-kx * (x * c - y * s - u) ** 2 - ky * (x * s + y * c) ** 2)"
        c, s, u = np.cos(angle), np.sin(angle), self.frequencies[scale]
        return evaluate_expression(formula, x=x, y=y, c=c, s=s, u=u, kx=kx, ky=ky)

    def gain_on(self, lattice: Lattice, scale: int, angle: Any, x: Any, y: Any) -> NDArray[Any]:
        """Return :meth:`gain`, set to 0 at DC and beyond the band limit of ``lattice``."""
        cycles = np.hypot(x, y) * lattice.spacing
        in_band = (cycles > 0) & (cycles < lattice.band_limit - 1e-9)
        return np.asarray(self.gain(scale, angle, x, y) * in_band, np.float32)

    def responses(self, samples: NDArray[Any], lattice: Lattice) -> NDArray[Any]:
        """Filter (..., cells) to the complex (..., scales, orientations, cells).

        The real part is the even filter's response and the imaginary part the odd one's. The
        lattice wraps around at its edges.
        """
        x, y = lattice.frequencies.T
        angles = self.angles[:, None]
        gains = np.stack([self.gain_on(lattice, s, angles, x, y) for s in range(self.shape[0])])
        return lattice.inverse(lattice.spectrum(samples)[..., None, None, :] * gains)


def taper_gains(gains: NDArray[Any], cutoff: float) -> NDArray[Any]:
    """Taper ``gains`` linearly to 0 at ``cutoff``; hard truncation would cause ringing."""
    return np.asarray(np.minimum(gains, 2 * (gains - cutoff)).clip(0))


def compute_bandwidths(bank: GaborBank) -> NDArray[np.float64]:
    """Return the largest standard deviation of each scale's passband, in cycles per pixel."""
    return np.asarray(1 / (2 * np.pi * np.minimum(*bank.sigmas)))


def plan_pooling(
    bandwidth: float, extent: int, part_count: int
) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
    """Return where to sample a passband's energy to average it over equal parts of an axis.

    The second result is the pooling matrix (parts, samples), or None for one sample per part.
    """
    count = max(part_count, math.ceil(_OVERSAMPLING * bandwidth * extent) + 2)
    weights = None if count == part_count else compute_area_weights(count, part_count)
    return (np.arange(count) + 0.5) * extent / count, weights
