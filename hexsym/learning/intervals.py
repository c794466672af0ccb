"""Arrays of closed intervals, the input type of symbolic data analysis."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.learning.distances import iterate_row_chunks
from hexsym.runtime.errors import BadInputError


class _NonNumericError(BadInputError, TypeError):
    """The data does not consist of real numbers."""


class Intervals:
    """An array of finite intervals with ``lower <= upper``.

    It is indexed like its bounds, so scikit-learn can split its rows. The bounds are read-only
    copies; float arrays that are already read-only, such as memory maps, are shared. Conversion
    to a NumPy array appends an axis of length 2.

    >>> ranges = Intervals([[0, 1], [2, 2]], [[1, 3], [2, 5]])
    >>> ranges[1].upper
    array([2., 5.])
    >>> Intervals([[0, 4]], [[1, 3]])
    Traceback (most recent call last):
    hexsym.runtime.errors.BadInputError: row 0, column 1: lower bound 4.0 is above upper bound 3.0
    """

    __slots__ = ("_lower", "_upper")

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        self._lower, self._upper = _copy_if_writable(lower), _copy_if_writable(upper)
        if self._lower.shape != self._upper.shape:
            shapes = f"{self._lower.shape} and {self._upper.shape}"
            raise BadInputError(f"lower and upper must have the same shape, got {shapes}")
        _check_order(np.atleast_1d(self._lower), np.atleast_1d(self._upper))

    @classmethod
    def spanning(cls, values: ArrayLike, axis: int) -> Self:
        """Return [minimum, maximum] of ``values`` along ``axis``.

        >>> Intervals.spanning([[3, 1, 2]], axis=1)
        Intervals(lower=[1.], upper=[3.])
        """
        array: NDArray[Any] = np.asanyarray(values)
        return cls(array.min(axis=axis), array.max(axis=axis))

    @property
    def lower(self) -> NDArray[Any]:
        """The lower bounds."""
        return self._lower

    @property
    def upper(self) -> NDArray[Any]:
        """The upper bounds."""
        return self._upper

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of either bound."""
        return self._lower.shape

    @property
    def table(self) -> NDArray[Any]:
        """All lower bounds of a row and then all its upper bounds: shape (..., 2 × columns)."""
        return np.concatenate([self._lower, self._upper], axis=-1)

    def __len__(self) -> int:
        return len(self._lower)

    def __getitem__(self, key: Any) -> Self:
        subset = object.__new__(type(self))
        subset._lower = _make_read_only_view(self._lower[key])
        subset._upper = _make_read_only_view(self._upper[key])
        return subset

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("intervals cannot become one array without a copy")
        return np.stack([self._lower, self._upper], axis=-1, dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._lower, self._upper)

    def __repr__(self) -> str:
        lower, upper = (np.array2string(b, separator=", ") for b in (self._lower, self._upper))
        return f"Intervals(lower={lower}, upper={upper})"


Data = Intervals | ArrayLike
"""The input of an estimator: rows of intervals or of numbers."""


def as_intervals(data: Data) -> Intervals:
    """Convert ``data`` to a table of intervals, shape (rows, columns), with at least one column.

    An array (rows, columns, 2) holds lower and upper bounds; an array (rows, columns) holds
    points, which become zero-width intervals. A float array is not copied.
    """
    if not isinstance(data, Intervals):
        values = _make_read_only_view(data)
        has_bounds_axis = values.ndim == 3 and values.shape[2] == 2
        lower, upper = (values[..., 0], values[..., 1]) if has_bounds_axis else (values, values)
        data = Intervals(lower, upper)
    check_table_shape(data.shape)
    return data


def check_table_shape(shape: tuple[int, ...]) -> None:
    """Require two dimensions and at least one column. scikit-learn matches these messages."""
    if len(shape) != 2:
        raise BadInputError(f"expected shape (rows, columns), got {shape}. Reshape your data")
    if not shape[1]:
        raise BadInputError(f"got 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def as_floats(data: ArrayLike) -> NDArray[Any]:
    """Convert real numbers to a float64 array. A float32 or float64 array is not copied."""
    try:
        values = np.asarray(data)
        if values.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        if hasattr(data, "toarray"):
            raise ValueError("sparse data not supported")
        return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise _NonNumericError(f"expected an array of real numbers ({error})") from None


def _copy_if_writable(bounds: ArrayLike) -> NDArray[Any]:
    values = as_floats(bounds)
    return _make_read_only_view(values.copy() if values.flags.writeable else values)


def _make_read_only_view(bounds: ArrayLike) -> NDArray[Any]:
    view = as_floats(bounds).view()
    view.flags.writeable = False
    return view


def _check_order(lower: NDArray[Any], upper: NDArray[Any]) -> None:
    for chunk in iterate_row_chunks(len(lower), lower[:1].size):
        low, high = lower[chunk], upper[chunk]
        is_valid = (low <= high) & np.isfinite(low) & np.isfinite(high)
        if is_valid.all():
            continue
        index = np.argwhere(~is_valid)[0]
        low, high = low[tuple(index)], high[tuple(index)]
        index[0] += chunk.start
        location = f"row {index[0]}, column {index[1]}" if len(index) == 2 else f"item {index}"
        if np.isfinite([low, high]).all():
            raise BadInputError(f"{location}: lower bound {low} is above upper bound {high}")
        raise BadInputError(f"{location}: bounds may not be NaN or infinite, got [{low}, {high}]")
