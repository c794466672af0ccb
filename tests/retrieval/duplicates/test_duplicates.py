"""Tests of redundancy detection, and of moving and restoring redundant files."""

import contextlib
import errno
import html
import itertools
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, PngImagePlugin

from hexsym.cli.main import execute_command
from hexsym.images.discovery import find_images
from hexsym.images.samples import photo
from hexsym.retrieval import find_duplicates, merge_indexes, move_redundant, undo_moves
from hexsym.retrieval.duplicates.comparison import ComparedFile, compare_files
from hexsym.retrieval.duplicates.headers import read_headers
from hexsym.retrieval.duplicates.residuals import measure_residual
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.integrity import check_index, summarise_index
from hexsym.retrieval.index.update import remove_images, update_index
from hexsym.retrieval.index.view import open_view
from hexsym.retrieval.localization.geometry import make_resize_transform
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_city_image(seed=1):
    return Image.fromarray(photo("city", seed))


def save_image(image, name, **options):
    path = Path("p", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return Image.open(path).copy()


def make_capture_exif(second):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = f"2020:01:01 12:00:{second:02}"
    return exif


def add_noise(image, seed):
    noise = np.random.default_rng(seed).normal(0, 2, (image.height, image.width, 1))
    return Image.fromarray((image + noise).round().clip(0, 255).astype(np.uint8))


def find_copies_by_path(*, indexed=False, **options):
    if not indexed:
        update_index("p", "i")
    groups = find_duplicates("i", **options)
    return {os.path.relpath(copy.path, "p"): copy for group in groups for copy in group}


def summarise_kinds(copies):
    """A kind ends in ! for a redundant file, and in ? for a derived one."""
    return {
        name: copy.kind + "!" * copy.redundant + "?" * copy.derived for name, copy in copies.items()
    }


def read_directory(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def fail_link(*_):
    raise OSError(errno.EXDEV, "another file system")


def run_duplicates(*args):
    return execute_command(["duplicates", "--index", "i", "--jobs", "1", *args])


def test_original_is_best_and_only_lesser_copies_are_redundant_or_derived():
    original = save_image(make_city_image(), "5.jpg", quality=92)
    save_image(original.reduce(2), "0.jpg")
    save_image(original, "1.png")
    downscaled = save_image(
        original.resize([side * 3 // 4 for side in original.size]), "4.jpg", quality=60
    )
    save_image(downscaled, "4.jpg", quality=92)
    save_image(original, "2.jpg", quality=98)
    save_image(original.crop((31, 22, 250, 180)), "3.jpg")
    save_image(original.convert("L"), "grey.png")
    save_image(original.filter(ImageFilter.GaussianBlur(1.5)), "soft.png")
    save_image(original.resize([2 * side for side in original.size]), "large.png")
    save_image(ImageOps.expand(original, 32, "black"), "border.png")
    assert summarise_kinds(find_copies_by_path()) == {
        "5.jpg": "best",
        "0.jpg": "resized?",
        "1.png": "recompressed!",
        "2.jpg": "recompressed?",
        "3.jpg": "cropped",
        "4.jpg": "resized?",
        "grey.png": "edited",
        "soft.png": "edited",
        "large.png": "enlarged",
        "border.png": "framed",
    }


def test_burst_is_one_group_with_sharpest_first_and_per_frame_copies():
    for n, blur in enumerate([1, 0, 2]):
        frame = make_city_image().crop((4 * n, 3 * n, 280 + 4 * n, 200 + 3 * n))
        frame = save_image(frame.filter(ImageFilter.GaussianBlur(blur)), f"{n}.jpg", quality=92)
    save_image(frame.reduce(2), "half.jpg")
    copies = find_copies_by_path()
    assert summarise_kinds(copies) == {
        "1.jpg": "best",
        "0.jpg": "burst",
        "2.jpg": "burst",
        "half.jpg": "resized?",
    }
    assert copies["half.jpg"].kept == copies["2.jpg"].path


def test_frames_differing_in_noise_or_capture_time_are_not_redundant():
    save_image(add_noise(make_city_image(), 0), "a.jpg", quality=90)
    save_image(add_noise(make_city_image(), 1), "b.jpg", quality=90)
    save_image(make_city_image(2), "c.jpg", exif=make_capture_exif(1))
    save_image(make_city_image(2), "d.jpg", exif=make_capture_exif(2))
    assert sorted(summarise_kinds(find_copies_by_path()).values()) == [
        "best",
        "best",
        "burst",
        "similar",
    ]


def test_low_jpeg_quality_does_not_hide_second_exposure():
    scene = make_city_image().filter(ImageFilter.GaussianBlur(1))
    first = add_noise(scene, 0)
    save_image(first, "kept.jpg", quality=92)
    for image, is_copy in (first, True), (add_noise(scene, 1), False):
        save_image(image, "a.jpg", quality=60)
        copies = measure_residual(
            "p/kept.jpg", (0, 0, *scene.size), "p/a.jpg", read_headers("p/a.jpg")
        )
        assert copies.is_noise == is_copy


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.filter(ImageFilter.SHARPEN),
        lambda image: image.filter(ImageFilter.UnsharpMask()),
        lambda image: image.filter(ImageFilter.GaussianBlur(0.6)),
        lambda image: ImageOps.autocontrast(image, 4),
    ],
)
def test_edit_is_not_preferred_to_original(edit):
    save_image(edit(save_image(make_city_image(), "b.jpg", quality=90)), "a.jpg", quality=90)
    copies = find_copies_by_path()
    assert copies["b.jpg"].kind == "best"
    assert copies["a.jpg"].kept is None


def add_offset(image, offset, region=np.s_[:]):
    pixels = np.array(image, int)
    pixels[region] += offset
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def compare_with_original(name):
    """Return the relations of original.jpg to ``name``, and of ``name`` to original.jpg."""
    original, other = ComparedFile("p/original.jpg"), ComparedFile(f"p/{name}")
    return compare_files(original, other, make_resize_transform(other.size, original.size))


@pytest.mark.parametrize(
    ("name", "quality", "edit"),
    [
        ("a.jpg", 92, lambda image: ImageEnhance.Color(image).enhance(1.1)),
        ("a.jpg", 75, lambda image: ImageEnhance.Color(image).enhance(0.9).reduce(2)),
        ("a.webp", 80, lambda image: add_offset(image, (2, 0, -2))),
        ("a.jpg", 90, lambda image: add_offset(image, (12, -6, 0), np.s_[20:44, 100:124])),
        ("a.webp", 100, lambda image: add_offset(image, -10, np.s_[20:30, 100:102])),
        ("a.png", 0, lambda image: add_offset(image, (0, 0, -1), np.s_[20, 100])),
        ("a.png", 0, lambda image: image.crop((0, 0, image.width, image.height - 1))),
        ("a.jpg", 75, lambda image: image.resize((image.width, image.height - 3))),
    ],
)
def test_neither_an_edit_nor_its_original_is_a_copy(name, quality, edit):
    original = save_image(make_city_image(), "original.jpg", quality=90)
    save_image(original, name, quality=quality)
    assert compare_with_original(name)[1].is_contained
    save_image(edit(original), name, quality=quality)
    assert not any(relation.is_contained for relation in compare_with_original(name))


@pytest.mark.parametrize(
    ("source_orientation", "orientation", "quality"),
    [(6, 1, 95), (1, 6, 95), (6, 6, 75), (3, 8, 85), (8, 5, 60), (2, 7, 98)],
)
def test_recompressed_copy_never_displaces_its_source(source_orientation, orientation, quality):
    def save_oriented(image, name, orientation, **options):
        exif = Image.Exif()
        exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # The inverse transform
        image = image.copy()
        image.info["exif"] = exif.tobytes()
        exif[0x0112] = orientation
        save_image(ImageOps.exif_transpose(image), name, exif=exif, **options)
        return Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open(f"p/{name}"))))

    scene = make_city_image().crop((0, 0, 301, 203))
    source = save_oriented(scene, "original.jpg", source_orientation, quality=75)
    save_oriented(source, "a.jpg", orientation, quality=quality)
    original, copy = compare_with_original("a.jpg")
    assert original.precedence
    assert copy.is_contained


