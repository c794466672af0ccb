"""Duplicate detection, uncached and cached, against decoding the same photographs."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, measure_decode_time, run_hexsym


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    photos = sorted(data_directory.glob("wang/*/*"))[:: 25 if quick else 1]
    path_lines = "\n".join(map(str, photos))
    decode_seconds = measure_decode_time(photos)
    with tempfile.TemporaryDirectory() as temporary_path:
        index = Path(temporary_path, "index")
        run_hexsym("index", "-", "--index", index, input=path_lines)
        for cache_state in "uncached", "cached":
            process = run_hexsym("duplicates", "--index", index, "--jobs", 1)
            yield Row(
                f"`hexsym duplicates`, {len(photos):,} images, {cache_state}",
                process.seconds,
                "decoding",
                decode_seconds,
                peak_mib=process.peak_mib,
                details=process.stdout.splitlines()[-1],
            )
