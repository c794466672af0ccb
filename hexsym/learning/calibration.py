"""Calibration of class scores into probabilities, and of distances into novelty scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.folds import Indices
from hexsym.learning.threshold import compute_exponential_threshold, estimate_tail_scale
from hexsym.runtime.serialization import stored_keys

Floats = NDArray[np.floating[Any]]

_INVERSE_TEMPERATURES = np.geomspace(0.02, 20, 37)
_PRIOR_INVERSE_TEMPERATURE, _MAX_PRIOR_PENALTY = 3.0, 6
"""A lower inverse temperature is penalised by up to this much log likelihood."""
_NOISE_RATES = (0.0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2)
_LABEL_NOISE_ODDS = 20
_POOLED_WEIGHT = 3
"""Pseudo-count that shrinks each class's distance scale towards the pooled one."""
_MIN_TAIL_SCALE = 0.04
_PRIOR_TAIL_SCALE = 0.3
"""Prior scale of the exponential tail of log novelty."""
_OUTLIER_RATIO = 4
"""An example whose novelty exceeds the upper quartile by this factor is an outlier."""
_CANDIDATE_RATIO = 0.05
"""Minimum probability of a candidate class, relative to the best class."""


@dataclass(frozen=True)
class Predictions:
    """Predictions for n examples. Class indices follow the sorted order of the labels.

    Each example has a mass function: ``ignorance`` on the set of all classes, and the remainder on
    the single classes in proportion to ``probabilities``.

    Attributes:
        classes: Index of the best class, shape (n,).
        probabilities: Shape (n, classes), given that the example belongs to some class.
        novelty: Distance from the best class, relative to the out-of-distribution threshold.
        ignorance: Shape (n,).
    """

    classes: Indices
    probabilities: NDArray[np.float64]
    novelty: NDArray[np.float64]
    ignorance: NDArray[np.float64]

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """Whether each example is out of distribution."""
        return self.novelty > 1

    @property
    def belief(self) -> NDArray[np.float64]:
        """Mass of the best class."""
        return np.asarray(self.probabilities.max(axis=1) * (1 - self.ignorance))

    @property
    def plausibility(self) -> NDArray[np.float64]:
        """Mass that does not contradict the best class."""
        return np.minimum(self.belief + self.ignorance, 1)

    @property
    def candidates(self) -> NDArray[np.bool_]:
        """Mask (n, classes) of the classes at least 1/20 as probable as the best."""
        best = self.probabilities.max(axis=1, keepdims=True)
        return np.asarray(self.probabilities >= _CANDIDATE_RATIO * best)


@stored_keys(
    inverse_temperature="sharpness",
    label_noise="label_noise",
    noise_inverse_temperature="strictness",
    distance_scales="spreads",
    weights="weights",
    log_threshold="limit",
    tail_scale="tail",
    held_out_count="held_out",
)
@dataclass(frozen=True)
class Calibration:
    """Calibration parameters of a classifier, estimated from held-out examples.

    Attributes:
        inverse_temperature: Probabilities are ``softmax(inverse_temperature * scores)``.
        label_noise: Estimated fraction of the training labels that are uniformly random.
        noise_inverse_temperature: Inverse temperature of the label noise model.
        distance_scales: Geometric mean distances of each class, shape (classes, distance types).
        weights: Weight of each distance type.
        log_threshold: Log of the relative distance at which novelty is 1.
        tail_scale: Mean excess of the log relative distances over their upper quartile.
        held_out_count: Number of examples behind these estimates.
    """

    inverse_temperature: float
    label_noise: float
    noise_inverse_temperature: float
    distance_scales: Floats
    weights: Floats
    log_threshold: float
    tail_scale: float
    held_out_count: int

    def compute_probabilities(self, scores: Floats) -> NDArray[np.float64]:
        """Return the class probabilities (n, classes), given that each example is in some class."""
        return _apply_softmax(self.inverse_temperature * scores.astype(np.float64))

    def compute_label_error_probability(
        self, scores: Floats, classes: Indices
    ) -> NDArray[np.float64]:
        """Return the posterior probability that each of the labels ``classes`` is wrong."""
        likelihoods = np.empty(len(classes))
        for chunk in iterate_row_chunks(*scores.shape):
            softmax = _apply_softmax(self.noise_inverse_temperature * scores[chunk].astype(float))
            likelihoods[chunk] = softmax[np.arange(len(softmax)), classes[chunk]]
        noise = self.label_noise / scores.shape[1]
        evidence = noise + (1 - self.label_noise) * likelihoods
        return np.asarray(noise * (1 - likelihoods) / evidence)

    def compute_novelty(self, distances: Floats, classes: Indices) -> NDArray[np.float64]:
        """Return the distances from ``classes`` relative to the threshold. Above 1 is unknown."""
        scales = self.distance_scales.take(classes, axis=0)
        log_distance = _compute_log_distance(distances, scales, self.weights)
        return np.asarray(np.exp(log_distance - self.log_threshold))

    def compute_ignorance(self, novelty: Floats) -> NDArray[np.float64]:
        """Return the mass of the set of all classes: about 0.5 at novelty 1, and rising with it."""
        amplitude = (self.held_out_count + 1) / (self.held_out_count + 2) / 2
        exceedance = np.tanh(np.log(novelty) / self.tail_scale)
        return np.asarray(exceedance * amplitude + (1 - amplitude), np.float64)


