"""Tests of the choice among identical files, and of the reasons to leave one in its directory."""

import io
import os
from pathlib import Path

import pytest
from PIL import Image

from hexsym.images.samples import photo
from hexsym.retrieval import find_duplicates, update_index
from hexsym.retrieval.duplicates.directories import LibraryFinder
from hexsym.retrieval.duplicates.sidecars import DirectoryListing

IMAGE = Image.fromarray(photo("city", 1))
IMAGE.save(buffer := io.BytesIO(), "JPEG")
JPEG_BYTES = buffer.getvalue()


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*names, data=JPEG_BYTES):
    """Write the files below p/, each newer than the previous one."""
    for number, name in enumerate(names):
        (path := Path("p", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (1e9 + number, 1e9 + number))


def find_group():
    update_index("p", "i")
    [group] = find_duplicates("i")
    return group


@pytest.mark.parametrize(
    ("names", "expected", "reason"),
    [
        (["album/long name.jpg", "a.jpg"], 0, "oldest"),
        (["Trash/a.jpg", "album/a.jpg", "new/a.jpg"], 1, "trash"),
        (["Backup 2019/a.jpg", "Downloads/a.jpg", "trashy art/a.jpg"], 2, "backup"),
        (["Downloads/Recently Deleted/a.jpg", "Downloads/a.jpg"], 1, "trash"),
        (["Bin/a.jpg", "Trashed/a.jpg", "Temporary Items/a.jpg", "Temp Gauge/a.jpg"], 3, "a "),
        (["BACKUPDISK/a.jpg", "FileHistory/a.jpg", "#snapshot/a.jpg", "b/a.jpg"], 3, "backup"),
    ],
)
def test_oldest_file_outside_transient_directories_is_kept(names, expected, reason):
    write_files(*names)
    best, *others = find_group()
    assert best.path == os.path.abspath(f"p/{names[expected]}")
    assert reason in best.reason
    assert all(copy.redundant for copy in others)


def test_original_in_trash_does_not_replace_a_smaller_copy():
    write_files("Trash/a.jpg")
    Image.open("p/Trash/a.jpg").reduce(2).save("p/half.jpg")
    _, copy = find_group()
    assert (copy.derived, copy.kept) == (False, None)
    assert "trash" in copy.reason


@pytest.mark.parametrize(
    ("image", "sibling", "is_sidecar"),
    [
        *(
            ("IMG_1.jpg", name, True)
            for name in ("img_1.CR2", "IMG_1.jpg.xmp", "IMG_1_mask.png", "IMG_1a.wav")
        ),
        *(
            ("IMG_1.jpg", name, True)
            for name in ("._IMG_1.jpg", "IMG_1.j.json", ".comments/IMG_1.jpg.xml")
        ),
        ("IMG_1(1).jpg", "IMG_1.jpg.supplemental-met(1).json", True),
        ("IMG_2(1).jpg", "IMG_2.jpg(1).json", True),
        ("holiday by the sea(1).jpg", "holiday by th(1).json", True),
        ("holiday by the sea.jpg", "holiday by th.json", True),
        ("IMG_2_mask.png", "IMG_2.jpg", True),
        ("caf\u00e9.jpg", "cafe\u0301.txt", True),
        ("IMG_1.jpg", "IMG_10.xmp", False),
        ("IMG_20.jpg", "IMG_2.xmp", False),
        ("IMG_2 - Copy.jpg", "IMG_2.xmp", False),
    ],
)
def test_sidecar_names(image, sibling, is_sidecar):
    write_files(image, sibling, "IMG_2.jpg", data=b"")
    assert (f"p/{sibling}" in DirectoryListing("p").find_sidecars(f"p/{image}")) == is_sidecar


def test_sidecar_protects_a_file_unless_the_kept_file_has_a_separate_copy():
    write_files("a/x.jpg", "a/x.jpeg", "b/x.jpg")
    write_files("a/x.jpeg.xmp", data=b"one star")
    write_files("b/x.xmp", data=b"five stars")
    assert [copy.redundant for copy in find_group()] == [False, False, False]
    write_files("a/x.xmp", data=b"five stars")
    assert [copy.redundant for copy in find_group()] == [False, False, True]


@pytest.mark.parametrize(
    ("image", "other_file", "is_protected"),
    [
        ("b/x.jpg", "b/CaptureOne/Settings153/x.jpg.cos", True),
        ("b/JPG/x.jpg", "b/RAW/x.CR2", True),
        ("b/images/train/x.jpg", "b/labels/train/x.txt", True),
        ("b/IMG_E1.jpg", "b/IMG_1.AAE", True),
        ("b/x.jpg", "b/.picasa.ini", True),
        ("b/x.jpg", "b/_annotations.coco.json", True),
        ("b/2024/x.jpg", "b/Catalog/Catalog.lrcat", True),
        ("page_files/x.jpg", "page.html", True),
        ("b/x.jpg", "a/xmp/x.xmp", False),
        ("b/x.jpg", "b/xmp/y.xmp", False),
    ],
)
def test_related_files_with_other_names_or_directories(image, other_file, is_protected):
    write_files("a/x.jpg", image)
    write_files(other_file, data=b"edits")
    assert [copy.redundant for copy in find_group()] == [False, not is_protected]


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs Linux")
def test_extended_attribute_protects_a_file_unless_the_kept_file_has_it():
    write_files("a.jpg", "b.jpg")
    os.setxattr("p/a.jpg", "user.xdg.tags", b"work")
    os.setxattr("p/b.jpg", "user.xdg.tags", b"holiday")
    assert "user.xdg.tags" in find_group()[1].reason
    os.setxattr("p/a.jpg", "user.xdg.tags", os.getxattr("p/b.jpg", "user.xdg.tags"))
    assert find_group()[1].redundant


@pytest.mark.parametrize(
    ("directory", "marker", "root", "is_library"),
    [
        ("A.photoslibrary/originals", "a", "p/A.photoslibrary/originals", True),
        ("iPhoto Library/Masters", "a", "p", True),
        ("Board.unknownapp/assets", "a", "p", True),
        ("photos/2019", "photos/digikam4.db", "p/photos", True),
        ("renamed/originals", "renamed/database/Photos.sqlite", "p", True),
        ("photos/2019", "unrelated.db", "p/photos", False),
        ("St.Petersburg/photos.old", "Thumbs.db", "p", False),
    ],
)
def test_application_libraries(directory, marker, root, is_library):
    write_files(f"{directory}/a.jpg", marker, data=b"")
    library = LibraryFinder(os.path.abspath(root)).find_library(os.path.abspath(f"p/{directory}"))
    assert bool(library) == is_library


def test_file_in_a_library_is_retained_and_its_preview_replaces_nothing():
    write_files("A.photoslibrary/derivatives/a.jpg", "export/a.jpg")
    best, copy = find_group()
    assert (best.path, copy.kept) == (os.path.abspath("p/export/a.jpg"), None)
