"""How a model's training scenes are encoded, and the conversion of another scene to that encoding.

Declared band names, scales and offsets are applied. An undeclared unit or fill value is inferred
from the distribution of each band. A difference that cannot be converted is an error.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.images.geo import georeferencing as geo
from hexsym.images.geo.areas import measure_ground_areas
from hexsym.images.raster import Raster
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.memory import buffers, release_caches
from hexsym.runtime.serialization import from_record, stored_keys

Values = NDArray[np.float64]

_QUANTILES = 0.05, 0.5, 0.95
_SAMPLE_SIZE, _STRIP_VALUES = 1 << 12, 1 << 18
_MAX_PIXEL_SIZE_RATIO = 1.25
_MAX_COLOUR_BANDS = 3
"""Images with more bands are calibrated measurements, whose bit depth is not a unit."""
_SAME_UNIT_RATIOS = 1 / 40, 8.0
"""The brightness of a scene of only water, or of only snow, relative to a mixed scene."""
_UNIT_FACTORS, _BIT_DEPTH_FACTORS = (
    {100: 1.5, 255: 1.5, 10_000: 2},
    {16: 1.5, 257: 1.5, 65_535: 1.5},
)
"""Factors between common encodings, each with the brightness ratio within which it is accepted."""
_NEGATIVE_FILL_VALUES = -999, -9999, -32_767, -32_768, -99_999
_BAND_NUMBER = re.compile(r"(?<![a-z0-9])b(?:and)?_?0*(\d+a?)(?![a-z0-9])", re.IGNORECASE)


@stored_keys(
    dtype="dtype",
    band_names="band_names",
    scales="scales",
    offsets="offsets",
    quantiles="quantiles",
    pixel_sizes="pixel_sizes",
)
@dataclass(frozen=True)
class SceneFormat:
    """The encoding of the first training scene, and the statistics of all in that encoding.

    Attributes:
        band_names: A distinct name for each band, or none.
        scales, offsets: Each band's declared conversion to its physical unit.
        quantiles: Flattened (scenes, 3, bands); empty for 8-bit grey or colour images.
        pixel_sizes: The distinct pixel sizes in metres, if known.
    """

    dtype: str
    band_names: tuple[str, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    quantiles: tuple[float, ...] = ()
    pixel_sizes: tuple[float, ...] = ()

    @classmethod
    def from_raster(cls, raster: Raster) -> Self:
        """Return the encoding of ``raster``, without statistics."""
        _, scales, offsets = zip(*raster.band_metadata, strict=True)
        return cls(raster.dtype.name, _identify_bands(raster), scales, offsets)

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        return from_record(cls, {k: tuple(v) if type(v) is list else v for k, v in tree.items()})

    def add_raster(self, raster: Raster, bands: Sequence[int] | None) -> Self:
        """Convert a training ``raster`` to this encoding, and return a copy with its statistics."""
        size = _measure_pixel_size(raster)
        sizes = tuple(sorted({*self.pixel_sizes, *([float(f"{size:.4g}")] if size else [])}))
        quantiles = self._convert_values(raster, bands, is_strict=False)
        values = () if quantiles is None else quantiles.ravel().tolist()
        return replace(self, quantiles=(*self.quantiles, *values), pixel_sizes=sizes)

    def convert_raster(self, raster: Raster, bands: Sequence[int] | None) -> None:
        """Make ``raster`` yield the training band order, unit and dtype.

        A grey or colour image of another bit depth may be left to :class:`.PixelFormat`.

        Raises:
            BadFileError: If it differs from every training scene in a way that cannot be converted.
        """
        if self.pixel_sizes and (size := _measure_pixel_size(raster)):
            nearest = float(np.clip(size, self.pixel_sizes[0], self.pixel_sizes[-1]))
            if max(size / nearest, nearest / size) > _MAX_PIXEL_SIZE_RATIO:
                difference = f"its pixel size is {size:.3g} m, but the model's is {nearest:.3g} m"
                raise _make_error(raster, difference, "resample it")
        if not raster.is_converted:
            self._convert_values(raster, bands, is_strict=True)
            if raster.height * raster.width * raster.channels > buffers.resident_bytes:
                release_caches()  # The freed strips would otherwise add to the map's peak memory.

    def _convert_values(
        self, raster: Raster, bands: Sequence[int] | None, is_strict: bool
    ) -> Values | None:
        """Convert ``raster`` and return its quantiles (3, bands), if they can be compared."""
        if raster.channels != len(self.scales):
            return None
        order, is_colour = self._match_bands(raster), raster.channels <= _MAX_COLOUR_BANDS
        ones, zeros = np.ones(raster.channels), np.zeros(raster.channels)
        if order != sorted(order):
            raster.convert_bands(order, ones, zeros, raster.dtype)
            raster.use_bands(bands)
        used = [band - 1 for band in bands or ()] or list(range(raster.channels))
        is_plain = is_colour and self.dtype == "uint8"
        fill_values = _list_fill_values(raster, len(used))
        if is_plain and not fill_values:
            return None
        sample = _sample_pixels(raster)
        if (fill_value := _detect_fill_value(sample[:, used], fill_values)) is not None:
            raster.use_nodata(fill_value)
            sample = _sample_pixels(raster)
        if is_plain or not sample.size:
            return None
        quantiles = np.sort(sample, axis=0)[(np.array(_QUANTILES) * len(sample)).astype(int)]
        if not self.quantiles:
            return quantiles
        references = np.reshape(self.quantiles, (-1, *quantiles.shape))
        conversion = self._choose_conversion(
            raster, quantiles[:, used], references[..., used], used
        )
        if conversion is None and is_colour and raster.dtype != self.dtype:
            return None
        gains, offsets = conversion or (ones, zeros)
        quantiles = quantiles * gains + offsets
        is_float = raster.dtype.kind == "f"
        if is_strict and (is_float or not is_colour):
            _validate_offset(raster, quantiles[:, used], references[..., used])
        if conversion is None:
            actual, expected = (
                f"{values.min():.4g} to {values.max():.4g}"
                for values in (quantiles[:, used], references[..., used])
            )
            difference = f"its unit differs: values are {actual}, but the model's are {expected}"
            raise _make_error(raster, difference, "rescale it")
        if is_strict and not (self.band_names and _identify_bands(raster) == self.band_names):
            _validate_band_order(raster, quantiles, references)
        if raster.dtype != self.dtype or not np.allclose([gains, offsets], [ones, zeros]):
            raster.convert_bands(order, gains, offsets, np.dtype(self.dtype))
        return quantiles

    def _match_bands(self, raster: Raster) -> list[int]:
        """Return the index in ``raster`` of each training band."""
        names = _identify_bands(raster)
        if set(names).isdisjoint(self.band_names):
            return list(range(raster.channels))
        if set(names) != set(self.band_names):
            actual, expected = ", ".join(names[:16]), ", ".join(self.band_names[:16])
            difference = f"its bands are {actual}, but the model's are {expected}"
            raise _make_error(raster, difference, "give those bands")
        return [names.index(name) for name in self.band_names]

    def _choose_conversion(
        self, raster: Raster, quantiles: Values, references: Values, used: list[int]
    ) -> tuple[Values, Values] | None:
        """Return the plausible (gains, offsets) that map ``quantiles`` nearest to a reference."""
        _, scales, offsets = map(np.array, zip(*raster.band_metadata, strict=True))
        identity = np.ones(len(scales)), np.zeros(len(scales))
        is_declared = bool((scales != 1).any() or offsets.any())
        is_model_declared = any(self.offsets) or set(self.scales) != {1}

        def compose_conversion(factor: float) -> tuple[Values, Values]:
            return scales * factor / self.scales, (offsets * factor - self.offsets) / self.scales

        if is_declared and is_model_declared:
            return compose_conversion(1)
        lows, highs = references[:, 0].min(axis=0), references[:, -1].max(axis=0)
        is_inside = ((lows > 0) & (quantiles[1] > lows / 2) & (quantiles[1] < 2 * highs)).all()
        is_same_encoding = raster.dtype == self.dtype and not (is_declared or is_model_declared)
        if (is_inside and is_same_encoding) or not (quantiles.any() and references.any()):
            return identity
        # An explicit declaration outweighs a somewhat better fit without it.
        candidates = [(identity, _SAME_UNIT_RATIOS, 1 + is_declared)]
        candidates += [
            (compose_conversion(f), ratios, 1) for f, ratios in self._iter_factors(raster)
        ]
        scored = []
        for (gains, shifts), (min_ratio, max_ratio), weight in candidates:
            converted = quantiles * gains[used] + shifts[used]
            with np.errstate(divide="ignore", invalid="ignore"):
                ratios = np.abs(converted).max(0).mean() / np.abs(references).max(1).mean(1)
            if ((ratios > min_ratio) & (ratios < max_ratio)).any():
                scored.append((weight * _measure_mismatch(converted, references), gains, shifts))
        return min(scored, key=lambda row: row[0])[1:] if scored else None

    def _iter_factors(self, raster: Raster) -> Iterator[tuple[float, tuple[float, float]]]:
        yield 1, _SAME_UNIT_RATIOS
        has_bit_depth = raster.channels <= _MAX_COLOUR_BANDS or "uint8" in (
            raster.dtype,
            self.dtype,
        )
        factors = _UNIT_FACTORS | (_BIT_DEPTH_FACTORS if has_bit_depth else {})
        is_float = "f" in (raster.dtype.kind, self.dtype[0])
        for factor, tolerance in factors.items():
            if factor not in ((16, 257) if is_float else (100, 255)):
                yield from ((factor**power, (1 / tolerance, tolerance)) for power in (1, -1))


def _make_error(raster: Raster, difference: str, remedy: str) -> BadFileError:
    return BadFileError(raster.name, f"{difference}; {remedy}, or pass --as-is")


def _measure_mismatch(quantiles: Values, references: Values) -> float:
    """Return the mean absolute difference from the nearest of ``references``."""
    return float(np.abs(quantiles - references).mean(axis=(-2, -1)).min())


def _validate_offset(raster: Raster, quantiles: Values, references: Values) -> None:
    """Raise an error if the darkest and brightest values of all bands moved together.

    A change of land cover or haze moves each band by another amount, or only one end of its range.
    """
    shifts = []
    for reference in references:
        low_shifts, _, high_shifts = quantiles - reference
        shift, span = low_shifts.mean(), np.ptp(reference, axis=0).mean()
        # With few bands, agreement between them is weak evidence.
        min_shift = span * (0.25 if len(low_shifts) > _MAX_COLOUR_BANDS else 3)
        if abs(shift) <= min_shift or np.abs(low_shifts / shift - 1).max() > 0.25:
            return
        if np.mean(high_shifts / shift > 0.5) < 0.5:
            return
        shifts.append(shift)
    difference = f"its values have an offset of about {min(shifts, key=abs):+.3g} from the model's"
    raise _make_error(raster, difference, "subtract it or declare it in the file")


def _validate_band_order(raster: Raster, quantiles: Values, references: Values) -> None:
    """Raise an error if another order of the bands matches a training scene far better."""
    mismatch = _measure_mismatch(quantiles, references)
    for reference in references:
        order = np.argsort(quantiles.sum(axis=0))[np.argsort(np.argsort(reference.sum(axis=0)))]
        is_better = _measure_mismatch(quantiles[:, order], reference) < mismatch / 4
        if is_better and mismatch > 0.05 * np.abs(reference).mean():
            numbers = ", ".join(map(str, order[:16] + 1))
            difference = f"its band order differs: the model's bands match its bands {numbers}"
            raise _make_error(raster, difference, "reorder them")


def _sample_pixels(raster: Raster) -> Values:
    """Return the valid pixels (n, bands) on a regular grid."""
    step = max(math.isqrt(raster.height * raster.width // _SAMPLE_SIZE), 1) | 1
    samples = []
    for block in raster.bands(max(_STRIP_VALUES // (raster.width * raster.channels), 1)):
        grid = np.s_[-block.box.y % step :: step, ::step]
        pixels = block.pixels[grid].astype(np.float64)
        is_valid = np.ones(pixels.shape[:2], bool) if block.valid is None else block.valid[grid]
        samples.append(pixels[is_valid])
    return np.concatenate(samples)


def _list_fill_values(raster: Raster, band_count: int) -> list[int]:
    """Return the customary fill values. A photograph or micrograph may be clipped to its limits."""
    values = [*_NEGATIVE_FILL_VALUES] if raster.dtype.kind != "u" else []
    if band_count > _MAX_COLOUR_BANDS or (band_count == _MAX_COLOUR_BANDS and raster.geotags):
        values += [0, 255] if raster.dtype == np.uint8 else [0, 32_767, 65_535]
    return values


def _detect_fill_value(sample: Values, candidates: list[int]) -> int | None:
    """Return an isolated extreme value that pixels of ``sample`` (n, bands) have in all bands."""
    for value in candidates:
        is_fill = (sample == value).all(axis=1)
        if is_fill.any() and value in (0, sample.min(), sample.max()):
            distances = np.abs(sample[~is_fill] - value).max(axis=1)
            # Clipped shadows and clouds have many pixels just beside the limit.
            near_count = (distances <= np.median(distances) / 32).sum() if len(distances) else 0
            if near_count < is_fill.sum() / 4:
                return value
    return None


def _identify_bands(raster: Raster) -> tuple[str, ...]:
    """Return the distinct part of each band's name, such as "B8A"; nothing if one has none."""
    names = [band.name for band in raster.band_metadata]
    if all(re.fullmatch(rf"(band|layer).?{n}", name, re.I) for n, name in enumerate(names, 1)):
        return ()
    numbers = [_BAND_NUMBER.findall(name) for name in names]
    if all(numbers):
        keys = [f"B{matches[-1].upper()}" for matches in numbers]
    else:
        words = [re.findall(r"[^\W_]+", name.casefold()) for name in names]
        common_words = set(words[0]).intersection(*words)
        keys = ["_".join(word for word in name if word not in common_words) for name in words]
    return tuple(keys) if all(keys) and len(set(keys)) == len(keys) else ()


def _measure_pixel_size(raster: Raster) -> float | None:
    """Return the side in metres of a square with the area of the central pixel, if it is known."""
    if areas := measure_ground_areas(raster.geotags, (raster.height, raster.width)):
        return math.sqrt(areas.interpolate(raster.width / 2, raster.height / 2))
    if (matrix := geo.get_affine_transform(raster.geotags)) is None:
        return raster.pixel_size
    size = math.sqrt(abs(np.linalg.det(matrix)))
    unit = geo.parse_geokeys(raster.geotags).get(geo.LINEAR_UNIT)
    # A world file states no unit. Pixels under a centimetre would be in degrees.
    is_in_metres = unit == geo.METRE if geo.has_crs(raster.geotags) else size >= 0.01
    return size if is_in_metres else None
