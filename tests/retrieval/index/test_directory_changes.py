"""Directories that are swapped, renamed, unmounted, merged or removed."""

import os
import shutil

import pytest

from hexsym import merge_indexes, remove_images, summarise_index, update_index
from hexsym.retrieval import open_view
from hexsym.retrieval.index import scan
from hexsym.runtime import BadFileError
from hexsym_index import FullError, Store, directory


def test_swapped_directories_are_detected_by_inode(collection, monkeypatch):
    collection.save_photo("a/1.bmp", 0), collection.save_photo("b/1.bmp", 1)
    read_signature = scan.read_stat_signature

    def read_with_fixed_times(path):
        return [read_signature(path)[0], 1, 1, *read_signature(path)[3:]]

    monkeypatch.setattr(scan, "read_stat_signature", read_with_fixed_times)
    monkeypatch.setattr("hexsym.retrieval.index.content.read_stat_signature", read_with_fixed_times)
    collection.update_index()
    for old, new in "ac", "ba", "cb":
        (collection.photos / old).rename(collection.photos / new)
    assert collection.update_index() == {"updated": 2}


def test_renamed_root_keeps_labels(collection, tmp_path):
    collection.save_photos(3, "cats/")
    collection.update_index(labelled=True)
    collection.photos = collection.photos.rename(tmp_path / "pictures")
    (collection.photos / "cats/0.png").unlink()
    assert collection.update_index() == {"moved": 2, "removed": 1}
    assert summarise_index(collection.index).root == str(collection.photos)
    assert [image.label for image in collection.list_images()] == ["cats"] * 2


@pytest.mark.parametrize("name", ["c", "b/a"])
def test_renamed_subdirectory_keeps_labels(collection, name):
    collection.save_photos(3, "a/cats/"), collection.save_photos(1, "b/", 3)
    collection.update_index(collection.photos / "b")
    collection.update_index(collection.photos / "a", labelled=True)
    new = (collection.photos / "a").rename(collection.photos / name)
    (new / "cats/0.png").unlink()
    assert collection.update_index(new) == {"moved": 2, "removed": 1}
    assert collection.list_paths() == {"b/3.png", f"{name}/cats/1.png", f"{name}/cats/2.png"}
    collection.save_photo(f"{name}/cats/4.png", 4)
    collection.update_index(new)
    assert [image.label for image in collection.list_images()] == [None, "cats", "cats", "cats"]


def test_copy_of_offline_directory_is_not_a_move(collection, tmp_path):
    collection.save_photos(1, "disk/")
    collection.update_index(collection.photos / "disk")
    shutil.copytree(collection.photos / "disk", collection.photos / "copy")
    (collection.photos / "disk").rename(tmp_path / "unplugged")
    assert collection.update_index(collection.photos / "copy") == {"added": 1}
    assert collection.list_paths() == {"disk/0.png", "copy/0.png"}
    assert "hexsym remove" in collection.warnings[0]


@pytest.mark.parametrize("remaining", ["nothing", "an empty directory", "other images"])
def test_unmounted_directory_keeps_images(collection, tmp_path, monkeypatch, remaining):
    table, disk = tmp_path / "mounts", collection.photos / "media/disk"
    monkeypatch.setattr(directory, "MOUNT_TABLE", str(table))
    table.write_text(f"a /proc proc rw 0 0\nb {disk} vfat rw 0 0\n")
    collection.save_photos(1), collection.save_photos(2, "media/disk/", 1)
    collection.update_index()
    (disk / "2.png").unlink()
    assert collection.update_index()["removed"] == 1
    table.write_text("a /proc proc rw 0 0\n")
    shutil.rmtree(disk)
    if remaining != "nothing":
        disk.mkdir() if remaining == "an empty directory" else collection.save_photos(
            3, "media/disk/", 9
        )
    for _ in range(2):
        assert "removed" not in collection.update_index()
        assert collection.errors[0].startswith(f"{disk}: is no longer mounted")
    remove_images(disk / "1.png", collection.index)
    collection.update_index()
    assert collection.errors == []


def test_former_mount_point_with_its_files_is_a_regular_directory(
    collection, tmp_path, monkeypatch
):
    monkeypatch.setattr(directory, "MOUNT_TABLE", str(table := tmp_path / "mounts"))
    table.write_text(f"b {tmp_path} ext4 rw 0 0\n")
    files = collection.save_photos(3)
    collection.update_index()
    table.write_text("a /proc proc rw 0 0\n")
    files[0].unlink()
    assert (collection.update_index(), collection.errors) == ({"removed": 1, "unchanged": 2}, [])


@pytest.mark.parametrize("target", ["a", "b", "index"])
@pytest.mark.parametrize("shared_root", [False, True])
def test_merged_exclusion_keeps_scope(collection, tmp_path, target, shared_root):
    for number, name in enumerate(["A/", "A/raw/", "B/", "B/raw/"]):
        collection.save_photos(1, name, number)
    (collection.photos / "C").mkdir()
    extra_paths = [collection.photos / "C"] * shared_root
    update_index([collection.photos / "A", *extra_paths], tmp_path / "a", exclude=["raw"])
    update_index([collection.photos / "B", *extra_paths], tmp_path / "b")
    collection.index = tmp_path / target
    merge_indexes([tmp_path / name for name in "ab" if name != target], collection.index)
    assert collection.update_index(collection.photos / "A", exclude=["raw"]) == {"unchanged": 1}
    assert collection.update_index() == {"unchanged": 3}
    assert collection.update_index(collection.photos / "B", exclude=["raw"]) == {
        "removed": 1,
        "unchanged": 1,
    }
    assert collection.update_index(include=["raw"])["added"] == 2


@pytest.mark.parametrize("scenario", ["remove", "exclude", "delete, then remove", "a full disk"])
def test_removed_image_is_erased_from_data_file(collection, monkeypatch, scenario):
    collection.save_photos(24, "cats/")
    private_path = collection.save_photo("visas/passport.png", 31)
    collection.update_index(labelled=True)
    with open_view(collection.index) as view:
        image = view.find(private_path)
        traces = [b"passport", b"visas", view.patches(image)[-200:], view.signatures([image])[0]]
        traces.append(view.image(image).digest.encode())
        codes = {
            int(code)
            for batch in view.patch_codes.postings()
            for code in batch.codes[batch.owners == image]
        }
        codes -= {
            int(code)
            for batch in view.patch_codes.postings()
            for code in batch.codes[batch.owners != image]
        }
        traces.append(sorted(codes)[len(codes) // 2].to_bytes(8, "little"))

    def find_traces():
        data = b"".join(path.read_bytes() for path in collection.index.iterdir())
        return [trace for trace in traces if trace in data]

    def raise_full_error(store):
        raise FullError(store.path, "no room")

    assert find_traces() == traces
    if scenario == "exclude":
        collection.update_index(exclude=["vis*"])
    elif scenario == "a full disk":
        with monkeypatch.context() as patch, pytest.raises(BadFileError, match="erases"):
            patch.setattr(Store, "compact", raise_full_error)
            remove_images(private_path, collection.index)
        collection.update_index(collection.photos / "cats")
    else:
        if scenario != "remove":
            os.unlink(private_path)
            collection.update_index()
        remove_images(private_path, collection.index, job=collection.make_job())
    assert find_traces() == []
