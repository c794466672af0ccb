"""The retrieval paper's experiment: hexagonal against square lattices, with an ablation per stage.

DATA/wang holds a directory of photographs for each category. Every variant uses the pipeline of
`hexsym index` and `hexsym query`, and ranks the whole collection.
"""

import argparse
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from datasets import list_class_files
from hexsym.display.drawing import save_picture, validate_picture_path
from hexsym.display.plots import draw_precision_recall
from hexsym.hexagonal.gabor import PAPER_FREQUENCIES
from hexsym.hexagonal.lattice import LATTICES
from hexsym.images.picture import read_picture
from hexsym.retrieval.descriptors.extraction import compute_descriptions
from hexsym.retrieval.descriptors.ranking_model import TRAINING_SAMPLE_SIZE, fit_ranking_model
from hexsym.retrieval.descriptors.records import (
    DECODE_SIZE,
    FREQUENCIES,
    Regions,
    Signatures,
    pack_nibbles,
)
from hexsym.retrieval.search.evaluation import Measures, average_measures, measure_ranking
from hexsym.retrieval.search.rankers import Ranking, score_chunks, select_top_indices


def _zero_field(name: str, signatures: Signatures) -> None:
    signatures["regions"][name] = 0


def _merge_regions(signatures: Signatures) -> None:
    """Replace each image's regions by their mean, by area."""
    records = signatures["regions"]
    regions = Regions.from_records(records)

    def average_by_area(values: np.ndarray) -> np.ndarray:
        return np.einsum("ir,irv->iv", regions.area, values)

    records["colour"][:, 0] = np.rint(average_by_area(records["colour"]))
    records["shape"][:, 0] = pack_nibbles(np.sqrt(average_by_area(regions.shape)))
    records["texture"][:, 0] = pack_nibbles(np.sqrt(average_by_area(regions.texture)))
    records["area"] = 0
    records["area"][:, 0] = 255


@dataclass(frozen=True)
class Variant:
    """One configuration of feature extraction, fitting and ranking.

    Attributes:
        disabled_blocks: Blocks of the default method's vector that get zero weight.
        labelled: Whether half of each category is labelled. The other half are then the queries.
        transform: Modifies the signatures in place before ranking.
    """

    ranking: Ranking = field(default_factory=Ranking)
    frequencies: tuple[float, ...] = FREQUENCIES
    disabled_blocks: tuple[str, ...] = ()
    labelled: bool = False
    transform: Callable[[Signatures], None] | None = None


def _make_paper_variant(
    colour: float = 0.5, *, categories: bool = False, **options: object
) -> Variant:
    ranking = Ranking(method="paper", colour=colour, categories=categories)
    return Variant(ranking, PAPER_FREQUENCIES, **options)


PAPER, MATCHING, DEFAULT = (
    "Paper: ECM's group, then region matching",
    "Region matching alone",
    "Default",
)
VARIANTS = {
    "Paper: category by fusion, half the images labelled": _make_paper_variant(
        categories=True, labelled=True
    ),
    PAPER: _make_paper_variant(categories=True),
    MATCHING: _make_paper_variant(),
    "... without colour": _make_paper_variant(colour=0),
    "... without Gabor features and area": _make_paper_variant(colour=1),
    "... without the shape vector": _make_paper_variant(
        transform=functools.partial(_zero_field, "shape")
    ),
    "... without the texture vector": _make_paper_variant(
        transform=functools.partial(_zero_field, "texture")
    ),
    "... without segmentation": _make_paper_variant(transform=_merge_regions),
    DEFAULT: Variant(),
    "... without ECM's groups": Variant(Ranking(categories=False)),
    "... without diffusion": Variant(Ranking(diffusion=False)),
    "... without Gabor cells": Variant(disabled_blocks=("upright", "turned", "grey", "layout")),
    "... without patterns": Variant(disabled_blocks=("patterns", "turned patterns")),
    "... with colour alone": Variant(Ranking(colour=1)),
    "... with shape and texture alone": Variant(Ranking(colour=0)),
}


