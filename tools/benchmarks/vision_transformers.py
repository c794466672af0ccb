"""``clip`` and ``dinov2`` against PyTorch and ONNX Runtime, in CPU time per image.

Needs torch, transformers, onnx and onnxruntime. Start-up is excluded by subtracting a run on a few
images, which favours the baselines.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import networks
from benchmarks.harness import Row, run_hexsym, run_program

_SMALL_COUNT = 8


def measure_per_image(run, directories, added_count):
    """Return the CPU seconds per added image, and the peak MiB, of ``run(directory)``."""
    small, large = map(run, directories)
    return (large.cpu_seconds - small.cpu_seconds) / added_count, large.peak_mib


def run_benchmarks(data_directory, quick):
    added_count = 48 if quick else 256
    photos = sorted(data_directory.glob("wang/*/*"))
    with tempfile.TemporaryDirectory() as work_directory:
        work = Path(work_directory)
        groups = {"seed": photos[2::250], "small": photos[1::125], "large": photos[::3]}
        groups["large"] = groups["large"][: _SMALL_COUNT + added_count]
        for name, paths in groups.items():
            for path in paths:
                (directory := work / name / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, directory)

        def measure(run):
            return measure_per_image(run, [work / "small", work / "large"], added_count)

        def compare(task, result, baseline, network, target_ratio=None):
            # A cold start would lengthen only the first run, and so reduce the difference.
            run_program(sys.executable, networks.__file__, work / "small", network)
            seconds, peak_mib = measure(
                lambda d: run_program(sys.executable, networks.__file__, d, network)
            )
            details = f"baseline: {peak_mib:.0f} MiB"
            return Row(task, result[0], baseline, seconds, target_ratio, result[1], details)

        def run_index(directory):
            index = shutil.copytree(work / "index", directory.with_suffix(".index"))
            return run_hexsym("index", directory, "--index", index, "--jobs", 1)

        run_hexsym("index", work / "seed", "--index", work / "index", "--backbone", "clip")
        result = measure(run_index)
        yield compare("`index` with `clip`, per image", result, "PyTorch", "clip", 2)
        networks.export_onnx_clip(onnx_path := work / "clip.onnx")
        yield compare("`index` with `clip`, per image", result, "ONNX Runtime", onnx_path)

        classes = {"first": photos[300:305], "second": photos[600:605]}
        for label, paths in classes.items():
            (work / "examples" / label).mkdir(parents=True)
            for path in paths:
                shutil.copy(path, work / "examples" / label)
        model = "--model", work / "model.h5"
        run_hexsym("train", work / "examples", *model, "--backbone", "dinov2")
        result = measure(lambda directory: run_hexsym("classify", directory, *model, "--jobs", 1))
        yield compare("`classify` with `dinov2`, per image", result, "PyTorch", "dinov2", 1)
