"""Operating points, confidence intervals and AUPRO, against direct computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from hexsym import BadInputError
from hexsym.inspection.evaluation import compute_aupro, compute_roc_curve, compute_score_histograms
from hexsym.inspection.operating_points import (
    compute_binomial_interval,
    find_operating_points,
    select_operating_point,
)

SCORES = st.lists(st.integers(1, 20), min_size=1, max_size=12).map(lambda x: np.sort(x) / 10)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (3, 40), (40, 40), (900, 20_000)])
def test_interval_matches_scipy(count, total):
    expected = binomtest(count, total).proportion_ci()
    assert compute_binomial_interval(count, total) == pytest.approx(expected, abs=1e-6)


@given(SCORES, SCORES, st.sampled_from([0.5, 0.9, 1]), st.sampled_from([0.2, 1, 10]))
def test_selected_point_is_optimal_among_all_thresholds(normal, anomalous, recall, cost_ratio):
    def count_errors(threshold):
        return (anomalous <= threshold).sum(), (normal > threshold).sum()

    points = find_operating_points(normal, anomalous)
    assert all(count_errors(p.threshold) == (p.miss_count, p.false_alarm_count) for p in points)
    errors = np.array([count_errors(threshold) for threshold in np.arange(0.05, 2.1, 0.1)])
    cheapest = select_operating_point(points, None, cost_ratio)
    assert np.dot(count_errors(cheapest.threshold), [cost_ratio, 1]) == pytest.approx(
        (errors @ [cost_ratio, 1]).min()
    )
    point = select_operating_point(points, recall, None)
    is_sufficient = 1 - errors[:, 0] / len(anomalous) >= recall
    assert 1 - point.miss_count / len(anomalous) >= recall
    assert point.false_alarm_count == errors[is_sufficient, 1].min()


def test_camera_fault_is_rejected_at_every_threshold():
    points = find_operating_points(np.array([0.5, np.inf]), np.array([2, np.inf]))
    assert [(point.miss_count, point.false_alarm_count) for point in points] == [(0, 1)]


def test_unreachable_recall_or_missing_class_raises():
    with pytest.raises(BadInputError, match=r"the best is 0\.500"):
        select_operating_point(find_operating_points(np.ones(1), np.array([-1, 2])), 1, None)
    with pytest.raises(BadInputError, match="both"):
        select_operating_point(find_operating_points(np.ones(0), np.ones(1)), 1, None)


def test_aupro_weights_regions_equally():
    coverage, scores = np.zeros((2, 20, 20), np.float32)
    coverage[:8, :8] = coverage[15, 15] = 1
    scores[:8, :8], scores[15, 15] = 2, -1
    histograms = compute_score_histograms(scores, coverage)
    assert compute_aupro(compute_roc_curve(histograms[::2])) == pytest.approx(0.5)
    constant = compute_score_histograms(0 * scores, coverage)
    assert compute_aupro(compute_roc_curve(constant[::2])) == pytest.approx(0.15)
