"""5 x 8 Gabor energies against OpenCV's ``filter2D``, and segmentation against Felzenszwalb's."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from PIL import Image
from skimage.segmentation import felzenszwalb

from benchmarks.harness import Row, measure_peak_allocation, measure_time, run_hexsym
from hexsym.hexagonal import (
    BlockEnergy,
    GaborBank,
    aggregate_lattice,
    analyse,
    band_filters,
    hexagonal_lattice,
)
from hexsym.images import samples

BANK = GaborBank()
BASELINE = "OpenCV filter2D"


@functools.cache
def _make_opencv_kernels() -> list[list[np.ndarray]]:
    """Return each even and odd kernel, cut at three standard deviations, with gain 1 and no DC."""
    pairs = []
    for frequency, major_sigma, minor_sigma in zip(BANK.frequencies, *BANK.sigmas, strict=True):
        size = 2 * math.ceil(3 * max(major_sigma, minor_sigma)) + 1
        for angle in BANK.angles:
            parameters = (
                (size, size),
                major_sigma,
                -angle,
                1 / frequency,
                major_sigma / minor_sigma,
            )
            pair = [cv2.getGaborKernel(*parameters, phase, cv2.CV_32F) for phase in (0, np.pi / 2)]
            pairs.append(
                [
                    (kernel - kernel.mean()) / np.float32(2 * np.pi * major_sigma * minor_sigma)
                    for kernel in pair
                ]
            )
    return pairs


def _compute_opencv_maps(image: np.ndarray) -> Iterator[np.ndarray]:
    for pair in _make_opencv_kernels():
        yield cv2.magnitude(
            *(cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REFLECT) for kernel in pair)
        )


def _compute_opencv_means(images: np.ndarray) -> np.ndarray:
    return np.array(
        [[cv2.mean(energy)[0] for energy in _compute_opencv_maps(image)] for image in images]
    )


def _compute_opencv_cells(image: np.ndarray, cell_size: int) -> np.ndarray:
    size = image.shape[1] // cell_size, image.shape[0] // cell_size
    maps = [
        cv2.resize(energy, size, interpolation=cv2.INTER_AREA)
        for energy in _compute_opencv_maps(image)
    ]
    return np.moveaxis(np.array(maps), 0, -1)


def _compute_means(images: np.ndarray) -> np.ndarray:
    lattice = hexagonal_lattice(*images.shape[1:], sharp=True)
    return band_filters(BANK, lattice).energy(lattice.sample(images))


def _compare_energies(
    description: str,
    compute: functools.partial,
    compute_baseline: functools.partial,
    tolerance: float,
    target_ratio: float = 10,
) -> Row:
    expected = compute_baseline()
    relative_error = np.linalg.norm(compute().reshape(expected.shape) - expected) / np.linalg.norm(
        expected
    )
    if relative_error > tolerance:
        raise AssertionError(
            f"{description}: the energies differ from OpenCV's by {relative_error:.1%}"
        )
    details = f"agrees to {relative_error:.1%}"
    return Row(
        description,
        measure_time(compute),
        BASELINE,
        measure_time(compute_baseline),
        target_ratio,
        measure_peak_allocation(compute),
        details,
    )


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    cv2.setNumThreads(1)
    scans = sorted((data_directory / "brodatz").iterdir())[:4]
    greys = [np.asarray(Image.open(scan).convert("L"), np.float32)[:512, :512] for scan in scans]
    mosaic = np.block([greys[:2], greys[2:]]) / 255

    tiles = mosaic.reshape(32, 32, 32, 32).swapaxes(1, 2).reshape(-1, 32, 32)[:: 32 if quick else 4]
    # Most of a small tile is within a kernel radius of the border, which the two pad differently.
    for name, images, tolerance in (
        (f"{len(tiles)} tiles of 32 x 32", tiles, 0.3),
        ("96 x 128", mosaic[None, :96, :128], 0.1),
        ("256 x 256", mosaic[None, :256, :256], 0.1),
    ):
        compute, compute_baseline = (
            functools.partial(function, images.copy())
            for function in (_compute_means, _compute_opencv_means)
        )
        yield _compare_energies(
            f"5 x 8 mean Gabor energies, {name}", compute, compute_baseline, tolerance
        )

    for cell_size, tolerance, target_ratio in ((8, 0.1, 10), (1, 0.02, 5)):
        energy = BlockEnergy(BANK, cell=cell_size)
        image = mosaic[: 400 if quick else None, : 400 if quick else None].copy()
        compute, compute_baseline = (
            functools.partial(energy.map, image),
            functools.partial(_compute_opencv_cells, image, cell_size),
        )
        unit = f"{cell_size} x {cell_size} pixels" if cell_size > 1 else "pixel"
        yield _compare_energies(
            f"5 x 8 Gabor energies of each {unit}, {len(image)} x {len(image)}",
            compute,
            compute_baseline,
            tolerance,
            target_ratio,
        )

    photo = samples.photo("mountains", 0)
    aggregate = aggregate_lattice(*photo.shape[:2])
    cells = aggregate.sample(photo[..., 1])
    yield Row(
        "5 x 8 responses of 7⁵ cells by the HFFT",
        measure_time(lambda: BANK.responses(cells, aggregate)),
    )
    yield Row(
        "Every stage of `analyse`, 384 x 256",
        measure_time(lambda: analyse(photo)),
        "scikit-image felzenszwalb (regions only)",
        measure_time(lambda: felzenszwalb(photo, scale=300, min_size=photo[..., 0].size // 100)),
        2,
    )
    with TemporaryDirectory() as directory:
        Image.fromarray(photo).save(path := Path(directory, "photo.jpg"))
        process = run_hexsym("regions", path, "--out", path.with_suffix(".png"))
    yield Row("`hexsym regions`, with its figure", process.seconds, peak_mib=process.peak_mib)