def test_finer_copy_by_another_encoder_does_not_displace_its_source():
    source = save_image(make_city_image(), "original.jpg", quality=75)
    noise = np.random.default_rng(0).integers(-1, 2, (source.height, source.width, 1))
    save_image(add_offset(source, noise), "a.jpg", qtables=[[8] * 64] * 2)
    original, copy = compare_with_original("a.jpg")
    assert original.precedence
    assert (copy.is_contained, original.is_contained) == (True, False)


def test_source_is_not_a_copy_of_a_finer_export_with_metadata():
    source = save_image(make_city_image(), "original.jpg", quality=75)
    save_image(
        add_noise(source, 0).filter(ImageFilter.GaussianBlur(0.2)),
        "a.jpg",
        quality=97,
        exif=make_capture_exif(0),
    )
    assert not any(relation.is_contained for relation in compare_with_original("a.jpg"))


def test_equal_pixels_are_proof_only_if_all_metadata_is_accounted_for():
    original = save_image(make_city_image(), "original.jpg", exif=make_capture_exif(0))
    software = PngImagePlugin.PngInfo()
    software.add_text("Software", "an exporter")
    save_image(make_city_image(), "progressive.jpg", progressive=True)
    save_image(original.convert("RGBA"), "opaque.png", exif=make_capture_exif(0))
    save_image(original, "lossless.webp", lossless=True)
    save_image(original, "exported.png", pnginfo=software)
    save_image(original, "print.png", dpi=(600, 600))
    save_image(original, "other.bmp")
    assert summarise_kinds(find_copies_by_path()) == {
        "original.jpg": "best",
        **dict.fromkeys(["progressive.jpg", "opaque.png", "lossless.webp"], "recompressed!"),
        "exported.png": "recompressed?",
        **dict.fromkeys(["print.png", "other.bmp"], "recompressed"),
    }


