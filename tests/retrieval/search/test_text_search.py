"""Ranking by text, in indexes with a CLIP that has random weights."""

import numpy as np
import pytest

import hexsym
from hexsym.backbone.clip import encode_tokens
from hexsym.backbone.registry import load_text_encoder
from hexsym.images.samples import PHOTO_THEMES, photo
from hexsym.retrieval import merge_indexes
from hexsym.retrieval.index import layout, training
from hexsym.retrieval.index.text_lists import TextLists, read_embeddings
from hexsym.retrieval.index.view import open_view
from hexsym.retrieval.search import text_search
from hexsym.retrieval.search.text_search import rank_by_text

TEXT = "a dog on a beach"


@pytest.fixture(scope="module")
def images():
    themes = list(PHOTO_THEMES)[:4]
    return {f"/{name}/{n}": photo(name, n)[::4, ::4] for name in themes for n in range(6)}


@pytest.fixture(scope="module")
def index(images, clip_file, tmp_path_factory):
    hexsym.update_index(images, index := tmp_path_factory.mktemp("index"), backbone=clip_file)
    return index


def rank_ids(index, text=TEXT, depth=99, **options):
    with open_view(index) as view:
        return rank_by_text(view, text, depth=depth, **options).ids.tolist()


def test_scores_are_cosines_less_typicality(index, clip_file):
    tokenizer, weights = load_text_encoder(clip_file)
    with open_view(index) as view:
        ids, rows = read_embeddings(view.txn, "clip", view.ids())
        cosines = rows @ encode_tokens(weights, tokenizer.encode(TEXT))
        cosines -= 0.25 * (rows - rows.mean(axis=0)) @ rows.mean(axis=0)
        matches = rank_by_text(view, TEXT, depth=5)
    assert matches.ids.tolist() == ids[np.argsort(-cosines)[:5]].tolist()
    assert matches.scores == pytest.approx(cosines[matches.ids].clip(0), abs=1e-5)
    assert matches.warning is None


def test_examples_move_their_neighbours_and_are_omitted(index):
    with open_view(index) as view:
        rows, records = read_embeddings(view.txn, "clip", view.ids())[1], view.records(0)
    plain, neighbour = rank_ids(index), int(np.argsort(rows @ (rows[0] - rows.mean(axis=0)))[-1])
    liked, unliked = rank_ids(index, liked=[records]), rank_ids(index, unliked=[records])
    assert liked.index(neighbour) < plain.index(neighbour) < unliked.index(neighbour)
    assert rank_ids(index, liked=[0], depth=23) == [id for id in liked if id != 0]


@pytest.mark.parametrize(
    ("text", "warning"), [("dog " * 10**5, "first 75"), ("犬", "English")], ids="ab"
)
def test_long_and_non_latin_texts_give_results_and_a_warning(index, text, warning):
    with open_view(index) as view:
        matches = rank_by_text(view, text, depth=3)
    assert len(matches.ids) == 3 and warning in matches.warning


def test_blank_text_is_rejected(index):
    with pytest.raises(hexsym.BadInputError, match="text is empty"):
        rank_ids(index, " \n")


def test_backfill_beside_another_backbone(images, index, clip_file, backbone_file, tmp_path):
    hexsym.update_index(images, tmp_path, backbone=backbone_file)
    with pytest.raises(hexsym.BadFileError, match=f"--index {tmp_path} --backbone clip"):
        rank_ids(tmp_path)
    assert hexsym.update_index(images, tmp_path, backbone=clip_file).backfilled == len(images)
    assert rank_ids(tmp_path) == rank_ids(index)
    assert hexsym.update_index(images, tmp_path, backbone=clip_file).backfilled == 0


def test_merge_copies_the_text_encoder(index, tmp_path):
    merge_indexes([index], tmp_path / "merged")
    assert rank_ids(tmp_path / "merged") == rank_ids(index)


def test_lists_follow_insertions_deletions_and_filters(images, clip_file, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 10)
    monkeypatch.setattr(layout, "EXTRACTOR_CHUNK_BYTES", 5000)
    hexsym.update_index(images, tmp_path, backbone=clip_file)
    first_path = next(iter(images))
    hexsym.update_index({first_path: images[first_path][::-1]}, tmp_path)
    expected = rank_ids(tmp_path, exhaustive=True)
    with open_view(tmp_path) as view:
        assert TextLists(view.txn, view.state).read_deleted_ids().tolist() == [0]
    assert sorted(expected) == list(range(1, 25)) and rank_ids(tmp_path) == expected
    odd_ids = np.arange(1, 25, 2)
    assert rank_ids(tmp_path, allowed_ids=odd_ids) == [id for id in expected if id % 2]
    assert rank_ids(tmp_path, allowed_ids=odd_ids[:0]) == []

    monkeypatch.setattr(text_search, "_ENTRIES_PER_CANDIDATE", 0)  # Reads only the best list.
    probed = rank_ids(tmp_path)
    assert 0 < len(probed) < 24 and expected.index(probed[0]) < 6
