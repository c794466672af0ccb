"""Mass functions, combination rules and Appriou's fusion, checked against dictionaries of sets."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from hexsym.belief import (
    Masses,
    TotalConflictError,
    combine_supports,
    confusion_rates,
    conjunctive,
    dempster,
    fuse,
    subsets,
)
from hexsym.runtime.errors import BadInputError


def make_vacuous(class_count):
    return Masses(np.ones((1, class_count)), [1.0])


def convert_to_dict(masses, row=0):
    mass_by_set = defaultdict(float)
    for members, value in zip(masses.focal_sets, masses.values[row], strict=True):
        mass_by_set[frozenset(np.flatnonzero(members).tolist())] += value
    return mass_by_set


def convert_from_dict(mass_by_set, class_count):
    return Masses(
        [[k in group for k in range(class_count)] for group in mass_by_set],
        list(mass_by_set.values()),
    )


def combine_by_brute_force(first, second):
    mass_by_set = defaultdict(float)
    for (a, x), (b, y) in itertools.product(first.items(), second.items()):
        mass_by_set[a & b] += x * y
    return mass_by_set


def assert_masses_equal(first, second):
    for group in {*first, *second}:
        assert first[group] == pytest.approx(second[group], abs=1e-9)


@st.composite
def draw_sources(draw, count):
    """Batches of three mass functions on one frame. Sets may repeat, and ∅ may be among them."""
    class_count = draw(st.sampled_from([1, 2, 3, 5, 11]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batches = []
    for _ in range(count):
        sets = rng.random((draw(st.integers(1, 12)), class_count)) < draw(st.floats(0.3, 1))
        values = rng.dirichlet(np.full(len(sets), 0.5), 3)
        batches.append(Masses(sets, values))
    return batches


@given(draw_sources(2))
def test_conjunctive_rule_equals_brute_force(pair):
    combined = conjunctive(*pair)
    assert (combined.values >= 0).all()
    assert_allclose(combined.values.sum(axis=1), 1)
    assert_masses_equal(
        convert_to_dict(combined, 2),
        combine_by_brute_force(*(convert_to_dict(source, 2) for source in pair)),
    )


@given(draw_sources(3))
def test_combination_is_commutative_and_associative_with_identity(sources):
    a, b, c = sources
    assert_masses_equal(convert_to_dict(conjunctive(a, b)), convert_to_dict(conjunctive(b, a)))
    assert_masses_equal(
        convert_to_dict(conjunctive(a, b, c)), convert_to_dict(conjunctive(a, conjunctive(b, c)))
    )
    ignorance = make_vacuous(a.focal_sets.shape[1])
    assert_masses_equal(convert_to_dict(conjunctive(ignorance, a), 1), convert_to_dict(a, 1))
    assume(conjunctive(a, b, c).conflict().max() < 0.999)
    assert_masses_equal(
        convert_to_dict(dempster(a, b, c)), convert_to_dict(dempster(c, dempster(b, a)))
    )
    assert_masses_equal(
        convert_to_dict(dempster(a, b, c)), convert_to_dict(conjunctive(a, b, c).normalise())
    )


@given(draw_sources(1))
def test_measures_follow_their_definitions_and_are_ordered(sources):
    (masses,) = sources
    assume(masses.conflict().max() < 0.999)
    mass_by_set, query_sets = convert_to_dict(masses), masses.focal_sets[::-1]
    groups = [frozenset(np.flatnonzero(row).tolist()) for row in query_sets]
    belief = [sum(m for b, m in mass_by_set.items() if b and b <= a) for a in groups]
    assert_allclose(masses.belief(query_sets)[0], belief)
    plausibility = [sum(m for b, m in mass_by_set.items() if b & a) for a in groups]
    assert_allclose(masses.plausibility(query_sets)[0], plausibility)
    assert_allclose(masses.mass(query_sets)[0], [mass_by_set[a] for a in groups])
    normalised = masses.normalise()
    assert (normalised.belief() <= masses.pignistic() + 1e-12).all()
    assert (masses.pignistic() <= normalised.plausibility() + 1e-12).all()
    assert_allclose(masses.pignistic().sum(axis=1), 1)
    evidence = masses.evidence()
    assert_allclose(evidence.belief, normalised.belief())
    assert_allclose(evidence.plausibility, normalised.plausibility())
    assert evidence.undominated()[np.arange(3), evidence.most_probable()].all()


@given(draw_sources(1), st.floats(0, 1))
def test_discounting_moves_mass_to_the_frame(sources, reliability):
    (masses,) = sources
    expected = defaultdict(float, {a: m * reliability for a, m in convert_to_dict(masses).items()})
    expected[frozenset(range(masses.focal_sets.shape[1]))] += 1 - reliability
    assert_masses_equal(convert_to_dict(masses.discount(reliability)), expected)


def test_plausibility_and_pignistic_probability_can_decide_differently():
    evidence = Masses([[1, 0, 0], [0, 1, 1]], [0.4, 0.6]).evidence()
    assert (evidence.most_probable()[0], evidence.most_plausible()[0]) == (0, 1)


def test_large_frame_does_not_enumerate_power_set():
    values = np.random.default_rng(0).dirichlet(np.ones(301), (2, 4))
    first, second = (Masses.from_singletons(source[:, :300]) for source in values)
    combined = conjunctive(first, second)
    assert len(combined.focal_sets) == 302
    assert_masses_equal(
        convert_to_dict(combined, 3),
        combine_by_brute_force(convert_to_dict(first, 3), convert_to_dict(second, 3)),
    )
    assert_masses_equal(
        convert_to_dict(conjunctive(make_vacuous(300), first), 2), convert_to_dict(first, 2)
    )
    with pytest.raises(BadInputError, match="smaller sets"):
        subsets(300)


def test_total_conflict_raises_and_near_total_conflict_is_exact():
    first, second = Masses.from_singletons([1, 0]), Masses.from_singletons([0, 1])
    with pytest.raises(TotalConflictError):
        dempster(first, second)
    with pytest.raises(TotalConflictError):
        conjunctive(first, second).pignistic()
    left, right = Masses(np.eye(3), [1, 0, 1e-30]), Masses(np.eye(3), [0, 1, 1e-30])
    assert_allclose(dempster(left, right).belief(), [[0, 0, 1]])


@pytest.mark.parametrize("values", [[0.5, 0.6], [1.5, -0.5], [np.nan, 1], [1.0]])
def test_invalid_masses_are_rejected(values):
    with pytest.raises(BadInputError):
        Masses(np.eye(2), values)


def test_sources_must_have_equal_class_and_object_counts():
    with pytest.raises(BadInputError, match="frames"):
        conjunctive(make_vacuous(2), make_vacuous(3))
    with pytest.raises(BadInputError, match="objects"):
        conjunctive(*(Masses.from_singletons(np.zeros((n, 2))) for n in (2, 3)))


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 10]), st.integers(1, 6))
def test_combine_supports_equals_dempster(seed, class_count, count):
    rng = np.random.default_rng(seed)
    sets = rng.random((5, class_count)) < 0.6
    chosen, strengths = rng.integers(5, size=(3, count)), rng.random((3, count))
    sources = [
        Masses([sets[index], np.ones(class_count)], [strength, 1 - strength])
        for index, strength in zip(chosen[1], strengths[1], strict=True)
    ]
    assert_masses_equal(
        convert_to_dict(combine_supports(sets, chosen, strengths), 1),
        convert_to_dict(dempster(*sources)),
    )


def fuse_by_brute_force(rates, prediction, overlap, reliability):
    frame, alpha = frozenset(range(len(rates))), rates[:, prediction].max()
    parts = [convert_to_dict(Masses.from_singletons(overlap).discount(reliability))]
    for k, odds in enumerate(rates[:, prediction] / rates.max()):
        part = defaultdict(float, {frame: 1 - alpha})
        part[frozenset([k])] += alpha * odds / (1 + odds)
        part[frame - {k}] += alpha / (1 + odds)
        parts.append(part)
    return convert_from_dict(functools.reduce(combine_by_brute_force, parts), len(rates))


@given(st.integers(0, 2**32), st.integers(1, 6), st.floats(0, 0.999), st.booleans())
def test_fusion_equals_brute_force(seed, class_count, reliability, empty_cluster):
    rng = np.random.default_rng(seed)
    rates = confusion_rates(*rng.integers(class_count, size=(2, 2 * class_count)), class_count)
    overlap = rng.dirichlet(np.ones(class_count), class_count) * (not empty_cluster)
    actual = fuse(rates, np.arange(class_count), overlap, np.full(class_count, reliability))
    for prediction in range(class_count):
        expected = fuse_by_brute_force(
            rates, prediction, overlap[prediction], reliability
        ).evidence()
        for name, values in vars(expected).items():
            assert_allclose(getattr(actual, name)[prediction], values[0], atol=1e-9)


def test_fusion_matches_worked_example():
    rates, overlap = np.array([[0.8, 0.2], [0.4, 0.6]]), np.array([[0.25, 0.75]] * 2)
    actual = fuse(rates, np.array([0, 0]), overlap, np.array([0, 0.5]))
    assert_allclose(actual.conflict, [0.32, 0.5])
    assert_allclose(actual.belief * (1 - actual.conflict[:, None]), [[0.4, 0.24], [0.255, 0.225]])
    assert_allclose(actual.pignistic[1], [0.53, 0.47])


def test_fusion_in_total_conflict_returns_classifier_prediction():
    actual = fuse(np.eye(2), np.array([1]), np.array([[1.0, 0.0]]), np.array([1.0]))
    assert (actual.conflict[0], actual.most_probable()[0], actual.belief.max()) == (1, 1, 0)
