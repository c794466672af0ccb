import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.model_selection import train_test_split

from hexsym.learning import Intervals
from hexsym.learning.intervals import as_intervals
from hexsym.runtime import BadInputError


@given(arrays(float, (3, 4, 2), elements=st.floats(-1e9, 1e9)))
def test_bounds_are_accepted_only_if_ordered(bounds):
    assert np.array_equal(Intervals(bounds.min(axis=2), bounds.max(axis=2)), np.sort(bounds))
    if (bounds[..., 0] > bounds[..., 1]).any():
        row, column = np.argwhere(bounds[..., 0] > bounds[..., 1])[0]
        with pytest.raises(BadInputError, match=f"row {row}, column {column}: lower bound"):
            as_intervals(bounds)
    else:
        assert np.array_equal(as_intervals(bounds), bounds)


@pytest.mark.parametrize(("bad", "cause"), [(2, "above"), (np.nan, "NaN"), (-np.inf, "infinite")])
def test_error_reports_row_index_beyond_first_chunk(bad, cause):
    lower = np.zeros((70_000, 3))
    lower[69_000, 2] = bad
    with pytest.raises(BadInputError, match=f"row 69000, column 2: .*{cause}"):
        Intervals(lower, np.ones_like(lower))


def test_read_only_memory_maps_are_shared(tmp_path):
    np.save(tmp_path / "bounds.npy", np.zeros((2, 2), np.float32))
    bounds = np.load(tmp_path / "bounds.npy", mmap_mode="r")
    assert np.shares_memory(Intervals(bounds, bounds).lower, bounds)


def test_bounds_are_immutable():
    lower = np.zeros((2, 2), np.float32)
    intervals = Intervals(lower, lower + 1)
    lower += 9
    assert not intervals.lower.any()
    for copy in (intervals, intervals[[1]], pickle.loads(pickle.dumps(intervals))):
        with pytest.raises(ValueError, match="read-only"):
            copy.lower[0] = 5


def test_train_test_split_returns_intervals():
    lower = np.arange(20.0).reshape(10, 2)
    subset, _, indices, _ = train_test_split(Intervals(lower, lower + 1), range(10), random_state=0)
    assert isinstance(subset, Intervals)
    assert np.array_equal(subset.table, np.hstack([lower, lower + 1])[indices])


@pytest.mark.parametrize("data", [[1, 2], [["a"]], [[1j]], np.ones((2, 0)), np.ones((2, 2, 3))])
def test_non_tabular_input_is_rejected(data):
    with pytest.raises(BadInputError):
        as_intervals(data)
