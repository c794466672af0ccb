"""Regression tests against ``frozen.npz``, the descriptors that 0.1.0 gave generated photographs.

A failure means that stored indexes are misread or rank differently: revert the change, or add an
upgrade step.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hexsym.images import read_picture
from hexsym.images.samples import PHOTO_THEMES, photo
from hexsym.retrieval import open_view
from hexsym.retrieval.descriptors.extraction import compute_descriptions
from hexsym.retrieval.descriptors.ranking_model import fit_ranking_model
from hexsym.retrieval.descriptors.records import read_description
from hexsym.retrieval.search.rankers import Ranking, score_chunks

TEST_DIRECTORY = Path(__file__).parent
PARTS = "overall", "colour", "shape"


def describe_arrays(images):
    return compute_descriptions([read_picture(image) for image in images])


def compute_cosines(vectors):
    unit = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    return unit @ unit.T


@pytest.fixture(scope="module")
def frozen():
    with np.load(TEST_DIRECTORY / "frozen.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def descriptions():
    return describe_arrays(photo(theme, seed) for theme in PHOTO_THEMES for seed in range(6))


def test_descriptions_match_frozen_within_rounding(descriptions, frozen):
    for description, stored in zip(descriptions[::6], frozen["descriptions"], strict=True):
        actual, expected = read_description(description), read_description(stored.tobytes())
        assert actual["covariance"] == pytest.approx(expected["covariance"], abs=0.02)
        for field in "colours", "patterns":
            assert np.abs(actual[field].astype(int) - expected[field]).mean() < 0.2
        for field in "mean", "spread", "energy":
            assert np.mean(actual["cells"][field] == expected["cells"][field]) > 0.98
        assert actual["regions"]["area"] == pytest.approx(
            expected["regions"]["area"].tolist(), abs=3
        )


@pytest.mark.parametrize("part", PARTS)
def test_fitted_similarities_match_frozen(descriptions, frozen, part):
    signatures = fit_ranking_model(descriptions).compute_signatures(descriptions)
    assert np.abs(compute_cosines(signatures[part]) - frozen[part]).mean() < 0.015


def test_stored_model_reproduces_stored_signatures(tmp_path):
    shutil.unpack_archive(TEST_DIRECTORY.parent / "index/index-1.zip", tmp_path)
    with open_view(tmp_path / "index") as view:
        ids = view.ids()
        actual = view.generation.compute_signatures([view.description(id) for id in ids])
        expected = np.frombuffer(b"".join(view.signatures(ids)), actual.dtype)
    for part in PARTS:
        assert np.abs(actual[part].astype(int) - expected[part]).max() <= 1
        assert np.bitwise_count(actual[f"{part}_codes"] ^ expected[f"{part}_codes"]).mean() < 1
    assert (actual["region_codes"] == expected["region_codes"]).mean() > 0.9


def make_patchwork(pairing, seed):
    """Random patches of three colours and three textures; ``pairing`` sets which go together."""
    rng = np.random.default_rng([pairing, seed])
    patch_types = rng.integers(3, size=(4, 6)).repeat(48, 0).repeat(48, 1)
    y, x = np.indices(patch_types.shape)
    textures = np.sin(np.stack([x / 1.2, y / 1.2, (x + y) / 4]))
    colours = np.array([[150, 110, 110], [110, 130, 110], [115, 120, 160]])
    texture = np.take_along_axis(textures, (patch_types[None] + pairing) % 3, 0)[0]
    noise = rng.normal(0, 4, patch_types.shape)
    return (colours[patch_types] + (25 * texture + noise)[..., None]).clip(0, 255).astype(np.uint8)


def test_search_uses_joint_colour_and_texture():
    pairings = np.arange(3).repeat(6)
    descriptions = describe_arrays(
        make_patchwork(pairing, seed) for seed, pairing in enumerate(pairings)
    )
    signatures = fit_ranking_model(descriptions).compute_signatures(descriptions)
    nearest = np.array(
        [
            np.argsort(-score_chunks(Ranking().ranker(query), [signatures]))[1:6]
            for query in signatures
        ]
    )
    assert np.mean(pairings[nearest] == pairings[:, None]) >= 0.82  # 0.72 without the codebooks.
