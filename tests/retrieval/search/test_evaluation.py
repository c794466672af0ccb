import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score

from hexsym.cli.main import execute_command
from hexsym.images.samples import photo
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.search.evaluation import (
    RECALL_LEVELS,
    average_measures,
    evaluate_index,
    measure_ranking,
)
from hexsym.retrieval.search.query import query
from hexsym.retrieval.search.rankers import Ranking
from hexsym.runtime.errors import BadInputError, HexsymError
from hexsym.runtime.job import Job

DIRECTORY_CONTENTS = {
    "city": [("city", 1), ("city", 2), ("city", 3), ("desert", 4)],
    "desert": [("desert", 1), ("desert", 2), ("desert", 3)],
    "meadow": [("meadow", 1)],
}


def save_photo(directory, theme, seed):
    directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo(theme, seed)).reduce(2).save(path := directory / f"{theme}-{seed}.png")
    return path


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """An index with one desert photograph in the city directory, and a single meadow."""
    workspace = tmp_path_factory.mktemp("evaluation")
    for name, photos in DIRECTORY_CONTENTS.items():
        for theme, seed in photos:
            save_photo(workspace / "photos" / name, theme, seed)
    update_index(workspace / "photos", workspace / "index")
    return workspace


def evaluate_with_warnings(*arguments, **options):
    warnings = []
    return evaluate_index(*arguments, job=Job(on_note=warnings.append), **options), warnings


@pytest.mark.parametrize("method", ["default", "paper"])
def test_evaluation_matches_query_results(workspace, method):
    ranking, expected = Ranking(method=method), []
    for path in workspace.glob("photos/[cd]*/*"):
        others = query(path, workspace / "index", k=8, ranking=ranking).results[1:]
        expected.append(
            measure_ranking([Path(item.path).parent == path.parent for item in others], k=2)
        )
    evaluation, (warning,) = evaluate_with_warnings(workspace / "index", k=2, ranking=ranking)
    for name, value in vars(average_measures(expected)).items():
        assert getattr(evaluation.overall, name) == pytest.approx(value)
    assert {name: item.queries for name, item in evaluation.categories.items()} == {
        "city": 4,
        "desert": 3,
    }
    assert warning.startswith("Skipped") and warning.endswith(": 1.")
    precisions = [outcome.measures.average_precision for outcome in evaluation.worst]
    assert precisions == pytest.approx(sorted(item.average_precision for item in expected))
    for outcome in evaluation.worst:
        assert all(
            is_relevant == (Path(p).parent.name == outcome.category)
            for p, is_relevant in outcome.results
        )


@pytest.mark.parametrize("use_external_query", [False, True])
def test_images_beyond_depth_are_ranked(workspace, tmp_path, use_external_query):
    queries = save_photo(tmp_path / "desert", "desert", 7) if use_external_query else None
    options = {"k": 1, "ranking": Ranking(diffusion=False)}
    expected = evaluate_with_warnings(workspace / "index", queries, **options)[0]
    assert evaluate_with_warnings(workspace / "index", queries, depth=2, **options)[0] == expected


def test_sample_limits_query_count(workspace):
    assert evaluate_with_warnings(workspace / "index", sample=3)[0].overall.queries == 3


def test_external_queries_use_directory_name_as_category(workspace, tmp_path):
    save_photo(tmp_path / "meadow", "meadow", 7)
    save_photo(tmp_path / "beach", "beach", 7)
    evaluation, warnings = evaluate_with_warnings(workspace / "index", tmp_path, k=1)
    assert list(evaluation.categories) == ["meadow"]
    assert (evaluation.overall.precision, evaluation.overall.relevant, len(warnings)) == (1, 1, 1)
    with pytest.raises(HexsymError, match="nothing to measure"):
        evaluate_with_warnings(workspace / "index", tmp_path / "beach")


def test_query_label_does_not_leak_into_ranking(workspace, tmp_path):
    update_index(workspace / "photos", tmp_path / "index", labelled=True)
    evaluation, warnings = evaluate_with_warnings(
        tmp_path / "index", ranking=Ranking(method="paper")
    )
    assert evaluation.worst[0].measures.first_rank > 3
    assert "without categories" in warnings[-1]


