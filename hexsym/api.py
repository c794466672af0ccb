"""The entry points that dispatch between classification, segmentation and anomaly detection."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hexsym.classification.dataset import Dataset
from hexsym.classification.fitting import FOLD_COUNT
from hexsym.classification.model import Model, resolve_model
from hexsym.classification.options import DEFAULT_FALSE_POSITIVE_RATE, TrainingOptions
from hexsym.classification.training import train_classifier, update_model
from hexsym.features.extractor import Extractor
from hexsym.images.discovery import find_classes, find_images
from hexsym.images.frames import is_live_source, is_video_file
from hexsym.images.source import Source
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.paths import FilePath

if TYPE_CHECKING:
    from hexsym.inspection.evaluation import InspectionEvaluation
    from hexsym.learning.accuracy import Evaluation
    from hexsym.segmentation.annotations import AnnotationSource

_NORMAL_LABEL = "good"
_VIDEO_SAMPLE_COUNT = 200
_HIDDEN_PATTERNS = (".*", "__MACOSX")


def train(
    labelled: Dataset | Source | None,
    *,
    labels: AnnotationSource | None = None,
    label_field: str | None = None,
    zero: str | None = None,
    method: str = "default",
    rule: str | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    rotation_invariant: bool = False,
    false_alarms: float | None = None,
    backbone: FilePath | None = None,
    extractor: Extractor | None = None,
    update: Model | FilePath | None = None,
    flawed: Source | Iterable[Source] | None = None,
    masks: FilePath | Iterable[Source | None] | None = None,
    downsample: int | None = None,
    roi: Source | None = None,
    pixel_size: float | None = None,
    min_area: float | None = None,
    job: Job | None = None,
) -> Model:
    """Train a classifier and, for a single class, an anomaly detector for :func:`hexsym.inspect`.

    Args:
        labelled: A directory of class directories; ``{label: images}``; a directory or a video
            of normal images; a scene, with ``labels``; or None, for an update without those.
        labels: The scene's annotations: a label raster, or shapes in GeoJSON, a shapefile or a
            GeoPackage, whose property ``label_field`` holds the class.
        zero: Whether 0 in a label raster is a "class" or "unlabelled". By default it is estimated.
        method: "default", or "paper" for the published descriptor and classifier.
        rule: The default method's classifier: "prototypes" (the default), "fusion",
            "soft-labels", "eknn", "network" or "gaussian".
        tile: Split the images into tiles of this size, and train on the tiles.
        bands: The bands to use, counted from 1; by default all.
        rotation_invariant: Ignore the orientation of textures.
        false_alarms: Target false positive rate: the fraction of normal images that are rejected.
            By default 0.03, or the rate of ``update``.
        backbone: Add a pretrained network's features: a name that ``--backbone`` accepts, which is
            downloaded once, or a safetensors file. The model stores the weights.
        extractor: Add this extractor's features to the classifier, instead of a backbone's. To
            load the saved model, its class must be listed in ``EXTRACTORS``.
        update: Return a copy of this model, with its options, that includes the new images.
        flawed: Anomalous images, as a directory or an iterable.
        masks: Their defects, in any colour on black: a directory of masks with the images' stems,
            or one mask (or None) per image.
        downsample: Inspect images reduced by this factor; by default it is chosen from the data.
        roi: A mask of the frames' size, which is black where defects are to be ignored.
        pixel_size, min_area: The model's defaults for those options of :func:`hexsym.inspect`.

    Raises:
        BadInputError: If an option is invalid, options conflict, or no image is usable.

    >>> from hexsym.images.samples import texture
    >>> images = {name: [texture(name, seed) for seed in range(20)] for name in ("brick", "wood")}
    >>> train(images).labels
    ('brick', 'wood')
    """
    from hexsym.inspection.settings import LineOptions
    from hexsym.inspection.training import train_detector

    job, base_model = job or Job(), None if update is None else resolve_model(update)
    requested = {"rule": rule, "false_alarms": false_alarms}
    overrides: dict[str, Any] = {k: value for k, value in requested.items() if value is not None}
    line_options = LineOptions(roi=roi, pixel_size=pixel_size, min_area=min_area)
    options = TrainingOptions(
        method=method,
        tile=tile,
        bands=bands,
        rotation_invariant=rotation_invariant,
        backbone=backbone,
        extractor=extractor,
        zero=zero,
        **overrides,
    )
    has_changes = flawed is not None or line_options or overrides
    if labelled is None and (base_model is None or not has_changes):
        raise BadInputError("expected DIR, a directory of images, or a scene with --labels")
    if masks is not None and flawed is None:
        raise BadInputError("masks need anomalous images; give those with --flawed")
    if base_model is not None:
        base_model = _apply_update_options(base_model, options, overrides, labelled is None, job)
    if labels is None and (is_video_file(labelled) or is_live_source(labelled)):
        labelled = _sample_training_video(str(labelled), base_model)
    if labels is None and isinstance(labelled, str | os.PathLike) and not os.path.isfile(labelled):
        labelled = find_training_images(labelled, job, base_model)

    def fit_classifier(dataset: Any) -> Model:
        if base_model is not None and labels is not None:
            from hexsym.classification.scenes import update_pixel_classifier

            return update_pixel_classifier(base_model, dataset, labels, label_field, options, job)
        if base_model is not None:
            return update_model(base_model, dataset, options, job)
        return train_classifier(dataset, labels, label_field, options, job)

    return train_detector(
        labelled, fit_classifier, base_model, flawed, masks, job, line_options, downsample
    )


def _apply_update_options(
    model: Model, options: TrainingOptions, overrides: dict[str, Any], must_refit: bool, job: Job
) -> Model:
    """Return ``model`` with the requested rule and rate, even if they equal the defaults.

    With ``must_refit``, no images follow, so the classifier is refitted here if an option is given.
    """
    from hexsym.inspection.settings import LineSettings

    model = replace(model, **overrides)
    if "false_alarms" in overrides and (settings := LineSettings.from_model(model)).threshold:
        model = replace(settings, threshold=None).store(model)
    if must_refit and (overrides or options != TrainingOptions()):
        return update_model(model, None, options, job)
    return model


def _sample_training_video(path: str, base_model: Model | None) -> dict[str, Iterable[Source]]:
    if is_live_source(path):
        raise BadInputError("cannot train on a live source; record a video of normal parts first")
    if base_model and base_model.labels[1:]:
        raise BadInputError("a video has one class, but the model has several")
    from hexsym.images.video import sample_video

    label = base_model.labels[0] if base_model else _NORMAL_LABEL
    return {label: sample_video(path, _VIDEO_SAMPLE_COUNT)}


def find_training_images(
    directory: FilePath, job: Job, base_model: Model | None = None
) -> dict[str, list[str]]:
    """Return the image paths by class. Without class directories, all belong to the normal class.

    That class is "good" or, in an update, the only class of ``base_model``. Of a directory in
    MVTec's layout, only ``train/good`` is used.
    """
    normal_label, *other_labels = base_model.labels if base_model else [_NORMAL_LABEL]
    if os.path.isdir(mvtec_directory := os.path.join(directory, "train", _NORMAL_LABEL)):
        return {normal_label: list(find_images(mvtec_directory, job=job))}
    if os.path.isdir(directory) and not other_labels:
        find = functools.partial(find_images, directory, exclude=_HIDDEN_PATTERNS)
        probe = find(job=Job(on_problem=lambda _: None))
        is_flat = all(os.path.samefile(os.path.dirname(path), directory) for path in probe)
        if is_flat and (paths := list(find(job=job))):
            return {normal_label: paths}
    return find_classes(directory, job=job)


def evaluate(
    labelled: Dataset | Source,
    *,
    labels: AnnotationSource | None = None,
    label_field: str | None = None,
    folds: int = FOLD_COUNT,
    model: Model | FilePath | None = None,
    masks: FilePath | None = None,
    recall: float | None = None,
    cost_ratio: float | None = None,
    job: Job | None = None,
    **options: Any,
) -> Evaluation | InspectionEvaluation:
    """Cross-validate :func:`hexsym.train` with any of its ``options``, or test a trained ``model``.

    The tiles of one image or annotated region stay in one fold, unless their class has no other.
    For a scene with ``labels``, the result is a :class:`.MapAccuracy`. An anomaly detection
    ``model`` is tested by :func:`hexsym.evaluate_inspection`, with ``masks``, ``false_alarms``,
    ``recall`` and ``cost_ratio``.

    >>> from hexsym.images.samples import texture
    >>> images = {name: [texture(name, seed) for seed in range(5)] for name in ("brick", "wood")}
    >>> evaluate(images).accuracy
    1.0
    """
    from hexsym.classification.evaluation import cross_validate, evaluate_model

    job, model = job or Job(), None if model is None else resolve_model(model)
    is_detector = (
        model and labels is None and "inspection" in model.sections and not model.labels[1:]
    )
    rate = options.pop("false_alarms", None) if is_detector else None
    detector_options: dict[str, Any] = {"masks": masks, "recall": recall, "cost_ratio": cost_ratio}
    for name, value in detector_options.items():
        if value is not None and not is_detector:
            raise BadInputError(f"--{name.replace('_', '-')} requires an anomaly detection --model")
    training = TrainingOptions(**options)
    if model is None:
        return cross_validate(labelled, labels, label_field, training, folds, job)
    if training.false_alarms != DEFAULT_FALSE_POSITIVE_RATE:
        raise BadInputError("--false-alarms is for training or an anomaly detection --model")
    if (training, folds) != (TrainingOptions(), FOLD_COUNT):
        raise BadInputError("a saved model is tested as it is, without folds or training options")
    if not is_detector:
        return evaluate_model(labelled, labels, label_field, model, job)
    if not isinstance(labelled, str | os.PathLike):
        raise BadInputError(
            f"an anomaly detection model is tested on a directory, got {type(labelled).__name__}"
        )
    from hexsym.inspection.evaluation import evaluate_inspection

    return evaluate_inspection(labelled, model, **detector_options, false_alarms=rate, job=job)
