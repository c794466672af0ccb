"""The retrieval precision of `query`, against a colour histogram.

tools/experiment search_quality DATA [--queries N] [--seed N] [--part NAME] [--backbone NAME]
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from datasets import BRODATZ_30, list_class_files, read_brodatz_scan
from hexsym.images.box import Box
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import open_view
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Searcher

RANKINGS = {
    "default": Ranking(),
    "no diffusion": Ranking(diffusion=False),
    "colour alone": Ranking(colour=1),
    "shape alone": Ranking(colour=0),
    "paper": Ranking(method="paper"),
}


INDEX_OPTIONS = {}
"""Keyword arguments of ``update_index``, from the command line."""


@contextlib.contextmanager
def open_temporary_index(images, labelled=None):
    """Index files or arrays; yield a searcher and each image's id."""
    with tempfile.TemporaryDirectory() as index:
        if labelled:
            update_index(labelled, index, labelled=True)
        are_arrays = isinstance(images[0], np.ndarray)
        update_index(
            {str(position): image for position, image in enumerate(images)}
            if are_arrays
            else images,
            index,
            **INDEX_OPTIONS,
        )
        with open_view(index) as view:
            yield Searcher(view), [view.find(image) for image in images]


def search_excluding(searcher, image_id, k, excluded_ids=(), **options):
    """Return the ids of the top ``k`` results other than the query and ``excluded_ids``."""
    results = searcher.search(image_id, k=k + len(excluded_ids) + 5, **options).results
    result_ids = dict.fromkeys(match.id for match in results)
    return [
        candidate
        for candidate in result_ids
        if candidate != image_id and candidate not in excluded_ids
    ][:k]


