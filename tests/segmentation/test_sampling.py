"""Sampling of annotated pixels, and their spatial folds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hexsym.learning.folds import NO_FOLD
from hexsym.runtime.job import Job
from hexsym.segmentation.annotations import open_annotated_images
from hexsym.segmentation.sampling import assign_block_folds, sample_annotated_pixels

Y, X = np.mgrid[:128, :128]


def sample_masks(masks, max_count=10**6):
    masks, job = [mask.astype(np.uint8) for mask in masks], Job(on_note=lambda _: None)
    images = [
        image for mask in masks for image in open_annotated_images(mask, mask, None, job, False)
    ]
    return sample_annotated_pixels(images, max_count)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([7, 1 << 16]), st.sampled_from([20, 10_000]))
def test_sample_has_distinct_pixels_with_their_classes(seed, width, max_count):
    masks = np.zeros((2, 5, width), np.uint8)  # A wide mask is read two rows at a time.
    masks[..., -7:] = np.random.default_rng(seed).integers(3, size=(2, 5, 7)) * [[[1]], [[2]]]
    sample = sample_masks(masks, max_count)
    codes = np.array(sample.labels, int)[sample.classes]
    assert_array_equal(codes, masks[sample.images, sample.y, sample.x])
    assert len(set(zip(sample.images, sample.y, sample.x, strict=True))) == len(sample)
    assert len(sample) == pytest.approx(min(max_count, np.count_nonzero(masks)), abs=3)
    assert sample.estimate_areas().sum() == pytest.approx(np.count_nonzero(masks))


def test_classes_are_sampled_by_the_square_root_of_their_area():
    counts = sample_masks([np.where(Y < 4, 1, 2 * (Y < 68))], 500).count_classes()
    assert counts == pytest.approx([100, 400], abs=1)


def test_connected_class_is_split_into_blocks_of_all_folds():
    sample = sample_masks([1 + (Y % 16 < 4) * (X % 16 < 4)])
    folds = assign_block_folds(sample, 3)
    assert len(set(zip(sample.y // 32, sample.x // 32, folds, strict=True))) == 16
    assert len(set(zip(sample.classes, folds, strict=True))) == 6


def test_several_images_are_held_out_whole():
    sample = sample_masks([1 + (X > 64)] * 4, 1000)
    assert len(set(zip(sample.images, assign_block_folds(sample, 3), strict=True))) == 4


def test_localised_class_is_sliced_and_a_single_pixel_is_never_held_out():
    mask = np.where((Y < 20) & (X < 20), 2, 1)
    mask[100, 100] = 3
    sample = sample_masks([mask])
    folds = assign_block_folds(sample, 3)
    assert sample.is_localised.tolist() == [False, True, True]
    assert set(folds[sample.classes == 1]) == {0, 1, 2} and folds[sample.classes == 2] == NO_FOLD


@pytest.mark.parametrize("max_count", [2000, 10**6])
def test_coverage_is_that_of_the_thinnest_class(max_count):
    coverage = sample_masks([1 + (X % 16 < 4)], max_count).estimate_min_coverage(16)
    assert coverage == pytest.approx(0.25, abs=0.02)
