"""``hexsym annotate``: the CPU time from a stroke to the updated map of a megapixel."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from PIL import Image

from benchmarks.harness import Row
from hexsym.display import AnnotationServer
from hexsym.display.server.annotation_preview import DRAFT_STRIDE

SIZE, TILE_SIZE = 1024, 512
CLASS_COUNT, STROKE_COUNT = 4, 12


def measure_response_times(pixels: np.ndarray, directory: Path) -> list[float]:
    """Return the median CPU times from a stroke to the draft map, and to the full map."""
    repeated = np.tile(pixels, (-(-SIZE // pixels.shape[0]), -(-SIZE // pixels.shape[1]), 1))
    scene, stroke_path = directory / "scene.tif", directory / "stroke.json"
    options = {"photometric": "minisblack", "planarconfig": "contig"} if pixels.shape[2] > 3 else {}
    tifffile.imwrite(scene, repeated[:SIZE, :SIZE].squeeze(), **options)
    rng, times = np.random.default_rng(0), []
    with AnnotationServer(scene, directory / "labels", directory / "model.h5", port=0) as server:

        def send_request(
            endpoint: str, upload_path: str | None = None, **parameters: object
        ) -> None:
            texts = {name: str(value) for name, value in parameters.items()}
            server.respond(f"/api/{endpoint}", {"image": "0", **texts}, upload_path)

        def render_tiles(stride: int) -> float:
            """Request the tiles as the page does, and return the CPU clock afterwards."""
            for row, column in np.ndindex(SIZE // TILE_SIZE, SIZE // TILE_SIZE):
                send_request("tiles/labels", level=0, row=row, column=column)
                send_request("tiles/prediction", level=0, row=row, column=column, stride=stride)
            return time.process_time()

        for index in range(CLASS_COUNT):
            send_request("class", "", name=index)
        for index in range(STROKE_COUNT):
            points = rng.integers(SIZE, size=2) + rng.integers(-80, 80, (2, 2))
            stroke_path.write_text(json.dumps(points.tolist()))
            start_time = time.process_time()
            send_request("stroke", str(stroke_path), value=1 + index % CLASS_COUNT, diameter=9)
            draft_seconds = render_tiles(DRAFT_STRIDE) - start_time
            if index >= STROKE_COUNT - 5:
                times.append([draft_seconds, render_tiles(1) - start_time])
    return np.median(times, axis=0).tolist()


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    micrograph = min((data_directory / "segmentation/superalloy/train/images").iterdir())
    photograph = min((data_directory / "segmentation/dubai/train/images").iterdir())
    for name, pixels in {
        "grey micrograph": np.asarray(Image.open(micrograph).convert("L"))[..., None],
        "RGB aerial image": np.asarray(Image.open(photograph)),
        "7-band Landsat scene": np.dstack(
            tifffile.imread(data_directory / "scenes/amazon/scene.tif")
        ),
    }.items():
        with TemporaryDirectory() as directory:
            seconds, full_seconds = measure_response_times(pixels, Path(directory))
        description = f"stroke to draft, 1 MP {name}, {CLASS_COUNT} classes (CPU time)"
        yield Row(description, seconds, details=f"full resolution after {full_seconds:.1f} s")
