"""Deterministic synthetic images for the demo, the manual's examples and the tests."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hexsym.images.box import Box

FloatArray = NDArray[np.floating]
Shape = tuple[int, int]
Random = np.random.Generator


def _make_noise(
    rng: Random, shape: Shape, x_scale: float, y_scale: float | None = None
) -> FloatArray:
    """Return smooth noise of about unit variance, with feature sizes in pixels along each axis."""
    knots = int(shape[0] / (y_scale or x_scale)) + 2, int(shape[1] / x_scale) + 2
    coarse = Image.fromarray(rng.standard_normal(knots, dtype=np.float32))
    extent = (0, 0, shape[1] / x_scale, shape[0] / (y_scale or x_scale))
    return np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC, extent))


def _make_fractal(
    rng: Random, shape: Shape, x_scale: float, y_scale: float | None = None
) -> FloatArray:
    """Sum four octaves of :func:`_make_noise`, halving the scale and amplitude at each."""
    octaves = [
        _make_noise(rng, shape, x_scale / k, (y_scale or x_scale) / k) / k for k in (1, 2, 4, 8)
    ]
    return np.asarray(sum(octaves))


def _blend_colours(
    dark: tuple[float, ...], light: tuple[float, ...], amount: FloatArray
) -> FloatArray:
    """Interpolate linearly from ``dark`` (``amount`` 0) to ``light`` (1); shape (..., 3)."""
    start, end = np.array([dark, light], np.float32)
    return np.asarray(start + np.clip(amount, 0, 1)[..., None] * (end - start))


def _make_coordinates(
    rng: Random, shape: Shape, warp_amplitude: float
) -> tuple[FloatArray, FloatArray]:
    """Return each pixel's x and y after a random translation, small rotation and smooth warp."""
    rows, columns = np.indices(shape, np.float32) * rng.uniform(0.94, 1.06)
    angle = rng.normal(0, 0.04)
    x = columns + angle * rows + rng.uniform(50, 150) + warp_amplitude * _make_noise(rng, shape, 24)
    y = rows - angle * columns + rng.uniform(50, 150) + warp_amplitude * _make_noise(rng, shape, 24)
    return x, y


def _sample_per_cell(rng: Random, column: FloatArray, row: FloatArray) -> FloatArray:
    """Return a uniform random value in [0, 1) that is constant within each grid cell."""
    return np.asarray(rng.random((64, 64))[row.astype(int) % 64, column.astype(int) % 64])


