"""Frame sources: video files, an RTSP stream on the loopback interface, and a watched directory."""

import contextlib
import io
import itertools
import re
import socketserver
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from hexsym import BadFileError, BadInputError, Job
from hexsym.images import video, watch_directory
from hexsym.images.frames import adapt_job_to_source, iterate_frames


def write_video(target, count, codec="libx264", pixel_format="yuv420p", rotation=0, **options):
    """Write frames at 10 a second whose grey level is 5 times their number."""
    with av.open(target, "w", **options) as container:
        stream = container.add_stream(codec, 10, width=64, height=48, pix_fmt=pixel_format)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(count):
            pixels = np.full((48, 64), 5 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())


def read_frames(source):
    return list(iterate_frames(source, Job()))


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.ts", "a b:c.avi"])
def test_every_frame_has_its_number_and_timestamp(tmp_path, name):
    write_video(path := str(tmp_path / name), 12, "mpeg4" if "avi" in name else "libx264")
    frames = read_frames(path)
    assert [frame.number for frame in frames] == list(range(12))
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(12) / 10)
    assert np.allclose([frame.image.mean() for frame in frames], np.arange(12) * 5, atol=4)


def test_sampling_spans_the_video_and_seeking_finds_a_frame(tmp_path):
    write_video(path := str(tmp_path / "a.mp4"), 41)
    means = [image.mean() for image in video.sample_video(path, 5)]
    assert means == pytest.approx([0, 50, 100, 150, 200], abs=2)
    assert video.read_video_frame(path, 2.3).mean() == pytest.approx(115, abs=2)


def test_rotation_and_high_bit_depth_are_preserved(tmp_path):
    write_video(tmp_path / "a.mp4", 2, rotation=90)
    write_video(tmp_path / "b.mkv", 2, "ffv1", "gray16le")
    assert read_frames(tmp_path / "a.mp4")[0].image.shape == (64, 48, 3)
    assert read_frames(tmp_path / "b.mkv")[1].image[0, 0] == 5 * 257


def test_truncated_corrupt_or_missing_video_ends_with_an_error_frame(tmp_path):
    write_video(path := tmp_path / "a.mkv", 40, "ffv1")
    path.write_bytes(path.read_bytes()[: 2 * path.stat().st_size // 3])
    *frames, last = read_frames(path)
    assert frames and not any(frame.error for frame in frames) and "truncated" in last.error.cause
    (tmp_path / "b.mp4").write_text("not a video")
    causes = [frame.error.cause for frame in read_frames([tmp_path / "b.mp4", tmp_path / "c.mp4"])]
    assert "cannot read video" in causes[0] and "no such file" in causes[1]


def test_truncated_avi_ends_with_an_error_frame(tmp_path):
    write_video(path := tmp_path / "a.avi", 40, "mjpeg", "yuvj420p")
    path.write_bytes(path.read_bytes()[: 2 * path.stat().st_size // 3])
    assert "truncated" in read_frames(path)[-1].error.cause


def test_frame_over_the_size_limit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "_MAX_PIXEL_COUNT", 1000)
    write_video(tmp_path / "a.mp4", 2)
    assert {bool(frame.error) for frame in read_frames(tmp_path / "a.mp4")} == {True}


@contextlib.contextmanager
def serve_rtsp(frame_count):
    """Yield the URL of a camera that sends ``frame_count`` H.264 frames, then disconnects."""
    options = {"tune": "zerolatency", "preset": "ultrafast", "slices": "1", "threads": "1"}
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.options = 64, 48, "yuv420p", options
    packets = [bytes(p) for _ in range(frame_count) for p in codec.encode(av.VideoFrame(64, 48))]
    description = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"

    class Camera(socketserver.StreamRequestHandler):
        def handle(self):
            request = ""
            while not request.startswith("PLAY"):
                request = b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode()
                body = description if request.startswith("DESCRIBE") else ""
                self.wfile.write(
                    f"RTSP/1.0 200 OK\r\n{re.search(r'CSeq: \d+', request)[0]}\r\nSession: 1\r\n"
                    "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
            sequence = itertools.count()
            for number, packet in enumerate(packets):
                for unit in re.split(b"\0?\0\0\1", packet)[1:]:
                    header = struct.pack("!BBHII", 0x80, 96, next(sequence), 9000 * number, 1)
                    self.wfile.write(struct.pack("!cBH", b"$", 0, 12 + len(unit)) + header + unit)
                time.sleep(0.005)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Camera) as server:
        server.handle_error = lambda *_: None  # The client disconnects when the test ends.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"rtsp://user:secret@127.0.0.1:{server.server_address[1]}/line?token=secret"
        finally:
            server.shutdown()


def test_live_stream_drops_stale_frames_reports_disconnection_and_reconnects(monkeypatch):
    monkeypatch.setattr(video, "_RECONNECT_SECONDS", 0.01)
    frames, start = [], time.time()
    with serve_rtsp(60) as url, contextlib.closing(iterate_frames(url, Job())) as source:
        for frame in source:
            frames.append(frame)
            if (frame.number or 0) > 70:
                break
            time.sleep(0.05)
    images, errors = ([f for f in frames if bool(f.error) == failed] for failed in (False, True))
    assert errors and "reconnecting" in errors[0].error.cause
    assert "secret" not in repr([frame.path for frame in frames] + [f.error for f in errors])
    assert 0 < images[-1].dropped == images[-1].number + 1 - len(images)
    assert start < images[0].timestamp < images[-1].timestamp < time.time()
    assert images[0].image.shape == (48, 64, 3)


def test_absent_camera_gives_an_error_frame_and_must_be_the_only_input():
    with contextlib.closing(iterate_frames("/dev/video9999", Job())) as source:
        assert "no such file" in next(source).error.cause
    with pytest.raises(BadInputError, match="only input"):
        adapt_job_to_source(["/dev/video9999", "a.png"], Job())


def test_watch_yields_each_file_once_when_it_is_complete(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    Image.fromarray(noise).save(buffer := io.BytesIO(), "PNG")
    data = buffer.getvalue()
    for name, length in ("partial.png", 2000), ("old.png", None), (".temporary.png", None):
        (tmp_path / name).write_bytes(data[:length])
    paths = watch_directory(tmp_path, timeout=60)
    assert next(paths) == str(tmp_path / "old.png")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, paths)
        time.sleep(0.5)
        assert not future.done()
        (tmp_path / "partial.png").write_bytes(data)
        assert future.result() == str(tmp_path / "partial.png")
    (tmp_path / "old.png").write_bytes(data + b"\0")
    assert next(paths) == str(tmp_path / "old.png")


def test_watch_yields_a_corrupt_file_after_the_timeout(tmp_path):
    (tmp_path / "a.png").write_text("corrupt")
    assert next(watch_directory(tmp_path, timeout=0.1)) == str(tmp_path / "a.png")
    with pytest.raises(BadFileError, match="directory"):
        watch_directory(tmp_path / "absent")
