"""Training and classification, against a baseline of mahotas, scikit-image and an SVM."""

import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import texture_baseline
from benchmarks.harness import Row, measure_peak_allocation, measure_time, run_hexsym, run_program
from datasets import list_class_files, read_brodatz_tiles
from hexsym.classification import classify, train


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    tiles = read_brodatz_tiles(data_directory)[:, np.random.default_rng(0).permutation(400)]
    textures = {f"{number:02}": list(class_images) for number, class_images in enumerate(tiles)}
    yield from _compare_classifiers("32 × 32 tiles", textures, 40, 1_000 if quick else 10_000)
    defects = {
        label: [texture_baseline.read_grey(path) for path in paths]
        for label, paths in list_class_files(data_directory / "neu").items()
    }
    yield from _compare_classifiers("200 × 200 frames", defects, 10, 60 if quick else 720)
    if not quick:
        yield _benchmark_large_training(tiles, 100_000)
    yield from _benchmark_stream(textures, (200, 2_000) if quick else (1_000, 100_000))


def _compare_classifiers(
    image_type: str, images: dict[str, list[np.ndarray]], train_count: int, test_count: int
) -> Iterator[Row]:
    train_images = {label: class_images[:train_count] for label, class_images in images.items()}
    pairs = [
        (image, label)
        for label, class_images in images.items()
        for image in class_images[train_count:]
    ]
    test_images, true_labels = zip(
        *(pairs[n * len(pairs) // test_count] for n in range(test_count)), strict=True
    )
    model = train(train_images)
    baseline = texture_baseline.fit_classifier(
        [image for class_images in train_images.values() for image in class_images],
        np.repeat(list(train_images), train_count),
    )

    def run_model(batch: tuple[np.ndarray, ...]) -> list[str]:
        return [result.label for result in classify(batch, model)]

    def run_baseline(batch: tuple[np.ndarray, ...]) -> list[str]:
        return baseline.predict(texture_baseline.extract_features(batch))

    def format_accuracies(*predictions: list[str]) -> str:
        return "accuracy {:.1%} and {:.1%}".format(*np.equal(predictions, true_labels).mean(axis=1))

    for batch in (test_images[:1], test_images):
        repeats = 20 if batch[1:] else 300
        yield Row(
            f"classify {len(batch):,} of the {image_type}, from Python",
            measure_time(lambda batch=batch: run_model(batch), repeats=repeats),
            texture_baseline.NAME,
            measure_time(lambda batch=batch: run_baseline(batch), repeats=repeats),
            target_ratio=2,
            peak_mib=measure_peak_allocation(lambda batch=batch: run_model(batch)),
            details=format_accuracies(run_model(batch), run_baseline(batch)) if batch[1:] else "",
        )

    with TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        _save_images(work_directory / "test", test_images)
        for label, class_images in train_images.items():
            _save_images(work_directory / "train" / label, class_images)
        yield _benchmark_training(
            f"train on {image_type}, {len(train_images)} classes of {train_count}", work_directory
        )
        (work_directory / "baseline.pickle").write_bytes(pickle.dumps(baseline))
        command = (
            "classify",
            work_directory / "test",
            "--model",
            work_directory / "model.h5",
            "--json",
            "--jobs",
            1,
        )
        model_run = run_hexsym(*command)
        baseline_run = run_program(
            sys.executable,
            texture_baseline.__file__,
            work_directory / "baseline.pickle",
            work_directory / "test",
        )
    labels = [json.loads(line)["label"] for line in model_run.stdout.splitlines()]
    yield Row(
        f"classify {test_count:,} of the {image_type}, as PNG files on the command line",
        model_run.seconds,
        texture_baseline.NAME,
        baseline_run.seconds,
        target_ratio=2,
        peak_mib=model_run.peak_mib,
        details=f"{format_accuracies(labels, baseline_run.stdout.split())}; "
        f"baseline: {baseline_run.peak_mib:.0f} MiB",
    )


def _benchmark_large_training(tiles: np.ndarray, count: int) -> Row:
    with TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        for number, class_images in enumerate(tiles):
            _save_images(
                work_directory / "train" / str(number),
                np.resize(class_images, (-(-count // len(tiles)), 32, 32)),
            )
        return _benchmark_training(f"train on {count:,} tiles as PNG files", work_directory)


def _benchmark_stream(
    images: dict[str, list[np.ndarray]], counts: tuple[int, ...]
) -> Iterator[Row]:
    """Classify paths from standard input. The peak memory must not grow with their number."""
    with TemporaryDirectory() as temporary_path:
        work_directory = Path(temporary_path)
        train({label: class_images[:10] for label, class_images in images.items()}).save(
            work_directory / "model.h5"
        )
        _save_images(
            work_directory / "frames",
            [frame for class_images in images.values() for frame in class_images[10:40]],
        )
        frames = sorted((work_directory / "frames").iterdir())
        for count in counts:
            lines = "".join(f"{frames[number % len(frames)]}\n" for number in range(count))
            command = "classify", "-", "--model", work_directory / "model.h5", "--json", "--jobs", 1
            process = run_hexsym(*command, input=lines)
            yield Row(
                f"classify a stream of {count:,} frames of 32 × 32, named on standard input",
                process.seconds,
                peak_mib=process.peak_mib,
                details=f"{len(process.stdout.splitlines()):,} results",
            )


def _benchmark_training(title: str, work_directory: Path) -> Row:
    process = run_hexsym(
        "train", work_directory / "train", "--model", work_directory / "model.h5", "--jobs", 1
    )
    size = (work_directory / "model.h5").stat().st_size
    return Row(
        title, process.seconds, peak_mib=process.peak_mib, details=f"model {size / 1e3:.0f} kB"
    )


def _save_images(
    directory: Path, images: np.ndarray | tuple[np.ndarray, ...] | list[np.ndarray]
) -> None:
    directory.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{number:06}.png", compress_level=1)
