"""A poster of each stage of the hexagonal region analysis, from pixels to region features."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hexsym.display import drawing
from hexsym.display.drawing import MUTED_COLOUR, SMALL_FONT_SIZE, WHITE, Cell, draw_text, sheet
from hexsym.hexagonal.analysis import Analysis
from hexsym.hexagonal.attention import ORIENTATIONS, window_cells
from hexsym.hexagonal.gabor import GaborBank
from hexsym.hexagonal.regions import ENERGY_NOISE_FLOOR
from hexsym.images.palette import get_class_colour, make_colormap, make_palette

_PANEL_SIZE = 420
"""Longer side of a stage's panel, in pixels. The poster is three panels wide."""
_CARD_SIZE = 247
_MAX_CARD_COUNT = 15
"""Number of regions whose features are drawn."""
_SUPERSAMPLING = 2
"""Panels are drawn at this scale and downsampled, for antialiasing."""
_INSET_CELL_COUNT = 22
"""Width of the magnified inset, in lattice cells."""
_KERNEL_SIZE = 49


def draw_stages(analysis: Analysis, *, title: str = "") -> Image.Image:
    """Draw each stage, the Gabor bank, and the features of the largest regions.

    >>> from hexsym.hexagonal.analysis import analyse
    >>> draw_stages(analyse(np.zeros((20, 60), np.uint8))).width
    1316
    """
    canvas = _LatticeCanvas(analysis)
    rows = analysis.summary()
    cards = [_draw_region_card(canvas, row) for row in rows[:_MAX_CARD_COUNT]]
    subject = "Regions" if len(cards) == len(rows) else f"The {len(cards)} largest regions"
    cards_title = f"{subject}, and their features (rows: scales; columns: orientations)"
    sheets = [
        sheet(_draw_stage_panels(canvas), columns=3, side=_PANEL_SIZE, title=title),
        sheet(_draw_filter_panels(analysis), columns=3, side=_PANEL_SIZE, title="Gabor bank"),
        sheet(cards, columns=5, side=_CARD_SIZE, title=cards_title),
    ]
    return drawing.stack_images(sheets)


