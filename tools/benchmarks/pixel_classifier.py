"""The pixel classifier against a 50-tree forest on scikit-image's multi-scale features (ilastik's).

``DATA/segmentation/NAME/{train,test}/{images,masks}`` hold images and masks with equal stems, in
which 0 is unlabelled. ``--quick`` uses two training images and one test image of each data set.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import jaccard_score

from benchmarks.harness import Row
from hexsym import Job, map_classes, train

FOREST_PIXEL_COUNT = 30_000
type Examples = list[tuple[np.ndarray, np.ndarray]]
type Predict = Callable[[np.ndarray], np.ndarray]


def read_examples(directory: Path, max_count: int | None) -> Examples:
    return [
        (np.asarray(Image.open(path)), np.asarray(Image.open(directory / f"masks/{path.stem}.png")))
        for path in sorted((directory / "images").iterdir())[:max_count]
    ]


def compute_forest_features(image: np.ndarray) -> np.ndarray:
    channel_axis = -1 if image.ndim == 3 else None
    features = multiscale_basic_features(image, channel_axis=channel_axis, workers=1)
    return features.reshape(-1, features.shape[-1])


def train_forest(examples: Examples) -> Predict:
    """Sample each image's classes by the square root of their area, as hexsym does."""
    rng, rows, classes = np.random.default_rng(0), [], []
    for image, mask in examples:
        codes = mask.ravel()
        weights = (codes > 0) / np.sqrt(np.bincount(codes)[codes])
        count = FOREST_PIXEL_COUNT // len(examples)
        indices = rng.choice(len(codes), count, p=weights / weights.sum())
        rows.append(compute_forest_features(image)[indices])
        classes.append(codes[indices])
    forest = RandomForestClassifier(50, random_state=0).fit(np.vstack(rows), np.hstack(classes))
    return lambda image: forest.predict(compute_forest_features(image))


def train_hexsym(examples: Examples) -> Predict:
    images, masks = map(list, zip(*examples, strict=True))
    model = train(images, labels=masks, zero="unlabelled", job=Job(on_note=lambda _: None))
    return lambda image: np.array(model.labels, int)[map_classes(image, model).layers["labels"]]


def evaluate_predictor(predict: Predict, examples: Examples) -> tuple[float, float]:
    """Return the CPU seconds to map all ``examples``, and the mean IoU."""
    start = time.process_time()
    actual = np.hstack([predict(image).ravel() for image, _ in examples])
    seconds = time.process_time() - start
    expected = np.hstack([mask.ravel() for _, mask in examples])
    return seconds, jaccard_score(expected[expected > 0], actual[expected > 0], average="macro")


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    for directory in sorted((data_directory / "segmentation").iterdir()):
        training = read_examples(directory / "train", 2 if quick else None)
        test = read_examples(directory / "test", 1 if quick else None)
        (seconds, iou), (forest_seconds, forest_iou) = (
            evaluate_predictor(fit(training), test) for fit in (train_hexsym, train_forest)
        )
        speed = sum(mask.size for _, mask in test) / seconds / 1e6
        details = f"CPU time; {speed:.2f} MP/s; mean IoU {iou:.2f} and {forest_iou:.2f}"
        yield Row(f"map {directory.name}", seconds, "forest", forest_seconds, 3, details=details)
