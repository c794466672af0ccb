"""Cold `query` and `locate` at 10,000 and at 1,000,000 images, with the heap limited to 128 MiB.

Each index holds the Wang and Corel photographs, and synthetic records for the rest (see
_synthetic_index.py). They take 22 GB and about ten minutes. If SCALE_INDEXES names a directory, the
indexes and their accuracy figures are cached there, and a later run only times the commands.
"""

import functools
import json
import os
import resource
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import _synthetic_index
from benchmarks.harness import Row, run_hexsym
from hexsym.images.box import Box
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.search.rankers import Ranking
from hexsym.retrieval.search.searcher import Searcher, describe_query

HEAP_LIMIT_BYTES = 128 << 20
INDEX_OPTIONS = {"plain": [], "backbone": ["--backbone", "mobilenet"]}
QUERY_BOX = Box(20, 20, 90, 70)
TIMED_QUERY_COUNT = 7
"""The number of queries of each type whose median time is reported."""


def limit_heap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_LIMIT_BYTES, HEAP_LIMIT_BYTES))


run_with_heap_limit = functools.partial(run_hexsym, preexec_fn=limit_heap)


def sample_box(
    image: Image.Image, side_fraction: float, rng: np.random.Generator
) -> tuple[float, ...]:
    """Return a random box whose sides are ``side_fraction`` of the image's."""
    left, top = rng.random(2) * (1 - side_fraction) * image.size
    return left, top, left + side_fraction * image.width, top + side_fraction * image.height


def write_crops(sources: list[Path], directory: Path) -> dict[str, str]:
    """Write crops of 1/4 and 1/10 of each source's area, and return each crop's source."""
    rng, source_by_crop = np.random.default_rng(0), {}
    directory.mkdir(exist_ok=True)
    for number, path in enumerate(sources):
        photo = Image.open(path)
        for area in (0.25, 0.1):
            crop = directory / f"{number}-{area}.jpg"
            photo.crop(sample_box(photo, area**0.5, rng)).save(crop, quality=70)
            source_by_crop[str(crop)] = str(path)
    return source_by_crop


