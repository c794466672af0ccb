"""Reference networks, built from the published weights without any of hexsym's code.

As a script, ``networks.py DIRECTORY [NETWORK]`` runs :func:`embed_directory` on one thread.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

CLIP_BATCH_SIZE = 8
IMAGENET_MEAN_AND_STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def standardise_images(images):
    """Convert images (n, height, width, 3) in [0, 1] to standardised (n, 3, height, width)."""
    return np.ascontiguousarray(
        ((images - IMAGENET_MEAN_AND_STD[0]) / IMAGENET_MEAN_AND_STD[1]).transpose(0, 3, 1, 2)
    )


def trace_mobilenet(tensors, apply, x):
    """Return MobileNetV3 layer outputs, given ``apply(ONNX operator, *inputs, **options)``."""

    def convolve(x, name, norm=None, stride=1):
        kernel = tensors[f"{name}.weight"]
        options = {"strides": [stride] * 2, "pads": [kernel.shape[2] // 2] * 4}
        options["group"] = len(kernel) if name.endswith("dw") else 1
        if norm is None:
            return apply("Conv", x, kernel, tensors[f"{name}.bias"], **options)
        parts = "weight", "bias", "running_mean", "running_var"
        x = apply("Conv", x, kernel, **options)
        return apply("BatchNormalization", x, *(tensors[f"{norm}.{part}"] for part in parts))

    x = apply("HardSwish", convolve(x, "conv_stem", "bn1", 2))
    y = apply("Relu", convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    layers = {"stem": x, "expanded0": y}
    x = layers["block0"] = apply("Add", x, convolve(y, "blocks.0.0.conv_pw", "blocks.0.0.bn2"))
    blocks = sorted(name[:11] for name in tensors if name.endswith("conv_pwl.weight"))
    for block_number, prefix in enumerate(blocks, 1):
        stage, is_first = int(prefix[7]), prefix[9] == "0"
        activation, stride = "HardSwish" if stage > 2 else "Relu", 1 + (is_first and stage != 4)
        y = apply(activation, convolve(x, prefix + "conv_pw", prefix + "bn1"))
        y = layers[f"expanded{block_number}"] = apply(
            activation, convolve(y, prefix + "conv_dw", prefix + "bn2", stride)
        )
        if prefix + "se.conv_reduce.bias" in tensors:
            gate = apply("Relu", convolve(apply("GlobalAveragePool", y), prefix + "se.conv_reduce"))
            gate = apply("HardSigmoid", convolve(gate, prefix + "se.conv_expand"), alpha=1 / 6)
            y = apply("Mul", y, gate)
        y = convolve(y, prefix + "conv_pwl", prefix + "bn3")
        x = layers[f"block{block_number}"] = y if is_first else apply("Add", x, y)
    x = layers["last"] = apply("HardSwish", convolve(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
    return layers | {
        "head": apply("HardSwish", convolve(apply("GlobalAveragePool", x), "conv_head"))
    }


def build_onnx_mobilenet(tensors, layers):
    """Return a function from standardised images to the outputs of ``layers``, in ONNX Runtime."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []

    def get_input_name(value):
        if not isinstance(value, str):
            constants.append(numpy_helper.from_array(value, f"constant{len(constants)}"))
        return value if isinstance(value, str) else constants[-1].name

    def apply(operator, *inputs, **options):
        output = f"value{len(nodes)}"
        nodes.append(
            helper.make_node(operator, list(map(get_input_name, inputs)), [output], **options)
        )
        return output

    output_names = trace_mobilenet(tensors, apply, "images")
    images, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)
        for name in ("images", *map(output_names.get, layers))
    )
    graph = helper.make_graph(nodes, "mobilenet", [images], outputs, constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda images: session.run(None, {"images": images})


def build_torch_mobilenet(tensors):
    """Return a function from standardised images to the head, in PyTorch with channels last."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    operators = {
        "Conv": lambda x, kernel, bias=None, *, strides, pads, group: functional.conv2d(
            x, kernel, bias, strides, pads[0], groups=group
        ),
        "BatchNormalization": lambda x, weight, bias, *moments: functional.batch_norm(
            x, *moments, weight, bias
        ),
        "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
        "HardSigmoid": lambda x, alpha: functional.hardsigmoid(x),
        "HardSwish": torch.nn.Hardswish(inplace=True),
        "Relu": torch.relu_,
        "Add": torch.add,
        "Mul": torch.mul,
    }

    def to_tensor(array):
        memory_format = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.from_numpy(array).contiguous(memory_format=memory_format)

    def apply(operator, *inputs, **options):
        return operators[operator](*inputs, **options)

    tensors = {name: to_tensor(array) for name, array in tensors.items()}
    return torch.inference_mode()(
        lambda images: trace_mobilenet(tensors, apply, to_tensor(images))["head"]
    )


def build_torch_dinov2():
    """Return a function from standardised 224-pixel squares to DINOv2-small's class token."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    torch.set_num_threads(1)
    tensors = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    encoder = torch.nn.Sequential()
    for layer_index in range(12):
        state, prefix = {}, f"encoder.layer.{layer_index}."
        for part in "weight", "bias":
            state[f"self_attn.in_proj_{part}"] = torch.cat(
                [
                    tensors.pop(f"{prefix}attention.attention.{projection}.{part}")
                    for projection in ("query", "key", "value")
                ]
            )
            for torch_name, checkpoint_name in (
                ("norm1", "norm1"),
                ("norm2", "norm2"),
                ("linear1", "mlp.fc1"),
            ):
                state[f"{torch_name}.{part}"] = tensors[f"{prefix}{checkpoint_name}.{part}"]
            # PyTorch's own layer has no layer scale, so that is folded into the preceding weights.
            outputs = ("self_attn.out_proj", "attention.output.dense"), ("linear2", "mlp.fc2")
            for number, (torch_name, checkpoint_name) in enumerate(outputs, 1):
                state[f"{torch_name}.{part}"] = values = tensors[
                    f"{prefix}{checkpoint_name}.{part}"
                ]
                values.t().mul_(tensors[f"{prefix}layer_scale{number}.lambda1"])
        layer = torch.nn.TransformerEncoderLayer(
            384, 6, 1536, 0, "gelu", 1e-6, batch_first=True, norm_first=True, device="meta"
        )
        layer.load_state_dict(state, assign=True)
        encoder.append(layer.eval())
    class_position, patch_positions = tensors["embeddings.position_embeddings"][0].split(
        [1, 37 * 37]
    )
    positions = functional.interpolate(
        patch_positions.T.reshape(1, -1, 37, 37), (16, 16), mode="bicubic"
    )
    token = tensors["embeddings.cls_token"] + class_position
    patch, norm = (
        [tensors[f"{name}.{part}"] for part in ("weight", "bias")]
        for name in ("embeddings.patch_embeddings.projection", "layernorm")
    )

    @torch.inference_mode()
    def embed(images):
        patches = functional.conv2d(torch.from_numpy(images), *patch, stride=14) + positions
        tokens = torch.cat([token.expand(len(images), 1, -1), patches.flatten(2).mT], dim=1)
        return functional.layer_norm(encoder(tokens)[:, 0], [384], *norm, eps=1e-6).numpy()

    return embed


def load_torch_clip():
    """Return CLIP's image encoder from ``transformers``."""
    import torch
    from transformers import CLIPVisionModelWithProjection

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    return CLIPVisionModelWithProjection.from_pretrained("laion/CLIP-ViT-B-32-laion2B-s34B-b79K")


def build_torch_clip():
    import torch

    model = load_torch_clip()
    return lambda images: model(torch.from_numpy(images)).image_embeds.numpy()


def export_onnx_clip(path):
    import torch

    torch.onnx.export(
        load_torch_clip(), torch.zeros(CLIP_BATCH_SIZE, 3, 224, 224), path, dynamo=False
    )


def build_onnx_clip(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda images: session.run(None, {session.get_inputs()[0].name: images})[0]


def embed_directory(directory, network="dinov2"):
    """Embed the JPEGs of ``directory`` with "dinov2", "clip" or the path of an ONNX export."""
    builders = {"dinov2": build_torch_dinov2, "clip": build_torch_clip}
    embed = builders[network]() if network in builders else build_onnx_clip(network)
    paths = sorted(Path(directory).rglob("*.jpg"))
    for batch in itertools.batched(
        paths, 1 if network == "dinov2" else CLIP_BATCH_SIZE, strict=True
    ):
        squares = [Image.open(p).convert("RGB").resize((224, 224), Image.BICUBIC) for p in batch]
        print(batch[0], embed(standardise_images(np.float32(squares) / 255))[0, :4])


if __name__ == "__main__":
    embed_directory(*sys.argv[1:])
