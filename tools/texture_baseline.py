"""Baseline texture classifier: mahotas's Haralick features, scikit-image's LBP and an SVM.

As a script, ``texture_baseline.py MODEL DIRECTORY`` classifies the images in a directory with a
pickled result of :func:`fit_classifier`.
"""

import pickle
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import mahotas
import numpy as np
from PIL import Image
from skimage.feature import local_binary_pattern
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

NAME = "mahotas + LBP + SVM"


def extract_features(images: Iterable[np.ndarray]) -> np.ndarray:
    """Return a feature row per 8-bit grey image. mahotas is 7× faster at 32 levels than 256."""
    rows = []
    for image in images:
        feature_blocks = [mahotas.features.haralick(image // 8, return_mean_ptp=True)]
        for point_count, radius in ((8, 1), (16, 2)):
            codes = local_binary_pattern(image, point_count, radius, "uniform").astype(np.intp)
            feature_blocks.append(
                np.bincount(codes.ravel(), minlength=point_count + 2) / codes.size
            )
        rows.append(np.concatenate(feature_blocks))
    return np.array(rows)


def fit_classifier(images: Iterable[np.ndarray], labels: Sequence[object]) -> Pipeline:
    """Fit an SVM to the standardised results of :func:`extract_features`."""
    return make_pipeline(StandardScaler(), SVC(C=10)).fit(extract_features(images), labels)


def read_grey(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"))


if __name__ == "__main__":
    classifier = pickle.loads(Path(sys.argv[1]).read_bytes())
    paths = sorted(Path(sys.argv[2]).iterdir())
    print(*classifier.predict(extract_features(map(read_grey, paths))), sep="\n")
