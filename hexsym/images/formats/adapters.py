"""Decoders that wrap other decoders: band stacking, external masks and EXIF orientation."""

import abc
from collections.abc import Sequence

import numpy as np

from hexsym.images.band_metadata import Band
from hexsym.images.box import Box
from hexsym.images.formats.buffers import RegionBuffer, StripBuffer
from hexsym.images.formats.decoder import FLIPPED, MIRRORED, TRANSPOSED, Decoder, Samples, Strips
from hexsym.images.geo.georeferencing import TRANSFORM_TAGS
from hexsym.images.photometric import Photometry
from hexsym.runtime.memory import buffers


class _CompositeDecoder(Decoder):
    """Reads decoders of equal size concurrently, within the buffer budget of one."""

    def __init__(self, name: str, decoders: Sequence[Decoder]) -> None:
        super().__init__(name)
        self._decoders = first, *others = decoders
        self.copy_properties(first)
        for decoder in others:
            if (decoder.width, decoder.height) != (first.width, first.height):
                raise decoder.make_error(
                    f"has {decoder.width} x {decoder.height} pixels, but {first.name} has "
                    f"{first.width} x {first.height}; resample them to one grid"
                )
        self.seekable = all(decoder.seekable for decoder in decoders)
        self.working_bytes = sum(decoder.working_bytes for decoder in decoders)
        self.divide_buffers(len(decoders))

    def divide_buffers(self, decoder_count: int) -> None:
        for decoder in self._decoders:
            decoder.divide_buffers(decoder_count)

    def iter_strips(self, top: int) -> Strips:
        buffers = [StripBuffer(decoder) for decoder in self._decoders]
        for y, row_count in self.iter_strip_spans(top):
            box = Box(0, y, self.width, row_count)
            yield y, self._combine_strips([buffer.read_box(box, box.bottom) for buffer in buffers])

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()

    @abc.abstractmethod
    def _combine_strips(self, strips: list[Samples]) -> Samples:
        """Merge one strip from each decoder into the samples of the composite image."""


class MaskedDecoder(_CompositeDecoder):
    """Appends a validity mask as an alpha sample, or multiplies an existing alpha sample by it."""

    def __init__(self, image: Decoder, mask: Decoder) -> None:
        super().__init__(image.name, [image, mask])
        adds_alpha = image.photometry.alpha is None
        self.set_shape(image.height, image.width, image.sample_count + adds_alpha, image.dtype)
        if adds_alpha:
            self.photometry = image.photometry._replace(alpha=image.sample_count, opaque=1)

    def _combine_strips(self, strips: list[Samples]) -> Samples:
        image, valid = strips[0], strips[1].all(axis=2)
        if image.shape[2] < self.sample_count:
            return np.dstack([image, valid])
        image = image.copy()
        image[..., self.photometry.alpha] *= valid
        return image


class StackedDecoder(_CompositeDecoder):
    """Concatenates the bands of several images. Alpha is appended if any of them has a mask."""

    def __init__(self, name: str, decoders: Sequence[Decoder]) -> None:
        super().__init__(name, decoders)
        first = decoders[0]
        for decoder in decoders:
            tags = set(TRANSFORM_TAGS).intersection(decoder.geotags, first.geotags)
            if not all(np.allclose(decoder.geotags[k], first.geotags[k], 1e-9) for k in tags):
                raise decoder.make_error(f"georeferencing differs from that of {first.name}")
        # No-data values stay in the bands, so that those of an unused band can be ignored.
        self._photometries = [decoder.photometry._replace(nodata=None) for decoder in decoders]
        pixels = [
            photometry.render(np.zeros((1, 1, decoder.sample_count), decoder.dtype))[0]
            for decoder, photometry in zip(decoders, self._photometries, strict=True)
        ]
        nodata_values = [
            value
            for decoder, pixel in zip(decoders, pixels, strict=True)
            for value in np.broadcast_to(np.array(decoder.photometry.nodata, float), pixel.size)
        ]
        self.bands = dict(
            enumerate(
                decoder.bands.get(index, Band())
                for decoder, pixel in zip(decoders, pixels, strict=True)
                for index in range(pixel.size)
            )
        )
        white_levels = {photometry.white for photometry in self._photometries}
        dtype = np.result_type(*pixels)
        is_masked = any(photometry.has_opacity for photometry in self._photometries)
        self.set_shape(first.height, first.width, len(nodata_values) + is_masked, dtype)
        self.photometry = Photometry(
            white=white_levels.pop() if len(white_levels) == 1 and dtype != np.uint8 else None,
            alpha=len(nodata_values) if is_masked else None,
            opaque=1 if is_masked else None,
        ).replace_nodata(nodata_values)

    def _combine_strips(self, strips: list[Samples]) -> Samples:
        bands, valid = [], np.ones(strips[0].shape[:2], bool)
        for photometry, strip in zip(self._photometries, strips, strict=True):
            if photometry.palette is not None or photometry != Photometry():
                strip, opacity = photometry.render(strip)
                valid &= True if opacity is None else opacity > 0
            bands.append(strip)
        return np.dstack(bands if self.photometry.alpha is None else [*bands, valid])


class OrientedDecoder(Decoder):
    """Applies the EXIF orientation of another decoder. The first read decodes the whole image.

    ``orientation`` and ``geotags`` still describe the stored image.
    """

    seekable = True

    def __init__(self, stored: Decoder) -> None:
        super().__init__(stored.name)
        self._stored = stored
        self._buffer: RegionBuffer | None = None
        self.copy_properties(stored)
        if stored.orientation in TRANSPOSED:
            self.pixel_aspect **= -1
        self._update_shape()

    def reduce_resolution(self, factor: int) -> int:
        applied_factor = self._stored.reduce_resolution(factor)
        self._update_shape()
        return applied_factor

    def iter_strips(self, top: int) -> Strips:
        self._buffer = self._buffer or self._decode_upright()
        for y, row_count in self.iter_strip_spans(top):
            yield y, self._buffer.read_rows(y, row_count)

    def close(self) -> None:
        if self._buffer:
            self._buffer.close()
        self._stored.close()

    def _update_shape(self) -> None:
        stored = self._stored
        height, width = stored.height, stored.width
        if stored.orientation in TRANSPOSED:
            height, width = width, height
        self.set_shape(height, width, stored.sample_count, stored.dtype)
        self.working_bytes = stored.working_bytes
        # Each output strip reads from every stored strip, so both counts should be small.
        self.strip_rows *= 4

    def _decode_upright(self) -> RegionBuffer:
        buffer = RegionBuffer(self, self.height)
        orientation = self._stored.orientation
        try:
            for y, region in self._iter_merged_strips():
                x = 0
                if orientation in TRANSPOSED:
                    x, y, region = y, x, region.swapaxes(0, 1)
                if orientation in MIRRORED:
                    x, region = self.width - x - region.shape[1], region[:, ::-1]
                if orientation in FLIPPED:
                    y, region = self.height - y - region.shape[0], region[::-1]
                buffer.write_region(x, y, region)
        except BaseException:
            buffer.close()
            raise
        return buffer

    def _iter_merged_strips(self) -> Strips:
        top, pending = 0, []
        for y, strip in self._stored.iter_strips(0):
            pending.append(strip)
            bottom = y + len(strip)
            is_full = (bottom - top) * self._stored.row_bytes > buffers.resident_bytes // 4
            if is_full or bottom == self._stored.height:
                yield top, np.concatenate(pending)
                top, pending = bottom, []
