import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hexsym.classification import TextureClassifier, TextureFeatures, fitting, prototypes
from hexsym.classification.examples import ExampleStore, Origin
from hexsym.classification.prototypes import make_scorer_fitters
from hexsym.images.box import Box
from hexsym.images.samples import texture
from hexsym.learning.distances import compute_squared_distances
from hexsym.learning.folds import NO_FOLD, allocate_quotas, assign_folds
from hexsym.learning.intervals import Intervals
from hexsym.learning.kernel_ridge import fit_kernel_ridge, predict_exact
from hexsym.learning.metric import Metric

CLASS_INDICES = st.lists(st.integers(0, 3), min_size=1, max_size=16).map(
    lambda labels: np.unique(labels, return_inverse=True)[1]
)


def make_blobs(counts, seed=0, separation=6.0):
    classes = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(classes), 12))
    return noise + separation * np.eye(12)[classes], classes


@given(CLASS_INDICES, st.data())
def test_assign_folds_splits_a_group_only_in_a_single_group_class(classes, data):
    groups = 4 * classes + data.draw(arrays(int, len(classes), elements=st.integers(0, 3)))
    folds = assign_folds(classes, groups, 5)
    for class_index in set(classes):
        is_member = classes == class_index
        assert (
            (folds[is_member] == NO_FOLD).all()
            if is_member.sum() == 1
            else len(set(folds[is_member])) > 1
        )
        if len(set(groups[is_member])) > 1:
            assert all(len(set(folds[groups == group])) == 1 for group in groups[is_member])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 100))
def test_allocate_quotas_uses_the_largest_feasible_cap(requested, total):
    cap = max((cap for cap in range(1, 31) if np.minimum(requested, cap).sum() <= total), default=1)
    assert (
        allocate_quotas(np.array(requested), total).tolist() == np.minimum(requested, cap).tolist()
    )


@given(CLASS_INDICES, st.data())
def test_belief_never_exceeds_plausibility(classes, data):
    rows = data.draw(arrays(float, (len(classes), 3), elements=st.sampled_from([0, 1, 2.5, -70])))
    predictions = TextureClassifier().fit(rows, classes).assess(np.vstack([rows, [1e4, 0, 0]]))
    assert ((predictions.belief >= 0) & (predictions.belief <= predictions.plausibility)).all()
    assert (predictions.plausibility <= 1).all()
    np.testing.assert_allclose(predictions.probabilities.sum(axis=1), 1)
    assert predictions.candidates[np.arange(len(rows) + 1), predictions.classes].all()


@pytest.mark.parametrize("rate", [0.02, 0.2])
@pytest.mark.parametrize("counts", [[600], [200, 200, 200]])
def test_false_positive_rate_matches_the_requested_rate(rate, counts):
    classifier = TextureClassifier(false_alarms=rate).fit(*make_blobs(counts))
    inliers = make_blobs(np.multiply(counts, 5), seed=1)[0]
    assert rate / 3 < classifier.assess(inliers).unknown.mean() < rate * 1.4
    assert classifier.assess(inliers + 12 * np.eye(12)[-1]).unknown.all()


def test_threshold_is_extrapolated_for_rates_below_the_sample_resolution():
    rows, classes = make_blobs([20])
    novelties = [
        TextureClassifier(false_alarms=rate).fit(rows, classes).assess(rows[:1] + 1).novelty[0]
        for rate in (0.05, 0.01, 0.001)
    ]
    assert novelties[0] > novelties[1] > novelties[2]


def test_probabilities_are_calibrated():
    classifier = TextureClassifier().fit(*make_blobs([150] * 3, separation=1.5))
    rows, classes = make_blobs([1000] * 3, seed=1, separation=1.5)
    predictions = classifier.assess(rows)
    assert predictions.probabilities.max(axis=1).mean() == pytest.approx(
        (predictions.classes == classes).mean(), abs=0.06
    )
    assert predictions.candidates[np.arange(len(rows)), classes].mean() > 0.97


def test_minority_classes_are_predicted():
    classifier = TextureClassifier().fit(*make_blobs([300, 3, 1], separation=9))
    assert classifier.score(*make_blobs([50, 50, 50], seed=1, separation=9)) > 0.97


def test_bimodal_class_is_classified_correctly():
    rows, subclusters = make_blobs([60] * 3, separation=0)
    rows[:, :4] += 10 * subclusters[:, None]
    classifier = TextureClassifier().fit(rows[::2], subclusters[::2] == 1)
    assert classifier.score(rows[1::2], subclusters[1::2] == 1) > 0.95


