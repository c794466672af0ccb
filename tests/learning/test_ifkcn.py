import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.base import clone

from hexsym.learning import IFKCN, Intervals
from hexsym.runtime import BadInputError

THREE_INTERVALS = Intervals([[0], [1], [4]], [[2], [3], [6]])
ADAPTIVE_MODES = [None, "cluster", "shared"]


def make_blobs(row_count=60):
    rng = np.random.default_rng(0)
    lower = rng.normal(size=(row_count, 3)) * [1, 0.2, 3] + 6 * rng.integers(3, size=(row_count, 1))
    return Intervals(lower, lower + rng.random((row_count, 3)))


def make_single_step_network(m, **options):
    """Return an IFKCN that runs exactly one iteration, with the fuzzifier ``m``."""
    return IFKCN(m0=2 * m - 1, max_iter=2, tol=np.inf, **options)


def fit_reference(data, prototypes, m0, iteration_count, adaptive=None, numerator=1):
    data, weights = np.asarray(data), np.ones(prototypes.shape[:2])
    for t in range(1, iteration_count + 1):
        m = m0 - t * (m0 - 1) / iteration_count
        distances = (np.square(data - prototypes[:, None]).sum(axis=3) * weights[:, None]).sum(
            axis=2
        )
        affinities = (
            distances == distances.min(axis=0)
            if t == iteration_count
            else distances ** (-numerator / (m - 1))
        )
        rates = (affinities / affinities.sum(axis=0)) ** m
        prototypes = np.einsum("ik,kjb->ijb", rates / rates.sum(axis=1, keepdims=True), data)
        if adaptive:
            dispersions = np.einsum("ik,ikjb->ij", rates, np.square(data - prototypes[:, None]))
            dispersions[:] = dispersions.sum(axis=0) if adaptive == "shared" else dispersions
            weights = np.exp(np.log(dispersions).mean(axis=1, keepdims=True)) / dispersions
    return prototypes, weights


def test_one_iteration_matches_worked_example():
    updated = (
        make_single_step_network(2, n_clusters=2, init=THREE_INTERVALS[[0, 2]])
        .fit(THREE_INTERVALS)
        .prototypes_
    )
    np.testing.assert_allclose(updated.lower[:, 0], [81 / 181, 401 / 101])
    np.testing.assert_allclose(updated.upper, updated.lower + 2)
    for printed, middle in [(False, [9 / 10, 1 / 10]), (True, [81 / 82, 1 / 82])]:
        network = IFKCN(n_clusters=2, init=THREE_INTERVALS[[0, 2]], printed_exponent=printed).fit(
            THREE_INTERVALS[[0, 2]]
        )
        np.testing.assert_allclose(network.memberships(THREE_INTERVALS), [[1, 0], middle, [0, 1]])


@pytest.mark.parametrize("adaptive", ADAPTIVE_MODES)
@pytest.mark.parametrize("printed", [False, True])
def test_fit_equals_reference(adaptive, printed):
    data = make_blobs()
    initial = np.asarray(data[:3]) + 0.1
    options = {"adaptive": adaptive, "printed_exponent": printed}
    network = IFKCN(n_clusters=3, m0=3, max_iter=6, tol=0, init=initial, **options).fit(data)
    prototypes, weights = fit_reference(data, initial, 3, 6, adaptive, 1 + printed)
    np.testing.assert_allclose(network.prototypes_, prototypes, atol=1e-9)
    if adaptive:
        np.testing.assert_allclose(network.weights_, weights)


@pytest.mark.filterwarnings("error")
@given(
    arrays(float, (12, 3, 2), elements=st.integers(-9, 9)),
    st.floats(1, 4),
    st.sampled_from(ADAPTIVE_MODES),
)
def test_membership_prototype_and_weight_invariants(bounds, m0, adaptive):
    data = Intervals(np.min(bounds, axis=2), np.max(bounds, axis=2))
    clusters = min(len(np.unique(data.table, axis=0)), 3)
    network = IFKCN(n_clusters=clusters, m0=m0, max_iter=8, adaptive=adaptive).fit(data)
    np.testing.assert_allclose(network.memberships(data).sum(axis=1), 1)
    assert (network.prototypes_.table >= data.table.min(axis=0) - 1e-9).all()
    assert (network.prototypes_.table <= data.table.max(axis=0) + 1e-9).all()
    if adaptive:
        varying = np.ptp(np.asarray(data), axis=0).any(axis=1)
        np.testing.assert_allclose(network.weights_[:, varying].prod(axis=1), 1)
        assert not network.weights_[:, ~varying].any()


def test_cost_decreases_at_fixed_fuzzifier():
    data, initial, costs = make_blobs(), None, []
    for _ in range(8):
        network = make_single_step_network(1.7, n_clusters=4, init=initial).fit(data)
        initial = network.prototypes_
        np.testing.assert_allclose(costs[-1:], network.costs_[: len(costs)])
        costs.append((network.memberships(data, 1.7) ** 1.7 * network.transform(data)).sum())
    assert (np.diff(costs) < 0).all()


@given(st.sets(st.integers(0, 60), max_size=6), st.sampled_from(ADAPTIVE_MODES), st.integers(0, 99))
def test_fit_chunks_equals_fit(cuts, adaptive, seed):
    data = np.asarray(make_blobs(30))[np.arange(60) % 30]
    network = IFKCN(n_clusters=3, max_iter=10, adaptive=adaptive, random_state=seed)
    chunked = clone(network).fit_chunks(np.split(data, sorted(cuts)))
    np.testing.assert_allclose(chunked.prototypes_, network.fit(data).prototypes_, atol=1e-9)
    assert chunked.n_iter_ == network.n_iter_


def test_labels_are_invariant_to_scale_and_shift():
    data, network = np.asarray(make_blobs()), IFKCN(n_clusters=3)
    labels, iteration_count = network.fit_predict(data), network.n_iter_
    for transformed in (data * 1e-8, data + 1e8):
        assert np.array_equal(network.fit_predict(transformed), labels)
        assert network.n_iter_ == iteration_count < 100


def test_empty_cluster_is_unchanged_and_ties_split_membership():
    network = IFKCN(n_clusters=3, m0=1, init=[[1], [1], [99]]).fit([[0], [1], [2]])
    np.testing.assert_allclose(network.prototypes_.lower[:, 0], [1, 1, 99])
    for m in (1, 2):
        np.testing.assert_allclose(network.memberships([[1]], m), [[0.5, 0.5, 0]])
    assert network.best_matching_units([[1], [90]]).tolist() == [[0, 1, 2], [2, 0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 3}, "3 clusters need as many distinct rows, got 2"),
        ({"n_clusters": 0}, "n_clusters"),
        ({"m0": 0.5}, "m0 >= 1"),
        ({"adaptive": True}, "'cluster' or 'shared'"),
        ({"n_clusters": 2, "init": [[0.0]]}, r"shape \(2, 1\)"),
    ],
)
def test_invalid_parameters_are_rejected(options, message):
    with pytest.raises(BadInputError, match=message):
        IFKCN(**options).fit([[0.0], [-0.0], [1.0], [1.0]])


def test_fit_chunks_rejects_iterator():
    with pytest.raises(BadInputError, match="iterator"):
        IFKCN(n_clusters=1).fit_chunks(iter([THREE_INTERVALS]))
