"""Dempster-Shafer mass functions, batched over objects, and the decision rules based on them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.runtime.errors import BadInputError

Sets = NDArray[np.bool_]
Floats = NDArray[np.float64]

MAX_SUBSET_COUNT = 1 << 14


class TotalConflictError(BadInputError):
    """All the mass is on the empty set, because the sources contradict each other."""


def subsets(classes: int, *, largest: int | None = None) -> Sets:
    """Enumerate ∅, the subsets of up to ``largest`` classes by size, and Ω; shape (sets, classes).

    >>> subsets(3, largest=1).astype(int).tolist()
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]]
    """
    sizes = [*range(classes if largest is None else min(largest + 1, classes)), classes]
    set_count = sum(math.comb(classes, size) for size in sizes)
    if set_count > MAX_SUBSET_COUNT:
        raise BadInputError(
            f"{classes} classes have more than {MAX_SUBSET_COUNT:,} such subsets; use smaller sets"
        )
    sets = np.zeros((set_count, classes), bool)
    groups = (group for size in sizes for group in itertools.combinations(range(classes), size))
    for row, members in zip(sets, groups, strict=True):
        row[list(members)] = True
    return sets


def find_intersecting(first: Sets, second: Sets) -> Sets:
    """Return which pairs of sets intersect, shape (len(first), len(second))."""
    return np.asarray(first.astype(np.float32) @ second.T.astype(np.float32) > 0)


@dataclass(frozen=True)
class Evidence:
    """Belief ≤ pignistic probability ≤ plausibility of each class, shape (objects, classes).

    ``conflict`` (objects,) is the mass on ∅ before normalisation.

    >>> evidence = Masses.from_singletons([[0.45, 0.35, 0.0]]).evidence()
    >>> evidence.most_probable(), evidence.undominated()
    (array([0]), array([[ True,  True, False]]))
    """

    belief: Floats
    pignistic: Floats
    plausibility: Floats
    conflict: Floats

    @classmethod
    def bounded(
        cls, belief: Floats, pignistic: Floats, plausibility: Floats, conflict: Floats
    ) -> Evidence:
        """Construct from computed values, clipped so that rounding cannot violate their order."""
        pignistic = np.clip(pignistic, 0, 1)
        belief, plausibility = np.clip(belief, 0, pignistic), np.clip(plausibility, pignistic, 1)
        return cls(belief, pignistic, plausibility, np.clip(conflict, 0, 1))

    @classmethod
    def joined(cls, parts: Sequence[Evidence]) -> Evidence:
        """Concatenate several batches of objects."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def most_probable(self) -> NDArray[np.intp]:
        """Return each object's class of greatest pignistic probability; ties go to the first."""
        return np.asarray(self.pignistic.argmax(axis=1))

    def most_plausible(self) -> NDArray[np.intp]:
        """Return each object's class of greatest plausibility; ties go to the first."""
        return np.asarray(self.plausibility.argmax(axis=1))

    def undominated(self) -> NDArray[np.bool_]:
        """Return a mask of the classes that are not interval-dominated: pl ≥ every bel."""
        return np.asarray(self.plausibility >= self.belief.max(axis=1, keepdims=True))


