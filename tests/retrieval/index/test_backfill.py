"""Adding an extractor to an existing index."""

import dataclasses
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym.images.box import Box
from hexsym.retrieval import Ranking, Searcher, View, describe_query, open_view
from hexsym.retrieval.index import writer
from hexsym.runtime import BadFileError, BadInputError

NO_CATEGORIES = Ranking(categories=False)


def save_parity_photo(collection, number):
    """Save a photograph whose top-left pixel is red if ``number`` is even, otherwise blue."""
    path = collection.save_photo(f"{number}.png", number)
    with Image.open(path) as image:
        image.putpixel((0, 0), (0, 0, 255) if number % 2 else (255, 0, 0))
        image.save(path)
    return path


@pytest.fixture
def files(collection):
    files = [save_parity_photo(collection, number) for number in range(10)]
    collection.update_index()
    return files


def get_parities(result):
    return [int(Path(match.path).stem) % 2 for match in result.results]


def read_signatures_by_digest(index):
    with open_view(index) as view:
        return {view.image(id).digest: view.signatures([id]) for id in view.ids()}


def test_backfill_equals_fresh_build_and_is_used_by_queries(
    collection, files, corner_extractor, tmp_path
):
    query_path = save_parity_photo(collection, 11).rename(tmp_path / "new.png")
    assert 0 in get_parities(hexsym.query(query_path, collection.index, k=4, ranking=NO_CATEGORIES))
    counts = {"unchanged": 10, "backfilled": 10}
    assert collection.update_index(extractors=[corner_extractor], dry_run=True) == counts
    assert collection.update_index(extractors=[corner_extractor]) == counts
    hexsym.update_index(
        files, tmp_path / "built", extractors=[corner_extractor], job=collection.make_job(workers=2)
    )
    assert read_signatures_by_digest(collection.index) == read_signatures_by_digest(
        tmp_path / "built"
    )

    options = {"k": 4, "ranking": NO_CATEGORIES}
    result = hexsym.query(query_path, collection.index, **options)
    assert get_parities(result) == [1] * 4
    assert dict(hexsym.query_files(query_path, collection.index, **options)) == {
        str(query_path): result
    }
    with open_view(collection.index) as view:
        searcher, box_query = Searcher(view), describe_query(query_path, Box(0, 0, 60, 60))
        assert np.frombuffer(searcher.with_rows(box_query).rows["corner"], "<f2")[:3].tolist() == [
            0,
            0,
            1,
        ]
        without_rows = dataclasses.replace(box_query, picture=None)
        result_count, baseline_count = (
            sum(get_parities(searcher.search(q, **options))) for q in (box_query, without_rows)
        )
        assert result_count > baseline_count
    feedback_result = hexsym.query(files[0], collection.index, like=[query_path], **options)
    assert [
        *dict(hexsym.query_files(files[0], collection.index, like=[query_path], **options)).values()
    ] == [feedback_result]


def test_stored_extractor_is_loaded_only_to_describe_new_images(
    collection, files, corner_extractor, monkeypatch
):
    collection.update_index(extractors=[corner_extractor])
    with monkeypatch.context() as patch:
        patch.setattr(View, "packed_extractor", None)
        files[1].rename(collection.photos / "21.png")
        assert hexsym.update_index(collection.photos, collection.index).moved == 1
        assert hexsym.query(files[0], collection.index, like=[files[2]]).results
    files[0].unlink()
    save_parity_photo(collection, 10)
    assert collection.update_index() == {"added": 1, "described": 1, "removed": 1, "unchanged": 9}
    assert set(hexsym.summarise_index(collection.index).kinds.values()) == {10}


