import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hexsym.cli.main import execute_command
from hexsym.images.box import Box
from hexsym.images.samples import PHOTO_THEMES, TEXTURE_CLASSES, photo, texture
from hexsym.retrieval.index import training
from hexsym.retrieval.index.update import remove_images, update_index
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.localization.locator import locate_files
from hexsym.retrieval.search.query import query, query_files
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Searcher, describe_query
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym_index import Store


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for theme in PHOTO_THEMES:
        (directory / theme).mkdir()
        for seed in range(8):
            Image.fromarray(photo(theme, seed)).save(directory / theme / f"{seed}.jpg", quality=92)
    for name in ("a-copy.jpg", "z-copy.jpg"):
        shutil.copy(directory / "city/0.jpg", directory / "city" / name)
    return directory


@pytest.fixture(scope="module")
def index(photos, tmp_path_factory):
    index = tmp_path_factory.mktemp("index")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 10)
        update_index(photos, index)
    return index


def get_themes(result):
    return [Path(match.path).parent.name for match in result.results]


def get_paths(result):
    return [match.path for match in result.results]


def get_file_names(result):
    return [Path(path).name for path in get_paths(result)]


def run_query_command(capsys, *args):
    status = execute_command(["query", *map(str, args)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize("theme", PHOTO_THEMES)
def test_new_photograph_retrieves_its_theme(index, theme, method):
    assert (
        get_themes(query(photo(theme, 99), index, k=4, ranking=Ranking(method=method)))
        == [theme] * 4
    )


@pytest.mark.parametrize("name", ["0.jpg", "a-copy.jpg", "z-copy.jpg"])
def test_query_file_ranks_first_then_its_copies(photos, index, name):
    results = query(photos / "city" / name, index, k=4).results
    assert results[0].path == str(photos / "city" / name)
    assert [match.score == 1 for match in results] == [True, True, True, False]


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("P", "gif"), ("RGB", "webp")])
def test_converted_image_retrieves_original(photos, index, tmp_path, mode, suffix):
    image = Image.open(photos / "desert/3.jpg")
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / f"twin.{suffix}")
    assert get_paths(query(tmp_path / f"twin.{suffix}", index, k=1)) == [
        str(photos / "desert/3.jpg")
    ]


def test_smaller_k_gives_prefix_of_ranking(index):
    all_results = query(photo("beach", 99), index, k=10**9).results
    assert len({match.path for match in all_results}) == len(all_results) == 42
    assert [match.score for match in all_results] == sorted(
        (match.score for match in all_results), reverse=True
    )
    assert query(photo("beach", 99), index, k=7).results == all_results[:7]
    with pytest.raises(BadInputError, match="at least 1"):
        query(photo("beach", 99), index, k=0)


@pytest.mark.parametrize(
    "ranking",
    [Ranking(diffusion=False), Ranking(colour=1, diffusion=False), Ranking(method="paper")],
)
def test_candidates_recall_exhaustive_results(index, monkeypatch, ranking):
    with open_view(index) as view:
        searcher, ids, is_recalled = Searcher(view, candidates=6), view.ids(), []
        expected = [searcher.search(id, k=3, ranking=ranking, exhaustive=True) for id in ids[::3]]
        monkeypatch.setattr(view, "ids", None)
        for id, exhaustive in zip(ids[::3], expected, strict=True):
            paths = get_paths(searcher.search(id, k=3, ranking=ranking))
            is_recalled += [path in paths for path in get_paths(exhaustive)]
    assert np.mean(is_recalled) >= 0.85


def test_query_without_hash_matches_returns_results(index, tmp_path):
    index = shutil.copytree(index, tmp_path / "index")
    with Store(index, writable=True) as store:
        store.write(lambda txn: View(txn, index).region_codes.delete(range(40)))
    with open_view(index) as view:
        searcher, paper = Searcher(view, candidates=12), Ranking(method="paper")
        assert len(searcher.search(texture("brick", 0), k=3, ranking=paper).results) == 3


