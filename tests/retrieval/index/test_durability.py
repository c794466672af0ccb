"""Recovery from killed processes, file size limits and corrupt files."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
import types

import h5py
import pytest

from hexsym import query
from hexsym.cli.main import execute_command
from hexsym.retrieval.index import content, layout
from hexsym.retrieval.index.integrity import check_index, summarise_index
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import open_view
from hexsym.runtime import DamagedError, Job
from hexsym_index import FullError, Store

# Sends itself a signal in its Nth transaction, just before the commit.
KILL_IN_COMMIT_SCRIPT = """
import itertools, os, signal, sys
from hexsym.cli.main import main
from hexsym.retrieval.index import training, writer
from hexsym_index import Store

writer.MAX_IMAGES_PER_COMMIT, training.ENCODING_CHUNK_SIZE, training.CHUNKS_PER_COMMIT = 4, 6, 1
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
fatal, number = int(sys.argv.pop()), int(sys.argv.pop())
commits, write = itertools.count(), Store.write

def write_with_signal(store, function):
    def write_then_signal(txn):
        result = function(txn)
        if next(commits) == fatal:
            os.kill(os.getpid(), number)
        return result
    return write(store, write_then_signal)

Store.write = write_with_signal
main()
"""

TRUNCATE_SCRIPT = """
import glob, os, sys
from hexsym.cli.main import main
from hexsym.retrieval.index.view import View

def truncate_and_read(view, source):
    os.truncate(glob.glob(f"{view.index}/*.lmdb")[0], 8192)
    view.description(0)

