import io
import itertools

import numpy as np
import pytest
from PIL import Image

from hexsym.classification import Model, TrainingOptions, classify, compare_rules, evaluate, train
from hexsym.classification.model import FORMAT_VERSION
from hexsym.classification.rules import RULES
from hexsym.images.box import Box
from hexsym.images.samples import texture
from hexsym.learning import hdf5
from hexsym.learning.ifkcn import IFKCNClassifier
from hexsym.runtime.errors import BadFileError, BadInputError, DamagedError
from hexsym.runtime.job import Job
from hexsym.texture.intervals import interval_vector

NAMES = ["brick", "grass", "wood"]
TRAIN_IMAGES = {name: [texture(name, seed, 32) for seed in range(12)] for name in NAMES}
TEST_IMAGES = [texture(name, seed, 32) for name in NAMES for seed in range(50, 54)]
TEST_LABELS = np.repeat(NAMES, 4).tolist()


def make_quiet_job():
    return Job(on_note=lambda _: None)


def predict_labels(images, model):
    return [result.label for result in classify(images, model)]


@pytest.fixture(scope="module")
def model():
    return train(TRAIN_IMAGES, job=make_quiet_job())


@pytest.mark.parametrize("gain", [0.5, 1, 1.3])
def test_labels_are_invariant_to_illumination_gain(model, gain):
    scaled = [
        (image * gain).round().clip(0, 255).astype(np.uint8)
        for image in map(np.float32, TEST_IMAGES)
    ]
    assert predict_labels(scaled, model) == TEST_LABELS


@pytest.mark.parametrize(
    ("dtype", "black", "step"), [("float32", 0.001, 1e-4), ("uint16", 20_000, 12)]
)
def test_low_gain_is_not_clipped_at_the_training_minimum(dtype, black, step):
    def rescale_image(image, gain=1.0):
        return ((black + step * image.astype(float)) * gain).astype(dtype)

    model = train(
        {name: list(map(rescale_image, TRAIN_IMAGES[name])) for name in NAMES}, job=make_quiet_job()
    )
    reference, dim = (
        list(classify([rescale_image(x, gain) for x in TEST_IMAGES], model)) for gain in (1, 0.7)
    )
    assert [result.label for result in dim] == TEST_LABELS
    np.testing.assert_allclose([r.novelty for r in dim], [r.novelty for r in reference], atol=0.1)


def test_float32_and_float64_share_the_value_range():
    dataset = {name: [np.float32(280 + x / 20) for x in TRAIN_IMAGES[name]] for name in NAMES}
    model, kelvins = train(dataset, job=make_quiet_job()), 280 + TEST_IMAGES[0] / 20
    single, double = classify([np.float32(kelvins), kelvins], model)
    assert double.novelty == pytest.approx(single.novelty, abs=0.01)


def test_predict_rejects_invalid_tiles(model):
    for tiles in (TEST_IMAGES[0], np.uint16(TEST_IMAGES) * 257):
        with pytest.raises(BadInputError, match="expected"):
            model.predict(tiles)
    float_model = train({"wood": np.float32(TRAIN_IMAGES["wood"])}, job=make_quiet_job())
    with pytest.raises(BadInputError, match="NaN"):
        float_model.predict(np.full((1, 32, 32, 3), np.nan))


@pytest.mark.parametrize("images", [None, [TEST_IMAGES[0], None]])
def test_none_image_is_rejected(model, images):
    with pytest.raises(BadInputError, match="got NoneType"):
        predict_labels(images, model)


def test_options_accept_numpy_scalars(tmp_path):
    options = {
        "tile": np.int64(32),
        "false_alarms": np.float32(0.5),
        "rotation_invariant": np.True_,
    }
    train(TRAIN_IMAGES, **options).save(tmp_path / "model.h5")
    assert Model.load(tmp_path / "model.h5").summary()["tile"] == [32, 32]


def test_classify_accepts_other_sizes_and_stacks(model):
    images = [texture("wood", 60, size) for size in ((24, 28), (33, 70), 96)]
    assert predict_labels(images, model) == ["wood"] * 3
    assert predict_labels(np.stack(TEST_IMAGES), model) == TEST_LABELS
    assert model.predict(np.stack(TEST_IMAGES)).classes.tolist() == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("names", [NAMES, NAMES[1:2]])
def test_blank_and_noise_images_are_unknown_with_few_examples(names, count):
    model = train({name: TRAIN_IMAGES[name][:count] for name in names}, job=make_quiet_job())
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    frames = [noise, noise[..., 0], noise // 64, *(noise * 0 + level for level in (0, 128, 255))]
    assert all(result.unknown and result.belief < 0.1 for result in classify(frames, model))
    is_correct = [
        label == truth
        for label, truth in zip(predict_labels(TEST_IMAGES, model), TEST_LABELS, strict=True)
    ]
    assert sum(is_correct) >= 4 * len(names) - 1


@pytest.mark.parametrize("variant", ["default", "paper", "eknn", "dithered"])
def test_jpeg_noise_is_unknown_for_high_variance_classes(variant):
    rng, images = np.random.default_rng(0), [*itertools.chain(*TRAIN_IMAGES.values())]
    if variant == "dithered":
        images = [np.asarray(Image.fromarray(item).convert("1").convert("L")) for item in images]
    options = {"paper": {"method": "paper"}, "eknn": {"rule": "eknn"}}.get(variant, {})
    model = train({"a": images[::2], "b": images[1::2]}, job=make_quiet_job(), **options)
    frames = [rng.integers(0, high, (32, 32), np.uint8) for high in (256, 20, 12)]
    for frame, quality in itertools.product(frames[1:], (60, 75, 90)):
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=quality)
        frames.append(file.getvalue())
    frames.append(rng.integers(0, 2, (32, 32), np.uint8) * 255)
    assert all(result.unknown for result in classify(frames, model))
    assert sum(result.unknown for result in classify(images, model)) <= 1


