"""scikit-learn style estimators for the default features and classifier."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.classification.fitting import ArrayTable, fit_classifier
from hexsym.classification.options import (
    DEFAULT_FALSE_POSITIVE_RATE,
    TrainingOptions,
    validate_rule_and_rate,
)
from hexsym.classification.prototypes import make_scorer_fitters
from hexsym.features.descriptor import choose_descriptor, subsample_sources
from hexsym.features.extractor import Rows
from hexsym.features.statistics import RESOLUTION
from hexsym.features.tiling import describe_images, iterate_rows
from hexsym.images.source import Source
from hexsym.learning.calibration import Predictions
from hexsym.learning.estimator import Classifier, Estimator, as_table, encode_labels
from hexsym.learning.intervals import Intervals
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.memory import ignore_underflow, limit_memory


@dataclass(eq=False, repr=False, kw_only=True)
class TextureFeatures(Estimator):
    """Transforms images, as arrays or paths, into the feature rows of :func:`hexsym.train`.

    Attributes:
        descriptor_: Chosen by ``fit``; its ``intervals(rows)`` converts rows to intervals.

    >>> TextureFeatures().fit_transform(np.zeros((3, 32, 32), np.uint8)).shape[0]
    3
    """

    method: str = "default"
    rotation_invariant: bool = False

    def fit(self, X: Sequence[Source], y: object = None) -> Self:
        """Choose the window, the bands and the value range from the images."""
        options = self.get_params()
        TrainingOptions(**options)  # Validates them.
        self.descriptor_ = choose_descriptor(subsample_sources(X), **options)
        self.n_features_in_ = self.descriptor_.pixels.channels
        return self

    def transform(self, X: Sequence[Source]) -> Rows:
        """Return a row for each image, shape (images, columns)."""
        self._check_fitted()
        results = iterate_rows(partial(describe_images, self.descriptor_), X, Job())
        return np.array([row for _, row in results], np.float32).reshape(
            -1, self.descriptor_.columns
        )

    def fit_transform(self, X: Sequence[Source], y: object = None) -> Rows:
        """Fit, and return the images' rows."""
        return self.fit(X).transform(X)


@dataclass(eq=False, repr=False, kw_only=True)
class TextureClassifier(Classifier):
    """The classifier of :func:`hexsym.train`, for any table of numbers or intervals.

    Attributes:
        rule, false_alarms: As for :func:`hexsym.train`.
        resolution: Smallest meaningful difference in a column. The default suits standardised
            columns and :class:`TextureFeatures`; 0 makes predictions invariant to column units.
        suspects_: Indices of the training rows that were excluded as suspected label errors.

    >>> rows = [[0.0], [0.5], [1.0], [8.0], [8.5], [9.0]]
    >>> classifier = TextureClassifier().fit(rows, ["low"] * 3 + ["high"] * 3)
    >>> classifier.predict([[7.8]]).tolist(), classifier.assess([[7.8], [99]]).unknown.tolist()
    (['high'], [False, True])
    """

    rule: str = "prototypes"
    false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE
    resolution: float = RESOLUTION

    def fit(self, X: Intervals | ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit to rows and labels. Rows of one group are held out together for calibration."""
        validate_rule_and_rate(self.rule, self.false_alarms)
        table = as_table(X)
        self.classes_, classes = encode_labels(y, len(table))
        group_ids = np.arange(len(table)) if groups is None else np.asarray(groups)
        if group_ids.shape != classes.shape:
            raise BadInputError(f"expected {len(table)} groups, got shape {group_ids.shape}")
        # Centred first, so that single precision keeps a small signal on a large offset.
        self.origin_ = table.mean(axis=0, dtype=np.float64)
        with limit_memory(sys.maxsize), ignore_underflow():
            self.classifier_, label_errors = fit_classifier(
                make_scorer_fitters(self.rule, self.resolution, [slice(None)]),
                ArrayTable(self._centre_rows(table)),
                classes,
                group_ids,
                false_positive_rate=self.false_alarms,
            )
        self.suspects_ = np.array(sorted(label_errors), np.intp)
        self.n_features_in_ = table.shape[1]
        return self

    def assess(self, X: Intervals | ArrayLike) -> Predictions:
        """Return each row's index in ``classes_``, belief, candidates and novelty."""
        table = as_table(X)
        self._check_fitted(table.shape[1])
        return self.classifier_.predict(self._centre_rows(table))

    def predict(self, X: Intervals | ArrayLike) -> NDArray[Any]:
        """Return each row's best class."""
        best = self.assess(X).classes
        return self.classes_[best]

    def predict_proba(self, X: Intervals | ArrayLike) -> NDArray[np.float64]:
        """Return calibrated probabilities, shape (rows, classes)."""
        return self.assess(X).probabilities

    def _centre_rows(self, table: NDArray[Any]) -> Rows:
        rows = np.empty(table.shape, np.float32)
        np.subtract(table, self.origin_, out=rows)
        return rows