View.find = truncate_and_read
main()
"""


def run_index_command(collection, program, *extra, **options):
    command = ["index", collection.photos, "--index", collection.index, "--jobs", 2, *extra]
    argv = [sys.executable, *program, *map(str, command)]
    # Workers share the pipes, so this also waits for them to exit after their parent.
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize(
    ("fatal_commit", "signal_number", "image_count", "fitted_count"),
    [
        (0, signal.SIGKILL, 4, 4),
        (1, signal.SIGINT, 8, 4),
        (4, signal.SIGKILL, 12, 4),  # Half of the new signatures are written.
        (5, signal.SIGKILL, 12, 4),  # The commit that activates the new model.
    ],
)
def test_killed_update_leaves_valid_index_and_resumes(
    collection, fatal_commit, signal_number, image_count, fitted_count
):
    collection.update_index(*collection.save_photos(12)[:4])
    process = run_index_command(
        collection, ["-c", KILL_IN_COMMIT_SCRIPT], int(signal_number), fatal_commit
    )
    assert (process.returncode, process.stderr) == (
        130 if signal_number == signal.SIGINT else -signal_number,
        "",
    )
    check_index(collection.index)
    summary = summarise_index(collection.index)
    assert (summary.images, summary.fitted) == (image_count, fitted_count)
    assert collection.update_index().get("described", 0) == 12 - image_count
    assert summarise_index(collection.index).fitted == 12


def test_full_disk_prints_one_line_and_keeps_index_valid(collection):
    collection.update_index(*collection.save_photos(40)[:3])
    limit = summarise_index(collection.index).bytes + 20_000
    process = run_index_command(
        collection,
        ["-m", "hexsym"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert str(collection.index) in process.stderr
    check_index(collection.index)
    assert collection.update_index() == {"added": 37, "described": 37, "unchanged": 3}


def test_compaction_without_free_space_only_warns(collection, monkeypatch):
    def raise_full_error(store):
        raise FullError(store.path, "no disk space")

    monkeypatch.setattr(Store, "wasted", lambda store: 1 << 40)
    monkeypatch.setattr(Store, "compact", raise_full_error)
    collection.save_photos(1)
    assert collection.update_index()["added"] == 1
    assert "no disk space to compact" in collection.warnings[0]


def test_slow_batch_is_committed_before_next_batch(collection, monkeypatch):
    collection.save_photos(17)
    committed, decode = [], content._decode_image

    def decode_slowly(source, name):
        committed.append(summarise_index(collection.index).images)
        return decode(source, name)

    clock = types.SimpleNamespace(monotonic=lambda: 5.0 * len(committed))
    monkeypatch.setattr("hexsym.retrieval.index.writer.time", clock)
    monkeypatch.setattr(content, "_decode_image", decode_slowly)
    collection.update_index()
    assert committed == [0] * 16 + [16]


def test_worker_crash_skips_only_one_file(collection, monkeypatch):
    collection.save_photos(5)
    decode = content._decode_image

    def decode_or_crash(source, name):
        if name.endswith("/0.png"):
            os.kill(os.getpid(), signal.SIGKILL)
        return decode(source, name)

    monkeypatch.setattr(content, "_decode_image", decode_or_crash)
    report = update_index(collection.photos, collection.index, job=collection.make_job(workers=2))
    assert (report.added, report.skipped) == (4, 1)
    assert collection.errors == [f"{collection.photos}/0.png: the worker that read it died"]


def test_snapshot_is_isolated_from_concurrent_refit(collection):
    collection.update_index(*collection.save_photos(9)[:3])
    with open_view(collection.index) as view:
        before = view.signatures(view.ids())
        assert run_index_command(collection, ["-m", "hexsym"]).returncode == 0
        assert view.signatures(view.ids()) == before
    assert len(collection.list_images()) == 9


def test_second_writer_is_rejected(collection, monkeypatch, capsys):
    monkeypatch.setattr("hexsym.retrieval.index.writer.LOCK_TIMEOUT_SECONDS", 0)
    with Store(collection.index, create=True):
        assert (
            execute_command(["index", str(collection.photos), "--index", str(collection.index)])
            == 2
        )
    assert "writ" in capsys.readouterr().err


def test_truncated_file_is_reported_by_every_command(collection, capsys):
    (path, *_) = collection.save_photos(10)
    collection.update_index()
    data = max(collection.index.iterdir(), key=os.path.getsize)
    os.truncate(data, data.stat().st_size // 3)
    assert execute_command(["check", "--index", str(collection.index), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["sound"] is False
    for command in ("index", "query", "locate"):
        assert execute_command([command, str(path), "--index", str(collection.index)]) == 2
        assert str(collection.index) in capsys.readouterr().err


@pytest.mark.parametrize("table", [layout.DESCRIPTIONS, layout.IMAGE_FILES, layout.FILES])
def test_check_detects_inconsistent_tables(collection, table):
    collection.save_photos(2)
    collection.update_index()
    with Store(collection.index, writable=True) as store:
        store.write(lambda txn: txn.table(table).delete(txn.table(table).last_key()))
    with pytest.raises(DamagedError):
        check_index(collection.index)


def test_dask_descriptions_equal_local_ones(collection, tmp_path):
    distributed = pytest.importorskip("distributed")
    collection.save_photos(14)
    (collection.photos / "bad.png").touch()
    collection.update_index()
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        job = Job(scheduler=cluster.scheduler_address, on_problem=collection.errors.append)
        report = update_index(collection.photos, tmp_path / "far", job=job)
        assert cluster.scheduler.n_tasks >= 2
    assert (report.added, report.skipped) == (14, 1)
    with open_view(collection.index) as local_view, open_view(tmp_path / "far") as dask_view:
        assert list(map(local_view.description, local_view.ids())) == list(
            map(dask_view.description, dask_view.ids())
        )


@pytest.mark.parametrize(("command", "status"), [("check", 1), ("info", 2)])
def test_corrupt_page_gives_error_instead_of_crash(collection, command, status):
    collection.save_photos(2)
    collection.update_index()
    data = max(collection.index.iterdir(), key=os.path.getsize)
    pages = bytearray(data.read_bytes())
    for start in range(2 * 4096, len(pages), 4096):
        if pages[start + 10] in (1, 2):  # Offsets follow a branch or leaf page's header.
            pages[start + 16 : start + 216] = b"\xf0" * 200
    data.write_bytes(pages)
    argv = [sys.executable, "-m", "hexsym", command, "--index", collection.index]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert (process.returncode, "damaged" in process.stderr) == (status, True)


def test_truncation_during_read_gives_error(collection):
    (path,) = collection.save_photos(1)
    collection.update_index()
    argv = [sys.executable, "-c", TRUNCATE_SCRIPT, "query", path, "--index", collection.index]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert f"{collection.index}: the index is damaged" in process.stderr


def test_interim_model_of_killed_first_update_is_searchable(collection):
    path, *_ = collection.save_photos(12)
    run_index_command(collection, ["-c", KILL_IN_COMMIT_SCRIPT], int(signal.SIGKILL), 2)
    new_path = collection.save_photo("new.png", 20)
    assert len(query(new_path, collection.index, k=20).results) == 8
    assert query(path, collection.index).results[0].path == str(path)
    collection.update_index()
    with open_view(collection.index) as view:
        stored = view.txn.table(layout.META).get(b"generation")
    with h5py.File(io.BytesIO(stored)) as file:
        assert file["groups/prototypes_"].ndim == 2
