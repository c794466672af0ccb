"""The annotation page in a browser, and its endpoints."""

import contextlib
import io
import json
import re
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hexsym import Model
from hexsym.cli.main import execute_command
from hexsym.display.server.annotation_server import AnnotationServer
from hexsym.display.server.scene_tiles import SceneTiles
from hexsym.images.raster import open_raster

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect

WIDTH, HEIGHT = 600, 160
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
Y, X = np.mgrid[:HEIGHT, :WIDTH]
IS_POND = (X - 520) ** 2 + (Y - 80) ** 2 < 45**2
IS_WATER = (X < 200) | IS_POND
WATER_STROKE, FIELD_STROKE = [(40, 30), (150, 130)], [(250, 30), (400, 130)]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """A lake, fields, and a pond whose spectrum is nearer to that of the fields."""
    monkeypatch.chdir(tmp_path)
    means = np.array([[900, 1300, 800, 3000], [500, 600, 700, 300], [1000, 1400, 1300, 2400]])
    pixels = np.random.default_rng(0).normal(means[IS_WATER * 1 + IS_POND], 40).astype(np.uint16)
    profile = "GTiff", WIDTH, HEIGHT, 4, "EPSG:32633", TRANSFORM, "uint16"
    with rasterio.open("scene.tif", "w", *profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    return "scene.tif"


@contextlib.contextmanager
def start_server(scene, port=0):
    with AnnotationServer(scene, "labels", "model.h5", port=port) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def send_request(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, data) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)["error"]


def paint_two_classes(url):
    for value, (name, points) in enumerate([("water", WATER_STROKE), ("field", FIELD_STROKE)], 1):
        assert send_request(f"{url}api/class?image=0&name={name}", [])[0] == 200
        assert send_request(f"{url}api/stroke?image=0&value={value}&diameter=9", points)[0] == 200


def read_labels():
    return np.asarray(Image.open("labels/scene.tif"))


def convert_to_screen(tab, point):
    """Return the position of an image pixel while the image is fitted to the canvas's width."""
    box = tab.locator("canvas").bounding_box()
    scale = box["width"] / WIDTH
    y_offset = (point[1] + 0.5 - HEIGHT / 2) * scale
    return box["x"] + (point[0] + 0.5) * scale, box["y"] + box["height"] / 2 + y_offset


def draw_stroke(tab, points):
    tab.mouse.move(*convert_to_screen(tab, points[0]))
    tab.mouse.down()
    tab.mouse.move(*convert_to_screen(tab, points[1]), steps=3)
    tab.mouse.up()


def wait_until_idle(tab):
    expect(tab.locator("#status")).to_have_text(re.compile(r"^(Labels|Add|Paint)"))


def get_screen_colour(tab, point):
    wait_until_idle(tab)
    x, y = convert_to_screen(tab, point)
    screenshot = tab.screenshot(clip={"x": x, "y": y, "width": 1, "height": 1})
    return Image.open(io.BytesIO(screenshot)).convert("RGB").getpixel((0, 0))


def test_strokes_and_a_correction_lead_to_a_georeferenced_map(tab, scene):
    with start_server(scene) as server:
        tab.goto(server.url)
        wait_until_idle(tab)
        tab.locator("#opacity").fill("1")
        for name, points in ("<i>water</i>", WATER_STROKE), ("поле", FIELD_STROKE):
            tab.get_by_label("New class").fill(name)
            tab.keyboard.press("Enter")
            expect(tab.get_by_role("radio", name=name)).to_be_checked()
            draw_stroke(tab, points)
        water_colour, field_colour = (38, 112, 200), (240, 142, 32)
        assert get_screen_colour(tab, (30, 130)) == water_colour
        assert get_screen_colour(tab, (520, 105)) == field_colour

        _, body = send_request(f"{server.url}api/suggestion?image=0")
        x, y = json.loads(body)["position"]
        assert IS_POND[y, x]
        tab.keyboard.press("1")
        draw_stroke(tab, [(490, 70), (550, 70)])
        assert get_screen_colour(tab, (520, 105)) == water_colour

        corrected = read_labels()
        tab.keyboard.press("e")
        draw_stroke(tab, [(490, 70), (550, 70)])
        wait_until_idle(tab)
        assert not read_labels()[IS_POND].any()
        tab.reload()
        wait_until_idle(tab)
        tab.keyboard.press("Control+z")
        tab.get_by_role("button", name="Save model").click()
        expect(tab.locator("#status")).to_have_text("Labels and model saved.")
        assert_array_equal(read_labels(), corrected)
        command = tab.locator("#result").inner_text().splitlines()[0].partition("hexsym ")[2]
    assert execute_command(command.split()) == 0
    with rasterio.open("map.tif") as file, rasterio.open("labels/scene.tif") as labels:
        assert (
            (file.transform, file.crs)
            == (TRANSFORM, "EPSG:32633")
            == (labels.transform, labels.crs)
        )
        assert (file.read(1) == np.where(IS_WATER, 1, 2)).mean() > 0.95
        assert [*file.sample([TRANSFORM @ (520, 105), TRANSFORM @ (300, 140)])] == [1, 2]
        assert file.colormap(1)[1][:3] == water_colour
    assert Model.load("model.h5").labels == ("<i>water</i>", "поле")


