"""Compare hexsym's and Felzenszwalb's regions with the human segmentations of BSDS500.

DATA/bsds holds ``<name>.jpg`` and, for each annotator, a label image ``<name>-regions<i>.png``.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.segmentation import felzenszwalb

from hexsym.hexagonal.analysis import analyse
from hexsym.hexagonal.colour import hls_cone
from hexsym.hexagonal.lattice import LATTICES
from hexsym.hexagonal.regions import segment


def compare_segmentations(
    predicted: np.ndarray, reference: np.ndarray
) -> tuple[float, float, float]:
    """Return the covering of ``reference``, Rand index and variation of information (bits)."""
    predicted, reference = predicted.astype(np.intp).ravel(), reference.astype(np.intp).ravel()
    shape = reference.max() + 1, predicted.max() + 1
    joint = np.bincount(reference * shape[1] + predicted, minlength=np.prod(shape)).reshape(shape)
    joint = joint / predicted.size
    reference_areas, predicted_areas = joint.sum(axis=1), joint.sum(axis=0)
    overlaps = joint / np.maximum(reference_areas[:, None] + predicted_areas - joint, 1e-12)
    rand = 1 - (reference_areas**2).sum() - (predicted_areas**2).sum() + 2 * (joint**2).sum()
    variation = (
        2 * _compute_entropy(joint)
        - _compute_entropy(reference_areas)
        - _compute_entropy(predicted_areas)
    )
    return reference_areas @ overlaps.max(axis=1), rand, variation


def _compute_entropy(probabilities: np.ndarray) -> float:
    nonzero = probabilities[probabilities > 0]
    return -nonzero @ np.log2(nonzero)


def _segment_with_analyse(pixels: np.ndarray, *, paper: bool = False) -> np.ndarray:
    analysis = analyse(pixels, paper=paper)
    lattice = analysis.lattice
    y, x = np.ogrid[: pixels.shape[0], : pixels.shape[1]]
    zoom = lattice.width / pixels.shape[1]
    # Along the border a pixel's nearest cell can lie outside; it takes a neighbour's region.
    labels = analysis.labels
    labels = np.where(labels < 0, labels[lattice.neighbours].max(axis=0).clip(0), labels)
    return labels[lattice.nearest((x + 0.5) * zoom, (y + 0.5) * zoom)]


def _segment_on_lattice(lattice_name: str, cell_count: int, pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    lattice = LATTICES[lattice_name](height, width, (height * width / cell_count) ** 0.5)
    colours = hls_cone(lattice.sample(pixels.transpose(2, 0, 1)) / 255)
    return lattice.render(segment(colours, lattice))


METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "`hexsym regions`": _segment_with_analyse,
    "`hexsym regions --method paper`": functools.partial(_segment_with_analyse, paper=True),
    **{
        f"`segment`, {lattice_name}, {cell_count:,} cells": functools.partial(
            _segment_on_lattice, lattice_name, cell_count
        )
        for cell_count in (10_000, 1_000)
        for lattice_name in LATTICES
    },
    "Felzenszwalb, its defaults": felzenszwalb,
    **{
        f"Felzenszwalb, scale {scale}, min_size 1%": functools.partial(
            felzenszwalb, scale=scale, min_size=1544
        )
        for scale in (100, 300, 1000)
    },
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/experiment segmentation", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    directory = parser.parse_args(argv).data / "bsds"
    photos = [
        (
            np.asarray(Image.open(path).convert("RGB")),
            [
                np.asarray(Image.open(item))
                for item in sorted(directory.glob(f"{path.stem}-regions*"))
            ],
        )
        for path in sorted(directory.glob("*.jpg"))
    ]
    if not photos:
        parser.error(f"no photographs in {directory}")
    print("| Method | Regions | Covering ↑ | Rand index ↑ | Variation of information ↓ | CPU ms |")
    print("|---|---|---|---|---|---|")
    for name, method in METHODS.items():
        start_time = time.process_time()
        predicted = [method(pixels) for pixels, _ in photos]
        seconds = (time.process_time() - start_time) / len(photos)
        pairs = [
            (labels, references) for labels, (_, references) in zip(predicted, photos, strict=True)
        ]
        _print_row(name, pairs, f"{seconds * 1000:.0f}")
    _print_row("one annotator against the others", [(item[0], item[1:]) for _, item in photos], "")


def _print_row(name: str, pairs: list[tuple[np.ndarray, list[np.ndarray]]], cpu_time: str) -> None:
    scores = np.mean(
        [
            np.mean([compare_segmentations(predicted, reference) for reference in references], 0)
            for predicted, references in pairs
        ],
        0,
    )
    region_count = np.mean([len(np.unique(predicted)) for predicted, _ in pairs])
    cells = " | ".join(f"{score:.3f}" for score in scores)
    print(f"| {name} | {region_count:,.0f} | {cells} | {cpu_time} |", flush=True)
