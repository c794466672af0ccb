"""The transformers against a slow float64 oracle that reads the checkpoint's own tensors."""

import math
import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import hexsym
from hexsym.backbone import transformer
from hexsym.backbone.clip import ClipImageEncoder, encode_tokens
from hexsym.backbone.dinov2 import DinoTransformer
from hexsym.backbone.registry import load_text_encoder, load_weights
from hexsym.backbone.tokenizer import Tokenizer
from hexsym.images.samples import photo
from hexsym.learning import hdf5
from hexsym.runtime import mapped_arrays

DINO_NAMES = ["norm1", *(f"attention.attention.{name}" for name in ("query", "key", "value"))]
DINO_NAMES += ["attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"]
CLIP_NAMES = ["layer_norm1", *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))]
CLIP_NAMES += ["layer_norm2", "mlp.fc1", "mlp.fc2"]


def apply_layer(tensors, name, x):
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias", 0)
    if weight.ndim == 2:
        return x @ weight.T + bias
    mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias


def run_blocks(tensors, prefix, layer_names, x, is_causal=False):
    """Return each block's output for the tokens ``x`` (count, width)."""
    outputs = []
    for block in (f"{prefix}.{n}." for n in range(12)):
        norm1, *inputs, output, norm2, fc1, fc2 = (block + name for name in layer_names)
        q, k, v = (apply_layer(tensors, name, apply_layer(tensors, norm1, x)) for name in inputs)
        attended = np.zeros_like(x)
        for token, head in np.ndindex(len(x), x.shape[1] // 64):
            columns, end = slice(64 * head, 64 * head + 64), token + 1 if is_causal else len(x)
            weights = np.exp(k[:end, columns] @ q[token, columns] / 8)
            attended[token, columns] = weights @ v[:end, columns] / weights.sum()
        x = x + apply_layer(tensors, output, attended) * tensors.get(
            block + "layer_scale1.lambda1", 1
        )
        y = apply_layer(tensors, fc1, apply_layer(tensors, norm2, x))
        y *= (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2
        x = x + apply_layer(tensors, fc2, y) * tensors.get(block + "layer_scale2.lambda1", 1)
        outputs.append(x)
    return outputs


def interpolate_bicubic(grid, y, x):
    """Sample ``grid`` at (y, x) with Keys' kernel for a = -0.75, replicating the border."""
    total = 0
    for row, column in np.add(list(np.ndindex(4, 4)), [math.floor(y) - 1, math.floor(x) - 1]):
        distances = abs(row - y), abs(column - x)
        polynomials = [[1.25, -2.25, 0, 1] if d < 1 else [-0.75, 3.75, -6, 3] for d in distances]
        weight = math.prod(map(np.polyval, polynomials, distances, strict=True))
        total += weight * grid[tuple(np.clip([row, column], 0, len(grid) - 1))]
    return total


def embed_patches(architecture, image, kernel, bias, class_token, positions):
    size, side = kernel.shape[-1], math.isqrt(len(positions) - 1)
    image = (image - architecture.input_mean) / architecture.input_std
    image = np.pad(image, [(0, -n % size) for n in image.shape[:2]] + [(0, 0)])
    shape, grid = np.array(image.shape[:2]) // size, positions[1:].reshape(side, side, -1)
    tokens = [class_token.ravel() + positions[0]]
    for cell in np.ndindex(*shape):
        patch = image[cell[0] * size :, cell[1] * size :][:size, :size]
        position = interpolate_bicubic(grid, *(np.add(cell, 0.5) * side / shape - 0.5))
        tokens.append(np.einsum("ocyx,yxc->o", kernel, patch) + bias + position)
    return np.array(tokens, float)


def compute_dinov2_oracle(tensors, image):
    names = "patch_embeddings.projection.weight", "patch_embeddings.projection.bias", "cls_token"
    arrays = [tensors[f"embeddings.{name}"] for name in names]
    x = embed_patches(DinoTransformer, image, *arrays, tensors["embeddings.position_embeddings"][0])
    blocks = run_blocks(tensors, "encoder.layer", DINO_NAMES, x)
    middle, last = (apply_layer(tensors, "layernorm", blocks[n]) for n in (5, 11))
    return {"block5": middle[1:], "head": np.append(last[0], last[1:].mean(axis=0))}


def compute_clip_oracle(tensors, image):
    names = "patch_embedding.weight", "class_embedding", "position_embedding.weight"
    kernel, *arrays = (tensors[f"vision_model.embeddings.{name}"] for name in names)
    x = embed_patches(ClipImageEncoder, image, kernel, 0, *arrays)
    x = apply_layer(tensors, "vision_model.pre_layrnorm", x)
    blocks = run_blocks(tensors, "vision_model.encoder.layers", CLIP_NAMES, x)
    middle, last = (apply_layer(tensors, "vision_model.post_layernorm", blocks[n]) for n in (5, 11))
    head = apply_layer(tensors, "visual_projection", last[0])
    return {"block5": middle[1:], "head": head / np.linalg.norm(head)}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("fixture", "architecture", "oracle", "shape"),
    [
        ("dinov2_file", DinoTransformer, compute_dinov2_oracle, (28, 80)),
        ("clip_file", ClipImageEncoder, compute_clip_oracle, (96, 50)),
    ],
)
def test_layers_match_oracle(request, monkeypatch, fixture, architecture, oracle, shape):
    tensors = load_file(path := request.getfixturevalue(fixture))
    images = np.random.default_rng(0).random((2, *shape, 3), np.float32)
    expected = oracle(tensors, images[1])
    exact = architecture(dict(architecture.convert_checkpoint(tensors.get)))
    quantised = architecture(load_weights(path).unpack_layers())
    for network, tolerance, query_count in (
        (exact, 2e-3, 99),
        (exact, 2e-3, 4),
        (quantised, 0.04, 99),
    ):
        monkeypatch.setattr(transformer, "_MAX_QUERY_COUNT", query_count)
        monkeypatch.setattr(transformer, "_MAX_SCORE_COUNT", query_count**2)
        for layer, values in network.forward(images, expected).items():
            assert compute_relative_error(values[1], expected[layer]) < tolerance


def test_text_encoder_matches_oracle(clip_file):
    tensors, (tokenizer, weights) = load_file(clip_file), load_text_encoder(clip_file)
    token_ids = tokenizer.encode("A dog on a beach!")
    x = tensors["text_model.embeddings.token_embedding.weight"][token_ids].astype(float)
    x += tensors["text_model.embeddings.position_embedding.weight"][: len(x)]
    last = run_blocks(tensors, "text_model.encoder.layers", CLIP_NAMES, x, is_causal=True)[-1][-1]
    last = apply_layer(tensors, "text_model.final_layer_norm", last)
    expected = apply_layer(tensors, "text_projection", last)
    actual = encode_tokens(weights, token_ids)
    assert compute_relative_error(actual, expected / np.linalg.norm(expected)) < 0.01


@given(parts=st.lists(st.sampled_from(["dog", "Beach", "on", " ", "</w>", *"ogeadé犬"])))
def test_restricted_merges_give_the_full_tokenizers_ids(clip_file, parts):
    path, text = clip_file.with_name("tokenizer.json"), "".join(parts)
    expected = tokenizers.Tokenizer.from_file(str(path)).compile().encode(text).ids
    assert Tokenizer.from_json(path.read_bytes()).encode(text) == expected


def test_deeper_variant_is_rejected(dinov2_file, tmp_path):
    tensors = load_file(dinov2_file) | {"encoder.layer.12.norm1.bias": np.zeros(128, np.float32)}
    save_file(tensors, tmp_path / "large")
    with pytest.raises(hexsym.BadFileError, match=r"a variant with the tensor encoder\.layer\.12"):
        load_weights(tmp_path / "large")


def test_missing_tokenizer_is_named(clip_file, tmp_path):
    with pytest.raises(hexsym.BadFileError, match=r"tokenizer\.json: text search needs"):
        load_text_encoder(shutil.copy(clip_file, tmp_path))


@pytest.mark.filterwarnings("ignore:Too few")
@pytest.mark.parametrize("fixture", ["dinov2_file", "clip_file"])
def test_saved_model_with_mapped_weights_gives_equal_results(
    request, monkeypatch, tmp_path, fixture
):
    for module in hdf5, mapped_arrays:
        monkeypatch.setattr(module, "MAX_RESIDENT_BYTES", 1000)
    monkeypatch.setattr(hdf5, "MIB", 1 << 16)
    dataset = {name: [photo(name, n)[::8, ::8] for n in range(3)] for name in ("city", "beach")}
    model = hexsym.train(dataset, backbone=request.getfixturevalue(fixture))
    model.save(tmp_path / "model.h5")
    loaded = hexsym.Model.load(tmp_path / "model.h5")
    original, mapped = (m.descriptor.added[0].weights.quantised for m in (model, loaded))
    assert np.array_equal(mapped, original) and not mapped.flags.writeable
    images = [dataset["beach"][0], dataset["city"][0]]
    assert [result.label for result in hexsym.classify(images, loaded)] == ["beach", "city"]
