"""Anomaly detection accuracy, trained on normal images alone and with a few anomalous images."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

import hexsym

_NORMAL_COUNT, _ANOMALOUS_COUNT = 80, 10
_CONFIGURATIONS = {
    "normal images": (None, 0),
    "backbone": ("mobilenet", 0),
    "supervised": ("mobilenet", _ANOMALOUS_COUNT),
}
_PART_CONFIGURATIONS = {
    "100 images": (None, 100),
    "100 images, mobilenet": ("mobilenet", 100),
    "100 images, dinov2": ("dinov2", 100),
    "4 images, dinov2": ("dinov2", 4),
}


def split_files(directory, train_count, rng):
    """Split into about ``train_count`` files, at most half, and the rest, grouped by part."""
    paths = sorted(directory.iterdir())
    groups = [
        [*group] for _, group in itertools.groupby(paths, lambda path: path.name.split("-")[0])
    ]
    rng.shuffle(groups)
    offsets = np.cumsum([0, *map(len, groups)])
    split_index = np.searchsorted(offsets, min(train_count, len(paths) // 2))
    return (
        sorted(itertools.chain(*subset)) for subset in (groups[:split_index], groups[split_index:])
    )


def evaluate_split(directory, backbone, anomalous_count, seed):
    rng, job = np.random.default_rng(seed), hexsym.Job(on_note=lambda _: None)
    train_normal, test_normal = split_files(directory / "good", _NORMAL_COUNT, rng)
    train_anomalous, test_anomalous = split_files(directory / "flawed", anomalous_count, rng)
    supervision = (
        {"flawed": train_anomalous, "masks": directory / "masks"} if train_anomalous else {}
    )
    model = hexsym.train({"good": train_normal}, backbone=backbone, **supervision, job=job)
    with tempfile.TemporaryDirectory() as test_directory:
        for path in test_normal + test_anomalous:
            Path(test_directory, path.parent.name).mkdir(exist_ok=True)
            Path(test_directory, path.parent.name, path.name).symlink_to(path.resolve())
        evaluation = hexsym.evaluate_inspection(
            test_directory, model, masks=directory / "masks", job=job
        )
    rates = (
        1 - len(evaluation.misses) / len(test_anomalous),
        len(evaluation.false_alarms) / len(test_normal),
    )
    return evaluation.image_auroc, evaluation.pixel_auroc, *rates


def evaluate_category(directory, backbone, train_count, seed):
    """Train on random normal images of a category in MVTec's layout; test on its test set."""
    paths, job = sorted(directory.glob("train/good/*")), hexsym.Job(on_note=lambda _: None)
    indices = np.random.default_rng(seed).permutation(len(paths))[:train_count]
    model = hexsym.train({"good": [paths[n] for n in indices]}, backbone=backbone, job=job)
    evaluation = hexsym.evaluate_inspection(directory, model, job=job)
    normal_count = len(list(directory.glob("test/good/*")))
    anomalous_count = len(list(directory.glob("test/*/*"))) - normal_count
    recall = 1 - len(evaluation.misses) / anomalous_count
    false_positive_rate = len(evaluation.false_alarms) / normal_count
    return evaluation.image_auroc, evaluation.pixel_auroc, recall, false_positive_rate


def main(argv):
    parser = argparse.ArgumentParser(prog="tools/experiment anomaly_detection", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", type=int, default=1)
    args = parser.parse_args(argv)
    print("| Data set | Training | Image AUROC | Pixel AUROC | TPR | FPR |")
    print("|---|---|--:|--:|--:|--:|")
    for pattern, evaluate, configurations in (
        ("parts/*/", evaluate_category, _PART_CONFIGURATIONS),
        ("flaws/*/", evaluate_split, _CONFIGURATIONS),
    ):
        for directory, name in itertools.product(sorted(args.data.glob(pattern)), configurations):
            rows = [evaluate(directory, *configurations[name], seed) for seed in range(args.splits)]
            figures = "{:.3f} | {:.3f} | {:.0%} | {:.0%}".format(*np.mean(rows, axis=0))
            print(f"| {directory.name} | {name} | {figures} |")
