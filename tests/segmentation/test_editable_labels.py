"""Brush strokes, and the label rasters in which they are saved."""

import contextlib
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from hexsym.images.box import Box
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.segmentation.editable_labels import Stroke
from hexsym.segmentation.label_directory import LabelDirectory

LINE = Stroke(np.array([[500.0, 10], [530, 10]]), 3, 1)


@pytest.fixture
def open_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "a", "b":
        Image.new("L", (600, 40)).save(tmp_path / f"images/{name}.png")
    return lambda: contextlib.closing(
        LabelDirectory(tmp_path / "images", tmp_path / "labels", Job())
    )


def compute_segment_distance(point, start, end):
    """Return the distance between complex numbers and a segment."""
    if start != end and 0 <= (relative := (point - start) / (end - start)).real <= 1:
        return abs(relative.imag * abs(end - start))
    return min(abs(point - start), abs(point - end))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.floats(-8, 24)] * 2), min_size=1, max_size=4), st.integers(1, 9))
def test_stroke_covers_the_pixels_within_its_radius(points, diameter):
    box = Box(3, 2, 12, 9)
    vertices = [complex(math.floor(x) - box.x, math.floor(y) - box.y) for x, y in points]
    segments = list(zip(vertices, vertices[1:] + vertices[-1:], strict=True))
    mask = Stroke(np.array(points), diameter, 1).rasterise(box)
    for (y, x), is_covered in np.ndenumerate(mask):
        distance = min(compute_segment_distance(complex(x, y), *segment) for segment in segments)
        assert is_covered == (distance < diameter / 2) or math.isclose(distance, diameter / 2)


def test_strokes_undo_and_classes_are_saved_at_once(open_directory, tmp_path):
    def read_mask():
        return np.asarray(Image.open(tmp_path / "labels/b.tif"))

    with open_directory() as directory:
        directory.set_class(None, "water", "navy")
        directory.set_class(None, "森林", None)
        labels = directory.get_labels(1)
        labels.paint(LINE, directory.legend)
        assert_array_equal(painted := read_mask(), LINE.rasterise(Box(0, 0, 600, 40)))
        assert labels.read_overview(1, (0, 0))[4:6, 250:266].all()
        labels.paint(Stroke(LINE.points, 9, 0), directory.legend)
        assert not read_mask().any()
        labels.undo(directory.legend)
        assert_array_equal(read_mask(), painted)
        labels.undo(directory.legend, redo=True)
        assert not read_mask().any()
        labels.undo(directory.legend)
        directory.set_class(1, "lake", "navy")
        with pytest.raises(BadInputError, match="erase the strokes of 'lake' in b"):
            directory.remove_class(1)
        with pytest.raises(BadInputError, match="already exists"):
            directory.set_class(None, "Lake", None)
        with pytest.raises(BadFileError, match="in use"):
            open_directory()
    with open_directory() as directory:
        assert directory.legend.labels == ("lake", "森林")
        assert directory.legend.colours[0] == "#000080"
        assert directory.get_labels(1).tiles == labels.tiles


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_another_programs_mask_is_rejected_at_the_start(open_directory, tmp_path, name):
    (tmp_path / "labels").mkdir()
    Image.new("L", (600, 40), 7).save(tmp_path / "labels" / name)
    with pytest.raises(BadFileError, match="not a mask that hexsym annotate wrote"):
        open_directory()


def test_mask_that_is_replaced_while_editing_is_not_overwritten(open_directory, tmp_path):
    with open_directory() as directory:
        directory.set_class(None, "water", None)
        Image.new("L", (600, 40), 7).save(path := tmp_path / "labels/a.tif")
        with pytest.raises(BadFileError, match="not a mask that hexsym annotate wrote"):
            directory.get_labels(0).paint(LINE, directory.legend)
    assert Image.open(path).getextrema() == (7, 7)


def test_masks_that_disagree_on_a_class_are_rejected(open_directory, tmp_path):
    with open_directory() as directory:
        directory.set_class(None, "water", None)
        shutil.copy(tmp_path / "labels/a.tif", tmp_path / "labels/b.tif")
        directory.set_class(1, "road", None)
    with pytest.raises(BadFileError, match="is 'water', but 'road'"):
        open_directory()
