"""Image classification with a trained model, for whole images or per tile."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.examples import Origin
from hexsym.classification.model import Model, resolve_model
from hexsym.classification.paper import PaperScorer
from hexsym.features.extractor import Rows
from hexsym.features.tiling import BATCH_TILE_COUNT, Windows, estimate_tile_count, iterate_sources
from hexsym.features.whole_image import compute_extents, describe_whole_images, get_learned_features
from hexsym.images.box import Box
from hexsym.images.frames import (
    Frame,
    adapt_job_to_source,
    get_stream_fields,
    is_video_file,
    iterate_frames,
    split_images,
)
from hexsym.images.source import Source, get_source_name
from hexsym.learning.calibration import Predictions
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath


@dataclass(frozen=True)
class LabelPrediction:
    """The prediction for an image or a tile.

    Attributes:
        label: The best class, even if ``unknown`` is true.
        candidates: The classes at least 1/20 as probable as ``label``, the most probable first.
        unknown: Whether the image is out of distribution; that is, ``novelty`` exceeds 1.
        belief, plausibility: Lower and upper bounds on the probability of ``label``.
        novelty: The distance from the class, relative to the out-of-distribution threshold.
    """

    label: str
    candidates: tuple[str, ...]
    unknown: bool
    belief: float
    plausibility: float
    novelty: float


@dataclass(frozen=True)
class TileReport:
    """Summary of the predictions for an image's tiles.

    Attributes:
        counts: Number of tiles by predicted label.
        unknown: Number of out-of-distribution tiles.
        box, most_novel: Position of the tile with the highest novelty, and its prediction.
    """

    counts: dict[str, int]
    unknown: int
    box: Box
    most_novel: LabelPrediction


class Cluster(NamedTuple):
    """A cluster of the paper's method: its majority label and its training examples."""

    label: str
    members: tuple[Origin, ...]


