"""Line and scatter plots with axes and a legend, drawn with Pillow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from hexsym.display import drawing
from hexsym.display.drawing import MARGIN, MUTED_COLOUR, SMALL_FONT_SIZE, WHITE, draw_text
from hexsym.images.palette import Colour, get_class_colour

if TYPE_CHECKING:
    from hexsym.retrieval.search.evaluation import Measures

type Range = tuple[float, float]

_SUPERSAMPLING = 3
"""Pillow does not antialias shapes, so they are drawn at this scale and downsampled."""
_AXIS_PADDING = 10
"""Pixels between the limits of an axis and the edge of the plot area."""
_MAX_MARKER_COUNT = 25
"""A line with more points is drawn without markers."""
_MAX_CURVE_COUNT = 10
"""The number of easily distinguished palette colours."""


@dataclass(frozen=True)
class Series:
    """One data series of a plot. Non-finite points are skipped.

    Attributes:
        label: Legend label; empty for no legend entry.
        x, y: Coordinates, shape (points,).
        colour: RGB colour. Defaults to the palette colour for the series' index.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    colour: Colour | None = None
    marker: Literal["dot", "ring", "cross", "diamond"] = "dot"


@dataclass(frozen=True, kw_only=True)
class Axes:
    """Title, labels and limits of a plot. ``size`` excludes the legend."""

    title: str = ""
    x_label: str = ""
    y_label: str = ""
    x_range: Range | None = None
    y_range: Range | None = None
    size: tuple[int, int] = (640, 440)


def line_plot(series: Sequence[Series], axes: Axes | None = None) -> Image.Image:
    """Draw each series as a polyline.

    >>> line_plot([Series("", [1, 2, 3], [9, 4, 3])], Axes(x_label="step", y_label="cost")).size
    (640, 440)
    """
    return _add_legend(*draw_plot(series, axes or Axes(), draw_lines=True))


def scatter_plot(series: Sequence[Series], axes: Axes | None = None) -> Image.Image:
    """Draw each series as markers, later series on top."""
    return _add_legend(*draw_plot(series, axes or Axes(), draw_lines=False))


@dataclass(frozen=True)
class _AxisScale:
    """The limits of a linear axis and its tick labels by value."""

    low: float
    high: float
    ticks: dict[float, str]

    def to_pixels(self, values: Any, length: int) -> Any:
        fractions = (values - self.low) / (self.high - self.low)
        return _AXIS_PADDING + fractions * (length - 2 * _AXIS_PADDING)


def _choose_scale(values: NDArray[np.float64], limits: Range | None) -> _AxisScale:
    """Choose about six ticks at round values, which are integers if all ``values`` are."""
    low, high = limits or ((values.min(), values.max()) if len(values) else (0, 1))
    if high - low <= 1e-12 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 7))
    steps = (magnitude * multiplier for multiplier in (1, 2, 5, 10))
    step = next(step for step in steps if (high - low) / step <= 7.001)
    if not limits and high - low >= 1 and (values == values.round()).all():
        step = max(step, 1)
    decimals = max(-math.floor(math.log10(step) + 1e-9), 0)
    format_spec = f",.{decimals}f" if 1e-4 < max(abs(low), abs(high)) < 1e8 else ".4g"
    tick_indices = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ticks = {index * step: format(index * step, format_spec) for index in tick_indices}
    return _AxisScale(low, high, ticks)


def draw_plot(
    series: Sequence[Series], axes: Axes, draw_lines: bool
) -> tuple[Image.Image, list[tuple[str, Image.Image]]]:
    """Return a line or scatter plot without its legend, and the legend's (label, symbol) pairs."""
    point_sets = [np.column_stack([item.x, item.y]).astype(np.float64) for item in series]
    point_sets = [points[np.isfinite(points).all(axis=1)] for points in point_sets]
    all_x, all_y = np.vstack([np.empty((0, 2)), *point_sets]).T
    x_scale, y_scale = _choose_scale(all_x, axes.x_range), _choose_scale(all_y, axes.y_range)
    canvas = drawing.create_canvas(*axes.size)
    left, top, width, height = _draw_axes(canvas, axes, x_scale, y_scale)

    area = canvas.crop((left, top, left + width, top + height))
    area = area.resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING), Image.Resampling.NEAREST)
    radius = 3.0 if draw_lines else float(np.interp(len(all_x), [100, 3000], [4.5, 2]))
    legend_entries = []
    for index, (item, points) in enumerate(zip(series, point_sets, strict=True)):
        colour = item.colour or get_class_colour(index)
        x = x_scale.to_pixels(points[:, 0], width) * _SUPERSAMPLING
        y = (height - y_scale.to_pixels(points[:, 1], height)) * _SUPERSAMPLING
        path = list(zip(x.tolist(), y.tolist(), strict=True))
        if draw_lines and len(path) > 1:
            ImageDraw.Draw(area).line(path, colour, 2 * _SUPERSAMPLING, "curve")
        if not draw_lines or len(path) <= _MAX_MARKER_COUNT:
            _draw_markers(area, path, radius * _SUPERSAMPLING, item.marker, colour)
        if item.label:
            size = drawing.BODY_FONT_SIZE * _SUPERSAMPLING
            symbol = drawing.create_canvas(size, size)
            _draw_markers(symbol, [(size / 2, size / 2)], 5 * _SUPERSAMPLING, item.marker, colour)
            legend_entries.append((item.label, symbol.reduce(_SUPERSAMPLING)))
    canvas.paste(area.reduce(_SUPERSAMPLING), (left, top))
    return canvas, legend_entries


