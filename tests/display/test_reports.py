"""Tests of the content of the HTML reports."""

import base64
import io
import json
import os
import shutil
import xml.etree.ElementTree as ElementTree
from dataclasses import replace
from datetime import date
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hexsym.classification.inference import Classification
from hexsym.cli.main import execute_command
from hexsym.display import report_clusters, report_duplicates, report_labels, report_locations
from hexsym.display.duplicate_captions import compute_close_up_boxes
from hexsym.display.markup import render_html
from hexsym.display.reports.cards import Card
from hexsym.display.reports.report import MAX_THUMBNAIL_COUNT, Report
from hexsym.images.box import Box
from hexsym.learning.cluster_selection import cluster_table
from hexsym.retrieval import find_duplicates, locate_files
from hexsym.retrieval.index.update import update_index
from hexsym.runtime.job import Job


class TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.handle_data, self.handle_endtag = self.builder.data, self.builder.end

    def handle_starttag(self, name, attributes):
        self.builder.start(name, dict(attributes))
        if name in ("img", "meta", "source"):
            self.builder.end(name)


def parse_html(text):
    parser = TreeParser()
    parser.feed(text)
    return parser.builder.close()


def read_report(path):
    page = parse_html(path.read_text("utf-8"))
    assert page.find(".//script") is None
    assert all(node.get("src", "data:").startswith("data:") for node in page.iter())
    return page


def get_card_paths(page):
    return [span.get("title") for span in page.iterfind(".//span[@class='name']")]


def get_text_row_paths(page):
    return [span.text for span in page.iterfind(".//span[@class='path']")]


def get_badges(page):
    return [span.text for span in page.iterfind(".//span[@class='badge']")]


def get_summary(page):
    return {div[0].text: div[1].text for div in page.find(".//dl")}


def get_images(page):
    sources = (img.get("src").split(",")[1] for img in page.iter("img"))
    return [Image.open(io.BytesIO(base64.b64decode(source))) for source in sources]


@pytest.fixture
def run_report(tmp_path, capsys):
    """Run a command, and return its report and its JSON rows."""

    def run_report(*argv, status=0):
        capsys.readouterr()
        options = ["--html", tmp_path / "r.html", "--json", "--jobs", 1]
        assert execute_command([*map(str, [*argv, *options])]) == status
        return read_report(tmp_path / "r.html"), [
            *map(json.loads, capsys.readouterr().out.splitlines())
        ]

    return run_report


@given(st.text("<>&\"'/= a;#!-", min_size=1))
def test_render_html_escapes_text_and_attributes(text):
    node = parse_html(render_html(t'<p title="{text}">{[text]}</p>'))
    assert (node.text, node.attrib, len(node)) == (text, {"title": text}, 0)


def test_query_report_lists_each_query_before_its_results(run_report, album):
    page, rows = run_report(
        "query", album.photos / album.special_name, "--index", album.index, "-k", 2
    )
    expected = [[row["query"], *(result["path"] for result in row["results"])] for row in rows]
    assert get_card_paths(page) == [path for sheet in expected for path in sheet]
    assert [image.size for image in get_images(page)] == [(240, 160)] * 12


def test_locate_report_outlines_in_source_coordinates(run_report, album):
    page, [row] = run_report("locate", album.crop, "--index", album.index)
    assert get_card_paths(page)[:2] == [str(album.crop), str(album.source)]
    drawing = page.find(".//svg")
    assert drawing.get("viewbox") == "0 0 384 256"
    points = [[*map(float, point.split(","))] for point in drawing[0].get("points").split()]
    assert np.allclose(points, row["results"][0]["corners"], atol=0.6)


def test_duplicates_report_badges_each_copy(run_report, album):
    page, [row] = run_report("duplicates", "--index", album.index)
    assert get_card_paths(page) == [member["path"] for member in row["members"]]
    assert get_badges(page) == ["best", "identical"]


def test_index_evaluation_report_has_curve_and_worst_queries(run_report, album):
    page, [row] = run_report("evaluate", "--index", album.index, "-k", 3, "--sample", 3)
    assert get_summary(page)["Precision at 3"] == f"{row['precision']:.3f}"
    assert {item[0].tail for item in page.iterfind(".//figure//li")} == {
        *row["categories"],
        "overall",
    }
    assert len(page.findall(".//li[@class='card lead']")) == 3