def test_page_with_unverifiable_text_is_not_redundant():
    page, words = Image.new("L", (600, 450), 245), "oak boards and slate, as agreed in May "
    for n in range(14):
        line = (words * 2)[n * 7 % 30 :][: 20 + n * 11 % 40]
        ImageDraw.Draw(page).text((20 + n * 37 % 90, 15 + 30 * n), line, 0, font_size=13)
    save_image(page, "page.png")
    save_image(page.resize((220, 165)), "a.jpg")
    save_image(page.resize((400, 300)), "b.jpg")
    assert summarise_kinds(find_copies_by_path()) == {
        "page.png": "best",
        "a.jpg": "similar",
        "b.jpg": "resized?",
    }


@pytest.mark.parametrize(
    ("name", "size"), [("a.png", (1200, 600)), ("a.jpg", (1200, 600)), ("a.jpg", (600, 300))]
)
@pytest.mark.parametrize("corner", [(2, 2), (505, 250), (1170, 583)])
def test_changed_digit_is_detected_at_any_position(name, size, corner):
    def page(number):
        image = Image.new("L", (1200, 600), 250)
        ImageDraw.Draw(image).text(corner, number, 0, font_size=14)
        return image

    def residual(number):
        save_image(page(number).resize(size), name)
        return measure_residual(
            "p/kept.png", (0, 0, 1200, 600), f"p/{name}", read_headers(f"p/{name}")
        )

    save_image(page("380"), "kept.png")
    assert residual("380").is_noise
    changed = residual("880")
    assert not changed.is_noise
    assert np.allclose(changed.difference_box[:2], np.multiply(corner, size[0] / 1200), atol=12)


def test_metadata_pages_and_transparency_prevent_redundancy():
    half, png_text = save_image(make_city_image(), "kept.png").reduce(2), PngImagePlugin.PngInfo()
    png_text.add_text("Title", "Our street")
    save_image(half, "dated.jpg", exif=make_capture_exif(0))
    save_image(half, "titled.png", pnginfo=png_text)
    save_image(half, "pages.tif", save_all=True, append_images=[make_city_image(2)])
    save_image(half, "motion.jpg")
    with open("p/motion.jpg", "ab") as file:
        file.write(b"\0\0\0\x18ftypmp42")
    half.putalpha(254)
    save_image(half, "clear.png")
    copies = find_copies_by_path()
    assert not any(copy.kept for copy in copies.values())
    for name, word in [
        ("dated.jpg", "DateTimeOriginal"),
        ("titled.png", "text"),
        ("pages.tif", "format"),
        ("motion.jpg", "video"),
        ("clear.png", "transparency"),
    ]:
        assert word in copies[name].reason


