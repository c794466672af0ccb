import numpy as np
import pytest

from hexsym.images import find_classes, open_raster, read_picture, samples


def test_samples_are_deterministic():
    for make, name in ((samples.texture, "gravel"), (samples.photo, "city")):
        assert np.array_equal(make(name, 1), make(name, 1))
        assert not np.array_equal(make(name, 1), make(name, 2))


def test_write_samples_matches_documented_layout(tmp_path):
    samples.write_samples(tmp_path)
    assert tuple(find_classes(tmp_path / "textures")) == samples.TEXTURE_CLASSES
    assert tuple(find_classes(tmp_path / "photos")) == samples.PHOTO_THEMES
    crop = read_picture(tmp_path / "queries/crop.jpg").pixels
    source = read_picture(tmp_path / samples.CROP_SOURCE, box=samples.CROP_BOX).pixels
    assert np.abs(crop - source.astype(int)).mean() < 4
    with open_raster(tmp_path / "scene-labels.png") as raster:
        labels = raster.read().pixels[..., 0]
    assert np.array_equal(labels[labels > 0] - 1, samples.scene()[1][labels > 0])
    with pytest.raises(FileExistsError):
        samples.write_samples(tmp_path)