def test_single_directory_is_rejected(workspace, tmp_path):
    update_index(workspace / "photos" / "desert", tmp_path / "index")
    with pytest.raises(HexsymError, match="at least two directories"):
        evaluate_with_warnings(tmp_path / "index")


def test_command_prints_table_or_json_and_plots_curve(workspace, tmp_path, capsys):
    command = ["evaluate", "--index", str(workspace / "index"), "-k", "2"]
    assert execute_command([*command, "--curve", str(tmp_path / "curve.png")]) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [row[0] for row in rows] == ["city", "desert", "(all)"]
    with Image.open(tmp_path / "curve.png") as curve:
        assert curve.width > 640
    assert execute_command([*command, "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert f"{fields['precision']:.3f}" == rows[-1][header.index("precision@2")]
    assert fields["categories"]["desert"]["relevant"] == 2


def test_curve_does_not_overwrite_input(workspace, tmp_path, capsys):
    use_external_query, indexed = (
        save_photo(tmp_path / "city", "city", 9),
        workspace / "photos/city/city-1.png",
    )
    for target in (use_external_query, indexed):
        before = target.read_bytes()
        arguments = [tmp_path, "--index", workspace / "index", "--curve", target]
        assert execute_command(["evaluate", *map(str, arguments)]) == 2
        assert target.name in capsys.readouterr().err
        assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["examples", "--curve", "curve.png"], "--curve needs --index"),
        (["examples", "-k", "3"], "-k needs --index"),
        (["--index", "photos.index", "--label-field", "kind"], "--label-field is for a classifier"),
    ],
)
def test_mismatched_evaluate_option_is_rejected(arguments, message, capsys):
    assert execute_command(["evaluate", *arguments]) == 2
    assert message in capsys.readouterr().err


rankings = st.lists(st.booleans(), min_size=1, max_size=60).filter(any)


def test_measures_match_hand_computed_example():
    measures = measure_ranking(np.isin(range(1, 11), [1, 3, 6]), k=5)
    assert measures.normalised_rank == pytest.approx(2 / 15)
    assert measures.average_precision == pytest.approx((1 + 2 / 3 + 3 / 6) / 3)
    assert (measures.precision, measures.recall, measures.r_precision) == (2 / 5, 2 / 3, 2 / 3)
    assert (measures.first_rank, measures.relevant) == (1, 3)


@given(rankings)
def test_precisions_match_definitions(relevance):
    measures = measure_ranking(relevance)
    expected = average_precision_score(relevance, -np.arange(len(relevance)))
    assert measures.average_precision == pytest.approx(expected)
    points = [
        (hits / sum(relevance), hits / n)
        for n, hits in enumerate(itertools.accumulate(relevance), 1)
    ]
    curve = [max(p for recall, p in points if recall >= level) for level in RECALL_LEVELS]
    assert measures.curve == pytest.approx(curve)


@given(rankings)
def test_normalised_rank_is_bounded(relevance):
    bound, count = 1 - sum(relevance) / len(relevance), len(relevance)
    measures = measure_ranking(relevance)
    assert (measures.first_rank - 1) / count <= measures.normalised_rank <= bound + 1e-12
    assert measure_ranking(sorted(relevance, reverse=True)).normalised_rank == 0
    assert measure_ranking(sorted(relevance)).normalised_rank == pytest.approx(bound)


def test_random_rankings_average_half_the_bound():
    all_measures = [
        measure_ranking(order) for order in set(itertools.permutations([1, 1, 0, 0, 0]))
    ]
    assert average_measures(all_measures).normalised_rank == pytest.approx((1 - 2 / 5) / 2)


def test_nested_averages_weight_queries_equally():
    perfect, reversed_order = measure_ranking([1, 0]), measure_ranking([0, 1])
    nested = average_measures([average_measures([perfect] * 3), reversed_order])
    assert (nested.queries, nested.first_rank, nested.curve[-1]) == (4, 1.25, 0.875)


@pytest.mark.parametrize(
    "call",
    [
        lambda: measure_ranking([0, 0]),
        lambda: measure_ranking([1], k=0),
        lambda: average_measures([]),
    ],
)
def test_undefined_measures_are_rejected(call):
    with pytest.raises(BadInputError):
        call()
