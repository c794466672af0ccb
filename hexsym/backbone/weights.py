"""Compact storage of a backbone's weights in a model or an index, with int8 quantisation."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.learning.distances import iterate_row_chunks
from hexsym.runtime.mapped_arrays import concatenate_bytes, iterate_bytes
from hexsym.runtime.serialization import stored_keys

Floats = NDArray[np.float32]

_MIN_QUANTISED_SIZE = 1 << 15
"""Smaller kernels stay float32: they hold few weights and are the most sensitive to rounding."""


class Layer(NamedTuple):
    """A ``kernel`` (..., outputs) and a ``bias`` (outputs,). An int8 kernel has ``scales``."""

    kernel: NDArray[Any]
    bias: Floats
    scales: Floats | None = None

    def dequantise(self) -> Floats:
        """Return the kernel as float32."""
        return self.kernel if self.scales is None else self.kernel * self.scales


@stored_keys(sha256="sha256", shapes="shapes", floats="floats", quantised="levels")
@dataclass(frozen=True)
class Weights:
    """Named layers packed into two flat arrays. Equality and hashing use the digest only.

    Attributes:
        sha256: Digest of ``shapes``, ``floats`` and ``quantised``.
        shapes: Name and kernel shape of each layer, in order.
        floats: For each layer its bias, then its kernel or, if that is quantised, its scales.
        quantised: The int8 kernels. Those of a large network may be memory-mapped.
    """

    sha256: str
    shapes: list[Any] = field(compare=False, repr=False)
    floats: Floats = field(compare=False, repr=False)
    quantised: NDArray[np.int8] = field(compare=False, repr=False)

    @classmethod
    def from_layers(cls, layers: Iterable[tuple[str, Layer]]) -> Self:
        """Pack float ``layers``, quantising large kernels symmetrically per output channel."""
        import hashlib  # OpenSSL takes 3 MiB, which inference does not need.

        shapes, floats = [], []

        def quantise_kernels() -> Iterator[bytes]:
            for name, (kernel, bias, _) in layers:
                shapes.append([name, list(kernel.shape)])
                if kernel.size < _MIN_QUANTISED_SIZE:
                    floats.extend([bias, kernel.ravel()])
                    continue
                columns = kernel.reshape(-1, len(bias))
                peaks = np.maximum(columns.max(axis=0), -columns.min(axis=0))
                floats.extend([bias, scales := np.maximum(peaks, 1e-20) / 127])
                for chunk in iterate_row_chunks(*columns.shape):
                    yield np.rint(columns[chunk] / scales).astype(np.int8).tobytes()

        quantised = concatenate_bytes(quantise_kernels()).view(np.int8)
        arrays = np.concatenate(floats, dtype="<f4"), quantised
        if not np.isfinite(arrays[0]).all():
            raise ValueError("some values are not finite")
        digest = hashlib.sha256(repr(shapes).encode())
        for data in itertools.chain(*map(iterate_bytes, arrays)):
            digest.update(data)
        return cls(digest.hexdigest(), shapes, *arrays)

    def unpack_layers(self) -> dict[str, Layer]:
        """Return the layers by name, as views of the packed arrays."""
        return {name: self.read_layer(name) for name in self._offsets}

    def read_layer(self, name: str) -> Layer:
        """Return the layer ``name``, reading only its slice of ``quantised``."""
        shape, float_start, start = self._offsets[name]
        size, output_count = math.prod(shape), shape[-1]
        bias, floats = np.split(self.floats[float_start:], [output_count])
        if size < _MIN_QUANTISED_SIZE:
            return Layer(floats[:size].reshape(shape), bias)
        kernel = self.quantised[start : start + size].reshape(shape)
        return Layer(kernel, bias, floats[:output_count])

    @functools.cached_property
    def _offsets(self) -> dict[str, tuple[list[int], int, int]]:
        """Each layer's kernel shape, and its offsets in ``floats`` and ``quantised``."""
        offsets, float_start, start = {}, 0, 0
        for name, shape in self.shapes:
            offsets[name], size = (shape, float_start, start), math.prod(shape)
            is_quantised = size >= _MIN_QUANTISED_SIZE
            float_start += shape[-1] + (shape[-1] if is_quantised else size)
            start += size * is_quantised
        return offsets
