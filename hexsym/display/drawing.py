"""Drawing primitives on Pillow images: colours, text, contact sheets, legends and saving."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hexsym.images.box import Box
from hexsym.images.palette import Colour
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import check_output, make_format_marker, write_output
from hexsym.runtime.paths import FilePath

WHITE: Colour = (255, 255, 255)
TEXT_COLOUR: Colour = (33, 37, 45)
MUTED_COLOUR: Colour = (104, 112, 125)
GRID_COLOUR: Colour = (226, 229, 234)

TITLE_FONT_SIZE, BODY_FONT_SIZE, SMALL_FONT_SIZE = 17, 14, 12
MARGIN = 16
_CELL_SPACING, _LINE_HEIGHT, _TITLE_HEIGHT, _BORDER_WIDTH = 12, 17, 32, 3
_LEGEND_ROW_HEIGHT, _MAX_LEGEND_TEXT_WIDTH = 22, 240
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}

type LegendEntry = tuple[str, Colour | Image.Image]


def create_canvas(width: int, height: int) -> Image.Image:
    """Return a white RGB image."""
    return Image.new("RGB", (width, height), WHITE)


def fit_size(width: int, height: int, minimum: int, maximum: int) -> tuple[tuple[int, int], float]:
    """Return the (width, height) whose longer side is within the limits, and its scale factor."""
    scale = min(max(width, height, minimum), maximum) / max(width, height)
    return (max(round(width * scale), 1), max(round(height * scale), 1)), scale


def draw_outline(image: Image.Image, box: Box, scale: float, strokes: Mapping[int, Colour]) -> None:
    """Draw ``box * scale`` once with each of ``strokes`` (colour by width)."""
    corners = [scale * edge for edge in (box.x, box.y, box.right, box.bottom)]
    for stroke_width, colour in strokes.items():
        ImageDraw.Draw(image).rectangle(corners, None, colour, stroke_width)


def measure_text_width(text: str, font_size: int = BODY_FONT_SIZE) -> int:
    """Return the width of ``text`` in pixels."""
    return math.ceil(_load_font(font_size, text.isascii()).getlength(_replace_unprintable(text)))


def truncate_text(text: str, max_width: int, font_size: int = BODY_FONT_SIZE) -> str:
    """Replace the middle of ``text`` with an ellipsis until it fits in ``max_width`` pixels."""
    truncated, end_length = text, min(len(text), max_width) // 2
    while end_length and measure_text_width(truncated, font_size) > max_width:
        truncated = f"{text[:end_length]}...{text[-end_length:]}"
        end_length -= 1
    return truncated


def draw_text(
    image: Image.Image,
    position: tuple[float, float],
    text: str,
    anchor: str = "lm",
    font_size: int = BODY_FONT_SIZE,
    colour: Colour = TEXT_COLOUR,
) -> None:
    """Draw one line of text at ``position`` (x, y). ``anchor`` is a Pillow text anchor."""
    x, y = map(round, position)
    font = _load_font(font_size, text.isascii())
    ImageDraw.Draw(image).text((x, y), _replace_unprintable(text), colour, font, anchor)


def _replace_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


@functools.cache
def _load_font(font_size: int, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    # Pillow's default font has few non-ASCII glyphs, so other text uses a common system font.
    for name in () if is_ascii else ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, font_size)
    return ImageFont.load_default(font_size)


@dataclass(frozen=True)
class Cell:
    """One image of a contact sheet.

    Attributes:
        picture: A Pillow image, or a greyscale or RGB uint8 array.
        caption: Lines of text below the image. The first is emphasised.
        frame: Border colour; None for no border.
    """

    picture: Image.Image | NDArray[Any]
    caption: Sequence[str] = ()
    frame: Colour | None = None


def sheet(
    cells: Sequence[Cell], *, columns: int = 6, side: int = 160, title: str = ""
) -> Image.Image:
    """Draw a contact sheet of ``cells``, each resized so that its longer side is ``side`` pixels.

    >>> sheet([Cell(np.zeros((20, 40), np.uint8), ["wide.png", "0.93"])] * 3, columns=2).size
    (364, 280)
    """
    thumbnails = [_render_cell(cell, side) for cell in cells]
    max_height = max((thumbnail.height for thumbnail in thumbnails), default=0)
    line_count = max((len(cell.caption) for cell in cells), default=0)
    row_height = max_height + (line_count * _LINE_HEIGHT + 4 if line_count else 0) + _CELL_SPACING
    columns, column_width = max(min(columns, len(cells)), 1), side + _CELL_SPACING
    top = MARGIN + _TITLE_HEIGHT * bool(title)
    width = max(columns * column_width - _CELL_SPACING, measure_text_width(title, TITLE_FONT_SIZE))
    height = math.ceil(len(cells) / columns) * row_height - _CELL_SPACING
    canvas = create_canvas(width + 2 * MARGIN, top + height + MARGIN)
    draw_text(canvas, (MARGIN, MARGIN), title, "la", TITLE_FONT_SIZE)
    for index, (cell, thumbnail) in enumerate(zip(cells, thumbnails, strict=True)):
        row, column = divmod(index, columns)
        x, y = MARGIN + column * column_width, top + row * row_height + max_height
        canvas.paste(thumbnail, (x + (side - thumbnail.width) // 2, y - thumbnail.height))
        for line_index, text in enumerate(cell.caption):
            position = x + side / 2, y + 4 + line_index * _LINE_HEIGHT
            text = truncate_text(text, side, SMALL_FONT_SIZE)
            colour = MUTED_COLOUR if line_index else TEXT_COLOUR
            draw_text(canvas, position, text, "ma", SMALL_FONT_SIZE, colour)
    return canvas


def _render_cell(cell: Cell, side: int) -> Image.Image:
    image = Image.fromarray(cell.picture) if isinstance(cell.picture, np.ndarray) else cell.picture
    (width, height), _ = fit_size(*image.size, side, side)
    image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    if cell.frame:
        draw_outline(image, Box(0, 0, width - 1, height - 1), 1, {_BORDER_WIDTH: cell.frame})
    return image


def draw_legend(entries: Sequence[LegendEntry], *, height: int) -> Image.Image:
    """Draw (label, colour or symbol) ``entries`` in as many columns as fit ``height`` pixels."""
    names = [truncate_text(name, _MAX_LEGEND_TEXT_WIDTH) for name, _ in entries]
    row_count = max((height - 2 * MARGIN) // _LEGEND_ROW_HEIGHT, 1)
    column_width = _LEGEND_ROW_HEIGHT + max(map(measure_text_width, names), default=0) + MARGIN
    width = math.ceil(len(entries) / row_count) * column_width
    canvas = create_canvas(width, min(row_count, len(entries)) * _LEGEND_ROW_HEIGHT + 2 * MARGIN)
    for index, (name, (_, symbol)) in enumerate(zip(names, entries, strict=True)):
        column, row = divmod(index, row_count)
        x, y = column * column_width, MARGIN + row * _LEGEND_ROW_HEIGHT + _LEGEND_ROW_HEIGHT // 2
        if not isinstance(symbol, Image.Image):
            symbol = Image.new("RGB", (BODY_FONT_SIZE, BODY_FONT_SIZE), symbol)
        canvas.paste(symbol, (x, y - symbol.height // 2))
        draw_text(canvas, (x + _LEGEND_ROW_HEIGHT, y), name)
    return canvas


def stack_images(images: Sequence[Image.Image], *, horizontal: bool = False) -> Image.Image:
    """Concatenate images vertically (left-aligned) or horizontally (top-aligned)."""
    widths, heights = zip(*(image.size for image in images), strict=True)
    size = (sum(widths), max(heights)) if horizontal else (max(widths), sum(heights))
    canvas, offset = create_canvas(*size), 0
    for image in images:
        canvas.paste(image, (offset, 0) if horizontal else (0, offset))
        offset += image.width if horizontal else image.height
    return canvas


def validate_picture_path(path: FilePath, kind: str = "picture") -> str:
    """Check that ``path`` is a writable PNG, JPEG or WebP output, and return its Pillow format."""
    extension = os.path.splitext(path)[1].lower()
    if extension not in _FORMATS:
        raise BadFileError(path, f"an image's name must end in one of {', '.join(_FORMATS)}")
    check_output(path, kind)
    return _FORMATS[extension]


def save_picture(image: Image.Image, path: FilePath, *, kind: str = "picture") -> None:
    """Write ``image`` atomically as PNG, JPEG or WebP, tagged with the output type ``kind``."""
    file_format, exif = validate_picture_path(path, kind), Image.Exif()
    exif[270] = make_format_marker(kind)  # ImageDescription
    with write_output(path, kind) as file:
        image.save(file, file_format, quality=90, compress_level=3, exif=exif)
