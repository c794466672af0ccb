"""Every command's peak memory at ten times the typical input, against docs/edge-devices.md.

The typical input is 1,000 photographs or tiles, 100 training images, a photograph or scene of
12 megapixels, or one megapixel for anomaly detection and semantic segmentation. ``--quick`` uses a
fifth of that. Memory does not depend on the CPU load, so each core runs a sequence of commands.
"""

import itertools
import math
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from PIL import Image

from benchmarks import page
from benchmarks.harness import Row, run_hexsym
from benchmarks.reading import build_photo_mosaic
from datasets import read_brodatz_scan, write_collages
from hexsym.backbone.registry import resolve_checkpoint
from hexsym.cli.main import COMMANDS
from hexsym.images.samples import cloth

DEFAULT_LIMIT, EXTENDED_LIMIT, SERVER_LIMIT = 96, 128, 160
"""The documented limits in MiB."""
COMMANDS_WITHOUT_JOBS = {"demo", "regions", "info", "check", "remove", "merge"}

# Each sequence runs in order, with the longest sequences first. A command may have its own limit.
BACKBONE_RETRIEVAL_COMMANDS = [
    "index photos --index b.index --backbone mobilenet",
    "query large.jpg --index b.index",
]
BACKBONE_TRAINING_COMMANDS = [
    "train examples --model b.h5 --backbone mobilenet",
    "classify tiles/0 --model b.h5",
    "train parts --model b-parts.h5 --backbone mobilenet",
    "inspect parts frame.jpg --model b-parts.h5 --heat b-heat",
]
RETRIEVAL_COMMANDS = [
    "index photos --index i --labelled",
    "query examples/0 --index i",
    "query large.jpg --index i --html query.html",
    "locate large.jpg photos/0/0.jpg --index i",
    "evaluate --index i --sample 100",
    ("duplicates --index i", EXTENDED_LIMIT),
    "info --index i",
    "check --index i",
    "merge i --index merged",
    "remove photos/0 --index merged",
    ("serve", SERVER_LIMIT),
]
CLASSIFICATION_COMMANDS = [
    "train tiles --model m.h5",
    "classify tiles --model m.h5 --html classes.html",
    "evaluate examples",
    "cluster tiles --html clusters.html",
    "features tiles --out rows.h5",
    "classify large.jpg --model m.h5",
    "map scene.tif --model m.h5 --out map.tif --overlay map.jpg",
    "map scene.tif --like 64,64,64,64 --out like.tif",
    "train fields.tif --labels labels.tif --model cover.h5",
    "map fields.tif --model cover.h5 --out cover.tif",
]
LARGE_FILE_COMMANDS = [
    "features large.jpg --method haralick",
    "features frame.jpg --window 7 --out haralick.tif",
    "features frame.jpg --window 8 --stride 4 --method gabor --out gabor.tif",
    "regions large.jpg --out regions.png",
    "index large.jpg copy.jpg --index large.index",
    ("duplicates --index large.index", EXTENDED_LIMIT),
    "train parts --model parts.h5",
    "inspect parts frame.jpg --model parts.h5 --heat heat --mask masks",
    ("inspect frame.jpg --model parts.h5 --overlay marked", EXTENDED_LIMIT),
    "demo",
]
SEQUENCES = (
    (RETRIEVAL_COMMANDS, DEFAULT_LIMIT),
    (CLASSIFICATION_COMMANDS, DEFAULT_LIMIT),
    (BACKBONE_RETRIEVAL_COMMANDS, EXTENDED_LIMIT),
    (BACKBONE_TRAINING_COMMANDS, EXTENDED_LIMIT),
    (LARGE_FILE_COMMANDS, DEFAULT_LIMIT),
)


