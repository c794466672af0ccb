"""Thresholds that held-out anomaly scores exceed at a given false positive rate.

Of n + 1 exchangeable scores, a new one is among the k highest with probability k / (n + 1). Rates
below 1 / (n + 1) need a model of the tail, which is extrapolated exponentially.
"""

import math

import numpy as np
from numpy.typing import NDArray

_MAX_TAIL_COUNT = 20
"""Maximum number of scores to which a Pareto tail is fitted; also at most a quarter of all."""
_SCORE_OFFSET = 0.2
"""Added to scores, which may be about 0, before the logarithm."""
_PRIOR_LOG_EXCESS, _PRIOR_EXCESS = 0.4, 1.0
"""One pseudo-observation, in the fitted and the extrapolated tail, keeps small samples cautious."""
_PRIOR_COUNT, _PRIOR_TAIL_SCALE = 4, 0.15
"""Pseudo-observations of the mean excess of log scores, which is about this on parts."""


def count_required_scores(false_positive_rate: float) -> int:
    """Return the number of held-out scores that support a rate without extrapolation."""
    return math.ceil(1 / false_positive_rate) - 1


def estimate_tail_scale(sorted_scores: NDArray[np.floating], prior: float, floor: float) -> float:
    """Return the mean excess over the upper quartile, with ``prior`` added to the total."""
    tail = sorted_scores[3 * (len(sorted_scores) - 1) // 4 :]
    return max(float((tail - tail[0]).sum() + prior) / len(tail), floor)


def compute_exponential_threshold(
    sorted_scores: NDArray[np.floating], false_positive_rate: float, tail_scale: float
) -> float:
    """Return the conformal order statistic, or extrapolate past the maximum with ``tail_scale``."""
    rank = false_positive_rate * (len(sorted_scores) + 1)
    if rank >= 1:
        return float(sorted_scores[-int(rank)])
    return float(sorted_scores[-1] - tail_scale * np.log(rank))


def compute_pareto_threshold(
    sorted_scores: NDArray[np.floating], false_positive_rate: float
) -> float:
    """Return the threshold from a Pareto tail (Hill's estimator), for scores of the order of 1.

    The two or three highest scores alone would give an erratic threshold. The estimate allows for
    the error of the fit, and high rates interpolate between order statistics instead.
    """
    logs = np.log(sorted_scores[::-1].clip(0) + _SCORE_OFFSET)
    rank, count = false_positive_rate * (len(logs) + 1), min(_MAX_TAIL_COUNT, len(logs) // 4) + 1
    if rank >= count:
        return math.exp(np.interp(rank - 1, np.arange(len(logs)), logs)) - _SCORE_OFFSET
    excess = float((logs[:count] - logs[count - 1]).sum()) + _PRIOR_LOG_EXCESS
    threshold = math.exp(logs[count - 1] + excess * ((count / max(rank, 1)) ** (1 / count) - 1))
    threshold -= math.log(min(rank, 1)) * (threshold * excess + _PRIOR_EXCESS) / count
    return threshold - _SCORE_OFFSET


def compute_log_threshold(sorted_scores: NDArray[np.floating], false_positive_rate: float) -> float:
    """Return the threshold for positive scores whose logarithms have an exponential tail.

    The tail is fitted to the highest quarter, and to a prior that dominates below a dozen scores.
    The estimate allows for the error of the fit, so it rises as the sample shrinks.
    """
    logs = np.log(sorted_scores[::-1])
    rank, count = false_positive_rate * (len(logs) + 1), min(_MAX_TAIL_COUNT, len(logs) // 4) + 1
    if rank >= count:
        return math.exp(np.interp(rank - 1, np.arange(len(logs)), logs))
    excess = float((logs[:count] - logs[count - 1]).sum()) + _PRIOR_COUNT * _PRIOR_TAIL_SCALE
    exponent = 1 / (count - 1 + _PRIOR_COUNT)
    return math.exp(logs[count - 1] + excess * ((count / rank) ** exponent - 1))
