"""Capture metadata, its backfill, and the filters of ``query`` and ``locate``."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hexsym
from hexsym import Filter
from hexsym.cli.main import execute_command
from hexsym.images.picture import read_picture
from hexsym.images.samples import photo
from hexsym.retrieval import Ranking, Searcher, open_view
from hexsym.retrieval.index import layout, training
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym_index import Store

CAMERAS = ("NIKON CORPORATION", "NIKON D750"), ("Apple", "iPhone 12")


def make_exif(date=None, make=None, model=None, modified=None, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({tag: text for tag, text in {271: make, 272: model, 306: modified}.items() if text})
    if date:
        exif[34665] = {36867: date}
    return exif.tobytes()


@pytest.fixture(scope="module")
def archive(tmp_path_factory, scenes):
    """Image n is in directory n % 3, and n months after January 2020. 36 to 39 have no EXIF."""
    root = tmp_path_factory.mktemp("archive")
    for n in range(40):
        path = root / f"photos/d{n % 3}/{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = make_exif(f"{2020 + n // 12}:{n % 12 + 1:02}:15 23:59:59", *CAMERAS[n % 2])
        shift, scene = divmod(n, len(scenes))
        Image.fromarray(scenes[scene][:64, shift : shift + 64]).save(path, exif=exif * (n < 36))
    shutil.copy(root / "photos/d0/0.png", root / "photos/d1/100.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 20)
        hexsym.update_index(root / "photos", root / "index")
    return root


def get_numbers(answer):
    return [int(Path(match.path).stem) for match in answer.results]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("endian", "<>")
def test_capture_is_read_from_each_format(tmp_path, suffix, endian):
    exif = make_exif("2024:05:01 10:00:07", *CAMERAS[1], "2025:01:01 00:00:00", endian)
    Image.new("RGB", (16, 16)).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert read_picture(path).capture == ("2024-05-01T10:00:07", "Apple iPhone 12")


@pytest.mark.parametrize(
    ("exif", "expected"),
    [
        (make_exif("0000:00:00 00:00:00", *CAMERAS[0]), (None, "NIKON D750")),
        (make_exif(make="EPSON", modified="2001:02:03 04:05:06"), ("2001-02-03T04:05:06", "EPSON")),
        (make_exif(modified="2001:02:03 04:05:06"), (None, None)),
        (make_exif(model="a\tb\n c  "), (None, "a b c")),
    ],
)
def test_incomplete_exif(tmp_path, exif, expected):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.jpg", exif=exif)
    assert read_picture(tmp_path / "a.jpg").capture == expected


@given(st.integers(10, 140), st.binary(max_size=8))
def test_corrupt_exif_does_not_prevent_decoding(offset, data):
    exif, image = make_exif("2024:05:01 10:00:07", *CAMERAS[0]), Image.new("RGB", (8, 8))
    image.info["exif"] = exif[:offset] + data + exif[offset + len(data) :]
    date = read_picture(image).capture.date
    assert date is None or datetime.datetime.fromisoformat(date)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"since": "2022-11"}, {34, 35}),
        ({"until": "2020-02-15"}, {0, 1, 100}),
        ({"since": datetime.date(2021, 3, 15), "until": "2021-3"}, {14}),
        ({"camera": "d750 Nikon", "since": "2022", "until": "2022"}, set(range(24, 36, 2))),
        ({"directory": "d1", "until": "2020"}, {1, 4, 7, 10, 100}),
        ({"directory": ["d0", "d2"], "camera": "iphone", "until": "2020"}, {3, 5, 9, 11}),
        ({"camera": "Leica"}, set()),
    ],
)
def test_filter_selects_exactly_the_matching_files(archive, conditions, expected):
    query, filter = archive / "photos/d0/0.png", Filter(**conditions)
    answer = hexsym.query(query, archive / "index", k=6, filter=filter)
    assert sorted(get_numbers(answer)) == sorted(expected)


@pytest.mark.parametrize("method", ["default", "paper"])
def test_filter_fills_the_results_through_the_inverted_file(archive, method):
    with open_view(archive / "index") as view:
        options = {"k": 2, "filter": Filter(camera="apple"), "ranking": Ranking(method=method)}
        answer = Searcher(view, candidates=4).search(0, **options)
    assert [match.camera for match in answer.results] == ["Apple iPhone 12"] * 2


def test_invalid_filters_name_the_cause(archive):
    for conditions, message in (
        ({"since": "01/05/2024"}, "since must be YYYY"),
        ({"until": "2023-02-30"}, "until must be YYYY"),
        ({"since": "2024-02", "until": "2023"}, "later than"),
        ({"directory": "d"}, "d contains no indexed file"),
    ):
        with pytest.raises(BadInputError, match=message):
            hexsym.query(
                archive / "photos/d0/0.png", archive / "index", filter=Filter(**conditions)
            )


def test_backfill_adds_metadata_without_refitting(archive, tmp_path):
    index = shutil.copytree(archive / "index", tmp_path / "index")
    query, filter = archive / "photos/d0/0.png", Filter(since="2022")
    expected = hexsym.query(query, index, filter=filter)
    with Store(index, writable=True) as store:
        store.write(lambda txn: txn.table(layout.CAPTURES).drop())
    with pytest.raises(BadFileError, match=r"hexsym index .* backfills"):
        hexsym.query(query, index, filter=filter)
    report = hexsym.update_index(archive / "photos", index)
    assert (report.backfilled, report.described) == (40, 0)
    assert hexsym.query(query, index, filter=filter) == expected
    with Store(index, writable=True) as store:
        store.write(lambda txn: txn.table(layout.CAPTURES).delete(layout.encode_id(1)))
    assert hexsym.query(query, index, filter=filter).warning.startswith("1 of 40 images")


def test_merge_copies_and_remove_deletes_metadata(archive, tmp_path):
    hexsym.merge_indexes(archive / "index", tmp_path / "merged")
    hexsym.remove_images(archive / "photos/d2", tmp_path / "merged")
    hexsym.check_index(tmp_path / "merged")
    filter = Filter(since="2022-10")
    answer = hexsym.query(archive / "photos/d0/0.png", tmp_path / "merged", filter=filter)
    assert sorted(get_numbers(answer)) == [33, 34]


def test_commands_filter_and_print_paths(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    pixels = photo("city", 1)
    for year in 2020, 2021:
        Path(f"photos/{year}").mkdir(parents=True)
        exif = make_exif(f"{year}:01:02 03:04:05", *CAMERAS[0])
        Image.fromarray(pixels).save(f"photos/{year}/a b.jpg", exif=exif)
    Image.fromarray(np.ascontiguousarray(pixels[90:230, 40:240])).save("crop.png")
    hexsym.update_index("photos", "index")
    for command in "query", "locate":
        arguments = [command, "crop.png", "--index", "index", "-k", "1", "--jobs", "1"]
        for year in "2020", "2021":
            assert (
                execute_command([*arguments, "--directory", f"photos/{year}", "--paths-only"]) == 0
            )
            assert capfd.readouterr().out == f"{tmp_path}/photos/{year}/a b.jpg\n"
        assert execute_command([*arguments, "--since", "2021", "--json"]) == 0
        [result] = json.loads(capfd.readouterr().out)["results"]
        assert (result["date"], result["camera"]) == ("2021-01-02T03:04:05", "NIKON D750")
        assert execute_command([*arguments, "--until", "2020"]) == 0
        assert "2020-01-02  NIKON D750" in capfd.readouterr().out
