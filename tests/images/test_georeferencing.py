"""Georeferencing of images and their maps, compared with GDAL."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine, get_transformer

from hexsym.images.geo import georeferencing as geo
from hexsym.images.geo.areas import measure_ground_areas
from hexsym.images.palette import make_palette
from hexsym.images.raster import open_raster
from hexsym.images.writer import Grid, Layer, write_map
from hexsym.runtime.errors import BadFileError, HexsymError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = np.arange(6 * 9, dtype=np.uint8).reshape(6, 9)
NORTH_UP = Affine(10, 0, 5e5, 0, -20, 4e6)
ROTATED = Affine(8, 6, 5e5, 6, -8, 4e6)
SOUTH_UP = Affine(10, 0, 5e5, 0, 20, 4e6)
UTM, MOLLWEIDE = CRS.from_epsg(32633), CRS.from_proj4("+proj=moll +lon_0=12 +datum=WGS84")
CONIC = CRS.from_proj4("+proj=lcc +lat_0=33 +lon_0=-79 +lat_1=36 +lat_2=34 +ellps=GRS80")
EQUAL_EARTH = CRS.from_proj4("+proj=eqearth +lon_0=12 +datum=WGS84")
GCPS = [GroundControlPoint(y, x, 10 + x / 9, 48 - y / 6 + x / 90) for x in (0, 9) for y in (0, 6)]
TERMS = np.eye(20).tolist()
RPCS = RPC(0, 100, 45, 0.01, TERMS[0], TERMS[2], 3, 3, 15, 0.02, TERMS[0], TERMS[1], 4, 5)


def write_raster(path, transform, crs, tags=None, **options):
    size = {"width": 9, "height": 6, "count": 1, "dtype": "uint8"}
    with rasterio.open(path, "w", transform=transform, crs=crs, **size, **options) as file:
        file.write(PIXELS, 1)
        file.update_tags(**tags or {})
    return path


def copy_as_map(scene, name="map.tif"):
    """Copy ``scene`` through write_map; return the pixels, transform and CRS that GDAL reads."""
    with open_raster(scene) as raster:
        grid = Grid((raster.height, raster.width), geotags=raster.geotags)
        with write_map(scene.with_name(name), [Layer("a", np.uint8)], grid) as write_region:
            write_region([raster.read().pixels[..., 0]])
    with rasterio.open(scene.with_name(name)) as file:
        return file.read(1), file.transform, file.crs


def assert_same_georeferencing(scene, name="map.tif", crs=None):
    pixels, transform, map_crs = copy_as_map(scene, name)
    with rasterio.open(scene) as file:
        for value in 0, 8, 53:
            centres = (
                np.argwhere(array == value)[0, ::-1] + 0.5 for array in (pixels, file.read(1))
            )
            actual, expected = (np.append(centre, 1) for centre in centres)
            matrices = np.reshape([transform[:6], file.transform[:6]], (2, 2, 3))
            assert_allclose(matrices[0] @ actual, matrices[1] @ expected, rtol=1e-12)
        assert map_crs == (crs or file.crs)


@pytest.mark.parametrize("transform", [NORTH_UP, ROTATED, SOUTH_UP])
@pytest.mark.parametrize("crs", [UTM, MOLLWEIDE, CONIC])
@pytest.mark.parametrize("raster_type", ["Area", "Point"])
def test_map_inherits_geotiff_georeferencing(tmp_path, transform, crs, raster_type):
    assert_same_georeferencing(
        write_raster(tmp_path / "a.tif", transform, crs, {"AREA_OR_POINT": raster_type})
    )
    with open_raster(tmp_path / "a.tif") as raster:
        assert geo.get_epsg_code(raster.geotags) == (32633 if crs is UTM else None)


@pytest.mark.parametrize("name", ["map.tif", "map.png"])
@pytest.mark.parametrize("crs", [UTM, MOLLWEIDE, CRS.from_epsg(4326), EQUAL_EARTH])
def test_aux_xml_provides_georeferencing(tmp_path, name, crs):
    assert_same_georeferencing(write_raster(tmp_path / "a.png", ROTATED, crs, driver="PNG"), name)
    assert_same_georeferencing(tmp_path / name, "again.tif")


@pytest.mark.parametrize(
    ("image", "world"), [("a.tif", "a.tfw"), ("a.png", "a.PGW"), ("a.png", "a.wld")]
)
def test_world_and_prj_files_provide_georeferencing(tmp_path, image, world):
    Image.fromarray(PIXELS).save(tmp_path / image)
    (tmp_path / world).write_bytes(b"8\r\n5\r\n6\r\n-8\r\n500005.5\r\n3999995\r\n\r\n")
    assert_same_georeferencing(tmp_path / image)
    (tmp_path / "a.prj").write_text(UTM.to_wkt(version="WKT1_ESRI"))
    assert_same_georeferencing(tmp_path / image, crs=UTM)
    with open_raster(tmp_path / image) as raster:
        areas = measure_ground_areas(raster.geotags, PIXELS.shape)
    assert areas.interpolate(0, 0) == pytest.approx(94 / 0.9996**2)
    (tmp_path / world).write_text("8\n5\n")
    with pytest.raises(BadFileError, match=f"{world}: cannot read the georeferencing"):
        copy_as_map(tmp_path / image)


def test_precedence_is_aux_xml_then_tags_then_world_file(tmp_path):
    scene = write_raster(tmp_path / "a.tif", NORTH_UP, UTM)
    (tmp_path / "a.tfw").write_text("1\n0\n0\n-1\n0\n0\n")
    assert_same_georeferencing(scene)
    numbers = "<GeoTransform>7, 2, 0, 9, 0, -2</GeoTransform>"
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{numbers}</PAMDataset>")
    assert_same_georeferencing(scene)


@pytest.mark.parametrize(
    ("orientation", "y_scale"), [(1, -20), *((value, 20) for value in range(2, 9))]
)
def test_orientation_preserves_georeferencing(tmp_path, orientation, y_scale):
    tags = [(33550, "d", 3, (10, y_scale, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, extratags=[*tags, (274, "H", 1, orientation)])
    assert_same_georeferencing(tmp_path / "a.tif")


def test_gdal_reads_tiles_palette_and_current_categories(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=(300, 530), dtype=np.uint8)
    for names in ("forêt", "<a&b>"), ():
        layer = Layer("labels", np.uint8, 255, make_palette(256), names)
        with write_map(tmp_path / "map.tif", [layer], Grid(labels.shape)) as write_region:
            write_region([labels])
        with rasterio.open(tmp_path / "map.tif") as file:
            assert_array_equal(file.read(1), labels)
            assert (file.block_shapes, file.compression.name) == ([(256, 256)], "deflate")
            assert (file.nodata, file.colormap(1)[1][:3]) == (255, tuple(make_palette(2)[1]))
            rasterio.shutil.copy(file, tmp_path / "map.vrt", driver="VRT")
        actual = ElementTree.parse(tmp_path / "map.vrt").iter("Category")
        assert tuple(category.text for category in actual) == names


@pytest.mark.parametrize("name", ["map.tif", "map.png"])
@pytest.mark.parametrize("scene_name", ["a.tif", "a.png"])
@pytest.mark.parametrize("model", [{"gcps": GCPS}, {"rpcs": RPCS}])
def test_strided_map_inherits_gcps_and_rpcs(tmp_path, name, scene_name, model):
    scene = write_raster(
        tmp_path / scene_name, None, ("gcps" in model and "EPSG:4326") or None, **model
    )
    with open_raster(scene) as raster:
        grid = Grid((2, 3), (3, 2), (0, 1), raster.geotags)
    with write_map(tmp_path / name, [Layer("a", np.uint8)], grid) as write_region:
        write_region([PIXELS[:2, :3]])
    with rasterio.open(tmp_path / name) as file:
        actual = get_transformer(file.gcps[0] or file.rpcs)().xy(1, 2, offset="ul")
    assert_allclose(actual, get_transformer(*model.values())().xy(3, 5, offset="ul"), atol=1e-6)


@pytest.mark.parametrize(
    ("crs", "x", "y", "size"),
    [
        ("EPSG:3857", 1.2e6, 8.4e6, 1e4),
        ("EPSG:4326", 179.7, 60, 0.1),
        ("EPSG:4807", 2, 52, 0.1),
        ("EPSG:32633", 9e5, 4e6, 10),
        ("EPSG:3395", 1.2e6, 8.4e6, 1e4),
        ("EPSG:3413", -4e4, 3e4, 1e4),
        ("EPSG:2264", 2e6, 7e5, 100),
        (MOLLWEIDE, 1.79e7, 1e5, 1e3),
        (CONIC, 0, 2e6, 10),
    ],
)
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_pixel_areas_match_geodesic_areas(tmp_path, crs, x, y, size, version):
    transform = Affine(size, 0, x, 0, -size, y)
    scene = write_raster(tmp_path / "a.tif", transform, crs, GEOTIFF_VERSION=version)
    with open_raster(scene) as raster:
        areas = measure_ground_areas(raster.geotags, PIXELS.shape)
    corners = transform @ np.array([[7, 8, 8, 7], [5, 5, 4, 4]])
    degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*corners)
    expected, _ = pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*degrees)
    assert areas.interpolate(7, 4) == pytest.approx(abs(expected), rel=3e-4)


def test_measuring_areas_does_not_load_gdal_into_the_process(tmp_path):
    scene = write_raster(tmp_path / "a.tif", Affine(10, 0, 0, 0, -10, 8_362_699), "EPSG:3395")
    code = f"""import sys, hexsym.images, hexsym.images.geo.areas as module
