"""CLIP (Radford et al., 2021): an image encoder and a text encoder with one embedding space."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from hexsym.backbone.base import Checkpoint, Preset, ReadTensor, Task
from hexsym.backbone.tokenizer import Tokenizer
from hexsym.backbone.transformer import (
    BLOCK_COUNT,
    Encoder,
    VisionTransformer,
    convert_attention_inputs,
    read_layer,
    read_unbiased_layer,
)
from hexsym.backbone.weights import Floats, Layer, Weights
from hexsym.learning.distances import normalise_rows

MAX_TOKEN_COUNT = 77
"""The text encoder's context length, which includes the start and end tokens."""
TOKENIZER_SHA256 = "b556ac8c99757ffb677208af34bc8c6721572114111a6e0aaf5fa69ff0b8d842"
_NORM_EPSILON = 1e-5
_TOKENS_PER_LAYER = 512
"""The token embeddings are split into layers, so that a text reads only a few of them."""


class ClipImageEncoder(VisionTransformer):
    """CLIP's ViT-B/32 with GELU, with the tensor names of ``transformers``.

    The embedding is the projected class token, of unit length.
    """

    # By LAION, trained with OpenCLIP on LAION-2B, under the MIT License.
    checkpoint = Checkpoint(
        "laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
        605_157_884,
        "74813fbcdc750f235c9784c367ca1394d2a5c25eb0aac92761752ac239db7cff",
    )
    marker_tensor, marker_layer = "visual_projection.weight", "image_projection"
    unsupported_tensors = (f"vision_model.encoder.layers.{BLOCK_COUNT}.mlp.fc1.bias",)
    descriptor_type = "clip"
    size_multiple = 32
    strides: ClassVar[Mapping[str, int]] = {f"block{n}": 32 for n in range(BLOCK_COUNT)}
    presets: ClassVar[Mapping[Task, Preset]] = {
        "features": Preset(("block2", "block7", "head")),
        "classification": Preset(("block2", "block7", "head")),
        "inspection": Preset(("block3", "block6")),
        "segmentation": Preset(("block5",)),
        "retrieval": Preset(("head",)),
    }
    # Stretching to a square retrieves captions as well as keeping the aspect ratio. Fewer tokens,
    # from a smaller input or from merging, are faster but retrieve worse.
    whole_image_side, image_batch_pixels, stretches_images = 224, 8 * 224**2, True
    input_mean = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
    input_std = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)
    norm_epsilon, pools_patches = _NORM_EPSILON, False

    @classmethod
    def convert_checkpoint(cls, read_tensor: ReadTensor) -> Iterator[tuple[str, Layer]]:
        """Yield the image encoder's layers."""
        class_token = read_tensor("vision_model.embeddings.class_embedding")
        yield from cls.convert_embeddings(
            read_tensor("vision_model.embeddings.patch_embedding.weight"),
            np.zeros_like(class_token),
            class_token,
            read_tensor("vision_model.embeddings.position_embedding.weight"),
        )
        yield "input_norm", read_layer(read_tensor, "vision_model.pre_layrnorm")
        yield from _convert_blocks(read_tensor, "vision_model")
        yield "final_norm", read_layer(read_tensor, "vision_model.post_layernorm")
        yield "image_projection", read_unbiased_layer(read_tensor, "visual_projection")

    def _embed_patches(self, images: Floats, rows: int, columns: int) -> Floats:
        return self._encoder.apply_norm("input_norm", super()._embed_patches(images, rows, columns))

    def _compute_head(self, tokens: Floats, grid_shape: tuple[int, int], centred: bool) -> Floats:
        return normalise_rows(self._encoder.apply_linear("image_projection", tokens[:, 0]))


class TextEncoder(NamedTuple):
    """The tokenizer and the weights that :func:`encode_tokens` takes."""

    tokenizer: Tokenizer
    weights: Weights


def convert_text_encoder(read_tensor: ReadTensor, token_count: int) -> Iterator[tuple[str, Layer]]:
    """Yield the text encoder's layers, for a vocabulary of ``token_count`` tokens."""
    positions = read_tensor("text_model.embeddings.position_embedding.weight")
    zeros = np.zeros(positions.shape[1], np.float32)
    yield "positions", Layer(positions, zeros)
    for n, start in enumerate(range(0, token_count, _TOKENS_PER_LAYER)):
        rows = slice(start, min(start + _TOKENS_PER_LAYER, token_count))
        table = read_tensor("text_model.embeddings.token_embedding.weight", rows)
        yield f"tokens{n}", Layer(table, zeros)
    yield from _convert_blocks(read_tensor, "text_model")
    yield "final_norm", read_layer(read_tensor, "text_model.final_layer_norm")
    yield "text_projection", read_unbiased_layer(read_tensor, "text_projection")


def encode_tokens(weights: Weights, token_ids: Sequence[int]) -> Floats:
    """Return the unit embedding of at most 77 ``token_ids``, the last of which is the end token."""
    encoder = Encoder(weights.read_layer, _NORM_EPSILON, is_causal=True)
    tokens = weights.read_layer("positions").dequantise()[None, : len(token_ids)].copy()
    for position in np.argsort(token_ids).tolist():  # Neighbouring tables are read together.
        table_index, row = divmod(token_ids[position], _TOKENS_PER_LAYER)
        table = weights.read_layer(f"tokens{table_index}")
        tokens[0, position] += table._replace(kernel=table.kernel[row]).dequantise()
    for index in range(BLOCK_COUNT):
        tokens = encoder.apply_block(index, tokens)
    end_token = encoder.apply_norm("final_norm", tokens[0, -1])
    return normalise_rows(encoder.apply_linear("text_projection", end_token))


def _convert_blocks(read_tensor: ReadTensor, tower: str) -> Iterator[tuple[str, Layer]]:
    for n in range(BLOCK_COUNT):
        block = f"{tower}.encoder.layers.{n}"
        names = [f"{block}.self_attn.{name}_proj" for name in "qkv"]
        yield f"attention_norm{n}", read_layer(read_tensor, f"{block}.layer_norm1")
        yield f"attention_in{n}", convert_attention_inputs(read_tensor, names)
        yield f"attention_out{n}", read_layer(read_tensor, f"{block}.self_attn.out_proj")
        yield f"mlp_norm{n}", read_layer(read_tensor, f"{block}.layer_norm2")
        yield f"mlp_in{n}", read_layer(read_tensor, f"{block}.mlp.fc1")
        yield f"mlp_out{n}", read_layer(read_tensor, f"{block}.mlp.fc2")
