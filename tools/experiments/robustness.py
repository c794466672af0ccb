"""Accuracy under illumination change, rotation and label noise, and by classifier type."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from datasets import list_class_files, read_brodatz_tiles
from hexsym.classification import Model, classify, train
from hexsym.classification.rules import RULES
from hexsym.runtime import Job
from texture_baseline import read_grey

_TEST_COUNT = 60
"""Test images per class in each split."""


@dataclass(frozen=True)
class SplitDataset:
    """Random splits of a data set, shape (classes, images, height, width[, channels])."""

    name: str
    images: np.ndarray
    train_count: int
    split_count: int

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for seed in range(self.split_count):
            order = np.random.default_rng(seed).permutation(self.images.shape[1])
            yield self.images[:, order[: self.train_count]], self.images[:, order[-_TEST_COUNT:]]


def evaluate_illumination(data_directory: Path, split_count: int) -> Iterator[Sequence[str]]:
    yield "Test images", "Gain", "Accuracy", "Unknown", "Wrong and not unknown"
    gains = 0.5, 0.7, 1, 1.3
    for dataset in (
        _load_neu(data_directory, split_count),
        _load_brodatz(data_directory, split_count),
    ):
        scores = [
            [
                _evaluate_model(model, np.rint(test_images * np.float32(gain)).clip(0, 255))
                for gain in gains
            ]
            for train_images, test_images in dataset
            for model in [_train_model(train_images)]
        ]
        for gain, means in zip(gains, np.mean(scores, axis=0), strict=True):
            yield dataset.name, f"{gain:g}", *map("{:.1%}".format, means)


def evaluate_rotation(data_directory: Path, split_count: int) -> Iterator[Sequence[str]]:
    angles = 0, 15, 45, 90
    yield "Brodatz 30, rotated by", *(f"{angle}°" for angle in angles)
    # The centre of a rotated 64-pixel square has no padding. The lower halves are the test set.
    scans = (
        read_brodatz_tiles(data_directory)
        .reshape(30, 10, 2, 10, 2, 32, 32)
        .transpose(0, 1, 3, 2, 5, 4, 6)
    )
    upper, lower = np.split(scans.reshape(30, 100, 64, 64), 2, axis=1)
    rotated = [
        _map_images(lower, lambda image, angle=angle: _rotate_and_crop(image, angle))
        for angle in angles
    ]
    for invariant in (False, True):
        model = _train_model(upper[:, :40, 16:48, 16:48], rotation_invariant=invariant)
        accuracies = (f"{_evaluate_model(model, images)[0]:.1%}" for images in rotated)
        yield "`--rotation-invariant`" if invariant else "default", *accuracies


def evaluate_label_noise(data_directory: Path, split_count: int) -> Iterator[Sequence[str]]:
    yield "Data", "Labels wrong", "Accuracy", "Wrong labels flagged", "Correct labels flagged"
    for dataset in (
        _load_brodatz(data_directory, split_count),
        _load_neu(data_directory, split_count),
    ):
        for noise_fraction in (0, 0.1):
            scores = [
                _evaluate_noisy_split(*split, noise_fraction, seed)
                for seed, split in enumerate(dataset)
            ]
            accuracy, recall, false_positive_rate = np.mean(scores, axis=0)
            recall_text = f"{recall:.1%}" if noise_fraction else ""
            yield (
                dataset.name,
                f"{noise_fraction:.0%}",
                f"{accuracy:.1%}",
                recall_text,
                f"{false_positive_rate:.1%}",
            )


def evaluate_classifier_types(data_directory: Path, split_count: int) -> Iterator[Sequence[str]]:
    datasets = (
        _load_brodatz(data_directory, split_count),
        _load_neu(data_directory, split_count),
        _load_wang(data_directory, split_count),
    )
    yield "Rule", *(dataset.name for dataset in datasets)
    for rule in RULES:
        accuracies = [
            np.mean(
                [
                    _evaluate_model(_train_model(train_images, rule=rule), test_images)[0]
                    for train_images, test_images in dataset
                ]
            )
            for dataset in datasets
        ]
        yield f"`{rule}`", *map("{:.1%}".format, accuracies)


TABLES = {
    "illumination": evaluate_illumination,
    "rotation": evaluate_rotation,
    "labels": evaluate_label_noise,
    "rules": evaluate_classifier_types,
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/experiment robustness", description=__doc__)
    parser.add_argument("data", type=Path, help="the data directory")
    parser.add_argument("--only", choices=TABLES, help="print just this table")
    parser.add_argument("--splits", type=int, default=3, help="random splits (default: 3)")
    args = parser.parse_args(argv)
    for name in [args.only] if args.only else TABLES:
        rows = TABLES[name](args.data, args.splits)
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


def _load_brodatz(data_directory: Path, split_count: int) -> SplitDataset:
    return SplitDataset(
        "Brodatz 30, 40 per class", read_brodatz_tiles(data_directory), 40, split_count
    )


def _load_neu(data_directory: Path, split_count: int) -> SplitDataset:
    images = [
        list(map(read_grey, paths)) for paths in list_class_files(data_directory / "neu").values()
    ]
    return SplitDataset("NEU, 10 per class", np.array(images), 10, split_count)


def _load_wang(data_directory: Path, split_count: int) -> SplitDataset:
    images = [
        [np.asarray(Image.open(path).convert("RGB").resize((128, 128))) for path in paths]
        for paths in list_class_files(data_directory / "wang").values()
    ]
    return SplitDataset("Wang at 128 × 128, 10 per class", np.array(images), 10, split_count)


def _train_model(classes: Sequence[Sequence[np.ndarray]], **options: object) -> Model:
    dataset = {f"{class_index:03}": list(images) for class_index, images in enumerate(classes)}
    return train(dataset, job=Job(on_note=lambda _: None), **options)


def _evaluate_model(model: Model, images: np.ndarray) -> tuple[float, float, float]:
    """Return the fractions of ``images`` that are correct, unknown, and wrong but not unknown."""
    results = list(classify(list(np.concatenate(images).astype(np.uint8)), model))
    is_correct = np.repeat(model.labels, images.shape[1]) == [result.label for result in results]
    is_unknown = np.array([result.unknown for result in results])
    return is_correct.mean(), is_unknown.mean(), (~is_correct & ~is_unknown).mean()


def _evaluate_noisy_split(
    train_images: np.ndarray, test_images: np.ndarray, noise_fraction: float, seed: int
) -> tuple[float, float, float]:
    """Return the accuracy, and the fractions of wrong and of correct labels that are flagged."""
    rng = np.random.default_rng(seed)
    images, true_labels = (
        np.concatenate(train_images),
        np.repeat(np.arange(len(train_images)), train_images.shape[1]),
    )
    noisy_labels = true_labels.copy()
    flipped_indices = rng.permutation(len(true_labels))[: round(noise_fraction * len(true_labels))]
    noisy_labels[flipped_indices] = (
        true_labels[flipped_indices] + rng.integers(1, len(train_images), len(flipped_indices))
    ) % len(train_images)
    members = [
        np.flatnonzero(noisy_labels == class_index) for class_index in range(len(train_images))
    ]
    model = _train_model([images[indices] for indices in members])
    mislabelled = {
        f"{class_index:03}[{index}]"
        for class_index, indices in enumerate(members)
        for index in np.flatnonzero(true_labels[indices] != class_index)
    }
    flagged = {suspect.path for suspect in model.suspects}
    return (
        _evaluate_model(model, test_images)[0],
        len(flagged & mislabelled) / max(len(mislabelled), 1),
        len(flagged - mislabelled) / (len(true_labels) - len(mislabelled)),
    )


def _map_images(images: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return np.array([list(map(transform, group)) for group in images])


def _rotate_and_crop(image: np.ndarray, angle: float) -> np.ndarray:
    return np.asarray(Image.fromarray(image).rotate(angle, Image.Resampling.BICUBIC))[16:48, 16:48]
