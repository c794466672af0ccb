"""Annotations from label rasters, GeoJSON, shapefiles and GeoPackages."""

import json
import sys

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.warp
import shapefile
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from skimage.measure import points_in_poly

from hexsym.images.geo.gdal import transform_to_pixels
from hexsym.images.raster import open_raster
from hexsym.runtime.errors import BadFileError, HexsymError
from hexsym.runtime.job import Job
from hexsym.segmentation.annotations import (
    iterate_class_strips,
    open_annotated_images,
)
from hexsym.segmentation.vector_shapes import Shape

SCENE = np.zeros((160, 240), np.uint8)
REGIONS = [(1, 8, 8, 64, 48), (1, 160, 96, 48, 48), (2, 80, 16, 72, 128)]
"""Class, x, y, width, height."""


def make_label_raster(rectangles=REGIONS):
    label_raster = np.zeros(SCENE.shape, np.uint8)
    for value, x, y, width, height in rectangles:
        label_raster[y : y + height, x : x + width] = value
    return label_raster


def make_feature(label, geometry_type, coordinates, key="class"):
    return {
        "properties": {"id": 7, key: label},
        "geometry": {"type": geometry_type, "coordinates": coordinates},
    }


def make_geojson(rectangles=REGIONS, to_coordinates=lambda x, y: [x, y], key="class"):
    features = []
    for value, x, y, w, h in rectangles:
        ring = [
            to_coordinates(*vertex)
            for vertex in [(x, y), (x + w, y), (x + w, y + h), (x, y + h), (x, y)]
        ]
        features.append(make_feature(value, "Polygon", [ring], key))
    return {"type": "FeatureCollection", "features": features}


def read_annotations(labels, scene=SCENE, warnings=None, label_field=None):
    """Return the class names, and each pixel's class index plus 1."""
    job = Job(on_note=None if warnings is None else warnings.append)
    [(_, annotations)] = open_annotated_images(scene, labels, label_field, job)
    strips = [strip for _, strip in iterate_class_strips(annotations, SCENE.shape[1])]
    return sorted(annotations.labels.values()), np.vstack(strips) + 1


def assert_matches_regions(actual, names=("1", "2")):
    assert tuple(actual[0]) == names
    assert_array_equal(actual[1], make_label_raster())


def save_scene(path, crs):
    transform = rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)
    with rasterio.open(path, "w", "GTiff", 240, 160, 1, crs, transform, "uint8") as file:
        file.write(SCENE, 1)
    return path


@pytest.fixture(scope="module")
def utm_scene(tmp_path_factory):
    return save_scene(tmp_path_factory.mktemp("scene") / "scene.tif", "EPSG:32633")


def to_utm(x, y):
    return [500000 + 10 * x, 4000000 - 10 * y]


def to_degrees(x, y):
    return [v for (v,) in rasterio.warp.transform("EPSG:32633", "EPSG:4326", *zip(to_utm(x, y)))]


@given(st.integers(0, 2**32))
def test_polygon_fill_matches_scikit_image(seed):
    corners = np.random.default_rng(seed).uniform(-5, 25, (6, 2))
    polygon = Shape("a", np.stack([corners, np.roll(corners, 1, 0)], axis=1))
    filled = np.zeros((12, 20), bool)
    columns, filled[:, columns] = polygon.rasterise_interior(3, 15, 20)
    centres = np.mgrid[3:15, :20][::-1].reshape(2, -1).T + 0.5
    assert (filled.ravel() == points_in_poly(centres, corners)).all()


@pytest.mark.parametrize("to_coordinates", [lambda x, y: [x, y], lambda x, y: [x, -y, 7.5]])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_polygons_in_pixel_coordinates_match_the_raster(tmp_path, to_coordinates, encoding):
    path = tmp_path / "areas.GeoJSON"
    path.write_text(json.dumps(make_geojson(to_coordinates=to_coordinates, key="Cover")), encoding)
    assert_matches_regions(read_annotations(path))


