"""Anomaly detection as an estimator with scikit-learn's conventions for outlier detectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.model import Model
from hexsym.classification.options import DEFAULT_FALSE_POSITIVE_RATE, TrainingOptions
from hexsym.classification.training import train_classifier
from hexsym.features.tiling import iterate_sources
from hexsym.images.source import Source
from hexsym.inspection.inference import inspect
from hexsym.inspection.model import INSPECTION_SECTION
from hexsym.inspection.training import train_detector
from hexsym.learning.estimator import Estimator
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

type Images = Source | Iterable[Source]


@dataclass(eq=False, repr=False, kw_only=True)
class AnomalyDetector(Estimator):
    """Detects anomalous images, after training on normal ones, as :func:`hexsym.inspect` does.

    ``X`` is a directory, a sequence of paths or arrays, or a stack (n, height, width[, channels]).
    An unreadable image raises ``BadFileError``, so results always align with ``X``.

    Attributes:
        false_alarms, backbone: As for :func:`hexsym.train`.
        model_: The fitted model, to save or to pass to :func:`hexsym.inspect` for anomaly maps.
        offset_: The threshold on :meth:`score_samples`, which is always -1.
    """

    _estimator_type = "outlier_detector"

    false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE
    backbone: FilePath | None = None

    def fit(self, X: Images, y: object = None) -> Self:
        """Train on at least three normal images. ``y`` is ignored."""
        images = iterate_sources(_split_stack(X), Job())
        options, job = (
            TrainingOptions(false_alarms=self.false_alarms, backbone=self.backbone),
            Job(),
        )

        def fit_classifier(dataset: object) -> Model:
            return train_classifier(dataset, None, None, options, job)

        model = train_detector({"good": images}, fit_classifier, None, None, None, job)
        if INSPECTION_SECTION not in model.sections:
            raise BadInputError(f"expected at least 3 normal images in X, got {sum(model.counts)}")
        self.model_, self.offset_ = model, -1.0
        self.n_features_in_ = model.descriptor.pixels.channels
        return self

    def score_samples(self, X: Images) -> NDArray[np.float64]:
        """Return the negated anomaly score of each image, so that lower is more anomalous."""
        self._check_fitted()
        scores = []
        for result in inspect(_split_stack(X), self.model_):
            if result.error:
                raise BadFileError(result.path, result.error)
            scores.append(-result.score)
        return np.array(scores, float)

    def decision_function(self, X: Images) -> NDArray[np.float64]:
        """Return ``score_samples(X) - offset_``, which is negative for anomalous images."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Images) -> NDArray[np.intp]:
        """Return 1 for each normal image and -1 for each anomalous one."""
        return np.where(self.decision_function(X) < 0, -1, 1)


def _split_stack(images: Images) -> Images:
    """Treat the first axis of an array as the samples, whereas ``inspect`` takes 3-D as RGB."""
    if not isinstance(images, np.ndarray):
        return images
    if images.dtype.kind not in "OU" and (images.ndim < 3 or images.shape[2] <= 4):
        raise BadInputError(f"expected X shaped (n, height, width[, channels]), got {images.shape}")
    return list(images)
