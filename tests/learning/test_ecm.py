"""Evidential c-means: a worked example, a reference implementation, and invariants."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

from hexsym.belief import subsets
from hexsym.learning.ecm import ECM, Objective, choose_clusters
from hexsym.learning.intervals import Intervals
from hexsym.runtime.errors import BadInputError

BLOBS, TRUE_LABELS = make_blobs(120, centers=[[0, 0], [9, 0], [0, 9], [9, 9]], random_state=0)

tables = arrays(
    np.float64,
    st.tuples(st.integers(1, 12), st.integers(1, 3)),
    elements=st.integers(-40, 40).map(lambda value: value / 10),
)
"""Tables with duplicate rows and constant columns, often with fewer rows than clusters."""


def test_one_iteration_matches_worked_example():
    rows, initial = np.array([[1.0], [3.0]]), np.array([[0.0], [4.0]])
    masses, _ = Objective(subsets(2), 1, 2, 10).compute_masses(rows, initial)
    assert_allclose(masses[:, 0], np.array([9, 900, 100, 450]) / 1459)
    model = ECM(n_clusters=2, delta=10, init=initial, max_iter=1).fit(rows)
    assert model.costs_[0] == pytest.approx(1800 / 1459)
    assert_allclose(model.prototypes_, [[42 / 41], [122 / 41]])


def run_reference_iteration(rows, prototypes, sets, alpha, beta, delta):
    sizes = sets.sum(axis=1)
    distances = np.array([[np.sum((x - prototypes[a].mean(0)) ** 2) for a in sets] for x in rows])
    weights = (sizes**alpha * distances) ** (-1 / (beta - 1))
    masses = weights / (delta ** (-2 / (beta - 1)) + weights.sum(axis=1, keepdims=True))
    cost = np.sum(sizes**alpha * masses**beta * distances)
    cost += delta**2 * np.sum((1 - masses.sum(axis=1)) ** beta)
    system = np.einsum("jl,jk,j,ij->lk", sets, sets, sizes ** (alpha - 2), masses**beta)
    sums = np.einsum("jl,j,ij,id->ld", sets, sizes ** (alpha - 1), masses**beta, rows)
    return np.linalg.solve(system, sums), cost


@pytest.mark.parametrize(("alpha", "beta", "largest"), [(1.0, 2, 4), (2.5, 1.3, 2), (0.0, 3, 1)])
def test_one_iteration_equals_reference(alpha, beta, largest):
    initial = BLOBS[:4] + 0.5
    model = ECM(
        n_clusters=4,
        alpha=alpha,
        beta=beta,
        delta=7,
        max_set_size=largest,
        init=initial,
        max_iter=1,
    ).fit(BLOBS)
    prototypes, cost = run_reference_iteration(
        BLOBS, initial, subsets(4, largest=largest)[1:], alpha, beta, 7
    )
    assert_allclose(model.prototypes_, prototypes)
    assert model.costs_[0] == pytest.approx(cost)


@given(tables, st.integers(1, 9), st.sampled_from([1.05, 2, 4]), st.sampled_from([0, 1, 3]))
def test_cost_is_non_increasing_and_masses_sum_to_one(rows, clusters, beta, alpha):
    model = ECM(n_clusters=clusters, alpha=alpha, beta=beta, n_init=1, max_iter=20).fit(rows)
    assert len(model.prototypes_) == min(clusters, len(np.unique(rows, axis=0)))
    assert (np.diff(model.costs_) <= 1e-9 * (1 + model.costs_[0])).all()
    partition = model.predict_partition(rows)
    assert (partition.masses.values >= 0).all()
    assert_allclose(partition.masses.values.sum(axis=1), 1)
    assert (partition.lower <= partition.upper).all()
    assert 0 <= model.validity_ <= 1


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e7)])
def test_masses_are_invariant_to_scale_and_shift(scale, shift):
    transformed = BLOBS * scale + shift
    actual, expected = (
        ECM(n_clusters=4).fit(x).predict_masses(x).values for x in (transformed, BLOBS)
    )
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("beta", [1.01, 2])
def test_distant_row_is_outlier_with_nearest_cluster_label(beta):
    model = ECM(n_clusters=4, beta=beta).fit(BLOBS)
    assert model.predict_masses([[1e4, 1e4]]).conflict()[0] > 0.999
    assert model.predict([[1e4, 1e4]]) == model.predict([[9, 9]])


def test_singletons_with_large_delta_equal_fuzzy_c_means():
    options = {"max_set_size": 1, "include_frame": False, "delta": 1e12, "tol": 0}
    model = ECM(n_clusters=3, **options).fit(BLOBS)
    memberships = 1 / np.square(BLOBS[:, None] - model.prototypes_).sum(axis=2)
    memberships /= memberships.sum(axis=1, keepdims=True)
    assert_allclose(model.predict_masses(BLOBS).values[:, 1:], memberships)
    means = memberships.T**2 @ BLOBS / (memberships**2).sum(axis=0)[:, None]
    assert_allclose(model.prototypes_, means, atol=1e-2)


def test_zero_distances_and_singular_system():
    prototypes = np.array([[-1.0], [0.0], [1.0]])
    masses, _ = Objective(subsets(3), 1, 2, 10).compute_masses(np.zeros((1, 1)), prototypes)
    assert_allclose(masses[:, 0], np.array([0, 0, 6, 0, 0, 3, 0, 2]) / 11, atol=1e-12)
    model = ECM(n_clusters=2, init=[[0.0], [5.0]]).fit([[0.0], [0.0]])
    assert_allclose(model.prototypes_, [[0], [5]], atol=1e-12)


def test_validity_index_selects_blob_count():
    best, indices = choose_clusters(BLOBS, range(2, 7))
    assert best.n_clusters == 4 == min(indices, key=indices.get)
    assert len(set(zip(best.labels_, TRUE_LABELS, strict=True))) == 4


def test_validity_index_separates_heavy_tailed_and_high_dimensional_clusters():
    rng = np.random.default_rng(0)
    square = np.repeat([[0, 0], [0, 5], [5, 0], [5, 5]], 60, axis=0) + rng.standard_t(5, (240, 2))
    assert choose_clusters(square, range(2, 7), n_init=1)[0].n_clusters == 4
    simplex = rng.normal(np.repeat(np.eye(5, 8) * 7, 30, axis=0))
    assert choose_clusters(simplex, range(2, 7), n_init=1)[0].n_clusters == 5


def test_restarts_select_lowest_cost():
    costs = [ECM(n_clusters=6, n_init=1, random_state=n).fit(BLOBS).costs_[-1] for n in range(4)]
    del costs[1]  # That run uses the Ward initialisation.
    assert ECM(n_clusters=6, n_init=4).fit(BLOBS).costs_[-1] <= min(costs) < max(costs)


def test_memory_mapped_rows_give_equal_prototypes(tmp_path):
    options = {"beta": 2, "n_clusters": 4, "tol": 1e-12, "n_init": 1}
    expected = ECM(**options).fit(BLOBS).prototypes_
    # Columns of zeros change no distance, but force the table to be read in chunks.
    np.save(tmp_path / "rows.npy", np.pad(BLOBS, [(0, 0), (0, 10_000)]))
    actual = ECM(**options).fit(np.load(tmp_path / "rows.npy", mmap_mode="r")).prototypes_[:, :2]
    assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=1e-4)


def test_save_and_load_preserve_masses(tmp_path):
    intervals = Intervals(BLOBS, BLOBS + 1)
    model = ECM(n_clusters=4).fit(intervals)
    model.save(tmp_path / "centres.h5")
    restored = ECM.load(tmp_path / "centres.h5")
    assert_array_equal(
        restored.predict_masses(intervals).values, model.predict_masses(intervals).values
    )


@pytest.mark.parametrize(
    "options", [{"beta": 1}, {"delta": 0}, {"n_clusters": 0}, {"init": [[0, 0]]}, {"alpha": -1}]
)
def test_invalid_parameters_are_rejected(options):
    with pytest.raises(BadInputError):
        ECM(**options).fit(BLOBS)
