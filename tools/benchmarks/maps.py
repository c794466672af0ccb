"""``hexsym map``: throughput against the texture baseline, and memory up to a gigapixel.

If HEXSYM_BEFORE is the path of another version's ``hexsym`` command, that is compared too.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from sklearn.metrics import average_precision_score

import texture_baseline
from benchmarks.harness import Row, measure_time, run_hexsym, run_program
from benchmarks.reading import FORMAT_SUFFIXES, write_image
from datasets import BRODATZ_30, read_brodatz_scan, read_brodatz_tiles
from hexsym.classification import Model, map_classes, map_likeness, train

TILE_SIZE, PATCH_SIZE = 32, 256
SCAN_NUMBERS = BRODATZ_30[:8]


def build_mosaic(data_directory: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a square of patches from the scans' lower halves, and the class of each tile."""
    patches = np.stack(
        [
            read_brodatz_scan(data_directory, scan_number)[-PATCH_SIZE:, :PATCH_SIZE]
            for scan_number in SCAN_NUMBERS
        ]
    )
    layout = np.random.default_rng(0).integers(len(SCAN_NUMBERS), size=(size // PATCH_SIZE,) * 2)
    pixels = np.empty((size, size), np.uint8)
    for row, classes in enumerate(layout):
        pixels[row * PATCH_SIZE : (row + 1) * PATCH_SIZE] = np.hstack(patches[classes])
    return pixels, layout.repeat(PATCH_SIZE // TILE_SIZE, axis=0).repeat(
        PATCH_SIZE // TILE_SIZE, axis=1
    )


def compare_with_baseline(
    data_directory: Path, examples: np.ndarray, model: Model, size: int
) -> Row:
    pixels, true_labels = build_mosaic(data_directory, size)
    classes = np.repeat(range(len(examples)), examples.shape[1])
    baseline = texture_baseline.fit_classifier(list(np.concatenate(examples)), classes)

    def run_model() -> np.ndarray:
        return map_classes(pixels, model).layers["labels"]

    def run_baseline() -> np.ndarray:
        rows = (np.hsplit(row, size // TILE_SIZE) for row in np.vsplit(pixels, size // TILE_SIZE))
        return np.array(
            [baseline.predict(texture_baseline.extract_features(tiles)) for tiles in rows]
        )

    seconds, baseline_seconds, megapixels = (
        measure_time(run_model),
        measure_time(run_baseline),
        size**2 / 1e6,
    )
    details = (
        f"{megapixels / seconds:.1f} and {megapixels / baseline_seconds:.2f} MP/s; "
        f"accuracy {np.mean(run_model() == true_labels):.1%} "
        f"and {np.mean(run_baseline() == true_labels):.1%}"
    )
    description = f"map {megapixels:.0f} MP in 32 × 32 tiles, from Python"
    return Row(description, seconds, texture_baseline.NAME, baseline_seconds, 5, details=details)


def benchmark_similarity_map(data_directory: Path, size: int) -> Row:
    """Query with the centre of a patch, and measure how well its texture is retrieved elsewhere."""
    pixels, true_labels = build_mosaic(data_directory, size)
    precisions, start_time = [], time.perf_counter()
    for class_index in np.unique(true_labels):
        y, x = np.argwhere(true_labels == class_index)[0] * TILE_SIZE + 2 * TILE_SIZE
        similarity = map_likeness(pixels, (x, y, 3 * TILE_SIZE, 3 * TILE_SIZE)).layers["likeness"]
        precisions.append(
            average_precision_score(true_labels.ravel() == class_index, similarity.ravel())
        )
    return Row(
        f"map --like, {size**2 / 1e6:.0f} MP, an area of 96 × 96, from Python",
        (time.perf_counter() - start_time) / len(precisions),
        details=f"mean average precision {np.mean(precisions):.2f} for {len(precisions)} textures",
    )


def benchmark_file_formats(data_directory: Path, directory: Path, size: int) -> Iterator[Row]:
    pixels, true_labels = build_mosaic(data_directory, size)
    output_path, megapixels = directory / "labels.png", size**2 / 1e6
    for format_name, suffix in FORMAT_SUFFIXES.items():
        write_image(pixels, path := directory / f"scene{suffix}")
        process = run_hexsym(
            "map", path, "--model", directory / "model.h5", "--out", output_path, "--jobs", 1
        )
        path.unlink()
        with Image.open(output_path) as labels:
            accuracy = np.mean(np.asarray(labels) == true_labels)
        yield Row(
            f"map --jobs 1, {megapixels:,.0f} MP {format_name}",
            process.seconds,
            peak_mib=process.peak_mib,
            details=f"{megapixels / process.seconds:.1f} MP/s; accuracy {accuracy:.1%}",
        )


def compare_with_version(
    data_directory: Path, examples: np.ndarray, directory: Path, command: str
) -> Row:
    """Map one scene with both versions and the earlier one's model, and compare the labels."""
    for class_index, tiles in enumerate(examples):
        (class_directory := directory / "examples" / str(class_index)).mkdir(parents=True)
        for index, tile in enumerate(tiles):
            Image.fromarray(tile).save(class_directory / f"{index}.png")
    run_program(
        command, "train", directory / "examples", "--model", model := directory / "earlier.h5"
    )
    write_image(pixels := build_mosaic(data_directory, 6144)[0], scene := directory / "scene.tif")
    options = "map", scene, "--model", model, "--jobs", 1, "--out"
    current_run = run_hexsym(*options, directory / "current.png")
    earlier_run = run_program(command, *options, directory / "earlier.png")
    agreement = np.mean(
        texture_baseline.read_grey(directory / "current.png")
        == texture_baseline.read_grey(directory / "earlier.png")
    )
    description = f"map --jobs 1, {pixels.size / 1e6:.0f} MP tiled TIFF"
    details = f"{agreement:.3%} of the labels agree"
    return Row(
        description,
        current_run.seconds,
        "HEXSYM_BEFORE",
        earlier_run.seconds,
        2,
        current_run.peak_mib,
        details,
    )


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    upper_halves = read_brodatz_tiles(data_directory, SCAN_NUMBERS)[:, :200]
    examples = upper_halves[:, np.random.default_rng(0).permutation(200)[:40]]
    model = train({str(class_index): list(tiles) for class_index, tiles in enumerate(examples)})
    yield compare_with_baseline(data_directory, examples, model, 1024 if quick else 2048)
    yield benchmark_similarity_map(data_directory, 1024 if quick else 2048)
    with TemporaryDirectory() as temporary_path:
        model.save(Path(temporary_path) / "model.h5")
        if command := os.environ.get("HEXSYM_BEFORE"):
            yield compare_with_version(data_directory, examples, Path(temporary_path), command)
        for size in (2048,) if quick else (10240, 32768):
            yield from benchmark_file_formats(data_directory, Path(temporary_path), size)
