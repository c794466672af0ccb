"""Reading the records of one commit, so that corruption raises an error and never loses a record.

A record that is found is verified by its checksum alone. Proving that a key is absent, or that a
scan is complete, requires valid pages and valid records on both sides of the gap.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from hexsym_index import pages
from hexsym_index.errors import CorruptStoreError, make_corruption_error
from hexsym_index.pages import PAGE_PARSE_ERRORS, MetaPage, Page, PageError

_KEY_SENTINEL = b"\xff" * 512
"""Greater than any key."""
_MAX_CACHE_ENTRIES = 256
_LARGE_VALUE_BYTES = 2**15

ChecksummedValue = tuple[bytes, bytes]
"""A value and its stored checksum."""


def compute_checksum(key: bytes, value: bytes | memoryview) -> bytes:
    return crc32(value, crc32(key)).to_bytes(4, "little")


class _Leaf(NamedTuple):
    """A leaf page, and the key range [``low``, ``high``) that its branches assign to it."""

    page: Page
    low: bytes
    high: bytes
    is_checked: bool


def _find_child(branch: Page, low: bytes, high: bytes, key: bytes) -> tuple[int, bytes, bytes]:
    """Return the child page that holds the keys just below ``key``, and its key range."""
    nodes, index = branch.nodes, branch.bisect_key(key)
    return (
        branch.get_child(nodes[index - 1]),
        branch.get_key(nodes[index - 1]) if index > 1 else low,
        branch.get_key(nodes[index]) if index < len(nodes) else high,
    )


class Snapshot:
    """The B-tree of one commit. An open LMDB transaction must prevent reuse of its pages."""

    def __init__(self, descriptor: int, meta: MetaPage, directory: str) -> None:
        self._descriptor, self._meta, self._directory = descriptor, meta, directory
        self._branches: dict[int, Page] = {}
        # Caches per table (a key's first two bytes): the last leaf, its parent with its key range,
        # and the last verified gap as (previous key, next key, length of the query key).
        self._last_leaves: dict[bytes, _Leaf] = {}
        self._parents: dict[bytes, tuple[Page, bytes, bytes]] = {}
        self._verified_ranges: dict[bytes, tuple[bytes, bytes, int]] = {}
        self._checked_siblings_key: bytes | None = None
        self._verified_keys: set[bytes] = set()

    def get(self, key: bytes) -> bytes | None:
        """Return the verified value of ``key``, or None if it is verified to be absent."""
        try:
            leaf = self._last_leaves.get(key[:2])
            if not (leaf and leaf.low <= key < leaf.high):
                leaf = self._find_leaf_unchecked(key)
            page = leaf.page
            index = page.bisect_key(key)
            if index == len(page.nodes) or page.get_key(node := page.nodes[index]) != key:
                self._verify_absent(self._find_leaf(key), key)
                return None
            value, checksum = self._read_value(page, node)
            if compute_checksum(key, value) != checksum:
                raise PageError("a record does not match its checksum")
        except PAGE_PARSE_ERRORS as error:
            raise self._make_error(error) from None
        return value

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, ChecksummedValue]]:
        """Yield every record whose key starts with ``prefix``, in order."""
        try:
            for page, node, key in self._iterate_nodes(prefix):
                yield key, self._read_value(page, node)
        except PAGE_PARSE_ERRORS as error:
            raise self._make_error(error) from None

    def find_previous_key(self, key: bytes) -> bytes:
        """Return the greatest key below ``key``."""
        try:
            self._verify_absent(leaf := self._find_leaf(key), key)
            page, node = next(self._iterate_neighbours(leaf, leaf.page.bisect_key(key)))
            return page.get_key(node)
        except PAGE_PARSE_ERRORS as error:
            raise self._make_error(error) from None

    def is_known_absent(self, prefix: bytes) -> bool:
        """Return whether an earlier check showed that no key has ``prefix``, as when appending."""
        low, high, length = self._verified_ranges.get(prefix[:2], (b"", b"", 0))
        return low < prefix < high and len(prefix) <= length and not high.startswith(prefix)

    def validate_path(self, key: bytes, *, as_prefix: bool = False, deleting: bool = False) -> None:
        """Validate the pages that LMDB will follow to ``key``, or to all keys with that prefix."""
        try:
            leaf = self._find_leaf(key)
            # A deletion may merge the leaf with a sibling.
            if deleting and leaf.low != self._checked_siblings_key:
                for end in 0, len(leaf.page.nodes):
                    list(self._iterate_neighbours(leaf, end))
                self._checked_siblings_key = leaf.low
            page, index = leaf.page, leaf.page.bisect_key(key)
            if as_prefix:
                nodes = self._iterate_nodes(key)
            elif index < len(page.nodes) and page.get_key(page.nodes[index]) == key:
                nodes = iter([(page, page.nodes[index], key)])
            else:
                return self._verify_absent(leaf, key)
            for size, _, first_page in (page.locate_value(node) for page, node, _ in nodes):
                if first_page is not None:
                    pages.check_overflow_pages(self._descriptor, self._meta, first_page, size)
        except PAGE_PARSE_ERRORS as error:
            raise self._make_error(error) from None

    def _iterate_nodes(self, prefix: bytes) -> Iterator[tuple[Page, int, bytes]]:
        self._verify_absent(leaf := self._find_leaf(prefix), prefix)
        index = leaf.page.bisect_key(prefix)
        while True:
            for node in leaf.page.nodes[index:]:
                if not (key := leaf.page.get_key(node)).startswith(prefix):
                    return self._verify_neighbour(leaf.page, node, prefix)
                yield leaf.page, node, key
            if leaf.high == _KEY_SENTINEL:
                return None
            leaf, index = self._find_leaf(leaf.high), 0

    def _find_leaf_unchecked(self, key: bytes) -> _Leaf:
        """Return the leaf of ``key`` unvalidated, from the cached parent if possible."""
        table = key[:2]
        if (parent := self._parents.get(table)) and parent[1] <= key < parent[2]:
            number, low, high = _find_child(*parent, key + b"\0")
            if (page := Page(self._descriptor, self._meta, number)).page_type == pages.LEAF:
                self._last_leaves[table] = leaf = _Leaf(page, low, high, False)
                return leaf
        return self._find_leaf(key, check=False)

    def _find_leaf(self, key: bytes, *, check: bool = True, below: bool = False) -> _Leaf:
        """Return the leaf that covers ``key`` or, with ``below``, the keys just below it."""
        cached = self._last_leaves.get(key[:2])
        if cached and not below and cached.low <= key < cached.high and cached.is_checked >= check:
            return cached
        number, low, high = self._meta.root, b"", _KEY_SENTINEL
        for height in reversed(range(self._meta.depth)):
            page = self._branches.get(number) or Page(self._descriptor, self._meta, number)
            nodes = page.nodes
            if page.page_type != (pages.BRANCH if height else pages.LEAF):
                break
            if check:
                page.validate(self._meta)
                if not low <= page.get_key(nodes[height > 0]) <= page.get_key(nodes[-1]) < high:
                    break
            if not height:
                self._last_leaves[key[:2]] = leaf = _Leaf(page, low, high, check)
                return leaf
            if len(self._branches) >= _MAX_CACHE_ENTRIES:
                self._branches.clear()
            self._branches[number] = page
            if height == 1:
                self._parents[key[:2]] = page, low, high
            number, low, high = _find_child(page, low, high, key if below else key + b"\0")
        raise PageError(f"page {number} has the wrong type or key range")

    def _iterate_neighbours(self, leaf: _Leaf, index: int) -> Iterator[tuple[Page, int]]:
        """Yield the nodes before and at ``index`` in ``leaf``, which may be in adjacent leaves."""
        if index or leaf.low:
            page = leaf.page if index else self._find_leaf(leaf.low, below=True).page
            yield page, page.nodes[index - 1]
        if index < len(leaf.page.nodes):
            yield leaf.page, leaf.page.nodes[index]
        elif leaf.high != _KEY_SENTINEL:
            page = self._find_leaf(leaf.high).page
            yield page, page.nodes[0]

    def _verify_absent(self, leaf: _Leaf, key: bytes) -> None:
        """Verify the records around ``key``: a corrupt key that is still in order is adjacent."""
        nodes, index = leaf.page.nodes, leaf.page.bisect_key(key)
        for page, node in self._iterate_neighbours(leaf, index):
            self._verify_neighbour(page, node, key)
        low = leaf.page.get_key(nodes[index - 1]) if index else leaf.low
        high = leaf.page.get_key(nodes[index]) if index < len(nodes) else leaf.high
        self._verified_ranges[key[:2]] = low, high, len(key)

    def _verify_neighbour(self, page: Page, node: int, query_key: bytes) -> None:
        """Verify an adjacent record, unless it is large and cannot be that of ``query_key``."""
        if (key := page.get_key(node)) in self._verified_keys:
            return
        if page.locate_value(node)[0] > _LARGE_VALUE_BYTES and len(key) != len(query_key):
            return
        value, checksum = self._read_value(page, node)
        if compute_checksum(key, value) != checksum:
            raise PageError("a record does not match its checksum")
        if len(self._verified_keys) >= _MAX_CACHE_ENTRIES:
            self._verified_keys.clear()
        self._verified_keys.add(key)

    def _read_value(self, page: Page, node: int) -> ChecksummedValue:
        size, start, first_page = page.locate_value(node)
        if first_page is None:
            return page.data[start : start + size - 4], page.data[start + size - 4 : start + size]
        start, file = pages.get_overflow_offset(self._meta, first_page, size), self._descriptor
        return os.pread(file, size - 4, start), os.pread(file, 4, start + size - 4)

    def _make_error(self, error: Exception) -> CorruptStoreError:
        return make_corruption_error(self._directory, pages.describe_parse_error(error))