def test_links_to_one_file_are_not_duplicates():
    save_image(make_city_image(), "real/a.jpg")
    os.symlink("real", "p/album")
    os.symlink("real/a.jpg", "p/0.jpg")
    os.link("p/real/a.jpg", "p/real/hard.jpg")
    assert find_copies_by_path() == {}
    shutil.copy("p/real/a.jpg", "p/b.jpg")
    copies = summarise_kinds(find_copies_by_path())
    assert (copies.pop("real/a.jpg"), copies.pop("b.jpg")) == ("best", "identical!")
    assert set(copies.values()) == {"link"}


@pytest.fixture
def archive():
    save_image(
        save_image(make_city_image(), "old/a.jpg", quality=92).reduce(2), "new/deep/half.jpg"
    )
    shutil.copy("p/old/a.jpg", "p/new/same.jpg")
    update_index("p", "i")
    return read_directory("p")


@pytest.mark.usefixtures("archive")
def test_changed_file_is_never_the_kept_file():
    invalidate = make_city_image(2).save
    assert find_copies_by_path(indexed=True)["new/deep/half.jpg"].derived
    invalidate("p/old/a.jpg")
    assert find_copies_by_path(indexed=True)["new/deep/half.jpg"].kept.endswith("same.jpg")
    invalidate("p/new/same.jpg")
    copies = find_copies_by_path(indexed=True)
    assert sorted(summarise_kinds(copies).values()) == ["best", "unchecked", "unchecked"]
    assert "indexed" in copies["old/a.jpg"].reason


@pytest.mark.usefixtures("archive")
def test_deleted_files_leave_their_group_and_offline_files_are_unchecked():
    os.rename("p", "offline")
    os.mkdir("p")
    assert {copy.kind for copy in find_copies_by_path(indexed=True).values()} == {
        "best",
        "unchecked",
    }
    os.rename("offline", "p")
    shutil.rmtree("p/old")
    kinds = summarise_kinds(find_copies_by_path(indexed=True))
    assert kinds == {"new/same.jpg": "best", "new/deep/half.jpg": "resized?"}
    os.unlink("p/new/same.jpg")
    assert find_copies_by_path(indexed=True) == {}


@pytest.mark.usefixtures("archive")
def test_reference_directory_is_preferred_and_never_redundant():
    assert summarise_kinds(find_copies_by_path(indexed=True, keep="p/new")) == {
        "new/same.jpg": "best",
        "old/a.jpg": "identical!",
        "new/deep/half.jpg": "resized",
    }
    with pytest.raises(BadFileError, match="not in the index"):
        find_duplicates("i", keep="p/mistyped")
    save_image(make_city_image(2), "other/b.jpg")
    assert find_copies_by_path(paths="p/other") == {}


@pytest.mark.usefixtures("archive")
def test_cache_is_saved_when_writable_and_deleted_with_images():
    def count_records():
        with open_view("i") as view:
            return len(view.txn.table(layout.COMPARISONS))

    first = find_duplicates("i", read_only=True)
    with layout.open_store("i", writable=True):
        assert find_duplicates("i") == first
    assert count_records() == 0
    assert find_duplicates("i") == first
    assert count_records() == 4
    progress = []
    assert find_duplicates("i", job=Job(on_progress=lambda *step: progress.append(step))) == first
    assert [step for step in progress if step[0] == "Searching"] == [("Searching", 0, 0)]
    remove_images("p/new/deep", "i")
    assert count_records() == 1
    check_index("i")