areas = module.measure_ground_areas(hexsym.images.open_raster({str(scene)!r}).geotags, (6, 9))
print(areas.interpolate(0, 0).round(1), "rasterio" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"25.1", b"False"]


def test_core_carries_tags_and_world_files_and_names_the_extra(tmp_path, monkeypatch):
    plain = write_raster(tmp_path / "a.tif", NORTH_UP, UTM)
    conic = write_raster(tmp_path / "b.tif", ROTATED, CONIC)
    with_aux_xml = write_raster(tmp_path / "c.png", NORTH_UP, UTM)
    with_prj = write_raster(tmp_path / "d.tif", NORTH_UP, None)
    (tmp_path / "d.prj").write_text(UTM.to_wkt())
    (tmp_path / "a.tif.aux.xml").write_text('<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')
    monkeypatch.setitem(sys.modules, "rasterio", None)
    for scene, name in (plain, "map.tif"), (plain, "map.png"), (conic, "map.tif"):
        assert_same_georeferencing(scene, name)
    for scene, name in (with_aux_xml, "new.tif"), (with_prj, "new.tif"), (conic, "new.png"):
        with pytest.raises(HexsymError, match=r"hexsym\[gis\]"):
            copy_as_map(scene, name)
        assert not (tmp_path / name).exists()
    with open_raster(conic) as raster:
        assert measure_ground_areas(raster.geotags, (6, 9), (notes := []).append) is None
    assert "hexsym[gis]" in notes[0]


def test_replacing_a_map_deletes_overviews_and_statistics(tmp_path):
    scene = write_raster(tmp_path / "a.tif", NORTH_UP, UTM)
    copy_as_map(scene)
    for suffix in ".ovr", ".aux.xml", ".msk":
        (tmp_path / f"map.tif{suffix}").write_text("stale")
    copy_as_map(scene)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "map.tif"]


def test_gml_in_jpeg_2000_provides_georeferencing(tmp_path):
    scene = write_raster(
        tmp_path / "a.jp2", NORTH_UP, UTM, GeoJP2="NO", REVERSIBLE="YES", QUALITY=100
    )
    assert_same_georeferencing(scene)