def test_killed_backfill_keeps_results_and_resumes(
    collection, files, corner_extractor, monkeypatch
):
    before = hexsym.query(files[0], collection.index)
    monkeypatch.setattr(writer, "MAX_IMAGES_PER_COMMIT", 3)
    if (child := os.fork()) == 0:
        try:
            calls, add = itertools.count(), writer.Writer.add_changes
            writer.Writer.add_changes = lambda *arguments: (
                add(*arguments) if next(calls) < 7 else os.kill(os.getpid(), signal.SIGKILL)
            )
            collection.update_index(extractors=[corner_extractor])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    hexsym.check_index(collection.index)
    backfilled_count = hexsym.summarise_index(collection.index).kinds["corner"]
    assert 0 < backfilled_count < 10
    assert hexsym.query(files[0], collection.index) == before
    assert collection.update_index() == {"unchanged": 10, "backfilled": 10 - backfilled_count}
    assert hexsym.query(files[0], collection.index) != before


def test_backfill_defers_offline_and_changed_files(collection, files, corner_extractor):
    saved = [path.read_bytes() for path in files[:2]]
    files[0].unlink()
    files[1].write_bytes(files[2].read_bytes())
    assert collection.update_index(files[5], extractors=[corner_extractor]) == {
        "unchanged": 1,
        "backfilled": 8,
    }
    assert collection.errors == []
    assert "offline, changed or unreadable: 2." in collection.warnings[0]
    result_count = hexsym.query(files[5], collection.index, k=10, ranking=NO_CATEGORIES)
    assert len(result_count.results) == 10
    assert np.isfinite([match.score for match in result_count.results]).all()
    assert str(files[0]) in [
        match.path for match in result_count.results[:6]
    ]  # It is a crop of the same scene.
    for path, content in zip(files, saved, strict=False):
        path.write_bytes(content)
    assert collection.update_index(files[5]) == {"unchanged": 1, "backfilled": 2}
    assert (
        get_parities(hexsym.query(files[0], collection.index, k=5, ranking=NO_CATEGORIES))
        == [0] * 5
    )


def test_extractor_with_low_coverage_does_not_change_signatures(
    collection, files, corner_extractor
):
    before = read_signatures_by_digest(collection.index)
    for path in files[3:]:
        path.unlink()
    assert collection.update_index(files[0], extractors=[corner_extractor])["backfilled"] == 3
    assert read_signatures_by_digest(collection.index) == before


def test_arrays_are_backfilled_when_supplied_again(collection, scenes, corner_extractor):
    arrays = {"/a": scenes[0], "/b": scenes[1]}
    hexsym.update_index(arrays, collection.index)
    assert (
        hexsym.update_index(arrays, collection.index, extractors=[corner_extractor]).backfilled == 2
    )


def test_merge_copies_extractor_and_next_update_backfills(
    collection, files, corner_extractor, tmp_path
):
    hexsym.update_index(
        [files[0], save_parity_photo(collection, 10)],
        tmp_path / "other",
        extractors=[corner_extractor],
    )
    hexsym.merge_indexes(tmp_path / "other", collection.index, job=collection.make_job())
    assert collection.warnings == ["Images without corner rows until the next update: 9."]
    assert collection.update_index() == {"unchanged": 11, "backfilled": 9}


def test_mismatched_and_unregistered_extractors_are_rejected(
    collection, files, corner_extractor, tmp_path
):
    other = dataclasses.replace(corner_extractor, weights=corner_extractor.weights * 2)
    collection.update_index(extractors=[corner_extractor])
    hexsym.update_index(files[0], tmp_path / "other", extractors=[other])
    with pytest.raises(BadFileError, match="'corner' descriptors have different settings"):
        collection.update_index(extractors=[other])
    with pytest.raises(BadFileError, match="'corner' descriptors have different settings"):
        hexsym.merge_indexes(tmp_path / "other", collection.index)
    with pytest.raises(BadInputError, match="unregistered"):
        collection.update_index(
            extractors=[
                type("Other", (type(corner_extractor),), {"name": "unregistered"})(
                    corner_extractor.weights
                )
            ]
        )
    assert collection.update_index(extractors=[corner_extractor]) == {"unchanged": 10}
