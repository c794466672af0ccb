"""Base classes and input validation that follow scikit-learn's API without depending on it.

Some error messages are worded as its ``check_estimator`` requires.
"""

import copy
import inspect
import sys
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.intervals import Intervals, as_floats, check_table_shape
from hexsym.runtime.errors import BadInputError


class NotFittedError(BadInputError, AttributeError):
    """An estimator was used before it was fitted."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFittedError, self.args  # A dynamically created subclass cannot be pickled.


class DataConversionWarning(UserWarning):
    """The labels had an unexpected shape and were converted."""


class Estimator:
    """An estimator that works in scikit-learn's ``Pipeline``, ``cross_val_score`` and searches.

    The constructor only stores its parameters under the same names, as a dataclass with
    ``eq=False`` does. ``fit`` sets attributes whose names end in ``_``, including
    ``n_features_in_``, and returns the estimator.
    """

    _estimator_type: ClassVar[str | None] = None
    _stored_attributes: ClassVar[tuple[str, ...]] = ()
    """The stored keys besides the parameters and ``n_features_in_``: each is the name of a fitted
    attribute, and is part of the file format. If empty, every fitted attribute is stored."""
    n_features_in_: int

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters; if ``deep``, those of nested estimators too."""
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and hasattr(value, "get_params"):
                params |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``inner__name`` sets a parameter of the nested estimator ``inner``."""
        valid_names, class_name = ", ".join(self.get_params(deep=False)), type(self).__name__
        for key in sorted(params):
            name, _, nested_key = key.partition("__")
            if name not in self.get_params(deep=False):
                raise BadInputError(f"{class_name} has no parameter {name!r}; it has {valid_names}")
            if nested_key:
                getattr(self, name).set_params(**{nested_key: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def clone(self) -> Self:
        """Return an unfitted estimator with copies of the same parameters."""
        params = self.get_params(deep=False).items()
        return type(self)(
            **{k: v.clone() if isinstance(v, Estimator) else copy.deepcopy(v) for k, v in params}
        )

    def to_tree(self) -> dict[str, Any]:
        """Return the parameters and fitted attributes as a tree for :mod:`hexsym.learning.hdf5`."""
        self._check_fitted()
        names = self._stored_attributes or [name for name in vars(self) if name.endswith("_")]
        values = self.get_params(deep=False) | {"n_features_in_": self.n_features_in_}
        values |= {name: value for name, value in vars(self).items() if name in names}
        return {name: _serialise_value(value) for name, value in values.items()}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Rebuild a fitted estimator from :meth:`to_tree`. Subclasses rebuild nested estimators."""
        values = {name: _deserialise_value(value) for name, value in tree.items()}
        estimator = cls(**{name: value for name, value in values.items() if name[-1] != "_"})
        vars(estimator).update(values)
        return estimator

    def _check_fitted(self, feature_count: int | None = None) -> None:
        """Raise unless the estimator is fitted, and on ``feature_count`` features if given."""
        name = type(self).__name__
        if not hasattr(self, "n_features_in_"):
            raise _add_sklearn_base(NotFittedError)(f"this {name} is not fitted; call fit first")
        if feature_count is not None and feature_count != self.n_features_in_:
            raise BadInputError(
                f"X has {feature_count} features, but {name} is expecting {self.n_features_in_} "
                "features as input"
            )

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params(deep=False).items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        # Only scikit-learn calls this method, so the import cannot fail.
        from sklearn.utils import ClassifierTags, Tags, TargetTags, TransformerTags

        is_classifier = self._estimator_type == "classifier"
        return Tags(
            estimator_type=self._estimator_type,
            target_tags=TargetTags(required=is_classifier),
            classifier_tags=ClassifierTags() if is_classifier else None,
            transformer_tags=TransformerTags() if hasattr(self, "transform") else None,
        )


