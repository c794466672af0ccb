import contextlib
import fcntl
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lmdb
import pytest

from hexsym_index import (
    BusyError,
    CorruptStoreError,
    DamagedError,
    FullError,
    NotAStoreError,
    PlatformError,
    Store,
    StoreError,
    directory,
    mapping,
    records,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path):
    with Store(path, create=True) as store:
        yield store


def fill_table(store, count, size, byte=b"x"):
    rows = [(number.to_bytes(4), byte * size) for number in range(count)]
    store.write(lambda txn: txn.table("t").put_many(rows))


def read_values(txn):
    return {value for _, value in txn.table("t").items()}


def load_values(path):
    with Store(path) as store, store.read() as txn:
        return read_values(txn)


def get_data_file(path):
    (data_path,) = path.glob("*.lmdb")
    return data_path


def start_python(script, *args, **options):
    command = [sys.executable, "-c", f"import sys\nfrom hexsym_index import Store\n{script}"]
    return subprocess.Popen([*command, *map(str, args)], text=True, **options)


def test_tables_behave_like_separate_sorted_dictionaries(store):
    def write_tables(txn):
        table = txn.table("a")
        table.put_many([(b"k2", b"old"), (b"k1", b""), (b"", b"0"), (b"k2", b"2"), (b"z", b"z")])
        txn.table("b").put(b"k3", b"3")
        txn.table("gone").put(b"k4", b"4")
        txn.table("gone").drop()
        return table.delete(b"z"), table.delete(b"z"), txn.table("never").delete(b"")

    assert store.write(write_tables) == (True, False, False)
    with store.read() as txn:
        a, b, dropped = map(txn.table, ("a", "b", "gone"))
        assert list(a.items(b"k")) == [(b"k1", b""), (b"k2", b"2")]
        assert a.get_many([b"", b"k3"]) == [b"0", None]
        assert (len(a), len(b), len(dropped)) == (3, 1, 0)
        assert (a.last_key(), b.last_key(), dropped.last_key()) == (b"k2", b"k3", None)
        assert (b"k1" in a, b"k1" in b, b"" in dropped) == (True, False, False)
        assert txn.table_names() == ["a", "b"]


def test_stored_bytes_match_documented_layout(store, path):
    store.write(lambda txn: txn.table("t").put(b"k", b"v"))
    store.close()
    assert (path / "CURRENT").read_text() == "store-1.lmdb\n"
    with (
        lmdb.open(str(get_data_file(path)), subdir=False) as environment,
        environment.begin() as raw,
    ):
        assert {key: value[:-4] for key, value in raw.cursor()} == {
            b"\0\0": b"hexsym_index 1",
            b"\0\0t": b"\1\0" + b"\1\0\0\0\0\0\0\0",
            b"\0\1k": b"v",
        }
        assert raw.get(b"\0\1k")[-4:].hex() == "4ed3e91f"


def test_exception_aborts_write(store, path):
    with pytest.raises(ZeroDivisionError):
        store.write(lambda txn: (txn.table("t").put(b"k", b"v"), 1 / 0))
    assert load_values(path) == set()


def test_invalid_use_raises_value_error(store, path):
    fill_table(store, 3, 1)
    with store.read() as txn:
        table, rows = txn.table("t"), txn.table("t").items()
        next(rows)
        with pytest.raises(ValueError, match="cannot write"):
            table.put(b"k", b"v")
        with pytest.raises(ValueError, match="at most 509"):
            table.get(bytes(510))
    for access in (lambda: table.get(b"k"), lambda: next(rows)):
        with pytest.raises(ValueError, match="has ended"):
            access()
    with Store(path) as reader, pytest.raises(ValueError, match="writable=True"):
        reader.write(print)
    with pytest.raises(ValueError, match="closed"):
        reader.size()


