import numpy as np
import pytest

from hexsym.learning import IFKCN, IFKCNClassifier, hdf5

ROWS = np.array([[0.0], [10], [1], [11], [2], [30], [31]])
LABELS = ["ash", "oak", "ash", "oak", "oak", "yew", "elm"]


@pytest.fixture
def classifier():
    model = IFKCNClassifier(n_clusters=3, random_state=1).fit(ROWS, LABELS)
    np.testing.assert_allclose(
        np.sort(model.network_.prototypes_.lower[:, 0]), [1, 10.5, 30.5], 0.1
    )
    return model


def test_majority_vote_breaks_ties_by_class_order(classifier):
    assert classifier.predict([[2], [12], [30]]).tolist() == ["ash", "oak", "elm"]
    np.testing.assert_allclose(classifier.predict_proba([[2]]), [[2 / 3, 0, 1 / 3, 0]])


def test_prototypes_without_votes_are_skipped(classifier):
    near, middle, far = classifier.network_.predict([[1], [10], [30]])
    classifier.votes_[near] = 0
    assert classifier.best_matching_units([[0]]).tolist() == [[middle, far]]
    assert classifier.predict([[0]]).tolist() == ["oak"]


def test_neighbours_are_the_members_of_the_nearest_clusters(classifier):
    assert [rows.tolist() for rows in classifier.neighbours([[0], [25]], clusters=2)] == [
        [0, 2, 4, 1, 3],
        [5, 6, 1, 3],
    ]


def test_default_cluster_count_equals_class_count():
    assert IFKCNClassifier().fit(ROWS, LABELS).votes_.shape == (4, 4)


def test_serialisation_preserves_predictions():
    classifier = IFKCNClassifier(adaptive="cluster").fit(np.hstack([ROWS, ROWS % 3]), LABELS)
    loaded = IFKCNClassifier.from_tree(
        hdf5.unpack_tree(hdf5.pack_tree("t", 1, classifier.to_tree()), "t", 1)
    )
    assert isinstance(loaded.network_, IFKCN)
    assert loaded.get_params() == classifier.get_params()
    rows = np.random.default_rng(0).random((50, 2)) * [30, 3]
    assert np.array_equal(loaded.predict(rows), classifier.predict(rows))
