"""GLCMs, Haralick features, interval descriptors, window maps and IFKCN against other libraries."""

import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mahotas.features
import numpy as np
import skfuzzy
from PIL import Image
from skimage.feature import graycomatrix, graycoprops

from benchmarks.harness import Row, measure_peak_allocation, measure_time, run_hexsym
from datasets import read_brodatz_scan, read_brodatz_tiles
from hexsym.learning import IFKCN
from hexsym.texture import (
    FOUR_ANGLES,
    HARALICK,
    glcm,
    haralick,
    haralick_from_glcm,
    haralick_map,
    interval_vector,
)

SKIMAGE_ANGLES = -np.arange(4) * np.pi / 4
"""``FOUR_ANGLES`` in scikit-image's convention."""
SKIMAGE_PROPERTIES = ("ASM", "contrast", "correlation", "variance", "homogeneity")
"""Haralick's first five features. scikit-image is timed on these, and hexsym on all 13."""


def compute_skimage_glcm(image: np.ndarray, levels: int) -> np.ndarray:
    return graycomatrix(image, [1], SKIMAGE_ANGLES, levels, symmetric=True, normed=True)


def compute_skimage_haralick(image: np.ndarray, levels: int) -> np.ndarray:
    matrices = compute_skimage_glcm(image, levels)
    return np.stack([graycoprops(matrices, name)[0] for name in SKIMAGE_PROPERTIES], axis=1)


def compute_skimage_intervals(tile: np.ndarray) -> np.ndarray:
    rows = compute_skimage_glcm(tile, 256).reshape(256, -1)
    upper = rows.max(axis=1)
    return np.stack([np.minimum(np.where(rows > 0, rows, 1).min(axis=1), upper), upper], axis=1)


