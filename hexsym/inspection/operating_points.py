"""Operating points: the errors at each threshold on a test set, and the choice among them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.errors import BadInputError

TABLE_HEADER = "threshold", "misses", "rate (95% CI)", "false alarms", "rate (95% CI)", ""
"""The columns of :meth:`OperatingPoint.format_cells`, and one for a label."""

_CONFIDENCE = 0.95
_MIN_THRESHOLD = 0.01
"""Scores are divided by the threshold, which must therefore be positive."""


def compute_binomial_interval(count: int, total: int) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) 95% confidence interval of the rate ``count / total``.

    >>> [round(bound, 4) for bound in compute_binomial_interval(0, 10)]
    [0.0, 0.3085]
    """
    return 1 - _find_upper_bound(total - count, total), _find_upper_bound(count, total)


def _find_upper_bound(count: int, total: int) -> float:
    if count == total:
        return 1.0
    counts = np.arange(count + 1)
    log_binomials = np.cumsum(np.log(np.append(1, (total - counts[:-1]) / counts[1:])))
    low, high = 0.0, 1.0
    for _ in range(30):
        rate = (low + high) / 2
        logs = log_binomials + counts * math.log(rate) + (total - counts) * math.log1p(-rate)
        is_plausible = np.exp(logs.clip(min=-50)).sum() > (1 - _CONFIDENCE) / 2
        low, high = (rate, high) if is_plausible else (low, rate)
    return high


@dataclass(frozen=True)
class OperatingPoint:
    """The errors on a test set if the frames that score above ``threshold`` are rejected.

    ``threshold`` is in units of the model's current threshold.
    """

    threshold: float
    miss_count: int
    anomalous_count: int
    false_alarm_count: int
    normal_count: int

    def to_dict(self) -> dict[str, Any]:
        """Return the threshold, and both errors' counts, rates and 95% confidence intervals."""
        row: dict[str, Any] = {"threshold": self.threshold}
        for plural, name, count, total in (
            ("misses", "miss", self.miss_count, self.anomalous_count),
            ("false_alarms", "false_alarm", self.false_alarm_count, self.normal_count),
        ):
            row |= {plural: count, f"{name}_rate": count / total if total else None}
            row[f"{name}_interval"] = list(compute_binomial_interval(count, total))
        return row

    def format_cells(self) -> list[object]:
        """Return the threshold, and for each error its count and its rate with the interval."""
        cells: list[object] = [self.threshold]
        for count, total in (
            (self.miss_count, self.anomalous_count),
            (self.false_alarm_count, self.normal_count),
        ):
            low, high = compute_binomial_interval(count, total)
            cells += [count, f"{count / total:.1%} ({low:.1%} to {high:.1%})" if total else "-"]
        return cells


def count_errors(
    threshold: float, normal_scores: NDArray[Any], anomalous_scores: NDArray[Any]
) -> OperatingPoint:
    """Return the operating point at ``threshold``, for scores in ascending order."""
    miss_count, accepted_count = (
        int(np.searchsorted(scores, threshold, "right"))
        for scores in (anomalous_scores, normal_scores)
    )
    false_alarm_count = len(normal_scores) - accepted_count
    return OperatingPoint(
        threshold, miss_count, len(anomalous_scores), false_alarm_count, len(normal_scores)
    )


def find_operating_points(
    normal_scores: NDArray[Any], anomalous_scores: NDArray[Any]
) -> list[OperatingPoint]:
    """Return the points that no other threshold improves on, by ascending threshold.

    Each threshold is midway between two adjacent scores, for the widest margin. The scores are in
    ascending order, and infinite for frames that are rejected at any threshold.

    >>> points = find_operating_points(np.array([0.2, 0.6]), np.array([0.4, 2.0]))
    >>> [(round(p.threshold, 1), p.miss_count, p.false_alarm_count) for p in points]
    [(0.3, 0, 1), (1.3, 1, 0)]
    """
    scores = np.concatenate([normal_scores, anomalous_scores, [0]]).clip(min=0)
    scores = np.unique(scores[np.isfinite(scores)])
    thresholds = np.append((scores[1:] + scores[:-1]) / 2, 1.1 * scores[-1])
    points: list[OperatingPoint] = []
    for threshold in thresholds.clip(min=_MIN_THRESHOLD).tolist():
        point = count_errors(threshold, normal_scores, anomalous_scores)
        if points and point.false_alarm_count == points[-1].false_alarm_count:
            continue
        if points and point.miss_count == points[-1].miss_count:
            points.pop()
        points.append(point)
    return points


def validate_requirement(recall: float | None, cost_ratio: float | None) -> None:
    """Raise ``BadInputError`` if both are given, or one is out of range."""
    if recall is not None and cost_ratio is not None:
        raise BadInputError("give either --recall or --cost-ratio, not both")
    if recall is not None and not 0 < recall <= 1:
        raise BadInputError(f"expected a recall above 0 and at most 1, got {recall}")
    if cost_ratio is not None and not 0 < cost_ratio < math.inf:
        raise BadInputError(f"expected a positive cost ratio, got {cost_ratio}")


def select_operating_point(
    points: list[OperatingPoint], recall: float | None, cost_ratio: float | None
) -> OperatingPoint:
    """Return the point with the fewest false alarms at ``recall``, or with the lowest cost.

    The cost is ``cost_ratio`` for each miss and 1 for each false alarm.
    """
    if not (points[0].anomalous_count and points[0].normal_count):
        raise BadInputError("choosing a threshold takes both normal and anomalous test images")
    if recall is None:
        return min(points, key=lambda p: (cost_ratio or 1) * p.miss_count + p.false_alarm_count)
    max_miss_count = (1 - recall) * points[0].anomalous_count + 1e-9
    if points[0].miss_count > max_miss_count:
        best = 1 - points[0].miss_count / points[0].anomalous_count
        raise BadInputError(f"a recall of {recall:g} cannot be reached; the best is {best:.3f}")
    return [point for point in points if point.miss_count <= max_miss_count][-1]
