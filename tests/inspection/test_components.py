"""Components of anomaly detection, compared with slow reference implementations."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from hexsym import BadFileError, Job
from hexsym.features.descriptor import Descriptor
from hexsym.features.filter_energies import FilterEnergies, estimate_brightness
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.filters import smooth_binomial
from hexsym.images.raster import open_raster
from hexsym.images.resizing import average_blocks, resize_grid
from hexsym.inspection.anomaly_map import diffuse_scores, segment_defects
from hexsym.inspection.discriminator import NORMAL_CELL, REFERENCE_CELL, CellTable
from hexsym.inspection.evaluation import compute_auroc, compute_roc_curve
from hexsym.inspection.hypercolumns import QUANTISATION_STEP, Hypercolumns
from hexsym.inspection.masks import MaskDirectory, read_mask
from hexsym.inspection.memory_bank import MemoryBank
from hexsym.inspection.model import Inspector
from hexsym.inspection.synthetic import add_anomalies
from hexsym.inspection.tiling import TileReader
from hexsym.learning.mlp import BATCH_SIZE, FOLD_COUNT, NO_FOLD, MLPEnsemble

SHAPES = st.tuples(st.integers(1, 12), st.integers(1, 12))
SCORES = arrays(np.float32, SHAPES, elements=st.sampled_from([-0.5, 0, 0.75, 1, 1.125, 1.375]))


def create_random_array(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_finest_energies_are_mean_squared_differences():
    image = create_random_array(200, 184)
    logs = np.pad(np.log(image + 0.15 * estimate_brightness(image)), 1, "reflect")
    expected = []
    for step in (0, 1), (1, 0), (1, 1), (1, -1):
        before, after = (np.roll(logs, np.multiply(step, sign), (0, 1)) for sign in (1, -1))
        curvature = before + after - 2 * logs
        for response in after - before, curvature.clip(0), curvature.clip(None, 0):
            expected.append(np.square(response[1:-1, 1:-1]).reshape(25, 8, 23, 8).mean((1, 3)))
    actual = FilterEnergies().compute_grids(image[..., None])["cells8"][..., :12]
    assert np.allclose(actual, np.log(smooth_binomial(np.dstack(expected)) + 1e-5), atol=1e-4)


@given(st.integers(8, 70), st.integers(8, 70), st.sampled_from([1, 3]), st.floats(0.1, 1))
def test_energies_are_invariant_to_gain(height, width, bands, gain):
    image = create_random_array(height, width, bands)
    maps = [FilterEnergies().compute_grids(image * value).values() for value in (1, gain)]
    assert all(np.allclose(*pair, atol=2e-3) for pair in zip(*maps, strict=True))


def test_energies_work_as_descriptor_extractor():
    descriptor = Descriptor((16, 16), added=(FilterEnergies(),))
    rows = descriptor.rows((create_random_array(2, 16, 16) * 255).astype(np.uint8))
    assert rows.shape[1] - Descriptor((16, 16)).columns == 39 + 51 + 63 + 63


@given(SHAPES)
def test_grid_projection_matches_sampled_hypercolumns(shape):
    coarse = [(length + 1) // 2 for length in shape]
    cells = Hypercolumns(
        {
            "cells8": create_random_array(*shape, 3) * 9,
            "cells32": create_random_array(*coarse, 2) * 9,
        }
    )
    rows = cells.sample_rows(np.arange(np.prod(shape))) * QUANTISATION_STEP
    projected = cells.project(np.eye(rows.shape[1], dtype=np.float32))
    assert np.abs(projected.reshape(rows.shape) - rows).max() <= QUANTISATION_STEP / 2 + 1e-4


@pytest.mark.parametrize("shape", [(4, 5), (90, 70)])
def test_ensemble_averages_member_log_odds(shape):
    cells, rng = Hypercolumns({"cells32": create_random_array(*shape, 3)}), np.random.default_rng(0)
    rows = cells.project(np.eye(16, dtype=np.float32))
    ensemble = MLPEnsemble.initialise(16, rng)
    ensemble = replace(
        ensemble,
        biases=create_random_array(*ensemble.biases.shape) - 0.5,
        offset=create_random_array(10),
    )
    members = zip(ensemble.hidden.swapaxes(0, 1), *list(vars(ensemble).values())[1:], strict=True)
    expected = [np.maximum(rows @ w + b, 0) @ output + offset for w, b, output, offset in members]
    assert np.allclose(
        ensemble.predict_grid(cells.project, cells.shape), np.mean(expected, 0), atol=1e-5
    )


@pytest.mark.parametrize("fold", range(FOLD_COUNT))
def test_held_out_members_are_independent_of_their_fold(fold):
    rows, folds = (
        (create_random_array(64, 4) * 50).astype(np.int8),
        np.arange(64, dtype=np.int8) % FOLD_COUNT,
    )

    def train_ensemble(anomalous):
        rng = np.random.default_rng(0)
        batches = rng.integers(64, size=(4, BATCH_SIZE))
        return MLPEnsemble.initialise(4, rng).train_batches(rows, anomalous, folds, batches, rng)

    original, relabelled = (
        train_ensemble(rows[:, 0] > 25),
        train_ensemble((rows[:, 0] > 25) ^ (folds == fold)),
    )
    assert len(original.exclude_fold(fold).offset) == FOLD_COUNT - 1
    assert (
        original.exclude_fold(fold).predict_rows(rows)
        == relabelled.exclude_fold(fold).predict_rows(rows)
    ).all()
    assert (original.predict_rows(rows) != relabelled.predict_rows(rows)).all()


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 2, 4), (2, 4), (2, 4), 2]]
    rows, anomalous, training_mask = (
        rng.normal(size=(9, 3)),
        rng.random(9) < 0.5,
        rng.random((9, 2)) < 0.7,
    )

    def compute_loss():
        activations = np.maximum(np.tensordot(rows, arrays[0], 1) + arrays[1], 0)
        odds = (activations * arrays[2]).sum(axis=2) + arrays[3]
        return np.sum(training_mask * (np.logaddexp(0, odds) - anomalous[:, None] * odds)) / len(
            rows
        )

    gradients = MLPEnsemble(*arrays).compute_gradients(rows, anomalous, training_mask)
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            before = compute_loss()
            array[index] += 1e-7
            assert (compute_loss() - before) / 1e-7 == pytest.approx(gradient[index], abs=1e-4)


def test_distances_use_nearest_prototype_of_other_folds():
    cells = create_random_array(300, 5)
    bank = MemoryBank.fit_whitening([cells])
    points = bank.whiten(cells)
    bank = bank.fit_prototypes(points[:150], 7, 0).fit_prototypes(points[150:], 4, 1)
    bank = bank.estimate_radii({0: points[:150], 1: points[150:]})
    distances = np.square(points[:, None] - bank.prototypes[7:]).mean(axis=2) ** 0.5
    expected = distances.min(axis=1) / bank.radii[7:][distances.argmin(axis=1)]
    assert np.allclose(bank.exclude_fold(0).compute_distances(points), expected, atol=1e-3)
    assert 0.8 < expected[:150].mean() < 1


@given(SCORES)
def test_segmentation_matches_hysteresis_thresholding(scores):
    expected = scores > 1
    for _ in range(scores.size):
        expected = (smooth_binomial(expected.astype(np.float32)) > 0) & (scores > 0.7)
    defects, labels = segment_defects(scores, 1, *scores.shape[::-1])
    assert ((labels > 0) == expected).all()
    assert bool(defects) == (scores.max() > 1)
    for label, defect in enumerate(defects, 1):
        inside = labels[defect.box.slices] == label
        assert inside.any(axis=0).all() and inside.any(axis=1).all()
        assert defect.score in scores[defect.box.slices]


def test_strong_defect_is_segmented_at_half_its_peak():
    defects, _ = segment_defects(np.array([[2, 3, 9, 6, 2, 0, 1.2]], np.float32), 1, 7, 1)
    assert [(defect.box.x, defect.box.width) for defect in defects] == [(2, 2), (6, 1)]


@given(SCORES)
def test_diffusion_preserves_predictions(scores):
    diffused = diffuse_scores(scores, create_random_array(*scores.shape), 1.5)
    assert (diffused >= scores).all() and diffused.max() == scores.max()
    assert ((diffused > 1) == (scores > 1)).all()


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=9)] * 2)
def test_auroc_is_fraction_of_concordant_pairs(normal, anomalous):
    curve = compute_roc_curve(
        np.array([np.bincount(scores, minlength=6) for scores in (normal, anomalous)])
    )
    pairs = [(f > g) + (f == g) / 2 for g, f in itertools.product(normal, anomalous)]
    assert compute_auroc(curve) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize("tail", ["light", "medium", "heavy"])
@pytest.mark.parametrize(("frames", "rate"), [(400, 0.06), (80, 0.03), (99, 0.002), (9, 0.03)])
def test_threshold_achieves_rate_and_extrapolates_conservatively(frames, rate, tail):
    rng, shape = np.random.default_rng(0), (400, frames)
    draws = rng.gumbel(1, 0.1, shape), rng.lognormal(-1, 0.6, shape), rng.pareto(2, shape)
    scores = np.sort(draws[["light", "medium", "heavy"].index(tail)])
    thresholds = [Inspector(None, None, None, row).compute_threshold(rate) for row in scores]
    actual_rate = 1 - np.searchsorted(np.sort(scores, None), thresholds).mean() / scores.size
    is_supported = rate * frames > 1
    assert actual_rate < (2 if tail == "heavy" and not is_supported else 1.15) * rate
    if is_supported:
        assert actual_rate > (0.9 if frames > 100 else 0.5 if tail == "light" else 0.75) * rate


@given(arrays(np.float32, st.integers(3, 90), elements=st.floats(-1, 50, width=32)))
def test_threshold_is_monotonic_in_rate(scores):
    inspector = Inspector(None, None, None, np.sort(scores))
    thresholds = np.array(
        [inspector.compute_threshold(rate) for rate in np.geomspace(1e-9, 0.999, 40)]
    )
    assert (np.diff(thresholds) <= 1e-4 * thresholds[1:]).all() and thresholds[-1] > 0


@pytest.mark.parametrize(
    ("shape", "reduction"), [((2500, 70), 1), ((50, 9001), 2), ((1100, 1203), 1)]
)
def test_pasted_tiles_reconstruct_cell_grid(shape, reduction):
    pixels = (create_random_array(*shape) * 255).astype(np.uint8)
    reader = TileReader(PixelFormat(), None, reduction)
    with open_raster(pixels) as raster:
        image_map, tiles = (
            np.full(reader.get_grid_shape(raster), np.nan),
            list(reader.read_tiles(raster)),
        )
    for tile in tiles:
        tile.paste_values(average_blocks(tile.image[..., 0], 8), image_map)
    expected = average_blocks(average_blocks(pixels / 255, reduction), 8)
    assert len(tiles) > 1 and np.allclose(image_map, expected, atol=1e-5)


@given(SHAPES, st.sampled_from([1, 3]), st.integers(0, 99))
def test_synthetic_anomalies_match_their_labels(shape, bands, seed):
    image = np.full((8 * shape[0], 8 * shape[1], bands), 0.5, np.float32)
    anomalous, labels = add_anomalies(image, np.random.default_rng(seed))
    change = average_blocks(np.abs(anomalous - 0.5).max(axis=2), 8)
    assert (image == 0.5).all() and 0 <= anomalous.min() <= anomalous.max() <= 1
    assert (change[labels > 0] > 0).all() and (change[labels == 0] < 0.05).all()


@given(SHAPES, SHAPES)
def test_resampling_preserves_constant(old, new):
    assert np.allclose(resize_grid(np.full((*old, 2), 3, np.float32), new), np.full((*new, 2), 3))


@pytest.mark.parametrize("values", [(1, 1), (1, 12), (128, 255)])
@pytest.mark.parametrize("has_palette", [False, True])
def test_mask_foreground_is_any_non_black_value(values, has_palette, tmp_path):
    pixels = np.zeros((16, 64), np.uint8)
    pixels[:8, :8], pixels[8:, 8:12] = values
    mask = Image.fromarray(pixels)
    if has_palette:
        mask.putpalette([0, 0, 0, 128, 0, 0] + [0, 255, 0] * 254)
    mask.save(tmp_path / "mask.png")
    with open_raster(pixels) as image:
        coverage = read_mask(tmp_path / "mask.png", image, 8)
        assert coverage.tolist() == [[1] + [0] * 7, [0, 0.5] + [0] * 6]
        with pytest.raises(BadFileError, match="black"):
            read_mask(np.where(pixels, 0, 255).astype(np.uint8), image, 8)


def test_mask_lookup_ignores_other_categories(tmp_path):
    for name in "masks/hole/0.png", "masks/cut/1.png", "test/hole/0.png", "test/stain/0.png":
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    masks, expected = MaskDirectory(tmp_path / "masks", Job()), str(tmp_path / "masks/hole/0.png")
    images = "test/hole/0.png", "picked/0.png", "test/stain/0.png", "elsewhere/cut/0.png"
    assert [masks.find_mask(str(tmp_path / image)) for image in images] == [
        expected,
        expected,
        None,
        None,
    ]


@pytest.mark.parametrize("width", [25, 400])
def test_robust_mean_ignores_margin(width):
    weave = np.random.default_rng(0).standard_normal((32, 60, 9), np.float32)
    with_margin = np.hstack([np.full((32, width, 9), 30, np.float32), weave])
    residuals = Hypercolumns({"cells32": with_margin}).residuals["cells32"]
    assert np.abs(residuals[:, width:] - weave).max() < 0.15


def test_calibration_ignores_selected_false_positives():
    inspector = Inspector(None, None, None, calibration_scores=np.linspace(0, 1, 99))
    unbiased, false_positives = np.linspace(0, 1.01, 50), np.array([0.5, 2, 3])
    assert len(inspector.extend_calibration(unbiased, 0.03).calibration_scores) == 149
    for selected in (
        false_positives,
        false_positives[-1:],
        np.append(unbiased, false_positives.repeat(3)),
        unbiased[:5],
    ):
        assert len(inspector.extend_calibration(selected, 0.03).calibration_scores) == 99


def test_reduction_follows_median_size_up_to_two():
    sizes = (512, 768), (256, 4096), (1260, 500), (4000, 6000)
    reader = TileReader(PixelFormat(), None)
    assert [reader.fit_scale([size, size, (9, 9)], 0).reduction for size in sizes] == [1, 1, 2, 2]
    assert reader.fit_scale(sizes[-1:], fine_fraction=0.7).reduction == 1
    assert reader.fit_scale(sizes[-1:], fine_fraction=0.7, reduction=3).reduction == 3


def test_subsampling_retains_reference_cells_after_updates():
    table = CellTable.concatenate(
        [CellTable.from_rows(np.ones((50, 2), np.int8), REFERENCE_CELL, 0)]
    )
    for _ in range(12):
        table.extend([CellTable.from_rows(np.zeros((9000, 2), np.int8), NORMAL_CELL, NO_FOLD)])
        table = CellTable.concatenate([table.subsample()])
    ensemble = MLPEnsemble.initialise(2, np.random.default_rng(0))
    [odds] = ensemble.exclude_fold(0).predict_rows(np.ones((1, 2), np.int8), QUANTISATION_STEP)
    assert table.compute_tail_means(ensemble) == pytest.approx([odds] * 3, abs=1e-6)