def write_inputs(data_directory: Path, directory: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    photos = sorted(data_directory.glob("wang/*/*"))
    for seed in range(int(scale)):
        write_collages(data_directory, directory / "photos", seed)
    if scale < 1:
        for number, photo in enumerate(photos[:: round(1 / scale)]):
            (class_directory := directory / "photos" / str(number % 2)).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(photo, class_directory / f"{number}.jpg")

    textures = np.stack([read_brodatz_scan(data_directory, number) for number in range(1, 11)])
    for label, texture in enumerate(textures):
        for name, count in ("tiles", round(100 * scale)), ("examples", max(round(10 * scale), 5)):
            (tile_directory := directory / name / str(label)).mkdir(parents=True)
            for number, (y, x) in enumerate(rng.integers(576, size=(count, 2))):
                Image.fromarray(texture[y : y + 64, x : x + 64]).save(
                    tile_directory / f"{number}.png"
                )
    layout = rng.integers(len(textures), size=(round(math.sqrt(12e6 * scale) / 640),) * 2)
    scene = np.block([[textures[label] for label in row] for row in layout])
    corner_classes = np.uint8(layout[: max(len(layout) // 3, 2), : max(len(layout) // 3, 2)] + 1)
    labels = np.kron(corner_classes, np.pad(np.ones((200, 200), np.uint8), 220))
    labelled_scene = scene[: len(labels), : len(labels)]
    for name, pixels in ("scene", scene), ("fields", labelled_scene), ("labels", labels):
        tifffile.imwrite(directory / f"{name}.tif", pixels, tile=(256, 256))

    (normal_directory := directory / "parts" / "good").mkdir(parents=True)
    for seed in range(round(100 * scale)):
        Image.fromarray(np.tile(cloth(seed)[0], (4, 3, 1))).save(normal_directory / f"{seed}.jpg")
    size = round(1000 * math.sqrt(scale))
    Image.fromarray(np.resize(np.tile(cloth()[0], (1, 20, 1))[:, :size], (size, size, 3))).save(
        directory / "frame.jpg"
    )
    large_photo = Image.fromarray(build_photo_mosaic(photos, 3 * size, 4 * size))
    large_photo.save(directory / "large.jpg", quality=90)
    large_photo.reduce(2).save(directory / "copy.jpg")


def measure_command(
    command_line: str, limit_mib: int, directory: Path, data_directory: Path
) -> tuple[Row, bool]:
    """Run one command; return its row, and whether it ran within the limit."""
    arguments = command_line.split()
    try:
        if command_line == "serve":
            *_, result = page.benchmark_server(directory / "i", data_directory)
        else:
            result = run_hexsym(
                *arguments,
                *["--jobs", 1] * (arguments[0] not in COMMANDS_WITHOUT_JOBS),
                cwd=directory,
            )
    except RuntimeError as error:
        return Row(
            f"`{command_line}`", details=f"**failed**: {' '.join(str(error).split())}"
        ), False
    is_within_limit = result.peak_mib <= limit_mib
    details = f"within {limit_mib}" if is_within_limit else f"**over its {limit_mib} MiB**"
    return Row(
        f"`{command_line}`", result.seconds, peak_mib=result.peak_mib, details=details
    ), is_within_limit


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    sequences = [
        [(step, default_limit) if isinstance(step, str) else step for step in steps]
        for steps, default_limit in SEQUENCES
    ]
    if missing := COMMANDS.keys() - {
        command_line.split()[0] for command_line, _ in itertools.chain(*sequences)
    }:
        raise AssertionError(f"no case measures {', '.join(missing)}")
    resolve_checkpoint("mobilenet")  # Exclude the download's memory from the measurement.
    outcomes = []
    with TemporaryDirectory() as temporary_path, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_inputs(data_directory, directory := Path(temporary_path), 0.2 if quick else 10)
        for results in pool.map(
            lambda steps: [measure_command(*step, directory, data_directory) for step in steps],
            sequences,
        ):
            yield from (row for row, _ in results)
            outcomes += [is_within_limit for _, is_within_limit in results]
    if not all(outcomes):
        raise SystemExit(
            f"{outcomes.count(False)} of {len(outcomes)} commands failed or exceeded a limit"
        )
