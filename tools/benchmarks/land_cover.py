"""Semantic segmentation against a random forest on the same bands, and memory on large scenes.

``DATA/scenes/NAME`` holds ``scene.tif`` and ``polygons.geojson``. Two more scenes are generated.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter1d, label
from sklearn.ensemble import RandomForestClassifier

from benchmarks.harness import Row, measure_cpu_time, run_hexsym
from datasets import BRODATZ_30, read_brodatz_scan
from hexsym import Model, map_classes, train
from hexsym.images.raster import open_raster
from hexsym.runtime.job import Job
from hexsym.segmentation.annotations import iterate_class_strips, open_annotated_images

JOB = Job(on_note=lambda _: None)
Scene = tuple[str, np.ndarray, np.ndarray, np.ndarray]
"""A name, pixels with NaN for no-data, and training and test label images (0 is unlabelled)."""


def read_real_scenes(data_directory: Path) -> Iterator[Scene]:
    """Split the regions of each class alternately into training and test sets."""
    for directory in sorted((data_directory / "scenes").iterdir()):
        with open_raster(directory / "scene.tif") as raster:
            labels = directory / "polygons.geojson"
            [(_, annotations)] = open_annotated_images(raster.source, labels, None, JOB)
            block = raster.read()
        classes = np.vstack([strip for _, strip in iterate_class_strips(annotations, raster.width)])
        pixels = block.pixels
        if block.valid is not None:
            pixels = np.where(block.valid[..., None], pixels, np.float32("nan"))
            classes[~block.valid] = -1
        label_images = np.zeros((2, *pixels.shape[:2]), np.uint8)
        for class_index in np.unique(classes[classes >= 0]):
            regions, _ = label(classes == class_index, np.ones((3, 3)))
            y, x = regions.nonzero()
            label_images[(regions[y, x] - 1) % 2, y, x] = class_index + 1
        yield f"{directory.name}, {pixels.shape[2]} bands", pixels, *label_images


def generate_regions(
    size: int, class_count: int, train_fraction: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a Voronoi map of three regions per class, and training and test label images.

    The training pixels are a square around each seed, ``train_fraction`` of ``size`` wide.
    """
    seeds = np.random.default_rng(0).uniform(0.05 * size, 0.95 * size, (3 * class_count, 2, 1, 1))
    offsets = np.indices((size, size)) - seeds
    region_ids = np.square(offsets).sum(axis=1).argmin(axis=0)
    is_training = (
        np.take_along_axis(abs(offsets).max(axis=1), region_ids[None], 0)[0]
        < train_fraction * size / 2
    )
    return (
        region_ids,
        (region_ids % class_count + 1) * is_training,
        (region_ids % class_count + 1) * ~is_training,
    )


def generate_texture_scene(data_directory: Path) -> Scene:
    """Return a scene of Brodatz textures that all have the same mean and standard deviation."""
    region_ids, train_labels, test_labels = generate_regions(640, 6, 0.08)
    scans = np.stack(
        [read_brodatz_scan(data_directory, number) for number in BRODATZ_30[:6]]
    ).astype(float)
    scans = (scans - scans.mean((1, 2), keepdims=True)) / scans.std((1, 2), keepdims=True)
    pixels = (128 + 40 * np.choose(region_ids % 6, scans)).clip(0, 255).astype(np.uint8)
    return "6 textures, 1 band", pixels[..., None], train_labels, test_labels


def generate_spectral_scene() -> Scene:
    """Return noisy mixtures of smooth spectra, whose abundances vary by class, region and pixel."""
    (region_ids, train_labels, test_labels), sample_normal = (
        generate_regions(256, 12, 0.03),
        np.random.default_rng(1).normal,
    )
    spectra = gaussian_filter1d(sample_normal(size=(10, 200)), 6) * 0.8 ** np.arange(10)[:, None]
    abundances = (
        sample_normal(size=(12, 10))[region_ids % 12] + sample_normal(0, 0.3, (36, 10))[region_ids]
    )
    abundances += sample_normal(0, 0.8, abundances.shape)
    pixels = 5000 + 1000 * abundances @ spectra + sample_normal(0, 100, (256, 256, 200))
    return "12 mixtures, 200 bands", pixels.astype(np.uint16), train_labels, test_labels


def compare_with_forest(scene: Scene, model: Model) -> Row:
    name, pixels, train_labels, test_labels = scene
    forest = RandomForestClassifier(100, random_state=0).fit(
        pixels[train_labels > 0], train_labels[train_labels > 0]
    )
    rows = pixels[np.isfinite(pixels).all(axis=2)]
    seconds = measure_cpu_time(lambda: map_classes(pixels, model), 3)
    baseline_seconds = measure_cpu_time(lambda: forest.predict(rows), 1)
    layers, is_test = map_classes(pixels, model).layers, test_labels > 0
    is_correct = np.array(model.labels, int)[layers["labels"][is_test]] == test_labels[is_test]
    is_baseline_correct = forest.predict(pixels[is_test][::7]) == test_labels[is_test][::7]
    details = (
        f"CPU time; {test_labels.size / seconds / 1e6:.1f} MP/s; "
        f"accuracy {is_correct.mean():.1%} and "
        f"{is_baseline_correct.mean():.1%}; {layers['unknown'][is_test].mean():.1%} unknown"
    )
    return Row(
        f"map every pixel: {name}", seconds, "100-tree forest", baseline_seconds, 2, details=details
    )


def benchmark_large_scene(scene: Scene, model: Model, value_count: int) -> Row:
    """Segment the scene tiled to about ``value_count`` values, 4 times as wide as it is high."""
    name, pixels = scene[:2]
    repeats = max(round((value_count / pixels.size / 4) ** 0.5), 1)
    with TemporaryDirectory() as directory:
        path, model_path, output_path = (
            Path(directory, file_name) for file_name in ("scene.tif", "model.h5", "map.tif")
        )
        repeated = np.tile(pixels, (repeats, 4 * repeats, 1)).squeeze()
        layout = {"planarconfig": "contig"} if repeated.ndim == 3 else {}
        tifffile.imwrite(path, repeated, photometric="minisblack", rowsperstrip=1, **layout)
        model.save(model_path)
        process = run_hexsym("map", path, "--model", model_path, "--out", output_path, "--jobs", 1)
    megapixels = repeated.shape[0] * repeated.shape[1] / 1e6
    return Row(
        f"map --jobs 1, {megapixels:.1f} MP: {name}", process.seconds, peak_mib=process.peak_mib
    )


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    for scene in (
        *read_real_scenes(data_directory),
        generate_texture_scene(data_directory),
        generate_spectral_scene(),
    ):
        model = train(scene[1], labels=scene[2].astype(np.uint8), job=JOB)
        yield compare_with_forest(scene, model)
        if not quick:
            yield benchmark_large_scene(scene, model, 10**7 * min(scene[1].shape[2], 10))
