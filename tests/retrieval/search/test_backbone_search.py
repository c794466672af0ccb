"""Search in an index with a backbone that has random weights."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hexsym
from hexsym.cli.main import execute_command
from hexsym.images.box import Box
from hexsym.images.samples import photo
from hexsym.retrieval import Ranking, Searcher, open_view
from hexsym.retrieval.descriptors.ranking_model import fit_ranking_model
from hexsym.runtime import Job
from hexsym.runtime.errors import OverBudgetError
from hexsym.runtime.memory import MIB, limit_memory, require_memory, reserve_memory

THEMES = "beach", "city", "desert"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, backbone_file):
    workspace = tmp_path_factory.mktemp("learned")
    for theme in THEMES:
        (workspace / "photos" / theme).mkdir(parents=True)
        for n in range(3):
            Image.fromarray(photo(theme, n)).save(workspace / f"photos/{theme}/{n}.jpg")
    Image.fromarray(photo("city", 9)).save(workspace / "new.jpg")
    weights = shutil.copy(backbone_file, workspace)
    hexsym.update_index(workspace / "photos", workspace / "index", labelled=True, backbone=weights)
    Path(weights).unlink()
    return workspace


def test_queries_need_only_the_index(workspace, monkeypatch):
    for library in "safetensors", "huggingface_hub":
        monkeypatch.setitem(sys.modules, library, None)
    query_path, index = workspace / "new.jpg", workspace / "index"
    for options in (
        {},
        {"box": Box(20, 20, 200, 150)},
        {"like": [photo("city", 8)], "unlike": [workspace / "photos/beach/0.jpg"]},
        {"ranking": Ranking(colour=0)},
        {"ranking": Ranking(colour=1)},
    ):
        result = hexsym.query(query_path, index, k=2, **options)
        assert len(result.results) == 2
        job = Job(workers=1 if options else 2, solo_seconds=0)
        assert dict(hexsym.query_files(query_path, index, k=2, job=job, **options)) == {
            str(query_path): result
        }
    with open_view(index) as view:
        # The pixels have another digest than the file, so the query is described again.
        pixels = np.asarray(Image.open(workspace / "photos/city/1.jpg"))
        best = Searcher(view).search(pixels).results[0]
    assert (Path(best.path).parts[-2:], best.score) == (("city", "1.jpg"), 1)


def test_backbone_rows_affect_overall_and_shape_but_not_colour(workspace):
    with open_view(workspace / "index") as view:
        first, second = view.records(0), view.records(8)
        original, mixed = view.generation.compute_signatures(
            [first, first | {"backbone": second["backbone"]}]
        )
    same = [np.array_equal(original[part], mixed[part]) for part in ("overall", "shape", "colour")]
    assert same == [False, False, True]


def test_cached_training_vectors_equal_recomputed_ones(workspace):
    with open_view(workspace / "index") as view:
        records = [view.records(id) for id in view.ids()]
    fitted = fit_ranking_model(records, group_widths={"backbone": [64, 48]}).embedding
    recomputed = replace(fitted, training_vectors={}).transform(records)["overall"]
    assert fitted.transform(records)["overall"] == pytest.approx(recomputed, abs=1e-6)


def test_command_backfill_equals_fresh_build(workspace, backbone_file, tmp_path, capsys):
    hexsym.update_index(workspace / "photos", tmp_path, labelled=True)
    command = ["index", workspace / "photos", "--index", tmp_path, "--backbone", backbone_file]
    assert execute_command([*map(str, command), "--jobs", "1"]) == 0
    assert "9 backfilled" in capsys.readouterr().out
    assert hexsym.query(workspace / "new.jpg", tmp_path) == hexsym.query(
        workspace / "new.jpg", workspace / "index"
    )


def test_backbone_counts_against_memory_budget(workspace, backbone_file, tmp_path):
    with pytest.raises(OverBudgetError, match=r"the backbone: .* pass --memory 1\d\dMiB"):
        hexsym.update_index(
            workspace, tmp_path / "index", backbone=backbone_file, job=Job(memory=96 * MIB)
        )
    assert not (tmp_path / "index").exists()
    with (
        limit_memory(40 * MIB),
        reserve_memory(20 * MIB),
        pytest.raises(OverBudgetError, match="114MiB"),
    ):
        require_memory(30 * MIB, "large.jpg")
