import io

import h5py
import numpy as np
import pytest

from hexsym.images.picture import read_picture
from hexsym.images.samples import PHOTO_THEMES, photo
from hexsym.learning import hdf5
from hexsym.learning.distances import normalise_rows
from hexsym.retrieval.descriptors import ranking_model
from hexsym.retrieval.descriptors.blocks import BLOCKS, fit_codebook
from hexsym.retrieval.descriptors.embedding import PARTS, Part, _fit_projection
from hexsym.retrieval.descriptors.extraction import compute_descriptions
from hexsym.retrieval.descriptors.ranking_model import (
    RankingModel,
    fit_categories,
    fit_ranking_model,
)
from hexsym.retrieval.descriptors.records import (
    NO_CATEGORY,
    collect_hash_codes,
)
from hexsym.runtime.errors import BadInputError, HexsymError

THEMES = [theme for _ in range(6) for theme in sorted(PHOTO_THEMES)]


@pytest.fixture(scope="module")
def descriptions():
    return compute_descriptions([read_picture(photo(theme, n)) for n, theme in enumerate(THEMES)])


@pytest.fixture(scope="module")
def model(descriptions):
    return fit_ranking_model(descriptions, THEMES[:15] + [None] * 15)


def test_fit_is_deterministic(descriptions, model):
    refitted = fit_ranking_model(descriptions, THEMES[:15] + [None] * 15)
    assert refitted.to_bytes() == model.to_bytes()


def test_serialised_model_gives_same_signatures(descriptions, model):
    stored = RankingModel.from_bytes(model.to_bytes())
    assert (
        stored.compute_signatures(descriptions).tobytes()
        == model.compute_signatures(descriptions).tobytes()
    )


def test_serialised_model_keeps_its_blocks_and_parts(descriptions, model, monkeypatch):
    data, before = model.to_bytes(), model.compute_signatures(descriptions)
    monkeypatch.delitem(BLOCKS, "turned patterns")  # The last key, so undo keeps the order.
    monkeypatch.setitem(PARTS, "overall", Part(64, 3))
    assert fit_ranking_model(descriptions[:4]).compute_signatures(descriptions)[
        "overall"
    ].shape == (30, 64)
    assert (
        RankingModel.from_bytes(data).compute_signatures(descriptions).tobytes() == before.tobytes()
    )


def test_table_of_contents_matches_hdf5(model):
    data = model.to_bytes()
    np.testing.assert_equal(
        *(read(data, "search model", 2) for read in (hdf5.unpack_from_toc, hdf5.unpack_tree))
    )
    with h5py.File(io.BytesIO(data)) as file:
        assert np.array_equal(file["groups/prototypes_"], model.groups.prototypes_)


def test_later_model_version_is_rejected():
    with pytest.raises(HexsymError, match="upgrade"):
        RankingModel.from_bytes(hdf5.pack_with_toc("search model", 3, {}))


def test_categories_are_predicted_and_labels_override(descriptions, model):
    names = np.array(model.categories.names)
    assert names[model.compute_signatures(descriptions)["category"]].tolist() == THEMES
    assert names[model.compute_signatures(descriptions[:1], ["meadow"])["category"]] == "meadow"


@pytest.mark.parametrize("examples_per_class", [1, 2, 3, 8])
def test_few_shot_categories_match_nearest_neighbour_accuracy(examples_per_class):
    classes = np.arange(600) % 6
    vectors = np.random.default_rng(0).normal(4 * np.eye(6, 192)[classes]).astype(np.float32)
    count = 6 * examples_per_class
    categories = fit_categories(vectors[:count], list(map(str, classes[:count])))
    predictions = categories.predict_proba(vectors).argmax(axis=1)
    nearest = classes[(vectors @ normalise_rows(vectors[:count]).T).argmax(axis=1)]
    assert np.mean(predictions == classes) > np.mean(nearest == classes) - 0.05


def test_ecm_groups_follow_themes(descriptions):
    signatures = fit_ranking_model(descriptions).compute_signatures(descriptions)
    assert (signatures["category"] == NO_CATEGORY).all()
    by_theme = signatures["group"].reshape(6, 5)
    assert len(set(by_theme.ravel())) == 3
    assert (by_theme == by_theme[0]).mean() >= 0.9


def test_hash_codes_cover_parts_and_regions(descriptions, model):
    signatures = model.compute_signatures(descriptions[:3])
    codes, indices = collect_hash_codes(signatures)
    assert signatures.itemsize <= 1000
    for index, signature in enumerate(signatures):
        expected = [signature[f"{part}_codes"] for part in ("overall", "colour", "shape")]
        expected.append(signature["region_codes"][signature["regions"]["area"] > 0])
        assert np.array_equal(codes[indices == index], np.concatenate(expected))


def test_hamming_distance_tracks_angle(model):
    vectors = np.zeros((2, 192), np.float32)
    vectors[:, :2] = [[1, 0], [0.5, 0.75**0.5]]
    one, other = ranking_model.hash_vectors(vectors, model.planes["overall"])
    assert np.bitwise_count(one ^ other).mean() == pytest.approx(64 / 3, abs=4)


@pytest.mark.parametrize("labels", [[None], ["a"], ["a", "a"], ["a", "b"], ["a", None, "b"]])
def test_fit_accepts_tiny_samples(descriptions, labels):
    fitted = fit_ranking_model(descriptions[: len(labels)], labels)
    signatures = RankingModel.from_bytes(fitted.to_bytes()).compute_signatures(descriptions[:8])
    vectors = normalise_rows(signatures["overall"])
    assert (vectors[7] @ vectors[: len(labels)].T).max() < 0.8


def test_zero_weight_disables_block(descriptions):
    gains = fit_ranking_model(descriptions[:4], weights={"colours": 0}).embedding.gains
    assert not gains[:256].any()
    assert gains[256:].all()
    with pytest.raises(BadInputError, match="colors"):
        fit_ranking_model(descriptions, weights={"colors": 0})


def test_vlad_matches_loop_oracle():
    points = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
    codebook = fit_codebook(points)
    offsets = ((points[:50] - codebook.centre) @ codebook.axes)[:, None] - codebook.words
    memberships = np.exp(-np.square(offsets).sum(axis=2) / (2 * codebook.variance))
    memberships /= memberships.sum(axis=1, keepdims=True)
    sums = np.array(
        [
            s @ o / np.sqrt(s.sum() + 1)
            for s, o in zip(memberships.T, offsets.swapaxes(0, 1), strict=True)
        ]
    )
    expected = sums / np.sqrt(np.abs(sums) + 0.01)
    assert codebook.encode_vlad(points[:50]) == pytest.approx(expected.ravel(), abs=1e-3)


def test_projection_recovers_singular_vectors():
    rows = np.random.default_rng(0).normal(size=(200, 600)) * 0.8 ** np.arange(600)
    projection = _fit_projection(rows.astype(np.float16), slice(0, 600), 8)
    overlaps = np.linalg.svd(rows, full_matrices=False).Vh[:8] @ (
        projection.levels * projection.scales
    )
    assert np.abs(overlaps) == pytest.approx(np.eye(8), abs=0.02)
