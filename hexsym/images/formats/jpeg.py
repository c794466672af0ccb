"""Streaming JPEG decoder: a marker parser, and Pillow's libjpeg writing into releasable memory.

At a marker, libjpeg pads missing data instead of failing, so no marker after the scan data is
passed to it. Pillow's decoder object is undocumented; tests compare it with an ordinary decode.
"""

import contextlib
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from hexsym.images.formats.buffers import open_scratch_file
from hexsym.images.formats.decoder import FileDecoder, Metadata, Strips
from hexsym.images.formats.parsing import (
    parse_exif_orientation,
    parse_mpo_offsets,
    read_pillow_rows,
)
from hexsym.images.photometric import Photometry
from hexsym.runtime.memory import buffers, get_available_bytes

_SCAN, _END, _QUANTISATION, _JFIF, _EXIF, _APP2, _ADOBE = 0xDA, 0xD9, 0xDB, 0xE0, 0xE1, 0xE2, 0xEE
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd7\xff]")
"""Matches any marker except those that may occur inside entropy-coded data."""


class _Segment(NamedTuple):
    """A marker's code and file offset, and the data that follows its length field."""

    code: int
    start: int
    data: bytes

    @property
    def end(self) -> int:
        """The file offset after the segment."""
        return self.start + 4 + len(self.data)

    def to_bytes(self) -> bytes:
        """Serialise the segment with its marker and length."""
        return struct.pack(">BBH", 0xFF, self.code, len(self.data) + 2) + self.data


class _Header:
    """The segments, up to the first scan, of the JPEG image at offset ``start`` of ``file``.

    Attributes:
        sampling: The number of blocks per minimum coded unit, by component id.
        is_single_scan: Whether rows can be output while the data is being read.
    """

    def __init__(self, file: FileDecoder, start: int) -> None:
        self._file, self.segments = file, []
        for segment in self._iter_segments(start + 2):
            self.segments.append(segment)
            if segment.code in (_SCAN, _END):
                break
        self.scan = self.segments[-1]
        if self.scan.code != _SCAN:
            raise EOFError
        (frame,) = (segment for segment in self.segments if segment.code in _FRAME_MARKERS)
        self.bits, self.height, self.width, count = struct.unpack_from(">BHHB", frame.data)
        components = struct.iter_unpack("BBx", frame.data[6 : 6 + 3 * count])
        self.sampling = {index: (factors >> 4) * (factors & 15) for index, factors in components}
        self.component_count, self.is_arithmetic = count, frame.code > 0xC8
        self.is_progressive, self.is_lossless = frame.code & 3 == 2, frame.code & 3 == 3
        self.is_single_scan = not self.is_progressive and self.scan.data[0] == count

    def find_segments(self, code: int, prefix: bytes = b"") -> list[_Segment]:
        """Return the segments with marker ``code`` whose data starts with ``prefix``."""
        matches = (segment for segment in self.segments if segment.code == code)
        return [segment for segment in matches if segment.data.startswith(prefix)]

    def get_payload(self, code: int, prefix: bytes = b"") -> bytes:
        """Return the data after ``prefix`` in the first matching segment, or empty bytes."""
        matches = self.find_segments(code, prefix)
        return matches[0].data[len(prefix) :] if matches else b""

    def serialise_without_metadata(self) -> bytes:
        """Return the header without metadata segments, whose corruption must not stop decoding."""
        segments = [item for item in self.segments if item.code < _JFIF or item.code == _ADOBE]
        if self.find_segments(_JFIF, b"JFIF"):
            segments.insert(0, _Segment(_JFIF, 0, b"JFIF\0\1\1\0\0\1\0\1\0\0"))
        return b"\xff\xd8" + b"".join(segment.to_bytes() for segment in segments)

    def find_data_end(self) -> int:
        """Return the end offset of the last scan's data. Raise EOFError if scans are missing."""
        if self.is_single_scan:
            return self._find_scan_end(self.scan)
        missing = set(itertools.product(self.sampling, range(64)))
        for segment in itertools.chain([self.scan], self._iter_segments(self.scan.end)):
            if segment.code == _END:
                break
            if segment.code == _SCAN:
                last_scan, (low, high, bits) = segment, segment.data[-3:]
                if not self.is_progressive or not bits & 15:
                    coefficients = range(low, high + 1) if self.is_progressive else range(64)
                    missing -= set(itertools.product(segment.data[1:-3:2], coefficients))
                if not missing:
                    break
        # Only the AC coefficients of the chroma components may be missing.
        luma_id = next(iter(self.sampling))
        if any(coefficient == 0 or component == luma_id for component, coefficient in missing):
            raise EOFError
        return self._find_scan_end(last_scan)

    def _find_scan_end(self, scan: _Segment) -> int:
        file = self._file
        if (end := self._find_next_marker(scan.end)) == file.file_size:
            # An interrupted download leaves trailing zeros, which would decode as pixels.
            while end > scan.end:
                size = min(end - scan.end, 1 << 16)
                nonzero_length = len(file.read_at(end - size, size).rstrip(b"\0"))
                end -= size - nonzero_length
                if nonzero_length:
                    break
        return end

    def _iter_segments(self, offset: int) -> Iterator[_Segment]:
        file = self._file
        while offset + 4 <= file.file_size:
            if not _MARKER.match(marker := file.read_at(offset, 4)):
                offset = self._find_next_marker(offset)
                continue
            code, size = marker[1], int.from_bytes(marker[2:])
            data = b"" if code == _END else file.read_at(offset + 4, max(size - 2, 0))
            yield (segment := _Segment(code, offset, data))
            offset = segment.end

    def _find_next_marker(self, offset: int) -> int:
        file = self._file
        while offset < file.file_size - 1:
            chunk = file.read_at(offset, min(1 << 16, file.file_size - offset))
            if match := _MARKER.search(chunk):
                return offset + match.start()
            offset += len(chunk) - 1
        return file.file_size


