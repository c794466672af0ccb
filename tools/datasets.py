"""Loaders for the public data sets in the data directory, and generated data derived from them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

BRODATZ_30 = (
    *(1, 3, 4, 5, 6, 9, 11, 16, 17, 20, 21, 24, 28, 29, 32),
    *(34, 35, 46, 47, 49, 51, 52, 53, 55, 56, 57, 65, 78, 82, 84),
)
"""Thirty fairly homogeneous textures. The texture paper does not list its own."""


def read_brodatz_scan(data_directory: Path, number: int) -> np.ndarray:
    """Return Brodatz scan ``number`` as a uint8 array (640, 640)."""
    with Image.open(data_directory / "brodatz" / f"D{number}.gif") as image:
        return np.asarray(image.convert("L"))


def read_brodatz_tiles(
    data_directory: Path, scan_numbers: Iterable[int] = BRODATZ_30, *, vary_exposure: bool = True
) -> np.ndarray:
    """Return the disjoint tiles of the given scans, shape (scans, 400, 32, 32).

    Each scan uses its own subset of the 256 grey levels, which leaks the class of its tiles. With
    ``vary_exposure``, each tile's gain varies by up to 3% and its offset by up to 3 levels.
    """
    scans = np.stack([read_brodatz_scan(data_directory, number) for number in scan_numbers])
    tiles = scans.reshape(-1, 20, 32, 20, 32).swapaxes(2, 3).reshape(-1, 400, 32, 32)
    if not vary_exposure:
        return tiles
    gain, offset = np.random.default_rng(0).uniform(-1, 1, (2, len(tiles), 400, 1, 1)).astype("f4")
    return np.rint(tiles * (1 + 0.03 * gain) + 3 * offset).clip(0, 255).astype(np.uint8)


def list_class_files(root: Path) -> dict[str, list[Path]]:
    """Return the sorted files of each class in ``root/<class>/*``."""
    return {directory.name: sorted(directory.iterdir()) for directory in sorted(root.glob("*/"))}


def write_collages(data_directory: Path, output_directory: Path, seed: int) -> None:
    """Write 1,000 distinct images, each blending two augmented Corel photos of one category."""
    rng, size = np.random.default_rng(seed), (192, 128)
    categories = list(list_class_files(data_directory / "corel5k").values())

    def augment(path: Path) -> Image.Image:
        photo, crop_fraction = Image.open(path).convert("RGB"), rng.uniform(0.6, 0.99)
        corner = rng.random(2) * (1 - crop_fraction) * photo.size
        crop = photo.resize(size, box=(*corner, *(corner + np.multiply(crop_fraction, photo.size))))
        colour_matrix = np.eye(3, 4) + rng.normal(0, 0.05, (3, 4))
        flipped = ImageOps.mirror(crop) if rng.random() < 0.5 else crop
        return flipped.convert("RGB", tuple(colour_matrix.flat))

    (output_directory / str(seed)).mkdir(parents=True)
    for number in range(1000):
        category = categories[rng.integers(len(categories))]
        mask = Image.fromarray(rng.integers(2, size=(2, 3), dtype=np.uint8) * 255).resize(size)
        crops = (augment(category[index]) for index in rng.choice(len(category), 2, replace=False))
        Image.composite(*crops, mask).save(output_directory / str(seed) / f"{number}.jpg")
