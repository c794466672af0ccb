"""Inspection outputs: the anomaly map, the defect mask and an overlay of both on the image."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.images.source import Source
from hexsym.images.writer import Grid, Layer, write_map
from hexsym.inspection.anomaly_map import MIN_PEAK_FRACTION
from hexsym.inspection.inference import Inspection
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.paths import FilePath

_SIZE_RANGE = 480, 1280
"""Minimum and maximum length of an overlay's longer side, in pixels."""
_COLOUR_MAP_STOPS = [0.5, 1.0, 1.001, 1.8]
_COLOUR_MAP_RGBA = np.array(
    [(255, 220, 0, 0), (255, 190, 0, 80), (255, 40, 0, 80), (220, 0, 40, 110)]
)
"""Red where the score exceeds both the threshold and a fraction of the peak; yellow just below."""
_OUTLINE_COLOUR = 255, 235, 59
_PASS_COLOUR, _FAIL_COLOUR = (24, 110, 60), (180, 30, 30)
_BANNER_HEIGHT = 28
_MASK_STRIP_PIXELS = 1 << 20


def _require_pixels(result: Inspection) -> None:
    if result.error:
        raise BadFileError(result.path, result.error)


def write_heat(result: Inspection, path: FilePath) -> None:
    """Write the anomaly map of ``result`` as TIFF or HDF5, with one float32 per cell."""
    _require_pixels(result)
    with write_map(path, [Layer("heat", np.float32)], result.grid, kind="heat map") as write:
        write([result.heat])


def write_mask(result: Inspection, path: FilePath) -> None:
    """Write the full-size defect mask (255 in defects, else 0) as PNG, TIFF or HDF5."""
    _require_pixels(result)
    grid = Grid((result.height, result.width), geotags=result.grid.geotags)
    strip_height = _MASK_STRIP_PIXELS // result.width + 1
    with write_map(path, [Layer("flaws", np.uint8)], grid, kind="mask") as write:
        for top in range(0, result.height, strip_height):
            write([result.mask(slice(top, top + strip_height)) * np.uint8(255)])


def colourise_anomaly_map(
    result: Inspection, size: tuple[int, int], *, normalise_to_peak: bool = False
) -> NDArray[np.uint8]:
    """Return the anomaly map as RGBA, shape (height, width, 4), for ``size`` (width, height).

    With ``normalise_to_peak``, an image that passed shows its highest scores in yellow.
    """
    stride_y, stride_x = result.grid.stride
    extent = 0, 0, result.width / stride_x, result.height / stride_y
    red_score = max(MIN_PEAK_FRACTION * result.score, 1)
    if normalise_to_peak and not result.flawed:
        red_score = max(result.score, 0) + 0.02
    anomaly_map = Image.fromarray(result.heat / red_score)
    anomaly_map = anomaly_map.resize(size, Image.Resampling.BILINEAR, extent)
    levels = np.linspace(0, 2, 256)
    channels = [np.interp(levels, _COLOUR_MAP_STOPS, channel) for channel in _COLOUR_MAP_RGBA.T]
    indexed_image = anomaly_map.point(lambda value: value * 127.5).convert("L")
    indexed_image.putpalette(np.stack(channels, axis=1).astype(np.uint8).tobytes(), "RGBA")
    return np.asarray(indexed_image.convert("RGBA"))


def draw_anomaly_overlay(
    image: Source, result: Inspection, size_range: tuple[int, int], *, is_marked: bool = True
) -> Image.Image:
    """Return ``image``, with the anomaly map and defect boxes if ``is_marked``.

    Its longer side is within ``size_range``. A frame with a camera fault is not marked.
    """
    from hexsym.display.drawing import TEXT_COLOUR, draw_outline, fit_size
    from hexsym.images.picture import read_picture

    size, scale = fit_size(result.width, result.height, *size_range)
    preview = read_picture(image, side=size_range[1], page=result.page)
    overlay = Image.fromarray(preview.pixels).resize(size)
    if is_marked and not result.camera_fault:
        colour_map = Image.fromarray(colourise_anomaly_map(result, size))
        overlay.paste(colour_map, mask=colour_map)
        for defect in result.flaws:
            draw_outline(overlay, defect.box, scale, {3: TEXT_COLOUR, 2: _OUTLINE_COLOUR})
    return overlay


def draw_flaws(image: Source, result: Inspection) -> Image.Image:
    """Overlay the anomaly map and defect boxes on ``image``, below a pass or fail banner."""
    from hexsym.display.drawing import WHITE, draw_text

    _require_pixels(result)
    overlay = draw_anomaly_overlay(image, result, _SIZE_RANGE)
    canvas_size = max(overlay.width, 6 * _BANNER_HEIGHT), overlay.height + _BANNER_HEIGHT
    canvas = Image.new("RGB", canvas_size, _FAIL_COLOUR if result.flawed else _PASS_COLOUR)
    canvas.paste(overlay, (0, _BANNER_HEIGHT))
    banner_text = f"{result.status}, score {result.score:z.2f}"
    if result.camera_fault:
        banner_text = f"camera fault: {result.camera_fault.cause}"
    draw_text(canvas, (8, _BANNER_HEIGHT / 2), banner_text, colour=WHITE)
    return canvas
