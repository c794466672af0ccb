import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.memory import MIB


@given(st.lists(st.binary() | st.tuples(st.integers(), st.none())), st.slices(8))
def test_indexing_matches_list(expected, selection):
    with DiskList() as items:
        for item in expected:
            items.append(item)
            assert (items[0], items[np.intp(-1)]) == (expected[0], item)
        assert (len(items), list(items)) == (len(expected), expected)
        assert items[selection] == expected[selection]
        with pytest.raises(IndexError):
            items[len(expected)]


def test_large_items_are_not_held_in_memory():
    with DiskList() as items:
        tracemalloc.start()
        for value in range(40):
            items.append(bytes([value]) * (MIB // 4))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [item[-1] for item in items] == list(range(40))
    assert peak_bytes < 4 * MIB


def test_unpicklable_item_leaves_list_usable():
    with DiskList() as items:
        with pytest.raises(TypeError):
            items.append([bytes(100_000), (value for value in "")])
        items.append("a")
        assert list(items) == ["a"]


def test_files_are_closed_on_garbage_collection():
    items = DiskList()
    items.append("a")
    files = items._files
    del items
    assert all(file.closed for file in files)


def test_empty_list_imports_neither_tempfile_nor_pickle():
    program = (
        "import sys; from hexsym.runtime.disk_list import DiskList; list(DiskList());"
        "print({'tempfile', 'pickle'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