class ScaleBenchmark:
    """The indexes and queries in a work directory, whose existing results are reused."""

    def __init__(self, data_directory: Path, work_directory: Path) -> None:
        self.data_directory, self.work_directory = data_directory, work_directory
        wang = sorted(data_directory.glob("wang/*/*"))
        self.sources, self.unindexed_paths = wang[::7], sorted(data_directory.glob("absent/*"))
        self.distractors = [path for path in wang if path not in self.sources]
        self.crops = write_crops(self.sources, work_directory / "crops")

    @functools.cached_property
    def code_sampler(self) -> _synthetic_index.KeypointCodeSampler:
        return _synthetic_index.KeypointCodeSampler(self.distractors)

    def load_or_measure(self, name: str, measure):
        cache_path = self.work_directory / f"{name}.json"
        if not cache_path.exists():
            cache_path.write_text(json.dumps(measure()))
        return json.loads(cache_path.read_text())

    def build_real_index(self, index_type: str) -> Path:
        index = self.work_directory / f"{index_type}-real"
        run_hexsym(
            "index",
            self.data_directory / "wang",
            self.data_directory / "corel5k",
            "--index",
            index,
            *INDEX_OPTIONS[index_type],
        )
        return index

    def compare_synthetic_records(self, index_type: str) -> str:
        rng = np.random.default_rng(0)
        with open_view(self.build_real_index(index_type)) as view:
            sampler = _synthetic_index.SignatureSampler(view)
        real, synthetic = map(
            _synthetic_index.format_neighbour_cosines,
            (sampler.real_signatures, sampler.sample(len(sampler.real_signatures), rng)),
        )
        text = f"cosine of the 1st, 20th and 300th neighbour: real {real}; generated {synthetic}"
        if index_type == "plain":
            codes = (
                self.code_sampler.real_codes,
                self.code_sampler.sample(len(self.code_sampler.real_codes), rng),
            )
            real, synthetic = (
                _synthetic_index.format_chance_matches(code_array, self.sources)
                for code_array in codes
            )
            text += f". Chance keypoint matches: real {real}; generated {synthetic}"
        return text

    def build_index(self, index: Path, index_type: str, image_count: int) -> tuple[float, float]:
        """Build an index, and return the seconds per image and the peak MiB of a final update."""
        update_paths = sorted(self.data_directory.glob("objects/*/*"))[:200]
        shutil.rmtree(index, ignore_errors=True)
        with open_view(shutil.copytree(self.build_real_index(index_type), index)) as view:
            thumbnails = [view.patches(view.find(path)) for path in self.distractors]
        _synthetic_index.grow_index(
            index,
            image_count - len(update_paths),
            self.code_sampler if index_type == "plain" else None,
            thumbnails,
        )
        # With a backbone, indexing reserves almost the whole heap limit, but uses far less.
        update = (run_with_heap_limit if index_type == "plain" else run_hexsym)(
            "index", *update_paths, "--index", index, "--jobs", 1
        )
        return update.seconds / len(update_paths), update.peak_mib

    def measure_search_recall(self, index: Path) -> dict[str, float]:
        """Return the recall of the exhaustive top 20 for each type of query."""
        with open_view(index) as view:
            searcher, exhaustive = Searcher(view), InMemorySearcher(view)
            unindexed = [*list(self.crops)[::14], *self.unindexed_paths[::10]]
            queries = [searcher.with_rows(describe_query(path)) for path in unindexed]
            queries += view.ids()[:: len(view) // 20]

            def choose_feedback(query) -> dict:
                ids = [match.id for match in searcher.search(query, k=20).results]
                return {"like": ids[2::8], "unlike": ids[5::8]}

            cases = {
                "plain": [(query, {}) for query in queries],
                "--box": [(path, {"box": QUERY_BOX}) for path in self.unindexed_paths[::10]],
                "feedback": [(query, choose_feedback(query)) for query in queries[::3]],
            } | {
                f"--colour {weight}": [
                    (query, {"ranking": Ranking(colour=weight)}) for query in queries[::3]
                ]
                for weight in (0, 0.25, 1)
            }

            def compute_recall(query, options: dict) -> float:
                retrieved, expected = (
                    {match.id for match in member.search(query, k=20, **options).results}
                    for member in (searcher, exhaustive)
                )
                return len(retrieved & expected) / len(expected)

            return {
                name: statistics.mean(compute_recall(*case) for case in member)
                for name, member in cases.items()
            }

    def measure_localization(self, index: Path) -> str:
        queries = "\n".join(map(str, [*self.crops, *self.unindexed_paths]))
        lines = run_with_heap_limit("locate", "-", "--index", index, "--json", input=queries).stdout
        top_paths = {
            row["query"]: [match["path"] for match in row["results"][:1]]
            for row in map(json.loads, lines.splitlines())
        }
        is_correct = [top_paths[crop] == [source] for crop, source in self.crops.items()]
        false_positive_count = sum(bool(top_paths[str(path)]) for path in self.unindexed_paths)
        return (
            f"finds {np.mean(is_correct[::2]):.1%} of quarter crops "
            f"and {np.mean(is_correct[1::2]):.1%} of "
            f"tenth crops; {false_positive_count} false positives in {len(self.unindexed_paths)}"
        )

    def build_commands(self, index_type: str) -> dict[str, list[list]]:
        crops, unindexed_paths = (
            list(self.crops)[::41][:TIMED_QUERY_COUNT],
            self.unindexed_paths[::28][:TIMED_QUERY_COUNT],
        )
        feedback = "--like", self.distractors[0], "--unlike", self.distractors[-1]
        commands = {
            "`query`": [["query", path] for path in crops],
            "`query --box`": [
                ["query", path, "--box", ",".join(map(str, QUERY_BOX))]
                for path in unindexed_paths[:3]
            ],
            "`query` with feedback": [["query", path, *feedback] for path in crops[:3]],
        }
        if index_type == "plain":
            commands["`locate` a crop"] = [["locate", path] for path in crops]
            commands["`locate` an unindexed image"] = [["locate", path] for path in unindexed_paths]
        return commands


class InMemorySearcher(Searcher):
    """Ranks every image of an unlabelled index, like ``exhaustive``, but reads each only once."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.ids, start = np.array(view.ids()), 0
        self.vectors = {
            name: np.empty((len(view), length), np.float32) for name, length, _ in view.state.parts
        }
        for _, batch in self._cache.iterate_signatures(self.ids):
            for part, colour in ("overall", 0.5), ("colour", 1), ("shape", 0):
                rows = Ranking(colour=colour).ranker(batch[0])._vectors(batch)
                self.vectors[part][start : start + len(batch)] = rows
            start += len(batch)

    def _select_candidates(self, positives, ranking, ranker, depth):
        cosines, direction = 0, ranker._direction
        for part, weight in ranking.parts.items():
            part_direction, direction = np.split(direction, [self.vectors[part].shape[1]])
            cosines += weight**0.5 * (self.vectors[part] @ part_direction)
        return np.sort(self.ids[np.argpartition(-cosines, 1000)[:1000]])


def measure_cold_start(command: list, indexes: list[Path]) -> list[tuple[float, float]]:
    """Return the time and peak on each index: the faster of two runs, for a warm disk cache."""
    runs = [
        [run_with_heap_limit(*command, "--index", index) for index in indexes] for _ in range(2)
    ]
    return [min((run.seconds, run.peak_mib) for run in pair) for pair in zip(*runs, strict=True)]


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    sizes = 10_000, 30_000 if quick else 1_000_000
    with tempfile.TemporaryDirectory() as temporary_path:
        work_directory = Path(os.environ.get("SCALE_INDEXES", temporary_path)).resolve()
        work_directory.mkdir(exist_ok=True)
        benchmark = ScaleBenchmark(data_directory.resolve(), work_directory)
        for index_type in INDEX_OPTIONS:
            comparison = benchmark.load_or_measure(
                index_type, functools.partial(benchmark.compare_synthetic_records, index_type)
            )
            yield Row(f"{index_type}: synthetic records", details=comparison)
            indexes = [work_directory / f"{index_type}-{size}" for size in sizes]
            for size, index in zip(sizes, indexes, strict=True):
                build = functools.partial(benchmark.build_index, index, index_type, size)
                seconds, peak = benchmark.load_or_measure(f"{index.name}-built", build)
                yield Row(
                    f"{index_type}, {size:,}: `index`, each of 200 more", seconds, peak_mib=peak
                )
                recalls = benchmark.load_or_measure(
                    f"{index.name}-kept", functools.partial(benchmark.measure_search_recall, index)
                )
                recall_text = ", ".join(f"{name} {recall:.1%}" for name, recall in recalls.items())
                yield Row(
                    f"{index_type}, {size:,}: recall of the exhaustive top 20",
                    details=recall_text,
                )
                if index_type == "plain":
                    measure = functools.partial(benchmark.measure_localization, index)
                    details = benchmark.load_or_measure(f"{index.name}-found", measure)
                    yield Row(f"{index_type}, {size:,}: `locate`", details=details)
            for name, commands in benchmark.build_commands(index_type).items():
                measurements = np.array(
                    [measure_cold_start(command, indexes) for command in commands]
                )
                small_seconds, large_seconds = np.median(measurements[..., 0], axis=0).tolist()
                description, peak = (
                    f"{index_type}, {sizes[1]:,}: cold {name}",
                    measurements[..., 1].max(),
                )
                yield Row(
                    description,
                    large_seconds,
                    f"at {sizes[0]:,}",
                    small_seconds,
                    target_ratio=0.5,
                    peak_mib=peak,
                )
