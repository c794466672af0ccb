"""Polygons of class maps, compared with GDAL's."""

import json
import sys

import numpy as np
import pyogrio
import pytest
import rasterio.features
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym.images.raster import open_raster
from hexsym.runtime.errors import BadFileError, HexsymError
from hexsym.segmentation import polygons
from hexsym.segmentation.polygons import write_polygons

NAMES = {0: "forêt", 1: "water"}


def trace_polygons(directory, values):
    Image.fromarray(values).save(directory / "map.png")
    count = write_polygons(directory / "map.png", directory / "map.geojson", NAMES, {})
    features = json.loads((directory / "map.geojson").read_text())["features"]
    assert len(features) == count
    return [(shapely.geometry.shape(item["geometry"]), item["properties"]) for item in features]


@given(seed=st.integers(0, 2**32), max_open_runs=st.sampled_from([4, 1000]))
def test_polygons_are_valid_and_cover_their_regions(tmp_path_factory, seed, max_open_runs):
    values = np.random.default_rng(seed).choice(3, (11, 9), p=(0.65, 0.25, 0.1)).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polygons, "_STRIP_PIXELS", 20)
        patch.setattr(polygons, "_BATCH_RUNS", 15)
        patch.setattr(polygons, "_MAX_OPEN_RUNS", max_open_runs)
        actual = trace_polygons(tmp_path_factory.mktemp("map"), values)
    for shape, properties in actual:
        assert shape.is_valid and shape.exterior.is_ccw and shape.area == properties["pixels"]
    shapes = [(shape, properties["value"]) for shape, properties in actual]
    transform = rasterio.Affine.scale(1, -1)
    assert_array_equal(rasterio.features.rasterize(shapes, (11, 9), 2, transform=transform), values)
    assert max_open_runs == 4 or len(actual) == len([*rasterio.features.shapes(values, values < 2)])


def test_map_without_classes_gives_no_polygons(tmp_path):
    assert trace_polygons(tmp_path, np.full((4, 4), 9, np.uint8)) == []


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
@pytest.mark.parametrize("crs", ["EPSG:32633", "+proj=laea +lat_0=50 +lon_0=11 +datum=WGS84"])
def test_layer_has_the_map_position_names_and_areas(tmp_path, name, crs):
    path, transform = tmp_path / "map.tif", rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)
    with rasterio.open(path, "w", "GTiff", 5, 4, 1, crs, transform, "uint8") as file:
        file.write(np.pad(np.ones((2, 3), np.uint8), 1), 1)
    with open_raster(path) as raster:
        for _ in range(2):  # An earlier output is replaced.
            assert write_polygons(path, tmp_path / name, NAMES, raster.geotags) == 2
    metadata, _, shapes, (classes, _, _, areas) = pyogrio.raw.read(tmp_path / name)
    assert rasterio.CRS.from_user_input(metadata["crs"]) == rasterio.CRS.from_user_input(crs)
    assert classes.tolist() == ["forêt", "water"]
    assert shapely.from_wkb(shapes[1]).bounds == (500_010, 3_999_970, 500_040, 3_999_990)
    assert_allclose(areas, [1400, 600], rtol=1e-3)
    assert sorted(tmp_path.iterdir()) == [tmp_path / name, path]


def test_invalid_outputs_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "labels.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    for name, cause in ("labels.geojson", "exists"), ("a.shp", "must end in"):
        with pytest.raises(BadFileError, match=cause):
            polygons.validate_vector_path(tmp_path / name)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    with pytest.raises(HexsymError, match=r"hexsym\[gis\]"):
        polygons.validate_vector_path(tmp_path / "a.gpkg")


def test_geopackage_with_an_added_layer_is_not_replaced(tmp_path):
    Image.new("L", (4, 4), 1).save(map_path := tmp_path / "map.png")
    write_polygons(map_path, path := tmp_path / "a.gpkg", NAMES, {})
    points = np.array([shapely.Point(0, 0).wkb], object)
    pyogrio.raw.write(path, points, [], [], layer="notes", geometry_type="Point", crs="EPSG:4326")
    with pytest.raises(BadFileError, match="--force"):
        write_polygons(map_path, path, NAMES, {})
    assert len(pyogrio.list_layers(path)) == 2
