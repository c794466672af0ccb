"""Bounded-memory buffers that assemble tiles into strips and crop regions from strips."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from hexsym.images.box import Box
from hexsym.images.formats.decoder import Decoder, Samples, Strips, convert_decoder_error
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.memory import MIB, buffers


@contextlib.contextmanager
def open_scratch_file(name: str, size: int) -> Iterator[BinaryIO]:
    """Yield an anonymous file with ``size`` bytes allocated. ``name`` is the image, for errors."""
    import tempfile

    # /tmp is often a tmpfs, which would use memory.
    use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    directory = "/var/tmp" if use_var_tmp else None
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(dir=directory))
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise BadFileError(
                name,
                f"needs {-(-size // MIB):,} MiB of scratch space ({error.strerror}); "
                "set TMPDIR to a directory with more free space",
            ) from error
        yield file


class RegionBuffer:
    """Samples written as rectangles and read as rows, in a scratch file if they are large."""

    def __init__(self, decoder: Decoder, row_count: int) -> None:
        self._shape, self._dtype = (row_count, decoder.width, decoder.sample_count), decoder.dtype
        self._stack = contextlib.ExitStack()
        size = row_count * decoder.row_bytes
        is_large = size > buffers.resident_bytes // decoder.buffer_divisor
        self._file = (
            self._stack.enter_context(open_scratch_file(decoder.name, size)) if is_large else None
        )
        self._pixels = np.empty(0 if is_large else self._shape, self._dtype)
        self.clear()

    def clear(self) -> None:
        """Discard the written regions."""
        self._regions: list[tuple[Box, int]] = []
        self._end_offset = 0

    def close(self) -> None:
        """Close the scratch file."""
        self._stack.close()

    def write_region(self, x: int, y: int, region: Samples) -> None:
        """Write ``region`` with its top left corner at (x, y)."""
        box = Box(x, y, region.shape[1], region.shape[0])
        if self._file is None:
            self._pixels[box.slices] = region
        else:
            self._regions.append((box, self._end_offset))
            self._file.seek(self._end_offset)
            self._end_offset += self._file.write(np.ascontiguousarray(region, self._dtype).data)

    def read_rows(self, top: int, row_count: int) -> Samples:
        """Return a copy of ``row_count`` full-width rows, starting at ``top``."""
        if self._file is None:
            return self._pixels[top : top + row_count].copy()
        rows = np.empty((row_count, *self._shape[1:]), self._dtype)
        for box, offset in self._regions:
            first, last = max(top, box.y), min(top + row_count, box.bottom)
            if first < last:
                destination = rows[first - top : last - top, box.x : box.right]
                self._file.seek(offset + (first - box.y) * destination[0].nbytes)
                data = self._file.read(destination.nbytes)
                destination[:] = np.frombuffer(data, self._dtype).reshape(destination.shape)
        return rows


def join_tiles(
    decoder: Decoder,
    top: int,
    tile_height: int,
    iter_tile_row: Callable[[int], Iterator[tuple[int, Samples]]],
) -> Strips:
    """Yield the strips of a tiled image. ``iter_tile_row(y)`` yields the (x, tile) pairs at y."""
    with contextlib.closing(RegionBuffer(decoder, min(tile_height, decoder.height))) as buffer:
        for y in range(top - top % tile_height, decoder.height, tile_height):
            bottom = min(y + tile_height, decoder.height)
            buffer.clear()
            for x, tile in iter_tile_row(y):
                buffer.write_region(x, 0, tile[: bottom - y, : decoder.width - x])
            for start in range(max(y, top), bottom, decoder.strip_rows):
                yield start, buffer.read_rows(start - y, min(decoder.strip_rows, bottom - start))


class StripBuffer:
    """A sliding window over a decoder's strips. Reading rows above it restarts the decoder."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._strips: Strips | None = None
        self._cached: deque[tuple[int, Samples]] = deque()

    def read_box(self, box: Box, keep_from: int) -> Samples:
        """Return the samples in ``box``, and retain the rows from ``keep_from`` onwards."""
        try:
            return self._assemble_box(box, keep_from)
        except Exception as error:
            self.release()
            raise convert_decoder_error(error, self.decoder.name) from None

    def iter_grid(
        self, tops: list[int], height: int, spans: Sequence[tuple[int, int]]
    ) -> Iterator[Samples]:
        """Yield the samples of ``height`` rows for each of ``tops`` and (left, right) ``spans``.

        Rows that exceed the memory budget are buffered in a scratch file.
        """
        decoder = self.decoder
        area = Box(spans[0][0], 0, spans[-1][1] - spans[0][0], height)
        pixel_bytes = decoder.sample_count * decoder.dtype.itemsize
        stride = area.width * pixel_bytes
        spans = [(left - area.x, right - area.x) for left, right in spans]
        if decoder.is_resident or 4 * height * stride <= buffers.resident_bytes:
            for top, next_top in itertools.pairwise([*tops, decoder.height]):
                strip = self.read_box(area._replace(y=top), next_top)
                # Copy, so that the strip is freed before the next one is read.
                yield from (strip[:, left:right].copy() for left, right in spans)
                del strip
            return
        max_width = max(right - left for left, right in spans)
        decoder.require_memory(3 * height * max_width * pixel_bytes, "use smaller tiles")
        # A ring buffer: row y is at index y % height, so overlapping rows are written once.
        with open_scratch_file(decoder.name, height * stride) as file:
            bottom = 0
            for top in tops:
                for y in range(max(bottom, top), top + height):
                    row = self.read_box(area._replace(y=y, height=1), y + 1)
                    os.pwrite(file.fileno(), row.tobytes(), y % height * stride)
                bottom = top + height
                for left, right in spans:
                    size, start = (right - left) * pixel_bytes, left * pixel_bytes
                    offsets = (y % height * stride + start for y in range(top, bottom))
                    data = b"".join([os.pread(file.fileno(), size, offset) for offset in offsets])
                    yield np.frombuffer(data, decoder.dtype).reshape(height, right - left, -1)

    def release(self) -> None:
        """Stop decoding and discard all cached strips."""
        if isinstance(self._strips, Generator):
            self._strips.close()
        self._strips = None
        self._cached.clear()

    def _assemble_box(self, box: Box, keep_from: int) -> Samples:
        decoder, cached, samples = self.decoder, self._cached, None
        top, bottom, columns = box.y, box.bottom, slice(box.x, box.right)
        if self._strips is None or not self._can_continue_to(top):
            self.release()
            self._strips = decoder.iter_strips(top)
        index = 0
        while True:
            if index == len(cached):
                cached.append(next(self._strips))
            y, strip = cached[index]
            end = y + len(strip)
            if y <= top and bottom <= end:
                return strip[top - y : bottom - y, columns]
            if end > top:
                if samples is None:
                    samples = self._allocate_samples(box)
                overlap = strip[max(top - y, 0) : bottom - y, columns]
                samples[max(y - top, 0) : end - top] = overlap
                if end >= bottom:
                    return samples
            if end <= max(keep_from, top):
                cached.popleft()
            else:
                index += 1

    def _can_continue_to(self, top: int) -> bool:
        (first, _), (last, strip) = self._cached[0], self._cached[-1]
        is_far_ahead = top > last + len(strip) + 4 * self.decoder.strip_rows
        return first <= top and not (is_far_ahead and self.decoder.seekable)

    def _allocate_samples(self, box: Box) -> Samples:
        decoder = self.decoder
        size = box.height * box.width * decoder.sample_count * decoder.dtype.itemsize
        decoder.require_memory(size, "read a smaller region at a time")
        return np.empty((box.height, box.width, decoder.sample_count), decoder.dtype)
