"""k-means against scikit-learn, and on degenerate points."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from hexsym.learning.distances import compute_squared_distances
from hexsym.learning.kmeans import fit_kmeans, fit_kmeans_batch


def test_distances_equal_the_sum_of_squared_differences():
    first, second = np.random.default_rng(0).normal(size=(2, 9, 4))
    expected = np.square(first[:, None] - second).sum(axis=2)
    assert_allclose(compute_squared_distances(first, second), expected)


@pytest.mark.parametrize(
    ("shape", "count"), [((300, 3), 6), ((1500, 100), 100)], ids=["one chunk", "several"]
)
def test_result_equals_sklearn_for_equal_init(shape, count):
    points = np.random.default_rng(0).normal(size=shape)
    result = fit_kmeans(points, points[:count], tol=0)
    expected = KMeans(count, init=points[:count], n_init=1, tol=0).fit(points)
    assert_allclose(result.centres, expected.cluster_centers_)
    assert_array_equal(result.labels, expected.labels_)
    assert result.inertia == pytest.approx(expected.inertia_)


def test_float32_clusters_far_from_origin_are_recovered():
    true_labels = np.arange(200) % 8
    noise = np.random.default_rng(0).normal(size=(200, 8))
    result = fit_kmeans((1e6 + 30 * np.eye(8)[true_labels] + noise).astype(np.float32), 8)
    assert result.centres.dtype == np.float32
    assert len(set(zip(true_labels, result.labels, strict=True))) == len(set(result.labels)) == 8


@given(arrays(np.float32, (6, 2), elements=st.sampled_from([0, 0.125, 3])), st.integers(1, 8))
def test_centre_count_is_capped_by_distinct_points(points, count):
    assert len(fit_kmeans(points, count).centres) == min(count, len(np.unique(points, axis=0)))


@given(st.integers(0, 999), st.lists(st.integers(1, 60), min_size=1, max_size=5))
def test_batched_labels_equal_individual_labels(seed, distinct):
    rng = np.random.default_rng(seed)
    tables = [rng.normal(size=(count, 3))[rng.integers(count, size=60)] for count in distinct]
    _, labels = fit_kmeans_batch(np.array(tables), 5, max_iter=6, tol=0.05)
    assert_array_equal(
        labels, [fit_kmeans(table, 5, max_iter=6, tol=0.05).labels for table in tables]
    )
