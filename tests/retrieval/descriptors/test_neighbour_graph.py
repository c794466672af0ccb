import numpy as np
import pytest

from hexsym.learning.distances import normalise_rows
from hexsym.retrieval.descriptors.neighbour_graph import (
    compute_transitivity,
    estimate_group_weights,
    fit_diffusion_map,
)

CLASSES = np.arange(400) % 10


def make_clusters(noise, classes=CLASSES):
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=(400, 40))[classes] + rng.normal(0, noise, (400, 40)))


def test_transitivity_matches_loop_oracle():
    neighbours = np.random.default_rng(0).integers(30, size=(30, 6))
    closed = [
        k == i or k in neighbours[i]
        for i in range(30)
        for j in neighbours[i]
        for k in neighbours[j]
    ]
    assert compute_transitivity(neighbours) == pytest.approx(np.mean(closed))


def estimate_weights(*groups, group_counts=None):
    counts = group_counts or [1] * (len(groups) - 1)
    return estimate_group_weights([[rows] for rows in groups], counts)


def test_noise_group_gets_negligible_weight():
    (noise, compact, overlapping), _ = estimate_weights(*map(make_clusters, (100, 0.5, 1)))
    assert compact == 1 > overlapping > 0.1 > 0.01 > noise


def test_built_in_features_dominate_an_uninformative_extractor():
    (built_in, noise), _ = estimate_weights(make_clusters(0.5), make_clusters(100))
    assert built_in == 1 > 0.01 > noise


def test_built_in_features_are_discounted_only_if_redundant():
    backbone = make_clusters(0.5)
    (redundant, _), _ = estimate_weights(make_clusters(0.4), backbone)
    (complementary, _), _ = estimate_weights(make_clusters(0.5, np.arange(400) // 40), backbone)
    assert redundant < 0.2 < 0.8 < complementary


def test_no_layer_outweighs_the_last_layer():
    weights, _ = estimate_weights(*map(make_clusters, (100, 0.5, 1.5)), group_counts=[2])
    assert weights[1] == weights[2] == 1


def test_clusterability_is_high_only_for_classes():
    classes, scenes, unstructured = (
        make_clusters(0.5),
        make_clusters(0.5, np.arange(400) // 4),
        make_clusters(100),
    )
    assert [estimate_weights(rows, rows)[1] for rows in (classes, scenes, unstructured)] == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize("count", [1, 2, 25])
def test_small_or_constant_input_gives_finite_results(count):
    for rows in make_clusters(1)[:count], np.zeros((count, 40), np.float32):
        weights, clusterability = estimate_weights(rows, rows)
        assert (weights > 0.1).all()
        assert np.isfinite(fit_diffusion_map(rows, clusterability)).all()


def test_diffusion_map_generalises_to_held_out_images():
    def compute_within_class_cosine(rows):
        return (normalise_rows(rows) @ normalise_rows(rows).T)[
            CLASSES[:100, None] == CLASSES[:100]
        ].mean()

    training, held_out = np.split(make_clusters(1), [300])
    assert (
        compute_within_class_cosine(held_out @ fit_diffusion_map(training, 1))
        > compute_within_class_cosine(held_out) + 0.2
    )
    assert compute_within_class_cosine(
        held_out @ fit_diffusion_map(training, 1)
    ) > compute_within_class_cosine(held_out @ fit_diffusion_map(training, 0))
