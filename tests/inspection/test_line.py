"""Inspection on a line: one result per input, settings, thresholds, video and the server."""

import contextlib
import io
import json
import shutil
import signal
import threading
import urllib.error
import urllib.request
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import hexsym
from hexsym import BadInputError, Job, Model, inspect
from hexsym.cli.console import Console
from hexsym.cli.main import execute_command
from hexsym.display.server.inspection_server import InspectionServer
from hexsym.images.frames import iterate_frames
from hexsym.images.samples import cloth
from hexsym.inspection.inference import Pipeline

QUIET_JOB = Job(on_note=lambda _: None)
GOOD, HOLE = cloth(30)[0], cloth(60, "hole")[0]


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_video(path, images):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=192, height=128, pix_fmt="bgr0")
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained on a video, and on examples of two defect types."""
    directory = tmp_path_factory.mktemp("line")
    write_video(directory / "good.mkv", [cloth(seed)[0] for seed in range(14)])
    for defect in "hole", "thread":
        for seed in range(70, 73):
            for name, pixels in zip(("flawed", "masks"), cloth(seed, defect), strict=True):
                save_image(directory / f"{name}/{defect}/{seed}.png", pixels)
    examples = {name: directory / name for name in ("flawed", "masks")}
    return hexsym.train(directory / "good.mkv", **examples, job=QUIET_JOB)


@pytest.fixture
def run_command(model, tmp_path, monkeypatch, capsys):
    """Run a command on a copy of the model; return its status, JSON rows and messages."""
    monkeypatch.chdir(tmp_path)
    model.save("m.h5")

    def run_command(line):
        status = execute_command([*line.split(), "--model", "m.h5", "--json", "--jobs", "1"])
        output, messages = capsys.readouterr()
        return status, [json.loads(row) for row in output.splitlines()], messages

    return run_command


@pytest.mark.parametrize("workers", [1, 2])
def test_every_input_has_one_result_in_order(model, workers):
    inputs = [GOOD, "absent.png", b"corrupt", None, np.zeros((2, 2)), GOOD * np.nan, HOLE]
    results = list(inspect(iter(inputs), model, job=Job(workers=workers, solo_seconds=0)))
    assert [result.status for result in results] == ["good", *["error"] * 4, "fault", "flawed"]
    assert [result.id for result in results] == list(range(7))
    assert all(result.flawed and result.score > 1 for result in results[1:])


def test_file_with_several_pages_has_the_result_of_its_worst(run_command):
    pages = [Image.fromarray(image) for image in (HOLE, GOOD)]
    save_image("a.tif", GOOD, save_all=True, append_images=pages)
    status, [row], _ = run_command("inspect a.tif --fail --overlay out --html r.html")
    assert (status, row["flawed"], row["frame"]) == (3, True, 1)
    assert [page["flawed"] for page in row["pages"]] == [False, True, False]


@pytest.mark.parametrize("fraction", [0.55, 0.95])
def test_file_whose_later_page_is_truncated_does_not_pass(model, fraction):
    options = {
        "save_all": True,
        "append_images": [Image.fromarray(GOOD)],
        "compression": "tiff_lzw",
    }
    Image.fromarray(GOOD).save(buffer := io.BytesIO(), "TIFF", **options)
    data = buffer.getvalue()
    results = inspect([data, data[: int(fraction * len(data))]], model)
    assert [result.status for result in results] == ["good", "error"]


def test_unusable_frames_and_camera_faults_set_the_exit_status(run_command):
    save_image("dark.png", GOOD // 8)
    status, [row], _ = run_command("inspect dark.png --fail --overlay out --html r.html")
    assert (status, row["camera_fault"]["cause"], row["flaws"]) == (3, "exposure", [])
    status, [row], messages = run_command("inspect absent.png --heat out --html r.html")
    assert (status, row["flawed"]) == (1, True) and row["error"] in messages


@pytest.mark.parametrize("image", [HOLE, GOOD // 32], ids=["defect", "dark"])
def test_result_does_not_depend_on_the_dtype(model, image):
    wide = image.astype(np.uint16)
    copies = [image, image / 1, np.float32(image / 255), wide * 257, wide << 8, wide.astype(int)]
    assert len({(result.score, result.status) for result in inspect(copies, model)}) == 1


def test_transparent_or_missing_pixels_are_defects(model):
    hole = cloth(60, "hole")[1][..., None]
    transparent = Image.fromarray(np.dstack([GOOD, np.uint8(255) * ~hole]))
    results = inspect([transparent, np.where(hole, np.nan, GOOD)], model)
    assert [result.status for result in results] == ["flawed", "flawed"]


def test_defects_have_a_type_and_a_size_and_small_ones_are_ignored(model):
    [thread] = inspect(cloth(61, "thread")[0], model)
    [hole] = inspect(HOLE, model, pixel_size=0.1)
    assert (hole.flaws[0].type, thread.flaws[0].type) == ("hole", "thread")
    area = hole.flaws[0].area
    assert area == pytest.approx(cloth(60, "hole")[1].sum() / 100, rel=0.25)
    for min_area, is_flawed in (0.9 * area, True), (1.1 * area, False):
        [result] = inspect(HOLE, model, pixel_size=0.1, min_area=min_area)
        assert result.flawed == bool(result.flaws) == result.mask().any() == is_flawed
    with pytest.raises(BadInputError, match="pixel size"):
        inspect(HOLE, model, pixel_size=0)


def test_large_defect_around_a_darker_spot_is_not_ignored_as_small(model):
    image = GOOD.copy()
    image[40:80, 60:100] = image[40:80, 60:100] * 0.7
    image[58:62, 78:82] = 0
    assert [result.flawed for result in inspect(image, model, min_area=200)] == [True]


def test_roi_and_units_are_stored(run_command):
    image = GOOD.copy()
    image[60:76, 20:36] = image[60:76, 150:166] = 40
    save_image("a.png", image)
    save_image("roi.png", np.broadcast_to(np.arange(192) >= 96, (128, 192)))
    assert len(run_command("inspect a.png")[1][0]["flaws"]) == 2
    assert run_command("train --update --roi roi.png --pixel-size 0.5")[0] == 0
    [defect] = run_command("inspect a.png")[1][0]["flaws"]
    assert defect["box"][0] > 96 and defect["unit"] == "mm"
    assert defect["area"] == pytest.approx(64, rel=0.2)
    save_image("small.png", np.ones((64, 64), bool))
    assert "the ROI is 64 x 64" in run_command("train --update --roi small.png")[2]


def test_threshold_is_calibrated_inside_the_roi():
    images = [cloth(seed)[0][:64, :128].copy() for seed in range(9)]
    for seed, image in enumerate(images[::2]):
        image[8 * seed : 8 * seed + 12, 4:16] = 60 * seed
    roi = np.broadcast_to(np.arange(128) >= 64, (64, 128))
    model = hexsym.train({"good": images}, roi=roi, job=QUIET_JOB)
    images[0][20:32, 90:102] = 40
    [defect] = next(inspect(images[0], model)).flaws
    assert defect.box.x >= 64 and not next(inspect(images[2], model)).flawed
    assert model.summary()["inspection"]["roi"] == [64, 0, 64, 64]


def test_update_applies_or_rejects_every_option(run_command):
    for rate in 0.2, 0.03:
        assert run_command(f"train --update --false-alarms {rate}")[1][0]["false_alarms"] == rate
    save_image("flawed/a.png", HOLE)
    assert "cannot change --tile" in run_command("train --update --flawed flawed --tile 20")[2]


def test_model_that_can_inspect_is_not_replaced_by_one_that_cannot(run_command):
    for seed in range(4):
        save_image(f"set/class{seed % 2}/{seed}.png", cloth(seed)[0])
    status, _, messages = run_command("train set")
    assert status == 2 and "--update" in messages and "inspection" in Model.load("m.h5").sections
    assert run_command("train set --force")[0] == 0


@pytest.mark.parametrize("command", ["inspect", "classify"])
def test_video_results_have_frame_numbers_and_thumbnails(run_command, command):
    write_video("a.mkv", [GOOD, HOLE, GOOD, GOOD])
    status, rows, _ = run_command(f"{command} a.mkv --max-frames 3 --html r.html")
    actual = [(row["path"], row["frame"], row["timestamp"]) for row in rows]
    assert status == 0 and actual == [("a.mkv", n, n / 10) for n in range(3)]
    assert Path("r.html").read_text().count("data:image/jpeg") == 3
    save_image("incoming/a.png", HOLE)
    assert run_command(f"{command} --watch incoming --max-frames 1")[1][0]["path"].endswith("a.png")


def test_interrupt_ends_a_watch_with_its_report(run_command, monkeypatch):
    save_image("incoming/a.png", HOLE)
    monkeypatch.setattr(Console, "print_json", lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    status = run_command("inspect --watch incoming --html r.html --fail")[0]
    signal.signal(signal.SIGINT, handler)
    assert status == 3 and "<polygon" in Path("r.html").read_text()


def test_saved_threshold_gives_the_recommended_errors_until_an_update(run_command):
    for seed in range(30, 34):
        save_image(f"set/good/{seed}.png", cloth(seed - 30)[0])
        pixels, mask = cloth(seed - 26, "hole")
        weight = (seed - 29) / 4
        blended = weight * pixels + (1 - weight) * cloth(seed - 26)[0]
        save_image(f"set/hole/{seed}.png", blended.astype(np.uint8))
        save_image(f"set/masks/hole/{seed}/000.png", mask[: None if seed > 30 else 9])
    status, [before], messages = run_command(
        "evaluate set --recall 1 --save-threshold --html r.html"
    )
    assert status == 1 and "the mask is 192 x 9" in messages
    assert before["flawed_frames"] == 4 and before["recommended"]["threshold"] != 1
    assert before["aupro"] > 0.7 and Path("r.html").read_text().count("supplied mask") == 3
    [after] = run_command("evaluate set")[1]
    assert after["current"] == before["recommended"] | {"threshold": 1} and not after["misses"]
    assert "saved threshold was removed" in run_command("train set/good --update")[2]
    assert run_command("evaluate set --save-threshold")[0] == 2
    shutil.rmtree("set/good")
    status, [row], messages = run_command("evaluate set --recall 1 --save-threshold")
    assert (status, row["recommended"]) == (2, None) and "both normal and anomalous" in messages


@contextlib.contextmanager
def start_server(model, directory):
    pipeline = Pipeline.load(model, Job())
    with InspectionServer(pipeline, "m.h5", directory, Job(), port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def send_request(server, path, body=None, **headers):
    if isinstance(body, np.ndarray):
        Image.fromarray(body).save(buffer := io.BytesIO(), "PNG")
        body = buffer.getvalue()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(f"{server.url}api/{path}", body, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def test_server_answers_each_post_and_rejects_other_origins(model, tmp_path):
    with start_server(model, tmp_path) as server:
        rows = [send_request(server, "inspect?name=a", body)[1] for body in (GOOD, HOLE, b"x")]
        assert [row["status"] for row in rows] == ["good", "flawed", "error"]
        assert rows[1]["flaws"] == next(inspect(HOLE, model)).to_dict()["flaws"]
        assert send_request(server, "results?from=1")[1]["results"] == rows[1:]
        assert send_request(server, "status")[1]["reject_rate"] == pytest.approx(2 / 3)
        for expected_status, path, body, headers in (
            (403, "inspect", GOOD, {"Origin": "http://other.invalid"}),
            (403, "status", None, {"Host": "other.invalid"}),
            (404, "feedback?id=1&label=good", None, {}),
            (404, "feedback?id=9&label=good", b"", {}),
            (400, "feedback?id=1&label=..", b"", {}),
            (400, "feedback?id=2&label=good", b"", {}),
        ):
            assert send_request(server, path, body, **headers)[0] == expected_status
        assert not any(tmp_path.iterdir())
        for label in "good", "flawed":
            send_request(server, f"feedback?id=1&label={label}", b"")
        [path] = tmp_path.glob("*/*")
        assert path.parent.name == "flawed" and np.array_equal(Image.open(path), HOLE)


def test_operator_marks_a_false_alarm_and_a_miss_on_the_live_page(model, tab, tmp_path):
    with start_server(model, tmp_path) as server:
        tab.goto(server.url)
        send_request(server, "inspect?name=<b>a", HOLE)
        expect(tab.locator("#outcome")).to_contain_text("<b>a")
        server.start_source(iterate_frames([GOOD] * 3, Job()))
        expect(tab.locator("#rate")).to_have_text("25.0%")
        expect(tab.locator("#outcome strong")).to_have_text("Pass")
        assert tab.locator("#image").evaluate("image => image.naturalWidth") == 480
        tab.get_by_text("Hold this frame").click()
        tab.get_by_text("Mark as miss").click()
        expect(tab.locator("#message")).to_contain_text("--flawed")
        tab.locator("#rejected button").click()
        tab.get_by_text("Mark as false alarm").click()
        expect(tab.locator("#message")).to_contain_text(f"hexsym train {tmp_path}/good --flawed")
    assert np.array_equal(Image.open(next(tmp_path.glob("good/*.png"))), HOLE)
    assert np.array_equal(Image.open(next(tmp_path.glob("flawed/*.png"))), GOOD)