def _make_voronoi(
    rng: Random, shape: Shape, size: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each pixel's distance to its Voronoi centre and edge, and a random value per cell."""
    x, y = (axis / size for axis in _make_coordinates(rng, shape, 1))
    y_offsets, x_offsets = np.indices((3, 3)).reshape(2, 9, 1, 1) - 1
    columns, rows = np.floor(x) + x_offsets, np.floor(y) + y_offsets
    distances = np.hypot(
        columns + _sample_per_cell(rng, columns, rows) - x,
        rows + _sample_per_cell(rng, columns, rows) - y,
    )
    candidates = _sample_per_cell(rng, columns, rows)
    cell_values = np.take_along_axis(candidates, distances.argmin(0)[None], 0)[0]
    distances.sort(axis=0)
    return distances[0], distances[1] - distances[0], cell_values


def _make_brick(rng: Random, shape: Shape) -> FloatArray:
    x, y = _make_coordinates(rng, shape, 0.3)
    row, y_offset = np.divmod(y, 9)
    column, x_offset = np.divmod(x + 10 * row, 20)
    clay = _blend_colours((120, 48, 36), (205, 112, 76), _sample_per_cell(rng, column, row))
    joint = np.minimum(np.minimum(y_offset, 9 - y_offset), np.minimum(x_offset, 20 - x_offset))
    mortar = np.clip(1.4 - joint, 0, 1)[..., None]
    return np.asarray(clay + mortar * (200 - clay) + 6 * _make_noise(rng, shape, 1.5)[..., None])


def _make_gravel(rng: Random, shape: Shape) -> FloatArray:
    centre, edge, cell_values = _make_voronoi(rng, shape, 8)
    light = np.clip(0.3 + 4 * edge, 0, 1) * (1.1 - 0.6 * centre**2)
    return np.asarray(
        _blend_colours((112, 116, 124), (214, 204, 186), cell_values) * light[..., None]
    )


def _make_grass(rng: Random, shape: Shape) -> FloatArray:
    blades = _make_noise(rng, shape, 1.3, 7) + 0.6 * _make_noise(rng, shape, 2, 3)
    blades += 0.5 * _make_noise(rng, shape, 14)
    return _blend_colours((24, 66, 24), (150, 196, 78), 0.5 + 0.22 * blades)


def _make_water(rng: Random, shape: Shape) -> FloatArray:
    waves = _make_noise(rng, shape, 13, 5) + 0.3 * _make_noise(rng, shape, 5, 3)
    brightness = 0.8 * np.exp(-2.5 * np.abs(waves)) ** 2 + 0.08 * _make_noise(rng, shape, 20)
    return _blend_colours((16, 92, 148), (170, 226, 238), brightness)


def _make_weave(rng: Random, shape: Shape) -> FloatArray:
    x, y = (np.pi / 4 * axis for axis in _make_coordinates(rng, shape, 0.6))
    over = np.sin(x) * np.sin(y)
    thread = np.where(over > 0, np.abs(np.sin(x)), 0.8 * np.abs(np.sin(y)))
    return _blend_colours((92, 70, 46), (232, 208, 160), thread + 0.1 * _make_noise(rng, shape, 2))


def _make_wood(rng: Random, shape: Shape) -> FloatArray:
    _, y = _make_coordinates(rng, shape, 0.5)
    rings = (y / 7 + 0.5 * _make_noise(rng, shape, 50, 14)) % 1
    grain = np.sin(np.pi * rings**2) + 0.3 * _make_noise(rng, shape, 18, 1)
    return _blend_colours((204, 150, 92), (118, 68, 34), 0.15 + 0.6 * grain)


def _make_leopard(rng: Random, shape: Shape) -> FloatArray:
    centre, _, _ = _make_voronoi(rng, shape, 15)
    rosette = 2 - 14 * np.abs(centre - 0.3) + 0.8 * _make_noise(rng, shape, 3)
    return _blend_colours((226, 170, 84), (36, 24, 18), rosette)


SURFACES: dict[str, Callable[[Random, Shape], FloatArray]] = {
    "brick": _make_brick,
    "grass": _make_grass,
    "gravel": _make_gravel,
    "water": _make_water,
    "weave": _make_weave,
    "wood": _make_wood,
    "leopard": _make_leopard,
}


_WIDTH, _HEIGHT = 384, 256
Colour = tuple[float, ...]

_SUPERSAMPLING = 2
"""Shapes are drawn at this scale and then downsampled, for antialiasing."""
_ACCENT_COLOURS = ((226, 58, 52), (250, 204, 48), (248, 246, 240), (170, 84, 200), (250, 136, 40))


class _Canvas:
    """An image drawn from back to front: terrain layers first, then shapes."""

    def __init__(self, rng: Random, zenith: Colour, horizon: Colour, clouds: float) -> None:
        self.rng = rng
        self._y = np.arange(_HEIGHT, dtype=np.float32)[:, None]
        sky = _blend_colours(self.jitter(zenith), self.jitter(horizon), self._y / (0.6 * _HEIGHT))
        coverage = np.clip(_make_fractal(rng, (_HEIGHT, _WIDTH), 80, 30) - 0.4, 0, 1)[..., None]
        self._terrain = sky + clouds * coverage * (250 - sky)
        self._shapes = Image.new("RGBA", (_WIDTH * _SUPERSAMPLING, _HEIGHT * _SUPERSAMPLING))
        self._draw = ImageDraw.Draw(self._shapes)

    def jitter(self, colour: Colour, sigma: float = 8) -> Colour:
        """Return ``colour`` with Gaussian noise added."""
        shift = self.rng.normal(0, sigma, 3) / 2 + self.rng.normal(0, sigma)
        return tuple(np.clip(colour + shift, 0, 255).tolist())

    def pick_accent(self) -> Colour:
        """Return a random saturated colour."""
        return self.jitter(_ACCENT_COLOURS[self.rng.integers(len(_ACCENT_COLOURS))])

    def draw_terrain(
        self,
        level: float,
        amplitude: float,
        dark: Colour,
        light: Colour,
        noise_scale: tuple[float, float],
    ) -> None:
        """Fill the area below a fractal line, at height fraction ``level``, with noise."""
        line = level * _HEIGHT + amplitude * _make_fractal(self.rng, (1, _WIDTH), 90)
        top = int(np.clip(line.min(), 0, _HEIGHT - 1))
        texture = 0.5 + 0.25 * _make_fractal(self.rng, (_HEIGHT - top, _WIDTH), *noise_scale)
        coverage = np.clip(self._y[top:] - line, 0, 1)[..., None]
        colours = _blend_colours(self.jitter(dark), light, texture)
        self._terrain[top:] += coverage * (colours - self._terrain[top:])

    def sample_anchors(self, count: int, top: float, bottom: float) -> list[list[float]]:
        """Return ``count`` (x, y, scale) between two height fractions, sorted from far to near."""
        depth = np.sort(self.rng.random(count))
        x, y = self.rng.uniform(0, _WIDTH, count), _HEIGHT * (top + depth * (bottom - top))
        scale = (0.6 + 0.7 * depth) * self.rng.uniform(0.8, 1.2, count)
        return [list(anchor) for anchor in zip(x.tolist(), y.tolist(), scale.tolist(), strict=True)]

    def draw_polygon(
        self, anchor: list[float], colour: Colour, *corners: tuple[float, float]
    ) -> None:
        """Fill a polygon whose ``corners`` are offsets to the right of and above ``anchor``."""
        x, y, scale = anchor
        points = [
            (_SUPERSAMPLING * (x + scale * dx), _SUPERSAMPLING * (y - scale * dy))
            for dx, dy in corners
        ]
        self._draw.polygon(points, tuple(map(int, colour)))

    def draw_rectangle(
        self, anchor: list[float], colour: Colour, x: float, y: float, *size: float
    ) -> None:
        """Fill a rectangle of ``size`` (width, height) from its lower left offset (x, y)."""
        right, top = x + size[0], y + size[1]
        self.draw_polygon(anchor, colour, (x, y), (right, y), (right, top), (x, top))

    def draw_circle(
        self, anchor: list[float], colour: Colour, x: float, y: float, radius: float
    ) -> None:
        """Fill a circle centred at offset (x, y) from ``anchor``."""
        left, top, scale = anchor
        centre = _SUPERSAMPLING * (left + scale * x), _SUPERSAMPLING * (top - scale * y)
        self._draw.circle(centre, _SUPERSAMPLING * anchor[2] * radius, tuple(map(int, colour)))

    def render(self) -> NDArray[np.uint8]:
        """Return the RGB pixels, with simulated sensor noise."""
        terrain: FloatArray = (
            self._terrain + 2 * _make_noise(self.rng, (_HEIGHT, _WIDTH), 1.5)[..., None]
        )
        image = Image.fromarray(np.clip(terrain, 0, 255).astype(np.uint8))
        shapes = self._shapes.reduce(_SUPERSAMPLING)
        image.paste(shapes, mask=shapes)
        return np.asarray(image)


def _draw_beach(rng: Random) -> _Canvas:
    canvas = _Canvas(rng, (60, 136, 220), (190, 224, 244), clouds=0.9)
    sea = rng.uniform(0.3, 0.45)
    canvas.draw_terrain(sea, 0, (10, 92, 156), (60, 180, 200), (40, 5))
    canvas.draw_terrain(sea + 0.24, 6, (130, 206, 214), (255, 255, 255), (14, 5))
    canvas.draw_terrain(sea + 0.29, 5, (206, 178, 126), (244, 226, 180), (30, 9))
    for anchor in canvas.sample_anchors(int(rng.integers(4, 8)), sea + 0.02, sea + 0.18):
        canvas.draw_polygon(
            anchor, canvas.jitter((70, 44, 36)), (-13, 4), (14, 4), (9, -1), (-10, -1)
        )
        canvas.draw_polygon(anchor, (250, 250, 246), (0, 5), (0, rng.uniform(24, 36)), (-12, 5))
        canvas.draw_polygon(anchor, canvas.pick_accent(), (2, 5), (2, rng.uniform(18, 30)), (13, 5))
    for anchor in canvas.sample_anchors(int(rng.integers(7, 12)), sea + 0.36, 1):
        canvas.draw_polygon(anchor, canvas.pick_accent(), (3, 2), (20, 3), (25, -4), (6, -5))
        canvas.draw_rectangle(anchor, (80, 60, 50), -0.6, 0, 1.2, 22)
        peak = rng.uniform(-4, 4), 29
        stripes = 2 * [canvas.pick_accent(), _ACCENT_COLOURS[2]]
        for left, colour in zip(range(-16, 16, 8), stripes, strict=True):
            canvas.draw_polygon(anchor, colour, peak, (left, 19), (left + 8, 19))
    return canvas


def _draw_city(rng: Random) -> _Canvas:
    canvas = _Canvas(rng, (18, 20, 66), (196, 104, 118), clouds=0.15)
    canvas.draw_circle(canvas.sample_anchors(1, 0.08, 0.25)[0], (250, 244, 214), 0, 0, 13)
    canvas.draw_terrain(0.8, 0, (14, 16, 36), (70, 58, 84), (30, 3))
    for anchor in canvas.sample_anchors(22, 0.8, 0.95):
        columns, floors = int(rng.integers(3, 7)), int(rng.integers(5, 17))
        wall_colour = canvas.jitter((40, 44, 70), 12)
        window_colour = canvas.jitter((250, 214, 130), 16)
        canvas.draw_rectangle(anchor, wall_colour, -14, 0, 6 * columns + 3, 8 * floors + 5)
        canvas.draw_rectangle(
            anchor, wall_colour, rng.uniform(-12, 0), 8 * floors, 2, rng.uniform(5, 24)
        )
        for column, floor in np.argwhere(rng.random((columns, floors)) < 0.4).tolist():
            canvas.draw_rectangle(anchor, window_colour, 6 * column - 11, 8 * floor + 4, 2.6, 3.6)
    return canvas


def _draw_desert(rng: Random) -> _Canvas:
    canvas = _Canvas(rng, (214, 110, 84), (254, 216, 130), clouds=0.4)
    canvas.draw_circle(canvas.sample_anchors(1, 0.1, 0.22)[0], (255, 246, 206), 0, 0, 17)
    canvas.draw_terrain(rng.uniform(0.42, 0.5), 15, (120, 58, 52), (184, 100, 72), (26, 8))
    canvas.draw_terrain(0.62, 8, (184, 102, 52), (232, 160, 88), (50, 7))
    canvas.draw_terrain(0.78, 10, (200, 124, 60), (246, 190, 112), (36, 4))
    for anchor in canvas.sample_anchors(30, 0.66, 1):
        rock = (-6, 0), (-3, rng.uniform(2, 6)), (3, rng.uniform(2, 7)), (rng.uniform(4, 9), 0)
        canvas.draw_polygon(anchor, canvas.jitter((124, 72, 50), 14), *rock)
    for anchor in canvas.sample_anchors(int(rng.integers(6, 11)), 0.66, 0.98):
        green, height = canvas.jitter((52, 84, 48)), rng.uniform(28, 52)
        canvas.draw_rectangle(anchor, green, -3, 0, 6, height)
        canvas.draw_circle(anchor, green, 0, height, 3.2)
        for x_offset in (-10, 10):
            elbow, arm = height * rng.uniform(0.3, 0.6), rng.uniform(8, 16)
            canvas.draw_rectangle(anchor, green, 0, elbow, x_offset, 4)
            canvas.draw_rectangle(anchor, green, x_offset - 2, elbow + 1, 4, arm)
            canvas.draw_circle(anchor, green, x_offset, elbow + 1 + arm, 2.2)
    return canvas


def _draw_meadow(rng: Random) -> _Canvas:
    canvas = _Canvas(rng, (96, 160, 228), (214, 234, 244), clouds=1)
    hills = rng.uniform(0.25, 0.38)
    canvas.draw_terrain(hills, 9, (70, 126, 76), (140, 180, 100), (30, 10))
    canvas.draw_terrain(hills + 0.16, 6, (40, 104, 32), (140, 192, 66), (9, 16))
    for anchor in canvas.sample_anchors(int(rng.integers(4, 9)), hills + 0.08, hills + 0.2):
        canvas.draw_rectangle(anchor, (84, 58, 40), -2, 0, 4, 18)
        for x, y in rng.normal((0, 25), (7, 5), (12, 2)).tolist():
            canvas.draw_circle(anchor, canvas.jitter((44, 104, 48), 12), x, y, 6)
    petal_colours = [canvas.pick_accent() for _ in range(3)]
    for anchor in canvas.sample_anchors(70, hills + 0.26, 1):
        petal = canvas.jitter(petal_colours[rng.integers(3)])
        for angle in rng.random() + np.arange(5) * 2 * np.pi / 5:
            canvas.draw_circle(anchor, petal, 3.6 * np.cos(angle), 3 * np.sin(angle), 2.4)
        canvas.draw_circle(anchor, (96, 62, 22), 0, 0, 1.8)
    return canvas


def _draw_mountains(rng: Random) -> _Canvas:
    canvas = _Canvas(rng, (52, 98, 170), (186, 206, 230), clouds=0.7)
    peaks = rng.uniform(0.26, 0.36)
    canvas.draw_terrain(peaks, 26, (130, 146, 182), (255, 255, 255), (16, 26))
    canvas.draw_terrain(peaks + 0.2, 20, (52, 62, 86), (150, 160, 182), (14, 20))
    canvas.draw_terrain(0.74, 9, (186, 202, 226), (255, 255, 255), (44, 12))
    for anchor in canvas.sample_anchors(int(rng.integers(22, 36)), 0.76, 1.02):
        if rng.random() < 0.12:
            canvas.draw_rectangle(anchor, canvas.jitter((150, 62, 42)), -12, 0, 24, 13)
            canvas.draw_polygon(anchor, (66, 52, 52), (-16, 12), (0, 24), (16, 12))
            canvas.draw_rectangle(anchor, (252, 220, 120), rng.uniform(-9, 4), 4, 5, 5)
        else:
            green = canvas.jitter((26, 66, 54))
            for tier in range(4):
                half, base = 11 - 2.2 * tier, 8 * tier
                canvas.draw_polygon(anchor, green, (-half, base), (0, base + 15), (half, base))
    return canvas


_THEMES: dict[str, Callable[[Random], _Canvas]] = {
    "beach": _draw_beach,
    "city": _draw_city,
    "desert": _draw_desert,
    "meadow": _draw_meadow,
    "mountains": _draw_mountains,
}


UNSEEN_TEXTURE = "leopard"
TEXTURE_CLASSES = tuple(name for name in SURFACES if name != UNSEEN_TEXTURE)
PHOTO_THEMES = tuple(_THEMES)
TILE = 64
"""The side length of the sample textures, in pixels."""
CROP_SOURCE, CROP_BOX = "photos/beach/beach-3.jpg", Box(150, 90, 192, 144)
"""The source image and region of ``queries/crop.jpg``."""

CLOTH_FLAWS = {
    "hole": (6, 5, 0, (20, 16, 12), 1.0),
    "stain": (20, 13, 0.3, (70, 50, 20), 0.5),
    "thread": (40, 2.5, -0.4, (245, 240, 225), 0.9),
}
"""Elliptical defects: (x radius, y radius, slope, RGB colour, opacity)."""

_TEXTURES_PER_CLASS, _PHOTOS_PER_THEME, _NORMAL_CLOTH_COUNT = 12, 8, 36
_CLOTH_SHAPE = 128, 192
_SCENE_LAYOUT = np.array([[3, 3, 1, 1, 5, 5], [0, 3, 2, 1, 4, 5], [0, 2, 2, 4, 4, 0]])
_REGION_SIZE = 2 * TILE


def texture(name: str, seed: int = 0, size: int | tuple[int, int] = TILE) -> NDArray[np.uint8]:
    """Return RGB pixels of one of :data:`TEXTURE_CLASSES`, or of :data:`UNSEEN_TEXTURE`.

    >>> texture("wood", seed=1, size=(32, 48)).shape
    (32, 48, 3)
    """
    rng = np.random.default_rng([seed, *name.encode()])
    surface = SURFACES[name](rng, (size, size) if isinstance(size, int) else size)
    exposure = rng.normal(1, 0.04) + rng.normal(0, 0.015, 3)
    return np.clip(surface * exposure, 0, 255).astype(np.uint8)


def photo(theme: str, seed: int = 0) -> NDArray[np.uint8]:
    """Return the RGB pixels of a landscape with one of :data:`PHOTO_THEMES`.

    >>> photo("beach", seed=1).shape
    (256, 384, 3)
    """
    return _THEMES[theme](np.random.default_rng([seed, *theme.encode()])).render()


def cloth(seed: int = 0, flaw: str | None = None) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return an image of woven cloth and its defect mask. ``flaw`` is in :data:`CLOTH_FLAWS`.

    >>> [array.shape for array in cloth(1, "stain")]
    [(128, 192, 3), (128, 192)]
    """
    pixels = texture("weave", seed, _CLOTH_SHAPE)
    if flaw is None:
        return pixels, np.zeros(_CLOTH_SHAPE, bool)
    x_radius, y_radius, slope, colour, opacity = CLOTH_FLAWS[flaw]
    centre = np.random.default_rng(seed).uniform(0.25, 0.75, 2) * _CLOTH_SHAPE
    y, x = np.indices(_CLOTH_SHAPE) - centre[:, None, None]
    coverage = np.clip(3 - 3 * np.hypot(x / x_radius, (y - slope * x) / y_radius), 0, 1)
    defective = pixels + opacity * coverage[..., None] * np.subtract(colour, pixels)
    return defective.astype(np.uint8), coverage > 0.5


def scene(seed: int = 0) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a mosaic of the textures, and each pixel's index in :data:`TEXTURE_CLASSES`.

    >>> [array.shape for array in scene()]
    [(384, 768, 3), (384, 768)]
    """
    seeds = np.random.default_rng(seed).integers(1000, 1 << 30, _SCENE_LAYOUT.shape)
    rows = [
        np.hstack(
            [texture(TEXTURE_CLASSES[k], int(s), _REGION_SIZE) for k, s in zip(*row, strict=True)]
        )
        for row in zip(_SCENE_LAYOUT, seeds, strict=True)
    ]
    labels = _SCENE_LAYOUT.repeat(_REGION_SIZE, 0).repeat(_REGION_SIZE, 1)
    return np.vstack(rows), labels.astype(np.uint8)


def write_samples(folder: str | os.PathLike[str]) -> None:
    """Write the sample files under ``folder``. Raise FileExistsError if one of them exists.

    ``textures/<class>/*.png``
        Twelve examples of each of six textures.
    ``frames/<class>.png``
        One test example of each texture, and one of a seventh.
    ``scene.png``, ``scene-labels.png``
        A mosaic of the six textures, and labels 1 to 6 inside each region; 0 is unlabelled.
    ``photos/<theme>/*.jpg``
        Eight landscapes for each of five themes.
    ``queries/similar.jpg``, ``queries/crop.jpg``
        A new mountain landscape, and a crop of one beach.
    ``cloth/train/good/*.jpg``, ``cloth/test/<type>/*.jpg``, ``cloth/ground_truth/<type>/*.png``
        Anomaly detection data in MVTec layout: 36 normal training images, two normal test images,
        and two images with masks for each of three defect types.
    """

    def save_image(name: str, pixels: NDArray[np.uint8]) -> None:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            Image.fromarray(pixels).save(file, quality=90, compress_level=1)

    for name in TEXTURE_CLASSES:
        for number in range(1, _TEXTURES_PER_CLASS + 1):
            save_image(f"textures/{name}/{name}-{number:02}.png", texture(name, number))
    for name in SURFACES:
        save_image(f"frames/{name}.png", texture(name))
    pixels, classes = scene()
    is_annotated = (np.indices(classes.shape) + TILE // 8) % _REGION_SIZE >= TILE // 4
    save_image("scene.png", pixels)
    save_image("scene-labels.png", (classes + 1) * is_annotated.all(axis=0))
    for theme in PHOTO_THEMES:
        for number in range(1, _PHOTOS_PER_THEME + 1):
            name, pixels = f"photos/{theme}/{theme}-{number}.jpg", photo(theme, number)
            save_image(name, pixels)
            if name == CROP_SOURCE:
                save_image("queries/crop.jpg", pixels[CROP_BOX.slices])
    save_image("queries/similar.jpg", photo("mountains"))
    for number in range(1, _NORMAL_CLOTH_COUNT + 1):
        save_image(f"cloth/train/good/{number:02}.jpg", cloth(number)[0])
    for number, defect in enumerate([None, *CLOTH_FLAWS] * 2, _NORMAL_CLOTH_COUNT + 1):
        pixels, mask = cloth(number, defect)
        save_image(f"cloth/test/{defect or 'good'}/{number}.jpg", pixels)
        if defect:
            save_image(f"cloth/ground_truth/{defect}/{number}_mask.png", mask * np.uint8(255))