def test_cli_move_and_undo(archive, capsys):
    assert run_duplicates("--move", "p/spare", "--dry-run") == 0
    assert "Would move 1 file of" in capsys.readouterr().out
    assert read_directory("p") == archive
    assert run_duplicates("--move", "p/spare", "p/new/deep") == 0
    assert read_directory("p") == archive
    assert run_duplicates("--move", "p/spare", "--derived", "p/new/deep") == 0
    assert read_directory("p/spare").keys() == {"new/deep/half.jpg", "hexsym-moves.jsonl"}
    assert run_duplicates("--move", "p/spare") == 0
    assert list(find_images("p")) == ["p/old/a.jpg"]
    assert summarise_index("i").images == 1
    assert run_duplicates("--undo", "p/spare") == 0
    assert read_directory("p") == archive
    assert summarise_index("i").images == 3
    assert run_duplicates("--move", "p") == run_duplicates("--undo", "p/spare") == 2


def test_move_verifies_both_files_and_never_overwrites(archive):
    groups, errors = find_duplicates("i"), []
    job = Job(on_problem=errors.append)
    Path("p/old/a.jpg").write_bytes(b"other")
    assert move_redundant(groups, "spare", "i", derived=True, job=job) == []
    Path("p/old/a.jpg").write_bytes(archive["old/a.jpg"])
    os.makedirs("spare/new/same.jpg")
    [move] = move_redundant(groups, "spare", "i", derived=True, job=job)
    make_city_image(2).save(move.source)
    snapshot = read_directory("p"), read_directory("spare")
    assert undo_moves("spare", "i", job=job) == []
    assert (read_directory("p"), read_directory("spare")) == snapshot
    assert os.path.isdir("spare/new/same.jpg")
    assert len(errors) == 4


def test_undo_follows_relocated_collection(archive):
    move_redundant(find_duplicates("i"), "p/spare", "i")
    os.rename("p", "q")
    with pytest.raises(BadFileError, match="--root"):
        undo_moves("q/spare", "i")
    undo_moves("q/spare", "i", root="q")
    assert read_directory("q") == archive
    assert not os.path.exists("p")


def test_undo_leaves_the_files_of_another_collection(archive):
    shutil.copytree("p", "other")
    os.rename("other/new/same.jpg", "other/new/mirrored.jpg")
    update_index("other", "j")
    other_files = read_directory("other")
    for index in "i", "j":
        move_redundant(find_duplicates(index), "spare", index)
    os.rename("other", "offline")
    with pytest.warns(UserWarning, match="another collection"):
        assert len(undo_moves("spare", "i", root="p")) == 1
    assert read_directory("p") == archive
    os.rename("offline", "relocated")
    assert len(undo_moves("spare", "j", root="relocated")) == 1
    assert (read_directory("relocated"), read_directory("spare")) == (other_files, {})


def test_undo_reads_a_journal_of_release_0_2(archive):
    os.mkdir("spare")
    os.rename("p/new/same.jpg", "spare/same.jpg")
    entry = {
        "name": "same.jpg",
        "from": os.path.abspath("p/new/same.jpg"),
        "anchor": os.path.abspath("p"),
    }
    Path("spare/hexsym-moves.jsonl").write_text(json.dumps(entry))
    os.rename("p", "q")
    undo_moves("spare", "i", root="q")
    assert read_directory("q") == archive


@pytest.mark.parametrize("mount_point", ["p", "p/new"])
def test_undo_does_not_write_into_an_empty_mount_point(archive, mount_point):
    move_redundant(find_duplicates("i"), "spare", "i")
    os.rename(mount_point, "offline")
    os.mkdir(mount_point)
    assert run_duplicates("--undo", "spare") == 1
    assert os.listdir(mount_point) == []
    os.rename("offline", mount_point)
    assert run_duplicates("--undo", "spare") == 0
    assert read_directory("p") == archive


@pytest.mark.usefixtures("archive")
def test_undo_knows_the_volume_of_a_file_that_was_alone_on_it(monkeypatch):
    mount_points = {os.path.realpath("p/new/deep"): "ext4"}
    monkeypatch.setattr("hexsym.retrieval.index.paths.read_mount_points", lambda: mount_points)
    move_redundant(find_duplicates("i"), "spare", "i", derived=True, paths="p/new/deep")
    os.rename("p/new/deep", "offline")
    os.mkdir("p/new/deep")
    mount_points = {"/proc": "proc"}
    with pytest.raises(BadFileError, match="offline"):
        undo_moves("spare", "i")
    assert os.listdir("p/new/deep") == []