def benchmark_tile_descriptors(tiles: np.ndarray) -> Iterator[Row]:
    """The baselines' cost per tile is constant, so they are timed on a sample of ``tiles``."""
    for levels, count in ((32, 120), (256, 12)):
        yield benchmark_haralick(tiles // np.uint8(256 // levels), levels, count)
    sample_tiles = tiles[:: len(tiles) // 60]
    np.testing.assert_allclose(
        interval_vector(sample_tiles), [compute_skimage_intervals(tile) for tile in sample_tiles]
    )
    yield Row(
        f"The paper's interval descriptor, a tile of {len(tiles):,}",
        measure_time(lambda: interval_vector(tiles)) / len(tiles),
        "scikit-image + NumPy",
        measure_time(lambda: [compute_skimage_intervals(tile) for tile in sample_tiles])
        / len(sample_tiles),
        10,
        measure_peak_allocation(lambda: interval_vector(tiles)),
    )


def benchmark_haralick(tiles: np.ndarray, levels: int, sample_count: int) -> Row:
    sample_tiles = tiles[:: len(tiles) // sample_count]
    baselines = {
        "mahotas": lambda: [
            mahotas.features.haralick(tile, use_x_minus_y_variance=True) for tile in sample_tiles
        ],
        "scikit-image": lambda: [compute_skimage_haralick(tile, levels) for tile in sample_tiles],
    }
    features = haralick(sample_tiles, levels=levels)
    np.testing.assert_allclose(features[:, [0, 3, 2, 1]], baselines["mahotas"](), atol=1e-7)
    np.testing.assert_allclose(features[..., :5], baselines["scikit-image"](), atol=1e-7)
    times = {
        name: measure_time(function, max_seconds=0.5) / len(sample_tiles)
        for name, function in baselines.items()
    }
    fastest = min(times, key=times.get)
    single_tile_seconds = measure_time(
        lambda: [haralick(tile, levels=levels) for tile in sample_tiles]
    ) / len(sample_tiles)
    return Row(
        f"Haralick measures, {levels} levels, a 32 × 32 tile of {len(tiles):,}",
        measure_time(lambda: haralick(tiles, levels=levels)) / len(tiles),
        fastest,
        times[fastest],
        10,
        measure_peak_allocation(lambda: haralick(tiles, levels=levels)),
        f"one tile per call: {times[fastest] / single_tile_seconds:.1f}×",
    )


def benchmark_large_glcm(
    image: np.ndarray, levels: int, angle_count: int, target_ratio: float | None
) -> Row:
    image = image // np.uint8(256 // levels)

    def compute() -> np.ndarray:
        return glcm(image, levels=levels, offsets=FOUR_ANGLES[:angle_count])

    def compute_baseline() -> np.ndarray:
        return graycomatrix(image, [1], SKIMAGE_ANGLES[:angle_count], levels, symmetric=True)

    np.testing.assert_array_equal(compute(), compute_baseline()[:, :, 0].transpose(2, 0, 1))
    description = f"GLCM of {image.size / 1e6:.0f} MP, {levels} levels, angles: {angle_count}"
    return Row(
        description,
        measure_time(compute),
        "scikit-image",
        measure_time(compute_baseline),
        target_ratio,
        measure_peak_allocation(compute),
    )


def benchmark_window_map(image: np.ndarray, window: int) -> Iterator[Row]:
    """The baselines' cost per window is constant, so their times are extrapolated from a sample."""
    description = f"Haralick map of {image.size / 1e6:.1f} MP, 32 levels, window {window}"
    feature_map = haralick_map(image, window, levels=32)
    seconds = measure_time(lambda: haralick_map(image, window, levels=32), repeats=3)
    corners = np.random.default_rng(0).integers(np.subtract(image.shape, window), size=(300, 2))
    windows = [image[y : y + window, x : x + window] for y, x in corners]

    def compute_baseline() -> list[np.ndarray]:
        return [compute_skimage_haralick(pixels, 32).mean(axis=0) for pixels in windows]

    np.testing.assert_allclose(
        feature_map[*(corners + window // 2).T, :5], compute_baseline(), 1e-5, 1e-6
    )
    yield Row(
        description,
        seconds,
        "scikit-image loop",
        measure_time(compute_baseline) / len(windows) * image.size,
        100,
    )
    if importlib.util.find_spec("itk"):
        details = "ITK gives 8 measures of one matrix for all angles"
        yield Row(
            description,
            seconds,
            "ITK",
            measure_itk_time(image, window) * image.size,
            2,
            details=details,
        )
    else:
        yield Row(description, seconds, details="install itk-texturefeatures to compare with ITK")


def measure_itk_time(image: np.ndarray, window: int) -> float:
    """Return the seconds per pixel of ITK's compiled filter, on one thread."""
    import itk

    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(1)
    crop = image[:128].copy() if window < 16 else image[:128, :256].copy()
    options = {"number_of_bins_per_axis": 32, "histogram_minimum": 0, "histogram_maximum": 32}

    def compute_baseline() -> np.ndarray:
        return itk.coocurrence_texture_features_image_filter(
            crop, neighborhood_radius=window // 2, **options
        )

    merged = haralick_from_glcm(glcm(crop[20 : 20 + window, 20 : 20 + window], levels=32).sum(0))
    expected = merged[[HARALICK.index("homogeneity"), HARALICK.index("contrast")]]
    np.testing.assert_allclose(
        compute_baseline()[20 + window // 2, 20 + window // 2, 3:5], expected, 1e-4
    )
    return measure_time(compute_baseline, repeats=2) / crop.size


def benchmark_ifkcn(tiles: np.ndarray) -> Row:
    """Time one iteration, as the difference between fits of 12 and of 2 iterations, over 10."""
    intervals = interval_vector(tiles, levels=128, value_range=(0, 255))
    points = intervals.table
    initial_model = IFKCN(n_clusters=30, m0=2, init="random", max_iter=1).fit(intervals)
    memberships = initial_model.memberships(intervals, 2).T

    def fit_ifkcn(iteration_count: int) -> IFKCN:
        return IFKCN(
            n_clusters=30, m0=2, max_iter=iteration_count, tol=0, init=initial_model.prototypes_
        ).fit(intervals)

    def fit_cmeans(iteration_count: int) -> np.ndarray:
        return skfuzzy.cmeans(points.T, 30, 2, 0, iteration_count, init=memberships)[0]

    # With these settings the only iteration has scikit-fuzzy's fixed exponent, 2.
    one_step_model = fit_ifkcn(1).set_params(m0=3, max_iter=2, tol=np.inf).fit(intervals)
    np.testing.assert_allclose(one_step_model.prototypes_.table, fit_cmeans(1), atol=1e-9)
    seconds, baseline_seconds = (
        (
            measure_time(lambda function=fit: function(12), repeats=3)
            - measure_time(lambda function=fit: function(2), repeats=3)
        )
        / 10
        for fit in (fit_ifkcn, fit_cmeans)
    )
    description = f"IFKCN, one iteration over {len(intervals):,} × 128 intervals, 30 clusters"
    return Row(
        description,
        seconds,
        "scikit-fuzzy",
        baseline_seconds,
        3,
        measure_peak_allocation(lambda: fit_ifkcn(2)),
    )


def benchmark_commands(tiles: np.ndarray, scene: np.ndarray) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        (directory / "tiles").mkdir()
        for number, tile in enumerate(tiles):
            Image.fromarray(tile).save(directory / "tiles" / f"{number}.png", compress_level=1)
        Image.fromarray(scene).save(directory / "scene.png", compress_level=1)
        cases = {
            f"of {len(tiles):,} tiles": ("tiles", "--method haralick", "--method paper"),
            f"of {scene.size / 1e6:.1f} MP": (
                *("scene.png", "--method haralick", "--window 7", "--window 31 --stride 8"),
                "--window 16 --stride 4 --method gabor",
            ),
        }
        for size, (source, *option_lines) in cases.items():
            for option_line in option_lines:
                arguments = (
                    directory / source,
                    *option_line.split(),
                    "--out",
                    directory / "out.h5",
                    "--force",
                )
                process = run_hexsym("features", *arguments, "--jobs", 1)
                yield Row(
                    f"`features {option_line}` {size}", process.seconds, peak_mib=process.peak_mib
                )


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    tiles = read_brodatz_tiles(data_directory).reshape(-1, 32, 32)
    selected_tiles = tiles[::12] if quick else tiles
    scans = [
        [read_brodatz_scan(data_directory, 1 + 7 * row + column) for column in range(7)]
        for row in range(7)
    ]
    mosaic = np.block(scans)[: 1000 if quick else 4000, :4000].copy()
    yield from benchmark_tile_descriptors(selected_tiles)
    for levels, target_ratio in ((16, 2), (256, 0.8)):
        yield benchmark_large_glcm(mosaic, levels, 4, target_ratio)
        yield benchmark_large_glcm(mosaic, levels, 1, None)
    for window in (7, 31):
        yield from benchmark_window_map(mosaic[: 128 if quick else 1000, :1000] >> 3, window)
    yield benchmark_ifkcn(tiles)
    yield from benchmark_commands(selected_tiles, mosaic[: 250 if quick else 2000, :2000])
