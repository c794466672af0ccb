import os
import shutil

import numpy as np
import pytest

from hexsym.retrieval.index import content, layout
from hexsym.retrieval.index.integrity import skipped_files, summarise_index
from hexsym.retrieval.index.merge import merge_indexes
from hexsym.retrieval.index.update import remove_images, update_index
from hexsym.retrieval.index.view import open_view
from hexsym.runtime import BadFileError
from hexsym_index import Store


def read_search_data(index):
    """Return all stored data that a search depends on, keyed by digest instead of id."""
    with open_view(index) as view:
        digests = {id: view.image(id).digest for id in view.ids()}
        postings = [
            sorted(
                (digests[image_id], code, payload)
                for batch in codes.postings()
                for image_id, code, payload in zip(
                    batch.owners.tolist(),
                    batch.codes.tolist(),
                    batch.payloads.tolist(),
                    strict=True,
                )
            )
            for codes in (view.region_codes, view.patch_codes)
        ]
        records = {
            digest: (view.description(id), view.patches(id), view.signatures([id]))
            for id, digest in digests.items()
        }
        return view.generation.to_bytes(), records, postings


def test_second_update_describes_only_new_or_changed_files(collection):
    files = collection.save_photos(6)
    assert collection.update_index() == {"added": 6, "described": 6}
    assert collection.update_index() == {"unchanged": 6}
    files[0].unlink()
    files[1].rename(collection.photos / "moved.png")
    shutil.copy(files[2], collection.photos / "copy.png")
    collection.save_photo("3.png", 30)
    os.utime(files[4], (0, 0))
    collection.save_photo("new.png", 31)
    expected = {"added": 2, "updated": 1, "moved": 1, "removed": 1, "unchanged": 3, "described": 2}
    assert collection.update_index(dry_run=True) == expected
    assert collection.update_index() == expected
    assert collection.list_paths() == set(os.listdir(collection.photos))
    summary = summarise_index(collection.index)
    assert (summary.images, summary.distinct, summary.root) == (7, 6, str(collection.photos))


def test_swapped_names_are_not_described_again(collection):
    files = collection.save_photos(3)
    collection.update_index()
    files[2].rename(collection.photos / "3.png")
    files[1].rename(files[2])
    files[0].rename(files[1])
    collection.save_photo("0.png", 9)
    assert collection.update_index() == {"added": 1, "updated": 3, "described": 1}