def fit_calibration(
    scores: Floats, distances: Floats, classes: Indices, weights: Floats, false_positive_rate: float
) -> tuple[Calibration, NDArray[np.bool_]]:
    """Fit a calibration to at least two held-out examples, and return it with an outlier mask.

    ``scores`` is (n, classes). ``distances`` (n, distance types) are to the best-scoring class.
    ``classes`` are the training labels, some of which may be wrong.
    """
    distance_scales, log_distances = _estimate_distance_scales(scores, distances, weights)
    upper_quartile = np.sort(log_distances)[3 * len(log_distances) // 4]
    is_outlier = log_distances > upper_quartile + np.log(_OUTLIER_RATIO)
    ordered = np.sort(log_distances[~is_outlier])
    tail_scale = estimate_tail_scale(ordered, _PRIOR_TAIL_SCALE, _MIN_TAIL_SCALE)
    threshold = compute_exponential_threshold(ordered, false_positive_rate, tail_scale)
    parameters = *_fit_temperatures(scores, classes), distance_scales, weights
    return Calibration(*parameters, threshold, tail_scale, len(ordered)), is_outlier


def make_default_calibration(
    class_count: int, distance_count: int, distance_scale: float
) -> Calibration:
    """Calibrate without held-out data: novelty 1 is a first distance of ``distance_scale``."""
    scales = np.full((class_count, distance_count), distance_scale)
    return Calibration(1.0, 0.0, 1.0, scales, np.eye(distance_count)[0], 0.0, _PRIOR_TAIL_SCALE, 0)


def _fit_temperatures(scores: Floats, classes: Indices) -> tuple[float, float, float]:
    """Return the inverse temperature, the label noise rate and the noise model's one.

    Labels are modelled as a mixture of the softmax of ``scores`` and uniform noise. The first
    inverse temperature is fitted to all labels but those that are clearly noise.
    """
    class_count = scores.shape[1]
    pairs = np.stack([classes, np.argsort(scores, axis=1)[:, -min(2, class_count)]], axis=1)
    grid: list[float] = _INVERSE_TEMPERATURES.tolist()
    probabilities = [np.take_along_axis(_apply_softmax(beta * scores), pairs, 1) for beta in grid]
    labelled, runner_up = np.transpose(probabilities, (2, 0, 1)).astype(np.float64)
    likelihoods = [
        np.log((1 - rate) * labelled + rate / class_count).sum(axis=1) for rate in _NOISE_RATES
    ]
    # For well-separated classes, a high temperature explains a wrong label as well as label noise
    # does. The prior on the temperature resolves this.
    log_ratios = np.log(np.minimum(_INVERSE_TEMPERATURES / _PRIOR_INVERSE_TEMPERATURE, 1))
    posterior = likelihoods - np.minimum(4 * log_ratios**2, _MAX_PRIOR_PENALTY)
    rate_index, grid_index = np.unravel_index(posterior.argmax(), posterior.shape)
    is_plausible = labelled[grid_index] * _LABEL_NOISE_ODDS > _NOISE_RATES[rate_index] / class_count
    # Half a pseudo-count for the runner-up, so that zero held-out errors do not imply certainty.
    objective = np.log(labelled[:, is_plausible]).sum(axis=1) + np.log(runner_up).mean(axis=1) / 2
    return grid[objective.argmax()], _NOISE_RATES[rate_index], grid[grid_index]


def _estimate_distance_scales(
    scores: Floats, distances: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Return each class's distance scales, and each example's leave-one-out log distance."""
    predicted = scores.argmax(axis=1)
    log_distances = np.log(distances)
    pooled_mean = log_distances.mean(axis=0, dtype=np.float64)
    totals = np.tile(_POOLED_WEIGHT * pooled_mean, (scores.shape[1], 1))
    np.add.at(totals, predicted, log_distances)
    counts = np.bincount(predicted, minlength=len(totals))[:, None] + _POOLED_WEIGHT
    leave_one_out_scales = np.exp((totals[predicted] - log_distances) / (counts[predicted] - 1))
    return np.exp(totals / counts), _compute_log_distance(distances, leave_one_out_scales, weights)


def _compute_log_distance(distances: Floats, scales: Floats, weights: Floats) -> NDArray[Any]:
    return np.asarray(np.log((distances / scales).dot(weights)) / 2, np.float64)


def _apply_softmax(values: Floats) -> NDArray[Any]:
    powers = np.exp(np.maximum(values - np.maximum.reduce(values, axis=1, keepdims=True), -60))
    return np.asarray(powers / np.add.reduce(powers, axis=1, keepdims=True))
