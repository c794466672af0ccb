"""The pre-norm transformer encoder (Vaswani et al., 2017) and the vision transformer, in NumPy.

Matrices stay int8. Each is converted to float32 for one product with all the tokens of a batch,
so memory is bounded by the largest matrix. Widths are read from the weights.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hexsym.backbone.base import Backbone, ReadTensor
from hexsym.backbone.weights import Floats, Layer
from hexsym.runtime.mapped_arrays import release_pages
from hexsym.runtime.memory import MIB

BLOCK_COUNT = 12
_HEAD_WIDTH = 64
_STRIP_VALUES = 1 << 15
"""Values per elementwise pass, so that temporaries stay in the CPU cache."""
_KERNEL_STRIP_HEIGHT, _MIN_MATRIX_ROWS = 64, 32
_MAX_QUERY_COUNT, _MAX_SCORE_COUNT = 384, 1 << 16
"""Queries, and attention scores over several heads, computed at once."""
_MIN_EXPONENT = -60
"""Arguments of exp are clipped, since subnormal results are slow on some processors."""
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def read_layer(read_tensor: ReadTensor, name: str, scale: Floats | float = 1) -> Layer:
    """Return the linear or normalisation layer ``name``, with outputs multiplied by ``scale``."""
    kernel, bias = read_tensor(f"{name}.weight"), read_tensor(f"{name}.bias")
    return Layer(np.multiply(kernel.T, scale, order="C"), bias * scale)


def read_unbiased_layer(read_tensor: ReadTensor, name: str) -> Layer:
    """Return the linear layer ``name``, which has no bias."""
    kernel = read_tensor(f"{name}.weight")
    return Layer(kernel.T, np.zeros(len(kernel), np.float32))


def convert_attention_inputs(read_tensor: ReadTensor, names: Sequence[str]) -> Layer:
    """Merge the query, key and value layers ``names``, folding in the scale of the scores."""
    scales = _HEAD_WIDTH**-0.5, 1, 1
    layers = [read_layer(read_tensor, *pair) for pair in zip(names, scales, strict=True)]
    return Layer(np.hstack([x.kernel for x in layers]), np.hstack([x.bias for x in layers]))


@dataclass(frozen=True)
class Encoder:
    """Transformer blocks. Block n has the layers ``attention_norm{n}``, ``attention_in{n}``,
    ``attention_out{n}``, ``mlp_norm{n}``, ``mlp_in{n}`` and ``mlp_out{n}``.

    Attributes:
        get_layer: Returns a layer by name.
        epsilon: Added to the variance in layer normalisation.
        is_causal: Whether a token attends only to itself and earlier tokens.
    """

    get_layer: Callable[[str], Layer]
    epsilon: float
    is_causal: bool = False

    def apply_block(self, index: int, tokens: Floats, outputs: slice = slice(None)) -> Floats:
        """Run block ``index`` on ``tokens`` (n, count, width), computing only ``outputs``."""
        normalised = self.apply_norm(f"attention_norm{index}", tokens)
        attended = self._attend(self.apply_linear(f"attention_in{index}", normalised))
        result = self.apply_linear(f"attention_out{index}", attended[:, outputs])
        result += tokens[:, outputs]
        del attended, normalised
        hidden = self.apply_linear(f"mlp_in{index}", self.apply_norm(f"mlp_norm{index}", result))
        result += self.apply_linear(f"mlp_out{index}", _apply_gelu(hidden))
        return result

    def apply_linear(self, name: str, inputs: Floats) -> Floats:
        """Apply the linear layer ``name`` to the last axis of ``inputs``."""
        kernel, bias, scales = self.get_layer(name)
        rows = inputs.reshape(-1, inputs.shape[-1])
        if rows.shape[1] != len(kernel):
            raise ValueError(f"{name} takes {len(kernel)} channels, got {rows.shape[1]}")
        # For a few tokens, strips of the kernel that stay in the CPU cache are a third faster.
        step = _KERNEL_STRIP_HEIGHT if len(rows) < _MIN_MATRIX_ROWS else len(kernel)
        outputs: Floats = rows[:, :step] @ kernel[:step].astype(np.float32, copy=False)
        for strip in (slice(start, start + step) for start in range(step, len(kernel), step)):
            outputs += rows[:, strip] @ kernel[strip].astype(np.float32)
        release_pages(kernel)
        if scales is not None:
            outputs *= scales
        outputs += bias
        return outputs.reshape(*inputs.shape[:-1], -1)

    def apply_norm(self, name: str, tokens: Floats) -> Floats:
        """Apply the layer normalisation ``name`` to the last axis of ``tokens``."""
        gain, bias, _ = self.get_layer(name)
        centred: Floats = tokens - tokens @ np.full((len(gain), 1), 1 / len(gain), np.float32)
        centred /= np.sqrt(np.vecdot(centred, centred) / len(gain) + self.epsilon)[..., None]
        centred *= gain
        centred += bias
        return centred

    def _attend(self, projections: Floats) -> Floats:
        """Return multi-head attention, given concatenated queries, keys and values."""
        count = projections.shape[1]
        heads = projections.reshape(len(projections), count, 3, -1, _HEAD_WIDTH)
        result = np.empty_like(heads[:, :, 0])
        head_step = max(_MAX_SCORE_COUNT // count**2, 1)
        for sequence, output in zip(heads, result, strict=True):
            for first_head in range(0, heads.shape[3], head_step):
                group = slice(first_head, first_head + head_step)
                queries, keys, values = sequence[:, :, group].transpose(1, 2, 0, 3)
                for first in range(0, count, _MAX_QUERY_COUNT):
                    rows = slice(first, first + _MAX_QUERY_COUNT)
                    # With keys on the first axis, each reduction is vectorised over the queries.
                    scores = keys @ queries[:, rows].mT
                    if self.is_causal:
                        is_later_key = np.tri(count, scores.shape[2], -1 - first, dtype=bool)
                        scores[:, is_later_key] = -np.inf
                    scores -= scores.max(axis=1, keepdims=True)
                    weights = np.exp(scores.clip(_MIN_EXPONENT, 0, out=scores), out=scores).mT
                    totals = weights @ np.ones((count, 1), np.float32)
                    np.divide(weights @ values, totals, out=output[rows, group].swapaxes(0, 1))
        return result.reshape(len(result), count, -1)


class VisionTransformer(Backbone):
    """A vision transformer (Dosovitskiy et al., 2021) of 12 blocks, for inputs of any shape.

    The layer ``block{n}`` is block n's patch tokens after the final layer normalisation. Position
    embeddings are interpolated to the input's grid, and partial patches are padded with the mean.

    Attributes:
        norm_epsilon: Added to the variance in layer normalisation.
        pools_patches: Whether the embedding reads the patch tokens as well as the class token.
    """

    embedding_layer = "head"
    norm_epsilon: ClassVar[float]
    pools_patches: ClassVar[bool]

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._layers.__getitem__, self.norm_epsilon)

    @classmethod
    def estimate_memory(cls, weight_count: int, side: int) -> int:
        width = math.isqrt(weight_count // (12 * BLOCK_COUNT))  # A block has 12 width² weights.
        token_count = max(side, 400) ** 2 // cls.size_multiple**2
        return 20 * width**2 + 48 * width * token_count + 8 * MIB

    @staticmethod
    def convert_embeddings(
        patch_kernel: Floats, patch_bias: Floats, class_token: Floats, positions: Floats
    ) -> Iterator[tuple[str, Layer]]:
        """Yield the patch projection, and the grid of positions with the class token as bias."""
        width, side = len(patch_bias), math.isqrt(len(positions) - 1)
        yield "patches", Layer(patch_kernel.reshape(width, -1).T, patch_bias)
        grid = positions[1:].reshape(side, side, width)
        yield "positions", Layer(grid, class_token.reshape(width) + positions[0])

    @abc.abstractmethod
    def _compute_head(self, tokens: Floats, grid_shape: tuple[int, int], centred: bool) -> Floats:
        """Return the embedding, given the last block's normalised ``tokens``."""

    def _forward(self, images: Floats, layers: list[str], centred: bool) -> dict[str, Floats]:
        rows, columns = (-(-length // self.size_multiple) for length in images.shape[1:3])
        tokens, outputs = self._embed_patches(images, rows, columns), {}
        for index, name in enumerate(self.strides):
            needs_patches = index < BLOCK_COUNT - 1 or name in layers or self.pools_patches
            tokens = self._encoder.apply_block(index, tokens, slice(None if needs_patches else 1))
            if name in layers:
                patches = self._encoder.apply_norm("final_norm", tokens[:, 1:])
                outputs[name] = patches.reshape(len(images), rows, columns, -1)
            if name == layers[-1]:
                return outputs
        tokens = self._encoder.apply_norm("final_norm", tokens)
        return outputs | {"head": self._compute_head(tokens, (rows, columns), centred)}

    def _embed_patches(self, images: Floats, rows: int, columns: int) -> Floats:
        """Return the class token and the patch tokens (n, 1 + rows * columns, width)."""
        size, (count, height, width, _) = self.size_multiple, images.shape
        planes = np.zeros((count, 3, rows * size, columns * size), np.float32)
        inner = planes[..., :height, :width]
        np.subtract(np.moveaxis(images, 3, 1), self.input_mean[:, None, None], out=inner)
        inner /= self.input_std[:, None, None]
        patches = planes.reshape(count, 3, rows, size, columns, size).transpose(0, 2, 4, 1, 3, 5)
        projected = self._encoder.apply_linear("patches", patches.reshape(-1, 3 * size**2))
        positions = self._layers["positions"]
        grid = positions.dequantise()
        vertical = _make_bicubic_matrix(len(grid), rows) @ grid.reshape(len(grid), -1)
        grid = _make_bicubic_matrix(len(grid), columns) @ vertical.reshape(rows, len(grid), -1)
        tokens = np.empty((count, 1 + rows * columns, len(positions.bias)), np.float32)
        tokens[:, 0] = positions.bias
        tokens[:, 1:] = projected.reshape(count, rows * columns, -1)
        tokens[:, 1:] += grid.reshape(rows * columns, -1)
        return tokens


def _make_bicubic_matrix(input_length: int, output_length: int) -> Floats:
    """Return Keys' interpolation with a = -0.75 and no antialiasing, which training used."""
    centres = (np.arange(output_length) + 0.5) * input_length / output_length - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((output_length, input_length), np.float32)
    np.add.at(matrix, (np.arange(output_length)[:, None], taps.clip(0, input_length - 1)), weights)
    return matrix


def _apply_gelu(values: Floats) -> Floats:
    """Apply GELU's tanh approximation in place, as a sigmoid: exp takes half the time of tanh."""
    flat = values.reshape(-1)
    for start in range(0, len(flat), _STRIP_VALUES):
        strip = flat[start : start + _STRIP_VALUES]
        gate = np.square(strip)
        gate *= -_GELU_CUBIC
        gate -= _GELU_LINEAR
        gate *= strip
        np.exp(gate.clip(_MIN_EXPONENT, -_MIN_EXPONENT, out=gate), out=gate)
        gate += 1
        strip /= gate
    return values
