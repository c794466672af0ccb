"""Tests that an index reveals no more than the images that it lists."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from hexsym.images.samples import photo
from hexsym.retrieval import find_duplicates, merge_indexes, move_redundant, update_index
from hexsym.retrieval.index.permissions import PermissionLimit
from hexsym.runtime.errors import BadFileError


@pytest.fixture(autouse=True)
def create_collection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    os.makedirs("p/album")
    for seed, name in enumerate(["album/passport.jpg", "album/a.jpg", "b.jpg"]):
        Image.fromarray(photo("city", seed)).reduce(4).save(f"p/{name}")
    yield
    os.umask(umask)


def get_read_bits(index):
    return {path.stat().st_mode & 0o444 for path in (Path(index), *Path(index).glob("*.lmdb"))}


@pytest.mark.parametrize(
    ("path", "mode", "expected"),
    [
        ("p", 0o755, 0o444),
        ("p", 0o750, 0o440),
        ("p/album", 0o700, 0o400),
        ("p/b.jpg", 0o600, 0o400),
        (".", 0o700, 0o444),  # It protects the index too.
    ],
)
def test_index_is_no_more_readable_than_any_image(path, mode, expected):
    update_index("p", "existing")
    os.chmod(path, mode)
    for index in "existing", "new":
        update_index("p", index)
    merge_indexes("new", "merged")
    assert (
        get_read_bits("existing") == get_read_bits("new") == get_read_bits("merged") == {expected}
    )


def test_private_images_are_rejected_by_a_public_index_without_permissions(monkeypatch):
    def fail_chmod(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    os.chmod("p", 0o700)
    monkeypatch.setattr(os, "chmod", fail_chmod)
    update_index("p", "protected")  # The temporary directory is private.
    monkeypatch.setattr(
        "hexsym.retrieval.index.writer.PermissionLimit", lambda _: PermissionLimit(".")
    )
    with pytest.raises(BadFileError, match="as private as its images"):
        update_index("p", "public")


def test_link_to_a_private_image_makes_the_index_private():
    os.mkdir("private", 0o700)
    os.rename("p/b.jpg", "private/b.jpg")
    os.symlink("../private/b.jpg", "p/b.jpg")
    update_index("p", "i")
    assert get_read_bits("i") == {0o400}


@pytest.mark.parametrize("is_moved", [False, True])
def test_name_of_a_deleted_or_moved_file_is_erased(is_moved):
    def has_name():
        return any(b"passport" in path.read_bytes() for path in Path("i").glob("*.lmdb"))

    shutil.copy("p/b.jpg", "p/album/passport.jpg")
    update_index("p", "i")
    assert has_name()
    if is_moved:
        move_redundant(find_duplicates("i"), "spare", "i")
    else:
        os.unlink("p/album/passport.jpg")
        update_index("p", "i")
    assert not has_name()
