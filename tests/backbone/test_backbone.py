import socket
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hexsym.backbone.mobilenet_v3 import MobileNetV3
from hexsym.backbone.registry import load_weights
from hexsym.backbone.weights import Layer, Weights
from hexsym.runtime.errors import BadFileError, BadInputError, HexsymError

STRIDES = MobileNetV3.strides
LAYERS = [*STRIDES, "head"]


def run_reference_network(tensors, image):
    """Run one ``image`` (3, height, width) pixel by pixel in float64; return every layer."""

    def convolve(x, name, norm=None, stride=1):
        kernel = tensors[name + ".weight"].astype(float)
        kernel_size, (_, height, width) = kernel.shape[2], x.shape
        x = np.pad(x, [(0, 0), (kernel_size // 2,) * 2, (kernel_size // 2,) * 2])
        y = np.empty((len(kernel), -(-height // stride), -(-width // stride)))
        for i, j in np.ndindex(y.shape[1:]):
            patch = x[
                :, i * stride : i * stride + kernel_size, j * stride : j * stride + kernel_size
            ]
            y[:, i, j] = (kernel * (patch[:, None] if "dw" in name else patch)).sum(axis=(1, 2, 3))
        if not norm:
            return y + tensors[name + ".bias"][:, None, None]
        parts = "running_mean", "running_var", "weight", "bias"
        mean, variance, weight, bias = (tensors[f"{norm}.{p}"][:, None, None] for p in parts)
        return (y - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def apply_relu(x):
        return np.maximum(x, 0)

    def apply_hard_swish(x):
        return x * np.clip(x + 3, 0, 6) / 6

    x = ((image.T - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).T
    layers = {"stem": apply_hard_swish(convolve(x, "conv_stem", "bn1", 2))}
    layers["expanded0"] = apply_relu(
        convolve(layers["stem"], "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    )
    x = layers["stem"] + convolve(layers["expanded0"], "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    layers["block0"] = x
    block_names = ["1.0", "1.1", "2.0", "2.1", "2.2", "3.0", "3.1", "3.2", "3.3", "4.0", "4.1"]
    for n, block_name in enumerate([*block_names, "5.0", "5.1", "5.2"], 1):
        prefix, activate = f"blocks.{block_name}.", apply_hard_swish if n >= 6 else apply_relu
        y = activate(convolve(x, prefix + "conv_pw", prefix + "bn1"))
        y = activate(
            convolve(y, prefix + "conv_dw", prefix + "bn2", 2 if n in (1, 3, 6, 12) else 1)
        )
        layers[f"expanded{n}"] = y
        if prefix + "se.conv_reduce.bias" in tensors:
            squeezed = apply_relu(
                convolve(y.mean(axis=(1, 2), keepdims=True), prefix + "se.conv_reduce")
            )
            y = y * np.clip(convolve(squeezed, prefix + "se.conv_expand") + 3, 0, 6) / 6
        y = convolve(y, prefix + "conv_pwl", prefix + "bn3")
        x = layers[f"block{n}"] = y if block_name.endswith(".0") else x + y
    x = layers["last"] = apply_hard_swish(convolve(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
    head = apply_hard_swish(convolve(x.mean(axis=(1, 2), keepdims=True), "conv_head"))[:, 0, 0]
    return {layer: values.transpose(1, 2, 0) for layer, values in layers.items()} | {"head": head}


@pytest.fixture(scope="module")
def network(backbone_file):
    return MobileNetV3(load_weights(backbone_file).unpack_layers())


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 9, 70), (2, 37, 18), (1, 64, 48)])
def test_every_layer_matches_reference_network(backbone_file, network, shape):
    images = np.random.default_rng(0).random((*shape, 3), np.float32)
    before = images.copy()
    actual = network.forward(images, LAYERS)
    network.forward(1 - images, LAYERS)  # Must not overwrite the earlier results.
    assert np.array_equal(images, before)
    for layer, expected in run_reference_network(
        load_file(backbone_file), images[-1].transpose(2, 0, 1)
    ).items():
        np.testing.assert_allclose(actual[layer][-1], expected, atol=1e-4 * np.abs(expected).max())
        if layer in STRIDES:
            assert actual[layer].shape[1:3] == tuple(
                -(-length // STRIDES[layer]) for length in shape[1:]
            )


def test_centred_embedding_uses_sine_window_pooling(backbone_file, network):
    images = np.random.default_rng(0).random((1, 32, 96, 3), np.float32)
    actual, tensors = (
        network.forward(images, ["last", "head"], centred=True),
        load_file(backbone_file),
    )
    pooled = np.array([0.25, 0.5, 0.25]) @ actual["last"][0, 0]
    x = tensors["conv_head.weight"][..., 0, 0] @ pooled + tensors["conv_head.bias"]
    assert actual["head"][0] == pytest.approx(x * np.clip(x + 3, 0, 6) / 6, abs=1e-5)


def test_large_batch_matches_single_images(network):
    images = np.random.default_rng(0).random((3, 160, 200, 3), np.float32)
    for layers in ["stem", "expanded6"], ["block2", "block6", "expanded7", "head"]:
        batched, single = network.forward(images, layers), network.forward(images[2:], layers)
        for layer in layers:
            np.testing.assert_allclose(batched[layer][2:], single[layer], atol=1e-5)


def test_forward_returns_only_requested_layers(network):
    images = np.zeros((1, 8, 8, 3), np.float32)
    assert list(network.forward(images, ["block3", "stem"])) == ["stem", "block3"]
    with pytest.raises(BadInputError, match="expected layers among"):
        network.forward(images, ["block15"])


def test_only_large_kernels_are_quantised():
    rng = np.random.default_rng(0)
    layers = {
        name: Layer(
            rng.standard_normal(shape, np.float32), rng.standard_normal(shape[-1], np.float32)
        )
        for name, shape in {"a": (3, 3, 1, 8), "b": (300, 200), "c": (8, 4)}.items()
    }
    layers["b"][0][:, 0] = 0
    weights = Weights.from_layers(layers.items())
    assert weights.quantised.nbytes == 60_000 and weights.floats.size < 600
    for name, layer in weights.unpack_layers().items():
        assert np.array_equal(layer.bias, layers[name][1])
        error = np.abs(layer.dequantise() - layers[name][0])
        assert (error <= (name == "b") * np.abs(layers[name][0]).max(axis=0) / 253).all()
    assert (
        weights == Weights.from_layers(layers.items()) != Weights.from_layers([("a", layers["a"])])
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop("blocks.3.1.bn2.bias"),
        lambda tensors: tensors["bn1.running_var"].fill(-1),
        lambda tensors: tensors.update({"conv_head.weight": np.ones((48, 7, 1, 1), np.float32)}),
        lambda tensors: tensors.update({"conv_stem.weight": np.ones(8, np.float32)}),
    ],
)
def test_incompatible_checkpoint_raises_one_line_error(backbone_file, tmp_path, change):
    tensors = {name: tensor.copy() for name, tensor in load_file(backbone_file).items()}
    change(tensors)
    save_file(tensors, tmp_path / "other")
    with pytest.raises(BadFileError, match=r"^[^\n]*not the weights of mobilenet[^\n]*$"):
        load_weights(tmp_path / "other")


def test_missing_truncated_and_corrupt_checkpoints_are_rejected(backbone_file, tmp_path):
    with pytest.raises(BadFileError, match="a backbone is a file or mobilenet"):
        load_weights("resnet")
    (path := tmp_path / "copy").write_bytes(backbone_file.read_bytes()[:-9])
    with pytest.raises(BadFileError, match="not the weights"):
        load_weights(path)
    with path.open("r+b") as file:
        file.truncate(MobileNetV3.checkpoint.size)
    with pytest.raises(BadFileError, match="its hash differs"):
        load_weights(path)


def test_download_failure_and_hash_mismatch_are_reported(backbone_file, monkeypatch, tmp_path):
    def raise_network_error(*_):
        raise socket.gaierror("one\ntwo")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_network_error)
    with pytest.raises(HexsymError, match=r"^cannot fetch timm/[^\n]*$"):
        load_weights("mobilenet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(backbone_file))
    with pytest.raises(BadFileError, match="its hash differs"):
        load_weights("mobilenet")


@pytest.mark.parametrize("library", ["safetensors", "huggingface_hub"])
def test_missing_extra_is_named_in_error(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(HexsymError, match=r"hexsym\[backbone\]"):
        load_weights("mobilenet")
