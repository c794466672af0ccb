"""``hexsym evaluate``: evaluates classification, segmentation, anomaly detection or retrieval."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from hexsym.classification.options import DEFAULT_FALSE_POSITIVE_RATE
from hexsym.classification.rules import RULES
from hexsym.cli import options
from hexsym.cli.console import Console, format_count
from hexsym.cli.evaluate_inspection import add_threshold_options, output_inspection_evaluation
from hexsym.cli.map import build_scene_source
from hexsym.cli.train import add_training_options, get_training_options
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import check_not_input

if TYPE_CHECKING:
    from hexsym.learning.accuracy import Evaluation
    from hexsym.segmentation.evaluation import MapAccuracy

EXAMPLE = """
hexsym evaluate examples/ --html classes.html
hexsym evaluate unseen/ --model surfaces.h5
hexsym evaluate test/ --model parts.h5 --recall 0.99 --save-threshold
hexsym evaluate --index photos.index --html search.html
"""

_SAVED_MODEL_OPTIONS = {"model", "masks", "labels", "label_field", "false_alarms", "as_is"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a directory of class directories, or a scene; with --index, the queries",
    )
    options.add_index(parser, required=False)
    options.add_json(parser)
    options.add_html(parser)
    options.add_job(parser)
    _add_model_options(parser)
    add_threshold_options(parser)
    _add_retrieval_options(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model evaluation")
    options.add_count(group, "--folds", "cross-validation folds (default: 5)", default=5)
    group.add_argument("--compare", action="store_true", help="evaluate every --rule")
    group.add_argument("--model", metavar="FILE", help="test this model; do not cross-validate")
    group.add_argument("--masks", metavar="DIR", help="defect masks, for an anomaly detector")
    options.add_as_is(group)
    add_training_options(parser)


def _add_retrieval_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "retrieval evaluation",
        "An image is relevant to a query if their directories have the same name. The queries\n"
        "are the PATHs, or else indexed images. --method paper ranks by region matching.",
    )
    options.add_count(group, "-k", "rank cutoff for precision and recall (default: 20)", default=20)
    options.add_count(group, "--sample", "maximum indexed queries (default: 1000)", default=1000)
    group.add_argument("--curve", metavar="FILE", help="plot the precision-recall curve")


def run(args: argparse.Namespace, console: Console) -> None:
    if args.model is None:
        options.reject_options(add_threshold_options, args, "needs an anomaly detection --model")
    elif args.save_threshold and args.recall is None and args.cost_ratio is None:
        raise BadInputError("--save-threshold needs --recall or --cost-ratio")
    if args.index is not None:
        options.reject_options(
            _add_model_options, args, "is for a classifier, not --index", {"method"}
        )
        _evaluate_retrieval(args, console)
        return
    options.reject_options(_add_retrieval_options, args, "needs --index")
    if args.model is not None:
        reason = "is for training, and cannot be combined with --model"
        options.reject_options(_add_model_options, args, reason, _SAVED_MODEL_OPTIONS)
        # Only an explicit --false-alarms overrides the model's rate.
        if args.false_alarms is DEFAULT_FALSE_POSITIVE_RATE:
            args.false_alarms = None
    _evaluate_model(args, console)


def _evaluate_model(args: argparse.Namespace, console: Console) -> None:
    from hexsym.api import evaluate
    from hexsym.classification.evaluation import compare_rules
    from hexsym.classification.model import Model
    from hexsym.learning.accuracy import Evaluation
    from hexsym.segmentation.evaluation import MapAccuracy

    if not args.paths or (args.paths[1:] and not args.labels):
        raise BadInputError("expected one directory of classes, a scene with --labels, or --index")
    source = build_scene_source(args.paths)
    settings = {"labels": args.labels, "label_field": args.label_field, "job": console.job}
    evaluations: list[Any]
    if args.model is not None:
        rate = {} if args.false_alarms is None else {"false_alarms": args.false_alarms}
        settings |= {"recall": args.recall, "cost_ratio": args.cost_ratio}
        model = Model.load(args.model).drop_scene_format() if args.as_is else args.model
        evaluations = [evaluate(source, model=model, masks=args.masks, **rate, **settings)]
    elif args.compare and not args.masks:
        training = get_training_options(args)
        rules = [training.rule, *(rule for rule in RULES if rule != training.rule)]
        evaluations = compare_rules(source, training, rules, folds=args.folds, **settings)
    else:
        settings |= vars(get_training_options(args))
        evaluations = [evaluate(source, folds=args.folds, masks=args.masks, **settings)]
    if not isinstance(evaluations[0], Evaluation):
        output_inspection_evaluation(evaluations[0], args, console)
    elif isinstance(evaluations[0], MapAccuracy):
        _print_segmentation(evaluations[0], args, console)
    else:
        _print_classification(evaluations, args, console)


def _print_classification(
    evaluations: list[Evaluation], args: argparse.Namespace, console: Console
) -> None:
    primary, *baselines = evaluations
    if args.html:
        from hexsym.display import report_evaluation

        report_evaluation(primary, args.html, rivals=baselines, job=console.job)
    if args.json:
        for evaluation in evaluations:
            console.print_json(evaluation.to_dict())
        return
    rows = [
        (label, *("-" if value is None else value for value in metrics.values()))
        for label, metrics in primary.per_class.items()
    ]
    console.print_table(rows, ("class", "examples", "precision", "recall", "F1"))
    _print_confusion_matrix(primary, console)
    noun = "image" if args.model else "held-out example"
    console.print_line(f"Of {format_count(int(primary.confusion.sum()), noun)}:")
    console.print_table(
        [(e.rule, e.accuracy, e.among_candidates, e.candidates, e.flagged) for e in evaluations],
        ("rule", "accuracy", "among candidates", "candidates", "unknown"),
    )


def _print_segmentation(result: MapAccuracy, args: argparse.Namespace, console: Console) -> None:
    from hexsym.learning.accuracy import format_percentage
    from hexsym.segmentation.evaluation import clip_score

    if result.without_data:
        console.job.note(f"Annotated no-data pixels skipped: {result.without_data:,}.")
    if args.html:
        from hexsym.display.reports.segmentation import report_map_accuracy

        report_map_accuracy(result, build_scene_source(args.paths), args.html, job=console.job)
    if args.json:
        console.print_json(result.to_dict())
        return
    header, rows = result.format_class_table()
    console.print_table(rows, header)
    _print_confusion_matrix(result, console)
    total = format_count(int(result.confusion.sum()), "pixel" if args.model else "held-out pixel")
    console.print_line(
        f"Of {total}: overall accuracy {clip_score(result.accuracy):.3f}, "
        f"kappa {clip_score(result.kappa):.3f}, mean IoU {clip_score(result.mean_iou):.3f}, "
        f"{format_percentage(result.flagged)} unknown"
    )


def _print_confusion_matrix(evaluation: Evaluation, console: Console) -> None:
    console.print_line()
    console.print_line("Confusion matrix (rows: true class; columns: predicted class):")
    rows = zip(evaluation.labels, evaluation.confusion.tolist(), strict=True)
    console.print_table(
        [(number, label, *counts) for number, (label, counts) in enumerate(rows, 1)],
        ("", "class", *map(str, range(1, len(evaluation.labels) + 1))),
    )
    console.print_line()


def _evaluate_retrieval(args: argparse.Namespace, console: Console) -> None:
    from hexsym.retrieval.search.evaluation import evaluate_index
    from hexsym.retrieval.search.rankers import Ranking

    if args.curve:
        from hexsym.display.drawing import save_picture, validate_picture_path
        from hexsym.display.plots import draw_precision_recall

        _validate_curve_path(args)
        validate_picture_path(args.curve)
    queries = console.expand_paths(args.paths) if args.paths else None
    ranking = Ranking(method="paper" if args.method == "paper" else "default")
    settings = {"root": args.root, "job": console.job}
    evaluation = evaluate_index(
        args.index, queries, k=args.k, sample=args.sample, ranking=ranking, **settings
    )
    if args.curve:
        save_picture(draw_precision_recall(evaluation.categories, evaluation.overall), args.curve)
    if args.html:
        from hexsym.display import report_search_evaluation

        report_search_evaluation(evaluation, args.html, index=args.index, **settings)
    if args.json:
        console.print_json(evaluation.to_dict())
    else:
        console.print_table(evaluation.rows(), evaluation.header)


def _validate_curve_path(args: argparse.Namespace) -> None:
    """Raise if ``--curve`` would overwrite a query or an indexed image."""
    from hexsym.images.discovery import find_images
    from hexsym.retrieval.index.view import open_view

    if os.path.exists(args.curve):
        # Bad paths are reported later, when the queries are read.
        check_not_input(args.curve, find_images(args.paths, job=Job(on_problem=lambda _: None)))
        with open_view(args.index, args.root) as view:
            if view.find(args.curve) is not None:
                raise BadFileError(args.curve, "is an indexed image; choose another name")
