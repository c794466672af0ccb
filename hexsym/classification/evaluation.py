"""Evaluation of image classifiers, by cross-validation or on a test set."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hexsym.classification.dataset import Dataset, resolve_dataset
from hexsym.classification.examples import ExampleStore, Origin
from hexsym.classification.fitting import FOLD_COUNT
from hexsym.classification.inference import LabelPrediction, classify, to_label_predictions
from hexsym.classification.model import Model
from hexsym.classification.options import METHODS, TrainingOptions
from hexsym.classification.rules import RULES
from hexsym.classification.training import extract_training_examples, fit_rows
from hexsym.features.descriptor import Descriptor
from hexsym.features.extractor import Rows
from hexsym.images.source import Source
from hexsym.learning.accuracy import Evaluation, Mistake
from hexsym.learning.distances import iterate_row_chunks
from hexsym.learning.folds import NO_FOLD, Indices, assign_folds, list_folds, split_by_class
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.job import Job

if TYPE_CHECKING:
    from hexsym.segmentation.annotations import AnnotationSource
_Outcome = tuple[Origin, str, LabelPrediction]
"""An example's origin, its true label and its prediction."""


def cross_validate(
    dataset: Any,
    labels: AnnotationSource | None,
    label_field: str | None,
    options: TrainingOptions,
    fold_count: int,
    job: Job,
) -> Evaluation:
    """Cross-validate on a dataset of images or, with ``labels``, on an annotated scene."""
    if labels is None or not options.per_pixel:
        return compare_rules(
            dataset,
            options,
            [options.rule],
            labels=labels,
            label_field=label_field,
            folds=fold_count,
            job=job,
        )[0]
    from hexsym.classification.scenes import configure_features, open_scenes
    from hexsym.segmentation.dataset import open_pixel_dataset
    from hexsym.segmentation.validation import cross_validate_scene

    _validate_fold_count(fold_count)
    images = open_scenes(dataset, labels, label_field, options, job)
    sources = [image.source for image in images]
    with open_pixel_dataset(images, configure_features(sources, options, job), job) as pixels:
        rule, rate = options.rule, options.false_alarms
        return cross_validate_scene(sources, pixels, rule, rate, fold_count, job)


def compare_rules(
    labelled: Dataset | Source,
    recipe: TrainingOptions | None = None,
    rules: Sequence[str] = RULES,
    *,
    labels: AnnotationSource | None = None,
    label_field: str | None = None,
    folds: int = FOLD_COUNT,
    job: Job | None = None,
) -> list[Evaluation]:
    """Cross-validate several classifier types on the same folds, extracting the features once.

    ``recipe`` holds the other training options. The remaining arguments are as for
    :func:`hexsym.evaluate`.
    """
    options, job = recipe or TrainingOptions(), job or Job()
    _validate_fold_count(folds)
    configurations = [replace(options, rule=rule) for rule in rules]
    with ExampleStore() as store:
        descriptor = extract_training_examples(labelled, labels, label_field, options, store, job)
        fold_indices = assign_folds(store.classes, store.groups, min(folds, len(store)))
        split_by_blocks, untested = _report_small_classes(store, fold_indices, job)
        evaluations = []
        for options in configurations:
            outcomes = _predict_out_of_fold(descriptor, store, options, fold_indices, job)
            result = _summarise_outcomes(options.method, options.rule, store.labels, outcomes)
            evaluations.append(replace(result, split_by_blocks=split_by_blocks, untested=untested))
        return evaluations


def _validate_fold_count(fold_count: int) -> None:
    if fold_count < 2 or fold_count % 1:
        raise BadInputError(f"expected at least 2 folds, as a whole number, got {fold_count}")


