"""Combination rules for independent mass functions, and Appriou's classifier fusion.

None of them enumerates the power set.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.belief.masses import Evidence, Floats, Masses, Sets, find_intersecting
from hexsym.runtime.errors import BadInputError

_CHUNK_SIZE = 1 << 17
"""Number of mass products computed at a time."""
_MATMUL_SPEEDUP = 40
"""Approximate number of multiplications that a matrix product does per gathered product."""


def conjunctive(first: Masses, *others: Masses) -> Masses:
    """Combine sources by m(A) = Σ m1(B) m2(C) over B ∩ C = A. Conflict stays on ∅, listed first.

    The sources must describe the same objects; a source with one object is broadcast.

    >>> combined = conjunctive(Masses.from_singletons([0.6, 0]), Masses.from_singletons([0, 0.5]))
    >>> combined.conflict(), combined.belief()
    (array([0.3]), array([[0.3, 0.2]]))
    """
    return functools.reduce(_combine_pair, others, first)


def dempster(first: Masses, *others: Masses) -> Masses:
    """Combine sources conjunctively and normalise. Raises :class:`TotalConflictError`.

    >>> combined = dempster(Masses.from_singletons([0.6, 0]), Masses.from_singletons([0, 0.5]))
    >>> (combined.belief() * 7).round(9)
    array([[3., 2.]])
    """
    # Normalising at every step keeps a long chain of conflicting sources from underflowing.
    combined = first if others else first.normalise()
    for other in others:
        combined = _combine_pair(combined, other).normalise()
    return combined


def combine_supports(sets: Sets, chosen: NDArray[np.intp], strengths: Floats) -> Masses:
    """Combine simple support functions (mass on one set, the rest on Ω) by Dempster's rule.

    Each object has its own sources. Only the intersections that occur become focal sets.

    Args:
        sets: The candidate sets, shape (sets, classes).
        chosen: Index into ``sets`` of each source's set, shape (objects, sources).
        strengths: The mass on that set, below 1, shape (objects, sources).
    """
    object_count, class_count = len(chosen), sets.shape[1]
    packed_sets = np.packbits(sets, axis=1)
    focal_sets = np.packbits(np.ones((1, class_count), bool), axis=1)
    # The non-zero masses, in coordinate format: (object, focal set, value).
    rows, set_indices = np.arange(object_count), np.zeros(object_count, np.intp)
    values = np.ones(object_count)
    for choice, strength in zip(chosen.T, strengths.T, strict=True):
        current = focal_sets[set_indices]
        expanded = np.vstack([current, current & packed_sets[choice[rows]]])
        values = np.concatenate([values * (1 - strength[rows]), values * strength[rows]])
        is_nonempty = expanded.any(axis=1)
        focal_sets, set_indices = _find_unique_rows(expanded[is_nonempty])
        flat_indices = np.tile(rows, 2)[is_nonempty] * len(focal_sets) + set_indices
        flat_indices, inverse = np.unique(flat_indices, return_inverse=True)
        rows, set_indices = np.divmod(flat_indices, len(focal_sets))
        values = np.bincount(inverse, values[is_nonempty]).astype(np.float64)
        values /= np.bincount(rows, values)[rows]
    table = np.zeros((object_count, len(focal_sets)))
    table[rows, set_indices] = values
    return Masses(np.unpackbits(focal_sets, axis=1, count=class_count), table)


def _find_unique_rows(packed: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Return the unique rows of ``packed``, and the index of each input row among them."""
    width = packed.shape[1]
    rows, inverse = np.unique(np.ascontiguousarray(packed).view(f"V{width}"), return_inverse=True)
    return rows.view(np.uint8).reshape(-1, width), inverse.ravel()


def _combine_pair(first: Masses, second: Masses) -> Masses:
    class_count, other_count = first.focal_sets.shape[1], second.focal_sets.shape[1]
    if other_count != class_count:
        raise BadInputError(f"cannot combine frames of {class_count} and {other_count} classes")
    if len(first) != len(second) and 1 not in (len(first), len(second)):
        raise BadInputError(f"cannot combine masses of {len(first)} and {len(second)} objects")
    intersecting = find_intersecting(first.focal_sets, second.focal_sets)
    left, right = np.nonzero(intersecting)
    packed, targets = _find_unique_rows(
        np.packbits(first.focal_sets, axis=1)[left] & np.packbits(second.focal_sets, axis=1)[right]
    )
    sets = np.unpackbits(packed, axis=1, count=class_count).view(bool)
    conflict = np.einsum("...j,...j->...", first.values @ (1.0 - intersecting), second.values)
    if len(sets) * (len(sets) + sum(intersecting.shape)) <= _MATMUL_SPEEDUP * len(left):
        values = _combine_by_commonalities(first, second, sets)
    else:
        values = _combine_pairwise(first.values, second.values, left, right, targets)
    focal_sets = np.vstack([np.zeros(class_count, bool), sets])
    return Masses(focal_sets, np.column_stack([conflict, values]))


