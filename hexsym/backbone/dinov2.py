"""DINOv2 (Oquab et al., 2023): a self-supervised vision transformer with patches of 14 pixels."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from hexsym.backbone.base import Checkpoint, Preset, ReadTensor, Task, global_average_pool
from hexsym.backbone.transformer import (
    BLOCK_COUNT,
    VisionTransformer,
    convert_attention_inputs,
    read_layer,
)
from hexsym.backbone.weights import Floats, Layer


class DinoTransformer(VisionTransformer):
    """DINOv2 without registers, with the tensor names of ``transformers``.

    The embedding is the class token followed by the mean patch token.
    """

    # By Meta AI, trained on LVD-142M, under the Apache License 2.0.
    checkpoint = Checkpoint(
        "facebook/dinov2-small",
        88_249_960,
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    )
    marker_tensor, marker_layer = "encoder.layer.0.layer_scale1.lambda1", "dinov2"
    unsupported_tensors = "embeddings.register_tokens", f"encoder.layer.{BLOCK_COUNT}.norm1.bias"
    descriptor_type = "dinov2"
    size_multiple = 14
    strides: ClassVar[Mapping[str, int]] = {f"block{n}": 14 for n in range(BLOCK_COUNT)}
    presets: ClassVar[Mapping[Task, Preset]] = {
        "features": Preset(("block2", "block5", "block8", "head")),
        "classification": Preset(("block2", "block7", "head")),
        "inspection": Preset(("block5", "block8"), side=320),
        "segmentation": Preset(("block5",)),
        "retrieval": Preset(("block5", "head"), side=196),
    }
    whole_image_side = 196
    input_mean = np.array([0.485, 0.456, 0.406], np.float32)
    input_std = np.array([0.229, 0.224, 0.225], np.float32)
    norm_epsilon, pools_patches = 1e-6, True

    @classmethod
    def convert_checkpoint(cls, read_tensor: ReadTensor) -> Iterator[tuple[str, Layer]]:
        """Yield the layers, with LayerScale folded into the output projections."""
        # An empty layer, since CLIP's image encoder has all the other names too.
        yield cls.marker_layer, Layer(np.empty(0, np.float32), np.empty(0, np.float32))
        yield from cls.convert_embeddings(
            read_tensor("embeddings.patch_embeddings.projection.weight"),
            read_tensor("embeddings.patch_embeddings.projection.bias"),
            read_tensor("embeddings.cls_token"),
            read_tensor("embeddings.position_embeddings")[0],
        )
        for n in range(BLOCK_COUNT):
            block = f"encoder.layer.{n}"
            names = [f"{block}.attention.attention.{name}" for name in ("query", "key", "value")]
            first, second = (read_tensor(f"{block}.layer_scale{k}.lambda1") for k in (1, 2))
            output = read_layer(read_tensor, f"{block}.attention.output.dense", first)
            yield f"attention_norm{n}", read_layer(read_tensor, f"{block}.norm1")
            yield f"attention_in{n}", convert_attention_inputs(read_tensor, names)
            yield f"attention_out{n}", output
            yield f"mlp_norm{n}", read_layer(read_tensor, f"{block}.norm2")
            yield f"mlp_in{n}", read_layer(read_tensor, f"{block}.mlp.fc1")
            yield f"mlp_out{n}", read_layer(read_tensor, f"{block}.mlp.fc2", second)
        yield "final_norm", read_layer(read_tensor, "layernorm")

    def _compute_head(self, tokens: Floats, grid_shape: tuple[int, int], centred: bool) -> Floats:
        patches = tokens[:, 1:].reshape(len(tokens), *grid_shape, -1)
        return np.hstack([tokens[:, 0], global_average_pool(patches, centred=centred)])
