"""The web server's latency on 10,000 images, and its memory under concurrent requests."""

import http.client
import io
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

from benchmarks.harness import HEXSYM_EXECUTABLE, Row, run_hexsym
from datasets import write_collages

MAX_LATENCY_SECONDS = 0.1
Request = tuple[str, bytes | None]


def fetch_response(address: str, target: str, body: bytes | None = None) -> bytes:
    connection = http.client.HTTPConnection(address)
    connection.request("GET" if body is None else "POST", target, body)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    assert response.status == 200, content
    return content


def measure_latency(address: str, description: str, requests: list[Request]) -> Row:
    times = []
    for request in requests:
        start_time = time.perf_counter()
        fetch_response(address, *request)
        times.append(time.perf_counter() - start_time)
    median = statistics.median(times)
    warning = "; **over 100 ms**" if median > MAX_LATENCY_SECONDS else ""
    details = f"median of {len(times)}; the slowest {1000 * max(times):.0f} ms{warning}"
    return Row(description, median, details=details)


def encode_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.convert("RGB").save(file, "JPEG", quality=90)
    return file.getvalue()


def build_workloads(address: str, data_directory: Path) -> dict[str, list[Request]]:
    images = json.loads(fetch_response(address, "/api/images?limit=480"))["images"][::24]
    ids = [image["id"] for image in images]
    unindexed_paths = sorted((data_directory / "absent").iterdir())[:20]
    uploads = [path.read_bytes() for path in unindexed_paths]
    large_uploads = [
        encode_jpeg(Image.open(path).resize((4000, 3000))) for path in unindexed_paths[:4]
    ]
    crops = [encode_jpeg(Image.open(image["path"]).crop((40, 30, 160, 110))) for image in images]
    search, feedback = (
        "/api/search?k=48",
        f"like={ids[0]},{ids[1]},{ids[2]}&unlike={ids[3]},{ids[4]}",
    )
    return {
        "list the groups": [("/api/groups", None)] * 5,
        "a preview": [(image["picture"], None) for image in images],
        "search by an indexed image": [(f"{search}&image={image_id}", None) for image_id in ids],
        "search by an upload": [(search, upload) for upload in uploads],
        "search by a 12 MP upload": [(search, upload) for upload in large_uploads],
        "move the slider": [
            (f"{search}&colour={step / 10}", large_uploads[-1]) for step in range(11)
        ],
        "search by a box": [
            (f"{search}&image={image_id}&box=40,30,90,70", None) for image_id in ids
        ],
        "search with five feedback labels": [
            (f"{search}&image={image_id}&{feedback}", None) for image_id in ids
        ],
        "locate a crop": [("/api/locate", crop) for crop in crops],
        "locate an unindexed image": [("/api/locate", upload) for upload in uploads],
    }


def benchmark_server(index: Path, data_directory: Path) -> Iterator[Row]:
    command = [HEXSYM_EXECUTABLE, "serve", "--index", index, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            address = urlsplit(server.stdout.readline().decode().strip()).netloc
            image_count = json.loads(fetch_response(address, "/api/index"))["images"]
            workloads = build_workloads(address, data_directory)
            for description, requests in workloads.items():
                yield measure_latency(address, f"{description}, {image_count:,} images", requests)
            all_requests = [request for requests in workloads.values() for request in requests]
            start_time = time.perf_counter()
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(lambda request: fetch_response(address, *request), all_requests))
            seconds = time.perf_counter() - start_time
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            description = f"all {len(all_requests)} again, 32 at once"
            yield Row(description, seconds, peak_mib=int(peak[1]) / 1024)
        finally:
            server.terminate()


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary_path:
        images, index = Path(temporary_path, "images"), Path(temporary_path, "index")
        for seed in range(1 if quick else 10):
            write_collages(data_directory, images, seed)
        run_hexsym("index", images, "--index", index)
        yield from benchmark_server(index, data_directory)
