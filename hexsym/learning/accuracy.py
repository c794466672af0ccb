"""Accuracy metrics of a classifier: the confusion matrix, precision, recall and F1."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


def format_percentage(fraction: float) -> str:
    """Format ``fraction`` to a tenth of a per cent. Only 0 and 1 give 0.0% and 100.0%.

    >>> [format_percentage(fraction) for fraction in (0, 0.0001, 0.25, 0.9999, 1)]
    ['0.0%', '<0.1%', '25.0%', '>99.9%', '100.0%']
    """
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"


@dataclass(frozen=True)
class Mistake:
    """A misclassified test example. ``box`` is (x, y, width, height) if it is a tile."""

    path: str
    box: Any  # hexsym.images.Box or None; learning may not import images.
    truth: str
    label: str
    belief: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Accuracy of one classifier on held-out examples.

    Attributes:
        confusion: Counts (classes, classes), with true classes in rows and predictions in columns.
        flagged: Fraction of the examples that were predicted as unknown.
        among_candidates: Fraction of the examples whose true class was a candidate.
        candidates: Mean number of candidates.
        mistakes: Misclassified examples, in descending order of belief.
        split_by_blocks: Classes with a single image, which was split into disjoint blocks.
        untested: Classes with a single example, which cannot be held out; for a saved model,
            classes without test images.
    """

    rule: str
    labels: tuple[str, ...]
    confusion: NDArray[np.intp]
    flagged: float
    among_candidates: float
    candidates: float
    mistakes: tuple[Mistake, ...]
    split_by_blocks: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()

    @property
    def accuracy(self) -> float:
        """Fraction of the examples that were classified correctly."""
        return float(self.confusion.trace() / self.confusion.sum())

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        """Example count, precision, recall and F1 by label; None where the denominator is 0."""
        totals = self.confusion.diagonal(), self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        return {
            label: {
                "examples": int(actual),
                "precision": float(correct / predicted) if predicted else None,
                "recall": float(correct / actual) if actual else None,
                "f1": float(2 * correct / (actual + predicted)) if actual else None,
            }
            for label, correct, actual, predicted in zip(self.labels, *totals, strict=True)
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``evaluate --json`` prints."""
        return {
            "rule": self.rule,
            "examples": int(self.confusion.sum()),
            "accuracy": self.accuracy,
            "among_candidates": self.among_candidates,
            "candidates": self.candidates,
            "flagged": self.flagged,
            "classes": self.per_class,
            "labels": list(self.labels),
            "confusion": self.confusion.tolist(),
            "split_by_blocks": list(self.split_by_blocks),
            "untested": list(self.untested),
        }
