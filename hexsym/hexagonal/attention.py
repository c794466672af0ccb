"""Edge detection, skeletonisation, and the attention window that scans the skeleton."""

import itertools
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.addresses import OMEGA, decode
from hexsym.hexagonal.lattice import ROUNDING_TOLERANCE, Lattice
from hexsym.runtime.errors import BadInputError

ORIENTATIONS = np.radians(np.arange(0, 180, 30))
"""The template orientations in radians, anticlockwise from the lattice's first direction."""

_TEMPLATES = [
    (first, second, round(np.angle(OMEGA**first - OMEGA**second) / ORIENTATIONS[1]) % 6)
    for first, second in itertools.combinations(range(6), 2)
    if second - first not in (1, 5)
]
"""The nine pairs of non-adjacent neighbours, each with the orientation index of its chord."""
WINDOW_LAYERS = 3
"""A window of 7³ = 343 cells."""
_MAX_WINDOW_LAYERS = 5


def gradient(samples: NDArray[Any], lattice: Lattice) -> NDArray[Any]:
    """Return the gradient per spacing of (..., cells), as complex numbers with y pointing up.

    On regular hexagons this is ``Σ f(x + ωᵈ)·ωᵈ / 3``. It is exact for a ramp, except on the
    border, where a missing neighbour takes the cell's value.

    >>> from hexsym.hexagonal import aggregate_lattice
    >>> lattice = aggregate_lattice(9, 9, layers=1)
    >>> round(float(gradient(lattice.positions[:, 0] / lattice.spacing, lattice)[0].real), 6)
    1.0
    """
    x, y = lattice.directions.real, lattice.directions.imag
    differences = np.subtract(samples[..., lattice.neighbours], samples[..., None, :], dtype=float)
    return np.asarray(x / (x @ x) @ differences + 1j * (y / (y @ y) @ differences))


def find_edges(
    samples: NDArray[Any], lattice: Lattice, *, threshold: float = 0.2
) -> NDArray[np.bool_]:
    """Return the mask (cells,) where the gradient magnitude exceeds ``threshold`` × its maximum.

    ``samples`` is (cells,) or (channels, cells); channels are combined by the Euclidean norm.
    """
    magnitudes = np.linalg.norm(np.atleast_2d(gradient(samples, lattice)), axis=0) * lattice.inside
    noise_floor = ROUNDING_TOLERANCE * np.abs(samples).max()
    return np.asarray(magnitudes > max(threshold * magnitudes.max(), noise_floor))


def skeleton(marked: NDArray[np.bool_], lattice: Lattice) -> NDArray[np.bool_]:
    """Skeletonise a mask (cells,) on hexagons by topology-preserving subfield thinning.

    Each iteration removes the cells whose marked neighbours number at least two and form one arc.
    Removal runs over three subfields of mutually non-adjacent cells; a cell remains if an earlier
    subfield split its arc. Selecting candidates per iteration, not per subfield, prevents spurs.
    """
    q, r = lattice.axial
    mask = marked.astype(bool)
    while True:
        cells = np.flatnonzero(mask)
        ring = _get_marked_neighbours(mask, lattice, cells)
        removable = cells[_is_single_arc(ring) & (ring.sum(axis=0) >= 2)]
        if not len(removable):
            return mask
        for subfield in range(3):
            cells = removable[(q[removable] - r[removable]) % 3 == subfield]
            mask[cells[_is_single_arc(_get_marked_neighbours(mask, lattice, cells))]] = False


def orientation_votes(lines: NDArray[np.bool_], lattice: Lattice) -> NDArray[np.intp]:
    """Return (6, cells): each skeleton cell's votes for each of ``ORIENTATIONS``.

    Each pair of non-adjacent neighbours on the skeleton votes for the direction of its chord.
    """
    lattice.require_hexagons()
    ring = _get_marked_neighbours(lines, lattice, np.arange(len(lattice))) & lines
    votes = np.zeros((len(ORIENTATIONS), len(lattice)), np.intp)
    for first, second, orientation in _TEMPLATES:
        votes[orientation] += ring[first] & ring[second]
    return votes


