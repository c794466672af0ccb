"""The texture paper's experiment: 30 Brodatz textures, 400 tiles each, 5 to 40 for training.

It runs on the original scans, whose unused grey levels leak the class, and again with every tile's
exposure varied slightly. It prints accuracy tables and plots their curves.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier

from datasets import read_brodatz_tiles
from experiments._texture_baselines import BASELINE_CLASSIFIERS, compute_wavelet_energies
from hexsym.classification import Descriptor, TextureClassifier
from hexsym.cli.options import parse_positive_int
from hexsym.display.drawing import save_picture, stack_images, validate_picture_path
from hexsym.display.plots import Axes, Series, line_plot
from hexsym.learning import IFKCNClassifier, Intervals
from hexsym.texture import glcm, interval_matrix, interval_vector

TRAIN_COUNTS = range(5, 45, 5)
PAPER = "Paper's method"
make_paper_classifier = partial(IFKCNClassifier, m0=2, init="random")


@dataclass(frozen=True)
class Method:
    """A feature extractor for tiles (n, 32, 32), and an unfitted classifier of its features."""

    extract: Callable[[np.ndarray], Any]
    classifier: Any


def extract_with_zero_minimum(tiles: np.ndarray) -> Intervals:
    """1,024 pixels cannot fill a row of 256 cells at every angle, so the minimum cell is 0."""
    upper = interval_vector(tiles).upper
    return Intervals(np.zeros_like(upper), upper)


def extract_with_32_levels(tiles: np.ndarray) -> Intervals:
    return interval_vector(tiles, levels=32, value_range=(0, 255))


def extract_whole_matrix(tiles: np.ndarray) -> Intervals:
    cells = interval_matrix(glcm(tiles, levels=16, value_range=(0, 255)))
    return Intervals(cells.lower.reshape(len(tiles), -1), cells.upper.reshape(len(tiles), -1))


def extract_bounds(tiles: np.ndarray) -> np.ndarray:
    return interval_vector(tiles).table


METHODS = {
    PAPER: Method(interval_vector, make_paper_classifier()),
    "hexsym's default": Method(Descriptor((32, 32)).rows, TextureClassifier()),
    **{
        name: Method(compute_wavelet_energies, baseline)
        for name, baseline in BASELINE_CLASSIFIERS.items()
    },
}
PAPER_VARIANTS = {
    "Printed exponent": Method(interval_vector, make_paper_classifier(printed_exponent=True)),
    "Plain minimum": Method(extract_with_zero_minimum, make_paper_classifier()),
    "32 levels": Method(extract_with_32_levels, make_paper_classifier()),
    "Whole matrix, 16 levels": Method(extract_whole_matrix, make_paper_classifier()),
    "Adaptive distances": Method(interval_vector, make_paper_classifier(adaptive="cluster")),
    "120 clusters": Method(interval_vector, make_paper_classifier(n_clusters=120)),
    "Nearest example": Method(extract_bounds, KNeighborsClassifier(1)),
}


def compute_accuracies(
    method: Method, tiles: np.ndarray, split_count: int, test_count: int
) -> np.ndarray:
    """Return accuracies in % (splits, training sizes). Every method gets the same splits."""
    class_count, tile_count = tiles.shape[:2]
    rows = method.extract(tiles.reshape(-1, *tiles.shape[2:]))
    indices = np.arange(class_count * tile_count).reshape(class_count, tile_count)
    scores = np.empty((split_count, len(TRAIN_COUNTS)))
    for split, column in np.ndindex(scores.shape):
        order = np.random.default_rng(split).permuted(indices, axis=1)
        train_indices, test_indices = (
            order[:, : TRAIN_COUNTS[column]],
            order[:, TRAIN_COUNTS[column] :][:, -test_count:],
        )
        classifier = clone(method.classifier).fit(
            rows[train_indices.ravel()], train_indices.ravel() // tile_count
        )
        scores[split, column] = classifier.score(
            rows[test_indices.ravel()], test_indices.ravel() // tile_count
        )
    return 100 * scores


def print_row(name: str, scores: np.ndarray) -> Series:
    means = scores.mean(axis=0)
    cells = [name, len(scores), *(f"{mean:.1f}" for mean in means), f"{scores[:, -1].std():.1f}"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return Series(name, TRAIN_COUNTS, means)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/experiment texture_paper", description=__doc__)
    parser.add_argument("data", type=Path, help="the data directory, which holds brodatz/")
    parser.add_argument("--out", default="texture-paper.png", help="the image file for the curves")
    parser.add_argument(
        "--splits", type=parse_positive_int, default=30, help="random splits (default: 30)"
    )
    parser.add_argument(
        "--variant-splits",
        type=parse_positive_int,
        help="splits for the variants of the paper's method",
    )
    parser.add_argument(
        "--tested",
        type=parse_positive_int,
        default=400,
        help="tiles per class tested (default: all the rest)",
    )
    args = parser.parse_args(argv)
    validate_picture_path(args.out)

    panels = []
    for title, vary_exposure in (("Original scans", False), ("Exposure varied", True)):
        tiles = read_brodatz_tiles(args.data, vary_exposure=vary_exposure)
        print(f"\n{title}: accuracy in % by training tiles per class\n")
        print(
            f"| Method | Splits | {' | '.join(map(str, TRAIN_COUNTS))} | SD at {TRAIN_COUNTS[-1]} |"
        )
        print(f"|---|{'--:|' * (len(TRAIN_COUNTS) + 2)}")
        methods, variants = (
            [
                print_row(name, compute_accuracies(method, tiles, split_count, args.tested))
                for name, method in group.items()
            ]
            for group, split_count in (
                (METHODS, args.splits),
                (PAPER_VARIANTS, args.variant_splits or args.splits),
            )
        )
        labels = {
            "x_label": "training tiles per class",
            "y_label": "accuracy, %",
            "y_range": (0, 100),
        }
        plots = [
            line_plot(methods, Axes(title=f"{title}: methods", **labels)),
            line_plot([methods[0], *variants], Axes(title=f"{title}: variants", **labels)),
        ]
        panels.append(stack_images(plots, horizontal=True))
    save_picture(stack_images(panels, horizontal=False), args.out)
    print(f"\nCurves: {args.out}")