def test_classify_cluster_and_evaluate_reports_match_json(run_report, album, tmp_path):
    assert execute_command(["train", str(album.photos), "--model", str(tmp_path / "m.h5")]) == 0
    page, [row] = run_report("classify", album.source, "--model", tmp_path / "m.h5")
    bar = page.find(".//span[@class='bar']").get("style")
    assert bar == f"--belief:{row['belief']:.1%};--plausibility:{row['plausibility']:.1%}"

    page, rows = run_report("cluster", album.photos, "--clusters", 3)
    assert sorted(get_card_paths(page)) == sorted(row["path"] for row in rows)

    page, [row] = run_report("evaluate", album.photos, "--folds", 2)
    _, *matrix = page.find(".//table[@class='matrix']")
    assert [[*line[0].itertext()][-1] for line in matrix] == [*row["labels"], "Total"]
    counts = np.array([[int(cell.text or 0) for cell in line[1:]] for line in matrix])
    assert counts[:-1, :-1].tolist() == row["confusion"]
    assert (counts[:-1].sum(axis=0) == counts[-1]).all()
    assert (counts[:, :-1].sum(axis=1) == counts[:, -1]).all()


def test_report_includes_run_metadata_file_errors_and_warnings(run_report, album, tmp_path):
    (queries := tmp_path / "my queries").mkdir()
    shutil.copy(album.crop, queries)
    (queries / "cut.jpg").write_bytes(album.source.read_bytes()[:200])
    (queries / "notes.txt").write_text("notes")
    start_date = date.today()
    page, _ = run_report("query", queries, "--index", album.index, status=1)
    texts = ["".join(part.itertext()) for part in page.find(".//dl[@class='run']")]
    metadata = dict(zip(texts[::2], texts[1::2], strict=True))
    assert metadata["Command"].startswith(f"hexsym query '{queries}' --index")
    assert metadata["Index"] == str(album.index)
    assert "k 10 · colour 0.5" in metadata["Options"]
    assert start_date <= date.fromisoformat(metadata["Date"][:10]) <= date.today()
    assert (get_summary(page)["Unusable files"], get_text_row_paths(page)) == (
        "1",
        [str(queries / "cut.jpg")],
    )
    assert page.find(".//p[@class='notice warn']").text.startswith("Skipped 1")

    (job := Job(on_note=lambda _: None)).note("Expect new images to do worse.")
    Report(tmp_path / "r.html", "Noted").write(job)
    assert read_report(tmp_path / "r.html").find(".//p").text == "Expect new images to do worse."


def test_thumbnail_limit_prioritises_uncertain_images_and_lists_the_rest(tmp_path):
    confident_paths = [f"{n}" for n in range(MAX_THUMBNAIL_COUNT + 5)]
    results = [
        *(
            Classification("a", ("a",), False, int(n) / 1e3, 1, 0.1, n)
            for n in reversed(confident_paths)
        ),
        Classification("a", ("a", "b"), False, 0.9, 1, 0.1, "ambiguous"),
        Classification("a", ("a",), True, 0.9, 1, 3.0, "unknown"),
    ]
    report_labels(iter(results), tmp_path / "r.html")
    page = read_report(tmp_path / "r.html")
    assert get_card_paths(page) + get_text_row_paths(page) == [
        "unknown",
        "ambiguous",
        *confident_paths,
    ]
    assert (len(get_text_row_paths(page)), get_summary(page)["Images"]) == (7, str(len(results)))


@given(st.lists(st.integers(1, 5), max_size=6), st.integers(0, 12))
def test_section_split_divides_no_later_group(tmp_path_factory, sizes, thumbnail_budget):
    sizes = [*sizes, 1]  # This group is ranked first. An oversized first group has its own test.
    report = Report(tmp_path_factory.getbasetemp() / "r.html", "Groups")
    section = report.add_section("Groups")
    for index, size in enumerate(sizes):
        section.add_group(f"{index}", [Card(path="")] * size, rank=-index)
    illustrated, text_only = map(list, section.split(thumbnail_budget))
    assert sorted((int(group.heading), len(group.cards)) for group in illustrated + text_only) == [
        *enumerate(sizes)
    ]
    remaining_budget = thumbnail_budget - sum(len(group.cards) for group in illustrated)
    assert (
        0
        <= remaining_budget
        < min((len(group.cards) for group in text_only), default=remaining_budget + 1)
    )


def test_first_group_over_the_limit_keeps_its_first_thumbnails(tmp_path):
    section = Report(tmp_path / "r.html", "Groups").add_section("Groups")
    section.add_group("query", cards := [Card(path=f"{n}") for n in range(5)])
    [head], [tail] = section.split(3)
    assert (head.heading, head.cards, tail.cards) == ("query", cards[:3], cards[3:])


