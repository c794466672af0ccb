"""Scenes in another unit, offset, band order, pixel size or fill value than the training scene."""

import json

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from hexsym.features.descriptor import Descriptor, choose_descriptor
from hexsym.images import BandFiles, open_raster
from hexsym.runtime.errors import BadFileError

SPECTRA = np.array(
    [[400, 500, 300, 150, 80], [300, 700, 400, 3000, 1400], [1200, 1500, 1700, 2400, 2900]]
)
CLASSES = (np.arange(48) // 16).repeat(48).reshape(48, 48)
SCENE = (SPECTRA[CLASSES] * np.random.default_rng(0).normal(1, 0.05, (48, 48, 5))).astype("u2")
REFLECTANCE = (SCENE / 10_000).astype("f4")
NAMES = "B04", "B08", "B8A", "B11", "B12"


def save_scene(path, pixels, size=10, crs="EPSG:32633", **attributes):
    transform, count = rasterio.Affine(size, 0, 5e5, 0, -size, 8.4e6), pixels.shape[2]
    with rasterio.open(path, "w", None, 48, 48, count, crs, transform, pixels.dtype) as file:
        file.write(np.moveaxis(pixels, 2, 0))
        for name, value in attributes.items():
            setattr(file, name, value if isinstance(value, tuple) else [value] * count)
    return path


def read_as_trained(training_scenes, scene, **options):
    tree = choose_descriptor(training_scenes, is_scene=True, **options).to_tree()
    descriptor = Descriptor.from_tree(tree | {"scene": json.loads(json.dumps(tree["scene"]))})
    with open_raster(scene) as raster:
        for _ in range(2):  # A second call changes nothing.
            assert descriptor.for_raster(raster) is descriptor
        return raster.read()


@pytest.mark.parametrize(
    ("trained", "scene"),
    [
        (SCENE, REFLECTANCE),
        (SCENE, SCENE.astype("f4")),
        (REFLECTANCE, SCENE),
        (REFLECTANCE, SCENE.astype("i2")),
        (REFLECTANCE, 100 * REFLECTANCE),
        (SCENE[..., :1], SCENE[..., :1] * 16),
    ],
)
def test_undeclared_unit_is_converted(trained, scene):
    actual = read_as_trained([trained], scene).pixels
    assert actual.dtype == trained.dtype
    assert_allclose(actual, trained, rtol=1e-5)


@pytest.mark.parametrize("class_index", range(3))
@pytest.mark.parametrize("bands", [slice(None), slice(4, 5)])
def test_scene_of_one_class_is_unchanged(class_index, bands):
    crop = SCENE[16 * class_index :, :, bands][:16]
    assert_array_equal(read_as_trained([SCENE[..., bands]], crop).pixels, crop)


def test_hazy_scene_is_unchanged():
    hazy = SCENE + np.array([900, 700, 500, 300, 100], "u2")
    assert_array_equal(read_as_trained([SCENE], hazy).pixels, hazy)


@pytest.mark.parametrize("name", ["a.tif", "a.img"])
def test_declared_scale_and_offset_are_applied(tmp_path, name):
    declared = save_scene(tmp_path / name, SCENE + 1000, scales=1e-4, offsets=-0.1)
    other = save_scene(tmp_path / "b.tif", SCENE * 2, scales=5e-5)
    for trained, expected in (other, SCENE * 2), (SCENE, SCENE), (REFLECTANCE, REFLECTANCE):
        assert_allclose(read_as_trained([trained], declared).pixels, expected, rtol=1e-4)
    for scene in SCENE, REFLECTANCE, SCENE + 1000:
        assert_array_equal(read_as_trained([declared], scene).pixels, SCENE + 1000)


@pytest.mark.parametrize(
    ("trained", "scene", "cause"),
    [
        (SCENE, SCENE + 1000, r"offset of about \+1e\+03"),
        (SCENE + 1000, SCENE, "offset"),
        (REFLECTANCE[..., :1] * 100, REFLECTANCE[..., :1] * 100 + 273.15, "offset"),
        (REFLECTANCE, REFLECTANCE * 1500, "unit differs"),
        (REFLECTANCE, ((REFLECTANCE + 0.2) / 2.75e-5).astype("u2"), "unit differs|offset"),
        (SCENE, SCENE[..., [2, 1, 0, 4, 3]], "band order.*3, 2, 1, 5, 4"),
    ],
)
def test_undeclared_difference_is_named(trained, scene, cause):
    with pytest.raises(BadFileError, match=cause):
        read_as_trained([trained], scene)


def test_any_training_scene_may_match():
    assert_array_equal(read_as_trained([SCENE, SCENE + 1000], SCENE + 1000).pixels, SCENE + 1000)


def test_named_bands_are_reordered_or_rejected(tmp_path):
    def save_bands(prefix, names):
        paths = [tmp_path / f"{prefix}_{name}_10m.tif" for name in names]
        return [save_scene(path, SCENE[..., [index]]) for index, path in enumerate(paths)]

    trained = [BandFiles(save_bands("T33_2024", NAMES))]
    stack = save_scene(tmp_path / "stack.tif", SCENE[..., ::-1], descriptions=NAMES[::-1])
    for scene in BandFiles(sorted(save_bands("T34_2025", NAMES))), stack:
        assert_array_equal(read_as_trained(trained, scene, bands=[1, 3]).pixels, SCENE)
    with pytest.raises(BadFileError, match="bands are B3, B8"):
        read_as_trained(trained, BandFiles(save_bands("a", ("B03", *NAMES[1:]))))


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u2", 0), ("u2", 65_535), ("i2", -9999), ("f4", -9999)]
)
def test_undeclared_fill_value_is_no_data(dtype, fill):
    filled = SCENE.astype(dtype)
    filled[:, :20] = fill
    block = read_as_trained([SCENE], filled)
    assert_array_equal(block.valid, filled[..., 0] != fill)
    assert_array_equal(read_as_trained([filled], SCENE).pixels, SCENE)


def test_pixel_size_is_compared_on_the_ground(tmp_path):
    trained = [save_scene(tmp_path / "a.tif", SCENE)]
    mercator = save_scene(tmp_path / "b.tif", SCENE, 20, "EPSG:3857")
    assert_array_equal(read_as_trained(trained, mercator).pixels, SCENE)
    with pytest.raises(BadFileError, match="pixel size is 20 m, but the model's is 10 m"):
        read_as_trained(trained, save_scene(tmp_path / "c.tif", SCENE, 20))


def test_micrograph_calibration_is_compared(tmp_path):
    for name, size in ("a.tif", 2), ("b.tif", 4):
        options = {"resolution": (1 / size, 1 / size), "metadata": {"unit": "um"}}
        tifffile.imwrite(tmp_path / name, SCENE[..., 0], imagej=True, **options)
    with pytest.raises(BadFileError, match="pixel size is 4e-06 m"):
        read_as_trained([tmp_path / "a.tif"], tmp_path / "b.tif")
