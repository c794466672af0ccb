import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexsym.hexagonal.addresses import (
    BASE,
    OMEGA,
    add,
    decode,
    encode,
    multiply,
    round_to_axial,
    subtract,
)
from hexsym.runtime.errors import BadInputError

addresses = st.integers(0, 7**5 - 1)


def compute_position(address):
    """Sum each digit's vector times its power of the base."""
    digits = map(int, reversed(np.base_repr(int(address), 7)))
    return sum(OMEGA ** (d - 1) * BASE**layer for layer, d in enumerate(digits) if d)


@pytest.mark.parametrize(
    ("operation", "one", "other", "answer"),
    [
        (add, "1", "1", "63"),
        (add, "1", "2", "15"),
        (add, "1", "4", "0"),
        (add, "26", "15", "13"),
        (multiply, "26", "15", "24"),
        (multiply, "2", "15", "26"),
    ],
)
def test_arithmetic_matches_worked_examples(operation, one, other, answer):
    assert operation(int(one, 7), int(other, 7)) == int(answer, 7)


def test_decode_matches_definition_and_encode_inverts_it():
    cells = np.arange(7**4)
    q, r = decode(cells)
    assert np.allclose(q + r * OMEGA, [compute_position(cell) for cell in cells])
    assert (encode(q, r) == cells).all()


@given(addresses, addresses)
def test_arithmetic_matches_complex_arithmetic(a, b):
    assert compute_position(add(a, b)) == pytest.approx(
        compute_position(a) + compute_position(b), abs=1e-6
    )
    assert compute_position(subtract(a, b)) == pytest.approx(
        compute_position(a) - compute_position(b), abs=1e-6
    )
    assert compute_position(multiply(a, b)) == pytest.approx(
        compute_position(a) * compute_position(b), abs=1e-6
    )


@given(addresses, addresses, addresses, st.sampled_from([None, 5]))
def test_ring_laws_hold_with_and_without_wrapping(a, b, c, layers):
    for operation in (add, multiply):
        assert operation(a, b, layers) == operation(b, a, layers)
        left = operation(operation(a, b, layers), c, layers)
        assert left == operation(a, operation(b, c, layers), layers)
    distributed = add(multiply(a, b, layers), multiply(a, c, layers), layers)
    assert multiply(a, add(b, c, layers), layers) == distributed
    assert add(a, 0, layers) == multiply(a, 1, layers) == a


def test_rotation_permutes_aggregate():
    assert sorted(multiply(np.arange(343), 2)) == list(range(343))


@given(st.complex_numbers(max_magnitude=6))
def test_rounding_finds_the_nearest_cell(point):
    q, r = round_to_axial(np.array(point))
    all_q, all_r = decode(np.arange(343))
    assert abs(q + r * OMEGA - point) <= np.abs(all_q + all_r * OMEGA - point).min() + 1e-9


def test_out_of_range_addresses_are_rejected():
    with pytest.raises(BadInputError, match="non-negative"):
        decode(-1)
    with pytest.raises(BadInputError, match="at most 22 digits"):
        encode(10**12, 0)