def test_stale_file_gets_warning_badge_and_stored_thumbnail(run_report, album, tmp_path):
    files = [tmp_path / f"photos/{year}/x/a.jpg" for year in (2020, 2021, 2022)]
    for file in files:
        file.parent.mkdir(parents=True)
        shutil.copy(album.source, file)
    update_index(tmp_path / "photos", index := tmp_path / "index")
    groups, located = find_duplicates(index), list(locate_files([album.crop], index))
    shutil.copy(album.photos / "beach/beach0.jpg", files[1])
    files[2].unlink()
    report_duplicates(groups, tmp_path / "d.html", index=index)
    rescan_report, rows = run_report("duplicates", "--index", index)
    count = sum(member["kind"] == "unchecked" for member in rows[0]["members"])
    assert f"the totals exclude: {count}." in "".join(rescan_report.itertext())
    report_locations(located, tmp_path / "l.html", index=index)
    query_report, _ = run_report("query", album.crop, "--index", index)
    assert get_badges(read_report(tmp_path / "d.html")) == ["best", "changed since indexing"]
    for page in (read_report(tmp_path / "l.html"), query_report):
        assert get_badges(page)[1:] == ["changed since indexing", "file missing"]
        assert [image.mode for image in get_images(page)[-3:]] == ["RGB", "L", "L"]
        captions = [span.text for span in page.iterfind(".//span[@class='name']")]
        assert captions[-3:] == ["2020/x/a.jpg", "2021/x/a.jpg", "2022/x/a.jpg"]


def test_close_up_boxes_follow_mirroring(album, tmp_path):
    [[best, duplicate]] = find_duplicates(album.index)
    mirror = replace(duplicate.location, corners=((384, 0), (0, 0), (0, 256), (384, 256)))
    duplicate = replace(duplicate, location=mirror, difference=Box(30, 100, 20, 20))
    assert compute_close_up_boxes(duplicate, best) == (Box(15, 85, 50, 50), Box(319, 85, 50, 50))
    report_duplicates([[best, duplicate]], tmp_path / "r.html")
    assert [image.size for image in get_images(read_report(tmp_path / "r.html"))][2:] == [
        (50, 50)
    ] * 2


def test_cluster_cards_describe_ambiguous_samples_and_outliers(tmp_path):
    grouping = cluster_table([[0, 1], [1, 0], [1, 1], [9, 10], [10, 9], [10, 10]], 2)
    grouping.candidates[0], grouping.candidates[1] = False, True
    clustering = SimpleNamespace(grouping=grouping, images=[None] * 6, name=str)
    report_clusters(clustering, tmp_path / "r.html")
    cards = read_report(tmp_path / "r.html").findall(".//li[@class='card']")
    outlier, between = (" ".join(card.itertext()) for card in cards[:2])
    label = grouping.labels[1]
    assert "in no cluster" in outlier and "membership" not in outlier
    assert f"cluster {label} or {1 - label}" in between


def test_large_confusion_matrix_keeps_classes_with_highest_error_counts(tmp_path):
    counts = np.eye(300, dtype=int)
    counts[250, 299] = 7
    report = Report(tmp_path / "r.html", "Many")
    report.add_confusion_matrix([f"c{n}" for n in range(300)], counts)
    report.write()
    page = read_report(tmp_path / "r.html")
    assert len(page.find(".//table")) == 42  # 40 classes, the header and the totals
    assert page.find(".//td[@class='bad']").get("title") == "c250 labelled c299"
    assert [cell.text for cell in page.findall(".//table")[1][1]] == ["c250", "c299", "7"]


def test_missing_file_gets_placeholder_and_crop_is_applied(tmp_path, album):
    report = Report(tmp_path / "r.html", "Gaps")
    tile = Card(path=str(album.source), crop=Box(0, 0, 32, 16))
    report.add_section("Gaps").add_group("Both", [Card(path=os.fsdecode(b"caf\xe9.jpg")), tile])
    report.write()
    page = read_report(tmp_path / "r.html")
    assert page.find(".//span[@class='gap']").text.startswith("No thumbnail")
    assert [image.size for image in get_images(page)] == [(32, 16)]


def test_report_never_overwrites_an_image(album, tmp_path, capsys):
    before = album.crop.read_bytes()
    (tmp_path / "link.html").symlink_to(album.crop)
    for target in (album.crop, tmp_path / "link.html", tmp_path / "none/r.html"):
        argv = ["query", "--html", target, album.source, "--index", album.index]
        assert execute_command([*map(str, argv)]) == 2
        assert capsys.readouterr().out == ""
    assert album.crop.read_bytes() == before
