"""``inspect`` against PatchCore (Roth et al., 2022) on WideResNet-50, in CPU time per image.

Needs torch, and downloads both networks' weights. Each decodes an image and makes an anomaly map.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import hexsym
from benchmarks.harness import Row, measure_cpu_time, run_hexsym
from benchmarks.networks import standardise_images

_TRAIN_COUNT, _TEST_COUNT = 12, 12
"""On a surface, the cost per image is almost independent of the number of training images."""
_PART_TRAIN_COUNT = 100
_PATCHCORE_PIXEL_COUNT = 100_000
_MEMORY_BANK_SIZE, _FEATURE_COUNT = 10_000, 256
"""The memory bank is a tenth of 80 images' patches, pooled from the default 1,024 features."""


def build_patchcore():
    """Return a function from a path to an anomaly map. A random memory bank costs the same time."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    torch.set_num_threads(1)
    tensors = load_file(hf_hub_download("timm/wide_resnet50_2.racm_in1k", "model.safetensors"))

    def build_layer(name, norm, stride=1):
        kernel = tensors[f"{name}.weight"]
        gain = tensors[f"{norm}.weight"] * (tensors[f"{norm}.running_var"] + 1e-5).rsqrt()
        bias = tensors[f"{norm}.bias"] - gain * tensors[f"{norm}.running_mean"]
        kernel = (kernel * gain.view(-1, 1, 1, 1)).contiguous(memory_format=torch.channels_last)
        return lambda x: functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

    def build_bottleneck(stage, block_number):
        prefix, stride = f"layer{stage}.{block_number}", 1 + (stage > 1 and not block_number)
        reduce, convolve, expand = (
            build_layer(f"{prefix}.conv{k}", f"{prefix}.bn{k}", stride if k == 2 else 1)
            for k in (1, 2, 3)
        )
        skip = (
            build_layer(f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
            if not block_number
            else None
        )
        return lambda x: (
            expand(convolve(reduce(x).relu_()).relu_()).add_(skip(x) if skip else x).relu_()
        )

    stem = build_layer("conv1", "bn1", 2)
    stages = [
        [build_bottleneck(stage_number, block_index) for block_index in range(count)]
        for stage_number, count in enumerate((3, 4, 6), 1)
    ]
    memory_bank = torch.randn(_MEMORY_BANK_SIZE, _FEATURE_COUNT)

    @torch.inference_mode()
    def compute_anomaly_map(path):
        image = Image.open(path)
        scale = (_PATCHCORE_PIXEL_COUNT / (image.width * image.height)) ** 0.5
        image = image.resize([16 * round(side * scale / 16) for side in image.size]).convert("RGB")
        x = torch.from_numpy(standardise_images(np.float32(image)[None] / 255))
        x = x.contiguous(memory_format=torch.channels_last)
        x, outputs = functional.max_pool2d(stem(x).relu_(), 3, 2, 1), []
        for stage in stages:
            for block in stage:
                x = block(x)
            outputs.append(x)
        fine, coarse = (functional.avg_pool2d(output, 3, 1, 1) for output in outputs[1:])
        patches = torch.cat([fine, functional.interpolate(coarse, fine.shape[2:])], 1)[0]
        rows = (
            patches.flatten(1).T.reshape(-1, _FEATURE_COUNT, len(patches) // _FEATURE_COUNT).mean(2)
        )
        return torch.cdist(rows, memory_bank).amin(1).view(fine.shape[2:])

    return compute_anomaly_map


def measure_time_per_image(predict, paths):
    """Return the CPU time per image of ``predict(paths)``, which yields one result per path."""
    return measure_cpu_time(lambda: list(predict(paths)), 2) / len(paths)


def run_benchmarks(data_directory, quick):
    patchcore, job = build_patchcore(), hexsym.Job(on_note=lambda _: None)
    patterns = "flaws/*/good", "parts/*/train/good"
    directories = [path for pattern in patterns for path in sorted(data_directory.glob(pattern))]
    for directory in directories[: 1 if quick else None]:
        paths = sorted(directory.iterdir())
        test_paths = paths[:: len(paths) // _TEST_COUNT][:_TEST_COUNT]
        baseline_seconds = measure_time_per_image(partial(map, patchcore), test_paths[:4])
        for backbone in None, "mobilenet":
            is_part, step = directory.parent.name == "train", len(paths) // _TRAIN_COUNT
            dataset = {"good": paths[:_PART_TRAIN_COUNT] if is_part else paths[1::step]}
            model = hexsym.train(dataset, backbone=backbone, job=job)
            seconds = measure_time_per_image(partial(hexsym.inspect, model=model), test_paths)
            with tempfile.TemporaryDirectory() as work_directory:
                model.save(model_path := Path(work_directory, "model.h5"))
                process = run_hexsym("inspect", *test_paths, "--model", model_path, "--jobs", 1)
            category = directory.relative_to(data_directory).parts[1]
            name = f"`inspect`, {category}{', with the backbone' * bool(backbone)}"
            yield Row(name, seconds, "PatchCore", baseline_seconds, 10, process.peak_mib)
