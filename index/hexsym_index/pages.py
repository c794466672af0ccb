"""Parsing and validation of the pages of an LMDB 0.9 file (64-bit), using ``pread``.

LMDB does not validate its pages and reads them through a memory map, so a corrupt offset, a
truncated file or a disk error kills the process before any checksum is tested. ``pread`` raises.
"""

import bisect
import contextlib
import errno
import functools
import itertools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

BRANCH, LEAF, _OVERFLOW = 1, 2, 4
_MAGIC = (0xBEEFC0DE, 1)
_META = struct.Struct("=16xII16xI2x2xQQQ8xQ4xHHQQQ8xQQQ")
_HEADER = struct.Struct("=Q2xHHH")
_OVERFLOW_HEADER = struct.Struct("=Q2xHI")
_NODE = struct.Struct("=IHH")
_PAGE_NUMBER = struct.Struct("=Q")
_NO_PAGE = 2**64 - 1
_KEY_CACHE_MIN_SEARCHES = 8
"""Number of searches in a page after which extracting all its keys is faster."""
PAGE_PARSE_ERRORS = (ValueError, IndexError, OverflowError, struct.error, OSError)
"""The exceptions that parsing a corrupt page can raise."""


class PageError(ValueError):
    """A page is not a valid LMDB page."""


class MetaPage(NamedTuple):
    """One of the file's two meta pages, which describe the last two commits."""

    magic: int
    version: int
    page_size: int
    free_branches: int
    free_leaves: int
    free_overflows: int
    free_root: int
    flags: int
    depth: int
    branches: int
    leaves: int
    overflows: int
    root: int
    last_page: int
    id: int


