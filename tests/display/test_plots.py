"""Tests of plots, contact sheets and legends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hexsym.display import Axes, Cell, Series, line_plot, save_picture, scatter_plot, sheet
from hexsym.display.drawing import draw_legend, measure_text_width, truncate_text
from hexsym.images.palette import get_class_colour, make_colormap
from hexsym.runtime.errors import BadFileError


def find_pixels(image, rgb):
    """Return the (x, y) of every pixel with colour ``rgb``."""
    return np.argwhere((np.asarray(image) == rgb).all(axis=2))[:, ::-1]


def test_marker_positions_are_linear_with_y_up():
    image = scatter_plot([Series("", [x], [y]) for x, y in [(0, 0), (1, 30), (4, 40)]])
    first, second, third = (
        find_pixels(image, get_class_colour(index)).mean(axis=0) for index in range(3)
    )
    assert third[0] > first[0] and third[1] < first[1]
    assert (second - first) / (third - first) == pytest.approx([0.25, 0.75], abs=0.01)


def test_line_plot_connects_points_and_label_adds_legend():
    unlabelled, labelled = (line_plot([Series(name, [0, 1], [0, 0])]) for name in ("", "cost"))
    assert len(set(find_pixels(unlabelled, get_class_colour(0))[:, 0])) > 500
    assert find_pixels(labelled, get_class_colour(0))[:, 0].max() > unlabelled.width


@given(st.lists(st.floats(width=32), max_size=3))
def test_scatter_plot_accepts_any_floats(values):
    image = scatter_plot([Series("", values, values)], Axes(size=(200, 120), y_label="y"))
    assert bool(len(find_pixels(image, get_class_colour(0)))) == np.isfinite(values).any()


def test_sheet_is_row_major_and_preserves_aspect_ratio():
    cells = [
        Cell(Image.new("RGB", (40, 20), get_class_colour(index)), ["a\nb\udce9"])
        for index in range(3)
    ]
    image = sheet(cells, columns=2, side=100, title="three")
    first, second, third = (find_pixels(image, get_class_colour(index)) for index in range(3))
    assert tuple(np.ptp(first, axis=0) + 1) == (100, 50)
    assert second[0, 1] == first[0, 1] < third[0, 1]
    assert third[0, 0] == first[0, 0] < second[0, 0]


def test_legend_wraps_into_columns():
    image = draw_legend([(str(index), get_class_colour(index)) for index in range(40)], height=200)
    assert image.height <= 200
    assert all(len(find_pixels(image, get_class_colour(index))) for index in range(40))


def test_truncate_text_keeps_prefix_and_suffix():
    truncated = truncate_text("folder/" * 30 + "name.png", 150)
    assert measure_text_width(truncated) <= 150
    assert truncated.startswith("folder") and truncated.endswith("name.png")


def test_colour_ramp_luminance_is_monotonic():
    assert (np.diff(make_colormap(32) @ [0.3, 0.59, 0.11]) > 0).all()


def test_save_picture_selects_format_by_extension(tmp_path):
    save_picture(sheet([]), tmp_path / "a.JPG")
    with Image.open(tmp_path / "a.JPG") as image:
        assert image.format == "JPEG"
    with pytest.raises(BadFileError, match="must end in"):
        save_picture(sheet([]), tmp_path / "a.txt")
    assert len(list(tmp_path.iterdir())) == 1
