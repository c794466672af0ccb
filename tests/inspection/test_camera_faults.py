"""Camera faults and defect measurement, without an anomaly detector."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from hexsym import Box
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.raster import open_raster
from hexsym.images.samples import texture
from hexsym.inspection.camera_faults import FrameLimits, measure_frame
from hexsym.inspection.defects import measure_defect

NOISE = np.random.default_rng(0).normal(0, 25, (96, 96, 3))
FAULTS = [
    ("size", lambda image: image[:-1]),
    ("exposure", lambda image: image // 3),
    ("exposure", lambda image: (3.0 * image).clip(0, 255).astype(np.uint8)),
    ("grey", lambda image: image.mean(axis=2).astype(np.uint8)),
    ("channel order", lambda image: image[..., ::-1]),
    ("noise", lambda image: (image + NOISE).clip(0, 255).astype(np.uint8)),
    ("focus", lambda image: Image.fromarray(image).filter(ImageFilter.GaussianBlur(3))),
    ("focus", lambda image: Image.fromarray(image).filter(ImageFilter.GaussianBlur((5, 0)))),
]


def measure_frames(images):
    return np.array([measure_frame(open_raster(image), PixelFormat(3)) for image in images])


def create_frames(seeds):
    return [texture("brick", seed, 96) for seed in seeds]


@pytest.fixture(scope="module")
def limits():
    """Fitted to frames that include a black one."""
    return FrameLimits.fit(measure_frames([*create_frames(range(30)), np.zeros((96, 96, 3), "u1")]))


def test_normal_frames_have_no_fault(limits):
    assert not any(map(limits.find_fault, measure_frames(create_frames(range(30, 60)))))


@pytest.mark.parametrize(("cause", "degrade"), FAULTS)
def test_fault_is_named(limits, cause, degrade):
    [statistics] = measure_frames(map(degrade, create_frames([70])))
    fault = limits.find_fault(statistics)
    assert fault.cause == cause and fault.severity > 1


def test_variation_in_training_is_accepted():
    images = [texture("brick", n, (96, 64 + 8 * n)) // (1 + n % 3) for n in range(14)]
    limits = FrameLimits.fit(measure_frames(images[::2]))
    assert not any(map(limits.find_fault, measure_frames(images[1::2])))
    assert limits.find_fault(measure_frames([images[0][:90]])[0]).cause == "size"


def test_update_accepts_a_darker_frame_but_not_a_black_one(limits):
    darker, black = statistics = measure_frames([create_frames([70])[0] // n for n in (3, 255)])
    extended = limits.extend(statistics)
    assert limits.find_fault(darker) and not extended.find_fault(darker)
    assert extended.find_fault(black).cause == "exposure"


def test_defect_is_measured_in_pixels_or_else_in_cells():
    image = np.random.default_rng(0).normal(150, 4, (96, 96)).astype(np.uint8)
    box, cells = Box(16, 32, 64, 24), np.ones((3, 8), bool)
    assert measure_defect(open_raster(image), box, cells, 8) == pytest.approx((64 * 24, 64))
    image[42:46, 25:75] = 40
    assert measure_defect(open_raster(image), box, cells, 8) == pytest.approx((200, 50), rel=0.1)