def test_touch_paints_with_one_finger_and_zooms_with_two(tab, scene):
    with start_server(scene) as server:
        send_request(f"{server.url}api/class?image=0&name=water", [])
        tab.goto(server.url)
        expect(tab.get_by_role("radio", name="water")).to_be_checked()
        session = tab.context.new_cdp_session(tab)

        def touch(event_type, *points):
            positions = (convert_to_screen(tab, point) for point in points)
            touches = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(positions)]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})

        touch("touchStart", (250, 80))
        touch("touchStart", (250, 80), (350, 80))
        touch("touchMove", (200, 80), (400, 80))
        touch("touchEnd")
        touch("touchStart", (100, 80))
        touch("touchMove", (200, 80))
        touch("touchEnd")
        wait_until_idle(tab)
    y, x = read_labels().nonzero()
    assert_allclose([x.min(), x.max(), y.mean()], [196, 254, 80], atol=2)


def test_strokes_survive_a_second_client_and_a_killed_server(tab, scene):
    command = [sys.executable, "-m", "hexsym", "annotate", scene, "--labels", "labels"]
    command += ["--model", "model.h5", "--no-browser", "--port"]
    with subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            tab.goto(url := process.stdout.readline().strip())
            tab.get_by_text("None").click()
            paint_two_classes(url)
            expect(tab.get_by_role("radio", name="field")).to_be_visible()
            assert get_screen_colour(tab, (325, 80)) == (240, 142, 32)
        finally:
            process.kill()
    before = read_labels()
    draw_stroke(tab, [(490, 70), (550, 70)])
    expect(tab.locator("#error")).to_contain_text("does not answer")
    port = str(urllib.parse.urlsplit(url).port)
    with subprocess.Popen([*command, port], stdout=subprocess.DEVNULL) as process:
        try:
            expect(tab.locator("#error")).to_be_hidden()
            wait_until_idle(tab)
        finally:
            process.send_signal(signal.SIGINT)
    assert_array_equal(read_labels()[~IS_POND], before[~IS_POND])
    assert read_labels()[70, 520] == 1 and Model.load("model.h5").labels == ("field", "water")


def test_draft_and_full_tiles_of_another_image_follow_the_labels(scene, tmp_path):
    (tmp_path / "images").mkdir()
    for name in "a.tif", "b.tif":
        (tmp_path / "images" / name).hardlink_to(scene)
    with start_server("images") as server:

        def read_prediction(stride):
            query = f"image=1&level=0&row=0&column=0&stride={stride}"
            _, body = send_request(f"{server.url}api/tiles/prediction?{query}")
            return np.asarray(Image.open(io.BytesIO(body)))[:, : 400 // stride]

        assert not read_prediction(4).any()
        paint_two_classes(server.url)
        expected = np.where(IS_WATER, 1, 2)[:, :400]
        assert (read_prediction(1) == expected).mean() > 0.98
        assert (read_prediction(4) == expected[2::4, 2::4]).mean() > 0.98
        for value, points in (2, WATER_STROKE), (1, FIELD_STROKE):
            send_request(f"{server.url}api/stroke?image=0&value={value}&diameter=9", points)
        assert (read_prediction(4) == 3 - expected[2::4, 2::4]).mean() > 0.98


def test_invalid_requests_change_nothing(scene):
    with start_server(scene) as server:
        paint_two_classes(server.url)
        before = read_labels()
        for endpoint, body, cause in [
            ("stroke?image=1&value=1&diameter=3", [[1, 1]], "image must be"),
            ("stroke?image=0&value=3&diameter=3", [[1, 1]], "value must be"),
            ("stroke?image=0&value=1&diameter=0", [[1, 1]], "diameter must be"),
            ("stroke?image=0&value=1&diameter=3", [[1, None]], "points as [x, y]"),
            ("stroke?image=0&value=1&diameter=3", [], "points as [x, y]"),
            ("class?image=0&name=+", [], "class name of 1 to"),
            ("class?image=0&name=road&colour=%23ff", [], "expected a colour"),
            ("tiles/image?image=0&level=0&row=1&column=0&saturation=0", None, "row must be"),
            ("tiles/image?image=0&level=0&row=0&column=0&bands=5", None, "bands must be"),
        ]:
            status, message = send_request(f"{server.url}api/{endpoint}", body)
            assert status == 400 and cause in message
    assert_array_equal(read_labels(), before)


def test_scene_tiles_average_the_valid_pixels_of_the_chosen_bands():
    pixels = np.random.default_rng(0).integers(256, size=(6, 1030, 20), dtype=np.uint8)
    image = np.ma.masked_array(pixels, False)
    image[:3, :2] = np.ma.masked
    with open_raster(image) as raster, contextlib.closing(SceneTiles(raster, [19, 0, 4])) as tiles:
        assert tiles.top_level == 2
        assert_array_equal(tiles.render(0, (0, 1), 0), pixels[:, 512:1024, [19, 0, 4]])
        means = image[:, :1024, [19, 0, 4]].reshape(3, 2, 512, 2, 3).mean(axis=(1, 3))
        assert_allclose(tiles.render(1, (0, 0), 0), means.filled(128), atol=0.5)
        stretched = tiles.render(2, (0, 0), 0.1)
    assert stretched.shape == (2, 258, 3)
    assert (stretched == 255).mean() == pytest.approx(0.1, abs=0.02)
