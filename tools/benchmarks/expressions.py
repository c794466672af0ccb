"""The speed-up of each kernel family from a second numexpr thread. Needs idle cores.

Where ``runtime.expressions`` selects NumPy, both columns measure NumPy. The commands' strips are
large enough only for three threads, which need three cores to show a speed-up.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile

from benchmarks.harness import Row, measure_peak_allocation, measure_time, run_hexsym
from hexsym.hexagonal import GaborBank, hexagonal_lattice
from hexsym.images.resizing import sample_bilinear
from hexsym.runtime import Job
from hexsym.texture import glcm, interval_matrix, interval_vector, quantise

TWELVE_BITS = {"value_range": (0, 4095)}


def make_kernels(size: int) -> dict[str, Callable[[], object]]:
    """Return one call per kernel family, whose numexpr step covers about ``size`` elements."""
    rng = np.random.default_rng(0)
    image_size = math.isqrt(size)
    image = rng.integers(4096, size=(image_size, image_size), dtype=np.uint16)
    counts = glcm(image.reshape(-1, 32, 32), levels=16, **TWELVE_BITS)
    lattice = hexagonal_lattice(image_size, image_size, 4)
    labels = np.arange(len(lattice), dtype=np.uint8)
    frames, (x, y) = (
        np.float32(image).reshape(4, image_size // 2, -1),
        rng.random((2, size // 4)) * image_size / 2,
    )
    bank, frequencies = GaborBank(), rng.random((2, size // 8)) - 0.5
    return {
        "GLCM: 12-bit pixels to levels": lambda: quantise(image, levels=16, **TWELVE_BITS),
        "GLCM: with the counting": lambda: glcm(image, levels=16, **TWELVE_BITS),
        "Intervals: vector of 12-bit pixels": lambda: interval_vector(image, **TWELVE_BITS),
        "Intervals: matrices": lambda: interval_matrix(counts),
        "Hexagonal: cells to pixels": lambda: lattice.render(labels),
        "Hexagonal: bilinear": lambda: sample_bilinear(frames, x, y),
        "Gabor: gains": lambda: bank.gain(0, bank.angles[:, None], *frequencies),
    }


def measure_kernel(kernel: Callable[[], object], thread_count: int) -> tuple[float, float]:
    with Job(workers=thread_count).budget():
        return measure_time(kernel, repeats=9, max_seconds=0.5), measure_peak_allocation(kernel)


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    for size in (1 << 20, 1 << 22):
        for description, kernel in make_kernels(size).items():
            (numpy_seconds, numpy_peak), (seconds, peak) = (
                measure_kernel(kernel, 1),
                measure_kernel(kernel, 2),
            )
            description, details = (
                f"{description}, {size:,} elements",
                f"NumPy's peak {numpy_peak:.0f} MiB",
            )
            yield Row(
                f"{description}, two threads", seconds, "NumPy", numpy_seconds, None, peak, details
            )

    with TemporaryDirectory() as directory:
        pixels = np.random.default_rng(0).integers(4096, size=(4000, 6000), dtype=np.uint16)
        tifffile.imwrite(path := Path(directory, "frame.tif"), pixels, rowsperstrip=16)
        for method in "haralick", "paper":
            runs = [
                [
                    run_hexsym("features", path, "--method", method, "--jobs", jobs)
                    for jobs in (1, 3)
                ]
                for _ in range(3)
            ]
            serial, parallel = (
                min(repeats, key=lambda run: run.seconds) for repeats in zip(*runs, strict=True)
            )
            if serial.stdout != parallel.stdout:
                raise AssertionError(f"threads changed the {method} features")
            description = (
                f"`features --method {method} --jobs 3`, one 12-bit frame of 24 megapixels"
            )
            details = f"its peak {serial.peak_mib:.0f} MiB"
            yield Row(
                description,
                parallel.seconds,
                "--jobs 1",
                serial.seconds,
                None,
                parallel.peak_mib,
                details,
            )