class Classifier(Estimator):
    """An estimator that predicts one of ``classes_``."""

    _estimator_type = "classifier"
    classes_: NDArray[Any]

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class of each row."""
        raise NotImplementedError

    def score(self, X: Any, y: ArrayLike) -> float:
        """Return the accuracy of the predictions for ``X`` against the labels ``y``."""
        predicted = self.predict(X)
        return float(np.mean(predicted == _validate_labels(y, len(predicted))))


def as_table(data: Intervals | ArrayLike) -> NDArray[Any]:
    """Convert ``data`` to finite float rows (n, columns). Float32 and float64 are not copied.

    Intervals become their lower bounds followed by their upper bounds.
    """
    table = data.table if isinstance(data, Intervals) else as_floats(data)
    check_table_shape(table.shape)
    for chunk in iterate_row_chunks(*table.shape):
        if not (is_finite := np.isfinite(table[chunk])).all():
            row, column = np.argwhere(~is_finite)[0]
            raise BadInputError(f"row {chunk.start + row}, column {column} is NaN or infinite")
    return table


def check_positive_integers(**values: object) -> None:
    """Raise BadInputError for any keyword argument that is not a positive integer."""
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise BadInputError(f"{name} must be a positive integer, got {value!r}")


def get_default_fuzzifier(dimension_count: float) -> float:
    """Return the fuzzifier min(2, 1 + 4 / ``dimension_count``); 2 is the published value.

    Distances concentrate as dimensions are added, so with a fixed fuzzifier all prototypes
    converge to the mean of the data (Winkler, Klawonn and Kruse 2011).

    >>> get_default_fuzzifier(4), get_default_fuzzifier(50)
    (2.0, 1.08)
    """
    return min(1 + 4 / dimension_count, 2.0)


def encode_labels(y: ArrayLike, row_count: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the sorted classes, and the class index of each of the ``row_count`` labels ``y``.

    >>> encode_labels(["oak", "ash", "oak"], 3)
    (array(['ash', 'oak'], dtype='<U3'), array([1, 0, 1]))
    """
    labels = _validate_labels(y, row_count)
    if not row_count:
        raise BadInputError("y must have at least 1 label, got 0")
    if labels.dtype.kind == "f" and not np.all(np.isfinite(labels) & (labels == labels.round())):
        raise BadInputError(f"labels cannot be continuous, NaN or infinite, got {labels}")
    try:
        sorted_labels = np.sort(labels)  # np.unique would import numpy.ma
    except TypeError:
        raise BadInputError("labels must have one type; y may have a missing value") from None
    classes = sorted_labels[np.append(True, sorted_labels[1:] != sorted_labels[:-1])]
    return classes, np.searchsorted(classes, labels)


def _validate_labels(y: ArrayLike, row_count: int) -> NDArray[Any]:
    if y is None:
        raise BadInputError("a classifier requires y to be passed, but the target y is None")
    labels = np.asarray(y)
    if labels.shape == (row_count, 1):
        message = "A column-vector y was passed when a 1d array was expected; it is taken as one"
        warnings.warn(message, _add_sklearn_base(DataConversionWarning), stacklevel=4)
        labels = labels[:, 0]
    if labels.shape != (row_count,):
        raise BadInputError(f"y must have {row_count} labels, one per row, got {labels.shape}")
    return labels


def _add_sklearn_base(base: type[Any]) -> type[Any]:
    """Return a subclass of ``base`` and scikit-learn's class of that name, if it is imported."""
    if sklearn_class := getattr(sys.modules.get("sklearn.exceptions"), base.__name__, None):
        return type(base.__name__, (base, sklearn_class), {"__module__": __name__})
    return base


def _serialise_value(value: Any) -> Any:
    if isinstance(value, Intervals):
        return {"lower": value.lower, "upper": value.upper}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        return {"names": value.tolist()}
    if isinstance(value, Estimator):
        return value.to_tree()
    return value


def _deserialise_value(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"lower", "upper"}:
        return Intervals(**value)
    if isinstance(value, dict) and value.keys() == {"names"}:
        return np.array(value["names"])
    return value
