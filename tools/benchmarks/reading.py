"""Image decoding: small files and photographs against Pillow, and huge files in bounded memory."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.harness import Row, measure_time, run_program
from hexsym.images import open_raster, read_picture

TILE_SCAN_SCRIPT = """
import sys, hexsym.images
with hexsym.images.open_raster(sys.argv[1]) as raster:
    print(sum(int(tiles.pixels[:, ::8, ::8].sum()) for tiles in raster.tiles(64)))
"""
PILLOW_SCAN_SCRIPT = """
import sys, numpy, PIL.Image
PIL.Image.MAX_IMAGE_PIXELS = None
print(numpy.asarray(PIL.Image.open(sys.argv[1]))[::8, ::8].sum())
"""
FORMAT_SUFFIXES = {"PNG": ".png", "JPEG": ".jpg", "tiled TIFF": ".tif"}
MAX_PILLOW_PIXELS = 200_000_000


def build_photo_mosaic(
    photos: list[Path], height: int, width: int, colour: bool = True
) -> np.ndarray:
    """Return pixels of any size, with the detail of real photographs."""
    cells = [np.asarray(Image.open(path).convert("RGB").resize((256, 256))) for path in photos[:64]]
    block = np.vstack([np.hstack(cells[row : row + 8]) for row in range(0, 64, 8)])
    block = block[:height, :width, slice(3) if colour else 1]
    padding = [(0, height - block.shape[0]), (0, width - block.shape[1]), (0, 0)]
    return np.pad(block, padding[: block.ndim], "wrap")


def write_image(pixels: np.ndarray, path: Path) -> None:
    if path.suffix == ".tif":
        tifffile.imwrite(
            path, pixels, tile=(256, 256), compression="zlib", compressionargs={"level": 1}
        )
    else:
        Image.fromarray(pixels).save(path, quality=90, compress_level=1)


def read_pixels(path: Path) -> np.ndarray:
    with open_raster(path) as raster:
        return raster.read().pixels


def benchmark_small_files(photos: list[Path], directory: Path, count: int) -> Iterator[Row]:
    grey = build_photo_mosaic(photos, 32, 32 * count, colour=False)
    tiles = [directory / f"{number}.png" for number in range(count)]
    for path, tile in zip(tiles, np.hsplit(grey, count), strict=True):
        write_image(tile, path)
    for description, paths in (("32 x 32 PNGs", tiles), ("small JPEGs", photos[: count // 10])):
        assert np.array_equal(read_pixels(paths[0]), np.atleast_3d(Image.open(paths[0])))
        yield Row(
            f"read {len(paths):,} {description}",
            measure_time(lambda paths=paths: [read_pixels(path) for path in paths]),
            "Pillow",
            measure_time(lambda paths=paths: [np.asarray(Image.open(path)) for path in paths]),
        )


def benchmark_preview(photos: list[Path], directory: Path) -> Row:
    write_image(build_photo_mosaic(photos, 3000, 4000), path := directory / "photograph.jpg")
    return Row(
        "a 384-pixel preview of a 12 MP JPEG",
        measure_time(lambda: read_picture(path, side=384)),
        "Pillow's full decode",
        measure_time(lambda: Image.open(path).load()),
        target_ratio=1,
    )


def benchmark_huge_files(
    photos: list[Path], directory: Path, size: int, channels: str
) -> Iterator[Row]:
    pixels = build_photo_mosaic(photos, size, size, colour=channels == "RGB")
    for format_name, suffix in FORMAT_SUFFIXES.items():
        write_image(pixels, path := directory / f"huge{suffix}")
        description = (
            f"all tiles of a {size**2 / 1e6:,.0f} MP {channels} {format_name}, in a new process"
        )
        process = run_program(sys.executable, "-c", TILE_SCAN_SCRIPT, path)
        if size**2 > MAX_PILLOW_PIXELS:
            yield Row(description, process.seconds, peak_mib=process.peak_mib)
        else:
            baseline_run = run_program(sys.executable, "-c", PILLOW_SCAN_SCRIPT, path)
            assert process.stdout == baseline_run.stdout
            details = f"Pillow takes {baseline_run.peak_mib:.0f} MiB"
            yield Row(
                description,
                process.seconds,
                "Pillow",
                baseline_run.seconds,
                None,
                process.peak_mib,
                details,
            )
        path.unlink()


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    photos = sorted((data_directory / "wang").glob("*/*.jpg"))[::3]
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        yield from benchmark_small_files(photos, directory, 200 if quick else 3000)
        yield benchmark_preview(photos, directory)
        yield from benchmark_huge_files(photos, directory, 4096 if quick else 10240, "RGB")
        if not quick:
            yield from benchmark_huge_files(photos, directory, 32768, "grey")
