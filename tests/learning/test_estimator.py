import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from hexsym import learning
from hexsym.classification import TextureClassifier
from hexsym.learning import ECM, IFKCN, Estimator, IFKCNClassifier, Intervals, NotFittedError
from hexsym.learning.estimator import as_table, encode_labels
from hexsym.runtime import BadInputError

CLASSES = np.repeat([0, 1, 2], 15)
POINTS = np.random.default_rng(0).normal(size=(45, 2)) + 9 * CLASSES[:, None]
INTERVALS = Intervals(POINTS, POINTS + 1)
BUILT_IN_ESTIMATORS = [
    IFKCN(),
    ECM(),
    IFKCNClassifier(),
    learning.EvidentialKNN(),
    learning.SoftLabelKNN(),
    learning.ClusterFusion(),
    learning.GaussianClassifier(),
    learning.EvidentialNetwork(max_iter=30),
]


@dataclass(eq=False, repr=False, kw_only=True)
class MetaEstimator(Estimator):
    inner: Estimator


@pytest.mark.parametrize(
    ("estimator", "rows"),
    [
        (IFKCNClassifier(), INTERVALS),
        (IFKCNClassifier(), np.asarray(INTERVALS)),
        (make_pipeline(StandardScaler(), IFKCNClassifier()), POINTS),
        (make_pipeline(IFKCN(n_clusters=3), IFKCNClassifier()), INTERVALS),
        (make_pipeline(IFKCN(n_clusters=6), RidgeClassifier()), INTERVALS),
    ],
)
def test_cross_validation(estimator, rows):
    assert is_classifier(estimator)
    assert cross_val_score(estimator, rows, CLASSES, cv=3, error_score="raise").mean() > 0.65


def test_fit_transform_returns_distances():
    network = IFKCN(n_clusters=3)
    assert np.array_equal(network.fit_transform(INTERVALS).argmin(axis=1), network.labels_)


def test_grid_search_sets_parameters():
    search = GridSearchCV(IFKCNClassifier(), {"n_clusters": [1, 3]}, cv=3).fit(INTERVALS, CLASSES)
    assert repr(search.best_estimator_) == "IFKCNClassifier(n_clusters=3)"
    assert search.best_score_ == 1


def test_clones_are_unfitted_and_independent():
    outer = MetaEstimator(inner=IFKCN(n_clusters=2).fit(INTERVALS))
    copy = clone(outer)
    assert copy.set_params(inner__m0=3).get_params()["inner__m0"] == 3
    with pytest.raises(NotFittedError):
        copy.inner.predict(INTERVALS)
    assert outer.inner.m0 is None
    with pytest.raises(BadInputError, match="no parameter 'k'"):
        outer.set_params(k=1)


def test_wrong_feature_count_is_rejected():
    network = IFKCN(n_clusters=2).fit(INTERVALS)
    with pytest.raises(BadInputError, match="1 features, but IFKCN is expecting 2"):
        network.predict([[0.0]])


def test_as_table_validates_without_copying():
    table = POINTS.astype(np.float32)
    assert as_table(table) is table
    table[7, 1] = np.nan
    with pytest.raises(BadInputError, match="row 7, column 1"):
        as_table(table)


@pytest.mark.parametrize(
    "labels", [[1], [1.0, np.nan], [1.0, np.inf], [0.5, 1], ["a", None], [[1, 1], [2, 2]], None]
)
def test_invalid_labels_are_rejected(labels):
    with pytest.raises(BadInputError, match=r"label|target"):
        encode_labels(labels, 2)


@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit")
@pytest.mark.parametrize("estimator", [*BUILT_IN_ESTIMATORS, TextureClassifier()], ids=repr)
def test_sklearn_estimator_checks_pass(estimator):
    assert check_estimator(estimator, on_skip=None)
    for method in dir(estimator):
        if method.startswith(("predict", "transform", "assess", "memberships", "best_", "neighb")):
            with pytest.raises(NotFittedError) as caught:
                getattr(estimator, method)([[0.0]])
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), NotFittedError)


@pytest.mark.parametrize(("columns", "clusters"), [(50, 5), (60, 14), (400, 9)])
def test_defaults_recover_separated_clusters_in_high_dimensions(columns, clusters):
    rng, true_labels = np.random.default_rng(0), np.repeat(np.arange(clusters), 20)
    rows = rng.normal(rng.normal(size=(clusters, columns))[true_labels])
    predictions = [
        estimator_class(n_clusters=clusters).fit_predict(rows) for estimator_class in (IFKCN, ECM)
    ]
    predictions += [
        learning.cluster_table(rows, clusters, algorithm=a).labels for a in ("ecm", "ifkcn")
    ]
    predictions.append(IFKCNClassifier().fit(rows, true_labels).predict(rows))
    assert [adjusted_rand_score(true_labels, labels) for labels in predictions] == [1] * 5


@pytest.mark.parametrize("estimator", BUILT_IN_ESTIMATORS, ids=repr)
def test_stored_attributes_declare_every_fitted_attribute(estimator):
    model = clone(estimator).fit(POINTS, CLASSES)
    fitted_names = {name for name in vars(model) if name.endswith("_")}
    unstored_names = {"labels_"} if isinstance(model, ECM) else set()
    stored_names = {"n_features_in_", *model._stored_attributes}
    assert fitted_names - unstored_names == stored_names
    assert model.to_tree().keys() == stored_names | model.get_params().keys()