@pytest.mark.usefixtures("archive")
def test_undo_works_after_every_other_file_was_deleted():
    move_redundant(find_duplicates("i"), "spare", "i")
    shutil.rmtree("p/old")
    shutil.rmtree("p/new/deep")
    assert run_duplicates("--undo", "spare") == 0
    assert read_directory("p").keys() == {"new/same.jpg"}


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("p/unsorted", "other images"),
        ("A.photoslibrary/spare", "library"),
        ("empty/disk/spare", "unmounted"),
        ("dangling/spare", "unmounted"),
        ("listed/spare", "unmounted"),
    ],
)
@pytest.mark.usefixtures("archive")
def test_unsafe_destination_is_rejected(destination, message, monkeypatch):
    save_image(make_city_image(2), "unsorted/deep/unique.jpg")
    os.mkdir("empty")
    os.mkdir("listed")
    os.symlink("absent", "dangling")
    Path("fstab").write_text(f"LABEL=disk {os.path.abspath('listed')} ext4 noauto 0 0\n")
    monkeypatch.setattr("hexsym.retrieval.duplicates.volumes._STATIC_MOUNT_TABLE", "fstab")
    with pytest.raises(BadFileError, match=message):
        move_redundant([], destination, "i")


@pytest.mark.parametrize("can_link", [True, False])
@pytest.mark.parametrize(
    ("directory_mode", "expected"), [(0o755, 0o644), (0o750, 0o640), (0o700, 0o600)]
)
@pytest.mark.usefixtures("archive")
def test_moved_file_is_as_private_as_its_directory_was(
    directory_mode, expected, can_link, monkeypatch
):
    os.chmod("p/new/same.jpg", 0o644)
    os.chmod("p", directory_mode)
    os.makedirs("spare/new")
    if not can_link:
        monkeypatch.setattr(os, "link", fail_link)
    move_redundant(find_duplicates("i"), "spare", "i")
    assert os.stat("spare/new/same.jpg").st_mode & 0o777 == expected
    assert not os.stat("spare/hexsym-moves.jsonl").st_mode & 0o777 & ~directory_mode & 0o044
    undo_moves("spare", "i")
    assert os.stat("p/new/same.jpg").st_mode & 0o777 == 0o644


@pytest.mark.usefixtures("archive")
def test_sidecar_created_after_the_search_stops_the_move():
    groups = find_duplicates("i")
    Path("p/new/same.xmp").write_text("five stars")
    with pytest.raises(BadFileError, match=r"same\.xmp"):
        move_redundant(groups, "spare", "i")
    assert os.path.exists("p/new/same.jpg")


@pytest.mark.usefixtures("archive")
def test_not_duplicates_decision_survives_renames_and_merges():
    stale_groups = find_duplicates("i")
    assert run_duplicates("--not-duplicates", "p/old/a.jpg") == 2
    assert run_duplicates("--not-duplicates", "p/old/a.jpg", "p/new/deep") == 0
    assert move_redundant(stale_groups, "spare", "i", derived=True, paths="p/new/deep") == []
    os.rename("p/new/deep/half.jpg", "p/new/renamed.jpg")
    assert summarise_kinds(find_copies_by_path()) == {
        "old/a.jpg": "best",
        "new/same.jpg": "identical!",
    }
    assert run_duplicates("--not-duplicates", "p/old/a.jpg", "p/new/same.jpg") == 0
    merge_indexes("i", "merged")
    assert find_duplicates("i") == find_duplicates("merged") == []
    assert run_duplicates("--clear-not-duplicates", "p") == 0
    assert len(find_copies_by_path()) == 3
    remove_images("p", "merged")
    with open_view("merged") as view:
        assert len(view.txn.table(layout.DISTINCT)) == 0


