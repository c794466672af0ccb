"""Tests of the search page's HTTP server and JSON endpoints."""

import http.client
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
from PIL import Image

from hexsym.cli.main import execute_command
from hexsym.display.server import base as server_module
from hexsym.display.server.http_server import PageServer
from hexsym.images.samples import photo
from hexsym.retrieval import find_duplicates
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.search.query import query
from hexsym.retrieval.search.rankers import Ranking
from hexsym.runtime.job import Job
from hexsym.runtime.memory import MIB
from hexsym_index import Store


def send_request(url, target, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", target, body, headers)
    response = connection.getresponse()
    data = response.read()
    connection.close()
    response.value = json.loads(data) if "json" in response.headers["Content-Type"] else data
    return response


def fetch_ok(server, target, body=None):
    response = send_request(server.url, target, body)
    assert response.status == 200, response.value
    return response.value


def get_image_id(server, path):
    return next(
        image["id"]
        for image in fetch_ok(server, "/api/images")["images"]
        if image["path"] == str(path)
    )


def get_result_paths(response):
    return [result["path"] for result in response["results"]]


@pytest.fixture
def server(serve, album):
    return serve(album.index)


@pytest.fixture
def single_image_index(tmp_path):
    """An index of one image, for tests that change either."""
    (tmp_path / "photos").mkdir()
    Image.fromarray(photo("city", 0)).save(tmp_path / "photos/a.png")
    update_index(tmp_path / "photos", tmp_path / "index")
    return tmp_path


def test_group_pagination_lists_every_image_once(server, album):
    assert fetch_ok(server, "/api/index")["images"] == 12
    groups = fetch_ok(server, "/api/groups")["groups"]
    assert {group["name"]: group["images"] for group in groups} == {
        "beach": 4,
        "city": 4,
        album.special_name: 4,
    }
    address = f"/api/images?group={quote(album.special_name)}&limit=3"
    pages = [fetch_ok(server, f"{address}&offset={offset}")["images"] for offset in (0, 3, 6)]
    listed = sorted(image["path"] for page in pages for image in page)
    assert listed == sorted(map(str, (album.photos / album.special_name).iterdir()))


def test_search_endpoint_matches_library(server, album):
    positive, negative = album.photos / "beach/beach0.jpg", album.photos / "city/city2.jpg"
    feedback = f"like={get_image_id(server, positive)}&unlike={get_image_id(server, negative)}"
    for source, image_parameter, body in [
        (album.crop, "", album.crop.read_bytes()),
        (album.source, f"&image={get_image_id(server, album.source)}", None),
    ]:
        for box in (None, (10, 10, 90, 80), (60, 30, 90, 80)):
            box_parameter = f"&box={','.join(map(str, box))}" if box else ""
            result = fetch_ok(
                server,
                f"/api/search?k=6&colour=0.9&{feedback}{image_parameter}{box_parameter}",
                body,
            )
            options = {"like": [positive], "unlike": [negative], "ranking": Ranking(colour=0.9)}
            expected = query(source, album.index, k=6, box=box, **options).results
            assert get_result_paths(result) == [match.path for match in expected]
            scores = [result["score"] for result in result["results"]]
            assert scores == pytest.approx([match.score for match in expected], abs=1e-3)


def test_locate_endpoint_finds_crop_and_serves_thumbnail(server, album):
    result = fetch_ok(server, "/api/locate", album.crop.read_bytes())["results"][0]
    assert result["path"] == str(album.source)
    assert result["box"] == pytest.approx(album.box, abs=3)
    assert Image.open(io.BytesIO(fetch_ok(server, result["picture"] + "&side=96"))).size == (96, 64)


def test_preview_applies_orientation_and_reports_full_size(server):
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (1600, 1200)).save(file, "JPEG", exif=exif)
    preview = fetch_ok(server, "/api/preview", file.getvalue())
    assert (preview["width"], preview["height"]) == (1200, 1600)


