"""Masks as users save them: directories, backgrounds and painted copies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFilter

from hexsym.runtime.errors import BadFileError
from hexsym.runtime.job import Job
from hexsym.segmentation.annotations import (
    iterate_class_strips,
    list_source_names,
    open_annotated_images,
)

CLASSES = np.kron(np.arange(9).reshape(3, 3) * 2 % 7 % 3, np.ones((40, 40), int)).astype(np.uint8)
IMAGE = (60 + 60 * CLASSES + np.random.default_rng(0).normal(0, 8, CLASSES.shape)).astype(np.uint8)
IS_SCRIBBLE = (abs(np.indices(CLASSES.shape) % 40 - 20) < 8).all(axis=0)
SCRIBBLES = (CLASSES + 1) * IS_SCRIBBLE


def read_names(source, labels, **options):
    """Return the class name of each pixel of each image; "" where unlabelled."""
    images = open_annotated_images(source, labels, None, Job(on_note=lambda _: None), **options)
    return [
        np.array([*sorted(annotations.labels.values()), ""])[
            np.vstack([strip for _, strip in iterate_class_strips(annotations, 120)])
        ]
        for _, annotations in images
    ]


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("mask", [CLASSES, (CLASSES == 2) * np.uint8(255)])
def test_zero_of_a_complete_mask_is_a_class(mask):
    assert_array_equal(read_names(IMAGE, mask)[0], mask.astype(str))
    assert_array_equal(read_names(IMAGE, mask, zero_is_class=False)[0] == "", mask == 0)


@pytest.mark.parametrize("mask", [SCRIBBLES, SCRIBBLES * (CLASSES == 2)])
def test_zero_beside_scribbles_is_unlabelled(mask):
    assert_array_equal(read_names(IMAGE, mask)[0] == "", mask == 0)
    assert_array_equal(read_names(IMAGE, mask, zero_is_class=True)[0], mask.astype(str))


def test_ambiguous_zero_names_the_option():
    mask = (CLASSES == 2).astype(np.uint8)
    image = np.random.default_rng(0).normal(100 + 2.5 * mask, 8).astype(np.uint8)
    with pytest.raises(BadFileError, match="--zero class or --zero unlabelled"):
        read_names(image, mask)


def test_white_background_of_a_complete_colour_mask_is_a_class():
    colours = np.array([(255, 255, 255), (255, 0, 0), (0, 0, 255)], np.uint8)[CLASSES]
    assert_array_equal(
        read_names(IMAGE, colours)[0], np.array(["0", "#ff0000", "#0000ff"])[CLASSES]
    )


@pytest.mark.parametrize("is_colour", [False, True])
def test_colours_painted_over_a_copy_are_the_classes(is_colour):
    copy = np.dstack([IMAGE, IMAGE // (1 + is_colour), IMAGE])
    scene = copy.copy() if is_colour else IMAGE.astype(np.uint16) * 16
    paints = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)
    copy[IS_SCRIBBLE] = paints[CLASSES[IS_SCRIBBLE]]
    expected = np.array(["", "#ff0000", "#00ff00", "#0000ff"])[SCRIBBLES]
    assert_array_equal(read_names(scene, copy)[0], expected)


@pytest.mark.parametrize("image", [IMAGE, np.dstack([IMAGE] * 3)])
def test_image_given_as_a_mask_is_rejected(image):
    with pytest.raises(BadFileError, match="is an image, not a mask"):
        read_names(image, image)


def test_masks_whose_palettes_differ_are_matched_by_colour():
    colours, masks = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8), []
    for order in np.array([[0, 1, 2, 3], [0, 2, 1, 3]], np.uint8):
        masks.append(Image.fromarray(order[SCRIBBLES]))
        masks[-1].putpalette(colours[order].tobytes())
    expected = np.array(["", "#ff0000", "#00ff00", "#0000ff"])[SCRIBBLES]
    assert_array_equal(read_names([IMAGE] * 2, masks), [expected] * 2)
    assert_array_equal(read_names([IMAGE] * 2, [masks[1], colours[SCRIBBLES]]), [expected] * 2)


def test_blurred_edges_of_a_binary_mask_are_not_classes():
    mask = Image.fromarray((CLASSES == 2) * np.uint8(255)).filter(ImageFilter.GaussianBlur(2))
    assert set(read_names(IMAGE, mask)[0].ravel()) == {"", "0", "255"}


def test_repeated_labels_are_merged_and_conflicts_are_unlabelled():
    first, second = SCRIBBLES * (CLASSES < 2), SCRIBBLES * (CLASSES > 0)
    second[20, 20] = 3
    expected = np.array(["", "1", "2", "3"])[SCRIBBLES]
    expected[20, 20] = ""
    assert_array_equal(read_names(IMAGE, [first, second])[0], expected)


@pytest.mark.parametrize("pattern", ["masks/{}.png", "images/masks/{}.tif", "images/{}_mask.png"])
def test_directory_of_masks_is_matched_by_stem(tmp_path, pattern):
    for stem in "a", "b", "empty", "unannotated":
        save_image(tmp_path / "images" / f"{stem}.jpg", IMAGE)
    for stem, mask in ("a", SCRIBBLES), ("B", SCRIBBLES * (CLASSES == 1)), ("empty", 0 * CLASSES):
        save_image(tmp_path / pattern.format(stem), mask)
    first, second = read_names(tmp_path / "images", (tmp_path / pattern).parent)
    assert (set(first.ravel()), set(second.ravel())) == ({"", "1", "2", "3"}, {"", "2"})


def test_unmatched_and_ambiguous_stems_are_rejected(tmp_path):
    for name in "images/a.png", "masks/b.png":
        save_image(tmp_path / name, SCRIBBLES)
    with pytest.raises(BadFileError, match="no file has the stem"):
        read_names(tmp_path / "images", tmp_path / "masks")
    for name in "masks/a.png", "masks/a.tif":
        save_image(tmp_path / name, SCRIBBLES)
    with pytest.raises(BadFileError, match="several label files"):
        read_names(tmp_path / "images", tmp_path / "masks")


def test_merged_annotations_list_their_files(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.png", "b.png")]
    for path in paths:
        Image.fromarray(SCRIBBLES).save(path)
    [(_, annotations)] = open_annotated_images(IMAGE, paths, None, Job())
    assert list_source_names(annotations) == paths
