"""A crash-safe store of records, with concurrent readers and one writer."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from typing import Self

import lmdb

from hexsym_index import directory, mapping, pages
from hexsym_index.disk import restrict_mode
from hexsym_index.errors import (
    BusyError,
    CorruptStoreError,
    NotAStoreError,
    PlatformError,
    StoreError,
    make_corruption_error,
    translate_errors,
)
from hexsym_index.mapping import Mapping
from hexsym_index.records import (
    CATALOGUE,
    FORMAT,
    Step,
    Transaction,
    append_checksum,
    open_unlocked,
)
from hexsym_index.snapshot import Snapshot

_MAX_BEGIN_ATTEMPTS = 20


class Store:
    """Named tables of records, read by any number of threads and processes and written by one.

    Args:
        path: The store's directory.
        writable: Hold the writer lock until :meth:`close`.
        create: Like ``writable``, and create the store if the directory is missing or empty.
        wait: Seconds to wait for another writer before raising :class:`BusyError`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as path, Store(path, create=True) as store:
    ...     store.write(lambda txn: txn.table("notes").put(b"a", b"first"))
    ...     with store.read() as txn:
    ...         txn.table("notes").get(b"a")
    b'first'
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        writable: bool = False,
        create: bool = False,
        wait: float = 0.0,
    ) -> None:
        self.path = os.path.abspath(path)
        self.writable = writable or create
        self._write_mutex = threading.Lock()
        self._mapping_mutex = threading.Lock()
        self._writer_lock = contextlib.ExitStack()
        self._cached_mapping = contextlib.ExitStack()
        self._closed = False
        self._pid = os.getpid()
        directory.require_64_bits(self.path)
        try:
            if self.writable:
                self._acquire_writer_lock(create, wait)
            with self.read() as txn:
                self._check_format(txn)
                if self.writable:
                    with translate_errors(self.path, OSError):
                        directory.remove_stale_files(self.path, txn._mapping.path)
                    if not txn._mapping.is_registered:
                        raise StoreError(self.path, "the index is read-only, or its disk is full")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the writer lock. Open transactions may finish."""
        with self._mapping_mutex:
            self._closed = True
            self._cached_mapping.close()
            self._writer_lock.close()

    @property
    def identity(self) -> tuple[int, int]:
        """The data file's device and inode, which change when it is replaced or compacted."""
        with self._acquire_mapping() as mapped:
            return mapped.identity

    @contextlib.contextmanager
    def read(self) -> Iterator[Transaction]:
        """Yield a snapshot of the latest commit, unaffected by later commits.

        Keep it short: while it is open, the pages that later commits free cannot be reused.
        """
        with (
            translate_errors(self.path),
            self._acquire_mapping() as mapped,
            _begin_transaction(mapped, write=False) as txn,
        ):
            yield txn

    def write[Result](self, function: Callable[[Transaction], Result]) -> Result:
        """Call ``function`` in a transaction, commit it durably and return the result.

        If ``function`` raises, nothing is written. If the map fills, it is enlarged and
        ``function`` is called again, so it should have no other side effects. Any segment merging
        follows in separate small commits.
        """
        self._require_writable()
        with self._write_mutex:
            result, steps = self._commit(function)
            for step in steps:
                while self._commit(step)[0]:
                    pass
        return result

    def size(self) -> int:
        """Return the size of the data file in bytes."""
        with self._acquire_mapping() as mapped:
            return os.path.getsize(mapped.path)

    def wasted(self) -> int:
        """Return the bytes in free pages, which writes reuse and :meth:`compact` releases."""
        with self.read() as txn:
            stats = txn._get_raw().stat()
        used_pages = 2 + stats["branch_pages"] + stats["leaf_pages"] + stats["overflow_pages"]
        return max(0, self.size() - used_pages * stats["psize"])

    def compact(self) -> None:
        """Rewrite the store without its free pages. This needs disk space for a copy.

        Readers finish on the old file and start their next transaction on the new one.
        """
        self._require_writable()
        with self._write_mutex, translate_errors(self.path, OSError):
            # LMDB's own compacting copy would map much of the old file at once.
            with self.read() as txn, directory.create_data_file(self.path) as path:
                txn._copy_to(path)
            with self._acquire_mapping() as mapped:
                directory.remove_stale_files(self.path, mapped.path)

    def restrict_permissions(self, mask: int) -> None:
        """Clear the permission bits that are not in ``mask``, on the directory and its files."""
        self._require_writable()
        with translate_errors(self.path, OSError):
            restrict_mode(self.path, mask)
            for entry in list(os.scandir(self.path)):
                with contextlib.suppress(PermissionError):  # A reader may own a lock file.
                    restrict_mode(entry.path, mask)

    def verify(self) -> None:
        """Read every page and record. Raise :class:`CorruptStoreError` at the first corrupt one."""
        import lmdb.verify

        verify: Callable[[str], list[str]] = lmdb.verify.verify
        with self.read() as txn:
            try:
                # It reads the size before the meta pages, so a concurrent commit can fail one run.
                errors = verify(txn._mapping.path) and verify(txn._mapping.path)
            except lmdb.verify.VerifyError as error:
                errors = [str(error)]
            except FileNotFoundError:  # A compaction replaced the file.
                return self.verify()
            if errors:
                raise txn.damaged(errors[0])
            for name in txn.table_names():
                for _ in txn.table(name).items():
                    pass
        return None

    def _require_writable(self) -> None:
        if not self.writable:
            raise ValueError("the store was opened for reading; pass writable=True")
        if os.getpid() != self._pid:
            raise ValueError("only the process that opened the store can write to it")

    def _acquire_writer_lock(self, create: bool, timeout: float) -> None:
        if file_system := directory.detect_network_file_system(self.path):
            cause = f"is on a network share ({file_system}), where writing an index is unsafe"
            raise PlatformError(self.path, f"{cause}; keep it on a local disk")
        with translate_errors(self.path, OSError):
            if directory.find_data_file(self.path) is None:
                if not create:
                    raise self._make_missing_error()
                os.makedirs(self.path, exist_ok=True)
            busy_error = BusyError(self.path, "another process is writing to the index")
            writer_lock = directory.lock_exclusively(self.path, timeout, busy_error)
            self._writer_lock.enter_context(writer_lock)
            if directory.find_data_file(self.path) is None:
                with (
                    directory.create_data_file(self.path) as path,
                    open_unlocked(path) as environment,
                    environment.begin(write=True) as raw,
                ):
                    raw.put(CATALOGUE, append_checksum(CATALOGUE, FORMAT))

    def _make_missing_error(self) -> NotAStoreError:
        return NotAStoreError(self.path, "there is no index here")

    def _check_format(self, txn: Transaction) -> None:
        stored_format = txn._get(CATALOGUE)
        if stored_format is None:
            raise txn.damaged("its format record is missing")
        if stored_format != FORMAT:
            name = stored_format.decode("ascii", "replace")
            raise StoreError(self.path, f"the index has a newer format ({name}); upgrade hexsym")

    def _commit[Result](
        self, function: Callable[[Transaction], Result]
    ) -> tuple[Result, list[Step]]:
        with translate_errors(self.path), self._acquire_mapping() as mapped:
            busy_error = BusyError(self.path, "a reader without write access is holding the index")
            with directory.lock_exclusively(mapped.path, mapping.LOCK_TIMEOUT_SECONDS, busy_error):
                pass  # One commit preserves the previous commit's pages, but a second may not.
            while True:
                try:
                    with _begin_transaction(mapped, write=True) as txn:
                        result = function(txn)
                        txn._save_record_counts()
                    return result, list(txn.steps.values())
                except lmdb.MapFullError:
                    mapped.grow()

    @contextlib.contextmanager
    def _acquire_mapping(self) -> Iterator[Mapping]:
        """Yield the mapping of the current data file, after checking that it is not truncated."""
        with contextlib.ExitStack() as stack:
            with translate_errors(self.path, OSError):
                path, descriptor, mapped = self._map_current(stack)
                if not mapped.is_registered:  # Not in the reader table: the writer tests this lock.
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            with self._mapping_mutex:
                if self._closed:
                    raise ValueError("the store is closed")
                self._cached_mapping.close()
                self._cached_mapping.enter_context(Mapping.acquire(path, descriptor))
            yield mapped

    def _map_current(self, stack: contextlib.ExitStack) -> tuple[str, int, Mapping]:
        while path := directory.find_data_file(self.path):
            try:
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                with _translate_parse_errors(self.path):
                    pages.check_file_length(descriptor)
                mapped = stack.enter_context(Mapping.acquire(path, descriptor))
            except (FileNotFoundError, lmdb.Error, CorruptStoreError) as error:
                if directory.find_data_file(self.path) != path:
                    continue  # A compaction replaced the file.
                if isinstance(error, FileNotFoundError):
                    detail = f"{os.path.basename(path)} is missing"
                    raise make_corruption_error(self.path, detail) from None
                raise
            if directory.find_data_file(self.path) == path:
                return path, descriptor, mapped
        raise self._make_missing_error()


@contextlib.contextmanager
def _begin_transaction(mapped: Mapping, *, write: bool) -> Iterator[Transaction]:
    with contextlib.ExitStack() as stack:
        for _ in range(_MAX_BEGIN_ATTEMPTS):
            try:
                raw = stack.enter_context(mapped.begin(write=write))
            except lmdb.MapResizedError:
                mapped.grow()
                continue
            with _translate_parse_errors(mapped.directory):
                meta_pages = {page.id: page for page in pages.read_meta_pages(mapped.descriptor)}
                if meta := meta_pages.get(raw.id() - write):
                    if write:
                        pages.check_free_list(mapped.descriptor, meta)
                    break
            stack.close()  # Two later commits have overwritten its meta page.
        else:
            raise make_corruption_error(mapped.directory, "its file was replaced while it was open")
        txn = Transaction(raw, mapped, Snapshot(mapped.descriptor, meta, mapped.directory), write)
        stack.callback(txn._end)
        yield txn


@contextlib.contextmanager
def _translate_parse_errors(directory: str) -> Iterator[None]:
    try:
        yield
    except pages.PAGE_PARSE_ERRORS as error:
        raise make_corruption_error(directory, pages.describe_parse_error(error)) from None
