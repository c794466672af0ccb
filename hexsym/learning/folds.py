"""Grouped, stratified cross-validation folds, and class-balanced sampling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

NO_FOLD = -1
"""Fold index of an example that is never held out, such as the only one of its class."""
_CHUNKS_PER_FOLD = 4


def assign_folds(classes: Indices, groups: NDArray[Any], fold_count: int) -> Indices:
    """Return each example's fold index, stratified by class and without splitting groups.

    A class with a single group is split into chunks of consecutive examples instead: for the tiles
    of one image, these are disjoint blocks. Groups are assigned in short chunks, because adjacent
    frames are often near duplicates, while a long chunk may contain a whole subcluster.

    >>> assign_folds(np.array([0, 0, 0, 0, 1]), np.array([7, 7, 8, 8, 9]), 2)
    array([ 0,  0,  1,  1, -1])
    """
    fold_indices = np.full(len(classes), NO_FOLD)
    for class_index, members in enumerate(split_by_class(classes)):
        ranks = np.unique(groups[members], return_inverse=True)[1]
        chunk_count = _CHUNKS_PER_FOLD * fold_count
        if not ranks.any():
            ranks, chunk_count = np.arange(len(members)), fold_count
        if ranks.any():
            group_count = int(ranks.max()) + 1
            chunk_indices = ranks * min(chunk_count, group_count) // group_count
            fold_indices[members] = (chunk_indices + class_index) % fold_count
    return fold_indices


def list_folds(fold_indices: Indices) -> list[int]:
    """Return the distinct folds that are held out, in ascending order."""
    return sorted(set(fold_indices.tolist()) - {NO_FOLD})


def split_by_class(classes: Indices) -> list[Indices]:
    """Return the sorted example indices of each class."""
    return np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])


def sample_balanced(classes: Indices, size: int) -> Indices:
    """Return about ``size`` indices, evenly spaced per class. Only large classes are subsampled.

    >>> sample_balanced(np.array([0] * 100 + [1] * 2), 6)
    array([  0,  25,  50,  75, 100, 101])
    """
    quotas = allocate_quotas(np.bincount(classes), size)
    selections = [
        members[np.arange(quota) * len(members) // quota]
        for members, quota in zip(split_by_class(classes), quotas, strict=True)
    ]
    return np.sort(np.concatenate(selections))


def allocate_quotas(requested: Indices, total: int) -> Indices:
    """Return ``minimum(requested, cap)`` for the largest cap >= 1 with a sum within ``total``."""
    ordered = np.sort(requested)
    preceding_sums = np.cumsum(ordered) - ordered
    cap = ((total - preceding_sums) // np.arange(len(requested), 0, -1)).max()
    return np.asarray(np.minimum(requested, max(int(cap), 1)))
