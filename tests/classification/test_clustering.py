"""Clustering of images and tables."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score, pairwise_distances, silhouette_score

from hexsym.classification.clustering import cluster
from hexsym.cli.main import execute_command
from hexsym.display.clusters import draw_grouping
from hexsym.images.palette import get_class_colour
from hexsym.images.samples import texture
from hexsym.learning.cluster_selection import ALGORITHMS, cluster_table, compute_silhouette
from hexsym.learning.intervals import Intervals

NAMES = ["grass"] * 9 + ["gravel"] * 8 + ["weave"] * 7
IMAGES = [texture(name, seed) for seed, name in enumerate(NAMES)]
parametrize_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@parametrize_algorithm
def test_cluster_recovers_the_textures_and_their_count(algorithm):
    grouping = cluster(IMAGES, algorithm=algorithm).grouping
    assert grouping.labels.tolist() == [0] * 9 + [1] * 8 + [2] * 7


@parametrize_algorithm
def test_single_distinct_image_is_an_outlier(algorithm):
    grouping = cluster([*IMAGES, texture("leopard", 0)], algorithm=algorithm).grouping
    assert len(grouping.prototypes) == 3 and grouping.outliers[-1]


def test_images_outside_the_sample_keep_their_order():
    tiles = np.stack([image[:32, :32] for image in IMAGES] * 18)
    assert adjusted_rand_score(cluster(tiles, 3).grouping.labels, NAMES * 18) == 1


def test_identical_images_form_one_cluster():
    grouping = cluster([IMAGES[0]] * 5).grouping
    assert grouping.candidates.tolist() == [[True]] * 5


@parametrize_algorithm
def test_ambiguous_rows_and_outliers_are_flagged(algorithm):
    rows, truth = make_blobs(90, centers=[[0, 0], [12, 0], [0, 12]], random_state=0)
    rows = np.vstack([rows, [6, 0], [14, 14]]) * [1, 1000]
    grouping = cluster_table(rows, 3, algorithm=algorithm)
    assert adjusted_rand_score(grouping.labels[:90], truth) == 1
    assert grouping.between[90] and grouping.outliers[91]
    assert (grouping.between | grouping.outliers)[:90].mean() < 0.05
    assert set(np.flatnonzero(grouping.candidates[90])) == set(grouping.labels[:90][truth < 2])


@parametrize_algorithm
def test_concentric_intervals_are_separated_by_width(algorithm):
    radii = np.random.default_rng(0).normal(np.repeat([[1], [5]], 10, axis=0), 0.2)
    grouping = cluster_table(Intervals(-radii, radii), algorithm=algorithm)
    assert adjusted_rand_score(grouping.labels, np.arange(20) // 10) == 1
    plot = np.asarray(draw_grouping(grouping))
    assert all((plot == get_class_colour(index)).all(axis=2).any() for index in range(2))


@parametrize_algorithm
@given(rows=arrays(np.float64, (5, 2), elements=st.sampled_from([0, 0.1, 7])))
def test_duplicates_and_constant_columns_still_give_memberships(algorithm, rows):
    grouping = cluster_table(rows, 4, algorithm=algorithm)
    assert len(grouping.prototypes) == min(4, len(np.unique(rows, axis=0)))
    assert_allclose(grouping.memberships.sum(axis=1), 1)


def test_silhouette_matches_scikit_learn():
    rows, labels = make_blobs(40, cluster_std=4, random_state=0)
    labels[0] = 7
    expected = silhouette_score(rows, labels)
    assert compute_silhouette(pairwise_distances(rows), labels) == pytest.approx(expected)


def test_command_reports_an_unreadable_file_and_continues(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"{index:02}.png")
    (tmp_path / "broken.png").write_bytes(b"")
    assert execute_command(["cluster", ".", "--picture", "00.png"]) == 2
    assert execute_command(["cluster", "00.png", "01.png", "--clusters", "3"]) == 2
    capsys.readouterr()
    assert execute_command(["cluster", ".", "--json", "--picture", "all.jpg"]) == 1
    output, errors = capsys.readouterr()
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["cluster"] for row in rows] == [0] * 9 + [1] * 8 + [2] * 7
    assert rows[0]["path"].endswith("00.png") and "broken.png" in errors
    with Image.open("all.jpg") as plot:
        assert plot.height > 900
    assert execute_command(["cluster", "00.png", "01.png", "20.png", "--clusters", "2"]) == 0
    assert "3 images in 2 clusters" in capsys.readouterr().out
