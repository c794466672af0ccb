"""The code index on real keypoint codes: insertion, probing, and exact search against faiss."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import faiss
import numpy as np

from benchmarks.harness import Row, measure_peak_allocation, measure_time
from hexsym.images.discovery import find_images
from hexsym.images.picture import Picture, read_picture
from hexsym.retrieval.descriptors.keypoints import KEYPOINT_IMAGE_SIZE, compute_keypoint_codes
from hexsym_index import CodeIndex, Store

CODES_PER_COMMIT = 80_000
"""Approximately the number of codes that indexing commits at once."""


def iterate_augmented_images(data_directory: Path) -> Iterator[np.ndarray]:
    """Yield the images, then their negatives and mirror images, then all at half the width."""
    paths = list(
        find_images([data_directory / name for name in ("wang", "corel5k", "neu", "brodatz")])
    )
    for step, negative, path in itertools.product((1, -1, 2, -2), (0, 255), paths):
        yield read_picture(path, side=KEYPOINT_IMAGE_SIZE).pixels[:, ::step] ^ np.uint8(negative)


def collect_keypoint_codes(images: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Return the first ``count`` keypoint codes of ``images``."""
    code_batches, total = [], 0
    while total < count and (pixels := next(images, None)) is not None:
        [keypoints] = compute_keypoint_codes([Picture(pixels, pixels.shape[1], pixels.shape[0])])
        code_batches.append(keypoints.codes)
        total += len(keypoints.codes)
    return np.concatenate(code_batches)[:count]


def benchmark_insertion(store: Store, codes: np.ndarray, tables: int) -> Row:
    times = []
    for start in range(0, len(codes), CODES_PER_COMMIT):
        start_time = time.perf_counter()
        insert_codes(store, codes[start : start + CODES_PER_COMMIT], start, tables)
        times.append(time.perf_counter() - start_time)
    return Row(
        f"insert {len(codes):,} codes, {CODES_PER_COMMIT:,} per commit, tables={tables}",
        sum(times),
        details=f"longest commit with its merging {max(times):.2f} s; "
        f"{store.size() / len(codes):.1f} bytes per code on disk",
    )


def insert_codes(store: Store, codes: np.ndarray, start: int, tables: int) -> None:
    image_ids = np.arange(start, start + len(codes)) // 400
    store.write(lambda txn: CodeIndex(txn, "codes", tables=tables).insert(codes, image_ids))


def compare_exact_search(
    store: Store, baseline: faiss.IndexBinaryFlat, queries: np.ndarray, target_ratio: float | None
):
    def search_index():
        with store.read() as txn:
            return CodeIndex(txn, "codes").nearest(queries, 10).distances.reshape(-1, 10)

    def search_baseline():
        return baseline.search(queries.view(np.uint8).reshape(-1, 8), 10)[0]

    distances = search_index()
    assert np.array_equal(distances, search_baseline())
    return Row(
        f"exact 10 nearest of {baseline.ntotal:,} codes, {len(queries):,} at once",
        measure_time(search_index),
        "faiss IndexBinaryFlat",
        measure_time(search_baseline),
        target_ratio,
        measure_peak_allocation(search_index),
        f"same distances; the tenth is {distances[:, -1].mean():.1f} bits away on average",
    )


def benchmark_code_index(codes: np.ndarray, queries: np.ndarray) -> Iterator[Row]:
    faiss.omp_set_num_threads(1)
    baseline = faiss.IndexBinaryFlat(64)
    baseline.add(codes.view(np.uint8).reshape(-1, 8))
    with tempfile.TemporaryDirectory() as path, Store(path, create=True) as store:
        yield benchmark_insertion(store, codes, 4)
        yield compare_exact_search(
            store, baseline, queries[::5].copy(), 2 if len(codes) > 9_000_000 else None
        )
        yield compare_exact_search(store, baseline, queries[:1], None)
    with tempfile.TemporaryDirectory() as path:
        with Store(path, create=True) as store:
            yield benchmark_insertion(store, codes, 1)

        def open_and_probe():
            with Store(path) as store, store.read() as txn:
                CodeIndex(txn, "codes").probe(queries, bits=24, radius=9, limit=32)

        yield Row(f"open and probe {len(queries):,} codes", measure_time(open_and_probe))


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    # The queries' photographs are not indexed, which is the harder case.
    query_images = (read_picture(path).pixels for path in find_images([data_directory / "absent"]))
    queries = collect_keypoint_codes(query_images, 50_000)[::10].copy()
    yield from benchmark_code_index(
        collect_keypoint_codes(
            iterate_augmented_images(data_directory), 400_000 if quick else 10_000_000
        ),
        queries,
    )
