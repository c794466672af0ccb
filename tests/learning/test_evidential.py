"""The evidential classifiers, checked against Dempster's rule applied one source at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score

from hexsym.belief import Masses, dempster
from hexsym.learning import hdf5
from hexsym.learning.evidential import (
    ClusterFusion,
    EvidentialKNN,
    GaussianClassifier,
    SoftLabelKNN,
    combine_singleton_sources,
)
from hexsym.learning.evidential_network import EvidentialNetwork, compute_loss_and_gradients
from hexsym.runtime.errors import BadInputError

ROWS, LABELS = load_iris(return_X_y=True)
for_each_classifier = pytest.mark.parametrize(
    "classifier",
    [
        EvidentialKNN(),
        SoftLabelKNN(),
        EvidentialNetwork(max_iter=60),
        ClusterFusion(),
        GaussianClassifier(),
    ],
    ids=lambda classifier: type(classifier).__name__,
)


@for_each_classifier
def test_cross_validation_accuracy_on_iris(classifier):
    assert cross_val_score(classifier, ROWS, LABELS, cv=3).mean() > 0.92


@for_each_classifier
def test_predictions_survive_serialisation_and_rescaling(classifier):
    names = np.array(["c", "a", "b"])[LABELS]
    rows = ROWS + np.random.default_rng(0).normal(0, 0.01, ROWS.shape)  # No tied neighbours.
    model = clone(classifier).fit(rows, names)
    restored = type(model).from_tree(
        hdf5.unpack_tree(hdf5.pack_tree("test", 1, model.to_tree()), "test", 1)
    )
    assert_allclose(restored.predict_proba(rows), model.predict_proba(rows), atol=1e-12)
    assert_array_equal(restored.predict(rows), model.predict(rows))
    rescaled = clone(classifier).fit(rows * 1e-4 + 50, names)
    assert_allclose(rescaled.predict_proba(rows * 1e-4 + 50), model.predict_proba(rows), atol=1e-3)
    assert model.predict(rows[:0]).shape == (0,)


@for_each_classifier
@settings(max_examples=15)
@given(data=st.data(), count=st.integers(1, 8))
def test_degenerate_training_data_gives_ordered_evidence(classifier, data, count):
    rows = data.draw(arrays(np.float64, (count, 2), elements=st.sampled_from([0, 0.1, 7])))
    labels = data.draw(arrays(np.intp, count, elements=st.integers(0, 3)))
    actual = clone(classifier).fit(rows, labels).predict_evidence([*rows, [1e6, -1e6]])
    assert_allclose(actual.pignistic.sum(axis=1), 1)
    assert (actual.belief >= 0).all() and (actual.plausibility <= 1).all()
    assert (actual.belief <= actual.pignistic).all() and (
        actual.pignistic <= actual.plausibility
    ).all()


@pytest.mark.parametrize("classifier", [EvidentialKNN(), SoftLabelKNN(), EvidentialNetwork()])
def test_distant_row_has_vacuous_masses(classifier):
    masses = classifier.fit(ROWS, LABELS).predict_masses([[100, 100, 100, 100]])
    assert masses.mass([1, 1, 1])[0, 0] == pytest.approx(1)


def test_singleton_combination_matches_worked_example():
    masses = combine_singleton_sources(-np.log1p(-np.array([[0.6, 0.5]])))
    assert_allclose(masses.values, np.array([[3, 2, 2]]) / 7)
    assert_allclose(masses.pignistic(), np.array([[4, 3]]) / 7)


def iterate_neighbour_sources(rows, sets, query):
    distances = np.square(rows - query).sum(axis=1)
    for index in np.argsort(distances)[:5]:
        class_rows = rows[LABELS[index] == LABELS]
        bandwidth = np.square(class_rows[:, None] - class_rows).sum() / (
            len(class_rows) * (len(class_rows) - 1)
        )
        support = 0.95 * np.exp(-distances[index] / bandwidth)
        yield Masses([sets[index], [1, 1, 1]], [support, 1 - support])


@given(st.integers(0, 2**32))
def test_knn_masses_equal_dempster(seed):
    rng = np.random.default_rng(seed)
    rows, query = ROWS + rng.normal(0, 0.3, ROWS.shape), rng.normal(ROWS[70], 0.5)
    expected = dempster(*iterate_neighbour_sources(rows, np.eye(3)[LABELS], query))
    actual = EvidentialKNN().fit(rows, LABELS).predict_masses([query])
    assert_allclose(actual.mass(expected.focal_sets), expected.values, atol=1e-12)

    soft_knn = SoftLabelKNN(spaces=[[0, 1], [2, 3]]).fit(rows, LABELS)
    sepals = iterate_neighbour_sources(rows[:, :2], soft_knn.soft_labels_[0], query[:2])
    petals = iterate_neighbour_sources(rows[:, 2:], soft_knn.soft_labels_[1], query[2:])
    expected = dempster(dempster(*sepals), dempster(*petals))
    actual = soft_knn.predict_masses([query])
    assert_allclose(actual.mass(expected.focal_sets), expected.values, atol=1e-12)


def test_soft_labels_suppress_label_noise():
    rows = np.concatenate([np.arange(10), np.arange(10) + 30.0])[:, None]
    labels = np.repeat([0, 1], 10)
    labels[4] = 1
    soft_knn = SoftLabelKNN().fit(rows, labels)
    assert np.flatnonzero(soft_knn.soft_labels_[0].all(axis=1)).tolist() == [4]
    assert soft_knn.predict_evidence(rows[4:5]).belief[0, 1] == 0
    assert EvidentialKNN().fit(rows, labels).predict_evidence(rows[4:5]).belief[0, 1] > 0


def test_fusion_estimates_confusion_out_of_fold():
    labels = np.random.default_rng(0).permutation(LABELS)
    assert ClusterFusion(n_neighbors=1).fit(ROWS, labels).rates_.diagonal().mean() < 0.5


def test_unscaled_reliability_vanishes_for_large_features():
    rows = ROWS * 1000
    unscaled = ClusterFusion(scale_free=False).fit(rows, LABELS).predict_proba(rows)
    assert len(np.unique(unscaled.round(9), axis=0)) == 3
    assert len(np.unique(ClusterFusion().fit(rows, LABELS).predict_proba(rows), axis=0)) > 50


def test_network_matches_dempster_and_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"prototypes": (4, 2), "trust": 4, "decay": 4, "votes": (4, 3)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    rows, labels = rng.normal(size=(6, 2)), np.arange(6) % 3
    error, gradients = compute_loss_and_gradients(weights, rows, labels)

    units = []
    for prototype, logit, decay, votes in zip(*weights.values(), strict=True):
        kernel = np.exp(-(decay**2) * np.square(rows - prototype).sum(axis=1) / 2)
        support = 0.99 * kernel / (1 + np.exp(-logit))
        units.append(Masses.from_singletons(support[:, None] * votes**2 / np.sum(votes**2)))
    probabilities = dempster(*units).pignistic()
    assert error == pytest.approx(np.square(probabilities - np.eye(3)[labels]).sum() / 12)
    network = EvidentialNetwork(max_iter=1).fit(rows, labels)
    network.weights_, network.origin_, network.scale_ = weights, 0, 1
    assert_allclose(network.predict_proba(rows), probabilities)

    for name, values in weights.items():
        for index in np.ndindex(values.shape):
            perturbed = values.copy()
            perturbed[index] += 1e-7
            change = (
                compute_loss_and_gradients(weights | {name: perturbed}, rows, labels)[0] - error
            )
            assert gradients[name][index] == pytest.approx(change / 1e-7, abs=1e-6)


def test_gaussian_probabilities_follow_the_normal_density():
    within_variance = np.mean([ROWS[label == LABELS].var(axis=0) for label in range(3)], axis=0)
    densities = []
    for class_rows in (ROWS[label == LABELS] for label in range(3)):
        covariance = 0.7 * np.cov(class_rows.T, bias=True) + 0.3 * np.diag(within_variance)
        residuals = ROWS - class_rows.mean(axis=0)
        exponent = np.vecdot(residuals @ np.linalg.inv(covariance), residuals)
        densities.append(np.exp(-exponent / 2) / np.sqrt(np.linalg.det(covariance)))
    actual = GaussianClassifier(shrinkage=0.3).fit(ROWS, LABELS).predict_proba(ROWS)
    assert_allclose(actual.T, densities / np.sum(densities, axis=0), atol=1e-4)


@pytest.mark.parametrize(
    "classifier",
    [
        EvidentialKNN(n_neighbors=0),
        SoftLabelKNN(spaces=[[0, 4]]),
        SoftLabelKNN(threshold=2),
        EvidentialNetwork(n_prototypes=0),
        GaussianClassifier(shrinkage=0),
    ],
)
def test_invalid_parameters_are_rejected(classifier):
    with pytest.raises(BadInputError):
        classifier.fit(ROWS, LABELS)
