"""Base-7 (spiral) addresses of hexagonal cells, and their arithmetic.

With ω = exp(iπ/3) and y pointing up, the cell with axial coordinates (q, r) lies at q + rω.
Digit 0 is the origin and digit d is ω^(d-1). An address with digits d₀, d₁, ... denotes
Σ dₗ·Bˡ, where B = 1 + 2ω. An address is stored as the integer with those base-7 digits, which is
also its cell's index: write ``int("26", 7)`` for the address 26. Every function accepts arrays.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.runtime.errors import BadInputError

Integers = NDArray[np.int64]

OMEGA = complex(0.5, 3**0.5 / 2)
BASE = 1 + 2 * OMEGA
"""Each layer scales distances by |B| = √7 and rotates by arg B = 40.8934°."""
DIGITS = np.array([(0, 0), (1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)])
"""The axial coordinates of each digit."""

_DIGIT_OF_RESIDUE = np.array([0, 1, 3, 2, 5, 6, 4])
_MAX_DIGIT_COUNT = 22
"""The number of digits that always fits in 64 bits."""


def decode(addresses: ArrayLike) -> tuple[Integers, Integers]:
    """Return the axial coordinates (q, r) of addresses.

    >>> q, r = decode(int("26", 7))
    >>> int(q), int(r)
    (-1, 2)
    """
    remaining = np.asarray(addresses, np.int64)
    if (remaining < 0).any():
        raise BadInputError(f"expected non-negative addresses, got {remaining.min()}")
    q, r = np.zeros_like(remaining), np.zeros_like(remaining)
    power = 1, 0
    while remaining.any():
        remaining, digits = np.divmod(remaining, 7)
        digit_q, digit_r = _multiply_axial(DIGITS[digits, 0], DIGITS[digits, 1], *power)
        q, r, power = q + digit_q, r + digit_r, _multiply_axial(*power, 1, 2)
    return q, r


def encode(q: ArrayLike, r: ArrayLike, layers: int | None = None) -> Integers:
    """Return the addresses of cells. With ``layers``, keep that many digits and so wrap around.

    >>> np.base_repr(int(encode(-1, 2)), 7)
    '26'
    """
    q, r = np.broadcast_arrays(np.asarray(q, np.int64), np.asarray(r, np.int64))
    addresses = np.zeros_like(q)
    layer = 0
    while layer != layers and (q.any() or r.any()):
        if layer == _MAX_DIGIT_COUNT:
            raise BadInputError(f"an address can have at most {_MAX_DIGIT_COUNT} digits")
        digits = _DIGIT_OF_RESIDUE[(q + 3 * r) % 7]
        addresses += digits * 7**layer
        q, r = q - DIGITS[digits, 0], r - DIGITS[digits, 1]
        q, r = (3 * q + 2 * r) // 7, (r - 2 * q) // 7
        layer += 1
    return addresses


def add(first: ArrayLike, second: ArrayLike, layers: int | None = None) -> Integers:
    """Add addresses as vectors.

    >>> np.base_repr(int(add(1, 1)), 7)
    '63'
    """
    (q, r), (s, t) = decode(first), decode(second)
    return encode(q + s, r + t, layers)


def subtract(first: ArrayLike, second: ArrayLike, layers: int | None = None) -> Integers:
    """Subtract addresses as vectors.

    >>> int(subtract(0, 1))
    4
    """
    (q, r), (s, t) = decode(first), decode(second)
    return encode(q - s, r - t, layers)


def multiply(first: ArrayLike, second: ArrayLike, layers: int | None = None) -> Integers:
    """Multiply addresses as complex numbers. Multiplying by 2 rotates by 60° about the origin.

    >>> np.base_repr(int(multiply(2, int("15", 7))), 7)
    '26'
    """
    return encode(*_multiply_axial(*decode(first), *decode(second)), layers)


def round_to_axial(points: NDArray[Any]) -> tuple[Integers, Integers]:
    """Return the axial coordinates (q, r) of the cell nearest each complex point.

    >>> [part.tolist() for part in round_to_axial(np.array([0.4, 0.6 + 0.8j]))]
    [[0, 0], [0, 1]]
    """
    # Even rows and odd rows each form a rectangular grid; round on both.
    candidates = []
    for parity in (0, 1):
        r = 2 * np.rint((points.imag / OMEGA.imag - parity) / 2) + parity
        q = np.rint(points.real - r / 2)
        candidates.append((np.abs(q + r * OMEGA - points), q, r))
    even, odd = candidates
    _, q, r = np.where(even[0] <= odd[0], even, odd)
    return q.astype(np.int64), r.astype(np.int64)


def _multiply_axial(q: Any, r: Any, s: Any, t: Any) -> tuple[Any, Any]:
    return q * s - r * t, q * t + r * s + r * t