def _add_legend(plot: Image.Image, entries: Sequence[drawing.LegendEntry]) -> Image.Image:
    if not entries:
        return plot
    legend = drawing.draw_legend(entries, height=plot.height - 70)
    legend = drawing.stack_images([drawing.create_canvas(1, 30), legend])
    return drawing.stack_images([plot, legend], horizontal=True)


def _draw_axes(
    canvas: Image.Image, axes: Axes, x_scale: _AxisScale, y_scale: _AxisScale
) -> tuple[int, int, int, int]:
    """Draw the grid and all labels, and return the plot area as (left, top, width, height)."""
    widths = (drawing.measure_text_width(text, SMALL_FONT_SIZE) for text in y_scale.ticks.values())
    left = MARGIN + 24 * bool(axes.y_label) + max(widths, default=0) + 6
    top = MARGIN + 30 * bool(axes.title)
    right, bottom = canvas.width - MARGIN, canvas.height - MARGIN - 18 - 22 * bool(axes.x_label)
    width, height, draw = right - left, bottom - top, ImageDraw.Draw(canvas)
    for value, text in x_scale.ticks.items():
        x = left + int(x_scale.to_pixels(value, width))
        draw.line((x, top, x, bottom), drawing.GRID_COLOUR)
        draw_text(canvas, (x, bottom + 6), text, "ma", SMALL_FONT_SIZE, MUTED_COLOUR)
    for value, text in y_scale.ticks.items():
        y = top + int(height - y_scale.to_pixels(value, height))
        draw.line((left, y, right, y), drawing.GRID_COLOUR)
        draw_text(canvas, (left - 6, y), text, "rm", SMALL_FONT_SIZE, MUTED_COLOUR)
    draw.line((left, top, left, bottom, right, bottom), MUTED_COLOUR)
    title = drawing.truncate_text(axes.title, width, drawing.TITLE_FONT_SIZE)
    draw_text(canvas, (left, MARGIN - 2), title, "la", drawing.TITLE_FONT_SIZE)
    x_label = drawing.truncate_text(axes.x_label, width)
    draw_text(canvas, (left + width / 2, bottom + 26), x_label, "ma")
    if axes.y_label:
        label_image = drawing.create_canvas(height, 20)
        draw_text(label_image, (height / 2, 10), drawing.truncate_text(axes.y_label, height), "mm")
        canvas.paste(label_image.transpose(Image.Transpose.ROTATE_90), (MARGIN - 2, top))
    return left, top, width, height


def _draw_markers(
    image: Image.Image, points: list[tuple[float, float]], radius: float, shape: str, colour: Colour
) -> None:
    draw = ImageDraw.Draw(image)
    for x, y in points:
        if shape == "cross":
            for dy in radius, -radius:
                draw.line((x - radius, y - dy, x + radius, y + dy), colour, 2 * _SUPERSAMPLING)
        elif shape == "diamond":
            draw.regular_polygon((x, y, 7.5 * _SUPERSAMPLING), 4, 45, colour, WHITE, _SUPERSAMPLING)
        elif shape == "ring":
            draw.circle((x, y), radius, WHITE, colour, round(1.5 * _SUPERSAMPLING))
        else:
            draw.circle((x, y), radius + 1, colour, WHITE, 2)


def draw_precision_recall(
    curves: Mapping[str, Measures], overall: Measures | None = None
) -> Image.Image:
    """Draw the plot that :func:`build_precision_recall_plot` returns."""
    return line_plot(*build_precision_recall_plot(curves, overall))


def build_precision_recall_plot(
    curves: Mapping[str, Measures], overall: Measures | None = None
) -> tuple[list[Series], Axes]:
    """Return precision-recall curves by descending average precision, and ``overall`` in black.

    Of more than ``_MAX_CURVE_COUNT`` curves, only the best and the worst are included.
    """
    from hexsym.retrieval.search.evaluation import RECALL_LEVELS

    names = sorted(curves, key=lambda name: -curves[name].average_precision)
    title = "Precision-recall curves"
    if len(names) > _MAX_CURVE_COUNT:
        title += f": the best and worst of {len(names):,}"
        del names[_MAX_CURVE_COUNT // 2 : -_MAX_CURVE_COUNT // 2]
    series = [Series(name, RECALL_LEVELS, curves[name].curve) for name in names]
    if overall:
        series.append(Series("overall", RECALL_LEVELS, overall.curve, drawing.TEXT_COLOUR, "ring"))
    axes = Axes(title=title, x_label="recall", y_label="precision", x_range=(0, 1), y_range=(0, 1))
    return series, axes
