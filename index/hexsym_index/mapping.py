"""The memory map and reader table of a data file, shared by a process's stores and threads."""

import contextlib
import errno
import fcntl
import functools
import mmap
import os
import resource
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import ClassVar

import lmdb

from hexsym_index.directory import detect_network_file_system
from hexsym_index.disk import copy_permissions
from hexsym_index.errors import BusyError

HEADROOM = 16 * 2**30
"""Address space mapped beyond the end of the file. It uses no memory or disk, but some kernels
have only 512 GiB of it, so each additional open file gets half as much as the previous one.
"""
LMDB_VERSION = 0
"""Selects LMDB 0.9, regardless of the library's default."""
LOCK_TIMEOUT_SECONDS = 60.0
"""Maximum wait for readers that block an operation."""

_MAX_RESIDENT_BYTES = 2 * 2**20
_READS_PER_CHECK = 8
_MIN_HEADROOM = 2**26
_STATM_PATH = "/proc/self/statm"
MAX_READERS = 510
_LOCK_FILE_BYTES = 64 * (MAX_READERS + 2)
_LOCKF_OPERATIONS = {
    fcntl.F_RDLCK: fcntl.LOCK_SH | fcntl.LOCK_NB,
    fcntl.F_WRLCK: fcntl.LOCK_EX | fcntl.LOCK_NB,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


class Mapping:
    """An LMDB environment. LMDB allows a process to open each only once.

    ``is_registered`` is whether transactions are entered in LMDB's reader table. It is False if
    the files are read-only, and then nothing can be written.
    """

    _instances: ClassVar[dict[tuple[int, int], Mapping]] = {}
    _instances_lock = threading.RLock()

    def __init__(self, path: str, descriptor: int, identity: tuple[int, int]) -> None:
        self.path, self.identity = path, identity
        self.directory = os.path.dirname(path)
        self.descriptor = os.dup(descriptor)
        self._reference_count = self._transaction_count = 0
        self._read_count = 0.0
        self._baseline_bytes = 0
        self._idle = threading.Condition()
        self._is_inherited = self._has_parent_transactions = False
        self._lock_file: LockFile | None = None
        if os.access(path, os.W_OK) and not detect_network_file_system(path):
            with contextlib.suppress(OSError):
                self._lock_file = LockFile(path)
        self.is_registered = self._lock_file is not None
        try:
            self._open_environment()
        except BaseException:
            self._close_files()
            raise

    @classmethod
    @contextlib.contextmanager
    def acquire(cls, path: str, descriptor: int) -> Iterator[Mapping]:
        """Yield the reference-counted mapping of the open file ``descriptor``."""
        status = os.fstat(descriptor)
        identity = (status.st_dev, status.st_ino)
        with cls._instances_lock:
            if identity not in cls._instances:
                cls._instances[identity] = cls(path, descriptor, identity)
            elif cls._instances[identity]._is_inherited:
                cls._instances[identity]._reopen_after_fork(path)
            mapping = cls._instances[identity]
            mapping._reference_count += 1
        try:
            yield mapping
        finally:
            with cls._instances_lock:
                mapping._reference_count -= 1
                if not mapping._reference_count:
                    mapping._close()

    @contextlib.contextmanager
    def begin(self, *, write: bool) -> Iterator[lmdb.Transaction[memoryview]]:
        """Run a transaction, and commit it unless the block raises."""
        pid = os.getpid()
        with self._idle:
            if (lock_file := self._lock_file) and not self._transaction_count:
                self._wait_until(lambda: lock_file.try_lock_shared(self._pid))
            self._transaction_count += 1
        try:
            if lock_file:
                self.environment.reader_check()  # Killed readers would pin old pages forever.
            transaction = self.environment.begin(write=write, buffers=True)
            try:
                yield transaction
                if os.getpid() == pid:
                    transaction.commit()
            finally:
                if os.getpid() == pid:  # A forked child must not end its parent's transaction.
                    transaction.abort()
        finally:
            if os.getpid() == pid:
                with self._idle:
                    self._transaction_count -= 1
                    if lock_file and not self._transaction_count:
                        lock_file.unlock(self._pid)
                    self._idle.notify_all()

    def grow(self) -> None:
        """Enlarge the map. This moves it, so it waits for this process's transactions to end."""
        with self._idle:
            is_idle = self._idle.wait_for(lambda: not self._transaction_count, LOCK_TIMEOUT_SECONDS)
            if not is_idle or self._has_parent_transactions:
                raise BusyError(self.directory, "the index cannot grow while this process reads it")
            size = max(self.environment.info()["map_size"], os.path.getsize(self.path))
            self.environment.set_mapsize(size + max(self._headroom, size // 2))
            self.__dict__.pop("_span", None)

    def record_reads(self, count: float = 1) -> None:
        """Count a writer's random reads, and release the mapped pages when they accumulate.

        Released pages stay in the page cache, but leave this process's resident set. One read maps
        between 64 KiB and 2 MiB, so the resident size is measured rather than estimated.
        """
        self._read_count += count
        if self._read_count < _READS_PER_CHECK:
            return
        self._read_count = 0
        if _measure_mapped_bytes() > self._baseline_bytes + _MAX_RESIDENT_BYTES and self._span:
            _load_madvise()(*self._span, mmap.MADV_DONTNEED)
            self._baseline_bytes = _measure_mapped_bytes()

    def _open_environment(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        max_headroom = HEADROOM if limit == resource.RLIM_INFINITY else min(HEADROOM, limit // 16)
        self._headroom = max(max_headroom >> len(self._instances), min(max_headroom, _MIN_HEADROOM))
        self._pid = os.getpid()
        self.environment: lmdb.Environment = self._wait_until(self._try_open)
        self.__dict__.pop("_span", None)
        if self._lock_file:
            self._lock_file.replace_lmdb_locks(self._pid)

    def _try_open(self) -> lmdb.Environment | None:
        try:
            return lmdb.open(
                self.path,
                map_size=os.path.getsize(self.path) + self._headroom,
                subdir=False,
                create=False,
                readonly=not self.is_registered,
                lock=self.is_registered,
                max_readers=MAX_READERS,
                max_spare_txns=0,
                lib_version=LMDB_VERSION,
            )
        except lmdb.Error as error:
            if error.code == errno.ENOMEM and self._headroom > _MIN_HEADROOM:
                self._headroom //= 4
            elif error.code != errno.EAGAIN:
                raise
        return None

    def _wait_until[Result](self, attempt: Callable[[], Result | None]) -> Result:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not (result := attempt()):
            if time.monotonic() > deadline:
                cause = f"locked by a process in another container with the same id ({self._pid})"
                raise BusyError(self.directory, f"{cause}; retry, or share the PID namespace")
            time.sleep(0.005)
        return result

    def _reopen_after_fork(self, path: str) -> None:
        """Make an inherited environment usable in a forked child.

        LMDB requires it to be reopened. But closing it would end any transactions that the parent
        had open at the fork; in that case the child continues under its parent's process id.
        """
        self.path = path
        if self.is_registered:
            self._lock_file = self._lock_file or LockFile(path)
        if not self._has_parent_transactions:
            self.environment.close()
            self._open_environment()
        elif self._lock_file:
            self._lock_file.replace_lmdb_locks(self._pid)
        self._is_inherited = False

    def _close(self) -> None:
        """Close the environment, unless that would clear another process's reader table entries."""
        if self._has_parent_transactions:
            return
        if self._lock_file and not self._lock_file.try_lock_exclusive(self._pid):
            import ctypes

            # Leak a reference so that interpreter exit does not close it. A later call retries.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.environment))
            return
        self._instances.pop(self.identity).environment.close()
        self._close_files()

    def _close_files(self) -> None:
        os.close(self.descriptor)
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    @classmethod
    def _reset_after_fork(cls) -> None:
        cls._instances_lock = threading.RLock()
        for mapping in cls._instances.values():
            mapping._has_parent_transactions |= mapping._transaction_count > 0
            mapping._is_inherited, mapping._transaction_count = True, 0
            mapping._idle = threading.Condition()
            if mapping._lock_file:  # The descriptor shares its locks with the parent's.
                mapping._lock_file.close()
                mapping._lock_file = None

    @functools.cached_property
    def _span(self) -> tuple[int, int] | None:
        """The map's address and length, read from /proc because LMDB does not expose them."""
        size = self.environment.info()["map_size"]
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                addresses, access, _, _, inode, *_ = line.split()
                if access == b"r--s" and int(inode) == self.identity[1]:
                    start, end = (int(address, 16) for address in addresses.split(b"-"))
                    if 0 <= end - start - size < mmap.PAGESIZE:
                        return start, size
        return None


os.register_at_fork(  # The lock prevents a fork while another thread is opening an environment.
    before=lambda: Mapping._instances_lock.acquire(),
    after_in_parent=lambda: Mapping._instances_lock.release(),
    after_in_child=Mapping._reset_after_fork,
)


def _measure_mapped_bytes() -> int:
    """Return the file-backed resident memory of this process, or 0 on systems other than Linux."""
    try:
        with open(_STATM_PATH, "rb", buffering=0) as statm:
            return int(statm.read(128).split()[2]) * mmap.PAGESIZE
    except OSError:
        return 0


@functools.cache
def _load_madvise() -> Callable[[int, int, int], object]:
    import ctypes

    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return function


class LockFile:
    """LMDB's reader table for a data file. Raises OSError if it cannot be created or written.

    LMDB locks the file's first byte to show that the table is in use, and the byte at its process
    id to show that its readers are alive. Those POSIX locks are lost when the process closes any
    descriptor of the file, are not inherited by a forked child, and exclude a process with the same
    id in another container. This class replaces them with shared open file description locks,
    where the system has them.
    """

    def __init__(self, data_path: str) -> None:
        path = data_path + "-lock"
        is_new = not os.path.exists(path)
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            if is_new:
                copy_permissions(data_path, path)
            # LMDB would leave the file sparse, and get SIGBUS on a write when the disk is full.
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            while (missing_bytes := _LOCK_FILE_BYTES - os.fstat(self._descriptor).st_size) > 0:
                os.write(self._descriptor, bytes(missing_bytes))
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        except OSError:
            self.close()
            raise

    def replace_lmdb_locks(self, pid: int) -> None:
        """Replace the locks that LMDB took when it opened the table. No transaction may be open."""
        while not self._set_lock(0, fcntl.F_RDLCK):  # After a fork, another process may reset it.
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, 0)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, pid)

    def try_lock_shared(self, pid: int) -> bool:
        """Try to mark the readers of ``pid`` as alive."""
        return self._set_lock(pid, fcntl.F_RDLCK)

    def try_lock_exclusive(self, pid: int) -> bool:
        """Try to exclude other users of ``pid``. Closing would clear their entries."""
        return self._set_lock(pid, fcntl.F_WRLCK)

    def unlock(self, pid: int) -> None:
        self._set_lock(pid, fcntl.F_UNLCK)

    def close(self) -> None:
        os.close(self._descriptor)

    def _set_lock(self, offset: int, lock_type: int) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            if command := getattr(fcntl, "F_OFD_SETLK", None):
                lock = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, offset, 1, 0)
                fcntl.fcntl(self._descriptor, command, lock)
            else:
                fcntl.lockf(self._descriptor, _LOCKF_OPERATIONS[lock_type], 1, offset)
            return True
        return False