class Page:
    """A branch or leaf page. ``nodes`` are the offsets of its entries, in key order."""

    __slots__ = ("_keys", "_search_count", "_uint16_view", "data", "nodes", "page_type")

    def __init__(self, descriptor: int, meta: MetaPage, number: int) -> None:
        size = meta.page_size
        self.data = data = os.pread(descriptor, size, number * size)
        stored_number, page_type, lower, _ = _HEADER.unpack_from(data)
        is_valid = len(data) == size and not lower % 2 and BRANCH <= page_type <= LEAF
        if not (is_valid and number == stored_number <= meta.last_page):
            raise PageError(f"page {number} has an invalid header")
        self.page_type: int = page_type
        self._uint16_view = uint16_view = memoryview(data).cast("H")
        self.nodes = uint16_view[8 : lower // 2]
        self._keys: list[bytes] = []
        self._search_count = 0

    def get_key(self, node: int) -> bytes:
        return self.data[node + 8 : node + 8 + self._uint16_view[node // 2 + 3]]

    def bisect_key(self, key: bytes) -> int:
        """Return the number of keys less than ``key``. A branch's first key always counts."""
        start = self.page_type == BRANCH
        if not self._keys:
            self._search_count += 1
            if self._search_count < _KEY_CACHE_MIN_SEARCHES:
                return bisect.bisect_left(self.nodes, key, start, key=self.get_key)
            data, view, nodes = self.data, self._uint16_view, self.nodes.tolist()
            self._keys = [data[node + 8 : node + 8 + view[node // 2 + 3]] for node in nodes]
        return bisect.bisect_left(self._keys, key, start)

    def get_child(self, node: int) -> int:
        """Return the page number that a branch node points to."""
        low, high, _ = _NODE.unpack_from(self.data, node)
        return int(low | high << 32)

    def locate_value(self, node: int) -> tuple[int, int, int | None]:
        """Return a leaf value's size, its offset in this page, and any first overflow page."""
        size, is_overflow, key_size = _NODE.unpack_from(self.data, node)
        start = node + _NODE.size + key_size
        return size, start, _PAGE_NUMBER.unpack_from(self.data, start)[0] if is_overflow else None

    def validate(self, meta: MetaPage, *, ordered: bool = True) -> None:
        """Raise PageError if the nodes do not exactly fill their region, or are out of order."""
        is_ordered, last_page = _check_page_layout(self.data)
        if last_page > meta.last_page or (ordered and not is_ordered):
            raise PageError("a page has unordered keys or an invalid overflow page")


@functools.lru_cache(64)
def _check_page_layout(data: bytes) -> tuple[bool, int]:
    """Return whether a page's keys ascend, and the last overflow page that its values use."""
    _, page_type, lower, upper = _HEADER.unpack_from(data)
    nodes = memoryview(data)[:lower].cast("H")[_HEADER.size // 2 :].tolist()
    keys, ends, last_page = [], [upper], 0
    for node in nodes:
        size, flags, key_size = _NODE.unpack_from(data, node)
        end = node + 8 + key_size
        keys.append(data[node + 8 : end])
        if page_type == LEAF and flags == 1:
            (first_page,) = _PAGE_NUMBER.unpack_from(data, end)
            last_page = max(last_page, first_page + (_HEADER.size + size - 1) // len(data))
            end += 8
        elif page_type == LEAF:
            end += len(data) if flags else size
        ends.append(end + 1 & ~1)
    if not nodes or lower > upper or sorted(ends) != sorted([*nodes, len(data)]):
        raise PageError("a page has invalid node offsets")
    key_pairs = itertools.pairwise(keys[page_type == BRANCH :])  # A branch's first key is unused.
    return all(itertools.starmap(bytes.__lt__, key_pairs)), last_page


def get_overflow_offset(meta: MetaPage, first_page: int, size: int) -> int:
    """Return the file offset of a value that is stored in overflow pages."""
    offset = first_page * meta.page_size + _HEADER.size
    if offset + size > (meta.last_page + 1) * meta.page_size:
        raise PageError(f"the record at page {first_page} extends past the last page")
    return offset


def check_overflow_pages(descriptor: int, meta: MetaPage, first_page: int, size: int) -> None:
    """Validate a value's page count. If it is wrong, replacing the value would free other pages."""
    header = os.pread(descriptor, _OVERFLOW_HEADER.size, first_page * meta.page_size)
    stored_number, page_type, count = _OVERFLOW_HEADER.unpack(header)
    min_count = (_HEADER.size + size - 1) // meta.page_size + 1
    is_valid = stored_number == first_page and page_type == _OVERFLOW
    if not (is_valid and min_count <= count <= meta.last_page + 1 - first_page):
        raise PageError(f"overflow page {first_page} has an invalid header")


def read_meta_pages(descriptor: int) -> list[MetaPage]:
    """Return the file's two meta pages, the later commit last."""
    previous, current = None, _unpack_meta_pages(descriptor)
    while previous != current:  # A writer may be updating one.
        previous, current = current, _unpack_meta_pages(descriptor)
    older, newer = sorted(current, key=lambda meta: meta.id)
    is_valid = older[:3] == newer[:3] and newer[:2] == _MAGIC and not (newer.flags or older.flags)
    if not (is_valid and newer.page_size.bit_count() == 1 and 512 <= newer.page_size <= 2**16):
        raise PageError("its meta pages are invalid")
    if older.id != max(newer.id - 1, 0):
        raise PageError(f"its meta pages have non-consecutive commit ids {older.id} and {newer.id}")
    return [older, newer]


def _unpack_meta_pages(descriptor: int) -> list[MetaPage]:
    try:
        first = MetaPage(*_META.unpack(os.pread(descriptor, _META.size, 0)))
        return [first, MetaPage(*_META.unpack(os.pread(descriptor, _META.size, first.page_size)))]
    except struct.error:
        raise PageError("its meta pages are truncated") from None


def check_file_length(descriptor: int) -> None:
    """Raise PageError if the file is truncated.

    A valid file can also end early, if its last pages were freed before they were written.
    """
    while True:
        meta = read_meta_pages(descriptor)[1]
        page_count = os.fstat(descriptor).st_size // meta.page_size
        with contextlib.suppress(*PAGE_PARSE_ERRORS):
            free = _iterate_free_pages(descriptor, meta) if page_count <= meta.last_page else ()
            if sum(page >= page_count for page in free) >= meta.last_page + 1 - page_count:
                return
        if meta == read_meta_pages(descriptor)[1]:  # Otherwise a commit intervened: retry.
            raise PageError(f"its file is truncated to {page_count} of {meta.last_page + 1} pages")


def check_free_list(descriptor: int, meta: MetaPage) -> None:
    """Validate the number of free pages. If it is wrong, a writer would overwrite pages in use."""
    used_count = 2 + meta.branches + meta.leaves + meta.overflows
    used_count += meta.free_branches + meta.free_leaves + meta.free_overflows
    if used_count + sum(1 for _ in _iterate_free_pages(descriptor, meta)) != meta.last_page + 1:
        raise PageError("its list of free pages is inconsistent")


def _iterate_free_pages(descriptor: int, meta: MetaPage) -> Iterator[int]:
    pending, seen = {meta.free_root}, {_NO_PAGE}
    while pending := pending - seen:
        seen.add(number := pending.pop())
        page = Page(descriptor, meta, number)
        page.validate(meta, ordered=False)  # Its keys are integers in native byte order.
        if page.page_type == BRANCH:
            pending.update(map(page.get_child, page.nodes))
            continue
        for size, start, first_page in map(page.locate_value, page.nodes):
            value = page.data[start : start + size]
            if first_page is not None:
                value = os.pread(descriptor, size, get_overflow_offset(meta, first_page, size))
            (count,) = _PAGE_NUMBER.unpack_from(value)
            yield from struct.unpack_from(f"={count}Q", value, 8)


def describe_parse_error(error: Exception) -> str:
    """Return a message for one of :data:`PAGE_PARSE_ERRORS`."""
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return "disk read error"
    return str(error) if isinstance(error, PageError) else "a page is corrupt or missing"