def _get_marked_neighbours(
    marked: NDArray[np.bool_], lattice: Lattice, cells: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return (6, cells): whether each neighbour exists and is marked."""
    neighbours = lattice.neighbours[:, cells]
    return np.asarray(marked[neighbours] & (neighbours != cells))


def _is_single_arc(ring: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray((ring & ~np.roll(ring, 1, axis=0)).sum(axis=0) == 1)


class _PaddedGrid:
    """A lattice embedded in a padded flat array, where adding an address adds an index offset."""

    def __init__(self, lattice: Lattice, layers: int) -> None:
        if not 1 <= layers <= _MAX_WINDOW_LAYERS:
            raise BadInputError(f"expected 1 to {_MAX_WINDOW_LAYERS} window layers, got {layers}")
        padding = 2 * int(np.abs(decode(np.arange(7**layers))).max())
        q, r = (axis - axis.min() + padding for axis in lattice.axial)
        self._stride = q.max() + padding + 1
        self.indices = r * self._stride + q
        self.cells = np.full((r.max() + padding + 1) * self._stride, -1)
        self.cells[self.indices[lattice.inside]] = np.flatnonzero(lattice.inside)
        self.window = self.get_offsets(np.arange(7**layers))

    def get_offsets(self, addresses: NDArray[Any]) -> NDArray[np.int64]:
        q, r = decode(addresses)
        return np.asarray(r * self._stride + q)

    def embed_values(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values[..., self.cells] * (self.cells >= 0))


def window_moments(
    values: NDArray[Any], lattice: Lattice, *, layers: int = WINDOW_LAYERS
) -> NDArray[np.float64]:
    """Return (layers, cells): the sums of ``values`` (cells,) over windows of 7, 49, ... cells.

    Each level is divided by its maximum. Cells outside the image count as 0.
    """
    grid = _PaddedGrid(lattice, layers)
    sums, levels = grid.embed_values(values).astype(float), []
    for layer in range(layers):
        # A window is seven windows of the level below.
        offsets = grid.get_offsets(np.arange(7) * 7**layer)
        sums = np.sum([np.roll(sums, -offset) for offset in offsets], 0)
        level = sums[grid.indices]
        levels.append(level / (level.max() or 1))
    return np.stack(levels)


def window_cells(cell: int, lattice: Lattice, *, layers: int = WINDOW_LAYERS) -> NDArray[np.intp]:
    """Return the cells inside the image that a window centred on ``cell`` covers."""
    grid = _PaddedGrid(lattice, layers)
    cells = grid.cells[grid.indices[cell] + grid.window]
    return np.asarray(cells[cells >= 0])


def scan_path(
    lines: NDArray[np.bool_],
    lattice: Lattice,
    *,
    layers: int = WINDOW_LAYERS,
    random_state: int = 0,
) -> NDArray[np.intp]:
    """Return the centres, in order, of attention windows that cover the skeleton ``lines``.

    The window starts at the image centre. It moves in six directions, by its width or that of any
    smaller aggregate. Among the longest moves that reach uncovered skeleton cells, it takes the one
    that reaches the most, weighted up to twice along the current window's dominant orientation.
    If there is no such move, it jumps to a random uncovered cell.
    """
    grid = _PaddedGrid(lattice, layers)
    lines = lines & lattice.inside
    votes = grid.embed_values(orientation_votes(lines, lattice))
    uncovered = grid.embed_values(lines)
    moves = np.outer(7 ** np.arange(layers, 0, -1), range(1, 7))
    q, r = decode(moves)
    agreement = (1 + np.abs(np.cos(np.angle(q + r * OMEGA) - ORIENTATIONS[:, None, None]))) / 2
    offsets = grid.get_offsets(moves)
    jump_targets = grid.indices[lines].tolist()
    random.Random(random_state).shuffle(jump_targets)
    uncovered_targets = (position for position in jump_targets if uncovered[position])

    centre = lattice.nearest(np.array(lattice.width / 2), np.array(lattice.height / 2))
    position: Any = grid.indices[centre]
    path = []
    while position is not None:
        path.append(position)
        uncovered[position + grid.window] = False
        window_votes = votes[:, position + grid.window].sum(axis=1)
        targets = position + offsets
        gains = uncovered.take(targets[..., None] + grid.window, mode="clip").sum(axis=2)
        scores = gains * (grid.cells.take(targets, mode="clip") >= 0)
        if window_votes.any():
            scores = scores * agreement[window_votes.argmax()]
        if scores.any():
            level = scores.any(axis=1).argmax()
            position = targets[level, scores[level].argmax()]
        else:
            position = next(uncovered_targets, None)
    return grid.cells[path]
