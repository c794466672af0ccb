"""Peak memory of ``inspect`` on a minute and on an hour of H.264 video at 10 frames a second."""

import tempfile
from pathlib import Path

import av

from benchmarks.harness import Row, run_hexsym
from hexsym.images.samples import texture

_SIZE, _FRAME_RATE, _DISTINCT_FRAME_COUNT = 64, 10, 50


def write_video(path, frame_count):
    images = [texture("weave", seed, _SIZE) for seed in range(_DISTINCT_FRAME_COUNT)]
    with av.open(path, "w") as container:
        options = {"preset": "ultrafast", "threads": "1"}
        stream = container.add_stream("libx264", _FRAME_RATE, options, width=_SIZE, height=_SIZE)
        for number in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(images[number % len(images)])))
        container.mux(stream.encode())


def run_benchmarks(data_directory, quick):
    with tempfile.TemporaryDirectory() as directory:
        video, options = Path(directory, "a.mp4"), ["--model", f"{directory}/m.h5", "--jobs", 1]
        write_video(video, _DISTINCT_FRAME_COUNT)
        run_hexsym("train", video, *options)
        for minutes in 1, 5 if quick else 60:
            write_video(video, frame_count := 60 * minutes * _FRAME_RATE)
            run = run_hexsym("inspect", video, "--json", *options)
            assert run.stdout.count("\n") == frame_count
            description = f"`inspect`, {frame_count:,} frames of {_SIZE} × {_SIZE}"
            yield Row(description, run.seconds, peak_mib=run.peak_mib)