@dataclass(frozen=True, init=False)
class Masses:
    """One mass function per object, over a frame of discernment Ω of classes numbered from 0.

    Only the listed focal sets are stored, so Ω may have hundreds of classes.

    Attributes:
        focal_sets: Boolean membership matrix, shape (sets, classes). It may include ∅.
        values: Mass of each set, shape (objects, sets). Non-negative; each row sums to 1.

    >>> masses = Masses([[1, 0], [0, 1], [1, 1]], [[0.5, 0.1, 0.4]])
    >>> masses.belief(), masses.pignistic(), masses.plausibility()
    (array([[0.5, 0.1]]), array([[0.7, 0.3]]), array([[0.9, 0.5]]))
    """

    focal_sets: Sets
    values: Floats

    def __init__(self, focal_sets: ArrayLike, values: ArrayLike) -> None:
        sets, masses = np.asarray(focal_sets, bool), np.atleast_2d(np.asarray(values, np.float64))
        if sets.ndim != 2 or not sets.size or masses.shape[1:] != sets.shape[:1]:
            expected = "focal_sets (sets, classes) and values (objects, sets)"
            raise BadInputError(f"expected {expected}, got shapes {sets.shape} and {masses.shape}")
        minimum, totals = masses.min(initial=np.inf), masses @ np.ones(len(sets))
        if not (minimum >= 0 and np.all(np.abs(totals - 1) < 1e-5)):
            actual = f"minimum {minimum} and sums {totals}"
            raise BadInputError(f"values must be non-negative and sum to 1 per row, got {actual}")
        object.__setattr__(self, "focal_sets", sets)
        object.__setattr__(self, "values", masses)

    @classmethod
    def from_singletons(cls, singletons: ArrayLike) -> Masses:
        """Assign ``singletons`` (objects, classes) to the single classes and the remainder to Ω."""
        masses = np.atleast_2d(np.asarray(singletons, np.float64))
        sets = np.vstack([np.eye(masses.shape[1]), np.ones(masses.shape[1])])
        return cls(sets, np.column_stack([masses, np.maximum(1 - masses.sum(axis=1), 0)]))

    @classmethod
    def vacuous(cls, classes: int) -> Masses:
        """Return the vacuous mass function, m(Ω) = 1: the neutral element of combination."""
        return cls(np.ones((1, classes)), [1.0])

    def __len__(self) -> int:
        return len(self.values)

    @property
    def sizes(self) -> NDArray[np.intp]:
        """The cardinality of each focal set."""
        return np.asarray(self.focal_sets.sum(axis=1))

    def conflict(self) -> Floats:
        """Return m(∅), shape (objects,)."""
        return self._sum_weighted(self.sizes == 0)

    def mass(self, sets: ArrayLike) -> Floats:
        """Return m(A) of each set (sets, classes), shape (objects, sets)."""
        query_sets = self._validate_sets(sets)
        is_different = find_intersecting(self.focal_sets, ~query_sets)
        is_different |= find_intersecting(~self.focal_sets, query_sets)
        return self._sum_weighted(~is_different)

    def belief(self, sets: ArrayLike | None = None) -> Floats:
        """Return bel(A) = Σ m(B) over ∅ ≠ B ⊆ A, for each of ``sets`` (default: singletons)."""
        if sets is None:
            return self._sum_weighted(self.focal_sets & (self.sizes == 1)[:, None])
        is_subset = ~find_intersecting(self.focal_sets, ~self._validate_sets(sets))
        return self._sum_weighted(is_subset & (self.sizes > 0)[:, None])

    def plausibility(self, sets: ArrayLike | None = None) -> Floats:
        """Return pl(A) = Σ m(B) over B ∩ A ≠ ∅, for each of ``sets`` (default: singletons)."""
        if sets is None:
            return self._sum_weighted(self.focal_sets)
        return self._sum_weighted(find_intersecting(self.focal_sets, self._validate_sets(sets)))

    def pignistic(self) -> Floats:
        """Return BetP(i) = Σ m(A) / (|A| (1 - m(∅))) over A ∋ i, shape (objects, classes)."""
        weights = self.focal_sets / np.maximum(self.sizes, 1)[:, None]
        return self._sum_weighted(weights) / self._compute_normaliser()

    def nonspecificity(self) -> Floats:
        """Return Σ m(A) log2 |A| in bits, counting ∅ as Ω; shape (objects,)."""
        sizes = np.where(self.sizes, self.sizes, self.focal_sets.shape[1])
        return self._sum_weighted(np.log2(sizes))

    def normalise(self) -> Masses:
        """Remove m(∅) and rescale the other masses to sum to 1."""
        is_nonempty, normaliser = self.sizes > 0, self._compute_normaliser()
        return Masses(self.focal_sets[is_nonempty], self.values[:, is_nonempty] / normaliser)

    def discount(self, reliability: ArrayLike) -> Masses:
        """Multiply the masses by ``reliability`` (a scalar, or one per object); Ω gets the rest."""
        factors = np.asarray(reliability, np.float64).reshape(-1, 1)
        if len(factors) not in (1, len(self)) or not np.all((factors >= 0) & (factors <= 1)):
            expected = f"1 or {len(self)} values from 0 to 1"
            raise BadInputError(f"reliability must be {expected}, got {factors.ravel()}")
        sets, values = self.focal_sets, self.values * factors
        if not sets.all(axis=1).any():
            sets = np.vstack([sets, np.ones_like(sets[0])])
            values = np.column_stack([values, np.zeros(len(self))])
        values[:, sets.all(axis=1).argmax()] += 1 - factors[:, 0]
        return Masses(sets, values)

    def evidence(self) -> Evidence:
        """Return the normalised belief, pignistic probability and plausibility of each class."""
        normaliser = self._compute_normaliser()
        belief, plausibility = self.belief() / normaliser, self.plausibility() / normaliser
        return Evidence.bounded(belief, self.pignistic(), plausibility, self.conflict())

    def _sum_weighted(self, weights: NDArray[Any]) -> Floats:
        return np.asarray(self.values @ weights.astype(np.float64))

    def _validate_sets(self, sets: ArrayLike) -> Sets:
        query_sets, class_count = np.atleast_2d(np.asarray(sets, bool)), self.focal_sets.shape[1]
        if query_sets.shape[1:] != (class_count,):
            raise BadInputError(f"sets must have {class_count} columns, got {query_sets.shape}")
        return query_sets

    def _compute_normaliser(self) -> Floats:
        """Return 1 - m(∅) as a column. It is summed, not subtracted, to stay accurate near zero."""
        normaliser = self._sum_weighted(self.sizes > 0)
        if not normaliser.all():
            raise TotalConflictError(f"object {normaliser.argmin()} is in total conflict: m(∅) = 1")
        return normaliser[:, None]
