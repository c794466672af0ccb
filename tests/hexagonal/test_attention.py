import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexsym.hexagonal import (
    aggregate_lattice,
    components,
    find_edges,
    gradient,
    hexagonal_lattice,
    orientation_votes,
    pseudo_hexagonal_lattice,
    scan_path,
    skeleton,
    square_lattice,
    window_cells,
    window_moments,
)
from hexsym.hexagonal.addresses import add
from hexsym.runtime.errors import BadInputError

ROWS, AGGREGATE = hexagonal_lattice(30, 36), aggregate_lattice(30, 36, 4)
seeds, densities = st.integers(0, 10**6), st.floats(0.02, 0.9)


def generate_random_mask(lattice, seed, density):
    return np.random.default_rng(seed).random(len(lattice)) < density


def get_interior_mask(lattice):
    return (lattice.neighbours != np.arange(len(lattice))).all(axis=0)


@pytest.mark.parametrize(
    "lattice", [ROWS, AGGREGATE, square_lattice(9, 9), pseudo_hexagonal_lattice(12, 12)]
)
def test_gradient_of_ramp_is_exact(lattice):
    gradients = gradient(lattice.positions @ [2, -3] / lattice.spacing, lattice)
    assert np.allclose(gradients[get_interior_mask(lattice)], 2 + 3j)


def test_find_edges_detects_step_and_ignores_constant_image():
    x = ROWS.positions[:, 0]
    edges = find_edges(np.where(x > 18, 200, 10).astype(np.uint8), ROWS)
    assert edges.sum() >= ROWS.rows
    assert np.abs(x[edges] - 18).max() <= ROWS.spacing
    assert not find_edges(AGGREGATE.sample(np.full((3, 30, 36), 0.7)), AGGREGATE).any()


@given(seeds, densities)
def test_skeleton_preserves_topology_and_is_idempotent(seed, density):
    marked = generate_random_mask(ROWS, seed, density) & get_interior_mask(ROWS)
    lines = skeleton(marked, ROWS)
    assert not (lines & ~marked).any()
    assert (skeleton(lines, ROWS) == lines).all()
    before, after = components(marked, ROWS), components(lines, ROWS)
    assert len(set(before[marked])) == len(set(after[lines]))
    assert len(set(before[~marked])) == len(set(after[~lines]))


def test_skeleton_of_annulus_is_closed_curve():
    radii = np.hypot(*(ROWS.positions - (18, 15)).T)
    lines = skeleton((radii > 6) & (radii < 13), ROWS)
    assert np.abs(radii[lines] - 9.5).max() < 1.5
    assert (lines[ROWS.neighbours[:, lines]].sum(axis=0) == 2).all()


@pytest.mark.parametrize("orientation", range(6))
def test_orientation_votes_match_line_direction(orientation):
    points = np.linspace(-10, 10, 200) * np.exp(1j * np.radians(30 * orientation)) + 0.05 + 0.1j
    lines = np.zeros(len(AGGREGATE), bool)
    lines[AGGREGATE.nearest(18 + points.real, 15 - points.imag)] = True
    votes = orientation_votes(lines, AGGREGATE).sum(axis=1)
    assert votes[orientation] == votes.sum() == lines.sum() - 2


def test_full_neighbourhood_matches_nine_templates():
    votes = orientation_votes(np.ones(7, bool), aggregate_lattice(9, 9, 1))
    assert votes[:, 0].tolist() == [1, 2, 1, 2, 1, 2]


def test_window_moments_sum_over_added_addresses():
    values = generate_random_mask(AGGREGATE, 0, 0.3)
    padded = np.pad(values & AGGREGATE.inside, (0, 7**6))
    for layers, moments in enumerate(window_moments(values, AGGREGATE, layers=2), 1):
        sums = padded[add(np.arange(7**4)[:, None], np.arange(7**layers))].sum(axis=1)
        assert np.allclose(moments, sums / sums.max())
    assert not window_moments(np.zeros(len(ROWS)), ROWS).any()


@given(seeds, densities, st.sampled_from([ROWS, AGGREGATE]), st.sampled_from([2, 3]))
def test_scan_path_covers_skeleton_without_redundant_moves(seed, density, lattice, layers):
    uncovered = generate_random_mask(lattice, seed, density / 10) & lattice.inside
    path = scan_path(uncovered, lattice, layers=layers)
    assert lattice.inside[path].all()
    for step, cell in enumerate(path):
        window = window_cells(cell, lattice, layers=layers)
        assert step == 0 or uncovered[window].any()
        uncovered[window] = False
    assert not uncovered.any()


def test_scan_path_of_empty_skeleton_is_centre():
    assert scan_path(np.zeros(len(AGGREGATE), bool), AGGREGATE).tolist() == [0]


def test_scan_path_prefers_dominant_orientation():
    lattice = hexagonal_lattice(60, 60)
    x, y = (lattice.positions - lattice.positions[scan_path(~lattice.inside, lattice)[0]]).T
    # Two equal blobs lie one move away. The line's orientation must break the tie.
    moves = (1 + 2 * lattice.directions[1]) ** 2 * lattice.directions[[2, 4]] * lattice.spacing
    blobs = (np.abs((x - 1j * y)[:, None] - moves) < 1.2).any(axis=1)
    for direction, move in zip(lattice.directions[[0, 2]], moves, strict=True):
        rotated = (x - 1j * y) / direction
        line = (np.abs(rotated.imag) < 0.1) & (np.abs(rotated.real) < 2.5)
        second = scan_path(blobs | line, lattice, layers=2)[1]
        assert x[second] - 1j * y[second] == pytest.approx(move)


@pytest.mark.parametrize("step", [skeleton, orientation_votes, scan_path])
def test_hexagon_only_functions_reject_square_lattice(step):
    with pytest.raises(BadInputError, match="regular hexagons"):
        step(np.zeros(16, bool), square_lattice(4, 4))
