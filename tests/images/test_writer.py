"""Round trips of written maps through Pillow, tifffile and h5py."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym.images import writer
from hexsym.images.geo import georeferencing as geo
from hexsym.images.palette import make_palette
from hexsym.images.writer import Grid, Layer, write_map
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import overwriting

UTM = {
    geo.PIXEL_SCALE: (10.0, 20.0, 0.0),
    geo.TIE_POINTS: (2.0, 3.0, 0.0, 500020.0, 3999940.0, 0.0),
    geo.KEY_DIRECTORY: (1, 1, 0, 3, 1025, 0, 1, 1, 1026, 34737, 4, 0, 3072, 0, 1, 32633),
    geo.KEY_TEXT: "UTM|",
}


def write_in_regions(path, layers, arrays, metadata=None, **grid):
    """Write bands of 7 rows: alternately whole and in two regions."""
    with write_map(path, layers, Grid(arrays[0].shape, **grid), metadata) as write_region:
        for top in range(0, len(arrays[0]), 7):
            for columns in [slice(11), slice(11, None)] if top % 2 else [slice(None)]:
                write_region([array[top : top + 7, columns] for array in arrays])
    return path


@pytest.mark.parametrize("name", ["map.png", "map.TIF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_labels_read_back_in_pillow(tmp_path, name, dtype):
    labels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(701, 403), dtype=dtype)
    colours = make_palette(256) if dtype is np.uint8 else None
    layer = Layer("labels", dtype, np.iinfo(dtype).max, colours)
    with Image.open(
        write_in_regions(tmp_path / name, [layer], [labels], metadata={"classes": ["é"]})
    ) as image:
        assert_array_equal(np.asarray(image), labels)
        text = image.info["Description"] if image.format == "PNG" else image.tag_v2[270]
        assert json.loads(text)["classes"] == ["é"]
        if colours is not None:
            assert_array_equal(np.asarray(image.convert("RGB")), colours[labels])


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_float_layers_become_the_bands_of_a_georeferenced_tiff(tmp_path, monkeypatch, is_bigtiff):
    if is_bigtiff:
        monkeypatch.setattr(writer, "_MAX_CLASSIC_TIFF_BYTES", 0)
    values = np.random.default_rng(0).random((3, 200, 150), np.float32)
    layers = [Layer(name, np.float32, np.nan) for name in ("a", "b", "<c>")]
    path = write_in_regions(
        tmp_path / "map.tif", layers, values, stride=(4, 8), corner=(14, 12), geotags=UTM
    )
    with tifffile.TiffFile(path) as file:
        assert file.is_bigtiff == is_bigtiff
        assert_array_equal(file.asarray(), np.moveaxis(values, 0, -1))
        assert np.isnan(file.pages[0].nodata)
        geokeys = file.geotiff_metadata
    assert geokeys["ModelPixelScale"] == [80, 80, 0]
    assert geokeys["ModelTiepoint"] == [0, 0, 0, 500120, 3999720, 0]
    assert (geokeys["ProjectedCSTypeGeoKey"], geokeys["GTCitationGeoKey"]) == (32633, "UTM")


def test_hdf5_stores_layers_of_any_dtype(tmp_path):
    values = np.random.default_rng(0).random((30, 20))
    layers = [Layer("belief", np.float32, np.nan), Layer("unknown", bool)]
    metadata = {"classes": ["é", "caf\udce9"]}
    path = write_in_regions(
        tmp_path / "map.h5", layers, [values, values > 0.5], metadata=metadata, geotags=UTM
    )
    with h5py.File(path) as file:
        assert_array_equal(file["belief"], values.astype(np.float32))
        assert_array_equal(file["unknown"], values > 0.5)
        assert list(file.attrs["classes"]) == ["é", r"caf\udce9"]
        assert_array_equal(file.attrs["geotransform"], [500000, 10, 0, 4000000, 0, -20])
        assert file.attrs["epsg"] == 32633


@pytest.mark.parametrize(
    "tags",
    [
        UTM,
        UTM | {geo.KEY_DIRECTORY: (1, 1, 0, 1, 1025, 0, 1, 2)},
        {geo.TRANSFORMATION: (3, 1, 0, 70, 1, -3, 0, 90, 0, 0, 0, 0, 0, 0, 0, 1)},
    ],
)
def test_map_pixel_is_centred_on_its_window(tags):
    map_tags = Grid((5, 5), (4, 8), (14, 12), tags).compute_map_geotags()
    centre = 12 + 2.5 * 8, 14 + 1.5 * 4, 1
    assert_allclose(
        geo.get_affine_transform(map_tags) @ (2.5, 1.5, 1), geo.get_affine_transform(tags) @ centre
    )


def test_tie_points_are_resampled():
    points = (8, 4, 0, 1, 2, 0, 80, 40, 0, 3, 4, 0)
    map_tags = geo.resample_geotags({geo.TIE_POINTS: points}, np.diag([8.0, 4, 1]))
    assert map_tags[geo.TIE_POINTS] == (1, 1, 0, 1, 2, 0, 10, 10, 0, 3, 4, 0)


@overwriting()
def test_incomplete_map_preserves_existing_file(tmp_path):
    (path := tmp_path / "map.png").write_bytes(b"old")
    with (
        pytest.raises(ValueError, match="written"),
        write_map(path, [Layer("a", "u1")], Grid((2, 2))) as write_region,
    ):
        write_region([np.zeros((1, 2))])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("name", "cause"), [("a.jpg", "must end in"), ("a.png", "uint8 or uint16")]
)
def test_unsupported_output_format_is_rejected(tmp_path, name, cause):
    with pytest.raises(BadFileError, match=cause):
        write_in_regions(tmp_path / name, [Layer("a", np.float32)], [np.zeros((2, 2))])


_FULL_DISK_PROGRAM = """
import resource, sys, h5py, numpy as np
from hexsym.images.writer import Grid, Layer, write_map
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.outputs import overwriting
for name in "a.h5", "a.tif":
    for max_bytes in 0, 5000:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))
        try:
            with write_map(name, [Layer("a", "f4")], Grid((99, 99))) as write_region:
                write_region([np.random.default_rng(0).random((99, 99))])
        except BadFileError as error:
            print(error)
"""


def test_full_disk_raises_and_leaves_no_file(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", _FULL_DISK_PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr, process.stdout.count("cannot write")) == (0, "", 4)
    assert not list(tmp_path.iterdir())