def test_projected_and_geographic_polygons_match_the_raster(utm_scene, monkeypatch):
    polygons = make_geojson(to_coordinates=to_utm)
    assert_matches_regions(read_annotations(polygons, utm_scene))
    assert_matches_regions(
        read_annotations(degrees := make_geojson(to_coordinates=to_degrees), utm_scene)
    )
    degrees["crs"] = {"properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}
    assert_matches_regions(read_annotations(degrees, utm_scene))
    polygons["crs"] = {"properties": {"name": "urn:ogc:def:crs:EPSG::32634"}}
    with pytest.raises(BadFileError, match=r"no shape lies in the scene.*EPSG:32633"):
        read_annotations(polygons, utm_scene)

    monkeypatch.setitem(sys.modules, "rasterio", None)
    polygons["crs"] = {"properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    assert_matches_regions(read_annotations(polygons, utm_scene))
    with pytest.raises(HexsymError, match=r"hexsym\[gis\]"):
        read_annotations(degrees, utm_scene)


@pytest.mark.parametrize(
    "terms",
    [
        "lcc +lat_0=33.75 +lon_0=-79 +lat_1=36 +lat_2=34 +x_0=609601.22 +ellps=GRS80",
        "lcc +lat_0=33 +lat_1=33 +lon_0=9 +k_0=0.999 +x_0=6e5 +datum=NAD83 +units=us-ft",
        "tmerc +lon_0=10 +k=0.99 +y_0=5e4 +ellps=bessel +towgs84=598,73,418,0.2,0.05,-2.4,6.7",
        "utm +zone=33 +south +ellps=intl",
        "aea +lat_0=23 +lon_0=-95 +lat_1=29 +lat_2=45 +datum=WGS84",
        "laea +lat_0=50 +lon_0=11 +x_0=4e6 +ellps=GRS80",
        "sinu +R=6371007.181",
        "stere +lat_0=90 +lat_ts=72 +lon_0=-41 +datum=WGS84",
        "stere +lat_0=-90 +k=0.98 +lon_0=5 +datum=WGS84",
        "merc +lat_ts=20 +lon_0=4 +datum=WGS84",
        "sterea +lat_0=52 +lon_0=5 +k=0.9999 +ellps=bessel",
        "moll +lon_0=12 +datum=WGS84",
    ],
)
def test_projections_without_an_epsg_code_match_gdal(tmp_path, terms):
    scene = save_scene(tmp_path / "a.tif", CRS.from_proj4(f"+proj={terms}"))
    with rasterio.open(scene) as file, open_raster(scene) as raster:
        degrees = np.ravel(rasterio.warp.transform(file.crs, "EPSG:4326", [5e5], [4e6]))
        assert_allclose(
            transform_to_pixels(degrees, "EPSG:4326", raster.geotags, "a"), [0, 0], atol=0.005
        )


@pytest.mark.parametrize("extension", ["shp", "shp.zip", "gpkg", "fgb", "gml"])
@pytest.mark.parametrize(("to_coordinates", "code"), [(to_utm, 32633), (to_degrees, 4326)])
def test_vector_formats_match_the_raster(tmp_path, utm_scene, extension, to_coordinates, code):
    features = make_geojson(to_coordinates=to_coordinates)["features"]
    shapes = shapely.to_wkb([shapely.geometry.shape(item["geometry"]) for item in features])
    path, names = tmp_path / f"a.{extension}", [np.array(["eau", "eau", "forêt"], object)]
    pyogrio.raw.write(
        str(path), shapes, names, ["class"], geometry_type="Polygon", crs=f"EPSG:{code}"
    )
    assert_matches_regions(read_annotations(path, utm_scene), ("eau", "forêt"))


@pytest.mark.parametrize(
    ("encoding", "code_page", "name"),
    [
        ("utf-8", None, "лес"),
        ("latin-1", None, "forêt"),
        ("latin-1", "88591", "forêt"),
        ("cp1252", "ANSI 1252", "œillet"),
        ("cp1251", "1251", "лес"),
        ("cp1251", "ANSI 1251", "лес"),
    ],
)
def test_shapefile_text_is_decoded(tmp_path, utm_scene, encoding, code_page, name):
    with shapefile.Writer(tmp_path / "a.shp", encoding=encoding) as writer:
        writer.field("cover")
        for item in make_geojson(to_coordinates=to_utm)["features"]:
            writer.shape(item["geometry"])
            writer.record({1: "eau", 2: name}[item["properties"]["class"]])
    (tmp_path / "a.cpg").unlink(missing_ok=True)
    if code_page:
        (tmp_path / "a.cpg").write_text(code_page)
    assert_matches_regions(read_annotations(tmp_path / "a.shp", utm_scene), ("eau", name))


@pytest.mark.parametrize("extension", ["shp", "gpkg", "kml"])
def test_corrupt_vector_file_and_missing_extra_are_named(tmp_path, monkeypatch, extension):
    (path := tmp_path / f"a.{extension}").write_text("text")
    with pytest.raises(BadFileError, match="cannot read the labels"):
        read_annotations(path)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    with pytest.raises(HexsymError, match=r"hexsym\[gis\]"):
        read_annotations(path)


def test_shapes_are_located_by_ground_control_points(tmp_path):
    corners = [(0, 0), (240, 0), (0, 160), (240, 160)]
    gcps = [GroundControlPoint(y, x, *to_utm(x, y)) for x, y in corners]
    path = tmp_path / "a.tif"
    rasterio.open(path, "w", "GTiff", 240, 160, 1, "EPSG:32633", dtype="uint8", gcps=gcps).close()
    for to_coordinates in to_utm, to_degrees, lambda x, y: [x, y]:
        assert_matches_regions(read_annotations(make_geojson(to_coordinates=to_coordinates), path))


def test_holes_and_conflicting_overlaps_are_unlabelled():
    polygons = make_geojson([(1, 0, 0, 128, 64), (2, 96, 0, 96, 64), (1, 32, 8, 32, 32)])
    first, _, hole = (feature["geometry"]["coordinates"] for feature in polygons["features"])
    first += hole
    polygons["features"][2] = make_feature(None, "Point", [1, 1])
    actual = read_annotations(polygons, warnings=(warnings := []))[1]
    assert_array_equal(
        actual, make_label_raster([(1, 0, 0, 96, 64), (0, 32, 8, 32, 32), (2, 128, 0, 64, 64)])
    )
    assert "lack a shape or a class: 1" in warnings[0]


def test_points_lines_and_subpixel_polygons_label_pixels():
    shapes = make_geojson(
        [(1, 0, 0, 20, 20), (2, 30.6, 5.6, 0.3, 0.3), (3, 40.1, 9.1, 9.8, 0.2), (6, 900, 0, 5, 5)]
    )
    shapes["features"] += [
        make_feature(4, "MultiPoint", [[60.9, 3.1], [239.5, 159.5]]),
        make_feature(5, "LineString", [[-1e9, 10.5], [24.5, 10.5]]),
    ]
    names, actual = read_annotations(shapes, warnings=[])
    expected = [(1, 0, 0, 20, 20), (2, 30, 5, 1, 1), (3, 40, 9, 10, 1), (5, 0, 10, 25, 1)]
    assert_array_equal(
        actual, make_label_raster([*expected, (4, 60, 3, 1, 1), (4, 239, 159, 1, 1)])
    )
    assert names == list("123456")


def test_label_spellings_are_unified():
    spellings = "for\u00eat", " Fore\u0302t", "open\u00a0water"
    regions = [(name, *region[1:]) for name, region in zip(spellings, REGIONS, strict=True)]
    assert_matches_regions(
        read_annotations(make_geojson(regions), warnings=(warnings := [])), ("forêt", "open water")
    )
    assert warnings == ["Merged 'Forêt' into the class 'forêt'."]


@pytest.mark.parametrize("mode", ["P", "I;16", "F", "RGB", "LA"])
def test_label_raster_is_independent_of_image_mode(tmp_path, mode):
    image = Image.fromarray(make_label_raster()).convert(mode)
    if mode == "P":
        image.putpalette([0, 0, 0, 255, 0, 0, 0, 90, 255])
    image.save(tmp_path / "labels.tif")
    assert_matches_regions(read_annotations(tmp_path / "labels.tif"))


@pytest.mark.parametrize("background", [(0, 0, 0, 255), (255, 255, 255, 255), (9, 80, 9, 0)])
def test_colours_are_classes_except_antialiased_edges(tmp_path, background):
    colours = np.array([background, (0, 0, 255, 255), (255, 0, 0, 255)], np.uint8)[
        make_label_raster()
    ]
    colours[7, 8:20] = 0, 0, 128, 255
    Image.fromarray(colours).save(tmp_path / "labels.png")
    assert_matches_regions(
        read_annotations(tmp_path / "labels.png", warnings=(warnings := [])), ("#0000ff", "#ff0000")
    )
    assert "anti-aliased" in warnings[0]


def test_single_pixel_integer_value_is_a_class():
    assert read_annotations(make_label_raster([*REGIONS, (3, 0, 0, 1, 1)]))[0] == ["1", "2", "3"]


def test_shuffled_palette_gives_colour_labels(tmp_path):
    image = Image.fromarray(2 - make_label_raster())
    image.putpalette([255, 0, 0, 0, 0, 255, 255, 255, 255])
    image.save(tmp_path / "labels.png")
    assert_matches_regions(read_annotations(tmp_path / "labels.png"), ("#0000ff", "#ff0000"))


@pytest.mark.parametrize(("shift", "names"), [(1, ("0", "1")), (0, ("1", "2"))])
def test_zero_is_a_class_only_if_another_value_is_used_as_no_data(tmp_path, shift, names):
    tifffile.imwrite(
        tmp_path / "a.tif", make_label_raster() - shift, extratags=[(42113, "s", 0, "255")]
    )
    assert_matches_regions(read_annotations(tmp_path / "a.tif"), names)


def test_ambiguous_class_property_requires_label_field():
    polygons = make_geojson(key="cover")
    for item in polygons["features"]:
        item["properties"]["owner"] = "me"
    with pytest.raises(BadFileError, match=r"--label-field.*cover, owner"):
        read_annotations(polygons)
    assert_matches_regions(read_annotations(polygons, label_field="cover"))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (make_label_raster()[1:], "240 x 159 pixels"),
        (make_label_raster() * 0, "no labelled pixel"),
        (make_label_raster() / 3, "whole numbers"),
        (np.arange(SCENE.size).reshape(SCENE.shape), "not a label raster"),
        (make_geojson([(n, n % 200, 0, 9, 9) for n in range(300)]), "300 classes"),
        ("labels.jpg", "PNG or TIFF"),
        *((f"missing.{end}", "No such file") for end in ("geojson", "shp", "gpkg")),
        ({"type": "Topology"}, "lacks 'geometry'"),
        (make_geojson([]), "no polygons"),
        (make_geojson(to_coordinates=to_degrees), "seems to be in degrees"),
        (make_geojson([(None, 0, 0, 50, 50)]), "feature 1 has no class"),
        (make_geojson(to_coordinates=lambda x, y: [x, None]), "pairs of numbers"),
    ],
)
def test_invalid_annotations_are_rejected_with_the_cause(labels, cause):
    with pytest.raises(BadFileError, match=cause):
        read_annotations(labels)
