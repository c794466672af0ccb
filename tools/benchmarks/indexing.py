"""Indexing large and small photographs against decoding them, and the speed-up of two workers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import HEXSYM_EXECUTABLE, Row, measure_decode_time, run_hexsym, run_program

FULL_DECODE_SCRIPT = """
import pathlib, sys, PIL.Image
for path in pathlib.Path(sys.argv[1]).iterdir():
    PIL.Image.open(path).load()
"""


def write_camera_files(photos: list[Path], directory: Path) -> None:
    """Enlarge photographs to 12 MP, with sensor noise so that the files have a camera's size."""
    directory.mkdir()
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    for number, path in enumerate(photos):
        enlarged = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000)))
        pixels = (enlarged + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{number}.jpg", quality=92)


def measure_process_tree(*args: object) -> tuple[float, float]:
    """Run a command; return its time, and the peak of its processes' summed resident MiB."""
    start_time, peak = time.perf_counter(), 0
    process = psutil.Popen([HEXSYM_EXECUTABLE, *map(str, args)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in processes))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - start_time, peak / 2**20


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory, photos = (
            Path(temporary_path),
            sorted((data_directory / "wang").glob("*/*"))[:: 100 if quick else 20],
        )
        write_camera_files(photos, work_directory / "camera")
        process = run_hexsym(
            "index", work_directory / "camera", "--index", work_directory / "a", "--jobs", 1
        )
        decode_seconds = run_program(
            sys.executable, "-c", FULL_DECODE_SCRIPT, work_directory / "camera"
        ).seconds
        description = f"`index`, {len(photos)} JPEGs of 12 MP"
        yield Row(
            description,
            process.seconds,
            "Pillow's full decode",
            decode_seconds,
            1,
            process.peak_mib,
        )

        for name in ["wang"] if quick else ["wang", "objects"]:
            process = run_hexsym(
                "index", data_directory / name, "--index", work_directory / name, "--jobs", 1
            )
            decode_seconds = measure_decode_time(data_directory.glob(f"{name}/*/*"))
            details = f"{process.seconds / decode_seconds:.1f} times as long"
            yield Row(
                f"`index`, {name}",
                process.seconds,
                "decoding",
                decode_seconds,
                0.1,
                process.peak_mib,
                details,
            )

        directories = (
            [data_directory / "wang"]
            if quick
            else [data_directory / "wang", data_directory / "corel5k"]
        )
        image_count = sum(len(list(directory.glob("*/*"))) for directory in directories)
        serial_seconds, serial_peak = measure_process_tree(
            "index", *directories, "--index", work_directory / "one", "--jobs", 1
        )
        parallel_seconds, parallel_peak = measure_process_tree(
            "index", *directories, "--index", work_directory / "two", "--jobs", 2
        )
        time_per_image = f"{1e3 * serial_seconds / image_count:.1f} ms per image"
        yield Row(
            f"`index --jobs 1`, {image_count:,} photographs",
            serial_seconds,
            peak_mib=serial_peak,
            details=time_per_image,
        )
        details = "memory summed over three processes"
        yield Row(
            "The same, `--jobs 2`",
            parallel_seconds,
            "one job",
            serial_seconds,
            1.7,
            parallel_peak,
            details,
        )
