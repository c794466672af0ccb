"""Worker processes start safely whatever threads the calling process has."""

import os
import subprocess
import sys
import textwrap

import pytest

# The script has no __main__ guard, and its function exists only in __main__.
SCRIPT_HEADER = """
import os, sys, threading
from hexsym.runtime import Job
from hexsym.runtime.memory import buffers

def get_worker_state(items):
    is_forked = sys.orig_argv[-1].endswith("script.py")
    return [(is_forked, os.getpid() != PARENT_PID, buffers.strip_bytes)] * len(items)

def map_in_workers(function):
    return Job(workers=2).map(function, range(20), isolate=True)

def print_results(function):
    print(*{result for _, result in map_in_workers(function)})

PARENT_PID = os.getpid()
buffers.strip_bytes = 123
"""
START_THREAD = "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"


def run_script(directory, body, *, check=True):
    """Return the output of a script, once it and all of its workers have closed their streams."""
    path = directory / "script.py"
    path.write_text(SCRIPT_HEADER + textwrap.dedent(body))
    process = subprocess.run(
        [sys.executable, "-W", "always", path],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "NUMEXPR_NUM_THREADS": "1"},
        timeout=60,
    )
    if check:
        assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_single_threaded_process_forks_workers(tmp_path):
    body = "import numexpr, numpy\nprint_results(get_worker_state)"
    assert run_script(tmp_path, body) == "(True, True, 123)\n"


@pytest.mark.parametrize(
    "thread_setup",
    [
        pytest.param(START_THREAD, id="python-thread"),
        pytest.param("import numexpr; numexpr.set_num_threads(2)\n", id="native-threads"),
        pytest.param("next(outer := map_in_workers(list))\n", id="another-pool"),
    ],
)
def test_multi_threaded_process_starts_new_interpreters(tmp_path, thread_setup):
    body = thread_setup + "print_results(get_worker_state)"
    assert run_script(tmp_path, body) == "(False, True, 123)\n"


def test_lock_held_by_another_thread_does_not_deadlock_workers(tmp_path):
    (tmp_path / "library.py").write_text("import threading\nlock = threading.Lock()\n")
    body = """
        import library

        def acquire_lock(items):
            return [library.lock.acquire(timeout=5) and not library.lock.release()] * len(items)

        library.lock.acquire()
        threading.Thread(target=library.lock.acquire, daemon=True).start()
        print_results(acquire_lock)
    """
    assert run_script(tmp_path, body) == "True\n"


def test_unpicklable_function_runs_in_multi_threaded_caller(tmp_path):
    body = "print_results(lambda items, lock=threading.Lock(): get_worker_state(items))"
    assert run_script(tmp_path, START_THREAD + body) == "(True, False, 123)\n"


@pytest.mark.parametrize("thread_setup", ["", START_THREAD], ids=["forked", "new-interpreter"])
def test_workers_exit_when_parent_is_killed(tmp_path, thread_setup):
    body = "print(next(results := map_in_workers(list)), flush=True)\nos.kill(PARENT_PID, 9)"
    assert run_script(tmp_path, thread_setup + body, check=False) == "(0, 0)\n"
