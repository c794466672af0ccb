"""Transactions, and named tables of checksummed records.

All tables share LMDB's main database. Integers in keys are big-endian, so that they sort; integers
in values are little-endian.

======================  ==============================================================
key                     value, before its checksum
======================  ==============================================================
``00 00``               :data:`FORMAT`
``00 00`` + name        the table's number (uint16, from 1) and record count (uint64)
number (uint16) + key   the record
======================  ==============================================================

Every value ends in the CRC-32 (uint32) of its whole key followed by the preceding bytes.
"""

import itertools
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lmdb

from hexsym_index.errors import CorruptStoreError, make_corruption_error
from hexsym_index.mapping import LMDB_VERSION, Mapping
from hexsym_index.snapshot import ChecksummedValue, Snapshot, compute_checksum

FORMAT = b"hexsym_index 1"
CATALOGUE = b"\0\0"
MAX_KEY_BYTES = 509

_CATALOGUE_ENTRY = struct.Struct("<HQ")
_COPY_BYTES = 2**21

type Step = Callable[[Transaction], bool]


def append_checksum(key: bytes, value: bytes) -> bytes:
    """Return ``value`` followed by its checksum, as it is stored."""
    return b"".join((value, compute_checksum(key, value)))


def open_unlocked(path: str, **options: Any) -> lmdb.Environment:
    """Open a new data file that no other process can be using."""
    return lmdb.open(path, subdir=False, lock=False, lib_version=LMDB_VERSION, **options)


def _split_checksum(stored: memoryview) -> ChecksummedValue:
    return bytes(stored[:-4]), bytes(stored[-4:])