def _report_small_classes(
    examples: ExampleStore, fold_indices: Indices, job: Job
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Warn about, and return, the classes with a single group and those with a single example."""
    if (fold_indices == NO_FOLD).all():
        raise BadInputError("no example can be held out: add images, or split them with --tile")
    single_group, untested, groups = [], [], examples.groups
    for label, members in zip(examples.labels, split_by_class(examples.classes), strict=True):
        if len(members) == 1:
            untested.append(label)
        elif not np.ptp(groups[members]):
            single_group.append(label)
    if single_group:
        job.note(
            "Split the classes with one image or region into disjoint blocks: "
            f"{', '.join(single_group)}. Expect lower accuracy on new images."
        )
    if untested:
        job.note(f"Did not test the classes with a single example: {', '.join(untested)}.")
    return tuple(single_group), tuple(untested)


@dataclass(frozen=True)
class _Subset:
    examples: ExampleStore
    indices: Indices

    def __getitem__(self, indices: Indices) -> Rows:
        return self.examples[self.indices[indices]]

    def read_augmented(self, indices: Indices) -> tuple[Rows, Indices]:
        return self.examples.read_augmented(self.indices[indices])


def _predict_out_of_fold(
    descriptor: Descriptor,
    examples: ExampleStore,
    options: TrainingOptions,
    fold_indices: Indices,
    job: Job,
) -> Iterator[_Outcome]:
    labels, classes, groups = examples.labels, examples.classes, examples.groups
    for fold in job.track(list_folds(fold_indices), f"Testing {options.rule}"):
        train, test = np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold)
        table = _Subset(examples, train)
        with job.budget():
            classifier, _ = fit_rows(descriptor, options, table, classes[train], groups[train])
        for chunk in iterate_row_chunks(len(test), descriptor.columns):
            predictions = to_label_predictions(labels, classifier.predict(examples[test[chunk]]))
            for index, prediction in zip(test[chunk], predictions, strict=True):
                yield examples.get_origin(index), labels[classes[index]], prediction


def evaluate_model(
    dataset: Any,
    annotations: AnnotationSource | None,
    label_field: str | None,
    model: Model,
    job: Job,
) -> Evaluation:
    """Test ``model`` on the whole images of ``dataset``, or on a scene with ``annotations``."""
    if annotations is not None:
        from hexsym.classification.maps import map_classes
        from hexsym.segmentation.annotations import open_annotated_images
        from hexsym.segmentation.evaluation import evaluate_map

        def write_map(source: Source, path: str) -> Any:
            return map_classes(source, model, out=path, job=job)

        with job.budget():
            zero_is_class = "0" in model.labels
            images = open_annotated_images(dataset, annotations, label_field, job, zero_is_class)
        return evaluate_map(images, model.labels, model.rule, model.sections, write_map, job)
    classes = {str(label): images for label, images in resolve_dataset(dataset, job).items()}
    if classes.keys().isdisjoint(model.labels):
        raise BadInputError(f"expected some of the model's classes: {', '.join(model.labels)}")
    if unseen := sorted(classes.keys() - set(model.labels)):
        job.note(f"Counted as errors, since the model has no such class: {', '.join(unseen)}.")
    outcomes = (
        (Origin(result.path), label, result)
        for label, images in classes.items()
        for result in classify(images, model, job=job)
    )
    labels = sorted([*model.labels, *unseen])
    evaluation = _summarise_outcomes(model.descriptor.method, model.rule, labels, outcomes)
    return replace(evaluation, untested=tuple(sorted(set(model.labels) - classes.keys())))


def _summarise_outcomes(
    method: str, rule: str, labels: Sequence[str], outcomes: Iterable[_Outcome]
) -> Evaluation:
    class_indices = {label: index for index, label in enumerate(labels)}
    confusion = np.zeros((len(labels), len(labels)), np.intp)
    totals = np.zeros(3)
    mistakes = []
    for origin, truth, prediction in outcomes:
        confusion[class_indices[truth], class_indices[prediction.label]] += 1
        totals += prediction.unknown, truth in prediction.candidates, len(prediction.candidates)
        if prediction.label != truth:
            mistakes.append(Mistake(*origin, truth, prediction.label, prediction.belief))
    if not confusion.any():
        raise BadInputError("none of the images can be used")
    mistakes.sort(key=lambda mistake: -mistake.belief)
    flagged, coverage, candidates = (totals / confusion.sum()).tolist()
    name = method if method in METHODS and METHODS[method].as_published else rule
    return Evaluation(
        name, tuple(labels), confusion, flagged, coverage, candidates, tuple(mistakes)
    )
