"""MobileNetV3-Large (Howard et al., 2019): architecture and forward pass in NumPy.

Activations are channels-last, so a 1 x 1 convolution is one matrix product. NumPy has a fixed cost
per innermost loop, so the other operations run along whole rows, with width and channels merged.
Layer widths and kernel sizes are read from the weights.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from hexsym.backbone.base import Backbone, Checkpoint, Preset, ReadTensor, Task, global_average_pool
from hexsym.backbone.weights import Floats, Layer


class InvertedResidual(NamedTuple):
    """Configuration of an inverted residual block: expansion, depthwise convolution, projection.

    Attributes:
        prefix: Prefix of the block's tensor names in a timm checkpoint.
        stride: Stride of the depthwise convolution.
        hard_swish: Whether the activation is hard swish instead of ReLU.
        has_gate: Whether the block has a squeeze-and-excitation gate.
    """

    prefix: str
    stride: int
    hard_swish: bool
    has_gate: bool


BLOCKS = tuple(
    InvertedResidual(f"blocks.{stage}.{n}", stride if n == 0 else 1, stage >= 3, stage in (2, 4, 5))
    for stage, (count, stride) in enumerate([(1, 1), (2, 2), (3, 2), (4, 2), (2, 1), (3, 2)])
    for n in range(count)
)

_BATCH_NORM_EPSILON = 1e-5
_SWISH_SCALE = 1 / math.sqrt(6)
"""Factor folded into each layer that precedes a hard swish, which saves the division by six."""

_EARLY_BLOCK_COUNT, _EARLY_BATCH_PIXELS = 7, 1 << 16
"""Early blocks have large activations, so they process few pixels at a time to stay in the CPU
cache. Later blocks have large weights, so they process the whole batch.
"""
_STRIP_VALUES = 3 << 16
"""Number of values computed at a time where an operation can work on strips of an array."""
_PIXEL_BYTES = 160
"""Peak activation memory per input pixel. A batch of small images counts as 256 x 256 pixels."""
_MIN_CELLS_PER_PRODUCT = 24
_MIN_VECTOR_LENGTH = 480
"""Channel count from which a single pixel makes a long enough innermost loop."""


class MobileNetV3(Backbone):
    """MobileNetV3-Large of any width, with timm's tensor names and symmetric padding.

    A layer's cell (i, j) is centred on pixel (i * stride, j * stride). Fully connected kernels, two
    thirds of the weights, stay quantised to int8 in memory.
    """

    # By Ross Wightman, trained on ImageNet-1k, under the Apache License 2.0.
    checkpoint = Checkpoint(
        "timm/mobilenetv3_large_100.ra_in1k",
        22_058_321,
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
    )
    marker_tensor, marker_layer = "conv_stem.weight", "excite3"
    strides: ClassVar[Mapping[str, int]] = {
        "stem": 2,
        **{
            f"{prefix}{n}": 2 << sum(block.stride == 2 for block in BLOCKS[: n + 1])
            for n in range(len(BLOCKS))
            for prefix in ("expanded", "block")
        },
        "last": 32,
    }
    embedding_layer = "head"
    presets: ClassVar[Mapping[Task, Preset]] = {
        "features": Preset(("expanded2", "expanded5", "expanded11", "head")),
        # The middle layers separate textures and the head objects. More layers added nothing.
        "classification": Preset(("expanded5", "expanded11", "head")),
        # The last layers of strides 8, 16 and 32.
        "inspection": Preset(("block5", "block11", "block14"), side=352),
        "retrieval": Preset(("expanded12", "head"), side=192),
        "segmentation": Preset(("block2", "block5", "block11")),
    }
    input_mean = np.array([0.485, 0.456, 0.406], np.float32)
    input_std = np.array([0.229, 0.224, 0.225], np.float32)
    size_multiple = 16

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        super().__init__(layers)
        self._matrices: dict[str, Floats] = {}
        for name, layer in layers.items():
            if name.startswith(("stem", "expand", "last")):
                # The bias is an extra row, multiplied by an extra input channel of ones.
                kernel = layer.dequantise().reshape(-1, len(layer.bias))
                self._matrices[name] = np.vstack([kernel, layer.bias])
            elif name.startswith(("filter", "project")):
                self._matrices[name] = layer.dequantise()

    @classmethod
    def convert_checkpoint(cls, read_tensor: ReadTensor) -> Iterator[tuple[str, Layer]]:
        """Yield channels-last layers, with batch normalisation and constants folded in."""

        def fold_layer(name: str, norm: str | None, scale: float = 1, shift: float = 0) -> Layer:
            kernel = read_tensor(f"{name}.weight").astype(np.float32, copy=False)
            kernel = kernel.transpose(2, 3, 1, 0)
            kernel = kernel[0, 0] if kernel.shape[:2] == (1, 1) else kernel
            bias = read_tensor(f"{norm or name}.bias").astype(np.float32)
            gain = np.ones_like(bias)
            if norm:
                weight, mean, variance = (
                    read_tensor(f"{norm}.{suffix}").astype(np.float32)
                    for suffix in ("weight", "running_mean", "running_var")
                )
                gain = weight / np.sqrt(variance + _BATCH_NORM_EPSILON)
                bias -= mean * gain
            return Layer(np.multiply(kernel, gain * scale, order="C"), bias * scale + shift)

        stem = fold_layer("conv_stem", "bn1", _SWISH_SCALE)
        yield "stem", Layer(stem.kernel / cls.input_std[:, None], stem.bias)
        for n, (prefix, _, hard_swish, has_gate) in enumerate(BLOCKS):
            steps = {"expand": "conv_pw", "filter": "conv_dw", "project": "conv_pwl"}
            if n == 0:
                steps = {"filter": "conv_dw", "project": "conv_pw"}
            for index, (step, name) in enumerate(steps.items(), 1):
                scale = _SWISH_SCALE if hard_swish and step != "project" else 1
                yield f"{step}{n}", fold_layer(f"{prefix}.{name}", f"{prefix}.bn{index}", scale)
            if has_gate:
                yield f"squeeze{n}", fold_layer(f"{prefix}.se.conv_reduce", None)
                yield f"excite{n}", fold_layer(f"{prefix}.se.conv_expand", None, 1 / 6, 1 / 2)
        yield "last", fold_layer("blocks.6.0.conv", "blocks.6.0.bn1", _SWISH_SCALE)
        yield "head", fold_layer("conv_head", None, _SWISH_SCALE)

    @classmethod
    def estimate_memory(cls, weight_count: int, side: int) -> int:
        return 3 * weight_count + _PIXEL_BYTES * max(side, 256) ** 2

    def compute_grid_input_size(self, length: float) -> int:
        # With one extra pixel, the cell centres lie on the corners of a regular grid.
        return super().compute_grid_input_size(length) + 1

    def align_grid(self, grid: Floats) -> Floats:
        edges = grid[1:] + grid[:-1]
        return (edges[:, 1:] + edges[:, :-1]) / 4

    def _forward(self, images: Floats, layers: list[str], centred: bool) -> dict[str, Floats]:
        outputs: dict[str, list[Floats]] = {layer: [] for layer in layers}

        def collect_outputs(stage: Iterator[tuple[str, Floats]]) -> Floats:
            for layer, values in stage:
                if layer in outputs:
                    outputs[layer].append(values)
                if layer == layers[-1]:
                    break
            return values

        step = max(_EARLY_BATCH_PIXELS // (images.shape[1] * images.shape[2]), 1)
        batches = (images[start : start + step] for start in range(0, len(images), step))
        early = [collect_outputs(self._run_early_blocks(batch, layers)) for batch in batches]
        if not outputs[layers[-1]]:
            collect_outputs(self._run_late_blocks(_concatenate_batches(early), layers, centred))
        return {layer: _concatenate_batches(parts) for layer, parts in outputs.items()}

    def _run_early_blocks(self, images: Floats, layers: list[str]) -> Iterator[tuple[str, Floats]]:
        x = self._apply_stem(images)
        yield "stem", x
        blocks = self._run_blocks(range(_EARLY_BLOCK_COUNT), x, layers)
        del x
        yield from blocks

    def _run_late_blocks(
        self, x: Floats, layers: list[str], centred: bool
    ) -> Iterator[tuple[str, Floats]]:
        for layer, values in self._run_blocks(range(_EARLY_BLOCK_COUNT, len(BLOCKS)), x, layers):
            yield layer, values
        x = _apply_hard_swish(self._apply_pointwise("last", values))
        yield "last", x
        pooled = global_average_pool(x, centred=centred)
        yield "head", _apply_hard_swish(self._apply_dense("head", pooled))

    def _run_blocks(
        self, block_indices: range, x: Floats, layers: list[str]
    ) -> Iterator[tuple[str, Floats]]:
        for n in block_indices:
            block = BLOCKS[n]
            y = self._apply_depthwise(n, x)
            yield f"expanded{n}", y
            if block.has_gate:
                squeezed = _apply_relu(self._apply_dense(f"squeeze{n}", global_average_pool(y)))
                gate = self._apply_dense(f"excite{n}", squeezed).clip(0, 1)[:, None, None]
                y = np.multiply(y, gate, out=None if f"expanded{n}" in layers else y)
            y = _multiply_channels(y, self._matrices[f"project{n}"])
            y = _add_bias(y, self._layers[f"project{n}"])
            x = np.add(y, x, out=y) if block.stride == 1 and x.shape == y.shape else y
            yield f"block{n}", x

    def _apply_stem(self, images: Floats) -> Floats:
        n, height, width, _ = images.shape
        rows, columns = -(-height // 2), -(-width // 2)
        padded = np.zeros((3, n, height + 2, width + 2), np.float32)
        mean = self.input_mean[:, None, None, None]  # input_std is folded into the kernel.
        np.subtract(np.moveaxis(images, 3, 0), mean, out=padded[..., 1:-1, 1:-1])
        patches = np.empty((28, n, rows, columns), np.float32)
        patches[-1] = 1
        for k, (i, j) in enumerate(np.ndindex(3, 3)):
            patches[3 * k : 3 * k + 3] = padded[..., i : i + height : 2, j : j + width : 2]
        x = patches.reshape(28, n, -1).transpose(1, 2, 0) @ self._matrices["stem"]
        del padded, patches
        return _apply_hard_swish(x).reshape(n, rows, columns, -1)

    def _apply_depthwise(self, block_index: int, x: Floats) -> Floats:
        """Apply a block's expansion, depthwise convolution and activation.

        At stride 2, even and odd columns are convolved separately so that rows stay contiguous.
        """
        y = self._convolve_phase(block_index, x, 0)
        if BLOCKS[block_index].stride == 2:
            y += self._convolve_phase(block_index, x, 1)
        return _get_activation(block_index)(_add_bias(y, self._layers[f"filter{block_index}"]))

    def _convolve_phase(self, index: int, x: Floats, phase: int) -> Floats:
        """Convolve with block ``index``'s kernel columns that equal ``phase`` modulo its stride."""
        stride, activate = BLOCKS[index].stride, _get_activation(index)
        kernel = self._matrices[f"filter{index}"][:, phase::stride, 0]
        (n, height, width, _), (kernel_height, kernel_width, channels) = x.shape, kernel.shape
        pad, rows, columns = kernel_height // 2, -(-height // stride), -(-width // stride)
        first = (phase - pad) % stride
        source, left = x[:, :, first::stride], (first - phase + pad) // stride
        right = left + source.shape[2]
        padded = np.empty((n, height + 2 * pad, columns + kernel_width - 1, channels), np.float32)
        padded[:, :pad] = padded[:, -pad:] = padded[:, :, :left] = padded[:, :, right:] = 0
        inner = padded[:, pad:-pad, left:right]
        if index:
            strip_height = max(_STRIP_VALUES // (columns * channels), 1)
            for top in range(0, height, strip_height):
                strip = np.s_[:, top : top + strip_height]
                activate(self._apply_pointwise(f"expand{index}", source[strip]), inner[strip])
        else:
            inner[:] = source
        # The innermost loop runs over the channels of one pixel, or of a whole row.
        run_width = 1 if channels >= _MIN_VECTOR_LENGTH else columns
        shape = n, rows, columns // run_width, kernel_height, kernel_width, run_width * channels
        image_step, row_step, column_step, channel_step = padded.strides
        strides = image_step, row_step * stride, column_step, row_step, column_step, channel_step
        windows: Floats = np.ndarray(shape, np.float32, padded, strides=strides)
        sums: Floats = np.einsum("nhwijc,ijc->nhwc", windows, _repeat_along_row(kernel, run_width))
        return sums.reshape(n, rows, columns, channels)

    def _apply_pointwise(self, name: str, x: Floats) -> Floats:
        augmented = np.empty((*x.shape[:3], x.shape[3] + 1), np.float32)
        augmented[..., :-1], augmented[..., -1] = x, 1
        return _multiply_channels(augmented, self._matrices[name])

    def _apply_dense(self, name: str, vectors: Floats) -> Floats:
        kernel, bias, scales = self._layers[name]
        strip_height = max(_STRIP_VALUES // 2 // kernel.shape[1], 1)
        # Vector by vector: packing the kernel for a matrix product would take longer.
        strips = (slice(top, top + strip_height) for top in range(0, len(kernel), strip_height))
        product = sum(vectors[:, None, rows] @ kernel[rows].astype(np.float32) for rows in strips)
        return np.asarray((product if scales is None else product * scales) + bias)[:, 0]


def _concatenate_batches(parts: list[Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _multiply_channels(x: Floats, matrix: Floats) -> Floats:
    # One product per image makes results bit-identical in any batch, but is slow for tiny grids.
    product_count = len(x) if x.shape[1] * x.shape[2] >= _MIN_CELLS_PER_PRODUCT else 1
    product: Floats = x.reshape(product_count, -1, x.shape[3]) @ matrix
    return product.reshape(*x.shape[:3], matrix.shape[1])


def _repeat_along_row(values: Floats, width: int) -> Floats:
    """Repeat ``values`` (..., channels) ``width`` times along the last axis."""
    if width == 1:
        return values
    return values[..., None, :].repeat(width, axis=-2).reshape(*values.shape[:-1], -1)


def _add_bias(x: Floats, layer: Layer) -> Floats:
    rows = x.reshape(-1, x.shape[2] * x.shape[3])
    rows += _repeat_along_row(layer.bias, x.shape[2])
    return rows.reshape(x.shape)


def _get_activation(block_index: int) -> Callable[..., Floats]:
    return _apply_hard_swish if BLOCKS[block_index].hard_swish else _apply_relu


def _apply_relu(x: Floats, out: Floats | None = None) -> Floats:
    # NumPy vectorises clip between two scalars, but not the maximum with one.
    return x.clip(0, np.inf, out=x if out is None else out)


def _apply_hard_swish(x: Floats, out: Floats | None = None) -> Floats:
    """Return v * clip(v + 3, 0, 6) / 6, given x = v * _SWISH_SCALE."""
    gate = x + 3 * _SWISH_SCALE
    out = x if out is None else out
    np.multiply(x, gate.clip(0, 6 * _SWISH_SCALE, out=gate), out=out)
    return out
