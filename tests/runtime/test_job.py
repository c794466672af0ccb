import multiprocessing
import os
import signal

import numpy as np
import pytest

from hexsym.runtime import BadFileError, BadInputError, Job
from hexsym.runtime.memory import MIB, parse_size, require_memory


def convert_to_upper(names):
    results = []
    for name in names:
        if name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            require_memory({"large": 200 * MIB, "huge": 999 * MIB}.get(name, 0), name, "shrink it")
            results.append(BadFileError(name, "invalid") if name == "bad" else name.upper())
        except BadFileError as error:
            results.append(error)
    return results


def get_process_ids(items):
    return [os.getpid()] * len(items)


NAMES = [f"n{n}" for n in range(40)]


def run_job(names, **options):
    errors = []
    job = Job(on_problem=errors.append, **options)
    return list(job.map(convert_to_upper, names, batch=3, isolate=True)), list(map(str, errors))


@pytest.mark.parametrize("workers", [1, 2])
def test_map_preserves_order_and_reports_errors(workers):
    pairs, errors = run_job([*NAMES[:7], "bad", *NAMES[7:]], workers=workers)
    assert pairs == [(name, name.upper()) for name in NAMES]
    assert errors == ["bad: invalid"]


def test_file_error_is_raised_without_callback():
    with pytest.raises(BadFileError, match="bad: invalid"):
        list(Job().map(convert_to_upper, ["a", "bad"]))


def test_worker_crash_fails_only_its_file():
    pairs, errors = run_job([*NAMES[:7], "crash", *NAMES[7:]], workers=2)
    assert pairs == [(name, name.upper()) for name in NAMES]
    assert errors == ["crash: the worker that read it died"]


@pytest.mark.parametrize("workers", [1, 2])
def test_memory_rejection_is_independent_of_worker_count(workers):
    pairs, errors = run_job(["a", "large", "huge", "large", *NAMES], workers=workers)
    assert [result for _, result in pairs[:4]] == ["A", "LARGE", "LARGE", "N0"]
    assert errors == ["huge: too large for the memory budget; pass --memory 1063MiB or shrink it"]


def test_memory_budget_limits_worker_count():
    assert [Job(workers=16, memory=m * MIB).processes for m in (96, 200, 384, 960)] == [1, 1, 3, 9]
    with pytest.raises(BadInputError, match="at least 96MiB"):
        Job(memory=MIB)


def test_short_job_starts_no_workers_unless_isolated():
    job = Job(workers=2)
    assert dict(job.map(get_process_ids, [1])) == {1: os.getpid()}
    assert dict(job.map(get_process_ids, [1], isolate=True)) != {1: os.getpid()}


@pytest.mark.parametrize("workers", [1, 2])
def test_results_are_flushed_when_input_blocks(workers):
    events = []

    def generate_inputs():
        for name in "abc":
            events.append(name)
            yield name

    job = Job(workers=workers, input_ready=lambda: False)
    for _, result in job.map(convert_to_upper, generate_inputs(), batch=100, isolate=True):
        events.append(result)
    assert "".join(events) == "aAbBcC"


def test_last_progress_call_reports_total():
    calls = []
    list(Job(on_progress=lambda *call: calls.append(call)).map(convert_to_upper, "ab", task="t"))
    assert calls == [("t", 0, 2), ("t", 1, 2), ("t", 2, 2)]


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("4k", 4096), ("256 MB", 256 * MIB), ("0.5GiB", 512 * MIB)]
)
def test_parse_size(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1G", "1X"])
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(BadInputError):
        parse_size(text)


def run_with_two_workers(_):
    job = Job(workers=2, solo_seconds=0)
    return [result for _, result in job.map(convert_to_upper, ["a", "b"])]


def test_job_runs_inside_daemon_process():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(run_with_two_workers, [0]) == [["A", "B"]]


def get_handler_and_underflow(items):
    return [(signal.getsignal(signal.SIGTERM), np.exp(-1e4)) for _ in items]


def test_workers_reset_signal_handlers_and_errstate():
    previous_handler = signal.signal(signal.SIGTERM, print)
    try:
        with np.errstate(all="raise"):
            for _, result in Job(workers=2, solo_seconds=0).map(get_handler_and_underflow, [0]):
                assert result == (signal.SIG_DFL, 0)
                assert np.geterr()["under"] == "raise"
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