def test_cache_size_does_not_change_results(index):
    expected = query(photo("meadow", 99), index, k=42)
    with open_view(index) as view:
        assert get_paths(Searcher(view, cached=24).search(photo("meadow", 99), k=42)) == get_paths(
            expected
        )


def test_feedback_pins_liked_and_omits_unliked(photos, index):
    liked = [photos / f"meadow/{n}.jpg" for n in range(3)]
    unliked = [photos / f"beach/{n}.jpg" for n in range(1, 5)]
    result = query(photos / "beach/0.jpg", index, k=50, like=liked, unlike=unliked)
    assert get_paths(result)[:4] == list(map(str, [photos / "beach/0.jpg", *liked]))
    assert len(result.results) == 42 - len(unliked)
    assert get_themes(result)[4:8] == ["meadow"] * 4


def test_single_feedback_image_needs_no_list(photos, index):
    beach, meadow = str(photos / "beach/0.jpg"), str(photos / "meadow/0.jpg")
    for example in (meadow, photo("meadow", 20)):
        expected = query(beach, index, like=[example])
        assert query(beach, index, like=example) == expected
        assert list(query_files(beach, index, like=example)) == [(beach, expected)]


def test_non_image_query_is_rejected(index, tmp_path, capsys):
    with pytest.raises(BadInputError, match="expected a path"):
        query({"not": "an image"}, index)
    assert run_query_command(capsys, tmp_path, "--index", index) == (
        2,
        "",
        f"hexsym: no images in {tmp_path}\n",
    )


@pytest.mark.parametrize("search", [query_files, locate_files])
def test_progress_total_is_known_except_for_iterators(photos, index, search):
    totals = []
    job = Job(on_progress=lambda task, process, total: totals.append(total))
    next(search(photos / "beach", index, job=job))
    assert totals[0] == 8
    assert len(list(search(iter([photos / "beach/0.jpg"]), index, job=job))) == 1
    assert totals[-2] is None


def test_colour_weight_selects_colour_or_shape(tmp_path):
    def make_tinted_texture(name, tint, seed=0):
        make_grey = np.atleast_3d(texture(name, seed, 128)).mean(axis=2, keepdims=True)
        return ((make_grey - make_grey.mean() + 130).clip(0, 255) * tint).astype(np.uint8)

    tints = {"red": (1, 0.7, 0.6), "blue": (0.6, 0.8, 1)}
    images = {
        f"{c} {n}": make_tinted_texture(n, tints[c])
        for c in tints
        for n in ("brick", "grass", "water")
    }
    del images["red brick"]
    update_index(images, tmp_path)
    first = [
        get_file_names(
            query(
                make_tinted_texture("brick", tints["red"], 1),
                tmp_path,
                ranking=Ranking(colour=weight),
            )
        )[0]
        for weight in (0, 1)
    ]
    assert first[0] == "blue brick"
    assert first[1].startswith("red")


def test_box_query_retrieves_matching_texture_region(tmp_path):
    def make_grey(name, seed):
        return np.asarray(Image.fromarray(texture(name, seed, 128)).convert("L"))

    class_names = list(TEXTURE_CLASSES)
    pairs = {
        f"{a} {b}": np.hstack([make_grey(a, 1), make_grey(b, 2)])
        for a in class_names
        for b in class_names[:3]
    }
    update_index(pairs, tmp_path)
    query_image = np.hstack([make_grey(class_names[0], 3), make_grey(class_names[4], 4)])
    results = query(query_image, tmp_path, k=3, box=Box(128, 0, 500, 128)).results
    assert [Path(match.path).name.split()[0] for match in results] == [class_names[4]] * 3
    assert all(match.box.x + match.box.width / 2 < 128 for match in results)
    assert get_file_names(
        query(
            np.hstack([make_grey(class_names[1], 5), make_grey(class_names[1], 6)]), tmp_path, k=1
        )
    ) == [f"{class_names[1]} {class_names[1]}"]