class _LatticeCanvas:
    """Renders per-cell colours as hexagons."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, lattice = analysis, analysis.lattice
        self.scale = _SUPERSAMPLING * _PANEL_SIZE / max(lattice.height, lattice.width)
        self.cell_indices = lattice.render(np.arange(len(lattice)), self.scale)
        self.rgb = np.rint(255 * analysis.rgb.T).astype(np.uint8)
        faded_grey = 190 + self.rgb.mean(axis=1, keepdims=True) / 4
        self.faded_rgb = faded_grey.astype(np.uint8).repeat(3, 1)

    def render(self, colours: NDArray[Any]) -> Image.Image:
        return Image.fromarray(colours.astype(np.uint8).take(self.cell_indices, axis=0))

    def render_highlighted(self, mask: NDArray[np.bool_], colours: Any) -> Image.Image:
        return self.render(np.where(mask[:, None], colours, self.faded_rgb))


def _draw_stage_panels(canvas: _LatticeCanvas) -> list[Cell]:
    analysis = canvas.analysis
    lattice, votes, preview = analysis.lattice, analysis.votes, analysis.picture
    colours = np.where(votes.any(axis=0)[:, None], make_palette(6)[votes.argmax(0)], MUTED_COLOUR)
    skeleton = _add_orientation_legend(canvas.render_highlighted(analysis.skeleton, colours))
    edges = canvas.render_highlighted(analysis.edges, drawing.TEXT_COLOUR)
    path, regions = _draw_attention_path(canvas), _draw_regions(canvas)
    return [
        Cell(preview.pixels, ["Image", f"{preview.width:,} x {preview.height:,} pixels"]),
        Cell(_draw_lattice(canvas), ["Hexagonal samples", f"{lattice.inside.sum():,} cells"]),
        Cell(edges, ["Edges", f"{analysis.edges.sum():,} cells"]),
        Cell(skeleton, ["Skeleton", "coloured by the orientation that templates vote for"]),
        Cell(path, ["Attention window", f"fixations: {len(analysis.fixations):,}"]),
        Cell(regions, ["Regions", f"{len(analysis.regions.area)}, in their mean colours"]),
    ]


def _draw_lattice(canvas: _LatticeCanvas) -> Image.Image:
    """Draw the hexagonal samples, with a magnified inset at the maximum of the Gabor energy."""
    lattice, image = canvas.analysis.lattice, canvas.render(canvas.rgb)
    inset_size = min(image.size) // 2
    radius = _INSET_CELL_COUNT * lattice.spacing / 2
    if 2 * radius > min(lattice.height, lattice.width) / 2:
        return image
    energy = canvas.analysis.energy.sum(axis=(1, 2)) * lattice.inside
    max_position = lattice.width - radius, lattice.height - radius
    x, y = lattice.positions[energy.argmax()].clip(radius, max_position)
    offsets = np.linspace(-radius, radius, inset_size)
    cell_indices = lattice.nearest(x + offsets, y + offsets[:, None])
    pixels = canvas.rgb[cell_indices]
    pixels[_find_boundaries(cell_indices)] //= 2
    left = 0 if x > lattice.width / 2 else image.width - inset_size
    top = 0 if y > lattice.height / 2 else image.height - inset_size
    image.paste(Image.fromarray(pixels), (left, top))
    draw = ImageDraw.Draw(image)
    source_box = canvas.scale * np.array([x - radius, y - radius, x + radius, y + radius])
    for box in (source_box.tolist(), (left, top, left + inset_size, top + inset_size)):
        draw.rectangle(box, None, WHITE, 2 * _SUPERSAMPLING)
    return image


def _add_orientation_legend(image: Image.Image) -> Image.Image:
    """Draw a stroke for each orientation, in its colour, in the bottom left corner."""
    draw, size = ImageDraw.Draw(image), 22 * _SUPERSAMPLING
    draw.rectangle((0, image.height - size, size * len(ORIENTATIONS), image.height), WHITE)
    for index, angle in enumerate(ORIENTATIONS):
        x, y = (index + 0.5) * size, image.height - size / 2
        dx, dy = 0.36 * size * np.cos(angle), 0.36 * size * np.sin(angle)
        draw.line((x - dx, y + dy, x + dx, y - dy), get_class_colour(index), 3 * _SUPERSAMPLING)
    return image


def _draw_attention_path(canvas: _LatticeCanvas) -> Image.Image:
    analysis = canvas.analysis
    colours = canvas.faded_rgb.copy()
    colours[window_cells(analysis.fixations[0], analysis.lattice)] = (250, 214, 160)
    colours[analysis.skeleton] = MUTED_COLOUR
    image = canvas.render(colours)
    draw = ImageDraw.Draw(image)
    points = (analysis.lattice.positions[analysis.fixations] * canvas.scale).tolist()
    draw.line([tuple(point) for point in points], get_class_colour(0), _SUPERSAMPLING)
    for point in points[1:]:
        draw.circle(point, 3.5 * _SUPERSAMPLING, get_class_colour(0), WHITE, _SUPERSAMPLING)
    draw.circle(points[0], 5 * _SUPERSAMPLING, get_class_colour(3), WHITE, _SUPERSAMPLING)
    return image


def _draw_regions(canvas: _LatticeCanvas) -> Image.Image:
    analysis, labels = canvas.analysis, canvas.analysis.labels
    lattice, region_count = analysis.lattice, len(analysis.regions.area)
    mean_colours = [canvas.rgb[labels == region].mean(axis=0) for region in range(region_count)]
    # The last colour is for label -1, outside the image.
    pixels = np.array([*mean_colours, WHITE], np.uint8)[labels[canvas.cell_indices]]
    pixels[_find_boundaries(labels[canvas.cell_indices])] = WHITE
    image = Image.fromarray(pixels)
    # Each number is drawn at its region's maximum erosion depth.
    neighbours = lattice.neighbours
    interior = ((labels[neighbours] == labels) & (neighbours != np.arange(len(labels)))).all(axis=0)
    erosion_depth = np.zeros(len(labels), int)
    while interior.any():
        erosion_depth += interior
        interior &= interior[neighbours].all(axis=0)
    for region in range(min(region_count, _MAX_CARD_COUNT)):
        deepest_cell = np.where(labels == region, erosion_depth, -1).argmax()
        x, y = lattice.positions[deepest_cell] * canvas.scale
        ImageDraw.Draw(image).circle((x, y), 9 * _SUPERSAMPLING, WHITE)
        draw_text(image, (x, y), str(region + 1), "mm", SMALL_FONT_SIZE * _SUPERSAMPLING)
    return image


def _find_boundaries(labels: NDArray[Any]) -> NDArray[np.bool_]:
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[1:] = labels[1:] != labels[:-1]
    is_boundary[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return is_boundary


def _draw_filter_panels(analysis: Analysis) -> list[Cell]:
    bank, energy = analysis.bank, _draw_energy(analysis)
    return [
        Cell(_draw_kernels(bank), ["Even filters", "rows: scales; columns: orientations"]),
        Cell(_draw_passbands(bank), ["Passbands", "each filter's gain over the frequency plane"]),
        Cell(energy, ["Local energy", "at the finest scale, in each cell's strongest orientation"]),
    ]


def _draw_kernels(bank: GaborBank) -> Image.Image:
    scale_count, orientation_count = bank.shape
    stride = _KERNEL_SIZE + 3
    image = drawing.create_canvas(orientation_count * stride - 3, scale_count * stride - 3)
    offsets = np.linspace(-2, 2, _KERNEL_SIZE) * np.max(bank.sigmas)
    for scale, orientation in np.ndindex(scale_count, orientation_count):
        even_kernel = bank.kernel(scale, bank.angles[orientation], offsets, offsets[:, None]).real
        tile = Image.fromarray((128 + 127 * even_kernel).astype(np.uint8))
        image.paste(tile, (orientation * stride, scale * stride))
    return image


def _draw_passbands(bank: GaborBank) -> Image.Image:
    height = _PANEL_SIZE * 5 // 8
    max_frequency = 1.5 * max(bank.frequencies)
    x = np.linspace(-max_frequency, max_frequency, _PANEL_SIZE)
    y = (np.arange(height)[:, None] - height * 0.9) * (x[1] - x[0])
    gains = (
        bank.gain(scale, angle, x, y) for scale in range(bank.shape[0]) for angle in bank.angles
    )
    return _draw_heat_map(functools.reduce(np.maximum, gains))


def _draw_energy(analysis: Analysis) -> Image.Image:
    lattice, max_energy = analysis.lattice, analysis.energy[:, 0].max(axis=1)
    max_energy = max_energy / max(float(max_energy[lattice.inside].max()), 100 * ENERGY_NOISE_FLOOR)
    scale = _PANEL_SIZE / max(lattice.height, lattice.width)
    return _draw_heat_map(lattice.restore(max_energy, scale))


def _draw_region_card(canvas: _LatticeCanvas, row: dict[str, Any]) -> Cell:
    """Draw one region above heat maps of its shape descriptor, Gabor means and Gabor variances."""
    analysis, region = canvas.analysis, row["region"] - 1
    is_member = (analysis.labels == region)[:, None]
    region_image = canvas.render(np.where(is_member, canvas.rgb, drawing.GRID_COLOUR))
    region_image.thumbnail((_CARD_SIZE, _CARD_SIZE * 2 // 3))
    scale_count, orientation_count = analysis.bank.shape
    cell_size = (_CARD_SIZE - 12) // (3 * orientation_count)
    width, top = orientation_count * cell_size, region_image.height + 4
    height = top + scale_count * cell_size + drawing.BODY_FONT_SIZE + 2
    card = drawing.create_canvas(_CARD_SIZE, height)
    card.paste(region_image, ((_CARD_SIZE - region_image.width) // 2, 0))
    # The shape descriptor lists coarse scales first, so it is flipped to match the other tables.
    shape = analysis.regions.shape[region, ::-1]
    means, variances = analysis.regions.texture[region]
    tables = {"shape": shape / (shape.max() or 1), "means": means, "variances": variances}
    for index, (name, table) in enumerate(tables.items()):
        left = index * (_CARD_SIZE - width) // 2
        card.paste(_draw_heat_map(table.repeat(cell_size, 0).repeat(cell_size, 1)), (left, top))
        draw_text(card, (left + width / 2, height - 3), name, "ms", SMALL_FONT_SIZE, MUTED_COLOUR)
    orientation_text = "" if row["orientation"] is None else f", orientation {row['orientation']:g}"
    return Cell(card, [f"{row['region']}: {row['area']:.1%}, {row['colour']}{orientation_text}"])


def _draw_heat_map(values: NDArray[Any]) -> Image.Image:
    return Image.fromarray(make_colormap()[(255 * values.clip(0, 1)).astype(np.uint8)])
