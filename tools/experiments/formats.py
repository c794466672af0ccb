"""Decode every file in DATA/formats, compare with independent decoders, and draw a contact sheet.

tools/experiment formats DATA [SHEET.png]
"""

import io
import sys
from collections import Counter
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageCms, ImageDraw, ImageOps

from hexsym.images import find_images, open_raster, read_picture
from hexsym.runtime import BadFileError, Job

CELL_SIZE, COLUMN_COUNT = 96, 16


def decode_reference_samples(path: Path) -> np.ndarray | None:
    """Return a TIFF's or PNG's sample values as tifffile or libpng decodes them."""
    if path.suffix == ".png":
        return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    if path.suffix in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages[0]
            samples = page.asarray()
            return np.atleast_3d(np.moveaxis(samples, 0, 2) if page.axes == "SYX" else samples)
    return None


def render_with_pillow(path: Path) -> np.ndarray:
    """Return an 8-bit file with its EXIF orientation applied, in sRGB and composited on white."""
    with Image.open(path) as image:
        oriented = ImageOps.exif_transpose(image).convert("RGBA")
        if profile := image.info.get("icc_profile"):
            srgb = ImageCms.createProfile("sRGB")
            oriented = ImageCms.profileToProfile(oriented, io.BytesIO(profile), srgb)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", oriented.size, "white"), oriented))


def compare_decoders(path: Path) -> str:
    """Return a description of which reference decoder hexsym agrees with on ``path``."""
    with open_raster(path, as_stored=True) as raster:
        stored = raster.read().pixels
    with open_raster(path) as raster:
        rendered = raster.read().pixels
    try:
        reference = decode_reference_samples(path)
    except ValueError, NotImplementedError, RuntimeError:
        reference = None
    # libpng expands palettes and small depths, so it may match the rendered pixels instead.
    if reference is not None and any(
        np.array_equal(reference, pixels) for pixels in (stored, rendered)
    ):
        return "the same as tifffile or libpng"
    if reference is not None and np.array_equal(reference[..., :-1], stored):
        return "the same as tifffile or libpng"
    if rendered.dtype == np.uint8:
        difference = np.abs(render_with_pillow(path)[..., :3].astype(int) - rendered)
        if difference.max() <= 2:
            return "the same as Pillow"
        return f"differs from Pillow by {difference.mean():.1f} levels on average"
    with Image.open(path) as image:
        is_equal = np.array_equal(np.atleast_3d(image), stored)
    return "the same as Pillow" if is_equal else "differs from Pillow"


def draw_sheet(paths: list[Path], output_path: str) -> None:
    row_count = -(-len(paths) // COLUMN_COUNT)
    sheet = Image.new(
        "RGB", (COLUMN_COUNT * CELL_SIZE, row_count * (CELL_SIZE + 12)), (200, 200, 210)
    )
    for index, path in enumerate(paths):
        x, y = index % COLUMN_COUNT * CELL_SIZE, index // COLUMN_COUNT * (CELL_SIZE + 12)
        preview = Image.fromarray(read_picture(path, side=CELL_SIZE - 4).pixels)
        sheet.paste(ImageOps.contain(preview, (CELL_SIZE - 4, CELL_SIZE - 4)), (x, y + 12))
        ImageDraw.Draw(sheet).text((x, y), path.name[-17:], "black")
    sheet.save(output_path)


def main(argv: list[str]) -> None:
    outcome_counts, decoded_paths = Counter(), []
    for path in map(Path, find_images(Path(argv[0], "formats"), job=Job())):
        try:
            outcome = compare_decoders(path)
            decoded_paths.append(path)
        except BadFileError as error:
            outcome = f"rejected: {error.cause}"
        outcome_counts[outcome if outcome.startswith("the same") else outcome.split()[0]] += 1
        if not outcome.startswith("the same"):
            print(f"{path.name}: {outcome}")
    print(dict(outcome_counts))
    if len(argv) > 1:
        draw_sheet(decoded_paths, argv[1])
        print(f"Wrote {argv[1]}", file=sys.stderr)
