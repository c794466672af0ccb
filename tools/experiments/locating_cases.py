"""Hard collections and queries for `locate`. Each case yields its images, to limit memory."""

import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

Rectangle = tuple[int, int, int, int]


@dataclass(frozen=True)
class Source:
    name: str
    image: Image.Image


@dataclass(frozen=True)
class Query:
    """A query image, its source's name (None if not indexed) and, for a crop, its true box."""

    query_type: str
    image: Image.Image
    source: str | None = None
    box: Rectangle | None = None
    query_box: Rectangle | None = None
    """The region of the query to locate."""


Case = Callable[[Path, int, np.random.Generator], Iterator[Source | Query]]


def generate_photographs(data_directory, count, rng):
    """Edited copies of photographs, and photographs that are not in the collection."""
    photos = read_shuffled_photos(data_directory / "wang", rng)
    for index in range(count):
        photo, name = next(photos), f"photo-{index}"
        yield Source(name, photo)
        yield Query("halved", photo.reduce(2), name)
        yield Query("rotated", photo.rotate(rng.uniform(0, 360), Image.BILINEAR), name)
        yield Query("mirrored", ImageOps.mirror(photo), name)
        yield Query("captioned", add_caption(photo), name)
        yield Query("stretched 15%", photo.resize((photo.width * 115 // 100, photo.height)), name)
        for area_divisor in (4, 10, 25):
            yield make_crop_query(f"crop of 1/{area_divisor}", photo, name, area_divisor, rng)
        yield Query("unindexed", next(photos))


def generate_prints(data_directory, count, rng):
    """Prints on a textured table, photographed at a tilt about a random axis."""
    photos = read_shuffled_photos(data_directory / "wang", rng)
    for index in range(count):
        photo, name = next(photos), f"print-{index}"
        table = Image.open(data_directory / f"brodatz/D{rng.integers(60, 75)}.gif")
        yield Source(name, photo)
        for low, high in (20, 35), (35, 55):
            view = photograph_print(photo, table, rng.uniform(low, high), rng)
            yield Query(f"tilted {low} to {high} degrees", view, name)
        yield Query("unindexed", photograph_print(next(photos), table, 30, rng))


def photograph_print(photo, table, degrees, rng):
    tilt, axis = np.radians(degrees), rng.uniform(0, 2 * np.pi)
    x, y, focal_length = photo.width / 2, photo.height / 2, 1.2 * max(photo.size)
    cosine, sine = np.cos(axis), np.sin(axis)
    rotation = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    distance = rng.uniform(1, 1.5) * focal_length
    to_camera = (
        rotation @ [[1, 0, 0], [0, np.cos(tilt), 0], [0, np.sin(tilt), distance]] @ rotation.T
    )
    intrinsics = [[focal_length, 0, x], [0, focal_length, y], [0, 0, 1]]
    inverse = np.linalg.inv(intrinsics @ to_camera @ [[1, 0, -x], [0, 1, -y], [0, 0, 1]])
    coefficients = (inverse / inverse[2, 2]).ravel()[:8].tolist()
    view = photo.convert("RGBA").transform(
        photo.size, Image.PERSPECTIVE, coefficients, Image.BICUBIC
    )
    return Image.alpha_composite(table.convert("RGBA").resize(photo.size), view).convert("RGB")


def generate_letters(data_directory, count, rng):
    """Pages of text, long and short, all in one layout under one letterhead."""
    for index in range(count):
        page, name = draw_letter(rng.integers(6, 45), rng), f"letter-{index}"
        yield Source(name, page)
        scan = page.rotate(rng.uniform(-3, 3), Image.BILINEAR, fillcolor="white").reduce(2)
        yield Query("skewed scan", scan, name)
        box = (80, 330, 700, 500)
        yield Query("paragraphs", page.crop((80, 330, 780, 830)), name, box)
        yield Query("unindexed", draw_letter(rng.integers(6, 45), rng))


def generate_notes(data_directory, count, rng):
    """Pages whose letterhead and footer hold more ink than their two to five lines."""
    for index in range(count):
        page, name = draw_letter(rng.integers(2, 6), rng), f"note-{index}"
        yield Source(name, page)
        yield Query("halved", page.reduce(2), name)
        yield Query("unindexed", draw_letter(rng.integers(2, 6), rng))


def generate_watermarks(data_directory, count, rng):
    """Photographs that all bear one logo and one tiled watermark."""
    photos = read_shuffled_photos(data_directory / "wang", rng)
    for index in range(count):
        photo, name = next(photos), f"marked-{index}"
        yield Source(name, add_watermark(photo))
        yield Query("without the mark", photo, name)
        yield make_crop_query("crop of 1/4", add_watermark(photo), name, 4, rng)
        yield Query("unindexed", add_watermark(next(photos)))


def generate_patterns(data_directory, count, rng):
    """The top halves of textures. The unindexed queries are their bottom halves."""
    for index, path in enumerate(
        rng.permutation(sorted(data_directory.glob("brodatz/*.gif")))[:count]
    ):
        texture, name = Image.open(path).convert("RGB"), f"pattern-{index}"
        top = texture.crop((0, 0, 480, 320))
        yield Source(name, top)
        yield Query("halved", top.reduce(2), name)
        yield make_crop_query("crop of 1/4", top, name, 4, rng)
        yield Query("unindexed", texture.crop((0, 320, 480, 640)))
        yield Query("unindexed", texture.crop((200, 400, 400, 540)))


def generate_drawn_patterns(data_directory, count, rng):
    """Exactly periodic checks, dots, grids and bricks. An unindexed query has another period."""
    for index in range(count):
        pattern, name = draw_pattern(index % 4, rng), f"drawn-{index}"
        yield Source(name, pattern)
        yield Query("halved", pattern.reduce(2), name)
        yield Query("unindexed", draw_pattern(index % 4, rng))


def generate_screenshots(data_directory, count, rng):
    """Photographs within one program's window, and a collection of such windows."""
    photos = read_shuffled_photos(data_directory / "wang", rng)
    for index in range(count):
        photo, name = next(photos), f"shown-{index}"
        yield Source(name, photo)
        window, box = draw_screenshot(photo)
        yield Query("photograph, by --box", window, name, query_box=box)
        yield Query("photograph, without --box", window, name)
        window, name = draw_screenshot(next(photos))[0], f"window-{index}"
        yield Source(name, window)
        yield Query("window, halved", window.reduce(2), name)
        yield Query("unindexed", draw_screenshot(next(photos))[0])


def generate_camera_sized(data_directory, count, rng):
    """12-megapixel images with pixel-level detail: enlargements with independent noise."""
    photos = read_shuffled_photos(data_directory / "bsds", rng)
    for index in range(min(count, 30) // 2):
        large, name = enlarge_photo(next(photos), rng), f"large-{index}"
        yield Source(name, large)
        yield Query("thumbnail of a large source", large.reduce(20), name)
        yield make_crop_query("crop of 1/10 of a large source", large, name, 10, rng)
        photo, name = next(photos), f"small-{index}"
        yield Source(name, photo.reduce(2))
        yield Query("large query, small source", enlarge_photo(photo, rng), name)


CASES: dict[str, Case] = {
    case.__name__.removeprefix("generate_"): case
    for case in (
        generate_photographs,
        generate_prints,
        generate_letters,
        generate_notes,
        generate_watermarks,
        generate_patterns,
        generate_drawn_patterns,
        generate_screenshots,
        generate_camera_sized,
    )
}


def read_shuffled_photos(directory, rng):
    for path in rng.permutation(sorted(directory.rglob("*.jpg"))):
        yield Image.open(path).convert("RGB")


def make_crop_query(query_type, image, name, area_divisor, rng):
    width, height = (round(side / area_divisor**0.5) for side in image.size)
    x, y = int(rng.integers(image.width - width)), int(rng.integers(image.height - height))
    zoom = rng.uniform(0.8, 1.6)
    size = round(width * zoom), round(height * zoom)
    crop = image.resize(size, box=(x, y, x + width, y + height))
    return Query(query_type, crop, name, (x, y, width, height))


def add_caption(photo):
    framed = ImageOps.expand(ImageEnhance.Contrast(photo).enhance(1.3), 30, "black")
    for y, words in (25, "WHEN THE CROP"), (photo.height - 20, "FINDS ITS SOURCE"):
        ImageDraw.Draw(framed).text(
            (35, y), words, "white", font_size=34, stroke_width=2, stroke_fill="black"
        )
    return framed


def draw_letter(line_count, rng):
    page = Image.new("RGB", (1240, 1754), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    draw.regular_polygon((190, 170, 90), 6, fill="navy")
    draw.ellipse((150, 120, 220, 190), "gold")
    draw.text((320, 90), "Hexagon & Daughters", "navy", font_size=72)
    draw.text((320, 190), "7 Lattice Lane, Sixways\nTelephone 0123 456 789", "black", font)
    draw.line((100, 290, 1140, 290), "black", 4)
    draw.text((100, 1660), "Registered office as above. Printed on recycled paper.", "grey", font)
    alphabet = list(string.ascii_lowercase)
    for line in range(line_count):
        words = " ".join("".join(rng.choice(alphabet, rng.integers(2, 10))) for _ in range(20))
        draw.text((100, 350 + 28 * line), words[:84].rpartition(" ")[0], "black", font)
    return page


def draw_pattern(pattern_index, rng):
    period, (left, top) = rng.uniform(30, 130), rng.uniform(0, 130, 2)
    y, x = (np.indices((600, 800)) + np.array([top, left])[:, None, None]) / period
    is_foreground = [
        (x % 1 < 0.5) ^ (y % 1 < 0.5),
        np.hypot(x % 1 - 0.5, y % 1 - 0.5) < rng.uniform(0.15, 0.35),
        (x % 1 < 0.15) | (y % 1 < 0.15),
        ((x + y * 2 // 1 / 2) % 1 < 0.08) | (y * 2 % 1 < 0.16),
    ][pattern_index]
    return Image.fromarray(
        np.uint8([rng.integers(0, 90, 3), rng.integers(160, 256, 3)])[is_foreground * 1]
    )


def add_watermark(photo):
    watermarked = photo.copy()
    layer = Image.new("L", photo.size)
    draw = ImageDraw.Draw(layer)
    for y in range(10, photo.height, 70):
        for x in range(-40 * (y // 70 % 2), photo.width, 130):
            draw.text((x, y), "hexstock", 100, font_size=22)
    draw.text((12, photo.height - 50), "© PICTURES", 255, font_size=36)
    watermarked.paste("yellow", mask=layer)
    return watermarked


def draw_screenshot(photo):
    window = Image.new("RGB", (1280, 800), "whitesmoke")
    draw = ImageDraw.Draw(window)
    draw.rectangle((0, 0, 1280, 56), "darkslategrey")
    draw.text((20, 12), "Viewer    File    Edit    Album    Share    Help", "white", font_size=26)
    for row, word in enumerate(["Recent", "Favourites", "People", "Places", "Imports", "Bin"]):
        draw.rounded_rectangle((20, 90 + 60 * row, 50, 120 + 60 * row), 6, "steelblue")
        draw.text((64, 92 + 60 * row), word, "black", font_size=24)
    resized = ImageOps.contain(photo, (840, 680))
    window.paste(resized, (330, 90))
    return window, (330, 90, *resized.size)


def enlarge_photo(photo, rng):
    large = ImageOps.contain(photo, (4242, 4242))
    noise = rng.integers(256, size=(large.height, large.width), dtype=np.uint8)
    return Image.blend(large, Image.fromarray(noise).convert("RGB"), 0.06)