class Experiment:
    """The photographs, sorted by content hash as in an index."""

    def __init__(self, directory: Path, per_category: int | None) -> None:
        files = [
            (hashlib.sha256(path.read_bytes()).digest(), path, name)
            for name, paths in list_class_files(directory).items()
            for path in paths[:per_category]
        ]
        _, self._paths, names = zip(*sorted(files), strict=True)
        self.true_labels = np.array(names)
        self.class_indices = {
            name: np.flatnonzero(self.true_labels == name) for name in sorted(set(names))
        }
        self._compute_descriptions = functools.cache(self._compute_descriptions)
        self._compute_signatures = functools.cache(self._compute_signatures)

    def evaluate_variant(self, variant: Variant, lattice: str) -> dict[int, Measures]:
        """Return the retrieval metrics of each query, by its index."""
        signatures = self._compute_signatures(
            lattice, variant.frequencies, variant.disabled_blocks, variant.labelled
        ).copy()
        if variant.transform:
            variant.transform(signatures)
        measures = {}
        for query, label in enumerate(self._get_labels(variant.labelled)):
            if label is None:
                order = select_top_indices(
                    score_chunks(variant.ranking.ranker(signatures[query]), [signatures]),
                    len(signatures),
                )
                relevant = self.true_labels[order[order != query]] == self.true_labels[query]
                measures[query] = measure_ranking(relevant)
        return measures

    def _get_labels(self, labelled: bool) -> list[str | None]:
        labelled_indices = {
            index for indices in self.class_indices.values() for index in indices[1::2] if labelled
        }
        return [
            name if index in labelled_indices else None
            for index, name in enumerate(self.true_labels.tolist())
        ]

    def _compute_descriptions(self, lattice: str, frequencies: tuple[float, ...]) -> list[bytes]:
        images = (read_picture(path, side=DECODE_SIZE) for path in self._paths)
        return [
            compute_descriptions([item], lattice=lattice, frequencies=frequencies)[0]
            for item in images
        ]

    def _compute_signatures(
        self,
        lattice: str,
        frequencies: tuple[float, ...],
        disabled_blocks: tuple[str, ...],
        labelled: bool,
    ) -> Signatures:
        descriptions, labels = (
            self._compute_descriptions(lattice, frequencies),
            self._get_labels(labelled),
        )
        weights = dict.fromkeys(disabled_blocks, 0.0)
        ranking_model = fit_ranking_model(
            descriptions[:TRAINING_SAMPLE_SIZE], labels[:TRAINING_SAMPLE_SIZE], weights=weights
        )
        return ranking_model.compute_signatures(descriptions, labels)


def _format_pair(measures: list[Measures], name: str, digits: int = 3) -> str:
    return " / ".join(f"{getattr(item, name):.{digits}f}" for item in measures)


def _print_row(name: str, by_lattice: list[list[Measures]], *extra_cells: str) -> None:
    means = [average_measures(measures) for measures in by_lattice]
    cells = [
        _format_pair(means, item) for item in ("precision", "average_precision", "normalised_rank")
    ]
    print(
        "|",
        " | ".join([name, *cells, _format_pair(means, "first_rank", 2), *extra_cells]),
        "|",
        flush=True,
    )


def _print_header(title: str, *columns: str) -> None:
    columns = columns[0], "Precision at 20", "mAP", "NAR", "First relevant rank", *columns[1:]
    print(f"\n{title} Each pair is hexagonal / square.\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/experiment retrieval_paper", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--per-category", type=int, metavar="N", help="use only N of each")
    parser.add_argument("--curve", metavar="FILE", help="draw precision against recall")
    args = parser.parse_args(argv)
    if not (args.data / "wang").is_dir():
        parser.error(f"no wang/ directory in {args.data}")
    if args.curve:
        validate_picture_path(args.curve)
    experiment = Experiment(args.data / "wang", args.per_category)

    results = {}
    _print_header(
        "Every unlabelled image as a query.", "Method", "mAP, hexagonal - square (± 2 s.e.)"
    )
    for name, variant in VARIANTS.items():
        results[name] = [experiment.evaluate_variant(variant, lattice) for lattice in LATTICES]
        hexagonal, square = by_lattice = [list(measures.values()) for measures in results[name]]
        differences = [
            first.average_precision - second.average_precision
            for first, second in zip(hexagonal, square, strict=True)
        ]
        _print_row(
            name,
            by_lattice,
            f"{np.mean(differences):+.3f} "
            f"± {2 * np.std(differences) / len(differences) ** 0.5:.3f}",
        )

    # The paper does not list its queries, so this uses each category's first three by hash.
    query_indices = {name: indices[:3] for name, indices in experiment.class_indices.items()}
    query_indices["all"] = np.concatenate(list(query_indices.values()))
    _print_header(f"{PAPER}, three queries per category.", "Category")
    for name, queries in query_indices.items():
        _print_row(name, [[measures[query] for query in queries] for measures in results[PAPER]])

    if args.curve:
        curves = {
            f"{name.partition(':')[0]}, {lattice}": average_measures(list(measures.values()))
            for name in (PAPER, MATCHING, DEFAULT)
            for lattice, measures in zip(LATTICES, results[name], strict=True)
        }
        save_picture(draw_precision_recall(curves), args.curve)
