"""Time and memory measurement, and the result row that every benchmark reports."""

import math
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

HEXSYM_EXECUTABLE = str(Path(sys.executable).with_name("hexsym"))

# A child inherits its parent's peak memory, so a minimal interpreter starts and measures it.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
print("\\n", seconds, cpu_seconds, usage.ru_maxrss, file=sys.stderr)
sys.exit(status)
"""
_DECODE_SCRIPT = """
import sys, numpy, PIL.Image
for path in sys.stdin.read().splitlines():
    numpy.asarray(PIL.Image.open(path))
"""


@dataclass(frozen=True)
class Row:
    """One measurement, optionally compared with a baseline."""

    description: str
    seconds: float | None = None
    baseline: str = ""
    baseline_seconds: float | None = None
    target_ratio: float | None = None
    """The minimum ``baseline_seconds / seconds`` that meets the target."""
    peak_mib: float | None = None
    details: str = ""


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, peak resident memory, output and CPU time of one run of a program."""

    seconds: float
    peak_mib: float
    stdout: str
    cpu_seconds: float


def measure_time(
    function: Callable[[], object],
    *,
    repeats: int = 5,
    max_seconds: float = 2.0,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Return the minimum time of ``repeats`` calls, stopping early after ``max_seconds``."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < max_seconds:
        start_time = clock()
        function()
        times.append(clock() - start_time)
    return min(times)


def measure_cpu_time(function: Callable[[], object], repeats: int) -> float:
    """Return the minimum CPU time of ``repeats`` calls."""
    return measure_time(function, repeats=repeats, max_seconds=math.inf, clock=time.process_time)


def measure_decode_time(paths: Iterable[Path]) -> float:
    """Return the minimum time of three processes that decode ``paths`` to arrays with Pillow."""
    lines = "\n".join(map(str, paths))
    runs = (run_program(sys.executable, "-c", _DECODE_SCRIPT, input=lines) for _ in range(3))
    return min(run.seconds for run in runs)


def measure_peak_allocation(function: Callable[[], object]) -> float:
    """Return the peak MiB that ``function`` allocates, including NumPy arrays."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def run_program(*argv: object, **options: object) -> ProcessResult:
    """Run a program that must succeed. Options go to ``subprocess.run``."""
    command = [sys.executable, "-S", "-c", _MEASURE_SCRIPT, *map(str, argv)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    if process.returncode:
        raise RuntimeError(f"{argv} exited with {process.returncode}: {process.stderr}")
    seconds, cpu_seconds, peak_kib = map(float, process.stderr.split()[-3:])
    return ProcessResult(seconds, peak_kib / 1024, process.stdout, cpu_seconds)


def run_hexsym(*args: object, **options: object) -> ProcessResult:
    """Run the installed ``hexsym`` command."""
    return run_program(HEXSYM_EXECUTABLE, *args, **options)
