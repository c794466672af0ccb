"""Start-up time: each command's run on a minimal input, against importing NumPy and Pillow."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, run_hexsym, run_program
from hexsym.images.samples import write_samples

FRAME, PHOTO = "frames/brick.png", "queries/crop.jpg"
COMMANDS = [
    "--version",
    "train textures --model m.h5",
    f"classify {FRAME} --model m.h5",
    f"map {FRAME} --model m.h5 --out map.png",
    "evaluate textures",
    "cluster frames",
    f"features {FRAME} --json",
    "index photos --index i",
    f"query {PHOTO} --index i",
    f"locate {PHOTO} --index i",
    "duplicates --index i",
    f"regions {PHOTO} --out regions.png",
    "info --index i",
    "check --index i",
    "remove photos --index i --dry-run",
    "merge i --index j",
]


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    import_command = [sys.executable, "-c", "import numpy, PIL.JpegImagePlugin"]
    import_seconds = min(run_program(*import_command).seconds for _ in range(9))
    with tempfile.TemporaryDirectory() as work_directory:
        write_samples(work_directory)
        for command in COMMANDS:
            runs = [
                run_hexsym(*command.split(), cwd=work_directory) for _ in range(2 if quick else 5)
            ]
            fastest = min(runs, key=lambda process: process.seconds)
            details = f"{fastest.seconds / import_seconds:.1f}× the import of NumPy and Pillow"
            yield Row(f"`{command}`", fastest.seconds, peak_mib=fastest.peak_mib, details=details)
