"""The recall and false positive rate of `locate` in hard cases, against OpenCV's ORB with faiss.

tools/experiment locating DATA [--count N] [--seed N] [--case NAME] [--no-baseline]
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from experiments.locating_cases import CASES, Query, Source
from hexsym.images.box import Box
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import open_view
from hexsym.retrieval.localization.locator import Locator


class OrbSearch:
    """Baseline: 500 ORB features per image, faiss's exact Hamming search, voting and RANSAC."""

    def __init__(self, paths):
        import cv2
        import faiss

        cv2.setNumThreads(1)
        self.cv2, self.orb = cv2, cv2.ORB_create(500)
        self.paths, self.index = paths, faiss.IndexBinaryFlat(256)
        points = []
        for path in paths:
            positions, codes, _ = self.extract_features(path)
            self.index.add(codes)
            points.append(positions)
        self.image_indices = np.repeat(np.arange(len(paths)), [len(entry) for entry in points])
        self.points = np.concatenate(points)

    def extract_features(self, path, query_box=None):
        image = Image.open(path).convert("L")
        if query_box:
            image = image.crop((query_box.x, query_box.y, query_box.right, query_box.bottom))
        size = image.size
        image.thumbnail((640, 640))
        keypoints, codes = self.orb.detectAndCompute(np.asarray(image), None)
        positions = (
            np.float32([point.pt for point in keypoints]).reshape(-1, 2) * size[0] / image.width
        )
        return positions, codes if keypoints else np.empty((0, 32), np.uint8), size

    def locate(self, path, query_box):
        positions, codes, (width, height) = self.extract_features(path, query_box)
        distances, nearest = self.index.search(codes, 2)
        rows, columns = np.nonzero(distances <= 50)
        matches = nearest[rows, columns]
        best_count, result = 11, None
        for image_index in np.argsort(-np.bincount(self.image_indices[matches]))[:5]:
            is_from_image = self.image_indices[matches] == image_index
            if is_from_image.sum() <= best_count:
                continue
            tolerance = max(3, self.points[self.image_indices == image_index].max() / 150)
            matrix, inliers = self.cv2.estimateAffinePartial2D(
                positions[rows[is_from_image]],
                self.points[matches[is_from_image]],
                ransacReprojThreshold=tolerance,
            )
            if (
                matrix is not None
                and (count := len(set(matches[is_from_image][inliers[:, 0] > 0]))) > best_count
            ):
                (x, y), (right, bottom) = [[0, 0, 1], [width, height, 1]] @ matrix.T
                best_count, result = (
                    count,
                    (self.paths[image_index].stem, (x, y, right - x, bottom - y)),
                )
        return result


def compute_iou(first, second):
    low = np.maximum(first[:2], second[:2])
    high = np.minimum(np.add(first[:2], first[2:]), np.add(second[:2], second[2:]))
    intersection = np.prod((high - low).clip(0))
    return intersection / (first[2] * first[3] + second[2] * second[3] - intersection)


def write_case(items, directory):
    """Save the images as JPEGs. Return (path, type, source, true box, query box) for each query."""
    (directory / "sources").mkdir()
    queries = []
    for number, item in enumerate(items):
        match item:
            case Source(name, image):
                image.save(directory / "sources" / f"{name}.jpg", quality=90)
            case Query(query_type, image, source, box, query_box):
                path = directory / f"{number}.jpg"
                image.save(path, quality=70)
                queries.append((path, query_type, source, box, query_box and Box(*query_box)))
    return queries


def evaluate_queries(search, queries):
    """Return the mean outcome and CPU milliseconds for each type of query.

    The outcome is whether the source ranked first, with IoU of at least 0.5 for a crop. For a query
    that has no source, it is whether there was any match.
    """
    outcomes = defaultdict(list)
    for path, query_type, source, box, query_box in queries:
        start_time = time.process_time()
        result = search(path, query_box)
        milliseconds = 1000 * (time.process_time() - start_time)
        outcome = result is not None
        if result and source:
            is_localized = box is None or compute_iou(box, result[1]) >= 0.5
            outcome = result[0] == source and is_localized
        outcomes[query_type].append((outcome, milliseconds))
    return {query_type: np.mean(rows, axis=0) for query_type, rows in outcomes.items()}


def run_case(items, with_baseline):
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        queries = write_case(items, directory)
        update_index(directory / "sources", directory / "index")
        with open_view(directory / "index") as view:

            def search(path, query_box):
                results = Locator(view).locate(path, box=query_box).results
                return (Path(results[0].path).stem, results[0].box) if results else None

            scores = [evaluate_queries(search, queries)]
        if with_baseline:
            scores.append(
                evaluate_queries(
                    OrbSearch(sorted((directory / "sources").iterdir())).locate, queries
                )
            )
    return scores


def main(argv):
    parser = argparse.ArgumentParser(prog="tools/experiment locating")
    parser.add_argument("data", type=Path, help="holds wang/, brodatz/ and bsds/")
    parser.add_argument("--count", type=int, default=100, help="sources in each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--no-baseline", action="store_true")
    args = parser.parse_args(argv)
    columns = [
        "Case",
        "Query",
        "hexsym",
        "ms",
        *([] if args.no_baseline else ["ORB + faiss", "ms"]),
    ]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for case in args.case or CASES:
        items = CASES[case](args.data, args.count, np.random.default_rng(args.seed))
        scores = run_case(items, not args.no_baseline)
        for query_type in scores[0]:
            label = "unindexed (false positives)" if query_type == "unindexed" else query_type
            cells = " | ".join(
                f"{entry[query_type][0]:.0%} | {entry[query_type][1]:.0f}" for entry in scores
            )
            print(f"| {case.replace('_', ' ')} | {label} | {cells} |", flush=True)
