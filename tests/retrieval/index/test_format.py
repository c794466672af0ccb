"""Indexes of every format must open, and match the descriptors that are computed today.

A failure means that stored indexes are misread: revert the change, or add an upgrade step.
``index-1.zip`` has a labelled index of six generated photographs, the photographs and two queries.
``index-2.zip`` has the result of ``update_index("photos", "index-2", labelled=True,
extractors=[corner_extractor])``, with ``anchor`` set to ``/photos``, no ``mounts``, and compacted.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hexsym
from hexsym.retrieval import open_view
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.content import _decode_image, describe_images
from hexsym_index import Store


@pytest.fixture(autouse=True)
def frozen_indexes(tmp_path, monkeypatch):
    for name in "index-1.zip", "index-2.zip":
        shutil.unpack_archive(Path(__file__).with_name(name), tmp_path)
    monkeypatch.chdir(tmp_path)


def run_queries(index):
    queries = "new.jpg", "photos/beach/1.jpg"
    return [hexsym.query(query, index, root="photos") for query in queries]


@pytest.mark.parametrize(("index", "format"), [("index", 1), ("index-2", 2)])
def test_each_format_can_be_searched_and_updated(index, format, corner_extractor):
    hexsym.check_index(index)
    summary = hexsym.summarise_index(index)
    assert (summary.format, summary.kinds.get("corner")) == (format, 6 if format == 2 else None)
    result = hexsym.query("new.jpg", index, k=3, root="photos")
    assert [Path(match.path).parent.name for match in result.results] == ["city"] * 3
    assert result.category == "city"
    location = hexsym.locate("crop.jpg", index, root="photos").results[0]
    assert location.path.endswith("beach/2.jpg")
    assert location.box == pytest.approx((40, 30, 130, 90), abs=1)
    shutil.move("new.jpg", "photos/city")
    report = hexsym.update_index("photos", index, root="photos")
    assert (report.unchanged, report.described) == (6, 1)
    hexsym.check_index(index)


def test_reading_does_not_modify_format_1(monkeypatch):
    def read_index_files():
        return {path: path.read_bytes() for path in Path("index").iterdir()}

    before = read_index_files()
    monkeypatch.setattr(os, "access", lambda *_: False)  # Read-only, even to root.
    assert all(result.results for result in run_queries("index"))
    hexsym.check_index("index")
    assert read_index_files() == before


def test_upgrade_is_atomic_and_keeps_results(monkeypatch):
    before, write = run_queries("index"), layout.IndexState.write

    def write_and_interrupt(state, txn):
        write(state, txn)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layout.IndexState, "write", write_and_interrupt)
        hexsym.update_index("photos", "index", root="photos")
    assert (hexsym.summarise_index("index").format, run_queries("index")) == (1, before)
    assert hexsym.update_index("photos", "index", root="photos").described == 0
    assert (hexsym.summarise_index("index").format, run_queries("index")) == (3, before)


def test_merge_accepts_both_formats(corner_extractor):
    for index in "index", "index-2":
        hexsym.merge_indexes(index, "merged")
    hexsym.check_index("merged")
    assert hexsym.summarise_index("merged").kinds["corner"] == 6
    assert hexsym.summarise_index("index").format == 1


def test_unknown_state_fields_survive_update():
    with Store("index", writable=True) as store:
        with store.read() as txn:
            state = layout.IndexState.read(txn, "index")
        state.unknown_fields["novelty"] = [1]
        state.format = layout.FORMAT_VERSION
        store.write(state.write)
    hexsym.update_index("photos", "index", root="photos")
    with open_view("index") as view:
        assert view.state.unknown_fields == {"novelty": [1]}


def test_descriptors_match_stored_ones_within_rounding():
    (content,) = describe_images([_decode_image("photos/city/1.jpg", "")], {})
    with open_view("index") as view:
        image = view.find("photos/city/1.jpg")
        stored = np.frombuffer(view.description(image), np.uint8)
        assert np.mean(stored == np.frombuffer(content.records["descriptions"], np.uint8)) > 0.9
        nearest = view.patch_codes.nearest(content.keypoints.codes, 1)
        assert np.mean((nearest.owners == image) & (nearest.distances <= 2)) > 0.9