@pytest.mark.parametrize(
    ("target", "body", "status", "expected_message"),
    [
        ("/api/search", None, 400, "image=ID"),
        ("/api/search?image=0", b"x", 400, "either"),
        ("/api/search?image=0&k=0", None, 400, "k must be"),
        ("/api/search?image=0&k=many", None, 400, "an integer, not 'many'"),
        ("/api/search?image=0&colour=nan", None, 400, "from 0 to 1"),
        ("/api/search?image=0&colour=red", None, 400, "from 0 to 1"),
        ("/api/search?image=0&box=1,2,3", None, 400, "X,Y,W,H"),
        ("/api/search?image=0&color=1", None, 400, "no parameter 'color'"),
        ("/api/locate?image=0&box=900,900,5,5", None, 422, "no pixel"),
        ("/api/search?image=0&like=77", None, 404, "not in the index"),
        ("/api/images/9999999999", None, 404, "not in the index"),
        ("/api/images?group=none", None, 404, "no group"),
        ("/api/images/0/picture?side=99999", None, 400, "side must be"),
        ("/api/images/0/picture?path=crop.png", None, 400, "no parameter"),
        ("/../crop.png", None, 404, "no endpoint"),
        ("/server.py", None, 404, "no endpoint"),
        ("/api/preview", None, 405, "POST"),
        ("/api/search", b"", 422, "empty"),
        ("/api/locate", b"some notes", 422, "not an image"),
    ],
)
def test_bad_request_returns_status_and_message(server, target, body, status, expected_message):
    response = send_request(server.url, target, body)
    assert response.status == status
    assert expected_message in response.value["error"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),  # the local end of an SSH tunnel
        ({"Host": "[::1]"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "site.invalid"}, 403),
        ({"Host": "localhost.site.invalid:80"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://site.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:8"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
    ],
)
def test_foreign_host_and_origin_are_rejected(server, headers, status):
    assert server.server_address[0] == "127.0.0.1"
    assert send_request(server.url, "/api/images/0/picture", **headers).status == status


