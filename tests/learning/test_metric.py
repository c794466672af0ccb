import numpy as np
import pytest

from hexsym.learning.metric import compute_principal_axes, learn_metric

RNG = np.random.default_rng(0)
CLASSES = np.repeat([0, 1, 2], 20)
ROWS = RNG.normal(size=(60, 5)) @ RNG.normal(size=(5, 5)) + RNG.normal(size=(3, 5))[CLASSES]


@pytest.mark.parametrize("shape", [(20, 6), (6, 20)])
def test_principal_axes_agree_with_the_svd(shape):
    rows = np.random.default_rng(1).normal(size=shape)
    _, lengths, expected = np.linalg.svd(rows)
    values, axes = compute_principal_axes(rows, 4)
    np.testing.assert_allclose(values, lengths[:4] ** 2)
    np.testing.assert_allclose(np.abs(expected[:4] @ axes), np.eye(4), atol=1e-6)


@pytest.mark.parametrize("rank", [2, 700])
def test_subspace_iteration_equals_full_decomposition(rank):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(750, rank)) / np.arange(1, rank + 1) @ rng.normal(size=(rank, 700))
    expected_values, expected = np.linalg.eigh(rows.T @ rows)
    values, axes = compute_principal_axes(rows, 48)
    count = min(rank, 48)
    np.testing.assert_allclose(values, expected_values[::-1][:count], rtol=1e-6)
    np.testing.assert_allclose(np.abs(expected.T[::-1][:count] @ axes), np.eye(count), atol=1e-3)


def test_metric_equals_mahalanobis_distance_of_shrunk_covariance():
    metric = learn_metric(ROWS, CLASSES)
    standard = metric.standardise(ROWS)
    residuals = np.vstack([part - part.mean(axis=0) for part in np.split(standard, 3)])
    shrunk = np.eye(5) + 0.15 / 0.85 * residuals.T @ residuals / 60
    points = metric.transform(ROWS)
    expected = standard @ np.linalg.solve(shrunk, standard.T)
    np.testing.assert_allclose(points @ points.T, expected, atol=1e-3)


def test_metric_is_scale_invariant_and_accepts_constant_columns():
    def compute_gram_matrix(rows):
        points = learn_metric(rows, CLASSES).transform(rows)
        return points @ points.T

    np.testing.assert_allclose(
        compute_gram_matrix(ROWS * [1e-6, 1, 5, 1e6, -1] + 3), compute_gram_matrix(ROWS), atol=1e-3
    )
    assert np.isfinite(compute_gram_matrix(np.hstack([ROWS, np.full((60, 1), 0.1)]))).all()


def test_sample_weight_equals_row_repetition():
    repeated_indices = np.r_[0:60, 0:10]
    weighted = learn_metric(ROWS, CLASSES, weights=np.bincount(repeated_indices))
    np.testing.assert_allclose(
        weighted.scale, learn_metric(ROWS[repeated_indices], CLASSES[repeated_indices]).scale
    )