@pytest.mark.parametrize("sample_values", [1 << 20, 12 * 90])
def test_label_errors_are_detected_inside_and_outside_the_sample(sample_values):
    rows, classes = make_blobs([60] * 3, separation=9)
    mislabelled = np.arange(0, 180, 11)
    classes[mislabelled] = (classes[mislabelled] + 1) % 3
    fitters, table = (
        make_scorer_fitters("prototypes", 0.01, []),
        fitting.ArrayTable(np.float32(rows)),
    )
    classifier, label_errors = fitting.fit_classifier(
        fitters,
        table,
        classes,
        np.arange(180),
        false_positive_rate=0.03,
        max_sample_values=sample_values,
    )
    assert sorted(label_errors) == mislabelled.tolist()
    unseen, truth = make_blobs([50] * 3, seed=1, separation=9)
    assert (classifier.predict(np.float32(unseen)).classes == truth).all()


def test_training_outlier_does_not_raise_the_threshold():
    rows, classes = make_blobs([30])
    rows[7] += 50
    classifier = TextureClassifier().fit(rows, classes)
    assert classifier.suspects_.tolist() == [7]
    assert classifier.assess(rows[:1] + 5).unknown[0]


def test_estimators_work_in_scikit_learn_pipelines():
    rows, classes = make_blobs([10, 10], separation=12)
    original = rows.copy()
    pipeline = make_pipeline(StandardScaler(), TextureClassifier())
    assert cross_val_score(pipeline, rows, classes, cv=2).min() == 1
    assert cross_val_score(TextureClassifier(), Intervals(rows, rows + 1), classes, cv=2).min() == 1
    assert np.array_equal(rows, original)
    names = ["brick", "wood"] * 6
    images = [texture(name, seed, 32) for seed, name in enumerate(names)]
    pipeline = make_pipeline(TextureFeatures(), TextureClassifier())
    assert cross_val_score(pipeline, images, names, cv=2).min() == 1


def test_example_store_round_trips_rows():
    rows = np.random.default_rng(0).random((3, 3, 200_000), np.float32)
    rows[0, 1:], rows[1, 1] = rows[0, 0], rows[1, 0]
    with ExampleStore() as examples:
        examples.add(rows[:2], "oak", "one", "a.png", np.array([[0, 0, 8, 8], [8, 0, 8, 8]]))
        assert np.array_equal(examples[[0]], rows[:1, 0])
        examples.add(rows[2:], "ash", "two", "b.png")
        assert np.array_equal(examples[[2, 0, 1]], rows[[2, 0, 1], 0])
        augmented, positions = examples.read_augmented(np.array([2, 0, 1]))
        assert np.array_equal(augmented, rows[[2, 2, 1], [1, 2, 2]])
        assert positions.tolist() == [0, 0, 2]
        assert (examples.labels, examples.classes.tolist()) == (["ash", "oak"], [1, 1, 0])
        assert examples.get_origin(1) == Origin("a.png", Box(8, 0, 8, 8))


def test_blockwise_kernel_ridge_matches_the_exact_solution():
    rng, classes = np.random.default_rng(0), np.arange(450) % 3
    rows, queries = (rng.normal(size=(n, 8)).astype(np.float32) for n in (450, 5))
    ridge = fit_kernel_ridge(rows, [(rows, classes)], np.bincount(classes))
    train_distances, query_distances = (
        compute_squared_distances(rows, rows),
        compute_squared_distances(queries, rows),
    )
    expected = predict_exact(
        train_distances / train_distances.mean(), classes, query_distances / train_distances.mean()
    )
    np.testing.assert_allclose(ridge.predict(query_distances), expected, atol=5e-3)


@pytest.mark.parametrize("max_values", [30, 10**6])
def test_fit_prototypes_covers_every_cluster(monkeypatch, max_values):
    monkeypatch.setattr(prototypes, "_MAX_IFKCN_VALUES", max_values)
    rows = np.float32(make_blobs([40] * 5, separation=30)[0])
    identity = Metric(*np.float32([[0] * 12, [1] * 12]), np.empty((12, 0), "f4"), np.empty(0, "f4"))
    centres = prototypes._fit_class_prototypes(identity, rows, np.arange(len(rows)), 20)
    assert (
        len(centres) <= 20
        and compute_squared_distances(rows, np.float32(centres)).min(axis=1).max() < 50
    )
    assert not prototypes._fit_class_prototypes(identity, 0 * rows, np.arange(len(rows)), 20).any()
