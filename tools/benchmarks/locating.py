"""Keypoint extraction and crop localization, against ORB with faiss."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Row, measure_time, run_hexsym
from experiments.locating import OrbSearch
from experiments.locating_cases import make_crop_query
from hexsym.images.picture import read_picture
from hexsym.retrieval.descriptors.keypoints import (
    KEYPOINT_IMAGE_SIZE,
    compute_keypoint_codes,
    convert_to_grey,
)
from hexsym.retrieval.descriptors.thumbnail import encode_thumbnails
from hexsym.retrieval.localization.locator import locate_files

BASELINE = "ORB + faiss"


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    photos = sorted(data_directory.glob("wang/*/*"))[:: 25 if quick else 1]
    distractors = [] if quick else sorted(data_directory.glob("corel5k/*/*"))
    image_count = len(photos + distractors)
    sources = photos[:: len(photos) // 20]
    baseline = OrbSearch(photos + distractors)

    def extract_keypoints():
        return compute_keypoint_codes(
            [read_picture(path, side=KEYPOINT_IMAGE_SIZE) for path in sources]
        )

    greys = [
        np.float32(convert_to_grey(read_picture(path, side=KEYPOINT_IMAGE_SIZE)))
        for path in sources
    ]
    thumbnail_seconds = measure_time(lambda: [encode_thumbnails(grey[None]) for grey in greys])
    yield Row(
        f"Decode and describe {len(sources)} photographs for locating",
        seconds := measure_time(extract_keypoints, repeats=15),
        "ORB",
        measure_time(lambda: [baseline.extract_features(path) for path in sources], repeats=15),
        target_ratio=1.5,
        details=f"{thumbnail_seconds / seconds:.0%} is thumbnail encoding, which ORB omits",
    )
    with tempfile.TemporaryDirectory() as temporary_path:
        index, rng = Path(temporary_path, "index"), np.random.default_rng(0)
        run_hexsym("index", "-", "--index", index, input="\n".join(map(str, photos + distractors)))
        queries = [Path(temporary_path, f"{number}.jpg") for number in range(len(sources))]
        for source, query in zip(sources, queries, strict=True):
            make_crop_query("", Image.open(source), "", 4, rng).image.save(query, quality=70)

        def locate_with_index():
            match_lists = (result.results for _, result in locate_files(queries, index))
            return [results and Path(results[0].path).stem for results in match_lists]

        def locate_with_baseline():
            return [(result := baseline.locate(query, None)) and result[0] for query in queries]

        correct_counts = [
            sum(stem == source.stem for stem, source in zip(search(), sources, strict=True))
            for search in (locate_with_index, locate_with_baseline)
        ]
        yield Row(
            f"Locate {len(queries)} quarter crops among {image_count:,} images",
            measure_time(locate_with_index),
            BASELINE,
            measure_time(locate_with_baseline),
            target_ratio=2,
            details=f"found {correct_counts[0]}; the baseline, {correct_counts[1]}",
        )
        cold_run = run_hexsym("locate", queries[0], "--index", index)
        yield Row(
            f"`hexsym locate`, cold, {image_count:,} images",
            cold_run.seconds,
            peak_mib=cold_run.peak_mib,
        )
