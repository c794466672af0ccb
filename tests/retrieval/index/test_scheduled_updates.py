"""Repeated updates with one command, as from cron."""

import errno
import os
import shutil

import pytest
from PIL import Image

from hexsym.cli.main import execute_command
from hexsym.images import files as detection
from hexsym.retrieval.index import content
from hexsym.retrieval.index.integrity import skipped_files, summarise_index
from hexsym.retrieval.index.update import remove_images
from hexsym.runtime import BadFileError


@pytest.mark.parametrize("argv", [["", "--index", "../i"], ["..", "--index", ""]])
def test_empty_path_argument_is_rejected(collection, argv, monkeypatch, capsys):
    monkeypatch.chdir(collection.photos)
    assert execute_command(["index", *argv]) == 2
    assert "path is empty" in capsys.readouterr().err
    assert (os.listdir(), os.listdir("..")) == ([], ["photos"])


def test_double_leading_slash_is_normalised(collection):
    files = collection.save_photos(2)
    collection.update_index()
    files[0].unlink()
    assert collection.update_index(f"/{collection.photos}") == {"removed": 1, "unchanged": 1}


@pytest.mark.parametrize("glob_pattern", ["*", "**/*", "**/*.png"])
def test_exclusions_apply_to_shell_expanded_paths(collection, glob_pattern):
    for number, directory in enumerate(["", "drafts/old/", "@eaDir/a/"]):
        collection.save_photos(1, directory, number)
    collection.update_index()
    counts = collection.update_index(*collection.photos.glob(glob_pattern), exclude=["drafts"])
    assert (counts, collection.list_paths()) == ({"removed": 1, "unchanged": 1}, {"0.png"})
    assert "excluded" in collection.warnings[0]
    assert collection.update_index(collection.photos / "drafts")["added"] == 1


def test_pattern_does_not_match_above_input_directories(collection):
    collection.save_photos(1, "raw/a/")
    collection.save_photos(1, "b/", 1)
    assert (
        collection.update_index(
            collection.photos / "raw/a", collection.photos / "b", exclude=["raw"]
        )["added"]
        == 2
    )


def test_bad_file_is_not_reported_again_after_chmod(collection):
    collection.save_photos(1)
    bad = collection.photos / "bad.jpg"
    bad.write_text("not an image")
    collection.update_index()
    bad.chmod(0o600)
    assert (collection.update_index()["skipped"], collection.errors) == (1, [])
    bad.write_text("still not an image")
    assert (collection.update_index()["skipped"], len(collection.errors)) == (1, 1)


def test_dangling_link_is_reported_once(collection, tmp_path):
    collection.save_photos(1)
    link = collection.photos / "link"
    link.symlink_to(tmp_path / "later")
    assert (collection.update_index()["skipped"], len(collection.errors)) == (1, 1)
    assert (collection.update_index()["skipped"], collection.errors) == (1, [])
    assert list(skipped_files(collection.index)) == [str(link)]
    collection.save_photo("../later/1.png", 1)
    assert collection.update_index(link)["added"] == 1
    assert remove_images(link, collection.index) == 1
    assert skipped_files(collection.index) == {}


def test_directory_with_only_bad_file_can_be_emptied(collection):
    bad = collection.photos / "bad.jpg"
    bad.touch()
    collection.update_index()
    bad.unlink()
    assert (collection.update_index(), collection.errors, skipped_files(collection.index)) == (
        {},
        [],
        {},
    )


def test_missing_input_directory_fails_and_keeps_images(collection):
    collection.save_photos(1)
    collection.update_index()
    shutil.rmtree(collection.photos)
    assert execute_command(["index", str(collection.photos), "--index", str(collection.index)]) == 1
    assert collection.list_paths() == {"0.png"}


def test_unreadable_image_without_extension_stays_indexed(collection, monkeypatch):
    collection.save_photos(1)
    scan = collection.save_photo("1.png", 1).rename(collection.photos / "scan")
    collection.update_index()
    scan.chmod(0)

    def raise_permission_error(path):
        raise BadFileError(path, "permission denied")

    monkeypatch.setattr(detection, "open_regular_file", raise_permission_error)
    assert collection.update_index() == {"unchanged": 1, "skipped": 1}
    assert collection.list_paths() == {"0.png", "scan"}


def test_io_error_during_decoding_is_retried(collection, monkeypatch):
    collection.save_photos(1)
    decode = content._decode_image

    def raise_io_error(*args):
        raise OSError(errno.EIO, "Input/output error")

    def decode_with_io_error(*args):
        with monkeypatch.context() as patch:
            patch.setattr(detection, "detect_format", raise_io_error)
            return decode(*args)

    with monkeypatch.context() as patch:
        patch.setattr(content, "_decode_image", decode_with_io_error)
        assert collection.update_index() == {"skipped": 1}
    assert collection.update_index() == {"added": 1, "described": 1}


def test_wrong_root_is_rejected_and_not_stored(collection, tmp_path):
    collection.save_photos(1)
    collection.update_index()
    device = shutil.copytree(collection.photos, tmp_path / "device/photos")
    with pytest.raises(BadFileError, match=r"none of the indexed files, such as .*device/0\.png"):
        collection.update_index(device, root=device.parent)
    assert collection.update_index(device, root=device) == {"unchanged": 1}


def test_root_is_stable_when_directories_change(collection, tmp_path):
    collection.save_photos(1, "a/")
    collection.save_photos(1, "b/", 1)
    collection.update_index(collection.photos / "a", collection.photos / "b")
    remove_images(collection.photos / "b", collection.index)
    assert summarise_index(collection.index).root == str(collection.photos)
    input_paths = (collection.photos / "a", collection.save_photo("../outside/2.png", 2))
    collection.update_index(*input_paths, root=collection.photos)
    assert collection.update_index(*input_paths, root=collection.photos) == {"unchanged": 2}


def test_labelled_directory_can_start_empty(collection):
    collection.update_index(labelled=True)
    collection.save_photo("cats/0.png", 0)
    collection.update_index()
    assert [image.label for image in collection.list_images()] == ["cats"]


def test_remove_clears_labelled_directory(collection):
    collection.save_photo("cats/0.png", 0)
    collection.update_index(labelled=True)
    remove_images(collection.photos, collection.index)
    collection.update_index()
    assert [image.label for image in collection.list_images()] == [None]


def test_quiet_suppresses_warnings(collection, capsys):
    argv = [
        "index",
        str(collection.photos),
        "--index",
        str(collection.index),
        "--include",
        "x",
        "--quiet",
    ]
    assert (execute_command(argv), *capsys.readouterr()) == (0, "", "")


def test_nodata_and_mask_sidecars_are_part_of_content(collection):
    (file,) = collection.save_photos(1)
    collection.update_index()
    aux_xml, mask = file.with_name("0.png.aux.xml"), file.with_name("0.png.msk")
    band = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    updated = {"updated": 1, "described": 1}
    aux_xml.write_text(band.format("<Metadata/>"))
    assert collection.update_index() == {"unchanged": 1}
    aux_xml.write_text(band.format("<NoDataValue>0</NoDataValue>"))
    assert collection.update_index() == updated
    Image.new("L", (64, 64), 255).save(mask, "TIFF")
    assert collection.update_index() == updated
    assert collection.update_index() == {"unchanged": 1}
    mask.unlink()
    assert collection.update_index() == updated
