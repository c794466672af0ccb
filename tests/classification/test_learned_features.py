import numpy as np
import pytest

from hexsym.classification import Model, classify, cluster, train
from hexsym.classification.feature_weights import select_block_weights
from hexsym.classification.fitting import ArrayTable, fit_classifier
from hexsym.classification.prototypes import make_scorer_fitters
from hexsym.features.descriptor import Descriptor
from hexsym.features.whole_image import (
    add_backbone,
    describe_whole_images,
    get_learned_features,
    reset_zoom,
)
from hexsym.images.samples import texture
from hexsym.learning.metric import concatenate_metrics, learn_metric
from hexsym.runtime.errors import BadInputError, HexsymError

pytestmark = pytest.mark.filterwarnings("ignore:Too few examples")
NAMES = ("brick", "wood")
BLOCKS = [slice(start, start + 10) for start in range(0, 40, 10)]


@pytest.mark.parametrize(("informative_block", "min_weight"), [(0, 0.7), (3, 0.85)])
def test_discriminative_block_gets_the_largest_weight(informative_block, min_weight):
    classes = np.repeat(np.arange(8), 10)
    rows = np.random.default_rng(0).normal(size=(80, 40)).astype(np.float32)
    rows[:, BLOCKS[informative_block]] += 3.5 * np.eye(10)[classes]
    assert (
        select_block_weights(ArrayTable(rows), classes, np.arange(80), BLOCKS, 0)[informative_block]
        >= min_weight
    )


def test_large_head_angle_is_unknown_despite_a_small_distance():
    rng, all_classes = np.random.default_rng(0), np.repeat(np.arange(3), 40)
    rows = rng.normal(size=(120, 40)).astype(np.float32)
    rows[:, :30] += 2 * (all_classes[:, None] == 1)  # Class 2 equals class 0 but for its head.
    heads = np.eye(10)[all_classes] + rng.normal(0, 0.1, (120, 10))
    rows[:, 30:] = heads * rng.lognormal(0, 1, (120, 1))
    fitters = make_scorer_fitters("prototypes", 0.01, BLOCKS, BLOCKS, (0.4, 0.2, 0.2, 0.2))
    table, classes = ArrayTable(rows[:80:2]), all_classes[:80:2]
    classifier, _ = fit_classifier(fitters, table, classes, np.arange(40), false_positive_rate=0.03)
    assert classifier.predict(rows[1:80:2]).unknown.mean() <= 0.1
    assert classifier.predict(rows[80:]).unknown.mean() >= 0.95


def test_joined_metrics_add_their_squared_distances():
    rows = np.random.default_rng(0).normal(size=(30, 30)).astype(np.float32)
    metrics = [learn_metric(rows[:, block], np.arange(30) % 3) for block in BLOCKS[:3]]
    block_distances = [
        np.square(metric.transform(rows[:, block])).sum(1)
        for metric, block in zip(metrics, BLOCKS, strict=False)
    ]
    joined = np.square(concatenate_metrics(metrics, [2, 0, 0.5]).transform(rows)).sum(axis=1)
    np.testing.assert_allclose(joined, 2 * block_distances[0] + 0.5 * block_distances[2], rtol=1e-4)


def test_model_stores_its_backbone_and_supports_updates(backbone_file, tmp_path):
    dataset = {name: [texture(name, seed, 16) for seed in range(5)] for name in NAMES}
    model = train(dataset, backbone=backbone_file)
    model.save(tmp_path / "m.h5")
    summary = Model.load(tmp_path / "m.h5").summary()["backbone"]
    assert not summary["whole_images"]
    assert sum(summary["shares"].values()) == pytest.approx(1)
    unseen = [texture(name, 9, 16) for name in NAMES]
    assert list(classify(unseen, tmp_path / "m.h5")) == list(classify(unseen, model))
    updated = train({"grass": [texture("grass", 0, 16)]}, update=tmp_path / "m.h5")
    assert [result.label for result in classify(unseen, updated)] == list(NAMES)
    assert train(dataset, update=model, backbone=backbone_file).counts == (10, 10)
    with pytest.raises(HexsymError, match="no such file"):
        train(dataset, update=model, backbone=tmp_path / "other.safetensors")
    with pytest.raises(BadInputError, match="backbone"):
        train(dataset, method="paper", backbone=backbone_file)


def test_backbone_resizes_images_larger_than_the_window(backbone_file):
    dataset = {name: [texture(name, side, side) for side in (16, 16, 16, 24)] for name in NAMES}
    model = train(dataset, backbone=backbone_file, rotation_invariant=True)
    descriptor, image = model.descriptor, texture("wood", 9, 40)
    expected = reset_zoom(get_learned_features(descriptor)).rows(
        image[None], None, descriptor.pixels
    )[0]
    full, backbone_only, error = (
        *describe_whole_images(descriptor, [image]),
        *describe_whole_images(descriptor, [image, image[:4]], classical=False),
    )
    for described in full, backbone_only:
        np.testing.assert_allclose(described.row[-len(expected) :], expected, atol=1e-4)
    assert full.row[: -len(expected)].any()
    assert "too few" in str(error)
    assert sum(next(classify(image, model, tiles=True)).tiles.counts.values()) == 9


def test_cluster_with_a_backbone(backbone_file):
    images = [texture(name, seed, 32) for name in NAMES for seed in range(5)]
    labels = cluster(images, 2, backbone=backbone_file).grouping.labels
    assert (labels == labels[0]).tolist() == [True] * 5 + [False] * 5


def test_batch_order_is_preserved_with_mixed_shapes_and_errors(backbone_file):
    images = [texture("wood", seed, 24)[:, : 24 - 4 * (seed == 3)] for seed in range(5)]
    descriptor = add_backbone(Descriptor((16, 16)), backbone_file, images)
    *results, error, last = describe_whole_images(descriptor, [*images[:4], b"no image", images[4]])
    assert get_learned_features(descriptor).whole and isinstance(error, HexsymError)
    for image, described in zip(images, [*results, last], strict=True):
        [expected] = describe_whole_images(descriptor, [image])
        np.testing.assert_allclose(described.row, expected.row, atol=1e-3)
        assert described.size == image.shape[:2]