def compute_hsv_histogram(image):
    pillow_image = Image.fromarray(image) if isinstance(image, np.ndarray) else Image.open(image)
    hue, saturation, value = np.asarray(pillow_image.convert("RGB").convert("HSV")).reshape(-1, 3).T
    bins = (hue // 16 * 4 + saturation // 64) * 4 + value // 64
    return np.sqrt(np.bincount(bins, minlength=256) / len(bins))


def compare_rankings(title, images, classes, searcher, ids, queries, rankings=RANKINGS):
    """Print the precision at 20 and the R-precision of each ranking and of the histogram."""
    class_of, sizes = dict(zip(ids, classes, strict=True)), np.bincount(classes)
    depth = max(20, sizes.max())
    histograms = np.array([compute_hsv_histogram(image) for image in images])

    def rank_by_histogram(index):
        order = np.argsort(-histograms @ histograms[index])
        return [ids[candidate] for candidate in order if ids[candidate] != ids[index]][:depth]

    methods = {"HSV histogram": rank_by_histogram} | {
        name: lambda index, ranking=ranking: search_excluding(
            searcher, ids[index], depth, ranking=ranking
        )
        for name, ranking in rankings.items()
    }
    for name, method in methods.items():
        scores = []
        for index in queries:
            is_relevant = [class_of[image_id] == classes[index] for image_id in method(index)]
            scores.append(
                (np.mean(is_relevant[:20]), np.mean(is_relevant[: sizes[classes[index]] - 1]))
            )
        precision_at_20, r_precision = np.mean(scores, axis=0)
        prefix = f"precision at 20 {precision_at_20:.3f}, " if sizes.min() > 20 else ""
        print(f"{title}, {name}: {prefix}R-precision {r_precision:.3f}", flush=True)


def evaluate_collection(name, data_directory, query_count, rng):
    """Evaluate ranking, relevance feedback, and recall against an exhaustive ranking."""
    class_paths = list(list_class_files(data_directory / name).values())
    images = [path for paths in class_paths for path in paths]
    classes = np.repeat(range(len(class_paths)), [len(paths) for paths in class_paths])
    queries = rng.permutation(len(images))[:query_count]
    with open_temporary_index(images) as (searcher, ids):
        compare_rankings(name, images, classes, searcher, ids, queries)
        class_of, scores = dict(zip(ids, classes, strict=True)), []
        for image_id in (ids[index] for index in queries):
            result_ids = search_excluding(searcher, image_id, 40)
            first_page = result_ids[:20]
            relevant_ids = [
                candidate for candidate in first_page if class_of[candidate] == class_of[image_id]
            ]
            feedback_ids = search_excluding(
                searcher,
                image_id,
                20,
                first_page,
                like=relevant_ids,
                unlike=set(first_page) - set(relevant_ids),
            )
            errors = [
                np.mean([class_of[result_id] != class_of[image_id] for result_id in page])
                for page in (result_ids[20:], feedback_ids)
            ]
            recall = (
                len(
                    set(first_page) & set(search_excluding(searcher, image_id, 20, exhaustive=True))
                )
                / 20
            )
            scores.append((*errors, recall))
    initial_error, feedback_error, recall = np.mean(scores, axis=0)
    print(f"{name}, error rate of page 2: {initial_error:.3f}, after feedback {feedback_error:.3f}")
    print(f"{name}, recall of the exhaustive top 20: {recall:.3f}")


def evaluate_categories(data_directory, query_count, rng):
    """Label half of each Wang category, and predict the categories of the other half."""
    with tempfile.TemporaryDirectory() as labelled:
        test_labels = {}
        for name, paths in list_class_files(data_directory / "wang").items():
            Path(labelled, name).mkdir()
            for index, path in enumerate(rng.permutation(paths)):
                if index < 50:
                    Path(labelled, name, path.name).write_bytes(path.read_bytes())
                else:
                    test_labels[path] = name
        with open_temporary_index(list(test_labels), labelled) as (searcher, ids):
            predictions = [searcher.search(image_id, k=1).category for image_id in ids]
    print(
        f"wang, categories from 50 labelled each: "
        f"{np.mean(np.equal(predictions, [*test_labels.values()])):.3f}"
    )


def simulate_view(image, rng):
    """Simulate another photograph of the same scene: rotated, cropped and differently exposed."""
    rotated = image.convert("RGB").rotate(rng.uniform(-15, 15), Image.BILINEAR)
    size = np.array(image.size)
    side_fraction = 0.9 * rng.uniform(0.25, 0.7) ** 0.5
    corner = rng.uniform(0.05, 0.95 - side_fraction, 2) * size
    pixels = np.asarray(rotated.crop((*corner, *(corner + side_fraction * size)))) / 255
    gains = rng.uniform(0.8, 1.15) * rng.uniform(0.94, 1.06, 3)
    return (255 * (pixels ** rng.uniform(0.8, 1.25) * gains).clip(0, 1)).astype(np.uint8)


def evaluate_views(data_directory, query_count, rng):
    """Collections in which a query has only one to three true matches."""
    photographs = [
        *sorted(data_directory.glob("wang/*/*"))[::4],
        *sorted(data_directory.glob("absent/*"))[:100],
    ]
    scenes = [
        [simulate_view(Image.open(path), rng) for _ in range(2 + position % 3)]
        for position, path in enumerate(photographs)
    ]
    textures = [
        [
            np.asarray(Image.fromarray(quadrant).rotate(rng.uniform(0, 360), Image.BILINEAR))[
                50:270, 50:270
            ]
            for half in np.vsplit(read_brodatz_scan(data_directory, number), 2)
            for quadrant in np.hsplit(half, 2)
        ]
        for number in range(1, 113)
    ]
    rankings = {name: RANKINGS[name] for name in ("default", "no diffusion")}
    for title, groups in (
        ("views of photographs", scenes),
        ("rotated Brodatz quadrants", textures),
    ):
        images = [image for group in groups for image in group]
        classes = np.repeat(range(len(groups)), [len(group) for group in groups])
        with open_temporary_index(images) as (searcher, ids):
            queries = rng.permutation(len(images))[:query_count]
            compare_rankings(title, images, classes, searcher, ids, queries, rankings)


def evaluate_box_queries(data_directory, query_count, rng):
    """Search mosaics of four textures by one quarter of a mosaic cut from other pixels."""
    scans = [read_brodatz_scan(data_directory, number) for number in BRODATZ_30]

    def build_mosaic(top):
        texture_indices = rng.permutation(len(scans))[:4].reshape(2, 2)
        corners = rng.integers([top, 0], [top + 160, 480], (len(scans), 2))
        crops = [
            scan[y : y + 160, x : x + 160] for scan, (y, x) in zip(scans, corners, strict=True)
        ]
        return np.block(
            [[crops[texture_index] for texture_index in row] for row in texture_indices]
        ), texture_indices

    images, layouts = zip(*(build_mosaic(0) for _ in range(300)), strict=True)
    contains_texture, is_localized = [], []
    with open_temporary_index(images) as (searcher, ids):
        layout_of = dict(zip(ids, layouts, strict=True))
        for image, layout in (build_mosaic(320) for _ in range(min(query_count, 100))):
            for match in searcher.search(image, box=Box(160, 0, 160, 160)).results:
                x, y, width, height = match.box
                contains_texture.append(layout[0, 1] in layout_of[match.id])
                centre_texture = layout_of[match.id][
                    (y + height // 2) // 160, (x + width // 2) // 160
                ]
                is_localized.append(centre_texture == layout[0, 1])
    print(
        f"mosaics, fraction of the top 10 that contain the query texture: "
        f"{np.mean(contains_texture):.3f} (chance 0.133)"
    )
    print(
        f"mosaics, fraction of those whose region is centred on it: "
        f"{np.sum(is_localized) / np.sum(contains_texture):.3f}"
    )


PARTS = {
    "wang": lambda *args: evaluate_collection("wang", *args),
    "corel5k": lambda *args: evaluate_collection("corel5k", *args),
    "objects": lambda *args: evaluate_collection("objects", *args),
    "aerial": lambda *args: evaluate_collection("aerial", *args),
    "categories": evaluate_categories,
    "views": evaluate_views,
    "boxes": evaluate_box_queries,
}


def main(argv):
    parser = argparse.ArgumentParser(prog="tools/experiment search_quality")
    parser.add_argument("data", type=Path)
    parser.add_argument("--queries", type=int, default=1000, help="maximum per figure")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=PARTS, action="append")
    parser.add_argument("--backbone")
    args = parser.parse_args(argv)
    INDEX_OPTIONS["backbone"] = args.backbone
    for name in args.part or PARTS:
        PARTS[name](args.data, args.queries, np.random.default_rng(args.seed))