def test_the_map_grows_for_the_writer_and_for_a_reader_in_another_process(path, monkeypatch):
    monkeypatch.setattr(mapping, "HEADROOM", 2**16)
    Store(path, create=True).close()
    script = """
import hexsym_index.mapping
hexsym_index.mapping.HEADROOM = 2**16
Store(sys.argv[1], writable=True).write(lambda txn: txn.table("t").put(b"k", bytes(3_000_000)))
"""
    with Store(path) as reader:
        assert start_python(script, path).wait() == 0
        with reader.read() as txn:
            assert read_values(txn) == {bytes(3_000_000)}


def test_second_writer_raises_or_waits(store, path):
    with pytest.raises(BusyError, match="another process is writing"):
        Store(path, writable=True)
    threading.Timer(0.05, store.close).start()
    with Store(path, writable=True, wait=30) as second:
        fill_table(second, 1, 1)
    assert load_values(path) == {b"x"}


def test_forked_child_does_not_hold_writer_lock(path):
    script = """
import os
store = Store(sys.argv[1], create=True)
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
os._exit(0)
"""
    with start_python(script, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.wait()
        Store(path, writable=True).close()


def test_threads_read_atomic_commits_during_growth_and_compaction(path, monkeypatch):
    monkeypatch.setattr(mapping, "HEADROOM", 2**16)
    Store(path, create=True).close()
    done = threading.Event()

    def poll_store(reader):
        distinct_counts = set()
        while not distinct_counts or not done.wait(0.001):
            with reader.read() as txn:
                distinct_counts.add(len(read_values(txn)))
        return max(distinct_counts)

    with Store(path) as reader, Store(path, writable=True) as writer, ThreadPoolExecutor() as pool:
        fill_table(writer, 1, 1)
        futures = [pool.submit(poll_store, store) for store in (reader, reader, writer)]
        try:
            for number in range(1, 25):
                fill_table(writer, 2 * number, 5000, number.to_bytes())
                if number % 6 == 0:
                    writer.compact()
        finally:
            done.set()
        assert [future.result() for future in futures] == [1, 1, 1]


def test_compaction_frees_space_and_preserves_open_snapshot(store, path):
    fill_table(store, 200, 8000)
    with Store(path) as reader:
        with reader.read() as txn:
            store.write(lambda txn: txn.table("t").drop())
            fill_table(store, 2, 8000, b"y")
            assert store.wasted() > 1_600_000
            store.compact()
            fill_table(store, 2, 8000, b"z")
            assert read_values(txn) == {b"x" * 8000}
        with reader.read() as txn:
            assert read_values(txn) == {b"z" * 8000}
    assert store.size() < 100_000
    assert sorted(os.listdir(path)) == ["CURRENT", "store-2.lmdb", "store-2.lmdb-lock"]


def test_reader_follows_recreated_store(path, tmp_path):
    Store(path, create=True).close()
    with Store(path) as reader:
        before = reader.identity
        path.rename(tmp_path / "old")
        with Store(path, create=True) as writer:
            fill_table(writer, 1, 1)
        with reader.read() as txn:
            assert read_values(txn) == {b"x"}
        assert reader.identity != before


def test_read_only_store_is_readable_and_unmodified(store, path, monkeypatch):
    fill_table(store, 1, 1)
    store.close()
    (path / "store-1.lmdb-lock").unlink()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert load_values(path) == {b"x"}
    with pytest.raises(StoreError, match="read-only"):
        Store(path, writable=True)
    assert sorted(os.listdir(path)) == ["CURRENT", "store-1.lmdb"]


def test_the_writer_waits_for_a_reader_that_cannot_register(store, path, monkeypatch):
    script = """
import os
os.access = lambda *_: False
with Store(sys.argv[1]).read():
    print(flush=True)
    sys.stdin.read()
"""
    monkeypatch.setattr(mapping, "LOCK_TIMEOUT_SECONDS", 0.02)
    with start_python(script, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        with pytest.raises(BusyError, match="without write access"):
            fill_table(store, 1, 1)
    fill_table(store, 1, 1)


@pytest.mark.parametrize("name", ["notes.txt", "data.mdb", "CURRENT"])
def test_directory_with_foreign_files_is_unmodified(path, name):
    path.mkdir()
    (path / name).write_text("user data")
    for target in (path, path / name):
        with pytest.raises(NotAStoreError):
            Store(target, create=True)
    assert {file.name: file.read_text() for file in path.iterdir()} == {name: "user data"}


def test_missing_store_requires_create(path):
    for writable in (False, True):
        with pytest.raises(NotAStoreError, match="no index here"):
            Store(path, writable=writable)
    assert not path.exists()


@pytest.mark.parametrize("renames", range(4))
def test_store_recovers_from_kill_at_each_rename(path, renames):
    script = """
import os
remaining, replace = int(sys.argv[2]), os.replace
def replace_or_exit(*args):
    global remaining
    if (remaining := remaining - 1) < 0:
        os._exit(9)
    replace(*args)
os.replace = replace_or_exit
store = Store(sys.argv[1], create=True)
store.write(lambda txn: txn.table("t").put(b"k", b"v"))
store.compact()
"""
    assert start_python(script, path, renames).wait() == 9
    with Store(path, create=True) as store:
        store.compact()
        store.verify()
    assert load_values(path) == ({b"v"} if renames >= 2 else set())
    assert len(os.listdir(path)) == 3


def test_commits_survive_sigkill(path):
    script = """
store = Store(sys.argv[1], create=True)
for number in range(10**6):
    rows = [(bytes([key]), number.to_bytes(4) * 2000) for key in range(50)]
    store.write(lambda txn: txn.table("t").put_many(rows))
    print(number, flush=True)
"""
    for commits in (1, 3, 7):
        with start_python(script, path, stdout=subprocess.PIPE) as writer:
            reported = [int(writer.stdout.readline()) for _ in range(commits)]
            writer.send_signal(signal.SIGKILL)
        with Store(path, writable=True) as store:
            store.verify()
        (value,) = load_values(path)
        assert int.from_bytes(value[:4]) >= reported[-1]


def test_file_size_limit_raises_full_error_without_data_loss(store, path):
    fill_table(store, 40, 8000)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (store.size() // 2, before[1]))
    try:
        for attempt in (lambda: fill_table(store, 100, 8000, b"y"), store.compact):
            with pytest.raises(FullError, match="no space"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    store.verify()
    assert load_values(path) == {b"x" * 8000}
    fill_table(store, 100, 8000, b"y")
    assert load_values(path) == {b"y" * 8000}


@pytest.mark.parametrize("keep", [0, 100, 4096, 8192, 100_000, -4096, -1])
def test_a_truncated_file_is_an_error_even_if_it_is_already_open(store, path, keep):
    fill_table(store, 40, 8000)
    os.truncate(get_data_file(path), keep % store.size())
    with pytest.raises(DamagedError):
        store.verify()
    store.close()
    with pytest.raises(DamagedError):
        Store(path, create=True)


def test_file_with_unwritten_free_pages_is_valid(store, path):
    def put_and_delete(txn):
        txn.table("t").put(b"large", bytes(200_000))
        txn.table("t").delete(b"large")

    for _ in range(4):
        fill_table(store, 50, 1000)
    store.write(put_and_delete)
    with store.read() as txn:
        pages = txn._mapping.environment.info()["last_pgno"] + 1
        assert store.size() < pages * txn._get_raw().stat()["psize"]
    store.verify()
    assert load_values(path) == {b"x" * 1000}


@pytest.mark.parametrize("target", [b"the value", b"the key"])
def test_verify_detects_bit_flip(store, path, target):
    store.write(lambda txn: txn.table("t").put(b"the key", b"the value"))
    store.close()
    data = bytearray(get_data_file(path).read_bytes())
    data[data.index(target) + 5] ^= 4
    get_data_file(path).write_bytes(data)
    with Store(path) as store, pytest.raises(DamagedError, match="checksum"):
        store.verify()


@pytest.mark.parametrize("filling", [b"\0", b"\xa7"])
def test_any_overwritten_page_is_an_error_or_harmless(store, path, filling):
    fill_table(store, 40, 900)
    store.close()
    original, page_size, error_count = get_data_file(path).read_bytes(), resource.getpagesize(), 0
    for start in range(0, len(original), page_size):
        get_data_file(path).write_bytes(
            original[:start] + filling * page_size + original[start + page_size :]
        )
        try:
            with Store(path) as store, store.read() as txn:
                assert sum(value == b"x" * 900 for _, value in txn.table("t").items()) == 40
        except DamagedError:
            error_count += 1
    assert error_count >= 2 + 40 * 900 // page_size


@pytest.mark.parametrize("use", ["get", "scan", "write"])
def test_corrupt_byte_gives_correct_result_or_error(path, use):
    rng, page_size = random.Random(0), resource.getpagesize()
    sizes = [20] * 150 + [900] * 10 + [5000] * 4
    rows = {number.to_bytes(2): rng.randbytes(size) for number, size in enumerate(sizes)}
    with Store(path, create=True) as store:
        store.write(lambda txn: txn.table("t").put_many(rows.items()))
    original, error_count = get_data_file(path).read_bytes(), 0
    starts = [
        offset for offset in range(0, len(original), page_size) if original[offset + 10] in (1, 2)
    ]
    for _ in range(60):
        start, data = rng.choice(starts), bytearray(original)
        node = int.from_bytes(original[start + 16 : start + 18], sys.byteorder)
        data[start + rng.choice([rng.randrange(24), node + rng.randrange(12)])] ^= (
            1 << rng.randrange(8)
        )
        get_data_file(path).write_bytes(data)
        try:
            with Store(path, writable=use == "write") as store, store.read() as txn:
                if use == "get":
                    assert txn.table("t").get_many(rows) == list(rows.values())
                elif use == "scan":
                    assert dict(txn.table("t").items(b"\0")) == rows
                else:
                    assert store.write(lambda txn: all(map(txn.table("t").delete, rows)))
        except DamagedError:
            error_count += 1
    assert error_count > 20


def test_truncation_during_read_raises(store, path):
    fill_table(store, 40, 8000)
    with store.read() as txn, pytest.raises(DamagedError):
        os.truncate(get_data_file(path), 20_000)
        read_values(txn)


REWRITE_SCRIPT = """
with Store(sys.argv[1], writable=True) as store:
    for byte in range(6):
        rows = [(key.to_bytes(4), bytes([byte]) * 300) for key in range(100)]
        store.write(lambda txn: txn.table("t").put_many(rows))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties locks to a descriptor")
def test_snapshot_survives_reopening_lock_file(store, path):
    fill_table(store, 100, 300)
    store.close()
    with Store(path) as reader, reader.read() as txn:
        (path / "store-1.lmdb-lock").read_bytes()
        assert start_python(REWRITE_SCRIPT, path).wait() == 0
        assert read_values(txn) == {b"x" * 300}


@pytest.mark.parametrize("at_fork", ["idle", "reading"])
@pytest.mark.parametrize("survivor", ["parent", "child"])
def test_snapshot_survives_exit_of_fork_parent_or_child(store, path, at_fork, survivor):
    script = """
import contextlib, os
path, at_fork, survivor = sys.argv[1:]
(ready, ready_writer), (ended, ended_writer) = os.pipe(), os.pipe()
with contextlib.ExitStack() as stack:
    store = stack.enter_context(Store(path))
    txn = stack.enter_context(store.read()) if at_fork == "reading" else None
    if bool(os.fork()) != (survivor == "parent"):
        sys.exit(os.read(ready, 1) != b".")
    if survivor == "child" or not txn:
        txn = stack.enter_context(stack.enter_context(Store(path)).read())
    os.write(ready_writer, b"."), os.close(ended_writer), os.read(ended, 1)
    print(flush=True), sys.stdin.readline()
    print({value[:1] for _, value in txn.table("t").items()})
"""
    fill_table(store, 100, 300)
    store.close()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_python(script, path, at_fork, survivor, **pipes) as reader:
        reader.stdout.readline()
        with Store(path, writable=True) as writer:
            for byte in b"abcdef":
                fill_table(writer, 100, 300, bytes([byte]))
        assert reader.communicate("\n")[0] == "{b'x'}\n"


def test_containers_with_equal_pids_can_use_one_store(store, path):
    unshare_command = ["unshare", "-rpf", sys.executable, "-c"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare_command, ""], capture_output=True).returncode
    ):
        pytest.skip("no PID namespaces here")
    store.close()
    preamble, pipes = "import sys\nfrom hexsym_index import Store\n", subprocess.PIPE
    idle_script = "store = Store(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [*unshare_command, preamble + idle_script, path], stdin=pipes, stdout=pipes
    ) as reader:
        reader.stdout.readline()
        subprocess.run([*unshare_command, preamble + REWRITE_SCRIPT, path], check=True)
    assert load_values(path) == {b"\5" * 300}


def test_default_lmdb_version_is_ignored(path):
    environment = os.environ | {"LMDB_DEFAULT_LIB_VERSION": "1"}
    assert (
        start_python("Store(sys.argv[1], create=True).compact()", path, env=environment).wait() == 0
    )
    assert load_values(path) == set()


def test_many_open_stores_fit_a_small_address_space(store, path, tmp_path):
    with contextlib.ExitStack() as stack:
        copies = (shutil.copytree(path, tmp_path / str(number)) for number in range(40))
        reads = [stack.enter_context(stack.enter_context(Store(copy)).read()) for copy in copies]
        assert sum(txn._mapping.environment.info()["map_size"] for txn in reads) < 2**36


def test_compaction_preserves_permissions(store, path):
    for file in path.iterdir():
        file.chmod(0o640)
    store.compact()
    assert [file.stat().st_mode & 0o777 for file in path.iterdir()] == [0o640] * 3


def test_full_fsync_is_used_where_available(store, monkeypatch):
    commands, original_fcntl = [], fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", fcntl.F_GETFD, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda *args: (commands.append(args[1]), original_fcntl(*args))
    )
    store.compact()
    assert (
        commands.count(fcntl.F_FULLFSYNC) == 4
    )  # The data, CURRENT, and the directory after each.


@pytest.mark.parametrize("lost", ["CURRENT", "store-2.lmdb"])
def test_missing_file_raises_instead_of_recreating_store(store, path, lost):
    store.compact()
    store.close()
    (path / lost).unlink()
    with pytest.raises(DamagedError):
        Store(path, create=True)


def test_newer_format_is_rejected(store, path):
    record = records.append_checksum(records.CATALOGUE, b"hexsym_index 2")
    store.write(lambda txn: txn._get_raw().put(records.CATALOGUE, record))
    with pytest.raises(StoreError, match="newer format"):
        Store(path)


def test_platform_limits_are_detected(tmp_path, monkeypatch):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        "/dev/a / ext4 rw 0 0\n"
        f"nas:/b {tmp_path}/my\\040share nfs4 rw 0 0\n"
        f"/dev/c {tmp_path}/my\\040share/disk ext4 rw 0 0\n"
    )
    monkeypatch.setattr(directory, "MOUNT_TABLE", str(mounts))
    with pytest.raises(PlatformError, match=r"network share \(nfs4\)"):
        Store(tmp_path / "my share/index", create=True)
    for local in ("my share/disk/index", "my shared"):
        Store(tmp_path / local, create=True).close()
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    with pytest.raises(PlatformError, match="64-bit"):
        Store(tmp_path / "my shared")


@pytest.mark.skipif(sys.platform != "linux", reason="pages are given back only on Linux")
def test_map_address_is_available_for_madvise(store):
    fill_table(store, 300, 8000)
    with store.read() as txn:
        assert txn._mapping._span is not None
        assert read_values(txn) == {b"x" * 8000}


def test_import_does_not_load_numpy():
    script = "import sys, hexsym_index; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_damaged_error_is_alias_of_corrupt_store_error():
    assert DamagedError is CorruptStoreError
    assert issubclass(DamagedError, StoreError)