@pytest.mark.parametrize("target", ["/", "/api/index", "/nothing"])
def test_head_returns_get_headers_without_body(server, target):
    with socket.create_connection(server.server_address) as connection:
        connection.sendall(f"HEAD {target} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    get_response = send_request(server.url, target)
    assert (int(head.split()[1]), body) == (get_response.status, b"")
    assert f"Content-Length: {get_response.headers['Content-Length']}".encode() in head


def test_keys_identify_images_and_missing_feedback_is_skipped(server):
    image, missing_key = fetch_ok(server, "/api/images/3"), "0" * 16
    assert fetch_ok(server, f"/api/images/{image['key']}") == image
    assert send_request(server.url, f"/api/images/{missing_key}").status == 404
    baseline = fetch_ok(server, "/api/search?image=3")
    assert fetch_ok(server, f"/api/search?image=3&like={missing_key}") == baseline | {
        "missing": [missing_key]
    }
    max_feedback = ",".join(
        f"{n:016x}" for n in range(fetch_ok(server, "/api/index")["mark_limit"])
    )
    assert get_result_paths(
        fetch_ok(server, f"/api/search?image=3&like={max_feedback}&unlike={max_feedback}")
    ) == get_result_paths(baseline)
    for group in fetch_ok(server, "/api/groups")["groups"]:
        named = fetch_ok(server, f"/api/images?group={quote(group['name'])}")
        assert (
            fetch_ok(server, f"/api/images?with={missing_key},{group['covers'][1]['key']}") == named
        )


def test_duplicate_scan_matches_library_and_is_read_only(server, album):
    def get_mtimes():
        return {
            path: path.stat().st_mtime_ns
            for path in album.index.rglob("*")
            if "lock" not in path.name
        }

    before = get_mtimes()
    while (response := fetch_ok(server, "/api/duplicates"))["progress"]:
        time.sleep(0.02)
    [group], [expected] = response["groups"], find_duplicates(album.index, read_only=True)
    assert get_mtimes() == before
    assert [
        (member["path"], member["kind"], member["redundant"]) for member in group["members"]
    ] == [(copy.path, copy.kind, copy.redundant) for copy in expected]
    assert fetch_ok(server, "/api/duplicates?again=1")[
        "progress"
    ]  # Shutdown must cancel this scan.


def test_duplicate_scan_takes_short_steps_and_pauses_for_search(server, monkeypatch):
    started, searched, steps = threading.Event(), threading.Event(), []

    def process_batch(items):
        started.set()
        searched.wait()
        steps.append((time.monotonic(), len(items)))
        return items

    def find_duplicates_stub(index, job, **_):
        for task, count in (("Searching", 97), ("Comparing", 40)):
            list(job.map(process_batch, range(count), batch=200, task=task))
        return []

    def submit(*args, queue=server.worker.submit):
        task = queue(*args)
        if "/api/search" in args:
            searched.set()
        return task

    monkeypatch.setattr("hexsym.retrieval.find_duplicates", find_duplicates_stub)
    monkeypatch.setattr(server.worker, "submit", submit)
    fetch_ok(server, "/api/duplicates")
    started.wait()
    fetch_ok(server, "/api/search?image=0")  # It arrives during the first step.
    while fetch_ok(server, "/api/duplicates")["progress"]:
        time.sleep(0.02)
    times, sizes = zip(*steps, strict=True)
    assert times[1] - times[0] >= 0.3
    assert (max(sizes), sizes[-1], sum(sizes)) == (32, 1, 137)


def test_oversized_upload_is_rejected(server, monkeypatch):
    limit = 8 * MIB
    monkeypatch.setattr(server_module, "MAX_UPLOAD_BYTES", limit)
    assert send_request(server.url, "/api/search", bytes(limit)).status == 422
    assert send_request(server.url, "/api/search", bytes(limit + 1)).status == 413
    assert send_request(server.url, "/api/search", iter([b"of no stated length"])).status == 411


def test_image_over_memory_budget_is_rejected(serve, album):
    server, file = serve(album.index, job=Job(memory=160 * MIB)), io.BytesIO()
    Image.new("RGB", (2000, 2000)).save(file, "WEBP", lossless=True, method=0)
    response = send_request(server.url, "/api/search", file.getvalue())
    assert (response.status, "memory budget" in response.value["error"]) == (422, True)
    assert "--memory 192MiB" in send_request(server.url, "/api/duplicates").value["error"]


def test_stalled_upload_times_out(server, album):
    server.timeout_seconds = 0.3
    with socket.create_connection(server.server_address) as stalled:
        stalled.sendall(
            b"POST /api/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        assert get_result_paths(fetch_ok(server, "/api/search?k=1", album.source.read_bytes()))
        assert stalled.recv(12) == b"HTTP/1.1 408"


def test_concurrent_requests_are_serialised(server, album, monkeypatch):
    handle_request, handler_lock = server.endpoints.handle_request, threading.Lock()

    def handle_exclusively(*args):
        assert handler_lock.acquire(blocking=False)
        time.sleep(0.002)
        handler_lock.release()
        return handle_request(*args)

    monkeypatch.setattr(server.endpoints, "handle_request", handle_exclusively)
    requests = [("/api/search", album.crop.read_bytes()), ("/api/search?image=3",)]
    expected = [fetch_ok(server, *request) for request in requests]
    with ThreadPoolExecutor(12) as pool:
        assert (
            list(pool.map(lambda request: fetch_ok(server, *request), requests * 12))
            == expected * 12
        )


def test_replaced_file_is_not_served(serve, single_image_index):
    server = serve(single_image_index / "index")
    Image.new("RGB", (384, 256), "red").save(single_image_index / "photos/a.png")
    image = fetch_ok(server, "/api/images/0")
    assert not image["present"]
    response = send_request(server.url, image["picture"])
    assert (
        np.ptp(Image.open(io.BytesIO(response.value)), axis=2).max() == 0
    )  # the stored greyscale thumbnail
    assert response.headers["Cache-Control"] == "no-store"
    assert "missing or changed" in send_request(server.url, "/api/locate?image=0").value["error"]


def test_server_follows_index_update_corruption_and_rebuild(serve, single_image_index):
    server, index = serve(single_image_index / "index"), single_image_index / "index"

    def count_grouped_images():
        return sum(group["images"] for group in fetch_ok(server, "/api/groups")["groups"])

    assert count_grouped_images() == 1
    Image.fromarray(photo("beach", 0)).save(single_image_index / "photos/b.png")
    update_index(single_image_index / "photos", index)
    assert count_grouped_images() == 2
    os.truncate(next(index.glob("*.lmdb")), 10_000)
    response = send_request(server.url, "/api/groups")
    assert (response.status, "damaged" in response.value["error"]) == (503, True)
    shutil.rmtree(index)
    Store(index, create=True).close()
    assert count_grouped_images() == 0
    upload = (single_image_index / "photos/b.png").read_bytes()
    assert (
        get_result_paths(fetch_ok(server, "/api/search", upload))
        == get_result_paths(fetch_ok(server, "/api/locate", upload))
        == []
    )


def test_busy_default_port_falls_back_and_explicit_port_fails(server, album, monkeypatch, capsys):
    used_port = server.server_address[1]
    monkeypatch.setattr(server_module, "DEFAULT_PORT", used_port)
    with PageServer(album.index) as second:
        assert second.server_address[1] != used_port
    for options, expected_message in [
        (["--port", str(used_port)], "cannot listen"),
        (["--port", "70000"], "cannot listen"),
        (["--memory", "96MiB"], "160MiB or more"),
        (["--index", str(album.photos)], "not an index"),
    ]:
        assert execute_command(["serve", "--index", str(album.index), *options]) == 2
        assert expected_message in capsys.readouterr().err


def test_serve_command_prints_url_and_exits_on_interrupt(album):
    command = [sys.executable, "-m", "hexsym", "serve", "--index", album.index, "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert b"<title>hexsym" in send_request(process.stdout.readline().strip(), "/").value
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "Press Ctrl-C to stop.\n"
    assert process.returncode == 130
