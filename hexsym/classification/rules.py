"""Alternative classifiers, evidential and Gaussian, in the learned metric."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from hexsym.features.extractor import Rows
from hexsym.learning.folds import Indices
from hexsym.learning.hdf5 import Tree
from hexsym.learning.metric import compute_principal_axes

if TYPE_CHECKING:
    from hexsym.learning.evidential import EvidentialClassifier


RULES = ("prototypes", "fusion", "soft-labels", "eknn", "network", "gaussian")
"""Classifier types of the default method. The first is the most accurate."""
_MAX_COMPONENT_COUNT = 48


@dataclass(frozen=True, eq=False)
class EvidentialRule:
    """A classifier of :mod:`hexsym.learning` on the leading principal ``axes`` (columns, k)."""

    name: str
    axes: Rows
    classifier: EvidentialClassifier

    def compute_scores(self, points: Rows) -> Rows:
        """Return the log of each class's pignistic probability, shape (n, classes)."""
        return np.log(self.classifier.predict_proba(points @ self.axes) + 1e-30).astype(np.float32)

    def to_tree(self) -> Tree:
        return {"name": self.name, "axes": self.axes, "classifier": self.classifier.to_tree()}

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        classifier = _get_classifier_type(tree["name"]).from_tree(tree["classifier"])
        return cls(tree["name"], tree["axes"], classifier)


def fit_rule(
    name: str, prototypes: Rows, points: Rows, classes: Indices, spaces: Sequence[slice]
) -> EvidentialRule:
    """Fit the classifier type ``name``. Only "soft-labels" keeps the feature ``spaces`` apart."""
    is_soft = name == "soft-labels"
    spaces = spaces if is_soft else [slice(None)]
    # Further components are mostly noise, which classifiers that standardise would amplify.
    component_count = min(int(classes.max()) + 1, _MAX_COMPONENT_COUNT)
    blocks = []
    for space in spaces:
        space_axes = compute_principal_axes(prototypes[:, space], component_count)[1]
        blocks.append(np.zeros((prototypes.shape[1], max(space_axes.shape[1], 1)), np.float32))
        blocks[-1][space, : space_axes.shape[1]] = space_axes
    classifier = _get_classifier_type(name)()
    if is_soft:
        offsets = itertools.accumulate((block.shape[1] for block in blocks), initial=0)
        classifier.set_params(spaces=[range(*pair) for pair in itertools.pairwise(offsets)])
    axes = np.hstack(blocks)
    return EvidentialRule(name, axes, classifier.fit(points @ axes, classes))


def _get_classifier_type(name: str) -> type[EvidentialClassifier]:
    from hexsym.learning.evidential import (
        ClusterFusion,
        EvidentialKNN,
        GaussianClassifier,
        SoftLabelKNN,
    )
    from hexsym.learning.evidential_network import EvidentialNetwork

    return {
        "fusion": ClusterFusion,
        "soft-labels": SoftLabelKNN,
        "eknn": EvidentialKNN,
        "network": EvidentialNetwork,
        "gaussian": GaussianClassifier,
    }[name]