def _combine_by_commonalities(first: Masses, second: Masses, sets: Sets) -> Floats:
    """Multiply the commonalities q(A) = Σ m(B) over B ⊇ A and invert. Faster for dense focal sets.

    ``sets`` excludes ∅, so the rounding error is relative to the mass that is not in conflict.
    """
    first_inclusion, second_inclusion, inclusion = (
        (~find_intersecting(~supersets, sets)).astype(np.float64)
        for supersets in (first.focal_sets, second.focal_sets, sets)
    )
    commonalities = (first.values @ first_inclusion) * (second.values @ second_inclusion)
    values = commonalities @ np.linalg.inv(inclusion).round()
    return np.asarray(np.maximum(values, 0, out=values))


def _combine_pairwise(
    first: Floats, second: Floats, left: NDArray[Any], right: NDArray[Any], targets: NDArray[Any]
) -> Floats:
    """Sum the mass products of the intersecting pairs of sets. Faster for sparse focal sets."""
    order = np.argsort(targets, kind="stable")
    left, right = left[order], right[order]
    starts = np.flatnonzero(np.diff(targets[order], prepend=-1))
    object_count = len(second) if len(first) == 1 else len(first)
    first = np.broadcast_to(first, (object_count, first.shape[1]))
    second = np.broadcast_to(second, (object_count, second.shape[1]))
    values = np.empty((object_count, len(starts)))
    step = max(_CHUNK_SIZE // len(left), 1)
    for start in range(0, object_count, step):
        chunk = slice(start, start + step)
        products = first[chunk].take(left, axis=1) * second[chunk].take(right, axis=1)
        np.add.reduceat(products, starts, axis=1, out=values[chunk])
    return values


def confusion_rates(truth: NDArray[np.intp], predicted: NDArray[np.intp], classes: int) -> Floats:
    """Return the row-normalised confusion matrix (true, predicted) of class indices (objects,).

    >>> confusion_rates(np.array([0, 0, 1]), np.array([0, 1, 1]), 2)
    array([[0.5, 0.5],
           [0. , 1. ]])
    """
    counts = np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, -1)
    return np.asarray(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def fuse(
    rates: Floats, predicted: NDArray[np.intp], overlap: Floats, reliability: Floats
) -> Evidence:
    """Fuse a classifier's predictions with a clustering of the same objects, by Appriou's model.

    A prediction j gives each class i a mass function: α z / (1 + z) on {i}, α / (1 + z) on its
    complement and 1 - α on Ω, where z = rates[i, j] / rates.max() and α = rates[:, j].max(). The
    clustering puts ``reliability * overlap`` on the singletons. In total conflict, ``conflict`` is
    1, every belief is 0, and the classifier's prediction is returned.

    Args:
        rates: :func:`confusion_rates`, estimated out of fold; shape (classes, classes).
        predicted: The classifier's predictions, shape (objects,).
        overlap: The fraction of each object's cluster that was predicted as each class, shape
            (objects, classes); all zeros for an empty cluster.
        reliability: From 0 to 1, shape (objects,).

    >>> rates = np.array([[0.8, 0.2], [0.4, 0.6]])
    >>> fuse(rates, np.array([0]), np.array([[0.25, 0.75]]), np.array([0.5])).pignistic
    array([[0.53, 0.47]])
    """
    class_count = len(rates)
    quadrature = np.polynomial.legendre.leggauss((class_count + 1) // 2)
    tables, max_rate = np.zeros((3, class_count, class_count)), rates.max() or 1.0
    for label in np.flatnonzero(np.bincount(predicted)):
        tables[:, label] = _compute_appriou_evidence(rates[:, label], max_rate, *quadrature)
    measures = tables[:, predicted]  # Belief, pignistic probability and plausibility.

    votes = reliability[:, None] * overlap
    ignorance = np.maximum(1 - votes.sum(axis=1, keepdims=True), 0)
    _, pignistic, plausibility = measures = votes * measures[2] + ignorance * measures
    normaliser = pignistic.sum(axis=1, keepdims=True)
    conflict = 1 - normaliser[:, 0]
    contradictory = np.flatnonzero(normaliser == 0)
    normaliser[contradictory] = plausibility[contradictory] = 1
    pignistic[contradictory, predicted[contradictory]] = 1
    belief, pignistic, plausibility = measures / normaliser
    return Evidence.bounded(belief, pignistic, plausibility, conflict)


def _compute_appriou_evidence(
    rates: Floats, max_rate: float, nodes: Floats, weights: Floats
) -> Floats:
    """Return the unnormalised belief, BetP and plausibility (3, classes) for one prediction."""
    reliability, odds = rates.max(), rates / max_rate
    support, complement = reliability * odds / (1 + odds), reliability / (1 + odds)
    ignorance = 1 - reliability

    def multiply_others(factors: Floats) -> Floats:
        if not factors.all():  # Only for a class that was never predicted: all are zero.
            return np.full_like(factors, len(rates) == 1)
        return np.asarray(factors.prod(axis=-1, keepdims=True) / factors)

    plausible = multiply_others(complement + ignorance)
    # A set of k classes gives each 1/k of its mass, and 1/k is the integral of t^(k-1).
    pignistic = weights / 2 @ multiply_others(complement + ignorance * (nodes[:, None] + 1) / 2)
    measures = np.stack([multiply_others(complement), pignistic, plausible])
    return np.asarray(support * plausible + ignorance * measures)