def test_fit_over_the_memory_budget_is_rejected():
    images = np.random.default_rng(0).integers(0, 256, (2000, 1, 8, 8), np.uint8)
    with pytest.raises(BadFileError, match=r"2,000 classes .* pass --memory"):
        train(dict(enumerate(images)), job=Job(memory=96 << 20, workers=1))


def test_noise_and_blanks_can_be_classes():
    noise = np.random.default_rng(0).integers(0, 256, (24, 16, 16), np.uint8)
    blanks = [np.full((16, 16), level, np.uint8) for level in range(100, 112)]
    model = train({"blank": blanks, "noise": noise[:12]}, job=make_quiet_job())
    results = list(classify([blanks[5], *noise[12:]], model))
    assert [result.label for result in results] == ["blank"] + ["noise"] * 12
    assert sum(result.unknown for result in results) <= 1


def test_too_few_examples_for_the_rate_gives_a_warning():
    warnings = []
    for rate in (0.1, 0.001):
        train(
            {"a": TRAIN_IMAGES["wood"][:6], "b": TRAIN_IMAGES["brick"][:6]},
            false_alarms=rate,
            job=Job(on_note=warnings.append),
        )
    assert len(warnings) == 1
    assert "takes 999, and 12 could be held out" in warnings[0]


def test_mislabelled_image_is_reported():
    model = train(TRAIN_IMAGES | {"brick": [*TRAIN_IMAGES["brick"], TEST_IMAGES[-1]]})
    assert [(s.path, s.label, s.looks_like) for s in model.suspects] == [
        ("brick[12]", "brick", "wood")
    ]


@pytest.mark.filterwarnings("ignore:.*not inspect")
def test_small_defect_is_detected_in_its_tile():
    model = train({"good": [texture("weave", 0, (170, 260))]}, tile=32)
    assert model.counts == (40,)
    frame = texture("weave", 0, (170, 260))[10:138, 20:212].copy()
    frame[70:72, 98:126] = 0
    [result] = classify(frame, model, tiles=True)
    assert (result.tiles.box, result.tiles.counts) == (Box(96, 64, 32, 32), {"good": 24})
    assert result.tiles.most_novel.unknown
    assert not next(classify(frame, model)).unknown
    assert (result.unknown, result.novelty) == (True, result.tiles.most_novel.novelty)
    assert result.belief <= result.tiles.most_novel.belief + 1e-9 < 0.5
    [cropped] = classify(frame, model, tiles=True, box=(96, 64, 64, 32))
    assert (cropped.tiles.box, cropped.tiles.counts) == (Box(96, 64, 32, 32), {"good": 2})


def test_tile_of_another_class_becomes_a_candidate(model):
    [result] = classify(
        np.hstack([*TEST_IMAGES[:4], *TEST_IMAGES[:4], TEST_IMAGES[-1]]), model, tiles=True
    )
    assert result.candidates == ("brick", "wood")
    assert result.belief < 0.1


def test_evaluate_uses_a_saved_model_without_training(model):
    warnings = []
    test_set = {"brick": [*TEST_IMAGES[:4], TEST_IMAGES[4]], "moss": TEST_IMAGES[8:10]}
    evaluation = evaluate(test_set, model=model, job=Job(on_note=warnings.append))
    assert evaluation.labels == ("brick", "grass", "moss", "wood")
    assert evaluation.confusion.tolist() == [[4, 1, 0, 0], [0] * 4, [0, 0, 0, 2], [0] * 4]
    assert (len(evaluation.mistakes), evaluation.untested) == (3, ("grass", "wood"))
    assert warnings[0].endswith("no such class: moss.")
    with pytest.raises(BadInputError, match="as it is"):
        evaluate(test_set, model=model, tile=16)
    with pytest.raises(BadInputError, match="brick, grass, wood"):
        evaluate({"moss": TEST_IMAGES}, model=model)


def test_iterator_is_consumed_lazily_and_may_reuse_its_buffer(model):
    reads = []

    def stream_frames(images):
        buffer = np.empty_like(TEST_IMAGES[0])
        for image in images:
            buffer[:] = image
            reads.append(1)
            yield buffer

    results = classify(stream_frames(itertools.cycle(TEST_IMAGES)), model)
    assert [result.label for result in itertools.islice(results, 12)] == TEST_LABELS
    assert len(reads) == 12
    streamed = train({name: stream_frames(images) for name, images in TRAIN_IMAGES.items()})
    assert list(classify(TEST_IMAGES, streamed)) == list(classify(TEST_IMAGES, model))