def test_edit_that_keeps_size_and_mtime_is_detected(collection):
    path = collection.save_photo("a.bmp", 0)
    before = path.stat()
    collection.update_index()
    os.utime(collection.save_photo("a.bmp", 1), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert collection.update_index() == {"updated": 1, "described": 1}


def test_dry_run_creates_no_index(collection):
    collection.save_photos(2)
    assert collection.update_index(dry_run=True)["added"] == 2
    assert not collection.index.exists()


def test_deletions_apply_only_under_input_directories(collection):
    deleted_paths = [
        collection.save_photos(2, directory, start)[0]
        for start, directory in [(0, "a/"), (2, "ab/"), (4, "b/")]
    ]
    collection.update_index(collection.photos / "a")
    collection.update_index()
    for path in deleted_paths:
        path.unlink()
    assert collection.update_index(collection.photos / "a") == {"removed": 1, "unchanged": 1}
    assert collection.update_index(collection.photos / "b") == {"removed": 1, "unchanged": 1}
    assert collection.list_paths() == {"a/1.png", "ab/2.png", "ab/3.png", "b/5.png"}


def test_duplicate_input_path_counts_once(collection):
    (path,) = collection.save_photos(1, "a/")
    assert collection.update_index(path, collection.photos, path.parent, path) == {
        "added": 1,
        "described": 1,
    }


@pytest.mark.parametrize("input_name", ["", "share"])
@pytest.mark.parametrize("state", ["emptied", "dangling", "unreadable"])
def test_unavailable_directory_keeps_images(collection, monkeypatch, state, input_name):
    collection.save_photos(10, "share/deep/")
    other = collection.save_photo("other.png", 20)
    collection.update_index()
    share = collection.photos / "share"
    if state == "unreadable":
        scandir = os.scandir

        def scandir_with_permission_error(path):
            if path == str(share):
                raise PermissionError(13, "Permission denied")
            return scandir(path)

        monkeypatch.setattr(os, "scandir", scandir_with_permission_error)
    else:
        shutil.rmtree(share)
        share.mkdir() if state == "emptied" else share.symlink_to("/no/such/mount")
    assert "removed" not in collection.update_index(collection.photos / input_name, other)
    assert len(collection.list_paths()) == 11
    assert [error.split(": ")[0] for error in collection.errors] == [str(share)]


def test_deleted_directory_is_removed_and_emptied_one_is_moved(collection):
    collection.save_photos(10, "deleted/")
    inbox = collection.save_photos(10, "inbox/", 10)
    collection.update_index()
    shutil.rmtree(collection.photos / "deleted")
    for path in inbox:
        path.rename(collection.photos / path.name)
    assert collection.update_index() == {"moved": 10, "removed": 10}
    assert not collection.errors


def test_missing_inputs_create_no_index(collection):
    with pytest.raises(BadFileError, match="nowhere: no such file"):
        collection.update_index(collection.photos / "nowhere")
    assert not collection.index.exists()


def test_exclusions_persist_until_included(collection):
    for number, directory in enumerate(["", "drafts/", "@eaDir/", ".Trash-1000/"]):
        collection.save_photos(1, directory, number)
    collection.update_index()
    assert collection.update_index(exclude=["drafts"]) == {"removed": 1, "unchanged": 1}
    assert collection.update_index() == {"unchanged": 1}
    assert collection.update_index(include=["drafts"])["added"] == 1
    assert collection.update_index(include=["drafts"]) == {"unchanged": 2}
    assert "not among" in collection.warnings[0]


def test_bad_file_is_reported_only_once(collection):
    collection.save_photos(1)
    bad = collection.photos / "bad.jpg"
    bad.write_text("not an image")
    assert (collection.update_index()["skipped"], len(collection.errors)) == (1, 1)
    assert (collection.update_index()["skipped"], collection.errors) == (1, [])
    assert list(skipped_files(collection.index)) == [str(bad)]
    collection.save_photo("bad.jpg", 5)
    assert collection.update_index() == {"added": 1, "described": 1, "unchanged": 1}


def test_transient_read_error_keeps_image(collection, monkeypatch):
    (path,) = collection.save_photos(1)
    collection.update_index()
    os.utime(path, (0, 0))

    def raise_io_error(source):
        raise BadFileError(source, "input/output error")

    monkeypatch.setattr(content, "compute_digest", raise_io_error)
    assert collection.update_index() == {"skipped": 1}
    assert collection.list_paths() == {"0.png"}


def test_file_modified_during_read_is_retried(collection, monkeypatch):
    collection.save_photos(1)
    decode = content._decode_image
    with monkeypatch.context() as patch:
        patch.setattr(
            content,
            "_decode_image",
            lambda *args: collection.save_photo("0.png", 1) and decode(*args),
        )
        assert collection.update_index() == {"skipped": 1}
    assert collection.update_index() == {"added": 1, "described": 1}


def test_long_and_non_utf8_paths_round_trip(collection):
    names = {"/".join(["long" * 50] * 3) + f"/{n}.png" for n in range(2)} | {"caf\udce9 写\n.png"}
    for number, name in enumerate(names):
        collection.save_photo(name, number)
    collection.update_index()
    assert collection.list_paths() == names
    assert collection.update_index() == {"unchanged": 3}


def test_copied_collection_resolves_with_root(collection, tmp_path):
    collection.save_photos(1, "a/")
    collection.save_photos(1, "b/", 1)
    collection.update_index(collection.photos / "a", collection.photos / "b")
    device = shutil.copytree(collection.photos, tmp_path / "device", copy_function=shutil.copyfile)
    expected = [(str(device / "a/0.png"),), (str(device / "b/1.png"),)]
    assert [image.paths for image in collection.list_images(root=device)] == expected
    assert collection.update_index(device, root=device) == {"unchanged": 2}
    assert [image.paths for image in collection.list_images()] == expected


def test_directory_labels_persist(collection):
    collection.save_photo("known/cats/2019/0.png", 0)
    collection.save_photo("known/loose.png", 1)
    collection.save_photo("owls/2.png", 2)
    collection.update_index(collection.photos / "known", collection.photos / "owls", labelled=True)
    collection.save_photo("known/dogs/3.png", 3)
    collection.save_photo("other/4.png", 4)
    collection.update_index()
    assert [image.label for image in collection.list_images()] == [
        "cats",
        None,
        "owls",
        "dogs",
        None,
    ]
    assert summarise_index(collection.index).categories == ["cats", "dogs", "owls"]


def test_arrays_are_indexed_under_their_keys(collection, scenes):
    arrays = {str(collection.photos / f"{n}.png"): scene for n, scene in enumerate(scenes[:2])}
    assert update_index(arrays, collection.index).added == 2
    arrays[str(collection.photos / "1.png")] = np.flipud(scenes[1])
    report = update_index(arrays, collection.index)
    assert (report.unchanged, report.updated) == (1, 1)
    with open_view(collection.index) as view:
        assert view.image(view.find(scenes[0])).paths == (str(collection.photos / "0.png"),)


def test_build_is_independent_of_order_and_merging(collection, tmp_path):
    files = collection.save_photos(20)
    collection.update_index()
    update_index(files[::-1], tmp_path / "backwards", job=collection.make_job(workers=2))
    update_index(files[:8], tmp_path / "grown")
    update_index(files, tmp_path / "grown")
    with Store(tmp_path / "first", create=True) as store:
        store.write(layout.IndexState(next_image_id=1020).write)  # Merging reads 512 ids at a time.
    update_index(files[:12], tmp_path / "first")
    update_index(files[9:], tmp_path / "second")
    report = merge_indexes([tmp_path / "first", tmp_path / "second"], tmp_path / "merged")
    assert (report.added, report.unchanged) == (20, 3)
    for name in ("backwards", "grown", "merged"):
        assert read_search_data(tmp_path / name) == read_search_data(collection.index), name


def test_merge_keeps_later_version_of_file(collection, tmp_path):
    os.utime(collection.save_photo("a.png", 0), (1, 1))
    update_index(collection.photos, tmp_path / "old")
    collection.save_photo("a.png", 1)
    collection.update_index()
    assert merge_indexes(tmp_path / "old", collection.index).unchanged == 1
    assert merge_indexes(collection.index, tmp_path / "old").updated == 1
    with pytest.raises(BadFileError, match="into itself"):
        merge_indexes(collection.index, collection.index)


def test_merge_keeps_every_copy(collection, tmp_path):
    first = collection.save_photo("a.png", 0)
    for name in ("b.png", "c.png"):
        shutil.copy(first, collection.photos / name)
    update_index(collection.photos, tmp_path / "copies")
    collection.update_index(collection.save_photo("a.png", 1))
    assert merge_indexes(tmp_path / "copies", collection.index).added == 2
    assert [len(image.paths) for image in collection.list_images()] == [1, 2]


def test_remove_reclaims_space_and_deletes_no_file(collection, tmp_path):
    retained_path, *_ = collection.save_photos(1) + collection.save_photos(100, "many/", 1)
    update_index(retained_path, tmp_path / "fresh")
    collection.update_index()
    paths = [collection.photos / "many", collection.photos / "man"]
    assert remove_images(paths, collection.index, job=collection.make_job()) == 100
    assert collection.errors == [f"{paths[1]}: not in the index"]
    assert len(os.listdir(paths[0])) == 100
    assert (
        summarise_index(collection.index).bytes <= 1.05 * summarise_index(tmp_path / "fresh").bytes
    )
    assert remove_images(retained_path, collection.index) == 1
    assert collection.update_index(retained_path) == {"added": 1, "described": 1}


@pytest.mark.parametrize(
    ("modify_state", "cause"),
    [
        (lambda state: setattr(state, "format", 99), "index format 99.*upgrade hexsym"),
        (lambda state: setattr(state, "format", 0), "index format 0, but this hexsym reads 3$"),
        (
            lambda state: state.descriptor_settings["patches"].update(novelty=1),
            r"different settings \(novelty\)",
        ),
    ],
)
def test_incompatible_index_is_rejected(collection, modify_state, cause):
    collection.save_photos(1)
    collection.update_index()
    with Store(collection.index, writable=True) as store:
        with store.read() as txn:
            state = layout.IndexState.read(txn, collection.index)
        modify_state(state)
        store.write(state.write)
    collection.save_photos(2)
    with pytest.raises(BadFileError, match=cause):
        collection.update_index()


def test_non_index_directory_is_not_overwritten(collection):
    collection.save_photos(1)
    with pytest.raises(BadFileError):
        update_index(collection.photos, collection.photos)
    assert os.listdir(collection.photos) == ["0.png"]
    with Store(collection.index, create=True) as store:
        store.write(lambda txn: txn.table("other").put(b"k", b"v"))
    with pytest.raises(BadFileError, match="not an index of images"):
        collection.update_index()