@dataclass(frozen=True)
class Classification(LabelPrediction):
    """The prediction for a whole image, with its path (``"<array>"`` if it has none).

    With ``tiles``, it has the maximum novelty and the minimum belief over the image and its tiles,
    and every tile's label is a candidate. ``frame``, ``timestamp`` and ``dropped`` are as for
    :class:`.Inspection`.
    """

    path: str
    tiles: TileReport | None = None
    nearest: tuple[Cluster, ...] = ()
    frame: int | None = None
    timestamp: float | None = None
    dropped: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``classify --json`` prints."""
        names = ["path", *(field.name for field in dataclasses.fields(LabelPrediction))]
        row = {name: getattr(self, name) for name in names} | get_stream_fields(self)
        if tiles := self.tiles:
            most_novel = {"box": list(tiles.box)} | dataclasses.asdict(tiles.most_novel)
            row["tiles"] = {"counts": tiles.counts, "unknown": tiles.unknown}
            row["tiles"]["most_novel"] = most_novel
        if self.nearest:
            row["nearest"] = [
                {"label": label, "members": [member._asdict() for member in members]}
                for label, members in self.nearest
            ]
        return row


_BatchResults = list[tuple[Classification, int] | BadFileError]


def classify(
    images: Source | Iterable[Source],
    model: Model | FilePath,
    *,
    box: Box | tuple[int, int, int, int] | None = None,
    tiles: bool = False,
    nearest: int = 0,
    job: Job | None = None,
) -> Iterator[Classification]:
    """Classify an image, a directory or an iterable of them: lazily, in order, in bounded memory.

    An array of two or three axes is one image; one of four is a stack. Arrays from an iterator are
    classified one at a time, as a camera needs. Arrays in a list are batched, which is several
    times faster for small ones. A video file, a stream's URL or a V4L2 device gives a result for
    each frame.

    Args:
        box: Classify only this part of each image, as (x, y, width, height).
        tiles: Also classify each tile of the model's size, so that a small defect is not averaged
            out; see :class:`Classification`.
        nearest: List the training images of this many nearest clusters (the paper's method only).

    >>> from hexsym import train
    >>> from hexsym.images.samples import texture
    >>> model = train({name: [texture(name, n) for n in range(20)] for name in ("brick", "wood")})
    >>> [result.label for result in classify(texture("wood", 99), model)]
    ['wood']
    """
    model, job = resolve_model(model), job or Job()
    if nearest and not isinstance(model.classifier.scorer, PaperScorer):
        raise BadInputError(f"nearest={nearest} needs a model of the paper's method")
    classify_batch = functools.partial(_classify_batch, model, box and Box(*box), tiles, nearest)
    return _stream_results(images, classify_batch, job)


def _stream_results(
    images: Source | Iterable[Source],
    classify_batch: Callable[[list[Source]], _BatchResults],
    job: Job,
) -> Iterator[Classification]:
    def estimate_cost(frame: Frame) -> float:
        is_streamed = isinstance(images, Iterator) and not isinstance(frame.image, str)
        is_urgent = is_streamed or frame.timestamp is not None
        return BATCH_TILE_COUNT if is_urgent else estimate_tile_count(frame.image)

    total, map_job = None, adapt_job_to_source(images, job)
    is_countable = map_job.on_progress and not isinstance(images, Iterator)
    if is_countable and not any(map(is_video_file, split_images(images))):
        total = sum(1 for _ in iterate_sources(images, Job(on_problem=lambda _: None)))
    for frame, (result, unread_page_count) in map_job.map(
        functools.partial(_classify_frames, classify_batch),
        iterate_frames(images, job),
        batch=BATCH_TILE_COUNT,
        weigh=estimate_cost,
        task="Classifying",
        total=total,
    ):
        job.unread_pages += unread_page_count
        if frame.number is not None:
            result = replace(result, **frame.get_result_fields())
        yield result


def _classify_frames(
    classify_batch: Callable[[list[Source]], _BatchResults], frames: list[Frame]
) -> _BatchResults:
    images = [frame.image for frame in frames if not frame.error]
    results = iter(classify_batch(images) if images else ())
    return [frame.error or next(results) for frame in frames]


def _classify_batch(
    model: Model, box: Box | None, tiles: bool, nearest: int, sources: list[Source]
) -> _BatchResults:
    reports: dict[int, TileReport] = {}
    tile_beliefs: dict[int, NDArray[np.float64]] = {}

    def record_tiles(windows: Windows, rows: Rows) -> None:
        predictions, index = model.classifier.for_windows.predict(rows), windows.image_index
        reports[index] = _accumulate_tile_report(model, windows, predictions, reports.get(index))
        min_beliefs = (predictions.probabilities * (1 - predictions.ignorance[:, None])).min(axis=0)
        tile_beliefs[index] = np.minimum(min_beliefs, tile_beliefs.get(index, 1))

    uses_classical = model.shares["classical"] > 0
    on_windows = record_tiles if tiles else None
    described = describe_whole_images(
        model.descriptor, sources, box, on_windows=on_windows, classical=uses_classical
    )
    rows = np.zeros((len(sources), model.descriptor.columns), np.float32)
    for row, image in zip(rows, described, strict=True):
        if not isinstance(image, BadFileError):
            row[:] = image.row
    extents, backbone = None, get_learned_features(model.descriptor)
    is_resized = backbone and backbone.whole and not uses_classical
    if model.classifier.typical_extent > 1 and not is_resized:
        sizes = [getattr(image, "size", (0, 0)) for image in described]
        extents = compute_extents(model.descriptor, sizes)
    label_predictions = to_label_predictions(model.labels, model.classifier.predict(rows, extents))
    results: _BatchResults = []
    for index, (source, image) in enumerate(zip(sources, described, strict=True)):
        if isinstance(image, BadFileError):
            results.append(image)
            continue
        prediction, report = label_predictions[index], reports.get(index)
        if report:
            min_belief = tile_beliefs[index][model.labels.index(prediction.label)]
            prediction = _merge_tile_report(prediction, report, min_belief)
        result = Classification(**vars(prediction), path=get_source_name(source), tiles=report)
        if nearest:
            result = replace(result, nearest=_find_nearest_clusters(model, image.row, nearest))
        results.append((result, image.unread_pages))
    return results


def to_label_predictions(labels: Sequence[str], predictions: Predictions) -> list[LabelPrediction]:
    """Convert prediction arrays to one named prediction per example."""
    counts = np.add.reduce(predictions.candidates, axis=1).tolist()
    orders = (-predictions.probabilities).argsort(axis=1, kind="stable")
    orders = orders[:, : max(counts, default=0)]
    arrays = predictions.unknown, predictions.belief, predictions.plausibility, predictions.novelty
    return [
        LabelPrediction(labels[order[0]], tuple([labels[k] for k in order[:count]]), *fields)
        for order, count, *fields in zip(
            orders.tolist(), counts, *[values.tolist() for values in arrays], strict=True
        )
    ]


def _accumulate_tile_report(
    model: Model, windows: Windows, predictions: Predictions, previous: TileReport | None
) -> TileReport:
    """Add a batch of an image's tiles to the ``previous`` report."""
    counts = Counter(previous.counts if previous else dict.fromkeys(model.labels, 0))
    counts.update(model.labels[class_index] for class_index in predictions.classes)
    unknown_count = int(predictions.unknown.sum()) + (previous.unknown if previous else 0)
    index = predictions.novelty.argmax()
    if previous and previous.most_novel.novelty >= predictions.novelty[index]:
        return replace(previous, counts=dict(counts), unknown=unknown_count)
    most_novel = to_label_predictions(model.labels, predictions)[index]
    return TileReport(dict(counts), unknown_count, Box(*windows.boxes[index].tolist()), most_novel)


def _merge_tile_report(
    prediction: LabelPrediction, tiles: TileReport, min_belief: float
) -> LabelPrediction:
    """Combine the prediction for the image mean with the worst case over its tiles."""
    tile_labels = (label for label, count in Counter(tiles.counts).most_common() if count)
    novelty = max(prediction.novelty, tiles.most_novel.novelty)
    candidates = tuple(dict.fromkeys([*prediction.candidates, *tile_labels]))
    belief = min(prediction.belief, float(min_belief))
    return replace(
        prediction, candidates=candidates, unknown=novelty > 1, belief=belief, novelty=novelty
    )


def _find_nearest_clusters(model: Model, row: Rows, count: int) -> tuple[Cluster, ...]:
    scorer = model.classifier.scorer
    assert isinstance(scorer, PaperScorer)
    return tuple(
        Cluster(model.labels[scorer.cluster_classes[cluster]], model.members[cluster])
        for cluster in scorer.rank_clusters(row[None])[0, :count]
    )