def test_all_bands_are_used_and_a_wrong_band_count_is_rejected():
    def make_scene(name, seed):
        other_bands = np.dstack([texture("gravel", seed, 32)] * 2)[..., :4].astype(np.uint16) * 50
        return np.dstack([other_bands, texture(name, seed, 32)[..., 1]])

    dataset = {name: [make_scene(name, seed) for seed in range(6)] for name in ("brick", "wood")}
    model = train(dataset, job=make_quiet_job())
    assert predict_labels([make_scene("brick", 9), make_scene("wood", 9)], model) == [
        "brick",
        "wood",
    ]
    assert evaluate(dataset, bands=[1, 2], folds=2).accuracy <= 0.5
    with pytest.raises(BadFileError, match="has 3 bands, but the model is for 5 bands"):
        predict_labels(TEST_IMAGES, model)


@pytest.mark.parametrize("options", [{"method": "paper"}, *({"rule": rule} for rule in RULES)])
def test_saved_model_gives_the_same_predictions(options, tmp_path):
    model = train(
        {name: images[:4] for name, images in TRAIN_IMAGES.items()}, job=make_quiet_job(), **options
    )
    model.save(tmp_path / "model.h5")
    assert list(classify(TEST_IMAGES, tmp_path / "model.h5")) == list(classify(TEST_IMAGES, model))
    assert Model.load(tmp_path / "model.h5").summary() == model.summary()
    if "rule" in options:
        assert np.equal(predict_labels(TEST_IMAGES, model), TEST_LABELS).mean() > 0.9


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda tree: tree["descriptor"]["extractors"]["0"].update(version=0),
            BadFileError,
            "version 0",
        ),
        (lambda tree: tree["labels"].pop(), DamagedError, "damaged"),
        (lambda tree: tree["scorer"].pop("ridge"), DamagedError, "damaged"),
    ],
)
def test_inconsistent_model_file_is_rejected(model, tmp_path, change, error, message):
    model.save(path := tmp_path / "model.h5")
    change(tree := hdf5.load(path, "model", FORMAT_VERSION))
    hdf5.save(path, "model", FORMAT_VERSION, tree)
    with pytest.raises(error, match=message):
        Model.load(path)


def test_paper_method_matches_ifkcn_classifier():
    dataset = {name: np.stack(images)[..., 1] for name, images in TRAIN_IMAGES.items()}
    unseen = np.stack(TEST_IMAGES)[..., 1]
    paper = IFKCNClassifier(m0=2, init="random").fit(
        interval_vector(np.concatenate(list(dataset.values()))), np.repeat(NAMES, 12)
    )
    results = list(classify(list(unseen), train(dataset, method="paper"), nearest=1))
    assert [result.label for result in results] == paper.predict(interval_vector(unseen)).tolist()
    for result, indices in zip(results, paper.neighbours(interval_vector(unseen)), strict=True):
        expected = [f"{NAMES[index // 12]}[{index % 12}]" for index in indices]
        assert [member.path for member in result.nearest[0].members] == expected


def test_evaluation_keeps_the_tiles_of_an_image_in_one_fold():
    # Both classes have the same textures, so only leakage between folds could separate them.
    textures = {"a": ("brick", "wood"), "b": ("wood", "brick")}
    dataset = {label: [texture(name, 0) for name in names] for label, names in textures.items()}
    dataset["b"].reverse()
    evaluation = evaluate(dataset, tile=32, job=make_quiet_job())
    assert evaluation.accuracy <= 0.5
    assert evaluation.split_by_blocks == ()
    assert len(evaluation.mistakes) == 16 - evaluation.confusion.trace()


def test_evaluation_reports_split_and_untested_classes():
    dataset = {
        "brick": [texture("brick", 0, 96)],
        "grass": TRAIN_IMAGES["grass"],
        "wood": TRAIN_IMAGES["wood"][:1],
    }
    warnings = []
    first, second = compare_rules(
        dataset, TrainingOptions(tile=32), RULES[::3], job=Job(on_note=warnings.append)
    )
    assert (first.split_by_blocks, first.untested, len(warnings)) == (("brick",), ("wood",), 2)
    assert first.confusion.tolist() == [[9, 0, 0], [0, 12, 0], [0, 0, 0]]
    assert first.per_class["wood"] == {"examples": 0, "precision": None, "recall": None, "f1": None}
    assert second.rule == "eknn"


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ({}, {}),
        ({"one": TEST_IMAGES[0][..., 0]}, {}),
        (TRAIN_IMAGES, {"tile": 4}),
        (TRAIN_IMAGES, {"rule": "svm"}),
        (TRAIN_IMAGES, {"false_alarms": 0}),
        (TRAIN_IMAGES, {"method": "paper", "rule": "eknn"}),
        (TRAIN_IMAGES, {"label_field": "class"}),
    ],
)
def test_invalid_arguments_are_rejected(dataset, options):
    with pytest.raises(BadInputError):
        train(dataset, **options)
