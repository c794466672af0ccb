import io

import h5py
import numpy as np
import pytest

from hexsym.learning import hdf5
from hexsym.runtime import BadFileError, DamagedError

TREE = {
    "names": ["a/b", "é\udcff"],
    "none": np.zeros((0, 3)),
    "inner": {"weights": np.arange(50, dtype=np.float32), "rate": np.float32(0.5)},
}


def test_round_trip_is_lossless_and_reproducible(tmp_path):
    hdf5.save(tmp_path / "t.h5", "toy", 1, TREE)
    np.testing.assert_equal(hdf5.load(tmp_path / "t.h5", "toy", 1), TREE)
    assert (tmp_path / "t.h5").read_bytes() == hdf5.pack_tree("toy", 1, TREE)


def test_wrong_format_name_or_version_is_rejected():
    data = hdf5.pack_tree("toy", 2, TREE)
    with pytest.raises(BadFileError, match="not a hexsym model"):
        hdf5.unpack_tree(data, "model", 2)
    with pytest.raises(BadFileError, match="format 2, but this hexsym reads 1"):
        hdf5.unpack_tree(data, "toy", 1)


def test_bit_flips_are_detected_or_harmless():
    data, error_count = hdf5.pack_tree("toy", 1, TREE), 0
    for offset in range(0, len(data), 13):
        corrupt = bytearray(data)
        corrupt[offset] ^= 4
        try:
            np.testing.assert_equal(hdf5.unpack_tree(bytes(corrupt), "toy", 1), TREE)
        except BadFileError:
            error_count += 1
    assert error_count > 50


def test_truncated_file_raises_damaged_error():
    with pytest.raises(DamagedError):
        hdf5.unpack_tree(hdf5.pack_tree("toy", 1, TREE)[:-20], "toy", 1)


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda f: f.update(x=h5py.ExternalLink("other.h5", "/x")), "external data"),
        (lambda f: f.update(x=h5py.SoftLink("/inner")), "external data"),
        (lambda f: f.create_dataset("x", (4,), "u1", external=[("other", 0, 4)]), "external data"),
        (lambda f: f.create_dataset("x", (1 << 40,), "u1", chunks=(1024,)), "does not contain"),
        (lambda f: f["inner"].update(x=f["inner"]), "damaged"),
    ],
)
def test_links_and_oversized_datasets_are_rejected(add, cause):
    buffer = io.BytesIO(hdf5.pack_tree("toy", 1, TREE))
    with h5py.File(buffer, "r+") as file:
        add(file)
    with pytest.raises(BadFileError, match=cause):
        hdf5.unpack_tree(buffer.getvalue(), "toy", 1)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(hdf5.pack_tree, hdf5.unpack_tree), (hdf5.pack_with_toc, hdf5.unpack_from_toc)],
)
def test_upgrade_steps_run_in_order_and_unknown_versions_are_rejected(pack, unpack):
    steps = {n: lambda tree, n=n: {"steps": [*tree["steps"], n]} for n in (1, 2)}
    for stored_version, expected_steps in (1, [1, 2]), (2, [2]), (3, []):
        tree = unpack(pack("toy", stored_version, {"steps": []}), "toy", 3, upgrades=steps)
        assert tree == {"steps": expected_steps}
    with pytest.raises(BadFileError, match=r"format 4, but this hexsym reads 3; upgrade hexsym$"):
        unpack(pack("toy", 4, {}), "toy", 3, upgrades=steps)
    with pytest.raises(BadFileError, match=r"format 0, but this hexsym reads 3$"):
        unpack(pack("toy", 0, {}), "toy", 3, upgrades=steps)


def test_hdf5_and_toc_readers_agree():
    data = hdf5.pack_with_toc("toy", 1, TREE)
    np.testing.assert_equal(hdf5.unpack_tree(data, "toy", 1), TREE)
    for packed in data, hdf5.pack_with_toc("toy", 1, TREE, raw=True):
        np.testing.assert_equal(hdf5.unpack_from_toc(packed, "toy", 1), TREE)