def test_box_of_indexed_image_matches_itself(index):
    with open_view(index) as view:
        first = Searcher(view).search(view.ids()[3], box=Box(300, 200, 999, 1)).results[0]
        assert (first.id, first.box) == (view.ids()[3], Box(300, 200, 84, 1))


def test_empty_tiny_and_blank_collections(tmp_path):
    blanks = {f"/{side}": np.zeros((side, side), np.uint8) for side in (8, 9, 10)}
    for count in (1, 2, 3):
        update_index(dict(list(blanks.items())[:count]), tmp_path)
        last = list(blanks)[count - 1]
        assert get_paths(query(blanks[last], tmp_path))[0] == last
        assert len(query(photo("city", 0), tmp_path, box=Box(0, 0, 50, 50)).results) == count
    remove_images(list(blanks), tmp_path)
    assert query(photo("city", 0), tmp_path).results == ()


@pytest.mark.parametrize(("count", "images_per_theme"), [(2, 3), (4, 2)])
def test_small_collection_retrieves_same_theme(tmp_path, count, images_per_theme):
    class_names = ("city", "desert", "beach", "meadow")[:count]
    images = {
        f"/{class_name}/{n}": photo(class_name, n)
        for class_name in class_names
        for n in range(images_per_theme)
    }
    update_index(images, tmp_path)
    for path, image in images.items():
        assert (
            get_themes(query(image, tmp_path, k=images_per_theme))
            == [Path(path).parent.name] * images_per_theme
        )


def test_searcher_switches_to_later_snapshot(tmp_path):
    update_index({"beach": photo("beach", 0)}, tmp_path)
    described = describe_query(photo("city", 1))
    with open_view(tmp_path) as view:
        searcher = Searcher(view)
        assert get_file_names(searcher.search(described)) == ["beach"]
    update_index({"city": photo("city", 0), "desert": photo("desert", 0)}, tmp_path)
    with open_view(tmp_path) as view:
        searcher.move_to(view)
        assert get_file_names(searcher.search(described))[0] == "city"


def test_results_report_groups_or_labels(photos, index, tmp_path):
    with open_view(index) as view:
        groups = Searcher(view).groups()
        assert sorted(id for ids in groups.values() for id in ids) == view.ids()
        assert list(groups) == ["group 1", "group 2", "group 3"]
    update_index(photos, tmp_path, labelled=True)
    result = query(photo("desert", 99), tmp_path, k=8)
    assert result.category == "desert"
    assert result.probability > 0.8
    assert [match.category for match in result.results] == get_themes(result) == ["desert"] * 8


def test_command_reports_bad_queries_and_continues(photos, index, tmp_path, capsys):
    (tmp_path / "bad.jpg").write_text("not an image")
    Image.new("L", (20, 20)).save(tmp_path / "small.png")
    valid_path, box = photos / "beach/1.jpg", ("--box", "30,30,90,90")
    status, out, err = run_query_command(
        capsys, tmp_path, valid_path, "--index", index, "-k", 2, *box, "--json"
    )
    (row,) = map(json.loads, out.splitlines())
    assert (status, row["query"], len(row["results"])) == (1, str(valid_path), 2)
    assert row["results"][0]["box"] == [30, 30, 90, 90]
    assert "bad.jpg" in err
    assert "small.png: box" in err
    status, out, _ = run_query_command(capsys, valid_path, "--index", index, *box)
    assert (status, out.splitlines()[1].split()) == (0, ["score", "category", "region", "image"])
    status, out, err = run_query_command(
        capsys, valid_path, "--index", index, "--like", tmp_path / "bad.jpg"
    )
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_query_avoids_heavy_imports(photos, index, tmp_path):
    Image.fromarray(photo("city", 99)).save(tmp_path / "new.jpg")
    script = (
        "import sys; from hexsym.cli.main import execute_command; execute_command(sys.argv[1:]);"
        "sys.exit(' '.join({'h5py', 'numexpr', 'numpy.ma', 'numpy.random'} & {*sys.modules}) or 0)"
    )
    argv = [sys.executable, "-c", script, "query", tmp_path / "new.jpg", "--index", index]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "/city/" in process.stdout