_MODES = {1: ("L", "L", "L"), 3: ("RGB", "RGB", "RGBX"), 4: ("CMYK", "CMYK;I", "CMYK")}
"""By component count: the Pillow mode, the raw mode in the file and the mode in memory."""
_SENTINEL = b"not yet decoded\0"
_LOOKAHEAD, _END_MARKER = bytes(8), b"\xff\xd9"
_EVICTION_INTERVAL_SECONDS = 0.002


class JpegDecoder(FileDecoder):
    def __init__(self, name: str, file: BinaryIO, start: int = 0) -> None:
        super().__init__(name, file)
        self._header = header = _Header(self, start)
        if header.bits != 8 or header.component_count not in _MODES:
            layout = f"{header.component_count} components of {header.bits} bits"
            raise self.make_error(f"JPEG with {layout} is not supported")
        self._mode, self._raw_mode, self._map_mode = _MODES[header.component_count]
        self.reduce_resolution(1)
        icc_segments = header.find_segments(_APP2, b"ICC_PROFILE\0")
        profile_chunks = sorted(segment.data[12:] for segment in icc_segments)
        profile = b"".join(chunk[2:] for chunk in profile_chunks) or None
        self.photometry = Photometry("cmyk" if self._mode == "CMYK" else "light", profile=profile)
        exif = header.get_payload(_EXIF, b"Exif\0\0")
        table = header.get_payload(_QUANTISATION).ljust(129, b"\0")
        quantisation = struct.unpack_from(">64H" if table[0] >> 4 else "64B", table, 1)
        self.orientation = parse_exif_orientation(exif)
        self.metadata = Metadata(exif, b"", quantisation)
        if len(density := header.get_payload(_JFIF, b"JFIF\0")[3:7]) == 4:
            self.set_resolution(*struct.unpack(">HH", density))
        if not start and (mpo_segments := header.find_segments(_APP2, b"MPF\0")):
            mpo = mpo_segments[0]
            page_offsets = [mpo.start + 8 + offset for offset in parse_mpo_offsets(mpo.data[4:])]
            self.unread_pages = len(page_offsets)
            self.open_page = lambda page: JpegDecoder(name, file, page_offsets[page - 1])

    def reduce_resolution(self, factor: int) -> int:
        header = self._header
        max_factor = 1 if header.is_lossless else max(1, min(factor, header.width, header.height))
        self._factor = factor = next(scale for scale in (8, 4, 2, 1) if scale <= max_factor)
        height, width = -(-header.height // factor), -(-header.width // factor)
        self.set_shape(height, width, header.component_count, np.dtype(np.uint8))
        self._stride = width * len(self._map_mode)
        self._image_bytes = height * self._stride
        # For a multi-scan file libjpeg stores every coefficient, at any output scale.
        blocks, area = header.sampling.values(), (header.width + 15) * (header.height + 15)
        self._coefficient_bytes = (
            0 if header.is_single_scan else 2 * area * sum(blocks) // max(blocks)
        )
        if self._coefficient_bytes:
            output_bytes = min(self._image_bytes, buffers.resident_bytes)
            self.working_bytes = self._coefficient_bytes + output_bytes
        if header.is_arithmetic:
            self.working_bytes += 2 * self.file_size
        return factor

    def iter_strips(self, top: int) -> Strips:
        """Yield strips. libjpeg reports no progress, so a sentinel ends each undecoded strip."""
        with contextlib.ExitStack() as stack:
            pixels, advice = self._allocate_output(stack)
            for y, row_count in self.iter_strip_spans(0):
                bottom = y + row_count
                pixels[self._get_sentinel_slice(bottom)] = _SENTINEL[: bottom * self._stride]
            decoder = Image._getdecoder(self._mode, "jpeg", (self._raw_mode, ""), (self._factor, 0))
            stack.callback(decoder.cleanup)
            output = self._wrap_buffer(pixels, self.height)
            decoder.setimage(output.im, (0, 0, self.width, self.height))
            steps, freed_end = self._feed_decoder(decoder, is_resident=advice is None), 0
            for y, row_count in self.iter_strip_spans(0):
                sentinel_slice = self._get_sentinel_slice(y + row_count)
                while _SENTINEL.startswith(pixels[sentinel_slice]) and next(steps, False):
                    pass
                start, end = y * self._stride, (y + row_count) * self._stride
                strip = self._wrap_buffer(memoryview(pixels)[start:end], row_count)
                data = read_pillow_rows(strip, 0, row_count, self._mode)
                yield y, data.reshape(row_count, self.width, -1)
                if advice is not None and (decoded_end := end - end % mmap.PAGESIZE) > freed_end:
                    pixels.madvise(advice, freed_end, decoded_end - freed_end)
                    freed_end = decoded_end

    def _get_sentinel_slice(self, bottom: int) -> slice:
        return slice(max(0, bottom * self._stride - len(_SENTINEL)), bottom * self._stride)

    def _feed_decoder(self, decoder: Any, *, is_resident: bool) -> Iterator[bool]:
        """Feed ``decoder`` one chunk per iteration. Raise EOFError if the data is insufficient."""
        header, pending = self._header, self._header.serialise_without_metadata()
        start, end = header.scan.end, header.find_data_end()

        def feed_bytes(data: bytes) -> bool:
            nonlocal pending
            consumed, status = decoder.decode(pending := pending + data)
            if consumed < 0 and status < 0:
                raise ValueError("invalid entropy-coded data")
            pending = pending[consumed:] if consumed >= 0 else b""
            return True

        if header.is_arithmetic or self._image_bytes < len(_SENTINEL):
            # Arithmetic decoding cannot suspend, and a tiny image cannot contain the sentinel.
            self.require_file_size(end + len(_END_MARKER))
            yield feed_bytes(self.read_at(start, end - start) + _END_MARKER)
            return
        size = buffers.jpeg_feed_bytes * (16 if is_resident else 1)
        yield from map(feed_bytes, self.iter_bytes(start, end - start, size))
        yield feed_bytes(_LOOKAHEAD)
        # After a complete scan the decoder consumes single bytes; otherwise they stay pending.
        if header.is_single_scan or any(feed_bytes(b"\0") and pending for _ in range(3)):
            raise EOFError
        yield feed_bytes(_END_MARKER)

    def _allocate_output(self, stack: contextlib.ExitStack) -> tuple[Any, int | None]:
        """Return a buffer for the whole image, and the ``madvise`` option that frees its pages."""
        size, is_single_scan = self._image_bytes, self._header.is_single_scan
        if (
            size <= buffers.resident_bytes
            or 0 < self._coefficient_bytes <= get_available_bytes() - size
        ):
            return bytearray(size), None
        if is_single_scan and hasattr(os, "memfd_create") and hasattr(mmap, "MADV_REMOVE"):
            with open(os.memfd_create("hexsym"), "r+b", buffering=0) as memory:
                memory.truncate(size)
                return mmap.mmap(memory.fileno(), 0), mmap.MADV_REMOVE
        pixels = mmap.mmap(stack.enter_context(open_scratch_file(self.name, size)).fileno(), 0)
        stack.enter_context(_evict_pages_periodically(pixels))
        return pixels, mmap.MADV_DONTNEED

    def _wrap_buffer(self, memory: Any, row_count: int) -> Image.Image:
        mode = self._map_mode
        return Image.frombuffer(mode, (self.width, row_count), memory, "raw", mode, 0, 1)


@contextlib.contextmanager
def _evict_pages_periodically(pixels: mmap.mmap) -> Iterator[None]:
    """Evict the pages of ``pixels`` from a thread, since one libjpeg call may write all of them."""
    import threading

    def evict_pages() -> None:
        while not done.wait(_EVICTION_INTERVAL_SECONDS):
            pixels.madvise(mmap.MADV_DONTNEED)

    done, thread = threading.Event(), threading.Thread(target=evict_pages, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