def test_report_commands_run_as_shown_from_any_directory(archive):
    def run_report(*args):
        assert run_duplicates("--html", "report.html", *args) == 0
        page = Path("report.html").read_text("utf-8")
        return page, [
            shlex.split(html.unescape(text))[1:]
            for text in re.findall(":<code>(hexsym.*?)</code>", page)
        ]

    def run_elsewhere(command):
        with contextlib.chdir("p/old"):
            assert execute_command([*command, "--jobs", "1"]) == 0

    _, (move_command, derived_command) = run_report("--keep", "p/old")
    run_elsewhere(move_command)
    assert read_directory("p").keys() == archive.keys() - {"new/same.jpg"}
    assert derived_command == [*move_command, "--derived"]
    page, [undo_command] = run_report("--move", "it's  spare", "--derived")
    assert f"from {os.path.abspath('p/new/deep/half.jpg')}" in page
    assert "missing" not in page
    run_elsewhere(undo_command)
    assert "new/deep/half.jpg" in read_directory("p")


def test_move_is_reverted_if_kept_file_disappears(archive, monkeypatch):
    def unlink(path, real=os.unlink):
        real(path)
        if path.endswith("p/new/same.jpg"):  # As if old/ were a second mount of new/.
            real("p/old/a.jpg")

    groups, errors = find_duplicates("i"), []
    monkeypatch.setattr(os, "unlink", unlink)
    job = Job(on_problem=errors.append)
    assert move_redundant(groups, "spare", "i", paths="p/new/same.jpg", job=job) == []
    assert read_directory("p")["new/same.jpg"] == archive["new/same.jpg"]
    assert "is the same file" in str(errors[0])


@pytest.mark.parametrize("can_link", [True, False])
def test_interrupted_move_or_undo_loses_no_file(archive, can_link, monkeypatch):
    groups, steps_left = find_duplicates("i"), [-1]

    def make_interruptible(function):
        def call(path, *args, **options):
            if str(path).endswith((".jpg", ".part", ".jsonl")) and steps_left[0] >= 0:
                if steps_left[0] == 0:  # It stays at 0, so cleanup is interrupted too.
                    raise KeyboardInterrupt
                steps_left[0] -= 1
            return function(path, *args, **options)

        return call

    def is_stopped(steps, work):
        steps_left[0] = steps
        try:
            work()
        except KeyboardInterrupt:
            return True
        finally:
            steps_left[0] = -1
            assert (read_directory("spare") | read_directory("p")).items() >= archive.items()
        return False

    monkeypatch.setattr(os, "link", make_interruptible(os.link if can_link else fail_link))
    for name in "unlink", "rename":
        monkeypatch.setattr(os, name, make_interruptible(getattr(os, name)))
    for steps in itertools.count():
        stopped = is_stopped(steps, lambda: move_redundant(groups, "spare", "i", derived=True))
        if is_stopped(steps, lambda: undo_moves("spare", "i")):
            undo_moves("spare", "i")
        assert (read_directory("p"), read_directory("spare")) == (archive, {})
        assert summarise_index("i").images == 3
        if not stopped:
            break
    assert steps >= 4


@pytest.mark.usefixtures("archive")
def test_against_lists_images_shared_with_other_index(capsys):
    os.mkdir("train")
    make_city_image(2).save("train/unrelated.jpg")
    update_index("train", "t")
    assert run_duplicates("--against", "t") == 0
    shutil.copy("p/old/a.jpg", "train")
    update_index("train", "t")
    capsys.readouterr()
    assert run_duplicates("--against", "t", "--json", "--html", "a.html") == 3
    assert "Shared files" in Path("a.html").read_text("utf-8")
    assert "Redundant" not in Path("a.html").read_text("utf-8")
    out, err = capsys.readouterr()
    groups = [json.loads(line)["members"] for line in out.splitlines()]
    assert {group[0]["path"] for group in groups} == {os.path.abspath("train/a.jpg")}
    assert not any(member["redundant"] for group in groups for member in group)
    assert "3 files of i shared with t: 2 identical, 1 resized." in err


def test_snapshot_directories_are_skipped():
    for directory in "live", "#snapshot/monday", ".zfs/snapshot/monday", ".stversions":
        save_image(make_city_image().reduce(8), f"{directory}/a.png")
    assert list(find_images("p")) == ["p/live/a.png"]
