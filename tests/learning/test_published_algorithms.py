"""With default parameters, the estimators run the published IFKCN and ECM, and not k-means.

Both are initialised by k-means, and on well-separated clusters all three give the same labels. So
these tests use overlapping clusters, and compare prototypes with literal versions of the equations.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans

from hexsym.learning import ECM, IFKCN, ClusterFusion, IFKCNClassifier, Intervals, cluster_table

LABELS = np.repeat([0, 1, 2], [60, 40, 20])
POINTS = np.random.default_rng(0).normal(np.array([[0, 0], [3, 0], [0, 3]])[LABELS])
INTERVALS = Intervals(POINTS, POINTS + np.random.default_rng(1).random(POINTS.shape))


def compute_distances(rows, centres):
    return np.square(rows[:, None] - centres).sum(axis=2)


def run_kmeans(rows, centres):
    return KMeans(len(centres), init=centres, n_init=1, tol=0).fit(rows).cluster_centers_


def run_ifkcn(rows, prototypes, m0, tolerance, max_iter=100):
    """Equations T4-T8 on rows [lower | upper]. Return the prototypes and the cost history."""
    costs = []
    for t in range(1, max_iter + 1):
        m = m0 - t * (m0 - 1) / max_iter
        distances = np.maximum(compute_distances(rows, prototypes), 1e-300)
        ratios = distances.min(axis=1, keepdims=True) / distances
        memberships = ratios ** (1 / (m - 1)) if m - 1 >= 1e-6 else ratios == 1
        rates = (memberships / memberships.sum(axis=1, keepdims=True)) ** m
        costs.append((rates * distances).sum())
        previous, prototypes = prototypes, rates.T @ rows / rates.sum(axis=0)[:, None]
        if np.square(prototypes - previous).sum() <= tolerance * rows.var(axis=0).sum():
            break
    return prototypes, costs


def run_ecm_iteration(rows, prototypes, alpha, beta, delta, max_set_size=3):
    """Equations R23-R30. Return the masses (rows, sets), ∅ first, and the next prototypes."""
    clusters = range(len(prototypes))
    groups = [g for n in range(max_set_size) for g in itertools.combinations(clusters, n + 1)]
    sets = np.array([[cluster in group for cluster in clusters] for group in groups], float)
    sizes = sets.sum(axis=1)
    distances = sizes**alpha * compute_distances(rows, sets @ prototypes / sizes[:, None])
    weights = np.insert(distances, 0, delta**2, axis=1) ** (-1 / (beta - 1))
    masses = weights / weights.sum(axis=1, keepdims=True)
    powered = masses[:, 1:] ** beta
    system = np.einsum("jl,jk,j,ij->lk", sets, sets, sizes ** (alpha - 2), powered)
    sums = np.einsum("jl,j,ij,id->ld", sets, sizes ** (alpha - 1), powered, rows)
    return masses, np.linalg.solve(system, sums)


def sort_rows(rows):
    return rows[rows[:, 0].argsort()]


@pytest.fixture
def initial_prototypes(monkeypatch):
    """The initial prototypes of each IFKCN fit, as [lower | upper]."""
    recorded, initialise = [], IFKCN._initialise

    def record_call(*args):
        result = initialise(*args)
        recorded.append(result[0].copy())
        return result

    monkeypatch.setattr(IFKCN, "_initialise", record_call)
    return recorded


@pytest.mark.parametrize("init", [None, "random"])
@pytest.mark.parametrize(
    "fit_network",
    [
        lambda init: IFKCN(n_clusters=3, init=init).fit(INTERVALS),
        lambda init: IFKCN(n_clusters=3, init=init).fit_chunks([INTERVALS[:50], INTERVALS[50:]]),
        lambda init: IFKCNClassifier(init=init).fit(INTERVALS, LABELS).network_,
    ],
    ids=["fit", "fit_chunks", "classifier"],
)
def test_default_ifkcn_follows_equations_at_every_iteration(fit_network, init, initial_prototypes):
    network = fit_network(init)
    (initial,) = initial_prototypes
    expected, expected_costs = run_ifkcn(INTERVALS.table, initial, m0=2, tolerance=1e-8)
    assert len(expected_costs) > 5
    assert_allclose(network.costs_, expected_costs)
    assert_allclose(network.prototypes_.table, expected, atol=1e-9)


def test_random_init_draws_distinct_training_rows(initial_prototypes):
    IFKCN(n_clusters=3, init="random").fit(INTERVALS[np.arange(30) % 3])
    assert_allclose(sort_rows(initial_prototypes[0]), sort_rows(INTERVALS.table[:3]))


def test_ifkcn_separates_intervals_with_equal_midpoints():
    radii = np.random.default_rng(0).normal(1 + 5 * (LABELS[:, None] > 0), 0.1)
    labels = IFKCN(n_clusters=2).fit_predict(Intervals(-radii, radii))
    assert np.array_equal(labels != labels[0], LABELS > 0)


def test_default_ecm_converges_to_fixed_point_of_equations():
    model = ECM(n_clusters=3).fit(POINTS)
    delta = 3 * np.sqrt(POINTS.var(axis=0).sum())
    masses, prototypes = run_ecm_iteration(POINTS, model.prototypes_, 1, 2, delta)
    assert_allclose(model.predict_masses(POINTS).values, masses, atol=1e-9)
    assert_allclose(model.prototypes_, prototypes, atol=0.003)
    assert np.abs(run_kmeans(POINTS, prototypes) - prototypes).max() > 0.3


@pytest.mark.parametrize(("cluster_count", "set_count"), [(8, 2**8), (9, 1 + 9 + 36 + 1)])
def test_ecm_limits_focal_sets_to_pairs_above_eight_clusters(cluster_count, set_count):
    model = ECM(n_clusters=cluster_count, n_init=1, max_iter=1).fit(POINTS)
    assert len(model.predict_masses(POINTS).focal_sets) == set_count


def test_fusion_prototypes_are_fixed_point_of_ecm():
    model = ClusterFusion().fit(POINTS, LABELS).clustering_
    rows = POINTS - POINTS.mean(axis=0)
    _, prototypes = run_ecm_iteration(rows, model.prototypes_, 1, 1.2, model.delta_)
    assert_allclose(model.prototypes_, prototypes, atol=0.02)
    assert np.abs(run_kmeans(rows, prototypes) - prototypes).max() > 0.2


def test_cluster_table_prototypes_are_fixed_point_of_ecm(monkeypatch):
    models, fit = [], ECM.fit
    monkeypatch.setattr(ECM, "fit", lambda self, rows: models.append(self) or fit(self, rows))
    grouping = cluster_table(POINTS, 3, standardise=False)
    (model,) = models
    parameters = model.alpha, model.beta, model.delta
    _, prototypes = run_ecm_iteration(POINTS, grouping.prototypes, *parameters, max_set_size=2)
    assert_allclose(grouping.prototypes, prototypes, atol=0.02)
    assert np.abs(run_kmeans(POINTS, prototypes) - prototypes).max() > 0.1
    assert grouping.between.any()


def test_cluster_table_prototypes_follow_ifkcn_equations(initial_prototypes):
    grouping = cluster_table(INTERVALS, 3, algorithm="ifkcn", standardise=False)
    expected, _ = run_ifkcn(INTERVALS.table, initial_prototypes[0], m0=1.3, tolerance=1e-5)
    assert_allclose(sort_rows(grouping.prototypes), sort_rows(expected), atol=1e-9)
    assert np.abs(run_kmeans(INTERVALS.table, expected) - expected).max() > 1e-3
