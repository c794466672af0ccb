"""Overlay of a segmentation map or similarity map on its image, with a legend."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hexsym.display import drawing
from hexsym.display.drawing import GRID_COLOUR, MARGIN, TEXT_COLOUR, WHITE, LegendEntry
from hexsym.images.box import Box
from hexsym.images.palette import make_colormap
from hexsym.images.picture import read_picture
from hexsym.images.source import Source
from hexsym.learning.accuracy import format_percentage
from hexsym.segmentation.map_writer import TextureMap

_SIZE_RANGE = 640, 1024
"""Minimum and maximum length of an overlay's longer side, in pixels."""
_OPACITY = 0.55
_STRIPE_PERIOD = 8
_STRIP_HEIGHT = 4 * _STRIPE_PERIOD
"""Rows blended at a time, which bounds the temporary arrays."""
_MAX_LEGEND_CLASSES = 60


def draw_overlay(image: Source, found: TextureMap, *, outline: Box | None = None) -> Image.Image:
    """Blend the map ``found`` over ``image``, with a legend and any rectangle ``outline``.

    Unknown regions are hatched, and no-data regions are plain grey.
    """
    blended = blend_map(image, found, outline)
    height = blended.height + 2 * MARGIN
    legend = drawing.draw_legend(list_legend_entries(found), height=max(height, _SIZE_RANGE[0]))
    legend_x = blended.width + 2 * MARGIN
    canvas = drawing.create_canvas(legend_x + legend.width, max(height, legend.height))
    canvas.paste(blended, (MARGIN, MARGIN))
    canvas.paste(legend, (legend_x, 0))
    return canvas


def blend_map(image: Source, texture_map: TextureMap, outline: Box | None = None) -> Image.Image:
    """Return the image of :func:`draw_overlay` without the legend and margins."""
    preview = read_picture(image, side=_SIZE_RANGE[1])
    full_width, full_height = preview.width, preview.height
    (width, height), scale = drawing.fit_size(full_width, full_height, *_SIZE_RANGE)
    # Greyscale reserves colour for the map. Satellite bands are dim without a contrast stretch.
    stretched = ImageOps.autocontrast(Image.fromarray(preview.pixels).convert("L"), 1)
    grey = np.asarray(stretched.resize((width, height)))
    del preview, stretched
    colours, no_data_mask = _colourise_map(texture_map)
    canvas, grid, step = Image.new("RGB", (width, height)), texture_map.grid, texture_map.step
    rows = grid.find_nearest_cells(0, (np.arange(height) + 0.5) * full_height / height)
    columns = grid.find_nearest_cells(1, (np.arange(width) + 0.5) * full_width / width)
    for top in range(0, height, _STRIP_HEIGHT):
        strip_rows = slice(top, top + _STRIP_HEIGHT)
        cells = np.ix_(rows[strip_rows] // step, columns // step)
        strip = colours[cells] * _OPACITY + grey[strip_rows, :, None] * (1 - _OPACITY)
        if texture_map.unknown:
            is_hatched = texture_map.layers["unknown"][cells] & _make_stripe_mask(*strip.shape[:2])
            strip[is_hatched] = TEXT_COLOUR
        strip[no_data_mask[cells]] = GRID_COLOUR
        canvas.paste(Image.fromarray(strip.astype(np.uint8)), (0, top))
    if outline:
        box = outline.clip(full_width, full_height)
        drawing.draw_outline(canvas, box, scale, {4: WHITE, 2: TEXT_COLOUR})
    return canvas


def list_legend_entries(texture_map: TextureMap) -> list[LegendEntry]:
    """Return the legend. A class's percentage includes its unknown cells, as in the tables."""
    entries: list[LegendEntry]
    if legend := texture_map.legend:
        fractions = texture_map.fractions
        largest = sorted(fractions, key=lambda label: -fractions[label])[:_MAX_LEGEND_CLASSES]
        entries = [
            (f"{label} ({format_percentage(fractions[label])})", (red, green, blue))
            for label, (red, green, blue) in zip(legend.labels, legend.rgb.tolist(), strict=True)
            if label in largest and fractions[label]
        ]
        swatch = Image.new("RGB", (drawing.BODY_FONT_SIZE,) * 2, GRID_COLOUR)
        swatch.paste(TEXT_COLOUR, mask=Image.fromarray(_make_stripe_mask(*swatch.size)))
        unknown_fraction = texture_map.unknown / max(sum(texture_map.counts.values()), 1)
        entries.append((f"also unknown ({format_percentage(unknown_fraction)})", swatch))
    else:
        ticks = {"1 (similar)": 100, "0.75": 75, "0.5": 50, "0.25": 25, "0 (dissimilar)": 0}
        colour_map = make_colormap(101).tolist()
        entries = [(name, tuple(colour_map[level])) for name, level in ticks.items()]
    return [*entries, ("no data", GRID_COLOUR)] if texture_map.empty else entries


def _colourise_map(texture_map: TextureMap) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return the RGB colours (rows, columns, 3) and the no-data mask."""
    if legend := texture_map.legend:
        indices = texture_map.layers["labels"]
        return legend.rgb.take(indices, axis=0, mode="clip"), indices >= len(legend.labels)
    similarity = texture_map.layers["likeness"]
    levels = np.rint(np.nan_to_num(similarity) * 100).astype(np.uint8)
    return make_colormap(101)[levels], np.isnan(similarity)


def _make_stripe_mask(height: int, width: int) -> NDArray[np.bool_]:
    return np.asarray(np.add.outer(range(height), range(width)) % _STRIPE_PERIOD < 2)
