"""The backbone against the same network in PyTorch and ONNX Runtime, and against DINOv2-small.

Needs torch, onnx and onnxruntime, and downloads the weights of both networks.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks import networks
from benchmarks.harness import Row, measure_time, run_hexsym, run_program
from hexsym.backbone.mobilenet_v3 import MobileNetV3
from hexsym.backbone.registry import load_weights, resolve_checkpoint

_BASELINE_IMAGE_COUNTS = 1, 100
"""DINOv2 is slow and linear, so its time is extrapolated from two small directories. The first,
which is mostly start-up, is run twice, because a cold start would reduce the slope.
"""


def benchmark_forward_pass():
    tensors = load_file(resolve_checkpoint("mobilenet"))
    network = MobileNetV3(load_weights("mobilenet").unpack_layers())
    runtimes = {
        "PyTorch": networks.build_torch_mobilenet(tensors),
        "ONNX Runtime": networks.build_onnx_mobilenet(tensors, ["head"]),
    }
    for count, size in (1, 224), (7, 96):
        images = np.random.default_rng(0).random((count, size, size, 3), np.float32)
        seconds = measure_time(partial(network.forward, images, ["head"]), repeats=40)
        baselines = runtimes | (
            {"DINOv2-small": networks.build_torch_dinov2()} if size == 224 else {}
        )
        for name, baseline in baselines.items():
            baseline_seconds = measure_time(
                partial(baseline, networks.standardise_images(images)), repeats=40
            )
            yield Row(f"The network, {count} × {size}² pixels", seconds, name, baseline_seconds)


def benchmark_commands(data_directory, quick, work_directory):
    photos = sorted(data_directory.glob("wang/*/*"))
    directory, count = (
        (data_directory / "wang/buses", 100) if quick else (data_directory / "wang", len(photos))
    )
    runs = []
    for size in _BASELINE_IMAGE_COUNTS:
        (subset := work_directory / str(size)).mkdir()
        for path in photos[:size]:
            shutil.copy(path, subset)
        if not runs:
            run_program(sys.executable, networks.__file__, subset)
        runs.append(run_program(sys.executable, networks.__file__, subset))
    slope, intercept = np.polyfit(_BASELINE_IMAGE_COUNTS, [run.seconds for run in runs], 1).tolist()
    baseline, details = (
        ("DINOv2-small", intercept + slope * count),
        f"baseline: {runs[1].peak_mib:.0f} MiB",
    )

    index, model, options = (
        work_directory / "index",
        work_directory / "model.h5",
        ["--backbone", "mobilenet"],
    )
    index_run = run_hexsym("index", directory, "--index", index, *options, "--jobs", 1)
    yield Row(
        f"`index`, {count} photographs",
        index_run.seconds,
        *baseline,
        5,
        index_run.peak_mib,
        details,
    )
    query_runs = [
        run_hexsym("query", path, "--index", index)
        for path in sorted(data_directory.glob("absent/*"))[:5]
    ]
    query_run = min(query_runs, key=lambda run: run.seconds)
    yield Row(
        "Cold `query`",
        query_run.seconds,
        "DINOv2-small",
        intercept + slope,
        peak_mib=query_run.peak_mib,
    )
    for path in photos[::20]:
        (examples := work_directory / "examples" / path.parent.name).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, examples)
    run_hexsym("train", work_directory / "examples", "--model", model, *options)
    classify_run = run_hexsym("classify", directory, "--model", model, "--jobs", 1)
    yield Row(
        f"`classify`, {count} photographs",
        classify_run.seconds,
        *baseline,
        5,
        classify_run.peak_mib,
        details,
    )


def run_benchmarks(data_directory, quick):
    yield from benchmark_forward_pass()
    with tempfile.TemporaryDirectory() as work_directory:
        yield from benchmark_commands(data_directory, quick, Path(work_directory))
