"""The texture paper's baseline classifiers, on wavelet-frame energies.

The features and hyperparameters are this project's choices, and were not tuned.
"""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import VotingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from hexsym.learning.distances import find_nearest_centres


def compute_wavelet_energies(tiles: np.ndarray) -> np.ndarray:
    """Return the log variances of three levels of an undecimated Haar transform: (n, 10)."""

    def split_bands(planes: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        first, second = planes[:, :-step].swapaxes(1, 2), planes[:, step:].swapaxes(1, 2)
        return (first + second) / 2, (first - second) / 2

    approximation, variances = tiles.astype(np.float32), []
    for step in (1, 2, 4):
        approximation, *details = (
            band for half in split_bands(approximation, step) for band in split_bands(half, step)
        )
        variances += [detail.var(axis=(1, 2)) for detail in details]
    return np.log(np.column_stack([*variances, approximation.var(axis=(1, 2))]) + 0.01)


class LVQ(ClassifierMixin, BaseEstimator):
    """Kohonen's LVQ1 in small batches, from the first three examples of each class."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> LVQ:
        self.classes_ = np.unique(y)
        initial_indices = np.concatenate(
            [np.flatnonzero(y == label)[:3] for label in self.classes_]
        )
        self.prototypes_, self.labels_ = X[initial_indices], y[initial_indices]
        rng = np.random.default_rng(0)
        for learning_rate in np.linspace(0.1, 0, 500):
            batch = rng.integers(len(X), size=len(self.classes_))
            winners = find_nearest_centres(X[batch], self.prototypes_)
            step_sizes = np.where(self.labels_[winners] == y[batch], learning_rate, -learning_rate)[
                :, None
            ]
            np.add.at(
                self.prototypes_, winners, step_sizes * (X[batch] - self.prototypes_[winners])
            )
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.labels_[find_nearest_centres(X, self.prototypes_)]


BASELINE_CLASSIFIERS = {
    name: make_pipeline(StandardScaler(), classifier)
    for name, classifier in {
        "Single SVM": SVC(C=100, gamma=0.1),
        "Fused SVMs": VotingClassifier(
            [(str(gamma), SVC(C=100, gamma=gamma)) for gamma in (0.02, 0.1, 0.5)]
        ),
        "Bayes": QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.1),
        "Mahalanobis": LinearDiscriminantAnalysis(),
        "LVQ": LVQ(),
    }.items()
}