class Transaction:
    """A consistent read-only snapshot of a store, or an atomic change to it.

    A reader reads the snapshot directly. A writer must see its own changes, so it goes through
    LMDB, after the snapshot has validated the pages on the path.
    """

    def __init__(
        self,
        raw: lmdb.Transaction[memoryview],
        mapping: Mapping,
        committed: Snapshot,
        writable: bool,
    ) -> None:
        self.id = raw.id()
        """The commit number. It restarts after a compaction."""
        self._raw: lmdb.Transaction[memoryview] | None = raw
        self._mapping, self._snapshot, self._writable = mapping, committed, writable
        self._tables: dict[str, Table] = {}
        self.steps: dict[str, Step] = {}
        """Run after the commit, each repeatedly in new transactions until it returns False."""

    def table(self, name: str) -> Table:
        """Return the table ``name``. A table that was never written is empty."""
        if name not in self._tables:
            self._tables[name] = Table(self, name)
        return self._tables[name]

    def table_names(self) -> list[str]:
        """Return the names of the tables that have been written and not dropped, sorted."""
        return [key.decode() for key, _ in self._scan(CATALOGUE, b"") if key]

    def damaged(self, what: str) -> CorruptStoreError:
        """Return the exception to raise for inconsistent records, with the detail ``what``."""
        return make_corruption_error(self._mapping.directory, what)

    def _get_raw(self, *, write: bool = False) -> lmdb.Transaction[memoryview]:
        if self._raw is None:
            raise ValueError("the transaction has ended")
        if write and not self._writable:
            raise ValueError("a read transaction cannot write; use Store.write")
        return self._raw

    def _get_validated_raw(
        self, key: bytes, *, as_prefix: bool = False, deleting: bool = False
    ) -> lmdb.Transaction[memoryview]:
        """Return the LMDB write transaction, after :meth:`Snapshot.validate_path` for ``key``."""
        raw = self._get_raw(write=True)
        if deleting or not self._snapshot.is_known_absent(key):
            self._snapshot.validate_path(key, as_prefix=as_prefix, deleting=deleting)
            self._mapping.record_reads()
        return raw

    def _get(self, key: bytes) -> bytes | None:
        if not self._writable:
            self._get_raw()
            return self._snapshot.get(key)
        stored = self._get_validated_raw(key).get(key)
        return None if stored is None else self._verify_checksum(key, _split_checksum(stored))

    def _verify_checksum(self, key: bytes, stored: ChecksummedValue) -> bytes:
        if compute_checksum(key, stored[0]) != stored[1]:
            raise self.damaged("a record does not match its checksum")
        return stored[0]

    def _scan(self, table: bytes, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        self._get_raw()
        scan = self._scan_uncommitted if self._writable else self._snapshot.scan
        for key, stored in scan(table + prefix):
            yield key[len(table) :], self._verify_checksum(key, stored)
            self._get_raw()

    def _scan_uncommitted(self, prefix: bytes) -> Iterator[tuple[bytes, ChecksummedValue]]:
        cursor = self._get_validated_raw(prefix, as_prefix=True).cursor()
        has_record = cursor.set_range(prefix)
        while has_record and (key := bytes(cursor.key())).startswith(prefix):
            stored = cursor.value()
            # Small records share pages; each large one is a random read of overflow pages.
            self._mapping.record_reads(1 if len(stored) > 2000 else len(stored) / 2000 + 0.02)
            yield key, _split_checksum(stored)
            has_record = cursor.next()

    def _copy_to(self, path: str) -> None:
        """Write every record to a new data file that has full pages and no free pages."""
        size = 2 * os.fstat(self._mapping.descriptor).st_size + _COPY_BYTES
        records = self._scan(b"", b"")
        while (first := next(records, None)) is not None:
            # Reopening for each commit unmaps the pages of the previous one.
            with (
                open_unlocked(path, map_size=size, sync=False) as copy,
                copy.begin(write=True) as raw,
            ):
                remaining_bytes = _COPY_BYTES
                for key, value in itertools.chain([first], records):
                    raw.put(key, append_checksum(key, value), append=True)
                    if (remaining_bytes := remaining_bytes - len(key) - len(value)) < 0:
                        break

    def _end(self) -> None:
        """End the transaction, and break its reference cycle with its tables."""
        self._raw = None
        self._tables.clear()

    def _save_record_counts(self) -> None:
        for table in self._tables.values():
            if table._count != table._saved_count:
                table._save_catalogue_entry()


class Table:
    """An ordered map from keys of up to 509 bytes to byte strings. Reads verify checksums."""

    def __init__(self, transaction: Transaction, name: str) -> None:
        if not 0 < len(name.encode()) <= MAX_KEY_BYTES:
            raise ValueError(f"name must have 1 to {MAX_KEY_BYTES} bytes, got {name!r}")
        self._transaction = transaction
        self._catalogue_key = CATALOGUE + name.encode()
        entry = transaction._get(self._catalogue_key)
        self._number: int
        self._count: int
        self._number, self._count = _CATALOGUE_ENTRY.unpack(entry) if entry else (0, 0)
        self._saved_count = self._count

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: bytes) -> bool:
        return self.get(key) is not None

    def get(self, key: bytes) -> bytes | None:
        """Return the value of ``key``, or None."""
        transaction = self._transaction
        if not self._number:
            return None
        if transaction._writable or transaction._raw is None or len(key) > MAX_KEY_BYTES:
            return transaction._get(self._make_full_key(key))
        return transaction._snapshot.get(self._number.to_bytes(2) + key)  # Fast path for readers.

    def get_many(self, keys: Iterable[bytes]) -> list[bytes | None]:
        """Return each key's value, or None."""
        keys = list(keys)
        values = {key: self.get(key) for key in sorted(keys)}  # Sorted for page locality.
        return [values[key] for key in keys]

    def join(self, keys: Iterable[bytes], padding: int = 0) -> bytes:
        """Concatenate the values of ``keys``, which must all exist, and ``padding`` zero bytes."""
        values = []
        for key in keys:
            if (value := self.get(key)) is None:
                raise self._transaction.damaged("a record is missing")
            values.append(value)
        return b"".join([*values, bytes(padding)])

    def items(self, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield the keys that start with ``prefix``, in order, each with its value."""
        transaction, count = self._transaction, 0
        for record in transaction._scan(self._make_full_key(b""), prefix) if self._number else ():
            count += 1
            yield record
        if not prefix and not transaction._writable and count != self._count:
            raise transaction.damaged(f"a table has {count} records, expected {self._count}")

    def keys(self, prefix: bytes = b"") -> Iterator[bytes]:
        """Yield the keys that start with ``prefix``, in order."""
        return (key for key, _ in self.items(prefix))

    def last_key(self) -> bytes | None:
        """Return the greatest key, or None if the table is empty."""
        if not self._count:
            return None
        end_key = (self._number + 1).to_bytes(2)
        self._transaction._get_raw()
        if not self._transaction._writable:
            return self._transaction._snapshot.find_previous_key(end_key)[2:]
        cursor = self._transaction._get_validated_raw(end_key).cursor()
        if cursor.set_range(end_key):
            cursor.prev()
        else:
            cursor.last()
        return bytes(cursor.key()[2:])

    def put(self, key: bytes, value: bytes) -> None:
        """Insert or replace a record."""
        self._transaction._get_raw(write=True)
        if not self._number:
            entries = self._transaction._scan(CATALOGUE, b"")
            used_numbers = {_CATALOGUE_ENTRY.unpack(entry)[0] for name, entry in entries if name}
            self._number = min(set(range(1, len(used_numbers) + 2)) - used_numbers)
            self._save_catalogue_entry()
        key = self._make_full_key(key)
        raw, stored = self._transaction._get_validated_raw(key), append_checksum(key, value)
        if raw.put(key, stored, overwrite=False):
            self._count += 1
        else:
            raw.put(key, stored)

    def put_many(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """Insert or replace each (key, value)."""
        for key, value in records:
            self.put(key, value)

    def delete(self, key: bytes) -> bool:
        """Delete a record, and return whether it existed."""
        self._transaction._get_raw(write=True)
        key = self._make_full_key(key)
        if not self._number:
            return False
        is_deleted = self._transaction._get_validated_raw(key, deleting=True).delete(key)
        self._count -= is_deleted
        return is_deleted

    def drop(self) -> None:
        """Remove every record, and the table's name."""
        transaction, table, key = self._transaction, self._make_full_key(b""), self._catalogue_key
        cursor = transaction._get_validated_raw(table, as_prefix=True, deleting=True).cursor()
        while self._number and cursor.set_range(table) and cursor.key()[:2] == table:
            cursor.delete()
            transaction._mapping.record_reads()
        transaction._get_validated_raw(key, deleting=True).delete(key)
        self._number = self._count = self._saved_count = 0

    def _make_full_key(self, key: bytes) -> bytes:
        if len(key) > MAX_KEY_BYTES:
            raise ValueError(f"key must have at most {MAX_KEY_BYTES} bytes, got {len(key)}")
        return self._number.to_bytes(2) + key

    def _save_catalogue_entry(self) -> None:
        key, entry = self._catalogue_key, _CATALOGUE_ENTRY.pack(self._number, self._count)
        self._transaction._get_validated_raw(key).put(key, append_checksum(key, entry))
        self._saved_count = self._count
